"""Codes must mean the same labels wherever they meet: in lookups, comparisons and lookup tables."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import probkit as pk
from probkit import distributions as dist

TEAMS = np.array(list("ABCDEF"))
rng = np.random.default_rng(0)
HOME, AWAY = rng.integers(1, 6, 80), rng.choice([0, 1, 2, 4, 5], 80)  # Each lacks one team.
DESIGN = np.eye(6)[HOME] - np.eye(6)[AWAY]
MARGIN = DESIGN @ rng.normal(size=6) + rng.normal(size=80)
GAMES = pd.DataFrame({"home": TEAMS[HOME], "away": TEAMS[AWAY], "margin": MARGIN})


def league(m, home, away, margin):
    skill = m.latent("skill", dist.Normal(), by="away")
    m.observe("margin", dist.Normal(m.param("edge") + skill[home] - skill[away]), margin)


def ridge(rows=slice(None)):
    """The edge and the skills, from Henderson's equations."""
    x = np.c_[np.ones(80), DESIGN][rows]
    return np.linalg.solve(x.T @ x + np.diag([0, *[1] * 6]), x.T @ MARGIN[rows])


@pytest.fixture(scope="module")
def fit():
    return pk.Model(league, GAMES).fit()


def test_columns_that_look_up_one_unknown_share_their_levels(fit):
    assert fit.levels["skill"] == tuple(TEAMS)
    assert_allclose([fit.params["edge"], *fit.params["skill"]], ridge(), atol=1e-6)


def test_shared_levels_keep_a_declared_order():
    table = GAMES.astype(dict.fromkeys(["home", "away"], pd.CategoricalDtype([*"ZFEDCBA"])))
    assert pk.Model(league, table).levels == dict.fromkeys(["home", "away"], tuple("FEDCBA"))
    given = pk.Model(league, GAMES, levels={"home": [*"BADCFE"]})
    assert given.levels["away"] == tuple("BADCFE")


def test_a_new_level_is_the_same_one_in_either_column(fit, tmp_path):
    pk.save(tmp_path / "fit", fit)
    new = {"home": ["Y", "Z", "Z", "A"], "away": ["Z", "Z", "B", "Y"]}
    edge, a, b = ridge()[:3]
    for each in fit, pk.load(tmp_path / "fit"):
        mean, low, high = each.predict(new, "confidence")["margin"]
        assert_allclose(mean, edge + np.array([0, 0, -b, a]), atol=1e-6)
        variances = 2 + fit.stderr["edge"] ** 2, fit.stderr["edge"] ** 2
        assert_allclose((high - low)[:2], 2 * 1.96 * np.sqrt(variances), rtol=0.1)
    assert_allclose(fit.predict(new, effects=False)["margin"], edge, atol=1e-6)


def test_other_data_may_bring_a_new_level_to_each_column(fit):
    other = fit.model.with_data(GAMES.replace({"A": "Y", "D": "Z"})).fit()
    assert_allclose(other.log_likelihood, fit.log_likelihood)


@pytest.mark.parametrize("numbered", [False, True])
def test_a_refit_on_some_rows_keeps_both_columns_in_step(numbered):
    table = GAMES.assign(home=HOME, away=AWAY) if numbered else GAMES
    model = pk.Model(league, table, levels={"away": range(6)} if numbered else None)
    rows = AWAY != 1
    assert_allclose(model.fit_by(rows)[True].params["edge"], ridge(rows)[0], atol=1e-6)


def test_compared_columns_share_their_levels():
    def wins(m, home, winner):
        m.observe("won", dist.Bernoulli(probs=m.param("p", dist.Uniform())), winner == home)

    table = {"home": list("BBCCC"), "winner": list("ABCCA")}
    assert_allclose(pk.Model(wins, table).fit().params["p"], 0.6, atol=1e-6)


def test_slices_of_one_vector_are_looked_up_apart():
    def additive(m, home, away, margin):
        b = m.param("b", dist.Normal(), shape=10)
        m.observe("margin", dist.Normal(b[:5][home] + b[5:][away]), margin)

    assert pk.Model(additive, GAMES).levels == {"home": tuple("BCDEF"), "away": tuple("ABCEF")}


def test_codings_that_cannot_be_shared_are_refused():
    with pytest.raises(ValueError, match=r"'home' and 'away'.*no level in common"):
        pk.Model(league, GAMES.assign(home=GAMES.home.str.lower()))
    with pytest.raises(ValueError, match="same list in levels="):
        pk.Model(league, GAMES, levels={"home": TEAMS, "away": TEAMS[::-1]})


def test_positions_counted_from_one_are_named():
    with pytest.raises(IndexError, match=r"column 'home' holds 6.*subtract 1"):
        pk.Model(league, GAMES.assign(home=HOME + 1))


COUNTIES, URANIUM = np.array(list("dbca")), np.array([0.0, 3.0, 1.0, 7.0])
RADON = {"county": COUNTIES, "uranium": URANIUM, "site": COUNTIES.repeat(2)}
RADON["y"] = 2 * URANIUM.repeat(2) + np.tile([-1, 1], 4)


def radon(m, uranium, site, y):
    level = m.latent("level", dist.Normal(), by="county") + m.param("slope") * uranium
    m.observe("y", dist.Normal(level[site]), y)


def test_a_table_of_groups_is_read_in_its_own_order():
    fit = pk.Model(radon, RADON).fit()
    assert fit.levels["level"] == tuple("dbca")
    assert_allclose(fit.params["slope"], 2, atol=1e-6)
    assert_allclose(fit.predict({"site": ["a", "b"]})["y"], [14, 6], atol=1e-5)
    with pytest.raises(ValueError, match="must list the fitted levels in their order"):
        fit.predict({"site": ["a"], "county": COUNTIES[::-1], "uranium": URANIUM[::-1]})
    with pytest.raises(ValueError, match="not in the order of its levels"):
        pk.Model(radon, RADON, levels={"county": [*"abcd"]})


def test_effects_that_meet_rows_directly_are_labelled_by_those_rows():
    def pooled(m, y):
        m.observe("y", dist.Normal(m.latent("own", dist.Normal(m.param("mu")), by="study")), y)

    fit = pk.Model(pooled, pd.DataFrame({"study": COUNTIES, "y": URANIUM})).fit()
    assert fit.levels["own"] == tuple(COUNTIES)
    assert_allclose(fit.params["own"], (URANIUM + URANIUM.mean()) / 2, atol=1e-6)


def test_a_table_that_could_be_in_either_order_is_refused():
    def either(m, county, uranium, y):
        own = m.latent("own", dist.Normal(m.param("slope") * uranium), by="county")
        m.observe("y", dist.Normal(own[county]), y)

    table = {"county": COUNTIES, "uranium": URANIUM, "y": 2 * URANIUM}
    with pytest.raises(ValueError, match="not in the order of its levels"):
        pk.Model(either, table)
    fit = pk.Model(either, table, levels={"county": COUNTIES}).fit()
    assert_allclose(fit.params["slope"], 2, atol=1e-6)


def test_a_series_with_the_levels_in_another_order_is_refused():
    def looked_up(m, uranium, site, y):
        m.observe("y", dist.Normal(m.param("slope") * uranium[site]), y)

    def in_prior(m, uranium, site, y):
        level = m.latent("level", dist.Normal(m.param("slope") * uranium), by="site")
        m.observe("y", dist.Normal(level[site]), y)

    series = pd.Series(URANIUM, COUNTIES)
    for function in looked_up, in_prior:
        with pytest.raises(ValueError, match=r"'uranium'.*its index has them in another"):
            pk.Model(function, RADON | {"uranium": series})
        fit = pk.Model(function, RADON | {"uranium": series.sort_index()}).fit()
        assert_allclose(fit.params["slope"], 2, atol=1e-6)


def test_values_with_labels_go_by_them():
    def means(m, site, y):
        m.observe("y", dist.Normal(m.param("mean", by="site")[site], 1e-9), y)

    model, series = pk.Model(means, RADON), pd.Series(URANIUM, COUNTIES)
    for given in series, series.to_dict(), series.sort_index().reset_index(drop=True):
        assert_allclose(model.simulate({"mean": given}, seed=0)["y"], URANIUM.repeat(2), atol=1e-6)
    with pytest.raises(ValueError, match="labels, which lack 'd'"):
        model.fit(init={"mean": series[1:]})


def test_arithmetic_on_the_codes_of_numbers_warns():
    def line(m, dose, other, y):
        m.observe("y", dist.Normal(m.param("slope") * dose), y)

    def matched(m, dose, other, y):
        m.observe("y", dist.Normal(m.param("slope") * (dose == other)), y)

    table = {"dose": pd.Categorical([5, 10, 50, 50]), "other": pd.Categorical([10, 10, 50, 50])}
    table["y"] = [7.0, 1.0, 2.0, 3.0]
    with pytest.warns(pk.FitWarning, match="codes 0, 1, ... and not with its levels 5, 10 and 50"):
        pk.Model(line, table)
    assert_allclose(pk.Model(matched, table).fit().params["slope"], 2, atol=1e-6)


def test_an_observed_choice_shares_the_levels_of_its_options():
    def choice(m, pick):
        logits = m.param("appeal", dist.Normal(), by="brand")
        m.observe("pick", dist.Categorical(logits=logits), pick)

    appeal = pk.Model(choice, {"brand": list("abc"), "pick": list("bcbc")}).fit().params["appeal"]
    chances = np.exp(appeal) / np.exp(appeal).sum()
    assert_allclose(appeal, [0, 2, 2] - 4 * chances, atol=1e-6)  # Where the gradient vanishes.


def test_a_response_with_fewer_levels_than_categories_needs_them_listed():
    def shares(m, grade):
        m.observe("grade", dist.Categorical(probs=m.param("p", dist.Dirichlet([2, 2, 2]))), grade)

    table = {"grade": pd.Categorical(list("aacac"), list("abc"))}
    with pytest.raises(ValueError, match="one of 3 categories, but has only 'a' and 'c'"):
        pk.Model(shares, table)
    fit = pk.Model(shares, table, levels={"grade": list("abc")}).fit()
    assert_allclose(fit.params["p"], np.array([4, 1, 3]) / 8, atol=1e-6)

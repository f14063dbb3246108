"""Codes must mean the same labels wherever they meet: in lookups, comparisons and lookup tables."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import probkit as pk
from probkit import distributions as dist
from probkit.infer.graph.prediction import predictor_for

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


def test_a_long_table_has_its_levels_in_the_order_of_its_runs():
    def long(m, uranium, site, y):
        level = m.latent("level", dist.Normal(m.param("slope") * uranium[::2]), by="site")
        m.observe("y", dist.Normal(level[site]), y)

    table = pd.DataFrame({"site": RADON["site"], "uranium": URANIUM.repeat(2), "y": RADON["y"]})
    fit = pk.Model(long, table).fit()
    assert_allclose(fit.params["slope"], 2, atol=1e-6)
    assert fit.levels["level"] == tuple(COUNTIES)


def shrunk(m, x, y):
    own = m.latent("own", dist.Normal(m.param("slope") * x), by="study")
    m.observe("y", dist.Normal(own), y)


STUDIES = {"study": COUNTIES, "x": np.array([1.0, 2.0, 2.0, 4.0]), "y": URANIUM}


@pytest.mark.parametrize("kind", [dict, pd.DataFrame])
def test_a_row_that_names_a_fitted_level_gets_its_effect(kind, tmp_path):
    x, slope = STUDIES["x"], STUDIES["x"] @ URANIUM / 25
    own, fit = (URANIUM + slope * x) / 2, pk.Model(shrunk, kind(STUDIES)).fit()
    new = {"study": [*"azdaz"], "x": [4.0, 3.0, 1.0, 4.0, 5.0]}
    pk.save(tmp_path / "fit", fit)
    for each in fit, pk.load(tmp_path / "fit"):
        mean, low, high = each.predict(kind(new), "confidence", seed=0)["y"]
        assert_allclose(mean, [own[3], 3 * slope, own[0], own[3], 5 * slope], atol=1e-6)
        variances = 1 / 2 + 8 / 25, 1 + 18 / 25  # Of a fitted effect, and of a new one.
        assert_allclose((high - low)[:2], 2 * 1.96 * np.sqrt(variances), rtol=0.1)
        assert_allclose(each.predict({"x": [2.0]})["y"], 2 * slope, atol=1e-6)
    assert_allclose(fit.predict(effects=False)["y"], slope * x, atol=1e-6)
    backwards = kind({name: values[::-1] for name, values in STUDIES.items()})
    assert_allclose(fit.log_likelihood_of(backwards), norm.logpdf(URANIUM, own)[::-1], atol=1e-6)


def test_named_rows_keep_their_effects_in_blocks():
    fit = pk.Model(shrunk, STUDIES).fit()
    new = {"study": [*"azdcb"], "x": np.zeros(5)}
    parts = predictor_for(fit.model.graph, new, fit.vector).blocks(2)
    found = [part.run(fit.vector).observations["y"].distribution.loc for part in parts]
    assert_allclose(np.concatenate(found), np.r_[fit.params["own"], 0][[3, 4, 0, 2, 1]])


def test_fitted_levels_need_no_prior_of_their_own():
    def saturated(m, y):
        m.observe("y", dist.Normal(m.param("own", by="study")), y)

    fit = pk.Model(saturated, STUDIES).fit()
    assert_allclose(fit.predict({"study": ["a", "b"]})["y"], [7, 3], atol=1e-6)


def test_rows_that_cannot_be_matched_with_their_levels_warn():
    def pairs(m, y):
        own = m.latent("own", dist.Normal(m.param("mu")), by="site")
        m.observe("y", dist.Normal(own[:, None]), y.reshape(-1, 2))

    table = pd.DataFrame({"site": np.sort(RADON["site"]), "y": RADON["y"]})
    with pytest.warns(pk.FitWarning, match="'own' entry by entry are taken for new levels"):
        found = pk.Model(pairs, table).fit().predict(table[:4])["y"]
    assert_allclose(found, np.full((2, 2), table.y.mean()), atol=1e-6, strict=True)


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


def density_of(function, table, **options):
    """The log density at the point 1, 2, 3, ..., beside that point."""
    model = pk.Model(function, table, **options)
    point = np.arange(1.0, model.log_density.size + 1)
    return float(model.log_density(point)), point


PAIRS = {"g": list("abcab"), "h": list("zyxxz"), "y": np.arange(5.0)}
G, H = np.array([0, 1, 2, 0, 1]), np.array([2, 1, 0, 0, 2])
PICK = pk.jit(lambda table, index: table[index])


@pytest.mark.parametrize(
    "mean",
    [
        lambda b, g, h: b[0][g] + b[1][h],
        lambda b, g, h: b[0, g] + b.T[h, 1],
        lambda b, g, h: PICK(b[0], g) + PICK(b[1], h),
    ],
)
def test_rows_of_one_matrix_serve_unrelated_columns(mean):
    def additive(m, g, h, y):
        m.observe("y", dist.Normal(mean(m.param("b", shape=(2, 3)), g, h)), y)

    found, b = density_of(additive, PAIRS)
    assert_allclose(found, norm.logpdf(PAIRS["y"], b[G] + b[3 + H]).sum())


def test_a_table_of_scores_serves_unrelated_columns():
    def scored(m, score, g, h, y):
        m.observe("y", dist.Normal(m.param("b") * (score[g] + score[h])), y)

    found = density_of(scored, PAIRS | {"score": [-1.0, 0.0, 1.0]})[0]
    assert_allclose(found, norm.logpdf(PAIRS["y"], G + H - 2).sum())


def test_declared_categories_keep_their_places():
    def agreeing(m, g, h):
        m.observe("g", dist.Categorical(logits=m.param("b", shape=4)), g)
        m.factor("same", (g == h).sum())

    table = {"g": pd.Categorical(PAIRS["g"], [*"abcd"]), "h": pd.Categorical(PAIRS["h"])}
    found, b = density_of(agreeing, table)
    assert_allclose(found, (b[G] - np.log(np.exp(b).sum())).sum() + (G == H).sum())


@pytest.mark.parametrize(
    "gap",
    [
        lambda s, a, b: pk.scan(lambda _, x: (None, s[x[0], 0] - s[x[1], 0]), None, (a, b))[1],
        lambda s, a, b: PICK(s, a)[:, 0] - PICK(s, b)[:, 0],
        lambda s, a, b: s[a.astype("int32"), 0] - s[:, 0][b.astype("int32")],
    ],
)
def test_codes_meet_inside_loops_and_calls_and_after_casts(gap):
    def played(m, home, away, margin):
        m.observe("margin", dist.Normal(gap(m.param("s", shape=(6, 2)), home, away)), margin)

    found, s = density_of(played, GAMES)
    assert_allclose(found, norm.logpdf(MARGIN, DESIGN @ s[::2]).sum())


def test_totals_by_one_column_are_looked_up_by_another():
    def totals(m, g, y, asked):
        m.factor("total", m.param("b") * pk.segment_sum(y, g, 3)[asked])

    assert density_of(totals, PAIRS | {"asked": ["c", "b"]})[0] == 2 + 5


def test_columns_that_are_ordered_or_subtracted_share_their_levels():
    def change(m, home, away):
        m.factor("change", m.param("b") * (10 * (home < away) + (home - away)))

    assert density_of(change, GAMES)[0] == (10 * (HOME < AWAY) + HOME - AWAY).sum()


def test_a_lookup_warns_if_its_codes_skip_a_level():
    def dosed(m, g, y):
        m.observe("y", dist.Normal(m.param("b") * pk.asarray([0.0, 5.0, 50.0])[g]), y)

    table = PAIRS | {"y": [0, np.nan, 2, 3, np.nan]}
    with pytest.warns(pk.FitWarning, match="skip the levels that these rows lack, 'b'"):
        pk.Model(dosed, table, missing="drop")
    fit = pk.Model(dosed, table, missing="drop", levels={"g": [*"abc"]}).fit()
    assert_allclose(fit.params["b"], 2 / 50, atol=1e-8)


def test_labels_that_are_read_as_positions_warn():
    table = GAMES.assign(home=HOME % 4 + 1, away=AWAY % 5 + 1 + 2 * (HOME == 1))
    with pytest.warns(pk.FitWarning, match="'home' looks up the unknowns with by='away'"):
        pk.Model(league, table)


def test_codes_that_only_find_places_do_not_warn():
    def cells(m, g, h, won):
        own = m.param("cell", shape=9)[3 * g + h] + (g[:, None] == pk.arange(3)) @ pk.ones(3)
        m.observe("won", dist.Bernoulli(logits=own), won)

    table = {"g": G + 1, "h": 10 * H, "won": [1, 2, 2, 1, 2]}
    found, cell = density_of(cells, pd.DataFrame(table).astype("category"))
    logits = cell[3 * G + H] + 1
    assert_allclose(found, (logits * [0, 1, 1, 0, 1] - np.logaddexp(0, logits)).sum())


def test_a_series_indexed_by_other_things_goes_by_position():
    def means(m, g, y):
        m.observe("y", dist.Normal(m.param("mean", by="g")[g], 1e-9), y)

    given = {"mean": pd.Series([1.0, 2.0, 3.0], ["g[a]", "g[b]", "g[c]"])}
    assert_allclose(pk.Model(means, PAIRS).simulate(given, seed=0)["y"], G + 1, atol=1e-6)


def test_other_rows_bring_their_own_labels():
    def pooled(m, y):
        m.observe("y", dist.Normal(m.latent("own", dist.Normal(m.param("mu")), by="study")), y)

    model = pk.Model(pooled, pd.DataFrame({"study": COUNTIES, "y": URANIUM}))
    fit = model.with_data(pd.DataFrame({"study": list("zab"), "y": [0.0, 2.0, 10.0]})).fit()
    assert fit.levels["own"] == tuple("zab")
    assert_allclose(fit.params["own"], [2, 3, 7], atol=1e-6)


def shifted(indicator):
    def shift(m, g, y):
        m.observe("y", dist.Normal(m.param("b") * pk.asarray(indicator(g))), y)

    return pk.Model(shift, PAIRS)


def test_isin_takes_labels():
    fit = shifted(lambda g: np.isin(g, ["a", "b"])).fit()
    assert_allclose(fit.predict({"g": ["c", "b"]})["y"], [0, 2], atol=1e-6)
    assert_allclose(shifted(lambda g: np.isin(g, {"a"}, invert=True)).fit().params["b"], 7 / 3)
    with pytest.raises(ValueError, match="'q' is not among"):
        shifted(lambda g: np.isin(g, ["a", "q"]))


@pytest.mark.parametrize(
    "indicator",
    [
        lambda g: np.asarray(g) == "a",
        lambda g: g[::-1].numpy() != "a",
        lambda g: np.isin(np.asarray(g), ["a"]),
        lambda g: [{"a": 1}.get(x, 0) for x in g],
        lambda g: [x in {"a"} for x in g.tolist()],
        lambda g: pd.Series(g).map({"a": 1}).fillna(0),
    ],
)
def test_looking_for_a_label_among_bare_codes_is_refused(indicator):
    with pytest.raises(ValueError, match="looks for 'a' in column 'g' through NumPy or Python"):
        shifted(indicator)


def test_bare_codes_still_serve_as_numbers():
    for indicator in lambda g: np.asarray(g) == 1, lambda g: np.array([0, 1, 0])[g]:
        assert_allclose(shifted(indicator).fit().params["b"], 2.5)


@pytest.mark.parametrize(
    "indicators", [lambda g, n: pk.eye(n)[g], lambda g, n: 1.0 * (g[:, None] == pk.arange(n))]
)
def test_indicators_that_multiply_one_unknown_share_their_levels(indicators):
    def played(m, home, away, margin):
        s = m.param("s", by="home")
        gap = indicators(home, len(s)) @ s - (indicators(away, len(s)) * s).sum(1)
        m.observe("margin", dist.Normal(gap), margin)

    found, s = density_of(played, GAMES)
    assert_allclose(found, norm.logpdf(MARGIN, DESIGN @ s).sum())


def test_new_levels_are_followed_through_a_choice_of_codes():
    def chosen(m, home, away, margin):
        skill = m.latent("skill", dist.Normal(), by="away")
        gap = skill[pk.where(home == away, away, home)] - skill[away]
        m.observe("margin", dist.Normal(m.param("edge") + gap), margin)

    found = pk.Model(chosen, GAMES).fit().predict({"home": ["A", "Z"], "away": ["Y", "B"]})
    edge, a, b = ridge()[:3]
    assert_allclose(found["margin"], [edge + a, edge - b], atol=1e-6)


def test_a_lookup_may_take_another_index_from_a_loop():
    def counting(m, home, away, margin):
        s = m.param("s", by="home", shape=2)
        turn = pk.scan(lambda k, y: (1 - k, (k, y * s[0, 0])), 0, margin)[1][0]
        m.observe("margin", dist.Normal(s[home, turn] - s[away, turn]), margin)

    found, s = density_of(counting, GAMES)
    assert_allclose(found, norm.logpdf(MARGIN, DESIGN @ s[::2]).sum())


def test_a_negative_position_warns_unless_the_model_tests_for_it():
    def model(m, g, y, masked=False):
        own = m.param("a", shape=2)[g]
        m.observe("y", dist.Normal(pk.where(g >= 0, own, 0) if masked else own), y)

    table = {"g": pd.factorize(np.array(["u", "v", None, "u"]))[0], "y": np.arange(4.0)}
    with pytest.warns(pk.FitWarning, match="'g' holds -1"):
        pk.Model(model, table)
    with warnings.catch_warnings(action="error"):
        fit = pk.Model(model, table | {"masked": True}).fit()
    assert fit.params["a"] == pytest.approx([1.5, 1])


def using(use, labels):
    def shift(m, g, y):
        m.observe("y", dist.Normal(m.param("a", by="g")[g] + pk.asarray(use(g))), y)

    return pk.Model(shift, {"g": labels * 2, "y": np.arange(6.0)})


@pytest.mark.parametrize(
    ("use", "labels"),
    [
        (lambda g: [int(x) == 2 for x in g], [1, 2, 3]),
        (lambda g: [int(g[i]) == 2010 for i in range(6)], ["2010", "2011", "2012"]),
        (lambda g: np.asarray(g, float) - 2000, [2010, 2011, 2012]),
        (lambda g: np.asarray(g) >= 2, [1, 2, 3]),
        (lambda g: np.asarray(g) == 1, [1, 2, 3]),
        (lambda g: [str(x) == "a" for x in g], list("abc")),
        (lambda g: [f"{g[i]}" == "a" for i in range(6)], list("abc")),
        (lambda g: np.asarray(g).astype(str) == "a", list("abc")),
    ],
)
def test_codes_that_become_other_numbers_or_text_than_their_labels_warn(use, labels):
    with pytest.warns(pk.FitWarning, match="see its codes 0, 1, ... and not its labels"):
        using(use, labels)


@pytest.mark.parametrize(
    ("use", "labels"),
    [
        (lambda g: [[0, 1, 0][x] for x in g], [1, 2, 3]),
        (lambda g: [[0, 1, 0][g[i]] for i in range(6)], [1, 2, 3]),
        (lambda g: pk.stack([pk.asarray([0, 1, 0])[g[i]] for i in range(6)]), [1, 2, 3]),
        (lambda g: pk.asarray([0, 1, 0])[np.asarray(g)], [1, 2, 3]),
        (lambda g: pk.asarray([0, 1, 0])[g] * (g == g) * bool(g[1]), [1, 2, 3]),
        (lambda g: [int(x) == 1 for x in g], list("abc")),
        (lambda g: [str(x) == "1" for x in g.tolist()], [0, 1, 2]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_codes_that_mean_what_they_should_do_not_warn(use, labels):
    assert_allclose(using(use, labels).fit().params["a"], [1.5, 1.5, 3.5], 1e-6)

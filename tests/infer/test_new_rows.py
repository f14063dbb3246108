"""What a prediction means: statistics stay as fitted, and new rows get effects of their own."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import probkit as pk
from probkit import distributions as dist
from probkit.infer.graph.evaluation import over_draws
from probkit.infer.results import bands, scoring
from tests.distributions.families import CASES

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
X, G = RNG.uniform(1, 9, 40), np.arange(40) % 4
Y = X + RNG.normal(size=40)
DATA = {"x": X, "g": G, "y": Y}


def line_in(feature):
    def fn(m, x, g, y):
        m.observe("y", dist.Normal(m.param("a") + m.param("b") * feature(x, g)), y)

    return pk.Model(fn, DATA)


def at(model, *vector, draws=1):
    return pk.Posterior.from_vectors(model, np.tile(vector, (1, draws, 1)), method="given")


def group_mean(x, g):
    return (pk.zeros(4).at[g].add(x) / pk.zeros(4).at[g].add(pk.ones(len(x))))[g]


@pytest.mark.parametrize(
    ("feature", "expected"),
    [
        (lambda x, g: x - pk.min(x), lambda x, g: x - X.min()),
        (lambda x, g: (x - x.mean()) / x.std(), lambda x, g: (x - X.mean()) / X.std()),
        (lambda x, g: x - pk.sort(x)[20], lambda x, g: x - np.sort(X)[20]),
        (lambda x, g: x - x[0], lambda x, g: x - X[0]),
        (lambda x, g: x / len(x), lambda x, g: x / 40),
        (lambda x, g: x - float(np.asarray(x).mean()), lambda x, g: x - X.mean()),
        (lambda x, g: x - group_mean(x, g), lambda x, g: x - X.reshape(10, 4).mean(0)[g]),
        (lambda x, g: np.sqrt(np.asarray(x)), lambda x, g: np.sqrt(x)),
        (lambda x, g: x + (np.asarray(x) > 10), lambda x, g: x + (x > 10)),
        (lambda x, g: pk.callback(np.cbrt, x, like=x), lambda x, g: np.cbrt(x)),
    ],
)
@pytest.mark.parametrize("rows", [1, 40])
def test_a_statistic_belongs_to_the_fitted_rows(feature, expected, rows):
    fit, x, g = line_in(feature).fit(), np.linspace(20, 30, rows), G[::-1][:rows]
    found = fit.predict({"x": x, "g": g})["y"]
    assert_allclose(found, fit.params["a"] + fit.params["b"] * expected(x, g))


@pytest.mark.parametrize(
    "feature",
    [
        lambda x, g: pk.roll(x, 1),
        lambda x, g: pk.arange(len(x)),
        lambda x, g: np.asarray(x) - np.asarray(x).mean(),
        lambda x, g: np.roll(np.asarray(x), 1),
        lambda x, g: x[g] + x,
    ],
)
def test_what_is_computed_afresh_across_rows_warns(feature):
    with pytest.warns(pk.FitWarning, match="across its rows"):
        line_in(feature).fit().predict({"x": X + 3, "g": G})


def test_whole_numbers_in_the_fit_may_be_fractions_later():
    fn = lambda m, year, y: m.observe("y", dist.Normal(m.param("b") * (year - year.min()) ** 2), y)
    fit = pk.Model(fn, {"year": np.arange(1990, 2030), "y": Y}).fit()
    assert_allclose(fit.predict({"year": [1992.5]})["y"], fit.params["b"] * 6.25)


def test_a_number_or_a_table_that_is_given_anew_counts():
    def fn(m, x, g, dose, table, y):
        m.observe("y", dist.Normal(m.param("b") * dose * table[g] * x), y)

    fit = pk.Model(fn, DATA | {"dose": 2.0, "table": [1.0, 2, 3, 4]}).fit()
    new, b = {"x": [1.0], "g": [2]}, fit.params["b"]
    assert_allclose(fit.predict(new)["y"], 6 * b)
    assert_allclose(fit.predict(new | {"dose": 5.0})["y"], 15 * b)
    assert_allclose(fit.predict(new | {"table": [0.0, 0, 7, 0]})["y"], 14 * b)


def test_a_mapping_shows_its_rows_to_a_model_with_no_predictors():
    fit = pk.Model(lambda m, y: m.observe("y", dist.Normal(m.param("a")), y), DATA).fit()
    for new, rows in ({"x": [1, 2, 3]}, 3), ({"g": "a", "x": [1, 2]}, 2), ({"x": 1}, 1):
        assert_allclose(fit.predict(new)["y"], np.full(rows, Y.mean()), strict=True)


def test_a_function_that_has_changed_since_the_fit_says_so():
    power = [1.0]
    fit = line_in(lambda x, g: x ** power[0]).fit()
    before, power[0] = fit.predict()["y"], 2.0
    with pytest.warns(pk.FitWarning, match="no longer computes"):
        assert_allclose(fit.predict()["y"], before)


@pytest.mark.parametrize("rows", [3, 40])
def test_new_rows_get_effects_of_their_own(rows):
    def fn(m, x, y):
        m.observe("y", dist.Normal(m.latent("e", dist.Normal(x, 2.0)), 0.1), y)

    posterior = at(pk.Model(fn, DATA), *np.full(40, 50.0), draws=3000)
    drawn = posterior.predict({"x": np.arange(rows)}, seed=0)["y"][0]
    assert (
        stats.kstest((drawn - np.arange(rows)).ravel(), stats.norm(0, np.hypot(2, 0.1)).cdf).pvalue
        > 0.01
    )
    assert_allclose(posterior.predict(seed=0)["y"].mean(), 50, 1e-3)


@pytest.mark.parametrize(
    "effect",
    [
        lambda m, x: m.param("f", shape=40),
        lambda m, x: m.latent("f", dist.MultivariateNormal(0.0, covariance=np.eye(40) + 1)),
        lambda m, x: pk.cumulative_sum(m.latent("f", dist.Normal(), shape=40)),
        lambda m, x: pk.exp(-((x[:, None] - x) ** 2)) @ m.latent("f", dist.Normal(), shape=40),
    ],
)
def test_new_rows_never_inherit_the_fitted_rows_effects(effect):
    model = pk.Model(lambda m, x, y: m.observe("y", dist.Normal(effect(m, x) + x), y), DATA)
    posterior = at(model, *np.ones(40))
    with pytest.raises(ValueError, match="'f' has an entry for each fitted row"):
        posterior.predict({"x": X + 100})
    assert_allclose(posterior.predict(DATA, seed=0)["y"], posterior.predict(seed=0)["y"])


def test_a_new_level_is_drawn_once_for_all_its_rows():
    def fn(m, g, y):
        effect = 10 + 3 * m.latent("z", dist.Normal(), by="g")
        m.observe("y", dist.Normal(effect[g], 1e-3), y)

    drawn = at(pk.Model(fn, DATA), 1, 2, 3, 4, draws=2000).predict({"g": [9, 1, 9, 7]}, seed=0)[
        "y"
    ][0]
    assert_allclose([drawn.mean(0), drawn.std(0)], [[10, 16, 10, 10], [3, 0, 3, 3]], atol=0.2)
    assert_allclose(np.corrcoef(drawn.T)[0, 2:], [1, 0], atol=0.06)


def test_only_the_rows_of_a_new_level_are_simulated(monkeypatch):
    def fn(m, x, g, y):
        mean = m.latent("u", dist.Normal(0, 2), by="g")[g] + m.param("b") * x
        m.observe("y", dist.Normal(mean), y)
        m.derived("by column", pk.stack([mean, -mean]))
        m.derived("twice", 2 * x * m.derived("mean of x", x.mean()))

    def counting(function, *arrays):
        lengths.append(function.args[0].length)
        return over_draws(function, *arrays)

    fit, lengths = pk.Model(fn, DATA).fit(), []
    for module in bands, scoring:
        monkeypatch.setattr(module, "over_draws", counting)
    odd = np.arange(40) == 7
    new, mean = DATA | {"g": np.where(odd, 9, G)}, X[7] * fit.params["b"]
    for interval, rest in ("confidence", 0), ("prediction", 1):
        old, found = (fit.predict(x, interval, derived=True) for x in (DATA, new))
        for name in "y", "by column", "twice":
            assert_allclose(np.array(found[name])[..., ~odd], np.array(old[name])[..., ~odd])
        spread = np.sqrt(4 + rest + (X[7] * fit.stderr["b"]) ** 2)
        assert_allclose(
            np.array(found["y"])[1:, 7], stats.norm(mean, spread).interval(0.95), atol=0.4
        )
    assert_allclose(found["by column"].high[1, 7], 3.92 - mean, atol=0.5)
    means = np.where(odd, 0, fit.params["u"][G]) + X * fit.params["b"]
    errors = fit.log_likelihood_of(new) - stats.norm(means, np.sqrt(1 + 4 * odd)).logpdf(Y)
    assert abs(errors[7]) < 0.05 and abs(errors[~odd]).max() < 1e-12
    assert set(lengths) == {1}


def test_a_long_table_takes_a_new_level():
    def fn(m, g, y):
        mean = m.param("a") + m.latent("u", dist.Normal(0, 2), by="g")[g]
        m.observe("y", dist.Normal(mean.reshape(-1, 4)), y.reshape(-1, 4))

    fit, new = pk.Model(fn, DATA).fit(), np.where(np.arange(12) == 7, 9, G[:12])
    found = fit.predict({"g": new}, "confidence")["y"]
    wide = found.high - found.low > 2 * 1.96 * 2
    assert np.array_equal(wide.ravel(), new == 9)


def test_a_walk_over_levels_goes_on_and_a_factor_on_them_is_named():
    def walk(m, g, y):
        m.observe(
            "y", dist.Normal(pk.cumulative_sum(m.latent("z", dist.Normal(), by="g"))[g], 1e-3), y
        )

    def linked(m, g, y):
        u = m.latent("u", dist.Normal(0, 10), by="g")
        m.factor("smooth", -(pk.diff(u) ** 2))
        m.observe("y", dist.Normal(u[g]), y)

    drawn = at(pk.Model(walk, DATA), 1, 2, 3, 4, draws=2000).predict({"g": [4]}, seed=0)["y"]
    assert_allclose([drawn.mean(), drawn.std()], [10, 1], atol=0.1)
    with pytest.warns(pk.FitWarning, match="'u' are drawn from their prior alone"):
        at(pk.Model(linked, DATA), 1, 2, 3, 4).predict({"g": [4]})


def with_deriveds(m, x, y):
    law = dist.Normal(m.derived("mean", m.param("b") * (x - x.mean())), 1.0)
    m.observe("y", law, y)
    m.derived("again", dist.Normal(5.0, 2.0).sample())


def test_derived_values_for_new_rows():
    model, new = pk.Model(with_deriveds, DATA), {"x": [0.0, 20.0]}
    fit, shifted = model.fit(), np.array([0, 20]) - X.mean()
    assert np.isnan(fit.params["again"]) and "'again' is random" in str(fit)
    found = fit.predict(new, "confidence", derived=True)
    assert_allclose(found["mean"], found["y"])
    assert_allclose(found["mean"].mean, fit.params["b"] * shifted)
    assert_allclose(found["again"], [5, 5 - 3.92, 5 + 3.92], atol=0.4)
    drawn = at(model, 2.0, draws=3000).predict(new, derived=True, seed=0)
    assert_allclose(drawn["mean"][0, 0], 2 * shifted)
    assert_allclose(drawn["again"].std(), 2, rtol=0.06)


@pytest.mark.parametrize("own", [True, False])
def test_intervals_of_derived_values_for_more_rows_than_a_block(own):
    def fn(m, x, y):
        b = m.param("b")
        m.observe("y", dist.Normal(m.derived("by row", b * x)), y)
        m.derived("by column", pk.stack([b * x, b + x]))
        m.derived("number", 2 * b)
        m.derived("pair", pk.stack([b, -b]))

    x = np.linspace(1, 2, 1100)
    model, b = pk.Model(fn, {"x": x, "y": x}), np.linspace(0, 2, 4000)
    posterior = pk.Posterior.from_vectors(model, b[None, :, None], method="given")
    found = posterior.predict(None if own else {"x": x}, interval="confidence", derived=True)
    for name, draws in posterior.draws.items():
        if name != "b":
            ends = np.quantile(draws[0], [0.025, 0.975], axis=0)
            assert_allclose(found[name], [draws[0].mean(0), *ends], atol=2e-3)


def test_fitted_rows_with_flat_unknowns_are_scored_in_blocks():
    def fn(m, y):
        m.observe("y", dist.Normal(m.param("own", shape=len(y))), y)

    table = {"y": np.linspace(1, 2, 1100)}
    posterior = at(pk.Model(fn, table), *np.zeros(1100), draws=4000)
    assert_allclose(posterior.log_likelihood_of(table), stats.norm.logpdf(table["y"]))


def test_a_derived_total_is_one_over_the_new_rows():
    def fn(m, x, y):
        m.observe("y", dist.Normal(mean := m.param("b") * x), y)
        m.derived("average", mean.mean())

    fit = pk.Model(fn, DATA).fit()
    assert_allclose(fit.predict({"x": [1.0, 5.0]}, derived=True)["average"], 3 * fit.params["b"])


def test_a_random_derived_value_is_independent_of_the_predicted_outcome():
    def fn(m, x, y):
        m.observe("y", law := dist.Normal(m.param("b") * x), y)
        m.derived("replicate", law.sample())

    drawn = at(pk.Model(fn, DATA), 0.0, draws=100).predict(derived=True, seed=0)
    assert abs(np.corrcoef(drawn["y"].ravel(), drawn["replicate"].ravel())[0, 1]) < 0.06


def test_a_random_derived_value_follows_the_seed():
    model = pk.Model(with_deriveds, DATA)
    first, second = (model.sample(seed=1, chains=2).draws["again"] for _ in range(2))
    assert_allclose(first, second)
    assert stats.kstest(first.ravel(), stats.norm(5, 2).cdf).pvalue > 0.01
    assert len({float(model.log_density.constrain([0.0])["again"]) for _ in range(3)}) == 3


@pytest.mark.parametrize("seed", [None, pk.random.Generator(0)])
def test_a_random_value_may_not_reach_a_density(seed):
    fn = lambda m, y: m.observe("y", dist.Normal(m.param("a") + pk.random.normal((), seed=seed)), y)
    with pytest.raises(ValueError, match="site 'y' depends on a random draw"):
        pk.Model(fn, DATA)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_family_keeps_its_rows_apart(case):
    one = case.build()
    arrays = {f"p{i}": np.stack([np.asarray(x, float)] * 3) for i, x in enumerate(case.args)}
    try:
        stacked = case.make(*arrays.values()).batch_shape == (3, *one.batch_shape)
    except (ValueError, TypeError):
        stacked = False
    if not stacked:
        pytest.skip("its parameters do not stack")

    def fn(m, y, **columns):
        m.observe("y", case.make(*columns.values()), y)
        m.param("a")

    model = pk.Model(fn, arrays | {"y": one.sample(3, seed=0).numpy()})
    assert "Rows are independent" in model.explain()
    new = {name: x[:2] for name, x in arrays.items()}
    assert at(model, 0.0).predict(new, seed=0)["y"].shape == (
        1,
        1,
        2,
        *one.batch_shape,
        *one.event_shape,
    )


def test_a_normal_regressions_prediction_interval_is_least_squares_own():
    table, new = pd.DataFrame(DATA)[:12], pd.DataFrame({"x": [0.0, 5, 30], "g": [0, 1, 3]})
    found = pk.regression("y ~ x + C(g)", table).fit().predict(new, "prediction", level=0.9)["y"]
    expected = (
        smf.ols("y ~ x + C(g)", table).fit().get_prediction(new).conf_int(obs=True, alpha=0.1)
    )
    assert_allclose(found[1:], expected.T, 1e-6)


def test_bands_go_in_blocks_of_rows():
    posterior = at(line_in(lambda x, g: x - x.mean()), 1.0, 2.0, draws=4000)
    x = np.linspace(0, 1, 6000)
    tracemalloc.start()
    found = posterior.predict({"x": x}, interval="confidence")["y"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 6000 * 8
    assert_allclose(found, [1 + 2 * (x - X.mean())] * 3)


def test_a_site_on_picked_rows_is_predicted_for_the_new_ones():
    def selected(m, x, seen, y):
        m.observe("seen", dist.Bernoulli(logits=m.param("a") * x), seen)
        m.observe("y", dist.Normal(m.param("b") * x[seen]), y[seen])

    x = np.arange(1.0, 7.0)
    fit = pk.Model(selected, {"x": x, "seen": x % 3 > 0, "y": 2 * x}).fit()
    found = fit.predict({"x": [10.0, 20.0, 30.0], "seen": [True, False, True]})
    assert_allclose(found["y"], [20, 60], rtol=1e-6)
    with pytest.raises(ValueError, match="give it as weights="):
        fit.cov("robust")


def test_a_long_table_of_options_predicts_other_choosers():
    def choice(m, price, chosen):
        logits = (m.param("b") * price).reshape(-1, 3)
        m.observe("choice", dist.Categorical(logits=logits), chosen.reshape(-1, 3).argmax(axis=1))

    price = np.random.default_rng(0).normal(size=30)
    fit = pk.Model(choice, {"price": price, "chosen": np.tile([1, 0, 0], 10)}).fit()
    odds = np.exp(fit.params["b"] * price[6:12]).reshape(2, 3)
    assert_allclose(fit.predict({"price": price[6:12]})["choice"], odds / odds.sum(1)[:, None])
    with pytest.raises(ValueError, match="multiple of 3, not 4"):
        fit.predict({"price": price[:4]})


def test_rows_whose_response_is_missing_are_predicted():
    def line(m, x, y):
        m.observe("y", dist.Normal(m.param("b") * x), y)

    table = {"x": [1.0, 2.0, 3.0, 4.0], "y": [2, None, 6, 8]}
    for model in (
        pk.Model(line, table, missing="drop"),
        pk.regression("y ~ 0 + x", {"x": [1, 1], "y": [1, 3]}),
    ):
        fit = model.fit()
        assert_allclose(fit.predict(table)["y"], [2, 4, 6, 8], rtol=1e-6)
        with pytest.raises(ValueError, match="'y' has a missing value"):
            fit.log_likelihood_of(table)
        with pytest.raises(ValueError, match="'x' has a missing value"):
            fit.predict({"x": [1.0, None]})


def test_a_matrix_must_keep_its_named_columns_in_place(tmp_path):
    def plane(m, x, y):
        m.observe("y", dist.Normal(x @ m.param("b", shape=2)), y)

    x = pd.DataFrame({"a": [1.0, 2.0, 4.0], "b": [3.0, 1.0, 0.0]})
    y = x.to_numpy() @ [1, 10]
    fit = pk.Model(plane, {"x": x, "y": y}).fit()
    pk.save(tmp_path / "fit", fit)
    for use in fit.predict, pk.load(tmp_path / "fit").predict, fit.model.with_data:
        with pytest.raises(ValueError, match="as 'a' and 'b', but these are 'b' and 'a'"):
            use({"x": x[["b", "a"]], "y": y})
    for same in x, x.to_numpy(), x.add_prefix("new "):
        assert_allclose(fit.predict({"x": same})["y"], y)


def test_a_length_that_is_given_as_a_number_is_blamed_in_a_refit():
    def counted(m, n, y):
        m.observe("y", dist.Normal(m.param("mu") + pk.zeros(n)), y)

    with pytest.raises(ValueError, match="broadcast") as caught:
        pk.Model(counted, {"n": 3, "y": [1.0, np.nan, 2.0]}, missing="drop")
    assert "given 2 of 3 rows" in caught.value.__notes__[0]


def test_much_work_over_draws_is_compiled_and_gives_the_same(monkeypatch):
    """An odd number of draws, in several blocks, of which the last overlaps."""
    rng = np.random.default_rng(0)
    table = {"x": (x := rng.normal(size=700)), "k": rng.poisson(np.exp(2 + x))}
    posterior = pk.regression("k ~ x", table, family="poisson").fit().sample(3001, seed=0)
    rates = np.exp(posterior.draws["Intercept"][..., None] + posterior.draws["x"][..., None] * x)
    expected = stats.poisson.logpmf(table["k"], rates)
    assert_allclose(posterior.log_likelihood()["k"], expected, 1e-9)
    compiled = posterior.predict(table, seed=1)["k"]
    monkeypatch.setenv("PROBKIT_JIT", "0")
    assert np.array_equal(compiled, posterior.predict(table, seed=1)["k"])


def test_a_loop_by_row_that_carries_an_absent_column():
    def decay(m, t, y):
        share = m.param("share", init=0.5)
        step = lambda y: lambda s: (s[0] + 1, s[1] * share, s[2] + y)
        left = lambda t, y: pk.while_loop(lambda s: s[0] < t, step(y), (0.0, 1.0, 0.0))[1]
        m.observe("y", dist.Normal(pk.vmap(left)(t, y), 0.1), y)

    fit = pk.Model(decay, {"t": [1.0, 2, 3], "y": [0.7, 0.49, 0.343]}).fit()
    assert_allclose(fit.predict({"t": [4.0, 0]})["y"], [0.7**4, 1], 1e-7)


def test_an_interval_that_some_draws_spoil_says_so():
    def fn(m, g, y):
        area = m.latent("area", dist.Normal(m.param("mean", init=25.0), 15), by="g")
        m.observe("y", dist.Normal(pk.sqrt(area)[g], 1), y)

    with pytest.warns(pk.FitWarning, match="no value at some draws"):
        found = pk.Model(fn, DATA).fit().predict({"g": [0, 9]}, "prediction")["y"]
    assert np.isnan(found.low).tolist() == [False, True]


def test_new_rows_of_a_series_are_not_taken_for_its_forecast():
    def series(m, y):
        m.observe("y", dist.Autoregressive([0.5], 1.0, len(y), loc=m.param("level")), y)

    fit = pk.Model(series, DATA).fit()
    with pytest.warns(pk.FitWarning, match="does not follow on from the fitted values"):
        assert_allclose(fit.predict({"y": Y[:3]})["y"], [fit.params["level"]] * 3)
    with pytest.raises(ValueError, match="'y' has one joint density, and none for each row"):
        fit.log_likelihood_of({"y": Y[:3]})


def test_no_rows_have_empty_bands():
    fit = pk.regression("y ~ np.sinc(x)", DATA, family="student_t", fixed={"(df)": 4}).fit()
    assert np.shape(fit.predict({"x": X[:0]}, "prediction")["y"]) == (3, 0)


@pytest.mark.parametrize(
    "total",
    [
        lambda g, x, count: pk.zeros(count).at[g].add(x),
        lambda g, x, count: x @ (1.0 * (g[:, None] == pk.arange(count))),
        lambda g, x, count: pk.asarray(np.bincount(g, x, count)),
    ],
)
def test_a_group_that_was_held_out_has_no_fitted_statistic(total):
    def by_totals(m, g, x, y):
        spread = m.latent("u", dist.Normal(0, 1e-6), by="g")
        totals = total(g, x, len(spread))
        m.observe("y", dist.Normal(m.param("b") * totals[g] + spread[g], 1), y)

    fit = pk.Model(by_totals, DATA).with_data({k: x[G < 3] for k, x in DATA.items()}).fit()
    b = fit.params["b"]
    assert_allclose(fit.predict({"g": [1], "x": [0.0]})["y"], b * X[G == 1].sum())
    with pytest.warns(pk.FitWarning, match="does so afresh"):
        assert_allclose(fit.predict({"g": [3, 3], "x": [1.0, 2.0]})["y"], 3 * b)

"""One model fitted many times: on other rows, by group, resampled and cross-validated."""

import pickle
from collections import OrderedDict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import probkit as pk
from probkit import distributions as dist
from probkit.core.random import next_key, split
from probkit.infer.fitting import joint
from probkit.infer.fitting.objective import Likelihood
from probkit.infer.graph import pairing, programs
from probkit.infer.results import resamples

pytestmark = pytest.mark.filterwarnings("error")


def table_of(rows, groups=20, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.normal(size=rows), "g": rng.integers(groups, size=rows)})
    table["kind"] = rng.choice(list("abc"), rows)
    table["y"] = (
        table.x + rng.normal(size=groups)[table.g] + rng.normal(size=rows) * np.exp(table.x / 3)
    )
    return table.assign(hit=1 * (table.y > rng.logistic(size=rows)))


TABLE = table_of(600)


def centred(m, x, y):
    scale = m.param("scale", support=dist.positive)
    m.observe("y", dist.Normal(m.param("a") + m.param("b") * (x - x.mean()), scale), y)


def per_size(m, x, y):
    m.observe("y", dist.Normal(m.param("b") * x / len(x)), y)


def with_prior(m, x, y):
    b = m.param("b", dist.Normal(0, 0.3))
    m.derived("twice", 2 * b)
    m.observe("y", dist.Normal(b * x, m.param("s", support=dist.positive)), y)


def test_one_program_serves_any_number_of_rows():
    fit = lambda rows: pk.regression("hit ~ x", table_of(rows), family="bernoulli").fit()
    fit(100)
    compiled = lambda: sum(map(bool, programs._forms.values()))
    before = compiled()
    for rows in (101, 1024, 1025, 5000):
        assert_allclose(
            fit(rows).errors, smf.logit("hit ~ x", table_of(rows)).fit(disp=0).bse, 1e-6
        )
    assert compiled() <= before


@pytest.mark.parametrize("effects", ["(1 | g)", "(x | g) + (1 | kind)"])
def test_one_program_serves_mixed_models_of_near_sizes(effects, monkeypatch):
    def fit(rows, groups):
        table, rng = table_of(rows, groups), np.random.default_rng(1)
        size, slope = rng.normal(size=(2, groups))[:, table.g] / 2
        table["k"] = rng.poisson(np.exp(1 + size + slope * table.x + (table.kind == "a")))
        return pk.regression(f"k ~ x + {effects}", table, family="poisson").fit()

    monkeypatch.setattr(programs, "_forms", OrderedDict())
    *_, last = fit(1024, 64), fit(700, 31), fit(333, 12)
    assert len(programs._forms) == 1
    monkeypatch.setattr(joint, "padded", lambda graph, stretchy: graph)
    exact = fit(333, 12)
    assert len(programs._forms) == 2
    assert_allclose(last.log_likelihood, exact.log_likelihood, 1e-10)
    assert_allclose(last.errors[:2], exact.errors[:2], 1e-4)


@pytest.mark.parametrize("effects", ["(1 | g)", "(x | g)"])
def test_one_program_serves_quadrature_of_near_sizes(effects, monkeypatch):
    monkeypatch.setattr(programs, "_forms", OrderedDict())
    for rows, groups in [(500, 40), (333, 12)]:
        source = pk.regression(f"y ~ x + {effects}", table_of(rows, groups)).source()
        summed, x = source.using(False, 2).objective, np.full(source.objective.size, 0.3)
        for found, expected in zip(summed.value_and_grad(x), source.objective.value_and_grad(x)):
            assert_allclose(found, expected, 1e-7)
    assert len(programs._forms) == 2  # The mode's, and the integral's.


def test_groups_by_date_are_looked_up_by_date():
    days = pd.to_datetime(["2020-01-02", "2020-01-01"])
    fits = pk.regression("y ~ x", TABLE[:40].assign(day=np.tile(days, 20))).fit_by("day")
    assert fits[days[0]] is fits[days[0].date()] is fits["2020-01-02"]
    assert_allclose(fits[days[0]].params["x"], smf.ols("y ~ x", TABLE[:40:2]).fit().params["x"])
    assert fits.to_frame().index.equals(days[::-1]) and "2020-01-03" not in fits


def test_with_data_keeps_the_coding():
    some = TABLE[TABLE.kind != "a"][:100]
    fn = lambda m, kind, y: m.observe(
        "y", dist.Normal(m.param("mu", dist.Normal(), by="kind")[kind]), y
    )
    other = pk.Model(fn, TABLE).with_data(some)
    assert other.levels == {"kind": ("a", "b", "c")} and other.fit().params["mu"][
        0
    ] == pytest.approx(0)
    with pytest.raises(ValueError, match="'kind' holds 'd'"):
        other.with_data(some.assign(kind="d"))
    found = pk.regression("y ~ scale(x) + kind", TABLE).with_data(TABLE[:100]).fit()
    expected = smf.ols("y ~ x + kind", TABLE[:100]).fit()
    assert_allclose(found.params["scale(x)"], expected.params["x"] * TABLE.x.std())
    assert_allclose(found.log_likelihood, expected.llf)


def test_with_data_takes_new_groups():
    model, other = pk.regression("y ~ x + (1 | g)", TABLE), table_of(300, 30, seed=1)
    assert_allclose(
        model.with_data(other).fit().log_likelihood,
        pk.regression("y ~ x + (1 | g)", other).fit().log_likelihood,
    )


@pytest.mark.parametrize("fn", [centred, per_size, with_prior, "y ~ x"])
def test_each_groups_fit_is_that_of_its_rows_alone(fn):
    make = pk.regression if isinstance(fn, str) else pk.Model
    fits = make(fn, TABLE).fit_by("g")
    assert list(fits) == list(range(20))
    for level in (0, 7):
        found, expected = fits[level], make(fn, TABLE[TABLE.g == level]).fit()
        for field in (
            "estimates",
            "errors",
            "log_likelihood",
            "log_prior",
            "observations",
            "observed_total",
        ):
            assert_allclose(getattr(found, field), getattr(expected, field), 1e-6, 1e-9)
        assert_allclose(found.cov("robust"), expected.cov("robust"), 1e-5)
        assert_allclose(found.predict(TABLE[:3])["y"], expected.predict(TABLE[:3])["y"], 1e-6)
    frame, label = fits.to_frame(), found.labels[0]
    assert frame.index.name == "g" and frame["converged"].all()
    assert_allclose(
        frame.loc[7, [label, f"stderr {label}"]].astype(float),
        [found.estimates[0], found.errors[0]],
    )


def test_groups_of_any_size_and_one_that_fails():
    table = table_of(3000, 24)
    table.loc[:1500, "g"] = 0
    table.loc[table.g == 5, "hit"] = 1 * (table.x > 0)
    with pytest.warns(pk.FitWarning, match="fits for 5 found no strict maximum.*separation"):
        fits = pk.regression("hit ~ x", table, family="bernoulli").fit_by("g")
    assert [level for level, fit in fits.items() if not fit.converged] == [5]
    for level in (0, 6):
        expected = smf.logit("hit ~ x", table[table.g == level]).fit(disp=0)
        assert_allclose(
            [fits[level].estimates, fits[level].errors], [expected.params, expected.bse], 1e-6
        )


@pytest.mark.parametrize("first, step", [(-7, 1), (2**63 - 60, 3), (-(2**63), 2**59)])
def test_a_group_is_untouched_by_its_neighbours_rows(first, step):
    """Those fill up its last block, where its own estimates would overflow."""

    def growth(m, x, y):
        m.observe("y", dist.Normal(pk.exp(m.param("rate") * x), 0.1), y)

    rng, labels = np.random.default_rng(0), [first + step * i for i in range(20)]
    g = np.repeat(np.arange(20), rng.integers(20, 30, 20))
    x, rate = rng.uniform(size=len(g)), np.where(g % 2, -1, 1)
    x[np.searchsorted(g, range(1, 20, 2))] = 5000
    table = {"g": np.array(labels)[g], "x": x, "y": np.exp(rate * x) + rng.normal(0, 0.1, len(g))}
    fits = pk.Model(growth, table).fit_by("g")
    assert list(fits) == labels
    for label in labels[:4]:
        alone = pk.Model(growth, {k: v[table["g"] == label] for k, v in table.items()}).fit()
        assert_allclose(fits[label].estimates, alone.estimates, 1e-7)
        assert_allclose(fits[label].errors, alone.errors, 1e-6)


def test_groups_fitted_together_have_the_notes_of_single_fits():
    table = TABLE.assign(w=1 + TABLE.hit)
    fits = pk.regression("y ~ x", table, weights="w").fit_by("g")
    alone = pk.regression("y ~ x", table[table.g == 3], weights="w").fit()
    assert fits[3].notes == alone.notes and len(alone.notes) == 2


@pytest.mark.slow
def test_no_group_is_left_at_a_lesser_maximum():
    def wave(m, x, y):
        mean = m.param("a") * pk.sin(m.param("rate") * x + m.param("phase"))
        m.observe("y", dist.Normal(mean, m.param("s", support=dist.positive)), y)

    rng, g = np.random.default_rng(0), np.repeat(np.arange(16), 30)
    x, noise = rng.uniform(0, 10, len(g)), rng.normal(0, 0.1, len(g))
    y = np.sin(rng.uniform(0.6, 1.6, 16)[g] * x + rng.uniform(size=16)[g]) + noise
    frame = pk.Model(wave, {"g": g, "x": x, "y": y}).fit_by("g").to_frame()
    assert (frame.log_likelihood > np.bincount(g, stats.norm.logpdf(noise, 0, 0.1))).all()


def test_a_group_that_cannot_even_start():
    fn = lambda m, x, y: m.observe("y", dist.Normal(m.param("a"), x.std()), y)
    table = pd.DataFrame({"x": [1, 2, 3], "y": [1, 2, 3], "g": list("aab")})
    with pytest.warns(pk.FitWarning, match="'b'.*could not be fitted"):
        fits = pk.Model(fn, table).fit_by("g")
    assert fits["a"].params["a"] == pytest.approx(1.5) and np.isnan(fits["b"].params["a"])
    assert "could not be fitted" in str(fits["b"]) and "No strict maximum for 'b'" in str(fits)


def test_a_bootstrap_refit_is_the_fit_to_its_resample():
    fit = pk.regression("hit ~ x", TABLE, family="bernoulli").fit()
    found = fit.bootstrap(3, seed=4)
    keys = split(next_key(4), 3).numpy()
    for counts, slope in zip(resamples._counts(keys, 600), found.draws["x"]):
        assert counts.sum() == 600
        resample = TABLE.loc[TABLE.index.repeat(counts.astype(int))]
        assert_allclose(slope, smf.logit("hit ~ x", resample).fit(disp=0).params["x"], atol=2e-5)
    with ThreadPoolExecutor(2) as pool:
        assert_allclose(
            fit.bootstrap(3, seed=4, executor=pool).draws["x"], found.draws["x"], atol=2e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "groups", "cov", "draws"),
    [
        ("rows", None, "robust", 2000),
        ("cluster", "g", "cluster", 2000),
        ("parametric", None, "observed", 2000),
    ],
)
def test_the_bootstrap_agrees_with_the_covariance_of_its_kind(kind, groups, cov, draws):
    fit = pk.Model(centred, TABLE).fit()
    found = fit.bootstrap(draws, kind=kind, groups=groups, seed=0)
    expected = np.sqrt(fit.cov(cov, groups=groups).diagonal())
    assert_allclose(found.summary()["stderr"], expected, 0.15)
    assert not found.failed and found.draws["a"].shape == (draws,)
    assert_allclose(found.interval(0.8)["b"], np.quantile(found.draws["b"], [0.1, 0.9]))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"kind": "parametric"}, {"kind": "cluster", "groups": "g"}])
def test_the_bootstrap_of_a_mixed_model(options):
    fit = pk.regression("y ~ x + (1 | g)", TABLE).fit()
    found = fit.bootstrap(120, seed=0, **options)
    assert list(found.draws) == fit.parameter_labels
    assert_allclose(found.draws["Intercept"].std(), fit.stderr["Intercept"], 0.25)
    assert_allclose(
        found.draws["(sd Intercept | g)"].mean(), fit.params["(sd Intercept | g)"], 0.15
    )


@pytest.mark.slow
def test_a_parametric_bootstrap_refits_by_quadrature():
    model = pk.regression("hit ~ x + (1 | g)", TABLE, family="bernoulli")
    exact, rough = (
        model.fit(quadrature=points).bootstrap(3, kind="parametric", seed=0) for points in (7, None)
    )
    assert not exact.failed
    assert_allclose(exact.draws["x"], rough.draws["x"], 0.01)  # Groups of 30 are nearly normal.


def with_a_gappy_predictor(m, x, y):
    m.observe("x", dist.Normal(m.param("centre")), x)
    m.observe("y", dist.Normal(m.param("b") * x), y)


def with_a_gappy_flag(m, hit, y):
    m.observe("hit", dist.Bernoulli(logits=m.param("odds")), hit)
    m.observe("y", dist.Normal(m.param("b") * hit), y)


def with_an_effect_by_row(m, x, y):
    own = m.latent("own", dist.Normal(0, 0.5), shape=len(y))
    m.observe("y", dist.Normal(m.param("b") * x + own), y)


@pytest.mark.slow
@pytest.mark.parametrize("fn", [with_a_gappy_predictor, with_a_gappy_flag, with_an_effect_by_row])
def test_rows_are_resampled_with_their_own_unknowns(fn):
    table = {name: TABLE[name].to_numpy(float)[:60] for name in ("x", "hit", "y")}
    if imputes := fn is not with_an_effect_by_row:
        table |= {name: np.where(np.arange(60) % 7, table[name], np.nan) for name in ("x", "hit")}
    model = pk.Model(fn, table, missing="impute")
    found = model.fit().bootstrap(3, seed=4)
    every = resamples._counts(split(next_key(4), 3).numpy(), 60).astype(int)
    for counts, slope in zip(every, found.draws["b"], strict=True):
        resample = {name: x.repeat(counts) for name, x in table.items()}
        assert_allclose(slope, pk.Model(fn, resample, missing="impute").fit().params["b"], 1e-5)
    if imputes:
        with pytest.raises(ValueError, match="cannot score a row with a gap"):
            model.cross_validate()


@pytest.mark.parametrize("options", [{}, {"kind": "cluster", "groups": "g"}])
def test_rows_whose_effects_form_a_series_are_not_resampled(options):
    def drifting(m, y):
        level = m.latent("level", dist.RandomWalk(0.2, len(y)))
        m.observe("y", dist.Normal(m.param("a") + level), y)

    with pytest.raises(ValueError, match="use kind='parametric'"):
        pk.Model(drifting, TABLE[:30]).fit().bootstrap(2, **options)


def test_refits_under_separation_are_counted_and_left_out():
    table = {"x": np.arange(8.0), "y": [0, 0, 0, 1, 0, 1, 1, 1]}
    with pytest.warns(pk.FitWarning, match="refits of 30 found no strict maximum"):
        found = pk.regression("y ~ x", table, family="bernoulli").fit().bootstrap(30, seed=0)
    assert found.failed + len(found.draws["x"]) == 30 and abs(found.draws["x"]).max() < 5


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda fit: fit.bootstrap(kind="wild"), "kind must be"),
        (lambda fit: fit.bootstrap(kind="cluster"), "go together"),
        (lambda fit: fit.bootstrap(), "kind='parametric'"),
        (lambda fit: fit.model.cross_validate(30, groups="g"), "20 groups cannot fill 30 folds"),
        (lambda fit: fit.model.fit_by("gg"), "did you mean 'g'"),
        (lambda fit: fit.log_likelihood_of(TABLE[["x", "g"]]), "'y'"),
    ],
)
def test_mistakes_are_named(call, words):
    with pytest.raises(ValueError, match=words):
        call(pk.regression("y ~ x + (1 | g)", TABLE).fit())


def test_cross_validation_against_least_squares():
    found = pk.Model(centred, TABLE).cross_validate(4, seed=0)
    assert np.bincount(found.folds).tolist() == [150] * 4
    for fold in range(4):
        train, test = TABLE[found.folds != fold], TABLE[found.folds == fold]
        line = smf.ols("y ~ x", train).fit()
        expected = stats.norm.logpdf(test.y, line.predict(test), np.sqrt(line.ssr / len(train)))
        assert_allclose(found.pointwise[found.folds == fold], expected, 1e-6)
    assert_allclose(
        [found.total, found.stderr], [found.pointwise.sum(), found.pointwise.std() * 600**0.5]
    )
    gain, error = found.difference(pk.regression("y ~ 1", TABLE).cross_validate(4, seed=0))
    assert gain > 4 * error


def test_a_held_out_groups_effect_is_averaged_over():
    found = pk.regression("y ~ x + (1 | g)", TABLE).cross_validate(2, groups="g", seed=0)
    assert (pd.Series(found.folds).groupby(TABLE.g).nunique() == 1).all()
    p, test = (
        pk.regression("y ~ x + (1 | g)", TABLE[found.folds == 0]).fit().params,
        TABLE[found.folds == 1],
    )
    spread = np.hypot(p["(scale)"], p["(sd Intercept | g)"])
    expected = stats.norm.logpdf(test.y, p["Intercept"] + p["x"] * test.x, spread)
    assert np.median(abs(found.pointwise[found.folds == 1] - expected)) < 0.03


def test_the_log_likelihood_of_other_rows(tmp_path):
    model, new = pk.Model(centred, TABLE), table_of(5, seed=3)
    fit = model.fit()
    density = lambda p: stats.norm.logpdf(
        new.y.values, p["a"] + p["b"] * (new.x.values - TABLE.x.mean()), p["scale"]
    )
    assert_allclose(fit.log_likelihood_of(new), density(fit.params))
    pk.save(tmp_path / "fit.pk", fit)
    assert_allclose(pk.load(tmp_path / "fit.pk").log_likelihood_of(new), density(fit.params))
    posterior = fit.sample(500, seed=0)
    draws = {name: x.reshape(-1, 1) for name, x in posterior.draws.items()}
    assert_allclose(posterior.log_likelihood_of(new), np.log(np.exp(density(draws)).mean(axis=0)))
    censored = pk.regression(
        "exp(y) ~ x", TABLE, family="weibull", censored="hit", weights="g"
    ).fit()
    assert_allclose(censored.log_likelihood_of(TABLE).sum(), censored.log_likelihood)


@pytest.mark.slow
def test_other_processes_give_the_same_results():
    model = pk.regression("y ~ x", TABLE)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        fits, folds = (
            model.fit_by("kind", executor=pool),
            model.cross_validate(3, seed=0, executor=pool),
        )
        draws = model.fit().bootstrap(4, kind="parametric", seed=0, executor=pool).draws["x"]
    assert_allclose(
        pickle.loads(pickle.dumps(fits))["a"].predict()["y"],
        model.fit_by("kind")["a"].predict()["y"],
    )
    assert_allclose(folds.pointwise, model.cross_validate(3, seed=0).pointwise)
    assert_allclose(draws, model.fit().bootstrap(4, kind="parametric", seed=0).draws["x"])


def test_with_data_drops_rows_as_the_model_does():
    table = TABLE.assign(x=TABLE.x.mask(TABLE.g == 3))
    found = pk.regression("y ~ x + kind + (1 | g)", TABLE, missing="drop").with_data(table).fit()
    assert_allclose(
        found.log_likelihood,
        pk.regression("y ~ x + kind + (1 | g)", table.dropna()).fit().log_likelihood,
    )
    assert "Dropped" in str(found)


def test_a_cox_regression_scores_other_rows_only_together():
    model = pk.regression("np.exp(y) ~ x", TABLE[:200], family="cox")
    fit, new = model.fit(), TABLE[200:260]
    with pytest.warns(pk.FitWarning, match="partial likelihood of the given rows"):
        found = fit.log_likelihood_of(new).sum()
    assert_allclose(found, sm.PHReg(np.exp(new.y), new[["x"]]).loglike(fit.estimates))
    with pytest.raises(ValueError, match="Cox regression gives no row a density"):
        model.cross_validate()


@pytest.mark.slow
def test_a_cox_regression_is_resampled_by_rows():
    fit = pk.regression("np.exp(y) ~ x", TABLE[:200], family="cox").fit()
    draws = fit.bootstrap(60, seed=0).draws["x"]
    assert draws.std() == pytest.approx(fit.cov("robust")[0, 0] ** 0.5, rel=0.3)


def test_a_straight_smooth_is_remarked_on_without_a_warning():
    table = pd.DataFrame({"x": np.repeat(np.arange(20.0), 2), "e": [-1.0, 1.0] * 20})
    fit = pk.regression("I(x + e) ~ s(x)", table).fit()
    assert fit.edf["s(x)"] == pytest.approx(1) and "no curvature" in str(fit)


@pytest.mark.parametrize("term", ["(1 | g)", "(1 | g:kind)"])
def test_a_refit_predicts_each_group_by_its_own_effect(term, tmp_path):
    formula, late = f"y ~ x + {term}", TABLE[TABLE.g >= 10]
    rows = TABLE[TABLE.g.isin([2, 17, 19])]
    expected = pk.regression(formula, late).fit().predict(rows)["y"]
    of_group = pk.regression(formula, TABLE).fit_by(TABLE.g >= 10)[True]
    of_others = pk.regression(formula, TABLE[TABLE.g < 10]).with_data(late).fit()
    for fit in of_group, of_others:
        pk.save(tmp_path / "fit", fit)
        for each in fit, pk.load(tmp_path / "fit"):
            assert_allclose(each.predict(rows)["y"], expected, atol=1e-5)


def panel():
    rng = np.random.default_rng(0)
    walks = rng.normal(size=(12, 6)).cumsum(axis=1).ravel()
    g, t = np.divmod(np.arange(144) // 2, 6)
    return pd.DataFrame({"g": g, "t": t, "y": np.repeat(walks, 2) + rng.normal(size=144) / 2})


def test_an_autoregression_on_other_groups_and_times():
    table = panel()
    other = table.assign(g=table.g + 5, t=table.t + 3)
    model = pk.regression("y ~ ar1(t | g)", table)
    found, expected = model.with_data(other).fit(), model.fit()
    assert_allclose(found.log_likelihood, expected.log_likelihood)
    new = found.predict({"g": 16, "t": [3, 10]})["y"]
    assert_allclose(new, expected.predict({"g": 11, "t": [0, 7]})["y"], atol=1e-4)


def test_an_effect_that_no_fitted_row_reads_is_averaged_over(tmp_path):
    formula, early, late = "y ~ x + (1 | g)", TABLE[TABLE.g < 10], TABLE[TABLE.g >= 8]
    expected = pk.regression(formula, early).fit().log_likelihood_of(late)
    pk.save(tmp_path / "fit", fit := pk.regression(formula, TABLE).with_data(early).fit())
    found = fit.log_likelihood_of(late)
    assert abs(found - expected).mean() < 0.03
    assert_allclose(pk.load(tmp_path / "fit").log_likelihood_of(late), found)


@pytest.mark.slow
def test_a_held_out_series_is_averaged_over():
    table = panel()
    found = pk.regression("y ~ ar1(t | g)", table).cross_validate(2, groups="g", seed=0)
    fit = pk.regression("y ~ ar1(t | g)", table[found.folds == 0]).fit()
    spread = np.hypot(fit.params["(sd ar1 | g)"], fit.params["(scale)"])
    expected = stats.norm(fit.params["Intercept"], spread).logpdf(table.y[found.folds == 1])
    assert abs(found.pointwise[found.folds == 1] - expected).mean() < 0.1


def grouped(m, mean, g, y, **size):
    effect = m.latent("effect", dist.Normal(0, m.param("sd", support=dist.positive)), **size)
    m.observe("y", dist.Normal(m.param("b") * mean + effect[g], 1.0), y)


def with_a_table(m, g, y):
    grouped(m, pk.asarray(np.arange(20.0))[g], g, y, by="g")


def with_its_numbers(m, g, y):
    grouped(m, 1.0 * g, g, y, by="g")


def without_by(m, g, y):
    grouped(m, 1.0, g, y, shape=20)


def test_codes_that_serve_as_numbers_are_not_renumbered():
    found, expected = (
        pk.Model(fn, TABLE).fit_by(TABLE.g >= 10)[True] for fn in (with_its_numbers, with_a_table)
    )
    assert_allclose(found.params["b"], expected.params["b"], rtol=1e-6)


@pytest.mark.parametrize("fn", [with_a_table, with_its_numbers, without_by])
def test_clusters_whose_copies_cannot_get_effects_are_refused(fn):
    with pytest.raises(ValueError, match="effects of its own"):
        pk.Model(fn, TABLE).fit().bootstrap(2, kind="cluster", groups="g")


def test_factors_alone_have_no_parametric_bootstrap():
    fit = pk.Model(lambda m, y: m.factor("loss", -((y - m.param("a")) ** 2)), TABLE).fit()
    with pytest.raises(ValueError, match="factors alone"):
        fit.bootstrap(2, kind="parametric")


def test_a_model_that_differs_for_small_groups():
    def fn(m, y):
        m.observe("y", dist.Normal(m.param("a"), 1.0 if len(y) > 25 else 2.0), y)

    level, size = min(TABLE.g.value_counts().items(), key=lambda item: item[1])
    assert_allclose(pk.Model(fn, TABLE).fit_by("g")[level].stderr["a"], 2 / size**0.5)


@pytest.mark.parametrize("kind", ["pandas", "polars", "dict"])
def test_groups_are_those_of_the_table_as_it_was(kind):
    make = dict if kind == "dict" else pytest.importorskip(kind).DataFrame
    table = make({name: TABLE[name].to_numpy() for name in "xyg"})
    model = pk.regression("y ~ x", table)
    if kind == "polars":
        table.replace_column(2, table["g"].reverse())
    else:
        table["g"] = TABLE.g.to_numpy()[::-1]
    assert_allclose(
        model.fit_by("g")[3].params["x"], smf.ols("y ~ x", TABLE[TABLE.g == 3]).fit().params["x"]
    )


def test_a_maximum_just_beside_a_kink():
    def stick(m, x, y):
        mean = m.param("a") + m.param("b") * pk.maximum(x - m.param("knot"), 0)
        m.observe("y", dist.Normal(mean, 1.0), y)

    rng = np.random.default_rng(5)
    x = rng.normal(size=2000)
    y = np.maximum(x, 0) + rng.normal(size=2000)
    fit = pk.Model(stick, {"x": x, "y": y}).fit(init={"a": 0, "b": 1, "knot": 0})
    beyond = x - fit.params["knot"]
    slopes = np.c_[np.ones(2000), np.maximum(beyond, 0), fit.params["b"] * (beyond > 0)]
    assert abs(beyond).min() < 1e-3
    assert_allclose(fit.stderr["knot"], np.linalg.inv(slopes.T @ slopes)[2, 2] ** 0.5, rtol=0.2)


def test_tracing_again_after_the_function_has_changed_warns():
    unit = 1.0
    model = pk.Model(lambda m, x, g, y: grouped(m, unit * x, g, y, by="g"), TABLE)
    fit, fits = model.fit(), model.fit_by("kind")
    unit = 10.0
    with pytest.warns(pk.FitWarning, match="no longer computes"):
        fits["a"].predict(TABLE[:2])
    with pytest.warns(pk.FitWarning, match="no longer computes"):
        fit.bootstrap(2, kind="cluster", groups="g", seed=0)


def test_other_rows_far_from_the_first_still_have_a_start():
    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    near = {"x": x, "y": rng.poisson(np.exp(x))}
    model = pk.regression("y ~ x", near, family="poisson")
    far = model.with_data(near | {"x": 1e4 * x + 1e6}).fit()
    assert far.params["x"] * 1e4 == pytest.approx(model.fit().params["x"])


def test_an_ordinal_refit_names_the_level_that_its_rows_lack():
    grades = pd.Categorical(list("abc" * 4 + "aac" * 4))
    table = pd.DataFrame({"grade": grades, "late": np.arange(24) >= 12})
    model = pk.regression("C(grade, levels=['a', 'b', 'c']) ~ 1", table, family="ordinal")
    with pytest.warns(pk.FitWarning, match="No row has the response 'b'"):
        fit = model.with_data(table[12:]).fit()
    assert_allclose(fit.estimates, np.log(2), atol=1e-4)
    with pytest.warns(pk.FitWarning, match="For True: No row has the response 'b'"):
        model.fit_by("late")


def test_residuals_cannot_be_drawn_in_place_of_data():
    def residual(m, x, y):
        m.observe("error", dist.Normal(), y - m.param("b", dist.Normal()) * x)

    fit = pk.Model(residual, {"x": [1.0, 2.0, 3.0], "y": [2.0, 4.0, 7.0]}).fit()
    with pytest.raises(ValueError, match="made from unknowns"):
        fit.bootstrap(10, kind="parametric")


def test_other_rows_warn_of_an_array_that_stays_behind():
    table = TABLE[:20].copy()
    outside, backwards = {"x": table.x.to_numpy()}, table[::-1].reset_index(drop=True)

    def closed(m, y):
        m.observe("y", dist.Normal(m.param("b") * np.tanh(outside["x"])), y)

    model = pk.Model(closed, table)
    with pytest.warns(pk.FitWarning, match="not one of its columns"):
        model.with_data(backwards)
    with pytest.warns(pk.FitWarning, match="reads no column of the table"):
        pk.regression("y ~ I(table.x)", table).with_data(backwards)
    outside["x"] = backwards.x.to_numpy()
    expected = sm.OLS(table.y, np.tanh(table.x)).fit().params.iloc[0]
    assert_allclose(model.with_data(backwards).fit().params["b"], expected)


def test_other_rows_get_the_arrays_that_are_made_from_them():
    def trend(m, x, y):
        b = m.param("b", shape=2)
        m.observe("y", dist.Normal(b[0] * np.arange(len(y)) + b[1] * np.asarray(x)), y)

    other = TABLE[:20].assign(y=TABLE.hit[:20])
    expected = sm.OLS(other.y, np.c_[np.arange(20), other.x]).fit().params
    assert_allclose(pk.Model(trend, TABLE[:20]).with_data(other).fit().params["b"], expected)


def test_a_parametric_bootstrap_sees_the_sites_that_discrete_unknowns_touch():
    def mixed(m, y, late=None):
        law = dist.Normal(
            m.param("mean") + 20 * m.latent("z", dist.Bernoulli(probs=0.5), shape=len(y))
        )
        m.observe("y", law if late is None else dist.Censored(law, right=late), y)

    table = {"y": TABLE.x[:100].to_numpy() + 20 * (np.arange(100) % 2)}
    draws = pk.Model(mixed, table).fit().bootstrap(20, kind="parametric", seed=0).draws["mean"]
    assert_allclose([draws.mean(), draws.std()], [TABLE.x[:100].mean(), 0.1], atol=0.06)
    censored = pk.Model(mixed, table | {"late": np.arange(100) < 5}).fit()
    with pytest.raises(ValueError, match="censoring or weights"):
        censored.bootstrap(20, kind="parametric")


def test_a_parametric_bootstrap_keeps_the_gaps_in_a_series():
    def steady(m, y):
        start = {"initial_mean": m.param("mean"), "initial_covariance": 0.0}
        m.observe("y", dist.LinearGaussianStateSpace(len(y), 1, 0, 1, 1, **start), y)

    model = pk.Model(steady, {"y": [1.0, np.nan, 3.0]})
    drawn = resamples._drawn(model.graph, {"mean": 2.0}, 0).run([0.0]).observations["y"]
    values = model.simulate({"mean": 2.0}, seed=0)["y"]
    assert_allclose(drawn.log_prob(), stats.norm.logpdf(values[::2]).sum())


def test_other_rows_give_their_columns_in_the_same_order():
    def every(m, y, **columns):
        design = pk.stack([*columns.values()], axis=1)
        m.observe("y", dist.Normal(design @ m.param("b", shape=2)), y)

    fit = pk.Model(every, TABLE[["y", "x", "g"]]).with_data(TABLE[["g", "x", "y"]]).fit()
    assert_allclose(fit.params["b"], sm.OLS(TABLE.y, TABLE[["x", "g"]]).fit().params, rtol=1e-6)


def test_labels_for_the_complete_rows_must_be_in_their_order():
    table = TABLE[:60].assign(x=TABLE.x[:60].mask(TABLE.g[:60] < 3))
    model, labels = pk.regression("y ~ x", table, missing="drop"), table.dropna().kind
    expected = smf.ols("y ~ x", table[table.kind == "a"]).fit().params["x"]
    for given in labels, labels.reset_index(drop=True):
        assert_allclose((fits := model.fit_by(given))["a"].params["x"], expected)
        assert fits.to_frame().index.name == "kind"
    with pytest.raises(ValueError, match="in another order"):
        model.fit_by(labels.sort_values())


def decaying(b, x):
    return pk.scan(lambda state, new: (b * state + new,) * 2, 0.0, pk.asarray(x))[1]


@pytest.mark.parametrize(
    "law",
    [
        lambda b, x: dist.Normal(decaying(b, x)),
        lambda b, x: dist.MultivariateNormal(b * x, covariance=np.eye(len(x))),
    ],
)
def test_other_rows_warn_of_an_array_that_stays_in_a_scan_or_a_joint_density(law):
    table, outside = TABLE[:20], TABLE.x[:20].to_numpy()
    model = pk.Model(lambda m, y: m.observe("y", law(m.param("b"), outside), y), table)
    with pytest.warns(pk.FitWarning, match="not one of its columns"):
        model.with_data(TABLE[20:40])
    trend = lambda m, y: m.observe("y", law(m.param("b"), np.arange(len(y))), y)
    pk.Model(trend, table).with_data(TABLE[20:40])


def by_step(m, x, y):
    b = m.param("b")
    _, mean = pk.scan(lambda _, t: (None, b * pk.asarray(x)[t - 1]), None, pk.arange(1, len(y)))
    m.observe("y", dist.Normal(mean), y[1:])


def test_an_array_that_a_scan_reads_by_its_counter_runs_over_the_rows():
    table = {name: TABLE[name][:40].to_numpy() for name in "xy"}
    late = np.arange(40) >= 20
    found = pk.Model(by_step, table).fit_by(late)[True].params["b"]
    assert_allclose(found, sm.OLS(table["y"][21:], table["x"][20:-1]).fit().params[0])
    closed = pk.Model(lambda m, y: by_step(m, table["x"], y), table)
    with pytest.warns(pk.FitWarning, match="not one of its columns"):
        closed.with_data(TABLE[40:60])
    with pytest.warns(pk.FitWarning, match="not one of its columns"):
        assert not closed.fit_by(late)[True].converged


def test_a_site_may_observe_other_rows_from_outside():
    def pooled(m, y):
        m.observe("y", law := dist.Normal(m.param("mean")), y)
        m.observe("earlier", law, np.arange(5.0))

    model, late = pk.Model(pooled, TABLE[:10]), np.arange(10) >= 5
    for fit in model.fit_by(late)[True], model.with_data(TABLE[5:10]).fit():
        assert_allclose(fit.params["mean"], (TABLE.y[5:10].sum() + 10) / 10)


@pytest.mark.parametrize("summary", [pk.mean, lambda x: np.asarray(x).mean()])
def test_a_column_that_is_merely_as_long_as_the_rows_stays_whole(summary):
    def shifted(m, past, y):
        m.observe("y", dist.Normal(m.param("a") + summary(past)), y)

    past, y, late = np.arange(6.0), TABLE.y[:6].to_numpy(), np.arange(6) >= 3
    model = pk.Model(shifted, {"past": past, "y": y})
    with pytest.warns(pk.FitWarning, match="leaves 'past' whole"):
        assert_allclose(model.fit_by(late)[True].params["a"], y[3:].mean() - 2.5)
    with pytest.warns(pk.FitWarning, match="leaves 'past' whole"):
        found = model.cross_validate(6, seed=0).pointwise
    assert_allclose(found, stats.norm.logpdf(y, (y.sum() - y) / 5))
    table = pd.DataFrame({"past": past, "y": y})
    assert_allclose(pk.Model(shifted, table).fit_by(late)[True].params["a"], y[3:].mean() - 4)


def test_two_samples_of_one_size_are_not_taken_for_one_table():
    def two(m, x, y):
        m.observe("x", law := dist.Normal(m.param("a")), x)
        m.observe("y", law, y)

    table, late = TABLE[["x", "y"]][:6], np.arange(6) >= 3
    with pytest.raises(ValueError, match="rows of one table"):
        pk.Model(two, dict(table)).fit_by(late)
    assert_allclose(pk.Model(two, table).fit_by(late)[True].params["a"], table[3:].values.mean())


def test_a_column_that_reaches_a_joint_density_through_numpy_is_cut():
    def joint(m, x, y):
        mean = m.param("b") * np.asarray(x)
        m.observe("y", dist.MultivariateNormal(mean, covariance=np.eye(len(y))), y)

    fit = pk.Model(joint, dict(TABLE[["x", "y"]][:8])).fit_by(np.arange(8) // 4)[1]
    assert_allclose(fit.params["b"], sm.OLS(TABLE.y[4:8], TABLE.x[4:8]).fit().params)


def lagged(design):
    return lambda m, y: m.observe("y", dist.Normal(design(y) @ m.param("b", shape=1)), y)


@pytest.mark.parametrize(
    "model",
    [
        lambda table: pk.Model(lagged(lambda y: pk.roll(y, 1)[:, None]), table),
        lambda table: pk.Model(lagged(lambda y: np.roll(np.asarray(y), 1)[:, None]), table),
        lambda table: pk.regression("y ~ 0 + np.roll(y, 1)", table),
    ],
)
def test_a_parametric_bootstrap_holds_lags_as_observed_and_says_so(model):
    y = TABLE.x[:30].cumsum().to_numpy()
    fit = model({"y": y}).fit()
    with pytest.warns(pk.FitWarning, match="observed values of 'y'"):
        found = fit.bootstrap(1, kind="parametric", seed=0).draws
    with pytest.warns(pk.FitWarning, match="observed values of 'y'"):
        drawn = fit.model.simulate(fit.params, seed=split(next_key(0), 1).numpy()[0])["y"]
    expected = sm.OLS(drawn, np.roll(y, 1)).fit().params
    assert_allclose(next(iter(found.values())).ravel(), expected, 1e-5)


def test_a_fit_with_no_parameters_answers_or_says_why_not():
    def known(m, y):
        z = m.latent("z", dist.Bernoulli(probs=0.5), shape=len(y))
        m.observe("y", dist.Normal(z), y)

    table = TABLE[:32]
    fit, pairs = pk.Model(known, table).fit(), np.arange(32) // 2
    assert fit.cov("cluster", groups="g").shape == (0, 0) and fit.interval(method="profile") == {}
    for call in fit.bootstrap, fit.sample, lambda: fit.plot("estimates"):
        with pytest.raises(ValueError, match="this fit has no"):
            call()
    fits = pk.regression("hit ~ 0 + offset(x)", table, family="poisson").fit_by(pairs)
    expected = np.bincount(pairs, stats.poisson.logpmf(table.hit, np.exp(table.x)))
    assert_allclose(fits.to_frame().log_likelihood, expected)


def test_a_column_that_is_read_by_position_belongs_to_the_table():
    def indexed(m, x, y):
        m.observe("y", dist.Normal(m.param("b") * x[pk.arange(len(y))]), y)

    fit = pk.Model(indexed, dict(TABLE[["x", "y"]][:8])).fit_by(np.arange(8) // 4)[1]
    assert_allclose(fit.params["b"], sm.OLS(TABLE.y[4:8], TABLE.x[4:8]).fit().params)


def test_a_number_of_rows_that_stays_as_it_was_warns():
    def total(m, N, y):
        m.observe("y", dist.Normal(m.param("total") / N), y)

    with pytest.warns(pk.FitWarning, match="leaves 'N' whole"):
        fits = pk.Model(total, {"N": 4, "y": [1.0, 2.0, 3.0, 4.0]}).fit_by([0, 0, 1, 1])
    assert_allclose(fits[1].params["total"], 4 * 3.5)


@pytest.mark.parametrize("family", ["normal", "gamma"])
def test_the_search_of_a_group_that_is_fitted_exactly_ends_early(family, monkeypatch):
    table = {"x": [0.0, 1, 2, 3, 0.3, 1.1], "y": [1.0, 3, 2, 5, 0.7, 2.9], "g": list("aaaabb")}
    model, calls, own = pk.regression("y ~ x", table, family=family), [], Likelihood.first_order
    monkeypatch.setattr(Likelihood, "first_order", lambda *args: calls.append(0) or own(*args))
    with pytest.warns(pk.FitWarning, match="For 'b': .* an exact fit"):
        fits = model.fit_by("g")
    assert fits["a"].converged and np.isnan(fits["b"].errors).all() and len(calls) < 300
    linked = np.log([0.7, 2.9]) if family == "gamma" else [0.7, 2.9]
    assert_allclose(fits["b"].estimates[:2], np.polyfit([0.3, 1.1], linked, 1)[::-1])


def test_an_exact_fit_is_named_where_a_response_is_zero():
    table = {"x": [0.0, 1, 2, 3, 0.3, 1.1], "y": [1.0, 3, 2, 5, 0, 2.9], "g": list("aaaabb")}
    with pytest.warns(pk.FitWarning, match="For 'b': .* it is an exact fit"):
        fit = pk.regression("y ~ x", table).fit_by("g")["b"]
    assert_allclose(fit.estimates[:2], np.polyfit([0.3, 1.1], [0, 2.9], 1)[::-1])


def stacked_lags(m, y):
    b = m.param("b")
    m.observe("y", dist.Normal(pk.stack([b * last for last in [0.0, *y.tolist()[:-1]]])), y)


def scanned_lags(m, y):
    b, values = m.param("b"), pk.asarray(y.tolist())
    m.observe("y", dist.Normal(pk.scan(lambda last, new: (b * new, last), 0.0, values)[1]), y)


@pytest.mark.parametrize("fn", [stacked_lags, scanned_lags])
def test_lags_from_a_list_are_noticed(fn):
    fit = pk.Model(fn, TABLE[:8]).fit()
    assert_allclose(fit.params["b"], sm.OLS(TABLE.y.values[1:8], TABLE.y.values[:7]).fit().params)
    with pytest.warns(pk.FitWarning, match="'y' passes through NumPy or Python"):
        fit.bootstrap(1, seed=0)
    with pytest.warns(pk.FitWarning, match="observed values of 'y'"):
        fit.bootstrap(1, kind="parametric", seed=0)


def test_a_loop_over_lists_warns_only_if_the_response_is_one():
    def looped(m, x, y, lag=False):
        b, before = m.param("b"), (y if lag else x).tolist()
        for i, value in enumerate(y.tolist()[1:] if lag else y[1:]):
            m.observe(f"y{i}", dist.Normal(b * before[i], 1e-9), value)

    drawn = pk.Model(looped, TABLE[:4]).simulate({"b": 2.0}, seed=0)
    assert_allclose([*drawn.values()], 2 * TABLE.x[:3], atol=1e-7)
    with pytest.warns(pk.FitWarning, match="observed values of 'y0', 'y1'"):
        pk.Model(lambda m, y: looped(m, y, y, True), TABLE[:4]).simulate({"b": 2.0}, seed=0)


def test_a_lag_warns_though_the_function_takes_its_rows_in_no_other_order():
    def growing(m, y):
        steps = np.diff(np.asarray(y), prepend=0)
        if (steps < 0).any():
            raise ValueError("not a running total")
        line(m, np.asarray(y) - steps, y)

    with pytest.warns(pk.FitWarning, match="may read the observed values of 'y'"):
        pk.Model(growing, {"y": [1.0, 2.0, 4.0, 9.0]}).simulate({"b": 2.0}, seed=0)


def test_a_loop_over_groups_is_not_taken_for_a_lag():
    def grouped(m, g, x, y):
        b = m.param("b")
        for k in np.unique(g):
            m.observe(f"y{k}", dist.Normal(b * x[g == k], 1e-9), y[g == k])

    table = TABLE[:6].assign(g=[0, 0, 1, 1, 1, 0])
    drawn = pk.Model(grouped, table).simulate({"b": 2.0}, seed=0)
    assert_allclose(drawn["y1"], 2 * table.x[2:5], atol=1e-7)


def test_a_lookup_table_that_passes_through_numpy_warns_if_it_is_cut():
    def curve(m, x, y, grid):
        m.observe("y", dist.Normal(m.param("b") * np.interp(*map(np.asarray, (x, grid, grid)))), y)

    table, late = TABLE[["x", "y"]][:20], np.arange(20) >= 10
    grid = np.linspace(-9, 9, 20)
    model = pk.Model(curve, dict(table) | {"grid": grid})
    with pytest.warns(pk.FitWarning, match="cuts 'grid' and 'x'"):
        model.fit_by(late)
    with pytest.raises(ValueError, match="must be read from outside"):
        model.fit().predict({"x": [0.0, 1.0], "grid": grid})
    cured = pk.Model(lambda m, x, y: curve(m, x, y, grid), dict(table))
    assert_allclose(
        cured.fit_by(late)[True].params["b"], sm.OLS(table.y[10:], table.x[10:]).fit().params
    )


def test_a_long_table_is_refitted_as_its_wide_form_is():
    def wide(m, x, y):
        m.observe("y", dist.Categorical(logits=m.param("b") * x), y.argmax(axis=1))

    def long(m, x, y):
        wide(m, x.reshape(-1, 4), y.reshape(-1, 4))

    table = TABLE[["x", "y"]][:240].assign(person=np.arange(240) // 20, option=np.arange(240) % 4)
    one = pk.Model(long, table)
    other = pk.Model(wide, {name: table[name].to_numpy().reshape(-1, 4) for name in "xy"})
    clusters = {"kind": "cluster", "seed": 0}
    for refit in (
        lambda model, groups: model.cross_validate(3, seed=0).pointwise,
        lambda model, groups: model.cross_validate(3, groups=groups, seed=0).pointwise,
        lambda model, groups: model.fit().cov("cluster", groups=groups),
        lambda model, groups: model.fit().bootstrap(5, groups=groups, **clusters).draws["b"],
    ):
        assert_allclose(refit(one, "person"), refit(other, np.arange(60) // 5), 1e-5)
    with pytest.raises(ValueError, match="every 4 rows.*'option' changes"):
        one.cross_validate(2, groups="option")


def test_folds_need_a_density_for_each_row():
    def halves(m, y):
        m.observe("y", dist.Normal(m.param("mean")), y.reshape(2, -1).T)

    with pytest.raises(ValueError, match="'y' has 16 rows and the sites have 8"):
        pk.Model(halves, TABLE[:16]).cross_validate(2)


def line(m, x, y):
    m.observe("y", dist.Normal(m.param("b") * x), y)


def row_by_row(m, pairs):
    b = m.param("b")
    for i, (x, y) in enumerate(pairs):
        m.observe(f"y{i}", dist.Normal(b * x), y)


FEW, HALVES = TABLE[:8], np.arange(8) // 4
FEW_X, LISTED_X, ALL_X = FEW.x.to_numpy(), FEW.x.tolist(), TABLE.x.to_numpy()


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("FEW_X", lambda m, y: line(m, FEW_X[: len(y)], y)),
        ("ALL_X", lambda m, y: line(m, np.tanh(ALL_X[: len(y)]), y)),
        ("FEW", lambda m, y: row_by_row(m, [(FEW.x[i], y[i]) for i in range(len(y))])),
        ("LISTED_X", lambda m, y: row_by_row(m, zip(LISTED_X, y))),
    ],
)
def test_an_array_from_outside_that_is_read_by_position_is_named(name, fn):
    model = pk.Model(fn, FEW)
    with pytest.warns(pk.FitWarning, match=f"reads '{name}' from outside.*fit_by"):
        model.fit_by(HALVES)
    with pytest.warns(pk.FitWarning, match=f"reads '{name}' from outside.*with_data"):
        model.with_data(FEW[4:])


@pytest.mark.parametrize("how", ["long", "loop", "callback", "level", "variable", "prior"])
def test_a_part_of_any_array_from_outside_warns(how, monkeypatch):
    monkeypatch.setattr(pairing, "_MOST_ENTRIES", 2**17)
    x = np.arange(10.0**6) // (8 if how == "level" else 1) + 1
    held = pk.Variable(ALL_X)

    def under_a_prior(m, y):
        m.observe("y", dist.Normal(m.latent("u", dist.Normal(m.param("b") * x[: len(y)]))), y)

    fn = {
        "loop": lambda m, y: row_by_row(m, zip(x, y)),
        "callback": lambda m, y: line(m, pk.callback(lambda v: ALL_X[: len(v)], y, like=y), y),
        "variable": lambda m, y: line(m, held[: len(y)], y),
        "prior": under_a_prior,
    }.get(how, lambda m, y: line(m, x[: len(y)], y))
    with pytest.warns(pk.FitWarning, match="from outside, perhaps by each row's position"):
        pk.Model(fn, FEW).with_data(TABLE[8:20])


def test_a_long_table_that_the_graph_looks_up_is_sound():
    x = np.arange(10.0**6)
    model, late = pk.Model(lambda m, g, y: line(m, pk.asarray(x)[g], y), FEW), FEW[4:]
    expected = sm.OLS(late.y.values, late.g.values).fit().params[0]
    assert_allclose(model.with_data(late).fit().params["b"], expected)


def test_a_sliced_array_may_be_replaced_along_with_the_rows():
    x = FEW_X
    model = pk.Model(lambda m, y: line(m, x[: len(y)], y), FEW)
    x = ALL_X[8:16]
    expected = sm.OLS(TABLE.y.values[8:16], x).fit().params[0]
    assert_allclose(model.with_data(TABLE[8:16]).fit().params["b"], expected)


@pytest.mark.parametrize(
    "design",
    [
        lambda g, x: np.arange(len(x)) + ALL_X[np.asarray(g)],
        lambda g, x: np.arange(len(x)) + x - FEW.x.mean(),
        lambda g, x: sum(FEW_X[0] * (x > cut) for cut in np.unique(np.asarray(x))),
    ],
    ids=["lookup", "statistic", "loop over values"],
)
def test_other_uses_of_an_array_from_outside_are_sound(design):
    model, late = pk.Model(lambda m, g, x, y: line(m, design(g, x), y), FEW), FEW[4:]
    expected = sm.OLS(late.y.values, design(late.g.values, late.x.values)).fit().params[0]
    for fit in model.fit_by(HALVES)[1], model.with_data(late).fit():
        assert_allclose(fit.params["b"], expected)


def test_a_lookup_table_that_passes_through_a_callback_warns_if_it_is_cut():
    def through(f):
        fn = lambda m, x, z, y: line(m, pk.callback(f, x, z, like=x), y)
        return pk.Model(fn, dict(FEW[["x", "y"]]) | {"z": np.linspace(-9, 9, 8)})

    with pytest.warns(pk.FitWarning, match="cuts 'x' and 'z'"):
        through(lambda x, grid: np.interp(x, grid, grid)).fit_by(HALVES)
    expected = sm.OLS(FEW.y.values[4:], (FEW_X + np.linspace(-9, 9, 8))[4:]).fit().params[0]
    assert_allclose(through(np.add).fit_by(HALVES)[1].params["b"], expected)


def test_the_fits_of_groups_print_as_a_table_whose_labels_stay_text():
    def many(m, y):
        m.observe("y", dist.Normal(mean := m.param("<i>mean")), y)
        m.derived("powers", mean ** np.arange(1, 7))

    fits = pk.Model(many, {"y": [1.0, 3.0, 5.0, 7.0]}).fit_by(["<b>", "<b>", "x\ny", "x\ny"])
    rows = [line.split()[:4] for line in str(fits).splitlines()[4:6]]
    assert rows == [["<b>", "2", "2.000", "0.7071"], ["x\\ny", "2", "6.000", "0.7071"]]
    assert "Also in .to_frame(): 'powers[4]' and 'powers[5]'" in str(fits)
    page = fits._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page and "<i>" not in page


def test_many_groups_of_a_long_table():
    def paired(m, x, y):
        m.observe("y", dist.Normal(m.param("b") * x.reshape(-1, 2)[:, :1]), y.reshape(-1, 2))

    model, late = pk.Model(paired, TABLE[:64]), TABLE[60:64]
    expected = sm.OLS(late.y.values, late.x.values[[0, 0, 2, 2]]).fit().params[0]
    assert_allclose(model.fit_by(np.arange(64) // 4)[15].params["b"], expected)
    with pytest.warns(pk.FitWarning, match="joins every 2 rows into one"):
        model.fit_by(np.arange(64) % 2)


def test_a_held_out_row_that_its_fit_rules_out_is_named():
    def delayed(m, y):
        m.observe("y", dist.Exponential(m.param("rate", support=dist.positive)), y - y.min())

    with pytest.warns(pk.FitWarning, match="rule out 1 held-out row, the first being row 2"):
        found = pk.Model(delayed, {"y": [3.0, 4.0, 1.0, 6.0]}).cross_validate(4, seed=0)
    assert found.total == -np.inf and np.isnan(found.stderr)


@pytest.mark.parametrize("use", ["derived", "prior"])
def test_each_of_many_equal_groups_has_its_own_first_row(use):
    def dosed(m, dose, y):
        mean = m.param("mean", dist.Normal(dose[0] if use == "prior" else 0.0, 1))
        m.derived("exposure", mean * (dose[0] if use == "derived" else 1))
        m.observe("y", dist.Normal(mean), y)

    g = np.arange(48) // 3
    fits = pk.Model(dosed, TABLE[:48].assign(dose=1.0 + g)).fit_by(g)
    totals, doses = np.bincount(g, TABLE.y[:48]), 1 + np.arange(16)
    expected = (totals + doses) / 4 if use == "prior" else totals / 4 * doses
    assert_allclose(fits.to_frame().exposure, expected, 1e-6)


@pytest.mark.parametrize(
    "walk",
    [
        lambda m: m.latent("level", dist.RandomWalk(1.0), by="year"),
        lambda m: pk.cumulative_sum(m.latent("shock", dist.Normal(), by="year")),
        lambda m: decaying(1.0, m.latent("shock", dist.Normal(), by="year")),
    ],
)
def test_new_levels_of_a_series_take_their_places_in_it(walk):
    fn = lambda m, year, y: m.observe("y", dist.Normal(m.param("a") + walk(m)[year]), y)
    table = FEW.assign(year=np.arange(2000, 2008))
    found = pk.Model(fn, table[1::2]).with_data(table).fit()
    steps = np.arange(1, 9)
    covariance = np.minimum.outer(steps, steps) + np.eye(8)
    expected = sm.GLS(table.y.values, np.ones(8), covariance).fit().params[0]
    assert_allclose(found.params["a"], expected, 1e-6)


def test_a_prediction_warns_of_a_level_that_cannot_continue_a_series():
    def summed(m, year, y, baseline=False):
        shock = m.latent("shock", dist.Normal(), by="year")
        level = shock - shock[0] if baseline else pk.cumulative_sum(shock)
        m.observe("y", dist.Normal(m.param("a") + level[year]), y)

    table = FEW.assign(year=np.arange(2000, 2008))
    fit = pk.Model(summed, table).fit()
    assert_allclose(*fit.predict({"year": [2007, 2008]})["y"])
    with pytest.warns(pk.FitWarning, match=r"\(1999\) are taken to follow the last"):
        fit.predict({"year": [1999]})
    weeks = table.assign(year=[f"week {i}" for i in range(3, 11)])
    with pytest.warns(pk.FitWarning, match="taken to follow the last"):
        assert pk.Model(summed, weeks[:7]).with_data(weeks).levels["year"][-1] == "week 10"
    pk.Model(summed, dict(table) | {"baseline": True}).fit().predict({"year": [1999]})


def test_a_narrow_row_gets_more_draws_of_its_new_effect_or_a_warning():
    def measured(m, y):
        spread = m.param("spread", support=dist.positive)
        m.observe("y", dist.Normal(m.latent("true", dist.Normal(0, spread), shape=len(y)), 0.02), y)

    fit = pk.Model(measured, {"y": np.random.default_rng(0).normal(size=100)}).fit()
    new, scale = np.array([0.0, 2.0, 3.0]), np.hypot(fit.params["spread"], 0.02)
    expected = -0.5 * (new / scale) ** 2 - np.log(scale * np.sqrt(2 * np.pi))
    assert_allclose(fit.log_likelihood_of({"y": new}, seed=0), expected, atol=0.5)
    with pytest.warns(pk.FitWarning, match="probably too low, for 1 row"):
        fit.log_likelihood_of({"y": [0.0, 7.0]}, seed=0)

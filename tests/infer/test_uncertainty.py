"""Covariances, intervals, predictions, comparisons, summaries and plots."""

import dataclasses
import tracemalloc

import matplotlib
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, stats

import probkit as pk
from probkit import distributions as dist
from probkit.infer import compare, likelihood_ratio_test
from probkit.infer.fitting import objective
from probkit.infer.graph import evaluation

matplotlib.use("Agg")
pytestmark = pytest.mark.filterwarnings("error::probkit.FitWarning")
rng = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": rng.normal(size=24), "firm": rng.integers(0, 6, 24)})
TABLE["y"] = 1 + TABLE.x + rng.normal(size=24) * np.exp(TABLE.x / 2)
TABLE["k"] = rng.poisson(np.exp(1 + TABLE.x / 2))
NEW = pd.DataFrame({"x": [-2.0, 0.0, 3.0]})
CHI2 = stats.chi2.ppf(0.95, 1)


@pytest.fixture(scope="module")
def linear():
    return pk.regression("y ~ x", TABLE).fit()


@pytest.fixture(scope="module")
def counts():
    return pk.regression("k ~ x", TABLE, family="poisson").fit()


def test_robust_and_clustered_errors(linear, counts):
    for fit, rival in [(linear, smf.ols("y ~ x", TABLE)), (counts, smf.poisson("k ~ x", TABLE))]:
        assert_allclose(fit.cov("robust")[:2, :2], rival.fit(cov_type="HC0").cov_params(), 1e-6)
        expected = rival.fit(cov_type="cluster", cov_kwds={"groups": TABLE.firm})
        for groups in ("firm", TABLE.firm, list(TABLE.firm.astype(str))):
            assert_allclose(fit.cov("cluster", groups=groups)[:2, :2], expected.cov_params(), 1e-6)
        assert_allclose(fit.summary(cov="cluster", groups="firm")["stderr"][:2], expected.bse, 1e-6)
    for options in ({"kind": "cluster"}, {"kind": "HC9"}, {"kind": "cluster", "groups": [1, 2]}):
        with pytest.raises(ValueError, match="groups|kind"):
            linear.cov(**options)


@pytest.fixture(scope="module")
def rates():
    def model(m, x, k):
        b = m.param("b", shape=2)
        m.derived("rate", pk.exp(b[0] + b[1]))
        m.derived("ratio", pk.exp(b[1]), support=dist.positive)
        m.derived("share", pk.special.expit(b[1]), support=dist.unit_interval)
        m.derived("double", 2 * b[1], support=dist.real)
        m.observe("k", dist.Poisson(log_rate=b[0] + b[1] * x), k)

    return pk.Model(model, TABLE).fit()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"cov": "expected"}, {}),
        ({"cov": "robust"}, {"cov_type": "HC0"}),
        (
            {"cov": "cluster", "groups": "firm"},
            {"cov_type": "cluster", "cov_kwds": {"groups": TABLE.firm}},
        ),
    ],
)
def test_derived_values_and_intervals_follow_the_chosen_covariance(rates, ours, theirs):
    rival = smf.poisson("k ~ x", TABLE).fit(**theirs)
    rate = np.exp(rival.params.sum())
    error = rate * np.sqrt(rival.cov_params().to_numpy().sum())
    assert_allclose(rates.summary(**ours)["rate", "stderr"], error, 1e-6)
    assert_allclose(rates.summary(["rate"], **ours)["stderr"], [error], 1e-6)
    found = rates.interval(0.9, **ours)
    assert_allclose(np.transpose(found["b"]), rival.conf_int(0.1), 1e-6)
    assert_allclose(found["rate"], stats.norm.interval(0.9, rate, error), 1e-6)
    with pytest.raises(ValueError, match="go with method='wald'"):
        rates.interval(method="profile", **ours)


def test_a_derived_values_support_shapes_its_interval_and_test(rates, tmp_path):
    rival = smf.poisson("k ~ x", TABLE).fit()
    slope = rival.conf_int().loc["x"].to_numpy()
    pk.save(tmp_path / "fit.pk", rates)
    for fit in (
        rates,
        pk.load(tmp_path / "fit.pk"),
        pk.load(tmp_path / "fit.pk", model=rates.model),
    ):
        found, summary = fit.interval(), fit.summary()
        assert_allclose(found["ratio"], np.exp(slope), 1e-6)
        assert_allclose(found["share"], 1 / (1 + np.exp(-slope)), 1e-6)
        assert_allclose(found["double"], 2 * slope, 1e-6)
        assert_allclose(summary["double", "p"], rival.pvalues["x"], 1e-5)
        assert np.isnan([summary[n, c] for n in ("rate", "ratio", "share") for c in "zp"]).all()


def test_an_entrys_interval_comes_under_its_own_name(rates, counts):
    for method in ("wald", "profile"):
        found = rates.interval(method=method, names=["b[1]"])
        assert list(found) == ["b[1]"]
        assert_allclose(found["b[1]"], counts.interval(method=method, names="x")["x"], 1e-5)
    for names in (["rate"], "rate"):
        with pytest.raises(TypeError, match="names="):
            rates.interval(names)


def test_a_wrong_support_for_a_derived_value_is_named():
    def model(m, y, support):
        mean = m.param("mean")
        m.derived("loss", -mean, support=support)
        m.observe("y", dist.Normal(mean), y)

    with pytest.raises(TypeError, match="support of 'loss' must be one such as dist.positive"):
        pk.Model(model, {"y": [1.0, 2.0], "support": "positive"})
    with pytest.warns(pk.FitWarning, match="'loss' lies outside the support"):
        fit = pk.Model(model, {"y": [1.0, 2.0], "support": dist.positive}).fit()
    assert fit.converged and np.isnan(fit.interval()["loss"]).all()


def test_profile_intervals_of_a_linear_model(linear):
    found, n = linear.interval(method="profile"), len(TABLE)
    reach = linear.stderr["x"] * np.sqrt(n * np.expm1(CHI2 / n))
    assert_allclose(found["x"], linear.params["x"] + np.array([-reach, reach]), 1e-6)
    ratio = linear.params["(scale)"] / np.array(found["(scale)"])
    assert_allclose(n * (ratio**2 - 1 - 2 * np.log(ratio)), CHI2, 1e-5)


def test_profile_intervals_of_curved_quantities():
    def model(m, y):
        shares = m.param("shares", support=dist.simplex, shape=3)
        m.derived("ratio", shares[0] / shares[2])
        m.observe("y", dist.Categorical(probs=shares), y)

    found = (
        pk.Model(model, {"y": np.repeat([0, 1, 2], [3, 9, 18])}).fit().interval(method="profile")
    )

    def binomial(k, n):
        excess = lambda p: (
            2 * (stats.binom.logpmf(k, n, k / n) - stats.binom.logpmf(k, n, p)) - CHI2
        )
        return np.array([optimize.brentq(excess, k / n, end) for end in (1e-9, 1 - 1e-9)])

    assert_allclose(np.transpose(found["shares"]), [binomial(k, 30) for k in (3, 9, 18)], 1e-5)
    assert_allclose(found["ratio"], binomial(3, 21) / (1 - binomial(3, 21)), 1e-5)


def test_prediction_intervals_allow_for_a_small_sample(linear):
    expected = smf.ols("y ~ x", TABLE).fit().get_prediction(NEW).summary_frame()
    mean, low, high = linear.predict(NEW, "prediction")["y"]
    assert_allclose(mean, expected["mean"])
    assert_allclose(high - low, expected.obs_ci_upper - expected.obs_ci_lower, 0.02)


def test_confidence_intervals_follow_the_link(counts):
    expected = smf.poisson("k ~ x", TABLE).fit().get_prediction(NEW).summary_frame(alpha=0.1)
    found = counts.predict(NEW, "confidence", level=0.9)["k"]
    assert_allclose(np.transpose(found), expected[["predicted", "ci_lower", "ci_upper"]], 1e-6)
    assert counts.predict(NEW, "prediction")["k"].low.min() == 0


@pytest.mark.slow
def test_coverage():
    """Skewed data, 40 rows at a time. Variables hold them, so that the model compiles once."""
    rng, x = np.random.default_rng(1), np.linspace(-1, 1, 40)
    y, truth = pk.Variable(np.ones(40), trainable=False), {"a": 1.0, "b": 0.7, "shape": 2.0}

    def gamma(m, x):
        shape = m.param("shape", support=dist.positive)
        rate = shape / pk.exp(m.param("a") + m.param("b") * x)
        m.observe("y", dist.Gamma(shape, rate), y.value if len(x) == 40 else None)

    model, law = pk.Model(gamma, {"x": x}), lambda x: stats.gamma(2, scale=np.exp(1 + 0.7 * x) / 2)
    profiled, predicted = [], []
    for trial in range(200):
        y.assign(law(x).rvs(random_state=rng))
        fit = model.fit(init=truth)
        ends = fit.interval(method="profile")
        profiled += [ends[name].low < value < ends[name].high for name, value in truth.items()]
        if trial % 4 == 0:
            _, low, high = fit.predict({"x": x[::3]}, "prediction", seed=trial)["y"]
            predicted.append(law(x[::3]).cdf(high) - law(x[::3]).cdf(low))
    print(f"profile {np.mean(profiled):.3f}, prediction {np.mean(predicted):.3f}")
    assert 0.93 < np.mean(profiled) < 0.97
    assert 0.93 < np.mean(predicted) < 0.97


def test_comparisons(linear, counts):
    null = pk.regression("y ~ 1", TABLE).fit()
    expected = smf.ols("y ~ x", TABLE).fit().compare_lr_test(smf.ols("y ~ 1", TABLE).fit())
    assert_allclose(likelihood_ratio_test(linear, null), np.array(expected)[[0, 2, 1]])
    table = compare({"null": null, "line": linear}).to_frame()
    assert list(table.index) == ["line", "null"]
    assert_allclose(table.delta_aic, [0, null.aic - linear.aic])
    with pytest.raises(ValueError, match="different values"):
        compare(linear, counts)
    with pytest.raises(ValueError, match="different numbers"):
        compare(linear, dataclasses.replace(null, observations=3))


def test_residuals(linear):
    raw = TABLE.y - linear.predict()["y"]
    assert_allclose(linear.residuals("response")["y"], raw)
    assert_allclose(linear.residuals()["y"], raw / linear.params["(scale)"])
    k = np.random.default_rng(0).poisson(2, 2000)
    table = {"k": np.minimum(k, 4), "cut": k > 4}
    fit = pk.regression("k ~ 1", table, family="poisson", censored="cut").fit()
    assert stats.kstest(fit.residuals()["k"], "norm").pvalue > 0.01


@pytest.mark.slow
def test_labels_stay_text():
    odd = r"<script>$\undefined$"
    fit = pk.regression("y ~ g", {"g": [odd, "0a", odd, "0a"], "y": [1, 2, 4, 3]}).fit()
    assert "<script>" not in fit.summary()._repr_html_()
    assert f"g[T.{odd}]" in fit.summary().to_frame().index
    rows = str(fit.summary()).splitlines()
    assert len(rows[3]) == len(rows[5]) == len(rows[6])
    for kind, count in [(None, 3), ("profile", 3), ("qq", 1)]:
        figure = fit.plot(kind)
        figure.canvas.draw()
        assert len(figure.axes) == count
    matplotlib.pyplot.close("all")


def test_a_fit_without_its_model(linear):
    bare = dataclasses.replace(linear, model=None)
    assert str(bare.summary()) == str(linear.summary())
    assert len(bare.plot().axes) == 1
    with pytest.raises(ValueError, match="needs the model"):
        bare.predict(NEW)


def test_draws_from_the_normal_approximation(counts):
    draws = counts.sample(seed=0).draws["x"]
    assert_allclose([draws.mean(), draws.std()], [counts.params["x"], counts.stderr["x"]], 0.05)


@pytest.mark.parametrize("columns", [7, 8, 29, 30])
def test_prediction_intervals_whatever_the_number_of_parameters(columns, tmp_path):
    rng = np.random.default_rng(0)
    table = {f"x{i}": rng.normal(size=2000) for i in range(columns)}
    fit = pk.regression("y ~ .", table | {"y": rng.poisson(50, 2000)}, family="poisson").fit()
    centre = {key: [0.0] for key in table}
    pk.save(tmp_path / "fit.pk", fit)
    for each in (fit, pk.load(tmp_path / "fit.pk")):
        found = each.predict(centre, interval="prediction")["y"]
        assert_allclose([found.low[0], found.high[0]], stats.poisson(50).interval(0.95), atol=1.5)


@pytest.mark.parametrize("family", ["ordinal", "categorical"])
def test_response_residuals_of_categories(family):
    y = np.repeat([0, 1, 2], [5, 3, 2])
    residuals = pk.regression("y ~ 1", {"y": y}, family=family).fit().residuals("response")["y"]
    assert_allclose(residuals, np.eye(3)[y] - [0.5, 0.3, 0.2], atol=1e-7)


def test_a_single_parameters_doubt_is_simulated_in_full():
    def level(m, y):
        m.observe("y", dist.Normal(m.param("a") + m.latent("none", dist.Bernoulli(probs=0.0))), y)

    _, *ends = pk.Model(level, {"y": [1.0, 2.0, 3.0, 6.0]}).fit().predict(None, "confidence")["y"]
    assert_allclose(np.array(ends)[:, 0], [3 - 0.98, 3 + 0.98], atol=0.02)


def test_a_probability_that_rounds_to_one_still_has_an_interval():
    def far(m, x, y):
        b = m.param("b")
        m.observe("y", dist.Bernoulli(logits=b * x), y)
        m.derived("p", pk.special.expit(150 * b), support=dist.unit_interval)

    # The slope is log(4 / 3), and within two standard errors of 0.
    fit = pk.Model(far, {"x": np.ones(175), "y": np.arange(175) < 100}).fit()
    mean, low, high = fit.predict({"x": [1.0, 150.0]}, "confidence")["y"]
    least = np.log(4 / 3) - 1.959964 * np.sqrt(1 / 100 + 1 / 75)
    assert mean[1] == high[1] == 1 and tuple(fit.interval()["p"]) == (0, 1)
    assert_allclose(np.log(low / (1 - low)) / [1, 150], least, atol=0.01)


def with_peak(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def choices():
    own = np.random.default_rng(1)
    table = pd.DataFrame({"x": own.normal(size=3000), "y": own.integers(8, size=3000)})
    table["w"] = own.integers(1, 3, 3000)
    fit = pk.regression("y ~ x", table, family="categorical", weights="w").fit()
    return fit, smf.mnlogit("y ~ x", table.loc[table.index.repeat(table.w)]).fit(disp=0)


def test_expected_information_goes_in_blocks_of_rows(choices, monkeypatch):
    fit, expected = choices
    monkeypatch.setattr(objective, "_MOST_TANGENTS", 2**16)
    found, peak = with_peak(lambda: fit.cov("expected"))
    assert_allclose(found, expected.cov_params(), 1e-6, 1e-12)
    assert peak < 6e6  # All the rows at once take nearly twice that.


def test_marginal_effects_take_a_few_outcomes_at_a_time(choices, monkeypatch):
    fit, expected = choices[0], choices[1].get_margeff()
    monkeypatch.setattr(evaluation, "CELLS", 2**15)
    found, peak = with_peak(fit.marginal_effects)
    assert_allclose(
        [found.estimate, found.stderr], [expected.margeff[0], expected.margeff_se[0]], 1e-5
    )
    assert peak < 3e6  # All of them at once take nearly twice that.


@pytest.mark.parametrize(
    "wrap",
    [
        lambda law: dist.Truncated(law, 0),
        lambda law: dist.Mixture([0.5, 0.5], [law, law]),
        lambda law: dist.Hurdle(law, probs=0),
    ],
)
def test_residuals_allow_for_censoring_inside_another_law(wrap):
    def model(m, y, late):
        base = dist.Exponential(m.param("rate", support=dist.positive))
        m.observe("y", wrap(dist.Censored(base, right=late)), y)

    y = stats.expon.ppf((np.arange(400) + 0.5) / 400)
    fit = pk.Model(model, {"y": y.clip(max=1), "late": y > 1}).fit(init={"rate": 1})
    levels, law = stats.norm.cdf(fit.residuals()["y"]), stats.expon(scale=1 / fit.params["rate"])
    assert_allclose(levels[y <= 1], law.cdf(y[y <= 1]))
    assert stats.kstest(levels[y > 1], stats.uniform(law.cdf(1), law.sf(1)).cdf).pvalue > 0.01


def test_residuals_of_angles_go_the_short_way_round():
    def model(m, y):
        m.observe("y", dist.VonMises(m.param("loc", init=3.0), 4), y)

    turns = np.array([-0.4, -0.1, 0.1, 0.4])
    fit = pk.Model(model, {"y": np.angle(np.exp(1j * (3 + turns)))}).fit(init={"loc": 3})
    assert_allclose(fit.residuals("response")["y"], turns, 1e-6)
    assert_allclose(fit.residuals()["y"], stats.norm.ppf(stats.vonmises.cdf(turns, 4)), 1e-6)

import numpy as np
import pytest
import scipy.optimize

import probkit as pk
from probkit import distributions as dist
from probkit.infer.fitting.kinked import kinked_effects

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=2000)
Y = 1 + 2 * X + 0.5 * RANDOM.laplace(size=2000)


def laplace_line(m, x, y):
    scale = m.param("scale", support=dist.positive)
    m.observe("y", dist.Laplace(m.param("a") + m.param("b") * x, scale), y)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("units", [1.0, 1e5])
def test_laplace_errors_give_least_absolute_deviations(units):
    fit = pk.Model(laplace_line, {"x": units * X, "y": Y}).fit()
    design = np.column_stack([np.ones(2000), X])
    dual = scipy.optimize.linprog(-Y, A_eq=design.T, b_eq=[0, 0], bounds=(-1, 1))
    assert fit.converged
    found = [fit.params["a"], units * fit.params["b"], fit.params["scale"]]
    np.testing.assert_allclose(found, [*-dual.eqlin.marginals, -dual.fun / 2000], rtol=1e-6)
    errors = [fit.stderr["a"], units * fit.stderr["b"], fit.stderr["scale"]]
    np.testing.assert_allclose(errors, 0.5 / np.sqrt(2000), rtol=0.2)  # The Fisher information's.


@pytest.mark.filterwarnings("error")
def test_any_median_of_an_even_number_of_rows_will_do():
    fit = pk.fit_distribution(dist.Laplace, Y[:100])
    low, high = np.sort(Y[:100])[49:51]
    assert fit.converged
    assert low - 1e-9 <= fit.params["loc"] <= high + 1e-9


@pytest.mark.parametrize("first", [0, 300, 600])
@pytest.mark.parametrize("mean", [lambda a, b: a + b, lambda a, b: a * b])
def test_kinks_do_not_hide_a_ridge(mean, first):
    def model(m, y):
        m.observe("y", dist.Laplace(mean(m.param("a", init=1.0), m.param("b", init=2.0)), 1.0), y)

    with pytest.warns(pk.FitWarning, match="not identified"):
        fit = pk.Model(model, {"y": Y[first : first + 201]}).fit()
    assert np.isnan([fit.stderr["a"], fit.stderr["b"]]).all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_ridge_is_seen_among_few_rows_with_ties(seed):
    def model(m, x, y):
        slope = m.param("a", init=1.0) * pk.exp(m.param("b", init=0.2))
        scale = m.param("s", support=dist.positive)
        m.observe("y", dist.Laplace(m.param("c") + slope * x, scale), y)

    x, noise = np.random.default_rng(seed).normal(size=(2, 40))
    with pytest.warns(pk.FitWarning):
        fit = pk.Model(model, {"x": x, "y": np.round(1 + 2 * x.clip(0) + noise)}).fit(init={"a": 1})
    assert not fit.converged and np.isnan([fit.stderr["a"], fit.stderr["b"]]).all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [10, 12, 20])
def test_a_short_broken_stick_that_peaks_at_a_row_is_no_ridge(seed):
    def model(m, x, y):
        mean = m.param("a") + m.param("b") * pk.maximum(x - m.param("k"), 0)
        m.observe("y", dist.Normal(mean, m.param("s", support=dist.positive)), y)

    x, noise = np.random.default_rng(seed).normal(size=(2, 80))
    y = 1 + 2 * x.clip(0) + noise
    fit = pk.Model(model, {"x": x, "y": y}).fit()
    knot, (a, b) = fit.params["k"], fit.estimates[:2]
    assert fit.converged and abs(x - knot).min() < 1e-9
    slopes = np.column_stack([np.ones(80), (x - knot).clip(0), -b * (x > knot)])
    np.testing.assert_allclose([a, b], np.linalg.lstsq(slopes[:, :2], y)[0], 1e-6)
    smooth = fit.params["s"] * np.sqrt(np.diag(np.linalg.inv(slopes.T @ slopes)))
    np.testing.assert_allclose(fit.errors[:3], smooth, 0.5)  # Gauss-Newton's, which miss the kink.


@pytest.mark.slow
def test_laplace_errors_with_a_coefficient_for_each_of_many_levels():
    def model(m, x, g, y):
        mean = m.param("b") * x + m.param("e", by="g")[g]
        m.observe("y", dist.Laplace(mean, m.param("s", support=dist.positive)), y)

    rng = np.random.default_rng(0)
    x, g = rng.normal(size=(2000, 40))[:, 0], np.arange(2000) % 40
    fit = pk.Model(model, {"x": x, "g": g, "y": x + rng.laplace(size=2000)}).fit()
    assert fit.converged
    np.testing.assert_allclose(fit.stderr["b"], 2000**-0.5, rtol=0.2)
    np.testing.assert_allclose(np.median(fit.stderr["e"]), 50**-0.5, rtol=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("levels", "rows", "q"), [(25, 600, 0.1), (80, 1200, 0.5)])
def test_quantiles_of_many_small_groups_with_ties(levels, rows, q):
    rng = np.random.default_rng(0)
    g = rng.integers(0, levels, rows)
    y = np.round(rng.normal(g / 5, 3))
    design = np.column_stack([np.ones(rows), np.eye(levels)[g][:, 1:], rng.normal(size=rows)])

    def quantile(m, design, y):
        r, s = y - design @ m.param("b", shape=levels + 1), m.param("s", support=dist.positive)
        m.factor("check", -pk.maximum(q * r, (q - 1) * r) / s - pk.log(s))

    fit = pk.Model(quantile, {"design": design, "y": y}).fit()
    # For normal errors, the best scale over their density at the quantile is their variance.
    expected = 3 * np.sqrt(np.diag(np.linalg.inv(design.T @ design)))
    assert fit.converged and 0.6 < np.median(fit.stderr["b"] / expected) < 1.5


@pytest.mark.slow
def test_a_quantile_with_few_rows_beyond_it_is_identified_but_has_no_errors():
    def quantile(m, design, y):
        r, s = y - design @ m.param("b", shape=2), m.param("s", support=dist.positive)
        m.factor("check", -pk.maximum(0.99 * r, -0.01 * r) / s - pk.log(s))

    x, noise = np.random.default_rng(0).normal(size=(2, 50))
    design, y = np.column_stack([np.ones(50), x]), 1 + x + noise
    with pytest.warns(pk.FitWarning, match="few rows beyond it"):
        fit = pk.Model(quantile, {"design": design, "y": y}).fit()
    dual = scipy.optimize.linprog(-y, A_eq=design.T, b_eq=[0, 0], bounds=(-0.01, 0.99))
    np.testing.assert_allclose(fit.params["b"], -dual.eqlin.marginals, 1e-6)
    assert np.isnan(fit.stderr["b"]).all()


def test_a_kink_is_found_where_hessians_are_costly(monkeypatch):
    def model(m, x, y):
        m.observe("y", dist.Laplace(x @ m.param("b", shape=3), 1.0), y)

    rng = np.random.default_rng(0)
    table = {"x": rng.normal(size=(501, 3)), "y": rng.laplace(size=501)}
    expected = pk.Model(model, table).fit()
    monkeypatch.setattr("probkit.infer.fitting.objective.CELLS", 1000)
    found = pk.Model(model, table).fit()
    assert found.converged
    np.testing.assert_allclose(found.estimates, expected.estimates, atol=1e-6)


def growth_with_a_hinge(seed):
    rng, (g, t) = np.random.default_rng(seed), np.divmod(np.arange(150), 10)
    mean = rng.normal(size=15)[g] + rng.normal(1, 0.2, 15)[g] * np.maximum(t - 5, 0)
    return {"g": g, "t": 1.0 * t, "y": mean + rng.normal(size=150)}


def test_a_mixed_broken_stick_may_peak_at_a_kink():
    def stick(m, g, t, y):
        own = m.latent("own", dist.Normal(0, m.param("spread", support=dist.positive)), by="g")
        hinge = m.param("slope") * pk.maximum(t - m.param("knot", init=4.4), 0)
        noise = m.param("noise", support=dist.positive)
        m.observe("y", dist.Normal(m.param("base") + own[g] + hinge, noise), y)

    g, t, y = (data := growth_with_a_hinge(0)).values()
    fit = pk.Model(stick, data).fit()
    p = fit.params
    assert fit.converged and p["knot"] == pytest.approx(5, abs=1e-9)
    weights = np.linalg.inv(p["noise"] ** 2 * np.eye(150) + p["spread"] ** 2 * (g[:, None] == g))

    def least_squares(knot):
        x = np.c_[np.ones(150), np.maximum(t - knot, 0)]
        best = np.linalg.solve(x.T @ weights @ x, x.T @ weights @ y)
        return best, (y - x @ best) @ weights @ (y - x @ best)

    best, least = least_squares(5)
    np.testing.assert_allclose([p["base"], p["slope"]], best, atol=1e-3)
    # Two standard errors each way span what a likelihood-ratio test accepts.
    accepted = [c for c in np.arange(4, 6, 0.01) if least_squares(c)[1] < least + 4]
    np.testing.assert_allclose(4 * fit.stderr["knot"], np.ptp(accepted), 0.15)


@pytest.mark.slow
def test_random_effects_that_meet_a_kink_are_named():
    def robust(m, g, y):
        own = m.latent("own", dist.Normal(0, m.param("spread", support=dist.positive)), by="g")
        m.observe("y", dist.Laplace(own[g], 0.5), y)

    with pytest.warns(pk.FitWarning, match="'own' can meet a kink"):
        assert not pk.Model(robust, {"g": np.arange(20) // 5, "y": Y[:20]}).fit().converged


def with_wide_tails(centre, scale=0.5):
    return dist.Mixture([0.5, 0.5], [dist.Normal(centre, 2.0), dist.Laplace(centre, scale)])


@pytest.mark.parametrize(
    ("law", "named"),
    [
        (with_wide_tails, ["u"]),
        (lambda u: dist.Truncated(dist.Laplace(u, 1.0), low=-5.0), ["u"]),
        (lambda u: with_wide_tails(0.0, pk.exp(u)), []),
    ],
)
def test_a_kink_is_seen_inside_other_distributions_but_not_in_a_scale(law, named):
    def model(m, y):
        m.observe("y", law(m.latent("u", dist.Normal(m.param("a"), 1))), y)

    assert kinked_effects(pk.Model(model, {"y": [1.0, 2.0]}).source().objective) == named


@pytest.mark.slow
def test_a_kink_that_leaves_no_start_is_named():
    def robust(m, g, y):
        own = m.latent("own", dist.Normal(m.param("a"), 1), by="g")
        m.observe("y", with_wide_tails(own[g]), y)

    with pytest.raises(ValueError, match=r"no mode at any start.*'own' can meet a kink"):
        pk.Model(robust, {"g": np.arange(600) // 15, "y": Y[:600]}).fit()


@pytest.mark.parametrize("first", [1.0, -11.0])
@pytest.mark.parametrize("hinge", [lambda d: pk.maximum(d, 0), lambda d: pk.where(d > 0, d, 0)])
def test_a_knot_below_all_the_data_is_a_ridge_and_no_separation(hinge, first):
    def model(m, x, y):
        m.observe("y", dist.Normal(m.param("a") + m.param("b") * hinge(x - m.param("c")), 0.3), y)

    x = np.linspace(0, 9, 30)
    y = 2 * np.sqrt(1 + x)
    with pytest.warns(pk.FitWarning, match="not identified in 'a' and 'c':") as caught:
        fit = pk.Model(model, {"x": first + x, "y": y}).fit(
            init={"a": 2.0, "b": 0.5, "c": first - 0.1}
        )
    assert len(caught) == 1
    line = [np.polyfit(x, y, 1)[0], 0.3 / np.sqrt(30 * x.var())]
    np.testing.assert_allclose([fit.params["b"], fit.stderr["b"]], line, 1e-6)

"""The Laplace approximation, against dense linear algebra."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, stats

import probkit as pk
from probkit import distributions as dist
from probkit.infer.fitting.cholesky import Elimination, Factorisation
from probkit.infer.fitting.colouring import Colouring

pytestmark = pytest.mark.filterwarnings("error::probkit.FitWarning")


def structured(kind, size=400):
    """A positive definite matrix with a pattern that random effects give."""
    rng, i = np.random.default_rng(0), np.arange(size)
    rows, columns = {
        "independent": (i, i),
        "pairs": (i, i ^ 1),
        "chain": (i[1:], i[:-1]),
        "nested": (i[20:], i[20:] % 20),
        "crossed": (rng.integers(60, size, 2000), rng.integers(0, 60, 2000)),
        "graph": (rng.integers(0, size, 600), rng.integers(0, size, 600)),
    }[kind]
    matrix = sparse.coo_array((rng.normal(size=len(rows)), (rows, columns)), (size, size)).toarray()
    matrix += matrix.T
    return matrix + np.diag(abs(matrix).sum(axis=1) + 0.1)


@pytest.mark.parametrize("kind", ["independent", "pairs", "chain", "nested", "crossed", "graph"])
def test_sparse_algebra(kind):
    matrix = structured(kind)
    size, strata = len(matrix), np.zeros(len(matrix), int)
    keys = np.flatnonzero(matrix)
    colouring = Colouring(keys, strata)
    assert_allclose(colouring.read(matrix.__rmatmul__), matrix.flat[keys])
    assert kind in ("crossed", "graph", "nested") or len(colouring.batches) * colouring.width <= 4
    factor, inverse = (
        Factorisation(Elimination(keys, size), matrix.flat[keys]),
        np.linalg.inv(matrix),
    )
    root = factor.root_times(np.eye(size))
    assert_allclose(factor.log_determinant, np.linalg.slogdet(matrix)[1])
    assert_allclose(factor.inverse(), inverse.flat[keys], atol=1e-13)
    assert_allclose([factor.solve(np.eye(size)), root @ root.T], [inverse] * 2, atol=1e-13)


def grouped(count=300):
    rng = np.random.default_rng(1)
    a, b, x = rng.integers(0, 12, count), rng.integers(0, 15, count), rng.normal(size=count)
    y = (
        5
        + x
        + rng.normal(size=12)[a]
        + rng.normal(size=15)[b]
        + rng.normal(size=(12, 15))[a, b] / 2
    )
    y += x * rng.normal(size=12)[a]
    return pd.DataFrame({"a": a + 101, "b": b.astype(str), "x": x, "y": y + rng.normal(size=count)})


@pytest.mark.parametrize("terms", ["(1 | a) + (1 | b)", "(1 | a/b)", "(1 + x || a)"])
def test_linear_mixed_models_are_exact(terms):
    table = grouped()
    fit = pk.regression(f"y ~ x + {terms}", table).fit()
    a, b = (np.equal.outer(*[table[name].to_numpy()] * 2) for name in "ab")
    second = b if "+ (" in terms else a & b if "/" in terms else a * np.outer(table.x, table.x)

    def log_likelihood(p):
        covariance = p[2] ** 2 * np.eye(len(table)) + p[3] ** 2 * a + p[4] ** 2 * second
        residual = (table.y - p[0] - p[1] * table.x).to_numpy()
        quadratic = residual @ np.linalg.solve(covariance, residual)
        return -(quadratic + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2

    estimates = fit.estimates[fit.entries(None, "param")]
    assert_allclose(fit.log_likelihood, log_likelihood(estimates), 1e-11)
    for step in 0.01 * fit.root.T:  # A maximum, with the curvature that the errors claim.
        falls = [fit.log_likelihood - log_likelihood(estimates + s * step) for s in (1, -1)]
        assert_allclose(falls, 0.01**2 / 2, 0.02)


def test_modes_errors_and_new_levels():
    def model(m, a, y):
        effect = m.latent("effect", dist.Normal(m.param("mean"), 1.5), by="a")
        m.derived("gap", effect[0] - effect[1])
        m.observe("y", dist.Normal(effect[a], 2.0), y)

    table = grouped()
    fit, groups = pk.Model(model, table).fit(), table.groupby("a").y
    precision = np.diag([*(groups.size() / 4 + 1 / 1.5**2), 12 / 1.5**2])
    precision[-1, :-1] = precision[:-1, -1] = -1 / 1.5**2
    covariance = np.linalg.inv(precision)
    modes = covariance @ [*groups.sum() / 4, 0]
    assert fit.levels["effect"] == tuple(range(101, 113))
    assert_allclose(fit.params["effect"], modes[:-1])
    assert_allclose(fit.stderr["effect"], np.sqrt(covariance.diagonal()[:-1]), 1e-6)
    assert_allclose(fit.stderr["gap"] ** 2, [1, -1] @ covariance[:2, :2] @ [1, -1], 1e-6)
    assert "effect[112]" in str(fit.summary(effects=True))
    for interval, noise in [("confidence", 0), ("prediction", 4)]:
        mean, low, high = fit.predict({"a": [103, 999]}, interval)["y"]
        assert_allclose(mean, modes[[2, -1]])
        variance = covariance.diagonal()[[2, -1]] + [0, 1.5**2] + noise
        assert_allclose(high - low, 2 * 1.96 * np.sqrt(variance), 0.08)
    with pytest.raises(ValueError, match="coupled"):
        fit.cov("robust")


@pytest.mark.slow
def test_a_latent_series_with_counts():
    def model(m, y):
        level = m.latent("level", dist.Normal(0, 30), shape=len(y))
        step = m.param("step", support=dist.positive)
        m.factor("walk", dist.Normal(level[:-1], step).log_prob(level[1:]))
        m.observe("y", dist.Poisson(log_rate=level), y)

    rng, count = np.random.default_rng(0), 150
    y = rng.poisson(np.exp(2 + np.cumsum(rng.normal(0, 0.15, count))))
    change = np.diff(np.eye(count), axis=0)

    def loss(step):
        prior, u = change.T @ change / step**2 + np.eye(count) / 900, np.log(y + 1.0)
        for _ in range(12):
            u += np.linalg.solve(prior + np.diag(np.exp(u)), y - np.exp(u) - prior @ u)
        joint = stats.poisson.logpmf(y, np.exp(u)).sum() + stats.norm.logpdf(u, 0, 30).sum()
        joint += stats.norm.logpdf(np.diff(u), 0, step).sum()
        return np.linalg.slogdet((prior + np.diag(np.exp(u))) / (2 * np.pi))[1] / 2 - joint

    fit = pk.Model(model, {"y": y}).fit()
    expected = optimize.minimize_scalar(loss, bracket=(0.1, 0.2))
    assert_allclose([fit.params["step"], -fit.log_likelihood], [expected.x, expected.fun], 1e-6)


def test_a_positive_latent_is_integrated_with_its_jacobian():
    def model(m, y):
        rate = m.latent(
            "rate", dist.Gamma(30.0, 30 / m.param("mean", support=dist.positive)), shape=5
        )
        m.observe("y", dist.Poisson(rate), y)

    y = np.array([31, 52, 44, 60, 38])
    fit = pk.Model(model, {"y": y}).fit()
    assert_allclose(fit.params["mean"], 45, 1e-6)
    assert_allclose(fit.log_likelihood, stats.nbinom.logpmf(y, 30, 30 / 75).sum(), atol=0.01)


def test_a_variance_at_zero_is_named():
    table = {"g": np.repeat(np.arange(6), 4), "y": np.tile([1.0, 2, 4, 7], 6)}
    with pytest.warns(pk.FitWarning, match=r"boundary of the support of '\(sd Intercept \| g\)',"):
        fit = pk.regression("y ~ 1 + (1 | g)", table).fit()
    assert_allclose(fit.stderr["Intercept"], table["y"].std() / np.sqrt(24), 1e-4)
    low, high = fit.interval(method="profile", names=["(sd Intercept | g)"])["(sd Intercept | g)"]
    assert low == 0
    assert 0.5 < high < 2


def test_an_effect_can_be_looked_up_inside_a_scan():
    def model(m, g, y):
        own = m.latent("own", dist.Normal(), by="g")
        picked = pk.scan(lambda carry, i: (carry, own[i]), 0.0, g)[1]
        m.observe("y", dist.Normal(m.param("mean") + picked), y)

    fit = pk.Model(model, {"g": list("abcabcabc"), "y": np.arange(9.0)}).fit()
    assert fit.params["mean"] == pytest.approx(4)
    assert fit.stderr["mean"] == pytest.approx(np.sqrt(1 / 3 + 1 / 9))

"""Variational inference, where the nearest normal is known."""

import numpy as np
import pytest

import probkit as pk
from probkit import distributions as dist
from probkit.infer.results.approximated import normal_posterior

pytestmark = pytest.mark.filterwarnings("error::probkit.SamplingWarning")
MEAN, SCALE = np.array([3.0, -200.0, 0.01]), np.array([1.0, 50.0, 0.001])
CORRELATION = np.array([[1, 0.98, -0.5], [0.98, 1, -0.5], [-0.5, -0.5, 1]])
COVARIANCE = CORRELATION * np.outer(SCALE, SCALE)


@pytest.fixture(scope="module")
def normal():
    return pk.Model(
        lambda m: m.param("x", dist.MultivariateNormal(MEAN, covariance=COVARIANCE)), {}
    )


def test_full_rank_recovers_a_correlated_normal(normal):
    posterior = normal.variational(seed=0)
    z = (posterior.draws["x"][0] - MEAN) / SCALE
    np.testing.assert_allclose(z.mean(axis=0), 0, atol=0.06)
    np.testing.assert_allclose(np.cov(z.T), CORRELATION, atol=0.07)
    assert posterior.stats["elbo"] == pytest.approx(0, abs=1e-4)  # Minus the KL divergence.
    assert posterior.stats["converged"] and posterior.pareto_k < 0.5
    assert "Pareto k" in str(posterior.summary())


def test_mean_field_finds_the_conditional_scales_and_says_that_they_are_poor(normal):
    with pytest.warns(pk.SamplingWarning, match="Pareto k.*full_rank"):
        x = normal.variational(family="mean_field", seed=0).draws["x"][0]
    conditional = np.diag(np.linalg.inv(COVARIANCE)) ** -0.5
    np.testing.assert_allclose((x.mean(axis=0) - MEAN) / conditional, 0, atol=0.06)
    np.testing.assert_allclose(x.std(axis=0), conditional, rtol=0.04)


def test_a_skewed_posterior_gets_the_nearest_normal():
    # For the log of a Gamma(a, 1), that has variance 1 / a and mean log(a) - 1 / (2a).
    model = pk.Model(lambda m: m.param("x", dist.Gamma(2.0, 1.0)), {})
    with pytest.warns(pk.SamplingWarning, match="poor"):  # Its left tail is exponential.
        logs = np.log(model.variational(seed=0).draws["x"])
    assert (logs.mean(), logs.var()) == pytest.approx((np.log(2) - 0.25, 0.5), abs=0.04)


def line(m, x, y):
    mean = m.param("a") + m.param("b") * x
    m.observe("y", dist.Normal(mean, m.param("scale", dist.HalfCauchy(1))), y)


@pytest.mark.parametrize(("batch_size", "shift"), [(None, 1e6), (128, 5.0)])
def test_a_regression_matches_least_squares(batch_size, shift):
    x, noise = np.random.default_rng(0).normal(size=(2, 3000))
    y = 10 + 2 * x + 3 * noise
    (slope, _), covariance = np.polyfit(x, y, 1, cov=True)
    model = pk.Model(line, {"x": x + shift, "y": y})
    b = model.variational(batch_size=batch_size, seed=0).draws["b"]
    assert (b.mean() - slope) / covariance[0, 0] ** 0.5 == pytest.approx(0, abs=0.07)
    assert b.var() == pytest.approx(covariance[0, 0], rel=0.1)


@pytest.mark.slow
def test_an_improper_posterior_does_not_converge():
    model = pk.Model(lambda m: m.factor("edge", pk.special.log_expit(2 * m.param("x"))), {})
    with pytest.warns(pk.SamplingWarning, match="not converged.*improper.*'x'"):
        assert not model.variational(seed=0).stats["converged"]


def test_a_given_normal_is_judged_too(normal):
    factor = np.linalg.cholesky(COVARIANCE)
    assert normal_posterior(normal, MEAN, factor, seed=0).stats["elbo"] == pytest.approx(0)
    with pytest.warns(pk.SamplingWarning, match="Pareto k"):
        normal_posterior(normal, MEAN, factor / 5, seed=0)


def test_bad_input(normal):
    def walk(m, y):
        m.observe("y", dist.Normal(m.param("pull") * y[:-1], 1), y[1:])

    def impossible(m, y):
        m.observe("y", dist.Normal(0, -pk.exp(m.param("x"))), y)

    data = {"y": np.arange(9.0)}
    with pytest.raises(ValueError, match="family"):
        normal.variational(family="flow")
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        normal.variational(batch_size=0)
    with pytest.raises(ValueError, match="batch_size.*coupled"):
        pk.Model(walk, data).variational(batch_size=3)
    with pytest.raises(ValueError, match="finite.*'y'"):
        pk.Model(impossible, data).variational()

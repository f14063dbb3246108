import numpy as np
import pytest
from scipy import stats

import probkit as pk
from probkit import curvature
from probkit import distributions as dist
from tests.curvature.models import Network, normal

X = normal(30, 3)
Y = X @ [1.0, -2.0, 0.5] + 0.5 * normal(30, seed=2)
COV = np.linalg.inv(X.T @ X / 0.25 + 2 * np.eye(3))
MODE = COV @ X.T @ Y / 0.25


def linear(kind, prior_precision=2.0):
    w = pk.Variable(MODE)
    return curvature.Laplace(kind(lambda x: dist.Normal(x @ w, 0.5), [w], X, Y), prior_precision)


@pytest.mark.parametrize("kind", ["Hessian", "GGN", "Fisher", "KFAC", "EKFAC"])
def test_exact_for_a_linear_model(kind):
    posterior = linear(getattr(curvature, kind))
    np.testing.assert_allclose(posterior.covariance(), COV, atol=1e-12)
    evidence = stats.multivariate_normal(cov=X @ X.T / 2 + 0.25 * np.eye(30)).logpdf(Y)
    assert posterior.log_evidence() == pytest.approx(evidence)


@pytest.mark.slow
def test_predictions_and_draws():
    posterior, x = linear(curvature.KFAC), 5 * normal(4, 3, seed=3)
    found = posterior.predict(x, level=0.8, seed=0)
    spread = np.sqrt(np.diag(x @ COV @ x.T))
    np.testing.assert_allclose(found.mean, x @ MODE)
    np.testing.assert_allclose(found.stddev, spread, rtol=0.1)
    np.testing.assert_allclose(found.high - found.low, 2.563 * spread, rtol=0.15)
    width = found.observed_high - found.observed_low
    np.testing.assert_allclose(width, 2.563 * np.hypot(spread, 0.5), rtol=0.15)
    draws = posterior.sample(1000, seed=0).numpy()
    np.testing.assert_allclose(draws.var(axis=0), np.diag(COV), rtol=0.2)


def test_the_prior_precision_maximises_the_evidence():
    posterior = linear(curvature.Fisher, None)
    best = posterior.prior_precision
    assert posterior.log_evidence() > max(map(posterior.log_evidence, [0.99 * best, 1.01 * best]))


@pytest.mark.parametrize("likelihood", ["categorical", "beta"])
def test_predictions_stay_in_the_support(likelihood):
    net = Network(likelihood)
    posterior = curvature.Laplace(curvature.KFAC(net, net.variables, X[:, :2]), 0.5)
    found = posterior.predict(X[:5, :2], draws=100, seed=0)
    assert ((found.low >= 0) & (found.low < found.mean) & (found.high <= 1)).all()
    with pytest.raises(ValueError, match="with y"):
        posterior.log_evidence()


def test_low_rank_keeps_the_prior_elsewhere():
    w = pk.Variable(np.ones(3))
    hessian = curvature.Hessian.of(lambda: pk.sum(np.array([1.0, 9, 4]) * w**2) / 2, [w])
    covariance = curvature.Laplace(hessian, 1.0, rank=2).covariance()
    np.testing.assert_allclose(covariance, np.diag([1, 0.1, 0.2]), atol=1e-12)

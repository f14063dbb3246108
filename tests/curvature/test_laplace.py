import warnings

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


@pytest.mark.parametrize(("prior", "variance"), [(4.0, 1 / 3), (0.5, 2.0)])
def test_negative_curvature_counts_while_the_prior_outweighs_it(prior, variance):
    w = pk.Variable([0.0, 0.0])
    hessian = curvature.Hessian.of(lambda: (1e6 * w[0] ** 2 - w[1] ** 2) / 2, [w])
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert curvature.Laplace(hessian, prior).covariance()[1, 1] == pytest.approx(variance)
    assert len(said) == (prior < 1)


@pytest.mark.parametrize("kind", ["Fisher", "KFAC", "EKFAC"])
def test_a_prior_for_each_variable(kind):
    layer, gain, shift = pk.nn.Dense(3, 2, dtype="float64", seed=0), *map(pk.Variable, (0.7, 0.1))
    predict = lambda x: dist.Categorical(logits=gain * pk.tanh(layer(x)) ** 2 + shift * x[:, :2])
    layers = curvature.LayerCollection()
    layers.register_generic(gain, shift, approx="full")
    variables = [*layer.variables, gain, shift]
    options = {} if kind == "Fisher" else {"layers": layers}
    operator = getattr(curvature, kind)(predict, variables, X, Y > 0, **options)
    priors, sizes = np.array([0.5, 3.0, 2.0, 0.1]), [6, 2, 1, 1]
    posterior, diagonal = curvature.Laplace(operator, priors), np.repeat(priors, sizes)
    precision, mean = 30 * operator.to_dense().numpy() + np.diag(diagonal), posterior.mean.numpy()
    covariance = np.linalg.inv(precision)
    np.testing.assert_allclose(posterior.covariance(), covariance, atol=1e-11)
    twice = diagonal @ mean**2 + np.linalg.slogdet(precision)[1] - np.log(diagonal).sum()
    assert posterior.log_evidence() == pytest.approx(operator.log_likelihood() - twice / 2)
    slopes = np.add.reduceat(1 / diagonal - mean**2 - np.diag(covariance), [0, 6, 8, 9]) / 2
    np.testing.assert_allclose(pk.grad(posterior.log_evidence)(priors), slopes)


@pytest.mark.parametrize(
    "method",
    [
        lambda h: h.trace(),
        lambda h: h.solve(np.ones(2))[0],
        lambda h: h.eigh(1)[0][0],
        lambda h: h.to_dense()[0, 0],
        lambda h: curvature.Laplace(h, 1.0).log_evidence(),
    ],
)
def test_no_derivative_is_lost_in_an_operator(method):
    w = pk.Variable([1.0, 2.0])
    hessian = lambda c: curvature.Hessian.of(lambda: c**2 * pk.sum(w * w), [w])
    assert pk.grad(lambda c: (hessian(c) @ np.ones(2))[0])(3.0) == 12
    with pytest.raises(TypeError, match="no derivative"):
        pk.grad(lambda c: method(hessian(c)))(3.0)


def test_a_rank_that_was_not_asked_for_warns(monkeypatch):
    monkeypatch.setattr(curvature.laplace, "EXACT_LIMIT", 2)
    monkeypatch.setattr(curvature.laplace, "_RANK", 2)
    w = pk.Variable(np.ones(3))
    with pytest.warns(RuntimeWarning, match="top 2 eigenpairs"):
        curvature.Laplace(curvature.Hessian.of(lambda: pk.sum(w**2), [w]), 1.0)


def test_a_posterior_stays_as_it_was_when_its_operator_takes_more_rows():
    posterior = linear(curvature.KFAC)
    posterior.operator.update(X * [9, 1, 0], Y)
    np.testing.assert_allclose(posterior.covariance(), COV, atol=1e-12)

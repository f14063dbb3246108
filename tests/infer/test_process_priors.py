"""Series and fields as priors, against the dense normal distributions that they are."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special, stats

import probkit as pk
from probkit import distributions as dist
from probkit.infer.fitting.colouring import Colouring

SIDE = 5
COUNT = SIDE * SIDE
LATTICE = [
    (i, j) for i in range(COUNT) for j in (i + 1, i + SIDE) if j < COUNT and (j - i > 1 or j % SIDE)
]
PRIORS = {
    "walk": lambda scale: dist.RandomWalk(scale),
    "one lag": lambda scale: dist.Autoregressive(0.7, scale),
    "two lags": lambda scale: dist.Autoregressive([0.9, -0.3], scale),
    "field": lambda scale: dist.ICAR(edges=LATTICE, scale=scale),
}
each_prior = pytest.mark.parametrize("name", PRIORS)


def noisy(name, truth, hyperprior=None):
    """A model, its marginal log likelihood, and the unit covariance of its effects."""
    unit = PRIORS[name](1.0).sized((COUNT,))
    covariance, rng = unit.covariance().numpy(), np.random.default_rng(0)
    y = truth * unit.sample(seed=1).numpy() + rng.normal(size=COUNT)

    def model(m, place, y):
        scale = m.param("scale", hyperprior, support=dist.positive)
        m.observe("y", dist.Normal(m.latent("own", PRIORS[name](scale), by="place")[place], 1), y)

    marginal = lambda s: stats.multivariate_normal(cov=s * s * covariance + np.eye(COUNT)).logpdf(y)
    return pk.Model(model, {"place": np.arange(COUNT) + 1990, "y": y}), marginal


@each_prior
def test_a_fit_integrates_them_out(name):
    model, marginal = noisy(name, 2.0)
    fit, best = model.fit(), optimize.minimize_scalar(lambda s: -marginal(s), (1, 2))
    assert fit.converged
    assert_allclose([fit.params["scale"], fit.log_likelihood], [abs(best.x), -best.fun], rtol=1e-5)
    assert model.simulate({"scale": 1.0}, draws=3, seed=0)["own"].shape == (3, COUNT)


@pytest.mark.slow
@each_prior
def test_their_funnels_are_removed(name):
    model, marginal = noisy(name, 0.1, dist.HalfNormal(1))
    draws = model.sample(chains=2, draws=1500, seed=0).draws["scale"]  # A divergence would warn.
    grid = np.linspace(0.002, 2.5, 400)
    weights = special.softmax([marginal(s) - s * s / 2 for s in grid])
    assert_allclose(draws.mean(), weights @ grid, rtol=0.1)


def test_an_irregular_pattern_takes_few_products():
    rng = np.random.default_rng(0)
    links = sparse.random_array((400, 400), density=0.005, rng=rng).toarray()
    links[0] = 1  # One variable meets all the others.
    matrix = links + links.T + np.eye(400)
    colouring = Colouring(np.flatnonzero(matrix), np.zeros(400, int))
    assert colouring.colours.max() < 20
    assert_allclose(colouring.read(lambda v: v @ matrix), matrix[matrix != 0])


def test_observed_series_take_their_length_from_the_data():
    y = dist.Autoregressive(0.6, 2.0, 60, loc=5).sample(seed=0).numpy()

    def series(m, y):
        rho, scale = (
            m.param("rho", support=dist.interval(-1, 1)),
            m.param("scale", support=dist.positive),
        )
        m.observe("y", dist.Autoregressive(rho, scale, loc=m.param("loc")), y)

    def loss(p):
        lags = abs(np.subtract.outer(range(60), range(60)))
        return -stats.multivariate_normal(
            [p[2]] * 60, p[1] ** 2 * p[0] ** lags / (1 - p[0] ** 2)
        ).logpdf(y)

    best = optimize.minimize(loss, [0.5, 2, 5], bounds=[(-0.9, 0.9), (1, 4), (0, 9)])
    assert_allclose(list(pk.Model(series, {"y": y}).fit().params.values()), best.x, rtol=1e-4)


@pytest.mark.slow
def test_a_hidden_chain_with_gaps_is_recovered():
    moves = np.array([[0.9, 0.1], [0.3, 0.7]])
    y = (
        dist.HiddenMarkov([0.5, 0.5], moves, dist.Poisson([2, 12]), 1500).sample(seed=0).numpy()
        * 1.0
    )
    y[::20] = np.nan

    def regimes(m, y):
        rates = m.param("rates", shape=2, support=dist.positive_ordered)
        transition = m.param("moves", shape=(2, 2), support=dist.simplex)
        m.observe("y", dist.HiddenMarkov([0.5, 0.5], transition, dist.Poisson(rates)), y)

    fit = pk.Model(regimes, {"y": y}).fit()
    assert_allclose(fit.params["rates"], [2, 12], rtol=0.06)
    assert_allclose(fit.params["moves"], moves, atol=0.06)


def test_priors_are_drawn_within_the_new_supports():
    def model(m, y):
        own = m.param("own", dist.Normal(0, 2), shape=4, support=dist.sum_to_zero)
        sizes = m.param("sizes", dist.Normal(0, 1), shape=4, support=dist.positive_ordered)
        m.observe("y", dist.Normal(own, sizes), y)

    drawn = pk.Model(model, {"y": np.ones(4)}).simulate(draws=4000, seed=0)
    assert_allclose(np.cov(drawn["own"].T), 4 * np.eye(4) - 1, atol=0.25)
    assert stats.kstest(drawn["sizes"][:, -1], lambda x: stats.halfnorm.cdf(x) ** 4).pvalue > 1e-3

"""Laws that are built on others, where the parts have edges, gaps, masses or constraints."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import probkit as pk
from probkit import distributions as dist

INF = np.inf
Affine, Chain = dist.bijectors.Affine, dist.bijectors.Chain


def angles(loc):
    return dist.Mixture([0.4, 0.6], [dist.VonMises(loc, 0.5), dist.VonMises(2.5, 1.0)])


def turns(x):
    """The density of each component's draws, times its weight."""
    pairs = (0.4, 0.5, 0.0), (0.6, 1.0, 2.5)
    return [w * stats.vonmises.pdf(x, k, loc) * (abs(x - loc) < np.pi) for w, k, loc in pairs]


def test_quantiles_and_draws_of_a_mixture_of_angles_move_with_their_own_turns():
    for method in (lambda d: d.quantile([0.02, 0.3, 0.97]), lambda d: d.sample(9, seed=0)):
        first, second = turns(method(angles(0.0)).numpy())
        slope = pk.grad(lambda loc, method=method: method(angles(loc)).sum())(0.0)
        assert_allclose(slope, np.sum(first / (first + second)))


def test_a_truncated_mixture_of_angles_has_the_density_of_its_draws():
    x, total = np.array([-1.5, 1.0, 3.5]), 0.4 * stats.vonmises.sf(-2, 0.5)
    total += 0.6 * stats.vonmises.cdf(4, 1, 2.5)
    assert_allclose(dist.Truncated(angles(0.0), -2, 4).prob(x), sum(turns(x)) / total)


def test_censoring_does_not_change_how_a_quantile_moves():
    law = lambda loc: dist.Mixture([0.3, 0.7], dist.Censored(dist.Normal(loc), right=[1, 1]))
    assert_allclose(pk.grad(lambda loc: law(loc).quantile(0.2))(0.0), 1)

"""Moments of truncated laws that have components, or a mass beside their density."""

from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import probkit as pk
from probkit import distributions as dist

INF = np.inf
HEAVY = dist.Mixture([0.7, 0.3], [dist.Normal(), dist.HalfCauchy()])
APART = dist.Mixture([0.3, 0.7], dist.Normal([0, 20], 1))


def normal(x):
    return np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


def heavy(x):
    return 0.7 * normal(x) + 0.3 * (x > 0) * 2 / np.pi / (1 + x * x)


def moments(density, cuts, zero=0.0):
    """The mean and variance of a density between the outer cuts, with a mass at zero."""
    total, first, second = (
        sum(integrate.quad(lambda x, k=k: x**k * density(x), *ends)[0] for ends in pairwise(cuts))
        for k in range(3)
    )
    mean = first / (total + zero)
    return mean, second / (total + zero) - mean**2


@pytest.mark.parametrize(
    ("law", "density", "cuts", "zero"),
    [
        (dist.Truncated(HEAVY, high=3), heavy, [-INF, 0, 3], 0),
        (dist.Truncated(HEAVY, high=-1), heavy, [-INF, -1], 0),
        (dist.Truncated(dist.Truncated(HEAVY, high=5), high=3), heavy, [-INF, 0, 3], 0),
        (
            dist.Truncated(dist.Transformed(HEAVY, dist.bijectors.Affine(0, -1)), low=-3),
            lambda x: heavy(-x),
            [-3, 0, INF],
            0,
        ),
        (
            dist.Truncated(APART, -1),
            lambda x: 0.3 * normal(x) + 0.7 * normal(x - 20),
            [-1, 9, 40],
            0,
        ),
        (
            dist.Truncated(dist.Hurdle(dist.Gamma(5.0), probs=0.3), high=8),
            lambda x: 0.7 * stats.gamma.pdf(x, 5),
            [0, 8],
            0.3,
        ),
    ],
)
def test_against_quadrature(law, density, cuts, zero):
    assert_allclose([law.mean(), law.variance()], moments(density, cuts, zero), 1e-8)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda a: dist.Normal(a, 2), lambda a: stats.norm(a, 2)),
        (lambda a: dist.StudentT(3, a, 2), lambda a: stats.t(3, a, 2)),
        (lambda a: dist.StudentT(a), stats.t),
        (lambda a: dist.LogNormal(a, 0.5), lambda a: stats.lognorm(0.5, scale=np.exp(a))),
        (lambda a: dist.Gamma(a, 0.5), lambda a: stats.gamma(a, scale=2)),
        (dist.Exponential, lambda a: stats.expon(scale=1 / a)),
        (lambda a: dist.Weibull(a, 2), lambda a: stats.weibull_min(a, scale=2)),
        (dist.Poisson, stats.poisson),
        (lambda a: dist.NegativeBinomial(a, 3), lambda a: stats.nbinom(3, 3 / (3 + a))),
    ],
)
@pytest.mark.parametrize("bounds", [(1, 3), (2.99, 3), (4, None)])
def test_a_closed_form_for_the_mean_and_its_slope(ours, theirs, bounds):
    def expected(a):
        law, (low, high) = theirs(a), bounds
        if hasattr(law.dist, "pmf"):
            counts = np.arange(np.ceil(low), (high or 200) + 1)
            return np.average(counts, weights=law.pmf(counts))
        x, weights = np.polynomial.legendre.leggauss(200)
        u = (x + 1) / 2  # With no upper bound, x = low / u**4 leaves a smooth integrand.
        x, slope = (low + (high - low) * u, 1) if high else (low / u**4, u**-5)
        return np.average(x, weights=weights * slope * law.pdf(x))

    mean, slope = pk.value_and_grad(lambda a: dist.Truncated(ours(a), *bounds).mean())(2.0)
    assert_allclose(mean, expected(2.0), 1e-10)
    assert_allclose(slope, (expected(2 + 1e-5) - expected(2 - 1e-5)) / 2e-5, 1e-6, 1e-9)


def test_a_normal_far_from_its_bound_is_an_exponential():
    assert_allclose(dist.Truncated(dist.Normal(-1e4), 0).mean(), 1e-4 - 2e-12, 1e-7)


def test_a_heavy_tail_counts_only_on_its_own_side():
    law = dist.Truncated(HEAVY, [-1, -INF, -INF], [INF, INF, 3])
    assert_allclose(law.mean(), [INF, INF, moments(heavy, [-INF, 0, 3])[0]])
    both = dist.Mixture([0.5, 0.5], [dist.Normal(), dist.Cauchy()])
    assert_allclose(dist.Truncated(both, -INF, [0, INF]).mean(), [-INF, np.nan])


def test_the_slope_of_the_mean_in_a_bound():
    slope = pk.grad(lambda high: dist.Truncated(HEAVY, high=high).mean())(3.0)
    total = 0.7 * stats.norm.cdf(3) + 0.3 * stats.halfcauchy.cdf(3)
    assert_allclose(slope, heavy(3) / total * (3 - moments(heavy, [-INF, 0, 3])[0]))


@pytest.mark.slow
def test_masses_that_repeat_or_lie_on_both_sides_of_a_density():
    inner = dist.Hurdle(dist.Hurdle(dist.Uniform(), probs=0.1), probs=0.2)
    falling = dist.Transformed(inner, dist.bijectors.Affine(3, -2))
    law = dist.Truncated(dist.Hurdle(falling, probs=0.5), [0, 0.5, 0], [4, 4, 2])
    assert_allclose(law.mean(), [0.1 * 3 + 0.4 * 2, 0.2 * 3 + 0.8 * 2, 0.2 * 1.5 / 0.7])


@pytest.mark.parametrize("df", [1.0001, 1.01, 1.1])
def test_a_tail_that_barely_has_a_mean(df):
    half = lambda df: 2 * df / (df - 1) * stats.t.pdf(0, df)
    law = dist.Truncated(dist.StudentT(df), [0, -INF], [INF, 0])
    assert_allclose(law.mean(), [half(df), -half(df)], 1e-9)
    variance = (df + 1) / (df - 1) - half(df + 1) ** 2
    assert_allclose(dist.Truncated(dist.StudentT(df + 1), 0).variance(), variance, 1e-9)


@pytest.mark.parametrize("scale", [1e4, 1e6, 1e12, 1e30])
def test_a_sliver_of_a_wide_base(scale):
    law = dist.Truncated(dist.Normal(scale, scale), 0, 1)
    expected = moments(lambda x: np.exp(x / scale - (x / scale) ** 2 / 2), [0, 1])
    assert_allclose([law.mean(), law.variance()], expected, 1e-10)
    assert_allclose(law.cdf(law.quantile([0.1, 0.7])), [0.1, 0.7], 1e-10)


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_valley_between_components(mirrored):
    base = dist.Mixture([0.5, 0.5], dist.Normal([0, 20], 1))
    base = dist.Transformed(base, dist.bijectors.Affine(20, -1)) if mirrored else base
    valley, side = dist.Truncated(base, 8, 12), stats.truncnorm(8, 12)
    assert_allclose(valley.log_prob(9.0), side.logpdf(9) - np.log(2))
    assert_allclose(valley.quantile(0.1), side.ppf(0.2))
    assert_allclose(valley.variance(), side.var() + (side.mean() - 10) ** 2)


def test_a_heavy_tail_counts_all_the_way_to_a_far_bound():
    low, high = np.array([[0, 1, -1e20, 1e20, -1e100], [1e20, 1e40, 1e21, 1e60, 3]])
    angle = np.arctan2(1, low) - np.arctan2(1, high)
    mean = np.log(np.hypot(1, high) / np.hypot(1, low)) / angle
    law = dist.Truncated(dist.Cauchy(), low, high)
    assert_allclose(law.mean(), mean, rtol=1e-10)
    assert_allclose(law.variance(), (high - low) / angle - 1 - mean**2, rtol=1e-10)
    twice = dist.Truncated(dist.Truncated(dist.Cauchy(), high=1e300), low=0)
    assert_allclose(twice.mean(), np.log(1e300) / (np.pi / 2), rtol=1e-10)


def test_a_count_too_large_for_its_dtype_is_drawn_at_the_edge():
    law = dist.Truncated(dist.NegativeBinomial(1e25, 5), 1)
    assert (law.sample(3, seed=0).numpy() > 9e18).all()


def test_an_invalid_base_is_not_taken_for_a_heavy_tail():
    law = dist.Truncated(dist.Gamma(1.0, [2.0, -1.0], validate_args=False), 1.0)
    assert_allclose(law.mean(), [1.5, np.nan])

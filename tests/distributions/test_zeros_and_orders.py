"""The hard corners of ordinal, beta-binomial, Tweedie and zero-modified distributions."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import probkit as pk
from probkit import distributions as dist
from tests.distributions.families import tweedie


def test_ordered_logistic_keeps_its_tails_and_narrow_categories():
    far = dist.OrderedLogistic(1000.0, [0.0, 1.0])
    assert_allclose(far.log_prob([0, 1, 2]), [-1000, -999 + np.log1p(-np.exp(-1)), 0], atol=1e-300)
    assert_allclose(dist.OrderedLogistic(0.0, [0, 1e-200]).log_prob(1), np.log(0.25e-200))
    assert_array_equal(far.log_prob([-1, 3, 0.5]), [-np.inf] * 3)
    assert dist.OrderedLogistic(0.7, [0.0, 1.0, 2.0]).mode() == 0
    with pytest.raises(ValueError, match="cutpoints must be an increasing"):
        dist.OrderedLogistic(0.0, [1.0, 0.0])


def test_beta_binomial_reaches_its_limits():
    k = np.arange(21)
    near = dist.BetaBinomial(20, 3e17, 7e17)
    assert_allclose(near.log_prob(k), stats.binom.logpmf(k, 20, 0.3), 1e-12)
    assert_allclose(near.log_sf(k[:-1]), stats.binom.logsf(k[:-1], 20, 0.3), 1e-11)
    assert_allclose(dist.BetaBinomial(20, 1e-30, 3e-30).prob([0, 20]), [0.75, 0.25])
    assert_allclose(dist.BetaBinomial(0, 2, 3).log_prob([0, 1]), [0, -np.inf], atol=1e-15)


@pytest.mark.parametrize(
    ("x", "mean", "dispersion", "power"),
    [
        (1e-30, 2, 1, 1.7),
        (900, 2, 1, 1.3),
        (3.1, 3, 1e-3, 1.5),
        (2.6, 3, 1, 1.001),
        (0.2, 3, 1, 1.999),
    ],
)
def test_tweedie_against_its_series(x, mean, dispersion, power):
    with mpmath.workdps(40):
        y, mu, phi, p = map(mpmath.mpf, (x, mean, dispersion, power))
        rate, shape = mu ** (2 - p) / phi / (2 - p), (2 - p) / (p - 1)
        scaled = y / (phi * (p - 1) * mu ** (p - 1))
        z = mpmath.log(rate) + shape * mpmath.log(scaled)
        logs = (j * z - mpmath.loggamma(j + 1) - mpmath.loggamma(j * shape) for j in range(1, 4200))
        expected = mpmath.log(sum(map(mpmath.exp, logs)) / y) - rate - scaled
    assert_allclose(dist.Tweedie(mean, dispersion, power).log_prob(x), float(expected), 1e-11)


@pytest.mark.parametrize(
    ("law", "none", "sf"),
    [
        (dist.Tweedie(1.0, 2.0, 1.5), np.exp(-1), tweedie(1.0, 2.0, 1.5).sf),
        (dist.Hurdle(dist.Gamma(0.5), probs=0.3), 0.3, lambda x: 0.7 * stats.gamma.sf(x, 0.5)),
        (dist.ZeroInflated(dist.Exponential(), probs=0.3), 0.3, lambda x: 0.7 * np.exp(-x)),
    ],
)
def test_a_mass_at_zero_beside_a_density(law, none, sf):
    assert_allclose([law.prob(0.0), law.cdf(0.0), law.sf(0.0)], [none, none, 1 - none])
    assert law.cdf(-1e-300) == 0 and law.log_prob(-1.0) == -np.inf
    x = np.array([1e-3, 0.7, 60.0])
    assert_allclose([law.sf(x), law.cdf(x)], [sf(x), 1 - sf(x)], 1e-11)
    assert_allclose(law.quantile([none / 2, *law.cdf(x[:2]).numpy()]), [0, *x[:2]], 1e-9)
    draws = law.sample(100_000, seed=0).numpy()
    found = [np.mean(draws == 0), draws.mean(), draws.var()]
    assert_allclose(found, [none, law.mean(), law.variance()], 0.06)


def test_a_hurdle_over_counts_that_are_nearly_all_zero():
    def log_prob(log_rate):
        return dist.Hurdle(dist.Poisson(log_rate=log_rate), probs=0.5).log_prob(2)

    assert_allclose(pk.value_and_grad(log_prob)(-60.0), [np.log(0.25) - 60, 1])
    assert_allclose(dist.Hurdle(dist.Poisson(1e-20), probs=0.5).cdf([0, 1]), [0.5, 1])
    with pytest.raises(ValueError, match="no negative values"):
        dist.Hurdle(dist.Normal(), probs=0.5)


RAIN, RAIN_ORACLE = dist.Tweedie(1.0, 2.0, 1.5), tweedie(1.0, 2.0, 1.5)
DRY, UP_TO_3 = np.exp(-1), 1 - RAIN_ORACLE.sf(3.0)


@pytest.mark.parametrize(
    ("law", "none", "share"),
    [
        (dist.ZeroInflated(RAIN, probs=0.3), 0.3 + 0.7 * DRY, 0.7),
        (dist.Hurdle(RAIN, probs=0.3), 0.3, 0.7 / (1 - DRY)),
        (dist.Truncated(RAIN, 0, 3), DRY / UP_TO_3, 1 / UP_TO_3),
        (dist.Truncated(RAIN, high=3), DRY / UP_TO_3, 1 / UP_TO_3),
        (dist.Truncated(RAIN, 1), 0, 1 / RAIN_ORACLE.sf(1.0)),
        (dist.Censored(RAIN, right=False), DRY, 1),
        (dist.Mixture([0.4, 0.6], [RAIN, dist.Uniform(0, 1)]), 0.4 * DRY, 0.4),
    ],
)
def test_a_mass_at_zero_carries_into_what_is_built_on_it(law, none, share):
    assert_allclose([law.prob(0.0), law.cdf(0.0), 1 - law.sf(0.0)], none, atol=1e-12)
    assert_allclose(law.prob(2.0), share * RAIN.prob(2.0))


def test_a_map_moves_a_mass_without_stretching_it():
    law = dist.Transformed(RAIN, dist.bijectors.Affine(0, 4))
    assert_allclose(law.prob([0.0, 8.0]), [DRY, RAIN.prob(2.0) / 4])


def spending(dtype):
    return dist.Hurdle(dist.Gamma(dtype(2.0)), probs=0.3)


def moved(base, *maps):
    return dist.Transformed(base, list(maps))


def or_normal(law):
    return dist.Mixture([0.5, 0.5], [law, dist.Normal()])


AFFINE, EXP = dist.bijectors.Affine, dist.bijectors.Exp()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("build", "place", "below", "mass"),
    [
        (lambda d: moved(d, AFFINE(0.1, 3)), 0.1, 0, 0.3),
        (lambda d: moved(d, AFFINE(0.1, -3)), 0.1, 0.7, 0.3),
        (lambda d: moved(d, dist.bijectors.Softplus()), np.log(2), 0, 0.3),
        (lambda d: moved(moved(d, AFFINE(0.3, -0.7)), EXP), np.exp(0.3), 0.7, 0.3),
        (or_normal, 0, 0.25, 0.15),
        (lambda d: dist.Mixture([0.5, 0.5], [d, dist.Uniform()]), 0, 0, 0.15),
        (
            lambda d: dist.Mixture([0.5, 0.5], moved(d, AFFINE(1, np.array([2, -2], d.dtype)))),
            1,
            0.35,
            0.3,
        ),
        (lambda d: moved(or_normal(d), AFFINE(1, -2)), 1, 0.6, 0.15),
        (lambda d: dist.Truncated(moved(d, EXP), low=1), 1, 0, 0.3),
        (lambda d: dist.Truncated(or_normal(d), low=0), 0, 0, 0.2),
        (lambda d: dist.ZeroInflated(moved(d, EXP), probs=0.2), 1, 0.2, 0.24),
    ],
)
def test_a_mass_is_found_wherever_it_lies(build, place, below, mass, dtype):
    law = build(spending(dtype))
    values, counts = np.unique(law.sample(500, seed=0).numpy(), return_counts=True)
    x = values[counts.argmax()]
    assert_allclose(x, place, 1e-6)
    assert_allclose(counts.max() / 500, mass, atol=0.06)
    found = [law.prob(x), law.cdf(x), 1 - law.sf(x), law.cdf(np.nextafter(x, dtype(-9)))]
    assert_allclose(found, [mass, below + mass, below + mass, below], atol=1e-6)
    assert law.quantile(dtype(below + mass / 2)) == x


def test_masses_in_the_elements_of_a_vector():
    pair = dist.Independent(dist.Hurdle(dist.Exponential([1.0, 1.0]), probs=0.3))
    assert_allclose(moved(pair, AFFINE(1, [2, -2])).prob([1.0, -1.0]), 0.3 * 0.7 / np.e / 2)
    either = dist.Mixture([0.5, 0.5], [pair, dist.Independent(dist.Exponential([1.0, 1.0]))])
    assert_allclose(either.prob([0.0, 1.0]), 0.5 * 0.3 * 0.7 / np.e)


def test_draws_behind_a_hurdle_stay_off_the_edge_of_the_base():
    draws = dist.Hurdle(dist.Beta(2, 0.05), probs=0.3).sample(200, seed=0).numpy()
    assert np.isfinite(stats.beta.logpdf(draws[draws != 0], 2, 0.05)).all() and draws.min() == 0

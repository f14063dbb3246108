"""Laws that are built on others, where the parts have edges, gaps, masses or constraints."""

import numpy as np
import pytest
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


def test_percentages_have_a_density_over_all_but_the_last():
    shares, x = dist.Dirichlet([2.0, 3.0, 4.0]), np.array([20.0, 30.0, 50.0])
    oracle, law = stats.dirichlet([2, 3, 4]), dist.Transformed(shares, Affine(0, 100))
    assert_allclose(law.prob(x), oracle.pdf(x / 100) / 100**2)
    assert_allclose(law.entropy(), oracle.entropy() + 2 * np.log(100))
    for base in law, dist.Mixture([0.5, 0.5], [law, law]):
        assert_allclose(dist.Transformed(base, Affine(0, 0.01)).prob(x / 100), oracle.pdf(x / 100))
    logs = dist.Transformed(
        dist.Dirichlet([2.0, 3.0]), dist.bijectors.Inverse(dist.bijectors.Exp())
    )
    assert_allclose(logs.prob(np.log([0.2, 0.8])), stats.beta.pdf(0.2, 2, 3) * 0.2)
    turned = dist.Transformed(shares, dist.bijectors.Linear(np.eye(3)[[2, 0, 1]]))
    assert_allclose(dist.Transformed(turned, Affine(0, 100)).prob(x[[2, 0, 1]]), law.prob(x))
    with pytest.raises(ValueError, match="Linear mixes elements"):
        dist.Transformed(shares, dist.bijectors.Linear(100 * np.eye(3))).log_prob(x)


def test_a_scaled_law_with_tied_elements_is_one_of_its_own_family():
    x = np.array([[2.0, 0.5], [0.5, 3.0]])
    scaled = dist.Transformed(dist.Wishart(4.0, np.eye(2)), Affine(0, 3))
    assert_allclose(scaled.log_prob(x), stats.wishart.logpdf(x, 4, 3 * np.eye(2)))
    adjacency, x = np.eye(5)[[1, 0, 3, 2, 4]] - np.diag([0, 0, 0, 0, 1]), [1, -1, 2, -2, 0.5]
    scaled = dist.Transformed(dist.ICAR(adjacency), Affine(0, 3))
    assert_allclose(scaled.log_prob(x), dist.ICAR(adjacency, scale=3.0).log_prob(x))


def test_a_chain_counts_the_volume_of_the_free_elements():
    chain, u = Chain([dist.bijectors.Exp(), Affine(0, 3), dist.simplex.bijector]), np.cos([1, 2])
    jacobian = pk.jacobian(lambda u: chain(u)[:2])(u)
    assert_allclose(chain.forward_log_det_jacobian(u), np.linalg.slogdet(jacobian)[1])


LEFT, RIGHT = np.array([1, 0, 0]), np.array([0, 1, 0])


@pytest.mark.parametrize("listed", [False, True])
def test_censored_components_under_a_map_and_between_bounds(listed):
    parts = dist.Censored(dist.Normal([0.0, 2.0]), left=LEFT[:, None], right=RIGHT[:, None])
    if listed:
        parts = [dist.Censored(dist.Normal(loc), left=LEFT, right=RIGHT) for loc in (0.0, 2.0)]
    law, normals = dist.Mixture([0.3, 0.7], parts), stats.norm([0, 2])
    cdf, pdf = (lambda x: normals.cdf(x) @ [0.3, 0.7]), normals.pdf(1) @ [0.3, 0.7]
    assert_allclose(dist.Transformed(law, Affine(0, 2)).prob(2.0), [cdf(1), 1 - cdf(1), pdf / 2])
    expected = np.array([cdf(1) - cdf(0), cdf(3) - cdf(1), pdf]) / (cdf(3) - cdf(0))
    assert_allclose(dist.Truncated(law, 0, 3).prob(1.0), expected)


def test_censored_elements_of_a_vector_are_not_stretched():
    law = dist.Independent(dist.Censored(dist.Censored(dist.Normal(), left=LEFT), right=RIGHT))
    expected = stats.norm.cdf(1) * stats.norm.sf(1) * stats.norm.pdf(1) / 2
    assert_allclose(dist.Transformed(law, Affine(0, 2)).prob(np.full(3, 2.0)), expected)
    with pytest.raises(NotImplementedError, match="mixes censored"):
        dist.Transformed(law, dist.bijectors.Linear(np.eye(3))).prob(np.ones(3))


def test_a_bound_at_a_mass_counts_in_every_component():
    parts = dist.Hurdle(dist.Exponential(), probs=0.4), dist.Exponential()
    law = dist.Mixture([0.5, 0.5], [dist.Censored(part, right=True) for part in parts])
    assert_allclose(law.prob(0.0), 0.8)


def test_components_that_are_censored_differently_cannot_be_truncated():
    law = dist.Mixture([0.5, 0.5], [dist.Censored(dist.Normal(), right=True), dist.Normal()])
    with pytest.raises(ValueError, match="censored differently"):
        dist.Truncated(law, 0).log_prob(1.0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_ends_of_an_image_have_the_density_of_the_ends_of_the_base(dtype):
    assert_allclose(dist.Transformed(dist.Uniform(0, 3), Affine(0.1, 0.1)).prob(0.4), 10 / 3)
    loc, scale = np.random.default_rng(0).normal(size=(2, 200)).astype(dtype)
    law = dist.Transformed(dist.Uniform(1, 3), Affine(loc, scale))
    for end, away in zip(law.support.ends, (-1, 1)):
        end = end.numpy().astype(dtype)
        assert_allclose(law.prob(end), 0.5 / abs(scale), 1e-5)
        assert law.support.contains(end).all()
        assert not law.prob(end + dtype(1e-5 * away)).any()


def test_a_truncated_law_has_a_mode_though_its_base_has_none():
    assert_allclose(dist.Truncated(dist.Gamma([[0.5], [3]]), [0, 1]).mode(), [[np.nan, 1], [2, 2]])
    valley = dist.Truncated(dist.Beta(0.5, 0.5), 0.1, 0.95, allow_nan_stats=False)
    assert (valley.mode(), dist.Truncated(valley, high=0.5).mode()) == (0.95, 0.1)
    with pytest.raises(ValueError, match="mode is undefined"):
        dist.Truncated(dist.Uniform(), 0.2, allow_nan_stats=False).mode()


def halves(w, start):
    return dist.Mixture(pk.stack([w, 1 - w]), dist.Uniform(pk.stack([0.0, start]), [1, 3]))


@pytest.mark.parametrize(
    "make",
    [
        halves,
        lambda w, start: dist.Truncated(halves(w, start), 0.5),
        lambda w, start: dist.Mixture([0.5, 0.5], [halves(w, start), dist.Uniform(-1, 0)]),
        lambda w, start: dist.Hurdle(dist.Transformed(dist.Beta(2, 2), Affine(start, -1)), probs=w),
    ],
)
def test_draws_refuse_a_derivative_that_would_miss_their_jumps(make):
    slope = pk.grad(lambda w, start: make(w, start).sample(2000, seed=0).mean())
    with pytest.raises(TypeError, match="gap in its support"):
        slope(0.3, 2.0)
    exact = (make(0.3001, 1.0).mean() - make(0.2999, 1.0).mean()) / 2e-4
    assert_allclose(slope(0.3, 1.0), exact, 0.1)


def test_compiled_draws_across_a_gap_move_with_their_own_component():
    mean = lambda w, start: halves(w, start).sample(2000, seed=0).mean()
    assert_allclose(pk.jit(pk.grad(lambda start: mean(0.3, start)))(2.0), 0.35, 0.1)
    with pytest.raises(TypeError, match="gap in its support"):
        pk.jit(pk.grad(mean))(0.3, 2.0)


def test_a_mapped_chain_has_no_jacobian_at_bounds_or_masses(maybe_jit):
    moves, x = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([0.0, 1.0, 3.0])
    right, scales = np.array([[False], [False], [True]]), np.array([1.0, 2.0])
    law = stats.expon(scale=4 * scales)
    emissions = dist.Hurdle(dist.Exponential(1 / scales), probs=[0.2, 0.6])
    cases = [
        (emissions, (), [0.8, 0.4] * law.pdf(3)),
        (dist.Censored(emissions, right=right), "emission", [0.8, 0.4] * law.sf(3)),
    ]
    for emission, varying, last in cases:
        chain = dist.HiddenMarkov([0.5, 0.5], moves, emission, 3, time_varying=varying)
        found = maybe_jit(lambda d: d.log_prob(x))(dist.Transformed(chain, Affine(0, 4)))
        expected = np.array([0.1, 0.3]) @ moves * [0.8, 0.4] * law.pdf(1) @ moves @ last
        assert_allclose(found, np.log(expected))


def test_a_mass_of_one_state_outweighs_the_density_of_another():
    emission = dist.Transformed(dist.Hurdle(dist.Exponential(), probs=0.3), Affine([0, 2], 1))
    chain = dist.HiddenMarkov([0.4, 0.6], np.eye(2), emission)
    assert_allclose(chain.log_prob([2.0]), np.log(0.6 * 0.3))


def test_a_mapped_series_has_no_jacobian_in_its_gaps(maybe_jit):
    noise = dist.LinearGaussianStateSpace(3, 0, 1, 1, 3, initial_covariance=1)
    chain = dist.HiddenMarkov([0.5, 0.5], np.eye(2), dist.Normal([0, 0], 2), 3)
    score = maybe_jit(lambda law, x: law.log_prob(x))
    x, maps = np.array([1.5, np.nan, 2.0]), dist.bijectors
    for base in noise, chain:
        for bijector, law in (Affine(0, 3), stats.norm(0, 6)), (maps.Exp(), stats.lognorm(2)):
            assert_allclose(score(dist.Transformed(base, bijector), x), np.nansum(law.logpdf(x)))
        assert np.isnan(score(dist.Transformed(base, maps.Linear(np.tri(3))), x))
        assert not score(dist.Transformed(base, maps.Exp()), -x) > -INF

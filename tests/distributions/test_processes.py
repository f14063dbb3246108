"""Series, fields and the families with tails by quadrature, beyond what every family must do."""

from itertools import product

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import probkit as pk
from probkit import distributions as dist
from tests.distributions.families import EDGES, LOC, MOVES, PROBS, normal_series


@pytest.mark.slow
@pytest.mark.parametrize("skew", [-1e4, -3, 1e-3, 50])
def test_skew_normal_tails(skew):
    def tail(z, a):  # Below z, in steps of the scale on which the density falls there.
        density = lambda x: 2 * mp.npdf(x) * mp.ncdf(a * x)
        unit = 1 / (1 + abs(z) + max(a, 0) + max(a, 0) ** 2 * abs(z))
        edges = sorted({z - unit * 8.0**k for k in range(-6, 3)} | {z})
        return mp.log(mp.quad(lambda x: density(x) / density(z), edges) * density(z))

    z = np.array([-30, -1, -1e-5])
    with mp.workdps(30):
        expected = [float(tail(mp.mpf(x), mp.mpf(skew))) for x in z]
    assert_allclose(dist.SkewNormal(skew).log_cdf(z), expected, rtol=1e-11, atol=1e-15)
    assert_allclose(dist.SkewNormal(-skew).log_sf(-z), expected, rtol=1e-11, atol=1e-15)
    rest = np.log1p(-np.exp(expected))
    assert_allclose(dist.SkewNormal(skew).log_sf(z), rest, rtol=1e-9, atol=1e-300)


@pytest.mark.parametrize("concentration", [0, 1e-3, 5, 20, 21, 700, 1e10])
def test_von_mises_tails(concentration):
    law, k = dist.VonMises(0, concentration), mp.mpf(concentration)
    for x in 0.3 / (1 + concentration**0.5), 2.0, 3.1:
        with mp.workdps(30):
            log_density = k * mp.cos(x) - mp.log(2 * mp.pi * mp.besseli(0, k))
            edges = sorted(
                {x, mp.pi} | {min(x + 4**i / (1 + k * mp.sin(x) + k**0.5), mp.pi) for i in range(5)}
            )
            mass = mp.quad(lambda t, x=x: mp.exp(k * (mp.cos(t) - mp.cos(x))), edges)
            assert_allclose(law.log_prob([x, x + 2 * np.pi]), float(log_density), rtol=1e-10)
            assert_allclose(
                [law.log_sf(x), law.log_cdf(-x)], float(log_density + mp.log(mass)), rtol=1e-12
            )


def test_wishart_edges():
    assert dist.Wishart(3, np.eye(2)).log_prob([[1, 3], [3, 1]]) == -np.inf
    with pytest.raises(ValueError, match="df must be above 1"):
        dist.Wishart(1, np.eye(2))
    one, gamma = dist.Wishart(2e9, scale_tril=[[1.0]]), dist.Gamma(1e9, 0.5)
    assert_allclose(one.log_prob([[2.0001e9]]), gamma.log_prob(2.0001e9), rtol=1e-10)


def test_a_series_takes_its_length_from_its_value():
    x = np.array([0.3, -1.0, 2.0])
    assert_allclose(
        dist.RandomWalk(2).log_prob(x), stats.norm(0, 2).logpdf(np.diff(x, prepend=0)).sum()
    )
    long = dist.Autoregressive([0.5, -0.4, 0.3, 0.1], 0.7, 9).covariance().numpy()
    short = dist.Autoregressive([0.5, -0.4, 0.3, 0.1], 0.7)
    assert_allclose(short.log_prob(x), stats.multivariate_normal(cov=long[:3, :3]).logpdf(x))
    assert_allclose(short.sized((3,)).variance(), long[0, 0])
    with pytest.raises(ValueError, match="num_timesteps="):
        short.sample()


def test_an_explosive_autoregression_needs_a_start():
    with pytest.raises(ValueError, match="stationary series, unless initial="):
        dist.Autoregressive([0.7, 0.6])
    assert np.isnan(pk.jit(lambda w: dist.Autoregressive(w).log_prob(np.ones(4)))(1.2))
    law = dist.Autoregressive([0.7, 0.6], 2, 5, loc=1, initial=dist.Normal(3, 1))
    expected = normal_series([0.7, 0.6], 2, [3, 3], np.eye(2), -0.3)
    assert_allclose(law.covariance(), expected.cov)
    assert_allclose(law.log_prob(np.arange(5)), expected.logpdf(np.arange(5)))


def test_hidden_states_against_every_path():
    rng, paths = np.random.default_rng(0), np.array(list(product(range(3), repeat=4)))
    moves, rates = rng.dirichlet(np.ones(3), (4, 3)), rng.uniform(1, 6, (4, 3))
    y = np.array([1, np.nan, 7, 2])
    chain = dist.HiddenMarkov(
        PROBS,
        dist.Categorical(logits=np.log(moves)),
        dist.Poisson(rates),
        time_varying=("transition", "emission"),
    )
    emitted = np.nan_to_num(stats.poisson.pmf(y, rates[range(4), paths]), nan=1)
    prior = PROBS[paths[:, 0]] * moves[range(1, 4), paths[:, :-1], paths[:, 1:]].prod(1)
    joint = prior * emitted.prod(1)
    shares = lambda t, weights: np.bincount(paths[:, t], weights) / weights.sum()
    assert_allclose(chain.log_prob(y), np.log(joint.sum()))
    assert_allclose(chain.smooth(y), [shares(t, joint) for t in range(4)])
    assert_allclose(
        chain.filter(y), [shares(t, prior * emitted[:, : t + 1].prod(1)) for t in range(4)]
    )
    assert_array_equal(chain.most_likely(y), paths[joint.argmax()])
    draws = chain.sized((4,)).sample(20_000, seed=0).numpy()
    assert_allclose(draws.mean(0), prior @ rates[range(4), paths], rtol=0.03)


def test_a_chain_with_impossible_moves_and_far_values():
    def density(loc):
        return dist.HiddenMarkov([1, 0], [[0.5, 0.5], [0, 1]], dist.Normal(loc, 1)).log_prob(
            [100, 100]
        )

    value, slope = pk.value_and_grad(density)(np.array([0.0, 100.0]))
    assert_allclose(value, stats.norm.logpdf([100, 0]).sum() + np.log(0.5))
    assert_allclose(slope, [100, 0], atol=1e-12)


@pytest.mark.parametrize("rare", [0.1, 1e-70, 1e-300])
def test_one_series_scores_as_it_does_in_a_batch(rare):
    y = np.array([0.0, 90, 0.5, -40, 50, 49])

    def density(theta, y):
        moves = pk.stack([pk.stack([1 - rare * theta[2], rare * theta[2]]), np.array([0.3, 0.7])])
        return pk.sum(dist.HiddenMarkov([1, 0], moves, dist.Normal(theta[:2], 1)).log_prob(y))

    theta = np.array([0.0, 50.0, 1.0])
    for f in (density, pk.grad(density), pk.hessian(density)):
        assert_allclose(f(theta, y), f(theta, y[None]), rtol=1e-9, atol=1e-9)


def test_chains_of_vectors_and_what_chains_refuse():
    vectors = dist.HiddenMarkov(
        PROBS, MOVES, dist.Independent(dist.Normal(LOC[:, None], [1, 2])), 4
    )
    x = vectors.sample(5, seed=0)
    assert x.shape == (5, 4, 2) and vectors.smooth(x).shape == (5, 4, 3)
    assert_allclose(vectors.mean()[0], PROBS @ LOC)
    with pytest.raises(ValueError, match="shape of emission must end in"):
        dist.HiddenMarkov(PROBS, MOVES, dist.Normal([0, 1]))
    with pytest.raises(ValueError, match=r"transition\[0\]"):
        dist.HiddenMarkov(PROBS, MOVES.T, dist.Normal(LOC))
    draws = lambda p, loc: pk.sum(dist.HiddenMarkov(p, MOVES, dist.Normal(loc), 4).sample(seed=0))
    assert pk.sum(pk.grad(draws, 1)(PROBS, LOC)) == 4
    with pytest.raises(TypeError, match="no derivative"):
        pk.grad(draws)(PROBS, LOC)


def test_the_forms_of_a_map():
    matrix = np.zeros((7, 7))
    matrix[tuple(np.transpose(EDGES))] = 1
    law = dist.ICAR(edges=EDGES)
    x = law.sample(seed=0)
    for adjacency in matrix + matrix.T, sparse.csr_matrix(matrix + matrix.T):
        assert dist.ICAR(adjacency).log_prob(x) == law.log_prob(x)
    assert law.log_prob(x + np.eye(7)[0] - np.eye(7)[3]) == -np.inf
    with pytest.raises(ValueError, match="symmetric"):
        dist.ICAR(matrix)
    with pytest.raises(ValueError, match="from 0 to 5"):
        dist.ICAR(edges=EDGES, size=6)


@pytest.mark.parametrize(
    ("law", "variance"),
    [
        (dist.Autoregressive(0.2, 1.0, 4), 1 / 0.96),
        (dist.GaussianProcess(dist.kernels.RBF(2.0, 0.5), np.arange(4.0)), 4.0),
    ],
)
def test_a_number_for_a_vector_is_not_confused_with_a_batch(law, variance):
    draws = dist.Mixture(np.full((4, 2), 0.5), [law, law]).sample(1000, seed=0).numpy()
    assert_allclose(draws.var(), variance, 0.05)


def test_fisher_information_with_numbers_for_vectors():
    series = dist.Autoregressive(0.5, 1.0, 3)
    process = dist.GaussianProcess(dist.kernels.Matern12(0.75**-0.5, 1 / np.log(2)), [0, 1, 2.0])
    of_mean = np.linalg.inv(0.5 ** abs(np.arange(3) - np.arange(3)[:, None]) / 0.75).sum()
    for law in series, process:  # They are one law, and its mean is the last parameter of each.
        assert_allclose(law.fisher_information(seed=0)[-1, -1], of_mean, 0.07)


def test_a_process_takes_its_fisher_information_from_one_factor():
    x, scale, noise = np.linspace(0, 9, 150), 1.5, 0.3  # A factor for each draw would take 700 MB.
    law = dist.GaussianProcess(dist.kernels.Matern12(scale, 2.0), x, noise=noise)
    gaps = abs(x - x[:, None])
    own = scale**2 * np.exp(-gaps / 2)
    inverse = np.linalg.inv(own + noise**2 * np.eye(150))
    a, b, c = (inverse @ m for m in (2 * own / scale, own * gaps / 4, 2 * noise * np.eye(150)))
    expected = [np.sum(a * a.T) / 2, np.sum(b * b.T) / 2, inverse.sum(), np.sum(c * c.T) / 2]
    assert_allclose(np.diag(law.fisher_information(seed=0).numpy()), expected, 0.08)

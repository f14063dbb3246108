"""The kernel against a plain recursive NUTS, and warm-up on densities with known moments."""

import numpy as np
import pytest
from scipy import stats

import probkit as pk
from probkit.core import random
from probkit.core.random.keys import unit
from probkit.infer.sampling import compiled
from probkit.infer.sampling.chain import Sampler, Settings, advance, begin
from probkit.infer.sampling.diagnostics import diagnose
from probkit.infer.sampling.metric import DenseMetric, diagonal, learn, with_fixed_shapes


def banana(x):
    return -(x[0] ** 2) / 8 - (x[1] - x[0] ** 2 / 4) ** 2 / 2 - x[2] ** 4


def banana_gradient(x):
    bend = x[1] - x[0] ** 2 / 4
    return np.array([-x[0] / 4 + bend * x[0] / 2, -bend, -4 * x[2] ** 3])


def recursive_nuts(x, step, key, max_depth):
    """The textbook algorithm on lists of states, with the kernel's random numbers."""
    uniform = lambda number: float(unit(random.fold_in(key, number)))
    energy = lambda state: state[1] @ state[1] / 2 - banana(state[0])
    path = [(x, random.normal(x.shape, seed=key).numpy())]
    initial, steps, chosen = energy(path[0]), 0, x
    weight = lambda states: sum(np.exp(initial - energy(state)) for state in states)

    def turned(states):
        half = len(states) // 2
        spans = [[p for _, p in s] for s in (states, states[: half + 1], states[half - 1 :])]
        return any(min(sum(span) @ span[0], sum(span) @ span[-1]) <= 0 for span in spans)

    def build(state, depth):
        nonlocal steps
        if depth == 0:
            p = state[1] + step / 2 * banana_gradient(state[0])
            q = state[0] + step * p
            steps, state = steps + 1, (q, p + step / 2 * banana_gradient(q))
            return [state] if energy(state) - initial <= 1000 else None
        left = build(state, depth - 1)
        right = left and build(left[-1], depth - 1)
        return left + right if right and not turned(left + right) else None

    for depth in range(max_depth):
        number = np.uint64(2**64 - 1 - depth)
        if int(random.fold_in(key, number)) & 1:
            path, step = path[::-1], -step
        new = build(path[-1], depth)
        if new is None:
            break
        for i, state in enumerate(new):
            if uniform(len(path) + i) * weight(new[: i + 1]) < weight([state]):
                candidate = state[0]
        if uniform(number) * weight(path) < weight(new):
            chosen = candidate
        path += new
        if turned(path):
            break
    return chosen, steps


@pytest.fixture(scope="module")
def kernel():
    return Sampler(pk.value_and_grad(banana), 3, 10)


def test_densities_of_near_sizes_share_one_sampler():
    compiled._shared_program.cache_clear()
    for size in (9, 13, 16):
        scales = np.arange(1.0, 1 + size)
        own = Sampler(pk.value_and_grad(lambda x, s=scales: -pk.sum((x / s) ** 2) / 2), size, 10)
        draws = drawn(own, Settings(300, 2000, 10, None))[0]
        np.testing.assert_allclose(draws.std(axis=0), scales, 0.1)
    assert len(compiled._shared_program(DenseMetric, 10)._cache) == 1


def started(kernel, settings, position=None):
    position = np.full(kernel.size, 0.5) if position is None else position
    return begin(kernel.evaluate(position), np.array(7, np.uint64), settings)


def drawn(kernel, settings, position=None, seconds=np.inf):
    chain, pieces = started(kernel, settings, position), []
    while chain.iteration < settings.warmup + settings.draws:
        chain, more = advance(kernel, chain, settings, min(seconds, 60))
        pieces += more
    return [np.concatenate(part) for part in zip(*pieces)]


@pytest.mark.parametrize("step", [0.1, 0.4, 0.9])
def test_every_transition_is_that_of_the_recursive_algorithm(kernel, step):
    chain = started(kernel, Settings(0, 40, 5, None))
    chain = chain._replace(metric=diagonal(np.ones(3)), step_size=np.array(step))
    rows = kernel.run(chain, np.zeros(40), 5, 1e6)[1]
    assert len(rows.positions) == 40
    for i, before in enumerate([chain.point.position, *rows.positions[:-1]]):
        with np.errstate(all="ignore"):
            position, steps = recursive_nuts(before, step, random.fold_in(7, i), 5)
        np.testing.assert_allclose(rows.positions[i], position, atol=1e-9)
        assert rows.report.n_steps[i] == steps


def test_draws_follow_a_curved_density(kernel):
    x = drawn(kernel, Settings(1000, 100_000, 10, None))[0][::20].T
    assert stats.kstest(x[0] / 2, "norm").pvalue > 0.001
    assert stats.kstest(x[1] - x[0] ** 2 / 4, "norm").pvalue > 0.001
    assert stats.kstest(x[2], stats.gennorm(4).cdf).pvalue > 0.001


@pytest.mark.parametrize("halvings", [2, 3])
def test_halving_steps_that_are_too_long_keeps_the_density(kernel, halvings):
    chain = started(kernel, Settings(0, 1, 10, None))
    chain = chain._replace(metric=diagonal(np.ones(3)), step_size=np.array(1.3))
    plain = kernel.run(chain, np.zeros(20_000), 10, 1e6)[1].report
    rows = kernel.run(chain, np.zeros(400_000), 10, 1e6, halvings)[1]
    diverging = lambda report: np.mean(report.max_energy_error > 1000)
    assert diverging(rows.report) < diverging(plain) / 2
    x = rows.positions[::40].T
    assert stats.kstest(x[0] / 2, "norm").pvalue > 0.001
    assert stats.kstest(x[1] - x[0] ** 2 / 4, "norm").pvalue > 0.001
    assert stats.kstest(x[2], stats.gennorm(4).cdf).pvalue > 0.001


def with_least_depth(kernel, depth, step, count):
    chain = started(kernel, Settings(0, count, 10, None))._replace(min_depth=np.array(depth))
    chain = chain._replace(metric=diagonal(np.ones(kernel.size)), step_size=np.array(step))
    return kernel.run(chain, np.zeros(count), 10, 1e6)[1]


def test_a_least_depth_keeps_the_density(kernel):
    x = with_least_depth(kernel, 3, 0.3, 100_000).positions[::20].T
    assert stats.kstest(x[0] / 2, "norm").pvalue > 0.001
    assert stats.kstest(x[1] - x[0] ** 2 / 4, "norm").pvalue > 0.001
    assert stats.kstest(x[2], stats.gennorm(4).cdf).pvalue > 0.001


@pytest.mark.parametrize("stride", [2, 3])
def test_strides_keep_the_density_and_the_limit_on_steps(kernel, stride):
    chain = started(kernel, Settings(0, 100_000, 10, None))._replace(stride=np.array(stride))
    chain = chain._replace(metric=diagonal(np.ones(3)), step_size=np.array(0.2))
    x = kernel.run(chain, np.zeros(100_000), 10, 1e6)[1].positions[::20].T
    assert stats.kstest(x[0] / 2, "norm").pvalue > 0.001
    assert stats.kstest(x[1] - x[0] ** 2 / 4, "norm").pvalue > 0.001
    assert stats.kstest(x[2], stats.gennorm(4).cdf).pvalue > 0.001
    short = kernel.run(chain._replace(step_size=np.array(1e-3)), np.zeros(5), 4, 1e6)[1].report
    assert {*short.tree_depth} == {4} and {*short.n_steps} == {stride * (2 ** (5 - stride) - 1)}


def test_an_easy_chain_coasts_and_then_strides_in_any_slices():
    kernel = Sampler(pk.value_and_grad(lambda x: -pk.sum(x * x) / 2), 12, 10)
    settings = Settings(1000, 2000, 10, None)
    chain, coasted = started(kernel, settings), []
    while chain.iteration < settings.warmup:
        chain = advance(kernel, chain, settings, 1e-9)[0]
        coasted += [int(chain.iteration)] * bool(chain.coasting)
    assert coasted == [*range(128, 550)] and chain.stride == 2
    x, reports = drawn(kernel, settings)
    np.testing.assert_equal(advance(kernel, chain, settings, 1e-9)[1][0][0][0], x[0])
    found = diagnose(x.T[:, None])
    assert reports[:, -1].mean() < 6.5 and found.ess_bulk.min() > 3000
    assert found.ess_tail.min() > 1000 and np.abs(x.std(axis=0) - 1).max() < 0.1
    assert np.median(drawn(kernel, settings._replace(target_accept=0.8))[1][:, -1]) in (3, 7)


def test_a_least_depth_that_comes_full_circle_still_stops():
    kernel = Sampler(pk.value_and_grad(lambda x: -pk.sum(x * x) / 2), 100, 10)
    assert {*with_least_depth(kernel, 5, 0.41, 50).report.n_steps} == {31}


def test_draws_do_not_depend_on_the_slices(kernel):
    settings = Settings(120, 50, 10, None)
    np.testing.assert_equal(drawn(kernel, settings), drawn(kernel, settings, seconds=1e-9))


def correlated(size, rank, seed=0):
    """A covariance's factor, with wild scales and `rank` directions that are long or thin."""
    rng = np.random.default_rng(seed)
    axes = np.linalg.qr(rng.normal(size=(size, size))).Q
    widths = np.ones(size)
    widths[:rank] = np.geomspace(100, 0.01, rank)
    return np.exp(3 * rng.normal(size=(size, 1))) * axes * widths


@pytest.mark.slow
def test_strides_that_keep_missing_the_turn_are_dropped():
    inverse = np.linalg.inv(correlated(120, 4))
    kernel = Sampler(pk.value_and_grad(lambda x: -pk.sum((inverse @ x) ** 2) / 2), 120, 10)
    for start in 1 + np.random.default_rng(0).normal(0, 1e-3, (8, 120)):
        assert drawn(kernel, Settings(1000, 200, 10, None), start)[1][:, -1].mean() < 20


def test_the_metric_of_a_normal_is_exact_even_from_the_wrong_draws():
    factor = correlated(5, 5)
    x = (np.random.default_rng(1).uniform(3, 4, size=(12, 5)) * [1, 9, 3, 0.5, 2]) @ factor.T
    metric = learn(x, -np.linalg.solve(factor @ factor.T, x.T).T, diagonal(np.ones(5)))
    learned = with_fixed_shapes(metric, len(metric.scale)).factor
    widths = np.linalg.svd(np.linalg.solve(factor, learned), compute_uv=False)
    np.testing.assert_allclose(widths, 1, rtol=0.01)


def test_noise_adds_no_directions():
    x = np.random.default_rng(0).logistic(size=(300, 400))
    assert learn(x, -np.tanh(x / 2), diagonal(np.ones(400))).rank == 0


@pytest.mark.parametrize(("size", "rank"), [(20, 20), (120, 4)])
def test_warm_up_makes_a_badly_conditioned_normal_easy(size, rank):
    inverse = np.linalg.inv(correlated(size, rank))
    kernel = Sampler(pk.value_and_grad(lambda x: -pk.sum((inverse @ x) ** 2) / 2), size, 10)
    x, reports = drawn(kernel, Settings(1000, 1000, 10, None))
    z = inverse @ x.T
    assert reports[:, -1].mean() < 16
    assert diagnose(z[:, None]).ess_bulk.min() > 400
    assert np.abs(z.mean(axis=1)).max() < 0.2 and np.abs(z.std(axis=1) - 1).max() < 0.2

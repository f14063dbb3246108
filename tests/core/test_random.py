import copy
import multiprocessing
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import probkit as pk
from probkit import random
from probkit.core.random import fold_in, next_key, split
from probkit.core.random.keys import WORD, philox

N = 20_000


@pytest.mark.parametrize(
    ("key", "index", "trial", "expected"),
    [
        (0, 0, 0, (0xE169C58D_6627E8D5, 0x9B00DBD8_BC57AC4C)),
        (WORD, WORD, WORD, (0x41C83B0E_408F276D, 0x6D5451FD_A20BC7C6)),
        (
            0x299F31D0_A4093822,
            0x85A308D3_243F6A88,
            0x03707344_13198A2E,
            (0x94FDCCEB_D16CFE09, 0x24126EA1_5001E420),
        ),
    ],
)
def test_philox_gives_its_published_answers(key, index, trial, expected, maybe_jit):
    args = [pk.asarray(x, pk.uint64) for x in (key, index, trial)]
    assert tuple(x.item() for x in maybe_jit(philox)(*args)) == expected


CONTINUOUS = [
    (lambda n, seed: random.uniform(n, seed=seed), stats.uniform()),
    (lambda n, seed: random.uniform(n, -2, 3, dtype=pk.float32, seed=seed), stats.uniform(-2, 5)),
    (lambda n, seed: random.normal(n, seed=seed), stats.norm()),
    (lambda n, seed: random.exponential(n, 4.0, seed=seed), stats.expon(scale=0.25)),
    (lambda n, seed: random.gamma(n, 0.2, 2.0, seed=seed), stats.gamma(0.2, scale=0.5)),
    (lambda n, seed: random.gamma(n, 1.0, seed=seed), stats.gamma(1)),
    (lambda n, seed: random.gamma(n, 1e9, seed=seed), stats.gamma(1e9)),
    (lambda n, seed: random.log_gamma(n, 1e-4, seed=seed), stats.loggamma(1e-4)),
]
DISCRETE = [
    (lambda n, seed: random.integers(n, -3, 4, dtype=pk.int8, seed=seed), stats.randint(-3, 4)),
    (lambda n, seed: random.integers(n, 3 * 2**61, seed=seed), stats.randint(0, 3 * 2**61)),
    (lambda n, seed: random.bernoulli(n, 0.3, seed=seed), stats.bernoulli(0.3)),
    (lambda n, seed: random.poisson(n, 9.9, seed=seed), stats.poisson(9.9)),
    (lambda n, seed: random.poisson(n, 10.0, seed=seed), stats.poisson(10)),
    (lambda n, seed: random.poisson(n, 1e15, seed=seed), stats.norm(1e15, 1e15**0.5)),
    (lambda n, seed: random.binomial(n, 12, 0.8, seed=seed), stats.binom(12, 0.8)),
    (lambda n, seed: random.binomial(n, 21, 0.5, seed=seed), stats.binom(21, 0.5)),
    (lambda n, seed: random.binomial(n, 10**9, 0.9, seed=seed), stats.binom(10**9, 0.9)),
    (
        lambda n, seed: random.categorical(n, logits=[0, -np.inf, 1, 0, -np.inf], seed=seed),
        stats.rv_discrete(values=(range(5), special.softmax([0, -np.inf, 1, 0, -np.inf]))),
    ),
]


@pytest.mark.parametrize(("draw", "law"), CONTINUOUS + DISCRETE)
def test_draws_follow_their_law_and_compile_to_the_same_numbers(draw, law):
    x = draw(N, 1).numpy()
    compiled = pk.jit(lambda seed: draw(N, seed))(np.int64(1)).numpy()
    assert compiled.dtype == x.dtype
    if x.dtype.kind == "f":
        assert_allclose(compiled, x, rtol=1e-10, atol=1e-14)
        probabilities = law.cdf(x)
    else:
        assert_array_equal(compiled, x)
        below, through = law.cdf(x.astype(np.int64) - 1), law.cdf(x.astype(np.int64))
        probabilities = np.random.default_rng(0).uniform(below, through)
    assert stats.kstest(probabilities, "uniform").pvalue > 1e-3
    assert abs(np.corrcoef(probabilities[1:], probabilities[:-1])[0, 1]) < 4 / N**0.5


@pytest.mark.parametrize("n", [(), 3, 500, 200_001])
def test_a_draw_depends_on_its_position_alone(n):
    whole = pk.jit(lambda s: (random.uniform(200_001, seed=s), random.gamma(200_001, 0.5, seed=s)))
    u, g = (x.numpy()[: n or 1] for x in whole(np.int64(5)))
    assert_array_equal(random.uniform(n, seed=5).ravel(), u)
    assert_allclose(random.gamma(n, 0.5, seed=5).ravel(), g, rtol=1e-10)


def test_complex_normals_have_independent_parts_of_variance_one():
    z = random.normal(N, dtype=pk.complex64, seed=0).numpy()
    assert z.dtype == np.complex64
    assert_allclose(np.cov(z.real, z.imag), np.eye(2), atol=0.04)


def test_shapes_and_dtypes():
    a, rate = np.ones((3, 1), np.float32), np.ones(2, np.float32)
    x = random.gamma((5, 4), a, rate, seed=0)
    assert (x.shape, x.dtype, np.unique(x.numpy()).size) == ((5, 4, 3, 2), pk.float32, 120)
    assert random.gamma((0, 2), a, seed=0).shape == (0, 2, 3, 1)
    assert random.categorical(4, np.ones((2, 3, 7)), seed=0).shape == (4, 2, 3)
    assert random.choice((2, 5), np.ones((3, 4)), axis=1, seed=0).shape == (3, 2, 5)


def test_draws_stay_inside_their_support():
    assert random.uniform(N, dtype=pk.float16, seed=0).numpy().max() < 1
    assert random.uniform(N, 100, 101, dtype=pk.float16, seed=0).numpy().max() < 101
    for dtype in (pk.float32, pk.float64):
        assert random.gamma(1000, 1e-3, 10, dtype=dtype, seed=0).numpy().min() > 0
    every = random.integers(N, 0, 256, dtype=pk.uint8, seed=0).numpy()
    assert (every.min(), every.max()) == (0, 255)
    assert random.integers(100, -(2**63), 2**63, seed=0).numpy().std() > 2.0**61
    assert_array_equal(random.binomial((), [0, 50, 50], [0.5, 0, 1], seed=0), [0, 0, 50])
    assert random.poisson((), 0, seed=0) == 0


@pytest.mark.parametrize("a", [0.05, 3.0, 400.0])
def test_gamma_derivatives_hold_the_probability_fixed(a, maybe_jit):
    draw = lambda a: random.log_gamma(6, a, seed=2)
    slope = lambda f: lambda a: pk.jvp(f, (a,), (1.0,))[1]
    x, first, second = maybe_jit(lambda a: (draw(a), slope(draw)(a), slope(slope(draw))(a)))(a)
    p, h = stats.loggamma(a).cdf(x.numpy()), 1e-3 * a
    low, middle, high = (stats.loggamma(a + step).ppf(p) for step in (-h, 0, h))
    assert_allclose(first, (high - low) / (2 * h), rtol=1e-5)
    assert_allclose(second, (high - 2 * middle + low) / h**2, rtol=1e-4)
    plain = slope(lambda a: random.gamma(6, a, seed=2))(a)
    assert_allclose(plain, np.exp(x.numpy()) * first.numpy(), rtol=1e-9)


def test_pathwise_gradients_of_means():
    mean = lambda draw: pk.grad(lambda *p: pk.mean(draw(4000, *p, seed=0)), (0, 1))
    assert_allclose(mean(random.gamma)(2.0, 4.0), [1 / 4, -1 / 8], rtol=0.05)
    assert_allclose(mean(random.uniform)(2.0, 4.0), [0.5, 0.5], rtol=0.05)
    assert np.isfinite(mean(random.gamma)(1e-3, 1.0)).all()
    pk.testing.check_grads(lambda rate: random.exponential(3, rate, seed=0), (2.0,))


def test_permutations_are_equally_likely(maybe_jit):
    rng = random.Generator(0)
    orders = maybe_jit(pk.vmap(lambda _: random.permutation(3, seed=rng)))(pk.zeros(3000)).numpy()
    kinds, counts = np.unique(orders, axis=0, return_counts=True)
    assert_array_equal(np.sort(kinds), [[0, 1, 2]] * 6)
    assert stats.chisquare(counts).pvalue > 1e-3
    x = np.arange(12).reshape(3, 4)
    assert_array_equal(random.permutation(x, axis=1, seed=1), x[:, random.permutation(4, seed=1)])


def test_weighted_choice_without_replacement():
    rng, p = random.Generator(0), np.array([0.6, 0.3, 0.1, 0])
    pick = lambda _: random.choice(2, 4, replace=False, probs=p, seed=rng)
    pairs = pk.vmap(pick)(pk.zeros(N)).numpy()
    seen = np.bincount(pairs @ [4, 1], minlength=16).reshape(4, 4) / N
    assert_allclose(seen, np.outer(p / (1 - p), p) * (1 - np.eye(4)), atol=0.012)


def test_a_generator_advances_alike_eagerly_compiled_and_in_loops():
    eager, captured, passed, looped = (random.Generator(7) for _ in range(4))
    expected = [random.uniform(seed=eager).item() for _ in range(4)]
    assert len(set(expected)) == 4
    twice = lambda rng: [random.uniform(seed=rng), random.uniform(seed=rng)]
    closure, function = pk.jit(lambda: twice(captured)), pk.jit(twice)
    assert_array_equal(closure() + closure(), expected)
    assert_array_equal(function(passed) + function(passed), expected)
    step = lambda carry, _: (carry, random.uniform(seed=looped))
    assert_array_equal(pk.scan(step, 0, pk.zeros(4))[1], expected)


@pytest.mark.parametrize("seed", [None, random.Generator(0)])
def test_each_example_and_each_call_gets_its_own_draws(seed, maybe_jit):
    draw = maybe_jit(pk.vmap(pk.vmap(lambda x: x + random.normal(2, seed=seed))))
    values = np.stack([draw(np.zeros((3, 4))).numpy() for _ in range(2)])
    assert np.unique(values).size == 48


@pytest.mark.parametrize("seed", [None, random.Generator(0)])
def test_a_derivative_sees_the_draw_that_the_value_saw(seed):
    step = lambda total, x: (total + x * random.normal(seed=seed), None)
    total = pk.jit(lambda x: pk.scan(step, 0.0, x * pk.ones(3))[0])
    value, slope = pk.value_and_grad(total)(1.0)
    assert_allclose(value, slope)


def test_an_int_always_gives_the_same_draw(maybe_jit):
    draw = maybe_jit(lambda seed: random.uniform(3, seed=seed))
    assert_array_equal(draw(3), draw(3))
    assert_array_equal(draw(3), draw(np.int32(3)))
    assert len({draw(seed)[0].item() for seed in (0, 1, 2**64, 2**64 + 1, 2**128)}) == 5


def test_streams_from_spawn_split_and_nearby_seeds_are_independent():
    parent, key = random.Generator(0), next_key(2)
    seeds = [*parent.spawn(3), *parent.spawn(2), parent, random.Generator(parent), 0, 1]
    seeds += [*split(key, 3), fold_in(key, 3), fold_in(fold_in(key, 1), 0)]
    draws = [random.uniform(N, seed=seed).numpy() for seed in seeds]
    assert_allclose(np.corrcoef(draws), np.eye(len(draws)), atol=4 / N**0.5)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_continues_the_stream(clone):
    rng = random.Generator(1)
    random.normal(seed=rng)
    twin = clone(rng)
    assert random.normal(seed=twin) == random.normal(seed=rng)


def test_threads_never_share_a_draw():
    rng, fresh = random.Generator(0), pk.jit(lambda: random.uniform())
    with ThreadPoolExecutor(4) as pool:
        draws = pool.map(lambda _: (fresh().item(), random.uniform(seed=rng).item()), range(500))
        assert np.unique(list(draws)).size == 1000


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forks_draw_different_numbers():
    fresh = pk.jit(lambda: random.uniform())
    fresh()
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    work = lambda: queue.put((fresh().item(), random.uniform().item()))
    workers = [context.Process(target=work) for _ in range(2)]
    for worker in workers:
        worker.start()
    draws = [queue.get(timeout=60) for _ in workers]
    for worker in workers:
        worker.join()
    assert np.unique(draws).size == 4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: random.normal(seed=-1), ValueError, "negative"),
        (lambda: random.normal(seed=0.5), TypeError, "seed must be"),
        (lambda: random.normal(seed=np.random.default_rng(0)), TypeError, "numpy"),
        (lambda: random.normal(-1), ValueError, "shape"),
        (lambda: random.normal(2, dtype=pk.int32), TypeError, "floating-point"),
        (lambda: random.uniform(2, 3.0, 1.0), ValueError, "low <= high"),
        (lambda: random.gamma(2, [1.0, -2.0]), ValueError, "concentration .* -2"),
        (lambda: random.exponential(2, 0), ValueError, "rate"),
        (lambda: random.integers(2, 5, 5), ValueError, "low < high"),
        (lambda: random.integers(2, 0, 300, dtype=pk.uint8), ValueError, "out of range"),
        (lambda: random.integers(2, 0, 2.5), TypeError, "whole"),
        (lambda: random.poisson(2, np.nan), ValueError, "rate"),
        (lambda: random.poisson(2, 1000, dtype=pk.int8), ValueError, "too large"),
        (lambda: random.binomial(2, 2.5, 0.5), ValueError, "total_count"),
        (lambda: random.bernoulli(2, 1.5), ValueError, "probs"),
        (lambda: random.categorical(2, [0, 0]), ValueError, "zero"),
        (lambda: random.categorical(2, logits=[0, np.nan]), ValueError, "NaN"),
        (lambda: random.choice(4, 3, replace=False), ValueError, "without replacement"),
        (lambda: random.choice(2, 3, replace=False, probs=[1, 0, 0]), ValueError, "only 1"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_bad_traced_parameter_gives_nan_or_raises_and_never_hangs():
    bad = np.array([-1, np.nan, np.inf])
    floats = lambda p: (random.gamma((), p), random.poisson((), p, dtype=float))
    assert np.isnan(pk.jit(floats)(bad)).all()
    with pytest.raises(ValueError, match="probs"):
        pk.jit(lambda p: random.binomial((), 100, p))(bad)

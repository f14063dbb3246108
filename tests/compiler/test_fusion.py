"""The shape of the generated loops, and their results where the plan is delicate."""

from functools import partial

import numpy as np
import pytest
from scipy import stats

import probkit as pk
from probkit import distributions as dist
from probkit.compiler.llvm import machine
from probkit.compiler.loops import ir

RNG = np.random.default_rng(0)


def steps(f, *args):
    program = pk.jit(f).trace(*args)._native.program("llvm")
    return [step for p in ir.programs(program) for step in ir.walk(p.steps)]


def passes_over(rows, f, *args):
    return sum(isinstance(s, ir.LoopKernel) and s.trips >= rows for s in steps(f, *args))


def largest_temporary(f, *args):
    buffers = {b for s in steps(f, *args) for group in ir.own_accesses(s) for b in group}
    return max(b.size for b in buffers if b.kind == "temporary")


def agree(found, expected, rtol=1e-10):
    for a, b in zip(pk.core.tree.leaves(found), pk.core.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=rtol, atol=1e-12)


@pk.value_and_grad
def grouped(params, x, y, group):
    beta, effects, scale = params
    return pk.sum(dist.StudentT(4.0, x @ beta + effects[group], scale).log_prob(y))


def grouped_arguments(rows):
    params = (RNG.normal(size=5), RNG.normal(size=7), 1.5)
    return params, RNG.normal(size=(rows, 5)), RNG.normal(size=rows), RNG.integers(7, size=rows)


def test_a_likelihood_and_its_gradient_read_the_rows_once_and_store_none():
    args = grouped_arguments(50_001)
    assert passes_over(50_001, grouped, *args) == 1
    assert largest_temporary(grouped, *args) < 1000
    agree(pk.jit(grouped)(*args), grouped(*args))


def test_many_groups_get_few_copies_of_their_sums():
    rows, groups = 400_000, 40_000
    (beta, _, scale), x, y, _ = grouped_arguments(rows)
    args = (beta, RNG.normal(size=groups), scale), x, y, RNG.integers(groups, size=rows)
    assert 2 * groups <= largest_temporary(grouped, *args) <= 16 * groups
    agree(pk.jit(grouped)(*args), grouped(*args))


def test_the_gradient_in_one_part_of_a_vector_skips_the_other_parts():
    @pk.grad
    def slope(w, fixed, y):
        packed = pk.concat([fixed, w])
        return pk.sum(pk.sin(packed[0] * y + packed[1])) + pk.sum(packed[2:] ** 2) + packed[2:][0]

    args = RNG.normal(size=9), RNG.normal(size=2), RNG.normal(size=999)
    assert passes_over(999, slope, *args) == 0
    agree(pk.jit(slope)(*args), 2 * args[0] + np.eye(9)[0])


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16, float, complex])
def test_slices_of_what_was_pieced_together(dtype):
    keys = [np.s_[1:4], np.s_[3:0:-1], np.s_[4:7], np.s_[0:6:2], np.s_[1:7:2], np.s_[7:4:-1]]

    def pieces(a, b):
        wholes = [pk.full(8, 1, dtype=dtype).at[i].add(a).at[j].add(b) for i in keys for j in keys]
        wholes += [pk.zeros(8, dtype=dtype).at[i].add(a).at[1:4].set(b) for i in keys]
        return pk.stack([whole[key] for whole in wholes for key in keys[:3]])

    args = np.array([0, 2, 3]).astype(dtype), np.array([10, 0, 30]).astype(dtype)
    np.testing.assert_array_equal(pk.jit(pieces)(*args), pieces(*args))


def test_a_short_mixture_joins_the_loop_over_rows():
    @pk.value_and_grad
    def mixture(means, y):
        return pk.sum(pk.log(pk.sum(pk.exp(-((y[:, None] - means) ** 2)), axis=1)))

    args = np.array([-1.0, 0.0, 2.0]), RNG.normal(size=999)
    assert passes_over(999, mixture, *args) == 1
    agree(pk.jit(mixture)(*args), mixture(*args))


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float32, np.float64])
def test_every_count_of_lanes_left_over(dtype):
    def choose(cases):
        return [pk.where(c, a, b) for a, b, c in cases]

    counts = [np.arange(n, dtype=dtype) for n in range(1, 20)]
    cases = [(a, a + 50, a % 3 > 0) for a in counts]
    agree(pk.jit(choose)(cases), choose(cases), rtol=0)


def test_a_loop_that_updates_some_lanes_in_place():
    """With AVX-512, LLVM makes a masked store of it, and could abort there."""
    quantile = lambda scale, p: pk.distributions.SkewNormal(0, 1, scale).quantile(p)
    p = np.linspace(0.1, 0.9, 1000)
    np.testing.assert_allclose(pk.jit(quantile)(2.0, p), stats.norm.ppf(p, 1, 2), atol=1e-8)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("rows", [7, 1003])
def test_every_vector_width_gives_the_same_answer(monkeypatch, vector_bytes, rows):
    monkeypatch.setattr(machine, "host", lambda: machine.Host(vector_bytes, False))
    args = grouped_arguments(rows)
    agree(pk.jit(grouped)(*args), grouped(*args))
    halves = RNG.normal(size=rows).astype(np.float16)
    agree(pk.jit(lambda x: x * x + 1)(halves), halves * halves + 1)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(131, 4), (1301, 7), (4099, 8), (1203, 21)])
def test_products_that_read_rows_whole(monkeypatch, vector_bytes, dtype, shape):
    monkeypatch.setattr(machine, "host", lambda: machine.Host(vector_bytes, False))
    x, beta = RNG.normal(size=shape).astype(dtype), RNG.normal(size=shape[1]).astype(dtype)
    kept, order = RNG.random(len(x)) < 0.99, RNG.permutation(len(x))
    spoiled, variable = np.where(kept[:, None], x, dtype(np.inf)), pk.Variable(x)

    def loss(beta, x):
        return pk.sum(pk.where(kept, pk.log1p((x @ beta) ** 2), 0))

    @pk.jit
    def f(beta, x):
        shuffled, weighted = x[order] @ beta, (variable @ beta) @ variable
        variable.assign(2 * variable)
        return pk.grad(loss)(beta, x), shuffled, weighted

    gradient, shuffled, weighted = f(beta, spoiled)
    x, error = x.astype(float), 100 * np.finfo(dtype).eps
    t, close = x @ beta, partial(np.testing.assert_allclose, rtol=error)
    close(gradient, (kept * 2 * t / (1 + t * t)) @ x, atol=error * len(x) ** 0.5)
    close(shuffled.numpy()[kept[order]], t[order][kept[order]], atol=error)
    close(weighted, t @ x, atol=error * len(x))


def test_sums_do_not_depend_on_the_number_of_threads(monkeypatch):
    args, results = grouped_arguments(100_003), []
    for count in ("1", "3"):
        monkeypatch.setenv("PROBKIT_NUM_THREADS", count)
        results.append(pk.core.tree.leaves(pk.jit(grouped)(*args)))
    assert all(a.numpy().tobytes() == b.numpy().tobytes() for a, b in zip(*results))


def test_a_bad_thread_count_is_named(monkeypatch):
    monkeypatch.setenv("PROBKIT_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="PROBKIT_NUM_THREADS"):
        pk.jit(lambda x: pk.sum(pk.exp(x)))(np.zeros(100_000))


def test_rows_that_are_masked_out_do_not_spoil_a_hot_loop():
    x, keep = RNG.normal(size=(1000, 4)), RNG.random(1000) < 0.9
    x[~keep] = np.nan
    gradient = pk.grad(lambda beta, x: pk.sum(pk.where(keep, pk.sin(x @ beta) ** 2, 0)))
    beta = np.arange(4.0)
    agree(pk.jit(gradient)(beta, x), x[keep].T @ np.sin(2 * x[keep] @ beta))


def test_a_long_float32_sum_keeps_its_digits():
    total = pk.jit(pk.sum)(np.full(10_000_000, 0.1, np.float32))
    assert abs(float(total) / 1e6 - 1) < 1e-6


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_reshape_follows_c_order_whatever_the_strides(order):
    x = np.arange(54.0).reshape(2, 9, 3).copy(order)
    agree(pk.jit(lambda x: x.reshape(3, -1))(x), x.reshape(3, -1))
    agree(pk.jit(lambda x: (2 * x.T).T[:, ::2].ravel())(x), 2 * x[:, ::2].ravel())


def test_a_few_rows_of_a_variable_are_updated_in_place():
    table = pk.Variable(np.zeros((10_000, 3)))

    def double(rows):
        table.assign(table.at[rows].set(2 * table[rows] + 1))

    rows = np.array([4, 9, 4])
    assert passes_over(10_000, double, rows) == 0
    compiled, before = pk.jit(double), table.value
    compiled(rows)
    compiled(rows)
    assert table.numpy()[[4, 9]].tolist() == [[3.0] * 3] * 2
    assert float(pk.sum(table)) == 18
    assert not before.numpy().any()


def test_a_carry_is_updated_in_place_even_in_a_branch():
    def fill(x):
        def step(state, value):
            i, rows = state
            return (i + 1, pk.cond(value > 0, lambda: rows.at[i].set(value), lambda: rows)), None

        return pk.scan(step, (0, pk.zeros(5000)), x)[0][1]

    x = RNG.normal(size=5000)
    assert passes_over(5000, fill, x) == 1  # Filling it with zeros.
    agree(pk.jit(fill)(x), np.maximum(x, 0))


def test_a_function_used_twice_is_compiled_once():
    @pk.jit
    def long(x):
        for i in range(50):
            x = pk.sqrt(x + i)
        return x

    twice, x = lambda x: long(long(x)[::-1] * 1.5), np.arange(9.0)
    calls = [s.program for s in steps(twice, x) if isinstance(s, ir.Subroutine)]
    assert len(calls) == 2 and calls[0] is calls[1]
    agree(pk.jit(twice)(x), twice(x))


def test_what_does_not_change_is_hoisted_from_a_loop():
    def f(a, xs):
        return pk.scan(lambda c, x: (c * pk.exp(a) + x, None), 0.0, xs)[0]

    (loop,) = [s for s in steps(f, 0.1, np.ones(9)) if isinstance(s, ir.Repeat)]
    assert pk.exp not in {x.primitive for kernel in loop.body for x in kernel.expressions()}


@pytest.mark.parametrize("reverse", [False, True])
def test_what_only_the_results_need_is_done_after_a_scan(reverse):
    def f(a, xs, rows):
        def step(c, inputs):
            x, row = inputs
            new = a * c + x * x
            term = pk.where(x > 0, pk.log(c), a) + pk.exp(x * row[1]) / new
            return new, (term, term > 1, c, x, row * c, a, 2.0)

        return pk.scan(step, 1.0, (xs, rows), reverse=reverse)

    args = 0.5, RNG.normal(size=37), RNG.normal(size=(37, 2))
    (loop,) = [s for s in steps(f, *args) if isinstance(s, ir.Repeat)]
    assert pk.log not in {x.primitive for kernel in loop.body for x in kernel.expressions()}
    agree(pk.jit(f)(*args), f(*args))
    slopes = pk.grad(lambda *args: pk.sum(f(*args)[1][0]), (0, 1, 2))
    agree(pk.jit(slopes)(*args), slopes(*args))


def test_a_summed_factor_of_the_chain_rule_that_the_inner_loop_does_not_change():
    def loss(w, a, x):
        return pk.sum((w * pk.broadcast_to(a, x.shape).T) ** 2) + pk.sum(((w * x) ** 2 * x) ** 2)

    w, a, x = RNG.normal(size=(50, 1)), RNG.normal(size=50), RNG.normal(size=(50, 50))
    wanted = 100 * w * a[:, None] ** 2 + 4 * w**3 * np.sum(x**6, 1, keepdims=True)
    agree(pk.jit(pk.grad(loss))(w, a, x), wanted)

"""Long unrolled programs reach LLVM in pieces that it compiles in linear time."""

import re
import tracemalloc

import numpy as np
import pytest

import probkit as pk
from probkit.compiler.llvm import builder, steps
from probkit.compiler.loops import fusion, ir
from probkit.compiler.loops.planning import lifetimes

RNG = np.random.default_rng(0)


def recursion(x, xp=pk):
    states = [x[0]]
    for i in range(1, len(x)):
        states.append(xp.tanh(states[-1] + x[i]))
    return xp.stack(states)


def test_long_straight_code_is_cut_into_blocks(monkeypatch):
    monkeypatch.setattr(builder, "_LONGEST_BLOCK", 50)
    x = RNG.random(100)
    blocks = re.split(r"\n *\w+:\n", pk.jit(recursion).trace(x).source("llvm"))
    assert max(block.count("\n") for block in blocks) < 100
    np.testing.assert_allclose(pk.jit(recursion)(x), recursion(x, np))


def test_long_scalar_work_is_cut_into_functions(monkeypatch):
    monkeypatch.setattr(fusion, "_LONGEST_UNCUT", 0)
    monkeypatch.setattr(fusion, "_STRETCH", 20)
    monkeypatch.setattr(steps, "_MOST_SCALARS", 0)
    monkeypatch.setattr(steps, "_LONGEST_FUNCTION", 30)

    def learn(rate):
        value = 0.0
        for reward in np.cos(np.arange(60)).tolist():
            value = value + rate * (reward - value)
        return value

    slope = pk.jit(pk.grad(learn))
    functions = slope.trace(0.1).source("llvm").split("\ndefine")
    assert max(function.count(" = fmul") for function in functions) < 40
    np.testing.assert_allclose(slope(0.1), learn(0.1 + 1e-30j).imag / 1e-30)


def test_lowering_a_stack_takes_memory_in_proportion_to_its_parts():
    def peak(parts):
        compiled = pk.jit(recursion).trace(np.zeros(parts))._native
        assert compiled.simplified
        tracemalloc.start()
        try:
            compiled.program("llvm")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(400) < 6 * peak(100)


def test_many_sums_are_shared_out_among_kernels(monkeypatch):
    monkeypatch.setattr(fusion, "_MOST_JOBS", 8)
    x = RNG.random((30, 40))
    f = pk.jit(lambda x: [pk.sum(row**2) for row in pk.unstack(x)])
    assert max(len(step.stores) for step in f.trace(x)._native.program("llvm").steps) == 8
    np.testing.assert_allclose(f(x), (x**2).sum(axis=1))


def test_scalars_that_outlive_many_checks_stay_in_memory(monkeypatch):
    monkeypatch.setattr(steps, "_LONGEST_IN_REGISTERS", 10)
    x, j = RNG.random(50), RNG.integers(50, size=20)
    f = pk.jit(lambda x, j: sum(x[i] for i in pk.unstack(j)))
    assert "store volatile ptr" in f.trace(x, j).source("llvm")
    assert "store volatile ptr" not in f.trace(x, j[:2]).source("llvm")
    np.testing.assert_allclose(f(x, j), x[j].sum())


def test_a_buffer_lasts_through_every_loop_that_it_crosses_into():
    early, carried, local, late = (ir.BufferView.new((), np.dtype(float)) for _ in range(4))
    loop = lambda *body: ir.Repeat(ir.counter(), 2, False, [*body])
    inner = loop(ir.Copy(early, local), ir.Copy(local, carried), ir.Copy(late, late))
    program = [ir.Copy(early, early), loop(ir.Copy(carried, carried), inner), ir.Copy(late, late)]
    lives = lifetimes(program)
    found = [lives[view.buffer] for view in (early, carried, local, late)]
    assert found == [(1, 7), (3, 7), (5, 6), (2, 8)]


def columns(t, i, j):
    return t.at[:, i].set(t[:, j] + 1), t[0, i]


def old_and_new(t, i, j):
    new = t.at[0, i].add(1.0)
    return new, new[0, j] - t[0, j]


def either_branch(t, i, j):
    return pk.cond(i < j, lambda: t.at[0, i].add(t[1, j]), lambda: t.at[1, j].set(0.0)), t[0, j]


@pytest.mark.parametrize("step", [columns, old_and_new, either_branch])
def test_a_step_of_a_scan_does_not_copy_its_table(step):
    table, pairs = RNG.random((6, 100)), RNG.integers(4, size=(30, 2))
    f = pk.jit(lambda t, pairs: pk.scan(lambda t, p: step(t, *p), t, pairs))
    (loop,) = [s for s in f.trace(table, pairs)._native.program("llvm").steps if ir.blocks(s)]
    assert max(s.trips for s in ir.walk(loop.body) if isinstance(s, ir.LoopKernel)) <= 6
    expected, results = pk.asarray(table), []
    for pair in pairs:
        expected, result = step(expected, *map(int, pair))
        results.append(result)
    found = f(table, pairs)
    np.testing.assert_allclose(found[0], expected)
    np.testing.assert_allclose(found[1], pk.stack(results))


def test_a_long_program_is_cut_into_functions(monkeypatch):
    monkeypatch.setattr(steps, "_LONGEST_FUNCTION", 4)
    x, j, total = RNG.random((9, 30)), RNG.integers(9, size=7), pk.Variable(1.0)

    @pk.jit
    def f(x, j):
        total.assign(total + sum(pk.sum(x[i] ** 2) for i in pk.unstack(j)))

    assert f.trace(x, j).source("llvm").count("define internal i1 @program") > 3
    f(x, j)
    with pytest.raises(IndexError):
        f(x, np.append(j[1:], 9))
    np.testing.assert_allclose(total.item(), 1 + (x[j] ** 2).sum())

"""Ctrl-C stops compiled code, is never lost, and leaves everything as it was."""

import gc
import re
import signal
import sys
import threading

import numpy as np
import pytest
from llvmlite.binding import ffi
from numpy.testing import assert_allclose

import probkit as pk
from probkit.compiler.llvm import chunks
from probkit.compiler.llvm.runtime import POLL
from probkit.core import native, tracing
from probkit.core.context import PLAIN, current, using

pytestmark = pytest.mark.skipif(not native.enabled(), reason="nothing is compiled")
RNG = np.random.default_rng(0)


@pytest.fixture
def interrupt_after():
    """Has a timer raise KeyboardInterrupt, through the handler that Ctrl-C has."""
    if sys.platform == "win32":
        pytest.skip("needs a timer's signal")
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # Other tests leave finalisers and callbacks behind, which would swallow it.
    yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)
    gc.enable()


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_one_long_kernel_stops_and_changes_no_variable(axis, interrupt_after):
    """Left alone, it would take many minutes."""
    count = pk.Variable(0)

    @pk.jit
    def f(a, x):
        count.assign_add(1)
        return pk.sum(pk.exp(-((a[:, None] - x) ** 2)), axis=axis)

    f(np.ones(2), np.ones(3))
    with pytest.raises(KeyboardInterrupt):
        interrupt_after(0.2)
        f(RNG.random(900_000), RNG.random(1_000_000))
    assert count == 1


@pytest.mark.parametrize("shape", [(100_003,), (701, 333), (3, 70_001), (70_001, 3), (37, 41, 131)])
def test_a_kernel_run_in_turns_gives_the_same(shape, monkeypatch):
    monkeypatch.setenv("PROBKIT_CACHE_DIR", "")
    monkeypatch.setattr(chunks, "_LONGEST_UNBROKEN", 100_000)
    monkeypatch.setattr(chunks, "_WORK_PER_TURN", 170_000)

    def f(x, places):
        y, bins = pk.sin(x), pk.zeros(50)
        sums = [pk.sum(y, axis=axis) for axis in (None, 0, -1)]
        return y, *sums, pk.max(y), bins.at[places].add(y), bins.at[places].set(y)

    args = RNG.random(shape), RNG.integers(50, size=shape)
    assert f"@host(ptr %context, i64 {POLL}," in pk.jit(f).trace(*args).source()
    for found, wanted in zip(pk.jit(f)(*args), f(*args)):
        assert_allclose(found, wanted, rtol=1e-11)


@pytest.mark.parametrize("longest", [100_000, 2**30])
def test_short_rows_are_shared_out_by_row(longest, monkeypatch):
    monkeypatch.setenv("PROBKIT_CACHE_DIR", "")
    monkeypatch.setattr(chunks, "_LONGEST_UNBROKEN", longest)
    monkeypatch.setattr(chunks, "_WORK_PER_TURN", 3_000_000)

    def f(x, g):
        y = pk.exp(x)
        return y, pk.sum(y, axis=1), pk.max(y, axis=0), pk.sum(y), pk.segment_sum(y, g, 7)

    args = RNG.random((50_021, 5)), RNG.integers(7, size=50_021)
    assert re.search(r"< 5, \w+ < 50021 in \d\d+ chunks", str(pk.jit(f).trace(*args).loops()))
    for found, wanted in zip(pk.jit(f)(*args), f(*args)):
        assert_allclose(found, wanted, rtol=1e-11)


@pytest.mark.slow
def test_no_finaliser_of_llvms_runs_where_signals_arrive(monkeypatch):
    """Python prints an exception that is raised in one, and carries on."""
    gc.collect()
    threads, finalise = set(), ffi.ObjectRef.__del__
    note = lambda self: (threads.add(threading.get_ident()), finalise(self))
    monkeypatch.setattr(ffi.ObjectRef, "__del__", note)
    for k in range(3):
        assert pk.jit(lambda x, k=k: x * (k + 0.125))(8.0) == 8 * k + 1
        gc.collect()
    assert threads and threading.get_ident() not in threads


@pytest.mark.parametrize("moment", ["__enter__", "__exit__"])
def test_an_interrupt_as_a_trace_opens_or_closes_leaves_none_open(moment, monkeypatch):
    class struck(using):
        def __enter__(self):
            super().__enter__()
            if moment == "__enter__":
                raise KeyboardInterrupt

        def __exit__(self, *_):
            raise KeyboardInterrupt

    monkeypatch.setattr(tracing, "using", struck)
    with pytest.raises(KeyboardInterrupt):
        pk.jit(lambda x: 2 * x)(np.zeros(3))
    assert current() is PLAIN and gc.isenabled()


def test_interrupted_compiling_leaves_the_engine_usable(interrupt_after):
    slope = lambda k: pk.jit(pk.grad(lambda x: pk.sum(pk.exp(k * x))))(np.zeros(3))
    slope(0)
    for k, delay in enumerate(np.linspace(0.0002, 0.01, 40)):
        with pytest.raises(KeyboardInterrupt):
            interrupt_after(delay)
            for i in range(500):
                slope(1000 * k + i)
    gc.collect()
    assert current() is PLAIN and slope(2).tolist() == [2, 2, 2]

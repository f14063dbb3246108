"""The native factorisations and sort, on every layout of their inputs."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import probkit as pk
from probkit import linalg as la
from probkit.compiler.llvm import symbols
from probkit.compiler.llvm.backend import rendered
from probkit.core import native, tree
from probkit.core.primitive import Primitive

pytestmark = pytest.mark.skipif(not native.enabled(), reason="nothing is compiled")
RNG = np.random.default_rng(0)


def run_natively(function, args, monkeypatch):
    """The compiled function's result, from a call that may evaluate no primitive in Python."""
    compiled = pk.jit(function)
    compiled(*args)
    with monkeypatch.context() as patch:
        patch.setattr(Primitive, "run", lambda self, *_: pytest.fail(f"{self} ran in Python"))
        return compiled(*args)


@pytest.mark.parametrize(("n", "k"), [(5, 1), (37, 35), (70, 1), (70, 3)])
def test_triangular_solves_on_any_layout(n, k, monkeypatch):
    def solves(solve, a, b):
        views = [a[:n, :n], a[:n, :n].T, a[::-2, ::2]]
        return [solve(view, b.T, lower=lower) for view in views for lower in (False, True)]

    a, b = RNG.uniform(-1, 1, (2 * n, 2 * n)) / n, RNG.normal(size=(k, n))
    a[:n, :n] += np.eye(n)
    a[::-2, ::2] += np.eye(n)
    found = run_natively(lambda *xs: solves(la.solve_triangular, *xs), (a, b), monkeypatch)
    assert_allclose(found, solves(scipy.linalg.solve_triangular, a, b), atol=1e-11)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((7, 4), np.float32), ((1, 5), float), ((30, 90), float), ((90, 30), float)],
)
def test_factorisations_in_a_loop_match_eager_ones(shape, dtype, monkeypatch):
    def factors(a):
        s = a @ a.T + pk.eye(len(a), dtype=dtype)
        u, values, vh = la.svd(a, full_matrices=False)
        exact = la.cholesky(s), la.lu(a), la.qr(a), la.eigvalsh(s), la.svd(a).S, la.svdvals(a)
        return exact, la.qr(a, mode="complete").R, la.slogdet(s), (u * values) @ vh

    stack = RNG.normal(size=(2, *shape)).astype(dtype)
    looped = lambda stack: pk.scan(lambda carry, a: (carry, factors(a)), 0, stack)[1]
    found = run_natively(looped, (stack,), monkeypatch)
    for x, y in zip(tree.leaves(found), tree.leaves(factors(stack[1])), strict=True):
        assert_allclose(x[1], y, atol=1e4 * np.finfo(dtype).eps)


@pytest.mark.slow
@pytest.mark.parametrize("function", [la.expm, la.sqrtm, la.logm, la.det, la.pinv])
def test_composed_routines_and_their_gradients_stay_native(function, monkeypatch):
    a = RNG.normal(size=(4, 4)) + 5 * np.eye(4)
    gradient = pk.grad(lambda a: pk.sum(function(a)))
    assert_allclose(run_natively(gradient, (a,), monkeypatch), gradient(a), rtol=1e-9)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
@pytest.mark.parametrize("n", [1, 2, 1000])
def test_argsort_is_stable_with_nan_last(dtype, n, monkeypatch):
    x = RNG.integers(-5, 5, (n, 3)).astype(dtype)
    if dtype == np.float32:
        x[::7], x[1::11] = np.nan, -0.0
    found = run_natively(lambda x: pk.argsort(x, axis=0), (x,), monkeypatch)
    assert_array_equal(found, np.argsort(x, axis=0, kind="stable"))


def test_small_factorisations_do_not_import_scipy():
    script = """
import sys, probkit as pk
loss = lambda a: pk.sum(pk.linalg.cho_solve(pk.linalg.cholesky(a), pk.linalg.solve(a, a[0])))
pk.jit(pk.grad(loss))(pk.eye(11)), pk.grad(loss)(pk.eye(11))
assert "scipy.linalg" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def arena_bytes(function, *args):
    return rendered(pk.jit(function).trace(*args)._native.program("llvm")).arena_bytes


@pytest.mark.parametrize("shape", [(17_000_000, 2), (2, 17_000_000)])
def test_a_long_thin_matrix_needs_little_workspace(shape):
    a = np.broadcast_to(1.0, shape)
    for function in (la.svdvals, lambda a: la.svd(a, full_matrices=False), la.qr):
        assert arena_bytes(function, a) < 7 * a.nbytes


@pytest.mark.parametrize(
    ("signature", "width"), [(b"int (int *, d *, int *)", 4), (b"int64_t (int64_t *, d *)", 8)]
)
def test_the_width_of_fortrans_integers_is_read_from_scipy(signature, width, monkeypatch):
    monkeypatch.setattr(symbols, "_from_scipy", lambda *_: (None, signature))
    assert symbols.fortran_integer.__wrapped__().itemsize == width

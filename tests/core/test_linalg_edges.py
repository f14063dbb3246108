"""Singular points, repeated eigenvalues, extreme scales and failures."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import probkit as pk
from probkit import linalg as la
from probkit.core import tree
from probkit.core.context import tolerating_failures
from probkit.testing import check_grads

slow = partial(pytest.param, marks=pytest.mark.slow)


def rotated(values, seed=0):
    q = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(values),) * 2)).Q
    return (q * values) @ q.T


def leibniz(a):
    """The determinant as a plain polynomial."""
    n = a.shape[0]
    orders = np.array(list(itertools.permutations(range(n))))
    signs = np.linalg.det(np.eye(n)[orders])
    return pk.sum(signs * pk.prod(a[np.arange(n), orders], axis=1))


@pytest.mark.parametrize(("n", "rank"), [(2, 1), (3, 2), (3, 1), (4, 3), slow(5, 3), slow(5, 0)])
def test_det_of_singular_matrices(n, rank, maybe_jit):
    rng = np.random.default_rng(0)
    a = (rng.integers(-3, 4, (n, rank)) @ rng.integers(-3, 4, (rank, n))).astype(float)
    v = rng.normal(size=a.shape)
    two_orders = lambda f: lambda a: pk.jvp(pk.grad(f), (a,), (v,))
    assert_allclose(maybe_jit(two_orders(la.det))(a), two_orders(leibniz)(a), atol=1e-9)


def test_det_derivatives_of_higher_order_and_in_mixed_units():
    check_grads(la.det, (rotated([3, 2, 0, 0, 0]),), order=3, modes=["reverse"])
    units = 10.0 ** np.arange(-20, 21, 10)
    a = rotated([1, 2, 3, 4, 5])
    expected = 120 * np.linalg.inv(a).T / units[:, None] * units
    assert_allclose(pk.grad(la.det)(units[:, None] * a / units), expected, rtol=1e-9)


def test_det_survives_overflow_on_the_way(maybe_jit):
    assert_allclose(maybe_jit(la.det)(np.diag([1e200, 1e200, 1e-300])), 1e100)
    assert_allclose(maybe_jit(la.det)(np.array([[1.0, 2.0], [3.0, 4.0]])), -2, rtol=1e-15)


def test_a_singular_matrix_that_is_masked_out(maybe_jit):
    def loss(a):
        sign, size = la.slogdet(a)
        return pk.sum(pk.where(sign != 0, size, 0))

    a = np.stack([2 * np.eye(2), np.ones((2, 2))])
    assert_allclose(maybe_jit(pk.grad(loss))(a), [np.eye(2) / 2, np.zeros((2, 2))])


@pytest.mark.parametrize("ord", [None, 1, 2, np.inf, "nuc"])
def test_norms_at_zero(ord, maybe_jit):
    assert_array_equal(maybe_jit(pk.grad(lambda x: la.norm(x, ord) ** 2))(np.zeros((2, 2))), 0)
    if ord != "nuc":
        assert_array_equal(pk.grad(lambda x: la.norm(x, ord))(np.zeros(3)), 0)


@pytest.mark.parametrize("ord", [2, 3])
@pytest.mark.parametrize("size", [1e300, 1e-300, np.float32(1e30), np.float32(1e-30)])
def test_norms_neither_overflow_nor_underflow(size, ord, maybe_jit):
    x = np.array([3, 4], type(size)) * size
    value, slope = maybe_jit(pk.value_and_grad(lambda x: la.vector_norm(x, ord=ord)))(x)
    unit = np.linalg.norm([3, 4], ord)
    assert_allclose(value, unit * size, rtol=1e-6)
    assert_allclose(slope, (np.array([3, 4]) / unit) ** (ord - 1), rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (la.sqrtm, np.full((3, 3), 0.25)),
        slow(la.logm, np.full((3, 3), 0.25)),
        (la.expm, np.full((3, 3), np.exp(4))),
        (la.pinv, np.full((3, 3), -1 / 16)),
        (la.eigvalsh, np.eye(3)),
        (lambda a: la.eigh(a).eigenvalues, np.eye(3)),
        (lambda a: pk.real(la.eigvals(a)), np.eye(3)),
        (la.svdvals, np.eye(3)),
        (lambda a: la.svd(a).S ** 2, 8 * np.eye(3)),
    ],
)
def test_gradients_at_a_multiple_of_the_identity(function, expected, maybe_jit):
    found = maybe_jit(pk.grad(lambda a: pk.sum(function(a))))(4 * np.eye(3))
    assert_allclose(found, expected, rtol=1e-12, atol=1e-14)


def test_invariants_of_repeated_subspaces():
    def projector(a):
        v = la.eigh(a).eigenvectors[:, :2]
        return v @ v.T

    def polar(a):
        u, _, vh = la.svd(a)
        return u @ vh

    a = rotated([1.0, 1.0, 3.0])
    for function in (projector, polar, la.sqrtm):
        check_grads(function, (a,), order=1)


def test_matrix_functions_of_a_defective_matrix():
    a = np.array([[4.0, 1.0], [0.0, 4.0]])
    assert_allclose(la.sqrtm(a), [[2, 0.25], [0, 2]], atol=1e-15)
    assert_allclose(la.logm(a), [[np.log(4), 0.25], [0, np.log(4)]], atol=1e-15)
    check_grads(la.sqrtm, (a,), order=1)


def test_roots_at_the_edge(maybe_jit):
    root = maybe_jit(la.sqrtm)
    singular = rotated([0.0, 0.0, 2.0])
    assert_allclose(root(singular) @ root(singular), singular, atol=1e-14)
    mixed = np.stack([singular, np.triu(np.ones((3, 3)))])
    assert_allclose(root(mixed) @ root(mixed), mixed, atol=1e-14)
    assert_allclose(la.sqrtm(np.diag([-4, 9 + 0j])), np.diag([2j, 3]))
    assert_allclose(la.logm(np.diag([-1, 1 + 0j])), np.diag([np.pi * 1j, 0]), atol=1e-14)
    wide = np.array([[1e-8, 1.0], [0.0, 1e8]])
    assert_allclose(la.sqrtm(wide), scipy.linalg.sqrtm(wide), rtol=1e-12)
    assert_allclose(la.logm(wide), scipy.linalg.logm(wide), rtol=1e-12, atol=1e-14)


def test_complex_matrices_with_a_negative_eigenvalue(maybe_jit):
    a = np.array([[1, 2], [3, 4]], complex)
    w, v = np.linalg.eig(a.real)
    for ours, scalar in ((la.sqrtm, np.sqrt), (la.logm, np.log)):
        assert_allclose(maybe_jit(ours)(a), v * scalar(w + 0j) @ np.linalg.inv(v), rtol=1e-13)
    check_grads(lambda x: la.sqrtm(x + 0j), (a.real,), order=1)


@pytest.mark.parametrize("solve", [la.solve, la.solve_triangular, la.cho_solve])
def test_missing_columns_that_are_masked_out(solve, maybe_jit):
    a, b = 2 * np.eye(4) + 0.1, np.array([[1.0, np.nan]] * 4)
    masked = pk.grad(lambda a, b: pk.sum(pk.where(pk.isnan(b), 0, solve(a, b))))
    assert_allclose(maybe_jit(masked)(a, b), masked(a, b[:, :1]), equal_nan=False)


def test_expm_at_extreme_norms(maybe_jit):
    a = np.array([[[1, 1e8], [0, -1]], [[-1e4, 1e4], [3e4, -3e4]], np.zeros((2, 2))])
    assert_allclose(maybe_jit(la.expm)(a)[0], scipy.linalg.expm(a[0]), rtol=1e-14)
    assert_allclose(la.expm(a)[1:], [[[0.75, 0.25]] * 2, np.eye(2)], rtol=1e-10)


def embedded(corner, n):
    return scipy.linalg.block_diag(np.eye(n - 2), corner)


INDEFINITE, SINGULAR = [[1.0, 3.0], [3.0, 1.0]], [[1.0, 2.0], [2.0, 4.0]]
FAILURES = [
    (la.cholesky, INDEFINITE, "not positive definite"),
    (la.cholesky, [[1, 0], [0, np.nan]], "not finite"),
    (la.inv, SINGULAR, "singular"),
    (lambda a: la.solve(a, a[0]), SINGULAR, "singular"),
    (lambda a: la.solve_triangular(a, a[0]), [[1.0, 2.0], [0.0, 0.0]], "singular"),
    (la.eigvalsh, [[1, np.inf], [0, 1]], "not finite"),
    (la.svdvals, [[1, np.inf], [0, 1]], "not finite"),
]


@pytest.mark.parametrize(("function", "corner", "message"), FAILURES)
@pytest.mark.parametrize("n", [2, 5, slow(80)])
def test_failures_raise_unless_tolerated(function, corner, message, n, maybe_jit):
    function, a = maybe_jit(function), embedded(corner, n)
    with pytest.raises(np.linalg.LinAlgError, match=message):
        function(a)
    with tolerating_failures():
        assert not np.isfinite(function(a).numpy()).all()


@pytest.mark.parametrize("function", [la.sqrtm, la.logm])
@pytest.mark.parametrize("a", [INDEFINITE, [[1.0, 2.0], [3.0, 1.0]], [[0.0, 1.0], [0.0, 0.0]]])
def test_no_principal_branch(function, a):
    with pytest.raises(np.linalg.LinAlgError, match="negative eigenvalue"):
        function(a)


@pytest.mark.parametrize("n", [2, 5])
def test_one_failure_in_a_stack_is_named_and_spoils_no_other(n, maybe_jit):
    stack = np.stack([4 * np.eye(n), embedded(INDEFINITE, n), 9 * np.eye(n)])
    with pytest.raises(np.linalg.LinAlgError, match="matrix 1 of the stack"):
        maybe_jit(la.cholesky)(stack)
    with tolerating_failures():
        factors = maybe_jit(la.cholesky)(stack).numpy()
    assert np.isnan(factors[1]).all()
    assert_array_equal(factors[::2], [2 * np.eye(n), 3 * np.eye(n)])


@pytest.mark.parametrize("n", [3, 5])
def test_singular_to_rounding_in_any_units(n, maybe_jit):
    units, a = 10.0 ** (30 * np.arange(n)), np.arange(1.0, n * n + 1).reshape(n, n)
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        maybe_jit(la.inv)(a)
    hilbert = scipy.linalg.hilbert(n) * units
    assert_allclose(maybe_jit(la.inv)(hilbert), scipy.linalg.invhilbert(n) / units[:, None])


def factorisations(a):
    s = a @ a.T + pk.eye(len(a))
    return la.cholesky(s), la.lu(a), la.inv(a), la.qr(a), la.eigh(s), la.svd(a)


@pytest.mark.parametrize("n", [6, slow(70)])
def test_input_that_is_not_finite_neither_hangs_nor_crashes(n, maybe_jit):
    run = maybe_jit(lambda a: (factorisations(a), la.expm(a)))
    for bad in (np.nan, np.inf):
        a = np.random.default_rng(0).normal(size=(n, n))
        a[1, 2] = bad
        with tolerating_failures():
            (factor, _, _, qr, eigh, svd), exponential = run(a)
        assert all(np.isnan(x.numpy()).all() for x in (factor, *qr, *eigh, *svd))
        assert np.isnan(exponential.numpy()).any()


@pytest.mark.parametrize("n", [6, slow(130)])
def test_threads_repeat_exactly(n, maybe_jit):
    a = np.random.default_rng(0).normal(size=(n, n))
    run = maybe_jit(factorisations)
    digest = lambda _: [x.numpy().tobytes() for x in tree.leaves(run(a))]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(digest, range(8))) == [digest(0)] * 8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: la.cholesky(np.ones((2, 3))), r"square matrices.*\(2, 3\)"),
        (lambda: la.qr(np.ones(3)), "needs matrices"),
        (lambda: la.solve(np.eye(3), np.ones((2, 3))), "stack of vectors"),
        (lambda: la.solve(np.ones((2, 3, 3)), np.ones((4, 3, 1))), "batch axes"),
        (lambda: la.solve_triangular(np.eye(2), np.ones(2), trans="X"), "trans"),
        (lambda: la.qr(np.eye(2), mode="r"), "mode"),
        (lambda: la.matrix_norm(np.eye(2), ord=3), "ord"),
        (lambda: la.vector_norm(np.ones(2), ord="fro"), "ord"),
        (lambda: la.cross(np.ones(2), np.ones(2)), "length 3"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()

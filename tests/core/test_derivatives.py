"""grad, jvp, vjp, jacobian, hessian and vmap, against closed forms."""

import math

import numpy as np
import pytest

import probkit as pk

X = np.array([0.5, -1.0, 2.0])
COS_DERIVATIVES = [-math.sin(1), -math.cos(1), math.sin(1), math.cos(1)]


def forward_derivative(f):
    return lambda x: pk.jvp(f, (x,), (1.0,))[1]


@pytest.mark.parametrize("derive", [pk.grad, forward_derivative, pk.jacobian])
def test_four_derivatives_of_cos_through_nested_jit(derive, maybe_jit):
    f = maybe_jit(pk.cos)
    for expected in COS_DERIVATIVES:
        f = maybe_jit(derive(f))
        assert float(f(1.0)) == pytest.approx(expected, rel=1e-14)


def test_one_object_given_twice_has_two_partials(maybe_jit):
    both = maybe_jit(lambda x: pk.grad(pk.multiply, (0, 1))(x, x))
    assert [float(g) for g in both(pk.asarray(1.0))] == [1, 1]


def test_nested_derivatives_are_not_confused(maybe_jit):
    for outer in (pk.grad, forward_derivative):
        for inner in (pk.grad, forward_derivative):
            f = outer(lambda x, inner=inner: x * inner(lambda y: x + y)(x))
            assert maybe_jit(f)(1.0) == 1


def test_trees_none_and_unconnected_arguments(maybe_jit):
    f = maybe_jit(lambda p, *, k: (k * pk.sum(p["a"] ** 2), {"n": None, "b": p["b"]}))
    (value, aux), g = pk.value_and_grad(f, has_aux=True)({"a": X, "b": [X, None]}, k=3)
    assert value == 15.75 and aux["n"] is None and g["b"][1] is None
    np.testing.assert_array_equal(g["a"], 6 * X)
    np.testing.assert_array_equal(g["b"][0], np.zeros(3), strict=True)


@pytest.mark.parametrize("rows", [0, 2, 5])
def test_jacobian_in_either_mode(rows, maybe_jit):
    a = np.arange(3.0 * rows).reshape(rows, 3)
    found = maybe_jit(pk.jacobian(lambda x: pk.sin(a @ x)))(X)
    np.testing.assert_allclose(found.numpy(), np.cos(a @ X)[:, None] * a, strict=True)


def test_hessian_of_a_tree_and_hvp(maybe_jit):
    def f(p):
        return pk.sum(p["x"] ** 3) * p["s"]

    point = {"x": X, "s": 2.0}
    h, aux = maybe_jit(pk.hessian(lambda p: (f(p), p["s"]), has_aux=True))(point)
    np.testing.assert_allclose(h["x"]["x"], np.diag(12 * X))
    np.testing.assert_allclose([h["x"]["s"], h["s"]["x"]], [3 * X**2] * 2)
    assert h["s"]["s"] == 0 and aux == 2
    product = maybe_jit(lambda p, v: pk.hvp(f, p, v))(point, {"x": X, "s": 1.0})
    np.testing.assert_allclose(product["x"], 15 * X**2)


def test_complex_gradients_follow_jax(maybe_jit):
    assert maybe_jit(pk.grad(lambda z: pk.abs(z) ** 2))(3 + 4j).item() == pytest.approx(6 - 8j)
    through = maybe_jit(pk.grad(lambda x: pk.imag(pk.exp(1j * x))))(0.5)
    assert through.dtype == pk.float64 and through.item() == pytest.approx(math.cos(0.5))


def test_jacobians_keep_imaginary_parts(maybe_jit):
    found = maybe_jit(pk.jacobian(lambda x: pk.sum(pk.exp(1j * x))))(X)
    np.testing.assert_allclose(found, 1j * np.exp(1j * X))
    found = maybe_jit(pk.jacobian(lambda z: pk.abs(z) ** 2))(3 + 4j)
    np.testing.assert_allclose(found, 6 - 8j)


@pytest.mark.parametrize("dtype", [pk.float16, pk.float32, pk.complex64])
def test_python_scalars_adapt_to_the_tensor(dtype, maybe_jit):
    def f(x, rate):
        y = pk.where(pk.real(x) > 0, (1 - rate) ** 2 * x, -rate) / 3
        return y, pk.grad(lambda x: pk.real(pk.sum(rate * x**2.5 + pk.mean(x))))(x * x)

    assert [y.dtype for y in maybe_jit(f)(pk.asarray(X, dtype), 0.1)] == [dtype, dtype]


def test_traced_python_scalars_keep_pythons_arithmetic(maybe_jit):
    f = maybe_jit(lambda x: ((x > 0) + (x > 1), (x < 0) - (x > 0), x // 2, -x % 2))
    assert f(3.0) == (2, -1, 1, 1)


def test_python_ints_never_wrap_round():
    small = pk.asarray([1, 200], pk.uint8)
    assert (small < 300).tolist() == [True, True] and (small == -56).tolist() == [False, False]
    assert pk.clip(small, -5, 300).tolist() == [1, 200]
    for call in (
        lambda: small + 300,
        lambda: small.at[0].set(300),
        lambda: pk.Variable(small).assign(-1),
        lambda: pk.asarray([300], pk.uint8),
    ):
        with pytest.raises(OverflowError):
            call()


def test_vmap_axes(maybe_jit):
    a, b = np.arange(24.0).reshape(2, 3, 4), np.arange(2.0)

    def f(p, scale):
        return p["b"] @ p["a"] * scale, pk.sum(p["b"])

    mapped = pk.vmap(f, ({"a": 1, "b": None}, 0), (-1, None))
    products, total = maybe_jit(mapped)({"a": a, "b": b}, X)
    np.testing.assert_allclose(products, np.einsum("i,ijk,j->kj", b, a, X))
    assert total.shape == ()
    assert maybe_jit(pk.vmap(pk.grad(pk.sum)))(np.zeros((0, 3))).shape == (0, 3)


@pytest.mark.slow
@pytest.mark.parametrize("derive", [pk.grad, forward_derivative])
def test_a_chain_of_100_000_operations(derive):
    def chain(x):
        for _ in range(50_000):
            x = x * 1.00001 + 1e-6
        return x

    assert float(derive(chain)(1.0)) == pytest.approx(1.00001**50_000, rel=1e-9)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pk.grad(pk.sin)(X), ValueError, r"real scalar, not float64\[3\]"),
        (lambda: pk.grad(lambda x: None)(1.0), TypeError, "real scalar"),
        (lambda: pk.grad(pk.sum)(np.arange(3)), TypeError, "floating-point"),
        (lambda: pk.grad(pk.sum, 1)(X), TypeError, "argnums"),
        (lambda: pk.grad(pk.sum, has_aux=True)(X), TypeError, "has_aux"),
        (lambda: pk.jvp(pk.sin, (X,), (X[:2],)), ValueError, "tangent.* has shape"),
        (lambda: pk.jvp(pk.sin, (X,), (1j * X,)), TypeError, "cannot hold complex"),
        (lambda: pk.vjp(pk.sin, X)[1]((X, X)), ValueError, "cotangent"),
        (lambda: pk.vmap(pk.add)(X, X[:2]), ValueError, r"one length.*\[2, 3\]"),
        (lambda: pk.vmap(pk.add)(X, 1.0), ValueError, r"argument \[1\]"),
        (lambda: pk.vmap(lambda x: x if x > 0 else -x)(X), TypeError, "pk.where"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()

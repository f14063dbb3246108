"""logsumexp, softmax and log_softmax."""

import numpy as np
import pytest
import scipy.special

import probkit as pk
from probkit import special

INF, NAN = np.inf, np.nan
X = np.random.default_rng(0).normal(size=(2, 3, 4))


@pytest.mark.parametrize("axis", [None, -1, (0, 2)])
@pytest.mark.parametrize("name", ["logsumexp", "softmax", "log_softmax"])
def test_against_scipy(name, axis):
    f = getattr(special, name)
    expected = getattr(scipy.special, name)(X + 1000, axis=axis)
    np.testing.assert_allclose(f(X + 1000, axis=axis).numpy(), expected, 1e-13, strict=True)
    pk.testing.check_grads(lambda x: f(x, axis), (X.round(),))  # With ties for the largest.


def test_weights_and_signs():
    b = np.array([1.0, -2.0, 0.0, 0.5])
    for weights in (b, abs(b), None):
        options = {"axis": 2, "b": weights, "keepdims": True, "return_sign": True}
        expected = scipy.special.logsumexp(X, **options)
        np.testing.assert_allclose(special.logsumexp(X, **options), expected, 1e-12)
    assert special.logsumexp([0.0, 1e5, INF], b=[2, 0, 0]).item() == pytest.approx(np.log(2))
    pk.testing.check_grads(lambda a, b: special.logsumexp(a, b=b), (X, abs(b)))


def test_infinities(maybe_jit):
    rows = np.array([[0, -INF], [-INF, -INF], [INF, 1], [INF, INF], [INF, -INF], [NAN, 1]])
    shares = np.array([[1, 0], [NAN, NAN], [1, 0], [0.5, 0.5], [1, 0], [NAN, NAN]])

    def results(x):
        total = lambda x: special.logsumexp(x, axis=1)
        forward = pk.jvp(total, (x,), (np.ones((6, 2)),))[1]
        backward = pk.grad(lambda x: total(x).sum())(x)
        return total(x), special.softmax(x, 1), special.log_softmax(x, 1), forward, backward

    total, softmax, log_softmax, forward, backward = maybe_jit(results)(rows)
    np.testing.assert_array_equal(total, [0, -INF, INF, INF, INF, NAN])
    np.testing.assert_array_equal(softmax, shares)
    np.testing.assert_allclose(pk.exp(log_softmax), shares)
    np.testing.assert_array_equal(forward, [1, 0, 1, 1, 1, NAN])
    shares[1] = 0
    np.testing.assert_array_equal(backward, shares)


def test_a_path_of_probability_zero(maybe_jit):
    def f(x):
        impossible = special.logsumexp(pk.stack([x - INF, x - INF]))
        return special.logsumexp(pk.stack([impossible, 2 * x]))

    forward = lambda x: pk.jvp(f, (x,), (1.0,))[1]
    found = maybe_jit(lambda x: [pk.grad(f)(x), forward(x), pk.hessian(f)(x)])(0.7)
    np.testing.assert_allclose(found, [2, 2, 0], atol=1e-15)

    masked = lambda x: special.log_softmax(x + np.array([0, 0, -INF]))[0]
    expected = [[-0.25, 0.25, 0], [0.25, -0.25, 0], [0, 0, 0]]
    np.testing.assert_allclose(maybe_jit(pk.hessian(masked))(np.zeros(3)), expected)


def test_terms_below_the_last_digit_count():
    np.testing.assert_allclose(special.logsumexp([0.0, -50.0]), np.exp(-50), 1e-15)
    np.testing.assert_allclose(special.log_softmax([7.0, -43.0]), [-np.exp(-50), -50], 1e-15)


def test_empty_and_long_inputs():
    np.testing.assert_array_equal(special.logsumexp(np.zeros((2, 0)), axis=1), [-INF, -INF])
    assert special.logsumexp(np.zeros(100_000, np.float16)).item() == np.float16(np.log(1e5))

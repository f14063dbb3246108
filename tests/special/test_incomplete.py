"""The incomplete gamma and beta functions: tails, extreme shapes, and derivatives in the shapes."""

from functools import partial

import numpy as np
import pytest
import scipy.special
from mpmath import mp, mpf

import probkit as pk
from probkit import special
from tests.special import oracles

INF, NAN = np.inf, np.nan
# Each way of computing, both sides of the mean, whole shapes, and tails that underflow.
GAMMA_POINTS = [
    (1e-4, 1e-30), (1e-4, 0.9), (1e-4, 1.2), (0.03, 0.9), (0.5, 700.0), (1.0, 1.7), (2.0, 900.0),
    (3.0, 0.4), (3.0, 5.0), (40.0, 1e-5), (900.0, 905.0), (2000.0, 1900.0), (2000.0, 2200.0),
    (1e16, 1e16 + 2e8), (1e16, 1e16 - 7e8), (1e12, 3e12),
]  # fmt: skip
BETA_POINTS = [
    (1e-4, 1e-4, 0.3), (1e-4, 3.0, 0.1), (5.0, 1e-3, 0.99), (1e-3, 1e12, 1e-13), (0.5, 0.5, 0.9),
    (2.0, 3.0, 0.2), (2.0, 3.0, 0.7), (1.5, 0.5, 1e-18), (0.5, 5e15, 3e-16), (0.5, 5e15, 1e-13),
    (800.0, 900.0, 0.47), (3000.0, 1e9, 3.1e-6), (1e16, 3e16, 0.25 + 1e-9), (1e16, 3e16, 0.2),
]  # fmt: skip


def upper_log_betainc(a, b, x):
    return special.log_betainc(b, a, 1 - x, x)


TAILS = {
    "gamma-lower": (special.log_gammainc, oracles.log_gamma_tail, GAMMA_POINTS),
    "gamma-upper": (special.log_gammaincc, partial(oracles.log_gamma_tail, upper=1), GAMMA_POINTS),
    "beta-lower": (special.log_betainc, oracles.log_beta_tail, BETA_POINTS),
    "beta-upper": (upper_log_betainc, partial(oracles.log_beta_tail, upper=True), BETA_POINTS),
}  # fmt: skip


def derivative(f, wrt):
    return pk.grad(lambda *xs: derivative(f, wrt[:-1])(*xs).sum(), wrt[-1]) if wrt else f


def compare(name, wrt, rtol):
    ours, oracle, points = TAILS[name]
    with mp.workdps(oracles.DIGITS):
        exact = [float(oracles.derivative(oracle, [*map(mpf, p)], wrt)) for p in points]
    np.testing.assert_allclose(
        derivative(ours, wrt)(*np.array(points).T), exact, rtol, 1e-38 * len(wrt)
    )


@pytest.mark.parametrize("name", TAILS)
def test_log_tails(name):
    compare(name, (), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("name", TAILS)
def test_first_derivatives(name):
    for i in range(len(TAILS[name][2][0])):
        compare(name, (i,), 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gamma-upper", "beta-lower"])
def test_second_derivatives(name):
    count = len(TAILS[name][2][0])
    for wrt in [(i, j) for i in range(count) for j in range(i, count)]:
        compare(name, wrt, 1e-8)


@pytest.mark.slow
def test_third_derivative_at_a_whole_shape():
    exact = mp.diff(lambda a: mp.gammainc(a, 5, regularized=True), 2, 3)
    assert derivative(special.gammaincc, (0, 0, 0))(2.0, 5.0).item() == pytest.approx(exact, 1e-11)


def test_published_values(maybe_jit):
    def values(a, x):
        return [
            derivative(special.betainc, (0,))(a, 1.5, 0.3),
            derivative(special.gammainc, (0,))(a, x),
            derivative(special.gammainc, (0, 0))(a, x),
            special.log_gammaincc(x, 900),
        ]

    expected = [-0.0948427191535116, -0.27455132194588155, 0.06707717180911078, -893.1964947423917]
    np.testing.assert_allclose(maybe_jit(values)(2.5, 2.0), expected, 1e-13)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 2e-7), (np.float64, 1e-11)])
@pytest.mark.parametrize("name", ["gammainc", "gammaincc", "betainc", "betaincc"])
def test_against_scipy(name, dtype, rtol):
    rng = np.random.default_rng(0)
    a, b = (10 ** rng.uniform(-3, 2.5, shape).astype(dtype) for shape in [(30, 1), 20])
    args = (a, b, rng.random(20).astype(dtype)) if "beta" in name else (a, b)
    expected = getattr(scipy.special, name)(*[x.astype(float) for x in args]).astype(dtype)
    found = getattr(special, name)(*args).numpy()
    np.testing.assert_allclose(found, expected, rtol, 1e-37, strict=True)


def test_ends_and_invalid_arguments(maybe_jit):
    a, x, p = np.array([
        (2, 0, 0), (0.001, 0, 0), (2e3, 0, 0), (2, INF, 1), (1e-3, INF, 1), (1e9, INF, 1),
        (0, 0.5, 1), (0, 3, 1), (INF, 3, 0), (1e300, 1e299, 0), (0, 0, NAN), (INF, INF, NAN),
        (-1, 1, NAN), (2, -1, NAN), (NAN, 1, NAN), (1, NAN, NAN), (-INF, 1, NAN), (1, -INF, NAN),
    ]).T  # fmt: skip
    np.testing.assert_array_equal(maybe_jit(special.gammainc)(a, x), p)
    np.testing.assert_array_equal(maybe_jit(special.gammaincc)(a, x), 1 - p)
    a, b, x, p = np.array([
        (2, 3, 0, 0), (2, 3, 1, 1), (1e-3, 1e-3, 0, 0), (1e-3, 1e-3, 1, 1), (1e9, 1e9, 0, 0),
        (1e9, 1e9, 1, 1), (0, 2, 0.1, 1), (0, 2, 0.9, 1), (2, 0, 0.5, 0), (INF, 2, 0.5, 0),
        (2, INF, 0.5, 1), (1e300, 1e300, 0.4, 0), (0, 0, 0.5, NAN), (INF, INF, 0.5, NAN),
        (-1, 2, 0.5, NAN), (2, 3, 1.5, NAN), (2, 3, -0.5, NAN), (NAN, 1, 0.5, NAN),
        (1, 1, NAN, NAN), (1, 1, INF, NAN),
    ]).T  # fmt: skip
    np.testing.assert_array_equal(maybe_jit(special.betainc)(a, b, x), p)
    np.testing.assert_array_equal(maybe_jit(special.betaincc)(a, b, x), 1 - p)


def test_derivatives_at_the_ends():
    assert derivative(special.gammainc, (1,))(np.array([0.5, 1, 2]), np.zeros(3)).tolist() == [
        INF,
        1,
        0,
    ]
    assert derivative(special.gammainc, (1, 1))(2.0, 0.0).item() == 1
    assert derivative(special.log_gammaincc, (1,))(1.0, 0.0).item() == -1
    for x in (0.0, INF):
        assert derivative(special.gammainc, (0,))(2.0, x).item() == 0
    assert derivative(special.gammainc, (1,))(2.0, INF).item() == 0
    np.testing.assert_allclose(pk.grad(special.betainc, (0, 1, 2))(1.0, 4.0, 0.0), [0, 0, 4])
    np.testing.assert_allclose(pk.grad(special.betainc, (0, 1, 2))(4.0, 1.0, 1.0), [0, 0, 4])
    assert np.isnan(pk.grad(special.gammainc, (0, 1))(-0.5, 1.0)).all()
    assert np.isnan(pk.grad(special.betainc, (0, 1, 2))(2.0, -0.5, 0.5)).all()


def test_the_complement_of_x_keeps_its_digits():
    # I(x; a, 1) = x^a, whose logarithm is -a y for a tiny y.
    log_tail = lambda y: special.log_betainc(3.0, 1.0, 1 - y, y)
    np.testing.assert_allclose(pk.value_and_grad(log_tail)(1e-40), [-3e-40, -3], 1e-13)
    assert np.isnan(special.log_betainc(3.0, 1.0, [NAN, 0.3], [0.3, NAN])).all()

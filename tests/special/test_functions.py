"""Derivatives in the tails, differences of gamma functions, singular points and bad input."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import scipy.special
from mpmath import mp, mpf

import probkit as pk
from probkit import special
from probkit.core import special as internal
from probkit.core.approximations.floats import polynomial
from tests.special import oracles
from tests.special.test_accuracy import log_ndtr
from tests.special.test_incomplete import derivative

INF, NAN = np.inf, np.nan
SIZES = [1e-4, 0.5, 3.0, 12.0, 400.0, 1e8, 1e16]
PAIRS = [(a, b) for a in SIZES for b in SIZES]


def rising(a, d):
    return mp.loggamma(a + d) - mp.loggamma(a)


def beta_kernel(a, b, x):
    return a * mp.log(x) + b * mp.log1p(-x) + rising(a, b) - mp.loggamma(b)


# fmt: off
CASES = {
    "expit": (special.expit, mp.sigmoid, [(-50,), (0.3,), (50,)]),
    "log_expit": (special.log_expit, lambda x: -mp.log1p(mp.exp(-x)), [(-50,), (0.3,), (50,)]),
    "log1mexp": (special.log1mexp, lambda x: mp.log1p(-mp.exp(x)), [(-1e-20,), (-0.7,), (-500,)]),
    "log1pmx": (special.log1pmx, lambda x: mp.log1p(x) - x, [(-0.9,), (1e-9,), (0.4,), (30,)]),
    "erfcx": (special.erfcx, lambda x: mp.exp(x * x) * mp.erfc(x), [(-9,), (0.3,), (17,), (1e8,)]),
    "log_ndtr": (special.log_ndtr, log_ndtr, [(-1e8,), (-45,), (-11,), (0.3,), (30,)]),
    "stirling_remainder": (
        internal.stirling_remainder,
        lambda x: mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2,
        [(x,) for x in SIZES[:-1]]),
    "betaln": (special.betaln, lambda a, b: mp.loggamma(b) - rising(a, b), PAIRS),
    "log_rising": (internal.log_rising, rising, PAIRS),
    "log_rising_excess": (internal.log_rising_excess, lambda a, d: rising(a, d) - d * mp.log(a),
                          [(a, d) for a in SIZES[:-1] for d in (0.25, 7.0, 1e5)]),
    "log_gamma_kernel": (internal.log_gamma_kernel, lambda a, x: a * mp.log(x) - x - mp.loggamma(a),
                         [(a, x + x**0.5) for a, x in PAIRS]),
    "log_beta_kernel": (lambda a, b, x: internal.log_beta_kernel(a, b, x, 1 - x), beta_kernel,
                        [(a, b, 0.3) for a, b in PAIRS] + [(3e15, 7e15, 0.3 + 1e-8)]),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_values_and_two_derivatives_at_extremes(name, maybe_jit):
    ours, exact, points = CASES[name]
    args = np.array(points, float).T
    orders = [(), *[(i,) * k for i in range(len(args)) for k in (1, 2)]]
    found = maybe_jit(lambda *xs: [derivative(ours, wrt)(*xs) for wrt in orders])(*args)
    for wrt, values in zip(orders, found):
        with mp.workdps(120):
            expected = [float(oracles.derivative(exact, [*map(mpf, p)], wrt)) for p in points]
        np.testing.assert_allclose(values, expected, 1e-10, err_msg=f"derivative {wrt}")


def test_limits_at_infinite_shapes(maybe_jit):
    excess = maybe_jit(pk.value_and_grad(internal.log_rising_excess))
    np.testing.assert_array_equal(excess(INF, 0.5), [0, 0])
    betaln = maybe_jit(special.betaln)
    a, b = np.array([(1, 1), (INF, 2), (INF, INF), (0, 2), (-0.5, 3), (-2.5, 40), (NAN, 1)]).T
    expected = [0, -INF, -INF, INF, *scipy.special.betaln(a[4:], b[4:])]
    np.testing.assert_allclose(betaln(a, b), expected, 1e-13)


def test_published_values(maybe_jit):
    assert maybe_jit(special.log_ndtr)(-11.0).item() == pytest.approx(-63.824934094423716, 1e-15)
    # The normalising constant of Student's t, at 1e8 degrees of freedom: 1 / (4 df^2).
    slope = maybe_jit(pk.grad(lambda df: internal.log_rising_excess(df / 2, 0.5)))(1e8)
    np.testing.assert_allclose(slope, 2.5e-17, 1e-12)


@pytest.mark.parametrize(("f", "shift"), [(special.xlogy, 0.0), (special.xlog1py, -1.0)])
def test_x_log_y_at_singular_points(f, shift, maybe_jit):
    both = maybe_jit(pk.value_and_grad(f, (0, 1)))
    value, slopes = both(0.0, 5 + shift)
    np.testing.assert_allclose([value, *slopes], [0, np.log(5), 0])
    value, slopes = both(0.0, shift)
    np.testing.assert_array_equal([value, *slopes], [0, -INF, 0])
    assert pk.jvp(partial(f, 0.0), (shift,), (1.0,))[1].item() == 0
    np.testing.assert_array_equal(f([0, NAN, 2], [NAN, 1 + shift, shift]), [NAN, NAN, -INF])


def test_powers_at_singular_points(maybe_jit):
    x, y = np.array([(0, 0), (0, 1), (0, 2), (0, 0.5), (3, 0)]).T
    slopes = maybe_jit(pk.grad(lambda x, y: pk.pow(x, y).sum(), (0, 1)))(x, y)
    np.testing.assert_allclose(slopes, [[0, 1, 0, INF, 0], [0, 0, 0, 0, np.log(3)]])


def test_polygamma_broadcasts_its_order_and_reflects(maybe_jit):
    n, x = np.arange(5)[:, None], np.array([-7.3, -2.0, -0.2, 0.0, 0.4, 30.0])
    found = maybe_jit(lambda x: special.polygamma(n, x))(x)
    np.testing.assert_allclose(found, scipy.special.polygamma(n, x), 1e-12)
    far = maybe_jit(partial(special.polygamma, 1))(-1e15 - 0.5)
    np.testing.assert_allclose(far, np.pi**2, 1e-14)


@pytest.mark.parametrize("order", [-1, 1.5, 171, NAN, [1, -2]])
def test_polygamma_refuses_a_bad_order(order):
    with pytest.raises(ValueError, match="order must be a whole number"):
        special.polygamma(order, 1.0)


@pytest.mark.parametrize("name", special.__all__)
def test_dtypes_shapes_and_complex_input(name):
    f = getattr(special, name)
    f = partial(f, 1) if name == "polygamma" else f
    count = 3 if "betainc" in name else 2 if "gammainc" in name or name[0] in "bx" else 1
    shape = () if name == "logsumexp" else (0, 2)
    for dtype in (np.float16, np.float32):
        out = f(*[np.full((0, 2), 0.5, dtype)] * count)
        assert (out.shape, out.dtype) == (shape, dtype)
    assert f(*[1] * count).dtype == np.float64
    with pytest.raises(TypeError, match=f"{name} does not take complex"):
        f(*[1j] * count)


def test_eager_gammaln_agrees_with_scipy():
    x = np.concatenate([np.geomspace(1e-300, 1e300, 99), np.linspace(-5, 12, 171), [INF, NAN]])
    np.testing.assert_allclose(special.gammaln(x), scipy.special.gammaln(x), 2e-15, 1e-15)


def test_a_model_can_be_traced_without_importing_scipy():
    program = """
import sys, probkit as pk
s, y = pk.special, [0.25, 0.5]
f = lambda x: (x + s.gammaln(y) + s.expit(y) + s.softplus(y) + s.logit(y) + s.xlogy(y, y)).sum()
pk.jit(pk.grad(lambda x: f(s.gammaln(x)) + s.betaln(2.0, 30.0)))(1.0)
sys.exit("scipy.special" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("count", [3, 9])
def test_the_shared_polynomial_has_a_derivative_outside_jit(count):
    terms = np.cos(np.arange(count))
    exact = np.polynomial.Polynomial(terms)
    found = pk.value_and_grad(lambda x: polynomial(x, terms.tolist()))(0.7)
    np.testing.assert_allclose(found, [exact(0.7), exact.deriv()(0.7)], rtol=1e-13)

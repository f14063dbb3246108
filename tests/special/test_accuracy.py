"""The native mathematical functions against mpmath, in units of the last place."""

import math
import os
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import scipy.special
from mpmath import mp, mpf

import probkit as pk
from probkit import special

POINTS = int(os.environ.get("PROBKIT_ULP_POINTS", "60"))  # For each interval.
INF = np.inf


class Function(NamedTuple):
    ours: object
    exact: object
    limits: (
        object  # The NumPy or SciPy function that gives its values at zeros, poles and infinity.
    )
    intervals: list  # Drawn from evenly, besides numbers of every magnitude in `domain`.
    domain: tuple = (-INF, INF)
    floor: object = None  # A size below which errors count as absolute, near a zero.


def ndtr(x):
    return mp.ncdf(max(min(x, 1e4), -1e4))


def erfcx(x):
    if x > 1e10:  # The next term is 1e-20 of this.
        return 1 / (x * mp.sqrt(mp.pi))
    return mp.exp(x * x) * mp.erfc(x) if x > -30 else mp.inf


def log_ndtr(x):
    return mp.log1p(-ndtr(-x)) if x > 0 else mp.log(erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2


def ndtri_exp(log_p):
    if log_p > -mp.ln2:
        return -ndtri_exp(mp.log(-mp.expm1(log_p)))
    x = -mp.sqrt(-2 * log_p)
    for _ in range(9):
        x -= (log_ndtr(x) - log_p) * erfcx(-x / mp.sqrt(2)) * mp.sqrt(mp.pi / 2)
    return x


def log1pmx(x):
    return mp.log1p(x) - x if abs(x) > 1e-10 else x * x * (x / 3 - 0.5)


def bounded(function):
    """For functions that saturate, on which mpmath would labour far out."""
    return lambda x: function(max(min(x, mpf(2000)), mpf(-2000)))


def psi(order, x):
    if x > 0:
        return mp.psi(order, x) if x < 1e25 or not order else mp.fac(order - 1) / -((-x) ** order)
    if x > -31:  # Differences are slow, and fail beside the first pole.
        return psi(order, x + 1) + mp.fac(order) / (-x) ** (order + 1)
    pole = mp.diff(lambda t: mp.cospi(t) / mp.sinpi(t), x - mp.nint(x), order, relative=True)
    return (-1) ** order * psi(order, 1 - x) - mp.pi * pole


def polygamma(order):
    ours, limits = partial(special.polygamma, order), partial(scipy.special.polygamma, order)
    # An even order has a zero near each negative half, where two poles' terms of this size cancel.
    pole = 2.0 ** (order + 1) * math.factorial(order) * (order % 2 == 0)
    intervals, floor = [(0, 2), (2, 40), (-2, 0), (-30, 0)], lambda x: (x < 0) * 2 * pole
    return Function(ours, partial(psi, order), limits, intervals, (-1e6, INF), floor)


def named(name, exact, intervals, *rest, **options):
    ours, theirs = (pk, np) if hasattr(np, name) else (special, scipy.special)
    limits = getattr(theirs, name, None) or getattr(ours, name)
    return name, Function(getattr(ours, name), exact, limits, intervals, *rest, **options)


GROWTH = [(-2, 2), (-105, 90), (-746, 711), (88, 89.6), (709, 711), (-746, -707)]
NEAR_ONE = [(0.5, 2), (0.999, 1.001), (0, 100)]
TURNS = [(-4, 4), (-100, 100), (0, 4e4), (0, 5e9)]
TAILS = [(-1.5, 1.5), (-6, 6), (-15, 15), (-39, 39)]
FUNCTIONS = dict(
    [
        named("exp", bounded(mp.exp), GROWTH),
        named("expm1", bounded(mp.expm1), GROWTH),
        named("sinh", bounded(mp.sinh), GROWTH),
        named("cosh", bounded(mp.cosh), GROWTH),
        named("tanh", bounded(mp.tanh), [(-0.5, 0.5), (-3, 3), (-21, 21)]),
        named("log", mp.log, NEAR_ONE, (0, INF)),
        named("log2", lambda x: mp.log(x, 2), NEAR_ONE, (0, INF)),
        named("log10", mp.log10, NEAR_ONE, (0, INF)),
        named("log1p", mp.log1p, [(-1, 1), (-1, -0.999), (0, 100)], (-1, INF)),
        named("asinh", mp.asinh, [(-1, 1), (-30, 30)]),
        named("acosh", mp.acosh, [(1, 1.01), (1, 30)], (1, INF)),
        named("atanh", mp.atanh, [(-1, 1), (0.999, 1)], (-1, 1)),
        named("sin", mp.sin, TURNS),
        named("cos", mp.cos, TURNS),
        named("tan", mp.tan, TURNS),
        named("expit", bounded(mp.sigmoid), GROWTH),
        named("softplus", lambda x: max(x, 0) + mp.log1p(bounded(mp.exp)(-abs(x))), GROWTH),
        named("logit", lambda p: mp.log(p / (1 - p)), [(0, 1), (0.49, 0.51)], (0, 1)),
        named(
            "log1mexp",
            bounded(lambda x: mp.log1p(-mp.exp(x)) if x < -1 else mp.log(-mp.expm1(x))),
            [(-2, 0), (-800, 0)],
            (-INF, 0),
        ),
        named("log1pmx", log1pmx, [(-1, 3), (-0.01, 0.01)], (-1, INF)),
        named("erf", bounded(mp.erf), TAILS),
        named("erfc", bounded(mp.erfc), TAILS),
        named("erfcx", erfcx, TAILS),
        named("ndtr", ndtr, TAILS),
        named("log_ndtr", log_ndtr, TAILS),
        named("erfinv", mp.erfinv, [(-1, 1), (0.8, 0.9), (0.9999, 1)], (-1, 1)),
        named("ndtri", lambda p: ndtri_exp(mp.log(p)), [(0, 1), (0.02, 0.1)], (0, 1)),
        named("ndtri_exp", ndtri_exp, [(-4, 0), (-1000, 0)], (-INF, 0), lambda x: x > -1),
        named("gammaln", lambda x: mp.loggamma(x).real, [(0, 3), (3, 12), (-20, 0)], (-1e6, INF)),
        named(
            "digamma",
            partial(psi, 0),
            [(0, 3), (3, 12), (-20, 0)],
            (-1e6, INF),
            lambda x: (x < 0) * np.log(3 + abs(x)) * 2,
        ),
        *[(f"polygamma{order}", polygamma(order)) for order in (1, 2, 3, 6, 25)],
    ]
)


def every_magnitude(rng, dtype, count):
    """Numbers of either sign with evenly spread exponents, and the ends of the range."""
    info = np.finfo(dtype)
    sizes = np.ldexp(rng.uniform(1, 2, count), rng.integers(info.minexp, info.maxexp - 1, count))
    modest = 10 ** rng.uniform(-20, 20, count // 2)
    ends = [info.max, info.tiny, info.smallest_subnormal, *info.tiny * rng.random(6)]
    return np.concatenate([sizes * rng.choice([-1, 1], count), modest, ends, np.negative(ends)])


def ulps(found, exact, dtype, floor=0.0):
    with np.errstate(over="ignore"):
        rounded = np.array([float(y) for y in exact]).astype(dtype)
    size = np.minimum(np.maximum(abs(rounded), floor), np.finfo(dtype).max / 2).astype(dtype)
    pairs = zip(found.tolist(), exact, np.spacing(size).tolist())
    errors = np.array([float(abs(y - truth) / unit) for y, truth, unit in pairs])
    return np.where(found == rounded, 0, np.nan_to_num(errors, nan=INF))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_four_ulp(name, dtype):
    f, rng = FUNCTIONS[name], np.random.default_rng(0)
    parts = [rng.uniform(*interval, POINTS) for interval in f.intervals]
    x = np.concatenate([*parts, every_magnitude(rng, dtype, POINTS)]).astype(dtype)
    x = x[
        (x > f.domain[0]) & (x < f.domain[1]) & ((x > 0) | (x != x.round()) | (f.domain[0] == -INF))
    ]
    edges = np.array([0, -0.0, 1, -1, 2, -2, INF, -INF, np.nan], dtype)
    found, at_edges = np.split(pk.jit(f.ours)(np.concatenate([x, edges])).numpy(), [len(x)])
    assert found.dtype == dtype

    with mp.workdps(40):
        exact = [f.exact(mpf(value)) for value in x.tolist()]
        errors = ulps(found, exact, dtype, f.floor(x) if f.floor else 0)
    print(f"{name} {dtype.__name__}: {errors.max():.2f} ulp at {x[errors.argmax()]!r}")
    assert errors.max() <= 4

    with np.errstate(all="ignore"):
        limits = np.asarray(f.limits(edges.astype(float))).astype(dtype)
    known = edges != -INF if "gamma" in name else slice(None)  # They have no limit there.
    np.testing.assert_allclose(at_edges[known], limits[known], rtol=16 * np.finfo(dtype).eps)
    if hasattr(np, name) and limits[1] == 0:
        assert np.signbit(at_edges[1]) == np.signbit(limits[1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers_over_the_whole_range(dtype):
    rng, count = np.random.default_rng(0), 2 * POINTS
    x = [*rng.uniform(0.6, 1.5, count), *(1 + rng.normal(0, 1e-5, count))]
    x = np.abs([*x, *every_magnitude(rng, dtype, count)]).astype(dtype)
    x = x[(x != 1) & (x > 0)]
    y = (rng.uniform(-1.1, 1.05, len(x)) * np.log(np.finfo(dtype).max) / np.log(x)).astype(dtype)
    with mp.workdps(40):
        exact = [mpf(a) ** b for a, b in zip(x.tolist(), y.tolist())]
        errors = ulps(pk.jit(pk.pow)(x, y).numpy(), exact, dtype)
    print(f"pow {dtype.__name__}: {errors.max():.2f} ulp")
    assert errors.max() <= 1.5


def test_powers_at_special_arguments():
    values = np.array([0, -0.0, 1, -1, 2, -2, 3, 0.25, -0.5, 1e308, -1e308, INF, -INF, np.nan])
    with np.errstate(all="ignore"):
        expected = values[:, None] ** values
    np.testing.assert_allclose(pk.jit(pk.pow)(values[:, None], values), expected, rtol=4e-16)


def test_exact_results_are_exact():
    base, exponent = np.arange(1.0, 21)[:, None], np.arange(12.0)
    np.testing.assert_array_equal(pk.jit(pk.pow)(base, exponent), base**exponent)
    whole = np.arange(23.0)
    np.testing.assert_array_equal(pk.jit(pk.log10)(10**whole), whole)
    np.testing.assert_array_equal(pk.jit(pk.log2)(2**-whole), -whole)
    for f, x, y in [
        (pk.exp, 0, 1), (pk.cos, 0, 1), (pk.cosh, 0, 1), (pk.tanh, 50, 1), (special.erfc, 0, 1),
        (special.ndtr, 0, 0.5), (special.expit, 0, 0.5), (special.gammaln, 2, 0),
    ]:  # fmt: skip
        assert pk.jit(f)(float(x)).item() == y

"""The logarithm of the gamma function and its derivatives.

Large arguments have Stirling's series, and negative ones are reflected. Between, gammaln and
digamma are fitted ratios with their zeros factored out, and polygamma sums its way up.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from probkit.core import ops
from probkit.core.approximations import coefficients
from probkit.core.approximations.evaluation import from_scipy
from probkit.core.approximations.floats import either, fitted, pieces, polynomial, width
from probkit.core.control import while_loop
from probkit.core.ops import elementary
from probkit.core.ops.elementwise import Elementwise
from probkit.core.tensor import Tensor

HALF_LOG_TAU = 0.9189385332046728
# B(2), B(4) and so on.
_BERNOULLI = [*map(Fraction, ["1/6", "-1/30", "1/42", "-1/30", "5/66", "-691/2730", "7/6"])]
_BERNOULLI += [Fraction(-3617, 510), Fraction(43867, 798)]
_libm_gammaln = Elementwise(
    "libm_gammaln", "", from_scipy("gammaln"), None, libm="lgamma", register=False
)


def gammaln(x: Tensor) -> Tensor:
    """`log(abs(gamma(x)))`."""

    def near() -> Tensor:
        t = ops.where(x < 1, x, x - 1)
        ratio = ops.fma(7 - t, fitted(t, coefficients.GAMMALN_NEAR), coefficients.GAMMALN_END)
        return ops.fma(t * (t - 1), ratio, ops.where(x < 1, -log, 0))

    def far() -> Tensor:
        r = 1 / x
        series = r * fitted(r * r, coefficients.GAMMALN_FAR) + (HALF_LOG_TAU - 0.5)
        return ops.fma(x - 0.5, log - 1, series)

    log = ops.log(abs(x))
    out = either(x < 8, near, far)
    negative = lambda: ops.where(x == -math.inf, x, _libm_gammaln(x))  # SciPy's sign, not C's.
    return either(x < 0, negative, lambda: out)


def digamma(x: Tensor) -> Tensor:
    """The derivative of gammaln."""
    z = ops.where(x < 0, 1 - x, x)
    r = 1 / z
    far = ops.log(z) - r * ops.fma(r, fitted(r * r, coefficients.DIGAMMA_FAR), 0.5)
    root, root_low = pieces(coefficients.DIGAMMA_ROOT, x)
    ratio = ops.fma(8 - z, fitted(z, coefficients.DIGAMMA_NEAR), coefficients.DIGAMMA_END)
    near = (z - root - root_low) * ops.fma(r, 1 / float(coefficients.DIGAMMA_ROOT), ratio)
    out = ops.where(z < 8, near, far)
    return either(x < 0, lambda: reflected(x, out, 0), lambda: out)


def reflected(x: Tensor, mirror: Tensor, order: int) -> Tensor:
    """polygamma at a negative `x`, from its value `mirror` at `1 - x`."""
    r = x - ops.round(x)
    factors = ops.fma(-4 * r, r, 1), ops.fma(r, fitted(r * r, coefficients.COT), 1 / r)
    if order == 0:
        return ops.where(r == 0, math.nan, ops.fma(-factors[0], factors[1], mirror))
    # Each derivative of c = pi cot(pi x) is a polynomial in c, since c' = -(pi^2 + c^2).
    c, terms = factors[0] * factors[1], np.array([0.0, 1.0])
    for _ in range(order):
        terms = np.convolve(terms[1:] * np.arange(1, len(terms)), [-(math.pi**2), 0, -1])
    even = polynomial(c * c, terms[1 - order % 2 :: 2].tolist())
    if order % 2:
        return ops.where(r == 0, math.inf, -mirror - even)
    return ops.where(r == 0, -math.inf, mirror - even * c)


def _stirling_terms(order: int) -> list[float]:
    """Coefficients in 1 / x^2 of the series for the remainder's derivative, less sign and scale."""
    return [
        float(
            b * Fraction(math.factorial(k + order - 2), math.factorial(k) * math.factorial(order))
        )
        for k, b in zip(itertools.count(2, 2), _BERNOULLI)
    ]


def _over_power(
    top: int, x: Tensor, shift: Tensor | int, power: int, rounded: Callable[[float], int]
) -> Tensor:
    """`top / (x + shift)**power`, correcting the roundings that the power would multiply."""
    base = x + shift
    r = 1 / base
    error = ops.fma(-r, (shift - base) + x, ops.fma(-r, base, 1))
    # Most of `top` goes inside the power, which then leaves the range only when the result does.
    lift = rounded(math.log2(top) / power)
    raise_to = ops.pow if power < 4 else elementary.power  # Three products would round too much.
    out = raise_to(r * 2.0**lift, power) * float(top / Fraction(2) ** (lift * power))
    return ops.where(ops.isfinite(out + error), ops.fma(out, power * error, out), out)


def polygamma(x: Tensor, order: int = 1) -> Tensor:
    """The derivative of digamma of this order, which is at least 1."""
    if width(x) == 32:
        return ops.astype(polygamma(ops.astype(x, "float64"), order), x.dtype)
    z = ops.where(x < 0, 1 - x, abs(x))
    steps = ops.maximum(ops.ceil(8 + 2 * order - z), 0)
    r = 1 / (z + steps)
    series = polynomial(r * r, [c * order * (order + 1) for c in _stirling_terms(order + 1)])
    lead = _over_power(math.factorial(order - 1), z, steps, order, math.ceil)
    tail = ops.fma(lead, r * ops.fma(r, series, order / 2), lead)

    def add(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        k = state[0] - 1
        return k, state[1] + _over_power(math.factorial(order), z, k, order + 1, math.floor)

    total = while_loop(lambda state: state[0] > 0, add, (steps, tail))[1]
    out = total if order % 2 else -total
    return either(x < 0, lambda: reflected(x, out, order), lambda: out)


def stirling_series(x: Tensor, order: int) -> Tensor:
    """A derivative of the remainder of Stirling's formula, for `x` of at least 10 + `order`."""
    r, scale = 1 / x, (-1) ** order * math.factorial(order)
    terms = [c * scale for c in _stirling_terms(order)[: width(x) // 8]]
    return polynomial(r * r, terms) * r ** (order + 1)

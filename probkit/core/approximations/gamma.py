"""The logarithm of the gamma function and its derivatives.

Large arguments have Stirling's series. Below them, gammaln and digamma are fitted ratios with their
zeros factored out, reflected for negative arguments; polygamma sums its poles' terms.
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
from probkit.core.devices import Array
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
    return either(x < 0, lambda: _less_cotangent(out, x), lambda: out)


def _less_cotangent(y: Tensor, x: Tensor) -> Tensor:
    """`y - pi cot(pi x)`. The pole's term comes last, so that little else rounds at its size."""
    r = x - ops.round(x)
    pole, factor = 1 / r, ops.fma(-4 * r, r, 1)
    rest = ops.fma(r * factor, fitted(r * r, coefficients.COT), -4 * r)
    rest = ops.where(ops.isfinite(pole), ops.fma(ops.fma(-pole, r, 1), pole, rest), 0)
    return ops.where(r == 0, math.nan, (y - rest) - pole)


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


def _sum_powers(z: Tensor, first: Tensor, order: int) -> Tensor:
    steps = ops.maximum(ops.ceil(8 + 2 * order - z), first)
    r = 1 / (z + steps)
    series = polynomial(r * r, [c * order * (order + 1) for c in _stirling_terms(order + 1)])
    lead = _over_power(math.factorial(order - 1), z, steps, order, math.ceil)
    tail = ops.fma(lead, r * ops.fma(r, series, order / 2), lead)

    def add(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        k = state[0] - 1
        return k, state[1] + _over_power(math.factorial(order), z, k, order + 1, math.floor)

    return while_loop(lambda state: state[0] > first, add, (steps, tail))[1]


def _zeta(z: Array, first: Array, order: int) -> Array:
    start = z + first
    return from_scipy("zeta")(np.full_like(start, order + 1), start) * float(math.factorial(order))


_powers = Elementwise(
    "sum_of_powers",
    "`order! / (x1 + k)**(order + 1)`, summed over whole k from `x2` up.",
    _zeta,
    None,
    None,
    expand=_sum_powers,
    register=False,
)


def polygamma(x: Tensor, order: int = 1) -> Tensor:
    """The derivative of digamma of this order, which is at least 1."""
    if width(x) == 32:
        return ops.astype(polygamma(ops.astype(x, "float64"), order), x.dtype)
    r = ops.where(x < 0, x - ops.round(x), abs(x))
    sign, right = (1 if order % 2 else -1), _powers(r, 0, order=order)

    def with_left() -> Tensor:
        """A negative x has terms for the poles between it and the origin, too."""
        left = _powers(-r, 1, order=order) - _powers(-x, 1, order=order)
        return ops.where(ops.isinf(right), right, right + sign * left)

    return sign * either(x < 0, with_left, lambda: right)


def stirling_series(x: Tensor, order: int) -> Tensor:
    """A derivative of the remainder of Stirling's formula, for `x` of at least 10 + `order`."""
    r, scale = 1 / x, (-1) ** order * math.factorial(order)
    terms = [c * scale for c in _stirling_terms(order)[: width(x) // 8]]
    return polynomial(r * r, terms) * r ** (order + 1)

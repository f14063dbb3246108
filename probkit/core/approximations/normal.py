"""The error function, the normal distribution's integral, and their inverses.

Every tail is exp(-x^2), from an exact square, over one fitted ratio for 1 / erfcx.
"""

from __future__ import annotations

import math

from probkit.core import ops
from probkit.core.approximations import coefficients
from probkit.core.approximations.exponential import LOG_2, exp_of_sum
from probkit.core.approximations.floats import at_most, digits, either, fitted, pieces
from probkit.core.tensor import Tensor

_HALF_ROOT_PI = 0.886226925452758
_ROOT_HALF_PI = 1.2533141373155003
_ROOT_HALF = math.sqrt(0.5)
_CENTRE = 0.85


def _exp_square(x: Tensor, scale: float) -> Tensor:
    """`exp(scale * x**2)`, for a scale that is a power of two."""
    square = (scale * x) * x
    return exp_of_sum(square, ops.fma(scale * x, x, -square))


def _bent(x: Tensor, scale: float = 1.0) -> Tensor:
    """w such that `1 / erfcx(scale * x) = 1 + sqrt(pi) * scale * w`, for `x >= 0`."""
    near = at_most(x, 2.0 ** (digits(x) // 2 + 2))
    return ops.fma(-near, fitted(near if scale == 1 else scale * near, coefficients.ERFCX), x)


def erfcx(x: Tensor) -> Tensor:
    """`exp(x**2) * erfc(x)`."""
    out = 0.5 / ops.fma(_bent(abs(x)), _HALF_ROOT_PI, 0.5)
    return either(x < 0, lambda: 2 * _exp_square(x, 1.0) - out, lambda: out)


def _erf_tail(x: Tensor) -> Tensor:
    return _exp_square(x, -1.0) / ops.fma(_bent(abs(x)), 2 * _HALF_ROOT_PI, 1)


def erfc(x: Tensor) -> Tensor:
    """`1 - erf(x)`."""
    tail = _erf_tail(x)
    return ops.where(x < 0, 2 - tail, tail)


def erf(x: Tensor) -> Tensor:
    """The error function."""
    near = lambda: ops.fma(x, fitted(x * x, coefficients.ERF), x)
    return either(abs(x) < 1, near, lambda: ops.copysign(1 - _erf_tail(x), x))


def _tail_divisor(x: Tensor) -> Tensor:
    """`exp(-x**2 / 2) / ndtr(-|x|)`."""
    return ops.fma(_bent(abs(x), _ROOT_HALF), 2 * _ROOT_HALF_PI, 2)


def ndtr(x: Tensor) -> Tensor:
    """The standard normal cdf."""
    tail = _exp_square(x, -0.5) / _tail_divisor(x)
    return ops.where(x < 0, tail, 1 - tail)


def log_ndtr(x: Tensor) -> Tensor:
    """The logarithm of the standard normal cdf."""
    divisor = _tail_divisor(x)
    log = ops.log1p(ops.where(x < 0, divisor - 1, -_exp_square(x, -0.5) / divisor))
    return ops.where(x < 0, ops.fma(-0.5 * x, x, -log), log)


def _inverse_near(y: Tensor, *, normal: bool) -> Tensor:
    """erfinv(y), times sqrt(2) if `normal`, for |y| up to `_CENTRE`."""
    bend = y * y * fitted(ops.fma(-y, y, _CENTRE**2), coefficients.ERFINV_NEAR)
    return y * (ops.fma(bend, math.sqrt(2), _ROOT_HALF_PI) if normal else bend + _HALF_ROOT_PI)


def _inverse_far(log_tail: Tensor, *, normal: bool) -> Tensor:
    """The same from the logarithm of (1 - |y|) / 2, down to that of the smallest float64."""
    t = ops.sqrt(-log_tail)
    gap = fitted(at_most(t, 28.0) - 1.6, coefficients.ERFINV_FAR)
    return ops.fma(gap, -math.sqrt(2), ops.sqrt(-2 * log_tail)) if normal else t - gap


def erfinv(y: Tensor) -> Tensor:
    """The inverse of erf."""
    far = lambda: ops.copysign(_inverse_far(ops.log(0.5 - 0.5 * abs(y)), normal=False), y)
    return either(abs(y) <= _CENTRE, lambda: _inverse_near(y, normal=False), far)


def ndtri(p: Tensor) -> Tensor:
    """The inverse of ndtr."""
    y = ops.fma(p, 2, -1)
    far = lambda: ops.copysign(_inverse_far(ops.log(ops.where(y < 0, p, 1 - p)), normal=True), y)
    return either(abs(y) <= _CENTRE, lambda: _inverse_near(y, normal=True), far)


def ndtri_exp(log_p: Tensor) -> Tensor:
    """The inverse of log_ndtr."""
    log_2, log_2_low = pieces(LOG_2, log_p)
    y = ops.expm1(log_p + log_2 + log_2_low)

    def far() -> Tensor:
        log_tail = ops.where(y < 0, log_p, ops.log(-ops.expm1(log_p)))
        return ops.copysign(_inverse_far(log_tail, normal=True), y)

    def beyond() -> Tensor:
        """Solves x^2 = -2 log_p - 2 log(divisor(x)). Each round gains over three digits."""
        x = first = 2 * ops.sqrt(-0.5 * log_p)
        for _ in range(5):
            x = 2 * ops.sqrt(-0.5 * (log_p + ops.log(_tail_divisor(x))))
        return -ops.where(log_p == -math.inf, first, x)

    outer = lambda: either(log_p < -745, beyond, far)
    return either(abs(y) <= _CENTRE, lambda: _inverse_near(y, normal=True), outer)

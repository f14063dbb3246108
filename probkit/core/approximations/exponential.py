"""The exponential and the functions made from it.

With x = n log 2 + r, exp(x) is a polynomial in r, scaled by putting n into an exponent field.
"""

from __future__ import annotations

import math

from probkit.core import ops
from probkit.core.approximations import coefficients
from probkit.core.approximations.floats import (
    at_least,
    at_most,
    bias,
    digits,
    fitted,
    from_bits,
    nearest,
    pieces,
    polynomial,
    width,
)
from probkit.core.tensor import Tensor

LOG_2 = "0.6931471805599453094172321214581765680755"


def _reduced(x: Tensor, offset: int) -> tuple[Tensor, Tensor]:
    """r, and an integer whose low bits hold n + `offset`."""
    n, exponent = nearest(x, 1 / math.log(2), offset)
    high, low = pieces(LOG_2, x)
    return ops.fma(n, -low, ops.fma(n, -high, x)), exponent


def _power_of_two(exponent: Tensor, like: Tensor) -> Tensor:
    return from_bits(exponent << digits(like))


def _scaled(x: Tensor, exponent: Tensor) -> Tensor:
    """x 2^n from n plus twice the bias, in two steps, so as to reach subnormals and infinity."""
    half = exponent >> 1
    return x * _power_of_two(half, x) * _power_of_two(exponent - half, x)


def reach(x: Tensor) -> float:
    """A magnitude of x past which exp(x) is zero or infinite."""
    return (bias(x) + digits(x) + 2) * math.log(2)


def exp(x: Tensor) -> Tensor:
    """`exp(x)`."""
    r, exponent = _reduced(at_most(at_least(x, -reach(x)), reach(x)), 2 * bias(x))
    return _scaled(polynomial(r, (1.0, 1.0, *coefficients.EXP[width(x)])), exponent)


def decay(x: Tensor) -> Tensor:
    """`exp(-|x|)`, whose smaller range needs one scaling and one bound."""
    lift = 2 * digits(x)
    r, exponent = _reduced(at_least(-abs(x), -reach(x)), bias(x) + lift)
    lowered = [c * 2.0**-lift for c in (1.0, 1.0, *coefficients.EXP[width(x)])]
    return polynomial(r, lowered) * _power_of_two(exponent, x)


def exp_of_sum(x: Tensor, correction: Tensor) -> Tensor:
    """`exp(x + correction)` for a correction near x's last place, almost correctly rounded."""
    inside = abs(x) < reach(x)
    x = at_most(at_least(x, -reach(x)), reach(x))
    n, exponent = nearest(x, 1 / math.log(2), 2 * bias(x))
    high, low = pieces(LOG_2, x)
    r, correction = ops.fma(n, -high, x), ops.fma(n, -low, ops.where(inside, correction, 0))
    lead, curve = 1 + r, r * r * fitted(r, coefficients.EXPM1)
    return _scaled(lead + ops.fma(correction, lead + curve, (1 - lead) + r + curve), exponent)


def _shrunk_expm1(x: Tensor, shift: int) -> Tensor:
    """`expm1(x) / 2**shift`, for x whose n - shift is a normal exponent."""
    r, exponent = _reduced(x, bias(x) - shift)
    scale = _power_of_two(exponent, x)
    return ops.fma(scale, ops.fma(r * r, fitted(r, coefficients.EXPM1), r), scale - 2.0**-shift)


def expm1(x: Tensor) -> Tensor:
    """`exp(x) - 1`."""
    bounded = at_most(at_least(x, -40.0), (bias(x) + 1.25) * math.log(2))
    return ops.where(abs(x) < 1e-20, x, 2 * _shrunk_expm1(bounded, 1))


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    grown = _shrunk_expm1(2 * at_most(abs(x), 20.0), 0)
    return ops.copysign(grown / (grown + 2), x)


def _half_expm1(x: Tensor) -> Tensor:
    return 2 * _shrunk_expm1(at_most(abs(x), (bias(x) + 2.25) * math.log(2)), 2)


def sinh(x: Tensor) -> Tensor:
    """The hyperbolic sine."""
    half = _half_expm1(x)
    capped = at_most(half, 1e20)
    return ops.where(abs(x) < 1e-20, x, ops.copysign(half + capped / ops.fma(capped, 2, 1), x))


def cosh(x: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    half = _half_expm1(x) + 0.5
    return half + 0.25 / half


def expit(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    small = decay(x)
    return ops.where(x < 0, small, 1) / (1 + small)

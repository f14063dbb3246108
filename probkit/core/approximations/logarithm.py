"""The logarithm and the functions made from it.

With x = 2^k (1 + f) and 1 + f within a factor sqrt(2) of 1, log(1 + f) = 2 atanh(f / (2 + f)).
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.approximations import coefficients
from probkit.core.approximations.exponential import LOG_2, decay, exp_of_sum
from probkit.core.approximations.floats import (
    at_least,
    bias,
    bits,
    digits,
    either,
    fitted,
    from_bits,
    pieces,
    tiny,
    width,
)
from probkit.core.ops.elementwise import Elementwise
from probkit.core.tensor import Tensor

_LOG10_2 = "0.3010299956639811952137388947244930267682"
_TWO_THIRDS = "0.6666666666666666666666666666666666666667"
_RESCALE = 64
_libm_pow = Elementwise("libm_pow", "", np.power, None, None, libm="pow", register=False)


def _exponent_field(x: Tensor) -> Tensor:
    """k plus the bias, for a positive normal number."""
    one, root = (int(x.dtype.type(v).view(f"uint{width(x)}")) for v in (1, math.sqrt(0.5)))
    return (bits(x) + (one - root)) >> digits(x)


def _origin(x: Tensor) -> float:
    """What `_as_float` gives for k = 0."""
    return 2.0 ** digits(x) + bias(x)


def _as_float(field: Tensor, x: Tensor) -> Tensor:
    return from_bits(field | ((bias(x) + digits(x)) << digits(x)))


def _fraction(x: Tensor, field: Tensor) -> Tensor:
    return from_bits(bits(x) + (bias(x) << digits(x)) - (field << digits(x))) - 1


def _odd_origin(x: Tensor, shift: int) -> Tensor:
    """The origin for a rescaled argument. An infinite or NaN one gives the special results."""
    special = ops.where(x == 0, math.inf, ops.where(x > 0, -x, math.nan))
    return ops.where((x > 0) & (x < math.inf), _origin(x) + shift, special)


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    """-k and f."""
    x, origin = either(
        (x >= tiny(x)) & (x < math.inf),
        lambda: (x, ops.full_like(x, _origin(x))),
        lambda: (x * 2.0**_RESCALE, _odd_origin(x, _RESCALE)),
    )
    field = _exponent_field(x)
    return origin - _as_float(field, x), _fraction(x, field)


def _atanh_parts(f: Tensor, table: Mapping[int, Any]) -> tuple[Tensor, Tensor]:
    """Two factors of f - log(1 + f), which is small beside f and so may round freely."""
    s = f / (2 + f)
    z = s * s
    return s, ops.fma(-z, fitted(z, table), f)


def _log1p_near(f: Tensor, table: Mapping[int, Any] = coefficients.LOG) -> Tensor:
    s, rest = _atanh_parts(f, table)
    return ops.fma(-s, rest, f)


def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    minus_k, f = _split(x)
    return ops.fma(minus_k, -math.log(2), _log1p_near(f))


def log2(x: Tensor) -> Tensor:
    """The logarithm to base 2, exact at powers of 2."""
    minus_k, f = _split(x)
    return ops.fma(_log1p_near(f), 1 / math.log(2), -minus_k)


def log10(x: Tensor) -> Tensor:
    """The logarithm to base 10, exact at powers of 10."""
    minus_k, f = _split(x)
    high, low = pieces(_LOG10_2, x)
    rest = ops.where(ops.isinf(minus_k), 0, minus_k * -low)
    return ops.fma(minus_k, -high, ops.fma(_log1p_near(f), math.log10(math.e), rest))


def log1p(x: Tensor) -> Tensor:
    """`log(1 + x)`."""
    # 1 + x only chooses k. Then f = 2^-k x + (2^-k - 1) keeps the digits that the sum lost.
    x, origin = either(
        (x > -1) & (x < 2.0 ** (bias(x) - 1)),
        lambda: (x, ops.full_like(x, _origin(x))),
        lambda: (
            ops.where((x > 0) & (x < math.inf), x * 2.0**-_RESCALE, 0),
            _odd_origin(1 + x, -_RESCALE),
        ),
    )
    field = _exponent_field(1 + x)
    scale = from_bits((2 * bias(x) - field) << digits(x))
    f = ops.fma(x, scale, -(1 - scale))
    return ops.fma(origin - _as_float(field, x), -math.log(2), _log1p_near(f))


def log1pmx(x: Tensor) -> Tensor:
    """`log(1 + x) - x`."""

    def near() -> Tensor:
        s, rest = _atanh_parts(x, coefficients.LOG1PMX)
        return -s * rest

    far = lambda: ops.where(x == math.inf, -x, ops.log1p(x) - x)
    return either((x >= -0.5) & (x <= 1), near, far)


def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`."""
    return at_least(x, 0.0) + _log1p_near(decay(x), coefficients.LOG_WIDE)


def asinh(x: Tensor) -> Tensor:
    """The inverse hyperbolic sine."""
    size = abs(x)
    return ops.copysign(_log1p_of_root(size, size + x * x / (1 + ops.sqrt(ops.fma(x, x, 1)))), x)


def acosh(x: Tensor) -> Tensor:
    """The inverse hyperbolic cosine."""
    excess = ops.where(x < 1, math.nan, x - 1)
    return _log1p_of_root(excess, excess + ops.sqrt(ops.fma(excess, excess, 2 * excess)))


def _log1p_of_root(size: Tensor, root: Tensor) -> Tensor:
    """`log1p(root)`, where a large root is `2 * size + 1` or so, and may have overflowed."""
    large = size > 1e18
    return ops.log1p(ops.where(large, size, root)) + ops.astype(large, size.dtype) * math.log(2)


def atanh(x: Tensor) -> Tensor:
    """The inverse hyperbolic tangent."""
    size = abs(x)
    return ops.copysign(0.5 * ops.log1p(2 * size / (1 - size)), x)


def _long_log(x: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm of a positive normal float64, as a sum of two, to about 64 bits."""
    field = _exponent_field(x)
    k, f = _as_float(field, x) - _origin(x), _fraction(x, field)
    inverse = 1 / (2 + f)
    s = f * inverse
    s_low = ops.fma(-s, f, ops.fma(-2, s, f)) * inverse
    z = s * s
    cube = z * s
    cube_low = ops.fma(ops.fma(s, s, -z), s, ops.fma(z, s, -cube))
    third, third_low = pieces(_TWO_THIRDS, x)
    term = third * cube
    low = ops.fma(third_low, cube, ops.fma(third, cube_low, ops.fma(third, cube, -term)))
    low = ops.fma(2 * s_low, ops.fma(z, 1 + z, 1), low)
    log_2, log_2_low = pieces(LOG_2, x)
    high = k * log_2
    low += ops.fma(k, log_2_low, ops.fma(k, log_2, -high))
    for part in (2 * s, term, cube * z * fitted(z, coefficients.LOG_LONG)):  # Largest first.
        total = high + part
        high, low = total, low + ((high - total) + part)
    return high, low


def power(x: Tensor, y: Tensor) -> Tensor:
    """`x ** y`."""

    def ordinary() -> Tensor:
        if width(x) == 32:
            wide = ops.astype(y, "float64") * ops.log(ops.astype(x, "float64"))
            return ops.astype(ops.exp(wide), x.dtype)
        high, low = _long_log(x)
        product = y * high
        return exp_of_sum(product, ops.fma(y, low, ops.fma(y, high, -product)))

    usual = (x >= tiny(x)) & (x < math.inf) & ops.isfinite(y)
    return either(usual, ordinary, lambda: _libm_pow(x, y))

"""Exponentials, logarithms, powers, and the circular and hyperbolic functions.

Those with no `libm` are compiled from `core/approximations`.
"""

from __future__ import annotations

import math

import numpy as np

from probkit.core.ops.arithmetic import hypot, identity, multiply, sqrt
from probkit.core.ops.conversion import FLOAT, NUMERIC, promote
from probkit.core.ops.elementwise import Elementwise, chain, where
from probkit.core.tensor import Tensor, TensorLike, as_tensor

_POSITIVE, _UNIT = (0.2, 4.0), (-0.9, 0.9)


# fmt: off
exp = Elementwise(
    "exp", "`e` to the power `x`.", np.exp, lambda out, x: out,
)
expm1 = Elementwise(
    "expm1", "`exp(x) - 1`, exact for small `x`.", np.expm1, lambda out, x: exp(x),
)
log = Elementwise(
    "log", "The natural logarithm.", np.log, lambda out, x: 1 / x,
    domain=_POSITIVE,
)
log1p = Elementwise(
    "log1p", "`log(1 + x)`, exact for small `x`.", np.log1p,
    lambda out, x: 1 / (1 + x), domain=(-0.8, 3.0),
)
log2 = Elementwise(
    "log2", "The logarithm to base 2.", np.log2,
    lambda out, x: (1 / math.log(2)) / x, domain=_POSITIVE,
)
log10 = Elementwise(
    "log10", "The logarithm to base 10.", np.log10,
    lambda out, x: (1 / math.log(10)) / x, domain=_POSITIVE,
)
power: Elementwise = Elementwise(
    "pow", "`x1 ** x2`.", np.power,
    lambda out, x, y: chain(y, power(x, y - 1)),
    lambda out, x, y: chain(out, log(where((x == 0) & (y == 0), 1, x))),  # 0**0 is a constant.
    kinds=NUMERIC, domain=_POSITIVE,
)
sin = Elementwise("sin", "The sine.", np.sin, lambda out, x: cos(x))
cos: Elementwise = Elementwise(
    "cos", "The cosine.", np.cos, lambda out, x: -sin(x),
)
tan = Elementwise(
    "tan", "The tangent.", np.tan, lambda out, x: 1 + out * out,
    domain=(-1.2, 1.2),
)
asin = Elementwise(
    "asin", "The inverse sine.", np.arcsin,
    lambda out, x: 1 / sqrt((1 - x) * (1 + x)), libm="asin", domain=_UNIT,
)
acos = Elementwise(
    "acos", "The inverse cosine.", np.arccos,
    lambda out, x: -1 / sqrt((1 - x) * (1 + x)), libm="acos", domain=_UNIT,
)
atan = Elementwise(
    "atan", "The inverse tangent.", np.arctan, lambda out, x: 1 / (1 + x * x), libm="atan",
)
atan2 = Elementwise(
    "atan2", "The angle of the point (x2, x1).", np.arctan2,
    lambda out, y, x: x / hypot(x, y) / hypot(x, y),
    lambda out, y, x: -y / hypot(x, y) / hypot(x, y),
    kinds=FLOAT, libm="atan2", domain=_POSITIVE,
)
sinh = Elementwise(
    "sinh", "The hyperbolic sine.", np.sinh, lambda out, x: cosh(x),
)
cosh: Elementwise = Elementwise(
    "cosh", "The hyperbolic cosine.", np.cosh, lambda out, x: sinh(x),
)
tanh = Elementwise(
    "tanh", "The hyperbolic tangent.", np.tanh, lambda out, x: 1 - out * out,
)
asinh = Elementwise(
    "asinh", "The inverse hyperbolic sine.", np.arcsinh, lambda out, x: 1 / cosh(out),
)
acosh = Elementwise(
    "acosh", "The inverse hyperbolic cosine.", np.arccosh,
    lambda out, x: 1 / (sqrt(x - 1) * sqrt(x + 1)),
    domain=(1.2, 4.0),
)
atanh = Elementwise(
    "atanh", "The inverse hyperbolic tangent.", np.arctanh,
    lambda out, x: 1 / ((1 - x) * (1 + x)), domain=_UNIT,
)
# fmt: on


def pow(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 ** x2`, in the broadcast shape. Small whole Python exponents become products."""
    if type(x2) not in (int, float) or x2 not in (-2, -1, 0.5, 1, 2, 3, 4):
        return power(x1, x2)
    x = promote(as_tensor(x1), x2, kinds=NUMERIC, name="pow")[0]
    if x2 == 0.5:
        return sqrt(x)
    if x2 < 0:
        return (1 / x) ** -x2 if x.dtype.kind in "fc" else power(x, x2)
    if x2 == 1:
        return identity(x)
    squared = multiply(x, x)
    return squared if x2 == 2 else multiply(squared, x if x2 == 3 else squared)

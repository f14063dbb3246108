"""The sine, cosine and tangent, from two polynomials on an eighth of the circle each way."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from probkit.core import ops
from probkit.core.approximations import coefficients
from probkit.core.approximations.floats import (
    bits,
    either,
    fitted,
    from_bits,
    nearest,
    pieces,
    width,
)
from probkit.core.ops.elementwise import Elementwise
from probkit.core.tensor import Tensor

_HALF_PI = "1.570796326794896619231321691639751442098584699687552910487"
_REDUCIBLE = {32: 2.0**15, 64: 2.0**32}


def _octant(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """sin(r), cos(r) and the low bits of n, where x = r + n pi / 2."""
    n, turns = nearest(x, 2 / math.pi)
    r = x
    for piece in pieces(_HALF_PI, x, 3):
        r = ops.fma(n, -piece, r)
    z = r * r
    sine = ops.where(x == 0, x, ops.fma(r * z, fitted(z, coefficients.SIN), r))
    return sine, ops.fma(z, fitted(z, coefficients.COS), 1), turns


def _turned(sine: Tensor, cosine: Tensor, turns: Tensor) -> Tensor:
    size = ops.where(turns & 1 == 0, sine, cosine)
    return from_bits(bits(size) ^ ((turns & 2) << (width(sine) - 2)))


def _circular(name: str, finish: Callable[..., Tensor]) -> Callable[[Tensor], Tensor]:
    """Reducing a huge argument takes a table of pi's digits, so the C library does those."""
    libm = Elementwise(f"libm_{name}", "", getattr(np, name), None, libm=name, register=False)
    return lambda x: either(
        abs(x) < _REDUCIBLE[width(x)], lambda: finish(*_octant(x)), lambda: libm(x)
    )


sin = _circular("sin", _turned)
cos = _circular("cos", lambda s, c, turns: _turned(s, c, turns + 1))
tan = _circular("tan", lambda s, c, turns: _turned(s, c, turns) / _turned(s, c, turns + 1))

"""The error function and the normal distribution's integral, with their inverses."""

from __future__ import annotations

import math
from typing import Any

from probkit.core import ops
from probkit.core.approximations import normal
from probkit.core.approximations.evaluation import from_scipy
from probkit.core.ops.elementwise import Elementwise
from probkit.core.primitive import Rule
from probkit.core.special.defining import special
from probkit.core.tensor import Tensor

_ROOT_2, _ROOT_PI, _ROOT_TAU = math.sqrt(2), math.sqrt(math.pi), math.sqrt(2 * math.pi)


def _define(name: str, doc: str, partial: Rule, **options: Any) -> Elementwise:
    options.setdefault("evaluate", from_scipy(name))
    return special(name, doc, getattr(normal, name), partial, **options)


def _gap(x: Tensor, inverse: Tensor) -> Tensor:
    """`inverse - x` where `inverse` is 1 / (sqrt(pi) erfcx(x)). Far out, a continued fraction."""
    fraction = x
    for k in range(8, 1, -1):
        fraction = x + (k / 2) / fraction
    return ops.where(x > (16 if x.dtype.itemsize == 8 else 4), 0.5 / fraction, inverse - x)


def _hazard(x: Tensor) -> Tensor:
    return (2 / _ROOT_TAU) / erfcx(x / _ROOT_2)


def _erfcx_slope(out: Tensor, x: Tensor) -> Tensor:
    return -2 * out * _gap(x, (1 / _ROOT_PI) / out)


# fmt: off
erf = _define("erf", "The error function.", lambda out, x: (2 / _ROOT_PI) * ops.exp(-x * x))
erfc = _define(
    "erfc", "`1 - erf(x)`, exact for large `x`.", lambda out, x: (-2 / _ROOT_PI) * ops.exp(-x * x),
)
erfcx = _define("erfcx", "`exp(x**2) * erfc(x)`, without overflow.", _erfcx_slope, domain=(-1, 3))
erfinv = _define(
    "erfinv", "The inverse of `erf`.", lambda out, y: (_ROOT_PI / 2) * ops.exp(out * out),
    domain=(-0.9, 0.9),
)
ndtr = _define("ndtr", "The standard normal cdf.", lambda out, x: ops.exp(-0.5 * x * x) / _ROOT_TAU)
log_ndtr = _define("log_ndtr", "`log(ndtr(x))`, exact in both tails.", lambda out, x: hazard(-x))
ndtri = _define(
    "ndtri", "The inverse of `ndtr`.", lambda out, p: _ROOT_TAU * ops.exp(0.5 * out * out),
    domain=(0.1, 0.9),
)
ndtri_exp = _define(
    "ndtri_exp", "The inverse of `log_ndtr`.", lambda out, x: 1 / hazard(-out),
    evaluate=None, domain=(-3.0, -0.2),  # SciPy's is good to only 12 digits in the far tail.
)
hazard: Elementwise = special(
    "normal_hazard", "The standard normal density over the probability above `x`.", _hazard,
    lambda out, x: _ROOT_2 * ops.chain(out, _gap(x / _ROOT_2, out / _ROOT_2)),
)
# fmt: on

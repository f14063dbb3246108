"""The error function and the normal distribution's integral, with their inverses."""

from __future__ import annotations

import math

from probkit.core import ops
from probkit.core.ops.elementwise import FLOAT, Elementwise
from probkit.core.special.evaluation import from_scipy

_K = 2 / math.sqrt(math.pi)


def _special(name, doc, partial, **options):
    return Elementwise(name, doc, from_scipy(name), partial, kinds=FLOAT, **options)


def _hazard(x):
    return math.sqrt(2 / math.pi) / erfcx(-x * math.sqrt(0.5))


erf = _special("erf", "The error function.", lambda out, x: _K * ops.exp(-x * x))
erfc = _special("erfc", "`1 - erf(x)`.", lambda out, x: -_K * ops.exp(-x * x))
erfcx = _special("erfcx", "`exp(x**2) * erfc(x)`.", lambda out, x: 2 * x * out - _K)
erfinv = _special("erfinv", "", lambda out, x: ops.exp(out * out) / _K, domain=(-0.9, 0.9))
ndtr = _special("ndtr", "", lambda out, x: ops.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))
log_ndtr = _special("log_ndtr", "", lambda out, x: _hazard(x))
ndtri = _special(
    "ndtri", "", lambda out, p: math.sqrt(2 * math.pi) * ops.exp(0.5 * out * out), domain=(0.1, 0.9)
)
ndtri_exp = _special("ndtri_exp", "", lambda out, x: 1 / _hazard(out), domain=(-3.0, -0.2))

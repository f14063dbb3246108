"""The logarithm of the gamma function, its derivatives, and its differences."""

from __future__ import annotations

import math

from probkit.core import ops
from probkit.core.ops.elementwise import FLOAT, Elementwise
from probkit.core.special.evaluation import from_scipy
from probkit.core.special.logarithms import log1pmx

_POSITIVE = (0.3, 4.0)
HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)
gammaln = Elementwise(
    "gammaln", "", from_scipy("gammaln"), lambda out, x: digamma(x), kinds=FLOAT, domain=_POSITIVE
)
digamma = Elementwise(
    "digamma",
    "",
    from_scipy("digamma"),
    lambda out, x: _polygamma(x),
    kinds=FLOAT,
    domain=_POSITIVE,
)
_polygamma = Elementwise(
    "polygamma",
    "",
    lambda x, order=1: from_scipy("polygamma")(order, x),
    lambda out, x, order=1: _polygamma(x, order=order + 1),
    kinds=FLOAT,
    domain=_POSITIVE,
)


def polygamma(n, x):
    return _polygamma(x, order=n) if n else digamma(x)


def stirling_remainder(x):
    (x,) = ops.promote(x, kinds=FLOAT)
    r, series = 1 / x, 0.0
    for c in (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12):
        series = series * r * r + c
    return ops.where(x < 10, gammaln(x) - (x - 0.5) * ops.log(x) + x - HALF_LOG_TAU, series * r)


def log_rising_excess(a, d):
    a, d = ops.promote(a, d, kinds=FLOAT)
    t = d / a
    rest = stirling_remainder(a + d) - stirling_remainder(a)
    return ops.chain(a, log1pmx(t)) + (d - 0.5) * ops.log1p(t) + rest


def log_rising(a, d):
    a, d = ops.promote(a, d, kinds=FLOAT)
    return log_rising_excess(a, d) + d * ops.log(a)


def betaln(a, b):
    a, b = ops.promote(a, b, kinds=FLOAT)
    small, large = ops.where(a < b, a, b), ops.where(a < b, b, a)
    return gammaln(small) - log_rising(large, small)


def _deviance(a, m, d):
    return ops.where(m < 0.5 * a, a * (ops.log(m) - ops.log(a)) - d, a * log1pmx(d / a))


def log_gamma_kernel(a, x):
    a, x = ops.promote(a, x, kinds=FLOAT)
    return _deviance(a, x, x - a) + 0.5 * ops.log(a) - HALF_LOG_TAU - stirling_remainder(a)


def log_beta_kernel(a, b, x, y):
    a, b, x, y = ops.promote(a, b, x, y, kinds=FLOAT)
    n, d = a + b, b * x - a * y
    rest = stirling_remainder(n) - stirling_remainder(a) - stirling_remainder(b) - HALF_LOG_TAU
    return _deviance(a, n * x, d) + _deviance(b, n * y, -d) + 0.5 * ops.log(a * (b / n)) + rest

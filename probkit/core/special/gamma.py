"""The logarithm of the gamma function, its derivatives, and its differences."""

from __future__ import annotations

import math

import numpy as np

from probkit.core import ops
from probkit.core.approximations import gamma
from probkit.core.approximations.evaluation import from_operations, from_scipy
from probkit.core.approximations.floats import either
from probkit.core.devices import Array
from probkit.core.ops.elementwise import Elementwise
from probkit.core.special.defining import floats, special
from probkit.core.special.logarithms import log1pmx
from probkit.core.tensor import Tensor, TensorLike, as_tensor, concrete

POSITIVE = (0.3, 4.0)
_LARGE = 10  # From here on, Stirling's series is exact.
_REPAYS_IMPORT = 1 << 21  # Elements.
_HIGHEST_ORDER = 170  # Past it, the order's factorial is not a float.


def _eager_gammaln(x: Array) -> Array:
    """Tracing folds gammaln of data and constants, which should not wait for SciPy to load."""
    own = isinstance(x, np.ndarray) and x.size < _REPAYS_IMPORT
    return (from_operations(gamma.gammaln) if own else from_scipy("gammaln"))(x)


def polygamma(n: TensorLike, x: TensorLike) -> Tensor:
    """The `n`th derivative of `digamma` at `x`, in the broadcast shape.

    `n` holds whole numbers from 0 to 170, and may not be traced.

    >>> pk.special.polygamma(1, 1.0) * 6 / np.pi**2
    Tensor(1.)
    """
    if type(n) is int and 0 <= n <= _HIGHEST_ORDER:
        return _polygamma(x, order=n) if n else digamma(x)
    n, (x,) = as_tensor(n), floats("polygamma", x)
    out = ops.broadcast_to(x, ops.broadcast_shapes(n.shape, x.shape, name="polygamma"))
    for order in np.unique(concrete(n, "polygamma's order")).tolist():
        if order not in range(_HIGHEST_ORDER + 1):
            raise ValueError(
                f"polygamma's order must be a whole number from 0 to {_HIGHEST_ORDER}, not {order}"
            )
        out = ops.where(n == order, polygamma(int(order), x), out)
    return out


def _stirling_remainder(x: Tensor, order: int = 0) -> Tensor:
    def near() -> Tensor:
        if order == 0:
            return gammaln(x) - (x - 0.5) * ops.log(x) + x - gamma.HALF_LOG_TAU
        if order == 1:
            return digamma(x) - ops.log(x) + 0.5 / x
        lead = (-1.0) ** order * math.factorial(order - 2) * (1 / x) ** (order - 1)
        return polygamma(order - 1, x) - lead * (1 + 0.5 * (order - 1) / x)

    return either(x < _LARGE + order, near, lambda: gamma.stirling_series(x, order))


def _remainder_step(a: Tensor, d: Tensor, order: int = 0) -> Tensor:
    return stirling_remainder(a + d, order=order) - stirling_remainder(a, order=order)


def _both_large(a: Tensor, d: Tensor) -> Tensor:
    return (a >= _LARGE) & (a + d >= _LARGE)


def _large_excess(a: Tensor, d: Tensor) -> Tensor:
    lead = ops.chain(a, log1pmx(d / a)) + (d - 0.5) * ops.log1p(d / a)
    return lead + (gamma.stirling_series(a + d, 0) - gamma.stirling_series(a, 0))


def _log_rising_excess(a: Tensor, d: Tensor) -> Tensor:
    plain = lambda: gammaln(a + d) - gammaln(a) - d * ops.log(a)
    return either(_both_large(a, d), lambda: _large_excess(a, d), plain)


def _log_rising(a: Tensor, d: Tensor) -> Tensor:
    large = lambda: _large_excess(a, d) + ops.chain(d, ops.log(a))
    return either(_both_large(a, d), large, lambda: gammaln(a + d) - gammaln(a))


def _digamma_step(a: Tensor, d: Tensor, order: int = 0) -> Tensor:
    """`polygamma(order, a + d) - polygamma(order, a)`, without cancellation for large `a`."""

    def large() -> Tensor:
        growth = ops.log1p(d / a)
        # The change in the derivative of order k of log(x), as a grows to a + d.
        step = lambda k: -math.factorial(k - 1) * (-1 / a) ** k * ops.expm1(-k * growth)
        lead = step(order) if order else growth
        return lead - 0.5 * step(order + 1) + _remainder_step(a, d, order + 1)

    plain = lambda: polygamma(order, a + d) - polygamma(order, a)
    return either(_both_large(a, d), large, plain)


def _betaln(a: Tensor, b: Tensor) -> Tensor:
    small, large = ops.minimum(a, b), ops.maximum(a, b)
    return ops.where(small == math.inf, -small, gammaln(small) - log_rising(large, small))


# fmt: off
gammaln = special(
    "gammaln", "`log(abs(gamma(x)))`.", gamma.gammaln, lambda out, x: digamma(x),
    evaluate=_eager_gammaln, domain=POSITIVE,
)
digamma: Elementwise = special(
    "digamma", "The derivative of `gammaln`.", gamma.digamma, lambda out, x: _polygamma(x, order=1),
    evaluate=from_scipy("digamma"), domain=POSITIVE,
)
_polygamma: Elementwise = special(
    "polygamma", "A derivative of `digamma`.", gamma.polygamma,
    lambda out, x, order=1: _polygamma(x, order=order + 1),
    evaluate=from_operations(gamma.polygamma), domain=POSITIVE,
)
stirling_remainder: Elementwise = special(
    "stirling_remainder", "`gammaln(x) - ((x - 0.5) * log(x) - x + 0.5 * log(2 * pi))`.",
    _stirling_remainder, lambda out, x, order=0: stirling_remainder(x, order=order + 1),
    domain=POSITIVE,
)
digamma_step: Elementwise = special(
    "digamma_step", "`digamma(a + d) - digamma(a)`, exact for large `a`.", _digamma_step,
    lambda out, a, d, order=0: digamma_step(a, d, order=order + 1),
    lambda out, a, d, order=0: polygamma(order + 1, a + d), domain=POSITIVE,
)
log_rising = special(
    "log_rising", "`gammaln(a + d) - gammaln(a)`, exact for large `a`.", _log_rising,
    lambda out, a, d: digamma_step(a, d), lambda out, a, d: digamma(a + d), domain=POSITIVE,
)
log_rising_excess = special(
    "log_rising_excess", "`log_rising(a, d) - d * log(a)`, which vanishes as `a` grows.",
    _log_rising_excess,
    lambda out, a, d: log1pmx(d / a) + 0.5 * (d / (a + d)) / a + _remainder_step(a, d, 1),
    lambda out, a, d: ops.log1p(d / a) - 0.5 / (a + d) + stirling_remainder(a + d, order=1),
    domain=POSITIVE,
)
betaln = special(
    "betaln", "`log(abs(beta(x1, x2)))`, exact for large arguments.", _betaln,
    lambda out, a, b: -digamma_step(a, b), lambda out, a, b: -digamma_step(b, a), domain=POSITIVE,
)
# fmt: on

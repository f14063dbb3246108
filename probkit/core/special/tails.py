"""The logarithms of the tails of the gamma and beta laws, as algorithms on float64 scalars.

Each finds the tail on the side of x away from the bulk, and takes its complement if the other is
wanted. That tail is the kernel over a continued fraction, with two exceptions. Near the mean at
large shapes the fraction is slow, and a quadrature takes over. At a tiny shape the tail is almost
1, and a series gives the digits that its complement needs.

Derivatives of every order are pushed through this code, so each loop runs until they too settle.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from probkit.core import ops
from probkit.core.control import cond, while_loop
from probkit.core.ops.arithmetic import overwrite
from probkit.core.special.gamma import digamma
from probkit.core.special.kernels import beta_offset, log_beta_kernel, log_gamma_kernel
from probkit.core.special.logarithms import log1mexp, log1pmx
from probkit.core.tensor import Tensor

State = tuple[Tensor, ...]
_TINY_SHAPE, _LARGE_SHAPE = 0.02, 1000.0
_CENTRE = 3.0  # Standard deviations from the mean.
_TOLERANCE = 1e-17
_MOST_TERMS = 500  # Valid arguments take about 100 at most.
_GAUSS = ((0.5 - math.sqrt(0.15), 5 / 18), (0.5, 8 / 18), (0.5 + math.sqrt(0.15), 5 / 18))


def _at_least_one(factor: Tensor) -> Tensor:
    """A term's factor, for judging convergence: where it is zero, its derivative is not."""
    return ops.maximum(abs(ops.stop_gradient(factor)), 1)


def _log_fraction(first: Tensor, term: Callable[[Tensor], State]) -> Tensor:
    """The log of first + a(1) / (b(1) + a(2) / (b(2) + ...)), summed by Steed's method.

    `term(m)` gives two factors of a(m), of which the first may vanish, and b(m).
    """

    def step(state: State) -> State:
        m, total, change, ratio, bound = state
        factor, rest, bottom = term(m)
        lead = rest * ops.where(m == 1, -1, ratio)
        ratio = 1 / ops.fma(factor * rest, ratio, bottom)
        shrink = -lead * ratio
        change = change * factor * shrink
        bound = ops.stop_gradient(bound * abs(shrink)) * _at_least_one(factor)
        return m + 1, total + change, change, ratio, bound

    def unsettled(state: State) -> Tensor:
        m, total, *_, bound = state
        return (m == 1) | ((bound > _TOLERANCE * abs(total)) & (m < _MOST_TERMS))

    one = ops.ones_like(first)
    return ops.log(while_loop(unsettled, step, (one, first, one, 0 * one, one))[1])


def _log_integral(exponent: Callable[[Tensor], Tensor], width: Tensor) -> Tensor:
    """The log of the integral of exp(exponent(t)) over t > 0, which is spent by t = 10 `width`.

    With t = exp(u - exp(-u)) the trapezoidal rule in u converges exponentially.
    """
    width, spacing = ops.stop_gradient(width), 1 / 8

    def step(state: State) -> State:
        u, total = state
        pinch = ops.exp(-u)
        t = width * ops.exp(u - pinch)
        return u + spacing, ops.fma(t * (1 + pinch), ops.exp(exponent(t)), total)

    start = (ops.full_like(width, -3.625), ops.zeros_like(width))
    return ops.log(spacing * while_loop(lambda state: state[0] < 2.6, step, start)[1])


def _log_series(a: Tensor, level: Tensor, slope: Tensor) -> Tensor:
    """log(1 + a sum c(k) / (a + k)) over k > 0, where c(k) / c(k - 1) = slope - level / k.

    `level` stands for `slope` times a shape, so the ratio vanishes when that is a whole number.
    """

    def step(state: State) -> State:
        k, total, term, bound = state
        ratio = slope - level / k
        bound = bound * ops.stop_gradient(ops.maximum(abs(ratio), slope / k))
        return k + 1, total + term * ratio / (a + k), term * ratio, bound

    one = ops.ones_like(a)
    unsettled = lambda state: (state[3] > _TOLERANCE) & (state[0] < _MOST_TERMS)
    return ops.log1p(a * while_loop(unsettled, step, (one, 0 * one, one, one))[1])


def _small_log_rising(z: Tensor | float, a: Tensor) -> Tensor:
    """`gammaln(z + a) - gammaln(z)` for z >= 1 and a tiny `a`, as the integral of digamma."""
    return a * sum(weight * digamma(z + node * a) for node, weight in _GAUSS)


def _side(tail: Tensor, wanted: Tensor, valid: Tensor) -> Tensor:
    """The tail or its complement. For invalid arguments it is NaN, and so are its derivatives."""
    return ops.where(wanted, tail, log1mexp(tail)) * ops.where(valid, 1.0, math.nan)


def log_gamma_tail(a: Tensor, x: Tensor, upper: bool = False) -> Tensor:
    """The log probability that a gamma variable of shape `a` is below `x`, or above it."""
    offset = x - a
    below = (offset < 0.5) | (x < 1)

    def term(m: Tensor) -> State:
        before, after = 1 / (a + (2 * m - 1)), 1 / (a + (2 * m + 1))
        share = x * before
        # The lower tail's is the limit of the beta law's as b grows.
        lower_rest = m * share * (a + (m - 1)) * share
        lower_bottom = m + m * share + (a + m) * after * (2 * m + 1 - offset)
        return (
            ops.where(below, 1, a - m),
            ops.where(below, lower_rest, m),
            ops.where(below, lower_bottom, offset + (2 * m + 1)),
        )

    def fraction() -> Tensor:
        first = ops.where(below, a / (a + 1) * (1 - offset), 1 + offset)
        return -_log_fraction(first, term)

    def quadrature() -> Tensor:
        sign = ops.where(below, -1.0, 1.0)
        exponent = lambda t: (a - 1) * log1pmx(sign * t) - sign * t * (offset + 1)
        return _log_integral(exponent, 1 / ops.sqrt(a))

    def series() -> Tensor:
        return a * ops.log(x) - _small_log_rising(1.0, a) + _log_series(a, x, ops.zeros_like(x))

    def usual() -> Tensor:
        central = (a > _LARGE_SHAPE) & (abs(offset) < _CENTRE * ops.sqrt(a))
        kernel = log_gamma_kernel(a, x)
        return ops.where(
            kernel == -math.inf, -math.inf, kernel + cond(central, quadrature, fraction)
        )

    tail = cond(below & (a < _TINY_SHAPE), series, usual)
    return _side(tail, below != upper, (a >= 0) & (x >= 0))


def log_beta_tail(a: Tensor, b: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The log probability that a beta variable is below `x`. `y` is 1 - x, and moves with `x`."""
    y, n = overwrite(-x, y), a + b
    valid = (a >= 0) & (b >= 0) & (n > 0) & (x >= 0) & (y >= 0)
    offset = beta_offset(a, b, x, y)
    below = ops.where(n < math.inf, offset < (b - a) / (n + 2), a > b)
    below = (below & (y > 0)) | (x == 0)
    a, b, x, y, offset = [
        ops.where(below, *pair) for pair in ((a, b), (b, a), (x, y), (y, x), (offset, -offset))
    ]

    def term(m: Tensor) -> State:
        # The even part of the usual fraction, as DiDonato and Morris arranged it.
        before, after = 1 / (a + (2 * m - 1)), 1 / (a + (2 * m + 1))
        share = m * x * before
        rest = share * (a + (m - 1)) * ((n + (m - 1)) * x * before)
        return b - m, rest, m + (b - m) * share + (a + m) * after * (1 - offset + m * (1 + y))

    def fraction() -> Tensor:
        return -_log_fraction(a / (a + 1) * (1 - offset), term)

    def quadrature() -> Tensor:
        slope = offset + (y - x)
        exponent = lambda t: (a - 1) * log1pmx(-y * t) + (b - 1) * log1pmx(x * t) + slope * t
        return _log_integral(exponent, 1 / ops.sqrt(a * (b / n)))

    def series() -> Tensor:
        rising = _small_log_rising(b + 1, a) - ops.log1p(a / b) - _small_log_rising(1.0, a)
        return a * ops.log(x) + rising + _log_series(a, b * x, x)

    def usual() -> Tensor:
        large = ops.minimum(a, b) > _LARGE_SHAPE
        central = large & (abs(offset) < _CENTRE * ops.sqrt(a * (b / n)))
        kernel = log_beta_kernel(a, b, x, y)
        return ops.where(
            kernel == -math.inf, -math.inf, kernel + cond(central, quadrature, fraction)
        )

    return _side(cond(a < _TINY_SHAPE, series, usual), below, valid)

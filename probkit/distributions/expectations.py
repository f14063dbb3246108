"""Expectations that have no closed form, by summation and by quadrature."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from probkit.core import ops
from probkit.core.control.loops import while_any
from probkit.core.tensor import Tensor
from probkit.distributions.numerics import append_axes
from probkit.distributions.quantiles import Level
from probkit.distributions.univariate import Univariate

_CHUNK = 128
_NODES = 88  # On each side. Further out, the quantiles of a heavy tail would overflow.
_FURTHEST = 400  # There a tail has ended, even if its power is within 1e-9 of diverging.
_LOG_NEGLIGIBLE = -50.0
_CLEAR = 1 - 1e-13  # A level nearer than this to a mass has a quantile made of rounding errors.


def expect(d: Univariate, function: Callable[[Tensor], Tensor]) -> Tensor:
    """The mean of `function` of a draw. It gets values shaped (..., *batch_shape), in float64."""
    d = d._replace(_valid=None)
    return _sum(d, function) if d.support.is_discrete else _integrate(d, function)


def _sum(d: Univariate, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Over all but negligible tails, so the work grows with the distribution's width."""
    edge = Level.of_log_sf(ops.asarray(_LOG_NEGLIGIBLE))
    first, last = ops.stop_gradient((d._at(edge.flipped()), d._at(edge)))
    offsets = append_axes(ops.arange(float(_CHUNK), device=first.device), first.ndim)

    def add(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        start, total = state
        k = start + offsets
        return start + _CHUNK, total + ops.sum(ops.chain(d.prob(k), function(k)), axis=0)

    # Beyond 2**53 the count could not advance.
    state = first, ops.where(last < 2.0**53, ops.zeros_like(first), math.nan)
    return while_any(lambda s: (s[0] <= last) & (last < 2.0**53), add, state)[1]


def _integrate(d: Univariate, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Over the quantiles, by the tanh-sinh rule, which bears their growth at 0 and 1."""
    step = 1 / 16
    t = np.arange(-_NODES, _FURTHEST) * step
    log_p, log_q = (-np.logaddexp(0, sign * math.pi * np.sinh(t)) for sign in (-1, 1))
    log_weights, count = np.log(step * math.pi * np.cosh(t)) + log_p + log_q, 2 * _NODES + 1

    low, high, total = ops.asarray([0.0, 1.0, 0.0], device=d._device)
    if d._masses():  # They are summed. With no mixture, the density is the last span.
        blank = ops.zeros(d.batch_shape, device=d._device)
        masses = ops.sort(ops.stack([blank + x for x in (*d._masses(), math.nan)]), axis=0)
        distinct = (masses == masses) & (masses != ops.roll(masses, 1, axis=0))
        chances = ops.where(distinct, d._as_drawn().prob(masses), 0)
        below = masses <= ops.minimum(*d._spans()[-1][1:])
        total = ops.sum(ops.chain(chances, function(masses)), axis=0)
        low, high = ops.sum(chances * below, axis=0), 1 - ops.sum(chances * ~below, axis=0)

    def column(x: np.ndarray) -> Tensor:
        return append_axes(ops.asarray(x, device=d._device), len(d.batch_shape))

    width = high - low
    p, q = (x + width * column(np.exp(y[:count])) for x, y in ((low, log_p), (1 - high, log_q)))
    values = function(d._at(Level.of_logs(ops.log(p), ops.log(q))))
    values = ops.where((p * _CLEAR > low) & (q * _CLEAR > 1 - high), values, 0)
    mean = ops.sum(column(np.exp(log_weights[:count])) * values, axis=0)
    # A tail that barely has the moment counts beyond the nodes too, as a power of its level.
    steps = column((log_q[count:] - log_q[count - 1]) / (log_q[count - 1] - log_q[count - 2]))
    for last, ratio in (values[0], values[0] / values[1]), (values[-1], values[-1] / values[-2]):
        rest = ops.sum(ops.exp(column(log_weights[count:]) + steps * ops.log(ratio)), axis=0)
        mean = mean + ops.where((ratio > 1) & (ratio < math.inf), last * rest, 0)
    return total + ops.chain(width, mean)

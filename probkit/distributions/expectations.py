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
_NODES = 88  # Towards a tail. Further out, the quantiles of a heavy one would overflow.
_INNER = 53  # Towards the median. Further in, the weights are below rounding.
_LOG_TINY = -700.0  # A smaller chance is near underflow, and no power of a float is so small.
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
    """Over the quantiles on each side of the median, by the tanh-sinh rule, which bears growth."""
    step = 1 / 16
    t = np.arange(-_INNER, _FURTHEST) * step
    log_v, log_rest = (-np.logaddexp(0, sign * math.pi * np.sinh(t)) for sign in (1, -1))
    log_weights, count = np.log(step * math.pi * np.cosh(t)) + log_v + log_rest, _INNER + _NODES + 1

    blank = ops.zeros(d.batch_shape, device=d._device)
    low, high, total = ops.asarray([0.0, 1.0, 0.0], device=d._device)
    if d._masses():  # They are summed. With no mixture, the density is the last span.
        masses = ops.sort(ops.stack([blank + x for x in (*d._masses(), math.nan)]), axis=0)
        distinct = (masses == masses) & (masses != ops.roll(masses, 1, axis=0))
        chances = ops.where(distinct, d._as_drawn().prob(masses), 0)
        below = masses <= ops.minimum(*d._spans()[-1][1:])
        total = ops.sum(ops.chain(chances, function(masses)), axis=0)
        low, high = ops.sum(chances * below, axis=0), 1 - ops.sum(chances * ~below, axis=0)

    def column(x: np.ndarray) -> Tensor:
        return append_axes(ops.asarray(x, device=d._device), 1 + blank.ndim)

    # A heavy tail counts at every scale down to the chance that a bound has cut off, so the
    # nodes are spread over the logarithm of that range. Any stretch gives the same integral.
    cut = ops.stop_gradient(ops.stack([blank + x for x in d._log_cut_off()]))
    stretch = ops.where(cut > _LOG_TINY, ops.maximum(-cut, 1), 1)
    u, half = stretch * column(np.exp(log_v[:count])), (high - low) / 2
    below, above = ops.unstack(half * ops.expm1(u) / ops.expm1(stretch), axis=1)
    p = ops.stack([low + below, high - above], axis=1)
    q = ops.stack([1 - low - below, 1 - high + above], axis=1)
    values = function(d._at(Level.of_logs(ops.log(p), ops.log(q))))
    values = ops.where((p * _CLEAR > low) & (q * _CLEAR > 1 - high), values, 0)
    values = values * (stretch * ops.exp(u) / ops.expm1(stretch))
    means = ops.sum(column(np.exp(log_weights[:count])) * values, axis=0)
    # A tail that barely has the moment counts beyond the nodes too, as a power of its level.
    steps = column((log_v[count:] - log_v[count - 1]) / (log_v[count - 1] - log_v[count - 2]))
    ratio = values[-1] / values[-2]
    rest = ops.sum(ops.exp(column(log_weights[count:]) + steps * ops.log(ratio)), axis=0)
    means = means + ops.where((ratio > 1) & (ratio < math.inf), values[-1] * rest, 0)
    return total + ops.chain(half, ops.sum(means, axis=0))

"""Expectations that have no closed form, by summation and by quadrature."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from probkit.core import ops
from probkit.core.control import while_loop
from probkit.core.tensor import Tensor
from probkit.distributions.numerics import append_axes
from probkit.distributions.quantiles import Level
from probkit.distributions.univariate import Univariate

_CHUNK = 128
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
    return while_loop(lambda s: ops.any((s[0] <= last) & (last < 2.0**53)), add, state)[1]


def _integrate(d: Univariate, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Over the quantiles, by the tanh-sinh rule, which bears their growth at 0 and 1."""
    step = 1 / 16
    t = np.arange(-88, 89) * step
    log_p, log_q = (-np.logaddexp(0, sign * math.pi * np.sinh(t)) for sign in (-1, 1))
    weights = step * math.pi * np.cosh(t) * np.exp(log_p + log_q)

    # Quantiles have a kink on either side of a mass, so each piece between gets a rule of its own.
    edges = [ops.zeros(d.batch_shape, device=d._device) + x for x in (0, 1)]
    for mass in d._masses():
        edges += [
            ops.where(mass == mass, d.cdf(x), 0) for x in (ops.nextafter(mass, -math.inf), mass)
        ]
    ends = ops.sort(ops.stack(edges), axis=0)
    low, width, high = ends[:-1], ends[1:] - ends[:-1], ends[1:]

    def column(x: np.ndarray) -> Tensor:
        return append_axes(ops.asarray(x, device=d._device), ends.ndim)

    p, q = low + width * column(np.exp(log_p)), (1 - high) + width * column(np.exp(log_q))
    values = function(d._at(Level.of_logs(ops.log(p), ops.log(q))))
    clear = (p * _CLEAR > low) & (q * _CLEAR > 1 - high)
    return ops.sum(ops.chain(ops.where(clear, width * column(weights), 0), values), axis=(0, 1))

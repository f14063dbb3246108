"""Closed forms for the mean of a family between two bounds."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from probkit.core import ops, special
from probkit.core.tensor import Tensor
from probkit.distributions.gamma import Exponential, Gamma
from probkit.distributions.lifetimes import LogNormal, Weibull
from probkit.distributions.location_scale import Normal
from probkit.distributions.numerics import patch
from probkit.distributions.poisson import NegativeBinomial, Poisson
from probkit.distributions.student_t import StudentT, log_density

_NARROW = 0.01  # Of the scale, and in the log density. Four of Gauss's points are then exact.
_SERIES = 1e-5  # Below this, three terms of expm1(x) / x are exact.
_WHOLE = -30.0  # A normal loses nothing beyond so many scales, and `erfcx` would soon overflow.


def mean_between(d: Any) -> Tensor | None:
    """The mean of a `Truncated`, unless a heavy tail is left whole. None with no closed form."""
    base = d.base
    if type(base) in (Normal, StudentT):
        return _about_centre(d)
    # The hazard up to a Weibull's upper bound may underflow.
    if (weighted := _size_biased(base)) is None or (type(base) is Weibull and d.high is not None):
        return None
    log_mean, law, move = weighted
    ends = (x if x is None else move(x) for x in (d._start(), d.high))
    return ops.exp(log_mean + d._replace(base=law)._log_mass(*ends) - d._log_total())


def _size_biased(base: Any) -> tuple[Tensor, Any, Callable[[Tensor], Tensor]] | None:
    """The log of the mean, and the law of `move(x)` if each `x` is weighted by itself."""
    family, same, below = type(base), lambda x: x, lambda k: k - 1
    if family in (Gamma, Exponential):
        shape = base.concentration if family is Gamma else 1.0
        return ops.log(shape / base.rate), Gamma(shape + 1, base.rate, validate_args=False), same
    if family is LogNormal:
        return base.loc + base.scale**2 / 2, base._replace(loc=base.loc + base.scale**2), same
    if family is Weibull:
        shape = 1 + 1 / base.concentration
        return (
            ops.log(base.scale) + special.gammaln(shape),
            Gamma(shape, validate_args=False),
            lambda x: -base.log_sf(x),
        )
    if family is Poisson:
        return base.log_rate, base, below
    if family is NegativeBinomial:
        mean, size = base._mean(), base._size()
        return ops.log(mean), base._replace(mean=mean + mean / size, dispersion=size + 1), below
    return None


def _about_centre(d: Any) -> Tensor:
    """The side whose bound is further from the centre pulls the mean its way."""
    base, (low, high) = d.base, d.support.ends
    a, b = ((x - base.loc) / base.scale for x in (low, high))
    side = ops.where(a + b < 0, -1.0, 1.0)
    near, far, width = (
        ops.where(side < 0, -b, a),
        ops.where(side < 0, -a, b),
        (high - low) / base.scale,
    )
    if type(base) is Normal:
        fall = width * (near + far) / 2
        mills = lambda z: math.sqrt(math.pi / 2) * special.erfcx(ops.maximum(z, _WHOLE) / 2**0.5)
        pull = -ops.expm1(-fall) / (mills(near) - ops.chain(ops.exp(-fall), mills(far)))
        pull = ops.where(near < _WHOLE, 0, pull)
    else:
        df = ops.clip(base.df, max=1e30)
        size = ops.hypot(ops.sqrt(df), near)
        growth = (width / size) * ((near + far) / size)
        half = ops.where(growth < math.inf, ops.log1p(growth) / 2, ops.log(far / size))
        fall = (df + 1) * half
        power = (1 - df) * half
        series = half * (1 + power / 2 * (1 + power / 3))
        share = ops.where(abs(power) < _SERIES, series, ops.expm1(power) / (1 - df))
        log_height = log_density(near, ops.ones(()), base.df) + 2 * ops.log(size)
        pull = share * ops.exp(log_height - d._log_total())

    def across() -> Tensor:
        """The tails all but cancel, so the density itself is averaged."""
        total = moment = ops.zeros(())
        for node, weight in zip(*np.polynomial.legendre.leggauss(4)):
            x = low + (high - low) * float(1 + node) / 2
            part = float(weight) * ops.exp(base.log_prob(x) - base.log_prob(low))
            total, moment = total + part, moment + part * x
        return moment / total

    mean = base.loc + base.scale * side * ops.where(near == -math.inf, 0, pull)
    return patch((width < _NARROW) & (fall < _NARROW), across, mean)

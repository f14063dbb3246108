"""Distributions of one number, which have a cdf and quantiles."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from probkit.core import ops, random, special
from probkit.core.dtypes import Shape
from probkit.core.tensor import Tensor, TensorLike
from probkit.distributions import quantiles
from probkit.distributions.distribution import Distribution
from probkit.distributions.numerics import append_axes, patch
from probkit.distributions.quantiles import Level


class Univariate(Distribution):
    """A distribution of scalars.

    A subclass gives `_log_cdf` and `_log_sf`, or both as `_level`, right inside the support.
    Without a `_quantile` it gets one by root-finding, and without a `_sample`, draws by inversion.
    """

    def cdf(self, value: TensorLike) -> Tensor:
        return self._tail("cdf", value, 0.0, 1.0)

    def log_cdf(self, value: TensorLike) -> Tensor:
        return self._tail("log_cdf", value, -math.inf, 0.0)

    def sf(self, value: TensorLike) -> Tensor:
        return self._tail("sf", value, 1.0, 0.0)

    def log_sf(self, value: TensorLike) -> Tensor:
        return self._tail("log_sf", value, 0.0, -math.inf)

    def quantile(self, p: TensorLike) -> Tensor:
        if self.event_shape:
            raise self._lacks("quantile")
        d, p, dtype = self._with_value("quantile", p)
        if d.support.is_discrete:  # So that a rounded cdf leads back to the value that it is of.
            p = ops.where(p == 1, p, p * (1 - float(np.finfo(dtype).eps)))
        x = d._inside(Level.of(p))
        return d._finish(patch(~((p >= 0) & (p <= 1)), math.nan, x), dtype)

    def _level(self, x: Tensor) -> Level:
        raise self._lacks("cdf and sf")

    def _log_cdf(self, x: Tensor) -> Tensor:
        return self._level(x).log_p

    def _log_sf(self, x: Tensor) -> Tensor:
        return self._level(x).log_q

    def _log_between(self, a: Tensor, b: Tensor) -> Tensor:
        """The log probability of (a, b], from whichever tail loses fewer digits."""
        below, above = self.log_cdf(b), self.log_sf(a)
        upper = above < below
        tail = ops.where(upper, above, below)
        cut = ops.where(upper, self.log_sf(b), self.log_cdf(a))
        gap = ops.where(cut == -math.inf, -math.inf, ops.clip(cut - tail, max=0))
        mass = tail + special.log1mexp(gap)
        if self.support.is_discrete:
            return mass

        def by_quadrature() -> Tensor:
            """The tails all but agree, so Gauss's two-point rule is better, unless it disagrees."""
            nodes = ops.asarray([0.5 - 12**-0.5, 0.5 + 12**-0.5], device=mass.device)
            logs = self.log_prob(a + (b - a) * append_axes(nodes, mass.ndim))
            rule = ops.logaddexp(logs[0], logs[1]) + ops.log((b - a) / 2)
            agrees = abs(ops.exp(rule - tail) + ops.expm1(gap)) < 1e-14 * (1 - tail)
            return ops.where(agrees, rule, mass)

        return patch(gap > -1e-4, by_quadrature, mass)

    def _cdf(self, x: Tensor) -> Tensor:
        return ops.exp(self._log_cdf(x))

    def _sf(self, x: Tensor) -> Tensor:
        return ops.exp(self._log_sf(x))

    def _quantile(self, level: Level) -> Tensor:
        """The quantile at a level strictly between 0 and 1."""
        if self.support.is_discrete:
            return quantiles.search(self, level)
        return quantiles.solve(self, level, type(self)._guess)

    def _guess(self, level: Level) -> Tensor | None:
        """Where root-finding starts, if the family can tell."""
        return None

    def _log_cut_off(self) -> tuple[TensorLike, TensorLike]:
        """The log chances that bounds have taken from below and above, relative to what is left."""
        return -math.inf, -math.inf

    @property
    def _searches(self) -> bool:
        own = type(self)._sample, type(self)._quantile
        return own == (Univariate._sample, Univariate._quantile) or super()._searches

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        log_q = -self._noise(random.exponential, shape, seed)
        x = self._quantile(Level.of_log_sf(log_q))
        return x if self.support.is_discrete else quantiles.minding_gaps(self, x)

    def _censor(self, x: Tensor, density: Tensor) -> Tensor:
        """The log `density` at `x`, or this law's tail where `x` is only a bound."""
        for mask, tail in zip(self._censoring(), (self.log_cdf, self.log_sf)):
            density = patch(mask, partial(tail, x), density)
        return density

    def _tail(self, method: str, value: TensorLike, below: float, above: float) -> Tensor:
        if self.event_shape:
            raise self._lacks(method)
        d, x, dtype = self._with_value(method, value)
        support = d.support
        low, high = support.ends
        if support.is_discrete:
            x = ops.floor(x)
        result = patch(x >= high, above, getattr(d, f"_{method}")(x))
        result = patch(x < low if d._has_masses else x <= low, below, result)
        return d._finish(patch(x != x, math.nan, result), dtype)

    def _inside(self, level: Level) -> Tensor:
        """The quantile at any level, 0 and 1 included."""
        low, high = self.support.ends
        x = patch(level.log_p == -math.inf, low, self._quantile(level))
        return patch(level.log_q == -math.inf, high, x)

    def _at(self, level: Level) -> Tensor:
        """`quantile` for another distribution's use, in float64."""
        d = self._read("quantile", level.p.dtype)
        return d._finish(d._inside(level), level.p.dtype)

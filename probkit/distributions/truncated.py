"""A distribution restricted to an interval."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, Unpack

from probkit.core import ops
from probkit.core.dtypes import float64
from probkit.core.ops.arithmetic import overwrite
from probkit.core.tensor import Tensor, TensorLike
from probkit.distributions.categorical import Categorical
from probkit.distributions.distribution import Distribution, Options, checked_distribution
from probkit.distributions.expectations import expect
from probkit.distributions.means_between import mean_between
from probkit.distributions.numerics import patch
from probkit.distributions.parametrised import Requirement, derived
from probkit.distributions.quantiles import Level
from probkit.distributions.supports import Integers, RealInterval, Support
from probkit.distributions.univariate import Univariate

_SLIVER = 1e-5  # Of a tail. There the base's levels and a straight density both keep ten digits.


class _Within(RealInterval):
    """The part of a continuous support that lies between two bounds."""

    def __init__(self, base: Support, low: Any, high: Any) -> None:
        super().__init__(low, high)
        self._base, self.is_fixed, self.needs_no_check = base, False, False

    def contains(self, x: TensorLike) -> Tensor:
        return super().contains(x) & self._base.contains(x)

    def nearest(self, x: Tensor) -> Tensor:
        return super().nearest(self._base.nearest(x))


class Truncated(Univariate):
    """`base`, given that its draw is from `low` to `high`, both included.

    A bound may be None or infinite. Moments and entropy come from quadrature or a sum, but for
    the means of the commonest families.

    >>> far = pk.distributions.Truncated(pk.distributions.Normal(), 45, 46)
    >>> round(float(far.mean()), 9)
    45.022200328
    """

    base: Univariate
    _searches = True  # Its draws are the base's quantiles, which few families have a formula for.

    def __init__(
        self,
        base: Univariate,
        low: TensorLike = None,
        high: TensorLike = None,
        **options: Unpack[Options],
    ) -> None:
        checked_distribution(self, base, scalar=True)
        bounds = {name: x for name, x in (("low", low), ("high", high)) if x is not None}
        super().__init__({"base": base, **bounds}, **options)

    @derived
    def low(self) -> Any:
        """The lower bound, or None."""
        return None

    @derived
    def high(self) -> Any:
        """The upper bound, or None."""
        return None

    def _bounds(self) -> tuple[str, ...]:
        return tuple(self._given)[1:]

    def _relations(self) -> Iterator[Requirement]:
        support = self.support
        low, high = support.ends
        room = ops.less_equal(low, high) if support.is_discrete else ops.less(low, high)
        for name in self._bounds()[:1]:
            wanted = "below high" if name == "low" and self.high is not None else "a number"
            yield name, self._given[name], room, f"{wanted}, and leave some of the base's support"

    @property
    def support(self) -> Support:
        base = self.base.support
        low, high = self.low, self.high
        if base.is_discrete:
            low = low if low is None else ops.ceil(low)
            high = high if high is None else ops.floor(high)
        low = base.low if low is None else ops.clip(low, min=base.low)
        high = base.high if high is None else ops.clip(high, max=base.high)
        return Integers(low, high) if base.is_discrete else _Within(base, low, high)

    def _masses(self) -> list[Tensor]:
        return [patch(self.support.excludes(x), math.nan, x) for x in self.base._masses()]

    def _censoring(self) -> tuple[Tensor, ...]:
        return self.base._censoring()

    def _balanced(self) -> Distribution:
        return self  # What the bounds leave depends on all of the base's shape.

    def _start(self) -> Tensor | None:
        """A value up to which the base's mass is cut off. A mass at `low` itself is kept."""
        low = self.low
        if low is None or not self.base._has_masses:
            return low
        return ops.ceil(low) - 1 if self.base.support.is_discrete else ops.nextafter(low, -math.inf)

    def _log_mass(self, a: Tensor | None, b: Tensor | None) -> Tensor:
        """The base's log probability of (a, b]."""
        base = self.base._as_drawn()
        if a is None:
            return ops.zeros(()) if b is None else base.log_cdf(b)
        if b is None:
            return base.log_sf(a)
        return base._log_between(a, b)

    def _log_total(self) -> Tensor:
        return self._log_mass(self._start(), self.high)

    def _log_cut_off(self) -> tuple[TensorLike, TensorLike]:
        start, total, (below, above) = self._start(), self._log_total(), self.base._log_cut_off()
        if start is not None:
            below = ops.logaddexp(below, self.base.log_cdf(start))
        if self.high is not None:
            above = ops.logaddexp(above, self.base.log_sf(self.high))
        return below - total, above - total

    def _log_prob(self, x: Tensor) -> Tensor:
        return self._censor(x, self.base._as_drawn().log_prob(x) - self._log_total())

    def _level(self, x: Tensor) -> Level:
        total = self._log_total()
        below, above = self._log_mass(self._start(), x), self._log_mass(x, self.high)
        return Level.of_logs(below - total, above - total)

    def _quantile(self, level: Level) -> Tensor:
        start, total = self._start(), self._log_total()
        log_p, log_q = level.log_p + total, level.log_q + total
        if start is not None:
            log_p = ops.logaddexp(self.base.log_cdf(start), log_p)
        if self.high is not None:
            log_q = ops.logaddexp(self.base.log_sf(self.high), log_q)
        x, support = self.base._at(Level.of_logs(log_p, log_q)), self.support
        if not support.is_discrete and support.low is not None and support.high is not None:
            sliver = total - ops.minimum(log_p, log_q) < math.log(_SLIVER)
            share = self.base._expand(self.batch_shape)._components()[0][0]
            if isinstance(share, Tensor):  # It may be a mixture's valley.
                x = patch(sliver, lambda: Univariate._quantile(self, level), x)
            x = patch(sliver, lambda: self._across_sliver(level, total, x), x)
        return overwrite(x, ops.clip(x, support.low, support.high))

    def _across_sliver(self, level: Level, total: Tensor, otherwise: Tensor) -> Tensor:
        """The quantile of a straight density, where the base's levels are too alike to give it."""
        low, high = self.support.ends
        a, b = (self.base._as_drawn().log_prob(x) for x in (low, high))
        flat = abs(a - b) + abs((a + b) / 2 + ops.log(high - low) - total) < 2 * _SLIVER
        share = level.p * (1 + level.q * (b - a) / 2)
        return ops.where(flat, low + (high - low) * share, otherwise)

    def _components(self) -> list[tuple[TensorLike, Any]]:
        # The bounds may leave nothing of a component, which is no fault.
        options = {"_checked": True, "_valid": None}
        laws = [(w, self._replace(base=law, **options)) for w, law in self.base._components()]
        if not isinstance(laws[0][0], Tensor):  # The base is no mixture.
            return laws
        total = self._log_total()
        return [(ops.chain(w, ops.exp(law._log_total() - total)), law) for w, law in laws]

    def _spans(self) -> list[tuple[Any, ...]]:
        (low, high), spans = self.support.ends, self.base._spans()
        total, found = ops.exp(self._log_total()) if spans[1:] else 1, []
        for w, a, b in spans:
            kept = ops.where((ops.maximum(a, b) < low) | (ops.minimum(a, b) > high), math.nan, 1)
            found.append((w / total, kept * ops.clip(a, low, high), kept * ops.clip(b, low, high)))
        return found

    def _average(self, statistic: Callable[[Truncated], Tensor]) -> Tensor:
        """Over the components. Each has its own tails, and quantiles that cross no valley."""
        batch = self.batch_shape
        terms = [ops.chain(w, statistic(law)) for w, law in self._expand(batch)._components()]
        first, *rest = (ops.sum(x, axis=tuple(range(x.ndim - len(batch)))) for x in terms)
        return sum(rest, first)

    def _moment(self, statistic: str, function: Callable[[Tensor], Tensor]) -> Tensor:
        """The mean of `function`, unless a tail is left whole that is too heavy for `statistic`."""
        low, high = (ops.astype(x, float64) for x in self.support.ends)
        whole, base = ops.isinf(low) | ops.isinf(high), self.base._replace(allow_nan_stats=True)
        heavy = patch(whole, lambda: whole & ~ops.isfinite(getattr(base, statistic)()), whole)
        heavy = patch(heavy, lambda: ~ops.isnan(self._log_total()), heavy)  # Not merely invalid.
        if statistic == "mean" and (value := mean_between(self)) is not None:
            value = overwrite(value, ops.clip(value, low, high))
        else:
            value = expect(self, function)
        return patch(heavy, lambda: ops.stop_gradient(function(low) + function(high)), value)

    def _mean(self) -> Tensor:
        mean = self._average(lambda law: law._moment("mean", lambda x: x))
        return self._defined(mean == mean, mean, "mean is undefined, as its base's is")

    def _variance(self) -> Tensor:
        mean = self._mean()
        variance = self._average(lambda law: law._moment("variance", lambda x: (x - mean) ** 2))
        return self._defined(ops.isfinite(mean), variance, "variance is undefined without a mean")

    def _mode(self) -> Tensor:
        if isinstance(self.base, Categorical):  # The only family whose mode is not its only peak.
            raise self._lacks("mode")
        # A base with no mode is highest at an end, and one that was truncated may be so too.
        low, high = (ops.astype(x, float64) for x in self.support.ends)
        base = self.base._as_drawn()._replace(allow_nan_stats=True)
        peak = ops.clip(base.mode(), low, high)
        top, first, last = (base.log_prob(x) for x in (peak, low, high))
        best = ops.maximum(first, last)
        mode = ops.where(top >= best, peak, ops.where(first > last, low, high))
        ok = (top >= best) | (ops.isfinite(best) & (first != last))
        return self._defined(ok, mode, "mode is undefined, as the density has no one finite peak")

    def _entropy(self) -> Tensor:
        density = self._as_drawn().log_prob
        return -self._average(lambda law: expect(law, lambda x: density(law._nearest(x))))

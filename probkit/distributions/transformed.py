"""The image of a distribution under a bijector."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Unpack

from probkit.core import ops, random, tree
from probkit.core.dtypes import Shape
from probkit.core.ops.arithmetic import overwrite
from probkit.core.random import Seed
from probkit.core.tensor import Tensor, TensorLike, as_tensor
from probkit.distributions.bijectors import Affine, Bijector, Chain, Linear
from probkit.distributions.bijectors.base import floating
from probkit.distributions.distribution import Distribution, Options, checked_distribution
from probkit.distributions.numerics import all_last, patch, spread
from probkit.distributions.parametrised import Requirement
from probkit.distributions.quantiles import Level
from probkit.distributions.supports import RealInterval, Support
from probkit.distributions.univariate import Univariate


class _Image(Support):
    """The image of a support."""

    is_fixed = False

    def __init__(self, law: Transformed) -> None:
        base, bijector = law.base.support, law.bijector
        self._base, self._map, self._inverse = base, bijector, law._inverse
        self.event_ndims = base.event_ndims + bijector.event_ndims - bijector.input_ndims
        if not self.event_ndims:
            a, b = (bijector.forward(ops.astype(x, "float64")) for x in base.ends)
            self.low, self.high = ops.minimum(a, b), ops.maximum(a, b)

    def __str__(self) -> str:
        return f"the image under {self._map} of what is {self._base}"

    def contains(self, x: TensorLike) -> Tensor:
        inside = self._base.contains(self._inverse(x))
        return inside & all_last(self._map._reaches(x), self.event_ndims - self._map.event_ndims)

    def _free(self, shape: Shape) -> Tensor | None:
        shape = self._map.inverse_shape(shape)
        return self._map._free(shape, self._base._free(shape))

    def nearest(self, x: Tensor) -> Tensor:
        return x if self.event_ndims else RealInterval(self.low, self.high, closed=False).nearest(x)

    @property
    def bijector(self) -> Bijector:
        return Chain([self._map, self._base.bijector])


class Transformed(Univariate):
    """The law of `bijector.forward(u)`, where `u` is a draw from the continuous `base`.

    `bijector` may also be a support, which stands for its bijector, or a list for a `Chain`.
    Moments and entropy are known only for `Affine` and `Linear`.

    >>> dist = pk.distributions
    >>> dist.Transformed(dist.Normal(), dist.bijectors.Exp()).cdf(1.0)
    Tensor(0.5)
    """

    base: Any
    bijector: Bijector

    def __init__(
        self,
        base: Distribution,
        bijector: Bijector | Support | list[Bijector],
        **options: Unpack[Options],
    ) -> None:
        if isinstance(bijector, Support):
            bijector = bijector.bijector
        elif isinstance(bijector, list | tuple):
            bijector = Chain(bijector)
        if not isinstance(bijector, Bijector):
            raise TypeError(
                f"Transformed needs a Bijector, such as bijectors.Exp(), not {bijector!r}"
            )
        if checked_distribution(self, base).support.is_discrete:
            raise ValueError(f"Transformed needs a continuous base, not {type(base).__name__}")
        if len(base.event_shape) < bijector.input_ndims:
            raise ValueError(
                f"Transformed: {type(bijector).__name__} takes {bijector.input_ndims} event axes, "
                f"but the base has event shape {base.event_shape}; wrap the base in Independent"
            )
        super().__init__({"base": base, "bijector": bijector}, **options)

    @property
    def _extra(self) -> int:
        """The number of event axes along which the bijector acts separately."""
        return len(self.base.event_shape) - self.bijector.input_ndims

    def _split_shape(self, name: str, part: Any) -> tuple[Shape, Shape]:
        shape = part.batch_shape
        if name == "base" or not self._extra:
            return shape, ()
        event = self.base.event_shape[: self._extra]
        if ops.broadcast_shapes(shape[-self._extra :], event, name="Transformed") != event:
            raise ValueError(f"Transformed: the bijector's shape {shape} exceeds the event {event}")
        return shape[: -self._extra], event

    def _relations(self) -> Iterator[Requirement]:
        pending: list[Any] = [self.bijector]
        while pending:
            part = pending.pop()
            pending += part._nested()
            valid = part._map_own(as_tensor)._validity()
            if valid is not None:
                valid = all_last(valid, min(self._extra, valid.ndim))
                yield "bijector", valid, valid, "valid"

    def _bounds(self) -> tuple[str, ...]:
        return () if self.base.support.needs_no_check else ("bijector",)

    @property
    def event_shape(self) -> Shape:
        return self.bijector.forward_shape(self.base.event_shape)

    @property
    def support(self) -> Support:
        return _Image(self)

    def _masses(self) -> list[Tensor]:
        elementwise = not self.bijector.input_ndims
        return [self.bijector.forward(u) for u in self.base._masses() if elementwise]

    def _censoring(self) -> tuple[Tensor, ...]:
        masks = () if self.bijector.input_ndims else self.base._censoring()
        return tuple(ops.where(self._increases(), a, b) for a, b in zip(masks, masks[::-1]))

    def _inverse(self, x: TensorLike) -> Tensor:
        """The base's value for `x`, which rounding has not moved onto, off or past a mass.

        Nor has it moved off an end of the support, or out of it.
        """
        u, x, base = self.bijector.inverse(x), floating(x), self.base.support.elements
        if not self.bijector.input_ndims and not (base.low is None and base.high is None):
            low, high = (ops.astype(end, "float64") for end in base.ends)
            dtype = self._precision or x.dtype
            a, b = (ops.astype(self.bijector.forward(end), dtype) for end in (low, high))
            inside = ops.where((x < a) == (x < b), u, ops.clip(u, low, high))
            inside = ops.where(x == a, low, ops.where(x == b, high, inside))
            u = overwrite(u, ops.astype(inside, u.dtype))
        for mass, image in zip(self.base._masses(), self._masses()):
            gap = x - ops.astype(image, x.dtype)
            side = ops.sign(ops.where(self.bijector._increases(mass), gap, -gap))
            beside = ops.nextafter(mass, mass + ops.chain(side, math.inf))
            u = ops.where((u - mass) * side <= 0, ops.astype(beside, u.dtype), u)
        return u

    def _log_prob(self, x: Tensor) -> Tensor:
        u = self._inverse(x)
        density = self.base.log_prob(u)
        if self.bijector.input_ndims and (self.base._masses() or self.base._censoring()):
            raise self._lacks("log_prob", " if its map mixes censored elements, or point masses")
        scored = ~self.base._is_chance(u)
        if self.base.support.allows_missing and self.bijector.input_ndims:
            # A map that mixes elements spreads a gap, and would hide the values beside it.
            density = patch(~all_last(x == x, len(self.event_shape)), math.nan, density)
        elif self.base.support.allows_missing:
            scored = scored & (x == x)
        volume = self._log_volume(u, scored)
        return patch(density == -math.inf, -math.inf, density - volume)

    def _log_volume(self, u: Tensor, density: Tensor) -> Tensor:
        """The log Jacobian, over the free elements that are scored by a `density`."""
        event = self.base.event_shape
        free = self.base.support._free(event) if event else None
        return self.bijector._log_volume(u, len(event), density if free is None else density & free)

    def _excludes(self, x: Tensor) -> Tensor:
        reached = all_last(self.bijector._reaches(x), self._extra)
        return ~reached & all_last(x == x, len(self.event_shape))

    def _increases(self) -> Tensor:
        return self.bijector._increases(self.base.support.bijector.forward(ops.zeros(())))

    def _either_tail(self, x: Tensor, same: str, other: str) -> Tensor:
        """The base's `same` tail, or where the map falls its `other`, whose end is then open."""
        u = self._inverse(x)
        before = ops.nextafter(u, -math.inf) if self.base._has_masses else u
        mirrored = lambda: getattr(self.base, other)(before)
        return patch(~self._increases(), mirrored, getattr(self.base, same)(u))

    def _log_cdf(self, x: Tensor) -> Tensor:
        return self._either_tail(x, "log_cdf", "log_sf")

    def _log_sf(self, x: Tensor) -> Tensor:
        return self._either_tail(x, "log_sf", "log_cdf")

    def _log_between(self, a: Tensor, b: Tensor) -> Tensor:
        if self.base._has_masses:
            return super()._log_between(a, b)
        u, v = (self._inverse(ops.clip(x, *self.support.ends)) for x in (a, ops.maximum(a, b)))
        rises = self._increases()
        return self.base._log_between(ops.where(rises, u, v), ops.where(rises, v, u))

    def _quantile(self, level: Level) -> Tensor:
        return self.bijector.forward(self.base._at(level.flipped(~self._increases())))

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        return self.bijector.forward(self.base._expand(self.batch_shape).sample(shape, seed=seed))

    def _components(self) -> list[tuple[TensorLike, Any]]:
        return [(w, self._replace(base=law)) for w, law in self.base._components()]

    def _spans(self) -> list[tuple[Any, ...]]:
        return [(w, *map(self.bijector.forward, ends)) for w, *ends in self.base._spans()]

    def _affine(self, statistic: str) -> Distribution:
        """The base, whose statistic carries over only if the map is affine."""
        if not isinstance(self.bijector, Affine | Linear):
            raise self._lacks(statistic, " in closed form; estimate it from draws")
        return self._part(self.base)

    def _mean(self) -> Tensor:
        return self.bijector.forward(self._affine("mean").mean())

    def _mode(self) -> Tensor:
        return self.bijector.forward(self._affine("mode").mode())

    def _variance(self) -> Tensor:
        base = self._affine("variance")
        if isinstance(self.bijector, Linear):
            return super()._variance()
        return base.variance() * self.bijector.scale**2

    def _covariance(self) -> Tensor:
        if len(self.event_shape) != 1:
            return super()._covariance()
        covariance = self._affine("covariance").covariance()
        if isinstance(self.bijector, Linear):
            return self.bijector.matrix @ covariance @ self.bijector.matrix.mT
        scale = spread(self.bijector.scale, self.event_shape)
        return covariance * scale[..., :, None] * scale[..., None, :]

    def _entropy(self) -> Tensor:
        anywhere = ops.zeros(self.base.event_shape, device=self._device)
        entropy = self._affine("entropy").entropy()
        return entropy + self._log_volume(anywhere, as_tensor(True))

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        if tree.leaves(self.bijector) and not self._bounds():
            return super()._fisher_sqrt(seed, draws)
        # A fixed map neither adds information nor loses any.
        return {"base": self.base._expand(self.batch_shape).fisher_sqrt(seed=seed, draws=draws)}

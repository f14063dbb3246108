"""Finite mixtures."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Unpack

import numpy as np

from probkit.core import ops, random, tree
from probkit.core.dtypes import Shape
from probkit.core.tensor import Tensor, TensorLike, as_tensor
from probkit.distributions import quantiles
from probkit.distributions.bijectors import Bijector
from probkit.distributions.categorical import Categorical
from probkit.distributions.distribution import Distribution, Options, checked_distribution
from probkit.distributions.numerics import all_last, append_axes, patch, spread
from probkit.distributions.supports import RealInterval, Support, simplex
from probkit.distributions.univariate import Univariate

_UNLIKE = (
    "a Mixture's components, or a chain's states, are censored differently, so a value is neither "
    "a bound nor exact; give them one mask, or put Censored around the Mixture"
)


class Mixture(Univariate):
    """A draw from one of k `components`, chosen by `weights`.

    `weights` is probabilities shaped (*batch, k), or a `Categorical`. `components` is a list of k
    distributions, or one distribution whose last batch axis has length k. They share an event
    shape, and are all discrete or all continuous.

    >>> dist = pk.distributions
    >>> dist.Mixture([0.25, 0.75], dist.Normal([0, 4], 1)).mean()
    Tensor(3.)
    """

    constraints: ClassVar = {"weights": simplex}
    weights: Any
    components: Any

    _single_precision = ("log_prob",)

    def __init__(
        self,
        weights: TensorLike | Categorical,
        components: Distribution | Sequence[Distribution],
        **options: Unpack[Options],
    ) -> None:
        parts = tuple(components) if isinstance(components, list | tuple) else None
        if parts == ():
            raise ValueError("Mixture needs at least one component")
        for part in parts or (components,):
            checked_distribution(self, part, "components")
        super().__init__({"weights": weights, "components": parts or components}, **options)

    def _accept(self, name: str, value: Any) -> Any:
        return value if isinstance(value, Categorical) else super()._accept(name, value)

    def _event_ndims(self, name: str) -> int:
        return int(
            not (isinstance(self.weights, Categorical) if name == "weights" else self._listed)
        )

    def _check_shapes(self) -> None:
        # Weights along the wrong axis seldom broadcast, so they are counted before that is tried.
        counts = (len(self.components),) if self._listed else self.components.batch_shape[-1:]
        shape = (self._count,) if isinstance(self.weights, Categorical) else self.weights.shape
        if counts and shape and shape[-1:] != counts:
            cure = "; they go along the last axis, as in pk.stack([p, 1 - p], axis=-1)"
            raise ValueError(
                f"Mixture: there are {shape[-1]} weights, but {counts[0]} components"
                + (cure if shape[:1] == counts else "")
            )
        super()._check_shapes()
        if len({(part.event_shape, part.support.is_discrete) for part in self._parts()}) > 1:
            raise ValueError(
                "Mixture: components must share an event shape, and be all discrete or all "
                f"continuous, but are {', '.join(map(repr, self._parts()))}"
            )

    @property
    def _listed(self) -> bool:
        return isinstance(self.components, tuple)

    @property
    def _count(self) -> int:
        return (
            self.weights._size if isinstance(self.weights, Categorical) else self.weights.shape[-1]
        )

    def _parts(self) -> tuple[Distribution, ...]:
        return self.components if self._listed else (self.components,)

    @property
    def event_shape(self) -> Shape:
        return self._parts()[0].event_shape

    @property
    def support(self) -> Support:
        first, *others = (part.support for part in self._parts())
        return first if first.is_fixed and all(x == first for x in others) else _Union(self)

    def _masses(self) -> list[Tensor]:
        masses, ndims = [x for part in self._parts() for x in part._masses()], len(self.event_shape)
        if self._listed:
            return masses
        return [
            y for x in masses for y in (ops.unstack(x, axis=-1 - ndims) if x.ndim > ndims else [x])
        ]

    def _censoring(self) -> tuple[Tensor, ...]:
        masks, ndims = [part._censoring() for part in self._parts()], len(self.event_shape)
        found = []
        for side in range(2 * any(masks)):
            entries = [x[side] if x else as_tensor(False) for x in masks]
            entries = [spread(x, (1,) * (ndims + (not self._listed))) for x in entries]
            found.append(self._fold(operator.or_, ops.any, entries, ndims))
            alike = found[-1] == self._fold(operator.and_, ops.all, entries, ndims)
            ops.check(alike, ValueError, _UNLIKE)
        return tuple(found)

    # A quantity for each component is a list. Listed components have an entry each, which keeps
    # them in one loop over the values. Batched ones share one entry, and an axis before the event.

    def _aligned(self, x: Tensor, event_ndims: int) -> Tensor:
        """`x`, ready to broadcast against an entry."""
        return x if self._listed else ops.expand_dims(x, axis=-1 - event_ndims)

    def _entries(self, x: Tensor) -> Sequence[Tensor]:
        """The entries for a tensor whose last axis runs over the components."""
        return ops.unstack(x, axis=-1) if self._listed else [x]

    def _fold(self, pair: Any, along: Any, entries: Sequence[Tensor], ndims: int = 0) -> Tensor:
        """A reduction over the components."""
        return functools.reduce(pair, entries) if self._listed else along(entries[0], -1 - ndims)

    def _shares(self) -> Tensor:
        if not isinstance(self.weights, Categorical):
            return self.weights / ops.sum(self.weights, axis=-1, keepdims=True)
        choice = self.weights._read("log_prob", self.dtype)
        return choice._finish(choice._chances()[0], self.dtype, 1)

    def _average(self, entries: Sequence[Tensor], ndims: int) -> Tensor:
        shares = self._entries(self._shares())
        terms = [ops.chain(append_axes(w, ndims), x) for w, x in zip(shares, entries)]
        return self._fold(operator.add, ops.sum, terms, ndims)

    def _beside_masses(self, value: Tensor, logs: list[Tensor]) -> list[Tensor]:
        """The components' log densities, which count for nothing where another has a mass."""
        ndims = len(self.event_shape)
        x, at_mass = (self._aligned(y, ndims) for y in (value, self._at_mass(value)))
        alike = [all_last(~at_mass | part._is_chance(x), ndims) for part in self._parts()]
        return [patch(~same, -math.inf, a) for same, a in zip(alike, logs)]

    def _log_average(self, method: str, value: Tensor, *more: Tensor) -> Tensor:
        ndims = len(self.event_shape)
        x, *others = (self._aligned(y, ndims) for y in (value, *more))
        logs = [getattr(part, method)(x, *others) for part in self._parts()]
        if method == "log_prob" and self._masses():
            logs = self._beside_masses(value, logs)
        if isinstance(self.weights, Categorical):  # Its shares may be too small for a float.
            choice = self.weights._read("log_prob", x.dtype)
            shares = self._entries(choice._finish(choice._chances()[1], x.dtype, 1))
            logs, shares = [a + b for a, b in zip(logs, shares)], [as_tensor(1.0)] * len(logs)
        else:
            shares = self._entries(self._shares())
        possible = [ops.where(w == 0, -math.inf, a) for w, a in zip(shares, logs)]
        largest = float(np.finfo(x.dtype).max)
        peak = self._fold(ops.maximum, ops.max, ops.stop_gradient(possible))
        peak = ops.clip(peak, -largest, largest)
        terms = [ops.chain(w, ops.exp(a - self._aligned(peak, 0))) for w, a in zip(shares, logs)]
        return peak + ops.log(self._fold(operator.add, ops.sum, terms))

    def _log_prob(self, x: Tensor) -> Tensor:
        return self._log_average("log_prob", x)

    def _excludes(self, x: Tensor) -> None:
        return None

    def _level(self, x: Tensor) -> quantiles.Level:
        return quantiles.Level.of_logs(*(self._log_average(m, x) for m in ("log_cdf", "log_sf")))

    def _log_between(self, a: Tensor, b: Tensor) -> Tensor:
        return self._log_average("_log_between", a, b)  # In a valley, its own tails would cancel.

    def _quantile(self, level: quantiles.Level) -> Tensor:
        x = super()._quantile(level)
        for mass in self._masses():  # Root-finding only comes near a jump.
            before, after = self.cdf(ops.nextafter(mass, -math.inf)), self.cdf(mass)
            x = ops.where((before < level.p) & (level.p <= after), mass, x)
        return x

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        batch, ndims, shares = self.batch_shape, len(self.event_shape), self._shares()
        index = random.categorical(shape, spread(shares, (*batch, 1)), seed=seed)
        chosen = self._entries(ops.arange(self._count, device=index.device) == index[..., None])
        whole = batch if self._listed else (*batch, self._count)
        draws = [part._expand(whole).sample(shape, seed=seed) for part in self._parts()]
        terms = [ops.where(append_axes(c, ndims), x, 0) for c, x in zip(chosen, draws)]
        x = self._fold(operator.add, ops.sum, terms, ndims)
        if self.support.is_discrete:
            return x
        # The choice has no derivative, so a scalar moves as the quantile at its level would.
        if ndims:
            return x + quantiles.no_derivative(shares, as_tensor(True))
        return quantiles.minding_gaps(self, patch(self._at_mass(x), x, quantiles.implicit(self, x)))

    def _components(self) -> list[tuple[TensorLike, Any]]:
        entries: Any = list(zip(self._entries(self._shares()), self._parts()))
        if not self._listed:
            entries = tree.map(lambda x: ops.moveaxis(x, len(self.batch_shape), 0), entries)
        return [(share * w, law) for share, part in entries for w, law in part._components()]

    def _statistics(self, name: str) -> list[Tensor]:
        return [getattr(self._part(part), name)() for part in self._parts()]

    def _mean(self) -> Tensor:
        return self._average(self._statistics("mean"), len(self.event_shape))

    def _gaps(self) -> list[Tensor]:
        centre = self._aligned(self._mean(), len(self.event_shape))
        return [mean - centre for mean in self._statistics("mean")]

    def _variance(self) -> Tensor:
        terms = [v + gap * gap for v, gap in zip(self._statistics("variance"), self._gaps())]
        return self._average(terms, len(self.event_shape))

    def _covariance(self) -> Tensor:
        if len(self.event_shape) != 1:
            return super()._covariance()
        pairs = zip(self._statistics("covariance"), self._gaps())
        return self._average([c + gap[..., :, None] * gap[..., None, :] for c, gap in pairs], 2)


class _Union(Support):
    """What any component of a mixture can give."""

    is_fixed = False

    def __init__(self, mixture: Mixture) -> None:
        self._mixture, self._parts = mixture, [part.support for part in mixture._parts()]
        first = self._parts[0]
        self.event_ndims, self.is_discrete = first.event_ndims, first.is_discrete
        self.low = self._outermost([x.low for x in self._parts], ops.minimum, ops.min)
        self.high = self._outermost([x.high for x in self._parts], ops.maximum, ops.max)

    def _outermost(self, bounds: list[Any], pair: Callable[..., Any], along: Any) -> Any:
        if any(x is None for x in bounds):
            return None
        entries = tree.map(as_tensor, bounds)
        shared = not self._mixture._listed and not entries[0].shape
        return entries[0] if shared else self._mixture._fold(pair, along, entries)

    def __str__(self) -> str:
        return " or ".join(dict.fromkeys(map(str, self._parts)))

    def contains(self, x: TensorLike) -> Tensor:
        x = self._mixture._aligned(as_tensor(x), self.event_ndims)
        return self._mixture._fold(operator.or_, ops.any, [s.contains(x) for s in self._parts])

    def _free(self, shape: Shape) -> Tensor | None:
        return self._parts[0]._free(shape)

    def nearest(self, x: Tensor) -> Tensor:
        return x if self.event_ndims else RealInterval(self.low, self.high, closed=False).nearest(x)

    @property
    def bijector(self) -> Bijector:
        if self.is_discrete:
            return super().bijector
        if not self.event_ndims:
            return RealInterval(self.low, self.high).bijector
        if all(x.is_fixed and str(x) == str(self._parts[0]) for x in self._parts):
            return self._parts[0].bijector
        return super().bijector

"""Observations of which some are only bounds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar, Self, Unpack

import numpy as np

from probkit.core import ops, random
from probkit.core.dtypes import Shape
from probkit.core.random import Seed
from probkit.core.tensor import Tensor, TensorLike
from probkit.distributions.bijectors import Bijector
from probkit.distributions.distribution import Distribution, Options, checked_distribution
from probkit.distributions.numerics import patch
from probkit.distributions.parametrised import Requirement
from probkit.distributions.quantiles import Level
from probkit.distributions.supports import Support, binary
from probkit.distributions.univariate import Univariate


class _Bounded(Support):
    """A support, or where a value is censored, any bound that leaves some of it."""

    is_fixed = False

    def __init__(self, base: Support, left: Tensor, right: Tensor) -> None:
        self._base, self._left, self._right = base, left, right
        self.low, self.high, self.is_discrete = base.low, base.high, base.is_discrete

    def __str__(self) -> str:
        return f"{self._base}, or if censored a bound on such a value"

    def contains(self, x: TensorLike) -> Tensor:
        inside, finite = self._base.contains(x), ops.isfinite(x)
        above_low = finite if self.low is None else finite & ops.greater(x, self.low)
        below_high = finite if self.high is None else finite & ops.less(x, self.high)
        return inside | (self._left & above_low) | (self._right & below_high)

    def nearest(self, x: Tensor) -> Tensor:
        return self._base.nearest(x)

    @property
    def bijector(self) -> Bijector:
        return self._base.bijector


class Censored(Univariate):
    """The likelihood of draws from `base` that were not all seen exactly.

    Where the mask `right` is true the draw is only known to exceed the value, and `log_prob` is
    the base's `log_sf`. Where `left` is true the draw is at most the value, and it is `log_cdf`.
    Draws, moments, the cdf and quantiles are the base's: those of the quantity before censoring.

    >>> dist = pk.distributions
    >>> dist.Censored(dist.Exponential(1), right=[False, True]).log_prob([2.0, 3.0])
    Tensor([-2., -3.])
    """

    constraints: ClassVar = {"left": binary, "right": binary}
    base: Univariate

    def __init__(
        self,
        base: Univariate,
        *,
        left: TensorLike = None,
        right: TensorLike = None,
        **options: Unpack[Options],
    ) -> None:
        checked_distribution(self, base, scalar=True)
        masks = {name: x for name, x in (("left", left), ("right", right)) if x is not None}
        super().__init__({"base": base, **masks}, **options)

    def _mask(self, name: str) -> Tensor:
        return ops.astype(self._given.get(name, False), bool)

    def _relations(self) -> Iterator[Requirement]:
        if "left" in self._given and "right" in self._given:
            one = ~(self._mask("left") & self._mask("right"))
            yield "left", self.left, one, "false where right is true"

    @property
    def support(self) -> Support:
        return _Bounded(self.base.support, self._mask("left"), self._mask("right"))

    def _masses(self) -> list[Tensor]:
        return self.base._masses()

    def _censoring(self) -> tuple[Tensor, ...]:
        left, right = self._mask("left"), self._mask("right")
        inner = self.base._censoring() or (False, False)
        return left | (~right & inner[0]), right | (~left & inner[1])

    def _as_drawn(self) -> Self:
        return super()._as_drawn()._map_own(ops.zeros_like)

    def _uncensored(self, joined: int = 0) -> Distribution:
        base: Any = self.base._uncensored(joined)
        if not joined or base.batch_shape[-joined:] == (kept := self.batch_shape[-joined:]):
            return base
        return Censored(base, right=np.zeros(kept, bool))  # Only the masks had those axes.

    def _log_prob(self, x: Tensor) -> Tensor:
        result = patch(self._mask("left"), lambda: self.base.log_cdf(x), self.base.log_prob(x))
        return patch(self._mask("right"), lambda: self.base.log_sf(x), result)

    def _excludes(self, x: Tensor) -> None:
        return None

    def _log_cdf(self, x: Tensor) -> Tensor:
        return self.base.log_cdf(x)

    def _log_sf(self, x: Tensor) -> Tensor:
        return self.base.log_sf(x)

    def _quantile(self, level: Level) -> Tensor:
        return self.base._at(level)

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        return self.base._expand(self.batch_shape).sample(shape, seed=seed)

    def _components(self) -> list[tuple[TensorLike, Any]]:
        return self.base._components()

    def _mean(self) -> Tensor:
        return self._part(self.base).mean()

    def _variance(self) -> Tensor:
        return self._part(self.base).variance()

    def _mode(self) -> Tensor:
        return self._part(self.base).mode()

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        raise ValueError(
            "Censored has no Fisher information, because its masks do not say how values come to "
            "be censored; use the observed information or the empirical Fisher instead"
        )

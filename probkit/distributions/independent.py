"""A batch of distributions taken as one."""

from __future__ import annotations

import math
import operator
from typing import Any, Unpack

from probkit.core import ops, random, tree
from probkit.core.dtypes import Shape
from probkit.core.random import Seed
from probkit.core.tensor import Tensor
from probkit.distributions.distribution import Distribution, Options, checked_distribution
from probkit.distributions.numerics import append_axes, identity, sum_last
from probkit.distributions.supports import ProductSupport, Support


class Independent(Distribution):
    """`base`, with the last `ndims` axes of its batch joined to the event.

    >>> d = pk.distributions.Independent(pk.distributions.Normal(np.zeros((5, 3))), 1)
    >>> d.batch_shape, d.event_shape
    ((5,), (3,))
    """

    base: Distribution

    _settings = ("ndims",)
    _single_precision = ("log_prob", "fisher_sqrt")

    def __init__(self, base: Distribution, ndims: int = 1, **options: Unpack[Options]) -> None:
        self.ndims, batch = operator.index(ndims), checked_distribution(self, base).batch_shape
        if not 0 <= self.ndims <= len(batch):
            raise ValueError(f"Independent: ndims is {ndims}, but the batch shape is {batch}")
        super().__init__({"base": base}, **options)

    def _event_ndims(self, name: str) -> int:
        return self.ndims

    def _joined(self) -> Shape:
        return self._split_shape("base", self.base)[1]

    @property
    def event_shape(self) -> Shape:
        return self._joined() + self.base.event_shape

    @property
    def support(self) -> Support:
        return ProductSupport(self.base.support, self.ndims) if self.ndims else self.base.support

    def _masses(self) -> list[Tensor]:
        return self.base._masses()

    def _censoring(self) -> tuple[Tensor, ...]:
        return self.base._censoring()

    def _log_prob(self, x: Tensor) -> Tensor:
        return sum_last(self.base.log_prob(x), self.ndims)

    def _excludes(self, x: Tensor) -> None:
        return None

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        return self.base.sample(shape, seed=seed)

    def _mean(self) -> Tensor:
        return self._part(self.base).mean()

    def _variance(self) -> Tensor:
        return self._part(self.base).variance()

    def _stddev(self) -> Tensor:
        return self._part(self.base).stddev()

    def _mode(self) -> Tensor:
        return self._part(self.base).mode()

    def _entropy(self) -> Tensor:
        return sum_last(self.base.entropy(), self.ndims)

    def _covariance(self) -> Tensor:
        base, count = self._part(self.base), math.prod(self._joined())
        size = math.prod(base.event_shape)
        blocks = base.covariance() if base.event_shape else base.variance()
        blocks = ops.reshape(blocks, (*self.batch_shape, count, size, 1, size))
        same = identity(count, blocks)[:, None, :, None] > 0
        return ops.reshape(ops.where(same, blocks, 0), self.batch_shape + self.event_shape * 2)

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        """Each joined member gets rows of its own, since their scores are uncorrelated."""
        joined, cut = self._joined(), len(self.batch_shape)
        count = math.prod(joined)

        def separate(root: Tensor) -> Tensor:
            own = ops.reshape(identity(count, root), (count, 1, *(1,) * cut, *joined)) > 0
            rows = ops.where(append_axes(own, root.ndim + 1 - own.ndim), root, 0)
            return ops.reshape(rows, (count * len(root), *root.shape[1:]))

        return {"base": tree.map(separate, self.base.fisher_sqrt(seed=seed, draws=draws))}

"""Where each unknown lies in one flat vector, and the names under which results are reported."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.dtypes import Shape
from probkit.core.ops.shaping import slice_p
from probkit.core.tensor import Tensor


@dataclass(frozen=True)
class Quantity:
    """Something reported: a "param", a "latent" or a "derived" value.

    `levels` label its first axis, if it was declared with `by=`. `support_given` marks a derived
    value that was declared with `support=`.
    """

    name: str
    kind: str
    shape: Shape
    levels: tuple[Any, ...] | None = None
    support_given: bool = field(default=False, repr=False)  # Checkpoints know a model by its repr.

    @property
    def size(self) -> int:
        """How many entries it has."""
        return math.prod(self.shape)

    @property
    def labels(self) -> list[str]:
        """A name for each entry, in C order: `scale`, `beta[0]`, `effect[north, 1]`."""
        if not self.shape:
            return [self.name]
        axes: list[Any] = [range(length) for length in self.shape]
        axes[0] = self.levels or axes[0]
        return [f"{self.name}[{', '.join(map(str, at))}]" for at in itertools.product(*axes)]


@dataclass(frozen=True)
class Unknown:
    """A site's value has `shape`. It comes from `free_shape` real numbers, at `start` onwards."""

    name: str
    shape: Shape
    free_shape: Shape
    start: int
    latent: bool
    by: str | None
    reported: tuple[str, ...]  # The names of the quantities that show it.

    @property
    def span(self) -> slice:
        """Its part of the flat vector."""
        return slice(self.start, self.start + math.prod(self.free_shape))

    def part_of(self, vector: Tensor) -> Tensor:
        """Its real numbers in a flat vector, shaped `free_shape`."""
        size = math.prod(self.free_shape)
        if size < len(vector):  # Without parsing an index, since every replay starts with these.
            vector = slice_p(vector, start=(self.start,), step=(1,), shape=(size,))
        return ops.reshape(vector, self.free_shape)


@dataclass(frozen=True)
class Layout:
    """A model's unknowns, in the order declared, and the quantities that it reports."""

    unknowns: dict[str, Unknown]
    quantities: tuple[Quantity, ...]

    @property
    def size(self) -> int:
        """The length of the flat, unconstrained vector."""
        return max((unknown.span.stop for unknown in self.unknowns.values()), default=0)

    @property
    def latent(self) -> np.ndarray:
        """Which coordinates belong to random effects."""
        mask = np.zeros(self.size, bool)
        for unknown in self.unknowns.values():
            mask[unknown.span] = unknown.latent
        return mask

    @property
    def labels(self) -> list[str]:
        """A name for each coordinate: that of the entry that it sets, where there is one."""
        quantities = {quantity.name: quantity for quantity in self.quantities}
        labels = []
        for unknown in self.unknowns.values():
            entries = zip(*[quantities[name].labels for name in unknown.reported])
            own = [label for together in entries for label in together]
            if len(own) != math.prod(unknown.free_shape):
                own = Quantity(unknown.name, "", unknown.free_shape).labels
            labels += own
        return labels

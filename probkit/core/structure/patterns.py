"""Sets of inputs, one for each entry of a value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse


class Pattern(NamedTuple):
    """For each entry of a value, the number in `which` of a row of the sparse, boolean `sets`.

    Entries share rows, so a dependence that is broadcast takes no room. Row 0 is empty.
    """

    which: np.ndarray
    sets: Any

    @classmethod
    def seed(cls, places: np.ndarray, width: int) -> Pattern:
        """Entries that are each the input at `places` among `width`, or none where negative."""
        return cls(
            np.maximum(places + 1, 0),
            sparse.eye_array(width + 1, width, k=-1, dtype=bool, format="csr"),
        )

    @property
    def counts(self) -> np.ndarray:
        """How many inputs each entry depends on."""
        return np.diff(self.sets.indptr)[self.which]

    def matrix(self) -> Any:
        """A row for each entry, in C order."""
        return self.sets[self.which.ravel()]

    def shaped(self, shape: Sequence[int]) -> Pattern:
        """Broadcast to `shape`."""
        return (
            self
            if self.which.shape == shape
            else Pattern(np.broadcast_to(self.which, shape), self.sets)
        )

    def where(self, mask: np.ndarray | None) -> Pattern:
        """Empty outside a mask."""
        return self if mask is None or mask.all() else Pattern(self.which * mask, self.sets)

    def merged(self, picked: np.ndarray, targets: np.ndarray, shape: Sequence[int]) -> Pattern:
        """A value of `shape` whose flat entry `targets[i]` depends on the set `picked[i]`."""
        size, picked, targets = (
            math.prod(shape),
            *map(np.ravel, np.broadcast_arrays(picked, targets)),
        )
        choice = sparse.csr_array(
            (picked > 0, (targets + 1, picked)), (size + 1, self.sets.shape[0])
        )
        return Pattern(np.arange(1, size + 1).reshape(shape), choice @ self.sets)

    def over(self, axes: Sequence[int]) -> Pattern:
        """The union along `axes`, which stay at length 1."""
        shape = [1 if axis in axes else n for axis, n in enumerate(self.which.shape)]
        if tuple(shape) == self.which.shape:
            return self
        return self.merged(self.which, np.arange(math.prod(shape)).reshape(shape), shape)


Maybe = Pattern | None  # None depends on nothing.


def union(a: Maybe, b: Maybe) -> Maybe:
    """Entry by entry, with broadcasting."""
    if a is None or b is None:
        return a or b
    if a.which.shape == b.which.shape and (a.which is b.which or np.array_equal(a.which, b.which)):
        if a.sets is b.sets:
            return a
        if a.sets.shape == b.sets.shape:
            return Pattern(a.which, a.sets + b.sets)
    joint = a.which * b.sets.shape[0] + b.which
    pairs, which = np.unique(np.append(joint, 0), return_inverse=True)
    first, second = np.divmod(pairs, b.sets.shape[0])
    return Pattern(which[:-1].reshape(joint.shape), a.sets[first] + b.sets[second])


def entries(pattern: Maybe) -> int:
    """How many pairs of an entry and an input it holds."""
    return 0 if pattern is None else int(pattern.counts.sum())


def joined(parts: Sequence[Any], patterns: Sequence[Maybe], axis: int) -> Maybe:
    """The pattern of `parts`, end to end."""
    tables = {id(p.sets): p.sets for p in patterns if p}
    if not tables:
        return None
    starts = dict(zip(tables, np.cumsum([0, *[sets.shape[0] for sets in tables.values()]])))
    which = [
        np.zeros(x.shape, int) if p is None else np.where(p.which, p.which + starts[id(p.sets)], 0)
        for x, p in zip(parts, patterns)
    ]
    return Pattern(np.concatenate(which, axis), sparse.vstack(list(tables.values()), "csr"))

"""Where `sample` and `variational` start."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from probkit.core import random
from probkit.core.random import Seed
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.graph.values import no_finite_start, starting_point
from probkit.infer.sampling.leapfrog import Point
from probkit.infer.sampling.paths import Surface

_ATTEMPTS = 100  # Both as in Stan.
_JITTER = 2.0


def require_unknowns(model: ModelGraph) -> None:
    """Raise unless there is something to draw."""
    if not model.layout.size and model.enumeration:
        raise ValueError("all the unknowns are discrete; fit().probabilities has them exactly")
    if not model.layout.size:
        raise ValueError("the model has no unknowns to draw; declare one with m.param")


class Jitter:
    """Where to start: `centre`, jittered in the coordinates that no `init` has fixed.

    Only the coordinates that are `drawn` are kept. `unset` names the sites that have no start.
    """

    def __init__(
        self, model: ModelGraph, init: Mapping[str, Any] | None, drawn: Any = slice(None)
    ) -> None:
        require_unknowns(model)
        self._model, (self._whole, self.unset) = model, starting_point(model, init)
        radius = np.zeros(len(self._whole))
        for name in self.unset:
            radius[model.layout.unknowns[name].span] = _JITTER
        self.centre, self._radius = self._whole[drawn], radius[drawn]

    @property
    def is_fixed(self) -> bool:
        """Whether every coordinate has been given its start."""
        return not self._radius.any()

    def candidates(self, seed: Seed, *count: int) -> Iterator[np.ndarray]:
        """Vectors to try in turn. The later ones close in on the centre, and the last is it."""
        stream, shape = random.as_generator(seed), (*count, len(self.centre))
        for attempt in range(0 if self.is_fixed else _ATTEMPTS):
            jitter = 2 * random.uniform(shape, seed=stream).numpy() - 1
            yield self.centre + self._radius * jitter * min(1, 0.8 ** (attempt - _ATTEMPTS // 2))
        yield np.broadcast_to(self.centre, shape)

    def point(self, surface: Surface, seed: Seed) -> Point:
        """A point whose density and gradient are finite."""
        return Point(*[np.array(x[0]) for x in self.points(surface, seed, 1)])

    def points(self, surface: Surface, seed: Seed, count: int) -> Point:
        """`count` such points, as rows. Some may be the same."""
        found: list[Point] = []
        for vectors in self.candidates(seed, count):
            found += [Point(*row) for row in zip(*surface(vectors)) if row[1] > -np.inf]
            if len(found) >= count:
                break
        if not found:
            raise no_finite_start(self._model, self._whole)
        return Point(*map(np.array, zip(*(found * count)[:count])))

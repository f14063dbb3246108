"""Searching on without the coordinates that have run off to infinity, as a dispersion may.

Out there the slope is rounding error, and a Hessian from its differences is too. Newton's steps
then have any length, until the coordinate overflows or swamps the digits of the others.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from probkit.infer.fitting.objective import Objective
from probkit.infer.fitting.search import Optimum, descend

# A change in the objective that is next to nothing, yet above an inner search's noise.
_LEVEL = 1e-8
_NOTICEABLE = 1e-4  # And one that is not.
_FAR = 5.0  # A logarithm or logit that is nearer to zero has not yet reached its limit.
_ONWARDS = 1.25, 1.5  # Times a coordinate. Twice a logit may round to its bound, and be invalid.
_STRIDE = 3e-3  # Of a coordinate. A runaway's steps keep their length; those to a minimum shrink.
_SLIGHT = 1e-6  # A slope times its coordinate, from which a plateau is worth probing for.


class _Reached(Exception):
    """The search has come to the point `x`, which is on a plateau in coordinate `index`."""

    def __init__(self, x: np.ndarray, index: int) -> None:
        self.x, self.index = x, index


def _scaled(x: np.ndarray, index: int, factor: float) -> np.ndarray:
    return np.where(np.arange(len(x)) == index, factor * x, x)


class _Watched(Objective):
    """An objective over its `free` coordinates, with the rest as in `x`. It raises `_Reached`."""

    costly = True

    def __init__(self, inner: Objective, x: np.ndarray, free: np.ndarray) -> None:
        self.inner, self.x, self.free, self.size = inner, x, free, int(free.sum())
        self.resolution, self._best = inner.resolution, (math.inf, x)

    def whole(self, x: np.ndarray) -> np.ndarray:
        whole = self.x.copy()
        whole[self.free] = x
        return whole

    def widened(self, basis: np.ndarray) -> np.ndarray:
        whole = np.zeros((len(self.x), basis.shape[1]))
        whole[self.free] = basis
        return whole

    def hessian(self, x: np.ndarray, basis: np.ndarray, *, rough: bool = False) -> np.ndarray:
        return self.inner.hessian(self.whole(x), self.widened(basis), rough=rough)

    def value_and_grad(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.inner.value_and_grad(x := self.whole(x))
        if value < self._best[0] + _LEVEL and self.size > 1:
            running = (abs(x) > _FAR) & (abs(x - self._best[1]) > _STRIDE * abs(x))
            for index in np.flatnonzero(running & (abs(gradient * x) < _SLIGHT) & self.free):
                self._examine(x, value, int(index))
            self._best = value, x
        return value, gradient[self.free]

    def _examine(self, x: np.ndarray, value: float, index: int) -> None:
        """A plateau is level onwards, but not all the way back as an idle coordinate is."""
        change = lambda factor: abs(self.inner.value(_scaled(x, index, factor)) - value)
        if all(change(factor) < _LEVEL for factor in _ONWARDS) and change(0) > _NOTICEABLE:
            factor = 1.0
            while factor * abs(x[index]) > _FAR and change(factor / 2) < _LEVEL:
                factor /= 2  # Back to where it begins, after a long step.
            raise _Reached(_scaled(x, index, factor), index)


def descend_holding(objective: Objective, x: np.ndarray) -> tuple[Optimum, np.ndarray]:
    """As `descend`, holding each coordinate that reaches a plateau; and which those are.

    The optimum's directions leave them out.
    """
    free, found = np.ones(len(x), bool), None
    while found is None:
        watched = _Watched(objective, x, free)
        try:
            found = descend(watched, x[free])
        except _Reached as reached:
            x, free[reached.index] = reached.x, False
    x, scale = watched.whole(found.x), np.ones(len(x))
    # One that was held while the others were far from home may now do better elsewhere.
    for moved in (
        _scaled(x, int(i), factor) for i in np.flatnonzero(~free) for factor in (0.5, *_ONWARDS)
    ):
        if objective.value(moved) < found.value - 2 * _LEVEL:
            return descend(objective, moved), np.zeros(len(x), bool)
    scale[free] = found.scale
    basis, doubtful = watched.widened(found.basis), watched.widened(found.doubtful)
    return replace(found, x=x, basis=basis, doubtful=doubtful, scale=scale), ~free


def with_held(found: Optimum, held: np.ndarray) -> Optimum:
    """The optimum with these coordinates as its last doubtful directions."""
    doubtful = np.hstack([found.doubtful, np.eye(len(held))[:, held]])
    return replace(found, doubtful=doubtful, scale=np.where(held, 1.0, found.scale))

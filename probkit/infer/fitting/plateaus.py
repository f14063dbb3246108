"""Searching on without the coordinates that are running off to infinity, as a dispersion may.

The minimiser would follow one for dozens of Hessians, to where its slope is an inner search's
rounding error. So it is held where that slope begins to fade exponentially, and once the others
have settled it is put at the end of that tail.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from probkit.infer.fitting.objective import Objective
from probkit.infer.fitting.search import Optimum, bends_as_expected, descend

_LEVEL = 1e-8  # A change in the objective that is next to nothing: what a tail's end leaves.
_FAR = 5.0  # A logarithm or logit that is nearer to zero has not yet reached its limit.
_STRIDE = 3e-3  # Of a coordinate. A runaway's steps keep their length; those to a minimum shrink.
_FADING = 2e-3  # A slope times its coordinate. With this held, one step corrects the others.
_PACE = 0.1  # Of a coordinate: between the slopes that show its tail.
_WALL = 0.1  # A rise, back from such a slope, that no tail makes in one pace.
_STEADY = 0.05  # How far their ratios may differ. More may be the approach to a distant minimum.


class _OnTail(Exception):
    """The search has met a tail. Its arguments are where that begins, and in which coordinate."""


def _scaled(x: np.ndarray, index: int, factor: float) -> np.ndarray:
    return np.where(np.arange(len(x)) == index, factor * x, x)


def _fall(objective: Objective, x: np.ndarray, index: int, factor: float) -> float:
    """How fast the objective falls as that factor of a coordinate grows."""
    return -objective.value_and_grad(_scaled(x, index, factor))[1][index] * x[index]


def _end_of_tail(objective: Objective, x: np.ndarray, index: int) -> float:
    """If the objective falls onwards as an exponential does, the factor that leaves it level.

    Otherwise 0.
    """
    a, b, c = (_fall(objective, x, index, 1 + k * _PACE) for k in (-1, 0, 1))
    if not (0 < b < a and abs(c / b - b / a) < _STEADY * b / a):
        return 0
    rate = math.log(a / b) / _PACE  # For a power of the coordinate, it would be about that power.
    return 1 + max(math.log(b / rate / _LEVEL), 0) / rate if rate > _FAR else 0


class _Watched(Objective):
    """An objective over its `free` coordinates, with the rest as in `x`.

    It raises `_OnTail` for those that are `suspect`.
    """

    costly = True

    def __init__(
        self, inner: Objective, x: np.ndarray, free: np.ndarray, suspect: np.ndarray
    ) -> None:
        self.inner, self.x, self.free, self.size = inner, x, free, int(free.sum())
        self.resolution, self._best, self._suspect = inner.resolution, (math.inf, x), suspect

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

    def is_exact(self, x: np.ndarray) -> bool:
        return self.inner.is_exact(self.whole(x))

    def value_and_grad(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.inner.value_and_grad(x := self.whole(x))
        if value < self._best[0] + _LEVEL and self.size > 1:
            running = (abs(x) > _FAR) & (abs(x - self._best[1]) > _STRIDE * abs(x))
            fading = running & (abs(gradient * x) < _FADING) & self._suspect
            for index in np.flatnonzero(fading).tolist():
                self._examine(x, value, index)
            self._best = value, x
        return value, gradient[self.free]

    def _examine(self, x: np.ndarray, value: float, index: int) -> None:
        """A tail is judged where it begins, since rounding may grow as the slope fades."""
        there, gradient = self.inner.value_and_grad(back := _scaled(x, index, 1 - _PACE))
        if not there - value < _WALL:  # It is in a valley, and runs off with others if at all.
            self._suspect[index] = False
            return
        if abs(x[index]) > _FAR and abs(gradient[index] * x[index]) < _FADING:
            self._examine(back, value, index)
        if _end_of_tail(self.inner, x, index):
            raise _OnTail(x, index)


def descend_holding(objective: Objective, x: np.ndarray) -> tuple[Optimum, np.ndarray]:
    """As `descend`, holding each coordinate that meets a tail; and which those are.

    The optimum's directions leave them out.
    """
    held, tails, once_held = np.zeros((3, len(x)), bool)
    while True:
        watched = _Watched(objective, x, ~held, ~once_held)
        try:
            found = descend(watched, x[~held])
        except _OnTail as met:
            x, i = met.args
            held[i] = tails[i] = once_held[i] = True
            continue
        x, basis = watched.whole(found.x), watched.widened(found.basis)
        if not tails.any():
            break
        ends = np.array([_end_of_tail(objective, x, i) if on else 1 for i, on in enumerate(tails)])
        if not ends.all():  # It was held while the others were far from home.
            held[ends == 0] = tails[ends == 0] = False
            continue
        x, tails[:] = x * ends, False
        x = x - basis @ (objective.value_and_grad(x)[1] @ basis)
        found.value = objective.value(x)
        if bends_as_expected(objective, x, basis).all():
            break
    doubtful, scale = watched.widened(found.doubtful), np.ones(len(x))
    scale[~held] = found.scale
    return replace(found, x=x, basis=basis, doubtful=doubtful, scale=scale), held


def with_held(found: Optimum, held: np.ndarray) -> Optimum:
    """The optimum with these coordinates as its last doubtful directions."""
    doubtful = np.hstack([found.doubtful, np.eye(len(held))[:, held]])
    return replace(found, doubtful=doubtful, scale=np.where(held, 1.0, found.scale))

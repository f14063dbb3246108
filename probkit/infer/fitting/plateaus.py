"""Searching on without the coordinates that have run off to infinity, as a dispersion may.

Out there the slope is rounding error, and a Hessian from its differences is too. Newton's steps
then have any length, until the coordinate overflows or swamps the digits of the others. So it is
held once its slope has gone, or sooner if that is seen to fade exponentially.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from probkit.infer.fitting.objective import Objective
from probkit.infer.fitting.search import Optimum, bends_as_expected, descend

# A change in the objective that is next to nothing, yet above an inner search's noise.
_LEVEL = 1e-8
_NOTICEABLE = 1e-4  # And one that is not.
_FAR = 5.0  # A logarithm or logit that is nearer to zero has not yet reached its limit.
_ONWARDS = 1.25, 1.5  # Times a coordinate. Twice a logit may round to its bound, and be invalid.
_STRIDE = 3e-3  # Of a coordinate. A runaway's steps keep their length; those to a minimum shrink.
_SLIGHT = 1e-6  # A slope times its coordinate, from which a plateau is worth probing for.
_FADING = 2e-3  # And from which a tail is. With this held, one step corrects the others.
_PACE = 0.1  # Of a coordinate: between the slopes that show its tail.
_STEADY = 0.05  # How far their ratios may differ. More may be the approach to a distant minimum.


class _Reached(Exception):
    """The search has come to `x`, on a plateau in coordinate `index`, or the `tail` before one."""

    def __init__(self, x: np.ndarray, index: int, tail: bool = False) -> None:
        self.x, self.index, self.tail = x, index, tail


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

    It raises `_Reached` for those that are `suspect`. Only the `bounded` can be on a tail.
    """

    costly = True

    def __init__(
        self,
        inner: Objective,
        x: np.ndarray,
        free: np.ndarray,
        suspect: np.ndarray,
        bounded: np.ndarray,
    ) -> None:
        self.inner, self.x, self.free, self.size = inner, x, free, int(free.sum())
        self.resolution, self._best = inner.resolution, (math.inf, x)
        self._suspect, self._bounded = suspect, bounded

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
            fading = running & (abs(gradient * x) < _FADING) & self._suspect
            for index in np.flatnonzero(fading).tolist():
                if self._bounded[index]:
                    self._examine_tail(x, index)
                if abs(gradient * x)[index] < _SLIGHT:
                    self._examine_plateau(x, value, index)
            self._best = value, x
        return value, gradient[self.free]

    def _examine_tail(self, x: np.ndarray, index: int) -> None:
        """It is judged and held where it begins, since rounding may grow as the slope fades."""
        if abs(x[index]) > _FAR and abs(_fall(self.inner, x, index, 1 - _PACE)) < _FADING:
            self._examine_tail(_scaled(x, index, 1 - _PACE), index)
        if _end_of_tail(self.inner, x, index):
            raise _Reached(x, index, tail=True)

    def _examine_plateau(self, x: np.ndarray, value: float, index: int) -> None:
        """A plateau is level onwards, but not all the way back as an idle coordinate is."""
        change = lambda factor: abs(self.inner.value(_scaled(x, index, factor)) - value)
        if all(change(factor) < _LEVEL for factor in _ONWARDS) and change(0) > _NOTICEABLE:
            factor = 1.0
            while factor * abs(x[index]) > _FAR and change(factor / 2) < _LEVEL:
                factor /= 2  # Back to where it begins, after a long step.
            raise _Reached(_scaled(x, index, factor), index)


def descend_holding(
    objective: Objective, x: np.ndarray, bounded: np.ndarray
) -> tuple[Optimum, np.ndarray]:
    """As `descend`, holding each coordinate that reaches a plateau; and which those are.

    The optimum's directions leave them out. The `bounded` ones are logarithms or logits. Others
    often run off together, so that one's tail says nothing of where the rest will end.
    """
    held, tails, once_held = np.zeros((3, len(x)), bool)
    while True:
        watched = _Watched(objective, x, ~held, ~once_held, bounded)
        try:
            found = descend(watched, x[~held])
        except _Reached as reached:
            x, i = reached.x, reached.index
            held[i], tails[i], once_held[i] = True, reached.tail, True
            continue
        x, basis = watched.whole(found.x), watched.widened(found.basis)
        # One that was held while the others were far from home may now do better elsewhere.
        for i in np.flatnonzero(held).tolist():
            if (freed := _freed(objective, x, i, tails[i])) is not None:
                x, held[i], tails[i] = freed, False, False
                break
        else:
            if not tails.any():
                break
            x = x * [_end_of_tail(objective, x, i) if tail else 1 for i, tail in enumerate(tails)]
            x, tails[:] = x - basis @ (objective.value_and_grad(x)[1] @ basis), False
            found.value = objective.value(x)
            if bends_as_expected(objective, x, basis).all():
                break
    doubtful, scale = watched.widened(found.doubtful), np.ones(len(x))
    scale[~held] = found.scale
    return replace(found, x=x, basis=basis, doubtful=doubtful, scale=scale), held


def _freed(objective: Objective, x: np.ndarray, index: int, tail: bool) -> np.ndarray | None:
    """Where to search on from, unless a coordinate is still on its plateau or its `tail`."""
    if tail:
        return None if _end_of_tail(objective, x, index) else x
    lower = objective.value(x) - 2 * _LEVEL
    moves = (_scaled(x, index, factor) for factor in (0.5, *_ONWARDS))
    return next((moved for moved in moves if objective.value(moved) < lower), None)


def with_held(found: Optimum, held: np.ndarray) -> Optimum:
    """The optimum with these coordinates as its last doubtful directions."""
    doubtful = np.hstack([found.doubtful, np.eye(len(held))[:, held]])
    return replace(found, doubtful=doubtful, scale=np.where(held, 1.0, found.scale))

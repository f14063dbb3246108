"""What the minimisers share: an objective on flat vectors, and the state of a search over it.

Every test is relative, so that no units matter. A threshold is a power of `eps`, the objective's
relative rounding error: 1 is rounding itself, about 0.7 is what a long sum or a cancellation leaves
of it, and 0.5 is how well values alone can place a smooth minimum.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from probkit.optim.solvers.backends import Array

EPS = float(np.finfo(float).eps)
YES, NO, ZERO, INFINITY = np.True_, np.False_, np.float64(0), np.float64(np.inf)
NONE = np.int64(0)  # A count. NumPy's scalars, unlike Python's, negate and divide as arrays do.
_OVERFLOW = 1e150  # Beyond this, squares are infinite.
DENSE_LIMIT = 200  # Up to this many unknowns, L-BFGS is finished on the whole Hessian.


class Ending(enum.IntEnum):
    """Why a search has stopped."""

    RUNNING = 0
    MINIMUM = enum.auto()
    FLAT_MINIMUM = enum.auto()
    KINK = enum.auto()
    STALLED = enum.auto()
    NO_CURVATURE = enum.auto()
    NO_ROOT = enum.auto()
    RUNAWAY = enum.auto()
    OVERFLOW = enum.auto()
    PLATEAU = enum.auto()
    FADED = enum.auto()
    BAD_START = enum.auto()
    MAXITER = enum.auto()
    STOPPED = enum.auto()
    UNCONFIRMED = enum.auto()

    @property
    def code(self) -> Array:
        """The number that a search's state holds."""
        return np.int64(self)


class Iterate(NamedTuple):
    """A position, and the objective there. The `value` of a rejected one is infinite."""

    x: Array
    value: Array
    gradient: Array
    extra: tuple[Array, ...] = ()  # Whatever else the objective gave.


class Search(NamedTuple):
    """The progress of one search."""

    here: Iterate
    first_value: Array
    largest: Array  # The largest size that each unknown has had.
    typical: Array  # The same, but only since it was last found to matter at a far smaller size.
    runaway: Array  # A mask of the unknowns that are heading for infinity.
    steps: Array = NONE
    evaluations: Array = NONE + 1
    ending: Array = Ending.RUNNING.code
    hessian: Array = None  # If it starts as a matrix, Newton's method leaves its last one here.

    @property
    def gained(self) -> Array:
        """How far the objective has fallen."""
        return abs(self.first_value - self.here.value)

    def ended(self, *endings: Ending) -> Array:
        """Whether its ending is one of these."""
        return functools.reduce(lambda a, b: a | b, [self.ending == e.value for e in endings])


@dataclasses.dataclass(frozen=True)
class Problem:
    """An objective, and the terms of a search for its minimum.

    Attributes:
        xp: The namespace that it runs in.
        objective: From a vector to `(value, gradient, *extra)`.
        bounds: The lower and upper bounds as vectors, or None.
        tol: How far above its minimum the objective may end.
        least: A value that it cannot go below.
        callback: Sees each new point, and gives whether to stop.
        kinks: Whether to look for a minimum at a kink, which takes hundreds of evaluations.
        wary: Whether to put an answer to further tests, since the caller has none of its own.
        smooth: Whether gradients may stand in for a change of value that rounding hides.
        patience: How many short steps a quadratic model may get wrong before it counts as stalled.
    """

    xp: Any
    objective: Callable[[Array], Any]
    bounds: tuple[Array, Array] | None = None
    maxiter: Array = 20_000
    tol: float = 0.0
    eps: float = EPS
    least: float = -np.inf
    callback: Callable[[Array], Array] | None = None
    kinks: bool = True
    wary: bool = False
    smooth: bool = True
    patience: Array = sys.maxsize

    def start(self, x: Array) -> Search:
        """A search from the nearest point to `x` that is within bounds."""
        point, xp = self._evaluate(self.clip(x), 1.0), self.xp
        ending = xp.pick(self._is_finite(point), Ending.RUNNING.code, Ending.BAD_START.code)
        size = abs(point.x)
        return Search(point, point.value, size, size, np.zeros(x.shape, bool), ending=ending)

    def at(self, search: Search, x: Array) -> tuple[Search, Iterate]:
        """The objective at the nearest point within bounds; and the search, with that counted."""
        xp, here = self.xp, search.here
        rejected = lambda: here._replace(value=INFINITY)

        def evaluated() -> Iterate:
            point = self._evaluate(self.clip(x), here.gradient)
            return xp.cond(self._is_finite(point), lambda: point, rejected)

        point = xp.cond(
            xp.isfinite(x).all(), lambda: xp.unless_failing(evaluated, rejected), rejected
        )
        return search._replace(evaluations=search.evaluations + 1), point

    def _evaluate(self, x: Array, usual: Array) -> Iterate:
        value, gradient, *extra = self.objective(x)
        if self.bounds is not None:
            # An infinite slope into a bound, as of sqrt(x) at 0, only holds the unknown there.
            held = self.xp.isinf(gradient) & self.blocked(x, -gradient)
            gradient = self.xp.where(
                held, self.xp.copysign(abs(usual) + 1e-300, gradient), gradient
            )
        return Iterate(x, value, gradient, tuple(extra))

    def _is_finite(self, point: Iterate) -> Array:
        return self.xp.isfinite(point.value) & self.xp.isfinite(point.gradient).all()

    def clip(self, x: Array) -> Array:
        """The nearest point within bounds."""
        if self.bounds is None:
            return x
        return self.xp.minimum(self.xp.maximum(x, self.bounds[0]), self.bounds[1])

    def blocked(self, x: Array, direction: Array) -> Array:
        """A mask of the unknowns that a bound keeps from moving from `x` along `direction`."""
        if self.bounds is None:
            return np.zeros(x.shape, bool)
        low, high = x <= self.bounds[0], x >= self.bounds[1]
        return (low & (direction < 0)) | (high & (direction > 0)) | (low & high)

    def free(self, point: Iterate) -> Array:
        """A mask of the unknowns that no bound keeps from moving downhill."""
        return ~self.blocked(point.x, -point.gradient)

    def inside(self, x: Array) -> Array:
        """A mask of the unknowns that are on no bound."""
        if self.bounds is None:
            return np.ones(x.shape, bool)
        return (x > self.bounds[0]) & (x < self.bounds[1])

    def move(self, search: Search, point: Iterate) -> Search:
        """The search after a step to `point`."""
        xp = self.xp
        largest, typical = (xp.maximum(x, abs(point.x)) for x in (search.largest, search.typical))
        overflow = (point.value < -_OVERFLOW) | (typical.max() > _OVERFLOW)
        search = search._replace(
            here=point, largest=largest, typical=typical, steps=search.steps + 1
        )
        if self.callback is not None:
            search = self.end(search, Ending.STOPPED, self.callback(point.x))
        return self.end(search, Ending.OVERFLOW, overflow, lambda: typical > _OVERFLOW**0.2)

    def end(self, search: Search, ending: Ending, when: Array = YES, runaway: Any = None) -> Search:
        """The search, ended if `when` holds and it is still running. `runaway()` gives a mask."""
        return self.xp.cond(
            when & (search.ending == 0),
            lambda: search._replace(
                ending=ending.code, runaway=runaway() if runaway else search.runaway
            ),
            lambda: search,
        )

    def may_step(self, search: Search) -> Array:
        """Whether the search is running, and has steps left."""
        return (search.ending == 0) & (search.steps < self.maxiter)

    def negligible(self, search: Search, change: Array, power: float = 1.0) -> Array:
        """Whether `change` is at most `eps**power` of the objective."""
        return abs(change) <= self.eps**power * abs(search.here.value)

    def noise(self, search: Search) -> Array:
        """A fall of the objective that rounding could explain, or that `tol` allows."""
        return self.eps**0.7 * (abs(search.here.value) + search.gained) + self.tol

    def small(self, search: Search, step: Array, power: float) -> Array:
        """Whether `step` is at most `eps**power` of every unknown's typical size."""
        return (abs(step) <= self.eps**power * search.typical).all()

    def decrease(self, search: Search, trial: Iterate) -> Array:
        """How much lower `trial` is. Where rounding would hide that, the gradients measure it."""
        here = search.here
        seen = here.value - trial.value

        def measured() -> Array:
            step = trial.x - here.x
            inferred = -0.5 * ((here.gradient + trial.gradient) @ step)
            hidden = self.negligible(search, seen, 0.7) & self.negligible(search, inferred, 0.7)
            hidden |= self.small(search, step, 0.4) & (abs(seen) <= self.eps**0.7 * search.gained)
            return self.xp.pick(hidden, inferred, seen)

        slight = abs(seen) <= self.eps**0.7 * (abs(here.value) + search.gained)
        return self.xp.cond(slight & self.smooth, measured, lambda: seen)


def norm(v: Array) -> Array:
    """The Euclidean length of a vector."""
    return (v @ v) ** 0.5


@functools.lru_cache(maxsize=1)
def _uniforms(size: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(size=size)


def scattered(size: int, number: Array) -> Array:
    """Member `number` of a fixed sequence of vectors in (-1, 1), which favour no direction."""
    return _uniforms(size) * (1 + 997.0 * number) % 1 * 2 - 1

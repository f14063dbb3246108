"""Descent along directions that past gradients give, with a line search for step control."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from probkit.optim.solvers.backends import Array
from probkit.optim.solvers.problem import INFINITY, NO, NONE, YES, ZERO, Iterate, Problem, Search

_MEMORY = 12  # Pairs. Nocedal and Wright (2006) advise 3 to 20.
_DECREASE, _FLATTENING = 1e-4, 0.9  # Their constants for the Wolfe conditions.
_MOST_TRIALS = 60  # Bisection has then used up float64's digits.
_IDLE_STEPS = 5  # That gain nothing, before full precision counts as reached.
_SLOTS, _IDENTITY = np.arange(_MEMORY), np.eye(_MEMORY)


class Limited(NamedTuple):
    """L-BFGS's inverse Hessian: the last steps and changes of gradient, in a ring of rows."""

    steps: Array
    changes: Array
    pairs: Array = NONE  # How many it has been given.

    def forgotten(self) -> Limited:
        """The identity."""
        return self._replace(pairs=NONE)

    def with_pair(self, xp: Any, step: Array, change: Array) -> Limited:
        """After one more step."""
        i = self.pairs % _MEMORY
        rows = xp.with_row(self.steps, i, step), xp.with_row(self.changes, i, change)
        return Limited(*rows, self.pairs + 1)

    def times(self, xp: Any, gradient: Array, free: Array | None) -> Array:
        """The two-loop recursion (Nocedal, 1980), with each loop as one triangular system."""
        s, y = (
            (self.steps, self.changes) if free is None else (self.steps * free, self.changes * free)
        )
        products, newest = s @ y.T, (self.pairs - 1) % _MEMORY
        curves, age = xp.diagonal(products), (newest - _SLOTS) % _MEMORY
        used = (age < self.pairs) & (curves > 1e-300)  # Pairs that bend down are left out.
        weights = xp.where(used, curves**-0.5, 0.0)
        both = weights[:, None] * weights
        scaled = products * both
        triangle = xp.where((age[:, None] > age) & xp.isfinite(scaled), scaled, _IDENTITY)
        inverse = xp.inv(triangle) * both
        first = inverse @ (s @ gradient)
        size = xp.pick(used[newest], curves[newest] / (y[newest] @ y[newest]), 1.0)
        middle = size * (gradient - first @ y)
        return middle + ((curves * first - y @ middle) @ inverse) @ s


class Full(NamedTuple):
    """BFGS's whole inverse Hessian, which can follow a ridge of kinks; and the one it began as."""

    matrix: Array
    first: Array

    def forgotten(self) -> Full:
        """As it began."""
        return Full(self.first, self.first)

    def with_pair(self, xp: Any, step: Array, change: Array) -> Full:
        """After one more step."""
        curve = step @ change
        image = self.matrix @ change / curve
        half = step[:, None] * ((1 + change @ image) / (2 * curve) * step - image)
        return Full(xp.pick(curve > 1e-300, self.matrix + half + half.T, self.matrix), self.first)

    def times(self, xp: Any, gradient: Array, free: Array | None) -> Array:
        """The product with a gradient whose held entries are zero."""
        return self.matrix @ gradient * (1.0 if free is None else free)


class _Descent(NamedTuple):
    search: Search
    memory: Any
    fresh: Array = YES  # Whether the memory is empty.
    idle: Array = NONE
    turns: Array = NONE
    finished: Array = NO


def descend(
    problem: Problem,
    search: Search,
    scale: Array,
    turns: Array,
    *,
    enough: float = 0.0,
    whitened: bool = False,
    inverse: Array = None,
) -> tuple[Search, Array]:
    """Up to `turns` steps in the unknowns times `scale`; and whether little is left to gain.

    That is so once a step gains less than `enough` of all the gain so far, or than `tol`. In
    unknowns that a rough Hessian has `whitened`, the first step is taken as Newton's. The method is
    L-BFGS, or BFGS if it is given an `inverse` Hessian to start from.
    """
    xp, shape = problem.xp, (_MEMORY, len(scale))
    empty = Limited(np.zeros(shape), np.zeros(shape)) if inverse is None else Full(inverse, inverse)

    def turn(d: _Descent) -> _Descent:
        search, here = d.search, d.search.here
        free = None if problem.bounds is None else problem.free(here)
        gradient = (here.gradient if free is None else here.gradient * free) / scale

        def steepest() -> Array:
            reach = xp.maximum(1.0, abs(here.value) ** 0.5 / 4) if whitened else 1.0
            return gradient / xp.maximum(1.0, abs(gradient).max() / reach)

        direction = (
            -xp.cond(
                d.fresh & (inverse is None), steepest, lambda: d.memory.times(xp, gradient, free)
            )
            / scale
        )
        if free is not None:
            direction = direction * ~problem.blocked(here.x, direction)
        slope = here.gradient @ direction
        arrived = ~d.fresh & (slope < 0) & (-0.5 * slope <= problem.tol) & whitened
        search, trial, gain = _line_search(
            problem, search, direction, xp.pick(arrived, ZERO, slope)
        )

        def taken() -> _Descent:
            step, moved = trial.x - here.x, problem.move(search, trial)
            change = (trial.gradient - here.gradient) / scale
            if free is not None and inverse is not None:  # BFGS among those that no bound holds.
                change = change * (problem.inside(here.x) | (step != 0))
            memory = d.memory.with_pair(xp, step * scale, change)
            slight = (gain <= enough * moved.gained) | (gain <= problem.tol)
            slight |= problem.negligible(moved, gain, 1.3) | problem.small(moved, step, 0.9)
            idle = (d.idle + 1) * slight
            return _Descent(
                moved, memory, NO, idle, d.turns + 1, idle >= (1 if enough else _IDLE_STEPS)
            )

        failed = lambda: _Descent(
            search, d.memory.forgotten(), YES, d.idle, d.turns + 1, d.fresh | arrived
        )
        return xp.cond(gain > 0, taken, failed)

    going = lambda d: problem.may_step(d.search) & (d.turns < turns) & ~d.finished
    last = xp.while_loop(going, turn, _Descent(search, empty))
    return last.search, last.finished


class _Bracket(NamedTuple):
    search: Search
    best: Iterate
    gain: Array
    left: Array  # How many more trials may be made.
    low: Array = ZERO
    high: Array = INFINITY
    length: Array = ZERO + 1


def _line_search(
    problem: Problem, search: Search, direction: Array, slope: Array
) -> tuple[Search, Iterate, Array]:
    """A point that meets the weak Wolfe conditions, or at least falls; and its gain, or zero.

    The path is bent by the bounds.
    """
    xp, here = problem.xp, search.here

    def attempt(b: _Bracket) -> _Bracket:
        straight = here.x + b.length * direction
        x = problem.clip(straight)
        search, trial = problem.at(b.search, x)
        expected, gain = here.gradient @ (here.x - x), problem.decrease(search, trial)
        falls = (gain >= _DECREASE * expected) & (expected >= 0)
        best, most = xp.cond(falls & (gain > 0), lambda: (trial, gain), lambda: (b.best, b.gain))
        moving = direction if problem.bounds is None else direction * (x == straight)

        def another() -> _Bracket:
            low, high = xp.pick(falls, b.length, b.low), xp.pick(falls, b.high, b.length)
            # The minimum of the parabola through what is known; a rejected point tells nothing.
            parabola = xp.minimum(xp.maximum(0.5 * expected / (expected - gain), 0.01), 0.5)
            share = xp.pick(falls, 0.5, xp.pick((gain > -np.inf) & (low == 0), parabola, 0.2))
            longer = b.length * xp.maximum(4.0, b.length**0.25)
            length = xp.pick(high < np.inf, low + share * (high - low), longer)
            spent = (high < np.inf) & (problem.clip(here.x + length * direction) == best.x).all()
            return _Bracket(search, best, most, (b.left - 1) * ~spent, low, high, length)

        done = falls & (trial.gradient @ moving >= _FLATTENING * slope)
        return xp.cond(done, lambda: _Bracket(search, best, most, NONE), another)

    start = _Bracket(search, here, ZERO, (NONE + _MOST_TRIALS) * (slope < 0))
    return xp.while_loop(lambda b: b.left > 0, attempt, start)[:3]

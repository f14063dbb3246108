"""Minima at kinks, as of absolute errors, where no quadratic model holds.

BFGS with a weak Wolfe search converges to them from almost any start (Lewis and Overton, 2013).
The gradient does not vanish there. Instead, some average of the gradients close by does.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from probkit.optim.solvers.backends import Array
from probkit.optim.solvers.problem import NO, NONE, YES, Ending, Problem, Search, norm, scattered
from probkit.optim.solvers.quasi_newton import descend

MOST_UNKNOWNS = 200  # The work grows as their fourth power.
_ROUNDS = 4  # Of BFGS. After each, ten times as much may be left to gain.
_PATIENCE = 12  # Short steps that the quadratic model gets wrong, before BFGS is tried.
_RESHAPINGS = 8  # Each cuts the logarithm of a shape's error to a third,
_MOST_STRETCH = 1e3  # but changes no axis by more than this.
_STEPS_FOR_EACH = 200  # An unknown has needed under 60 on regression quantiles.
_STEEPEST_CUSP = 4  # How many times its slope a rise may be. It is 2 for sqrt, and more at a pole.


def minimum(
    problem: Problem, search: Search, smooth: Callable[[Problem, Search], Search]
) -> Search:
    """Run a method for `smooth` minima, with BFGS in between wherever that crawls or stalls."""
    xp, size = problem.xp, len(search.typical)
    if size > MOST_UNKNOWNS or not problem.kinks:
        return smooth(problem, search)
    rough = dataclasses.replace(problem, smooth=False, tol=0.0)

    def another(state: Any) -> Any:
        number, search = state
        patience = xp.pick(number < _ROUNDS, _PATIENCE, problem.patience)
        search = smooth(dataclasses.replace(problem, patience=patience), search)
        stalled = search.ended(Ending.STALLED, Ending.NO_CURVATURE)
        stalled |= search.ended(Ending.MAXITER) & (search.steps < problem.maxiter) & (number == 0)
        return number + 1, xp.cond(stalled, lambda: past_stall(number, search), lambda: search)

    def past_stall(number: Array, stalled: Search) -> Search:
        search = stalled._replace(ending=Ending.RUNNING.code)
        rise = 10.0 ** (number - 1) * _resolution(problem, search)
        check = lambda: _end_if_balanced(problem, search, rise)
        search = xp.cond(number > 0, check, lambda: search)
        search = search._replace(
            ending=xp.pick(
                (search.ending == 0) & (number == _ROUNDS), stalled.ending, search.ending
            )
        )
        return xp.cond(search.ending == 0, lambda: by_bfgs(number, search), lambda: search)

    def by_bfgs(number: Array, search: Search) -> Search:
        here, rise = search.here, _resolution(problem, search) * problem.eps**-0.4
        search, axes = _level_set(problem, search, rise)
        search, off = problem.at(search, here.x + axes @ scattered(size, number))  # Off the kinks.
        search = xp.cond(xp.isfinite(off.value), lambda: search._replace(here=off), lambda: search)
        turns, inverse = _STEPS_FOR_EACH * size, axes @ axes.T / rise
        search, _ = descend(rough, search, np.ones(size), turns, inverse=inverse)
        lower = search.here.value < here.value
        return xp.cond(lower, lambda: search, lambda: search._replace(here=here))

    return xp.while_loop(lambda state: state[1].ending == 0, another, (NONE, search))[1]


def _resolution(problem: Problem, search: Search) -> Array:
    """A change of the objective that is well clear of its rounding, and of the unknowns'."""
    x, value, gradient, _ = search.here
    typical = problem.xp.where((search.typical > 0) | (value != 0), search.typical, 1.0)
    spread = abs(gradient) @ (abs(x) + problem.eps**0.25 * typical)
    return problem.eps**0.7 * abs(value) + problem.eps**0.85 * spread + 1e-300


def _level_set(problem: Problem, search: Search, rise: Array) -> tuple[Search, Array]:
    """Axes, as columns, along each of which the objective changes by about `rise`.

    They take the place of a Hessian in freeing the search from units and correlations.
    """
    xp, x, size = problem.xp, search.here.x, len(search.typical)

    def reshape(state: Any) -> Any:
        count, search, axes, _ = state

        def add_gradient(inner: Any) -> Any:
            i, search, rows = inner
            search, trial = problem.at(search, x + axes[:, i // 2] * (1 - i % 2 * 2))
            return i + 1, search, xp.with_row(rows, i, trial.gradient * problem.free(trial))

        start = NONE, search, np.zeros((2 * size, size))
        _, search, rows = xp.while_loop(lambda inner: inner[0] < 2 * size, add_gradient, start)
        slopes = rows @ axes / rise
        _, gains, turn = xp.svd(xp.where(xp.isfinite(slopes), slopes, 0.0), full_matrices=False)
        # The power that would be exact is 1 across a kink, and 1/2 along a parabola.
        stretch = xp.maximum(xp.minimum(gains ** (-2 / 3), _MOST_STRETCH), 1 / _MOST_STRETCH)
        # Along a flat ridge an axis would grow until its rounding stepped off the ridge.
        # That bounds an unknown by its slopes. Its size so far may be far below its answer.
        axes, steepest = axes @ turn.T, abs(rows).max(axis=0)
        reach = rise / xp.where(steepest > 0, problem.eps**0.85 * steepest, np.inf)
        reach = xp.maximum(reach, abs(x) + units)
        stretch = xp.minimum(stretch, 1 / (abs(axes) / reach[:, None]).max(axis=0))
        # Along a level stretch an axis keeps overshooting its end, so the last ones only shorten.
        stretch = xp.pick(count < _RESHAPINGS, stretch, xp.minimum(stretch, 1.0))
        return count + 1, search, axes * stretch, ((stretch < 0.5) | (stretch > 2)).any()

    units = xp.where(search.typical > 0, search.typical, 1.0)
    start = NONE, search, np.eye(size) * units * problem.eps**0.5, YES
    return xp.while_loop(lambda state: state[3] & (state[0] < 2 * _RESHAPINGS), reshape, start)[1:3]


class _Hull(NamedTuple):
    search: Search
    gradients: Array  # As rows, along the axes.
    weights: Array  # Of the shortest average so far. A row without one is vacant.
    direction: Array  # Where to look next.
    largest: Array  # The length of the longest gradient seen.
    left: Array  # How many more may be looked at.
    balanced: Array = NO


def _end_if_balanced(problem: Problem, search: Search, rise: Array) -> Search:
    """End at a kink if zero is an average of gradients within about `rise` (Goldstein, 1977).

    This is Wolfe's (1976) search for the shortest vector in a convex hull. Each new gradient is
    taken downhill of the shortest average so far. If it agrees with that, the slope is real.
    """
    search, axes = _level_set(problem, search, rise)
    xp, here, size = problem.xp, search.here, len(axes)
    slots, noise = np.arange(size + 2), problem.eps**0.7 * abs(here.value)

    def look(h: _Hull) -> _Hull:
        search, trial = problem.at(h.search, here.x + axes @ h.direction / abs(h.direction).max())
        steep = _STEEPEST_CUSP * (abs(trial.gradient) @ abs(trial.x - here.x)) + noise
        new = (trial.gradient * problem.free(trial)) @ axes
        largest, vacant = xp.maximum(h.largest, norm(new)), slots == xp.argmin(h.weights)
        gradients = xp.where(vacant[:, None], new, h.gradients)
        weights = _shortest(xp, gradients / xp.pick(largest > 0, largest, 1.0), h.weights, vacant)
        average, first = weights @ gradients, ~h.weights.any()
        # An axis that has not settled may reach far, where any slope balances the ones here.
        sound = trial.value - here.value <= xp.minimum(steep, _MOST_STRETCH * rise)
        balanced = sound & (norm(average) <= problem.eps ** (1 / 3) * largest)
        onward = sound & ~balanced & (first | (norm(average) < norm(h.direction)))
        return _Hull(search, gradients, weights, -average, largest, (h.left - 1) * onward, balanced)

    start = _Hull(
        search, np.zeros((len(slots), size)), np.zeros(len(slots)), scattered(size, _ROUNDS),
        np.float64(0), NONE + 20 * len(slots),
    )  # fmt: skip
    hull = xp.while_loop(lambda h: h.left > 0, look, start)
    return problem.end(hull.search, Ending.KINK, hull.balanced)


def _shortest(xp: Any, points: Array, weights: Array, new: Array) -> Array:
    """The weights of a shorter average, once the row `new` may join those that have one."""
    gram = points @ points.T + 1

    def toward_affine_minimum(state: Any) -> Any:
        weights, used, _ = state
        ridge = np.eye(len(used)) * xp.where(used, 1e-14, 1.0)  # Two gradients may be equal.
        target = xp.solve(gram * (used & used[:, None]) + ridge, used * 1.0)
        target = target / target.sum()
        room = xp.where(used & (target < 0), weights / (weights - target), np.inf)
        share = xp.minimum(room.min(), 1.0)
        used &= room > share
        return (weights + share * (target - weights)) * used, used, share < 1

    return xp.while_loop(
        lambda s: s[2], toward_affine_minimum, (weights, (weights > 0) | new, YES)
    )[0]

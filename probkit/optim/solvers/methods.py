"""Whole minimisers, each put together from a direction, its step control and the termination."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from probkit.optim.solvers import directions, kinks, products
from probkit.optim.solvers.backends import Array
from probkit.optim.solvers.directions import DenseNewton, GaussNewton, KrylovNewton, Product
from probkit.optim.solvers.problem import (
    DENSE_LIMIT,
    NO,
    NONE,
    YES,
    Ending,
    Problem,
    Search,
    norm,
)
from probkit.optim.solvers.quasi_newton import descend
from probkit.optim.solvers.trust_region import Direction, trust_region

NEWTON_STEPS = 1000  # More than this many show that Newton's method is not converging.
_FIRST_RESTART = 200  # Steps of L-BFGS before the unknowns are first rescaled.
_LAST_GAIN = 2e-11  # Left to Newton's step, which is then too short to change the Hessian.
_MOST_SADDLES = 10  # A step off one disturbs all its falling directions, so few follow.


def newton(
    problem: Problem, search: Search, hessian: Callable[[Array], Array], steps: int = NEWTON_STEPS
) -> Search:
    """Newton's method in a trust region, for up to `steps` steps in a row."""
    whole = lambda _, point: hessian(point.x)
    return _finish(problem, search, lambda problem: DenseNewton(problem, whole, problem.eps), steps)


def _finish(
    problem: Problem,
    search: Search,
    direction: Callable[[Problem], Direction],
    steps: int = NEWTON_STEPS,
) -> Search:
    def smooth(problem: Problem, search: Search) -> Search:
        limit = problem.xp.minimum(problem.maxiter, search.steps + steps)
        return trust_region(direction(dataclasses.replace(problem, maxiter=limit)), search)

    return kinks.minimum(problem, search, smooth)


def lbfgs(
    problem: Problem,
    search: Search,
    *,
    hessian: Callable[[Array], Array] | None = None,
    product: Callable[[Array, Array], Array] | None = None,
    whitened: bool = False,
    steps: int = NEWTON_STEPS,
) -> Search:
    """L-BFGS, finished and checked by Newton's method.

    That uses `hessian(x)` for up to `steps` steps, or else `product(x, v)`, or else differences of
    gradients. If a rough Hessian has `whitened` the unknowns, L-BFGS goes so far that one more
    may do.
    """
    size, eps = len(search.typical), problem.eps if hessian or product else problem.eps**0.8
    times: Product = directions.by_differences(problem)
    if product is not None:
        times = lambda _, point, v: product(point.x, v)
    if hessian is None and size > DENSE_LIMIT:
        return _by_products(problem, search, times, eps)
    enough, turns = problem.eps ** (1 if whitened else 0.5), 100 + 10 * size
    rough = dataclasses.replace(problem, tol=max(problem.tol, _LAST_GAIN)) if whitened else problem
    search, _ = descend(rough, search, np.ones(size), turns, enough=enough, whitened=whitened)
    if hessian is not None:
        return newton(problem, search, hessian, steps)
    whole = directions.by_columns(problem, times)
    return _finish(problem, search, lambda problem: DenseNewton(problem, whole, eps))


def _by_products(problem: Problem, search: Search, product: Product, eps: float) -> Search:
    """L-BFGS, Newton's steps in a subspace and a check of the rest; again after each saddle."""
    xp = problem.xp

    def descent(state: Any) -> Any:
        count, search = state
        search, scale = _restarted(problem, search, product)
        found = _finish(problem, search, lambda problem: KrylovNewton(problem, product, eps, scale))
        examine = lambda: products.examined(problem, found, product, eps, scale)
        search = xp.cond(found.ended(Ending.MINIMUM, Ending.FLAT_MINIMUM), examine, lambda: found)
        return count + 1, problem.end(search, Ending.MAXITER, count == _MOST_SADDLES)

    return xp.while_loop(lambda state: state[1].ending == 0, descent, (NONE, search))[1]


def _restarted(problem: Problem, search: Search, product: Product) -> tuple[Search, Array]:
    """L-BFGS, restarted with its unknowns rescaled until that gains nothing; and the scales."""
    xp = problem.xp

    def restart(state: Any) -> Any:
        before, scale, turns, first, _ = state
        search, finished = descend(problem, before, scale, turns)
        gain, step = before.here.value - search.here.value, search.here.x - before.here.x
        idle = problem.negligible(search, gain, 0.8) | problem.small(search, step, 0.6)
        done = (finished & ~first & (idle | (gain <= problem.tol))) | ~problem.may_step(search)
        times = partial(product, search, search.here)
        scale = xp.cond(done, lambda: scale, lambda: products.equilibrated(xp, times, scale))
        return search, scale, turns * xp.pick(finished, 1, 2), NO, done

    start = search, np.ones(len(search.typical)), NONE + _FIRST_RESTART, YES, NO
    return xp.while_loop(lambda state: ~state[4], restart, start)[:2]


def gauss_newton(problem: Problem, start: Search) -> Search:
    """Gauss-Newton in a trust region. After a failure it tries once more, with shorter steps."""
    xp, direction, first = problem.xp, GaussNewton(problem), start.here
    lengths, size = direction.lengths(first), abs(first.x)

    def attempt(state: Any) -> Any:
        number, best = state
        # On the second try, no unknown is to change by much more than its own size at first.
        least = (number > 0) * norm(first.extra[0]) / xp.where(size > 0, size, np.inf)
        # A first step no longer than the start itself respects the user's guess at the magnitudes.
        radius = norm(direction.measure(start, first, least).scale * size) * 0.1**number
        search = trust_region(direction, start, radius, least)
        faded = (direction.lengths(search.here) <= problem.eps * lengths) & (lengths > 0)
        faded &= abs(search.here.x) > size
        lost = search.ended(Ending.FLAT_MINIMUM) & faded.any()
        lost &= search.here.value > problem.eps * first.value
        search = xp.cond(
            lost, lambda: search._replace(ending=Ending.FADED.code, runaway=faded), lambda: search
        )
        better = (number == 0) | (search.here.value < best.here.value)
        return number + 1, xp.cond(better, lambda: search, lambda: best)

    failures = Ending.STALLED, Ending.RUNAWAY, Ending.OVERFLOW, Ending.PLATEAU, Ending.FADED
    again = lambda state: (state[0] == 0) | ((state[0] == 1) & state[1].ended(*failures))
    return xp.while_loop(again, attempt, (NONE, start))[1]


def least_of_squares(problem: Problem, start: Search) -> Search:
    """Gauss-Newton, and then Newton's method if the residuals' own curvature may matter.

    That stalls the first at a minimum, and hides a saddle on which an unknown has started.
    """
    search = gauss_newton(problem, start)
    unmoved = (search.here.x == start.here.x) & problem.inside(search.here.x)
    level = search.ended(Ending.MINIMUM, Ending.FLAT_MINIMUM, Ending.PLATEAU)
    doubted = search.ended(Ending.STALLED) | (level & unmoved.any())
    rounding = problem.eps**0.7 * norm(GaussNewton(problem).lengths(search.here) * search.here.x)
    doubted &= (search.here.value > problem.tol + rounding**2) & (len(unmoved) <= DENSE_LIMIT)

    def finished() -> Search:
        limit = problem.xp.minimum(problem.maxiter, search.steps + NEWTON_STEPS)
        limited = dataclasses.replace(problem, maxiter=limit)
        whole = directions.by_columns(problem, directions.by_differences(problem))
        direction = DenseNewton(limited, whole, problem.eps**0.8)
        found = trust_region(direction, search._replace(ending=Ending.RUNNING.code))
        lower = found.here.value < search.here.value - problem.noise(search)
        return problem.xp.cond(lower | found.ended(Ending.MINIMUM), lambda: found, lambda: search)

    return problem.xp.cond(doubted, finished, lambda: search)

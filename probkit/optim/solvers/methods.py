"""Whole minimisers, each put together from a direction, its step control and the termination."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from probkit.optim.solvers import directions, kinks, products
from probkit.optim.solvers.backends import Array
from probkit.optim.solvers.directions import DenseNewton, Either, GaussNewton, KrylovNewton, Product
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

_Exact = Callable[[Array, Array], Array]
_FIRST, _SHORTER, _WHOLE, _OVER = np.arange(4)  # The stages of a search by residuals.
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
        return trust_region(direction(_limited(problem, search, steps)), search)

    return kinks.minimum(problem, search, smooth)


def _limited(problem: Problem, search: Search, steps: Array) -> Problem:
    limit = problem.xp.minimum(problem.maxiter, search.steps + steps)
    return dataclasses.replace(problem, maxiter=limit)


def _products(problem: Problem, product: _Exact | None) -> tuple[Product, float]:
    """Products with the Hessian, by `product(x, v)` or by differences; and their relative error."""
    if product is None:
        return directions.by_differences(problem), problem.eps**0.8
    return lambda _, point, v: product(point.x, v), problem.eps


def lbfgs(
    problem: Problem,
    search: Search,
    *,
    hessian: Callable[[Array], Array] | None = None,
    product: _Exact | None = None,
    whitened: bool = False,
    steps: int = NEWTON_STEPS,
) -> Search:
    """L-BFGS, finished and checked by Newton's method.

    That uses `hessian(x)` for up to `steps` steps, or else `product(x, v)`, or else differences of
    gradients. If a rough Hessian has `whitened` the unknowns, L-BFGS goes so far that one more
    may do.
    """
    size, (times, eps) = len(search.typical), _products(problem, product)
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


def gauss_newton(
    problem: Problem, start: Search, *, checked: bool = False, product: _Exact | None = None
) -> Search:
    """Gauss-Newton in a trust region. After a failure it tries once more, with shorter steps.

    It is blind to the residuals' own curvature, which stalls it at some minima and hides saddles.
    So the answer may be `checked` on the whole Hessian, and finished by Newton's method.
    """
    xp, linear, first = problem.xp, GaussNewton(problem), start.here
    lengths, size = linear.lengths(first), abs(first.x)
    times, eps = _products(problem, product)
    newton = DenseNewton(problem, directions.by_columns(problem, times), eps)

    def attempt(state: Any) -> Any:
        stage, best = state
        whole = stage == _WHOLE
        origin = xp.cond(whole, lambda: best._replace(ending=Ending.RUNNING.code), lambda: start)
        # On the second try, no unknown is to change by much more than its own size at first.
        least = (stage == _SHORTER) * norm(first.extra[0]) / xp.where(size > 0, size, np.inf)
        # A first step no longer than the start itself respects the user's guess at the magnitudes.
        radius = norm(linear.measure(start, first, least).scale * size) * 0.1**stage * ~whole
        limited = _limited(problem, origin, xp.pick(whole, NEWTON_STEPS, problem.maxiter))
        search = trust_region(
            Either(limited, newton, whole) if checked else linear, origin, radius, least
        )
        faded = (linear.lengths(search.here) <= problem.eps * lengths) & (lengths > 0)
        faded &= abs(search.here.x) > size
        lost = search.ended(Ending.FLAT_MINIMUM) & faded.any()
        lost &= search.here.value > problem.eps * first.value
        search = xp.cond(
            lost, lambda: search._replace(ending=Ending.FADED.code, runaway=faded), lambda: search
        )
        better = search.here.value < best.here.value - xp.pick(whole, _blur(problem, best), 0.0)
        final = search.ended(Ending.MINIMUM, Ending.STOPPED) | (search.steps >= problem.maxiter)
        better |= (stage == _FIRST) | (whole & final)
        best = xp.cond(better, lambda: search, lambda: best)
        failures = Ending.STALLED, Ending.RUNAWAY, Ending.OVERFLOW, Ending.PLATEAU, Ending.FADED
        again = (stage == _FIRST) & best.ended(*failures)
        check = lambda: _in_doubt(newton, best) if checked else NO
        doubted = xp.cond(~again & ~whole, check, lambda: NO)
        return xp.pick(again, _SHORTER, xp.pick(doubted, _WHOLE, _OVER)), best

    return xp.while_loop(lambda state: state[0] != _OVER, attempt, (_FIRST, start))[1]


def _blur(problem: Problem, search: Search) -> Array:
    """A fall in a sum of squares that `tol` or the rounding of its residuals could explain."""
    here = search.here
    length, terms = norm(here.extra[0]), norm(GaussNewton(problem).lengths(here) * here.x)
    return problem.tol + problem.eps**0.7 * length * (length + terms)


def _in_doubt(newton: DenseNewton, search: Search) -> Array:
    """Whether Gauss-Newton has ended where Newton's method may go on."""
    problem, here, blur = newton.problem, search.here, _blur(newton.problem, search)

    def unsettled() -> Array:
        curvature = newton.measure(search, here, np.zeros(len(here.x)))
        model = newton.model(curvature, here, problem.free(here))
        return ~model.convex | (model.newton_gain > blur)

    other = search.ended(Ending.STALLED, Ending.FLAT_MINIMUM, Ending.PLATEAU)
    inexact = here.value > blur
    return problem.xp.cond(
        inexact & search.ended(Ending.MINIMUM), unsettled, lambda: inexact & other
    )

"""Step control for quadratic models: a ball that grows and shrinks with their accuracy.

The ratios that move the radius are the usual ones (Nocedal and Wright, 2006, algorithm 4.1).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from probkit.optim.solvers import termination
from probkit.optim.solvers.backends import Array
from probkit.optim.solvers.directions import (
    Curvature,
    DenseNewton,
    Either,
    GaussNewton,
    KrylovNewton,
)
from probkit.optim.solvers.problem import NO, NONE, ZERO, Ending, Search, norm
from probkit.optim.solvers.quadratic import Quadratic

Direction = DenseNewton | Either | GaussNewton | KrylovNewton
_WORST = np.float64(-np.inf)  # A Python float's comparisons could not be negated by `~`.
_MISSES = 3  # Steps that rounding spoils, before no more precision is to be had.
_MOST_TRIALS = 200  # Each at least halves the radius.
_STALE = 100  # A remembered scale this many times too large can hide its unknown.


class _Region(NamedTuple):
    search: Search
    curvature: Curvature
    model: Quadratic
    history: termination.History
    radius: Array  # Zero until it has been chosen.
    misses: Array = NONE
    setbacks: Array = NONE
    stuck: Array = NO


def trust_region(
    direction: Direction, search: Search, radius: Array = ZERO, scale: Array = None
) -> Search:
    """Search to an ending. A first `radius` and a least `scale` may be given."""
    xp, forgotten = direction.problem.xp, np.zeros(search.typical.shape)

    def again(state: Any) -> Any:
        return _round(direction, *state), ZERO, forgotten

    start = search, radius, forgotten if scale is None else scale
    return xp.while_loop(lambda state: state[0].ending == 0, again, start)[0]


def _round(direction: Direction, search: Search, radius: Array, scale: Array) -> Search:
    """Steps up to a stationary point. The search still runs if it should start afresh there."""
    problem, xp = direction.problem, direction.problem.xp

    def converged(r: _Region) -> Array:
        return termination.converged(problem, r.search, r.history, r.model, direction.exact)

    curvature = direction.measure(search, search.here, scale)
    search = problem.end(search, Ending.NO_CURVATURE, ~curvature.sound)
    model = direction.model(curvature, search.here, problem.free(search.here))
    region = xp.while_loop(
        lambda r: problem.may_step(r.search) & ~r.stuck & ~converged(r),
        lambda r: _advance(direction, r),
        _Region(search, curvature, model, termination.History.empty(len(scale)), radius),
    )
    search, curvature, model, *_, stuck = region
    if search.hessian is not None:
        search = search._replace(hessian=curvature.parts[0])
    near = stuck & termination.nearly_converged(problem, search, model)
    search = problem.end(search, Ending.STALLED, stuck & ~near)
    # A subspace's model is believed only after steps that have come to rest.
    cut_short = ~problem.may_step(search) & (not direction.exact)
    search = problem.end(search, Ending.MAXITER, cut_short | (~near & ~converged(region)))
    stale = model.null.any() & (curvature.scale > _STALE * curvature.own_scale).any()
    search, shrunk = termination.remeasured(problem, search, model)
    afresh = stale | shrunk
    if problem.wary:
        before = termination.end_on_kink(problem, search, curvature.own_scale)
        doubted = near & (region.misses >= _MISSES) & problem.may_step(before)
        edge_on = lambda: termination.edged_on(problem, before, model)
        search = xp.cond(doubted, edge_on, lambda: before)
        afresh |= search.steps > before.steps
    conclude = lambda: termination.conclude(problem, search, model)
    return xp.cond((search.ending == 0) & ~afresh, conclude, lambda: search)


class _Attempts(NamedTuple):
    search: Search
    curvature: Curvature
    radius: Array
    misses: Array
    setbacks: Array
    left: Array  # How many more may be made.
    moved: Array = NO


def _advance(direction: Direction, region: _Region) -> _Region:
    """Take one step, shrinking the ball until one helps."""
    problem, xp, model = direction.problem, direction.problem.xp, region.model
    here, near = region.search.here, termination.nearly_converged(problem, region.search, model)

    def first_radius() -> Array:
        reach = xp.maximum(abs(here.value) ** 0.5, norm(model.slopes))
        reach = xp.pick(reach > 0, reach, 1.0)
        trusted = model.convex & ~model.null.any()
        return xp.pick(trusted, xp.minimum(model.newton_length, 1e3 * reach), reach)

    def attempt(t: _Attempts) -> _Attempts:
        x, predicted = _propose(direction, region, t.radius)
        futile = (t.misses >= _MISSES) | problem.small(t.search, x - here.x, 3.0)
        futile |= t.setbacks >= problem.patience
        return xp.cond(futile, lambda: t._replace(left=NONE), lambda: judge(t, x, predicted))

    def judge(t: _Attempts, x: Array, predicted: Array) -> _Attempts:
        search, trial = problem.at(t.search, x)
        ratio = xp.pick(predicted > 0, problem.decrease(search, trial) / predicted, _WORST)
        measure = lambda: direction.measure(search, trial, t.curvature.scale)
        curvature = xp.cond(ratio > 1e-4, measure, lambda: t.curvature._replace(sound=NO))
        length, moved = norm(model.scale * (x - here.x)), curvature.sound
        smaller = xp.minimum(t.radius, length) * xp.pick(ratio > -1, 0.5, 0.25)
        larger = xp.maximum(t.radius, length * xp.pick(abs(ratio - 1) < 0.05, 4.0, 2.0))
        radius = xp.pick(moved & (ratio >= 0.25), xp.pick(ratio > 0.75, larger, t.radius), smaller)
        short = (abs(x - here.x) <= termination.SHORT * search.typical).all() | model.null.any()
        rounded = short | problem.negligible(search, model.newton_gain, 0.65)
        misses = t.misses + (near & rounded & ~((ratio > 0.25) & (ratio < 2)))
        setbacks = t.setbacks + (~near & short & (ratio < 0.25))
        taken = lambda: (problem.move(search, trial), curvature)
        search, curvature = xp.cond(moved, taken, lambda: (search, t.curvature))
        return _Attempts(search, curvature, radius, misses, setbacks, t.left - 1, moved)

    radius = xp.cond(region.radius > 0, lambda: region.radius, first_radius)
    start = _Attempts(
        region.search,
        region.curvature,
        radius,
        region.misses * near,
        region.setbacks,
        NONE + _MOST_TRIALS,
    )
    t = xp.while_loop(lambda t: (t.left > 0) & ~t.moved, attempt, start)

    def onward() -> _Region:
        new = direction.model(t.curvature, t.search.here, problem.free(t.search.here))
        search, history = termination.watch_drift(problem, t.search, region.history, model, new)
        return _Region(search, t.curvature, new, history, t.radius, t.misses, t.setbacks)

    return xp.cond(
        t.moved, onward, lambda: region._replace(search=t.search, misses=t.misses, stuck=~t.moved)
    )


def _propose(direction: Direction, region: _Region, radius: Array) -> tuple[Array, Array]:
    """A point within the ball and the bounds, and the gain that the model expects there."""
    problem, xp, model = direction.problem, direction.problem.xp, region.model
    here, bounds = region.search.here, problem.bounds
    x, step = here.x, model.step(xp, radius)

    def hold_more(state: Any) -> Any:
        held = state[0] | problem.blocked(x, state[1])
        return held, direction.model(region.curvature, here, ~held).step(xp, radius)

    def best_within_bounds() -> Array:
        assert bounds is not None
        pushes = lambda state: (problem.blocked(x, state[1]) & ~state[0]).any()
        _, along = xp.while_loop(pushes, hold_more, (~problem.free(here), step))
        wall = xp.where(along > 0, bounds[1], bounds[0])
        room = xp.where(along != 0, (wall - x) / along, np.inf)
        first = xp.minimum(room.min(), 1.0)
        touching = xp.where(room <= first, wall, x + first * along)
        options = [problem.clip(y) for y in (x + step, x - step, x + along, touching)]
        return xp.stack(options)[xp.argmin(-xp.stack([model.gain(y - x) for y in options]))]

    y = x + step
    if bounds is not None:
        y = xp.cond((problem.clip(y) == y).all(), lambda: x + step, best_within_bounds)
    return y, model.gain(y - x)

"""When a search by quadratic models is over, and what it has found."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from probkit.optim.solvers.backends import Array
from probkit.optim.solvers.problem import (
    NO,
    NONE,
    Ending,
    Iterate,
    Problem,
    Search,
    norm,
    scattered,
)
from probkit.optim.solvers.quadratic import Quadratic

_DRIFT = 5  # Newton steps that do not shrink, before an unknown counts as running away.
_MOVING = 1e-4  # A step of this share of an unknown's size is more than a last correction.
_VANISHED = 1e-80  # An objective this small is on its way to underflow.
SHORT = 1e-3  # Over this share of each unknown, a smooth objective is close to its model:
_MISMATCH = 0.05  # within this share of its change, as rounding errors seldom are.
_SHRUNK = 0.1  # Of a typical size. Below, a step that is short beside that may be long.
_MOST_FLAT_DIRECTIONS = 10
_CORRECTIONS = 8  # After a probe of a hundredth, each gains two of float64's digits.
_FURTHER, _ALIKE = 1.125, 0.07  # There a bend's slope has grown by 0.125, and |x|**1.5's by 0.06.
_PROBE_LENGTHS = np.array([1e-2, -1e-2, 1.0, -1.0])  # As shares of the unknowns.


class History(NamedTuple):
    """What the models so far have shown."""

    step: Array  # The last one's Newton step,
    gain: Array  # and the gain that it promised: NaN, if there was none.
    drift: Array  # For each unknown, how many steps in a row have kept their length.
    heading: Array  # The last step that shrank only linearly, or zeros.

    @staticmethod
    def empty(size: int) -> History:
        """Before the first step."""
        return History(np.zeros(size), np.float64(np.nan), np.zeros(size, np.int64), np.zeros(size))


def watch_drift(
    problem: Problem, search: Search, history: History, last: Quadratic, model: Quadratic
) -> tuple[Search, History]:
    """Note a step from `last` to `model`, and end a search that is running away.

    That is one whose gains have vanished while its steps keep their length, as on `exp(-x)`.
    """
    xp, step, gain, value = problem.xp, model.newton_step, model.newton_gain, search.here.value
    length = abs(step)
    onward = (step * last.newton_step > 0) & (length >= 0.9 * abs(last.newton_step))
    onward &= (length > _MOVING * search.typical) & (length < 2 * search.typical)
    if problem.bounds is not None:
        onward &= xp.isinf(xp.where(step > 0, problem.bounds[1], problem.bounds[0]))
    drift = (history.drift + 1) * (onward & (gain < 0.9 * last.newton_gain))
    drift = xp.pick((gain > 0) | (abs(value) > _VANISHED), drift, history.drift)
    rate = history.gain / last.newton_gain
    heading = xp.pick((rate > 2) & (rate < 100), last.newton_step, history.heading)
    size = xp.maximum(xp.minimum(abs(value), search.gained), _VANISHED)
    away = (drift.max() >= _DRIFT) & (gain <= problem.eps**0.7 * size)
    search = problem.end(search, Ending.RUNAWAY, away, lambda: drift >= _DRIFT)
    return search, History(last.newton_step, last.newton_gain, drift, heading)


def converged(
    problem: Problem, search: Search, history: History, model: Quadratic, exact: bool
) -> Array:
    """Whether the model shows that no more precision is to be had."""
    eps, step, gain = problem.eps, model.newton_step, model.newton_gain

    def settled() -> Array:
        length, size = abs(step), abs(search.here.x)
        done = (gain <= problem.tol) | (length <= 2 * eps * size).all()
        done |= problem.negligible(search, gain) & (length <= eps**0.75 * size).all()
        # An unknown whose answer is zero has only its earlier sizes to be compared with.
        slowing = problem.negligible(search, history.gain) & problem.small(search, step, 0.75)
        done |= (gain <= history.gain) & (slowing | problem.small(search, history.step, 2.0))
        if not exact:  # Then the steps shrink only linearly, and each is costly.
            last = (length <= _MOVING * search.typical).all()
            done |= last & nearly_converged(problem, search, model)
        return done

    possible = (gain <= problem.tol) | problem.negligible(search, gain, 0.65)
    possible |= problem.small(search, step, 0.5)
    return problem.xp.cond(model.convex & possible, settled, lambda: NO)


def nearly_converged(problem: Problem, search: Search, model: Quadratic) -> Array:
    """Whether what the model still promises can be put down to rounding."""
    little = problem.negligible(search, model.newton_gain, 0.65)
    rounded = (abs(model.newton_step) <= problem.eps**0.5 * search.typical).all()
    if problem.wary:  # In an exact fit, the others' rounding moves an unknown that stays at zero.
        left = abs(search.here.value) + model.newton_gain
        rounded |= left**0.5 <= problem.eps**0.95 * norm(model.scale * search.here.x)
    return model.convex & (little | rounded)


def edged_on(problem: Problem, search: Search, model: Quadratic) -> Search:
    """The search after a sliver of Newton's step, if bends and not rounding spoiled longer ones.

    Beside a large constant, or far from the origin, a whole valley is as small as rounding might
    be. But then the objective follows the model over a sliver, or failing that its gradient does.
    """
    here, step, expected = search.here, model.newton_step, 2 * SHORT * model.newton_gain
    search, trial = problem.at(search, here.x + SHORT * step)
    hidden = problem.negligible(search, expected, 0.9)
    seen = problem.xp.pick(
        hidden, (trial.gradient - here.gradient) @ step, here.value - trial.value
    )
    follows = abs(seen - expected) < _MISMATCH * expected
    return problem.xp.cond(follows, lambda: problem.move(search, trial), lambda: search)


def remeasured(problem: Problem, search: Search, model: Quadratic) -> tuple[Search, Array]:
    """The search, with any unknown that has outlived its typical size given a new one; and if so.

    An unknown that has shrunk far may be the rounding error of a zero, or on its way to a tiny
    answer. Only in the second case does the objective follow the model over a part of its size.
    """
    xp, eps, (x, value, *_) = problem.xp, problem.eps, search.here
    size, step, gain = abs(x), model.newton_step, model.newton_gain
    shrunk = (size > 0) & (size < _SHRUNK * search.typical) & (abs(step) > eps**0.5 * size)
    matters = ~problem.negligible(search, gain, 0.65) & (gain > max(problem.tol, _VANISHED))

    def probe() -> tuple[Search, Array]:
        counted, trial = problem.at(search, x + SHORT * shrunk * xp.copysign(size, step))
        expected = model.gain(trial.x - x)
        follows = abs(value - trial.value - expected) < _MISMATCH * abs(expected)
        return counted._replace(typical=xp.where(shrunk & follows, size, search.typical)), follows

    return xp.cond((search.ending == 0) & matters & shrunk.any(), probe, lambda: (search, NO))


def conclude(problem: Problem, search: Search, history: History, model: Quadratic) -> Search:
    """End the search at a stationary point, or take a step down from it.

    Where the curvature vanishes, only values tell a minimum from an inflection or a plateau. Where
    it soars, as for `x * log(x)` near zero, only they show that a tiny step is not the last.
    """
    xp, here = problem.xp, search.here
    flats = xp.minimum(model.null.sum(), _MOST_FLAT_DIRECTIONS)
    # A product of three unknowns at zero only changes with all of them, so a blend is tried too.
    count = len(_PROBE_LENGTHS) * (flats + ((flats > 1) & problem.wary))
    noise, step = problem.noise(search), model.newton_step
    growing = xp.where((step * here.x > 0) & (abs(step) > abs(here.x)), step, 0.0)

    def flat(i: Array) -> Array:
        number = i // len(_PROBE_LENGTHS)
        alone = lambda: model.directions[:, xp.argsort(-1 * model.null)[number]]
        blend = lambda: model.directions @ (model.null * scattered(len(model.null), NONE))
        direction = xp.cond(number < flats, alone, blend)
        length = (np.arange(len(_PROBE_LENGTHS)) == i % len(_PROBE_LENGTHS)) * _PROBE_LENGTHS
        return length.sum() * direction / abs(direction / xp.where(here.x != 0, here.x, 1.0)).max()

    def onward(i: Array) -> Array:
        heading = xp.pick((i == count) & history.heading.any(), history.heading, growing)
        shares = abs(heading) / xp.where(search.typical > 0, search.typical, np.inf)
        return _PROBE_LENGTHS[0] * heading / shares.max()

    def probe(state: Any) -> Any:
        i, search, rises, _ = state
        move = xp.cond(i < count, lambda: flat(i), lambda: onward(i))
        search, trial = problem.at(search, here.x + move)
        # The model takes a slope along a flat direction for rounding, but values may bear it out.
        expected = -(here.gradient @ move)
        sloping = (i < count) & (expected > problem.tol + problem.eps**0.7 * abs(here.value))
        back = lambda: _to_floor(problem, search, trial, model)
        risen = xp.isfinite(trial.value) & (trial.value > here.value)
        aside = (i < count) & (trial.value > here.value + noise) & problem.wary
        search, trial = xp.cond(sloping | aside, back, lambda: (search, trial))
        lower = trial.value < here.value - noise
        lower |= sloping & (abs(here.value - trial.value - expected) < _MISMATCH * expected)
        search = xp.cond(lower, lambda: problem.move(search, trial), lambda: search)
        return i + 1, search, rises | (risen & (i < len(_PROBE_LENGTHS) * flats)), lower

    probes = count + history.heading.any() + growing.any()
    start = NONE, search, NO, NO
    _, search, rises, lower = xp.while_loop(lambda s: (s[0] < probes) & ~s[3], probe, start)
    level = (model.null | ~(model.directions != 0).any(axis=0)).all() & model.null.any()
    plateau = level & ~rises & problem.negligible(search, search.gained)
    plateau &= here.value > problem.least
    search = problem.end(search, Ending.PLATEAU, ~lower & plateau)
    search = problem.end(search, Ending.FLAT_MINIMUM, ~lower & model.null.any())
    return problem.end(search, Ending.MINIMUM, ~lower)


def _to_floor(
    problem: Problem, search: Search, point: Iterate, model: Quadratic
) -> tuple[Search, Iterate]:
    """Where the model's steps lead from `point`, which a straight line took up a valley's side."""
    xp = problem.xp

    def correct(state: Any) -> Any:
        left, search, point = state
        shares = point.gradient @ model.directions / xp.where(model.null, np.inf, model.values)
        search, trial = problem.at(search, point.x - model.directions @ shares)
        lower = trial.value < point.value
        return (left - 1) * lower, search, xp.cond(lower, lambda: trial, lambda: point)

    return xp.while_loop(lambda state: state[0] > 0, correct, (NONE + _CORRECTIONS, search, point))[
        1:
    ]


def end_on_kink(problem: Problem, search: Search, scale: Array) -> Search:
    """The search, stalled if its gradient leaps right beside it. Curvatures have this `scale`.

    Exactly on a kink, as `abs` is at a start of zero, derivatives are a convention that may look
    like a smooth minimum's. A leap, unlike rounding or a bend, is much the same a little further.
    """
    xp, here = problem.xp, search.here
    reach = (norm(scale * here.x) + abs(here.value) ** 0.5) / scale
    usual = xp.where(search.typical > 0, search.typical, 1.0)
    size = xp.maximum(abs(here.x), xp.where((reach > 0) & (reach < usual), reach, usual))
    signs, inside = scattered(len(size), NONE), problem.inside(here.x)
    step = problem.eps**0.8 * size * (signs + xp.copysign(1.0, signs)) * inside
    change = lambda trial: (trial.gradient - here.gradient) * inside / scale

    def look(state: Any) -> Any:
        side, search = state
        search, beside = problem.at(search, here.x + side * step)
        leap = norm(change(beside))

        def further() -> Search:
            counted, trial = problem.at(search, here.x + _FURTHER * side * step)
            sloping = here._replace(gradient=beside.gradient)  # By which the kink is measured.
            stalled = lambda: counted._replace(here=sloping, ending=Ending.STALLED.code)
            alike = norm(change(trial) - change(beside)) < _ALIKE * leap
            return xp.cond(alike, stalled, lambda: counted)

        steep = leap > problem.eps**-0.25 * norm(scale * step)
        return side + 2, xp.cond(steep, further, lambda: search)

    going = lambda s: (s[0] < 2) & (s[1].ending == 0) & (here.value > problem.least)
    return xp.while_loop(going, look, (NONE - 1, search))[1]

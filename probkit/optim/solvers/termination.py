"""When a search by quadratic models is over, and what it has found."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from probkit.optim.solvers.backends import Array
from probkit.optim.solvers.problem import (
    NO,
    NONE,
    YES,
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
MISMATCH = 0.05  # within this share of its change, as rounding errors seldom are.
_SHRUNK = 0.1  # Of a typical size. Below, a step that is short beside that may be long.
_MOST_FLAT_DIRECTIONS = 10
_CORRECTIONS = 8  # After a probe of a hundredth, each gains two of float64's digits.
_FURTHER, _ALIKE = 1.125, 0.07  # There a bend's slope has grown by 0.125, and |x|**1.5's by 0.06.
CLEAR = 100  # A change of this many rounding errors is measured well within `MISMATCH`.
_RUNG = np.exp(2)  # Between the lengths of probes. No round number, at which terms might cancel.
_MOST_RUNGS = 40  # Of shortening probes. They span twice float64's digits.


class History(NamedTuple):
    """What the models so far have shown."""

    step: Array  # The last one's Newton step,
    gain: Array  # and the gain that it promised: NaN, if there was none.
    drift: Array  # For each unknown, how many steps in a row have kept their length.

    @staticmethod
    def empty(size: int) -> History:
        """Before the first step."""
        return History(np.zeros(size), np.float64(np.nan), np.zeros(size, np.int64))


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
    size = xp.maximum(xp.minimum(abs(value), search.gained), _VANISHED)
    away = (drift.max() >= _DRIFT) & (gain <= problem.eps**0.7 * size)
    search = problem.end(search, Ending.RUNAWAY, away, lambda: drift >= _DRIFT)
    return search, History(last.newton_step, last.newton_gain, drift)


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
    taken = lambda: problem.move(search, trial)
    return problem.xp.cond(_matches(seen, expected), taken, lambda: search)


def _matches(seen: Array, expected: Array) -> Array:
    return abs(seen - expected) < MISMATCH * abs(expected)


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
        follows = _matches(value - trial.value, model.gain(trial.x - x))
        return counted._replace(typical=xp.where(shrunk & follows, size, search.typical)), follows

    return xp.cond((search.ending == 0) & matters & shrunk.any(), probe, lambda: (search, NO))


class _Probes(NamedTuple):
    """What values around a stationary point have shown."""

    search: Search
    risen: Array = NO
    level: Array = NO  # As in a curved valley of minima, whose Hessian is not quite singular.
    lower: Array = NO  # Then the search has moved there.


def conclude(problem: Problem, search: Search, model: Quadratic) -> Search:
    """End the search at a stationary point, or take a step down from it.

    Where the curvature vanishes, only values tell a minimum from an inflection or a plateau. Where
    it soars, as for `x * log(x)` near zero, only they show that a tiny step is not the last.
    """
    xp, here = problem.xp, search.here
    search, doubted = _doubted(problem, search, model)
    # A valley's bend casts doubt on its sides too, yet they still lead back to its floor.
    weak = model.null | (doubted & (model.values < problem.eps**0.5 * model.values.max()))
    singles = xp.minimum(doubted.sum(), _MOST_FLAT_DIRECTIONS)
    # A product of three unknowns at zero only changes with all of them, so a blend is tried too.
    count = 2 * (singles + ((singles > 1) & problem.wary))

    def probe(state: Any) -> Any:
        i, found = state
        side, single = 1 - i % 2 * 2, i < 2 * singles

        def alone() -> tuple[Array, Array]:
            k = xp.argsort(xp.where(doubted, model.values, np.inf))[i // 2]
            return side * model.directions[:, k], weak | (np.arange(len(weak)) == k)

        def blend() -> tuple[Array, Array]:
            v = side * model.directions @ (doubted * scattered(len(doubted), NONE))
            return xp.where(problem.blocked(here.x, v), -v, v), doubted

        new = _walk(problem, found, model, *xp.cond(single, alone, blend))
        return i + 1, new._replace(risen=xp.pick(single, new.risen, found.risen))

    going = lambda state: (state[0] < count) & ~state[1].lower
    search, risen, level, lower = xp.while_loop(going, probe, (NONE, _Probes(search)))[1]
    plateau = (model.null | ~(model.directions != 0).any(axis=0)).all() & model.null.any()
    plateau &= ~risen & problem.negligible(search, search.gained) & (here.value > problem.least)
    kind = xp.pick(model.null.any() | level, Ending.FLAT_MINIMUM.code, Ending.MINIMUM.code)
    ending = xp.pick(plateau, Ending.PLATEAU.code, kind)
    return search._replace(ending=xp.pick(lower, search.ending, ending))


def _doubted(problem: Problem, search: Search, model: Quadratic) -> tuple[Search, Array]:
    """A mask of the model's directions that have no curvature, or none that lasts.

    Newton's steps also come to rest beside an inflection. But there the curvature changes
    altogether within a few of them, whereas at a regular minimum it holds for very many.
    """
    xp, here = problem.xp, search.here
    reach = norm(model.scale * here.x) + abs(here.value) ** 0.5
    rounding = problem.eps * xp.pick(reach > 0, reach, norm(model.scale))
    pull = CLEAR * xp.copysign(abs(model.slopes) + rounding, model.slopes) * ~model.null
    search, trial = problem.at(search, here.x - model.directions @ (pull / model.values))
    expected = model.values * (((trial.x - here.x) * model.scale**2) @ model.directions)
    seen = (trial.gradient - here.gradient) @ model.directions
    return search, model.null | (abs(seen - expected) > abs(pull) / 2)


def _walk(
    problem: Problem, found: _Probes, model: Quadratic, direction: Array, along: Array
) -> _Probes:
    """What is `found` after probes along one more `direction`, in a valley `along` these.

    No one length will do, since a higher power takes over from an inflection's at any distance. So
    probes lengthen while the objective stays level, or else shorten until it is, or is as modelled.
    """
    xp, here = problem.xp, found.search.here
    first = direction / abs(direction / xp.where(here.x != 0, here.x, 1.0)).max() / _RUNG**2
    length, rounding = norm(model.scale * here.x), problem.eps**0.7 * abs(here.value)
    least = (problem.eps * length) ** 2 + _VANISHED  # What the unknowns' own rounding leaves.
    hidden = least + rounding + problem.tol

    def probe(state: Any) -> Any:
        rung, (search, risen, level, _), _ = state
        move = first * _RUNG**rung
        search, trial = problem.at(search, here.x + move)
        finite, whole = xp.isfinite(trial.value), (trial.x == here.x + move).all()
        risen |= finite & (trial.value > here.value)
        # The model takes a slope along a flat direction for rounding, but values may bear it out.
        expected = -(here.gradient @ move)
        sloping, aside = expected > hidden, (trial.value > here.value + hidden) & problem.wary
        foreseen = aside & (abs(here.value - trial.value - model.gain(move)) <= hidden)
        back = lambda: _to_floor(problem, search, trial, model, along)
        search, trial = xp.cond(
            finite & ~foreseen & (sloping | aside), back, lambda: (search, trial)
        )
        fall = here.value - trial.value
        wide = whole & (norm(model.scale * move) > SHORT * length)
        level |= wide & (rung >= 0) & (abs(fall) <= CLEAR * least + rounding)
        plain = sloping & _matches(fall, expected)
        plain |= (rung >= 0) & (fall > problem.noise(search))
        slight, tested = fall > least + problem.tol, lambda: _borne_out(problem, search, trial)
        search, lower = xp.cond(slight & ~plain, tested, lambda: (search, plain))
        search = xp.cond(lower, lambda: problem.move(search, trial), lambda: search)
        up = (rung >= 0) & (fall >= -hidden) & (abs(2 * move) < xp.maximum(abs(here.x), 1.0)).all()
        down = (rung <= 0) & (rung > -_MOST_RUNGS) & (abs(fall) > hidden) & ~up & problem.wary
        onward = (up | down) & ~lower & ~foreseen
        return rung + 1 * up - 1 * down, _Probes(search, risen, level, lower), onward

    return xp.while_loop(lambda state: state[2], probe, (NONE, found, YES))[1]


def _borne_out(problem: Problem, search: Search, trial: Iterate) -> tuple[Search, Array]:
    """Whether a slight fall to `trial` is real: values follow the gradient just beside it."""
    here = search.here
    search, beside = problem.at(search, trial.x + SHORT * (here.x - trial.x))
    expected = (trial.gradient + beside.gradient) @ (beside.x - trial.x) / 2
    error, fall = abs(beside.value - trial.value - expected), here.value - trial.value
    return search, error < MISMATCH * problem.xp.minimum(abs(expected), fall)


def _to_floor(
    problem: Problem, search: Search, point: Iterate, model: Quadratic, along: Array
) -> tuple[Search, Iterate]:
    """Where the model's steps lead from `point`, which a straight line took up a valley's side."""
    xp = problem.xp

    def correct(state: Any) -> Any:
        left, search, point = state
        shares = point.gradient @ model.directions / xp.where(along, np.inf, model.values)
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
    It looks to both sides, and then in from the bounds, where only a pull inward counts.
    """
    xp, here = problem.xp, search.here
    reach = (norm(scale * here.x) + abs(here.value) ** 0.5) / scale
    usual = xp.where(search.typical > 0, search.typical, 1.0)
    size = xp.maximum(abs(here.x), xp.where((reach > 0) & (reach < usual), reach, usual))
    signs, inside = scattered(len(size), NONE), problem.inside(here.x)
    offset = problem.eps**0.8 * size * (signs + xp.copysign(1.0, signs))
    inward = xp.where(problem.blocked(here.x, offset), -offset, offset)
    pull = lambda point: xp.where(problem.blocked(here.x, -point.gradient), 0.0, point.gradient)

    def look(state: Any) -> Any:
        i, search = state
        moved = inside == (i < 2)
        step = inward * moved * xp.pick(i == 0, -1.0, 1.0)
        change = lambda trial: (pull(trial) - pull(here)) * moved / scale
        search, beside = problem.at(search, here.x + step)
        leap = norm(change(beside))

        def further() -> Search:
            counted, trial = problem.at(search, here.x + _FURTHER * step)
            sloping = here._replace(gradient=beside.gradient)  # By which the kink is measured.
            stalled = lambda: counted._replace(here=sloping, ending=Ending.STALLED.code)
            alike = norm(change(trial) - change(beside)) < _ALIKE * leap
            return xp.cond(alike, stalled, lambda: counted)

        steep = leap > problem.eps**-0.25 * norm(scale * step)
        return i + 1, xp.cond(steep, further, lambda: search)

    looks = 2 + 1 * (~inside).any()
    going = lambda s: (s[0] < looks) & (s[1].ending == 0) & (here.value > problem.least)
    return xp.while_loop(going, look, (NONE, search))[1]

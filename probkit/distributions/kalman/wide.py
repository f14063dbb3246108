"""Variances far above those that the data leave, which a covariance matrix cannot hold beside them.

The filter keeps a modest part of each. The excess is `root @ shocks`, for standard normal shocks
that it takes to be zero. Its errors are linear in those, as in a diffuse start, so a second filter
learns them from its errors. That one only turns and scales the root, and subtracts no variances.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from probkit.core import ops
from probkit.core.control import cond, scan
from probkit.core.tensor import Tensor
from probkit.distributions.kalman.diffuse import (
    LAST_DIGIT,
    ROUNDING,
    cleaned,
    faded,
    outer,
    product,
)
from probkit.distributions.numerics import diagonal, identity

_WIDE = 1e4  # A variance at most this far above a modest one costs only four digits.
_UNSEEN = 1e100  # The unit of an element that nothing observes, so that it is the last pivot.
TOO_WIDE = (
    "initial_covariance, state_noise or transition_covariance is too far above the variances that "
    "the data leave to keep six digits, in states that the series tells apart poorly or not at "
    "all; make it smaller, or mark a start that is unknown as diffuse"
)


class Turn(NamedTuple):
    """`(I - weight * outer(axis, axis)) * scales`, from shocks after an error to those before."""

    axis: Tensor
    weight: Tensor
    scales: Tensor


class Excess(NamedTuple):
    """What the wide variances add to a state: `shift @ [*start, 1] + root @ shocks`."""

    shift: Tensor
    root: Tensor


class Lesson(NamedTuple):
    """What one error says of the shocks."""

    error: Tensor  # Its slopes in the start, and then its value.
    variance: Tensor
    reach: Tensor  # Its slopes in the earlier shocks.
    shrink: Tensor  # The first filter's deviation, beside this one.
    turn: Turn
    doubt: Tensor  # The relative error that rounding may have left in the variance.


def is_wide(variances: Tensor, modest: Tensor) -> Tensor:
    return ops.any(variances > _WIDE * modest, axis=-1)


def split(covariance: Tensor, modest: Tensor) -> tuple[Tensor, Tensor]:
    """`covariance` as `kept + root @ root.T`, where no variance of `kept` is wide.

    `kept` has the same range, so the filter still knows which values are exact. It also has all
    the derivatives of variances that are zero, which a root would lose.
    """
    rounding, index = ROUNDING * diagonal(covariance), ops.arange(len(modest), device=modest.device)

    def step(state: tuple[Tensor, Tensor], _: None) -> tuple[Any, Tensor]:
        rest, kept = state
        i = ops.argmax(diagonal(rest) / modest)
        wide = rest[i, i] > _WIDE * modest[i]
        variance, share = ops.where(wide, rest[i, i], 2), ops.where(wide, modest[i], 1)
        column = ops.where(wide, rest[i] / variance, 0)
        rest, done = rest - outer(column, rest[i]), wide & (index == i)
        gone = wide & (diagonal(rest) <= rounding)
        rest = cleaned(rest, ops.where(gone[:, None] | gone, math.inf, 0))
        rest = ops.where(done[:, None] | done, 0, rest)
        return (rest, kept + share * outer(column, column)), column * ops.sqrt(variance - share)

    (rest, kept), columns = scan(step, (covariance, 0 * covariance), length=len(modest))
    return (rest + rest.T) / 2 + kept, columns.T


def _reflection(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Householder's axis and weight, which gather `x` in its largest entry, and a mark of that.

    With that pivot, a small column never takes in more than its own size of a large one.
    """
    i = ops.argmax(abs(x))
    pivot, some = ops.arange(len(x), device=x.device) == i, x[i] != 0
    x = ops.where(pivot, 1, x / ops.where(some, x[i], 1))
    length = ops.sqrt(x @ x)
    return ops.where(pivot, 1 + length, x), ops.where(some, 1 / (length * (length + 1)), 0), pivot


def _reflected(rows: Tensor, axis: Tensor, weight: Tensor) -> Tensor:
    """With zeros for what has cancelled: the residue of a wide column would pass for a variance."""
    terms = abs(rows) + outer(abs(rows) @ abs(axis), weight * abs(axis))
    return cleaned(rows - outer(rows @ axis, weight * axis), ROUNDING * terms)


def narrowed(rows: Tensor, units: Tensor) -> Tensor:
    """`rows`, turned so that its first `len(units)` are zero beyond as many columns."""
    size, index = len(units), ops.arange(rows.shape[1], device=rows.device)

    def step(rows: Tensor, k: Tensor) -> tuple[Tensor, None]:
        rest = ops.where(index >= k, rows[:size], 0)
        row = rest[ops.argmax(ops.max(abs(rest), axis=1) / units)]
        axis, weight, _ = _reflection(row)
        i = ops.where(weight > 0, ops.argmax(abs(row)), k)
        order = ops.where(index == k, i, ops.where(index == i, k, index))
        return _reflected(rows, axis, weight)[:, order], None

    return scan(step, rows, index[:size])[0]


def _observe(x: Excess, item: tuple[Tensor, ...]) -> tuple[Excess, Lesson]:
    """The excess after an error of the first filter, which has this view, gain and variance."""
    z, gain, own, error = item
    z, used = ops.where(own < math.inf, z, 0), own < math.inf
    own, reach, moved = ops.where(used, own, 1), product(z, x.root, ROUNDING), z @ x.shift
    variance, error = own + reach @ reach, error - moved
    shrink = ops.sqrt(own / variance)
    # Potter's update is smooth where nothing is reached, but cancels where much is. There the
    # shocks are turned so that only one is reached, and that one is scaled.
    much, (axis, weight, pivot) = variance > 2 * own, _reflection(reach)
    turn = Turn(
        ops.where(much, axis, reach),
        ops.where(much, weight, 1 / (variance * (1 + shrink))),
        ops.where(much & pivot, shrink, 1),
    )
    root = x.root - outer(gain, reach)
    shift = x.shift - outer(gain, moved) + outer(root @ (reach / variance), error)
    rounding = LAST_DIGIT * abs(z) @ abs(x.root)
    doubt = ops.stop_gradient((abs(reach) + rounding) @ rounding / variance)
    lesson = Lesson(error, ops.where(used, variance, math.inf), reach, shrink, turn, doubt)
    return Excess(shift, _reflected(root, turn.axis, turn.weight) * turn.scales), lesson


def advance(
    x: Excess, a: Tensor, entering: list[Tensor], errors: tuple[Tensor, ...], modest: Tensor
) -> tuple[Excess, tuple[Tensor, Lesson]]:
    """One step of the second filter, in which shocks enter by the roots that are `entering`.

    It also gives the earlier shocks, in terms of the later ones and of others that no later state
    depends on (or zeros, if none enter), and the lessons of the `errors`.
    """
    n, units = len(a), ops.sqrt(ops.where(modest < math.inf, modest, 0))
    shift, root = (faded(part, units[:, None]) for part in x)
    root = product(a, root, ROUNDING)
    roots = ops.concat([root, *entering], axis=1)
    earlier = identity(roots.shape[1], a)[:n]

    def merge() -> tuple[Tensor, Tensor]:
        rows = narrowed(ops.concat([roots, earlier]), ops.where(units > 0, units, _UNSEEN))
        return rows[:n, :n], rows[n:]

    same = root, 0 * earlier
    root, origins = cond(ops.any(roots[:, n:] != 0), merge, lambda: same) if entering else same
    x, lessons = scan(_observe, Excess(a @ shift, root), errors)
    return x, (origins, lessons)


def no_lessons(error: Tensor, variance: Tensor, n: int) -> Lesson:
    """Those of errors that reach none of the n shocks."""
    zero, zeros = ops.zeros_like(variance), ops.zeros((*variance.shape, n), device=variance.device)
    return Lesson(error, variance, zeros, zero + 1, Turn(zeros, zero, zeros + 1), zero)


def before_lesson(shocks: Tensor, lesson: Lesson) -> tuple[Tensor, Tensor]:
    """The shocks before an error, and the first filter's error had it known them.

    Their columns are slopes in the start, a value, and slopes in further standard normal numbers.
    """
    error = ops.pad(lesson.error, (0, shocks.shape[1] - len(lesson.error)))
    axis, weight, scales = lesson.turn
    shocks = scales[:, None] * shocks
    left = lesson.shrink**2 * error - _reflected(lesson.reach[None], axis, weight)[0] @ shocks
    shocks = shocks - outer(weight * axis, axis @ shocks)
    return shocks + outer(lesson.reach / lesson.variance, error), left

"""The Kalman smoother: de Jong's backward recursion, one observation at a time.

It inverts no transition, so a state that decays magnifies no rounding. It does subtract from the
filter's covariance, so a step at which that cancels starts from the next state instead.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from probkit.core import ops, tree
from probkit.core.batching import vmap
from probkit.core.control import scan
from probkit.core.ops.arithmetic import overwrite
from probkit.core.tensor import Tensor
from probkit.distributions.kalman import wide
from probkit.distributions.kalman.conditioning import (
    FIXED,
    Belief,
    Errors,
    System,
    add_input,
    condition,
    steps,
    symmetric,
)
from probkit.distributions.kalman.diffuse import (
    LAST_DIGIT,
    ROUNDING,
    Entries,
    outer,
    product,
    rarely,
)
from probkit.distributions.kalman.filtering import (
    KEPT,
    carried,
    find_start,
    moments,
    run_filter,
    shifted,
    whole,
)
from probkit.distributions.kalman.scales import head_start
from probkit.distributions.numerics import diagonal, diagonal_matrix, identity

_CANCELLED = 1e4  # A variance whose terms are this much larger has lost four digits.
_BLUR = 1e-6  # Of the next state's variance. Its rounding is magnified by at most the inverse.
_HUGE = 1e150  # Half way to overflow.


class _Future(NamedTuple):
    """What later observations say of a state.

    A vector's columns are its slopes in the start, its value, and its slopes in 3n standard normal
    numbers, which stand for all that the data leave unknown of the shocks of wide variances.
    """

    score: Tensor  # de Jong's r.
    information: Tensor  # His N, the variance of the score.
    move: Tensor  # From the filter's mean to the smoothed one.
    covariance: Tensor  # The smoothed one, given the start and those shocks.
    shocks: Tensor


def _before_observation(f: _Future, item: tuple[Errors, wide.Lesson]) -> tuple[_Future, None]:
    """The same state, for the filter's belief before this error. One that told nothing is zero."""
    e, z, (shocks, errors) = item[0], item[0].view, wide.before_lesson(f.shocks, item[1])
    half = f.information - outer(f.information @ e.gain, z)
    information = half + outer(z, z / e.variance - e.gain @ half)
    score = f.score + outer(z, errors / e.variance - e.gain @ f.score)
    return _Future(score, information, f.move + outer(e.gain, errors), f.covariance, shocks), None


def _before_transition(f: _Future, b: Belief, a: Tensor, noise: Tensor, head: Tensor) -> _Future:
    """The state before, of which the filter believed `b`."""
    own, least = whole(b).covariance, FIXED**2 * head  # A smaller variance is rounding.
    cross = own @ a.T

    def from_next(needed: Tensor, _: Any) -> tuple[Tensor, Tensor]:
        # Rauch, Tung and Striebel's step, but with the next state blurred by more noise, so that
        # what has decayed below that is not inverted. The score supplies exactly what is left out.
        blur = ops.where(needed, _BLUR * abs(diagonal(f.covariance)) + least, 0)
        blur, centred = ops.stop_gradient(blur), b._replace(mean=ops.zeros_like(b.mean))
        blurred, seen = noise + diagonal_matrix(blur), ops.ones_like(blur) > 0
        sizes = ops.sum(b.slopes**2, axis=1) + head
        given = vmap(lambda x: whole(condition(centred, a, blurred, x, seen, sizes)[0]))
        unit = given(identity(len(a), a))
        gain = unit.mean.T
        rest = gain * blur
        covariance = unit.covariance[0] + (gain @ f.covariance + rest) @ gain.T
        covariance = covariance - (2 * cross - rest) @ f.information @ rest.T
        return gain @ f.move + rest @ f.score, covariance

    covariance = own - cross @ f.information @ cross.T
    terms = (abs(cross) @ ops.sqrt(abs(diagonal(f.information)))) ** 2
    cancelled = ops.any(terms > _CANCELLED * ops.maximum(diagonal(covariance), least))
    move, covariance = rarely(cancelled, from_next, (cross @ f.score, covariance))
    # What is said of an element that is known exactly moves nothing, but may grow to overflow.
    a = ops.where((diagonal(own) == 0) & (ops.max(abs(f.information)) > _HUGE), 0, a)
    return _Future(
        a.T @ f.score, symmetric(a.T @ f.information @ a), move, symmetric(covariance), f.shocks
    )


def _before_shocks(f: _Future, origins: Tensor, head: Tensor) -> _Future:
    """With the shocks as they were before others entered, and as many columns as before."""
    n, units = len(head), ops.sqrt(head)
    known = f.move.shape[1] - 3 * n

    def change(needed: Tensor, rows: Tensor) -> Tensor:
        earlier = ops.concat([origins[:, :n] @ rows[:n], origins[:, n:]], axis=1)
        rows = ops.concat([earlier, ops.pad(rows[n:], ((0, 0), (0, origins.shape[1] - n)))])
        root = wide.narrowed(rows[:, known:], ops.concat([ops.ones_like(units), 1 / units, units]))
        return ops.concat([rows[:, :known], root[:, : 3 * n]], axis=1)

    rows = ops.concat([f.shocks, f.score, f.move])
    rows = rarely(ops.any(origins != 0), change, rows)
    return f._replace(shocks=rows[:n], score=rows[n : 2 * n], move=rows[2 * n :])


def _before_entry(entries: Entries, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Each state's slopes in the directions that have yet to enter the filter.

    They grow back over a gap, and may cancel. So this also gives the square of the rounding that
    they leave in each state, for a start of these `sizes`.
    """

    def step(state: tuple[Tensor, Tensor], item: tuple[Tensor, Tensor]) -> tuple[Any, Any]:
        (weights, rounding), (basis, mixing) = state, item
        fresh = lambda x: (LAST_DIGIT * abs(x) @ (abs(weights) @ sizes)) ** 2
        found = basis @ weights, ops.sum(basis @ rounding * basis, axis=1) + fresh(basis)
        rounding = mixing @ rounding @ mixing.T + diagonal_matrix(fresh(mixing))
        return (mixing @ weights, rounding), found

    enters = diagonal_matrix(ops.where(entries.times < len(entries.waiting), 1.0, 0))
    return scan(step, (enters, 0 * enters), (entries.waiting, entries.mixing), reverse=True)[1]


def smoothed(system: System, y: Tensor) -> tuple[Tensor, ...]:
    """Each state's moments, given the whole series."""
    run, d = run_filter(system, y), len(system.diffuse)
    system, head = run.tamed.system, head_start(run.tamed)
    entries, start, b = run.entries, find_start(run), run.beliefs

    def step(f: _Future, item: tuple[Any, ...]) -> tuple[_Future, Any]:
        b, (errors, origins, (varying, t)) = item
        now, entering = system.fixed | varying, ops.where(t == entries.times, entries.slopes, 0)
        noise = add_input(now["transition_covariance"], now, "state_noise") + entering @ entering.T
        f = scan(_before_observation, f, errors, reverse=True)[0]
        f = _before_transition(f, b, now["transition_matrix"], noise, head)
        f = _before_shocks(f, origins, head)
        return f, (f.move, f.covariance, f.shocks)

    shocks = ops.pad(identity(len(head), y), ((0, 0), (d + 1, 2 * len(head))))
    still = ops.zeros_like(shocks)
    last = still, whole(tree.map(lambda x: x[-1], b)).covariance, shocks
    following = (run.errors, run.lessons), run.origins, steps(system, len(y))
    following = tree.map(lambda x: x[1:], following)
    items = tree.map(lambda x: x[:-1], b), following
    earlier = scan(step, _Future(still, ops.zeros_like(last[1]), *last), items, reverse=True)[1]
    move, covariance, shocks = (ops.concat([x, end[None]]) for x, end in zip(earlier, last))
    move = move + run.excess.root @ shocks
    b = shifted(b._replace(covariance=covariance), move[..., : d + 1] + run.excess.shift)
    root = move[..., d + 1 :]
    first = identity(len(head), y)[:, list(system.diffuse)]
    hidden = carried(system, first @ product(entries.origins, start.vague), 0, len(y))
    if not d:
        return moments(b, root, start, hidden)

    # The start's variance includes the head start's, which is 1, and is just that for a direction
    # that exact observations fix. With no noise at all, any other variance is rounding too.
    given = system.fixed | system.varying
    noises = [x for name, x in given.items() if name.endswith(("covariance", "noise"))]
    noisy = ops.any(ops.stack([ops.any(x != 0) for x in noises]))
    variances = ops.sum(start.root**2, axis=1)
    uncertain = noisy & ((b.free[-1] == d) | (abs(variances - 1) > ROUNDING))
    spreads = ops.where(uncertain, ops.sqrt(variances), ops.max(abs(start.mean)))
    early, rounding = _before_entry(entries, ops.stop_gradient(abs(start.mean) + spreads))
    # A direction gets its head start only when it enters, so before then that is taken off.
    loose = ops.where(uncertain, early, 0)
    surplus = loose @ loose.mT
    mean = b.mean + (early - loose) @ start.mean
    b = Belief(mean, b.slopes + loose, covariance - surplus, b.free)
    mean, covariance, vague, root = moments(b, root, start, hidden)
    root, nought = ops.where(noisy, root, 0), ops.where(noisy, 0, root)
    covariance = overwrite(covariance + nought @ nought.mT, ops.where(noisy, covariance, 0))
    scale = mean**2 + abs(diagonal(covariance) + ops.sum(root**2, axis=-1)) + head
    lost = (rounding > KEPT**2 * scale) | (LAST_DIGIT * diagonal(surplus) > KEPT * scale)
    lost = lost | ~ops.isfinite(scale + rounding)
    return mean, covariance, vague + diagonal_matrix(ops.where(lost, 1.0, 0)), root

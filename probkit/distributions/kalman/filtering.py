"""The Kalman filter over a whole series.

A diffuse start is a regression (de Jong, 1991). The filter also carries the slopes of the mean in
the diffuse elements, so its errors are linear in those, and least squares finds them from all the
data at once (`diffuse.py`). Directions that would decay before they are seen enter it late.

The excess of a very wide variance is kept out of it, and has a second filter (`wide.py`).
"""

from __future__ import annotations

from typing import Any, NamedTuple

from probkit.core import ops, tree
from probkit.core.control import scan
from probkit.core.ops.arithmetic import overwrite
from probkit.core.tensor import Tensor
from probkit.distributions.kalman import wide
from probkit.distributions.kalman.conditioning import (
    Arrays,
    Belief,
    Errors,
    System,
    filter_step,
    measured,
    steps,
)
from probkit.distributions.kalman.diffuse import (
    COLLINEAR,
    LAST_DIGIT,
    REVEALED,
    ROUNDING,
    Entries,
    Start,
    find_entries,
    product,
    rarely,
    solve_start,
)
from probkit.distributions.kalman.scales import NOISES, Tamed, head_start, tame
from probkit.distributions.numerics import identity

_FAINTEST = 1e-11  # Slopes that cancel further leave the start's mean under four digits.
KEPT = 1e-6  # A result whose relative error may be larger is refused, or marked as unknown.


class Run(NamedTuple):
    """What the filter finds. The errors are those of the series and of the extra measurements."""

    tamed: Tamed  # The system of the beliefs and errors.
    entries: Entries
    beliefs: Belief
    errors: Errors
    excess: wide.Excess
    origins: Tensor  # Each time's earlier shocks, in terms of its own.
    lessons: wide.Lesson  # These have the errors of the whole model.


def without_residues(transition: Tensor) -> Tensor:
    """With zeros for entries such as `cos(pi / 2)`, which would reach diffuse directions too."""
    size, on_diagonal = abs(transition), identity(transition.shape[-1], transition) > 0
    largest = ops.max(size, axis=-1, keepdims=True)
    # Unlike that, this is the same in any units of the states, as the diagonal is.
    turning = ops.where(on_diagonal, ops.sqrt(ops.max(size * size.mT, axis=-1, keepdims=True)), 0)
    residue = size <= LAST_DIGIT * ops.maximum(largest, turning)
    return overwrite(transition, ops.where(residue, 0, transition))


def wide_step(tamed: Tamed, x: wide.Excess, t: Tensor, e: Errors) -> tuple[wide.Excess, Any]:
    """The second filter's step at time `t`, when the first has made the errors `e`."""
    now = lambda x: x[t] if x.ndim > 2 else x
    a, roots = now(_entry(tamed.system, "transition_matrix")), tamed.roots
    entering = [
        ops.where(t >= first, now(roots[k]), 0) for k, first in NOISES.items() if k in roots
    ]
    a = ops.where(t == 0, identity(len(a), a), a)
    return wide.advance(x, a, entering, (e.view, e.gain, e.variance, columns(e)), tamed.modest)


def outset(tamed: Tamed) -> tuple[Belief, wide.Excess]:
    """What the two filters start from."""
    (fixed, _, diffuse), covariance = tamed.system, tamed.system.fixed["initial_covariance"]
    zeros = ops.zeros((len(covariance), len(diffuse) + 1), device=covariance.device)
    b = Belief(fixed["initial_mean"], zeros[:, 1:], covariance, ops.asarray(float(len(diffuse))))
    return b, wide.Excess(zeros, tamed.roots.get("initial_covariance", ops.zeros_like(covariance)))


def unshifted(system: System, y: Tensor) -> Tensor:
    return y - system.varying["observation_shift"] if "observation_shift" in system.varying else y


def run_filter(system: System, y: Tensor, *, states: bool = True) -> Run:
    """Filter `y` (time, p). Unless `states`, only the errors need keep their digits."""
    tamed, y = tame(system, y, states=states), unshifted(system, y)
    system, (first, excess) = tamed.system, outset(tamed)
    given, d, n = system.fixed | system.varying, len(system.diffuse), len(first.mean)
    # The start is counted in deviations of the head start, so the states' units decide no rank.
    units = ops.sqrt(head_start(tamed)) if d else ops.zeros_like(first.mean)
    views = [ops.where((x == x)[..., None], z, 0) for z, _, x in measured(given, y)]
    entries = find_entries(
        given["transition_matrix"], ops.concat(views, axis=1), units, system.diffuse
    )

    def step(b: Belief, item: tuple[Any, ...]) -> tuple[Belief, Any]:
        y, (varying, t) = item
        entering = ops.where(t == entries.times, entries.slopes, 0)
        b, errors = filter_step(b, system.fixed | varying, y, t == 0, entering, units**2)
        return b, (b, errors)

    beliefs, e = scan(step, first, (y, steps(system, len(y))))[1]
    if d:
        ops.check(e.share > REVEALED, ValueError, COLLINEAR)

    def widen(needed: Tensor, _: Any) -> Any:
        def step(x: wide.Excess, item: tuple[Tensor, Errors]) -> tuple[wide.Excess, Any]:
            x, found = wide_step(tamed, x, *item)
            return x, (x, *found)

        start = tree.map(lambda x: ops.where(needed, x, 0), excess)  # So that it is not hoisted.
        return scan(step, start, (steps(system, len(y))[1], e))[1]

    zeros = lambda k: ops.zeros((len(y), n, k), device=y.device)
    origins = zeros(n + n * len(tamed.roots.keys() & NOISES))
    found = wide.Excess(zeros(d + 1), zeros(n)), origins, wide.no_lessons(columns(e), e.variance, n)
    found = rarely(tamed.last >= 0, widen, found) if tamed.roots else found
    run = Run(tamed, entries, beliefs, e, *found)
    if tamed.roots:
        ops.check(~(run.lessons.doubt > KEPT), ValueError, wide.TOO_WIDE)
    return run


def columns(errors: Errors) -> Tensor:
    """The slopes of the errors, and then their values."""
    return ops.concat([errors.slopes, errors.value[..., None]], axis=-1)


def find_start(run: Run, *, running: bool = False) -> Start:
    own, weights = (1 / ops.sqrt(x.variance[..., None]) for x in (run.errors, run.lessons))
    rows, slopes = run.lessons.error * weights, run.errors.slopes
    # Wide noise before a diffuse element is seen makes its slopes small, but does not hide it.
    squares = lambda x: ops.sum(ops.stop_gradient(x) ** 2, axis=(0, 1))
    before, after = squares(slopes * own), squares(rows[..., :-1])
    # But slopes that cancel leave their rounding in later errors, which that noise may not reach.
    terms = before * ops.max(ops.where(slopes * own != 0, weights / own, 0), axis=(0, 1)) ** 2
    ops.check(~(LAST_DIGIT**2 * terms > KEPT * after), ValueError, wide.TOO_WIDE)
    shrink = ops.where((after > 0) & (after < before), ops.sqrt(after / before), 1)
    start = solve_start(run.entries, rows, run.errors.terms * own, shrink, running=running)
    if not running:
        ops.check(~_drowned(run, start), ValueError, wide.TOO_WIDE)
    return start


def _drowned(run: Run, start: Start) -> Tensor:
    """Whether wide noise has left only rounding of what the data say of a direction of the start.

    That direction then looks hidden, or seems to be revealed by the rounding.
    """
    slopes, vague = run.errors.slopes, start.vague
    if not (run.tamed.roots and vague.size):
        return ops.asarray(False, device=vague.device)
    total = ops.cumulative_sum if vague.ndim > 2 else ops.sum
    gram = total(slopes.mT @ (slopes / run.errors.variance[..., None]), axis=0)
    seen = ops.sum(vague * (gram @ vague - KEPT**2 * vague), axis=-2) > 0
    terms = total(ops.sum(slopes**2 / run.lessons.variance[..., None], axis=1), axis=0)
    faint = ops.sum(terms[..., None] * start.root**2, axis=-2) > _FAINTEST**-2
    return (run.tamed.last >= 0) & ops.any(seen | faint, axis=-1)


def carried(system: System, slopes: Tensor, times: Tensor | int, length: int) -> Tensor:
    """Columns of `slopes` that the transitions alone move, from their `times` on.

    Hidden directions move so, since no observation reaches them, and get none of its rounding.
    """

    def step(before: Tensor, item: tuple[Arrays, Tensor]) -> tuple[Tensor, Tensor]:
        moved = product((system.fixed | item[0])["transition_matrix"], before)
        return (now := ops.where(item[1] == times, slopes, moved)), now

    return scan(step, ops.zeros_like(slopes), steps(system, length))[1]


def moments(b: Belief, root: Tensor, start: Start, vague: Tensor) -> tuple[Tensor, ...]:
    """Each state's mean, the finite and infinite parts of its covariance, and a root of more."""
    spread, vague = b.slopes @ start.root, ops.stop_gradient(vague)
    mean = b.mean + (b.slopes @ start.mean[..., None])[..., 0]
    return mean, b.covariance, vague @ vague.mT, ops.concat([spread, root], axis=-1)


def whole(b: Belief) -> Belief:
    """With the head start moved into the covariance."""
    return b._replace(covariance=b.covariance + b.slopes @ b.slopes.mT)


def shifted(b: Belief, move: Tensor) -> Belief:
    """With its mean moved by `move @ [*start, 1]`."""
    return b._replace(mean=b.mean + move[..., -1], slopes=b.slopes + move[..., :-1])


def filtered(system: System, y: Tensor, *, running: bool = True) -> tuple[Tensor, ...]:
    """Each state's moments, given the past. Unless `running`, they hold from the last value on."""
    run = run_filter(system, y)
    start = find_start(run, running=running)
    slopes = carried(system, run.entries.slopes, run.entries.times, len(y)) + run.entries.waiting
    b = shifted(whole(run.beliefs), run.excess.shift)
    vague = ops.where(_drowned(run, start)[..., None, None], 1, product(slopes, start.vague))
    return moments(b, run.excess.root, start, vague)


def _entry(system: System, name: str) -> Tensor:
    return (system.fixed | system.varying)[name]


def observed(system: System, states: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The moments of new observations of states with these moments."""
    z, (mean, covariance, vague, root) = _entry(system, "observation_matrix"), states
    mean = (z @ mean[..., None])[..., 0]
    if "observation_shift" in system.varying:
        mean = mean + system.varying["observation_shift"]
    covariance = z @ covariance @ z.mT + _entry(system, "observation_covariance")
    reached, bound = z @ vague @ z.mT, abs(z) @ abs(vague) @ abs(z).mT
    vague = ops.where(abs(reached) > 1e-12 * bound, reached, 0)
    return mean, covariance, vague, product(z, root, ROUNDING)

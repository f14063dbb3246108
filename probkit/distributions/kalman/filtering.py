"""The Kalman filter.

One step does all the conditioning: on a single number at a time, in Joseph's form, which keeps a
covariance positive. It also skips what is missing.

A diffuse start is a regression (de Jong, 1991). The filter also carries the slopes of the mean in
the diffuse elements, so its errors are linear in those, and least squares finds them from all the
data at once (`diffuse.py`). Directions that would decay before they are seen enter it late.

The excess of a very wide variance is kept out of it, and has a second filter (`wide.py`).
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from probkit.core import ops, tree
from probkit.core.batching import vmap
from probkit.core.control import scan
from probkit.core.ops.arithmetic import overwrite
from probkit.core.tensor import Tensor
from probkit.distributions.kalman import wide
from probkit.distributions.kalman.diffuse import (
    COLLINEAR,
    LAST_DIGIT,
    REVEALED,
    ROUNDING,
    Entries,
    Start,
    faded,
    find_entries,
    outer,
    product,
    rarely,
    solve_start,
)
from probkit.distributions.numerics import diagonal, diagonal_matrix, identity

# Matrices and vectors, by the names of `LinearGaussianStateSpace`'s arguments.
Arrays = dict[str, Tensor]
_NOISES = {"transition_covariance": 1, "state_noise": 0}  # The first time at which each is added.
_SHOCKS = ("initial_covariance", *_NOISES)
_LOWEST = 1e-9  # Beside an error's variance, a first filter's that leaves derivatives seven digits.
_WIDEST_HEAD = 1e17  # Beside an error's variance, a head start this wide leaves six digits.
_SETTLING = 4  # Steps for shocks to reach the observations, as those of a smooth trend need.
KEPT = 1e-6  # A result whose relative error may be larger is refused, or marked as unknown.
FIXED = 1e-11  # Slopes this small beside their first size are the rounding of a few projections.


class System(NamedTuple):
    """One model. Each entry of `varying` has a first axis of time."""

    fixed: Arrays
    varying: Arrays
    diffuse: tuple[int, ...]  # The elements of the first state about which nothing is known.


class Belief(NamedTuple):
    """A normal state, given the d diffuse elements: its mean is `mean + slopes @ start`.

    Its covariance is `covariance + slopes @ slopes.T`. The second part is the head start, which
    loses half as many digits to nearly collinear observations when it is kept as a root.
    """

    mean: Tensor
    slopes: Tensor  # (n, d)
    covariance: Tensor
    free: Tensor  # How many of the d directions no exact observation has fixed.


class Errors(NamedTuple):
    """The errors of predicting observations, which are `value + slopes @ start`."""

    value: Tensor
    slopes: Tensor
    view: Tensor  # The row of the matrix, once its noise is free of the earlier rows'.
    gain: Tensor
    terms: Tensor  # The size of what each slope is a sum of.
    variance: Tensor  # Infinite for an observation that tells nothing.
    miss: Tensor  # The relative error of a value that the past had fixed.
    share: Tensor  # For one that fixes a direction, how little of its slopes has not cancelled.


class Tamed(NamedTuple):
    """A system with no wide variance, and the roots of the excess of those that might have been."""

    system: System
    roots: Arrays
    modest: Tensor
    last: Tensor  # The last time at which a wide variance enters, or -1.
    lasting: Tensor  # The variances that every step adds to the state, however wide.


class Run(NamedTuple):
    """What the filter finds. The errors are those of the series and of the extra measurements."""

    tamed: Tamed  # The system of the beliefs and errors.
    entries: Entries
    beliefs: Belief
    errors: Errors
    excess: wide.Excess
    origins: Tensor  # Each time's earlier shocks, in terms of its own.
    lessons: wide.Lesson  # These have the errors of the whole model.


def symmetric(x: Tensor) -> Tensor:
    return (x + x.mT) * 0.5 if x.shape[-1] > 1 else x


def without_residues(transition: Tensor) -> Tensor:
    """With zeros for entries such as `cos(pi / 2)`, which would reach diffuse directions too."""
    size, on_diagonal = abs(transition), identity(transition.shape[-1], transition) > 0
    largest = ops.max(size, axis=-1, keepdims=True)
    # Unlike that, this is the same in any units of the states, as the diagonal is.
    turning = ops.where(on_diagonal, ops.sqrt(ops.max(size * size.mT, axis=-1, keepdims=True)), 0)
    residue = size <= LAST_DIGIT * ops.maximum(largest, turning)
    return overwrite(transition, ops.where(residue, 0, transition))


def _observe(
    b: Belief, z: Tensor, noise: Tensor, y: Tensor, seen: Tensor, before: Tensor, least: Tensor
) -> tuple[Belief, Errors]:
    """The belief after seeing `y = z @ state + noise`."""
    error, reach, cross = y - z @ b.mean, z @ b.slopes, b.covariance @ z
    own, head = z @ cross + noise, reach @ reach
    terms = ops.stop_gradient(abs(z) @ abs(b.slopes))
    # Observations with no noise can cancel the variances that the states had `before`, and leave
    # only their rounding. That of the head start is `least`.
    cancelled = ops.where(noise == 0, (z * z) @ before, 0)
    exact = seen & (own <= ROUNDING * (abs(z) @ abs(b.covariance) @ abs(z) + cancelled))
    rounding = FIXED**2 * (terms @ terms) + (z * z) @ least
    # A value that the past has already fixed tells nothing, and must not be divided by.
    fixed = exact & (head <= rounding)
    used = seen & ~fixed
    gain = (cross + b.slopes @ reach) * ops.where(used, 1 / (own + head), 0)
    half = b.covariance - outer(gain, cross)
    covariance = symmetric(half + outer(noise * gain - half @ z, gain))
    slopes = b.slopes - outer(gain, reach)
    free = ops.where(exact & used, b.free - 1, b.free)
    errors = Errors(
        error,
        -reach,
        z,
        gain,
        terms,
        ops.where(used, own + head, math.inf),
        ops.where(fixed & (error != 0), abs(error) / (abs(y) + abs(z) @ abs(b.mean)), 0),
        ops.where(exact & used, FIXED * ops.sqrt(head / rounding), 1),
    )
    slopes = overwrite(slopes, ops.where(free == 0, 0, slopes))
    return Belief(b.mean + gain * error, slopes, covariance, free), errors


def elimination(noise: Tensor, i: Any, scale: Tensor) -> Tensor:
    """The multiples of row `i` that free later rows' noise of it. A zero pivot has none."""
    later = ops.arange(len(noise), device=noise.device) > i
    return ops.where(later & (noise[i, i] > ROUNDING * scale[i]), noise[i] / noise[i, i], 0)


def condition(
    b: Belief, matrix: Tensor, noise: Tensor, y: Tensor, seen: Tensor, head: Tensor
) -> tuple[Belief, Errors]:
    """The belief after seeing the values that are `seen`, and the errors of each.

    `head` has the head start's variances.
    """
    before, least = diagonal(b.covariance) + head, FIXED**2 * head
    y, scale = ops.where(seen, y, 0), diagonal(noise)
    if len(y) == 1:
        b, errors = _observe(b, matrix[0], noise[0, 0], y[0], seen[0], before, least)
        return b, tree.map(lambda x: x[None], errors)

    def step(state: tuple[Any, ...], i: Tensor) -> tuple[tuple[Any, ...], Errors]:
        b, matrix, noise, y = state
        b, errors = _observe(b, matrix[i], noise[i, i], y[i], seen[i], before, least)
        multiples = ops.where(seen[i], elimination(noise, i, scale), 0)
        matrix, noise = (x - outer(multiples, x[i]) for x in (matrix, noise))
        return (b, matrix, noise, y - multiples * y[i]), errors

    (b, *_), errors = scan(step, (b, matrix, noise, y), ops.arange(len(y), device=y.device))
    return b, errors


def add_input(x: Tensor, now: Arrays, name: str) -> Tensor:
    return x + ops.reshape(now[name], x.shape) if name in now else x


def _least(x: Tensor, otherwise: Any) -> Tensor:
    """The least positive number along the first axis."""
    least = ops.min(ops.where(x > 0, x, math.inf), axis=0)
    return ops.where(least < math.inf, least, otherwise)


def _shocks(system: System) -> Tensor:
    """The variances that are added to the state: a row for each time, or one for all."""
    given = system.fixed | system.varying
    shocks = diagonal(given["transition_covariance"] + given.get("state_noise", 0))
    return ops.stop_gradient(ops.reshape(shocks, (-1, shocks.shape[-1])))


def head_start(tamed: Tamed) -> Tensor:
    """A variance for each element: about that which its best single observation would leave.

    Adding it to an infinite variance changes no result, but keeps the errors' variances positive
    where observations have no noise. Only its order of magnitude matters.
    """
    given = tree.map(ops.stop_gradient, tamed.system.fixed | tamed.system.varying)
    a, n = given["transition_matrix"], len(given["initial_mean"])
    a = ops.mean(ops.reshape(a, (-1, n, n)), axis=0)
    shocks = diagonal_matrix(ops.maximum(_least(_shocks(tamed.system), 0), tamed.lasting))
    views, noises = [], []
    for kind in kinds(given):
        z, noise = given[f"{kind}_matrix"], diagonal(given[f"{kind}_covariance"])
        noise = _least(ops.reshape(noise, (-1, noise.shape[-1])), 0)
        views.append(ops.reshape(z, (-1, n)))
        noises.append(ops.reshape(ops.broadcast_to(noise, z.shape[:-1]), (-1,)))
    z, noise = ops.concat(views), ops.concat(noises)

    def step(state: tuple[Tensor, Tensor], _: None) -> tuple[Any, Tensor]:
        slopes, covariance = state
        variance = ops.sum(z @ covariance * z, axis=1) + noise
        variance = ops.where(variance > 0, variance, _least(variance, 1))
        moved = product(slopes, a), a @ covariance @ a.T + shocks
        return moved, _least(variance[:, None] / slopes**2, 0)

    # The shocks get a few steps to reach the observations, as those of a smooth trend need.
    found = scan(step, (z, _accumulated(a, shocks, 2)[1]), length=n)[1]
    return _least(found, _least(ops.reshape(found, (-1,)), 1))


def kinds(arrays: Arrays) -> list[str]:
    return [kind for kind in ("observation", "measurement") if f"{kind}_matrix" in arrays]


def steps(system: System, length: int) -> tuple[Arrays, Tensor]:
    """What a scan over time runs through: the varying arrays, and the number of the step."""
    return system.varying, ops.arange(length, device=system.fixed["initial_mean"].device)


def _views(now: Arrays, y: Tensor) -> list[tuple[Tensor, ...]]:
    """The matrix, the noise and the values of the series, and of any extra measurements."""
    values = {"observation": y, "measurement": now.get("measurements", y)}
    return [(now[f"{k}_matrix"], now[f"{k}_covariance"], values[k]) for k in kinds(now)]


def _quietest(system: System) -> Arrays:
    """The matrices of a single step: with the least noise, and each entry at its largest."""
    now, varying = tree.map(ops.stop_gradient, (system.fixed, system.varying))
    for name, x in varying.items():
        if name.endswith("matrix"):
            high, low = ops.max(x, axis=0), ops.min(x, axis=0)
            now[name] = ops.where(high > -low, high, low)
        elif name.endswith(("covariance", "noise")):
            now[name] = x[ops.argmin(ops.sum(diagonal(x), axis=1))]
    return now


def _modest(system: System, *, states: bool) -> Tensor:
    """A variance for each element that costs the errors' variances no digits, or the `states`' too.

    Only its order of magnitude matters. It comes from a few steps after a known start.
    """
    now = _quietest(system)
    a, views = (
        now["transition_matrix"],
        [(now[f"{k}_matrix"], now[f"{k}_covariance"]) for k in kinds(now)],
    )
    z, noise = ops.concat([z for z, _ in views]), ops.concat([diagonal(x) for _, x in views])
    n, zeros = len(a), ops.zeros_like(a[0])

    def step(b: Belief, _: None) -> tuple[Belief, Tensor]:
        moved = a @ b.covariance @ a.T + now["transition_covariance"]
        b, found = b._replace(covariance=add_input(moved, now, "state_noise")), []
        rounding = ROUNDING * (abs(z) @ ops.sqrt(abs(diagonal(b.covariance)))) ** 2
        for matrix, noise in views:
            b, errors = condition(b, matrix, noise, 0 * noise[0], noise[0] == noise[0], zeros)
            found.append(errors.variance)
        return b, ops.where(ops.concat(found) > rounding, ops.concat(found), 0)

    settled = scan(step, Belief(zeros, a[:, :0], 0 * a, zeros[0]), length=min(n, _SETTLING))[1][-1]
    floor = ops.maximum(ops.where(settled < math.inf, settled, 0), noise)
    if states:
        # Their variances may be as small as the noise. But derivatives in it lose the digits that
        # those gain from a lower floor, so the two share the loss.
        floor = ops.where(noise > 0, floor * ops.maximum(ops.sqrt(noise / floor), _LOWEST), floor)
    reach = ops.max(scan(lambda z, _: (product(z, a), z * z), z, length=n)[1], axis=0)
    # Where no noise lasts, the least variance that is seen at all takes its place.
    given = tree.map(ops.stop_gradient, system.fixed | system.varying)
    sizes = ops.concat([ops.reshape(diagonal(given[k]), (-1, n)) for k in _SHOCKS if k in given])
    floor = ops.where(floor > 0, floor, _least((reach * _least(sizes, 0)).T, 0))
    return _least(floor[:, None] / reach, math.inf)


def tame(system: System, length: int, *, states: bool) -> Tamed:
    """Split the wide variances. Unless `states`, only the errors need keep their digits."""
    given, times = system.fixed | system.varying, steps(system, length)[1]
    modest, last = ops.ones_like(given["initial_mean"]), ops.asarray(-1, device=times.device)
    if system.diffuse:  # A finite variance adds nothing to an infinite one, but rounding.
        proper = 1 - ops.sum(identity(len(modest), modest)[list(system.diffuse)], axis=0)
        given["initial_covariance"] = given["initial_covariance"] * (mask := outer(proper, proper))
        if "state_noise" in given:
            given["state_noise"] = given["state_noise"] * ops.where(
                times[:, None, None] > 0, 1, mask
            )
    # Noise that is the same at each step is in every error's variance, if a step has one error.
    single = sum(given[f"{kind}_matrix"].shape[-2] for kind in kinds(given)) == 1
    harmless = {
        "initial_covariance": len(system.diffuse) == len(modest),
        "transition_covariance": single and not states and "transition_covariance" in system.fixed,
    }
    parts = {k: (given[k], 0 * given[k]) for k in _SHOCKS if k in given and not harmless.get(k)}

    def divide(_: Tensor, parts: dict[str, Any]) -> dict[str, Any]:
        one = lambda x: wide.split(x, modest)
        return {name: (vmap(one) if x.ndim > 2 else one)(x) for name, (x, _) in parts.items()}

    if parts:
        modest = _modest(system, states=states)
        for name, (x, _) in parts.items():
            when = times if x.ndim > 2 else times[0 if name == "initial_covariance" else -1]
            when = ops.where(wide.is_wide(diagonal(x), modest), when, -1)
            last = ops.maximum(last, ops.max(when))
        parts = rarely(last >= 0, divide, parts)
    given |= {name: kept for name, (kept, _) in parts.items()}
    fixed, varying = ({name: given[name] for name in x} for x in (system.fixed, system.varying))
    roots = {name: root for name, (_, root) in parts.items()}
    lasting = ops.min(_shocks(system), axis=0)
    return Tamed(System(fixed, varying, system.diffuse), roots, modest, last, lasting)


def filter_step(
    b: Belief, now: Arrays, y: Tensor, first: Tensor, entering: Tensor, head: Tensor
) -> tuple[Belief, Errors]:
    """The belief after the next values, which are the `first` if no transition precedes them."""
    a, slopes = now["transition_matrix"], now["transition_matrix"] @ b.slopes
    moved = symmetric(a @ b.covariance @ a.T) + now["transition_covariance"]
    b = Belief(
        add_input(ops.where(first, b.mean, a @ b.mean), now, "state_shift"),
        faded(slopes) + entering,
        add_input(ops.where(first, b.covariance, moved), now, "state_noise"),
        b.free,
    )
    found = []
    for matrix, noise, values in _views(now, y):
        b, errors = condition(b, matrix, noise, values, values == values, head)
        found.append(errors)
    return b, tree.map(lambda *parts: ops.concat(parts), *found)


def wide_step(tamed: Tamed, x: wide.Excess, t: Tensor, e: Errors) -> tuple[wide.Excess, Any]:
    """The second filter's step at time `t`, when the first has made the errors `e`."""
    now = lambda x: x[t] if x.ndim > 2 else x
    a, roots = now(_entry(tamed.system, "transition_matrix")), tamed.roots
    entering = [
        ops.where(t >= first, now(roots[k]), 0) for k, first in _NOISES.items() if k in roots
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
    tamed, y = tame(system, len(y), states=states), unshifted(system, y)
    system, (first, excess) = tamed.system, outset(tamed)
    given, d, n = system.fixed | system.varying, len(system.diffuse), len(first.mean)
    # The start is counted in deviations of the head start, so the states' units decide no rank.
    units = ops.sqrt(head_start(tamed)) if d else ops.zeros_like(first.mean)
    views = [ops.where((x == x)[..., None], z, 0) for z, _, x in _views(given, y)]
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
    origins = zeros(n + n * len(tamed.roots.keys() & _NOISES))
    found = wide.Excess(zeros(d + 1), zeros(n)), origins, wide.no_lessons(columns(e), e.variance, n)
    found = rarely(tamed.last >= 0, widen, found) if tamed.roots else found
    run = Run(tamed, entries, beliefs, e, *found)
    if tamed.roots:  # Wide noise at every step makes the head start wide too.
        swamped = (tamed.last >= 0) & (ops.sum(e.terms**2, axis=-1) > _WIDEST_HEAD * e.variance)
        ops.check(~(swamped | (run.lessons.doubt > KEPT)), ValueError, wide.TOO_WIDE)
    return run


def columns(errors: Errors) -> Tensor:
    """The slopes of the errors, and then their values."""
    return ops.concat([errors.slopes, errors.value[..., None]], axis=-1)


def find_start(run: Run, *, running: bool = False) -> Start:
    own, weights = (1 / ops.sqrt(x.variance[..., None]) for x in (run.errors, run.lessons))
    rows, slopes = run.lessons.error * weights, run.errors.slopes
    # Wide noise before a diffuse element is seen makes its slopes small, but does not hide it.
    squares = lambda x: ops.sum(ops.stop_gradient(x) ** 2, axis=(0, 1))
    before, after, terms = squares(slopes * own), squares(rows[..., :-1]), squares(slopes * weights)
    ops.check(~(LAST_DIGIT**2 * terms > KEPT * after), ValueError, wide.TOO_WIDE)
    shrink = ops.where((after > 0) & (after < before), ops.sqrt(after / before), 1)
    return solve_start(run.entries, rows, run.errors.terms * own, shrink, running=running)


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
    return moments(b, run.excess.root, start, product(slopes, start.vague))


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


def _accumulated(transition: Tensor, noise: Tensor, doublings: int) -> tuple[Tensor, Tensor]:
    """The transition over `2**doublings` steps, and the covariance of their shocks."""

    def double(state: tuple[Tensor, Tensor], _: Tensor) -> tuple[tuple[Tensor, Tensor], None]:
        power, total = state
        return (power @ power, total + power @ total @ power.mT), None

    state = tuple(ops.broadcast_arrays(transition, noise))
    return scan(double, state, ops.arange(doublings, device=noise.device))[0]


def stationary_covariance(transition: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The limit of a state's covariance, and whether there is one."""
    power, total = _accumulated(transition, noise, 44)
    return (total + total.mT) / 2, ops.all(abs(power) < 1e-10, axis=(-2, -1))

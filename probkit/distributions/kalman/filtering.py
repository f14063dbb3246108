"""The Kalman filter, and the likelihood that it gives.

One step does all the conditioning: on a single number at a time, in Joseph's form, which keeps a
covariance positive. It also skips what is missing.

A diffuse start is a regression (de Jong, 1991). The filter also carries the slopes of the mean in
the diffuse elements, so its errors are linear in those, and least squares finds them from all the
data at once (`diffuse.py`). Directions that would decay before they are seen enter it late.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from probkit.core import ops, tree
from probkit.core.control import scan
from probkit.core.ops.arithmetic import overwrite
from probkit.core.tensor import Tensor
from probkit.distributions.kalman.diffuse import (
    COLLINEAR,
    HIDDEN,
    LAST_DIGIT,
    RESIDUE,
    REVEALED,
    ROUNDING,
    Entries,
    Start,
    find_entries,
    product,
    solve_start,
)
from probkit.distributions.numerics import HALF_LOG_TAU, diagonal, diagonal_matrix, identity

# Matrices and vectors, by the names of `LinearGaussianStateSpace`'s arguments.
Arrays = dict[str, Tensor]
_FADED = 1e-100  # Slopes decay, and would go on to subnormal numbers, which are slow.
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


class Run(NamedTuple):
    """What the filter finds. The errors are those of the series and of the extra measurements."""

    entries: Entries
    beliefs: Belief
    errors: Errors


def outer(a: Tensor, b: Tensor) -> Tensor:
    return a[:, None] * b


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


def head_start(system: System) -> Tensor:
    """A variance for each element: about that which its best single observation would leave.

    Adding it to an infinite variance changes no result, but keeps the errors' variances positive
    where observations have no noise. Only its order of magnitude matters.
    """
    given = tree.map(ops.stop_gradient, system.fixed | system.varying)
    a, n = given["transition_matrix"], len(given["initial_mean"])
    a = ops.mean(ops.reshape(a, (-1, n, n)), axis=0)
    shocks = diagonal(given["transition_covariance"] + given.get("state_noise", 0))
    shocks = diagonal_matrix(_least(ops.reshape(shocks, (-1, n)), 0))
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


def run_filter(system: System, y: Tensor) -> Run:
    """Filter `y` (time, p)."""
    mean, covariance = system.fixed["initial_mean"], system.fixed["initial_covariance"]
    given, d = system.fixed | system.varying, len(system.diffuse)
    y = y - given["observation_shift"] if "observation_shift" in given else y
    # The start is counted in deviations of the head start, so the states' units decide no rank.
    units = ops.sqrt(head_start(system)) if d else ops.zeros_like(mean)
    views = [ops.where((x == x)[..., None], z, 0) for z, _, x in _views(given, y)]
    entries = find_entries(
        given["transition_matrix"], ops.concat(views, axis=1), units, system.diffuse
    )

    def step(b: Belief, item: tuple[Any, ...]) -> tuple[Belief, Any]:
        y, (varying, t) = item
        now = system.fixed | varying
        a, slopes = now["transition_matrix"], now["transition_matrix"] @ b.slopes
        moved = symmetric(a @ b.covariance @ a.T) + now["transition_covariance"]
        slopes = ops.where((abs(slopes) < _FADED) & (slopes != 0), 0, slopes)
        b = Belief(
            add_input(ops.where(t == 0, b.mean, a @ b.mean), now, "state_shift"),
            slopes + ops.where(t == entries.times, entries.slopes, 0),
            add_input(ops.where(t == 0, b.covariance, moved), now, "state_noise"),
            b.free,
        )
        found = []
        for matrix, noise, values in _views(now, y):
            b, errors = condition(b, matrix, noise, values, values == values, units**2)
            found.append(errors)
        return b, (b, tree.map(lambda *parts: ops.concat(parts), *found))

    first = Belief(mean, ops.zeros_like(entries.slopes), covariance, ops.asarray(float(d)))
    run = Run(entries, *scan(step, first, (y, steps(system, len(y))))[1])
    if d:
        ops.check(run.errors.share > REVEALED, ValueError, COLLINEAR)
    return run


def columns(errors: Errors) -> Tensor:
    """The slopes of the errors, and then their values."""
    return ops.concat([errors.slopes, errors.value[..., None]], axis=-1)


def find_start(run: Run, *, running: bool = False) -> Start:
    weights = (1 / ops.sqrt(run.errors.variance))[..., None]
    rows, terms = columns(run.errors) * weights, run.errors.terms * weights
    return solve_start(run.entries, rows, terms, running=running)


def carried(system: System, slopes: Tensor, times: Tensor | int, length: int) -> Tensor:
    """Columns of `slopes` that the transitions alone move, from their `times` on.

    Hidden directions move so, since no observation reaches them, and get none of its rounding.
    """

    def step(before: Tensor, item: tuple[Arrays, Tensor]) -> tuple[Tensor, Tensor]:
        moved = product((system.fixed | item[0])["transition_matrix"], before)
        return (now := ops.where(item[1] == times, slopes, moved)), now

    return scan(step, ops.zeros_like(slopes), steps(system, length))[1]


def moments(b: Belief, start: Start, vague: Tensor) -> tuple[Tensor, ...]:
    """Each state's mean, and the finite and infinite parts of its covariance."""
    spread, vague = b.slopes @ start.root, ops.stop_gradient(vague)
    mean = b.mean + (b.slopes @ start.mean[..., None])[..., 0]
    return mean, symmetric(b.covariance + spread @ spread.mT), vague @ vague.mT


def whole(b: Belief) -> Belief:
    """With the head start moved into the covariance."""
    return b._replace(covariance=b.covariance + b.slopes @ b.slopes.mT)


def log_likelihood(system: System, y: Tensor) -> Tensor:
    """The log density of `y`, given the extra measurements."""

    def joint(y: Tensor) -> Tensor:
        run = run_filter(system, y)
        variance, miss = run.errors.variance, ops.max(run.errors.miss)
        if system.diffuse:  # Exact values that are nearly collinear magnify their own rounding.
            clear = (miss <= RESIDUE) | (miss * ops.min(run.errors.share) > HIDDEN)
            ops.check(clear | (miss != miss), ValueError, COLLINEAR)
        peaks = ops.where(variance == math.inf, 0, -0.5 * ops.log(variance) - HALF_LOG_TAU)
        return (
            ops.sum(peaks) + find_start(run).log_density + ops.where(miss > RESIDUE, -math.inf, 0)
        )

    if "measurements" not in system.varying:
        return joint(y)
    return joint(y) - joint(ops.full_like(y, math.nan))


def filtered(system: System, y: Tensor, *, running: bool = True) -> tuple[Tensor, ...]:
    """Each state's moments, given the past. Unless `running`, they hold from the last value on."""
    run = run_filter(system, y)
    start = find_start(run, running=running)
    slopes = carried(system, run.entries.slopes, run.entries.times, len(y)) + run.entries.waiting
    return moments(whole(run.beliefs), start, product(slopes, start.vague))


def _entry(system: System, name: str) -> Tensor:
    return (system.fixed | system.varying)[name]


def observed(system: System, states: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """The moments of new observations of states with these moments."""
    z, (mean, covariance, vague) = _entry(system, "observation_matrix"), states
    mean = (z @ mean[..., None])[..., 0]
    if "observation_shift" in system.varying:
        mean = mean + system.varying["observation_shift"]
    covariance = z @ covariance @ z.mT + _entry(system, "observation_covariance")
    reached, bound = z @ vague @ z.mT, abs(z) @ abs(vague) @ abs(z).mT
    return (
        mean,
        (covariance + covariance.mT) / 2,
        ops.where(abs(reached) > 1e-12 * bound, reached, 0),
    )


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

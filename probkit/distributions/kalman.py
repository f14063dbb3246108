"""Kalman filtering, smoothing and simulation of one series, in float64.

One step does all the conditioning: on a single number at a time, in Joseph's form, which keeps a
covariance positive. It also skips what is missing, and smooths, by taking the next state as an
observation of this one.

A diffuse start is a regression (de Jong, 1991). The filter also carries the slopes of the mean in
the diffuse elements, so its errors are linear in those, and least squares finds them from all the
data at once (`diffuse.py`).
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from probkit.core import ops, tree
from probkit.core.control import scan
from probkit.core.ops.arithmetic import overwrite
from probkit.core.tensor import Tensor
from probkit.distributions.diffuse import (
    COLLINEAR,
    FADED,
    LAST_DIGIT,
    RESIDUE,
    ROUNDING,
    Start,
    column_scales,
    refuse_faded,
    solve_start,
)
from probkit.distributions.numerics import HALF_LOG_TAU, diagonal, diagonal_matrix, identity

# Matrices and vectors, by the names of `LinearGaussianStateSpace`'s arguments.
Arrays = dict[str, Tensor]
_LEAST_SHARE = 1e-9  # Of a variance that has mostly cancelled, which leaves it about six digits.


class System(NamedTuple):
    """One model. Each entry of `varying` has a first axis of time."""

    fixed: Arrays
    varying: Arrays
    diffuse: tuple[int, ...]  # The elements of the first state about which nothing is known.


class Belief(NamedTuple):
    """A normal state, given the d diffuse elements: its mean is `mean + slopes @ start`."""

    mean: Tensor
    slopes: Tensor  # (n, d)
    covariance: Tensor


class Errors(NamedTuple):
    """The errors of predicting observations, which are `value + slopes @ start`."""

    value: Tensor
    slopes: Tensor
    terms: Tensor  # The size of what each slope is a sum of.
    variance: Tensor  # Infinite for an observation that tells nothing.
    impossible: Tensor
    sound: Tensor  # Whether rounding has left the variance some digits.


def _outer(a: Tensor, b: Tensor) -> Tensor:
    return a[:, None] * b


def _symmetric(x: Tensor) -> Tensor:
    return (x + x.mT) * 0.5 if x.shape[-1] > 1 else x


def _product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, or zero where it has cancelled: a residue would pass for a diffuse direction."""
    total = a @ b
    return overwrite(total, ops.where(abs(total) <= RESIDUE * (abs(a) @ abs(b)), 0, total))


def without_residues(transition: Tensor) -> Tensor:
    """With zeros for entries such as `cos(pi / 2)`, which would reach diffuse directions too."""
    largest = ops.max(abs(transition), axis=-1, keepdims=True)
    return overwrite(transition, ops.where(abs(transition) <= LAST_DIGIT * largest, 0, transition))


def _observe(
    b: Belief, z: Tensor, noise: Tensor, y: Tensor, y_slopes: Tensor, seen: Tensor, before: Tensor
) -> tuple[Belief, Errors]:
    """The belief after seeing `y + y_slopes @ start = z @ state + noise`."""
    error, slopes, cross = y - z @ b.mean, y_slopes - z @ b.slopes, b.covariance @ z
    variance = z @ cross + noise
    # Observations with no noise can cancel the variances that the states had `before`, and leave
    # only their rounding.
    cancelled = ops.where(noise == 0, (z * z) @ before, 0)
    # A value that the past has already fixed tells nothing, and must not be divided by.
    fixed = variance <= ROUNDING * (abs(z) @ abs(b.covariance) @ abs(z) + cancelled)
    used = seen & ~fixed
    gain = cross * ops.where(used, 1 / variance, 0)
    half = b.covariance - _outer(gain, cross)
    covariance = _symmetric(half + _outer(noise * gain - half @ z, gain))
    impossible = seen & fixed & (abs(error) > RESIDUE * (abs(y) + abs(z) @ abs(b.mean)))
    sound = ~(used & (variance < _LEAST_SHARE * cancelled))
    terms = ops.stop_gradient(abs(z) @ abs(b.slopes))
    errors = Errors(error, slopes, terms, ops.where(used, variance, math.inf), impossible, sound)
    return Belief(b.mean + gain * error, b.slopes + _outer(gain, slopes), covariance), errors


def _elimination(noise: Tensor, i: Any, scale: Tensor) -> Tensor:
    """The multiples of row `i` that free later rows' noise of it. A zero pivot has none."""
    later = ops.arange(len(noise), device=noise.device) > i
    return ops.where(later & (noise[i, i] > ROUNDING * scale[i]), noise[i] / noise[i, i], 0)


def _condition(
    b: Belief, matrix: Tensor, noise: Tensor, y: Tensor, y_slopes: Tensor, before: Tensor
) -> tuple[Belief, Errors]:
    """The belief after seeing the elements of `y` that are not NaN, and the errors of each."""
    seen = y == y
    y, scale = ops.where(seen, y, 0), diagonal(noise)
    if len(y) == 1:
        b, errors = _observe(b, matrix[0], noise[0, 0], y[0], y_slopes[0], seen[0], before)
        return b, tree.map(lambda x: x[None], errors)

    def step(state: tuple[Any, ...], i: Tensor) -> tuple[tuple[Any, ...], Errors]:
        b, y, matrix, noise, y_slopes = state
        b, errors = _observe(b, matrix[i], noise[i, i], y[i], y_slopes[i], seen[i], before)
        multiples = ops.where(seen[i], _elimination(noise, i, scale), 0)
        rest = [x - _outer(multiples, x[i]) for x in (matrix, noise, y_slopes)]
        return (b, y - multiples * y[i], *rest), errors

    rows = ops.arange(len(y), device=y.device)
    (b, *_), errors = scan(step, (b, y, matrix, noise, y_slopes), rows)
    return b, errors


def _root(covariance: Tensor) -> Tensor:
    """A triangular square root of a covariance, which may be singular."""
    scale = diagonal(covariance)

    def step(rest: Tensor, i: Tensor) -> tuple[Tensor, Tensor]:
        multiples = _elimination(rest, i, scale)
        column = (multiples + identity(len(rest), rest)[i]) * ops.sqrt(ops.clip(rest[i, i], 0))
        return rest - _outer(multiples, rest[i]), column

    return scan(step, covariance, ops.arange(len(scale), device=scale.device))[1].T


def _add(x: Tensor, now: Arrays, name: str) -> Tensor:
    return x + ops.reshape(now[name], x.shape) if name in now else x


def _least(x: Tensor, otherwise: Any) -> Tensor:
    """The least positive number along the first axis."""
    least = ops.min(ops.where(x > 0, x, math.inf), axis=0)
    return ops.where(least < math.inf, least, otherwise)


def _head_start(system: System) -> Tensor:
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
    for kind in _kinds(given):
        z, noise = given[f"{kind}_matrix"], diagonal(given[f"{kind}_covariance"])
        noise = _least(ops.reshape(noise, (-1, noise.shape[-1])), 0)
        views.append(ops.reshape(z, (-1, n)))
        noises.append(ops.reshape(ops.broadcast_to(noise, z.shape[:-1]), (-1,)))
    z, noise = ops.concat(views), ops.concat(noises)

    def step(state: tuple[Tensor, Tensor], _: None) -> tuple[Any, Tensor]:
        slopes, covariance = state
        variance = ops.sum(z @ covariance * z, axis=1) + noise
        variance = ops.where(variance > 0, variance, _least(variance, 1))
        moved = _product(slopes, a), a @ covariance @ a.T + shocks
        return moved, _least(variance[:, None] / slopes**2, 0)

    # The shocks get a few steps to reach the observations, as those of a smooth trend need.
    found = scan(step, (z, _accumulated(a, shocks, 2)[1]), length=n)[1]
    return _least(found, _least(ops.reshape(found, (-1,)), 1))


def _kinds(arrays: Arrays) -> list[str]:
    return [kind for kind in ("observation", "measurement") if f"{kind}_matrix" in arrays]


def _first(system: System) -> tuple[Belief, Tensor]:
    """The first belief, and a unit for each element of the state."""
    mean, covariance = system.fixed["initial_mean"], system.fixed["initial_covariance"]
    if not system.diffuse:
        return Belief(mean, covariance[:, :0], covariance), ops.ones_like(mean)
    # The start is counted in deviations of the head start, so the states' units decide no rank.
    units = ops.sqrt(_head_start(system))
    slopes = diagonal_matrix(units)[:, list(system.diffuse)]
    return Belief(mean, slopes, covariance + slopes @ slopes.T), units


def _times(system: System, length: int) -> tuple[Arrays, Tensor]:
    """What a scan over time runs through: the varying arrays, and whether it is the first step."""
    device = system.fixed["initial_mean"].device
    return system.varying, ops.arange(length, device=device) == 0


def _run(system: System, y: Tensor) -> tuple[Belief, Belief, Tensor, Tensor]:
    """The first belief, those after each row of `y` (time, p), the standardised errors (time,
    p + r, d + 1) of it and of the extra measurements, and their log density at errors of zero."""

    def step(b: Belief, item: tuple[Any, ...]) -> tuple[Belief, Any]:
        y, (varying, first) = item
        now = system.fixed | varying
        a = now["transition_matrix"]
        slopes = ops.where(first, b.slopes, a @ b.slopes)
        moved = _symmetric(a @ b.covariance @ a.T) + now["transition_covariance"]
        b = Belief(
            _add(ops.where(first, b.mean, a @ b.mean), now, "state_shift"),
            ops.where((abs(slopes) < FADED) & (slopes != 0), 0, slopes),
            _add(ops.where(first, b.covariance, moved), now, "state_noise"),
        )
        y = y - now["observation_shift"] if "observation_shift" in now else y
        found = []
        for kind, values in zip(_kinds(now), (y, now.get("measurements"))):
            matrix, noise = now[f"{kind}_matrix"], now[f"{kind}_covariance"]
            flat = ops.zeros_like(matrix @ slopes)
            b, errors = _condition(b, matrix, noise, values, flat, before)
            found.append(errors)
        size = ops.stop_gradient(weights @ abs(slopes))
        return b, (b, tree.map(lambda *parts: ops.concat(parts), *found), size)

    first, units = _first(system)
    before, weights = ops.sum(first.slopes**2, axis=1), 1 / units
    beliefs, errors, sizes = scan(step, first, (y, _times(system, len(y))))[1]
    precision = (1 / ops.sqrt(errors.variance))[..., None]
    if system.diffuse:
        ops.check(errors.sound, ValueError, COLLINEAR)
        columns = errors.slopes * precision, errors.terms * precision, sizes
        scales = column_scales(*ops.stop_gradient(columns))
        first, beliefs = (b._replace(slopes=b.slopes / scales) for b in (first, beliefs))
        errors = errors._replace(slopes=errors.slopes / scales)
        begun = ops.argmax(ops.any(errors.variance < math.inf, axis=1))
        refuse_faded(beliefs.slopes[ops.maximum(begun - 1, 0)] * weights[:, None], begun)
    peaks = -0.5 * ops.log(errors.variance) - HALF_LOG_TAU
    peak = ops.sum(ops.where((errors.variance == math.inf) & ~errors.impossible, 0, peaks))
    rows = ops.concat([errors.slopes, errors.value[..., None]], axis=-1)
    return first, beliefs, rows * precision, peak


def _moments(system: System, first: Belief, b: Belief, start: Start) -> tuple[Tensor, ...]:
    """Each state's mean, and the finite and infinite parts of its covariance."""
    if not system.diffuse:
        return b.mean, b.covariance, ops.zeros_like(b.covariance)

    # No observation moves the hidden directions, so the transitions alone carry them, with none of
    # the filter's rounding.
    def step(slopes: Tensor, item: tuple[Arrays, Tensor]) -> tuple[Tensor, Tensor]:
        a = (system.fixed | item[0])["transition_matrix"]
        slopes = ops.where(item[1], slopes, _product(a, slopes))
        return slopes, slopes

    carried = scan(step, first.slopes, _times(system, len(b.mean)))[1]
    vague = ops.stop_gradient(_product(carried, start.vague))
    spread = b.slopes @ start.root
    mean = b.mean + (b.slopes @ start.mean[..., None])[..., 0]
    return mean, _symmetric(b.covariance + spread @ spread.mT), vague @ vague.mT


def log_likelihood(system: System, y: Tensor) -> Tensor:
    """The log density of `y`, given the extra measurements."""

    def joint(y: Tensor) -> Tensor:
        first, _, errors, peak = _run(system, y)
        return peak + solve_start(first.slopes, errors).log_density

    if "measurements" not in system.varying:
        return joint(y)
    return joint(y) - joint(ops.full_like(y, math.nan))


def filtered(system: System, y: Tensor, *, running: bool = True) -> tuple[Tensor, ...]:
    """Each state's moments, given the past. Unless `running`, they hold from the last value on."""
    first, beliefs, errors, _ = _run(system, y)
    return _moments(system, first, beliefs, solve_start(first.slopes, errors, running=running))


def smoothed(system: System, y: Tensor) -> tuple[Tensor, ...]:
    """The same, given the whole series."""
    (first, beliefs, errors, _), d = _run(system, y), len(system.diffuse)
    exact = ops.any(diagonal(_entry(system, "observation_covariance")) == 0)
    cancelled = ops.where(exact, ops.sum(_first(system)[0].slopes ** 2, axis=1), 0)

    def step(after: Belief, item: tuple[Belief, Arrays]) -> tuple[Belief, Belief]:
        b, following = item[0], system.fixed | item[1]
        target = after.mean - following["state_shift"] if "state_shift" in following else after.mean
        noise = _add(following["transition_covariance"], following, "state_noise")
        # The further slopes find how this state's mean depends on the next state.
        b = b._replace(slopes=ops.concat([b.slopes, ops.zeros_like(noise)], axis=1))
        slopes = ops.concat([after.slopes, identity(len(noise), noise)], axis=1)
        before = diagonal(b.covariance) + cancelled
        b = _condition(b, following["transition_matrix"], noise, target, slopes, before)[0]
        slopes, gain = b.slopes[:, :d], b.slopes[:, d:]
        now = Belief(b.mean, slopes, b.covariance + _symmetric(gain @ after.covariance @ gain.T))
        return now, now

    last = tree.map(lambda x: x[-1], beliefs)
    items = tree.map(lambda x: x[:-1], beliefs), tree.map(lambda x: x[1:], system.varying)
    earlier = scan(step, last, items, reverse=True)[1]
    beliefs = tree.map(lambda x, end: ops.concat([x, end[None]]), earlier, last)
    return _moments(system, first, beliefs, solve_start(first.slopes, errors))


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


def simulate(system: System, normals: Arrays) -> Tensor:
    """A series (time, p), from standard normals for each covariance. A diffuse start is its mean.

    With extra measurements, a free draw is moved by the effect of how far its own measurements
    miss them (Durbin and Koopman, 2002).
    """
    roots = {name: _root(x) for name, x in system.fixed.items() if name.endswith("covariance")}

    def step(x: Tensor, item: tuple[Any, ...]) -> tuple[Tensor, Arrays]:
        normals, (varying, first) = item
        now = system.fixed | varying

        def noise(name: str) -> Tensor:
            return (roots[name] if name in roots else _root(now[name])) @ normals[name]

        moved = now["transition_matrix"] @ x + noise("transition_covariance")
        x = _add(ops.where(first, x, moved), now, "state_shift")
        x = x + noise("state_noise") if "state_noise" in now else x
        return x, {k: now[f"{k}_matrix"] @ x + noise(f"{k}_covariance") for k in _kinds(now)}

    normals = dict(normals)
    start = system.fixed["initial_mean"] + roots["initial_covariance"] @ normals.pop("initial")
    length = len(normals["transition_covariance"])
    draws = scan(step, start, (normals, _times(system, length)))[1]
    y = _add(draws["observation"], system.varying, "observation_shift")
    if "measurement" not in draws:
        return y
    varying = {name: x for name, x in system.varying.items() if not name.endswith("shift")}
    varying["measurements"] = varying["measurements"] - draws["measurement"]
    centred = System(
        system.fixed | {"initial_mean": ops.zeros_like(start)}, varying, system.diffuse
    )
    return y + observed(centred, smoothed(centred, ops.full_like(y, math.nan)))[0]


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

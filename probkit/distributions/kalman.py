"""Kalman filtering, smoothing and simulation of one series, in float64.

One step does all the conditioning: on a single number at a time, in Joseph's form, which keeps a
covariance positive. It also makes the diffuse start exact (Koopman and Durbin, 2000), skips what is
missing, and smooths, by taking the next state as an observation of this one.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from probkit.core import ops, tree
from probkit.core.control import scan
from probkit.core.ops.arithmetic import overwrite
from probkit.core.tensor import Tensor
from probkit.distributions.numerics import HALF_LOG_TAU, diagonal, identity

# Matrices and vectors, by the names of `LinearGaussianStateSpace`'s arguments.
Arrays = dict[str, Tensor]
_RESIDUE = 1e-8  # A sum this small beside its terms is rounding, grown by the steps before it.
_MOST_NARROWING = 1e11  # Of a variance, which leaves it about five digits.
_COLLINEAR = (
    "the first observations tell the diffuse states apart too poorly for an exact diffuse start, "
    "as with several harmonics of a long period; give a wide initial_covariance, such as 1e6 "
    "times the data's variance"
)


class System(NamedTuple):
    """One model. Each entry of `varying` has a first axis of time."""

    fixed: Arrays
    varying: Arrays
    diffuse: tuple[int, ...]  # The elements of the first state about which nothing is known.


class Belief(NamedTuple):
    """A normal state whose covariance is `covariance + infinity * vague @ vague.T`."""

    mean: Tensor  # (n, c): the columns are updated alike, for c sets of observations.
    covariance: Tensor
    vague: Tensor  # (n, d)
    unknown: Tensor  # How many of the d directions no observation has yet reached.
    widest: Tensor  # (n,): the largest deviations that reaching those directions has left.
    sound: Tensor  # Whether rounding has left the observations' variances some digits.


def _outer(a: Tensor, b: Tensor) -> Tensor:
    return a[:, None] * b


def _symmetric(x: Tensor) -> Tensor:
    return (x + x.T) * 0.5 if len(x) > 1 else x


def _cleaned(total: Tensor, bound: Tensor) -> Tensor:
    """A sum, or zero where it has cancelled: a residue would pass for a diffuse direction."""
    return overwrite(total, ops.where(abs(total) > _RESIDUE * bound, total, 0))


def _product(a: Tensor, b: Tensor) -> Tensor:
    return _cleaned(a @ b, abs(a) @ abs(b))


def _beside(vague: Tensor, w: Tensor) -> Tensor:
    """The directions that an observation which sees `w` of them leaves unknown.

    A reflection turns the one that it sees into a column, which is dropped. A projection would
    cancel where a regressor is far larger than the others.
    """
    pivot = ops.arange(len(w), device=w.device) == ops.argmax(abs(w))
    normal = w + ops.where(pivot, ops.sign(w) * ops.sqrt(w @ w), 0)
    turned = vague - _outer(_product(vague, normal), 2 * w / (normal @ normal))
    return ops.where(pivot, 0, _cleaned(turned, abs(vague)))


def without_residues(transition: Tensor) -> Tensor:
    """With zeros for entries such as `cos(pi / 2)`, which would reach diffuse directions too."""
    largest = ops.max(abs(transition), axis=-1, keepdims=True)
    return overwrite(transition, ops.where(abs(transition) <= 1e-15 * largest, 0, transition))


def _observe(b: Belief, z: Tensor, noise: Tensor, y: Tensor, seen: Tensor) -> tuple[Belief, Tensor]:
    """The belief after seeing `y = z @ state + noise`, and the log density of its first column."""
    error, cross = y - z @ b.mean, b.covariance @ z
    variance = z @ cross + noise
    # A value that the past has already fixed tells nothing, and must not be divided by.
    informative = ~(variance <= 1e-14 * (abs(z) @ abs(b.covariance) @ abs(z)))
    precision = ops.where(seen & informative, 1 / variance, 0)
    gain, (*_, vague, unknown, widest, sound) = cross * precision, b
    surprise = 0.5 * error[0] * error[0] * precision
    fixed = ops.where(abs(error[0]) > 1e-8 * (abs(y[0]) + abs(z) @ abs(b.mean[:, 0])), -math.inf, 0)
    size, constant = variance, HALF_LOG_TAU + surprise
    if vague.shape[1]:
        w = _product(z, vague)
        reaches = seen & (unknown > 0) & (w @ w > 0)
        direction = ops.where(reaches, _product(vague, w) / (w @ w), 0)
        gain = ops.where(reaches, direction, gain)
        unknown = ops.where(reaches, unknown - 1, unknown)
        vague = ops.where(reaches, _beside(vague, w), vague)
        narrowed = (abs(z) @ widest) ** 2 > _MOST_NARROWING * variance
        sound = sound & ~(seen & ~reaches & (noise > 0) & narrowed)
        widest = ops.maximum(widest, ops.stop_gradient(abs(direction) * ops.sqrt(abs(variance))))
        size, constant = ops.where(reaches, w @ w, size), ops.where(reaches, 0, constant)
        informative = informative | reaches
    log_density = ops.where(informative, -0.5 * ops.log(size) - constant, fixed)
    half = b.covariance - _outer(gain, cross)
    covariance = _symmetric(half + _outer(noise * gain - half @ z, gain))
    belief = Belief(b.mean + _outer(gain, error), covariance, vague, unknown, widest, sound)
    return belief, ops.where(seen, log_density, 0)


def _elimination(noise: Tensor, i: Any, scale: Tensor) -> Tensor:
    """The multiples of row `i` that free later rows' noise of it. A zero pivot has none."""
    later = ops.arange(len(noise), device=noise.device) > i
    return ops.where(later & (noise[i, i] > 1e-14 * scale[i]), noise[i] / noise[i, i], 0)


def _condition(b: Belief, matrix: Tensor, noise: Tensor, y: Tensor) -> tuple[Belief, Tensor]:
    """The belief after seeing the rows of `y` (p, c) that are not NaN, and their log density."""
    seen = y[:, 0] == y[:, 0]
    y, scale = ops.where(seen[:, None], y, 0), diagonal(noise)
    if len(y) == 1:
        return _observe(b, matrix[0], noise[0, 0], y[0], seen[0])

    def step(state: tuple[Any, ...], i: Tensor) -> tuple[tuple[Any, ...], Tensor]:
        b, matrix, noise, y = state
        b, log_density = _observe(b, matrix[i], noise[i, i], y[i], seen[i])
        multiples = ops.where(seen[i], _elimination(noise, i, scale), 0)
        return (b, *[x - _outer(multiples, x[i]) for x in (matrix, noise, y)]), log_density

    (b, *_), log_densities = scan(step, (b, matrix, noise, y), ops.arange(len(y), device=y.device))
    return b, ops.sum(log_densities)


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


def _first(system: System) -> Belief:
    mean, covariance = system.fixed["initial_mean"], system.fixed["initial_covariance"]
    vague = (
        identity(len(mean), mean)[:, list(system.diffuse)] if system.diffuse else covariance[:, :0]
    )
    unknown = ops.asarray(float(len(system.diffuse)))
    return Belief(
        mean[:, None], covariance, vague, unknown, ops.zeros_like(mean), ops.asarray(True)
    )


def _times(system: System, length: int) -> tuple[Arrays, Tensor]:
    """What a scan over time runs through: the varying arrays, and whether it is the first step."""
    device = system.fixed["initial_mean"].device
    return system.varying, ops.arange(length, device=device) == 0


def run_filter(system: System, y: Tensor, *, keep: bool = True) -> tuple[Belief, Tensor]:
    """The beliefs after each row of `y` (time, p), if `keep`, and the log density of all of it.

    That density includes the extra measurements.
    """

    def step(b: Belief, item: tuple[Any, ...]) -> tuple[Belief, Any]:
        y, (varying, first) = item
        now = system.fixed | varying
        a = now["transition_matrix"]
        moved = _symmetric(a @ b.covariance @ a.T) + now["transition_covariance"]
        b = Belief(
            _add(ops.where(first, b.mean, a @ b.mean), now, "state_shift"),
            _add(ops.where(first, b.covariance, moved), now, "state_noise"),
            ops.where(first, b.vague, _product(a, b.vague)) if system.diffuse else b.vague,
            *b[3:],
        )
        y = y - now["observation_shift"] if "observation_shift" in now else y
        b, total = _condition(
            b, now["observation_matrix"], now["observation_covariance"], y[:, None]
        )
        if "measurements" in now:
            matrix, noise = now["measurement_matrix"], now["measurement_covariance"]
            b, extra = _condition(b, matrix, noise, now["measurements"][:, None])
            total = total + extra
        return b, (b if keep else None, total)

    last, (beliefs, totals) = scan(step, _first(system), (y, _times(system, len(y))))
    if system.diffuse:
        ops.check(last.sound, ValueError, _COLLINEAR)
    return beliefs, ops.sum(totals)


def log_likelihood(system: System, y: Tensor) -> Tensor:
    """The log density of `y`, given the extra measurements."""
    total = run_filter(system, y, keep=False)[1]
    if "measurements" not in system.varying:
        return total
    return total - run_filter(system, ops.full_like(y, math.nan), keep=False)[1]


def filtered(system: System, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each state's mean, and the finite and infinite parts of its covariance, given the past."""
    b = run_filter(system, y)[0]
    vague = b.vague @ b.vague.mT if system.diffuse else ops.zeros_like(b.covariance)
    return b.mean[..., 0], b.covariance, vague


def smoothed(system: System, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same, given the whole series."""
    beliefs = run_filter(system, y)[0]

    def moments(b: Belief) -> tuple[Tensor, Tensor, Tensor]:
        vague = b.vague @ b.vague.T if system.diffuse else ops.zeros_like(b.covariance)
        return b.mean[:, 0], b.covariance, vague

    def step(after: tuple[Tensor, ...], item: tuple[Belief, Arrays]) -> tuple[Any, Any]:
        b, following = item[0], system.fixed | item[1]
        target = after[0] - following["state_shift"] if "state_shift" in following else after[0]
        noise = _add(following["transition_covariance"], following, "state_noise")
        # The further columns find how this state's mean depends on the next state.
        b = b._replace(mean=ops.concat([b.mean, ops.zeros_like(noise)], axis=1))
        targets = ops.concat([target[:, None], identity(len(noise), noise)], axis=1)
        b = _condition(b, following["transition_matrix"], noise, targets)[0]
        (mean, *spreads), gain = moments(b), b.mean[:, 1:]
        now = mean, *[own + _symmetric(gain @ x @ gain.T) for own, x in zip(spreads, after[1:])]
        return now, now

    last = moments(tree.map(lambda x: x[-1], beliefs))
    items = tree.map(lambda x: x[:-1], beliefs), tree.map(lambda x: x[1:], system.varying)
    earlier = scan(step, last, items, reverse=True)[1]
    return tree.map(lambda x, end: ops.concat([x, end[None]]), earlier, last)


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
        kinds = [kind for kind in ("observation", "measurement") if f"{kind}_matrix" in now]
        return x, {k: now[f"{k}_matrix"] @ x + noise(f"{k}_covariance") for k in kinds}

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


def stationary_covariance(transition: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The limit of a state's covariance, by doubling the time, and whether there is one."""

    def double(state: tuple[Tensor, Tensor], _: Tensor) -> tuple[tuple[Tensor, Tensor], None]:
        power, total = state
        return (power @ power, total + power @ total @ power.mT), None

    state = tuple(ops.broadcast_arrays(transition, noise))
    power, total = scan(double, state, ops.arange(44, device=noise.device))[0]
    return (total + total.mT) / 2, ops.all(abs(power) < 1e-10, axis=(-2, -1))

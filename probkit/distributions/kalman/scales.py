"""The sizes of variance that suit a system: stationary, for a diffuse start, and too wide."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from probkit.core import ops, tree
from probkit.core.batching import vmap
from probkit.core.control import scan
from probkit.core.tensor import Tensor
from probkit.distributions.kalman import wide
from probkit.distributions.kalman.conditioning import (
    Arrays,
    Belief,
    System,
    add_input,
    condition,
    kinds,
    measured,
    steps,
)
from probkit.distributions.kalman.diffuse import (
    ROUNDING,
    outer,
    product,
    rarely,
)
from probkit.distributions.numerics import diagonal, diagonal_matrix, identity

NOISES = {"transition_covariance": 1, "state_noise": 0}  # The first time at which each is added.
_SHOCKS = ("initial_covariance", *NOISES)
_LOWEST = 1e-9  # Beside an error's variance, a first filter's that leaves derivatives seven digits.
_CLEAR = 1e6  # Beside a variance, a modest one that leaves it six digits until it counts as wide.
_SETTLING = 4  # Steps for shocks to reach the observations, as those of a smooth trend need.


class Tamed(NamedTuple):
    """A system with no wide variance, and the roots of the excess of those that might have been."""

    system: System
    roots: Arrays
    modest: Tensor
    last: Tensor  # The last time at which a wide variance enters, or -1.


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
    shocks = diagonal_matrix(_least(_shocks(tamed.system), 0))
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


def _modest(system: System, y: Tensor, *, states: bool) -> Tensor:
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
    reach = ops.max(scan(lambda z, _: (product(z, a), z * z), z, length=n)[1], axis=0)
    # Where no noise lasts, the least variance that is seen at all takes its place.
    given = tree.map(ops.stop_gradient, system.fixed | system.varying)
    sizes = ops.concat([ops.reshape(diagonal(given[k]), (-1, n)) for k in _SHOCKS if k in given])
    least = _least((reach * _least(sizes, 0)).T, 0)
    exact = ops.any(noise == 0) & (len(noise) > 1)
    floor, noise = (ops.where(x > 0, x, least) for x in (floor, noise))
    if states:
        # Their variances may be as small as the noise. But derivatives in it lose the digits that
        # those gain from a lower floor, so the two share the loss, on the scale of the data.
        values = ops.stop_gradient(ops.concat([x for *_, x in measured(given, y)], axis=1))
        squares = ops.max(ops.where(values == values, values**2, 0), axis=0)
        floor = floor * ops.clip(ops.sqrt(noise / floor), _LOWEST, 1)
        floor = ops.where(squares > 0, ops.minimum(floor, ops.maximum(squares, noise)), floor)
    # Other values can leave an exact one only the least variance, which must not pass for rounding.
    most = _CLEAR * _least(ops.stack([noise, least]), math.inf)
    floor = ops.where(exact, ops.minimum(floor, most), floor)
    return _least(floor[:, None] / reach, math.inf)


def tame(system: System, y: Tensor, *, states: bool) -> Tamed:
    """Split the wide variances. Unless `states`, only the errors need keep their digits."""
    given, times = system.fixed | system.varying, steps(system, len(y))[1]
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
        modest = _modest(system, y, states=states)
        for name, (x, _) in parts.items():
            when = times if x.ndim > 2 else times[0 if name == "initial_covariance" else -1]
            when = ops.where(wide.is_wide(diagonal(x), modest), when, -1)
            last = ops.maximum(last, ops.max(when))
        parts = rarely(last >= 0, divide, parts)
    given |= {name: kept for name, (kept, _) in parts.items()}
    fixed, varying = ({name: given[name] for name in x} for x in (system.fixed, system.varying))
    roots = {name: root for name, (_, root) in parts.items()}
    return Tamed(System(fixed, varying, system.diffuse), roots, modest, last)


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

"""One step of the Kalman filter.

It conditions on a single number at a time, in Joseph's form, which keeps a covariance positive. It
also skips what is missing.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from probkit.core import ops, tree
from probkit.core.control import scan
from probkit.core.ops.arithmetic import overwrite
from probkit.core.tensor import Tensor
from probkit.distributions.kalman.diffuse import (
    ROUNDING,
    faded,
    outer,
)
from probkit.distributions.numerics import diagonal

# Matrices and vectors, by the names of `LinearGaussianStateSpace`'s arguments.
Arrays = dict[str, Tensor]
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


def symmetric(x: Tensor) -> Tensor:
    return (x + x.mT) * 0.5 if x.shape[-1] > 1 else x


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


def kinds(arrays: Arrays) -> list[str]:
    return [kind for kind in ("observation", "measurement") if f"{kind}_matrix" in arrays]


def steps(system: System, length: int) -> tuple[Arrays, Tensor]:
    """What a scan over time runs through: the varying arrays, and the number of the step."""
    return system.varying, ops.arange(length, device=system.fixed["initial_mean"].device)


def measured(now: Arrays, y: Tensor) -> list[tuple[Tensor, ...]]:
    """The matrix, the noise and the values of the series, and of any extra measurements."""
    values = {"observation": y, "measurement": now.get("measurements", y)}
    return [(now[f"{k}_matrix"], now[f"{k}_covariance"], values[k]) for k in kinds(now)]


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
    for matrix, noise, values in measured(now, y):
        b, errors = condition(b, matrix, noise, values, values == values, head)
        found.append(errors)
    return b, tree.map(lambda *parts: ops.concat(parts), *found)

"""Draws of a whole series from a state-space model."""

from __future__ import annotations

import math
from typing import Any

from probkit.core import ops
from probkit.core.control import scan
from probkit.core.tensor import Tensor
from probkit.distributions.kalman.conditioning import (
    Arrays,
    System,
    add_input,
    elimination,
    kinds,
    steps,
)
from probkit.distributions.kalman.diffuse import outer
from probkit.distributions.kalman.filtering import observed
from probkit.distributions.kalman.smoothing import smoothed
from probkit.distributions.numerics import diagonal, identity


def _root(covariance: Tensor) -> Tensor:
    """A triangular square root of a covariance, which may be singular."""
    scale = diagonal(covariance)

    def step(rest: Tensor, i: Tensor) -> tuple[Tensor, Tensor]:
        multiples = elimination(rest, i, scale)
        column = (multiples + identity(len(rest), rest)[i]) * ops.sqrt(ops.clip(rest[i, i], 0))
        return rest - outer(multiples, rest[i]), column

    return scan(step, covariance, ops.arange(len(scale), device=scale.device))[1].T


def simulate(system: System, normals: Arrays) -> Tensor:
    """A series (time, p), from standard normals for each covariance. A diffuse start is its mean.

    With extra measurements, a free draw is moved by the effect of how far its own measurements
    miss them (Durbin and Koopman, 2002).
    """
    roots = {name: _root(x) for name, x in system.fixed.items() if name.endswith("covariance")}

    def step(x: Tensor, item: tuple[Any, ...]) -> tuple[Tensor, Arrays]:
        normals, (varying, t) = item
        now = system.fixed | varying

        def noise(name: str) -> Tensor:
            return (roots[name] if name in roots else _root(now[name])) @ normals[name]

        moved = now["transition_matrix"] @ x + noise("transition_covariance")
        x = add_input(ops.where(t == 0, x, moved), now, "state_shift")
        x = x + noise("state_noise") if "state_noise" in now else x
        return x, {k: now[f"{k}_matrix"] @ x + noise(f"{k}_covariance") for k in kinds(now)}

    normals = dict(normals)
    start = system.fixed["initial_mean"] + roots["initial_covariance"] @ normals.pop("initial")
    length = len(normals["transition_covariance"])
    draws = scan(step, start, (normals, steps(system, length)))[1]
    y = add_input(draws["observation"], system.varying, "observation_shift")
    if "measurement" not in draws:
        return y
    varying = {name: x for name, x in system.varying.items() if not name.endswith("shift")}
    varying["measurements"] = varying["measurements"] - draws["measurement"]
    centred = System(
        system.fixed | {"initial_mean": ops.zeros_like(start)}, varying, system.diffuse
    )
    return y + observed(centred, smoothed(centred, ops.full_like(y, math.nan)))[0]

"""From one point of a trajectory to the next, in shorter steps where the energy would jump.

Each stretch takes the coarsest steps that hold the energy. That is reversible only if the way back
would choose the same, so a stretch for which it would not is barred, and ends the trajectory. This
is the deterministic rule of WALNUTS (Bou-Rabee, Carpenter, Kleppe and Liu, 2025).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from probkit.core import ops
from probkit.core.control import while_loop
from probkit.core.tensor import Tensor
from probkit.infer.sampling.metric import DenseMetric, Metric

ValueAndGradient = Callable[[Tensor], tuple[Tensor, Tensor]]
# Changes in energy. A tuned step seldom makes the first, which leaves a weight of 2%. Once steps
# are being halved, they are worth making as good as tuned ones.
_JUMP, _SMOOTH = 4.0, 1.0
_NONE, _ONE = np.int64(0), np.int64(1)


class Point(NamedTuple):
    """A position, with the log density and its gradient there."""

    position: Any
    log_density: Any
    gradient: Any


class End(NamedTuple):
    """Either end of a trajectory. `force` is the whitened gradient."""

    position: Tensor
    momentum: Tensor
    force: Tensor
    energy: Tensor


def leapfrogs(
    evaluate: ValueAndGradient,
    metric: Metric | DenseMetric,
    like: Point,
    stride: Tensor,
    end: End,
    step: Tensor,
    parts: Tensor,
) -> tuple[End, Point]:
    """The end of `stride` steps, each of which is taken in so many `parts`."""
    step = step / parts

    def one(carry: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        left, position, momentum, force, _, _ = carry
        halfway = momentum + step / 2 * force
        position = position + step * metric.expand(halfway)
        log_density, gradient = evaluate(position)
        force = metric.whiten(gradient)
        return left - 1, position, halfway + step / 2 * force, force, log_density, gradient

    _, position, momentum, force, log_density, gradient = while_loop(
        lambda carry: carry[0] > 0, one, (stride * parts, *end[:3], *like[1:])
    )
    energy = ops.sum(momentum * momentum) / 2 - log_density
    return End(position, momentum, force, energy), Point(position, log_density, gradient)


def advance(
    go: Callable[[End, Tensor, Tensor], tuple[End, Point]], end: End, step: Tensor, halvings: Tensor
) -> tuple[End, Point, Tensor, Tensor]:
    """The next end and its point, the parts that were tried in all, and whether it is barred."""

    def holds(first: End, second: End, parts: Tensor) -> Tensor:
        return abs(second.energy - first.energy) <= ops.where(parts == 1, _JUMP, _SMOOTH)

    def halve(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        parts = ops.maximum(2 * carry[0], 1)
        new, point = go(end, step, parts)
        return parts, holds(end, new, parts) | (parts >= 1 << halvings), new, *point[1:]

    unused = end.energy, end.force
    parts, _, new, *found = while_loop(lambda c: ~c[1], halve, (_NONE, np.False_, end, *unused))

    def look_back(carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        fewer = carry[0]
        return 2 * fewer, holds(new, go(new, -step, fewer)[0], fewer)

    tried, barred = while_loop(lambda c: (c[0] < parts) & ~c[1], look_back, (_ONE, np.False_))
    return new, Point(new.position, *found), 2 * parts + tried - 2, barred

"""Choosing the length of a natural gradient step, and its momentum, on noisy batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from probkit.core import ops
from probkit.core.tensor import Tensor, TensorLike
from probkit.core.variable import Variable

_NOISY_STEP = 1.8  # How many best steps a noisy gradient adds up to, over the life of the momentum.
_SHORTEST_WINDOW = 40


class Plane(NamedTuple):
    """A quadratic model of the loss over `a * fresh + b * last`.

    `fresh` is the natural gradient and `last` the previous step. `slopes` holds the gradient's
    product with each, and `curvatures` the three distinct entries of their 2 by 2 matrix.
    """

    slopes: tuple[Tensor, Tensor]
    curvatures: Tensor

    def slope(self, a: Tensor, b: Tensor) -> Tensor:
        """The linear term."""
        return a * self.slopes[0] + b * self.slopes[1]

    def rise(self, a: Tensor, b: Tensor) -> Tensor:
        """The quadratic term. For the Fisher, that is the KL divergence of the step."""
        ff, fl, ll = ops.unstack(self.curvatures)
        return ops.maximum(a * a * ff + 2 * a * b * fl + b * b * ll, 0.0) / 2

    def best_a(self, b: TensorLike) -> Tensor:
        """The `a` at the minimum for this `b`."""
        ff, fl, _ = ops.unstack(self.curvatures)
        return ops.where(ff > 0, -(self.slopes[0] + b * fl) / ff, 0.0)

    def best_b(self) -> Tensor:
        """The `b` at the minimum, or 0 if the two directions are as good as one."""
        (g, h), (ff, fl, ll) = self.slopes, ops.unstack(self.curvatures)
        determinant = ff * ll - fl * fl
        return ops.where(determinant > 1e-6 * ff * ll, (g * fl - h * ff) / determinant, 0.0)


class StepControl:
    """Moves between two rules, by how much of each step the next batch confirms.

    Where gradients are exact, the best step is the minimum of the plane. Where they are mostly
    noise, that would fit each batch in turn; so a short step joins a fixed momentum, which averages
    over batches, and is shortened again whenever the mean loss has stopped falling.
    """

    def __init__(self, add_state: Callable[[str, TensorLike], Variable]) -> None:
        self.signal = add_state("signal_share", 1.0)
        # The last step's slope at its end, by its own batch; and what that batch's gradient added.
        self.end_slope, self.own_slope = add_state("end_slope", 0.0), add_state("own_slope", 0.0)
        self.usual, self.usual_slope = (
            add_state("usual_multiple", 0.0),
            add_state("usual_slope", 0.0),
        )
        self.pace = add_state("pace", 1.0)
        self.window_start = add_state("window_start", 0)
        self.window_sum = add_state("window_sum", 0.0)
        self.window_before = add_state("window_before", 1e300)

    def choose(
        self, plane: Plane, momentum: float, rate: Tensor, count: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Multiples of `rate` natural gradients and of the last step; and whether noise rules."""
        self._confirm(plane.slopes[1], count)
        # Even at a minimum half seems confirmed, as each batch undoes the noise of those before.
        # Once the loss has levelled off, only a longer and clearer record counts as signal.
        least = 0.9 - 0.3 * self.pace
        trust = ops.clip((self.signal - least) / (0.95 - least), 0.0, 1.0)
        b = ops.clip(plane.best_b(), -2.0, 2.0) * (momentum > 0)
        share = self.pace * min(_NOISY_STEP * (1 - momentum), 0.5)
        short = share * ops.maximum(plane.best_a(0.0), -2.0)
        a = trust * plane.best_a(b) + (1 - trust) * short
        # The minimum's `b` goes downhill only beside its `a`, so a low rate shortens both.
        return a, trust * ops.minimum(rate, 1.0) * b + (1 - trust) * momentum, trust == 0

    def remember(self, a: Tensor, slope: Tensor) -> None:
        """Note a chosen multiple of the natural gradient, and the gradient's product with that."""
        self.usual.assign(a)
        self.usual_slope.assign(slope)

    def repeat(self, slopes: tuple[Tensor, Tensor], count: Tensor) -> Tensor:
        """The last multiple again, but less for a gradient so large that the step would double."""
        self._confirm(slopes[1], count)
        limit = 4 * self.usual_slope
        return self.usual * ops.where(slopes[0] > limit, ops.sqrt(limit / slopes[0]), 1.0)

    def _confirm(self, slope: Tensor, count: Tensor) -> None:
        confirmed = ops.clip(1 + (slope - self.end_slope) / self.own_slope, -1.0, 2.0)
        weight = ops.maximum(0.02 + 0.08 * self.pace, 1 / (count + 1.0))
        self.signal.assign_add(
            ops.where(self.own_slope < 0, weight * (confirmed - self.signal), 0.0)
        )

    def record(self, loss: Tensor, end_slope: Tensor, own_slope: Tensor, count: Tensor) -> None:
        """Note the loss before step number `count`, and that step's slopes; zeros if unknown."""
        self.end_slope.assign(end_slope)
        self.own_slope.assign(own_slope)
        # Windows lengthen as progress slows, so that noise does not pass for a plateau.
        length, total = count + 1 - self.window_start, self.window_sum + loss
        closed, mean = length >= ops.maximum(_SHORTEST_WINDOW, count // 8), total / length
        pace = ops.clip(self.pace * ops.where(mean < self.window_before, 1.0, 0.4), 0.01, 1.0)
        self.pace.assign(ops.where(closed, pace, self.pace))
        self.window_before.assign(ops.where(closed, mean, self.window_before))
        self.window_start.assign(ops.where(closed, count + 1, self.window_start))
        self.window_sum.assign(ops.where(closed, 0.0, total))

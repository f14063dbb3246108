"""Hessian-free optimisation: damped natural gradient steps, solved by conjugate gradients."""

from __future__ import annotations

from typing import Any, ClassVar

from probkit.core import ops, random
from probkit.core.options import as_count
from probkit.core.tensor import Tensor
from probkit.core.variable import Variables
from probkit.curvature.exact import root_product
from probkit.curvature.prediction import Predict
from probkit.curvature.vectors import dot
from probkit.optim.first_order.schedules import Schedule
from probkit.optim.first_order.settings import fraction
from probkit.optim.second_order.natural import (
    LikelihoodOptimizer,
    StepRows,
    Vector,
    combine,
    paced,
    repeat,
    widened,
)

_HALVINGS = 10


class HessianFree(LikelihoodOptimizer):
    """Martens's method, with the exact Fisher of each batch. It suits large batches.

    Each step solves `(Fisher + damping) @ step = -gradient` by at most `maxiter` conjugate
    gradient steps, to a relative residual of `tol`. They start from the best multiple of the last
    step. The step is halved until the loss falls, and the damping follows Levenberg and Marquardt.
    `predict`, `learning_rate`, `weight_decay` and `seed` are as for `KFAC`, and it too takes no
    `clip_norm` or `lazy`.

    >>> w = pk.Variable([0.0, 0.0])
    >>> optimizer = pk.optim.HessianFree(lambda x: pk.distributions.Normal(x @ w), [w])
    >>> losses = [optimizer.step(np.eye(2), [1.0, 2.0]) for _ in range(12)]
    >>> w.numpy().round(4)
    array([1., 2.])
    """

    _checks: ClassVar = {"maxiter": as_count, "tol": fraction}

    def __init__(
        self,
        predict: Predict,
        variables: Variables,
        learning_rate: float | Schedule = 1.0,
        *,
        damping: float = 1.0,
        maxiter: int = 30,
        tol: float = 1e-3,
        weight_decay: float = 0.0,
        decoupled_weight_decay: float = 0.0,
        seed: random.Seed = 0,
    ) -> None:
        self.maxiter, self.tol = maxiter, tol
        super().__init__(
            predict,
            variables,
            learning_rate,
            damping=damping,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            seed=seed,
        )

    def _advance(self, batch: StepRows) -> Tensor:
        return batch.run(self._descend)

    def _descend(self, batch: StepRows) -> Tensor:
        (loss, gradient), (rate, shares) = self._begin(batch), self._paces()
        solution, residual = self._solve(batch, paced(shares > 0, gradient), shares > 0)
        slope = dot(gradient, solution)
        bend = -slope - dot(solution, residual) - self._damping * dot(solution, solution)
        slack = self._resolution(loss)
        solution = paced(shares, solution)

        def too_long(state: Any) -> Tensor:
            tries, scale, change = state
            return (tries <= _HALVINGS) & ~(change <= 1e-2 * scale * slope + slack)

        def halve(state: Any) -> Any:
            scale = state[1] / 2
            step = combine((scale, solution))
            return state[0] + 1, scale, self._objective_change(batch, loss, step, False)

        start = (ops.asarray(0), 2 * rate, loss * float("nan"))
        tries, scale, change = repeat(too_long, halve, start)
        step = combine((scale, solution))
        batch.total(self._loss_at, self._moved(step), True)  # Dropped, unless `predict` assigns.
        ratio = (slack - change) / (slack - scale * (slope + scale * bend / 2))
        factor = ops.where(ratio > 0.75, ops.where(ratio > 0.95, 1 / 3, 2 / 3), 1.0)
        factor = ops.where((tries > 1) | ~(ratio > 0.25), 2.0 * tries, factor)
        self._damping.assign(ops.clip(self._damping * factor, 1e-10, 1e10))
        return self._finish(step, change <= slack, loss, change)

    def _product(self, x: Any, y: Tensor, first_row: int, v: Vector) -> Vector:
        return widened(root_product(*self._fisher(x, y, first_row), v))

    def _solve(self, batch: StepRows, gradient: Vector, moving: Tensor) -> tuple[Vector, Vector]:
        """The step and its residual. The first iteration is a search along the last step."""
        damping, goal = self._damping + self.weight_decay, self.tol**2 * dot(gradient, gradient)

        def keep_going(state: Any) -> Tensor:
            return (state[0] <= self.maxiter) & (state[1] > goal)

        def iterate(state: Any) -> Any:
            count, square, solution, residual, direction = state
            product = paced(moving, batch.total(self._product, direction))
            image = combine((1 / batch.rows, product), (damping, direction))
            bend = dot(direction, image)
            length = ops.where(bend > 0, dot(residual, direction) / bend, 0.0)
            solution = combine((1, solution), (length, direction))
            residual = combine((1, residual), (-length, image))
            new = dot(residual, residual)
            direction = combine((1, residual), (ops.where(count > 0, new / square, 0.0), direction))
            return count + 1, new, solution, residual, direction

        zeros, downhill = [ops.zeros_like(g) for g in gradient], [-g for g in gradient]
        last = paced(moving, self._last_step())
        start = (ops.asarray(0), dot(gradient, gradient), zeros, downhill, last)
        return repeat(keep_going, iterate, start)[2:4]

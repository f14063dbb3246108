"""A scaled trust region, for Newton's method and for Gauss-Newton."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from probkit.optim.solvers.problem import (
    REJECTED,
    HessianFunction,
    MinimizeResult,
    Point,
    Search,
    ValueAndGrad,
)
from probkit.optim.solvers.quadratic import Quadratic

_DRIFT = 5  # Newton steps that do not shrink, before an unknown counts as running away.
_MISSES = 3  # Steps that rounding spoils, before no more precision is to be had.


class Curvature(Protocol):
    """Second-order information at one point."""

    scale: np.ndarray

    def model(self, free: np.ndarray) -> Quadratic:
        """The quadratic model over some of the unknowns."""


# Gives the curvature at a point, from that at the last one; None rejects the point.
Measure = Callable[[Point, Any], Curvature | None]


class DenseHessian:
    """A Hessian, scaled to about a unit diagonal."""

    scale: np.ndarray

    def __init__(
        self, matrix: np.ndarray, point: Point, before: DenseHessian | None, eps: float
    ) -> None:
        self.matrix, self.point, self.eps = (matrix + matrix.T) / 2, point, eps
        size = np.abs(self.matrix)
        scale = np.sqrt(np.diag(size))
        # Near an inflection the diagonal says little, but the rest of its row still has units.
        coupling = (size / np.where(scale > 0, scale, np.inf)).max(axis=1, initial=0)
        scale = np.maximum(scale, np.sqrt(scale * coupling))
        scale = np.where(scale > 0, scale, coupling)
        if before is not None:
            scale = np.where(scale > 0, np.maximum(scale, 0.3 * before.scale), before.scale)
        guess = np.abs(point.gradient) / np.sqrt(abs(point.value) or 1.0)
        self.scale = np.where(scale > 0, scale, np.where(guess > 0, guess, 1.0))

    def model(self, free: np.ndarray) -> Quadratic:
        """The quadratic model over some of the unknowns."""
        scale = self.scale[free]
        values, vectors = np.linalg.eigh(self.matrix[np.ix_(free, free)] / scale / scale[:, None])
        gradient = self.point.gradient[free] / scale
        floor = 4 * self.eps * np.abs(values).max(initial=0)
        reach = np.linalg.norm(scale * self.point.x[free]) + np.sqrt(abs(self.point.value))
        noise = 4 * floor * float(reach + np.linalg.norm(gradient))
        return Quadratic(values, vectors, gradient @ vectors, self.scale, free, floor, noise)


def newton(
    value_and_grad: ValueAndGrad, hessian: HessianFunction, x0: Any, **options: Any
) -> MinimizeResult:
    """Minimise over a flat NumPy vector by trust-region Newton. `options` are those of `Search`.

    A point is rejected if either function gives NaN or infinity there, or raises `LinAlgError`.
    `hessian` is called only at the point that `value_and_grad` was last called at, or at the
    start.
    """
    search = Search(value_and_grad, x0, **options)
    return continue_by_newton(search, hessian, search.eps)


def continue_by_newton(search: Search, hessian: HessianFunction, eps: float) -> MinimizeResult:
    """Finish a search with a Hessian whose relative error is `eps`."""

    def measure(point: Point, before: DenseHessian | None) -> DenseHessian | None:
        try:
            matrix = np.array(hessian(point.x), dtype=float).reshape(point.x.size, point.x.size)
        except REJECTED:
            return None
        # The curvature may be infinite on a bound, as that of x**1.5 is at 0.
        edge = (point.x <= search.lower) | (point.x >= search.upper)
        matrix[(edge | edge[:, None]) & ~np.isfinite(matrix)] = 0.0
        return DenseHessian(matrix, point, before, eps) if np.isfinite(matrix).all() else None

    region = TrustRegion(search, measure)
    result = region.run()
    result.hess = getattr(region.curvature, "matrix", None)
    return result


class TrustRegion:
    """Steps within a ball that grows and shrinks with the accuracy of a quadratic model."""

    def __init__(
        self, search: Search, measure: Measure, radius: float = 0.0, curvature: Any = None
    ) -> None:
        self.search, self.measure, self.radius = search, measure, radius
        self.curvature = curvature
        self.drift = np.zeros(search.point.x.shape, int)
        self.misses = 0
        self.heading: np.ndarray | None = None  # The last step that shrank only linearly.

    def run(self) -> MinimizeResult:
        """Search until there is a reason to stop."""
        search = self.search
        with np.errstate(all="ignore"):
            self.curvature = self.curvature or self.measure(search.point, None)
            if self.curvature is None:
                return search.result("stalled", "the second derivatives are not finite here")
            before = None
            while True:
                model = self.curvature.model(~search.blocked(-search.point.gradient))
                if self._runs_away(model, before):
                    message = "the objective has no minimum: it keeps falling, ever more slowly"
                    return search.result("unbounded", message, self.drift >= _DRIFT)
                if not self._converged(model, before):
                    if result := search.interruption():
                        return result
                    if self._advance(model):
                        if before and 0.01 < model.newton_gain / (before.newton_gain or 1) < 0.5:
                            self.heading = model.newton_step
                        before = model
                        continue
                    if not self._nearly_converged(model):
                        return search.stalled()
                if model.null.any() and self._refresh():
                    continue
                if result := self._conclude(model) or search.interruption():
                    return result
                before, self.heading, self.radius, self.misses = None, None, 0.0, 0

    def _refresh(self) -> bool:
        """Forget earlier scales, if they are so large as to hide an unknown. True if they were."""
        point = self.search.at(self.search.point.x)
        fresh = point and self.measure(point, None)
        if not fresh or not (fresh.scale < 1e-2 * self.curvature.scale).any():
            return False
        self.curvature, self.radius = fresh, 0.0
        return True

    def _runs_away(self, model: Quadratic, before: Quadratic | None) -> bool:
        """Whether the gains have vanished while the steps keep their length."""
        search, step = self.search, model.newton_step
        if before is None:
            return False
        if model.newton_gain > 0:
            last = before.newton_step
            onward = (step * last > 0) & (np.abs(step) >= 0.9 * np.abs(last))
            onward &= (np.abs(step) > 1e-4 * search.typical) & (np.abs(step) < 2 * search.typical)
            onward &= np.isinf(np.where(step > 0, search.upper, search.lower))
            onward &= model.newton_gain < 0.9 * before.newton_gain
            self.drift = np.where(onward, self.drift + 1, 0)
        elif abs(search.point.value) > 1e-80:
            self.drift[:] = 0
        size = max(min(abs(search.point.value), search.gained), 1e-80)
        return bool((self.drift >= _DRIFT).any() and model.newton_gain <= search.eps**0.7 * size)

    def _converged(self, model: Quadratic, before: Quadratic | None) -> bool:
        search, step, gain = self.search, model.newton_step, model.newton_gain
        if not model.convex:
            return False
        size = np.abs(search.point.x)
        if gain <= search.tol or (np.abs(step) <= 2 * search.eps * size).all():
            return True
        if search.negligible(gain) and (np.abs(step) <= search.eps**0.75 * size).all():
            return True
        # An unknown whose answer is zero has only its earlier sizes to be compared with.
        if before is None or gain > before.newton_gain:
            return False
        if search.negligible(before.newton_gain) and search.small(step, 0.75):
            return True
        return search.small(before.newton_step, 2.0)

    def _nearly_converged(self, model: Quadratic) -> bool:
        """Whether what a stalled search leaves undone can be put down to rounding."""
        search = self.search
        return model.convex and (
            search.negligible(model.newton_gain, 0.65) or search.small(model.newton_step, 0.5)
        )

    def _advance(self, model: Quadratic) -> bool:
        """Take one step, shrinking the region until one helps. False if none does."""
        search = self.search
        here = search.point
        if not self.radius:
            trusted = model.convex and not model.null.any()
            reach = max(abs(here.value) ** 0.5, float(np.linalg.norm(model.slopes))) or 1.0
            self.radius = min(model.newton_length, 1e3 * reach) if trusted else reach
        if not self._nearly_converged(model):
            self.misses = 0
        for _ in range(200):
            x, predicted = self._propose(model)
            if self.misses >= _MISSES or (x == here.x).all() or search.small(x - here.x, 3.0):
                return False
            length = float(np.linalg.norm(model.scale * (x - here.x)))
            trial = search.at(x) if predicted > 0 else None
            ratio = search.decrease(trial) / predicted if trial else -np.inf
            if not 0.25 < ratio < 2 and self._nearly_converged(model):
                self.misses += 1
            curvature = self.measure(trial, self.curvature) if trial and ratio > 1e-4 else None
            if curvature is None or ratio < 0.25:
                self.radius = min(self.radius, length) * (0.5 if ratio > -1 else 0.25)
            elif ratio > 0.75:
                self.radius = max(self.radius, length * (4 if abs(ratio - 1) < 0.05 else 2))
            if trial and curvature:
                self.curvature = curvature
                search.move(trial)
                return True
        return False

    def _propose(self, model: Quadratic) -> tuple[np.ndarray, float]:
        """A point within the region and the bounds, and the gain that the model expects."""
        search = self.search
        x, _, gradient = search.point
        step = model.step(self.radius)
        if (search.clip(x + step) == x + step).all():
            return x + step, model.gain(x + step - x)
        options = [x + step, x - step]
        held = search.blocked(-gradient)
        while (search.blocked(step) & ~held).any():
            held |= search.blocked(step)
            step = self.curvature.model(~held).step(self.radius)
        wall = np.where(step > 0, search.upper, search.lower)
        room = np.where(step != 0, (wall - x) / step, np.inf)
        first = min(room.min(), 1.0)
        options += [x + step, np.where(room <= first, wall, x + first * step)]
        options = [search.clip(option) for option in options]
        return max(((y, model.gain(y - x)) for y in options), key=lambda pair: pair[1])

    def _conclude(self, model: Quadratic) -> MinimizeResult | None:
        """The result at a stationary point, or None after finding a way down from it."""
        search = self.search
        here, rises = search.point, False
        # Where the curvature vanishes, only values tell a minimum from an inflection or a plateau.
        probes = []
        for direction in model.directions.T[model.null][:10]:
            unit = direction / np.abs(direction / np.where(here.x, here.x, 1.0)).max()
            probes += [length * unit for length in (1e-2, -1e-2, 1.0, -1.0)]
        if self.heading is not None:
            probes.append(1e-2 * self.heading / np.nanmax(np.abs(self.heading / search.typical)))
        noise = search.eps**0.7 * (abs(here.value) + search.gained) + search.tol
        for step in probes:
            trial = search.at(here.x + step)
            if trial is None:
                continue
            rises |= trial.value > here.value
            if trial.value < here.value - noise and (found := self.measure(trial, None)):
                self.curvature = found
                search.move(trial)
                return None
        if not model.null.any():
            return search.result("converged", "converged to a local minimum")
        if model.null.all() and not (rises or search.steps) and here.value > search.least:
            message = "the objective is flat around the start, so there is no way down to follow"
            return search.result("plateau", message)
        return search.result("converged", "converged to a minimum, which may not be unique")

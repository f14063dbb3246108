"""What the solvers share: an objective on flat NumPy vectors, and the result of a search."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

ValueAndGrad = Callable[[np.ndarray], tuple[Any, Any]]
HessianFunction = Callable[[np.ndarray], Any]
EPS = float(np.finfo(float).eps)
REJECTED = (np.linalg.LinAlgError, FloatingPointError, OverflowError, ZeroDivisionError)


@dataclasses.dataclass
class MinimizeResult:
    """Where a minimiser stopped, and why.

    Attributes:
        x: The last point, a tree like the start, of NumPy arrays.
        fun: The objective there.
        success: Whether the derivatives there show a local minimum.
        message: Why the search stopped.
        nit: The number of steps taken.
        nfev: The number of evaluations of the objective with its gradient.
        jac: The gradient at `x`, shaped like it.
        status: One of "converged", "maxiter", "stalled", "unbounded", "plateau" and "stopped".
        hess: The (n, n) Hessian at `x`, if the solver formed it.
        runaway: A flat mask of the unknowns that were heading for infinity.
    """

    x: Any
    fun: float
    success: bool
    message: str
    nit: int
    nfev: int
    jac: Any
    status: str
    hess: np.ndarray | None = dataclasses.field(default=None, repr=False)
    runaway: np.ndarray | None = dataclasses.field(default=None, repr=False)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


class Point(NamedTuple):
    """A position at which the objective and its gradient are finite."""

    x: np.ndarray
    value: float
    gradient: np.ndarray


class Search:
    """An objective within bounds, and the progress of one search over it.

    `tol` is how far above its minimum the objective may end, `eps` its relative rounding error,
    and `least` a value that it cannot go below. `name` words an unknown's index for messages.
    """

    def __init__(
        self,
        value_and_grad: ValueAndGrad,
        x0: Any,
        *,
        lower: Any = None,
        upper: Any = None,
        maxiter: int = 1000,
        tol: float = 0.0,
        eps: float = EPS,
        least: float = -np.inf,
        callback: Callable[[np.ndarray], Any] | None = None,
        name: Callable[[Any], str] = "x[{}]".format,
    ) -> None:
        x = np.array(x0, dtype=float).ravel()
        self.lower = np.broadcast_to(-np.inf if lower is None else lower, x.shape).astype(float)
        self.upper = np.broadcast_to(np.inf if upper is None else upper, x.shape).astype(float)
        for i in np.flatnonzero(~(self.lower <= self.upper)):
            raise ValueError(
                f"the bounds of {name(i)}, {self.lower[i]} and {self.upper[i]}, hold no point; "
                "give the lower one first, and None for no bound"
            )
        for i in np.flatnonzero(~np.isfinite(x)):
            raise ValueError(f"the start has {name(i)} = {x[i]}; give a finite one")
        if maxiter < 0 or not tol >= 0:
            raise ValueError(f"maxiter and tol may not be negative, but are {maxiter} and {tol}")
        self.value_and_grad, self.callback, self.name = value_and_grad, callback, name
        self.maxiter, self.tol, self.eps, self.least = maxiter, tol, eps, least
        self.steps = self.evaluations = 0
        self.stopped = False
        self.point = self._start(self.clip(x))
        self.first_value = self.point.value
        self.typical = np.abs(self.point.x)  # The largest size that each unknown has had.

    def _start(self, x: np.ndarray) -> Point:
        point = self._evaluate(x)
        if not np.isfinite(point.value):
            raise ValueError(
                f"the objective is {point.value} at the start; start where it is finite"
            )
        for i in np.flatnonzero(~np.isfinite(point.gradient)):
            raise ValueError(
                f"the derivative with respect to {self.name(i)} is {point.gradient[i]} at the "
                "start; start where the objective is smooth"
            )
        return point

    def _evaluate(self, x: np.ndarray) -> Point:
        self.evaluations += 1
        value, gradient = self.value_and_grad(x)
        gradient = np.array(gradient, dtype=float).reshape(x.shape)
        if np.isinf(gradient).any():
            # An infinite slope into a bound, as of sqrt(x) at 0, only holds the unknown there.
            held = np.where(gradient > 0, x <= self.lower, x >= self.upper) & np.isinf(gradient)
            size = np.abs(self.point.gradient) + 1e-300 if self.evaluations > 1 else 1.0
            gradient = np.where(held, np.copysign(size, gradient), gradient)
        return Point(x, float(value), gradient)

    def at(self, x: np.ndarray) -> Point | None:
        """The objective at the nearest point within bounds, or None if that point is rejected."""
        if not np.isfinite(x).all():
            return None
        try:
            point = self._evaluate(self.clip(x))
        except REJECTED:
            return None
        return point if np.isfinite(point.value) and np.isfinite(point.gradient).all() else None

    def clip(self, x: np.ndarray) -> np.ndarray:
        """The nearest point within bounds."""
        return np.minimum(np.maximum(x, self.lower), self.upper)

    def blocked(self, direction: np.ndarray) -> np.ndarray:
        """A mask of the unknowns that a bound keeps from moving along `direction`."""
        low, high = self.point.x <= self.lower, self.point.x >= self.upper
        return (low & (direction < 0)) | (high & (direction > 0)) | (low & high)

    def move(self, point: Point) -> None:
        """Take a step to `point`."""
        self.point = point
        self.steps += 1
        self.typical = np.maximum(self.typical, np.abs(point.x))
        if self.callback is not None:
            try:
                self.callback(point.x)
            except StopIteration:
                self.stopped = True

    @property
    def gained(self) -> float:
        """How far the objective has fallen."""
        return max(self.first_value - self.point.value, 0.0)

    def negligible(self, change: float, power: float = 1.0) -> bool:
        """Whether `change` is at most `eps**power` of the objective."""
        return abs(change) <= self.eps**power * abs(self.point.value)

    def small(self, step: np.ndarray, power: float) -> bool:
        """Whether `step` is at most `eps**power` of every unknown's typical size."""
        return bool((np.abs(step) <= self.eps**power * self.typical).all())

    def decrease(self, trial: Point) -> float:
        """How much lower `trial` is. Where rounding would hide that, the gradients measure it."""
        here = self.point
        step, seen = trial.x - here.x, here.value - trial.value
        inferred = -0.5 * float((here.gradient + trial.gradient) @ step)
        if self.negligible(max(abs(seen), abs(inferred)), 0.7):
            return inferred
        if self.small(step, 0.4) and abs(seen) <= self.eps**0.7 * self.gained:
            return inferred
        return seen

    def interruption(self) -> MinimizeResult | None:
        """The result, if the search has to end whatever its derivatives say."""
        if self.stopped:
            return self.result("stopped", "the callback stopped the search")
        if self.point.value < -1e150 or self.typical.max(initial=0) > 1e150:
            return self.result(
                "unbounded", "the objective falls without limit", self.typical > 1e30
            )
        if self.steps >= self.maxiter:
            return self.result(
                "maxiter", f"not converged in {self.steps} steps; go on from here, or raise maxiter"
            )
        return None

    def result(self, status: str, message: str, runaway: Any = None) -> MinimizeResult:
        """The result of stopping here."""
        x, value, gradient = self.point
        runaway = np.zeros(x.shape, bool) if runaway is None else runaway
        if runaway.any():
            names = [self.name(i) for i in np.flatnonzero(runaway)]
            message += f", as {', '.join(names[:5])}{', ...' * (len(names) > 5)} "
            message += f"{'runs' if len(names) == 1 else 'run'} off towards infinity"
        counts = self.steps, self.evaluations
        success = status == "converged"
        return MinimizeResult(x, value, success, message, *counts, gradient, status, None, runaway)

    def stalled(self) -> MinimizeResult:
        """The result when no step helps, although the derivatives show no minimum."""
        return self.result(
            "stalled",
            "no step lowers the objective, yet its derivatives do not show a minimum: it may "
            "have a kink or noise here, or be undefined just beyond (if so, give bounds)",
        )

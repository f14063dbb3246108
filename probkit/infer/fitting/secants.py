"""Curvature at a kink, where the Hessian says nothing of how fast the objective rises.

Over a few standard errors a sum of many kinks is close to a parabola, so differences of the
gradient over that width estimate the information (Pakes and Pollard, 1989).
"""

from __future__ import annotations

from itertools import islice

import numpy as np

from probkit.infer.fitting.objective import Objective
from probkit.optim.solvers.quasi_newton import descend
from probkit.optim.solvers.running import on_numpy

_WIDTH = 2.0  # In standard errors, each way. Wider averages more kinks, but meets more skew.
_LEAST_RISE = _WIDTH**2 / 20  # Over that width: a tenth of the parabola's.
_LATE = 16  # Widths. A ridge is still level there, but a gap between extreme rows is not.
_CURVED = 0.1  # Of the secant. Where rows are linear in the unknowns, mostly kinks make that.
_PROFILED = 4  # Axes. Each takes a search, and a ridge shows on any that has a part along it.
_ROUGH, _STEPS = 1e-4, 400  # That search ends at such gains, far below `_LEAST_RISE`, or steps.
_ASIDE = 0.5  # In standard errors, along every axis.
_FEW = 16  # Unknowns, whose kinks rise by up to four parabolas' worth over that width.
_ROUNDS = 24  # Each at least halves the logarithm of a width's error,
_MOST_STRETCH = 30.0  # but changes no width by more than this.
_AVERAGED = 12  # Rounds, where few kinks lie in each width, so that the widths never settle.
_LONGEST = 1e7  # An axis this many times its coordinates' own errors is flat, up to rounding.


def across_kinks(
    objective: Objective, x: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `basis`, `doubtful` and `scale` of an `Optimum` at `x`, from a rough `scale`."""
    basis = np.diag(np.minimum(1 / scale, 1e-3 * np.where(x, abs(x), 1.0)))
    for earlier in [0] * _ROUNDS + [*range(1, _AVERAGED)]:
        # The minimum lies on a kink for each unknown, which the least move along any axis would
        # cross. So the differences are taken about points on either side of it.
        aside = _ASIDE * basis @ (-1.0) ** np.arange(len(x))
        matrix = (_secants(objective, x + aside, basis) + _secants(objective, x - aside, basis)) / 2
        # The basis whitens the mean of the `earlier` rounds' matrices.
        values, vectors = np.linalg.eigh((matrix + earlier * np.eye(len(x))) / (1 + earlier))
        stretch = np.clip(abs(values) ** -0.5, 1 / _MOST_STRETCH, _MOST_STRETCH)
        basis = basis @ (vectors * stretch) @ vectors.T
        scale = np.linalg.norm(np.linalg.inv(basis), axis=0)
        _, lengths, turn = np.linalg.svd(scale[:, None] * basis)
        if lengths[0] > _LONGEST or (not earlier and abs(np.log(stretch)).max() < 0.1):
            break
    axes = basis @ turn.T
    good = (lengths <= _LONGEST) & [rises_along(objective, x, axis[:, None]) for axis in axes.T]
    # A straight line also rises where it leaves a curved ridge. That is among the longest axes.
    curved = (i for i in np.flatnonzero(good) if _is_curved(objective, x, axes[:, i]))
    for i in islice(curved, _PROFILED):
        others = axes[:, good & (np.arange(len(x)) != i)]
        ends = (_least(objective, x + step * axes[:, i], others) for step in (_WIDTH, -_WIDTH))
        good[i] = min(ends) - objective.value(x) > _LEAST_RISE
    return axes[:, good], axes[:, ~good] / lengths[~good], scale


def is_lopsided(objective: Objective, x: np.ndarray, basis: np.ndarray, axis: np.ndarray) -> bool:
    """Whether its profile along a doubtful axis is steep one way, and only rises late the other."""
    height = objective.value(x)
    rise = lambda step: _least(objective, x + step * axis, basis) - height
    steep = [step for step in (_WIDTH, -_WIDTH) if rise(step) > _WIDTH**2 / 2]
    return len(steep) == 1 and rise(-_LATE * steep[0]) > _LEAST_RISE


def _secants(objective: Objective, x: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """The mean Hessian in `basis`. An axis that leaves the domain counts as very steep."""
    slope = lambda step: objective.value_and_grad(x + step)[1] @ basis
    rows = np.array([slope(step) - slope(-step) for step in _WIDTH * basis.T]) / (2 * _WIDTH)
    lost = ~np.isfinite(rows).all(axis=1)
    rows[lost], rows[:, lost], rows[lost, lost] = 0.0, 0.0, _MOST_STRETCH
    return (rows + rows.T) / 2


def rises_along(objective: Objective, x: np.ndarray, axes: np.ndarray) -> bool:
    """Whether it rises both ways along each column, roughly as a unit parabola does.

    The kinks at `x` itself, one for each unknown, add a rise that grows as their square root.
    """
    height, ends = objective.value(x), x + _WIDTH * np.vstack([axes.T, -axes.T])
    most = 5 * _WIDTH**2 * max(len(x) / _FEW, 1) ** 0.5
    return all(_LEAST_RISE < objective.value(end) - height < most for end in ends)


def _is_curved(objective: Objective, x: np.ndarray, axis: np.ndarray) -> bool:
    """Whether second derivatives explain much of its rise, as they do off a curved ridge."""
    bends = [objective.hessian(x + step * axis, axis[:, None]).item() for step in (_WIDTH, -_WIDTH)]
    return not np.mean(bends) < _CURVED * _secants(objective, x, axis[:, None]).item()


def _least(objective: Objective, x: np.ndarray, basis: np.ndarray) -> float:
    """About the least value over `x + basis @ z`, by BFGS, which kinks do not hold up."""
    if not (size := basis.shape[1]):
        return objective.value(x)

    def along(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective.value_and_grad(x + basis @ z)
        return value, gradient @ basis

    problem = on_numpy(along, tol=_ROUGH)
    start = problem.start(np.zeros(size))
    return descend(problem, start, np.ones(size), _STEPS, inverse=np.eye(size))[0].here.value

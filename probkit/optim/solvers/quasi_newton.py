"""Limited-memory BFGS within bounds."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from probkit.optim.solvers.problem import (
    HessianFunction,
    MinimizeResult,
    Point,
    Search,
    ValueAndGrad,
)
from probkit.optim.solvers.trust_region import continue_by_newton

DENSE_LIMIT = 200  # Up to this many unknowns, Newton's method finishes and checks the search.
_MEMORY = 12


def lbfgs(
    value_and_grad: ValueAndGrad,
    x0: Any,
    *,
    hessian: HessianFunction | None = None,
    maxiter: int = 20_000,
    costly: bool = False,
    **options: Any,
) -> MinimizeResult:
    """Minimise over a flat NumPy vector by L-BFGS. `options` are those of `Search`.

    A small problem is finished by Newton's method, on `hessian` or on differences of gradients.
    A large one is restarted, with its unknowns rescaled, until a restart gains nothing. If
    Hessians are `costly`, L-BFGS goes as far as it can first, so that one may be enough; the
    caller has then scaled the unknowns by a rough one, so the first step is taken as Newton's.
    """
    search = Search(value_and_grad, x0, maxiter=maxiter, **options)
    size = search.point.x.size
    with np.errstate(all="ignore"):
        if size > DENSE_LIMIT:
            return _restarted(search)
        enough = search.eps ** (1 if costly else 0.5)
        descend(search, np.ones(size), 100 + 10 * size, enough, scaled=costly)
        search.maxiter = min(maxiter, search.steps + 1000)
        if hessian is not None:
            return continue_by_newton(search, hessian, search.eps)
        return continue_by_newton(search, _Differences(search), search.eps**0.8)


def _restarted(search: Search) -> MinimizeResult:
    scale, steps, settled = np.ones(search.point.x.size), 200, False
    while True:
        start = search.point
        finished = descend(search, scale, steps, 0.0)
        if result := search.interruption():
            return result
        gain = start.value - search.point.value
        idle = search.negligible(gain, 0.8) or search.small(search.point.x - start.x, 0.6)
        done = finished and settled and (idle or gain <= search.tol)
        if done and (result := _conclude(search, scale)):
            return result
        scale, settled = _equilibrate(search, scale), True
        steps *= 1 if finished else 2


def descend(
    search: Search, scale: np.ndarray, steps: int, enough: float, scaled: bool = False
) -> bool:
    """Take up to `steps` steps. True if they end because there is little left to gain."""
    pairs: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_MEMORY)
    idle = 0
    for _ in range(steps):
        if search.interruption():
            return False
        here = search.point
        free = ~search.blocked(-here.gradient)
        gradient = here.gradient * free / scale
        if not gradient.any():
            return True
        direction = -_inverse_hessian_times(gradient, pairs, free) / scale
        direction[search.blocked(direction)] = 0.0
        if not pairs:
            reach = max(1.0, abs(here.value) ** 0.5 / 4) if scaled else 1.0
            direction /= max(1.0, np.abs(gradient).max() / reach)
        elif scaled and -0.5 * here.gradient @ direction <= search.tol:
            return True
        trial = _line_search(search, direction)
        if trial is None:
            if not pairs:
                return True
            pairs.clear()
            continue
        gain, step = search.decrease(trial), trial.x - here.x
        pairs.append((step * scale, (trial.gradient - here.gradient) / scale))
        search.move(trial)
        slight = gain <= max(enough * search.gained, search.tol) or search.negligible(gain, 1.3)
        idle = idle + 1 if slight or search.small(step, 0.9) else 0
        if idle >= (1 if enough else 5):
            return True
    return False


def _inverse_hessian_times(gradient: np.ndarray, pairs: Any, free: np.ndarray) -> np.ndarray:
    """The two-loop recursion (Nocedal, 1980), over the free unknowns."""
    if not free.all():
        pairs = [(s * free, y * free) for s, y in pairs]
    usable = [(s, y, curve) for s, y in pairs if (curve := s @ y) > 1e-300]
    result, weights = gradient.copy(), []
    for s, y, curve in reversed(usable):
        weights.append(s @ result / curve)
        result -= weights[-1] * y
    if usable:
        _, y, curve = usable[-1]
        result *= curve / (y @ y)
    for (s, y, curve), weight in zip(usable, reversed(weights)):
        result += (weight - y @ result / curve) * s
    return result


def _line_search(search: Search, direction: np.ndarray) -> Point | None:
    """A point that meets the Wolfe conditions on the path bent by the bounds, or at least falls."""
    here = search.point
    slope = float(here.gradient @ direction)
    if not slope < 0:
        return None
    low, high, length, best = 0.0, np.inf, 1.0, None
    for _ in range(60):
        x = search.clip(here.x + length * direction)
        if (x == (best or here).x).all() and high < np.inf:
            break
        trial, fraction = search.at(x), 0.2
        expected = -float(here.gradient @ (x - here.x))
        gain = search.decrease(trial) if trial else -np.inf
        if trial and gain >= 1e-4 * expected >= 0:
            best = trial if gain > 0 else best
            moving = x == here.x + length * direction
            if (trial.gradient * moving) @ direction >= 0.9 * slope:
                break
            low, fraction = length, 0.5
        else:
            high = length
            if trial and not low:  # The minimum of the parabola through what is known.
                fraction = min(max(0.01, 0.5 * expected / (expected - gain or 1.0)), 0.5)
        length = low + fraction * (high - low) if high < np.inf else length * max(4.0, length**0.25)
    return best


def _curvature_times(search: Search, direction: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The scaled Hessian times `direction`, by a difference of gradients."""
    here = search.point
    reach = np.sqrt(np.mean((scale * here.x) ** 2)) + np.sqrt(abs(here.value) / here.x.size)
    length = search.eps**0.45 * (reach or 1.0) / np.abs(direction).max()
    for _ in range(5):
        if trial := search.at(here.x + length * direction / scale):
            return (trial.gradient - here.gradient) / (length * scale)
        length /= -100
    return np.zeros_like(direction)


def _equilibrate(search: Search, scale: np.ndarray) -> np.ndarray:
    """Scales under which the Hessian's rows have about unit length, from random products."""
    random = np.random.default_rng(0)
    for probes in (2, 2, 2, 2, 2, 4, 16):
        signs = random.choice([-1.0, 1.0], (probes, scale.size))
        rows = np.sqrt(sum(_curvature_times(search, z, scale) ** 2 for z in signs) / probes)
        scale = scale * np.sqrt(np.where((rows > 0) & np.isfinite(rows), rows, 1.0))
    return scale


def _conclude(search: Search, scale: np.ndarray) -> MinimizeResult | None:
    """Judge a point where restarts gain nothing. None after finding a way down from it."""
    here = search.point
    free = ~search.blocked(-here.gradient)
    inside = (here.x > search.lower) & (here.x < search.upper)
    # Lanczos steps look for the negative curvature of a saddle.
    basis: list[np.ndarray] = []
    images: list[np.ndarray] = []
    vector = np.random.default_rng(0).normal(size=scale.size) * inside
    while len(basis) < 20 and np.linalg.norm(vector) > 1e-6:
        basis.append(vector / np.linalg.norm(vector))
        images.append(_curvature_times(search, basis[-1], scale) * inside)
        vector = images[-1] - (np.array(basis) @ images[-1]) @ np.array(basis)
    if basis:
        values, vectors = np.linalg.eigh(np.array(basis) @ np.array(images).T)
        if not (search.steps or np.any(images) or here.gradient.any()):
            return search.result("plateau", "the objective is flat around the start")
        direction = vectors[:, 0] @ np.array(basis) / scale * np.sqrt(abs(here.value) or 1.0)
        for length in (-0.1) ** np.arange(8 * (values[0] < 0)):
            trial = search.at(here.x + length * direction)
            if trial and trial.value < here.value - search.eps**0.7 * abs(here.value):
                search.move(trial)
                return None
    gradient = here.gradient * free / scale
    gain = 0.5 * float(gradient @ gradient)
    reach = float(np.linalg.norm(scale * search.typical))
    if gain <= max(search.tol, search.eps * reach**2) or search.negligible(gain, 0.65):
        # If the objective is no higher far beyond, along the way that it fell, this is a slope.
        step = -gradient / scale
        runaway = np.abs(step) > 1e-4 * search.typical
        if runaway.any() and not search.tol:
            beyond = search.at(here.x + np.sign(step) * runaway * search.typical)
            if beyond and search.decrease(beyond) > 0:
                return search.result("unbounded", "the objective keeps falling", runaway)
        return search.result("converged", "converged to a local minimum")
    return search.stalled()


class _Differences:
    """A Hessian by central differences of gradients, with steps that suit each unknown's units."""

    def __init__(self, search: Search) -> None:
        self.search = search
        self.widths = np.where(search.typical > 0, search.typical, 1.0) * search.eps ** (1 / 3)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        here = self.search.at(x)
        assert here is not None
        return np.array([self._row(here, i) for i in range(x.size)])

    def _row(self, here: Point, i: int) -> np.ndarray:
        search, row = self.search, np.full(here.x.size, np.nan)
        for _ in range(12):
            step = np.zeros(here.x.size)
            step[i] = max(self.widths[i], 64 * search.eps * abs(here.x[i]))
            above, below = search.at(here.x + step), search.at(here.x - step)
            if above is None or below is None:
                self.widths[i] /= 30
                continue
            row = (above.gradient - below.gradient) / (above.x[i] - below.x[i] or np.inf)
            rise = abs(above.gradient[i] - below.gradient[i])
            bend = abs(above.gradient[i] + below.gradient[i] - 2 * here.gradient[i])
            centred = above.x[i] > here.x[i] > below.x[i]
            if not (centred and bend > 30 * search.eps ** (1 / 3) * rise):
                break
            if search.negligible(rise * step[i], 1.2) or step[i] > self.widths[i]:
                break
            self.widths[i] /= 30
        return row

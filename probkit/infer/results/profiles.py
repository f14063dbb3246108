"""Profile likelihoods: how much worse the best fit is when one quantity is held away from it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from probkit.core.derivatives import value_and_grad
from probkit.infer.fitting.search import minimise_along
from probkit.infer.graph.evaluation import interpreted
from probkit.infer.messages import warn
from probkit.infer.results.point import PointEstimate


class Profiler:
    """Follows one reported entry at a time away from the optimum."""

    def __init__(self, fit: PointEstimate) -> None:
        if fit.reml:
            raise ValueError(
                "a profile is of the likelihood itself, which a REML fit does not maximise; fit "
                "with reml=False for it"
            )
        self.fit = fit
        model, (self.objective, self.x) = (
            fit.fitted("a profile", rows=False),
            fit.attached("a profile"),
        )
        self.fixed = ~model.layout.latent
        self.best = self.objective.value(self.x)
        self.directions = np.hstack([fit.basis, fit.doubtful])
        entry = value_and_grad(lambda vector, i: model.report(vector)[i])
        self._entry = interpreted(entry, fit.vector, np.array(0))
        self.improved = False

    def entry(self, x: np.ndarray, i: int) -> tuple[float, np.ndarray]:
        """Entry `i` at `x`, and its slope along each of `directions`."""
        vector = self.fit.vector.copy()
        vector[self.fixed] = x
        value, gradient = self._entry(vector, np.array(i))
        if not gradient[~self.fixed].any():
            return float(value), gradient[self.fixed] @ self.directions
        vector, moves = self.objective.complete(x, self.directions)
        value, gradient = self._entry(vector, np.array(i))
        return float(value), gradient @ moves

    def path(self, slopes: np.ndarray, determined: bool) -> Path | None:
        """The path along which something with these slopes rises, if they are not all zero."""
        basis, doubtful = self.fit.basis, self.fit.doubtful
        good, bad = np.split(slopes, [basis.shape[1]])
        if not determined and bad.any():
            direction = doubtful @ bad / abs(bad).max()
            direction /= 8 * np.max(abs(direction) / np.maximum(abs(self.x), 1e-3))
            # The free directions are tilted, so that they too leave the entry as it is.
            tilt = np.outer(
                doubtful @ bad / (bad @ bad), good * (abs(good) > 1e-9 * abs(bad).max())
            )
            return Path(self, direction, basis - tilt)
        if not good.any() or not np.isfinite(good).all():
            return None
        rotation = np.linalg.qr(good[:, None], mode="complete")[0]
        return Path(self, basis @ good / np.linalg.norm(good), basis @ rotation[:, 1:])

    def end(self, i: int, side: int, height: float) -> float:
        """The value of entry `i`, on one `side`, where the root of the deviance is `height`."""
        fit, determined = self.fit, bool(np.isfinite(self.fit.errors[i]))
        value, slopes = self.entry(self.x, i)
        # Holding a curved quantity is holding its tangent plane at the answer, found by iterating.
        for _ in range(20):
            path = self.path(side * slopes, determined)
            if path is None:
                return value if determined else math.nan
            distance = path.reach(height)
            if distance is None:
                return fit.bounds[(side + 1) // 2, i]
            value, ahead = self.entry(path.solved[distance], i)
            sizes = np.linalg.norm(slopes), np.linalg.norm(ahead)
            if not (
                determined
                and 0 < sizes[1] < np.inf
                and slopes @ ahead < (1 - 1e-7) * math.prod(sizes)
            ):
                break
            slopes = slopes / sizes[0] + 2 * ahead / sizes[1]
        return value

    def curve(self, i: int, height: float) -> Iterator[tuple[float, float]]:
        """Values of entry `i` and their deviances, out to `height` squared on each side."""
        for side in (-1, 1):
            for level in np.linspace(0, height, 9)[::side]:
                value = self.end(i, side, level) if level else self.fit.estimates[i]
                if self.fit.bounds[0, i] < value < self.fit.bounds[1, i]:
                    yield value, level**2


class Path:
    """The best points at each distance along `direction`, moving freely along `others`."""

    def __init__(self, profiler: Profiler, direction: np.ndarray, others: np.ndarray) -> None:
        self.profiler, self.direction, self.others = profiler, direction, others
        self.solved, self.heights = {0.0: profiler.x}, {0.0: 0.0}

    def height(self, distance: float) -> float:
        """The root of the deviance at `distance`, which is about `distance` itself."""
        if distance not in self.heights:
            objective = self.profiler.objective
            nearest = min(self.solved, key=lambda known: abs(known - distance))
            x = self.solved[nearest] + (distance - nearest) * self.direction
            value, gradient = objective.value_and_grad(x)
            self.heights[distance] = 100.0
            if np.isfinite(value + gradient.sum()):
                x = minimise_along(objective, x, self.others, quasi=objective.costly, tol=1e-10)[0]
                rise = objective.value(x) - self.profiler.best
                self.profiler.improved |= rise < -1e-3
                self.solved[distance], self.heights[distance] = x, math.sqrt(max(2 * rise, 0))
        return self.heights[distance]

    def reach(self, height: float) -> float | None:
        """The distance at which the path climbs to `height`, or None if it levels off below."""
        from scipy.optimize import brentq

        # One standard error of a barely known log can be vast, so the first step is bounded.
        stride = np.max(abs(self.direction) / np.maximum(abs(self.profiler.x), 3))
        near, far = 0.0, min(height, max(1 / stride, height / 64))
        while self.height(far) < height:
            if far > 200 * height:
                return None
            near, far = far, far * np.clip(1.02 * height / (self.height(far) + 1e-9), 1.02, 2)
        if far not in self.solved and stride * far > 300:  # Overflow, not a fall in likelihood.
            return None
        root = brentq(lambda at: self.height(at) - height, near, far, rtol=1e-7)
        return min(self.solved, key=lambda known: abs(known - root))


def profile_intervals(fit: PointEstimate, entries: np.ndarray, height: float) -> np.ndarray:
    """The two ends, shaped (2, entries). An end that the data do not give is the support's own."""
    if not len(entries):
        return np.empty((2, 0))
    profiler = Profiler(fit)
    with np.errstate(all="ignore"):
        ends = np.array([[profiler.end(i, side, height) for i in entries] for side in (-1, 1)])
    if profiler.improved:
        warn("profiling found a better fit than this one, which is only a local maximum; use init=")
    return ends

"""Quadratic models of an objective, and their minima within a ball."""

from __future__ import annotations

import numpy as np


class Quadratic:
    """A model `g @ s + s @ H @ s / 2` over the `free` unknowns, in the eigenvectors of H.

    Lengths are those of `scale * s`, which has no units. `floor` is the least eigenvalue that
    rounding leaves meaningful, and `noise` the size of the scaled gradient's rounding error.
    """

    def __init__(
        self,
        values: np.ndarray,
        vectors: np.ndarray,
        slopes: np.ndarray,
        scale: np.ndarray,
        free: np.ndarray,
        floor: float,
        noise: float,
    ) -> None:
        self.scale = scale
        self.directions = np.zeros((len(scale), len(values)))
        self.directions[free] = vectors / scale[free, None]
        self.floor = floor = max(floor, 1e-100)
        self.null = np.abs(values) <= floor
        # In a curved valley of minima, the curvature is as small as the gradient, of either sign.
        self.convex = bool((values >= -max(floor, floor**0.6)).all())
        self.values = np.maximum(np.abs(values), floor) if self.convex else values
        self.slopes = np.where(self.null & (np.abs(slopes) <= noise), 0.0, slopes)
        whole = -self.slopes / np.maximum(np.abs(values), floor)
        self.newton_step = self.directions @ whole
        self.newton_length = float(np.linalg.norm(whole))
        self.newton_gain = -0.5 * float(self.slopes @ whole)

    def gain(self, step: np.ndarray) -> float:
        """How much the model falls over `step`."""
        z = (step * self.scale**2) @ self.directions
        return -float(z @ (self.slopes + 0.5 * self.values * z))

    def step(self, radius: float) -> np.ndarray:
        """The model's minimum within `radius` (Moré and Sorensen, 1983)."""
        if self.convex and self.newton_length <= radius:
            return self.newton_step
        lowest = int(np.argmin(self.values))
        gaps = self.values - min(self.values[lowest], 0.0)
        slopes = self.slopes / radius
        # Newton's method on 1 / length rises monotonically to the root from this lower bound.
        shift = max(float((np.abs(slopes) - gaps).max()), 1e-300)
        for _ in range(50):
            z = -slopes / (gaps + shift)
            length = np.linalg.norm(z)
            if not length > 1.001:
                break
            shift += (length - 1) * length**2 / (z @ (z / (gaps + shift)))
        if length < 1 and not self.convex:  # The gradient has no part along the lowest curvature.
            z[lowest] = np.copysign(np.sqrt(1 - length**2 + z[lowest] ** 2), z[lowest])
        return self.directions @ (radius * z)

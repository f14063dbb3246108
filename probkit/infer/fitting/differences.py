"""Hessians by differences of an exact gradient, for objectives with an inner search."""

from __future__ import annotations

import math

import numpy as np

from probkit.infer.fitting.objective import Objective

_AIM = 3e-3  # In standard errors. Central differences are then right to about its square.
_LONGEST = 0.03
_FIRST_STEP = 3e-4  # Beside 1, or beside each coordinate, until a standard error is known.


class Differenced(Objective):
    """An objective whose Hessian has exact columns only along its `linear` coordinates.

    For a rough Hessian, the same formula serves all but the `variances`.
    """

    costly = True
    linear: np.ndarray
    variances: np.ndarray
    one_sided = False  # Whether it is so nearly quadratic that forward differences will do.
    has_information = False

    @property
    def resolution(self) -> float:  # type: ignore[override]
        """With many rows, a ten-thousandth of a standard error is near enough."""
        return 5e-9 if self.one_sided else super().resolution

    def columns(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The Hessian times `directions`, which are zero outside the linear coordinates."""
        raise NotImplementedError

    def information(self, x: np.ndarray) -> np.ndarray:
        """A cheap and positive stand-in for the Hessian, if it `has_information`."""
        raise NotImplementedError

    def hessian(self, x: np.ndarray, basis: np.ndarray, *, rough: bool = False) -> np.ndarray:
        if rough and self.has_information:
            return basis.T @ self.information(x) @ basis
        known = ~self.variances if rough else self.linear
        here = self.value_and_grad(x)[1]
        slope = lambda direction: self._difference(x, here, direction, rough or self.one_sided)
        if known.any() and (~known).sum() < basis.shape[1]:
            others = np.reshape([*map(slope, np.eye(len(x))[~known])], (-1, len(x)))
            products = self.columns(x, basis * known[:, None]) + others.T @ basis[~known]
        else:
            products = np.reshape([*map(slope, basis.T)], (-1, len(x))).T
        matrix = basis.T @ products
        return (matrix + matrix.T) / 2

    def _difference(
        self, x: np.ndarray, here: np.ndarray, direction: np.ndarray, one_sided: bool
    ) -> np.ndarray:
        step = _FIRST_STEP / np.max(abs(direction) / np.maximum(abs(x), 1))
        for _ in range(8):
            ahead = self.value_and_grad(x + step * direction)[1]
            length = math.sqrt(abs(step * (ahead - here) @ direction))
            if length < _LONGEST * (1 + 9 * self.one_sided):
                break
            step *= _AIM / length if length < math.inf else 1e-2
        if one_sided:
            return (ahead - here) / step
        return (ahead - self.value_and_grad(x - step * direction)[1]) / (2 * step)

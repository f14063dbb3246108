"""Conjugate gradients, a step at a time: to solve a system, or to show it positive definite.

While every direction bends upwards, no step shortens the residual's part along an eigenvector whose
eigenvalue is zero or less. So a residual that vanishes shows that the right-hand side had no such
part, and a direction that does not bend upwards shows that there is such an eigenvalue.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# The length of a residual that vouches for a matrix. A right-hand side of unrelated entries of
# unit size has so small a part along a given direction about once in a hundred million.
VOUCHING = 1e-8


class Conjugate(NamedTuple):
    """The state of the iteration, in NumPy arrays or in tensors."""

    solution: Any
    residual: Any
    square: Any  # Of the residual's length.
    direction: Any  # That of the last step,
    bend: Any  # its product with its own image,
    carry: Any  # and the share of it that the next direction keeps.
    steps: Any

    @staticmethod
    def start(b: Any) -> Conjugate:
        """Before the first step towards the `x` with `matrix @ x = b`."""
        return Conjugate(0 * b, b, b @ b, 0 * b, np.float64(1), np.float64(0), np.int64(0))

    def advanced(self, times: Callable[[Any], Any]) -> Conjugate:
        """After one more step, which calls `times` once for a product with the matrix."""
        direction = self.residual + self.carry * self.direction
        image = times(direction)
        bend = direction @ image
        length = self.square / bend
        residual = self.residual - length * image
        square, solution = residual @ residual, self.solution + length * direction
        return Conjugate(
            solution, residual, square, direction, bend, square / self.square, self.steps + 1
        )

    def going(self, goal: Any, most: Any) -> Any:
        """Whether to go on towards a residual of length `goal`, in at most `most` steps."""
        return (self.bend > 0) & (self.square > goal**2) & (self.steps < most)

    def reached(self, goal: Any) -> Any:
        """Whether the residual is that short, and every direction has bent upwards."""
        return (self.bend > 0) & (self.square <= goal**2)

"""What can be learnt of a symmetric matrix from its products with random vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from probkit.core import random
from probkit.core.operand import Operand
from probkit.core.options import host_generator
from probkit.core.tensor import Tensor, as_tensor

Product = Callable[[np.ndarray], np.ndarray]


class Estimate(float):
    """A number with its standard error, `.stderr`, which is 0 if it was computed exactly."""

    stderr: float

    def __new__(cls, value: Any, stderr: Any = 0.0) -> Self:
        self = super().__new__(cls, value)
        self.stderr = float(stderr)
        return self

    def __repr__(self) -> str:
        return float.__repr__(self) + (f" ± {self.stderr:.2g}" if self.stderr else "")


class EstimatedVector(Operand):
    """A vector that works wherever a tensor does, with each entry's standard error, `.stderr`."""

    def __init__(self, value: Any, stderr: Any = None) -> None:
        self.value = as_tensor(value)
        self.stderr = np.zeros(self.value.shape) if stderr is None else stderr
        self.shape, self.dtype, self.device = self.value.shape, self.value.dtype, self.value.device

    def __repr__(self) -> str:
        return f"EstimatedVector({self.numpy()}, stderr={self.stderr})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.value.__array__(dtype, copy)

    def _read(self) -> Tensor:
        return self.value


class Density(NamedTuple):
    """A smoothed density of eigenvalues, which integrates to 1, on a grid."""

    grid: np.ndarray
    density: np.ndarray


def sign_vectors(size: int, count: int, seed: random.Seed) -> Iterator[np.ndarray]:
    """`count` vectors of random signs."""
    if count < 2:
        raise ValueError(f"probes must be at least 2, for a standard error, but is {count}")
    generator = host_generator(seed)
    return (generator.integers(2, size=size) * 2.0 - 1 for _ in range(count))


def mean_and_error(samples: Iterator[Any]) -> tuple[Any, Any]:
    """The mean of numbers or vectors, and its standard error, by Welford's recurrence."""
    mean = spread = count = 0
    for count, sample in enumerate(samples, 1):
        change = sample - mean
        mean = mean + change / count
        spread = spread + change * (sample - mean)
    return mean, np.sqrt(np.abs(spread) / (count * (count - 1)))


def lanczos(product: Product, start: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The tridiagonal matrix of up to `steps` Lanczos steps, as its two diagonals.

    Quadrature stays accurate as the vectors lose orthogonality, so only two are kept.
    """
    previous, vector, diagonal, beside = 0.0, start / np.linalg.norm(start), [], [0.0]
    for _ in range(steps):
        image = product(vector) - beside[-1] * previous
        diagonal.append(image @ vector)
        image -= diagonal[-1] * vector
        beside.append(float(np.linalg.norm(image)))
        if beside[-1] <= 1e-10 * np.abs(diagonal).max():
            break
        previous, vector = vector, image / beside[-1]  # type: ignore[assignment]
    return np.array(diagonal), np.array(beside[1:-1])


def quadrature(diagonal: np.ndarray, beside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and weights, which sum to 1, of the Gauss rule that `lanczos` defines."""
    nodes, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(beside, -1))
    return nodes, vectors[0] ** 2


def smoothed(nodes: np.ndarray, weights: np.ndarray, points: int, width: float | None) -> Density:
    """Weighted eigenvalues, each spread into a normal bump of standard deviation `width`."""
    if width is None:
        width = 0.01 * (np.ptp(nodes) or np.abs(nodes).max() or 1.0)
    if not width > 0 or points < 2:
        raise ValueError(
            f"density needs a positive width and 2 or more points, not {width}, {points}"
        )
    grid = np.linspace(nodes.min() - 6 * width, nodes.max() + 6 * width, points)
    if len(nodes) > 16 * points:
        weights, edges = np.histogram(nodes, 16 * points, weights=weights)
        nodes = (edges[1:] + edges[:-1]) / 2
    heights = [weights @ np.exp(-0.5 * ((at - nodes) / width) ** 2) for at in grid]
    return Density(grid, np.array(heights) / (weights.sum() * width * np.sqrt(2 * np.pi)))

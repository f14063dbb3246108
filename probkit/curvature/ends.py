"""The ends of a large symmetric matrix's spectrum, by ARPACK's Lanczos method."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from probkit.curvature import estimation

Times = Callable[[np.ndarray], np.ndarray]
Pairs = tuple[np.ndarray, np.ndarray]  # Eigenvalues, and their vectors as columns.


def lanczos_ends(
    times: Times, top: int, bottom: int, tol: float, start: np.ndarray, noise: np.random.Generator
) -> Pairs:
    """The `top` largest eigenpairs and the `bottom` smallest, in no order."""
    found, shift = [], 0.0
    if bottom or top > 1:
        # ARPACK's tolerance is relative to each eigenvalue, so one near zero would never converge.
        shift = 2 * np.abs(estimation.quadrature(*estimation.lanczos(times, start, 10))[0]).max()
    if top:
        values, vectors = _largest(times, top, tol, start)
        raised = lambda v: shift * v + times(v)
        values, vectors = _with_repeats(raised, shift + values, vectors, tol, noise)
        found.append((values - shift, vectors))
    if bottom:
        flipped = lambda v: shift * v - times(v)
        values, vectors = _with_repeats(flipped, *_largest(flipped, bottom, tol, start), tol, noise)
        found.append((shift - values, vectors))
    return np.concatenate([values for values, _ in found]), np.hstack([v for _, v in found])


def _largest(times: Times, count: int, tol: float, start: np.ndarray) -> Pairs:
    from scipy.sparse.linalg import LinearOperator, eigsh

    matrix = LinearOperator((len(start), len(start)), times, dtype=float)
    return eigsh(matrix, count, which="LA", v0=start, tol=tol)


def _with_repeats(
    times: Times, values: np.ndarray, vectors: np.ndarray, tol: float, noise: np.random.Generator
) -> Pairs:
    """The largest pairs of a positive definite matrix, given those that one start has led to.

    From one vector, Lanczos sees a repeated eigenvalue once, but for rounding. So it starts afresh
    beside the vectors found, until nothing there is larger than the least of them.
    """

    def beside(v: np.ndarray) -> np.ndarray:
        v = times(v - vectors @ (vectors.T @ v))
        return v - vectors @ (vectors.T @ v)

    for _ in range(len(values) - 1):
        # An eigenvalue's error goes as the square of its vector's.
        value, vector = _largest(beside, 1, tol**0.5, noise.normal(size=len(vectors)))
        if value[0] <= values.min() * (1 + tol):
            break
        value, vector = _largest(beside, 1, tol, vector[:, 0])
        least = values.argmin()
        values[least], vectors[:, least] = value[0], vector[:, 0]
    return values, vectors

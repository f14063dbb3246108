"""The metric: a linear change of coordinates that makes the posterior look like a standard normal.

It is chosen to minimise the Fisher divergence between the two (Seyboldt, Carlson and Carpenter),
which uses gradients as well as draws. For a normal posterior that is exact after one more draw
than there are dimensions, whether or not the chain has converged.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from probkit.core import ops
from probkit.core.control import while_loop
from probkit.core.tensor import Tensor

_LARGEST_DENSE = 48
_LARGEST_CHEAP = 128  # Dimensions. Up to here, finding directions takes a few milliseconds.
_MOST_DIRECTIONS = 256
_MOST_ENTRIES = 2**22  # Of all the directions together.
_RIDGE = 1e-9
_WIDEST = 1e100


class Metric(NamedTuple):
    """The map `scale * (v + sum of stretch[i] * directions[i] * (directions[i] @ v))`.

    The directions are orthonormal rows, and the sum runs over the first `rank` of them.
    """

    scale: np.ndarray
    directions: np.ndarray
    stretch: np.ndarray
    rank: np.ndarray

    def expand(self, v: Tensor) -> Tensor:
        """A step in the posterior's coordinates, from one in the standard normal's."""
        return self._stretched(v) * self.scale

    def whiten(self, gradient: Tensor) -> Tensor:
        """A gradient in the standard normal's coordinates: the transpose of `expand`."""
        return self._stretched(gradient * self.scale)

    def _stretched(self, v: Tensor) -> Tensor:
        def add(carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            i, total = carry
            direction = self.directions[i]
            return i + 1, total + self.stretch[i] * ops.sum(direction * v) * direction

        return while_loop(lambda carry: carry[0] < self.rank, add, (0, v))[1]


class DenseMetric(NamedTuple):
    """The same map as one matrix, which is quicker to apply where it is small."""

    factor: np.ndarray
    transpose: np.ndarray

    def expand(self, v: Tensor) -> Tensor:
        """See `Metric.expand`."""
        return v @ self.transpose

    def whiten(self, gradient: Tensor) -> Tensor:
        """See `Metric.whiten`."""
        return gradient @ self.factor


def diagonal(scale: np.ndarray) -> Metric:
    """The metric that only rescales each coordinate."""
    return Metric(scale, np.zeros((0, len(scale))), np.zeros(0), np.array(0))


def widened(x: np.ndarray, width: int) -> np.ndarray:
    """A copy whose last axis is filled up with zeros."""
    wide = np.zeros((*x.shape[:-1], width))
    wide[..., : x.shape[-1]] = x
    return wide


def with_fixed_shapes(metric: Metric, size: int) -> Metric | DenseMetric:
    """`metric` in arrays whose shapes depend on `size` alone, so that code compiles once."""
    scale, directions, stretch, rank = *[widened(x, size) for x in metric[:2]], *metric[2:]
    if size <= _LARGEST_DENSE:
        factor = scale[:, None] * (np.eye(size) + (directions.T * stretch) @ directions)
        return DenseMetric(factor, factor.T.copy())
    padded = Metric(scale, np.zeros((_room(size), size)), np.zeros(_room(size)), rank)
    kept = min(int(rank), _room(size))
    padded.directions[:kept], padded.stretch[:kept] = directions[:kept], stretch[:kept]
    return padded._replace(rank=np.array(kept))


def _room(size: int) -> int:
    return max(1, min(size, _MOST_DIRECTIONS, _MOST_ENTRIES // size))


def learn(
    positions: np.ndarray,
    gradients: np.ndarray,
    previous: Metric,
    share: float = 0.5,
    plain: bool = False,
) -> Metric:
    """The metric for a stretch of a chain, given as two arrays shaped (draws, size).

    `share` is the gradients' weight beside the draws'. Where the posterior curves, gradients make
    it seem narrow, so a share below a half lets a settled chain cross it in fewer draws.
    If a `plain` diagonal is known to do well, directions are sought only where that is cheap.
    """
    with np.errstate(all="ignore"):
        x, g = _centred(positions), _centred(gradients)
        spread, steepness = np.sqrt(_mean_square(x)), np.sqrt(_mean_square(g))
        moves = np.count_nonzero(np.any(positions[1:] != positions[:-1], axis=1))
        if moves < 2 or not np.isfinite(spread + steepness).all():
            return previous
        # Where the density is flat or exponential the gradient says nothing, but the draws do.
        informative = steepness > 1e-12 * np.abs(gradients[-1])
        scale = np.where(informative, np.sqrt(spread / steepness), spread)
        scale = np.where(spread > 0, np.clip(scale, 1 / _WIDEST, _WIDEST), previous.scale)
        if moves < 6 or (plain and len(scale) > _LARGEST_CHEAP):
            return diagonal(scale)
        x, g = x / scale, np.where(informative, g * scale, -x / scale)
        try:
            return _with_directions(scale, x, g, share)
        except np.linalg.LinAlgError:
            return diagonal(scale)


def _with_directions(scale: np.ndarray, x: np.ndarray, g: np.ndarray, share: float) -> Metric:
    """Add the directions in which the rescaled draws `x` and gradients `g` are still not round.

    Directions come from the earlier draws and their widths from the later ones, so a direction
    that is only noise gets an ordinary width, and is left out.
    """
    count, size = x.shape
    cut = count - max(count // 3, 3)
    every = -(-2 * cut // _MOST_DIRECTIONS) if size > _MOST_DIRECTIONS else 1
    directions = _principal_axes(_centred(x[:cut:every]), _centred(g[:cut:every]), share)
    x, g = _centred(x[cut:]), _centred(g[cut:])
    along_x, along_g = x @ directions.T, g @ directions.T
    widths = _log_width(_mean_square(along_x), _mean_square(along_g), share)

    # Measure widths from the typical one, which the scale then carries at no cost.
    everywhere = widths
    if rest := size - len(directions):
        of_x = _mean_square(x - along_x @ directions).sum() / rest
        of_g = _mean_square(g - along_g @ directions).sum() / rest
        everywhere = np.append(widths, np.full(rest, _log_width(of_x, of_g, share)))
    typical = np.sort(everywhere)[size // 2]
    widths -= typical

    # A direction must stand out from the noise, and past the dense size it must repay its cost.
    least = 1.5 / np.sqrt(len(x)) if size <= _LARGEST_DENSE else 0.25 + 1 / np.sqrt(len(x))
    keep = np.argsort(-np.abs(widths))[: min(np.sum(np.abs(widths) > least), _room(size))]
    stretch = np.expm1(widths[keep])
    return Metric(scale * np.exp(typical), directions[keep], stretch, np.array(len(keep)))


def _centred(rows: np.ndarray) -> np.ndarray:
    return rows - np.einsum("ij->j", rows) / len(rows)


def _mean_square(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", rows, rows) / len(rows)


def _log_width(of_x: np.ndarray, of_g: np.ndarray, share: float) -> np.ndarray:
    """The log of a direction's width, from the variances of the draws and gradients along it."""
    width = ((1 - share) * np.log(of_x) - share * np.log(of_g)) / 2
    return np.where(np.isfinite(width), np.clip(width, -15, 15), 0.0)


def _principal_axes(x: np.ndarray, g: np.ndarray, share: float) -> np.ndarray:
    """The eigenvectors, as rows, of the S that solves `S cov(g) S = cov(x)` in the rows' span.

    Square roots stand in for the covariances, whose condition numbers would be the squares.
    """
    basis = None
    if x.shape[1] > 2 * len(x):
        basis = np.linalg.qr(np.concatenate([x, g]).T).Q
        x, g = x @ basis, g @ basis
    ridge = np.sqrt(_RIDGE * np.mean(x * x)) * np.eye(x.shape[1])
    roots: Any = [np.linalg.qr(np.concatenate([rows, ridge]), mode="r") for rows in (x, g)]
    root_x, root_g = roots
    _, values, right = np.linalg.svd(root_g @ root_x.T)
    axes = np.linalg.svd((right @ root_x) / values[:, None] ** share).Vh
    return axes if basis is None else axes @ basis.T

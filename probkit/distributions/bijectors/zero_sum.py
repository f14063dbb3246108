"""A bijector onto vectors that sum to zero."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np

from probkit.core import ops
from probkit.core.dtypes import Shape
from probkit.core.tensor import Tensor, TensorLike
from probkit.distributions.bijectors.base import Bijector, floating


class Wavelets:
    """Haar's orthonormal basis, for the vectors that sum to zero within each of some `groups`.

    Each basis vector contrasts two halves of a group, or of a half, and so on. An entry is then a
    sum of few terms, which keeps Hessians sparse. `arrange` orders a part before it is halved.
    Entry `i` is the sum over `d` of `weights[d, i]` times coordinate `columns[d, i]`.
    """

    def __init__(
        self, groups: Iterable[np.ndarray], arrange: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> None:
        parts = list(groups)
        depth = max(max(map(len, parts)) - 1, 1).bit_length()
        self.columns = np.zeros((depth, sum(map(len, parts))), np.int64)
        self.weights, self.size = np.zeros(self.columns.shape), 0
        self.tied = {int(max(part)) for part in parts}  # The last of each follows from the rest.
        for columns, weights in zip(self.columns, self.weights):
            halves = []
            for part in (arrange(part) for part in parts if len(part) > 1):
                left, right = np.array_split(part, 2)
                weights[left] = math.sqrt(len(right) / (len(left) * len(part)))
                weights[right] = -math.sqrt(len(left) / (len(right) * len(part)))
                columns[part], self.size = self.size, self.size + 1
                halves += [left, right]
            parts = halves
        for d in range(1, depth):  # A term of weight zero must not bring in another coordinate.
            self.columns[d] = np.where(self.weights[d], self.columns[d], self.columns[d - 1])

    def add_single(self, entry: int) -> None:
        """Give a group of one entry a coordinate of its own, in place of leaving it at zero."""
        self.columns[:, entry], self.weights[0, entry] = self.size, 1
        self.size, self.tied = self.size + 1, self.tied - {entry}

    def expand(self, u: Tensor) -> Tensor:
        """The vectors (..., entries) that have the coordinates `u` (..., size)."""
        if not self.size:
            return ops.zeros((*u.shape[:-1], 1), dtype=u.dtype, device=u.device)
        terms = ops.take(u, ops.asarray(self.columns, device=u.device), axis=-1)
        return ops.sum(terms * ops.asarray(self.weights, u.dtype, u.device), axis=-2)

    def project(self, x: Tensor) -> Tensor:
        """The coordinates of the nearest vectors that the basis spans."""
        u = ops.zeros((*x.shape[:-1], self.size), dtype=x.dtype, device=x.device)
        terms = x[..., None, :] * ops.asarray(self.weights, x.dtype, x.device)
        return u.at[..., ops.asarray(self.columns, device=x.device)].add(terms) if self.size else u


@functools.lru_cache(16)
def _wavelets(count: int) -> Wavelets:
    return Wavelets([np.arange(count)])


class SumToZero(Bijector):
    """From `k - 1` numbers onto `k` that sum to zero. It keeps lengths, so no entry is special."""

    input_ndims = event_ndims = 1

    def _basis(self, count: int) -> Wavelets:
        return _wavelets(count)

    def forward(self, u: TensorLike) -> Tensor:
        u = floating(u)
        return self._basis(self.forward_shape(u.shape)[-1]).expand(u)

    def inverse(self, x: TensorLike) -> Tensor:
        x = floating(x)
        return self._basis(self._last(x.shape, 1)).project(x)

    def forward_log_det_jacobian(self, u: TensorLike) -> Tensor:
        u = floating(u)
        return ops.zeros(u.shape[:-1], dtype=u.dtype, device=u.device)

    def _free(self, shape: Shape, free: Tensor | None) -> Tensor:
        count = self.forward_shape(shape)[-1]
        return ops.asarray(~np.isin(np.arange(count), list(self._basis(count).tied)))

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self._last(shape, 1) + 1)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self._basis(self._last(shape, 1)).size)

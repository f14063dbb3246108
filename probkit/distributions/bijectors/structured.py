"""Bijectors onto constrained vectors and matrices."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from probkit.core import linalg, ops, special
from probkit.core.context import tolerating_failures
from probkit.core.dtypes import Shape
from probkit.core.tensor import Tensor, TensorLike
from probkit.distributions.bijectors.base import Bijector, floating
from probkit.distributions.bijectors.elementwise import log_sech
from probkit.distributions.numerics import (
    LOG_2,
    apply,
    below_diagonal,
    diagonal,
    identity,
    invert,
    log_determinant,
    spread,
    sum_last,
)
from probkit.distributions.parametrised import Requirement, split_vector_or_matrix


class Linear(Bijector):
    """`x = loc + matrix @ u`, for an invertible `matrix` (*batch, k, k) and `loc` (*batch, k)."""

    input_ndims = event_ndims = 1
    matrix: Tensor
    loc: Tensor

    def __init__(self, matrix: TensorLike, loc: TensorLike = 0.0) -> None:
        super().__init__(matrix=matrix, loc=loc)

    def _split_shape(self, name: str, part: Tensor) -> tuple[Shape, Shape]:
        return split_vector_or_matrix(self, name, "matrix")

    def _relations(self) -> Iterator[Requirement]:
        yield "matrix", self.matrix, ops.isfinite(log_determinant(self.matrix)), "invertible"

    def forward(self, u: TensorLike) -> Tensor:
        return self.loc + apply(self.matrix, floating(u))

    def inverse(self, x: TensorLike) -> Tensor:
        return apply(invert(self.matrix), floating(x) - self.loc)

    def forward_log_det_jacobian(self, u: TensorLike) -> Tensor:
        return spread(log_determinant(self.matrix), floating(u).shape[:-1])

    def _free(self, shape: Shape, free: Tensor | None) -> Tensor | None:
        if free is None:
            return None
        free = spread(ops.asarray(free, device=self.matrix.device), shape[-1:])
        return ops.any((self.matrix != 0) & free[..., None, :], axis=-1)

    def _log_volume(self, u: Tensor, ndims: int, free: Tensor | None) -> Tensor:
        """A permutation mixes nothing, so its values may be tied."""
        picks = (self.matrix == 0) | (self.matrix == 1)
        permutes = ops.all(picks & (ops.sum(self.matrix, -1, keepdims=True) == 1), axis=(-2, -1))
        if free is not None:
            free = ops.asarray(free, device=permutes.device) | permutes[..., None]
        return super()._log_volume(u, ndims, free)


class Ordered(Bijector):
    """Onto increasing vectors: the first element, then the logarithms of the gaps."""

    input_ndims = event_ndims = 1

    def forward(self, u: TensorLike) -> Tensor:
        u = floating(u)
        return ops.cumulative_sum(ops.concat([u[..., :1], ops.exp(u[..., 1:])], axis=-1), axis=-1)

    def inverse(self, x: TensorLike) -> Tensor:
        x = floating(x)
        return ops.concat([x[..., :1], ops.log(x[..., 1:] - x[..., :-1])], axis=-1)

    def forward_log_det_jacobian(self, u: TensorLike) -> Tensor:
        return ops.sum(floating(u)[..., 1:], axis=-1)

    def inverse_shape(self, shape: Shape) -> Shape:
        self._last(shape, 1)
        return tuple(shape)


class Simplex(Bijector):
    """From `k - 1` numbers onto `k` positive ones that sum to 1.

    The log probabilities, less their mean, are `u` in Helmert's orthonormal basis. So no category
    is special, and zero maps to equal shares. Volume is that of the first `k - 1` probabilities.
    """

    input_ndims = event_ndims = 1

    def _logits(self, u: Tensor) -> Tensor:
        j = ops.arange(1, self._last(u.shape, 1) + 1, dtype=u.dtype, device=u.device)
        w, zero = u / ops.sqrt(j * (j + 1)), ops.zeros_like(ops.sum(u, axis=-1, keepdims=True))
        # The sums of w from each place onwards, less their total, which softmax does not see.
        return -ops.concat([zero, ops.cumulative_sum(w, axis=-1) + j * w], axis=-1)

    def forward(self, u: TensorLike) -> Tensor:
        return special.softmax(self._logits(floating(u)), axis=-1)

    def inverse(self, x: TensorLike) -> Tensor:
        logs = ops.log(x)
        j = ops.arange(1, self._last(logs.shape, 1), dtype=logs.dtype, device=logs.device)
        before = ops.cumulative_sum(logs[..., :-1], axis=-1)
        return (before - j * logs[..., 1:]) / ops.sqrt(j * (j + 1))

    def forward_log_det_jacobian(self, u: TensorLike) -> Tensor:
        logs = special.log_softmax(self._logits(floating(u)), axis=-1)
        return ops.sum(logs, axis=-1) + 0.5 * math.log(logs.shape[-1])

    def _free(self, shape: Shape, free: Tensor | None) -> Tensor:
        return ops.arange(shape[-1] + 1) < shape[-1]

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self._last(shape, 1) + 1)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self._last(shape, 1) - 1)


class _FromTriangle(Bijector):
    """From a vector that lists a lower triangle by rows, onto square matrices."""

    input_ndims, event_ndims = 1, 2
    _gap = 0  # 1 if the triangle leaves out the diagonal.

    def forward_shape(self, shape: Shape) -> Shape:
        count = self._last(shape, 1)
        rows = (math.isqrt(8 * count + 1) - 1) // 2
        if rows * (rows + 1) != 2 * count:
            raise ValueError(f"{type(self).__name__}: {count} numbers do not fill a triangle")
        return (*shape[:-1], rows + self._gap, rows + self._gap)

    def inverse_shape(self, shape: Shape) -> Shape:
        rows = self._last(shape, 2) - self._gap
        return (*shape[:-2], rows * (rows + 1) // 2)

    def _free(self, shape: Shape, free: Tensor | None) -> Tensor:
        return ops.asarray(np.tri(self.forward_shape(shape)[-1], k=-self._gap, dtype=bool))

    def _fill(self, u: Tensor) -> Tensor:
        shape = self.forward_shape(u.shape)
        if not u.shape[-1]:
            return ops.zeros(shape, dtype=u.dtype, device=u.device)
        places = np.zeros(shape[-2:], int)
        places[np.tril_indices(shape[-1], -self._gap)] = np.arange(u.shape[-1])
        matrix = ops.take(u, ops.asarray(places, device=u.device), axis=-1)
        return ops.where(below_diagonal(matrix, strictly=bool(self._gap)), matrix, 0)

    def _list(self, matrix: Tensor) -> Tensor:
        size = self._last(matrix.shape, 2)
        places = ops.asarray(np.flatnonzero(np.tri(size, k=-self._gap)), device=matrix.device)
        return ops.take(ops.reshape(matrix, (*matrix.shape[:-2], size * size)), places, axis=-1)


class CholeskyCorrelation(_FromTriangle):
    """From `k (k - 1) / 2` numbers onto Cholesky factors of `k` by `k` correlation matrices.

    Each number is the inverse hyperbolic tangent of a partial correlation.
    """

    _gap = 1

    def _parts(self, u: TensorLike) -> tuple[Tensor, Tensor, Tensor]:
        """The triangle, the log share of a row's length that each entry leaves, and that left."""
        triangle = self._fill(floating(u))
        shares = ops.where(below_diagonal(triangle, strictly=True), log_sech(triangle), 0)
        return triangle, shares, ops.cumulative_sum(shares, axis=-1) - shares

    def forward(self, u: TensorLike) -> Tensor:
        triangle, _, left = self._parts(u)
        return (ops.tanh(triangle) + identity(triangle.shape[-1], triangle)) * ops.exp(left)

    def inverse(self, x: TensorLike) -> Tensor:
        x = floating(x)
        after = (x * x) @ ops.astype(below_diagonal(x, strictly=True), x.dtype)
        return ops.asinh(self._list(x) / ops.sqrt(self._list(after)))

    def forward_log_det_jacobian(self, u: TensorLike) -> Tensor:
        _, shares, left = self._parts(u)
        return sum_last(ops.where(below_diagonal(left, strictly=True), 2 * shares + left, 0), 2)


class PositiveDefinite(_FromTriangle):
    """From `k (k + 1) / 2` numbers onto symmetric positive-definite `k` by `k` matrices.

    The numbers are the Cholesky factor, with the logarithm of its diagonal.
    """

    def forward(self, u: TensorLike) -> Tensor:
        triangle = self._fill(floating(u))
        factor = ops.where(identity(triangle.shape[-1], triangle) > 0, ops.exp(triangle), triangle)
        return factor @ factor.mT

    def inverse(self, x: TensorLike) -> Tensor:
        with tolerating_failures():
            factor = linalg.cholesky(floating(x))
        return self._list(
            ops.where(identity(factor.shape[-1], factor) > 0, ops.log(factor), factor)
        )

    def forward_log_det_jacobian(self, u: TensorLike) -> Tensor:
        logs = diagonal(self._fill(floating(u)))
        size = logs.shape[-1]
        powers = size + 1 - ops.arange(size, dtype=logs.dtype, device=logs.device)
        return ops.sum(powers * logs, axis=-1) + size * LOG_2

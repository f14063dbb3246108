"""Factors: running averages, over rows, of second moments."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from probkit.core import linalg, ops
from probkit.core.context import eagerly
from probkit.core.dtypes import DType, Shape, float64
from probkit.core.linalg.spectral import eigh_p
from probkit.core.tensor import Tensor, TensorLike, is_concrete
from probkit.core.variable import Variable


class Factor:
    """A positive semi-definite matrix of order `size`, averaged over the rows that it has seen.

    It is kept in float64 as the Variable `total`, divided by the Variable `weight`. A `diagonal`
    factor keeps only its diagonal. `groups` is the shape of a stack of separate matrices.

    >>> factor = pk.curvature.Factor(2)
    >>> factor.update(factor.statistic(pk.asarray([[1.0, 2.0], [1.0, 0.0]])), rows=2)
    >>> factor.to_dense()
    Tensor([[1., 1.],
            [1., 2.]])
    """

    def __init__(
        self, size: int, *, diagonal: bool = False, groups: Shape = (), device: str | None = None
    ) -> None:
        self.size, self.is_diagonal = size, diagonal
        with eagerly():
            zeros = ops.zeros(groups + (size,) * (1 if diagonal else 2), device=device)
            self.total = Variable(zeros, trainable=False)
            self.weight = Variable(0.0, trainable=False)
        self._decomposed: tuple[np.ndarray, Any] | None = None

    def __repr__(self) -> str:
        return f"Factor({'diagonal ' * self.is_diagonal}{self.total.shape})"

    @property
    def value(self) -> Tensor:
        """The average: (*groups, size, size), or (*groups, size) for a diagonal factor."""
        return self._averaged(self.total.value)

    def _averaged(self, total: Tensor) -> Tensor:
        return total / ops.where(self.weight > 0, self.weight, 1.0)

    def statistic(self, samples: Tensor) -> Tensor:
        """The sum of outer products of `samples` (n, *groups, size), in this factor's form."""
        if self.is_diagonal:
            return ops.sum(samples * samples, axis=0)
        samples = ops.moveaxis(samples, 0, -2)
        return samples.mT @ samples

    def update(self, total: TensorLike, rows: TensorLike, *, decay: TensorLike = 1.0) -> None:
        """Add a statistic summed over `rows` rows, after scaling what went before by `decay`."""
        self.total.assign(decay * self.total + ops.astype(total, float64))
        self.weight.assign(decay * self.weight + rows)

    def to_dense(self) -> Tensor:
        """The average, as (*groups, size, size)."""
        return self.value[..., None] * self._identity() if self.is_diagonal else self.value

    def diagonal(self) -> Tensor:
        """The average's diagonal, as (*groups, size)."""
        return self.value if self.is_diagonal else self._averaged(ops.diagonal(self.total))

    def eigh(self) -> tuple[Tensor, Tensor | None]:
        """Eigenvalues, and eigenvectors as columns; None stands for the identity."""
        value = self.value
        if self.is_diagonal:
            return value, None
        if not is_concrete(value):
            return eigenbasis(value)
        if self._decomposed is None or not np.array_equal(self._decomposed[0], value.numpy()):
            values, vectors = linalg.eigh(value)
            self._decomposed = value.numpy(), (ops.maximum(values, 0.0), vectors)
        return self._decomposed[1]

    def inverse(self, damping: TensorLike, *, dtype: DType = float64) -> Tensor:
        """The inverse of the average plus `damping` (*groups,) times the identity, in its form.

        For statistics that were summed in `dtype`: the diagonal first grows by enough to outweigh
        their rounding, and the result has that dtype.
        """
        shift = ops.asarray(damping)[..., None] + 10 * np.finfo(dtype).eps * self.diagonal()
        if self.is_diagonal:
            return ops.astype(1 / (self.value + shift), dtype)
        identity, value = self._identity(), self.value
        if is_concrete(value) and not ops.any(value):  # As an optimiser's factors start.
            return ops.astype(identity / shift[..., None], dtype)
        lower = linalg.cholesky(value + shift[..., None] * identity)
        half = linalg.triangular.substitute(
            ops.astype(lower, dtype), ops.astype(identity, dtype), lower=True
        )
        return half.mT @ half

    def _identity(self) -> Tensor:
        return ops.eye(self.size, device=self.total.device)


def eigenbasis(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Ascending eigenvalues, none negative, and eigenvectors of a second moment, in float64."""
    values, vectors = eigh_p(ops.astype(matrix, float64), vectors=True)
    return ops.maximum(values, 0.0), vectors


def axis_moment(x: Tensor, axis: int) -> Tensor:
    """The sum of outer products of the vectors along one axis of `x`."""
    rows = ops.reshape(ops.moveaxis(x, axis, -1), (x.size // x.shape[axis], x.shape[axis]))
    return rows.mT @ rows


def along_axis(x: Tensor, matrix: Tensor, axis: int) -> Tensor:
    """`x` with each vector along `axis` multiplied by `matrix` from the right."""
    if axis == x.ndim - 1:
        return x @ matrix
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    stack = (before,) * (before > 1)
    return ops.reshape(matrix.mT @ ops.reshape(x, (*stack, x.shape[axis], after)), x.shape)

"""The multivariate normal and t distributions."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Unpack

import numpy as np

from probkit.core import linalg, ops, random, special
from probkit.core.context import tolerating_failures
from probkit.core.dtypes import Shape
from probkit.core.random import Seed
from probkit.core.tensor import Tensor, TensorLike
from probkit.distributions import student_t
from probkit.distributions.distribution import Distribution, Options
from probkit.distributions.numerics import (
    HALF_LOG_TAU,
    append_axes,
    apply,
    below_diagonal,
    diagonal,
    identity,
    with_partials,
)
from probkit.distributions.parametrised import derived, one_of, split_vector_or_matrix
from probkit.distributions.supports import (
    CholeskyFactor,
    positive_definite,
    positive_or_infinite,
    real_vector,
)


class _Elliptical(Distribution):
    """The law of `loc + scale_tril @ z`, for a `z` that favours no direction."""

    support = real_vector
    loc: Tensor

    @property
    def _matrix_name(self) -> str:
        return list(self._given)[-1]

    def _split_shape(self, name: str, part: Tensor) -> tuple[Shape, Shape]:
        if name == "df":
            return part.shape, ()
        return split_vector_or_matrix(self, name, self._matrix_name)

    @property
    def event_shape(self) -> Shape:
        return self._given[self._matrix_name].shape[-1:]

    @derived
    def scale_tril(self) -> Tensor:
        """The lower-triangular square root of the covariance, or of the scale matrix."""
        with tolerating_failures():
            return linalg.cholesky(self._given[self._matrix_name])

    def _factor(self) -> Tensor:
        factor = self.scale_tril
        return ops.where(below_diagonal(factor), factor, 0)

    def _square(self) -> Tensor:
        if "scale_tril" in self._given:
            return self._factor() @ self._factor().mT
        matrix = self._given[self._matrix_name]
        return (matrix + matrix.mT) / 2

    def _whiten(self, factor: Tensor, x: Tensor) -> Tensor:
        size = factor.shape[-1]
        with tolerating_failures():
            if x.size <= factor.size:
                return linalg.solve_triangular(factor, x[..., None], lower=True)[..., 0]
            # With many values, a product with the inverse joins the loop over them.
            return apply(linalg.solve_triangular(factor, identity(size, x), lower=True), x)

    def _log_determinant(self, factor: Tensor) -> Tensor:
        return ops.sum(ops.log(diagonal(factor)), axis=-1)

    def _excludes(self, x: Tensor) -> Tensor:
        return ops.any(ops.isinf(x), axis=-1)

    def _normal(self, shape: Shape, seed: random.Generator) -> Tensor:
        return apply(self._factor(), self._noise(random.normal, shape, seed, self.event_shape))

    def _mode(self) -> Tensor:
        return self.loc

    def _normal_roots(self) -> tuple[Tensor, Tensor, Tensor]:
        """A normal's rows for `loc`, and for the whitened matrix's diagonal and the rest of it."""
        factor, (size,) = self._batched(self.scale_tril, 2), self.event_shape
        with tolerating_failures():
            inverse = linalg.solve_triangular(factor, identity(size, factor), lower=True)
        rows = ops.moveaxis(inverse, -2, 0)
        units = ops.reshape(identity(size, factor), (size, *(1,) * (rows.ndim - 2), size))

        def entries(i: np.ndarray, j: np.ndarray) -> Tensor:
            if "scale_tril" in self._given:
                product = rows[i][..., :, None] * units[j][..., None, :]
                return ops.where(below_diagonal(factor), product, 0)
            product = rows[i][..., :, None] * rows[j][..., None, :]
            return (product + product.mT) / 2

        weight = math.sqrt(2 if "scale_tril" in self._given else 0.5)
        return rows, weight * entries(*np.diag_indices(size)), entries(*np.tril_indices(size, -1))


def _stacked(**blocks: list[Tensor]) -> dict[str, Any]:
    """Roots that are orthogonal, with each one's rows padded by zeros for the others'."""
    counts = [sum(map(len, rows)) for rows in blocks.values()]

    def padded(i: int, rows: list[Tensor]) -> Tensor:
        def zeros(count: int) -> Tensor:
            return ops.zeros(
                (count, *rows[0].shape[1:]), dtype=rows[0].dtype, device=rows[0].device
            )

        return ops.concat([zeros(sum(counts[:i])), *rows, zeros(sum(counts[i + 1 :]))])

    return {name: padded(i, rows) for i, (name, rows) in enumerate(blocks.items())}


class MultivariateNormal(_Elliptical):
    """The normal distribution of vectors, with mean `loc` (*batch, k).

    Give its `covariance` or that matrix's Cholesky factor, `scale_tril`, as (*batch, k, k).

    >>> pk.distributions.MultivariateNormal([0, 0], covariance=[[4, 1], [1, 9]]).stddev()
    Tensor([2., 3.])
    """

    constraints: ClassVar = {
        "loc": real_vector,
        "covariance": positive_definite,
        "scale_tril": CholeskyFactor(),
    }

    def __init__(
        self,
        loc: TensorLike = 0.0,
        *,
        covariance: TensorLike = None,
        scale_tril: TensorLike = None,
        **options: Unpack[Options],
    ) -> None:
        matrix = one_of(self, covariance=covariance, scale_tril=scale_tril)
        super().__init__({"loc": loc, **matrix}, **options)

    def _log_prob(self, x: Tensor) -> Tensor:
        factor = self.scale_tril
        z = self._whiten(factor, x - self.loc)
        constant = -self.event_shape[0] * HALF_LOG_TAU - self._log_determinant(factor)
        return constant - 0.5 * ops.sum(z * z, axis=-1)

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        return self.loc + self._normal(shape, seed)

    def _mean(self) -> Tensor:
        return self.loc

    def _covariance(self) -> Tensor:
        return self._square()

    def _entropy(self) -> Tensor:
        return self.event_shape[0] * (HALF_LOG_TAU + 0.5) + self._log_determinant(self.scale_tril)

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        loc, *matrix = self._normal_roots()
        return _stacked(loc=[loc], **{self._matrix_name: matrix})


@with_partials(
    lambda out, square, df, size: -0.5 * (df + size) / (df + square),
    lambda out, square, df, size: student_t.df_slope(
        ops.log1p(square / df), square / (df + square), df, size
    ),
    None,
)
def _multivariate_t_kernel(square: Tensor, df: Tensor, size: Tensor) -> Tensor:
    return -0.5 * (df + size) * ops.log1p(square / df)


class MultivariateStudentT(_Elliptical):
    """The t distribution of vectors: a normal about `loc` (*batch, k) with a random scale.

    Give `scale_matrix`, which is the covariance when `df` is infinite, or its Cholesky factor,
    `scale_tril`, as (*batch, k, k). Means and variances exist as they do for `StudentT`.
    """

    constraints: ClassVar = {
        "df": positive_or_infinite,
        "loc": real_vector,
        "scale_tril": CholeskyFactor(),
        "scale_matrix": positive_definite,
    }
    df: Tensor

    def __init__(
        self,
        df: TensorLike,
        loc: TensorLike = 0.0,
        scale_tril: TensorLike = None,
        *,
        scale_matrix: TensorLike = None,
        **options: Unpack[Options],
    ) -> None:
        matrix = one_of(self, scale_tril=scale_tril, scale_matrix=scale_matrix)
        super().__init__({"df": df, "loc": loc, **matrix}, **options)

    def _log_prob(self, x: Tensor) -> Tensor:
        factor, df, (size,) = self.scale_tril, student_t.finite_df(self.df), self.event_shape
        z = self._whiten(factor, x - self.loc)
        # Far out, the density is a power of the distance, whose square must not overflow.
        excess = ops.clip(ops.stop_gradient(ops.max(abs(z), axis=-1)) * 1e-70, 1)
        square = ops.sum((z / excess[..., None]) ** 2, axis=-1)
        kernel = _multivariate_t_kernel(square, df, size) - (df + size) * ops.log(excess)
        return kernel + (student_t.log_peak(df, size) - self._log_determinant(factor))

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        return self.loc + student_t.draw(self, self._normal(shape, seed), shape, seed)

    def _mean(self) -> Tensor:
        return self._defined(self.df[..., None] > 1, self.loc, "mean is undefined for df <= 1")

    def _balanced(self) -> Distribution:
        return self._replace(df=ops.full_like(self.df, math.inf))

    def _covariance(self) -> Tensor:
        df, square = append_axes(self.df, 2), self._square()
        unbounded = ops.where(identity(square.shape[-1], square) > 0, math.inf, math.nan)
        value = ops.where(df > 2, square * (1 + 2 / (df - 2)), unbounded)
        exists = (df > 2) | ((df > 1) & (unbounded > 0))
        return self._defined(exists, value, "covariance is undefined for df <= 2")

    def _variance(self) -> Tensor:
        df = self.df[..., None]
        value = ops.where(df > 2, diagonal(self._square()) * (1 + 2 / (df - 2)), math.inf)
        return self._defined(df > 1, value, "variance is undefined for df <= 1")

    def _entropy(self) -> Tensor:
        standard = student_t.entropy(self.df, self.event_shape[0])
        return standard + self._log_determinant(self.scale_tril)

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        """Shape carries a share of a normal's information; only overall size mixes with `df`."""
        loc, own, others = self._normal_roots()
        df, (k,) = self._batched(student_t.finite_df(self.df)), self.event_shape
        n = df + k
        share, a = ops.sqrt(n / (n + 2)), ops.sqrt(df / (k * (n + 2)))
        b = -math.sqrt(2) / (n * (n + 2) * a)
        trigammas = special.polygamma(1, df / 2) - special.polygamma(1, n / 2)
        rest = trigammas / 4 - k * (n + 4) / (2 * df * n * (n + 2)) - b * b
        rest = ops.where(df > 1e5, k * (k + 2) / (2 * df * df * n * (n + 2)), rest)  # It cancels.
        size, wide = ops.sum(own, axis=0, keepdims=True), append_axes(share, 2)
        matrix = [wide * (own - size / k), wide * others, append_axes(a, 2) * size, 0 * size]
        roots = _stacked(loc=[append_axes(share, 1) * loc], **{self._matrix_name: matrix})
        return {"df": [0] * (len(roots["loc"]) - 2) + [b, ops.sqrt(rest)], **roots}

"""Linear maps of vectors of independent exponentials."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Unpack

import numpy as np

from probkit.core import ops, random
from probkit.core.dtypes import Shape
from probkit.core.random import Seed
from probkit.core.tensor import Tensor, TensorLike
from probkit.distributions import bijectors, fisher
from probkit.distributions.bijectors.base import floating
from probkit.distributions.distribution import Distribution, Options
from probkit.distributions.numerics import apply, diagonal_matrix, invert, log_determinant, spread
from probkit.distributions.parametrised import Requirement, derived, split_vector_or_matrix
from probkit.distributions.supports import Support, real, real_matrix, real_vector


class _Cone(Support):
    """The values that a vector exponential can take."""

    event_ndims, is_fixed = 1, False

    def __init__(self, d: VectorExponential) -> None:
        self._d = d

    def __str__(self) -> str:
        return "loc + scale @ e for some non-negative vector e"

    def contains(self, x: TensorLike) -> Tensor:
        d, x, _ = self._d._with_value("support", floating(x))
        return ~d._excludes(x) & ops.all(x == x, axis=-1)

    @property
    def bijector(self) -> bijectors.Bijector:
        return bijectors.Chain([bijectors.Linear(self._d.scale, self._d.loc), bijectors.Exp()])


class VectorExponential(Distribution):
    """The law of `loc + scale @ e`, where `e` holds independent exponentials of mean 1.

    `loc` is (*batch, k) and `scale` is an invertible (*batch, k, k). The support moves with both,
    so there is no Fisher information.

    >>> pk.distributions.VectorExponential([1, 2], [[1, 0], [3, 4]]).mean()
    Tensor([2., 9.])
    """

    constraints: ClassVar = {"loc": real_vector, "scale": real_matrix}
    loc: Any
    scale: Any

    def __init__(self, loc: TensorLike, scale: TensorLike, **options: Unpack[Options]) -> None:
        super().__init__({"loc": 0.0 if loc is None else loc, "scale": scale}, **options)

    def _split_shape(self, name: str, part: Tensor) -> tuple[Shape, Shape]:
        return split_vector_or_matrix(self, name, "scale")

    def _relations(self) -> Iterator[Requirement]:
        yield "scale", self.scale, ops.isfinite(self._log_determinant()), "invertible"

    def _bounds(self) -> tuple[str, ...]:
        return tuple(self._given)

    @property
    def event_shape(self) -> Shape:
        return self.scale.shape[-1:]

    @property
    def support(self) -> Support:
        return _Cone(self)

    def _log_determinant(self) -> Tensor:
        return log_determinant(self.scale)

    def _stretch(self, e: Tensor) -> Tensor:
        if e.shape[-1] > 8:
            return apply(self.scale, e)
        # A few columns are summed in the loop that shifts them, with no product to store.
        terms = [self.scale[..., j] * e[..., j, None] for j in range(e.shape[-1])]
        return sum(terms[1:], terms[0])

    def _standardise(self, x: Tensor) -> Tensor:
        return apply(invert(self.scale), x - self.loc)

    def _excludes(self, x: Tensor) -> Tensor:
        # A point on a slanted face is outside as often as not, once it has been rounded.
        rounding = 2 * float(np.finfo(self._precision or x.dtype).eps)
        slack = apply(rounding * abs(invert(self.scale)), abs(x) + abs(self.loc))
        return ops.any((self._standardise(x) < -slack) | ops.isinf(x), axis=-1)

    def _log_prob(self, x: Tensor) -> Tensor:
        return -self._log_determinant() - ops.sum(self._standardise(x), axis=-1)

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        e = self._noise(random.exponential, shape, seed, self.event_shape)
        return self.loc + self._stretch(e)

    def _mean(self) -> Tensor:
        return self.loc + self._stretch(ops.ones(self.event_shape, device=self._device))

    def _covariance(self) -> Tensor:
        return self.scale @ self.scale.mT

    def _mode(self) -> Tensor:
        return self.loc

    def _entropy(self) -> Tensor:
        return self.event_shape[0] + self._log_determinant()

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        raise fisher.moving_support(self, "loc", "scale")


class VectorExponentialDiag(VectorExponential):
    """A `VectorExponential` with a diagonal scale.

    The diagonal is `scale_diag` (*batch, k) plus `scale_identity_multiplier` (*batch), or ones if
    neither is given. It may be negative, but not zero. `loc` (*batch, k) defaults to zero.

    >>> d = pk.distributions.VectorExponentialDiag(np.ones(3), scale_identity_multiplier=[3, 2])
    >>> d.batch_shape, d.event_shape, d.variance()[:, 0]
    ((2,), (3,), Tensor([9., 4.]))
    """

    constraints: ClassVar = {
        "loc": real_vector,
        "scale_diag": real_vector,
        "scale_identity_multiplier": real,
    }

    def __init__(
        self,
        loc: TensorLike = None,
        scale_diag: TensorLike = None,
        scale_identity_multiplier: TensorLike = None,
        **options: Unpack[Options],
    ) -> None:
        values = 0.0 if loc is None else loc, scale_diag, scale_identity_multiplier
        given = {name: x for name, x in zip(self.constraints, values) if x is not None}
        Distribution.__init__(self, given, **options)

    def _split_shape(self, name: str, part: Tensor) -> tuple[Shape, Shape]:
        if name == "scale_identity_multiplier":
            return part.shape, ()
        return part.shape[:-1], self.event_shape

    def _relations(self) -> Iterator[Requirement]:
        name = " + ".join(name for name in self._given if name != "loc")
        name = f"({name})" if "+" in name else name
        d = self._diagonal()
        valid = ops.isfinite(d) & (d != 0)
        if name:  # One test for each member of the batch, but the message shows its whole vector.
            yield name, d, ops.all(valid, axis=-1), "finite and not zero in every element"

    @property
    def event_shape(self) -> Shape:
        shapes = {k: self._given[k].shape for k in ("loc", "scale_diag") if k in self._given}
        lengths = {shape[-1:] for shape in shapes.values() if shape}
        if not lengths:
            raise ValueError("VectorExponentialDiag needs a vector as loc or as scale_diag")
        if len(lengths) > 1:
            raise ValueError(
                f"VectorExponentialDiag: loc has length {shapes['loc'][-1]}, "
                f"but scale_diag has length {shapes['scale_diag'][-1]}"
            )
        return lengths.pop()

    @derived
    def scale(self) -> Tensor:
        """The diagonal matrix."""
        return diagonal_matrix(self._diagonal())

    def _diagonal(self) -> Tensor:
        vector, number = (self._given.get(name) for name in list(self.constraints)[1:])
        if number is None:
            total = ops.ones_like(self.loc) if vector is None else ops.asarray(vector)
        else:
            total = number[..., None] if vector is None else vector + number[..., None]
        return spread(total, self.event_shape)

    def _log_determinant(self) -> Tensor:
        return ops.sum(ops.log(abs(self._diagonal())), axis=-1)

    def _stretch(self, e: Tensor) -> Tensor:
        return self._diagonal() * e

    def _standardise(self, x: Tensor) -> Tensor:
        return (x - self.loc) * (1 / self._diagonal())

    def _excludes(self, x: Tensor) -> Tensor:
        e = self._standardise(x)
        return ops.any((e < 0) | (e == math.inf), axis=-1)

    def _covariance(self) -> Tensor:
        return diagonal_matrix(self._variance())

    def _variance(self) -> Tensor:
        return self._diagonal() ** 2

    def _stddev(self) -> Tensor:
        return abs(self._diagonal())

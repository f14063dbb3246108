"""Bijectors made of others."""

from __future__ import annotations

from probkit.core.dtypes import Shape
from probkit.core.tensor import Tensor, TensorLike
from probkit.distributions.bijectors.base import Bijector, floating
from probkit.distributions.bijectors.elementwise import Identity


class Chain(Bijector):
    """Bijectors composed as functions are, last first: `Chain([Exp(), Affine(1, 2)])` is
    `exp(1 + 2 u)`."""

    bijectors: tuple[Bijector, ...]

    def __init__(self, bijectors: list[Bijector] | tuple[Bijector, ...]) -> None:
        if not all(isinstance(b, Bijector) for b in bijectors):
            raise TypeError("Chain needs a list of bijectors")
        # The event must be large enough for each map, as the maps before it have left it.
        growth = 0
        for b in reversed(bijectors):
            self.input_ndims = max(self.input_ndims, b.input_ndims - growth)
            growth += b.event_ndims - b.input_ndims
        self.event_ndims = self.input_ndims + growth
        super().__init__(bijectors=tuple(bijectors) or (Identity(),))

    def forward(self, u: TensorLike) -> Tensor:
        for b in reversed(self.bijectors):
            u = b.forward(u)
        return u

    def inverse(self, x: TensorLike) -> Tensor:
        for b in self.bijectors:
            x = b.inverse(x)
        return x

    def forward_log_det_jacobian(self, u: TensorLike) -> Tensor:
        return self._log_volume(floating(u), self.input_ndims, None)

    def _free(self, shape: Shape, free: Tensor | None) -> Tensor | None:
        for b in reversed(self.bijectors):
            free, shape = b._free(shape, free), b.forward_shape(shape)
        return free

    def _log_volume(self, u: Tensor, ndims: int, free: Tensor | None) -> Tensor:
        terms = []
        for b in reversed(self.bijectors):
            terms.append(b._log_volume(u, ndims, free))
            free = b._free(u.shape, free)
            u, ndims = b.forward(u), ndims + b.event_ndims - b.input_ndims
        return sum(terms[1:], terms[0])

    def forward_shape(self, shape: Shape) -> Shape:
        for b in reversed(self.bijectors):
            shape = b.forward_shape(shape)
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        for b in self.bijectors:
            shape = b.inverse_shape(shape)
        return shape


class Inverse(Bijector):
    """A bijector run backwards: `Inverse(Exp())` is the logarithm."""

    bijector: Bijector

    def __init__(self, bijector: Bijector) -> None:
        self.input_ndims, self.event_ndims = bijector.event_ndims, bijector.input_ndims
        super().__init__(bijector=bijector)

    def forward(self, u: TensorLike) -> Tensor:
        return self.bijector.inverse(u)

    def inverse(self, x: TensorLike) -> Tensor:
        return self.bijector.forward(x)

    def forward_log_det_jacobian(self, u: TensorLike) -> Tensor:
        return self.bijector.inverse_log_det_jacobian(u)

    def forward_shape(self, shape: Shape) -> Shape:
        return self.bijector.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.bijector.forward_shape(shape)


class Jointly(Chain):
    """A chain applied along `ndims` more axes, which join its event."""

    _settings = ("ndims",)

    def __init__(self, bijectors: list[Bijector], ndims: int) -> None:
        super().__init__(bijectors)
        self.ndims = ndims
        self.input_ndims, self.event_ndims = self.input_ndims + ndims, self.event_ndims + ndims

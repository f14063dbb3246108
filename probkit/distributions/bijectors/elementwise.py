"""Bijectors that act on each element alone."""

from __future__ import annotations

import math
from collections.abc import Iterator

from probkit.core import ops, special
from probkit.core.tensor import Tensor, TensorLike
from probkit.distributions.bijectors.base import Bijector, floating
from probkit.distributions.numerics import LOG_2, patch, spread
from probkit.distributions.parametrised import Requirement


class Identity(Bijector):
    """`x = u`."""

    def forward(self, u: TensorLike) -> Tensor:
        return floating(u)

    def inverse(self, x: TensorLike) -> Tensor:
        return floating(x)

    def forward_log_det_jacobian(self, u: TensorLike) -> Tensor:
        return ops.zeros_like(floating(u))


class Affine(Bijector):
    """`x = loc + scale * u`, for each element. The scale may be negative, but not zero."""

    loc: Tensor
    scale: Tensor

    def __init__(self, loc: TensorLike = 0.0, scale: TensorLike = 1.0) -> None:
        super().__init__(loc=loc, scale=scale)

    def _relations(self) -> Iterator[Requirement]:
        yield "loc", self.loc, ops.isfinite(self.loc), "finite"
        yield "scale", self.scale, ops.isfinite(self.scale) & (self.scale != 0), "finite and not 0"

    def forward(self, u: TensorLike) -> Tensor:
        return self.loc + self.scale * floating(u)

    def inverse(self, x: TensorLike) -> Tensor:
        return (floating(x) - self.loc) / self.scale

    def forward_log_det_jacobian(self, u: TensorLike) -> Tensor:
        u, scale = ops.promote(floating(u), self.scale)
        return spread(ops.log(abs(scale)), ops.broadcast_shapes(u.shape, self.batch_shape))


class Exp(Bijector):
    """`x = exp(u)`."""

    def forward(self, u: TensorLike) -> Tensor:
        return ops.exp(u)

    def inverse(self, x: TensorLike) -> Tensor:
        return ops.log(x)

    def forward_log_det_jacobian(self, u: TensorLike) -> Tensor:
        return floating(u)


class Softplus(Bijector):
    """`x = log(1 + exp(u))`."""

    def forward(self, u: TensorLike) -> Tensor:
        return special.softplus(u)

    def inverse(self, x: TensorLike) -> Tensor:
        return floating(x) + special.log1mexp(-floating(x))

    def forward_log_det_jacobian(self, u: TensorLike) -> Tensor:
        return special.log_expit(u)


class Sigmoid(Bijector):
    """`x = 1 / (1 + exp(-u))`."""

    def forward(self, u: TensorLike) -> Tensor:
        return special.expit(u)

    def inverse(self, x: TensorLike) -> Tensor:
        return special.logit(x)

    def forward_log_det_jacobian(self, u: TensorLike) -> Tensor:
        return -special.softplus(u) - special.softplus(-floating(u))


class Tanh(Bijector):
    """`x = tanh(u)`."""

    def forward(self, u: TensorLike) -> Tensor:
        return ops.tanh(u)

    def inverse(self, x: TensorLike) -> Tensor:
        return ops.atanh(x)

    def forward_log_det_jacobian(self, u: TensorLike) -> Tensor:
        return 2 * log_sech(floating(u))


def log_sech(u: Tensor) -> Tensor:
    """`-log(cosh(u))`, without overflow."""
    size = ops.where(u < 0, -u, u)  # Unlike abs, this keeps the second derivative at 0.
    return LOG_2 - size - ops.log1p(ops.exp(-2 * size))


class Between(Bijector):
    """Onto the numbers between two bounds, any element of which may be infinite."""

    low: Tensor
    high: Tensor

    def __init__(self, low: TensorLike, high: TensorLike) -> None:
        super().__init__(low=low, high=high)

    def _choose(self, both: Tensor, *one_sided: TensorLike) -> Tensor:
        """The value for two bounds, or the one for only a lower, only an upper, or no bound."""
        no_low, no_high = self.low == -math.inf, self.high == math.inf
        for mask, value in zip((no_high, no_low, no_low & no_high), one_sided):
            both = patch(mask, value, both)
        return both

    def forward(self, u: TensorLike) -> Tensor:
        u, low, high = ops.promote(floating(u), self.low, self.high)
        part = (high - low) * special.expit(ops.where(u > 0, -u, u))
        both = ops.where(u > 0, high - part, low + part)
        return self._choose(both, lambda: low + ops.exp(u), lambda: high - ops.exp(-u), u)

    def inverse(self, x: TensorLike) -> Tensor:
        x = floating(x)
        above, below = ops.log(x - self.low), -ops.log(self.high - x)
        return self._choose(above + below, above, below, x)

    def forward_log_det_jacobian(self, u: TensorLike) -> Tensor:
        u, low, high = ops.promote(floating(u), self.low, self.high)
        both = ops.log(high - low) - special.softplus(u) - special.softplus(-u)
        return self._choose(both, u, lambda: -u, 0)

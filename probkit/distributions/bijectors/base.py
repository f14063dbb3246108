"""What every bijector has."""

from __future__ import annotations

import math

from probkit.core import ops
from probkit.core.dtypes import Shape
from probkit.core.ops.elementwise import FLOAT
from probkit.core.tensor import Tensor, TensorLike, as_tensor
from probkit.distributions.numerics import all_last, patch, slope, spread, sum_last
from probkit.distributions.parametrised import Parametrised


class Bijector(Parametrised):
    """An invertible, differentiable map, which is a tree of its parameters.

    A subclass gives `forward`, `inverse` and `forward_log_det_jacobian`. One that is not
    elementwise also says how many last axes it takes and gives: `input_ndims` and `event_ndims`.
    """

    input_ndims = 0
    event_ndims = 0

    def __init__(self, **parameters: TensorLike) -> None:
        super().__init__(parameters)

    def __call__(self, u: TensorLike) -> Tensor:
        return self.forward(u)

    def forward(self, u: TensorLike) -> Tensor:
        """The image of `u`."""
        raise NotImplementedError(f"{type(self).__name__} has no forward")

    def inverse(self, x: TensorLike) -> Tensor:
        """The point whose image is `x`."""
        raise NotImplementedError(f"{type(self).__name__} has no inverse")

    def forward_log_det_jacobian(self, u: TensorLike) -> Tensor:
        """The log of the factor by which volume grows at `u`, shaped `u` without its event axes."""
        raise NotImplementedError(f"{type(self).__name__} has no forward_log_det_jacobian")

    def inverse_log_det_jacobian(self, x: TensorLike) -> Tensor:
        """The same for the inverse at `x`."""
        return -self.forward_log_det_jacobian(self.inverse(x))

    def forward_shape(self, shape: Shape) -> Shape:
        """The shape of the image of a tensor of `shape`."""
        return tuple(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        """The shape of the tensor whose image has `shape`."""
        return tuple(shape)

    def _reaches(self, x: TensorLike) -> Tensor:
        """Whether `x` is the image of anything, shaped `x` without its event axes."""
        u = self.inverse(x)
        reached = all_last(ops.isfinite(u), self.input_ndims)
        if not self.event_ndims:
            return reached
        # An inverse may ignore what makes a vector or matrix unreachable, such as its sum.
        x = floating(x)
        size = ops.max(abs(x), tuple(range(-self.event_ndims, 0)), keepdims=True)
        return reached & all_last(abs(self.forward(u) - x) <= 1e-4 * (size + 1), self.event_ndims)

    def _free(self, shape: Shape, free: Tensor | None) -> Tensor | None:
        """Which elements have volume after the map, if those of `shape` marked `free` did before.

        None stands for all. The others follow from these, as the last of a simplex does.
        """
        return None if self.input_ndims else free

    def _log_volume(self, u: Tensor, ndims: int, free: Tensor | None) -> Tensor:
        """The log Jacobian for an event of `ndims` axes, of which only `free` elements count."""
        volume = self.forward_log_det_jacobian(u)
        if free is not None and not self.input_ndims:
            volume = patch(~ops.asarray(free, device=u.device), 0, volume)
        elif free is not None and math.prod(self.forward_shape(u.shape)) >= u.size > 0:
            # Only a map to fewer numbers is made for such values, as `Inverse(Simplex())` is.
            rule = "mixes elements, so they must not be tied as a simplex's are"
            ops.check(free, ValueError, f"{type(self).__name__} {rule}")
        return sum_last(volume, ndims - self.input_ndims)

    def _increases(self, u: Tensor) -> Tensor:
        """Whether an elementwise map, which is defined at `u`, keeps the order of numbers."""
        return ~ops.signbit(slope(self.forward, spread(u, self.batch_shape)))

    def _last(self, shape: Shape, count: int) -> int:
        """The length of the last `count` axes of `shape`, which must agree."""
        if len(shape) < count or len(set(shape[-count:])) > 1:
            wanted = "vectors" if count == 1 else "square matrices"
            raise ValueError(f"{type(self).__name__} acts on {wanted}, not on shape {shape}")
        return shape[-1]


def floating(x: TensorLike) -> Tensor:
    """`x` as a tensor of floats."""
    x = as_tensor(x)
    return x if x.dtype.kind == "f" else ops.promote(x, kinds=FLOAT, name="a bijector")[0]

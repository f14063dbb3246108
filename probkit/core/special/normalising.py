"""Sums of exponentials, and the probabilities that they normalise."""

from __future__ import annotations

from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.ops.arithmetic import overwrite
from probkit.core.special.defining import floats
from probkit.core.tensor import Tensor, TensorLike

Axis = int | tuple[int, ...] | None


def _peak(x: Tensor, axis: Axis) -> Tensor:
    """The largest element, as a constant above -inf, so that a row of -inf shifts to itself."""
    x = ops.stop_gradient(x)
    largest = (
        ops.max(x, axis=axis, keepdims=True) if x.size else ops.sum(x, axis=axis, keepdims=True)
    )
    return ops.maximum(largest, float(np.finfo(x.dtype).min))


def _shifted(x: Tensor, peak: Tensor) -> Tensor:
    """`x - peak` with the derivative of `x`, where inf - inf is zero."""
    return overwrite(x, ops.where(x == peak, 0, x - peak))


def _log_total(shifted: Tensor, axis: Axis) -> Tensor:
    """The peak's own 1 is left out of the sum, where it would swamp terms below the last digit."""
    top = ops.astype(shifted == 0, shifted.dtype)
    rest = ops.sum(ops.exp(shifted) - top, axis=axis, keepdims=True)
    return ops.log1p(rest + (ops.sum(top, axis=axis, keepdims=True) - 1))


def _widened(x: TensorLike, name: str) -> tuple[Tensor, np.dtype]:
    """`x` in at least float32, since float16 overflows at 65,504 terms, and the result's dtype."""
    (x,) = floats(name, x)
    return ops.astype(x, np.promote_types(x.dtype, np.float32)), x.dtype


def logsumexp(
    a: TensorLike,
    axis: Axis = None,
    b: TensorLike = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    """`log(sum(b * exp(a)))` over `axis` (by default all of them), without overflow.

    An element of -inf, or of weight zero, adds nothing to the value or to the derivatives in `a`.
    With `return_sign`, the result is the log of the sum's magnitude, and its sign.

    >>> pk.special.logsumexp([1000.0, -np.inf])
    Tensor(1000.)
    """
    if b is not None:
        a, b = ops.broadcast_arrays(*floats("logsumexp", a, b))
    a, dtype = _widened(a, "logsumexp")
    if b is None:
        peak = _peak(a, axis)
        out = peak + _log_total(_shifted(a, peak), axis)
    else:
        peak = _peak(ops.where(b == 0, -np.inf, a), axis)
        total = ops.sum(ops.chain(b, ops.exp(_shifted(a, peak))), axis=axis, keepdims=True)
        out = peak + ops.log(ops.abs(total) if return_sign else total)

    def finish(x: Tensor) -> Tensor:
        return ops.astype(x if keepdims else ops.sum(x, axis=axis), dtype)

    if not return_sign:
        return finish(out)
    if b is None:
        total = ops.where(ops.isnan(out), out, out > -np.inf)
    return finish(out), finish(ops.sign(total))


def softmax(x: TensorLike, axis: Axis = None) -> Tensor:
    """`exp(x)`, scaled to sum to 1 over `axis` (by default all of them), of the same shape.

    Elements of +inf share all the probability. A row that is all -inf has none to share: NaN.
    """
    x, dtype = _widened(x, "softmax")
    weights = ops.exp(_shifted(x, _peak(x, axis)))
    return ops.astype(weights / ops.sum(weights, axis=axis, keepdims=True), dtype)


def log_softmax(x: TensorLike, axis: Axis = None) -> Tensor:
    """`log(softmax(x, axis))`, of the same shape, exact for probabilities near 0 and near 1."""
    x, dtype = _widened(x, "log_softmax")
    shifted = _shifted(x, _peak(x, axis))
    return ops.astype(shifted - _log_total(shifted, axis), dtype)

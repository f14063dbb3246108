"""Sums, extremes and other reductions over axes."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from probkit.core.devices import Array
from probkit.core.dtypes import DType, Shape, accumulator_dtype, as_dtype, bool_, int64, uint64
from probkit.core.ops.arithmetic import stop_gradient
from probkit.core.ops.conversion import INEXACT, ORDERED, astype, promote
from probkit.core.ops.creation import iota, ones_like
from probkit.core.ops.elementwise import where
from probkit.core.ops.shaping import (
    Axes,
    as_axes,
    as_axis,
    broadcast_to,
    concat,
    expand_dims,
    flip,
    moveaxis,
    reshape,
    slice_axis,
)
from probkit.core.primitive import PRIMITIVES, Kind, LinearPrimitive, Node, Primitive, Rule
from probkit.core.tensor import Tensor, TensorLike, as_tensor

_LONGEST_PLAIN_SUM = 4096  # Terms in turn, which lose under four digits at the very worst.


def _infer(x: Tensor, axes: Shape) -> tuple[Shape, DType]:
    return tuple([n for i, n in enumerate(x.shape) if i not in axes]), x.dtype


def _batch(name: str) -> Rule:
    return lambda size, args, batched, axes: PRIMITIVES[name](
        args[0], axes=tuple(i + 1 for i in axes)
    )


def _spread(g: Tensor, node: Node) -> Tensor:
    """Undo a reduction's shape: a tensor that broadcasts against its input."""
    return expand_dims(g, node.params["axes"]) if g.shape else g


def _extreme_vjp(node: Node, g: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
    (x,), (out,) = node.inputs, node.outputs
    chosen = (x == _spread(out, node)) | (x != x)
    ties = sum(astype(chosen, x.dtype), axis=node.params["axes"])
    return [where(chosen, _spread(g / ties, node), 0)]


def _sum(x: Array, axes: Shape) -> Array:
    """NumPy sums pairwise only along the fastest axis, so a long float32 sum across it drifts."""
    if x.dtype.char in "fF" and x.size > _LONGEST_PLAIN_SUM and type(x) is np.ndarray:
        fastest = builtins.min(range(x.ndim), key=lambda i: (x.shape[i] == 1, abs(x.strides[i])))
        if math.prod(x.shape[i] for i in axes if i != fastest) > _LONGEST_PLAIN_SUM:
            return x.sum(axes, np.result_type(x, np.float64)).astype(x.dtype)
    return x.sum(axes, x.dtype)


sum_p = LinearPrimitive(
    "sum",
    kind=Kind.REDUCTION,
    infer=_infer,
    evaluate=_sum,
    transpose=lambda node, g, i: broadcast_to(_spread(g, node), node.inputs[0].shape),
    batch=_batch("sum"),
)
max_p = Primitive(
    "max",
    kind=Kind.REDUCTION,
    infer=_infer,
    evaluate=lambda x, axes: x.max(axes),
    vjp=_extreme_vjp,
    batch=_batch("max"),
)
min_p = Primitive(
    "min",
    kind=Kind.REDUCTION,
    infer=_infer,
    evaluate=lambda x, axes: x.min(axes),
    vjp=_extreme_vjp,
    batch=_batch("min"),
)
cumsum_p: LinearPrimitive = LinearPrimitive(
    "cumulative_sum",
    infer=lambda x, axis: (x.shape, x.dtype),
    evaluate=lambda x, axis: np.cumsum(x, axis, x.dtype),
    transpose=lambda node, g, i: flip(
        cumsum_p(flip(g, **node.params), **node.params), **node.params
    ),
    batch=lambda size, args, batched, axis: cumsum_p(args[0], axis=axis + 1),
)


def _reduce(primitive: Primitive, x: Tensor, axis: Axes | None, keepdims: bool) -> Tensor:
    axes = tuple(sorted(as_axes(axis, x.ndim)))
    if primitive is not sum_p and 0 in [x.shape[i] for i in axes]:
        raise ValueError(f"{primitive.name} over an axis of length 0, in shape {x.shape}")
    out = primitive(x, axes=axes) if axes else x
    return expand_dims(out, axes) if keepdims else out


def total_dtype(x: Tensor, dtype: Any) -> DType:
    """The dtype of a sum or product of `x`: small integers widen, as in NumPy."""
    if dtype is not None:
        return as_dtype(dtype)
    return {"b": int64, "i": int64, "u": uint64}.get(x.dtype.kind, x.dtype)


def sum(
    x: TensorLike, /, axis: Axes | None = None, *, dtype: Any = None, keepdims: bool = False
) -> Tensor:
    """The sum over `axis`, or over everything. With `keepdims` those axes stay, at length 1."""
    x = as_tensor(x)
    dtype = total_dtype(x, dtype)
    return astype(_reduce(sum_p, astype(x, accumulator_dtype(dtype)), axis, keepdims), dtype)


def mean(x: TensorLike, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """The mean over `axis`, shaped as `sum`'s result."""
    (x,) = promote(x, kinds=INEXACT)
    count = math.prod(x.shape[i] for i in as_axes(axis, x.ndim))
    total = sum(x, axis, dtype=accumulator_dtype(x.dtype), keepdims=keepdims)
    return astype(total / count, x.dtype)


def prod(
    x: TensorLike, /, axis: Axes | None = None, *, dtype: Any = None, keepdims: bool = False
) -> Tensor:
    """The product over `axis`, shaped as `sum`'s result. Derivatives are exact at zeros."""
    x = as_tensor(x)
    axes, dtype = as_axes(axis, x.ndim), total_dtype(x, dtype)
    rows = moveaxis(astype(x, accumulator_dtype(dtype)), axes, range(len(axes)))
    rows = reshape(rows, (math.prod(rows.shape[: len(axes)]), *rows.shape[len(axes) :]))
    # Multiplying halves together needs no derivative rule, and so no division by an element.
    while len(rows) > 1:
        half = len(rows) // 2
        paired = rows[:half] * rows[half : 2 * half]
        rows = concat([paired, rows[-1:]]) if len(rows) % 2 else paired
    out = astype(rows[0] if len(rows) else ones_like(sum(rows, 0)), dtype)
    return expand_dims(out, axes) if keepdims else out


def max(x: TensorLike, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """The largest element over `axis`, shaped as `sum`'s result. Ties share the derivative."""
    return _reduce(max_p, promote(x, kinds=ORDERED, name="max")[0], axis, keepdims)


def min(x: TensorLike, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element over `axis`, shaped as `sum`'s result. Ties share the derivative."""
    return _reduce(min_p, promote(x, kinds=ORDERED, name="min")[0], axis, keepdims)


def any(x: TensorLike, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """Whether any element over `axis` is true, shaped as `sum`'s result."""
    return _reduce(sum_p, astype(x, bool_), axis, keepdims)  # Adding booleans is "or".


def all(x: TensorLike, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element over `axis` is true, shaped as `sum`'s result."""
    return ~any(~astype(x, bool_), axis, keepdims=keepdims)


def _first_match(extreme: Rule, x: TensorLike, axis: int | None, keepdims: bool) -> Tensor:
    x = stop_gradient(as_tensor(x))
    if axis is None:
        return reshape(_first_match(extreme, x.ravel(), 0, False), (1,) * (x.ndim * keepdims))
    axis = as_axis(axis, x.ndim)
    found = (x == extreme(x, axis, keepdims=True)) | (x != x)
    positions = reshape(iota(x.shape[axis], x.device), (-1,) + (1,) * (x.ndim - axis - 1))
    return min(where(found, positions, x.shape[axis]), axis, keepdims=keepdims)


def argmax(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Where the first largest element is along `axis`, or in the flattened tensor."""
    return _first_match(max, x, axis, keepdims)


def argmin(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Where the first smallest element is along `axis`, or in the flattened tensor."""
    return _first_match(min, x, axis, keepdims)


def cumulative_sum(
    x: TensorLike, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """Running sums along `axis`: the shape of `x`, one longer with `include_initial`."""
    x = as_tensor(x)
    if axis is None and x.ndim != 1:
        raise ValueError(f"cumulative_sum needs an axis for shape {x.shape}")
    axis, dtype = as_axis(axis or 0, x.ndim), total_dtype(x, dtype)
    out = astype(cumsum_p(astype(x, accumulator_dtype(dtype)), axis=axis), dtype)
    if include_initial:
        out = concat(
            [sum(slice_axis(out, axis, 0, 0), axis, dtype=dtype, keepdims=True), out], axis=axis
        )
    return out

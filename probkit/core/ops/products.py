"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from probkit.core.devices import Array
from probkit.core.dtypes import DType, Shape, accumulator_dtype
from probkit.core.ops.conversion import astype
from probkit.core.ops.elementwise import align_batches, broadcast_shapes, promote
from probkit.core.ops.shaping import matrix_transpose, moveaxis, reshape
from probkit.core.primitive import Node, Primitive
from probkit.core.tensor import Tensor, TensorLike


def _infer(a: Tensor, b: Tensor, masked: int | None) -> tuple[Shape, DType]:
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2], name="matmul's batch axes")
    return (*batch, a.shape[-2], b.shape[-1]), a.dtype


def _evaluate(a: Array, b: Array, masked: int | None) -> Array:
    out = a @ b
    if masked is None or not isinstance(out, np.ndarray) or not np.isnan(out).any():
        return out
    pair = [a, b]
    broken = ~np.isfinite(pair[1 - masked])
    reach = [(x != 0 if i == masked else broken).astype(np.float32) for i, x in enumerate(pair)]
    pair[1 - masked] = np.where(broken, 0, pair[1 - masked])
    return np.where(reach[0] @ reach[1] > 0, out, pair[0] @ pair[1])


def _vjp(node: Node, g: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    a, b = node.inputs
    return [
        _product(g, matrix_transpose(b), masked=0) if wanted[0] else None,
        _product(matrix_transpose(a), g, masked=1) if wanted[1] else None,
    ]


def _batch(size: int, args: Sequence[Tensor], batched: Sequence[bool], **params: Any) -> Tensor:
    return _product(*align_batches(args, batched), **params)


# `masked` names the operand that is a derivative. As in `chain`, its zeros beat the other's
# infinities and NaNs, so rows that were masked out do not spoil a gradient.
matmul_p = Primitive("matmul", infer=_infer, evaluate=_evaluate, vjp=_vjp, batch=_batch)


def _product(a: Tensor, b: Tensor, masked: int | None) -> Tensor:
    """A batch of products with one shared matrix is a single large product, where that is free."""
    if a.ndim > 2 and b.ndim == 2:
        rows = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        return reshape(matmul_p(rows, b, masked=masked), (*a.shape[:-1], b.shape[-1]))
    if b.ndim > 2 and a.ndim == 2 and b.shape[-1] == 1:
        swapped = None if masked is None else 1 - masked
        return moveaxis(_product(matrix_transpose(b), matrix_transpose(a), swapped), -1, -2)
    return matmul_p(a, b, masked=masked)


def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 @ x2`: (..., m, k) by (..., k, n) gives (..., m, n). A vector's own axis is dropped.

    >>> pk.matmul([[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0])
    Tensor([3., 7.])
    """
    a, b = promote(x1, x2)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"matmul cannot multiply shapes {a.shape} and {b.shape}")
    left = reshape(a, (1, *a.shape)) if a.ndim == 1 else a
    right = reshape(b, (*b.shape, 1)) if b.ndim == 1 else b
    wide = accumulator_dtype(a.dtype)
    out = astype(_product(astype(left, wide), astype(right, wide), None), a.dtype)
    rows = a.shape[-2:-1]
    columns = b.shape[-1:] if b.ndim > 1 else ()
    return reshape(out, out.shape[:-2] + rows + columns)

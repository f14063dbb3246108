"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from probkit.core.devices import Array
from probkit.core.dtypes import DType, Shape, accumulator_dtype
from probkit.core.ops.conversion import astype, promote
from probkit.core.ops.elementwise import align_batches, chain, may_hold_nan
from probkit.core.ops.shaping import (
    broadcast_shapes,
    matrix_transpose,
    moveaxis,
    reshape,
    reshape_p,
)
from probkit.core.ops.sparse_products import is_sparse, sparse_matmul
from probkit.core.primitive import Kind, Node, Primitive
from probkit.core.tensor import Tensor, TensorLike, as_tensor


def _infer(a: Tensor, b: Tensor, masked: int | None) -> tuple[Shape, DType]:
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2], name="matmul's batch axes")
    return (*batch, a.shape[-2], b.shape[-1]), a.dtype


def _evaluate(a: Array, b: Array, masked: int | None) -> Array:
    out = a @ b
    if masked is None or not may_hold_nan(out):
        return out

    def pairs(of_a: Array, of_b: Array) -> Array:
        return of_a.astype(np.float64) @ of_b.astype(np.float64)

    # Sum the finite terms, and count the others that no zero cancels.
    bad_a, bad_b = ~np.isfinite(a), ~np.isfinite(b)
    finite = np.where(bad_a, 0, a) @ np.where(bad_b, 0, b)
    others = pairs(bad_a, b != 0) + pairs(a != 0, bad_b)
    if out.dtype.kind == "f":
        sign_a, sign_b = np.sign(np.nan_to_num(a)), np.sign(np.nan_to_num(b))
        balance = pairs(sign_a * bad_a, sign_b) + pairs(sign_a, sign_b * bad_b)
        out = np.where(abs(balance) == others, balance * np.inf, np.nan).astype(out.dtype)
    return np.where(others > 0, out, finite)


def _vjp(node: Node, g: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    a, b = node.inputs
    return [
        _product(g, matrix_transpose(b), masked=0) if wanted[0] else None,
        _product(matrix_transpose(a), g, masked=1) if wanted[1] else None,
    ]


def _batch(size: int, args: Sequence[Tensor], batched: Sequence[bool], **params: Any) -> Tensor:
    a, b = align_batches(args, batched)
    return _product(a, b, **params)


# `masked` names the operand that is a derivative, if one is. Then each term is a `chain`, in which
# a zero beats an infinity or NaN, so rows that were masked out do not spoil a gradient.
matmul_p = Primitive(
    "matmul", kind=Kind.PRODUCT, infer=_infer, evaluate=_evaluate, vjp=_vjp, batch=_batch
)


def _product(a: Tensor, b: Tensor, masked: int | None) -> Tensor:
    """A batch of products with one shared matrix is a single large product, where that is free."""
    if len(a.shape) > 2 and len(b.shape) == 2:
        rows = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        return reshape(matmul_p.bind(rows, b, masked=masked), (*a.shape[:-1], b.shape[-1]))
    if len(b.shape) > 2 and len(a.shape) == 2 and b.shape[-1] == 1:
        swapped = None if masked is None else 1 - masked
        return moveaxis(_product(matrix_transpose(b), matrix_transpose(a), swapped), -1, -2)
    return matmul_p.bind(a, b, masked=masked)


def as_column(a: Tensor, v: Tensor, masked: int | None) -> Tensor:
    """The product of matrices and vectors, as one of matrices."""
    out = _product(a, reshape_p.bind(v, shape=(*v.shape, 1)), masked)
    return reshape_p.bind(out, shape=out.shape[:-1])


def _matvec_vjp(node: Node, g: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    a, v = node.inputs
    return [
        chain.bind(reshape_p.bind(g, shape=(*g.shape, 1)), v) if wanted[0] else None,
        matvec_p.bind(matrix_transpose(a), g, masked=1) if wanted[1] else None,
    ]


def _matvec_batch(
    size: int, args: Sequence[Tensor], batched: Sequence[bool], masked: int | None
) -> Tensor:
    a, v = args
    if batched[0]:
        return as_column(a, v, masked)
    return matmul_p.bind(v, matrix_transpose(a), masked=None if masked is None else 1 - masked)


# One matrix by one vector is so common that eager code is spared the reshapes around it.
matvec_p = Primitive(
    "matvec",
    kind=Kind.PRODUCT,
    infer=lambda a, v, masked: (a.shape[:1], a.dtype),
    evaluate=_evaluate,
    vjp=_matvec_vjp,
    batch=_matvec_batch,
    expand=as_column,
)


def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 @ x2`: (..., m, k) by (..., k, n) gives (..., m, n). A vector's own axis is dropped.

    One of them may be a SciPy sparse matrix.

    >>> pk.matmul([[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0])
    Tensor([3., 7.])
    """
    if not (type(x1) is type(x2) is Tensor) and (is_sparse(x1) or is_sparse(x2)):
        return sparse_matmul(x1, x2)
    a, b = as_tensor(x1), as_tensor(x2)
    if a.dtype is not b.dtype:
        a, b = promote(a, b)
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-2:][0]:
        raise ValueError(f"matmul cannot multiply shapes {a.shape} and {b.shape}")
    if (wide := accumulator_dtype(a.dtype)) is not a.dtype:
        return astype(matmul(astype(a, wide), astype(b, wide)), a.dtype)
    if len(a.shape) == 2 and len(b.shape) == 1:
        return matvec_p.bind(a, b, masked=None)
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]
    left = a if rows else reshape_p.bind(a, shape=(1, *a.shape))
    right = b if columns else reshape_p.bind(b, shape=(*b.shape, 1))
    out = _product(left, right, None)
    return out if rows and columns else reshape_p.bind(out, shape=out.shape[:-2] + rows + columns)

"""The array API's forms of the cross and outer products, diagonals and traces."""

from __future__ import annotations

from typing import Any

from probkit.core import ops
from probkit.core.tensor import Tensor, TensorLike


def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The cross product along `axis`, of length 3, in the broadcast shape.

    >>> pk.linalg.cross([1, 0, 0], [0, 1, 0])
    Tensor([0, 0, 1])
    """
    a, b = (ops.unstack(x, axis=axis) for x in ops.promote(x1, x2))
    if len(a) != 3 or len(b) != 3:
        raise ValueError(f"cross needs length 3 along axis {axis}, not {len(a)} and {len(b)}")
    return ops.stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], axis=axis)


def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The outer product of two vectors: (m,) and (n,) to (m, n)."""
    a, b = ops.promote(x1, x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"linalg.outer needs two vectors, not shapes {a.shape} and {b.shape}")
    return ops.outer(a, b)


def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    """Diagonal `offset` of each matrix: (..., m, n) to (..., k)."""
    return ops.diagonal(x, offset, -2, -1)


def trace(x: TensorLike, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The sum of diagonal `offset` of each matrix: (..., m, n) to (...)."""
    return ops.trace(x, offset, -2, -1, dtype=dtype)

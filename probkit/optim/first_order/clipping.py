"""The size of a whole tree of gradients, and limits on it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from probkit.core import ops, tree
from probkit.core.dtypes import accumulator_dtype, float64, real_dtype
from probkit.core.sparse import IndexedSlices
from probkit.core.tensor import Tensor, TensorLike, as_tensor
from probkit.optim.first_order.rows import sum_repeats


def _map(function: Callable[[Any], Any], gradients: Any) -> Any:
    return tree.map(function, gradients, is_leaf=lambda x: isinstance(x, IndexedSlices))


def norm_of(parts: Sequence[Tensor]) -> Tensor:
    """The Euclidean norm of several tensors together, in float64."""
    if not (parts := [ops.astype(ops.abs(x), float64) for x in parts if x.size]):
        return ops.zeros(())
    # An exploding gradient is what clipping is for, so its squares must not overflow.
    peak = ops.stop_gradient(functools.reduce(ops.maximum, map(ops.max, parts)))
    unit = ops.where(ops.isfinite(peak) & (peak > 1e-300), peak, 1.0)
    return unit * ops.sqrt(sum(ops.sum(ops.square(x * (1 / unit))) for x in parts))


def shrinkage(norm: Tensor, limit: TensorLike) -> Tensor:
    """The factor, at most 1, that brings `norm` within `limit`; NaN for a non-finite norm."""
    return ops.where(ops.isfinite(norm), ops.where(norm > limit, limit / norm, 1.0), float("nan"))


def scaled(gradient: Any, factor: Tensor) -> Any:
    """A tensor or `IndexedSlices` times a float64 scalar, in its own floating-point dtype."""
    if isinstance(gradient, IndexedSlices):
        return IndexedSlices(scaled(gradient.values, factor), gradient.indices, gradient.shape)
    x = as_tensor(gradient)
    return ops.astype(x * factor, ops.result_type(x, 1.0))


def _entries(gradients: Any) -> list[Tensor]:
    def summed(x: Any) -> Tensor:
        return sum_repeats(x)[0].values if isinstance(x, IndexedSlices) else as_tensor(x)

    return tree.leaves(_map(summed, gradients))


def global_norm(tree: Any) -> Tensor:
    """The Euclidean norm of all the tensors in `tree` together: a scalar, float32 or wider.

    `None` is skipped, and `IndexedSlices` count as their dense form does.

    >>> pk.optim.global_norm({"a": pk.asarray([3.0]), "b": 4.0, "c": None})
    Tensor(5.)
    """
    parts = _entries(tree)
    return ops.astype(norm_of(parts), accumulator_dtype(real_dtype(ops.result_type(*parts, 1.0))))


def clip_by_global_norm(tree: Any, limit: TensorLike) -> Any:
    """`tree`, scaled down where needed so that its `global_norm` is at most `limit`.

    The result has the same structure, shapes and dtypes. If any entry is not finite, all are NaN.

    >>> pk.optim.clip_by_global_norm([pk.asarray([3.0, 4.0]), None], 2.5)
    [Tensor([1.5, 2. ]), None]
    """
    ops.check(ops.greater(limit, 0), ValueError, "limit must be positive, but is {}", limit)
    factor = shrinkage(norm_of(_entries(tree)), limit)
    return _map(lambda x: scaled(x, factor), tree)

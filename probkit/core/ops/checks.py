"""Conditions that raise when they run, eagerly or in compiled code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from probkit.core.context import current
from probkit.core.devices import CPU, Array, move
from probkit.core.dtypes import bool_, int64
from probkit.core.ops import reduction
from probkit.core.ops.conversion import astype
from probkit.core.ops.elementwise import where
from probkit.core.ops.shaping import with_batch
from probkit.core.primitive import Kind, Primitive
from probkit.core.tensor import Tensor, TensorLike, as_tensor


def _check(ok: Array, *values: Array, error: type[Exception], message: str) -> list[Array]:
    if not ok:
        raise error(message.format(*[move(x, CPU).tolist() for x in values]) if values else message)
    return []


def _batch_check(size: int, args: Sequence[Tensor], batched: Sequence[bool], **params: Any) -> Any:
    if not size:
        return []
    ok, *values = (with_batch(x, flag, size) for x, flag in zip(args, batched))
    worst = reduction.argmin(ok)
    return check_p(reduction.all(ok), *[x[worst] for x in values], **params)


check_p = Primitive(
    "check",
    infer=lambda *args, **_: [],
    evaluate=_check,
    batch=_batch_check,
    multiple=True,
    effect="raises",
)


def check(ok: TensorLike, error: type[Exception], message: str, *values: TensorLike) -> None:
    """Raise `error` unless all of `ok` holds. Any `values` fill the message's `{}` fields.

    A compiled function that raises changes no variable. Under `tolerating_failures`, a
    `LinAlgError` is not raised, and the failure shows as NaN.
    """
    if error is np.linalg.LinAlgError and current().tolerant:
        return
    condition = reduction.all(astype(ok, bool_))
    check_p(condition, *map(as_tensor, values), error=error, message=message)


def _out_of_range(axis: int) -> str:
    return f"index {{}} is out of range for axis {axis}, of length {{}}"


def _valid_index(index: Array, size: int, axis: int) -> Array:
    if not index.size:
        return index
    low, high = int(index.min()), int(index.max())
    if low < -size or high >= size:
        raise IndexError(_out_of_range(axis).format(high if high >= size else low, size))
    return np.where(index < 0, index + size, index) if low < 0 else index


def _checked_and_clamped(index: Tensor, size: int, axis: int) -> Tensor:
    """The check joins the loop that uses the index, so until it raises a bad index reads row 0."""
    if not index.size:
        return index
    wrapped = where(index < 0, index + size, index)
    valid = (wrapped >= 0) & (wrapped < size)
    # No bad index is 0 unless the axis is empty, which `valid_index` has ruled out.
    culprit = reduction.max(astype(where(valid, 0, index), "uint64"))
    check(culprit == 0, IndexError, _out_of_range(axis), astype(culprit, int64), size)
    return where(valid, wrapped, 0)


valid_index_p = Primitive(
    "valid_index",
    kind=Kind.ELEMENTWISE,
    infer=lambda index, size, axis: (index.shape, int64),
    evaluate=_valid_index,
    expand=_checked_and_clamped,
    effect="raises",
)


def valid_index(index: Tensor, size: int, axis: int) -> Tensor:
    """`index` as int64 in [0, size), counting negative ones from the end. Raises IndexError."""
    if index.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers or booleans, not {index.dtype}; use astype")
    if index.size and not size:
        raise IndexError(f"cannot index axis {axis}, which is empty")
    if index.dtype == "uint64":
        index = where(index < 2**63, index, 2**63 - 1)
    return valid_index_p(astype(index, int64), size=size, axis=axis)

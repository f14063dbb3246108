"""Activations, losses and other functions that networks are made of."""

from __future__ import annotations

import math
from typing import Any

from probkit.core import ops, random, special
from probkit.core.dtypes import accumulator_dtype, int64
from probkit.core.ops.elementwise import FLOAT
from probkit.core.ops.shaping import Axes
from probkit.core.tensor import Tensor, TensorLike, as_tensor

_SLACK = 0.01  # How far rounding, or a finite difference, may take a probability out of range.


def relu(x: TensorLike, /) -> Tensor:
    """`x` where it is positive and 0 elsewhere, of the same shape. Its derivative at 0 is 0."""
    x = as_tensor(x)
    return ops.where(x <= 0, 0, x)  # This way round, NaN stays NaN.


def sigmoid(x: TensorLike, /) -> Tensor:
    """`1 / (1 + exp(-x))`, of the same shape."""
    return special.expit(x)


def leaky_relu(x: TensorLike, /, slope: TensorLike = 0.01) -> Tensor:
    """`x` where it is positive and `slope * x` elsewhere, of the same shape."""
    x = as_tensor(x)
    return ops.where(x > 0, x, slope * x)


def gelu(x: TensorLike, /) -> Tensor:
    """`x` times the standard normal cdf at `x`, of the same shape."""
    return ops.chain(x, special.ndtr(x))


def silu(x: TensorLike, /) -> Tensor:
    """`x * sigmoid(x)`, of the same shape."""
    return ops.chain(x, special.expit(x))


def softmax(x: TensorLike, /, axis: int = -1) -> Tensor:
    """Probabilities from logits along `axis`, of the same shape."""
    return special.softmax(x, axis=axis)


def log_softmax(x: TensorLike, /, axis: int = -1) -> Tensor:
    """Log probabilities from logits along `axis`, of the same shape."""
    return special.log_softmax(x, axis=axis)


def flatten(x: TensorLike, /) -> Tensor:
    """(batch, ...) to (batch, features), in C order."""
    x = as_tensor(x)
    if not x.ndim:
        raise ValueError("flatten keeps the first axis, so it cannot take a scalar")
    return ops.reshape(x, (len(x), math.prod(x.shape[1:])))


def channels_first(data_format: str) -> bool:
    """Whether this format puts the channels just after the batch axis."""
    if not isinstance(data_format, str) or data_format.upper() not in ("NHWC", "NCHW"):
        raise ValueError(f"data_format must be 'NHWC' or 'NCHW', not {data_format!r}")
    return data_format.upper() == "NCHW"


def bias_add(x: TensorLike, bias: TensorLike, data_format: str = "NHWC") -> Tensor:
    """`x` plus a (channels,) `bias` along its last axis, or along axis 1 for "NCHW".

    >>> pk.nn.bias_add(pk.zeros((1, 2, 3)), [1.0, 2.0], "NCHW")[0]
    Tensor([[1., 1., 1.],
            [2., 2., 2.]])
    """
    x, bias = as_tensor(x), as_tensor(bias)
    axis = 1 if channels_first(data_format) else x.ndim - 1
    if bias.ndim != 1 or not 0 <= axis < x.ndim or x.shape[axis] != len(bias):
        raise ValueError(
            f"bias_add needs one bias for each channel of an {data_format} input, but got "
            f"an input of shape {x.shape} and a bias of shape {bias.shape}"
        )
    return x + ops.reshape(bias, bias.shape + (1,) * (x.ndim - 1 - axis))


def widened(x: TensorLike, name: str) -> tuple[Tensor, Any]:
    """`x` in a floating-point dtype wide enough for its squares, and the dtype to give back."""
    (x,) = ops.promote(x, kinds=FLOAT, name=name)
    return ops.astype(x, accumulator_dtype(x.dtype)), x.dtype


def moments(
    x: TensorLike, axes: Axes | None = None, *, keepdims: bool = False
) -> tuple[Tensor, Tensor]:
    """The mean and the variance (with divisor n) over `axes`, each shaped as `pk.mean`'s result.

    >>> pk.nn.moments([[1.0, 2.0], [3.0, 6.0]], 0)
    (Tensor([2., 4.]), Tensor([1., 4.]))
    """
    x, dtype = widened(x, "moments")
    mean = ops.mean(x, axes, keepdims=True)
    variance = ops.mean(ops.square(x - mean), axes, keepdims=keepdims)
    return ops.astype(ops.reshape(mean, variance.shape), dtype), ops.astype(variance, dtype)


def l2_loss(x: TensorLike, /) -> Tensor:
    """Half the sum of the squares of `x`: a scalar.

    >>> pk.nn.l2_loss([[1.0, 0.0], [3.0, 2.0]])
    Tensor(7.)
    """
    x, dtype = widened(x, "l2_loss")
    return ops.astype(0.5 * ops.sum(ops.square(x)), dtype)


def checked_indices(indices: TensorLike, size: int, what: str, error: type[Exception]) -> Tensor:
    """`indices` as int64, after raising `error` for one outside [0, size). None counts backward."""
    given = as_tensor(indices)
    if given.dtype.kind == "c":
        raise TypeError(f"each {what} must be a whole number, not {given.dtype}")
    index = ops.astype(given, int64)
    if index.size:
        valid = (index >= 0) & (index < size)
        if given.dtype.kind == "f":
            valid &= index == given
        wrong = ops.where(valid, 0, ops.stop_gradient(given if given.dtype.kind == "f" else index))
        low, high = ops.min(wrong), ops.max(wrong)  # No wrong value is 0.
        message = f"{what} {{}} is out of range; each must be a whole number from 0 to {size - 1}"
        ops.check((low == 0) & (high == 0), error, message, ops.where(high == 0, low, high))
    return index


def embedding_lookup(table: TensorLike, ids: TensorLike) -> Tensor:
    """The rows of a (rows, ...) `table` at integer `ids` of any shape: (*ids.shape, ...).

    A tape gives the table's gradient as `IndexedSlices`. A negative id raises, as a large one does.
    """
    table, ids = as_tensor(table), as_tensor(ids)
    if not table.ndim:
        raise ValueError("embedding_lookup needs a table with rows, not a scalar")
    if ids.dtype.kind not in "iu" and ids.size:
        raise TypeError(f"ids must be integers, not {ids.dtype}; convert them with astype")
    return table[checked_indices(ids, len(table), "id", IndexError)]


class LabelError(ValueError, IndexError):
    """A label is no class. It is both a bad value and a bad index, and may be caught as either."""


def softmax_cross_entropy(logits: TensorLike, labels: TensorLike) -> Tensor:
    """Each example's cross-entropy: (..., classes) logits give (...).

    Labels shaped like the logits are probabilities; with one axis fewer they are class indices.

    >>> pk.grad(pk.nn.softmax_cross_entropy)(pk.zeros(2), [1.0, 0.0])
    Tensor([-0.5,  0.5])
    """
    (logits, dtype), labels = widened(logits, "softmax_cross_entropy"), as_tensor(labels)
    if not logits.ndim or labels.shape not in (logits.shape, logits.shape[:-1]):
        raise ValueError(
            f"logits of shape {logits.shape} need labels of that shape (probabilities) or of shape "
            f"{logits.shape[:-1]} (class indices), not {labels.shape}"
        )
    labels = ops.asarray(labels, device=logits.device)
    surprise = -special.log_softmax(logits, axis=-1)
    if labels.shape == logits.shape:
        message = "a label is out of range: shaped like the logits, labels are probabilities"
        ops.check((labels > -_SLACK) & (labels < 1 + _SLACK), LabelError, message)
        terms = ops.chain(ops.astype(labels, logits.dtype), surprise)  # A masked class costs 0.
    else:
        classes = logits.shape[-1]
        index = checked_indices(labels, classes, "label", LabelError)
        terms = ops.where(index[..., None] == ops.iota(classes, logits.device), surprise, 0)
    return ops.astype(ops.sum(terms, axis=-1), dtype)


def dropout(x: TensorLike, rate: float, *, seed: random.Seed = None) -> Tensor:
    """`x` with elements zeroed with probability `rate`, and the rest scaled to keep its mean."""
    (x,) = ops.promote(x, kinds=FLOAT, name="dropout")
    if not as_rate(rate):
        return x
    kept = random.uniform(x.shape, device=x.device, seed=seed) >= rate
    return ops.where(kept, x * (1 / (1 - float(rate))), 0)


def as_rate(rate: float) -> float:
    """A dropout rate as a float in [0, 1)."""
    if not 0 <= rate < 1:
        raise ValueError(f"a dropout rate must be at least 0 and less than 1, but is {rate}")
    return float(rate)

"""The logistic function, and logarithms that keep their digits."""

from __future__ import annotations

import math

import numpy as np

from probkit.core import ops
from probkit.core.devices import Array
from probkit.core.ops.elementwise import FLOAT, Elementwise
from probkit.core.tensor import Tensor, TensorLike


def _expit(x: Array) -> Array:
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _logit(p: Array) -> Array:
    return np.where(p < 0.25, np.log(p / (1 - p)), np.log1p((2 * p - 1) / (1 - p)))


def _log1pmx(x: Array) -> Array:
    s = x / (2 + x)
    series = sum((s * s) ** k / (2 * k + 3) for k in range(17, -1, -1))
    return np.where(abs(s) < 1 / 3, s * (2 * s * s * series - x), np.log1p(x) - x)


expit = Elementwise(
    "expit", "`1 / (1 + exp(-x))`.", _expit, lambda out, x: out * expit(-x), kinds=FLOAT
)
softplus = Elementwise(
    "softplus",
    "`log(1 + exp(x))`.",
    lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
    lambda out, x: expit(x),
    kinds=FLOAT,
)
logit = Elementwise(
    "logit",
    "`log(x / (1 - x))`.",
    _logit,
    lambda out, p: 1 / (p * (1 - p)),
    kinds=FLOAT,
    domain=(0.1, 0.9),
)
log1pmx = Elementwise(
    "log1pmx",
    "`log(1 + x) - x`.",
    _log1pmx,
    lambda out, x: -x / (1 + x),
    kinds=FLOAT,
    domain=(-0.8, 3.0),
)


def log_expit(x: TensorLike, /) -> Tensor:
    """`log(expit(x))`, of the same shape, exact in both tails."""
    return -softplus(-ops.promote(x, kinds=FLOAT, name="log_expit")[0])


def log1mexp(x: TensorLike, /) -> Tensor:
    """`log(1 - exp(x))` for `x <= 0`, of the same shape: the complement of a log probability."""
    (x,) = ops.promote(x, kinds=FLOAT, name="log1mexp")
    return ops.where(x > -math.log(2), ops.log(-ops.expm1(x)), ops.log1p(-ops.exp(x)))


def xlogy(x: TensorLike, y: TensorLike, /) -> Tensor:
    """`x * log(y)`, and zero where `x` is, in the broadcast shape."""
    x, y = ops.promote(x, y, kinds=FLOAT, name="xlogy")
    return ops.where(ops.isnan(x) | ops.isnan(y), math.nan, ops.chain(x, ops.log(y)))


def xlog1py(x: TensorLike, y: TensorLike, /) -> Tensor:
    """`x * log1p(y)`, and zero where `x` is, in the broadcast shape."""
    x, y = ops.promote(x, y, kinds=FLOAT, name="xlog1py")
    return ops.where(ops.isnan(x) | ops.isnan(y), math.nan, ops.chain(x, ops.log1p(y)))

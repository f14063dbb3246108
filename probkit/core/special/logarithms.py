"""The logistic function, and logarithms that keep their digits."""

from __future__ import annotations

import math

import numpy as np

from probkit.core import ops
from probkit.core.approximations import exponential, logarithm
from probkit.core.approximations.floats import either, tiny
from probkit.core.devices import Array
from probkit.core.ops.elementwise import Elementwise
from probkit.core.special.defining import floats, special
from probkit.core.tensor import Tensor, TensorLike


def _eager_expit(x: Array) -> Array:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))


def _logit(p: Tensor) -> Tensor:
    less = ops.where(p > 0.5, 1 - p, p)
    size = either(less < tiny(p), lambda: -ops.log(less), lambda: ops.log1p((1 - 2 * less) / less))
    return ops.copysign(size, p - 0.5)


def _log1mexp(x: Tensor) -> Tensor:
    near = x > -math.log(2)
    return either(near, lambda: ops.log(-ops.expm1(x)), lambda: ops.log1p(-ops.exp(x)))


# fmt: off
expit: Elementwise = special(
    "expit", "The logistic function, `1 / (1 + exp(-x))`.", exponential.expit,
    lambda out, x: out * expit(-x), evaluate=_eager_expit,  # 1 - out would lose the upper tail.
)
softplus = special(
    "softplus", "`log(1 + exp(x))`, without overflow.", logarithm.softplus, lambda out, x: expit(x),
    evaluate=lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
)
logit = special(
    "logit", "`log(x / (1 - x))`, the inverse of `expit`.", _logit,
    lambda out, p: 1 / (p * (1 - p)), domain=(0.1, 0.9),
)
log1pmx = special(
    "log1pmx", "`log(1 + x) - x`, exact for small `x`.", logarithm.log1pmx,
    lambda out, x: -x / (1 + x), domain=(-0.8, 3.0),
)
log1mexp = special(
    "log1mexp", "`log(1 - exp(x))` for `x <= 0`: the complement of a log probability.", _log1mexp,
    lambda out, x: -ops.exp(x - out), domain=(-3.0, -0.2),
)
# fmt: on


def log_expit(x: TensorLike, /) -> Tensor:
    """`log(expit(x))`, of the same shape, exact in both tails."""
    return -softplus(-floats("log_expit", x)[0])


def xlogy(x: TensorLike, y: TensorLike, /) -> Tensor:
    """`x * log(y)`, and zero where `x` is, in the broadcast shape.

    >>> pk.special.xlogy([0.0, 2.0], [0.0, np.e])
    Tensor([0., 2.])
    """
    x, y = floats("xlogy", x, y)
    return _times_log(x, y, ops.log(y))


def xlog1py(x: TensorLike, y: TensorLike, /) -> Tensor:
    """`x * log1p(y)`, and zero where `x` is, in the broadcast shape."""
    x, y = floats("xlog1py", x, y)
    return _times_log(x, y, ops.log1p(y))


def _times_log(x: Tensor, y: Tensor, log: Tensor) -> Tensor:
    # Not a primitive, so that the logarithm of data can be taken once, outside a loop.
    return ops.where(ops.isnan(x) | ops.isnan(y), math.nan, ops.chain(x, log))

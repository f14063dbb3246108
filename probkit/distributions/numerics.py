"""Pieces of arithmetic that keep their digits, shared by the families."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from probkit.core import linalg, ops, special
from probkit.core.approximations.floats import polynomial
from probkit.core.autodiff import or_zeros, pushforward
from probkit.core.catalogue import first_argument, internal
from probkit.core.context import tolerating_failures
from probkit.core.devices import CPU
from probkit.core.ops.elementwise import FLOAT, Elementwise
from probkit.core.tensor import Tensor, TensorLike, as_tensor, is_differentiated, peek
from probkit.core.tracing import is_fixed

EULER = 0.5772156649015329
NEAR = 1 / 16
LOG_2 = math.log(2)
HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)
_FEWEST_REPEATS = 1000  # Counts, beyond the largest of them. With fewer, a table saves nothing.

Function = Callable[..., Tensor]


def with_partials(*partials: Function | None) -> Callable[[Function], Function]:
    """Give an elementwise function its partial derivatives, each a function of `(out, *args)`.

    It is for formulas whose own derivatives would cancel or be singular. The function stays
    ordinary operations on unbroadcast arguments, so work on scalars stays scalar. Saved
    graphs know it by its name, which must therefore be unique and is kept for good.
    """

    def decorate(function: Function) -> Function:
        rules = [p and (lambda out, value, *args, p=p: p(out, *args)) for p in partials]
        name, first = function.__name__.lstrip("_"), first_argument
        attach = internal(Elementwise(name, "", first, None, *rules, expand=first, register=False))

        def apply(*args: TensorLike) -> Tensor:
            tensors = ops.promote(*args, kinds=FLOAT)
            shape = ops.broadcast_shapes(*[x.shape for x in tensors])
            value = function(*ops.stop_gradient(tensors))
            return attach.bind(spread(value, shape), *tensors)

        return functools.wraps(function)(apply)

    return decorate


def spread(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`x` broadcast against `shape`."""
    shape = ops.broadcast_shapes(x.shape, shape)
    return x if x.shape == shape else ops.broadcast_to(x, shape)


def patch(mask: Tensor | None, special_case: Any, otherwise: Tensor) -> Tensor:
    """`where`, but free when the mask is known to be all false, as it is for most data.

    `special_case` is a value, or a function that gives one.
    """
    if mask is None:
        return otherwise
    if is_fixed(mask) and not peek(mask).any():
        return spread(otherwise, mask.shape)
    return ops.where(mask, special_case() if callable(special_case) else special_case, otherwise)


def slope(function: Function, x: Tensor) -> Tensor:
    """The derivative of an elementwise function."""
    (y,), (tangent,) = pushforward(lambda x: [function(x)], [x], [ops.ones_like(x)])
    return or_zeros(tangent, y)


@with_partials(lambda out, d: -d / (1 + d))
def log1pmx_near(d: Tensor) -> Tensor:
    """`log1p(d) - d` without a logarithm, for `|d| < NEAR`."""
    return d * d * polynomial(d, [(-1) ** (k + 1) / (k + 2) for k in range(12)])


def deviance(k: Tensor, gap: Tensor, log_m: Tensor) -> Tensor:
    """`k log(k / m) + m - k`, given `gap = m - k`. The terms all but cancel when `m` is near `k`.

    Densities written with it (Loader, 2000) stay exact at any size of count or shape.
    """
    d = gap * (1 / k)
    far = ops.chain(k, ops.log(k) - log_m) + gap
    return ops.where(abs(d) < NEAR, -k * log1pmx_near(d), far)


def log_ratio(k: Tensor, gap: Tensor, log_m: Tensor) -> Tensor:
    """`log(m / k)`, given `gap = m - k`."""
    d = gap * (1 / k)
    return ops.where(abs(d) < NEAR, d + log1pmx_near(d), log_m - ops.log(k))


def gammaln_rest(a: Tensor) -> Tensor:
    """`gammaln(a) - (a log a - a)`: what a deviance leaves of a gamma function."""
    return special.stirling_remainder(a) - 0.5 * ops.log(a) + HALF_LOG_TAU


def log_factorial_rest(k: Tensor) -> Tensor:
    """`log k! - (k log k - k)`. Observed counts repeat, so they are looked up in a table."""
    if k.size > _FEWEST_REPEATS and k.device == CPU and is_fixed(k) and not is_differentiated(k):
        counts = peek(k)
        few = counts.min() >= 0 and (top := counts.max()) < k.size - _FEWEST_REPEATS
        if few and (counts.round() == counts).all():
            return _log_factorial_rest(ops.arange(int(top) + 1, dtype=k.dtype))[ops.astype(k, int)]
    return _log_factorial_rest(k)


def _log_factorial_rest(k: Tensor) -> Tensor:
    return ops.where(k == 0, 0, special.stirling_remainder(k) + 0.5 * ops.log(k) + HALF_LOG_TAU)


def digamma_rest(a: Tensor) -> Tensor:
    """`digamma(a) - log a`."""
    return slope(special.stirling_remainder, a) - 0.5 / a


def log1mexp_exp(log_t: Tensor) -> Tensor:
    """`log(1 - exp(-t))`, even where `t` underflows."""
    t = ops.exp(log_t)
    return ops.where(log_t < -20, log_t - t * (0.5 - t / 24), special.log1mexp(-t))


def sum_last(x: Tensor, count: int) -> Tensor:
    """The sum over the last `count` axes."""
    return ops.sum(x, axis=tuple(range(-count, 0))) if count else x


def all_last(x: Tensor, count: int) -> Tensor:
    """Whether all is true over the last `count` axes."""
    return ops.all(x, axis=tuple(range(-count, 0))) if count else x


def append_axes(x: TensorLike, count: int) -> Tensor:
    """`x` with `count` more axes of length 1 at the end."""
    x = as_tensor(x)
    return ops.reshape(x, x.shape + (1,) * count) if count and x.shape else x


def identity(size: int, like: Tensor) -> Tensor:
    """An identity matrix with the dtype and device of `like`."""
    return ops.eye(size, dtype=like.dtype, device=like.device)


def diagonal(matrix: Tensor) -> Tensor:
    """The diagonals of a batch of square matrices."""
    return linalg.diagonal(matrix)


def diagonal_matrix(vector: Tensor) -> Tensor:
    """Matrices with these diagonals."""
    return ops.where(identity(vector.shape[-1], vector) > 0, vector[..., None], 0)


def below_diagonal(matrix: Tensor, *, strictly: bool = False) -> Tensor:
    """A mask of the lower triangle of a square matrix."""
    index = ops.arange(matrix.shape[-1], device=matrix.device)
    return index[:, None] > index if strictly else index[:, None] >= index


def log_determinant(matrix: Tensor) -> Tensor:
    """The logarithm of the size of the determinant."""
    return linalg.slogdet(matrix)[1]


def invert(matrix: Tensor) -> Tensor:
    """The inverse, or NaN."""
    with tolerating_failures():
        return linalg.inv(matrix)


def apply(matrix: Tensor, x: Tensor) -> Tensor:
    """`matrix @ x` for batches of matrices and vectors that broadcast."""
    return x @ matrix.mT if matrix.ndim == 2 else (matrix @ x[..., None])[..., 0]

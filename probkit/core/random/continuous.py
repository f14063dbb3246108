"""Uniform, normal, exponential and gamma draws, differentiable in their parameters."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.autodiff import or_zeros, pushforward
from probkit.core.dtypes import DType, float64, real_dtype
from probkit.core.ops.elementwise import FLOAT
from probkit.core.ops.shaping import as_shape
from probkit.core.random.generator import Seed
from probkit.core.random.keys import WORD, unit, words
from probkit.core.random.samplers import checked_dtype, draw, rarely, repeat, require, sampler
from probkit.core.tensor import Tensor, TensorLike, is_concrete


def _parameters(name: str, dtype: Any, *values: TensorLike) -> tuple[Any, ...]:
    """The dtype of the draws, by default the parameters' own, then the parameters in float64."""
    found = ops.promote(*values, kinds=FLOAT, name=name)
    dtype = checked_dtype(name, found[0].dtype if dtype is None else dtype, "f")
    return dtype, *[ops.astype(x, float64) for x in found]


@sampler()
def _uniform(key: Tensor, index: Tensor, *, digits: int) -> Tensor:
    """Uniform on [0, 1), cut to `digits` binary digits so that no narrower float rounds it to 1."""
    return unit(words(key, index)[0] & (WORD ^ (WORD >> digits)))


def uniform(
    shape: Any = (),
    low: TensorLike = 0,
    high: TensorLike = 1,
    *,
    dtype: Any = None,
    device: str | None = None,
    seed: Seed = None,
) -> Tensor:
    """Draws from [low, high), shaped `shape` followed by the bounds' broadcast shape.

    >>> pk.random.uniform(3, [0.0, 10.0], [1.0, 20.0], seed=0).shape
    (3, 2)
    """
    standard = (type(low), type(high)) == (int, int) and (low, high) == (0, 1)
    dtype, low, high = _parameters("uniform", dtype, low, high)
    options: dict[str, Any] = {"digits": np.finfo(dtype).nmant + 1}
    if not standard:
        width = high - low
        valid = (width >= 0) & (width < math.inf)
        require(valid, "uniform needs finite bounds with low <= high, but got {} and {}", low, high)
        options |= {"finish": _between, "extras": (low, high, ops.where(valid, width, math.nan))}
    return draw(_uniform, shape, seed=seed, device=device, dtype=dtype, **options)


def _between(u: Tensor, low: Tensor, high: Tensor, width: Tensor, *, dtype: DType) -> Tensor:
    # `abs` keeps the product from fusing with the sum, which would change the last bit.
    x = ops.astype(low + ops.abs(width * u), dtype)
    return ops.where(x >= ops.astype(high, dtype), ops.astype(low, dtype), x)  # Rounded up to it.


def _sine(x: Tensor) -> Tensor:
    """Within a quarter turn of zero, the power series needs no reduction of its argument."""
    if is_concrete(x):
        return ops.sin(x)
    first, *rest = [(-1) ** (k // 2) / math.factorial(k) for k in range(21, 0, -2)]
    square, total = x * x, ops.asarray(first)
    for coefficient in rest:
        total = total * square + coefficient
    return x * total


def _box_muller(radial: Tensor, angular: Tensor) -> Tensor:
    radius = ops.sqrt(-2 * ops.log(unit(radial, open_at_zero=True)))
    return radius * _sine(math.pi * (unit(angular, open_at_zero=True) - 0.5))


@sampler()
def _normal(key: Tensor, index: Tensor) -> Tensor:
    """A standard normal."""
    return _box_muller(*words(key, index))


def normal(
    shape: Any = (), *, dtype: Any = None, device: str | None = None, seed: Seed = None
) -> Tensor:
    """Standard normal draws of `shape`. A complex draw's two parts each have variance 1.

    >>> pk.random.normal((2, 3), dtype=pk.float32, seed=0).shape
    (2, 3)
    """
    dtype = checked_dtype("normal", float64 if dtype is None else dtype, "fc")
    if dtype.kind == "c":
        parts = normal((*as_shape(shape), 2), dtype=real_dtype(dtype), device=device, seed=seed)
        return ops.make_complex(parts[..., 0], parts[..., 1])
    return draw(_normal, shape, seed=seed, device=device, dtype=dtype)


@sampler(lambda out, key, index, mean: out / mean)
def _exponential(key: Tensor, index: Tensor, mean: Tensor) -> Tensor:
    """An exponential with this mean."""
    return ops.log(unit(words(key, index)[0], open_at_zero=True)) * -mean


def _positive(x: Tensor, name: str) -> Tensor:
    """`x`, with NaN for any traced value that is not positive and finite."""
    valid = (x > 0) & (x < math.inf)
    require(valid, name + " must be positive and finite, but is {}", x)
    return x if is_concrete(valid) else ops.where(valid, x, math.nan)


def exponential(
    shape: Any = (),
    rate: TensorLike = 1,
    *,
    dtype: Any = None,
    device: str | None = None,
    seed: Seed = None,
) -> Tensor:
    """Exponential draws with mean `1 / rate`, shaped `shape` followed by the shape of `rate`."""
    dtype, rate = _parameters("exponential", dtype, rate)
    mean = 1 / _positive(rate, "rate")
    return draw(_exponential, shape, mean, seed=seed, device=device, dtype=dtype)


def _log_gamma_slope(log_x: Tensor, a: Tensor) -> Tensor:
    """How the log of a draw moves with the concentration, its cumulative probability held fixed."""
    from probkit.core import special

    tiny = log_x < -40  # Here the probability is x**a / gamma(a + 1), to rounding.
    point = ops.broadcast_arrays(a, ops.exp(ops.where(tiny, -1, log_x)))

    def partial(*tangents: Tensor | None) -> Tensor:
        (p,), (slope,) = pushforward(lambda a, x: [special.gammainc(a, x)], point, tangents)
        return or_zeros(slope, p)

    implicit = -partial(ops.ones_like(point[0]), None) / partial(None, point[1])
    return ops.where(tiny, (special.digamma(a + 1) - log_x) / a, implicit)


def _gamma_slope(out: Tensor, key: Tensor, index: Tensor, a: Tensor, *, log: bool) -> Tensor:
    if log:
        return _log_gamma_slope(out, a)
    return ops.chain(out, _log_gamma_slope(ops.log(out), a))


@sampler(_gamma_slope)
def _gamma(key: Tensor, index: Tensor, a: Tensor, *, log: bool) -> Tensor:
    """A gamma of unit rate, or its logarithm, by Marsaglia and Tsang's method (2000)."""

    def attempt(trial: Tensor, _: Tensor, __: Tensor, *given: Tensor) -> tuple[Tensor, ...]:
        key, index, d, c, small = given
        first, second = words(key, index, trial)  # 48 bits for each logarithm, 32 for the angle.
        z = _box_muller(first, (first << 48) | ((second & 0xFFFF) << 32))
        t, u = c * z, unit(second, open_at_zero=True)
        # A bound on the remainder of log1p's series settles nearly every case without logarithms.
        sure = (1 - u) * ops.minimum(1 + t, 1) > 0.75 * d * ops.square(t * t)

        def margin() -> Tensor:
            return ops.log(u) - 0.5 * z * z - d * (3 * ops.log1p(t) - t * (3 + t * (3 + t)))

        found = rarely(small | ~sure, margin, ops.asarray(-1.0))
        return (found < 0) | (d != d), 1 + t, found

    small = a < 1
    d = ops.where(small, a + 2 / 3, a - 1 / 3)
    zero = ops.zeros(())
    root, margin = repeat(attempt, [zero, zero], [key, index, d, 1 / (3 * ops.sqrt(d)), small])
    x = d * root * root * root
    # Gamma(a) is Gamma(a + 1) * U**(1 / a). Once accepted, the margin is such an independent log U.
    if log:
        return ops.log(x) + ops.where(small, margin / a, 0)
    return rarely(small, lambda: x * ops.exp(margin / a), x)


def _over_rate(x: Tensor, rate: Tensor, *, dtype: DType) -> Tensor:
    return ops.maximum(ops.astype(x / rate, dtype), float(np.finfo(dtype).tiny))


def _less_log_rate(x: Tensor, rate: Tensor, *, dtype: DType) -> Tensor:
    return ops.astype(x - ops.log(rate), dtype)


def _draw_gamma(
    shape: Any, concentration: TensorLike, rate: TensorLike, dtype: Any, log: bool, **options: Any
) -> Tensor:
    dtype, a, rate = _parameters("gamma", dtype, concentration, rate)
    a, rate = _positive(a, "concentration"), _positive(rate, "rate")
    finish = _less_log_rate if log else _over_rate
    return draw(_gamma, shape, a, dtype=dtype, finish=finish, extras=(rate,), log=log, **options)


def gamma(
    shape: Any,
    concentration: TensorLike,
    rate: TensorLike = 1,
    *,
    dtype: Any = None,
    device: str | None = None,
    seed: Seed = None,
) -> Tensor:
    """Gamma draws, shaped `shape` followed by the parameters' broadcast shape.

    They are differentiable in both parameters. A draw too small for the dtype is raised to its
    smallest normal number; `log_gamma` keeps such draws exactly.

    >>> pk.random.gamma(5, [1.0, 2.0, 3.0], seed=0).shape
    (5, 3)
    """
    return _draw_gamma(shape, concentration, rate, dtype, False, seed=seed, device=device)


def log_gamma(
    shape: Any,
    concentration: TensorLike,
    rate: TensorLike = 1,
    *,
    dtype: Any = None,
    device: str | None = None,
    seed: Seed = None,
) -> Tensor:
    """The logarithms of `gamma`'s draws, in the same shape. No concentration makes them underflow.

    >>> bool(pk.random.log_gamma((), 1e-6, seed=0) < -1000)
    True
    """
    return _draw_gamma(shape, concentration, rate, dtype, True, seed=seed, device=device)

"""Draws of whole numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.dtypes import DType, bool_, float64, int64, uint64
from probkit.core.ops.elementwise import FLOAT
from probkit.core.ops.shaping import as_shape
from probkit.core.random.continuous import uniform
from probkit.core.random.generator import Seed
from probkit.core.random.keys import WORD, unit, words
from probkit.core.random.samplers import checked_dtype, draw, repeat, require, sampler
from probkit.core.tensor import Tensor, TensorLike, as_tensor

_SMALL_MEAN = 10  # Below this, counts come from inversion; from here on, from rejection.
_LARGEST_COUNT = 2.0**62


@sampler(None, result=uint64)
def _below(key: Tensor, index: Tensor, n: Tensor) -> Tensor:
    """Uniform on 0, ..., n - 1, where 0 stands for 2**64."""

    def attempt(trial: Tensor, _: Tensor, key: Tensor, index: Tensor, n: Tensor) -> Any:
        bits = words(key, index, trial)[0]
        rest = ops.where(n == 0, bits, bits % ops.maximum(n, 1))
        return bits - rest <= ~(n - 1), rest  # The last, incomplete run of n would be a bias.

    return repeat(attempt, [ops.zeros((), dtype=uint64)], [key, index, n])[0]


def _after(offset: Tensor, start: Tensor, *, dtype: DType) -> Tensor:
    return ops.astype(start + offset, dtype)


def _bound(value: TensorLike, name: str, dtype: DType, offset: int) -> Tensor:
    """`value + offset` in `dtype`, which must hold it."""
    limits = np.iinfo(dtype)
    message = f"{name} is {{}}, which is out of range for {dtype}; ask for a wider dtype"
    if isinstance(value, int):
        if not limits.min <= value + offset <= limits.max:
            raise ValueError(message.format(value))
        return ops.asarray(value + offset, dtype)
    x = as_tensor(value)
    if x.dtype.kind not in "iu":
        raise TypeError(f"integers needs whole bounds, but {name} is {x.dtype}; use astype")
    own = np.iinfo(x.dtype)
    fits = (x >= max(limits.min - offset, own.min)) & (x <= min(limits.max - offset, own.max))
    require(fits, message, x, dtype=dtype)
    return ops.astype(ops.astype(x, uint64) + (offset & WORD), dtype)


def integers(
    shape: Any = (),
    low: TensorLike = None,
    high: TensorLike = None,
    *,
    dtype: Any = None,
    device: str | None = None,
    seed: Seed = None,
) -> Tensor:
    """Equally likely integers in [low, high), shaped `shape` followed by the bounds' shape.

    Given one bound, they lie in [0, bound). The default dtype is int64.

    >>> pk.random.integers(4, 1, 2, seed=0)
    Tensor([1, 1, 1, 1])
    """
    if high is None:
        low, high = None, low
    if high is None:
        raise TypeError("integers needs a bound: call integers(shape, low, high)")
    dtype = checked_dtype("integers", int64 if dtype is None else dtype, "iu")
    first, last = (
        _bound(0 if low is None else low, "low", dtype, 0),
        _bound(high, "high", dtype, -1),
    )
    message = "integers needs low < high, but was asked for values from {} to {} inclusive"
    require(first <= last, message, first, last, dtype=dtype)
    start = ops.astype(first, uint64)
    count = ops.astype(last, uint64) - start + 1
    return draw(
        _below, shape, count, seed=seed, device=device, dtype=dtype, finish=_after, extras=(start,)
    )


def _real(name: str, value: TensorLike) -> Tensor:
    return ops.astype(
        ops.promote(ops.stop_gradient(as_tensor(value)), kinds=FLOAT, name=name)[0], float64
    )


def _probability(probs: TensorLike, dtype: DType) -> Tensor:
    p = _real("probs", probs)
    valid = (p >= 0) & (p <= 1)
    require(valid, "probs must lie in [0, 1], but is {}", p, dtype=dtype)
    return ops.where(valid, p, math.nan)


def _as_counts(x: Tensor, dtype: DType) -> Tensor:
    if dtype.kind != "f" and dtype.itemsize < 8:
        message = f"the draw {{}} is too large for {dtype}; ask for a wider dtype"
        require(x <= np.iinfo(dtype).max, message, x, dtype=dtype)
    return ops.astype(x, dtype)


def bernoulli(
    shape: Any = (),
    probs: TensorLike = 0.5,
    *,
    dtype: Any = None,
    device: str | None = None,
    seed: Seed = None,
) -> Tensor:
    """True with probability `probs`, shaped `shape` followed by the shape of `probs`."""
    dtype = checked_dtype("bernoulli", bool_ if dtype is None else dtype, "biuf")
    p = _probability(probs, dtype)
    u = uniform((*as_shape(shape), *p.shape), device=device or p.device, seed=seed)
    x = ops.astype(u < p, dtype)
    return ops.where(p == p, x, math.nan) if dtype.kind == "f" else x


def _invert(u: Tensor, zero: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The quantile `u` of counts with P(0) = `zero` and P(k) = P(k - 1) * (a + b / k)."""

    def step(_: Tensor, k: Tensor, rest: Tensor, mass: Tensor, a: Tensor, b: Tensor) -> Any:
        following = mass * (a + b / (k + 1))
        more = (rest >= mass) & (following > 1e-20)  # Rounding may leave `u` beyond the total.
        return ~more, ops.where(more, k + 1, k), rest - mass, following

    return repeat(step, [ops.zeros(()), u, zero], [a, b])[0]


def _log_poisson(k: Tensor, mean: Tensor) -> Tensor:
    """The Poisson log probability, with Stirling's terms cancelled by hand for large means."""
    m = k + 9  # Stirling's series is accurate from here, and 8 factors lead back to k!.
    pairs = (k + 1) * (k + 8)
    factors = pairs * (pairs + 6) * (pairs + 10) * (pairs + 12)
    r = 1 / (m * m)
    series = (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r / 1188)))) / m
    gap, m4 = m - mean, (m * m) * (m * m)
    rest = ops.log(factors / (m4 * m4) / ops.sqrt(2 * math.pi * m))
    return gap - k * ops.log1p(gap / mean) + rest - series


def _hat(key: Tensor, index: Tensor, trial: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Hörmann's transformed rejection (1993): a centred proposal, and a height under its hat."""
    u, v = (unit(bits, open_at_zero=True) for bits in words(key, index, trial + 1))
    edge = 0.5 - ops.abs(u - 0.5)
    return (2 * a / edge + b) * (u - 0.5), v / (a / (edge * edge) + b)


@sampler(None)
def _poisson(key: Tensor, index: Tensor, rate: Tensor) -> Tensor:
    """A Poisson count."""

    def attempt(trial: Tensor, _: Tensor, key: Tensor, index: Tensor, rate: Tensor) -> Any:
        b = 0.931 + 2.53 * ops.sqrt(rate)
        offset, height = _hat(key, index, trial, 0.02483 * b - 0.059, b)
        k = ops.floor(offset + 0.43 + rate)
        under = ops.log(height * (1.1239 + 1.1328 / (b - 3.4))) <= _log_poisson(k, rate)
        return ((k >= 0) & under) | ~(rate >= _SMALL_MEAN), k

    small = rate < _SMALL_MEAN
    mean = ops.where(small, rate, 0)
    few = _invert(unit(words(key, index)[0]), ops.exp(-mean), ops.zeros(()), mean)
    return ops.where(small, few, repeat(attempt, [ops.zeros(())], [key, index, rate])[0])


class RateError(ValueError):
    """No count can be drawn at a Poisson's rate."""


def poisson(
    shape: Any, rate: TensorLike, *, dtype: Any = None, device: str | None = None, seed: Seed = None
) -> Tensor:
    """Poisson counts, shaped `shape` followed by the shape of `rate`. int64 by default."""
    dtype = checked_dtype("poisson", int64 if dtype is None else dtype, "iuf")
    rate = _real("rate", rate)
    valid = (rate >= 0) & (rate <= _LARGEST_COUNT)
    message = "rate must lie between 0 and 2**62, but is {}"
    require(valid, message, rate, dtype=dtype, error=RateError)
    rate = ops.where(valid, rate, math.nan)
    return _as_counts(draw(_poisson, shape, rate, seed=seed, device=device), dtype)


@sampler(None, None)
def _binomial(key: Tensor, index: Tensor, n: Tensor, probs: Tensor) -> Tensor:
    """A binomial count."""

    def log_mass(k: Tensor, n: Tensor, p: Tensor) -> Tensor:
        """Up to a constant: two Poisson counts are binomial given their sum."""
        return _log_poisson(k, n * p) + _log_poisson(n - k, n - n * p)

    def attempt(trial: Tensor, _: Tensor, key: Tensor, index: Tensor, *given: Tensor) -> Any:
        n, p, peak = given
        spread = ops.sqrt(n * p * (1 - p))
        b = 1.15 + 2.53 * spread
        offset, height = _hat(key, index, trial, 0.0248 * b + 0.01 * p - 0.0873, b)
        k = ops.floor(offset + 0.5 + n * p)
        under = ops.log(height * (2.83 + 5.1 / b) * spread) <= log_mass(k, n, p) - peak
        return ((k >= 0) & (k <= n) & under) | ~(n * p >= _SMALL_MEAN), k

    p = ops.minimum(probs, 1 - probs)
    small = n * p < _SMALL_MEAN
    trials, odds = ops.where(small, n, 0), p / (1 - p)
    zero = ops.exp(trials * ops.log1p(-p))
    few = ops.minimum(_invert(unit(words(key, index)[0]), zero, -odds, (trials + 1) * odds), n)
    peak = log_mass(ops.floor((n + 1) * p), n, p)
    k = ops.where(small, few, repeat(attempt, [ops.zeros(())], [key, index, n, p, peak])[0])
    return ops.where(probs > 0.5, n - k, k)


def binomial(
    shape: Any,
    total_count: TensorLike,
    probs: TensorLike,
    *,
    dtype: Any = None,
    device: str | None = None,
    seed: Seed = None,
) -> Tensor:
    """Binomial counts, shaped `shape` followed by the parameters' shape. int64 by default."""
    dtype = checked_dtype("binomial", int64 if dtype is None else dtype, "iuf")
    n, p = _real("total_count", total_count), _probability(probs, dtype)
    valid = (n >= 0) & (n <= _LARGEST_COUNT) & (n == ops.floor(n))
    require(valid, "total_count must be a whole number from 0 to 2**62, but is {}", n, dtype=dtype)
    n = ops.where(valid, n, math.nan)
    return _as_counts(draw(_binomial, shape, n, p, seed=seed, device=device), dtype)

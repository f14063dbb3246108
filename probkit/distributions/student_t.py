"""Student's t distribution, and its special case, Cauchy's."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Unpack

import numpy as np

from probkit.core import ops, random, special
from probkit.core.approximations.floats import polynomial
from probkit.core.catalogue import internal
from probkit.core.control import cond
from probkit.core.control.pointwise import pointwise
from probkit.core.dtypes import Shape, float64
from probkit.core.ops.arithmetic import overwrite
from probkit.core.random import Seed
from probkit.core.tensor import Tensor, TensorLike, wrap
from probkit.distributions.distribution import Distribution, Options
from probkit.distributions.location_scale import LocationScale, Normal
from probkit.distributions.numerics import (
    HALF_LOG_TAU,
    LOG_2,
    NEAR,
    append_axes,
    log1pmx_near,
    patch,
    slope,
    with_partials,
)
from probkit.distributions.quantiles import Level
from probkit.distributions.supports import positive, positive_or_infinite, real
from probkit.distributions.univariate import Univariate


def finite_df(df: Tensor) -> Tensor:
    """`df`, with infinity replaced by a number that no formula can tell from it."""
    return ops.clip(df, max=1e100 if df.dtype == float64 else 1e22)


def _square(t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`log1p(t**2)`, `t / (1 + t**2)` and `t**2 / (1 + t**2)`, from one logarithm and one division.

    Where 1 is lost beside `t`, `|t|` stands in for its square, which might overflow.
    """
    huge = abs(t) > 4 / float(np.finfo(t.dtype).eps)
    factor = ops.where(huge, ops.copysign(1, ops.stop_gradient(t)), t)
    square = factor * t
    log, shrink = ops.log1p(square), 1 / (1 + square)
    return ops.where(huge, log + log, log), factor * shrink, square * shrink


@with_partials(lambda out, t: 2 * _square(t)[1])
def log1p_square(t: Tensor) -> Tensor:
    """`log(1 + t**2)`, without overflow."""
    return _square(t)[0]


def _cancels(share: Tensor, df: Tensor) -> Tensor:
    """Whether `share - log` has lost digits that matter beside the next term, `share / df`."""
    return (df > (1e4 if df.dtype == float64 else 100)) & (share < NEAR)


def _gap_of_scalars(log: Tensor, share: Tensor, df: Tensor) -> Tensor:
    return cond(_cancels(share, df), lambda: log1pmx_near(-share), lambda: share - log)


def _gap_of_arrays(*arrays: Any) -> Any:
    log, share, df = map(wrap, arrays)
    return patch(_cancels(share, df), lambda: log1pmx_near(-share), share - log)._data


# A primitive, so that compiled code skips the series unless it is needed.
_gap = internal(
    pointwise(
        "student_t_gap",
        "`share - log`, where `share = 1 - exp(-log)`.",
        _gap_of_scalars,
        lambda out, log, share, df: -share,
        None,
        None,
        evaluate=_gap_of_arrays,
        register=False,
    )
)


def df_slope(log: Tensor, share: Tensor, df: Tensor, size: TensorLike = 1) -> Tensor:
    """The derivative in `df` of `-(df + size) / 2 * log1p(u)`, where `u` varies as `1 / df`.

    `log` is `log1p(u)` and `share` is `u / (1 + u)`. They all but cancel when `df` is large.
    """
    return 0.5 * _gap(log, share, df) + share * (0.5 * size / df)


def _unit(scale: Tensor, df: Tensor) -> Tensor:
    return 1 / (scale * ops.sqrt(df))


def _parts(gap: Tensor, scale: Tensor, df: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _square(gap * _unit(scale, df))


@with_partials(
    lambda out, gap, scale, df: _parts(gap, scale, df)[1] * (-(df + 1) * _unit(scale, df)),
    lambda out, gap, scale, df: _parts(gap, scale, df)[2] * ((df + 1) / scale),
    lambda out, gap, scale, df: df_slope(*_parts(gap, scale, df)[::2], df),
)
def _student_t_kernel(gap: Tensor, scale: Tensor, df: Tensor) -> Tensor:
    return _parts(gap, scale, df)[0] * (-0.5 * (df + 1))


def log_peak(df: Tensor, size: int = 1) -> Tensor:
    """The log density at the centre of a standard t in `size` dimensions."""
    excess = special.log_rising_excess(ops.astype(df, float64) / 2, size / 2)
    return ops.astype(excess - size * HALF_LOG_TAU, df.dtype)


def log_density(gap: Tensor, scale: TensorLike, df: Tensor) -> Tensor:
    """The log density at `gap` from the centre."""
    df = finite_df(df)
    return _student_t_kernel(gap, scale, df) + (log_peak(df) - ops.log(ops.astype(scale, df.dtype)))


def log_masses(t: Tensor, df: Tensor) -> tuple[Tensor, Tensor]:
    """The log probabilities that a standard t is smaller in size than `t >= 0`, and larger."""
    df = finite_df(df)
    near, far, large = _is_central(t, df), t * t > 1e20 * df, df > 1e4
    normal = patch(large, lambda: t * t < 0.01 * df, large)
    # Where the incomplete beta function is not wanted, it gets arguments on which it is quick.
    square, n = ops.where(near | far | normal, 1, t * t), patch(normal, 2, df)
    x, y = n / (n + square), square / (n + square)
    inner, outer = special.log_betainc(0.5, n / 2, y, x), special.log_betainc(n / 2, 0.5, x, y)
    power_law = log_peak(df) + LOG_2 + 0.5 * (df - 1) * ops.log(df) - df * ops.log(t)
    outer = ops.where(far, power_law, outer)
    outer = patch(normal, lambda: LOG_2 + special.log_ndtr(-_as_normal(t, df)), outer)
    central = log_density(t, 1.0, df) + LOG_2 + ops.log(t * _central_series(t, df))
    return (
        ops.where(near, central, ops.where(far | normal, special.log1mexp(outer), inner)),
        ops.where(near, special.log1mexp(central), outer),
    )


def _as_normal(t: Tensor, df: Tensor) -> Tensor:
    """The normal deviate with the tail of `t`, for a large `df` (Hill, 1970).

    Unlike the incomplete beta function's, its derivative in `df` does not cancel.
    """
    ratio = (1 - 0.5 / df) * polynomial(t * t / df, [(-1) ** k / (k + 1) for k in range(8)])
    y, r = t * t * ratio, 1 / (48 * (df - 0.5) ** 2)
    rest = polynomial(y, [85.5, 24, 3.3, 0.4]) * r / (1 + (0.8 * y * y + 100) * r)
    return t * ops.sqrt(ratio) * (1 + (y + 3 - rest) * r)


def _is_central(t: Tensor, df: Tensor) -> Tensor:
    return t * t * (1 + 1 / df) < 1e-3


def _central_series(t: Tensor, df: Tensor) -> Tensor:
    """The mass between 0 and a small `t`, over `t` times the density there.

    The incomplete beta function is not smooth at `t = 0`, though the cdf is.
    """
    square, total = t * t, ops.ones_like(t)
    for k in (4, 3, 2, 1, 0):
        total = 1 + total * square * (1 + (1 + 2 * k - square) / (df + square)) / (3 + 2 * k)
    return total


def log_cdf(t: Tensor, df: Tensor) -> Tensor:
    """The log cdf of a standard t."""
    log_tail = log_masses(ops.where(t < 0, -t, t), df)[1] - LOG_2
    outer = ops.where(t < 0, log_tail, ops.log1p(-ops.exp(log_tail)))
    df = finite_df(df)
    central = ops.log(0.5 + t * ops.exp(log_density(t, 1.0, df)) * _central_series(t, df))
    return ops.where(_is_central(t, df), central, outer)


def tail_guess(log_tail: Tensor, df: Tensor) -> Tensor:
    """Roughly the size that a standard t exceeds, on one side, with this log probability."""
    df, z = finite_df(df), special.ndtri_exp(log_tail)
    light = ops.sqrt(df * ops.expm1(z * z * (df + 0.25) / (df * df)))
    heavy = ops.sqrt(df) * ops.exp((log_peak(df) - 0.5 * ops.log(df) - log_tail) / df)
    return ops.minimum(light, heavy)


def draw(d: Distribution, z: Tensor, shape: Shape, seed: random.Generator) -> Tensor:
    """Standard t draws for `d`, from its standard normal draws `z`, and of their shape."""
    half, ndims = d._batched(finite_df(d.df) / 2), len(d.event_shape)
    factor = ops.exp(0.5 * (ops.log(half) - random.log_gamma(shape, half, seed=seed)))
    # A tiny df gives draws beyond the range of floats. Keep them where the density is finite.
    largest = float(np.finfo(d._precision).max) / 1e4 * ops.sqrt(ops.clip(half, max=1))
    return z * append_axes(ops.clip(factor, max=ops.stop_gradient(largest)), ndims)


def entropy(df: Tensor, size: int = 1) -> Tensor:
    """The entropy of a standard t in `size` dimensions."""
    df = finite_df(df)
    digammas = slope(lambda df: log_peak(df, size), df) + 0.5 * size / df
    return (df + size) * digammas - log_peak(df, size)


def information_root(df: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A root of the information on a unit scale and `df`: [scale, df] is [a, b] and [0, c]."""
    df = finite_df(df)
    # The trigamma functions cancel to order 1 / df**4, so a series takes over.
    r = 1 / df
    series = r**5 * polynomial(r * r, [-1 / 2, 3 / 2, -17 / 2, 155 / 2, -2073 / 2, 38227 / 2])
    large = series + r**3 * (7 * df + 3) / (2 * (df + 1) * (df + 3))
    trigammas = special.polygamma(1, df / 2) - special.polygamma(1, (df + 1) / 2)
    small = trigammas / 4 - (df + 5) / (2 * df * (df + 1) * (df + 3))
    a = ops.sqrt(2 * df / (df + 3))
    b = -2 / ((df + 1) * (df + 3) * a)
    return a, b, ops.sqrt(ops.where(df > 40, large, small) - b * b)


def log_angle(z: Tensor) -> Tensor:
    """`log(atan(1 / z))` for `z >= 0`, with derivatives that do not underflow."""
    return patch(z > 1e20, lambda: -ops.log(z), ops.log(ops.atan2(1, z)))


class StudentT(Univariate):
    """Student's t distribution with `df` degrees of freedom, shifted by `loc` and scaled.

    `df` may be infinite, which gives the normal. The mean is undefined for `df <= 1`. The variance
    is infinite for `1 < df <= 2`, and undefined below.

    >>> round(float(pk.distributions.StudentT(3).log_cdf(-2e9)), 9)
    -64.151515613
    """

    constraints: ClassVar = {"df": positive_or_infinite, "loc": real, "scale": positive}
    support = real
    df: Tensor
    loc: Tensor
    scale: Tensor

    _single_precision = ("log_prob",)

    def __init__(
        self,
        df: TensorLike,
        loc: TensorLike = 0.0,
        scale: TensorLike = 1.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__({"df": df, "loc": loc, "scale": scale}, **options)

    def _log_prob(self, x: Tensor) -> Tensor:
        return log_density(x - self.loc, self.scale, self.df)

    def _log_cdf(self, x: Tensor) -> Tensor:
        return log_cdf((x - self.loc) / self.scale, self.df)

    def _log_sf(self, x: Tensor) -> Tensor:
        return log_cdf((self.loc - x) / self.scale, self.df)

    def _quantile(self, level: Level) -> Tensor:
        standard = self._replace(loc=ops.zeros(()), scale=ops.ones(()))
        t = Univariate._quantile(standard, level)
        return self.loc + self.scale * overwrite(t, ops.where(level.p == level.q, 0, t))

    def _guess(self, level: Level) -> Tensor:
        size = tail_guess(level.log_tail, self.df)
        return ops.where(level.upper, size, -size)

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        z = self._noise(random.normal, shape, seed)
        return self.loc + self.scale * draw(self, z, shape, seed)

    def _mean(self) -> Tensor:
        return self._defined(self.df > 1, self.loc, "mean is undefined for df <= 1")

    def _balanced(self) -> Distribution:
        return self._replace(df=ops.full_like(self.df, math.inf))

    def _mode(self) -> Tensor:
        return self.loc

    def _spread(self, value: Tensor) -> Tensor:
        value = ops.where(self.df > 2, value, math.inf)
        return self._defined(self.df > 1, value, "variance is undefined for df <= 1")

    def _variance(self) -> Tensor:
        return self._spread(self.scale**2 * (1 + 2 / (self.df - 2)))

    def _stddev(self) -> Tensor:
        return self._spread(self.scale * ops.sqrt(1 + 2 / (self.df - 2)))

    def _entropy(self) -> Tensor:
        return entropy(self.df) + ops.log(self.scale)

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        a, b, c = information_root(self.df)
        loc = ops.sqrt(1 - 2 / (self.df + 3)) / self.scale
        return {"df": [0, b, c], "loc": [loc, 0, 0], "scale": [0, a / self.scale, 0]}


class Cauchy(LocationScale):
    """Cauchy's distribution, with median `loc` and quartiles `scale` away. It has no mean."""

    _standard_entropy = math.log(4 * math.pi)
    _standard_information = (0.5, 0.5)

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        return -math.log(math.pi) - log1p_square(z)

    def _standard_log_cdf(self, z: Tensor) -> Tensor:
        below = log_angle(-z) - math.log(math.pi)
        return ops.where(z < 0, below, ops.log1p(-ops.atan2(1, z) / math.pi))

    def _standard_quantile(self, level: Level) -> Tensor:
        far = ops.where(level.upper, 1, -1) / ops.tan(math.pi * ops.minimum(level.p, level.q))
        return ops.where(abs(level.p - 0.5) < 0.25, ops.tan(math.pi * (level.p - 0.5)), far)

    def _mean(self) -> Tensor:
        return self._defined(False, self.loc, "mean is undefined")

    def _balanced(self) -> Distribution:
        return Normal(self.loc, self.scale, validate_args=False)

    def _stddev(self) -> Tensor:
        return self._defined(False, self.scale, "variance is undefined")

"""The sizes of draws from distributions that are symmetric about zero."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Unpack

from probkit.core import ops, random, special
from probkit.core.dtypes import Shape
from probkit.core.random import Seed
from probkit.core.tensor import Tensor, TensorLike
from probkit.distributions import student_t
from probkit.distributions.distribution import Options
from probkit.distributions.numerics import HALF_LOG_TAU, LOG_2
from probkit.distributions.quantiles import Level
from probkit.distributions.supports import nonnegative, positive, positive_or_infinite
from probkit.distributions.univariate import Univariate


class _Half(Univariate):
    """A density that falls from its mode at zero."""

    constraints: ClassVar = {"scale": positive}
    support = nonnegative
    scale: Tensor

    _single_precision = ("log_prob",)

    def _mode(self) -> Tensor:
        return ops.zeros_like(self.scale)


class HalfNormal(_Half):
    """The size of a normal draw with mean 0 and standard deviation `scale`."""

    def __init__(self, scale: TensorLike = 1.0, **options: Unpack[Options]) -> None:
        super().__init__({"scale": scale}, **options)

    def _argument(self, x: Tensor) -> Tensor:
        return x * (math.sqrt(0.5) / self.scale)

    def _log_prob(self, x: Tensor) -> Tensor:
        return (LOG_2 - HALF_LOG_TAU - ops.log(self.scale)) - self._argument(x) ** 2

    def _log_cdf(self, x: Tensor) -> Tensor:
        z = self._argument(x)
        return ops.where(z < 0.5, ops.log(special.erf(z)), ops.log1p(-special.erfc(z)))

    def _log_sf(self, x: Tensor) -> Tensor:
        z = self._argument(x)
        far = LOG_2 + special.log_ndtr(-x / self.scale)
        return ops.where(z < 0.5, ops.log1p(-special.erf(z)), far)

    def _quantile(self, level: Level) -> Tensor:
        far, near = -special.ndtri_exp(level.log_q - LOG_2), math.sqrt(2) * special.erfinv(level.p)
        return self.scale * ops.where(level.upper, far, near)

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        return self.scale * abs(self._noise(random.normal, shape, seed))

    def _mean(self) -> Tensor:
        return self.scale * math.sqrt(2 / math.pi)

    def _variance(self) -> Tensor:
        return self.scale**2 * (1 - 2 / math.pi)

    def _entropy(self) -> Tensor:
        return ops.log(self.scale) + (HALF_LOG_TAU + 0.5 - LOG_2)

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        return {"scale": [math.sqrt(2) / self.scale]}


class HalfCauchy(_Half):
    """The size of a Cauchy draw about 0. Its median is `scale`, and its mean is infinite."""

    def __init__(self, scale: TensorLike = 1.0, **options: Unpack[Options]) -> None:
        super().__init__({"scale": scale}, **options)

    def _log_prob(self, x: Tensor) -> Tensor:
        kernel = student_t.log1p_square(x * (1 / self.scale))
        return (math.log(2 / math.pi) - ops.log(self.scale)) - kernel

    def _cdf(self, x: Tensor) -> Tensor:
        return ops.atan2(x, self.scale) * (2 / math.pi)

    def _sf(self, x: Tensor) -> Tensor:
        return ops.atan2(self.scale, x) * (2 / math.pi)

    def _log_cdf(self, x: Tensor) -> Tensor:
        return ops.where(x < self.scale, ops.log(self._cdf(x)), ops.log1p(-self._sf(x)))

    def _log_sf(self, x: Tensor) -> Tensor:
        far = student_t.log_angle(x / self.scale) + math.log(2 / math.pi)
        return ops.where(x < self.scale, ops.log1p(-self._cdf(x)), far)

    def _quantile(self, level: Level) -> Tensor:
        ratio = ops.tan(math.pi / 2 * ops.where(level.upper, level.q, level.p))
        return self.scale * ops.where(level.upper, 1 / ratio, ratio)

    def _mean(self) -> Tensor:
        return ops.full_like(self.scale, math.inf)

    def _variance(self) -> Tensor:
        return self._defined(False, self.scale, "variance is undefined")

    def _entropy(self) -> Tensor:
        return ops.log(self.scale) + math.log(2 * math.pi)

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        return {"scale": [math.sqrt(0.5) / self.scale]}


class HalfStudentT(_Half):
    """The size of a draw from `StudentT(df, 0, scale)`.

    The mean is infinite for `df <= 1`. The variance is infinite up to 2, and undefined where the
    mean is infinite.
    """

    constraints: ClassVar = {"df": positive_or_infinite, "scale": positive}
    df: Tensor

    def __init__(self, df: TensorLike, scale: TensorLike = 1.0, **options: Unpack[Options]) -> None:
        super().__init__({"df": df, "scale": scale}, **options)

    def _log_prob(self, x: Tensor) -> Tensor:
        return student_t.log_density(x, self.scale, self.df) + LOG_2

    def _log_cdf(self, x: Tensor) -> Tensor:
        return student_t.log_masses(x / self.scale, self.df)[0]

    def _log_sf(self, x: Tensor) -> Tensor:
        return student_t.log_masses(x / self.scale, self.df)[1]

    def _guess(self, level: Level) -> Tensor:
        far = student_t.tail_guess(level.log_q - LOG_2, self.df)
        return self.scale * ops.maximum(far, level.p)

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        z = abs(self._noise(random.normal, shape, seed))
        return self.scale * student_t.draw(self, z, shape, seed)

    def _standard_mean(self) -> Tensor:
        df = student_t.finite_df(self.df)
        return 2 * df / (df - 1) * ops.exp(student_t.log_peak(df))

    def _mean(self) -> Tensor:
        return ops.where(self.df > 1, self.scale * self._standard_mean(), math.inf)

    def _variance(self) -> Tensor:
        value = self.scale**2 * (1 + 2 / (self.df - 2) - self._standard_mean() ** 2)
        value = ops.where(self.df > 2, value, math.inf)
        return self._defined(self.df > 1, value, "variance is undefined for df <= 1")

    def _entropy(self) -> Tensor:
        return student_t.entropy(self.df) + ops.log(self.scale) - LOG_2

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        a, b, c = student_t.information_root(self.df)
        return {"df": [b, c], "scale": [a / self.scale, 0]}

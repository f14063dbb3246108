"""Families that shift and stretch one standard shape."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Unpack

from probkit.core import ops, random, special
from probkit.core.dtypes import Shape
from probkit.core.random import Seed
from probkit.core.tensor import Tensor, TensorLike
from probkit.distributions.distribution import Options
from probkit.distributions.numerics import EULER, HALF_LOG_TAU, LOG_2, log1mexp_exp
from probkit.distributions.quantiles import Level
from probkit.distributions.supports import positive, real
from probkit.distributions.univariate import Univariate


class LocationScale(Univariate):
    """The law of `loc + scale * z`. A subclass describes `z`, by default as symmetric about 0."""

    constraints: ClassVar = {"loc": real, "scale": positive}
    support = real
    loc: Tensor
    scale: Tensor

    _single_precision = ("log_prob", "fisher_sqrt")
    _standard_stddev: ClassVar[float]
    _standard_entropy: ClassVar[float]
    _standard_information: ClassVar[tuple[float, float]]  # For loc, and for scale.

    def __init__(
        self, loc: TensorLike = 0.0, scale: TensorLike = 1.0, **options: Unpack[Options]
    ) -> None:
        super().__init__({"loc": loc, "scale": scale}, **options)

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def _standard_log_cdf(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def _standard_quantile(self, level: Level) -> Tensor:
        raise NotImplementedError

    def _standardise(self, x: Tensor) -> Tensor:
        return (x - self.loc) / self.scale

    def _log_prob(self, x: Tensor) -> Tensor:
        return self._standard_log_prob((x - self.loc) * (1 / self.scale)) - ops.log(self.scale)

    def _log_cdf(self, x: Tensor) -> Tensor:
        return self._standard_log_cdf(self._standardise(x))

    def _log_sf(self, x: Tensor) -> Tensor:
        return self._standard_log_cdf(-self._standardise(x))

    def _quantile(self, level: Level) -> Tensor:
        return self.loc + self.scale * self._standard_quantile(level)

    def _mean(self) -> Tensor:
        return self.loc

    def _mode(self) -> Tensor:
        return self.loc

    def _stddev(self) -> Tensor:
        return self.scale * self._standard_stddev

    def _variance(self) -> Tensor:
        return self._stddev() ** 2

    def _entropy(self) -> Tensor:
        return ops.log(self.scale) + self._standard_entropy

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        loc, scale = (math.sqrt(x) / self.scale for x in self._standard_information)
        return {"loc": [loc, 0], "scale": [0, scale]}


class Normal(LocationScale):
    """The normal distribution, with mean `loc` and standard deviation `scale`.

    >>> round(float(pk.distributions.Normal().log_cdf(-11.0)), 9)
    -63.824934094
    """

    _standard_stddev = 1.0
    _standard_entropy = HALF_LOG_TAU + 0.5
    _standard_information = (1.0, 2.0)

    def _log_prob(self, x: Tensor) -> Tensor:
        z = (x - self.loc) * (math.sqrt(0.5) / self.scale)
        return (-HALF_LOG_TAU - ops.log(self.scale)) - z * z

    def _standard_log_cdf(self, z: Tensor) -> Tensor:
        return special.log_ndtr(z)

    def _cdf(self, x: Tensor) -> Tensor:
        return special.ndtr(self._standardise(x))

    def _sf(self, x: Tensor) -> Tensor:
        return special.ndtr(-self._standardise(x))

    def _standard_quantile(self, level: Level) -> Tensor:
        return level.normal()

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        return self.loc + self.scale * self._noise(random.normal, shape, seed)


class Laplace(LocationScale):
    """The double exponential distribution, with density `exp(-|x - loc| / scale) / (2 scale)`."""

    _standard_stddev = math.sqrt(2)
    _standard_entropy = 1 + LOG_2
    _standard_information = (1.0, 1.0)

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        return -LOG_2 - abs(z)

    def _standard_log_cdf(self, z: Tensor) -> Tensor:
        return ops.where(z < 0, z - LOG_2, ops.log1p(-0.5 * ops.exp(-z)))

    def _standard_quantile(self, level: Level) -> Tensor:
        gap = level.p - level.q
        size = ops.where(
            abs(gap) < 0.5, ops.log1p(ops.where(level.upper, -gap, gap)), level.log_tail + LOG_2
        )
        return ops.where(level.upper, -size, size)


class Logistic(LocationScale):
    """The distribution whose cdf is `expit((x - loc) / scale)`."""

    _standard_stddev = math.pi / math.sqrt(3)
    _standard_entropy = 2.0
    _standard_information = (1 / 3, (math.pi**2 + 3) / 9)

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        low = ops.where(z < 0, z, -z)  # Unlike abs, this keeps the second derivative at 0.
        return low - 2 * ops.log1p(ops.exp(low))

    def _standard_log_cdf(self, z: Tensor) -> Tensor:
        return special.log_expit(z)

    def _standard_quantile(self, level: Level) -> Tensor:
        return ops.where(
            abs(level.p - 0.5) < 0.25, special.logit(level.p), level.log_p - level.log_q
        )


class Gumbel(LocationScale):
    """The distribution of maxima whose cdf is `exp(-exp(-(x - loc) / scale))`."""

    _standard_stddev = math.pi / math.sqrt(6)
    _standard_entropy = 1 + EULER

    def _standard_log_prob(self, z: Tensor) -> Tensor:
        return ops.where(z == -math.inf, z, -z - ops.exp(-z))

    def _standard_log_cdf(self, z: Tensor) -> Tensor:
        return -ops.exp(-z)

    def _log_sf(self, x: Tensor) -> Tensor:
        return log1mexp_exp(-self._standardise(x))

    def _standard_quantile(self, level: Level) -> Tensor:
        return -ops.where(level.log_q < -40, level.log_q, ops.log(-level.log_p))

    def _mean(self) -> Tensor:
        return self.loc + EULER * self.scale

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        unit = 1 / self.scale
        return {"loc": [unit, 0], "scale": [(EULER - 1) * unit, self._standard_stddev * unit]}

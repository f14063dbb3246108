"""Positive numbers whose logarithms have a location and a scale."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Unpack

from probkit.core import ops, random, special
from probkit.core.approximations.floats import polynomial
from probkit.core.dtypes import Shape
from probkit.core.random import Seed
from probkit.core.tensor import Tensor, TensorLike
from probkit.distributions.distribution import Options
from probkit.distributions.numerics import (
    EULER,
    HALF_LOG_TAU,
    log1mexp_exp,
    log_ratio,
    patch,
)
from probkit.distributions.quantiles import Level
from probkit.distributions.supports import positive, real
from probkit.distributions.univariate import Univariate

_ZETAS = (  # At 2, 3, ...
    1.6449340668482264,
    1.2020569031595942,
    1.0823232337111381,
    1.03692775514337,
    1.0173430619844492,
    1.008349277381923,
    1.0040773561979444,
    1.0020083928260821,
)


class LogNormal(Univariate):
    """The law of `exp(z)`, where `z` is normal with mean `loc` and standard deviation `scale`."""

    constraints: ClassVar = {"loc": real, "scale": positive}
    support = positive
    loc: Tensor
    scale: Tensor

    def __init__(
        self, loc: TensorLike = 0.0, scale: TensorLike = 1.0, **options: Unpack[Options]
    ) -> None:
        super().__init__({"loc": loc, "scale": scale}, **options)

    def _standardise(self, x: Tensor) -> Tensor:
        return (ops.log(x) - self.loc) * (1 / self.scale)

    def _log_prob(self, x: Tensor) -> Tensor:
        return (-HALF_LOG_TAU - ops.log(self.scale)) - 0.5 * self._standardise(x) ** 2 - ops.log(x)

    def _excludes(self, x: Tensor) -> Tensor:
        return x <= 0

    def _log_cdf(self, x: Tensor) -> Tensor:
        return special.log_ndtr(self._standardise(x))

    def _log_sf(self, x: Tensor) -> Tensor:
        return special.log_ndtr(-self._standardise(x))

    def _quantile(self, level: Level) -> Tensor:
        return ops.exp(self.loc + self.scale * level.normal())

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        return ops.exp(self.loc + self.scale * self._noise(random.normal, shape, seed))

    def _mean(self) -> Tensor:
        return ops.exp(self.loc + 0.5 * self.scale**2)

    def _stddev(self) -> Tensor:
        return ops.exp(self.loc + self.scale**2) * ops.sqrt(-ops.expm1(-(self.scale**2)))

    def _variance(self) -> Tensor:
        return self._stddev() ** 2

    def _mode(self) -> Tensor:
        return ops.exp(self.loc - self.scale**2)

    def _entropy(self) -> Tensor:
        return self.loc + ops.log(self.scale) + (HALF_LOG_TAU + 0.5)

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        return {"loc": [1 / self.scale, 0], "scale": [0, math.sqrt(2) / self.scale]}


class Weibull(Univariate):
    """The distribution whose survival function is `exp(-(x / scale) ** concentration)`.

    The mode is undefined for `concentration < 1`, where the density has no bound.
    """

    constraints: ClassVar = {"concentration": positive, "scale": positive}
    support = positive
    concentration: Tensor
    scale: Tensor

    def __init__(
        self, concentration: TensorLike, scale: TensorLike = 1.0, **options: Unpack[Options]
    ) -> None:
        super().__init__({"concentration": concentration, "scale": scale}, **options)

    def _log_ratio(self, x: Tensor) -> Tensor:
        """`log(x / scale)`, which a large concentration magnifies: exact near 0, and anywhere."""
        return log_ratio(self.scale, x - self.scale, ops.log(x))

    def _log_prob(self, x: Tensor) -> Tensor:
        k = self.concentration
        power = ops.chain(k - 1, self._log_ratio(x))
        return ops.log(k) - ops.log(self.scale) + power + self._log_sf(x)

    def _log_cdf(self, x: Tensor) -> Tensor:
        return log1mexp_exp(self.concentration * self._log_ratio(x))

    def _log_sf(self, x: Tensor) -> Tensor:
        k = self.concentration
        return -patch(x == 0, lambda: (x / self.scale) ** k, ops.exp(k * self._log_ratio(x)))

    def _quantile(self, level: Level) -> Tensor:
        log_hazard = ops.where(level.log_p < -40, level.log_p, ops.log(-level.log_q))
        return self.scale * ops.exp(log_hazard / self.concentration)

    def _mean(self) -> Tensor:
        return self.scale * ops.exp(special.gammaln(1 + 1 / self.concentration))

    def _variance(self) -> Tensor:
        r = 1 / self.concentration
        terms = [(-1) ** n * zeta * (2**n - 2) / n for n, zeta in enumerate(_ZETAS, 2)]
        direct = special.gammaln(1 + 2 * r) - 2 * special.gammaln(1 + r)
        return self._mean() ** 2 * ops.expm1(
            ops.where(r < 0.01, r * r * polynomial(r, terms), direct)
        )

    def _mode(self) -> Tensor:
        k = self.concentration
        value = self.scale * (1 - 1 / k) ** (1 / k)
        return self._defined(k >= 1, value, "mode is undefined for concentration < 1")

    def _entropy(self) -> Tensor:
        return EULER * (1 - 1 / self.concentration) + ops.log(self.scale / self.concentration) + 1

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        k = self.concentration
        return {
            "concentration": [(EULER - 1) / k, math.pi / math.sqrt(6) / k],
            "scale": [k / self.scale, 0],
        }

"""A distribution of angles."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Self, Unpack

import numpy as np

from probkit.core import ops, special
from probkit.core.random import Seed
from probkit.core.tensor import Tensor, TensorLike
from probkit.distributions.distribution import Options
from probkit.distributions.numerics import LOG_2
from probkit.distributions.quantiles import Level
from probkit.distributions.supports import RealInterval, Support, nonnegative, real
from probkit.distributions.univariate import Univariate

_DEPTH = 40.0  # An integral stops where the log density has fallen by this much.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)  # Exact to rounding over such a fall.


class _Turn(RealInterval):
    """One turn of the circle. Any other number stands for the same angle within it."""

    def __str__(self) -> str:
        return "an angle in radians"

    def contains(self, x: TensorLike) -> Tensor:
        return ops.isfinite(x)

    def excludes(self, x: Tensor) -> Tensor:
        return ops.isinf(x)


class VonMises(Univariate):
    """Angles in radians, with a density proportional to `exp(concentration * cos(x - loc))`.

    The density takes any angle. Draws, tails and moments are those of the turn from `loc - pi` to
    `loc + pi`.

    >>> round(float(pk.distributions.VonMises(1.0, 0.0).prob(5.0) * 2 * np.pi), 12)
    1.0
    """

    constraints: ClassVar = {"loc": real, "concentration": nonnegative}
    loc: Tensor
    concentration: Tensor
    _wraps = True

    def __init__(
        self, loc: TensorLike = 0.0, concentration: TensorLike = 1.0, **options: Unpack[Options]
    ) -> None:
        super().__init__({"loc": loc, "concentration": concentration}, **options)

    @property
    def support(self) -> Support:
        return (_Turn if self._wraps else RealInterval)(self.loc - math.pi, self.loc + math.pi)

    def _as_drawn(self) -> Self:
        return self._replace(_wraps=False)

    def _fall(self, angle: Tensor) -> Tensor:
        """How far the log density lies below its peak, at an angle from `loc`."""
        return 2 * self.concentration * ops.sin(angle / 2) ** 2

    def _beyond(self, start: Tensor) -> tuple[Tensor, Tensor]:
        """Angles from `start` to pi, and their masses as multiples of the density at `start`."""
        reach = ops.sin(start / 2) ** 2 + _DEPTH / (2 * self.concentration)
        end = ops.stop_gradient(2 * ops.asin(ops.sqrt(ops.minimum(reach, 1))))
        half, start = ((end - start) / 2)[..., None], start[..., None]
        step = half * ops.asarray(_NODES + 1, device=half.device)
        fall = 2 * self.concentration[..., None] * ops.sin(step / 2) * ops.sin(start + step / 2)
        return start + step, half * ops.asarray(_WEIGHTS, device=half.device) * ops.exp(-fall)

    def _log_mass(self, start: Tensor) -> Tensor:
        return ops.log(ops.sum(self._beyond(start)[1], axis=-1))

    def _log_peak(self) -> Tensor:
        return -LOG_2 - self._log_mass(ops.zeros_like(self.concentration))

    def _average(self, function: Any) -> Tensor:
        """The mean of an even function of the angle from `loc`."""
        angles, masses = self._beyond(ops.zeros_like(self.concentration))
        return ops.sum(masses * function(angles), axis=-1) / ops.sum(masses, axis=-1)

    def _log_prob(self, x: Tensor) -> Tensor:
        return self._log_peak() - self._fall(x - self.loc)

    def _log_above(self, angle: Tensor) -> Tensor:
        size = ops.minimum(ops.where(angle < 0, -angle, angle), math.pi)
        tail = self._log_peak() - self._fall(size) + self._log_mass(size)
        return ops.where(angle < 0, special.log1mexp(tail), tail)

    def _log_cdf(self, x: Tensor) -> Tensor:
        return self._log_above(self.loc - x)

    def _log_sf(self, x: Tensor) -> Tensor:
        return self._log_above(x - self.loc)

    def _guess(self, level: Level) -> Tensor:
        return self.loc + math.pi * ops.tanh(level.normal() * self._stddev() / math.pi)

    def _mean(self) -> Tensor:
        return self.loc

    def _mode(self) -> Tensor:
        return self.loc

    def _variance(self) -> Tensor:
        return self._average(ops.square)

    def _versine(self, power: int) -> Tensor:
        """A moment of `1 - cos(x - loc)`."""
        return self._average(lambda angle: (2 * ops.sin(angle / 2) ** 2) ** power)

    def _entropy(self) -> Tensor:
        return self.concentration * self._versine(1) - self._log_peak()

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        loc = self.concentration * ops.sqrt(self._average(lambda angle: ops.sin(angle) ** 2))
        spread = ops.sqrt(self._versine(2) - self._versine(1) ** 2)
        return {"loc": [loc, 0], "concentration": [0, spread]}

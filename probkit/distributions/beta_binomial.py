"""Successes in trials whose chance of success is itself drawn."""

from __future__ import annotations

from typing import ClassVar, Unpack

from probkit.core import ops, random, special
from probkit.core.catalogue import internal
from probkit.core.control import while_loop
from probkit.core.control.pointwise import AUTOMATIC, pointwise
from probkit.core.dtypes import Shape
from probkit.core.tensor import Tensor, TensorLike
from probkit.distributions.beta import Beta
from probkit.distributions.binomial import Binomial
from probkit.distributions.distribution import Options
from probkit.distributions.expectations import expect
from probkit.distributions.poisson import NegativeBinomial
from probkit.distributions.quantiles import Level
from probkit.distributions.supports import Integers, Support, count, positive
from probkit.distributions.univariate import Univariate


def _sum_downwards(k: Tensor, n: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """log P(draw ≤ k) - log P(draw = k), from the ratios of neighbouring masses."""

    def add(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        j, term, total = state
        term = term + ops.log(j / (n - j + 1)) + ops.log(n - j + b) - ops.log(j - 1 + a)
        return j - 1, term, total + special.softplus(term - total)

    inside = (k <= n) & (k < 2.0**53)  # Beyond, the count could not advance.
    start = ops.where(inside, k, 0), ops.zeros_like(a), ops.zeros_like(a)
    return while_loop(lambda state: state[0] > 0, add, start)[2]


_log_tail_ratio = internal(
    pointwise(
        "beta_binomial_tail", "", _sum_downwards, None, None, AUTOMATIC, AUTOMATIC, register=False
    )
)


class BetaBinomial(Univariate):
    """The successes in `total_count` trials that share one chance, drawn from `Beta(a, b)`.

    >>> pk.distributions.BetaBinomial(3, 1, 1).prob([0, 1, 2, 3])
    Tensor([0.25, 0.25, 0.25, 0.25])
    """

    constraints: ClassVar = {"total_count": count, "a": positive, "b": positive}
    total_count: Tensor
    a: Tensor
    b: Tensor

    def __init__(
        self, total_count: TensorLike, a: TensorLike, b: TensorLike, **options: Unpack[Options]
    ) -> None:
        super().__init__({"total_count": total_count, "a": a, "b": b}, **options)

    @property
    def support(self) -> Support:
        return Integers(0, self.total_count)

    def _log_prob(self, k: Tensor) -> Tensor:
        # One of two negative binomials, given their sum. They stay exact near the binomial limit.
        n, a, b = self.total_count, self.a, self.b

        def part(shape: Tensor, value: Tensor) -> Tensor:
            law = NegativeBinomial(shape / (a + b) * ops.maximum(n, 1), shape, validate_args=False)
            return law._log_prob(value)

        return part(a, k) + part(b, n - k) - part(a + b, n)

    def _level(self, k: Tensor) -> Level:
        k, n, a, b = ops.promote(k, self.total_count, self.a, self.b)
        below = self._log_prob(k) + _log_tail_ratio.bind(k, n, a, b)
        above = self._log_prob(k + 1) + _log_tail_ratio.bind(n - k - 1, n, b, a)
        return Level.of_logs(below, above)

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        a, b = ops.stop_gradient((self._batched(self.a), self.b))
        chance = Beta(a, b, validate_args=False).sample(shape, seed=random.Generator(seed))
        return Binomial(self.total_count, probs=chance, validate_args=False)._sample((), seed)

    def _mean(self) -> Tensor:
        return self.total_count * (self.a / (self.a + self.b))

    def _variance(self) -> Tensor:
        total = self.a + self.b
        return self._mean() * (self.b / total) * (total + self.total_count) / (total + 1)

    def _entropy(self) -> Tensor:
        return -expect(self, self.log_prob)

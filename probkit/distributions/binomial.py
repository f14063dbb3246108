"""Successes in one trial, and in many."""

from __future__ import annotations

from typing import Any, ClassVar, Unpack

from probkit.core import ops, random, special
from probkit.core.dtypes import Shape
from probkit.core.ops.arithmetic import overwrite
from probkit.core.random import Seed
from probkit.core.tensor import Tensor, TensorLike
from probkit.distributions.distribution import Options
from probkit.distributions.expectations import expect
from probkit.distributions.numerics import deviance, log_factorial_rest, patch
from probkit.distributions.parametrised import derived, one_of
from probkit.distributions.quantiles import Level
from probkit.distributions.supports import (
    Integers,
    LogProbability,
    Support,
    binary,
    count,
    probability,
)
from probkit.distributions.univariate import Univariate


class _Trials(Univariate):
    """What follows from the chance of success, given as `probs` or as `logits`."""

    @derived
    def probs(self) -> Tensor:
        """The probability of success."""
        return special.expit(self.logits)

    @derived
    def logits(self) -> Tensor:
        """The log odds of success."""
        return special.logit(self.probs)

    def _chances(self) -> Level:
        """The probabilities of success and of failure."""
        if "probs" in self._given:
            return Level.of(self.probs)
        x = self.logits
        return Level(
            special.expit(x), special.expit(-x), special.log_expit(x), special.log_expit(-x)
        )

    def _root(self, trials: TensorLike) -> dict[str, Any]:
        variance = self._chances().p * self._chances().q
        if "probs" in self._given:
            return {"probs": [ops.sqrt(trials / variance)]}
        return {"logits": [ops.sqrt(trials * variance)]}


class Bernoulli(_Trials):
    """1 with probability `probs`, or with log odds `logits`, and otherwise 0.

    >>> pk.distributions.Bernoulli(probs=0.0).log_prob([0, 1])
    Tensor([  0., -inf])
    """

    constraints: ClassVar = {"probs": probability, "logits": LogProbability(odds=True)}
    support = binary

    _single_precision = ("log_prob", "fisher_sqrt")

    def __init__(
        self, *, probs: TensorLike = None, logits: TensorLike = None, **options: Unpack[Options]
    ) -> None:
        super().__init__(one_of(self, probs=probs, logits=logits), **options)

    def _log_prob(self, x: Tensor) -> Tensor:
        if "logits" in self._given:
            return -special.softplus((1 - 2 * x) * self.logits)
        p = self.probs
        return patch(x != x, x, ops.where(x == 1, ops.log(p), ops.log1p(0 - p)))

    def _log_cdf(self, x: Tensor) -> Tensor:
        return self._chances().log_q

    def _log_sf(self, x: Tensor) -> Tensor:
        return self._chances().log_p

    def _cdf(self, x: Tensor) -> Tensor:
        return self._chances().q

    def _sf(self, x: Tensor) -> Tensor:
        return self.probs

    def _quantile(self, level: Level) -> Tensor:
        chances = self._chances()
        one = ops.where(level.upper, level.q < chances.p, level.p > chances.q)
        return ops.astype(one, level.p.dtype)

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        return random.bernoulli(shape, self.probs, seed=seed)

    def _mean(self) -> Tensor:
        return self.probs

    def _variance(self) -> Tensor:
        return self.probs * self._chances().q

    def _mode(self) -> Tensor:
        return self.probs > 0.5

    def _entropy(self) -> Tensor:
        p, q, log_p, log_q = self._chances()
        return -ops.chain(p, log_p) - ops.chain(q, log_q)

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        return self._root(1)


class Binomial(_Trials):
    """The number of successes in `total_count` trials, each with `probs` or `logits`."""

    constraints: ClassVar = {"total_count": count, **Bernoulli.constraints}
    total_count: Tensor

    def __init__(
        self,
        total_count: TensorLike,
        *,
        probs: TensorLike = None,
        logits: TensorLike = None,
        **options: Unpack[Options],
    ) -> None:
        chance = one_of(self, probs=probs, logits=logits)
        super().__init__({"total_count": total_count, **chance}, **options)

    @property
    def support(self) -> Support:
        return Integers(0, self.total_count)

    def _log_prob(self, k: Tensor) -> Tensor:
        n, (p, q, log_p, log_q) = self.total_count, self._chances()
        gap, log_n = (n - k) * p - k * q, ops.log(n)
        rest = log_factorial_rest(n) - log_factorial_rest(k) - log_factorial_rest(n - k)
        exact = rest - deviance(k, gap, log_n + log_p) - deviance(n - k, -gap, log_n + log_q)
        # The textbook terms cancel in the value, but not in the derivatives.
        return overwrite(ops.chain(k, log_p) + ops.chain(n - k, log_q), exact)

    def _log_cdf(self, k: Tensor) -> Tensor:
        p, q, _, log_q = self._chances()
        n = self.total_count
        tiny = lambda: self._log_prob(k)  # One term is the whole tail, though `q` may underflow.
        return patch(log_q + ops.log(n) < -100, tiny, special.log_betainc(n - k, k + 1, q, p))

    def _log_sf(self, k: Tensor) -> Tensor:
        p, q, log_p, _ = self._chances()
        n = self.total_count
        tiny = lambda: self._log_prob(k + 1)
        return patch(log_p + ops.log(n) < -100, tiny, special.log_betainc(k + 1, n - k, p, q))

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        n, (p, q, _, _) = self._batched(self.total_count), self._chances()
        rarer = random.binomial(shape, n, ops.minimum(p, q), seed=seed)
        return ops.where(p > q, ops.astype(n, rarer.dtype) - rarer, rarer)

    def _mean(self) -> Tensor:
        return self.total_count * self.probs

    def _variance(self) -> Tensor:
        return self._mean() * self._chances().q

    def _mode(self) -> Tensor:
        return ops.minimum(ops.floor((self.total_count + 1) * self.probs), self.total_count)

    def _entropy(self) -> Tensor:
        return -expect(self, self.log_prob)

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        return self._root(self.total_count)

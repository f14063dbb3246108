"""Distributions that give zero a chance of its own."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Unpack

from probkit.core import ops, random, special
from probkit.core.dtypes import Shape
from probkit.core.tensor import Tensor, TensorLike
from probkit.distributions import quantiles
from probkit.distributions.binomial import Bernoulli, _Trials
from probkit.distributions.distribution import Options, checked_distribution
from probkit.distributions.numerics import patch
from probkit.distributions.parametrised import Requirement, one_of
from probkit.distributions.quantiles import Level
from probkit.distributions.supports import Integers, RealInterval, Support
from probkit.distributions.univariate import Univariate


class _ZeroOrOther(_Trials):
    """Zero with a chance given as `probs` or `logits`, and otherwise from some share of `base`."""

    constraints: ClassVar = Bernoulli.constraints
    base: Univariate

    def __init__(
        self,
        base: Univariate,
        *,
        probs: TensorLike = None,
        logits: TensorLike = None,
        **options: Unpack[Options],
    ) -> None:
        checked_distribution(self, base, scalar=True)
        if base.support.low is None:
            raise ValueError(
                f"{type(self).__name__}: base must have no negative values, unlike "
                f"{type(base).__name__}"
            )
        super().__init__({"base": base, **one_of(self, probs=probs, logits=logits)}, **options)

    def _relations(self) -> Iterator[Requirement]:
        low = self.base.support.low
        if not isinstance(low, int | float) or low < 0:
            yield "base", ops.asarray(low), ops.greater_equal(low, 0), "bounded below by 0 or more"

    @property
    def support(self) -> Support:
        base = self.base.support
        return (Integers if base.is_discrete else RealInterval)(0, base.high)

    def _masses(self) -> list[Tensor]:
        return [] if self.base.support.is_discrete else [ops.zeros(()), *self.base._masses()]

    def _censoring(self) -> tuple[Tensor, ...]:
        return self.base._censoring()

    def _nearest(self, x: Tensor) -> Tensor:
        return ops.where(x == 0, x, self.base._nearest(x))

    def _log_base_zero(self) -> Tensor:
        """The log probability that the base gives zero, where it may have only a density."""
        plain = self.base.support.is_discrete and not self.base._censoring()
        return self.base.log_prob(0.0) if plain else self.base.log_cdf(0.0)

    def _log_zero(self) -> Tensor:
        """The log probability of zero."""
        raise NotImplementedError

    def _log_share(self) -> Tensor:
        """The log of what multiplies the base's probabilities above zero."""
        raise NotImplementedError

    def _log_prob(self, x: Tensor) -> Tensor:
        above = self._log_share() + self.base.log_prob(ops.where(x == 0, 1, x))
        return self._censor(x, ops.where(x == 0, self._log_zero(), above))

    def _level(self, x: Tensor) -> Level:
        base, share = self.base, self._log_share()
        below, none = base.log_cdf(x), base.log_cdf(0.0)
        above, some = base.log_sf(x), base.log_sf(0.0)
        # The base's mass in (0, x], from whichever of its tails loses fewer digits.
        whole, cut = ops.where(some < below, some, below), ops.where(some < below, above, none)
        between = whole + special.log1mexp(ops.clip(cut - whole, max=0))
        between = ops.where((x <= 0) | (whole == -math.inf), -math.inf, between)
        return Level.of_logs(ops.logaddexp(self._log_zero(), share + between), share + above)

    def _quantile(self, level: Level) -> Tensor:
        return super()._quantile(level) if self.support.is_discrete else self._by_base(level)

    def _by_base(self, level: Level) -> Tensor:
        """The quantile from the base's: quicker, but a count's cdf may not lead back to it."""
        zero = level.log_p <= self._log_zero()
        log_q = ops.where(zero, -1, level.log_q - self._log_share())
        return ops.where(zero, 0, self.base._at(Level.of_log_sf(log_q)))

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        """As if the base's zeros were kept. That is far quicker than finding quantiles."""
        structural = random.bernoulli(shape, self._batched(self.probs), seed=seed)
        others = self.base._expand(self.batch_shape).sample(shape, seed=random.Generator(seed))
        x = ops.where(ops.astype(structural, bool), 0, others)
        if self.support.is_discrete:
            return x
        # The choice has no derivative, so a draw moves as the quantile at its level would.
        return quantiles.minding_gaps(self, patch(self._at_mass(x), x, quantiles.implicit(self, x)))

    def _components(self) -> list[tuple[TensorLike, Any]]:
        laws = [(w, self._replace(base=law)) for w, law in self.base._components()]
        if not isinstance(laws[0][0], Tensor):  # There is no mixture to weigh again.
            return laws
        whole = self._log_share()  # -inf where every draw is zero, whatever the component.
        ratios = [ops.where(whole == -math.inf, 0, whole - law._log_share()) for _, law in laws]
        return [(w * ops.exp(ratio), law) for (w, law), ratio in zip(laws, ratios)]

    def _spans(self) -> list[tuple[Any, ...]]:
        return [(ops.exp(self._log_zero()), 0.0, 0.0), *self.base._spans()]

    def _mean(self) -> Tensor:
        return ops.exp(self._log_share()) * self._part(self.base).mean()

    def _variance(self) -> Tensor:
        base, share = self._part(self.base), self._log_share()
        return ops.exp(share) * (base.variance() - ops.expm1(share) * base.mean() ** 2)


class ZeroInflated(_ZeroOrOther):
    """A structural zero with the chance `probs`, or the log odds `logits`; else a draw of `base`.

    The base's own zeros add to the structural ones.

    >>> dist = pk.distributions
    >>> dist.ZeroInflated(dist.Bernoulli(probs=0.5), probs=0.5).prob([0, 1])
    Tensor([0.75, 0.25])
    """

    def _log_zero(self) -> Tensor:
        _, _, log_p, log_q = self._chances()
        if not self.base._has_masses:
            return log_p
        return ops.logaddexp(log_p, log_q + self._log_base_zero())

    def _log_share(self) -> Tensor:
        return self._chances().log_q


class Hurdle(_ZeroOrOther):
    """Zero with the chance `probs`, or the log odds `logits`; else `base`, given that it is not 0.

    With a continuous base, `log_prob` is a log probability at zero and a log density above it.

    >>> dist = pk.distributions
    >>> dist.Hurdle(dist.Exponential(1), probs=0.25).mean()
    Tensor(0.75)
    """

    def _log_zero(self) -> Tensor:
        return self._chances().log_p

    def _log_share(self) -> Tensor:
        if not self.base._has_masses:
            return self._chances().log_q
        none = self._log_base_zero()
        # A base that is always zero, as for no trials, leaves nothing to scale.
        return self._chances().log_q - ops.where(none == 0, 0, special.log1mexp(none))

    @property
    def _searches(self) -> bool:
        return self.base._has_masses or super()._searches

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        if not self.base._has_masses:  # Else its own zeros must be left out.
            return super()._sample(shape, seed)
        x = self._by_base(Level.of_log_sf(-self._noise(random.exponential, shape, seed)))
        return x if self.support.is_discrete else quantiles.minding_gaps(self, x)

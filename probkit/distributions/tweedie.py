"""Sums of a Poisson number of gamma amounts, such as a year's claims or a day's rain."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Unpack

from probkit.core import ops, random, special
from probkit.core.catalogue import internal
from probkit.core.control import while_loop
from probkit.core.control.pointwise import AUTOMATIC, pointwise
from probkit.core.dtypes import Shape
from probkit.core.random import Seed
from probkit.core.tensor import Tensor, TensorLike
from probkit.distributions import quantiles
from probkit.distributions.distribution import Options
from probkit.distributions.numerics import deviance, gammaln_rest, log_factorial_rest
from probkit.distributions.quantiles import Level
from probkit.distributions.supports import RealInterval, nonnegative, positive
from probkit.distributions.univariate import Univariate

_NEGLIGIBLE = 38.0  # A term this far below the log of the sum is lost in its rounding.
_MOST_TERMS = 100_000  # To each side. It stops a count that is too large to advance.


def _log_series(term: Callable[[Tensor], Tensor], peak: Tensor, shape: Tensor) -> Tensor:
    """The log of the sum of `exp(term(j))` over j = 1, 2..., outwards from its one `peak`.

    A wide bell is sampled four times or more to its deviation, which is exact to rounding.
    """
    peak, shape = ops.stop_gradient((peak, shape))
    stride = ops.maximum(ops.floor(ops.sqrt(peak / (1 + shape)) / 4), 1)
    first = ops.maximum(ops.round(peak), 1)

    def add(state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        j, step, total, count = state
        last = term(j)
        total = ops.where(count == 0, last, total + special.softplus(last - total))
        onwards = (last > total - _NEGLIGIBLE) & (j + step >= 1) & (count < _MOST_TERMS)
        turned = ops.where(step > 0, first - stride, 0)  # Upwards, then downwards, then no more.
        return (
            ops.where(onwards, j + step, turned),
            ops.where(onwards, step, -stride),
            total,
            count + 1,
        )

    start = first, stride, ops.zeros_like(peak), ops.zeros_like(peak)
    return while_loop(lambda state: state[0] >= 1, add, start)[2] + ops.log(stride)


def _log_poisson(j: Tensor, rate: Tensor) -> Tensor:
    return -deviance(j, rate - j, ops.log(rate)) - log_factorial_rest(j)


def _density(rate: Tensor, shape: Tensor) -> Tensor:
    """The log of x times the density at x, if x is the mean: a Poisson mixture of gammas."""

    def term(j: Tensor) -> Tensor:
        gap = deviance(j, rate - j, ops.log(rate))
        return -(1 + shape) * gap - log_factorial_rest(j) - gammaln_rest(j * shape)

    return _log_series(term, rate, shape)


def _tail(log_gamma_tail: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def series(peak: Tensor, rate: Tensor, shape: Tensor, x: Tensor) -> Tensor:
        term = lambda j: _log_poisson(j, rate) + log_gamma_tail(j * shape, x)
        return _log_series(term, peak, shape)

    return series


def _primitive(name: str, function: Callable[..., Tensor], *partials: Any) -> Any:
    primitive = internal(pointwise(f"tweedie_{name}", "", function, *partials, register=False))
    return lambda *args: primitive.bind(*ops.promote(*args))


_log_saturated = _primitive("density", _density, AUTOMATIC, AUTOMATIC)
_log_below = _primitive("below", _tail(special.log_gammainc), None, *[AUTOMATIC] * 3)
_log_above = _primitive("above", _tail(special.log_gammaincc), None, *[AUTOMATIC] * 3)


class Tweedie(Univariate):
    """Amounts with this `mean`, and variance `dispersion * mean**power`, for a power in (1, 2).

    Zero has a mass, so `log_prob` is a log probability there and a log density above it. Since
    `mean()` is a method, the first parameter is found as `parameters["mean"]`.

    >>> pk.distributions.Tweedie(1.0, 1.0, 1.5).log_prob(0.0)
    Tensor(-2.)
    """

    constraints: ClassVar = {
        "mean": positive,
        "dispersion": positive,
        "power": RealInterval(1, 2, closed=False),
    }
    support = nonnegative
    dispersion: Tensor
    power: Tensor

    def __init__(
        self,
        mean: TensorLike,
        dispersion: TensorLike,
        power: TensorLike,
        **options: Unpack[Options],
    ) -> None:
        super().__init__({"mean": mean, "dispersion": dispersion, "power": power}, **options)

    def _masses(self) -> list[Tensor]:
        return [ops.zeros(())]

    def _mean(self) -> Tensor:
        return self._given["mean"]

    def _variance(self) -> Tensor:
        return self.dispersion * self._mean() ** self.power

    def _rate(self, mean: Tensor) -> Tensor:
        """How many amounts a draw with this mean sums, on average."""
        return mean ** (2 - self.power) / (self.dispersion * (2 - self.power))

    def _shape(self) -> Tensor:
        """The concentration of one amount."""
        return (2 - self.power) / (self.power - 1)

    def _scale(self) -> Tensor:
        return self.dispersion * (self.power - 1) * self._mean() ** (self.power - 1)

    def _log_prob(self, x: Tensor) -> Tensor:
        # The series is free of the mean, so a regression's coefficients never differentiate it.
        y, p, shape = ops.where(x <= 0, 1, x), self.power, self._shape()
        rate, ratio = self._rate(y), ops.log(self._mean()) - ops.log(y)
        misfit = rate * (ops.expm1((2 - p) * ratio) + shape * ops.expm1((1 - p) * ratio))
        density = _log_saturated(rate, shape) - misfit - ops.log(y)
        return ops.where(x == 0, -self._rate(self._mean()), density)

    def _level(self, x: Tensor) -> Level:
        y, rate = ops.where(x <= 0, 1, x), self._rate(self._mean())
        rest = rate, self._shape(), y / self._scale()
        below = ops.logaddexp(-rate, _log_below(ops.minimum(rate, self._rate(y)), *rest))
        above = _log_above(ops.maximum(rate, self._rate(y)), *rest)
        below = ops.where(x <= 0, -rate, below)
        return Level.of_logs(below, ops.where(x <= 0, special.log1mexp(-rate), above))

    def _quantile(self, level: Level) -> Tensor:
        log_zero = -self._rate(self._mean())
        zero = level.log_p <= log_zero * (1 - 1e-15)  # The rounding of cdf(0).
        middle = Level.of_log_sf(special.log1mexp(log_zero) - 1)
        inside = Level(*[ops.where(zero, a, b) for a, b in zip(middle, level)])
        return ops.where(zero, 0, super()._quantile(inside))

    def _guess(self, level: Level) -> Tensor:
        return self._mean()

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        d = ops.stop_gradient(self)
        count = random.poisson(shape, d._batched(d._rate(d._mean())), seed=seed)
        x = random.gamma((), ops.maximum(count, 1) * d._shape(), 1 / d._scale(), seed=seed)
        return ops.where(count == 0, 0, quantiles.implicit(self, x))

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        # The mean is orthogonal to the others, and only its entry has a closed form.
        rest = super()._fisher_sqrt(seed, draws)
        exact = self._batched(1 / ops.sqrt(self._variance()))[None]
        roots = {name: ops.concat([ops.zeros_like(exact), root]) for name, root in rest.items()}
        return roots | {"mean": ops.concat([exact, ops.zeros_like(rest["mean"])])}

"""Supports: the sets that values and parameters live in, each with a map from the real numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from probkit.core import linalg, ops
from probkit.core.context import tolerating_failures
from probkit.core.dtypes import Shape, float64
from probkit.core.tensor import Tensor, TensorLike, as_tensor, is_concrete, peek
from probkit.core.variable import Variable
from probkit.distributions import bijectors
from probkit.distributions.bijectors import Bijector
from probkit.distributions.bijectors.base import floating
from probkit.distributions.bijectors.composed import Jointly
from probkit.distributions.bijectors.elementwise import Between
from probkit.distributions.numerics import all_last, below_diagonal, diagonal


class Support:
    """A set of scalars, vectors or matrices. `str(support)` describes a member.

    `event_ndims` is the number of last axes that make one member. A set of scalars has the bounds
    `low` and `high`, which are None where it has none. If `allows_missing`, NaN is a member.
    """

    event_ndims = 0
    is_discrete = False
    allows_missing = False
    needs_no_check = False  # True if a parameter outside it spoils every result by itself.
    is_fixed = True  # False if it differs between members of a batch, or from call to call.
    is_white = False  # True if its own distribution is standard normal before the bijector.
    low: Any = None
    high: Any = None

    def contains(self, x: TensorLike) -> Tensor:
        """Whether `x` is a member, shaped `x` without its event axes."""
        raise NotImplementedError

    @property
    def bijector(self) -> Bijector:
        """The map from unconstrained real numbers onto this set."""
        raise TypeError(f"no smooth map leads from the real numbers to what is {self}")

    @property
    def ends(self) -> tuple[Any, Any]:
        """Internal: `low` and `high`, with infinity in place of None."""
        low, high = self.low, self.high
        return -math.inf if low is None else low, math.inf if high is None else high

    @property
    def elements(self) -> Support:
        """Internal: the set that each part of a member must be in, if they are independent."""
        return self

    def excludes(self, x: Tensor) -> Tensor | None:
        """Internal: where a density is zero whatever its formula gives; not at an edge or NaN."""
        return ~self.contains(x) & all_last(x == x, self.event_ndims)

    def _free(self, shape: Shape) -> Tensor | None:
        """The elements of a member that a density is over; None stands for all."""
        try:
            return self.bijector._free(self.bijector.inverse_shape(shape), None)
        except TypeError:  # The set has no map, and so no known ties.
            return None

    def nearest(self, x: Tensor) -> Tensor:
        """Internal: a draw, moved back inside if rounding took it to an edge."""
        return x

    def __repr__(self) -> str:
        return f"<support: {self}>"


def _shown(bound: Any) -> str:
    """A bound, for messages."""
    if isinstance(bound, int | float):
        return f"{bound:g}"
    known = isinstance(bound, Tensor) and is_concrete(bound) and bound.size == 1
    return f"{bound.item():g}" if known else "its bound"


class RealInterval(Support):
    """The finite numbers between two bounds, which are members only if `closed`."""

    def __init__(
        self, low: TensorLike = None, high: TensorLike = None, *, closed: bool = True
    ) -> None:
        self.low, self.high, self.closed = low, high, closed
        self.needs_no_check = low is None and high is None
        self.is_fixed = all(isinstance(x, int | float | None) for x in (low, high))

    def __str__(self) -> str:
        low, high = (None if x is None else _shown(x) for x in (self.low, self.high))
        if low and high:
            return f"{'' if self.closed else 'strictly '}between {low} and {high}"
        if low == "0":
            return "non-negative and finite" if self.closed else "positive and finite"
        if low:
            return f"{'at least' if self.closed else 'above'} {low}"
        return f"{'at most' if self.closed else 'below'} {high}" if high else "finite"

    def _key(self) -> tuple[Any, ...]:
        bounds = [x if isinstance(x, int | float | None) else id(x) for x in (self.low, self.high)]
        return type(self), self.closed, *bounds

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RealInterval) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def contains(self, x: TensorLike) -> Tensor:
        x = floating(x)
        if self.low is None and self.high is None:
            return ops.isfinite(x)
        less = ops.less_equal if self.closed else ops.less
        above = x > -math.inf if self.low is None else less(self.low, x)
        below = x < math.inf if self.high is None else less(x, self.high)
        return above & below if self.is_fixed else above & below & ops.isfinite(x)

    def excludes(self, x: Tensor) -> Tensor | None:
        if self.low is None and self.high is None:
            return None
        below = x == -math.inf if self.low is None else x < self.low
        return below | (x == math.inf if self.high is None else x > self.high)

    def nearest(self, x: Tensor) -> Tensor:
        limits = np.finfo(x.dtype)
        largest = float(limits.max)
        low = -largest if self.low is None else self.low
        high = largest if self.high is None else self.high
        low, high = (ops.clip(ops.astype(end, x.dtype), -largest, largest) for end in (low, high))
        if not self.closed:
            tiny = float(limits.tiny)
            low = ops.maximum(ops.nextafter(low, high), low + tiny)
            high = ops.minimum(ops.nextafter(high, low), high - tiny)
        return ops.clip(x, low, high)

    @property
    def bijector(self) -> Bijector:
        if self.is_fixed and (self.low, self.high) in _STANDARD_MAPS:
            return _STANDARD_MAPS[self.low, self.high]
        return Between(*self.ends)


_STANDARD_MAPS: dict[Any, Bijector] = {
    (None, None): bijectors.Identity(),
    (0, None): bijectors.Exp(),
    (0, 1): bijectors.Sigmoid(),
}


def interval(low: TensorLike, high: TensorLike) -> Support:
    """The numbers from `low` to `high`. The bounds broadcast, and may be infinite or None.

    >>> pk.distributions.interval(2, 4).bijector.forward(0.0)
    Tensor(3.)
    """

    def bound(x: TensorLike, missing: float) -> Any:
        if isinstance(x, int | float | None):
            return None if x == missing else x
        return x if isinstance(x, Variable) else as_tensor(x)

    support = RealInterval(bound(low, -math.inf), bound(high, math.inf))
    first, last = support.ends
    ok = ops.less(first, last)
    if is_concrete(ok) and not peek(ok).all():
        raise ValueError(f"interval needs low < high, but got {first} and {last}")
    return support


class Integers(RealInterval):
    """The whole numbers between two bounds."""

    is_discrete = True

    def __str__(self) -> str:
        end = "upwards" if self.high is None else f"to {_shown(self.high)}"
        return f"a whole number from {_shown(self.low)} {end}"

    def contains(self, x: TensorLike) -> Tensor:
        x = floating(x)
        return super().contains(x) & (ops.floor(x) == x)

    def excludes(self, x: Tensor) -> Tensor | None:
        return super().excludes(x) | (ops.floor(x) < x)

    def nearest(self, x: Tensor) -> Tensor:
        return x

    @property
    def bijector(self) -> Bijector:
        return super(RealInterval, self).bijector


class PositiveOrInfinite(RealInterval):
    """Where a parameter such as `df` lives, whose limit at infinity is a distribution too."""

    def __init__(self) -> None:
        super().__init__(0, closed=False)

    def __str__(self) -> str:
        return "positive"

    def contains(self, x: TensorLike) -> Tensor:
        return floating(x) > 0


class LogProbability(Support):
    """The logarithms of non-negative numbers, or of odds, which may be infinite."""

    needs_no_check = True

    def __init__(self, *, odds: bool = False) -> None:
        self.odds = odds

    def __str__(self) -> str:
        return "a number" if self.odds else "a number below infinity"

    def contains(self, x: TensorLike) -> Tensor:
        x = floating(x)
        return x == x if self.odds else x < math.inf

    @property
    def bijector(self) -> Bijector:
        return bijectors.Identity()


class ProductSupport(Support):
    """Arrays with `ndims` more axes, all of whose elements are in `base`."""

    def __init__(self, base: Support, ndims: int) -> None:
        self.base, self.ndims = base, ndims
        self.event_ndims = base.event_ndims + ndims
        self.is_discrete, self.allows_missing = base.is_discrete, base.allows_missing
        self.needs_no_check, self.is_fixed = base.needs_no_check, base.is_fixed

    def __str__(self) -> str:
        return f"{self.base} in every element"

    @property
    def elements(self) -> Support:
        return self.base

    def contains(self, x: TensorLike) -> Tensor:
        inside = self.base.contains(x)
        return all_last(inside, min(self.ndims, inside.ndim))  # A number stands for equal elements.

    def excludes(self, x: Tensor) -> Tensor | None:
        outside = self.base.excludes(x)
        return None if outside is None else ~all_last(~outside, self.ndims)

    def nearest(self, x: Tensor) -> Tensor:
        return self.base.nearest(x)

    @property
    def bijector(self) -> Bijector:
        return Jointly([self.base.bijector], self.ndims)


def _tolerance(x: Tensor) -> float:
    """How far from an equality rounding, or printing to six places, may leave a member."""
    return max(1e-5, 8 * float(np.finfo(x.dtype).eps))


class SimplexSupport(Support):
    """Vectors of probabilities."""

    event_ndims = 1
    bijector = bijectors.Simplex()

    def __str__(self) -> str:
        return "a vector of non-negative numbers that sum to 1"

    def contains(self, x: TensorLike) -> Tensor:
        x = floating(x)
        total = ops.sum(ops.astype(x, float64), axis=-1)
        return ops.all(x >= 0, axis=-1) & (abs(total - 1) <= _tolerance(x))

    def nearest(self, x: Tensor) -> Tensor:
        return ops.clip(x, float(np.finfo(x.dtype).tiny))


class OrderedSupport(Support):
    """Increasing vectors."""

    event_ndims = 1
    bijector = bijectors.Ordered()

    def __str__(self) -> str:
        return "an increasing vector"

    def contains(self, x: TensorLike) -> Tensor:
        x = floating(x)
        return ops.all(x[..., 1:] > x[..., :-1], axis=-1) & ops.all(ops.isfinite(x), axis=-1)


class PositiveOrderedSupport(OrderedSupport):
    """Increasing vectors of positive numbers."""

    bijector = bijectors.Chain([bijectors.Exp(), bijectors.Ordered()])  # type: ignore[assignment]

    def __str__(self) -> str:
        return "an increasing vector of positive numbers"

    def contains(self, x: TensorLike) -> Tensor:
        return super().contains(x) & ops.all(floating(x) > 0, axis=-1)


class SumToZeroSupport(Support):
    """Vectors of deviations from their own mean."""

    event_ndims = 1
    bijector = bijectors.SumToZero()

    def __str__(self) -> str:
        return "a vector that sums to 0"

    def contains(self, x: TensorLike) -> Tensor:
        x, bijector = floating(x), self.bijector
        mean = x - bijector.forward(bijector.inverse(x))
        return ops.max(abs(mean), axis=-1) <= _tolerance(x) * ops.max(abs(x), axis=-1)


class CholeskyFactor(Support):
    """Lower-triangular matrices with a positive diagonal."""

    event_ndims = 2

    def __str__(self) -> str:
        return "lower triangular with a positive diagonal"

    def contains(self, x: TensorLike) -> Tensor:
        x = floating(x)
        triangular = all_last(ops.where(below_diagonal(x), ops.isfinite(x), x == 0), 2)
        return triangular & ops.all(diagonal(x) > 0, axis=-1)


class CholeskyCorrelationSupport(CholeskyFactor):
    """Cholesky factors of correlation matrices."""

    bijector = bijectors.CholeskyCorrelation()

    def __str__(self) -> str:
        return "the Cholesky factor of a correlation matrix"

    def contains(self, x: TensorLike) -> Tensor:
        x = floating(x)
        unit = ops.all(abs(ops.sum(x * x, axis=-1) - 1) <= _tolerance(x), axis=-1)
        return super().contains(x) & unit

    def nearest(self, x: Tensor) -> Tensor:
        on_diagonal = below_diagonal(x) & below_diagonal(x).mT
        return ops.where(on_diagonal, ops.clip(x, float(np.finfo(x.dtype).tiny)), x)


class PositiveDefiniteSupport(Support):
    """Covariance matrices. With `singular`, those of lower rank are members too."""

    event_ndims = 2
    bijector = bijectors.PositiveDefinite()

    def __init__(self, *, singular: bool = False) -> None:
        self.singular = singular

    def __str__(self) -> str:
        return f"symmetric and positive {'semi-definite' if self.singular else 'definite'}"

    def contains(self, x: TensorLike) -> Tensor:
        x = floating(x)
        tolerance, x = _tolerance(x), ops.astype(x, float64)
        variances = diagonal(x)
        size = ops.sqrt(variances[..., :, None]) * ops.sqrt(variances[..., None, :])
        symmetric = all_last(abs(x - x.mT) <= tolerance * size, 2)
        if self.singular:
            on_diagonal = below_diagonal(x) & below_diagonal(x).mT
            x = ops.where(on_diagonal, ops.where(x == 0, 1, x * (1 + tolerance)), x)
        with tolerating_failures():
            return symmetric & ops.all(diagonal(linalg.cholesky(x)) > 0, axis=-1)


real = RealInterval()
positive = RealInterval(0, closed=False)
nonnegative = RealInterval(0)
unit_interval = RealInterval(0, 1, closed=False)
simplex = SimplexSupport()
ordered = OrderedSupport()
positive_ordered = PositiveOrderedSupport()
sum_to_zero = SumToZeroSupport()
cholesky_correlation = CholeskyCorrelationSupport()
positive_definite = PositiveDefiniteSupport()

positive_or_infinite = PositiveOrInfinite()
probability = RealInterval(0, 1)
binary = Integers(0, 1)
count = Integers(0)
real_vector = ProductSupport(real, 1)
real_matrix = ProductSupport(real, 2)

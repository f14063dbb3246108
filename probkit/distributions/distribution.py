"""The base class of all distributions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypedDict

from probkit.core import ops, random, tree
from probkit.core.dtypes import DType, Shape, accumulator_dtype, float64, int64
from probkit.core.ops.shaping import as_shape
from probkit.core.options import as_count
from probkit.core.random import Seed
from probkit.core.tensor import Tensor, TensorLike, as_tensor
from probkit.distributions import fisher
from probkit.distributions.numerics import append_axes, diagonal, patch, spread
from probkit.distributions.parametrised import Parametrised
from probkit.distributions.supports import Support

LARGEST_COUNT = math.nextafter(2.0**63, 0)  # A larger float would wrap round in an int64.


class Options(TypedDict, total=False):
    """The options that every distribution takes."""

    validate_args: bool
    allow_nan_stats: bool


class Distribution(Parametrised):
    """A batch of probability distributions, and a tree of its parameters.

    A value is shaped (*sample axes, *batch_shape, *event_shape), and broadcasts against the batch.
    Parameters may be `Variable`s, which are read at each call.

    With `validate_args`, an invalid parameter raises ValueError if its value is known; otherwise
    it makes results NaN. With `allow_nan_stats`, an undefined statistic is NaN, and not an error.

    A subclass lists its parameters in `constraints`, passes them to this constructor in a dict,
    and gives `support`, `_log_prob` and `_sample`, and any of `_mean`, `_variance` and the like.
    Those methods find the parameters as attributes: tensors that are valid and of one dtype.
    """

    # Methods that are exact in float32. The others work in float64, and round their result.
    _single_precision: ClassVar[tuple[str, ...]] = ()
    _valid: Tensor | None = None
    _precision: DType | None = None  # The dtype that the caller's numbers were rounded to.

    def __init__(
        self,
        parameters: dict[str, Any],
        *,
        validate_args: bool = True,
        allow_nan_stats: bool = True,
    ) -> None:
        self.allow_nan_stats = bool(allow_nan_stats)
        super().__init__(parameters, validate_args=validate_args)

    @property
    def event_shape(self) -> Shape:
        """The shape of one draw from one member of the batch."""
        return ()

    @property
    def support(self) -> Support:
        """The set of possible values."""
        raise self._lacks("support")

    def log_prob(self, value: TensorLike) -> Tensor:
        """The log density or mass, shaped `value` without its event axes, broadcast with the batch.

        It is -inf outside the support.
        """
        d, x, dtype = self._with_value("log_prob", value)
        result = patch(d._excludes(x), -math.inf, d._log_prob(x))
        return d._finish(result, dtype)

    def prob(self, value: TensorLike) -> Tensor:
        """The density or mass, shaped as `log_prob`."""
        return ops.exp(self.log_prob(value))

    def sample(self, shape: Any = (), *, seed: Seed = None) -> Tensor:
        """Draws shaped (*shape, *batch_shape, *event_shape).

        Continuous draws are differentiable in the parameters. Discrete draws are int64.
        """
        shape, dtype = as_shape(shape), self.dtype
        d = self._read("sample", dtype)
        size = math.prod(shape + self.batch_shape + self.event_shape)
        valid, key = d._valid, random.next_key(seed)
        if isinstance(seed, random.Generator):  # A family's own stream must not run along this one.
            key = random.fold_in(key, 0)
        d = d._replace(_valid=None)
        return random.in_one_pass(_draw, size, d, valid, key, shape=shape, dtype=dtype)

    def mean(self) -> Tensor:
        """The mean, shaped (*batch_shape, *event_shape)."""
        return self._statistic("mean", self.event_shape)

    def variance(self) -> Tensor:
        """The variance of each element, shaped (*batch_shape, *event_shape)."""
        return self._statistic("variance", self.event_shape)

    def stddev(self) -> Tensor:
        """The standard deviation of each element, shaped (*batch_shape, *event_shape)."""
        return self._statistic("stddev", self.event_shape)

    def mode(self) -> Tensor:
        """The most probable value, shaped (*batch_shape, *event_shape)."""
        return self._statistic("mode", self.event_shape)

    def entropy(self) -> Tensor:
        """The entropy in nats, shaped `batch_shape`."""
        return self._statistic("entropy", ())

    def covariance(self) -> Tensor:
        """The covariance of the elements, shaped (*batch_shape, *event_shape, *event_shape)."""
        return self._statistic("covariance", self.event_shape * 2)

    def cdf(self, value: TensorLike) -> Tensor:
        """The probability of a draw at or below `value`, broadcast with the batch."""
        raise self._lacks("cdf")

    def log_cdf(self, value: TensorLike) -> Tensor:
        """The logarithm of `cdf`, exact where that underflows or rounds to 1."""
        raise self._lacks("log_cdf")

    def sf(self, value: TensorLike) -> Tensor:
        """The probability of a draw above `value`, broadcast with the batch."""
        raise self._lacks("sf")

    def log_sf(self, value: TensorLike) -> Tensor:
        """The logarithm of `sf`, exact where that underflows or rounds to 1."""
        raise self._lacks("log_sf")

    def quantile(self, p: TensorLike) -> Tensor:
        """The least value whose `cdf` reaches `p`, broadcast with the batch; NaN outside [0, 1]."""
        raise self._lacks("quantile")

    def fisher_sqrt(self, *, seed: Seed = None, draws: int = 8) -> dict[str, Any]:
        """A square root of the Fisher information, by parameter.

        Each entry is shaped (K, *batch_shape, *that parameter's event shape), and the information
        of a member of the batch is the sum over K of outer products. A parameter that is a
        distribution has a dict of its own. Counts, masks and bounds of the support have no entry.
        Where there is no closed form, the root is an unbiased estimate from `draws` draws.
        """
        draws = as_count("draws", draws)
        fisher.refuse_fitted_bounds(self)
        dtype = self.dtype
        d = self._read("fisher_sqrt", dtype)
        return _whole_roots(d, d._fisher_sqrt(seed, draws), dtype)

    def fisher_leaves(self, *, seed: Seed = None, draws: int = 8) -> list[Tensor | None]:
        """Internal: `fisher_sqrt` in the order of the tree's leaves; None where it has none."""
        return fisher.by_leaf(self, self.fisher_sqrt(seed=seed, draws=draws))

    def fisher_information(self, *, seed: Seed = None, draws: int = 4096) -> Tensor:
        """The Fisher information, shaped (*batch_shape, P, P).

        Its rows run over the entries of `fisher_sqrt` in the constructor's order, each flattened.

        >>> pk.distributions.Normal(0, 2).fisher_information().numpy().round(3)
        array([[0.25, 0.  ],
               [0.  , 0.5 ]])
        """
        return fisher.information(self.fisher_leaves(seed=seed, draws=draws), self.batch_shape)

    # What a family gives.

    @property
    def _has_masses(self) -> bool:
        """Whether single values have probabilities: all of them, or some beside a density."""
        return bool(self._masses()) or self.support.is_discrete

    @property
    def _searches(self) -> bool:
        """Whether a draw searches for a quantile, which takes many evaluations of the tails."""
        return any(getattr(part, "_searches", False) for part in self._nested())

    def _masses(self) -> list[Tensor]:
        """The numbers that have a probability beside a density, in float64. NaN stands for none."""
        return []

    def _censoring(self) -> tuple[Tensor, ...]:
        """Where a value is only a bound, on the left and on the right; empty if none can be."""
        return ()

    def _components(self) -> list[tuple[TensorLike, Any]]:
        """Weights, and laws with no mixture in them, of which this one is the mixture.

        An entry may hold many, along axes that it puts before the batch.
        """
        return [(1.0, self)]

    def _spans(self) -> list[tuple[Any, ...]]:
        """The chance and ends of each stretch of a scalar component's draws; NaN ends for none."""
        return [(1.0, *self.support.ends)]

    def _as_drawn(self) -> Self:
        """A copy whose density is its draws', and so its cdf's slope: uncensored and unwrapped."""
        return self._map_laws(lambda _, law: law._as_drawn())

    def _uncensored(self, joined: int = 0) -> Distribution:
        """The law of the draws, which reads no mask, and so may have a smaller batch.

        Its last `joined` batch axes stay whole, since an outer law takes them for its own.
        """
        own = lambda name, law: len(self._split_shape(name, law)[1])
        return self._map_laws(lambda name, law: law._uncensored(joined + own(name, law)))

    def _balanced(self) -> Distribution:
        """A law with this one's mean, in which a symmetric law that has none gives its centre."""
        return self._map_laws(lambda _, law: law._balanced())

    def _log_prob(self, x: Tensor) -> Tensor:
        raise self._lacks("log_prob")

    def _excludes(self, x: Tensor) -> Tensor | None:
        """Where `_log_prob` must be replaced by -inf."""
        return self.support.excludes(x)

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        raise self._lacks("sample")

    def _mean(self) -> Tensor:
        raise self._lacks("mean")

    def _variance(self) -> Tensor:
        if len(self.event_shape) == 1 and type(self)._covariance is not Distribution._covariance:
            return diagonal(self._covariance())
        raise self._lacks("variance")

    def _stddev(self) -> Tensor:
        return ops.sqrt(self._variance())

    def _mode(self) -> Tensor:
        raise self._lacks("mode")

    def _entropy(self) -> Tensor:
        raise self._lacks("entropy")

    def _covariance(self) -> Tensor:
        raise self._lacks("covariance", "" if self.event_shape else "; use variance()")

    def _fisher_sqrt(self, seed: Seed, draws: int) -> dict[str, Any]:
        """Each parameter's root: a whole tensor, or a list of K rows that broadcast.

        By default, the scores of `draws` draws, scaled so that their outer products average.
        """
        copies = self._expand((draws, *self.batch_shape))
        x = ops.stop_gradient(copies._typical(seed))
        return fisher.scores(copies, lambda e: ops.sum(e.log_prob(x)) / math.sqrt(draws))

    def _typical(self, seed: Seed) -> Tensor:
        """A draw at which to take the score."""
        return self.sample(seed=seed)

    # What the public methods share.

    def _lacks(self, method: str, advice: str = "") -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {method}{advice}")

    def _map_laws(self, function: Callable[[str, Distribution], Distribution]) -> Self:
        """A copy with `function(name, law)` for each law that this one is built from."""
        inner = lambda name, part: function(name, part) if isinstance(part, Distribution) else part
        return self._map(lambda _, x: x, inner)

    def _at_mass(self, x: Tensor) -> Tensor:
        """Which elements of `x` are among `_masses`."""
        matches = [x == ops.astype(mass, x.dtype) for mass in self._masses()]
        return functools.reduce(operator.or_, matches) if matches else as_tensor(False)

    def _is_chance(self, x: Tensor) -> Tensor:
        """Which elements of `x` are scored by a probability beside a density: masses and bounds."""
        return functools.reduce(operator.or_, self._censoring(), self._at_mass(x))

    def _nearest(self, x: Tensor) -> Tensor:
        """A draw, moved off an edge that rounding took it to, unless the edge has a mass."""
        return patch(self._at_mass(x), x, self.support.nearest(x))

    def _working_dtype(self, method: str, dtype: DType) -> DType:
        return accumulator_dtype(dtype) if method in self._single_precision else float64

    def _read(self, method: str, dtype: DType) -> Self:
        """A copy for one call of `method`, with the parameters read, checked and converted."""
        now = self if self._checked else self._map_own(as_tensor)
        d = now._cast(dtype, self._working_dtype(method, dtype))
        d._valid, d._checked, d._precision = now._validity(), True, dtype
        return d

    def _with_value(self, method: str, value: TensorLike) -> tuple[Self, Tensor, DType]:
        """`_read`, the value in the working dtype, and the dtype of the result."""
        x = as_tensor(value)
        if x.dtype.kind == "c":
            raise TypeError(f"{type(self).__name__}.{method} takes real values, not {x.dtype}")
        self._check_value_shape(method, x.shape)
        dtype = self._dtype_with(x)
        x = ops.astype(x, dtype) if x._weak and x.dtype.kind == "f" else x
        d, x = self._read(method, dtype), ops.astype(x, self._working_dtype(method, dtype))
        for mass in d._masses() if x.dtype != dtype else ():  # Rounding must not lose a mass.
            x = patch((x == ops.astype(mass, dtype)) & (x != mass), ops.astype(mass, x.dtype), x)
        return d, x, dtype

    def _check_value_shape(self, method: str, shape: Shape) -> None:
        event, batch = self.event_shape, self.batch_shape
        cut = len(shape) - len(event)
        pairs = zip(shape[:cut][::-1], batch[::-1])
        if cut < 0 or shape[cut:] != event or any(a != b and 1 not in (a, b) for a, b in pairs):
            raise ValueError(
                f"{type(self).__name__}.{method}: a value of shape {shape} does not fit "
                f"batch shape {batch} and event shape {event}"
            )

    def _finish(self, x: Tensor, dtype: DType, event_ndims: int = 0) -> Tensor:
        """A result in `dtype`, which is NaN wherever a parameter is invalid."""
        if self._valid is not None:
            spoilt = ops.astype(ops.where(self._valid, 0.0, math.nan), x.dtype)
            x = x + append_axes(spoilt, event_ndims)
        return ops.astype(spread(x, self.batch_shape + (1,) * event_ndims), dtype)

    def _statistic(self, name: str, event: Shape) -> Tensor:
        dtype = self.dtype
        d = self._read(name, dtype)
        value = ops.astype(getattr(d, f"_{name}")(), float64)
        return d._finish(spread(value, d.batch_shape + event), dtype, len(event))

    def _defined(self, ok: TensorLike, value: TensorLike, rule: str) -> Tensor:
        """A statistic that exists only where `ok` holds. `rule` says so in a message."""
        if not self.allow_nan_stats:
            advice = "pass allow_nan_stats=True to get NaN instead"
            ops.check(ok, ValueError, f"{type(self).__name__}'s {rule}; {advice}")
        return ops.where(ok, value, math.nan)

    def _noise(self, draw: Any, shape: Shape, seed: Seed, event: Shape = ()) -> Tensor:
        """Float64 draws of a `random` function without parameters, one for each of the batch."""
        return draw(shape + self.batch_shape + event, device=self._device, seed=seed)

    def _batched(self, x: Tensor, event_ndims: int = 0) -> Tensor:
        """A parameter with the whole batch shape, as a `random` function needs it."""
        x = spread(x, self.batch_shape + (1,) * event_ndims)
        return ops.asarray(x, device=self._device)

    def _part(self, part: Distribution) -> Distribution:
        """A distribution that this one is built from, as strict about statistics as this one."""
        return part if self.allow_nan_stats else part._replace(allow_nan_stats=False)


def _draw(d: Distribution, valid: Any, key: Tensor, *, shape: Shape, dtype: DType) -> Tensor:
    """`sample`, as a function of tensors alone, so that many draws can be compiled."""
    x = d._replace(_checked=True)._sample(shape, random.as_generator(key))
    if not d.support.is_discrete:
        return d._nearest(d._replace(_valid=valid)._finish(x, dtype, len(d.event_shape)))
    if valid is not None:  # An integer cannot be NaN.
        ops.check(valid, ValueError, f"{type(d).__name__} has an invalid parameter")
    return ops.astype(ops.minimum(x, LARGEST_COUNT) if x.dtype == float64 else x, int64)


def checked_distribution(
    owner: object, part: Any, name: str = "base", *, scalar: bool = False
) -> Distribution:
    """`part`, which must be a distribution, and if `scalar`, one of numbers."""
    label = f"{type(owner).__name__}: {name}"
    if not isinstance(part, Distribution):
        raise TypeError(f"{label} must be a distribution, not {part!r:.60}")
    if scalar and part.event_shape:
        raise ValueError(f"{label} must have scalar draws, but has event shape {part.event_shape}")
    return part


def _whole_roots(d: Distribution, roots: dict[str, Any], dtype: DType) -> dict[str, Any]:
    """A family's roots, with lists of rows stacked, in full shape and in `dtype`."""
    batch = d.batch_shape

    def whole(name: str, root: Any) -> Any:
        if type(root) is not list:
            return root
        shape = batch + d._split_shape(name, d._given[name])[1]
        like = d._given[name]
        rows = [ops.asarray(row, like.dtype, d._device) for row in root]
        return ops.stack([ops.broadcast_to(row, shape) for row in rows])

    def rounded(root: Tensor) -> Tensor:
        if d._valid is not None:
            root = ops.where(append_axes(d._valid, root.ndim - 1 - len(batch)), root, math.nan)
        return ops.astype(root, dtype)

    return {name: tree.map(rounded, whole(name, root)) for name, root in roots.items()}

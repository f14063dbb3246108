"""Linear Gaussian state-space models, as distributions of whole series."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Unpack

import numpy as np

from probkit.core import ops, random, tree
from probkit.core.batching import vmap
from probkit.core.dtypes import DType, Shape, float64
from probkit.core.random import Seed
from probkit.core.tensor import Tensor, TensorLike, as_tensor, is_concrete
from probkit.distributions import kalman
from probkit.distributions.bijectors import Bijector
from probkit.distributions.distribution import Distribution, Options
from probkit.distributions.numerics import all_last, diagonal, diagonal_matrix, identity, spread
from probkit.distributions.parametrised import Requirement
from probkit.distributions.supports import (
    PositiveDefiniteSupport,
    ProductSupport,
    Support,
    nonnegative,
    real,
)

# Each argument's axes at one time: n for the state, p for observations, r for extra measurements.
_AXES = {
    "transition_matrix": "nn",
    "transition_covariance": "nn",
    "observation_matrix": "pn",
    "observation_covariance": "pp",
    "initial_mean": "n",
    "initial_covariance": "nn",
    "state_shift": "n",
    "state_noise": "nn",
    "observation_shift": "p",
    "measurements": "r",
    "measurement_matrix": "rn",
    "measurement_covariance": "rr",
}
_INPUTS = ("state_shift", "state_noise", "observation_shift", "measurements")
_STABLE = "stable for a stationary start, with every eigenvalue inside the unit circle"


class Moments(NamedTuple):
    """Normal distributions in time: `mean` (..., time, k) and `covariance` (..., time, k, k).

    An element that a diffuse start has left unknown has mean NaN and infinite variance. Forecasts
    of a series of numbers have no axes of length k.
    """

    mean: Tensor
    covariance: Tensor
    stddev: Tensor


class _Series(Support):
    """Finite numbers, of which any may be missing."""

    allows_missing = True

    def __str__(self) -> str:
        return "finite, or NaN if missing"

    def contains(self, x: TensorLike) -> Tensor:
        return ~ops.isinf(x)

    def excludes(self, x: Tensor) -> Tensor:
        return ops.isinf(x)

    @property
    def bijector(self) -> Bijector:
        return real.bijector


class LinearGaussianStateSpace(Distribution):
    """The distribution of a series `y` of `num_timesteps` noisy views of a hidden state `x`:

        x[t] = transition_matrix @ x[t - 1] + state_shift[t] + N(0, transition_covariance)
        y[t] = observation_matrix @ x[t] + observation_shift[t] + N(0, observation_covariance)

    A series is (time, p), or (time,) if `observation_matrix` is a number or a vector. NaN marks a
    missing value. A square matrix may be given as its diagonal or as a number, and a whole matrix
    may have batch axes. Arguments named in `time_varying` have an axis of time before their own.

    The first state is `N(initial_mean + state_shift[0], initial_covariance)`, which may be
    "stationary". The elements marked in `diffuse` are wholly unknown instead: by default all of
    them, unless `initial_covariance` is given. The observations that first reveal them are then
    conditioned on.

    The other inputs have an axis of time too. `state_noise[t]` adds to the covariance of `x[t]`.
    The series is conditioned on `measurements[t]`, which is `measurement_matrix @ x[t]` plus noise
    of `measurement_covariance`, or NaN.

    >>> level = pk.distributions.LinearGaussianStateSpace(3, 1.0, 0.5, 1.0, 2.0)
    >>> level.smooth([1.0, np.nan, 3.0]).mean[:, 0]
    Tensor([1.8, 2. , 2.2])
    """

    _settings = ("num_timesteps", "diffuse", "time_varying")

    def __init__(
        self,
        num_timesteps: int,
        transition_matrix: TensorLike,
        transition_covariance: TensorLike,
        observation_matrix: TensorLike,
        observation_covariance: TensorLike,
        *,
        initial_mean: TensorLike = 0.0,
        initial_covariance: TensorLike | str = None,
        diffuse: bool | Sequence[bool] | None = None,
        state_shift: TensorLike = None,
        state_noise: TensorLike = None,
        observation_shift: TensorLike = None,
        measurements: TensorLike = None,
        measurement_matrix: TensorLike = None,
        measurement_covariance: TensorLike = None,
        time_varying: Sequence[str] = (),
        **options: Unpack[Options],
    ) -> None:
        arguments = locals()
        given = {name: arguments[name] for name in _AXES if arguments[name] is not None}
        self.num_timesteps = operator.index(num_timesteps)
        self.time_varying = (time_varying,) if isinstance(time_varying, str) else (*time_varying,)
        self._stationary = isinstance(initial_covariance, str)
        if self.num_timesteps < 1:
            raise self._error(f"num_timesteps must be at least 1, but is {num_timesteps}")
        for name in self.time_varying:
            if name not in given or name.startswith("initial"):
                raise self._error(f"time_varying names {name!r}, which is not a matrix given here")
        if self._stationary and given.pop("initial_covariance") != "stationary":
            raise self._error('initial_covariance must be a covariance or "stationary"')
        if (measurements is None) != (measurement_covariance is None) or (
            measurements is None and measurement_matrix is not None
        ):
            raise self._error("measurements and measurement_covariance must be given together")
        given = {name: self._accept(name, x) for name, x in given.items()}
        self._ranks = self._find_ranks(given)
        self._sizes = self._find_sizes(given)
        marks = np.asarray(initial_covariance is None if diffuse is None else diffuse)
        if marks.dtype != bool or marks.shape not in ((), self._sizes[:1]):
            raise self._error(f"diffuse must be one bool, or {self._sizes[0]}, but is {diffuse}")
        self.diffuse = tuple(np.broadcast_to(marks, self._sizes[:1]).tolist())
        if initial_covariance is None and not all(self.diffuse):
            raise self._error("initial_covariance is needed unless the whole state is diffuse")
        super().__init__(given, **options)

    @property
    def parameters(self) -> dict[str, Any]:
        return super().parameters | (
            {"initial_covariance": "stationary"} if self._stationary else {}
        )

    @property
    def event_shape(self) -> Shape:
        return (self.num_timesteps, self._sizes[1])[: 1 if self._is_scalar else 2]

    @property
    def support(self) -> Support:
        return ProductSupport(_Series(), len(self.event_shape))

    def filter(self, value: TensorLike) -> Moments:
        """Each state, given the series and the extra measurements up to its time."""
        d, y, dtype = self._with_value("filter", value)
        return d._moments(d._each(kalman.filtered, d._series(y)), dtype)

    def smooth(self, value: TensorLike) -> Moments:
        """Each state, given the whole series and all the extra measurements."""
        d, y, dtype = self._with_value("smooth", value)
        return d._moments(d._each(kalman.smoothed, d._series(y)), dtype)

    def forecast(self, value: TensorLike, steps: int) -> Moments:
        """The `steps` observations that follow the series `value`, each given all of it.

        If any argument has an axis of time, it must cover the future too: `num_timesteps` is then
        the length of `value` plus `steps`.
        """
        y, axis, steps = as_tensor(value), -len(self.event_shape), operator.index(steps)
        if steps < 1 or y.ndim < -axis:
            raise self._error(f"cannot forecast {steps} steps from a value of shape {y.shape}")
        length = y.shape[axis] + steps
        if any(map(self._has_time, self._given)) and length != self.num_timesteps:
            raise self._error(
                f"a forecast to step {length} needs the inputs for that many steps, but "
                f"num_timesteps is {self.num_timesteps}; build the model with the future inputs too"
            )
        future = (*y.shape[:axis], steps, *y.shape[y.ndim + axis + 1 :])
        missing = ops.full(future, math.nan, dtype=self._dtype_with(y), device=y.device)
        y = ops.concat([ops.astype(y, missing.dtype), missing], axis=axis)
        d, y, dtype = self._replace(num_timesteps=length)._with_value("forecast", y)
        mean, *spreads = d._predicted(d._series(y))
        moments = d._moments(
            (mean[..., -steps:, :], *[x[..., -steps:, :, :] for x in spreads]), dtype
        )
        if not self._is_scalar:
            return moments
        return Moments(moments.mean[..., 0], moments.covariance[..., 0, 0], moments.stddev[..., 0])

    # Shapes and validity.

    def _error(self, message: str) -> ValueError:
        return ValueError(f"{type(self).__name__}: {message}")

    def _has_time(self, name: str) -> bool:
        return name in _INPUTS or name in self.time_varying

    def _find_ranks(self, given: dict[str, Any]) -> tuple[tuple[str, int], ...]:
        """How many of its own axes each argument has, besides that of time."""
        ranks = {n: min(len(_AXES[n]), x.ndim - self._has_time(n)) for n, x in given.items()}
        if ranks["observation_matrix"] < 2 and "observation_shift" in ranks:
            ranks["observation_shift"] = min(ranks["observation_shift"], 0)
        for name, x in given.items():
            if self._has_time(name) and x.shape[-1 - ranks[name] :][:1] != (self.num_timesteps,):
                raise self._error(
                    f"{name} has shape {x.shape}, but needs an axis of {self.num_timesteps} steps "
                    f"before its own ({', '.join(_AXES[name])})"
                )
        return tuple(ranks.items())

    def _find_sizes(self, given: dict[str, Any]) -> tuple[int, ...]:
        """The lengths n, p and r."""
        found: dict[str, tuple[int, str]] = {}
        for name, rank in self._ranks:
            axes, shape = _AXES[name], given[name].shape
            lengths = list(zip(axes[::-1], shape[::-1][:rank]))
            if rank < len(axes) and (axes in ("pn", "rn") or name == "measurements"):
                lengths += [(axis, 1) for axis in axes[: len(axes) - rank]]
            for axis, length in lengths:
                first, source = found.setdefault(axis, (length, name))
                if first != length or not length:
                    other = f"{source} of shape {given[source].shape}"
                    raise self._error(f"{name} of shape {shape} does not fit {other}")
        n, p, r = (found.get(axis, (1,))[0] for axis in "npr")
        if "measurements" in given and "measurement_matrix" not in given and r != n:
            raise self._error(f"{r} measurements of {n} states need a measurement_matrix")
        return n, p, r

    @property
    def _is_scalar(self) -> bool:
        return dict(self._ranks)["observation_matrix"] < 2

    def _event_ndims(self, name: str) -> int:
        return dict(self._ranks)[name] + self._has_time(name)

    def _relations(self) -> Iterator[Requirement]:
        for name, rank in self._ranks:
            x = self._given[name]
            support: Support = _Series() if name == "measurements" else real
            if name.endswith(("covariance", "noise")):
                support = PositiveDefiniteSupport(singular=True) if rank == 2 else nonnegative
            elif not is_concrete(x):
                continue
            ok = support.contains(x)
            if not is_concrete(ok) or not self.validate_args:  # Else the message shows the element.
                ok = all_last(ok, self._event_ndims(name) - support.event_ndims)
            yield name, x, ok, str(support)
        if self._stationary:
            settles = self._cast(float64, float64)._settled()[1]
            yield "transition_matrix", self._whole("transition_matrix"), settles, _STABLE

    # The arguments as the filter takes them.

    def _whole(self, name: str) -> Tensor:
        """An argument with all its axes."""
        x, axes, rank = self._given[name], _AXES[name], dict(self._ranks)[name]
        shape = tuple(dict(zip("npr", self._sizes))[axis] for axis in axes)
        if rank == len(axes):
            return (x + x.mT) / 2 if name.endswith(("covariance", "noise")) else x
        vector = x if rank else x[..., None]
        if axes in ("pn", "rn"):
            return vector[..., None, :]
        vector = spread(vector, shape[-1:])
        return diagonal_matrix(vector) if len(axes) == 2 else vector

    def _settled(self) -> tuple[Tensor, Tensor]:
        """The stationary covariance of the elements that are not diffuse, and whether it exists."""
        proper = ~np.array(self.diffuse)
        mask = ops.asarray(np.outer(proper, proper), device=self._device)

        def first(name: str) -> Tensor:
            x = self._whole(name)
            return ops.where(mask, x[..., 0, :, :] if self._has_time(name) else x, 0)

        return kalman.stationary_covariance(
            first("transition_matrix"), first("transition_covariance")
        )

    def _each(self, function: Callable[..., Any], data: Any, ndims: Any = 2) -> Any:
        """`function(system, data)` for each member of the batch. `ndims` counts event axes."""
        arrays = {name: self._whole(name) for name in self._given}
        unit = ops.eye(self._sizes[0], device=self._device)
        arrays.setdefault(
            "initial_covariance", self._settled()[0] if self._stationary else 0 * unit
        )
        if "measurements" in arrays:
            arrays.setdefault("measurement_matrix", unit)
        diffuse = tuple(np.flatnonzero(self.diffuse).tolist())
        if diffuse:
            arrays["transition_matrix"] = kalman.without_residues(arrays["transition_matrix"])
        leaves, structure = tree.flatten((arrays, data))
        own = {name: len(_AXES[name]) + self._has_time(name) for name in arrays}
        cuts = [x.ndim - n for x, n in zip(leaves, tree.leaves((own, ndims)))]
        batch = ops.broadcast_shapes(*[x.shape[:cut] for x, cut in zip(leaves, cuts)])

        def one(*leaves: Tensor) -> Any:
            rebuilt: Any = structure.unflatten(leaves)
            arrays, data = rebuilt
            varying = {name: arrays.pop(name) for name in list(arrays) if self._has_time(name)}
            return function(kalman.System(arrays, varying, diffuse), data)

        if not batch:
            return one(*leaves)
        flat = [
            ops.reshape(spread(x, batch + x.shape[cut:]), (math.prod(batch), *x.shape[cut:]))
            if cut
            else x
            for x, cut in zip(leaves, cuts)
        ]
        results = vmap(one, tuple(0 if cut else None for cut in cuts))(*flat)
        return tree.map(lambda x: ops.reshape(x, batch + x.shape[1:]), results)

    def _series(self, y: Tensor) -> Tensor:
        return y[..., None] if self._is_scalar else y

    def _value(self, y: Tensor) -> Tensor:
        return y[..., 0] if self._is_scalar else y

    def _predicted(self, y: Tensor | None = None) -> tuple[Tensor, ...]:
        """The moments of new observations, where the series is missing from then on."""
        ahead = partial(kalman.filtered, running=False)
        states = kalman.smoothed if "measurements" in self._given else ahead
        if y is None:
            y = ops.full((self.num_timesteps, self._sizes[1]), math.nan, device=self._device)
        return self._each(lambda system, y: kalman.observed(system, states(system, y)), y)

    def _moments(self, parts: Sequence[Tensor], dtype: DType) -> Moments:
        mean, covariance, vague, root = parts
        covariance = covariance + root @ root.mT
        covariance = (covariance + covariance.mT) / 2
        unknown, size = diagonal(vague) > 0, mean.shape[-1]
        on_diagonal = identity(size, mean) > 0
        # Rounding each entry could make the matrix indefinite, but not after this.
        margin = 1 + (size - 1) * float(np.finfo(dtype).eps)
        covariance = ops.where(on_diagonal, ops.clip(covariance, 0) * margin, covariance)
        blank = ops.where(on_diagonal, math.inf, math.nan)
        covariance = ops.where(unknown[..., :, None] | unknown[..., None, :], blank, covariance)
        return Moments(
            self._finish(ops.where(unknown, math.nan, mean), dtype, 2),
            self._finish(covariance, dtype, 3),
            self._finish(ops.sqrt(diagonal(covariance)), dtype, 2),
        )

    # The methods of every distribution.

    def _log_prob(self, x: Tensor) -> Tensor:
        return self._each(kalman.log_likelihood, self._series(x))

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        if any(self.diffuse):
            raise self._error("a diffuse start cannot be drawn from; give an initial_covariance")
        return self._draw(shape, seed)

    def _typical(self, seed: Seed) -> Tensor:
        return self._draw((), random.as_generator(seed))  # No score depends on a diffuse start.

    def _draw(self, shape: Shape, seed: random.Generator) -> Tensor:
        sizes = dict(zip("npr", self._sizes))
        names = [
            n for n in self._given if n.endswith(("covariance", "noise")) and "initial" not in n
        ]
        events: dict[str, Shape] = {"initial": (sizes["n"],)}
        events |= {name: (self.num_timesteps, sizes[_AXES[name][0]]) for name in names}
        normals = {name: self._noise(random.normal, shape, seed, e) for name, e in events.items()}
        ndims = {name: len(event) for name, event in events.items()}
        return self._value(self._each(kalman.simulate, normals, ndims))

    def _mean(self) -> Tensor:
        mean, _, vague, _ = self._predicted()
        known = ~(diagonal(vague) > 0)
        return self._value(self._defined(known, mean, "mean is undefined after a diffuse start"))

    def _mode(self) -> Tensor:
        return self._mean()

    def _variance(self) -> Tensor:
        return self._value(diagonal(self._moments(self._predicted(), float64).covariance))

    def _entropy(self) -> Tensor:
        return 0.5 * math.prod(self.event_shape) - self._log_prob(self._mean())

"""The `m` that a model's function is given."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from probkit import distributions as dist
from probkit.core import ops, tree
from probkit.core.context import current
from probkit.core.devices import CPU
from probkit.core.dtypes import Shape, float64
from probkit.core.tensor import Tensor, TensorLike, as_tensor
from probkit.distributions.process import Process
from probkit.infer.graph.layout import Layout
from probkit.infer.graph.sites import Observation, Run, Site, fits, whole_shape


class UncodedColumn(Exception):
    """`by=` named a column that has no levels yet. The model codes it, and is traced again."""


class Recorder:
    """The `m` of a model's function, which declares unknowns and data through it."""

    def __init__(
        self,
        levels: Mapping[str, tuple[Any, ...]],
        unknown: Callable[[Shape], Tensor],
        fitted: Layout | None = None,
        device: str | None = None,
    ) -> None:
        """`unknown` makes a placeholder. A `fitted` layout settles the shapes of the unknowns."""
        self._known_levels, self.unknown, self.fitted = levels, unknown, fitted
        self._trace, self._names = current().trace, set[str]()
        self.run, self._device = Run(), device or CPU

    def param(
        self,
        name: str,
        prior: Any = None,
        *,
        shape: int | Iterable[int] = (),
        by: str | None = None,
        support: Any = None,
        init: TensorLike = None,
    ) -> Tensor:
        """An unknown. With no prior it is flat on its support. A discrete one is summed out.

        `shape` includes event axes. Shape and support default to the prior's. `by="region"` adds
        a first axis, with an entry for each level of that column. `init` is where a search starts.
        """
        return self.declare(Site(name, prior, support, _as_shape(name, shape), by, init=init))

    def latent(
        self, name: str, prior: Any, *, shape: int | Iterable[int] = (), by: str | None = None
    ) -> Tensor:
        """A random effect: `fit` integrates it out, and `sample` draws it. Shaped as by `param`."""
        if prior is None:
            raise ValueError(f"the latent {name!r} needs a prior to be integrated over")
        return self.declare(Site(name, prior, None, _as_shape(name, shape), by, latent=True))

    def observe(
        self, name: str, distribution: Any, value: TensorLike, *, weights: TensorLike = None
    ) -> None:
        """Data, to whose shape the distribution may broadcast. Weights multiply log densities."""
        self._claim(name)
        _require_distribution(name, distribution)
        value = None if value is None else as_tensor(value)
        weights = None if weights is None else as_tensor(weights)
        distribution, value, weights = self._placed((distribution, value, weights))
        if value is not None and isinstance(distribution, Process):
            distribution = distribution.sized(value.shape)
        observation = Observation(name, distribution, None, None, whole_shape(distribution))
        if value is not None:
            observation.value, observation.shape = value, value.shape
            events = tuple(distribution.event_shape)
            batch = value.shape[: value.ndim - len(events)]
            if batch + events != value.shape or not fits(distribution.batch_shape, batch):
                raise ValueError(
                    f"site {name!r} has a distribution of shape {whole_shape(distribution)}, which "
                    f"does not broadcast to its observations' shape {value.shape}; reshape one of "
                    "them, so that each observation meets one distribution"
                )
            if weights is not None:
                observation.weights = _row_weights(name, weights, batch)
        self.run.observations[name] = observation

    def factor(self, name: str, log_density: TensorLike, *, prior: bool = False) -> None:
        """Add the sum of `log_density` to the log likelihood, or to the log prior."""
        self._claim(name)
        factors = self.run.prior_factors if prior else self.run.factors
        factors[name] = ops.asarray(log_density, float64)

    def derived(self, name: str, value: TensorLike, *, support: Any = None) -> Tensor:
        """Report `value` with its uncertainty, and give it back.

        Given a `support`, a fit treats it as a parameter of that support: its interval stays
        inside, and it is tested against zero if it can take either sign. With none it has no test.
        """
        self._claim(name)
        if support is not None:
            _require_support(name, support)
            self.run.derived_supports[name] = support
        self.run.deriveds[name] = ops.asarray(value, float64)
        return as_tensor(value)

    def declare(self, site: Site) -> Tensor:
        """Settle a site's support and shape, and give it its value."""
        for name in dict.fromkeys([site.name, *site.names]):
            self._claim(name)
        if site.prior is not None:
            _require_distribution(site.name, site.prior)
        site.prior, site.support = self._placed((site.prior, site.support))
        if site.support is None:
            site.support = dist.real if site.prior is None else site.prior.support
            site.own_support = True
        _require_support(site.name, site.support)
        discrete, support = site.support.is_discrete, site.support
        if discrete and (site.prior is None or support.event_ndims or support.high is None):
            raise ValueError(
                f"the unknown {site.name!r} is discrete, and can be summed out only if its prior "
                "is on finitely many numbers; bound it, as in dist.Truncated(prior, high=100)"
            )
        site.shape = self._shape(site)
        if isinstance(site.prior, Process):
            site.prior = site.prior.sized(site.shape)
        self.run.sites[site.name] = site
        free = site.shape if discrete else tuple(support.bijector.inverse_shape(site.shape))
        site.set_free(self.unknown(free))
        site.value = site.value.to(site.free.device)
        return site.value

    def _placed(self, parts: Any) -> Any:
        """With the model's device for arrays that were written as lists, or captured."""
        if self._device == CPU:
            return parts
        astray = lambda x: isinstance(x, Tensor) and x.shape and x.device == CPU
        return tree.map(lambda x: x.to(self._device) if astray(x) else x, parts)

    def _claim(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a site's first argument is its name, not a {type(name).__name__}")
        if current().trace is not self._trace:
            raise ValueError(
                f"the site {name!r} is declared inside scan, cond, while_loop, vmap or jit, whose "
                "body is traced once for all its steps. Declare an unknown before the loop, with "
                "an entry for each step, and scan over it; for data, let the loop return each "
                "step's parameters, and observe them all in one call after it"
            )
        if name in self._names:
            raise ValueError(f"the site name {name!r} is used twice; give each site its own")
        self._names.add(name)

    def _shape(self, site: Site) -> Shape:
        levels = () if site.by is None else (len(self._levels(site.by)),)
        if self.fitted is not None:  # Other rows must not change the unknowns.
            if site.name not in self.fitted.unknowns:
                raise ValueError(f"the model declares {site.name!r} in some runs and not in others")
            shape = levels + self.fitted.unknowns[site.name].shape[len(levels) :]
            extends = isinstance(site.prior, dist.GaussianProcess)
            return shape[:-1] + site.prior.event_shape if extends else shape
        prior, shape = site.prior, site.shape
        spanned = isinstance(prior, Process) and prior.spans_levels and levels and not shape
        if isinstance(prior, Process):
            prior = prior.sized(levels + shape)
        own = () if prior is None else whole_shape(prior)
        if spanned and own != levels:
            raise ValueError(
                f"the prior of {site.name!r} has shape {own}, but {site.by!r} has {sum(levels)} "
                "levels in these rows; number them from 0 and leave out by=, or for one whole "
                "draw a level, give shape= too"
            )
        if not shape and not spanned:
            per_level = (
                levels and site.prior and tuple(site.prior.batch_shape[:1]) in (levels, (1,))
            )
            shape = own[1:] if per_level else own
        shape = levels + shape
        if not fits(own, shape):
            raise ValueError(
                f"the prior of {site.name!r} has shape {own}, which does not broadcast to {shape}; "
                "shape= includes the prior's event axes"
            )
        if len(shape) < site.support.event_ndims:
            raise ValueError(
                f"{site.name!r} has shape {shape}, but a point of its support has "
                f"{site.support.event_ndims} axes; give shape="
            )
        return shape

    def _levels(self, column: str) -> tuple[Any, ...]:
        if column not in self._known_levels:
            raise UncodedColumn(column)
        return self._known_levels[column]


def _as_shape(name: str, shape: Any) -> Shape:
    try:
        lengths = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else [shape]))
    except TypeError:
        raise TypeError(f"the shape of {name!r} must be whole numbers, not {shape!r}") from None
    if any(length < 0 for length in lengths):
        raise ValueError(f"the shape of {name!r} cannot be negative, as {lengths} is")
    return lengths


def _require_distribution(name: str, given: Any) -> None:
    if isinstance(given, type) or not hasattr(given, "log_prob"):
        raise TypeError(
            f"site {name!r} needs a distribution, such as dist.Normal(0, 1), not {given!r:.60}"
        )


def _require_support(name: str, given: Any) -> None:
    if not hasattr(given, "contains"):
        raise TypeError(
            f"the support of {name!r} must be one such as dist.positive or dist.interval(0, 5), "
            f"not {given!r}"
        )


def _row_weights(name: str, weights: Tensor, batch: Shape) -> Tensor:
    if weights.ndim == 1 and weights.shape == batch[:1]:
        weights = ops.reshape(weights, batch[:1] + (1,) * (len(batch) - 1))
    if not fits(weights.shape, batch):
        raise ValueError(
            f"site {name!r} has weights of shape {weights.shape} for log densities of shape {batch}"
        )
    return ops.astype(weights, float64)

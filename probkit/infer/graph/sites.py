"""A model's sites at one value of its unknowns, and the densities that follow."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Protocol

import numpy as np

from probkit import distributions as dist
from probkit.core import ops, tree
from probkit.core.dtypes import Shape, float64
from probkit.core.random import Seed
from probkit.core.tensor import Tensor, is_concrete, peek


class View(Protocol):
    """Reports an unknown under other names, and in other terms, than the model computes with."""

    names: tuple[str, ...]
    bounds: tuple[float, float]

    def show(self, value: Tensor) -> Tensor:
        """A quantity for each of `names`, along a first axis."""

    def restore(self, shown: Tensor) -> Tensor:
        """The inverse of `show`."""


@dataclass
class Site:
    """An unknown in one run. `free` is the unconstrained form of `value`, if it came from one."""

    name: str
    prior: Any
    support: Any
    shape: Shape
    by: str | None = None
    latent: bool = False
    init: Any = None
    view: View | None = None
    sampling_prior: Any = None  # Takes the place of `prior` everywhere but in `fit`.
    scales: tuple[str, ...] = ()  # For a correlations' factor, the sites that scale its rows.
    own_support: bool = False  # Whether its support is its prior's.
    stretch: Any = None  # For unit normals that stand for effects, their scales, or a factor.
    is_autocorrelation: bool = False  # That of a formula's series, which degenerates at 1 or -1.
    free: Any = None
    value: Any = None

    @property
    def names(self) -> tuple[str, ...]:
        """The quantities that report it."""
        return self.view.names if self.view else (self.name,)

    def stacked(self) -> Tensor:
        """Those quantities' values, along a first axis."""
        return self.view.show(self.value) if self.view else self.value[None]

    def shown(self) -> dict[str, Tensor]:
        """The same, by name."""
        return dict(zip(self.names, ops.unstack(self.stacked()) if self.view else [self.value]))

    @property
    def is_white(self) -> bool:
        """Whether its prior is stated on its real numbers, which are standard normal."""
        return self.own_support and getattr(self.support, "is_white", False)

    def log_prior(self, *, fitting: bool = False) -> Tensor:
        """Its prior's log densities."""
        if self.is_white:
            return dist.Normal().log_prob(self.free)
        prior = self.prior if fitting else self.sampling_prior or self.prior
        if not self.support.is_discrete and getattr(prior, "support", dist.real).is_discrete:
            raise ValueError(
                f"the {type(prior).__name__} prior of {self.name!r} is on whole numbers, but its "
                "support= is continuous; leave that out, and bound the prior by dist.Truncated"
            )
        masses: Any = [] if self.support.is_discrete else getattr(prior, "_masses", list)()
        inside = [self.support.elements.contains(x) for x in masses]
        if any(not is_concrete(x) or peek(x).any() for x in inside):
            raise ValueError(
                f"the {type(prior).__name__} prior of {self.name!r} has a mass at a point, which a "
                "continuous unknown never lands on; write it as a dist.Bernoulli unknown times a "
                "continuous one"
            )
        return prior.log_prob(self.value)

    def set_free(self, free: Tensor) -> None:
        """Take the value that these real numbers map to."""
        discrete = self.support.is_discrete
        self.free = free
        self.value = ops.astype(free, int) if discrete else self.support.bijector.forward(free)


@dataclass
class Observation:
    """Data and their distribution, in one run."""

    name: str
    distribution: Any
    value: Any
    weights: Tensor | None
    shape: Shape  # That of the data, or of the distribution where there are none.

    @property
    def batch_shape(self) -> Shape:
        """The shape of its log densities."""
        return self.shape[: len(self.shape) - len(self.distribution.event_shape)]

    @property
    def uncensored(self) -> Any:
        """The distribution of the outcome itself, whether or not it was seen in full."""
        law = self.distribution
        return law._uncensored() if isinstance(law, dist.Distribution) else law

    @property
    def censoring(self) -> dict[str, Tensor]:
        """Its masks by side, from a `Censored` at any depth, as among a mixture's components."""
        is_censored = lambda law: isinstance(law, dist.Censored)
        laws = filter(is_censored, tree.flatten(self.distribution, is_leaf=is_censored)[0])
        found = [(side, law.parameters.get(side)) for law in laws for side in ("left", "right")]
        return {side: mask for side, mask in found if mask is not None}

    def unobserved(self) -> Observation:
        """The site as a prediction needs it: without its data, weights or censoring."""
        return Observation(self.name, self.uncensored, None, None, self.shape)

    def log_prob(self) -> Tensor:
        """The weighted log densities, in the data's batch shape."""
        if self.value is None:
            raise ValueError(f"site {self.name!r} has no data, so the model can only simulate")
        density = self.distribution.log_prob(self.value)
        return density if self.weights is None else ops.chain(*ops.promote(self.weights, density))

    def draw(self, seed: Seed) -> Tensor:
        """New data of the same shape."""
        return draw(self.uncensored, self.shape, seed)


@dataclass
class Run:
    """All that a model's function declares, by name."""

    sites: dict[str, Site] = field(default_factory=dict)
    observations: dict[str, Observation] = field(default_factory=dict)
    factors: dict[str, Tensor] = field(default_factory=dict)
    prior_factors: dict[str, Tensor] = field(default_factory=dict)
    deriveds: dict[str, Tensor] = field(default_factory=dict)
    derived_supports: dict[str, Any] = field(default_factory=dict)

    def terms(self) -> dict[str, Tensor]:
        """The log likelihood's terms by site, not yet summed."""
        return {name: o.log_prob() for name, o in self.observations.items()} | self.factors

    def log_likelihood(self) -> Tensor:
        """The log density of the data, given all the unknowns."""
        return total(self.terms().values())

    def pointwise(self, row_sets: Iterable[Iterable[str]]) -> Tensor:
        """The log likelihood by row. The sites in each set share rows, and sets follow on."""
        terms = self.terms()
        return ops.concat(
            [reduce(ops.add, [by_row(terms[n]) for n in names]).ravel() for names in row_sets]
        )

    def prior_terms(self, *, fitting: bool = False) -> dict[str, Tensor]:
        """The log prior's terms by site, in the unknowns as written."""
        terms = {}
        for name, site in self.sites.items():
            if (site.prior if fitting else site.sampling_prior or site.prior) is not None:
                terms[name] = site.log_prior(fitting=fitting)
        return terms | self.prior_factors

    def log_prior(self) -> Tensor:
        """The log density of all the unknowns, as written."""
        return total(self.prior_terms().values())

    def log_jacobian(self) -> Tensor:
        """What turns a density of the unknowns into one of the flat vector."""
        return total(map(_log_jacobian, self.sites.values()))

    def log_density(self) -> Tensor:
        """The log posterior density of the flat vector, up to a constant."""
        return self.log_likelihood() + self.log_prior() + self.log_jacobian()

    def fitting_prior(self) -> Tensor:
        """The log prior that `fit` uses, without the random effects."""
        terms = self.prior_terms(fitting=True)
        latent = {name for name, site in self.sites.items() if site.latent}
        return total(term for name, term in terms.items() if name not in latent)

    def joint_terms(self) -> list[Tensor]:
        """The terms of the log density of data and random effects, not yet summed."""
        latents = [site for site in self.sites.values() if site.latent]
        priors = [site.log_prior(fitting=True) for site in latents if site.prior is not None]
        return [*self.terms().values(), *priors, *map(_log_jacobian, latents)]

    def values(self) -> dict[str, Tensor]:
        """Every reported quantity: the unknowns, then the derived values."""
        shown = {name: x for site in self.sites.values() for name, x in site.shown().items()}
        return shown | self.deriveds


def by_row(term: Tensor) -> Tensor:
    """Log densities, summed over all but their first axis."""
    return ops.sum(term, axis=tuple(range(1, term.ndim)))


def whole_shape(distribution: Any) -> Shape:
    """The shape of one draw."""
    return (*distribution.batch_shape, *distribution.event_shape)


def draw(distribution: Any, shape: Shape, seed: Seed) -> Tensor:
    """Independent draws that fill `shape`, to which the distribution broadcasts."""
    own = whole_shape(distribution)
    own = (1,) * (len(shape) - len(own)) + own
    # Axes along which the distribution repeats are drawn first, and then moved into place.
    repeats = [axis for axis in range(len(shape)) if own[axis] != shape[axis]]
    counts = tuple(shape[axis] for axis in repeats)
    rest = tuple(length for axis, length in enumerate(own) if axis not in repeats)
    draws = ops.reshape(distribution.sample(counts, seed=seed), counts + rest)
    return ops.moveaxis(draws, tuple(range(len(repeats))), tuple(repeats))


def _log_jacobian(site: Site) -> Tensor:
    if site.is_white:
        return ops.zeros(())
    return site.support.bijector.forward_log_det_jacobian(site.free)


def total(terms: Iterable[Tensor]) -> Tensor:
    """The sum of all their entries."""
    sums = [ops.sum(ops.astype(term, float64)) for term in terms]
    return sum(sums[1:], sums[0]) if sums else ops.zeros(())


def fits(shape: Iterable[int], target: Shape) -> bool:
    """Whether `shape` broadcasts to `target`, and not past it."""
    try:
        return np.broadcast_shapes(tuple(shape), target) == target
    except ValueError:
        return False


def per_entry(sites: Collection[Site], value: Callable[[Site], Any]) -> np.ndarray:
    """Each site's `value`, once for each of its entries in the flat vector."""
    return np.repeat([value(site) for site in sites], [site.free.size for site in sites])

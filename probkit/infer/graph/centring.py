"""Reparameterisation: the same posterior in coordinates that have no funnels.

Unknowns whose priors depend on other unknowns are put in layers, each after those that it reads.
A layer's coordinates then stand for its unknowns through a guide.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from probkit import distributions as dist
from probkit.core import ops
from probkit.core.derivatives import grad
from probkit.core.structure.replay import Replay
from probkit.core.tensor import Tensor
from probkit.distributions.location_scale import LocationScale
from probkit.distributions.process import Process
from probkit.infer.graph.guides import (
    AS_WRITTEN,
    NON_CENTRED,
    Centring,
    Correlated,
    Entrywise,
    Guide,
    Markov,
    Outlined,
    Weights,
    Whitened,
)
from probkit.infer.graph.series import find_series
from probkit.infer.graph.sites import Site, total
from probkit.infer.graph.stretches import Stretch, stretches
from probkit.infer.graph.sufficient import log_posterior
from probkit.infer.graph.trace import ModelGraph

_DEEPEST = 4  # Layers. Sites below these are a loop over time, and are tried as one series.
_SHORTEST_SERIES = 5  # Entries. Fewer make no funnel that is worth the search.
_UNIT_DATA = Centring(1.0, 1.0, 0.0)  # A series' prior may be improper, so it starts with these.


class Layer(NamedTuple):
    """Sites that share a guide. `make` gives it from the model, the flat vector and a centring.

    The guide takes a `turned` site's entries column by column.
    """

    names: list[str]
    make: Callable[..., Guide]
    first: Centring = NON_CENTRED
    turned: bool = False


class Reparameterised:
    """The maps between a model's flat vector and the sampler's, which has the same layout.

    A `centring` is shaped (3, size): the rows of a `Centring`, for the coordinates in `index`.
    """

    def __init__(self, model: ModelGraph) -> None:
        self._model, self._layers = model, model.remember(_layers)
        self.names = [name for layer in self._layers for name in layer.names]
        self.index = np.array([i for layer in self._layers for i in self._coordinates(layer)], int)
        self.size = len(self.index)

    def _coordinates(self, layer: Layer) -> np.ndarray:
        unknowns = [self._model.layout.unknowns[name] for name in layer.names]
        places = [np.r_[u.span].reshape(u.free_shape) for u in unknowns]
        return np.concatenate([x.ravel("F" if layer.turned else "C") for x in places])

    def first_centring(self, unset: Sequence[str]) -> np.ndarray:
        """Non-centred for the sites that are `unset`. The others have starts in their own terms."""
        rows, free = [], set(unset)
        for layer in self._layers:
            first = layer.first if free.issuperset(layer.names) else AS_WRITTEN
            rows += [first] * len(self._coordinates(layer))
        return np.reshape(rows, (-1, 3)).T.copy()

    def _parts(self, centring: Tensor) -> Iterator[tuple[Any, Callable[[Tensor], Guide]]]:
        """Each layer's place in the flat vector, and its guide as a function of that vector."""
        start, model = 0, self._model
        for layer in self._layers:
            at = self._coordinates(layer)
            own = Centring(*ops.unstack(centring[:, start : start + len(at)]))
            start += len(at)
            place = slice(at[0], at[-1] + 1) if np.all(np.diff(at) == 1) else at
            yield place, partial(layer.make, model, centring=own)

    def written(self, z: Tensor, centring: Tensor) -> list[Tensor]:
        """The model's vector, and the log of that map's Jacobian determinant."""
        vector, terms = z, []
        for at, guide_at in self._parts(centring):
            guide = guide_at(vector)
            vector = vector.at[at].set(guide.written(z[at]))
            terms.append(guide.log_jacobian)
        return [vector, total(terms)]

    def standard(self, vector: Tensor, centring: Tensor) -> list[Tensor]:
        """The sampler's vector."""
        z = vector
        for at, guide_at in self._parts(centring):
            z = z.at[at].set(guide_at(vector).standard(vector[at]))
        return [z]

    def evidence(self, vector: Tensor, gradient: Tensor, centring: Tensor) -> list[Tensor]:
        """For each coordinate in `index`: a place, the slope of all but its prior, and a weight.

        `gradient` is that of the sampler's density. So a slope holds later layers still in the
        sampler's terms, much as if they were integrated out.
        """
        found = []
        for at, guide_at in self._parts(centring):
            guide = guide_at(vector)
            rest = lambda x, g=guide, at=at: ops.sum(gradient[at] * g.standard(x)) - g.log_prior(x)
            x = vector[at]
            found.append((*guide.seen(x, grad(rest)(x)), guide.weight(x)))
        return [ops.concat(parts) for parts in zip(*found)]

    def log_density(self, z: Tensor, centring: Tensor) -> list[Tensor]:
        """The log posterior density of the sampler's vector."""
        vector, log_jacobian = self.written(z, centring)
        return [log_posterior(self._model, vector) + log_jacobian]


def _layers(model: ModelGraph) -> list[Layer]:
    sites = model.sites.sites
    owners = {site.free: name for name, site in sites.items()}

    def reads(parts: Any) -> set[str]:
        return {
            owners[x] for x in model.slicer.upstream(model.substitute.tensors(parts)) if x in owners
        }

    run, needs, alone = model.sites, dict[str, set[str]](), dict[str, Layer]()
    stretched = stretches(model)
    # Each term with the unknowns that it reads, and the least size of a series that it can be of.
    # One with more entries than a site has runs over rows of data.
    terms: list[Any] = [(t, reads(t), 0) for t in run.prior_factors.values()]
    terms += [(t, reads(t), t.size) for t in run.factors.values()]
    terms += [
        (o, reads(o), o.value.size) for o in run.observations.values() if o.value in model.moving
    ]
    for name, site in sites.items():
        law, parents = _free_law(site), reads(site.sampling_prior or site.prior)
        if not site.free.size:
            continue
        if site.is_white:
            needs[name], alone[name] = parents, Layer([name], partial(_white, name))
        elif stretch := stretched.get(name):
            layer = Layer([name], partial(_stretched, stretch), turned=stretch.turned)
            needs[name], alone[name] = reads(stretch.reads), layer
        elif parents and isinstance(law, LocationScale | dist.StudentT | dist.LogNormal):
            needs[name] = parents
        elif parents and isinstance(law, dist.MultivariateNormal):
            needs[name], alone[name] = parents, Layer([name], partial(_correlated, name))
        elif parents and _has_outline(site):
            needs[name], alone[name] = parents, Layer([name], partial(_outlined, name))
        elif site.value is site.free and site.free.size >= _SHORTEST_SERIES:
            own = [(t, read) for t, read, size in terms if size <= site.free.size]
            groups: list[list[Any]] = [[t] for t, read in own if name in read and read - {name}]
            if groups or parents:
                groups += [[t] for t, read in own if read == {name}] + [[site]] * bool(law)
                if series := _series(model, [site], groups):
                    alone[name], needs[name] = series[0], reads(series[1]) - {name}

    layers, (rounds, deep) = [], _rounds(needs)
    if deep:  # A loop over time has made a site for each step. The first few belong to it too.
        while earlier := {x for name in deep for x in needs[name] if x in needs} - deep:
            deep |= earlier
        steps = [site for name, site in sites.items() if name in deep]
        plain = deep.isdisjoint(alone) and all(site.value is site.free for site in steps)
        if plain and (series := _series(model, steps, [steps])):
            layers.append(series[0])
        rounds = [[name for name in ready if name not in deep] for ready in rounds]
    for ready in rounds:
        if together := [name for name in ready if name not in alone]:
            layers.append(Layer(together, partial(_entrywise, together)))
        layers += [alone[name] for name in ready if name in alone]
    return layers


def _rounds(needs: dict[str, set[str]]) -> tuple[list[list[str]], set[str]]:
    """Sites in rounds, each after those that it reads; and those too deep, or in a circle."""
    rounds, left = [], set(needs)
    for _ in range(_DEEPEST):
        rounds.append([name for name in needs if name in left and needs[name].isdisjoint(left)])
        left.difference_update(rounds[-1])
    return rounds, left


def _has_outline(site: Site) -> bool:
    return site.own_support and isinstance(site.prior, Process) and site.prior.has_outline


def _free_law(site: Site) -> Any:
    """The site's prior, if that covers all that the site's real numbers can reach."""
    law = site.sampling_prior or site.prior
    while isinstance(law, dist.Independent):
        law = law.base
    if isinstance(law, dist.LogNormal):
        return law if site.support == dist.positive else None
    return law if site.value is site.free else None


class _At(Replay):
    """A replay at a flat vector, which takes out only the unknowns that it needs."""

    def __init__(self, model: ModelGraph, vector: Tensor) -> None:
        super().__init__(model.slicer, model.inputs())
        pairs = zip(model.sites.sites.values(), model.layout.unknowns.values())
        self._vector, self._unknowns = vector, {site.free: unknown for site, unknown in pairs}

    def given(self, x: Tensor, along: Any) -> Tensor | None:
        return self._unknowns[x].part_of(self._vector) if x in self._unknowns else None


def _laws(model: ModelGraph, names: Sequence[str], vector: Tensor) -> list[tuple[Any, Any]]:
    """The distribution of each site's real numbers at `vector`, and their shape."""
    sites = [model.sites.sites[name] for name in names]
    laws = model.substitute([*map(_free_law, sites)], _At(model, vector))
    laws = [dist.Normal(x.loc, x.scale) if isinstance(x, dist.LogNormal) else x for x in laws]
    return [(law, site.shape) for law, site in zip(laws, sites)]


def _log_prior(laws: Sequence[tuple[Any, Any]], x: Tensor) -> Tensor:
    ends = np.cumsum([0, *[np.prod(shape, dtype=int) for _, shape in laws]])
    parts = zip(laws, ends, ends[1:])
    return total(law.log_prob(ops.reshape(x[a:b], shape)) for (law, shape), a, b in parts)


def _filled(x: Tensor, shape: Any, like: Tensor) -> Tensor:
    return ops.broadcast_to(ops.asarray(x, like.dtype, like.device), shape)


def _entrywise(names: list[str], model: ModelGraph, vector: Tensor, centring: Centring) -> Guide:
    laws = _laws(model, names, vector)
    loc = ops.concat([_filled(law.loc, shape, vector).ravel() for law, shape in laws])
    scale = ops.concat([_filled(law.scale, shape, vector).ravel() for law, shape in laws])
    return Entrywise(loc, scale, partial(_log_prior, laws), centring)


def _correlated(name: str, model: ModelGraph, vector: Tensor, centring: Centring) -> Guide:
    ((law, shape),) = laws = _laws(model, [name], vector)
    factor = ops.tril(_filled(law.scale_tril, (*shape, shape[-1]), vector))
    return Correlated(_filled(law.loc, shape, vector), factor, partial(_log_prior, laws), centring)


def _white(name: str, model: ModelGraph, vector: Tensor, centring: Centring) -> Guide:
    site = model.sites.sites[name]
    law, shape = model.substitute(site.prior, _At(model, vector)), site.free.shape
    if law.basis:
        return Weights(_filled(law.expansion()[1], shape, vector).ravel(), _unit_prior, centring)
    factor = _filled(law.factor(), (*shape, shape[-1]), vector)
    return Whitened(_filled(law.loc, shape, vector), factor, _unit_prior, centring)


def _stretched(stretch: Stretch, model: ModelGraph, vector: Tensor, centring: Centring) -> Guide:
    found = stretch(_At(model, vector))
    if stretch.matrix:
        return Whitened(ops.zeros_like(found[..., 0]), found, _unit_prior, centring)
    return Weights(found.ravel(), _unit_prior, centring)


def _unit_prior(w: Tensor) -> Tensor:
    return ops.sum(dist.Normal().log_prob(w))


def _outlined(name: str, model: ModelGraph, vector: Tensor, centring: Centring) -> Guide:
    site = model.sites.sites[name]
    law, shape = model.substitute(site.prior, _At(model, vector)), site.free.shape
    loc, scale = (_filled(x, shape, vector).ravel() for x in law.outline())
    log_prior = lambda x: ops.sum(law.log_prob(law.support.bijector(ops.reshape(x, shape))))
    return Outlined(loc, scale, log_prior, centring)


def _series(model: ModelGraph, sites: list[Site], groups: Any) -> tuple[Layer, Any] | None:
    """The layer for a normal series, and the terms that make it one; None if there is none."""
    if not (series := find_series(model, sites, groups)):
        return None
    program, stride, terms = series

    def make(model: ModelGraph, vector: Tensor, centring: Centring) -> Guide:
        return Markov(lambda x: program(vector, x)[0], stride, centring)

    return Layer([site.name for site in sites], make, _UNIT_DATA), terms

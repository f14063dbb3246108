"""Giving a model's unknowns values one after another, each of which later sites then see."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.bridge import on_arrays
from probkit.core.context import eagerly
from probkit.core.dtypes import float64
from probkit.core.structure.replay import Replay
from probkit.core.tensor import Tensor
from probkit.infer.data.levels import find_levels
from probkit.infer.data.reading import is_pandas
from probkit.infer.graph.evaluation import evaluate, interpreted
from probkit.infer.graph.sites import Site, fits
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.graph.validation import place
from probkit.infer.messages import listed, suggestion


def assign(model: ModelGraph, replay: Replay, name: str, fill: Callable[[Site], None]) -> Site:
    """The site with the value that `fill` gives it, which `replay` uses from then on."""
    traced = model.sites.sites[name]
    site = model.substitute(replace(traced, free=None, value=None), replay)
    fill(site)
    site.value = replay.known[traced.value, None] = ops.asarray(
        site.value, traced.value.dtype, model.device
    )
    return site


def starting_point(
    model: ModelGraph, init: Mapping[str, Any] | None = None
) -> tuple[np.ndarray, list[str]]:
    """The flat vector at `init`, else at each site's own, else at zero; and the sites at zero."""
    init, unknowns = checked_names(model, init, "init"), model.layout.unknowns
    sites = model.sites.sites.values()
    unset = [s.name for s in sites if s.init is None and init.keys().isdisjoint(s.names)]
    if len(unset) == len(unknowns):
        return np.zeros(model.layout.size), unset

    def free_values(flat: Tensor) -> list[Tensor]:
        def fill(site: Site) -> None:
            site.set_free(unknowns[site.name].part_of(flat))
            if site.init is not None:
                site.value = _shaped(site, ops.asarray(site.init, float64))
            if not init.keys().isdisjoint(site.names):
                site.value = given_value(site, {**site.shown(), **init}, model.device)
            if site.name not in unset:
                site.free = site.support.bijector.inverse(site.value)

        replay = Replay(model.slicer, model.inputs())
        return [assign(model, replay, name, fill).free.ravel() for name in unknowns]

    vector = np.concatenate(on_arrays(free_values, tolerant=True)(np.zeros(model.layout.size)))
    for name, unknown in unknowns.items():
        if not np.isfinite(vector[unknown.span]).all():
            raise ValueError(f"the starting value of {name!r} must lie inside its support")
    return vector, unset


def at_prior_means(model: ModelGraph) -> Callable[[np.ndarray], np.ndarray]:
    """A function that moves a flat vector's random effects to their priors' means, if any."""
    unknowns = model.layout.unknowns

    def moved(flat: Tensor) -> Tensor:
        def fill(site: Site) -> None:
            site.set_free(free := unknowns[site.name].part_of(flat))
            if site.latent and site.prior is not None:
                with suppress(NotImplementedError, ValueError):
                    mean = ops.broadcast_to(site.prior.mean(), site.shape)
                    centre = site.support.bijector.inverse(mean)
                    site.set_free(ops.where(ops.isfinite(centre), centre, free))

        replay = Replay(model.slicer, model.inputs())
        return ops.concat([assign(model, replay, name, fill).free.ravel() for name in unknowns])

    return interpreted(moved, np.zeros(model.layout.size))


def checked_names(
    model: ModelGraph, given: Mapping[str, Any] | None, what: str
) -> Mapping[str, Any]:
    """`given`, which must map the names of the model's quantities to values, in level order."""
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"{what} must map names to values, not be a {type(given).__name__}")
    names = {quantity.name: quantity.levels for quantity in model.layout.quantities}
    for name in given or {}:
        if name not in names:
            raise ValueError(f"{what} names {name!r}, no unknown; {suggestion(name, names)}")
    return {name: _by_level(name, x, names[name]) for name, x in (given or {}).items()}


def _by_level(name: str, value: Any, levels: tuple[Any, ...] | None) -> Any:
    """A mapping or a Series goes by its labels. A Series indexed by other things has none."""
    if levels is None or not (isinstance(value, Mapping) or is_pandas(value, "Series")):
        return value
    labels, entries = list(value.keys()), [entry for _, entry in value.items()]
    found = find_levels(levels, labels)
    if None not in found:
        return np.array(entries)[np.array(found)]
    unlabelled = set(found) == {None} or labels == list(range(len(labels)))
    if isinstance(value, Mapping) or not unlabelled:
        absent = [level for level, i in zip(levels, found) if i is None]
        raise ValueError(f"the values of {name!r} go by their labels, which lack {listed(absent)}")
    return value


def given_value(site: Site, given: Mapping[str, Any], device: str) -> Tensor | None:
    """The site's value among those `given` by reported name, or None."""
    found = [name in given for name in site.names]
    if not any(found):
        return None
    if not all(found):
        raise ValueError(f"{site.names[found.index(False)]!r} needs a value too")
    values = [ops.asarray(given[name], float64, device) for name in site.names]
    value = site.view.restore(ops.stack(ops.broadcast_arrays(*values))) if site.view else values[0]
    return _shaped(site, value)


def _shaped(site: Site, value: Tensor) -> Tensor:
    if not fits(value.shape, site.shape):
        raise ValueError(f"{site.name!r} has shape {site.shape}, but was given {value.shape}")
    return ops.broadcast_to(value, site.shape)


def no_finite_start(model: ModelGraph, vector: np.ndarray) -> ValueError:
    """The error that says which site makes the density or its gradient non-finite at `vector`."""

    def terms(at: Tensor) -> Any:
        run = model.run(at)
        return run.prior_terms(fitting=True) | run.terms()

    found = "the gradient of the log density is not finite"
    for name, term in evaluate(terms, vector).items():
        bad = ~np.isfinite(term)
        if bad.any():
            found = f"site {name!r} has log density {term[bad][0]}{place(model.data, bad)}"
            found += _complaint(model, name, vector)
            break
    return ValueError(
        f"found no finite starting point: {found}. Check those data, give support= to parameters "
        "that are restricted (a scale is dist.positive), or give init="
    )


def _complaint(model: ModelGraph, name: str, vector: np.ndarray) -> str:
    """What a site's distribution says of its parameters, if they are invalid at `vector`."""
    try:
        with eagerly(), np.errstate(all="ignore"):
            run = model.run(vector)
            if name in run.observations:
                run.observations[name].log_prob()
            elif name in run.sites:
                run.sites[name].log_prior(fitting=True)
    except ValueError as error:
        return f" ({error})"
    return ""

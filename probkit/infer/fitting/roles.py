"""Which parameters are coefficients, and which are the scales of random effects, by the graph."""

from __future__ import annotations

from typing import Any

from probkit import distributions as dist
from probkit.core.ops.arithmetic import identity, multiply
from probkit.core.ops.elementwise import Elementwise, negative
from probkit.core.primitive import Kind
from probkit.core.tensor import Tensor
from probkit.infer.graph.trace import ModelGraph

_SPREADS = (
    "scale",
    "scale_tril",
    "covariance",
    "scale_matrix",
    "df",
    "dispersion",
    "concentration",
)


def _spreads(law: Any) -> list[Any]:
    """The arguments of a distribution, or of those inside it, that say how wide it is."""
    given = getattr(law, "parameters", {})
    inner = [x for x in given.values() if isinstance(x, dist.Distribution)]
    return [given.get(name) for name in _SPREADS] + [_spreads(x) for x in inner]


def effect_scales(model: ModelGraph, *, past_links: bool = True) -> set[str]:
    """The parameters that a random effect's spread is made from, in its prior or as a factor.

    Factors `past_links` multiply a curved function of the effects, as a beta's precision does.
    """
    sites, slicer = model.sites.sites.values(), model.slicer
    effects = slicer.downstream(site.free for site in sites if site.latent)
    if not past_links:
        effects -= slicer.downstream(
            outputs[0]
            for primitive, inputs, outputs, _ in model.graph.nodes
            if isinstance(primitive, Elementwise) and primitive not in (identity, negative)
            if len(inputs) == 1 and inputs[0] in effects
        )
    factors: list[Tensor] = model.substitute.tensors([_spreads(s.prior) for s in sites if s.latent])
    for primitive, inputs, _, _ in model.graph.nodes:
        if (primitive is multiply or primitive.kind is Kind.PRODUCT) and effects & {*inputs}:
            factors += [x for x in inputs if x not in effects]
    used = slicer.upstream(factors)
    return {site.name for site in sites if site.free in used and not site.latent}


def locations(model: ModelGraph) -> list[str]:
    """The parameters that no spread depends on."""
    laws = [site.distribution for site in model.sites.observations.values()]
    frees = {site.free for site in model.sites.sites.values()}
    spreads = model.slicer.upstream(model.substitute.tensors([*map(_spreads, laws)])) & frees
    others = effect_scales(model)
    return [
        name
        for name, site in model.sites.sites.items()
        if not site.latent and site.free not in spreads and name not in others
    ]


def coefficients(model: ModelGraph) -> list[str]:
    """The unrestricted `locations`: those that REML integrates out."""
    return [name for name in locations(model) if model.sites.sites[name].support == dist.real]


def is_normal(model: ModelGraph) -> bool:
    """Whether all that a model observes is normal and uncensored."""
    laws = [type(site.distribution) for site in model.sites.observations.values()]
    return bool(laws) and set(laws) <= {dist.Normal, dist.MultivariateNormal}

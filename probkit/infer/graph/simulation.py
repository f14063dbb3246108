"""Drawing from a model: each site after those that it depends on, with draws in place of data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from probkit.core import ops, random
from probkit.core.ops.reduction import sum_p
from probkit.core.options import as_count
from probkit.core.random import Seed
from probkit.core.random.discrete import RateError
from probkit.core.structure.replay import Replay
from probkit.core.tensor import Tensor, peek
from probkit.distributions import Multinomial, positive
from probkit.infer.graph.evaluation import over_draws
from probkit.infer.graph.imputation import gap_sites
from probkit.infer.graph.observed import observed_unknowns
from probkit.infer.graph.priors import cut_unevenly, draw_unknown
from probkit.infer.graph.sites import Observation, Site
from probkit.infer.graph.structure import constants_of, structure_of
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.graph.values import assign, checked_names, given_value
from probkit.infer.messages import listed, warn

# A singular fit reports a deviation of 0. This stands for it, and its inverse square is finite.
_NEARLY_ZERO = 1e-100
Stale = dict[str, set[str]]


def simulate(
    model: ModelGraph,
    params: Mapping[str, Any] | None,
    draws: int | None,
    seed: Seed,
    *,
    quiet: bool = False,
) -> dict[str, np.ndarray]:
    """See `Model.simulate`."""
    model = model.written
    params, run = checked_names(model, params, "params"), model.sites
    given = _given(model, params)
    doubts = (
        () if quiet else (_lags(model, drawing_order(model, given)[2]), *left_out(model, given))
    )
    for doubt in filter(None, doubts):
        warn(doubt)
    one = drawing(model, params)
    try:
        if draws is None:
            drawn = {name: np.array(x.numpy()) for name, x in one(seed).items()}
        else:
            keys = random.split(random.next_key(seed), as_count("draws", draws)).numpy()
            drawn = over_draws(one, keys)
    except RateError as error:
        free = [n for name, site in run.sites.items() if name not in given for n in site.names]
        if not free:
            raise
        raise ValueError(
            f"counts cannot be drawn at some values that the priors give to {listed(free)}: their "
            f"{error}. Through a log link, a wide prior allows such rates, as a formula's default "
            "ones can. Give narrower priors (in a formula, by priors=), or values to simulate at, "
            "such as a fit's, by params="
        ) from None
    if not quiet and (spoilt := [name for name, x in drawn.items() if np.isnan(x).any()]):
        warn(f"some draws of {listed(spoilt)} are NaN, since their parameters are invalid there")
    return drawn


def _given(model: ModelGraph, params: Mapping[str, Any]) -> set[str]:
    return {name for name, s in model.sites.sites.items() if not params.keys().isdisjoint(s.names)}


def drawing(
    model: ModelGraph, params: Mapping[str, Any], *, coded: bool = False
) -> Callable[[Seed], dict[str, Tensor]]:
    """One draw, as a function of its seed. If `coded`, outcomes are as the sites hold them."""
    run, (order, statistics, _) = model.sites, drawing_order(model, _given(model, params))
    gaps, priors = gap_sites(model), observed_unknowns(model)  # Gaps' columns are drawn whole.
    order = [name for name in order if name not in gaps]

    def one(seed: Seed) -> dict[str, Tensor]:
        generator, replay = random.as_generator(seed), Replay(model.slicer, model.inputs())
        outcomes: dict[str, Tensor] = {}
        unknowns: dict[str, Tensor] = {}
        for x in statistics:
            replay(x)  # Before the data that it summarises are replaced.

        def fill(site: Site) -> None:
            site.value = given_value(site, params, model.device)
            if site.value is None:
                site.value = draw_unknown(site, generator)
            else:
                if site.support is positive:
                    site.value = ops.where(site.value == 0, _NEARLY_ZERO, site.value)
                message = f"the value of {site.name!r} lies outside its support"
                ops.check(site.support.contains(site.value), ValueError, message)

        for name in order:
            if name in run.sites:
                unknowns |= assign(model, replay, name, fill).shown()
                continue
            traced = run.observations[name]
            site = model.substitute(replace(traced, value=None, weights=None), replay)
            outcomes[name] = site.draw(generator)
            if (x := traced.value) is not None and x._data is None and name not in priors:
                replay.known[x, None] = ops.asarray(outcomes[name], x.dtype, x.device)
        replay.run_effects()
        outcomes = {name: outcomes[name] for name in run.observations}
        outcomes = outcomes if coded else model.decoded(outcomes)
        return outcomes | {name: x for name, x in unknowns.items() if name not in params}

    return one


def drawing_order(model: ModelGraph, given: set[str]) -> tuple[list[str], list[Tensor], Stale]:
    """The sites, each after those that it reads; the statistics that priors read; the stale.

    Those are, for each site, the observed ones that it reads where no draw can take their place.
    """
    return model.remember(partial(_ordered, given=given), (_ordered, frozenset(given)))


def _ordered(model: ModelGraph, given: set[str]) -> tuple[list[str], list[Tensor], Stale]:
    run, slicer = model.sites, model.slicer
    columns = set(model.columns.values())
    data = {n: o.value for n, o in run.observations.items() if o.value is not None}
    owners = {x: n for n, x in (data | {n: site.value for n, site in run.sites.items()}).items()}
    observers = {x: n for n, value in data.items() for x in slicer.upstream([value]) & columns}
    summary = lambda x: not x.ndim and x._data is None and x not in model.moving

    needs: dict[str, set[str]] = {}
    stale: Stale = {}
    statistics: list[Tensor] = []
    for name, site in (run.sites | run.observations).items():
        if isinstance(site, Site):
            parts = (site.support, site.view, None if name in given else site.prior)
            stop = lambda x: x in owners or summary(x)
        else:
            totals = _totals(model, site)
            parts, stop = site.uncensored, ({*owners, *totals} if totals else owners).__contains__
        found = slicer.upstream(model.substitute.tensors(parts), stop)
        statistics += filter(summary, found) if name in run.sites else ()
        needs[name] = {owners[x] for x in found if x in owners}
        stale[name] = {observers[x] for x in found if x in observers and x not in owners}
    order: dict[str, None] = {}
    while needs:
        name = next((n for n, first in needs.items() if first <= order.keys()), next(iter(needs)))
        stale[name] |= needs.pop(name) - order.keys()
        order[name] = None
    return list(order), statistics, stale


def _totals(model: ModelGraph, site: Observation) -> list[Tensor]:
    """The sums of a multinomial's counts, which its draws leave as they were."""
    nodes = model.graph.nodes if isinstance(site.uncensored, Multinomial) else ()
    sums = [node for node in nodes if node.primitive is sum_p and node.inputs[0] is site.value]
    return [node.outputs[0] for node in sums if node.params["axes"] == (len(site.shape) - 1,)]


def _lags(model: ModelGraph, stale: Stale) -> str:
    """A doubt about the sites that read observed values, in the graph or out of its sight."""
    recipe, sites = model.definition.recipe, model.sites.observations
    if recipe:
        across = {x for term in recipe.factors([]) if term.digest for x in term.columns}
        hidden = {*sites} if across and across & {*recipe.values["y"].columns} else set()
    else:
        hidden = _out_of_sight(model) if model.released else set()
    if not (lagged := [name for name in stale if stale[name] or name in hidden]):
        return ""
    sure = recipe or any(stale.values())
    return (
        f"the distribution of {listed(lagged)} {'reads' if sure else 'may read'} the observed "
        f"values of {listed(sorted(hidden.union(*stale.values())))} (a lag, say)"
        f"{', so' if sure else ', since the data pass through NumPy or Python. If it does,'} each "
        "draw is given the observed ones, and they are no new series. To simulate one, observe it "
        "whole, as by dist.Autoregressive, or draw it with pk.scan"
    )


def _out_of_sight(model: ModelGraph) -> set[str]:
    """The sites whose values have left for NumPy or Python, if they can have come back by row."""
    run, found = model.sites, set()
    for name, site in run.observations.items():
        made_of = model.slicer.upstream(model.substitute.tensors(site.value))
        columns = {column for column, x in model.columns.items() if x in made_of}
        arrays = [x for x in made_of if x._data is not None and x.ndim and x.dtype.kind == "f"]
        is_data = site.value is not None and site.value not in model.moving
        if is_data and (arrays or not columns or columns & model.released):
            found.add(name)
    laws = [o.uncensored for o in run.observations.values()], [s.prior for s in run.sites.values()]
    held = constants_of(model.graph.pruned(model.substitute.tensors(laws), effects=False))
    if not found or any(np.unique(peek(x)).size > 1 for x in held):
        return found
    structure = structure_of(model)  # Single numbers are rows only in a loop over them.
    return found if held and (structure.coupling or structure.order_dependence) else set()


def left_out(model: ModelGraph, given: set[str]) -> Iterator[str]:
    """Doubts about terms that reweight what they read, which draws in order cannot allow for."""
    run = model.sites
    fixed = {run.sites[name].value for name in given}
    drawn = {site.value for site in run.sites.values()} - fixed
    read = lambda part: model.slicer.upstream(model.substitute.tensors(part), fixed.__contains__)
    changing = drawn | {*model.columns.values()}
    factors = [*run.factors, *[n for n, x in run.prior_factors.items() if changing & read(x)]]
    if factors:
        yield (
            f"the factor {listed(factors)} has no distribution to draw from, so these draws leave "
            "it out. State it with m.observe or as a prior, or draw with sample()"
        )
    if sites := [n for n in observed_unknowns(model) if drawn & read(run.observations[n].value)]:
        yield (
            f"site {listed(sites)} observes unknowns, which are drawn from their own priors "
            "without it. State it as their prior, give them in params, or draw with sample()"
        )
    moves = lambda part: not drawn.isdisjoint(read(part))
    if cut := [n for n, s in run.sites.items() if n not in given and cut_unevenly(model, s, moves)]:
        yield (
            f"how much of the prior of {listed(cut)} lies in its support depends on other "
            "unknowns. fit and sample weigh those by that share, and these draws do not; for a "
            "prior that is normalised within its bounds, use dist.Truncated"
        )

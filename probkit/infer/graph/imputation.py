"""missing="impute": each NaN among the observed values becomes an unknown."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.core import ops
from probkit.core.ops.logic import less, not_equal
from probkit.core.tensor import Tensor, is_concrete, peek
from probkit.distributions.supports import Integers, RealInterval
from probkit.infer.graph.recorder import Recorder
from probkit.infer.graph.sites import Site
from probkit.infer.graph.trace import ModelGraph

SUFFIX = "_missing"


@dataclass(frozen=True)
class Imputing:
    """A model's function, with the gaps in its data filled.

    `unknowns` gives the site and the support of each column that the model also computes with; its
    gaps are random effects. Any other gap has no bearing on the rest, so it is left out of the
    likelihood, and drawn from its distribution as a derived value.
    """

    function: Callable[..., Any]
    unknowns: Mapping[str, tuple[str, Any]]

    def __call__(self, m: Recorder, /, **columns: Any) -> None:
        for column, (name, support) in self.unknowns.items():
            gaps = np.nonzero(np.isnan(peek(columns[column])))
            if len(gaps[0]):
                unknown = Site(name + SUFFIX, None, support, (len(gaps[0]),), latent=True)
                if support.is_discrete:  # Its observed site has its density, so this one is flat.
                    unknown.prior = _Counting()
                columns[column] = columns[column].at[gaps].set(m.declare(unknown))
        self.function(m, **columns)
        for name, site in m.run.observations.items():
            if site.value is None or not is_concrete(site.value) or m.fitted:
                continue
            if (gaps := np.isnan(peek(site.value))).any() and not site.distribution.event_shape:
                if gaps.all():
                    raise ValueError(f"site {name!r} has no observations: all its values are NaN")
                m.derived(name + SUFFIX, site.draw(None)[np.nonzero(gaps)])
                seen = ~ops.isnan(site.value)
                weights = ops.where(seen, 1.0 if site.weights is None else site.weights, 0.0)
                m.run.observations[name] = replace(site, weights=weights)


def gap_sites(model: ModelGraph) -> set[str]:
    """The names of the unknowns that stand for missing values."""
    function = model.definition.function
    unknowns = function.unknowns.values() if isinstance(function, Imputing) else ()
    return {name + SUFFIX for name, _ in unknowns}


class _Counting:
    batch_shape = event_shape = ()

    def log_prob(self, value: Tensor) -> Tensor:
        return ops.zeros(value.shape, device=value.device)


def imputing(model: ModelGraph, function: Callable[..., Any], gappy: list[str]) -> Imputing:
    """The function for a model that was traced with the gaps of these columns filled in."""
    run, tests, unknowns = model.sites, _tests_for_gaps(model), {}
    read = lambda part: model.slicer.upstream(model.substitute.tensors(part), tests.__contains__)
    parts = [[o.distribution, o.weights] for o in run.observations.values()]
    used = read([parts, run.sites, run.factors, run.prior_factors])
    tested = model.slicer.upstream(tests & read(run))
    for column in gappy:
        x = model.columns[column]
        if x in tested and x not in read(run) and column not in model.released:
            continue
        own = [o for o in run.observations.values() if x in read(o.value)]
        if len(own) == 1 and x not in used and not own[0].distribution.event_shape:
            if _hides_gaps(model, x, own[0].value, tests):
                raise ValueError(
                    f"site {own[0].name!r} compares or rounds column {column!r}, so its missing "
                    "values would pass for data; make that a column with NaN in those rows, or use "
                    "missing='drop'"
                )
            continue
        site = next((o for o in own if o.value is x), None)
        if site is None:
            raise ValueError(
                f"column {column!r} has missing values, and the model gives them no distribution "
                f"to be imputed from; observe the column as it is, as in m.observe({column!r}, "
                f"dist.Normal(mean, scale), {column}), or use missing='drop'"
            )
        if (support := _support_of_gaps(model, site.distribution)) is not None:
            if x in tested:
                raise ValueError(
                    f"the model asks which values of column {column!r} are missing, but it also "
                    "computes with them, so it is given them filled in, and none would be; make "
                    "a column that marks those rows, and read that"
                )
            unknowns[column] = site.name, support
        elif x in used or not site.distribution.support.allows_missing:
            raise ValueError(
                f"the missing values of column {column!r} cannot be imputed from its "
                f"{type(site.distribution).__name__} distribution: they must be all whole numbers "
                "or all continuous, between bounds that are known and the same in every row. "
                "Choose another distribution, or use missing='drop'"
            )
    return Imputing(function, unknowns)


def _tests_for_gaps(model: ModelGraph) -> set[Tensor]:
    """The results of `isnan` and `isfinite` on data."""
    infinite = lambda x: is_concrete(x) and bool((peek(x) == np.inf).all())
    return {
        y
        for y, (primitive, inputs, *_) in model.slicer.nodes.items()
        if (primitive is not_equal and inputs[0] is inputs[1])
        or (primitive is less and infinite(inputs[1]))
    } - model.moving


def _hides_gaps(model: ModelGraph, column: Tensor, value: Tensor, tests: set[Tensor]) -> bool:
    """Whether NaNs are lost on the way from a column to a value, as they are in `y > 0`."""
    (shown,), slicer = model.settled([value]), model.slicer
    if shown is not None and np.isnan(shown).any():
        return False
    gappy = {x for x in slicer.downstream([column]) if x.dtype.kind == "f"}
    nodes = [slicer.nodes.get(x) for x in slicer.upstream([value]) - tests if x.dtype.kind != "f"]
    return any(node and not gappy.isdisjoint(node.inputs) for node in nodes)


def _support_of_gaps(model: ModelGraph, law: Any) -> Any:
    """The one set that each gap ranges over, if there is one and it can be summed or integrated."""
    support = law.support.elements
    if support.event_ndims or (getattr(law, "_has_masses", False) and not support.is_discrete):
        return None
    if support.is_fixed:
        return dist.positive if support == dist.nonnegative else support
    if not isinstance(support, RealInterval):
        return None
    ends = model.settled(support.ends)
    if any(end is None or end.min() != end.max() for end in ends):
        return None
    bounds = [float(end.flat[0]) for end in ends]  # type: ignore[union-attr]
    return Integers(*bounds) if support.is_discrete else dist.interval(*bounds)

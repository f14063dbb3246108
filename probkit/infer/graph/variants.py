"""The same model with other weights, other responses or other rows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.core import ops
from probkit.core.context import searching
from probkit.core.fingerprint import fingerprint
from probkit.core.ops.arithmetic import add, identity, multiply
from probkit.core.ops.checks import valid_index_p
from probkit.core.ops.logic import equal, not_equal
from probkit.core.ops.lookup import gather_p
from probkit.core.primitive import Kind
from probkit.core.structure.replay import Replay, Uniformly
from probkit.core.tensor import Tensor, TensorLike, peek
from probkit.core.tracing import Follower, Spec, stage
from probkit.infer.data.columns import Data, hold, taken
from probkit.infer.graph.building import build, continuous
from probkit.infer.graph.by_row import ByRow, NotByRow
from probkit.infer.graph.imputation import Imputing
from probkit.infer.graph.links import sharing
from probkit.infer.graph.new_rows import open_ended
from probkit.infer.graph.simulation import drawing_order
from probkit.infer.graph.sites import Run
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import Definition, ModelGraph, record

Columns = Mapping[str, Tensor]


def replayed(
    model: ModelGraph, sites: Callable[[Replay, Columns], Run], data: Data | None = None
) -> ModelGraph:
    """The graph of the sites that are made from a replay of this one, and the `data`'s columns."""

    def body(trace: Follower, columns: Any, unknown: Any) -> tuple[Run, dict[str, Tensor]]:
        given = model.inputs(columns=columns)
        given |= {(s.free, None): unknown(s.free.shape) for s in model.sites.sites.values()}
        run = sites(Replay(model.slicer, given), columns)
        return run, {name: site.stacked() for name, site in run.sites.items()}

    with searching():
        found = record(replace(model.definition, no_maximum=""), data or model.data, body)
    found.layout = model.layout
    return found


def reweighted(model: ModelGraph, weights: np.ndarray) -> ModelGraph:
    """Each row's density times its weight, over the sets of rows in turn. Statistics stay."""
    sets = structure_of(model).row_sets
    parts = np.split(weights.astype(float), np.cumsum([rows.length for rows in sets])[:-1])

    def change(replay: Replay, _: Columns) -> Run:
        run = model.substitute(model.sites, replay)
        for name, own in [(name, part) for rows, part in zip(sets, parts) for name in rows.sites]:
            site = run.observations.get(name)
            ndim = len(site.batch_shape) if site else run.factors[name].ndim
            w = ops.asarray(own.reshape(-1, *[1] * (ndim - 1)), device=model.device)
            if site is None:
                run.factors[name] = ops.chain(w, run.factors[name])
            else:
                run.observations[name] = replace(
                    site, weights=w if site.weights is None else w * site.weights
                )
        return run

    return replayed(model, change)


def without_priors(model: ModelGraph) -> ModelGraph:
    """The model with no priors but those of its random effects."""

    def change(replay: Replay, _: Columns) -> Run:
        run = model.substitute(model.sites, replay)
        run.sites = {n: s if s.latent else replace(s, prior=None) for n, s in run.sites.items()}
        run.prior_factors = {}
        return run

    return replayed(model, change)


def started_at(model: ModelGraph, vector: np.ndarray, names: Collection[str]) -> ModelGraph:
    """The model with some unrestricted parameters' own starting values taken from `vector`."""

    def change(replay: Replay, _: Columns) -> Run:
        run = model.substitute(model.sites, replay)
        for name in names:
            unknown = model.layout.unknowns[name]
            run.sites[name].init = vector[unknown.span].reshape(unknown.shape)
        return run

    return replayed(model, change)


def with_responses(model: ModelGraph, values: Mapping[str, TensorLike]) -> ModelGraph:
    """Other values at the observed sites, which the sites that read them see too. Gaps stay."""
    if model.enumeration:
        return continuous(with_responses(model.written, values))
    sites = model.sites.observations
    old = dict(zip(sites, model.settled(o.value for o in sites.values())))
    gaps = {name: x != x for name, x in old.items()}
    params = {name for name, site in model.sites.sites.items() if not site.latent}
    order, statistics, _ = drawing_order(model, params)

    def change(replay: Replay, _: Columns) -> Run:
        """Each site is given what its draws were: its own lags stay as observed."""
        model.substitute(statistics, replay)
        changed = {}
        for name in filter(sites.get, order):
            new = ops.asarray(values[name], float, model.device)
            new = ops.where(gaps[name], np.nan, new) if np.any(gaps[name]) else new
            changed[name] = replace(model.substitute(sites[name], replay), value=new)
            if (x := sites[name].value)._data is None:
                replay.known[x, None] = ops.astype(new, x.dtype)
        run = model.substitute(model.sites, replay)
        run.observations.update(changed)
        return run

    return replayed(model, change)


def rows_of(
    model: ModelGraph, rows: np.ndarray, levels: Mapping[str, tuple[Any, ...]] | None = None
) -> Data:
    """The data at some rows. Grouping columns keep the levels that occur, after any in `levels`."""
    data, axes = model.data, structure_of(model.written).cut_columns
    columns, coding = dict(data.columns), dict(data.levels)
    for name, axis in axes.items():
        values = taken(peek(columns[name]), rows, axis)
        if name in open_ended(model) and name in coding and is_exchangeable(model, name):
            labels, known = coding[name], {x: i for i, x in enumerate((levels or {}).get(name, ()))}
            used, values = np.unique(values, return_inverse=True)
            values = np.array([known.setdefault(labels[i], len(known)) for i in used])[values]
            coding[name] = tuple(known)
        columns[name] = hold(values, model.definition.device)
    kept = rows if data.rows.kept is None else data.rows.kept[rows]
    place = replace(data.rows, kept=kept, total=data.rows.total or data.length, gaps={})
    return replace(data, columns=columns, levels=coding, rows=place, length=len(rows))


def imputed_columns(model: ModelGraph) -> list[str]:
    """The columns whose gaps are unknowns."""
    function = model.definition.function
    names = function.unknowns if isinstance(function, Imputing) else ()
    return [name for name in names if np.isnan(peek(model.data.columns[name])).any()]


def without_gaps(model: ModelGraph) -> ModelGraph:
    """The model with any value in those gaps, whose graph then shows what each row depends on."""
    filled = {}
    for name in imputed_columns(model):
        values = peek(model.data.columns[name])
        filled[name] = hold(np.nan_to_num(values, nan=np.nanmin(values)), model.definition.device)
    data = replace(model.data, columns={**model.data.columns, **filled})
    return on_data(model, data) if filled else model


def is_exchangeable(model: ModelGraph, name: str) -> bool:
    """Whether a column's levels are exchangeable, so that one can be left out."""

    def check(model: ModelGraph) -> bool:
        if sharing(model, name)[1:] or (name in model.columns and computes_with(model, name)):
            return False
        more = {**model.data.levels, name: (*model.data.levels[name], None)}
        try:
            found = ByRow(model, replace(model.data, levels=more), "densities")
        except (NotByRow, ValueError):
            return False
        own = found.slicer.downstream(
            s.value for s in found.model.sites.sites.values() if s.by == name
        )
        # Any other index into its effects would keep the old codes.
        indexed = (x for x, node in found.reach.whole.items() if node.primitive is gather_p)
        return not found.linked and own.isdisjoint(indexed)

    return model.remember(check, ("looked up", name))


def computes_with(model: ModelGraph, column: str, *, but_to_place: bool = False) -> bool:
    """Whether the model takes a column's codes for numbers, or compares them with numbers.

    `but_to_place` allows for what needs codes: `a[i * 5 + j]`, `i[:, None] == arange(3)` and a
    Bernoulli response.
    """
    codes, computed = {model.columns[column]}, False
    alike = {model.columns[name] for name in sharing(model, column)}
    every = np.arange(len(model.data.levels[column]))
    is_every = lambda x: x is not None and np.array_equal(np.unique(x), every)
    for primitive, inputs, outputs, _ in model.graph.nodes:
        if not codes.isdisjoint(inputs):
            placing = but_to_place and primitive in (add, multiply) and outputs[0].dtype.kind == "i"
            if primitive.kind is Kind.VIEW or primitive is identity or placing:
                codes.update(outputs)
            elif primitive in (equal, not_equal):
                one_hot = but_to_place and any(is_every(model.slicer.constant(x)) for x in inputs)
                computed |= not (alike.issuperset(inputs) or one_hot)
            elif primitive.kind in (Kind.ELEMENTWISE, Kind.PRODUCT):
                computed |= primitive is not valid_index_p
    choices = (dist.Categorical, dist.Bernoulli) if but_to_place else dist.Categorical
    for site in model.sites.observations.values():
        labelled = isinstance(site.distribution, choices)
        numbers = model.substitute.tensors(replace(site, value=None) if labelled else site)
        computed |= not codes.isdisjoint(numbers)
    return computed


def on_data(model: ModelGraph, data: Data) -> ModelGraph:
    """The model's function, traced on other data, of which its notes do not hold."""
    return redefined(model.definition, data)


def on_rows(model: ModelGraph, rows: np.ndarray) -> ModelGraph:
    """The model's function, traced on some of its rows."""
    return on_data(model, rows_of(model, rows))


def redefined(definition: Definition, data: Data) -> ModelGraph:
    """As `on_data`. A formula then codes new rows' groups as these are coded."""
    recipe = definition.recipe and replace(definition.recipe, group_levels=dict(data.levels))
    return build(replace(definition, recipe=recipe, notes=(), no_maximum=""), data)


def require_one_table(model: ModelGraph, purpose: str, each: int = 1) -> int:
    """The number of rows, which must be independent, the same for every site, and the table's.

    In a long table, `each` rows in turn may make one.
    """
    model.require_rows()
    structure = structure_of(model)
    structure.require_independent(purpose, structure.order_dependence)
    lengths = {rows.length for rows in structure.row_sets}
    if len(lengths) != 1:
        raise ValueError(f"{purpose} needs sites that all run over the rows of one table")
    for name, axis in (written := structure_of(model.written)).cut_columns.items():
        count = model.written.columns[name].shape[axis]
        if count / each not in lengths:
            raise ValueError(
                f"{purpose} needs a density for each row of the table, but {name!r} has {count:,} "
                f"rows and the sites have {min(lengths):,}. Make a lag a column, and give a long "
                "table a row for each density"
            )
    written.warn_of_uncut(purpose)
    return lengths.pop()


def forms(model: ModelGraph) -> dict[str, str | None]:
    """Fingerprints of what the model computes, whatever its rows, by their names in a message."""
    structure = structure_of(model)
    reach = structure.reach

    def shared(vector: Tensor) -> dict[str, Tensor]:
        run = model.run(vector)
        supports = [*[site.support for site in run.sites.values()], *run.derived_supports.values()]
        ends = [ops.asarray(x, float) for s in supports if not s.event_ndims for x in s.ends]
        found = {repr(name): x for name, x in run.values().items()}
        bounds = ops.concat([ops.zeros(0), *[x.ravel().to("cpu") for x in ends]])
        return found | {"a prior": run.fitting_prior(), "a support": bounds}

    def by_row(vector: Tensor, *rows: Tensor) -> dict[str, Tensor]:
        known = structure.model.inputs(vector) | dict(zip(columns, rows))
        replay = Uniformly(structure.slicer, known, dict.fromkeys(structure.row_sets, 2))
        terms = structure.terms.items()
        return {f"site {name!r}": replay(x, structure.rows[name].along) for name, x in terms}

    columns: list[Any] = [k for k in reach.leaves if k[0] in structure.from_rows]
    like = [Spec(along.resized(x.shape, 2), x.dtype, x.device) for x, along in columns]
    jobs: list[Any] = [(shared, [])]
    own = structure.constants(reach) or any(x in structure.unknowns for x, _ in reach.leaves)
    if not reach.blocked and not own:
        jobs.append((by_row, like))
    found = {}
    for function, args in jobs:
        with searching():
            staged = stage(function, [model.vector, *args], "the model")
        results: Any = staged.structure.unflatten(staged.results)
        for name, x in results.items():
            found[name] = fingerprint(staged.graph.pruned([x], effects=False), strict=False)
    return found

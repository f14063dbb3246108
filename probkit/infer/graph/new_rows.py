"""Reading new rows in a fitted model's coding."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from probkit.core.control.scans import scan_p
from probkit.core.ops.reduction import cumsum_p
from probkit.core.ops.shaping import slice_p
from probkit.core.tensor import Tensor
from probkit.infer.data.columns import Data, complete_rows, hold
from probkit.infer.data.levels import as_time
from probkit.infer.data.reading import Column
from probkit.infer.data.tables import Table
from probkit.infer.graph.links import sharing
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.messages import listed, warn


def read_new(model: ModelGraph, data: Any, *, responses: bool = False) -> Data:
    """Those of the model's columns that `data` has. Levels that are new follow the fitted ones."""
    if isinstance(data, Data):
        return data
    table, own, definition = Table(data), model.data, model.definition
    if definition.recipe is not None:
        return definition.recipe.apply(table, definition.device, observed=responses)
    table.require_headers(own.headers)
    present = [name for name in own.columns if table.find(name) is not None]
    by_row = [name for name in present if name in structure_of(model).row_columns]
    read = {name: table.read(name) for name in present if name not in by_row}
    read |= table.read_rows(by_row)
    arrays = {name: c for name, c in read.items() if isinstance(c, Column)}
    policy = "keep" if definition.missing == "keep" else "raise"
    gappy = [name for name, c in arrays.items() if c.missing is not None]
    unread = set(gappy) - _predictors(model.written) if gappy and not responses else set()
    judged = [
        c.as_categories() if n in own.levels else c for n, c in arrays.items() if n not in unread
    ]
    rows, levels = complete_rows(table, judged, policy), extended_levels(model, arrays.get)
    for name, column in arrays.items():
        if name in own.sparse or column.width is not None:
            arrays[name] = _like_fitted(column, own.sparse.get(name), own.columns[name].shape[-1])
        elif name in own.levels:
            arrays[name] = column.take(None).recode(levels[name])
            if name not in by_row and by_row and not own.aligned:
                _require_same_order(model, arrays[name])
        elif column.levels is not None:
            arrays[name] = column.as_numbers()
        else:
            arrays[name] = column.with_nans()
    new = Data.of(read | arrays, rows, definition.device)
    lengths = [len(x) for name in by_row if isinstance(x := new.columns[name], Tensor)]
    if not (lengths or table.length):  # Only columns that the model ignores show how many rows.
        used = [*map(table.find, present)]
        others = [table.read(name) for name in table.names if name not in used]
        lengths = [len(c.values) for c in others if isinstance(c, Column)] or [1] * len(others)
    length = next(iter(lengths), table.length or own.length)
    return replace(new, levels=levels, length=length, sparse=own.sparse)


def _predictors(model: ModelGraph) -> set[str]:
    """The columns that a prediction may read. The others, such as a response, may have gaps."""
    run = model.sites
    parts = [o.unobserved() for o in run.observations.values()], run.sites, run.deriveds
    read = model.slicer.upstream(model.substitute.tensors(parts))
    grouping = {site.by for site in run.sites.values() if site.by}
    return {name for name, x in model.columns.items() if x in read} | model.released | grouping


def _require_same_order(model: ModelGraph, column: Column) -> None:
    """A column that labels a lookup table's rows must leave each level in its place."""
    labels = any(u.by == column.name for u in model.layout.unknowns.values())
    counts_up = lambda codes: np.array_equal(codes, np.arange(len(codes)))
    if labels and not counts_up(column.values) and counts_up(model.data.columns[column.name]):
        raise ValueError(
            f"column {column.name!r} labels a table's rows, so it must list the fitted levels in "
            f"their order, {listed(model.data.levels[column.name], 4)}, before any new ones"
        )


def _like_fitted(column: Column, width: int | None, entries: int) -> Column:
    """A sparse matrix, padded to as many `entries` a row as the fitted one has."""
    if column.width != width:
        wanted = "dense" if width is None else f"a sparse matrix of {width} columns"
        raise ValueError(f"column {column.name!r} must be {wanted}, as it was in the fit")
    spare = max(entries - column.values.shape[-1], 0)
    return replace(column, values=np.pad(column.values, [(0, 0), (0, 0), (0, spare)]))


def open_ended(model: ModelGraph) -> set[str]:
    """The columns that only random effects use, which can therefore take new levels."""
    using = [
        (x, u.latent) for u in model.layout.unknowns.values() if u.by for x in sharing(model, u.by)
    ]
    return {x for x, latent in using if latent} - {x for x, latent in using if not latent}


def extended_levels(
    model: ModelGraph, read: Callable[[str], Any], *, refit: bool = False
) -> dict[str, tuple[Any, ...]]:
    """The fitted codings, and after them the new levels of those `open_ended` columns in `read`.

    In a `refit`, those of a series, such as a walk's years, take their places among the old ones.
    """
    levels, extensible = dict(model.data.levels), open_ended(model)
    for name in [name for name in levels if name in extensible]:
        if isinstance(column := read(name), Column):
            found = column.as_categories().take(None).recode(levels[name], extend=True).levels or ()
            found = _in_sequence(model, column, name, found, refit)
            levels |= dict.fromkeys(sharing(model, name), found)
    return levels


def _in_sequence(
    model: ModelGraph, column: Column, name: str, labels: tuple[Any, ...], refit: bool
) -> tuple[Any, ...]:
    """The `labels` in their own order, if that matters and they may move; or else a warning."""
    if len(labels) == len(old := model.data.levels[name]):
        return labels
    declared = column.levels if column.declared and {*labels} <= {*(column.levels or ())} else None
    rank: Any = declared.index if declared else lambda label: (isinstance(label, str), label)
    order = tuple(sorted(labels, key=rank))
    if order == labels or sorted(old, key=rank) != [*old] or not _is_series(model, name):
        return labels
    # The alphabet is no guide, since it puts "t10" before "t2".
    if refit and (declared or all(not isinstance(x, str) or as_time(x) is not None for x in order)):
        return order
    warn(
        f"the effects of {name!r} form a series, and its new levels "
        f"({listed(labels[len(old) :], 4)}) are taken to follow the last one, although some sort "
        "before it; give the model all its levels in advance, with levels="
    )
    return labels


def _is_series(model: ModelGraph, name: str) -> bool:
    """Whether a density shifts, sums up or scans the unknowns along a column's levels."""
    structure, names = structure_of(model.written), sharing(model, name)
    find, sites = structure.axes.find, structure.model.sites.sites.values()
    own = {find(site.value, 0) for site in sites if site.by in names}
    densities = structure.model.graph.pruned([*structure.model.extras.values()])
    for primitive, inputs, _, params in densities.nodes:
        ways = []
        if primitive is slice_p:  # `u[0]` alone only picks a baseline.
            ways = [(inputs[0], axis) for axis, start in enumerate(params["start"]) if start]
        elif primitive is cumsum_p:
            ways = [(inputs[0], params["axis"])]
        elif primitive is scan_p and params["carries"]:
            ways = [(x, 0) for x in inputs[params["constants"] + params["carries"] :]]
        if any(find(*way) in own for way in ways):
            return True
    return False


def without_effects(model: ModelGraph, data: Any) -> Data:
    """New rows, or the fitted ones, in no group that the fit has seen."""
    own, recipe, device = model.data, model.definition.recipe, model.definition.device
    if data is None:
        model.require_rows()
    if recipe is not None and not isinstance(data, Data | None):
        return recipe.apply(Table(data), device, effects=False)
    if recipe is not None:
        own = own if data is None else data
        absent = {key: hold(x, device) for key, x in recipe.without_effects(own.length).items()}
        return replace(own, columns={**own.columns, **absent})
    new, grouping = own if data is None else read_new(model, data), open_ended(model)
    for name, unknown in model.layout.unknowns.items():
        if unknown.latent and unknown.by and unknown.by not in grouping:
            raise ValueError(
                f"{name!r} cannot be left out, since {unknown.by!r} has parameters too"
            )
    counts = {name: len(own.levels[name]) for name in grouping}
    codes = {name: hold(np.full(new.length, count), device) for name, count in counts.items()}
    levels = {name: (*own.levels[name], object()) for name in counts}
    return replace(new, columns={**new.columns, **codes}, levels={**new.levels, **levels})

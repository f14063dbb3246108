"""Reading new rows in a fitted model's coding."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from probkit.core.tensor import Tensor
from probkit.infer.data.columns import Data, complete_rows, hold
from probkit.infer.data.reading import Column
from probkit.infer.data.tables import Table
from probkit.infer.graph.links import sharing
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.messages import listed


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


def extended_levels(model: ModelGraph, read: Callable[[str], Any]) -> dict[str, tuple[Any, ...]]:
    """The fitted codings, and after them the new levels of those `open_ended` columns in `read`."""
    levels, extensible = dict(model.data.levels), open_ended(model)
    for name in [name for name in levels if name in extensible]:
        if isinstance(column := read(name), Column):
            found = column.as_categories().take(None).recode(levels[name], extend=True)
            levels |= dict.fromkeys(sharing(model, name), found.levels or ())
    return levels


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

"""Reading new rows in a fitted model's coding."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from probkit.core.tensor import Tensor
from probkit.infer.data.columns import Data, complete_rows, hold
from probkit.infer.data.reading import Column
from probkit.infer.data.tables import Table
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph


def read_new(model: ModelGraph, data: Any, *, responses: bool = False) -> Data:
    """Those of the model's columns that `data` has. Levels that are new follow the fitted ones."""
    if isinstance(data, Data):
        return data
    table, own, definition = Table(data), model.data, model.definition
    if definition.recipe is not None:
        return definition.recipe.apply(table, definition.device, observed=responses)
    present = [name for name in own.columns if table.find(name) is not None]
    by_row = [name for name in present if name in structure_of(model).row_columns]
    read = {name: table.read(name) for name in present if name not in by_row}
    read |= table.read_rows(by_row)
    arrays = {name: c for name, c in read.items() if isinstance(c, Column)}
    policy = "keep" if definition.missing == "keep" else "raise"
    judged = [c.as_categories() if name in own.levels else c for name, c in arrays.items()]
    rows, extensible = complete_rows(table, judged, policy), open_ended(model)
    for name, column in arrays.items():
        if name in own.sparse or column.width is not None:
            arrays[name] = _like_fitted(column, own.sparse.get(name), own.columns[name].shape[-1])
        elif name in own.levels:
            arrays[name] = column.take(None).recode(own.levels[name], extend=name in extensible)
        elif column.levels is not None:
            arrays[name] = column.as_numbers()
        else:
            arrays[name] = column.with_nans()
    new = Data.of(read | arrays, rows, definition.device)
    lengths = [len(x) for name in by_row if isinstance(x := new.columns[name], Tensor)]
    length = next(iter(lengths), table.length or own.length)
    return replace(new, levels={**own.levels, **new.levels}, length=length, sparse=own.sparse)


def _like_fitted(column: Column, width: int | None, entries: int) -> Column:
    """A sparse matrix, padded to as many `entries` a row as the fitted one has."""
    if column.width != width:
        wanted = "dense" if width is None else f"a sparse matrix of {width} columns"
        raise ValueError(f"column {column.name!r} must be {wanted}, as it was in the fit")
    spare = max(entries - column.values.shape[-1], 0)
    return replace(column, values=np.pad(column.values, [(0, 0), (0, 0), (0, spare)]))


def open_ended(model: ModelGraph) -> set[str | None]:
    """The columns that only random effects use, which can therefore take new levels."""
    unknowns = model.layout.unknowns.values()
    return {u.by for u in unknowns if u.latent} - {u.by for u in unknowns if not u.latent}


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
    counts = {name: len(own.levels[name]) for name in grouping if name}
    codes = {name: hold(np.full(new.length, count), device) for name, count in counts.items()}
    levels = {name: (*own.levels[name], object()) for name in counts}
    return replace(new, columns={**new.columns, **codes}, levels={**new.levels, **levels})

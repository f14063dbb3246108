"""Settling the levels of a model's columns, and objecting where codes would mean other labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from probkit.core.ops.checks import valid_index_p
from probkit.infer.data.levels import find_levels
from probkit.infer.data.reading import Column
from probkit.infer.graph.links import Entries, Links, carriers, choices, joined, linked
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.messages import listed, warn

Levels = tuple[Any, ...]


def meets(model: ModelGraph, coded: str, table: str) -> bool:
    """Whether the entries of the column `table` stand for the levels of the `coded` one."""
    links, start = Links(model, [coded]), Entries(model.columns[table], 0)
    if any({coded, start} <= link for link in links.loose):
        return True
    return table in _beside_levels(model, coded)


def _beside_levels(model: ModelGraph, name: str) -> list[str]:
    """The columns that meet the unknowns with `by=name` entry by entry."""
    structure = structure_of(model)
    own, find = structure.model, structure.axes.find
    axes = {find(site.value, 0) for site in own.sites.sites.values() if site.by == name}
    return [other for other, x in own.columns.items() if find(x, 0) in axes]


def row_labels(model: ModelGraph) -> list[str]:
    """The `by=` columns that only name the rows, each of which has random effects of its own."""
    sites, read = model.sites.sites.values(), model.slicer.upstream(model.graph.outputs)
    names = {site.by for site in sites if site.by} - {s.by for s in sites if not s.latent}
    unread = [name for name, x in model.columns.items() if name in names and x not in read]
    rows = lambda name: structure_of(model).row_columns.keys() & _beside_levels(model, name)
    return [name for name in unread if rows(name)]


def _in_row_order(model: ModelGraph, name: str, fixed: bool) -> Levels | None:
    """The levels of a column that lists each once, if data meet their unknowns by position."""
    levels, codes = model.data.levels[name], model.data.columns[name].numpy()
    every = np.arange(len(levels))
    if model.data.aligned and codes.ndim == 1 and not len(codes) % len(levels):
        runs = codes.reshape(len(levels), -1)  # A long table may give each level a run of rows.
        codes = runs[:, 0] if (runs == runs[:, :1]).all() else codes
    if codes.shape != every.shape or (codes == every).all() or (np.sort(codes) != every).any():
        return None
    if not (beside := _beside_levels(model, name)):
        return None
    # A column that the model never reads can only be there to label the others' rows.
    read = model.columns[name] in model.slicer.upstream(model.graph.outputs)
    labels = model.data.aligned or not read
    if labels != fixed:
        return tuple(levels[i] for i in codes) if labels else None
    raise ValueError(
        f"the unknowns with by={name!r} meet {listed(beside)} entry by entry, but the rows of "
        f"{name!r} are not in the order of its levels, {listed(levels, 4)}. Sort those rows, or "
        f"give levels={{{name!r}: [...]}} in the order of those entries"
    )


def recodings(
    model: ModelGraph, fixed: Mapping[str, Any], read: Mapping[str, Column]
) -> dict[str, Levels]:
    """New levels for the columns whose codes would mean other labels than the model takes them for.

    `fixed` is None for a column whose coding is still free. `read` has unused levels too.
    """
    levels = model.data.levels
    declared = {name: read[name].levels or () for name in levels}

    def is_placed(name: str) -> bool:
        """Whether the user has said which code each level has."""
        stated = read[name].declared and declared[name][: len(levels[name])] == levels[name]
        return stated or fixed.get(name) is not None

    for name in dict.fromkeys(site.by for site in model.sites.sites.values() if site.by):
        if order := _in_row_order(model, name, fixed.get(name) is not None):
            return {name: order}
    for names in linked(model):
        own = dict.fromkeys(levels[name] for name in names)
        given = {levels[name] for name in names if fixed.get(name) is not None}
        joint: list[Any] = []
        for labels in own:
            joint += [x for x, code in zip(labels, find_levels(labels, joint)) if code is None]
        unrelated = len(joint) == sum(map(len, own))
        if len(own) == 1 or (unrelated and all(map(is_placed, names))):
            continue
        if unrelated or len(given) > 1:
            raise ValueError(
                f"the model compares the codes of {listed(names)}, or looks up the same entries "
                f"with them, but they have {'no level in common' if unrelated else 'other levels'}"
                "; give each of them the same list in levels="
                + ", or each its own if they go by position"
                * unrelated
            )
        whole = [x for name in names if set(x := declared.get(name, ())) >= set(joint)]
        kinds = lambda label: (isinstance(label, str), label)
        order = tuple(sorted(joint, key=whole[0].index if whole else kinds))
        return dict.fromkeys(names, given.pop() if given else order)
    codes = carriers(model, [name for name in levels if fixed.get(name) is None])
    for value, law in choices(model, codes):
        name, count = min(codes[value]), int(law.support.high) + 1
        counts_up = levels[name] == tuple(range(len(levels[name])))
        placed = counts_up or (is_placed(name) and len(declared[name]) >= count)
        if len(levels[name]) < count and not placed:
            raise ValueError(
                f"column {name!r} is observed as one of {count} categories, but has only "
                f"{listed(levels[name])}, so their places are not known; list them all in levels="
            )
    return {}


def check_lookups(model: ModelGraph, read: Mapping[str, Column]) -> None:
    """Warn where a lookup may have entries for levels that the codes have skipped."""
    codes = carriers(model, [name for name in read if read[name].levels])
    sizes: dict[str, int] = {}
    for primitive, inputs, _, params in model.graph.nodes:
        if primitive is valid_index_p:
            sizes |= dict.fromkeys(codes.get(inputs[0], ()), params["size"])
    for name, size in sizes.items():
        declared, own = read[name].levels or (), model.data.levels[name]
        if size > len(own) and own != declared[: len(own)]:
            warn(
                f"column {name!r} looks up {size} entries, but its codes skip the levels that "
                f"these rows lack, {listed(x for x in declared if x not in own)}; list those of "
                "the entries in levels="
            )


def check_positions(model: ModelGraph) -> None:
    """Object if a column of plain numbers looks up entries that are not counted as it is."""
    plain = [n for n, x in model.columns.items() if x.dtype.kind == "i"]
    found = carriers(model, plain := [name for name in plain if name not in model.data.levels])
    tests = [n.inputs for n in model.graph.nodes if n.outputs and n.outputs[0].dtype == bool]
    tested = {name for inputs in tests for x in inputs for name in found.get(x, ())}
    for primitive, inputs, _, params in model.graph.nodes:
        if primitive is valid_index_p and inputs[0] in found:
            (values,), size = model.settled(inputs), params["size"]
            if values is not None and (most := values.max(initial=-1)) >= size:
                raise IndexError(
                    f"column {listed(sorted(found[inputs[0]]))} holds {most}, which is out of "
                    f"range for a lookup of {size} entries, counted from 0. If it counts from 1, "
                    "subtract 1; if its numbers are labels, name it in by= or levels="
                )
            if values is not None and (values < 0).any() and tested.isdisjoint(found[inputs[0]]):
                warn(
                    f"column {listed(sorted(found[inputs[0]]))} holds {values.min()}, which looks "
                    "up an entry from the end; if it marks a missing value, leave those rows out"
                )
    for by in dict.fromkeys(site.by for site in model.sites.sites.values() if site.by):
        levels = model.data.levels[by]
        if levels == tuple(range(len(levels))) or any(isinstance(x, str) for x in levels):
            continue
        for keys in joined(Links(model, plain).firm) if found else ():
            for name in [name for name in plain if {name, by} <= keys]:
                if set(np.unique(model.data.columns[name].numpy()).tolist()) <= set(levels):
                    warn(
                        f"column {name!r} looks up the unknowns with by={by!r} by position, from "
                        f"0, but its numbers are among their labels, {listed(levels, 4)}; if they "
                        "are labels, give it the same list in levels="
                    )

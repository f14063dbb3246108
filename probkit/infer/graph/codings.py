"""Which columns must share a coding, by what the model does with their codes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.core.ops.arithmetic import identity
from probkit.core.ops.checks import valid_index_p
from probkit.core.ops.elementwise import select
from probkit.core.ops.logic import equal, not_equal
from probkit.core.ops.lookup import gather_p
from probkit.core.ops.shaping import concat_p, slice_p
from probkit.core.primitive import Kind
from probkit.core.structure.slicing import Along
from probkit.core.tensor import Tensor
from probkit.infer.data.levels import find_levels
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.messages import listed

Levels = tuple[Any, ...]


def _carriers(model: ModelGraph, names: Sequence[str]) -> dict[Tensor, set[str]]:
    """The values whose entries are those of some of these columns, moved about but unchanged."""
    found = {x: {name} for name, x in model.columns.items() if name in names}
    for primitive, inputs, outputs, _ in model.graph.nodes:
        if primitive is select or primitive is concat_p:
            moved = inputs[primitive is select :]
        elif primitive.kind is Kind.VIEW or primitive in (valid_index_p, identity, gather_p):
            moved = inputs[:1]
        else:
            continue
        own = {name for x in moved for name in found.get(x, ())}
        parted = len(own) > 1 and primitive in (slice_p, gather_p)  # Stacked, and taken apart.
        if own and not parted:
            found[outputs[0]] = own
    return found


def _choices(model: ModelGraph, codes: Mapping[Tensor, set[str]]) -> Iterator[tuple[Tensor, Any]]:
    """The codes that are observed as categories, each with its distribution."""
    for site in model.sites.observations.values():
        if site.value in codes and isinstance(site.distribution, dist.Categorical):
            yield site.value, site.distribution


def _links(model: ModelGraph) -> Iterator[set[Hashable]]:
    """Columns that are compared, and columns with the axes that they look up or label."""
    codes, sites = _carriers(model, [*model.data.levels]), model.sites.sites.values()
    stops = {site.value for site in sites}

    def link(index: Tensor, table: Tensor, axis: int) -> set[Hashable]:
        reached = model.slicer.reach(
            [(table, Along("levels", table.shape[axis], axis))], stops
        ).reached
        axes = [(x, a.axis) for x, a in reached if a.count == x.shape[a.axis]]
        return {*codes[index], *[key for key in axes if key[0] in model.slicer.varying]}

    for index, law in _choices(model, codes):
        for table in model.substitute.tensors([*map(law.parameters.get, ["probs", "logits"])]):
            yield link(index, table, table.ndim - 1)
    for site in sites:
        if site.by:
            yield {site.by, (site.value, 0)}
    for primitive, inputs, _, _ in model.graph.nodes:
        if primitive in (equal, not_equal):
            yield {name for x in inputs for name in codes.get(x, ())}
        for axis, index in enumerate(inputs[1:] if primitive is gather_p else ()):
            if index in codes:
                yield link(index, inputs[0], axis)


def _linked(model: ModelGraph) -> list[tuple[str, ...]]:
    if model.definition.recipe is not None or len(model.data.levels) < 2:
        return []
    merged: list[set[Hashable]] = []
    for link in _links(model):
        apart = [keys for keys in merged if keys.isdisjoint(link)]
        merged = [*apart, link.union(*[keys for keys in merged if not keys.isdisjoint(link)])]
    named = [tuple(name for name in model.data.levels if name in keys) for keys in merged]
    return [names for names in named if len(names) > 1]


def sharing(model: ModelGraph, name: str) -> tuple[str, ...]:
    """A column and those in one coding with it, as `a[home] - a[away]` puts two."""
    levels = model.data.levels
    names = next((x for x in model.written.remember(_linked) if name in x), ())
    return tuple(other for other in names if levels[other] == levels[name]) or (name,)


def meets(model: ModelGraph, coded: str, table: str) -> bool:
    """Whether the entries of the column `table` stand for the levels of the `coded` one."""
    if any({coded, (model.columns[table], 0)} <= link for link in _links(model)):
        return True
    return table in _beside_levels(model, coded)


def _beside_levels(model: ModelGraph, name: str) -> list[str]:
    """The columns that meet the unknowns with `by=name` entry by entry."""
    structure = structure_of(model)
    own, find = structure.model, structure.axes.find
    axes = {find(site.value, 0) for site in own.sites.sites.values() if site.by == name}
    return [other for other, x in own.columns.items() if find(x, 0) in axes]


def _in_row_order(model: ModelGraph, name: str, fixed: bool) -> Levels | None:
    """The levels of a column that lists each once, if data meet their unknowns by position."""
    levels, codes = model.data.levels[name], model.data.columns[name].numpy()
    every = np.arange(len(levels))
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
    model: ModelGraph, fixed: Mapping[str, Any], declared: Mapping[str, Sequence[Any]]
) -> dict[str, Levels]:
    """New levels for the columns whose codes would mean other labels than the model takes them for.

    `fixed` is None for a column whose coding is still free. `declared` has unused levels too.
    """
    levels = model.data.levels
    for name in dict.fromkeys(site.by for site in model.sites.sites.values() if site.by):
        if order := _in_row_order(model, name, fixed.get(name) is not None):
            return {name: order}
    for names in _linked(model):
        own = dict.fromkeys(levels[name] for name in names)
        given = {levels[name] for name in names if fixed.get(name) is not None}
        joint: list[Any] = []
        for labels in own:
            joint += [x for x, code in zip(labels, find_levels(labels, joint)) if code is None]
        unrelated = len(joint) == sum(map(len, own))
        if len(own) == 1 or (unrelated and all(fixed.get(name) is not None for name in names)):
            continue
        if unrelated or len(given) > 1:
            raise ValueError(
                f"the model compares the codes of {listed(names)}, or looks up the same entries "
                f"with them, but they have {'no level in common' if unrelated else 'other levels'}"
                "; give each of them the same list in levels="
            )
        whole = [x for name in names if set(x := declared.get(name, ())) >= set(joint)]
        kinds = lambda label: (isinstance(label, str), label)
        order = tuple(sorted(joint, key=whole[0].index if whole else kinds))
        return dict.fromkeys(names, given.pop() if given else order)
    codes = _carriers(model, [name for name in levels if fixed.get(name) is None])
    for value, law in _choices(model, codes):
        name, count = min(codes[value]), int(law.support.high) + 1
        if len(levels[name]) < count and levels[name] != tuple(range(len(levels[name]))):
            raise ValueError(
                f"column {name!r} is observed as one of {count} categories, but has only "
                f"{listed(levels[name])}, so their places are not known; list them all in levels="
            )
    return {}


def check_positions(model: ModelGraph) -> None:
    """Raise if a column of plain numbers looks up an entry that is not there."""
    plain = [n for n, x in model.columns.items() if x.dtype.kind == "i"]
    found = _carriers(model, [name for name in plain if name not in model.data.levels])
    for primitive, inputs, _, params in model.graph.nodes:
        if primitive is valid_index_p and inputs[0] in found:
            (values,), size = model.settled(inputs), params["size"]
            if values is not None and (most := values.max(initial=-1)) >= size:
                raise IndexError(
                    f"column {listed(sorted(found[inputs[0]]))} holds {most}, which is out of "
                    f"range for a lookup of {size} entries, counted from 0. If it counts from 1, "
                    "subtract 1; if its numbers are labels, name it in by= or levels="
                )

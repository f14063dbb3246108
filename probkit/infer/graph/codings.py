"""Which columns must share a coding, by what the model does with their codes."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from probkit import distributions as dist
from probkit.core.graph import Graph, subgraphs
from probkit.core.ops.arithmetic import identity, subtract
from probkit.core.ops.checks import valid_index_p
from probkit.core.ops.conversion import astype_p
from probkit.core.ops.elementwise import select
from probkit.core.ops.logic import equal, greater, greater_equal, less, less_equal, not_equal
from probkit.core.ops.lookup import gather_p, scatter_p
from probkit.core.ops.shaping import concat_p, slice_p
from probkit.core.primitive import Kind, Node
from probkit.core.structure.axes import signature
from probkit.core.structure.slicing import Along, Slicer
from probkit.core.tensor import Tensor
from probkit.infer.data.levels import find_levels
from probkit.infer.data.reading import Column
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.messages import listed, warn

Levels = tuple[Any, ...]
Codes = dict[Tensor, set[str]]  # The columns whose codes each value holds.
_ORDERING = (less, less_equal, greater, greater_equal, subtract)


def _moved(graph: Graph, found: Codes) -> Codes:
    """The values whose entries are those of some `found` already, moved about but unchanged."""
    for primitive, inputs, outputs, _ in graph.nodes:
        if primitive is select or primitive is concat_p:
            moved = inputs[primitive is select :]
        elif primitive.kind is Kind.VIEW or primitive in (valid_index_p, identity, gather_p):
            moved = inputs[:1]
        elif primitive is astype_p and outputs[0].dtype != bool:
            moved = inputs
        else:
            continue
        own = {name for x in moved for name in found.get(x, ())}
        parted = len(own) > 1 and primitive in (slice_p, gather_p)  # Stacked, and taken apart.
        if own and not parted:
            found[outputs[0]] = own
    return found


def carriers(model: ModelGraph, names: Sequence[str]) -> Codes:
    """The values that hold the codes of some of these columns."""
    return _moved(model.graph, {x: {name} for name, x in model.columns.items() if name in names})


def literal(slicer: Slicer, x: Tensor) -> np.ndarray | None:
    """The value of a constant, unless a loop makes it, whose other results may need the inputs."""
    if x in slicer.varying:
        return None
    makers = [slicer.nodes[y] for y in slicer.upstream([x]) if y in slicer.nodes]
    return None if any(map(subgraphs, makers)) else slicer.constant(x)


def _choices(model: ModelGraph, codes: Codes) -> Iterator[tuple[Tensor, Any]]:
    """The codes that are observed as categories, each with its distribution."""
    for site in model.sites.observations.values():
        if site.value in codes and isinstance(site.distribution, dist.Categorical):
            yield site.value, site.distribution


class _Entries(NamedTuple):
    """The entries along an axis, at the positions that `picks` gives on others, if any."""

    table: Tensor
    axis: int
    picks: tuple[Any, ...] = ()


class _Links:
    """What ties codes together: sets of columns, and of the `_Entries` that they stand for.

    The `loose` ones, such as a table of data, may also serve columns that have nothing in common.
    """

    def __init__(self, model: ModelGraph, names: Sequence[str]) -> None:
        sites, codes = model.sites.sites.values(), carriers(model, names)
        self._stops = {site.value for site in sites}
        self._data = model.slicer.varying - model.moving
        self.firm: list[set[Hashable]] = [{s.by, _Entries(s.value, 0)} for s in sites if s.by]
        self.loose: list[set[Hashable]] = []
        for index, law in _choices(model, codes):
            for table in model.substitute.tensors([*map(law.parameters.get, ["probs", "logits"])]):
                self._add(codes[index], self._entries(model.slicer, table, table.ndim - 1))
        self._walk(model.slicer, codes)
        self._follow_indicators(model.slicer, codes)

    def _add(self, keys: Iterable[Hashable], entries: Iterable[_Entries]) -> None:
        self.loose.append({*keys, *(entries := [*entries])})
        self.firm.append({*keys, *[x for x in entries if x.table not in self._data]})

    def _entries(
        self, slicer: Slicer, table: Tensor, axis: int, picks: tuple[Any, ...] = ()
    ) -> Iterator[_Entries]:
        """All that the entries along an axis are made from, one by one."""
        pending, seen = [(table, Along("levels", table.shape[axis], axis), picks)], set()
        while pending:
            x, along, picks = key = pending.pop()
            if key in seen or x not in slicer.varying:
                continue
            seen.add(key)
            if along.count == x.shape[along.axis]:
                yield _Entries(x, along.axis, picks)
            if x in slicer.nodes and x not in self._stops and (step := slicer.step(x, along)):
                node = slicer.nodes[x]
                if node.primitive is slice_p:
                    ends = zip(node.params["start"], x.shape, node.inputs[0].shape)
                    picks = tuple(start for start, some, every in ends if some < every)
                ways = zip(node.inputs, step.inputs)
                pending += [(y, way, picks) for y, way in ways if isinstance(way, Along)]

    def _walk(self, slicer: Slicer, codes: Codes) -> None:
        for node in slicer.graph.nodes:
            primitive, inputs, outputs, _ = node
            names: set[Hashable] = {name for x in inputs for name in codes.get(x, ())}
            if primitive in (equal, not_equal):
                self._add(names, ())
            elif primitive in _ORDERING:
                self.loose.append(names)
            elif names and primitive in (gather_p, scatter_p):
                indices = inputs[1 + (primitive is scatter_p) :]
                fixed = [literal(slicer, index) for index in indices]
                picks = tuple(
                    x.flat[0] for x in fixed if x is not None and x.size and not np.ptp(x)
                )
                table = inputs[0] if primitive is gather_p else outputs[0]
                for axis, index in enumerate(indices):
                    if index in codes:
                        self._add(codes[index], self._entries(slicer, table, axis, picks))
            for graph in subgraphs(node) if names else ():
                outer = dict(zip(graph.inputs[::-1], inputs[::-1]))  # A branch's test comes first.
                self._descend(slicer, codes, graph, outer)

    def _follow_indicators(self, slicer: Slicer, codes: Codes) -> None:
        """A product with a column's indicators, as in `eye(4)[g] @ b`, is a lookup too."""
        marked = []
        for node in slicer.graph.nodes:
            if not codes.keys().isdisjoint(node.inputs) and _makes_indicators(slicer, node):
                (x,), names = node.outputs, [n for y in node.inputs for n in codes.get(y, ())]
                marked.append(x)
                self.loose.append({*names, _Entries(x, x.ndim - 1)})
        made = slicer.downstream(marked)
        for node in slicer.graph.nodes:
            if node.primitive.kind in (Kind.PRODUCT, Kind.REDUCTION) and made & {*node.inputs}:
                axes = signature(node)
                for summed in {*axes.inputs[0]} - {*axes.outputs[0], None}:
                    ends = [
                        (x, s.index(summed))
                        for x, s in zip(node.inputs, axes.inputs)
                        if summed in s
                    ]
                    self.loose.append({key for end in ends for key in self._entries(slicer, *end)})

    def _descend(
        self, slicer: Slicer, codes: Codes, graph: Graph, outer: Mapping[Tensor, Tensor]
    ) -> None:
        """Add the links inside a loop or a call. Its own values go, as other calls share them."""
        inner = copy.copy(self)
        inner.firm, inner.loose = [], []
        given = {y: codes[x] for y, x in outer.items() if x in codes}
        inner._walk(Slicer(graph), _moved(graph, given))
        self.loose += [{key for key in keys if isinstance(key, str)} for keys in inner.loose]
        for keys in _joined(inner.firm):
            entries: list[_Entries] = []
            for key in keys:
                if isinstance(key, _Entries) and (x := outer.get(key.table)) is not None:
                    axis = key.axis + x.ndim - key.table.ndim  # A scan takes off the first.
                    entries += self._entries(slicer, x, axis, key.picks)
            self._add([key for key in keys if isinstance(key, str)], entries)


def _makes_indicators(slicer: Slicer, node: Node) -> bool:
    """Whether it looks up rows of the identity, or compares with 0, 1, ... along a last axis."""
    if node.primitive not in (equal, gather_p) or node.outputs[0].ndim < 2:
        return False
    size = node.outputs[0].shape[-1]
    known = [x for y in node.inputs if (x := literal(slicer, y)) is not None]
    if node.primitive is equal:
        return any(x.shape[-1:] == (size,) and (x == np.arange(size)).all() for x in known)
    return any(x.shape == (size, size) and (x == np.eye(size)).all() for x in known)


def _joined(links: list[set[Hashable]]) -> list[set[Hashable]]:
    """The links, merged where they overlap. A whole axis overlaps each of its parts."""
    keys = set().union(*links)
    parts = [key for key in keys if isinstance(key, _Entries) and key.picks]
    overlaps: list[set[Hashable]]
    overlaps = [{key, whole} for key in parts if (whole := key._replace(picks=())) in keys]
    merged: list[set[Hashable]] = []
    for link in [keys for keys in links + overlaps if keys]:
        apart = [keys for keys in merged if keys.isdisjoint(link)]
        merged = [*apart, link.union(*[keys for keys in merged if not keys.isdisjoint(link)])]
    return merged


def _linked(model: ModelGraph) -> list[tuple[str, ...]]:
    """Each set of columns that must share a coding."""
    levels = model.data.levels
    if model.definition.recipe is not None or len(levels) < 2:
        return []
    links = _Links(model, [*levels])
    firm = [{*keys & levels.keys()} for keys in _joined(links.firm)]
    for keys in _joined(links.firm + links.loose):
        pairs = combinations([name for name in levels if name in keys], 2)
        firm += [{a, b} for a, b in pairs if {*find_levels(levels[a], levels[b])} != {None}]
    return [tuple(x for x in levels if x in keys) for keys in _joined(firm) if len(keys) > 1]


def sharing(model: ModelGraph, name: str) -> tuple[str, ...]:
    """A column and those in one coding with it, as `a[home] - a[away]` puts two."""
    levels = model.data.levels
    names = next((x for x in model.written.remember(_linked) if name in x), ())
    return tuple(other for other in names if levels[other] == levels[name]) or (name,)


def meets(model: ModelGraph, coded: str, table: str) -> bool:
    """Whether the entries of the column `table` stand for the levels of the `coded` one."""
    links, start = _Links(model, [coded]), _Entries(model.columns[table], 0)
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
    for names in _linked(model):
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
    for value, law in _choices(model, codes):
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
    for primitive, inputs, _, params in model.graph.nodes:
        if primitive is valid_index_p and inputs[0] in found:
            (values,), size = model.settled(inputs), params["size"]
            if values is not None and (most := values.max(initial=-1)) >= size:
                raise IndexError(
                    f"column {listed(sorted(found[inputs[0]]))} holds {most}, which is out of "
                    f"range for a lookup of {size} entries, counted from 0. If it counts from 1, "
                    "subtract 1; if its numbers are labels, name it in by= or levels="
                )
    for by in dict.fromkeys(site.by for site in model.sites.sites.values() if site.by):
        levels = model.data.levels[by]
        if levels == tuple(range(len(levels))) or any(isinstance(x, str) for x in levels):
            continue
        for keys in _joined(_Links(model, plain).firm) if found else ():
            for name in [name for name in plain if {name, by} <= keys]:
                if set(np.unique(model.data.columns[name].numpy()).tolist()) <= set(levels):
                    warn(
                        f"column {name!r} looks up the unknowns with by={by!r} by position, from "
                        f"0, but its numbers are among their labels, {listed(levels, 4)}; if they "
                        "are labels, give it the same list in levels="
                    )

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
from probkit.infer.graph.trace import ModelGraph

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


def choices(model: ModelGraph, codes: Codes) -> Iterator[tuple[Tensor, Any]]:
    """The codes that are observed as categories, each with its distribution."""
    for site in model.sites.observations.values():
        if site.value in codes and isinstance(site.distribution, dist.Categorical):
            yield site.value, site.distribution


class Entries(NamedTuple):
    """The entries along an axis, at the positions that `picks` gives on others, if any."""

    table: Tensor
    axis: int
    picks: tuple[Any, ...] = ()


class Links:
    """What ties codes together: sets of columns, and of the `Entries` that they stand for.

    The `loose` ones, such as a table of data, may also serve columns that have nothing in common.
    """

    def __init__(self, model: ModelGraph, names: Sequence[str]) -> None:
        sites, codes = model.sites.sites.values(), carriers(model, names)
        self._stops = {site.value for site in sites}
        self._data = model.slicer.varying - model.moving
        self.firm: list[set[Hashable]] = [{s.by, Entries(s.value, 0)} for s in sites if s.by]
        self.loose: list[set[Hashable]] = []
        for index, law in choices(model, codes):
            for table in model.substitute.tensors([*map(law.parameters.get, ["probs", "logits"])]):
                self._add(codes[index], self._entries(model.slicer, table, table.ndim - 1))
        self._walk(model.slicer, codes)
        self._follow_indicators(model.slicer, codes)

    def _add(self, keys: Iterable[Hashable], entries: Iterable[Entries]) -> None:
        self.loose.append({*keys, *(entries := [*entries])})
        self.firm.append({*keys, *[x for x in entries if x.table not in self._data]})

    def _entries(
        self, slicer: Slicer, table: Tensor, axis: int, picks: tuple[Any, ...] = ()
    ) -> Iterator[Entries]:
        """All that the entries along an axis are made from, one by one."""
        pending, seen = [(table, Along("levels", table.shape[axis], axis), picks)], set()
        while pending:
            x, along, picks = key = pending.pop()
            if key in seen or x not in slicer.varying:
                continue
            seen.add(key)
            if along.count == x.shape[along.axis]:
                yield Entries(x, along.axis, picks)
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
                fixed = [slicer.constant(index) for index in indices]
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
                self.loose.append({*names, Entries(x, x.ndim - 1)})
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
        for keys in joined(inner.firm):
            entries: list[Entries] = []
            for key in keys:
                if isinstance(key, Entries) and (x := outer.get(key.table)) is not None:
                    axis = key.axis + x.ndim - key.table.ndim  # A scan takes off the first.
                    entries += self._entries(slicer, x, axis, key.picks)
            self._add([key for key in keys if isinstance(key, str)], entries)


def _makes_indicators(slicer: Slicer, node: Node) -> bool:
    """Whether it looks up rows of the identity, or compares with 0, 1, ... along a last axis."""
    if node.primitive not in (equal, gather_p) or node.outputs[0].ndim < 2:
        return False
    size = node.outputs[0].shape[-1]
    known = [x for y in node.inputs if (x := slicer.constant(y)) is not None]
    if node.primitive is equal:
        return any(x.shape[-1:] == (size,) and (x == np.arange(size)).all() for x in known)
    return any(x.shape == (size, size) and (x == np.eye(size)).all() for x in known)


def joined(links: list[set[Hashable]]) -> list[set[Hashable]]:
    """The links, merged where they overlap. A whole axis overlaps each of its parts."""
    keys = set().union(*links)
    parts = [key for key in keys if isinstance(key, Entries) and key.picks]
    overlaps: list[set[Hashable]]
    overlaps = [{key, whole} for key in parts if (whole := key._replace(picks=())) in keys]
    merged: list[set[Hashable]] = []
    for link in [keys for keys in links + overlaps if keys]:
        apart = [keys for keys in merged if keys.isdisjoint(link)]
        merged = [*apart, link.union(*[keys for keys in merged if not keys.isdisjoint(link)])]
    return merged


def linked(model: ModelGraph) -> list[tuple[str, ...]]:
    """Each set of columns that must share a coding."""
    levels = model.data.levels
    if model.definition.recipe is not None or len(levels) < 2:
        return []
    links = Links(model, [*levels])
    firm = [{*keys & levels.keys()} for keys in joined(links.firm)]
    for keys in joined(links.firm + links.loose):
        pairs = combinations([name for name in levels if name in keys], 2)
        firm += [{a, b} for a, b in pairs if {*find_levels(levels[a], levels[b])} != {None}]
    return [tuple(x for x in levels if x in keys) for keys in joined(firm) if len(keys) > 1]


def sharing(model: ModelGraph, name: str) -> tuple[str, ...]:
    """A column and those in one coding with it, as `a[home] - a[away]` puts two."""
    levels = model.data.levels
    names = next((x for x in model.written.remember(linked) if name in x), ())
    return tuple(other for other in names if levels[other] == levels[name]) or (name,)

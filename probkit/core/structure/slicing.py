"""Following one axis back through a graph: what each position along it is computed from.

A value that is wanted a position at a time needs some inputs in the same way, and the others
whole. That holds until a node mixes positions, as a shift or a scan along the axis does.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from probkit.core.control.branches import cond_p
from probkit.core.control.custom import attach_p
from probkit.core.control.loops import holds_finished, while_p
from probkit.core.control.scans import scan_p
from probkit.core.graph import Graph, bits, node_flow, union
from probkit.core.ops.lookup import gather_p, scatter_p
from probkit.core.ops.shaping import reshape_p
from probkit.core.primitive import Kind, Node
from probkit.core.structure.axes import signature
from probkit.core.structure.makers import Makers
from probkit.core.tensor import Tensor, peek


class Along(NamedTuple):
    """The `count` positions called `label` run along `axis`, each for `inner` entries in turn."""

    label: Hashable
    count: int  # type: ignore[assignment]
    axis: int = 0
    inner: int = 1

    def on(self, axis: int) -> Along:
        """The same positions, along another axis."""
        return self._replace(axis=axis)

    def resized(self, shape: tuple[int, ...], count: int) -> tuple[int, ...]:
        """`shape`, with `count` positions."""
        return tuple(n // self.count * count if a == self.axis else n for a, n in enumerate(shape))


class Need(enum.Enum):
    """How a node needs an input, other than by position or whole."""

    UNUSED = enum.auto()
    POSITIONS = enum.auto()  # An index that is the position itself.


Demand = Along | Need | None  # None is the whole value.
Wanted = tuple[Tensor, Along]


class Step(NamedTuple):
    """What a node needs of each input. A loop or a branch also needs `results` from its graphs."""

    inputs: list[Demand]
    results: Mapping[int, Along | None] = {}


@dataclass
class Reach:
    """What positions along some axes are computed from."""

    reached: dict[Wanted, None] = field(default_factory=dict)  # All that is needed by position.
    leaves: list[Wanted] = field(default_factory=list)  # Inputs, constants and stops among them.
    whole: dict[Tensor, Node] = field(default_factory=dict)  # With a node that needs it so.
    blocked: dict[Wanted, Node] = field(default_factory=dict)  # Made by mixing positions.
    links: list[tuple[Hashable, Hashable]] = field(default_factory=list)  # Labels that are one.
    rigid: bool = False  # Whether a hand-written rule on the way holds to the traced shapes.


class Slicer(Makers):
    """Follows axes through one graph.

    `codes` are indices whose tables are to be followed too, along the axis that they look up.
    """

    def __init__(self, graph: Graph, codes: Mapping[Tensor, Along] | None = None) -> None:
        super().__init__(graph)
        self.codes = codes or {}

    def reach(self, wanted: Iterable[Wanted], stops: Collection[Tensor] = ()) -> Reach:
        """Walk back from values that are wanted by position, as far as the `stops`."""
        found, pending = Reach(), list(wanted)[::-1]
        labels: dict[Wanted, Hashable] = {}
        while pending:
            x, along = key = pending.pop()
            anonymous = x, along._replace(label=None)
            if anonymous in labels:
                found.links.append((labels[anonymous], along.label))
                continue
            labels[anonymous], found.reached[key] = along.label, None
            node = None if x in stops else self.nodes.get(x)
            if node is None:
                found.leaves.append(key)
            elif (step := self.step(x, along)) is None:
                found.blocked[key] = node
            else:
                found.rigid |= node.primitive is attach_p
                for y, demand in zip(node.inputs, step.inputs):
                    if isinstance(demand, Along):
                        pending.append((y, demand))
                    elif demand is None:
                        found.whole[y] = node
        return found

    def step(self, x: Tensor, along: Along) -> Step | None:
        """What the node that makes `x` needs, or None if it mixes the positions."""
        node = self.nodes[x]
        if node.primitive.kind is Kind.ELEMENTWISE:  # Most nodes are, and need no signature.
            axis = along.axis - x.ndim
            spans = lambda y: y.ndim >= -axis and y.shape[axis] != 1
            ways = [along.on(y.ndim + axis) if spans(y) else None for y in node.inputs]
            return Step([*ways]) if spans(x) else None
        k = next(i for i, y in enumerate(node.outputs) if y is x)
        if node.primitive is reshape_p:
            return _through_reshape(node.inputs[0], x, along)
        if node.primitive.kind is Kind.CONTROL:
            return _through_control(node, k, along)
        if node.primitive is scatter_p and self._updates_apart(node, along):
            return Step([along, along, Need.POSITIONS, *[along] * len(node.inputs[3:])])
        axes = signature(node)
        if not axes.maps(symbol := axes.outputs[k][along.axis]):
            return None
        demands: list[Demand] = [
            along.on(own.index(symbol)) if symbol in own else None for own in axes.inputs
        ]
        if node.primitive is attach_p:
            demands = [demand if i == k else Need.UNUSED for i, demand in enumerate(demands)]
        if node.primitive is gather_p and demands[0] is None:
            return self._through_lookup(node, along, demands)
        return Step(demands)

    def _through_lookup(self, node: Node, along: Along, demands: list[Demand]) -> Step | None:
        table, *indices = node.inputs
        for axis, index in enumerate(indices):
            own = self.codes.get(index)
            if own is None and table.shape[axis] == along.count and self._counts(index, along):
                own, demands[1 + axis] = along, Need.POSITIONS
            if own is not None:
                if demands[0] is not None or table.shape[axis] != own.count:
                    return None
                demands[0] = own.on(axis)
        return Step(demands)

    def _updates_apart(self, node: Node, along: Along) -> bool:
        """Whether each position updates its own entries, as under `vmap`."""
        base, _, index, *_ = node.inputs
        first = along.axis == 0 and base.shape[:1] == index.shape[:1] == (along.count,)
        return first and self._counts(index, along)

    def _counts(self, index: Tensor, along: Along) -> bool:
        """Whether a constant index is 0, 1, 2, ... along the axis, as in `p[arange(n), k]`."""
        if index.shape[along.axis] != along.count or (values := self.constant(index)) is None:
            return False
        return is_counter(values, along.axis)


def is_counter(index: np.ndarray, axis: int) -> bool:
    """Whether each entry is its own position along an axis."""
    return bool((np.moveaxis(index, axis, -1) == np.arange(index.shape[axis])).all())


def is_uniform(x: Tensor, along: Along, *, by_value: bool = True) -> bool:
    """Whether a constant is the same at every position: by its making, or just `by_value`."""
    if x._data is None:
        return False
    if not x._data.strides[along.axis] or not by_value:
        return not x._data.strides[along.axis]
    values = np.moveaxis(peek(x), along.axis, 0)
    return bool((values == values[:1]).all())


def _through_reshape(source: Tensor, result: Tensor, along: Along) -> Step | None:
    """In C order, positions keep their distance apart. They must stay within one axis."""
    if not source.size:  # No distances are left, so only axes that stay in place are followed.
        alike = source.shape[: along.axis + 1] == result.shape[: along.axis + 1]
        return Step([along]) if alike else None
    stride = along.inner * math.prod(result.shape[along.axis + 1 :])
    for axis in range(source.ndim):
        step, span = math.prod(source.shape[axis + 1 :]), math.prod(source.shape[axis:])
        if stride % step == 0 and span % (stride * along.count) == 0:
            return Step([along._replace(axis=axis, inner=stride // step)])
    return None


def _needs(graph: Graph, results: Mapping[int, Along | None]) -> list[Demand] | None:
    """How a nested graph needs each input, if it needs each in one way."""
    wanted = [(graph.outputs[k], along) for k, along in results.items() if along is not None]
    found = Slicer(graph).reach(wanted)
    whole = [*found.whole, *[graph.outputs[k] for k, along in results.items() if along is None]]
    needed = union(graph.pruned(whole, effects=False).flow(False), -1)
    needs: dict[Tensor, Demand] = {x: None for i, x in enumerate(graph.inputs) if needed >> i & 1}
    for x, along in found.leaves:
        if not is_uniform(x, along) and (
            x._data is not None or needs.setdefault(x, along) != along
        ):
            return None
    return (
        None if found.blocked or found.rigid else [needs.get(x, Need.UNUSED) for x in graph.inputs]
    )


def _through_control(node: Node, k: int, along: Along) -> Step | None:
    primitive, params = node.primitive, node.params
    if primitive is cond_p:
        yes, no = (_needs(params[key], {k: along}) for key in primitive.yields)
        ways = [{a, b} - {Need.UNUSED} for a, b in zip(yes or (), no or ())]
        if yes is None or no is None or any(len(way) > 1 for way in ways):
            return None
        return Step([None, *[way.pop() if way else Need.UNUSED for way in ways]], {k: along})
    if primitive is not scan_p and primitive is not while_p:
        return None
    first, count = params["constants"], params.get("carries", len(node.outputs))
    scanned = [i >= first + count for i in range(len(node.inputs))]
    leading = node.outputs[k].shape[: along.axis + 1]
    if k >= count and along.axis == 0:
        return _through_map(node, k, along, scanned)
    results: dict[int, Any] = {}
    if primitive is while_p:  # All positions decide when it ends, unless each has its own mask.
        apart = holds_finished(node, k) and node.outputs[1].shape[: along.axis + 1] == leading
        results = {1: along} if apart else {0: None}
    results[k] = along.on(along.axis - (k >= count))
    while (needs := _needs(params["body"], results)) is not None:
        carried = {i: d for i, d in enumerate(needs[first:][:count]) if d is not Need.UNUSED}
        if any(results.get(i, d) != d for i, d in carried.items()):
            return None
        if carried.keys() <= results.keys():
            needs[first : first + count] = [results.get(i, Need.UNUSED) for i in range(count)]
            if primitive is while_p:
                needs[first] = None
            outer = [
                d.on(d.axis + s) if isinstance(d, Along) else d for d, s in zip(needs, scanned)
            ]
            return Step(outer, results)
        results |= carried
    return None


def _through_map(node: Node, k: int, along: Along, scanned: list[bool]) -> Step | None:
    """A scan's own axis is followed if nothing that matters is carried along it."""
    used, first = node_flow(node, False)[k], node.params["constants"]
    if used & bits([i >= first and not own for i, own in enumerate(scanned)]):
        return None
    ways = [along if own else None for own in scanned]
    return Step([way if used >> i & 1 else Need.UNUSED for i, way in enumerate(ways)], {k: None})

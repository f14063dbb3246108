"""Which axes of a graph's values are one and the same. Equal lengths prove nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from probkit.core.control.branches import cond_p
from probkit.core.control.custom import attach_p
from probkit.core.control.loops import while_p
from probkit.core.control.scans import scan_p
from probkit.core.graph import Graph
from probkit.core.linalg.matrices import Solver
from probkit.core.linalg.tall import combine_p
from probkit.core.ops.arithmetic import add, subtract
from probkit.core.ops.checks import valid_index_p
from probkit.core.ops.creation import iota_p
from probkit.core.ops.lookup import gather_p, scatter_p
from probkit.core.ops.products import matvec_p
from probkit.core.ops.reduction import cumsum_p
from probkit.core.ops.shaping import broadcast_p, concat_p, permute_p, reshape_p, slice_p
from probkit.core.ops.shaping import slice_update_p as update_p
from probkit.core.primitive import Kind, Node
from probkit.core.sliding import slide_p
from probkit.core.structure.makers import Makers
from probkit.core.tensor import Tensor

Symbols = Sequence[Hashable]  # One for each axis of a value; None for an axis that is unrelated.
Axis = tuple[Tensor, int]


class Signature(NamedTuple):
    """A node in the manner of `einsum`: axes with one symbol are one axis.

    Position i along an axis of a result depends on position i of the inputs' same axis alone,
    unless its symbol is None or `mixed`.
    """

    inputs: list[Symbols]
    outputs: list[Symbols]
    mixed: frozenset[Hashable] = frozenset()

    def maps(self, symbol: Hashable) -> bool:
        """Whether positions along this axis keep to themselves."""
        return symbol is not None and symbol not in self.mixed


def signature(node: Node) -> Signature:
    """The node's signature. An axis of length 1, which may broadcast, is related to none."""
    inputs, outputs, mixed = _signature(node)
    named: Any = lambda xs, every: [
        [None if n == 1 else s for n, s in zip(x.shape, symbols)] for x, symbols in zip(xs, every)
    ]
    return Signature(named(node.inputs, inputs), named(node.outputs, outputs), mixed)


def _from_the_end(x: Tensor) -> Symbols:
    return range(-x.ndim, 0)


def _signature(node: Node) -> Signature:
    primitive, inputs, outputs, params = node
    aligned = Signature([*map(_from_the_end, inputs)], [*map(_from_the_end, outputs)])
    mixing = lambda axes: aligned._replace(mixed=frozenset(a - outputs[0].ndim for a in axes))
    if primitive.kind is Kind.ELEMENTWISE or primitive is broadcast_p:
        return aligned
    if primitive.kind is Kind.REDUCTION:
        axes = range(inputs[0].ndim)
        return Signature([axes], [[axis for axis in axes if axis not in params["axes"]]])
    if primitive is matvec_p:
        return Signature(["ik", "k"], ["i"])
    if primitive is combine_p:
        stack = range(inputs[0].ndim - 1)
        return Signature([[*stack, "k"], "jk", *"i" * len(inputs[2:])], [[*stack, "i"]])
    if primitive.kind is Kind.PRODUCT:
        a, b, out = (_from_the_end(x)[:-2] for x in (*inputs, *outputs))
        return Signature([[*a, *"ik"], [*b, *"kj"]], [[*out, *"ij"]])
    if primitive is permute_p:
        return Signature([range(inputs[0].ndim)], [params["axes"]])
    if primitive is reshape_p:
        return _reshaping(inputs[0].shape, outputs[0].shape)
    if primitive is concat_p or primitive is cumsum_p:
        return mixing([params["axis"]])
    if primitive is slice_p or primitive is update_p:
        whole, part = inputs[0].shape, (*inputs, *outputs)[1].shape
        return mixing(a for a, n in enumerate(whole) if part[a] != n or params["start"][a])
    if primitive is gather_p or primitive is scatter_p:
        return _looking_up(node)
    if primitive is attach_p:  # Its other inputs matter only to derivatives.
        own = [[(k, axis) for axis in range(y.ndim)] for k, y in enumerate(outputs)]
        return Signature([*own, *[[None] * x.ndim for x in inputs[len(own) :]]], [*own])
    if primitive is slide_p:
        images = [*range(inputs[0].ndim - 3), None, None, None]
        return Signature([images, [None, None]], [images])
    if primitive.core_ndim is not None and primitive is not iota_p:
        return _stacked(node, primitive.core_ndim)
    return Signature([[None] * x.ndim for x in inputs], [[None] * y.ndim for y in outputs])


def _reshaping(before: Sequence[int], after: Sequence[int]) -> Signature:
    """Axes correspond where as many entries come before them. Merged or split ones are mixed."""
    old, new = ([math.prod(shape[:i]) for i in range(len(shape))] for shape in (before, after))
    kept = set(zip(old, before)) & set(zip(new, after))
    return Signature(
        [old], [new], frozenset(s for s, n in zip(new, after) if n > 1 and (s, n) not in kept)
    )


def _looking_up(node: Node) -> Signature:
    scatters = node.primitive is scatter_p
    table, indices = node.inputs[0], node.inputs[1 + scatters :]
    own: Symbols = range(table.ndim)
    index: Symbols = [("index", axis) for axis in range(indices[0].ndim)]
    entries: Symbols = [*index, *own[len(indices) :]]
    if scatters:
        return Signature(
            [own, entries, *[index] * len(indices)], [own], frozenset(own[: len(indices)])
        )
    return Signature([own, *[index] * len(indices)], [entries])


def _stacked(node: Node, core: int) -> Signature:
    """A function of each matrix in a stack, say. Its results' last axes are the matrix's own."""
    batch = node.inputs[0].ndim - core
    named = lambda x: [*range(batch), *["core"] * (x.ndim - batch)]
    inputs, outputs = [*map(named, node.inputs)], [*map(named, node.outputs)]
    if isinstance(node.primitive, Solver):
        inputs[1][-1] = outputs[0][-1] = "columns"
    elif core != 1 and node.inputs[0].shape[-1] != node.inputs[0].shape[-2]:
        inputs, outputs = (
            [[None if s == "core" else s for s in x] for x in xs] for xs in (inputs, outputs)
        )
    return Signature([*inputs], [*outputs], frozenset(["core"]))


class Unification:
    """Classes of axes that a graph's operations tie together.

    A part of an axis stays in its class, as do its running sums, so lengths within one may differ.
    """

    def __init__(self, graph: Graph) -> None:
        self._parents: dict[Axis, Axis] = {}
        for node in graph.walk():
            for first, second in _ties(node):
                self.tie(first, second)

    def tie(self, first: Axis, second: Axis) -> None:
        """Put two axes in one class."""
        self._parents[self.find(*first)] = self.find(*second)

    def find(self, x: Tensor, axis: int) -> Axis:
        """The axis that stands for the class of this one."""
        path, here = [], (x, axis)
        while (parent := self._parents.setdefault(here, here)) is not here and not _same(
            parent, here
        ):
            path.append(here)
            here = parent
        self._parents.update(dict.fromkeys(path, here))
        return here

    def classes(self, x: Tensor) -> set[Axis]:
        """The classes of all the axes of `x`."""
        return {self.find(x, axis) for axis in range(x.ndim)}


def _same(a: Axis, b: Axis) -> bool:
    return a[0] is b[0] and a[1] == b[1]


def _ties(node: Node) -> Iterator[tuple[Axis, Axis]]:
    if node.primitive.kind is Kind.CONTROL:
        yield from _ties_through_control(node)
        return
    first: dict[Hashable, Axis] = {}
    inputs, outputs, _ = signature(node)
    for x, symbols in zip(node.inputs + node.outputs, inputs + outputs):
        for axis, symbol in enumerate(symbols):
            if symbol is not None:
                yield (x, axis), first.setdefault(symbol, (x, axis))


def _ties_through_control(node: Node) -> Iterator[tuple[Axis, Axis]]:
    """Each value outside is tied to what stands for it inside. A scan's rows have one more axis."""
    primitive, inputs, outputs, params = node
    pairs: list[tuple[Tensor, Tensor]] = []
    for inner in (params[key] for key in primitive.yields):
        pairs += zip(inputs[primitive is cond_p :], inner.inputs)
        pairs += zip(outputs, inner.outputs)
    if primitive is scan_p or primitive is while_p:
        carries = params.get("carries", len(outputs))
        pairs += zip(outputs[:carries], inputs[params["constants"] :])
    steps = [(outer, 0) for outer, inner in pairs if outer.ndim > inner.ndim]
    yield from itertools.pairwise(steps)
    for outer, inner in pairs:
        extra = outer.ndim - inner.ndim
        yield from (((outer, a + extra), (inner, a)) for a, n in enumerate(inner.shape) if n > 1)


def read_by_step(makers: Makers) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Each scan's counter, with the tables and axes that it runs along, as in `x[t - 1]`."""
    for node in (node for node in makers.graph.nodes if node.primitive is scan_p):
        body, first = node.params["body"], node.params["constants"] + node.params["carries"]
        counters = {}
        for x, inner in zip(node.inputs[first:], body.inputs[first:]):
            steps = makers.constant(x) if x.ndim == 1 and x.dtype.kind == "i" else None
            if steps is not None and {*np.diff(steps).tolist()} in ({1}, {-1}):
                counters[inner] = x
        for primitive, inputs, outputs, _ in body.nodes:
            moving = [x for x in inputs if x._data is None]
            if primitive is gather_p:
                indices = enumerate(inputs[1:])
                yield from ((counters[i], inputs[0], axis) for axis, i in indices if i in counters)
            elif primitive in (add, subtract, valid_index_p) and counters.keys() & moving:
                counters |= {} if moving[1:] else {outputs[0]: counters[moving[0]]}

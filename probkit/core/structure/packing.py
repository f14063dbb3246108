"""Turning many like operations into one on vectors, as a Python loop over scalars calls for.

A graph's cost to differentiate, compile and run goes with its nodes, and so falls to that of the
vectorised program that the loop stands for.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.batching import run_batched
from probkit.core.graph import Graph
from probkit.core.ops.arithmetic import add, multiply
from probkit.core.ops.lookup import gather_p
from probkit.core.ops.shaping import concat_p, slice_p
from probkit.core.primitive import Kind, Node
from probkit.core.tensor import Tensor, peek, placeholder
from probkit.core.tracing import trace_graph

FEWEST = 24  # Like nodes. Fewer compile quickly as they are, and fuse better than a stack of them.
_LONGEST = 2**12  # Rows. A sum of longer columns times numbers soon repays compiling it as it is.


def packed(graph: Graph) -> Graph:
    """The same function, in which like nodes at one depth are a single node. Sums may reorder."""
    if max(Counter(node.primitive for node in graph.nodes).values(), default=0) < FEWEST:
        return graph
    graph, apart = _with_long_sums(_without_repeats(graph))
    depths: dict[Tensor, int] = {}
    groups: dict[tuple[int, Hashable], list[Node]] = defaultdict(list)
    last_effect = 0
    for i, node in enumerate(graph.nodes):
        depth = 1 + max((depths.get(x, 0) for x in node.inputs), default=0)
        if node.primitive.effect == "calls" or node.primitive.kind is Kind.CONTROL:
            depth = last_effect = max(depth, last_effect)  # Callbacks keep their order.
        depths.update(dict.fromkeys(node.outputs, depth))
        groups[depth, (apart.isdisjoint(node.outputs) and _likeness(node)) or i].append(node)
    if all(len(nodes) < FEWEST for nodes in groups.values()):
        return graph

    def run(*args: Tensor) -> list[Tensor]:
        packs = _Packs(dict(zip(graph.inputs, args)))
        for key in sorted(groups, key=lambda key: key[0]):
            packs.bind(groups[key])
        return [packs.alone(x) for x in graph.outputs]

    return trace_graph(run, graph.inputs).pruned()


def _likeness(node: Node) -> Hashable:
    """What nodes must share to go together; None for one that stays by itself."""
    primitive, inputs, outputs, params = node
    if primitive.multiple or not inputs or len(inputs) >= FEWEST:
        return None
    if primitive is slice_p:  # Slices of one value are a lookup, wherever each starts.
        return primitive, id(inputs[0]), outputs[0].shape
    operands = [(x.shape, x.dtype, x.device, x._data is None) for x in inputs]
    return primitive, tuple(params.items()), *operands


def _without_repeats(graph: Graph) -> Graph:
    """Each common subexpression once, with equal numbers as one constant."""
    names: dict[Tensor, Tensor] = {}
    first: dict[Hashable, Any] = {}

    def name(x: Tensor) -> Tensor:
        if x._data is None or x.shape:
            return names.get(x, x)
        return first.setdefault((x.dtype, x.device, peek(x).tobytes()), x)

    nodes = []
    for primitive, inputs, outputs, params in graph.nodes:
        node = Node(primitive, tuple(map(name, inputs)), outputs, params)
        key = primitive, tuple(map(id, node.inputs)), tuple(params.items())
        pure = primitive.effect != "calls" and primitive.kind is not Kind.CONTROL
        if pure and (earlier := first.setdefault(key, node)) is not node:
            names.update(zip(outputs, earlier.outputs))
        else:
            nodes.append(node)
    return Graph(graph.inputs, nodes, [*map(name, graph.outputs)])


def _scales_a_column(node: Node) -> bool:
    if node.primitive is not multiply:
        return False
    number, column = sorted(node.inputs, key=lambda x: x.size)
    return number.size == 1 and column.size > _LONGEST and column._data is not None


def _with_long_sums(graph: Graph) -> tuple[Graph, set[Tensor]]:
    """`a + b + c + ...` as the sum of a stack, since each addition has a depth of its own.

    A linear predictor stays as it is, since a stack would copy its columns and hide its form. The
    second result holds the terms of those.
    """
    uses = Counter([*graph.outputs, *[x for node in graph.nodes for x in node.inputs]])
    terms: dict[Tensor, list[Tensor]] = {}
    for primitive, inputs, outputs, _ in graph.nodes:
        if primitive is add and outputs[0].dtype.char == "d":
            parts = [terms.pop(x) if x in terms and uses[x] == 1 else [x] for x in inputs]
            longer, shorter = sorted(parts, key=len, reverse=True)
            longer += shorter
            terms[outputs[0]] = longer
    scaled = {node.outputs[0] for node in graph.nodes if _scales_a_column(node)}
    linear = {y for y, parts in terms.items() if len(scaled.intersection(parts)) > len(parts) / 2}
    long = {y for y, parts in terms.items() if len(parts) >= FEWEST}
    stacked, nodes = long - linear, []
    for node in graph.nodes:
        if stacked.isdisjoint(node.outputs):
            nodes.append(node)
            continue
        (y,) = node.outputs
        total = lambda *xs, y=y: [
            ops.sum(ops.stack([ops.broadcast_to(x.to(y.device), y.shape) for x in xs]), 0)
        ]
        inner = trace_graph(
            total, [placeholder(x.shape, x.dtype, x.device, None) for x in terms[y]]
        )
        names = dict(zip([*inner.inputs, *inner.outputs], [*terms[y], y]))
        rename = lambda xs, names=names: tuple(names.get(x, x) for x in xs)
        nodes += [Node(p, rename(xs), rename(ys), params) for p, xs, ys, params in inner.nodes]
    apart = {x for y in long & linear for x in terms[y]}
    return Graph(graph.inputs, nodes, graph.outputs).pruned(), apart


class _Packs:
    """The values of a graph that is being bound: each by itself, or as a row of a pack."""

    def __init__(self, values: dict[Tensor, Tensor]) -> None:
        self._values = values
        self._rows: dict[Tensor, tuple[Tensor, int]] = {}

    def alone(self, x: Tensor) -> Tensor:
        if x in self._rows and x not in self._values:
            pack, row = self._rows[x]
            self._values[x] = pack[row]
        return self._values.get(x, x)

    def stacked(self, xs: Sequence[Tensor]) -> Tensor:
        """Values of one shape along a new first axis, taken from as few packs as hold them."""
        sources: dict[Tensor | bool, list[int]] = defaultdict(list)
        for i, x in enumerate(xs):  # Constants go together, so that they fold into one.
            sources[self._rows[x][0] if x in self._rows else x._data is None].append(i)
        parts = []
        for pack, places in sources.items():
            if isinstance(pack, bool):
                distinct = {x: row for row, x in enumerate(dict.fromkeys(xs[i] for i in places))}
                loose = ops.stack([self.alone(x) for x in distinct])
                parts.append(_take(loose, [distinct[xs[i]] for i in places]))
            else:
                parts.append(_take(pack, [self._rows[xs[i]][1] for i in places]))
        return _take(ops.concat(parts), np.argsort(np.concatenate([*sources.values()])))

    def bind(self, nodes: Sequence[Node]) -> None:
        if len(nodes) < FEWEST:
            for node in nodes:
                self._bind_one(node)
            return
        primitive, inputs, (out,), params = nodes[0]
        if primitive is slice_p:
            places = np.arange(inputs[0].size).reshape(inputs[0].shape)
            index = np.stack([slice_p.evaluate(places, **node.params) for node in nodes])
            pack = _take(self.alone(inputs[0]).ravel(), index)
        else:
            columns = list(zip(*[node.inputs for node in nodes]))
            mapped = [any(x is not column[0] for x in column) for column in columns]
            args = [
                self.stacked(c) if flag else self.alone(c[0]) for c, flag in zip(columns, mapped)
            ]
            stand_ins = tuple(placeholder(x.shape, x.dtype, x.device, None) for x in inputs)
            one = Graph(stand_ins, [Node(primitive, stand_ins, (out,), params)], [out])
            (pack,), (varies,) = run_batched(one, len(nodes), args, mapped)
            if not varies:
                self._values.update((node.outputs[0], pack) for node in nodes)
                return
        self._rows.update((node.outputs[0], (pack, row)) for row, node in enumerate(nodes))

    def _joined(self, xs: Sequence[Tensor], axis: int) -> list[Tensor]:
        """Values of one shape, end to end along an axis: as one part, if they are many."""
        if len(xs) < FEWEST:
            return [*map(self.alone, xs)]
        shape = tuple(n * len(xs) if a == axis else n for a, n in enumerate(xs[0].shape))
        return [ops.reshape(ops.moveaxis(self.stacked(xs), 0, axis), shape)]

    def _bind_one(self, node: Node) -> None:
        primitive, inputs, outputs, params = node
        if primitive is concat_p and len(inputs) >= FEWEST:
            runs = [list(run) for _, run in itertools.groupby(inputs, lambda x: x.shape)]
            parts = [part for run in runs for part in self._joined(run, params["axis"])]
            self._values[outputs[0]] = ops.concat(parts, axis=params["axis"])
            return
        out = primitive.bind(*map(self.alone, inputs), **params)
        self._values.update(zip(outputs, out if primitive.multiple else [out]))


def _take(x: Tensor, rows: Sequence[int] | np.ndarray) -> Tensor:
    index = np.asarray(rows, np.int64)
    if np.array_equal(index.ravel(), np.arange(len(x))):
        return ops.reshape(x, index.shape + x.shape[1:])
    return gather_p(x, ops.asarray(index, device=x.device))

"""Finding one's way round a graph: what makes each value, and which values are constant."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from probkit.core.context import searching
from probkit.core.control.call import call_p
from probkit.core.devices import CPU, move
from probkit.core.graph import Graph, bits, node_flow
from probkit.core.ops.arithmetic import identity
from probkit.core.primitive import Kind, Node
from probkit.core.tensor import Tensor, placeholder


class Makers:
    """The node that makes each of a graph's values."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = {x: node for node in graph.nodes for x in node.outputs}
        self._values: dict[Tensor, np.ndarray] = {}

    def downstream(self, values: Iterable[Tensor]) -> set[Tensor]:
        """The values, and all that is made from them."""
        found = set(values)
        for node in self.graph.nodes if found else ():
            if not found.isdisjoint(node.inputs):
                found.update(_reached(node, found))
        return found

    def upstream(
        self, values: Iterable[Tensor], stop: Callable[[Tensor], bool] = lambda x: False
    ) -> set[Tensor]:
        """The values, and all that they are made from, going no further back than a `stop`."""
        found: set[Tensor] = set()
        pending = list(values)
        while pending:
            if (x := pending.pop()) not in found:
                found.add(x)
                if (node := self.nodes.get(x)) is not None and not stop(x):
                    pending += _sources(node, x)
        return found

    @cached_property
    def varying(self) -> set[Tensor]:
        """The inputs and the results of callbacks, and all that is made from them."""
        called = [y for y, node in self.nodes.items() if node.primitive.effect == "calls"]
        return self.downstream([*self.graph.inputs, *called])

    def reduces(self, x: Tensor) -> bool:
        """Whether `x` is the result of a reduction."""
        return x in self.nodes and self.nodes[x].primitive.kind is Kind.REDUCTION

    def constant(self, x: Tensor) -> np.ndarray | None:
        """The value of `x`, or None if working it out needs an input."""
        if x._data is not None:
            return move(x._data, CPU)
        if x not in self.varying and x not in self._values:
            nodes = self.graph.pruned([x], effects=False).nodes
            if any(y in self.varying for node in nodes for y in node.inputs):
                return None  # A loop makes it, beside other results.
            with searching():
                (value,) = Graph((), nodes, [x])()
            self._values[x] = move(value._data, CPU)
        return self._values.get(x)


def _reached(node: Node, found: set[Tensor]) -> Iterable[Tensor]:
    if not node.primitive.flow:
        return node.outputs
    chosen = bits([x in found for x in node.inputs])
    return [y for y, used in zip(node.outputs, node_flow(node, False)) if used & chosen]


def _sources(node: Node, y: Tensor) -> Iterable[Tensor]:
    if not node.primitive.flow:
        return node.inputs
    used = next(mask for z, mask in zip(node.outputs, node_flow(node, False)) if z is y)
    return [x for i, x in enumerate(node.inputs) if used >> i & 1]


def inlined(graph: Graph) -> Graph:
    """The graph with each compiled function's own nodes in place of its call."""
    if not any(node.primitive is call_p for node in graph.nodes):
        return graph
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.primitive is not call_p:
            nodes.append(node)
            continue
        body = inlined(node.params["graph"])
        names = dict(zip(body.inputs, node.inputs))
        for primitive, inputs, outputs, params in body.nodes:
            names.update((y, placeholder(y.shape, y.dtype, y.device, None)) for y in outputs)
            renamed = [tuple(names.get(x, x) for x in xs) for xs in (inputs, outputs)]
            nodes.append(Node(primitive, renamed[0], renamed[1], params))
        nodes += [
            Node(identity, (names.get(x, x),), (y,), {}) for x, y in zip(body.outputs, node.outputs)
        ]
    return Graph(graph.inputs, nodes, graph.outputs)

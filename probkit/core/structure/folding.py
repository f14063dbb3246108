"""Doing the work on a graph's constants that tracing has left, so that no call repeats it.

Tracing folds nothing that is larger than its operands, such as `zeros(n)`, and so nothing that is
made from it either. Once that meets data as large, its value takes no more room than they do.
"""

from __future__ import annotations

from probkit.core import ops
from probkit.core.graph import Graph, subgraphs
from probkit.core.primitive import Node
from probkit.core.structure.makers import Makers
from probkit.core.tensor import Tensor
from probkit.core.tracing import trace_graph

_GROWTH = 2  # Beside the data. It allows for a running sum's first zero, or two columns joined.


def folded(graph: Graph) -> Graph:
    """The same function, with constants for such values."""
    ripe = _ripe(graph)
    if len(ripe) < 2:  # One operation costs less in a fused loop than its value does to store.
        return graph
    makers = Makers(graph)

    def run(*args: Tensor) -> list[Tensor]:
        values = dict(zip(graph.inputs, args))
        for i, (primitive, inputs, outputs, params) in enumerate(graph.nodes):
            operands = [values.get(x, x) for x in inputs]
            for j, x in enumerate(inputs if i in ripe else ()):
                if operands[j]._data is None:
                    operands[j] = ops.asarray(makers.constant(x), device=x.device)
            results = primitive.bind(*operands, **params)
            values.update(zip(outputs, results if primitive.multiple else [results]))
        return [values.get(y, y) for y in graph.outputs]

    return trace_graph(run, graph.inputs).pruned()


def _ripe(graph: Graph) -> set[int]:
    """The places of the nodes that need no input, and whose values are small beside their data."""
    sizes: dict[Tensor, tuple[int, int]] = {}  # The largest constant and value that lead to each.
    found = set()
    for i, node in enumerate(graph.nodes):
        if _is_plain(node) and all(x._data is not None or x in sizes for x in node.inputs):
            behind = [sizes.get(x, (x.size, x.size)) for x in node.inputs]
            data = max([n for n, _ in behind], default=0)
            largest = max([n for _, n in behind] + [y.size for y in node.outputs], default=0)
            sizes |= dict.fromkeys(node.outputs, (data, largest))
            found |= {i} if largest <= _GROWTH * data else set()
    return found


def _is_plain(node: Node) -> bool:
    return node.primitive.effect != "calls" and not subgraphs(node)

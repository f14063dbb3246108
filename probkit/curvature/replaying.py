"""Running a model's graph again: written out in full, or with a tap on each layer's output."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from probkit.core.control.call import call_p
from probkit.core.control.scans import scan, scan_p, split
from probkit.core.graph import Graph
from probkit.core.ops.products import as_column, matvec_p
from probkit.core.primitive import Node
from probkit.core.sliding import by_patches, slide_p
from probkit.core.tensor import Tensor
from probkit.core.tracing import trace_graph

Use = Any  # A `uses.Use`.
Visit = Callable[[Node, list[Tensor], dict[Tensor, Tensor]], Any]


def _replay(graph: Graph, args: Sequence[Tensor], visit: Visit) -> list[Tensor]:
    """Bind each node in turn, unless `visit` gives its outputs."""
    values = dict(zip(graph.inputs, args, strict=True))
    for node in graph.nodes:
        inputs = [values.get(x, x) for x in node.inputs]
        outputs = visit(node, inputs, values)
        if outputs is None:
            outputs = node.primitive.bind(*inputs, **node.params)
            outputs = outputs if node.primitive.multiple else [outputs]
        values.update(zip(node.outputs, outputs))
    return [values.get(x, x) for x in graph.outputs]


def written_out(graph: Graph) -> Graph:
    """`graph` with compiled functions written out, and every product as a matmul."""

    def visit(node: Node, inputs: list[Tensor], _: Any) -> Any:
        if node.primitive is call_p:
            return _replay(node.params["graph"], inputs, visit)
        if node.primitive is scan_p:
            return scan_p(*inputs, **{**node.params, "body": written_out(node.params["body"])})
        if node.primitive is slide_p:
            return [by_patches(inputs[0], inputs[1], node.params["windows"])]
        if node.primitive is matvec_p:
            return [as_column(inputs[0], inputs[1], **node.params)]
        return None

    return trace_graph(lambda *xs: _replay(graph, xs, visit), graph.inputs)


def tapped(
    graph: Graph, args: Sequence[Tensor], taps: Mapping[Use, Tensor], depth: int = 0
) -> tuple[list[Tensor], dict[Use, Tensor]]:
    """The graph's outputs with each tap added to its layer's output; and the layers' inputs."""
    seen: dict[Use, Tensor] = {}
    at: dict[int, list[Use]] = defaultdict(list)
    for use in taps:
        at[id((*use.loops, use.node)[depth])].append(use)

    def visit(node: Node, inputs: list[Tensor], values: dict[Tensor, Tensor]) -> Any:
        uses, params = at.get(id(node)), node.params
        if not uses:
            return None
        if node.primitive is not scan_p:
            seen[uses[0]] = values.get(uses[0].source, uses[0].source)
            return [node.primitive.bind(*inputs, **params) + taps[uses[0]]]
        constants, init, xs = split(inputs, **params)

        def step(carry: list[Tensor], rows: Any) -> Any:
            inner = dict(zip(uses, rows[1]))
            outputs, found = tapped(params["body"], constants + carry + rows[0], inner, depth + 1)
            return outputs[: len(init)], (outputs[len(init) :], [found[use] for use in uses])

        rows = (xs, [taps[use] for use in uses])
        final, (ys, stacked) = scan(step, init, rows, params["length"], reverse=params["reverse"])
        seen.update(zip(uses, stacked))
        return final + ys

    return _replay(graph, args, visit), seen

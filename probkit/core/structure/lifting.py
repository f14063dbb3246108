"""Turning a graph's constants into inputs, so that its code holds no data."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from probkit.core.control.branches import cond_p
from probkit.core.control.call import call_p
from probkit.core.control.loops import while_p
from probkit.core.control.scans import scan_p
from probkit.core.graph import Graph
from probkit.core.primitive import Node
from probkit.core.tensor import Tensor, peek, placeholder

_PLAIN = {0, 1, 2}  # They stay in the code, since the compiler's rewrites look for them.
_LONGEST = 2**31  # No larger number is a length.
_OPEN = (scan_p, while_p, cond_p, call_p)  # They can hand further inputs to their graphs.


def lifted(graph: Graph, *, literals: bool = False) -> tuple[Graph, list[Tensor]]:
    """The graph with further inputs for its constants, inside loops too; and their values.

    Python's own fractions make better code as they are, and stay unless `literals` go too.
    """
    inputs = _Inputs(literals)
    nodes = [_lift_node(node, inputs) for node in graph.nodes]
    outputs = [*map(inputs.lift, graph.outputs)]
    return Graph([*graph.inputs, *inputs.symbols.values()], nodes, outputs), inputs.values


class _Inputs:
    """New inputs, one for each array and for each distinct number."""

    def __init__(self, literals: bool) -> None:
        self.literals = literals
        self.symbols: dict[Hashable, Tensor] = {}
        self.values: list[Tensor] = []

    def lift(self, x: Tensor) -> Tensor:
        """What stands for `x`."""
        if x._data is None or (key := _key(x, self.literals)) is None:
            return x
        if key not in self.symbols:
            self.symbols[key] = _like(x)
            self.values.append(x)
        return self.symbols[key]


def _key(x: Tensor, literals: bool) -> Hashable | None:
    """What tells a constant from others, or None if it stays in the code."""
    if x.size != 1:
        return x if x.size and any(x._data.strides) else None
    if x.dtype.kind not in "fi":
        return None
    size = abs(number := peek(x).item())
    if size in _PLAIN or not math.isfinite(size):
        return None
    # Python's fractions are taken to be the source's own, as a polynomial's coefficients are. Any
    # other number may come from the data, as `len(y)` and `y.std()` do.
    if not literals and hasattr(x, "_literal") and (size % 1 or size > _LONGEST):
        return None
    return number, x.shape, x.dtype, x.device


def _like(x: Tensor) -> Tensor:
    return placeholder(x.shape, x.dtype, x.device, None)


def _lift_node(node: Node, inputs: _Inputs) -> Node:
    primitive, operands, outputs, params = node
    if primitive in _OPEN:
        inner = {key: lifted(params[key], literals=inputs.literals) for key in primitive.yields}
        more = [x for _, values in inner.values() for x in values]
        params, before = dict(params), 0
        for key, (graph, values) in inner.items():
            params[key] = _taking_first(graph, more, before, len(values)) if more else params[key]
            before += len(values)
        if "constants" in params:
            params["constants"] += len(more)
        first = int(primitive is cond_p)
        operands = (*operands[:first], *more, *operands[first:])
    return Node(primitive, tuple(map(inputs.lift, operands)), outputs, params)


def _taking_first(graph: Graph, more: Sequence[Tensor], start: int, count: int) -> Graph:
    """The graph with inputs for `more` first. Its last `count` inputs are those from `start` on."""
    front, rest = [*map(_like, more)], len(graph.inputs) - count
    front[start : start + count] = graph.inputs[rest:]
    return Graph([*front, *graph.inputs[:rest]], graph.nodes, graph.outputs)

"""Turning a graph's constants into inputs, so that its code holds no data."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence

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

    Python's own fractions make better code as they are, and stay unless `literals` go too. On a GPU
    all numbers stay, since work on them would be a kernel of its own.
    """
    if graph.gpus:
        return _lifted(graph, lambda x: True)
    return _lifted(graph, _is_plain if literals else _is_of_the_source)


def opened(node: Node) -> Node:
    """A loop or branch with the constants that `lifted` would take from its graphs as operands."""
    return _opened(node, _is_of_the_source)


def _is_of_the_source(x: Tensor) -> bool:
    return _is_plain(x) or _is_literal(x)


def _is_plain(x: Tensor) -> bool:
    return x.dtype.kind not in "fi" or (size := _size(x)) in _PLAIN or not math.isfinite(size)


def _is_literal(x: Tensor) -> bool:
    """Python's fractions are taken to be the source's own, as a polynomial's coefficients are.

    Any other number may come from the data, as `len(y)` and `y.std()` do.
    """
    return hasattr(x, "_literal") and (_size(x) % 1 != 0 or _size(x) > _LONGEST)


def _size(x: Tensor) -> float:
    return abs(peek(x).item())


def _lifted(graph: Graph, stays: Callable[[Tensor], bool]) -> tuple[Graph, list[Tensor]]:
    inputs = _Inputs(stays)
    nodes = [_opened(node, stays) for node in graph.nodes]
    nodes = [Node(p, tuple(map(inputs.lift, xs)), ys, params) for p, xs, ys, params in nodes]
    outputs = [*map(inputs.lift, graph.outputs)]
    return Graph([*graph.inputs, *inputs.symbols.values()], nodes, outputs), inputs.values


class _Inputs:
    """New inputs: one for each array, and for each distinct number unless that `stays`."""

    def __init__(self, stays: Callable[[Tensor], bool]) -> None:
        self.stays = stays
        self.symbols: dict[Hashable, Tensor] = {}
        self.values: list[Tensor] = []

    def lift(self, x: Tensor) -> Tensor:
        """What stands for `x`. One number that is repeated stays in the code."""
        if x._data is None or not x.size:
            return x
        if self.stays(x) if x.size == 1 else not any(x._data.strides):
            return x
        key = x if x.size > 1 else (peek(x).item(), x.shape, x.dtype)
        if key not in self.symbols:
            self.symbols[key] = _like(x)
            self.values.append(x)
        return self.symbols[key]


def _like(x: Tensor) -> Tensor:
    return placeholder(x.shape, x.dtype, x.device, None)


def _opened(node: Node, stays: Callable[[Tensor], bool]) -> Node:
    primitive, operands, outputs, params = node
    if primitive in _OPEN:
        inner = {key: _lifted(params[key], stays) for key in primitive.yields}
        more = [x for _, values in inner.values() for x in values]
        params, before = dict(params), 0
        for key, (graph, values) in inner.items():
            params[key] = _taking_first(graph, more, before, len(values)) if more else params[key]
            before += len(values)
        if "constants" in params:
            params["constants"] += len(more)
        first = int(primitive is cond_p)
        operands = (*operands[:first], *more, *operands[first:])
    return Node(primitive, operands, outputs, params)


def _taking_first(graph: Graph, more: Sequence[Tensor], start: int, count: int) -> Graph:
    """The graph with inputs for `more` first. Its last `count` inputs are those from `start` on."""
    front, rest = [*map(_like, more)], len(graph.inputs) - count
    front[start : start + count] = graph.inputs[rest:]
    return Graph([*front, *graph.inputs[:rest]], graph.nodes, graph.outputs)

"""Lengthening a graph's rows and levels to round numbers, so that near sizes share a program.

Every value repeats its last position along a padded axis, and sums leave the repeats out. So the
results are unchanged, and have no derivative in the padding. An axis keeps its length if any
operation mixes its positions.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Set

import numpy as np

from probkit.core import ops
from probkit.core.control.custom import attach_p
from probkit.core.dtypes import Shape
from probkit.core.graph import Graph
from probkit.core.ops.lookup import gather_p
from probkit.core.ops.reduction import sum_p
from probkit.core.primitive import Kind, Node
from probkit.core.structure.axes import Axis, Unification, signature
from probkit.core.structure.makers import inlined
from probkit.core.tensor import Tensor, peek
from probkit.core.tracing import Spec, trace_graph

# Short axes take one of a few lengths. Up to so many cells, most of a call's time is overhead.
_SHORT_LENGTHS, _FREE_CELLS = (64, 256, 1024), 4096
_LARGEST_SHARE = 1 / 4  # Of an axis's own length. That makes four programs for each doubling,
_LONGEST_STEP = 2048  # until a fit's work on the padding would cost a good part of compiling.
_LONGEST_PADDED = 2**17  # Beyond this, compiling is a small part of a fit, and copies take room.


def padded(graph: Graph, stretchy: Set[Tensor]) -> Graph:
    """The same function, whose `stretchy` inputs may be longer: see `pad`."""
    graph = inlined(graph)
    axes = Unification(graph)
    steps = _steps(graph, axes, stretchy)
    if not steps:
        return graph

    def shape(x: Tensor) -> Shape:
        return tuple(n + -n % steps.get(axes.find(x, a), 1) for a, n in enumerate(x.shape))

    def run(*args: Tensor) -> list[Tensor]:
        values = dict(zip(graph.inputs, args))
        for primitive, inputs, outputs, params in graph.nodes:
            values |= {x: _constant(x, shape(x)) for x in inputs if x not in values}
            operands = [values[x] for x in inputs]
            for a in params["axes"] if primitive is sum_p else ():
                if axes.find(inputs[0], a) in steps:
                    operands = [_masked(operands[0], a, inputs[0].shape[a])]
            if "shape" in params:
                params = params | {"shape": shape(outputs[0])}
            results = primitive.bind(*operands, **params)
            values.update(zip(outputs, results if primitive.multiple else [results]))
        return [values.get(y, y) for y in graph.outputs]

    return trace_graph(run, [Spec(shape(x), x.dtype, x.device) for x in graph.inputs])


def pad(x: np.ndarray, shape: Shape, mode: str = "edge") -> np.ndarray:
    """An array as a padded graph takes it, or with zeros if the `mode` is "constant"."""
    more = [(0, new - old) for new, old in zip(shape, x.shape)]
    return x if x.shape == shape else np.pad(x, more, mode)  # type: ignore[call-overload]


def _steps(graph: Graph, axes: Unification, stretchy: Set[Tensor]) -> dict[Axis, int]:
    """The axes to pad, among the first ones of the `stretchy` inputs and of what is totalled."""
    totalled = [n.inputs[0] for n in graph.nodes if n.primitive is sum_p and not n.outputs[0].ndim]
    long = [x for x in [*stretchy, *totalled] if x.ndim and 1 < len(x) <= _LONGEST_PADDED]
    wanted = {axes.find(x, 0) for x in long}
    for x in [*graph.outputs, *[x for x in graph.inputs if x not in stretchy]]:
        wanted -= axes.classes(x)
    wanted -= {axes.find(*axis) for node in graph.nodes for axis in _rigid(node)}
    cells = dict.fromkeys(wanted, 1)
    for x in [*graph.inputs, *[y for node in graph.nodes for y in node.outputs]]:
        for axis in wanted & axes.classes(x):
            cells[axis] = max(cells[axis], x.size)
    return {(x, a): step for x, a in wanted if (step := _step(x.shape[a], cells[x, a])) > 1}


def _rigid(node: Node) -> Iterator[Axis]:
    """The axes that a node cannot take longer."""
    primitive, values = node.primitive, node.inputs + node.outputs
    if primitive.kind is Kind.CONTROL or primitive is attach_p:  # Their graphs hold to the shapes.
        yield from ((x, a) for x in values for a in range(x.ndim))
        return
    axes = signature(node)
    kept = {symbol for own in axes.outputs for symbol in own}
    for x, symbols in zip(values, axes.inputs + axes.outputs):
        # A sum is masked, and a lookup never reaches the end of a longer table.
        may_end = primitive is sum_p or primitive is gather_p
        for a, symbol in enumerate(symbols):
            if not (axes.maps(symbol) and (symbol in kept or may_end)):
                yield x, a


def _step(length: int, cells: int) -> int:
    """What to round an axis up to a multiple of, if its largest value has so many `cells`."""
    short = next((n for n in _SHORT_LENGTHS if n >= length), _SHORT_LENGTHS[-1])
    free = min(short, _FREE_CELLS * length / cells)
    return 2 ** math.floor(math.log2(max(min(length * _LARGEST_SHARE, _LONGEST_STEP), free, 1)))


def _constant(x: Tensor, shape: Shape) -> Tensor:
    """A constant at that shape. One that was broadcast stays so."""
    if shape == x.shape:
        return x
    repeated = [not stride for stride in x._data.strides]
    distinct = peek(x)[tuple(slice(1) if r else slice(None) for r in repeated)]
    longer = pad(distinct, tuple(1 if r else n for r, n in zip(repeated, shape)))
    return ops.broadcast_to(ops.asarray(longer, device=x.device), shape)


def _masked(x: Tensor, axis: int, length: int) -> Tensor:
    """`x` with zeros beyond `length` along an axis."""
    inside = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1)) < length
    return ops.where(ops.asarray(inside, device=x.device), x, x.dtype.type(0))

"""Choosing round lengths for a graph's rows and levels, so that near sizes share a program.

The choice changes no result: see `stretching.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Set

from probkit.core.control.scans import scan_p, split
from probkit.core.graph import Graph, subgraphs
from probkit.core.ops.reduction import cumsum_p, sum_p
from probkit.core.ops.shaping import concat_p, reshape_p, slice_p
from probkit.core.structure.axes import Axis, Unification
from probkit.core.structure.makers import inlined
from probkit.core.structure.stretching import Lengths, mixing, rigid, stretched
from probkit.core.tensor import Tensor

# Short axes take one of a few lengths. Up to so many cells, most of a call's time is overhead.
_SHORT_LENGTHS, _FREE_CELLS = (64, 256, 1024), 4096
_LARGEST_SHARE = 1 / 4  # Of an axis's own length. That makes four programs for each doubling,
_LONGEST_STEP = 2048  # until a fit's work on the padding would cost a good part of compiling.
_LONGEST_PADDED = 2**17  # Beyond this, compiling is a small part of a fit, and copies take room.
_SHORTEST_LAGGED = 16  # A shorter axis that is cut or joined is likelier a few terms than a series.
_LONGEST_SERIES = 2**14  # Beyond this, a fit's work on the padding costs as much as compiling.
_LONGEST_STATE = 32  # A step that may be skipped copies its carries, so they must not be tables.


def padded(graph: Graph, stretchy: Set[Tensor], passes: int = 1) -> Graph:
    """The same function, whose `stretchy` inputs may be longer, with no derivative in the padding.

    An axis keeps its length if anything but a lag or a running sum mixes its positions. A scan that
    may skip a step would seem to couple all its steps, and the Hessian would lose its pattern.
    If one call is to make many `passes` over it, less padding is free.
    """
    graph = inlined(graph)
    axes = Unification(graph)
    rounded = _rounded(graph, axes, stretchy, passes)
    to = Lengths(lambda x, a: rounded.get((axes.find(x, a), x.shape[a])))
    return stretched(graph, to) if rounded else graph


def series_lengths(graph: Graph, stretchy: Set[Tensor]) -> Lengths | None:
    """Lengths that round up the steps of a graph's longest scan, and every axis about as long.

    Its results must run over those, or over the few series of a panel, if over anything. None if an
    axis cannot be stretched, since the program would then serve no other length.
    """
    nodes, unknowns = [*graph.walk()], {*graph.inputs} - stretchy
    scans = [node for node in nodes if node.primitive is scan_p]
    steps = max([node.params["length"] for node in scans], default=0)
    longest = lambda values: max([n for x in values for n in x.shape], default=1)
    skipping = [node for node in scans if node.params["length"] > steps // 2]
    state = longest(x for node in skipping for x in split(node.inputs, **node.params)[1])
    # Whatever is no longer than this keeps its length.
    short = max(steps // 2, state, longest(unknowns), 1)
    # So does a small matrix that is flattened, as for its diagonal.
    small = [n for n in nodes if n.primitive is reshape_p and longest(n.inputs) <= short]
    flat = {n for node in small for n in node.outputs[0].shape}
    is_long = lambda n: n > short and n not in flat
    if not is_long(steps) or steps > _LONGEST_SERIES or state > _LONGEST_STATE or graph.gpus:
        return None
    if not all(n <= state or short < n <= 2 * steps for y in graph.outputs for n in y.shape):
        return None
    for node in nodes:
        long = [x for x in node.inputs + node.outputs if any(map(is_long, x.shape))]
        if any(x.size > _LONGEST_PADDED or sum(map(is_long, x.shape)) > 1 for x in long):
            return None
        if long and any(is_long(x.shape[a]) for x, a in rigid(node)):
            return None
    # A Hessian works on the padding once for each unknown, and each node costs time to compile.
    passes = max(sum(x.size for x in unknowns), 1)
    width = max(_width(graph, is_long) * passes // len(nodes), 1)
    rounded = lambda n: n + -n % _step(n, n * width) if is_long(n) else None
    return Lengths(lambda x, a: rounded(x.shape[a]))


def _width(graph: Graph, is_long: Callable[[int], bool]) -> int:
    """How many entries a graph computes for each position of its long axes."""
    own = [y.size // n for node in graph.nodes for y in node.outputs for n in y.shape if is_long(n)]
    inner = [(node.params.get("length", 1), g) for node in graph.nodes for g in subgraphs(node)]
    return sum(own) + sum(trips * _width(g, is_long) for trips, g in inner)


def _rounded(
    graph: Graph, axes: Unification, stretchy: Set[Tensor], passes: int
) -> dict[tuple[Axis, int], int]:
    """New lengths for the first axes of the `stretchy` inputs and of what is totalled.

    Each length of an axis is rounded by itself, so that a few entries of a long one stay few.
    """
    totalled = [n.inputs[0] for n in graph.nodes if n.primitive is sum_p and not n.outputs[0].ndim]
    long = [x for x in [*stretchy, *totalled] if x.ndim and 1 < len(x) <= _LONGEST_PADDED]
    wanted = {axes.find(x, 0) for x in long}
    for x in [*graph.outputs, *[x for x in graph.inputs if x not in stretchy]]:
        wanted -= axes.classes(x)
    cells: dict[tuple[Axis, int], int] = {}
    for x in [*graph.inputs, *[y for node in graph.nodes for y in node.outputs]]:
        for a, n in enumerate(x.shape):
            if (axis := axes.find(x, a)) in wanted:
                cells[axis, n] = max(cells.get((axis, n), 1), x.size)
    series = {axis for axis, n in cells if n >= _SHORTEST_LAGGED}
    for node in graph.nodes:
        mixed = {axes.find(*axis) for axis in mixing(node)}
        wanted -= mixed - series if node.primitive in (slice_p, concat_p, cumsum_p) else mixed
    steps = {(axis, n): _step(n, most * passes) for (axis, n), most in cells.items()}
    wanted &= {axis for (axis, _), step in steps.items() if step > 1}
    return {(axis, n): n + -n % step for (axis, n), step in steps.items() if axis in wanted}


def _step(length: int, cells: int) -> int:
    """What to round an axis up to a multiple of, if its largest value has so many `cells`."""
    short = next((n for n in _SHORT_LENGTHS if n >= length), _SHORT_LENGTHS[-1])
    free = min(short, _FREE_CELLS * length / cells)
    return 2 ** math.floor(math.log2(max(min(length * _LARGEST_SHARE, _LONGEST_STEP), free, 1)))

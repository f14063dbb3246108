"""Turning many like operations into one on vectors, as a loop over scalars or groups calls for.

A graph's cost to differentiate, compile and run goes with its nodes, and so falls to that of the
vectorised program that the loop stands for. Nodes go together in one of three ways: stacked if they
have one shape, flattened if they have many, and as the trips of a scan if they are loops.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from probkit.core import ops
from probkit.core.fingerprint import fingerprint
from probkit.core.graph import Graph, bits, node_flow
from probkit.core.ops.arithmetic import add, multiply
from probkit.core.primitive import Kind, Node
from probkit.core.structure.lifting import opened
from probkit.core.structure.packs import Packs, may_flatten, only_moves
from probkit.core.tensor import Tensor, peek, placeholder
from probkit.core.tracing import trace_graph

Step = tuple[Callable[[Packs, list[Node]], None], list[Node]]
_FEWEST = 24  # Like nodes. Fewer compile quickly as they are, and fuse better than a stack of them,
_FEWEST_IF_LONG = 4  # unless that leaves a small share of a graph that would take half a second.
_SHARE, _LONG_GRAPH = 2 / 3, 200
_LOOKUP_COST = 10  # Nodes that compile in the time of a lookup or factorisation, as measured.
_FEWEST_LOOPS = 4  # A loop around them adds a pass to their gradient, which fewer do not repay.
_FEW_STEPS = 64  # Skipping so many costs little.
_FEWEST_SHAPES = 3  # Two may be a table's columns and some numbers, which should keep their rows.
_LONGEST = 2**12  # Rows. A sum of longer columns times numbers soon repays compiling it as it is.


def packed(graph: Graph) -> Graph:
    """The same function, in which like nodes at one depth are a single node. Sums may reorder."""
    counts = Counter(node.primitive for node in graph.nodes)
    if all(n < (_FEWEST_LOOPS if p.kind is Kind.CONTROL else _FEWEST) for p, n in counts.items()):
        return graph
    graph, apart = _with_long_sums(_without_repeats(graph))
    loops, live = [*map(_loops, _levels(graph))], _with_derivatives(graph)

    def with_packs(fewest: int, share: float) -> Graph:
        steps = [s for own, rest in loops for s in (*own, *_steps(rest, apart, live, fewest))]
        if len(steps) >= share * len(graph.nodes):
            return graph
        return trace_graph(partial(_run, graph, steps), graph.inputs).pruned()

    cost = _cost(found := min(with_packs(_FEWEST, 1), graph, key=_cost))
    if cost > _LONG_GRAPH and _cost(closer := with_packs(_FEWEST_IF_LONG, _SHARE)) < _SHARE * cost:
        return closer
    return found


def _levels(graph: Graph) -> list[list[Node]]:
    """The nodes in rounds, each of which needs only those before.

    A node comes as late as it can, unless it has more of its like if it comes as early as it can.
    So what is made from each step of a recurrence waits for the last, and is done at once.
    """
    nodes, made, early, last_call = graph.nodes, dict[Tensor, int](), [], 0
    for node in nodes:
        depth = 1 + max([made.get(x, 0) for x in node.inputs], default=0)
        if _calls_python(node):
            depth = last_call = max(depth, last_call)  # Callbacks keep their order.
        made.update(dict.fromkeys(node.outputs, depth))
        early.append(depth)
    end = max(early, default=0) + 1

    def put_off(may_wait: Callable[[Node, int, int], bool]) -> list[int]:
        needed, found = dict[Tensor, int](), []
        for node, first in zip(nodes[::-1], early[::-1]):
            last = min([needed.get(y, end) for y in node.outputs], default=end) - 1
            found.append(last if may_wait(node, first, last) and not _calls_python(node) else first)
            needed.update((x, min(found[-1], needed.get(x, end))) for x in node.inputs)
        return found[::-1]

    primitives = [node.primitive for node in nodes]
    if_early = Counter(zip(primitives, early))
    if_late = Counter(zip(primitives, put_off(lambda *_: True)))
    gains = lambda n, first, last: if_late[n.primitive, last] >= if_early[n.primitive, first]
    levels: list[list[Node]] = [[] for _ in range(end)]
    for node, depth in zip(nodes, put_off(gains)):
        levels[depth].append(node)
    return levels


def _with_derivatives(graph: Graph) -> set[Tensor]:
    """The values that have any. In one pack the rest would gain them, and pass them on."""
    found = {*graph.inputs}
    for node in graph.nodes:
        if given := bits([x in found for x in node.inputs]):
            found.update(y for y, used in zip(node.outputs, node_flow(node, True)) if used & given)
    return found


def _is_plain(node: Node) -> bool:
    return node.primitive.effect != "calls" and node.primitive.kind is not Kind.CONTROL


def _calls_python(node: Node) -> bool:
    inside = () if _is_plain(node) else Graph((), [node], ()).walk()
    return any(own.primitive.effect == "calls" for own in inside)


def _run(graph: Graph, steps: list[Step], *args: Tensor) -> list[Tensor]:
    packs = Packs(dict(zip(graph.inputs, args)))
    for bind, nodes in steps:
        bind(packs, nodes)
    return [packs.alone(x) for x in graph.outputs]


def _cost(graph: Graph) -> int:
    """Of compiling it, in elementwise nodes."""
    costly = Kind.GATHER, Kind.OPAQUE
    return sum(_LOOKUP_COST if node.primitive.kind in costly else 1 for node in graph.walk())


def _loops(nodes: list[Node]) -> tuple[list[Step], list[Node]]:
    """How to bind the loops and branches at one depth that share a body; and the other nodes."""
    found: dict[Hashable, dict[int, Node]] = defaultdict(dict)
    controls = {i: node for i, node in enumerate(nodes) if node.primitive.kind is Kind.CONTROL}
    for i, node in controls.items() if len(controls) >= _FEWEST_LOOPS else ():
        own = opened(node)
        found[_loops_with(own)][i] = own
    groups = [group for key, group in found.items() if key and len(group) >= _FEWEST_LOOPS]
    taken = {i for group in groups for i in group}
    rest = [node for i, node in enumerate(nodes) if i not in taken]
    return [(Packs.bind_looped, [*group.values()]) for group in groups], rest


def _loops_with(node: Node) -> Hashable:
    """Scans of different lengths go together, as long as few steps are skipped."""
    params, length = dict(node.params), node.params.get("length", 1)
    params |= {k: fingerprint(g) for k, g in params.items() if isinstance(g, Graph)}
    params["length"] = max(length, _FEW_STEPS).bit_length()
    usable = length and None not in params.values() and all(x.size for x in node.inputs)
    return usable and (node.primitive, *params.items(), *[x.device for x in node.inputs])


def _steps(nodes: list[Node], apart: set[Tensor], live: set[Tensor], fewest: int) -> Iterator[Step]:
    """How to bind the nodes at one depth. Stacks keep the axis of rows, so they come first."""
    if len(nodes) < fewest:
        yield from ((Packs.bind, [node]) for node in nodes)
        return
    left = {id(node): node for node in nodes}

    def groups(likeness: Callable[[Node], Hashable], least: int) -> Iterator[list[Node]]:
        found = defaultdict(list)
        for n in left.values() if len(left) >= least else ():
            if _is_plain(n) and 0 < len(n.inputs) < _FEWEST and apart.isdisjoint(n.outputs):
                found[likeness(n), live.isdisjoint(n.outputs)].append(n)
        return (own for (key, _), own in found.items() if key and len(own) >= least)

    taken = lambda own: [left.pop(id(node)) for node in own]
    yield from ((Packs.bind_stacked, taken(own)) for own in groups(_stacks_with, _FEWEST))
    for own in groups(_flattens_with, fewest):
        by_place = own[0].primitive.kind in (Kind.VIEW, Kind.GATHER)
        if by_place or len({*map(_stacks_with, own)}) >= _FEWEST_SHAPES:
            yield Packs.bind_flat, taken(own)
    yield from ((Packs.bind_stacked, taken(own)) for own in groups(_stacks_with, fewest))
    yield from ((Packs.bind, [node]) for node in left.values())


def _stacks_with(node: Node) -> Hashable:
    operands = [(x.shape, x.dtype, x.device, x._data is None) for x in node.inputs]
    return node.primitive, tuple(node.params.items()), *operands


def _flattens_with(node: Node) -> Hashable:
    """What nodes of different shapes must share to go together; None for one that cannot."""
    primitive, inputs, outputs, params = node
    is_empty = not all(x.size for x in (*inputs, *outputs))
    if is_empty or not may_flatten(node) or (y := outputs[0]).size > _LONGEST:
        return None
    if only_moves(node):
        return "moves", y.dtype, y.device
    terms = y.size * inputs[0].shape[-1] if primitive.kind is Kind.PRODUCT else inputs[0].size
    if terms > _LONGEST:
        return None
    own = tuple(params.items()) if primitive.kind is Kind.ELEMENTWISE else params.get("combine")
    return primitive, own, *[(x.dtype, x.device, x._data is None) for x in inputs]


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
        if _is_plain(node) and (earlier := first.setdefault(key, node)) is not node:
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
    long = {y for y, parts in terms.items() if len(parts) >= _FEWEST}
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

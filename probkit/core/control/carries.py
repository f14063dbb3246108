"""What scan and while_loop share: tracing a body, and following values around a loop.

A loop's node takes `(*constants, *carries, ...)` and gives `(*carries, ...)`, as its body does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from probkit.core import native, ops, tree
from probkit.core.autodiff import Claim, Maybe, or_zeros, pullback
from probkit.core.devices import CPU
from probkit.core.graph import Graph, bits, union
from probkit.core.primitive import Kind, Node, Primitive, is_observed
from probkit.core.tensor import Tensor, as_tensor, describe, is_concrete, wrap
from probkit.core.tracing import stage, trace_graph
from probkit.core.variable import Variable

# Outside jit, a loop is interpreted for up to this many operations: about the time to compile it.
_INTERPRETED_WORK = 8000


@dataclass
class Body:
    """A traced loop body. Variables that it writes are carried after the user's own leaves."""

    graph: Graph
    constants: list[Tensor]
    carries: list[Tensor]
    written: list[Variable]
    carry_structure: tree.Structure
    result_structure: tree.Structure

    def finish(self, outputs: Sequence[Tensor]) -> tuple[Any, Any]:
        """Write the variables from the loop's outputs, and give the final carry and the results."""
        own, count = self.carry_structure.num_leaves, len(self.carries)
        for variable, value in zip(self.written, outputs[own:count]):
            variable.assign(value)
        results = self.result_structure.unflatten(outputs[count:])
        return self.carry_structure.unflatten(outputs[:own]), results


def trace_body(
    step: Callable[[Any, list[Tensor]], tuple[Any, Any]],
    init: Any,
    rows: Sequence[Any],
    name: str,
    hidden: int = 0,
) -> Body:
    """Trace `step(carry, rows) -> (carry, results)`. Python scalars in `init` adapt their dtype.

    Messages leave out the first `hidden` levels of the carry's tree, which are not the user's.
    """
    leaves, structure = tree.flatten(init)
    carries = [as_tensor(x) for x in leaves]
    count = len(carries)
    adapted: dict[int, Tensor] = {}
    hardened: dict[int, Tensor] = {}
    result_structure: Any = None

    def flat(*args: Tensor) -> list[Any]:
        nonlocal result_structure
        carry, results = step(structure.unflatten(args[:count]), list(args[count:]))
        results, result_structure = tree.flatten(results)
        new = [as_tensor(x) for x in same_structure(carry, structure, name, "its carry")]
        for i, (old, x) in enumerate(zip(carries, new)):
            differs = (old.dtype, old.device) != (x.dtype, x.device)
            if old._weak and differs and not x.shape and x.dtype == ops.result_type(old, x):
                adapted[i] = x
                continue
            if old.device == CPU != x.device and old.dtype == x.dtype and old.shape == x.shape:
                adapted[i] = x
                continue
            if old._weak and not x._weak and old.dtype == x.dtype and not x.shape:
                hardened[i] = x
            if x._weak and ops.result_type(old.dtype, x) == old.dtype:
                new[i] = x = ops.astype(x, old.dtype)
            if (old.shape, old.dtype) != (x.shape, x.dtype):
                path = "".join(f"[{key!r}]" for key in structure.paths()[i][hidden:])
                raise (ValueError if old.shape != x.shape else TypeError)(
                    f"{name} changes its carry{path} from {describe(old)} to "
                    f"{describe(x)}; start it with the shape and dtype that it will keep"
                )
        return new + results

    staged = stage(flat, [*carries, *rows], name)
    # A scalar that stops being weak after one trip must not be rounded to float32 on all of them.
    while adapted or (hardened and _narrows_a_scalar(staged.graph)):
        for i, like in (adapted or hardened).items():
            carries[i] = ops.asarray(carries[i], like.dtype, like.device)
            carries[i]._weak = like._weak
        adapted.clear()
        hardened.clear()
        staged = stage(flat, [*carries, *rows], name)

    inputs, outputs = staged.graph.inputs, staged.graph.outputs
    first_variable = len(inputs) - len(staged.variables)
    slots = dict(zip(staged.variables, inputs[first_variable:]))
    read = [v for v in staged.variables if v not in set(staged.written)]
    results = len(staged.results)
    graph = Graph(
        [
            *inputs[count + len(rows) : first_variable],
            *[slots[v] for v in read],
            *inputs[:count],
            *[slots[v] for v in staged.written],
            *inputs[count : count + len(rows)],
        ],
        staged.graph.nodes,
        [*outputs[:count], *outputs[results:], *outputs[count:results]],
    )
    return Body(
        *_hoisted(graph, staged.captured + [staged.read(v) for v in read]),
        carries + [staged.read(v) for v in staged.written],
        staged.written,
        structure,
        result_structure,
    )


def _hoisted(body: Graph, constants: list[Tensor]) -> tuple[Graph, list[Tensor]]:
    """The body and its constants, with what is the same on every trip worked out beforehand.

    Reverse mode would otherwise pull all of `x` back on each trip, for `x[:, i]` or `x.mean()`.
    """
    given = body.inputs[: len(constants)]
    fixed, inside = set(given), []
    for node in body.nodes:
        plain = node.primitive.kind is not Kind.CONTROL and node.primitive.effect is None
        same = all(x in fixed or is_concrete(x) for x in node.inputs)
        if plain and same and not _narrows(node):  # Cotangents should add up in the wider dtype.
            fixed.update(node.outputs)
        else:
            inside.append(node)
    used = dict.fromkeys([*[x for node in inside for x in node.inputs], *body.outputs])
    needed = [x for x in used if x in fixed]
    before = Graph(given, body.nodes, needed).pruned(effects=False)
    return Graph([*needed, *body.inputs[len(given) :]], inside, body.outputs), before(*constants)


def claimed(claim: Claim, inputs: Sequence[Tensor], active: Sequence[bool]) -> list[Maybe]:
    """The cotangents that the active inputs have so far."""
    return [claim(x) if flag else None for x, flag in zip(inputs, active)]


def pullback_onto(
    sums: Sequence[Maybe],
    function: Callable[..., Sequence[Tensor]],
    args: Sequence[Tensor],
    wanted: Sequence[bool],
    cotangents: Sequence[Maybe],
) -> list[Any]:
    """`pullback`, plus `sums` for the first arguments. Lookups add to those in place."""
    with_first = lambda *args: [*args[: len(sums)], *function(*args)]
    return pullback(with_first, args, wanted, [*sums, *cotangents])


def _narrows(node: Node) -> bool:
    """Whether it converts to a narrower dtype."""
    if node.primitive is not ops.conversion.astype_p:
        return False
    (x,), (y,) = node.inputs, node.outputs
    return y.dtype.kind != "b" and not np.can_cast(x.dtype, y.dtype)


def _narrows_a_scalar(graph: Graph) -> bool:
    return any(_narrows(node) and not node.inputs[0].shape for node in graph.walk())


def same_structure(value: Any, structure: tree.Structure, name: str, what: str) -> list[Any]:
    """The leaves of `value`, which must be a tree with `structure`."""
    leaves, found = tree.flatten(value)
    if found != structure:
        raise TypeError(f"{name} must keep the structure of {what}, {structure}, but gave {found}")
    return leaves


def loop_flow(body: Graph, constants: int, carries: int, differentiable: bool) -> list[int]:
    """For each output of a loop, the inputs that reach it after any number of trips."""

    def close() -> list[int]:
        reach = [1 << i for i in range(len(body.inputs))]
        while True:
            masks = [union(reach, mask) for mask in body.flow(differentiable)]
            grown = [old | new for old, new in zip(reach[constants:], masks[:carries])]
            if grown == reach[constants : constants + carries]:
                return grown + masks[carries:]
            reach[constants : constants + carries] = grown

    return body.remember(("loop flow", constants, carries, differentiable), close)


def reached(flow: Sequence[int], flags: Sequence[bool]) -> list[bool]:
    """Which outputs the flagged inputs reach."""
    return [bool(mask & bits(flags)) for mask in flow]


def instantiate(values: Sequence[Any], like: Sequence[Any], flags: Sequence[bool]) -> list[Maybe]:
    """Tangents or cotangents as a loop carries them: tensors where flagged, and None elsewhere."""
    return [or_zeros(v, x) if flag else None for v, x, flag in zip(values, like, flags)]


def without_effects(graph: Graph) -> Graph:
    """The graph for a derivative to recompute, less unused callbacks, which have had their turn."""
    if not any(node.primitive.effect == "calls" for node in graph.walk()):
        return graph
    return graph.remember("without effects", lambda: graph.pruned(effects=False))


def interpreted_trips(*bodies: Graph) -> float:
    """How many trips through `bodies` to interpret before the loop is worth compiling."""
    if not native.enabled() or is_observed():
        return math.inf
    return _INTERPRETED_WORK // (1 + sum(1 for body in bodies for _ in body.walk()))


def run_natively(primitive: Primitive, arrays: Sequence[Any], **params: Any) -> list[Any]:
    """Compile one loop by itself, and run it."""
    alone = trace_graph(lambda *args: primitive(*args, **params), map(wrap, arrays))
    return native.run_once(alone, arrays)

"""Graphs of primitives, and their interpreter."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from probkit.core.context import current
from probkit.core.devices import CPU, Array
from probkit.core.primitive import Node, is_observed, quietly
from probkit.core.tensor import Tensor, describe, wrap

T = TypeVar("T")


class Graph:
    """A pure function of tensors, as nodes in the order that they run.

    A concrete tensor among a node's inputs, or among the outputs, is a constant.
    """

    def __init__(
        self, inputs: Sequence[Tensor], nodes: Sequence[Node], outputs: Sequence[Tensor]
    ) -> None:
        self.inputs = tuple(inputs)
        self.nodes = tuple(nodes)
        self.outputs = tuple(outputs)
        self.derived: dict[Hashable, Any] = {}

    def __call__(self, *args: Tensor) -> list[Tensor]:
        """Bind each node in turn: this evaluates, or traces and records, as the context asks."""
        values = dict(zip(self.inputs, args, strict=True))
        for (primitive, inputs, outputs, params), dead in zip(self.nodes, self.deaths):
            out = primitive.bind(*[values.get(x, x) for x in inputs], **params)
            values.update(zip(outputs, out if primitive.multiple else (out,)))
            for x in dead:
                del values[x]
        return [values.get(x, x) for x in self.outputs]

    def interpret(self, *arrays: Array) -> list[Array]:
        """Evaluate on arrays, a node at a time."""
        on_host = not self.gpus and all(isinstance(x, (np.ndarray, np.generic)) for x in arrays)
        if not on_host or is_observed() or current()[:2] != (None, ()):
            return [x._data for x in self(*map(wrap, arrays))]
        return quietly(self._on_numpy, arrays)

    def _on_numpy(self, arrays: Sequence[Array]) -> list[Array]:
        """What binding would do, at a third of its cost for small arrays."""
        constants, steps, results = self._numbered
        values, asarray = [*map(np.asarray, arrays), *constants], np.asarray
        for node, evaluate, inputs, outputs, dead in steps:
            try:
                out = evaluate(*[values[i] for i in inputs], **node.params)
            except (ValueError, TypeError, MemoryError) as error:
                args = [wrap(values[i]) for i in inputs]
                raise node.primitive.explain(error, args, node.params) from error.__cause__
            if type(outputs) is int:
                values[outputs] = asarray(out)
            else:
                for i, array in zip(outputs, out):
                    values[i] = asarray(array)
            for i in dead:
                values[i] = None
        return [values[i] for i in results]

    @cached_property
    def _numbered(self) -> tuple[list[Any], list[Any], list[int]]:
        """The nodes, with places in a list for tensors; and what that holds after the inputs."""
        places = {x: i for i, x in enumerate(self.inputs)}
        held: list[Any] = []

        def place(x: Tensor) -> int:
            if x not in places:
                places[x] = len(self.inputs) + len(held)
                held.append(x._data)
            return places[x]

        steps = []
        for node, dead in zip(self.nodes, self.deaths):
            inputs, outputs = [*map(place, node.inputs)], [*map(place, node.outputs)]
            made = outputs if node.primitive.multiple else outputs[0]
            steps.append((node, node.primitive.evaluate, inputs, made, [places[x] for x in dead]))
        return held, steps, [*map(place, self.outputs)]

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, computed once for this graph and `key`."""
        if key not in self.derived:
            self.derived[key] = make()
        return self.derived[key]

    @cached_property
    def deaths(self) -> list[list[Tensor]]:
        """For each node, the values that nothing needs after it."""
        last = {x: i for i, node in enumerate(self.nodes) for x in node.inputs + node.outputs}
        kept = set(self.outputs)
        deaths: list[list[Tensor]] = [[] for _ in self.nodes]
        for x, i in last.items():
            if x._data is None and x not in kept:
                deaths[i].append(x)
        return deaths

    def walk(self) -> Iterator[Node]:
        """Every node, those of nested graphs included."""
        for node in self.nodes:
            yield node
            for graph in subgraphs(node):
                yield from graph.walk()

    @cached_property
    def gpus(self) -> frozenset[str]:
        """The GPUs that hold any of its tensors."""
        tensors = [x for node in self.walk() for x in node.inputs + node.outputs]
        return frozenset({x.device for x in (*self.inputs, *self.outputs, *tensors)} - {CPU})

    @cached_property
    def has_effects(self) -> bool:
        """Whether running it can raise or call user code."""
        return any(map(has_effects, self.nodes))

    def pruned(self, outputs: Sequence[Tensor] | None = None, *, effects: bool = True) -> Graph:
        """The part that computes `outputs` and, unless told otherwise, has effects."""
        outputs = self.outputs if outputs is None else outputs
        live, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs) or (effects and has_effects(node)):
                live.update(node.inputs)
                nodes.append(node)
        return Graph(self.inputs, nodes[::-1], outputs)

    def flow(self, differentiable: bool) -> list[int]:
        """For each output, a bit mask of the inputs that reach it, or whose derivatives do."""
        return self.remember(("flow", differentiable), lambda: self._flow(differentiable))

    def _flow(self, differentiable: bool) -> list[int]:
        masks = {x: 1 << i for i, x in enumerate(self.inputs)}
        for node in self.nodes:
            reaching = [masks.get(x, 0) for x in node.inputs]
            for out, mask in zip(node.outputs, node_flow(node, differentiable)):
                masks[out] = union(reaching, mask)
        return [masks.get(x, 0) for x in self.outputs]

    def __str__(self) -> str:
        return "\n".join(self._lines({}, ""))

    def _lines(self, names: dict[Tensor, str], indent: str) -> Iterator[str]:
        def name(x: Tensor) -> str:
            if x._data is None:
                return names.setdefault(x, f"v{len(names)}")
            return f"<{describe(x)}>" if x.shape else repr(x.item())

        def declare(tensors: Sequence[Tensor]) -> str:
            return ", ".join(f"{name(x)}: {describe(x)}" for x in tensors)

        yield f"{indent}graph({declare(self.inputs)}):"
        for node in self.nodes:
            shown = [name(x) for x in node.inputs]
            shown += [f"{k}={v}" for k, v in node.params.items() if not isinstance(v, Graph)]
            target = f"{declare(node.outputs)} = " if node.outputs else ""
            yield f"{indent}  {target}{node.primitive.name}({', '.join(shown)})"
            for graph in subgraphs(node):
                yield from graph._lines(names, indent + "    ")
        yield f"{indent}  return {', '.join(map(name, self.outputs))}"


def subgraphs(node: Node) -> list[Graph]:
    """The graphs among a node's parameters."""
    return [value for value in node.params.values() if isinstance(value, Graph)]


def has_effects(node: Node) -> bool:
    """Whether a node must run even if nothing uses its outputs."""
    return node.primitive.effect is not None or any(g.has_effects for g in subgraphs(node))


def node_flow(node: Node, differentiable: bool) -> list[int]:
    """For each output of a node, a bit mask of the inputs that reach it."""
    primitive = node.primitive
    allowed = (1 << len(node.inputs)) - 1
    if differentiable:
        allowed = bits(
            [
                primitive.vjp is not None
                and x.dtype.kind in "fc"
                and i not in primitive.constant_inputs
                for i, x in enumerate(node.inputs)
            ]
        )
    masks = primitive.flow(node, differentiable) if primitive.flow else [-1] * len(node.outputs)
    return [
        0 if differentiable and out.dtype.kind not in "fc" else mask & allowed
        for out, mask in zip(node.outputs, masks)
    ]


def bits(flags: Sequence[bool]) -> int:
    """The bit mask with bit `i` set where `flags[i]`."""
    return sum(1 << i for i, flag in enumerate(flags) if flag)


def union(masks: Sequence[int], chosen: int) -> int:
    """The union of those `masks` whose bit is set in `chosen`."""
    total = 0
    for i, mask in enumerate(masks):
        if chosen >> i & 1:
            total |= mask
    return total

"""Running part of a graph again, with other values or another number of positions along an axis."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.control.branches import cond, cond_p
from probkit.core.control.custom import attach_p
from probkit.core.control.loops import while_loop
from probkit.core.control.scans import scan, scan_p
from probkit.core.graph import Graph, has_effects
from probkit.core.ops.checks import valid_index_p
from probkit.core.ops.elementwise import select
from probkit.core.ops.lookup import gather_p
from probkit.core.primitive import Kind, Node
from probkit.core.structure.slicing import Along, Demand, Need, Slicer, Step
from probkit.core.tensor import Tensor, TensorLike, peek
from probkit.core.tracing import is_fixed

Key = tuple[Tensor, Along | None]


class Replay:
    """Binds the nodes that a value needs, once each, in whatever context is current.

    `known` holds the inputs' values, whole (under None) or by position, and any others that are to
    be replaced. A value that is asked for by position has `counts[label]` positions.
    """

    def __init__(
        self, slicer: Slicer, known: dict[Key, Tensor], counts: Mapping[Hashable, int] | None = None
    ) -> None:
        self.slicer, self.known, self.counts = slicer, known, counts or {}

    def given(self, x: Tensor, along: Along | None) -> Tensor | None:
        """A value that is not to be computed by its node, for subclasses to supply."""
        return None

    def __call__(self, x: Tensor, along: Along | None = None) -> Tensor:
        """The value of `x`."""
        if (found := self.known.get((x, along))) is not None:
            return found
        known, pending = self.known, [(x, along)]
        steps: dict[Key, Step] = {}
        while pending:  # Not by recursion, since a graph may be thousands of nodes deep.
            y, way = key = pending[-1]
            if key in known:
                pending.pop()
                continue
            if key not in steps:
                value = self.given(y, way)
                if value is not None or y._data is not None:
                    known[key] = self._constant(y, way) if value is None else value
                    continue
                step = way and self.slicer.step(y, way)
                steps[key] = step or Step([None] * len(self.slicer.nodes[y].inputs))
            node = self.slicer.nodes[y]
            keys = self._operands(node, steps[key].inputs)
            if missing := [k for k in keys if k not in known]:
                pending += reversed(missing)
            elif len(keys) == 1 and node.primitive is select:
                known[key] = ops.broadcast_to(known[keys[0]].to(y.device), self._shape(y, way))
            elif way is None:
                self._bind(node)
            else:
                known[key] = self._resized(node, y, way, steps[key])
        return known[x, along]

    def run_effects(self) -> None:
        """Run the graph's checks and callbacks, in their order."""
        for node in filter(has_effects, self.slicer.graph.nodes):
            if node.outputs:
                self(node.outputs[0])
            else:
                self._bind(node)

    def _bind(self, node: Node) -> None:
        out = node.primitive.bind(*map(self, node.inputs), **node.params)
        for y, result in zip(node.outputs, out if node.primitive.multiple else [out]):
            self.known.setdefault((y, None), result)

    def _operands(self, node: Node, demands: Sequence[Demand]) -> list[Key]:
        """What a node needs now. A mask that is known to be all false spares the other side."""
        keys: list[Any] = [(x, d) for x, d in zip(node.inputs, demands) if not isinstance(d, Need)]
        if node.primitive is not select:
            return keys
        if (mask := self.known.get(keys[0])) is None:
            return keys[:1]
        return keys[2:] if is_fixed(mask) and not peek(mask).any() else keys

    def _shape(self, x: Tensor, along: Along | None) -> tuple[int, ...]:
        return x.shape if along is None else along.resized(x.shape, self.counts[along.label])

    def _constant(self, x: Tensor, along: Along | None) -> Tensor:
        """By position, only a constant that is the same at each is left to this."""
        if along is None:
            return x
        return ops.broadcast_to(ops.shaping.slice_axis(x, along.axis, 0, 1), self._shape(x, along))

    def _resized(self, node: Node, y: Tensor, along: Along, step: Step) -> Tensor:
        shape, params = self._shape(y, along), dict(node.params)
        args: list[Any] = []
        for x, demand in zip(node.inputs, step.inputs):
            if demand is Need.POSITIONS:
                count = self.counts[along.label]
                positions = np.reshape(range(count), (count,) + (1,) * (x.ndim - along.axis - 1))
                args.append(
                    ops.broadcast_to(
                        ops.asarray(positions, x.dtype, x.device), self._shape(x, along)
                    )
                )
            else:
                args.append(None if isinstance(demand, Need) else self.known[x, demand])
        k = next(i for i, z in enumerate(node.outputs) if z is y)
        if node.primitive.kind is Kind.CONTROL:
            return self._control(node, k, step, args, shape)
        if node.primitive is attach_p:  # The value alone: its rule holds to the traced shapes.
            return args[k]
        args = _widened(node, args)
        if "shape" in params:
            params["shape"] = shape
        if node.primitive is valid_index_p and (codes := self.slicer.codes.get(y)):
            params["size"] += self.counts[codes.label] - codes.count
        out = node.primitive.bind(*args, **params)
        return out[k] if node.primitive.multiple else out

    def _control(self, node: Node, k: int, step: Step, args: list[Any], shape: Any) -> Tensor:
        """The loop or branch, traced anew on just what result `k` needs."""
        params = node.params

        def run(graph: Graph, values: Sequence[Any], demands: Sequence[Any]) -> dict[int, Tensor]:
            known = {(x, d): v for x, d, v in zip(graph.inputs, demands, values) if v is not None}
            # A loop inside may still carry what has no bearing on these results.
            unused = [x for x, v in zip(graph.inputs, values) if v is None]
            known |= {(x, None): ops.zeros(x.shape, dtype=x.dtype, device=x.device) for x in unused}
            replay = Replay(Slicer(graph), known, self.counts)
            return {i: replay(graph.outputs[i], way) for i, way in step.results.items()}

        if node.primitive is cond_p:
            branches = [
                lambda g=params[key]: run(g, args[1:], step.inputs[1:]) for key in cond_p.yields
            ]
            return cond(args[0], *branches)[k]
        first, count = params["constants"], params.get("carries", len(node.outputs))
        fixed, init, xs = args[:first], args[first : first + count], args[first + count :]
        inner = step.inputs[: first + count] + [
            d.on(d.axis - 1) if isinstance(d, Along) and d.axis else None
            for d in step.inputs[first + count :]
        ]

        def body(carry: list[Any], rows: list[Any]) -> tuple[list[Any], Any]:
            found = run(params["body"], fixed + carry + rows, inner)
            if node.primitive is not scan_p and 0 not in found:  # See `while_any`.
                found[0] = ops.any(found[1])
            return [found.get(i) for i in range(count)], found[k] if k >= count else None

        if node.primitive is not scan_p:
            return while_loop(lambda carry: carry[0], lambda carry: body(carry, [])[0], init)[k]
        length = params["length"] if k < count else shape[0]
        final, stacked = scan(body, init, xs, length, reverse=params["reverse"])
        return final[k] if k < count else stacked


class Uniformly(Replay):
    """A replay whose form does not depend on how many positions its graph was traced for.

    Every constant that it needs by position must be the same at each.
    """

    def given(self, x: Tensor, along: Along | None) -> Tensor | None:
        value = None if along is None else self.slicer.constant(x)
        return None if value is None else self._constant(ops.asarray(value, device=x.device), along)


def _widened(node: Node, args: list[Tensor]) -> list[Tensor]:
    """The operands in one dtype again, where fractions have taken the place of whole numbers."""
    wider = {x.dtype: arg.dtype for x, arg in zip(node.inputs, args) if arg.dtype != x.dtype}
    if not wider or node.primitive is gather_p:
        return args
    if node.primitive is valid_index_p or (node.primitive is select and args[0].dtype != bool):
        raise ValueError("a column that serves as an index or a condition has other values now")
    exempt = node.primitive is select
    return [*args[:exempt], *[ops.astype(x, wider.get(x.dtype, x.dtype)) for x in args[exempt:]]]


def take(x: Tensor, along: Along, positions: TensorLike) -> Tensor:
    """`x` at some of its positions."""
    before, after = x.shape[: along.axis], x.shape[along.axis + 1 :]
    apart = ops.reshape(x, (*before, -1, along.count, along.inner, *after))
    taken = ops.take(apart, ops.asarray(positions, device=x.device), axis=along.axis + 1)
    return ops.reshape(taken, along.resized(x.shape, len(positions)))

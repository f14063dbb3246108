"""Lowering: a simplified graph becomes a program of kernels and control flow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from probkit.compiler.loops import ir
from probkit.compiler.loops.expressions import Expressions, Position
from probkit.compiler.loops.fusion import UPDATES, Fusion, LoopJob
from probkit.compiler.loops.ir import (
    BufferView,
    Copy,
    Index,
    LoopProgram,
    Step,
    Store,
    counter,
    neutral,
)
from probkit.compiler.loops.nests import arrange, positions
from probkit.compiler.passes.rewrites import is_elementwise
from probkit.core.control.branches import cond_p
from probkit.core.control.call import call_p
from probkit.core.control.loops import rewind_p, while_p
from probkit.core.control.scans import scan_p
from probkit.core.dtypes import Shape
from probkit.core.graph import Graph
from probkit.core.ops.logic import select
from probkit.core.ops.lookup import gather_p
from probkit.core.ops.products import matmul_p
from probkit.core.ops.reduction import max_p, min_p, sum_p
from probkit.core.ops.shaping import concat_p, reshape_p, slice_update_p
from probkit.core.primitive import Kind, Node, Primitive
from probkit.core.tensor import Tensor

_MOVES = (gather_p, concat_p, select)  # Like views, they only copy, so any dtype will do.
_COMBINES: dict[Primitive, ir.Combine] = {sum_p: "add", max_p: "max", min_p: "min"}


class Lowering:
    """Lowers the graphs of one program. `computes` says which elementwise nodes a renderer has."""

    def __init__(self, computes: Callable[[Node], bool]) -> None:
        self.computes = computes
        self.constants: dict[Tensor, BufferView] = {}
        self.functions: dict[Any, LoopProgram] = {}

    def program(
        self, graph: Graph, strides: Sequence[Shape], state: Mapping[int, int] | None = None
    ) -> LoopProgram:
        """`state` maps an output to the contiguous input that it replaces."""
        state = state or {}
        inputs = [
            BufferView.new(x.shape, x.dtype, "state" if i in state.values() else "input")
            for i, x in enumerate(graph.inputs)
        ]
        inputs = [view._replace(strides=given) for view, given in zip(inputs, strides)]
        targets = [
            inputs[state[i]] if i in state else BufferView.new(x.shape, x.dtype, "output")
            for i, x in enumerate(graph.outputs)
        ]
        outputs = [view for i, view in enumerate(targets) if i not in state]
        return LoopProgram(inputs, outputs, self.block(graph, inputs, targets))

    def block(
        self, graph: Graph, inputs: Sequence[BufferView], targets: Sequence[BufferView]
    ) -> list[Step]:
        """Steps that end by copying the graph's outputs to `targets`, which may be inputs."""
        return _Block(self, graph, inputs, targets).steps

    def in_loops(self, node: Node) -> bool:
        """Whether a node can be part of a kernel."""
        primitive = node.primitive
        overwrites = primitive in UPDATES and node.params["combine"] == "set"
        if primitive.kind is Kind.VIEW or primitive in _MOVES or overwrites:
            return True
        if any(x.dtype.kind == "c" for x in node.inputs + node.outputs):
            return False
        if primitive in _COMBINES or primitive in UPDATES:
            return node.inputs[0].dtype != np.float16
        return is_elementwise(node.primitive) and self.computes(node)

    def constant(self, x: Tensor) -> BufferView:
        if x not in self.constants:
            regular = all(stride % x.dtype.itemsize == 0 for stride in x._data.strides)
            self.constants[x] = BufferView.of_constant(x._data if regular else x._data.copy())
        return self.constants[x]


class _Block:
    def __init__(
        self,
        lowering: Lowering,
        graph: Graph,
        inputs: Sequence[BufferView],
        targets: Sequence[BufferView],
    ) -> None:
        self.lowering = lowering
        self.steps: list[Step] = []
        self.filled = dict(zip(graph.inputs, inputs))
        moves = [(x, t) for x, t in zip(graph.outputs, targets) if self.filled.get(x) != t]
        graph = Graph(graph.inputs, graph.nodes, [x for x, _ in moves])
        for x in [*graph.outputs, *[x for node in graph.nodes for x in node.inputs]]:
            if x._data is not None:
                self.filled[x] = lowering.constant(x)
        changing = {target.buffer for _, target in moves}
        self.fusion = Fusion(
            graph,
            {x: view.strides for x, view in self.filled.items()},
            lowering.in_loops,
            overwritten={x for x, view in self.filled.items() if view.buffer in changing},
            held_back=[x for x, target in moves if target.buffer.kind == "state" and x.size > 1],
        )
        self.under_way: dict[Tensor, BufferView] = {}
        for group in self.fusion.groups:
            if group[0].value is None:
                assert group[0].node is not None
                self._opaque(group[0].node)
            else:
                self._kernel(group)
        self.steps += [Copy(self.under_way.get(x) or self.memory(x), t) for x, t in moves]

    def view(self, x: Tensor) -> BufferView | None:
        """Where `x` is, if the steps so far have put it in memory."""
        if x in self.filled:
            return self.filled[x]
        base, offset, strides = self.fusion.places[x]
        if base not in self.filled:
            return None
        whole = self.filled[base]
        return BufferView(
            whole.buffer, x.shape, strides, whole.start._replace(offset=whole.start.offset + offset)
        )

    def memory(self, x: Tensor) -> BufferView:
        view = self.view(x)
        assert view is not None
        return view

    def _kernel(self, jobs: Sequence[LoopJob]) -> None:
        lengths = jobs[0].lengths
        counters = [counter() for _ in lengths]
        expressions = Expressions(self.fusion.producers, self.view)
        stores = []
        for job in jobs:
            assert job.value is not None
            target = self._target(job)
            if job.value.size:
                for position in positions(job.value.shape, dict(zip(job.axes, counters))):
                    place, combine = _landing(job, position, expressions)
                    value = expressions.element(job.value, position)
                    stores.append(Store(target.buffer, target.at(place), value, combine))
        if stores:
            self.steps.append(arrange(list(zip(counters, lengths)), stores))
        for job in jobs:
            assert job.target is not None
            self.filled.setdefault(job.target, self.under_way[job.target])

    def _target(self, job: LoopJob) -> BufferView:
        """Memory for a job's tensor, holding whatever the job combines its values into."""
        out, primitive = job.target, job.node.primitive if job.node else None
        assert out is not None
        if out not in self.under_way:
            view = self.under_way[out] = BufferView.new(out.shape, out.dtype)
            if primitive in UPDATES:
                view = self.under_way[out] = view._replace(strides=self.fusion.places[out].strides)
            if primitive in _COMBINES:
                start = np.broadcast_to(neutral(_COMBINES[primitive], out.dtype), out.shape)
                self.steps.append(Copy(BufferView.of_constant(start), view))
            elif job.node and primitive in UPDATES:
                self.steps.append(Copy(self.memory(job.node.inputs[0]), view))
        if job.node and primitive is reshape_p:
            shape = job.node.inputs[0].shape
            return BufferView(self.under_way[out].buffer, shape, ir.contiguous_strides(shape))
        return self.under_way[out]

    def _opaque(self, node: Node) -> None:
        inputs = [self.memory(x) for x in node.inputs]
        outputs = [BufferView.new(x.shape, x.dtype) for x in node.outputs]
        if node.primitive in _CONTROL:
            _CONTROL[node.primitive](self, inputs, outputs, **node.params)
        else:
            if node.primitive is matmul_p:
                inputs = [view if _is_matrix(view) else self._packed(view) for view in inputs]
            self.steps.append(ir.External(node.primitive, node.params, inputs, outputs))
        self.filled.update(zip(node.outputs, outputs))

    def _packed(self, view: BufferView) -> BufferView:
        self.steps.append(Copy(view, packed := BufferView.new(view.shape, view.dtype)))
        return packed

    def _scan(
        self, inputs: list[BufferView], outputs: list[BufferView], body: Graph, **params: Any
    ) -> None:
        first, count, trip = params["constants"], params["carries"], counter()
        carries = outputs[:count]
        self.steps += map(Copy, inputs[first:], carries)
        xs, ys = (
            [v.row(Index.of(trip)) for v in vs] for vs in (inputs[first + count :], outputs[count:])
        )
        if params["length"]:
            steps = self.lowering.block(body, inputs[:first] + carries + xs, carries + ys)
            self.steps.append(
                ir.Repeat(trip, params["length"], params["reverse"], steps, not count)
            )

    def _while_loop(
        self, inputs: list[BufferView], carries: list[BufferView], body: Graph, constants: int
    ) -> None:
        self.steps += map(Copy, inputs[constants:], carries)
        steps = self.lowering.block(body, inputs[:constants] + carries, carries)
        self.steps.append(ir.While(carries[0], steps))

    def _rewind(
        self, inputs: list[BufferView], state: list[BufferView], body: Graph, **params: Any
    ) -> None:
        fixed = inputs[: params["constants"]]
        carries = [self._packed(view) for view in inputs[len(fixed) : len(body.inputs)]]
        self.steps += map(Copy, inputs[len(body.inputs) :], state)
        forward = self.lowering.block(body, fixed + carries, carries)
        backward = self.lowering.block(params["reverse"], fixed + carries + state, state)
        self.steps.append(ir.While(carries[0], forward, carries, backward))

    def _cond(self, inputs: list[BufferView], outputs: list[BufferView], **branches: Graph) -> None:
        condition, *operands = inputs
        # An operand that a branch hands back, updated or not, starts out in the result's memory,
        # where either branch can update it in place.
        for branch in branches.values():
            slots = {x: i for i, x in enumerate(branch.inputs)}
            for node in branch.nodes:
                if node.primitive in UPDATES and node.inputs[0] in slots:
                    slots[node.outputs[0]] = slots[node.inputs[0]]
            for x, output in zip(branch.outputs, outputs):
                i = slots.get(x)
                if i is not None and operands[i] is inputs[1 + i] and output not in operands:
                    self.steps.append(Copy(operands[i], output))
                    operands[i] = output
        both = [
            self.lowering.block(branches[k], operands, outputs) for k in ("if_true", "if_false")
        ]
        self.steps.append(ir.Branch(condition, *both))

    def _call(self, inputs: list[BufferView], outputs: list[BufferView], graph: Graph) -> None:
        strides, functions = tuple(view.strides for view in inputs), self.lowering.functions
        if (graph, strides) not in functions:
            functions[graph, strides] = self.lowering.program(graph, strides)
        self.steps.append(ir.Subroutine(functions[graph, strides], inputs, outputs))


_CONTROL: dict[Primitive, Callable[..., None]] = {
    scan_p: _Block._scan,
    while_p: _Block._while_loop,
    rewind_p: _Block._rewind,
    cond_p: _Block._cond,
    call_p: _Block._call,
}


def _landing(
    job: LoopJob, position: Position, expressions: Expressions
) -> tuple[Sequence[Index], Any]:
    """Where in its target a job puts the element at `position`, and how."""
    if job.node is None or job.node.primitive is reshape_p:
        return position, "set"
    primitive, inputs, params = job.node.primitive, job.node.inputs, job.node.params
    if primitive in _COMBINES:
        kept = [i for axis, i in enumerate(position) if axis not in params["axes"]]
        return kept, _COMBINES[primitive]
    if primitive is concat_p:
        axis, start = params["axis"], Index(job.start)
        return [*position[:axis], start.plus([position[axis]], [1]), *position[axis + 1 :]], "set"
    if primitive is slice_update_p:
        triples = zip(params["start"], position, params["step"])
        return [Index(start).plus([i], [step]) for start, i, step in triples], params["combine"]
    count = inputs[2].ndim
    found = [Index.of(expressions.element(index, position[:count])) for index in inputs[2:]]
    return [*found, *position[count:]], params["combine"]


def _is_matrix(view: BufferView) -> bool:
    """Whether the last two axes are laid out as BLAS wants, by rows or by columns."""
    (rows, columns), (down, across) = view.shape[-2:], view.strides[-2:]
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)

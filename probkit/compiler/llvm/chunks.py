"""Cutting large kernels: into chunks for threads, and into turns between which Ctrl-C is seen.

A loop is cut by its size alone, and each chunk has sums of its own, which are merged in order. So
results do not depend on how many threads there are, or which takes which chunk.
"""

from __future__ import annotations

import math

import numpy as np

from probkit.compiler.llvm import machine
from probkit.compiler.llvm.kernels import CHUNK_MULTIPLE, chunk_length
from probkit.compiler.loops import ir
from probkit.compiler.loops.definitions import INSTRUCTIONS, definition
from probkit.compiler.loops.ir import (
    Buffer,
    BufferView,
    Copy,
    Expr,
    Index,
    LoopKernel,
    Step,
    counter,
    neutral,
)
from probkit.compiler.loops.nests import copy_kernel, is_ordered, operation_cost, work
from probkit.core.control.loops import while_p
from probkit.core.graph import Graph, subgraphs
from probkit.core.primitive import Node

_LEAST_WORK = 300_000  # Operations. Below this, waking a thread costs more than it saves.
_WORK_PER_CHUNK = 120_000
_WORK_TO_MERGE = 8  # For one element of a chunk's partial sums.
_MOST_CHUNKS = 32
_LONGEST_UNBROKEN = 1 << 30  # Operations: up to about half a second on one core.
_WORK_PER_TURN = 1 << 28
_TRIPS_OF_A_SERIES = 30  # Allowed for a loop inside a function, such as a continued fraction's.


def cut_kernels(steps: list[Step]) -> None:
    """Cut the kernels among `steps` that are large enough."""
    result: list[Step] = []
    for step in steps:
        for block in ir.blocks(step):
            cut_kernels(block)
        if isinstance(step, LoopKernel) and step.loops:
            result += [_in_turns(step) if part is step else part for part in _in_chunks(step)]
        else:
            result.append(step)
    steps[:] = result


def _longest_cost(operation: Expr | Node) -> int:
    """The operations that one element may take, with those inside its functions."""
    primitive = operation.primitive
    if primitive is None or primitive.expand is None or primitive in INSTRUCTIONS:
        return operation_cost(operation)
    args = operation.args if isinstance(operation, Expr) else operation.inputs
    graph = definition(primitive, [x.dtype for x in args], operation.params)
    return graph.remember("longest cost", lambda: _cost_of_definition(graph))


def _cost_of_definition(graph: Graph) -> int:
    total = 0
    for node in graph.nodes:
        inside = [*map(_cost_of_definition, subgraphs(node))]
        trips = _TRIPS_OF_A_SERIES if node.primitive is while_p else node.params.get("length", 1)
        total += trips * sum(inside) if inside else _longest_cost(node)
    return total


def _in_turns(kernel: LoopKernel) -> Step:
    """A long kernel as a loop of shorter runs, each over part of its longest loop."""
    total = kernel.trips * (sum(map(_longest_cost, kernel.expressions())) + len(kernel.stores))
    if total <= _LONGEST_UNBROKEN:
        return kernel
    lengths = [length for _, length in kernel.loops]
    level = 0 if is_ordered(kernel.stores) else lengths.index(max(lengths))
    multiple = CHUNK_MULTIPLE if level == len(lengths) - 1 else 1
    multiple *= kernel.chunks if level == kernel.chunked else 1
    length = -(-lengths[level] * _WORK_PER_TURN // (total * multiple)) * multiple
    kernel.turn = ir.Turn(counter(), level, length)
    return ir.Repeat(kernel.turn.counter, -(-lengths[level] // length), False, [kernel])


def _outermost_in_memory(kernel: LoopKernel) -> int:
    """The first loop, unless the last runs across rows, as it does where those are short.

    A chunk of such rows stays in the cache for all their columns, and shares no row's sum.
    """
    (first, columns), (last, rows) = kernel.loops[0], kernel.loops[-1]
    if rows < CHUNK_MULTIPLE * columns or is_ordered(kernel.stores):
        return 0
    indices = [x.index for x in kernel.expressions() if x.op == "load"]
    indices += [store.index for store in kernel.stores]
    span = lambda variable: max(abs(index.stride(variable) or 0) for index in indices)
    return len(kernel.loops) - 1 if span(last) >= span(first) else 0


def _in_chunks(kernel: LoopKernel) -> list[Step]:
    """A kernel that is worth sharing between threads, with the steps for its partial sums."""
    kernel.chunked, total = _outermost_in_memory(kernel), work(kernel)
    variable, length = kernel.loops[kernel.chunked]
    # A store collides across chunks if it ignores their loop, or goes where the data say.
    shared = [s for s in kernel.stores if not s.index.stride(variable)]
    if total < _LEAST_WORK or any(store.combine == "set" for store in shared):
        return [kernel]
    targets = {store.buffer: store.combine for store in shared}
    # One thread clears and merges every chunk's copy of those. With a thread for each of n chunks,
    # the time is total / n + n * merging, which is least at the square root of their ratio.
    merging = _WORK_TO_MERGE * max(1, sum(buffer.size for buffer in targets))
    affordable = math.isqrt(total // merging)
    kernel.chunks = max(1, min(_MOST_CHUNKS, total // _WORK_PER_CHUNK, affordable))
    kernel.chunks -= kernel.chunks % 2 if kernel.chunks > 1 else 0
    kernel.chunks = -(-length // chunk_length(kernel))
    if kernel.chunks == 1:
        return [kernel]
    kernel.chunk = counter()
    before: list[Step] = []
    after: list[Step] = []
    for buffer, combine in targets.items():
        line = machine.CACHE_LINE // buffer.dtype.itemsize
        padded = buffer.size if buffer.size == 1 else -(-buffer.size // line) * line
        partial, shape = Buffer((kernel.chunks, padded), buffer.dtype), (kernel.chunks, buffer.size)
        start = np.broadcast_to(neutral(combine, buffer.dtype), (partial.size,))
        before.append(
            Copy(BufferView.of_constant(start), BufferView(partial, (partial.size,), (1,)))
        )
        after.append(
            copy_kernel(
                BufferView(partial, shape, (padded, 1)), BufferView(buffer, shape, (0, 1)), combine
            )
        )
        for store in kernel.stores:
            if store.buffer is buffer:
                store.buffer = partial
                store.index = store.index.plus([Index.of(kernel.chunk)], [padded])
    return [*before, kernel, *after]

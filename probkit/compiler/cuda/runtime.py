"""Running a program on a GPU: kernels through CuPy's RawModule, and the rest from the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from probkit.compiler.cuda.launches import CudaSource, Launch
from probkit.compiler.cuda.phases import Spread, into_phases
from probkit.compiler.cuda.replays import KernelCall, Replays
from probkit.compiler.loops import definitions, ir
from probkit.compiler.loops.ir import Buffer, BufferView, Expr, LoopProgram, Step
from probkit.compiler.loops.planning import ALIGNMENT, largest_allocation, remove_copies
from probkit.core.devices import Array, array_module, is_device_array, move, selected, span
from probkit.core.dtypes import int64, uint8, uint64
from probkit.core.memory import out_of_memory
from probkit.core.ops.conversion import to_device_p
from probkit.core.primitive import Node
from probkit.core.tensor import wrap

Memory = Any  # A cupy.cuda.MemoryPointer, which keeps its allocation alive.
_MOST_QUEUED = 64  # Launches that are held back to go as one graph, while the GPU may be idle.
_LARGEST_PACKED = 1 << 16  # Bytes. Copying a host array this size costs less than its own upload.


def computes(node: Node) -> bool:
    """Whether an elementwise node can be part of a kernel."""
    return node.primitive is to_device_p or definitions.computes(node)


def plan(main: LoopProgram) -> None:
    """Make a lowered program ready for this back end."""
    for program in ir.programs(main):
        remove_copies(program)
        into_phases(program.steps)


def source(main: LoopProgram) -> str:
    """Self-contained CUDA C for a planned program."""
    return CudaSource(main).source


class GpuCode:
    """A planned program, compiled for one device."""

    def __init__(self, main: LoopProgram, device: str) -> None:
        self.main, self.device, self.cupy = main, device, array_module(device)
        self.rendering, self.replays = CudaSource(main), Replays(self.cupy)
        steps = [step for program in ir.programs(main) for step in ir.walk(program.steps)]
        read = {buffer for step in steps for buffer in ir.own_accesses(step)[0]}
        with selected(device):
            module = self.cupy.RawModule(code=self.rendering.source)
            self.kernels = {x: module.get_function(x.name) for x in self.rendering.kernels}
            constants = [buffer for buffer in read if buffer.kind == "constant"]
            self.constants = dict(zip(constants, self._uploads([b.data for b in constants])))

    def _uploads(self, arrays: Sequence[Array]) -> list[Memory]:
        """Each array's `_upload`. Small ones go together."""
        packed, places = bytearray(), {}
        for i, x in enumerate(arrays):
            if type(x) is np.ndarray and 0 < x.nbytes <= _LARGEST_PACKED and x.flags.c_contiguous:
                places[i] = len(packed)
                packed += x.tobytes() + bytes(-x.nbytes % ALIGNMENT)
        memory: Memory = packed and self.cupy.asarray(np.frombuffer(packed, uint8)).data
        return [
            memory + places[i] if i in places else self._upload(x) for i, x in enumerate(arrays)
        ]

    def _upload(self, array: Array) -> Memory:
        """Device memory in which the array has the strides that it has now."""
        if is_device_array(array):
            return array.data
        if not array.size or array.flags.c_contiguous:
            return move(array, self.device).data
        memory, first = span(array)
        return move(memory, self.device).data + array.itemsize * first

    def run(self, *arrays: Array) -> list[Array]:
        """The outputs, on the device, for inputs with the strides that the program was made for."""
        with selected(self.device):
            try:
                arena = self.cupy.empty(self.rendering.arena_bytes, uint8)
                outputs = [self.cupy.empty(view.shape, view.dtype) for view in self.main.outputs]
            except (MemoryError, ValueError, OverflowError):
                largest = largest_allocation(self.main.outputs, self.rendering.offsets)
                raise out_of_memory(*largest) from None
            given = self._uploads([*arrays, *outputs])
            _Run(self, arena.data, self.main, given).finish()
        return outputs


class _Run:
    """One program's turn. It waits for the device only to read a condition or the checks.

    Launches are queued, and their checks left unread, until the host touches the device's memory,
    which it does through `array`.
    """

    def __init__(
        self, executable: GpuCode, arena: Memory, program: LoopProgram, given: Sequence[Memory]
    ) -> None:
        self.executable, self.arena, self.program = executable, arena, program
        self.queued: list[KernelCall] = []
        self.given = {view.buffer: x for view, x in zip(program.inputs + program.outputs, given)}
        self.counters: dict[Expr, int] = {}
        self.unsettled: Launch | None = None  # The latest, if any has checks that are still unread.
        self.block = 0  # Whose private temporaries the host reads.

    def finish(self) -> None:
        self.steps(self.program.steps)
        self.settle()

    def settle(self) -> None:
        self.flush()
        launch, self.unsettled = self.unsettled, None
        if launch:
            self.raise_failure(launch)

    def flush(self) -> None:
        calls, self.queued = self.queued, []
        self.executable.replays.launch(calls)

    def memory(self, buffer: Buffer) -> Memory:
        if buffer.kind == "temporary":
            rendering = self.executable.rendering
            own = self.block * rendering.spacing.get(buffer, 0)
            return self.arena + (rendering.offsets[buffer] + own)
        return (self.executable.constants if buffer.kind == "constant" else self.given)[buffer]

    def start(self, view: BufferView) -> Memory:
        if not view.size:  # Its buffer may be a null pointer, which CuPy will not add to.
            return self.arena
        offset = view.start.offset + sum(
            self.counters[t] * stride for t, stride in view.start.terms
        )
        return self.memory(view.buffer) + offset * view.dtype.itemsize

    def array(self, view: BufferView) -> Array:
        self.settle()
        cupy = self.executable.cupy
        if not view.size:
            return cupy.empty(view.shape, view.dtype)
        strides = tuple(stride * view.dtype.itemsize for stride in view.strides)
        return cupy.ndarray(view.shape, view.dtype, self.start(view), strides)

    def holds(self, condition: BufferView) -> bool:
        return bool(self.array(condition).get())

    def steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if launch := self.executable.rendering.launches.get(step):
                if step is launch.steps[0]:
                    self.launch(launch)
            elif isinstance(step, ir.External):
                self.external(step)
            elif isinstance(step, ir.Repeat):
                for i in range(step.length)[:: -1 if step.reverse else 1]:
                    self.counters[step.counter] = i
                    self.steps(step.body)
            elif isinstance(step, ir.While):
                self.loop(step)
            elif isinstance(step, ir.Branch):
                self.steps(step.if_true if self.holds(step.condition) else step.if_false)
            elif isinstance(step, ir.Subroutine):
                self.settle()
                given = [self.start(view) for view in step.inputs + step.outputs]
                _Run(self.executable, self.arena, step.program, given).finish()

    def launch(self, launch: Launch) -> None:
        pointers = [self.memory(buffer) for buffer in launch.buffers]
        if launch.by_table:
            table = np.array([x.ptr for x in pointers], uint64)
            pointers = [move(table, self.executable.device).data]
        alone = launch.checks and isinstance(launch.steps[0], Spread)  # Its status has many rows.
        if alone and self.unsettled:
            self.settle()
        numbers = [*[self.counters[t] for t in launch.counters], self.unsettled is not None]
        kernel = self.executable.kernels[launch]
        self.queued.append(KernelCall(kernel, launch.blocks, [self.arena, *pointers], numbers))
        if launch.checks:
            self.unsettled = launch
        if alone:
            self.settle()
        elif len(self.queued) >= _MOST_QUEUED:
            self.flush()

    def raise_failure(self, launch: Launch) -> None:
        """A block that stopped at a check has left its memory as it was, so the host repeats it."""
        rendering = self.executable.rendering
        shape, start = (launch.blocks, rendering.status_width), self.arena + rendering.status_offset
        status = self.executable.cupy.ndarray(shape, int64, start, (8 * shape[1], 8)).get()
        failed = status[:, 0].nonzero()[0].tolist()
        if not failed:
            return
        if isinstance(step := launch.steps[0], Spread):  # The trip that a loop would reach first.
            failed.sort(key=lambda b: status[b, 1 + len(launch.counters)], reverse=step.reverse)
        self.block = failed[0]
        place, *values = status[self.block].tolist()
        check, counters = [*rendering.checks.items()][place - 1]
        self.counters.update(zip(counters, values))
        self.external(check)

    def external(self, step: ir.External) -> None:
        """CuPy does it: cuBLAS for a product, cuSOLVER for a factorisation."""
        inputs = [wrap(self.array(view)) for view in step.inputs]
        results = inputs
        if step.primitive is not to_device_p:  # Inside a program everything is on the device.
            results = step.primitive.run(inputs, step.params)
            results = results if step.primitive.multiple else [results]
        for view, result in zip(step.outputs, results):
            self.array(view)[...] = move(result._data, self.executable.device)

    def loop(self, step: ir.While) -> None:
        stack = []
        while self.holds(step.condition):
            if step.saved:
                stack.append([self.array(view).copy() for view in step.saved])
            self.steps(step.body)
        while stack:
            for view, saved in zip(step.saved, stack.pop()):
                self.array(view)[...] = saved
            self.steps(step.unwind)

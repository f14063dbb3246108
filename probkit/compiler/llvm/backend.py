"""From a lowered program to object code for the CPU."""

from __future__ import annotations

from probkit.compiler.llvm import machine, symbols
from probkit.compiler.llvm.chunks import cut_kernels
from probkit.compiler.llvm.runtime import Executable, HostStep, Strided
from probkit.compiler.llvm.steps import LlvmSource, Routines
from probkit.compiler.loops import definitions, ir
from probkit.compiler.loops.ir import BufferView, LoopProgram
from probkit.compiler.loops.planning import largest_allocation, remove_copies
from probkit.core.devices import span
from probkit.core.primitive import Node


def rendered(main: LoopProgram) -> LlvmSource:
    """A planned program's IR, and what running it needs."""

    def routines() -> Routines:
        from probkit.compiler.llvm.routines import ROUTINES  # Many programs need none.

        return ROUTINES

    return LlvmSource(main, routines)


def computes(node: Node) -> bool:
    """Whether kernels can compute an elementwise node."""
    libm = getattr(node.primitive, "libm", None)
    if libm and symbols.address(symbols.libm_function(libm, node.inputs[-1].dtype)) is None:
        return False
    return definitions.computes(node, machine.host().converts_float16)


def plan(main: LoopProgram) -> None:
    """Make a lowered program ready for this back end."""
    for program in ir.programs(main):
        cut_kernels(program.steps)
        remove_copies(program)


def source(main: LoopProgram) -> str:
    """The LLVM IR of a planned program."""
    return str(rendered(main).module)


def build(main: LoopProgram, keep: bool = True) -> Executable:
    """A planned program as object code, which the disk cache has a part in if `keep`."""
    rendering = rendered(main)
    arrays = lambda views: [*map(_array, views)]
    return Executable(
        machine.assemble(rendering.module, ["entry", "bare"], keep),
        rendering.threaded,
        [span(buffer.data) for buffer in rendering.constants],
        [
            HostStep(step.primitive, step.params, arrays(step.inputs), arrays(step.outputs))
            for step in rendering.externals
        ],
        [(view.shape, view.dtype) for view in main.outputs],
        rendering.arena_bytes,
        largest_allocation(main.outputs, rendering.offsets),
    )


def _array(view: BufferView) -> Strided:
    return Strided(view.shape, view.dtype, tuple(s * view.dtype.itemsize for s in view.strides))

"""One trace of a compiled function: running it, and looking inside it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from probkit.core import native
from probkit.core.control.call import call_staged
from probkit.core.devices import Array
from probkit.core.graph import Graph
from probkit.core.tensor import wrap
from probkit.core.tracing import Staged
from probkit.core.variable import Variable

if TYPE_CHECKING:
    from probkit.compiler.compiled import Compiled

_LARGEST_COMPILED = 30_000  # Nodes. LLVM would take minutes, so a larger graph is interpreted.


def _compiled(graph: Graph, state: Mapping[int, int] | None = None) -> Compiled:
    from probkit.compiler.compiled import Compiled  # Most of the compiler loads on first use.

    return Compiled(graph, state)


def compile_graph(graph: Graph) -> native.Runner:
    """A function from a graph's input arrays to its output arrays."""
    return graph.interpret if len(graph.nodes) > _LARGEST_COMPILED else _compiled(graph)


class Traced:
    """A function's graph for one signature. Printing it shows the graph as it was traced.

    `output_shapes` and `output_dtypes` are trees like the function's result.
    """

    def __init__(self, staged: Staged) -> None:
        self.staged = staged
        self._lock = threading.RLock()
        positions = {variable: i for i, variable in enumerate(staged.variables)}
        self._written = [positions[variable] for variable in staged.written]

    def __str__(self) -> str:
        return str(self.staged.graph)

    __repr__ = __str__

    @property
    def output_shapes(self) -> Any:
        return self.staged.structure.unflatten(x.shape for x in self.staged.results)

    @property
    def output_dtypes(self) -> Any:
        return self.staged.structure.unflatten(x.dtype for x in self.staged.results)

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The variables that the function reads or writes, in the order of their first use."""
        return tuple(self.staged.variables)

    def loops(self) -> str:
        """The fused loops that the CPU runs, as text."""
        from probkit.compiler.listing import listing

        return listing(self._native.program("llvm"))

    def source(self, target: str = "llvm") -> str:
        """The generated code: LLVM IR for "llvm", or CUDA C for "cuda", on any machine."""
        from probkit.compiler.compiled import back_end

        return back_end(target).source(self._native.program(target))

    @cached_property
    def _native(self) -> Compiled:
        graph, results = self.staged.graph, len(self.staged.results)
        first = len(graph.inputs) - len(self.staged.variables)
        if not self._written and native.enabled() and self._small:
            return native.runner(graph)  # type: ignore[return-value]
        return _compiled(graph, {results + i: first + j for i, j in enumerate(self._written)})

    @cached_property
    def _small(self) -> bool:
        return len(self.staged.graph.nodes) <= _LARGEST_COMPILED

    @cached_property
    def _runs_natively(self) -> bool:
        local = any(v._owner is not None for v in self.staged.variables)
        return native.enabled() and self._small and not local

    def run(self, arrays: list[Array]) -> Any:
        """Run outside any tape or trace. The arrays are read where they are, and never kept."""
        staged = self.staged
        if not self._runs_natively:
            return call_staged(staged, [wrap(array.copy()) for array in arrays])
        if self._written:
            with self._lock:
                outputs = self._run_in_place(arrays)
        else:
            outputs = self._native(*arrays, *[v._array for v in staged.variables])
        return staged.structure.unflatten(map(wrap, outputs))

    def _run_in_place(self, arrays: list[Array]) -> list[Array]:
        """A variable's array is overwritten if nothing else can see it, and copied first if not."""
        variables = self.staged.variables
        state = [v._array for v in variables]
        for i in self._written:
            flags = state[i].flags
            private = flags.owndata and flags.c_contiguous and getattr(flags, "writeable", True)
            del flags  # It refers to the array.
            if not private or sys.getrefcount(state[i]) > _UNSHARED:
                state[i] = state[i].copy("C")
        outputs = self._native(*arrays, *state)
        for i in self._written:
            variables[i]._array = state[i]
        return outputs


def _references_when_unshared() -> int:
    holder = [object()]
    state = [*holder]
    return sys.getrefcount(state[0])


_UNSHARED = _references_when_unshared()

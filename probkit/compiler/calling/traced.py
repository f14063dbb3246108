"""One trace of a compiled function: running it, and looking inside it."""

from __future__ import annotations

import dataclasses
import gc
import importlib
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from sys import getrefcount
from types import ModuleType
from typing import TYPE_CHECKING, Any

from probkit.compiler.calling.straight_line import Source
from probkit.core import native
from probkit.core.control.call import call_staged
from probkit.core.devices import Array, copy_of
from probkit.core.graph import Graph
from probkit.core.tensor import Tensor, wrap
from probkit.core.tracing import Staged
from probkit.core.tree import Structure
from probkit.core.variable import Variable

if TYPE_CHECKING:
    from probkit.compiler.calling.compiled import Compiled
    from probkit.compiler.llvm.runtime import LinkedCode

_LARGEST_COMPILED = 30_000  # Nodes. LLVM would take minutes, so a larger graph is interpreted.


def _compiled(graph: Graph, state: Mapping[int, int] | None = None, hot: bool = False) -> Compiled:
    # Most of the compiler loads on first use.
    from probkit.compiler.calling.compiled import Compiled

    return Compiled(graph, state, hot=hot)


def _cache() -> ModuleType:
    return importlib.import_module("probkit.compiler.cache")


def without_collecting(function: Callable[..., Any], *args: Any) -> Any:
    """Tracing and compiling make many objects and little garbage, so collecting only slows them."""
    was_on = gc.isenabled()
    try:  # Not a context manager, which Ctrl-C could leave half done.
        gc.disable()
        return function(*args)
    finally:
        if was_on:
            gc.enable()


def compile_graph(graph: Graph) -> native.Runner:
    """A function from a graph's input arrays to its output arrays."""
    return graph.interpret if len(graph.nodes) > _LARGEST_COMPILED else _compiled(graph)


def run_once(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """The results of a loop that was met outside `jit`."""
    from probkit.compiler.calling import once

    return once.run(graph, arrays, compile_graph)


class Traced:
    """A function's graph for one signature. Printing it shows the graph as it was traced."""

    def __init__(
        self,
        stage: Callable[[], Staged],
        key: Hashable | None = None,
        patient: bool = False,
        refers: bool = False,
    ) -> None:
        """With a `key`, `stage` is called only if the disk has no code for it. See `Jit`.

        If it `refers`, the tensors that it has captured are views of arrays that may change.
        """
        self._stage: Any = stage
        self._key, self._patient, self._refers = key, patient, refers
        self._lock = threading.RLock()
        self._runners: dict[native.Runner, Callable[..., Any]] = {}
        self._recalled: dict[Hashable, tuple[native.Runner, Structure] | None] = {}
        self._waited = 0

    @property
    def staged(self) -> Staged:
        if self._stage is not None:
            with self._lock:
                if self._stage is not None:
                    self._staged: Staged = self._stage()
                    self._stage = None
        return self._staged

    def __str__(self) -> str:
        return str(self.staged.graph)

    __repr__ = __str__

    @property
    def output_shapes(self) -> Any:
        """The shape of each result, in a tree like the function's."""
        return self.staged.structure.unflatten(x.shape for x in self.staged.results)

    @property
    def output_dtypes(self) -> Any:
        """The dtype of each result, in a tree like the function's."""
        return self.staged.structure.unflatten(x.dtype for x in self.staged.results)

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The variables that the function reads or writes, in the order of their first use."""
        return tuple(self.staged.variables)

    def loops(self) -> str:
        """The fused loops that the CPU runs, as text."""
        from probkit.compiler.loops.listing import listing

        return listing(self._native.program("llvm"))

    def source(self, target: str = "llvm") -> str:
        """The generated code: LLVM IR for "llvm", or CUDA C for "cuda", on any machine."""
        return self._native.source(target)

    @cached_property
    def _native(self) -> Compiled:
        graph, results = self.staged.graph, len(self.staged.results)
        first = len(graph.inputs) - len(self.staged.variables)
        if not self.staged.written and native.enabled() and self._small:
            return native.runner(graph)  # type: ignore[return-value]
        places = {variable: first + j for j, variable in enumerate(self.staged.variables)}
        state = {results + i: places[v] for i, v in enumerate(self.staged.written)}
        return _compiled(graph, state)

    @cached_property
    def _hot(self) -> Compiled:
        """As `_native`, but compiled as the body of a loop would be."""
        return _compiled(self.staged.graph, hot=True)

    @cached_property
    def _small(self) -> bool:
        return len(self.staged.graph.nodes) <= _LARGEST_COMPILED

    @cached_property
    def _runs_natively(self) -> bool:
        local = any(v._owner is not None for v in self.staged.variables)
        return native.enabled() and self._small and not local

    def bind(self, args: Sequence[Tensor]) -> Any:
        """Call it as an operation, of which a tape or a trace may keep the inputs."""
        return call_staged(_on_copies(self.staged) if self._refers else self.staged, args)

    def runner(self, arrays: Sequence[Array]) -> tuple[Callable[..., Any], bool]:
        """The function of arrays with these strides, outside any tape or trace.

        It reads its arrays where they are, and keeps none of them. The flag says whether it will
        serve later calls too.
        """
        key = self._key and (self._key, *[array.strides for array in arrays])
        with self._lock:
            if recalled := self._recall(key):
                run, structure = recalled
                surroundings: tuple[Any, ...] = structure, [], [], set()
            elif not self._runs_natively:
                return self._interpreted, True
            elif self._patient and self._waited < self._patience:
                self._waited += 1
                return self._stepwise, False
            else:
                staged = self.staged
                state = [_make_ready(variable, written=False) for variable in staged.variables]
                views = [x._data for x in staged.captured]
                run = self._code(self._native, key, [*arrays, *views, *state])
                surroundings = staged.structure, views, staged.variables, set(staged.written)
            if run not in self._runners:
                self._runners[run] = self._write_runner(run, len(arrays), *surroundings)
            return self._runners[run], True

    def linked(self, arrays: Sequence[Array], kinds: Any) -> LinkedCode | None:
        """Its code for another program's loops, if that is the CPU's, and uses no variable."""
        from probkit.compiler.llvm.runtime import CpuCode, LinkedCode

        key = self._key and (self._key, "linked", *[array.strides for array in arrays])
        with self._lock:
            if recalled := self._recall(key):
                code = recalled[0]
            elif not self._runs_natively or self.staged.variables:
                return None
            else:
                arrays = [*arrays, *[x._data for x in self.staged.captured]]
                code = self._code(self._hot, key, arrays)
        return LinkedCode(code, arrays, kinds) if isinstance(code, CpuCode) else None

    def _code(self, compiled: Compiled, key: Hashable, arrays: Sequence[Array]) -> native.Runner:
        """That for these strides, which `_recall` then finds by `key`, here or on disk."""
        run = without_collecting(compiled.for_strides_of, arrays)
        if key and (content := compiled.keys.get(run)):
            self._recalled[key] = run, self.staged.structure
            _cache().store(("function", key), (content, self.staged.structure))
        return run

    def _recall(self, key: Hashable) -> tuple[native.Runner, Structure] | None:
        """The disk maps the caller's key to the graph's, and that to code for this processor."""
        if key and key not in self._recalled:
            self._recalled[key] = None
            if native.enabled() and (found := _cache().load(("function", key))):
                from probkit.compiler.calling.loading import load

                if run := load(found[0], lambda: None):
                    self._recalled[key] = run, found[1]
        return self._recalled.get(key)

    @cached_property
    def _patience(self) -> int:
        from probkit.compiler.calling.patience import calls_before_compiling

        return calls_before_compiling(self._pruned)

    @cached_property
    def _pruned(self) -> Graph:
        return self.staged.graph.pruned()

    @cached_property
    def _interpreted(self) -> Callable[..., Any]:
        staged = self.staged
        return lambda *arrays: call_staged(_on_copies(staged), [wrap(copy_of(x)) for x in arrays])

    def _stepwise(self, *arrays: Array) -> Any:
        outputs = self._pruned.interpret(*arrays, *[x._data for x in self.staged.surroundings()])
        return self.staged.finish([wrap(copy_of(x)) for x in outputs])  # Some may be views.

    def _write_runner(
        self,
        run: native.Runner,
        count: int,
        structure: Structure,
        views: Sequence[Array],
        variables: Sequence[Variable],
        written: set[Variable],
    ) -> Callable[..., Any]:
        """Around `run`: fetch the variables' arrays, and make a tree of tensors of the results."""
        source = Source()
        known, arrays = source.known, source.locals(count)
        state, body = source.locals(len(variables)), []
        for array, variable in zip(state, variables):
            own, writes = known(variable), variable in written
            shared = f" or {known(getrefcount)}({array}) > {_UNSHARED}" * writes
            mend = f"del {array}; {array} = {known(_make_ready)}({own}, {writes})"
            body += [f"{array} = {own}._array", f"if not {own}._tidy{shared}: {mend}"]
        results = source.locals(structure.num_leaves)
        inputs = [*arrays, *map(known, views), *state]
        call = known(run.__call__)  # type: ignore[operator]  # Quicker than calling the object.
        body.append(f"[{', '.join(results)}] = {call}({', '.join(inputs)})")
        tensors = (f"{known(wrap)}({result})" for result in results)
        if written:  # The next call must not find these arrays still held.
            body.append(f"del {', '.join(state)}")
            body = [f"with {known(self._lock)}:", *[f" {line}" for line in body]]
        source.lines += [*body, f"return {source.tree(structure, tensors)}"]
        return source.function("run", arrays)


def _on_copies(staged: Staged) -> Staged:
    captured = [wrap(x._data.copy("K")) for x in staged.captured]
    return dataclasses.replace(staged, captured=captured) if captured else staged


def _make_ready(variable: Variable, written: bool) -> Array:
    """A variable's array, in C order. One that will be overwritten is the variable's alone."""
    array = variable._array
    shared = written and (getrefcount(array) > _UNSHARED or array.base is not None)
    if shared or not array.flags.c_contiguous:
        array = variable._array = copy_of(array)
    variable._tidy = variable._array is array and array.base is None  # Unless just assigned.
    return array


def _references_when_unshared() -> int:
    holder = [object()]
    array = holder[0]
    return getrefcount(array)


_UNSHARED = _references_when_unshared()

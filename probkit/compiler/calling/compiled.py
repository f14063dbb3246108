"""A graph as something that runs, on its device and for the strides of its arrays."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from probkit.compiler.calling import loading
from probkit.compiler.calling.split import Split
from probkit.compiler.loops.ir import LoopProgram, contiguous_strides
from probkit.core import native
from probkit.core.devices import CPU, Array, copy_of
from probkit.core.dtypes import Shape
from probkit.core.graph import Graph

_MOST_LAYOUTS = 4  # After this many, arrays with yet other strides are copied instead.


def _stages() -> Any:
    return importlib.import_module("probkit.compiler.calling.stages")  # Only on a miss.


class Compiled:
    """A graph's native code, made for the strides of the arrays that it meets: none is copied.

    `state` maps outputs to contiguous inputs that are overwritten with them, in place of being
    returned. A call that raises leaves those as they were.
    """

    def __init__(
        self,
        graph: Graph,
        state: Mapping[int, int] | None = None,
        device: str | None = None,
        hot: bool = False,
    ) -> None:
        """With a `device`, the graph is already simplified, and all of it is to run there."""
        # A copy, since the graph may keep this, and a cycle would keep their constants alive.
        self._graph = Graph(graph.inputs, graph.nodes, graph.outputs)
        self._state, self._device, self._hot = state or {}, device, hot
        self.keys: dict[native.Runner, Hashable] = {}  # Where on disk each runner's code would be.
        self._by_strides: dict[Any, Callable[..., list[Array]]] = {}
        self._by_layout: dict[Any, Callable[..., list[Array]]] = {}
        self._copying: Callable[..., list[Array]] | None = None
        self._lock = threading.RLock()

    @cached_property
    def simplified(self) -> Graph:
        return _stages().simplified(self._graph) if self._device is None else self._graph

    def program(self, target: str, layout: Sequence[Shape] | None = None) -> LoopProgram:
        """The planned program for a back end, by default for contiguous inputs."""
        program = _stages().lower(self.simplified, target, layout, self._state)
        program.hot = self._hot
        return program

    def source(self, target: str) -> str:
        """The text that a back end makes of it."""
        return _stages().back_end(target).source(self.program(target))

    def __call__(self, *arrays: Array) -> list[Array]:
        return self.for_strides_of(arrays)(*arrays)

    def for_strides_of(self, arrays: Sequence[Array]) -> Callable[..., list[Array]]:
        """A function from inputs with these strides to the outputs."""
        key = tuple([array.strides for array in arrays])
        run = self._by_strides.get(key)
        if run is None:
            with self._lock:
                run = self._specialize(arrays)
                if len(self._by_strides) < 16 * _MOST_LAYOUTS:
                    self._by_strides[key] = run
        return run

    def _specialize(self, arrays: Sequence[Array]) -> Callable[..., list[Array]]:
        if self._split is not None:
            return self._split
        layout = tuple(_canonical(a.shape, [s // a.itemsize for s in a.strides]) for a in arrays)
        dense = tuple(_canonical(a.shape, contiguous_strides(a.shape)) for a in arrays)
        ragged = any(s % a.itemsize for a in arrays for n, s in zip(a.shape, a.strides) if n > 1)
        if ragged or (layout not in self._by_layout and len(self._by_layout) >= _MOST_LAYOUTS):
            if self._copying is None:
                self._copying = partial(_on_copies, self._executable(dense))
            return self._copying
        return self._executable(layout)

    def _executable(self, layout: tuple[Shape, ...]) -> Callable[..., list[Array]]:
        if layout not in self._by_layout:
            self._by_layout[layout] = self._load(layout)
        return self._by_layout[layout]

    def _load(self, layout: tuple[Shape, ...]) -> native.Runner:
        if self._device not in (None, CPU):
            program = self.program("cuda", layout)
            return _stages().back_end("cuda").GpuCode(program, self._device).run
        run = None
        if native.enabled():
            content = loading.content_of(self._graph)
            key = content and (content, layout, self._hot, *sorted(self._state.items()))
            build = lambda: _stages().back_end("llvm").build(self.program("llvm", layout))
            run = loading.load(key, build)
        if run is None:
            return partial(_interpret, self._graph, self._state)
        self.keys[run] = key
        return run

    @cached_property
    def _split(self) -> Split | None:
        """The two parts of a graph that uses a GPU. None for one that does not, or for a part."""
        found = self._graph.gpus if self._device is None else None
        if not found:
            return None
        if len(found) > 1:
            raise ValueError(
                f"a compiled function can use one GPU, not {' and '.join(sorted(found))}; "
                "compile a function for each, and move tensors between them outside"
            )
        (device,) = found
        part = lambda graph, state, on_gpu: Compiled(graph, state, device if on_gpu else CPU)
        return Split(self.simplified, self._state, [x.device for x in self._graph.outputs], part)


def _interpret(graph: Graph, state: Mapping[int, int], *arrays: Array) -> list[Array]:
    """What native code would have done."""
    outputs = [*map(copy_of, graph.interpret(*arrays))]
    for i, j in state.items():
        arrays[j][...] = outputs[i]
    return [array for i, array in enumerate(outputs) if i not in state]


def _on_copies(run: Callable[..., list[Array]], *arrays: Array) -> list[Array]:
    return run(*[x if x.flags.c_contiguous else copy_of(x) for x in arrays])


def _canonical(shape: Shape, strides: Sequence[int]) -> Shape:
    """Strides that are never used are arbitrary, so they take their contiguous values."""
    dense = contiguous_strides(shape)
    return (
        dense if 0 in shape else tuple(s if n > 1 else d for n, s, d in zip(shape, strides, dense))
    )

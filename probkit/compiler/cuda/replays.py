"""Launching kernels that follow each other as one CUDA graph, when they come round again.

A graph is found by its kernels and by every argument of theirs, and holds nothing else. So its
replay is the very launches that were asked for, whatever has become of the memory in between.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from probkit.compiler.cuda.phases import BLOCK

_SHORTEST = 2  # Launches. A graph of one would save nothing.
# Making a graph costs many launches, so a program whose addresses keep moving must give up.
_MOST_GRAPHS = 128
_MOST_SEEN = 1024  # Runs that have come once. Those of a long loop need not all be remembered.


class KernelCall(NamedTuple):
    """One launch. Its `memory` stays allocated for as long as this is kept."""

    kernel: Any
    blocks: int
    memory: list[Any]
    numbers: list[int]

    def launch(self) -> None:
        # A raw kernel checks nothing, so each argument is given at exactly its width.
        self.kernel((self.blocks,), (BLOCK,), (*self.memory, *map(np.int64, self.numbers)))

    def key(self) -> Hashable:
        return id(self.kernel), self.blocks, *[x.ptr for x in self.memory], *self.numbers


class Replays:
    """The graphs of one program, which keeps their kernels alive."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._graphs: dict[Hashable, Any] = {}
        self._seen: set[Hashable] = set()

    def launch(self, calls: Sequence[KernelCall]) -> None:
        """Make the calls, in order, on the current stream."""
        graph = self._graph(calls) if len(calls) >= _SHORTEST else None
        if graph is not None:
            graph.launch()
            return
        for call in calls:
            call.launch()

    def _graph(self, calls: Sequence[KernelCall]) -> Any:
        """None the first time, which also has the driver load the kernels outside any capture."""
        key = tuple([call.key() for call in calls])
        if key not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
            if key in self._seen:
                self._graphs[key] = self._captured(calls)
            elif len(self._seen) >= _MOST_SEEN:
                self._seen.clear()
            self._seen.add(key)
        return self._graphs.get(key)

    def _captured(self, calls: Sequence[KernelCall]) -> Any:
        # The default stream cannot be captured, and a blocking one would hinder other threads' use
        # of it. Nothing runs on this stream, so it need not be ordered with any other.
        with self._cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                for call in calls:
                    call.launch()
            finally:
                graph = stream.end_capture()
        return graph

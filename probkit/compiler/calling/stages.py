"""The stages from a graph to a planned program. Code that is found on disk needs none of them."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from probkit.compiler.loops.ir import LoopProgram, contiguous_strides
from probkit.compiler.loops.lower import Lowering
from probkit.compiler.passes.simplify import simplify
from probkit.core.devices import gpu_among, selected
from probkit.core.dtypes import Shape
from probkit.core.graph import Graph

_BACK_ENDS = {"llvm": "llvm.backend", "cuda": "cuda.runtime"}


def back_end(name: str) -> Any:
    """The module for "llvm" or "cuda", with its `computes`, `plan` and `source`."""
    if name not in _BACK_ENDS:
        raise ValueError(f'the targets are "llvm" and "cuda", not {name!r}')
    return importlib.import_module(f"probkit.compiler.{_BACK_ENDS[name]}")


def simplified(graph: Graph) -> Graph:
    with selected(gpu_among(graph.gpus)):  # Both this and lowering look at constants.
        return simplify(graph)


def lower(
    graph: Graph,
    target: str,
    layout: Sequence[Shape] | None = None,
    state: Mapping[int, int] | None = None,
) -> LoopProgram:
    """A simplified graph's planned program for a back end, by default for contiguous inputs."""
    layout = layout or [contiguous_strides(x.shape) for x in graph.inputs]
    with selected(gpu_among(graph.gpus)):
        program = Lowering(back_end(target).computes).program(graph, layout, state)
        back_end(target).plan(program)
    return program

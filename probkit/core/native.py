"""How the engine asks for a graph to be run as fast as possible, without knowing the compiler."""

import os
from collections.abc import Callable

from probkit.core.devices import Array
from probkit.core.graph import Graph

Runner = Callable[..., list[Array]]
_compile: Callable[[Graph], Runner] | None = None


def install(compile_graph: Callable[[Graph], Runner]) -> None:
    """Name the function that turns a graph into native code."""
    global _compile
    _compile = compile_graph


def enabled() -> bool:
    """Whether graphs are compiled. `PROBKIT_JIT=0` sends them all to the interpreter."""
    return _compile is not None and os.environ.get("PROBKIT_JIT") != "0"


def runner(graph: Graph) -> Runner:
    """A function from input arrays to output arrays, compiled at most once for a graph."""
    compile_graph = _compile
    if compile_graph is None or not enabled():
        return graph.interpret
    return graph.remember("runner", lambda: compile_graph(graph))

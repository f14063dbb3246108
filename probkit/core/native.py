"""How the engine asks for a graph to be run as fast as possible, without knowing the compiler."""

import os
import warnings
from collections.abc import Callable, Sequence

from probkit.core.context import user_frame
from probkit.core.devices import Array
from probkit.core.graph import Graph

Runner = Callable[..., list[Array]]
Once = Callable[[Graph, Sequence[Array]], list[Array]]
_compile: Callable[[Graph], Runner] | None = None
_once: Once | None = None


def install(compile_graph: Callable[[Graph], Runner], once: Once) -> None:
    """Name the functions that turn a graph into native code, and that run one just once."""
    global _compile, _once
    _compile, _once = compile_graph, once


def disable(reason: str) -> None:
    """Send every graph to the interpreter from now on, and say why, once."""
    global _compile
    working, _compile = _compile is not None, None
    if working:
        warnings.warn(
            f"native code does not work here ({reason}), so probkit will use its interpreter, "
            "which gives the same answers more slowly. `python -m probkit` shows more; "
            "PROBKIT_JIT=0 chooses the interpreter with no warning",
            RuntimeWarning,
            stacklevel=user_frame()[1],
        )


def enabled() -> bool:
    """Whether graphs are compiled. `PROBKIT_JIT=0` sends them all to the interpreter."""
    return _compile is not None and os.environ.get("PROBKIT_JIT") != "0"


def runner(graph: Graph) -> Runner:
    """A function from input arrays to output arrays, compiled at most once for a graph."""
    compile_graph = _compile
    if compile_graph is None or not enabled():
        return graph.interpret
    return graph.remember("runner", lambda: compile_graph(graph))


def run_once(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """The results of a graph that is not kept."""
    return _once(graph, arrays) if _once and enabled() else graph.interpret(*arrays)

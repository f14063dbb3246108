"""Running a loop that was met outside `jit`, on code that serves its other values and lengths."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from probkit.core.devices import Array
from probkit.core.graph import Graph
from probkit.core.native import Runner
from probkit.core.structure.lifting import lifted
from probkit.core.structure.padding import series_lengths
from probkit.core.structure.stretching import pad, stretched


def run(
    graph: Graph, arrays: Sequence[Array], compile_graph: Callable[[Graph], Runner]
) -> list[Array]:
    """The results of a graph that will not run again, so that compiling it is most of its cost."""
    graph, arrays = _opened(graph, arrays)
    to = series_lengths(Graph(graph.inputs, graph.nodes, ()), {*graph.inputs})
    if to is None:
        return compile_graph(graph)(*arrays)
    padded = [pad(array, to.shape(x)) for array, x in zip(arrays, graph.inputs)]
    longer, arrays = _opened(stretched(graph, to), padded)
    results = zip(compile_graph(longer)(*arrays), graph.outputs)
    return [array[*map(slice, y.shape), ...] for array, y in results]


def _opened(graph: Graph, arrays: Sequence[Array]) -> tuple[Graph, list[Array]]:
    graph, constants = lifted(graph, literals=True)
    return graph, [*arrays, *[x._data for x in constants]]

"""A model's program on some of its rows, for blocks and minibatches."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from probkit.core.control.custom import attach_p
from probkit.core.control.loops import while_p
from probkit.core.control.scans import scan_p
from probkit.core.graph import Graph
from probkit.core.primitive import Node
from probkit.core.structure.makers import inlined
from probkit.core.structure.replay import Replay
from probkit.core.structure.slicing import Along, Slicer, Wanted, is_uniform
from probkit.core.tensor import Tensor
from probkit.core.variable import Variable
from probkit.infer.graph.programs import ModelProgram

_LARGEST_SHARED = 2**17  # Entries of an array that each block reads whole: a matrix of 362 by 362.
_LOOP_WORK = 2**17  # Entries. A small ODE's solution takes about as long.
_SLIGHT_WORK = 2**17  # Entries, which take about as long as Python's share of a Newton step.


class RowCut:
    """A program whose first result runs over rows, evaluated at some of them.

    `sources` are the values of which it needs only those rows. It is `local` if they are all
    among the program's arrays, and no row needs the rest of one. It `is_separable` if, besides,
    its other results need none of those, nor any other large array.
    """

    def __init__(self, program: ModelProgram) -> None:
        self._program, graph = program, inlined(program.graph)
        self.rows = len(graph.outputs[0])
        self._slicer, self._rows = Slicer(graph), Along("rows", self.rows)
        rules = {y for y, node in self._slicer.nodes.items() if node.primitive is attach_p}
        reach = self._slicer.reach([(graph.outputs[0], self._rows)], rules)
        self.sources = [k for k in reach.leaves if not is_uniform(*k)] + list(reach.blocked)
        arrays = set(graph.inputs[1:]) - self._slicer.upstream(reach.whole)
        self.local = all(x in arrays and along.inner == 1 for x, along in self.sources)
        whole = self._slicer.upstream([*reach.whole, *graph.outputs[1:]])
        self._by_row, self._whole = reach.reached, whole
        shared = whole & {*graph.inputs[1:]}
        self.is_separable = self.local and shared.isdisjoint(x for x, _ in self.sources)
        self.is_separable &= all(x.size <= _LARGEST_SHARED for x in shared)

    def suits(self, blocks: float) -> bool:
        """Whether so many blocks repeat little of the work that does not go by row."""
        if blocks <= 1:
            return True
        nodes = [n for n in self._slicer.graph.nodes if not self._whole.isdisjoint(n.outputs)]
        repeated = (math.ceil(blocks) - 1) * sum(map(_work, Graph((), nodes, ()).walk()))
        return repeated <= max(sum(x.size for x, _ in self._by_row), _SLIGHT_WORK)

    def whole(self, source: Wanted) -> Tensor:
        """The array behind a source of a local cut."""
        return dict(zip(self._slicer.graph.inputs[1:], self._program.arrays))[source[0]]

    def variable(self, source: Wanted) -> Variable | None:
        """The Variable that holds that array, if one does."""
        return dict(zip(self._slicer.graph.inputs[1:], self._program.variables)).get(source[0])

    def __call__(
        self,
        x: Tensor,
        count: int,
        take: Callable[[Wanted, Replay], Tensor],
        values: Mapping[Variable, Tensor] | None = None,
    ) -> Sequence[Tensor]:
        """The program's results at `x`, for the `count` rows that `take` picks from each source.

        Some of its Variables may be given other `values`.
        """
        graph, arrays = self._slicer.graph, self._program.arrays
        for i, variable in enumerate(self._program.variables):
            arrays[i] = (values or {}).get(variable, arrays[i])
        known: Any = {(y, None): v for y, v in zip(graph.inputs, [x, *arrays])}
        replay = Replay(self._slicer, known, {"rows": count})
        known |= {source: take(source, replay) for source in self.sources}
        return [replay(graph.outputs[0], self._rows), *map(replay, graph.outputs[1:])]


def _work(node: Node) -> int:
    return _LOOP_WORK if node.primitive in (scan_p, while_p) else sum(x.size for x in node.outputs)

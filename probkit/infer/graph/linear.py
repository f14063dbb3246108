"""The linear predictors through which unknowns reach a likelihood's rows, found in its graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from probkit.core import ops
from probkit.core.context import searching
from probkit.core.derivatives import Linearization, grad
from probkit.core.linalg.tall import Columns, combine_p
from probkit.core.ops.arithmetic import identity
from probkit.core.ops.lookup import gather_p
from probkit.core.ops.products import matmul_p, matvec_p
from probkit.core.ops.shaping import concat_p
from probkit.core.primitive import Kind, Node
from probkit.core.structure.makers import inlined
from probkit.core.structure.replay import Replay
from probkit.core.structure.slicing import Along, Slicer
from probkit.core.tensor import Tensor, peek
from probkit.infer.graph.programs import ModelProgram


class LinearPredictor(NamedTuple):
    """A number for each row: `X @ mixes @ x[places]`, or with no X `x[places]` itself.

    X is given as its `columns`, and no `mixes` is the identity. A place of -1 is a constant.
    """

    places: np.ndarray
    columns: Columns | None = None
    mixes: np.ndarray | None = None

    def mixed(self, sums: np.ndarray) -> np.ndarray:
        """From sums with a row for each column, those with a row for each place."""
        return sums if self.mixes is None else self.mixes.T @ sums


class LinearPredictors:
    """Those of a program whose first result runs over independent rows, each column apart.

    `direct` marks the coordinates that reach the rows in any other way, and `elsewhere` those that
    reach the program's other results.
    """

    def __init__(self, program: ModelProgram) -> None:
        self._program, self._slicer = program, Slicer(inlined(program.graph))
        graph, slicer = self._slicer.graph, self._slicer
        self._x, rows = graph.inputs[0], graph.outputs[0]
        self._moving = slicer.downstream([self._x])
        self._data = self._replay(None)
        with searching():
            self._places = {self._x: ops.arange(len(self._x))}
            found: dict[Tensor, list[LinearPredictor]] = {}
            for node in graph.nodes:
                self._follow(node)
                if node.outputs and (columns := self._columns(node, len(rows))):
                    found[node.outputs[0]] = columns
        along = Along("rows", len(rows))
        reach = slicer.reach([(rows, along)], found)
        others = [*reach.whole, *[x for x, _ in reach.blocked]]
        others += [x for x, way in reach.leaves if x not in found or way != along]
        self._values = [x for x, way in reach.leaves if x in found and way == along]
        self.columns = [column for x in self._values for column in found[x]]
        self.direct, self.elsewhere = self._feeding(others), self._feeding(graph.outputs[1:])

    def _replay(self, x: Tensor | None) -> Replay:
        inputs = zip(self._slicer.graph.inputs, [x, *self._program.arrays])
        return Replay(self._slicer, {(y, None): v for y, v in inputs if v is not None})

    def _follow(self, node: Node) -> None:
        """Note which coordinates a node's result is, if it only moves them about."""
        primitive, inputs, outputs, params = node
        if primitive.kind is not Kind.VIEW and primitive not in (identity, gather_p, concat_p):
            return
        moved = inputs if primitive is concat_p else inputs[:1]
        varying = [x for x in inputs if x in self._moving]
        if varying and all(x in self._places and x in {*moved} for x in varying):
            places = [
                self._places[x] if x in self._moving else ops.full(x.shape, -1) for x in moved
            ]
            indices = map(self._data, inputs[len(moved) :])
            self._places[outputs[0]] = primitive(*places, *indices, **params)

    def _columns(self, node: Node, length: int) -> list[LinearPredictor]:
        y = node.outputs[0]
        if y.shape[:1] != (length,):
            return []
        if node.primitive is gather_p and y in self._places:
            return [*map(LinearPredictor, peek(self._places[y]).reshape(length, -1).T)]
        if node.primitive is combine_p and y.ndim == 1:
            beta, *data = node.inputs
            if beta in self._places and self._moving.isdisjoint(data):
                mixes, *columns = (peek(self._data(x)) for x in data)
                return [LinearPredictor(peek(self._places[beta]), columns, mixes)]
        if node.primitive in (matvec_p, matmul_p):
            matrix, factor = node.inputs
            if (
                matrix not in self._moving
                and factor in self._places
                and factor.ndim <= matrix.ndim == 2
            ):
                places = peek(self._places[factor]).reshape(len(factor), -1)
                transposed = peek(self._data(matrix)).T
                return [LinearPredictor(own, transposed) for own in places.T]
        return []

    def _feeding(self, values: Iterable[Tensor]) -> np.ndarray:
        """Which coordinates some values are made from."""
        used, values = np.zeros(len(self._x) + 1, bool), {*values}
        upstream = self._slicer.upstream(values, self._places.__contains__)
        for x in upstream & self._places.keys():
            used[peek(self._places[x])] = True
        return used[:-1]

    def weights(self, x: Tensor) -> list[Tensor]:
        """Minus each row's second derivative in each pair of columns (a, b) with b <= a."""
        plain = self._replay(x)
        values = [plain(y) for y in self._values]
        columns = [column for y in values for column in ops.unstack(y.reshape(len(y), -1), axis=1)]

        def loss(columns: list[Tensor]) -> Tensor:
            replay, rest = self._replay(x), iter(columns)
            for y in self._values:
                own = [next(rest) for _ in range(y.size // len(y))]
                replay.known[y, None] = ops.stack(own, axis=1).reshape(y.shape)
            return -ops.sum(replay(self._slicer.graph.outputs[0]))

        slopes, found = Linearization(grad(loss), columns), []
        for a in range(len(columns)):
            unit = [ops.full_like(column, a == b) for b, column in enumerate(columns)]
            found += slopes.push(unit)[: a + 1]
        return found

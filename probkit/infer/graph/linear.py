"""The linear predictors through which unknowns reach a likelihood's rows, found in its graph."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from probkit.core import ops
from probkit.core.context import searching
from probkit.core.derivatives import Linearization, grad
from probkit.core.dtypes import float64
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

_FEWEST_PLACES = 3  # For fewer coefficients, products with the Hessian cost less than weights do.


class LinearTerm(NamedTuple):
    """A number for each row: `X @ mixes @ x[places]`, or with no X `x[places]` itself.

    X is given as its `columns`, and no `mixes` is the identity. A place of -1 is a constant.
    """

    places: np.ndarray
    columns: Columns | None = None
    mixes: np.ndarray | None = None
    is_odd: bool = False  # Then it is some other function of `x[places]`, which are `direct`.

    def mixed(self, sums: np.ndarray) -> np.ndarray:
        """From sums with a row for each column, those with a row for each place."""
        return sums if self.mixes is None else self.mixes.T @ sums


Predictor = list[LinearTerm]  # Their sum.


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
        self._data, self._rows = self._replay(None), len(rows)
        self._found: dict[Tensor, list[Predictor]] = {}
        self._few: dict[Tensor, set[int]] = {}  # The coordinates behind values that have few.
        with searching():
            self._places = {self._x: ops.arange(len(self._x))}
            for node in graph.nodes:
                self._follow(node)
                self._count(node)
                if node.outputs and (own := self._predictors(node)):
                    self._found[node.outputs[0]] = own
        width = lambda own: sum(len(term.places) for term in own[0] if not term.is_odd)
        found = {y: own for y, own in self._found.items() if width(own) >= _FEWEST_PLACES}
        along = Along("rows", len(rows))
        reach = slicer.reach([(rows, along)], found)
        others = [*reach.whole, *[x for x, _ in reach.blocked]]
        others += [x for x, way in reach.leaves if x not in found or way != along]
        self._values = [x for x, way in reach.leaves if x in found and way == along]
        sums = [predictor for x in self._values for predictor in found[x]]
        self.sums = [[term for term in terms if not term.is_odd] for terms in sums]
        self.direct, self.elsewhere = self._feeding(others), self._feeding(graph.outputs[1:])
        for term in (term for terms in sums for term in terms if term.is_odd):
            self.direct[term.places] = True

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

    def _count(self, node: Node) -> None:
        """Note the coordinates behind a node's results, if they are too few for a predictor."""
        behind = [self._few.get(x) for x in node.inputs if x in self._moving]
        for y in node.outputs:
            if y in self._places and y.size < _FEWEST_PLACES:
                self._few[y] = {*peek(self._places[y]).flat} - {-1}
            elif None not in behind and len(union := set().union(*behind)) < _FEWEST_PLACES:  # type: ignore[arg-type]
                self._few[y] = union

    def _predictors(self, node: Node) -> list[Predictor]:
        """One for each column of a node's result, or none."""
        primitive, inputs, (y, *_), _ = node
        if y.shape[:1] != (self._rows,):
            return []
        if primitive is gather_p and y in self._places:
            return [[LinearTerm(own)] for own in peek(self._places[y]).reshape(len(y), -1).T]
        if primitive in (matvec_p, matmul_p):
            matrix, factor = inputs
            if matrix in self._moving or factor not in self._places:
                return []
            if not factor.ndim <= matrix.ndim == 2:
                return []
            places, columns = peek(self._places[factor]), peek(self._data(matrix)).T
            return [[LinearTerm(own, columns)] for own in places.reshape(len(factor), -1).T]
        terms = self._terms(node) if y.ndim == 1 and y.dtype == float64 else None
        return [terms] if terms else []

    def _terms(self, node: Node) -> Predictor | None:
        """Those of a vector that is columns times coefficients, or a sum of such things."""
        if node.primitive in (ops.add, ops.subtract):
            a = self._summand(node.inputs[0])
            b = (self._summand if node.primitive is ops.add else self._odd)(node.inputs[1])
            return None if a is None or b is None else _joined(a + b)
        if node.primitive not in (ops.multiply, combine_p):
            return None
        beta, *data = sorted(node.inputs, key=lambda x: x not in self._moving)
        if beta not in self._places or not self._moving.isdisjoint(data):
            return None
        places, arrays = peek(self._places[beta]).ravel(), [peek(self._data(x)) for x in data]
        if node.primitive is combine_p:
            return [LinearTerm(places, arrays[1:], arrays[0])] if beta is node.inputs[0] else None
        return [LinearTerm(places, arrays)] if beta.size == 1 < arrays[0].size else None

    def _summand(self, x: Tensor) -> Predictor | None:
        if x in self._places and x.size == 1:
            return [LinearTerm(peek(self._places[x]).ravel(), [np.broadcast_to(1.0, self._rows)])]
        return self._found[x][0] if x in self._found else self._odd(x)

    def _odd(self, x: Tensor) -> Predictor | None:
        """Any term of a sum, unless it may hold a predictor of its own."""
        if x not in self._moving:  # An offset changes no derivative.
            return []
        return [LinearTerm(np.array([*self._few[x]], int), is_odd=True)] if x in self._few else None

    def _feeding(self, values: Iterable[Tensor]) -> np.ndarray:
        """Which coordinates some values are made from."""
        used, values = np.zeros(len(self._x) + 1, bool), {*values}
        upstream = self._slicer.upstream(values, self._places.__contains__)
        for x in upstream & self._places.keys():
            used[peek(self._places[x])] = True
        return used[:-1]

    def weights(self, x: Tensor) -> list[Tensor]:
        """Minus each row's second derivative in each pair of `sums` (a, b) with b <= a."""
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


def _joined(terms: Predictor) -> Predictor:
    """The same sum, with its plain products as one, and its odd terms too."""
    if odd := [term.places for term in terms if term.is_odd]:
        rest = _joined([term for term in terms if not term.is_odd])
        return [*rest, LinearTerm(np.unique(np.concatenate(odd)), is_odd=True)]
    is_plain = lambda term: term.columns is not None and term.mixes is None
    if len(plain := [*filter(is_plain, terms)]) < 2:
        return terms
    columns = [column for term in plain for column in term.columns]  # type: ignore[union-attr]
    whole = LinearTerm(np.concatenate([term.places for term in plain]), columns)
    return [whole, *itertools.filterfalse(is_plain, terms)]

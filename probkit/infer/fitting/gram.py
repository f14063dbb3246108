"""The Hessian as X'WX, in the coordinates that reach the rows through linear predictors alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from probkit.core import ops
from probkit.core.derivatives import grad
from probkit.core.linalg.tall import Columns
from probkit.core.tensor import Tensor
from probkit.core.tracing import Spec
from probkit.infer.data.tall import cross_products
from probkit.infer.fitting.blocks import Copied, covering
from probkit.infer.graph.cuts import RowCut
from probkit.infer.graph.evaluation import along
from probkit.infer.graph.linear import LinearPredictors, LinearTerm
from probkit.infer.graph.programs import Function, ModelProgram, called
from probkit.infer.graph.sites import total

Entries = tuple[np.ndarray, np.ndarray, np.ndarray]  # Rows, columns and values. Repeats add up.
_MOST_TERMS = 12  # Each pair of them takes a pass over the rows.


class Gram:
    """Hessians of minus the sum of a program's results. It `pays` if it saves most products.

    If the program goes in blocks, it is given the arrays that were `copied` for those.
    """

    def __init__(
        self, program: ModelProgram, patient: bool = True, copied: Copied | None = None
    ) -> None:
        self._program, self._predictors = program, LinearPredictors(program)
        sums, direct = self._predictors.sums, self._predictors.direct
        self._terms = [(i, term) for i, terms in enumerate(sums) for term in terms]
        self.size, self.is_sparse = len(direct), any(t.columns is None for _, t in self._terms)
        passes = int(direct.sum()) + len(sums) * len(self._terms)
        self.pays = 0 < len(self._terms) <= _MOST_TERMS and 2 * passes < self.size
        self._pairs: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = {}
        if self.pays:
            x = program.graph.inputs[0]
            self._weights = _by_row(self._predictors.weights, x, patient, copied)

    def entries(
        self, x: np.ndarray, products: Callable[[np.ndarray], np.ndarray], stride: int = 1
    ) -> Entries:
        """The Hessian at `x`. `products` multiplies the columns of its argument by it, into rows.

        Dense designs may be read at every `stride`th block of rows, which stands for the others.
        """
        direct, found = self._predictors.direct, list(self._of_rows(x, stride))
        if (own := self._predictors.elsewhere & ~direct).any():
            slope = grad(lambda at: -total(self._program(at)[1:]))
            found.append(_of_columns(own, partial(along, slope, x)))
        rows, columns, values = map(np.concatenate, zip(*found))
        linear = np.append(~direct, False)  # A constant's place is -1.
        kept = linear[rows] & linear[columns]
        found = [(rows[kept], columns[kept], values[kept])]
        if direct.any():
            rows, columns, values = _of_columns(direct, products)
            across = linear[columns]
            found += [(rows, columns, values), (columns[across], rows[across], values[across])]
        return tuple(map(np.concatenate, zip(*found)))  # type: ignore[return-value]

    def _of_rows(self, x: np.ndarray, stride: int) -> Iterator[Entries]:
        weights = self._weights(x)
        for a, (i, one) in enumerate(self._terms):
            for b, (j, other) in enumerate(self._terms[: a + 1]):
                w = weights[i * (i + 1) // 2 + j]
                if one.columns is None and other.columns is None:
                    entries = self._coded(a, b, w)
                elif one.columns is None or other.columns is None:
                    dense, coded = (other, one) if one.columns is None else (one, other)
                    entries = _mixed(dense, coded, w)
                else:
                    right = None if _are_same(one.columns, other.columns) else other.columns
                    product = one.mixed(cross_products(one.columns, right, w, stride))
                    entries = _spread(one.places, other.places, other.mixed(product.T).T)
                yield entries
                if a != b:
                    yield entries[1], entries[0], entries[2]

    def _coded(self, a: int, b: int, weights: np.ndarray) -> Entries:
        """Two lookups meet at the pairs of places that some row has."""
        if (a, b) not in self._pairs:
            first, second = (self._terms[i][1].places + 1 for i in (a, b))
            self._pairs[a, b] = np.unique(first * (self.size + 1) + second, return_inverse=True)
        keys, pairs = self._pairs[a, b]
        rows, columns = np.divmod(keys, self.size + 1)
        return rows - 1, columns - 1, np.bincount(pairs, weights)


def _by_row(
    function: Function, x: Tensor, patient: bool, copied: Copied | None
) -> Callable[[np.ndarray], np.ndarray]:
    """Code for a function of `x` whose results all run over the rows. It gives them stacked."""
    program = ModelProgram(lambda at: [ops.stack(function(at), axis=1)], x)
    like = Spec(x.shape, x.dtype, x.device)
    if copied is None or not (cover := covering(RowCut(program), like, copied)):
        whole = program.compiled(called, patient)
        return lambda at: whole(at)[0].T
    code = cover.blocks.program.by_block(_first_result, patient)
    return lambda at: np.hstack([y[:, own] for y, own in zip(code([at], cover.args), cover.own)])


def _first_result(program: Function, *args: Tensor) -> Tensor:
    return program(*args)[0]


def _are_same(a: Columns, b: Columns) -> bool:
    """Whether they lie in the same memory."""
    where = lambda columns: [x.__array_interface__ for x in columns]
    return a is b or where(a) == where(b)


def _mixed(dense: LinearTerm, coded: LinearTerm, weights: np.ndarray) -> Entries:
    codes = coded.places + 1
    used = np.flatnonzero(np.bincount(codes))
    sums = [np.bincount(codes, weights * column)[used] for column in dense.columns]  # type: ignore[union-attr]
    return _spread(dense.places, used - 1, dense.mixed(np.array(sums)))


def _spread(rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> Entries:
    return np.repeat(rows, len(columns)), np.tile(columns, len(rows)), values.ravel()


def _of_columns(wanted: np.ndarray, products: Callable[[np.ndarray], np.ndarray]) -> Entries:
    """The entries that are not zero in the `wanted` rows of a symmetric matrix."""
    places = np.flatnonzero(wanted)
    matrix = products(1.0 * (np.arange(len(wanted))[:, None] == places))
    rows, columns = matrix.nonzero()
    return places[rows], columns, matrix[rows, columns]

"""A value that is linear in the random effects, as a sparse matrix of data times monomials.

A monomial is a coefficient, which depends on the parameters alone, times at most one effect. So
`sd * u[group]` has one for each group, whatever the number of rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import sparse

from probkit.core import ops
from probkit.core.context import searching
from probkit.core.dtypes import Shape, float64
from probkit.core.linalg.tall import combine_p
from probkit.core.ops.arithmetic import identity
from probkit.core.ops.lookup import gather_p
from probkit.core.ops.products import matmul_p, matvec_p
from probkit.core.ops.reduction import sum_p
from probkit.core.ops.shaping import concat_p
from probkit.core.primitive import Kind, Node
from probkit.core.structure.replay import Replay
from probkit.core.tensor import Tensor, TensorLike, as_tensor, peek
from probkit.infer.data.reading import factorised
from probkit.infer.graph.trace import ModelGraph

Matrix = Any  # SciPy's compressed rows: one for each entry of a value, and a column a monomial.
NO_EFFECT = -1
_MOST_NODES = 200  # Each is three levels of recursion, at worst.
_DENSE = 0.2  # The share of a matrix's entries from which BLAS is quicker than a sparse product.
_MOST_ENTRIES = 2**26  # Of one matrix, which then takes 800 MB.


class NotLinear(Exception):
    """A value is not linear in the effects, or cannot be shown to be at a fair price."""


class Expansion:
    """Expands values of a model whose sites with the real numbers `frees` are its effects.

    Monomial k is coefficient `coefficient[k]` times effect `effect[k]`. The first of each is 1.
    The other coefficients are made by `steps` in turn: a value's entries, or the products of some
    earlier ones. `multiplied` holds the values that have entered a product of two unknowns.
    """

    def __init__(self, model: ModelGraph, frees: Iterable[Tensor], rows: int) -> None:
        self._model, self._rows, self._known = model, rows, dict[Tensor, Matrix]()
        self._replay = Replay(model.slicer, model.inputs())
        self.reached = model.slicer.downstream(frees)
        self.coefficient, self.effect = np.zeros(1, int), np.full(1, NO_EFFECT)
        self.steps: list[Tensor | tuple[np.ndarray, np.ndarray]] = []
        self.multiplied: list[Tensor] = []
        self.coefficients, self.effects, self._nodes = 1, 0, 0

    def declare(self, free: Tensor, loc: TensorLike = 0.0, scale: TensorLike = 1.0) -> Matrix:
        """Let a site be `loc + scale * w`, where `w` are the next effects."""
        loc, scale = as_tensor(loc), as_tensor(scale)
        if loc in self.reached or scale in self.reached:
            raise NotLinear
        own = self._new(np.zeros(free.size, int), self.effects + np.arange(free.size))
        self.effects += free.size
        self.multiplied.append(scale)
        scaled = self._times(own, free.shape, scale)
        self._known[free] = self.add(scaled, self.of(loc, free.shape))
        return self._known[free]

    def of(self, x: Tensor, shape: Shape | None = None) -> Matrix:
        """The matrix for `x`, broadcast to a shape."""
        if x not in self._known:
            self._known[x] = self._expanded(x)
        return _broadcast(self.widened(self._known[x]), x.shape, shape or x.shape)

    def parts(self, x: Tensor) -> tuple[Matrix, list[tuple[np.ndarray, Matrix]]]:
        """A vector's matrix, as a sparse one plus products of dense data with small ones."""
        node = self._model.slicer.nodes.get(x) if x in self._model.moving else None
        self._count_node()
        if node and node.primitive is ops.add and all(y.shape == x.shape for y in node.inputs):
            (a, some), (b, more) = map(self.parts, node.inputs)
            return self.add(a, b), some + more
        if node and node.primitive is matvec_p and x.ndim == 1:
            data, factor = self._data(node.inputs[0]), node.inputs[1]
            if data is not None and np.count_nonzero(data) > _DENSE * data.size:
                return sparse.csr_array((len(data), 1)), [(data, self.of(factor))]
        if node and node.primitive is combine_p and x.ndim == 1:
            mixes, *columns = map(self._data, node.inputs[1:])
            data = (np.transpose(mixes) @ np.stack(columns)).T  # type: ignore[arg-type]
            return sparse.csr_array((len(data), 1)), [(data, self.of(node.inputs[0]))]
        return self.of(x), []

    def add(self, a: Matrix, b: Matrix) -> Matrix:
        """The sum of two matrices, which may date from when there were fewer monomials."""
        a, b = self.widened(a), self.widened(b)
        return a + b if a.nnz and b.nnz else a if a.nnz else b

    def widened(self, matrix: Matrix) -> Matrix:
        """A matrix with a column for each monomial that there now is."""
        shape = matrix.shape[0], len(self.effect)
        parts = matrix.data, matrix.indices, matrix.indptr
        return matrix if matrix.shape == shape else _matrix(*parts, shape)

    def _count_node(self) -> None:
        self._nodes += 1
        if self._nodes > _MOST_NODES:
            raise NotLinear

    def _data(self, x: Tensor) -> np.ndarray | None:
        if x in self._model.moving:
            return None
        with searching():
            return peek(self._replay(x))

    def _new(self, coefficient: np.ndarray, effect: np.ndarray) -> Matrix:
        """More monomials, with a row for each."""
        count, first = len(effect), len(self.effect)
        self.coefficient = np.append(self.coefficient, coefficient)
        self.effect = np.append(self.effect, effect)
        return sparse.eye_array(count, first + count, k=first, format="csr")

    def _step(self, step: Any, count: int) -> np.ndarray:
        self.steps.append(step)
        self.coefficients += count
        return np.arange(self.coefficients - count, self.coefficients)

    def _expanded(self, x: Tensor) -> Matrix:
        if (values := self._data(x)) is not None:
            return _compressed(values.reshape(-1, 1))
        self._count_node()
        if x.dtype != float64:
            raise NotLinear
        node = self._model.slicer.nodes.get(x)
        # What depends on the parameters alone is followed only while it is as long as the data.
        found = self._rule(node) if node and (x in self.reached or x.size >= self._rows) else None
        if found is not None:
            return found
        if x in self.reached:
            raise NotLinear
        return self._new(self._step(x, x.size), np.full(x.size, NO_EFFECT))

    def _rule(self, node: Node) -> Matrix | None:
        primitive, inputs, (out, *_), params = node
        first, moving = inputs[0], [x in self._model.moving for x in inputs]
        if primitive is identity:
            return self.of(first)
        if (primitive.kind is Kind.VIEW or primitive is gather_p) and not any(moving[1:]):
            places = primitive.evaluate(
                _places(first.shape), *map(self._data, inputs[1:]), **params
            )
            return _picked(self.of(first), places)
        if primitive is concat_p:
            parts = [*map(self.widened, [*map(self.of, inputs)])]
            ends = np.cumsum([x.size for x in inputs])
            places = [_places(x.shape) + end - x.size for x, end in zip(inputs, ends)]
            return _picked(sparse.vstack(parts, "csr"), np.concatenate(places, params["axis"]))
        if primitive is ops.negative:
            return -self.of(first)
        if primitive in (ops.add, ops.subtract):
            a, b = (self.of(x, out.shape) for x in inputs)
            return self.add(a, b if primitive is ops.add else -b)
        if primitive is ops.divide and (divisor := self._data(inputs[1])) is not None:
            return _scaled(self.of(first, out.shape), 1 / divisor, out.shape)
        if primitive is sum_p:
            last = range(-len(params["axes"]), 0)
            places = np.moveaxis(_places(first.shape), params["axes"], last)
            return _summed(_picked(self.of(first), places), out.size)
        if primitive in (ops.multiply, matvec_p, matmul_p):
            self.multiplied += inputs if all(moving) else ()
            return self._product(node)
        return None

    def _product(self, node: Node) -> Matrix:
        (a, b), (out,) = node.inputs, node.outputs
        if node.primitive is ops.multiply:
            a, b = (a, b) if a in self._model.moving else (b, a)
            return self._times(self.of(a, out.shape), out.shape, b)
        if b.ndim <= a.ndim == 2 and (data := self._data(a)) is not None:
            # Each column of `b` meets the data in turn, and their rows are then interleaved.
            columns, data, right = b.size // len(b), _compressed(data), self.of(b)
            parts = [data @ right[j::columns] for j in range(columns)]
            whole = sparse.vstack(parts, "csr") if parts[1:] else parts[0]
            return _picked(whole, _places((columns, len(a))).T)
        left, right = _places(a.shape), _places(b.shape)
        if node.primitive is matmul_p:
            left, right = left[..., None, :], right.mT[..., None, :, :]
        left, right = np.broadcast_arrays(left, right)
        _require_room(left.size)
        return _summed(
            self._rowwise(_picked(self.of(a), left), _picked(self.of(b), right)), out.size
        )

    def _times(self, matrix: Matrix, shape: Shape, x: Tensor) -> Matrix:
        values = self._data(x)
        return (
            self._rowwise(matrix, self.of(x, shape))
            if values is None
            else _scaled(matrix, values, shape)
        )

    def _rowwise(self, a: Matrix, b: Matrix) -> Matrix:
        """The entries' products, in which each pair of monomials that meet becomes a new one."""
        widths = np.diff(b.indptr)
        _require_room(np.diff(a.indptr) * widths.astype(float))
        rows = np.repeat(np.arange(a.shape[0]), np.diff(a.indptr))
        left, ends = np.repeat(np.arange(a.nnz), widths[rows]), np.cumsum(widths[rows])
        right = np.arange(len(left)) - (ends - b.indptr[1:][rows])[left]
        i, j, columns = distinct_pairs(a.indices[left], b.indices[right])
        if (np.minimum(self.effect[i], self.effect[j]) != NO_EFFECT).any():
            raise NotLinear
        one, other, which = distinct_pairs(self.coefficient[i], self.coefficient[j])
        first, effect = len(self.effect), np.maximum(self.effect[i], self.effect[j])
        self._new(self._step((one, other), len(one))[which], effect)
        parts = a.data[left] * b.data[right], first + columns, np.append(0, ends)[a.indptr]
        return _matrix(*parts, (a.shape[0], len(self.effect)))


def distinct_pairs(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs of whole numbers that occur, sorted, as two arrays; and which one each pair is."""
    if not len(a):
        return a, b, a
    low, width = (a.min(), b.min()), int(np.ptp(b)) + 1
    keys = (a - low[0]).astype(np.int64) * width + (b - low[1])
    distinct, which = factorised(keys)
    return distinct // width + low[0], distinct % width + low[1], which


def _require_room(entries: Any) -> None:
    if np.sum(entries) > _MOST_ENTRIES:
        raise NotLinear


def _matrix(data: np.ndarray, columns: np.ndarray, starts: np.ndarray, shape: Shape) -> Matrix:
    """With short indices, which SciPy would not choose for itself."""
    short = [x.astype(np.int32, copy=False) for x in (columns, starts)]
    return sparse.csr_array((data, *short), shape)


def _places(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def _compressed(dense: np.ndarray) -> Matrix:
    """As `sparse.csr_array(dense)`, which takes three times as long."""
    used = dense != 0
    starts = np.append(0, np.cumsum(np.count_nonzero(used, axis=1)))
    _require_room(starts[-1])
    columns = np.broadcast_to(np.arange(dense.shape[1], dtype=np.int32), dense.shape)[used]
    return _matrix(dense[used].astype(float, copy=False), columns, starts, dense.shape)


def _picked(matrix: Matrix, places: np.ndarray) -> Matrix:
    places = np.ravel(places)
    if len(places) == matrix.shape[0] and (places == np.arange(len(places))).all():
        return matrix
    _require_room(np.diff(matrix.indptr)[places])
    return matrix[places]


def _broadcast(matrix: Matrix, old: Shape, new: Shape) -> Matrix:
    return matrix if old == new else _picked(matrix, np.broadcast_to(_places(old), new))


def _scaled(matrix: Matrix, factors: np.ndarray, shape: Shape) -> Matrix:
    each = np.repeat(np.broadcast_to(factors, shape).ravel(), np.diff(matrix.indptr))
    return sparse.csr_array((matrix.data * each, matrix.indices, matrix.indptr), matrix.shape)


def _summed(matrix: Matrix, count: int) -> Matrix:
    """`count` rows, each the sum of as many neighbours. SciPy adds up the entries that repeat."""
    if not 0 < count <= matrix.shape[0]:
        raise NotLinear
    starts = matrix.indptr[:: matrix.shape[0] // count].copy()
    return sparse.csr_array((matrix.data, matrix.indices, starts), (count, matrix.shape[1]))

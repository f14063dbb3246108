"""Work on matrices of very many rows and few columns, for which BLAS is slow.

It uses one core for such products, or leaves its threads spinning against the passes that follow.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from probkit.compiler import Jit
from probkit.core import ops
from probkit.core.context import eagerly
from probkit.core.linalg.tall import Columns, by_blocks, cross_p
from probkit.core.stopping import stoppable_threads
from probkit.core.tensor import wrap

T = TypeVar("T")
BLOCK_ROWS = 4096  # A table that is stored by rows is read once, a block at a time.
_THREADED_ROWS = 2**15  # In smaller blocks, threads spend their time waiting for the GIL.
_COLUMN_ROWS = 2**14  # Of one column, which is too little work for threads: 128 KiB a temporary.
_FEWEST_THREADED = 2**18  # Rows. With fewer, starting threads takes longer than they save.
_FEWEST_CELLS = 2**23  # With fewer, compiling takes longer than it saves.
_WIDEST = 64  # Columns. With more, BLAS does as well.
_MOST_THREADS = 4  # Copying soon takes all the memory's bandwidth.

_cross = Jit(cross_p, False, "cross_products")
_dots = Jit(lambda v, *columns: ops.stack([ops.sum(v * x) for x in columns]), False, "dots")


def is_tall(columns: Columns) -> bool:
    """Whether they make such a matrix, and each `is_plain`."""
    return _are_few(columns) and has_tall_shape(len(columns[0]), len(columns))


def has_tall_shape(rows: int, width: int) -> bool:
    """Whether a matrix of this shape is one."""
    return width <= _WIDEST and rows * width >= _FEWEST_CELLS


def _are_few(columns: Columns) -> bool:
    return 0 < len(columns) <= _WIDEST and all(map(is_plain, columns))


def is_plain(column: np.ndarray) -> bool:
    """Whether native code can read a column where it lies."""
    return column.dtype == np.float64 and column.strides in ((column.itemsize,), (0,))


def cross_products(
    a: Columns, b: Columns | None = None, weights: np.ndarray | None = None, stride: int = 1
) -> np.ndarray:
    """A'WB, or A'WA. With a `stride`, it is estimated from that share of the rows."""
    native = is_tall(a) and (b is None or _are_few(b))
    if weights is None and not native:
        return np.asarray(a) @ np.transpose(a if b is None else b)
    if weights is None and stride == 1 and b is not None and len(b) == 1:
        with eagerly():  # Copying the columns into panels would take longer than the sums.
            return _dots(*map(wrap, [b[0], *a])).numpy()[:, None]
    w = np.broadcast_to(1.0, len(a[0])) if weights is None else np.ascontiguousarray(weights, float)
    if not native:
        return stride * by_blocks(w, a, b, stride)
    with eagerly():
        operands = map(wrap, [w, *a, *(() if b is None else b)])
        product = stride * _cross(*operands, p=len(a), stride=stride).numpy()
    return np.tril(product) + np.tril(product, -1).T if b is None else product


def over_rows(function: Callable[[slice], T], length: int) -> list[T]:
    """`function` of each block of so many rows; on several threads, if they are very many."""
    if length < _FEWEST_THREADED:
        return [*map(function, _blocks(length, BLOCK_ROWS))]
    from probkit.compiler.llvm.threads import thread_count

    threads, blocks = min(thread_count(), _MOST_THREADS), _blocks(length, _THREADED_ROWS)
    share = -(-len(blocks) // threads)
    with stoppable_threads(threads, "probkit-rows") as pool:
        parts = pool.map(
            lambda i: [*map(function, blocks[i : i + share])], range(0, len(blocks), share)
        )
        return [result for part in parts for result in part]


def _blocks(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]


def row_by_row(function: Callable[..., np.ndarray], first: np.ndarray, *others: Any) -> np.ndarray:
    """An elementwise function of columns or numbers, by blocks, so its temporaries stay cached."""
    result = np.empty(len(first))
    for some in _blocks(len(first), _COLUMN_ROWS):
        result[some] = _at(function, some, first, *others)
    return result


def sum_of(function: Callable[..., np.ndarray], first: np.ndarray, *others: Any) -> float:
    """The sum of what `function` gives for each block of the rows, which is never held whole."""
    part = lambda some: np.sum(_at(function, some, first, *others))
    return float(sum(map(part, _blocks(len(first), _COLUMN_ROWS))))


@np.errstate(all="ignore")
def _at(function: Callable[..., np.ndarray], rows: slice, *columns: Any) -> np.ndarray:
    return function(*[x[rows] if np.ndim(x) else x for x in columns])

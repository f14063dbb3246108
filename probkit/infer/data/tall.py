"""Work on matrices of very many rows and few columns, for which BLAS is slow.

It uses one core for such products, or leaves its threads spinning against the passes that follow.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np

from probkit.compiler import Jit
from probkit.core import ops
from probkit.core.context import eagerly
from probkit.core.linalg.tall import PANEL_ROWS, Columns, by_blocks, cross_p
from probkit.core.stopping import stoppable_threads
from probkit.core.tensor import Tensor, wrap

T = TypeVar("T")
BLOCK_ROWS = 4096  # A table that is stored by rows is read once, a block at a time.
TALL_BLOCK = 2**17  # Rows that native code takes at once. A call then adds a tenth to their time.
_THREADED_ROWS = 2**15  # In smaller blocks, threads spend their time waiting for the GIL.
_COLUMN_ROWS = 2**14  # Of one column, which is too little work for threads: 128 KiB a temporary.
_FEWEST_THREADED = 2**18  # Rows. With fewer, starting threads takes longer than they save.
_FEWEST_CELLS = 2**23  # With fewer, compiling takes longer than it saves.
_WIDEST = 64  # Columns. With more, BLAS does as well.
_MOST_THREADS = 4  # Copying soon takes all the memory's bandwidth.

_cross = Jit(cross_p, False, "cross_products")


@partial(Jit, guarded=False, key="dots")
def _dots(first: Tensor, *columns: Tensor) -> Tensor:
    """The products of the last column with each of the others, from the row `first` on."""
    *others, last = columns
    last = ops.where(ops.iota(len(last), last.device) < first, 0, last)
    return ops.stack([ops.sum(last * x) for x in others])


def has_tall_shape(rows: int, width: int) -> bool:
    """Whether a matrix of this shape is one, and so best kept as its columns."""
    return width <= _WIDEST and (rows > TALL_BLOCK or rows * width >= _FEWEST_CELLS)


def _are_few(columns: Columns) -> bool:
    return 0 < len(columns) <= _WIDEST and all(map(is_plain, columns))


def is_plain(column: np.ndarray) -> bool:
    """Whether native code can read a column where it lies."""
    return column.dtype == np.float64 and column.strides in ((column.itemsize,), (0,))


def cross_products(
    a: Columns, b: Columns | None = None, weights: np.ndarray | None = None, stride: int = 1
) -> np.ndarray:
    """A'WB, or A'WA. With a `stride`, it is estimated from that share of the rows."""
    native = _are_few(a) and len(a) * len(a[0]) >= _FEWEST_CELLS and (b is None or _are_few(b))
    if weights is None and not native and isinstance(a, np.ndarray):
        return a @ np.transpose(a if b is None else b)
    w = np.broadcast_to(1.0, len(a[0])) if weights is None else np.ascontiguousarray(weights, float)
    if not native:
        return stride * by_blocks(w, a, b, stride)
    # Copying the columns into panels would take longer than their products with one vector.
    is_vector = weights is None and stride == 1 and b is not None and len(b) == 1
    product, gap = np.zeros((len(a), len(a if b is None else b))), PANEL_ROWS * stride
    with eagerly():
        for some, seen in spans(len(w), min(TALL_BLOCK, len(w))):
            columns = [wrap(x[some]) for x in (*a, *(() if b is None else b))]
            if is_vector:
                product[:, 0] += _dots(np.array(seen), *columns).numpy()
            else:
                first = seen + (-(some.start + seen) % gap if stride > 1 else 0)
                product += _cross(np.array([first, gap]), wrap(w[some]), *columns, p=len(a)).numpy()
    return stride * (np.tril(product) + np.tril(product, -1).T if b is None else product)


def spans(rows: int, length: int) -> Iterator[tuple[slice, int]]:
    """Slices of one `length` that cover the rows, and how many rows of each the one before has."""
    for start in range(0, rows, length):
        first = min(start, rows - length)
        yield slice(first, first + length), start - first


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

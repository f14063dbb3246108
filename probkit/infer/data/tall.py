"""Work on matrices of very many rows and few columns, for which BLAS is slow.

It uses one core for such products, or leaves its threads spinning against the passes that follow.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from probkit.compiler import Jit
from probkit.core.context import eagerly
from probkit.core.linalg.weighted import ROW_MULTIPLE, by_blocks, cross_p
from probkit.core.tensor import wrap

T = TypeVar("T")
_FEWEST_CELLS = 2**23  # With fewer, compiling and starting threads take longer than they save.
_WIDEST = 64  # Columns. With more, BLAS does as well.
_MOST_THREADS = 4  # Copying soon takes all the memory's bandwidth.

_cross = Jit(lambda stride, *xs: cross_p(*xs, stride=stride), False, "cross_products")


def is_tall(matrix: np.ndarray) -> bool:
    """Whether it is such a matrix, and is stored by columns."""
    return matrix.size >= _FEWEST_CELLS and matrix.shape[1] <= _WIDEST and _runs_down(matrix)


def _runs_down(array: np.ndarray) -> bool:
    return array.dtype == np.float64 and array.strides[0] == array.itemsize


def cross_products(
    a: np.ndarray, b: np.ndarray, weights: np.ndarray | None = None, stride: int = 1
) -> np.ndarray:
    """`a.T @ diag(weights) @ b`. With a `stride`, it is estimated from that share of the rows."""
    native = is_tall(a) and b.shape[1] <= _WIDEST and _runs_down(b)
    if weights is None and not native:
        return a.T @ b
    w = np.broadcast_to(1.0, len(a)) if weights is None else np.ascontiguousarray(weights, float)
    operands = [w, a] if a is b else [w, a, b]
    if not native:
        return stride * by_blocks(*operands, stride=stride)
    spare = len(a) % ROW_MULTIPLE
    with eagerly():
        product = _cross(stride, *[wrap(x[spare:]) for x in operands]).numpy()
    product = stride * product + by_blocks(*[x[:spare] for x in operands])
    return np.tril(product) + np.tril(product, -1).T if a is b else product


def over_rows(function: Callable[[slice], T], matrix: np.ndarray, step: int) -> list[T]:
    """`function` of each block of `step` rows of a matrix; on several threads, if it is tall."""
    blocks = [slice(start, start + step) for start in range(0, len(matrix), step)]
    if not is_tall(matrix):
        return [*map(function, blocks)]
    from concurrent.futures import ThreadPoolExecutor

    from probkit.compiler.llvm.threads import thread_count

    threads = min(thread_count(), _MOST_THREADS)
    share = -(-len(blocks) // threads)
    with ThreadPoolExecutor(threads) as pool:
        parts = pool.map(
            lambda i: [*map(function, blocks[i : i + share])], range(0, len(blocks), share)
        )
        return [result for part in parts for result in part]

"""Products of tall matrices that are given as their columns, which may lie anywhere in memory.

Each column is (n,). Native code takes their cross products if each is float64, and contiguous or
one number repeated.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from probkit.core import ops
from probkit.core.autodiff import Maybe, pullback, pushforward
from probkit.core.batching import vmap
from probkit.core.primitive import Node, Primitive
from probkit.core.tensor import Tensor

Columns = Sequence[np.ndarray] | np.ndarray  # An array is the matrix's transpose.
# A panel stays in the second-level cache while native code reads it. This is a multiple of three of
# any vector, and no power of two, which would put all its columns in one cache set.
PANEL_ROWS = 264
_BLOCK_CELLS = 2**16  # Of a block of rows, which then stays in the cache while it is scaled.
_FEWEST_BLOCK_ROWS = 512  # With fewer, adding up the blocks' products costs more than making them.


def at_rows(columns: Columns, rows: slice) -> np.ndarray:
    """Some rows of the matrix, transposed."""
    if isinstance(columns, np.ndarray):
        return columns[:, rows]
    return np.stack([column[rows] for column in columns])


def _block_rows(columns: Columns) -> int:
    return max(_BLOCK_CELLS // len(columns), _FEWEST_BLOCK_ROWS)


def by_blocks(weights: np.ndarray, a: Columns, b: Columns | None, stride: int) -> np.ndarray:
    """A'WB by BLAS, from every `stride`th block of rows. With no `b`, it is `a`."""
    step = _block_rows(a)
    product = np.zeros((len(a), len(a if b is None else b)))
    for start in range(0, len(weights), step * stride):
        some = slice(start, start + step)
        left, w = at_rows(a, some), weights[some]
        if b is None and (w >= 0).all():  # BLAS then does half the work.
            root = left * np.sqrt(w)
            product += root @ root.T
        else:
            product += (left * w) @ (left if b is None else at_rows(b, some)).T
    return product


def _cross(grid: np.ndarray, weights: np.ndarray, *columns: np.ndarray, p: int) -> np.ndarray:
    (first, gap), rows = grid, np.arange(len(weights))
    counted = (rows >= first) & ((rows - first) % gap < PANEL_ROWS)
    return by_blocks(weights * counted, columns[:p], columns[p:] or None, 1)


# From (first, gap), the weights, the `p` columns of A and the q of B, it gives A'WB, summed over
# panels that start at the row `first` and then a `gap` apart. If B has none it is A, and only the
# lower triangle need be right. The weights may be one number repeated. It has no derivatives.
cross_p = Primitive(
    "cross_products",
    infer=lambda grid, weights, *xs, p: ((p, len(xs) - p or p), weights.dtype),
    evaluate=_cross,
    register=False,
)


def _combine(beta: np.ndarray, mixes: np.ndarray, *columns: np.ndarray) -> np.ndarray:
    weights, step = beta @ mixes.T, _block_rows(columns)
    starts = range(0, len(columns[0]) or 1, step)
    parts = [weights @ at_rows(columns, slice(i, i + step)) for i in starts]
    return np.concatenate(parts, axis=-1)


def _as_sum(beta: Tensor, mixes: Tensor, *columns: Tensor) -> Tensor:
    weights = ops.unstack((beta @ mixes.T)[..., None], axis=-2)
    first, *others = map(ops.multiply, weights, columns)
    return sum(others, first)


def _listed(*args: Tensor) -> list[Tensor]:
    return [_as_sum(*args)]


def _jvp(node: Node, tangents: Sequence[Maybe]) -> Sequence[Maybe]:
    if any(t is not None for t in tangents[1:]):
        return pushforward(_listed, node.inputs, tangents)[1]
    return [combine_p(tangents[0], *node.inputs[1:])]  # type: ignore[arg-type]


def _batch(size: int, args: Sequence[Tensor], batched: Sequence[bool]) -> Tensor:
    if any(batched[1:]):
        return vmap(_as_sum, [0 if flag else None for flag in batched])(*args)
    return combine_p(*args)


# From `beta` (..., k), `mixes` (p, k) and the p columns of X, it gives X @ mixes @ beta as
# (..., n). Hessians come from X's own cross products, so X must be well conditioned.
combine_p = Primitive(
    "combined_columns",
    infer=lambda beta, mixes, *columns: (beta.shape[:-1] + columns[0].shape, beta.dtype),
    evaluate=_combine,
    vjp=lambda node, g, wanted: pullback(_listed, node.inputs, wanted, [g]),
    jvp=_jvp,
    batch=_batch,
    expand=_as_sum,
)

"""Products of tall matrices that are given as their columns, which may lie anywhere in memory.

Each column is (n,) and float64. Native code takes them if each is contiguous. They have no
derivatives.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from probkit.core.primitive import Primitive

Columns = Sequence[np.ndarray] | np.ndarray  # An array is the matrix's transpose.
_BLOCK_CELLS = 2**16  # Of a block of rows, which then stays in the cache while it is scaled.
_FEWEST_BLOCK_ROWS = 512  # With fewer, adding up the blocks' products costs more than making them.


def at_rows(columns: Columns, rows: slice) -> np.ndarray:
    """Some rows of the matrix, transposed."""
    if isinstance(columns, np.ndarray):
        return columns[:, rows]
    return np.stack([column[rows] for column in columns])


def by_blocks(weights: np.ndarray, a: Columns, b: Columns | None, stride: int) -> np.ndarray:
    """A'WB by BLAS, from every `stride`th block of rows. With no `b`, it is `a`."""
    step = max(_BLOCK_CELLS // len(a), _FEWEST_BLOCK_ROWS)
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


# From the weights, the `p` columns of A and the q of B, it gives A'WB, summed over every `stride`th
# block of rows. If B has none it is A, and only the lower triangle need be right. The weights may
# be one number repeated.
cross_p = Primitive(
    "cross_products",
    infer=lambda weights, *xs, p, stride: ((p, len(xs) - p or p), weights.dtype),
    evaluate=lambda weights, *xs, p, stride: by_blocks(weights, xs[:p], xs[p:] or None, stride),
    register=False,
)

# From `mixes` (k, p) and p columns it gives k combinations of them, as (k, n). Row i of `mixes`
# must be zero past place i + p - k. Native code reads a block of rows whole before it writes any
# of it, so a column may lie in the result's memory.
combine_p = Primitive(
    "combined_columns",
    infer=lambda mixes, *xs: ((len(mixes), len(xs[0])), mixes.dtype),
    evaluate=lambda mixes, *xs: mixes @ np.stack(xs),
    register=False,
)

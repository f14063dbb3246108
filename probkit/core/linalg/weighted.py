"""The weighted cross products of two tall matrices, X'WZ, with no scaled copy of either."""

from __future__ import annotations

import numpy as np

from probkit.core.primitive import Primitive

ROW_MULTIPLE = 8  # The most doubles in a vector.
_BLOCK_CELLS = 2**16  # Of a block of rows, which then stays in the cache while it is scaled.
_FEWEST_BLOCK_ROWS = 512  # With fewer, adding up the blocks' products costs more than making them.


def by_blocks(
    weights: np.ndarray, a: np.ndarray, *other: np.ndarray, stride: int = 1
) -> np.ndarray:
    """`cross_p` by BLAS."""
    step, right = max(_BLOCK_CELLS // a.shape[1], _FEWEST_BLOCK_ROWS), (a, *other)[-1]
    product = np.zeros((a.shape[1], right.shape[1]))
    for start in range(0, len(a), step * stride):
        some, w = slice(start, start + step), weights[start : start + step]
        if not other and (w >= 0).all():  # BLAS then does half the work.
            root = a[some].T * np.sqrt(w)
            product += root @ root.T
        else:
            product += (a[some].T * w) @ right[some]
    return product


# (n,), (n, p) and (n, q), all float64, to (p, q), summed over every `stride`th block of rows.
# Without the third it is the second, and only the lower triangle need be right. It has no
# derivative. Native code takes it if `ROW_MULTIPLE` divides n and each column is contiguous, the
# weights too unless they are one number repeated.
cross_p = Primitive(
    "cross_products",
    infer=lambda weights, *xs, stride: ((xs[0].shape[1], xs[-1].shape[1]), weights.dtype),
    evaluate=by_blocks,
    register=False,
)

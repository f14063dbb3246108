"""Summing the repeated rows of a sparse gradient, in shapes that can be compiled."""

from __future__ import annotations

from probkit.core import ops
from probkit.core.dtypes import accumulator_dtype, int32
from probkit.core.sparse import IndexedSlices
from probkit.core.tensor import Tensor
from probkit.core.variable import Variable


def sum_repeats(
    gradient: IndexedSlices, ledger: Variable | None = None
) -> tuple[IndexedSlices, Tensor]:
    """The same gradient in whole rows, with each row's sum in one entry and zeros in its others.

    Also gives, for each entry, the position of the entry that holds its row's sum. Every entry
    writes its position in a ledger with one place for each row; whichever write stays elects the
    holder. A `ledger` kept between calls needs no clearing, so the cost ignores the table's size.
    """
    rows, *within = gradient.coordinates
    shape, device = gradient.dense_shape, gradient.values.device
    blank = ops.zeros(shape[:1], dtype=int32, device=device) if ledger is None else ledger.value
    written = blank.at[rows].set(ops.iota(len(rows), device))
    if ledger is not None:
        ledger.assign(written)
    holders = written[rows]
    sums = ops.zeros(
        (len(rows), *shape[1:]), dtype=accumulator_dtype(gradient.dtype), device=device
    )
    return IndexedSlices(sums.at[holders, *within].add(gradient.values), rows, shape), holders

"""Summing the repeated rows of a sparse gradient, in shapes that can be compiled."""

from __future__ import annotations

from probkit.core import ops
from probkit.core.dtypes import accumulator_dtype, int32, int64
from probkit.core.ops.checks import valid_index
from probkit.core.ops.lookup import gather_p, scatter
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
    shape, device = gradient.dense_shape, gradient.values.device
    # Checked once, here: a check that followed a write would make compiled code copy the table.
    rows, *within = (
        ops.asarray(valid_index(index, shape[axis], axis), device=device)
        for axis, index in enumerate(gradient.coordinates)
    )
    blank = ops.zeros(shape[:1], dtype=int32, device=device) if ledger is None else ledger.value
    written = scatter(blank, ops.astype(ops.iota(len(rows), device), int32), [rows], "set")
    if ledger is not None:
        ledger.assign(written)
    holders = ops.astype(gather_p(written, rows), int64)
    values = ops.astype(gradient.values, accumulator_dtype(gradient.dtype))
    zeros = ops.zeros((len(rows), *shape[1:]), dtype=values.dtype, device=device)
    return IndexedSlices(scatter(zeros, values, [holders, *within], "add"), rows, shape), holders

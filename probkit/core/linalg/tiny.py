"""Factorisations of tiny matrices written out entry by entry, so that they fuse into loops."""

from __future__ import annotations

import math
from typing import Any

from probkit.core import ops
from probkit.core.dtypes import int64
from probkit.core.tensor import Tensor

Rows = list[list[Tensor]]
LARGEST = 3


def is_tiny(a: Tensor) -> bool:
    """Whether the matrices are small enough to be written out."""
    return a.size > 0 and max(a.shape[-2:]) <= LARGEST


def entries(a: Tensor) -> Rows:
    """Each entry of a stack of matrices, as a tensor over the stack."""
    return [[a[..., i, j] for j in range(a.shape[-1])] for i in range(a.shape[-2])]


def _assemble(rows: Rows) -> Tensor:
    flat = ops.stack([x for row in rows for x in row], axis=-1)
    return ops.reshape(flat, (*flat.shape[:-1], len(rows), len(rows[0])))


def cholesky(a: Tensor) -> Any:
    """See `cholesky_p`."""
    if not is_tiny(a):
        return NotImplemented
    given, n = entries(a), a.shape[-1]
    factor = [[ops.zeros_like(given[0][0])] * n for _ in range(n)]
    for i in range(n):
        for j in range(i + 1):
            x = given[i][i] if i == j else 0.5 * given[i][j] + 0.5 * ops.conj(given[j][i])
            for k in range(j):
                x = x - factor[i][k] * ops.conj(factor[j][k])
            if j < i:
                factor[i][j] = x / factor[j][j]
            else:
                pivot = ops.real(x)
                pivot = ops.where((pivot > 0) & (pivot < math.inf), pivot, math.nan)
                factor[i][i] = ops.astype(ops.sqrt(pivot), a.dtype)
    failed = ops.isnan(factor[-1][-1])  # Any earlier NaN has reached the last pivot.
    return _assemble([[ops.where(failed, math.nan, x) for x in row] for row in factor])


def solve_triangular(a: Tensor, b: Tensor, *, lower: bool, transposed: bool, unit: bool) -> Any:
    """See `triangular_p`."""
    if not is_tiny(a):
        return NotImplemented
    n = a.shape[-1]
    entry = lambda i, j: a[..., j, i, None] if transposed else a[..., i, j, None]
    solved: dict[int, Tensor] = {}
    for i in range(n) if lower != transposed else reversed(range(n)):
        x = b[..., i, :]
        for j, known in solved.items():
            x = x - entry(i, j) * known
        solved[i] = x if unit else x / entry(i, i)
    return ops.stack([solved[i] for i in range(n)], axis=-2)


def lu(a: Tensor) -> Any:
    """See `lu_p`."""
    if not is_tiny(a):
        return NotImplemented
    m, n = a.shape[-2:]
    # Each row carries its first position as an extra entry.
    rows = [[*row, ops.full_like(row[0], i, dtype=int64)] for i, row in enumerate(entries(a))]
    sign = ops.ones_like(rows[0][0])
    for k in range(min(m - 1, n)):
        best, place = _size(rows[k][k]), ops.full_like(sign, k, dtype=int64)
        for i in range(k + 1, m):
            better = _size(rows[i][k]) > best
            best, place = ops.where(better, _size(rows[i][k]), best), ops.where(better, i, place)
        sign = ops.where(place == k, sign, -sign)
        for i in range(k + 1, m):
            swap, pairs = place == i, list(zip(rows[k], rows[i]))
            rows[k] = [ops.where(swap, y, x) for x, y in pairs]
            rows[i] = [ops.where(swap, x, y) for x, y in pairs]
        pivot = ops.where(best == 0, 1, rows[k][k])
        for row in rows[k + 1 :]:
            row[k] = row[k] / pivot
            for j in range(k + 1, n):
                row[j] = row[j] - row[k] * rows[k][j]
    return [_assemble([row[:n] for row in rows]), ops.stack([r[n] for r in rows], axis=-1), sign]


def _size(x: Tensor) -> Tensor:
    """The measure by which LAPACK chooses a pivot."""
    return ops.abs(ops.real(x)) + ops.abs(ops.imag(x)) if x.dtype.kind == "c" else ops.abs(x)


def determinant(rows: Rows) -> Tensor:
    """The determinant as a polynomial, whose derivatives are right at singular matrices too."""
    if len(rows) == 1:
        return rows[0][0]
    minors = [determinant([row[:j] + row[j + 1 :] for row in rows[1:]]) for j in range(len(rows))]
    total = rows[0][0] * minors[0]
    for j in range(1, len(rows)):
        total = total - rows[0][j] * minors[j] if j % 2 else total + rows[0][j] * minors[j]
    return total

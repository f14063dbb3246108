"""Cholesky, LU and triangular solves: small ones in plain IR, which spares importing SciPy."""

from __future__ import annotations

from collections.abc import Iterator

from probkit.compiler.llvm import machine
from probkit.compiler.llvm.arrays import (
    Elements,
    Mutable,
    compute,
    fill_unless,
    flipped,
    is_finite,
    symmetrise,
    transposed,
)
from probkit.compiler.llvm.blas import PREFIXES, fortran
from probkit.compiler.llvm.builder import Function, IRValue, constant
from probkit.compiler.llvm.instructions import astype
from probkit.compiler.llvm.steps import Writer
from probkit.compiler.llvm.symbols import fortran_integer
from probkit.compiler.loops.ir import BufferView
from probkit.core import ops
from probkit.core.dtypes import bool_, int64
from probkit.core.ops.arithmetic import magnitude, muladd
from probkit.core.ops.logic import select

# The most rows for which the loops below keep up with LAPACK.
_SMALL, _SMALL_LU = 64, 24


def _pieces(f: Function, row: Elements) -> Iterator[tuple[str | int, int]]:
    """Cover a row with vectors, each its first column and its lanes; wide ones in a loop."""
    length, widest = row.shape[1], 4 * machine.host().vector_bytes // row.dtype.itemsize
    whole = length - length % widest
    if whole:
        with f.loop(0, whole, widest) as column:
            yield column, widest
    if length > whole:
        yield whole, length - whole


def _reduced_row(
    f: Function, a: Elements, x: Elements, i: str, column: str | int, lanes: int
) -> IRValue:
    """A piece of `x[i] - a[i, :i] @ x[:i]`."""
    total = Mutable(f, x.run((i, column), lanes))
    with f.loop(0, i) as j:
        factor = f.splat(compute(f, ops.negative, a[i, j]), lanes)
        total.set(compute(f, muladd, factor, x.run((j, column), lanes), total.get()))
    return total.get()


def solve_triangular(
    writer: Writer, a: BufferView, b: BufferView, out: BufferView, **params: bool
) -> None:
    """See `triangular_p`."""
    f, lower, unit = writer.f, params["lower"], params["unit"]
    if params["transposed"]:
        a, lower = transposed(a), not lower
    writer.copy(b, out)
    if a.shape[0] > _SMALL:
        return _solve_in_blas(writer, a, out, lower, unit)
    if not lower:
        a, out = flipped(a, (0, 1)), flipped(out, (0,))
    triangle, x = Elements(writer, a), Elements(writer, out)
    with f.loop(0, a.shape[0]) as i:
        for column, lanes in _pieces(f, x):
            row = _reduced_row(f, triangle, x, i, column, lanes)
            x[i, column] = (
                row if unit else compute(f, ops.divide, row, f.splat(triangle[i, i], lanes))
            )


def _solve_in_blas(writer: Writer, a: BufferView, x: BufferView, lower: bool, unit: bool) -> None:
    """BLAS reads by columns, so it sees the transpose of a matrix stored by rows."""
    (n, k), prefix = x.shape, PREFIXES[x.dtype.name]
    if min(a.strides) != 1 or max(a.strides) < n:
        writer.copy(a, a := writer.scratch(a.shape, a.dtype))
    by_rows = a.strides[1] == 1
    triangle, diagonal = "L" if lower != by_rows else "U", "U" if unit else "N"
    operands = writer.address(a), max(a.strides), writer.address(x), k
    if k == 1:
        options = triangle, "T" if by_rows else "N", diagonal, n
        fortran(writer.f, "blas", prefix + "trsv", *options, *operands)
    else:
        options = triangle, "N" if by_rows else "T", diagonal, k
        fortran(
            writer.f, "blas", prefix + "trsm", "R", *options, n, constant(1, x.dtype), *operands
        )


def cholesky(writer: Writer, a: BufferView, out: BufferView) -> None:
    """See `cholesky_p`."""
    f, n, factor = writer.f, a.shape[0], Elements(writer, out)
    if n > _SMALL:
        symmetrise(writer, a, out)
        info = Mutable(f, constant(0, fortran_integer()))
        fortran(
            f, "lapack", PREFIXES[a.dtype.name] + "potrf", "U", n, factor.start, n, info.pointer
        )
        ok = Mutable(f, compute(f, ops.equal, info.get(), 0))
    else:
        _small_cholesky(writer, a, factor)
        ok = Mutable(f, constant(True, bool_))
    with f.loop(0, n) as i:
        ok.set(compute(f, ops.bitwise_and, ok.get(), is_finite(f, factor[i, i])))
    fill_unless(writer, ok.get(), [out])


def _small_cholesky(writer: Writer, a: BufferView, factor: Elements) -> None:
    """Build the transposed factor by whole rows. What falls left of the diagonal is never used."""
    f, work = writer.f, transposed(writer.scratch(a.shape, a.dtype))
    symmetrise(writer, a, work)
    lower, upper = Elements(writer, work), Elements(writer, transposed(work))
    with f.loop(0, a.shape[0]) as i:
        for column, lanes in _pieces(f, upper):
            upper[i, column] = _reduced_row(f, lower, upper, i, column, lanes)
        root = compute(f, ops.sqrt, upper[i, i])
        for column, lanes in _pieces(f, upper):
            row = upper.run((i, column), lanes)
            upper[i, column] = compute(f, ops.divide, row, f.splat(root, lanes))
        # A pivot that is not positive leaves NaN, as its root or as 0 / 0.
        upper[i, i] = compute(f, select, compute(f, ops.greater, root, 0), root, upper[i, i])
    with factor.each() as (i, j):
        inside = compute(f, ops.less_equal, IRValue(j, int64), IRValue(i, int64))
        factor[i, j] = compute(f, select, inside, lower[i, j], 0)


def lu(
    writer: Writer, a: BufferView, packed: BufferView, order: BufferView, sign: BufferView
) -> None:
    """See `lu_p`."""
    f, (m, n) = writer.f, a.shape
    rows, parity = Elements(writer, order), Elements(writer, sign)
    parity[()] = 1
    with f.loop(0, m) as i:
        rows[i] = IRValue(i, int64)

    def note_swap(k: str, i: str) -> None:
        rows[k], rows[i] = rows[i], rows[k]
        same = compute(f, ops.equal, IRValue(k, int64), IRValue(i, int64))
        parity[()] = compute(f, select, same, parity[()], compute(f, ops.negative, parity[()]))

    if min(m, n) <= _SMALL_LU:
        writer.copy(a, packed)
        with f.loop(0, min(m, n)) as k:
            note_swap(k, _eliminate_column(f, Elements(writer, packed), k))
        return
    work = transposed(writer.scratch((n, m), a.dtype))
    swaps = Elements(writer, writer.scratch((min(m, n),), fortran_integer()))
    writer.copy(a, work)
    name = PREFIXES[a.dtype.name] + "getrf"
    fortran(f, "lapack", name, m, n, writer.address(work), m, swaps.start, 0)
    writer.copy(work, packed)
    with f.loop(0, min(m, n)) as k:
        # Held in range, whatever LAPACK's search for a pivot made of NaN.
        row = compute(f, ops.minimum, compute(f, ops.maximum, swaps[k], 1), m)
        note_swap(k, astype(f, compute(f, ops.subtract, row, 1), int64).text)


def _eliminate_column(f: Function, a: Elements, k: str) -> str:
    """One step of elimination in place. Gives the row that it swapped with row `k`."""
    (m, n), after = a.shape, f.emit(f"add i64 {k}, 1")
    place, best = Mutable(f, IRValue(k, int64)), Mutable(f, compute(f, magnitude, a[k, k]))
    with f.loop(after, m) as i:
        size = compute(f, magnitude, a[i, k])
        better = compute(f, ops.greater, size, best.get())
        place.set(compute(f, select, better, IRValue(i, int64), place.get()))
        best.set(compute(f, select, better, size, best.get()))
    row = place.get().text
    with f.loop(0, n) as j:
        a[k, j], a[row, j] = a[row, j], a[k, j]
    pivot = compute(f, select, compute(f, ops.equal, best.get(), 0), 1, a[k, k])
    with f.loop(after, m) as i:
        a[i, k] = ratio = compute(f, ops.divide, a[i, k], pivot)
        ratio = compute(f, ops.negative, ratio)
        with f.loop(after, n) as j:
            # Rounded twice, as eagerly, so that both find the same matrices exactly singular.
            a[i, j] = compute(f, ops.add, a[i, j], compute(f, ops.multiply, ratio, a[k, j]))
    return row

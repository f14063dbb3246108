"""Large matrix products, through the BLAS that SciPy ships."""

from __future__ import annotations

from functools import partial
from typing import Any

from probkit.compiler.llvm import products
from probkit.compiler.llvm.builder import Function, IRValue, constant
from probkit.compiler.llvm.instructions import not_equal
from probkit.compiler.llvm.steps import Writer
from probkit.compiler.llvm.symbols import fortran_integer
from probkit.compiler.loops.ir import BufferView, External
from probkit.core.dtypes import int8

PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}


def fortran(f: Function, library: str, name: str, *args: Any) -> None:
    """Call a routine of "blas" or "lapack", which takes everything by reference.

    An argument is a pointer's register, a one-letter option, an int, or an IRValue.
    """
    pointers = []
    for arg in args:
        if isinstance(arg, str) and arg.startswith("%"):
            pointers.append(arg)
            continue
        if not isinstance(arg, IRValue):
            arg = constant(
                *((ord(arg), int8) if isinstance(arg, str) else (arg, fortran_integer()))
            )
        pointers.append(f.slot(arg.type))
        f.store(pointers[-1], arg)
    f.call(f"{library}.{name}", "void", *[f"ptr {p}" for p in pointers])


def _transposed(view: BufferView) -> tuple[str, int]:
    """How to hand BLAS, which reads by columns, a matrix's transpose: an option and a stride."""
    (_, columns), (down, across) = view.shape, view.strides
    return ("N", down) if across == 1 and down >= columns else ("T", across)


def _over_batch(view: BufferView, batch: tuple[int, ...]) -> BufferView:
    own = [stride if n > 1 else 0 for n, stride in zip(view.shape[:-2], view.strides)]
    strides = (*[0] * (len(batch) - len(own)), *own, *view.strides[-2:])
    return view._replace(shape=batch + view.shape[-2:], strides=strides)


def matmul(writer: Writer, step: External) -> bool:
    """C = A B by rows is C' = B' A' by columns."""
    f, (out,) = writer.f, step.outputs
    lengths = [n for view in step.inputs for n in (*view.shape[-2:], *view.strides[-2:])]
    if out.dtype.name not in PREFIXES or not all(0 < n < 2**31 for n in lengths):
        return False
    masked, batch = step.params["masked"], out.shape[:-2]
    if masked is not None and out.dtype.kind == "c":
        return False

    def product(a: BufferView, b: BufferView, c: BufferView) -> None:
        (of_a, lda), (of_b, ldb), (m, k), n = _transposed(a), _transposed(b), a.shape, b.shape[1]
        one, zero = constant(1, c.dtype), constant(0, c.dtype)
        operands = (writer.address(b), ldb, writer.address(a), lda, zero, writer.address(c), n)
        fortran(f, "blas", PREFIXES[c.dtype.name] + "gemm", of_b, of_a, n, m, k, one, *operands)

    routine = partial(products.multiply, writer) if products.suits(*step.inputs) else product
    writer.for_each([*[_over_batch(v, batch) for v in step.inputs], out], len(batch), routine)
    mend_masked(writer, step, out)
    return True


def mend_masked(writer: Writer, step: External, out: BufferView) -> None:
    """Have Python redo a `masked` product, if an operand was not finite.

    That spoils a whole row or column of `out`, its matrices, so the first row and column show it.
    """
    f = writer.f
    if step.params["masked"] is None or not out.size:
        return
    total = writer.scratch((), out.dtype)
    f.store(writer.address(total), constant(0, out.dtype))
    for shape in ((*out.shape[:-2], 1, out.shape[-1]), (*out.shape[:-1], 1)):
        spread = total._replace(shape=shape, strides=(0,) * len(shape))
        writer.copy(out._replace(shape=shape), spread, "add")
    value = f.load(writer.address(total), out.dtype)
    residue = value._replace(text=f.emit(f"fsub {value}, {value.text}"))
    with f.when(not_equal(f, residue, residue).text, rarely=True):
        writer.evaluate(step)

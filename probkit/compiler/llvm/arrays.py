"""Views addressed by index from LLVM IR, for routines that are written as plain loops."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from probkit.compiler.llvm.builder import Function, IRValue, constant, memory_type
from probkit.compiler.llvm.instructions import INSTRUCTIONS
from probkit.compiler.llvm.steps import Writer
from probkit.compiler.loops.ir import BufferView
from probkit.core import ops
from probkit.core.ops.arithmetic import magnitude, muladd
from probkit.core.primitive import Primitive


class Elements:
    """A view of any rank, indexed by Python ints or by i64 registers."""

    def __init__(self, writer: Writer, view: BufferView) -> None:
        self.f, self.dtype, self.shape = writer.f, view.dtype, view.shape
        self.start, self.strides = writer.address(view), view.strides

    def address(self, index: Any) -> str:
        pointer = self.start
        for i, stride in zip(index if isinstance(index, tuple) else (index,), self.strides):
            pointer = self.f.offset(pointer, f"[{abs(stride)} x {memory_type(self.dtype)}]",
                i if stride >= 0 else self.f.emit(f"sub i64 0, {i}"))  # fmt: skip
        return pointer

    def __getitem__(self, index: Any) -> IRValue:
        return self.f.load(self.address(index), self.dtype)

    def __setitem__(self, index: Any, value: IRValue | float) -> None:
        """A vector fills consecutive places."""
        self.f.store(self.address(index), _value(value, self.dtype))

    def run(self, index: Any, lanes: int) -> IRValue:
        """Consecutive elements, as a vector."""
        return self.f.load(self.address(index), self.dtype, lanes)

    @contextmanager
    def each(self) -> Iterator[tuple[str, ...]]:
        """The block runs for the index of each element."""
        with _loops(self.f, self.shape) as index:
            yield index


@contextmanager
def _loops(f: Function, shape: Sequence[int]) -> Iterator[tuple[str, ...]]:
    if not shape:
        yield ()
        return
    with f.loop(0, shape[0]) as i, _loops(f, shape[1:]) as rest:
        yield (i, *rest)


class Mutable:
    """A value that changes in a loop, which LLVM keeps in a register."""

    def __init__(self, f: Function, first: IRValue) -> None:
        self.f, self.like, self.pointer = f, first, f.slot(first.type)
        self.set(first)

    def get(self) -> IRValue:
        return self.like._replace(text=self.f.emit(f"load {self.like.type}, ptr {self.pointer}"))

    def set(self, value: IRValue) -> None:
        self.f.do(f"store {value}, ptr {self.pointer}")


def _value(x: IRValue | float, dtype: Any, lanes: int = 1) -> IRValue:
    return x if isinstance(x, IRValue) else constant(x, dtype, lanes)


def compute(f: Function, primitive: Primitive, *args: IRValue | float) -> IRValue:
    """An elementwise operation of registers. Python numbers adapt."""
    like = [x for x in args if isinstance(x, IRValue)][-1]
    return INSTRUCTIONS[primitive](f, *[_value(x, like.dtype, like.lanes) for x in args])


def is_finite(f: Function, x: IRValue) -> IRValue:
    return compute(f, ops.less, compute(f, magnitude, x), math.inf)


def transposed(view: BufferView) -> BufferView:
    return view._replace(shape=view.shape[::-1], strides=view.strides[::-1])


def flipped(view: BufferView, axes: Sequence[int]) -> BufferView:
    """The view with `axes` running backward."""
    last = sum((view.shape[i] - 1) * view.strides[i] for i in axes)
    strides = tuple(-s if i in axes else s for i, s in enumerate(view.strides))
    start = view.start._replace(offset=view.start.offset + last)
    return view._replace(strides=strides, start=start)


def symmetrise(writer: Writer, source: BufferView, target: BufferView) -> None:
    """Put the mean of a matrix and its transpose in the target's lower triangle, and 0 above."""
    f, a, out = writer.f, Elements(writer, source), Elements(writer, target)
    with f.loop(0, source.shape[0]) as i:
        diagonal_end = f.emit(f"add i64 {i}, 1")
        with f.loop(0, diagonal_end) as j:
            out[i, j] = compute(f, muladd, a[i, j], 0.5, compute(f, ops.multiply, a[j, i], 0.5))
        with f.loop(diagonal_end, source.shape[0]) as j:
            out[i, j] = 0


def fill_unless(writer: Writer, ok: IRValue, views: Sequence[BufferView]) -> None:
    """Fill the views with NaN, unless `ok`."""
    with writer.f.when(writer.f.emit(f"xor {ok}, true"), rarely=True):
        for view in views:
            out = Elements(writer, view)
            with out.each() as index:
                out[index] = math.nan

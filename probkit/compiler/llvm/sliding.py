"""Convolutions: matrix products that read the patches in place, through tables of offsets."""

from __future__ import annotations

import math
from contextlib import ExitStack

from probkit.compiler.llvm import products
from probkit.compiler.llvm.blas import mend_masked
from probkit.compiler.llvm.steps import Writer
from probkit.compiler.loops.ir import BufferView, External, contiguous_strides
from probkit.core.dtypes import Shape, int64
from probkit.core.sliding import slide_p


def product(writer: Writer, step: External) -> bool:
    """Write `slide_p` or `weigh_windows_p`, whose images have been padded already."""
    if not products.has_wide_vectors():
        return False
    (x, b), (out,), windows = step.inputs, step.outputs, step.params["windows"]
    *of_images, down, across, of_channels = x.strides
    scaled = lambda by: (by[0] * down, by[1] * across)
    pixels = (*x.shape[:-3], *windows.counts), (*of_images, *scaled(windows.strides))
    taps = (*windows.size, x.shape[-1]), (*scaled(windows.dilation), of_channels)
    axes = (pixels, taps) if step.primitive is slide_p else (taps, pixels)
    a, columns = products.Indirect(x, *[_offsets(writer, *axis) for axis in axes]), b.shape[1]
    c = out._replace(shape=(a.shape[0], columns), strides=(columns, 1))
    products.multiply(writer, a, b, c)
    mend_masked(writer, step, c)
    return True


def _offsets(writer: Writer, shape: Shape, strides: Shape) -> BufferView:
    """A table of where each element is, in a view with this shape and these strides."""
    f, table = writer.f, writer.scratch((math.prod(shape),), int64)
    entry, offset = writer.address(table), "0"
    with ExitStack() as loops:
        for length, stride, entries in zip(shape, strides, contiguous_strides(shape)):
            i = loops.enter_context(f.loop(0, length))
            entry = f.offset(entry, "i64", f.emit(f"mul i64 {i}, {entries}"))
            offset = f.emit(f"add i64 {offset}, {f.emit(f'mul i64 {i}, {stride}')}")
        f.do(f"store i64 {offset}, ptr {entry}")
    return table

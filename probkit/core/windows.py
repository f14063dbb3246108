"""Sliding windows over images: where they fall, and the linear map that copies them out."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from probkit.core import ops
from probkit.core.devices import Array
from probkit.core.dtypes import DType, Shape
from probkit.core.primitive import LinearPrimitive
from probkit.core.tensor import Tensor

Pair = tuple[int, int]


class Windows(NamedTuple):
    """Where windows fall on an image. Each field gives rows, then columns."""

    image: Shape
    size: Shape
    strides: Shape
    dilation: Shape
    margins: tuple[Pair, ...]

    @property
    def padded(self) -> Shape:
        """The image's size with its margins."""
        return tuple(n + sum(margin) for n, margin in zip(self.image, self.margins))

    @property
    def counts(self) -> Shape:
        """How many windows there are."""
        axes = zip(self.padded, self.size, self.strides, self.dilation)
        return tuple((n - (k - 1) * d - 1) // s + 1 for n, k, s, d in axes)

    @property
    def interior(self) -> tuple[Any, ...]:
        """The index of the image within the padded image."""
        spans = [slice(m[0], m[0] + n) for n, m in zip(self.image, self.margins)]
        return (..., *spans, slice(None))

    def taps(self, axis: int, trailing: int = 0) -> list[tuple[Any, ...]]:
        """For each row (axis 0) or column (1) of the window, the index of the pixels that it sees.

        The index is into a padded image with `trailing` extra axes after its columns. Working
        along one axis at a time takes rows + columns operations, where each pixel would take one.
        """
        step, gap = self.strides[axis], self.dilation[axis]
        span, rest = (self.counts[axis] - 1) * step + 1, [slice(None)] * (2 - axis + trailing)
        starts = range(0, self.size[axis] * gap, gap)
        return [(..., slice(start, start + span, step), *rest) for start in starts]

    def pad(self, x: Tensor, value: Any = 0) -> Tensor:
        """`x` with its margins, which hold `value`."""
        if self.padded == self.image:
            return x
        shape = (*x.shape[:-3], *self.padded, x.shape[-1])
        return ops.full(shape, value, dtype=x.dtype, device=x.device).at[self.interior].set(x)

    def reduce(self, combine: Callable[..., Tensor], x: Tensor, margin: Any = 0) -> Tensor:
        """Each window's pixels, row by row, folded with an associative `combine`."""
        x = self.pad(x, margin)
        for axis in (1, 0):
            x = functools.reduce(combine, [x[seen] for seen in self.taps(axis)])
        return x


def _infer_patches(x: Tensor, windows: Windows) -> tuple[Shape, DType]:
    return (*x.shape[:-3], *windows.counts, *windows.size, x.shape[-1]), x.dtype


def _patches(x: Array, windows: Windows) -> Array:
    padded = np.zeros_like(x, shape=(*x.shape[:-3], *windows.padded, x.shape[-1]), order="C")
    padded[windows.interior] = x
    strips = np.stack([padded[seen] for seen in windows.taps(1)], axis=-2)
    return np.stack([strips[seen] for seen in windows.taps(0, 1)], axis=-3)


def _expand_patches(x: Tensor, windows: Windows) -> Tensor:
    padded = windows.pad(x)
    strips = ops.stack([padded[seen] for seen in windows.taps(1)], axis=-2)
    return ops.stack([strips[seen] for seen in windows.taps(0, 1)], axis=-3)


def _stages(p: Any, windows: Windows) -> tuple[Shape, Shape]:
    """The shapes of the strips, and of the padded images, that patches shaped as `p` come from."""
    batch, (height, width) = p.shape[:-5], windows.padded
    return (*batch, height, windows.counts[1], *p.shape[-2:]), (*batch, height, width, p.shape[-1])


def _overlap(p: Array, windows: Windows) -> Array:
    strips, padded = (np.zeros_like(p, shape=shape, order="C") for shape in _stages(p, windows))
    for i, seen in enumerate(windows.taps(0, 1)):
        strips[seen] += p[..., i, :, :]
    for j, seen in enumerate(windows.taps(1)):
        padded[seen] += strips[..., j, :]
    return padded[windows.interior]


def _expand_overlap(p: Tensor, windows: Windows) -> Tensor:
    strips, padded = (ops.zeros(s, dtype=p.dtype, device=p.device) for s in _stages(p, windows))
    for i, seen in enumerate(windows.taps(0, 1)):
        strips = strips.at[seen].add(p[..., i, :, :])
    for j, seen in enumerate(windows.taps(1)):
        padded = padded.at[seen].add(strips[..., j, :])
    return padded[windows.interior]


# (..., height, width, channels) to (..., rows, columns, window rows, window columns, channels).
patches_p: LinearPrimitive = LinearPrimitive(
    "patches",
    core_ndim=3,
    infer=_infer_patches,
    evaluate=_patches,
    expand=_expand_patches,
    transpose=lambda node, g, i: overlap_p(g, **node.params),
)
# Its transpose: each patch is added back where it came from.
overlap_p: LinearPrimitive = LinearPrimitive(
    "overlap_patches",
    core_ndim=5,
    infer=lambda p, windows: ((*p.shape[:-5], *windows.image, p.shape[-1]), p.dtype),
    evaluate=_overlap,
    expand=_expand_overlap,
    transpose=lambda node, g, i: patches_p(g, **node.params),
)

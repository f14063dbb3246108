"""Convolutions as products with the matrix of patches, which has a row for each window.

One primitive multiplies by it and the other by its transpose, and each one's derivatives are
written in the two. Native code reads the patches where they lie.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.autodiff import Maybe
from probkit.core.batching import vmap
from probkit.core.devices import CPU, Array
from probkit.core.dtypes import DType, Shape
from probkit.core.ops.products import matmul_p
from probkit.core.primitive import Node, Primitive
from probkit.core.tensor import Tensor
from probkit.core.windows import Windows, overlap_p, patches_p

_MOST_OUTPUTS = 128  # With more, copying the patches is cheap beside the product, and BLAS wins.
_FEWEST_CHANNELS = 8  # With fewer, a convolution back to them would leave its vectors half empty.
_PATCH_CELLS = 2**20  # Copied at a time when it runs eagerly, so that they stay in the cache.


def patch_matrix(x: Any, windows: Windows) -> tuple[int, int]:
    """The shape of the matrix: how many windows there are, and how many numbers each sees."""
    return math.prod((*x.shape[:-3], *windows.counts)), math.prod(windows.size) * x.shape[-1]


def by_patches(x: Tensor, filters: Tensor, windows: Windows) -> Tensor:
    """`slide_p` for any dtype, as a product with patches that have been copied out."""
    seen = patches_p(x, windows=windows)
    return ops.reshape(seen, (*seen.shape[:-3], len(filters))) @ filters


def _copying(back: bool, x: Tensor, b: Tensor, windows: Windows, masked: int | None) -> Tensor:
    a = ops.reshape(patches_p(x, windows=windows), patch_matrix(x, windows))
    return ops.reshape(matmul_p(a.T if back else a, b, masked=masked), _shape(back, x, b, windows))


def _shape(back: bool, x: Any, b: Any, windows: Windows) -> Shape:
    rows = patch_matrix(x, windows)[1:] if back else (*x.shape[:-3], *windows.counts)
    return *rows, b.shape[1]


def _spread(g: Tensor, filters: Tensor, windows: Windows) -> Tensor:
    """The transpose of `slide_p` in its images: (..., rows, columns, outputs) back to pixels."""
    reach = [(k - 1) * d for k, d in zip(windows.size, windows.dilation)]
    margins = tuple((r - before, r - after) for r, (before, after) in zip(reach, windows.margins))
    wide = len(filters) >= _FEWEST_CHANNELS * math.prod(windows.size)
    if wide and windows.strides == (1, 1) and min(map(min, margins)) >= 0:
        turned = ops.reshape(filters, (*windows.size, -1, g.shape[-1]))[::-1, ::-1].mT
        back = windows._replace(image=windows.counts, margins=margins)
        return slide_p(g, ops.reshape(turned, (-1, turned.shape[-1])), windows=back, masked=0)
    # With a stride, few windows reach each pixel: a convolution would mostly multiply zeros.
    patches = matmul_p(ops.reshape(g, (-1, g.shape[-1])), filters.T, masked=0)
    return overlap_p(ops.reshape(patches, (*g.shape[:-1], *windows.size, -1)), windows=windows)


def _slide_vjp(node: Node, g: Tensor, wanted: Sequence[bool]) -> list[Maybe]:
    (x, filters), windows = node.inputs, node.params["windows"]
    weights = ops.reshape(g, (-1, g.shape[-1]))
    return [
        _spread(g, filters, windows) if wanted[0] else None,
        weigh_windows_p(x, weights, windows=windows, masked=1) if wanted[1] else None,
    ]


def _weigh_vjp(node: Node, g: Tensor, wanted: Sequence[bool]) -> list[Maybe]:
    (x, weights), windows = node.inputs, node.params["windows"]
    placed = ops.reshape(weights, _shape(False, x, weights, windows))
    return [
        _spread(placed, g, windows) if wanted[0] else None,
        ops.reshape(slide_p(x, g, windows=windows, masked=1), weights.shape) if wanted[1] else None,
    ]


def _jvp(node: Node, tangents: Sequence[Maybe]) -> list[Maybe]:
    (x, b), (dx, db) = node.inputs, tangents
    product = partial(node.primitive.bind, windows=node.params["windows"])
    terms = [] if dx is None else [product(dx, b, masked=0)]
    first, *rest = terms + ([] if db is None else [product(x, db, masked=1)])
    return [sum(rest, first)]


def _product(name: str, back: bool, vjp: Callable[..., Any]) -> Primitive:
    """The product with the matrix of patches, or if `back` with its transpose."""

    def infer(x: Tensor, b: Tensor, windows: Windows, masked: int | None) -> tuple[Shape, DType]:
        return _shape(back, x, b, windows), x.dtype

    def evaluate(x: Array, b: Array, windows: Windows, masked: int | None) -> Array:
        images = x.reshape(-1, *x.shape[-3:])
        rows, depth = patch_matrix(images[0], windows)
        step = max(_PATCH_CELLS // (rows * depth), 1) if type(x) is np.ndarray else len(images)
        parts = []
        for i in range(0, len(images), step):
            a = patches_p.evaluate(images[i : i + step], windows).reshape(-1, depth)
            pair = (a.T, b[i * rows : (i + step) * rows]) if back else (a, b)
            parts.append(matmul_p.evaluate(*pair, masked))
            if back:
                parts = [sum(parts[1:], parts[0])]
        return np.concatenate(parts).reshape(_shape(back, x, b, windows))

    def expand(x: Tensor, b: Tensor, windows: Windows, masked: int | None) -> Any:
        if x.device != CPU or windows.size == (1, 1) or b.shape[1] > _MOST_OUTPUTS:
            return _copying(back, x, b, windows, masked)
        if windows.padded == windows.image:
            return NotImplemented
        inside = windows._replace(image=windows.padded, margins=((0, 0), (0, 0)))
        return primitive(windows.pad(x), b, windows=inside, masked=masked)

    def batch(size: int, args: Sequence[Tensor], batched: Sequence[bool], **params: Any) -> Any:
        if not (back or batched[1]) and size:
            return primitive(*args, **params)
        axes = tuple(0 if each else None for each in batched)
        return vmap(partial(_copying, back, **params), axes)(*args)

    primitive: Primitive = Primitive(
        name,
        infer=infer,
        evaluate=evaluate,
        expand=expand,
        flops=lambda x, b, windows, masked: 2 * math.prod(patch_matrix(x, windows)) * b.shape[1],
        vjp=vjp,
        jvp=_jvp,
        batch=batch,
    )
    return primitive


# Both take (..., height, width, channels) images and a matrix, of one real dtype and not empty.
# `masked` is as for `matmul_p`. With (window's numbers, outputs) filters, the convolution:
slide_p: Primitive = _product("slide", False, _slide_vjp)
# With (windows, outputs) weights, the weighted sums of the patches, shaped as those filters:
weigh_windows_p: Primitive = _product("weigh_windows", True, _weigh_vjp)

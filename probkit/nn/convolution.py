"""Convolutions and pooling over images."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from probkit.core import ops, random
from probkit.core.dtypes import float32, float64
from probkit.core.options import as_count
from probkit.core.sliding import by_patches, slide_p
from probkit.core.tensor import Tensor, TensorLike, as_tensor
from probkit.core.windows import Windows, patches_p
from probkit.nn.functions import bias_add, channels_first, widened
from probkit.nn.initializers import Init, new_variable
from probkit.nn.module import Module
from probkit.nn.windows import (
    Padding,
    Sizes,
    as_padding,
    as_pair,
    channels_last,
    in_format,
    windows_over,
)


def _windows_for(
    name: str, x: TensorLike, filters: Tensor, data_format: str, **geometry: Any
) -> tuple[Tensor, Windows]:
    x = channels_last(x, data_format, name)
    if filters.ndim != 4 or filters.shape[2] != x.shape[-1]:
        raise ValueError(
            f"{name} got {data_format} images of shape {in_format(x, data_format).shape}, whose "
            f"{x.shape[-1]} channels need filters shaped (rows, columns, {x.shape[-1]}, outputs), "
            f"not {filters.shape}"
        )
    return x, windows_over(x, (filters.shape[0], filters.shape[1]), **geometry)


def conv2d(
    x: TensorLike,
    filters: TensorLike,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    data_format: str = "NHWC",
    *,
    dilation: Sizes = 1,
    bias: TensorLike = None,
) -> Tensor:
    """The cross-correlation of images with (rows, columns, inputs, outputs) filters.

    `x` and the result are (batch, height, width, channels), or (batch, channels, height, width) for
    "NCHW". "SAME" pads with zeros to give ceil(size / stride) positions, with an odd margin's extra
    row last; "VALID" does not pad; numbers give the margins. `bias` is (outputs,).

    >>> pk.nn.conv2d(pk.ones((1, 2, 3, 1)), pk.ones((2, 2, 1, 1)))[0, :, :, 0]
    Tensor([[4., 4., 2.],
            [2., 2., 1.]])
    """
    filters = as_tensor(filters)
    x, windows = _windows_for(
        "conv2d", x, filters, data_format, strides=strides, padding=padding, dilation=dilation
    )
    matrix = ops.reshape(filters, (math.prod(filters.shape[:-1]), filters.shape[-1]))
    if (dtype := ops.result_type(x, filters)) in (float32, float64) and x.size and matrix.size:
        out = slide_p(ops.astype(x, dtype), ops.astype(matrix, dtype), windows=windows, masked=None)
    else:
        out = by_patches(x, matrix, windows)
    return in_format(out if bias is None else bias_add(out, bias), data_format)


def depthwise_conv2d(
    x: TensorLike,
    filters: TensorLike,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    data_format: str = "NHWC",
    *,
    dilation: Sizes = 1,
    bias: TensorLike = None,
) -> Tensor:
    """`conv2d` of each channel alone, with (rows, columns, channels, multiplier) filters.

    Filter `m` of channel `c` gives output channel `c * multiplier + m`.
    """
    filters = as_tensor(filters)
    geometry = {"strides": strides, "padding": padding, "dilation": dilation}
    x, windows = _windows_for("depthwise_conv2d", x, filters, data_format, **geometry)
    out = ops.sum(patches_p(x, windows=windows)[..., None] * filters, axis=(-4, -3))
    out = ops.reshape(out, (*out.shape[:-2], math.prod(filters.shape[2:])))
    return in_format(out if bias is None else bias_add(out, bias), data_format)


def _pooling_windows(x: Tensor, window: Sizes, strides: Sizes | None, padding: Padding) -> Windows:
    windows = windows_over(x, window, window if strides is None else strides, padding)
    if any(max(margin) >= size for margin, size in zip(windows.margins, windows.size)):
        raise ValueError(f"padding {padding} leaves a window of {window} with no pixel in it")
    return windows


def max_pool(
    x: TensorLike,
    window: Sizes = 2,
    strides: Sizes | None = None,
    padding: Padding = "VALID",
    data_format: str = "NHWC",
) -> Tensor:
    """The largest value in each window, with shapes as in `conv2d`. `strides` default to `window`.

    Padding is never the largest. Of tied values, the first takes the whole derivative.

    >>> pk.nn.max_pool(pk.arange(8.0).reshape(1, 2, 4, 1)).ravel()
    Tensor([5., 7.])
    """
    x = channels_last(x, data_format, "max_pool")
    windows = _pooling_windows(x, window, strides, padding)
    lowest = {"f": -math.inf, "b": False}.get(x.dtype.kind)
    larger = lambda best, new: ops.where((new > best) | (new != new), new, best)
    out = windows.reduce(larger, x, np.iinfo(x.dtype).min if lowest is None else lowest)
    return in_format(out, data_format)


def avg_pool(
    x: TensorLike,
    window: Sizes = 2,
    strides: Sizes | None = None,
    padding: Padding = "VALID",
    data_format: str = "NHWC",
) -> Tensor:
    """The mean of each window, shaped as `max_pool`'s result. Padding does not count."""
    x, dtype = widened(channels_last(x, data_format, "avg_pool"), "avg_pool")
    windows = _pooling_windows(x, window, strides, padding)
    pixels = windows.reduce(ops.add, ops.ones((*windows.image, 1), dtype=x.dtype, device=x.device))
    return in_format(ops.astype(windows.reduce(ops.add, x) / pixels, dtype), data_format)


class _Sliding(Module):
    """A layer that slides a window over images."""

    def _place(self, strides: Sizes, padding: Padding, data_format: str) -> None:
        self.strides = as_pair("strides", strides)
        as_padding(padding)
        self.padding = padding
        self.data_format = "NCHW" if channels_first(data_format) else "NHWC"


class Conv2D(_Sliding):
    """`conv2d` with a `.weight` shaped (*kernel_size, inputs, outputs) and an (outputs,) `.bias`.

    >>> pk.nn.Conv2D(3, 8, 3, strides=2)(pk.ones((5, 28, 28, 3))).shape
    (5, 14, 14, 8)
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel_size: Sizes,
        *,
        strides: Sizes = 1,
        padding: Padding = "SAME",
        data_format: str = "NHWC",
        dilation: Sizes = 1,
        bias: bool = True,
        init: Init = "glorot_uniform",
        dtype: Any = float32,
        seed: random.Seed = None,
    ) -> None:
        self._place(strides, padding, data_format)
        self.dilation = as_pair("dilation", dilation)
        channels = as_count("inputs", inputs), as_count("outputs", outputs)
        self.weight = new_variable(
            init, as_pair("kernel_size", kernel_size) + channels, dtype, seed
        )
        self.bias = new_variable(0, channels[1:], dtype) if bias else None

    def __call__(self, x: TensorLike, *, training: bool = False) -> Tensor:
        geometry = self.strides, self.padding, self.data_format
        return conv2d(x, self.weight, *geometry, dilation=self.dilation, bias=self.bias)


class DepthwiseConv2D(_Sliding):
    """`depthwise_conv2d` with a `.weight` shaped (*kernel_size, channels, multiplier).

    Its `.bias`, like its output's channel axis, has length `channels * multiplier`.
    """

    def __init__(
        self,
        channels: int,
        kernel_size: Sizes,
        *,
        multiplier: int = 1,
        strides: Sizes = 1,
        padding: Padding = "SAME",
        data_format: str = "NHWC",
        dilation: Sizes = 1,
        bias: bool = True,
        init: Init = "glorot_uniform",
        dtype: Any = float32,
        seed: random.Seed = None,
    ) -> None:
        self._place(strides, padding, data_format)
        self.dilation = as_pair("dilation", dilation)
        size = as_pair("kernel_size", kernel_size)
        channels, multiplier = as_count("channels", channels), as_count("multiplier", multiplier)
        fans = math.prod(size), math.prod(size) * multiplier
        self.weight = new_variable(init, (*size, channels, multiplier), dtype, seed, fans)
        self.bias = new_variable(0, (channels * multiplier,), dtype) if bias else None

    def __call__(self, x: TensorLike, *, training: bool = False) -> Tensor:
        geometry = self.strides, self.padding, self.data_format
        return depthwise_conv2d(x, self.weight, *geometry, dilation=self.dilation, bias=self.bias)

"""Reading the arguments that place windows on images: sizes, padding and data formats."""

from __future__ import annotations

from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.options import as_count
from probkit.core.tensor import Tensor, TensorLike, as_tensor
from probkit.core.windows import Pair, Windows, patches_p
from probkit.nn.functions import channels_first

Sizes = int | tuple[int, int]
Padding = Any  # "SAME", "VALID", a width, (rows, columns), or ((top, bottom), (left, right)).


def as_pair(name: str, value: Any) -> Pair:
    """One size or two, as (rows, columns)."""
    values = value if isinstance(value, tuple | list) else (value, value)
    if len(values) != 2:
        raise ValueError(f"{name} must be one number or (rows, columns), not {value}")
    return as_count(name, values[0]), as_count(name, values[1])


def as_padding(padding: Padding) -> str | tuple[Pair, Pair]:
    """ "SAME", or the margins ((top, bottom), (left, right))."""
    name = padding.upper() if isinstance(padding, str) else None
    if name == "SAME":
        return name
    margins = np.array(0 if name == "VALID" else padding, dtype=object)
    whole = all(isinstance(n, int | np.integer) and n >= 0 for n in margins.flat)
    if not whole or margins.shape not in ((), (2,), (2, 2)):
        raise ValueError(
            "padding must be 'SAME', 'VALID', a width, (rows, columns) or "
            f"((top, bottom), (left, right)), not {padding!r}"
        )
    rows, columns = np.broadcast_to(margins.T, (2, 2)).T.astype(int).tolist()
    return tuple(rows), tuple(columns)


def windows_over(
    x: Tensor, size: Sizes, strides: Sizes, padding: Padding, dilation: Sizes = 1
) -> Windows:
    """The windows on (..., height, width, channels) images."""
    image, size = x.shape[-3:-1], as_pair("the window", size)
    strides, dilation = as_pair("strides", strides), as_pair("dilation", dilation)
    margins: Any = as_padding(padding)
    if margins == "SAME":  # An odd margin's extra row goes last.
        spans = [(k - 1) * d + 1 for k, d in zip(size, dilation)]
        totals = [max(k - 1 - (n - 1) % s, 0) for n, k, s in zip(image, spans, strides)]
        margins = tuple((total // 2, total - total // 2) for total in totals)
    windows = Windows(image, size, strides, dilation, margins)
    if min(windows.counts) < 1:
        raise ValueError(
            f"a window of {size} with dilation {dilation} does not fit an image of {image}; "
            "use padding='SAME' or a smaller window, and check data_format"
        )
    return windows


def channels_last(x: TensorLike, data_format: str, name: str) -> Tensor:
    """Images in `data_format` as (..., height, width, channels)."""
    x = as_tensor(x)
    if x.ndim < 4:
        raise ValueError(f"{name} needs a batch of {data_format} images, not shape {x.shape}")
    return ops.moveaxis(x, -3, -1) if channels_first(data_format) else x


def in_format(x: Tensor, data_format: str) -> Tensor:
    """(..., height, width, channels) images in `data_format`."""
    return ops.moveaxis(x, -1, -3) if channels_first(data_format) else x


def extract_patches(
    x: TensorLike,
    window: Sizes,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    data_format: str = "NHWC",
    *,
    dilation: Sizes = 1,
) -> Tensor:
    """What each position of a convolution sees, with the arguments of `conv2d`.

    In either format the result is (batch, rows, columns, window rows, window columns, channels).
    """
    x = channels_last(x, data_format, "extract_patches")
    return patches_p(x, windows=windows_over(x, window, strides, padding, dilation))

"""NumPy's functions that are a few of our operations, for tensors that NumPy cannot be given."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.control import scan
from probkit.core.ops.shaping import as_axes
from probkit.core.tensor import Tensor, as_tensor

_BOXCOX_SERIES = 0.1  # Below this, ten terms are exact to rounding.
_MOST_WINDOW_CELLS = 1 << 20  # Beyond this a convolution loops, which is slower only to start.


def at_least(ndim: int, x: Any) -> Tensor:
    """`x`, with leading axes of length 1 if it has fewer than `ndim`."""
    x = as_tensor(x)
    return x.reshape((1,) * (ndim - x.ndim) + x.shape)


def flat(x: Any, axis: int | None) -> tuple[Tensor, int]:
    """A tensor and an axis, where no axis means all the entries in one."""
    return (as_tensor(x).ravel(), 0) if axis is None else (as_tensor(x), axis)


def _inexact(x: Any) -> Tensor:
    """Integers and booleans as floats, so that their products and differences cannot wrap."""
    x = as_tensor(x)
    return x if x.dtype.kind in "fc" else ops.astype(x, float)


def _kron(a: Any, b: Any) -> Tensor:
    a, b = at_least(np.ndim(b), a), at_least(np.ndim(a), b)
    slow, fast = [k for n in a.shape for k in (n, 1)], [k for n in b.shape for k in (1, n)]
    return (a.reshape(slow) * b.reshape(fast)).reshape([m * n for m, n in zip(a.shape, b.shape)])


def _block(arrays: Any) -> Tensor:
    depth: Any = lambda x: 1 + depth(x[0]) if isinstance(x, list) else 0
    if not isinstance(arrays, list):
        return as_tensor(arrays)
    parts = [_block(x) for x in arrays]
    ndim = max(depth(arrays), *[x.ndim for x in parts])
    return ops.concat([at_least(ndim, x) for x in parts], axis=-depth(arrays))


def _interp(x: Any, xp: Any, fp: Any) -> Tensor:
    x, xp, fp = (
        ops.astype(y, ops.result_type(y.dtype, float)) for y in map(as_tensor, (x, xp, fp))
    )
    if xp.shape != fp.shape:
        raise ValueError(f"interp needs a value at each point, not {fp.shape} at {xp.shape}")
    i = ops.clip(ops.searchsorted(xp, x, side="right"), 1, len(xp) - 1)
    share = (x - xp[i - 1]) / (xp[i] - xp[i - 1])
    share = ops.where(x >= xp[-1], 1, ops.where(x < xp[0], 0, share))
    between = ops.chain(1 - share, fp[i - 1]) + ops.chain(share, fp[i])  # One may be infinite.
    return ops.where(ops.isnan(share), math.nan, between)


def _average(a: Any, axis: int | None = None, weights: Any = None) -> Tensor:
    a, weights = _inexact(a), ops.ones_like(a) if weights is None else as_tensor(weights)
    if weights.shape != a.shape:
        if axis is None or weights.shape != (a.shape[axis],):
            raise ValueError(f"weights of shape {weights.shape} do not fit {a.shape} along {axis}")
        a, axis = ops.moveaxis(a, axis, -1), -1
    return ops.sum(a * weights, axis) / ops.sum(weights, axis)


def _quantile(a: Any, q: Any, axis: Any = None) -> Tensor:
    a = _inexact(a)
    axes = as_axes(axis, a.ndim)
    rows = ops.moveaxis(a, axes, tuple(range(len(axes))))
    count, others = math.prod(rows.shape[: len(axes)]), rows.shape[len(axes) :]
    rows = ops.sort(ops.reshape(rows, (count, *others)), axis=0)
    if not ((q := np.asarray(q, float)) == q.clip(0, 1)).all():
        raise ValueError(f"a quantile lies between 0 and 1, but this one is {q}")
    share, below = np.modf(q * (len(rows) - 1))
    share, below = np.reshape(share, q.shape + (1,) * (rows.ndim - 1)), below.astype(int)
    low, high = rows[below], rows[below + (q * (len(rows) - 1) > below)]
    between = ops.where(share > 0, low + share * (high - low), low)
    return ops.where(ops.isnan(rows[-1]), math.nan, between)


def _convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    v, a = sorted([at_least(1, a), at_least(1, v)], key=len)
    n, m = len(a), len(v)
    # NumPy reads the mode, which adds -1, 0 or 1 times the overhang.
    count = n + (m - 1) * (len(np.convolve(np.ones(3), np.ones(min(m, 2)), mode)) - 3)  # type: ignore[call-overload]
    starts, padded, v = (n + m - 1 - count) // 2 + np.arange(count), ops.pad(a, m - 1), v[::-1]
    if count * m <= _MOST_WINDOW_CELLS:
        return padded[starts[:, None] + np.arange(m)] @ v
    return scan(lambda _, i: (None, padded[i + ops.iota(m, a.device)] @ v), None, starts)[1]


def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    y = ops.moveaxis(y, axis, -1)
    if x is not None:
        dx = ops.diff(x if np.ndim(x) == 1 else ops.moveaxis(at_least(y.ndim, x), axis, -1))
    return ops.sum(dx * (y[..., 1:] + y[..., :-1]), -1) / 2


def _split(split: Any, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    parts = split(np.arange(ary.shape[axis]), indices_or_sections)
    return [ops.take(ary, positions, axis=axis) for positions in parts]


def _delete(arr: Any, obj: Any, axis: int | None = None) -> Tensor:
    arr, axis = flat(arr, axis)
    return ops.take(arr, np.delete(np.arange(arr.shape[axis]), obj), axis=axis)


def _insert(arr: Any, obj: Any, values: Any) -> Tensor:
    arr, values = as_tensor(arr).ravel(), as_tensor(values).ravel()
    order = np.insert(np.arange(len(arr)), obj, len(arr) + np.arange(len(values)))
    return ops.concat([arr, values])[order]


def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    cases = [*zip(condlist, choicelist, strict=True)][::-1]
    return reduce(lambda rest, case: ops.where(case[0], case[1], rest), cases, default)


def _bincount(x: Any, weights: Any, minlength: int = 0) -> Tensor:
    return ops.segment_sum(_inexact(weights), x, max(int(np.max(x)) + 1, minlength))


def _boxcox(x: Any, power: Any) -> Tensor:
    """By its series near a power of zero, where a search starts and the quotient is 0 / 0."""
    log = ops.log(x)
    near = abs(z := power * log) < _BOXCOX_SERIES
    series = reduce(lambda rest, k: 1 + rest * z / k, range(10, 1, -1), ops.ones_like(z))
    return ops.where(near | (power == 0), ops.where(near, series, 1) * log, ops.expm1(z) / power)


def _ignoring_nan(function: Any, a: Any, b: Any) -> Tensor:
    return ops.where(ops.isnan(a), b, ops.where(ops.isnan(b), a, function(a, b)))


COMPOSED: dict[str, Callable[..., Any]] = {
    "kron": _kron,
    "block": _block,
    "multi_dot": lambda arrays: reduce(ops.matmul, arrays),
    "polyval": lambda p, x: reduce(lambda y, c: y * x + c, p, ops.zeros_like(_inexact(x))),
    "interp": _interp,
    "average": _average,
    "quantile": _quantile,
    "percentile": lambda a, q, axis=None: _quantile(a, np.divide(q, 100), axis),
    "median": lambda a, axis=None: _quantile(a, 0.5, axis),
    "convolve": _convolve,
    "trapezoid": _trapezoid,
    "split": partial(_split, np.split),
    "array_split": partial(_split, np.array_split),
    "delete": _delete,
    "insert": _insert,
    "select": _select,
    "bincount": _bincount,
    "boxcox": _boxcox,
    "fmax": partial(_ignoring_nan, ops.maximum),
    "fmin": partial(_ignoring_nan, ops.minimum),
    "exp2": lambda x: 2.0**x,
    **dict.fromkeys(["deg2rad", "radians"], lambda x: x * (math.pi / 180)),
    **dict.fromkeys(["rad2deg", "degrees"], lambda x: x * (180 / math.pi)),
}

"""Samplers: elementwise primitives of a key, a position and a distribution's parameters.

One function states each. The compiler takes it on scalars, and fuses it into the loop that uses the
draws. Eager calls run it on whole arrays, or natively where there are many.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from probkit.core import native, ops
from probkit.core.control import while_loop
from probkit.core.devices import CPU, Array, device_of
from probkit.core.dtypes import DType, as_dtype, float64, uint64
from probkit.core.graph import Graph
from probkit.core.ops.elementwise import Elementwise
from probkit.core.ops.shaping import as_shape
from probkit.core.primitive import Rule, common_device
from probkit.core.random.generator import Seed, next_key
from probkit.core.tensor import Tensor, is_concrete, wrap
from probkit.core.tracing import Spec, trace_graph

# Draws of this many values or more run natively, a block at a time. Size alone decides, since the
# two routes round differently and one seed must always give the same numbers.
_BLOCK = 1 << 16


def sampler(*partials: Rule | None, result: DType = float64) -> Callable[[Rule], Elementwise]:
    """Make a primitive of `function(key, index, *parameters)`, with a partial for each parameter.

    The function is straight-line code, but for `repeat`.
    """

    def make(function: Rule) -> Elementwise:
        def expand(key: Tensor, index: Tensor, *parameters: Tensor, **options: Any) -> Tensor:
            return function(key, ops.bitcast(index, uint64), *parameters, **options)

        def evaluate(*arrays: Array, **options: Any) -> Array:
            shape = np.broadcast_shapes(*[x.shape for x in arrays])
            if math.prod(shape) >= _BLOCK and native.enabled() and device_of(arrays[1]) == CPU:
                return _in_blocks(primitive, arrays, shape, tuple(options.items()))
            return expand(*map(wrap, arrays), **options)._data

        primitive = Elementwise(
            f"random{function.__name__}", function.__doc__ or "", evaluate, None, None, *partials,
            result=result, expand=expand, register=False,
        )  # fmt: skip
        return primitive

    return make


@cache
def _block_graph(primitive: Elementwise, specs: tuple[Spec, ...], options: Any) -> Graph:
    return trace_graph(lambda *xs: [primitive.bind(*xs, **dict(options))], specs)


def _in_blocks(primitive: Elementwise, arrays: Sequence[Array], shape: Any, options: Any) -> Array:
    size = math.prod(shape)
    flat = [x.reshape(()) if x.size == 1 else np.broadcast_to(x, shape).ravel() for x in arrays]
    specs = tuple(Spec((_BLOCK,) * x.ndim, x.dtype) for x in flat)
    run = native.runner(_block_graph(primitive, specs, options))
    out = np.empty(size, primitive.result)
    for start in range(0, size, _BLOCK):
        block = slice(first := min(start, size - _BLOCK), first + _BLOCK)
        out[block] = run(*[x[block] if x.ndim else x for x in flat])[0]
    return out.reshape(shape)


def repeat(step: Rule, state: Sequence[Tensor], fixed: Sequence[Tensor]) -> list[Tensor]:
    """Each element's state after `done, *state = step(trial, *state, *fixed)` says that it is done.

    `trial` counts from 0, as uint64.
    """
    trial = ops.zeros((), dtype=uint64)
    if not all(map(is_concrete, [*state, *fixed])):

        def body(carry: list[Tensor]) -> list[Tensor]:
            return [carry[0] + 1, *step(carry[0], *carry[2:], *fixed)]

        return while_loop(lambda carry: ~carry[1], body, [trial, ops.asarray(False), *state])[2:]

    shape = ops.broadcast_shapes(*[x.shape for x in [*state, *fixed]])
    flatten = lambda x: np.broadcast_to(x._data, shape).flatten()
    done, *results = map(flatten, step(trial, *state, *fixed))
    (pending,) = np.nonzero(~done)
    given = [flatten(x) if x.shape else x._data for x in fixed] if pending.size else []
    while pending.size:
        trial += 1
        done, *new = step(trial, *[wrap(x[pending] if x.ndim else x) for x in results + given])
        for result, value in zip(results, new):
            result[pending] = value._data
        pending = pending[np.broadcast_to(~done._data, pending.shape)]
    return [wrap(x.reshape(shape)) for x in results]


def draw(
    primitive: Elementwise,
    shape: Any,
    *parameters: Tensor,
    seed: Seed,
    device: str | None = None,
    **options: Any,
) -> Tensor:
    """One value for each position of `shape` followed by the parameters' broadcast shape."""
    shape = as_shape(shape) + ops.broadcast_shapes(*[x.shape for x in parameters])
    device = device or common_device(primitive.name, parameters)
    index = ops.reshape(ops.iota(math.prod(shape), device), shape)
    return primitive.bind(next_key(seed), index, *parameters, **options)


def require(ok: Tensor, message: str, *values: Tensor, dtype: DType = float64) -> None:
    """Raise ValueError, showing the first `values` that are not `ok`.

    Where that is only known later and `dtype` can hold NaN, the draw is left to be NaN instead.
    """
    if bool(ops.all(ok)) if is_concrete(ok) else (dtype.kind == "f" or not ok.size):
        return
    first = ops.argmin(ok)
    shown = [ops.broadcast_to(x, ok.shape).ravel()[first] for x in ops.stop_gradient(values)]
    ops.check(ok, ValueError, message, *shown)


def checked_dtype(name: str, dtype: Any, kinds: str) -> DType:
    """`dtype`, which must be of one of `kinds`."""
    dtype = as_dtype(dtype)
    if dtype.kind not in kinds:
        wanted = "floating-point" if kinds[0] == "f" else "integer"
        raise TypeError(f"{name} cannot draw {dtype} values; ask for a {wanted} dtype")
    return dtype

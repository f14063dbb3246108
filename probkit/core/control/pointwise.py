"""Elementwise primitives written as scalar algorithms, with branches and loops."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np

from probkit.core import native, ops
from probkit.core.autodiff import or_zeros, pushforward
from probkit.core.catalogue import DERIVATIVES
from probkit.core.devices import CPU, Array, device_of, move
from probkit.core.dtypes import DType, accumulator_dtype
from probkit.core.graph import Graph
from probkit.core.ops.elementwise import FLOAT, Elementwise
from probkit.core.primitive import Rule
from probkit.core.tensor import Tensor
from probkit.core.tracing import Spec, trace_graph

AUTOMATIC: Any = object()
# Eager calls share code compiled for these lengths, whatever their shape.
_BLOCKS = (16, 512, 8192)
_GPU_BLOCKS = (1024, 1 << 20)
_MOST_PADDING = 8  # Times the size. A call costs as much as some hundreds of elements.


class _Running(threading.local):
    """Native code hands back a primitive that it cannot lower, which must then be interpreted."""

    primitives: tuple[Elementwise, ...] = ()


_running = _Running()


def pointwise(
    name: str,
    doc: str,
    function: Callable[..., Tensor],
    *partials: Rule | int | None,
    evaluate: Rule | None = None,
    **options: Any,
) -> Elementwise:
    """An elementwise primitive from `function`, which maps scalars to a scalar of the same dtype.

    It may use `cond` and `while_loop`. Native code runs it on all lanes of a vector at once, and
    skips a branch that no lane takes. A partial given as `AUTOMATIC` is the forward derivative of
    `function` itself, and so on to any order. With no `evaluate`, eager calls run it natively too.
    """

    options.setdefault("kinds", FLOAT)

    def rules(wrt: tuple[int, ...]) -> list[Rule | int | None]:
        """The partials of the derivative in the arguments `wrt`."""
        return [rule_in(i, rule, wrt) for i, rule in enumerate(partials)]

    def rule_in(i: int, rule: Any, wrt: tuple[int, ...]) -> Rule | int | None:
        if rule is AUTOMATIC:
            return lambda out, *xs, **params: derivative(*sorted([*wrt, i])).bind(*xs, **params)
        if not wrt or not callable(rule):
            return None if wrt else rule
        # Partials commute, so differentiating the stated one spares compiling another variant.
        stated = lambda *xs, **params: rule(primitive.bind(*xs, **params), *xs, **params)
        return lambda out, *xs, **params: reduce(_slope, wrt, stated)(*xs, **params)

    @cache
    def derivative(*wrt: int) -> Elementwise:
        label, slope = name + "".join(f"_d{i}" for i in wrt), reduce(_slope, wrt, function)
        made = pointwise(label, doc, slope, *rules(wrt), **{**options, "register": False})
        made.is_own = primitive.is_own
        return made

    run = evaluate or (lambda *arrays, **params: _evaluate(primitive, arrays, params))
    primitive = Elementwise(name, doc, run, *rules(()), expand=function, **options)
    if automatic := {i for i, rule in enumerate(partials) if rule is AUTOMATIC}:
        DERIVATIVES[primitive] = automatic, derivative
    return primitive


def _slope(function: Callable[..., Tensor], i: int) -> Callable[..., Tensor]:
    def slope(*args: Tensor, **params: Any) -> Tensor:
        seeds = [ops.ones_like(x) if j == i else None for j, x in enumerate(args)]
        (y,), (tangent,) = pushforward(lambda *xs: [function(*xs, **params)], args, seeds)
        return or_zeros(tangent, y)

    return slope


@cache
def scalar_graph(primitive: Elementwise, dtypes: tuple[DType, ...], params: Any) -> Graph:
    """The graph of a primitive's `expand` on scalars, with no output if it declines these dtypes.

    `params` is a tuple of the parameters' items.
    """

    def expand(*args: Tensor) -> list[Tensor]:
        assert primitive.expand is not None
        out = primitive.expand(*args, **dict(params))
        return [] if out is NotImplemented else [out]

    return trace_graph(expand, [Spec((), dtype) for dtype in dtypes]).pruned()


@cache
def _block_graph(primitive: Elementwise, specs: tuple[Spec, ...], params: Any) -> Graph:
    return trace_graph(lambda *xs: [primitive.bind(*xs, **dict(params))], specs)


def _evaluate(primitive: Elementwise, arrays: tuple[Array, ...], params: dict[str, Any]) -> Array:
    shape = np.broadcast_shapes(*[x.shape for x in arrays])
    size, device, key = math.prod(shape), device_of(arrays[0]), tuple(params.items())
    flat = [np.broadcast_to(x.astype(accumulator_dtype(x.dtype)), shape).ravel() for x in arrays]
    out = np.empty_like(flat[0], dtype=primitive.result or arrays[-1].dtype)
    if not native.enabled() or primitive in _running.primitives:
        graph = scalar_graph(primitive, tuple(x.dtype for x in flat), key)
        for i in range(size):
            out[i] = move(graph.interpret(*[x[i, ...] for x in flat])[0], device)
        return out.reshape(shape)
    blocks = _BLOCKS if device == CPU else _GPU_BLOCKS
    block = max([blocks[0], *[n for n in blocks if n < _MOST_PADDING * size]])
    specs = tuple(Spec((block,), x.dtype, device) for x in flat)
    _running.primitives += (primitive,)
    try:
        for start in range(0, size, block):
            run = native.runner(_block_graph(primitive, specs, key))
            pieces = [np.resize(x[start : start + block], block) for x in flat]
            out[start : start + block] = run(*pieces)[0][: size - start]
    finally:
        _running.primitives = _running.primitives[:-1]
    return out.reshape(shape)

"""Samplers: elementwise primitives of a key, a position and a distribution's parameters.

One function states each. The compiler takes it on scalars, and fuses it into the loop that uses the
draws. Eager calls run it on whole arrays.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from probkit.core import native, ops, tree
from probkit.core.catalogue import internal
from probkit.core.context import current, eagerly
from probkit.core.control import cond, while_loop
from probkit.core.control.call import call_staged
from probkit.core.devices import Array, move
from probkit.core.dtypes import DType, as_dtype, float64, uint64
from probkit.core.ops.elementwise import Elementwise
from probkit.core.ops.shaping import as_shape
from probkit.core.primitive import Rule, common_device
from probkit.core.random.generator import Seed, next_key
from probkit.core.tensor import Tensor, as_tensor, is_concrete, wrap
from probkit.core.tracing import Spec, Staged, stage

# Eager draws of this many values or more are compiled. Size alone decides, since the two routes
# round differently and one seed must always give the same numbers.
_MANY = 1 << 16


def sampler(*partials: Rule | None, result: DType = float64) -> Callable[[Rule], Elementwise]:
    """Make a primitive of `function(key, index, *parameters)`, with a partial for each parameter.

    The function is straight-line code, but for `repeat` and `rarely`.
    """

    def make(function: Rule) -> Elementwise:
        def expand(key: Tensor, index: Tensor, *parameters: Tensor, **options: Any) -> Tensor:
            return function(key, ops.bitcast(index, uint64), *parameters, **options)

        def evaluate(*arrays: Array, **options: Any) -> Array:
            return expand(*map(wrap, arrays), **options)._data

        primitive = Elementwise(
            f"random{function.__name__}", function.__doc__ or "", evaluate, None, None, *partials,
            result=result, expand=expand, register=False,
        )  # fmt: skip
        return internal(primitive)

    return make


def rarely(needed: Tensor, compute: Callable[[], Tensor], otherwise: Tensor) -> Tensor:
    """`compute()` where it is `needed`. Native code skips it unless some lane needs it."""
    if not is_concrete(needed):
        return cond(needed, compute, lambda: otherwise)
    return ops.where(needed, compute(), otherwise) if needed._data.any() else otherwise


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
    device = common_device("a draw", [*state, *fixed])
    flatten = lambda x: np.broadcast_to(move(x._data, device), shape).flatten()
    done, *results = map(flatten, step(trial, *state, *fixed))
    (pending,) = np.nonzero(~done)
    given = [flatten(x) if x.shape else x._data for x in fixed] if pending.size else []
    while pending.size:
        trial += 1
        done, *new = step(trial, *[wrap(x[pending] if x.ndim else x) for x in results + given])
        for result, value in zip(results, new):
            result[pending] = move(value._data, device)
        pending = pending[np.broadcast_to(~done._data, pending.shape)]
    return [wrap(x.reshape(shape)) for x in results]


def in_one_pass(function: Rule, size: int, *args: Any, **static: Any) -> Any:
    """`function(*args, **static)`, compiled if it makes many values and nothing is tracing.

    `args` are trees of tensors, a key among them. `function` must not be made anew for each call.
    """
    if size < _MANY or current().trace is not None or not native.enabled():
        return function(*args, **static)
    leaves, structure = tree.flatten(args)
    leaves = [as_tensor(x) for x in leaves]
    specs = tuple(Spec(x.shape, x.dtype, x.device) for x in leaves)
    return call_staged(_staged(function, structure, specs, tuple(static.items())), leaves)


@lru_cache(maxsize=64)
def _staged(function: Rule, structure: Any, specs: tuple[Spec, ...], static: Any) -> Staged:
    with eagerly():
        return stage(
            lambda *xs: function(*structure.unflatten(xs), **dict(static)), specs, "a draw"
        )


def _cast(x: Tensor, *, dtype: DType) -> Tensor:
    return ops.astype(x, dtype)


def _bind(key: Tensor, parameters: Any, extras: Any, *, plan: Any, **options: Any) -> Tensor:
    primitive, shape, device, finish, dtype = plan
    index = ops.reshape(ops.iota(math.prod(shape), device), shape)
    return finish(primitive.bind(key, index, *parameters, **options), *extras, dtype=dtype)


def draw(
    primitive: Elementwise,
    shape: Any,
    *parameters: Tensor,
    seed: Seed,
    device: str | None = None,
    dtype: DType | None = None,
    finish: Rule = _cast,
    extras: tuple[Tensor, ...] = (),
    **options: Any,
) -> Tensor:
    """`finish(x, *extras, dtype=dtype)`, where `x` holds a value of the sampler at each position.

    Its shape is `shape`, followed by the broadcast shape of the parameters and extras.
    """
    tensors = parameters + extras
    shape = as_shape(shape) + ops.broadcast_shapes(*[x.shape for x in tensors])
    device = device or common_device(primitive.name, tensors)
    options["plan"] = primitive, shape, device, finish, primitive.result if dtype is None else dtype
    return in_one_pass(_bind, math.prod(shape), next_key(seed), parameters, extras, **options)


def require(
    ok: Tensor,
    message: str,
    *values: Tensor,
    dtype: DType = float64,
    error: type[ValueError] = ValueError,
) -> None:
    """Raise `error`, showing the first `values` that are not `ok`.

    Where that is only known later and `dtype` can hold NaN, the draw is left to be NaN instead.
    """
    if bool(ops.all(ok)) if is_concrete(ok) else (dtype.kind == "f" or not ok.size):
        return
    first = ops.argmin(ok)
    shown = [ops.broadcast_to(x, ok.shape).ravel()[first] for x in ops.stop_gradient(values)]
    ops.check(ok, error, message, *shown)


def checked_dtype(name: str, dtype: Any, kinds: str) -> DType:
    """`dtype`, which must be of one of `kinds`."""
    dtype = as_dtype(dtype)
    if dtype.kind not in kinds:
        wanted = "floating-point" if kinds[0] == "f" else "integer"
        raise TypeError(f"{name} cannot draw {dtype} values; ask for a {wanted} dtype")
    return dtype

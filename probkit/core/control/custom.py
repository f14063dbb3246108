"""Ways out of the engine: plain Python inside a graph, and hand-written derivatives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from probkit.core import ops, tree
from probkit.core.autodiff import Maybe, or_zeros
from probkit.core.batching import vmap
from probkit.core.context import user_frame
from probkit.core.control.scans import one_at_a_time
from probkit.core.derivatives import matching
from probkit.core.devices import CPU, Array, device_of, move
from probkit.core.dtypes import as_dtype
from probkit.core.ops.shaping import with_batch
from probkit.core.primitive import Node, Primitive
from probkit.core.tensor import Tensor, as_tensor
from probkit.core.tracing import Spec


def callback(fn: Callable[..., Any], *args: Any, like: Any) -> Any:
    """Call plain Python on NumPy copies of `args`, inside `jit` and loops too.

    `like` is a tensor, or a tree of them, with the shapes and dtypes of the result; None if there
    is none. Callbacks run in program order, and once for each example under `vmap`. To
    differentiate through one, wrap it in `custom_vjp`.

    >>> pk.jit(lambda x: pk.callback(np.sort, x, like=x))(pk.asarray([3.0, 1.0, 2.0]))
    Tensor([1., 2., 3.])
    """
    leaves, structure = tree.flatten(args)
    examples, result_structure = tree.flatten(like)
    examples = [x if hasattr(x, "dtype") else as_tensor(x) for x in examples]
    kinds = tuple(Spec(tuple(x.shape), as_dtype(x.dtype)) for x in examples)
    name = f"the callback {getattr(fn, '__name__', fn)!s} at {user_frame()[0]}"

    def run(*arrays: Array) -> list[Array]:
        result = fn(*structure.unflatten(move(x, CPU).copy() for x in arrays))
        if not kinds:
            return []
        try:
            results = [np.array(x) for x in result_structure.flatten_up_to(result)]
        except ValueError as error:
            raise TypeError(f"{name} did not return a tree like `like`: {error}") from None
        for x, kind in zip(results, kinds):
            if x.shape != kind.shape or not np.can_cast(x.dtype, kind.dtype, "same_kind"):
                raise (ValueError if x.shape != kind.shape else TypeError)(
                    f"{name} returned {x.dtype} of shape {x.shape}, "
                    f"but `like` promised {kind.dtype} of shape {kind.shape}"
                )
        device = max(map(device_of, arrays), default=CPU)
        return [move(x.astype(kind.dtype), device) for x, kind in zip(results, kinds)]

    outputs = callback_p(*map(as_tensor, leaves), run=run, kinds=kinds, name=name)
    return result_structure.unflatten(outputs)


def _no_rule(node: Node, *_: Any) -> None:
    raise TypeError(
        f"cannot differentiate through {node.params['name']}, which has no derivative rule; "
        "give it one with pk.custom_vjp, or pass its arguments through pk.stop_gradient"
    )


callback_p = Primitive(
    "callback",
    infer=lambda *args, kinds, **_: [(kind.shape, kind.dtype) for kind in kinds],
    evaluate=lambda *arrays, run, **_: run(*arrays),
    vjp=_no_rule,
    batch=lambda *args, **params: one_at_a_time(callback_p, *args, **params),
    multiple=True,
    effect="calls",
)


class custom_vjp:
    """Give a function a hand-written reverse derivative, from which forward mode follows too.

    `f.defvjp(forward, backward)` sets the rule. `forward(*args)` gives `(f(*args), residuals)`, and
    `backward(residuals, cotangent)` a tuple with a cotangent, or None, shaped like each argument.
    Arguments at `nondiff_argnums` may be any Python values, and come first in `backward`'s call.
    `forward` runs when the derivative is asked for, so it must not draw random numbers.

    >>> clipped = pk.custom_vjp(lambda x: x)
    >>> clipped.defvjp(lambda x: (x, None), lambda _, g: (pk.clip(g, -1, 1),))
    >>> pk.grad(lambda x: 5 * clipped(x))(2.0)
    Tensor(1.)
    """

    def __init__(self, f: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f = f
        self._static = tuple(sorted(nondiff_argnums))
        self._rule: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        """Set the derivative rule."""
        self._rule = forward, backward

    def __call__(self, *args: Any) -> Any:
        name = getattr(self._f, "__name__", "this function")
        if self._rule is None:
            raise TypeError(f"{name} has no rule yet; call .defvjp(forward, backward) first")
        forward, backward = self._rule
        static = {i: args[i] for i in self._static}
        leaves, structure = tree.flatten(tuple(x for i, x in enumerate(args) if i not in static))
        inputs, count = [as_tensor(x) for x in leaves], len(args)

        def arguments(tensors: Sequence[Tensor]) -> list[Any]:
            dynamic = iter(structure.unflatten(tensors))
            return [static[i] if i in static else next(dynamic) for i in range(count)]

        results, result_structure = tree.flatten(self._f(*arguments(ops.stop_gradient(inputs))))

        def pull(tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Maybe]:
            residuals = forward(*arguments(tensors))[1]
            found = backward(*static.values(), residuals, result_structure.unflatten(cotangents))
            children = structure.children()
            if not isinstance(found, tuple | list) or len(found) != len(children):
                raise TypeError(f"{name}'s backward must return a tuple of {len(children)}")
            filled = tuple(
                child.unflatten([None] * child.num_leaves) if g is None else g
                for g, child in zip(found, children)
            )
            return matching(filled, structure, tensors, f"cotangent from {name}'s backward")

        outputs = [as_tensor(x) for x in results]
        return result_structure.unflatten(
            attach_p(*outputs, *inputs, count=len(outputs), pull=pull)
        )


def _attach_vjp(node: Node, cotangents: Sequence[Maybe], wanted: Sequence[bool]) -> list[Maybe]:
    """The results were computed from constants, so theirs reach only what `f` closed over."""
    count = node.params["count"]
    if not any(wanted[count:]):
        return list(cotangents)
    filled = [or_zeros(g, y) for g, y in zip(cotangents, node.outputs)]
    return [*cotangents, *node.params["pull"](node.inputs[count:], filled)]


def _batch_attach(size: int, args: Sequence[Tensor], batched: Sequence[bool], **params: Any) -> Any:
    count = params["count"]

    def pull(tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Maybe]:
        axes = ([0 if flag else None for flag in batched[count:]], 0)
        found = vmap(params["pull"], axes)(list(tensors), list(cotangents))
        return [
            g if g is None or flag else ops.sum(g, 0) for g, flag in zip(found, batched[count:])
        ]

    results = [with_batch(x, flag, size) for x, flag in zip(args[:count], batched)]
    return attach_p(*results, *args[count:], count=count, pull=pull)


# The identity on its first `count` inputs, whose derivative in the other inputs is `pull`.
attach_p = Primitive(
    "custom_vjp",
    infer=lambda *args, count, pull: [(x.shape, x.dtype) for x in args[:count]],
    evaluate=lambda *arrays, count, pull: arrays[:count],
    vjp=_attach_vjp,
    batch=_batch_attach,
    expand=lambda *args, count, pull: list(args[:count]),
    multiple=True,
)

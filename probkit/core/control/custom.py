"""Ways out of the engine: plain Python inside a graph, and hand-written derivatives."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, cast

import numpy as np

from probkit.core import ops, tree
from probkit.core.autodiff import Maybe, or_zeros
from probkit.core.batching import vmap
from probkit.core.context import current, user_frame
from probkit.core.control.scans import one_at_a_time
from probkit.core.derivatives import matching
from probkit.core.devices import Array, on_host
from probkit.core.dtypes import as_dtype
from probkit.core.fingerprint import Vouched
from probkit.core.ops.shaping import with_batch
from probkit.core.primitive import Node, Primitive, Rule
from probkit.core.tensor import Tensor, as_tensor, is_differentiated
from probkit.core.tracing import Spec, Trace, stage
from probkit.core.variable import Variable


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

    @on_host
    def run(*arrays: Array) -> list[Array]:
        result = fn(*structure.unflatten(x.copy() for x in arrays))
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
        return [x.astype(kind.dtype) for x, kind in zip(results, kinds)]

    outputs = callback_p(*map(as_tensor, leaves), run=run, kinds=kinds, name=name)
    return result_structure.unflatten(outputs)


def _no_rule(node: Node, *_: Any) -> None:
    raise TypeError(
        f"cannot differentiate through {node.params['name']}, which has no derivative rule; "
        "give it one with pk.custom_vjp, or pass its arguments through pk.stop_gradient"
    )


callback_p: Primitive = Primitive(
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
    `forward` may run again when a derivative is asked for, so it should have no side effects.

    >>> clipped = pk.custom_vjp(lambda x: x)
    >>> clipped.defvjp(lambda x: (x, None), lambda _, g: (pk.clip(g, -1, 1),))
    >>> pk.grad(lambda x: 5 * clipped(x))(2.0)
    Tensor(1.)
    """

    def __init__(self, f: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f = f
        self._static = tuple(sorted(nondiff_argnums))
        self.rule: tuple[Rule, Rule] | None = None  # Public, so that jit watches what it reads.

    def defvjp(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        """Set the derivative rule."""
        self.rule = forward, backward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = getattr(self._f, "__name__", "this function")
        if self.rule is None:
            raise TypeError(f"{name} has no rule yet; call .defvjp(forward, backward) first")
        if kwargs or getattr(self._f, "__defaults__", None):
            bound = inspect.signature(self._f).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise TypeError(f"{name} has a custom rule, so it takes no keyword-only arguments")
            args = bound.args
        call = _Call(name, *self.rule, args, self._static)
        inputs, (trace, tapes, _) = call.inputs, current()
        constants = call.arguments(ops.stop_gradient(inputs))
        before = dict(trace.writes) if trace else {}
        if trace is None and tapes and any(map(is_differentiated, inputs)):
            result, residuals = call.forward(constants)
            call.saved = [residuals]
        else:
            result = self._f(*constants)
        results, call.result_structure = tree.flatten(result)
        outputs = [as_tensor(x) for x in results]
        pull: Rule = call.pull
        closure: list[Tensor] = []
        if trace is not None and not _probing.get():
            pull, closure = _close_over(call, outputs, trace, before)
        return call.result_structure.unflatten(
            attach_p(*outputs, *inputs, *closure, count=len(outputs), pull=pull, rule=call.rule)
        )


class _Call:
    """One use of a function with a custom rule, which works on flat lists of tensors."""

    def __init__(
        self, name: str, forward: Rule, backward: Rule, args: Sequence[Any], static: Sequence[int]
    ) -> None:
        self.name, self._forward, self._backward, self._count = name, forward, backward, len(args)
        home = getattr(backward, "__module__", None)
        self.rule = f"{home}.{getattr(backward, '__name__', name)}"
        self.static = {i: args[i] for i in static}
        dynamic = tuple(x for i, x in enumerate(args) if i not in static)
        leaves, self.structure = tree.flatten(dynamic)
        self.inputs = [as_tensor(x) for x in leaves]
        self.result_structure: Any = None
        self.saved: list[Any] = []

    def arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        dynamic = iter(self.structure.unflatten(tensors))
        return [self.static[i] if i in self.static else next(dynamic) for i in range(self._count)]

    def forward(self, arguments: Sequence[Any]) -> Sequence[Any]:
        pair = self._forward(*arguments)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{self.name}'s forward must return (result, residuals)")
        return pair

    def pull(self, tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Maybe]:
        # Saved residuals are constants, so a higher derivative has to work them out again.
        if self.saved and not any(map(is_differentiated, tensors)):
            (residuals,) = self.saved
        else:
            residuals = self.forward(self.arguments(tensors))[1]
        cotangent = self.result_structure.unflatten(cotangents)
        found = self._backward(*self.static.values(), residuals, cotangent)
        children = self.structure.children()
        if not isinstance(found, tuple | list) or len(found) != len(children):
            raise TypeError(
                f"{self.name}'s backward must return a tuple of {len(children)}, "
                "with a cotangent or None for each argument"
            )
        filled = tuple(
            child.unflatten([None] * child.num_leaves) if g is None else g
            for g, child in zip(found, children)
        )
        return matching(filled, self.structure, tensors, f"cotangent from {self.name}'s backward")


_probing = ContextVar("probing", default=False)


def _close_over(
    call: _Call, outputs: Sequence[Tensor], trace: Trace, before: dict[Variable, Tensor]
) -> tuple[Rule, list[Tensor]]:
    """The rule, with the traced values and variables that it reads turned into more inputs.

    The rule may run after this trace has ended, or the variables have changed. It is traced now
    only to see what it reads, since it usually calls the function again, and so on for ever.
    """
    count, name = len(call.inputs), f"the derivative rule of {call.name}"

    def flat(*tensors: Tensor) -> list[Maybe]:
        return call.pull(tensors[:count], tensors[count:])

    token = _probing.set(True)
    try:
        probe = stage(flat, [*call.inputs, *outputs], name)
    except Exception:  # It matters only if the derivative is asked for, and will recur then.
        return call.pull, []
    finally:
        _probing.reset(token)
    captured, variables = probe.captured, probe.variables
    if not captured and not variables:
        return call.pull, []

    def pull(tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Maybe]:
        args = [*tensors[:count], *cotangents]
        staged = stage(flat, args, name, captured)
        values = dict(zip([*captured, *variables], tensors[count:]))
        reads = [values.get(x, x) for x in [*staged.captured, *staged.variables]]
        found = staged.graph(*args, *map(as_tensor, reads))[: len(staged.results)]
        return [*cast(Any, staged.structure.unflatten(found)), *[None] * len(values)]

    values = [before[v] if v in before else trace.first_read(v) for v in variables]
    return pull, [*captured, *values]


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
    mapped = Vouched(pull, lambda: ("mapped", params["pull"], *batched[count:]))
    return attach_p(*results, *args[count:], count=count, pull=mapped, rule=params["rule"])


# The identity on its first `count` inputs, whose derivative in the other inputs is `pull`.
# `rule` says where that was written.
attach_p = Primitive(
    "custom_vjp",
    infer=lambda *args, count, **_: [(x.shape, x.dtype) for x in args[:count]],
    evaluate=lambda *arrays, count, **_: arrays[:count],
    vjp=_attach_vjp,
    prefers_reverse=True,  # Its rule may be plain Python, or not linear.
    batch=_batch_attach,
    expand=lambda *args, count, **_: list(args[:count]),
    multiple=True,
)

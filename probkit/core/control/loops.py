"""while_loop, and the primitive that runs one backward.

The first carry is the condition: the body ends by working out whether to go on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from probkit.core import ops, tree
from probkit.core.autodiff import Claim, Maybe, or_zeros, pullback, pushforward
from probkit.core.batching import run_batched
from probkit.core.control.branches import as_predicate
from probkit.core.control.carries import (
    instantiate,
    interpreted_trips,
    loop_flow,
    pullback_onto,
    reached,
    run_natively,
    same_structure,
    trace_body,
    without_effects,
)
from probkit.core.control.scans import one_at_a_time, widen
from probkit.core.devices import Array
from probkit.core.graph import Graph, bits, node_flow, union
from probkit.core.ops.logic import bitwise_and, select
from probkit.core.ops.reduction import sum_p
from probkit.core.primitive import Kind, Node, Primitive
from probkit.core.stopping import stop_if_abandoned
from probkit.core.tensor import Tensor, as_tensor
from probkit.core.tracing import describe_function, trace_graph


def while_loop(keep_going: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """Run `carry = body(carry)` while `keep_going(carry)`, and give the last carry.

    The carry is a tree that keeps the shapes and dtypes of `init`. The loop differentiates in both
    modes and to any order, however many trips it takes.

    >>> power = lambda x: pk.while_loop(lambda n: n < 10, lambda n: n * x, 2)
    >>> pk.value_and_grad(power)(2.0)
    (Tensor(16.), Tensor(24.))
    """
    name = describe_function("while_loop", body)
    init = tree.map(as_tensor, init)
    structure = tree.flatten(init)[1]

    def test(carry: Any) -> Tensor:
        return as_predicate(keep_going(carry), describe_function("while_loop", keep_going))

    def step(state: Any, _: Any) -> tuple[Any, None]:
        carry = structure.unflatten(same_structure(body(state[1]), structure, name, "its carry"))
        return (test(tree.map(as_tensor, carry)), carry), None

    return _run(step, (test(init), init), name)[1]


def while_any(unfinished: Callable[[Any], Tensor], body: Callable[[Any], Any], init: Any) -> Any:
    """`while_loop` for a batch: each member stays as it is, once its own `unfinished` is false.

    That mask has the rank of each leaf of the carry, and broadcasts against it. No member's result
    depends on how long the others take, which `holds_finished` can see from the graph.
    """

    def step(state: Any, _: Any) -> tuple[Any, None]:
        _, mask, old = state
        carry = tree.map(partial(ops.where, mask), body(old), old)
        mask = mask & unfinished(carry)
        return (ops.any(mask), mask, carry), None

    # The first trip is always made, or whether to make it would depend on the whole batch.
    return _run(step, (True, unfinished(init), init), "while_loop")[2]


def holds_finished(node: Node, k: int) -> bool:
    """Whether a loop runs while any of its second carry holds, and keeps result `k` elsewhere."""
    body, first = node.params["body"], node.params["constants"]
    makers = {made.outputs[0]: made for made in body.nodes if made.outputs}

    def is_made(i: int, primitive: Primitive, *inputs: Tensor | None) -> bool:
        made = makers.get(body.outputs[i])
        if made is None or made.primitive is not primitive:
            return False
        return all(x is None or x is y for x, y in zip(inputs, made.inputs))

    carries = body.inputs[first:]
    return (
        k > 1
        and is_made(0, sum_p, body.outputs[1])
        and is_made(1, bitwise_and, carries[1])
        and is_made(k, select, carries[1], None, carries[k])
    )


def _run(step: Callable[[Any, Any], tuple[Any, None]], init: Any, name: str) -> Any:
    """A loop over a tree whose first leaf is the condition."""
    body = trace_body(step, init, [], name, hidden=1)
    count = len(body.constants)
    return body.finish(while_p(*body.constants, *body.carries, body=body.graph, constants=count))[0]


def _evaluate(*arrays: Array, body: Graph, constants: int) -> list[Array]:
    fixed, carry = arrays[:constants], list(arrays[constants:])
    budget = interpreted_trips(body)
    while carry[0]:
        stop_if_abandoned()
        if budget == 0:
            return run_natively(while_p, [*fixed, *carry], body=body, constants=constants)
        carry, budget = body.interpret(*fixed, *carry), budget - 1
    return carry


def _flow(body: Graph, constants: int, differentiable: bool) -> list[int]:
    masks = loop_flow(body, constants, len(body.outputs), differentiable)
    return masks if differentiable else [mask | masks[0] for mask in masks]


def _jvp(node: Node, tangents: Sequence[Maybe]) -> list[Maybe]:
    body, count = without_effects(node.params["body"]), node.params["constants"]
    constants, init = list(node.inputs[:count]), list(node.inputs[count:])
    active = reached(node_flow(node, True), [t is not None for t in tangents])

    def step(state: Any, _: Any) -> tuple[Any, None]:
        outputs, pushed = pushforward(body, constants + state[0], [*tangents[:count], *state[1]])
        return (outputs, instantiate(pushed, init, active)), None

    return _run(step, (init, instantiate(tangents[count:], init, active)), "while_loop")[1]


def _vjp(
    node: Node, cotangents: Sequence[Maybe], wanted: Sequence[bool], claim: Claim
) -> list[Maybe]:
    body, count = without_effects(node.params["body"]), node.params["constants"]
    flow = node_flow(node, True)
    useful = union(flow, bits([g is not None for g in cotangents]))
    varying = [*wanted[:count], *reached(flow, wanted)]
    active = tuple(i for i, flag in enumerate(varying) if flag and useful >> i & 1)
    start = lambda i: claim(node.inputs[i]) if i < count else cotangents[i - count]
    seeds = [or_zeros(start(i), node.inputs[i]) for i in active]
    if not active:
        return [None] * len(wanted)

    def back(*args: Tensor) -> list[Tensor]:
        """One trip backward. Constants' cotangents add up; carries' cotangents are replaced."""
        primals, state = args[: len(wanted)], dict(zip(active, args[len(wanted) :]))
        given = [*map(state.get, range(len(wanted)))]
        flags = [g is not None for g in given]
        found = pullback_onto(given[:count], body, primals, flags, given[count:])
        return [or_zeros(found[i], primals[i]) for i in active]

    reverse = trace_graph(back, [*node.inputs, *seeds]).pruned(effects=False)
    results = rewind_p(
        *node.inputs, *seeds, body=body, reverse=reverse, constants=count, active=active
    )
    return [dict(zip(active, results)).get(i) for i in range(len(wanted))]


def _batch(size: int, args: Sequence[Tensor], batched: Sequence[bool], **params: Any) -> Any:
    body, count = params["body"], params["constants"]
    mapped = reached(_flow(body, count, False), batched)
    if mapped[0]:  # The examples take different numbers of trips.
        return one_at_a_time(while_p, size, args, batched, **params)

    def step(carry: list[Tensor], _: Any) -> tuple[Any, None]:
        flags = [*batched[:count], *mapped]
        return widen(*run_batched(body, size, [*args[:count], *carry], flags), mapped, size), None

    return _run(step, widen(args[count:], batched[count:], mapped, size), "while_loop")


while_p = Primitive(
    "while_loop",
    kind=Kind.CONTROL,
    bounded=False,
    infer=lambda *args, body, constants: [(x.shape, x.dtype) for x in body.outputs],
    evaluate=_evaluate,
    vjp=_vjp,
    jvp=_jvp,
    batch=_batch,
    flow=lambda node, differentiable: _flow(differentiable=differentiable, **node.params),
    accumulates=True,
    multiple=True,
    yields=("body",),
)


def _rewind(*arrays: Array, **params: Any) -> list[Array]:
    body, reverse, count = params["body"], params["reverse"], params["constants"]
    fixed, carry = arrays[:count], list(arrays[count : len(body.inputs)])
    budget = interpreted_trips(body, reverse)
    stack: list[list[Array]] = []
    while carry[0]:
        stop_if_abandoned()
        if len(stack) == budget:
            return run_natively(rewind_p, arrays, **params)
        stack.append(carry)
        carry = body.interpret(*fixed, *carry)
    state = list(arrays[len(body.inputs) :])
    while stack:
        state = reverse.interpret(*fixed, *stack.pop(), *state)
    return state


def _rewind_vjp(node: Node, cotangents: Sequence[Maybe], wanted: Sequence[bool]) -> list[Maybe]:
    """Rewinding gives J(x)' s. Paired with a cotangent u that is s' J(x) u, a forward derivative.

    So its gradient in s is the loop's JVP along u, and its gradient in x is that JVP's VJP.
    """
    body, count, active = (node.params[key] for key in ("body", "constants", "active"))
    primals, seeds = node.inputs[: len(body.inputs)], node.inputs[len(body.inputs) :]
    direction = [dict(zip(active, cotangents)).get(i) for i in range(len(primals))]
    pushed: list[Maybe] = []

    def along(*args: Tensor) -> list[Maybe]:
        loop = lambda *inputs: while_p(*inputs, body=body, constants=count)
        every = [*direction[:count], *pushforward(loop, args, direction)[1]]
        pushed[:] = [every[i] for i in active]
        return pushed

    return pullback(along, primals, wanted[: len(primals)], seeds) + pushed


# Runs a while loop, keeping each trip's carries on a growing stack, then pulls the cotangents of
# the inputs `active` back through the trips with `reverse`.
rewind_p: Primitive = Primitive(
    "rewind",
    kind=Kind.CONTROL,
    bounded=False,
    infer=lambda *args, reverse, **_: [(x.shape, x.dtype) for x in reverse.outputs],
    evaluate=_rewind,
    vjp=_rewind_vjp,
    batch=lambda *args, **params: one_at_a_time(rewind_p, *args, **params),
    multiple=True,
    yields=("reverse",),
)

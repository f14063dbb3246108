"""scan: a loop over the first axis of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from probkit.core import ops, tree
from probkit.core.autodiff import Claim, Maybe, dense, pushforward
from probkit.core.batching import example, run_batched
from probkit.core.control.carries import (
    claimed,
    instantiate,
    interpreted_trips,
    loop_flow,
    pullback_onto,
    reached,
    run_natively,
    trace_body,
    without_effects,
)
from probkit.core.control.history import History
from probkit.core.devices import Array, array_module, gpu_among, move, selected
from probkit.core.graph import Graph, bits, node_flow, union
from probkit.core.ops.shaping import with_batch
from probkit.core.ops.slices import densified, stackable
from probkit.core.primitive import Kind, Node, Primitive
from probkit.core.tensor import Tensor, as_tensor
from probkit.core.tracing import describe_function


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    *,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` for each `x` along the first axis of `xs`.

    Gives the last carry, shaped like `init`, and the `y`s stacked along a new first axis. All
    three may be trees; with `xs=None`, give `length`. `step` is traced once, so compiling takes no
    longer for a long loop. `reverse` runs from the last row to the first.

    >>> pk.scan(lambda total, x: (total + x, total), 0.0, pk.asarray([1.0, 2.0, 3.0]))
    (Tensor(6.), Tensor([0., 1., 3.]))
    """
    name = describe_function("scan", step)
    leaves, structure = tree.flatten(densified(xs))
    arrays = [as_tensor(x) for x in leaves]
    if any(not x.shape for x in arrays):
        raise ValueError(
            f"{name} cannot loop over a scalar in xs; a list is a tree, so pass pk.asarray of it"
        )
    lengths = {len(x) for x in arrays} | set(() if length is None else ops.shaping.as_shape(length))
    if len(lengths) != 1:
        raise ValueError(f"{name} needs one length, from xs or length=, but got {sorted(lengths)}")

    def flat(carry: Any, rows: list[Tensor]) -> tuple[Any, Any]:
        result = step(carry, structure.unflatten(rows))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"{name} must return (carry, y); use None for a y that you do not need")
        return result[0], stackable(result[1])

    body = trace_body(flat, init, [example(x) for x in arrays], name)
    return body.finish(
        scan_p(
            *body.constants,
            *body.carries,
            *arrays,
            body=body.graph,
            constants=len(body.constants),
            carries=len(body.carries),
            length=lengths.pop(),
            reverse=bool(reverse),
        )
    )


def split(items: Sequence[Any], constants: int, carries: int, **_: Any) -> tuple[Any, Any, Any]:
    """What stands for a scan's inputs, as its constants, carries and scanned inputs."""
    end = constants + carries
    return list(items[:constants]), list(items[constants:end]), list(items[end:])


def _infer(*args: Tensor, body: Graph, carries: int, length: int, **_: Any) -> Any:
    return [((length,) * (i >= carries) + y.shape, y.dtype) for i, y in enumerate(body.outputs)]


def _evaluate(*arrays: Array, **params: Any) -> list[Array]:
    body, count, length = params["body"], params["carries"], params["length"]
    if length > interpreted_trips(body):
        return run_natively(scan_p, arrays, **params)
    constants, carry, xs = split(arrays, **params)
    rows = body.outputs[count:]
    with selected(gpu_among(body.gpus)):
        ys = [array_module(y.device).empty((length, *y.shape), y.dtype) for y in rows]
        for t in reversed(range(length)) if params["reverse"] else range(length):
            outputs = body.interpret(*constants, *carry, *[x[t, ...] for x in xs])
            carry = outputs[:count]
            for stacked, y, row in zip(ys, outputs[count:], rows):
                stacked[t] = move(y, row.device)
    return carry + ys


def _vjp(
    node: Node, cotangents: Sequence[Maybe], wanted: Sequence[bool], claim: Claim
) -> list[Any]:
    """Store the carries, then run backward, recomputing the body at each step."""
    params = node.params
    body, first, count = params["body"], params["constants"], params["carries"]
    constants, init, xs = split(node.inputs, **params)
    flow = node_flow(node, True)
    useful = union(flow, bits([g is not None for g in cotangents]))
    active = [want and bool(useful >> i & 1) for i, want in enumerate(wanted)]
    active[first : first + count] = [
        varies and bool(useful >> (first + i) & 1)
        for i, varies in enumerate(reached(flow[:count], wanted))
    ]
    active_constants, active_carries, _ = split(active, **params)
    history = History(body, first, count)
    trips = scan_p(*node.inputs, **{**params, "body": history.graph})[len(node.outputs) :]

    def step(state: Any, inputs: Any) -> tuple[Any, Any]:
        sums, carry_cotangents = state
        stored, rows, row_cotangents = inputs
        args, given = constants + history.carries(stored) + rows, carry_cotangents + row_cotangents
        found = pullback_onto(sums, partial(history.rerun, stored), args, active, given)
        sums, of_carry, of_rows = split(found, **params)
        of_rows = [dense(g, x) for g, x in zip(of_rows, rows)]
        return (sums, instantiate(of_carry, init, active_carries)), of_rows

    start = (
        instantiate(claimed(claim, constants, active), constants, active_constants),
        instantiate(cotangents, init, active_carries),
    )
    (sums, of_init), of_xs = scan(
        step,
        start,
        (trips, xs, list(cotangents[count:])),
        params["length"],
        reverse=not params["reverse"],
    )
    return sums + of_init + of_xs


def _jvp(node: Node, tangents: Sequence[Maybe]) -> list[Maybe]:
    params = node.params
    body, count = without_effects(params["body"]), params["carries"]
    constants, init, xs = split(node.inputs, **params)
    of_constants, of_init, of_xs = split(tangents, **params)
    active = reached(node_flow(node, True)[:count], [t is not None for t in tangents])

    def step(state: Any, inputs: Any) -> tuple[Any, Any]:
        outputs, pushed = pushforward(
            body, constants + state[0] + inputs[0], of_constants + state[1] + inputs[1]
        )
        return (outputs[:count], instantiate(pushed, init, active)), pushed[count:]

    start = (init, instantiate(of_init, init, active))
    final, of_ys = scan(step, start, (xs, of_xs), params["length"], reverse=params["reverse"])
    return final[1] + of_ys


def _batch(size: int, args: Sequence[Tensor], batched: Sequence[bool], **params: Any) -> Any:
    body, count = params["body"], params["carries"]
    constants, init, xs = split(args, **params)
    mapped_constants, mapped_init, mapped_xs = split(batched, **params)
    mapped = reached(loop_flow(body, len(constants), count, False), batched)

    def step(carry: list[Tensor], rows: list[Tensor]) -> tuple[Any, Any]:
        flags = mapped_constants + mapped[:count] + mapped_xs
        outputs = widen(*run_batched(body, size, constants + carry + rows, flags), mapped, size)
        return outputs[:count], outputs[count:]

    def swap(items: Sequence[Tensor], flags: Sequence[bool]) -> list[Tensor]:
        return [ops.moveaxis(x, 0, 1) if flag else x for x, flag in zip(items, flags)]

    start = widen(init, mapped_init, mapped, size)
    final, ys = scan(step, start, swap(xs, mapped_xs), params["length"], reverse=params["reverse"])
    return final + swap(ys, mapped[count:])


def widen(xs: Sequence[Tensor], has: Sequence[bool], needs: Sequence[bool], size: int) -> Any:
    """Give a batch axis to each tensor that needs one and has none."""
    return [with_batch(x, old, size) if new else x for x, old, new in zip(xs, has, needs)]


def one_at_a_time(
    primitive: Primitive, size: int, args: Sequence[Tensor], batched: Sequence[bool], **params: Any
) -> list[Tensor]:
    """Batch a primitive by looping over the examples, where running them together is unsafe."""
    flow: list[int] = []

    def step(_: None, rows: list[Maybe]) -> tuple[None, list[Tensor]]:
        inputs = tuple(x if row is None else row for x, row in zip(args, rows))
        outputs = primitive(*inputs, **params)
        flow[:] = node_flow(Node(primitive, inputs, outputs, params), False)
        return None, outputs

    stacked = scan(step, None, [x if flag else None for x, flag in zip(args, batched)], size)[1]
    return [
        y if varies else y[0] if size else ops.zeros_like(example(y))
        for y, varies in zip(stacked, reached(flow, batched))
    ]


scan_p = Primitive(
    "scan",
    kind=Kind.CONTROL,
    infer=_infer,
    evaluate=_evaluate,
    vjp=_vjp,
    jvp=_jvp,
    batch=_batch,
    flow=lambda node, differentiable: loop_flow(
        node.params["body"], node.params["constants"], node.params["carries"], differentiable
    ),
    accumulates=True,
    multiple=True,
    yields=("body",),
)

"""cond: run one of two functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from probkit.core import ops, tree
from probkit.core.autodiff import Claim, Maybe, pushforward
from probkit.core.batching import run_batched
from probkit.core.control.carries import (
    claimed,
    instantiate,
    pullback_onto,
    reached,
    without_effects,
)
from probkit.core.control.scans import one_at_a_time, widen
from probkit.core.devices import CPU, Array
from probkit.core.dtypes import bool_
from probkit.core.graph import Graph, bits, node_flow, union
from probkit.core.ops.logic import select
from probkit.core.primitive import Kind, Node, Primitive
from probkit.core.tensor import Tensor, as_tensor, describe, placeholder
from probkit.core.tracing import Staged, describe_function, stage, trace_graph


def as_predicate(value: Any, name: str) -> Tensor:
    """A condition as a boolean scalar."""
    predicate = as_tensor(value)
    if predicate.size != 1:
        raise ValueError(
            f"{name} needs one true or false, not {describe(predicate)}; "
            "reduce it with pk.any or pk.all, or choose by element with pk.where"
        )
    return ops.reshape(ops.astype(predicate, bool_), ())


def cond(
    pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands)` if the scalar `pred` holds, else `if_false(*operands)`.

    Both are traced, and must give trees of the same shapes and dtypes. Only one runs.

    >>> pk.grad(lambda x: pk.cond(x > 0, pk.sqrt, pk.negative, x))(4.0)
    Tensor(0.25)
    """
    predicate = as_predicate(pred, "cond")
    leaves, structure = tree.flatten(operands)
    args = [as_tensor(x) for x in leaves]
    yes, no = (
        stage(lambda *xs, f=f: f(*structure.unflatten(xs)), args, describe_function("cond", f))
        for f in (if_true, if_false)
    )
    dtypes = _agreed_dtypes(yes, no, describe_function("cond", if_true))
    captured = list(dict.fromkeys(yes.captured + no.captured))
    variables = list(dict.fromkeys(yes.variables + no.variables))
    written = list(dict.fromkeys(yes.written + no.written))
    inputs = [*args, *captured, *[(yes if v in yes.used else no).read(v) for v in variables]]

    def on_shared_inputs(branch: Staged) -> Graph:
        if not (variables or written) and [x.dtype for x in branch.results] == dtypes:
            graph = branch.graph  # It lacks only the other branch's inputs.
            own = dict(zip(branch.captured, graph.inputs[len(args) :]))
            rest = [own.get(x, placeholder(x.shape, x.dtype, x.device, None)) for x in captured]
            return Graph([*graph.inputs[: len(args)], *rest], graph.nodes, graph.outputs)

        def run(*xs: Tensor) -> list[Tensor]:
            values = dict(zip([*captured, *variables], xs[len(args) :]))
            own = [values[key] for key in [*branch.captured, *branch.variables]]
            outputs = branch.graph(*xs[: len(args)], *own)
            values.update(zip(branch.written, outputs[len(dtypes) :]))
            return [*map(ops.astype, outputs, dtypes), *[values[v] for v in written]]

        return trace_graph(run, inputs)

    outputs = cond_p(
        predicate, *inputs, if_true=on_shared_inputs(yes), if_false=on_shared_inputs(no)
    )
    for variable, value in zip(written, outputs[len(dtypes) :]):
        variable.assign(value)
    return yes.structure.unflatten(outputs[: len(dtypes)])


def _agreed_dtypes(yes: Staged, no: Staged, name: str) -> list[Any]:
    if yes.structure != no.structure:
        raise TypeError(
            f"the branches of {name} must give the same structure, "
            f"but give {yes.structure} and {no.structure}"
        )
    dtypes = []
    for a, b, path in zip(yes.results, no.results, tree.paths(yes.structure)):
        dtypes.append(ops.result_type(a, b))
        if a.shape != b.shape or any(not x._weak and x.dtype != dtypes[-1] for x in (a, b)):
            raise (ValueError if a.shape != b.shape else TypeError)(
                f"the branches of {name} disagree on the result{path}: {describe(a)} if true and "
                f"{describe(b)} if false; give both the same shape and dtype"
            )
    return dtypes


def _evaluate(predicate: Array, *arrays: Array, if_true: Graph, if_false: Graph) -> list[Array]:
    return (if_true if predicate else if_false).interpret(*arrays)


def _flow(if_true: Graph, if_false: Graph, differentiable: bool) -> list[int]:
    pairs = zip(if_true.flow(differentiable), if_false.flow(differentiable))
    return [(a | b) << 1 | 1 for a, b in pairs]


def _through_both(predicate: Tensor, transform: Callable[[Graph], Any], **branches: Graph) -> Any:
    return cond(
        predicate, lambda: transform(branches["if_true"]), lambda: transform(branches["if_false"])
    )


def _vjp(
    node: Node, cotangents: Sequence[Maybe], wanted: Sequence[bool], claim: Claim
) -> list[Maybe]:
    predicate, *args = node.inputs
    useful = union(node_flow(node, True), bits([g is not None for g in cotangents]))
    active = [want and bool(useful >> i & 1) for i, want in enumerate(wanted)][1:]
    sums = claimed(claim, args, active)

    def pull(branch: Graph) -> list[Maybe]:
        found = pullback_onto(sums, without_effects(branch), args, active, cotangents)
        return instantiate(found, args, active)

    return [None, *_through_both(predicate, pull, **node.params)]


def _jvp(node: Node, tangents: Sequence[Maybe]) -> list[Maybe]:
    predicate, *args = node.inputs
    active = reached(node_flow(node, True), [t is not None for t in tangents])

    def push(branch: Graph) -> list[Maybe]:
        pushed = pushforward(without_effects(branch), args, tangents[1:])[1]
        return instantiate(pushed, node.outputs, active)

    return _through_both(predicate, push, **node.params)


def _batch(size: int, args: Sequence[Tensor], batched: Sequence[bool], **branches: Graph) -> Any:
    mapped = reached(_flow(differentiable=False, **branches), batched)

    def run(branch: Graph) -> list[Tensor]:
        return widen(*run_batched(branch, size, args[1:], batched[1:]), mapped, size)

    if not batched[0]:
        return _through_both(args[0], run, **branches)
    # An example must not enter a branch that could fail or never end for it.
    if any(
        node.primitive.effect or not node.primitive.bounded
        for branch in branches.values()
        for node in branch.walk()
    ):
        return one_at_a_time(cond_p, size, args, batched, **branches)
    assert select.batch is not None
    pairs = zip(run(branches["if_true"]), run(branches["if_false"]))
    beside = lambda x: x if args[0].device == CPU else x.to(args[0].device)
    return [select.batch(size, (args[0], *map(beside, pair)), (True,) * 3) for pair in pairs]


cond_p = Primitive(
    "cond",
    kind=Kind.CONTROL,
    infer=lambda *args, if_true, if_false: [(x.shape, x.dtype) for x in if_true.outputs],
    evaluate=_evaluate,
    vjp=_vjp,
    jvp=_jvp,
    batch=_batch,
    flow=lambda node, differentiable: _flow(differentiable=differentiable, **node.params),
    accumulates=True,
    multiple=True,
    yields=("if_true", "if_false"),
)

"""vmap: trace a function for one example, then interpret its graph for many at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from probkit.core import ops, tree
from probkit.core.devices import CPU, gpu_among
from probkit.core.graph import Graph, bits, node_flow
from probkit.core.ops.shaping import with_batch
from probkit.core.ops.slices import densified, stackable
from probkit.core.tensor import Tensor, as_tensor
from probkit.core.tracing import Spec, describe_function, stage


def run_batched(
    graph: Graph, size: int, args: Sequence[Tensor], batched: Sequence[bool]
) -> tuple[list[Tensor], list[bool]]:
    """Bind `graph` to arguments whose first axis, where `batched`, runs over `size` examples.

    Gives the outputs, and which of them have that axis: those that a batched input reaches.
    """
    values = dict(zip(graph.inputs, args))
    mapped = {x for x, flag in zip(graph.inputs, batched) if flag}
    for node, dead in zip(graph.nodes, graph.deaths):
        primitive, inputs, outputs, params = node
        operands = [values.get(x, x) for x in inputs]
        flags = [x in mapped for x in inputs]
        if any(flags) and (gpu := gpu_among(x.device for x in (*operands, *outputs))) != CPU:
            # Scalars mix with any device only until they are given a batch axis.
            operands = [x if own.shape else x.to(gpu) for x, own in zip(operands, inputs)]
        if not any(flags):
            out = primitive.bind(*operands, **params)
        elif primitive.batch is None:
            out = primitive.bind(*[with_batch(*x, size) for x in zip(operands, flags)], **params)
        else:
            out = primitive.batch(size, operands, flags, **params)
        values.update(zip(outputs, out if primitive.multiple else (out,)))
        mapped.update(x for x, mask in zip(outputs, node_flow(node, False)) if mask & bits(flags))
        for x in dead:
            del values[x]
    return [values.get(x, x) for x in graph.outputs], [x in mapped for x in graph.outputs]


def example(x: Tensor) -> Spec:
    """One entry of the first axis of `x`."""
    return Spec(x.shape[1:], x.dtype, x.device)


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that maps `f` over an axis of its arguments, without a Python loop.

    `in_axes` gives that axis for all arguments, or for each; None shares an argument among the
    examples. Keyword arguments are mapped over their first axis. The results have the mapped
    axis at `out_axes`. A `Generator` gives each example its own draws.

    >>> pk.vmap(lambda x, y: x @ y, in_axes=(0, None))(pk.ones((2, 3)), pk.arange(3.0))
    Tensor([3., 3.])
    """
    name = describe_function("vmap", f)

    @functools.wraps(f, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = densified((args, kwargs))
        leaves, structure = tree.flatten((args, kwargs))
        prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        axes = _axes((prefix, 0), (args, kwargs), "in_axes")
        mapped = {
            i: _axis_first(as_tensor(leaves[i]), axis, structure, i)
            for i, axis in enumerate(axes)
            if axis is not None
        }
        sizes = {x.shape[0] for x in mapped.values()}
        if len(sizes) != 1:
            raise ValueError(
                f"{name} needs one length along the mapped axes, but got {sorted(sizes)}"
            )
        size = sizes.pop()

        def one(*examples: Tensor) -> Any:
            chosen = dict(zip(mapped, examples))
            given: Any = structure.unflatten(chosen.get(i, x) for i, x in enumerate(leaves))
            return (stackable if out_axes == 0 else densified)(f(*given[0], **given[1]))

        staged = stage(one, map(example, mapped.values()), name)
        own = {v: x for v in staged.written if (x := v._per_example(size)) is not None}
        state = [own[v] if v in own else staged.read(v) for v in staged.variables]
        flags = [True] * len(mapped) + [False] * len(staged.captured)
        flags += [v in own for v in staged.variables]
        outputs, varying = run_batched(
            staged.graph, size, [*mapped.values(), *staged.captured, *state], flags
        )
        count = len(staged.results)
        writes = [
            w for w in zip(staged.written, outputs[count:], varying[count:]) if w[0] not in own
        ]
        if any(differs for _, _, differs in writes):
            raise ValueError(
                f"{name} assigns each example's own value to one Variable; "
                "return the values, and assign their sum or mean afterwards"
            )
        for variable, value, _ in writes:
            variable.assign(value)
        places = [0] * count
        if out_axes != 0:
            places = _axes(out_axes, staged.structure.unflatten(outputs[:count]), "out_axes")
        if any(axis is None and differs for axis, differs in zip(places, varying)):
            raise ValueError(f"out_axes is None for a result of {name} that varies by example")
        if (gpu := gpu_among(x.device for x in mapped.values())) != CPU:
            outputs = [x if y.shape else x.to(gpu) for x, y in zip(outputs, staged.results)]
        return staged.structure.unflatten(
            x if axis is None else ops.moveaxis(with_batch(x, differs, size), 0, axis)
            for x, differs, axis in zip(outputs, varying, places)
        )

    return wrapped


def _axes(prefix: Any, values: Any, what: str) -> list[Any]:
    try:
        return tree.broadcast_prefix(prefix, values)
    except ValueError as error:
        raise ValueError(f"vmap's {what} does not match the values: {error}") from None


def _axis_first(x: Tensor, axis: int, structure: tree.Structure, i: int) -> Tensor:
    if not -x.ndim <= axis < x.ndim:
        path = tree.paths(structure)[i]
        raise ValueError(
            f"vmap cannot map axis {axis} of argument {path[3:]}, of shape {x.shape}; "
            "give None in in_axes to share it (a list counts as a tree, not as an array)"
        )
    return ops.moveaxis(x, axis, 0)

"""Running a graph on longer axes, with the same results. `padding.py` chooses the lengths.

Every value repeats its last position along a stretched axis, so the padding fails no check and
overflows nowhere that the real positions do not. Reductions leave the repeats out, and scans skip
them. Positions and masks are constants, so the nodes do not depend on the true lengths.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from probkit.core import ops
from probkit.core.control.branches import cond_p
from probkit.core.control.call import call_p
from probkit.core.control.custom import attach_p
from probkit.core.control.loops import while_p
from probkit.core.control.scans import scan_p, split
from probkit.core.dtypes import Shape
from probkit.core.graph import Graph
from probkit.core.linalg.orthogonal import qr_p, svd_p
from probkit.core.ops.checks import valid_index_p
from probkit.core.ops.creation import iota_p
from probkit.core.ops.lookup import gather_p, scatter_p
from probkit.core.ops.products import matmul_p, matvec_p
from probkit.core.ops.reduction import cumsum_p, max_p, min_p, sum_p
from probkit.core.ops.shaping import concat_p, slice_p, slice_update_p
from probkit.core.primitive import Kind, Node, Primitive
from probkit.core.structure.axes import Axis, signature
from probkit.core.tensor import Tensor, peek
from probkit.core.tracing import Spec, trace_graph


class Lengths(NamedTuple):
    """`of(x, axis)` is the new length, or None. An axis that already has it is masked like any."""

    of: Callable[[Any, int], int | None]

    def shape(self, x: Tensor | Spec) -> Shape:
        """That of a value, once stretched."""
        return tuple([self.of(x, a) or n for a, n in enumerate(x.shape)])

    def among(self, x: Tensor | Spec, axes: Iterable[int] | None = None) -> list[int]:
        """Those of a value's axes that are stretched."""
        every = range(len(x.shape))
        return [every[a] for a in (every if axes is None else axes) if self.of(x, every[a])]


def stretched(graph: Graph, to: Lengths) -> Graph:
    """The graph with its values at these lengths. None of its `rigid` axes may change."""
    specs = [Spec(to.shape(x), x.dtype, x.device) for x in graph.inputs]
    return trace_graph(partial(run_stretched, graph, to), specs)


def run_stretched(graph: Graph, to: Lengths, *args: Tensor) -> list[Tensor]:
    """Its results, for arguments that have been through `pad`."""
    values = dict(zip(graph.inputs, args))

    def value(x: Tensor) -> Tensor:
        if x not in values:
            values[x] = _constant(x, to.shape(x))
        return values[x]

    for node in graph.nodes:
        rule = _RULES.get(node.primitive, _as_it_is)
        values.update(zip(node.outputs, rule(node, to, [*map(value, node.inputs)])))
    return [*map(value, graph.outputs)]


def pad(x: np.ndarray, shape: Shape, mode: str = "edge") -> np.ndarray:
    """An array as a stretched graph takes it, or with zeros if the `mode` is "constant"."""
    more = [(0, new - old) for new, old in zip(shape, x.shape)]
    return x if x.shape == shape else np.pad(x, more, mode)  # type: ignore[call-overload]


def mixing(node: Node) -> Iterator[Axis]:
    """The axes along which a node does more than to sum, look up, or act on each position alone."""
    primitive, values = node.primitive, node.inputs + node.outputs
    if primitive.kind is Kind.CONTROL or primitive is attach_p:  # Their graphs hold to the shapes.
        yield from ((x, a) for x in values for a in range(x.ndim))
        return
    axes = signature(node)
    kept = {symbol for own in axes.outputs for symbol in own}
    for x, symbols in zip(values, axes.inputs + axes.outputs):
        # A sum is masked, and a lookup never reaches the end of a longer table.
        may_end = primitive is sum_p or primitive is gather_p
        for a, symbol in enumerate(symbols):
            if not (axes.maps(symbol) and (symbol in kept or may_end)):
                yield x, a


def rigid(node: Node) -> Iterator[Axis]:
    """The axes that a node cannot take longer, leaving aside the nodes of its own graphs."""
    if node.primitive in (qr_p, svd_p):
        yield node.inputs[0], node.inputs[0].ndim - 1
    elif node.primitive is slice_update_p:
        yield from mixing(node) if len(_cut_axes(node)) > 1 else ()
    elif node.primitive not in _RULES:
        yield from mixing(node)


def _constant(x: Tensor, shape: Shape) -> Tensor:
    """A constant at that shape. One that was broadcast stays so."""
    if shape == x.shape:
        return x
    repeated = [not stride for stride in x._data.strides]
    distinct = peek(x)[tuple(slice(1) if r else slice(None) for r in repeated)]
    longer = pad(distinct, tuple(1 if r else n for r, n in zip(repeated, shape)))
    return ops.broadcast_to(ops.asarray(longer, device=x.device), shape)


def masked(
    to: Lengths, x: Tensor, like: Tensor, axes: Iterable[int] | None = None, fill: float = 0
) -> Tensor:
    """`x` with `fill` beyond the lengths of `like`, along some axes."""
    for a in to.among(like, axes):
        inside = np.arange(x.shape[a]).reshape(-1, *[1] * (x.ndim - a - 1)) < like.shape[a]
        x = ops.where(ops.asarray(inside, device=x.device), x, x.dtype.type(fill))
    return x


def _picked(x: Tensor, axis: int, positions: np.ndarray, length: int) -> Tensor:
    """Some positions along an axis, and the last of them again up to a length."""
    index = ops.asarray(pad(positions, (length,)), device=x.device)
    return ops.moveaxis(gather_p(ops.moveaxis(x, axis, 0), index), 0, axis)


def _repeating(to: Lengths, x: Tensor, like: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    """`x`, whose padding along some axes has come out otherwise, with repeats there again."""
    for a in to.among(like, axes):
        x = _picked(x, a, np.arange(like.shape[a]), x.shape[a])
    return x


def _as_it_is(node: Node, to: Lengths, xs: list[Tensor], **changes: Any) -> list[Tensor]:
    if "shape" in node.params:
        changes["shape"] = to.shape(node.outputs[0])
    results = node.primitive.bind(*xs, **node.params | changes)
    return results if node.primitive.multiple else [results]


def _sum(node: Node, to: Lengths, xs: list[Tensor]) -> list[Tensor]:
    return _as_it_is(node, to, [masked(to, xs[0], node.inputs[0], node.params["axes"])])


def _extreme(node: Node, to: Lengths, xs: list[Tensor]) -> list[Tensor]:
    """Repeats change no maximum, but would take a share of its derivative."""
    axes = node.params["axes"] if xs[0].dtype.kind == "f" else ()
    fill = np.inf if node.primitive is min_p else -np.inf
    return _as_it_is(node, to, [masked(to, xs[0], node.inputs[0], axes, fill)])


def _product(node: Node, to: Lengths, xs: list[Tensor]) -> list[Tensor]:
    summed = [-1], [-1 if node.primitive is matvec_p else -2]
    return _as_it_is(node, to, [*map(partial(masked, to), xs, node.inputs, summed)])


def _decomposition(node: Node, to: Lengths, xs: list[Tensor]) -> list[Tensor]:
    """Rows of zeros change neither a triangle nor singular values."""
    results = _as_it_is(node, to, [masked(to, xs[0], node.inputs[0], [-2])])
    return [_repeating(to, y, like) for y, like in zip(results, node.outputs)]


def _running_sum(node: Node, to: Lengths, xs: list[Tensor]) -> list[Tensor]:
    (sums,) = _as_it_is(node, to, xs)
    return [_repeating(to, sums, node.outputs[0], [node.params["axis"]])]


def _counter(node: Node, to: Lengths, xs: list[Tensor]) -> list[Tensor]:
    (y,) = node.outputs
    if not to.among(y):
        return _as_it_is(node, to, xs)
    return [ops.asarray(pad(np.arange(len(y)), to.shape(y)), device=y.device)]


def _slice(node: Node, to: Lengths, xs: list[Tensor]) -> list[Tensor]:
    """Along a stretched axis it is a lookup, since where it starts may depend on the length."""
    (x,), (old,), (y,) = xs, node.inputs, node.outputs
    start, step, lengths = [*node.params["start"]], [*node.params["step"]], [*to.shape(y)]
    for a in _cut_axes(node):
        if to.of(old, a) or to.of(y, a):
            x = _picked(x, a, start[a] + step[a] * np.arange(y.shape[a]), lengths[a])
            start[a], step[a] = 0, 1
    return _as_it_is(node, to, [x], start=tuple(start), step=tuple(step))


def _concat(node: Node, to: Lengths, xs: list[Tensor]) -> list[Tensor]:
    (joined,), (y,), axis = _as_it_is(node, to, xs), node.outputs, node.params["axis"]
    if not any(to.of(x, axis) for x in (*node.inputs, y)):
        return [joined]
    starts = itertools.accumulate([x.shape[axis] for x in xs], initial=0)
    positions = [start + np.arange(x.shape[axis]) for start, x in zip(starts, node.inputs)]
    return [_picked(joined, axis, np.concatenate(positions), to.shape(y)[axis])]


def _update(node: Node, to: Lengths, xs: list[Tensor]) -> list[Tensor]:
    """Along a stretched axis, it picks each position from the old values or from the new."""
    (base, values), (old, part) = xs, node.inputs
    axes = [a for a in _cut_axes(node) if to.of(old, a) or to.of(part, a)]
    if not axes:
        return _as_it_is(node, to, xs)
    (a,), positions = axes, np.arange(old.shape[axes[0]])
    own = np.arange(part.shape[a])
    positions[node.params["start"][a] + node.params["step"][a] * own] = base.shape[a] + own
    placed = lambda rest: _picked(concat_p(rest, values, axis=a), a, positions, base.shape[a])
    return [
        placed(base) if node.params["combine"] == "set" else base + placed(ops.zeros_like(base))
    ]


def _cut_axes(node: Node) -> list[int]:
    """Those along which a slice, or the update of one, is less than the whole."""
    (old, part, *_), start = node.inputs + node.outputs, node.params["start"]
    return [a for a in range(old.ndim) if start[a] or old.shape[a] != part.shape[a]]


def _scatter(node: Node, to: Lengths, xs: list[Tensor]) -> list[Tensor]:
    """A repeat may set its place again, but must add nothing."""
    base, values, *indices = xs
    if node.params["combine"] == "add":
        values = masked(to, values, node.inputs[1], range(indices[0].ndim))
    (table,) = _as_it_is(node, to, [base, values, *indices])
    return [_repeating(to, table, node.outputs[0], range(len(indices)))]


def _index(node: Node, to: Lengths, xs: list[Tensor]) -> list[Tensor]:
    """Written out, its bound is a constant like any other."""
    if not to.among(Spec((node.params["size"],), xs[0].dtype)):
        return _as_it_is(node, to, xs)
    return [valid_index_p.expand(*xs, **node.params)]  # type: ignore[misc]


def _inner(graph: Graph, to: Lengths) -> Graph:
    inside = [x for node in graph.walk() for x in node.inputs + node.outputs]
    values = [*graph.inputs, *inside, *graph.outputs]
    return stretched(graph, to) if any(map(to.among, values)) else graph


def _control(node: Node, to: Lengths, xs: list[Tensor]) -> list[Tensor]:
    graphs = {key: _inner(node.params[key], to) for key in node.primitive.yields}
    return _as_it_is(node, to, xs, **graphs)


def skipping(body: Graph, params: Mapping[str, Any]) -> Graph:
    """A scan's body with a last input that says whether to take the step."""
    results = body.outputs[params["carries"] :]
    skipped = lambda *own: split(own, **params)[1] + [*map(ops.zeros_like, results)]
    branches = {"if_true": body, "if_false": trace_graph(skipped, body.inputs)}
    step = lambda *args: cond_p(args[-1], *args[:-1], **branches)
    return trace_graph(step, [*body.inputs, Spec((), np.dtype(bool))])


def _scan(node: Node, to: Lengths, xs: list[Tensor]) -> list[Tensor]:
    params, steps = node.params, Spec((node.params["length"],), np.dtype(bool))
    length, count = to.of(steps, 0), params["carries"]
    if length is None:
        return _control(node, to, xs)
    guarded = skipping(_inner(params["body"], to), params)
    real = ops.asarray(np.arange(length) < params["length"])
    results = _as_it_is(node, to, [*xs, real], body=guarded, length=length)
    stacked = zip(results[count:], node.outputs[count:])
    return results[:count] + [_repeating(to, y, like, [0]) for y, like in stacked]


_RULES: dict[Primitive, Callable[[Node, Lengths, list[Tensor]], list[Tensor]]] = {
    sum_p: _sum,
    max_p: _extreme,
    min_p: _extreme,
    matmul_p: _product,
    matvec_p: _product,
    qr_p: _decomposition,
    svd_p: _decomposition,
    cumsum_p: _running_sum,
    iota_p: _counter,
    slice_p: _slice,
    slice_update_p: _update,
    concat_p: _concat,
    scatter_p: _scatter,
    valid_index_p: _index,
    while_p: _control,
    cond_p: _control,
    call_p: _control,
    scan_p: _scan,
}

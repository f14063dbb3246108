"""The two passes over recorded nodes: cotangents backward, and tangents forward."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

from probkit.core import ops
from probkit.core.ops.arithmetic import identity
from probkit.core.ops.elementwise import Elementwise
from probkit.core.ops.shaping import permute_p
from probkit.core.primitive import Kind, LinearPrimitive, Node
from probkit.core.recording import Recording
from probkit.core.sparse import Cotangent, total
from probkit.core.tensor import Tensor

Maybe = Tensor | None  # None is a zero that costs nothing.
Claim = Callable[[Tensor], Maybe]  # See `Primitive`.


def backward(
    nodes: Sequence[Node], seeds: Iterable[tuple[Tensor, Cotangent]], sources: Iterable[Tensor]
) -> dict[Tensor, list[Cotangent]]:
    """Pull `seeds` back through `nodes`. Gives the parts of each connected source's cotangent."""
    kept = set(sources)
    active, path = {x for x in kept if x.dtype.kind in "fc"}, []
    for node in nodes:
        if not active.isdisjoint(node.inputs):
            for x in node.outputs:
                if x.dtype.kind in "fc":
                    active.add(x)
            path.append(node)

    parts: dict[Tensor, list[Cotangent]] = {}
    is_active = active.__contains__

    def accumulate(x: Tensor, part: Cotangent) -> None:
        if type(part) is Tensor and part.shape != x.shape:
            part = unbroadcast(part, x)
        if type(part) is Tensor and part.device != x.device:  # A CPU scalar met a GPU.
            part = part.to(x.device)
        known = parts.get(x)
        if known is None:
            parts[x] = [part]
        elif type(part) is Tensor and type(known[-1]) is Tensor:
            known[-1] = ops.add(known[-1], part)
        else:
            known.append(part)

    def take(x: Tensor) -> Maybe:
        known = parts.get(x) if x in kept else parts.pop(x, None)
        if known is None:
            return None
        return known[0] if len(known) == 1 and type(known[0]) is Tensor else total(known, x)

    def claim(x: Tensor) -> Maybe:
        return total(parts.pop(x), x) if x in parts else None

    def is_sparse(x: Tensor) -> bool:
        return x in parts and x not in kept and Tensor not in map(type, parts[x])

    for x, seed in seeds:
        if x in active:
            accumulate(x, seed)
    for node in reversed(path):
        primitive, inputs, outputs, params = node
        if primitive is identity:  # Passed on as it is, so that lookups stay sparse.
            for part in parts.get(outputs[0], ()):
                accumulate(inputs[0], part)
            continue
        if primitive is permute_p and inputs[0] in parts and is_sparse(outputs[0]):
            # The lookups of `x[:, i]` add in place to what `x` has so far.
            so_far = total(parts.pop(inputs[0]), inputs[0])
            parts[outputs[0]].append(primitive(so_far, **params))
        cotangent: Any
        if primitive.multiple:
            cotangent = [take(x) for x in outputs]
            if all(g is None for g in cotangent):
                continue
        elif (cotangent := take(outputs[0])) is None:
            continue
        wanted = list(map(is_active, inputs))
        assert primitive.vjp is not None
        extra = (claim,) if primitive.accumulates else ()
        for x, want, result in zip(inputs, wanted, primitive.vjp(node, cotangent, wanted, *extra)):
            if want and result is not None:
                accumulate(x, result)
    return {x: parts[x] for x in kept if x in parts}


def unbroadcast(cotangent: Tensor, x: Tensor) -> Tensor:
    """Sum a cotangent over the axes along which `x` was broadcast."""
    extra = cotangent.ndim - x.ndim
    axes = [i for i, n in enumerate(cotangent.shape) if i < extra or n != x.shape[i - extra]]
    return ops.reshape(ops.sum(cotangent, axis=tuple(axes)), x.shape)


def forward(
    nodes: Sequence[Node], seeds: Iterable[tuple[Tensor, Tensor]], targets: Sequence[Tensor]
) -> list[Maybe]:
    """The tangents of `targets`, from pushing `seeds` through the nodes that lead to them."""
    needed, path = set(targets), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            path.append(node)
    tangents = dict(seeds)
    for node in reversed(path):
        given = [tangents.get(x) for x in node.inputs]
        if any(t is not None for t in given):
            for x, tangent in zip(node.outputs, _node_tangents(node, given)):
                if tangent is not None:
                    tangents[x] = tangent
    return [tangents.get(y) for y in targets]


def _node_tangents(node: Node, tangents: list[Maybe]) -> Sequence[Maybe]:
    primitive, inputs, outputs, params = node
    if primitive.jvp is not None:
        return primitive.jvp(node, tangents)
    if isinstance(primitive, Elementwise):
        terms = [primitive.scale(node, i, t) for i, t in enumerate(tangents) if t is not None]
        found = [term for term in terms if term is not None]
        if not found:
            return [None]
        (out,), whole = outputs, sum(found[1:], found[0])
        whole = whole if whole.device == out.device else whole.to(out.device)
        return [ops.broadcast_to(whole, out.shape)]
    if isinstance(primitive, LinearPrimitive):
        args = [or_zeros(t, x) if x.dtype.kind in "fc" else x for x, t in zip(inputs, tangents)]
        return [primitive.bind(*args, **params)]
    if primitive.kind is Kind.PRODUCT:
        (a, b), (da, db) = inputs, tangents
        terms = [] if da is None else [primitive.bind(da, b, masked=0)]
        terms += [] if db is None else [primitive.bind(a, db, masked=1)]
        return [reduce(ops.add, terms)]
    return _transposed_vjp(node, tangents)


def _transposed_vjp(node: Node, tangents: list[Maybe]) -> list[Maybe]:
    """A VJP is linear in its cotangent, so pulling tangents back through it pushes them forward."""
    wanted = [t is not None for t in tangents]

    def pull(*cotangents: Tensor) -> list[Maybe]:
        given = [g if g.dtype.kind in "fc" else None for g in cotangents]
        assert node.primitive.vjp is not None
        results = node.primitive.vjp(node, given if node.primitive.multiple else given[0], wanted)
        results = [dense(g, x) for g, x in zip(results, node.inputs)]
        return [
            g if g is None or g.shape == x.shape else unbroadcast(g, x)
            for g, x in zip(results, node.inputs)
        ]

    zeros = [ops.zeros_like(x) for x in node.outputs]
    results = pullback(pull, zeros, [x.dtype.kind in "fc" for x in zeros], tangents)
    return [dense(g, x) for g, x in zip(results, zeros)]


def record(
    function: Callable[..., Any], args: Sequence[Tensor], active: Sequence[bool]
) -> tuple[Any, list[Tensor], Recording]:
    """Run `function`, recording what depends on the active arguments.

    Gives its result, the tensors that it was handed, and the recording. Each active argument is
    replaced by a tensor of its own, so that one object given twice has two derivatives.
    """
    handed = [alias(x) if flag else x for x, flag in zip(args, active)]
    with Recording() as recording:
        recording.tracked.update(x for x, flag in zip(handed, active) if flag)
        return function(*handed), handed, recording


def alias(x: Tensor) -> Tensor:
    """A new tensor object for the same value."""
    out = identity.bind(x)
    out._weak = x._weak
    return out


def pullback(
    function: Callable[..., Sequence[Maybe]],
    args: Sequence[Tensor],
    wanted: Sequence[bool],
    cotangents: Sequence[Maybe],
) -> list[Any]:
    """The cotangents of a flat function's wanted arguments: tensors, IndexedSlices or None."""
    outputs, handed, recording = record(function, args, wanted)
    seeds = [(y, g) for y, g in zip(outputs, cotangents) if y is not None and g is not None]
    parts = backward(recording.nodes, seeds, [x for x, want in zip(handed, wanted) if want])
    return [total(parts[x], x, keep_sparse=True) if x in parts else None for x in handed]


def pushforward(
    function: Callable[..., Sequence[Tensor]], args: Sequence[Tensor], tangents: Sequence[Maybe]
) -> tuple[list[Tensor], list[Maybe]]:
    """A flat function's outputs and their tangents."""
    outputs, handed, recording = record(function, args, [t is not None for t in tangents])
    seeds = [(x, t) for x, t in zip(handed, tangents) if t is not None]
    return list(outputs), forward(recording.nodes, seeds, outputs)


def dense(cotangent: Cotangent | None, like: Tensor) -> Maybe:
    """A cotangent as a tensor, or None."""
    if cotangent is None or isinstance(cotangent, Tensor):
        return cotangent
    return total([cotangent], like)


def or_zeros(cotangent: Cotangent | None, like: Any) -> Tensor:
    """A tangent or cotangent as a tensor shaped as `like`."""
    return total([] if cotangent is None else [cotangent], like)

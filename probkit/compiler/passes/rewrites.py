"""The simplifier's rules. Each gives a better way to compute an operation, or None.

Apart from the order of sums, none changes a result: NaN, infinity and signed zero included.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.control.cumulative import cumsum_by_scan
from probkit.core.dtypes import float16, float32
from probkit.core.ops.arithmetic import detach, overwrite
from probkit.core.ops.checks import valid_index_p
from probkit.core.ops.conversion import astype_p, to_device_p
from probkit.core.ops.elementwise import Elementwise
from probkit.core.ops.logic import select
from probkit.core.ops.products import matmul_p
from probkit.core.ops.reduction import cumsum_p, max_p, min_p, sum_p
from probkit.core.ops.shaping import (
    broadcast_p,
    concat_p,
    permute_p,
    reshape_p,
    slice_p,
    slice_update_p,
)
from probkit.core.primitive import Kind, Node, Primitive
from probkit.core.tensor import Tensor

_THIN = 16  # Cells of a product's smallest matrix. Loops win twice over at 4 by 4, and lose at 5.
_LARGEST_LOOPED_PRODUCT = 4096  # Multiplications. Above it, BLAS repays the cost of calling it.
_MOST_PIECES = 64  # How far back a slice looks, lest compiling take quadratic time.


class Facts:
    """What is known of the tensors in the graphs under construction."""

    def __init__(self) -> None:
        self.producers: dict[Tensor, Node] = {}
        self.scalars: dict[Any, Tensor] = {}
        self.index_bounds: dict[Tensor, int] = {}

    def made_by(self, x: Tensor, primitive: Primitive) -> Node | None:
        """The node that made `x`, if that is a use of `primitive`."""
        node = self.producers.get(x)
        return node if node is not None and node.primitive is primitive else None

    def beneath(self, x: Tensor, view: Primitive) -> Tensor:
        """`x` before `view`, if that is how it was made."""
        node = self.made_by(x, view)
        return x if node is None else node.inputs[0]

    def constant_source(self, x: Tensor) -> Tensor | None:
        """The stored constant that `x` is a view of; for a range of integers, a scalar."""
        while x._data is None:
            node = self.producers.get(x)
            if node is None or node.primitive.kind is not Kind.VIEW:
                return None
            x = node.inputs[0] if node.inputs else ops.asarray(0)
        return x

    def constant_value(self, x: Tensor) -> Tensor:
        """The value of a tensor that has a `constant_source`."""
        if x._data is not None:
            return x
        primitive, inputs, _, params = self.producers[x]
        return primitive.run([self.constant_value(y) for y in inputs], params)


def is_elementwise(primitive: Primitive) -> bool:
    """Whether it acts on each element alone, and may be moved or repeated at will."""
    return primitive.kind is Kind.ELEMENTWISE and primitive.effect is None


def rewrite(facts: Facts, primitive: Primitive, args: Sequence[Tensor], params: Any) -> Any:
    """The result of the first rule that applies to this operation, or None."""
    if is_elementwise(primitive):
        out = _before_broadcasting(facts, primitive, args, params)
        if out is not None:
            return out
    rule = _RULES.get(primitive)
    out = rule(facts, *args, **params) if rule else None
    if out is not None:
        return out
    if primitive in (max_p, min_p) or isinstance(primitive, Elementwise):
        return _in_float32(primitive, args, params)
    out = primitive.expand(*args, **params) if primitive.expand else NotImplemented
    if primitive is valid_index_p:
        facts.index_bounds[facts.beneath(out, reshape_p)] = params["size"]
    return None if out is NotImplemented else out


def _before_broadcasting(facts: Facts, primitive: Primitive, args: Any, params: Any) -> Any:
    """Compute first and broadcast after: this is what keeps scalar work scalar."""
    sources = [facts.beneath(x, broadcast_p) if x.shape else x for x in args]
    if all(map(operator.is_, sources, args)):
        return None
    return ops.broadcast_to(primitive.bind(*sources, **params), primitive.infer(*args, **params)[0])


def _in_float32(primitive: Primitive, args: Sequence[Tensor], params: Any) -> Tensor | None:
    if args[-1].dtype != float16 or primitive is select:
        return None
    if primitive is ops.nextafter:  # Its steps are float16's own.
        return None
    out = primitive.bind(*[ops.astype(x, float32) for x in args], **params)
    return ops.astype(out, primitive.infer(*args, **params)[1])


def _scalar(x: Tensor) -> Any:
    return None if x.shape or x._data is None else x._data.item()


def _like(x: Tensor, *others: Tensor) -> Tensor:
    return ops.broadcast_to(x, ops.broadcast_shapes(x.shape, *[y.shape for y in others]))


def _multiply(facts: Facts, a: Tensor, b: Tensor) -> Tensor | None:
    if a.dtype.kind == "c":
        return None
    return b if _scalar(a) == 1 else a if _scalar(b) == 1 else None


def _chain(facts: Facts, a: Tensor, b: Tensor) -> Tensor | None:
    for factor, other in ((a, b), (b, a)):
        if _scalar(factor) == 0:
            return _like(factor, other)
        known = facts.constant_source(factor)
        if known is not None and known._data.all() and np.isfinite(known._data.sum()):
            return ops.multiply(a, b)
    return ops.multiply(a, a) if a is b else None


def _add(facts: Facts, a: Tensor, b: Tensor) -> Tensor | None:
    if a.dtype.kind in "fc":
        return None
    return b if _scalar(a) == 0 else a if _scalar(b) == 0 else None


def _logical(neutral: bool) -> Callable[..., Tensor | None]:
    def rule(facts: Facts, a: Tensor, b: Tensor) -> Tensor | None:
        for known, other in ((a, b), (b, a)):
            if a.dtype.kind == "b" and _scalar(known) is not None:
                return other if _scalar(known) == neutral else _like(known, other)
        return a if a is b else None

    return rule


def _where(facts: Facts, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    if a is b or _scalar(condition) is not None:
        return _like(a if a is b or _scalar(condition) else b, condition, a, b)
    inverted = facts.made_by(condition, ops.bitwise_invert)
    return ops.where(inverted.inputs[0], b, a) if inverted else None


def _involution(undone: Primitive) -> Callable[..., Tensor | None]:
    return lambda facts, x: facts.beneath(x, undone) if facts.made_by(x, undone) else None


def _repeated(facts: Facts, x: Tensor, shape: Any) -> Tensor | None:
    """Any view of one repeated element is that element repeated."""
    source = facts.beneath(x, broadcast_p)
    return ops.broadcast_to(source, shape) if source is not x and not source.shape else None


def _reshape(facts: Facts, x: Tensor, shape: Any) -> Tensor | None:
    if x.shape == shape or facts.made_by(x, reshape_p):
        return x if x.shape == shape else ops.reshape(facts.beneath(x, reshape_p), shape)
    return _repeated(facts, x, shape)


def _permute(facts: Facts, x: Tensor, axes: Any) -> Tensor | None:
    if node := facts.made_by(x, permute_p):
        return ops.permute_dims(node.inputs[0], [node.params["axes"][i] for i in axes])
    shape = tuple(x.shape[i] for i in axes)
    moved = [i for i in axes if x.shape[i] != 1]
    return ops.reshape(x, shape) if moved == sorted(moved) else _repeated(facts, x, shape)


def _broadcast(facts: Facts, x: Tensor, shape: Any) -> Tensor | None:
    if x.shape == shape or facts.made_by(x, broadcast_p):
        return x if x.shape == shape else ops.broadcast_to(facts.beneath(x, broadcast_p), shape)
    return None


def _slice(facts: Facts, x: Tensor, start: Any, step: Any, shape: Any) -> Tensor | None:
    if shape == x.shape and not any(start):
        return x
    if (node := facts.made_by(x, concat_p)) and step[axis := node.params["axis"]] == 1:
        first = start[axis]
        for part in node.inputs:
            if 0 <= first <= part.shape[axis] - shape[axis]:
                inside = (*start[:axis], first, *start[axis + 1 :])
                return slice_p(part, start=inside, step=step, shape=shape)
            first -= part.shape[axis]
    if facts.made_by(x, slice_update_p):
        return _piece(facts, x, start, step, shape)
    return _repeated(facts, x, shape)


def _piece(facts: Facts, x: Tensor, start: Any, step: Any, shape: Any) -> Tensor | None:
    """A slice of what was pieced together on a constant, as the gradient of slices is.

    Reading the piece itself lets the others go, with all the sums that made them. Any other base
    is left alone, since reading it would stop its being updated in place.
    """
    wanted, pieces = _ranges(start, step, shape), []
    for _ in range(_MOST_PIECES):
        if (node := facts.made_by(x, slice_update_p)) is None:
            break
        x, values = node.inputs
        written = _ranges(node.params["start"], node.params["step"], values.shape)
        if written == wanted and node.params["combine"] == "add":
            pieces.append(values)
        elif not any(map(_apart, written, wanted)):
            return None
    if facts.constant_source(x) is None:
        return None
    return reduce(ops.add, reversed(pieces), slice_p(x, start=start, step=step, shape=shape))


def _ranges(start: Any, step: Any, shape: Any) -> list[range]:
    """The positions that a slice covers on each axis."""
    return [range(first, first + by * n, by) for first, by, n in zip(start, step, shape)]


def _apart(a: range, b: range) -> bool:
    if not a or not b:
        return True
    return max(a[0], a[-1]) < min(b[0], b[-1]) or max(b[0], b[-1]) < min(a[0], a[-1])


def _slice_update(facts: Facts, base: Tensor, values: Tensor, **params: Any) -> Tensor | None:
    if params["combine"] == "set" or base.dtype != float16:
        return None
    old = slice_p(base, start=params["start"], step=params["step"], shape=values.shape)
    return slice_update_p(base, old + values, **{**params, "combine": "set"})


def _sum(facts: Facts, x: Tensor, axes: Any) -> Tensor | None:
    shape = tuple(n for i, n in enumerate(x.shape) if i not in axes)
    count = math.prod(x.shape[i] for i in axes)
    if count <= 1:
        return ops.reshape(x, shape) if count else ops.zeros(shape, dtype=x.dtype, device=x.device)
    source = facts.beneath(x, broadcast_p)
    if source is not x and not source.shape and x.dtype.kind == "f":
        return ops.broadcast_to(source * count, shape)
    if x.dtype.kind == "f" and (node := facts.made_by(x, ops.negative)):
        return 0 - ops.sum(node.inputs[0], axes)
    return None


def _matmul(facts: Facts, a: Tensor, b: Tensor, masked: int | None) -> Tensor | None:
    """A thin or small product is a sum of elementwise products, which can join other loops."""
    lengths = sorted([a.shape[-2], a.shape[-1], b.shape[-1]])
    thin = lengths[0] <= 1 or lengths[0] * lengths[1] <= _THIN
    if a.dtype.kind == "c" or not (
        thin or a.dtype.kind != "f" or math.prod(lengths) <= _LARGEST_LOOPED_PRODUCT
    ):
        return None
    product = ops.multiply if masked is None else ops.chain
    return ops.sum(product(a[..., None], b[..., None, :, :]), -2, dtype=a.dtype)


def _valid_index(facts: Facts, index: Tensor, size: int, axis: int) -> Tensor | None:
    source = index
    while (node := facts.producers.get(source)) and node.primitive.kind is Kind.VIEW:
        if facts.index_bounds.get(source, math.inf) <= size:
            break
        if not node.inputs:
            return index if source.size <= size else None
        source = node.inputs[0]
    return index if facts.index_bounds.get(source, math.inf) <= size else None


_RULES: dict[Primitive, Callable[..., Any]] = {
    ops.identity: lambda facts, x: x,
    detach: lambda facts, x: x,
    overwrite: lambda facts, old, new: _like(new, old),
    astype_p: lambda facts, x, dtype: x if x.dtype == dtype else None,
    to_device_p: lambda facts, x, device: x if x.device == device else None,
    ops.add: _add,
    ops.multiply: _multiply,
    ops.divide: lambda facts, a, b: a if _scalar(b) == 1 and a.dtype.kind == "f" else None,
    ops.chain: _chain,
    ops.negative: _involution(ops.negative),
    ops.bitwise_invert: _involution(ops.bitwise_invert),
    ops.bitwise_and: _logical(True),
    ops.bitwise_or: _logical(False),
    select: _where,
    reshape_p: _reshape,
    permute_p: _permute,
    broadcast_p: _broadcast,
    slice_p: _slice,
    slice_update_p: _slice_update,
    sum_p: _sum,
    cumsum_p: lambda facts, x, axis: cumsum_by_scan(x, axis),
    matmul_p: _matmul,
    valid_index_p: _valid_index,
}

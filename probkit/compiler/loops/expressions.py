"""Turning an element of a tensor into a scalar expression, through views and short reductions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from probkit.compiler.loops.ir import BufferView, Expr, Index, contiguous_strides
from probkit.compiler.loops.nests import load
from probkit.compiler.loops.striding import matching_axes
from probkit.core import ops
from probkit.core.dtypes import DType, bool_, int64
from probkit.core.ops.arithmetic import muladd
from probkit.core.ops.creation import iota_p
from probkit.core.ops.logic import select
from probkit.core.ops.lookup import gather_p
from probkit.core.ops.reduction import max_p, min_p, sum_p
from probkit.core.ops.shaping import broadcast_p, concat_p, permute_p, slice_p
from probkit.core.primitive import Kind, Node, Primitive
from probkit.core.tensor import Tensor

Position = tuple[Index, ...]
Element = tuple[Tensor, Position]
Recipe = tuple[list[Element], Callable[..., Expr]]
_ZERO = Index()
_COMBINERS: dict[Primitive, Primitive] = {sum_p: ops.add, max_p: ops.maximum, min_p: ops.minimum}


class Expressions:
    """The expressions of one kernel. Asking twice for an element gives the same expression."""

    def __init__(
        self, producers: dict[Tensor, Node], view: Callable[[Tensor], BufferView | None]
    ) -> None:
        """`view` gives a tensor's memory, if an earlier step has filled it."""
        self._producers = producers
        self._view = view
        self._known: dict[Element, Expr] = {}
        self._loads: dict[Any, Expr] = {}

    def element(self, x: Tensor, position: Position) -> Expr:
        """The element of `x` at `position`. A stack stands in for recursion: graphs are deep."""
        known, recipes = self._known, {}
        stack = [(x, position)]
        while stack:
            wanted = stack[-1]
            if wanted not in known:
                if wanted not in recipes:
                    recipes[wanted] = self._recipe(*wanted)
                    stack += reversed(recipes[wanted][0])
                    continue
                parts, make = recipes[wanted]
                known[wanted] = make(*[known[part] for part in parts])
            stack.pop()
        return known[x, position]

    def _load(self, view: BufferView, position: Sequence[Index]) -> Expr:
        key = (view.buffer, view.at(position))
        if key not in self._loads:
            self._loads[key] = load(view, key[1])
        return self._loads[key]

    def _recipe(self, x: Tensor, position: Position) -> Recipe:
        """The elements that this one is made from, and how."""
        if (view := self._view(x)) is not None:
            return [], lambda: self._load(view, position)
        node = self._producers[x]
        primitive, inputs, _, params = node
        if primitive is iota_p:
            return [], lambda: number(position[0])
        if primitive.kind is Kind.VIEW:
            return [(inputs[0], _before_view(node, position))], lambda source: source
        if primitive is gather_p:
            table, count = self._view(inputs[0]), inputs[1].ndim
            assert table is not None
            parts = [(index, position[:count]) for index in inputs[1:]]
            return parts, lambda *at: self._load(table, [*map(Index.of, at), *position[count:]])
        if primitive is concat_p:
            axis = params["axis"]
            inside = (*position[:axis], _ZERO, *position[axis + 1 :])
            if not position[axis].terms:
                return [(inputs[position[axis].offset], inside)], lambda part: part
            return [(part, inside) for part in inputs], lambda *ps: _pick(position[axis], ps)
        if primitive.kind is Kind.REDUCTION:
            kept = iter(position)
            choices = [
                map(Index, range(length)) if axis in params["axes"] else [next(kept)]
                for axis, length in enumerate(inputs[0].shape)
            ]
            parts = [(inputs[0], p) for p in itertools.product(*choices)]
            return parts, lambda *terms: _fold(_COMBINERS[primitive], terms)
        parts = [(y, _broadcast(y, position)) for y in inputs]
        return parts, lambda *args: apply(primitive, x.dtype, args, **params)


def apply(primitive: Primitive, result: DType, args: Sequence[Expr], **params: Any) -> Expr:
    """An elementwise primitive of expressions."""
    return Expr("apply", result, args, primitive=primitive, params=params)


def number(index: Index) -> Expr:
    """An index as an int64 expression."""
    if not index.terms:
        return Expr("constant", int64, value=int64.type(index.offset))
    return Expr("position", int64, [term for term, _ in index.terms], index=index)


def _broadcast(x: Tensor, position: Position) -> Position:
    own = position[len(position) - x.ndim :]
    return tuple([_ZERO if n == 1 else i for n, i in zip(x.shape, own)]) if 1 in x.shape else own


def _before_view(node: Node, position: Position) -> Position:
    primitive, (x,), (out,), params = node.primitive, *node[1:]
    if primitive is broadcast_p:
        return _broadcast(x, position)
    if primitive is permute_p:
        return tuple(position[params["axes"].index(axis)] for axis in range(x.ndim))
    if primitive is slice_p:
        triples = zip(params["start"], position, params["step"])
        return tuple(Index(start).plus([i], [step]) for start, i, step in triples)
    result = [_ZERO] * x.ndim
    for (axis,), split in matching_axes(x.shape, out.shape):
        strides = contiguous_strides(tuple(out.shape[i] for i in split))
        result[axis] = _ZERO.plus([position[i] for i in split], strides)
    return tuple(result)


def _pick(which: Index, parts: Sequence[Expr]) -> Expr:
    result = parts[-1]
    for i, part in enumerate(parts[:-1]):
        chosen = apply(ops.equal, bool_, [number(which), number(Index(i))])
        result = apply(select, part.dtype, [chosen, part, result])
    return result


def _fold(combine: Primitive, terms: Sequence[Expr]) -> Expr:
    if len(terms) > 8:  # Two halves can be worked on at once.
        half = -(-len(terms) // 16) * 8  # Whole vectors of a row.
        terms = [_fold(combine, terms[:half]), _fold(combine, terms[half:])]
    total = terms[0]
    for term in terms[1:]:
        if combine is ops.add and term.primitive is ops.multiply and term.dtype.kind == "f":
            total = apply(muladd, term.dtype, [*term.args, total])
        else:
            total = apply(combine, term.dtype, [total, term])
    return total

"""Which entries of a graph's Jacobian can be other than zero, or which values depend on which.

The answer never misses one. It is exact for elementwise work, views, lookups and
products with constants, and elsewhere it assumes all that a node's signature allows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from probkit.core.batching import run_batched
from probkit.core.context import searching
from probkit.core.control.branches import cond_p
from probkit.core.control.custom import attach_p
from probkit.core.control.loops import holds_finished, rewind_p, while_p
from probkit.core.control.scans import scan_p, split
from probkit.core.graph import Graph, node_flow
from probkit.core.ops.arithmetic import add, identity, multiply, subtract
from probkit.core.ops.conversion import asarray
from probkit.core.ops.elementwise import chain, negative, select
from probkit.core.ops.lookup import gather_p, scatter_p
from probkit.core.ops.products import matvec_p
from probkit.core.ops.shaping import concat_p, slice_p, slice_update_p, with_batch
from probkit.core.primitive import Kind, Node
from probkit.core.structure.axes import Signature, signature
from probkit.core.structure.makers import Makers, inlined
from probkit.core.structure.patterns import Maybe, Pattern, entries, joined, union
from probkit.core.tensor import Tensor
from probkit.core.tracing import Spec, stage

_LARGEST_HISTORY = 2**24  # Entries of a scan's carries over all its steps: 128 MB of set numbers.
_SHIFTS = 8  # Steps for which a scan may pass a value on, before it counts as kept for good.
_ZERO_DEPTH = 8  # How far back to look for the zeros of a matrix such as `tau * (D - rho * W)`.


def dependence(graph: Graph, inputs: Sequence[Maybe], *, values: bool = False) -> list[Maybe]:
    """The patterns of a graph's outputs, from those of its inputs.

    They are those of derivatives, unless `values` asks to follow indices and conditions too.
    """
    graph = inlined(graph).pruned(effects=False)
    rules, patterns = _Rules(graph), dict(zip(graph.inputs, inputs))
    by_hand = set() if values else rules.differentiated_by_hand()
    for node, dead in zip(graph.nodes, graph.deaths):
        given = [patterns.get(x) for x in node.inputs]
        if any(given):
            every = values or not by_hand.isdisjoint(node.outputs)
            for y, found in zip(node.outputs, rules.apply(node, given, every)):
                counts = every or y.dtype.kind in "fc"
                patterns[y] = found.shaped(y.shape) if found and counts else None
        for x in dead:
            patterns.pop(x, None)
    return [patterns.get(x) for x in graph.outputs]


def pattern_of(function: Callable[[Tensor], Tensor], chosen: np.ndarray) -> Pattern:
    """That of a function of a vector, in the entries of a mask, which are numbered in order."""
    seed = Pattern.seed(np.where(chosen, np.cumsum(chosen) - 1, -1), int(chosen.sum()))
    with searching():
        staged = stage(function, [Spec(chosen.shape, np.dtype(float))], "the model")
        (found,) = dependence(staged.graph, [seed, *[None] * len(staged.surroundings())])
    return found or Pattern(np.zeros(staged.results[0].shape, int), seed.sets)


class _Rules(Makers):
    """How patterns pass through each kind of node."""

    def differentiated_by_hand(self) -> set[Tensor]:
        """The work behind a `custom_vjp`. Its derivative may pass conditions, as of bisection."""
        found: set[Tensor] = set()
        for node in (node for node in self.graph.nodes if node.primitive is attach_p):
            results, arguments = node.inputs[: (count := node.params["count"])], node.inputs[count:]
            passed_on = {x for y in results if y in self.nodes for x in self.nodes[y].inputs}
            found |= self.upstream(results, ({*arguments} - passed_on).__contains__)
        return found

    def apply(self, node: Node, given: list[Any], values: bool) -> Sequence[Maybe]:
        primitive, params = node.primitive, node.params
        if primitive.kind is Kind.ELEMENTWISE:
            masks = self._passes(node)
            return [reduce(union, [p and p.where(mask) for p, mask in zip(given, masks)])]
        if primitive.kind is Kind.VIEW:
            return [Pattern(primitive.evaluate(given[0].which, **params), given[0].sets)]
        if primitive.kind is Kind.GATHER and (moved := self._moved(node, given)):
            return [moved]
        if primitive.kind is Kind.PRODUCT:
            return [reduce(union, [p and self._product(node, i, p) for i, p in enumerate(given)])]
        if primitive is attach_p:
            return given[: params["count"]]
        if primitive is cond_p:
            yes, no = (
                dependence(params[key], given[1:], values=values) for key in primitive.yields
            )
            return [union(union(a, b), given[0]) for a, b in zip(yes, no)]
        found = None
        if primitive is scan_p:
            found = self._scan(node, given, values) or _mapped(node, given) or _carried(node, given)
        elif primitive is while_p:
            found = _looped(node, given)
        elif primitive is rewind_p and not values:
            found = _rewound(node, given)
        return found or _by_signature(node, given)

    def _passes(self, node: Node) -> Sequence[np.ndarray | None]:
        """For each input of an elementwise node, where a constant lets it through."""
        if node.primitive is multiply or node.primitive is chain:
            return [self._nonzero(x, 0) for x in node.inputs[::-1]]
        if node.primitive is select and (mask := self.constant(node.inputs[0])) is not None:
            return [None, mask, ~mask]
        return [None] * len(node.inputs)

    def _nonzero(self, x: Tensor, depth: int) -> np.ndarray | None:
        """Where `x` can be other than zero; None if nothing is known."""
        if (value := self.constant(x)) is not None:
            return np.asarray(value != 0)
        node = self.nodes.get(x)
        if node is None or not depth or not x.ndim:
            return None
        primitive, product = node.primitive, node.primitive in (multiply, chain)
        if not (
            product
            or primitive.kind is Kind.VIEW
            or primitive in (add, subtract, negative, identity)
        ):
            return None
        masks = [self._nonzero(y, depth - 1) for y in node.inputs]
        known = [mask for mask in masks if mask is not None]
        if not known or (len(known) < len(masks) and not product):
            return None
        if primitive.kind is Kind.VIEW:
            return primitive.evaluate(known[0], **node.params)
        return np.broadcast_to(reduce(np.logical_and if product else np.logical_or, known), x.shape)

    def _product(self, node: Node, side: int, pattern: Pattern) -> Pattern:
        """What a product takes from one side, which the other side's zeros may keep out."""
        (out,), which = node.outputs, pattern.which
        mask = self._nonzero(node.inputs[1 - side], _ZERO_DEPTH)
        if mask is None or mask.all():
            return _by_signature(node, [pattern, None][:: 1 - 2 * side])[0].shaped(out.shape)
        targets = np.arange(out.size).reshape(out.shape)
        if node.primitive is matvec_p:
            targets = targets[:, None]
            which, mask = (which[:, None], mask) if side else (which, mask[:, None])
        if not side:
            which, mask, targets = which.mT, mask.mT, targets.mT
        batch = targets.shape[:-2]
        *at, i, k = np.nonzero(np.broadcast_to(mask, batch + mask.shape[-2:]))
        which = np.broadcast_to(which, batch + which.shape[-2:])
        return pattern.merged(which[(*at, k)], targets[(*at, i)], out.shape)

    def _moved(self, node: Node, given: list[Any]) -> Maybe:
        """Entries that are copied or added at known places."""
        primitive, inputs, (out,), params = node
        if primitive is concat_p:
            return joined(inputs, given, params["axis"])
        if primitive is gather_p:
            known = [self.constant(index) for index in inputs[1:]]
            table = given[0] and given[0].over(
                [a for a, index in enumerate(known) if index is None]
            )
            anywhere = np.zeros(inputs[1].shape, int)
            at = tuple(anywhere if index is None else index for index in known)
            picked = table and Pattern(np.asarray(table.which[at]), table.sets)
            return union(picked, _by_signature(node, [None, *given[1:]])[0])
        if given[1] is None:
            return None if any(given[2:]) else given[0]
        places = np.arange(out.size).reshape(out.shape)
        if primitive is slice_update_p:
            targets = slice_p.evaluate(places, params["start"], params["step"], inputs[1].shape)
        else:
            assert primitive is scatter_p
            known = [self.constant(index) for index in inputs[2:]]
            if any(index is None for index in known):
                return None
            targets = places[tuple(known)]  # type: ignore[index]
        return union(given[0], given[1].merged(given[1].which, targets, out.shape))

    def _scan(self, node: Node, given: list[Any], values: bool) -> list[Maybe] | None:
        """All the steps at once, repeated until what the carries depend on stops growing."""
        params = node.params
        body, first, count, length = (
            params[key] for key in ("body", "constants", "carries", "length")
        )
        nested = any(
            n.primitive.kind is Kind.CONTROL or n.primitive.effect == "calls" for n in body.nodes
        )
        if nested or not 0 < length * max(sum(y.size for y in body.outputs), 1) <= _LARGEST_HISTORY:
            return None
        fixed, init, xs = split(given, **params)
        order = slice(None, None, -1 if params["reverse"] else 1)
        steps = self._all_steps(node)
        history: list[Maybe] = [None] * count
        for turn in range(_SHIFTS + sum(y.size for y in body.outputs[:count]) + 1):
            found = dependence(steps, [*fixed, *history, *xs], values=values)
            before, history = history, []
            for start, new, old, x in zip(init, found, before, node.inputs[first:]):
                if new and turn >= _SHIFTS:
                    new = new.over([0]).shaped(new.which.shape)
                parts = [
                    start and Pattern(start.which[None], start.sets),
                    new and Pattern(new.which[order][:-1], new.sets),
                ]
                shifted = joined([Spec((n, *x.shape), x.dtype) for n in (1, length - 1)], parts, 0)
                history.append(union(old, shifted and Pattern(shifted.which[order], shifted.sets)))
            if [*map(entries, history)] == [*map(entries, before)]:
                last = [p and Pattern(p.which[order][-1, ...], p.sets) for p in found[:count]]
                return [*last, *found[count:]]
        return None

    def _all_steps(self, node: Node) -> Graph:
        """A scan's body on every step's carries and rows at once, with its constants filled in."""
        params, length = node.params, node.params["length"]
        first, count = params["constants"], params["carries"]
        carried = [first <= i < first + count for i in range(len(node.inputs))]
        known = [None if c else self.constant(x) for x, c in zip(node.inputs, carried)]

        def steps(*args: Tensor) -> list[Tensor]:
            filled = [x if v is None else asarray(v, device=x.device) for x, v in zip(args, known)]
            body = params["body"].pruned(effects=False)
            outputs, mapped = run_batched(
                body, length, filled, [i >= first for i in range(len(args))]
            )
            return [with_batch(y, flag, length) for y, flag in zip(outputs, mapped)]

        specs = [
            Spec((length,) * c + x.shape, x.dtype, x.device) for x, c in zip(node.inputs, carried)
        ]
        with searching():
            return stage(steps, specs, "a scan").graph


def _mapped(node: Node, given: list[Any]) -> list[Maybe] | None:
    """A scan whose rows of results read no carry, as `vmap` makes of a loop: each has its own."""
    _, carries, xs = split(range(len(given)), **node.params)
    flows = node_flow(node, False)[len(carries) :]
    if not flows or any(used >> i & 1 for used in flows for i in carries):
        return None
    axes = lambda x, by_step: ["step" if by_step and not a else None for a in range(x.ndim)]
    inputs = [axes(x, i in xs) for i, x in enumerate(node.inputs)]
    outputs = [axes(y, k >= len(carries)) for k, y in enumerate(node.outputs)]
    return _by_signature(node, given, Signature([*inputs], [*outputs]))


def _carried(node: Node, given: list[Any]) -> list[Maybe] | None:
    """Any other scan, with its steps run together. The members of a batch still stay apart."""
    fixed, init, xs = split(given, **node.params)
    merged = [p and p.over([0]) for p in xs]
    rows = [p and Pattern(p.which[0, ...], p.sets) for p in merged]
    return _fixed_point(node.params["body"], fixed, init, rows)


def _looped(node: Node, given: list[Any]) -> list[Maybe] | None:
    """A `while_loop`. What decides its length reaches each result that is not held."""
    first = node.params["constants"]
    found = _fixed_point(node.params["body"], given[:first], given[first:])
    return found and [
        union(p, None if holds_finished(node, k) else found[0]) for k, p in enumerate(found)
    ]


def _rewound(node: Node, given: list[Any]) -> list[Maybe] | None:
    body, first = node.params["body"], node.params["constants"]
    fixed, init, seeds = given[:first], given[first : len(body.inputs)], given[len(body.inputs) :]
    carries = _fixed_point(body, fixed, init)
    return carries and _fixed_point(node.params["reverse"], fixed + carries, seeds)


def _fixed_point(
    body: Graph, fixed: list[Maybe], carries: list[Maybe], rows: Sequence[Maybe] = ()
) -> list[Maybe] | None:
    """A loop's results after any number of trips; None if they keep growing.

    Conditions are followed too: a root that bisection finds may be given a derivative afterwards.
    """
    for _ in range(_SHIFTS + len(carries)):
        found = dependence(body, [*fixed, *carries, *rows], values=True)
        before, carries = carries, [*map(union, carries, found)]
        if [*map(entries, carries)] == [*map(entries, before)]:
            return carries + found[len(carries) :]
    return None


def _by_signature(node: Node, given: Sequence[Maybe], axes: Signature | None = None) -> list[Any]:
    """Each entry of a result depends on all that shares its place along the axes that map."""
    axes, results = axes or signature(node), []
    for symbols, used in zip(axes.outputs, node_flow(node, False)):
        total = None
        for i, (pattern, own) in enumerate(zip(given, axes.inputs)):
            if pattern is None or not used >> i & 1:
                continue
            kept = [own.index(s) for s in symbols if axes.maps(s) and s in own]
            lost = [axis for axis in range(len(own)) if axis not in kept]
            which, sets = pattern.over(lost)
            shape = [which.shape[own.index(s)] if axes.maps(s) and s in own else 1 for s in symbols]
            total = union(total, Pattern(which.transpose(kept + lost).reshape(shape), sets))
        results.append(total)
    return results

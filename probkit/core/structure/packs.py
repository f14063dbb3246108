"""Binding many like nodes as one, whose result is a pack of all of theirs.

Results of one shape are a pack's rows. Those of many shapes are flattened, and lie end to end.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.batching import run_batched
from probkit.core.control import scan
from probkit.core.graph import Graph
from probkit.core.ops.lookup import gather_p
from probkit.core.ops.reduction import max_p, min_p, sum_p
from probkit.core.ops.shaping import concat_p
from probkit.core.primitive import Kind, Node
from probkit.core.structure.stretching import skipping
from probkit.core.tensor import Tensor, peek, placeholder

_FEWEST_JOINED = 8  # Parts of a concatenation. Fewer take no more nodes than a lookup of them.


def only_moves(node: Node) -> bool:
    """Whether its result is entries of its first operand, from places that are known."""
    primitive, inputs, *_ = node
    moves = primitive.kind is Kind.VIEW or primitive is gather_p
    return moves and bool(inputs) and all(x._data is not None for x in inputs[1:])


def may_flatten(node: Node) -> bool:
    """Whether it can go with nodes of other shapes."""
    kind = node.primitive.kind
    return kind is Kind.ELEMENTWISE or node.primitive in (sum_p, max_p, min_p) or only_moves(node)


class Packs:
    """The values of a graph that is being bound: each by itself, or from some start in a pack."""

    def __init__(self, values: dict[Tensor, Tensor]) -> None:
        self._values = values
        self._starts: dict[Tensor, tuple[Tensor, int]] = {}
        self._rows: dict[Tensor, int] = {}
        self._counter = np.arange(0)

    def alone(self, x: Tensor) -> Tensor:
        """One value."""
        if x in self._starts and x not in self._values:
            pack, start = self._starts[x]
            own = pack[self._rows[x]] if x in self._rows else pack[start : start + x.size]
            self._values[x] = ops.reshape(own, x.shape)
        return self._values.get(x, x)

    def bind(self, nodes: Sequence[Node]) -> None:
        """A single node."""
        ((primitive, inputs, outputs, params),) = nodes
        if primitive is concat_p and len(inputs) >= _FEWEST_JOINED:
            runs = [list(run) for _, run in itertools.groupby(inputs, lambda x: x.shape)]
            parts = [part for run in runs for part in self._joined(run, params["axis"])]
            self._values[outputs[0]] = ops.concat(parts, axis=params["axis"])
            return
        out = primitive.bind(*map(self.alone, inputs), **params)
        self._values.update(zip(outputs, out if primitive.multiple else [out]))

    def bind_stacked(self, nodes: Sequence[Node]) -> None:
        """Nodes that are alike in their operands' shapes and their parameters."""
        primitive, inputs, (out,), params = nodes[0]
        columns = list(zip(*[node.inputs for node in nodes]))
        mapped = [any(x is not column[0] for x in column) for column in columns]
        args = [self._stacked(c) if flag else self.alone(c[0]) for c, flag in zip(columns, mapped)]
        stand_ins = tuple(placeholder(x.shape, x.dtype, x.device, None) for x in inputs)
        one = Graph(stand_ins, [Node(primitive, stand_ins, (out,), params)], [out])
        (pack,), (varies,) = run_batched(one, len(nodes), args, mapped)
        if varies:
            self._keep(pack, [node.outputs[0] for node in nodes])
        else:
            self._values.update((node.outputs[0], pack) for node in nodes)

    def bind_flat(self, nodes: Sequence[Node]) -> None:
        """Nodes that `may_flatten`, and are alike but for shapes and places."""
        primitive, _, _, params = nodes[0]
        columns, results = [*zip(*[n.inputs for n in nodes])], [n.outputs[0] for n in nodes]
        if primitive.kind is Kind.ELEMENTWISE:
            pack = primitive.bind(*[self._spread(xs, results) for xs in columns], **params)
            pack = ops.broadcast_to(pack, (sum(y.size for y in results),))
        elif primitive.kind is Kind.REDUCTION:
            pack = self._reduced(nodes)
        else:
            places = [
                p.evaluate(self._places(xs[0]), *map(peek, xs[1:]), **own)
                for p, xs, _, own in nodes
            ]
            pack = self._picked(columns[0], places)
        if len({y.shape for y in results}) == 1:
            self._keep(ops.reshape(pack, (len(nodes), *results[0].shape)), results)
        else:
            starts = itertools.accumulate([y.size for y in results], initial=0)
            self._starts.update((y, (pack, start)) for y, start in zip(results, starts))

    def bind_looped(self, nodes: Sequence[Node]) -> None:
        """Loops or branches with one body, as the trips of a scan. Shorter scans skip steps."""
        primitive, _, _, params = nodes[0]
        columns = list(zip(*[node.inputs for node in nodes]))
        rows = {i: self._filled(xs) for i, xs in enumerate(columns) if len({*xs}) > 1}
        shared = {i: self.alone(xs[0]) for i, xs in enumerate(columns) if i not in rows}
        if len({*(lengths := [node.params.get("length", 1) for node in nodes])}) > 1:
            rows[len(columns)] = ops.asarray(np.arange(max(lengths)) < np.c_[lengths])
            params = params | {"body": skipping(params["body"], params), "length": max(lengths)}

        def trip(_: None, own: dict[int, Tensor]) -> tuple[None, Any]:
            return None, primitive.bind(*[x for _, x in sorted((own | shared).items())], **params)

        for j, pack in enumerate(scan(trip, None, rows, len(nodes))[1]):
            self._keep(pack, [node.outputs[j] for node in nodes])

    def _filled(self, xs: Sequence[Tensor]) -> Tensor:
        """As `_stacked`. Values that are shorter than the rest repeat their last rows."""
        if len({x.shape for x in xs}) == 1:
            return self._stacked(xs)
        steps = np.arange(max(map(len, xs)))
        places = [self._places(x)[steps.clip(max=len(x) - 1)] for x in xs]
        return ops.reshape(self._picked(xs, places), (len(xs), *places[0].shape))

    def _places(self, x: Tensor) -> np.ndarray:
        """The position of each entry. Many small parts may be cut from one large value."""
        if x.size > len(self._counter):
            self._counter = np.arange(x.size)
        return self._counter[: x.size].reshape(x.shape)

    def _keep(self, pack: Tensor, results: Sequence[Tensor]) -> None:
        """Each result is a row of the pack, or the start of one."""
        whole = all(y.shape == pack.shape[1:] for y in results)
        home, width = pack if whole else pack.ravel(), pack.size // len(pack)
        self._starts.update((y, (home, row * width)) for row, y in enumerate(results))
        self._rows.update((y, row) for row, y in enumerate(results if whole else ()))

    def _spread(self, xs: Sequence[Tensor], results: Sequence[Tensor]) -> Tensor:
        """Each operand, broadcast to its result."""
        if xs[0].size == 1 and all(x is xs[0] for x in xs):
            return ops.reshape(self.alone(xs[0]), ())
        return self._picked(
            xs, [np.broadcast_to(self._places(x), y.shape) for x, y in zip(xs, results)]
        )

    def _reduced(self, nodes: Sequence[Node]) -> Tensor:
        """A sum adds each entry to its place. An extreme is that of a row, filled up by repeats."""
        primitive, xs = nodes[0].primitive, [node.inputs[0] for node in nodes]
        tables = []  # With a row for each entry of a result.
        for _, (x,), (y,), params in nodes:
            last = range(x.ndim - len(params["axes"]), x.ndim)
            tables.append(np.moveaxis(self._places(x), params["axes"], last).reshape(y.size, -1))
        lengths = np.concatenate([np.full(*table.shape) for table in tables])
        if primitive is sum_p:
            owners = np.repeat(np.arange(len(lengths)), lengths)
            zeros = ops.zeros(len(lengths), dtype=xs[0].dtype, device=xs[0].device)
            return zeros.at[owners].add(self._picked(xs, tables))
        columns = np.arange(lengths.max())
        rows = self._picked(xs, [t[:, columns % t.shape[1]] for t in tables])
        rows = ops.reshape(rows, (len(lengths), -1))
        if rows.dtype.kind == "f":  # Repeats would take a share of the derivative.
            real = ops.asarray(columns < lengths[:, None], device=rows.device)
            rows = ops.where(real, rows, np.inf if primitive is min_p else -np.inf)
        return primitive.bind(rows, axes=(1,))

    def _picked(self, xs: Sequence[Tensor], places: Sequence[np.ndarray]) -> Tensor:
        """Some entries of each value, end to end, from as few packs as hold them."""
        homes = [self._starts.get(x) or (self.alone(x), 0) for x in xs]
        # Constants go together, so that they fold into one.
        sources = sorted(dict.fromkeys(home for home, _ in homes), key=lambda x: x._data is None)
        offsets = dict(zip(sources, itertools.accumulate([x.size for x in sources], initial=0)))
        parts = itertools.groupby([x.ravel() for x in sources], lambda x: x._data is None)
        whole = ops.concat([ops.concat([*own]) for _, own in parts])
        index = [offsets[home] + start + np.ravel(at) for (home, start), at in zip(homes, places)]
        return _take(whole, np.concatenate(index))

    def _stacked(self, xs: Sequence[Tensor]) -> Tensor:
        """Values of one shape along a new first axis, taken from as few packs as hold them."""
        sources: dict[Tensor | bool, list[int]] = defaultdict(list)
        for i, x in enumerate(xs):  # Constants go together, so that they fold into one.
            sources[self._starts[x][0] if x in self._starts else x._data is None].append(i)
        parts = []
        for pack, places in sources.items():
            own = [xs[i] for i in places]
            if isinstance(pack, bool):
                distinct = {x: row for row, x in enumerate(dict.fromkeys(own))}
                loose = ops.stack([self.alone(x) for x in distinct])
                parts.append(_take(loose, [distinct[x] for x in own]))
            elif own[0] in self._rows:
                parts.append(_take(pack, [self._rows[x] for x in own]))
            else:
                flat = self._picked(own, [*map(self._places, own)])
                parts.append(ops.reshape(flat, (len(own), *own[0].shape)))
        return _take(ops.concat(parts), np.argsort(np.concatenate([*sources.values()])))

    def _joined(self, xs: Sequence[Tensor], axis: int) -> list[Tensor]:
        """Values of one shape, end to end along an axis: as one part, if they are many."""
        if len(xs) < _FEWEST_JOINED or self._starts.keys().isdisjoint(xs):
            return [*map(self.alone, xs)]
        shape = tuple(n * len(xs) if a == axis else n for a, n in enumerate(xs[0].shape))
        return [ops.reshape(ops.moveaxis(self._stacked(xs), 0, axis), shape)]


def _take(x: Tensor, rows: Sequence[int] | np.ndarray) -> Tensor:
    index = np.asarray(rows, np.int64)
    if np.array_equal(index, np.arange(len(x))):
        return x
    return gather_p(x, ops.asarray(index, device=x.device))

"""Binding many like nodes as one, whose result is a pack of all of theirs.

Results of one shape are a pack's rows. Those of many shapes are flattened, and each is then known
by the addresses of its entries. To move entries about is to move their addresses, at no cost.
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
from probkit.core.ops.lookup import gather_p, scatter_p
from probkit.core.ops.reduction import max_p, min_p, sum_p
from probkit.core.ops.shaping import concat_p, slice_p, slice_update_p
from probkit.core.primitive import Kind, Node
from probkit.core.structure.stretching import skipping
from probkit.core.tensor import Tensor, peek, placeholder

_FEWEST_JOINED = 8  # Parts of a concatenation. Fewer take no more nodes than a lookup of them.
_PAGE = 2**40  # An address is a tensor's number times this, plus a position in that tensor.


def only_moves(node: Node) -> bool:
    """Whether its result is entries of its operands, from places that are known."""
    primitive, inputs, *_ = node
    if primitive is gather_p:
        return all(x._data is not None for x in inputs[1:])
    return bool(inputs) and (primitive.kind is Kind.VIEW or primitive is concat_p)


def may_flatten(node: Node) -> bool:
    """Whether it can go with nodes of other shapes."""
    primitive = node.primitive
    if primitive.kind is Kind.PRODUCT:
        return node.params["masked"] is None
    if primitive.kind is Kind.ELEMENTWISE:
        return not primitive.multiple
    return primitive in (sum_p, max_p, min_p, slice_update_p) or only_moves(node)


class Packs:
    """The values of a graph that is being bound: by themselves, as rows, or by their addresses."""

    def __init__(self, values: dict[Tensor, Tensor]) -> None:
        self._values = values
        self._rows: dict[Tensor, tuple[Tensor, int]] = {}
        self._flat: dict[Tensor, np.ndarray] = {}
        self._pages: list[Tensor] = []
        self._addresses: dict[Tensor, np.ndarray] = {}  # Those of the pages.

    def alone(self, x: Tensor) -> Tensor:
        """One value."""
        if x not in self._values and x in self._rows:
            self._values[x] = self._rows[x][0][self._rows[x][1]]
        elif x not in self._values and x in self._flat:
            self._values[x] = self._fetch(self._flat[x]) if x.size else ops.zeros_like(x)
        return self._values.get(x, x)

    def bind(self, nodes: Sequence[Node]) -> None:
        """A single node."""
        ((primitive, inputs, outputs, params),) = nodes
        flat = only_moves(nodes[0]) and all(x in self._flat for x in inputs)
        if flat and outputs[0].size <= sum(x.size for x in inputs):  # A broadcast beats a lookup.
            self.bind_flat(nodes)
        elif primitive is concat_p and len(inputs) >= _FEWEST_JOINED:
            runs = [list(run) for _, run in itertools.groupby(inputs, lambda x: x.shape)]
            parts = [part for run in runs for part in self._joined(run, params["axis"])]
            self._values[outputs[0]] = ops.concat(parts, axis=params["axis"])
        else:
            out = primitive.bind(*map(self.alone, inputs), **params)
            self._values.update(zip(outputs, out if primitive.multiple else [out]))

    def bind_stacked(self, nodes: Sequence[Node]) -> None:
        """Nodes that are alike in their operands' shapes and their parameters."""
        primitive, inputs, outputs, params = nodes[0]
        columns = list(zip(*[node.inputs for node in nodes]))
        mapped = [any(x is not column[0] for x in column) for column in columns]
        args = [self._stacked(c) if flag else self.alone(c[0]) for c, flag in zip(columns, mapped)]
        stand_ins = tuple(placeholder(x.shape, x.dtype, x.device, None) for x in inputs)
        one = Graph(stand_ins, [Node(primitive, stand_ins, outputs, params)], outputs)
        for j, (pack, varies) in enumerate(zip(*run_batched(one, len(nodes), args, mapped))):
            if varies:
                self._keep(pack, [node.outputs[j] for node in nodes])
            else:
                self._values.update((node.outputs[j], pack) for node in nodes)

    def bind_flat(self, nodes: Sequence[Node]) -> None:
        """Nodes that `may_flatten`, and are alike but for shapes and places."""
        primitive, _, _, params = nodes[0]
        columns, results = [*zip(*[n.inputs for n in nodes])], [n.outputs[0] for n in nodes]
        if only_moves(nodes[0]):
            for p, xs, (y,), own in nodes:
                rest = map(self._find if p is concat_p else peek, xs[1:])
                self._flat[y] = np.asarray(p.evaluate(self._find(xs[0]), *rest, **own))
            return
        if primitive.kind is Kind.ELEMENTWISE:
            pack = primitive.bind(*[self._spread(xs, results) for xs in columns], **params)
            pack = ops.broadcast_to(pack, (sum(y.size for y in results),))
        else:
            pack = self._updated(nodes) if primitive is slice_update_p else self._reduced(nodes)
        self._flat.update(zip(results, _cut(self._page(pack), results)))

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

    def _keep(self, pack: Tensor, results: Sequence[Tensor]) -> None:
        """Each result is a row of the pack, or the start of one."""
        if all(y.shape == pack.shape[1:] for y in results):
            self._rows.update((y, (pack, row)) for row, y in enumerate(results))
        else:
            self._flat.update((y, row[: len(y)]) for y, row in zip(results, self._page(pack)))

    def _page(self, value: Tensor) -> np.ndarray:
        """The address of each entry of a tensor that has been bound."""
        if value not in self._addresses:
            first = len(self._pages) * _PAGE
            self._addresses[value] = np.arange(first, first + value.size).reshape(value.shape)
            self._pages.append(value)
        return self._addresses[value]

    def _find(self, x: Tensor) -> np.ndarray:
        """The address of each entry of one of the graph's values."""
        if x in self._rows:
            return self._page(self._rows[x][0])[self._rows[x][1], ...]
        return self._flat[x] if x in self._flat else self._page(self.alone(x))

    def _fetch(self, addresses: np.ndarray) -> Tensor:
        """What lies at some addresses, in their shape."""
        pages, positions = np.divmod(addresses.ravel(), _PAGE)
        pages, owners = np.unique(pages, return_inverse=True)
        used = [self._pages[i] for i in pages]
        # Constants go together, so that they fold into one.
        sources = sorted(used, key=lambda x: x._data is None)
        starts = dict(zip(sources, itertools.accumulate([x.size for x in sources], initial=0)))
        parts = itertools.groupby([x.ravel() for x in sources], lambda x: x._data is None)
        whole = ops.concat([ops.concat([*own]) for _, own in parts])
        index = np.array([starts[x] for x in used])[owners] + positions
        return ops.reshape(_take(whole, index), addresses.shape)

    def _end_to_end(self, addresses: Sequence[np.ndarray]) -> Tensor:
        return self._fetch(np.concatenate(addresses, axis=None))

    def _filled(self, xs: Sequence[Tensor]) -> Tensor:
        """As `_stacked`. Values that are shorter than the rest repeat their last rows."""
        if len({x.shape for x in xs}) == 1:
            return self._stacked(xs)
        steps = np.arange(max(map(len, xs)))
        return self._fetch(np.stack([self._find(x)[steps.clip(max=len(x) - 1)] for x in xs]))

    def _spread(self, xs: Sequence[Tensor], results: Sequence[Tensor]) -> Tensor:
        """Each operand, broadcast to its result."""
        if xs[0].size == 1 and all(x is xs[0] for x in xs):
            return ops.reshape(self.alone(xs[0]), ())
        pairs = zip(xs, results)
        return self._end_to_end([np.broadcast_to(self._find(x), y.shape) for x, y in pairs])

    def _updated(self, nodes: Sequence[Node]) -> Tensor:
        """Updates of slices, as one scatter."""
        bases, values = zip(*[node.inputs for node in nodes])
        base, new = (self._end_to_end([*map(self._find, xs)]) for xs in (bases, values))
        places = [
            slice_p.evaluate(at, params["start"], params["step"], xs[1].shape)
            for at, (_, xs, _, params) in zip(_cut(np.arange(base.size), bases), nodes)
        ]
        index = ops.asarray(np.concatenate(places, axis=None), device=base.device)
        return scatter_p(base, new, index, combine=nodes[0].params["combine"])

    def _reduced(self, nodes: Sequence[Node]) -> Tensor:
        """A sum adds each term to its place. An extreme is that of a row, filled up by repeats."""
        primitive, (tables, *others) = nodes[0].primitive, zip(*map(self._terms, nodes))
        lengths = np.concatenate([np.full(*table.shape) for table in tables])
        if primitive not in (min_p, max_p):
            terms, owners = self._end_to_end(tables), np.repeat(np.arange(len(lengths)), lengths)
            terms = terms * self._end_to_end(*others) if others else terms
            zeros = ops.zeros(len(lengths), dtype=terms.dtype, device=terms.device)
            return zeros.at[owners].add(terms)
        columns = np.arange(lengths.max())
        rows = self._fetch(np.concatenate([t[:, columns % t.shape[1]] for t in tables]))
        if rows.dtype.kind == "f":  # Repeats would take a share of the derivative.
            real = ops.asarray(columns < lengths[:, None], device=rows.device)
            rows = ops.where(real, rows, np.inf if primitive is min_p else -np.inf)
        return primitive.bind(rows, axes=(1,))

    def _terms(self, node: Node) -> list[np.ndarray]:
        """The addresses in each operand of a reduction or a product, in a row for each result."""
        a, *rest = map(self._find, node.inputs)
        if rest:
            b = rest[0][None] if rest[0].ndim == 1 else rest[0].swapaxes(-1, -2)
            tables = [*np.broadcast_arrays(a[..., None, :], b[..., None, :, :])]
        else:
            tables = [np.moveaxis(a, axes := node.params["axes"], range(-len(axes), 0))]
        return [table.reshape(node.outputs[0].size, -1) for table in tables]

    def _stacked(self, xs: Sequence[Tensor]) -> Tensor:
        """Values of one shape along a new first axis, taken from as few packs as hold them."""
        if xs[0].size and any(x in self._flat for x in xs):
            return self._fetch(np.stack([*map(self._find, xs)]))
        sources: dict[Tensor | bool, list[int]] = defaultdict(list)
        for i, x in enumerate(xs):  # Constants go together, so that they fold into one.
            sources[self._rows[x][0] if x in self._rows else x._data is None].append(i)
        parts = []
        for pack, places in sources.items():
            own = [xs[i] for i in places]
            if isinstance(pack, bool):
                distinct = {x: row for row, x in enumerate(dict.fromkeys(own))}
                loose = ops.stack([self.alone(x) for x in distinct])
                parts.append(_take(loose, [distinct[x] for x in own]))
            else:
                parts.append(_take(pack, [self._rows[x][1] for x in own]))
        return _take(ops.concat(parts), np.argsort(np.concatenate([*sources.values()])))

    def _joined(self, xs: Sequence[Tensor], axis: int) -> list[Tensor]:
        """Values of one shape, end to end along an axis: as one part, if they are many."""
        if len(xs) < _FEWEST_JOINED or not any(x in self._rows or x in self._flat for x in xs):
            return [*map(self.alone, xs)]
        shape = tuple(n * len(xs) if a == axis else n for a, n in enumerate(xs[0].shape))
        return [ops.reshape(ops.moveaxis(self._stacked(xs), 0, axis), shape)]


def _cut(vector: np.ndarray, like: Sequence[Tensor]) -> list[np.ndarray]:
    """Its parts in turn, in the shapes of some values."""
    ends = itertools.accumulate(x.size for x in like)
    return [vector[end - x.size : end].reshape(x.shape) for x, end in zip(like, ends)]


def _take(x: Tensor, rows: Sequence[int] | np.ndarray) -> Tensor:
    index = np.asarray(rows, np.int64)
    if np.array_equal(index, np.arange(index[0], index[0] + len(index))):
        return x[int(index[0]) : int(index[-1]) + 1]
    return gather_p(x, ops.asarray(index, device=x.device))

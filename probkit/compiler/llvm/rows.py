"""Products with a matrix that is stored by rows, inside a loop over its rows.

Each lane is a row, so reading one column means gathering it. But `x @ beta` and `x.T @ g` need no
columns: they can take runs of a row as vectors, just as they lie in memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from probkit.compiler.llvm.builder import Function, IRValue, memory_type
from probkit.compiler.llvm.instructions import INSTRUCTIONS, add, multiply
from probkit.compiler.llvm.machine import CACHE_LINE
from probkit.compiler.loops.ir import Expr, LoopKernel, Store
from probkit.core import ops
from probkit.core.ops.arithmetic import muladd

_SHORTEST_RUN = 4
_ROWS_AHEAD = 32
Term = tuple[Expr, Expr]
Address = Callable[[Expr, int], str]  # Of a load, in one lane.


class Dot(NamedTuple):
    """A sum of products: `runs` of a row, each as its first element and weights, and the `rest`."""

    runs: list[tuple[Expr, list[Expr]]]
    rest: list[Term]

    @property
    def args(self) -> list[Expr]:
        """What must be computed before it."""
        addresses = [x for first, _ in self.runs for x in first.args]
        return addresses + [x for term in self.rest for x in term]

    def prefetch(self, f: Function, address: Address, count: int, inner: Expr) -> None:
        """Ask early for later rows. A long body leaves the processor's own requests too late."""
        first, weights = self.runs[0]
        runs_to_a_line = max(1, CACHE_LINE // (len(weights) * first.dtype.itemsize))
        for first, _ in self.runs[::runs_to_a_line]:
            ahead = _ROWS_AHEAD * (first.index.stride(inner) or 0)
            for lane in range(count if ahead else 0):
                later = f.offset(address(first, lane), memory_type(first.dtype), ahead)
                f.prefetch(later)

    def emit(
        self,
        f: Function,
        address: Address,
        rows: Sequence[int],
        weights: Sequence[IRValue],
        values: Mapping[Expr, IRValue],
    ) -> IRValue:
        """Its value in each of `rows`. `weights` has a vector for each run."""
        sums = {}
        for lane in dict.fromkeys(rows):
            runs = [f.load(address(first, lane), first.dtype, len(w)) for first, w in self.runs]
            sums[lane] = _sum_of_products(f, zip(runs, weights))
        rest = [(values[a], values[b]) for a, b in self.rest]
        return _sum_of_products(f, rest, _totals(f, [sums[lane] for lane in rows]))


class Columns(NamedTuple):
    """Neighbouring sums, each of one element of a row, from `first` on, times the same `factor`."""

    stores: list[Store]
    first: Expr
    factor: Expr

    def emit(
        self, f: Function, address: Address, count: int, factor: IRValue, plain: bool
    ) -> IRValue:
        """What `count` rows add to the sums. Products that are not `plain` are `chain`s."""
        width, first = len(self.stores), self.first
        pairs = [
            (f.load(address(first, lane), first.dtype, width), f.shuffle(factor, [lane] * width))
            for lane in range(count)
        ]
        if plain:
            return _sum_of_products(f, pairs)
        return reduce(partial(add, f), [INSTRUCTIONS[ops.chain](f, *pair) for pair in pairs])


class RowReads:
    """Where a loop over `inner` can read rows whole. `width(load)` is the most lanes to use."""

    def __init__(
        self,
        body: Sequence[Expr],
        stores: Sequence[Store],
        inner: Expr | None,
        width: Callable[[Expr], int],
    ) -> None:
        self._inner, self._width = inner, width
        subtotals = {x.args[2] for x in body if x.primitive is muladd}
        found = {x: self._dot(x) for x in body if x.primitive is muladd and x not in subtotals}
        self.dots = {x: dot for x, dot in found.items() if dot.runs}
        self.columns = list(self._columns(stores))
        whole = {store for columns in self.columns for store in columns.stores}
        self.other_stores = [store for store in stores if store not in whole]

    def _split(self, factors: Sequence[Expr]) -> Term | None:
        """A product's factors, with an element of a row first."""
        for load, other in (factors, factors[::-1]):
            if self._inner and load.op == "load" and load.index.stride(self._inner) not in (0, 1):
                return load, other
        return None

    def _runs(self, items: Iterable[tuple[Expr, Any]]) -> Iterator[list[tuple[Expr, Any]]]:
        """Runs of one width, a power of two, among pairs whose loads follow one another."""
        places = {(load.buffer, load.index): (load, item) for load, item in items}
        for buffer, index in sorted(places, key=lambda place: place[1].offset):
            run = []
            while following := places.pop((buffer, index), None):
                run.append(following)
                index = index._replace(offset=index.offset + 1)
            width = min(1 << len(run).bit_length() >> 1, self._width(run[0][0])) if run else 0
            if width >= _SHORTEST_RUN:
                yield from (run[i : i + width] for i in range(0, len(run) - width + 1, width))

    def _dot(self, x: Expr) -> Dot:
        terms: list[Term] = []
        while x.primitive is muladd:
            terms.append((x.args[0], x.args[1]))
            x = x.args[2]
        if x.primitive is not ops.multiply:
            return Dot([], [])
        terms.append((x.args[0], x.args[1]))
        split = [(self._split(term), i) for i, term in enumerate(terms)]
        steady = [(s[0], (s[1], i)) for s, i in split if s and self._inner not in s[1].counters]
        runs = list(self._runs(steady))
        runs = [run for run in runs if len(run) == len(runs[0])]
        taken = {i for run in runs for _, (_, i) in run}
        return Dot(
            [(run[0][0], [weight for _, (weight, _) in run]) for run in runs],
            [term for i, term in enumerate(terms) if i not in taken],
        )

    def _columns(self, stores: Sequence[Store]) -> Iterator[Columns]:
        groups: dict[Any, list[tuple[Expr, Store]]] = defaultdict(list)
        for store in stores:
            value = store.value
            product = value.primitive in (ops.chain, ops.multiply) and value.dtype.kind == "f"
            split = self._split(value.args) if product and store.combine == "add" else None
            if split and self._inner and store.index.stride(self._inner) == 0:
                shift = store.index.offset - split[0].index.offset
                key = (split[1], value.primitive, store.buffer, store.index.terms, shift)
                groups[key].append((split[0], store))
        for (factor, *_), members in groups.items():
            for run in self._runs(members):
                yield Columns([store for _, store in run], run[0][0], factor)

    def needed(self, others: Iterable[Expr]) -> set[Expr]:
        """The expressions that the stores, and `others`, still need."""
        pending = [*others, *LoopKernel([], self.other_stores).roots()]
        pending += [x for columns in self.columns for x in (columns.factor, *columns.first.args)]
        found: set[Expr] = set()
        while pending:
            if (x := pending.pop()) not in found:
                found.add(x)
                pending += self.dots[x].args if x in self.dots else x.args
        return found


def _sum_of_products(
    f: Function, pairs: Iterable[tuple[IRValue, IRValue]], total: IRValue | None = None
) -> IRValue:
    for a, b in pairs:
        total = multiply(f, a, b) if total is None else INSTRUCTIONS[muladd](f, a, b, total)
    assert total is not None
    return total


def _totals(f: Function, rows: Sequence[IRValue]) -> IRValue:
    """The vector whose lanes are the sums of these vectors, which are at least as many as wide."""
    width, block = rows[0].lanes, 1
    while block < width:
        order = [n + (width - block) * (n // block % 2) for n in range(width)]
        rows = [
            add(f, f.shuffle(a, order, b), f.shuffle(a, [n + block for n in order], b))
            for a, b in zip(rows[::2], rows[1::2])
        ]
        block *= 2
    return f.join(rows)

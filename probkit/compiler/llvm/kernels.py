"""Rendering a kernel: scalar outer loops around one loop of explicit vectors."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from probkit.compiler.llvm import lanes, machine
from probkit.compiler.llvm.builder import Function, IRValue, constant, memory_type
from probkit.compiler.llvm.instructions import (
    COMBINERS,
    INSTRUCTIONS,
    add,
    astype,
    multiply,
    not_equal,
    subtract,
    where,
)
from probkit.compiler.llvm.rows import RowReads
from probkit.compiler.llvm.speculation import speculate
from probkit.compiler.loops.ir import Buffer, Expr, Index, LoopKernel, Store, neutral
from probkit.compiler.loops.nests import operation_cost
from probkit.core import ops
from probkit.core.dtypes import DType, bool_, float32, float64, int64
from probkit.core.ops.arithmetic import muladd
from probkit.core.primitive import Primitive

_HOT_TRIPS = 1200  # From here on, a loop is worth more code: its own maths functions, say.
_LONGEST_INTERLEAVED = 400  # Operations.
_LONGEST_UNROLLED = 24  # Operations in all. LLVM takes about as long over a loop itself.
_FEW_SUMS = 4
_UNCACHED_TRIPS = 1 << 15
_FEW_STREAMS = 8  # Arrays read side by side. With more, the processor's own prefetching lags.
_BYTES_AHEAD = 512  # From 256 to 2,048 measured alike.
_LONG_SUM = 4096  # From here on, float32 sums are kept in float64.
CHUNK_MULTIPLE = 64  # Chunks of a vector loop are whole vectors, on any machine.


def chunk_length(kernel: LoopKernel) -> int:
    """How many trips of the loop that is cut make one chunk."""
    multiple = CHUNK_MULTIPLE if kernel.chunked == len(kernel.loops) - 1 else 1
    return -(-kernel.length(kernel.chunked) // (kernel.chunks * multiple)) * multiple


def address(f: Function, pointer: str, buffer: Buffer, index: Index, known: Any) -> str:
    """A pointer to an element. `known` maps the index's terms to scalars."""
    kind = memory_type(buffer.dtype)
    for term, stride in index.terms:
        text = known[term].text
        pointer = f.offset(
            pointer, kind, text if stride == 1 else f.emit(f"mul i64 {text}, {stride}")
        )
    return f.offset(pointer, kind, index.offset)


def _in_register(lanes: int, dtype: DType) -> int:
    """How many of a trip's lanes fit in one register."""
    return min(lanes, machine.host().vector_bytes // max(4, dtype.itemsize))


class KernelWriter:
    """Writes one kernel into a function. `counters` holds the enclosing loops' variables,
    and `repeats` is how many times they can be expected to run it."""

    def __init__(
        self,
        f: Function,
        kernel: LoopKernel,
        pointer: Callable[[Buffer], str],
        counters: dict[Expr, IRValue],
        repeats: int = 1,
    ) -> None:
        self.hot = kernel.trips * repeats >= _HOT_TRIPS
        self.f, self.kernel, self.pointer = f, kernel, pointer
        self.scalars = dict(counters)
        self.vectors: dict[Expr, IRValue] = {}
        self.depth = {variable: i for i, (variable, _) in enumerate(kernel.loops)}
        self.inner = kernel.loops[-1][0] if kernel.loops else None
        expressions = kernel.expressions()
        self.lanes = width = self._width(expressions)
        self.at_level: dict[int, list[Expr]] = defaultdict(list)
        for expr in expressions:
            if expr.op != "counter":
                self.at_level[self._level(expr)].append(expr)
        body = self.at_level[len(kernel.loops) - 1]
        self.rows = RowReads(
            body, kernel.stores, self.inner, lambda x: _in_register(width, x.dtype)
        )
        self.plan = speculate(body, kernel.stores) if self.hot else None
        needed = self.rows.needed(self.plan.tested if self.plan else ())
        self.body = [x for x in body if x in needed]
        operands = [arg for x in body if x.op not in ("load", "position") for arg in x.args]
        self.splatted = {*operands, *[s.value for s in kernel.stores]} if kernel.loops else set()
        self.sums: dict[Store, tuple[str, IRValue]] = {}
        self.weights: dict[Expr, list[IRValue]] = {}
        self.addresses: dict[Any, str] = {}
        self.pairs = self._neighbours(self.body) if kernel.loops else {}
        self.halves: dict[Expr, tuple[IRValue, IRValue]] = {}
        self.prefetches = self._outruns_prefetching()

    def _outruns_prefetching(self) -> bool:
        if self.inner is None or self.kernel.loops[-1][1] < _UNCACHED_TRIPS:
            return False
        streams = [x for x in self.body if x.op == "load" and x.index.stride(self.inner) == 1]
        return len(streams) > _FEW_STREAMS

    def _width(self, expressions: list[Expr]) -> int:
        if self.inner is None:
            return 1
        length = self.kernel.loops[-1][1]
        varying = [x for x in expressions if self.inner in x.counters and x.op != "counter"]
        dtypes = [x.dtype for x in varying] + [s.value.dtype for s in self.kernel.stores]
        sizes = [d.itemsize for d in dtypes if d.kind == "f"] or [d.itemsize for d in dtypes]
        width = max(2, machine.host().vector_bytes // max(4, *sizes))
        # One register at a time would wait on its own results: a short body on its sums, and a
        # long one on its chain of operations. Loops inside a function would go on for longer.
        cost = sum(map(operation_cost, varying))
        if (
            length < 32 * width
            or cost > _LONGEST_INTERLEAVED
            or not all(map(lanes.inlines, varying))
        ):
            return width
        if cost <= 8 and any(s.index.stride(self.inner) == 0 for s in self.kernel.stores):
            return width * (4 if len(self.kernel.stores) == 1 else 2)
        return 2 * width if self.hot and cost > 40 else width

    def _level(self, item: Expr | Index) -> int:
        """The innermost loop that an expression or index changes with; -1 for none."""
        if isinstance(item, Index):
            return max((self._level(term) for term, _ in item.terms), default=-1)
        return max((self.depth.get(variable, -1) for variable in item.counters), default=-1)

    def write(self) -> None:
        """Emit the whole kernel."""
        if self.kernel.loops:
            self._nest(-1)
        else:
            self._body(self.scalars, self._scalar, 1, self.hot)

    def _nest(self, level: int) -> None:
        """What belongs inside loop `level` and outside the next one."""
        f, loops = self.f, self.kernel.loops
        self.addresses = {}
        for expr in self.at_level[level]:
            self.scalars[expr] = self._scalar(expr)
            if expr in self.splatted:
                self.vectors[expr] = f.splat(self.scalars[expr], self.lanes)
        widths = {s: 0 for s in self.rows.other_stores if s.combine != "set"}
        widths |= {columns.stores[0]: len(columns.stores) for columns in self.rows.columns}
        sums = [store for store in widths if self._level(store.index) == level]
        for store in sums:
            self._open_sum(store, math.prod(n for _, n in loops[level + 1 :]), widths[store])
        variable, length = loops[level + 1]
        start, stop = self._bounds(level + 1, length)
        if variable is self.inner:
            self._vector_loop(start, stop, length)
        else:
            with f.loop(start, stop) as i:
                self.scalars[variable] = IRValue(i, int64)
                self._nest(level + 1)
        self.addresses = {}
        for store in sums:
            self._close_sum(store, widths[store] or 1)

    def _bounds(self, level: int, length: int) -> tuple[Any, Any]:
        """A loop's range, narrowed to the present turn and then to the present chunk."""
        f, kernel, start, stop = self.f, self.kernel, "0", str(length)
        parts = []
        if kernel.turn and kernel.turn.level == level:
            parts.append((kernel.turn.counter, kernel.turn.length))
        if kernel.chunk is not None and level == kernel.chunked:
            parts.append((kernel.chunk, chunk_length(kernel)))
        for variable, size in parts:
            skipped = f.emit(f"mul i64 {self.scalars[variable].text}, {size}")
            start = f.emit(f"add i64 {start}, {skipped}")
            end = f.emit(f"add i64 {start}, {size}")
            stop = f.integer("min", end, stop)
        return (start, stop) if parts else (0, length)

    def _vector_loop(self, start: Any, stop: Any, length: int) -> None:
        f, rest = self.f, length % self.lanes
        hot = self.hot
        for x, dot in self.rows.dots.items():
            self.weights[x] = [f.gather([self.scalars[w] for w in run]) for _, run in dot.runs]
        if isinstance(stop, str):
            with f.loop(start, f.emit(f"sub i64 {stop}, {self.lanes - 1}"), self.lanes) as i:
                self._trip(i, self.lanes, hot)
            if rest:
                last = f.emit(f"icmp eq i64 {stop}, {length}")
                # A chunk of the last turn may start past the end.
                with f.when(f.emit(f"and i1 {last}, {f.emit(f'icmp slt i64 {start}, {stop}')}")):
                    self._trip(str(length - rest), rest, False)
            return
        unrolled = (
            length // self.lanes * (len(self.body) + len(self.kernel.stores)) <= _LONGEST_UNROLLED
        )
        if length >= 2 * self.lanes and not unrolled:
            with f.loop(0, length - rest, self.lanes) as i:
                self._trip(i, self.lanes, hot)
        else:
            for first in range(0, length - rest, self.lanes):
                self._trip(str(first), self.lanes, hot)
        if rest:
            self._trip(str(length - rest), rest, False)

    def _trip(self, i: str, count: int, hot: bool) -> None:
        """One vector of trips, from `i`. Lanes past `count` repeat the last, and store nothing."""
        assert self.inner is not None
        self.scalars[self.inner] = IRValue(i, int64)
        self.addresses, self.halves = {}, {}
        self._body(self.vectors, lambda x: self._vector(x, count, hot), count, hot)

    def _body(
        self, values: dict[Expr, IRValue], compute: Callable[[Expr], IRValue], count: int, hot: bool
    ) -> None:
        """Evaluate the innermost expressions into `values`, and make the stores."""
        f, plan = self.f, self.plan if hot else None
        plain = set(plan.affected if plan else ())
        for x in self.body:
            tried = x.primitive is ops.chain and x in plain
            values[x] = multiply(f, *[values[arg] for arg in x.args]) if tried else compute(x)
        if plan is None:
            self._stores(values, count, (ops.multiply,))
            return
        widest = max((values[x].dtype for x in plan.tested), key=lambda dtype: dtype.itemsize)
        terms = [astype(f, values[x], widest) for x in plan.tested]
        while len(terms) > 1:
            terms = [*terms[2:], add(f, *terms[:2])]
        residue = subtract(f, terms[0], terms[0])
        addresses = dict(self.addresses)
        with f.branches(f.any(not_equal(f, residue, residue)), rarely=True) as otherwise:
            quick = dict(values)
            for x in filter(plain.__contains__, self.body):
                values[x] = compute(x)
            self._stores(values, count, (ops.multiply,))
            otherwise()
            self.addresses = addresses
            values.update(quick)
            self._stores(values, count, (ops.multiply, ops.chain))

    def _stores(
        self, values: dict[Expr, IRValue], count: int, products: tuple[Primitive, ...]
    ) -> None:
        """`products` are the operations that are plain products, and may fuse with a sum."""
        for columns in self.rows.columns:  # First, since a store may overwrite the rows.
            plain = columns.stores[0].value.primitive in products
            term = columns.emit(self.f, self._lane_address, count, values[columns.factor], plain)
            slot, start = self.sums[columns.stores[0]]
            total = self.f.load(slot, start.dtype, start.lanes)
            self.f.store(slot, add(self.f, total, astype(self.f, term, start.dtype)))
        for store in self.rows.other_stores:
            value = values[store.value]
            if store in self.sums:
                self._add_to_sum(store, count, products)
            elif self.inner is not None and store.index.stride(self.inner) == 1:
                value = value if count == self.lanes else self.f.shuffle(value, range(count))
                self._put(self._address(store, store.index), value, store)
            else:
                for lane in range(count):
                    pointer = self._address(store, store.index, lane)
                    self._put(pointer, self.f.lane(value, lane), store)

    def _vector(self, expr: Expr, count: int, hot: bool) -> IRValue:
        assert self.inner is not None
        f, padding = self.f, [min(lane, count - 1) for lane in range(self.lanes)]
        if expr.op == "load" and expr.index.stride(self.inner) == 1 < count:
            if hot and self.prefetches:
                f.prefetch(self._address(expr, expr.index, _BYTES_AHEAD // expr.dtype.itemsize))
            value = f.load(self._address(expr, expr.index), expr.dtype, count)
            return value if count == self.lanes else f.shuffle(value, padding)
        if expr in self.rows.dots:
            dot = self.rows.dots[expr]
            if self.kernel.trips >= _UNCACHED_TRIPS:
                dot.prefetch(f, self._lane_address, count, self.inner)
            return dot.emit(f, self._lane_address, padding, self.weights[expr], self.vectors)
        if expr in self.pairs and count == self.lanes:
            return self._one_of_pair(expr)
        if expr.op == "load":
            each = [f.load(self._lane_address(expr, n), expr.dtype) for n in range(count)]
            return f.gather([each[lane] for lane in padding])
        if expr.op == "position":
            stride = expr.index.stride(self.inner) or 0
            steps = f"<{', '.join(f'i64 {lane * stride}' for lane in padding)}>"
            return add(
                f, f.splat(self._scalar(expr), self.lanes), IRValue(steps, int64, self.lanes)
            )
        return self._compute(expr, self.vectors, hot)

    def _lane_address(self, load: Expr, lane: int) -> str:
        return self._address(load, load.index, lane)

    def _neighbours(self, body: list[Expr]) -> dict[Expr, Expr]:
        """Strided 8-byte loads that sit side by side, as a row's do: each with its pair's first."""
        assert self.inner is not None
        loads = [x for x in body if x.op == "load" and x.dtype.itemsize == 8]
        places = {(x.buffer, x.index): x for x in loads if x.index.stride(self.inner) != 1}
        pairs: dict[Expr, Expr] = {}
        for (buffer, index), x in sorted(places.items(), key=lambda item: item[0][1].offset):
            second = places.get((buffer, index._replace(offset=index.offset + 1)))
            if second is not None and x not in pairs:
                pairs[x] = pairs[second] = x
        return pairs

    def _one_of_pair(self, expr: Expr) -> IRValue:
        """Reading two elements of each row at once halves the loads, and saves shuffles too."""
        f, first = self.f, self.pairs[expr]
        if first not in self.halves:
            rows = [f.load(self._lane_address(first, n), expr.dtype, 2) for n in range(self.lanes)]
            self.halves[first] = f.join(rows[::2]), f.join(rows[1::2])
        even, odd = self.halves[first]
        order = [n // 2 * 2 + n % 2 * self.lanes + (expr is not first) for n in range(self.lanes)]
        return f.shuffle(even, order, odd)

    def _scalar(self, expr: Expr) -> IRValue:
        f = self.f
        if expr.op == "constant":
            return constant(expr.value, expr.dtype)
        if expr.op == "load":
            return f.load(self._address(expr, expr.index), expr.dtype)
        if expr.op == "position":
            total = str(expr.index.offset)
            for term, stride in expr.index.terms:
                total = f.emit(f"add i64 {total}, {f.emit(f'mul {self.scalars[term]}, {stride}')}")
            return IRValue(total, int64)
        return self._compute(expr, self.scalars, self.hot and self.inner is None)

    def _compute(self, expr: Expr, values: dict[Expr, IRValue], inline: bool) -> IRValue:
        args = [values[arg] for arg in expr.args]
        return lanes.apply(self.f, expr.primitive, args, expr.params, inline=inline)

    def _address(self, item: Expr | Store, index: Index, lane: int = 0) -> str:
        """Where one lane reads or writes. Lanes and neighbouring elements share what they can."""
        f, buffer = self.f, item.buffer
        found = [t for t, _ in index.terms if t is not self.inner and self.inner in t.counters]
        key = (buffer, index.terms, lane if found else 0)
        if key not in self.addresses:
            known = {**{t: self.scalars.get(t) for t, _ in index.terms}}
            known.update((term, f.lane(self.vectors[term], lane)) for term in found)
            base = Index(0, index.terms)
            self.addresses[key] = address(f, self.pointer(buffer), buffer, base, known)
        stride = dict(index.terms).get(self.inner, 0)  # type: ignore[arg-type]
        return f.offset(
            self.addresses[key], memory_type(buffer.dtype), index.offset + lane * stride
        )

    def _put(self, pointer: str, value: IRValue, store: Store) -> None:
        if store.combine != "set":
            old = self.f.load(pointer, value.dtype, value.lanes)
            value = COMBINERS[store.combine](self.f, old, value)
        self.f.store(pointer, value)

    def _open_sum(self, store: Store, terms: int, columns: int) -> None:
        """Its lanes are those of a trip, or else `columns` neighbouring sums."""
        dtype = store.value.dtype
        if dtype == float32 and store.combine == "add" and terms >= _LONG_SUM:
            dtype = float64
        # Many sums keep the processor busy by themselves, and would not fit in registers if wide.
        many = sum(s.combine != "set" for s in self.kernel.stores) > _FEW_SUMS
        width = columns or (_in_register(self.lanes, dtype) if many else self.lanes)
        start = constant(neutral(store.combine, dtype), dtype, width)
        self.sums[store] = (self.f.slot(start.type), start)
        self.f.do(f"store {start}, ptr {self.sums[store][0]}")

    def _add_to_sum(self, store: Store, count: int, products: tuple[Primitive, ...]) -> None:
        f, (slot, start), term = self.f, self.sums[store], store.value
        total = start._replace(text=f.emit(f"load {start.type}, ptr {slot}"))
        product = (
            term.primitive in products and term.dtype == start.dtype and term.dtype.kind == "f"
        )
        fused = product and store.combine == "add" and self.inner in term.counters
        for first in range(0, count, start.lanes):
            part = range(first, first + start.lanes)
            values = [self.vectors[x] for x in (term.args if fused else [term])]
            if start.lanes < self.lanes:
                values = [f.shuffle(value, part) for value in values]
            if fused:
                new = INSTRUCTIONS[muladd](f, *values, total)
            else:
                new = COMBINERS[store.combine](f, total, astype(f, values[0], start.dtype))
            if count < part.stop:
                real = ", ".join(f"i1 {int(lane < count)}" for lane in part)
                new = where(f, IRValue(f"<{real}>", bool_, start.lanes), new, total)
            total = new
        f.do(f"store {total}, ptr {slot}")

    def _close_sum(self, store: Store, width: int) -> None:
        f, (slot, start) = self.f, self.sums.pop(store)
        total = start._replace(text=f.emit(f"load {start.type}, ptr {slot}"))
        while total.lanes > width:
            half = total.lanes // 2
            halves = f.shuffle(total, range(half)), f.shuffle(total, range(half, 2 * half))
            total = COMBINERS[store.combine](f, *halves)
        self._put(self._address(store, store.index), astype(f, total, store.value.dtype), store)

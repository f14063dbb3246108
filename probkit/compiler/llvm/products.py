"""Real matrix products of moderate size, by register tiles on the pool's threads.

BLAS copies both operands before it starts, which is most of the work of a thin product, and its
threads spin against ours between calls. Here only the right operand is copied, one narrow panel at
a time. The routine takes its sizes as arguments, so a process compiles it once. As with loops, the
work is cut into chunks by size alone, and the result does not depend on the number of threads.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from probkit.compiler.llvm import machine
from probkit.compiler.llvm.builder import Function, IRValue, SharedFunction, constant, scalar_type
from probkit.compiler.llvm.instructions import INSTRUCTIONS, add
from probkit.compiler.llvm.steps import Writer
from probkit.compiler.loops.ir import BufferView, Index
from probkit.core.dtypes import DType, Shape
from probkit.core.ops.arithmetic import muladd

_LONGEST = (256, 512)  # For the two shortest lengths. Past them, BLAS's copies pay off.
_DEPTH = 256  # Terms summed at a time, at most.
_PANEL_BYTES = 1 << 15  # A panel stays in the first-level cache,
_BLOCK_BYTES = 3 << 16  # and the rows that it multiplies in the second.
_WORK_PER_CHUNK = 400_000  # Multiplications.
_MOST_CHUNKS = 16


class Tile(NamedTuple):
    """The part of the result that is held in registers: `rows` by `vectors` of `lanes`."""

    dtype: DType
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


class Gemm(NamedTuple):
    """The routine's arguments, after its operands: `c = a @ b` is (m, k) by (k, n)."""

    m: int
    n: int
    k: int
    b_down: int
    b_across: int
    c_down: int
    c_across: int
    chunk_m: int  # One chunk's share of each length.
    chunk_n: int
    chunk_k: int
    chunks_m: int
    chunks_n: int
    block_m: int  # What is worked on while it is in cache.
    block_k: int


class Indirect(NamedTuple):
    """A matrix whose element (i, p) is at `rows[i] + terms[p]` in `source` (Dukhan, 2019)."""

    source: BufferView
    rows: BufferView
    terms: BufferView

    @property
    def shape(self) -> Shape:
        return self.rows.size, self.terms.size


def has_wide_vectors() -> bool:
    """Whether this processor has the registers that the tiles were chosen for."""
    return machine.host().vector_bytes >= 32


def suits(a: BufferView, b: BufferView) -> bool:
    """Whether `multiply` should take this product of matrices, or of batches of them."""
    moderate = all(map(int.__le__, sorted([*a.shape[-2:], b.shape[-1]]), _LONGEST))
    return moderate and a.dtype.kind == "f" and has_wide_vectors()


def multiply(writer: Writer, a: BufferView | Indirect, b: BufferView, c: BufferView) -> None:
    """Write the code for `c = a @ b`, with any strides."""
    flip = lambda view: view._replace(shape=view.shape[::-1], strides=view.strides[::-1])
    ways = [(a, b, c)] + ([] if isinstance(a, Indirect) else [(flip(b), flip(a), flip(c))])
    choices = itertools.product(_tiles(c.dtype), ways)
    tile, (a, b, c) = min(choices, key=lambda choice: _cost(choice[0], *choice[1]))
    (m, k), n = a.shape, b.shape[1]

    wanted = min(_MOST_CHUNKS, max(1, m * n * k // _WORK_PER_CHUNK))
    depth = min(_DEPTH, _PANEL_BYTES // (tile.columns * c.dtype.itemsize))
    # A long sum with a small result is shared out by its terms, into partial results.
    chunk_k = _share(k, min(wanted, max(1, k // (2 * max(m, n, depth)))))
    chunks_k, block_k = _parts(k, chunk_k), _share(chunk_k, _parts(chunk_k, depth))
    block_m = _BLOCK_BYTES // (max(block_k, 64) * c.dtype.itemsize) // tile.rows * tile.rows
    chunk_m = _share(m, min(_parts(wanted, chunks_k), _parts(m, block_m)), tile.rows)
    chunks_m = _parts(m, chunk_m)
    chunk_n = _share(n, max(1, wanted // (chunks_k * chunks_m)), tile.columns)
    chunks_n = _parts(n, chunk_n)

    partial = writer.scratch((chunks_k, m, n), c.dtype) if chunks_k > 1 else c
    strides = (*b.strides, *partial.strides[-2:])
    cuts = (chunk_m, chunk_n, chunk_k, chunks_m, chunks_n, block_m, block_k)
    job = Gemm._make((m, n, k, *strides, *cuts))
    pointers = lambda *views: [("ptr", writer.address(view)) for view in views]
    numbers = lambda values: [("i64", str(value)) for value in values]
    left = pointers(*a) if isinstance(a, Indirect) else pointers(a) + numbers(a.strides)
    words = left + pointers(b, partial) + numbers(job)
    writer.in_chunks(_routine(tile, isinstance(a, Indirect)), words, chunks_m * chunks_n * chunks_k)
    if chunks_k > 1:
        writer.copy(partial._replace(shape=(m, n), strides=(n, 1)), c)
        rest = partial._replace(shape=(chunks_k - 1, m, n), start=Index(m * n))
        writer.copy(rest, c._replace(shape=rest.shape, strides=(0, *c.strides)), "add")


def _parts(length: int, size: int) -> int:
    return -(-length // size)


def _share(length: int, parts: int, multiple: int = 1) -> int:
    return _parts(length, parts * multiple) * multiple


def _tiles(dtype: DType) -> list[Tile]:
    """Those that fit the registers: there are 32 with AVX-512, and 16 with AVX2."""
    size = machine.host().vector_bytes
    shapes = [(6, 4), (8, 2), (8, 1)] if size == 64 else [(6, 2), (8, 1)]
    return [Tile(dtype, *shape, size // dtype.itemsize) for shape in shapes]


def _cost(tile: Tile, a: BufferView | Indirect, b: BufferView, c: BufferView) -> float:
    """Roughly how many instructions the product takes with this tile."""
    (m, k), n = a.shape, b.shape[1]
    tiles = _parts(m, tile.rows) * _parts(n, tile.columns)
    vectors = _parts(n, tile.columns) * tile.vectors
    moves = lambda view: 2 * (vectors if view.strides[1] == 1 else n)
    arithmetic = tiles * k * (tile.rows * tile.vectors + (tile.rows + tile.vectors) / 2)
    return arithmetic + moves(b) * k * _parts(m, 192) + moves(c) * m * _parts(k, _DEPTH)


@cache
def _routine(tile: Tile, indirect: bool) -> SharedFunction:
    """A function that computes one chunk of a `Gemm`."""
    write = lambda f: _Routine(f, tile, indirect).write()
    return SharedFunction("product", "void", "ptr %table, i64 %chunk", write)


class _Routine:
    def __init__(self, f: Function, tile: Tile, indirect: bool) -> None:
        self.f, self.tile, self.type, self.indirect = f, tile, scalar_type(tile.dtype), indirect
        kinds = {"a": "ptr"} | dict.fromkeys(["a_down", "a_across"], "ptr" if indirect else "i64")
        kinds |= dict.fromkeys("bc", "ptr") | dict.fromkeys(Gemm._fields, "i64")
        self.job, self.op = f.words("%table", kinds), f.integer
        self.panel = f.slot(f"[{min(_PANEL_BYTES, _DEPTH * self._row_bytes)} x i8], align 64")
        self.spill = f.slot(f"[{tile.rows * self._row_bytes} x i8], align 64")

    @property
    def _row_bytes(self) -> int:
        return self.tile.columns * self.tile.dtype.itemsize

    def at(self, pointer: str, *terms: tuple[object, object]) -> str:
        """`pointer` moved by each (count, stride)."""
        for count, stride in terms:
            pointer = self.f.offset(pointer, self.type, self.op("mul", count, stride))
        return pointer

    def along_a(self, count: str, step: str) -> str:
        """How far `count` rows or terms go into `a`. `step` is a stride, or a table of offsets."""
        if self.indirect:
            return self.f.emit(f"load i64, ptr {self.f.offset(step, 'i64', count)}")
        return self.op("mul", count, step)

    @contextmanager
    def blocks(self, start: str, stop: str, size: Any) -> Iterator[tuple[str, str]]:
        """Loop over a range in blocks, giving each one's start and length."""
        with self.f.loop(start, stop, size) as i:
            yield i, self.op("min", size, self.op("sub", stop, i))

    def write(self) -> None:
        job, op, tile = self.job, self.op, self.tile
        rest = op("udiv", "%chunk", job.chunks_m)
        part = op("udiv", rest, job.chunks_n)

        def span(index: str, size: str, length: str) -> tuple[str, str]:
            start = op("mul", index, size)
            return start, op("min", op("add", start, size), length)

        rows = span(op("urem", "%chunk", job.chunks_m), job.chunk_m, job.m)
        columns = span(op("urem", rest, job.chunks_n), job.chunk_n, job.n)
        terms = span(part, job.chunk_k, job.k)
        c = self.at(job.c, (part, op("mul", job.m, job.n)))
        with (
            self.blocks(*rows, job.block_m) as (top, count),
            self.blocks(*terms, job.block_k) as (p, depth),
            self.blocks(*columns, tile.columns) as (j, width),
        ):
            self.pack(self.at(job.b, (p, job.b_down), (j, job.b_across)), depth, width)
            with self.blocks(top, op("add", top, count), tile.rows) as (i, height):
                sums = self.sums(i, height, p, depth)
                target = self.at(c, (i, job.c_down), (j, job.c_across))
                self.deliver(sums, target, height, width, op("icmp ne", p, terms[0]))
        self.f.do("ret void")

    def _either(self, *equal: tuple[str, int]) -> tuple[str, str]:
        """Whether all the pairs are equal, and whether they are not."""
        same = "true"
        for x, y in equal:
            same = self.f.emit(f"and i1 {same}, {self.op('icmp eq', x, y)}")
        return same, self.f.emit(f"xor i1 {same}, true")

    def pack(self, b: str, depth: str, width: str) -> None:
        """Copy (depth, width) elements to the panel, filling its other columns with zeros."""
        f, job, dtype, columns = self.f, self.job, self.tile.dtype, self.tile.columns
        (by_rows, ragged), mask = self._either((job.b_across, 1)), f.first_lanes(width, columns)
        with f.when(by_rows), f.loop(0, depth) as p:
            values = f.load_some(self.at(b, (p, job.b_down)), dtype, mask)
            f.store(self.at(self.panel, (p, columns)), values)
        with f.when(ragged), f.loop(0, depth) as p:
            source, row = self.at(b, (p, job.b_down)), self.at(self.panel, (p, columns))
            f.store(row, constant(0, dtype, columns))
            with f.loop(0, width) as j:
                f.store(self.at(row, (j, 1)), f.load(self.at(source, (j, job.b_across)), dtype))

    def sums(self, top: str, height: str, first: str, depth: str) -> list[IRValue]:
        """One tile's rows: rows of `a` times the panel. Those past `height` repeat the last."""
        f, job, tile = self.f, self.job, self.tile
        last, zero = self.op("sub", height, 1), constant(0, tile.dtype, tile.columns)
        numbers = [self.op("add", top, self.op("min", i, last)) for i in range(tile.rows)]
        rows = [f.offset(job.a, self.type, self.along_a(i, job.a_down)) for i in numbers]
        slots = [f.slot(zero.type) for _ in rows]
        for slot in slots:
            f.store(slot, zero)
        with f.loop(0, depth) as p:
            right = f.load(self.at(self.panel, (p, tile.columns)), tile.dtype, tile.columns)
            offset = self.along_a(self.op("add", first, p), job.a_across)
            for row, slot in zip(rows, slots):
                left = f.splat(f.load(f.offset(row, self.type, offset), tile.dtype), tile.columns)
                total = f.load(slot, tile.dtype, tile.columns)
                f.store(slot, INSTRUCTIONS[muladd](f, left, right, total))
        return [f.load(slot, tile.dtype, tile.columns) for slot in slots]

    def deliver(self, sums: list[IRValue], c: str, height: str, width: str, adding: str) -> None:
        """Store a tile, or add it to what earlier terms gave."""
        f, job, tile = self.f, self.job, self.tile
        by_rows, ragged = self._either((height, tile.rows), (job.c_across, 1))

        def put(pointer: str, value: IRValue, mask: IRValue | None = None) -> None:
            total, kind = f.slot(value.type), value.dtype
            f.store(total, value)
            with f.when(adding):
                old = (
                    f.load_some(pointer, kind, mask) if mask else f.load(pointer, kind, value.lanes)
                )
                f.store(total, add(f, value, old))
            value = f.load(total, kind, value.lanes)
            f.store_some(pointer, value, mask) if mask else f.store(pointer, value)

        # Masked stores are slow on some processors, so full rows do without.
        with f.when(by_rows), f.branches(self.op("icmp eq", width, tile.columns)) as otherwise:
            for i, row in enumerate(sums):
                put(self.at(c, (i, job.c_down)), row)
            otherwise()
            mask = f.first_lanes(width, tile.columns)
            for i, row in enumerate(sums):
                put(self.at(c, (i, job.c_down)), row, mask)
        with f.when(ragged):
            for i, row in enumerate(sums):
                f.store(f.offset(self.spill, self.type, i * tile.columns), row)
            with f.loop(0, height) as y, f.loop(0, width) as x:
                value = f.load(self.at(self.spill, (y, tile.columns), (x, 1)), tile.dtype)
                put(self.at(c, (y, job.c_down), (x, job.c_across)), value)

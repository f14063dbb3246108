"""Cross products of a few long columns, whose vectors run down the rows.

A tile of `products.py` has vectors across the result, for which these columns would have to be
transposed. That takes as long as the arithmetic.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from probkit.compiler.llvm import machine
from probkit.compiler.llvm.builder import Function, IRValue, SharedFunction, constant
from probkit.compiler.llvm.instructions import INSTRUCTIONS, add
from probkit.compiler.llvm.steps import Writer
from probkit.compiler.loops.ir import BufferView, External
from probkit.core import ops
from probkit.core.dtypes import float64
from probkit.core.linalg.tall import PANEL_ROWS
from probkit.core.ops.arithmetic import muladd

_DOWN, _ACROSS = 4, 3  # A tile's twelve sums and four operands fill AVX2's sixteen registers.
_CHUNKS = 16
_WORDS = dict.fromkeys(["weights", "out", "panels", "columns", "strides"], "ptr")
_WORDS |= dict.fromkeys(["count", "rows", "p", "first", "step"], "i64")


def cross_products(writer: Writer, step: External) -> bool:
    """Write `cross_p`. Each chunk of the rows keeps a vector of partial sums for each entry."""
    (grid, weights, *columns), (out,) = step.inputs, step.outputs
    if not {x.strides[0] for x in step.inputs} <= {0, 1}:
        return False
    p, q = out.shape
    lanes = machine.host().vector_bytes // float64.itemsize
    sums = writer.scratch((_CHUNKS, p, q, lanes), float64)
    writer.clear(sums)
    panels = writer.scratch((_CHUNKS, len(columns) + _DOWN, PANEL_ROWS), float64)
    table = writer.f.table([("ptr", _readable(writer, view)) for view in columns])
    strides = writer.f.table([("i64", str(view.strides[0])) for view in columns])
    words: list[Any] = [*map(writer.address, (weights, sums, panels)), table, strides]
    words += [
        len(columns),
        weights.size,
        p,
        *[writer.f.word(writer.address(grid), i) for i in (0, 1)],
    ]
    routine = _routine(lanes, len(columns) == p, bool(weights.strides[0]))
    writer.in_chunks(routine, [*zip(_WORDS.values(), words)], _CHUNKS)
    writer.clear(out)
    writer.copy(sums, out._replace(shape=sums.shape, strides=(0, q, 1, 0)), "add")
    return True


def _readable(writer: Writer, column: BufferView) -> str:
    """A column's address. One number that is repeated is written out for a panel's rows."""
    if column.strides[0]:
        return writer.address(column)
    writer.copy(
        column._replace(shape=(PANEL_ROWS,)), repeated := writer.scratch((PANEL_ROWS,), float64)
    )
    return writer.address(repeated)


@cache
def _routine(lanes: int, lower: bool, varying: bool) -> SharedFunction:
    def whole(f: Function) -> None:
        _cross(_Chunk(f, lanes), lower, varying)
        f.do("ret void")

    return SharedFunction("tall", "void", "ptr %table, i64 %chunk", whole)


class _Chunk:
    """The code for a chunk of the rows. Its panel ends with `spare` columns."""

    def __init__(self, f: Function, lanes: int) -> None:
        self.f, self.lanes, self.job, op = f, lanes, f.words("%table", _WORDS), f.integer
        self.panel = self.job.panels
        self.panel = self.column(op("mul", "%chunk", op("add", self.job.count, _DOWN)))
        self.spare = [self.column(op("add", self.job.count, i)) for i in range(_DOWN)]
        self.zero = constant(0, float64, lanes)
        places = itertools.product(range(_DOWN), range(_ACROSS))
        self.sums = {place: f.slot(self.zero.type) for place in places}

    def at(self, pointer: str, i: object) -> str:
        return self.f.offset(pointer, "double", i)

    def load(self, pointer: str, i: object = 0) -> IRValue:
        return self.f.load(self.at(pointer, i), float64, self.lanes)

    def spread(self, pointer: str) -> IRValue:
        return self.f.splat(self.f.load(pointer, float64), self.lanes)

    def column(self, number: object) -> str:
        return self.at(self.panel, self.f.integer("mul", number, PANEL_ROWS))

    def source(self, number: str, row: str) -> str:
        """Where a row of a column lies outside the panel."""
        place = self.f.integer("mul", row, self.f.word(self.job.strides, number))
        return self.at(self.f.word(self.job.columns, number, "ptr"), place)

    def numbers(self, first: str, count: int, end: str) -> list[str]:
        """Those from `first`, of which any that reach `end` repeat the one before it."""
        op = self.f.integer
        return [op("min", op("add", first, i), op("sub", end, 1)) for i in range(count)]

    def fill(self, target: str, source: str, depth: str) -> None:
        """Copy a column to the panel, with zeros after it."""
        self.f.move(target, source, self.f.integer("mul", depth, float64.itemsize))
        with self.f.loop(depth, PANEL_ROWS) as k:
            self.f.store(self.at(target, k), constant(0, float64))

    @contextmanager
    def blocks(self) -> Iterator[tuple[str, str]]:
        """Loop over blocks of rows, each put in the panel. Gives its first row and its length."""
        f, job, op = self.f, self.job, self.f.integer
        turns = op("sdiv", op("sub", job.rows, job.first), op("mul", job.step, _CHUNKS))
        share = op("mul", op("add", turns, 1), job.step)
        start = op("add", job.first, op("mul", "%chunk", share))
        stop = op("min", op("add", start, share), job.rows)
        with f.loop(start, stop, job.step) as top:
            depth = op("min", PANEL_ROWS, op("sub", stop, top))
            with f.loop(0, job.count) as j:
                self.fill(self.column(j), self.source(j, top), depth)
            yield top, depth

    def tile(self, stop: object, step: int, factors: Callable[[str], Any]) -> None:
        """Sum outer products in a loop. `factors` gives a function for one side, and the other."""
        f = self.f
        for slot in self.sums.values():
            f.store(slot, self.zero)
        with f.loop(0, stop, step) as k:
            left, right = factors(k)
            for i in range(_DOWN):
                x = left(i)
                for j, y in enumerate(right):
                    slot = self.sums[i, j]
                    f.store(slot, INSTRUCTIONS[muladd](f, x, y, self.load(slot)))


def _cross(c: _Chunk, lower: bool, varying: bool) -> None:
    """If `lower`, B is A, and tiles above the diagonal are left out."""
    f, job, op = c.f, c.job, c.f.integer
    b, (weights, *scaled) = 0 if lower else job.p, c.spare
    q, turns = op("sub", job.count, b), f.table([("i64", "0")])
    with c.blocks() as (top, depth):
        if varying:
            c.fill(weights, c.at(job.weights, top), depth)
        with f.loop(0, q, _ACROSS) as left:
            sources = [*map(c.column, c.numbers(op("add", b, left), _ACROSS, job.count))]
            with f.loop(0, PANEL_ROWS, c.lanes) as k:
                w = c.load(weights, k) if varying else c.spread(job.weights)
                for source, target in zip(sources, scaled):
                    f.store(c.at(target, k), INSTRUCTIONS[ops.multiply](f, w, c.load(source, k)))
            with f.loop(left if lower else 0, job.p, _DOWN) as first:
                own = [*map(c.column, c.numbers(first, _DOWN, job.p))]
                f.set_word(turns, 0, op("add", turn := f.word(turns, 0), 1))
                # Each tile starts on a column of the next block, so that memory is never idle.
                later = c.source(op("urem", turn, job.count), op("add", top, job.step))

                def factors(k: str) -> Any:
                    f.prefetch(c.at(later, k))
                    return lambda i: c.load(own[i], k), [c.load(x, k) for x in scaled]

                c.tile(PANEL_ROWS, c.lanes, factors)
                for (i, j), slot in c.sums.items():
                    row, column = op("add", first, i), op("add", left, j)
                    inside = op("icmp slt", row, job.p), op("icmp slt", column, q)
                    with f.when(f.emit(f"and i1 {inside[0]}, {inside[1]}")):
                        row = op("add", op("mul", "%chunk", job.p), row)
                        entry = op("mul", op("add", op("mul", row, q), column), c.lanes)
                        f.store(c.at(job.out, entry), add(f, c.load(job.out, entry), c.load(slot)))

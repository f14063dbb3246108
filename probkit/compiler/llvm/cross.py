"""X'WZ for a few long columns, as dot products whose vectors run down the rows.

A tile of `products.py` has vectors across the result, for which these columns would have to be
transposed. That takes as long as the arithmetic.
"""

from __future__ import annotations

import itertools
from functools import cache
from types import SimpleNamespace

from probkit.compiler.llvm import machine
from probkit.compiler.llvm.builder import Function, SharedFunction, constant
from probkit.compiler.llvm.instructions import INSTRUCTIONS, add
from probkit.compiler.llvm.steps import Writer
from probkit.compiler.loops.ir import External, muladd
from probkit.core import ops
from probkit.core.dtypes import float64
from probkit.core.linalg.weighted import ROW_MULTIPLE

_DOWN, _ACROSS = 4, 3  # A tile's twelve sums and four operands fill AVX2's sixteen registers.
_DEPTH = 256  # Rows at a time, which stay in the second-level cache while every tile reads them.
_CHUNKS = 16
_POINTERS = ("weights", "a", "b", "sums")
_NUMBERS = ("rows", "chunk_rows", "step", "p", "q", "a_across", "b_across")


def cross_products(writer: Writer, step: External) -> bool:
    """Write `cross_p`. Each chunk of the rows keeps a vector of partial sums for each entry."""
    (weights, a, *other), (out,) = step.inputs, step.outputs
    b, lanes = (other or [a])[0], machine.host().vector_bytes // float64.itemsize
    (rows, p), q = a.shape, b.shape[1]
    if rows % ROW_MULTIPLE or {a.strides[0], b.strides[0], weights.strides[0] or 1} != {1}:
        return False
    sums = writer.scratch((_CHUNKS, p, q, lanes), float64)
    writer.clear(sums)
    every = _DEPTH * step.params["stride"]
    chunk_rows = -(-rows // (_CHUNKS * every)) * every
    words = [("ptr", writer.address(view)) for view in (weights, a, b, sums)]
    words += [("i64", str(x)) for x in (rows, chunk_rows, every, p, q, a.strides[1], b.strides[1])]
    writer.in_chunks(_routine(lanes, not other, bool(weights.strides[0])), words, _CHUNKS)
    writer.clear(out)
    writer.copy(sums, out._replace(shape=sums.shape, strides=(0, q, 1, 0)), "add")
    return True


@cache
def _routine(lanes: int, lower: bool, varying: bool) -> SharedFunction:
    write = lambda f: _write(f, lanes, lower, varying)
    return SharedFunction("cross", "void", "ptr %table, i64 %chunk", write)


def _write(f: Function, lanes: int, lower: bool, varying: bool) -> None:
    """One chunk. If `lower`, tiles above the diagonal are left out."""
    kinds = dict.fromkeys(_POINTERS, "ptr") | dict.fromkeys(_NUMBERS, "i64")
    word = lambda i, kind: f.emit(f"load {kind}, ptr {f.offset('%table', 'i64', i)}")
    job = SimpleNamespace(**{name: word(i, kind) for i, (name, kind) in enumerate(kinds.items())})
    op = lambda name, x, y: f.emit(f"{name} i64 {x}, {y}")
    least = lambda x, y: f.call("llvm.smin.i64", "i64", f"i64 {x}", f"i64 {y}")
    at = lambda pointer, i: f.offset(pointer, "double", i)
    load = lambda pointer, i: f.load(at(pointer, i), float64, lanes)
    panel, zero = f.slot(f"[{_ACROSS * _DEPTH} x double], align 64"), constant(0, float64, lanes)
    scaled = [at(panel, j * _DEPTH) for j in range(_ACROSS)]
    tile = {ij: f.slot(zero.type) for ij in itertools.product(range(_DOWN), range(_ACROSS))}

    def columns(matrix: str, across: str, first: str, count: int, width: str) -> list[str]:
        """Those past the last repeat it."""
        numbers = [least(op("add", first, i), op("sub", width, 1)) for i in range(count)]
        return [at(matrix, op("mul", number, across)) for number in numbers]

    start = op("mul", "%chunk", job.chunk_rows)
    stop = least(op("add", start, job.chunk_rows), job.rows)
    with f.loop(start, stop, job.step) as top, f.loop(0, job.q, _ACROSS) as left:
        depth = least(_DEPTH, op("sub", stop, top))
        sources = columns(at(job.b, top), job.b_across, left, _ACROSS, job.q)
        with f.loop(0, depth, lanes) as k:
            w = (
                load(at(job.weights, top), k)
                if varying
                else f.splat(f.load(job.weights, float64), lanes)
            )
            for source, target in zip(sources, scaled):
                f.store(at(target, k), INSTRUCTIONS[ops.multiply](f, w, load(source, k)))
        with f.loop(left if lower else 0, job.p, _DOWN) as first:
            own = columns(at(job.a, top), job.a_across, first, _DOWN, job.p)
            for slot in tile.values():
                f.store(slot, zero)
            with f.loop(0, depth, lanes) as k:
                right = [load(column, k) for column in scaled]
                for i, column in enumerate(own):
                    x = load(column, k)
                    for j, y in enumerate(right):
                        f.store(tile[i, j], INSTRUCTIONS[muladd](f, x, y, load(tile[i, j], 0)))
            for (i, j), slot in tile.items():
                row, column = op("add", first, i), op("add", left, j)
                inside = op("icmp slt", row, job.p), op("icmp slt", column, job.q)
                with f.when(f.emit(f"and i1 {inside[0]}, {inside[1]}")):
                    row = op("add", op("mul", "%chunk", job.p), row)
                    entry = at(job.sums, op("mul", op("add", op("mul", row, job.q), column), lanes))
                    f.store(entry, add(f, load(entry, 0), load(slot, 0)))
    f.do("ret void")

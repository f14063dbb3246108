"""Rendering one phase or product as statements of CUDA C."""

from __future__ import annotations

import math
from collections.abc import Sequence

from probkit.compiler.cuda.operations import DeviceFunctions, instruction, literal
from probkit.compiler.cuda.phases import (
    BLOCK,
    WARP,
    GuardedStore,
    Loops,
    Phase,
    is_scattered,
)
from probkit.compiler.cuda.products import Product
from probkit.compiler.loops import ir
from probkit.compiler.loops.ir import (
    Buffer,
    Expr,
    Index,
    Store,
    neutral,
)
from probkit.core import ops

# A block has 48 KiB of shared memory, and these take up to 16 KiB each.
MOST_EXCHANGED = 256
_MOST_BIN_BYTES = 1 << 14
_COMBINERS = {"add": ops.add, "max": ops.maximum, "min": ops.minimum}
Names = dict[Buffer | Expr, str]


def offset(index: Index, names: Names) -> str:
    """An index as an expression."""
    terms = [names[t] + f" * {stride}ll" * (stride != 1) for t, stride in index.terms]
    return " + ".join(terms + [f"{index.offset}ll"] * bool(index.offset or not terms))


def braces(opening: str, lines: Sequence[str]) -> list[str]:
    """A compound statement."""
    return [f"{opening} {{".lstrip(), *[f"  {line}" for line in lines], "}"]


def tiles(product: Product, names: Names) -> list[str]:
    """A loop over those of a product's tiles that fall to this block."""
    loops, corners = product.corners()
    lines, views = _unravel("item", loops, names), product.inputs + product.outputs
    pointers = [f"{names[x.buffer]} + {offset(at, names)}" for x, at in zip(views, corners)]
    lines.append(product.call(pointers, *[names[variable] for variable, _ in loops[-2:]]))
    first, stride = ("0", "1") if product.confined else ("blockIdx.x", "gridDim.x")
    count = math.prod(product.grid)
    return braces(f"for (int64 item = {first}; item < {count}; item += {stride})", lines)


def _unravel(flat: str, nest: Loops, names: Names) -> list[str]:
    """Name the loops' variables, and give the lines that find them from their flat index."""
    lines = []
    strides = ir.contiguous_strides(tuple(length for _, length in nest))
    for i, ((variable, length), stride) in enumerate(zip(nest, strides)):
        names[variable] = f"{flat}{i}"
        value = flat + f" / {stride}ll" * (stride > 1) + f" % {length}ll" * (i > 0)
        lines.append(f"int64 {flat}{i} = {value};")
    return lines


class PhaseWriter:
    """Writes one phase, and adds its variables to `names`."""

    def __init__(self, phase: Phase, names: Names, functions: DeviceFunctions) -> None:
        self.phase, self.names, self.functions = phase, names, functions
        self.sums = {
            store: f"sum{i}"
            for i, store in enumerate(phase.stores)
            if store.combine != "set"
            and not isinstance(store, GuardedStore)
            and not is_scattered(store, phase.loops)
        }
        # Many atomic additions to a few places would queue, so each block keeps its own totals.
        self.bins: dict[Buffer, str] = {}
        for store in phase.stores:
            buffer = store.buffer
            crowded = phase.blocks > 1 and phase.trips >= 4 * phase.blocks * buffer.size
            fits = sum(b.nbytes for b in (*self.bins, buffer)) <= _MOST_BIN_BYTES
            if store.combine == "add" and store not in self.sums and buffer.dtype.kind == "f":
                self.bins.update({buffer: f"bins_{names[buffer]}"} if crowded and fits else {})

    def lines(self) -> list[str]:
        """The phase, between clearing the block's bins and adding them to their buffers."""
        before, after = [], []
        for buffer, bins in self.bins.items():
            each = f"for (int i = threadIdx.x; i < {buffer.size}; i += {BLOCK})"
            before += [
                f"__shared__ {buffer.dtype} {bins}[{buffer.size}];",
                f"{each} {bins}[i] = 0;",
            ]
            after += [
                f"{each} if ({bins}[i] != 0) atomic_add({self.names[buffer]} + i, {bins}[i]);"
            ]
        barrier = ["__syncthreads();"] * bool(self.bins)
        return [*before, *barrier, *self._items(), *barrier, *after]

    def _items(self) -> list[str]:
        """A grid-stride loop over work items, each with a loop over its terms."""
        phase = self.phase
        outer, inner = phase.loops[: phase.kept], phase.loops[phase.kept :]
        chunked = [(phase.chunk, phase.chunks)] if phase.chunk else []
        variables = {variable for variable, _ in phase.loops}
        expressions = [x for x in phase.expressions() if x.op != "counter"]
        item = _unravel("item", chunked + outer, self.names)
        term = _unravel("term", inner, self.names)
        invariant = [self._define(x) for x in expressions if variables.isdisjoint(x.counters)]
        term += [self._define(x) for x in expressions if not variables.isdisjoint(x.counters)]
        term += [self._store(store) for store in phase.stores]
        for store, total in self.sums.items():
            dtype = store.value.dtype
            item.append(f"{dtype} {total} = {literal(neutral(store.combine, dtype), dtype)};")

        first = self.names[phase.chunk] if phase.chunk else "0"
        team = phase.team
        start = f"{first} * {team} + threadIdx.x % {team}" if team > 1 else first
        terms = math.prod(length for _, length in inner)
        item += braces(
            f"for (int64 term = {start}; term < {terms}ll; term += {team * phase.chunks})", term
        )
        stores = list(self.sums)
        for i in range(0, len(stores), MOST_EXCHANGED):
            some = stores[i : i + MOST_EXCHANGED]
            item += self._across_team(some) if team > 1 else map(self._write_sum, some)
        block, blocks = ("0", "1") if phase.confined else ("blockIdx.x", "gridDim.x")
        start = f"(int64){block} * {BLOCK // team} + threadIdx.x / {team}"
        stride = f"(int64){blocks} * {BLOCK // team}"
        # A thread with no item must not read what another is already overwriting.
        loop = braces(f"for (int64 item = {start}; item < {phase.items}ll; item += {stride})", item)
        return braces(
            f"if ({start} < {phase.items}ll)", [*filter(None, invariant), *filter(str.strip, loop)]
        )

    def _element(self, item: Expr | Store) -> str:
        return f"{self.names[item.buffer]}[{offset(item.index, self.names)}]"

    def _define(self, x: Expr) -> str:
        if x.op == "constant":
            self.names[x] = literal(x.value, x.dtype)
            return ""
        if x.op in ("load", "position"):
            value = self._element(x) if x.op == "load" else offset(x.index, self.names)
        else:
            args, dtypes = [self.names[arg] for arg in x.args], [arg.dtype for arg in x.args]
            value = self.functions.apply(x.primitive, args, dtypes, x.dtype, x.params)
        self.names[x] = f"v{len(self.names)}"
        return f"{x.dtype} {self.names[x]} = {value};"

    def _combine(self, store: Store, target: str, value: str) -> str:
        dtype = store.value.dtype
        return (
            f"{target} = {instruction(_COMBINERS[store.combine], [target, value], dtype, dtype)};"
        )

    def _store(self, store: Store) -> str:
        value = self.names[store.value]
        if store in self.sums:
            return self._combine(store, self.sums[store], value)
        if store.combine == "add" and store.buffer in self.bins:
            place = offset(store.index, self.names)
            return f"atomic_add(&{self.bins[store.buffer]}[{place}], {value});"
        if store.combine != "set":
            return f"atomic_{store.combine}(&{self._element(store)}, {value});"
        condition = getattr(store, "condition", None)
        guard = f"if ({self.names[condition]}) " if condition else ""
        return f"{guard}{self._element(store)} = {value};"

    def _write_sum(self, store: Store) -> str:
        if self.phase.chunk:
            return f"{self._element(store)} = {self.sums[store]};"
        return self._combine(store, self._element(store), self.sums[store])

    def _across_team(self, stores: Sequence[Store]) -> list[str]:
        """Shuffles total each warp. In a block, the first thread then adds those up in order."""
        shuffles, shares, gathers = [], [], []
        for i, store in enumerate(stores):
            dtype, total = store.value.dtype, self.sums[store]
            widened = total if dtype.itemsize >= 4 else f"(int32){total}"
            shuffles.append(f"{dtype} other{i} = __shfl_down_sync(0xffffffffu, {widened}, offset);")
            shuffles.append(self._combine(store, total, f"other{i}"))
            shares.append(f"exchange[{i}][threadIdx.x / 32] = bits<uint64>({total});")
            gathers.append(f"{dtype} other{i} = bits<{dtype}>(exchange[{i}][warp]);")
            gathers.append(shuffles[-1])
        lines = braces("for (int offset = 16; offset > 0; offset /= 2)", shuffles)
        writes = [self._write_sum(store) for store in stores]
        if self.phase.team == WARP:
            return lines + braces("if (threadIdx.x % 32 == 0)", writes)
        finish = braces(f"for (int warp = 1; warp < {BLOCK // WARP}; ++warp)", gathers)
        return [
            *lines,
            *braces("if (threadIdx.x % 32 == 0)", shares),
            "__syncthreads();",
            *braces("if (threadIdx.x == 0)", [*finish, *writes]),
            "__syncthreads();",
        ]

"""Writing LLVM IR as text."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from probkit.core.dtypes import DType

_FEW_TRIPS = 32  # Longer loops measured up to a tenth slower when tested at their end.
_LONGEST_BLOCK = 1000  # Instructions. LLVM's time over one block grows as its square, or faster.


@cache
def scalar_type(dtype: DType) -> str:
    """A dtype's type in registers. float16 and complex values are only moved, so they are bits."""
    if dtype.kind == "f" and dtype.itemsize > 2:
        return "double" if dtype.itemsize == 8 else "float"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


@cache
def vector_type(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


class IRValue(NamedTuple):
    """A register or constant. It prints with its type, as an operand does."""

    text: str
    dtype: DType
    lanes: int = 1

    @property
    def type(self) -> str:
        return vector_type(scalar_type(self.dtype), self.lanes)

    def __str__(self) -> str:
        return f"{vector_type(scalar_type(self.dtype), self.lanes)} {self.text}"


def constant(value: Any, dtype: DType, lanes: int = 1) -> IRValue:
    """The same number in every lane."""
    kind = scalar_type(dtype)
    if kind in ("double", "float"):
        text = "0x" + struct.pack(">d", float(dtype.type(value))).hex()
    else:
        text = str(int.from_bytes(np.array(value, dtype).tobytes(), "little", signed=True))
    return IRValue(text if lanes == 1 else f"splat ({kind} {text})", dtype, lanes)


# Without these widths, LLVM would split AVX-512's vectors in two. Each other set of attributes
# would cost it milliseconds to prepare for.
_WIDE = '"prefer-vector-width"="512" "min-legal-vector-width"="512"'
ATTRIBUTES = f"attributes #0 = {{ nounwind {_WIDE} }}"


class IRModule:
    """Functions, and the declarations and shared functions that they need."""

    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self.functions: list[Function] = []
        self.shared: dict[str, IRModule] = {}

    def function(
        self, name: str, returns: str, parameters: str, *, public: bool = False
    ) -> Function:
        linkage = "" if public else "internal "
        self.functions.append(Function(self, f"define {linkage}{returns} @{name}({parameters})"))
        return self.functions[-1]

    def use(self, function: SharedFunction) -> str:
        """The symbol by which to call a shared function."""
        self.shared[function.symbol] = function.module
        return function.symbol

    def reached(self) -> dict[str, IRModule]:
        """The shared functions that it calls, and those that they call."""
        found = dict(self.shared)
        for own in self.shared.values():
            found |= own.reached()
        return found

    @staticmethod
    def joined(modules: Iterable[IRModule]) -> IRModule:
        whole = IRModule()
        for module in modules:
            whole.declarations |= module.declarations
            whole.functions += module.functions
        return whole

    def __str__(self) -> str:
        defined = {f.header.partition("@")[2].partition("(")[0] for f in self.functions}
        needed = [text for name, text in self.declarations.items() if name not in defined]
        return "\n".join([*needed, *map(str, self.functions), ATTRIBUTES, ""])


class SharedFunction:
    """A function that a process compiles once, for all its programs. Its text gives it its name."""

    def __init__(
        self, stem: str, returns: str, parameters: str, write: Callable[[Function], None]
    ) -> None:
        self.module = IRModule()
        write(f := self.module.function("unnamed", returns, parameters, public=True))
        self.symbol = f"shared.{stem}.{hashlib.sha256(str(self.module).encode()).hexdigest()[:20]}"
        f.header = f.header.replace("@unnamed(", f"@{self.symbol}(")


class Function:
    """A function being written. `preamble` runs first, wherever its lines were asked for."""

    def __init__(self, module: IRModule, header: str) -> None:
        self.module, self.header = module, header
        self.preamble: list[str] = []
        self.lines: list[str] = []
        self.block = "entry"
        self._count = self._block_start = 0

    def __str__(self) -> str:
        return "\n  ".join([f"{self.header} #0 {{\nentry:", *self.preamble, *self.lines]) + "\n}"

    def name(self, stem: str = "%v") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def do(self, instruction: str) -> None:
        """Add an instruction that has no result."""
        self.lines.append(instruction)

    def emit(self, instruction: str, *, first: bool = False) -> str:
        """Add an instruction, to the preamble if `first`, and give its register."""
        if not first and len(self.lines) - self._block_start > _LONGEST_BLOCK:
            self._end_block()
        register = self.name()
        (self.preamble if first else self.lines).append(f"{register} = {instruction}")
        return register

    def _end_block(self) -> None:
        """Go on in a new block. LLVM would undo a plain jump, so this one tests a volatile flag."""
        self._block_start = len(self.lines)
        flag = self.slot("i1")
        self.do(f"store volatile i1 false, ptr {flag}")
        with self.when(self.emit(f"load volatile i1, ptr {flag}"), rarely=True):
            self.call("llvm.trap", "void")

    def slot(self, type: str) -> str:
        """A pointer to room on the stack, which LLVM keeps in registers if it can."""
        return self.emit(f"alloca {type}", first=True)

    def call(self, name: str, returns: str, *args: object) -> str:
        """Call a function from elsewhere. Each argument is its type, a space and its value."""
        types = [
            arg.type if isinstance(arg, IRValue) else str(arg).rpartition(" ")[0] for arg in args
        ]
        self.module.declarations[name] = f"declare {returns} @{name}({', '.join(types)}) nounwind"
        instruction = f"call {returns} @{name}({', '.join(map(str, args))})"
        if returns != "void":
            return self.emit(instruction)
        self.do(instruction)
        return ""

    def offset(self, pointer: str, type: str, index: object, *, first: bool = False) -> str:
        """`pointer` moved by `index` elements of `type`."""
        if index == 0:
            return pointer
        return self.emit(f"getelementptr {type}, ptr {pointer}, i64 {index}", first=first)

    def integer(self, name: str, x: object, y: object) -> str:
        """An instruction, or "min", of two i64s."""
        if name == "min":
            return self.call("llvm.smin.i64", "i64", f"i64 {x}", f"i64 {y}")
        return self.emit(f"{name} i64 {x}, {y}")

    def table(self, words: Sequence[tuple[str, str]]) -> str:
        """A pointer to these (type, value) pairs, one to each 8 bytes."""
        table = self.slot(f"[{len(words)} x i64]")
        for i, (type, value) in enumerate(words):
            self.set_word(table, i, value, type)
        return table

    def word(self, table: str, i: object, type: str = "i64") -> str:
        """An entry of a table."""
        return self.emit(f"load {type}, ptr {self.offset(table, 'i64', i)}")

    def set_word(self, table: str, i: object, value: object, type: str = "i64") -> None:
        self.do(f"store {type} {value}, ptr {self.offset(table, 'i64', i)}")

    def words(self, table: str, types: Mapping[str, str]) -> SimpleNamespace:
        """Its entries, by their names in `types`."""
        return SimpleNamespace(**{x: self.word(table, i, types[x]) for i, x in enumerate(types)})

    def clear(self, pointer: str, size: object) -> None:
        """Fill some bytes with zeros."""
        self.call("llvm.memset.p0.i64", "void", f"ptr {pointer}", "i8 0", f"i64 {size}", "i1 false")

    def prefetch(self, pointer: str) -> None:
        """Start to read a cache line. The address need not be valid."""
        self.call("llvm.prefetch.p0", "void", f"ptr {pointer}", "i32 0", "i32 3", "i32 1")

    def move(self, target: str, source: str, size: object) -> None:
        """Copy some bytes."""
        pointers = f"ptr {target}", f"ptr {source}"
        self.call("llvm.memmove.p0.p0.i64", "void", *pointers, f"i64 {size}", "i1 false")

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block, self._block_start = label, len(self.lines)

    @contextmanager
    def loop(self, start: object, stop: object, step: int = 1) -> Iterator[str]:
        """The block runs for an i64 from `start` while it is below `stop`, which it is given."""
        head, done = self.name("loop"), self.name("done")
        i, following, before = self.name("%i"), self.name(), self.block
        self.do(f"br label %{head}")
        self.start(head)
        phi = len(self.lines)
        self.do("")
        # A short loop that is sure to run is tested at its end, which saves a block and a jump.
        sure = (
            isinstance(start, int)
            and isinstance(stop, int)
            and start < stop <= start + _FEW_TRIPS * step
        )
        if not sure:
            self.leave_unless(self.emit(f"icmp slt i64 {i}, {stop}"), done)
        yield i
        self.do(f"{following} = add nsw i64 {i}, {step}")
        if sure:
            again = self.emit(f"icmp slt i64 {following}, {stop}")
            self.do(f"br i1 {again}, label %{head}, label %{done}")
        else:
            self.do(f"br label %{head}")
        self.lines[phi] = f"{i} = phi i64 [{start}, %{before}], [{following}, %{self.block}]"
        self.start(done)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """The block repeats until it leaves for the label that it is given."""
        head, done = self.name("loop"), self.name("done")
        self.do(f"br label %{head}")
        self.start(head)
        yield done
        self.do(f"br label %{head}")
        self.start(done)

    def leave_unless(self, condition: str, label: str) -> None:
        """Jump to `label` if an i1 is false."""
        onward = self.name("on")
        self.do(f"br i1 {condition}, label %{onward}, label %{label}")
        self.start(onward)

    @contextmanager
    def when(self, condition: str, *, rarely: bool = False) -> Iterator[None]:
        """The block runs if an i1 is true."""
        with self.branches(condition, rarely=rarely) as otherwise:
            yield
            otherwise()

    @contextmanager
    def branches(self, condition: str, *, rarely: bool = False) -> Iterator[Callable[[], None]]:
        """The block is written for a true i1 until it calls what it is given, then for a false."""
        yes, no, done = self.name("then"), self.name("else"), self.name("done")
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' * rarely
        self.do(f"br i1 {condition}, label %{yes}, label %{no}{weights}")
        self.start(yes)

        def otherwise() -> None:
            self.do(f"br label %{done}")
            self.start(no)

        yield otherwise
        self.do(f"br label %{done}")
        self.start(done)

    def any(self, mask: IRValue) -> str:
        """An i1 that says whether any lane is true."""
        if mask.lanes == 1:
            return mask.text
        return self.emit(
            f"icmp ne i{mask.lanes} {self.emit(f'bitcast {mask} to i{mask.lanes}')}, 0"
        )

    def splat(self, value: IRValue, lanes: int) -> IRValue:
        """A scalar in every lane."""
        if lanes == value.lanes:
            return value
        if value.text[0] != "%":
            return IRValue(f"splat ({value})", value.dtype, lanes)
        kind = vector_type(value.type, lanes)
        one = IRValue(self.emit(f"insertelement {kind} poison, {value}, i32 0"), value.dtype, lanes)
        return self.shuffle(one, [0] * lanes)

    def shuffle(
        self, value: IRValue, order: Sequence[int], other: IRValue | None = None
    ) -> IRValue:
        """The lanes `order` of a vector, followed by `other`."""
        if len(order) == 1:
            return self.lane(value, order[0])
        mask = f"<{len(order)} x i32> <{', '.join(f'i32 {i}' for i in order)}>"
        second = other or f"{value.type} poison"
        return IRValue(
            self.emit(f"shufflevector {value}, {second}, {mask}"), value.dtype, len(order)
        )

    def lane(self, value: IRValue, i: int) -> IRValue:
        if value.lanes == 1:
            return value
        return IRValue(self.emit(f"extractelement {value}, i32 {i}"), value.dtype)

    def gather(self, scalars: Sequence[IRValue]) -> IRValue:
        """Scalars as the lanes of one vector."""
        if len(scalars) == 1:
            return scalars[0]
        vector = IRValue("poison", scalars[0].dtype, len(scalars))
        for i, scalar in enumerate(scalars):
            vector = vector._replace(text=self.emit(f"insertelement {vector}, {scalar}, i32 {i}"))
        return vector

    def join(self, vectors: Sequence[IRValue]) -> IRValue:
        """Vectors of one type, a power of two in number, end to end."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2])
            vectors = [self.shuffle(a, range(2 * a.lanes), b) for a, b in pairs]
        return vectors[0]

    def load(self, pointer: str, dtype: DType, lanes: int = 1) -> IRValue:
        """Consecutive elements. A boolean takes a byte, and nothing is assumed to be aligned."""
        if dtype.kind != "b":
            kind = vector_type(scalar_type(dtype), lanes)
            return IRValue(self.emit(f"load {kind}, ptr {pointer}, align 1"), dtype, lanes)
        raw = self.load(pointer, np.dtype("uint8"), lanes)
        return IRValue(self.emit(f"icmp ne {raw}, zeroinitializer"), dtype, lanes)

    def store(self, pointer: str, value: IRValue) -> None:
        if value.dtype.kind == "b":
            raw = self.emit(f"zext {value} to {vector_type('i8', value.lanes)}")
            value = IRValue(raw, np.dtype("uint8"), value.lanes)
        self.do(f"store {value}, ptr {pointer}, align 1")

    def first_lanes(self, count: str, lanes: int) -> IRValue:
        """A mask of the lanes below an i64."""
        kind, limit = np.dtype("int64"), self.splat(IRValue(count, np.dtype("int64")), lanes)
        steps = IRValue(f"<{', '.join(f'i64 {i}' for i in range(lanes))}>", kind, lanes)
        return IRValue(self.emit(f"icmp ult {steps}, {limit.text}"), np.dtype(bool), lanes)

    def load_some(self, pointer: str, dtype: DType, mask: IRValue) -> IRValue:
        """Consecutive floats, with zeros in place of those that are masked out, and never read."""
        zero, name = constant(0, dtype, mask.lanes), f"v{mask.lanes}f{8 * dtype.itemsize}.p0"
        args = f"ptr {pointer}", "i32 1", mask, zero
        return zero._replace(text=self.call(f"llvm.masked.load.{name}", zero.type, *args))

    def store_some(self, pointer: str, value: IRValue, mask: IRValue) -> None:
        """Store the floats in the lanes of a mask."""
        name = f"llvm.masked.store.v{mask.lanes}f{8 * value.dtype.itemsize}.p0"
        self.call(name, "void", value, f"ptr {pointer}", "i32 1", mask)


def memory_type(dtype: DType) -> str:
    """A dtype's type in memory."""
    return "i8" if dtype.kind == "b" else scalar_type(dtype)

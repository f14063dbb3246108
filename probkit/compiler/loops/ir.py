"""The loop representation, which the CPU and GPU renderers share.

A program is a list of steps over flat buffers. Its kernels are perfect loop nests in which each
trip evaluates scalar expressions and then makes its stores.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from probkit.core.devices import Array
from probkit.core.dtypes import DType, Shape, int64
from probkit.core.primitive import Primitive

Combine = Literal["set", "add", "max", "min"]
_serials = itertools.count()


@dataclass(eq=False)
class Buffer:
    """Flat memory. A "state" buffer is an input that the program leaves holding a new value."""

    shape: Shape  # Of the tensor that it was made for.
    dtype: DType
    kind: Literal["input", "output", "state", "constant", "temporary"] = "temporary"
    data: Array = None  # A constant's array, whose first element is the buffer's.
    serial: int = field(default_factory=_serials.__next__)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def is_finite(self) -> bool:
        """Whether it is known to hold no infinity or NaN."""
        with np.errstate(all="ignore"):
            return self.data is not None and bool(np.isfinite(self.data.sum()))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Expr:
    """A scalar computed in a kernel. `serial` puts every expression after its arguments.

    `op` is "constant" (`value`), "counter" (a loop's variable), "load" (`buffer` at `index`),
    "position" (`index` as a number), or "apply" (an elementwise `primitive`, with its `params`).
    """

    buffer: Buffer
    index: Index
    primitive: Any = None
    params: dict[str, Any]
    value: Any

    def __init__(self, op: str, dtype: DType, args: Sequence[Expr] = (), **details: Any) -> None:
        self.op, self.dtype, self.args, self.serial = op, dtype, tuple(args), next(_serials)
        self.counters: frozenset[Expr] = frozenset([self] if op == "counter" else ())
        for arg in args:
            if not arg.counters <= self.counters:
                self.counters = arg.counters | self.counters
        for name, detail in details.items():
            setattr(self, name, detail)


def counter() -> Expr:
    """A new loop variable."""
    return Expr("counter", int64)


class Index(NamedTuple):
    """`offset` plus a sum of integer expressions, each times a stride."""

    offset: int = 0
    terms: tuple[tuple[Expr, int], ...] = ()

    @staticmethod
    def of(term: Expr) -> Index:
        if term.op == "constant":
            return Index(int(term.value))
        return term.index if term.op == "position" else Index(0, ((term, 1),))

    def plus(self, indices: Iterable[Index], strides: Iterable[int]) -> Index:
        """This index plus each of `indices` times its stride."""
        offset, terms = self.offset, dict(self.terms)
        for index, stride in zip(indices, strides):
            offset += index.offset * stride
            for term, factor in index.terms:
                terms[term] = terms.get(term, 0) + factor * stride
        kept = [item for item in terms.items() if item[1]]
        return Index(offset, tuple(sorted(kept, key=lambda item: item[0].serial)))

    def stride(self, variable: Expr) -> int | None:
        """How far one step of a loop variable moves the index; None if that depends on data."""
        stride = 0
        for term, factor in self.terms:
            if term is variable:
                stride = factor
            elif variable in term.counters:
                return None
        return stride


def contiguous_strides(shape: Shape) -> Shape:
    """The strides, in elements, of C order."""
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether strides are those of C order, for some order of the axes."""
    axes = sorted(((s, n) for s, n in zip(strides, shape) if n != 1), reverse=True)
    return tuple(s for s, _ in axes) == contiguous_strides(tuple(n for _, n in axes))


class BufferView(NamedTuple):
    """A strided tensor inside a buffer. Its start may move with the enclosing loops."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    start: Index = Index()

    @staticmethod
    def new(shape: Shape, dtype: DType, kind: Any = "temporary") -> BufferView:
        return BufferView(Buffer(shape, dtype, kind), shape, contiguous_strides(shape))

    @staticmethod
    def of_constant(array: Array) -> BufferView:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return BufferView(Buffer(array.shape, array.dtype, "constant", array), array.shape, strides)

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        pairs = zip(self.shape, self.strides, contiguous_strides(self.shape))
        return all(n == 1 or stride == dense for n, stride, dense in pairs)

    def at(self, indices: Iterable[Index]) -> Index:
        """Where in the buffer an element is."""
        return self.start.plus(indices, self.strides)

    def row(self, index: Index) -> BufferView:
        """One entry of the first axis."""
        return BufferView(self.buffer, self.shape[1:], self.strides[1:], self.at([index]))


@dataclass(eq=False)
class Store:
    """Set an element, or combine a value into it. Sets of one element keep the loops' order."""

    buffer: Buffer
    index: Index
    value: Expr
    combine: Combine = "set"


def neutral(combine: str, dtype: DType) -> Array:
    """The scalar that a reduction starts from."""
    if combine == "add":
        return np.zeros((), dtype)
    if dtype.kind in "fb":
        bounds = (-np.inf, np.inf) if dtype.kind == "f" else (False, True)
    else:
        bounds = (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array(bounds[combine == "min"], dtype)


class Turn(NamedTuple):
    """The part of loop `level` that a kernel runs: `length` trips, for each value of `counter`."""

    counter: Expr
    level: int
    length: int


@dataclass(eq=False)
class LoopKernel:
    """Loops, outermost first, around stores. The innermost is the one best suited to vectors.

    One trip reads all that it needs before it stores, and reads nothing that another trip stores.
    With `chunks`, loop `chunked` is cut in that many parts, numbered by `chunk`, for threads.
    With a `turn`, it does only part of its work each time that it runs.
    """

    loops: list[tuple[Expr, int]]
    stores: list[Store]
    chunks: int = 1
    chunk: Expr | None = None
    chunked: int = 0
    turn: Turn | None = None

    @property
    def trips(self) -> int:
        return math.prod(map(self.length, range(len(self.loops))))

    def length(self, level: int) -> int:
        """The most trips that one of its loops makes in one run."""
        return self.turn.length if self.turn and self.turn.level == level else self.loops[level][1]

    def roots(self) -> list[Expr]:
        """The expressions that the stores use directly."""
        return [x for s in self.stores for x in (s.value, *[t for t, _ in s.index.terms])]

    def expressions(self) -> list[Expr]:
        """Every expression that the stores need, each after its arguments."""
        pending = self.roots()
        found = set(pending)
        while pending:
            for arg in pending.pop().args:
                if arg not in found:
                    found.add(arg)
                    pending.append(arg)
        return sorted(found, key=lambda expr: expr.serial)


@dataclass(eq=False)
class Copy:
    """Copy between views of one shape. Planning removes it, or turns it into a kernel."""

    source: BufferView
    target: BufferView

    @property
    def keeps_layout(self) -> bool:
        """Whether it copies one run of memory to another, in order."""
        shape, strides = self.source.shape, self.source.strides
        same = all(n == 1 or a == b for n, a, b in zip(shape, strides, self.target.strides))
        return same and is_dense(shape, strides)


@dataclass(eq=False)
class External:
    """A primitive that is not a loop: a check, a library routine, or a call back into Python.

    Its outputs are contiguous, and overlap no input.
    """

    primitive: Primitive
    params: dict[str, Any]
    inputs: list[BufferView]
    outputs: list[BufferView]


@dataclass(eq=False)
class Repeat:
    """Run `body` for each value of `counter` below `length`.

    If the trips are `independent`, none reads what another has written.
    """

    counter: Expr
    length: int
    reverse: bool
    body: list[Step]
    independent: bool = False


@dataclass(eq=False)
class While:
    """Run `body` while a boolean scalar holds.

    With `saved`, those contiguous views are pushed on a stack before each trip. Afterwards
    `unwind` runs once for each trip, last first, with that trip's values back in them.
    """

    condition: BufferView
    body: list[Step]
    saved: list[BufferView] = field(default_factory=list)
    unwind: list[Step] = field(default_factory=list)


@dataclass(eq=False)
class Branch:
    """Run one of two lists of steps, as a boolean scalar says."""

    condition: BufferView
    if_true: list[Step]
    if_false: list[Step]


@dataclass(eq=False)
class LoopProgram:
    """Steps over `inputs` and `outputs`. Inputs may be strided; outputs are contiguous."""

    inputs: list[BufferView]
    outputs: list[BufferView]
    steps: list[Step]
    hot: bool = False  # Whether it will be called from a loop.


@dataclass(eq=False)
class Subroutine:
    """Run a program that is shared between several places, on views with its strides."""

    program: LoopProgram
    inputs: list[BufferView]
    outputs: list[BufferView]


Step = LoopKernel | Copy | External | Repeat | While | Branch | Subroutine


def blocks(step: Step) -> list[list[Step]]:
    """The lists of steps directly inside a step."""
    if isinstance(step, Repeat):
        return [step.body]
    if isinstance(step, While):
        return [step.body, step.unwind]
    return [step.if_true, step.if_false] if isinstance(step, Branch) else []


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """Every step, nested ones included, but not those of called programs."""
    for step in steps:
        yield step
        for block in blocks(step):
            yield from walk(block)


def programs(main: LoopProgram) -> list[LoopProgram]:
    """A program and all that it calls, callees first."""
    called = dict.fromkeys(s.program for s in walk(main.steps) if isinstance(s, Subroutine))
    return list(dict.fromkeys([*[p for callee in called for p in programs(callee)], main]))


def writes(step: Step) -> set[Buffer]:
    """The buffers that a step writes, leaving nested steps aside."""
    if isinstance(step, LoopKernel):
        return {store.buffer for store in step.stores}
    if isinstance(step, Copy):
        return {step.target.buffer}
    views = step.outputs if isinstance(step, External | Subroutine) else getattr(step, "saved", ())
    return {view.buffer for view in views}


def own_accesses(step: Step) -> tuple[set[Buffer], set[Buffer]]:
    """The buffers that a step reads, and those that it writes, leaving nested steps aside."""
    if isinstance(step, LoopKernel):
        reads = {x.buffer for x in step.expressions() if x.op == "load"}
    elif isinstance(step, Copy):
        reads = {step.source.buffer}
    elif isinstance(step, External | Subroutine):
        reads = {view.buffer for view in step.inputs}
    else:
        reads = set() if isinstance(step, Repeat) else {step.condition.buffer}
    return reads, writes(step)

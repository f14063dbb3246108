"""Running object code on the CPU. Nothing here needs the passes that made it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from itertools import starmap
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from probkit.compiler.llvm import machine, threads
from probkit.compiler.llvm.linking import Word
from probkit.core.dtypes import DType, Shape, uint8
from probkit.core.memory import format_bytes, out_of_memory
from probkit.core.primitive import Primitive
from probkit.core.stopping import stop_if_abandoned
from probkit.core.tensor import wrap

T = TypeVar("T")
OUT_OF_MEMORY, POLL = -1, -2  # What the host function is called with instead of a step's number.

# Calls borrow an arena and give it back, so that its pages are not faulted in again each time.
_arenas: list[np.ndarray] = []
_LARGEST_KEPT_ARENA = 1 << 29
_NOTHING = np.empty(0, uint8)


class Strided(NamedTuple):
    """How an array lies in memory. Its strides are in bytes."""

    shape: Shape
    dtype: DType
    strides: Shape

    def at(self, pointer: int) -> np.ndarray:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        interface = {"version": 3, "data": (pointer, False), "typestr": self.dtype.str}
        layout = {"shape": self.shape, "strides": self.strides}
        return np.asarray(SimpleNamespace(__array_interface__=interface | layout))


class HostStep(NamedTuple):
    """An operation that native code has Python evaluate."""

    primitive: Primitive
    params: dict[str, Any]
    inputs: list[Strided]
    outputs: list[Strided]


class Executable(NamedTuple):
    """A program's object code and all that running it needs, as data that can be stored."""

    code: machine.ObjectCode
    threaded: bool
    constants: list[tuple[np.ndarray, int]]  # Each as `devices.span` gives it.
    host_steps: list[HostStep]
    outputs: list[tuple[Shape, DType]]
    arena_bytes: int
    largest: tuple[str, Shape, DType]  # What to blame if memory runs out.


class CpuCode:
    """An executable in memory."""

    def __init__(self, executable: Executable) -> None:
        if executable.threaded:
            threads.start_pool()
        code = machine.link(executable.code)
        self._entry, self._bare = code.builtin("entry"), code.addresses["bare"]
        self._constants = executable.constants
        starts = [memory[first:].ctypes.data for memory, first in self._constants]
        self._table = np.array(starts, np.uintp)
        self._host = _Host(executable.host_steps)
        self._outputs, self._largest = executable.outputs, executable.largest
        self._arena_bytes = executable.arena_bytes

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """The outputs for these inputs, which have the strides that the program was made for."""
        arena, outputs = self._memory(self._outputs)
        self._entry((*arrays, *outputs, arena, self._table, self._host))
        if len(arena) <= _LARGEST_KEPT_ARENA:
            _arenas.append(arena)
        return outputs

    def _memory(self, outputs: Any) -> tuple[np.ndarray, list[np.ndarray]]:
        try:
            arena = _arenas.pop()
        except IndexError:
            arena = _NOTHING
        try:
            if len(arena) < self._arena_bytes:
                arena = _NOTHING
                arena = np.empty(self._arena_bytes, uint8)
            return arena, [*starmap(np.empty, outputs)]
        except (MemoryError, ValueError, OverflowError):
            raise out_of_memory(*self._largest) from None


class LinkedCode:
    """Code and its inputs, for `linked_p` to run where that expects these `kinds` of outputs."""

    def __init__(self, code: CpuCode, arrays: Sequence[np.ndarray], kinds: Any) -> None:
        if code._outputs != [*kinds]:
            raise TypeError(f"the linked program gives {code._outputs}, not {kinds}")
        self._code, self._arrays = code, arrays  # The words point into both.
        head = code._bare, Word.ARRAYS + len(arrays), 0, 0, code._table.ctypes.data, id(code._host)
        inputs = [x.ctypes.data for x in arrays]
        self._words = np.array([*head, *inputs, *[0] * len(kinds)], np.uint64)

    def lend(self, borrower: Callable[[np.ndarray], T]) -> T:
        """`borrower` of the address of a table, which lasts for that call."""
        arena, table = self._code._memory([])[0], self._words.copy()
        table[Word.ARENA] = arena.ctypes.data
        result = borrower(np.array(table.ctypes.data, np.uint64))
        if len(arena) <= _LARGEST_KEPT_ARENA:
            _arenas.append(arena)
        return result


class _Host:
    """What native code calls to have a step evaluated."""

    def __init__(self, steps: list[HostStep]) -> None:
        self._steps = steps

    def __call__(self, number: int, table: int) -> None:
        if number == POLL:
            stop_if_abandoned()
            return
        if number == OUT_OF_MEMORY:
            raise MemoryError(
                f"the gradient of a while_loop could not allocate {format_bytes(table)} to keep "
                "the carries of its trips; check that the loop ends, or carry less"
            )
        step = self._steps[number]
        views = step.inputs + step.outputs
        pointers = (ctypes.c_size_t * len(views)).from_address(table)
        # Inputs are copied, since a traceback could keep them after their memory has gone.
        inputs = [wrap(view.at(p).copy()) for p, view in zip(pointers, step.inputs)]
        results = step.primitive.run(inputs, step.params)
        for i, result in enumerate(results if step.primitive.multiple else [results], len(inputs)):
            views[i].at(pointers[i])[...] = result._data

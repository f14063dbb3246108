"""What one native call carries with it: its memory, its way back into Python, and its stacks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from probkit.compiler.llvm.builder import Function, IRModule
from probkit.compiler.llvm.runtime import OUT_OF_MEMORY, POLL
from probkit.compiler.llvm.symbols import c_function
from probkit.compiler.loops.ir import BufferView

ARENA, CONSTANTS, HOST, BUDGET, STACKS = range(5)  # The words at `%context`.


def poll(f: Function) -> None:
    """Look for Ctrl-C. Any call of Python runs its signal handlers, if this is the main thread."""
    call_host(f, f"i64 {POLL}", "ptr null")


def call_host(f: Function, step: str, table: str) -> None:
    """Take the GIL, call the host function, and jump to `failed` if it raised."""
    if not any("@host(" in function.header for function in f.module.functions):
        _define_host(f.module)
    f.leave_unless(f.emit(f"call i1 @host(ptr %context, {step}, {table})"), "failed")


def _define_host(module: IRModule) -> None:
    """It says if nothing raised."""
    python = c_function
    f = module.function("host", "i1", "ptr %context, i64 %step, ptr %table")
    state = f.call(python("PyGILState_Ensure"), "i32")
    host = f.emit(f"load ptr, ptr {f.offset('%context', 'i64', HOST)}")
    step = f.call(python("PyLong_FromLongLong"), "ptr", "i64 %step")
    table = f.call(python("PyLong_FromVoidPtr"), "ptr", "ptr %table")
    args = f.slot("[2 x ptr]")
    f.do(f"store ptr {step}, ptr {args}")
    f.do(f"store ptr {table}, ptr {f.offset(args, 'ptr', 1)}")
    result = f.call(
        python("PyObject_Vectorcall"), "ptr", f"ptr {host}", f"ptr {args}", "i64 2", "ptr null"
    )
    for reference in (step, table, result):
        f.call(python("Py_DecRef"), "void", f"ptr {reference}")
    fine = f.emit(f"icmp ne ptr {result}, null")
    f.call(python("PyGILState_Release"), "void", f"i32 {state}")
    f.do(f"ret i1 {fine}")


class Stack:
    """Room for each trip's values, which doubles when full. The entry point frees it."""

    def __init__(
        self,
        f: Function,
        number: int,
        views: Sequence[BufferView],
        address: Callable[[BufferView], str],
    ) -> None:
        self.f, self.views, self.address = f, views, address
        self.size = sum(view.size * view.dtype.itemsize for view in views)
        self.memory = f.offset("%context", "i64", STACKS + number)
        self.used, self.room = f.slot("i64"), f.slot("i64")
        f.do(f"store i64 0, ptr {self.used}")
        f.do(f"store i64 0, ptr {self.room}")

    def push(self) -> None:
        f = self.f
        used = f.emit(f"load i64, ptr {self.used}")
        needed = f.emit(f"add i64 {used}, {self.size}")
        with f.when(
            f.emit(f"icmp ugt i64 {needed}, {f.emit(f'load i64, ptr {self.room}')}"), rarely=True
        ):
            room, old = f.emit(f"shl i64 {needed}, 1"), f.emit(f"load ptr, ptr {self.memory}")
            new = f.call(c_function("PyMem_RawRealloc"), "ptr", f"ptr {old}", f"i64 {room}")
            with f.when(f.emit(f"icmp eq ptr {new}, null")):
                call_host(
                    f,
                    f"i64 {OUT_OF_MEMORY}",
                    f"ptr {f.emit(f'inttoptr i64 {room} to ptr')}",
                )
            f.do(f"store ptr {new}, ptr {self.memory}")
            f.do(f"store i64 {room}, ptr {self.room}")
        f.do(f"store i64 {needed}, ptr {self.used}")
        self._transfer(used, saving=True)

    def pop(self, if_empty: str) -> None:
        f = self.f
        top = f.emit(f"sub i64 {f.emit(f'load i64, ptr {self.used}')}, {self.size}")
        f.leave_unless(f.emit(f"icmp sge i64 {top}, 0"), if_empty)
        f.do(f"store i64 {top}, ptr {self.used}")
        self._transfer(top, saving=False)

    def _transfer(self, offset: str, saving: bool) -> None:
        f = self.f
        place = f.offset(f.emit(f"load ptr, ptr {self.memory}"), "i8", offset)
        for view in self.views:
            size, pair = view.size * view.dtype.itemsize, (place, self.address(view))
            f.move(*(pair if saving else pair[::-1]), size)
            place = f.offset(place, "i8", size)

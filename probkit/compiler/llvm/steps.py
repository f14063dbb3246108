"""Rendering a program: its control flow, its memory, and its calls to libraries and to Python.

The entry point is a built-in function of one Python tuple: the input and output arrays, then the
arena, the table of constants and the function that runs external steps. It gives the tuple back.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, groupby

from probkit.compiler.llvm.builder import IRModule, IRValue, SharedFunction
from probkit.compiler.llvm.context import ARENA, BUDGET, CONSTANTS, STACKS, Stack, call_host, poll
from probkit.compiler.llvm.kernels import KernelWriter, address
from probkit.compiler.llvm.linking import Word, linked_p
from probkit.compiler.llvm.symbols import c_function
from probkit.compiler.loops import ir
from probkit.compiler.loops.ir import (
    Buffer,
    BufferView,
    Expr,
    External,
    LoopKernel,
    LoopProgram,
    Step,
)
from probkit.compiler.loops.nests import copy_kernel, work
from probkit.compiler.loops.planning import ALIGNMENT, changes_state, lifetimes, pack
from probkit.core.dtypes import DType, Shape, bool_, int64
from probkit.core.ops.checks import check_p
from probkit.core.primitive import Primitive

# `routines[primitive](writer, step)` renders an external step natively, or returns False to leave
# it to the primitive's `evaluate`.
Routines = dict[Primitive, Callable[["Writer", External], bool]]

_ON_STACK = 64  # Bytes. LLVM keeps buffers this small in registers.
# Steps. Allocating registers takes cubic time if hundreds of values live across as many branches.
_LONGEST_IN_REGISTERS = 200
_LONGEST_FUNCTION = 200  # Steps. LLVM's time over one function grows faster than its length.
# Operations outside loops. Beyond so many, they count towards a function's length, at this rate.
_MOST_SCALARS, _SCALARS_A_STEP = 3000, 2
_WORK_BETWEEN_POLLS = 100_000_000  # Operations between looks for Ctrl-C: some tens of milliseconds.
_UNKNOWN_REPEATS = 8  # How often the body of a while loop, or a shared function, is taken to run.
_SHORT_BODY = 2000  # Operations.
_WORK_WITH_GIL = 20_000  # A call shorter than this is over before another thread could start.


class LlvmSource:
    """A program's IR, and what running it needs."""

    def __init__(self, main: LoopProgram, routines: Callable[[], Routines]) -> None:
        self.main, self.module, self.routines = main, IRModule(), routines
        self.constants: dict[Buffer, int] = {}
        self.externals: list[External] = []
        self.stacks = 0
        self.threaded = False
        self.names = {p: f"program{i}" for i, p in enumerate(ir.programs(main))}
        self.offsets, self.planned = pack(self.names, lambda buffer: buffer.nbytes > _ON_STACK)
        self.scratch = 0
        for program in self.names:
            Writer(self, program).write()
        self.arena_bytes = self.planned + self.scratch + ALIGNMENT
        self._bare(main)
        self._entry(main)

    def _entry(self, main: LoopProgram) -> None:
        f = self.module.function("entry", "ptr", "ptr %self, ptr %arguments", public=True)
        count = len(main.inputs) + len(main.outputs)
        first = f.offset("%arguments", "i8", tuple.__basicsize__)
        *arrays, host = [f.word(first, i, "ptr") for i in range(count + 3)]
        # An array's data pointer comes straight after the object header, in NumPy's stable ABI.
        *data, arena, constants = [f.word(x, object.__basicsize__ // 8, "ptr") for x in arrays]
        head = [("i64", "0")] * Word.BUDGET + [("i64", str(_WORK_BETWEEN_POLLS))]
        table = f.table(head + [("ptr", x) for x in (arena, constants, host, *data)])
        brief = total_work(main.steps) < _WORK_WITH_GIL
        state = "" if brief else f.call(c_function("PyEval_SaveThread"), "ptr")
        succeeded = f.emit(f"call zeroext i1 @bare(ptr {table})")
        if state:
            f.call(c_function("PyEval_RestoreThread"), "void", f"ptr {state}")
        result = f.emit(f"select i1 {succeeded}, ptr %arguments, ptr null")
        f.call(c_function("Py_IncRef"), "void", f"ptr {result}")
        f.do(f"ret ptr {result}")

    def _bare(self, main: LoopProgram) -> None:
        """The call itself, which needs no GIL. See `linking.py`."""
        f = self.module.function("bare", "zeroext i1", "ptr %table", public=True)
        word = partial(f.word, "%table")
        arena = f.integer("and", f.integer("add", word(Word.ARENA), ALIGNMENT - 1), -ALIGNMENT)
        words = [arena, *map(word, (Word.CONSTANTS, Word.HOST, Word.BUDGET)), *["0"] * self.stacks]
        context = f.table([("i64", x) for x in words])
        if self.threaded:
            f.call("pool.count", "void", "i64 1")
        data = [word(Word.ARRAYS + i, "ptr") for i in range(len(main.inputs + main.outputs))]
        pointers = ", ".join(f"ptr {p}" for p in [context, *data])
        succeeded = f.emit(f"call i1 @{self.names[main]}({pointers})")
        if self.threaded:
            f.call("pool.count", "void", "i64 -1")
        for i in range(self.stacks):
            f.call(c_function("PyMem_RawFree"), "void", f"ptr {f.word(context, STACKS + i, 'ptr')}")
        left = f.integer("sub", f.word(context, BUDGET), _known_work(main.steps))
        f.set_word("%table", Word.BUDGET, left)
        f.do(f"ret i1 {succeeded}")


def _known_work(steps: Sequence[Step]) -> int:
    """What to count off for some steps. Their while loops count for themselves."""
    known = [work for work in map(_step_work, steps) if work < float("inf")]
    return 10 + int(sum(min(work, _WORK_BETWEEN_POLLS) for work in known))


def total_work(steps: Sequence[Step]) -> float:
    """Roughly how many operations some steps take; infinite if a while loop is among them."""
    return sum(map(_step_work, steps))


def _parts(steps: Sequence[Step]) -> list[Sequence[Step]]:
    """Runs of steps that each make a function."""
    scalars = [
        len(s.expressions()) if isinstance(s, LoopKernel) and not s.loops else 0 for s in steps
    ]
    if sum(scalars) <= _MOST_SCALARS:
        return [steps[i : i + _LONGEST_FUNCTION] for i in range(0, len(steps), _LONGEST_FUNCTION)]
    ends = accumulate(1 + count // _SCALARS_A_STEP for count in scalars)
    runs = groupby(zip(steps, ends), lambda pair: pair[1] // _LONGEST_FUNCTION)
    return [[step for step, _ in run] for _, run in runs]


def _step_work(step: Step) -> float:
    if isinstance(step, LoopKernel):
        return work(step)
    if isinstance(step, External):
        return 1 + sum(view.size**1.5 for view in step.inputs + step.outputs)
    if isinstance(step, ir.Subroutine):
        return total_work(step.program.steps)
    if isinstance(step, ir.While):
        return float("inf")
    inside = sum(map(total_work, ir.blocks(step)))
    return (1 + inside) * getattr(step, "length", 1)


class Writer:
    """Writes one program as a function that returns whether it succeeded."""

    def __init__(self, rendering: LlvmSource, program: LoopProgram) -> None:
        self.rendering, self.program = rendering, program
        self.counters: dict[Expr, IRValue] = {}
        self._scratch = 0
        self._lives = lifetimes(program.steps)
        self._repeats = 1 if program is rendering.main and not program.hot else _UNKNOWN_REPEATS
        self._interruptible, self._unpolled = program is rendering.main, 0.0

    def _context_word(self, index: int) -> str:
        word = self.f.offset("%context", "i64", index, first=True)
        return self.f.emit(f"load ptr, ptr {word}", first=True)

    def write(self) -> None:
        given = [view.buffer for view in self.program.inputs + self.program.outputs]
        self._function(self.rendering.names[self.program], given, self.program.steps)

    def _function(self, name: str, given: Sequence[Buffer], steps: Sequence[Step]) -> None:
        self.pointers = {buffer: f"%p{i}" for i, buffer in enumerate(given)}
        parameters = ", ".join(f"ptr {p}" for p in ["%context", *self.pointers.values()])
        self.f = self.rendering.module.function(name, "i1", parameters)
        self.arena = self._context_word(ARENA)
        self.constants = self._context_word(CONSTANTS)
        if len(parts := _parts(steps)) > 1:
            self._in_parts(name, parts)
        else:
            self._polled(steps)
        self.f.do("ret i1 true")
        self.f.start("failed")
        self.f.do("ret i1 false")

    def _polled(self, steps: Sequence[Step]) -> None:
        """Ctrl-C is looked for between long steps too, until the first that changes a variable."""
        for step in steps:
            if self._interruptible and self._unpolled > _WORK_BETWEEN_POLLS:
                poll(self.f)
                self._unpolled = 0
            self.steps([step])
            self._unpolled += _step_work(step)
            self._interruptible = self._interruptible and not changes_state(step)

    def _in_parts(self, name: str, parts: Sequence[Sequence[Step]]) -> None:
        """Call a function for each run of steps, with the arguments and scalars that it shares."""
        used = [lifetimes(part) for part in parts]
        users = Counter(buffer for buffers in used for buffer in buffers)
        shared = {b for b in users if users[b] > 1 and b.kind != "constant"}
        shared = {*self.pointers, *shared.difference(self.rendering.offsets)}
        for i, (part, buffers) in enumerate(zip(parts, used)):
            given = [buffer for buffer in buffers if buffer in shared]
            self._call(f"{name}.{i}", map(self.pointer, given))
            caller = self.f, self.pointers, self.arena, self.constants
            self._function(f"{name}.{i}", given, part)
            self.f, self.pointers, self.arena, self.constants = caller

    def _call(self, name: str, pointers: Iterable[str]) -> None:
        arguments = ", ".join(f"ptr {p}" for p in ["%context", *pointers])
        self.f.leave_unless(self.f.emit(f"call i1 @{name}({arguments})"), "failed")

    def pointer(self, buffer: Buffer) -> str:
        """Where a buffer starts."""
        if buffer not in self.pointers:
            f, rendering = self.f, self.rendering
            if buffer.kind == "constant":
                index = rendering.constants.setdefault(buffer, len(rendering.constants))
                found = f.emit(
                    f"load ptr, ptr {f.offset(self.constants, 'ptr', index, first=True)}",
                    first=True,
                )
            elif buffer in rendering.offsets:
                found = f.offset(self.arena, "i8", rendering.offsets[buffer], first=True)
            else:
                found = f.slot(f"[{buffer.nbytes} x i8], align 16")
                born, dies = self._lives.get(buffer, (0, 0))
                if dies - born > _LONGEST_IN_REGISTERS:
                    # Giving its address away keeps it in memory.
                    f.preamble.append(f"store volatile ptr {found}, ptr {f.slot('ptr')}")
            self.pointers[buffer] = found
        return self.pointers[buffer]

    def address(self, view: BufferView) -> str:
        """Where a view's first element is."""
        return address(self.f, self.pointer(view.buffer), view.buffer, view.start, self.counters)

    def scratch(self, shape: Shape, dtype: DType) -> BufferView:
        """Contiguous memory that lasts for the present external step."""
        view, rendering = BufferView.new(shape, dtype), self.rendering
        rendering.offsets[view.buffer] = rendering.planned + self._scratch
        self._scratch += -(-view.buffer.nbytes // ALIGNMENT) * ALIGNMENT
        rendering.scratch = max(rendering.scratch, self._scratch)
        return view

    def copy(self, source: BufferView, target: BufferView, combine: ir.Combine = "set") -> None:
        """Copy between views of one shape, whatever their strides."""
        if source.size:
            self._kernel(copy_kernel(source, target, combine))

    def for_each(self, views: Sequence[BufferView], axes: int, body: Callable[..., None]) -> None:
        """Call `body` to write the work for one entry of the views' first `axes` axes."""
        if not axes:
            body(*views)
            return
        variable = ir.counter()
        with self.f.loop(0, views[0].shape[0]) as i:
            self.counters[variable] = IRValue(i, int64)
            self.for_each([view.row(ir.Index.of(variable)) for view in views], axes - 1, body)
        del self.counters[variable]

    def steps(self, steps: Sequence[Step]) -> None:
        f = self.f
        for step in steps:
            if isinstance(step, LoopKernel):
                self._kernel(step)
            elif isinstance(step, External):
                self._external(step)
            elif isinstance(step, ir.Repeat):
                self._repeat(step)
            elif isinstance(step, ir.While):
                self._while(step)
            elif isinstance(step, ir.Branch):
                with f.branches(self._flag(step.condition)) as otherwise:
                    self.steps(step.if_true)
                    otherwise()
                    self.steps(step.if_false)
            elif isinstance(step, ir.Subroutine):
                pointers = map(self.address, step.inputs + step.outputs)
                self._call(self.rendering.names[step.program], pointers)

    def _flag(self, view: BufferView) -> str:
        return self.f.load(self.address(view), bool_).text

    def _kernel(self, kernel: LoopKernel) -> None:
        f = self.f
        if self._moves_bytes(kernel):
            return
        if kernel.chunk is None:
            KernelWriter(f, kernel, self.pointer, self.counters, self._repeats).write()
            return
        # Threads run the kernel as a function of its own, which finds what it needs in a table.
        name = f"chunk{len(f.module.functions)}"
        job = f.module.function(name, "void", "ptr %table, i64 %chunk")
        buffers = sorted(set().union(*ir.own_accesses(kernel)), key=lambda b: b.serial)
        given = [("ptr", self.pointer(b)) for b in buffers]
        given += [("i64", value.text) for value in self.counters.values()]
        table = self.f.table(given)
        found = [job.word("%table", i, kind) for i, (kind, _) in enumerate(given)]
        counters = {
            v: IRValue(text, int64) for v, text in zip(self.counters, found[len(buffers) :])
        }
        counters[kernel.chunk] = IRValue("%chunk", int64)
        KernelWriter(job, kernel, dict(zip(buffers, found)).__getitem__, counters).write()
        job.do("ret void")
        f.call("pool.run", "void", f"ptr @{name}", f"ptr {table}", f"i64 {kernel.chunks}")
        self.rendering.threaded = True

    def _moves_bytes(self, kernel: LoopKernel) -> bool:
        """Render a plain copy, or a fill with zeros, with no loop: loops are slow to compile."""
        if len(kernel.loops) != 1 or len(kernel.stores) != 1 or kernel.chunk or kernel.turn:
            return False
        ((trip, length),), (store,) = kernel.loops, kernel.stores
        value, first = store.value, self.counters | {trip: IRValue("0", int64)}
        runs = lambda x: x.index.stride(trip) == 1 and {*dict(x.index.terms)} <= first.keys()
        start = lambda x: address(self.f, self.pointer(x.buffer), x.buffer, x.index, first)
        if store.combine != "set" or not runs(store):
            return False
        size = length * value.dtype.itemsize
        if value.op == "constant" and not any(value.value.tobytes()):
            self.f.clear(start(store), size)
        elif value.op == "load" and runs(value) and value.buffer is not store.buffer:
            self.f.move(start(store), start(value), size)
        else:
            return False
        return True

    def in_chunks(
        self, routine: SharedFunction, words: Sequence[tuple[str, str]], chunks: int
    ) -> None:
        """Call `routine` with a table of `words`, and each chunk's number, on the threads."""
        f, table, name = self.f, self.f.table(words), self.f.module.use(routine)
        if chunks == 1:
            f.call(name, "void", f"ptr {table}", "i64 0")
            return
        f.module.declarations[name] = f"declare void @{name}(ptr, i64) nounwind"
        f.call("pool.run", "void", f"ptr @{name}", f"ptr {table}", f"i64 {chunks}")
        self.rendering.threaded = True

    def clear(self, view: BufferView) -> None:
        """Fill a contiguous view with zeros."""
        self.f.clear(self.address(view), view.size * view.dtype.itemsize)

    def _external(self, step: External) -> None:
        self._scratch = 0
        if step.primitive is check_p:
            with self.f.when(
                self.f.emit(f"xor i1 {self._flag(step.inputs[0])}, true"), rarely=True
            ):
                # Copies, so that the values themselves can stay in registers.
                inputs = [self.scratch(view.shape, view.dtype) for view in step.inputs]
                for source, target in zip(step.inputs, inputs):
                    self.copy(source, target)
                self.evaluate(External(step.primitive, step.params, inputs, []))
            return
        if step.primitive is linked_p:
            return self._linked(step)
        routine = self.rendering.routines().get(step.primitive)
        if routine is None or not routine(self, step):
            self.evaluate(step)

    def _linked(self, step: External) -> None:
        f, (handle, x) = self.f, step.inputs
        if not x.is_contiguous:
            self.copy(x, x := self.scratch(x.shape, x.dtype))
        table = f.word(self.address(handle), 0, "ptr")
        f.set_word(table, Word.ARRAYS, self.address(x), "ptr")
        outputs = f.offset(table, "i64", f.word(table, Word.FIRST_OUTPUT))
        for i, view in enumerate(step.outputs):
            f.set_word(outputs, i, self.address(view), "ptr")
        f.set_word(table, Word.BUDGET, f.word("%context", BUDGET))
        function = f.word(table, Word.FUNCTION, "ptr")
        f.leave_unless(f.emit(f"call zeroext i1 {function}(ptr {table})"), "failed")
        f.set_word("%context", BUDGET, f.word(table, Word.BUDGET))

    def evaluate(self, step: External) -> None:
        """Have Python run a step, with the primitive's `evaluate`."""
        table = self.f.table([("ptr", self.address(view)) for view in step.inputs + step.outputs])
        self.rendering.externals.append(step)
        call_host(self.f, f"i64 {len(self.rendering.externals) - 1}", f"ptr {table}")

    def _poll(self, body: Sequence[Step]) -> None:
        """Count off one trip's work, and now and then let Python see Ctrl-C."""
        f = self.f
        left = f.integer("sub", f.word("%context", BUDGET), _known_work(body))
        f.set_word("%context", BUDGET, left)
        with f.when(f.emit(f"icmp slt i64 {left}, 0"), rarely=True):
            f.set_word("%context", BUDGET, _WORK_BETWEEN_POLLS)
            poll(f)

    def _repeated(self, body: Sequence[Step], times: int) -> None:
        outside, self._repeats = self._repeats, max(self._repeats, times)
        self.steps(body)
        self._repeats = outside

    def _repeat(self, step: ir.Repeat) -> None:
        with self.f.loop(0, step.length) as i:
            i = self.f.emit(f"sub i64 {step.length - 1}, {i}") if step.reverse else i
            self.counters[step.counter] = IRValue(i, int64)
            if any(isinstance(inner, LoopKernel) and inner.turn for inner in step.body):
                poll(self.f)
            elif _step_work(step) > _WORK_BETWEEN_POLLS:
                self._poll(step.body)
            # All of a short body is treated as hot. In a long one, more code would cost more.
            short = total_work(step.body) < _SHORT_BODY
            self._repeated(step.body, step.length * _UNKNOWN_REPEATS if short else _UNKNOWN_REPEATS)
        del self.counters[step.counter]

    def _while(self, step: ir.While) -> None:
        f = self.f
        stack = None
        if step.saved:
            stack = Stack(f, self.rendering.stacks, step.saved, self.address)
            self.rendering.stacks += 1
        with f.forever() as done:
            f.leave_unless(self._flag(step.condition), done)
            self._poll(step.body)
            if stack:
                stack.push()
            self._repeated(step.body, _UNKNOWN_REPEATS)
        if stack:
            with f.forever() as done:
                stack.pop(done)
                self._poll(step.unwind)
                self._repeated(step.unwind, _UNKNOWN_REPEATS)

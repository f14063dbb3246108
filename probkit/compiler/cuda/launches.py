"""Rendering phases as `__global__` functions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from probkit.compiler.cuda.operations import ATOMICS, PRELUDE, DeviceFunctions, instruction, literal
from probkit.compiler.cuda.phases import (
    BLOCK,
    MOST_BLOCKS,
    WARP,
    GuardedStore,
    Loops,
    Phase,
    Spread,
    fits_a_block,
    is_scattered,
)
from probkit.compiler.cuda.products import TILE, Product
from probkit.compiler.loops import ir
from probkit.compiler.loops.ir import (
    Buffer,
    BufferView,
    Expr,
    Index,
    LoopProgram,
    Step,
    Store,
    neutral,
)
from probkit.compiler.loops.planning import pack
from probkit.core import ops
from probkit.core.gpu import WITHOUT_ZEROS
from probkit.core.ops.checks import check_p

_MOST_ARGUMENTS = 400  # A launch's arguments may take 4 KiB.
# A block has 48 KiB of shared memory. These take up to 16 KiB each. A launch with no bins may
# have a product's panels, of 18 KiB, and temporaries.
_MOST_EXCHANGED = 256
_MOST_BIN_BYTES = 1 << 14
_MOST_NEAR_BYTES, _LARGEST_NEAR = 14 << 10, 1 << 10  # Of all those temporaries, and of one.
_MOST_PRIVATE_BYTES = 1 << 30  # For all blocks' own temporaries: a share that any GPU can spare.
_COMBINERS = {"add": ops.add, "max": ops.maximum, "min": ops.minimum}
Names = dict[Buffer | Expr, str]


@dataclass(eq=False)
class Launch:
    """One function. It takes the arena, the addresses of `buffers`, `counters`, and `unsettled`.

    Its `steps` are one phase, one `Spread`, or any number of steps that one block can do.

    A block stops at a check that fails. Its row of the status then holds that check's place among
    the source's `checks`, counted from 1, and the values of the counters listed with it. Otherwise
    it holds 0. `unsettled` says that the host has yet to read the status of an earlier launch of
    one block. If that has failed, this one does nothing.
    """

    name: str
    blocks: int
    counters: list[Expr]
    steps: list[Step] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    checks: bool = False

    @property
    def by_table(self) -> bool:
        """Whether the addresses are too many to be arguments, and come in an array."""
        return len(self.buffers) > _MOST_ARGUMENTS


class CudaSource:
    """A planned program's source. `launches` has each step that runs inside a kernel.

    The arena holds the shared temporaries, then each block's private ones, then the status.
    `spacing` has the bytes from one block's copy of a private temporary to the next block's.
    """

    def __init__(self, main: LoopProgram) -> None:
        steps = [step for program in ir.programs(main) for step in program.steps]
        self._uses, self.checks = _uses(steps), dict(_checks(steps, []))
        self.status_width = 1 + max(map(len, self.checks.values()), default=0)
        self._private = {x: self._only_in(x.body) for x in ir.walk(steps) if isinstance(x, Spread)}
        private = set().union(*self._private.values())
        self.offsets, self._shared_bytes = pack(ir.programs(main), lambda b: b not in private)
        self.spacing: dict[Buffer, int] = {}
        self.status_offset = self._shared_bytes
        self.launches: dict[Step, Launch] = {}
        self.kernels: list[Launch] = []
        for program in ir.programs(main):
            self._group(program.steps, [])
        statuses = [8 * x.blocks * self.status_width for x in self.kernels if x.checks]
        self.arena_bytes = self.status_offset + max(statuses, default=0)
        self.functions = DeviceFunctions()
        kernels = [self._function(launch) for launch in self.kernels]
        atomics = [ATOMICS] if any("atomic_" in text for text in kernels) else []
        tiles = [WITHOUT_ZEROS, TILE] if any("PANELS;" in text for text in kernels) else []
        self.source = "\n".join([PRELUDE, *atomics, *tiles, *self.functions.texts, *kernels, ""])

    def _group(self, steps: Sequence[Step], counters: list[Expr]) -> None:
        launch = None
        for step in steps:
            on_grid = isinstance(step, Phase | Product | Spread)
            if not on_grid and not fits_a_block(step, _has_one_block):
                launch = None
                inside = [*counters, step.counter] if isinstance(step, ir.Repeat) else counters
                for block in ir.blocks(step):
                    self._group(block, inside)
                continue
            blocks = step.blocks if isinstance(step, Phase | Product) else 1
            if isinstance(step, Spread):
                launch, blocks = None, self._make_room(step)
            if not (launch and launch.blocks == blocks == 1):
                launch = Launch(f"kernel{len(self.kernels)}", blocks, counters)
                self.kernels.append(launch)
            self.launches[step] = launch
            launch.steps.append(step)
            launch.checks |= bool(_checks([step], []))
            used = [b for b in _buffers([step]) if b not in self.offsets]
            launch.buffers = list(dict.fromkeys(launch.buffers + used))
            if isinstance(step, Spread):
                launch = None

    def _only_in(self, steps: Sequence[Step]) -> set[Buffer]:
        """The temporaries that nothing outside these steps touches."""
        return {b for b, n in _uses(steps).items() if b.kind == "temporary" and n == self._uses[b]}

    def _near(self, launch: Launch) -> dict[Buffer, int]:
        """The offsets of the temporaries that live in shared memory, which is quicker to read back.

        Those of checks do not, since the host reads them after a failure.
        """
        if launch.blocks > 1 and not isinstance(launch.steps[0], Spread):
            return {}
        own = self._only_in(launch.steps) - {x.buffer for step in self.checks for x in step.inputs}
        wanted = lambda buffer: buffer in own and 0 < buffer.nbytes <= _LARGEST_NEAR
        offsets = pack([LoopProgram([], [], launch.steps)], wanted)[0]
        return {b: at for b, at in offsets.items() if at + b.nbytes <= _MOST_NEAR_BYTES}

    def _make_room(self, step: Spread) -> int:
        """Give each block its own temporaries, and say how many blocks there is room for."""
        offsets, size = pack([LoopProgram([], [], step.body)], self._private[step].__contains__)
        blocks = min(step.length, MOST_BLOCKS, max(_MOST_PRIVATE_BYTES // max(size, 1), 1))
        self.offsets |= {buffer: self._shared_bytes + at for buffer, at in offsets.items()}
        self.spacing |= dict.fromkeys(offsets, size)
        self.status_offset = max(self.status_offset, self._shared_bytes + blocks * size)
        return blocks

    def _function(self, launch: Launch) -> str:
        names: Names = {b: f"p{i}" for i, b in enumerate(launch.buffers)}
        names.update((variable, f"t{i}") for i, variable in enumerate(launch.counters))
        parameters = [f"{b.dtype}* {names[b]}" for b in launch.buffers]
        addresses = {}
        if launch.by_table:
            parameters = ["uint64* table"]
            addresses = {b: f"table[{i}]" for i, b in enumerate(launch.buffers)}
        numbers = [*[names[variable] for variable in launch.counters], "unsettled"]
        parameters = ["char* arena", *parameters, *[f"int64 {name}" for name in numbers]]
        near = self._near(launch)
        for buffer in _buffers(launch.steps):
            if buffer not in names:
                names[buffer] = f"p{len(names)}"
                own = f" + blockIdx.x * {self.spacing[buffer]}ll" if buffer in self.spacing else ""
                addresses[buffer] = f"(arena + {self.offsets[buffer]}ll{own})"
        addresses |= {buffer: f"(near + {at})" for buffer, at in near.items()}
        ends = [at + buffer.nbytes for buffer, at in near.items()]
        lines = [f"__shared__ __align__(16) char near[{max(ends)}];"] if near else []
        lines += [f"{b.dtype}* {names[b]} = ({b.dtype}*){at};" for b, at in addresses.items()]
        sums = [
            len(x.stores) for x in ir.walk(launch.steps) if isinstance(x, Phase) and x.team == BLOCK
        ]
        if sums:
            most = min(max(sums), _MOST_EXCHANGED)
            lines.append(f"__shared__ uint64 exchange[{most}][{BLOCK // WARP}];")
        if any(isinstance(step, Product) for step in ir.walk(launch.steps)):
            lines.append("PANELS;")
        if self.checks:
            lines.append(f"int64* status = (int64*)(arena + {self.status_offset}ll);")
            lines.append("if (unsettled && *status) return;")
        if launch.checks:
            lines.append(f"status += blockIdx.x * {self.status_width};")
            lines.append("if (!unsettled && threadIdx.x == 0) *status = 0;")
        lines += self._steps(launch.steps, names)
        head = f'extern "C" __global__ void __launch_bounds__({BLOCK}) {launch.name}'
        return "\n".join(_braces(f"{head}({', '.join(parameters)})", lines))

    def _steps(self, steps: Sequence[Step], names: Names) -> list[str]:
        """Every thread of the block passes through every step, so all reach each barrier."""
        lines = []
        for i, step in enumerate(steps):
            lines += ["__syncthreads();"] * (i > 0) + self._step(step, names)
        return lines

    def _step(self, step: Step, names: Names) -> list[str]:
        if isinstance(step, Phase):
            return _PhaseWriter(step, dict(names), self.functions).lines()
        if isinstance(step, Product):
            return _tiles(step, dict(names))
        if isinstance(step, ir.Repeat):
            t = f"t{len(names)}"
            body = self._steps(step.body, names | {step.counter: t})
            return _braces(f"for (int64 {_trips(step, t)})", [*body, "__syncthreads();"])
        if isinstance(step, ir.While):
            body = self._steps(step.body, names)
            return _braces(f"while ({_holds(step.condition, names)})", [*body, "__syncthreads();"])
        if isinstance(step, ir.Branch):
            yes, no = (self._steps(block, names) for block in ir.blocks(step))
            return _braces(f"if ({_holds(step.condition, names)})", yes) + _braces("else", no)
        assert isinstance(step, ir.External)
        words = [[*self.checks].index(step) + 1, *[names[counter] for counter in self.checks[step]]]
        report = _braces(
            "if (threadIdx.x == 0)", [f"status[{i}] = {x};" for i, x in enumerate(words)]
        )
        return _braces(f"if (!{_holds(step.inputs[0], names)})", [*report, "return;"])


def _has_one_block(kernel: ir.LoopKernel | Product) -> bool:
    return isinstance(kernel, Phase | Product) and kernel.blocks == 1


def _tiles(product: Product, names: Names) -> list[str]:
    loops, corners = product.corners()
    lines, views = _unravel("item", loops, names), product.inputs + product.outputs
    pointers = [f"{names[x.buffer]} + {_index(at, names)}" for x, at in zip(views, corners)]
    lines.append(product.call(pointers, *[names[variable] for variable, _ in loops[-2:]]))
    first, stride = ("0", "1") if product.confined else ("blockIdx.x", "gridDim.x")
    count = math.prod(product.grid)
    return _braces(f"for (int64 item = {first}; item < {count}; item += {stride})", lines)


def _unravel(flat: str, nest: Loops, names: Names) -> list[str]:
    """Name the loops' variables, and give the lines that find them from their flat index."""
    lines = []
    strides = ir.contiguous_strides(tuple(length for _, length in nest))
    for i, ((variable, length), stride) in enumerate(zip(nest, strides)):
        names[variable] = f"{flat}{i}"
        value = flat + f" / {stride}ll" * (stride > 1) + f" % {length}ll" * (i > 0)
        lines.append(f"int64 {flat}{i} = {value};")
    return lines


def _uses(steps: Sequence[Step]) -> Counter[Buffer]:
    return Counter(b for step in ir.walk(steps) for part in ir.own_accesses(step) for b in part)


def _checks(steps: Sequence[Step], counters: list[Expr]) -> list[tuple[ir.External, list[Expr]]]:
    """The checks among the steps, each with the counters of the loops around it."""
    found = []
    for step in steps:
        if isinstance(step, ir.External) and step.primitive is check_p:
            found.append((step, counters))
        inside = [*counters, step.counter] if isinstance(step, ir.Repeat) else counters
        for block in ir.blocks(step):
            found += _checks(block, inside)
    return found


def _trips(step: ir.Repeat, t: str) -> str:
    first, stride = ("(int64)blockIdx.x", "gridDim.x") if isinstance(step, Spread) else ("0", "1")
    if step.reverse:
        return f"{t} = {step.length - 1}ll - {first}; {t} >= 0; {t} -= {stride}"
    return f"{t} = {first}; {t} < {step.length}ll; {t} += {stride}"


def _holds(condition: BufferView, names: Names) -> str:
    return f"agreed({names[condition.buffer]}[{_index(condition.start, names)}])"


def _index(index: Index, names: Names) -> str:
    terms = [names[t] + f" * {stride}ll" * (stride != 1) for t, stride in index.terms]
    return " + ".join(terms + [f"{index.offset}ll"] * bool(index.offset or not terms))


def _buffers(steps: Sequence[Step]) -> list[Buffer]:
    return sorted(_uses(steps), key=lambda buffer: buffer.serial)


def _braces(opening: str, lines: Sequence[str]) -> list[str]:
    return [f"{opening} {{".lstrip(), *[f"  {line}" for line in lines], "}"]


class _PhaseWriter:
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
        item += _braces(
            f"for (int64 term = {start}; term < {terms}ll; term += {team * phase.chunks})", term
        )
        stores = list(self.sums)
        for i in range(0, len(stores), _MOST_EXCHANGED):
            some = stores[i : i + _MOST_EXCHANGED]
            item += self._across_team(some) if team > 1 else map(self._write_sum, some)
        block, blocks = ("0", "1") if phase.confined else ("blockIdx.x", "gridDim.x")
        start = f"(int64){block} * {BLOCK // team} + threadIdx.x / {team}"
        stride = f"(int64){blocks} * {BLOCK // team}"
        # A thread with no item must not read what another is already overwriting.
        loop = _braces(
            f"for (int64 item = {start}; item < {phase.items}ll; item += {stride})", item
        )
        return _braces(
            f"if ({start} < {phase.items}ll)", [*filter(None, invariant), *filter(str.strip, loop)]
        )

    def _element(self, item: Expr | Store) -> str:
        return f"{self.names[item.buffer]}[{_index(item.index, self.names)}]"

    def _define(self, x: Expr) -> str:
        if x.op == "constant":
            self.names[x] = literal(x.value, x.dtype)
            return ""
        if x.op in ("load", "position"):
            value = self._element(x) if x.op == "load" else _index(x.index, self.names)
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
            place = _index(store.index, self.names)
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
        lines = _braces("for (int offset = 16; offset > 0; offset /= 2)", shuffles)
        writes = [self._write_sum(store) for store in stores]
        if self.phase.team == WARP:
            return lines + _braces("if (threadIdx.x % 32 == 0)", writes)
        finish = _braces(f"for (int warp = 1; warp < {BLOCK // WARP}; ++warp)", gathers)
        return [
            *lines,
            *_braces("if (threadIdx.x % 32 == 0)", shares),
            "__syncthreads();",
            *_braces("if (threadIdx.x == 0)", [*finish, *writes]),
            "__syncthreads();",
        ]

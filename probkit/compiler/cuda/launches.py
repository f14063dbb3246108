"""Grouping steps into launches, and rendering those as `__global__` functions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from probkit.compiler.cuda.operations import ATOMICS, PRELUDE, DeviceFunctions
from probkit.compiler.cuda.phases import (
    BLOCK,
    MOST_BLOCKS,
    WARP,
    Phase,
    Spread,
    fits_a_block,
)
from probkit.compiler.cuda.products import TILE, Product
from probkit.compiler.cuda.statements import (
    MOST_EXCHANGED,
    Names,
    PhaseWriter,
    braces,
    offset,
    tiles,
)
from probkit.compiler.loops import ir
from probkit.compiler.loops.ir import (
    Buffer,
    BufferView,
    Expr,
    LoopProgram,
    Step,
)
from probkit.compiler.loops.planning import pack
from probkit.core.gpu import WITHOUT_ZEROS
from probkit.core.ops.checks import check_p

_MOST_ARGUMENTS = 400  # A launch's arguments may take 4 KiB.
# What a block's shared memory has left for temporaries, beside a product's panels and the exchange.
_MOST_NEAR_BYTES, _LARGEST_NEAR = 14 << 10, 1 << 10  # Of all of them, and of one.
_MOST_PRIVATE_BYTES = 1 << 30  # For all blocks' own temporaries: a share that any GPU can spare.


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
        products = [WITHOUT_ZEROS, TILE] if any("PANELS;" in text for text in kernels) else []
        self.source = "\n".join([PRELUDE, *atomics, *products, *self.functions.texts, *kernels, ""])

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
            most = min(max(sums), MOST_EXCHANGED)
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
        return "\n".join(braces(f"{head}({', '.join(parameters)})", lines))

    def _steps(self, steps: Sequence[Step], names: Names) -> list[str]:
        """Every thread of the block passes through every step, so all reach each barrier."""
        lines = []
        for i, step in enumerate(steps):
            lines += ["__syncthreads();"] * (i > 0) + self._step(step, names)
        return lines

    def _step(self, step: Step, names: Names) -> list[str]:
        if isinstance(step, Phase):
            return PhaseWriter(step, dict(names), self.functions).lines()
        if isinstance(step, Product):
            return tiles(step, dict(names))
        if isinstance(step, ir.Repeat):
            t = f"t{len(names)}"
            body = self._steps(step.body, names | {step.counter: t})
            return braces(f"for (int64 {_trips(step, t)})", [*body, "__syncthreads();"])
        if isinstance(step, ir.While):
            body = self._steps(step.body, names)
            return braces(f"while ({_holds(step.condition, names)})", [*body, "__syncthreads();"])
        if isinstance(step, ir.Branch):
            yes, no = (self._steps(block, names) for block in ir.blocks(step))
            return braces(f"if ({_holds(step.condition, names)})", yes) + braces("else", no)
        assert isinstance(step, ir.External)
        words = [[*self.checks].index(step) + 1, *[names[counter] for counter in self.checks[step]]]
        report = braces(
            "if (threadIdx.x == 0)", [f"status[{i}] = {x};" for i, x in enumerate(words)]
        )
        return braces(f"if (!{_holds(step.inputs[0], names)})", [*report, "return;"])


def _has_one_block(kernel: ir.LoopKernel | Product) -> bool:
    return isinstance(kernel, Phase | Product) and kernel.blocks == 1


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
    return f"agreed({names[condition.buffer]}[{offset(condition.start, names)}])"


def _buffers(steps: Sequence[Step]) -> list[Buffer]:
    return sorted(_uses(steps), key=lambda buffer: buffer.serial)

"""Memory planning: remove copies by computing in place, and pack temporaries into one arena."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from probkit.compiler.loops import ir
from probkit.compiler.loops.ir import Buffer, BufferView, Copy, Index, LoopKernel, LoopProgram, Step
from probkit.compiler.loops.nests import copy_kernel
from probkit.core.dtypes import DType, Shape, uint8
from probkit.core.ops.products import matmul_p
from probkit.core.sliding import slide_p, weigh_windows_p

ALIGNMENT = 64
Homes = dict[Buffer, tuple[Buffer, Index]]


def remove_copies(program: LoopProgram) -> None:
    """Have temporaries live where they would be copied to, and make kernels of the other copies."""
    homes: Homes = {}
    _coalesce(program.steps, homes, outer=set())
    _relocate(program.steps, homes)


def _resolve(homes: Homes, buffer: Buffer, index: Index) -> tuple[Buffer, Index]:
    while buffer in homes:
        buffer, start = homes[buffer]
        index = start.plus([index], [1])
    return buffer, index


def _accesses(step: Step) -> tuple[set[Buffer], set[Buffer]]:
    found = [ir.own_accesses(inner) for inner in ir.walk([step])]
    return set().union(*[r for r, _ in found]), set().union(*[w for _, w in found])


def changes_state(step: Step) -> bool:
    """Whether a step writes over a variable."""
    return any(buffer.kind == "state" for inner in ir.walk([step]) for buffer in ir.writes(inner))


def _can_fail(step: Step) -> bool:
    """Loops can be interrupted, and Python can raise. Products only multiply."""
    if isinstance(step, ir.External):
        return step.primitive not in (matmul_p, slide_p, weigh_windows_p)
    if isinstance(step, ir.Branch):
        return any(map(_can_fail, step.if_true + step.if_false))
    return not isinstance(step, LoopKernel | Copy)


def _coalesce(steps: list[Step], homes: Homes, outer: set[Buffer]) -> None:
    """`outer` holds the buffers that are in use outside these steps."""
    touched: dict[Buffer, set[int]] = defaultdict(set)
    written: dict[Buffer, set[int]] = defaultdict(set)
    uses: dict[tuple[Buffer, int], list[ir.Store | ir.Expr]] = defaultdict(list)
    for i, step in enumerate(steps):
        for item in _indexed(step):
            uses[_resolve(homes, item.buffer, Index())[0], i].append(item)
        reads, writes = ({_resolve(homes, b, Index())[0] for b in bs} for bs in _accesses(step))
        for buffer in reads | writes:
            touched[buffer].add(i)
        for buffer in writes:
            written[buffer].add(i)
    last_failure = max((i for i, step in enumerate(steps) if _can_fail(step)), default=-1)

    for i, step in reversed(list(enumerate(steps))):
        if not isinstance(step, Copy):
            continue
        source = step.source.buffer
        target, start = _resolve(homes, step.target.buffer, step.target.start)
        whole = step.source.size == source.size and step.source.start == Index()
        if source.kind != "temporary" or source in outer or source in homes or source is target:
            continue
        if not (whole and step.keeps_layout):
            continue
        born = min(touched[source])
        if any(born < j < i for j in touched[target]):
            continue  # The target's old contents are still wanted.
        if max(touched[source]) > i and max(written[target] | written[source]) > i:
            continue  # The two go on to hold different things.
        if target.kind == "state" and born <= last_failure:
            continue  # A call that raises must leave variables as they were.
        if born in touched[target]:
            items = uses[source, born] + uses[target, born]
            if not _in_step(steps[born], items, source, target, start, homes):
                continue
        homes[source] = (target, start)
        for j in touched[source]:
            uses[target, j] += uses.pop((source, j), [])
        touched[target] |= touched.pop(source)
        written[target] |= written.pop(source, set())

    for i, step in enumerate(steps):
        if not ir.blocks(step):
            continue
        own, inside = (
            {_resolve(homes, b, Index())[0] for b in reads | writes}
            for reads, writes in (ir.own_accesses(step), _accesses(step))
        )
        for block in ir.blocks(step):
            _coalesce(block, homes, own | {b for b in inside if b in outer or touched[b] != {i}})


def _indexed(step: Step) -> list[ir.Store | ir.Expr]:
    """A kernel's stores and loads."""
    if not isinstance(step, LoopKernel):
        return []
    return [*step.stores, *[x for x in step.expressions() if x.op == "load"]]


def _in_step(
    step: Step,
    items: Sequence[ir.Store | ir.Expr],
    source: Buffer,
    target: Buffer,
    start: Index,
    homes: Homes,
) -> bool:
    """Whether each trip of a step reads the target only where it would now be writing it.

    `items` are its stores and loads of the two buffers.
    """
    if isinstance(step, Copy):
        origin = _resolve(homes, step.source.buffer, step.source.start)
        return step.keeps_layout and origin == (target, start)
    if not isinstance(step, LoopKernel):
        return False
    stores = [item for item in items if isinstance(item, ir.Store)]
    if any(_resolve(homes, store.buffer, store.index)[0] is target for store in stores):
        return False
    own = [store for store in stores if store.buffer is source]
    places = {start.plus([store.index], [1]) for store in own}
    reads = [_resolve(homes, x.buffer, x.index) for x in items if isinstance(x, ir.Expr)]
    return all(store.combine == "set" for store in own) and (
        not step.loops or all(index in places for buffer, index in reads if buffer is target)
    )


def _relocate(steps: list[Step], homes: Homes) -> None:
    def moved(view: BufferView) -> BufferView:
        buffer, start = _resolve(homes, view.buffer, view.start)
        return view._replace(buffer=buffer, start=start)

    kept: list[Step] = []
    for step in steps:
        if isinstance(step, Copy):
            source, target = moved(step.source), moved(step.target)
            same = (source.buffer, source.start) == (target.buffer, target.start)
            if source.size and not (same and step.keeps_layout):
                kept.append(copy_kernel(source, target))
            continue
        if isinstance(step, LoopKernel):
            for item in _indexed(step):
                item.buffer, item.index = _resolve(homes, item.buffer, item.index)
        elif isinstance(step, ir.External | ir.Subroutine):
            step.inputs, step.outputs = [*map(moved, step.inputs)], [*map(moved, step.outputs)]
        elif not isinstance(step, ir.Repeat):
            step.condition = moved(step.condition)
        if isinstance(step, ir.While):
            step.saved = [*map(moved, step.saved)]
        for block in ir.blocks(step):
            _relocate(block, homes)
        kept.append(step)
    steps[:] = kept


def pack(
    programs: Iterable[LoopProgram], wanted: Callable[[Buffer], bool]
) -> tuple[dict[Buffer, int], int]:
    """Byte offsets for the `wanted` temporaries, shared unless lives overlap, and the total."""
    offsets: dict[Buffer, int] = {}
    total = 0
    for program in programs:  # Each has a region of its own, since it runs inside its caller.
        base = total
        live: list[tuple[int, int, int]] = []  # First byte, end, and last use.
        lives = lifetimes(program.steps)
        for buffer, (born, dies) in sorted(lives.items(), key=lambda item: item[1][0]):
            if buffer.kind != "temporary" or not wanted(buffer):
                continue
            live = sorted(entry for entry in live if entry[2] >= born)
            start, size = base, -(-buffer.nbytes // ALIGNMENT) * ALIGNMENT
            for begin, end, _ in live:
                if begin - start >= size:
                    break
                start = max(start, end)
            offsets[buffer] = start
            live.append((start, start + size, dies))
            total = max(total, start + size)
    return offsets, total


def largest_allocation(
    outputs: Iterable[BufferView], temporaries: Iterable[Buffer]
) -> tuple[str, Shape, DType]:
    """What to tell `out_of_memory` if a program's memory cannot be had."""
    buffers = [*[view.buffer for view in outputs], *temporaries]
    largest = max(buffers, key=lambda buffer: buffer.nbytes, default=Buffer((0,), uint8))
    what = "a result" if largest.kind == "output" else "a temporary"
    return f"{what} of a compiled function", largest.shape, largest.dtype


def lifetimes(steps: Sequence[Step]) -> dict[Buffer, tuple[int, int]]:
    """When each buffer is first and last needed. One that crosses into a loop lasts all of it."""
    lives: dict[Buffer, tuple[int, int]] = {}
    around: dict[int, list[tuple[int, int]]] = defaultdict(list)  # The loops that a step is in.
    for began, step in enumerate(ir.walk(steps), 1):
        for buffer in sorted(set().union(*ir.own_accesses(step)), key=lambda b: b.serial):
            lives[buffer] = (lives.get(buffer, (began,))[0], began)
        if ir.blocks(step):
            ended = began + sum(1 for _ in ir.walk([step])) - 1
            for i in range(began, ended + 1):
                around[i].append((began, ended))
    for buffer, (born, dies) in lives.items():
        crossed = [(a, b) for a, b in around[born] + around[dies] if born <= a or b < dies]
        times = [born, dies, *[time for span in crossed for time in span]]
        lives[buffer] = (min(times), max(times))
    return lives

"""Mapping a kernel's loops to GPU threads.

Every sum is formed in an order that depends on shapes alone, except a scatter's, which is atomic.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from probkit.compiler.cuda.products import Product
from probkit.compiler.loops import ir
from probkit.compiler.loops.expressions import apply, number
from probkit.compiler.loops.ir import (
    Buffer,
    BufferView,
    Expr,
    Index,
    LoopKernel,
    Step,
    Store,
    counter,
)
from probkit.compiler.loops.nests import load
from probkit.core import ops
from probkit.core.dtypes import bool_, int64
from probkit.core.ops.checks import check_p

BLOCK, WARP = 256, 32  # Threads.
MOST_BLOCKS = 1024
_LARGEST_IN_ONE_BLOCK = 8192  # Trips. Such phases share a launch, with barriers between them.
_TERMS_PER_THREAD = 4
# An estimate of what the launches and waits of a trip on the host cost, in the largest such phases.
_HOST_TRIP = 8
Loops = list[tuple[Expr, int]]


@dataclass(eq=False)
class GuardedStore(Store):
    """A store that other threads contest: atomic, or made only where `condition` holds."""

    condition: Expr | None = None


@dataclass(eq=False)
class Phase(LoopKernel):
    """A kernel whose first `kept` loops give work items, and whose other loops are summed over.

    An item goes to a `team` of threads: one, a warp or a block. With several `chunks` each item
    is cut in that many, and its sums are set in partial buffers for a second phase to merge.
    One that is `confined` has a single block, however large it is.
    """

    kept: int = 0
    team: int = 1
    confined: bool = False

    @property
    def items(self) -> int:
        return self.chunks * _count(self.loops[: self.kept])

    @property
    def blocks(self) -> int:
        if self.confined or self.trips <= _LARGEST_IN_ONE_BLOCK:
            return 1
        return min(MOST_BLOCKS, -(-self.items * self.team // BLOCK))

    def roots(self) -> list[Expr]:
        conditions = [getattr(store, "condition", None) for store in self.stores]
        return super().roots() + [x for x in conditions if x is not None]


@dataclass(eq=False)
class Spread(ir.Repeat):
    """Independent trips that run side by side, each within one block."""


def fits_a_block(step: Step, fits: Callable[[LoopKernel | Product], bool]) -> bool:
    """Whether a block can do a whole step with no help from the host, given which kernels fit."""
    if isinstance(step, LoopKernel):
        return fits(step)
    if product := step if isinstance(step, Product) else Product.of(step):
        return fits(product)
    if isinstance(step, ir.External | ir.Subroutine):
        return isinstance(step, ir.External) and step.primitive is check_p
    if isinstance(step, ir.While) and step.saved:  # Its stack grows, and only the host allocates.
        return False
    if isinstance(step, Spread):
        return False
    return all(fits_a_block(inner, fits) for block in ir.blocks(step) for inner in block)


def _is_worth_spreading(step: ir.Repeat) -> bool:
    """The more trips run at once, the larger the kernels that it pays to leave to single blocks."""
    largest = _LARGEST_IN_ONE_BLOCK * _HOST_TRIP * step.length
    return (
        step.independent
        and any(isinstance(inner, ir.While | ir.Branch) for inner in ir.walk(step.body))
        and fits_a_block(step, lambda kernel: kernel.trips <= largest)
    )


def is_scattered(store: Store, nest: Loops) -> bool:
    """Whether the data decide where different trips store."""
    return any(store.index.stride(variable) is None for variable, _ in nest)


def _count(nest: Loops) -> int:
    return math.prod(length for _, length in nest)


def _flat(nest: Loops) -> Index:
    strides = ir.contiguous_strides(tuple(length for _, length in nest))
    return Index().plus([Index.of(variable) for variable, _ in nest], strides)


def into_phases(steps: list[Step], confined: bool = False) -> None:
    """Make kernels into phases and products into tiles, and spread the scans that gain by it."""
    result: list[Step] = []
    for step in steps:
        if not confined and isinstance(step, ir.Repeat) and _is_worth_spreading(step):
            step = Spread(step.counter, step.length, step.reverse, step.body, True)
        for block in ir.blocks(step):
            into_phases(block, confined or isinstance(step, Spread))
        if isinstance(step, LoopKernel):
            result += _phases(step, confined)
        elif product := Product.of(step):
            product.confined = confined or product.trips <= _LARGEST_IN_ONE_BLOCK
            result.append(product)
        else:
            result.append(step)
    steps[:] = result


def _phases(kernel: LoopKernel, confined: bool) -> list[Phase]:
    nest = kernel.loops
    sums: dict[tuple[Expr, ...], list[Store]] = defaultdict(list)
    contested: dict[Buffer, list[Store]] = defaultdict(list)
    phases, others = [], []
    for store in kernel.stores:
        kept = tuple(v for v, _ in nest if store.index.stride(v) != 0)
        if store.combine == "set" and (len(kept) < len(nest) or is_scattered(store, nest)):
            contested[store.buffer].append(store)
        elif store.combine == "set" or is_scattered(store, nest):
            others.append(store)
        else:
            sums[kept].append(store)
    for stores in contested.values():
        elections, winners = _last_set_wins(stores, nest, confined)
        phases += elections
        others += winners
    # Sums over different loops need different mappings. Sets may be in place, so they come last.
    groups = list(sums.items()) or [(tuple(v for v, _ in nest), [])]
    phases += [p for kept, stores in groups[:-1] for p in _mapped(nest, kept, stores, [], confined)]
    return phases + _mapped(nest, *groups[-1], others, confined)


def _last_set_wins(
    stores: list[Store], nest: Loops, confined: bool
) -> tuple[list[Phase], list[Store]]:
    """The sets of each element of one buffer elect the last among them, in two phases."""
    ballots = BufferView.new(stores[0].buffer.shape, int64)
    clear: list[Store] = []
    vote: list[Store] = []
    winners: list[Store] = []
    for i, store in enumerate(stores):
        turn = number(Index(i).plus([_flat(nest)], [len(stores)]))
        won = apply(ops.equal, bool_, [load(ballots, store.index), turn])
        clear.append(Store(ballots.buffer, store.index, number(Index(-1))))
        vote.append(GuardedStore(ballots.buffer, store.index, turn, "max"))
        winners.append(GuardedStore(store.buffer, store.index, store.value, "set", won))
    return [Phase(nest, part, kept=len(nest), confined=confined) for part in (clear, vote)], winners


def _mapped(
    nest: Loops, kept: tuple[Expr, ...], sums: list[Store], others: list[Store], confined: bool
) -> list[Phase]:
    outer = [loop for loop in nest if loop[0] in kept]
    inner = [loop for loop in nest if loop[0] not in kept]
    phase = Phase(outer + inner, sums + others, kept=len(outer), confined=confined)
    items, terms = _count(outer), _count(inner)
    # Neighbouring threads should take neighbouring trips of the innermost loop.
    if terms > WARP and (nest[-1] in inner or items < WARP):
        phase.team = WARP if terms < _TERMS_PER_THREAD * BLOCK and items > 1 else BLOCK
    useful = terms // (_TERMS_PER_THREAD * max(phase.team, 8))
    chunks = min(MOST_BLOCKS * BLOCK // (items * phase.team), useful, MOST_BLOCKS)
    if confined or phase.trips <= _LARGEST_IN_ONE_BLOCK or chunks <= 1:
        return [phase]
    phase.chunks, phase.chunk = chunks, counter()
    merging = [(phase.chunk, chunks), *outer]
    merges = []
    for i, store in enumerate(sums):
        partial = BufferView(Buffer((chunks, items), store.buffer.dtype), (), ())
        merges.append(
            Store(store.buffer, store.index, load(partial, _flat(merging)), store.combine)
        )
        phase.stores[i] = Store(partial.buffer, _flat(merging), store.value, store.combine)
    return [phase, *_phases(LoopKernel(merging, merges), False)]

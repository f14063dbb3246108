"""Fits of one model to many subsets of its rows, as groups and folds are, made together."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from probkit.core import ops
from probkit.core.tensor import Tensor
from probkit.infer.fitting import many, steps
from probkit.infer.fitting.blocks import SMALL_BLOCK, Blocks, Packed, fitting_length
from probkit.infer.fitting.guesses import has_components, has_mixture
from probkit.infer.fitting.peaks import has_centres
from probkit.infer.fitting.search import Optimum
from probkit.infer.fitting.sources import RowSource
from probkit.infer.fitting.starts import Starts
from probkit.infer.graph import variants
from probkit.infer.graph.evaluation import over_draws
from probkit.infer.graph.subsets import Rows, Subsets, as_rows

FEWEST_TOGETHER = 8  # Fewer subsets are fitted sooner one by one than their kernel compiles.
_POOLED_ROWS = 512  # For each parameter. More would hardly shorten the way to a subset's optimum.
_RECHECKED = 8  # Groups, which alone take about as long as two thousand do together.
_TOLERANCE = 1e-15  # As for a single fit.


class SubsetFits(NamedTuple):
    """What was `found` for each of the `subsets`, starting from the `pooled` fit.

    The `doubted` may have a better optimum, which only starts from their own data would find.
    """

    subsets: Subsets
    found: many.Solutions
    pooled: Optimum
    blocks: Blocks
    doubted: np.ndarray

    def log_densities(self, solved: np.ndarray, rows: Sequence[np.ndarray]) -> np.ndarray:
        """Those of each subset's other `rows`, under its fit, end to end."""
        blocks = self.blocks.resized(fitting_length(np.median([*map(len, rows)]), SMALL_BLOCK))
        arrays, weights, owners = blocks.packed(rows).with_own(self.subsets.statistics_of(solved))

        def terms(*job: Tensor) -> Tensor:
            x, own, *parts = (array.to(blocks.device) for array in job)
            return blocks.program(x, own, ops.zeros((), device=blocks.device), *parts)[0]

        return over_draws(terms, self.found.x[solved][owners], weights, *arrays)[weights > 0]

    def bases(self, solved: np.ndarray) -> np.ndarray:
        """For each of those subsets, directions in which its Hessian is the identity."""
        basis = self.pooled.basis
        whitened = basis.T @ self.found.hessian[solved] @ basis
        return basis @ np.linalg.inv(np.linalg.cholesky(whitened)).mT


def of_rows(source: RowSource, rows: np.ndarray) -> RowSource:
    """The model's function, traced on some of its rows."""
    return source.on(variants.on_rows(source.graph, rows))


def fitted_together(
    source: RowSource, length: int, sizes: np.ndarray, rows: Rows
) -> SubsetFits | None:
    """The fits of those subsets whose models are parts of one. The table has `length` rows.

    Subset `i` has `sizes[i]` of them, `rows(i)`. Subsets that overlap are taken for folds.
    """
    model, are_folds = source.graph, sizes.sum() > length
    if len(sizes) < FEWEST_TOGETHER or not (model.layout.size and many.is_small(model)):
        return None
    if has_mixture(model) or model.random:
        return None
    try:
        if not (subsets := as_rows(model, length, sizes, rows)):
            return None
        own, usual = [*subsets.statistics], np.median(subsets.sizes)
        blocks = many.blocks_for(subsets.model, usual, own, subsets.whole)
        if not blocks or variants.on_rows(model, rows(int(sizes.argmax()))).layout != model.layout:
            return None
        pooled = _start(source, _donors(subsets, length, rows))
    except (ValueError, IndexError):
        return None
    if not pooled:
        return None
    every = np.arange(len(subsets.numbers))

    def jobs(some: np.ndarray) -> Packed:
        packed = blocks.packed([*map(subsets.rows, some.tolist())])
        return packed.with_own(subsets.statistics_of(some))

    def solve_from(starts: np.ndarray, tol: float) -> many.Solutions:
        starts = np.broadcast_to(starts, (len(every), len(pooled.x)))

        def batch(some: slice) -> many.Solutions:
            return many.solve(blocks, jobs(every[some]), starts[some], pooled.basis, tol)

        return many.Solutions(*map(np.concatenate, zip(*in_batches(batch))))

    def leave_if_jumping(name: str, some: slice) -> None:
        """Such a subset is then fitted alone, which says what is amiss."""
        if len(own := every[some][found.solved[some]]):
            evaluate = many.first_order_of(blocks, jobs(own), len(pooled.x))
            bases = SubsetFits(subsets, found, pooled, blocks, doubted).bases(own)
            found.solved[own] = ~steps.jumps(model, name, evaluate, found.x[own], bases)

    def in_batches(work: Callable[[slice], Any]) -> list[Any]:
        return [*many.in_batches(work, len(every), math.ceil(sizes.mean()), model.device)]

    found, doubted = solve_from(pooled.x, _TOLERANCE), np.zeros(len(every), bool)
    if model.definition.recipe is None:  # A formula's single fit has one start too, and no jumps.
        if not are_folds:
            doubted = many.from_further_starts(found, solve_from, _TOLERANCE)
            if not doubted.all() and (has_components(model) or has_centres(model)):
                doubted |= _beaten_alone(source, subsets, found, sizes, rows)
        elif not many.reached_from(found, solve_from, _own_starts(source)):
            return None  # Among several optima, the pooled start would let held-out rows choose.
        for name in steps.unknowns_behind(model, steps.is_step):
            in_batches(partial(leave_if_jumping, name))
    return SubsetFits(subsets, found, pooled, blocks, doubted)


def _beaten_alone(
    source: RowSource, subsets: Subsets, found: many.Solutions, sizes: np.ndarray, rows: Rows
) -> bool:
    """Whether one of the groups that fit worst does better from starts in its own data."""
    solved = np.flatnonzero(found.solved)
    worst = solved[np.argsort(-found.value[solved] / sizes[subsets.numbers[solved]])[:_RECHECKED]]
    for i, value in zip(subsets.numbers[worst], found.value[worst]):
        with suppress(ValueError, IndexError):
            if of_rows(source, rows(i)).find_optimum(None).value < value - many.DISTINCT:
                return True
    return False


def _own_starts(source: RowSource) -> Iterator[np.ndarray]:
    """Those of a single fit."""
    starts = Starts(source.graph, source.objective, None)
    yield (first := starts.first())
    yield from starts.others(first) if starts.spans else ()


def _donors(subsets: Subsets, length: int, rows: Rows) -> Iterator[np.ndarray | None]:
    """Rows whose fit may start every subset's, or None for all. A series has to stay as it is."""
    if subsets.whole:
        yield from map(rows, subsets.numbers[:FEWEST_TOGETHER])
        return
    if (stride := length // (_POOLED_ROWS * subsets.model.layout.size)) > 1:
        yield np.arange(0, length, stride)
    yield None


def _start(source: RowSource, donors: Iterator[np.ndarray | None]) -> Optimum | None:
    """The first of their fits that determines every parameter."""
    for rows in donors:
        own = source if rows is None else of_rows(source, rows)
        if own.graph.layout == source.graph.layout and (found := own.find_optimum(None)).proper:
            return found
    return None

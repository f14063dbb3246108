"""Fits of one model to many subsets of its rows, as groups and folds are, made together."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from probkit.core import ops
from probkit.core.tensor import Tensor
from probkit.infer.fitting import many, steps
from probkit.infer.fitting.blocks import SMALL_BLOCK, Blocks, Packed, fitting_length
from probkit.infer.fitting.guesses import has_components
from probkit.infer.fitting.search import Optimum
from probkit.infer.fitting.sources import RowSource
from probkit.infer.fitting.starts import Starts
from probkit.infer.graph import variants
from probkit.infer.graph.evaluation import over_draws
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph

FEWEST_TOGETHER = 8  # Fewer subsets are fitted sooner one by one than their kernel compiles.
_POOLED_ROWS = 512  # For each parameter. More would hardly shorten the way to a subset's optimum.
_TOLERANCE = 1e-15  # As for a single fit.


class SubsetFits(NamedTuple):
    """What was `found` for each subset, starting from the `pooled` fit."""

    found: many.Solutions
    pooled: Optimum
    blocks: Blocks

    def log_densities(self, solved: np.ndarray, rows: Sequence[np.ndarray]) -> np.ndarray:
        """Those of each subset's other `rows`, under its fit, end to end."""
        blocks = self.blocks.resized(fitting_length(np.median([*map(len, rows)]), SMALL_BLOCK))
        arrays, weights, owners = blocks.packed(rows)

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
    return source.on(variants.on_data(source.graph, variants.rows_of(source.graph, rows)))


def fitted_together(
    source: RowSource, length: int, sizes: np.ndarray, rows: Callable[[int], np.ndarray]
) -> SubsetFits | None:
    """The fits, if a subset's model is part of that of the table, which has `length` rows.

    Subset `i` has `sizes[i]` of them, `rows(i)`. Subsets that overlap are taken for folds.
    """
    model, every = source.graph, np.arange(len(sizes))
    if len(sizes) < FEWEST_TOGETHER or not _is_sum_of_rows(model, length):
        return None
    if has_components(model) or model.random or not model.layout.size:
        return None
    if (blocks := many.blocks_for(model, float(np.median(sizes)))) is None:
        return None
    try:  # A prior or a constant might depend on the number of rows.
        largest = of_rows(source, rows(int(sizes.argmax()))).graph
        if not model.definition.fixed:
            least = np.where(sizes > 1, sizes, sizes.max()).argmin()  # One row would broadcast.
            ends = largest, of_rows(source, rows(int(least))).graph
            if any(variants.forms(graph) != variants.forms(model) for graph in ends):
                return None
        pooled = _pooled(source, length)
    except (ValueError, IndexError):
        return None
    if not pooled.proper or largest.layout != model.layout:
        return None

    def jobs(some: np.ndarray) -> Packed:
        return blocks.packed([*map(rows, some.tolist())])

    def solve_from(starts: np.ndarray, tol: float) -> many.Solutions:
        def batch(some: slice) -> many.Solutions:
            return many.solve(blocks, jobs(every[some]), starts[some], pooled.basis, tol)

        return many.Solutions(*map(np.concatenate, zip(*in_batches(batch))))

    def leave_if_jumping(name: str, some: slice) -> None:
        """Such a subset is then fitted alone, which says what is amiss."""
        if len(own := every[some][found.solved[some]]):
            evaluate = many.first_order_of(blocks, jobs(own), len(pooled.x))
            bases = SubsetFits(found, pooled, blocks).bases(own)
            found.solved[own] = ~steps.jumps(model, name, evaluate, found.x[own], bases)

    def in_batches(work: Callable[[slice], Any]) -> list[Any]:
        return [*many.in_batches(work, len(sizes), math.ceil(sizes.mean()), model.device)]

    found = solve_from(np.tile(pooled.x, (len(sizes), 1)), _TOLERANCE)
    if model.definition.recipe is None:  # A formula's single fit has one start too, and no jumps.
        if sizes.sum() <= length:
            found = many.from_further_starts(found, solve_from, _TOLERANCE)
        elif not many.reached_from(found, solve_from, _own_starts(source)):
            return None  # Among several optima, the pooled start would let held-out rows choose.
        for name in steps.unknowns_behind(model, steps.is_step):
            in_batches(partial(leave_if_jumping, name))
    return SubsetFits(found, pooled, blocks)


def _own_starts(source: RowSource) -> Iterator[np.ndarray]:
    """Those of a single fit."""
    starts = Starts(source.graph, source.objective, None)
    yield (first := starts.first())
    yield from starts.others(first) if starts.spans else ()


def _pooled(source: RowSource, rows: int) -> Optimum:
    """A start for every subset, for which evenly spaced rows will do if they determine it."""
    if (stride := rows // (_POOLED_ROWS * max(source.graph.layout.size, 1))) > 1:
        some = of_rows(source, np.arange(0, rows, stride))
        if some.graph.layout == source.graph.layout and (found := some.find_optimum(None)).proper:
            return found
    return source.find_optimum(None)


def _is_sum_of_rows(model: ModelGraph, length: int) -> bool:
    """Whether each of the table's rows bears on one term of the likelihood, and on nothing else."""
    structure = structure_of(model)
    if structure.coupling or structure.order_dependence or structure.statistic_sources:
        return False
    run = structure.model.sites
    others = [(site.prior, site.value) for site in run.sites.values()], run.prior_factors
    reported = run.deriveds, run.derived_supports
    return (
        not model.released
        and structure.cut_columns == structure.row_columns
        and {rows.length for rows in structure.row_sets} == {length}
        and structure.from_rows.isdisjoint(structure.model.substitute.tensors([others, reported]))
    )

"""Subsets of a table, as groups and folds are, as rows of one model that is a sum over its rows.

A model with statistics or lags becomes one once that work has been done for each subset. Where
unknowns couple the rows, as in a series, groups of one size can each be a row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from probkit.core.tensor import TensorLike, peek
from probkit.core.variable import Variable
from probkit.infer.data.columns import taken
from probkit.infer.graph import variants
from probkit.infer.graph.evaluation import CELLS, evaluate
from probkit.infer.graph.observed import tallies, tally
from probkit.infer.graph.pairing import stays_whole
from probkit.infer.graph.splitting import Split
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph

Rows = Callable[[int], np.ndarray]
_MOST_STATISTICS = 1024  # Entries, since each block of rows gets a copy of its subset's.
_SMALLEST_TRIED = 4  # Sizes, odd and even as a rule. Tracing all would outlast the fits.
_FEWEST_WHOLE = 32  # Groups. Fewer are fitted one by one before the Hessian of a series compiles.
_MOST_ENTRIES = 1024  # In any value of a series. Beyond, arithmetic outweighs a fit's overheads.
_MOST_ARRAYS = 64  # Of a whole group. More come from a Python loop, which only packing makes quick.


class Subsets(NamedTuple):
    """The subsets with some `numbers`. The kth has `sizes[k]` of the `model`'s rows, `rows(k)`.

    It also has the kth value of each of the model's `statistics`. If they are `whole`, those are
    all of its data, and its one row is the model's whole likelihood.
    """

    model: ModelGraph
    numbers: np.ndarray
    sizes: np.ndarray
    rows: Rows
    statistics: dict[Variable, np.ndarray]
    whole: bool = False

    def statistics_of(self, some: np.ndarray) -> list[np.ndarray]:
        """Each statistic, stacked over some of them."""
        return [x[some] for x in self.statistics.values()]

    def tallies(self, some: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `observations` and `total` of some of them, given their `lengths` in the table."""
        if not self.whole:
            return tallies(self.model, [*map(self.rows, some.tolist())], lengths)
        found = [tally(self.given(own)) for own in zip(*self.statistics_of(some))]
        return np.array([x.observations for x in found]), np.array([x.total for x in found])

    def given(self, statistics: Sequence[TensorLike]) -> ModelGraph:
        """The model with the statistics of one, which may be traced."""
        own = dict(zip(self.statistics, statistics))
        outside = {x: own.get(source, source) for x, source in self.model.outside.items()}
        return replace(self.model, outside=outside) if own else self.model


def as_rows(model: ModelGraph, length: int, sizes: np.ndarray, rows: Rows) -> Subsets | None:
    """Those subsets of a table of `length` rows whose models are parts of one, if any are."""
    structure = structure_of(model)
    if structure.cut_columns != structure.row_columns:
        return None
    if not model.released and _summed_rows(model) == length and _keeps_form(model, sizes, rows):
        return Subsets(model, np.arange(len(sizes)), sizes, rows, {})
    complete, are_groups = _complete(model, rows, len(sizes)), sizes.sum() <= length
    found = _with_own_values(model, are_groups, complete, sizes, rows)
    return found or (_as_wholes(model, complete, sizes, rows) if are_groups else None)


def _keeps_form(model: ModelGraph, sizes: np.ndarray, rows: Rows) -> bool:
    """Whether subsets of a few sizes, which span all, have the table's priors and constants."""
    if model.definition.fixed:
        return True
    distinct, firsts = np.unique(sizes, return_index=True)
    *smaller, largest = firsts[distinct >= min(2, distinct[-1])]  # One row would broadcast.
    form, tried = variants.forms(model), [*smaller[:_SMALLEST_TRIED], largest]
    return all(variants.forms(variants.on_rows(model, rows(i))) == form for i in tried)


def _complete(model: ModelGraph, rows: Rows, count: int) -> np.ndarray:
    """The subsets that have every level which the model reads. Another's may be coded afresh."""
    axes, data = structure_of(model).cut_columns, model.data
    read = model.slicer.upstream(model.graph.outputs)
    names = [name for name in axes if name in data.levels and model.columns[name] in read]

    def has_all(name: str, own: np.ndarray) -> bool:
        codes = taken(peek(data.columns[name]), own, axes[name])
        return len(np.unique(codes)) == len(data.levels[name])

    return np.flatnonzero([all(has_all(name, rows(i)) for name in names) for i in range(count)])


def _summed_rows(model: ModelGraph) -> int | None:
    """The number of rows, if each bears on one term of the likelihood, and on nothing else."""
    structure = structure_of(model)
    if structure.coupling or structure.order_dependence or structure.statistic_sources:
        return None
    run, lengths = structure.model.sites, {rows.length for rows in structure.row_sets}
    others = [(site.prior, site.value) for site in run.sites.values()], run.prior_factors
    shared = structure.model.substitute.tensors([others, run.deriveds, run.derived_supports])
    return lengths.pop() if len(lengths) == 1 and structure.from_rows.isdisjoint(shared) else None


def _form(split: Split, arrays: Sequence[np.ndarray]) -> Any:
    """What the rest of a model computes, if it is a sum over the rows of those arrays."""
    rest = split.rest(arrays)[0]
    length = _summed_rows(rest)
    is_sum = length and all(a is None or len(x) == length for x, a in zip(arrays, split.axes))
    return is_sum and (variants.forms(rest), rest.layout)


def _with_own_values(
    model: ModelGraph, are_groups: bool, some: np.ndarray, sizes: np.ndarray, rows: Rows
) -> Subsets | None:
    """Those among `some` subsets for which the rest of the model is as it is for the whole table.

    Groups get new rows, end to end. Folds keep the table's, so that held-out ones can be scored.
    """
    if model.released and not are_groups:
        return None
    split = Split(model, by_row=are_groups)
    arrays = evaluate(split.arrays)
    by_row = [k for k, axis in enumerate(split.axes) if axis is not None]
    statistics = [k for k, axis in enumerate(split.axes) if axis is None]
    if sum(arrays[k].size for k in statistics) > _MOST_STATISTICS:
        return None
    if not (form := _form(split, arrays)):
        return None
    found = dict(_own_arrays(model, are_groups, form, some, sizes, rows))
    numbers = np.array(sorted(found), int)
    sizes, own_rows = sizes[numbers], lambda k: rows(numbers[k])
    if are_groups:
        ends = np.cumsum(sizes := np.array([len(found[i][by_row[0]]) for i in numbers], int))
        room = ends <= len(arrays[by_row[0]])  # Groups' masks may keep more than the table's does.
        numbers, sizes = numbers[room], sizes[room]
        own_rows = lambda k: np.arange(ends[k] - sizes[k], ends[k])
    if not len(numbers):
        return None
    own = [*zip(*map(found.__getitem__, numbers))]
    for k in by_row:
        arrays[k] = np.concatenate([*own[k], arrays[k][sizes.sum() :]])
    rest, variables = split.rest(arrays)
    stacked = {variable: np.stack(own[k]) for variable, k in zip(variables, statistics)}
    return Subsets(rest, numbers, sizes, own_rows, stacked)


def _own_arrays(
    model: ModelGraph, by_row: bool, form: Any, some: np.ndarray, sizes: np.ndarray, rows: Rows
) -> Iterator[tuple[int, Sequence[np.ndarray]]]:
    """The numbers and arrays of those among `some` subsets whose rest has this `form`.

    One trace serves all of a size, unless Python has seen more of its columns than their shapes.
    """
    pending = [some[sizes[some] == size].tolist() for size in np.unique(sizes[some])]
    while pending:
        first, *others = pending.pop()
        try:
            traced = variants.on_rows(model, rows(first))
            if stays_whole(model, traced) or (traced.released and not by_row):
                continue
            if traced.released:
                pending, others = pending + [[i] for i in others], []
            split, step = Split(traced, by_row), max(CELLS // sizes[first], 1)
            if _form(split, arrays := evaluate(split.arrays)) != form:
                continue
            yield first, arrays
            for batch in (others[i : i + step] for i in range(0, len(others), step)):
                yield from zip(batch, zip(*split.of_each(model, np.stack([*map(rows, batch)]))))
        except (ValueError, IndexError):  # Fitted alone, each says what is amiss.
            continue


def is_short(model: ModelGraph) -> bool:
    """Whether a fit of all its rows is so little work that many gain by going together, whole."""
    return all(x.size <= _MOST_ENTRIES for x in structure_of(model).slicer.nodes)


def _as_wholes(
    model: ModelGraph, some: np.ndarray, sizes: np.ndarray, rows: Rows
) -> Subsets | None:
    """Those among `some` groups that have the commonest size, and so the same trace."""
    numbers = some[sizes[some] == np.bincount(sizes[some], minlength=1).argmax()]
    if len(numbers) < _FEWEST_WHOLE:
        return None
    traced = variants.on_rows(model, rows(numbers[0]))
    split = Split(traced, by_row=True, whole=True)
    if len(split.axes) > _MOST_ARRAYS or not is_short(traced):
        return None
    if traced.released or stays_whole(model, traced):
        return None
    stacks = split.of_each(model, np.stack([*map(rows, numbers)]))
    rest, variables = split.rest([x[0] for x in stacks])
    one = np.ones(len(numbers), int)
    return Subsets(rest, numbers, one, lambda _: np.arange(1), dict(zip(variables, stacks)), True)

"""Subsets of a table, as groups and folds are, as rows of one model that is a sum over its rows.

A model with statistics or lags becomes one once that work has been done for each subset.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from probkit.core.structure.replay import Replay
from probkit.core.tensor import Tensor, peek
from probkit.core.variable import Variable
from probkit.infer.data.columns import hold, taken
from probkit.infer.graph import variants
from probkit.infer.graph.evaluation import CELLS, evaluate, over_draws
from probkit.infer.graph.pairing import stays_whole
from probkit.infer.graph.sites import Run
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph

Rows = Callable[[int], np.ndarray]
_MOST_STATISTICS = 1024  # Entries, since each block of rows gets a copy of its subset's.


class Subsets(NamedTuple):
    """The subsets with some `numbers`. The kth has `sizes[k]` of the `model`'s rows, `rows(k)`.

    It also has the kth value of each of the model's `statistics`.
    """

    model: ModelGraph
    numbers: np.ndarray
    sizes: np.ndarray
    rows: Rows
    statistics: dict[Variable, np.ndarray]

    def statistics_of(self, some: np.ndarray) -> list[np.ndarray]:
        """Each statistic, stacked over some of them."""
        return [x[some] for x in self.statistics.values()]

    def given(self, statistics: Sequence[Tensor]) -> ModelGraph:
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
    return None if model.enumeration else _with_own_values(model, length, sizes, rows)


def _keeps_form(model: ModelGraph, sizes: np.ndarray, rows: Rows) -> bool:
    """Whether the smallest and the largest subset have the priors and constants of the table."""
    if model.definition.fixed:
        return True
    least = np.where(sizes > 1, sizes, sizes.max()).argmin()  # One row would broadcast.
    form, ends = variants.forms(model), [rows(int(i)) for i in (least, sizes.argmax())]
    return all(variants.forms(variants.on_rows(model, end)) == form for end in ends)


def _summed_rows(model: ModelGraph) -> int | None:
    """The number of rows, if each bears on one term of the likelihood, and on nothing else."""
    structure = structure_of(model)
    if structure.coupling or structure.order_dependence or structure.statistic_sources:
        return None
    run, lengths = structure.model.sites, {rows.length for rows in structure.row_sets}
    others = [(site.prior, site.value) for site in run.sites.values()], run.prior_factors
    shared = structure.model.substitute.tensors([others, run.deriveds, run.derived_supports])
    return lengths.pop() if len(lengths) == 1 and structure.from_rows.isdisjoint(shared) else None


class _Split:
    """A model, divided at its statistics, and if `by_row` where its unknowns first meet the rows.

    `axes` has the axis of rows of each value there, or None for a statistic, as numbers count too.
    """

    def __init__(self, model: ModelGraph, by_row: bool) -> None:
        structure = structure_of(model)
        self._model = model = structure.model
        self._columns = structure.cut_columns

        def divides(x: Tensor) -> bool:
            is_column = by_row and x not in model.moving and structure.row_axis(x) is not None
            is_number = x._data is not None and x.dtype.kind == "f"  # It may come from len(y).
            return is_column or is_number or structure.is_statistic(x)

        results = model.substitute.tensors(model.sites)
        used = model.slicer.upstream(results, divides)
        rest = {x for x in used if not divides(x)}
        read = [x for n in model.graph.nodes if not rest.isdisjoint(n.outputs) for x in n.inputs]
        self._values = [x for x in dict.fromkeys(read + results) if x in used and x not in rest]
        self.axes = [*map(structure.row_axis, self._values)]

    def arrays(self, *columns: Tensor) -> list[Tensor]:
        """Those values, with their rows first: of its own columns, or of others as long."""
        model = self._model
        given = {**model.data.columns, **dict(zip(self._columns, columns))}
        replay = Replay(model.slicer, model.inputs(columns=given))
        return [_swapped(replay(x), axis) for x, axis in zip(self._values, self.axes)]

    def of_each(self, whole: ModelGraph, rows: np.ndarray) -> list[np.ndarray]:
        """The `arrays` of subsets of its own size, each a row of indices into `whole`."""
        columns = [(peek(whole.data.columns[name]), axis) for name, axis in self._columns.items()]
        return over_draws(self.arrays, *[np.moveaxis(taken(x, rows, a), a, 0) for x, a in columns])

    def levelled(self) -> list[str]:
        """The columns of levels that those values are made from."""
        model, used = self._model, self._model.slicer.upstream(self._values)
        return [n for n in self._columns if n in model.data.levels and model.columns[n] in used]

    def rest(self, arrays: Sequence[np.ndarray]) -> tuple[ModelGraph, list[Variable]]:
        """The model that reads such arrays as columns, or as statistics from these Variables."""
        model, device = self._model, self._model.definition.device
        columns, statistics = dict(model.data.columns), {}
        for k, (x, axis) in enumerate(zip(arrays, self.axes)):
            if axis is None:
                statistics[k] = Variable(x, trainable=False, device=device)
            else:
                columns[str(k)] = hold(x, device)  # No argument has such a name.

        def change(replay: Replay, own: variants.Columns) -> Run:
            for k, (x, axis) in enumerate(zip(self._values, self.axes)):
                value = statistics[k].value if axis is None else _swapped(own[str(k)], axis)
                replay.known[x, None] = value
            return model.substitute(model.sites, replay)

        found = variants.replayed(model, change, replace(model.data, columns=columns))
        return found, [*statistics.values()]

    def form(self, arrays: Sequence[np.ndarray]) -> Any:
        """What the `rest` computes, if it is a sum over the rows of those arrays."""
        rest = self.rest(arrays)[0]
        length = _summed_rows(rest)
        is_sum = length and all(a is None or len(x) == length for x, a in zip(arrays, self.axes))
        return is_sum and (variants.forms(rest), rest.layout)


def _swapped(x: Tensor, axis: int | None) -> Tensor:
    return x.swapaxes(0, axis) if axis else x


def _with_own_values(
    model: ModelGraph, length: int, sizes: np.ndarray, rows: Rows
) -> Subsets | None:
    """The subsets for which the rest of the model is as it is for the whole table.

    Groups get new rows, end to end. Folds keep the table's, so that held-out ones can be scored.
    """
    if not (are_groups := sizes.sum() <= length) and model.released:
        return None
    split = _Split(model, by_row=are_groups)
    arrays = evaluate(split.arrays)
    by_row = [k for k, axis in enumerate(split.axes) if axis is not None]
    statistics = [k for k, axis in enumerate(split.axes) if axis is None]
    if sum(arrays[k].size for k in statistics) > _MOST_STATISTICS:
        return None
    if not (form := split.form(arrays)):
        return None
    complete = _complete(model, split.levelled(), rows, len(sizes))
    found = dict(_own_arrays(model, are_groups, form, complete, sizes, rows))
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


def _complete(model: ModelGraph, names: list[str], rows: Rows, count: int) -> np.ndarray:
    """The subsets that have every level of some columns. Another's levels may be coded afresh."""
    axes, data = structure_of(model).cut_columns, model.data

    def has_all(name: str, own: np.ndarray) -> bool:
        codes = taken(peek(data.columns[name]), own, axes[name])
        return len(np.unique(codes)) == len(data.levels[name])

    return np.flatnonzero([all(has_all(name, rows(i)) for name in names) for i in range(count)])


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
            split, step = _Split(traced, by_row), max(CELLS // sizes[first], 1)
            if split.form(arrays := evaluate(split.arrays)) != form:
                continue
            yield first, arrays
            for batch in (others[i : i + step] for i in range(0, len(others), step)):
                yield from zip(batch, zip(*split.of_each(model, np.stack([*map(rows, batch)]))))
        except (ValueError, IndexError):  # Fitted alone, each says what is amiss.
            continue

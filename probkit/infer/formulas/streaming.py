"""A formula on a table in parts: learnt from its statistics and a sample of every level."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from probkit.infer.data.columns import Rows
from probkit.infer.data.partitions import NotInParts
from probkit.infer.data.reading import Column
from probkit.infer.data.tables import Table
from probkit.infer.formulas.columns import Recipe
from probkit.infer.formulas.computing import at_rows, complete
from probkit.infer.formulas.factors import FormulaFactor, holds_at, on_new_rows, warn_of_opaque
from probkit.infer.formulas.frame import Frame
from probkit.infer.formulas.learning import Reading
from probkit.infer.formulas.nodes import is_opaque, walk
from probkit.infer.formulas.operations import pandas
from probkit.infer.formulas.statistics import Statistics, refuse
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.loading import apply_recipe
from probkit.infer.parts.runners import Runner
from probkit.infer.parts.source import PartsSource, quota_for
from probkit.infer.parts.surveys import Survey, covering, joined, joint_sample, occupied

_HEAD_ROWS = 1000  # Enough to show the columns' types, and for most Python to run on.
_MOST_GATHERED = 2**23  # Cells of the columns that opaque Python reads: 64 MB, and some copies.


@dataclass
class _Surveyor:
    """Samples some columns, with every combination of levels in each of `crossings`.

    `types` has a row of each, for a batch in which it is empty.
    """

    types: dict[str, Column]
    factors: list[FormulaFactor]
    crossings: list[list[FormulaFactor]]
    missing: str
    quota: Callable[[int], int]

    def _read(self, table: Table) -> tuple[dict[str, Column], dict[FormulaFactor, Column]]:
        read = {name: table.read(name) for name in self.types}
        for name in [name for name, column in read.items() if column.is_empty]:
            like = at_rows(self.types, np.zeros(table.length, int))[name]
            read[name] = like.blanked(read[name].missing)
        return read, on_new_rows(self.factors, read, table.length, {})

    def opaque(self, data: Any) -> list[tuple[dict[str, Column], Column]]:
        """For each opaque factor, the columns of a batch that it reads, and its values."""
        read, values = self._read(Table(data))
        factors = [factor for factor in self.factors if is_opaque(factor.node)]
        return [({name: read[name] for name in x.columns}, values[x]) for x in factors]

    def __call__(self, data: Any, recipe: Recipe | None = None) -> Survey:
        """With a recipe, the sample is of rows that are outside the span of its own."""
        read, values = self._read(table := Table(data))

        def pick(rows: Rows, length: int) -> np.ndarray:
            if recipe is not None:
                slack = recipe.arrays(table, [*recipe.values], missing=self.missing)[0]["aliased"]
                worst = abs(slack).argmax(axis=0)
                return worst[recipe.off_design(slack[worst])]
            own = {factor: rows.select(column) for factor, column in values.items()}
            keys = [rows.select(column).values for column in read.values() if column.levels]
            keys += [_combined([own[x].unrounded for x in crossing]) for crossing in self.crossings]
            return covering(length, self.quota(length), keys)

        return Survey.of(
            read, lambda: complete(table, read.values(), [*values.values()], self.missing), pick
        )


def _combined(keys: Sequence[np.ndarray]) -> np.ndarray:
    """A number for each combination of values."""
    joint = keys[0]
    for key in keys[1:]:
        (_, joint), (levels, codes) = (np.unique(x, return_inverse=True) for x in (joint, key))
        joint = joint * len(levels) + codes
    return joint


def _require_by_row(frame: Frame) -> None:
    for factor in (factor for factor in frame.found if factor.digest is not None):
        refuse(f"{factor.name!r} is computed across the rows")


def _summarised(statistics: Statistics, frame: Frame) -> list[FormulaFactor]:
    """The opaque Python of which only a statistic is left, as in `x - f(x).mean()`."""
    seen = {id(node) for factor in frame.found for node in walk(factor.node)}
    inner = {id(node): node for node in statistics.opaque if id(node) not in seen}
    return [FormulaFactor("a function inside a statistic", node) for node in inner.values()]


def _check_opaque(runner: Runner, surveyor: _Surveyor, rows: int, whole: bool) -> None:
    """No sample shows what a function does with all the rows, so run it on them, or say so.

    `whole` says whether the fit will read each part as one batch.
    """
    factors = [factor for factor in surveyor.factors if is_opaque(factor.node)]
    if rows * sum(len(factor.columns) for factor in factors) > _MOST_GATHERED:
        warn_of_opaque(factors, "on so many rows, and runs it on one batch at a time")
    elif factors:
        batches = [x for _, x in runner.map(surveyor.opaque, [*surveyor.types], whole)]
        for factor, own in zip(factors, zip(*batches)):
            columns = {name: joined([read[name] for read, _ in own]) for name in factor.columns}
            starts = np.cumsum([0, *[len(part.values) for _, part in own]])
            true = factor.task(columns, {}).attempt(int(starts[-1])).column
            if not all(holds_at(true, start, part) for start, (_, part) in zip(starts, own)):
                refuse(f"{factor.name!r} is computed across the rows")


def regress_in_parts(
    runner: Runner,
    scope: Mapping[str, Any],
    missing: str,
    read: Callable[[Frame], Reading],
    state: Callable[[Frame], ModelGraph],
) -> PartsSource:
    """`read` evaluates a formula's factors on a frame, and `state` makes its whole graph."""
    statistics, first = Statistics(runner), runner.head(_HEAD_ROWS)
    frame = Frame(head := Table(first), scope, statistics)
    empty = lambda: [column.name for column in frame.columns.values() if column.is_empty]
    try:
        reading = read(frame)
    except ValueError:
        if not empty():
            raise
    if later := [runner.head(_HEAD_ROWS, [name]) for name in empty()]:  # These show their types.
        reading = read(frame := Frame(Table(pandas().concat([first, *later])), scope, statistics))
    if reading.smooths or reading.times:
        raise NotInParts(
            "a smooth or ar1 couples rows that are in different parts; use bs() or ns()"
        )
    _require_by_row(frame)
    names = [*frame.columns]
    names.sort(key=lambda name: head.names.index(head.find(name)))
    unused = [name for name in head.names if name not in {*map(head.find, names)}]  # For `. - x`.
    quota = quota_for(runner, len(names))
    types = at_rows({name: frame.columns[name] for name in names}, np.zeros(1, int))
    surveyor = _Surveyor(types, [*frame.found], reading.crossings(frame), missing, quota)
    surveys = list(runner.map(surveyor, names))
    used = occupied(runner, surveys)
    sample = joint_sample(used)
    rows, inner = sum(x.rows + x.dropped for _, x in surveys), _summarised(statistics, frame)
    checker = replace(surveyor, factors=surveyor.factors + inner)
    _check_opaque(runner, checker, rows, bool(reading.groups))
    while True:
        graph = state(frame := Frame(Table(dict.fromkeys(unused) | sample), scope, statistics))
        _require_by_row(frame)
        # The fitted rows have been checked, so no pass runs them beside the sample.
        recipe = graph.definition.recipe
        expected = {name: replace(x, fitted=None) for name, x in recipe.expected.items()}
        recipe = replace(recipe, expected=expected)
        if not any(design.aliases.size for design in recipe.designs.values()):
            break
        found = runner.map(partial(surveyor, recipe=recipe), names)
        more = [(runner.name(i), x) for i, x in found if x.rows and len(x.sample[names[0]].values)]
        if not more:
            break
        used += more  # Columns that are aliased in the sample are not in the whole.
        sample = joint_sample(used)
    make = partial(apply_recipe, replace(graph.definition, recipe=recipe))
    return PartsSource(graph, runner, make, names, surveys)

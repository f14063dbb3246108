"""A formula on a table in parts: learnt from its statistics and a sample of every level."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from probkit.infer.data.columns import Rows
from probkit.infer.data.partitions import NotInParts
from probkit.infer.data.reading import Column
from probkit.infer.data.tables import Table
from probkit.infer.formulas.columns import Recipe
from probkit.infer.formulas.computing import at_rows, complete
from probkit.infer.formulas.factors import FormulaFactor, on_new_rows
from probkit.infer.formulas.frame import Frame
from probkit.infer.formulas.learning import Reading
from probkit.infer.formulas.operations import pandas
from probkit.infer.formulas.statistics import Statistics, refuse
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.loading import apply_recipe
from probkit.infer.parts.runners import Runner
from probkit.infer.parts.source import PartsSource, quota_for
from probkit.infer.parts.surveys import Survey, covering, joint_sample, occupied

_HEAD_ROWS = 1000  # Enough to show whether the user's own Python works row by row.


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

    def __call__(self, data: Any, recipe: Recipe | None = None) -> Survey:
        """With a recipe, the sample is of rows that are outside the span of its own."""
        table = Table(data)
        read = {name: table.read(name) for name in self.types}
        for name in [name for name, column in read.items() if column.is_empty]:
            like = at_rows(self.types, np.zeros(table.length, int))[name]
            read[name] = like.blanked(read[name].missing)
        values = on_new_rows(self.factors, read, table.length, {})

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
    for factor in (factor for factor in frame.found if factor.digest is not None):
        refuse(f"{factor.name!r} is computed across the rows")
    names = [*frame.columns]
    names.sort(key=lambda name: head.names.index(head.find(name)))
    unused = [name for name in head.names if name not in {*map(head.find, names)}]  # For `. - x`.
    quota = quota_for(runner, len(names))
    types = at_rows({name: frame.columns[name] for name in names}, np.zeros(1, int))
    surveyor = _Surveyor(types, [*frame.found], reading.crossings(frame), missing, quota)
    surveys = list(runner.map(surveyor, names))
    used = occupied(runner, surveys)
    while True:
        graph = state(Frame(Table(dict.fromkeys(unused) | joint_sample(used)), scope, statistics))
        recipe = graph.definition.recipe
        if not any(design.aliases.size for design in recipe.designs.values()):
            break
        found = runner.map(partial(surveyor, recipe=recipe), names)
        more = [(runner.name(i), x) for i, x in found if x.rows and len(x.sample[names[0]].values)]
        if not more:
            break
        used += more  # Columns that are aliased in the sample are not in the whole.
    make = partial(apply_recipe, graph.definition)
    return PartsSource(graph, runner, make, names, surveys)

"""A model's work on its data alone, split from the rest so that it can be done for other rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from probkit.core import ops
from probkit.core.structure.replay import Replay
from probkit.core.tensor import Tensor, peek
from probkit.core.variable import Variable
from probkit.infer.data.columns import hold, taken
from probkit.infer.graph import variants
from probkit.infer.graph.evaluation import over_draws
from probkit.infer.graph.sites import Run
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph


class Split:
    """A model, split at its statistics, and if `by_row` where its unknowns first meet the rows.

    `axes` has the axis of rows of each value there, or None for one that is to be a statistic, as
    numbers are, and all if the rows stay `whole`.
    """

    def __init__(self, model: ModelGraph, by_row: bool, whole: bool = False) -> None:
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
        self.axes = [None if whole else structure.row_axis(x) for x in self._values]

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
            run = model.substitute(model.sites, replay)
            for name, site in run.observations.items():
                if (weights := site.weights) is not None:  # Tracing has checked one subset's only.
                    run.observations[name] = replace(
                        site, weights=ops.where(weights < 0, np.nan, weights)
                    )
            return run

        found = variants.replayed(model, change, replace(model.data, columns=columns))
        return found, [*statistics.values()]


def _swapped(x: Tensor, axis: int | None) -> Tensor:
    return x.swapaxes(0, axis) if axis else x

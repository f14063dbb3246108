"""Joining a model's function to a table in parts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from probkit.infer.data.columns import Rows, complete_rows
from probkit.infer.data.partitions import NotInParts
from probkit.infer.data.reading import Column
from probkit.infer.data.tables import Table
from probkit.infer.graph.structure import structure_of
from probkit.infer.loading import check_options, column_arguments, load
from probkit.infer.messages import listed
from probkit.infer.parts.runners import Runner
from probkit.infer.parts.source import PartsSource, quota_for
from probkit.infer.parts.surveys import Survey, covering, joint_sample, occupied


def _survey(
    fn: Callable[..., Any],
    missing: str,
    coded: Sequence[str],
    quota: Callable[[int], int],
    data: Any,
) -> Survey:
    """The columns in `coded` have levels, even if they hold numbers."""
    table = Table(data)
    read = {x: table.read(x) for x in dict.fromkeys([*column_arguments(fn, table), *coded])}
    columns = {name: x for name, x in read.items() if isinstance(x, Column)}

    def pick(rows: Rows, length: int) -> Any:
        keys = [rows.select(x).values for n, x in columns.items() if x.levels or n in coded]
        width = max(x.values[0].size for x in columns.values() if len(x.values))
        return covering(
            length, max(quota(length) // -(-width // 16), 2), [x for x in keys if len(x) == length]
        )

    return Survey.of(read, lambda: complete_rows(table, columns.values(), missing), pick)


def load_in_parts(
    fn: Callable[..., Any],
    runner: Runner,
    missing: str,
    device: str | None,
    levels: Mapping[str, Sequence[Any]] | None,
) -> PartsSource:
    """As `load`, for a table in parts."""
    check_options(fn, missing)
    if missing == "impute":
        raise NotInParts("rows in parts cannot be imputed; use missing='drop', or a DataFrame")
    coded, names = list(levels or {}), None
    if runner.data.parts:
        names = [*column_arguments(fn, Table(runner.head(1))), *coded]
    while True:
        job = partial(_survey, fn, missing, coded, quota_for(runner, len(names or ())))
        surveys = list(runner.map(job, names))
        used = occupied(runner, surveys)
        sample = joint_sample(used)
        try:
            graph = load(fn, sample, missing, None, levels)
        except Exception:  # A part can name the row at fault.
            runner.keep(list(dict.fromkeys(index for index, x in surveys if x.rows)))
            list(runner.map(partial(_try, fn, missing, levels, sample), names))
            raise
        numbers = [n for n in graph.data.levels if getattr(sample.get(n), "levels", None) is None]
        if not (uncoded := [name for name in numbers if name not in coded]):
            break
        coded += uncoded  # `by=` has named columns whose levels only the parts know.
        names = names and [*names, *uncoded]
    if tables := structure_of(graph).tables(used[0][1].sample):
        raise NotInParts(
            f"{listed(tables)} is as long as a shard, but does not run over its rows; let the "
            "function read it from outside, or repeat it for each row"
        )
    make = partial(load, fn, missing=missing, device=device, levels=graph.data.levels)
    return PartsSource(graph, runner, make, names or list(sample), surveys)


def _try(fn: Any, missing: str, levels: Any, sample: Mapping[str, Any], data: Any) -> None:
    known = {name: x.levels for name, x in sample.items() if getattr(x, "levels", None)}
    load(fn, data, missing, None, known | dict(levels or {}))

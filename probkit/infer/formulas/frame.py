"""Reading a formula's factors from the table that is to be fitted."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from probkit.infer.data.columns import Rows, complete_rows, warn_of_totals
from probkit.infer.data.partitions import NotInParts
from probkit.infer.data.reading import Column, read_column
from probkit.infer.data.slips import check_levels
from probkit.infer.data.tables import Table
from probkit.infer.formulas import nodes
from probkit.infer.formulas.computing import Result, Task, at_rows, complete, compute, naming_term
from probkit.infer.formulas.expressions import Expression
from probkit.infer.formulas.factors import (
    FittedFactor,
    FormulaFactor,
    Kept,
    common_length,
    digest_of,
    same_values,
)
from probkit.infer.formulas.nodes import Apply, Frozen, Read
from probkit.infer.formulas.reading import Known, Reader, is_text
from probkit.infer.formulas.syntax import unquoted


@dataclass
class Frame:
    """Reads factors from the table to be fitted: on all its rows, and then on the complete ones.

    `scope` holds the caller's names, for the Python inside a formula. If the table is a sample,
    `whole` has the `Statistics` of all the rows. `version1` is set by `as_version1`. Python runs
    only in `finish`. `shown` has the columns that opaque Python got, as it got them.
    """

    table: Table
    scope: Mapping[str, Any]
    whole: Any = None
    columns: dict[str, Column] = field(default_factory=dict)
    found: dict[FormulaFactor, FittedFactor] = field(default_factory=dict)
    shown: dict[str, Kept] = field(default_factory=dict)
    rows: Rows = field(default_factory=Rows)
    length: int = 0
    version1: bool = False
    _factors: dict[tuple[str, str], FormulaFactor] = field(default_factory=dict)
    _checked: set[str] = field(default_factory=set)
    _tasks: dict[FormulaFactor, Task] = field(default_factory=dict)

    def as_version1(self, missing: str) -> Frame:
        """A new frame for the same factors, which drops incomplete rows before it computes them."""
        given = [found.column for factor, found in self.found.items() if factor.digest == ""]
        rows = complete_rows(self.table, [*self.columns.values(), *given], missing)
        return Frame(self.table, self.scope, rows=rows, version1=True)

    def column(self, name: str, *, as_levels: bool = False) -> FormulaFactor:
        """The factor that is a column. `as_levels` says that any value may label a level."""
        if self.table.find(name) is None and re.search(r"\.(dt|str|cat)\.", name):
            raise ValueError(f"the data have no column {name!r}; for Python, write I({name})")
        column = self._read(name, as_levels)
        if (name, "column") not in self._factors:
            self._factors[name, "column"] = factor = FormulaFactor(name, Read(name))
            self.found[factor] = FittedFactor(column)
        return self._factors[name, "column"]

    def python(self, code: str, *, flag: bool = False) -> FormulaFactor:
        """The factor that some Python computes. A `flag` has to be true or false."""
        key = code, "flag" if flag else "python"
        if key in self._factors:
            return self._factors[key]
        own = Expression(code, self.table, self.scope)
        columns = {x: self._read(x, x in own.wrapped, computed=True) for x in own.columns}
        self.length = self.length or self.table.length
        run = partial(self._run, Reader(own, self.whole, self.version1, flag))
        # Code may need a text column's levels, as `.cat` does. The second way gives it those.
        ways = [run, partial(run, categorical=True)][: 1 + any(map(is_text, columns.values()))]
        self._factors[key] = factor = FormulaFactor(code, Frozen(None))
        self._tasks[factor] = Task(code, columns, ways)
        self.found[factor] = FittedFactor(Column(code, np.zeros(0)))  # This keeps its place.
        return factor

    def _run(
        self, reader: Reader, columns: Mapping[str, Column], length: int, categorical: bool = False
    ) -> Known:
        known = reader.read(columns, length, categorical)
        if not columns:
            self._refuse_array_in_parts("it", known.value.data)
        return known

    def finish(self) -> None:
        """Run all the Python, and give its factors their nodes and values."""
        beside = [found.column for found in self.found.values()]
        for factor, result in compute(self._tasks, self.length, beside).items():
            self._settle(factor, result)

    def _settle(self, factor: FormulaFactor, result: Result) -> None:
        task, across = result.task, _across_rows(result)
        if across is not False and task.ways[1:]:  # New rows may lack levels that it needs to see.
            with contextlib.suppress(ValueError):
                other = task._replace(ways=task.ways[1:]).attempt(self.length)
                if same_values(other.column, result.column):
                    result, across = other, _across_rows(other)
        column, (node, value, categories), _ = result
        factor.node, factor.digest = node, digest_of(column) if across else None
        if not across and nodes.is_opaque(node):
            self.shown |= {name: Kept(x) for name, x in task.columns.items()}
        if isinstance(node, Read) and not categories:
            self._read(node.name, as_levels=False)
        elif column.times is not None and not categories:
            check_levels(column.take(None), self.table.row_name)
        about = getattr(value.data, "__formulaic_metadata__", None)
        fields = _fields(value.data, about) if column.values.ndim > 1 else None
        spans = bool(about and about.spans_intercept)
        floats = isinstance(node, Apply) and not fields and np.asarray(value.plain).dtype == float
        if floats and categories and column.missing is not None and not across:
            rows = np.flatnonzero(~column.missing)  # Gaps alone make pandas's whole numbers floats.
            again = factor.task(at_rows(task.columns, rows), {}).attempt(len(rows))
            floats = np.asarray(again.known.value.plain).dtype == float
        self.found[factor] = FittedFactor(column, fields, categories, spans, floats)

    def expression(
        self, text: str, *, as_levels: bool = False, flag: bool = False
    ) -> FormulaFactor:
        """The factor that an option names: a column, or else Python."""
        name = unquoted(text.strip())
        is_python = re.search(r"[(\[`*/%^+=<>~&|-]|\b(not|and|or|if) |^[\d.]+$", name)
        if name != text.strip() or self.table.find(name) is not None or not is_python:
            return self.column(name, as_levels=as_levels)
        return self.python(text.strip(), flag=flag)

    def constant(self, code: str) -> Any:
        """The value of some Python that reads no column."""
        own = Expression(code, self.table, self.scope)
        if own.columns:
            raise ValueError(f"{code!r} must be a constant, but {own.columns[0]!r} is not one")
        with naming_term(code):
            return Reader(own).read({}, self.length).value.data

    def given(self, name: str, values: Any) -> FormulaFactor:
        """The factor for one number, or for an array with a value for each of the table's rows."""
        self._refuse_array_in_parts(name, values)
        column = self.table.read_beside(name, values)
        if isinstance(column, int | float):
            factor, column = (
                FormulaFactor(name, Frozen(column)),
                read_column(name, [column] * self.length),
            )
        else:
            factor = FormulaFactor(name, Frozen(None), digest="")
        self.found[factor] = FittedFactor(self._one_per_row(name, column))
        return factor

    def _refuse_array_in_parts(self, name: str, values: Any) -> None:
        single = nodes.is_single(values) or getattr(values, "ndim", None) == 0
        if self.whole is not None and not single:
            raise NotInParts(
                f"{name} is an array, which cannot be matched to rows that are read in parts; "
                "make it a column of the data, and give that column's name"
            )

    def _read(self, name: str, as_levels: bool, computed: bool = False) -> Column:
        if name not in self.columns:
            column = self._one_per_row(name, self.table.read(name))
            as_released = self.version1 and is_text(column)  # It gave Python only categoricals.
            self.columns[name] = column.as_categories() if as_released else column
        column = self.columns[name]
        if column.levels is not None and not (computed and column.as_times()):
            key = name + " as levels" * as_levels
            if not {key, name} & self._checked:
                declared = column.declared or as_levels
                check_levels(replace(column.take(None), declared=declared), self.table.row_name)
            self._checked.add(key)
        return column

    def _one_per_row(self, name: str, column: Any) -> Column:
        column = self.rows.select(column) if self.rows.dropped else column
        first = dict(itertools.islice(self.columns.items(), 1))
        self.length = common_length(first | {name: column}) or 0
        if not self.length:
            raise ValueError("the table has no rows")
        return column

    def drop_incomplete(self, missing: str) -> None:
        """Keep the rows in which every factor has a value, or raise, as `missing` says."""
        if self.rows.dropped:
            return
        values = [found.column for found in self.found.values()]
        self.rows = complete(self.table, self.columns.values(), values, missing)
        warn_of_totals(self.columns.values(), self.rows)
        self.length -= self.rows.dropped
        for found in self.found.values():
            found.column = self.rows.select(found.column)


def _fields(data: Any, about: Any) -> list[str]:
    names = getattr(about, "column_names", None) or getattr(data, "columns", None)
    if names is None:
        names = data if isinstance(data, dict) else range(np.shape(data)[1])
    return [str(name) for name in names]


def _across_rows(result: Result) -> bool | None:
    """Whether a row's value depends on other rows, or on its place among them.

    The tree settles that, unless it calls Python that is not among the known operations. That is
    run again on every other row in reverse, and alone on the rows at the ends and extremes. None
    says that it gave the same values, but could not take one of those alone. Only a difference
    proves anything, so `on_new_rows` checks again whatever rows it is given.
    """
    whole, node, task = result.column, result.known.node, result.task
    if isinstance(node, Frozen):
        return not nodes.is_single(node.value)
    if nodes.shifts_rows(node):
        return True
    if not nodes.is_opaque(node):
        return False
    length = len(whole.values)
    present = np.arange(length) if whole.missing is None else np.flatnonzero(~whole.missing)
    if not present.size:
        return False
    firsts = [x.values.reshape(length, -1)[present, 0] for x in (whole, *task.columns.values())]
    ends = [at for x in map(np.nan_to_num, firsts) for at in (x.argmin(), x.argmax())]
    factor = FormulaFactor(task.name, node)
    answer: bool | None = False
    for rows in [present[::-2], *np.unique(present[[0, -1, *ends]])[:, None]]:
        try:
            again = factor.task(at_rows(task.columns, rows), {}).attempt(len(rows)).column
        except ValueError:
            if len(rows) > 1:
                return True
            answer = None  # Code that squeezes its arrays cannot take one row.
            continue
        if not same_values(again.take(None), whole.take(rows)):
            return True
    return answer

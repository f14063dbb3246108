"""Running a formula's Python on a table, of which some rows may be more than it can take."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from probkit.infer.data.columns import Rows, complete_rows
from probkit.infer.data.partitions import NotInParts
from probkit.infer.data.reading import Column, read_column
from probkit.infer.data.tables import Table
from probkit.infer.formulas import nodes
from probkit.infer.formulas.nodes import Value
from probkit.infer.formulas.reading import Known, is_text

Key = TypeVar("Key")
Way = Callable[[Mapping[str, Column], int], Known]  # Runs some Python on so many rows.


class Result(NamedTuple):
    """The values in every row, the run that gave them, and its task."""

    column: Column
    known: Known
    task: Task


class Task(NamedTuple):
    """Some Python, the columns that it reads, and the `ways` to run it, from the best."""

    name: str
    columns: Mapping[str, Column]
    ways: Sequence[Way]

    def attempt(self, length: int) -> Result:
        """The first result that has a value, from each way on all rows and then past their gaps.

        Failing that, it is what the best way came to, and that may be an error.
        """
        gaps = nodes.union([column.missing for column in self.columns.values()])
        skips = [None] if gaps is None or gaps.all() else [None, gaps]
        outcomes: list[Result | ValueError] = []
        for way, skip in itertools.product(self.ways, skips):
            try:
                with naming_term(self.name):
                    outcomes.append(result := self._run(way, skip, length))
                if _has_value(result.column):
                    return result
            except ValueError as error:
                outcomes.append(error)
        if isinstance(best := outcomes[len(skips) - 1], ValueError):
            raise self._explained(best)
        return best

    def _explained(self, error: ValueError) -> ValueError:
        """With the column that is the likely cause, which the libraries' errors do not name."""
        for name, column in self.columns.items():
            if column.is_empty:
                return ValueError(f"cannot compute {self.name!r}: column {name!r} has no values")
            if column.levels and is_text(column) and isinstance(error.__cause__, TypeError):
                error.args = (f"{error}; {name!r} is text, such as {column.levels[0]!r}",)
        return error

    def _run(self, way: Way, skip: np.ndarray | None, length: int) -> Result:
        if skip is None:
            known = way(self.columns, length)
            return Result(_as_column(self.name, known.value, length), known, self)
        rows = np.flatnonzero(~skip)
        known = way(at_rows(self.columns, rows), len(rows))
        if nodes.shifts_rows(known.node):
            raise ValueError(
                "part of it cannot take missing values, and leaving those rows out would change "
                "which rows are neighbours; make it a column of the table"
            )
        # A skipped row repeats another, and is marked.
        spread = _as_column(self.name, known.value, len(rows)).take(np.cumsum(~skip) - 1)
        return Result(replace(spread, missing=nodes.union([skip, spread.missing])), known, self)


def compute(
    tasks: Mapping[Key, Task], length: int, beside: Iterable[Column] = ()
) -> dict[Key, Result]:
    """Each task's result. To one that has no value, the rows that are dropped anyway become gaps.

    Those are the gaps of the other results, and of the columns `beside` them.
    """
    found = {}
    for key, task in tasks.items():
        with contextlib.suppress(ValueError):
            if _has_value((result := task.attempt(length)).column):
                found[key] = result
    others = [*beside, *[result.column for result in found.values()]]
    for key, task in tasks.items():
        if key not in found:
            gaps = nodes.union([column.missing for column in others])
            blanked = {
                name: x if gaps is None else x.blanked(gaps) for name, x in task.columns.items()
            }
            found[key] = task._replace(columns=blanked).attempt(length)
    return found


def _has_value(column: Column) -> bool:
    """Whether some row is present and finite. A bad value in a statistic spoils them all."""
    finite = column.values.dtype.kind != "f" or np.isfinite(column.values).any()
    return bool(finite) and not column.is_empty


@contextlib.contextmanager
def naming_term(name: str) -> Iterator[None]:
    """Makes any fault in some Python a ValueError that names it."""
    try:
        with np.errstate(all="ignore"):  # What is not finite is refused later, with its row.
            yield
    except MemoryError:
        raise
    except NotInParts as error:
        raise NotInParts(f"cannot compute {name!r}: {error}") from None
    except Exception as error:
        raise ValueError(f"cannot compute {name!r}: {error}") from error


def at_rows(columns: Mapping[str, Column], rows: np.ndarray) -> dict[str, Column]:
    """Some rows of the columns, with all their levels."""
    return {
        name: replace(x.take(rows), levels=x.levels, values=x.values[rows])
        for name, x in columns.items()
    }


def _as_column(name: str, value: Value, length: int) -> Column:
    data = getattr(value.data, "__wrapped__", value.data)  # formulaic wraps what it returns.
    if isinstance(data, Column):
        return data
    if hasattr(data, "iloc") and not np.array_equal(data.index, np.arange(length)):
        raise ValueError("its index is not that of the table, so its rows may not match")
    if isinstance(data, dict):
        data = np.column_stack([np.asarray(x, float) for x in data.values()])
    elif hasattr(data, "columns"):
        data = np.asarray(data, float)
    column = read_column(name, [data] * length if nodes.is_single(data) else data)
    if not isinstance(column, Column) or len(column.values) != length or column.values.ndim > 2:
        raise ValueError(f"it must give a value, or a row of numbers, for each of {length} rows")
    gaps = value.gaps if column.levels is None else nodes.union([value.gaps, column.missing])
    return replace(column, missing=gaps)


def complete(table: Table, read: Iterable[Column], values: list[Column], missing: str) -> Rows:
    """The rows in which all `values` are present. Gaps are put down to the columns `read`."""
    gaps = nodes.union([column.missing for column in values])
    if gaps is None:
        return Rows(table)
    causes = [_missing_within(column, gaps) for column in read]
    explained = nodes.union([column.missing for column in causes])
    rest = [_missing_within(x, gaps if explained is None else ~explained) for x in values]
    return complete_rows(table, causes + [x for x in rest if x.missing is not None], missing)


def _missing_within(column: Column, rows: np.ndarray) -> Column:
    return replace(
        column, missing=nodes.union([None if column.missing is None else column.missing & rows])
    )

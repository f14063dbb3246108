"""Factors: the values that a formula's terms multiply, on the fitted table and on new rows."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from probkit.infer.data.reading import Column
from probkit.infer.formulas import nodes
from probkit.infer.formulas.computing import Result, Task, compute
from probkit.infer.formulas.contrasts import Categories
from probkit.infer.formulas.nodes import Node, Read, Value
from probkit.infer.formulas.reading import Known
from probkit.infer.messages import listed, warn
from probkit.infer.parts.surveys import joined


@dataclass(eq=False)
class FormulaFactor:
    """One or more numbers for each row, or a code into `levels`.

    One that is computed across rows has the `digest` of its fitted values, and can give no others.
    """

    name: str
    node: Node
    levels: tuple[Any, ...] | None = None
    digest: str | None = None
    boolean: bool = False

    @property
    def columns(self) -> list[str]:
        """The names of the table's columns that it reads."""
        return list(dict.fromkeys(x.name for x in nodes.walk(self.node) if isinstance(x, Read)))

    def task(self, columns: Mapping[str, Column], expected: Mapping[str, Expected]) -> Task:
        """That of computing its values from those columns, in the form that is `expected`."""

        def run(some: Mapping[str, Column], length: int) -> Known:
            if any(x.is_empty for x in some.values()) and nodes.keeps_gaps(self.node):
                return Known(self.node, Value(np.zeros(length), np.ones(length, bool)))
            some = {k: expected[k].conform(x) if k in expected else x for k, x in some.items()}
            return Known(self.node, nodes.evaluate(self.node, some, length))

        return Task(self.name, {name: columns[name] for name in self.columns}, [run])

    def coded(self, column: Column) -> np.ndarray:
        """Its values as numbers, or as codes into the fitted levels."""
        if self.levels is not None:
            return column.take(None).recode(self.levels).values
        return column.values if column.levels is None else column.as_numbers().values


@dataclass(eq=False)
class Kept:
    """A fitted column, which does not travel: each group's model would take it to its worker."""

    column: Column | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Kept, ()

    def __deepcopy__(self, _: Any) -> Kept:
        return self


@dataclass(frozen=True)
class Expected:
    """What a column held in the fit: numbers, `levels`, or `times`, perhaps in a `zone`.

    One that opaque Python read is kept as `fitted`. A file holds neither that code nor these rows.
    """

    levels: tuple[Any, ...] | None = None
    declared: bool = False
    ordered: bool = False
    times: bool = False
    zone: str | None = None
    fitted: Kept | None = field(default=None, kw_only=True, metadata={"stored": False})

    @classmethod
    def of(cls, column: Column, fitted: Kept | None) -> Expected:
        """A description of `column`."""
        if not column.declared and column.as_times() is not None:
            zone = column.zone and str(column.zone)
            return cls(times=column.times is not None, zone=zone, fitted=fitted)
        return cls(column.levels, column.declared, column.ordered, fitted=fitted)

    def conform(self, column: Column) -> Column:
        """A new column in the form that the fitted one had."""
        if self.levels is not None:
            column = column.take(None).recode(self.levels)
            return replace(column, declared=self.declared, ordered=self.ordered)
        times = column.as_times()
        if not self.times:
            return column if column.levels is None or times else column.as_numbers()
        if times is None or (times.zone is None) != (self.zone is None):
            zone = f"in the zone {self.zone}" if self.zone else "with no time zone"
            raise ValueError(f"column {column.name!r} must hold times {zone}, as it did in the fit")
        return replace(times, declared=False, zone=self.zone)


@dataclass
class FittedFactor:
    """A factor on the fitted table. `fields` name its columns of numbers, if it has several."""

    column: Column
    fields: list[str] | None = None
    categories: Categories | None = None
    spans_intercept: bool = False
    floats: bool = False  # Whether whole numbers that label levels are written as 2.0.


def on_new_rows(
    factors: Sequence[FormulaFactor],
    columns: Mapping[str, Column],
    length: int,
    expected: Mapping[str, Expected],
) -> dict[FormulaFactor, Column]:
    """Each factor's values, not yet coded. Refuses what the fit would have computed otherwise."""
    tasks = {factor: factor.task(columns, expected) for factor in factors}
    read = {name for task in tasks.values() for name in task.columns}
    groups = [column for name, column in columns.items() if name not in read]
    found = compute({x: task for x, task in tasks.items() if x.digest is None}, length, groups)
    for factor, result in found.items():
        if nodes.is_opaque(factor.node) and not _keeps_to_its_rows(factor, result, expected):
            raise _across(factor)
    for factor in (x for x in factors if x.digest is not None):
        with contextlib.suppress(ValueError):
            beside = [*groups, *[result.column for result in found.values()]]
            found |= compute({factor: tasks[factor]}, length, beside)
        if factor not in found or digest_of(found[factor].column) != factor.digest:
            raise _across(factor)
        if not factor.columns:  # Then nothing shows that these are the fitted rows.
            warn(
                f"{factor.name!r} reads no column of the table, so it keeps its fitted values, "
                "and meets these rows by position; make it a column"
            )
    return {factor: found[factor].column for factor in factors}


def warn_of_opaque(factors: Sequence[FormulaFactor], where: str) -> None:
    """Say that nothing shows whether some Python gives these rows the values that it should."""
    warn(
        f"probkit cannot tell whether {listed([x.name for x in factors])} works row by row "
        f"{where}. If a row's value depends on others, as through counts or ranks, the results "
        "are wrong: make it a column of the table. Otherwise write it with x.map(f) or "
        "np.vectorize(f), which get one value at a time"
    )


def _across(factor: FormulaFactor) -> ValueError:
    return ValueError(
        f"{factor.name!r} is computed across the fitted table's rows, so it has no value "
        "for other rows; make it a column of the table, and fit again"
    )


def _keeps_to_its_rows(
    factor: FormulaFactor, new: Result, expected: Mapping[str, Expected]
) -> bool:
    """Whether the fitted rows and some new ones get the same values together as apart."""
    kept = [expected.get(name, Expected()).fitted for name in factor.columns]
    fitted = {name: x.column for name, x in zip(factor.columns, kept) if x and x.column}
    if not kept or None in kept or not new.column.values.size:
        return True
    if len(fitted) < len(kept):
        warn_of_opaque([factor], "in a model that has been pickled")
        return True
    given = {name: expected[name].conform(x) for name, x in new.task.columns.items()}
    both = {name: joined([x, given[name]]) for name, x in fitted.items()}
    run = lambda some: factor.task(some, expected).attempt(common_length(some) or 0).column
    try:
        together, before = run(both), run(fitted)
    except ValueError:
        return False
    return holds_at(together, 0, before) and holds_at(together, len(before.values), new.column)


def holds_at(whole: Column, start: int, part: Column) -> bool:
    """Whether a column has, from one of its rows on, all the values that another has."""
    rows = np.arange(len(part.values)) if part.missing is None else np.flatnonzero(~part.missing)
    a, b = whole.take(start + rows), part.take(rows)
    if a.levels and set(a.levels) == set(b.levels or ()):  # Their order is the fit's anyway.
        b = b.recode(a.levels)
    return not rows.size or same_values(a, b)


def same_values(a: Column, b: Column) -> bool:
    """Whether two columns agree, but for rounding."""
    if a.values.shape != b.values.shape or a.levels != b.levels:
        return False
    x, y = a.values.astype(float), b.values.astype(float)
    rounding = 1e-12 * np.max(abs(y), initial=0, where=np.isfinite(y))
    return np.allclose(x, y, rtol=1e-9, atol=rounding, equal_nan=True)


def digest_of(column: Column) -> str:
    """What shows that a factor has the values that it was fitted with."""
    values = column.values.astype(float)
    return hashlib.sha256(repr(column.levels).encode() + values.tobytes()).hexdigest()


def common_length(columns: Mapping[str, Any]) -> int | None:
    """How many rows some columns have, after checking that each has one value in each."""
    for name, column in columns.items():
        if not isinstance(column, Column) or column.values.ndim != 1:
            raise ValueError(f"column {name!r} must hold one value for each row")
    lengths = {name: len(column.values) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns differ in length: {lengths}")
    return next(iter(lengths.values()), None)

"""Factors: the values that a formula's terms multiply, on the fitted table and on new rows."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from probkit.infer.formulas.contrasts import Categories
from probkit.infer.formulas.expressions import Expression
from probkit.infer.formulas.nodes import Apply, Frozen, Node, Read, Value
from probkit.infer.formulas.operations import ACROSS_ROWS
from probkit.infer.formulas.reading import Reader, is_text
from probkit.infer.formulas.syntax import unquoted
from probkit.infer.messages import warn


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

    def compute(self, columns: Mapping[str, Column], length: int) -> Column:
        """Its values on `length` rows, not yet coded."""
        run = lambda some, n: _as_column(self.name, nodes.evaluate(self.node, some, n), n)
        return _past_gaps(self.name, run, {name: columns[name] for name in self.columns}, length)

    def on_new_rows(self, columns: Mapping[str, Column], length: int) -> Column:
        """As `compute`, but refusing what the fit would have computed otherwise."""
        if self.digest is None:
            return self.compute(columns, length)
        with contextlib.suppress(ValueError):
            if _digest(column := self.compute(columns, length)) == self.digest:
                if not self.columns:  # Then nothing shows that these are the fitted rows.
                    warn(
                        f"{self.name!r} reads no column of the table, so it keeps its fitted "
                        "values, and meets these rows by position; make it a column"
                    )
                return column
        raise ValueError(
            f"{self.name!r} is computed across the fitted table's rows, so it has no value for "
            "other rows; make it a column of the table, and fit again"
        )

    def coded(self, column: Column) -> np.ndarray:
        """Its values as numbers, or as codes into the fitted levels."""
        if self.levels is not None:
            return column.take(None).recode(self.levels).values
        return column.values if column.levels is None else column.as_numbers().values


@dataclass(frozen=True)
class Expected:
    """What a column held in the fit: numbers, `levels`, or `times`, perhaps in a `zone`."""

    levels: tuple[Any, ...] | None = None
    declared: bool = False
    ordered: bool = False
    times: bool = False
    zone: str | None = None

    @classmethod
    def of(cls, column: Column) -> Expected:
        """A description of `column`."""
        if not column.declared and column.as_times() is not None:
            return cls(times=column.times is not None, zone=column.zone and str(column.zone))
        return cls(column.levels, column.declared, column.ordered)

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


@dataclass
class Frame:
    """Reads factors from the table to be fitted: on all its rows, and then on the complete ones.

    `scope` holds the caller's names, for the Python inside a formula. If the table is a sample,
    `whole` has the `Statistics` of all the rows. `version1` is set by `as_version1`. Python that
    fails raises only in `finish`.
    """

    table: Table
    scope: Mapping[str, Any]
    whole: Any = None
    columns: dict[str, Column] = field(default_factory=dict)
    found: dict[FormulaFactor, FittedFactor] = field(default_factory=dict)
    rows: Rows = field(default_factory=Rows)
    length: int = 0
    version1: bool = False
    _factors: dict[tuple[str, str], FormulaFactor] = field(default_factory=dict)
    _checked: set[str] = field(default_factory=set)
    _again: dict[FormulaFactor, tuple[dict[str, Column], Any]] = field(default_factory=dict)

    def as_version1(self, missing: str) -> Frame:
        """A new frame for the same factors, which drops incomplete rows before it computes them."""
        given = [found.column for factor, found in self.found.items() if factor.digest == ""]
        rows = complete_rows(self.table, [*self.columns.values(), *given], missing)
        return Frame(self.table, self.scope, rows=rows, version1=True)

    def column(self, name: str, *, as_levels: bool = False) -> FormulaFactor:
        """The factor that is a column. `as_levels` says that any value may label a level."""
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
        reader = Reader(own, self.whole, self.version1, flag)
        columns = {x: self._read(x, x in own.wrapped, computed=True) for x in own.columns}
        self.length = self.length or self.table.length
        self._factors[key] = factor = FormulaFactor(code, Frozen(None))
        self._again[factor] = columns, partial(self._computed, factor, reader)
        self.found[factor] = FittedFactor(Column(code, np.zeros(0)))  # This keeps its place.
        with contextlib.suppress(ValueError):
            self.found[factor] = found = self._computed(factor, reader, columns)
            if found.column.values.dtype.kind != "f" or np.isfinite(found.column.values).any():
                del self._again[factor]
        return factor

    def finish(self) -> None:
        """Compute again what failed or gave no number, without the rows that are dropped anyway."""
        causes = [found.column for x, found in self.found.items() if x not in self._again]
        for factor, (columns, compute) in self._again.items():
            self.found[factor] = compute(_with_gaps_of(causes, columns))
        self._again.clear()

    def _computed(
        self, factor: FormulaFactor, reader: Reader, columns: Mapping[str, Column]
    ) -> FittedFactor:
        """Run a factor's Python, and give the factor its node.

        Code that we cannot see into may need a text column's levels, as `pd.get_dummies` does on
        new rows. So it gets a categorical, unless that fails or changes its values.
        """
        read = partial(self._reading, factor.name, reader, columns)
        own = found = None
        try:
            own, found = read(categorical=False)
        except ValueError as error:
            failure = error
        # The first rows of a table in parts may lack some levels.
        has_text = self.whole is None and any(map(is_text, columns.values()))
        if has_text and (own is None or _calls_python(own.node)):
            with contextlib.suppress(ValueError):
                other, again = read(categorical=True)
                if found is None or self.version1 or _same(again.column, found.column):
                    own, found = other, again
        if own is None or found is None:
            raise failure
        factor.node, factor.digest = own.node, own.digest
        return found

    def _reading(
        self, code: str, reader: Reader, columns: Mapping[str, Column], categorical: bool
    ) -> tuple[FormulaFactor, FittedFactor]:
        readings = []

        def run(some: Mapping[str, Column], length: int) -> Column:
            readings.append(known := reader.read(some, length, categorical))
            if not some:
                self._refuse_array_in_parts("it", known.value.data)
            if length < self.length and _shifts_rows(known.node):
                raise ValueError(
                    "part of it cannot take missing values, and leaving those rows out would "
                    "change which rows are neighbours; make it a column of the table"
                )
            return _as_column(code, known.value, length)

        column = _past_gaps(code, run, columns, self.length)
        node, value, categories = readings[-1]
        if isinstance(node, Read) and not categories:
            self._read(node.name, as_levels=False)
        elif column.times is not None and not categories:
            check_levels(column.take(None), self.table.row_name)
        factor = FormulaFactor(code, node)
        if _across_rows(factor, columns, column):
            factor.digest = _digest(column)
        about = getattr(value.data, "__formulaic_metadata__", None)
        fields = _fields(value.data, about) if column.values.ndim > 1 else None
        spans = bool(about and about.spans_intercept)
        floats = isinstance(node, Apply) and not fields and np.asarray(value.plain).dtype == float
        return factor, FittedFactor(column, fields, categories, spans, floats)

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
        with _computing(code):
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
            self.columns[name] = self._one_per_row(name, self.table.read(name))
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


def common_length(columns: Mapping[str, Any]) -> int | None:
    """How many rows some columns have, after checking that each has one value in each."""
    for name, column in columns.items():
        if not isinstance(column, Column) or column.values.ndim != 1:
            raise ValueError(f"column {name!r} must hold one value for each row")
    lengths = {name: len(column.values) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns differ in length: {lengths}")
    return next(iter(lengths.values()), None)


def complete(table: Table, read: Iterable[Column], values: list[Column], missing: str) -> Rows:
    """The rows in which all `values` are present. Gaps are put down to the columns `read`."""
    gaps = nodes.union([column.missing for column in values])
    if gaps is None:
        return Rows(table)
    causes = [_missing_within(column, gaps) for column in read]
    explained = nodes.union([column.missing for column in causes])
    rest = [_missing_within(x, gaps if explained is None else ~explained) for x in values]
    return complete_rows(table, causes + [x for x in rest if x.missing is not None], missing)


def on_new_rows(
    factors: Sequence[FormulaFactor], columns: Mapping[str, Column], length: int
) -> dict[FormulaFactor, Column]:
    """Each factor's values. One that fails is spared the incomplete rows, as in `Frame.finish`."""
    found = {}
    for factor in factors:
        with contextlib.suppress(ValueError):
            found[factor] = factor.on_new_rows(columns, length)
    if len(found) < len(set(factors)):
        columns = _with_gaps_of(found.values(), columns)
    return {x: found.get(x) or x.on_new_rows(columns, length) for x in factors}


def _with_gaps_of(causes: Iterable[Column], columns: Mapping[str, Column]) -> dict[str, Column]:
    """The columns, missing also where any of the `causes` is, so no value there can do harm."""
    gaps = nodes.union([column.missing for column in causes])
    return {name: x if gaps is None else x.blanked(gaps) for name, x in columns.items()}


def _missing_within(column: Column, rows: np.ndarray) -> Column:
    return replace(
        column, missing=nodes.union([None if column.missing is None else column.missing & rows])
    )


@contextlib.contextmanager
def _computing(name: str) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):  # What is not finite is refused later, with its row.
            yield
    except MemoryError:
        raise
    except NotInParts as error:
        raise NotInParts(f"cannot compute {name!r}: {error}") from None
    except Exception as error:
        raise ValueError(f"cannot compute {name!r}: {error}") from error


def _past_gaps(
    name: str, run: Callable[..., Column], columns: Mapping[str, Column], length: int
) -> Column:
    """`run(columns, length)`. Code that cannot take missing values gets the rows without any."""
    gaps = nodes.union([column.missing for column in columns.values()])
    if gaps is None or gaps.all():
        with _computing(name):
            return run(columns, length)
    with contextlib.suppress(ValueError), _computing(name):
        whole = run(columns, length)
        if whole.missing is None or not whole.missing.all():
            return whole
    present = np.flatnonzero(~gaps)
    with _computing(name):
        part = run(_at_rows(columns, present), len(present))
    spread = part.take(np.cumsum(~gaps) - 1)  # A gap repeats another row, and is marked.
    return replace(spread, missing=nodes.union([gaps, spread.missing]))


def _at_rows(columns: Mapping[str, Column], rows: np.ndarray) -> dict[str, Column]:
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


def _fields(data: Any, about: Any) -> list[str]:
    names = getattr(about, "column_names", None) or getattr(data, "columns", None)
    if names is None:
        names = data if isinstance(data, dict) else range(np.shape(data)[1])
    return [str(name) for name in names]


def _digest(column: Column) -> str:
    values = column.values.astype(float)
    return hashlib.sha256(repr(column.levels).encode() + values.tobytes()).hexdigest()


def _calls_python(node: Node) -> bool:
    """Whether a tree calls anything but the known operations."""
    return any(isinstance(x, Apply) and not isinstance(x.function, str) for x in nodes.walk(node))


def _shifts_rows(node: Node) -> bool:
    return any(isinstance(x, Apply) and x.function in ACROSS_ROWS for x in nodes.walk(node))


def _across_rows(factor: FormulaFactor, columns: Mapping[str, Column], whole: Column) -> bool:
    """Whether a row's value depends on other rows, or on its place among them.

    The tree settles that, unless it calls Python that is not among the known operations. That is
    run again on every other row in reverse, and alone on the rows at the ends and extremes.
    """
    if isinstance(factor.node, Frozen):
        return not nodes.is_single(factor.node.value)
    if _shifts_rows(factor.node):
        return True
    if not _calls_python(factor.node):
        return False
    length = len(whole.values)
    present = np.arange(length) if whole.missing is None else np.flatnonzero(~whole.missing)
    if not present.size:
        return False
    firsts = [x.values.reshape(length, -1)[present, 0] for x in (whole, *columns.values())]
    ends = [at for x in map(np.nan_to_num, firsts) for at in (x.argmin(), x.argmax())]
    for rows in [present[::-2], *np.unique(present[[0, -1, *ends]])[:, None]]:
        try:
            again = factor.compute(_at_rows(columns, rows), len(rows)).take(None)
        except ValueError:
            if len(rows) > 1:
                return True
            continue  # Code that squeezes its arrays cannot take one row.
        if not _same(again, whole.take(rows)):
            return True
    return False


def _same(a: Column, b: Column) -> bool:
    if a.values.shape != b.values.shape or a.levels != b.levels:
        return False
    x, y = a.values.astype(float), b.values.astype(float)
    rounding = 1e-12 * np.max(abs(y), initial=0, where=np.isfinite(y))
    return np.allclose(x, y, rtol=1e-9, atol=rounding, equal_nan=True)

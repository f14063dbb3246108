"""One column of any library, read into NumPy: its values, levels and gaps."""

from __future__ import annotations

import datetime
import itertools
import numbers
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from probkit.core.devices import CPU, is_device_array, move
from probkit.core.extras import optional
from probkit.core.operand import Operand
from probkit.core.ops.elementwise import may_hold_nan
from probkit.core.ops.sparse_products import SparseRows, is_sparse
from probkit.core.primitive import quietly
from probkit.infer.data.levels import as_time, find_levels, loosely, zone_of
from probkit.infer.messages import listed, suggestion, warn

_MOST_PADDING, _FREE_PADDING = 16, 10**6  # For each entry of a sparse matrix, and in all.
_FEWEST_LENT = 2**17  # Rows. A shorter column is copied in a tenth of a millisecond.
_SPARSEST_MARKED = 8  # Integers in their range for each entry, up to which marking beats sorting.
_SPARE_ZEROS = re.compile(r"^0+(?=\d)|\.0+$")  # As in "007" and "7.0".
PLAIN = re.compile(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?", re.ASCII)  # A number that any reader takes.
_TIMES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)


@dataclass(frozen=True)
class Column:
    """Numbers, or else codes into `levels`. `missing` marks rows, and is None if none is."""

    name: str
    values: np.ndarray
    missing: np.ndarray | None = None
    levels: tuple[Any, ...] | None = None
    declared: bool = False  # Whether the user has said that these are categories.
    ordered: bool = False  # And that the order of their levels means something.
    times: np.ndarray | None = None  # Each row's date or duration, if the levels label those.
    zone: Any = None  # The dates' time zone, if they have one; `times` are then in UTC.
    width: int | None = None  # How many columns a sparse matrix has, if `values` packs one.
    exact: np.ndarray | None = None  # Each row's number, if `values` has rounded whole ones.

    @property
    def unrounded(self) -> np.ndarray:
        """The values, with all the digits that tell one long ID from another."""
        return self.values if self.exact is None else self.exact

    @property
    def is_empty(self) -> bool:
        """Whether every row is missing. Such a column is read as numbers, whatever was meant."""
        return self.missing is not None and bool(self.missing.all())

    def take(self, rows: np.ndarray | None) -> Column:
        """The column at those rows (all, if None), with only the levels that occur there."""
        values, missing, times, exact = (
            x if rows is None or x is None else x[rows]
            for x in (self.values, self.missing, self.times, self.exact)
        )
        assert values is not None
        missing = _unless_empty(missing)
        column = replace(self, values=values, missing=missing, times=times, exact=exact)
        if self.levels is None:
            return column
        used = np.bincount(values[values >= 0], minlength=len(self.levels)) > 0
        codes = np.append(np.cumsum(used) - 1, -1)[values]
        return replace(column, values=codes, levels=tuple(itertools.compress(self.levels, used)))

    def blanked(self, rows: np.ndarray) -> Column:
        """The column with gaps in the rows that a mask marks, beside its own."""
        missing = rows if self.missing is None else rows | self.missing
        values = self.values if self.levels is None else np.where(rows, -1, self.values)
        times = self.times
        times = times if times is None else np.where(rows, np.array("NaT", times.dtype), times)
        return replace(self, values=values, missing=missing, times=times)

    def as_categories(self) -> Column:
        """The column with each distinct value as a level."""
        if self.levels is not None:
            return replace(self, declared=True)
        distinct, codes = factorised(self.unrounded)
        levels, codes = tuple(map(_tidy, distinct.tolist())), codes.reshape(self.values.shape)
        column = replace(self, values=codes, levels=levels, declared=True, exact=None)
        if self.missing is None or codes.ndim > 1:
            return column
        return column.blanked(self.missing).take(None)  # A gap is no level.

    def with_nans(self) -> Column:
        """The column with NaN at its gaps, which whole numbers and booleans only mark."""
        if self.missing is None or self.levels is not None or np.isnan(self.values).any():
            return self
        values = self.values.astype(np.float64)
        values[self.missing] = np.nan
        return replace(self, values=values)

    def as_numbers(self) -> Column:
        """A column of categories as the numbers that label them. Raises if they are text."""
        if words := [x for x in self.levels or () if not isinstance(x, numbers.Real)]:
            # One slip makes a file's reader keep the whole column as text.
            odd = next((x for x in words if not PLAIN.fullmatch(str(x))), words[0])
            raise ValueError(
                f"column {self.name!r} holds {odd!r}, where the fit read a number or a date; "
                "correct or convert it"
            )
        return _read_numbers(self.name, self.levels or (), self.values, self.missing)

    def as_times(self) -> Column | None:
        """The column with its `times`, or None unless each level is or spells one kind of time."""
        if self.times is not None:
            return self
        found = list(itertools.takewhile(lambda x: x is not None, map(as_time, self.levels or ())))
        if len(found) != len(self.levels or ()) or len(set(map(type, found))) != 1:
            return None
        table = np.array(found)
        times = np.append(table, np.array("NaT", table.dtype))[self.values]
        return replace(self, times=times, zone=zone_of((self.levels or ())[0]))

    def recode(self, known: Sequence[Any], *, extend: bool = False) -> Column:
        """The column in the coding `known`. Other levels follow them if `extend`, or raise."""
        column = self.as_categories()
        assert column.levels is not None
        found = find_levels(column.levels, known)
        unseen = [level for level, code in zip(column.levels, found) if code is None]
        if unseen and not extend:
            raise ValueError(
                f"column {self.name!r} holds {listed(unseen)}, which the fitted data did not, so "
                f"nothing is known about it; {suggestion(unseen[0], known)}"
            )
        if unseen:
            _warn_of_respelling(self.name, unseen, known)
        fresh = iter(range(len(known), len(known) + len(unseen)))
        table = np.array([next(fresh) if code is None else code for code in found] + [-1])
        return replace(column, values=table[column.values], levels=(*known, *unseen))


def _warn_of_respelling(name: str, unseen: Sequence[Any], known: Sequence[Any]) -> None:
    """A slip in a group's label would otherwise lose that group's effect without a word."""
    key = lambda label: _SPARE_ZEROS.sub("", loosely(label))
    fitted = {key(label): label for label in known}
    if slips := [label for label in unseen if key(label) in fitted]:
        warn(
            f"column {name!r} holds {slips[0]!r}, which counts as a new level, though the fitted "
            f"data have {fitted[key(slips[0])]!r}; if they are one level, spell them alike"
        )


def read_column(name: str, value: Any) -> Any:
    """`value` as a Column, which may share its memory. What is no array is given back."""
    if hasattr(type(value), "categories"):
        value = optional("pandas", "reading categories").Series(value)
    if is_pandas(value, "Series") and (column := _read_pandas(name, value)):
        return column
    if is_sparse(value):
        return _read_sparse(name, value)
    if isinstance(value, Operand):
        value = value.numpy()
    elif is_device_array(value):
        value = move(value, CPU)
    if isinstance(value, np.generic | np.ndarray) and not value.shape:
        return value.item()
    if hasattr(value, "to_native"):
        return _read_series(name, value)
    if hasattr(value, "to_frame") and not hasattr(value, "nlevels"):
        narwhals = optional("narwhals", "reading a Series")
        return _read_series(name, narwhals.from_native(value, series_only=True))
    if not isinstance(value, list | tuple | range) and not hasattr(value, "__array__"):
        return value
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"the rows of column {name!r} differ in length") from None
    # A gap among words would become the word "nan", and one among long IDs would round them.
    if not isinstance(value, np.ndarray) and (
        array.dtype.kind in "US" or (array.dtype == float and beyond_floats(array).any())
    ):
        array = np.array(value.to_pylist() if hasattr(value, "to_pylist") else value, object)
    mask = np.ma.getmaskarray(value) if hasattr(value, "_mask") else None
    return _read_array(name, array, mask)


def _read_sparse(name: str, matrix: Any) -> Any:
    """A Column, unless a few long rows would make the others mostly padding."""
    rows = matrix.tocsr(copy=True)
    rows.sum_duplicates()
    if rows.ndim != 2 or rows.dtype.kind == "c":
        raise ValueError(f"the sparse column {name!r} must be a real matrix")
    padded = rows.shape[0] * int(np.diff(rows.indptr).max(initial=0))
    if padded > _MOST_PADDING * (rows.nnz + rows.shape[0]) + _FREE_PADDING:
        return rows
    return replace(_read_array(name, SparseRows.pack(rows), None), width=rows.shape[1])


def is_pandas(value: Any, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("pandas"), kind, ()))


def _read_pandas(name: str, series: Any) -> Column | None:
    """The usual dtypes, without narwhals, whose import takes longer than a small fit."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        array = series.to_numpy()  # It is read-only if pandas copies on write.
        lend = len(array) >= _FEWEST_LENT and array.dtype == float and not array.flags.writeable
        return _read_array(name, np.asarray(_Loan(series)) if lend else array, None)
    if hasattr(dtype, "categories"):
        codes = series.cat.codes.to_numpy().astype(np.int64)
        levels = tuple(map(_tidy, dtype.categories.tolist()))
        return Column(name, codes, _unless_empty(codes < 0), levels, True, bool(dtype.ordered))
    if dtype.name in ("str", "string"):  # Only the distinct values need pass through Python.
        codes, distinct = series.factorize(use_na_sentinel=False)
        return _read_objects(name, np.asarray(distinct, object), None).take(codes)
    return None


class _Loan:
    """The base of a Series' array. While it lives, pandas copies the values before any write."""

    def __init__(self, series: Any) -> None:
        self._series = series.copy(deep=False)
        self.__array_interface__ = self._series.to_numpy().__array_interface__


def is_lent(array: np.ndarray) -> bool:
    """Whether a column's values stay as they are when the user changes its table."""
    return isinstance(array.base, _Loan)


def _read_series(name: str, series: Any) -> Column:
    narwhals = optional("narwhals", "reading a DataFrame")
    native, dtype = series.to_native(), series.dtype
    if hasattr(native, "iloc") and (column := _read_pandas(name, native)):
        return column
    mask = None if dtype.is_float() else _unless_empty(series.is_null().to_numpy())
    if mask is not None and (dtype.is_integer() or dtype == narwhals.Boolean):
        series = series.fill_null(0 if dtype.is_integer() else False)
    too_wide = dtype in (narwhals.Int128, narwhals.UInt128)  # For NumPy.
    array = np.array(series.to_list(), object) if too_wide else series.to_numpy()
    if dtype == narwhals.Boolean:
        array = array.astype(bool, copy=False)
    column = _read_array(name, array, mask)
    if dtype == narwhals.Enum:
        return replace(column.recode(dtype.categories, extend=True), ordered=True)
    zone = getattr(dtype, "time_zone", None)
    return replace(column, declared=dtype == narwhals.Categorical, zone=zone)


def _read_array(name: str, array: np.ndarray, mask: np.ndarray | None) -> Column:
    if array.dtype.kind == "c":
        return Column(name, array)
    if array.dtype.kind not in "biuf":
        return _read_objects(name, array, mask)
    if array.dtype == np.uint64 and array.max(initial=0) > np.iinfo(np.int64).max:
        return Column(name, array.astype(np.float64), _by_row(mask), exact=array)
    # Narrow types would overflow or round in the model's own arithmetic.
    array = array.astype({"b": bool, "f": np.float64}.get(array.dtype.kind, np.int64), copy=False)
    if array.dtype.kind == "f" and (not array.flags.forc or quietly(may_hold_nan, array)):
        mask = np.isnan(array) if mask is None else mask | np.isnan(array)
    return Column(name, array, _by_row(mask))


def _read_objects(name: str, array: np.ndarray, mask: np.ndarray | None) -> Column:
    if array.dtype.kind in "mM":
        times, codes = np.unique(array, return_inverse=True)
        labels = _read_objects(name, np.where(np.isnat(times), "", times.astype("U")), None)
        mask = np.isnat(array) if mask is None else mask | np.isnat(array)
        codes = np.where(mask, -1, labels.values[codes.reshape(array.shape)])
        return Column(name, codes, _by_row(mask), labels.levels, times=array)
    seen: dict[Any, int] = {}
    try:
        codes = np.array([seen.setdefault(x, len(seen)) for x in array.ravel().tolist()], np.int64)
    except TypeError:
        if any(isinstance(x, Mapping | set) for x in array.flat):
            raise TypeError(
                f"column {name!r} has a mapping or a set for a value; give a list, as "
                "to_dict('list') does"
            ) from None
        return _read_array(name, np.asarray(read_column(name, array.tolist()).values), mask)
    distinct, codes = list(seen), codes.reshape(array.shape)
    absent = np.array([_is_missing(x) for x in distinct], bool)
    present = [x for x, gone in zip(distinct, absent) if not gone]
    mask = absent[codes] if mask is None else mask | absent[codes]
    if all(map(_is_number, present)):
        filled = [False if gone else x for x, gone in zip(distinct, absent)]
        return _read_numbers(name, filled, codes, mask)
    levels = sorted(present, key=str)
    rank = {level: i for i, level in enumerate(levels)}
    codes = np.array([rank.get(x, -1) for x in distinct], np.int64)[codes]
    column = Column(name, np.where(mask, -1, codes), _by_row(mask), tuple(levels))
    if all(isinstance(x, _TIMES) for x in present):
        return column.as_times() or column
    return column


def _read_numbers(
    name: str, distinct: Sequence[Any], codes: np.ndarray, mask: np.ndarray | None
) -> Column:
    table = np.array(distinct)
    table = table.astype(float) if table.dtype == object else table
    column = _read_array(name, table[codes], mask)
    if table.dtype != float or not (long := beyond_floats(table)).any():
        return column
    exact = [int(x) if whole else y for x, y, whole in zip(distinct, table.tolist(), long)]
    return (
        column if exact == table.tolist() else replace(column, exact=np.array(exact, object)[codes])
    )


def beyond_floats(values: np.ndarray) -> np.ndarray:
    """Which finite numbers are so large that floats skip whole numbers there."""
    return np.asarray(np.isfinite(values) & (abs(values) >= 2**53))


def factorised(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct values, and each entry's place there. Dense integers need no sort."""
    if values.dtype == np.int64 and values.size:
        low = values.min()
        if int(values.max()) - int(low) < _SPARSEST_MARKED * values.size:
            offsets = values.ravel() - low
            used = np.zeros(offsets.max() + 1, bool)
            used[offsets] = True
            return low + np.flatnonzero(used), (np.cumsum(used) - 1)[offsets]
    return np.unique(values, return_inverse=True)


def _is_number(x: Any) -> bool:
    return isinstance(x, numbers.Number | np.bool) and not isinstance(x, np.timedelta64)


def _is_missing(x: Any) -> bool:
    if isinstance(x, str):
        return not x.strip()
    return x is None or type(x).__name__ in ("NAType", "NaTType") or x != x


def _unless_empty(mask: np.ndarray | None) -> np.ndarray | None:
    return mask if mask is not None and mask.any() else None


def _by_row(mask: np.ndarray | None) -> np.ndarray | None:
    mask = _unless_empty(mask)
    return None if mask is None else np.any(mask.reshape(len(mask), -1), axis=1).ravel()


def _tidy(level: Any) -> Any:
    """Whole numbers label alike, whether or not a gap once turned their column to floats."""
    return int(level) if isinstance(level, float) and level.is_integer() else level

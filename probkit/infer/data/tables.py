"""Reading the columns of a mapping or a DataFrame into NumPy, and judging what they hold."""

from __future__ import annotations

import copy
import datetime
import itertools
import numbers
import re
import sys
import unicodedata
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from probkit.core.devices import CPU, is_device_array, move
from probkit.core.extras import optional
from probkit.core.operand import Operand
from probkit.core.ops.sparse_products import SparseRows, is_sparse
from probkit.infer.data.levels import as_time, find_levels, zone_of
from probkit.infer.messages import listed, suggestion, warn

_NUMBER = re.compile(
    r"[<>~'(]?[-+−]?[$€£¥]?\s?[-+−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?\s?[%$€£¥)-]?"
)
_PLACEHOLDERS = {"na", "n/a", "#n/a", "nan", "null", "<na>", "?", "-", "--", "."}
_MOST_PADDING, _FREE_PADDING = 16, 10**6  # For each entry of a sparse matrix, and in all.
_FEWEST_LENT = 2**17  # Rows. A shorter column is copied in a tenth of a millisecond.
_CHECKED_AT_ONCE = 2**15  # Entries, whose copy then stays in the cache.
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

    def take(self, rows: np.ndarray | None) -> Column:
        """The column at those rows (all, if None), with only the levels that occur there."""
        values = self.values if rows is None else self.values[rows]
        missing = self.missing if rows is None or self.missing is None else self.missing[rows]
        times = self.times if rows is None or self.times is None else self.times[rows]
        column = replace(self, values=values, missing=_unless_empty(missing), times=times)
        if self.levels is None:
            return column
        used = np.bincount(values[values >= 0], minlength=len(self.levels)) > 0
        codes = np.append(np.cumsum(used) - 1, -1)[values]
        return replace(column, values=codes, levels=tuple(itertools.compress(self.levels, used)))

    def as_categories(self) -> Column:
        """The column with each distinct value as a level."""
        if self.levels is not None:
            return replace(self, declared=True)
        distinct, codes = np.unique(self.values, return_inverse=True)
        levels = tuple(map(_tidy, distinct.tolist()))
        return replace(self, values=codes.reshape(self.values.shape), levels=levels, declared=True)

    def with_nans(self) -> Column:
        """The column with NaN at its gaps, which whole numbers and booleans only mark."""
        if self.missing is None or self.levels is not None or np.isnan(self.values).any():
            return self
        values = self.values.astype(np.float64)
        values[self.missing] = np.nan
        return replace(self, values=values)

    def as_numbers(self) -> Column:
        """A column of categories as the numbers that label them. Raises if they are text."""
        for level in self.levels or ():
            if not isinstance(level, numbers.Real):
                raise ValueError(f"column {self.name!r} held numbers in the fit, but now {level!r}")
        return Column(self.name, np.array(self.levels)[self.values])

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
        fresh = iter(range(len(known), len(known) + len(unseen)))
        table = np.array([next(fresh) if code is None else code for code in found] + [-1])
        return replace(column, values=table[column.values], levels=(*known, *unseen))


class Table:
    """A mapping of arrays, or any DataFrame that narwhals knows, read a column at a time.

    Its copy is shallow. Columns that are read later, as groups are, then keep to the rows that were
    read first, if the user has since sorted the table or replaced a column.
    """

    def __init__(self, data: Any) -> None:
        self._index = None
        self._checksums: dict[Any, int] = {}
        self.length = 0  # Known only for a DataFrame.
        if isinstance(data, np.ndarray) and data.dtype.names:
            data = {name: data[name] for name in data.dtype.names}
        if isinstance(data, Mapping):
            self._source, self.names = dict(data) if isinstance(data, dict) else data, list(data)
            return
        if not hasattr(data, "collect_schema") and not hasattr(data, "columns"):
            raise TypeError(
                f"data must be a mapping of names to arrays, or a DataFrame, not a "
                f"{type(data).__name__}"
            )
        if is_dask(data):
            data = data.compute()
        if hasattr(data, "iloc") and not data.columns.is_unique:
            repeated = data.columns[data.columns.duplicated()]
            raise ValueError(f"the table has several columns named {listed(repeated)}; rename them")
        if _is_pandas(data, "DataFrame"):
            self._source = data.copy(deep=False)
            self.names, self.length = list(data.columns), len(data)
            self._index = data.index
            return
        narwhals = optional("narwhals", "reading a DataFrame")
        frame = narwhals.from_native(data)
        frame = frame.collect() if isinstance(frame, narwhals.LazyFrame) else frame
        frame = frame.clone() if frame.implementation.is_polars() else frame
        self._source, self.names, self.length = frame, list(frame.columns), len(frame)
        self._index = narwhals.maybe_get_index(frame)

    def sealed(self) -> Table:
        """Itself, for a model to keep: no edit in place of a dict's columns gets past `read_later`.

        Arrays get a checksum, which takes no memory. Series and lists are copied, but share their
        values.
        """
        source = self._source if isinstance(self._source, dict) else {}
        for name, x in [*source.items()]:
            if isinstance(x, np.ndarray) and not x.dtype.hasobject:
                # Only vectors are read later, and a file that cannot be written need not be read.
                if x.ndim == 1 and getattr(x, "mode", None) != "r":
                    self._checksums[name] = _checksum(x)
            elif isinstance(x, np.ndarray | list) or hasattr(x, "to_frame"):
                source[name] = copy.copy(x)
            elif hasattr(x, "categories"):
                source[name] = x.copy()
        return self

    def read_later(self, name: str) -> Any:
        """As `read`, at any time after the table was `sealed`."""
        key = self.find(name)
        if key in self._checksums and self._checksums[key] != _checksum(self._source[key]):
            raise ValueError(
                f"column {key!r} has been edited in place since the model was made, so it may not "
                "match the fitted rows; make the model again, or from a copy of that array"
            )
        return self.read(name)

    def find(self, name: str) -> Any:
        """The column that `name` means, or None.

        An identifier, which cannot hold punctuation, stands for any: `ph_ecog` can mean "ph.ecog".
        Another name has to be spelt as the column's is, since "cd4+" is not "cd4-".
        """
        if name in self.names:
            return name
        key = _identifier if name.isidentifier() else _spelling
        matches = [other for other in self.names if key(other) == key(name)]
        return matches[0] if len(matches) == 1 else None

    def unknown(self, name: str) -> ValueError:
        """The error for a column that is not there."""
        if len(self.names) == 1 and re.search("[;\t|,]", str(self.names[0])):
            hint = f"its only column is {self.names[0]!r}: was it read with the wrong separator?"
        else:
            hint = suggestion(name, self.names)
        return ValueError(f"the data have no column {name!r}; {hint}")

    def read(self, name: str) -> Any:
        """A Column, or else the entry as it is if it is no array: a number, say."""
        key = self.find(name)
        if key is None:
            raise self.unknown(name)
        source: Any = self._source
        value = source.get_column(key) if hasattr(source, "to_native") else source[key]
        return self.read_beside(str(key), value)

    def has_index(self, index: Any) -> bool:
        """Whether a pandas index is that of the table's rows."""
        return self._index is not None and index.equals(self._index)

    def read_rows(self, names: Iterable[str]) -> dict[str, Any]:
        """Some columns, of which any that is a single value is repeated for each row."""
        read = {name: self.read(name) for name in names}
        count = max((len(c.values) for c in read.values() if isinstance(c, Column)), default=1)
        return {
            name: value if isinstance(value, Column) else read_column(name, [value] * count)
            for name, value in read.items()
        }

    def read_beside(self, name: str, value: Any) -> Any:
        """As `read`, for values whose rows should be the table's."""
        if hasattr(value, "iloc"):
            self._check_alignment(name, value.index)
        return read_column(name, value)

    def _check_alignment(self, name: str, index: Any) -> None:
        if self._index is None:
            self._index = index
        elif len(index) == len(self._index) and not index.equals(self._index):
            raise ValueError(
                f"column {name!r} has another index than the other columns, so their rows may "
                "not match; join them in one DataFrame, or pass .to_numpy() to go by position"
            )

    def row_name(self, position: int) -> str:
        """`row 3`, counting from 0, with its index label if that is something else."""
        if self._index is None or position >= len(self._index):
            return f"row {position}"
        label = self._index[position : position + 1].tolist()[0]
        return f"row {position}" + ("" if label == position else f" (index {label!r})")


def _checksum(array: np.ndarray) -> int:
    total = 0
    for start in range(0, len(array), _CHECKED_AT_ONCE):
        total = zlib.crc32(array[start : start + _CHECKED_AT_ONCE].tobytes(), total)
    return total


def read_column(name: str, value: Any) -> Any:
    """`value` as a Column, which may share its memory. What is no array is given back."""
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
    if hasattr(value, "categories"):
        value = optional("pandas", "reading categories").Series(value)
    if _is_pandas(value, "Series") and (column := _read_pandas(name, value)):
        return column
    if hasattr(value, "to_frame") and not hasattr(value, "nlevels"):
        narwhals = optional("narwhals", "reading a Series")
        return _read_series(name, narwhals.from_native(value, series_only=True))
    if not isinstance(value, list | tuple | range) and not hasattr(value, "__array__"):
        return value
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"the rows of column {name!r} differ in length") from None
    if array.dtype.kind in "US" and not isinstance(value, np.ndarray):
        array = np.array(value, object)  # Or a NaN among words would become the word "nan".
    mask = np.ma.getmaskarray(value) if hasattr(value, "_mask") else None
    return _read_array(name, array, mask)


def is_dask(data: Any) -> bool:
    """Whether this is a Dask DataFrame."""
    return hasattr(data, "npartitions") and hasattr(data, "columns")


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


def _is_pandas(value: Any, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("pandas"), kind, ()))


def _read_pandas(name: str, series: Any) -> Column | None:
    """The usual dtypes, without narwhals, whose import takes longer than a small fit."""
    dtype = series.dtype
    if hasattr(dtype, "categories"):
        codes = series.cat.codes.to_numpy().astype(np.int64)
        levels = tuple(map(_tidy, dtype.categories.tolist()))
        return Column(name, codes, _unless_empty(codes < 0), levels, True, bool(dtype.ordered))
    if dtype.name in ("str", "string"):  # Only the distinct values need pass through Python.
        codes, distinct = series.factorize(use_na_sentinel=False)
        return _read_objects(name, np.asarray(distinct, object), None).take(codes)
    if isinstance(dtype, np.dtype):
        array = series.to_numpy()  # It is read-only if pandas copies on write.
        lend = len(array) >= _FEWEST_LENT and array.dtype == float and not array.flags.writeable
        return _read_array(name, np.asarray(_Loan(series)) if lend else array, None)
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
    array = series.to_numpy()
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
    # Narrow types would overflow or round in the model's own arithmetic.
    array = array.astype({"b": bool, "f": np.float64}.get(array.dtype.kind, np.int64), copy=False)
    if array.dtype.kind == "f":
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
        return _read_array(name, np.asarray(read_column(name, array.tolist()).values), mask)
    distinct, codes = list(seen), codes.reshape(array.shape)
    absent = np.array([_is_missing(x) for x in distinct], bool)
    present = [x for x, gone in zip(distinct, absent) if not gone]
    mask = absent[codes] if mask is None else mask | absent[codes]
    if all(map(_is_number, present)):
        table = np.array([False if gone else x for x, gone in zip(distinct, absent)])
        return _read_array(
            name, (table.astype(float) if table.dtype == object else table)[codes], mask
        )
    levels = sorted(present, key=str)
    rank = {level: i for i, level in enumerate(levels)}
    codes = np.array([rank.get(x, -1) for x in distinct], np.int64)[codes]
    column = Column(name, np.where(mask, -1, codes), _by_row(mask), tuple(levels))
    if all(isinstance(x, _TIMES) for x in present):
        return column.as_times() or column
    return column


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


def _spelling(name: Any) -> str:
    """A name without what cannot be seen: its Unicode form, a byte order mark, extra spaces."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).lstrip("\ufeff").split())


def _identifier(name: Any) -> str:
    return re.sub(r"\W+", "_", _spelling(name)).strip("_")


def check_levels(column: Column, row_name: Any) -> None:
    """Raise if text stands where numbers were meant, and warn of levels that look like slips."""
    if column.levels is None:
        return
    words = [str(level).strip() for level in column.levels]
    if not column.declared:
        _refuse_numbers_as_text(column, words, row_name)
    groups: dict[str, list[Any]] = {}
    for level, word in zip(column.levels, words):
        key = " ".join(unicodedata.normalize("NFKC", word).casefold().split())
        groups.setdefault(key.rstrip(".\0") or key, []).append(level)
    alike = next((group for group in groups.values() if len(group) > 1), None)
    if alike:
        warn(
            f"column {column.name!r} has the levels {listed(alike)}, which differ only in case, "
            "spaces or a stop, and count as different; if they are one level, spell them alike"
        )
    blanks = [groups[key][0] for key in groups if key in _PLACEHOLDERS]
    if blanks and not column.declared:
        warn(
            f"column {column.name!r} has the level {listed(blanks)}; if that marks a missing "
            "value, say so when reading the file, and if not, give the column a categorical dtype"
        )


def _refuse_numbers_as_text(column: Column, words: list[str], row_name: Any) -> None:
    assert column.levels is not None
    cure = "to use its values as levels, give it a categorical dtype, or write C(...) in a formula"
    spelt = words and all(re.match(r"\d{4}-\d\d-\d\d", word) for word in words)
    if spelt or column.times is not None:
        raise ValueError(
            f"column {column.name!r} holds dates or times; convert it to numbers in a unit of your "
            f"choice, as days(...) or hours(...) does in a formula, or, {cure}"
        )
    codes = column.values.reshape(len(column.values), -1)[:, 0]
    numeric = np.array([bool(_NUMBER.fullmatch(word)) for word in words], bool)
    counts = np.bincount(codes[codes >= 0], minlength=len(words))
    counts[[word.casefold() in _PLACEHOLDERS for word in words]] = 0
    if counts[numeric].sum() <= 0.6 * counts.sum() or not numeric.any():
        return
    plain = np.array([bool(re.fullmatch(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?", w)) for w in words])
    odd = ~numeric if not numeric.all() else ~plain
    row = int(np.argmax(np.append(odd, False)[codes]))
    raise ValueError(
        f"column {column.name!r} looks numeric but arrived as text, such as "
        f"{column.levels[codes[row]]!r} in {row_name(row)}; convert it to numbers (tell the file's "
        f"reader of decimal commas, thousands separators and marks for missing values) or, {cure}"
    )

"""A model's data: the columns that it uses, held once as tensors, and their rows and levels."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.ops.sparse_products import SparseRows, is_sparse
from probkit.core.tensor import Tensor
from probkit.infer.data.reading import Column, is_lent, is_pandas, read_column
from probkit.infer.data.slips import check_levels
from probkit.infer.data.tables import Table
from probkit.infer.data.tall import BLOCK_ROWS, over_rows, sum_of
from probkit.infer.messages import counted, listed, warn

POLICIES = ("raise", "drop", "keep", "impute")


class MissingValue(ValueError):
    """A column has a gap."""


class NoRows(ValueError):
    """Every row has been dropped, for the `gaps` in these columns."""

    gaps: Mapping[str, int]


@dataclass(frozen=True)
class Rows:
    """Which rows of the user's table are in use."""

    table: Table | None = None
    kept: np.ndarray | None = None  # Their positions; None if that is all of them.
    total: int = 0  # Before any were dropped.
    gaps: Mapping[str, int] = field(default_factory=dict)  # Missing values, by column.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "table": None}  # Unused columns need not travel with a model.

    def __deepcopy__(self, _: Any) -> Rows:
        return self  # It never changes, and a copy that stays here should keep its table.

    @property
    def dropped(self) -> int:
        """How many rows were left out."""
        return 0 if self.kept is None else self.total - len(self.kept)

    def name(self, row: int) -> str:
        """How the user knows a row that is in use."""
        position = int(row if self.kept is None or row >= len(self.kept) else self.kept[row])
        return self.table.row_name(position) if self.table else f"row {position}"

    def select(self, column: Column) -> Column:
        """A column of the table, at the rows in use."""
        return column.take(self.kept if len(column.values) == self.total else None)

    def note(self) -> str:
        """What was dropped, in a sentence, or nothing."""
        if not self.gaps:
            return ""
        where = ", ".join(f"{name}: {count:,}" for name, count in self.gaps.items())
        return f"Dropped {counted(self.dropped, 'row')} with missing values ({where})."


def complete_rows(table: Table, columns: Iterable[Column], missing: str) -> Rows:
    """The rows to use under the policy `missing`, judged by `columns` alone."""
    columns = list(columns)
    gappy = [column for column in columns if column.missing is not None]
    if missing == "keep":
        gappy = [column for column in gappy if column.levels is not None]
    if not gappy:
        return Rows(table)
    masks = [np.asarray(column.missing) for column in gappy]
    if missing != "drop":
        row = int(masks[0].argmax())
        blank = len(columns) > 1 and len(gappy) == len(columns)
        blank = blank and all(row < len(mask) and mask[row] for mask in masks)
        others = int(masks[0].sum()) - 1
        more = f", and in {counted(others, 'other row')}" if others else ""
        why = "; a level can be neither NaN nor imputed, so" if missing == "keep" else ";"
        raise (ValueError if missing == "keep" else MissingValue)(
            f"column {gappy[0].name!r} has a missing value (NaN) in {table.row_name(row)}"
            f"{', which is empty' if blank else ''}{more}{why} fill in "
            "or remove those rows, as missing='drop' does when a model is made"
        )
    if len({len(mask) for mask in masks}) > 1:
        lengths = ", ".join(f"{c.name!r} has {len(c.values)}" for c in gappy)
        raise ValueError(f"cannot drop rows from columns that differ in length: {lengths}")
    gaps = {column.name: int(mask.sum()) for column, mask in zip(gappy, masks)}
    rows = Rows(table, np.flatnonzero(~np.logical_or.reduce(masks)), len(masks[0]), gaps)
    if rows.dropped == rows.total:
        error = NoRows(f"no rows are left. {rows.note()}")
        error.gaps = gaps
        raise error
    return rows


def warn_of_totals(columns: Iterable[Column], rows: Rows) -> None:
    """Warn if a DataFrame ends in a spreadsheet's totals, which would pass for an observation."""
    length = rows.table.length if rows.table else 0
    amounts = [c for c in columns if c.levels is None and c.values.dtype.kind in "if"]
    amounts = [c for c in amounts if length and c.values.shape == (length,)]
    in_use = rows.kept is None or rows.kept[-1] == length - 1
    if amounts and in_use and all(_ends_in_sum(c) for c in amounts):
        warn(
            f"the last row, {rows.name(length - rows.dropped - 1)}, holds the sums of the others "
            f"in {listed([c.name for c in amounts])}; if it is a row of totals, remove it"
        )


@np.errstate(all="ignore")
def _ends_in_sum(column: Column) -> bool:
    """To the four digits that a rounded total keeps. A few terms could add up by chance."""
    rest, last = column.values[:-1], column.values[-1]
    total = rest.sum(dtype=float) if column.missing is None else sum_of(np.nansum, rest)
    return bool(abs(last - total) < 1e-4 * abs(last) and np.count_nonzero(rest) > 3)


def refuse_infinite(name: str, values: np.ndarray, rows: Rows) -> None:
    """Raise if a column holds an infinity or NaN."""
    if not np.isfinite(values).all():
        row = int(np.isfinite(values).argmin())
        raise ValueError(
            f"{name!r} is {values[row]} in {rows.name(row)}; correct or remove that row"
        )


def lacking(column: str, rows: Rows, *, grouping: bool) -> ValueError:
    """The error for new data without a column, which may be `grouping` random effects alone."""
    cure = "; for a new, typical group, fill it with a level that the fit has not seen"
    hint = f" ({rows.table.hint(column)})" if rows.table else ""
    return ValueError(
        f"predictions need the column {column!r}, which the new data lack{hint}{cure * grouping}"
    )


def same_values(a: Any, b: Any) -> bool:
    """Whether two columns, or other entries of a model's data, are equal."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return np.array_equal(a.numpy(), b.numpy(), equal_nan=True)
    return a is b or (isinstance(a, int | float | str) and type(a) is type(b) and a == b)


def hold(array: np.ndarray, device: str | None, *, copy: bool = True) -> Tensor:
    """An array as a tensor in column-major order, which compiled loops over rows read fastest."""
    if array.ndim == 2 and len(array) > BLOCK_ROWS and not array.flags.f_contiguous:
        held = np.empty_like(array, order="F")  # NumPy alone would read it once for each column.
        over_rows(lambda some: np.copyto(held[some], array[some]), len(held))
    elif not copy and array.strides == (0,):
        held = array
    else:
        held = np.array(array, order="F", copy=copy or None)
    return ops.asarray(held, device=device, copy=False)


@dataclass(frozen=True)
class Data:
    """What a model's function is called with.

    `columns` holds tensors, and whatever else was given, such as numbers. `levels` has the labels
    behind each column of codes. `length` is the commonest among the columns, for messages and
    estimates of cost: which of them run over rows, only a model's graph shows, unless they are
    `aligned`, as a DataFrame's are. `sparse` has the width of each matrix that is held packed,
    and `headers` the names of the columns of each that came as a DataFrame.
    """

    columns: Mapping[str, Any]
    levels: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    rows: Rows = field(default_factory=Rows)
    length: int = 0
    aligned: bool = False
    sparse: Mapping[str, int] = field(default_factory=dict)
    headers: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, columns: Mapping[str, Any], rows: Rows, device: str | None) -> Data:
        """Hold `columns`, which have only the rows in use."""
        arrays = {name: c for name, c in columns.items() if isinstance(c, Column)}
        tensors = {k: hold(c.values, device, copy=not is_lent(c.values)) for k, c in arrays.items()}
        levels = {name: c.levels for name, c in arrays.items() if c.levels is not None}
        lengths = Counter(len(column.values) for column in arrays.values())
        length = max(lengths, key=lambda n: (lengths[n], n), default=0)
        sparse = {name: c.width for name, c in arrays.items() if c.width is not None}
        aligned = bool(rows.table and rows.table.length)
        headers = {name: x for name in arrays if rows.table and (x := rows.table.header(name))}
        return cls({**columns, **tensors}, levels, rows, length, aligned, sparse, headers)

    def argument(self, name: str, column: Any) -> Any:
        """One of the columns, as a model's function gets it."""
        return SparseRows(column, self.sparse[name]) if name in self.sparse else column

    def fingerprint(self) -> str:
        """A digest of every value and label."""
        digest = hashlib.sha256(repr(sorted(self.levels.items())).encode())
        for name, x in sorted(self.columns.items()):
            if isinstance(x, Tensor):
                digest.update(f"{name} {x.dtype} {x.shape}".encode())
                digest.update(np.ascontiguousarray(x.numpy().T).data)
            elif is_sparse(x):
                digest.update(b"".join(y.tobytes() for y in (x.indptr, x.indices, x.data)))
            elif isinstance(x, int | float | str | None):
                digest.update(f"{name} {x!r}".encode())
        return digest.hexdigest()


def taken(array: np.ndarray, rows: np.ndarray, axis: int) -> np.ndarray:
    """`array.take(rows, axis)`, which would first copy all of an array that is not in C order."""
    if array.flags.c_contiguous:
        return array.take(rows, axis)
    return np.ascontiguousarray(array[(slice(None),) * axis + (rows,)])


def read_groups(groups: Any, rows: Rows, length: int, each: int = 1) -> Column:
    """A code for each of the `length` rows in use, from a column's name or from labels.

    In a long table, `each` rows in turn make one of those.
    """
    name = str(getattr(groups, "name", None) or "groups")
    if isinstance(groups, str):
        if rows.table is None:
            raise ValueError(
                "this model no longer has its table; give groups= a label for each row"
            )
        column = rows.table.read_later(groups)
    elif rows.table is not None:
        kept = rows.kept if is_pandas(groups, "Series") else None
        if kept is not None and rows.table.reorders(groups.index, kept):
            raise ValueError("groups has the rows in use in another order; give a column's name")
        column = rows.table.read_beside(name, groups)
    else:
        column = read_column(name, groups)
    shapes = (length,), (length * each,)
    if not isinstance(column, Column) or rows.select(column).values.shape not in shapes:
        raise ValueError(f"groups must name a column, or give one label for each of {length} rows")
    column = rows.select(column)
    if column.missing is not None:
        row = rows.name(int(column.missing.argmax()))
        raise ValueError(f"column {column.name!r} has a missing value in {row}; give it a group")
    check_levels(replace(column, declared=True), rows.name)
    column = column.as_categories()
    if len(column.values) == length:
        return column
    if np.diff(column.values.reshape(length, each)).any():
        raise ValueError(
            f"the model joins every {each} rows into one, but {column.name!r} changes within them"
        )
    return column.take(np.arange(length) * each)

"""A mapping or a DataFrame, whose columns are found by name and read when they are needed."""

from __future__ import annotations

import copy
import re
import unicodedata
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from probkit.core.extras import optional
from probkit.infer.data.reading import Column, is_pandas, read_column
from probkit.infer.messages import listed, suggestion

_CHECKED_AT_ONCE = 2**15  # Entries, whose copy then stays in the cache.
_CONSTANTS = {
    "TRUE": "True",
    "FALSE": "False",
    "pi": "np.pi",
    "Inf": "np.inf",
    "NULL": "None",
}  # R's.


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
        if not hasattr(type(data), "collect_schema") and not hasattr(data, "columns"):
            raise TypeError(
                f"data must be a mapping of names to arrays, or a DataFrame, not a "
                f"{type(data).__name__}"
            )
        if is_dask(data):
            data = data.compute()
        if hasattr(data, "iloc") and not data.columns.is_unique:
            repeated = data.columns[data.columns.duplicated()]
            raise ValueError(f"the table has several columns named {listed(repeated)}; rename them")
        if is_pandas(data, "DataFrame"):
            self._source = data.copy(deep=False)
            self.names, self.length = data.columns.tolist(), len(data)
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
        return ValueError(f"the data have no column {name!r}; {self.hint(name)}")

    def hint(self, name: str) -> str:
        """Why a column may not be there."""
        if len(self.names) == 1 and re.search("[;\t|,]", str(self.names[0])):
            return f"its only column is {self.names[0]!r}: was it read with the wrong separator?"
        if name in getattr(self._index, "names", ()):
            return "it is in the index, and reset_index() makes it a column"
        if name in _CONSTANTS:
            return f"for the constant, write {_CONSTANTS[name]}"
        return suggestion(name, self.names)

    def read(self, name: str) -> Any:
        """A Column, or else the entry as it is if it is no array: a number, say."""
        key = self.find(name)
        if key is None:
            raise self.unknown(name)
        source: Any = self._source
        value = source.get_column(key) if hasattr(type(source), "to_native") else source[key]
        return self.read_beside(str(key), value)

    def own_index(self, name: str) -> Any:
        """The index of a mapping's pandas Series, or None."""
        value: Any = self._source.get(self.find(name)) if isinstance(self._source, dict) else None
        return value.index if is_pandas(value, "Series") else None

    def header(self, name: str) -> tuple[str, ...]:
        """The names of the columns of a mapping's DataFrame, unless its rows have them too."""
        value: Any = self._source.get(self.find(name)) if isinstance(self._source, dict) else None
        names = tuple(getattr(value, "columns", ()))
        square = is_pandas(value, "DataFrame") and value.index.equals(value.columns)
        return names if not square and all(isinstance(x, str) for x in names) else ()

    def require_headers(self, fitted: Mapping[str, tuple[str, ...]]) -> None:
        """Raise if a matrix has some of the `fitted` names, but not all in their places."""
        for name, known in fitted.items():
            own = self.header(name)
            if len(own) == len(known) and own != known and not set(own).isdisjoint(known):
                raise ValueError(
                    f"the model reads the columns of {name!r} by position, as {listed(known)}, but "
                    f"these are {listed(own)}; give those in that order, or pass .to_numpy()"
                )

    def has_index(self, index: Any) -> bool:
        """Whether a pandas index is that of the table's rows."""
        return self._index is not None and index.equals(self._index)

    def reorders(self, index: Any, rows: np.ndarray) -> bool:
        """Whether a pandas index is that of some of the table's rows, but in another order."""
        if self._index is None or len(index) != len(rows) or len(self._index) <= rows.max():
            return False
        own = self._index[rows]
        return not index.equals(own) and bool(own.isin(index).all())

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


def is_dask(data: Any) -> bool:
    """Whether this is a Dask DataFrame."""
    return hasattr(type(data), "npartitions") and hasattr(data, "columns")


def _spelling(name: Any) -> str:
    """A name without what cannot be seen: its Unicode form, a byte order mark, extra spaces."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).lstrip("\ufeff").split())


def _identifier(name: Any) -> str:
    return re.sub(r"\W+", "_", _spelling(name)).strip("_")

"""The Python of a formula as a tree of data, and its interpreter."""

from __future__ import annotations

import datetime
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from probkit.infer.data.reading import Column
from probkit.infer.formulas.operations import ACROSS_ROWS, OPERATIONS, Operation, lag, pandas


@dataclass(frozen=True)
class Read:
    """A column of the table."""

    name: str


@dataclass(frozen=True)
class Frozen:
    """What new rows do not change: a literal, a value of the caller's, or a fitted statistic."""

    value: Any


@dataclass(frozen=True)
class Apply:
    """A call of a known operation, by its name, or of any other function."""

    function: str | Callable[..., Any]
    args: tuple[Node, ...]
    options: Mapping[str, Node]


Node = Read | Frozen | Apply


class Value(NamedTuple):
    """What a node gives, and the rows for which that rests on a missing value."""

    data: Any
    gaps: np.ndarray | None = None

    @property
    def plain(self) -> Any:
        """The data as Python sees them."""
        return _series(self.data) if isinstance(self.data, Column) else self.data


def walk(node: Node) -> Iterator[Node]:
    """A node and all that are below it."""
    yield node
    if isinstance(node, Apply):
        for child in (*node.args, *node.options.values()):
            yield from walk(child)


def shifts_rows(node: Node) -> bool:
    """Whether a tree moves values from one row to another, as a lag does."""
    return any(isinstance(x, Apply) and x.function in ACROSS_ROWS for x in walk(node))


def is_opaque(node: Node) -> bool:
    """Whether a tree gives whole columns to Python of which nothing is known."""
    for x in walk(node):
        match x:
            case Apply(operator.call, (Frozen(np.ufunc() | np.vectorize() as f), *args), options):
                fixed = [y.value for y in (*args, *options.values()) if isinstance(y, Frozen)]
                if f.signature or getattr(f, "excluded", None) or not all(map(is_single, fixed)):
                    return True
            case Apply(function) if not isinstance(function, str):
                return True
    return False


def keeps_gaps(node: Node) -> bool:
    """Whether a tree gives a gap in each row where one of its columns has one."""
    names = [x.function for x in walk(node) if isinstance(x, Apply) and isinstance(x.function, str)]
    return all(OPERATIONS[x].gaps in ("inherited", "made") and x != "lag" for x in names)


def is_single(data: Any) -> bool:
    """Whether this is one value, and so has no rows."""
    if isinstance(data, np.ndarray):
        return not data.shape
    return data is None or np.isscalar(data) or isinstance(data, datetime.date | datetime.timedelta)


def evaluate(node: Node, columns: Mapping[str, Column], length: int) -> Value:
    """A node's value on `length` rows."""
    if isinstance(node, Read):
        return Value(columns[node.name], columns[node.name].missing)
    if isinstance(node, Frozen):
        return Value(node.value)
    args = [evaluate(arg, columns, length) for arg in node.args]
    options = {key: evaluate(x, columns, length) for key, x in node.options.items()}
    return call(node.function, args, options, length)


def call(
    function: str | Callable[..., Any],
    args: Sequence[Value],
    options: Mapping[str, Value],
    length: int,
) -> Value:
    """What an `Apply` gives for its arguments' values."""
    known = OPERATIONS[function] if isinstance(function, str) else Operation(function, gaps="made")
    plain = [arg.plain for arg in args]
    data = known.function(*plain, **{key: x.plain for key, x in options.items()})
    inherited = [x.gaps for x in (*args, *options.values())]
    if function == "lag":
        steps = [*plain[1:], *[x.data for key, x in options.items() if key != "fill_value"], 1][0]
        moved = lag(np.zeros(length) if inherited[0] is None else inherited[0] * 1.0, steps)
        return Value(data, union([np.asarray(moved == 1), _absent(data, length)]))
    if known.gaps == "made":
        inherited.append(_absent(data, length))
    elif known.gaps == "filled" and inherited[0] is not None:
        seen = _absent(plain[0], length)
        inherited = [inherited[0] if seen is None else inherited[0] & ~seen, _absent(data, length)]
    elif known.gaps == "chosen" and union(inherited[1:]) is not None:
        a, b = (False if gaps is None else gaps for gaps in inherited[1:])
        inherited = [inherited[0], np.where(plain[0], a, b)]
    return Value(data, union(inherited))


def union(masks: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """The rows that any mask marks, or None if there are none."""
    marking = [mask for mask in masks if mask is not None and mask.any()]
    return np.logical_or.reduce(marking) if marking else None


def _absent(data: Any, length: int) -> np.ndarray | None:
    if not hasattr(type(data), "__array__") or np.shape(data)[:1] != (length,):
        return None
    gaps = pandas().isna(np.asarray(data))
    return np.asarray(gaps.any(axis=tuple(range(1, gaps.ndim))))


def _series(column: Column) -> Any:
    pd, values = pandas(), column.values
    if column.levels is not None and column.declared:
        levels = pd.Index(column.levels, tupleize_cols=False)
        return pd.Series(
            pd.Categorical.from_codes(values, levels, column.ordered), name=column.name
        )
    if column.times is not None:
        times = pd.Series(column.times, name=column.name)
        return times.dt.tz_localize("UTC").dt.tz_convert(column.zone) if column.zone else times
    if column.levels is not None:
        values = np.fromiter([*column.levels, np.nan], object)[values]
    elif column.missing is not None:
        values = np.where(column.missing, np.nan, values)
    else:  # A copy. Whole numbers would overflow silently in a power.
        values = values.astype(bool if values.dtype == bool else float)
    return pd.Series(values, name=column.name, copy=False)

"""The operations of a formula on pandas Series and constants. Most work row by row.

A saved formula can name these and nothing else, so none may take code, a path or a method's name.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from probkit.core.extras import optional
from probkit.infer.data.levels import as_time
from probkit.infer.data.reading import Column, read_column
from probkit.infer.formulas.splines import tensor_spline


class Operation(NamedTuple):
    """A function of rows. If it has `settings`, only its first argument runs over the rows.

    `gaps` says which rows of its result are missing: those "inherited" from an argument, those and
    any NaN "made" here, those that were not "filled", or those of the argument that was "chosen".
    """

    function: Callable[..., Any]
    settings: bool = False
    gaps: str = "inherited"


def pandas() -> Any:
    """The library, which only the Python inside a formula needs."""
    return optional("pandas", "the Python in a formula")


def formulaic() -> Any:
    """Its module of transforms, which has the splines and most contrasts."""
    return optional("formulaic.transforms", "this term of a formula")


def kind_of(x: Any) -> str:
    """NumPy's letter for the type of a column or a boolean. That of levels is "O"."""
    return "b" if isinstance(x, bool) else getattr(getattr(x, "dtype", None), "kind", "")


def _counting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Arithmetic in which true is 1, where NumPy's sum of booleans is their OR."""
    return lambda *args: function(*[x * 1.0 if kind_of(x) == "b" else x for x in args])


def _truth(x: Any) -> Any:
    """A column of 0 and 1 as booleans."""
    if kind_of(x) != "f":
        return x
    if not ((x == 0) | (x == 1) | (x != x)).all():
        raise ValueError("~, & and | take booleans, or 0 and 1; put each comparison in parentheses")
    return x == 1


def _logical(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*map(_truth, args))


def _invert(x: Any) -> Any:
    return np.logical_not(_truth(x * 1.0 if kind_of(x) in ("i", "u") else x))


def _xor(a: Any, b: Any) -> Any:
    if not kind_of(a) == kind_of(b) == "b":
        raise ValueError("in Python a power is written **, as in I(x**2), and not ^")
    return a ^ b


def _map(x: Any, mapping: Any, na_action: Any = None) -> Any:
    """Levels mapped to text keep their order, and levels mapped to numbers are numbers."""
    if isinstance(mapping, str):
        raise TypeError("map takes a mapping or a function")
    if kind_of(x) != "O":
        return x.map(mapping, na_action=na_action)
    mapped = x.astype("category").map(mapping, na_action="ignore")
    numeric = kind_of(getattr(mapped.dtype, "categories", None)) in ("b", "i", "f")
    return mapped.astype(object).infer_objects() if numeric else mapped


def _rescale(x: Any, centre: Any, spread: Any) -> Any:
    if isinstance(x, dict):
        return dict(zip(x, _rescale(np.column_stack(list(x.values())), centre, spread).T))
    return (np.asarray(x, float) - centre) / spread


def _cut(x: Any, edges: Any, labels: Any, right: bool, lowest: bool) -> Any:
    codes = pandas().cut(np.asarray(x), edges, right, labels=False, include_lowest=lowest)
    codes = getattr(codes, "codes", codes)  # Bins given as intervals come back as categories.
    if labels is None:
        return codes
    table = pandas().Categorical(labels, list(dict.fromkeys(labels)), ordered=True)
    return pandas().Series(table.take(np.nan_to_num(codes, nan=-1).astype(int), allow_fill=True))


def _categories(x: Any, levels: Any) -> Any:
    """`x` with the fitted categories. Any other value raises, where pandas would make it NaN."""
    pd = pandas()
    codes, seen = (x := pd.Series(x)).factorize()
    codes = Column(x.name, codes, levels=tuple(seen.tolist())).recode(levels).values
    return pd.Series(pd.Categorical.from_codes(codes, levels), x.index, name=x.name)


def _by_level(g: Any, levels: Any, values: Any) -> Any:
    column = read_column(g.name, g)
    present = np.arange(len(g)) if column.missing is None else np.flatnonzero(~column.missing)
    found = values[column.take(present).recode(levels).values]
    return pandas().Series(found, present).reindex(range(len(g)))


def _natural_spline(x: Any, knots: Any) -> dict[int, np.ndarray]:
    """R's `ns`: cubic B-splines, combined so that they are straight beyond the outer knots."""
    from scipy.interpolate import BSpline

    basis = BSpline(np.pad(knots, 3, "edge"), np.eye(len(knots) + 2)[:, 1:], 3)
    straight = np.linalg.qr(basis(knots[[0, -1]], 2).T, "complete")[0][:, 2:]
    x = np.asarray(x, float)
    inside = x.clip(knots[0], knots[-1])
    values = (basis(inside) + (x - inside)[:, None] * basis(inside, 1)) @ straight
    return dict(enumerate(values.T, 1))


def _remembering(name: str, x: Any, *args: Any, state: Any, **options: Any) -> Any:
    return formulaic().TRANSFORMS[name](np.asarray(x, float), *args, _state=dict(state), **options)


def _elapsed(unit: np.timedelta64, x: Any, since: Any = None) -> Any:
    """Durations, or dates since a date (by default the first of 1970), as multiples of `unit`."""
    given = [x] if (single := np.ndim(x) == 0) else x
    if (column := read_column("", given).as_times()) is None:
        odd = next((value for value in given if value == value and as_time(value) is None), given)
        raise ValueError(
            f"it takes durations, or dates such as '2024-03-01', not {odd!r:.60}; convert the "
            "column first, as pandas.to_datetime(..., format=...) does"
        )
    times = column.times
    if times.dtype.kind == "M" or since is not None:
        if (start := as_time("1970-01-01" if since is None else since)) is None:
            raise ValueError(f"since= takes a date, such as '2024-03-01', not {since!r}")
        times = times - start
    return times[0] / unit if single else pandas().Series(times / unit)


def lag(x: Any, *args: Any, offset: int | None = None, k: int = 1, **options: Any) -> Any:
    """`x.shift(...)`, whose steps may also be named as in formulaic or in R."""
    named = args or "periods" in options
    steps = args if named else (k if offset is None else offset,)
    return pandas().Series(x).shift(*steps, **options)


def _method(name: str) -> Callable[..., Any]:
    find = operator.attrgetter(name)
    return lambda x, *args, **options: find(x)(*args, **options)


def _each(names: str, make: Callable[[str], Any], *rest: Any) -> dict[str, Operation]:
    return {name: Operation(make(name), *rest) for name in names.split()}


# A year is the mean Julian one, of 365.25 days, and a month is a twelfth of it.
SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86_400, "weeks": 604_800}
SECONDS |= {"months": 2_629_800, "years": 31_557_600}
CASTS = {"float": float, "int": int, "bool": bool, "str": str, "category": "category"}
UFUNCS = {
    f.__name__: f
    for f in vars(np).values()
    if isinstance(f, np.ufunc) and f.signature is None and f.nout == 1
}
_ARITHMETIC = "add sub mul truediv floordiv mod pow neg pos"
_PARTS = "year quarter month day hour minute second day_of_week day_of_year days date"
_DATE_PARTS = {part: part for part in _PARTS.split()}
_DATE_PARTS |= {"dayofweek": "day_of_week", "weekday": "day_of_week", "dayofyear": "day_of_year"}

GAP_TESTS = (".isna", ".notna", ".isnull", ".notnull", "np.isnan", "np.isfinite")
ACROSS_ROWS = ("lag", ".ffill", ".bfill")

# A name that starts with "np." is NumPy's function, with "." a method, and with "@" an attribute.
OPERATIONS: dict[str, Operation] = {
    **{f"np.{name}": Operation(function) for name, function in UFUNCS.items()},
    **_each("np.add np.subtract np.negative", lambda name: _counting(UFUNCS[name[3:]])),
    **_each("np.clip np.round np.around", lambda name: getattr(np, name[3:])),
    **_each("np.digitize np.isin np.interp", lambda name: getattr(np, name[3:]), True),
    **_each("np.isnan np.isfinite np.nan_to_num", lambda n: getattr(np, n[3:]), False, "filled"),
    "np.where": Operation(lambda test, a, b: np.where(test, a, b), gaps="chosen"),
    **_each(_ARITHMETIC, lambda name: _counting(getattr(operator, name))),
    **_each(".add .sub .mul", lambda name: _counting(_method(name[1:]))),
    **_each("eq ne lt le gt ge abs", lambda name: getattr(operator, name)),
    **_each("and_ or_", lambda name: _logical(getattr(operator, name))),
    "invert": Operation(_invert),
    "xor": Operation(_xor),
    "round": Operation(round),
    "exp10": Operation(lambda x: 10.0**x),
    **_each(".abs .clip .round .between .pow .div", lambda name: _method(name[1:])),
    **_each(".eq .ne .lt .le .gt .ge .dt.total_seconds", lambda name: _method(name[1:])),
    **_each(".isna .notna .isnull .notnull .fillna", lambda n: _method(n[1:]), False, "filled"),
    **_each(".ffill .bfill", lambda name: _method(name[1:]), True, "filled"),
    **_each(".isin .str.startswith .str.endswith .str.slice", lambda n: _method(n[1:]), True),
    **_each(".str.lower .str.upper .str.strip .str.len", lambda name: _method(name[1:]), True),
    ".map": Operation(_map, True, "made"),
    **{f"@dt.{p}": Operation(operator.attrgetter(f"dt.{q}")) for p, q in _DATE_PARTS.items()},
    "@values": Operation(operator.attrgetter("values")),
    "cast": Operation(lambda x, kind: x.astype(CASTS[kind]), True),
    "categories": Operation(_categories, True),
    "rescale": Operation(_rescale),
    "lag": Operation(lag, True),
    "cut": Operation(_cut, True, "made"),
    "by_level": Operation(_by_level, True, "made"),
    "smooth": Operation(tensor_spline),
    "ns": Operation(_natural_spline, True),
    **_each("bs cr cs cc poly", lambda name: functools.partial(_remembering, name), True),
    "hashed": Operation(lambda x, levels: np.asarray(formulaic().hashed(x, levels)), True),
    **{
        unit: Operation(functools.partial(_elapsed, np.timedelta64(seconds, "s")), True)
        for unit, seconds in SECONDS.items()
    },
}

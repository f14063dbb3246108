"""Transforms that learn from the fitted table. Each gives a row-wise operation and its settings."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from probkit.infer.data.reading import read_column
from probkit.infer.formulas.operations import formulaic, kind_of, pandas

# The name of an operation, and its arguments after the first.
Learnt = tuple[str, tuple[Any, ...], dict[str, Any]]


def finite(x: Any) -> np.ndarray:
    """The rows that have a value. Others are dropped or refused later, by name."""
    values = np.column_stack(list(x.values())) if isinstance(x, dict) else np.asarray(x, float)
    present = np.isfinite(values).reshape(len(values), -1).all(axis=1)
    return values if present.all() else values[present]


def _scale(x: Any, center: Any = True, scale: Any = True, ddof: float = 1) -> Learnt:
    values = finite(x)
    if isinstance(center, bool):
        center = values.mean(axis=0) if center else 0.0
    if isinstance(scale, bool):
        squares = np.sum((values - center) ** 2, axis=0)
        scale = np.sqrt(squares / (len(values) - ddof)) if scale else 1.0
    return "rescale", (center, scale), {}


def _standardize(x: Any, center: Any = True, rescale: Any = True, ddof: float = 0) -> Learnt:
    return _scale(x, center, rescale, ddof)


def _basis(name: str, x: Any, *args: Any, **options: Any) -> Learnt:
    state: dict[str, Any] = {}
    formulaic().TRANSFORMS[name](finite(x), *args, _state=state, **options)
    return name, args, {**options, "state": state}


def _natural_spline(
    x: Any,
    df: int | None = None,
    knots: Any = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> Learnt:
    values = finite(x)
    low = values.min() if lower_bound is None else lower_bound
    high = values.max() if upper_bound is None else upper_bound
    if df is not None and (knots is not None or df < 1):
        raise ValueError("ns takes either knots=, or df= of 1 or more")
    if knots is None:
        inside = values[(low <= values) & (values <= high)]
        knots = np.quantile(inside, np.linspace(0, 1, (df or 1) + 1)[1:-1])
    knots = np.r_[low, np.sort(np.ravel(knots)), high].astype(float)
    if not knots[0] < knots[1] <= knots[-2] < knots[-1] and len(knots) > 2:
        raise ValueError("the knots must lie inside the range of the values; ask for fewer")
    return "ns", (knots,), {}


def _bins(name: str, x: Any, *args: Any, **options: Any) -> Learnt:
    """`pandas.cut` or `qcut`, with the edges that it finds here."""
    function = getattr(pandas(), name)
    given = inspect.signature(function).bind(x, *args, **options).arguments
    edges = function(**given | {"retbins": True})[1]
    labels = given.get("labels")
    if labels is None or hasattr(edges, "closed"):  # Bins given as intervals label themselves.
        labels = map(str, pandas().Series(function(**given)).cat.categories)
    lowest = name == "qcut" or given.get("include_lowest", False)
    labels = None if labels is False else list(labels)
    return "cut", (edges, labels, given.get("right", True), lowest), {}


def group_statistic(g: Any, x: Any, statistic: str) -> Learnt:
    """`x.groupby(g).transform(statistic)`, as a value for each level of `g`."""
    found = x.groupby(g, observed=True).agg(statistic)
    column = read_column(g.name, found.index.to_series()).as_categories()
    values = found.array if kind_of(found) == "O" else found.to_numpy(float)
    return "by_level", (column.levels, values[np.argsort(column.values)]), {}


GROUP_STATISTICS = ("mean", "median", "sum", "min", "max", "std", "var", "count", "size", "first")
TRANSFORMS: dict[str, Callable[..., Learnt]] = {
    "center": lambda x: _scale(x, scale=False),
    "scale": _scale,
    "standardize": _standardize,
    "ns": _natural_spline,
    **{name: functools.partial(_basis, name) for name in ("bs", "cr", "cs", "cc", "poly")},
    **{f"pd.{name}": functools.partial(_bins, name) for name in ("cut", "qcut")},
}

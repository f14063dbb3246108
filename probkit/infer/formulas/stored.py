"""A recipe as plain data, and back again. Nothing that is read is ever evaluated."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import inspect
import re
import types
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np

from probkit.infer.data.levels import as_time
from probkit.infer.formulas import nodes
from probkit.infer.formulas.columns import OBSERVED, Covariate, Recipe
from probkit.infer.formulas.contrasts import Coding
from probkit.infer.formulas.design import Design
from probkit.infer.formulas.factors import Expected, FormulaFactor
from probkit.infer.formulas.families import FAMILIES, LINKS
from probkit.infer.formulas.indicators import CodedDesign
from probkit.infer.formulas.loose import LooseDesign
from probkit.infer.formulas.matrices import ColumnBlock
from probkit.infer.formulas.nodes import Apply, Frozen, Read
from probkit.infer.formulas.operations import OPERATIONS
from probkit.infer.formulas.series import TimeIndex
from probkit.infer.formulas.smooths import Smooth
from probkit.infer.formulas.terms import MOST_COLUMNS
from probkit.storage.graphs import NeedsPython

# These tags, their classes' fields and the names of the operations belong to the file format. A
# field that older files lack is keyword-only, with a default.
_PARTS = (
    Covariate,
    Design,
    CodedDesign,
    LooseDesign,
    ColumnBlock,
    Coding,
    FormulaFactor,
    Expected,
    Smooth,
    TimeIndex,
    Read,
    Frozen,
    Apply,
)
_CLASSES: dict[str, Any] = {cls.__name__.lower(): cls for cls in (Recipe, *_PARTS)}
_SCALARS = (bool, int, float, str, bytes, decimal.Decimal, datetime.date, datetime.time)
_ZONE = re.compile(r"(?!dateutil)[\w+:/-]+")  # A name in the database, and never a path.


def recipe_fields(recipe: Recipe) -> dict[str, Any]:
    """What a file holds of a recipe. Raises NeedsPython if new rows need code of the user's."""
    values = dict(recipe.values)
    for key in [key for key in values if key.rstrip("0123456789") in OBSERVED]:
        if _python_in(values[key], recipe):  # Predictions do without it.
            values[key] = FormulaFactor(
                values[key].name, Frozen(None), values[key].levels, digest=""
            )
    recipe = dataclasses.replace(recipe, values=values)
    for factor in recipe.factors(values):
        if cause := _python_in(factor, recipe):
            raise NeedsPython(f"its term {factor.name!r} uses {cause}, which a file cannot hold")
    return _written(recipe)


def build_recipe(fields: Any) -> Recipe:
    """The inverse of `recipe_fields`. Raises ValueError if the fields are not a recipe's."""
    try:
        return _read(Recipe, fields)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"its formula is damaged: {error}") from None


def _python_in(factor: FormulaFactor, recipe: Recipe) -> str | None:
    """What keeps a factor out of a file, if anything does."""
    # Where it computes with a column's levels, their text would not do.
    computed = factor.columns if isinstance(factor.node, Apply) else []
    held: list[Any] = [recipe.expected[name].levels for name in computed]
    for node in nodes.walk(factor.node):
        held.append(node.value if isinstance(node, Frozen) else getattr(node, "function", None))
    foreign = [x for x in held if not _is_data(x)]
    named = [x.__name__ for x in foreign if inspect.isroutine(x) or isinstance(x, np.ufunc)]
    named = [name for name in named if name not in ("call", "getitem", "_collect")]
    return f"the function {named[0]!r}" if named else "Python of your own" if foreign else None


def _is_data(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_data, value.items()))
    if isinstance(value, list | tuple | set | frozenset | range):
        return all(map(_is_data, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind != "O" or _is_data(value.tolist())
    return value is None or isinstance(value, (*_SCALARS, datetime.timedelta))


def _written(value: Any) -> Any:
    if type(value) in _CLASSES.values():
        names = [x.name for x in dataclasses.fields(value) if x.metadata.get("stored", True)]
        own = {name: _written(getattr(value, name)) for name in names}
        return {"is": type(value).__name__.lower(), **own}
    if isinstance(value, Mapping):
        return {_written(key): _written(x) for key, x in value.items()}
    if isinstance(value, list | range):
        return [*map(_written, value)]
    if isinstance(value, tuple):  # What is no data here is a level, which its text will match.
        plain = lambda x: _is_data(x) or type(x) in _CLASSES.values()
        return tuple(_written(x) if plain(x) else str(x) for x in value)
    if isinstance(value, datetime.date | datetime.timedelta) and not getattr(value, "tzinfo", None):
        return as_time(value) if hasattr(value, "to_numpy") else value  # pandas has nanoseconds.
    return value


def _read(kind: Any, value: Any) -> Any:
    """`value` as the type `kind`, which is one of the annotations of a class's fields."""
    origin, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind is Any:
        _require(_is_data(value), "a constant is no plain value")
        return value
    if origin is types.UnionType or origin is typing.Union:
        fitting = [option for option in inner if _has_form(option, value)]
        _require(bool(fitting), f"a {type(value).__name__} is out of place")
        return _read(fitting[0], value)
    _require(_has_form(kind, value), f"a {type(value).__name__} is out of place")
    if origin in (dict, Mapping):
        return {_read(inner[0], key): _read(inner[1], x) for key, x in value.items()}
    if origin in (list, tuple):
        return origin(_read(inner[0], x) for x in value)
    if kind not in _CLASSES.values():
        return value
    hints = typing.get_type_hints(kind)
    value = {x.name: x.default for x in dataclasses.fields(kind) if x.kw_only} | value
    _require(value.keys() == {"is", *hints}, f"a {value['is']} has other fields")
    built = kind(**{name: _read(hint, value[name]) for name, hint in hints.items()})
    _verify(built)
    return built


def _has_form(kind: Any, value: Any) -> bool:
    if kind in _CLASSES.values():
        return isinstance(value, dict) and _CLASSES.get(value.get("is")) is kind  # type: ignore[arg-type]
    origin = typing.get_origin(kind) or kind
    return isinstance(value, origin) and not callable(value)


def _verify(built: Any) -> None:
    """Check what the types of its fields do not say."""
    match built:
        case Apply(function=name):
            _require(name in OPERATIONS, f"there is no operation {name!r:.60}")
        case Expected(zone=str(zone)):
            _require(bool(_ZONE.fullmatch(zone)), f"{zone!r:.60} is no time zone")
        case Coding(names=names, table=table):
            sound = (table.ndim, table.dtype.kind) in ((1, "i"), (2, "f"))
            _require(sound and table.shape[-1] == len(names), "a coding has the wrong shape")
        case ColumnBlock(factors=factors, codings=codings):
            _require(len(factors) == len(codings), "a factor has no coding")
            for factor, coding in zip(factors, codings):
                fits = coding.table.ndim == 1 or len(coding.table) == len(factor.levels or ())
                _require(fits, "a coding has other levels than its factor")
        case Design(blocks=blocks, kept=kept, triangle=triangle):
            width = sum(block.width for block in blocks)
            inside = width <= MOST_COLUMNS and all(0 <= j < width for j in kept)
            count = len(kept) - len(getattr(built, "shares", ()))
            if isinstance(built, CodedDesign):
                inside = inside and 0 <= built.place < len(blocks) and blocks[built.place].indicates
                inside &= built.means.shape == (len(built.shares), count)
            _require(inside and triangle.shape == (count, count), "a design has the wrong shape")
            _require(built.aliases.shape == (width, width - len(kept)), "an alias is out of shape")
            regular = triangle.dtype == float and np.isfinite(triangle).all()
            _require(regular and bool(triangle.diagonal().all()), "a design is singular")
        case TimeIndex(keys=keys):
            sound = keys.ndim == 1 and keys.size > 0 and keys.dtype == np.int64
            _require(bool(sound and (np.diff(keys) > 0).all()), "a series is out of order")
        case Recipe(groups=groups, group_levels=levels):
            _require(built.family in FAMILIES and built.link in LINKS, "its family is unknown")
            _require(groups.keys() <= levels.keys(), "a group has no levels")
            _require(set(built.grouping) <= built.members.keys(), "a column has no levels")


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise TypeError(fault)

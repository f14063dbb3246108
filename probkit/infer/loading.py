"""Joining a model's function to a table: its columns, levels and rows, and its first trace."""

from __future__ import annotations

import contextlib
import inspect
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from probkit.core.context import current, searching
from probkit.core.ops.arithmetic import add, multiply
from probkit.core.ops.elementary import power
from probkit.core.ops.logic import bitwise_invert
from probkit.core.tensor import Tensor, peek
from probkit.infer.data.columns import (
    POLICIES,
    Data,
    MissingValue,
    complete_rows,
    hold,
    warn_of_totals,
)
from probkit.infer.data.levels import find_levels
from probkit.infer.data.reading import Column
from probkit.infer.data.slips import check_levels
from probkit.infer.data.tables import Table
from probkit.infer.graph.building import continuous
from probkit.infer.graph.codings import check_lookups, check_positions, meets, recodings, row_labels
from probkit.infer.graph.escapes import check_comparisons
from probkit.infer.graph.imputation import Imputing, imputing
from probkit.infer.graph.new_rows import extended_levels
from probkit.infer.graph.pairing import keeps_old_rows, warn_of_slicing
from probkit.infer.graph.recorder import UncodedColumn
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import Definition, ModelGraph, trace_model
from probkit.infer.graph.variants import computes_with, redefined
from probkit.infer.messages import listed, warn

_GROWING: dict[Any, np.ufunc] = {multiply: np.multiply, power: np.power}


def check_options(fn: Any, missing: str) -> None:
    """Refuse what no model could be made from."""
    if not callable(fn):
        raise TypeError(f"a model is a function fn(m, **columns), not a {type(fn).__name__}")
    if missing not in POLICIES:
        raise ValueError(f"missing must be one of {listed(POLICIES)}, not {missing!r}")


def column_arguments(fn: Callable[..., Any], table: Table) -> tuple[str, ...]:
    """The names under which `fn` takes columns."""
    parameters = list(inspect.signature(fn).parameters.values())
    if not parameters:
        raise TypeError("a model's function takes m and then its columns, as in fn(m, x, y)")
    names, everything = [], False
    for parameter in parameters[1:]:
        if parameter.kind is parameter.VAR_KEYWORD:
            everything = True
        elif parameter.kind is not parameter.VAR_POSITIONAL and (
            parameter.default is parameter.empty or table.find(parameter.name) is not None
        ):
            names.append(parameter.name)
    taken = {table.find(name) for name in names}
    rest = [n for n in table.names if everything and isinstance(n, str) and n not in taken]
    return (*names, *rest)


def load(
    fn: Callable[..., Any],
    data: Any,
    missing: str,
    device: str | None,
    levels: Mapping[str, Sequence[Any]] | None,
    order: Sequence[str] = (),
) -> ModelGraph:
    """The graph of `fn` on `data`, with `Model`'s options. Columns keep to an earlier `order`."""
    check_options(fn, missing)
    table, name = Table(data).sealed(), getattr(fn, "__name__", type(fn).__name__)
    names = dict.fromkeys(column_arguments(fn, table))
    names = {x: None for x in order if x in names} | names  # `**columns` may go by position.
    definition = Definition(name, fn, tuple(names), device, missing)
    coding: dict[str, Any] = dict(levels or {})
    model = (
        _imputed(definition, table, coding)
        if missing == "impute"
        else _traced(definition, table, coding)
    )
    if model.data.rows.dropped:
        rows = model.data.rows
        cut = [n for n, x in model.columns.items() if len(x) == rows.total - rows.dropped]
        if tables := structure_of(model).tables(cut):
            for column in (name for name in tables if table.find(name) in rows.gaps):
                raise ValueError(
                    f"column {column!r} has a missing value, but its first axis does not run over "
                    "the rows of an observed site, so no row can be dropped for it; fill it in"
                )
            model = _traced(definition, table, coding, tables)
        structure = structure_of(model)
        structure.require_independent("missing='drop'", structure.order_dependence)
    for column in model.data.levels:
        _check_arithmetic(model, column, table)
    check_comparisons(model)
    _check_indexes(model, table)
    with searching():
        check_positions(model)
        for slip in dict.fromkeys(_slips(model)):
            warn(f"{name} {slip}")
        return continuous(model)


def reload(model: ModelGraph, data: Any) -> ModelGraph:
    """The same model on other rows, in the same codings."""
    definition = model.definition
    if definition.recipe is not None:
        if definition.recipe.series:
            recipe = definition.recipe.with_cells_of(Table(data), definition.missing)
            function = definition.function.with_series(recipe.series)  # type: ignore[attr-defined]
            definition = replace(definition, function=function, recipe=recipe)
        return apply_recipe(definition, data)
    (table := Table(data)).require_headers(model.data.headers)
    levels: dict[str, Any] = extended_levels(model, table.read, refit=True)
    levels |= dict.fromkeys(row_labels(model))
    options = definition.missing, definition.device, levels, definition.arguments
    function = definition.function
    found = load(function.function if isinstance(function, Imputing) else function, data, *options)
    if keeps_old_rows(model.written, found.written):
        warn(
            f"{definition.name} reads an array by row that is not one of its columns. That stays "
            "as it was, and meets the new rows by position; make it a column, and an argument"
        )
    else:
        warn_of_slicing(model, "with_data")
    return found


def apply_recipe(definition: Definition, data: Any) -> ModelGraph:
    """A formula's model on other rows."""
    options = {"observed": True, "missing": definition.missing}
    rows = definition.recipe.apply(Table(data).sealed(), definition.device, **options)
    return redefined(definition, replace(rows, aligned=True))


def _traced(
    definition: Definition, table: Table, coding: dict[str, Any], whole: Collection[str] = ()
) -> ModelGraph:
    """Read the columns, and trace the function until the columns' codings are settled.

    No rows are dropped from the columns in `whole`.
    """
    changes: dict[str, Any] = {}
    while True:
        read = {name: table.read(name) for name in dict.fromkeys([*definition.arguments, *coding])}
        arrays = {name: c for name, c in read.items() if isinstance(c, Column)}
        judged = [c.as_categories() if n in coding else c for n, c in arrays.items()]
        try:
            rows = complete_rows(table, judged, definition.missing.replace("impute", "keep"))
        except MissingValue:
            if model := _with_allowed_gaps(definition, table, coding):
                return model
            raise
        arrays = {n: c.take(None) if n in whole else rows.select(c) for n, c in arrays.items()}
        arrays = {name: column.with_nans() for name, column in arrays.items()}
        for name, known in coding.items():
            if name not in arrays:
                raise ValueError(f"by= needs a column, but {name!r} is {read[name]!r}")
            column = arrays[name]
            arrays[name] = column.as_categories() if known is None else column.recode(known)
        try:
            model = trace_model(definition, Data.of(read | arrays, rows, definition.device))
        except UncodedColumn as needed:
            coding[needed.args[0]] = None
            continue
        except (ValueError, IndexError, TypeError) as error:
            if len(changes) > 1:
                error.add_note(
                    f"The codes of {listed(changes)} meet in the model, so they share the levels "
                    f"{listed(changes.popitem()[1])}; by= gives an unknown an entry for each."
                )
            for column in arrays.values():  # Text in place of numbers is the deeper cause.
                check_levels(column, rows.name)
            raise
        if not (changes := recodings(model, coding, read)):
            break
        coding |= changes
    check_lookups(model, {name: read[name] for name in arrays if coding.get(name) is None})
    grouping = {unknown.by for unknown in model.layout.unknowns.values()}
    for name, column in arrays.items():
        check_levels(replace(column, declared=column.declared or name in grouping), rows.name)
    warn_of_totals([read[name] for name in arrays if name not in coding], rows)
    return model


def _imputed(definition: Definition, table: Table, coding: dict[str, Any]) -> ModelGraph:
    """The model with its gaps as unknowns. A first trace, with them filled, shows their roles."""
    gappy, function = set[str](), definition.function

    def filled(m: Any, **columns: Any) -> None:
        trace: Any = current().trace
        originals = {}
        for name, x in columns.items():
            if isinstance(x, Tensor) and (gaps := np.isnan(peek(x))).any():
                gappy.add(name)
                known = np.where(gaps, np.nanmin(peek(x)), peek(x))
                columns[name] = trace.follow(hold(known, definition.device), trace.local(x))
                originals[columns[name]] = x
        function(m, **columns)
        for site in m.run.observations.values():  # A filler need not be possible in its row.
            site.value = originals.get(site.value, site.value)

    first = _traced(replace(definition, function=filled, missing="keep"), table, coding)
    return trace_model(
        replace(definition, function=imputing(first, function, sorted(gappy))), first.data
    )


def _with_allowed_gaps(
    definition: Definition, table: Table, coding: dict[str, Any]
) -> ModelGraph | None:
    """The model, if its missing values are all observations of laws that allow for them."""
    with contextlib.suppress(ValueError, IndexError, TypeError):
        model = _traced(replace(definition, missing="keep"), table, coding)
        columns = [x.numpy() for x in model.data.columns.values() if isinstance(x, Tensor)]
        if model.allowed_gaps >= sum(np.isnan(x).sum() for x in columns):
            return model
    return None


def _check_arithmetic(model: ModelGraph, column: str, table: Table) -> None:
    """Object if the model computes with codes that took the place of a column's own numbers."""
    levels = model.data.levels[column]
    numeric = all(isinstance(level, numbers.Real) for level in levels)
    if not numeric or levels == tuple(range(len(levels))) or not computes_with(model, column):
        return
    if table.read(column).levels is None:
        raise ValueError(
            f"by= has turned column {column!r} into the codes 0, 1, ... of its levels, but the "
            "model computes with it. Index with it as it is, and for its numbers use a copy of it"
        )
    if computes_with(model, column, but_to_place=True):
        warn(
            f"column {column!r} is categorical, so the model computes with the codes 0, 1, ... and "
            f"not with its levels {listed(levels, 4)}; convert it to the numbers that are meant"
        )


def _slips(model: ModelGraph) -> Iterator[str]:
    """Where NumPy's rules for booleans and whole numbers are seldom what is meant."""
    if any(n.primitive is add and n.outputs[0].dtype == bool for n in model.graph.walk()):
        yield (
            "adds booleans, which as in NumPy gives their OR and not their count; write "
            "a | b if that is meant, and 1 * a + b to count"
        )
    texts = {model.columns[n]: n for n, x in model.data.levels.items() if isinstance(x[0], str)}
    for site in model.sites.observations.values():
        if site.value in texts and not site.distribution.support.is_discrete:
            yield f"takes the codes 0, 1, ... of the text in {texts[site.value]!r} for measurements"
    whole = [n for n in model.graph.nodes if n.outputs and n.outputs[0].dtype == np.int64]
    nodes = [n for n in whole if n.primitive in (bitwise_invert, *_GROWING)]
    values = iter(model.settled(x for node in nodes for x in node.inputs) if nodes else ())
    for node in nodes:
        args: list[Any] = [next(values) for _ in node.inputs]
        if node.primitive is bitwise_invert:
            if args[0] is None or np.isin(args[0], (0, 1)).all():  # None for a discrete unknown.
                yield "applies ~ to the numbers 0 and 1, which gives -1 and -2; write x == 0"
            continue
        if any(x is None for x in args):
            continue
        with np.errstate(all="ignore"):
            sizes = abs(_GROWING[node.primitive](*[x.astype(float) for x in args]))
        if (sizes > 2.0**63).any():
            yield "makes whole numbers too large for int64, which wrap round; write 1.0 * x first"


def _check_indexes(model: ModelGraph, table: Table) -> None:
    """Raise if a Series lists the levels of a column that looks it up, but in another order."""
    indexes = {name: table.own_index(name) for name in model.columns}
    for name, index in indexes.items():
        for column, levels in model.data.levels.items() if index is not None else ():
            if len(index) != len(levels) or not meets(model, column, name):
                continue
            found = find_levels(list(index), levels)
            if None not in found and found != list(range(len(levels))):
                raise ValueError(
                    f"{name!r} is read in the order of the levels of {column!r}, "
                    f"{listed(levels, 4)}, but its index has them in another; reorder it with .loc"
                )

"""Where other rows would meet the wrong entries of an array, which no one graph can show."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable

import numpy as np

from probkit.compiler.calling.guards import Captures
from probkit.compiler.calling.snapshots import is_data
from probkit.core.operand import Operand
from probkit.core.structure.replay import Replay
from probkit.core.tensor import peek
from probkit.infer.data.columns import same_values
from probkit.infer.graph.evaluation import evaluate
from probkit.infer.graph.prediction import has_changed
from probkit.infer.graph.structure import (
    agree,
    constants_of,
    is_foreign,
    row_constants,
    structure_of,
)
from probkit.infer.graph.trace import ModelGraph, trace_model
from probkit.infer.graph.variants import rows_of
from probkit.infer.messages import listed, warn

_MOST_ENTRIES = 2**23  # In a trace that is still worth making on twice the rows.
_NODE_ENTRIES = 2**12  # Computing so many takes about as long as tracing one operation.
_ORDINARY = 0.5  # For each unknown that a callback takes. Zero would hide what it multiplies.


def _traced_on(model: ModelGraph, rows: np.ndarray) -> ModelGraph | None:
    """The function's trace on some of the rows, unless it fails there."""
    data = rows_of(model, rows)
    try:
        with warnings.catch_warnings(action="ignore"):
            return trace_model(model.definition, data)
    except Exception:  # The user's code did not ask for these rows, and may raise anything.
        return None


def stays_whole(model: ModelGraph, part: ModelGraph) -> bool:
    """Whether an array that runs along the columns is as it was, in the model on `part` of them."""
    structure, own = structure_of(model), row_constants(model)
    rows = set().union(*map(structure.axes.classes, structure.model.columns.values()))
    pairs = zip(own, row_constants(part)) if own else ()
    return any(same_values(x, y) and structure.axes.classes(x) & rows for x, y in pairs)


def keeps_old_rows(old: ModelGraph, new: ModelGraph) -> bool:
    """Whether two tables' rows meet the same array, which the function does not make from them."""
    if not ((own := row_constants(old)) and any(map(same_values, own, row_constants(new)))):
        return False
    # An array such as `np.arange(len(y))` is a constant too, but it follows the rows.
    fewer = _traced_on(new, np.arange(structure_of(new).table_length - 1))
    return not fewer or stays_whole(new, fewer)


def warn_of_slicing(model: ModelGraph, purpose: str) -> None:
    """Warn unless it is known that no array from outside is read as `x[:len(y)]`, or as `x[i]`."""
    if (model := model.written).definition.recipe:
        return
    own = structure_of(model)
    unclear = model.released or own.coupling or own.reach.blocked
    if not (unclear or own.constants(own.reach, by_value=False) or row_constants(model)):
        return  # The graph shows that all of a row's values come from its columns.
    reach = {name: 2 * n * own.entries_a_row for name, n in _outside_lengths(model).items()}
    names = [name for name, rows in reach.items() if rows > own.table_length]
    # Whoever has replaced the array since has seen to it that the other rows get their own.
    if names and not _takes(model, max(reach.values())) and not has_changed(model):
        warn(
            f"{model.definition.name} reads {listed(names)} from outside, perhaps by each row's "
            f"position. Under {purpose} that stays as it was, so rows would meet the entries of "
            "others; make it a column, and an argument"
        )


def _takes(model: ModelGraph, rows: int) -> bool:
    """Whether the function is seen to take so many rows, with no loop over them that ends early.

    It then reads no shorter array by position, though it may use one as a lookup table. Tracing
    runs no callback, and so shows nothing of one.
    """
    if any(map(is_foreign, model.graph.walk())):
        return False
    count = structure_of(model).table_length
    some, sizes = count - structure_of(model).entries_a_row, []
    for n in [some, *[count << k for k in range(rows.bit_length())]] if some > 0 else ():
        if not (more := _traced_on(model, np.arange(n) % some)):
            break
        sizes.append(len(more.graph.nodes))
        if n >= rows:
            return sizes[0] == sizes[1] or sizes[-2] < sizes[-1]
        made = sum(x.size + _NODE_ENTRIES for node in more.graph.nodes for x in node.outputs)
        if n > count and made + sum(x.size for x in constants_of(more.graph)) > _MOST_ENTRIES:
            break
    return False


def _outside_lengths(model: ModelGraph) -> dict[str, int]:
    """The longest axis of each array, table or list that the function can reach, by its name."""
    captures = Captures([model.definition.function])
    reached = [(x if is_data(x) else value, label) for _, x, _, value, label in captures.guards]
    found: dict[int, tuple[str, int]] = {}
    for x, label in reached + [entry[:2] for entry in captures.bulky.values()]:
        if isinstance(x, list | tuple | dict | Operand) or is_data(x):
            shape = x.shape if hasattr(x, "shape") else (len(x),)
            found.setdefault(id(x), (label.removeprefix("the contents of "), max((0, *shape))))
    return dict(sorted(found.values()))


def warn_of_cutting(model: ModelGraph, purpose: str, parts: Iterable[np.ndarray]) -> None:
    """Warn if a column whose use is hidden is cut, and a part's rows then meet other values."""
    structure = structure_of(model := model.written)
    if not (unsure := structure.cut_by_length):
        return
    before = _from_hiding(model)

    def meets_others(rows: np.ndarray) -> bool:
        def are_its_own(x: np.ndarray, y: np.ndarray) -> bool:
            for axis in range(min(x.ndim, y.ndim)):
                if (x.shape[axis], y.shape[axis]) == (structure.table_length, len(rows)):
                    x = x.take(rows, axis)
            return agree(x, y)

        if not (part := _traced_on(model, rows)):
            return True
        after = _from_hiding(part)
        same = len(before) == len(after) and all(map(are_its_own, before, after))
        return not (same or stays_whole(model, part))

    if any(map(meets_others, parts)):
        warn(
            f"under {purpose}, rows meet other values than in the whole table. It cuts "
            f"{listed(unsure)}, which only a length ties to the rows where NumPy or a callback "
            "hides the use. Let the function read a lookup table from outside, and give the rest "
            "as a DataFrame"
        )


def _from_hiding(model: ModelGraph) -> list[np.ndarray]:
    """All that comes back from the user's own code: constants, and what callbacks give."""
    found = [*map(peek, constants_of(model.graph))]
    if called := [x for node in model.graph.nodes if is_foreign(node) for x in node.outputs]:
        results = lambda at: [*map(Replay(model.slicer, model.inputs(at)), called)]
        with contextlib.suppress(Exception):  # What is missing then counts as a difference.
            found += evaluate(results, np.full(model.layout.size, _ORDINARY))
    return found

"""A sample of a table in parts, which holds every level that any of its rows does."""

from __future__ import annotations

import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from probkit.infer.data.columns import NoRows, Rows
from probkit.infer.data.reading import Column
from probkit.infer.parts.runners import Runner

_FOR_A_LEVEL = 20  # Rows, with which its outcomes are seldom all alike.


@dataclass
class Survey:
    """Of one batch: how many `rows` it has in use, some of them, and what is not by row."""

    rows: int = 0
    dropped: int = 0
    gaps: Mapping[str, int] = field(default_factory=dict)
    sample: dict[str, Column] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        read: Mapping[str, Any],
        complete: Callable[[], Rows],
        pick: Callable[[Rows, int], np.ndarray],
    ) -> Survey:
        """`complete` gives the rows in use, and `pick` some places among so many of those."""
        lengths = Counter(len(x.values) for x in read.values() if isinstance(x, Column))
        if not (total := max(lengths, key=lambda n: (lengths[n], n), default=0)):
            return cls()
        try:
            rows = complete()
        except NoRows as empty:
            return cls(0, total, empty.gaps)
        picked = np.unique(pick(rows, total - rows.dropped))
        picked = picked if rows.kept is None else rows.kept[picked]
        by_row = {n: x for n, x in read.items() if isinstance(x, Column) and len(x.values) == total}
        sample = {name: _at(column, picked) for name, column in by_row.items()}
        constants = {name: x for name, x in read.items() if name not in by_row}
        return cls(total - rows.dropped, rows.dropped, rows.gaps, sample, constants)


def _at(column: Column, rows: np.ndarray) -> Column:
    """Declared categories all stay, since their order may be that of other parts.

    So do the levels of an empty column, which show its type.
    """
    taken = column.take(rows)
    kept = replace(taken, values=column.values[rows], levels=column.levels)
    return kept if column.declared or taken.is_empty else taken


def covering(length: int, quota: int, keys: Iterable[np.ndarray]) -> np.ndarray:
    """About `quota` evenly spaced rows, and some for each value of each of the `keys`."""
    found = [np.linspace(0, length - 1, min(quota, length)).astype(int)]
    for key in keys:
        values = key.ravel()
        known, counts = np.unique(key[found[0]], return_counts=True)
        rare = np.flatnonzero(~np.isin(values, known[counts >= _FOR_A_LEVEL]))
        rare = rare[np.argsort(values[rare], kind="stable")]
        _, starts, counts = np.unique(values[rare], return_index=True, return_counts=True)
        each = np.clip(max(quota, _FOR_A_LEVEL**2) // max(len(starts), 1), 1, _FOR_A_LEVEL)
        spread = starts[:, None] + counts[:, None] * np.arange(each) // each
        found.append(rare[spread.ravel()] // (key.size // length))
    return np.concatenate(found)


def joint_sample(surveys: Sequence[tuple[str, Survey]]) -> dict[str, Any]:
    """One table of the samples of some named parts, after checking that their columns agree."""
    (first, one), *others = surveys
    for part, other in others:
        for name in [*one.sample, *one.constants, *other.sample, *other.constants]:
            if (a := _nature(one, name)) != (b := _nature(other, name)):
                raise ValueError(f"column {name!r} {a} in {first}, but {b} in {part}")
        for name, value in one.constants.items():
            if not callable(value) and not np.array_equal(
                *map(_plain, [value, other.constants[name]])
            ):
                raise ValueError(
                    f"{name!r} has no entry for each row, so it must be the same in every shard, "
                    f"but {part} differs from {first}; repeat it for each row"
                )
    return one.constants | {n: joined([x.sample[n] for _, x in surveys]) for n in one.sample}


def _plain(x: Any) -> Any:
    if not isinstance(x, Column):
        return x
    return x.values if x.levels is None else np.fromiter(x.levels, object)[x.values]


def _nature(survey: Survey, name: str) -> str:
    if name not in survey.sample:
        return "has no entry for each row" if name in survey.constants else "is absent"
    column = survey.sample[name]
    kind = "numbers" if column.levels is None else "categories"
    if not all(isinstance(x, numbers.Number) for x in column.levels or ()):
        kind = "text" if column.times is None else "times"
    shape = column.values.shape[1:]
    return f"holds {kind}" + (f" in rows of shape {shape}" if shape else "")


def joined(columns: Sequence[Column]) -> Column:
    """The rows of some columns of one kind, in turn."""
    masks = [np.zeros(len(x.values), bool) if x.missing is None else x.missing for x in columns]
    missing, joint = np.concatenate(masks), columns[0]
    if joint.levels is not None:
        order = max((x.levels or () for x in columns), key=len)
        if not all(x.declared and _is_within(x.levels or (), order) for x in columns):
            used = {level for x in columns for level in x.levels or ()}
            numeric = all(isinstance(level, numbers.Real) for level in used)
            order = tuple(sorted(used) if numeric else sorted(used, key=str))
            joint = replace(joint, declared=numeric, ordered=False)  # Nobody has stated this order.
        places = {level: i for i, level in enumerate(order)}
        codes = lambda x: np.array([*map(places.get, x.levels), -1])[x.values]
        joint, columns = (
            replace(joint, levels=order),
            [replace(x, values=codes(x)) for x in columns],
        )
    times = None if joint.times is None else np.concatenate([x.times for x in columns])
    values = np.concatenate([x.values for x in columns])
    if any(x.exact is not None for x in columns):
        joint = replace(joint, exact=np.concatenate([x.unrounded for x in columns], dtype=object))
    return replace(joint, values=values, missing=missing if missing.any() else None, times=times)


def _is_within(levels: Sequence[Any], order: Sequence[Any]) -> bool:
    rest = iter(order)
    return all(level in rest for level in levels)


def dropped_note(surveys: Iterable[Survey]) -> str:
    """What was dropped from all the parts, in a sentence, or nothing."""
    dropped, gaps = 0, Counter[str]()
    for survey in surveys:
        dropped, gaps = dropped + survey.dropped, gaps + Counter(survey.gaps)
    return Rows(kept=np.zeros(0, int), total=dropped, gaps=gaps).note()


def occupied(runner: Runner, surveys: Sequence[tuple[int, Survey]]) -> list[tuple[str, Survey]]:
    """The surveys that found rows, each after its part's name. Raises if there are none."""
    if not (used := [(runner.name(index), survey) for index, survey in surveys if survey.rows]):
        raise ValueError(f"the parts have no rows. {dropped_note(x for _, x in surveys)}".strip())
    return used

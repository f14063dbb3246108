"""Finding slips in a column of text: numbers that were not read as such, or two spellings."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from probkit.infer.data.levels import loosely
from probkit.infer.data.reading import PLAIN, Column
from probkit.infer.messages import listed, warn

_NUMBER = re.compile(
    r"[<>~'(]?[-+−]?[$€£¥]?\s?[-+−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?\s?[%$€£¥)-]?"
)
_MEASURE = re.compile(r"[-+]?\d[\d.,]*\s[^\d\s]+")
_MOST_DOSES = 12  # Fewer levels such as "5 mg" are probably meant as levels.
_PLACEHOLDERS = {"na", "n/a", "#n/a", "nan", "null", "<na>", "?", "-", "--", "."}


def check_levels(column: Column, row_name: Any) -> None:
    """Raise if text stands where numbers were meant, and warn of levels that look like slips."""
    if column.levels is None:
        return
    words = [str(level).strip() for level in column.levels]
    if not column.declared:
        _refuse_numbers_as_text(column, words, row_name)
        if len(words) > _MOST_DOSES and all(map(_MEASURE.fullmatch, words)):
            warn(
                f"column {column.name!r} holds numbers with a unit, such as {words[0]!r}, and each "
                "counts as a level; strip the unit, or give the column a categorical dtype"
            )
    groups: dict[str, list[Any]] = {}
    for level in column.levels:
        groups.setdefault(loosely(level), []).append(level)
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
    plain = np.array([bool(PLAIN.fullmatch(w)) for w in words])
    odd = ~numeric if not numeric.all() else ~plain
    row = int(np.argmax(np.append(odd, False)[codes]))
    raise ValueError(
        f"column {column.name!r} looks numeric but arrived as text, such as "
        f"{column.levels[codes[row]]!r} in {row_name(row)}; convert it to numbers (tell the file's "
        f"reader of decimal commas, thousands separators and marks for missing values) or, {cure}"
    )

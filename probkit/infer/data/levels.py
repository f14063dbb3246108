"""When two labels are one level: by value, whatever their type, precision or unit."""

from __future__ import annotations

import datetime
import numbers
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d(:\d\d(:\d\d(\.\d+)?)?)?)?")
_ZONED = re.compile(_DATE.pattern + r"(Z|[-+]\d\d:\d\d)")
_UNITS = {"weeks": "W", "days": "D", "hours": "h", "minutes": "m", "seconds": "s"}
_UNITS |= {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}
_DURATION = re.compile(r"(-?\d{1,19}) ([a-z]+)")
_WIDEST = 21  # Characters, at which NumPy cuts the text of a duration short.
_WHOLE = re.compile(r"0|-?[1-9]\d{0,17}")  # As `str` writes one, so no two spell the same number.


def as_numbers(labels: Sequence[Any]) -> np.ndarray | None:
    """The numbers that the labels are, or spell as "1" and "2" do. None unless all of them do."""
    found = [int(x) if isinstance(x, str) and _WHOLE.fullmatch(x) else x for x in labels]
    if not all(isinstance(x, numbers.Real) for x in found):
        return None
    return np.array(found, int if np.array(found).dtype.kind in "bi" else float)


def as_time(label: Any) -> np.datetime64 | np.timedelta64 | None:
    """The date (in UTC, if it has a zone) or duration that a label is or spells, if any."""
    if isinstance(label, np.datetime64 | np.timedelta64):
        return label
    if isinstance(label, datetime.date | datetime.timedelta) and hasattr(label, "to_numpy"):
        return label.to_numpy()  # Those of pandas, which have nanoseconds.
    if isinstance(label, datetime.datetime) and label.tzinfo:
        return np.datetime64(label.astimezone(datetime.UTC).replace(tzinfo=None))
    if isinstance(label, datetime.date):
        return np.datetime64(label)
    if isinstance(label, datetime.timedelta):
        return np.timedelta64(label)
    return _parsed_time(label.strip()) if isinstance(label, str) else None


def zone_of(label: Any) -> datetime.tzinfo | None:
    """The time zone of a date, or of the text that spells one."""
    if isinstance(label, str) and _ZONED.fullmatch(label.strip()):
        label = datetime.datetime.fromisoformat(label.strip())
    return getattr(label, "tzinfo", None)


def _parsed_time(text: str) -> np.datetime64 | np.timedelta64 | None:
    try:
        if _DATE.fullmatch(text):
            return np.datetime64(text)
        if _ZONED.fullmatch(text):
            return as_time(datetime.datetime.fromisoformat(text))
    except ValueError:  # A thirteenth month, say.
        return None
    if not (found := _DURATION.fullmatch(text)) or abs(count := int(found[1])) >= 2**63:
        return None
    units = [x for word, x in _UNITS.items() if text == f"{found[1]} {word}"[:_WIDEST]]
    units = [_UNITS[found[2]]] if found[2] in _UNITS else units
    return np.timedelta64(count, units[0]) if len(units) == 1 else None  # type: ignore[call-overload]


def _value(label: Any) -> Any:
    """A key that is equal for all forms of one value."""
    if (time := as_time(label)) is not None:
        seconds = time.astype(f"{time.dtype.kind}8[s]")  # Nanoseconds alone span too few years.
        rest = (time - seconds).astype("m8[ns]")  # type: ignore[operator]
        return time.dtype.kind, int(seconds.astype(np.int64)), int(rest.astype(np.int64))
    if isinstance(label, float | np.floating) and not float(label).is_integer():
        # The decimal that was meant: single precision's shortest, or R's 15 digits.
        single = np.float32(label)
        return float(str(single) if float(single) == float(label) else f"{label:.15g}")
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


def loosely(label: Any) -> str:
    """A label without what a slip changes: its case, spaces and a last stop."""
    key = " ".join(unicodedata.normalize("NFKC", str(label)).casefold().split())
    return key.rstrip(".\0") or key


def find_levels(labels: Sequence[Any], known: Sequence[Any]) -> list[int | None]:
    """Each label's position among `known`: by equality, else by its spelling, else by value."""
    found: list[int | None] = [None] * len(labels)
    for key in (lambda label: label, str, _value):
        if None not in found:
            break
        codes = {key(level): i for i, level in enumerate(known)}
        found = [codes.get(key(label)) if i is None else i for label, i in zip(labels, found)]
    return found

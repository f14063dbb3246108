"""Warnings, and the phrases that messages share."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Collection, Iterable

from probkit.core.context import user_frame


class FitWarning(UserWarning):
    """A fit, or the data behind it, should not be trusted as it stands."""


def warn(message: str) -> None:
    """Issue a FitWarning that points at the user's line."""
    warnings.warn(message, FitWarning, stacklevel=user_frame()[1])


def listed(names: Iterable[object], most: int = 8) -> str:
    """`'a', 'b' and 'c'`, cut short after `most`."""
    shown = [repr(name) for name in names]
    if len(shown) > most:
        shown[most:] = [f"{len(shown) - most} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def counted(count: int, noun: str) -> str:
    """`1 row`, or `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggestion(name: object, known: Collection[object]) -> str:
    """The end of a message about an unknown `name`: the nearest known one, or else all of them."""
    folded = {str(other).strip().casefold(): other for other in known}
    nearest = difflib.get_close_matches(str(name).strip().casefold(), folded, n=1)
    if nearest:
        return f"did you mean {folded[nearest[0]]!r}?"
    return f"there are only {listed(known, 20)}" if known else "there are none"

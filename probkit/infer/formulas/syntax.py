"""Taking from a formula what formulaic does not read: random effects and offsets."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple


class RandomTerm(NamedTuple):
    """`(terms | a:b)`, whose `groups` are ("a", "b"). With `||` it is not `correlated`."""

    terms: str
    groups: tuple[str, ...]
    correlated: bool


class Parts(NamedTuple):
    """A formula, taken apart."""

    response: str
    fixed: str
    random: list[RandomTerm]
    offsets: list[str]


def _top_level(text: str) -> Iterator[tuple[int, str]]:
    """The positions and characters that lie outside all brackets and quotes."""
    depth, quote = 0, ""
    for i, character in enumerate(text):
        if quote:
            quote = "" if character == quote else quote
        elif character in "`'\"":
            quote = character
        elif character in "([{":
            depth += 1
        elif character in ")]}":
            depth -= 1
            if depth < 0:
                break
        elif not depth:
            yield i, character
    if depth or quote:
        raise ValueError(f"the brackets or quotes of {text!r} do not match")


def _split(text: str, separator: str) -> list[str]:
    cuts = [i for i, character in _top_level(text) if character == separator]
    return [text[a + 1 : b].strip() for a, b in zip([-1, *cuts], [*cuts, len(text)])]


def unquoted(name: str) -> str:
    """A column's name without its backticks."""
    return name[1:-1] if re.fullmatch(r"`[^`]*`", name) else name


def parse(formula: str, *, response: bool = True) -> Parts:
    """Split `response ~ terms`, or else `~ terms`, in which the tilde may be left out."""
    if not isinstance(formula, str):
        raise TypeError(f"a formula is a string, such as 'y ~ x', not a {type(formula).__name__}")
    *left, right = _split(formula, "~")
    if len(left) > 1 or not right or any(left) != response:
        example = "'y ~ x + z'" if response else "'~ x + z'"
        raise ValueError(f"cannot read the formula {formula!r}; write it like {example}")
    cuts = [i for i, character in _top_level(right) if character in "+-"]
    fixed, random, offsets = "", [], []
    for start, stop in zip([0, *cuts], [*cuts, len(right)]):
        term = right[start:stop].removeprefix("+").strip()
        name, _, inside = term.removesuffix(")").partition("(")
        enclosed = term.endswith(")") and "".join(c for _, c in _top_level(term)) == name
        if enclosed and name == "offset":
            offsets.append(inside)
        elif enclosed and not name and len(sides := _split(inside, "|")) > 1:
            random += _random_terms(term, sides)
        elif len(_split(term, "|")) > 1:
            raise ValueError(
                f"a random effect stands in parentheses, as in (1 | g), unlike {term!r}"
            )
        else:
            fixed += right[start:stop]
    return Parts("".join(left), fixed.strip().removeprefix("+").strip() or "1", random, offsets)


def _random_terms(text: str, sides: list[str]) -> list[RandomTerm]:
    terms, *middle, groups = sides
    if not terms or not groups or middle not in ([], [""]):
        raise ValueError(f"cannot read the random effect {text}; write it like (1 + x | group)")
    found = []
    outer: list[str] = []
    for nested in _split(groups, "/"):
        outer += map(unquoted, _split(nested, ":"))
        found.append(RandomTerm(terms, tuple(outer), correlated=not middle))
    return found

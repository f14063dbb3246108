"""Taking a formula apart: its response, fixed terms, random effects and offsets."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple


class RandomTerm(NamedTuple):
    """`(terms | a:b)`, whose `groups` are ("a", "b"). With `||` it is not `correlated`."""

    terms: str
    groups: tuple[str, ...]
    correlated: bool


class SmoothTerm(NamedTuple):
    """`s(x, k=10, by=g, bs="tp")` or `te(x, z)`, whose `kind` is "s" or "te". The rest is code."""

    kind: str
    margins: tuple[str, ...]
    k: str | None
    by: str | None
    basis: str


class SeriesTerm(NamedTuple):
    """`ar1(time | a:b)`."""

    time: str
    groups: tuple[str, ...]


class Parts(NamedTuple):
    """A formula, taken apart."""

    response: str
    fixed: str
    random: list[RandomTerm]
    offsets: list[str]
    smooths: list[SmoothTerm]
    series: list[SeriesTerm]


def top_level(text: str, *, nested: bool = False) -> Iterator[tuple[int, str]]:
    """The positions and characters that lie outside all brackets and quotes.

    Text that is `nested` may go on past the bracket that closes it, which is then the last.
    """
    depth, quote, escaped = 0, "", False
    for i, character in enumerate(text):
        if quote:
            quote = "" if character == quote and not escaped else quote
            escaped = character == "\\" and not escaped
        elif character in "`'\"":
            quote = character
        elif character in "([{":
            depth += 1
        elif character in ")]}":
            depth -= 1
            if depth < 0 and nested:
                yield i, character
                return
            if depth < 0:
                break
        elif not depth:
            yield i, character
    if depth or quote:
        raise ValueError(f"the brackets or quotes of {text!r} do not match")


def _split(text: str, separator: str) -> list[str]:
    cuts = [i for i, character in top_level(text) if character == separator]
    return [text[a + 1 : b].strip() for a, b in zip([-1, *cuts], [*cuts, len(text)])]


def unquoted(name: str) -> str:
    """A column's name without its backticks."""
    return name[1:-1] if re.fullmatch(r"`[^`]*`", name) else name


def _grouping(text: str) -> str:
    """The column that groups rows. Any column does so by its levels, so `C(g)` is only `g`."""
    wrapped = re.fullmatch(r"(?:C|factor)\(\s*([\w.]+|`[^`]*`)\s*\)", text)
    return unquoted(wrapped[1] if wrapped else text)


def parse(formula: str, *, response: bool = True, own: Collection[str] = ()) -> Parts:
    """Split `response ~ terms`, or else `~ terms`, in which the tilde may be left out.

    `own` names functions of the caller's, which hide "s" and "te".
    """
    if not isinstance(formula, str):
        raise TypeError(f"a formula is a string, such as 'y ~ x', not a {type(formula).__name__}")
    *left, right = _split(formula, "~")
    if len(left) > 1 or not right or any(left) != response:
        example = "'y ~ x + z'" if response else "'~ x + z'"
        raise ValueError(f"cannot read the formula {formula!r}; write it like {example}")
    fixed, offsets, smooths, series = "", [], [], []
    random: dict[Any, RandomTerm] = {}
    for signs, term in _summands(right):
        negated = signs.count("-") % 2
        name, _, inside = term.removesuffix(")").partition("(")
        enclosed = term.endswith(")") and "".join(c for _, c in top_level(term)) == name
        # In f(a)(x), the first bracket closes before the end.
        enclosed = enclosed and max(top_level(f"{inside})", nested=True))[0] == len(inside)
        name, sides = name.strip(), _split(inside, "|") if enclosed else []
        is_smooth = enclosed and name in ("s", "te") and name not in own
        if enclosed and name == "offset":
            offsets.append(f"-({inside})" if negated else inside.strip())
        elif is_smooth or (name in ("", "ar1") and sides[1:]):
            if negated:
                raise ValueError(f"the random effect {term} can be added, but not subtracted")
            if name:
                smooths += [_smooth_term(name, inside)] if is_smooth else []
                series += [] if is_smooth else [_series_term(term, sides)]
                continue
            for found in _random_terms(term, sides):  # Nested terms may share their outer group.
                terms = re.sub(r"^1\+", "", "".join(found.terms.split()))
                random.setdefault((terms, frozenset(found.groups), found.correlated), found)
        elif len(_split(term, "|")) > 1:
            raise ValueError(
                f"a random effect stands in parentheses, as in (1 | g), unlike {term!r}"
            )
        else:
            fixed += f" {signs} {term}"
    fixed = fixed.strip().removeprefix("+").strip() or "1"
    return Parts("".join(left), fixed, list(random.values()), offsets, smooths, series)


def fixed_terms(option: str, formula: str) -> str:
    """The terms of a formula such as "~ x", which may have no others."""
    parts = parse(formula, response=False)
    if parts.random or parts.offsets or parts.smooths or parts.series:
        raise ValueError(
            f"{option}= takes fixed terms only, and no offset, smooth or random effect"
        )
    return parts.fixed


def _summands(text: str) -> Iterator[tuple[str, str]]:
    """Each part of a sum, after the signs that stand before it."""
    cuts = [i for i, character in top_level(text) if character in "+-"]
    signs = ""
    for start, stop in zip([-1, *cuts], [*cuts, len(text)]):
        signs += text[start] if start >= 0 else ""
        if (term := text[start + 1 : stop].strip()) or stop == len(text):
            yield signs, term
            signs = ""


def _random_terms(text: str, sides: list[str]) -> list[RandomTerm]:
    terms, *middle, groups = sides
    if not terms or not groups or middle not in ([], [""]):
        raise ValueError(f"cannot read the random effect {text}; write it like (1 + x | group)")
    found = []
    outer: list[str] = []
    for nested in _split(groups, "/"):
        outer += [name for name in map(_grouping, _split(nested, ":")) if name not in outer]
        found.append(RandomTerm(terms, tuple(outer), correlated=not middle))
    return found


def _smooth_term(kind: str, inside: str) -> SmoothTerm:
    arguments = [re.fullmatch(r"(?:(\w+)\s*=(?!=)\s*)?(.*)", x, re.S) for x in _split(inside, ",")]
    options = {found[1]: found[2] for found in arguments if found and found[1]}
    margins = tuple(found[2] for found in arguments if found and not found[1])
    basis = options.pop("bs", "tp" if kind == "s" else "cr").strip("'\"")
    fitting = all(margins) and (len(margins) == 1 if kind == "s" else len(margins) > 1)
    if not fitting or options.keys() - {"k", "by"} or basis not in ("cr", "tp" * (kind == "s")):
        raise ValueError(
            f"cannot read the smooth {kind}({inside}); write s(x, k=10, by=g), with bs='tp' or "
            "'cr', for one variable, te(x, z, k=5, by=g) for several, and (1 | g) for groups"
        )
    return SmoothTerm(kind, margins, options.get("k"), options.get("by"), basis)


def _series_term(text: str, sides: list[str]) -> SeriesTerm:
    if len(sides) != 2 or not all(sides):
        raise ValueError(f"cannot read the effect {text}; write it like ar1(time | g)")
    time = re.sub(r"^0\s*\+\s*|\s*(\+\s*0|-\s*1)$", "", sides[0])  # As glmmTMB needs it.
    return SeriesTerm(time, tuple(map(_grouping, _split(sides[1], ":"))))

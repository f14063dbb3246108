"""The algebra of terms (Wilkinson and Rogers, 1973): from `a * (b + c) - 1` to a list of them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from probkit.infer.formulas.expressions import normalised
from probkit.infer.formulas.syntax import top_level
from probkit.infer.messages import warn

# Fitting keeps several dense matrices with this many rows and columns, of 800 MB each.
MOST_COLUMNS = 10_000

_WORD = re.compile(r"[\w.]+")
_OPERATOR = re.compile(r"\*\*|%in%|[-+*/:^()\[\]]")
_NUMBER = re.compile(r"[0-9]+\.?[0-9]*|\.[0-9]+")


class Atom(NamedTuple):
    """What a term multiplies: a "column" by name, some "python", or a "number"."""

    kind: str
    text: str


Term = tuple[Atom, ...]  # The intercept is the empty one.


def expand(text: str, others: Sequence[str]) -> list[Term]:
    """The terms of a right-hand side, lowest order first. A dot stands for the columns `others`."""
    parser = _Parser(text, others)
    terms = parser.sum([()])
    if parser.tokens:
        raise parser.error(f"it lacks an operator before {parser.describe()}")
    if parser.implied:
        in_r = {*map(frozenset, _Parser(text.replace("%in%", ":"), others).sum([()]))}
        if extra := [
            term_name(x) for x in terms if x in parser.implied and frozenset(x) not in in_r
        ]:
            warn(
                f"in {text!r}, %in% also brings in {' + '.join(extra)}, which R's does not; write "
                "a / x for a + a:x, and a:x for that alone"
            )
    for term in terms:
        if term and all(atom.kind == "number" for atom in term):
            raise parser.error(f"{term[0].text} is no term; put arithmetic inside I(...)")
    return sorted(terms, key=lambda term: sum(atom.kind != "number" for atom in term))


def term_name(term: Term) -> str:
    """`a:b`."""
    return ":".join(atom.text for atom in term) or "Intercept"


def _tokens(text: str) -> list[Atom | str]:
    tokens: list[Atom | str] = []
    while text := text.lstrip():
        if found := _OPERATOR.match(text):
            tokens.append(found[0])
            end = found.end()
        elif text[0] == "`":
            end = text.index("`", 1) + 1
            tokens.append(Atom("column", text[1 : end - 1]))
        elif text[0] == "{":
            end = next((i for i, _ in top_level(text, nested=True)), len(text))
            tokens.append(Atom("python", normalised(text[1 : end - 1])))
        elif word := _WORD.match(text):
            end = word.end()
            if text[end : end + 1] in ("(", "["):  # It runs on to the next operator or space.
                outside = top_level(text, nested=True)
                end = next((i for i, c in outside if not _WORD.match(c)), len(text))
                tokens.append(Atom("python", normalised(text[:end])))
            elif word[0] in (".", "0"):
                tokens += ["."] if word[0] == "." else ["-", Atom("number", "1")]
            else:
                tokens.append(Atom("number" if _NUMBER.fullmatch(word[0]) else "column", word[0]))
        else:
            cure = "a random effect is added on its own" if text[0] == "|" else "put it in I(...)"
            raise ValueError(f"{text[0]!r} is no operator between terms; {cure}")
        text = text[end:]
    return tokens


class _Parser:
    """Recursive descent, with a method for each level of precedence."""

    def __init__(self, text: str, others: Sequence[str]) -> None:
        self.text, self.others = text, others
        self.implied: list[Term] = []  # What `%in%` brings in here, and not in R.
        try:
            self.tokens = _tokens(text)[::-1]
        except ValueError as error:
            raise self.error(str(error)) from None

    def error(self, reason: str) -> ValueError:
        return ValueError(f"cannot read the terms {self.text!r}: {reason}")

    def describe(self) -> str:
        return repr(getattr(self.tokens[-1], "text", self.tokens[-1])) if self.tokens else "its end"

    def take(self, *operators: str) -> str | None:
        return str(self.tokens.pop()) if self.tokens and self.tokens[-1] in operators else None

    def sum(self, terms: list[Term]) -> list[Term]:
        held = {frozenset(term): term for term in terms}
        nested = not terms
        while True:
            signs = list(iter(lambda: self.take("+", "-"), None))
            operand = {frozenset(term): term for term in self.product()}
            if signs.count("-") % 2 == 0:
                held |= {key: term for key, term in operand.items() if key not in held}
            else:
                removed = [held.pop(key) for key in operand if key in held]
                if not removed and (nested or any(operand)):
                    names = " + ".join(map(term_name, operand.values()))
                    warn(
                        f"in {self.text!r}, subtracting {names} removes no term; for a "
                        "difference, write I(a - b)"
                    )
            if not self.tokens or self.tokens[-1] not in ("+", "-"):
                return list(held.values())

    def product(self) -> list[Term]:
        left = self.interaction()
        while operator := self.take("*", "/", "%in%"):
            right = self.interaction()
            if operator == "*":
                left = self.distinct([*left, *right, *self.crossed(left, right)])
            else:
                outer, inner = (left, right) if operator == "/" else (right, left)
                self.implied += outer if operator == "%in%" else []
                left = self.distinct([*outer, *self.crossed([sum(outer, ())], inner)])
        return left

    def interaction(self) -> list[Term]:
        left = self.power()
        while self.take(":"):
            left = self.crossed(left, self.power())
        return left

    def power(self) -> list[Term]:
        terms = base = self.operand()
        if not self.take("**", "^"):
            return base
        order = self.tokens.pop() if self.tokens else ""
        if not isinstance(order, Atom) or not order.text.isdecimal():
            raise self.error("terms have only whole powers; put arithmetic inside I(...)")
        if len(base) == 1 and int(order.text) > 1:
            self.vanishes(base[0], f"**{order.text}")
        for _ in range(min(int(order.text), len(base)) - 1):
            terms = self.distinct(a + b for a in terms for b in base)
        return terms

    def operand(self) -> list[Term]:
        if opened := self.take("(", "["):
            terms = self.sum([])
            if not self.take(")" if opened == "(" else "]"):
                raise self.error(f"it lacks an operator before {self.describe()}")
            return terms
        if self.take("."):
            return [(Atom("column", name),) for name in self.others]
        if not self.tokens or not isinstance(atom := self.tokens[-1], Atom):
            raise self.error(f"it lacks a term before {self.describe()}")
        self.tokens.pop()
        return [()] if atom == ("number", "1") else [(atom,)]

    def crossed(self, left: list[Term], right: list[Term]) -> list[Term]:
        if len(left) == 1 and left == right and left[0]:
            self.vanishes(left[0], "**2")
        return self.distinct(a + b for a, b in itertools.product(left, right))

    def vanishes(self, term: Term, power: str) -> None:
        name = term_name(term)
        warn(
            f"in {self.text!r}, {name} crossed with itself is only {name}; for its power, write "
            f"I({name}{power})"
        )

    def distinct(self, terms: Iterable[Term]) -> list[Term]:
        held: dict[frozenset[Atom], Term] = {}
        for term in terms:
            held.setdefault(frozenset(term), tuple(dict.fromkeys(term)))
            if len(held) > MOST_COLUMNS:
                raise self.error(f"it has more than {MOST_COLUMNS:,} terms; cross fewer of them")
        return list(held.values())

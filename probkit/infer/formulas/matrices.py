"""From terms and their factors to the named columns of a design matrix."""

from __future__ import annotations

import datetime
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from probkit.core.linalg.tall import Columns
from probkit.infer.data.columns import Rows, refuse_infinite
from probkit.infer.data.levels import find_levels
from probkit.infer.data.reading import is_lent
from probkit.infer.data.tall import is_plain, over_rows
from probkit.infer.formulas.contrasts import Categories, Coding
from probkit.infer.formulas.factors import FittedFactor, FormulaFactor
from probkit.infer.formulas.frame import Frame
from probkit.infer.formulas.operations import pandas
from probkit.infer.formulas.splines import row_products
from probkit.infer.formulas.terms import MOST_COLUMNS, Term, term_name
from probkit.infer.messages import listed, warn

# A factor labels its rows if it has this many levels, and this share of the rows has one each.
# Saturated models of tables of counts have fewer, and panels have two rows a level or more.
_ID_LEVELS, _ID_SHARE = 500, 0.9

Piece = dict[
    FormulaFactor, bool
]  # A product of factors. True marks one that is coded by contrasts.


@dataclass(frozen=True)
class ColumnBlock:
    """Some columns of a term: `scale` times each product of one column from each coded factor."""

    term: str
    factors: tuple[FormulaFactor, ...]
    codings: tuple[Coding, ...]
    scale: float = 1.0

    @cached_property
    def factor_names(self) -> frozenset[str]:
        """The names of its factors."""
        return frozenset(factor.name for factor in self.factors)

    @cached_property
    def width(self) -> int:
        """How many columns it has."""
        return math.prod(len(coding.names) for coding in self.codings)

    @property
    def names(self) -> list[str]:
        """Theirs. The first factor varies fastest."""
        products = itertools.product(*[coding.names for coding in reversed(self.codings)])
        return [":".join(names[::-1]) or "Intercept" for names in products]

    @property
    def indicates(self) -> bool:
        """Whether its columns are of 0 and 1, and no row has 1 in two of them."""
        pairs = zip(self.factors, self.codings)
        return self.scale == 1 and all(x.levels is not None and c.table.ndim == 1 for x, c in pairs)

    def codes(self, values: Mapping[FormulaFactor, np.ndarray]) -> np.ndarray:
        """If it `indicates`, the column in which each row has 1, or else its width."""
        codes: Any = 0
        for factor, coding in zip(self.factors[::-1], self.codings[::-1]):
            places = np.full(len(factor.levels or ()), self.width)
            places[coding.table] = np.arange(len(coding.table))
            codes = codes * len(coding.table) + places[values[factor]]
        return np.minimum(codes, self.width)

    def lent(self, values: Mapping[FormulaFactor, np.ndarray], length: int) -> np.ndarray | None:
        """Its one column, if that needs no memory: the table's own, or the intercept."""
        if not self.factors:
            return np.broadcast_to(float(self.scale), length)
        if len(self.factors) != 1 or self.factors[0].levels is not None or self.scale != 1:
            return None
        return x if is_lent(x := values[self.factors[0]]) and is_plain(x) else None

    def columns(self, values: Mapping[FormulaFactor, np.ndarray], rows: slice) -> Any:
        """Those columns at some rows, in a shape that broadcasts."""
        parts = []
        for factor, coding in zip(self.factors, self.codings):
            x, table = values[factor][rows], coding.table
            if factor.levels is not None:
                parts.append(table[x] if table.ndim > 1 else x[:, None] == table)
            else:
                parts.append(x[:, None] if x.ndim == 1 else x[:, table])
        product = row_products(parts) if parts else 1.0
        return product if self.scale == 1 else product * self.scale


def design_matrix(
    blocks: Sequence[ColumnBlock],
    values: Mapping[FormulaFactor, np.ndarray],
    length: int,
    rows: Rows,
) -> np.ndarray:
    """A new column-major matrix."""
    matrix = unchecked_matrix(blocks, values, length)
    if not all(over_rows(lambda some: np.isfinite(matrix[some]).all(), length)):
        refuse_infinite_columns(blocks, matrix.T, rows)
    return matrix


def unchecked_matrix(
    blocks: Sequence[ColumnBlock], values: Mapping[FormulaFactor, np.ndarray], length: int
) -> np.ndarray:
    """As `design_matrix`, but it may not be finite."""
    ends = [0, *itertools.accumulate(block.width for block in blocks)]
    try:
        matrix = np.empty((length, ends[-1]), order="F")
    except MemoryError:
        widest = max(blocks, key=lambda block: block.width).term
        raise _too_wide(
            widest, f"{length:,} rows of {ends[-1]:,} columns do not fit in memory"
        ) from None

    def fill(some: slice) -> None:
        with np.errstate(all="ignore"):
            for block, first, last in zip(blocks, ends, ends[1:]):
                matrix[some, first:last] = block.columns(values, some)

    over_rows(fill, length)
    return matrix


def loose_columns(
    blocks: Sequence[ColumnBlock], values: Mapping[FormulaFactor, np.ndarray], length: int
) -> list[np.ndarray]:
    """The columns of `unchecked_matrix`. Those that the table has lent are not copied."""
    lent = [block.lent(values, length) for block in blocks]
    made = iter(unchecked_matrix([b for b, x in zip(blocks, lent) if x is None], values, length).T)
    pairs = zip(blocks, lent)
    return [next(made) if x is None else x for block, x in pairs for _ in range(block.width)]


def refuse_infinite_columns(blocks: Sequence[ColumnBlock], columns: Columns, rows: Rows) -> None:
    """Raise for the first of a design's columns that is not finite, if there is one."""
    for name, column in zip([name for block in blocks for name in block.names], columns):
        refuse_infinite(name, column, rows)


def read_terms(terms: Sequence[Term], frame: Frame) -> dict[Term, list[FormulaFactor]]:
    """Each term's factors, evaluated on the whole table."""
    read: dict[str, Any] = {"column": frame.column, "python": frame.python}
    return {term: [read[kind](text) for kind, text in term if kind in read] for term in terms}


def code_terms(terms: Mapping[Term, list[FormulaFactor]], frame: Frame) -> list[ColumnBlock]:
    """The terms' columns, on the rows to be fitted. None repeats what earlier terms span."""
    found = {factor: frame.found[factor] for factors in terms.values() for factor in factors}
    labels = {factor: _learn_levels(factor, x, frame.length) for factor, x in found.items()}
    sizes = {factor: len(names) or 1 for factor, names in labels.items()}
    for term, factors in terms.items():  # Before anything of that size is made.
        limit_width(term_name(term), math.prod(sizes[factor] for factor in factors))
    spanning = {factor for factor, x in found.items() if x.spans_intercept}
    pieces = _pieces(terms, spanning)
    widths = {term_name(term): _width(parts, sizes) for term, parts in pieces.items()}
    limit_width(max(widths, key=widths.__getitem__, default=""), sum(widths.values()))
    _warn_of_booleans(terms, pieces, found, sizes)
    blocks = []
    for term, parts in pieces.items():
        scale = math.prod(float(text) for kind, text in term if kind == "number")
        for piece in parts:
            codings = [_coding(x, found[x], labels[x], reduced) for x, reduced in piece.items()]
            blocks.append(ColumnBlock(term_name(term), tuple(piece), tuple(codings), float(scale)))
    return blocks


def _warn_of_booleans(
    terms: Mapping[Term, list[FormulaFactor]],
    pieces: Mapping[Term, list[Piece]],
    found: Mapping[FormulaFactor, FittedFactor],
    sizes: Mapping[FormulaFactor, int],
) -> None:
    """A boolean is a number here, and has two levels in R. Say if that makes another model."""
    booleans = {x: 2 for x in found if x.boolean}
    in_r = _pieces(terms, {x for x in found if found[x].spans_intercept or x in booleans})
    extra = {t: _width(in_r[t], {**sizes, **booleans}) - _width(pieces[t], sizes) for t in terms}
    if sum(extra.values()) > 0:
        name = next(x.name for t in terms if extra[t] > 0 for x in terms[t] if x in booleans)
        warn(
            f"the boolean {name!r} counts as 0 or 1, so its false rows lack the coefficient that R "
            f"would give them; write C({name}) to give them one, or I(1 * {name}) to keep this"
        )


def _learn_levels(factor: FormulaFactor, found: FittedFactor, length: int) -> list[str]:
    """Fix a factor's levels, if it has any. Gives their labels, or the names of its fields."""
    column, said = found.column, found.categories
    if column.values.dtype.kind == "c":
        raise ValueError(f"{factor.name!r} is complex; use its real and imaginary parts")
    if column.levels is None and said is None:
        factor.boolean = column.values.dtype == bool and not found.fields
        return found.fields or []
    if column.values.ndim > 1:
        raise ValueError(f"{factor.name!r} has several columns, so it has no levels")
    given = said is not None and said.levels is not None
    levels = tuple(said.levels if said and given else column.as_categories().levels)  # type: ignore[arg-type]
    own = (column.as_categories().levels or ()) if given else ()
    if left := [x for x, code in zip(own, find_levels(own, levels)) if code is None]:
        raise ValueError(
            f"the levels of {factor.name!r} leave out {listed(left)}; add those, or drop their rows"
        )
    if len(levels) >= max(_ID_LEVELS, _ID_SHARE * length):
        raise ValueError(
            f"{factor.name!r} has {len(levels):,} levels in {length:,} rows, so it labels the rows "
            f"and predicts nothing; leave it out, as in y ~ . - {factor.name}"
        )
    if len(levels) == 1 and factor.levels is None:
        warn(f"column {factor.name!r} has only the level {levels[0]!r}, so no contrasts")
    factor.levels, found.spans_intercept = levels, said is None or said.spans_intercept
    floats = (found.floats and not given) or {type(level) for level in levels} == {int, float}
    return [_label(float(level) if floats else level) for level in levels]


def _label(level: Any) -> str:
    """A level in a coefficient's name. Python's durations are spelt as pandas's are."""
    return str(pandas().Timedelta(level) if isinstance(level, datetime.timedelta) else level)


def _coding(factor: FormulaFactor, found: FittedFactor, labels: list[str], reduced: bool) -> Coding:
    if factor.levels is not None:
        said = found.categories or Categories()
        return said.coding(factor.name, factor.levels, labels, reduced)
    names = [f"{factor.name}[{label}]" for label in labels[reduced:]] if labels else [factor.name]
    return Coding(names, np.arange(len(names)) + reduced)


def _pieces(
    terms: Mapping[Term, list[FormulaFactor]], spanning: Collection[FormulaFactor]
) -> dict[Term, list[Piece]]:
    """What each term adds to those before it. The columns of a `spanning` factor sum to one.

    Such a factor is a constant plus its contrasts, so a term is a sum of products of contrasts.
    """
    spanned: set[frozenset[FormulaFactor]] = set()
    pieces = {}
    for term, factors in terms.items():
        choices = itertools.product(*[(1, 0) if x in spanning else (1,) for x in factors])
        parts = [{x: x in spanning for x in itertools.compress(factors, kept)} for kept in choices]
        pieces[term] = _merged([part for part in parts if frozenset(part) not in spanned])
        spanned.update(map(frozenset, parts))
    return pieces


def _merged(parts: list[Piece]) -> list[Piece]:
    """The same span in fewer pieces: P and P times contrasts make P times indicators."""
    merged: list[Piece] = []
    for part in sorted(parts, key=len):
        for other in merged:
            extra = list(part.items() - other.items())
            if len(part) == len(other) + 1 and len(extra) == 1 and extra[0][1]:
                rest = [piece for piece in merged if piece is not other]
                merged = _merged([*rest, part | {extra[0][0]: False}])
                break
        else:
            merged.append(part)
    return merged


def _width(parts: list[Piece], sizes: Mapping[FormulaFactor, int]) -> int:
    return sum(math.prod(sizes[x] - reduced for x, reduced in part.items()) for part in parts)


def limit_width(term: str, width: int) -> None:
    """Refuse a design of too many columns, most of which are due to `term`."""
    if width > MOST_COLUMNS:
        raise _too_wide(term, f"{width:,} columns are more than the limit of {MOST_COLUMNS:,}")


def _too_wide(term: str, reason: str) -> ValueError:
    return ValueError(
        f"the design is too wide, most of all in {term!r}: {reason}; leave that term out, or make "
        f"it a random effect, as in (1 | {term})"
    )

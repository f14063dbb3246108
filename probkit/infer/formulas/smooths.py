"""Penalised splines, in bases that make the penalty that of independent random effects.

A smooth's unpenalised columns join the fixed terms. See Wood, Generalized Additive Models (2017).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from probkit.infer.data.columns import refuse_infinite
from probkit.infer.data.reading import Column
from probkit.infer.formulas.contrasts import Coding
from probkit.infer.formulas.factors import FittedFactor, FormulaFactor
from probkit.infer.formulas.frame import Frame
from probkit.infer.formulas.matrices import ColumnBlock, limit_width
from probkit.infer.formulas.nodes import Apply, Frozen
from probkit.infer.formulas.splines import natural_penalty, tensor_spline, thin_plate
from probkit.infer.formulas.syntax import SmoothTerm

_SIZES = {"s": 10, "te": 5}  # The default k, as in mgcv.
_MOST_KNOTS = 200  # Of a thin-plate basis before it is truncated, which takes cubic time.


@dataclass
class Smooth:
    """A function of `margins`: penalised columns, and `free` ones that are among the fixed terms.

    The effect on penalised column j has the precision `penalties[:, j] @ (1 / sd**2)`, with one
    deviation for each margin. `ranges` holds the least and greatest fitted value of each.
    """

    name: str
    margins: tuple[FormulaFactor, ...]
    ranges: np.ndarray
    free: ColumnBlock
    penalised: ColumnBlock
    penalties: np.ndarray

    def columns_at(self, *places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Its free and its penalised columns, at some values of each margin."""
        node: Any = self.penalised.factors[0].node
        columns = tensor_spline(*places, **{key: x.value for key, x in node.options.items()})
        return columns[:, self.free.codings[0].table], columns[:, self.penalised.codings[0].table]


class SmoothFactors(NamedTuple):
    """A smooth term, with the factors that it takes."""

    term: SmoothTerm
    margins: list[FormulaFactor]
    by: FormulaFactor | None


def read_smooth(term: SmoothTerm, frame: Frame) -> SmoothFactors:
    """Evaluate a smooth's arguments on the whole table."""
    by = None if term.by is None else frame.expression(term.by)
    return SmoothFactors(term, [frame.expression(text) for text in term.margins], by)


def learn_smooths(reading: SmoothFactors, frame: Frame) -> list[Smooth]:
    """The smooth on the rows to be fitted; or if it is `by` a factor, one for each level."""
    term, margins, by = reading
    name, values = f"{term.kind}({', '.join(term.margins)})", [_numbers(x, frame) for x in margins]
    sizes = _sizes(term, frame, values)
    limit_width(name, int(np.prod(sizes)))
    knots, bases, roughness = zip(*[_margin(x, k, term.basis) for x, k in zip(values, sizes)])
    # The first margin varies fastest, and the first column is the constant.
    penalties = np.array(np.meshgrid(*roughness[::-1], indexing="ij")[::-1]).reshape(len(sizes), -1)
    columns = tensor_spline(*values, knots=knots, bases=bases)
    groups = _groups(name, by, frame)
    centred = by is None or by.levels is not None
    centre = columns.mean(axis=0) * centred
    columns -= centre
    rough = penalties.any(axis=0)
    # Scaled so that a deviation is about the size of the wiggles that it allows.
    spread = np.mean(columns[:, rough] ** 2, axis=0)
    penalties = penalties[:, rough] * (spread @ (1 / penalties[:, rough].sum(axis=0)))
    settings = {"knots": knots, "bases": bases, "centre": centre}
    node = Apply(
        "smooth", tuple(x.node for x in margins), {k: Frozen(x) for k, x in settings.items()}
    )
    factor = FormulaFactor(name, node, digest=next((x.digest for x in margins if x.digest), None))
    frame.found[factor] = FittedFactor(Column(name, columns))

    def block(term: str, kept: np.ndarray, by_coding: tuple[Coding, ...]) -> ColumnBlock:
        own = Coding([f"{name}[{j}]" for j in range(1, len(kept) + 1)], kept)
        return ColumnBlock(term, (factor, by) if by else (factor,), (own, *by_coding))

    free, penalised = np.flatnonzero(~rough)[int(centred) :], np.flatnonzero(rough)
    ranges = np.array([[x.min(), x.max()] for x in values])
    return [
        Smooth(
            key, tuple(margins), ranges, block(key, free, x), block(key, penalised, x), penalties
        )
        for key, x in groups.items()
    ]


def _numbers(factor: FormulaFactor, frame: Frame) -> np.ndarray:
    column = frame.found[factor].column
    if column.levels is not None or column.values.ndim > 1:
        raise ValueError(
            f"a smooth takes one number a row, unlike {factor.name!r}; for a smooth in each of its "
            f"levels write s(x, by={factor.name}), and for a random effect (1 | {factor.name})"
        )
    refuse_infinite(factor.name, column.values, frame.rows)
    return column.values.astype(float)


def _sizes(term: SmoothTerm, frame: Frame, values: list[np.ndarray]) -> list[int]:
    """Each margin's k. The default shrinks to the number of distinct values."""
    distinct = [len(_distinct(x)) for x in values]
    given = [min(_SIZES[term.kind], max(count, 3)) for count in distinct]
    sizes = np.ravel(given if term.k is None else frame.constant(term.k))
    if sizes.dtype.kind not in "iu" or len(sizes) not in (1, len(values)) or (sizes < 3).any():
        raise ValueError(f"k= takes a whole number from 3 up, or one for each margin, not {term.k}")
    sizes = np.broadcast_to(sizes, len(values))
    for name, k, count in zip(term.margins, sizes, distinct):
        if k > count:
            raise ValueError(
                f"a smooth with k={k} needs as many distinct values, but {name!r} has {count}; "
                "lower k, or write it as a plain term"
            )
    return sizes.tolist()


def _margin(x: np.ndarray, size: int, basis: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Knots; the values there of a constant, a line and ever rougher curves; their penalties."""
    distinct = _distinct(x)
    count = size if basis == "cr" else min(len(distinct), max(_MOST_KNOTS, 2 * size))
    unit = np.quantile(distinct, np.linspace(0, 1, count))
    span, penalty = (
        (np.eye(size), natural_penalty(unit)) if basis == "cr" else thin_plate(unit, size)
    )
    straight = np.linalg.qr(np.c_[np.ones(count), unit])[0]
    straight *= np.sign(straight[-1])
    curved = np.linalg.qr(np.linalg.lstsq(span, straight)[0], "complete")[0][:, 2:]
    roughness, turn = np.linalg.eigh(curved.T @ penalty @ curved)
    curves = span @ curved @ turn
    curves -= straight @ (straight.T @ curves)
    roughness = np.maximum(roughness / roughness[-1], np.finfo(float).eps)
    return x.min() + unit * np.ptp(x), np.c_[straight, curves] * count**0.5, np.r_[0, 0, roughness]


def _distinct(x: np.ndarray) -> np.ndarray:
    """On a scale from 0 to 1. Values that differ only by rounding count as one."""
    return np.unique(((x - x.min()) / (np.ptp(x) or 1)).round(8))


def _groups(name: str, by: FormulaFactor | None, frame: Frame) -> dict[str, tuple[Coding, ...]]:
    """The name of each smooth, and what multiplies it."""
    if by is None:
        return {name: ()}
    found = frame.found[by]
    if found.column.levels is None and found.categories is None:
        _numbers(by, frame)
        return {f"{name}:{by.name}": (Coding([by.name], np.array([0])),)}
    by.levels = by.levels or found.column.as_categories().levels
    labels = [f"{by.name}[{level}]" for level in by.levels or ()]
    return {f"{name}:{x}": (Coding([x], np.array([j])),) for j, x in enumerate(labels)}

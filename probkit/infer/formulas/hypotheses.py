"""What it means for a term to have no effect, whatever the coding of its factors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from probkit.infer.formulas.contrasts import Coding
from probkit.infer.formulas.factors import FormulaFactor
from probkit.infer.formulas.matrices import ColumnBlock


def type_three(blocks: Sequence[ColumnBlock], term: str) -> np.ndarray:
    """Rows that take all the blocks' coefficients to a term's effects.

    Those are its factors' contrasts, averaged equally over the levels of other factors, and at zero
    of other numbers. That is what its coefficients would be if every coding summed to zero.
    """
    parts: dict[frozenset[str], None] = {}
    for block in blocks:
        if block.term == term:  # A factor with all its indicators also spans what it is nested in.
            choices = [(1, 0) if _is_whole(*x) else (1,) for x in zip(block.factors, block.codings)]
            for kept in itertools.product(*choices):
                parts[frozenset(x.name for x in itertools.compress(block.factors, kept))] = None
    return np.vstack([_rows(blocks, part) for part in parts])


def _is_whole(factor: FormulaFactor, coding: Coding) -> bool:
    return factor.levels is not None and len(coding.names) == len(factor.levels)


def _rows(blocks: Sequence[ColumnBlock], part: frozenset[str]) -> np.ndarray:
    ends = [0, *itertools.accumulate(block.width for block in blocks)]
    own = {i: block for i, block in enumerate(blocks) if part <= block.factor_names}
    widths: dict[str, int] = {}  # Of factors that are several numbers. A block may leave one out.
    for block in own.values():
        for x, coding in zip(block.factors, block.codings):
            widths[x.name] = max(widths.get(x.name, 0), int(coding.table.max(initial=0)) + 1)
    shares = {i: _share(block, part, widths) for i, block in own.items()}
    found = {i: share for i, share in shares.items() if share is not None}
    rows = np.zeros((len(next(iter(found.values()))), ends[-1]))
    for i, share in found.items():
        rows[:, ends[i] : ends[i + 1]] = share
    return rows


def _share(block: ColumnBlock, part: frozenset[str], widths: dict[str, int]) -> np.ndarray | None:
    """What a block's columns add to the effects of exactly the factors `part`, if anything."""
    names = [factor.name for factor in block.factors]
    others = [x for x in block.factors if x.name not in part]
    if any(x.levels is None and not x.boolean for x in others):
        return None
    product, heights = np.full((1, 1), block.scale), list[int]()
    for factor, coding in zip(block.factors, block.codings):
        if factor.levels is None and not factor.boolean:
            matrix = 1.0 * (np.arange(widths[factor.name])[:, None] == coding.table)
        else:
            by_level = _by_level(factor, coding)
            inside = factor.name in part
            matrix = np.diff(by_level, axis=0) if inside else by_level.mean(axis=0, keepdims=True)
        product, heights = np.kron(matrix, product), [len(matrix), *heights]
    # Blocks may list the same factors in other orders.
    order = sorted(range(len(names)), key=names[::-1].__getitem__)
    rows = product.reshape(*heights, block.width).transpose(*order, len(names))
    return rows.reshape(len(product), block.width)


def _by_level(factor: FormulaFactor, coding: Coding) -> np.ndarray:
    if factor.levels is None:
        return np.array([[0.0], [1.0]])
    if coding.table.ndim > 1:
        return coding.table
    return 1.0 * (np.arange(len(factor.levels))[:, None] == coding.table)

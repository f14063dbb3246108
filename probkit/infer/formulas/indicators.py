"""A design whose widest block of indicator columns is held as one code for each row."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.tensor import Tensor
from probkit.infer.data.columns import Rows
from probkit.infer.data.tall import cross_products
from probkit.infer.formulas.design import Design, normalised_aliases, on, refuse_extreme
from probkit.infer.formulas.factors import FormulaFactor
from probkit.infer.formulas.matrices import ColumnBlock, design_matrix

CODES = "indicators"  # The name of their array.
_FEWEST_CODED = 32  # Columns. A product with fewer is as quick as a lookup.
_FEWEST_CELLS = 2**19  # Of their matrix. Below 4 MB, it is quick enough whatever its width.
_ROUNDING = 1e-9  # Beside the largest term of an alias.


def widest_indicators(blocks: Sequence[ColumnBlock], length: int) -> int | None:
    """The place of the block that is better held as codes, if there is one."""
    found = {block.width: i for i, block in enumerate(blocks) if block.indicates}
    width = max(found, default=0)
    return found[width] if width >= max(_FEWEST_CODED, _FEWEST_CELLS / length) else None


@dataclass
class CodedDesign(Design):
    """The indicators of the block at `place` come as they are, after the other columns.

    Those are made orthogonal to them by taking off their `means` within each indicator's rows,
    which are `shares` of all the rows. `triangle` is that of what is left.
    """

    place: int
    shares: np.ndarray
    means: np.ndarray

    @cached_property
    def _coded(self) -> np.ndarray:
        """Which columns of X are the block's."""
        return _mask(self.blocks, self.place)

    @cached_property
    def _held(self) -> np.ndarray:
        """Which of the kept columns are the block's."""
        return self._coded[self.kept]

    @cached_property
    def sizes(self) -> np.ndarray:
        sizes = np.empty(len(self.kept))
        sizes[self._held] = self.shares
        sizes[~self._held] = np.sum(self.triangle**2, axis=0) + self.shares @ self.means**2
        return np.sqrt(sizes)

    @cached_property
    def reaches(self) -> np.ndarray:
        squares = np.empty(len(self.kept))
        squares[self._held] = 1 / self.shares + np.sum((self.means @ self.rotation) ** 2, axis=1)
        squares[~self._held] = np.sum(self.rotation**2, axis=1)
        return np.sqrt(squares)

    @cached_property
    def constant(self) -> np.ndarray:
        rest = np.eye(1, len(self.triangle))[0] * max(1 - self.shares.sum(), 0) ** 0.5
        return np.r_[rest, self.shares]

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        centres, squares = np.empty((2, len(self.kept)))
        centres[self._held], squares[self._held] = self.shares, self.shares * (1 - self.shares)
        rest, first = 1 - self.shares.sum(), self.triangle[0]
        centres[~self._held] = own = first * rest**0.5 + self.shares @ self.means
        within = np.sum(self.triangle[1:] ** 2, axis=0) + (first - own * rest**0.5) ** 2
        squares[~self._held] = within + self.shares @ (self.means - own) ** 2
        return centres, np.sqrt(squares)

    def coefficients(self, value: Tensor) -> Tensor:
        count = len(self.triangle)
        others = on(self.rotation, value) @ value[:count]
        own = value[count:] - on(self.means, value) @ others
        before = int(self._held.argmax())
        return ops.concat([others[:before], own, others[before:]])

    def coordinates(self, beta: Tensor) -> Tensor:
        others, own = beta[np.flatnonzero(~self._held)], beta[np.flatnonzero(self._held)]
        return ops.concat([on(self.triangle, beta) @ others, own + on(self.means, beta) @ others])

    def projected(self, arrays: Mapping[str, np.ndarray], values: np.ndarray) -> np.ndarray:
        sums = np.bincount(arrays[CODES], values)[: len(self.shares)]
        return np.r_[super().projected(arrays, values), sums / self.shares / len(values)]

    def times(self, key: str, held: Mapping[str, Tensor], beta: Tensor, skip: int = 0) -> Tensor:
        """In place of their codes, the rows may have a weight on each."""
        matrix, codes, count = held[key], held[CODES], len(self.triangle)
        table = ops.concat([beta[count:], ops.zeros(1, device=beta.device)])
        own = table[codes] if codes.ndim == 1 else codes @ table
        return own + matrix @ beta[:count] if count else own

    def arrays(
        self, key: str, values: Mapping[FormulaFactor, np.ndarray], length: int, rows: Rows
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        matrix, codes = _columns(self.blocks, self.place, values, length, rows)
        slack = matrix @ self.aliases[~self._coded] + _padded(self.aliases[self._coded])[codes]
        return self._orthogonal(key, *_kept(self._coded, self.kept, matrix, codes)), slack

    def _orthogonal(self, key: str, matrix: np.ndarray, codes: np.ndarray) -> dict[str, np.ndarray]:
        return {key: (self.rotation.T @ _within(matrix, codes, self.means).T).T, CODES: codes}

    @classmethod
    def learn(
        cls, key: str, blocks: list[ColumnBlock], place: int, *table: Any
    ) -> tuple[CodedDesign, dict[str, np.ndarray]]:
        """The design and its arrays, on a `table` given as for `arrays`."""
        matrix, codes = _columns(blocks, place, *table)
        others = [name for i, block in enumerate(blocks) if i != place for name in block.names]
        for name, column in zip(others, matrix.T):
            refuse_extreme(name, column)
        coded = _mask(blocks, place)
        shares, means, inner = _absorbed(matrix, codes, blocks[place].width)
        sizes, aliases = np.empty(len(coded)), np.empty((len(coded), inner.aliases.shape[1]))
        sizes[coded], sizes[~coded] = np.sqrt(shares), _sizes(matrix)
        aliases[coded], aliases[~coded] = -means @ inner.aliases, inner.aliases
        dropped, aliases = _last_columns(aliases, sizes)
        empty = np.flatnonzero(coded)[shares == 0]
        aliases = np.hstack([aliases, np.arange(len(coded))[:, None] == empty])
        kept = np.delete(np.arange(len(coded)), [*dropped, *empty]).tolist()
        matrix, codes = _kept(coded, kept, matrix, codes)
        if aliases.size:
            shares, means, inner = _absorbed(matrix, codes, int(coded[kept].sum()))
        aliases = normalised_aliases(aliases, sizes)
        design = cls(blocks, kept, inner.triangle, aliases, place, shares, means)
        return design, design._orthogonal(key, matrix, codes)


def _mask(blocks: Sequence[ColumnBlock], place: int) -> np.ndarray:
    return np.repeat(np.arange(len(blocks)) == place, [block.width for block in blocks])


def _columns(blocks: list[ColumnBlock], place: int, *table: Any) -> tuple[np.ndarray, np.ndarray]:
    others = list(itertools.compress(blocks, np.arange(len(blocks)) != place))
    return design_matrix(others, *table), blocks[place].codes(table[0])


def _kept(
    coded: np.ndarray, kept: list[int], matrix: np.ndarray, codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The other columns that are kept, and codes that count only the indicators that are."""
    mask = np.isin(np.arange(len(coded)), kept)
    own = np.append(mask[coded], False)
    matrix = matrix if mask[~coded].all() else matrix[:, mask[~coded]]
    return matrix, np.where(own, np.cumsum(own) - 1, own.sum())[codes]


def _padded(table: np.ndarray) -> np.ndarray:
    """With a row of zeros, for the code of the rows that have no indicator."""
    return np.vstack([table, np.zeros(table.shape[1])])


def _sizes(matrix: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->j", matrix, matrix) / len(matrix))


def _within(matrix: np.ndarray, codes: np.ndarray, means: np.ndarray) -> np.ndarray:
    return (matrix.T - _padded(means).T.take(codes, axis=1)).T


def _absorbed(
    matrix: np.ndarray, codes: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, Design]:
    """The indicators' shares, the columns' means within them, and the design of what is left."""
    counts, means = np.bincount(codes, minlength=count)[:count], np.zeros((count, matrix.shape[1]))
    for _ in range(2):  # The second pass takes off the rounding of the first.
        for own, column in zip(means.T, _within(matrix, codes, means).T):
            own += np.bincount(codes, column, count)[:count] / np.maximum(counts, 1)
    left = _within(matrix, codes, means).T
    inner = Design.of([], left, cross_products(left) / len(codes), _sizes(matrix))
    return counts / len(codes), means, inner


def _last_columns(aliases: np.ndarray, sizes: np.ndarray) -> tuple[list[int], np.ndarray]:
    """The columns that earlier ones determine, and an alias for each, by elimination."""
    units = np.where(sizes > 0, sizes, 1)[:, None]
    rest, dropped = aliases * units, []
    for j in range(rest.shape[1]):
        rest /= abs(rest).max(axis=0)
        rest[abs(rest) < _ROUNDING] = 0
        dropped.append(last := int(np.flatnonzero(rest[:, j:].any(axis=1))[-1]))
        best = j + int(abs(rest[last, j:]).argmax())
        rest[:, [j, best]] = rest[:, [best, j]]
        rest -= np.outer(
            rest[:, j], np.where(np.arange(len(rest.T)) == j, 0, rest[last] / rest[last, j])
        )
    return dropped, rest / units

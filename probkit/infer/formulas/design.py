"""Design matrices made orthogonal, so that ill-conditioned columns lose no digits."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from probkit.core import ops
from probkit.core.linalg.tall import Columns, at_rows
from probkit.core.tensor import Tensor
from probkit.infer.data.columns import Rows
from probkit.infer.data.tall import BLOCK_ROWS, cross_products
from probkit.infer.formulas.factors import FormulaFactor
from probkit.infer.formulas.hypotheses import type_three
from probkit.infer.formulas.matrices import (
    ColumnBlock,
    design_matrix,
    refuse_infinite_columns,
    unchecked_matrix,
)

_ALIASED = 1e12  # How much must cancel in a combination of columns, for it to count as zero.
_ROUNDING = 1e-9  # Beside 1, in the aliases of a design.
_EXTREME = 1e140  # Its square leaves room, below 1e308, for sums and for the other columns' units.
_INFLATION = 1e5  # Below this variance inflation, the columns' cross-products keep enough digits.


@dataclass
class Design:
    """The matrix X of some `blocks`, as `X[:, kept] @ rotation`: orthogonal, with mean square 1.

    Coefficients on those columns are `triangle @ beta`. `X @ aliases` is zero in the fitted rows,
    with a column for each that was not kept; but the last few, which Cox's strata have `absorbed`,
    are only constant in each stratum.
    """

    blocks: list[ColumnBlock]
    kept: list[int]
    triangle: np.ndarray
    aliases: np.ndarray
    absorbed: int = field(default=0, kw_only=True)
    holds_no_tensor = True

    @cached_property
    def rotation(self) -> np.ndarray:
        """The inverse of `triangle`."""
        return _inverse(self.triangle)

    @cached_property
    def sizes(self) -> np.ndarray:
        """The root mean squares of the columns that were kept."""
        return np.linalg.norm(self.triangle, axis=0)

    @cached_property
    def reaches(self) -> np.ndarray:
        """The most that each coefficient can be, in a predictor of root mean square 1."""
        return np.linalg.norm(self.rotation, axis=1)

    @cached_property
    def constant(self) -> np.ndarray:
        """If the first column is the intercept: the means of the orthogonal columns."""
        return np.eye(1, len(self.kept))[0]

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """If the first column is the intercept: the kept columns' means and deviations."""
        return self.triangle[0], np.linalg.norm(self.triangle[1:], axis=0)

    def coefficients(self, value: Tensor) -> Tensor:
        """Those of the kept columns, from those of the orthogonal ones."""
        return on(self.rotation, value) @ value

    def coordinates(self, beta: Tensor) -> Tensor:
        """The inverse of `coefficients`."""
        return on(self.triangle, beta) @ beta

    def projected(self, arrays: Mapping[str, np.ndarray], values: np.ndarray) -> np.ndarray:
        """The coordinates that fit `values` best, on the fitted rows' arrays."""
        return cross_products(arrays["x"].T, values[None])[:, 0] / len(values)

    @cached_property
    def every_name(self) -> list[str]:
        """The names of the columns of X."""
        return [name for block in self.blocks for name in block.names]

    @cached_property
    def names(self) -> list[str]:
        """The names of the columns that were kept."""
        return [self.every_name[j] for j in self.kept]

    def times(self, key: str, held: Mapping[str, Tensor], beta: Tensor, skip: int = 0) -> Tensor:
        """The orthogonal columns, but for the first `skip`, times coordinates."""
        return (held[key][:, skip:] if skip else held[key]) @ beta

    @staticmethod
    def from_table(
        key: str,
        blocks: list[ColumnBlock],
        values: Mapping[FormulaFactor, np.ndarray],
        length: int,
        rows: Rows,
        strata: np.ndarray | None = None,
    ) -> tuple[Design, dict[str, np.ndarray]]:
        """The design of the rows to be fitted, and what a model computes with on them."""
        matrix = unchecked_matrix(blocks, values, length)
        products = mean_products(blocks, matrix.T, length, rows)
        design = Design.of(blocks, matrix.T, products)
        if strata is not None:
            design = design._within(strata, matrix, products)
        return design, {key: design.shaped(key, matrix)}

    def _within(self, strata: np.ndarray, matrix: np.ndarray, products: np.ndarray) -> Design:
        """Also without each column that earlier ones and a constant in each stratum determine."""
        _, firsts, codes = np.unique(strata, return_index=True, return_inverse=True)
        changes = matrix.T - matrix[firsts].T[:, codes]
        changes[0] = 1  # The intercept stays.
        inner = cross_products(changes) / len(matrix)
        within = Design.of(self.blocks, changes, inner, np.sqrt(products.diagonal()))
        if (kept := within.kept) == self.kept:
            return self
        absorbed = np.isin(np.delete(np.arange(len(products)), kept), self.kept)
        own = Design.of(self.blocks, matrix.T[kept], products[np.ix_(kept, kept)])
        aliases = np.c_[self.aliases, within.aliases[:, absorbed]]
        return Design(self.blocks, kept, own.triangle, aliases, absorbed=int(absorbed.sum()))

    @classmethod
    def of(
        cls,
        blocks: list[ColumnBlock],
        columns: Columns,
        products: np.ndarray,
        sizes: np.ndarray | None = None,
    ) -> Design:
        """Leave out each column that earlier ones determine.

        `products` are the columns' mean cross products, and `sizes` their root mean squares before
        anything was taken off them.
        """
        width = len(columns)
        sizes = np.sqrt(products.diagonal()) if sizes is None else sizes
        if design := cls.well_conditioned(blocks, products, sizes):
            return design
        triangle, step = np.zeros((width, width)), max(BLOCK_ROWS, 2 * width)
        for start in range(0, length := len(columns[0]), step):
            some = at_rows(columns, slice(start, start + step))
            triangle = upper_factor(np.vstack([some.T, triangle]))
        triangle /= np.sqrt(length)
        kept = _independent(triangle, sizes)
        own = upper_factor(triangle[:, kept])
        own *= np.sign(own.diagonal())[:, None]
        return cls(blocks, kept, own, _aliases(triangle, kept, sizes))

    @classmethod
    def well_conditioned(
        cls, blocks: list[ColumnBlock], products: np.ndarray, sizes: np.ndarray
    ) -> Self | None:
        """As `of`, if the columns' cross products keep enough digits."""
        width = len(products)
        with contextlib.suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
            triangle = np.linalg.cholesky(products).T
            design = cls(blocks, list(range(width)), triangle, np.zeros((width, 0)))
            if np.sum((design.rotation * sizes[:, None]) ** 2, axis=1).max(initial=0) < _INFLATION:
                return design
        return None

    @property
    def terms(self) -> list[str]:
        """The names of its terms, but for the intercept."""
        return list(dict.fromkeys(block.term for block in self.blocks if block.factors))

    def type_three(self, term: str) -> np.ndarray:
        """Rows that take the coefficients to those of a term's effects that can be estimated."""
        rows = type_three(self.blocks, term)
        if not self.aliases.size:
            return rows[:, self.kept]
        # Rows and aliases are scaled so that units do not decide what counts as rounding.
        units = ((rows[:, self.kept] != 0) * self.sizes).max(axis=1, keepdims=True, initial=0)
        rows = rows * np.where(units > 0, units, 1)
        most = (abs(rows) @ abs(self.aliases)).max(axis=0)
        return _orthogonal(rows, self.aliases / np.where(most > 0, most, 1))[:, self.kept]

    def type_two(self, term: str) -> tuple[np.ndarray, np.ndarray]:
        """Rows for what can be estimated of a term, and of the terms that contain it."""
        factors: dict[str, set[str]] = {}
        for block in self.blocks:
            factors.setdefault(block.term, set()).update(block.factor_names)
        terms = np.repeat([x.term for x in self.blocks], [x.width for x in self.blocks])
        pick, contains = np.eye(len(terms)), np.array([factors[x] > factors[term] for x in terms])
        if not self.aliases.size:
            return pick[terms == term], pick[contains]
        # Columns are scaled to about 1, so that their units do not decide what counts as rounding.
        units = 1 / abs(self.aliases).max(axis=1).clip(np.finfo(float).tiny)
        units[self.kept] = self.sizes
        aliases = self.aliases * units[:, None]
        above = _orthogonal(pick[contains], aliases)
        # Some of its effects may be known only in sums with theirs.
        rows = _orthogonal(_orthogonal(pick[contains | (terms == term)], aliases), above.T)
        return rows[:, self.kept] * self.sizes, above[:, self.kept] * self.sizes

    def centred(self) -> Design:
        """The design of the columns after the intercept, less their means."""
        return Design(self.blocks, self.kept[1:], self.triangle[1:, 1:], self.aliases)

    def arrays(
        self, key: str, values: Mapping[FormulaFactor, np.ndarray], length: int, rows: Rows
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """What a model computes with on some rows, and `X @ aliases` there."""
        matrix = design_matrix(self.blocks, values, length, rows)
        slack = matrix @ self.aliases
        return {key: self.shaped(key, matrix)}, slack

    def shaped(self, key: str, matrix: np.ndarray) -> np.ndarray:
        """The matrix, made orthogonal in place unless its covariance is a random effect's."""
        if is_random(key):
            return matrix[:, self.kept]
        width = len(self.kept)
        mixes = np.zeros((width, matrix.shape[1]))
        mixes[:, self.kept] = self.rotation.T
        for start in range(0, len(matrix), BLOCK_ROWS):
            some = matrix[start : start + BLOCK_ROWS].T
            some[:width] = mixes @ some
        return matrix[:, :width]


def mean_products(
    blocks: list[ColumnBlock], columns: Columns, length: int, rows: Rows
) -> np.ndarray:
    """The columns' mean cross products. Raises if a column is not finite, or has no square."""
    with np.errstate(all="ignore"):
        products = cross_products(columns) / length
    if not np.isfinite(products).all():
        refuse_infinite_columns(blocks, columns, rows)
    squares = products.diagonal()
    for j in np.flatnonzero(~((squares > _EXTREME**-2) & (squares < _EXTREME**2))).tolist():
        refuse_extreme([name for block in blocks for name in block.names][j], columns[j])
    return products


def refuse_extreme(name: str, values: np.ndarray) -> None:
    """Raise if a column's scale is too large or too small for variances to be held."""
    size = max(float(values.max()), -float(values.min()))
    if size and not 1 / _EXTREME < size < _EXTREME:
        raise ValueError(
            f"{name!r} is on a scale of {size:.0e}, where variances leave the range of floating "
            "point; change its units"
        )


def is_random(key: str) -> bool:
    """Whether a design's key, such as "z0", is that of a random effect."""
    return key[1:].isdecimal()


def on(array: np.ndarray, like: Tensor) -> Tensor:
    """An array, on the device of `like`."""
    return ops.asarray(array, device=like.device)


def upper_factor(matrix: np.ndarray) -> np.ndarray:
    """R of the QR decomposition."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def _orthogonal(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The combinations of `rows` whose products with all the `columns` are zero."""
    if not (rows.size and columns.size):
        return rows
    left, values, _ = np.linalg.svd(rows @ columns)
    return np.asarray(left[:, np.sum(values > _ROUNDING) :].T @ rows)


def _inverse(triangle: np.ndarray) -> np.ndarray:
    """Of an upper triangle, by halves, which takes a quarter of a general inverse's work."""
    half = len(triangle) // 2
    if half < 64:
        return np.linalg.inv(triangle)
    inverse = np.zeros_like(triangle)
    inverse[:half, :half] = top = _inverse(triangle[:half, :half])
    inverse[half:, half:] = bottom = _inverse(triangle[half:, half:])
    inverse[:half, half:] = -top @ triangle[:half, half:] @ bottom
    return inverse


def _independent(triangle: np.ndarray, sizes: np.ndarray) -> list[int]:
    """The columns that no earlier ones determine, by Gram-Schmidt with reorthogonalisation."""
    kept: list[int] = []
    # Row i of `mixes` combines the kept columns, scaled to length 1, into row i of `basis`.
    basis, mixes = np.zeros_like(triangle), np.zeros_like(triangle)
    for j, column in enumerate(triangle.T):
        count = len(kept)
        rest, mix = column[: j + 1] / (sizes[j] or 1), np.eye(1, count + 1, count)[0]
        for _ in range(2):
            along = basis[:count, : j + 1] @ rest
            rest = rest - along @ basis[:count, : j + 1]
            mix = mix - along @ mixes[:count, : count + 1]
        size = np.linalg.norm(rest)
        if np.linalg.norm(mix) < _ALIASED * size:
            basis[count, : j + 1], mixes[count, : count + 1] = rest / size, mix / size
            kept.append(j)
    return kept


def _aliases(triangle: np.ndarray, kept: list[int], sizes: np.ndarray) -> np.ndarray:
    """Combinations of the columns that vanish."""
    aliases = np.delete(np.eye(len(sizes)), kept, axis=1)
    if aliases.size and kept:
        shares = np.linalg.lstsq(triangle[:, kept] / sizes[kept], triangle @ aliases, 0)[0]
        shares[abs(shares) * _ALIASED < abs(shares).sum(axis=0)] = 0
        aliases[kept] = -shares / sizes[kept, None]
    return normalised_aliases(aliases, sizes)


def normalised_aliases(aliases: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each scaled so that the sizes of its terms sum to 1."""
    totals = sizes @ abs(aliases)
    return aliases / np.where(totals > 0, totals, 1)

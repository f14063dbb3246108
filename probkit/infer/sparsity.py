"""Finding which entries of a Hessian are nonzero, and reading them all from a few products."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

Product = Callable[[np.ndarray], np.ndarray]


def _colour(strata: np.ndarray, rank: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Each stratum is dealt out, in turn, to as many colours as `splits` gives it."""
    return (np.cumsum(splits) - splits)[strata] + rank % splits[strata]


def _ranks(strata: np.ndarray) -> np.ndarray:
    """Each variable's position within its stratum."""
    counts, rank = np.bincount(strata), np.empty(len(strata), np.int64)
    starts = np.repeat(np.cumsum(counts) - counts, counts)
    rank[np.argsort(strata, kind="stable")] = np.arange(len(strata)) - starts
    return rank


class Colouring:
    """A symmetric pattern, and classes of variables whose products reveal each of its entries.

    `strata` groups the variables that play one part, such as all the slopes. Entry k, at
    (`rows[k]`, `columns[k]`), is element `element[k]` of the product with class `source[k]`.
    """

    def __init__(self, keys: np.ndarray, strata: np.ndarray) -> None:
        self.keys, self.size = keys, len(strata)
        rows, columns = self.rows, self.columns = np.divmod(keys, self.size)
        mirror = np.searchsorted(keys, columns * self.size + rows)
        counts, rank = np.bincount(strata), _ranks(strata)
        splits = np.ones_like(counts)
        while True:
            self.colours = _colour(strata, rank, splits)
            slots = rows * splits.sum() + self.colours[columns]
            _, which, sharing = np.unique(slots, return_inverse=True, return_counts=True)
            alone = sharing[which] == 1
            hidden = ~(alone | alone[mirror])
            if not hidden.any():
                break
            ends = strata[rows[hidden]], strata[columns[hidden]]
            crowded = np.where(counts[ends[0]] < counts[ends[1]], *ends)
            splits[crowded] = np.minimum(splits[crowded] * 3 // 2 + 1, counts[crowded])
        self.source = self.colours[np.where(alone, columns, rows)]
        self.element = np.where(alone, rows, columns)
        self.classes = [
            ((self.colours == colour).astype(float), np.flatnonzero(self.source == colour))
            for colour in np.unique(self.source)
        ]

    def read(self, product: Product) -> np.ndarray:
        """The entries of the matrix that `product` multiplies by."""
        values = np.empty(len(self.keys))
        for direction, entries in self.classes:
            values[entries] = product(direction)[self.element[entries]]
        return values

    def explains(self, product: Product) -> bool:
        """Whether the matrix has nothing outside this pattern, judged by a random product."""
        direction = np.random.default_rng(1).uniform(1, 2, self.size)
        values = self.read(product) * direction[self.columns]
        return _agree(product(direction), self.rows, values)


def _agree(actual: np.ndarray, rows: np.ndarray, terms: np.ndarray) -> bool:
    sizes = np.bincount(rows, abs(terms), len(actual))
    error = abs(actual - np.bincount(rows, terms, len(actual)))
    return not (error > 1e-9 * sizes + 1e-14 * sizes.max(initial=0)).any()


def find_pattern(product: Product, strata: np.ndarray) -> np.ndarray:
    """The sorted keys, row * size + column, of the diagonal and of the nonzero entries.

    Where a row meets one variable of a class, the ratio of two products with that class, one
    weighted by position, says which. Classes shrink until the entries found explain a product.
    """
    size, random = len(strata), np.random.default_rng(0)
    counts, rank = np.bincount(strata), _ranks(strata)
    keys, values = np.zeros(0, np.int64), np.zeros(0)
    test = random.uniform(1, 2, size)
    expected, parts = product(test), 1
    while True:
        colours = _colour(strata, rank, np.minimum(counts, parts))
        found = [(keys, values)]
        for colour in range(colours.max() + 1):
            members = np.flatnonzero(colours == colour)
            weights = np.zeros((3, size))
            weights[:, members] = random.uniform(1, 2, (3, len(members)))
            weights[1, members] = weights[0, members] * (1 + np.arange(len(members)))
            plain, placed, check = map(product, weights)
            rows = np.flatnonzero(np.isfinite(plain) & (plain != 0))
            position = np.nan_to_num(np.rint(placed[rows] / plain[rows]))
            columns = members[position.clip(1, len(members)).astype(int) - 1]
            entries = plain[rows] / weights[0, columns]
            single = np.isclose(entries * weights[2, columns], check[rows], 1e-10, 0)
            single |= len(members) == 1
            rows, columns, entries = rows[single], columns[single], entries[single]
            found += [(rows * size + columns, entries), (columns * size + rows, entries)]
        keys, first = np.unique(np.concatenate([k for k, _ in found]), return_index=True)
        values = np.concatenate([v for _, v in found])[first]
        if parts >= counts.max() or _agree(expected, keys // size, values * test[keys % size]):
            return np.union1d(keys, np.arange(size) * (size + 1))
        parts = 2 * parts + 1

"""Reading all the entries of a sparse Hessian from a few products, by colouring its columns."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Product = Callable[[np.ndarray], np.ndarray]  # Multiplies each row of its argument by the matrix.
_SHORT = 8192  # Variables. Up to so many, products measured no slower together than in turn.
_MOST_DEALT = 64  # Colours. With more, a search for fewer repays its pass over the variables.
_MOST_CLASHES = 10**8  # Pairs of entries in one row. Listing them takes about a second.
_SPARSEST_COUNTED = 8  # Slots for each entry, up to which counting is quicker than sorting.
_BATCH_CELLS = 2**16  # Entries of the products of one call, which then stay in the cache.


class ProbeBatch(NamedTuple):
    """Classes as rows of 0 and 1, and which entries lie at which flat places of their products."""

    members: np.ndarray
    entries: np.ndarray
    places: np.ndarray


def _colour(strata: np.ndarray, rank: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Each stratum is dealt out, in turn, to as many colours as `splits` gives it."""
    return (np.cumsum(splits) - splits)[strata] + rank % splits[strata]


def _ranks(strata: np.ndarray) -> np.ndarray:
    """Each variable's position within its stratum."""
    counts, rank = np.bincount(strata), np.empty(len(strata), np.int64)
    starts = np.repeat(np.cumsum(counts) - counts, counts)
    rank[np.argsort(strata, kind="stable")] = np.arange(len(strata)) - starts
    return rank


def _greedy(rows: np.ndarray, columns: np.ndarray, size: int) -> np.ndarray | None:
    """Colours for a pattern with no regular stride, such as a map's. None if that is too dear.

    An entry is read in the row of its less crowded end, where its column must be alone in colour.
    """
    from scipy import sparse

    degrees = np.bincount(rows, minlength=size)
    order = np.argsort(-degrees, kind="stable")
    place = np.argsort(order)
    read = place[columns] <= place[rows]
    if degrees[rows[read]].sum() > _MOST_CLASHES:
        return None
    marks = lambda at: sparse.csr_array(
        (np.ones(len(rows), bool)[at], (rows[at], columns[at])), (size, size)
    )
    clashes = marks(read).T @ marks(slice(None))
    clashes, colours = sparse.csr_array(clashes + clashes.T), np.full(size, -1)
    for i in order:
        taken = colours[clashes.indices[clashes.indptr[i] : clashes.indptr[i + 1]]]
        colours[i] = np.bincount(taken + 1, minlength=taken.max() + 3)[1:].argmin()
    return colours


def _merged(colours: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Colours that meet in no row become one, as those of effects and of their copies can."""
    present = np.zeros((colours.max() + 1, len(colours)), bool)
    present[colours[columns], rows] = True
    taken, new = np.zeros_like(present), np.empty(len(present), int)
    for old, own in enumerate(present):
        new[old] = next(i for i, others in enumerate(taken) if not (own & others).any())
        taken[new[old]] |= own
    return new[colours]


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

        def readable(colours: np.ndarray) -> np.ndarray:
            slots = rows * (colours.max() + 1) + colours[columns]
            if slots.max() < _SPARSEST_COUNTED * len(slots):
                return np.bincount(slots)[slots] == 1
            _, which, sharing = np.unique(slots, return_inverse=True, return_counts=True)
            return sharing[which] == 1

        while True:
            self.colours = _colour(strata, rank, splits)
            alone = readable(self.colours)
            hidden = ~(alone | alone[mirror])
            if not hidden.any():
                break
            ends = strata[rows[hidden]], strata[columns[hidden]]
            crowded = np.where(counts[ends[0]] < counts[ends[1]], *ends)
            splits[crowded] = np.minimum(splits[crowded] * 3 // 2 + 1, counts[crowded])
        if splits.sum() > _MOST_DEALT:
            others = _greedy(rows, columns, self.size)
            if others is not None and others.max() < self.colours.max():
                self.colours, alone = others, readable(others)
        else:
            self.colours = _merged(self.colours, rows, columns)
        self.source = self.colours[np.where(alone, columns, rows)]
        self.element = np.where(alone, rows, columns)
        used, self.source = np.unique(self.source, return_inverse=True)
        # Many short products go together, since each call has a price of its own.
        width = max(_BATCH_CELLS // self.size, 1) if len(used) > 8 or self.size < _SHORT else 1
        self.width = math.ceil(len(used) / math.ceil(len(used) / width))
        self.batches = []
        for start in range(0, len(used), self.width):
            colours = np.append(used, np.full(self.width, -1))[start : start + self.width]
            entries = np.flatnonzero((self.source >= start) & (self.source < start + self.width))
            places = (self.source[entries] - start) * self.size + self.element[entries]
            self.batches.append(
                ProbeBatch(1.0 * (self.colours == colours[:, None]), entries, places)
            )

    def read(self, product: Product) -> np.ndarray:
        """The entries of the matrix that `product` multiplies by."""
        values = np.empty(len(self.keys))
        for members, entries, places in self.batches:
            values[entries] = product(members).ravel()[places]
        return values

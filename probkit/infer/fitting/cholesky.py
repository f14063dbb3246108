"""Factorising a sparse, positive definite matrix, and reading its inverse on its own pattern.

The order is by multiple minimum degree. Each stage eliminates at once a set of variables of low
degree, of which no two are coupled, so every step is an array operation. Independent or nested
groups take a stage for each term, and a chain the logarithm of its length. What crossed groups
leave is dense, and goes to LAPACK.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg, sparse

_SMALL = 120  # Up to this size, dense is quickest.
_FULL = 0.1  # The share of its entries with which a matrix is better factorised as a dense one.
_LARGEST_DENSE = 15_000  # Variables. Their matrix, factor and inverse then take 5 GB.
_PAIR_COST = 150  # Of one product found by its indices, in multiply-adds of a matrix product.
_MOST_PAIRS = 10**8  # In either order. They take 12 bytes each.
_CHUNK = 2**22  # Entries of a temporary array.
_LEAST_THREADED = 400  # OpenBLAS's dpotri wakes its threads at any size, which takes milliseconds.


class _Stage:
    """The pattern of [[D, B], [B', C]], with D diagonal, and that of C - B' D⁻¹ B.

    A pattern is the sorted `keys` of its entries, row * size + column, over both triangles. Where B
    is sparse, each pair of entries in one of its rows is listed, with the entry that they update.
    """

    def __init__(self, keys: np.ndarray, kinds: np.ndarray) -> None:
        size = len(kinds)
        rows, columns = np.divmod(keys, size)
        chosen = _chosen(rows, columns, kinds)
        self.first, self.rest = np.flatnonzero(chosen), np.flatnonzero(~chosen)
        place = np.where(chosen, np.cumsum(chosen), np.cumsum(~chosen)) - 1
        self.count, self.size = len(keys), len(self.rest)
        down, across = chosen[rows], chosen[columns]
        self.diagonal, self.border = np.flatnonzero(down & across), np.flatnonzero(down & ~across)
        self.mirror = np.searchsorted(keys, columns[self.border] * size + rows[self.border])
        self.rows, self.columns = place[rows[self.border]], place[columns[self.border]]
        self.starts = np.searchsorted(self.rows, np.arange(len(self.first) + 1))
        self.corner = np.flatnonzero(~down & ~across)
        own = place[rows[self.corner]] * self.size + place[columns[self.corner]]
        pairs = float(np.sum(np.diff(self.starts) ** 2.0))
        self.dense = pairs > _MOST_PAIRS or _PAIR_COST * pairs > len(self.first) * self.size**2
        self.keys = np.arange(_checked(self.size) ** 2) if self.dense else self._list_pairs(own)
        self.kept = own if self.dense else np.searchsorted(self.keys, own)

    def _list_pairs(self, own: np.ndarray) -> np.ndarray:
        """For each entry of B, those from it on in its row, and where each pair lands.

        That is on or above the diagonal. It gives the keys.
        """
        entries, size = np.arange(len(self.rows)), self.size
        lengths = self.starts[1:][self.rows] - entries
        self._ends = np.append(0, np.cumsum(lengths))
        self._others = np.repeat(entries - self._ends[:-1], lengths)
        self._others += np.arange(len(self._others))
        landing = np.repeat(self.columns * size, lengths)
        landing += self.columns.take(self._others)
        if size**2 > 8 * len(landing):
            upper = np.unique(np.concatenate([own, landing]))
            keys = np.union1d(upper, _transposed(upper, size))
            self._targets = np.searchsorted(keys, landing)
            return keys
        used = np.zeros((size, size), bool)  # Marking is quicker than sorting.
        used.ravel()[own] = used.ravel()[landing] = True
        used = used | used.T
        keys, places = np.flatnonzero(used), np.empty(size**2, np.intp)
        places[keys] = np.arange(len(keys))
        self._targets = places.take(landing, out=landing, mode="clip")  # "raise" would copy it.
        return keys

    @cached_property
    def folded(self) -> np.ndarray:
        """For each of the keys, the place of its twin that is on or above the diagonal."""
        return np.searchsorted(self.keys, np.minimum(self.keys, _transposed(self.keys, self.size)))

    def block(self, values: np.ndarray) -> sparse.csr_array:
        """B, from its entries."""
        return sparse.csr_array((values, self.columns, self.starts), (len(self.first), self.size))

    def products(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The upper triangle of A'B, at the keys, for two matrices with the pattern of B."""
        parts = b.take(self._others), self._targets, self._ends
        return a @ sparse.csr_array(parts, (len(a), len(self.keys)))

    def times(self, b: np.ndarray, values: np.ndarray) -> np.ndarray:
        """B times the symmetric matrix with these values at the keys, on the pattern of B."""
        parts = values.take(self._targets), self._others, self._ends
        upper = sparse.csr_array(parts, (len(b), len(b)))
        return upper @ b + b @ upper - upper.data[self._ends[:-1]] * b

    def chunks(
        self, values: np.ndarray
    ) -> Iterator[tuple[slice, tuple[np.ndarray, ...], np.ndarray]]:
        """B as dense matrices of some rows each, with their entries' numbers and places."""
        step = max(_CHUNK // max(self.size, 1), 1)
        for top in range(0, len(self.first), step):
            bottom = min(top + step, len(self.first))
            entries, matrix = (
                slice(*self.starts[[top, bottom]]),
                np.zeros((bottom - top, self.size)),
            )
            places = self.rows[entries] - top, self.columns[entries]
            matrix[places] = values[entries]
            yield entries, places, matrix


def _transposed(keys: np.ndarray, size: int) -> np.ndarray:
    rows, columns = np.divmod(keys, max(size, 1))
    return columns * size + rows


def _checked(size: int) -> int:
    if size > _LARGEST_DENSE:
        raise ValueError(
            f"the random effects leave {size:,} that are all coupled, and fit takes at most "
            f"{_LARGEST_DENSE:,}. Merge the rarer levels of the smaller crossed factor, or "
            "use sample()"
        )
    return size


def _chosen(rows: np.ndarray, columns: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """The more of two sets to eliminate: those of least degree, or those of the commonest kind.

    With crossed factors, a few rare levels of the smaller would keep much of the larger in play.
    """
    degree, ties = (
        np.bincount(rows, minlength=len(kinds)),
        np.random.default_rng(0).random(len(kinds)),
    )
    links = rows[rows != columns], columns[rows != columns]
    commonest = kinds == np.bincount(kinds).argmax()
    if commonest.all() or (commonest[links[0]] & commonest[links[1]]).any():
        commonest[:] = False
    elif 2 * commonest.sum() > len(kinds):
        return commonest
    least = _uncoupled(*links, degree + ties, degree <= 4 * np.median(degree))
    return max(least, commonest, key=np.count_nonzero)


def _uncoupled(rows: Any, columns: Any, priority: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Of the `free` variables, some of low `priority` that are not neighbours (Luby, 1986)."""
    chosen = np.zeros(len(free), bool)
    for _ in range(3):
        winners = free.copy()
        winners[rows[free[columns] & (priority[columns] < priority[rows])]] = False
        chosen |= winners
        free &= ~winners
        free[rows[winners[columns]]] = False
    return chosen


class Elimination:
    """An order of elimination for all matrices with one pattern, which includes the diagonal.

    `kinds` numbers the variables that play one part, such as all the intercepts of one factor.
    """

    def __init__(self, keys: np.ndarray, size: int, kinds: np.ndarray | None = None) -> None:
        kinds = np.zeros(size, int) if kinds is None else kinds
        self.stages: list[_Stage] = []
        while size > _SMALL and len(keys) < (_FULL if self.stages else 0.9) * size**2:
            self.stages.append(stage := _Stage(keys, kinds))
            keys, size, kinds = stage.keys, stage.size, kinds[stage.rest]
        self.keys, self.size = keys, _checked(size)
        self.folded = np.minimum(keys, _transposed(keys, size))  # Their places in one triangle.


class Factorisation:
    """The factorisation of the matrix with these `values`. Raises LinAlgError unless definite."""

    def __init__(self, order: Elimination, values: np.ndarray) -> None:
        self.order, self.log_determinant = order, 0.0
        self._steps: list[tuple[_Stage, np.ndarray, sparse.csr_array]] = []
        self._inverse: np.ndarray | None = None
        for stage in order.stages:
            pivots, border = values[stage.diagonal], values[stage.border]
            if not (pivots > 0).all():
                raise np.linalg.LinAlgError("the matrix is not positive definite")
            ratios, corner = border / pivots[stage.rows], values[stage.corner]
            if not stage.dense:
                values = stage.products(-border, ratios)
                if stage is not order.stages[-1]:  # LAPACK reads only the one triangle.
                    values = values[stage.folded]
            else:
                values = np.zeros(stage.size**2)
                for _, _, part in stage.chunks(border / np.sqrt(pivots)[stage.rows]):
                    values -= (part.T @ part).ravel()
            values[stage.kept] += corner
            self._steps.append((stage, pivots, stage.block(ratios)))
            self.log_determinant += np.log(pivots).sum()
        dense = np.zeros(order.size**2)
        dense[order.keys] = values
        square = dense.reshape(order.size, order.size).T  # As LAPACK lays it out.
        self._lower = linalg.cholesky(square, lower=True, overwrite_a=True, check_finite=False)
        self.log_determinant += 2 * np.log(self._lower.diagonal()).sum()

    def solve(self, right: np.ndarray) -> np.ndarray:
        """The inverse times `right`, which is shaped (size, columns)."""
        parts = []
        for stage, pivots, multipliers in self._steps:
            parts.append(right[stage.first] / pivots[:, None])
            right = right[stage.rest] - multipliers.T @ right[stage.first]
        if right.size:
            right = linalg.cho_solve((self._lower, True), right, check_finite=False)
        return self._back(parts, right)

    def root_times(self, right: np.ndarray) -> np.ndarray:
        """A square root of the inverse, times `right`."""
        parts = []
        for stage, pivots, _ in self._steps:
            parts.append(right[stage.first] / np.sqrt(pivots)[:, None])
            right = right[stage.rest]
        if right.size:
            right = linalg.solve_triangular(self._lower, right, lower=True, trans=1)
        return self._back(parts, right)

    def root(self) -> sparse.csr_array:
        """That square root itself."""
        size = self.order.size
        rest = linalg.solve_triangular(self._lower, np.eye(size), lower=True, trans=1)
        root = sparse.csr_array(rest if size else np.zeros((0, 0)))
        for stage, pivots, multipliers in self._steps[::-1]:
            blocks = [[sparse.diags_array(pivots**-0.5), -multipliers @ root], [None, root]]
            root = sparse.block_array(blocks, format="csr")[np.argsort([*stage.first, *stage.rest])]
        return root

    def _back(self, parts: list[np.ndarray], rest: np.ndarray) -> np.ndarray:
        for (stage, _, multipliers), part in zip(self._steps[::-1], parts[::-1]):
            whole = np.empty((len(part) + len(rest), rest.shape[1]))
            whole[stage.first], whole[stage.rest] = part - multipliers @ rest, rest
            rest = whole
        return rest

    def inverse(self) -> np.ndarray:
        """The entries of the inverse that lie on the pattern (Takahashi and others, 1973)."""
        if self._inverse is not None:
            return self._inverse
        values = np.zeros(0)
        if self.order.size:
            values = _lower_inverse(self._lower).ravel("F").take(self.order.folded)
        for stage, pivots, multipliers in reversed(self._steps):
            ratios = multipliers.data
            if not stage.dense:
                border = -stage.times(ratios, values)
            else:
                border, known = np.empty(len(ratios)), values.reshape(stage.size, stage.size)
                for entries, places, part in stage.chunks(ratios):
                    border[entries] = -(part @ known)[places]
            values, corner = np.empty(stage.count), values[stage.kept]
            values[stage.corner] = corner
            values[stage.border] = values[stage.mirror] = border
            own = np.bincount(stage.rows, ratios * border, len(pivots))
            values[stage.diagonal] = 1 / pivots - own
        self._inverse = values
        return values


def _lower_inverse(factor: np.ndarray) -> np.ndarray:
    """The lower triangle of a matrix's inverse, from its lower Cholesky factor."""
    if len(factor) >= _LEAST_THREADED:
        return linalg.lapack.dpotri(factor, lower=True)[0]
    return linalg.blas.dsyrk(1.0, linalg.lapack.dtrtri(factor, lower=True)[0], trans=1, lower=True)


def damped_factor(
    order: Elimination, entries: np.ndarray, diagonal: np.ndarray
) -> tuple[Factorisation, bool]:
    """A Hessian's factorisation, or failing that a damped one, and whether it is the former."""
    sizes = abs(entries[diagonal])
    typical = np.median(sizes) or sizes.mean() or 1.0
    for damping in (0, *10.0 ** np.arange(-2, 12)):
        damped = entries.copy()
        if damping:  # Each variable's own curvature gives its scale, whatever its sign.
            damped[diagonal] = sizes + damping * (sizes + 1e-3 * typical)
        with contextlib.suppress(np.linalg.LinAlgError):
            return Factorisation(order, damped), not damping
    raise np.linalg.LinAlgError("the Hessian cannot be factorised")

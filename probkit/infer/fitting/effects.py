"""The normal approximation to a model's random effects, given its parameters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from probkit.core.tensor import Tensor
from probkit.infer.graph.evaluation import along

_ROOT_COLUMNS = 256  # Leaves a variance that is estimated from random signs within about 9%.
_EXACT_CELLS = 2**24  # Effects times entries that are moved along each: under a second's work.
_FEW = 8  # Effects in one entry. Their pairs then take a quarter of the room that a root does.


@dataclass
class Effects:
    """The Hessian of `count` effects: its `entries` at the sorted `keys`, row * count + column."""

    count: int
    keys: np.ndarray
    entries: np.ndarray
    _factor: Any = None

    @property
    def factor(self) -> Any:
        """Its Cholesky factorisation."""
        from probkit.infer.fitting.cholesky import Elimination, Factorisation

        self._factor = self._factor or Factorisation(
            Elimination(self.keys, self.count), self.entries
        )
        return self._factor

    def among(self, chosen: np.ndarray) -> Effects:
        """Those in a mask, given the others."""
        (rows, columns), places = np.divmod(self.keys, self.count), np.cumsum(chosen) - 1
        count, kept = int(chosen.sum()), chosen[rows] & chosen[columns]
        return Effects(count, (places[rows] * count + places[columns])[kept], self.entries[kept])

    def variances(
        self, function: Callable[[Tensor], Tensor], vector: np.ndarray, latent: np.ndarray
    ) -> Any:
        """The variance that the effects give each entry of a function of the model's `vector`.

        Where each entry reads a few coupled effects, it is exact and needs no `root`.
        """
        from probkit.core.structure.dependence import pattern_of

        found = pattern_of(function, latent)
        size = found.which.size
        if not found.counts.any():
            return np.zeros(size)
        if (few := self._few(found.matrix()) if found.counts.max() <= _FEW else None) is None:
            return np.sum(along(function, vector, self.root(latent, size)) ** 2, axis=0)
        colours, places = few
        directions = np.zeros((len(latent), len(places)))
        directions[np.flatnonzero(latent), colours] = 1
        slopes = along(function, vector, directions)
        covariances = np.append(self.factor.inverse(), 0.0)[places]
        return np.einsum("ae,abe,be->e", slopes, covariances, slopes)

    def _few(self, reads: Any) -> tuple[np.ndarray, np.ndarray] | None:
        """Colours that tell apart the effects in each row of a pattern, and where their pairs are.

        A pair that a row lacks is at -1. It is None unless the Hessian has all the others.
        """
        reads.sort_indices()
        rows = np.repeat(np.arange(reads.shape[0]), np.diff(reads.indptr))
        ranks, colours = np.arange(reads.nnz) - reads.indptr[rows], np.zeros(self.count, int)
        np.maximum.at(colours, reads.indices, ranks)
        members = np.full((ranks.max() + 1, reads.shape[0]), -1)
        members[colours[reads.indices], rows] = reads.indices
        keys, used = (
            members[:, None] * self.count + members,
            np.minimum(members[:, None], members) >= 0,
        )
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        fits = np.sum(members >= 0) == reads.nnz and (self.keys[places] == keys)[used].all()
        return (colours, np.where(used, places, -1)) if fits else None

    def root(self, latent: np.ndarray, entries: int = 0) -> np.ndarray:
        """Columns whose outer products sum to the covariance, with zeros outside the mask `latent`.

        It is exact if that is cheap for a result of so many `entries`. Otherwise it has 256
        columns. Variances then stay exact, as do the covariances within each connected set of up
        to 256 effects, and any other correlation is off by about 1/16.
        """
        count, (rows, columns) = self.count, np.divmod(self.keys, self.count)
        if count <= _ROOT_COLUMNS or count * (count + entries) <= _EXACT_CELLS:
            part = self.factor.root_times(np.eye(count))
        else:
            part = self.factor.root_times(_sketch(rows, columns))
            variances = self.factor.inverse()[rows == columns]
            part *= np.sqrt(variances / np.sum(part**2, axis=1))[:, None]
        root = np.zeros((len(latent), part.shape[1]))
        root[latent] = part
        return root


def _sketch(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """A row of signs for each effect: orthogonal within a block, and random between blocks.

    A block is a connected set of a Hessian with these entries, or 256 effects of a larger one.
    """
    from scipy.linalg import hadamard
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(len(rows)), (rows, columns)))
    sets = csgraph.connected_components(links, directed=False)[1]
    order = np.argsort(sets, kind="stable")
    ranks = (np.arange(len(sets)) - np.searchsorted(sets[order], sets[order])) % _ROOT_COLUMNS
    blocks, back = np.cumsum(ranks == 0) - 1, np.argsort(order)
    flips = np.random.default_rng(0).integers(
        2, size=(blocks[-1] + 1, _ROOT_COLUMNS), dtype=np.int8
    )
    signs = hadamard(_ROOT_COLUMNS, np.int8)[ranks[back]] * (2 * flips[blocks[back]] - 1)
    return signs / np.sqrt(_ROOT_COLUMNS)

"""A plan for summing over discrete unknowns, from which of them each term of a density touches.

Unknowns that are coupled to many others are global, and are summed last. Given those, the rest must
fall into small groups and chains. Unknowns of one colour never share a term, so setting them all to
one value at once gives a column of every group's table from a single evaluation of the model.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from probkit.core import ops, special
from probkit.core.control import scan
from probkit.core.tensor import Tensor

_LARGEST_GROUP = 256  # Joint values. A larger group is split, by making one of its unknowns global.
MOST_WORK = 10**8  # Joint values times terms, in one evaluation: about a second with its gradient.


class TooLarge(Exception):
    """The sum has too many terms."""


class SumPlan:
    """For unknowns with `counts` values each, and terms whose rows of `touches` mark theirs.

    A table is shaped (global values, local values, slots). The slots are the `groups`, then the
    `links` of all the chains end to end, then one for what touches no local unknown. `owners` gives
    each term's slot, and `states` each unknown's value under each global or local one.
    """

    def __init__(self, counts: np.ndarray, touches: Any) -> None:
        self.counts, most = counts, MOST_WORK / max(touches.shape[0], 1)
        self.globals: list[int] = []
        while True:
            local = np.setdiff1d(np.arange(len(counts)), self.globals)
            labels, chained, hub = _components(counts[local], touches[:, local])
            if hub is None:
                break
            self.globals.append(int(local[hub]))
            if math.prod(counts[self.globals].tolist()) > most:
                raise TooLarge
        self.slot, self.colour = np.full((2, len(counts)), -1)
        grouped = np.setdiff1d(np.arange(len(local)), chained)
        numbers, self.slot[local[grouped]] = np.unique(labels[grouped], return_inverse=True)
        self.groups, self.links = len(numbers), len(chained)
        self.colour[local[grouped]] = _ranks(self.slot[local[grouped]])
        self.chain = local[chained]
        self._firsts = np.flatnonzero(np.diff(labels[chained], prepend=-1))  # Links that start one.
        self.slot[self.chain] = self.groups + np.arange(self.links)
        self.colour[self.chain] = np.arange(self.links) % 2
        self.sizes = [int(counts[self.colour == c].max()) for c in range(self.colour.max() + 1)]
        if self.links:
            self.sizes[:2] = [max(self.sizes[:2])] * 2
        self.shape = math.prod(counts[self.globals].tolist()), math.prod(self.sizes)
        if math.prod(self.shape) > most:
            raise TooLarge
        self._outer = np.indices(counts[self.globals].tolist()).reshape(-1, self.shape[0])
        self._inner = np.indices(self.sizes).reshape(-1, self.shape[1])
        self.owners = (touches * (self.slot + 1)).max(axis=1).toarray().ravel() - 1
        self.owners[self.owners < 0] = self.groups + self.links

    def states(self, unknowns: np.ndarray) -> np.ndarray:
        """Shaped (all joint values, unknowns). One with fewer values than its colour repeats."""
        kinds = np.stack([self.colour[unknowns], self.counts[unknowns]])
        if (kinds == kinds[:, :1]).all() and kinds[0, 0] >= 0 and len(unknowns) > 1:
            return np.broadcast_to(
                self.states(unknowns[:1]), (math.prod(self.shape), len(unknowns))
            )
        found = np.empty((*self.shape, len(unknowns)))
        local = kinds[0] >= 0
        found[..., local] = np.minimum(self._inner[kinds[0, local]].T, kinds[1, local] - 1)
        for j in np.flatnonzero(~local):
            found[..., j] = self._outer[self.globals.index(unknowns[j]), :, None]
        return found.reshape(-1, len(unknowns))

    def by_group(self, table: Tensor) -> Tensor:
        """Each group's log sum, shaped (global values, groups)."""
        own = np.flatnonzero((self.slot >= 0) & (self.slot < self.groups))
        limits = np.ones((len(self.sizes), self.groups), int)
        limits[self.colour[own], self.slot[own]] = self.counts[own]
        table = table if table.shape[2] == self.groups else table[..., : self.groups]
        if not (valid := (self._inner[..., None] < limits[:, None]).all(axis=0)).all():
            table = ops.where(ops.asarray(valid, device=table.device), table, -math.inf)
        return special.logsumexp(table, axis=1)

    def terms(self, table: Tensor) -> Tensor:
        """Parts of the log sum. Groups and chains stay apart if they can, for random effects."""
        parts = [self.by_group(table)] if self.groups else []
        parts += [*self._by_chain(table), table[:, 0, self.groups + self.links :]]
        if len(table) == 1:
            return ops.concat([part[0] for part in parts])
        return special.logsumexp(sum(ops.sum(part, axis=1) for part in parts))

    def total(self, table: Tensor) -> Tensor:
        """The log of the whole sum."""
        return ops.sum(self.terms(table))

    def _by_chain(self, table: Tensor) -> Iterator[Tensor]:
        """The forward algorithm, side by side for chains whose lengths are within a factor of two.

        Each result is shaped (global values, chains). A first link ignores the value before it.
        """
        if not self.links:
            return
        constant, size = partial(ops.asarray, device=table.device), self.sizes[0]
        beyond = np.arange(size) >= self.counts[self.chain][:, None, None, None]
        matrices = ops.where(constant(beyond), -math.inf, self._links(table, ops))
        # The shorter chains end in random moves, which leave their sums as they are.
        matrices = ops.concat([matrices, ops.full_like(matrices[:1], -math.log(size))])
        step = lambda last, matrix: (special.logsumexp(last[..., None] + matrix, axis=2), None)
        lengths = np.diff(self._firsts, append=self.links)
        for alike in np.unique(octaves := np.frexp(lengths)[1])[:, None] == octaves:
            times = np.arange(lengths[alike].max())[:, None]
            at = np.where(times < lengths[alike], self._firsts[alike] + times, self.links)
            own = matrices[constant(at)]
            yield special.logsumexp(scan(step, own[0, :, :, 0], own[1:])[0], axis=2).T

    def _links(self, table: Any, xp: Any) -> Any:
        """The chains' part of a table, shaped (links, ..., value before, value)."""
        size, own = self.sizes[0], table[..., self.groups : self.groups + self.links]
        own = xp.moveaxis(
            own.reshape((*own.shape[:-2], size, size, -1, self.links))[..., 0, :], -1, 0
        )
        odd = (np.arange(self.links) % 2 == 1).reshape(-1, *[1] * (own.ndim - 1))
        return xp.where(odd if xp is np else ops.asarray(odd, device=table.device), own, own.mT)

    def marginals(self, chances: np.ndarray) -> np.ndarray:
        """Each unknown's probabilities, from the gradient of `total`, which holds each slot's."""
        found, local = np.zeros((len(self.counts), self.counts.max())), chances.sum(axis=0)
        for colour, states in enumerate(self._inner):
            own = np.flatnonzero(self.colour == colour)
            found[own] = local[:, self.slot[own]].T @ (states[:, None] == np.arange(found.shape[1]))
        for unknown, states in zip(self.globals, self._outer):
            found[unknown] = np.bincount(states, chances[:, 0, -1], found.shape[1])
        return found

    def draw(self, chances: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """Joint values, for a stack of such gradients. `uniforms` has one for each slot of each."""
        count = len(chances)
        found, every = np.empty((count, len(self.counts)), int), np.arange(count)
        outer = _pick(chances[:, :, 0, -1], uniforms[:, -1])
        found[:, self.globals], chances = self._outer[:, outer].T, chances[every, outer]
        inner = _pick(chances[..., : self.groups].mT, uniforms[:, : self.groups])
        own = np.flatnonzero((self.slot >= 0) & (self.slot < self.groups))
        found[:, own] = self._inner[self.colour[own], inner[:, self.slot[own]]]
        last, firsts = np.zeros(count, int), set(self._firsts.tolist())
        for t, pairs in enumerate(self._links(chances, np) if self.links else ()):
            weights = pairs[:, 0] if t in firsts else pairs[every, last]
            last = found[:, self.chain[t]] = _pick(weights, uniforms[:, self.groups + t])
        return found


def _pick(weights: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    totals = np.cumsum(weights, axis=-1)
    return np.sum(totals[..., :-1] <= uniforms[..., None] * totals[..., -1:], axis=-1)


def _ranks(labels: np.ndarray) -> np.ndarray:
    """Each entry's position among those with its label."""
    sizes, ranks = np.bincount(labels), np.empty(len(labels), int)
    ranks[np.argsort(labels, kind="stable")] = np.arange(len(labels)) - np.repeat(
        np.cumsum(sizes) - sizes, sizes
    )
    return ranks


def _components(counts: np.ndarray, touches: Any) -> tuple[np.ndarray, Sequence[int], int | None]:
    """Each unknown's component; those in chains, in order; and one to make global, if need be."""
    if np.diff(touches.indptr).max(initial=0) > math.log2(MOST_WORK):
        raise TooLarge
    links = sparse.csr_array(touches.T @ touches)
    labels, degree = (
        csgraph.connected_components(links, directed=False)[1],
        np.diff(links.indptr) - 1,
    )
    sizes, logs = np.bincount(labels), np.bincount(labels, np.log(counts))
    branching = np.bincount(labels, degree > 2) > 0
    paths = ~branching & (np.bincount(labels, degree) == 2 * (sizes - 1)) & (sizes > 2)
    if (crowded := (~paths & (sizes > 1) & (logs > math.log(_LARGEST_GROUP)))[labels]).any():
        return labels, [], int(np.argmax(np.where(crowded, degree, -1)))
    ends = np.flatnonzero(paths[labels] & (degree == 1))
    firsts = ends[np.unique(labels[ends], return_index=True)[1]]
    distance = (
        csgraph.dijkstra(links, indices=firsts, unweighted=True, min_only=True)
        if len(firsts)
        else degree
    )
    chained = np.flatnonzero(paths[labels])
    return labels, chained[np.lexsort([distance[chained], labels[chained]])].tolist(), None

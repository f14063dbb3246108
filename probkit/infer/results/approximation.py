"""The uncertainty of a fit's whole vector, from which its predictions get their intervals."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from probkit.core import ops, random, special, tree
from probkit.core.random import Seed
from probkit.core.tensor import Tensor
from probkit.infer.fitting.effects import Effects
from probkit.infer.fitting.sources import RowSource
from probkit.infer.graph.evaluation import CELLS, along, evaluate, over_draws
from probkit.infer.graph.observed import entry_weights, is_cox
from probkit.infer.graph.sites import Run

DRAWS = 1000  # Of the unknowns. With four outcomes each, a 2.5% quantile is good to 0.04 sd.
_MOST_RESAMPLED = 30  # Parameters, beyond which importance weights degenerate.
_MOST_ROWS = 50_000  # Beyond this the likelihood is dear, and the normal approximation is good.
_MOST_EVEN = 8  # Dimensions in which a lattice covers space better than independent points.


@dataclass
class Approximation:
    """The normal around `vector`: `moves` times a standard one, plus the random `effects` if any.

    `weight` is that of each site's observed values, or in older files one total. `resample` gives
    standard scores that follow the likelihood itself, or None where those are not worth their cost.
    `unseen` lists the entries of the vector that are effects which no fitted row reads.
    """

    vector: np.ndarray
    moves: np.ndarray
    latent: np.ndarray
    effects: Effects | None
    weight: dict[str, float] | float
    resample: Callable[[], np.ndarray | None]
    unseen: np.ndarray

    @classmethod
    def of(cls, source: RowSource, vector: np.ndarray, basis: np.ndarray) -> Approximation:
        """That of a fit at `vector`, whose parameters' covariance has the root `basis`."""
        objective, latent = source.objective, source.graph.layout.latent
        dear = objective.costly or objective.remote or source.graph.data.length > _MOST_ROWS
        dear = dear or is_cox(source.graph)  # It draws no outcomes, which are what gain by this.
        x, cheap = vector[~latent], not dear and 0 < basis.shape[1] <= _MOST_RESAMPLED
        resample = lambda: _resampled(source, x, basis) if cheap else None
        moves = objective.complete(x, basis)[1]
        effects, unseen = objective.effects(x), np.zeros(0, int)
        if effects and source.log_likelihoods is None:
            unseen = np.flatnonzero(latent & ~read_by_rows(source.graph.run, vector))
        weights = entry_weights(source.graph, source.tally.weight)
        return cls(vector, moves, latent, effects, weights, resample, unseen)

    @cached_property
    def scores(self) -> np.ndarray | None:
        """What `resample` gives."""
        return self.resample()

    def root(self, entries: int = 0) -> np.ndarray:
        """Columns whose outer products sum to the covariance, as `Effects.root` gives them."""
        if not self.effects:
            return self.moves
        return np.hstack([self.moves, self.effects.root(self.latent, entries)])

    def variances(self, function: Callable[[Tensor], Any], rows: int = 0) -> Any:
        """Those of each result of a function of the vector, by the delta method.

        `rows` counts any others that it works through on the way.
        """
        leaves, structure = tree.flatten(like := evaluate(function, self.vector))
        ends = np.cumsum([0, *map(np.size, leaves)])
        if not (size := ends[-1]):
            return like
        flat = lambda at: ops.concat([x.ravel() for x in tree.leaves(function(at))])
        total = np.zeros(size)
        # A root has hundreds of columns over all the effects, of which these results read few.
        if self.effects and size + rows <= self.effects.count:
            total, root = self.effects.variances(flat, self.vector, self.latent).clip(0), self.moves
        else:
            root = self.root(np.diff(ends).max() + rows)
        for start in range(0, root.shape[1], step := max(8 * CELLS // size, 1)):
            moves = along(flat, self.vector, root[:, start : start + step])
            total += np.einsum("ij,ij->j", moves, moves)
        parts = np.split(total, ends[1:-1])
        return structure.unflatten(x.reshape(np.shape(own)) for x, own in zip(parts, leaves))

    def draws(self, count: int, seed: Seed) -> np.ndarray:
        """Vectors from the normal, as rows."""
        width, seed = self.moves.shape[1], random.as_generator(seed)
        vectors = np.tile(self.vector, (count, 1))
        # In blocks, since the factor makes several copies of what it multiplies.
        for some in np.array_split(vectors, np.clip(vectors.size // CELLS, 1, count)):
            normals = random.normal((len(some), width + int(self.latent.sum())), seed=seed).numpy()
            some += normals[:, :width] @ self.moves.T
            if self.effects:
                some[:, self.latent] += self.effects.factor.root_times(normals[:, width:].T).T
        return vectors

    @cached_property
    def _unseen_factor(self) -> Any:
        assert self.effects
        return self.effects.among(np.isin(np.flatnonzero(self.latent), self.unseen)).factor

    def unseen_draws(self, count: int, seed: Seed) -> np.ndarray:
        """Vectors as rows, in which the `unseen` effects are drawn given all the other entries."""
        vectors = np.tile(self.vector, (count, 1))
        normals = random.normal((len(self.unseen), count), seed=seed).numpy()
        vectors[:, self.unseen] += self._unseen_factor.root_times(normals).T
        return vectors

    def plausible(self, seed: Seed) -> np.ndarray:
        """Draws of the unknowns, resampled by their likelihood where that is cheap.

        The normal alone makes a small sample's scale too small, and takes a barely known parameter
        to values that the data rule out.
        """
        if self.scores is None:
            return self.draws(DRAWS, seed)
        return self.vector + self.scores @ self.moves.T


def read_by_rows(run: Callable[[Tensor], Run], vector: np.ndarray) -> np.ndarray:
    """Which entries of the vector can move a term of the likelihood."""
    from probkit.core.structure.dependence import pattern_of

    found = pattern_of(lambda at: run(at).log_likelihood(), np.ones(len(vector), bool))
    return found.matrix().toarray()[0]


def _log_likelihoods(source: RowSource, points: np.ndarray) -> np.ndarray:
    """What the fit maximised, at each of many points."""
    model = source.graph
    if model.layout.latent.any() or source.log_likelihoods is not None:
        return -np.array([*map(source.objective.value, points)])

    def at(vector: Tensor) -> Tensor:
        run = model.run(vector)
        return run.log_likelihood() + run.fitting_prior()

    # The objective would add a gradient, and pad the rows: each can cost several times as much.
    return np.asarray(over_draws(at, points))


def _resampled(source: RowSource, x: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Antithetic draws from a wider normal, resampled with truncated weights (Ionides, 2008)."""
    width = basis.shape[1]
    few = width <= _MOST_EVEN
    normals = _even_normals(width) if few else random.normal((DRAWS, width), seed=0).numpy()
    normals = np.concatenate([normals, np.negative(normals)])
    if width == 1:  # In the lattice's own order, evenly spaced picks would beat with it.
        normals.sort(axis=0)
    scores = ((1 + 0.5 / math.sqrt(width)) * normals).astype(np.float32)  # As a file keeps them.
    logs = np.sum(normals**2, axis=1) / 2 + _log_likelihoods(source, x + scores @ basis.T)
    logs = np.where(np.isfinite(logs), logs, -np.inf)
    weights = np.exp(logs - logs.max())
    totals = np.cumsum(np.minimum(weights, weights.sum() / math.sqrt(len(weights))))
    return scores[np.searchsorted(totals, (np.arange(DRAWS) + 0.5) / DRAWS * totals[-1])]


def _even_normals(width: int) -> np.ndarray:
    """Normals that cover their space more evenly than independent ones: a shifted lattice.

    Its steps are powers of the generalised golden ratio, the root of x**(width + 1) = x + 1.
    """
    ratio = 2.0
    for _ in range(60):
        ratio = (1 + ratio) ** (1 / (width + 1))
    points = (0.5 + np.outer(np.arange(1, DRAWS + 1), ratio ** -np.arange(1.0, width + 1))) % 1
    return special.ndtri(np.clip(points, 1e-12, 1 - 1e-12)).numpy()

"""A chain's own coordinates, and how warm-up chooses each entry's degree of centring."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from probkit.core import random
from probkit.core.control import scan
from probkit.core.tensor import Tensor
from probkit.infer.graph.centring import Reparameterised
from probkit.infer.graph.programs import Function, ModelProgram
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.sampling.blocks import in_blocks
from probkit.infer.sampling.leapfrog import Point

_MOST_PROBES = 64  # Each measures a curvature to about the size of its couplings.
_FARTHEST = 5.0  # Standard errors between an entry's draws and the centre of its stand-in.
_LEAST_WEIGHT = 1e-6  # A weight of zero would mean "as written".


def _at_rows(function: Function, centring: Tensor, *rows: Tensor) -> Any:
    return scan(lambda _, own: (None, function(*own, centring)), None, rows)[1]


class Coordinates:
    """`Reparameterised`, compiled for the rows of NumPy arrays. `size` is 0 if nothing changes."""

    def __init__(self, model: ModelGraph) -> None:
        self.maps, self._vector = Reparameterised(model), model.vector
        self.size = self.maps.size

    def program(self, function: Function, vectors: int = 1) -> ModelProgram:
        """One of the `maps`, which takes some vectors and then a centring."""
        centring = self._vector._replace(shape=(3, self.size))
        return ModelProgram(function, *[self._vector] * vectors, centring)

    @cached_property
    def _code(self) -> dict[str, Callable[..., Any]]:
        counts = {"written": 1, "standard": 1, "evidence": 2}
        programs = {name: self.program(getattr(self.maps, name), n) for name, n in counts.items()}
        return {name: p.compiled(_at_rows, patient=False) for name, p in programs.items()}

    def _apply(self, name: str, centring: np.ndarray, *rows: np.ndarray) -> list[np.ndarray]:
        return in_blocks(lambda *block: self._code[name](centring, *block), _MOST_PROBES)(*rows)

    def written(self, positions: np.ndarray, centring: np.ndarray) -> list[np.ndarray]:
        """The model's vectors, and the log Jacobian that the sampler's density has at each."""
        return self._apply("written", centring, positions)

    def standard(self, vectors: np.ndarray, centring: np.ndarray) -> np.ndarray:
        """The sampler's positions, from the model's vectors."""
        return self._apply("standard", centring, vectors)[0]

    def learn(
        self,
        evaluate: Callable[[np.ndarray], Point],
        positions: np.ndarray,
        gradients: np.ndarray,
        centring: np.ndarray,
        key: Tensor,
    ) -> np.ndarray:
        """The centring for some draws: a line fitted to each entry's slope, less its prior's.

        Its steepness comes from moving all entries a little, with random signs, so that their
        couplings cancel. Unlike a regression on the draws, that needs no converged chain.
        """
        index, every = self.maps.index, -(-len(positions) // _MOST_PROBES)
        positions, gradients = positions[::-every], gradients[::-every]
        signs = np.sign(random.uniform((len(positions), self.size), seed=key).numpy() - 0.5)
        nearby = positions.copy()
        nearby[:, index] += signs / (2 * np.sqrt(1 + np.mean(gradients[:, index] ** 2, axis=0)))
        probes = evaluate(nearby)

        def evidence(z: np.ndarray, gradient: np.ndarray) -> list[np.ndarray]:
            vectors = self.written(z, centring)[0]
            return self._apply("evidence", centring, vectors, gradient)

        x, slopes, weights = evidence(positions, gradients)
        there, other_slopes, _ = evidence(nearby, probes.gradient)
        usable = np.isfinite(probes.log_density)[:, None] & np.isfinite(other_slopes - slopes)
        moves, falls = (np.where(usable, d, 0) for d in (there - x, slopes - other_slopes))
        precision = np.sum(falls * moves, axis=0) / (squares := np.sum(moves**2, axis=0))
        # Couplings can swamp it, and zero would then non-centre an entry that the data hold firmly.
        error = np.linalg.norm((falls - precision * moves) * moves, axis=0) / squares
        precision = np.maximum(precision, error)
        limit = _FARTHEST * np.sqrt(precision)
        pull = precision * x.mean(axis=0) + np.clip(slopes.mean(axis=0), -limit, limit)
        weight = np.sort(np.where(np.isfinite(weights), weights, 1), axis=0)[len(weights) // 2]
        found = np.stack([np.maximum(weight, _LEAST_WEIGHT), precision, pull])
        return np.where(np.isfinite(found).all(axis=0), found, centring)

"""A likelihood as the sum of its parts, and a search that reads them few times."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from probkit.infer.fitting.effects import Effects
from probkit.infer.fitting.objective import OnePass, ScoreProducts
from probkit.infer.fitting.search import (
    PROBE,
    Optimum,
    approach,
    bends_as_expected,
    descend,
    whiten,
)
from probkit.infer.graph.evaluation import evaluate
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.parts.runners import Call
from probkit.infer.parts.terms import Counts, added

_MOST_PASSES = 15  # From a sample's optimum it takes three or four.
_ARRIVED = 1e-15  # A gain for each row. The Hessian there is the optimum's to eight digits.
_FLATTEST = 1e-8  # Curvature, beside that of the coordinates, that a step is trusted to.
_UNSEEN = 1e-12  # A loss, beside the objective, that may be the rounding of its value.


class Summed(OnePass):
    """Parts are added in their order, wherever they ran. `sample` is the model on a few rows."""

    remote, one_sided, has_information = True, False, False

    def __init__(self, call: Call, sample: ModelGraph, rows: int, is_sparse: bool) -> None:
        self._call, self.model, self._latent = call, sample, sample.layout.latent
        super().__init__(int((~self._latent).sum()), rows)
        self.costly, self.is_sparse = self.costly or bool(self._latent.any()), is_sparse
        # What a search for a singular fit asks. Here it takes every column by differences.
        self.outer, self.linear = ~self._latent, np.zeros(self.size, bool)
        self.variances = ~self.linear
        self._counts: Counts | None = None
        self._modes: tuple[bytes, Effects] | None = None

    def total(self, method: str, *args: Any) -> Any:
        """The sum of the answers of each part's `Terms`."""
        return added(answer for _, answer in self._call(method, *args))

    def _each(self, method: str, *args: Any) -> Any:
        return (answer for _, answers in self._call(method, *args) for answer in answers)

    @property
    def counts(self) -> Counts:
        """Those of all the rows."""
        self._counts = self._counts or self.total("counts")
        return self._counts

    def first_order(self, x: np.ndarray) -> np.ndarray:
        self._counts, found = self.total("expansion", [x])
        return found

    def hessian(self, x: np.ndarray, basis: np.ndarray, *, rough: bool = False) -> np.ndarray:
        return self.expand([x], basis, rough)

    def expand(
        self, points: list[np.ndarray], basis: np.ndarray, rough: bool = False
    ) -> np.ndarray:
        """The Hessian at the last point. The same pass gives the gradients, which are kept."""
        known = dict(self._recent)
        new = [x for x in points if x.tobytes() not in known]
        self._counts, *firsts, matrix = self.total("expansion", new, points[-1], basis, rough)
        known |= zip([x.tobytes() for x in new], firsts)
        asked = {x.tobytes(): known[x.tobytes()] for x in points}
        self._recent = tuple((asked | known).items())[:3]
        return matrix

    def arrive(self, x: np.ndarray, value: float) -> None:
        """Keep what is known of an optimum that is a last, tiny step from the last pass."""
        vector = np.zeros(len(self._latent))
        vector[~self._latent] = x
        prior = evaluate(lambda at: self.model.run(at).fitting_prior(), vector)
        self._recent = ((x.tobytes(), np.r_[value, -value - prior, np.zeros(len(x))]),)

    def sparse_hessian(self, x: np.ndarray) -> Any:
        return self.total("summed", "sparse_hessian", x)

    def expected_information(self, x: np.ndarray, basis: np.ndarray) -> np.ndarray:
        if self._latent.any():
            raise ValueError("with random effects in parts, there is only the observed covariance")
        return self.total("summed", "expected_information", x, basis)

    def score_products(self, x: np.ndarray, basis: np.ndarray, groups: Any) -> ScoreProducts:
        if groups is None or self._latent.any():
            return ScoreProducts(*self.total("score_products", x, basis))
        if not isinstance(groups, str):
            raise ValueError("for rows in parts, groups must name a column")
        places: dict[Any, int] = {}
        totals, count = np.zeros((0, basis.shape[1])), 0
        for scores, labels, rows in self._each("scores", x, basis, groups):  # Groups span parts.
            own = [places.setdefault(label, len(places)) for label in labels]
            if len(places) > len(totals):
                totals = np.pad(totals, [(0, len(places)), (0, 0)])
            totals[own] += scores.T
            count += rows
        return ScoreProducts(totals.T @ totals, count, len(places))

    def complete(self, x: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        latent, count = self._latent, int(self._latent.sum())
        if not count:
            return x, basis
        vector, moves = np.zeros(len(latent)), np.zeros((len(latent), basis.shape[1]))
        number, found = np.cumsum(latent) - 1, []
        for places, *own, keys, entries in self._each("modes", x, basis):
            vector[places], moves[places] = own
            effects = number[places[latent[places]]]
            rows, columns = np.divmod(keys, len(effects))
            found.append((effects[rows] * count + effects[columns], entries))
        keys, entries = map(np.concatenate, zip(*found))
        self._modes = x.tobytes(), Effects(count, np.sort(keys), entries[np.argsort(keys)])
        return vector, moves

    def effects(self, x: np.ndarray) -> Effects | None:
        if self._latent.any() and (self._modes is None or self._modes[0] != x.tobytes()):
            self.complete(x, np.zeros((len(x), 0)))
        return self._modes[1] if self._modes else None


def descend_in_passes(
    objective: Summed, x: np.ndarray, basis: Any = None, *, held: bool, smooth: bool = False
) -> Optimum:
    """Newton's method with one pass for each step. The usual search follows if it fails.

    Rows `held` in memory cost nothing to read, so L-BFGS goes first, to spare Hessians.
    """
    basis = np.eye(len(x)) if basis is None else basis
    start, best, lowest, near = x, x, np.inf, False
    with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
        if held and objective.costly:
            x, basis = approach(objective, x, _ARRIVED * objective.rows / 10)
            best, near = x, True
        for _ in range(_MOST_PASSES):
            probes = [x + step * basis.sum(axis=1) for step in PROBE * np.array([1, -1])]
            matrix = objective.expand([*probes, x] if near else [x], basis)
            value, gradient = objective.value_and_grad(x)
            if not value <= lowest + _UNSEEN * abs(value) or not np.isfinite(matrix).all():
                if best is x:
                    break
                x, near = best + (x - best) / 4, False
                continue
            whitened, bends = whiten(matrix, basis, _FLATTEST)
            slopes = gradient @ whitened
            best, lowest, gain = x, value, slopes @ slopes / 2
            if abs(bends).min(initial=1) < _FLATTEST:
                break  # Steps would follow rounding along the flat direction, further each time.
            if near and gain < _ARRIVED * objective.rows:
                if bends.min() < 0.5 or not bends_as_expected(objective, x, basis).all():
                    break
                x, scale = x - whitened @ slopes, np.linalg.norm(np.linalg.inv(whitened), axis=0)
                objective.arrive(x, value - gain)
                return Optimum(x, value - gain, whitened, basis[:, :0], scale, True)
            # The gain squares at each step, so the next is worth probing only if this is small.
            x, basis, near = x - whitened @ slopes, whitened, gain < 1e-5 * objective.rows
    if objective.outer.all():
        return descend(objective, best, smooth=smooth)
    from probkit.infer.fitting.boundary import descend_to_boundary

    return descend_to_boundary(objective, start)  # type: ignore[arg-type]

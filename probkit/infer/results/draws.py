"""A posterior's draws, and what its model gives at each of them."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from probkit.core import random, tree
from probkit.core.random import Seed
from probkit.infer.graph.evaluation import over_draws
from probkit.infer.graph.layout import Quantity
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.results.base import Modelled, Names, Result


@dataclass(eq=False, repr=False)
class Draws(Result):
    """The fields of a `Posterior`. `quantities` has the kind, shape and levels of each unknown."""

    draws: dict[str, np.ndarray]
    stats: dict[str, Any]
    vectors: np.ndarray
    quantities: tuple[Quantity, ...]
    name: str
    method: str
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    model: Modelled | None = None

    def series(self, names: Names = None) -> np.ndarray:
        """Internal: the draws of the named entries, shaped (entries, chains, draws)."""
        chains, draws, _ = self.vectors.shape
        series = np.empty((len(self.labels), chains, draws))
        parts = [np.reshape(self.draws[q.name], (chains, draws, q.size)) for q in self.quantities]
        np.concatenate([np.moveaxis(part, 2, 0) for part in parts], out=series)
        return series if names is None else series[self.entries(names)]

    def predict(
        self,
        data: Any = None,
        *,
        interval: str | None = None,
        level: float = 0.95,
        seed: Seed = None,
        derived: bool = False,
    ) -> dict[str, Any]:
        """New observations for each draw, by site, shaped (chains, draws, rows, ...).

        `data` needs no response column; without it, the model's own rows are replicated. A new
        row's own effect, and that of a level which the model has not seen, is drawn for each draw.
        `derived` adds the derived values.

        With an `interval`, each is instead `(mean, low, high)`, as from a fit: "confidence" gives
        the credible band for the mean itself, and "prediction" that for a new observation.
        """
        from probkit.infer.results.predictions import check_interval

        check_interval(interval, level)
        at = partial(self._predict, interval, level, random.as_generator(seed), derived)
        return self.by_parts(data, at, derived, 0 if interval else 2)

    def _predict(
        self, interval: str | None, level: float, seed: Seed, derived: bool, data: Any
    ) -> dict[str, Any]:
        from probkit.infer.graph.prediction import predictor_for
        from probkit.infer.results.predictions import Prediction, bands, centres, deriveds, outcomes

        model, whole = self.written(self.predicting("predict()", derived))
        vectors = whole.reshape(-1, whole.shape[2])
        keys = random.split(random.next_key(seed), len(vectors)).numpy()
        found: dict[str, Any] = {}
        jobs: list[Any] = [("laws", centres, outcomes), ("derived", deriveds, deriveds)]
        for what, mean, drawn in jobs[: 1 + derived]:
            predictor = predictor_for(model, data, vectors[0], what)
            if interval is None:
                found |= self._at_draws(partial(drawn, predictor), keys, vectors=whole)
                continue
            ends = bands(
                predictor, mean if interval == "confidence" else drawn, vectors, keys, level
            )
            means = bands(predictor, mean, vectors, keys, None)
            found |= {name: Prediction(x[0], *ends[name]) for name, x in means.items()}
        return found

    def log_likelihood(self) -> dict[str, np.ndarray]:
        """Each observation's log density at each draw, by site, shaped (chains, draws, ...)."""
        model = self.fitted("log_likelihood()")
        return self._at_draws(lambda vector: model.run(vector).terms())

    def log_likelihood_of(self, data: Any, *, seed: Seed = 0) -> np.ndarray:
        """The log predictive density of each of some other rows, shaped (rows,).

        That is the log of its mean density over the draws, and over new effects from `seed`.
        """
        from probkit.infer.results.scoring import log_likelihood_of

        model, vectors = self.predicting("log_likelihood_of", False), self.vectors
        return log_likelihood_of(model, vectors.reshape(-1, vectors.shape[2]), data, seed)

    def written(self, model: ModelGraph) -> tuple[ModelGraph, np.ndarray]:
        """Internal: the model with any discrete unknowns, and the vectors with their draws."""
        if not (total := model.enumeration):
            return model, self.vectors
        parts = [self.draws[name].reshape(*self.vectors.shape[:2], -1) for name in total.sites]
        return model.written, total.joined(self.vectors, np.concatenate(parts, axis=2))

    def _at_draws(self, function: Any, *extra: np.ndarray, vectors: Any = None) -> Any:
        chains, draws, size = (vectors := self.vectors if vectors is None else vectors).shape
        found = over_draws(function, vectors.reshape(chains * draws, size), *extra)
        return tree.map(lambda x: x.reshape(chains, draws, *x.shape[1:]), found)

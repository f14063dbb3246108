"""Plausible values for a model's parameters, read from the size and spread of its data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.core import ops
from probkit.core.tensor import Tensor, is_concrete, peek
from probkit.infer.graph.evaluation import evaluate
from probkit.infer.graph.trace import ModelGraph

_SAMPLE = 5000  # Rows, which give quantiles to about 1%.
_PREDICTORS = 4  # A curve is seldom along a later column, and each adds eight guesses.


def _thinned(x: Tensor) -> np.ndarray:
    """Some of a tensor's rows, as a matrix of floats without gaps."""
    values = np.atleast_1d(peek(x))
    values = values[:: len(values) // _SAMPLE + 1].astype(float)
    values = values.reshape(len(values), -1)
    return values[np.isfinite(values).all(axis=1)]


def has_mixture(model: ModelGraph) -> bool:
    """Whether a model is known to be a mixture, by its laws or its discrete unknowns."""
    laws = [site.uncensored for site in model.sites.observations.values()]
    mixed = any(isinstance(law, dist.Mixture | dist.HiddenMarkov) for law in laws)
    return mixed or model.enumeration is not None


def has_components(model: ModelGraph) -> bool:
    """Whether a model is a mixture, or may be one that is written as a factor."""
    return bool(model.sites.factors) or has_mixture(model)


class Guesses:
    """Unconstrained values that suit each site if it is a location, a scale, or a log of one.

    `kinds` sorts sites into "real", "ordered", "positive", "covariance" and "other".
    `mixture` says that the model may have components, which must start apart.
    """

    def __init__(self, model: ModelGraph, vector: np.ndarray) -> None:
        self.model, self.mixture = model, has_components(model)
        self.kinds: dict[str, str] = {}
        self.points = np.zeros((1, 1))  # Observations, in order along their main axis.
        self.centres = evaluate(self._inspect, vector)
        self._scalars: dict[str, dict[str, int]] = {}  # The rank of each among those of its kind.
        for name in (name for name in self.kinds if self._size(name) == 1):
            peers = self._scalars.setdefault(self.kinds[name], {})
            peers[name] = len(peers)
        self.sample = np.sort(self.points, axis=None)
        columns = [model.data.columns[n] for n in model.columns if n not in model.data.levels]
        found = [_thinned(x).ravel() for x in columns if x.ndim == 1]
        self.predictors = [x for x in found if x.size and x.std()][:_PREDICTORS]

    def _inspect(self, vector: Tensor) -> dict[str, Any]:
        """Note the sites' kinds and the observations. Gives the priors' locations."""
        run, centres = self.model.run(vector), {}
        for name, site in run.sites.items():
            self.kinds[name] = _kind(site.support)
            if self.kinds[name] == "real" and "loc" in getattr(site.prior, "parameters", ()):
                loc = ops.asarray(site.prior.parameters["loc"], float)
                centres[name] = ops.broadcast_to(loc, site.shape).ravel()
        written = self.model.written
        observed = written.settled(o.value for o in written.sites.observations.values())
        data = self.model.data
        values = [ops.asarray(x) for x in observed if x is not None] or [
            data.columns[n] for n in self.model.columns
        ]
        parts = [_thinned(x) for x in values if is_concrete(x) and x.size]
        if len(parts) > 1:
            parts = [np.concatenate([part.ravel() for part in parts])[:, None]]
        if parts and parts[0].size:
            standard = (parts[0] - parts[0].mean(axis=0)) / (parts[0].std(axis=0) + 1e-300)
            axis = np.linalg.svd(standard, full_matrices=False)[2][0]
            self.points = parts[0][np.argsort(standard @ (axis * np.sign(axis[0] or 1)))]
        return centres

    def _by_coordinate(self, name: str) -> bool:
        """Whether a site's last axis seems to run over the coordinates of an observation."""
        width = self.points.shape[1]
        return width > 1 and self.model.layout.unknowns[name].shape[-1:] == (width,)

    def _size(self, name: str) -> int:
        return math.prod(self.model.layout.unknowns[name].free_shape)

    def places(self, name: str, quantiles: Any) -> np.ndarray:
        """Observations at the quantiles that `quantiles(count)` gives, one for each entry."""
        source = self.points if self._by_coordinate(name) else self.sample[:, None]
        at = quantiles(self._size(name) // source.shape[1]) * len(source)
        return source[np.minimum(at.astype(int), len(source) - 1)].ravel()

    def spread(self, name: str) -> Any:
        """The value at which a scale or a covariance is as wide as the data, or None."""
        shape, kind = self.model.layout.unknowns[name].shape, self.kinds[name]
        deviations = self.points.std(axis=0) if self._by_coordinate(name) else self.sample.std()
        deviations = np.where(deviations > 0, deviations, 1.0)
        if kind == "positive":
            return np.broadcast_to(np.log(deviations), shape).ravel()
        if kind == "covariance":
            matrix = np.eye(shape[-1]) * deviations**2
            value = ops.asarray(np.broadcast_to(matrix, shape))
            return dist.positive_definite.bijector.inverse(value).numpy().ravel()
        return None

    def locations(self, name: str, quantiles: Any) -> list[np.ndarray]:
        """Values that put a site, or its log or inverse, at some `places`."""
        kind, places = self.kinds[name], self.places(name, quantiles)
        least = (self.sample.std() or 1.0) / 20
        logs = np.log(np.maximum(abs(places), least))
        if kind == "ordered" and len(self.model.layout.unknowns[name].shape) == 1:
            apart = [
                np.sort(x) + gap * np.arange(len(x)) for x, gap in [(places, least), (logs, 0.05)]
            ]
            return [dist.ordered.bijector.inverse(ops.asarray(x)).numpy() for x in apart]
        return {"real": [places, logs, -logs], "positive": [logs, -logs]}.get(kind, [])

    def usual(self, name: str) -> list[Any]:
        """The values that every search weighs."""
        # Components start in ascending order, whether they share a site or have one each.
        peers = self._scalars.get(self.kinds[name], {})
        alone = (peers[name] + 0.5) / len(peers) if name in peers else 0.5

        def even(count: int) -> np.ndarray:
            if not self.mixture:
                return np.full(count, 0.5)
            return (np.arange(count) + 0.5) / count if count > 1 else np.array([alone])

        found = [0.0, *self.locations(name, even), self.centres.get(name, 0.0)]
        if (spread := self.spread(name)) is not None:
            found.append(spread)
        if self.kinds[name] == "positive":
            found += [2.0, spread - 1.5, 2 * spread - 1, np.log(abs(self.sample).max() or 1) + 0.1]
        return found

    def unusual(self, name: str) -> list[float]:
        """Values for the middle, width or rate of a curve along a predictor."""
        found: list[float] = []
        for x in self.predictors:
            if self.kinds[name] == "real":
                found += [*np.quantile(x, [0.1, 0.3, 0.5, 0.7, 0.9]), x.std() / 2]
                found += [1 / x.std(), -1 / x.std()]
            elif self.kinds[name] == "positive":
                found += np.log([x.std(), x.std() / 4, 1 / x.std(), abs(x).mean()]).tolist()
        return found


def _kind(support: Any) -> str:
    if not support.event_ndims:
        return (
            "other" if support.high is not None else "real" if support.low is None else "positive"
        )
    if support is dist.ordered or support is dist.positive_definite:
        return "ordered" if support is dist.ordered else "covariance"
    return _kind(support.base) if isinstance(support, dist.supports.ProductSupport) else "other"

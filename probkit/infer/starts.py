"""Where searches start, and which of their results to keep."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from probkit import distributions as dist
from probkit.core import ops
from probkit.core.tensor import Tensor, is_concrete
from probkit.infer import validation
from probkit.infer.evaluation import evaluate
from probkit.infer.objective import Objective
from probkit.infer.search import Optimum, descend, scout

if TYPE_CHECKING:
    from probkit.infer.model import Model

_WORK = 4e6  # Rows times unknowns times starts, beyond which extra starts need a reason.


class Starts:
    """Starting points for the sites that were given none, at the scale of the observations."""

    def __init__(self, model: Model, objective: Objective, init: Mapping[str, Any] | None) -> None:
        self.model, self.objective = model, objective
        self.vector, unset = model.starting_point(init)
        self.fixed = ~model.layout.latent
        position = np.cumsum(self.fixed) - 1
        unknowns = [model.layout.unknowns[name] for name in unset]
        self.spans = {u.name: position[u.span] for u in unknowns if not u.latent}
        self.spans = {name: span for name, span in self.spans.items() if span.size}
        self.random = np.random.default_rng(0)
        self.mixture = False
        self.kinds: dict[str, str] = {}
        self.sample = self.centres = np.zeros(1)
        if self.spans:
            self.centres = evaluate(self._inspect, self.vector)[self.fixed]

    def _inspect(self, vector: Tensor) -> Tensor:
        """Note each site's kind and the observations' values. Gives the priors' locations."""
        run, centres = self.model.run(vector), []
        for name, site in run.sites.items():
            support = site.support
            kind = "ordered" if support is dist.ordered else "other"
            if not support.event_ndims and support.high is None:
                kind = "real" if support.low is None else "positive"
            self.kinds[name] = kind
            centre = site.free
            if kind == "real" and "loc" in getattr(site.prior, "parameters", ()):
                centre = ops.broadcast_to(
                    ops.asarray(site.prior.parameters["loc"], float), site.shape
                )
            centres.append(centre.ravel())
        observed = [o for o in run.observations.values() if o.value is not None]
        self.mixture = bool(run.factors) or any(
            isinstance(o.uncensored, dist.Mixture) for o in observed
        )
        values = [o.value for o in observed] or [
            self.model.data.columns[name] for name in self.model.data.per_row
        ]
        arrays = [x.numpy().ravel("K") for x in values if is_concrete(x)]
        sample = np.concatenate([np.zeros(0), *[x[:: len(x) // 5000 + 1] for x in arrays]])
        if np.isfinite(sample).any():
            self.sample = sample[np.isfinite(sample)]
        return ops.concat(centres)

    def _choices(self, name: str, quantiles: np.ndarray) -> list[Any]:
        """Values for one site, in case it is a location, a scale, or the log or inverse of one."""
        kind, sample = self.kinds[name], self.sample
        places = np.quantile(sample, quantiles)
        spread, reach = np.log(sample.std() or 1.0), np.log(abs(sample).max() or 1.0)
        logs = np.log(np.maximum(abs(places), np.exp(spread - 3)))
        if kind == "real":
            return [0.0, places, logs, -logs, self.centres[self.spans[name]]]
        if kind == "ordered":
            places = np.sort(places) + np.exp(spread - 3) * np.arange(len(places))
            if self.model.layout.unknowns[name].free_shape == places.shape:
                return [0.0, dist.ordered.bijector.inverse(ops.asarray(places)).numpy()]
        if kind == "positive":
            return [0.0, 2.0, spread, spread - 1.5, 2 * spread - 1, logs, -logs, reach + 0.1]
        return [0.0]

    def _improve(self, x: np.ndarray, choices: dict[str, list[Any]]) -> np.ndarray:
        """Let each site in turn take its best choice."""
        best = np.nan_to_num(self.objective.value(x), nan=np.inf, posinf=np.inf)
        for name in [*choices] * 2:
            for choice in choices[name]:
                trial = x.copy()
                trial[self.spans[name]] = choice
                if (
                    not np.array_equal(trial, x)
                    and -np.inf < (value := self.objective.value(trial)) < best
                ):
                    x, best = trial, value
        return x

    def finite(self, x: np.ndarray) -> bool:
        """Whether a search can start at `x`."""
        value, gradient = self.objective.value_and_grad(x)
        return bool(np.isfinite(value) and np.isfinite(gradient).all())

    def first(self) -> np.ndarray:
        """The best of some plain guesses. Raises if no point with a finite density turns up."""
        choices = {}
        for name, span in self.spans.items():
            even = (np.arange(len(span)) + 0.5) / len(span)
            choices[name] = self._choices(name, even if self.mixture else np.full(len(span), 0.5))
        x = self.vector[self.fixed]
        # Locations are judged under a scale as wide as the data, or any would look hopeless.
        wide = x.copy()
        for name, span in self.spans.items():
            if self.kinds[name] == "positive":
                wide[span] = max(np.log(self.sample.std() or 1.0), 0)
        options = [
            self._improve(start, choices) for start in ([x, wide] if (wide != x).any() else [x])
        ]
        if options := [option for option in options if self.finite(option)]:
            return min(options, key=self.objective.value)
        unset = np.concatenate([np.zeros(0, int), *self.spans.values()])
        for attempt in range(200 if unset.size else 0):
            trial = x.copy()
            sizes = 10.0 ** self.random.uniform(-1, 1 + attempt / 30, unset.size)
            trial[unset] = sizes * self.random.choice([1, 1, -1], unset.size)
            for name, span in self.spans.items():
                if self.kinds[name] != "real":
                    trial[span] = self.random.normal(0, 1 + attempt / 30, len(span))
            if self.finite(trial):
                return self._improve(trial, choices)
        raise validation.no_finite_start(self.model, self.vector)

    def others(self, first: np.ndarray) -> Iterator[np.ndarray]:
        """Random starts, of two sorts in turn: around `first`, and at quantiles of the data."""
        limit = self.objective.value(first) + 3 * max(self.model.observations, 10)
        for attempt in range(100):
            x = first.copy()
            for name, span in self.spans.items():
                kind, noise = self.kinds[name], self.random.normal(size=len(span))
                located = first[span].any() and kind in ("real", "ordered")
                if self.mixture and located and attempt % 4 != 3:
                    places = self.random.uniform(size=len(span))
                    if attempt % 2:  # A small, distant cluster lies between few quantiles.
                        ends = self.sample.min(), self.sample.max()
                        places = np.searchsorted(
                            np.sort(self.sample), np.interp(places, [0, 1], ends)
                        )
                        places = places / len(self.sample)
                    options = self._choices(name, places)[1:4]
                    x[span] = min(
                        options, key=lambda c, span=span: abs(np.mean(c) - first[span].mean())
                    )
                elif kind == "real":
                    x[span] += noise * np.where(first[span], 0.5 * abs(first[span]), 1.0)
                else:
                    x[span] += 0.5 * noise if self.mixture else noise
            # A random step can be huge in a coordinate's own units, so it is cut down to size.
            for _ in range(0 if self.mixture else 12):
                if self.objective.value(x) < limit:
                    break
                x = first + (x - first) / 4
            if self.finite(x):
                yield x


def best_optimum(model: Model, objective: Objective, init: Mapping[str, Any] | None) -> Optimum:
    """The lowest minimum found. Given starting values, it is the one downhill from them."""
    starts = Starts(model, objective, init)
    with np.errstate(all="ignore"):
        first = starts.first()
        best = descend(objective, first)
        if best.doubtful.size:
            # A coordinate may have strayed onto a plateau while the others were far from home.
            strayed = np.count_nonzero(best.doubtful, axis=0) == 1
            again = np.where(best.doubtful[:, strayed].any(axis=1), first, best.x)
            if strayed.any() and starts.finite(again):
                best = _better(best, descend(objective, again))
        if init or not starts.spans:
            return best
        work = (
            max(model.data.length, 100) * max(objective.size, 1) * (50 if objective.costly else 1)
        )
        allowed = int(np.clip(_WORK // work, 4 if starts.mixture or not best.settled else 0, 30))
        patience = 8 if starts.mixture else 3
        for count, start in zip(range(allowed), starts.others(first)):
            end, minimum = scout(objective, start)
            gain = best.value - objective.value(end)
            if minimum and abs(gain) > 1e-4:
                patience = allowed  # There are several optima, so look as long as is affordable.
            if gain > 1e-6 if best.settled else minimum:
                best = _better(best, descend(objective, end))
            if count + 1 >= (patience if best.settled else 2 * patience):
                break
    return best


def _better(old: Optimum, new: Optimum) -> Optimum:
    """A point where the gradient vanishes beats one where it does not, as at a spike."""
    if old.settled != new.settled:
        return old if old.settled else new
    if abs(old.value - new.value) <= 1e-6:
        return new if new.proper and not old.proper else old
    return new if new.value < old.value else old

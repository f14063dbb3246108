"""A fit's predictions, and their intervals."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from probkit import distributions as dist
from probkit.core import ops, random
from probkit.core.context import searching
from probkit.core.derivatives import jvp
from probkit.core.options import interval_tails
from probkit.core.random import Seed
from probkit.core.tensor import Tensor, TensorLike
from probkit.core.tracing import stage
from probkit.infer.graph.evaluation import CELLS, along, evaluate
from probkit.infer.graph.layout import Layout
from probkit.infer.graph.new_rows import without_effects
from probkit.infer.graph.prediction import predictor_for
from probkit.infer.graph.predictor import Predictor, entry_law
from probkit.infer.graph.sites import Run
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.graph.whitened import onto_curve
from probkit.infer.messages import warn
from probkit.infer.results.approximation import DRAWS
from probkit.infer.results.bands import (
    Outputs,
    bands,
    centre,
    centres,
    deriveds,
    mend,
    outcomes,
)
from probkit.infer.results.point import PointEstimate
from probkit.infer.results.wald import critical_value, satterthwaite, wald

_FEWEST_OUTCOMES = 4  # For each draw of the unknowns. A few rows get more, up to a total of:
_OUTCOMES = 1200


class Prediction(NamedTuple):
    """Predicted means, and the two ends of their intervals."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def check_interval(interval: str | None, level: float) -> None:
    """Refuse bad options of `predict` before any work."""
    if interval not in (None, "confidence", "prediction"):
        raise ValueError(f"interval must be None, 'confidence' or 'prediction', not {interval!r}")
    interval_tails(level)


class _Central(Predictor):
    """Another predictor, whose new effects stay at their centres."""

    def __init__(self, inner: Predictor) -> None:
        super().__init__(inner.model, inner.length)
        self._inner = inner

    def run(self, vector: TensorLike, key: Tensor | None = None) -> Run:
        return self._inner.run(vector)

    def blocks(self, size: int) -> list[Predictor]:
        return [_Central(part) for part in self._inner.blocks(size)]

    def row_axis(self, name: str) -> int | None:
        return self._inner.row_axis(name)

    def reading(self, layout: Layout) -> Predictor | None:
        inner = self._inner.reading(layout)
        return inner and _Central(inner)


def population(model: ModelGraph, data: Any, vector: np.ndarray, what: str = "laws") -> Predictor:
    """As `predictor_for`, but for a typical group, and without the spread between groups."""
    if what == "derived" and model.random:
        raise ValueError("effects=False cannot draw random derived values; leave out derived=True")
    return _Central(predictor_for(model, without_effects(model, data), vector, what))


def predict(
    fit: PointEstimate,
    data: Any,
    interval: str | None,
    level: float,
    seed: Seed,
    derived: bool,
    effects: bool = True,
) -> dict[str, Any]:
    """See `Fit.predict`."""
    check_interval(interval, level)
    model, generator = fit.predicting("predict", derived), random.as_generator(seed)
    if interval and not fit.converged:
        warn("these intervals leave out the uncertainty of estimates that have no standard error")
    found: dict[str, Any] = {}
    for what, function in [("laws", centres), ("derived", deriveds)][: 1 + derived]:
        make = predictor_for if effects else population
        if model.enumeration:
            found |= _over_discrete(
                fit, partial(make, model.written, data), what, interval, level, generator
            )
            continue
        predictor = make(model, data, fit.vector, what)
        means = evaluate(partial(function, predictor), fit.vector)
        drawn = {name for name, x in model.sites.deriveds.items() if x in model.random} & {*means}
        if not interval and not drawn:
            found |= {name: np.array(mean) for name, mean in means.items()}
            continue
        job = _Intervals(fit, predictor, means, level, generator)
        if drawn:
            averages = job.simulated(function, None, predictor)
            means |= {name: averages[name][0] for name in drawn}
        if not interval:
            found |= {name: np.array(mean) for name, mean in means.items()}
            continue
        ends = (
            job.of_outcomes()
            if (what, interval) == ("laws", "prediction")
            else job.of(function, drawn)
        )
        found |= {name: Prediction(np.array(mean), *ends[name]) for name, mean in means.items()}
    return found


def _over_discrete(
    fit: PointEstimate, make: Any, what: str, interval: str | None, level: float, seed: Seed
) -> dict[str, Any]:
    """Predictions that average over draws of the discrete unknowns."""
    model, function = fit.fitted("predict", rows=False), centres if what == "laws" else deriveds
    total = model.enumeration
    keys = random.split(random.next_key(seed), _FEWEST_OUTCOMES * DRAWS).numpy()
    predictor = make(total.drawn(fit.vector[None], seed)[0], what)
    # New rows with unknowns of their own need no draws of the fitted rows', which are many.
    shorter = predictor.reading(model.layout)
    predictor, completed = shorter or predictor, lambda x: x if shorter else total.drawn(x, seed)
    means: dict[str, Any] = {}
    # A few draws at a time, since each may have an unknown for every row.
    step = max(8 * CELLS // max((model if shorter else model.written).layout.size, 1), 1)
    for some in np.split(keys, range(step, len(keys), step)):
        vectors = completed(np.tile(fit.vector, (len(some), 1)))
        for name, x in bands(predictor, function, vectors, some, None).items():
            means[name] = means.get(name, 0) + x[0] * (len(some) / len(keys))
    if not interval:
        return means
    vectors = completed(np.repeat(fit.approximation.plausible(seed), _FEWEST_OUTCOMES, 0))
    drawn: Any = outcomes if (what, interval) == ("laws", "prediction") else function
    ends = bands(predictor, drawn, vectors, keys, level)
    return {name: Prediction(mean, *ends[name]) for name, mean in means.items()}


class _Intervals:
    """A fit's intervals around its `means` on some rows."""

    def __init__(
        self,
        fit: PointEstimate,
        predictor: Predictor,
        means: dict[str, np.ndarray],
        level: float,
        generator: random.Generator,
    ) -> None:
        self.fit, self.normal, self.predictor, self.means = fit, fit.approximation, predictor, means
        self.level, self.generator = level, generator

    def simulated(self, function: Outputs, level: float | None, part: Predictor) -> Any:
        repeats = max(_OUTCOMES // max(part.length, 3), _FEWEST_OUTCOMES)
        vectors, keys = self.normal.plausible(self.generator), random.next_key(self.generator)
        vectors = onto_curve(self.fit.predicting("predict", False), self.normal.vector, vectors)
        return bands(part, function, vectors, random.split(keys, DRAWS).numpy(), level, repeats)

    def _limits(self) -> dict[tuple[str, int], Any]:
        """The ends of each result's support. A law's end that is estimated bounds nothing."""
        normal, sites = self.normal, self.predictor.model.sites.observations

        def bounds(vector: Tensor) -> dict[tuple[str, int], Tensor]:
            run = self.predictor.run(vector)
            laws = {name: entry_law(site) for name, site in run.observations.items()}
            ends = {name: x.ends for name, x in run.derived_supports.items()} | {
                name: (0.0, 1.0) if isinstance(law, dist.Categorical) else law.support.ends
                for name, law in laws.items()
            }
            return {(name, k): ops.asarray(ends[name][k], float) for name in ends for k in (0, 1)}

        limits, read = evaluate(bounds, normal.vector), _reads_vector(bounds, normal.vector)
        if moving := [key for key in limits if read[key] and key[0] in sites]:
            variances = normal.variances(lambda at: [*map(bounds(at).get, moving)])
            for key, variance in zip(moving, variances):
                limits[key] = np.where(variance > 0, np.inf if key[1] else -np.inf, limits[key])
        return limits

    def of(self, function: Outputs, drawn: set[str]) -> dict[str, np.ndarray]:
        """By the delta method, but by simulation for what is `drawn`, new or at a bound."""
        predictor, means, limits = self.predictor, self.means, self._limits()
        floats = lambda at: {
            n: ops.astype(x, float) for n, x in function(predictor, at).items() if n not in drawn
        }
        ends, rounded, slopes = {}, {}, self.fit.slopes
        own = self.normal.moves[:, : 0 if slopes is None else slopes.shape[1]]
        moves = along(floats, self.normal.vector, own) if own.size else {}
        for name, variance in self.normal.variances(floats).items():
            df = satterthwaite(slopes, np.moveaxis(moves[name], 0, -1), variance) if moves else None
            low, high = limits.get((name, 0), -np.inf), limits.get((name, 1), np.inf)
            ends[name] = wald(means[name], np.sqrt(variance), (low, high), self.level, df)
            # A mean that has rounded to its bound no longer says how far from it it is.
            if (lost := (means[name] >= high) | (means[name] <= low) & (variance > 0)).any():
                axis = predictor.row_axis(name)
                rounded[name] = np.moveaxis(lost, axis, 0) if axis else lost
        ends = self._mended(ends, rounded, function)
        return self._mended(ends, predictor.fresh | dict.fromkeys(drawn, np.array(True)), function)

    def _mended(
        self, ends: dict[str, Any], masks: dict[str, np.ndarray], function: Outputs
    ) -> dict[str, np.ndarray]:
        """`ends`, with simulated ones where `masks` are set. Those have their rows first."""
        if not (masks := {name: mask for name, mask in masks.items() if name in self.means}):
            return ends
        return mend(self.predictor, ends, masks, partial(self.simulated, function, self.level))

    def of_outcomes(self) -> dict[str, np.ndarray]:
        """Student's t for a normal site with a linear mean, and simulation for the rest."""
        ends = self._students()
        rest = {name: np.array(True) for name in self.means if name not in ends}
        return self._mended(ends, self.predictor.fresh | rest, outcomes)

    def _students(self) -> dict[str, np.ndarray]:
        """Least squares' exact interval, in terms that extend to other scales.

        A scale whose log has variance v is as well known as one from 1 / 2v rows. Of those rows'
        degrees of freedom, the mean's coefficients use the same share as they do of all the rows'.
        REML has allowed for those already.
        """
        predictor, normal = self.predictor, self.normal
        sites = predictor.model.sites.observations
        names = [name for name, site in sites.items() if type(entry_law(site)) is dist.Normal]

        def moments(vector: Tensor) -> dict[tuple[str, str], Tensor]:
            found = predictor.run(vector).observations
            means = {(name, "mean"): centre(found[name]) for name in names}
            return means | {(n, "log"): ops.log(entry_law(found[n]).scale) for n in names}

        if not normal.effects:
            slope = lambda at, direction: jvp(moments, (at,), (direction,))[1]
            curved = _reads_vector(slope, normal.vector, normal.vector)
            names = [name for name in names if not curved[name, "mean"]]
        if not names:
            return {}
        logs, variances, ends = evaluate(moments, normal.vector), normal.variances(moments), {}
        shares = {} if self.fit.reml else _shares_left(predictor.model, names, normal.weight)
        for name in names:
            share = shares.get(name, 1)
            with np.errstate(all="ignore"):
                df = share / (2 * variances[name, "log"])
                spread = variances[name, "mean"] + np.exp(2 * logs[name, "log"])
            if share > 0 and (df > 0).all():
                t = critical_value(self.level, df)
                half = t * np.sqrt(spread / np.where(np.isinf(df), 1, share))
                ends[name] = self.means[name] + np.multiply.outer([-1, 1], half)
        return ends


def _shares_left(
    model: ModelGraph, names: list[str], weight: dict[str, float] | float
) -> dict[str, float]:
    """What coefficients leave of the values of each normal site, with those that it is tied to."""
    parameters = {site.free for site in model.sites.sites.values() if not site.latent}
    laws = {name: entry_law(site) for name, site in model.sites.observations.items()}
    read = {n: parameters & model.slicer.upstream(model.substitute.tensors(laws[n])) for n in laws}

    @cache
    def share(*tied: str) -> float:
        used = model.parameters_of([laws[name].loc for name in names if name in tied])
        total = sum(weight[name] for name in tied) if isinstance(weight, dict) else weight
        return 1 - used / total if total else 1

    return {name: share(*[other for other in laws if read[other] & read[name]]) for name in names}


def _reads_vector(function: Callable[..., Any], *like: np.ndarray) -> Any:
    """For each result of a function, whether it is made from the first argument."""
    with searching():
        staged = stage(function, map(ops.asarray, like), "the model")
    return staged.structure.unflatten(bool(inputs & 1) for inputs in staged.graph.flow(False))

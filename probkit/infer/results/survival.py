"""Survival curves, and the residuals of a Cox regression."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from probkit.core import ops, random, special
from probkit.core.derivatives import grad
from probkit.core.random import Seed
from probkit.core.tensor import Tensor
from probkit.distributions.cox import RelativeHazard, RiskSets
from probkit.infer.data.columns import read_groups
from probkit.infer.data.tables import Table
from probkit.infer.fitting.objective import ScoreProducts
from probkit.infer.graph.evaluation import along, evaluate
from probkit.infer.graph.observed import is_cox
from probkit.infer.graph.prediction import Fitted, predictor_for
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.results.point import PointEstimate
from probkit.infer.results.predictions import Prediction, population
from probkit.infer.results.wald import wald


def _law(predictor: Any, vector: Tensor) -> Any:
    sites = list(predictor.run(vector).observations.values())
    if len(sites) != 1 or len(sites[0].shape) != 1:
        raise ValueError("survival needs a model that observes one time for each row")
    return sites[0].uncensored


class _Baseline:
    """A Cox regression's cumulative hazard at some `times` of some `strata`, which broadcast."""

    def __init__(self, model: ModelGraph, strata: np.ndarray, times: np.ndarray) -> None:
        self.own, self.risks = Fitted(model), _risk_sets(model, model.data.columns)
        fitted = self.risks.time.numpy()
        scale = np.unique(fitted)
        keys = _strata(model, model.data.columns) * (len(scale) + 1) + np.searchsorted(
            scale, fitted
        )
        self.order, start = np.argsort(keys), strata * (len(scale) + 1)
        self.first = np.searchsorted(keys[self.order], start)
        self.last = np.searchsorted(
            keys[self.order], start + np.searchsorted(scale, times, "right")
        )

    def __call__(self, vector: Tensor, power: int = 1) -> Tensor:
        """The hazard; or with a `power` of 2, its variance given the vector."""
        weight, log_at_risk = self.risks.steps(_law(self.own, vector).log_hazard)
        steps = (weight * ops.exp(-power * log_at_risk))[self.order]
        totals = ops.cumulative_sum(steps, include_initial=True)
        return totals[self.last] - totals[self.first]


def _risk_sets(model: ModelGraph, columns: Mapping[str, Any]) -> RiskSets:
    return model.definition.function.risk_sets(columns)  # type: ignore[attr-defined]


def null_partial_likelihood(model: ModelGraph) -> float:
    """That of a Cox regression with no effects, which tells risk sets apart. Others get NaN."""
    if not is_cox(model):
        return np.nan
    columns = model.data.columns
    return float(_risk_sets(model, columns).log_likelihood(ops.zeros_like(columns["y"])).sum())


def _strata(model: ModelGraph, columns: Mapping[str, Any]) -> np.ndarray:
    codes = model.definition.function.strata(columns)  # type: ignore[attr-defined]
    return np.zeros(len(columns["y"]), int) if codes is None else codes.numpy()


def survival(
    fit: PointEstimate, data: Any, times: Any, interval: str | None, level: float, effects: bool
) -> Any:
    """See `Fit.survival`."""
    if interval not in (None, "confidence"):
        raise ValueError(f"interval must be None or 'confidence', not {interval!r}")
    times = np.atleast_1d(np.asarray(times))
    if times.ndim != 1 or times.dtype.kind not in "iuf" or np.isnan(times).any():
        raise ValueError("times must be a list of numbers, in the unit of the response")
    model = fit.predicting("survival", False)
    if is_cox(model):
        model = fit.fitted("the baseline hazard")
        recipe, new = model.definition.recipe, model.data
        if data is not None:
            new = recipe.apply(Table(data), model.definition.device, effects=effects, strata=True)
        baseline = _Baseline(model, _strata(model, new.columns)[:, None], times)
        data = data if data is None else new
    rows = (predictor_for if effects else population)(model, data, fit.vector)

    def hazard(vector: Tensor) -> Tensor:
        law = _law(rows, vector)
        if isinstance(law, RelativeHazard):
            return law.mean()[:, None] * baseline(vector)
        every = np.broadcast_to(times[:, None], (len(times), rows.length))
        return -law.log_sf(ops.asarray(every, float, vector.device)).T

    total = evaluate(hazard, fit.vector)
    if interval is None:
        return np.exp(-total)
    variance = fit.approximation.variances(hazard, model.data.length if is_cox(model) else 0)
    if is_cox(model):
        variance += evaluate(
            lambda v: _law(rows, v).mean()[:, None] ** 2 * baseline(v, 2), fit.vector
        )
    high, low = np.exp(-wald(total, np.sqrt(variance), (0, np.inf), level))
    return Prediction(np.exp(-total), low, high)


def cox_residuals(fit: PointEstimate, kind: str, seed: Seed) -> dict[str, np.ndarray]:
    """Martingale residuals, or normal scores of each row's hazard up to its event."""
    if kind not in ("quantile", "response"):
        raise ValueError(f"kind must be 'quantile' or 'response', not {kind!r}")
    model = fit.fitted("residuals")
    risks, strata = _risk_sets(model, model.data.columns), _strata(model, model.data.columns)
    time, event = risks.time.numpy(), risks.event.numpy()
    entry = np.full(len(time), -np.inf) if risks.entry is None else risks.entry.numpy()
    baseline = _Baseline(model, strata, np.stack([entry, time]))

    def expected(vector: Tensor) -> Tensor:
        law, (before, until) = _law(baseline.own, vector), baseline(vector)
        return law.mean() * (until - before - risks.spared(law.log_hazard))

    hazard, (name,) = evaluate(expected, fit.vector), model.sites.observations
    if kind == "response":
        return {name: event - hazard}
    rest = random.exponential(hazard.shape, seed=seed).numpy()  # What a censored row had to go.
    return {name: -special.ndtri_exp(-hazard - rest * ~event).numpy()}


def cox_score_products(fit: PointEstimate, groups: Any) -> ScoreProducts:
    """The middle of Lin and Wei's sandwich. A row's score is how its weight moves the whole one."""
    model = fit.fitted("a robust covariance")
    if model.layout.latent.any():
        raise ValueError("a Cox model with random effects has only the observed covariance")
    columns, own = model.data.columns, Fitted(model)
    weights = _risk_sets(model, columns).weights

    def pulls(vector: Tensor) -> Tensor:
        log_hazard = _law(own, vector).log_hazard
        whole = lambda w: (
            _risk_sets(model, {**columns, "weights": w}).log_likelihood(log_hazard).sum()
        )
        return weights * grad(whole)(weights)

    used = weights.numpy() > 0
    scores = along(pulls, fit.vector, fit.basis)[:, used]
    if groups is not None:
        codes = read_groups(groups, model.data.rows, len(used)).take(np.flatnonzero(used)).values
        scores = np.array([np.bincount(codes, score) for score in scores])
    return ScoreProducts(scores @ scores.T, int(used.sum()), scores.shape[1])

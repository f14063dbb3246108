"""The bootstrap: refits to resampled rows or clusters, or to data drawn from the fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from probkit.core import random
from probkit.core.options import as_count, interval_tails
from probkit.core.progress import progress_bar
from probkit.core.random import Seed
from probkit.core.tensor import Tensor
from probkit.infer.fitting import many
from probkit.infer.fitting.sources import RowSource
from probkit.infer.graph.evaluation import over_draws
from probkit.infer.graph.layout import Quantity
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.graph.values import starting_point
from probkit.infer.messages import counted, listed, warn
from probkit.infer.results.base import Interval, Names, Result, check_level
from probkit.infer.results.jobs import each
from probkit.infer.results.point import PointEstimate
from probkit.infer.results.resamples import Batches, resampled, simulated
from probkit.infer.results.summary import Summary

_KINDS = ("rows", "cluster", "parametric")
_TOLERANCE = 1e-4  # A step that gains this little leaves an error of about as many standard errors.
_TOLERATED = 0.025  # The share of failed refits beyond which they could fill a 95% interval's tail.


@dataclass(eq=False, repr=False)
class Bootstrap(Result):
    """The result of `Fit.bootstrap`.

    `draws` has each parameter and derived value by name, with a first axis over the refits that
    converged. `failed` counts the others.

    Internal: `quantities`, `estimates`, `title` and `model`.
    """

    draws: dict[str, np.ndarray]
    failed: int
    quantities: tuple[Quantity, ...]
    estimates: np.ndarray
    title: str
    model: None = None

    @property
    def _flat(self) -> np.ndarray:
        return np.hstack([self.draws[q.name].reshape(-1, q.size) for q in self.quantities])

    def interval(self, level: float = 0.95, *, names: Names = None) -> dict[str, Interval]:
        """Percentile intervals, as `(low, high)` by name, for all quantities or `names`."""
        check_level(level)
        return self._intervals(np.quantile(self._flat, interval_tails(level), axis=0), names)

    def summary(self, names: Names = None, *, level: float = 0.95) -> Summary:
        """The estimates, with their bootstrap bias, standard errors and percentile intervals."""
        rows, tails = self.entries(names), interval_tails(level)
        flat, estimates = self._flat[:, rows], self.estimates[rows]
        columns = {"estimate": estimates, "bias": flat.mean(axis=0) - estimates}
        columns["stderr"] = flat.std(axis=0, ddof=1) if len(flat) > 1 else estimates * np.nan
        columns |= {f"{100 * p:.4g}%": np.quantile(flat, p, axis=0) for p in tails}
        facts = {"Refits": f"{len(flat):,}", "Failed": f"{self.failed:,}"}
        return Summary(self.title, [self.labels[i] for i in rows], columns, facts=facts)


def bootstrap(
    fit: PointEstimate,
    draws: int,
    kind: str,
    groups: Any,
    seed: Seed,
    executor: Any,
    progress: bool,
) -> Bootstrap:
    """See `Fit.bootstrap`."""
    if kind not in _KINDS:
        raise ValueError(f"kind must be one of {listed(_KINDS)}, not {kind!r}")
    if (kind == "cluster") != (groups is not None):
        raise ValueError("the 'cluster' bootstrap and groups= go together; give both or neither")
    draws, source = as_count("draws", draws), fit.source("bootstrap")
    model, latent = source.graph, source.graph.layout.latent
    model.require_rows()
    if latent.all():
        raise ValueError("this fit has no parameters, so there is nothing to bootstrap")
    if not fit.converged:
        raise ValueError("this fit found no strict maximum, so there is none to bootstrap")
    keys, start = random.split(random.next_key(seed), draws).numpy(), fit.vector[~latent]
    if fit.singular:  # A search cannot leave a variance of zero, where its slope vanishes.
        start = np.where(fit.doubtful.any(axis=1), starting_point(model)[0][~latent], start)
    params = {q.name: fit.params[q.name] for q in fit.quantities if q.kind == "param"}
    resamples = simulated(model, params) if kind == "parametric" else resampled(model, groups)
    is_plain = executor is None and not fit.reml and fit.basis.shape[1] == len(start)
    found = np.full((draws, len(start)), np.nan)
    with progress_bar(draws, "bootstrap", progress) as bar:
        if is_plain and (batches := resamples.batches()):
            found = _together(batches, keys, start, fit.basis, bar)
        refit, pending = partial(_refit, source, resamples.model, start), np.isnan(found[:, 0])
        found[pending] = np.reshape(each(refit, [*keys[pending]], executor, bar), (-1, len(start)))
    found = found[np.isfinite(found).all(axis=1)]
    if not len(found):
        raise ValueError(
            "no refit converged: the data are too few, or any random effects need quadrature="
            if kind == "parametric"
            else "no refit converged: the data are too few, or each resample lacks a level that "
            "has a parameter of its own. Try kind='parametric', or random effects for those levels"
        )
    if (failed := draws - len(found)) > _TOLERATED * draws:
        warn(
            f"{counted(failed, 'refit')} of {draws:,} found no strict maximum (under separation, "
            "say) and are left out, so the intervals may be too narrow"
        )
    vectors = np.tile(fit.vector, (len(found), 1))
    vectors[:, ~latent] = found
    effects = model.slicer.downstream(s.free for s in model.sites.sites.values() if s.latent)
    varying = {n for n, x in model.sites.deriveds.items() if x in effects or x in model.random}
    kept = tuple(q for q in fit.quantities if q.kind != "latent" and q.name not in varying)
    values = over_draws(partial(_values, model, [q.name for q in kept]), vectors)
    values = {q.name: values[q.name] for q in kept}
    estimates = fit.estimates[fit.entries([q.name for q in kept])]
    return Bootstrap(values, failed, kept, estimates, f"Bootstrap ({kind}): {fit.name}")


def _values(model: ModelGraph, names: list[str], vector: Tensor) -> dict[str, Tensor]:
    found = model.run(vector).values()
    return {name: found[name] for name in names}


def _refit(
    source: RowSource, make: Callable[[Any], ModelGraph], start: np.ndarray, key: Any
) -> Any:
    try:
        found = source.on(make(key)).optimum_from(start)
    except (ValueError, np.linalg.LinAlgError):
        return np.full(len(start), np.nan)
    return found.x if found.proper else np.full(len(start), np.nan)


def _together(
    batches: Batches, keys: np.ndarray, start: np.ndarray, basis: np.ndarray, bar: Any
) -> np.ndarray:
    """Their optima, on all cores or a GPU. Those that are left to the ordinary search are NaN."""
    blocks, found = batches.blocks, np.full((len(keys), len(start)), np.nan)

    def batch(some: slice) -> int:
        try:
            jobs = batches.jobs(keys[some])
        except ValueError:  # Some key's data cannot be drawn, and its own refit will fail.
            return 0
        solutions = many.solve(blocks, jobs, start, basis, _TOLERANCE)
        found[some][solutions.solved] = solutions.x[solutions.solved]
        return int(solutions.solved.sum())

    for solved in many.in_batches(
        batch, len(keys), max(batches.rows, blocks.length), blocks.device
    ):
        bar.update(solved)
    return found

"""From a fitted normal, or from Pathfinder, to a Posterior and its warnings."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from probkit.core import random
from probkit.core.context import eagerly
from probkit.core.options import as_count
from probkit.core.random import Seed
from probkit.infer.fitting.sources import RowSource
from probkit.infer.results.approximation import Approximation
from probkit.infer.results.base import Modelled
from probkit.infer.results.posterior import Posterior
from probkit.infer.sampling import findings
from probkit.infer.sampling.importance import reliable_k, smooth
from probkit.infer.sampling.modes import PathMixture
from probkit.infer.sampling.variational import FAMILIES, Elsewhere, NormalGuide, log_densities


def elsewhere(source: RowSource, init: Any) -> Elsewhere | None:
    """What variational inference needs of rows in parts. Starting at their fit saves passes."""
    if source.log_likelihoods is None:
        return None
    found = source.find_optimum(init)
    vector = source.objective.complete(found.x, found.basis)[0]
    spread = np.linalg.norm(Approximation.of(source, vector, found.basis).root(), axis=1)
    return Elsewhere(source.log_likelihoods, NormalGuide(vector, np.where(spread > 0, spread, 0.1)))


def from_variational(
    model: Modelled | None,
    source: RowSource,
    found: tuple[NormalGuide, bool],
    family: str,
    draws: int,
    seed: Seed,
) -> Posterior:
    """The posterior of variational inference."""
    normal, converged = found
    with eagerly(), np.errstate(all="ignore"):
        method = f"{FAMILIES[family]} variational inference"
        posterior = _draw(model, source, normal, draws, seed, method)
    posterior.stats["converged"] = converged
    if not converged:
        with np.errstate(all="ignore"):
            widest = source.graph.layout.labels[np.ptp(posterior.vectors[0], axis=0).argmax()]
        message = (
            "Variational inference has not converged. The posterior may be improper (it is widest "
            f"in {widest!r}), or have heavy tails or a hard edge: give informative priors and "
            "support=, or use sample()."
        )
        posterior.warnings.insert(0, message)
    findings.warn(posterior.warnings)
    return posterior


def from_pathfinder(
    model: Modelled | None, source: RowSource, found: PathMixture, draws: int, seed: Seed
) -> Posterior:
    """The posterior of Pathfinder: its draws, resampled by their Pareto-smoothed weights."""
    with eagerly(), np.errstate(all="ignore"):
        ratios = found.log_density - found.own
        weights, k = smooth(ratios)
        totals = np.cumsum(np.exp(weights))
        # Systematic resampling repeats the fewest draws. The shuffle parts those that it does.
        marks = random.permutation(draws, seed=seed).numpy() + float(random.uniform((), seed=seed))
        kept = np.searchsorted(totals, marks / draws * totals[-1]).clip(max=len(totals) - 1)
        stats = {"lp": found.log_density[kept][None], "pareto_k": k, "elbo": float(ratios.mean())}
        posterior = Posterior.of(model, source, found.points[kept][None], "Pathfinder", stats, seed)
        size = 1 / np.sum(np.exp(2 * weights))
    if found.modes:
        posterior.notes = [*posterior.notes, f"It found {len(found.modes.shares)} separate modes."]
    # k is blind to scale, so it can be high for weights that hardly differ at all.
    uneven = k > reliable_k(len(ratios)) and not size > len(ratios) / 1.1
    if uneven or not size > min(draws, 100):
        posterior.warnings.append(
            f"Pathfinder's approximation to this posterior is poor (Pareto k is {k:.2f}, "
            f"and the draws are worth about {size:.0f} independent ones), so its intervals may be "
            "too narrow. Use sample()."
        )
    findings.warn(posterior.warnings)
    return posterior


def _draw(
    model: Modelled | None,
    source: RowSource,
    normal: NormalGuide,
    draws: int,
    seed: Seed,
    method: str,
) -> Posterior:
    """Draws from `normal`, judged by how their importance weights behave."""
    size, factor = len(normal.mean), normal.factor
    noise = random.normal((draws, size), seed=seed).numpy()
    vectors = normal.mean + normal.spread(noise)
    log_volume = np.log(np.abs(factor)).sum() if factor.ndim == 1 else np.linalg.slogdet(factor)[1]
    own = -np.sum(noise**2, axis=1) / 2 - log_volume - size * math.log(2 * math.pi) / 2
    density = log_densities(source.graph, source.log_likelihoods)(vectors)
    ratios = np.where(np.isnan(density), -np.inf, density - own)
    weights, k = smooth(ratios)
    stats = {"lp": density[None], "log_weight": weights[None]}
    posterior = Posterior.of(model, source, vectors[None], method, stats, seed)
    posterior.stats |= {"pareto_k": k, "elbo": float(ratios.mean())}
    if impossible := int(np.sum(~np.isfinite(density))):
        posterior.warnings.append(
            f"{impossible:,} of {draws:,} draws fall where the model has no finite density. Give "
            "support= to restricted parameters, or use sample()."
        )
    # k is blind to scale, so it can be high for weights that hardly differ at all.
    even = np.sum(np.exp(2 * weights)) * draws < 1.1
    if k > reliable_k(draws) and even:
        posterior.notes.append("Pareto k is high, but the importance weights are nearly equal.")
    elif k > reliable_k(draws):
        advice = "family='full_rank' or sample()" if factor.ndim == 1 else "sample()"
        posterior.warnings.append(
            f"The normal is a poor approximation to this posterior (Pareto k is {k:.2f}, above "
            f"{reliable_k(draws):.2f}), and its intervals may be too narrow. Use {advice}."
        )
    return posterior


def normal_posterior(
    model: Any,
    mean: np.ndarray,
    factor: np.ndarray,
    *,
    draws: int = 4000,
    seed: Seed = None,
    source: RowSource | None = None,
) -> Posterior:
    """Draws of the flat vector `mean + factor @ z`, with a warning if their Pareto k is high."""
    source, normal = source or model.source(), NormalGuide(mean, factor)
    source.graph.require_rows()
    with eagerly(), np.errstate(all="ignore"):
        draws = as_count("draws", draws)
        posterior = _draw(model, source, normal, draws, seed, "normal approximation")
    findings.warn(posterior.warnings)
    return posterior

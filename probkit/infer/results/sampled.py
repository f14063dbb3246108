"""From chains to a Posterior and its warnings."""

from __future__ import annotations

import numpy as np

from probkit.infer.fitting.sources import RowSource
from probkit.infer.messages import counted
from probkit.infer.results.base import Modelled
from probkit.infer.results.posterior import Posterior
from probkit.infer.sampling import findings
from probkit.infer.sampling.mcmc import Chains


def from_chains(
    model: Modelled | None, source: RowSource, chains: Chains, max_depth: int
) -> Posterior:
    """The posterior of NUTS."""
    vectors, stats, coordinates = chains.vectors, chains.stats, source.graph.layout.labels
    count, length, _ = vectors.shape
    marginalised = len(chains.drawn) < len(coordinates)
    method = "NUTS on Laplace's marginal" if marginalised else "NUTS"
    posterior = Posterior.of(model, source, vectors, method, stats, chains.key)
    if chains.interrupted:
        sizes = f"{counted(count, 'chain')} of {counted(length, 'draw')}"
        posterior.warnings.append(f"Sampling was interrupted, and has {sizes} so far.")
    if marginalised and _misses_modes(source, chains):
        posterior.warnings.append(
            "The latents have several modes, and Laplace's approximation sees only one, so the "
            "posterior may be far off. Sample with marginalize=False."
        )
    drawn = [coordinates[i] for i in chains.drawn]
    modes = [*findings.of_modes(drawn, vectors[..., chains.drawn], chains.modes)]
    posterior.notes = [*posterior.notes, *findings.of_restarts(chains.restarts)]
    posterior.warnings += [
        *modes,
        *findings.of_runaways(coordinates, vectors, posterior.draws),
        *findings.of_trajectories(coordinates, vectors, stats, max_depth, chains.reparameterised),
        *findings.of_mixing(posterior.labels, posterior.diagnostics, count, length, bool(modes)),
    ]
    findings.warn(posterior.warnings)
    return posterior


@np.errstate(all="ignore")
def _misses_modes(source: RowSource, chains: Chains) -> bool:
    """Whether the latents have a second mode at the likeliest draw, as `fit` would find it."""
    likeliest = np.unravel_index(chains.stats["lp"].argmax(), chains.vectors.shape[:2])
    source.objective.restart()
    return source.objective.has_other_modes(chains.vectors[likeliest][chains.drawn])

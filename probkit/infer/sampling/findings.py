"""Reasons to doubt a chain's draws, each with the quantities in trouble and what to try."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from probkit.core.context import user_frame
from probkit.infer.messages import counted, listed
from probkit.infer.sampling.chain import SMOOTH_ERROR, Restart
from probkit.infer.sampling.diagnostics import FEWEST_DRAWS, Diagnostics, energy_fraction
from probkit.infer.sampling.modes import Modes

_LARGEST_R_HAT = 1.01
_LEAST_ENERGY_FRACTION = 0.3
_LEAST_LEAN = 0.13  # In mean rank: as when seven divergences in ten lie to one side of the median.


class SamplingWarning(UserWarning):
    """Posterior draws should not be trusted as they stand."""


def warn(findings: Sequence[str]) -> None:
    """Issue one SamplingWarning with all the findings, if any, pointing at the user's line."""
    if findings:
        warnings.warn("\n".join(findings), SamplingWarning, stacklevel=user_frame()[1])


def _worst(labels: Sequence[str], badness: np.ndarray, bad: np.ndarray) -> str:
    order = np.flatnonzero(bad)[np.argsort(-badness[bad], kind="stable")]
    return listed([labels[i] for i in order], 5)


def of_modes(labels: Sequence[str], vectors: np.ndarray, modes: Modes | None) -> Iterator[str]:
    """Separate modes with real mass, unless every chain goes to and fro between them all."""
    if modes is None:
        return
    width = np.maximum(modes.draws.std(axis=1).mean(axis=0), np.finfo(float).tiny)
    with np.errstate(all="ignore"):
        nearest = np.argmin([(((vectors - x) / width) ** 2).sum(axis=2) for x in modes.places], 0)
        culprit = labels[(np.ptp(modes.places, axis=0) / width).argmax()]
    visited = np.array([(nearest == i).any(axis=1) for i in range(len(modes.shares))])
    if not visited.all():
        shares = ", ".join(f"{share:.0%}" for share in np.sort(modes.shares)[::-1][:8])
        missed = int(np.sum(~visited.any(axis=1)))
        yield (
            f"The posterior has several modes: {len(visited)} were found, with roughly {shares} of "
            f"the mass, and they differ most in {culprit!r}. The chains do not cross between them"
            f"{f' and miss {missed}' if missed else ''}, so the draws do not weigh them rightly. "
            "Order exchangeable parameters (support=dist.ordered), give informative priors, or "
            "study each mode with init=."
        )


def of_restarts(restarts: Sequence[Restart]) -> Iterator[str]:
    """Remarks on the chains that warm-up restarted. They are no reason for doubt."""
    reasons = {
        Restart.NEGLIGIBLE: "in a region with under a thousandth of the mass",
        Restart.FAILED: "with steps far shorter than those of other chains in the same region",
    }
    for reason, found in reasons.items():
        if count := restarts.count(reason):
            yield f"Warm-up restarted {counted(count, 'chain')} that it found {found}."


def of_mixing(
    labels: Sequence[str], found: Diagnostics, chains: int, draws: int, multimodal: bool = False
) -> Iterator[str]:
    """Chains that disagree, or hold too little information. `multimodal` is a known cause."""
    if draws < FEWEST_DRAWS:
        yield f"Convergence cannot be judged from {counted(draws, 'draw')} a chain; take more."
    apart = found.r_hat > _LARGEST_R_HAT
    if apart.any():
        worst = found.r_hat[apart].max()
        advice = "Take more warmup and draws."
        if multimodal:
            advice = "That is because they lie in several modes."
        elif worst > 1.1:
            advice = (
                "The posterior may have several modes, or be improper or not identified: look at "
                "plot(), give informative priors, or order exchangeable parameters."
            )
        yield (
            f"The chains have not converged: R-hat is above {_LARGEST_R_HAT} for "
            f"{_worst(labels, found.r_hat, apart)} (at worst {worst:.3f}). {advice}"
        )
    size, least = np.fmin(found.ess_bulk, found.ess_tail), 100 * min(chains, 4)
    if (few := size < least).any() and not multimodal:
        yield (
            f"The effective sample size (ESS) is below {least} for {_worst(labels, -size, few)} "
            f"(at worst {size[few].min():.0f}), so estimates and intervals are noisy. Take more "
            "draws, or reparameterise."
        )


def of_trajectories(
    labels: Sequence[str],
    vectors: np.ndarray,
    stats: Mapping[str, np.ndarray],
    max_depth: int,
    reparameterised: Sequence[str],
) -> Iterator[str]:
    """Signs, in NUTS's own statistics, of regions that it could not explore.

    `labels` name the coordinates of `vectors`, which are shaped (chains, draws, size).
    """
    diverging, total = stats["diverging"], stats["diverging"].size
    if diverging.any():
        advice = "Write a hierarchical effect as scale * z with z standard normal (non-centred),"
        if reparameterised:
            advice = f"Warm-up has reparameterised {listed(reparameterised, 5)} already, so"
        yield (
            f"{diverging.sum():,} of {counted(total, 'transition')} were divergent"
            f"{_where(labels, vectors, stats)}, so the draws may be biased. {advice} give "
            "support= to restricted parameters, tighten the priors, or raise target_accept "
            "towards 0.99."
        )
    if (cut_short := np.sum(stats["tree_depth"] >= max_depth)) > 0.05 * total:
        yield (
            f"{cut_short:,} of {counted(total, 'transition')} reached the maximum tree depth, "
            f"{max_depth}. Check that the priors and data determine every parameter, or raise "
            "max_depth."
        )
    if diverging.shape[1] >= 100:
        fraction = energy_fraction(stats["energy"])
        if np.any(fraction < _LEAST_ENERGY_FRACTION):
            yield (
                f"The chains cross energy levels slowly (E-BFMI {np.nanmin(fraction):.2f}), which "
                "points to a funnel or heavy tails. Use a non-centred form, or tighter priors."
            )


def _where(labels: Sequence[str], vectors: np.ndarray, stats: Mapping[str, np.ndarray]) -> str:
    """The coordinate whose ranks at the divergences lie furthest to one side, if beyond chance.

    Transitions that came near to diverging are more, and tell chance from a cause.
    """
    rows = vectors.reshape(-1, len(labels))
    ranks = (np.argsort(np.argsort(rows, axis=0), axis=0) + 0.5) / len(rows) - 0.5
    troubled = ranks[stats["max_energy_error"].ravel() > SMOOTH_ERROR]
    lean = troubled.mean(axis=0)
    culprit = int(np.abs(lean).argmax())
    # A uniform rank has the variance 1/12, and the largest of n normals is about √(2 log 2n).
    chance = np.sqrt(2 * np.log(2 * max(len(lean), 4)) / (12 * len(troubled)))
    own = ranks[stats["diverging"].ravel(), culprit].mean() * np.sign(lean[culprit])
    if abs(lean[culprit]) < chance or own < _LEAST_LEAN:
        return ""
    return f", mostly where {labels[culprit]!r} is {'high' if lean[culprit] > 0 else 'low'}"


def of_runaways(
    labels: Sequence[str], vectors: np.ndarray, series: Mapping[str, np.ndarray]
) -> Iterator[str]:
    """Coordinates that wander off, and reported values that are not finite."""
    with np.errstate(all="ignore"):
        spread = np.ptp(vectors, axis=(0, 1))
    if (wild := ~(spread < 1e14)).any():
        yield (
            f"The posterior seems improper: the draws of {_worst(labels, spread, wild)} run off "
            "without bound. Give them proper priors."
        )
    if broken := [name for name, values in series.items() if not np.isfinite(values).all()]:
        yield f"Some draws of {listed(broken, 5)} are NaN or infinite. Check their definitions."

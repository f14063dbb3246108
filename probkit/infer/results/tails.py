"""Prediction intervals from a law's tails, where every draw would search those for a quantile.

A new observation's cdf is the mean of the law's cdfs over draws of the unknowns. Newton's method
finds where that reaches each level, in a few evaluations for each draw, and with no noise.
"""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.core import ops, tree
from probkit.core.options import interval_tails
from probkit.core.tensor import Tensor
from probkit.distributions.distribution import LARGEST_COUNT
from probkit.infer.graph.evaluation import evaluate, over_draws
from probkit.infer.graph.predictor import Predictor, entry_law
from probkit.infer.results.wald import critical_value, wald

# Of a normal score, and of the interval's width. A step this small leaves about its square, which
# is far below the 0.04 by which 4,000 simulated outcomes would miss a score.
_CLOSE = 0.03
_MOST_STEPS = 6  # More would cost as much as simulating the rows that are left.


def ends_from_tails(
    predictor: Predictor, vectors: np.ndarray, keys: np.ndarray, level: float
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The intervals of the sites whose draws are searches, and masks of any not found."""
    tails = np.array(interval_tails(level))

    def starts(vector: Tensor) -> dict[str, Tensor]:
        found = {}
        for name, site in predictor.run(vector).observations.items():
            if isinstance(law := entry_law(site), dist.Univariate) and law._searches:
                with contextlib.suppress(NotImplementedError):  # It may have no tails.
                    ends = law.quantile(tails.reshape(2, *[1] * len(site.shape)))
                    law.cdf(ends)
                    found[name] = ops.broadcast_to(ops.astype(ends, float), (2, *site.shape))
        return found

    def averaged(name: str, ends: np.ndarray, wanted: np.ndarray) -> list[np.ndarray]:
        at = partial(_at, predictor, name, ends, wanted)
        *chances, low, high, whole = over_draws(at, vectors, keys)
        parts = [*[x.mean(axis=0) for x in chances], low.min(axis=0), high.max(axis=0), whole[0]]
        return [np.broadcast_to(x, ends.shape).ravel() for x in parts] if wanted.all() else parts

    found = evaluate(starts, vectors.mean(axis=0))
    lost: dict[str, Any] = {}
    for name, start in found.items():
        found[name], settled = _solve(partial(averaged, name), start, level)
        if not settled.all():
            lost[name] = ~settled.all(axis=0)
    return found, lost


def _at(
    predictor: Predictor, name: str, x: np.ndarray, wanted: np.ndarray, vector: Tensor, key: Tensor
) -> list[Tensor]:
    """A site's cdf, density and mass at `x`, its support's ends, and whether that is discrete."""
    law = entry_law(predictor.run(vector, key).observations[name])._as_drawn()
    if not wanted.all():
        law, x = tree.map(lambda part: part[wanted.nonzero()], law._expand(x.shape)), x[wanted]
    support, density, value = law.support, law.prob(x), ops.asarray(x, device=law._device)
    mass = (
        ops.where(law._at_mass(value) | support.is_discrete, density, 0) if law._has_masses else 0
    )
    return [*map(ops.asarray, [law.cdf(x), density, mass, *support.ends, support.is_discrete])]


@np.errstate(all="ignore")
def _solve(averaged: Any, start: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
    """Steps are in normal scores, and on the scale of a Wald interval: both straighten a cdf."""
    from scipy.special import ndtri

    reach, ends, settled = critical_value(level), np.array(start), np.zeros(start.shape, bool)
    for _ in range(_MOST_STEPS):
        wanted = ~settled
        cdf, density, mass, low, high, whole = averaged(ends, wanted)
        x, target = ends[wanted], np.where(wanted.nonzero()[0], reach, -reach)
        score = target.clip(ndtri(np.maximum(cdf - mass, 0)), ndtri(cdf))  # A jump may span it.
        slope = density * np.sqrt(2 * np.pi) * np.exp(score**2 / 2)
        step = np.where(score == target, 0, (target - score) / slope)
        if whole.any():
            moved = np.clip(x + np.sign(step) * np.ceil(abs(step)), low, high)
        else:
            moved = wald(x, step / reach, (low, high), level)[1]
        # The score alone would pass a long step across a valley between two modes.
        short = abs(moved - x) <= _CLOSE * abs(ends - ends[::-1])[wanted]
        settled[wanted] = (score == target) | short & (abs(target - score) < _CLOSE)
        ends[wanted] = moved
        if (settled | ~np.isfinite(ends)).all():
            break
    return np.minimum(ends, LARGEST_COUNT).astype(np.int64) if whole.any() else ends, settled

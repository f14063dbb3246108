"""Weighing the modes that Pathfinder has found: to report them, or to draw from them all."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from probkit.core import random
from probkit.infer.sampling.importance import log_sum_exp
from probkit.infer.sampling.metric import learn
from probkit.infer.sampling.pathfinder import FOR_DRAWS, PATHS, PathSurvey, basins_of, rows_of
from probkit.infer.sampling.paths import Normals, Surface, climb

_LEAST_SHARE = 0.01  # Of the largest mode's mass, for another to be reported.
_MOST_WEIGHED = 12  # Modes. Each costs a few thousand gradients.
_REFINEMENTS, _REFINING_DRAWS = 4, 400  # Together, a tenth of the draws that are then resampled.
_SPIKE = 10.0  # In log density. One draw in 100,000 lies so far below a normal's mode on a line.
_KEPT = 16  # Draws, to tell how wide a mode is.


class Modes(NamedTuple):
    """Separate modes, a row for each: its place, some draws around it, and its share."""

    places: np.ndarray
    draws: np.ndarray
    shares: np.ndarray

    def mapped(self, change: Callable[[np.ndarray], np.ndarray]) -> Modes:
        """The modes in other coordinates. `change` takes points as rows."""
        return Modes(change(self.places), np.stack([*map(change, self.draws)]), self.shares)


@np.errstate(all="ignore")
def separate_modes(surface: Surface, places: np.ndarray, stream: random.Generator) -> Modes | None:
    """The modes with real mass that lie uphill from some places, if there are several.

    Paths that stalled at different places on one curved ridge meet, when they go on.
    """
    if len(places) < 2:
        return None
    start = surface(places[:_MOST_WEIGHED])
    stops, at_mode = climb(surface, start, *FOR_DRAWS)
    ends = stops[-1].here
    # One that climbs four times a normal's depth has found the spike of a funnel.
    at_mode &= ends.log_density < start.log_density + _SPIKE + 2 * places.shape[1]
    tops = [basin[0] for basin in basins_of(surface, ends) if at_mode[basin[0]]]
    if len(tops) < 2:
        return None
    normals = stops[-1].normals()
    each, masses = zip(*[_refined(surface, rows_of(normals, [i]), stream) for i in tops])
    kept = np.flatnonzero(np.array(masses) > max(masses) + math.log(_LEAST_SHARE))
    if len(kept) < 2:
        return None
    draws, mass = np.stack([_draws(each[i], _KEPT, stream) for i in kept]), np.take(masses, kept)
    return Modes(np.stack([each[i].mean[0] for i in kept]), draws, np.exp(mass - log_sum_exp(mass)))


class PathMixture(NamedTuple):
    """Draws from the paths' normals, their log density and the mixture's `own`; and any modes."""

    points: np.ndarray
    log_density: np.ndarray
    own: np.ndarray
    modes: Modes | None


def mixture_draws(
    surface: Surface, paths: PathSurvey, count: int, stream: random.Generator
) -> PathMixture:
    """At least `count` draws, as many from each mode that matters.

    Weights against the whole mixture do not favour a mode for the number of paths that found it.
    """
    each, shares = [], []
    for basin in paths.basins:
        normals = [rows_of(paths.found.normals, [i]) for i in basin[:PATHS]]
        each += [_refined(surface, normals[0], stream)[0], *normals]
        shares += [1.0, *[1 / len(normals)] * len(normals)]
    counts = np.ceil(count * np.divide(shares, sum(shares))).astype(int)
    points = np.concatenate([_draws(x, int(n), stream) for x, n in zip(each, counts)])
    parts = [x.log_density(points)[0] + math.log(n / len(points)) for x, n in zip(each, counts)]
    own, modes = np.logaddexp.reduce(parts), separate_modes(surface, paths.places, stream)
    return PathMixture(points, surface(points).log_density, own, modes)


def _refined(surface: Surface, normal: Normals, stream: random.Generator) -> tuple[Normals, float]:
    """The normal after some fits to the gradients at its draws, and the log of the mass there.

    L-BFGS learns only the directions that its path took, and a short path takes few.
    """
    best, elbo = None, -np.inf
    for _ in range(_REFINEMENTS):
        x, heights, gradients = surface(_draws(normal, _REFINING_DRAWS, stream))
        ratios = heights - normal.log_density(x)[0]
        if best and not ratios.mean() > elbo:
            break
        best, elbo = (normal, log_sum_exp(ratios) - math.log(len(x))), ratios.mean()
        scale, directions, stretch, _ = learn(x, gradients, normal.metric(0))
        slope = gradients.mean(axis=0) * scale
        newton = scale * (slope + (stretch * (stretch + 2) * (directions @ slope)) @ directions)
        parts = x.mean(axis=0) + newton, scale, directions, stretch + 1
        normal = Normals(*[part[None] for part in parts])
    assert best
    return best


def _draws(normal: Normals, count: int, stream: random.Generator) -> np.ndarray:
    return normal.draws(random.normal((1, count, normal.mean.shape[1]), seed=stream).numpy())[0]

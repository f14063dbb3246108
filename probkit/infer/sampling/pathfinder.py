"""Multi-path Pathfinder (Zhang, Carpenter, Gelman and Vehtari, 2022), and the modes that it finds.

Each path gives the normal, among those along it, with the best ELBO. Together they start the chains
of NUTS, or are resampled as an approximation of their own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from probkit.core import random, tree
from probkit.infer.sampling.leapfrog import Point
from probkit.infer.sampling.metric import Metric
from probkit.infer.sampling.paths import Normals, Paths, Surface, climb

NEGLIGIBLE = math.log(1000)  # A mode with a thousandth of the mass holds four of 4,000 draws.
PATHS = 8
_MORE_PATHS = 32  # If there are several modes. Forty miss a basin of a tenth once in 70 times.
_DRAWS = 8  # For each ELBO, in opposite pairs. The paper takes five.
_VALLEY = 3.0  # A fall in log density that parts two modes: to a twentieth of the lower one.
_BETWEEN = np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9])[:, None]  # Where a valley is looked for.


class Effort(NamedTuple):
    """The most evaluations on a path, and the gain in log density that no longer counts."""

    turns: int
    tol: float


FOR_STARTS, FOR_DRAWS = Effort(200, 0.2), Effort(1000, 1e-6)


class PathEnds(NamedTuple):
    """A row for each path: its normal, some `draws` from that, and where it ended.

    `ratios` are the logs of the draws' importance weights. `laplace` is the log of the mass at the
    end, by Laplace's method.
    """

    normals: Normals
    draws: Point
    ratios: np.ndarray
    centre: Point
    end: Point
    laplace: np.ndarray

    @property
    def elbo(self) -> np.ndarray:
        """A lower bound on the log of each one's mass."""
        return self.ratios.mean(axis=1)

    @property
    def log_mass(self) -> np.ndarray:
        """An estimate of it by importance sampling, which is seldom too high."""
        return np.logaddexp.reduce(self.ratios, axis=1) - math.log(self.ratios.shape[1])


class PathSurvey(NamedTuple):
    """The paths, and their numbers in a list for each mode that may matter, the largest first."""

    found: PathEnds
    basins: list[list[int]]

    def start(self, chain: int) -> tuple[Point, Metric]:
        """Where a chain starts, and its first metric. Chains take the modes in turn."""
        found, (turn, basin) = self.found, divmod(chain, len(self.basins))
        again, place = divmod(turn, len(self.basins[basin]))
        path = self.basins[basin][place]
        draw = np.argsort(-found.ratios[path], kind="stable")[again % _DRAWS]
        point, centre = rows_of(found.draws, (path, draw)), rows_of(found.centre, path)
        # A normal's draws lie about half its dimension below its mode.
        typical = centre.log_density - point.log_density < len(point.position) + 20
        return point if typical else centre, found.normals.metric(path)

    @property
    def places(self) -> np.ndarray:
        """A draw from each of what seem to be modes. A climb from there measures its widths."""
        return np.stack([self.start(i)[0].position for i in range(len(self.basins))])


def survey(
    surface: Surface, starts: Callable[[int], Point], stream: random.Generator, effort: Effort
) -> PathSurvey:
    """A round of paths from random `starts`, and a larger one if they end in different modes."""
    found = _round(surface, starts(PATHS), stream, effort)
    basins = basins_of(surface, found.end)
    finer = effort._replace(tol=effort.tol / 100)  # A path that stalls undervalues its mode.
    if len(basins) > 1 and _stay_apart(surface, rows_of(found.end, [b[0] for b in basins]), finer):
        more = _round(surface, starts(_MORE_PATHS), stream, finer)
        found = tree.map(lambda *parts: np.concatenate(parts), found, more)
        basins = basins_of(surface, found.end)

    # A mode is given up only if the most that it may hold is nothing beside the least of another.
    mass, hope = found.log_mass, np.fmax(found.laplace, found.log_mass)
    least = found.elbo.max() - margin(found.end.position.shape[1])
    basins = [sorted(basin, key=lambda i: -mass[i]) for basin in basins]
    basins = [[i for i in b if mass[i] >= mass[b[0]] - NEGLIGIBLE] for b in basins]
    basins = [basin for basin in basins if hope[basin].max() >= least]
    return PathSurvey(found, sorted(basins, key=lambda basin: -mass[basin[0]]))


def _stay_apart(surface: Surface, ends: Point, effort: Effort) -> bool:
    """Whether paths go on to different modes.

    Those that stalled on one curved ridge meet, and those in a funnel never stop climbing.
    """
    stops, at_mode = climb(surface, ends, *effort)
    return sum(bool(at_mode[basin].any()) for basin in basins_of(surface, stops[-1].here)) > 1


def margin(size: int) -> float:
    """The gap between estimates of two log masses that shows the lesser to be negligible."""
    return NEGLIGIBLE + math.sqrt(size)


def _round(surface: Surface, start: Point, stream: random.Generator, effort: Effort) -> PathEnds:
    stops, at_mode = climb(surface, start, *effort)
    count, size = start.position.shape
    noise = random.normal((count, _DRAWS // 2, size), seed=stream).numpy()
    noise = np.concatenate([noise, -noise], axis=1)

    def judged(paths: Paths) -> tuple[Normals, Point, np.ndarray, Point]:
        normals = paths.normals()
        flat = surface(normals.draws(noise).reshape(-1, size))
        draws = Point(*[x.reshape(count, _DRAWS, *x.shape[1:]) for x in flat])
        own = -np.vecdot(noise, noise) / 2 - normals.log_volume[:, None]
        return normals, draws, draws.log_density - own, paths.here

    best, end = judged(stops[-1]), stops[-1].here
    laplace = end.log_density + best[0].log_volume
    # Where the end is a spike, as in a funnel, an earlier normal is better.
    for paths in [] if at_mode.all() and best[2].std(axis=1).min() < 1 else stops[:-1]:
        other = judged(paths)
        better = other[2].mean(axis=1) > best[2].mean(axis=1)
        best = tree.map(lambda new, old, at=better: np.where(at, new.T, old.T).T, other, best)
    return PathEnds(*best, end, laplace)


def basins_of(surface: Surface, ends: Point) -> list[list[int]]:
    """The paths in groups, each of those whose ends no valley parts from its highest one's."""
    basins = []
    left = np.argsort(-ends.log_density, kind="stable")
    while len(left):
        low, top = ends.position[left, None], ends.position[left[0]]
        heights = surface((low + _BETWEEN * (top - low)).reshape(-1, len(top))).log_density
        heights = np.column_stack([ends.log_density[left], heights.reshape(len(left), -1)])
        apart = np.any(heights < np.maximum.accumulate(heights, axis=1) - _VALLEY, axis=1)
        apart[0] = False
        basins.append(left[~apart].tolist())
        left = left[apart]
    return basins


def rows_of(arrays: Any, index: Any) -> Any:
    """Each of a named tuple's arrays at `index`."""
    return type(arrays)(*[np.array(x[index]) for x in arrays])

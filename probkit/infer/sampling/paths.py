"""L-BFGS climbs, and the normal that each one's curvature gives along the way.

This is single-path Pathfinder (Zhang, Carpenter, Gelman and Vehtari, 2022). A climb is written in
operations, to be compiled beside NUTS. The rest is NumPy, on arrays with a first axis of paths.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from probkit.core import ops
from probkit.core.control import cond, scan, while_loop
from probkit.core.tensor import Tensor
from probkit.infer.sampling.leapfrog import Point
from probkit.infer.sampling.metric import Metric

MEMORY = 8  # Pairs. Nocedal and Wright (2006) advise 3 to 20.
_DECREASE = 1e-4  # The share of its promised gain that a step must make; theirs too.
_STEEP = 0.45  # Up an exponential wall a step leaves half the slope. The next is then doubled.
_FIRST_REACH = 2.0  # No coordinate moves by more than this, or than four times the last step.
_IDLE_STEPS = 2  # That gain next to nothing, before a path counts as at a mode.
_FIRST_STOP = 8  # Paths are looked at after this many turns, and again whenever that has doubled.


class Paths(NamedTuple):
    """Where the climbs are, and their estimates of the covariance.

    An estimate is `diagonal`, updated by each pair of a step and the fall in the gradient over it.
    The pairs are scaled to have a product of one. The newest is last, and unused ones are zero.
    """

    position: Any
    log_density: Any
    gradient: Any
    diagonal: Any
    steps: Any
    changes: Any
    length: Any  # Of the next step, as a share of Newton's.
    reach: Any
    idle: Any

    @classmethod
    def at(cls, start: Point) -> Paths:
        """New climbs from some points."""
        count, size = start.position.shape
        # A unit away from the mode of a normal, the gradient is its precision.
        diagonal = 1 / np.maximum(np.abs(start.gradient), 0.01)
        steps, changes = np.zeros((2, count, MEMORY, size))
        length, reach = np.ones(count), np.full(count, _FIRST_REACH)
        return cls(*start, diagonal, steps, changes, length, reach, np.zeros(count, int))

    @property
    def here(self) -> Point:
        return Point(self.position, self.log_density, self.gradient)

    def resized(self, change: Callable[[np.ndarray], np.ndarray]) -> Paths:
        """The paths with a `change` to each array whose last axis runs over the coordinates."""
        names = "position", "gradient", "diagonal", "steps", "changes"
        return self._replace(**{name: change(getattr(self, name)) for name in names})

    def normals(self) -> Normals:
        """The normal at each path's point, by Byrd, Nocedal and Schnabel's (1994) compact form."""
        scale = np.sqrt(self.diagonal)
        steps, changes = self.steps / scale[:, None], self.changes * scale[:, None]
        basis = np.linalg.qr(np.concatenate([steps, changes], axis=1).mT).Q
        solved = np.linalg.solve(np.triu(steps @ changes.mT, 1) + np.eye(MEMORY), steps @ basis)
        rest = np.eye(basis.shape[2]) - (changes @ basis).mT @ solved
        root = np.concatenate([rest, solved], axis=1)
        _, widths, axes = np.linalg.svd(np.where(np.isfinite(root), root, 0), full_matrices=False)
        return Normals(self.position, scale, axes @ basis.mT, np.clip(widths, 1e-8, 1e8))


class Normals(NamedTuple):
    """Normals with `widths` along some orthonormal `directions`, and then rescaled by `scale`."""

    mean: np.ndarray
    scale: np.ndarray
    directions: np.ndarray
    widths: np.ndarray

    def draws(self, noise: np.ndarray) -> np.ndarray:
        """Points shaped (normals, draws, size), from standard normal noise of that shape."""
        along = noise @ self.directions.mT * (self.widths[:, None] - 1)
        return self.mean[:, None] + self.scale[:, None] * (noise + along @ self.directions)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """That of each normal at `points`, which are shaped (draws, size) or as its `draws` are."""
        x = (points - self.mean[:, None]) / self.scale[:, None]
        x += (x @ self.directions.mT * (1 / self.widths[:, None] - 1)) @ self.directions
        return -np.einsum("pdi,pdi->pd", x, x) / 2 - self.log_volume[:, None]

    @property
    def log_volume(self) -> np.ndarray:
        """Minus the log density at the mean."""
        constant = self.mean.shape[1] * math.log(2 * math.pi) / 2
        return np.log(self.scale).sum(axis=1) + np.log(self.widths).sum(axis=1) + constant

    def metric(self, i: int) -> Metric:
        """The metric that makes one of them a standard normal."""
        rank = np.array(self.widths.shape[1])
        return Metric(self.scale[i], self.directions[i], self.widths[i] - 1, rank)


class Surface(Protocol):
    """A log density, for rows of NumPy arrays."""

    def __call__(self, positions: np.ndarray) -> Point:
        """The point at each row. Where it or its gradient is not finite, it is minus infinity."""

    def ascend(self, paths: Paths, turns: int, tol: float) -> Paths:
        """`ascend` for each path."""


def climb(surface: Surface, start: Point, turns: int, tol: float) -> tuple[list[Paths], np.ndarray]:
    """The paths at a few stops, the last of which is their end; and which have reached a mode.

    One has when its steps gain less than `tol`.
    """
    stops, done = [Paths.at(start)], 0
    while done < turns and stops[-1].idle.min() < _IDLE_STEPS:
        more = min(max(done, _FIRST_STOP), turns - done)
        stops.append(surface.ascend(stops[-1], more, tol))
        done += more
    return stops[1:], stops[-1].idle >= _IDLE_STEPS


def ascend(visit: Callable[[Tensor], Point], path: Paths, turns: Tensor, tol: Tensor) -> Paths:
    """One path after some more turns. Each tries a step, which is shorter if the last failed."""

    def turn(carry: tuple[Tensor, Paths]) -> tuple[Tensor, Paths]:
        left, path = carry
        direction = uphill(path)
        longest = ops.max(ops.abs(direction))
        length = ops.minimum(path.length, path.reach / longest)
        step = length * direction
        trial = visit(path.position + step)
        promised, gain = ops.sum(path.gradient * step), trial.log_density - path.log_density

        def onward() -> Paths:
            steep = ops.sum(trial.gradient * step) > _STEEP * promised
            return _learned(path, step, path.gradient - trial.gradient)._replace(
                **trial._asdict(),
                length=ops.maximum(2 * length * steep, 1),
                reach=ops.maximum(4 * length * longest, _FIRST_REACH),
            )

        def back() -> Paths:
            peak = 0.5 * promised / (promised - gain)  # Of the parabola through what is known.
            return path._replace(length=length * ops.clip(peak, 0.1, 0.5))

        moved = cond((gain >= _DECREASE * promised) & (promised > 0), onward, back)
        idle = ops.where(promised > tol * ops.minimum(length, 1), 0, path.idle + 1)
        return left - 1, moved._replace(idle=idle)

    return while_loop(lambda c: (c[0] > 0) & (c[1].idle < _IDLE_STEPS), turn, (turns, path))[1]


def uphill(path: Paths) -> Tensor:
    """One path's covariance times its gradient, by L-BFGS's two loops."""

    def back(v: Tensor, pair: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        share = ops.sum(pair[0] * v)
        return v - share * pair[1], share

    def forth(v: Tensor, row: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, None]:
        step, change, share = row
        return v + (share - ops.sum(change * v)) * step, None

    v, shares = scan(back, path.gradient, (path.steps, path.changes), reverse=True)
    return scan(forth, path.diagonal * v, (path.steps, path.changes, shares))[0]


def _learned(path: Paths, step: Tensor, change: Tensor) -> Paths:
    """The path with one more pair. One that bends upward teaches nothing, and is left zero."""
    unit, old = 1 / ops.sqrt(ops.sum(step * change)), path.diagonal
    step, change = step * unit, change * unit
    # Gilbert and Lemaréchal's (1989) update of the diagonal, as Pathfinder has it.
    pull, size = step / old, ops.sum(change * change * old)
    new = 1 / (size * (1 / old - pull * pull / ops.sum(pull * step)) + change * change)
    usable = ops.all((new > 0) & (new < np.inf))
    pushed = lambda rows, row: ops.concat([rows[1:], ops.where(usable, row, 0)[None]])
    return path._replace(
        diagonal=ops.where(usable, new, old),
        steps=pushed(path.steps, step),
        changes=pushed(path.changes, change),
    )

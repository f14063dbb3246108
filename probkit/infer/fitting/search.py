"""Finding the nearest minimum of an objective, whatever the units of its coordinates.

The search runs in rounds. Each measures the Hessian, and starts a minimiser in coordinates where
that Hessian is the identity, so that one unit is one standard error.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from probkit.infer.fitting.objective import Objective
from probkit.infer.fitting.secants import across_kinks, is_lopsided, rises_along
from probkit.optim.solvers import kinks, methods, quasi_newton
from probkit.optim.solvers.problem import Ending, Problem
from probkit.optim.solvers.results import SUCCESSES
from probkit.optim.solvers.running import on_numpy

_ROUNDS = 8
_STEPS = 400  # In one round, beyond which the coordinates are better measured again.
_COSTLY_STEPS = 40  # Of Newton's, after L-BFGS. A runaway's gain falls by 1e16 in so many.
_CRAWL = 0.1  # A gain in log likelihood, over a whole round, that no test could notice.
_FLAT = 1e-22  # Curvature this far below that of its coordinates is rounding error.
PROBE = 3e-3  # In standard errors: how far the quadratic model is put to the test.
_SETTLED = 1e-6  # The most that a converged search may leave to be gained.
_RIDGE = (
    "The fit did not converge: the likelihood rises very slowly along a curved ridge, so the data "
    "hardly tell some parameters apart (two variances, say). Simplify the model, or add priors."
)
EXACT = (
    "The fit did not converge: as far as rounding lets it tell, it is an exact fit to some or all "
    "of the rows, so the likelihood rises without limit as a scale heads for zero. Add rows or "
    "priors, fix that scale, or drop a random effect that leaves no residuals."
)
_LOPSIDED = (
    "The likelihood peaks at a kink, and falls steeply on one side but hardly at all on the other, "
    "as for a quantile with few rows beyond it. The estimates are a maximum, but some have no "
    "standard errors. Use more rows, interval(method='profile') or sample()."
)
_BOTTOMLESS = -1e200  # A minimiser stops at such a value, but steps back from an infinite one.
_STALLS = Ending.STALLED, Ending.NO_CURVATURE


class NoStart(ValueError):
    """A search cannot leave its first point."""


@dataclass
class _Diagonalised:
    """A Hessian as `basis`, in which it is diagonal with entries `signs`: 1, -1, or 0 if flat.

    `scale` is the square root of its diagonal in the original coordinates.
    """

    basis: np.ndarray
    signs: np.ndarray
    scale: np.ndarray


class Restriction(NamedTuple):
    """What REML adds: the `names` of the coefficients, and the restricted `log_likelihood`.

    The coefficients' part of the basis comes first. For a normal model, `slopes[j]` is how their
    covariance in it changes along the `j`th of the other columns.
    """

    names: tuple[str, ...]
    log_likelihood: float
    slopes: np.ndarray | None


@dataclass
class Optimum:
    """Where a search ended.

    Along the columns of `basis` the objective is a proper parabola of unit curvature; along those
    of `doubtful` it is not. `settled` says that the gradient has vanished. At a singular optimum
    the first `inward` of `doubtful` only lead away from the boundary, to points such as `inside`.
    """

    x: np.ndarray
    value: float
    basis: np.ndarray
    doubtful: np.ndarray
    scale: np.ndarray
    settled: bool
    reason: str = ""  # Why not, if that is known.
    inside: np.ndarray | None = None
    inward: int = 0
    restriction: Restriction | None = None

    @classmethod
    def given_up(cls, x: np.ndarray, value: float, reason: str) -> Optimum:
        """A point that is no minimum, and at which every direction is in doubt."""
        every = np.eye(len(x))
        return cls(x, value, every[:, :0], every, np.ones(len(x)), False, reason)

    @property
    def proper(self) -> bool:
        """Whether this is a strict local minimum."""
        return self.settled and self.doubtful.shape[1] == self.inward


class _Hessians:
    """Hessians in any basis, recomputed only after a move or where precision would be lost."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.last: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
        self._inverse: np.ndarray | None = None  # Of the last basis, once it is needed.

    def __call__(self, x: np.ndarray, basis: np.ndarray) -> np.ndarray:
        if (matrix := self._known(x, basis)) is None:
            matrix = self.objective.hessian(x, basis)
            self.last, self._inverse = (x, basis.copy(), matrix), None
        return matrix

    def _known(self, x: np.ndarray, basis: np.ndarray) -> np.ndarray | None:
        if self.last is None:
            return None
        there, old, matrix = self.last
        if np.array_equal(x, there) and np.array_equal(basis, old):
            return matrix
        if not (self.objective.costly and old.shape[0] == old.shape[1]):
            return None
        if self._inverse is None:
            self._inverse = np.linalg.pinv(old)
        step, change = self._inverse @ (x - there), self._inverse @ basis
        known = change.T @ matrix @ change
        cancelled = np.einsum("ij,ij->j", abs(change), abs(matrix) @ abs(change))
        near = abs(step) @ abs(matrix) @ abs(step) < 1e-10 and abs(step).max() < 1e-4
        return known if near and (cancelled <= 1e4 * abs(known.diagonal())).all() else None


def scout(objective: Objective, x: np.ndarray) -> tuple[np.ndarray, bool]:
    """A short, rough search from `x`: where it ends, and whether that is a minimum."""
    identity = np.eye(objective.size)
    basis = _first_basis(objective, x) if objective.costly else identity
    x, ending = minimise_along(objective, x, basis, quasi=objective.costly, tol=1e-7, steps=50)
    return x, ending in SUCCESSES


def _first_basis(objective: Objective, x: np.ndarray) -> np.ndarray:
    identity = np.eye(objective.size)
    return whiten(objective.hessian(x, identity, rough=True), identity, 1e-6)[0]


def approach(objective: Objective, x: np.ndarray, gain: float) -> tuple[np.ndarray, np.ndarray]:
    """Go by gradients alone until about `gain` is left. Also gives a basis that roughly whitens."""
    basis = _first_basis(objective, x)
    problem = on_numpy(partial(_along, objective, x, basis), tol=gain, kinks=False)
    search, size = problem.start(np.zeros(basis.shape[1])), basis.shape[1]
    if search.ended(Ending.BAD_START):
        return x, basis
    search, _ = quasi_newton.descend(problem, search, np.ones(size), _COSTLY_STEPS, whitened=True)
    return x + basis @ search.here.x, basis


def _along(
    objective: Objective, x: np.ndarray, basis: np.ndarray, z: np.ndarray
) -> tuple[float, np.ndarray]:
    value, gradient = objective.value_and_grad(at := x + basis @ z)
    return _BOTTOMLESS if objective.is_exact(at) else value, gradient @ basis


def descend(objective: Objective, x: np.ndarray, *, smooth: bool = False) -> Optimum:
    """The local minimum downhill from `x`, and what its derivatives show.

    A `smooth` search does not look for kinks, which at a spike takes thousands of steps.
    """
    hessian = _Hessians(objective)
    identity = np.eye(objective.size)
    basis, stalled, crawling = identity, False, False
    with np.errstate(all="ignore"):
        if objective.costly:
            basis = _first_basis(objective, x)
        value = objective.value_and_grad(x)[0]
        for turn in range(_ROUNDS):
            x, ending = minimise_along(
                objective, x, basis, hessian, objective.costly or stalled, steps=_STEPS * smooth
            )
            if ending is Ending.KINK and basis.shape != identity.shape:  # Flat, but for kinks.
                x, ending = minimise_along(objective, x, identity, hessian)
            if objective.is_exact(x):
                return Optimum.given_up(x, objective.value(x), EXACT)
            before, (value, gradient) = value, objective.value_and_grad(x)
            curvature = _measure(hessian, x, basis if basis.shape == identity.shape else identity)
            basis = curvature.basis[:, curvature.signs != 0]
            gain = 0.5 * np.sum((gradient @ basis) ** 2)
            convex = (curvature.signs >= 0).all()
            stuck, stalled = stalled and gain > 1, ending in _STALLS
            if ending is Ending.KINK or (
                convex and gain < max(10 * objective.resolution, 1e-9 * (ending not in SUCCESSES))
            ):
                break
            if (
                crawling := objective.costly
                and ending is Ending.MAXITER
                and before - value < _CRAWL
            ):
                break
            if (stuck and stalled) or not value > -1e100 or (turn and not before - value > 1e-9):
                break
            if not basis.size or (stalled and gain > _SETTLED):
                basis = identity / curvature.scale
        found = _judge(objective, hessian, x, curvature)
        if crawling and not found.settled:
            found.reason = _RIDGE
        if found.proper or objective.size > kinks.MOST_UNKNOWNS:
            return found
        if objective.costly:  # Looking for kinks is dear, so it waits until this has failed.
            kinked = None if smooth or found.settled else objective.kinked()
            return descend(kinked, x) if kinked else found
        # Between two kinks, as for the median of an even number of rows, the Hessian is flat.
        # Just beside one, it fails the test of a short step, but holds over a long one.
        if ending is Ending.KINK or (
            found.settled and (not curvature.signs.all() or rises_along(objective, x, basis))
        ):
            across = Optimum(x, value, *across_kinks(objective, x, found.scale), True)
            if not across.proper and all(
                is_lopsided(objective, x, across.basis, axis) for axis in across.doubtful.T
            ):
                across.reason = _LOPSIDED
            return across if across.proper or across.reason or ending is Ending.KINK else found
        return found


def polish(objective: Objective, found: Optimum) -> Optimum:
    """Where derivatives have failed, as at a wall, go on by comparing values."""
    bottomless = found.reason == EXACT or not found.value > -1e100
    if objective.costly or not 0 < objective.size <= 20 or bottomless:
        return found
    from scipy.optimize import minimize

    loss = lambda x: np.nan_to_num(objective.value(x), nan=np.inf, posinf=np.inf, neginf=np.inf)
    x, value = found.x, found.value
    for _ in range(3):  # A simplex that has gone flat is set up again.
        options = {"xatol": 1e-10 * abs(x).max(), "fatol": 1e-10, "adaptive": len(x) > 2}
        result = minimize(loss, x, method="Nelder-Mead", options=options)
        if not result.fun < value - 1e-9:
            break
        x, value = result.x, result.fun
    if x is found.x:
        return found
    hessian = _Hessians(objective)
    return _judge(objective, hessian, x, _measure(hessian, x, np.eye(len(x))))


def minimise_along(
    objective: Objective,
    x: np.ndarray,
    basis: np.ndarray,
    hessian: _Hessians | None = None,
    quasi: bool = False,
    tol: float = 1e-18,
    steps: int | None = None,
) -> tuple[np.ndarray, Ending]:
    """The minimum over `x + basis @ z`, by Newton's method or by L-BFGS, and why it stopped.

    With a limit on its `steps`, it does not look for kinks.
    """
    if not basis.size:
        return x, Ending.MINIMUM
    measure = hessian or objective.hessian
    first = partial(_along, objective, x, basis)
    second = lambda z: measure(x + basis @ z, basis)
    # A costly objective has an inner search, whose noise would pass for kinks.
    terms = {
        "tol": max(tol, objective.resolution if quasi else 0),
        "kinks": not (objective.costly or steps),
    }
    problem = on_numpy(
        first, maxiter=steps or (_STEPS if objective.costly else Problem.maxiter), **terms
    )
    with np.errstate(all="ignore"):
        search = problem.start(np.zeros(basis.shape[1]))
        if search.ended(Ending.BAD_START):
            raise NoStart("the log density or its gradient is not finite where the search starts")
        if quasi:
            options: Any = {"whitened": True, "steps": _COSTLY_STEPS} if objective.costly else {}
            search = methods.lbfgs(problem, search, hessian=second, **options)
        else:
            search = methods.newton(problem, search, second, _STEPS)
    return x + basis @ search.here.x, Ending(search.ending)


def _finite(matrix: np.ndarray) -> np.ndarray:
    """Entries that have overflowed, as on the way to no maximum, show no curvature."""
    return np.where(np.isfinite(matrix), matrix, 0.0)


def whiten(matrix: np.ndarray, basis: np.ndarray, floor: float) -> tuple[np.ndarray, np.ndarray]:
    """A basis in which `matrix` has unit size, and the eigenvalues after scaling its diagonal."""
    matrix = _finite(matrix)
    scale = np.sqrt(abs(matrix.diagonal()))
    scale = np.where(scale > 1e-150, scale, 1.0)
    values, vectors = np.linalg.eigh(matrix / scale / scale[:, None])
    return (basis / scale) @ vectors / np.sqrt(np.maximum(abs(values), floor)), values


def _measure(hessian: _Hessians, x: np.ndarray, basis: np.ndarray) -> _Diagonalised:
    """Diagonalise the Hessian, measuring again along any directions that were poorly resolved."""
    matrix = _finite(hessian(x, basis))
    inverse = np.linalg.pinv(basis) if basis.shape[0] > basis.shape[1] else np.linalg.inv(basis)
    scale = np.sqrt(abs(np.einsum("ij,ij->j", inverse, matrix @ inverse)))
    scale = np.where((scale > 1e-150) & (scale < np.inf), scale, 1.0)
    flat = np.zeros((len(x), 0))
    for _ in range(3):
        empty = ~(abs(matrix).max(axis=0, initial=0) > 1e-300)
        flat = np.hstack([flat, basis[:, empty]])
        basis, values = whiten(matrix[np.ix_(~empty, ~empty)], basis[:, ~empty], 1e-14)
        if (abs(values) > 1e-5).all():
            break
        matrix = _finite(hessian(x, basis))
        null = abs(matrix.diagonal()) < _FLAT * np.sum((scale[:, None] * basis) ** 2, axis=0)
        matrix[null], matrix[:, null] = 0.0, 0.0
    # Turn to the axes of the scaled Hessian, so that no column blends a poor direction with others.
    for alike in filter(np.any, (values > 0, values < 0)):
        turn = np.linalg.svd(_finite(scale[:, None] * basis[:, alike]), full_matrices=False)[2]
        basis[:, alike] = basis[:, alike] @ turn.T
    signs = np.concatenate([np.sign(values), np.zeros(flat.shape[1])])
    return _Diagonalised(np.hstack([basis, flat]), signs, scale)


def bends_as_expected(
    objective: Objective,
    x: np.ndarray,
    directions: Any,
    signs: tuple[int, ...] = (1, -1),
    gradient: np.ndarray | None = None,
) -> np.ndarray:
    """Along which of some columns of unit curvature a short step along them all confirms it."""
    gradient = objective.value_and_grad(x)[1] if gradient is None else gradient
    sound = np.ones(directions.shape[1], bool)
    for step in PROBE * np.array(signs):
        moved, slope = objective.value_and_grad(x + step * directions.sum(axis=1))
        bend = (slope - gradient) @ directions / step
        sound &= np.isfinite(moved) & (bend > 0.5) & (bend < 2)
    return sound


def _judge(
    objective: Objective, hessian: _Hessians, x: np.ndarray, found: _Diagonalised
) -> Optimum:
    """Keep the directions along which the gradient changes as the Hessian says that it will.

    A Hessian alone cannot tell a minimum from a ridge, or from a slope that fades away towards
    infinity: there its standard errors are so large that a tiny part of one leaves the parabola.
    """
    value, gradient = objective.value_and_grad(x)

    def holds(directions: np.ndarray, signs: tuple[int, ...] = (1, -1)) -> bool:
        return all(bends_as_expected(objective, x, directions, (s,), gradient).all() for s in signs)

    identity, scale = np.eye(len(x)), found.scale
    basis, doubtful = found.basis, identity[:, :0]
    # All directions are tried at once: along the Hessian's axes, where a poor combination stands
    # alone, and along the basis nearest to the coordinates, where a poor coordinate does.
    left, _, right = np.linalg.svd(_finite(scale[:, None] * basis))
    aligned = basis @ right.T @ left.T
    if not ((found.signs > 0).all() and holds(basis, (1,)) and holds(aligned, (-1,))):
        # Coordinates go first, since an eigenvector could blend a bad one with good ones.
        alone = np.array([holds(identity[:, [i]] / scale[i]) for i in range(len(x))], bool)
        basis, doubtful = identity[:, alone], identity[:, ~alone]
        if alone.any():
            rest = _measure(hessian, x, basis)
            good = np.array([s > 0 and holds(b[:, None]) for b, s in zip(rest.basis.T, rest.signs)])
            basis, doubtful = rest.basis[:, good], np.hstack([doubtful, rest.basis[:, ~good]])
        doubtful = doubtful / np.linalg.norm(scale[:, None] * doubtful, axis=0)
    gain = 0.5 * np.sum((gradient @ np.hstack([basis, doubtful])) ** 2)
    return Optimum(x, value, basis, doubtful, scale, bool(gain < _SETTLED))

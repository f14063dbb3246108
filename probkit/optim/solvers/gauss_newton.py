"""Nonlinear least squares, and roots, by Gauss-Newton steps in a scaled trust region."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from probkit.core import derivatives, ops, tree
from probkit.core.flat import Packing
from probkit.core.tensor import Tensor, as_tensor
from probkit.optim.solvers import kinks
from probkit.optim.solvers.backends import EAGER, TRACED, Array
from probkit.optim.solvers.directions import GaussNewton
from probkit.optim.solvers.flat import Flattening
from probkit.optim.solvers.methods import gauss_newton
from probkit.optim.solvers.problem import (
    DENSE_LIMIT,
    NO,
    NONE,
    YES,
    Ending,
    Iterate,
    Problem,
    Search,
)
from probkit.optim.solvers.quadratic import Quadratic
from probkit.optim.solvers.results import LeastSquaresResult, MinimizeResult, account
from probkit.optim.solvers.running import SolverCall
from probkit.optim.solvers.termination import CLEAR, MISMATCH, SHORT

_FALL = 1 / 3  # Newton's step leaves less of a zero of order up to 5, and more of a pole or a tail.
_MOST_STEPS = 100  # What has fallen so often has lost three times float64's digits.


class _Residuals:
    """A function that gives a tree, as one from a vector to a float64 vector."""

    def __init__(self, function: Callable[[Any], Any], flat: Flattening) -> None:
        self._function, self._flat = function, flat

    def __call__(self, vector: Tensor) -> Tensor:
        leaves, self._structure = tree.flatten(self._function(self._flat.tensors(vector)))
        parts = [as_tensor(r) for r in leaves]
        self._packing = Packing(r.shape for r in parts)
        if not self._packing.size:
            raise ValueError("residuals returned no numbers")
        if any(r.dtype.kind == "c" for r in parts):
            raise TypeError("the residuals are complex; return their real and imaginary parts")
        return ops.astype(self._packing.join(parts), "float64").to("cpu")

    def as_tree(self, vector: Array) -> Any:
        """A vector of residuals, as the function arranged them."""
        return self._structure.unflatten(self._packing.split(vector))


def _linearised(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """Half the sum of squares, its gradient, the residuals and their Jacobian."""

    def linearise(*args: Tensor) -> Any:
        twice = lambda *args: (residuals := function(*args), residuals)
        jacobian, residuals = derivatives.jacobian(twice, has_aux=True)(*args)
        return _cost(residuals), residuals @ jacobian, residuals, jacobian

    return linearise


def _cost(residuals: Tensor) -> Tensor:
    return 0.5 * (residuals @ residuals)


def _covariance(problem: Problem, point: Iterate) -> Array:
    """The covariance of the unknowns, with those on a bound held where they are."""
    xp, direction, free = problem.xp, GaussNewton(problem), problem.inside(point.x)
    lengths, residuals = direction.lengths(point), point.extra[0]
    scale = xp.where(lengths > 0, lengths, 1.0)
    _, singular, right, floor = direction.decomposed(point, scale, free)
    sound = singular > floor
    loose = (right**2 * ~sound).sum(axis=1) > problem.eps**0.8
    spare = len(residuals) - free.sum() + (~sound & (right != 0).any(axis=0)).sum()
    root = right / xp.where(sound, singular, np.inf) / scale[:, None]
    matrix = xp.pick(spare > 0, residuals @ residuals / spare, np.nan) * (root @ root.T)
    known = free & ~loose
    matrix = xp.where(known & known[:, None], matrix, np.nan)
    return xp.where(loose & np.eye(len(scale), dtype=bool), np.inf, matrix)


def least_squares(
    residuals: Callable[[Any], Any],
    x0: Any,
    *,
    bounds: Any = None,
    maxiter: int = 5000,
    tol: float = 0.0,
    callback: Callable[[Any], Any] | None = None,
    jit: bool = True,
) -> LeastSquaresResult:
    """Minimise the sum of squares of `residuals(x)`, a tensor or a tree, from the tree `x0`.

    The options are those of `minimize`. The result has standard errors, and is differentiable.

    >>> t, y = np.array([0.0, 1, 2, 3]), np.array([5.1, 2.9, 1.9, 1.1])
    >>> result = pk.optim.least_squares(lambda b: b[0] * pk.exp(-b[1] * t) - y, [1.0, 1.0])
    >>> result.x.round(2), result.stderr.round(2)
    (array([5.06, 0.51]), array([0.11, 0.02]))
    """
    flat = Flattening(x0)
    run = SolverCall(_Residuals(residuals, flat), flat, bounds, jit)

    def solve(problem: Problem, search: Search) -> Search:
        if flat.size > DENSE_LIMIT:
            return gauss_newton(problem, search)
        product = run.product(search.here.x, _cost)
        return kinks.minimum(problem, search, partial(gauss_newton, checked=True, product=product))

    terms = {"maxiter": maxiter, "tol": tol, "least": 0.0}
    search = run.search(run.derived(_linearised), solve, callback, **terms)
    point, cost, arranged, xp = search.here, search.here.value, flat.arrays, EAGER
    if run.parameters is not None:
        x, cost = run.minimum(search, _cost)
        value, gradient, *extra = _linearised(run.evaluate)(x, *run.parameters)
        point, arranged, xp = Iterate(x, value, gradient, tuple(extra)), flat.tensors, TRACED
    with np.errstate(all="ignore"):
        cov = _covariance(Problem(xp, _cost, run.bounds, eps=flat.eps), point)
        stderr = arranged(xp.sqrt(xp.diagonal(cov)))
    fields = account(search, flat.name) | dict(zip(("fun", "jac"), point.extra))
    return LeastSquaresResult(arranged(point.x), cost=cost, cov=cov, stderr=stderr, **fields)


def root(
    f: Callable[[Any], Any],
    x0: Any,
    *,
    bounds: Any = None,
    maxiter: int = 5000,
    tol: float = 0.0,
    callback: Callable[[Any], Any] | None = None,
    jit: bool = True,
) -> MinimizeResult:
    """Solve `f(x) = 0`, from the tree `x0`. `f` gives a tensor or a tree, with as many numbers.

    The options are those of `minimize`, but `tol` is how long the vector `f(x)` may remain. The
    result's `fun` is `f(x)`, and `jac` the (n, n) Jacobian. `success` means that a zero was found.

    >>> cube_root = lambda a: pk.optim.root(lambda x: x**3 - a, 1.0).x
    >>> print(f"{cube_root(8.0):.6f} {pk.grad(cube_root)(8.0):.6f}")
    2.000000 0.083333
    """
    flat = Flattening(x0)
    stacked = _Residuals(f, flat)

    def square(vector: Tensor) -> Tensor:
        if len(values := stacked(vector)) != flat.size:
            raise ValueError(
                f"f gives {len(values)} numbers for {flat.size} unknowns, and root needs as many "
                "of each; use least_squares"
            )
        return values

    solve = lambda problem, search: _end_on_zero(problem, gauss_newton(problem, search))
    run = SolverCall(square, flat, bounds, jit)
    terms = {"maxiter": maxiter, "tol": tol * abs(tol) / 2, "least": 0.0}
    search = run.search(run.derived(_linearised), solve, callback, **terms)
    x, (values, jacobian) = search.here.x, search.here.extra
    if run.parameters is not None:
        x = run.root(search)
        _, _, values, jacobian = _linearised(run.evaluate)(x, *run.parameters)
    x = flat.arrays(x) if run.parameters is None else flat.tensors(x)
    return MinimizeResult(x, stacked.as_tree(values), jac=jacobian, **account(search, flat.name))


def _end_on_zero(problem: Problem, search: Search) -> Search:
    """The search, at a zero if each equation is within its own rounding, or else without a root.

    A sum of squares lets one equation's rounding hide what is left of another. Newton's plain steps
    weigh none against another, so they go on for as long as each takes most of what is left.
    """
    xp = problem.xp

    def step(state: Any) -> Any:
        count, search, *_ = state
        here, model = search.here, _evenly_weighted(problem, search)
        search, rounded = _rounded(problem, search, model.newton_step)
        zero = rounded.all()

        def onward() -> tuple[Search, Array]:
            counted, trial = problem.at(search, here.x + model.newton_step)
            falls = abs(trial.extra[0]) < _FALL * abs(here.extra[0])
            return counted._replace(here=trial), (falls | rounded).all()

        search, going = xp.cond(~zero & (count < _MOST_STEPS), onward, lambda: (search, NO))
        return count + 1, search, zero, ~model.null.any(), going

    def judged() -> Search:
        _, last, zero, regular, _ = xp.while_loop(lambda s: s[4], step, (NONE, search, NO, NO, YES))
        found = xp.pick(regular, Ending.MINIMUM.code, Ending.FLAT_MINIMUM.code)
        missed = search._replace(ending=Ending.NO_ROOT.code, evaluations=last.evaluations)
        return xp.cond(zero, lambda: last._replace(ending=found), lambda: missed)

    # The squares of tiny residuals underflow, so they are not compared with a `tol` of zero.
    allowed = (search.here.value <= problem.tol * (1 + problem.eps**0.5)) & (problem.tol > 0)
    rested = search.ended(Ending.MINIMUM, Ending.FLAT_MINIMUM, Ending.STALLED)
    return xp.cond(rested & ~allowed, judged, lambda: search)


def _evenly_weighted(problem: Problem, search: Search) -> Quadratic:
    """Gauss-Newton's model, with each equation in units of its own slopes."""
    xp, direction, (values, jacobian) = problem.xp, GaussNewton(problem), search.here.extra
    units = abs(jacobian) @ xp.where(search.typical > 0, search.typical, 1.0)
    units = xp.where(units > 0, units, 1.0)
    point = search.here._replace(extra=(values / units, jacobian / units[:, None]))
    curvature = direction.measure(search, point, np.zeros(len(values)))
    return direction.model(curvature, point, np.ones(len(values), bool))


def _rounded(problem: Problem, search: Search, step: Array) -> tuple[Search, Array]:
    """A mask of the equations of which only rounding is left.

    That is so if the unknowns' last digits would cancel one. An error in the last half of them is
    allowed if, over a sliver back from Newton's `step`, it does not change as its slopes say.
    """
    xp, eps, (x, _, _, (values, jacobian)) = problem.xp, problem.eps, search.here
    errors = eps**0.5 * (search.typical + eps**0.25 * search.largest)
    digits = CLEAR * eps * (abs(x) + eps * search.typical)
    sliver = xp.copysign(xp.maximum(xp.minimum(SHORT * abs(step), errors), digits), -step)
    search, beside = problem.at(search, x + xp.where(problem.blocked(x, sliver), -sliver, sliver))
    moved, (others, slopes) = beside.x - x, beside.extra
    # At a pole, a cusp or the edge of the domain, a steep slope does not last.
    least = xp.minimum(abs(jacobian), abs(slopes)) * xp.isfinite(beside.value)
    error = abs(others - values - (jacobian + slopes) @ moved / 2)
    noisy = error > (MISMATCH * abs(jacobian) + abs(slopes - jacobian) / 2) @ abs(moved)
    return search, abs(values) <= xp.where(noisy, least @ (errors + digits), least @ digits)

"""minimize: a scalar function of a tree, to convergence."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from probkit.core import derivatives, ops
from probkit.optim.solvers import methods
from probkit.optim.solvers.flat import Flattening
from probkit.optim.solvers.problem import DENSE_LIMIT, Ending, Problem, Search
from probkit.optim.solvers.results import MinimizeResult, account
from probkit.optim.solvers.running import SolverCall

_MOST_FOR_NEWTON = 5000  # Its Hessian then takes 200 MB, and a step takes many seconds.


def minimize(
    f: Callable[[Any], Any],
    x0: Any,
    *,
    method: str = "lbfgs",
    bounds: Any = None,
    maxiter: int | None = None,
    tol: float = 0.0,
    callback: Callable[[Any], Any] | None = None,
    jit: bool = True,
) -> MinimizeResult:
    """A local minimum of the scalar `f`, from the tree `x0`, by exact derivatives.

    A point where `f` is NaN or infinite, or a factorisation fails, is rejected. It works inside
    `jit` and `vmap`, and the result is differentiable in the bounds and in whatever `f` reads.

    Args:
        f: A function of one tree like `x0`.
        x0: The start. A list of plain numbers is taken as a vector.
        method: "lbfgs", or "newton" for a trust region on the dense Hessian.
        bounds: `(lower, upper)`, each None, a number or a tree like `x0`; or a list with one
            such pair for each unknown; or a dict of pairs, for some of the keys of `x0`.
        maxiter: The most steps to take.
        tol: Stop once `f` is estimated to be this near its minimum. By default the search goes
            on to full precision.
        callback: Called with each new point. It may raise `StopIteration`.
        jit: Whether to compile `f`. Pass False if it branches in Python on its argument.

    >>> result = pk.optim.minimize(lambda x: 10 * x - pk.log(x), 3.0)
    >>> result.success, round(float(result.x), 12)
    (True, 0.1)
    >>> best = lambda a: pk.optim.minimize(lambda x: pk.exp(x) - a * x, 0.0).x
    >>> print(f"{pk.grad(best)(4.0):.6f}")  # The derivative of log(a).
    0.250000
    """
    if method not in ("lbfgs", "newton"):
        raise ValueError(
            f"method must be 'lbfgs' or 'newton', not {method!r}; scipy_minimize offers SciPy's"
        )
    flat = Flattening(x0)
    if method == "newton" and flat.size > _MOST_FOR_NEWTON:
        raise ValueError(
            f"method='newton' forms a dense Hessian, and takes up to {_MOST_FOR_NEWTON} unknowns, "
            f"not {flat.size}; use method='lbfgs'"
        )
    run = SolverCall(lambda vector: f(flat.tensors(vector)), flat, bounds, jit)
    both, second = run.derived(_value_and_grad), run.derived(derivatives.hessian)

    def solve(problem: Problem, search: Search) -> Search:
        if run.parameters is None and (method == "newton" or flat.size <= DENSE_LIMIT):
            search = search._replace(hessian=np.full((flat.size, flat.size), np.nan))
        if method == "lbfgs":
            return methods.lbfgs(problem, search, product=run.product(search.here.x))
        return methods.newton(problem, search, second, maxiter or methods.NEWTON_STEPS)

    limit = Problem.maxiter if maxiter is None else maxiter
    search = run.search(both, solve, callback, maxiter=limit, tol=tol)
    fields = account(search, flat.name)
    if run.parameters is not None:
        x, least = run.minimum(search, lambda value: ops.astype(value, "float64"))
        gradient = derivatives.grad(run.evaluate)(x, *run.parameters)
        return MinimizeResult(flat.tensors(x), least, jac=flat.tensors(gradient), **fields)
    x, value, gradient, _ = search.here
    fields["hess"] = None if search.ended(Ending.KINK) else search.hessian
    return MinimizeResult(flat.arrays(x), float(value), jac=flat.arrays(gradient), **fields)


def _value_and_grad(f: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: [ops.astype(y, "float64").to("cpu") for y in derivatives.value_and_grad(f)(x)]

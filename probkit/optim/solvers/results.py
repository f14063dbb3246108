"""Where a minimiser stopped, and why."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from probkit.core import tree
from probkit.core.tensor import Tensor, is_concrete
from probkit.optim.solvers.problem import Ending, Search

SUCCESSES = Ending.MINIMUM, Ending.FLAT_MINIMUM, Ending.KINK, Ending.UNCONFIRMED
_WORDS = {
    Ending.MINIMUM: ("converged", "converged to a local minimum"),
    Ending.FLAT_MINIMUM: (
        "converged",
        "converged to a minimum, which may not be unique: the curvature vanishes, so only values "
        "along a few lines confirm it",
    ),
    Ending.KINK: ("converged", "converged to a minimum at a kink"),
    Ending.UNCONFIRMED: (
        "converged",
        "converged to a point where no direction was found to fall, but the Hessian is too "
        "ill-conditioned for its products to rule one out; method='newton' sees all of it",
    ),
    Ending.STALLED: (
        "stalled",
        "no step lowers the objective, yet its derivatives do not show a minimum: it may have a "
        "jump or noise here, or be undefined just beyond (if so, give bounds)",
    ),
    Ending.NO_CURVATURE: ("stalled", "the second derivatives are not finite here"),
    Ending.NO_ROOT: ("stalled", "the function comes no nearer to zero here; try another start"),
    Ending.BAD_START: ("stalled", "the objective or its gradient is not finite at the start"),
    Ending.RUNAWAY: (
        "unbounded",
        "the objective has no minimum: it keeps falling, ever more slowly",
    ),
    Ending.OVERFLOW: ("unbounded", "the objective falls without limit"),
    Ending.PLATEAU: (
        "plateau",
        "the objective is flat around the start, so there is no way down to follow",
    ),
    Ending.FADED: ("plateau", "try another start: an unknown has lost all effect"),
    Ending.MAXITER: ("maxiter", "not converged in {} steps; go on from here, or raise maxiter"),
    Ending.STOPPED: ("stopped", "the callback stopped the search"),
}
_MOST_NAMES = 5


@dataclasses.dataclass
class MinimizeResult:
    """Where a minimiser stopped, and why.

    Inside `jit` or `vmap`, or when it is being differentiated, it holds tensors in place of NumPy
    arrays. It is a tree, so it can be returned from there; `status` and `message` then read again.

    Attributes:
        x: The last point, a tree like the start, of NumPy arrays.
        fun: The objective there.
        success: Whether the derivatives there show a local minimum.
        message: Why the search stopped.
        nit: The number of steps taken.
        nfev: The number of points at which the objective and its gradient were tried.
        jac: The gradient at `x`, shaped like it.
        status: One of "converged", "maxiter", "stalled", "unbounded", "plateau" and "stopped".
        hess: The (n, n) Hessian at `x`, if the solver formed it and the result is of NumPy arrays.
        runaway: A flat mask of the unknowns that were heading for infinity.
    """

    x: Any
    fun: Any
    success: bool
    message: str
    nit: int
    nfev: int
    jac: Any
    status: str
    hess: np.ndarray | None = dataclasses.field(default=None, repr=False)
    runaway: np.ndarray | None = dataclasses.field(default=None, repr=False)
    _ending: Any = dataclasses.field(default=None, repr=False, kw_only=True)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


@dataclasses.dataclass
class LeastSquaresResult(MinimizeResult):
    """A `MinimizeResult` whose `fun` holds the m residuals and `jac` their (m, n) Jacobian.

    Attributes:
        cost: Half the sum of squared residuals.
        cov: The (n, n) covariance of the flattened unknowns, for independent residuals of one
            variance, which is estimated from them.
        stderr: Standard errors, shaped like `x`. They are infinite for unknowns that the
            residuals do not determine, and NaN on a bound or with no spare residuals.
    """

    cost: float = np.nan
    cov: Any = dataclasses.field(default=None, repr=False)
    stderr: Any = None


def account(search: Search, name: Callable[[int], str]) -> dict[str, Any]:
    """The fields of a result that say how the search went. `name` words an unknown's index."""
    numbers = {"success": search.ended(*SUCCESSES), "nit": search.steps, "nfev": search.evaluations}
    words = _in_words(search.ending, search.steps)
    if not isinstance(search.ending, Tensor):
        numbers = {key: number.item() for key, number in numbers.items()}
        if names := [name(i) for i in np.flatnonzero(search.runaway).tolist()]:
            listed = ", ".join(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
            words["message"] += f", as {listed} run{'s' * (len(names) == 1)} off towards infinity"
    return numbers | words | {"runaway": search.runaway, "_ending": search.ending}


def _in_words(ending: Any, steps: Any) -> dict[str, Any]:
    """The status and the message: arrays of them for a batch, and None until they are known."""
    if not (is_concrete(ending) if isinstance(ending, Tensor) else hasattr(ending, "dtype")):
        return {"status": None, "message": None}
    words = [_WORDS.get(code, ("", "")) for code in np.ravel(ending).tolist()]
    messages = [text.format(n) for (_, text), n in zip(words, np.ravel(steps))]
    shaped = lambda texts: np.reshape(texts, ending.shape) if ending.shape else texts[0]
    return {"status": shaped([status for status, _ in words]), "message": shaped(messages)}


for _kind in (MinimizeResult, LeastSquaresResult):
    tree.register(
        _kind,
        lambda r: ([{k: x for k, x in vars(r).items() if k not in ("status", "message")}], type(r)),
        lambda kind, parts: kind(**parts[0], **_in_words(parts[0]["_ending"], parts[0]["nit"])),
    )

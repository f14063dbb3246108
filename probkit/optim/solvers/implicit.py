"""Derivatives of a solution, by the implicit function theorem, to any order and in both modes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from probkit.core import derivatives, linalg, ops
from probkit.core.autodiff import Maybe, dense, pullback
from probkit.core.conjugate import Conjugate
from probkit.core.control import while_loop
from probkit.core.control.custom import attach_p
from probkit.core.fingerprint import Vouched
from probkit.core.tensor import Tensor
from probkit.core.tracing import Spec, trace_graph
from probkit.optim.solvers.backends import TRACED
from probkit.optim.solvers.problem import NONE, norm, scattered
from probkit.optim.solvers.products import equilibrated

Condition = Callable[
    ..., Tensor
]  # From a vector and the parameters to a vector, zero at a solution.
_LARGEST_DENSE = 1000  # Beyond this, a symmetric system is solved by conjugate gradients.
_RESIDUAL = 1e-11  # To which they are run, relative to the right-hand side, in even units.
_BESIDE, _STEADY = 1e-13, 1e-3  # Over the first share of `x`, only a jump changes a slope by this.
_NO_DERIVATIVE = (
    "the solution has no derivative: the search did not converge, or its result is not unique, or "
    "lies at a kink; see the result's .message"
)


def with_rule(
    value: Tensor,
    inputs: Sequence[Tensor],
    pull: Callable[..., list[Maybe]],
    content: Callable[[], tuple[Any, ...]],
) -> Tensor:
    """The constant `value`, whose derivative in `inputs` is `pull(inputs, cotangent)`.

    `content` settles what `pull` computes, so that code with this rule can be found again.
    """
    rule = Vouched(lambda tensors, cotangents: pull(list(tensors), cotangents[0]), content)
    return attach_p(value, *inputs, count=1, pull=rule, rule=f"{__name__}.with_rule")[0]


def traced(function: Condition, like: Sequence[Tensor], *more: Any) -> Callable[[], Any]:
    """The content of a rule that is made from a function of such arguments."""
    specs = [Spec(x.shape, x.dtype, x.device) for x in like]
    return lambda: (*more, trace_graph(lambda *args: [function(*args)], specs))


def required(ok: Tensor, x: Tensor, message: str) -> Tensor:
    """`x`, which means nothing unless `ok`, or it is zero, as for a result that is masked out.

    It fails as a factorisation does, so a search around it steps back. Where checks are dropped,
    it is NaN. Its own derivative is held to the same, for forward mode's sake.
    """
    value = ops.stop_gradient(x)
    ops.check(ok | (value == 0), np.linalg.LinAlgError, message)
    pull = lambda inputs, g: [None, required(inputs[0], g, message)]
    marked = ops.chain(value, ops.where(ok, 1.0, np.nan))
    return with_rule(marked, [ok, x], pull, lambda: ("required", message))


def through(function: Callable[..., Tensor], args: Sequence[Tensor], skip: int, g: Tensor) -> Any:
    """The cotangents of the arguments of `function`, from the one at position `skip` on."""
    wanted = [i >= skip and x.dtype.kind in "fc" for i, x in enumerate(args)]
    found = pullback(lambda *xs: [function(*xs)], args, wanted, [g])
    return [dense(part, x) for part, x in zip(found, args)][skip:]


def solution(
    condition: Condition, x: Tensor, regular: Tensor, parameters: Sequence[Tensor], symmetric: bool
) -> Tensor:
    """The constant `x`, as the function of `parameters` that keeps `condition` at zero.

    `regular` says that the condition holds there, and determines it.
    """

    def pull(inputs: list[Tensor], g: Tensor) -> list[Maybe]:
        constant, regular, *parameters = inputs
        x = solution(condition, ops.stop_gradient(constant), regular, parameters, symmetric)
        regular = regular & _is_steady(condition, *ops.stop_gradient([constant, *parameters]))
        g = required(regular, g, _NO_DERIVATIVE)
        if symmetric and len(x) > _LARGEST_DENSE:
            u = _solve_by_products(condition, g, [x, *parameters])
        else:
            matrix = derivatives.jacobian(condition)(x, *parameters).mT
            u = linalg.solve(ops.where(regular, matrix, ops.eye(len(x))), g)
        return [None, None, *through(condition, [x, *parameters], 1, -u)]

    content = traced(condition, [x, *parameters], "solution", symmetric)
    return with_rule(x, [x, regular, *parameters], pull, content)


def _is_steady(condition: Condition, x: Tensor, *parameters: Tensor) -> Tensor:
    """Whether the condition's slope is the same just beside `x`, as that of `abs` is not at 0."""
    v = scattered(len(x), NONE) * ops.where(x != 0, abs(x), 1.0)
    slope = lambda at: through(lambda x: condition(x, *parameters), [at], 0, v)[0] * v
    here, ahead, behind = (slope(x + side * _BESIDE * v) for side in (0, 1, -1))
    return ~(norm(ahead - here) + norm(behind - here) > _STEADY * norm(here))


def _solve_by_products(condition: Condition, g: Tensor, at: list[Tensor]) -> Tensor:
    """The `u` with `J.T @ u = g`, for the condition's positive definite Jacobian J.

    That is a solution too, so it is differentiated as one, and not through the iterations.
    """

    def excess(u: Tensor, g: Tensor, x: Tensor, *parameters: Tensor) -> Tensor:
        return through(lambda x: condition(x, *parameters), [x], 0, u)[0] - g

    b, *fixed = ops.stop_gradient([g, *at])
    times = lambda v: excess(ops.asarray(v), ops.zeros_like(b), *fixed)
    scale = equilibrated(TRACED, times, ops.ones_like(b))
    peak = ops.maximum(ops.max(ops.abs(b / scale)), 1e-300)
    b = b / scale / peak  # So that its square neither underflows nor overflows.
    goal = _RESIDUAL * ops.sqrt(b @ b)
    advance = lambda c: c.advanced(lambda v: times(v / scale) / scale)
    found = while_loop(lambda c: c.going(goal, 10 * len(b)), advance, Conjugate.start(b))
    solved = ops.asarray(found.reached(goal))
    message = "the solution's derivative needs a system too ill-conditioned to solve"
    u = required(solved, found.solution, message) * peak / scale
    return solution(excess, u, solved, [g, *at], True)

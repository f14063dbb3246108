"""The loops behind the incomplete gamma and beta functions, on float64 scalars.

Derivatives of every order are pushed through them, so each runs until those too have settled.
Each ends with its result in a carry: work after a loop would make its derivative run it again.
"""

from __future__ import annotations

from collections.abc import Callable

from probkit.core import ops
from probkit.core.control import while_loop
from probkit.core.tensor import Tensor

State = tuple[Tensor, ...]
_TOLERANCE = 1e-17
_MOST_TERMS = 500  # Valid arguments take about 100 at most.


def continued_fraction(first: Tensor, term: Callable[[Tensor], State]) -> Tensor:
    """first + a(1) / (b(1) + a(2) / (b(2) + ...)), summed by Steed's method.

    `term(m)` gives two factors of a(m), and b(m). Where the first factor vanishes the value is
    complete but its derivatives are not, so the bound on the next change takes it as at least 1.
    """

    def step(state: State) -> State:
        m, total, change, ratio, bound = state
        factor, rest, bottom = term(m)
        lead = rest * ops.where(m == 1, 1, -ratio)
        ratio = 1 / (factor * rest * ratio + bottom)
        shrink = lead * ratio
        change = change * factor * shrink
        bound = ops.stop_gradient(bound * abs(shrink) * ops.maximum(abs(factor), 1))
        return m + 1, total + change, change, ratio, bound

    def unsettled(state: State) -> Tensor:
        m, total, *_, bound = state
        return (m == 1) | ((bound > _TOLERANCE * abs(total)) & (m < _MOST_TERMS))

    one, zero = ops.ones_like(first), ops.zeros_like(first)
    return while_loop(unsettled, step, (one, first, one, zero, one))[1]


def inverse_integral(first: Tensor, exponent: Callable[[Tensor], Tensor], width: Tensor) -> Tensor:
    """first + 1 / (the integral of exp(exponent(t)) over t > 0), for a bell of about this width.

    With t = exp(u - exp(-u)) the trapezoidal rule in u converges exponentially.
    """
    width, spacing = ops.stop_gradient(width), 1 / 8

    def step(state: State) -> State:
        u, total, _ = state
        pinch = ops.exp(-u)
        t = width * ops.exp(u - pinch)
        total = total + spacing * t * (1 + pinch) * ops.exp(exponent(t))
        return u + spacing, total, first + 1 / total

    zero = ops.zeros_like(width)
    return while_loop(lambda state: state[0] < 2.6, step, (zero - 3.625, zero, zero))[2]


def power_series(a: Tensor, level: Tensor, slope: Tensor) -> Tensor:
    """The sum of c(k) / (a + k) over k > 0, where c(k) = c(k - 1) (slope - level / k) from 1."""

    def step(state: State) -> State:
        k, total, term, bound = state
        ratio = slope - level / k
        bound = ops.stop_gradient(bound * ops.maximum(abs(ratio), slope / k))
        term = term * ratio
        return k + 1, total + term / (a + k), term, bound

    one = ops.ones_like(a)
    unsettled = lambda state: (state[3] > _TOLERANCE) & (state[0] < _MOST_TERMS)
    return while_loop(unsettled, step, (one, ops.zeros_like(a), one, one))[1]

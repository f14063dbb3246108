"""Single steps of y' = f(t, y), for a flat vector y, each with an estimate of its own error."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from probkit.core import linalg, ops
from probkit.core.context import tolerating_failures
from probkit.core.derivatives import jacobian, jvp
from probkit.core.tensor import Tensor

Field = Callable[[Tensor, Tensor], Tensor]
# Takes a field and a state to the state one step on, and the error in that.
Step = Callable[[Field, Tensor], tuple[Tensor, Tensor]]


class Stepper(NamedTuple):
    """`prepare(field, t, y, h)` gives a step, which also serves for the field linearised at `y`."""

    prepare: Callable[[Field, Tensor, Tensor, Tensor], Step]
    order: int  # The estimate of the error shrinks as this power of the step.


def _combine(weights: Sequence[float], stages: Sequence[Tensor]) -> Tensor:
    terms = [w * x for w, x in zip(weights, stages, strict=True) if w]
    return sum(terms[1:], terms[0])


# Dormand and Prince's pair of orders 5 and 4 (1980): each stage's time, and its weights.
_DORMAND_PRINCE = (
    (1 / 5, (1 / 5,)),
    (3 / 10, (3 / 40, 9 / 40)),
    (4 / 5, (44 / 45, -56 / 15, 32 / 9)),
    (8 / 9, (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729)),
    (1.0, (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656)),
    (1.0, (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)),
)
_DORMAND_PRINCE_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)


def _explicit(_: Field, t: Tensor, __: Tensor, h: Tensor) -> Step:
    def step(field: Field, y: Tensor) -> tuple[Tensor, Tensor]:
        slopes = [field(t, y)]
        for time, weights in _DORMAND_PRINCE:
            new = y + h * _combine(weights, slopes)
            slopes.append(field(t + time * h, new))
        return new, h * _combine(_DORMAND_PRINCE_ERROR, slopes)

    return step


# Hairer and Wanner's RODAS, an L-stable Rosenbrock pair of orders 4 and 3 (Solving Ordinary
# Differential Equations II, IV.7 and VI.4). For each stage after the first: its time, the weight of
# the field's slope in time, and those of the earlier stages in its state and in its right side.
_GAMMA = 0.25
_FIFTH = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950)
# fmt: off
_RODAS = (
    (0.386, -0.1043, (1.544,), (-5.6688,)),
    (0.21, 0.1035, (0.9466785280815826, 0.2557011698983284),
     (-2.430093356833875, -0.2063599157091915)),
    (0.63, -0.0362, (3.314825187068521, 2.896124015972201, 0.9986419139977817),
     (-0.1073529058151375, -9.594562251023355, -20.47028614809616)),
    (1.0, 0.0, _FIFTH,
     (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160)),
    (1.0, 0.0, (*_FIFTH, 1.0),
     (8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136,
      -6.058818238834054)),
)
# fmt: on


def _stiff(at: Field, t: Tensor, start: Tensor, h: Tensor) -> Step:
    slopes = jacobian(lambda y: at(t, y))(start)
    slopes = ops.where(ops.isfinite(slopes), slopes, 0)  # As of sqrt(y) at 0; see the drift below.
    with tolerating_failures():  # A singular matrix only rejects the step.
        inverse = _GAMMA * linalg.inv(
            ops.eye(len(start), device=start.device) - _GAMMA * h * slopes
        )

    def step(field: Field, y: Tensor) -> tuple[Tensor, Tensor]:
        slope, drift = jvp(lambda time: field(time, y), (t,), (ops.ones_like(t),))
        # A field such as sqrt(t) starts with an infinite drift. The error's estimate copes without.
        drift = h * h * ops.where(ops.isfinite(drift), drift, 0)
        stages = [inverse @ (h * slope + _GAMMA * drift)]
        for time, of_drift, in_state, in_side in _RODAS:
            state = y + _combine(in_state, stages)
            side = _combine((of_drift, *in_side), (drift, *stages))
            stages.append(inverse @ (h * field(t + time * h, state) + side))
        return state + stages[-1], stages[-1]

    return step


STEPPERS = {"explicit": Stepper(_explicit, 5), "stiff": Stepper(_stiff, 4)}

"""Choosing steps, so that each one's error is within a tolerance.

Derivatives are those of the steps taken, whose shares of their interval are held fixed.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from probkit.core import ops
from probkit.core.control import while_loop
from probkit.core.derivatives import Linearization
from probkit.core.ode.steppers import Field, Stepper
from probkit.core.tensor import Tensor

# The usual margin on a predicted step, and limits on its change (Hairer, Nørsett and Wanner, II.4).
_SAFETY, _MOST_SHRINKING, _MOST_GROWTH = 0.9, 0.2, 6.0
_PROBE_TOLERANCE = 30.0  # Times `rtol`. With that, it seldom shortens the steps of a moving state.
_LEAST_SHARE = 1e-100  # Of an interval. Away from its start, rounding stops a step long before.


class Progress(NamedTuple):
    """A solve so far. `step` is the length to try next, and `reached` the last good time.

    `probe` is a small disturbance of `y`, whose error is held down too. Without it a state at rest
    would be crossed in one stride, which is exact for its value and wrong for its derivatives.
    """

    y: Tensor
    probe: Tensor
    step: Tensor
    attempts: Tensor
    reached: Tensor
    failed: Tensor


def disturbance(y: Tensor) -> Tensor:
    """A direction of order 1 that follows no pattern, from multiples of the golden ratio."""
    return ops.asarray(np.arange(1, len(y) + 1) * 0.6180339887 % 1 + 0.5, device=y.device)


@dataclass(frozen=True)
class Integrator:
    """A field, and how to follow it."""

    field: Field
    stepper: Stepper
    rtol: Tensor
    atol: Tensor
    max_step: Tensor
    max_steps: int

    def cross(self, progress: Progress, start: Tensor, end: Tensor) -> Progress:
        """From one time to another, which a step meets exactly. Even no time takes one step."""
        span = end - start
        length = abs(ops.stop_gradient(span))

        def attempt(state: tuple[Tensor, Progress]) -> tuple[Tensor, Progress]:
            done, now = state
            wanted = ops.minimum(now.step, self.max_step)
            last = wanted >= (1 - done) * length
            share = ops.stop_gradient(ops.where(last, 1 - done, wanted / length))
            y, probe, error = self._step(start + done * span, share * span, now.y, now.probe)
            good = error <= 1
            factor = _SAFETY * ops.exp(ops.log(error) * (-1 / self.stepper.order))
            step = share * length * ops.where(factor > _MOST_SHRINKING, factor, _MOST_SHRINKING)
            # A step that was cut short to meet the end is no reason to shorten the next.
            step = ops.where(last & (factor >= 1), ops.where(step > wanted, step, wanted), step)
            step = ops.minimum(step, _MOST_GROWTH * wanted)
            room = (done + share > done) & (share > _LEAST_SHARE) & (length > 0)
            stuck = ~(good & last) & ~room
            done = ops.where(good, ops.where(last, 1.0, done + share), done)
            failed = stuck | ((now.attempts + 1 >= self.max_steps) & (done < 1))
            y, probe = ops.where(good, y, now.y), ops.where(good, probe, now.probe)
            return done, Progress(y, probe, step, now.attempts + 1, now.reached, failed)

        unfinished = lambda state: (state[0] < 1) & ~state[1].failed
        done, new = while_loop(unfinished, attempt, (ops.zeros_like(length), progress))
        reached = ops.stop_gradient(start + done * span)
        return new._replace(reached=ops.where(progress.failed, progress.reached, reached))

    def _step(self, t: Tensor, h: Tensor, y: Tensor, probe: Tensor) -> tuple[Tensor, ...]:
        """The new state and probe, and the larger of their errors as a share of what is allowed."""
        step = self.stepper.prepare(self.field, t, y, h)
        new, error = step(self.field, y)
        linear = Linearization(lambda y: self.field(t, y), y)
        moved, strayed = ops.stop_gradient(step(lambda _, v: linear.push([v])[0], probe))
        own = error / (self.atol + self.rtol * ops.maximum(abs(y), abs(new)))
        own = ops.where(ops.isfinite(new), ops.stop_gradient(abs(own)), np.inf)
        # Where the field has no derivative, the probe is left as it was.
        usable = ops.all(ops.isfinite(strayed))
        size = ops.maximum(ops.max(abs(probe)), 1) * _PROBE_TOLERANCE * self.rtol
        other = ops.where(usable, ops.max(abs(strayed)) / size, 0)
        return new, ops.where(usable, moved, probe), ops.maximum(ops.max(own), other)

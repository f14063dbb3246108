"""Choosing steps, so that each one's error is within a tolerance.

Derivatives are those of the steps taken, whose shares of their interval are held fixed.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from probkit.core import ops
from probkit.core.control import while_loop
from probkit.core.ode.probes import ProbedField, unit
from probkit.core.ode.steppers import Stepper
from probkit.core.tensor import Tensor

# The usual margin on a predicted step, and limits on its change (Hairer, Nørsett and Wanner, II.4).
_SAFETY, _MOST_SHRINKING, _MOST_GROWTH = 0.9, 0.2, 6.0
_PROBE_TOLERANCE = 30.0  # Times `rtol`. With that, it seldom shortens the steps of a moving state.
# A derivative may be infinite at a point that the value can pass, so the probe asks for no step
# under this times an interval over `max_steps`. If it needs such throughout, the solve fails.
_LEAST_PROBED = 0.1
_LEAST_SHARE = 1e-100  # Of an interval. Away from its start, rounding stops a step long before.


class Progress(NamedTuple):
    """A solve so far. `step` is the length to try next, and `reached` the last good time.

    `probe` holds derivatives of `y`, whose errors are held down too.
    """

    y: Tensor
    probe: Tensor
    step: Tensor
    attempts: Tensor
    reached: Tensor
    failed: Tensor


@dataclass(frozen=True)
class Integrator:
    """A field, and how to follow it."""

    field: ProbedField
    stepper: Stepper
    rtol: Tensor
    atol: Tensor
    max_step: Tensor
    max_steps: int

    def cross(self, progress: Progress, start: Tensor, end: Tensor) -> Progress:
        """From one time to another, which a step meets exactly. Even no time takes one step."""
        span = end - start
        length = abs(ops.stop_gradient(span))

        def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
            # A step is accepted a trip late, so reverse mode has its verdict without the probe.
            done, now, good, tried = state
            now = now._replace(y=ops.where(good, tried, now.y))
            wanted = ops.minimum(now.step, self.max_step)
            last = wanted >= (1 - done) * length
            share = ops.stop_gradient(ops.where(last, 1 - done, wanted / length))
            y, probe, own, other = self._step(start + done * span, share * span, now.y, now.probe)
            waived = (share * (self.max_steps / _LEAST_PROBED)) ** self.stepper.order
            error = ops.maximum(own, ops.minimum(other, waived))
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
            probe = ops.where(good, probe, now.probe)
            new = Progress(now.y, probe, step, now.attempts + 1, now.reached, failed)
            return done, new, good, y

        unfinished = lambda state: (state[0] < 1) & ~state[1].failed
        begun = ops.zeros_like(length), progress, ops.zeros_like(progress.failed), progress.y
        done, new, _, y = while_loop(unfinished, attempt, begun)  # The last is good, or has failed.
        reached = ops.stop_gradient(start + done * span)
        return new._replace(y=y, reached=ops.where(progress.failed, progress.reached, reached))

    def _step(self, t: Tensor, h: Tensor, y: Tensor, probe: Tensor) -> tuple[Tensor, ...]:
        """The new state and probe, and the error of each as a share of what is allowed."""
        step = lambda field, y: self.stepper.prepare(field, t, y, h)(field, y)
        (new, error), (moved, strayed) = self.field.apply(step, y, probe)
        own = error / (self.atol + self.rtol * ops.maximum(abs(y), abs(new)))
        own = ops.where(ops.isfinite(new), ops.stop_gradient(abs(own)), np.inf)
        # Where the field has no derivative, the probe is left as it was.
        usable = ops.isfinite(strayed)
        size = unit(y) + ops.maximum(abs(probe), abs(moved))
        other = ops.max(ops.where(usable, abs(strayed) / size, 0)) / (_PROBE_TOLERANCE * self.rtol)
        return new, ops.where(usable, moved, probe), ops.max(own), other

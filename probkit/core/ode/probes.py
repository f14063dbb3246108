"""The solution's derivatives along one direction, whose errors the steps hold down too.

A state at rest, or a term whose factor is zero, could be crossed in one stride, which is exact for
the value and wrong for its derivatives. A solve cannot know which of those will be asked for, so
the direction moves the state and all of the field's parameters at once.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.autodiff import or_zeros, pullback, pushforward
from probkit.core.batching import vmap
from probkit.core.context import current
from probkit.core.ode.steppers import Field, Step
from probkit.core.tensor import Tensor, is_concrete, is_differentiated
from probkit.core.tracing import stage

Shifts = dict[int, Tensor]  # By position among the field's inputs.
# A larger array is a table or a layer, and is moved only if it is all zero. Measuring it would cost
# its size in each solve of a batch, and moving it would make the steps visit all its entries.
_LARGEST_MEASURED = 256
_SAMPLES = 16  # Times at which a parameter's effect is measured, since it may act at only some.
_NUDGE = 1e-3  # For a state of zero, which would hide effects. Further off, a lookup might fail.
_EMPHASIS = 10.0  # A forcing that swings to and fro moves the state less than its size suggests.


def unit(y: Tensor) -> Tensor:
    """How far each entry of a state is disturbed."""
    return ops.maximum(abs(ops.stop_gradient(y)), 1)


def _weights(x: Tensor, skipped: int = 0) -> Tensor:
    """Numbers near 1 that follow no pattern, so that no sum or difference of terms cancels."""
    count = np.arange(x.size).reshape(x.shape) + 1.0 + skipped
    return ops.asarray(1 + np.sin(count * count) / 2, x.dtype, x.device)


def _order_wanted() -> int:
    """One for each open tape. A graph or a tape may yet be asked for a Hessian."""
    trace, tapes, _ = current()
    return max(len(tapes + (trace.outer_tapes if trace else ())), 2 if trace or tapes else 1)


class ProbedField:
    """A field, traced to find its parameters: all that it reads which may be differentiated.

    A probe has a row for each order of derivative, since a term may lie behind as many factors of
    zero. Ignoring the time is no proof that none does: an entry of the state can be a clock.
    """

    def __init__(self, field: Field, first: Tensor, last: Tensor, y: Tensor) -> None:
        self._staged = staged = stage(field, [first, y], "odeint's f")
        self._inputs, written = staged.surroundings(), set(staged.written)
        free = [is_differentiated(x) or not is_concrete(x) for x in staged.captured]
        free += [v not in written for v in staged.variables]
        moved = [i for i, x in enumerate(self._inputs) if free[i] and x.dtype.kind in "fc"]
        self._order = _order_wanted()
        if not self._can_move(moved, self._order, first, y):  # A callback may stand in the way.
            moved = [i for i in moved if self._can_move([i], 1, first, y)]
            while self._order > 1 and not self._can_move(moved, self._order, first, y):
                self._order -= 1
        self._shifts = self._measure(moved, first, last, ops.stop_gradient(y))

    def disturbance(self, y: Tensor) -> Tensor:
        """The probe that starts from a state."""
        return ops.stack([unit(y) * _weights(y), *[ops.zeros_like(y)] * (self._order - 1)])

    def apply(self, step: Step, y: Tensor, probe: Tensor, shifts: Shifts | None = None) -> Any:
        """The two results of `step(field, y)`, and a probe of each."""
        shifts = self._shifts if shifts is None else shifts

        def field(values: Shifts, t: Tensor, y: Tensor) -> Tensor:
            inputs = dict(enumerate(self._staged.surroundings())) | values
            return self._staged.finish(self._staged.graph(t, y, *inputs.values()))

        def series(order: int, *args: Tensor) -> list[Tensor]:
            """Both results for each order in turn, from the state's rows and the parameters."""
            rows, values = args[: order + 1], args[order + 1 :]
            if not order:
                return [*step(partial(field, dict(zip(shifts, values))), rows[0])]
            lower, moves = partial(series, order - 1), [*rows[1:], *shifts.values()]
            found, slopes = pushforward(lower, [*rows[:-1], *values], moves)
            return [*found, *map(or_zeros, slopes[-2:], found)]

        found = series(len(probe), y, *probe, *[self._inputs[i] for i in shifts])
        return found[:2], ops.stop_gradient([ops.stack(found[2::2]), ops.stack(found[3::2])])

    def _can_move(self, moved: list[int], order: int, t: Tensor, y: Tensor) -> bool:
        shifts = {i: self._inputs[i] for i in moved}
        trial = partial(self.apply, lambda f, y: (f(t, y), y), shifts=shifts)
        try:
            stage(trial, [y, ops.stack([y] * order)], "odeint's f")
        except TypeError:
            return False
        return True

    def _measure(self, moved: list[int], first: Tensor, last: Tensor, y: Tensor) -> Shifts:
        """A shift of each parameter, such that all change the field alike whatever their units."""
        inputs, graph = ops.stop_gradient(self._inputs), self._staged.graph
        sizes = {i: ops.all(inputs[i] == 0) for i in moved}
        small = [i in sizes and x.size <= _LARGEST_MEASURED for i, x in enumerate(inputs)]
        if any(small):
            graph = graph.pruned(graph.outputs[:1], effects=False)
            times = first + (last - first) * (_weights(ops.zeros(_SAMPLES, device=y.device)) - 0.5)
            off_rest = ops.where(y == 0, _NUDGE, y)
            sample = lambda *inputs: [vmap(lambda t: graph(t, off_rest, *inputs)[0])(times)]
            (slopes,) = sample(*inputs)
            effects = pullback(sample, inputs, small, [_weights(slopes) / (_SAMPLES * unit(y))])
            slopes = ops.where(ops.isfinite(slopes), abs(slopes), 0)
            rate = ops.maximum(ops.max(slopes / unit(y)), 1 / abs(last - first))
            most = ops.maximum(ops.max(slopes), ops.max(unit(y)))  # For an effect that was missed.
            for i in filter(small.__getitem__, moved):
                size = rate / abs(or_zeros(effects[i], inputs[i]))
                sizes[i] = _EMPHASIS * ops.where(size < most, size, most)
        skipped = np.cumsum([y.size, *[x.size for x in inputs]])
        shifts = {i: sizes[i] * _weights(inputs[i], skipped[i]) for i in moved}
        return {i: ops.asarray(x, inputs[i].dtype, inputs[i].device) for i, x in shifts.items()}

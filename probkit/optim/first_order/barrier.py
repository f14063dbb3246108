"""A step assigns variables, and no derivative passes an assignment. So asking for one raises."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

from probkit.core import tree
from probkit.core.context import current, user_frame, using
from probkit.core.control.custom import attach_p
from probkit.core.ops.arithmetic import detach
from probkit.core.tensor import Tensor, is_differentiated
from probkit.core.tracing import stage
from probkit.core.variable import Variable

_REASON = (
    "no derivative passes through an optimiser's step, which assigns its variables; to "
    "differentiate training, use the pure form, optimizer.init(params) and "
    "optimizer.advance(params, gradients, state)"
)


def _refuse(*_: Any) -> Any:
    raise TypeError(f"{_REASON}. Otherwise pass what the step reads through pk.stop_gradient")


def bar(variable: Variable, sources: Sequence[Tensor]) -> None:
    """In a trace, which may be differentiated later: make the value just assigned refuse that."""
    trace, floats = current().trace, [x for x in sources if x.dtype.kind in "fc"]
    if trace is not None and floats and variable.dtype.kind in "fc":
        with using(tapes=()):
            rule = f"{__name__}._refuse"
            (barred,) = attach_p(trace.writes[variable], *floats, count=1, pull=_refuse, rule=rule)
        trace.writes[variable] = barred


def undifferentiated(own: Container[Variable], step: Callable[..., Any], *args: Any) -> Any:
    """`step(*args)`, unless a derivative is being taken in anything it reads but `own` variables.

    A derivative in those is the one at their new values, as after any assignment.
    """
    trace, tapes, _ = current()
    if trace is None and not tapes:
        return step(*args)
    staged = stage(partial(step, *args), [], "an optimiser's step")
    inputs = staged.surroundings()
    foreign = [x for x, key in zip(inputs, [*staged.captured, *staged.variables]) if key not in own]
    if any(map(is_differentiated, foreign)):
        _refuse()
    if trace is None:
        return step(*args)
    result = staged.finish(staged.graph(*inputs))
    for variable in staged.written:
        bar(variable, foreign)
    return result


def off_tapes(gradients: Any) -> Any:
    """`gradients`, which a persistent `GradientTape` follows if it gave them inside its block."""
    leaves, structure = tree.flatten(gradients)
    tapes = [tape for tape in current().tapes if not tape.tracked.isdisjoint(leaves)]
    if not tapes or not all(tape.watch_trainable for tape in tapes):
        return gradients
    message = f"an open tape follows these gradients, but {_REASON}; or apply them after its block"
    warnings.warn(message, RuntimeWarning, stacklevel=user_frame()[1])
    return structure.unflatten(map(detach, leaves))

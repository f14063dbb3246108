"""odeint: its arguments, and the walk through its times and jumps."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from probkit.core import ops, tree
from probkit.core.context import current
from probkit.core.control import scan
from probkit.core.dtypes import float64
from probkit.core.flat import Packing
from probkit.core.ode.probes import ProbedField
from probkit.core.ode.steppers import STEPPERS
from probkit.core.ode.stepping import Integrator, Progress
from probkit.core.options import as_count
from probkit.core.tensor import Tensor, TensorLike, as_tensor, is_concrete, peek

_FIRST_STEP = 1e-4  # Of the whole span. Steps soon grow, and a long first one could miss a pulse.
_LEAST_RTOL = 1e-14  # Below this, rounding swamps the estimate of a step's error.


def odeint(
    f: Callable[..., Any],
    y0: Any,
    times: TensorLike,
    *args: Any,
    method: str = "explicit",
    rtol: TensorLike = 1e-8,
    atol: TensorLike = 1e-10,
    jumps: tuple[TensorLike, Any] | None = None,
    max_step: TensorLike = math.inf,
    max_steps: int = 100_000,
) -> Any:
    """The solution of `dy/dt = f(t, y, *args)` at `times`, from `y0` at the first of them.

    `y0` is an array, or a dict or tuple of arrays, and the result has a first axis for `times`.
    Those may repeat and come in any order, but lie all after the first or all before it.
    `method` is "explicit" (Dormand and Prince) or "stiff" (RODAS). Each step's error in each entry
    is held to `atol + rtol * abs(y)`, and its length to `max_step`.

    `jumps` is (times, amounts), shaped (k,) and (k, *y0.shape). Each amount is added to the state
    at its time, and a result at that very time includes it.

    It compiles, batches, and differentiates in `y0`, `times`, `args`, `jumps` and whatever `f`
    closes over. A solve that breaks down or needs over `max_steps` raises RuntimeError. Inside a
    model it gives NaN from there on, so that a search or a sampler rejects the point.

    >>> pk.odeint(lambda t, y, k: -k * y, 1.0, [0, 1, 2], np.log(2)).numpy().round(6)
    array([1.  , 0.5 , 0.25])
    """
    if method not in STEPPERS:
        raise ValueError(f"odeint's method must be 'explicit' or 'stiff', not {method!r}")
    state, times = _State(y0), as_tensor(times)
    if times.ndim != 1 or not times.size:
        raise ValueError(
            f"odeint's times must be a vector that begins with the start, but have shape "
            f"{times.shape}; to solve for several sets of times, use pk.vmap"
        )
    y, count = state.pack(y0, "y0"), len(times)
    times = ops.asarray(times, float64, y.device)
    rtol, max_step = ops.asarray(rtol, float64), ops.asarray(max_step, float64)
    atol = state.pack(atol, "atol") if _per_entry(atol) else ops.asarray(atol, float64)
    sound = _require(rtol >= _LEAST_RTOL, f"rtol must be at least {_LEAST_RTOL}")
    sound &= _require(atol > 0, "atol must be positive")
    sound &= _require(max_step > 0, "max_step must be positive")
    forward = ops.all(times >= times[0])
    sound &= _require(
        (forward | ops.all(times <= times[0])) & ops.isfinite(times),
        "times must be finite, and lie all after the first, which is the start, or all before it",
    )

    stops, amounts = times, None
    if jumps is not None:
        when, amounts = _read_jumps(jumps, state)
        sound &= _require(forward & (when >= times[0]), "jumps must not come before the start")
        late = when > ops.max(times)
        stops = ops.concat([ops.where(late, ops.max(times), when), times])  # First, in a tie.
        nothing = ops.zeros((count, len(y)), device=y.device)
        amounts = ops.concat([ops.where(late[:, None], 0, amounts), nothing])
    order = ops.argsort(ops.where(forward, stops, -stops))
    ends = stops[order]

    def field(t: Tensor, y: Tensor) -> Tensor:
        return state.pack(f(t, state.unpack(y), *args), "the result of f")

    rtol, atol, max_step = ops.stop_gradient((rtol, atol, max_step))
    first, last = ops.stop_gradient((times[0], ends[-1]))
    probed = ProbedField(field, first, last, y)
    solver = Integrator(
        probed, STEPPERS[method], rtol, atol, max_step, as_count("max_steps", max_steps)
    )

    def advance(progress: Progress, row: Any) -> tuple[Progress, Tensor]:
        start, end, jump = row
        new = solver.cross(progress, start, end)
        if jump is not None:  # An amount of zero has derivatives too.
            amount, is_jump = jump
            y = new.y + amount
            new = new._replace(y=y, probe=new.probe + is_jump * probed.disturbance(y))
        return new, new.y + ops.where(new.failed, math.nan, 0.0)

    step = ops.where(last == first, 1.0, _FIRST_STEP * abs(last - first))
    begun = Progress(y, probed.disturbance(y), step, ops.asarray(0), first, ~sound)
    jumped = None if amounts is None else (amounts[order], order < len(stops) - count)
    rows = ops.concat([times[:1], ends[:-1]]), ends, jumped
    final, path = scan(advance, begun, rows)
    if not current().tolerant:
        _explain(final, method, max_steps)
    return state.unpack(path[ops.argsort(order)[-count:]], rounded=True)


def _per_entry(atol: Any) -> bool:
    return isinstance(atol, dict | tuple | list) or as_tensor(atol).ndim > 0


def _require(ok: Tensor, rule: str) -> Tensor:
    """Whether a rule holds. Inside a model, breaking it raises only if no unknown is involved."""
    ok = ops.all(ok)
    if is_concrete(ok) and not peek(ok):
        raise ValueError(f"odeint's {rule}")
    if not current().tolerant:
        ops.check(ok, ValueError, f"odeint's {rule}")
    return ok


def _explain(final: Progress, method: str, max_steps: int) -> None:
    cure = (
        "If the equations are stiff, give method='stiff'; or loosen"
        if method != "stiff"
        else "Loosen"
    )
    ops.check(
        ~final.failed | (final.attempts < max_steps),
        RuntimeError,
        f"odeint took {max_steps:,} steps and got only to t = {{:.6g}}. {cure} rtol and atol, or "
        "raise max_steps",
        final.reached,
    )
    ops.check(
        ~final.failed,
        RuntimeError,
        "odeint found no step short enough at t = {:.6g}: the solution grows without bound there, "
        "or f is not finite",
        final.reached,
    )


class _State:
    """The tree of arrays that the user's state is, and the flat vector that the solver's is."""

    def __init__(self, y0: Any) -> None:
        numbers = isinstance(y0, tuple | list) and not hasattr(y0, "_fields")
        numbers = numbers and (
            isinstance(y0, list) or not any(as_tensor(x).ndim for x in tree.leaves(y0))
        )
        leaves, self._structure = tree.flatten(as_tensor(y0) if numbers else y0)
        arrays = [as_tensor(x) for x in leaves]
        self._packing = Packing(x.shape for x in arrays)
        self._dtypes = [x.dtype if x.dtype.kind == "f" else float64 for x in arrays]
        self.device = max((x.device for x in arrays), default=None)
        if not self._packing.size:
            raise ValueError("odeint's y0 is empty")

    def pack(self, value: Any, what: str, rows: tuple[int, ...] = ()) -> Tensor:
        """Something shaped as the state, after the axes `rows`."""
        try:
            parts = [as_tensor(x) for x in self._structure.flatten_up_to(value)]
        except (TypeError, ValueError) as error:
            raise TypeError(f"in odeint, {what} must be arranged as y0 is: {error}") from None
        for x, shape in zip(parts, self._packing.shapes):
            if x.dtype.kind == "c":
                raise TypeError(f"in odeint, {what} must be real; solve for its two parts")
            if x.shape != rows + shape:
                raise ValueError(f"in odeint, {what} must have shape {rows + shape}, not {x.shape}")
        return self._packing.join([ops.astype(x, float64) for x in parts])

    def unpack(self, y: Tensor, *, rounded: bool = False) -> Any:
        """The inverse of `pack`; if `rounded`, in the dtypes of `y0`."""
        parts = self._packing.split(y)
        return self._structure.unflatten(map(ops.astype, parts, self._dtypes) if rounded else parts)


def _read_jumps(jumps: Any, state: _State) -> tuple[Tensor, Tensor]:
    """Times (k,) and amounts (k, size). One time may be a number, and has one amount."""
    if not isinstance(jumps, tuple | list) or len(jumps) != 2:
        raise TypeError("odeint's jumps must be a pair, (times, amounts)")
    when = ops.asarray(jumps[0], float64, state.device)
    if when.ndim > 1:
        raise ValueError(f"the times of odeint's jumps must be a vector, not of shape {when.shape}")
    amounts = state.pack(jumps[1], "the amounts of the jumps", when.shape).to(when.device)
    return when.ravel(), ops.reshape(amounts, (when.size, amounts.shape[-1]))

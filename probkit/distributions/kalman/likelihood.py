"""The likelihood that the Kalman filter gives."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from probkit.core import ops
from probkit.core.control import scan, while_loop
from probkit.core.tensor import Tensor
from probkit.distributions.kalman import wide
from probkit.distributions.kalman.conditioning import Belief, Errors, System, filter_step, steps
from probkit.distributions.kalman.diffuse import COLLINEAR, HIDDEN, RESIDUE
from probkit.distributions.kalman.filtering import (
    KEPT,
    find_start,
    outset,
    run_filter,
    shifted,
    unshifted,
    wide_step,
)
from probkit.distributions.kalman.scales import tame
from probkit.distributions.numerics import HALF_LOG_TAU

_NO_INPUT = {"state_shift": 0, "state_noise": 0, "measurements": math.nan}


def _peaks(variance: Tensor, miss: Tensor) -> Tensor:
    """The log density of errors of zero, or -inf for a `miss` of what the past had fixed."""
    peaks = ops.where(variance == math.inf, 0, -0.5 * ops.log(variance) - HALF_LOG_TAU)
    return ops.sum(peaks) + ops.where(ops.max(miss) > RESIDUE, -math.inf, 0)


def _density(error: Tensor, variance: Tensor, miss: Tensor) -> Tensor:
    return _peaks(variance, miss) - 0.5 * ops.sum(error * (error / variance))


def _after_diffuse_start(system: System, y: Tensor) -> Tensor:
    run = run_filter(system, y, states=False)
    miss = ops.max(run.errors.miss)
    # Exact values that are nearly collinear magnify their own rounding.
    clear = (miss <= RESIDUE) | (miss * ops.min(run.errors.share) > HIDDEN)
    ops.check(clear | (miss != miss), ValueError, COLLINEAR)
    return _peaks(run.lessons.variance, miss) + find_start(run).log_density


def _after_proper_start(system: System, y: Tensor) -> Tensor:
    """The second filter is slow, so it runs only until the first can take in what is left."""
    tamed, y = tame(system, y, states=False), unshifted(system, y)
    (fixed, varying, _), (b, x) = tamed.system, outset(tamed)
    none, zeros = b.slopes, ops.zeros_like(b.mean)

    def needed(state: tuple[Any, ...]) -> Tensor:
        t, _, x, *_ = state
        still = wide.is_wide(ops.sum(x.root**2, axis=1), tamed.modest)
        return (t < len(y)) & ((t <= tamed.last) | still)

    def both(state: tuple[Any, ...]) -> tuple[Any, ...]:
        t, b, x, total, doubt = state
        t = ops.minimum(t, len(y) - 1)  # A batch goes on while any member does.
        now = fixed | {name: x[t] for name, x in varying.items()}
        b, e = filter_step(b, now, y[t], t == 0, none, zeros)
        x, (_, lessons) = wide_step(tamed, x, t, e)
        total = total + _density(lessons.error[:, 0], lessons.variance, e.miss)
        return t + 1, b, x, total, ops.maximum(doubt, ops.max(lessons.doubt))

    times = steps(system, len(y))[1]
    done, b, x, total, doubt = while_loop(needed, both, (times[0], b, x, zeros[0], zeros[0]))
    ops.check(~(doubt > KEPT), ValueError, wide.TOO_WIDE)
    b = shifted(b._replace(covariance=b.covariance + x.root @ x.root.T), x.shift)

    def later(x: Tensor, otherwise: float) -> Tensor:
        return ops.where(ops.reshape(times, (-1,) + (1,) * (x.ndim - 1)) >= done, x, otherwise)

    def step(b: Belief, item: tuple[Any, ...]) -> tuple[Belief, Errors]:
        varying, y, t = item
        return filter_step(b, fixed | varying, y, (t == 0) | (t < done), none, zeros)

    # Over the steps that are done, the first filter sees nothing and holds its belief.
    rest = varying | {k: later(varying[k], fill) for k, fill in _NO_INPUT.items() if k in varying}
    e = scan(step, b, (rest, later(y, math.nan), times))[1]
    return total + _density(e.value, e.variance, e.miss)


def log_likelihood(system: System, y: Tensor) -> Tensor:
    """The log density of `y`, given the extra measurements."""
    joint = partial(_after_diffuse_start if system.diffuse else _after_proper_start, system)
    if "measurements" not in system.varying:
        return joint(y)
    return joint(y) - joint(ops.full_like(y, math.nan))

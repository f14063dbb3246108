"""Quantiles by root-finding, with derivatives of any order by implicit differentiation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from probkit.core import ops, special, tree
from probkit.core.control import custom_vjp
from probkit.core.control.loops import while_any
from probkit.core.derivatives import grad
from probkit.core.tensor import Tensor
from probkit.distributions.bijectors.elementwise import log_sech
from probkit.distributions.distribution import Distribution
from probkit.distributions.numerics import spread
from probkit.distributions.supports import RealInterval

_REACH = 750.0  # Beyond this, exp and sinh give zero or infinity.
_MOST_STEPS = 200
_TOUCHING = 8  # Ends this many last digits apart were meant to be the same.
_LAST_STEP = 1e-5  # Where the cdf is flat a small error is no proof. This step leaves its square.


class Level(NamedTuple):
    """A probability `p` and its complement `q`, with logarithms that outlast their underflow."""

    p: Tensor
    q: Tensor
    log_p: Tensor
    log_q: Tensor

    @classmethod
    def of(cls, p: Tensor) -> Level:
        return cls(p, 1 - p, ops.log(p), ops.log1p(-p))

    @classmethod
    def of_logs(cls, log_p: Tensor, log_q: Tensor) -> Level:
        """From two logarithms, of which only the smaller need be exact."""
        upper = log_q < log_p
        small = ops.where(upper, log_q, log_p)
        large = special.log1mexp(small)
        log_p, log_q = ops.where(upper, large, small), ops.where(upper, small, large)
        return cls(ops.exp(log_p), ops.exp(log_q), log_p, log_q)

    @classmethod
    def of_log_sf(cls, log_q: Tensor) -> Level:
        return cls(-ops.expm1(log_q), ops.exp(log_q), special.log1mexp(log_q), log_q)

    @property
    def upper(self) -> Tensor:
        """Whether the level is above the median."""
        return self.q < self.p

    @property
    def log_tail(self) -> Tensor:
        """The logarithm of the smaller of `p` and `q`."""
        return ops.where(self.upper, self.log_q, self.log_p)

    def flipped(self, where: Tensor | None = None) -> Level:
        """The level of the mirror image, everywhere or only `where`."""
        mirror = Level(self.q, self.p, self.log_q, self.log_p)
        return mirror if where is None else Level(*map(ops.where, [where] * 4, mirror, self))

    def normal(self) -> Tensor:
        """The quantile of the standard normal."""
        z = special.ndtri_exp(self.log_tail)
        central = special.ndtri(self.p)  # A logarithm would blur the distance from one half.
        return ops.where(abs(self.p - 0.5) < 0.25, central, ops.where(self.upper, -z, z))


def _log_tail(d: Distribution, x: Tensor, upper: Tensor) -> Tensor:
    return ops.where(upper, d.log_sf(x), d.log_cdf(x))


def solve(d: Distribution, level: Level, guess: Callable[[Any, Level], Tensor | None]) -> Tensor:
    """The quantiles of a continuous distribution, from a start that `guess(d, level)` may give."""
    fixed, constant = _constant(d._as_drawn()), ops.stop_gradient(level)
    target = spread(constant.log_tail, d.batch_shape)
    root = _newton(fixed, level.upper, target, guess(fixed, constant))
    return implicit(d, root, (level.upper, level.log_tail))


def implicit(d: Distribution, root: Tensor, level: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """`root`, with the derivatives of a quantile of `d`.

    `level` is which tail, and its log probability. Without it, the level of `root` is held fixed.
    """
    leaves, structure = tree.flatten(d._as_drawn()._replace(_valid=None))

    def rebuilt(values: list[Tensor]) -> Distribution:
        copy: Any = structure.unflatten(values)
        return copy._replace(_checked=True)

    def forward(root: Tensor, level: Any, values: list[Tensor]) -> tuple[Tensor, Any]:
        x = attach(root, level, values)  # The rule refers to itself, so every order follows.
        return x, (x, level, values)

    def backward(saved: Any, cotangent: Tensor) -> tuple[Any, ...]:
        x, level, values = saved
        if level is None:
            fixed, point = _constant(rebuilt(values)), ops.stop_gradient(x)
            upper = fixed.cdf(point) > 0.5
            target = _log_tail(fixed, point, upper)
        else:
            upper, target = level
        run = ops.exp(target - rebuilt(values).log_prob(x))  # Of x, for a unit rise of the target.
        weight = ops.chain(cotangent, ops.where(upper, -run, run))

        def residual(target: Tensor, values: list[Tensor]) -> Tensor:
            return ops.sum(ops.chain(weight, target - _log_tail(rebuilt(values), x, upper)))

        for_target, for_values = grad(residual, (0, 1))(target, values)
        return None, level and (ops.zeros_like(upper), for_target), for_values

    attach = custom_vjp(lambda root, level, values: root)
    attach.defvjp(forward, backward)
    return attach(ops.stop_gradient(root), level, leaves)


def _refuse(jumps: Tensor, _: Tensor) -> tuple[None, None]:
    message = (
        "a law whose draws jump has no derivative in its weights or chances: a Mixture of vectors, "
        "a HiddenMarkov, or one with a gap in its support; pass them through pk.stop_gradient"
    )
    ops.check(~jumps, TypeError, message)
    return None, None


no_derivative = custom_vjp(lambda chances, jumps: ops.zeros_like(jumps, dtype=chances.dtype))
no_derivative.defvjp(lambda chances, jumps: (no_derivative(chances, jumps), jumps), _refuse)


def minding_gaps(d: Distribution, x: Tensor) -> Tensor:
    """Draws of `d`, which refuse a derivative that would leave out their jumps across a gap."""
    laws = d._expand(d.batch_shape)._components()
    spans = [(w * c, a, b) for w, law in laws for c, a, b in law._spans()]
    if not isinstance(spans[0][0], Tensor) or not x.size:  # One span has all the chance.
        return x
    blank = ops.zeros(d.batch_shape, device=x.device)
    ends = [ops.stack(ops.broadcast_arrays(a, b, w, blank)[:2]) for w, a, b in spans]
    a, b = ops.concat([pair.reshape(2, -1, blank.size) for pair in ends], axis=1)
    starts, stops = (ops.sort(f(a, b), axis=0) for f in (ops.minimum, ops.maximum))
    gaps = starts[1:] - stops[:-1] > _TOUCHING * np.finfo(d._precision).eps * abs(starts[1:])
    return x + no_derivative(sum(ops.sum(w) for w, *_ in spans), ops.any(gaps))


def _constant(d: Distribution) -> Distribution:
    return ops.stop_gradient(d._replace(_valid=None))._replace(_checked=True)


def _newton(d: Distribution, upper: Tensor, target: Tensor, guess: Tensor | None) -> Tensor:
    """Newton's method on a log tail, in a coordinate where that is nearly straight.

    It keeps a bracket, which it halves whenever a step would leave it or is not shrinking.
    """
    support = d.support
    if support.low is None and support.high is None:
        forward: Any = ops.sinh
        inverse: Any = ops.asinh
        log_slope: Any = lambda u: -log_sech(u)
    else:
        warp = RealInterval(support.low, support.high).bijector
        forward, inverse, log_slope = warp.forward, warp.inverse, warp.forward_log_det_jacobian

    def step(state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        count, _, u, low, high, last, before = state
        x = forward(u)
        tail = _log_tail(d, x, upper)
        error = ops.where(upper, target - tail, tail - target)
        low, high = ops.where(error < 0, u, low), ops.where(error < 0, high, u)
        change = ops.chain(error, ops.exp(tail - d.log_prob(x) - log_slope(u)))
        close = (abs(error) < 1e-9) & (abs(change) < _LAST_STEP)
        trusted = (u - change >= low) & (u - change <= high) & (close | (abs(change) < before / 2))
        trusted &= abs(tail) < 1e12  # Beyond, the slope is a difference that rounding has ruined.
        trusted &= change != 0  # An infinite density, as at an edge, stops a step short of a root.
        new = ops.where(trusted, u - change, ops.where(close, u, (low + high) / 2))
        new = ops.where(error != error, math.nan, new)
        stop = close | ~(abs(new - u) > 2e-16 * abs(u))
        return count + 1, stop, new, low, high, abs(new - u), last

    reach = ops.full_like(target, _REACH)
    start = ops.zeros_like(target) if guess is None else spread(inverse(guess), target.shape)
    start = ops.clip(ops.where(start != start, 0, start), -700, 700)
    state = (0 * reach, ~ops.isfinite(target), start, -reach, reach, 4 * reach, 4 * reach)
    u = while_any(lambda s: (s[0] < _MOST_STEPS) & ~s[1], step, state)[2]
    # A root beyond the range of floats leaves the search at the last of them.
    x = forward(u)
    x = ops.where(abs(x) > 1.797e308, x * math.inf, ops.where(abs(x) < 2e-323, 0, x))
    return ops.where(target != target, math.nan, x)


def search(d: Distribution, level: Level) -> Tensor:
    """The quantiles of a distribution on whole numbers: strides that double, then bisection."""
    d, level = _constant(d), ops.stop_gradient(level)
    upper, target = level.upper, level.log_tail
    target = spread(target, d.batch_shape)
    slack = 1e-14 * (1 + abs(target))  # The rounding of a log tail.

    def middle(low: Tensor, high: Tensor) -> Tensor:
        return ops.floor(ops.minimum(low + 4 * abs(low) + 8, low / 2 + high / 2))

    def open_(low: Tensor, high: Tensor) -> Tensor:
        return (middle(low, high) > low) & (middle(low, high) < high) & ops.isfinite(target)

    def step(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        low, high = state
        k = middle(low, high)
        tail = _log_tail(d, k, upper)
        short = ops.where(upper, tail > target + slack, tail < target - slack)
        return ops.where(short, k, low), ops.where(short, high, k)

    first, last = (ops.zeros_like(target) + x for x in d.support.ends)
    return while_any(lambda state: open_(*state), step, (first - 1, last))[1]

"""What products with a Hessian too large to form can show: its units, and if it is a minimum's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from probkit.core.conjugate import VOUCHING, Conjugate
from probkit.optim.solvers.backends import Array
from probkit.optim.solvers.directions import Product
from probkit.optim.solvers.problem import NO, NONE, Ending, Problem, Search, norm, scattered
from probkit.optim.solvers.quadratic import Quadratic, quadratic
from probkit.optim.solvers.termination import conclude

_PROBES = np.array([2, 2, 2, 2, 2, 4, 16])  # Rough rescalings fix wild units; the last is fine.
_POWER_STEPS = 3  # The largest eigenvalue only sets the level of rounding, so it may be rough.
_LEAST_PRODUCTS = 5000  # A check may take these, and two more for each evaluation of the search.
_ROUGH = 1e-4  # A share of a step, or of a valley's radius, that is too small to matter.
_FADED = 0.75  # Newton's step takes under 0.64 of the curvature of any power of an unknown.
_LENGTHS = 16  # Each a quarter of the last, down to where a parabola is lost in rounding.


def equilibrated(xp: Any, times: Callable[[Array], Array], scale: Array) -> Array:
    """Scales under which a matrix's rows have about unit length (Bradley and Murray, 2011)."""
    ends = np.cumsum(_PROBES)

    def probe(state: Any) -> Any:
        i, scale, squares = state
        signs = xp.copysign(1.0, scattered(len(scale), i))
        squares = squares + (times(signs / scale) / scale) ** 2
        count = ((ends == i + 1) * _PROBES).sum()  # Zero within a batch of probes.
        known = (count > 0) & (squares > 0) & xp.isfinite(squares)
        scale = xp.where(known, scale * (squares / count) ** 0.25, scale)
        return i + 1, scale, xp.pick(count > 0, xp.zeros_like(squares), squares)

    return xp.while_loop(lambda s: s[0] < ends[-1], probe, (NONE, scale, xp.zeros_like(scale)))[1]


def examined(
    problem: Problem, search: Search, product: Product, eps: float, scale: Array
) -> Search:
    """The verdict of the whole Hessian on a minimum within a subspace, or a step down from it.

    Conjugate gradients ask whether all eigenvalues are above rounding, and if not, whether any is
    clearly below zero. The products' relative error is `eps`.
    """
    xp, search = problem.xp, search._replace(ending=Ending.RUNNING.code)
    start = scattered(len(scale), NONE)
    hessian = _Hessian(problem, search, product, scale, problem.free(search.here))
    if problem.bounds is not None:  # The curvature may be infinite on a bound.
        sound = problem.inside(search.here.x) | xp.isfinite(hessian.times(start * hessian.free))
        hessian = hessian._replace(free=hessian.free & sound)
    start = start * hessian.free
    floor = xp.maximum(16 * eps * hessian.largest(start), 1e-100)

    def ask(state: Any) -> Any:
        asked, _, last = state
        shift = xp.pick(asked == 0, -floor, floor**0.6)  # What a quadratic model counts as convex.
        return asked + 1, last.direction, hessian.solved(start, VOUCHING, shift)

    again = lambda state: (state[0] == 0) | ((state[0] == 1) & (state[2].bend <= 0))
    asked, flat, last = xp.while_loop(again, ask, (NONE, start, Conjugate.start(start)))
    saddle, vouched = last.bend <= 0, last.reached(VOUCHING)
    strict = xp.cond(vouched & (asked == 1), lambda: ~hessian.fades(last.solution), lambda: NO)
    step_down = lambda: _step_down(hessian, xp.pick(saddle, last.direction, flat), saddle)
    judged, lower = xp.cond(asked > 1, step_down, lambda: (search, NO))
    judged = problem.end(judged, Ending.FLAT_MINIMUM, vouched & ~lower)
    judged = problem.end(judged, Ending.UNCONFIRMED, ~lower)
    # The weakest direction, in which an inflection would lie, may be outside the subspace.
    weakest = lambda: conclude(problem, search, hessian.model(last.solution))
    return xp.cond(strict, weakest, lambda: judged)


class _Hessian(NamedTuple):
    """The Hessian where a search stands, in its `free` unknowns times `scale`."""

    problem: Problem
    search: Search
    product: Product
    scale: Array
    free: Array

    @property
    def reach(self) -> Array:
        """A length over which the objective may change altogether."""
        here = self.search.here
        reach = norm(self.scale * here.x) + abs(here.value) ** 0.5
        return self.problem.xp.pick(reach > 0, reach, 1.0)

    def times(self, v: Array) -> Array:
        image = self.product(self.search, self.search.here, v / self.scale) / self.scale
        return self.problem.xp.where(self.free, image, 0.0)

    def largest(self, v: Array) -> Array:
        """About the size of its largest eigenvalue, by the power method."""
        xp = self.problem.xp
        power = lambda s: (s[0] + 1, self.times(s[1] / xp.maximum(norm(s[1]), 1e-300)))
        return norm(xp.while_loop(lambda s: s[0] < _POWER_STEPS, power, (NONE, v))[1])

    def model(self, v: Array) -> Quadratic:
        """The quadratic model along `v` alone."""
        unit, gradient = v / norm(v), self.search.here.gradient / self.scale
        bend, vectors = self.times(unit) @ unit[:, None], unit[:, None]
        return quadratic(self.problem.xp, bend, vectors, gradient @ vectors, self.scale, 0.0, 0.0)

    def solved(self, b: Array, goal: Array, shift: Array = 0.0) -> Conjugate:
        """Where conjugate gradients end, with `shift` added to the eigenvalues."""
        most = _LEAST_PRODUCTS + 2 * self.search.evaluations
        advance = lambda c: c.advanced(lambda v: self.times(v) + shift * v)
        return self.problem.xp.while_loop(
            lambda c: c.going(goal, most), advance, Conjugate.start(b)
        )

    def fades(self, weak: Array) -> Array:
        """Whether the curvature along `weak` is only there because the search stopped short.

        Beside a curved valley of minima it is as small as the gradient, and Newton's step ends it.
        """
        problem, here = self.problem, self.search.here
        gradient, bend = here.gradient * self.free / self.scale, weak @ self.times(weak)

        def after_step() -> Array:
            step = self.solved(-gradient, _ROUGH * norm(gradient)).solution
            there = problem.at(self.search, here.x + step / self.scale)[1]
            moved = self._replace(search=self.search._replace(here=there))
            return abs(weak @ moved.times(weak) - bend) > _FADED * bend

        slight = _ROUGH * self.reach * bend < norm(gradient) * (weak @ weak)
        return problem.xp.cond(slight, after_step, lambda: NO)


def _step_down(hessian: _Hessian, direction: Array, saddle: Array) -> tuple[Search, Array]:
    """The search after a step either way along a scaled direction, if one helps; and whether."""
    problem, xp, here = hessian.problem, hessian.problem.xp, hessian.search.here

    def probe(state: Any) -> Any:
        i, search, step, _ = state
        search, trial = problem.at(search, here.x + step)
        lower = trial.value < here.value - problem.noise(search)
        lower |= saddle & (problem.decrease(search, trial) > 0)
        search = xp.cond(lower, lambda: problem.move(search, trial), lambda: search)
        return i + 1, search, -step / xp.pick(i % 2 == 0, 1.0, 4.0), lower

    start = NONE, hessian.search, hessian.reach / norm(direction) * direction / hessian.scale, NO
    _, search, _, lower = xp.while_loop(lambda s: (s[0] < 2 * _LENGTHS) & ~s[3], probe, start)
    return search, lower

"""Searching where a variance of zero is an ordinary point.

On a log scale a singular fit lies at infinity. The search therefore runs over the scales of random
effects themselves, and over the Cholesky factor of a covariance, with signs free (Bates and others,
2015). The likelihood is even in each diagonal entry, so at zero it has a minimum like any other.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import cho_factor, cho_solve, null_space

from probkit import distributions as dist
from probkit.infer.fitting.differences import Differenced
from probkit.infer.fitting.integrated import Integrated
from probkit.infer.fitting.kinked import blame_for_kinks, judged_at_kink, may_peak_at_kink
from probkit.infer.fitting.plateaus import descend_holding, with_held
from probkit.infer.fitting.roles import effect_scales
from probkit.infer.fitting.search import EXACT, NoStart, Optimum, whiten
from probkit.infer.graph.sites import per_entry

_FLOOR = 1e-5  # Of a scale's starting value. Below, the objective is continued as a parabola.
_ZERO = 1e-7  # What stands for zero: its square is lost in the likelihood, but it has a log.
_CANCELLED = 1e6  # In factorising the effects' Hessian at a floor. Zero then has six digits left.
_LEVEL = 1e-3  # A slope in the log of a scale: it is then 0.03 standard errors from zero.
_NEGLIGIBLE = 1e-3  # In standard errors: a scale this small is at zero.
_APPROACHES = 6  # Steps of `_approach`, each of which changes a scale by a factor of e at most.
_SCORINGS = 10  # Steps of `_scoring`, which needs about five.
_SCORED = 1e-5  # A gain from which one quasi-Newton step does the rest.
_FARTHEST = 1.0  # In the log of a scale. The information holds no further than that.
_LEAST_INFORMATION = 1e-6  # Beside its diagonal, as for a search's first basis.
_INSIDE = 0.3  # A scale that is well clear of zero.
_CLEAR = 100.0  # Lifted floors: the same, at a few standard errors.
_NEXT_TO = 9e-6  # Of that: the largest scale, so the least rounding, that is reported as zero.
_LOST = (
    "The fit did not converge: the search went where the random effects' mode is lost in rounding. "
    "Use simpler random effects, priors, or other values of init=."
)
_SPIKE = (
    "The fit did not converge: Laplace's approximation breaks down, where a random effect's "
    "density is flat on top and about to have two modes. Heavy tails or zero inflation can do "
    "that. Use quadrature=, sample(), simpler random effects, or other values of init=."
)
# Times the gentlest slope so far. On the way to a minimum, slopes seldom grow fiftyfold.
_STEEPER = 1e3


class _AtSpike(Exception):
    """The search has run into a spike, at the point that is its argument."""


class _Block:
    """One Cholesky factor: the places in `x` of its rows' log lengths, then of its correlations."""

    def __init__(self, scales: Any, correlations: Any, x: np.ndarray) -> None:
        self.places, self.size = np.array([*scales, *correlations], int), len(scales)
        self.below, self.log_units = np.tril_indices(self.size, -1), x[scales]

    def matrix(self, t: np.ndarray) -> np.ndarray:
        """The factor, whose diagonal takes the scales' places."""
        factor = np.diag(t[self.places[: self.size]])
        factor[self.below] = t[self.places[self.size :]]
        return factor

    def start(self, x: np.ndarray) -> np.ndarray:
        factor = (
            dist.cholesky_correlation.bijector.forward(x[self.places[self.size :]]).numpy()
            if self.size > 1
            else np.ones((1, 1))
        )
        return np.append(factor.diagonal(), factor[self.below])

    def coordinates(self, t: np.ndarray) -> np.ndarray:
        """Its part of `x`. It is analytic, so a complex step gives its derivative."""
        factor = self.matrix(t)
        factor = factor * np.sign(factor.diagonal().real)
        tails = np.cumsum((factor**2)[:, ::-1], axis=1)[:, ::-1]  # Of each row, from each entry on.
        partial = np.arcsinh(factor[self.below] / np.sqrt(tails[self.below[0], self.below[1] + 1]))
        return np.append(self.log_units + np.log(tails[:, 0]) / 2, partial)


class _OverFactors(Differenced):
    """A marginal likelihood over `t`, which is `x` with those blocks in other terms.

    It serves one search, which it ends by `_AtSpike`: a spike has no bottom to be found.
    """

    def __init__(self, marginal: Integrated, blocks: list[_Block]) -> None:
        self.marginal, self.blocks, self.size = marginal, blocks, marginal.size
        self.own, self.diagonal = np.zeros((2, self.size), bool)
        for block in blocks:
            self.own[block.places] = self.diagonal[block.places[: block.size]] = True
        self.linear, self.variances = marginal.linear & ~self.own, marginal.variances | self.own
        self.one_sided, self.has_information = marginal.one_sided, marginal.has_information
        self.floor = np.full(self.size, _FLOOR)
        self._lowest = self._gentlest = np.inf
        self._charted = (np.full(self.size, np.nan),) * 2  # The last `t`, and its `x`.

    def chart(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`x`, and its Jacobian."""
        x, slopes, tiny = t.copy(), np.eye(self.size), 1e-30
        for block in self.blocks:
            x[block.places] = block.coordinates(t)
            for j in block.places:
                slopes[block.places, j] = (
                    block.coordinates(t + 1j * tiny * (np.arange(self.size) == j)).imag / tiny
                )
        return x, slopes

    def _raised(self, t: np.ndarray) -> np.ndarray:
        return np.where(self.diagonal & (abs(t) < self.floor), np.copysign(self.floor, t), t)

    def lift_floors(self, t: np.ndarray) -> bool:
        """If rounding swamps the objective at `t`, lift floors as far as it is level; and say so.

        A narrow prior that links effects, as a walk's does, swamps the data in their Hessian.
        """
        t = self._raised(t)
        if self.marginal.cancellation(self.chart(t)[0]) < _CANCELLED:
            return False
        for i in np.flatnonzero(self.diagonal).tolist():
            self.floor[i] = self._level_below(t, i)
        return bool((self.floor > _FLOOR).any())

    def _level_below(self, t: np.ndarray, index: int) -> float:
        """How far above `t` the objective stays level in one scale, or else the first floor."""

        @cache
        def slope(scale: float) -> float:
            at = np.where(np.arange(self.size) == index, scale, t)
            return abs(self.value_and_grad(at)[1][index] * scale)

        scale = max(abs(t[index]), 1.0)
        while scale < 1 / _FLOOR and slope(scale) < _LEVEL:  # The start itself may be that low.
            scale *= 2
        while (scale := scale / 2) > abs(t[index]):
            if max(slope(scale), slope(2 * scale) / 4) < _LEVEL:  # A minimum is level just once.
                return scale
        return _FLOOR

    def value_and_grad(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        raised = self._raised(x)
        at, slopes = self.chart(raised)
        self._charted = x, at
        value, gradient = self.marginal.value_and_grad(at)
        if value < self._lowest:
            slope = abs(gradient).max(initial=1)
            self._lowest, self._gentlest = value, min(self._gentlest, slope)
            if slope > _STEEPER * self._gentlest and self.marginal.is_at_spike(at):
                raise _AtSpike(at)
        gradient, low = gradient @ slopes, raised != x
        curvature = gradient[low] / raised[low]
        gradient[low] = curvature * x[low]
        return value + curvature @ (x**2 - raised**2)[low] / 2, gradient

    def is_exact(self, x: np.ndarray) -> bool:
        t, at = self._charted
        return self.marginal.is_exact(at if (t == x).all() else self.chart(self._raised(x))[0])

    def columns(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        at, slopes = self.chart(self._raised(x))
        return slopes.T @ self.marginal.columns(at, directions)

    def information(self, x: np.ndarray) -> np.ndarray:
        """Near zero a scale carries none, and its curvature is that of an even function."""
        at, slopes = self.chart(raised := self._raised(x))
        matrix = self.marginal.information(at)
        even = (
            self.marginal.value_and_grad(at)[1] @ slopes / np.where(self.diagonal, raised, np.inf)
        )
        return slopes.T @ matrix @ slopes + np.diag(abs(even))

    def descend(self, t: np.ndarray) -> tuple[Optimum, np.ndarray]:
        """As `descend_holding`, and an optimum may lie on a kink."""
        found, held = descend_holding(self, t)
        if not found.proper and may_peak_at_kink(self.marginal):
            found = judged_at_kink(self, found)
        return found, held


def _blocks(marginal: Integrated, x: np.ndarray) -> list[_Block]:
    model, position = marginal.model, np.cumsum(marginal.outer) - 1
    sites, scales = model.sites.sites, effect_scales(model, past_links=False)
    places = lambda name: position[model.layout.unknowns[name].span]
    logs = [
        n for n in sites if n in scales and sites[n].support in (dist.positive, dist.nonnegative)
    ]
    blocks = []
    for name, site in sites.items():
        if site.scales and set(site.scales) <= set(logs):
            blocks.append(_Block(np.concatenate([*map(places, site.scales)]), places(name), x))
            logs = [other for other in logs if other not in site.scales]
    return blocks + [_Block([i], [], x) for name in logs for i in places(name)]


def _approach(marginal: Integrated, x: np.ndarray, blocks: list[_Block]) -> np.ndarray:
    """A point near the optimum, by fixed-point steps for the scales (MacKay, 1992).

    Far above its best value, a scale's objective is concave, and quasi-Newton steps wander. Where a
    scale multiplies its effects, the determinant and the fit pull it opposite ways, and their ratio
    says how far to go. The coefficients take Newton's steps meanwhile.
    """
    scales, others = np.zeros(len(x), bool), np.ones(len(x), bool)
    for block in blocks:
        scales[block.places[: block.size]], others[block.places] = True, False
    value, curvature = marginal.value(x), None
    for _ in range(_APPROACHES if np.isfinite(value) else 0):
        determinant, fit = marginal.gradient_parts(x)
        opposed, step = scales & (determinant > 0) & (fit < 0), np.zeros(len(x))
        step[opposed] = np.log(-fit[opposed] / determinant[opposed]).clip(-2, 2) / 2
        if curvature is None:
            curvature = marginal.columns(x, np.eye(len(x))[:, others])[others]
        with suppress(np.linalg.LinAlgError):
            step[others] = -cho_solve(
                cho_factor(curvature, check_finite=False), (determinant + fit)[others]
            )
        if not opposed.any() or not (gain := value - marginal.value(x + step)) > 0:
            break
        x, value = x + step, value - gain
        if gain < 1:
            break
    return x


def _scoring(marginal: Integrated, x: np.ndarray) -> np.ndarray:
    """As `_approach`, by Fisher's scoring in the variances, which one step solves if balanced.

    The information grows with the squares of the effects, as their pull on a scale does. So the
    ratio of the two pulls turns it into the expected one.
    """
    sites = marginal.model.sites.sites.values()
    logs = per_entry(sites, lambda s: s.support in (dist.positive, dist.nonnegative))[
        marginal.outer
    ]
    value = marginal.value(x)
    for _ in range(_SCORINGS if np.isfinite(value) else 0):
        determinant, fit = marginal.gradient_parts(x)
        opposed = logs & (determinant > 0) & (fit < 0)
        root = np.sqrt(np.divide(determinant, -fit, out=np.ones(len(x)), where=opposed))
        matrix = root[:, None] * marginal.information(x) * root
        basis = whiten(matrix, np.eye(len(x)), _LEAST_INFORMATION)[0]
        step = -basis @ (slope := (determinant + fit) @ basis)
        if not (promised := slope @ slope / 2) > _SCORED:
            break
        step[logs] = np.log(np.maximum(1 + 2 * step[logs], np.exp(-2 * _FARTHEST))) / 2
        step[marginal.variances] = step[marginal.variances].clip(-_FARTHEST, _FARTHEST)
        if not (gain := value - marginal.value(x + step)) > 0:
            break
        x, value = x + step, value - gain
        if gain < promised / 4:  # As near a boundary, where these are the wrong coordinates.
            break
    return x


def descend_to_boundary(marginal: Integrated, x: np.ndarray, **_: Any) -> Optimum:
    """As `descend`, but an optimum at which a variance is zero is a proper, singular one."""
    found = _descend(marginal, x)
    if (
        not found.settled
        and found.reason not in (_SPIKE, EXACT)
        and (why := blame_for_kinks(marginal))
    ):
        found.reason = f"The fit did not converge: {why}"
    return found


def _descend(marginal: Integrated, x: np.ndarray) -> Optimum:
    with suppress(NoStart):
        try:
            found = with_held(*_over_factors(marginal, x))
        except _AtSpike as spike:
            found = Optimum.given_up(at := spike.args[0], marginal.value(at), _SPIKE)
        if found.reason == EXACT:
            return Optimum.given_up(
                at := marginal.short_of_exact(found.x, x), marginal.value(at), EXACT
            )
        if not found.settled and marginal.is_at_spike(found.x):  # It may have started in one.
            found.reason = _SPIKE
        if found.proper or np.isfinite(marginal.value(found.x)):
            return found
    # Where rounding swamps the inner search, a mode that it found once may not be found again.
    best = marginal.best_mode(x)
    return Optimum.given_up(best.x, best.value, _LOST)


def _over_factors(marginal: Integrated, x: np.ndarray) -> tuple[Optimum, np.ndarray]:
    """As `descend_holding`."""
    if not (blocks := _blocks(marginal, x)):
        return _OverFactors(marginal, []).descend(x)
    if marginal.has_information:
        x = _scoring(marginal, x)
    elif marginal.one_sided:
        x = _approach(marginal, x, blocks)
    objective, t = _OverFactors(marginal, _blocks(marginal, x)), x.copy()
    for block in blocks:
        t[block.places] = block.start(x)
    found, held = objective.descend(t)
    if found.reason != EXACT and objective.lift_floors(found.x):
        found, held = objective.descend(found.x)
    t, errors = found.x.copy(), np.linalg.norm(np.hstack([found.basis, found.doubtful]), axis=1)
    clear = np.maximum(_INSIDE, _CLEAR * objective.floor)
    small = abs(t) < _NEGLIGIBLE * np.minimum(errors, clear / _INSIDE)
    pinned = objective.diagonal & small
    for block in blocks:  # The correlations of an effect that has vanished mean nothing.
        vanished = ~np.asarray(block.matrix(~small).any(axis=1))
        pinned[block.places[block.size :]] = vanished[block.below[0]]
    zero = np.where(objective.floor > _FLOOR, _NEXT_TO * clear, _ZERO)
    t[pinned] = (zero * objective.diagonal)[pinned]
    x, slopes = objective.chart(t)
    # Below a zero on its diagonal, a factor's columns can turn without changing the covariance.
    turning = abs(found.doubtful[~objective.own] * found.scale[~objective.own, None]) < 1e-3
    if found.reason:
        return replace(
            found, x=x, basis=slopes @ found.basis, doubtful=slopes @ found.doubtful
        ), held
    if not found.settled or (found.doubtful.size and not (pinned.any() and turning.all())):
        return _diagnosed(marginal, objective, found, pinned)
    basis = (
        found.basis @ null_space(found.basis[pinned] / errors[pinned, None], 1e-6)
        if pinned.any()
        else found.basis
    )
    basis = slopes[:, ~pinned] @ basis[~pinned]
    scale = 1 / np.maximum(np.linalg.norm(basis, axis=1), 1e-150)
    if not pinned.any():
        return replace(found, x=x, basis=basis, scale=scale), held
    inside = objective.chart(np.where(pinned & objective.diagonal, clear, t))[0]
    away = slopes[:, pinned & objective.diagonal]
    away = away / np.linalg.norm(away, axis=0)
    return Optimum(
        x, marginal.value(x), basis, away, scale, True, inside=inside, inward=away.shape[1]
    ), held


def _diagnosed(
    marginal: Integrated, objective: _OverFactors, found: Optimum, pinned: np.ndarray
) -> tuple[Optimum, np.ndarray]:
    """Something else is amiss, which the search in the model's own coordinates can name."""
    t = np.where(pinned & objective.diagonal, objective.floor, objective._raised(found.x))
    x = objective.chart(t)[0]
    return _OverFactors(marginal, []).descend(
        x if np.isfinite(marginal.value(x)) else objective.chart(found.x)[0],
    )

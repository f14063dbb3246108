"""What objectives share whose random effects are integrated out around their mode."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from probkit import distributions as dist
from probkit.infer.fitting.cholesky import Elimination, Factorisation, damped_factor
from probkit.infer.fitting.differences import Differenced
from probkit.infer.fitting.effects import Effects
from probkit.infer.fitting.objective import ScoreProducts
from probkit.infer.graph.sites import per_entry
from probkit.infer.graph.trace import ModelGraph

_MANY_ROWS = 20_000  # With so many, one-sided differences are right to a thousandth.
_SHARPEST = 1e13  # Then a Hessian's factor has three digits left, and no search settles.
_RETREATS = 20  # So each widens a scale about fivefold at most.
_PULL = 0.25  # On the log of a scale. Each row that is fitted exactly adds a half or more.
_PROMISED = 10.0  # A rise that a slope promises. Out of a spike, the objective rises by about 1.


class Mode(NamedTuple):
    """The effects that are likeliest at `x`, and the objective there."""

    x: np.ndarray
    u: np.ndarray
    entries: np.ndarray  # Of their Hessian.
    factor: Factorisation
    value: float
    prior: float
    gradient: list[tuple[np.ndarray, np.ndarray]]  # Its parts, once they are needed.
    more: Any = None  # What else a subclass keeps.


class Integrated(Differenced):
    """The objective of some `outer` coordinates. Its density may be `quadratic` in others."""

    quadratic: bool

    def __init__(self, model: ModelGraph, outer: np.ndarray) -> None:
        self.model, self.outer, self.size = model, outer, int(outer.sum())
        sites = model.sites.sites.values()
        self._real = per_entry(sites, lambda site: site.support == dist.real)[outer]
        self.count = len(outer) - self.size
        places, unknowns = np.cumsum(~outer) - 1, model.layout.unknowns.values()
        inner = [places[u.span] for u in unknowns if u.latent]
        self._neighbours = [slice(own[0], own[-1]) for own in inner if len(own) > 1]
        self.one_sided = model.data.length > _MANY_ROWS and self.count > _MANY_ROWS // 100
        self.restart()

    def _plan(self, keys: np.ndarray, strata: np.ndarray) -> None:
        """Prepare to factorise Hessians with entries at these `keys`."""
        self._keys, self._order = keys, Elimination(keys, self.count, strata)
        self._diagonal = np.searchsorted(keys, np.arange(self.count) * (self.count + 1))

    def _found(self, x: np.ndarray) -> Mode | None:
        """The mode at `x`, if there is one."""
        raise NotImplementedError

    def gradient_parts(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient that the determinant has with the mode held still, and the rest."""
        raise NotImplementedError

    def _moves(self, mode: Mode, directions: np.ndarray) -> np.ndarray:
        """How the mode moves as `x` does along each column of `directions`."""
        raise NotImplementedError

    def restart(self) -> None:
        """Forget the modes found so far, so that a search does not depend on earlier ones."""
        self._last: Mode | None = None
        self._best: Mode | None = None
        self._sharpest = _SHARPEST
        self.init: np.ndarray | None = None  # The user's starts for the effects, or NaN.
        self._factored: tuple[np.ndarray, Factorisation] | None = None

    def _factor(self, entries: np.ndarray) -> tuple[Factorisation, bool]:
        """The Hessian's factorisation, or failing that a damped one, and which it is."""
        if self._factored and np.array_equal(self._factored[0], entries):
            return self._factored[1], True
        factor, exact = damped_factor(self._order, entries, self._diagonal)
        self._factored = (entries, factor) if exact else self._factored
        return factor, exact

    def _mode(self, x: np.ndarray) -> Mode | None:
        for known in (self._last, self._best):
            if known is not None and np.array_equal(known.x, x):
                return known
        with np.errstate(all="ignore"):
            mode = self._found(x)
        if mode is not None:
            self._last = mode
            if self._best is None or mode.value < self._best.value:
                self._best = mode
        return mode

    def value(self, x: np.ndarray) -> float:
        mode = self._mode(x)
        return math.inf if mode is None else mode.value

    def log_likelihood(self, x: np.ndarray) -> float:
        mode = self._mode(x)
        return -math.inf if mode is None else mode.prior - mode.value

    def value_and_grad(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        mode = self._mode(x)
        if mode is None:
            return math.inf, np.full(self.size, np.nan)
        return mode.value, np.add(*self.gradient_parts(x))

    def is_at_spike(self, x: np.ndarray) -> bool:
        """Whether the determinant is about to vanish, so that the objective falls as its logarithm.

        A short step uphill then rises far less than the slope promises, and by the determinant.
        """
        (value, gradient), mode = self.value_and_grad(x), self._mode(x)
        if self.quadratic or mode is None or not 1 < (square := gradient @ gradient) < math.inf:
            return False
        if (above := self._mode(x + _PROMISED * gradient / square)) is None:
            return False
        growth = above.factor.log_determinant - mode.factor.log_determinant
        return bool(0 < self.value(above.x) - value < min(growth, _PROMISED / 2))

    def is_exact(self, x: np.ndarray) -> bool:
        """Rounding swamps the effects' Hessian long before a scale is as narrow as the data's own.

        So this asks whether the data fix the effects to that many digits, and each way to blur them
        fits worse. A scale that only tends to a limit makes no difference by then.
        """
        mode = self._mode(x)
        if mode is None or not (sharpness := self._sharpness(mode)) > self._sharpest:
            return False
        steps = np.eye(self.size)[self.variances]
        near = [self._mode(x + step) for step in (*steps, *-steps)]
        blurred = [m.value for m in near if m and self._sharpness(m) < sharpness / 2]
        if all(near) and not blurred:  # A fixed scale does it, so spare the next points this test.
            self._sharpest = math.inf
        return bool(blurred) and min(blurred) > mode.value + _PULL

    def short_of_exact(self, x: np.ndarray, start: np.ndarray) -> np.ndarray:
        """An exact fit, with its variances far enough back towards `start` to give effects."""
        for share in np.linspace(0, 1, _RETREATS):
            mode = self._mode(back := x + share * (start - x) * self.variances)
            if mode and self._sharpness(mode) < _SHARPEST:
                return back
        return x

    def cancellation(self, x: np.ndarray) -> float:
        if (mode := self._mode(x)) is None:
            return math.inf
        return float((mode.entries * mode.factor.inverse())[self._diagonal].max(initial=1))

    def _sharpness(self, mode: Mode) -> float:
        """How far a site's effects usually are from the next, in standard errors, squared."""
        variances = 1 / mode.entries[self._diagonal]
        squares = np.diff(self._in_hessian(mode)) ** 2 / (variances[1:] + variances[:-1])
        if not squares.max(initial=0) > _SHARPEST / 2:
            return 0.0  # As in any ordinary fit.
        within = (squares[span] for span in self._neighbours)
        return max((np.partition(x, len(x) // 2)[len(x) // 2] for x in within), default=0.0)

    def _in_hessian(self, mode: Mode) -> np.ndarray:
        """The effects, in the coordinates of their Hessian."""
        return mode.u

    def expected_information(self, x: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The Hessian without its entries between unrestricted parameters and the others.

        In a linear mixed model those have mean zero, and the coefficients' block is exact.
        """
        total = np.zeros((basis.shape[1],) * 2)
        for block in (self._real, ~self._real):
            part = np.linalg.lstsq(basis, basis * block[:, None])[0]
            total += part.T @ part
        return total

    def score_products(self, x: np.ndarray, basis: np.ndarray, groups: Any) -> ScoreProducts:
        raise ValueError(
            "a robust or clustered covariance needs independent rows, but integrating out random "
            "effects leaves them coupled; use the observed one, or cluster a model without them"
        )

    def _required(self, x: np.ndarray) -> Mode:
        mode = self._mode(x)
        if mode is None:
            raise ValueError("the random effects have no mode at these parameters")
        return mode

    def best_mode(self, x: np.ndarray) -> Mode:
        """The mode with the lowest objective so far, or failing any, that at `x`."""
        return self._best or self._required(x)

    def complete(self, x: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mode = self._required(x)
        vector, moves = np.empty(len(self.outer)), np.empty((len(self.outer), basis.shape[1]))
        vector[self.outer], moves[self.outer] = x, basis
        vector[~self.outer], moves[~self.outer] = mode.u, self._moves(mode, basis)
        return vector, moves

    def effects(self, x: np.ndarray) -> Effects:
        mode = self._required(x)
        return Effects(self.count, self._keys, mode.entries, mode.factor)

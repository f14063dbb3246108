"""Integrating random effects out, by the Laplace approximation.

With f(x, u) minus the joint log density, û(x) its minimum over the effects and H its Hessian there,
the objective is f(x, û) + log det(H / 2π) / 2. Its gradient is exact: that of the determinant is
the derivative of tr(H⁻¹ H) with the inverse held fixed, which needs H⁻¹ only where H is nonzero.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.batching import vmap
from probkit.core.derivatives import Linearization, grad, jvp, value_and_grad
from probkit.core.tensor import Tensor
from probkit.infer.fitting.colouring import Colouring
from probkit.infer.fitting.integrated import Integrated, Mode
from probkit.infer.fitting.joint import Joint
from probkit.infer.graph.programs import Function
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.graph.values import at_prior_means, starting_point

_NEWTON_STEPS = 60  # Newton's method takes under ten; the rest are for damped steps from afar.
_RETREATS = 40  # Each to a quarter of a step. So many in one search mark a point not worth having.
_INSISTENCE = 30  # Times those limits. Down an exponential, a step gains one of up to 700 units.
_CHORD_STEPS = 12  # With an earlier factor. Each must cut the gain tenfold, or Newton takes over.
_COSTLY_FACTOR = 200  # The size of its dense part, from which a factor costs several gradients.
_ARRIVED = 1e-22  # A gain, beside the objective, that leaves the determinant right to 1e-9.
_SLIGHT = 3.0  # A mode with so much less log mass, for each effect that differs, has under 5%.
_ARMIJO = 1e-4  # The share of its promised gain that a step must make (Nocedal and Wright, 3.1).


def _second_order(joint: Function, x: Tensor, w: Tensor, v: Tensor) -> Any:
    """The gradient in `w`, the Hessian's products with the rows of `v`, and the joint's values."""

    def slope(at: Tensor) -> Any:
        values, gradient = value_and_grad(lambda w: tuple(joint(x, w)), has_aux=True)(at)
        return gradient, values

    linear = Linearization(slope, w, has_aux=True)
    push = lambda direction: linear.push([direction])[0]
    return linear.value, vmap(push)(v) if len(v) > 1 else push(v[0])[None], linear.aux


def _third_order(
    joint: Function, x: Tensor, w: Tensor, v: Tensor, weights: Tensor, z: Tensor, own: Tensor
) -> Any:
    def total(x: Tensor, w: Tensor) -> Tensor:
        gradient, product, (value, _) = _second_order(joint, x, w, v)
        return own * value + ops.sum(weights * product) - ops.sum(z * gradient)

    return grad(total, (0, 1))(x, w)


def _mixed_order(joint: Function, x: Tensor, w: Tensor, dx: Tensor, dw: Tensor) -> Any:
    """The whole Hessian times a direction, in its two parts."""
    return jvp(grad(lambda x, w: joint(x, w)[0], (0, 1)), (x, w), (dx, dw))[1]


class Marginal(Integrated):
    """The objective of a model with its random effects, and any parameters `integrated`, gone.

    Where the density is `quadratic` in those, one Newton step finds their mode, and the parameters
    that their Hessian does not depend on are `linear`.
    """

    def __init__(
        self, model: ModelGraph, integrated: Collection[str] = (), *, patient: bool = True
    ) -> None:
        self.joint = joint = Joint(model, integrated)
        super().__init__(model, joint.outer)
        curving, curved = joint.curvature_inputs()
        self.quadratic, self.linear = not curved, ~curving & (not curved)
        self.variances = curving & ~(self._real & curved)
        self._vector = starting_point(model)[0] if integrated else np.zeros(len(self.outer))
        self._centred = None if model.definition.recipe else at_prior_means(model)
        self._whole = joint.program.compiled(_mixed_order)
        self._second = joint.program.compiled(_second_order, patient)
        self._third = joint.program.compiled(_third_order, patient)
        self._colouring = colouring = Colouring(joint.pattern(), joint.strata)
        merged = joint.index[colouring.rows] * joint.count + joint.index[colouring.columns]
        keys, self._target = np.unique(merged, return_inverse=True)
        self._plan(keys, joint.effect_strata)

    def _expand(
        self, x: np.ndarray, u: np.ndarray, entries: Any = None
    ) -> tuple[float, float, np.ndarray, Any]:
        """The joint objective, the priors' part, its gradient in `u` and its Hessian's entries.

        Those may be known already.
        """
        w = u[self.joint.index]
        results: list[Any] = []

        def product(v: np.ndarray) -> np.ndarray:
            results[:] = self._second(x, w, v)
            return results[1]

        if entries is None:
            entries = np.bincount(self._target, self._colouring.read(product), len(self._keys))
        else:
            product(self._colouring.batches[0].members)
        value, prior = map(float, results[2])
        gradient = self.joint.collect(results[0])
        finite = np.isfinite(value + gradient.sum() + entries.sum())
        return value if finite else math.inf, prior, gradient, entries

    def _start(self, x: np.ndarray) -> np.ndarray:
        """The effects at their priors' means, which in a formula are zero."""
        vector = self._vector.copy()
        vector[self.outer] = x
        return (self._centred(vector) if self._centred else vector)[~self.outer]

    def _found(self, x: np.ndarray) -> Mode | None:
        """Newton's method on the effects, from the first of these that leads to a mode.

        They are the user's `init`, the best mode so far, and the priors' means.
        """
        mode = None
        if self.init is not None:
            mode = self._newton(x, np.where(np.isnan(self.init), self._start(x), self.init))
        mode = mode or (self._best and self._newton(x, self._chord(x, self._best)))
        return mode or self._newton(x, self._start(x))

    def insist(self, x: np.ndarray) -> bool:
        """Look for the mode at a start for longer than a point that can be rejected is worth.

        It is True if there is none to be found, although the density is finite.
        """
        self._best = (mode := self._newton(x, self._start(x), _INSISTENCE)) or self._best
        return not mode and self._expand(x, self._start(x))[0] < math.inf

    def has_other_modes(self, x: np.ndarray) -> bool:
        """They are sought from the centre, and from either side of it and of the mode."""
        if self.quadratic:
            return False
        mode, centre = self._required(x), self._start(x)
        errors, reach = np.sqrt(mode.factor.inverse()[self._diagonal]), mode.u - centre
        # A leap far beyond all effects of its kind finds no mode, and can make an ODE stiff.
        longest = np.zeros((strata := self.joint.effect_strata).max() + 1)
        np.maximum.at(longest, strata, abs(reach) + errors)
        for start in (0, -reach, 2 * reach, reach + reach.std(), reach - reach.std()):
            other = self._newton(x, centre + start, longest=longest[strata])
            moved = other and np.count_nonzero(abs(other.u - mode.u) > errors)
            if other and moved and other.value - mode.value < _SLIGHT * moved:
                return True
        return False

    def _chord(self, x: np.ndarray, near: Mode) -> np.ndarray:
        """Steps with a nearby mode's factor, for as long as they converge quickly."""
        u, previous, before = near.u, near.u, math.inf
        still = np.zeros((self._colouring.width, len(self.joint.index)))
        costly = self._order.size > _COSTLY_FACTOR and not self.quadratic
        for _ in range(_CHORD_STEPS * costly):
            gradient = self.joint.collect(self._second(x, u[self.joint.index], still)[0])
            step = near.factor.solve(gradient[:, None])[:, 0]
            if not (gain := float(gradient @ step)) < before:
                return previous
            previous, u, before, slow = u, u - step, gain, gain > before / 10
            if slow or gain < _ARRIVED:
                break
        return u

    def _newton(
        self, x: np.ndarray, u: np.ndarray, effort: int = 1, longest: Any = math.inf
    ) -> Mode | None:
        value, prior, gradient, entries = self._expand(x, u)
        before, retreats = math.inf, 0
        for _ in range(effort * _NEWTON_STEPS if value < math.inf else 0):
            try:
                factor, exact = self._factor(entries)
            except np.linalg.LinAlgError:
                return None
            step = -factor.solve(gradient[:, None])[:, 0]
            gain = -float(gradient @ step)
            # Near the mode the gain squares at each step, until rounding holds it up.
            if gain < _ARRIVED * max(abs(value), 1) or before / 4 < gain < max(
                1e-8, 1e-13 * abs(value)
            ):
                total = value + (factor.log_determinant - len(u) * math.log(2 * math.pi)) / 2
                return Mode(x.copy(), u, entries, factor, total, prior, []) if exact else None
            before, trials = gain, min(_RETREATS, effort * _RETREATS - retreats)
            for length in 0.25 ** np.arange(trials) / (abs(step) / longest).max(initial=1):
                trial = self._expand(x, u + length * step, entries if self.quadratic else None)
                if trial[0] <= value - _ARMIJO * length * gain or (
                    gain < 1e-5 and trial[0] < math.inf
                ):
                    break
                retreats += 1
            else:
                return None
            u, (value, prior, gradient, entries) = u + length * step, trial
        return None

    def _mixed(self, mode: Mode, z: np.ndarray, own: float) -> np.ndarray:
        """The gradient in `x` of `own * f - z @ (the gradient of f in u)`."""
        index = self.joint.index
        zero = np.zeros((self._colouring.width, len(index)))
        arrays = mode.x, mode.u[index], zero, zero, z[index], np.array(own)
        return self._third(*arrays)[0]

    def gradient_parts(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mode = self._required(x)
        if mode.gradient:
            return mode.gradient[0]
        w, halves = mode.u[self.joint.index], mode.factor.inverse()[self._target] / 2
        direct, indirect, zero = np.zeros(self.size), np.zeros(len(w)), np.zeros(len(w))
        for members, entries, places in self._colouring.batches:
            weights = np.bincount(places, halves[entries], members.size).reshape(members.shape)
            in_x, in_w = self._third(x, w, members, weights, zero, np.array(0.0))
            direct += in_x
            indirect += in_w
        # The mode moves with x, which matters to the determinant alone.
        z = mode.factor.solve(self.joint.collect(indirect)[:, None])[:, 0]
        mode.gradient.append((direct, self._mixed(mode, z, 1.0)))
        return mode.gradient[0]

    def _moves(self, mode: Mode, directions: np.ndarray) -> np.ndarray:
        w = mode.u[self.joint.index]
        pulls = [self._whole(mode.x, w, dx, np.zeros(len(w)))[1] for dx in directions.T.copy()]
        return -mode.factor.solve(
            np.reshape([*map(self.joint.collect, pulls)], (-1, len(mode.u))).T
        )

    def columns(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """They leave out the determinant, and so are exact where that is constant."""
        if (mode := self._mode(x)) is None:
            return np.full(directions.shape, np.nan)
        index, used, found = self.joint.index, directions.any(axis=0), np.zeros(directions.shape)
        for j, du in zip(np.flatnonzero(used), self._moves(mode, directions[:, used]).T):
            found[:, j] = self._whole(x, mode.u[index], directions[:, j].copy(), du[index])[0]
        return found

    def effects_from(self, x: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """A draw of the effects from their normal at `x`, made from standard normal noise."""
        mode = self._required(x)
        return mode.u + mode.factor.root_times(noise[:, None])[:, 0]

"""Where the trust region's quadratic models come from: Hessians, Jacobians, or products.

Each kind has `measure(search, point, remembered)`, which gives the `Curvature` at a point, and
`model(curvature, point, free)`. `remembered` is the last scale, or zeros.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from probkit.optim.solvers.backends import Array
from probkit.optim.solvers.problem import NO, NONE, YES, Iterate, Problem, Search, norm, scattered
from probkit.optim.solvers.quadratic import Quadratic, quadratic

Product = Callable[[Search, Iterate, Array], Array]  # The Hessian at a point, times a vector.
_SUBSPACE = 30  # Lanczos vectors: enough to finish what L-BFGS leaves.
_MOST_WIDTHS = 12  # Each is 30 times narrower, so these span all of float64's digits.


class Curvature(NamedTuple):
    """Second-order information at one point, which is of no use unless `sound`.

    `scale` gives the unknowns their units. It forgets the last one slowly, which keeps an unknown
    from leaping to where it has no effect at all. `own_scale` is this point's alone.
    """

    parts: tuple[Array, ...]
    scale: Array
    own_scale: Array
    sound: Array


def _eigenmodel(
    xp: Any, values: Array, vectors: Array, point: Iterate, scale: Array, free: Array, eps: float
) -> Quadratic:
    gradient = point.gradient * free / scale
    floor = 4 * eps * abs(values).max()
    reach = norm(scale * point.x * free) + abs(point.value) ** 0.5 + norm(gradient)
    return quadratic(xp, values, vectors, gradient @ vectors, scale, floor, 4 * floor * reach)


@dataclasses.dataclass(frozen=True)
class DenseNewton:
    """The whole Hessian, scaled to about a unit diagonal. Its relative error is `eps`."""

    problem: Problem
    hessian: Callable[[Search, Iterate], Array]
    eps: float
    exact = True  # Whether the model's minimum is Newton's step.

    def measure(self, search: Search, point: Iterate, remembered: Array) -> Curvature:
        problem, xp, count = self.problem, self.problem.xp, len(point.x)
        failed = lambda: np.full((count, count), np.nan)
        matrix = xp.unless_failing(lambda: self.hessian(search, point), failed)
        finite, inside = xp.isfinite(matrix), problem.inside(point.x)
        # The curvature may be infinite on a bound, as that of x**1.5 is at 0.
        sound = (finite | ~(inside & inside[:, None])).all()
        matrix = xp.where(finite, matrix, 0.0)
        matrix = (matrix + matrix.T) / 2
        size = abs(matrix)
        own = xp.sqrt(xp.diagonal(size))
        # Near an inflection the diagonal says little, but the rest of its row still has units.
        coupling = (size / xp.where(own > 0, own, np.inf)).max(axis=1)
        own = xp.where(own > 0, xp.maximum(own, xp.sqrt(own * coupling)), coupling)
        guess = abs(point.gradient) / xp.pick(point.value != 0, abs(point.value), 1.0) ** 0.5
        known, own = own > 0, xp.where(own > 0, own, xp.where(guess > 0, guess, 1.0))
        scale = xp.where(known | (remembered == 0), xp.maximum(own, 0.3 * remembered), remembered)
        return Curvature((matrix,), scale, own, sound)

    def model(self, curvature: Curvature, point: Iterate, free: Array) -> Quadratic:
        xp, (matrix,), scale = self.problem.xp, curvature.parts, curvature.scale
        scaled = matrix / scale / scale[:, None]
        if self.problem.bounds is not None:  # Held unknowns stand apart, with a harmless curvature.
            scaled = scaled * (free & free[:, None])
            scaled = scaled + np.eye(len(scale)) * ~free * abs(scaled).max()
        values, vectors = xp.eigh(scaled)
        return _eigenmodel(xp, values, vectors * free[:, None], point, scale, free, self.eps)


@dataclasses.dataclass(frozen=True)
class GaussNewton:
    """The Jacobian of residuals, which the objective gives after its gradient, column by column.

    Its singular values are used, so its condition number is never squared.
    """

    problem: Problem
    exact = True

    def measure(self, search: Search, point: Iterate, remembered: Array) -> Curvature:
        xp, lengths = self.problem.xp, self.lengths(point)
        positive = lambda scale: xp.where(scale > 0, scale, 1.0)
        scale = positive(xp.maximum(lengths, 0.8 * remembered))
        return Curvature((), scale, positive(lengths), xp.isfinite(lengths).all())

    def lengths(self, point: Iterate) -> Array:
        """The length of each column of the Jacobian."""
        return self.problem.xp.sqrt((point.extra[1] ** 2).sum(axis=0))

    def decomposed(self, point: Iterate, scale: Array, free: Array) -> tuple[Array, ...]:
        """The scaled columns' SVD, with the residuals along its left vectors; and its floor."""
        xp, (residuals, jacobian) = self.problem.xp, point.extra
        scaled = xp.where(free & xp.isfinite(jacobian), jacobian / scale, 0.0)
        if self.problem.bounds is not None or len(residuals) < len(scale):
            scaled = xp.concat([scaled, np.eye(len(scale)) * ~free * abs(scaled).max()])
        left, singular, right = xp.svd(scaled, full_matrices=False)
        floor = 16 * self.problem.eps * singular.max()
        return residuals @ left[: len(residuals)], singular, right.T * free[:, None], floor

    def model(self, curvature: Curvature, point: Iterate, free: Array) -> Quadratic:
        xp, scale = self.problem.xp, curvature.scale
        residuals, singular, right, floor = self.decomposed(point, scale, free)
        return quadratic(xp, singular**2, right, singular * residuals, scale, floor**2, np.inf)


@dataclasses.dataclass(frozen=True)
class Either:
    """Newton's model if `whole`, or else Gauss-Newton's: one compiled search then serves both."""

    problem: Problem
    newton: DenseNewton
    whole: Array
    exact = True

    def measure(self, search: Search, point: Iterate, remembered: Array) -> Curvature:
        linear = lambda: GaussNewton(self.problem).measure(search, point, remembered)
        blank = lambda: linear()._replace(parts=(np.zeros(2 * point.x.shape),))
        whole = lambda: self.newton.measure(search, point, remembered)
        return self.problem.xp.cond(self.whole, whole, blank)

    def model(self, curvature: Curvature, point: Iterate, free: Array) -> Quadratic:
        linear = lambda: GaussNewton(self.problem).model(curvature, point, free)
        whole = lambda: self.newton.model(curvature, point, free)
        return self.problem.xp.cond(self.whole, whole, linear)


@dataclasses.dataclass(frozen=True)
class KrylovNewton:
    """The Hessian within a subspace, for more unknowns than a dense one can have.

    Lanczos steps grow it from the gradient, and from scattered vectors once that is spent.
    """

    problem: Problem
    product: Product
    eps: float
    scale: Array
    exact = False

    def measure(self, search: Search, point: Iterate, remembered: Array) -> Curvature:
        problem, xp, scale, size = self.problem, self.problem.xp, self.scale, len(point.x)
        free, inside = problem.free(point), problem.inside(point.x)

        def extend(state: Any) -> Any:
            i, basis, images = state
            apart = lambda v: v - (basis @ v) @ basis
            seed = xp.pick(i == 0, point.gradient * free / scale, images[i - 1])
            vector = apart(seed)
            spent = ~(norm(vector) > self.eps**0.4 * norm(seed))
            vector = apart(xp.pick(spent, apart(scattered(size, i) * inside), vector))
            vector = vector * xp.pick(
                ~spent | (norm(vector) > self.eps**0.4), 1 / norm(vector), 0.0
            )
            image = xp.where(free, self.product(search, point, vector / scale) / scale, 0.0)
            return i + 1, xp.with_row(basis, i, vector), xp.with_row(images, i, image)

        start = NONE, np.zeros((_SUBSPACE, size)), np.zeros((_SUBSPACE, size))
        _, basis, images = xp.while_loop(lambda s: s[0] < _SUBSPACE, extend, start)
        matrix = basis @ images.T
        sound = xp.isfinite(matrix).all()
        return Curvature((basis, xp.pick(sound, matrix + matrix.T, 0.0) / 2), scale, scale, sound)

    def model(self, curvature: Curvature, point: Iterate, free: Array) -> Quadratic:
        xp, (basis, matrix) = self.problem.xp, curvature.parts
        values, vectors = xp.eigh(matrix)
        return _eigenmodel(xp, values, basis.T @ vectors, point, self.scale, free, self.eps)


def by_columns(problem: Problem, product: Product) -> Callable[[Search, Iterate], Array]:
    """The dense Hessian, a product at a time: in the memory of one gradient."""

    def hessian(search: Search, point: Iterate) -> Array:
        xp, places = problem.xp, np.arange(len(point.x))

        def add_row(state: Any) -> Any:
            i, matrix = state
            return i + 1, xp.with_row(matrix, i, product(search, point, (places == i) * 1.0))

        empty = np.zeros((len(places), len(places)))
        return xp.while_loop(lambda state: state[0] < len(places), add_row, (NONE, empty))[1]

    return hessian


def by_differences(problem: Problem) -> Product:
    """Hessian products by central differences of gradients, narrowed until those are straight."""
    xp, relative = problem.xp, problem.eps ** (1 / 3)

    def product(search: Search, point: Iterate, v: Array) -> Array:
        least = 64 * problem.eps * (abs(point.x) @ abs(v)) / (v @ v)

        def narrow(state: Any) -> Any:
            tries, width, image, _ = state
            above, below = (problem.at(search, point.x + s * width * v)[1] for s in (1, -1))
            found = xp.isfinite(above.value + below.value)
            span, change = (above.x - below.x) @ v / (v @ v), above.gradient - below.gradient
            rise, bend = (
                abs(change @ v),
                abs((above.gradient + below.gradient - 2 * point.gradient) @ v),
            )
            curved = (span > 1.99 * width) & (bend > 30 * relative * rise)
            curved &= ~problem.negligible(search, rise * width, 1.2) & (width > 30 * least)
            image = xp.pick(found, change / xp.pick(span > 0, span, np.inf), image)
            return tries + 1, width / 30, image, ~found | curved

        width = relative / (abs(v) / xp.where(search.typical > 0, search.typical, 1.0)).max()
        start = NONE, width, v * xp.pick(v.any(), np.nan, 0.0), xp.pick(v.any(), YES, NO)
        return xp.while_loop(lambda s: s[3] & (s[0] < _MOST_WIDTHS), narrow, start)[2]

    return product

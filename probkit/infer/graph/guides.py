"""Normal approximations to some unknowns, given the others, in whose terms a sampler moves freely.

A guide joins a prior's location and scale to a normal stand-in for all else that bears on each
entry. Its `written` maps standard normal numbers to the unknowns. With no data that is the usual
non-centred form, and with strong data the centred one. In between it follows the scale as that
moves, which no fixed degree of centring can (Kleppe, 2019). It is a bijection however poor the
stand-in is, so that never changes the posterior.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from probkit.core import linalg, ops
from probkit.core.control import scan
from probkit.core.derivatives import Linearization, grad
from probkit.core.tensor import Tensor

Density = Callable[[Tensor], Tensor]
_LEAST_PIVOT = 1e-10  # Of its diagonal entry. A singular precision still gives a bijection.


class Centring(NamedTuple):
    """For each entry: the weight of its prior, and a stand-in `pull * x - precision * x**2 / 2`."""

    weight: Any
    precision: Any
    pull: Any


AS_WRITTEN = Centring(0.0, 1.0, 0.0)
NON_CENTRED = Centring(1.0, 0.0, 0.0)


class Guide(Protocol):
    """A map between vectors, at given values of the unknowns that their prior reads."""

    log_jacobian: Tensor  # That of `written`.
    log_prior: Density

    def written(self, z: Tensor) -> Tensor:
        """The unknowns, from the sampler's numbers."""

    def standard(self, x: Tensor) -> Tensor:
        """The inverse of `written`."""

    def weight(self, x: Tensor) -> Tensor:
        """How firmly the prior holds each entry of `x`, beside a normal of the same scale."""
        return ops.ones_like(x)

    def seen(self, x: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        """What the stand-in bears on, and a slope in `x` as one in that."""
        return x, slope


class Entrywise(Guide):
    """Independent entries, each with a location and a scale."""

    def __init__(self, loc: Tensor, scale: Tensor, log_prior: Density, centring: Centring) -> None:
        self.log_prior, self._loc, self._scale = log_prior, loc, scale
        own = centring.weight / (scale * scale)
        self._width = 1 / ops.sqrt(own + centring.precision)
        self._mean = (own * loc + centring.pull) * (self._width * self._width)
        self.log_jacobian = ops.sum(ops.log(self._width))

    def written(self, z: Tensor) -> Tensor:
        return self._mean + self._width * z

    def standard(self, x: Tensor) -> Tensor:
        return (x - self._mean) / self._width

    def weight(self, x: Tensor) -> Tensor:
        """Its weight in iteratively reweighted least squares: small in a heavy tail."""
        return grad(self.log_prior)(x) * self._scale**2 / (self._loc - x)


class Outlined(Entrywise):
    """Normal entries that are coupled, of which the guide follows just the locations and scales."""

    def weight(self, x: Tensor) -> Tensor:
        return ops.ones_like(x)


class Correlated(Guide):
    """Vectors `loc + factor @ w`. Given the stand-in, `w` has the precision `root @ root.T`.

    The root is upper triangular, so the whole map is the Cholesky factor of their covariance.
    Strong data then hold it still, where a lower root would turn as the prior's factor moves.
    """

    def __init__(self, loc: Tensor, factor: Tensor, log_prior: Density, centring: Centring) -> None:
        self.log_prior, self._loc, self._factor = log_prior, loc, factor
        self._used, size = centring.weight[0] > 0, loc.shape[-1]
        precision, pull = (ops.reshape(x, loc.shape) for x in centring[1:])
        inner = factor.mT @ (precision[..., None] * factor) + ops.eye(size, device=loc.device)
        self._root = linalg.cholesky(inner[..., ::-1, ::-1])[..., ::-1, ::-1]
        pulled = factor.mT @ (pull - precision * loc)[..., None]
        self._mean = linalg.solve_triangular(self._root, pulled, lower=False)
        self.log_jacobian = ops.where(self._used, ops.sum(ops.log(self._stretch())), 0)

    def _stretch(self) -> Tensor:
        return linalg.diagonal(self._factor) / linalg.diagonal(self._root)

    def _white(self, z: Tensor) -> Tensor:
        moved = self._mean + ops.reshape(z, self._mean.shape)
        return linalg.solve_triangular(self._root.mT, moved, lower=True)

    def _from_white(self, w: Tensor) -> Tensor:
        return (self._root.mT @ w - self._mean).ravel()

    def written(self, z: Tensor) -> Tensor:
        w = self._white(z)
        return ops.where(self._used, (self._loc + (self._factor @ w)[..., 0]).ravel(), z)

    def standard(self, x: Tensor) -> Tensor:
        offset = ops.reshape(x, self._loc.shape) - self._loc
        w = linalg.solve_triangular(self._factor, offset[..., None], lower=True)
        return ops.where(self._used, self._from_white(w), x)


class Whitened(Correlated):
    """Standard normal `w` themselves, where the stand-in bears on `loc + factor @ w`."""

    def written(self, z: Tensor) -> Tensor:
        return ops.where(self._used, self._white(z).ravel(), z)

    def standard(self, x: Tensor) -> Tensor:
        return ops.where(self._used, self._from_white(ops.reshape(x, self._mean.shape)), x)

    def seen(self, x: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        w, slope = (ops.reshape(y, self._mean.shape) for y in (x, slope))
        slope = linalg.solve(self._factor.mT, slope)
        return (self._loc + (self._factor @ w)[..., 0]).ravel(), slope.ravel()

    def _stretch(self) -> Tensor:
        return 1 / linalg.diagonal(self._root)


class Weights(Guide):
    """Standard normal `w`, where the stand-in bears on each entry of `scale * w`."""

    def __init__(self, scale: Tensor, log_prior: Density, centring: Centring) -> None:
        self.log_prior, self._scale = log_prior, ops.where(centring.weight > 0, scale, 0)
        self._deviation, self._root = scale, ops.sqrt(1 + self._scale**2 * centring.precision)
        self._mean = self._scale * centring.pull / self._root
        self.log_jacobian = -ops.sum(ops.log(self._root))

    def written(self, z: Tensor) -> Tensor:
        return (self._mean + z) / self._root

    def standard(self, x: Tensor) -> Tensor:
        return x * self._root - self._mean

    def seen(self, x: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        return x * self._deviation, slope / self._deviation


class Markov(Guide):
    """A normal series: `log_prior` is quadratic, and couples only entries `stride` apart.

    The precision is then tridiagonal, and is factorised as L D Lᵀ by one pass along the series.
    """

    def __init__(self, log_prior: Density, stride: int, centring: Centring) -> None:
        self.log_prior, device = log_prior, centring.pull.device
        self._shape = shape = (len(centring.pull) // stride, stride)
        weight, precision, pull = (ops.reshape(x, shape) for x in centring)

        # Every third step shares a product with the Hessian, since no row of it meets two of them.
        slope = Linearization(grad(log_prior), ops.zeros_like(centring.pull))
        phase = np.broadcast_to(np.arange(shape[0])[:, None] % 3, shape)
        masks = [ops.asarray(1.0 * (phase == k), device=device) for k in range(3)]
        products = [-weight * ops.reshape(slope.push([m.ravel()])[0], shape) for m in masks]
        diagonal = sum((products[k] * masks[k] for k in range(3)), precision)
        before = sum(products[k - 1] * masks[k] for k in range(3))

        def eliminate(last: tuple[Tensor, Tensor], row: tuple[Tensor, ...]) -> Any:
            own, link, pulled = row
            ratio = link / last[0]
            pivot = ops.maximum(own - ratio * link, _LEAST_PIVOT * ops.abs(own) + 1e-300)
            return (pivot, pulled - ratio * last[1]), (ratio, pivot, pulled - ratio * last[1])

        one = ops.ones(stride, device=device)
        rows = diagonal, before, weight * ops.reshape(slope.value, shape) + pull
        ratios, pivots, pulls = scan(eliminate, (one, 0 * one), rows)[1]
        self._links, self._mean, self._root = _next(ratios), pulls / pivots, ops.sqrt(pivots)
        self.log_jacobian = -ops.sum(ops.log(self._root))

    def written(self, z: Tensor) -> Tensor:
        own = self._mean + ops.reshape(z, self._shape) / self._root
        step = lambda after, row: (row[0] - row[1] * after,) * 2
        return scan(step, ops.zeros_like(own[0]), (own, self._links), reverse=True)[1].ravel()

    def standard(self, x: Tensor) -> Tensor:
        x = ops.reshape(x, self._shape)
        return ((x + self._links * _next(x) - self._mean) * self._root).ravel()


def _next(rows: Tensor) -> Tensor:
    return ops.concat([rows[1:], ops.zeros_like(rows[:1])])

"""Symmetric linear operators over variables: exact where small, and estimated where large."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from probkit.core import ops, random
from probkit.core.conjugate import VOUCHING, Conjugate
from probkit.core.linalg.spectral import EigResult
from probkit.core.options import host_generator
from probkit.core.tensor import Tensor, as_tensor
from probkit.core.variable import Variables
from probkit.curvature import estimation, rescaling
from probkit.curvature.ends import lanczos_ends
from probkit.curvature.estimation import Density, Estimate, EstimatedVector
from probkit.curvature.vectors import Space, constant

EXACT_LIMIT = 2048  # Up to this order, traces and spectra come from the whole matrix.
_DIRECT_LIMIT = 256  # Up to this order, forming the matrix is quicker than iterating.
_DENSE_BYTES = 2**30
_LEAST_CHECK = 1000  # Products to show positivity: enough for a condition number of about 1e4.


class Spectrum(NamedTuple):
    """All the eigenvalues, and `apply(function, v)`: that function of the matrix, times `v`.

    `rescaled(scales)` is the spectrum after each variable's rows and columns are multiplied by its
    scale. Its eigenvalues are a tensor, which differentiates in the scales.
    """

    values: Any
    apply: Callable[[Callable[[Any], Any], np.ndarray], np.ndarray]
    rescaled: Any = None


class Operator:
    """A symmetric matrix with a row for each entry of `variables`, known by its products.

    A flat vector holds the variables in the order given, each in C order. A subclass gives
    `product`. Methods that estimate take `probes`, the number of random vectors: by default they
    are exact up to 2048 rows. Estimates have a `.stderr`.
    """

    __array_ufunc__ = None  # So that `array @ operator` comes here.
    rows = 1  # How many rows of data the loss is the mean of.
    _matrix_free = True  # If so, its eigenpairs can only be had from products.
    semidefinite = False  # If so, a negative eigenvalue is rounding error.

    def __init__(self, variables: Variables) -> None:
        self.space = Space(variables)
        self.variables = self.space.variables
        self.shape, self.dtype = (self.space.size,) * 2, self.space.dtype

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of order {self.shape[0]}, {self.dtype}>"

    def product(self, flat: Tensor) -> Tensor:
        """The matrix times one flat vector."""
        raise NotImplementedError(f"{type(self).__name__} must define product()")

    def __matmul__(self, v: Any) -> Any:
        """The product with a flat vector (n,), with columns (n, k), or with a list or dict that
        has a tensor for each variable. The result has the same form."""
        return self._map(self.product, v)

    def __rmatmul__(self, v: Any) -> Any:
        return (self @ as_tensor(v).T).T if getattr(v, "ndim", 1) == 2 else self @ v

    def solve(self, v: Any, damping: float = 0.0, *, tol: float | None = None) -> Any:
        """The `x` with `(matrix + damping * I) @ x = v`, in the form of `v`.

        A large system is iterated to a relative residual of `tol`. One that is singular, or does
        not get there, raises LinAlgError.
        """
        damping, size = checked_damping(damping), self.shape[0]
        tol = tol or float(np.finfo(self.dtype).eps) ** 0.65
        spectrum: list[Spectrum] = []

        def one(flat: Tensor) -> Tensor:
            b = _finite(constant(flat, "solve").numpy().astype(float), "the vector")
            x = None if spectrum or size <= _DIRECT_LIMIT else self._iterate(b, damping, tol)
            if x is None:
                spectrum[:] = spectrum or [self.spectrum()]
                values = spectrum[0].values
                if np.abs(values + damping).min() <= (0 if damping else self._resolution(values)):
                    raise np.linalg.LinAlgError(f"{self!r} is singular; give a damping above zero")
                x = spectrum[0].apply(lambda w: 1 / (w + damping), b)
            return self._tensor(x)

        return self._map(one, v)

    def eigh(
        self,
        top: int | None = None,
        *,
        seed: random.Seed = 0,
        bottom: int | None = None,
        tol: float | None = None,
        start: Any = None,
    ) -> EigResult:
        """The `top` largest and `bottom` smallest eigenvalues, descending, and their vectors.

        With neither, it gives them all. A large matrix is iterated to a relative accuracy of `tol`,
        from `start`: a vector, or columns such as an earlier call's eigenvectors.
        """
        size, (top, bottom) = self.shape[0], self._checked_ends(top, bottom)
        if size <= _DIRECT_LIMIT or top + bottom > size // 4:
            values, vectors = np.linalg.eigh(self._dense())
        else:
            noise = host_generator(seed)
            first = noise.normal(size=size)
            if not self._times(first).any():
                count = top + bottom
                return EigResult(self._tensor(np.zeros(count)), self._tensor(np.eye(size, count)))
            if start is not None:  # A little noise stays, lest it miss a new eigenvector.
                given = self._flat(start).reshape(size, -1).sum(axis=1)
                small = 1e-4 * (np.linalg.norm(given) or 1.0) / np.linalg.norm(first)
                first = given + small * first
            tol = tol or 100 * float(np.finfo(self.dtype).eps)
            values, vectors = lanczos_ends(self._times, top, bottom, tol, first, noise)
        order = both_ends(values, top, bottom)
        return EigResult(self._tensor(values[order]), self._tensor(vectors[:, order]))

    def _flat(self, v: Any) -> np.ndarray:
        space = self.space
        flat = (space.join(space.parts(v)) if space.is_tree(v) else as_tensor(v)).numpy()
        if flat.shape[:1] != (space.size,):
            raise ValueError(f"start must have {space.size} rows, not shape {flat.shape}")
        return _finite(flat.astype(float), "start")

    def trace(self, *, probes: int | None = None, seed: random.Seed = None) -> Estimate:
        """The sum of the diagonal; where large, by Hutchinson's estimator."""
        if self._is_exact(probes):
            return Estimate(self.diagonal().numpy().sum(dtype=float))
        signs = estimation.sign_vectors(self.shape[0], probes or 128, seed)
        return Estimate(*estimation.mean_and_error(z @ self._times(z) for z in signs))

    def diagonal(self, *, probes: int | None = None, seed: random.Seed = None) -> EstimatedVector:
        """The diagonal, as a flat vector."""
        if self._is_exact(probes):
            return EstimatedVector(self._tensor(np.diag(self._dense())))
        signs = estimation.sign_vectors(self.shape[0], probes or 256, seed)
        mean, error = estimation.mean_and_error(z * self._times(z) for z in signs)
        return EstimatedVector(self._tensor(mean), error)

    def logdet(
        self,
        damping: float = 0.0,
        *,
        probes: int | None = None,
        steps: int = 100,
        seed: random.Seed = None,
    ) -> Estimate:
        """The log determinant of `matrix + damping * I`, which must be positive definite.

        Where large, it is by stochastic Lanczos quadrature of `steps` steps. The error then
        includes the change over the last half of them, as a measure of what more would bring. It
        warns if as many products again cannot show that the matrix is positive definite.
        """
        damping, size, floor = checked_damping(damping), self.shape[0], 0.0

        def logs(values: np.ndarray) -> np.ndarray:
            nonlocal floor
            floor = 0.0 if damping else max(floor, self._resolution(values))
            if values.min() + damping <= floor:
                raise self._no_logdet(values.min(), damping)
            return np.log(values + damping)

        if self._is_exact(probes):
            return Estimate(logs(self.spectrum().values).sum())

        def sample(z: np.ndarray) -> np.ndarray:
            diagonal, beside = estimation.lanczos(self._times, z, steps)
            counts = (len(diagonal), (steps + 1) // 2 if len(diagonal) == steps else len(diagonal))
            rules = [estimation.quadrature(diagonal[:k], beside[: k - 1]) for k in counts]
            return np.array([size * weights @ logs(nodes) for nodes, weights in rules])

        signs = estimation.sign_vectors(size, probes or 16, seed)
        (whole, half), (error, _) = estimation.mean_and_error(map(sample, signs))
        if not (self.semidefinite and damping):
            self._check_definite(damping, floor, max((probes or 16) * steps, _LEAST_CHECK))
        return Estimate(whole, math.hypot(error, whole - half))

    def _check_definite(self, damping: float, floor: float, most: int) -> None:
        """Quadrature can overlook a few eigenvalues at or below `floor`; this raises or warns."""
        shift, found = (
            damping - floor,
            Conjugate.start(host_generator(0).normal(size=self.shape[0])),
        )
        with np.errstate(all="ignore"):
            while found.going(VOUCHING, most):
                found = found.advanced(lambda v: self._times(v) + shift * v)
        if found.bend <= 0:
            raise self._no_logdet(found.bend / (found.direction @ found.direction) - shift, damping)
        if not found.reached(VOUCHING):
            warnings.warn(
                f"{most} products could not show that {self!r} is positive definite with damping "
                f"{damping}, so it may have no log determinant; raise damping or steps",
                stacklevel=3,
            )

    def _no_logdet(self, value: float, damping: float) -> np.linalg.LinAlgError:
        return np.linalg.LinAlgError(
            f"{self!r} has an eigenvalue of {value:.3g} or less, so with damping {damping} it has "
            "no log determinant; give a larger damping"
        )

    def density(
        self,
        *,
        points: int = 1024,
        width: float | None = None,
        probes: int | None = None,
        steps: int = 80,
        seed: random.Seed = None,
    ) -> Density:
        """The density of eigenvalues as `(grid, density)`, smoothed over 1% of their range."""
        if self._is_exact(probes):
            nodes = self.spectrum().values
            return estimation.smoothed(nodes, np.ones(len(nodes)), points, width)
        signs = estimation.sign_vectors(self.shape[0], probes or 8, seed)
        rules = [estimation.quadrature(*estimation.lanczos(self._times, z, steps)) for z in signs]
        nodes, weights = map(np.concatenate, zip(*rules))
        return estimation.smoothed(nodes, weights, points, width)

    def spectrum(self, rank: int | None = None) -> Spectrum:
        """Internal: the whole decomposition, or that of the top `rank` eigenpairs alone."""
        size = self.shape[0]
        if rank is None or rank >= size:
            values, vectors = np.linalg.eigh(self._dense())
        else:
            values, vectors = (x.numpy().astype(float) for x in self.eigh(rank))
        values = values.clip(0) if self.semidefinite else values
        rest = np.zeros(size - len(values))

        def rescaled(scales: rescaling.Scales) -> Spectrum:
            flat = self.space.join(rescaling.spread(scales, self.variables)).to("cpu")
            scaled, turned = rescaling.of_low_rank(as_tensor(values), as_tensor(vectors), flat)
            apply = lambda f, v: _function_times(scaled.numpy(), turned.numpy(), f, v)
            return Spectrum(ops.concat([scaled, rest]), apply)

        apply = partial(_function_times, values, vectors)
        return Spectrum(np.concatenate([values, rest]), apply, rescaled)

    def to_dense(self, *, max_bytes: int = _DENSE_BYTES) -> Tensor:
        """The (n, n) matrix. If it needs over `max_bytes`, 1 GiB, this raises MemoryError."""
        return self._tensor(self._dense(max_bytes))

    def to_scipy(self, *, dtype: Any = None) -> Any:
        """A `scipy.sparse.linalg.LinearOperator` with the same products."""
        from scipy.sparse.linalg import LinearOperator

        dtype = dtype or self.dtype
        times = lambda v: self._times(np.ravel(v)).astype(dtype)
        return LinearOperator(self.shape, matvec=times, rmatvec=times, dtype=dtype)

    def _map(self, function: Callable[[Tensor], Tensor], v: Any) -> Any:
        """`function` of flat vectors, applied to a vector in any form."""
        space = self.space
        if space.is_tree(v):
            return space.like(v, space.split(function(space.join(space.parts(v)))))
        flat = ops.asarray(v, device=space.device)
        if [flat.shape] == [x.shape for x in self.variables]:
            return ops.reshape(function(ops.reshape(flat, (-1,))), flat.shape)
        if flat.ndim not in (1, 2) or len(flat) != space.size or flat.dtype.kind == "c":
            raise ValueError(
                f"{self!r} takes a real vector of length {space.size}, columns of that length, or "
                f"a list with a tensor for each variable; not {flat.dtype} of shape {flat.shape}"
            )
        if flat.ndim == 1:
            return function(flat)
        return ops.stack([function(column) for column in flat.T], axis=1)

    def _tensor(self, x: np.ndarray) -> Tensor:
        return ops.asarray(x, self.dtype, self.space.device)

    def _times(self, v: np.ndarray) -> np.ndarray:
        image = constant(self.product(self._tensor(v)), f"this method of {self!r}")
        return _finite(image.numpy().astype(float), repr(self))

    def _dense(self, max_bytes: int = _DENSE_BYTES) -> np.ndarray:
        self._check_room(self.shape[0] ** 2, max_bytes)
        return self._matrix()

    def _check_room(self, entries: int, max_bytes: int = _DENSE_BYTES) -> None:
        if (needed := 8 * entries) > max_bytes:
            raise MemoryError(
                f"the dense form of {self!r} would need {needed / 2**30:.3g} GiB, over the limit "
                f"of {max_bytes / 2**30:.3g} GiB; use @, solve or eigh(top=k), or raise max_bytes"
            )

    def _matrix(self) -> np.ndarray:
        size = self.shape[0]
        matrix = np.empty(self.shape)
        for i in range(size):
            matrix[i] = self._times(np.eye(1, size, i)[0])
            matrix[i, :i] = matrix[:i, i] = (matrix[i, :i] + matrix[:i, i]) / 2
        return matrix

    def _is_exact(self, probes: int | None) -> bool:
        return probes is None and self.shape[0] <= EXACT_LIMIT

    def _resolution(self, values: np.ndarray) -> float:
        """The least eigenvalue that rounding leaves distinct from zero."""
        return 8 * float(np.finfo(self.dtype).eps * np.abs(values).max())

    def _checked_ends(self, top: int | None, bottom: int | None) -> tuple[int, int]:
        size = self.shape[0]
        for name, count, most in ("top", top, size), ("bottom", bottom, size - (top or 0)):
            if count is not None and not 1 <= count <= most:
                raise ValueError(f"{name} must be from 1 to {most}, but is {count}")
        return top or (0 if bottom else size), bottom or 0

    def _iterate(self, b: np.ndarray, damping: float, tol: float) -> np.ndarray | None:
        """MINRES, restarted on the true residual. None if a direct solve should take over."""
        from scipy.sparse.linalg import minres

        size, length = len(b), np.linalg.norm(b)
        small = size <= EXACT_LIMIT
        x, residual, matrix = np.zeros(size), b, self.to_scipy(dtype=float)
        for _ in range(6):
            if (before := np.linalg.norm(residual)) <= tol * length:
                return x
            steps = size // 2 if small else 5000
            unit = residual / before
            gain = np.linalg.norm(self._times(unit)) + damping or 1.0  # Its test has units.
            step, _ = minres(
                matrix / gain, unit, rtol=tol / 1e3, shift=-damping / gain, maxiter=steps
            )
            x = x + before / gain * step
            residual = b - self._times(x) - damping * x
            if not np.linalg.norm(residual) < before / 4:
                break
        reached = np.linalg.norm(residual) / length
        if small and not reached <= tol:
            return None
        if not reached <= 100 * tol:
            raise np.linalg.LinAlgError(
                f"solving with {self!r} reached a relative residual of only {reached:.2g}; it is "
                "singular or nearly so: give a larger damping, or a larger tol"
            )
        return x


def both_ends(values: np.ndarray, top: int, bottom: int) -> np.ndarray:
    """Where the `top` largest and the `bottom` smallest values are, in descending order."""
    order = np.argsort(-values, kind="stable")
    return np.concatenate([order[:top], order[len(order) - bottom :]])


def _function_times(values: np.ndarray, vectors: np.ndarray, f: Any, v: np.ndarray) -> np.ndarray:
    """`f` of a matrix times `v`. The eigenvalues that are not listed are zero."""
    rest = f(np.zeros(1)) if len(values) < len(vectors) else 0.0
    return rest * v + vectors @ ((f(values) - rest) * (v @ vectors))


def checked_damping(damping: Any) -> float:
    """`damping` as a finite float that is zero or more."""
    constant(damping, "a damped operator")
    if not 0 <= float(damping) < math.inf:
        raise ValueError(f"damping must be finite and not negative, but is {damping}")
    return float(damping)


def _finite(x: np.ndarray, what: str) -> np.ndarray:
    if not np.isfinite(x).all():
        raise ValueError(f"{what} is not finite; look for NaN in the data and the variables")
    return x

"""The regression that finds a diffuse start from the Kalman filter's errors, and its rank."""

from __future__ import annotations

from typing import NamedTuple

from probkit.core import linalg, ops
from probkit.core.control import cond, scan
from probkit.core.linalg.orthogonal import svd_p
from probkit.core.linalg.triangular import cholesky_p, substitute
from probkit.core.ops.arithmetic import overwrite
from probkit.core.tensor import Tensor
from probkit.distributions.numerics import HALF_LOG_TAU, diagonal, diagonal_matrix, identity

LAST_DIGIT = 1e-15  # The error of a short sum, beside its terms.
ROUNDING = 1e-14  # A sum this small beside its terms has cancelled.
RESIDUE = 1e-8  # The same, where the terms carry the rounding of many steps.
FADED = 1e-100  # Slopes decay, and would go on to subnormal numbers, which are slow.
# Singular values of the regression, which in units of the head start are at most 1.
_CLEAR = 1e-4  # Above this, their squares keep half the digits.
_APART = 1e-6  # Above this, they are not a sequence that merely dwindles into the hidden ones.
_REVEALED = 1e-9  # Above this, a direction keeps about six digits.
_HIDDEN = 1e-12  # Below this, it is rounding, and the data say nothing of the direction.
_RIDGE = 1e-14  # It keeps a QR decomposition differentiable, and reveals nothing.
COLLINEAR = (
    "the series tells the diffuse states apart too poorly for an exact diffuse start, as when it "
    "covers little of a seasonal period; give an initial_covariance, or use fewer states"
)
_LONG_GAP = (
    "over the first {} steps, which are missing, part of the diffuse start decays to rounding; "
    "start the series at its first observation, or give an initial_covariance"
)


class Start(NamedTuple):
    """What the data say of the d diffuse elements. Columns that are not needed are zero."""

    mean: Tensor
    root: Tensor  # (d, d): a square root of the finite part of the covariance.
    vague: Tensor  # (d, d): the directions that remain unknown.
    log_density: Tensor  # The part that the prediction errors contribute.
    sound: Tensor  # Whether each direction is clearly revealed or clearly hidden.


def column_scales(design: Tensor, terms: Tensor, sizes: Tensor) -> Tensor:
    """Divisors for the columns of `design` (time, p + r, d), so that only rounding looks hidden.

    A column that has decayed with the `sizes` (time, d) of its slopes, as over a long gap, keeps
    all its digits. One whose `terms` grow and cancel, as for two like trends, loses some.
    """
    seen = ops.max(abs(design), axis=1)
    best = ops.max(seen, axis=0)
    left = ops.maximum(best, ops.max(ops.where(seen == best, sizes, 0), axis=0))
    left = ops.where((left > FADED / ROUNDING) & (left < 1), left, 1)
    return ops.maximum(left, ops.sqrt(ops.sum(terms * terms, axis=(0, 1))) * (LAST_DIGIT / _HIDDEN))


def refuse_faded(slopes: Tensor, steps: Tensor) -> None:
    """Raise if the `steps` before any observation have left a direction in tiny rows alone.

    It would pass for one that the data never reveal.
    """
    slopes = ops.stop_gradient(slopes)
    rows = ops.max(abs(slopes), axis=1, keepdims=True)
    _, values, _ = svd_p(
        ops.stack([slopes, slopes / ops.where(rows > 0, rows, 1)]), vectors="reduced"
    )
    ranks = ops.sum(values > _REVEALED * values[:, :1], axis=1)
    ops.check((steps == 0) | (ranks[0] >= ranks[1]), ValueError, _LONG_GAP, steps)


def _spectrum(design: Tensor) -> tuple[Tensor, Tensor]:
    """The singular values and right vectors: from the small Gram matrix, where that is accurate."""
    _, squares, turn = svd_p(design.T @ design, vectors="reduced")
    tall = lambda: ops.concat([design, ops.zeros_like(turn)])
    return cond(
        squares[-1] > _CLEAR**2,
        lambda: (ops.sqrt(squares), turn),
        lambda: tuple(svd_p(tall(), vectors="reduced")[1:]),
    )


def _regress(rows: Tensor, units: Tensor) -> Start:
    """Least squares for the errors `rows @ [*start, 1]`.

    An SVD finds the rank, and a basis in which the columns are orthonormal. That is held constant,
    since an SVD has no derivative at ties. In it, the normal equations lose no digits.
    """
    error, design, unit = rows[:, -1], rows[:, :-1], identity(len(units), rows)
    values, turn = _spectrum(ops.stop_gradient(design))
    hidden = values < _REVEALED
    sizes, spare = ops.where(hidden, 1, values), ops.where(hidden, unit, 0)
    residue = hidden & (abs(turn.T) < ops.minimum(_HIDDEN / ops.min(sizes), RESIDUE))
    basis = ops.where(residue, 0, turn.T) / sizes
    design = design @ basis
    gram = ops.where(hidden[:, None], 0, design.T @ design)
    factor = cholesky_p(ops.where(hidden, spare, gram))
    inverse = ops.where(hidden, 0, substitute(factor, unit, lower=True))
    best = -inverse.T @ (inverse @ (error @ design))
    residual = error + design @ best
    # The hidden directions are right as they are, but turn with the parameters.
    vague = basis @ (spare - overwrite(inverse.T @ inverse @ gram @ spare, 0 * spare))
    # The flat prior has density 1 in the states' own units, across the revealed directions.
    across = linalg.qr(ops.concat([units[:, None] * vague, unit - spare])).R
    volumes = diagonal(factor) * sizes / units * abs(diagonal(across))
    peak = ops.sum(ops.where(hidden, 0, HALF_LOG_TAU) - ops.log(volumes))
    sound = ~(ops.any(hidden) & ops.any((values > _HIDDEN) & (values < _APART)))
    return Start(basis @ best, basis @ inverse.T, vague, peak - residual @ residual / 2, sound)


def solve_start(slopes: Tensor, errors: Tensor, *, running: bool = False) -> Start:
    """The start given all the errors, or if `running`, given those up to each time.

    `slopes` are those of the first state's mean in it.
    """
    rows, units = ops.reshape(errors, (-1, errors.shape[-1])), ops.sum(slopes, axis=0)
    if not len(units):
        nothing = identity(0, rows)
        return Start(units, nothing, nothing, -0.5 * ops.sum(rows * rows), ops.asarray(True))
    if not running:
        start = _regress(rows, units)
        ops.check(start.sound, ValueError, COLLINEAR)
        return start

    def step(triangle: Tensor, new: Tensor) -> tuple[Tensor, Start]:
        triangle = linalg.qr(ops.concat([triangle, new])).R
        root = substitute(triangle[:-1, :-1], identity(len(units), rows), lower=False)
        # Once all is revealed, no SVD is needed. Nothing reads a running density.
        plain = Start(-root @ triangle[:-1, -1], root, 0 * root, 0 * root[0, 0], ops.asarray(True))
        revealed = ops.sum(root * root) < _REVEALED**-2
        return triangle, cond(revealed, lambda: plain, lambda: _regress(triangle, units))

    ridge = ops.concat([ops.full_like(units, _RIDGE), ops.ones_like(units[:1])])
    return scan(step, diagonal_matrix(ridge), errors)[1]

"""A diffuse start: when its directions enter the Kalman filter, and the regression for it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from probkit.core import linalg, ops, tree
from probkit.core.control import cond, scan, while_loop
from probkit.core.linalg.orthogonal import svd_p
from probkit.core.linalg.triangular import cholesky_p, substitute
from probkit.core.ops.arithmetic import overwrite
from probkit.core.tensor import Tensor
from probkit.distributions.numerics import HALF_LOG_TAU, diagonal, diagonal_matrix, identity

LAST_DIGIT = 1e-15  # The error of a short sum, beside its terms.
ROUNDING = 1e-14  # A sum this small beside its terms has cancelled.
RESIDUE = 1e-8  # The same, where the terms carry the rounding of many steps.
_FADED = 1e-100  # Slopes decay, and would go on to subnormal numbers, which are slow.
_DECAYED = 1e-3  # A direction that decays less before it is seen costs only three digits.
_LARGEST_POWER = 600  # Of e, to stay finite and so leave zeros as they are.
# Singular values of the regression, which in units of the head start are at most 1.
_CLEAR = 1e-4  # Above this, their squares keep half the digits.
_APART = 1e-6  # Above this, they are not a sequence that merely dwindles into the hidden ones.
REVEALED = 1e-9  # Above this, a direction keeps about six digits.
HIDDEN = 1e-12  # Below this, it is rounding, and the data say nothing of the direction.
_RIDGE = 1e-14  # It keeps a QR decomposition differentiable, and reveals nothing.
COLLINEAR = (
    "the series tells the diffuse states apart too poorly for an exact diffuse start, as when it "
    "covers little of a seasonal period; give an initial_covariance, or use fewer states"
)


class Entries(NamedTuple):
    """When each of d directions of the start enters the filter, and as what."""

    times: Tensor  # The length of the series, for one that no observation reaches.
    slopes: Tensor  # (n, d): of the state at those times.
    origins: Tensor  # (d, d): the directions as diffuse elements of the first state.
    log_volume: Tensor  # That of their determinant, which may overflow.
    waiting: Tensor  # (time, n, d): a basis of the directions that have not yet entered.
    mixing: Tensor  # (time, d, d): each time's basis, in terms of the last one moved on.


class Start(NamedTuple):
    """What the data say of the d diffuse elements. Columns that are not needed are zero."""

    mean: Tensor
    root: Tensor  # (d, d): a square root of the finite part of the covariance.
    vague: Tensor  # (d, d): the directions that remain unknown.
    log_density: Tensor  # The part that the prediction errors contribute.
    sound: Tensor  # Whether each direction is clearly revealed or clearly hidden.


class _Basis(NamedTuple):
    """Directions of the state, `columns * exp(sizes)`, which began as `origins`."""

    columns: Tensor
    sizes: Tensor
    origins: Tensor
    mixing: Tensor  # What this step has done to the columns, besides the transition.


def outer(a: Tensor, b: Tensor) -> Tensor:
    return a[:, None] * b


def product(a: Tensor, b: Tensor, least: float = RESIDUE) -> Tensor:
    """`a @ b`, or zero where it has cancelled: a residue would pass for a diffuse direction."""
    return cleaned(a @ b, least * (abs(a) @ abs(b)))


def rarely(needs: Tensor, change: Callable[[Tensor, Any], Any], x: Any) -> Any:
    """`change(needs, x)` if any of `needs` holds, else `x`.

    A batch skips a loop that no member needs, but runs both sides of a `cond`. Work that depends on
    neither argument is hoisted out of the loop, and so is always done.
    """
    once = lambda state: (ops.zeros_like(needs), change(*state))
    return while_loop(lambda state: ops.any(state[0]), once, (needs, x))[1]


def cleaned(x: Tensor, rounding: Tensor) -> Tensor:
    return overwrite(x, ops.where(abs(x) < rounding, 0, x))


def faded(x: Tensor, units: Tensor | float = 1) -> Tensor:
    return ops.where((abs(x) < _FADED * units) & (x != 0), 0, x)


def _exp(x: Tensor) -> Tensor:
    return ops.exp(ops.minimum(x, _LARGEST_POWER))


def _with_columns(b: _Basis, columns: Tensor) -> _Basis:
    """With new columns, which are scaled to a largest entry of 1."""
    largest = ops.max(abs(ops.stop_gradient(columns)), axis=0)
    largest = ops.where(largest > 0, largest, 1)
    return _Basis(columns / largest, b.sizes + ops.log(largest), b.origins, b.mixing / largest)


def _eliminate(b: _Basis, row: Tensor, pivot: Tensor, others: Tensor) -> _Basis:
    """Take such multiples of the `pivot` column from the `others` that their `row` is zero."""
    ratios = ops.where(others & (row[pivot] != 0), row / row[pivot], 0)
    less = lambda x, ratios: cleaned(x - x[:, pivot, None] * ratios, HIDDEN * abs(x))
    origins = less(b.origins, ratios * _exp(b.sizes - b.sizes[pivot]))
    b = b._replace(origins=origins, mixing=less(b.mixing, ratios))
    return _with_columns(b, less(b.columns, ratios))


def find_entries(
    transition: Tensor, views: Tensor, units: Tensor, diffuse: tuple[int, ...]
) -> Entries:
    """Let each direction enter when a row of `views` (time, p, n) first reaches it, at size 1.

    Until then only the transitions move it. They would shrink some directions to nothing and turn
    others alike, so the waiting ones are scaled and kept apart by Gaussian elimination.
    """
    length, n, d = len(views), len(units), len(diffuse)
    index, first = ops.arange(d, device=units.device), identity(n, units)[:, list(diffuse)]
    scales, outset = units @ first, ops.zeros_like(index)
    origins, log_volume = diagonal_matrix(scales), ops.sum(ops.log(scales))
    nothing = [ops.zeros((length, rows, d), device=units.device) for rows in (n, d)]
    plain = Entries(outset, units[:, None] * first, origins, log_volume, *nothing)
    if not d:
        return plain

    def see(state: tuple[_Basis, Tensor], item: tuple[Tensor, Tensor]) -> tuple[Any, Tensor]:
        (b, waiting), z, floor = state, item[0] * units, item[1]
        row, terms = z @ b.columns, abs(z) @ abs(b.columns)
        # A column that cancels from view decays, but its rounding may not. So that is removed, and
        # its size is kept as a `floor`, in case a gap lets it come back.
        rounding = ops.maximum(floor, ops.log(HIDDEN * terms) + b.sizes)
        cancels = waiting & (terms > 0) & (ops.log(abs(row)) + b.sizes < rounding)
        excess = abs(b.columns) * ops.sign(z)[:, None] * ops.where(cancels, row / terms, 0)
        b = b._replace(columns=overwrite(b.columns, b.columns - excess))
        row = ops.where(waiting, overwrite(row, ops.where(cancels, 0, row)), 0)
        pivot = ops.argmax(abs(row))
        waiting = waiting & ~((index == pivot) & (row != 0))
        floor = ops.stop_gradient(ops.where(cancels, rounding, floor))
        return (_eliminate(b, row, pivot, waiting), waiting), floor

    def separate(state: tuple[_Basis, Tensor], _: None) -> tuple[Any, None]:
        b, rest = state
        pivot = ops.argmax(ops.where(rest & ops.any(b.columns != 0, axis=0), b.sizes, -math.inf))
        row, rest = b.columns[ops.argmax(abs(b.columns[:, pivot]))], rest & (index != pivot)
        return (_eliminate(b, row, pivot, rest), rest), None

    def advance(state: tuple[Any, ...], item: tuple[Tensor, Tensor]) -> tuple[Any, ...]:
        (b, times, floors), (z, t) = state, item
        a, waiting = transition[t] if transition.ndim == 3 else transition, times == length
        moved = product(a * units / units[:, None], b.columns, HIDDEN)
        b = _with_columns(b, ops.where(waiting & (t > 0), moved, b.columns))
        (b, left), floors = scan(see, (b, waiting), (z, floors))
        apart = lambda b: scan(separate, (b, left), length=d)[0][0]
        b = cond(ops.all(left == waiting), apart, lambda b: b, b)
        return b, ops.where(left == waiting, times, t), floors

    def step(state: tuple[Any, ...], item: tuple[Tensor, Tensor]) -> tuple[Any, Any]:
        state = state[0]._replace(mixing=identity(d, units)), *state[1:]
        state = cond(ops.all(state[1] < length), lambda: state, lambda: advance(state, item))
        b, times, _ = state
        return state, (ops.where(times == length, units[:, None] * b.columns, 0), b.mixing)

    floors = ops.full((views.shape[1], d), -math.inf, device=units.device)
    start = (
        _Basis(first, ops.zeros_like(scales), origins, identity(d, units)),
        outset + length,
        floors,
    )
    (b, times, _), waiting = scan(step, start, (views, ops.arange(length, device=units.device)))
    sizes = ops.where(times < length, b.sizes, 0)
    origins, log_volume = b.origins * _exp(-sizes), log_volume - ops.sum(sizes)
    late = Entries(times, units[:, None] * b.columns, origins, log_volume, *waiting)
    # Entering late hides the derivatives of any zeros that kept a direction from view.
    return tree.map(lambda x, y: ops.where(ops.min(sizes) < math.log(_DECAYED), x, y), late, plain)


def _spectrum(design: Tensor) -> tuple[Tensor, Tensor]:
    """The singular values and right vectors: from the small Gram matrix, where that is accurate."""
    _, squares, turn = svd_p(design.T @ design, vectors="reduced")
    tall = lambda: ops.concat([design, ops.zeros_like(turn)])
    return cond(
        squares[-1] > _CLEAR**2,
        lambda: (ops.sqrt(squares), turn),
        lambda: tuple(svd_p(tall(), vectors="reduced")[1:]),
    )


def _regress(rows: Tensor, origins: Tensor) -> Start:
    """Least squares for the errors `rows @ [*start, 1]`.

    An SVD finds the rank, and a basis in which the columns are orthonormal. That is held constant,
    since an SVD has no derivative at ties. In it, the normal equations lose no digits.
    """
    error, design, unit = rows[:, -1], rows[:, :-1], identity(len(origins), rows)
    values, turn = _spectrum(ops.stop_gradient(design))
    hidden = values < REVEALED
    sizes, spare = ops.where(hidden, 1, values), ops.where(hidden, unit, 0)
    residue = hidden & (abs(turn.T) < ops.minimum(HIDDEN / ops.min(sizes), RESIDUE))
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
    across = linalg.qr(ops.concat([origins @ vague, unit - spare])).R
    volumes = diagonal(factor) * sizes * abs(diagonal(across))
    peak = ops.sum(ops.where(hidden, 0, HALF_LOG_TAU) - ops.log(volumes))
    sound = ~(ops.any(hidden) & ops.any((values > HIDDEN) & (values < _APART)))
    return Start(basis @ best, basis @ inverse.T, vague, peak - residual @ residual / 2, sound)


def _update(start: Start, row: Tensor) -> Start:
    """Potter's update of a start that is all revealed, by one more error. Its density is stale."""
    reach = row[:-1] @ start.root
    variance, cross = 1 + reach @ reach, start.root @ reach
    mean = start.mean - cross * ((row[:-1] @ start.mean + row[-1]) / variance)
    root = start.root - cross[:, None] * (reach / (variance + ops.sqrt(variance)))
    return start._replace(mean=mean, root=root)


def solve_start(
    entries: Entries, errors: Tensor, terms: Tensor, shrink: Tensor, *, running: bool
) -> Start:
    """The start given all the standardised `errors` (time, p, d + 1), or those up to each time.

    `terms` are the sizes of what their slopes are sums of, before wide noise made them `shrink`.
    """
    d, flat = len(entries.times), lambda x: ops.reshape(x, (-1, x.shape[-1]))
    if not d:
        nothing = identity(0, errors)
        return Start(
            diagonal(nothing), nothing, nothing, -0.5 * ops.sum(errors**2), ops.asarray(True)
        )
    # Columns are scaled so that only rounding looks hidden. One that has decayed keeps its digits,
    # and one whose terms grow and cancel, as for two like trends, loses some.
    sizes = ops.sqrt(ops.sum(flat(ops.stop_gradient(terms)) ** 2, axis=0))
    scales = shrink * ops.maximum(ops.clip(sizes, _DECAYED, 1), sizes * (LAST_DIGIT / HIDDEN))
    errors, origins = errors / ops.pad(scales, (0, 1), constant_values=1), entries.origins / scales

    def step(state: tuple[Tensor, Start], row: Tensor) -> tuple[Any, Start]:
        def solve(_: Tensor, state: tuple[Tensor, Start]) -> tuple[Tensor, Start]:
            triangle = linalg.qr(ops.concat([state[0], row[None]])).R
            return triangle, _regress(triangle, origins)

        clear = ops.all(state[1].vague == 0) & (ops.sum(state[1].root ** 2) < _CLEAR**-2)
        state = rarely(~clear, solve, (state[0], _update(state[1], row)))
        return state, state[1]

    if running:
        ridge = ops.concat([ops.full_like(scales, _RIDGE), ops.ones_like(scales[:1])])
        unit, p = identity(d, errors), errors.shape[1]
        unknown = Start(0 * scales, 0 * unit, unit, 0 * scales[0], ops.asarray(True))
        starts = scan(step, (diagonal_matrix(ridge), unknown), flat(errors))[1]
        start = tree.map(lambda x: x[p - 1 :: p], starts)
    else:
        start = _regress(flat(errors), origins)
        ops.check(start.sound, ValueError, COLLINEAR)
    log_density = start.log_density + entries.log_volume - ops.sum(ops.log(scales))
    root, vague = start.root / scales[:, None], start.vague / scales[:, None]
    return Start(start.mean / scales, root, vague, log_density, start.sound)

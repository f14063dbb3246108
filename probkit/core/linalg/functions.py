"""Functions of matrices: the exponential, the square root and the logarithm.

None of their derivatives goes through eigenvectors, so all hold where eigenvalues repeat.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.control import cond, while_loop
from probkit.core.control.loops import while_any
from probkit.core.dtypes import float64, real_dtype
from probkit.core.linalg import schur
from probkit.core.linalg.determinants import slogdet_p
from probkit.core.linalg.elimination import eliminate, invert
from probkit.core.linalg.matrices import (
    adjoint,
    epsilon,
    finite,
    hermitian_part,
    identity_like,
    largest,
    matrices,
    per_matrix,
    succeeded,
)
from probkit.core.linalg.spectral import eigh_p, from_spectrum, resolution
from probkit.core.primitive import Node, Primitive, Rule
from probkit.core.tensor import Tensor, TensorLike, is_concrete, wrap

_MOST_STEPS = 60
# The numerator of the [13/13] Padé approximant to exp, exact to rounding up to the norm below.
_PADE = [math.comb(13, k) / math.perm(26, k) for k in range(14)]
_PADE_NORM = 4.25


def _norm(a: Tensor) -> Tensor:
    """The largest column sum of each matrix, as a constant that broadcasts against it."""
    return largest(ops.sum(ops.abs(ops.stop_gradient(a)), axis=-2, keepdims=True))


def _halvings(norm: Tensor) -> Tensor:
    count = ops.ceil(ops.log2(norm / _PADE_NORM))
    return ops.where((count > 0) & (count < math.inf), count, 0)


def expm(x: TensorLike, /) -> Tensor:
    """The exponential of each matrix (..., n, n), by scaling and squaring.

    >>> pk.linalg.expm([[0.0, 2.0], [0.0, 0.0]])
    Tensor([[1., 2.],
            [0., 1.]])
    """
    (a,) = matrices("expm", x)
    most = _halvings(_norm(a))
    a = a * 2.0**-most
    a2 = a @ a
    a4 = a2 @ a2
    a6 = a4 @ a2
    # Powers can be far smaller than the norm suggests, and needless squarings lose digits
    # (Al-Mohy and Higham, 2009). So some of the halvings are taken back.
    needed = _halvings(ops.maximum(_norm(a4) ** 0.25, _norm(a6) ** (1 / 6)) * 2.0**most)
    spare = ops.clip(most - needed, 0, np.finfo(a.dtype).maxexp // 8)
    count, up = most - spare, 2.0**spare
    a, a2, a4, a6 = a * up, a2 * up**2, a4 * up**4, a6 * up**6

    def even_series(c: Sequence[float]) -> Tensor:
        high = a6 @ (c[6] * a6 + c[5] * a4 + c[4] * a2)
        return high + c[3] * a6 + c[2] * a4 + c[1] * a2 + c[0] * identity_like(a)

    even, odd = even_series(_PADE[0::2]), a @ even_series(_PADE[1::2])

    square = lambda state: (state[0] - 1, state[1] @ state[1])
    start = count, identity_like(a) + 2 * eliminate(even - odd, odd)
    return while_any(lambda state: state[0] > 0, square, start)[1]


def _is_hermitian(a: Tensor) -> Tensor:
    return ops.abs(a - adjoint(a)) <= 16 * epsilon(a) * largest(a)


def _by_symmetry(hermitian: Rule, general: Rule, a: Tensor, *rest: Tensor) -> Tensor:
    """Each matrix through `hermitian` if it is so, which allows it to be singular."""
    which = ops.all(_is_hermitian(a), axis=(-2, -1), keepdims=True)

    def attempt(needed: Tensor, method: Rule, stand_in: Tensor) -> Tensor:
        run = lambda: method(ops.where(needed, a, stand_in), *rest)
        if is_concrete(needed):
            return run() if ops.any(needed) else ops.zeros_like(a)
        return cond(ops.any(needed), run, lambda: ops.zeros_like(a))

    eye = identity_like(a)
    return ops.where(which, attempt(which, hermitian, eye), attempt(~which, general, eye))


def _newton(step: Rule, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Iterate `step(first, second, scale)` until `first` settles; NaN for a matrix that does not.

    Convergence is quadratic, so a change near the root of the rounding unit is the last needed.
    """
    tolerance = 0.1 * math.sqrt(epsilon(first))

    def body(state: Any) -> Any:
        count, change, first, second = state
        new, second = step(first, second, change > 0.01)
        return count + 1, _norm(new - first) / _norm(new), new, second

    unsettled = lambda state: (state[0] < _MOST_STEPS) & ops.any(state[1] > tolerance)
    _, change, *pair = while_loop(unsettled, body, (0, ops.ones_like(_norm(first)), first, second))
    first, second = (ops.where(change <= tolerance, x, math.nan) for x in pair)
    return first, second


def _balance(far: Tensor, *factors: Tensor) -> Tensor:
    """The factor that gives determinants of mean size 1, which hastens a Newton step from far."""
    first, *rest = (slogdet_p(x)[1] for x in factors)
    size = sum(rest, first) / (len(factors) * factors[0].shape[-1])
    return ops.where(far, ops.exp(-per_matrix(size)), 1)


def _general_root(a: Tensor) -> Tensor:
    """Denman and Beavers' iteration for the root and its inverse."""

    def step(y: Tensor, z: Tensor, far: Tensor) -> tuple[Tensor, Tensor]:
        scale = _balance(far, y, z)
        return 0.5 * (scale * y + invert(z) / scale), 0.5 * (scale * z + invert(y) / scale)

    root = _newton(step, a, ops.broadcast_to(identity_like(a), a.shape))[0]
    # With an eigenvalue on the negative axis, the iteration wanders, and may stop anywhere.
    exact = _norm(root @ root - a) <= math.sqrt(epsilon(a)) * _norm(a)
    return ops.where(exact, root, math.nan)


def _hermitian_root(a: Tensor) -> Tensor:
    w, v = eigh_p(a, vectors=True)
    w = ops.where((w < 0) & (w >= -resolution(w)[..., 0]), 0, w)
    root = from_spectrum(ops.sqrt(ops.astype(w, a.dtype)), v)
    return ops.where(per_matrix(w[..., 0] >= 0), hermitian_part(root), root)


def _general_sylvester(x: Tensor, c: Tensor) -> Tensor:
    """Roberts' iteration: the sign of [[x, c], [0, -x]] has twice the solution in its corner."""

    def step(x: Tensor, c: Tensor, far: Tensor) -> tuple[Tensor, Tensor]:
        scale, inverse = _balance(far, x), invert(x)
        return 0.5 * (scale * x + inverse / scale), 0.5 * (
            scale * c + inverse @ c @ inverse / scale
        )

    return 0.5 * _newton(step, x, c)[1]


def _hermitian_sylvester(x: Tensor, c: Tensor) -> Tensor:
    w, v = eigh_p(x, vectors=True)
    return v @ ops.chain(adjoint(v) @ c @ v, 1 / (w[..., None] + w[..., None, :])) @ adjoint(v)


def _root_primitive(name: str, hermitian: Rule, real: Rule, complex_: Rule, vjp: Rule) -> Primitive:
    def run(a: Tensor, *rest: Tensor) -> Tensor:
        return _by_symmetry(hermitian, complex_ if a.dtype.kind == "c" else real, a, *rest)

    return Primitive(
        name,
        infer=lambda a, *_: (a.shape, a.dtype),
        evaluate=lambda *arrays: run(*map(wrap, arrays))._data,
        vjp=vjp,
        core_ndim=2,
        expand=lambda a, *rest: NotImplemented if a.dtype.kind == "c" else run(a, *rest),
    )


def _sylvester_vjp(node: Node, g: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    back, y = sylvester_p(node.inputs[0].mT, g), node.outputs[0].mT
    return [-(back @ y + y @ back) if wanted[0] else None, back]


def _sqrtm_vjp(node: Node, g: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
    return [sylvester_p(node.outputs[0].mT, g)]


sqrtm_p = _root_primitive("sqrtm", _hermitian_root, _general_root, schur.root, _sqrtm_vjp)
# The y with `x @ y + y @ x = c`, for an x that is a principal square root.
sylvester_p = _root_primitive(
    "sylvester", _hermitian_sylvester, _general_sylvester, schur.sylvester, _sylvester_vjp
)

_NO_BRANCH = (
    " failed: {which} is singular or not finite, or is real with a negative eigenvalue; "
    "for a complex result, convert it to a complex dtype first"
)


def sqrtm(x: TensorLike, /) -> Tensor:
    """The principal square root of each matrix (..., n, n), in the same dtype.

    A real matrix with a negative eigenvalue raises LinAlgError: convert it to complex first. A
    singular matrix may raise too, unless it is symmetric or Hermitian.

    >>> pk.grad(lambda a: pk.sum(pk.linalg.sqrtm(a)))(4 * pk.eye(2))
    Tensor([[0.25, 0.25],
            [0.25, 0.25]])
    """
    (a,) = matrices("sqrtm", x)
    root = sqrtm_p(a) if a.size else a
    succeeded(finite(root), "sqrtm" + _NO_BRANCH)
    return root


def logm(x: TensorLike, /) -> Tensor:
    """The principal logarithm of each matrix (..., n, n), in the same dtype.

    Raises LinAlgError for a singular matrix, or a real one with a negative eigenvalue.
    """
    (a,) = matrices("logm", x)
    if not a.size:
        return a
    eye, reach = identity_like(a), 0.25

    def take_root(state: Any) -> Any:
        # The root less the identity is found by division, since subtraction would cancel.
        scale, root, excess = state
        root = sqrtm_p(root)
        return 2 * scale, root, eliminate(eye + root, excess)

    far = lambda state: (state[0] < 2.0**_MOST_STEPS) & (_norm(state[2]) > reach)
    scale, _, excess = while_any(far, take_root, (ops.ones_like(_norm(a)), a, a - eye))
    # log(I + E) is the integral of E / (I + t E) over [0, 1]; Gauss' rule gives Padé's approximant.
    points, weights = np.polynomial.legendre.leggauss(9 if real_dtype(a.dtype) == float64 else 5)
    t, w = (per_matrix(ops.asarray(c / 2, a.dtype, a.device)) for c in (points + 1, weights))
    stacked = excess[..., None, :, :]
    log = scale * ops.sum(w * eliminate(eye + t * stacked, stacked), axis=-3)
    log = ops.where(_norm(excess) <= reach, log, math.nan)
    succeeded(finite(log), "logm" + _NO_BRANCH)
    return log

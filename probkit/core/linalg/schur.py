"""Square roots and Sylvester equations of complex matrices, by the Schur form on the host.

Newton's iterations cannot reach the root of a negative eigenvalue, which a complex matrix has.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from probkit.core.devices import CPU, move
from probkit.core.linalg.triangular import triangular_p
from probkit.core.tensor import Tensor, wrap


def _in_schur_basis(method: Callable[..., np.ndarray], a: Tensor, *others: Tensor) -> Tensor:
    """`method` of each matrix's triangular form, and of the `others` in the same basis."""
    from scipy.linalg import schur

    stack, *rest = (move(x._data, CPU) for x in (a, *others))
    out = np.full_like(stack, np.nan)
    for place in np.ndindex(a.shape[:-2]):
        if np.isfinite(stack[place]).all():
            t, z = schur(stack[place], output="complex")
            out[place] = z @ method(t, *[z.conj().T @ x[place] @ z for x in rest]) @ z.conj().T
    return wrap(move(out, a.device))


def _solve_shifted(t: np.ndarray, shift: complex, b: np.ndarray) -> np.ndarray:
    shifted = t + shift * np.eye(len(t), dtype=t.dtype)
    return triangular_p.evaluate(shifted, b[:, None], lower=False, transposed=False, unit=False)[
        :, 0
    ]


def _triangular_root(t: np.ndarray) -> np.ndarray:
    values = t.diagonal().copy()
    # Rounding must not choose the side of the branch cut: on it, the root is +i times a real.
    values.imag[(values.real < 0) & (abs(values.imag) <= 64 * np.spacing(abs(t).max()))] = 0
    root = np.diag(np.sqrt(values))
    for j in range(1, len(t)):
        root[:j, j] = _solve_shifted(root[:j, :j], root[j, j], t[:j, j])
    return root


def _triangular_sylvester(t: np.ndarray, c: np.ndarray) -> np.ndarray:
    y = np.zeros_like(c)
    for j in range(len(t)):
        y[:, j] = _solve_shifted(t, t[j, j], c[:, j] - y[:, :j] @ t[:j, j])
    return y


def root(a: Tensor) -> Tensor:
    """The principal square root of each concrete matrix (Björck and Hammarling, 1983)."""
    return _in_schur_basis(_triangular_root, a)


def sylvester(x: Tensor, c: Tensor) -> Tensor:
    """The `y` with `x @ y + y @ x = c`, for concrete matrices (Bartels and Stewart, 1972)."""
    return _in_schur_basis(_triangular_sylvester, x, c)

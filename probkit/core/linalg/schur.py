"""Square roots and Sylvester equations of complex matrices, by the Schur form on the host.

Newton's iterations cannot reach the root of a negative eigenvalue, which a complex matrix has.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from probkit.core.devices import on_host
from probkit.core.linalg.triangular import triangular_p
from probkit.core.tensor import Tensor, wrap


@on_host
def _in_schur_basis(
    stack: np.ndarray, *others: np.ndarray, method: Callable[..., np.ndarray]
) -> np.ndarray:
    """`method` of each matrix's triangular form, and of the `others` in the same basis."""
    from scipy.linalg import schur

    out = np.full_like(stack, np.nan)
    for place in np.ndindex(stack.shape[:-2]):
        if np.isfinite(stack[place]).all():
            t, z = schur(stack[place], output="complex")
            out[place] = z @ method(t, *[z.conj().T @ x[place] @ z for x in others]) @ z.conj().T
    return out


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
    return wrap(_in_schur_basis(a._data, method=_triangular_root))


def sylvester(x: Tensor, c: Tensor) -> Tensor:
    """The `y` with `x @ y + y @ x = c`, for concrete matrices (Bartels and Stewart, 1972)."""
    return wrap(_in_schur_basis(x._data, c._data, method=_triangular_sylvester))

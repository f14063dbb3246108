"""Evaluating primitives on a GPU.

A primitive's own `evaluate` serves, since NumPy hands its calls to CuPy. The rules here replace
those for which CuPy lacks a routine, or gives another answer.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.devices import CPU, Array, array_module, device_of, move, on_host, selected
from probkit.core.dtypes import float16, float32, float64, int64, uint64
from probkit.core.linalg.elimination import lu_p, solve_p
from probkit.core.linalg.matrices import ROWS_IN_NUMPY
from probkit.core.linalg.orthogonal import qr_p, svd_p
from probkit.core.linalg.spectral import eig_p, eigh_p
from probkit.core.linalg.triangular import cholesky_p, triangular_p
from probkit.core.ops.arithmetic import fmod, quotient
from probkit.core.ops.complexes import complex_p
from probkit.core.ops.elementary import power
from probkit.core.ops.lookup import scatter_p
from probkit.core.ops.products import matmul_p, matvec_p
from probkit.core.primitive import Primitive, Rule, common_device, result_devices
from probkit.core.tensor import Tensor, wrap

_THREADS = 256
_C_TYPES = {float32: "float", float64: "double"}
WITHOUT_ZEROS = r"""// A dot product, but for the terms that have a zero factor.
template <class T>
__device__ __noinline__ T without_zeros(const T* a, int64 da, const T* b, int64 db, int64 n) {
  T total = 0;
  for (int64 k = 0; k < n; ++k)
    if (a[k * da] != 0 && b[k * db] != 0) total += a[k * da] * b[k * db];
  return total;
}
"""
KERNELS = "typedef long long int64;\n" + WITHOUT_ZEROS
KERNELS += r"""
#define EACH(i, n) for (int64 i = (int64)blockIdx.x * blockDim.x + threadIdx.x; i < n; \
                        i += (int64)gridDim.x * blockDim.x)

extern "C" __global__ void fused(T* a, T* b, T* c, int64 da, int64 db, int64 dc, T* out, int64 n) {
  EACH(i, n) out[i] = fma(a[i * da], b[i * db], c[i * dc]);
}

// Forms each NaN in a stack of products again, leaving out the terms that have a zero factor.
extern "C" __global__ void mend(T* a, int64 a0, int64 a1, int64 a2, T* b, int64 b0, int64 b1,
                                int64 b2, int64 rows, int64 inner, int64 columns, T* out, int64 n) {
  EACH(i, n) if (out[i] != out[i]) {
    T* row = a + i / (rows * columns) * a0 + i / columns % rows * a1;
    T* column = b + i / (rows * columns) * b0 + i % columns * b2;
    out[i] = without_zeros(row, a2, column, b1, inner);
  }
}
"""


def evaluate(primitive: Primitive, args: Sequence[Tensor], params: dict[str, Any]) -> Any:
    """A primitive's array, or list of them, where it involves a GPU."""
    if primitive.yields:  # Each operation inside sees to its own device.
        results = primitive.evaluate(*[x._data for x in args], **params)
        return [*map(move, results, result_devices(primitive, args, params, len(results)))]
    device = common_device(primitive.name, args)
    with selected(device):
        rule = _RULES.get(primitive, primitive.evaluate)
        return rule(*[move(x._data, device) for x in args], **params)


@cache
def _module(device: str, dtype: np.dtype) -> Any:
    return array_module(device).RawModule(code=f"typedef {_C_TYPES[dtype]} T;\n{KERNELS}")


def _launch(name: str, out: Array, *args: Any) -> Array:
    """Run one of `KERNELS` over a contiguous array."""
    if out.size:
        kernel = _module(device_of(out), out.dtype).get_function(name)
        given = [np.int64(x) if isinstance(x, int) else x for x in (*args, out, out.size)]
        kernel((min(-(-out.size // _THREADS), 4096),), (_THREADS,), tuple(given))
    return out


def _fma(*arrays: Array) -> Array:
    if arrays[0].dtype == float16:
        return ops.fma.evaluate(*arrays)
    shape = np.broadcast_shapes(*[x.shape for x in arrays])
    flat = [x if x.size == 1 else np.broadcast_to(x, shape).copy() for x in arrays]
    out = np.empty(shape, arrays[0].dtype, like=arrays[0])
    return _launch("fused", out, *flat, *[int(x.size > 1) for x in flat])


def _matmul(a: Array, b: Array, masked: int | None) -> Array:
    """Looking for NaN from the host would wait for the GPU, so a kernel looks instead."""
    if masked is None or a.dtype not in _C_TYPES:
        return matmul_p.evaluate(a, b, masked=masked)
    out = a @ b
    out = out if out.flags.c_contiguous else out.copy()
    batch, args = out.shape[:-2], []
    for x in (a, b):
        x = np.broadcast_to(x, batch + x.shape[-2:]).reshape(math.prod(batch), *x.shape[-2:])
        args += [x, *[stride // x.itemsize for stride in x.strides]]
    return _launch("mend", out, *args, *a.shape[-2:], b.shape[-1])


def _quotient(x: Array, y: Array) -> Array:
    floored = x // y
    return floored + ((floored < 0) & (floored * y != x))


def _fmod(x: Array, y: Array) -> Array:
    """CuPy takes integers through float64, which loses the low bits of large ones."""
    return np.fmod(x, y) if x.dtype.kind == "f" else (x - _quotient(x, y) * y) * (y != 0)


def _expanded(primitive: Primitive) -> Rule:
    """The primitive as the compiler states it, in other operations."""
    expand: Any = primitive.expand
    return lambda *arrays: expand(*map(wrap, arrays))._data


def _shift(ufunc: np.ufunc) -> Rule:
    """C leaves a shift by the width or more undefined; in NumPy every bit falls off."""

    def shift(x: Array, count: Array) -> Array:
        last = 8 * x.itemsize - 1
        within = (count >= 0) & (count <= last)
        return np.where(within, ufunc(x, count & last), ufunc(ufunc(x, last), 1))

    return shift


def _power(x: Array, y: Array) -> Array:
    if y.dtype.kind == "i" and x.size and (y < 0).any():
        raise ValueError("Integers to negative integer powers are not allowed.")
    return np.power(x, y)


def _scatter(base: Array, values: Array, *indices: Array, combine: str) -> Array:
    where = tuple(index.ravel() for index in indices)
    values = values.reshape(where[0].size, *base.shape[len(where) :])
    if not values.size:
        return base
    if combine == "add":
        return _added(base, where, values)
    # CuPy keeps any one of the values for a repeated place, so make them all the last.
    last = np.zeros(base.shape[: len(where)], uint64, like=base)
    cupy = array_module(device_of(base))  # NumPy's `at` hands no tuple of indices to CuPy.
    cupy.maximum.at(last, where, np.arange(len(values), dtype=uint64, like=base))
    out = base.copy()
    out[where] = values[last[where].astype(int64)]
    return out


def _added(base: Array, where: tuple[Array, ...], values: Array) -> Array:
    """Atomic addition exists for floats and wide integers only."""
    if base.dtype.kind == "c":
        parts = _added(base.real, where, values.real), _added(base.imag, where, values.imag)
        return complex_p.evaluate(*parts)
    wide = base.dtype if base.dtype.kind == "f" else uint64
    out = base.astype(wide, order="C")
    array_module(device_of(out)).add.at(out, where, values.astype(wide, copy=False))
    return out.astype(base.dtype, copy=False)


def _reporting(primitive: Primitive) -> Rule:
    """cuSOLVER's failures pass in silence unless CuPy is asked to raise them."""

    def run(*arrays: Array, **params: Any) -> Any:
        import cupyx

        with cupyx.errstate(linalg="raise"):
            return primitive.evaluate(*arrays, **params)

    return run


def _substitute(a: Array, b: Array, *, lower: bool, transposed: bool, unit: bool) -> Array:
    from cupyx.scipy.linalg import solve_triangular

    if transposed:
        a, lower = a.swapaxes(-1, -2), not lower
    if not b.size:
        return b
    return solve_triangular(a, b, lower=lower, unit_diagonal=unit, check_finite=False)


def _lu(a: Array) -> list[Array]:
    """CuPy factorises one matrix a call, so a stack of small ones is eliminated all at once."""
    if min(a.shape[-2:]) <= ROWS_IN_NUMPY:
        return lu_p.evaluate(a)
    from cupyx.scipy.linalg import lu_factor

    packed = a.copy()
    order = np.tile(np.arange(a.shape[-2], dtype=int64), (*a.shape[:-2], 1))
    sign = np.ones(a.shape[:-2], a.dtype)
    for place in np.ndindex(a.shape[:-2]):
        with warnings.catch_warnings(action="ignore"):  # Callers see a zero pivot for themselves.
            packed[place], swaps = lu_factor(a[place], check_finite=False)
        for k, row in enumerate(move(swaps, CPU).tolist()):
            order[place][[k, row]] = order[place][[row, k]]
            sign[place] *= 1 if row == k else -1
    return [packed, move(order, device_of(a)), move(sign, device_of(a))]


_RULES: dict[Primitive, Rule] = {
    ops.fma: _fma,
    matmul_p: _matmul,
    matvec_p: lambda a, v, masked: _matmul(a, v[:, None], masked)[:, 0],
    quotient: _quotient,
    fmod: _fmod,
    # CuPy divides and then rounds down, which is wrong for `1 // 0.1` and at infinity.
    **{p: _expanded(p) for p in (ops.remainder, ops.floor_divide)},
    ops.bitwise_left_shift: _shift(np.left_shift),
    ops.bitwise_right_shift: _shift(np.right_shift),
    power: _power,
    scatter_p: _scatter,
    **{p: _reporting(p) for p in (cholesky_p, solve_p, eigh_p, qr_p, svd_p)},
    triangular_p: _substitute,
    lu_p: _lu,
    eig_p: on_host(eig_p.evaluate),  # Only recent cuSOLVERs have it.
}

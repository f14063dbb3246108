"""Making tensors from other things, moving between dtypes and devices, and dtype promotion."""

from __future__ import annotations

from typing import Any

import numpy as np

from probkit.core.devices import (
    CPU,
    DLPACK_CUDA,
    array_module,
    as_device,
    is_device_array,
    move,
    selected,
)
from probkit.core.dtypes import SUPPORTED, DType, as_dtype, float64, real_dtype
from probkit.core.operand import Operand
from probkit.core.primitive import Kind, LinearPrimitive, Primitive
from probkit.core.tensor import (
    PYTHON_SCALARS,
    Tensor,
    TensorLike,
    as_tensor,
    holds_tensors,
    operand,
    wrap,
)

# The dtype kinds that an operation computes in. Under FLOAT or INEXACT, integers become float64.
ANY = "biufc"
NUMERIC = "iufc"
ORDERED = "biuf"
REAL = "iuf"
INTEGRAL = "biu"
FLOAT = "f"
INEXACT = "fc"


astype_p = LinearPrimitive(
    "astype",
    kind=Kind.ELEMENTWISE,
    infer=lambda x, dtype: (x.shape, dtype),
    evaluate=lambda x, dtype: x.astype(dtype),
    transpose=lambda node, g, i: astype(g, node.inputs[0].dtype),
)
bitcast_p = Primitive(
    "bitcast",
    kind=Kind.ELEMENTWISE,
    infer=lambda x, dtype: (x.shape, dtype),
    evaluate=lambda x, dtype: x.view(dtype),
)
to_device_p = LinearPrimitive(
    "to_device",
    kind=Kind.ELEMENTWISE,
    infer=lambda x, device: (x.shape, x.dtype),
    evaluate=lambda x, device: move(x, device),
    transpose=lambda node, g, i: asarray(g, device=node.inputs[0].device),
)
real_p = LinearPrimitive(
    "real",
    kind=Kind.ELEMENTWISE,
    infer=lambda z: (z.shape, real_dtype(z.dtype)),
    evaluate=lambda z: z.real,
    transpose=lambda node, g, i: astype(g, node.inputs[0].dtype),
)


def asarray(
    x: TensorLike, /, dtype: Any = None, device: str | None = None, *, copy: bool | None = None
) -> Tensor:
    """`x` as a tensor of the same shape, in `dtype` and on `device` if they are given.

    An array is copied, so changing it later does not change the tensor. With `copy=False` it is
    shared instead, and you must leave it alone.

    >>> pk.asarray([1, 2], dtype=pk.float32)
    Tensor([1., 2.], dtype=float32)
    """
    wanted: DType | None = None if dtype is None else as_dtype(dtype)
    if copy is False and not isinstance(x, Operand):
        shareable = (type(x) is np.ndarray or is_device_array(x)) and x.dtype in SUPPORTED
        if not shareable or (wanted is not None and wanted != x.dtype):
            raise ValueError("copy=False, but this value cannot become a tensor without a copy")
        out = wrap(x.view())
    elif wanted is not None and type(x) in PYTHON_SCALARS:
        out = wrap(np.array(x, wanted))
    else:
        out = as_tensor(x)
        if wanted is not None and wanted.kind in "iu" and type(x) in (list, tuple):
            out = out if holds_tensors(x) else wrap(np.array(x, wanted))  # Checks the range.
    if wanted is not None:
        if out.dtype.kind == "c" and wanted.kind in "iuf":
            raise TypeError(f"{wanted} cannot hold complex values; take pk.real or pk.abs of them")
        out = astype(out, wanted)
    if device is not None and as_device(device) != out.device:
        out = to_device_p(out, device=as_device(device))
    return astype(out, out.dtype) if out._weak else out


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """Another library's array as a tensor of the same shape.

    `copy` is as for `asarray`, except that an array on a GPU is shared by default.
    """
    if not isinstance(x, Operand):
        if not hasattr(x, "__dlpack__"):
            raise TypeError(f"a {type(x).__name__} does not support DLPack; use asarray")
        kind, number = x.__dlpack_device__()
        source = as_device(f"cuda:{number}") if kind == DLPACK_CUDA else CPU
        with selected(source):
            x = array_module(source).from_dlpack(x)
        if source != CPU and copy is None and x.dtype in SUPPORTED:
            copy = False
    return asarray(x, device=device, copy=copy)


def astype(x: TensorLike, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    """`x` in another dtype, of the same shape. A real dtype takes a complex number's real part."""
    x = as_tensor(x)
    if device is not None:
        x = asarray(x, device=device)
    if x.dtype is dtype and not x._weak:
        return x
    dtype = as_dtype(dtype)
    if x._weak and x._data is not None and x.dtype.kind in "iu" and dtype.kind in "iu":
        return wrap(np.array(x.item(), dtype))  # Raises where a cast would wrap round.
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = x != 0 if dtype.kind == "b" else real(x)
    return x if x.dtype == dtype and not x._weak else astype_p(x, dtype=dtype)


def bitcast(x: TensorLike, dtype: Any) -> Tensor:
    """The bits of `x` read as another dtype of the same width."""
    x, dtype = as_tensor(x), as_dtype(dtype)
    if x.dtype.itemsize != dtype.itemsize or "b" in (x.dtype.kind, dtype.kind):
        raise TypeError(f"cannot read the bits of {x.dtype} as {dtype}")
    return bitcast_p(x, dtype=dtype)


def real(x: TensorLike, /) -> Tensor:
    """The real part, of the same shape."""
    x = as_tensor(x)
    return real_p(x) if x.dtype.kind == "c" else x


def promote(*args: TensorLike, kinds: str = ANY, name: str = "this operation") -> list[Tensor]:
    """Tensors of one dtype among `kinds`, by NumPy's rules: Python scalars adapt to arrays."""
    values = [x if type(x) is Tensor or type(x) in PYTHON_SCALARS else as_tensor(x) for x in args]
    dtype, scalar_kinds = None, kinds
    for x in values:  # Tensors of one dtype, and Python numbers that suit it, need no rules.
        if type(x) is Tensor:
            if x._weak or not (dtype is None or x.dtype is dtype):
                break
            dtype = x.dtype
        elif type(x) is complex:
            break
        else:
            scalar_kinds = "fc" if type(x) is float or scalar_kinds == "fc" else "iufc"
    else:
        if dtype is not None and dtype.kind in kinds and dtype.kind in scalar_kinds:
            return [x if type(x) is Tensor else operand(x, dtype) for x in values]

    dtype = result_type(*values)
    if dtype.kind not in kinds:
        if dtype.kind in "biu" and kinds in (FLOAT, INEXACT):
            dtype = float64
        else:
            raise TypeError(f"{name} does not take {dtype} values; convert them with astype")
    return [astype(x, dtype) if type(x) is Tensor else operand(x, dtype) for x in values]


_WEAK_EXAMPLES = {"b": False, "i": 0, "u": 0, "f": 0.0, "c": 0j}


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that arithmetic between these tensors, scalars and dtypes gives."""

    def kind(x: Any) -> Any:
        if type(x) in PYTHON_SCALARS:
            return type(x)(0)
        if isinstance(x, np.dtype | type | str):
            return np.dtype(x)
        x = x if isinstance(getattr(x, "dtype", None), np.dtype) else as_tensor(x)
        return _WEAK_EXAMPLES[x.dtype.kind] if getattr(x, "_weak", False) else x.dtype

    return np.result_type(*map(kind, arrays_and_dtypes))

"""The element types that tensors can hold."""

from typing import Any

import numpy as np

DType = np.dtype[Any]
Shape = tuple[int, ...]

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

INTEGERS = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
SUPPORTED = frozenset({bool_, *INTEGERS, float16, float32, float64, complex64, complex128})


def as_dtype(dtype: Any) -> DType:
    """The supported dtype, in the machine's byte order, that `dtype` names."""
    result = np.dtype(dtype)
    if result in SUPPORTED:
        return result
    if result.newbyteorder("=") in SUPPORTED:
        return result.newbyteorder("=")
    raise TypeError(
        f"a tensor holds booleans, integers, floats or complex numbers, not {result}; "
        "convert the values to numbers first"
    )


def real_dtype(dtype: DType) -> DType:
    """The dtype of a value's real part."""
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def accumulator_dtype(dtype: DType) -> DType:
    """The dtype in which sums of `dtype` are formed: float16 would stall at 2048."""
    return float32 if dtype.char == "e" else dtype

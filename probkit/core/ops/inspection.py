"""The array API standard's constants, and its questions about dtypes and devices."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from probkit.core.devices import CPU, as_device, devices
from probkit.core.dtypes import SUPPORTED, DType, as_dtype, complex128, float64, int64

__array_api_version__ = "2024.12"
e, inf, nan, pi = math.e, math.inf, math.nan, math.pi
newaxis = None


class FloatInfo(NamedTuple):
    """The limits of a floating-point dtype, as Python numbers, which adapt to any tensor."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    smallest_subnormal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's older name for `smallest_normal`."""
        return self.smallest_normal


def _dtype_of(value: Any) -> DType:
    return as_dtype(value if isinstance(value, type) else getattr(value, "dtype", value))


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating-point dtype or tensor; of its parts, if it is complex.

    >>> pk.finfo(pk.float16).max
    65504.0
    """
    info = np.finfo(_dtype_of(type))
    eps, low, high = float(info.eps), float(info.min), float(info.max)
    smallest = float(info.smallest_normal), float(info.smallest_subnormal)
    return FloatInfo(info.bits, eps, high, low, *smallest, info.dtype)


def iinfo(type: Any, /) -> np.iinfo[Any]:
    """The `bits`, `min` and `max` of an integer dtype or tensor."""
    return np.iinfo(_dtype_of(type))


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether promotion can turn the dtype or tensor `from_` into the dtype `to`."""
    return bool(np.can_cast(_dtype_of(from_), as_dtype(to)))


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of `kind`: a dtype, a name such as "real floating", or a tuple of them."""
    return bool(np.isdtype(as_dtype(dtype), kind))


class NamespaceInfo:
    """What this implementation of the array API standard offers."""

    def capabilities(self) -> dict[str, Any]:
        """The optional features. Shapes can depend on data only outside traced functions."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> str:
        """Where tensors are made unless told otherwise."""
        return CPU

    def devices(self) -> list[str]:
        """The devices that can be used here."""
        return devices()

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        """The dtypes that Python numbers and indices take."""
        as_device(device)
        kinds = ("real floating", "complex floating", "integral", "indexing")
        return dict(zip(kinds, (float64, complex128, int64, int64)))

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes by name, or those of one `kind`."""
        as_device(device)
        standard = sorted((d for d in SUPPORTED if d.name != "float16"), key=lambda d: d.num)
        return {d.name: d for d in standard if kind is None or isdtype(d, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    """The array API standard's inspection object."""
    return NamespaceInfo()

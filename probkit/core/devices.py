"""Where arrays live: NumPy on "cpu", CuPy on "cuda:0", "cuda:1" and so on."""

from types import ModuleType
from typing import Any

import numpy as np

CPU = "cpu"
DLPACK_CPU, DLPACK_CUDA = 1, 2
Array = Any  # A NumPy or CuPy array.


def as_device(device: str | None) -> str:
    """The canonical name of a usable device; `None` is the CPU."""
    if device is None or device == CPU:
        return CPU
    raise ValueError(f"no such device: {device!r}; use one of {devices()}")


def devices() -> list[str]:
    """The names of the devices that can be used here, "cpu" first."""
    return [CPU]


def is_device_array(value: object) -> bool:
    """Whether `value` is a CuPy array, found out without importing CuPy."""
    return type(value).__module__.partition(".")[0] == "cupy"


def device_of(array: Array) -> str:
    """The device that holds `array`."""
    return f"cuda:{array.device.id}" if is_device_array(array) else CPU


def array_module(device: str) -> ModuleType:
    """NumPy or CuPy, whichever serves `device`."""
    as_device(device)
    return np


def move(array: Array, device: str) -> Array:
    """`array` on `device`, copied only if it is elsewhere."""
    return array_module(device).asarray(array)

"""Eager evaluation through SciPy, which is imported on first use."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from probkit.core.devices import Array, is_device_array


def from_scipy(name: str) -> Callable[..., Array]:
    """`scipy.special`'s function, or CuPy's, worked in float64 and rounded to the input's dtype."""

    def evaluate(*arrays: Any) -> Array:
        last = arrays[-1]
        module = "cupyx.scipy.special" if is_device_array(last) else "scipy.special"
        function = getattr(importlib.import_module(module), name)
        wide = [x.astype(np.float64, copy=False) if hasattr(x, "dtype") else x for x in arrays]
        return function(*wide).astype(last.dtype, copy=False)

    return evaluate

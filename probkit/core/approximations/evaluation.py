"""Two ways to evaluate a special function eagerly. Both work in float64, then round."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from probkit.core.devices import Array, is_device_array
from probkit.core.tensor import Tensor, wrap


def from_scipy(name: str) -> Callable[..., Array]:
    """The function of this name in `scipy.special`, or in CuPy's copy, imported on first use."""

    def evaluate(*arrays: Array) -> Array:
        module = "cupyx.scipy.special" if is_device_array(arrays[0]) else "scipy.special"
        function = getattr(importlib.import_module(module), name)
        wide = [x.astype(np.float64, copy=False) for x in arrays]
        return function(*wide).astype(arrays[0].dtype, copy=False)

    return evaluate


def from_operations(function: Callable[..., Tensor]) -> Callable[..., Array]:
    """A primitive's own `expand`, run on whole arrays. It spares a cold start SciPy's import."""

    def evaluate(*arrays: Array, **params: Any) -> Array:
        shape = np.broadcast_shapes(*[x.shape for x in arrays])
        out = function(*[wrap(x.astype(np.float64, copy=False)) for x in arrays], **params)._data
        # A skipped branch may have been the only one to use an argument.
        out = out if out.shape == shape else np.broadcast_to(out, shape)
        return out.astype(arrays[0].dtype, copy=False)

    return evaluate

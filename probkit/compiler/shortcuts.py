"""A quick key for the commonest calls: plain containers of concrete arrays and simple values.

Equal keys mean the same signature and the same strides, so a call can go straight to native code.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from probkit.core.devices import Array
from probkit.core.tensor import Tensor
from probkit.core.variable import Variable

_STATIC = frozenset({int, bool, str, type(None), Variable})


def describe_call(values: Iterable[Any], key: list[Any], arrays: list[Array]) -> bool:
    """Extend `key`, and `arrays` in the order of a tree's leaves. False if there is no shortcut."""
    for x in values:
        kind = type(x)
        if kind is Tensor:
            data = x._data
            if data is None:
                return False
            key += (x._weak, x.shape, x.dtype, data.strides, x.device)
            arrays.append(data)
        elif kind is np.ndarray:
            key += (kind, x.shape, x.dtype, x.strides)
            arrays.append(x)
        elif kind is tuple or kind is list:
            key += (kind, len(x))
            if not describe_call(x, key, arrays):
                return False
        elif kind is float or kind is np.float64:
            key.append(kind)
            arrays.append(np.array(x))
        elif kind is dict and all([type(name) is str for name in x]):
            key += (kind, tuple(x))
            if not describe_call([x[name] for name in sorted(x)], key, arrays):
                return False
        elif kind in _STATIC:
            key += (kind, x)
        else:
            return False
    return True

"""Getting native code for the CPU: from the disk if it is there, and only if it works."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from probkit.compiler import cache
from probkit.compiler.calling import selftest
from probkit.compiler.llvm import machine
from probkit.compiler.llvm.runtime import CpuCode, Executable
from probkit.core import native
from probkit.core.fingerprint import fingerprint
from probkit.core.graph import Graph, subgraphs

# Bytes. More than this is data, which is slow to digest and has no place in a cache of code.
_LARGEST_CONSTANTS = 1 << 18


def content_of(graph: Graph) -> str | None:
    """What the graph's executable can be stored under, if it can be."""
    if cache.obstacle():
        return None
    tensors = {*graph.outputs}
    for node in graph.walk():
        tensors.update(node.inputs, *[inner.outputs for inner in subgraphs(node)])
    constants = [x._data for x in tensors if x._data is not None]
    if not all(type(array) is np.ndarray for array in constants):
        return None
    bounds = map(np.lib.array_utils.byte_bounds, constants)
    small = sum(high - low for low, high in bounds) <= _LARGEST_CONSTANTS
    return fingerprint(graph) if small else None


def load(key: Hashable | None, build: Callable[[], Executable | None]) -> native.Runner | None:
    """The code stored under `key`, or else what `build` gives, which is then stored.

    If native code does not work here, that is None, and the interpreter takes over for good.
    """
    try:
        selftest.require()
        key = key and ("executable", machine.target(), machine.host(), key)
        executable = cache.load(key) if key else None
        if executable is None:
            executable = build()
            if executable is None:
                return None
            if key:
                cache.store(key, executable)
        return CpuCode(executable)
    except machine.NoNativeCode as error:
        native.disable(str(error))
        return None

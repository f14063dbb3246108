"""Short programs that show whether native code gives right answers on this machine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from probkit.compiler import cache as disk
from probkit.compiler.llvm import machine
from probkit.compiler.llvm.runtime import CpuCode
from probkit.core import ops
from probkit.core.context import eagerly
from probkit.core.primitive import observing
from probkit.core.tensor import Tensor, wrap
from probkit.core.tracing import trace_graph

_TOLERANCE = 1e-10  # Far above rounding, and far below any fault.


def _loops(x: Tensor) -> list[Tensor]:
    """Whole and partial vectors, a sum, a choice, and a call of the C library."""
    return [ops.sum(ops.where(x > 0.5, ops.atan(x), x * x))]


def _functions(x: Tensor) -> list[Tensor]:
    return [ops.log1p(ops.exp(x)), ops.hypot(ops.astype(x, "float32"), 1) > 1.2]


def _python(x: Tensor) -> list[Tensor]:
    return [ops.real(ops.exp(1j * x))]


def _blas(x: Tensor) -> list[Tensor]:
    from probkit.core import linalg

    square = x @ x.T + ops.eye(len(x))
    return [square, linalg.solve(square, x[:, 0]), linalg.eigvalsh(square)]


# Each with the shape of its argument. Only the first stands between a user and a first answer.
CHECKS: dict[str, tuple[Callable[[Tensor], Sequence[Tensor]], tuple[int, ...]]] = {
    "loops": (_loops, (21,)),
    "maths functions": (_functions, (21,)),
    "calls back into Python": (_python, (3,)),
    "threads": (lambda x: [ops.sum(x * x)], (1 << 20,)),
    "products and LAPACK": (_blas, (300, 600)),
}


def run(name: str) -> None:
    """Raise `NoNativeCode` unless one check's native code agrees with the interpreter."""
    from probkit.compiler.calling.stages import lower, simplified
    from probkit.compiler.llvm.backend import build

    function, shape = CHECKS[name]
    x = np.abs(np.sin(np.arange(np.prod(shape), dtype=float))).reshape(shape)
    # Code that may prove wrong is not kept, and what is kept shows nothing of compiling.
    with eagerly(), observing(None):
        graph = trace_graph(function, [wrap(x)])
        found = CpuCode(build(lower(simplified(graph), "llvm"), keep=False))(x)
        for native, interpreted in zip(found, graph.interpret(x)):
            if not np.allclose(native, interpreted, rtol=_TOLERANCE, atol=_TOLERANCE):
                raise machine.NoNativeCode(f"the self-test of {name} gave a wrong answer")


@cache
def require() -> None:
    """Run the first check, unless it has passed with this processor and this installation."""
    key = ("self-test", machine.target())
    if not disk.load(key):
        run("loops")
        disk.store(key, True)

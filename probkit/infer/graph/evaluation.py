"""Evaluating functions of a model once, or over many draws, without waiting for the compiler."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from probkit.compiler.calling.patience import repays_compiling
from probkit.core import ops
from probkit.core.batching import run_batched
from probkit.core.bridge import on_arrays
from probkit.core.context import searching
from probkit.core.derivatives import jvp
from probkit.core.tensor import Tensor, peek, wrap
from probkit.core.tracing import Spec, stage
from probkit.infer.graph.programs import ModelProgram, called

CELLS = 2**21  # The most entries that a temporary array should hold.


def interpreted(function: Callable[..., Any], *like: Any) -> Callable[..., Any]:
    """`function`, traced for arrays like those given, as a function from and to NumPy.

    Unlike an eager call, it gives NaN where a parameter is invalid, and skips unused work.
    """
    with searching():
        staged = stage(function, map(ops.asarray, like), "the model")
    graph = staged.graph.pruned(effects=False)

    def run(*args: Any) -> Any:
        arrays = [x._data for x in [*map(ops.asarray, args), *staged.surroundings()]]
        return staged.finish([*map(wrap, graph.interpret(*arrays))])

    return on_arrays(run, tolerant=True)


def evaluate(function: Callable[..., Any], *arrays: Any) -> Any:
    """`function(*arrays)`, through `interpreted`."""
    return interpreted(function, *arrays)(*arrays)


def along(function: Callable[[Tensor], Any], x: np.ndarray, basis: np.ndarray) -> Any:
    """The derivatives of `function` at `x` along each column of `basis`, on a new first axis.

    As with `interpreted`, an invalid parameter gives NaN.
    """
    push = lambda direction, at: jvp(function, (at,), (direction,))[1]
    return _over_rows(push, [np.asarray(basis.T, float)], [x], checks=False)


def over_draws(function: Callable[..., Any], *arrays: np.ndarray) -> Any:
    """`function` of each row of the arrays, as a tree of stacked NumPy arrays."""
    return _over_rows(function, arrays, [], checks=True)


def _over_rows(
    function: Callable[..., Any], arrays: Sequence[np.ndarray], whole: Sequence[Any], checks: bool
) -> Any:
    """Rows are mapped in blocks, which bound the memory. Unused work is skipped.

    Much work is compiled. Its size alone decides that, so the digits are the same at each run.
    """
    count = len(arrays[0])
    with searching():
        shared = [*map(ops.asarray, whole)]
        like = [*[Spec(x.shape[1:], x.dtype) for x in arrays], *shared]
        staged = stage(function, like, "the model")
        graph, shared = staged.graph.pruned(effects=checks), shared + staged.surroundings()
        largest = max((x.size for node in graph.walk() for x in node.outputs), default=0)
        most = max(1, CELLS // max(largest, *[x.size for x in graph.inputs[: len(arrays)]], 1))
        step = math.ceil(count / math.ceil(count / most)) if count else 1
        mapped = [True] * len(arrays) + [False] * len(shared)
        at_once = lambda *block: run_batched(graph, step, [*block, *shared], mapped)[0]
        if not graph.gpus and repays_compiling(graph, count):
            like = [Spec((step, *x.shape[1:]), x.dtype) for x in arrays]
            run = ModelProgram(at_once, *like).compiled(called, patient=False)
        else:
            run = lambda *block: [peek(x) for x in at_once(*map(ops.asarray, block))]
        results = [np.empty((count, *x.shape), x.dtype) for x in staged.results]
        for start in range(0, count, step):
            # The last block overlaps the one before, so that all have one shape.
            some = slice(min(start, count - step), start + step)
            for result, x in zip(results, run(*[x[some] for x in arrays])):
                result[some] = x
    return staged.structure.unflatten(results)

"""Evaluating functions of a model without the cost of compiling them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from probkit.core import ops, tree
from probkit.core.batching import run_batched, vmap
from probkit.core.bridge import on_arrays
from probkit.core.context import searching
from probkit.core.derivatives import jvp
from probkit.core.tensor import Tensor, wrap
from probkit.core.tracing import Spec, stage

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


def along(function: Callable[[Tensor], Any], x: np.ndarray, basis: np.ndarray, size: int) -> Any:
    """The derivatives of `function` at `x` along each column of `basis`, on a new first axis.

    `size` is roughly that of its largest intermediate value, and limits how many go at once.
    """
    count = basis.shape[1]
    width = max(min(count, CELLS // max(size, 1)), 1)
    directions = np.zeros((width, x.size))
    push = interpreted(
        lambda at, many: vmap(lambda v: jvp(function, (at,), (v,))[1])(many), x, directions
    )
    results = None
    for start in range(0, max(count, 1), width):
        some = basis.T[start : start + width]
        directions[: len(some)] = some
        part = push(x, directions)
        if results is None:
            results = tree.map(lambda y: np.empty((count, *y.shape[1:]), y.dtype), part)
        for result, y in zip(tree.leaves(results), tree.leaves(part)):
            result[start : start + width] = y[: len(some)]
    return results


def over_draws(function: Callable[..., Any], *arrays: np.ndarray) -> Any:
    """`function` of each row of the arrays, as a tree of stacked NumPy arrays.

    Rows are mapped in blocks, which bound the memory. Unused work is skipped.
    """
    count = len(arrays[0])
    with searching():
        staged = stage(function, [Spec(x.shape[1:], x.dtype) for x in arrays], "the model")
        graph, shared = staged.graph.pruned(), staged.surroundings()
        largest = max((x.size for node in graph.walk() for x in node.outputs), default=0)
        step = max(1, CELLS // max(largest, 1))
        mapped = [True] * len(arrays) + [False] * len(shared)
        results = [np.empty((count, *x.shape), x.dtype) for x in staged.results]
        for start in range(0, count, step):
            block = [ops.asarray(x[start : start + step]) for x in arrays]
            outputs, _ = run_batched(graph, len(block[0]), block + shared, mapped)
            for result, x in zip(results, outputs):
                result[start : start + step] = x.numpy()
    return staged.structure.unflatten(results)

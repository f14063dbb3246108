"""Evaluating a function of a model at every draw."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.batching import run_batched
from probkit.core.context import eagerly, tolerating_failures
from probkit.core.tracing import Spec, stage

_MOST_ENTRIES = 2**21  # In any one intermediate value of a block.


def over_draws(function: Callable[..., Any], *arrays: np.ndarray) -> Any:
    """`function` of each row of the arrays, as a tree of stacked NumPy arrays.

    Rows are mapped in blocks, which bound the memory. Unused work is skipped.
    """
    count = len(arrays[0])
    with eagerly(), tolerating_failures():
        staged = stage(function, [Spec(x.shape[1:], x.dtype) for x in arrays], "the model")
        graph, shared = staged.graph.pruned(), staged.surroundings()
        largest = max((x.size for node in graph.walk() for x in node.outputs), default=0)
        step = max(1, _MOST_ENTRIES // max(largest, 1))
        mapped = [True] * len(arrays) + [False] * len(shared)
        results = [np.empty((count, *x.shape), x.dtype) for x in staged.results]
        for start in range(0, count, step):
            block = [ops.asarray(x[start : start + step]) for x in arrays]
            outputs, _ = run_batched(graph, len(block[0]), block + shared, mapped)
            for result, x in zip(results, outputs):
                result[start : start + step] = x.numpy()
    return staged.structure.unflatten(results)

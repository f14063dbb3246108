"""Evaluating functions of a model once, without the cost of compiling them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from probkit.core import ops, tree
from probkit.core.batching import vmap
from probkit.core.context import eagerly, tolerating_failures
from probkit.core.derivatives import jvp
from probkit.core.tensor import Tensor
from probkit.core.tracing import stage

CELLS = 2**21  # The most entries that a temporary array should hold.


def interpreted(function: Callable[..., Any], *like: Any) -> Callable[..., Any]:
    """`function`, traced for arrays like those given, as a function from and to NumPy.

    Unlike an eager call, it gives NaN where a parameter is invalid, and skips unused work.
    """
    with eagerly(), tolerating_failures():
        staged = stage(function, map(ops.asarray, like), "the model")
    graph = staged.graph.pruned(effects=False)

    def call(*arrays: Any) -> Any:
        with eagerly(), tolerating_failures():
            result = staged.finish(graph(*map(ops.asarray, arrays), *staged.surroundings()))
        return tree.map(lambda x: x.numpy(), result)

    return call


def evaluate(function: Callable[..., Any], *arrays: Any) -> Any:
    """`function(*arrays)`, through `interpreted`."""
    return interpreted(function, *arrays)(*arrays)


def along(function: Callable[[Tensor], Any], x: np.ndarray, basis: np.ndarray, size: int) -> Any:
    """The derivatives of `function` at `x` along each column of `basis`, on a new first axis.

    `size` is roughly that of its largest intermediate value, and limits how many go at once.
    """
    count = basis.shape[1]
    width = max(min(count, CELLS // max(size, 1)), 1)
    directions = np.zeros((max(math.ceil(count / width), 1) * width, x.size))
    directions[:count] = basis.T
    push = interpreted(
        lambda at, many: vmap(lambda v: jvp(function, (at,), (v,))[1])(many), x, directions[:width]
    )
    parts = [push(x, directions[i : i + width]) for i in range(0, len(directions), width)]
    return tree.map(lambda *arrays: np.concatenate(arrays)[:count], *parts)

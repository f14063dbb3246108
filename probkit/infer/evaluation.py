"""Evaluating functions of a model once, without the cost of compiling them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from probkit.core import ops, tree
from probkit.core.context import eagerly, tolerating_failures
from probkit.core.tracing import stage


def interpreted(function: Callable[..., Any], *like: Any) -> Callable[..., Any]:
    """`function`, traced for arrays like those given, as a function from and to NumPy.

    Unlike an eager call, it gives NaN where a parameter is invalid, and skips unused work.
    """
    with eagerly(), tolerating_failures():
        staged = stage(function, map(ops.asarray, like), "the model")
    graph = staged.graph.pruned()

    def call(*arrays: Any) -> Any:
        with eagerly(), tolerating_failures():
            result = staged.finish(graph(*map(ops.asarray, arrays), *staged.surroundings()))
        return tree.map(lambda x: x.numpy(), result)

    return call


def evaluate(function: Callable[..., Any], *arrays: Any) -> Any:
    """`function(*arrays)`, through `interpreted`."""
    return interpreted(function, *arrays)(*arrays)

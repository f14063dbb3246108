"""A digest of what a graph computes, by which its compiled code can be found again."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from probkit.core.devices import CPU, move
from probkit.core.graph import Graph
from probkit.core.primitive import Primitive
from probkit.core.tensor import Tensor

_PLAIN = (bool, int, float, complex, str, np.generic, np.dtype, type(None))


class _Foreign(Exception):
    """The graph holds Python code, whose behaviour no digest can vouch for."""


class Vouched:
    """A hand-written `rule` of probkit's own, which is settled by its `content`.

    That is called when it is first needed. It gives plain data and graphs, in a tuple.
    """

    def __init__(self, rule: Callable[..., Any], content: Callable[[], tuple[Any, ...]]) -> None:
        self._rule, self.content = rule, functools.cache(content)

    def __call__(self, *args: Any) -> Any:
        return self._rule(*args)


def fingerprint(graph: Graph, *, strict: bool = True) -> str | None:
    """Equal for two graphs that compute alike, in this process or another.

    It is None for a graph with a callback, a user's primitive or a rule that is not `Vouched` for.
    Unless `strict`, those count as equal wherever they stand.
    """
    try:
        return graph.remember(("fingerprint", strict), lambda: _digest(graph, strict))
    except _Foreign:
        return None


def _digest(graph: Graph, strict: bool) -> str:
    numbers = {x: i for i, x in enumerate(graph.inputs)}
    digest = hashlib.sha256(repr([_kind(x) for x in graph.inputs]).encode())

    def number(x: Tensor) -> int:
        if x not in numbers:  # A constant, met for the first time.
            numbers[x] = len(numbers)
            array = move(x._data, CPU)
            distinct = array[(*[slice(None if step else 1) for step in array.strides], ...)]
            digest.update(repr((_kind(x), distinct.shape)).encode())
            digest.update(np.ascontiguousarray(distinct.T).data)
        return numbers[x]

    for primitive, inputs, outputs, params in graph.nodes:
        spelt = [(key, _spelt(params[key], strict)) for key in sorted(params)]
        digest.update(repr((_spelt(primitive, strict), [*map(number, inputs)], spelt)).encode())
        numbers.update((x, i) for i, x in enumerate(outputs, len(numbers)))
    digest.update(repr([*map(number, graph.outputs)]).encode())
    return digest.hexdigest()


def _kind(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.dtype.str, x.device  # A dtype's own `repr` is slow.


def _spelt(value: Any, strict: bool) -> Any:
    """A parameter as plain data."""
    if isinstance(value, Graph):
        return value.remember(("fingerprint", strict), lambda: _digest(value, strict))
    if isinstance(value, tuple):
        return [_spelt(item, strict) for item in value]
    if isinstance(value, _PLAIN) or (isinstance(value, type) and issubclass(value, Exception)):
        return value
    if isinstance(value, Primitive) and (value.is_own or not strict):
        return value.name
    if strict and isinstance(value, Vouched):
        return _spelt(value.content(), strict)
    if strict:
        raise _Foreign
    return None

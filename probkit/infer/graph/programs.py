"""Compiled functions of a model, which are found again by their content.

A program's arrays are lifted to inputs. Its code therefore holds no data, and serves every model
of the same form and sizes.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from probkit.compiler import Jit
from probkit.core import ops
from probkit.core.bridge import on_arrays
from probkit.core.context import searching
from probkit.core.fingerprint import fingerprint
from probkit.core.graph import Graph
from probkit.core.ops.lookup import gather_p
from probkit.core.primitive import Node
from probkit.core.structure.folding import folded
from probkit.core.structure.lifting import lifted
from probkit.core.structure.packing import packed
from probkit.core.structure.padding import series_lengths
from probkit.core.structure.slicing import is_counter
from probkit.core.structure.stretching import masked, pad, run_stretched
from probkit.core.tensor import Tensor, peek
from probkit.core.tracing import stage, trace_graph

T = TypeVar("T")
Function = Callable[..., list[Tensor]]
_MOST_FORMS = 64  # Kept in a process. Each holds its code and its scratch memory.

_forms: OrderedDict[str, dict[Hashable, Any]] = OrderedDict()
_lock = threading.Lock()


class ModelProgram:
    """`function`, which gives a list of tensors, traced on arguments like those given.

    `graph` takes those arguments, and then the program's `arrays`.
    """

    def __init__(self, function: Function, *like: Any) -> None:
        with searching():
            staged = stage(function, like, "the model")
            graph = _with_counters(folded(staged.graph.pruned(staged.results)))
            self.graph, self._constants = lifted(packed(graph))
        self.variables, self._device = staged.variables, self.graph.inputs[0].device

    @cached_property
    def _content(self) -> str | None:
        return fingerprint(self.graph)

    @cached_property
    def _shared(self) -> dict[Hashable, Any]:
        """Not until it is needed: a program that is only cut into blocks would push code out."""
        return _made_for(self._content)

    @property
    def arrays(self) -> list[Tensor]:
        """The present values of its Variables, and its data."""
        return [variable.value for variable in self.variables] + self._constants

    def __call__(self, *args: Tensor) -> list[Tensor]:
        return self.graph(*args, *self.arrays)

    def as_series(self) -> ModelProgram | None:
        """A program of its results' sums that serves series of near lengths, if it has a series."""
        graph, count = self.graph, len(self.graph.inputs) - len(self._constants)
        if (to := series_lengths(graph, {*graph.inputs[count:]})) is None:
            return None
        longer = [ops.asarray(pad(peek(x), to.shape(x)), copy=False) for x in self._constants]

        def sums(*args: Tensor) -> list[Tensor]:
            values = [variable.value for variable in self.variables]
            results = run_stretched(graph, to, *args, *values, *longer)
            return [ops.sum(masked(to, y, old)) for y, old in zip(results, graph.outputs)]

        program = ModelProgram(sums, *graph.inputs[: count - len(self.variables)])
        return program if program._content else None

    def shared(self, key: Hashable, make: Callable[[Graph], T]) -> T:
        """`make(graph)`, made once for all programs of this form. It must hold no data."""
        if key not in self._shared:
            self._shared[key] = make(self.graph)
        return self._shared[key]

    def first_met(self, rows: int) -> int:
        """The `rows` that came with the first program of this form, as far as the cache recalls."""
        from probkit.compiler import cache

        def recalled(_: Graph) -> int:
            if not (key := self.key("first rows")):
                return rows
            if (found := cache.load(key)) is None:
                cache.store(key, found := rows)
            return found

        return self.shared("first rows", recalled)

    def key(self, *purpose: Hashable) -> Hashable | None:
        """What code made from this program goes by on disk, if its content can be vouched for."""
        return self._content and (self._content, *purpose)

    def compiled(self, transform: Callable[..., Any], patient: bool = True) -> Callable[..., Any]:
        """`transform(program, *args)` in native code, as a function of NumPy arrays.

        A module's own function is found on disk by its name; a closure has to be traced. If
        `patient`, the interpreter serves until compiling will pay, which can move the last digits.
        """
        code = self._code(transform, patient)
        call = lambda *args: code(self.arrays, *args)
        return on_arrays(call, device=self._device, tolerant=True, copy=False)

    def by_block(
        self, transform: Callable[..., Tensor], patient: bool = True
    ) -> Callable[[Any, Any], list[np.ndarray]]:
        """As `compiled`, but `transform(program, *args, *block)` for each of some `blocks`."""
        code = self._code(transform, patient)

        def each(args: Sequence[np.ndarray], blocks: Sequence[Sequence[Tensor]]) -> Any:
            with searching():
                given = [self.arrays, *[ops.asarray(x, device=self._device) for x in args]]
                return [peek(code(*given, *block)) for block in blocks]

        return each

    def summed(
        self, transform: Callable[..., Tensor], patient: bool = True
    ) -> Callable[[Any, Any], np.ndarray]:
        """The sum of what `by_block` gives."""
        each = self.by_block(transform, patient)
        return lambda args, blocks: sum(each(args, blocks), np.zeros(()))

    def _code(self, transform: Callable[..., Any], patient: bool) -> Jit:
        name = getattr(transform, "__qualname__", "<unnamed>")
        key = None if "<" in name else self.key(transform.__module__, name)
        return self.shared(
            (transform, patient), lambda g: Jit(partial(_apply, transform, g), False, key, patient)
        )


def called(program: Function, *args: Tensor) -> list[Tensor]:
    """The transform with which a program is `compiled` as it is."""
    return program(*args)


def _apply(transform: Callable[..., Any], graph: Graph, arrays: Any, *args: Any) -> Any:
    return transform(lambda *own: graph(*own, *arrays), *args)


def _with_counters(graph: Graph) -> Graph:
    """The graph with a counter for the constant in `p[np.arange(n), k]`.

    Lifted to an input, it could be any index, and each row would need the whole of `p`.
    """
    nodes: list[Node] = []

    def counted(index: Tensor) -> Tensor:
        if index._data is None or index.size < 2 or not is_counter(peek(index), 0):
            return index
        counter = trace_graph(partial(_counter, index), [])
        nodes.extend(counter.nodes)
        return counter.outputs[0]

    for node in graph.nodes:
        if node.primitive is gather_p and len(node.inputs) > 2:
            node = node._replace(inputs=(node.inputs[0], *map(counted, node.inputs[1:])))
        nodes.append(node)
    return Graph(graph.inputs, nodes, graph.outputs)


def _counter(like: Tensor) -> list[Tensor]:
    positions = ops.expand_dims(ops.iota(len(like), like.device), range(1, like.ndim))
    return [ops.broadcast_to(ops.astype(positions, like.dtype), like.shape)]


def _made_for(key: str | None) -> dict[Hashable, Any]:
    """What has been made from graphs with this content."""
    if not key:
        return {}
    with _lock:
        form = _forms[key] = _forms.pop(key, {})
        if len(_forms) > _MOST_FORMS:
            _forms.popitem(last=False)
    return form

"""Compiled functions of a model, which are found again by their content.

A program's arrays are lifted to inputs. Its code therefore holds no data, and serves every model
of the same form and sizes.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial, reduce
from typing import Any, TypeVar

import numpy as np

from probkit.compiler import Jit
from probkit.core import ops
from probkit.core.bridge import on_arrays
from probkit.core.context import searching
from probkit.core.fingerprint import fingerprint
from probkit.core.graph import Graph, subgraphs
from probkit.core.ops.lookup import gather_p
from probkit.core.primitive import Node
from probkit.core.structure.packing import packed
from probkit.core.structure.slicing import is_counter
from probkit.core.tensor import Tensor, peek, placeholder
from probkit.core.tracing import stage, trace_graph

T = TypeVar("T")
Function = Callable[..., list[Tensor]]
_MOST_FORMS = 64  # Kept in a process. Each holds its code and its scratch memory.
_LARGEST_KEPT = 4096  # Entries of constants inside loops, beyond which they count as data.

_forms: OrderedDict[str, dict[Hashable, Any]] = OrderedDict()
_lock = threading.Lock()


class ModelProgram:
    """`function`, which gives a list of tensors, traced on arguments like those given.

    `graph` takes those arguments, and then the program's `arrays`.
    """

    def __init__(self, function: Function, *like: Any) -> None:
        with searching():
            staged = stage(function, like, "the model")
            graph = _with_counters(staged.graph.pruned(staged.results))
            self.graph, self._constants = _lifted(packed(graph))
        self._variables, self._device = staged.variables, self.graph.inputs[0].device

    @cached_property
    def _content(self) -> str | None:
        return _content_of(self.graph)

    @cached_property
    def _shared(self) -> dict[Hashable, Any]:
        """Not until it is needed: a program that is only cut into blocks would push code out."""
        return _made_for(self._content)

    @property
    def arrays(self) -> list[Tensor]:
        """The present values of its Variables, and its data."""
        return [variable.value for variable in self._variables] + self._constants

    def __call__(self, *args: Tensor) -> list[Tensor]:
        return self.graph(*args, *self.arrays)

    def shared(self, key: Hashable, make: Callable[[Graph], T]) -> T:
        """`make(graph)`, made once for all programs of this form. It must hold no data."""
        if key not in self._shared:
            self._shared[key] = make(self.graph)
        return self._shared[key]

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

    def summed(
        self, transform: Callable[..., Tensor], patient: bool = True
    ) -> Callable[[Any, Any], np.ndarray]:
        """As `compiled`, but the sum over `blocks` of `transform(program, *args, *block)`."""
        code = self._code(transform, patient)

        def total(args: Sequence[np.ndarray], blocks: Sequence[Sequence[Tensor]]) -> Any:
            with searching():
                given = [self.arrays, *[ops.asarray(x, device=self._device) for x in args]]
                return reduce(np.add, [code(*given, *block).numpy() for block in blocks])

        return total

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


def _lifted(graph: Graph) -> tuple[Graph, list[Tensor]]:
    """The graph with a further input for each array that is not one number repeated; and those."""
    inputs: dict[Tensor, Tensor] = {}

    def lift(x: Tensor) -> Tensor:
        if x not in inputs and x._data is not None and x.size > 1 and any(x._data.strides):
            inputs[x] = placeholder(x.shape, x.dtype, x.device, None)
        return inputs.get(x, x)

    nodes = [Node(p, tuple(map(lift, xs)), ys, params) for p, xs, ys, params in graph.nodes]
    outputs = [*map(lift, graph.outputs)]
    return Graph([*graph.inputs, *inputs.values()], nodes, outputs), list(inputs)


def _content_of(graph: Graph) -> str | None:
    inner = [x for node in graph.nodes for g in subgraphs(node) for n in g.walk() for x in n.inputs]
    holds_data = sum(x.size for x in inner if x._data is not None) > _LARGEST_KEPT
    return None if holds_data else fingerprint(graph)


def _made_for(key: str | None) -> dict[Hashable, Any]:
    """What has been made from graphs with this content."""
    if not key:
        return {}
    with _lock:
        form = _forms[key] = _forms.pop(key, {})
        if len(_forms) > _MOST_FORMS:
            _forms.popitem(last=False)
    return form

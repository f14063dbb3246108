"""Tracing: run a Python function on placeholders, and keep what it does as a graph."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from probkit.core import tree
from probkit.core.context import current, restore, using
from probkit.core.devices import CPU
from probkit.core.dtypes import DType, Shape
from probkit.core.graph import Graph, subgraphs
from probkit.core.ops.arithmetic import identity
from probkit.core.primitive import Node, Primitive, result_devices
from probkit.core.tensor import Tensor, as_tensor, escaped, placeholder, wrap

if TYPE_CHECKING:
    from probkit.core.recording import Recording
    from probkit.core.variable import Variable

# Work on constants is done at once, so that data can decide shapes and branches. A result
# larger than this and than its inputs is traced instead: a loop may never need to store it.
_SMALL_CONSTANT = 256


class Spec(NamedTuple):
    """What tracing needs to know of an argument. A tensor serves as its own."""

    shape: Shape
    dtype: DType
    device: str = CPU


class Trace:
    """A graph under construction."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.parent, tapes, _ = current()
        self.outer_tapes: tuple[Recording, ...] = tapes + (
            self.parent.outer_tapes if self.parent else ()
        )
        self.closed = False
        self.nodes: list[Node] = []
        self.captured: dict[Tensor, Tensor] = {}
        self.first_reads: dict[Variable, Tensor] = {}
        self.writes: dict[Variable, Tensor] = {}
        self.used: set[Variable] = set()  # Those read for more than their own assignment.
        self.constants: dict[int, weakref.ref[Tensor]] = {}
        self.follower: Follower | None = self.parent.follower if self.parent else None

    def new(self, like: Any) -> Tensor:
        """A placeholder with the shape, dtype and device of `like`."""
        return placeholder(like.shape, like.dtype, like.device, self)

    def local(self, x: Tensor) -> Tensor:
        """What stands for `x` in this graph: itself, a constant, or an input that captures it."""
        if x._trace is self:
            return x
        if x in self.captured:
            return self.captured[x]
        if x._data is None:
            owner = self.parent
            while owner is not None and owner is not x._trace and x not in owner.captured:
                owner = owner.parent
            if owner is None:
                raise escaped(x)
        elif self.follower is not None and self.follower.follows(x):
            if self.follower is self:
                return x._symbol
        elif x.dtype.kind not in "fc":
            return x
        elif not self._watched(x):
            self.constants[id(x)] = weakref.ref(x)
            return x
        self.captured[x] = self.new(x)
        return self.captured[x]

    def _watched(self, x: Tensor) -> bool:
        return any(x in tape.tracked for tape in self.outer_tapes)

    def apply(self, primitive: Primitive, args: Sequence[Tensor], params: dict[str, Any]) -> Any:
        """Add a node, or evaluate it now if all its inputs are constants."""
        foldable = self.follower is not None and not any(map(self._watched, args))
        if foldable and (out := self.follower.fold(primitive, args, params)):  # type: ignore[union-attr]
            return out[0]
        return self.record(primitive, args, params)

    def record(self, primitive: Primitive, args: Sequence[Tensor], params: dict[str, Any]) -> Any:
        """`apply`, without regard to followed values."""
        inputs, constant = [], True
        for x in args:  # One plain loop, since every traced operation comes through here.
            inputs.append(x := x if x._trace is self else self.local(x))
            constant = constant and x._data is not None
        kinds = primitive.infer(*inputs, **params)
        node = Node(primitive, tuple(inputs), (), params) if constant else None
        if node and _worth_folding(node, kinds if primitive.multiple else [kinds]):
            try:
                return primitive.run(inputs, params)
            except Exception:
                # A failing check waits until it runs: it may be in a branch that is not taken.
                if primitive.effect is None:
                    raise
        return self.append(primitive, tuple(inputs), params, kinds)

    def append(
        self, primitive: Primitive, inputs: tuple[Tensor, ...], params: dict[str, Any], kinds: Any
    ) -> Any:
        """Add a node on this graph's own values. `kinds` are what the primitive has inferred."""
        if not primitive.multiple:
            out = placeholder(
                kinds[0], kinds[1], result_devices(primitive, inputs, params, 1)[0], self
            )
            self.nodes.append(Node(primitive, inputs, (out,), params))
            return out
        devices = result_devices(primitive, inputs, params, len(kinds))
        outputs = [placeholder(s, t, d, self) for (s, t), d in zip(kinds, devices)]
        self.nodes.append(Node(primitive, inputs, tuple(outputs), params))
        return outputs

    def read(self, variable: Variable) -> Tensor:
        """The variable's value at this point of the graph."""
        if variable in self.writes:
            return self.writes[variable]
        return self.first_read(variable)

    def first_read(self, variable: Variable) -> Tensor:
        """The variable's value when the graph starts."""
        if variable not in self.first_reads:
            self.first_reads[variable] = self.new(variable)
        return self.first_reads[variable]

    def close(self) -> None:
        """Let go of everything, since each placeholder keeps its trace alive."""
        self.closed = True
        self.parent, self.outer_tapes, self.follower = None, (), None
        self.nodes, self.captured, self.constants = [], {}, {}
        self.first_reads, self.writes, self.used = {}, {}, set()


class Follower(Trace):
    """A trace in which some inputs have values, so that they can decide shapes and branches.

    Work on those alone is evaluated as well as recorded. `released` holds the placeholders of any
    whose values have left for Python or NumPy, from where they can only come back as constants.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.follower = self
        self.released: set[Tensor] = set()

    def follow(self, value: Tensor, symbol: Tensor | None = None) -> Tensor:
        """A new tensor with this value, for which the graph has a placeholder."""
        followed = wrap(value._data)
        followed._symbol = self.new(value) if symbol is None else symbol
        return followed

    def alias(self, x: Tensor) -> Tensor:
        """`x` under a placeholder of its own, by which one use of it can be told from others."""
        symbol = self.new(x)
        self.nodes.append(Node(identity, (self.local(x),), (symbol,), {}))
        return symbol if x._data is None else self.follow(x, symbol)

    def follows(self, x: Tensor) -> bool:
        """Whether `x` is a value that this trace has a placeholder for."""
        return getattr(x, "_symbol", x)._trace is self and x._data is not None

    def release(self, x: Tensor) -> None:
        """Note that the value of `x` has been read."""
        if self.follows(x):
            self.released.add(x._symbol)

    def fold(self, primitive: Primitive, args: Sequence[Tensor], params: Any) -> list[Any]:
        """A list of the result, if it comes from followed values and is worth having now.

        It is recorded here even from a nested trace, to which it is then a captured value.
        """
        if any(x._data is None for x in args) or not any(map(self.follows, args)):
            return []
        kinds = primitive.infer(*args, **params)
        node = Node(primitive, tuple(args), (), params)
        if not _worth_folding(node, kinds if primitive.multiple else [kinds]):
            return []
        try:
            values = primitive.run(args, params)
        except Exception:
            if primitive.effect is None:
                raise
            return []
        symbols = self.record(primitive, args, params)
        if primitive.multiple:
            return [list(map(self.follow, values, symbols))]
        return [self.follow(values, symbols)]


def is_fixed(x: Tensor) -> bool:
    """Whether `x` has a value now, and would have no other if the graph were given other data."""
    trace = current().trace
    return x._data is not None and not (trace and trace.follower and trace.follower.follows(x))


def _worth_folding(node: Node, kinds: Sequence[tuple[Shape, DType]]) -> bool:
    if node.primitive.effect == "calls" or subgraphs(node):
        return False
    limit = max(_SMALL_CONSTANT, sum(x.size for x in node.inputs))
    return all(math.prod(shape) <= limit for shape, _ in kinds)


@dataclass
class Staged:
    """A traced function: a pure graph, and how it connects to the world around it.

    The graph takes the arguments, then `captured`, then the values of `variables`. It gives the
    leaves of the result, then the new values of `written`.
    """

    graph: Graph
    structure: tree.Structure
    captured: list[Tensor]
    variables: list[Variable]
    written: list[Variable]
    constants: list[weakref.ref[Tensor]]
    used: set[Variable]

    @property
    def results(self) -> tuple[Tensor, ...]:
        """The outputs that the function returned."""
        return self.graph.outputs[: self.structure.num_leaves]

    def surroundings(self) -> list[Tensor]:
        """The inputs that follow the arguments, as they are now."""
        return self.captured + [self.read(variable) for variable in self.variables]

    def read(self, variable: Variable) -> Tensor:
        """A variable's value for the graph. Tapes do not watch one that it only assigns."""
        return variable.value if variable in self.used else variable._peek()

    def finish(self, outputs: Sequence[Tensor]) -> Any:
        """Write the variables from the graph's outputs, and give the function's result."""
        count = self.structure.num_leaves
        for variable, value in zip(self.written, outputs[count:]):
            variable.assign(value)
        return self.structure.unflatten(outputs[:count])

    def live_constants(self) -> list[Tensor]:
        """The floating-point tensors from outside that were taken as constants."""
        return [x for reference in self.constants if (x := reference()) is not None]


def stage(
    function: Callable[..., Any], args: Iterable[Any], name: str, closure: Iterable[Tensor] = ()
) -> Staged:
    """Trace `function` on placeholders like `args`. `name` tells the user who is tracing.

    The tensors in `closure` count as captured, even if the trace that made them has ended.
    """
    trace = Trace(name)
    trace.captured.update((x, trace.new(x)) for x in closure)
    inputs = []
    for arg in args:
        inputs.append(trace.new(arg))
        inputs[-1]._weak = getattr(arg, "_weak", False)
    before = current()
    try:
        with using(trace=trace, tapes=()):
            results, structure = tree.flatten(function(*inputs))
            outputs = [trace.local(_result(x, name)) for x in results]
            written = [v for v in trace.writes if v._owner is not trace]
            outputs += [trace.local(trace.writes[v]) for v in written]
        if trace.parent is not None:
            trace.parent.constants.update(trace.constants)
        variables = [*trace.first_reads]
        inputs += [*trace.captured.values(), *trace.first_reads.values()]
        graph = Graph(inputs, trace.nodes, outputs)
        constants = [r for r in trace.constants.values() if r() is not None]
        return Staged(
            graph, structure, [*trace.captured], variables, written, constants, trace.used
        )
    finally:
        restore(before)
        trace.close()


def _result(value: Any, name: str) -> Tensor:
    try:
        return as_tensor(value)
    except TypeError as error:
        raise TypeError(
            f"{name} must return tensors, or tuples, lists and dicts of them, "
            f"but its result holds a {type(value).__name__}"
        ) from error


def trace_graph(function: Callable[..., Sequence[Tensor]], args: Iterable[Any]) -> Graph:
    """The graph of a function of tensors alone, which captures nothing and uses no variable."""
    with using(trace=None, tapes=()):
        staged = stage(function, args, "probkit")
    if staged.variables:
        raise TypeError("this function may not use Variables; pass their values as arguments")
    return staged.graph


def describe_function(transform: str, function: Any) -> str:
    """A name for messages, such as `jit(loss) at model.py:12`."""
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", None)
    place = f" at {code.co_filename}:{code.co_firstlineno}" if code else ""
    return f"{transform}({name}){place}"

"""Networks: layers wired into a graph."""

from __future__ import annotations

from functools import partial
from types import FunctionType
from typing import Any

from probkit.core import tree
from probkit.core.tensor import as_tensor
from probkit.core.variable import Variable
from probkit.nn.module import Module, call_layer
from probkit.nn.symbols import Call, Input, Symbol, symbols_in, wire


class Network(Module):
    """The layers between `inputs` and `outputs`, as one module that can itself be wired.

    Each is a symbol, or a list, tuple or dict of them. A call takes tensors arranged as `inputs`
    are (a list's also as separate arguments, a dict's as keywords), and gives them as `outputs`.

    >>> a, b = pk.nn.Input((None, 3)), pk.nn.Input((None, 2))
    >>> net = pk.nn.Network([a, b], {"y": pk.nn.Dense(3, 2)(a) * b})
    >>> net.output_shapes()
    {'y': (None, 2)}
    >>> net([pk.ones((5, 3)), pk.ones((5, 2))])["y"].shape
    (5, 2)
    """

    def __init__(self, inputs: Any, outputs: Any) -> None:
        inputs, self._input_structure = _flatten_symbols(inputs, "inputs")
        outputs, self._output_structure = _flatten_symbols(outputs, "outputs")
        if len(set(inputs)) < len(inputs):
            raise ValueError("an input is listed twice; give each a separate nn.Input")
        self._calls = _calls_between(inputs, outputs)  # First, so that pickling need not recurse.
        self._inputs: list[Symbol] = inputs
        self._outputs: list[Symbol] = outputs
        used = [x for call in self._calls for x in (call.layer, *tree.leaves(call.arguments))]
        self.layers = tuple({id(x): x for x in used if isinstance(x, Module | Variable)}.values())
        # Public, so that jit notices when something that they read from outside is rebound.
        self.functions = tuple(x for x in used if isinstance(x, FunctionType | partial))

    def __repr__(self) -> str:
        inputs = self._input_structure.unflatten(x.shape for x in self._inputs)
        return f"Network({inputs} -> {self.output_shapes()})"

    def __call__(self, *args: Any, training: bool = False, **named: Any) -> Any:
        if args and named:
            raise TypeError("give a Network its inputs by position or by name, not both")
        given = self._match(named or (args[0] if len(args) == 1 else list(args)), "inputs")
        values = dict(zip(self._inputs, map(as_tensor, given)))
        for (symbol, x), path in zip(values.items(), tree.paths(self._input_structure)):
            _check_shape(symbol, x.shape, path)
        results: dict[Call, list[Any]] = {}

        def value(x: Any) -> Any:
            if not isinstance(x, Symbol):
                return x
            return values[x] if x in values or x.call is None else results[x.call][x.index]

        for call in self._calls:
            positional, keywords = tree.map(value, call.arguments)
            results[call] = tree.leaves(call_layer(call.layer, training, *positional, **keywords))
        return self._output_structure.unflatten(map(value, self._outputs))

    def output_shapes(self, input_shapes: Any = None) -> Any:
        """The outputs' shapes, for the declared input shapes or for these. Lengths may be None."""
        if input_shapes is None:
            return self._output_structure.unflatten(x.shape for x in self._outputs)
        shapes = self._match(input_shapes, "input_shapes")
        symbols = [Input(shape, dtype=x.dtype) for shape, x in zip(shapes, self._inputs)]
        return tree.map(lambda x: x.shape, wire(self, self._input_structure.unflatten(symbols)))

    def _match(self, given: Any, what: str) -> list[Any]:
        """What stands for each input in `given`. A list and a tuple serve alike."""
        structure = self._input_structure
        if structure.type in (list, tuple):
            sequence = isinstance(given, list | tuple)
            given = structure.type(given if sequence else [given])
        try:
            return structure.flatten_up_to(given)
        except ValueError as error:
            shapes = structure.unflatten(x.shape for x in self._inputs)
            reason = str(error).partition(";")[0]
            raise ValueError(f"this network's {what} must be like {shapes}: {reason}") from None


def _flatten_symbols(symbols: Any, what: str) -> tuple[list[Symbol], tree.Structure]:
    leaves, structure = tree.flatten(symbols)
    if not leaves or not all(isinstance(x, Symbol) for x in leaves):
        raise TypeError(
            f"a Network's {what} must be symbols: make each input with nn.Input(shape), and "
            "call layers on them"
        )
    return leaves, structure


def _check_shape(symbol: Symbol, shape: tuple[int, ...], path: str) -> None:
    wanted = symbol.shape
    if len(wanted) != len(shape) or any(n not in (None, m) for n, m in zip(wanted, shape)):
        raise ValueError(f"the network's input{path} must have shape {wanted}, not {shape}")


def _calls_between(inputs: list[Symbol], outputs: list[Symbol]) -> list[Call]:
    """The calls that lead from `inputs` to `outputs`, in the order in which they were made."""
    given, found, pending = set(inputs), set(), list(outputs)
    while pending:
        symbol = pending.pop()
        if symbol in given or symbol.call in found:
            continue
        if symbol.call is None:
            raise ValueError(f"the outputs depend on {symbol!r}, which is not among the inputs")
        found.add(symbol.call)
        pending += symbols_in(symbol.call.arguments)
    return sorted(found, key=lambda call: call.number)

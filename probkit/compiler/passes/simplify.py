"""Graph simplification: trace the graph again, rewriting each operation as it is bound.

This merges common subexpressions, folds constants, inlines calls, expands what the loops cannot
express, and hoists out of a loop whatever does not change inside it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from probkit.compiler.passes.prune import prune
from probkit.compiler.passes.rewrites import Facts, rewrite
from probkit.compiler.passes.sinking import scan_then_finish
from probkit.core import ops
from probkit.core.context import using
from probkit.core.control.branches import cond_p
from probkit.core.control.call import call_p
from probkit.core.control.carries import without_effects
from probkit.core.control.loops import rewind_p, while_p
from probkit.core.control.scans import scan_p
from probkit.core.devices import CPU, gpu_among
from probkit.core.graph import Graph, subgraphs
from probkit.core.ops.creation import iota_p
from probkit.core.ops.shaping import broadcast_p
from probkit.core.primitive import Kind, Primitive, result_devices
from probkit.core.tensor import Tensor, wrap
from probkit.core.tracing import Trace

# Nodes. A graph stays a function if its further copies would have more, unless it is small itself.
_MOST_COPIED, _ALWAYS_INLINED = 80, 32
_LARGEST_FOLDED = 1 << 16  # Elements, unless the constants that it comes from are about as large.
_COMMUTATIVE = (ops.add, ops.multiply, ops.chain)


class Simplifier(Trace):
    """A trace that keeps only what is needed. One inside another stands for a body or a branch."""

    def __init__(self, facts: Facts, functions: dict[Graph, Any], hoists: bool = False) -> None:
        super().__init__("the compiler")
        self.facts = facts
        self.functions = functions
        self.hoists = hoists
        self.known: dict[Any, Any] = {}

    def close(self) -> None:
        super().close()
        del self.facts, self.functions, self.known

    def local(self, x: Tensor) -> Tensor:
        if x._trace is self:
            return x
        if x._data is not None:
            return self._constant(x)
        node = self.facts.producers.get(x)
        if node is not None and node.primitive.kind is Kind.VIEW:
            # A view costs nothing here, while capturing it would mean storing it.
            return self._add(node.primitive, [self.local(y) for y in node.inputs], node.params)
        return super().local(x)

    def _constant(self, x: Tensor) -> Tensor:
        """Equal scalars become one tensor, and a repeated element a broadcast."""
        data = x._data
        if x.device != CPU and x.size > 1 and 0 not in data.strides:
            return x
        if not x.shape:
            key = (x.dtype, x.device, data.tobytes())
            return self.facts.scalars.setdefault(key, wrap(data))
        source = data[tuple(slice(None if stride else 1) for stride in data.strides)]
        if (
            1 <= source.size <= 256
            and source.tobytes() == source.ravel()[:1].tobytes() * source.size
        ):
            source = source.ravel()[:1].reshape(())
        if source.shape == x.shape:
            return x
        return self._add(broadcast_p, [self.local(wrap(source))], {"shape": x.shape})

    def apply(self, primitive: Primitive, args: Sequence[Tensor], params: dict[str, Any]) -> Any:
        args = [x if x._data is None else self._constant(x) for x in args]
        if primitive is scan_p:
            return self._scan(primitive, args, params)
        if primitive in _CONTROL:
            return self._once(primitive, args, params, _CONTROL[primitive])
        if self.hoists and primitive.effect is None:
            outer = [self._outside(x) for x in args]
            if primitive.kind is not Kind.VIEW and all(x is not None for x in outer):
                with using(trace=self.parent):
                    return primitive.bind(*outer, **params)  # type: ignore[arg-type]
        out = self._fold(primitive, args, params)
        if out is None:
            out = rewrite(self.facts, primitive, args, params)
            if type(out) is Tensor and out.device == CPU and "device" not in params:
                # A rule may drop the one argument that was on a GPU.
                gpu = gpu_among(x.device for x in args)
                out = out if gpu == CPU else out.to(gpu)
        return self._add(primitive, args, params) if out is None else out

    def _outside(self, x: Tensor) -> Tensor | None:
        """`x` as the enclosing trace knows it, or None if it changes from trip to trip."""
        if x._trace is not self:
            return x
        node = self.facts.producers.get(x)
        if node is None:
            return next((outer for outer, inner in self.captured.items() if inner is x), None)
        sources = (
            [self._outside(y) for y in node.inputs] if node.primitive.kind is Kind.VIEW else [None]
        )
        if any(y is None for y in sources):
            return None
        with using(trace=self.parent):
            return node.primitive.bind(*sources, **node.params)  # type: ignore[arg-type]

    def _fold(self, primitive: Primitive, args: Sequence[Tensor], params: dict[str, Any]) -> Any:
        """Work that depends on constants alone is done now, unless storing it would cost more."""
        if primitive.effect == "calls" or primitive in (broadcast_p, iota_p):
            return None
        sources = []
        for x in args:
            if (source := self.facts.constant_source(x)) is None:
                return None
            sources.append(source)
        kinds = primitive.infer(*args, **params)
        size = max([0, *[math.prod(k[0]) for k in (kinds if primitive.multiple else [kinds])]])
        stored = sum(x.size for x in sources)
        if max([size, *[x.size for x in args]]) > max(
            256, min(_LARGEST_FOLDED, stored**2), 2 * stored
        ):
            return None
        try:
            return primitive.run([self.facts.constant_value(x) for x in args], params)
        except Exception:
            if primitive.effect is None:
                raise
            return None

    def _once(
        self, primitive: Primitive, args: Sequence[Tensor], params: Any, make: Callable[..., Any]
    ) -> Any:
        """`make`'s result, shared with any earlier identical operation that is safe to share."""
        if primitive.effect == "calls" or (params and _calls_python(params)):
            return make(self, primitive, args, params)
        names = map(id, args)
        key = (primitive, *(sorted(names) if primitive in _COMMUTATIVE else names), *params.items())
        if key not in self.known:
            self.known[key] = (make(self, primitive, args, params), args)  # Keeps the ids in use.
        return self.known[key][0]

    def _add(self, primitive: Primitive, args: Sequence[Tensor], params: dict[str, Any]) -> Any:
        return self._once(primitive, [self.local(x) for x in args], params, Simplifier._append)

    def _append(self, primitive: Primitive, args: Sequence[Tensor], params: dict[str, Any]) -> Any:
        inputs = tuple([self.local(x) for x in args])
        out = self.append(primitive, inputs, params, primitive.infer(*inputs, **params))
        for x in (node := self.nodes[-1]).outputs:
            self.facts.producers[x] = node
        return out

    def _nested(self, graph: Graph, fixed: Sequence[Tensor], hoists: bool) -> tuple[Graph, Any]:
        """Simplify a graph whose first inputs are `fixed`. It takes what it captures instead."""
        inner = Simplifier(self.facts, self.functions, hoists)
        varying = [inner.new(x) for x in graph.inputs[len(fixed) :]]
        with using(trace=inner):
            outputs = [inner.local(x) for x in graph(*fixed, *varying)]
        result = Graph([*inner.captured.values(), *varying], inner.nodes, outputs)
        captured = list(inner.captured)
        inner.close()
        return result, captured

    def _scan(self, primitive: Primitive, args: Sequence[Tensor], params: dict[str, Any]) -> Any:
        # Reverse mode runs a scan again to store its carries. Asking for them in both makes the
        # two runs one, and pruning drops what goes unused.
        body = params["body"]
        while "history" in body.derived and without_effects(body) is body:
            body = body.derived["history"]
        outputs = self._once(primitive, args, {**params, "body": body}, Simplifier._loop)
        return outputs[: len(params["body"].outputs)]

    def _loop(self, primitive: Primitive, args: Sequence[Tensor], params: dict[str, Any]) -> Any:
        count = params["constants"]
        body, captured = self._nested(params["body"], args[:count], hoists=True)
        params = {**params, "body": body, "constants": len(captured)}
        inputs = [*captured, *args[count:]]
        run = partial(self._append, primitive, inputs)
        return scan_then_finish(run, inputs, params) if primitive is scan_p else run(params)

    def _rewind(self, primitive: Primitive, args: Sequence[Tensor], params: dict[str, Any]) -> Any:
        graphs = {key: self._nested(params[key], [], False)[0] for key in ("body", "reverse")}
        return self._append(primitive, args, {**params, **graphs})

    def _cond(self, primitive: Primitive, args: Sequence[Tensor], params: dict[str, Any]) -> Any:
        predicate, *operands = args
        if predicate._data is not None:
            outputs = params["if_true" if predicate._data else "if_false"](*operands)
            devices = result_devices(primitive, args, params, len(outputs))
            return [x if x.device == d else x.to(d) for x, d in zip(outputs, devices)]
        branches = {key: self._nested(graph, operands, False) for key, graph in params.items()}
        shared = list(dict.fromkeys(x for _, captured in branches.values() for x in captured))
        graphs = {}
        for key, (graph, captured) in branches.items():
            own = dict(zip(captured, graph.inputs))
            inputs = [own[x] if x in own else self.new(x) for x in shared]
            graphs[key] = Graph(inputs, graph.nodes, graph.outputs)
        return self._append(primitive, [predicate, *shared], graphs)

    def _call(self, primitive: Primitive, args: Sequence[Tensor], params: dict[str, Any]) -> Any:
        graph = params["graph"]
        if graph not in self.functions:
            return graph(*args)
        if self.functions[graph] is None:
            self.functions[graph] = _retrace(graph, self.facts, self.functions)
        return self._append(primitive, args, {"graph": self.functions[graph]})


_CONTROL = {
    while_p: Simplifier._loop,
    rewind_p: Simplifier._rewind,
    cond_p: Simplifier._cond,
    call_p: Simplifier._call,
}


def _calls_python(params: dict[str, Any]) -> bool:
    graphs = [g for g in params.values() if isinstance(g, Graph)]
    return any(node.primitive.effect == "calls" for g in graphs for node in g.walk())


def _shared_functions(graph: Graph) -> dict[Graph, Any]:
    calls: Counter[Graph] = Counter()
    pending = [graph]
    while pending:
        for node in pending.pop().nodes:
            if node.primitive is call_p:
                calls[node.params["graph"]] += 1
            pending += [g for g in subgraphs(node) if calls[g] <= 1]
    sizes = {g: sum(1 for _ in g.walk()) for g, count in calls.items() if count > 1}
    large = lambda g: sizes[g] > max(_MOST_COPIED // (calls[g] - 1), _ALWAYS_INLINED)
    return dict.fromkeys(filter(large, sizes))


def _retrace(graph: Graph, facts: Facts, functions: dict[Graph, Any]) -> Graph:
    with using(trace=None, tapes=(), tolerant=False):
        trace = Simplifier(facts, functions)
        inputs = [trace.new(x) for x in graph.inputs]
        with using(trace=trace):
            outputs = [trace.local(x) for x in graph(*inputs)]
    result = Graph(inputs, trace.nodes, outputs)
    trace.close()
    return prune(result)


def simplify(graph: Graph, *, inline_all: bool = False) -> Graph:
    """An equivalent graph, ready for fusing. It is not to be differentiated."""
    graph = graph.pruned()
    with np.errstate(all="ignore"):
        return _retrace(graph, Facts(), {} if inline_all else _shared_functions(graph))

"""Running a graph that has tensors both on the CPU and on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from probkit.core.devices import CPU, Array, move
from probkit.core.graph import Graph, subgraphs
from probkit.core.primitive import Node
from probkit.core.tensor import Tensor


def devices_of(graph: Graph) -> set[str]:
    """The GPUs that hold any of a graph's tensors."""
    tensors = [*graph.inputs, *graph.outputs]
    tensors += [x for node in graph.walk() for x in node.inputs + node.outputs]
    return {x.device for x in tensors} - {CPU}


def _on_host(node: Node, known: set[Tensor]) -> bool:
    ready = all(x in known or (x._data is not None and x.device == CPU) for x in node.inputs)
    inside = any(devices_of(graph) for graph in subgraphs(node))
    return ready and not inside and all(x.device == CPU for x in node.outputs)


class Split:
    """What depends on CPU values alone runs there first, and all the rest on the GPU.

    So a step count or a random key never has to be fetched back, which would wait for the GPU.
    `state` is as for `Compiled`, and `compile(graph, state, on_gpu)` makes each part's function.
    """

    def __init__(self, graph: Graph, state: Mapping[int, int], compile: Callable[..., Any]) -> None:
        self._graph, self._state = graph, state
        self._host_inputs = [x for x in graph.inputs if x.device == CPU]
        known, early = set(self._host_inputs), []
        late: list[Node] = []
        for node in graph.nodes:
            # Effects keep their order, so once one has gone to the GPU the others follow it.
            ordered = node.primitive.effect and any(n.primitive.effect for n in late)
            if _on_host(node, known) and not ordered:
                early.append(node)
                known.update(node.outputs)
            else:
                late.append(node)
        self._late_outputs = [i for i, x in enumerate(graph.outputs) if x not in known]
        read = dict.fromkeys(x for node in late for x in node.inputs if x in known)
        self._handed = list(dict.fromkeys([*read, *[x for x in graph.outputs if x in known]]))
        self._late_inputs = [x for x in graph.inputs if x.device != CPU] + list(read)
        positions = {x: i for i, x in enumerate(self._late_inputs) if x.device != CPU}
        in_place = {
            n: positions[graph.inputs[state[i]]]
            for n, i in enumerate(self._late_outputs)
            if i in state and graph.inputs[state[i]] in positions
        }
        self._returned = [i for n, i in enumerate(self._late_outputs) if n not in in_place]
        outputs = [graph.outputs[i] for i in self._late_outputs]
        self._early = compile(Graph(self._host_inputs, early, self._handed), {}, False)
        self._late = compile(Graph(self._late_inputs, late, outputs), in_place, True)

    def __call__(self, *arrays: Array) -> list[Array]:
        graph = self._graph
        given = dict(zip(graph.inputs, arrays))
        values = given | dict(
            zip(self._handed, self._early(*[given[x] for x in self._host_inputs]))
        )
        results = dict(zip(self._returned, self._late(*[values[x] for x in self._late_inputs])))
        outputs = []
        for i, x in enumerate(graph.outputs):
            if i in results or i not in self._late_outputs:
                result = move(results[i] if i in results else values[x], x.device)
                if i in self._state:
                    arrays[self._state[i]][...] = result
                else:
                    outputs.append(result)
        return outputs

"""When compiling will pay.

Interpret until that has cost half as much as compiling would. As in the ski-rental problem, the
total is then at most three times the best, and the code is on disk for later runs. Costs are
reckoned from the graph, never from a clock, so that one program makes the same choices at each run.
"""

import numpy as np

from probkit.core.catalogue import first_argument
from probkit.core.control.branches import cond_p
from probkit.core.graph import Graph, subgraphs
from probkit.core.ops.arithmetic import fma
from probkit.core.primitive import Kind, Node
from probkit.core.special import expit, softplus

# Nanoseconds, measured on the gradients and Hessians of regressions.
_TO_INTERPRET = 2_000, 1  # For a node, and for each of its elements,
_TO_INTERPRET_UFUNC = 4_000, 5  # if it is a maths function that NumPy has, or nearly,
_TO_INTERPRET_RECIPE = 100_000, 40  # and if it is one that takes dozens of NumPy's.
_TO_CALL = 10_000
_TO_COMPILE_GRAPH = 30_000_000
_TO_COMPILE_NODE = 300_000
_MARGIN = 2  # Compiled code takes time too, and mapping adds nodes.


def calls_before_compiling(graph: Graph) -> int:
    """How many calls of a graph to interpret."""
    # The interpreter would compile loops and inner functions by themselves, and a GPU needs fusing.
    if graph.gpus or any(subgraphs(n) and n.primitive is not cond_p for n in graph.walk()):
        return 0
    nodes = [*graph.walk()]
    call = _TO_CALL + sum(map(_to_interpret, nodes))
    return _to_compile(nodes) // (2 * call)


def repays_compiling(graph: Graph, examples: int) -> bool:
    """Whether to compile a graph that is known to be mapped over so many examples."""
    nodes = [*graph.walk()]
    return sum(_to_interpret(node, examples) for node in nodes) > _MARGIN * _to_compile(nodes)


def _to_compile(nodes: list[Node]) -> int:
    return _TO_COMPILE_GRAPH + _TO_COMPILE_NODE * len(nodes)


def _to_interpret(node: Node, examples: int = 1) -> int:
    elements = max([0, *[x.size for x in node.inputs + node.outputs]])
    primitive, (own, each) = node.primitive, _TO_INTERPRET
    has_recipe = primitive.expand not in (None, first_argument)
    if primitive is fma or (has_recipe and primitive.kind is Kind.ELEMENTWISE):
        is_ufunc = isinstance(primitive.evaluate, np.ufunc) or primitive in (expit, softplus)
        own, each = _TO_INTERPRET_UFUNC if is_ufunc else _TO_INTERPRET_RECIPE
    return own + each * elements * examples

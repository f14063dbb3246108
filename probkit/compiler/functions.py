"""Elementwise primitives that are written in other operations, as both renderers need them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from probkit.compiler.rewrites import is_elementwise
from probkit.compiler.simplify import simplify
from probkit.core.control.pointwise import scalar_graph
from probkit.core.dtypes import DType
from probkit.core.graph import Graph
from probkit.core.primitive import Primitive


def definition(primitive: Primitive, dtypes: Sequence[DType], params: dict[str, Any]) -> Graph:
    """The graph that defines a primitive: elementwise nodes, branches and loops, all on scalars."""
    return _definition(primitive, tuple(dtypes), tuple(params.items()))


@cache
def _definition(primitive: Any, dtypes: tuple[DType, ...], params: Any) -> Graph:
    graph = simplify(scalar_graph(primitive, dtypes, params), inline_all=True)
    for node in graph.walk():
        control = node.primitive.name in ("cond", "while_loop", "scan")
        if not (control or is_elementwise(node.primitive)) or any(x.shape for x in node.outputs):
            raise TypeError(
                f"the definition of {primitive.name} uses {node.primitive.name}; it may use only "
                "elementwise operations on scalars, cond, while_loop and scan with no xs"
            )
    return graph

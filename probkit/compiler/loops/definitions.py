"""Elementwise primitives that are written in other operations, as both renderers need them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from probkit.compiler.passes.rewrites import is_elementwise
from probkit.compiler.passes.simplify import simplify
from probkit.core import ops
from probkit.core.control.branches import cond_p
from probkit.core.control.loops import while_p
from probkit.core.control.pointwise import scalar_graph
from probkit.core.control.scans import scan_p
from probkit.core.dtypes import DType, float16
from probkit.core.graph import Graph
from probkit.core.ops.arithmetic import fmod, magnitude, muladd, quotient
from probkit.core.ops.conversion import astype_p, bitcast_p, to_device_p
from probkit.core.ops.logic import select
from probkit.core.primitive import Node, Primitive

# What each renderer has an instruction for. `fmod` is one on integers only.
# fmt: off
INSTRUCTIONS = frozenset({
    ops.add, ops.subtract, ops.multiply, ops.divide, ops.chain, ops.negative, magnitude,
    ops.maximum, ops.minimum, ops.sqrt, ops.fma, muladd, ops.copysign, ops.floor, ops.ceil,
    ops.trunc, ops.round, quotient, ops.equal, ops.not_equal, ops.less, ops.greater,
    ops.less_equal, ops.greater_equal, ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor,
    ops.bitwise_invert, ops.bitwise_left_shift, ops.bitwise_right_shift, select, astype_p,
    bitcast_p,
})
# fmt: on


def is_instruction(primitive: Primitive, dtype: DType) -> bool:
    """Whether an operation on arguments of `dtype` needs no function."""
    return primitive in INSTRUCTIONS or (primitive is fmod and dtype.kind in "iu")


def computes(node: Node, converts_float16: bool = True) -> bool:
    """Whether the renderers can compute an elementwise node on real numbers."""
    primitive: Any = node.primitive
    dtype = node.inputs[-1].dtype
    if primitive is to_device_p:
        return False
    if float16 in (dtype, node.outputs[0].dtype):  # Simplification has widened all it can.
        return primitive in (bitcast_p, select) or (primitive is astype_p and converts_float16)
    if is_instruction(primitive, dtype):
        return True
    if primitive.expand is None:
        return primitive.libm is not None and dtype.kind == "f"
    graph = definition(primitive, [x.dtype for x in node.inputs], node.params)
    return _computes_all(graph, converts_float16)


@cache
def _computes_all(graph: Graph, converts_float16: bool) -> bool:
    inner = [n for n in graph.walk() if not n.primitive.multiple]
    return bool(graph.outputs) and all(computes(n, converts_float16) for n in inner)


def definition(primitive: Primitive, dtypes: Sequence[DType], params: dict[str, Any]) -> Graph:
    """The graph that defines a primitive: elementwise nodes, branches and loops, all on scalars."""
    return _definition(primitive, tuple(dtypes), tuple(params.items()))


@cache
def _definition(primitive: Any, dtypes: tuple[DType, ...], params: Any) -> Graph:
    graph = simplify(scalar_graph(primitive, dtypes, params), inline_all=True)
    for node in graph.walk():
        control = node.primitive in (cond_p, while_p, scan_p)
        if not (control or is_elementwise(node.primitive)) or any(x.shape for x in node.outputs):
            raise TypeError(
                f"the definition of {primitive.name} uses {node.primitive.name}; it may use only "
                "elementwise operations on scalars, cond, while_loop and scan with no xs"
            )
    return graph

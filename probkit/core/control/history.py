"""What reverse mode stores of each trip of a scan, and how it runs the body again from that.

It stores the carries, but for *tables*: those that only linear operations touch, such as lookups
and updates. Their transposes need no values, so it is enough to store what was read from them.
"""

from __future__ import annotations

from collections.abc import Sequence

from probkit.core import ops
from probkit.core.autodiff import alias
from probkit.core.context import current
from probkit.core.control.carries import without_effects
from probkit.core.graph import Graph
from probkit.core.primitive import LinearPrimitive
from probkit.core.tensor import Tensor


class History:
    """`graph` is a scan's body that also gives the values to be stored."""

    def __init__(self, body: Graph, constants: int, carries: int) -> None:
        self._body = quiet = without_effects(body)
        self._carries = body.inputs[constants : constants + carries]
        self._tables: set[Tensor] = set()
        stored = []
        for carry in self._carries:
            versions, reads = _as_table(quiet, carry) or ([], [carry])
            self._tables.update(versions)
            stored += reads
        self._stored = tuple(dict.fromkeys(stored))
        self.graph = body.remember(
            "history", lambda: Graph(body.inputs, quiet.nodes, body.outputs + self._stored)
        )

    def carries(self, stored: Sequence[Tensor]) -> list[Tensor]:
        """A trip's carries, with zeros for the tables."""
        known = dict(zip(self._stored, stored))
        return [known[x] if x in known else ops.zeros_like(x) for x in self._carries]

    def rerun(self, stored: Sequence[Tensor], *args: Tensor) -> list[Tensor]:
        """The body, for a tape to record. Work on tables is recorded without being done."""
        body, known = self._body, dict(zip(self._stored, stored))
        values = dict(zip(body.inputs, args))
        for primitive, inputs, outputs, params in body.nodes:
            operands = tuple(values.get(x, x) for x in inputs)
            if self._tables.isdisjoint(inputs):
                out = primitive.bind(*operands, **params)
            else:
                out = alias(known[x] if (x := outputs[0]) in known else ops.zeros_like(x))
                current().tapes[-1].record(primitive, operands, out, params)
            values.update(zip(outputs, out if primitive.multiple else [out]))
        return [values.get(x, x) for x in body.outputs]


def _as_table(body: Graph, carry: Tensor) -> tuple[set[Tensor], list[Tensor]] | None:
    """A table's versions within a trip, and the smaller values that are read from them."""
    versions, reads = {carry}, []
    for node in body.nodes:
        if not versions.isdisjoint(node.inputs):
            if not isinstance(node.primitive, LinearPrimitive):
                return None
            if (out := node.outputs[0]).size < carry.size:
                reads.append(out)
            else:
                versions.add(out)
    are_indices = any(x.dtype.kind not in "fc" for x in versions)  # Transposes do need those.
    return None if are_indices or sum(x.size for x in reads) >= carry.size else (versions, reads)

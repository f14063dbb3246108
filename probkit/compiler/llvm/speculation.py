"""Finding where a loop body can use plain products in place of `chain`.

`chain(a, b)` takes five instructions, and differs from `a * b` only where a factor is not finite.
So a hot loop multiplies, tests the few values that a NaN would have reached, and does that trip
again with care if any is not finite.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from probkit.compiler.loops.ir import Expr, Store
from probkit.compiler.loops.nests import operation_cost
from probkit.core import ops
from probkit.core.ops.arithmetic import muladd
from probkit.core.ops.logic import select

_NEEDS_FINITE = frozenset({ops.add, ops.subtract, ops.multiply, ops.negative, muladd})
_SPREADS_NAN = _NEEDS_FINITE | {ops.chain, ops.divide, select}


class Speculation(NamedTuple):
    """`affected` is what depends on a chain. If all of `tested` are finite, it needed no care."""

    affected: list[Expr]
    tested: list[Expr]


def speculate(body: Sequence[Expr], stores: Sequence[Store]) -> Speculation | None:
    """What to test in `body`, if that would save work."""
    affected: set[Expr] = set()
    for x in body:
        if x.primitive is ops.chain or not affected.isdisjoint(x.args):
            affected.add(x)
    if any(operation_cost(x) > 4 or x.op == "load" for x in affected):
        return None
    # A NaN must be caught before it meets an operation that could hide it, or is stored.
    exposed = {arg for x in affected if x.primitive not in _SPREADS_NAN for arg in x.args}
    unchecked: set[Expr] = set()
    for x in body:
        carried = x.primitive in _SPREADS_NAN and any(
            a in unchecked and a not in exposed for a in x.args
        )
        if x.primitive is ops.chain or carried:
            unchecked.add(x)
    tested = [x for x in body if x in unchecked and x in exposed]
    for store in stores:
        if store.value not in affected:  # A chain that is hoisted from the loop is made with care.
            continue
        if store.value.primitive is ops.chain and store.combine == "add":
            # Testing the factors lets the product fuse with its sum, and rows share a factor.
            tested += [x for x in store.value.args if not _is_finite(x)]
        elif store.value in unchecked:
            tested.append(store.value)
    # A value is finite if a sum or product made from it is, so `x @ beta` vouches for a whole row.
    witness: dict[Expr, Expr] = {}
    for x in reversed(body):
        if x.primitive in _NEEDS_FINITE and x not in affected:
            witness.update(dict.fromkeys(x.args, witness.get(x, x)))
    tested = list(dict.fromkeys(witness.get(x, x) if x.op == "load" else x for x in tested))
    if not tested or 4 * sum(x.primitive is ops.chain for x in affected) <= len(tested) + 4:
        return None
    return Speculation([x for x in body if x in affected], tested)


def _is_finite(x: Expr) -> bool:
    return x.op == "load" and x.buffer.is_finite

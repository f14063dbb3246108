"""Finding the part of a loop body that can be tried with plain products in place of `chain`.

`chain(a, b)` takes five instructions, and differs from `a * b` only where that is NaN. So a hot loop
multiplies, looks for NaN in the few values that it would have reached, and only then takes care.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from probkit.compiler.loops import Expr, Store
from probkit.compiler.nests import operation_cost

_SPREADS_NAN = frozenset(
    {"chain", "add", "subtract", "multiply", "divide", "negative", "muladd", "where"}
)


class Speculation(NamedTuple):
    """A loop body in three parts. If no `tested` value is NaN, `tried` needed no care."""

    before: list[Expr]
    tried: list[Expr]
    tested: list[Expr]
    after: list[Expr]


def speculate(body: Sequence[Expr], stores: Sequence[Store]) -> Speculation | None:
    """How to split `body`, if that would save work."""
    affected: set[Expr] = set()
    for x in body:
        if x.op == "chain" or not affected.isdisjoint(x.args):
            affected.add(x)
    # A NaN must be caught before it meets an operation that could hide it, or is stored.
    exposed = {arg for x in affected if x.op not in _SPREADS_NAN for arg in x.args}
    unchecked: set[Expr] = set()
    for x in body:
        carried = x.op in _SPREADS_NAN and any(a in unchecked and a not in exposed for a in x.args)
        if x.op == "chain" or carried:
            unchecked.add(x)
    exposed.update(store.value for store in stores)
    tested = [x for x in body if x in unchecked and x in exposed]
    tried = set(tested)
    for x in reversed(body):
        if x in tried:
            tried.update(affected.intersection(x.args))
    saved = 4 * sum(x.op == "chain" for x in tried)
    if saved <= len(tested) + 4 or any(operation_cost(x) > 4 or x.op == "load" for x in tried):
        return None
    return Speculation(
        [x for x in body if x not in affected],
        [x for x in body if x in tried],
        tested,
        [x for x in body if x in affected and x not in tried],
    )

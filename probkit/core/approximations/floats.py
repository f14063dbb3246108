"""What the approximations share: polynomials, branches, and the bits of a float."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np

from probkit.core import ops, tree
from probkit.core.control import cond
from probkit.core.ops.arithmetic import muladd
from probkit.core.tensor import Tensor, is_concrete

T = TypeVar("T")


def width(x: Tensor) -> int:
    """32 or 64."""
    return 8 * x.dtype.itemsize


def digits(x: Tensor) -> int:
    """The number of bits below the exponent field."""
    return int(np.finfo(x.dtype).nmant)


def bias(x: Tensor) -> int:
    """The exponent field of 1.0."""
    return int(np.finfo(x.dtype).maxexp) - 1


def tiny(x: Tensor) -> float:
    """The smallest normal number."""
    return float(np.finfo(x.dtype).tiny)


def bits(x: Tensor) -> Tensor:
    """A float as an unsigned integer."""
    return ops.bitcast(x, f"uint{width(x)}")


def from_bits(x: Tensor) -> Tensor:
    """An unsigned integer as a float."""
    return ops.bitcast(x, f"float{width(x)}")


def nearest(x: Tensor, scale: float, offset: int = 0) -> tuple[Tensor, Tensor]:
    """The whole number nearest `x * scale`, and an integer whose low bits hold it plus `offset`.

    Adding a number whose last place is 1 does the rounding, with no conversion instruction.
    """
    magic = 1.5 * 2.0 ** digits(x) + offset
    shifted = ops.fma(x, scale, magic)
    return shifted - magic, bits(shifted)


def pieces(constant: str, x: Tensor, count: int = 2) -> list[float]:
    """Floats of `x`'s dtype whose sum is a decimal constant, to `count` times their precision."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(x.dtype.type(float(Fraction(constant) - sum(map(Fraction, parts))))))
    return parts


def at_most(x: Tensor, limit: float) -> Tensor:
    """`minimum(x, limit)`, in the form that is one instruction. NaN passes through."""
    return ops.where(x > limit, limit, x)


def at_least(x: Tensor, limit: float) -> Tensor:
    """`maximum(x, limit)`, in the form that is one instruction. NaN passes through."""
    return ops.where(x < limit, limit, x)


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The polynomial with these coefficients, constant term first."""
    if len(coefficients) < 7:
        return _horner(x, coefficients)
    # Two chains of half the length run side by side; the last step damps their rounding.
    square = x * x
    rest = muladd(_horner(square, coefficients[2::2]), x, _horner(square, coefficients[1::2]))
    return muladd(rest, x, coefficients[0])


def _horner(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = muladd(total, x, coefficient)
    return total


def fitted(x: Tensor, table: Mapping[int, Any]) -> Tensor:
    """One of the fitted polynomials, or ratios of two, at the precision of `x`."""
    entry = table[width(x)]
    if isinstance(entry[0], tuple):
        return polynomial(x, entry[0]) / polynomial(x, entry[1])
    return polynomial(x, entry)


def either(condition: Tensor, yes: Callable[[], T], no: Callable[[], T]) -> T:
    """`yes()` where `condition` holds and `no()` elsewhere. A side that none takes is skipped."""
    if not is_concrete(condition):
        return cond(condition, yes, no)
    if condition._data.all():
        return yes()
    if not condition._data.any():
        return no()
    return tree.map(lambda a, b: ops.where(condition, a, b), yes(), no())

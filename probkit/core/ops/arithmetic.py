"""Arithmetic: the elementwise operations that a processor has instructions for."""

from __future__ import annotations

from typing import Any

import numpy as np

from probkit.core import tree
from probkit.core.devices import Array
from probkit.core.ops.complexes import imag
from probkit.core.ops.conversion import ANY, FLOAT, NUMERIC, ORDERED, REAL, astype, real
from probkit.core.ops.elementwise import Elementwise, chain, where
from probkit.core.tensor import Tensor, TensorLike, as_tensor


def _overwrite(old: Array, new: Array) -> Array:
    return new if old.shape == new.shape else np.broadcast_arrays(old, new)[1]


def _wins(x: Tensor, y: Tensor, ahead: Tensor) -> Tensor:
    """The share of a maximum's or minimum's derivative that goes to `x`: half at a tie."""
    return where(x == y, 0.5, astype(ahead | (x != x), x.dtype))


def _floored_remainder(x: Tensor, y: Tensor) -> Tensor:
    r = fmod(x, y)
    r = where((r != 0) & ((r < 0) != (y < 0)), r + y, r)
    return where(r == 0, copysign(r, y), r) if x.dtype.kind == "f" else r


def _floored_quotient(x: Tensor, y: Tensor) -> Tensor:
    r = fmod(x, y)
    borrow = astype((r != 0) & ((r < 0) != (y < 0)), x.dtype)
    if x.dtype.kind != "f":
        return quotient(x, y) - borrow
    return where(y == 0, x / y, copysign(round((x - r) / y - borrow), x / y))  # Zero has a sign.


def _sign(x: Tensor) -> Tensor:
    return where(x != x, x, astype(x > 0, x.dtype) - astype(x < 0, x.dtype))


def _halves(x: Array) -> tuple[Array, Array]:
    """Veltkamp's split of a float64 into two of 26 bits, whose products are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _fma(a: Array, b: Array, c: Array) -> Array:
    """The rounded result, plus what the product and the sum lost (Dekker; Knuth's TwoSum)."""
    if a.dtype.itemsize < 8:
        return (a.astype(np.float64) * b + c).astype(a.dtype)
    (x, x_power), (y, y_power) = np.frexp(a), np.frexp(b)  # So that splitting cannot overflow.
    (x1, x2), (y1, y2) = _halves(x), _halves(y)
    lost = np.ldexp(((x1 * y1 - x * y) + x1 * y2 + x2 * y1) + x2 * y2, x_power + y_power)
    product = a * b
    total = product + c
    part = total - product
    lost = lost + ((product - (total - part)) + (c - part))
    return np.where(np.isfinite(lost) & (lost != 0), total + lost, total)


# fmt: off
identity = Elementwise("identity", "`x` itself.", lambda x: x, 1, kinds=ANY)
detach = Elementwise("detach", "`x`, as a constant.", lambda x: x, None, kinds=ANY)
overwrite = Elementwise(
    "overwrite", "A variable's value after an assignment: `x2`, with `x1`'s derivative.",
    _overwrite, 1, None, kinds=ANY,
)
add = Elementwise("add", "`x1 + x2`.", np.add, 1, 1, kinds=ANY)
subtract = Elementwise("subtract", "`x1 - x2`.", np.subtract, 1, -1, kinds=NUMERIC)
multiply = Elementwise(
    "multiply", "`x1 * x2`.", np.multiply, lambda out, x, y: y, lambda out, x, y: x, kinds=ANY,
)
divide = Elementwise(
    "divide", "`x1 / x2`.", np.divide,
    lambda out, x, y: 1 / y, lambda out, x, y: out * -(1 / y), domain=(0.5, 3.0),
)
fma = Elementwise(
    "fma", "`x1 * x2 + x3`, which native code rounds only once.", _fma,
    lambda out, x, y, z: y, lambda out, x, y, z: x, 1, kinds=FLOAT,
)
muladd = Elementwise(
    "muladd", "`x1 * x2 + x3`, fused if that is quicker.", lambda x, y, z: x * y + z,
    *fma.partials, kinds=FLOAT, register=False,
)
sqrt = Elementwise("sqrt", "The square root.", np.sqrt, lambda out, x: 0.5 / out, domain=(0.2, 4.0))
magnitude = Elementwise("abs", "`|x|`.", np.abs, lambda out, x: signum(x), kinds=ORDERED)
signum: Elementwise = Elementwise("sign", "-1, 0 or 1.", np.sign, None, kinds=REAL, expand=_sign)
copysign = Elementwise(
    "copysign", "The magnitude of `x1` with the sign of `x2`.", np.copysign,
    lambda out, x, y: signum(x) * signum(out), None, kinds=FLOAT,
)
maximum = Elementwise(
    "maximum", "The larger of `x1` and `x2`, or NaN if either is.", np.maximum,
    lambda out, x, y: _wins(x, y, x > y), lambda out, x, y: _wins(y, x, y > x), kinds=ORDERED,
)
minimum = Elementwise(
    "minimum", "The smaller of `x1` and `x2`, or NaN if either is.", np.minimum,
    lambda out, x, y: _wins(x, y, x < y), lambda out, x, y: _wins(y, x, y < x), kinds=ORDERED,
)
floor = Elementwise("floor", "The largest whole number not above `x`.", np.floor, None, kinds=REAL)
ceil = Elementwise("ceil", "The smallest whole number not below `x`.", np.ceil, None, kinds=REAL)
trunc = Elementwise("trunc", "`x` rounded towards zero.", np.trunc, None, kinds=REAL)
round = Elementwise("round", "`x` rounded, with halves to even.", np.round, None, kinds=NUMERIC)
fmod = Elementwise(
    "fmod", "The remainder with the sign of `x1`.", np.fmod,
    1, lambda out, x, y: -trunc(x / y), kinds=REAL, libm="fmod", domain=(0.5, 3.0),
)
quotient = Elementwise(
    "quotient", "Integer division towards zero; 0 for a zero divisor.",
    lambda x, y: (x - np.fmod(x, y)) // y, None, None, kinds="iu",
)
remainder = Elementwise(
    "remainder", "`x1 % x2`, which has the sign of `x2`.", np.remainder,
    1, lambda out, x, y: -(x // y), kinds=REAL, expand=_floored_remainder, domain=(0.5, 3.0),
)
floor_divide = Elementwise(
    "floor_divide", "`x1 // x2`.", np.floor_divide,
    None, None, kinds=REAL, expand=_floored_quotient, domain=(0.5, 3.0),
)
hypot = Elementwise(
    "hypot", "`sqrt(x1**2 + x2**2)`, without overflow.", np.hypot,
    lambda out, x, y: chain(x, 1 / out), lambda out, x, y: chain(y, 1 / out),
    kinds=FLOAT, libm="hypot",
)
nextafter = Elementwise(
    "nextafter", "The float next to `x1` in the direction of `x2`.", np.nextafter,
    1, None, kinds=FLOAT, libm="nextafter",
)
# fmt: on


def positive(x: TensorLike, /) -> Tensor:
    """`+x`, of the same shape."""
    return identity(x)


def square(x: TensorLike, /) -> Tensor:
    """`x * x`, of the same shape."""
    x = as_tensor(x)
    return multiply(x, x)


def reciprocal(x: TensorLike, /) -> Tensor:
    """`1 / x`, of the same shape."""
    return divide(1, x)


def abs(x: TensorLike, /) -> Tensor:
    """The absolute value, real and of the same shape. Its derivative at zero is zero."""
    x = as_tensor(x)
    return hypot(real(x), imag(x)) if x.dtype.kind == "c" else magnitude(x)


def sign(x: TensorLike, /) -> Tensor:
    """-1, 0 or 1 for each real element, and `x / |x|` for each complex one."""
    x = as_tensor(x)
    return where(x == 0, 0, x / abs(x)) if x.dtype.kind == "c" else signum(x)


def clip(x: TensorLike, /, min: TensorLike = None, max: TensorLike = None) -> Tensor:
    """`x` held within bounds that broadcast against it. At a bound, the derivative goes to `x`."""
    x = as_tensor(x)
    for bound, sense in ((min, -1), (max, 1)):
        if bound is None or (type(bound) is int and _beyond(x, bound, sense)):
            continue
        bound = bound if type(bound) in (int, float) else as_tensor(bound)
        outside, undefined = x > bound if sense > 0 else x < bound, bound != bound
        x = where(outside if undefined is False else outside | undefined, bound, x)
    return x


def _beyond(x: Tensor, bound: int, sense: int) -> bool:
    if x.dtype.kind not in "iu":
        return False
    return bound > np.iinfo(x.dtype).max if sense > 0 else bound < np.iinfo(x.dtype).min


def stop_gradient(x: Any) -> Any:
    """The same tensor, or tree of tensors, as a constant to every derivative.

    >>> pk.grad(lambda x: x * pk.stop_gradient(x))(3.0)
    Tensor(3.)
    """

    def constant(leaf: TensorLike) -> Tensor:
        leaf = as_tensor(leaf)
        out = detach.bind(leaf)
        out._weak = leaf._weak
        return out

    return tree.map(constant, x)

"""The elementwise operations that are a few instructions each, on scalars or vectors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from probkit.compiler.llvm.builder import Function, IRValue, constant, scalar_type, vector_type
from probkit.core import ops
from probkit.core.dtypes import DType, bool_, float16, float32, int32, int64
from probkit.core.ops.arithmetic import fmod, magnitude, muladd, quotient
from probkit.core.ops.conversion import astype_p, bitcast_p
from probkit.core.ops.logic import select
from probkit.core.primitive import Primitive


def _binary(
    floats: str, integers: str, booleans: str, f: Function, a: IRValue, b: IRValue
) -> IRValue:
    opcode = {"f": floats, "b": booleans}.get(a.dtype.kind, integers)
    return a._replace(text=f.emit(f"{opcode} {a}, {b.text}"))


def _compare(floats: str, integers: str, f: Function, a: IRValue, b: IRValue) -> IRValue:
    if a.dtype.kind == "f":
        test = f"fcmp {floats}"
    else:
        sign = "" if integers in ("eq", "ne") else "s" if a.dtype.kind == "i" else "u"
        test = f"icmp {sign}{integers}"
    return IRValue(f.emit(f"{test} {a}, {b.text}"), bool_, a.lanes)


def _intrinsic(name: str, f: Function, *args: IRValue) -> IRValue:
    a = args[0]
    suffix = f"v{a.lanes}" * (a.lanes > 1) + f"f{8 * a.dtype.itemsize}"
    return a._replace(text=f.call(f"llvm.{name}.{suffix}", a.type, *args))


def _rounding(name: str, f: Function, a: IRValue) -> IRValue:
    return _intrinsic(name, f, a) if a.dtype.kind == "f" else a


def _like(value: object, a: IRValue) -> IRValue:
    return constant(value, a.dtype, a.lanes)


add = partial(_binary, "fadd", "add", "or")
subtract = partial(_binary, "fsub", "sub", "xor")
multiply = partial(_binary, "fmul", "mul", "and")
both, either = partial(_binary, "", "and", "and"), partial(_binary, "", "or", "or")
equal, not_equal = partial(_compare, "oeq", "eq"), partial(_compare, "une", "ne")
less, greater = partial(_compare, "olt", "lt"), partial(_compare, "ogt", "gt")


def where(f: Function, condition: IRValue, a: IRValue, b: IRValue) -> IRValue:
    return a._replace(text=f.emit(f"select {condition}, {a}, {b}"))


def invert(f: Function, a: IRValue) -> IRValue:
    return a._replace(text=f.emit(f"xor {a}, {_like(~a.dtype.type(0), a).text}"))


def _negative(f: Function, a: IRValue) -> IRValue:
    if a.dtype.kind == "f":
        return a._replace(text=f.emit(f"fneg {a}"))
    return subtract(f, _like(0, a), a)


def _abs(f: Function, a: IRValue) -> IRValue:
    if a.dtype.kind == "f":
        return _intrinsic("fabs", f, a)
    return where(f, less(f, a, _like(0, a)), _negative(f, a), a)


def _extreme(beats: Callable[..., IRValue], f: Function, a: IRValue, b: IRValue) -> IRValue:
    out = where(f, beats(f, a, b), a, b)
    return where(f, not_equal(f, a, a), a, out) if a.dtype.kind == "f" else out


def _chain(f: Function, a: IRValue, b: IRValue) -> IRValue:
    zero = _like(0, a)
    return where(f, both(f, not_equal(f, a, zero), not_equal(f, b, zero)), multiply(f, a, b), zero)


def _division(opcode: str, f: Function, a: IRValue, b: IRValue) -> IRValue:
    """Integer division that never traps: NumPy gives 0 for a zero divisor, and wraps at -1."""
    by_zero = equal(f, b, _like(0, b))
    by_minus_one = equal(f, b, _like(-1, b)) if a.dtype.kind == "i" else by_zero
    divisor = where(f, either(f, by_zero, by_minus_one), _like(1, b), b)
    sign = "s" if a.dtype.kind == "i" else "u"
    out = a._replace(text=f.emit(f"{sign}{opcode} {a}, {divisor.text}"))
    if opcode == "div":
        out = where(f, by_zero, _like(0, a), where(f, by_minus_one, _negative(f, a), out))
    return out


def _shift(left: bool, f: Function, a: IRValue, b: IRValue) -> IRValue:
    """A shift by the width or more leaves only the sign, as in NumPy; LLVM's is undefined."""
    width = 8 * a.dtype.itemsize
    within = IRValue(f.emit(f"icmp ult {b}, {_like(width, b).text}"), bool_, a.lanes)
    if not left and a.dtype.kind == "i":
        count = where(f, within, b, _like(width - 1, b))
        return a._replace(text=f.emit(f"ashr {a}, {count.text}"))
    shifted = a._replace(text=f.emit(f"{'shl' if left else 'lshr'} {a}, {b.text}"))
    return where(f, within, shifted, _like(0, a))


def _cast(opcode: str, f: Function, a: IRValue, dtype: DType) -> IRValue:
    out = IRValue("", dtype, a.lanes)
    return out._replace(
        text=a.text if out.type == a.type else f.emit(f"{opcode} {a} to {out.type}")
    )


def astype(f: Function, a: IRValue, dtype: DType) -> IRValue:
    """`a` converted to another dtype."""
    half, single = vector_type("half", a.lanes), vector_type("float", a.lanes)
    if a.dtype == dtype:
        return a
    if a.dtype == float16:
        widened = f.emit(f"fpext {half} {f.emit(f'bitcast {a} to {half}')} to {single}")
        return astype(f, IRValue(widened, float32, a.lanes), dtype)
    if dtype == float16:
        narrowed = f.emit(f"fptrunc {astype(f, a, float32)} to {half}")
        bits = vector_type(scalar_type(dtype), a.lanes)
        return IRValue(f.emit(f"bitcast {half} {narrowed} to {bits}"), dtype, a.lanes)
    if dtype.kind == "b":
        return not_equal(f, a, _like(0, a))
    if a.dtype.kind == "b":
        return where(f, a, constant(1, dtype, a.lanes), constant(0, dtype, a.lanes))
    grows, signed = dtype.itemsize > a.dtype.itemsize, a.dtype.kind == "i"
    if dtype.kind == "f":
        floats = "fpext" if grows else "fptrunc"
        return _cast(
            floats if a.dtype.kind == "f" else "sitofp" if signed else "uitofp", f, a, dtype
        )
    if a.dtype.kind == "f":
        wide = dtype if dtype == "uint64" else int32 if np.can_cast(dtype, int32) else int64
        whole = _cast("fptoui" if wide.kind == "u" else "fptosi", f, a, wide)
        return astype(f, whole._replace(text=f.emit(f"freeze {whole}")), dtype)
    return _cast("trunc" if not grows else "sext" if signed else "zext", f, a, dtype)


INSTRUCTIONS: dict[Primitive, Callable[..., IRValue]] = {
    ops.add: add,
    ops.subtract: subtract,
    ops.multiply: multiply,
    ops.divide: partial(_binary, "fdiv", "", ""),
    ops.chain: _chain,
    ops.negative: _negative,
    magnitude: _abs,
    ops.maximum: partial(_extreme, greater),
    ops.minimum: partial(_extreme, less),
    ops.sqrt: partial(_intrinsic, "sqrt"),
    ops.fma: partial(_intrinsic, "fma"),
    muladd: partial(_intrinsic, "fmuladd"),
    ops.copysign: partial(_intrinsic, "copysign"),
    ops.floor: partial(_rounding, "floor"),
    ops.ceil: partial(_rounding, "ceil"),
    ops.trunc: partial(_rounding, "trunc"),
    ops.round: partial(_rounding, "rint"),
    quotient: partial(_division, "div"),
    fmod: partial(_division, "rem"),
    ops.equal: equal,
    ops.not_equal: not_equal,
    ops.less: less,
    ops.greater: greater,
    ops.less_equal: partial(_compare, "ole", "le"),
    ops.greater_equal: partial(_compare, "oge", "ge"),
    ops.bitwise_and: both,
    ops.bitwise_or: either,
    ops.bitwise_xor: partial(_binary, "", "xor", "xor"),
    ops.bitwise_invert: invert,
    ops.bitwise_left_shift: partial(_shift, True),
    ops.bitwise_right_shift: partial(_shift, False),
    select: where,
    astype_p: astype,
    bitcast_p: partial(_cast, "bitcast"),
}
COMBINERS: dict[str, Callable[..., IRValue]] = {
    "add": add,
    "max": INSTRUCTIONS[ops.maximum],
    "min": INSTRUCTIONS[ops.minimum],
}

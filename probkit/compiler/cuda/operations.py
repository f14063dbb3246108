"""Scalar operations as CUDA C, and device functions from the same definitions that the CPU uses."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from probkit.compiler.loops.definitions import definition, is_instruction
from probkit.core import ops
from probkit.core.control.branches import cond_p
from probkit.core.dtypes import DType, float16, float32
from probkit.core.graph import Graph
from probkit.core.ops.arithmetic import fmod, magnitude, muladd, quotient
from probkit.core.ops.conversion import astype_p, bitcast_p, to_device_p
from probkit.core.ops.logic import select
from probkit.core.primitive import Primitive
from probkit.core.tensor import Tensor

# NVRTC has no standard headers, so everything is here. A C++ compiler that is given CUDA's
# built-in functions can compile it too, which is how it is tested without a GPU.
PRELUDE = r"""typedef signed char int8; typedef short int16;
typedef int int32; typedef long long int64;
typedef unsigned char uint8; typedef unsigned short uint16; typedef unsigned int uint32;
typedef unsigned long long uint64; typedef float float32; typedef double float64;
typedef unsigned short float16;  // Bits: arithmetic on it is done in float32.
struct complex64 { float real, imag; };
struct complex128 { double real, imag; };

template <class To, class From> __device__ inline To bits(From x) {
  union { From from; To to; } both;
  both.to = To(); both.from = x; return both.to;
}
// A condition that a whole block reads. None goes on, and overwrites it, until all have read it.
__device__ inline bool agreed(bool x) { __syncthreads(); return x; }
// These products are never contracted into a sum, which the maths functions rely on.
__device__ inline float times(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double times(double a, double b) { return __dmul_rn(a, b); }
#ifdef __CUDACC__
__device__ inline float widen(float16 x) {
  float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y;
}
__device__ inline float16 narrow(float x) {
  float16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
}
__device__ inline float16 narrow(double x) {
  float16 y; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y) : "d"(x)); return y;
}
#else
inline float widen(float16 x) { return (float)bits<_Float16>(x); }
inline float16 narrow(double x) { return bits<float16>((_Float16)x); }
#endif
"""
ATOMICS = r"""__device__ inline void atomic_add(float* p, float x) { atomicAdd(p, x); }
__device__ inline void atomic_add(double* p, double x) { atomicAdd(p, x); }
__device__ inline void atomic_add(bool* p, bool x) { if (x) *p = true; }
template <class T> __device__ inline void atomic_add(T* p, T x) {
  if (sizeof(T) == 8) { atomicAdd((uint64*)p, (uint64)x); return; }
  if (sizeof(T) == 4) { atomicAdd((uint32*)p, (uint32)x); return; }
  uint32* word = (uint32*)((uint64)p & ~3ull);
  uint32 shift = 8 * (uint32)((uint64)p & 3), mask = (sizeof(T) == 1 ? 0xffu : 0xffffu) << shift;
  for (uint32 seen = *word, old = ~seen; seen != old;) {
    old = seen;
    seen = atomicCAS(word, old, (old & ~mask) | ((old + ((uint32)x << shift)) & mask));
  }
}
__device__ inline void atomic_max(int64* p, int64 x) { atomicMax(p, x); }
"""

_INFIX: dict[Primitive, str] = {
    ops.divide: "/",
    ops.equal: "==",
    ops.not_equal: "!=",
    ops.less: "<",
    ops.greater: ">",
    ops.less_equal: "<=",
    ops.greater_equal: ">=",
    ops.bitwise_and: "&",
    ops.bitwise_or: "|",
    ops.bitwise_xor: "^",
}
_C_FUNCTIONS: dict[Primitive, str] = {
    ops.sqrt: "sqrt",
    ops.fma: "fma",
    muladd: "fma",
    ops.copysign: "copysign",
}
_ROUNDING: dict[Primitive, str] = {
    ops.floor: "floor",
    ops.ceil: "ceil",
    ops.trunc: "trunc",
    ops.round: "rint",
}
_ARITHMETIC: dict[Primitive, tuple[str, str]] = {
    ops.add: ("+", "|"),
    ops.subtract: ("-", "^"),
    ops.multiply: ("*", "&"),
}


def literal(value: Any, dtype: DType) -> str:
    """A constant of type `dtype.name`."""
    value = dtype.type(value)
    if dtype.kind == "c":
        parts = ", ".join(literal(part, part.dtype) for part in (value.real, value.imag))
        return f"{dtype}{{{parts}}}"
    if dtype.kind == "b":
        return "true" if value else "false"
    if dtype.kind == "f" and dtype != float16 and np.isfinite(value):
        return f"({float(value)!r}{'f' * (dtype == float32)})"
    if dtype.kind in "iu" and abs(int(value)) < 2**31:
        return f"(({dtype}){value})"
    unsigned = f"uint{8 * dtype.itemsize}"
    return f"bits<{dtype}>(({unsigned}){int(value.view(unsigned)):#x}ull)"


def instruction(primitive: Primitive, args: Sequence[str], dtype: DType, result: DType) -> str:
    """An operation on variables of type `dtype`, with NumPy's answer where C has none."""
    a, b, floats = args[0], args[-1], dtype.kind == "f"
    suffix, width = "f" * (dtype == float32), 8 * dtype.itemsize
    wrapping = f"(uint{max(width, 32)})"  # Signed overflow is undefined in C.
    if primitive in _INFIX:
        return f"{a} {_INFIX[primitive]} {b}"
    if primitive in _C_FUNCTIONS or (primitive in _ROUNDING and floats):
        return f"{(_C_FUNCTIONS | _ROUNDING)[primitive]}{suffix}({', '.join(args)})"
    if primitive in _ARITHMETIC:
        symbol = _ARITHMETIC[primitive][dtype.kind == "b"]
        if floats:
            return f"times({a}, {b})" if primitive is ops.multiply else f"{a} {symbol} {b}"
        return f"{wrapping}{a} {symbol} {wrapping}{b}"
    if primitive is astype_p:
        return _conversion(a, dtype, result)
    negated = f"-{a}" if floats else f"({dtype})(0 - {wrapping}{a})"
    minus_one = f"{b} == -1" if dtype.kind == "i" else "false"
    sign = f"({a} < 0 ? -1 : 0)" if dtype.kind == "i" else "0"
    return {
        **dict.fromkeys(_ROUNDING, a),
        ops.chain: f"{a} == 0 || {b} == 0 ? 0 : times({a}, {b})" if floats else "",
        ops.negative: negated,
        magnitude: f"fabs{suffix}({a})"
        if floats
        else f"{a} < 0 ? {negated} : {a}"
        if dtype.kind == "i"
        else a,
        ops.maximum: f"{a} > {b}{f' || {a} != {a}' * floats} ? {a} : {b}",
        ops.minimum: f"{a} < {b}{f' || {a} != {a}' * floats} ? {a} : {b}",
        quotient: f"{b} == 0 ? 0 : {minus_one} ? {negated} : {a} / {b}",
        fmod: f"{b} == 0 || {minus_one} ? 0 : {a} % {b}",
        ops.bitwise_invert: f"{'!' if dtype.kind == 'b' else '~'}{a}",
        ops.bitwise_left_shift: f"(uint64){b} < {width} ? {wrapping}{a} << {b} : 0",
        ops.bitwise_right_shift: f"(uint64){b} < {width} ? {a} >> {b} : {sign}",
        select: f"{a} ? {args[-2:][0]} : {b}",
        bitcast_p: f"bits<{result}>({a})",
    }[primitive]


def _conversion(x: str, source: DType, target: DType) -> str:
    if source == float16:
        x, source = f"widen({x})", float32
    if target == float16:
        return f"narrow({'' if source.kind == 'f' else '(float)'}{x})"
    through = (
        "(int64)" if source.kind == "f" and target.kind in "iu" and target.itemsize < 8 else ""
    )
    return f"({target}){through}{x}"


class DeviceFunctions:
    """The functions that one source file needs, each before its callers."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._names: dict[Graph, str] = {}
        self._numbers = itertools.count()

    def apply(
        self,
        primitive: Any,
        args: Sequence[str],
        dtypes: Sequence[DType],
        result: DType,
        params: Any,
    ) -> str:
        """A C expression for an elementwise primitive of variables."""
        if primitive is to_device_p:  # Inside a program, everything is on the device.
            return args[0]
        if is_instruction(primitive, dtypes[-1]):
            return instruction(primitive, args, dtypes[-1], result)
        if primitive.expand is None:
            return f"{primitive.libm}{'f' * (result == float32)}({', '.join(args)})"
        graph = definition(primitive, dtypes, params)
        if graph not in self._names:
            names = [f"x{i}" for i in range(len(dtypes))]
            lines: list[str] = []
            (out,) = self._run(graph, names, lines)
            label = re.sub(r"\W", "", primitive.name, flags=re.ASCII)
            name = self._names[graph] = f"pk_{label}_{len(self._names)}"
            parameters = ", ".join(f"{dtype} {x}" for dtype, x in zip(dtypes, names))
            body = "\n  ".join([*lines, f"return {out};"])
            self.texts.append(f"__device__ {result} {name}({parameters}) {{\n  {body}\n}}")
        return f"{self._names[graph]}({', '.join(args)})"

    def _declare(self, lines: list[str], x: Tensor, value: str | None = None) -> str:
        name = f"v{next(self._numbers)}"
        lines.append(f"{x.dtype} {name};" if value is None else f"{x.dtype} {name} = {value};")
        return name

    def _run(self, graph: Graph, args: Sequence[str], lines: list[str]) -> list[str]:
        names = dict(zip(graph.inputs, args))

        def name(x: Tensor) -> str:
            return names[x] if x._data is None else literal(x._data, x.dtype)

        for primitive, inputs, outputs, params in graph.nodes:
            operands = [name(x) for x in inputs]
            if primitive is cond_p:
                results = [self._declare(lines, x) for x in outputs]
                for opening, key in ((f"if ({operands[0]})", "if_true"), ("else", "if_false")):
                    self._block(opening, params[key], operands[1:], results, lines)
            elif primitive.multiple:
                fixed = operands[: params["constants"]]
                results = [self._declare(lines, *p) for p in zip(outputs, operands[len(fixed) :])]
                opening = f"while ({results[0]})"
                if "length" in params:
                    opening = f"for (int trip = 0; trip < {params['length']}; ++trip)"
                self._block(opening, params["body"], fixed + results, results, lines)
            else:
                dtypes = [x.dtype for x in inputs]
                value = self.apply(primitive, operands, dtypes, outputs[0].dtype, params)
                results = [self._declare(lines, outputs[0], value)]
            names.update(zip(outputs, results))
        return [name(x) for x in graph.outputs]

    def _block(
        self, opening: str, graph: Graph, args: list[str], results: list[str], lines: list[str]
    ) -> None:
        """A graph in braces, ending with its outputs assigned, as if at once, to `results`."""
        inner: list[str] = []
        values = [
            self._declare(inner, *p) for p in zip(graph.outputs, self._run(graph, args, inner))
        ]
        inner += [f"{result} = {value};" for result, value in zip(results, values)]
        lines += [f"{opening} {{", *[f"  {line}" for line in inner], "}"]

"""The primitives that a file may name, and what each asks of its parameters and inputs.

The engine trusts its own graphs: `infer` checks little, and compiled loops check nothing. So every
condition that they rely on is stated here. The names of primitives and parameters are part of the
file format.
"""

from __future__ import annotations

import importlib
import math
import re
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from probkit.core import fft, linalg, random, special  # noqa: F401  (they define primitives)
from probkit.core.catalogue import DERIVATIVES, INTERNAL, first_argument
from probkit.core.devices import CPU
from probkit.core.dtypes import SUPPORTED, DType, Shape, bool_, int64, uint64
from probkit.core.graph import Graph
from probkit.core.linalg.tall import combine_p
from probkit.core.ops.elementwise import Elementwise
from probkit.core.ops.shaping import broadcast_shapes
from probkit.core.primitive import PRIMITIVES, Primitive
from probkit.core.tensor import Tensor
from probkit.storage.container import Damaged

Reader = Callable[[Any], Any]  # From a parameter as it is stored to its value; or raises Damaged.

_MOST_ENTRIES = 2**48  # More than any memory holds, and no offset in bytes then overflows.
_MOST_AXES = 64  # NumPy's limit.
_HIGHEST_ORDER = 200  # Of `polygamma` and its relatives; past 170 they overflow.
_DTYPES = {dtype.name: dtype for dtype in SUPPORTED}
ERRORS = (
    np.linalg.LinAlgError, NotImplementedError, FloatingPointError, ArithmeticError,
    ValueError, IndexError, TypeError, RuntimeError,
)  # fmt: skip


class StoredPrimitive(NamedTuple):
    """`verify(*inputs, **params)` says whether a node is sound, once `readers` have its params."""

    primitive: Primitive
    verify: Callable[..., Any]
    readers: dict[str, Reader]


_SIGNATURES: dict[str, StoredPrimitive] = {}


def declare(primitive: Primitive, verify: Callable[..., Any], **readers: Reader) -> None:
    """Let files hold `primitive`."""
    _SIGNATURES[primitive.name] = StoredPrimitive(primitive, verify, readers)


def signature_named(name: str) -> StoredPrimitive | None:
    """What a file means by `name`."""
    if (found := _look_up(name)) is None:
        for layer in ("distributions", "nn"):
            importlib.import_module(f"probkit.{layer}.stored")
        found = _look_up(name)
    return found


def _look_up(name: str) -> StoredPrimitive | None:
    if name in _SIGNATURES:
        return _SIGNATURES[name]
    if name in INTERNAL:
        return _elementwise(INTERNAL[name])
    derivative = re.fullmatch(r"(\w+?)((?:_d\d){1,12})", name)
    base = _look_up(derivative[1]) if derivative else None
    if derivative is None or base is None or base.primitive not in DERIVATIVES:
        return None
    wrt = sorted(map(int, derivative[2][2::3]))
    positions, make = DERIVATIVES[base.primitive]  # type: ignore[index]
    return base._replace(primitive=make(*wrt)) if positions.issuperset(wrt) else None


def _read(value: Any, ok: bool, wanted: str) -> Any:
    if not ok:
        raise Damaged(f"a graph has {value!r:.60} in place of {wanted}")
    return value


def whole(low: int = 0, high: int = _MOST_ENTRIES) -> Reader:
    """Reads a whole number from `low` to `high`."""
    wanted = f"a whole number from {low} to {high}"
    return lambda n: _read(n, type(n) is int and low <= n <= high, wanted)


def several(reader: Reader) -> Reader:
    """Reads a tuple."""
    return lambda items: tuple(map(reader, _read(items, type(items) is list, "a list")))


def one_of(*choices: Any) -> Reader:
    """Reads one of `choices`."""
    typed = [(type(choice), choice) for choice in choices]
    return lambda x: _read(x, (type(x), x) in typed, f"one of {choices}")


def read_shape(stored: Any) -> Shape:
    """A shape that an array could have."""
    shape = several(whole())(stored)
    fits = len(shape) <= _MOST_AXES and math.prod(filter(None, shape)) <= _MOST_ENTRIES
    return _read(shape, fits, "a shape")


def read_dtype(stored: Any) -> DType:
    """A dtype that a tensor may have."""
    return _DTYPES[one_of(*_DTYPES)(stored)]


def read_graph(stored: Any) -> Graph:
    """A nested graph, which has been read by the time that its node is."""
    return _read(stored, isinstance(stored, Graph), "a graph")


def _text(stored: Any) -> str:
    return _read(stored, type(stored) is str, "text")


def _error(stored: Any) -> type[Exception]:
    named = {cls.__name__: cls for cls in ERRORS}
    return named[one_of(*named)(stored)]


flag, _count, _counts = one_of(False, True), whole(), several(whole())
_offsets, _combine, _masked = (
    several(whole(-(2**62), 2**62)),
    one_of("set", "add"),
    one_of(None, 0, 1),
)


def _declare(names: str, verify: Callable[..., Any], **readers: Reader) -> None:
    for name in names.split():
        declare(PRIMITIVES[name], verify, **readers)


def _alike(*tensors: Tensor) -> bool:
    return len({x.dtype for x in tensors}) == 1


def _types(tensors: Sequence[Tensor]) -> list[tuple[Shape, DType]]:
    return [(x.shape, x.dtype) for x in tensors]


# Elementwise operations.

_ORDER = {"order": whole(0, _HIGHEST_ORDER)}
_OPTIONS: dict[str, dict[str, Reader]] = {
    **dict.fromkeys(
        ["polygamma", "stirling_remainder", "digamma_step", "small_log_rising"], _ORDER
    ),
    "gammainc": {"upper": flag},
    "log_gammainc": {"upper": flag},
    "random_uniform": {"digits": whole(1, 53)},
    "random_gamma": {"log": flag},
}


def _elementwise(primitive: Elementwise) -> StoredPrimitive:
    def verify(*args: Tensor, **options: Any) -> bool:
        if len(args) != len(primitive.partials):
            return False
        if primitive.name.startswith("random_"):  # A key, a position and the law's parameters.
            wanted = [uint64, int64, *[primitive.result] * (len(args) - 2)]
            return [x.dtype for x in args] == wanted
        if primitive.expand is first_argument and not _gives_first(*args):
            return False
        return _alike(*args) and args[0].dtype.kind in primitive.kinds

    return StoredPrimitive(primitive, verify, _OPTIONS.get(primitive.name, {}))


def _gives_first(*args: Tensor) -> bool:
    """What only attaches derivatives to its first argument gives it back with no broadcasting."""
    return args[0].shape == broadcast_shapes(*[x.shape for x in args])


for _name in """
    equal not_equal less less_equal greater greater_equal bitwise_and bitwise_or bitwise_xor
    bitwise_left_shift bitwise_right_shift bitwise_invert identity detach overwrite add subtract
    negative multiply chain divide fma sqrt abs sign copysign maximum minimum floor ceil trunc round
    fmod quotient remainder floor_divide hypot nextafter exp expm1 log log1p log2 log10 pow sin cos
    tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh logaddexp expit softplus logit log1pmx
    log1mexp gammaln digamma polygamma stirling_remainder digamma_step log_rising log_rising_excess
    betaln log_gamma_kernel erf erfc erfcx erfinv ndtr log_ndtr ndtri ndtri_exp normal_hazard
""".split():  # noqa: SIM905
    _SIGNATURES[_name] = _elementwise(PRIMITIVES[_name])  # type: ignore[arg-type]

_declare("where", lambda condition, x, y: condition.dtype == bool_ and _alike(x, y))
_declare("astype", lambda x, *, dtype: True, dtype=read_dtype)
_declare("bitcast", lambda x, *, dtype: x.dtype.itemsize == dtype.itemsize, dtype=read_dtype)
_declare("to_device", lambda x, *, device: True, device=one_of(CPU))
_declare("real imag", lambda z: z.dtype.kind == "c")
_declare("complex", lambda re, im: _types([re]) == _types([im]) and re.dtype.kind == "f")


# Views, lookups and reductions.


def _within(whole: Shape, start: Shape, step: Shape, part: Shape) -> bool:
    """Whether a slice takes just `part` from an array shaped `whole`."""
    axes = zip(whole, start, step, part, strict=True)
    return all(
        by and (0 <= first < n and 0 <= first + by * (taken - 1) < n if taken else first >= 0)
        for n, first, by, taken in axes
    )


def _concat(*parts: Tensor, axis: int) -> bool:
    return _alike(*parts) and axis < parts[0].ndim


def _gather(x: Tensor, *indices: Tensor) -> bool:
    return 0 < len(indices) <= x.ndim and set(_types(indices)) == {(indices[0].shape, int64)}


def _scatter(base: Tensor, values: Tensor, *indices: Tensor, combine: str) -> bool:
    if not _gather(base, *indices):
        return False
    return _types([values]) == [(indices[0].shape + base.shape[len(indices) :], base.dtype)]


def _axes_of(x: Tensor, *, axes: Shape) -> bool:
    return list(axes) == [i for i in range(x.ndim) if i in axes]


def _extreme(x: Tensor, *, axes: Shape) -> bool:
    return _axes_of(x, axes=axes) and x.dtype.kind != "c" and all(x.shape[i] for i in axes)


_declare("reshape", lambda x, *, shape: x.size == math.prod(shape), shape=read_shape)
_declare("permute_dims", lambda x, *, axes: sorted(axes) == list(range(x.ndim)), axes=_counts)
_declare(
    "broadcast_to", lambda x, *, shape: broadcast_shapes(x.shape, shape) == shape, shape=read_shape
)
_declare(
    "slice",
    lambda x, *, start, step, shape: _within(x.shape, start, step, shape),
    start=_offsets,
    step=_offsets,
    shape=read_shape,
)
_declare(
    "slice_update",
    lambda x, new, *, start, step, combine: (
        _alike(x, new) and _within(x.shape, start, step, new.shape)
    ),
    start=_offsets,
    step=_offsets,
    combine=_combine,
)
_declare("concat", _concat, axis=_count)
_declare("iota", lambda *, length, device: True, length=_count, device=one_of(CPU))
_declare("gather", _gather)
_declare("scatter", _scatter, combine=_combine)
_declare("sum", _axes_of, axes=_counts)
_declare("max min", _extreme, axes=_counts)
_declare("cumulative_sum", lambda x, *, axis: axis < x.ndim, axis=_count)
_declare("argsort", lambda x: x.ndim and x.dtype.kind != "c")


# Checks.


def _check(ok: Tensor, *values: Tensor, error: type[Exception], message: str) -> bool:
    """The message's fields only show the values: they name no attribute, and ask for no padding."""
    fields = [part[1:3] for part in string.Formatter().parse(message)] if values else []
    plain = all(
        re.fullmatch(r"\d?", name or "") and re.fullmatch(r"(\.\d)?[efg]?", form or "")
        for name, form in fields
    )
    return plain and _types([ok]) == [((), bool_)]


_declare("check", _check, error=_error, message=_text)
_declare(
    "valid_index",
    lambda index, *, size, axis: index.dtype == int64 and (size or not index.size),
    size=_count,
    axis=_count,
)


# Products and factorisations.


def _matmul(a: Tensor, b: Tensor, *, masked: int | None) -> bool:
    return _alike(a, b) and min(a.ndim, b.ndim) >= 2 and a.shape[-1] == b.shape[-2]


def _matvec(a: Tensor, v: Tensor, *, masked: int | None) -> bool:
    return _alike(a, v) and a.ndim == 2 and v.shape == a.shape[1:]


def _combination(beta: Tensor, mixes: Tensor, *columns: Tensor) -> bool:
    fits = beta.ndim > 0 and mixes.shape == (len(columns), beta.shape[-1])
    same = len({x.shape for x in columns}) == 1 and _alike(beta, mixes, *columns)
    return fits and same and columns[0].ndim == 1


def _matrix(a: Tensor) -> bool:
    return a.ndim >= 2 and a.dtype.char in "fdFD"


def _square(a: Tensor) -> bool:
    return _matrix(a) and a.shape[-1] == a.shape[-2]


def _system(a: Tensor, b: Tensor, *, transposed: bool) -> bool:
    return _square(a) and _alike(a, b) and a.shape[:-1] == b.shape[:-1]


_declare("matmul", _matmul, masked=_masked)
_declare("matvec", _matvec, masked=_masked)
declare(combine_p, _combination)
_declare("fft", lambda z, *, inverse: z.dtype.kind == "c" and z.ndim and z.shape[-1], inverse=flag)
_declare("lu", _matrix)
_declare("cholesky eig det slogdet sqrtm", _square)
_declare("sylvester", lambda a, b: _square(a) and _types([a]) == _types([b]))
_declare("eigh", lambda a, *, vectors: _square(a), vectors=flag)
_declare("qr", lambda a, *, mode: _matrix(a), mode=one_of("reduced", "complete"))
_declare("svd", lambda a, *, vectors: _matrix(a), vectors=one_of(None, "reduced", "full"))
_declare(
    "pinv",
    lambda p, a: _matrix(a) and _types([p]) == [((*a.shape[:-2], *a.shape[:-3:-1]), a.dtype)],
)
_declare("solve", _system, transposed=flag)
_declare(
    "solve_triangular",
    lambda a, b, *, lower, transposed, unit: _system(a, b, transposed=transposed),
    lower=flag,
    transposed=flag,
    unit=flag,
)


# Control flow.


def _takes(graph: Graph, args: Sequence[Tensor]) -> bool:
    return _types(graph.inputs) == _types(args)


def _cond(predicate: Tensor, *args: Tensor, if_true: Graph, if_false: Graph) -> bool:
    agree = _types(if_true.outputs) == _types(if_false.outputs)
    sound = agree and _types([predicate]) == [((), bool_)]
    return sound and _takes(if_true, args) and _takes(if_false, args)


def _scan(
    *args: Tensor, body: Graph, constants: int, carries: int, length: int, reverse: bool
) -> bool:
    end = constants + carries
    stacked = [((length, *row.shape), row.dtype) for row in body.inputs[end:]]
    kept = _types(body.outputs[:carries]) == _types(args[constants:end])
    return end <= len(args) and kept and _types(body.inputs[:end]) + stacked == _types(args)


def _while_loop(*args: Tensor, body: Graph, constants: int) -> bool:
    carried = _types(args[constants:])
    return _takes(body, args) and _types(body.outputs) == carried and carried[:1] == [((), bool_)]


def _rewind(*args: Tensor, body: Graph, reverse: Graph, constants: int, active: Shape) -> bool:
    primals, seeds = args[: len(body.inputs)], args[len(body.inputs) :]
    followed = _types([primals[i] for i in sorted(set(active))])
    pulled = _takes(reverse, args) and _types(reverse.outputs) == _types(seeds) == followed
    return pulled and _while_loop(*primals, body=body, constants=constants)


def _lost_rule(stored: Any) -> Callable[..., Any]:
    def pull(*_: Any) -> None:
        raise TypeError(
            "a graph from a file has the values of probkit's hand-written derivatives, such as a "
            "quantile's, and not the derivatives themselves; load it with model= to differentiate"
        )

    return pull


_declare("call", lambda *args, graph: _takes(graph, args), graph=read_graph)
_declare("cond", _cond, if_true=read_graph, if_false=read_graph)
_declare(
    "scan", _scan, body=read_graph, constants=_count, carries=_count, length=_count, reverse=flag
)
_declare("while_loop", _while_loop, body=read_graph, constants=_count)
_declare("rewind", _rewind, body=read_graph, reverse=read_graph, constants=_count, active=_counts)
_declare(
    "custom_vjp",
    lambda *args, count, pull, rule: count <= len(args),
    count=_count,
    pull=_lost_rule,
    rule=_text,
)

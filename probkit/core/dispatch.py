"""NumPy's dispatch protocols: `np.exp(t)` runs our `exp`, and keeps the derivative.

A call that we have no counterpart for runs in NumPy and gives NumPy arrays. It converts its
arguments with `np.asarray`, which raises for a tensor that is being traced or differentiated.
The `COMPOSED` functions take over only then, so that on plain values they still give arrays.
"""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Set
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from probkit.core import ops, tree
from probkit.core.composed import COMPOSED, at_least, flat
from probkit.core.control.cumulative import cumulative_prod
from probkit.core.operand import Operand
from probkit.core.tensor import Tensor, as_tensor, is_concrete, is_differentiated

Function = Callable[..., Any]

# fmt: off
_RENAMED = {
    "absolute": "abs", "fabs": "abs", "power": "pow", "conjugate": "conj", "rint": "round",
    "invert": "bitwise_invert", "left_shift": "bitwise_left_shift", "psi": "digamma",
    "right_shift": "bitwise_right_shift", "arcsin": "asin", "arccos": "acos", "arctan": "atan",
    "arctan2": "atan2", "arcsinh": "asinh", "arccosh": "acosh", "arctanh": "atanh",
    "amax": "max", "amin": "min",
}
_REDUCTIONS: dict[tuple[str, str], Function] = {
    ("add", "reduce"): ops.sum, ("multiply", "reduce"): ops.prod,
    ("maximum", "reduce"): ops.max, ("minimum", "reduce"): ops.min,
    ("logical_and", "reduce"): ops.all, ("logical_or", "reduce"): ops.any,
    ("add", "accumulate"): ops.cumulative_sum, ("multiply", "accumulate"): cumulative_prod,
}
# Functions whose arguments mean the same in both libraries, wherever ours accepts them.
_SAME = {
    "sum", "prod", "mean", "max", "min", "amax", "amin", "all", "any", "argmax", "argmin",
    "count_nonzero", "cumulative_sum", "reshape", "squeeze", "expand_dims",
    "moveaxis", "swapaxes", "broadcast_to", "broadcast_arrays", "matrix_transpose", "unstack",
    "roll", "repeat", "tile", "meshgrid", "pad", "tril", "triu", "diag", "take_along_axis",
    "where", "real", "imag", "astype", "nonzero", "dot", "outer", "tensordot", "linspace",
    "zeros_like", "ones_like", "full_like", "empty_like", "result_type",
    "unique_all", "unique_counts", "unique_inverse", "unique_values",
}
_SAME_IN_LINALG = {
    "cholesky", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv", "matmul", "matrix_norm",
    "matrix_power", "matrix_rank", "matrix_transpose", "norm", "outer", "pinv", "qr", "slogdet",
    "solve", "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
}
# Their results have no derivative to lose.
_DETACHING = {
    "allclose", "isclose", "array_equal", "array_equiv", "argsort", "argwhere", "flatnonzero",
    "isin", "isneginf", "isposinf", "digitize", "array2string", "array_repr", "array_str",
}
# fmt: on


def _round(a: Any, decimals: int = 0) -> Tensor:
    a = as_tensor(a)
    if not decimals or (decimals > 0 and a.dtype.kind in "iu"):  # A float would lose their digits.
        return ops.round(a)
    wide = ops.astype(a, ops.result_type(a.dtype, np.float64))
    return ops.astype(ops.round(wide * 10.0**decimals) / 10.0**decimals, a.dtype)


def _hstack(tup: Any) -> Tensor:
    parts = [at_least(1, x) for x in tup]
    return ops.concat(parts, axis=int(parts[0].ndim > 1))


def _spread(function: Function) -> Function:
    return lambda a, axis=None, *, ddof=0, correction=0, keepdims=False: function(
        a, axis, correction=ddof or correction, keepdims=keepdims
    )


# Functions with NumPy's signatures, where those differ from the standard's.
_ADAPTED: dict[str, Function] = {
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "size": lambda a, axis=None: a.size if axis is None else a.shape[axis],
    "iscomplexobj": lambda x: x.dtype.kind == "c",
    "isrealobj": lambda x: x.dtype.kind != "c",
    "ravel": lambda a: a.ravel(),
    "transpose": lambda a, axes=None: a.T if axes is None else ops.permute_dims(a, axes),
    "flip": lambda m, axis=None: ops.flip(m, axis=axis),
    "atleast_1d": partial(at_least, 1),
    "atleast_2d": partial(at_least, 2),
    "concatenate": lambda arrays, axis=0: ops.concat(arrays, axis=axis),
    "stack": lambda arrays, axis=0: ops.stack(arrays, axis=axis),
    "hstack": _hstack,
    "vstack": lambda tup: ops.concat([at_least(2, x) for x in tup]),
    "column_stack": lambda tup: _hstack([x if np.ndim(x) > 1 else at_least(2, x).T for x in tup]),
    "append": lambda arr, values, axis=None: ops.concat([arr, values], axis=axis),
    "take": lambda a, indices, axis=None: ops.take(a, indices, axis=axis),
    "clip": lambda a, a_min=None, a_max=None, *, min=None, max=None: ops.clip(
        a, min if a_min is None else a_min, max if a_max is None else a_max
    ),
    "round": _round,
    "around": _round,
    "var": _spread(ops.var),
    "std": _spread(ops.std),
    "cumsum": lambda a, axis=None, dtype=None: ops.cumulative_sum(*flat(a, axis), dtype=dtype),
    "cumulative_prod": cumulative_prod,
    "cumprod": lambda a, axis=None, dtype=None: cumulative_prod(*flat(a, axis), dtype=dtype),
    "diff": lambda a, n=1, axis=-1, prepend=None, append=None: ops.diff(
        a, axis=axis, n=n, prepend=prepend, append=append
    ),
    "sort": lambda a, axis=-1, kind=None, *, stable=None: ops.sort(*flat(a, axis)),
    "argsort": lambda a, axis=-1, kind=None, *, stable=None: ops.argsort(*flat(a, axis)),
    "searchsorted": lambda a, v, side="left", sorter=None: ops.searchsorted(
        a, v, side=side, sorter=sorter
    ),
    "diagonal": lambda a, offset=0, axis1=0, axis2=1: ops.diagonal(a, offset, axis1, axis2),
    "trace": lambda a, offset=0, axis1=0, axis2=1: ops.trace(a, offset, axis1, axis2),
    "inner": lambda a, b: ops.tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0),
    "vdot": lambda a, b: ops.vecdot(as_tensor(a).ravel(), as_tensor(b).ravel()),
    "einsum": lambda subscripts, *operands, optimize=None: ops.einsum(subscripts, *operands),
}


def _gamma(x: Any) -> Tensor:
    from probkit.core.special import gammaln  # It loads on first use.

    x = as_tensor(x)
    size = ops.exp(gammaln(x))
    size = ops.where((x < 0) & (ops.floor(x) % 2 == 1), -size, size)
    return ops.where((x < 0) & (x == ops.floor(x)), np.nan, size)


_COMPOSED = COMPOSED | {"gamma": _gamma}


def _ours(package: str, name: str) -> Function | None:
    """Our public function of that name, from a package that is imported only now."""
    module = importlib.import_module(f"probkit.core.{package}")
    name = _RENAMED.get(name, name)
    return getattr(module, name) if name in module.__all__ else None


@cache
def _for_ufunc(ufunc: np.ufunc) -> Function | None:
    name = ufunc.__name__
    if getattr(np, name, None) is ufunc:
        return ops.arithmetic.fmod if name == "fmod" else _ours("ops", name)
    if getattr(sys.modules.get("scipy.special"), name, None) is ufunc:
        return _ours("ops", name) or _ours("special", name)
    return None


@cache
def _for_function(function: Function) -> Function | None:
    name = function.__name__
    if getattr(np, name, None) is function:
        return _ours("ops", name) if name in _SAME else _ADAPTED.get(name)
    if name in _SAME_IN_LINALG and getattr(np.linalg, name) is function:
        return _ours("linalg", name)
    return None


_signature = cache(inspect.signature)


def _accepts(function: Function, args: Any, kwargs: dict[str, Any]) -> bool:
    try:
        _signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _in_numpy(function: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    def convert(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(convert, value))
        if not isinstance(value, Operand):
            return value
        if name in _DETACHING:
            return value.numpy()
        try:
            return np.asarray(value)
        except TypeError as error:
            raise TypeError(f"probkit has no counterpart of this call to {name}: {error}") from None

    if name in _COMPOSED and _accepts(_COMPOSED[name], args, kwargs):
        tensors = [as_tensor(x) for x in tree.leaves((args, kwargs)) if isinstance(x, Operand)]
        if any(not is_concrete(x) or is_differentiated(x) for x in tensors):
            return _COMPOSED[name](*args, **kwargs)
    written = kwargs.get("out", args[0] if name.endswith(".at") else None)
    if any(isinstance(x, Operand) for x in (written if type(written) is tuple else [written])):
        raise TypeError(f"{name} cannot write into a tensor, which is immutable; use its result")
    return function(*convert(args), **{key: convert(value) for key, value in kwargs.items()})


def call_ufunc(ufunc: np.ufunc, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """`ufunc`, or its `method`, on arguments that include a tensor."""
    ours = _for_ufunc(ufunc)
    if ours is not None and method == "__call__":
        if not kwargs or _accepts(ours, args, kwargs):
            return ours(*args, **kwargs)
    elif ours is not None and method == "outer" and not kwargs:
        a, b = map(as_tensor, args)
        return ours(a.reshape(a.shape + (1,) * b.ndim), b)
    elif ours is not None and (ours := _REDUCTIONS.get((ufunc.__name__, method))):
        options = {"axis": 0} | {k: v for k, v in kwargs.items() if k == "axis" or v is not None}
        if _accepts(ours, args, options):
            return ours(*args, **options)
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    return _in_numpy(getattr(ufunc, method), name, args, kwargs)


def _isin(element: Any, test_elements: Any, *_: Any, invert: bool = False, **__: Any) -> Any:
    """For labels, which `==` knows how to find among codes, or refuses. None for plain numbers."""
    if not isinstance(element, Operand) or isinstance(test_elements, Operand):
        return None
    listed = [*test_elements] if isinstance(test_elements, Set) else test_elements
    tests = np.ravel(np.array(listed, object)).tolist()
    numbered = not all(isinstance(x, str) for x in getattr(element, "_levels", ()))
    if not tests or not (numbered or any(isinstance(x, str) for x in tests)):
        return None
    found = reduce(ops.bitwise_or, [element == x for x in tests])
    return ~found if invert else found


def call_function(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """A NumPy function on arguments that include a tensor."""
    if function is np.isin and (found := _isin(*args, **kwargs)) is not None:
        return found
    ours = _for_function(function)
    given = {k: v for k, v in kwargs.items() if v is not None or k not in ("out", "dtype")}
    if ours is not None and _accepts(ours, args, given):
        return ours(*args, **given)
    # The undispatched function, since a tensor may hide in a container that is not converted.
    plain = getattr(function, "_implementation", function)
    return _in_numpy(plain, function.__name__, args, kwargs)

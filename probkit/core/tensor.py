"""The tensor: an immutable array, or a stand-in for one while a function is traced."""

from __future__ import annotations

import linecache
import sys
from typing import Any

import numpy as np

from probkit.core.context import current, user_frame
from probkit.core.devices import CPU, Array, copy_of, device_of, is_device_array, move, selected
from probkit.core.dtypes import SUPPORTED, DType, Shape, as_dtype
from probkit.core.operand import Operand

TensorLike = Any  # A Tensor, Variable, NumPy or CuPy array, list, scalar or pandas column.
PYTHON_SCALARS = frozenset({bool, int, float, complex})


class Tensor(Operand):
    """An immutable n-dimensional array that can be differentiated, batched and compiled.

    It has NumPy's operators, indexing and broadcasting. `x.at[i].set(v)` and `x.at[i].add(v)`
    give updated copies. Make one with `asarray`.

    >>> x = pk.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> (x.T @ x)[0]
    Tensor([10., 14.])
    """

    # `_data` is None while traced, and `_trace` is then its `tracing.Trace`.
    # `_weak` marks a Python scalar, which adapts to other dtypes.
    # Only a column of codes has `_levels`, the labels that they stand for.
    # Only a value that a trace follows has `_symbol`, its placeholder there.
    # Only a Python number that was an operand of arithmetic has `_literal`.
    __slots__ = ("__weakref__", "_data", "_levels", "_literal", "_symbol", "_trace", "_weak")
    _data: Array
    _levels: tuple[Any, ...]
    _literal: bool
    _symbol: Tensor
    _trace: Any

    def __new__(cls, value: TensorLike, dtype: Any = None) -> Tensor:
        return cls._asarray(value, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._host("pickling"), self.device)

    def __copy__(self) -> Tensor:
        return self  # A new object would not be followed by the tapes that follow this one.

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self

    def __repr__(self) -> str:
        if self._data is None:
            return f"Tensor(traced {describe(self)})"
        text = np.array_repr(move(self._data, CPU)).removeprefix("array").replace("\n", "\n ")
        where = "" if self.device == CPU else f", device={self.device!r}"
        return f"Tensor{text[:-1]}{where})"

    def _read(self) -> Tensor:
        return self

    def _host(self, purpose: str) -> np.ndarray:
        return move(concrete(self, purpose), CPU)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if _is_for_sparse_product(sys._getframe(1)):
            return np.array(None)  # Only for what is no array does SciPy leave `@` to the operand.
        view = move(self._release("NumPy"), CPU).view()
        view.flags.writeable = False
        return np.array(view, dtype=dtype, copy=copy)

    def _export(self, options: dict[str, Any]) -> Any:
        """A DLPack capsule. Memory is shared if it can be marked read-only, or on request."""
        array = self._release("DLPack")
        if self.device != CPU:
            return _export_from_gpu(array, **options)
        marked = (options.get("max_version") or (0, 0)) >= (1, 0)
        # Some consumers abort on a negative stride.
        if options.get("copy") is not False and not (marked and min(array.strides, default=1) > 0):
            array = array.copy()
        elif marked:
            array = array.view()
            array.flags.writeable = False
        return array.__dlpack__(**options)

    def _release(self, library: str) -> Array:
        array = concrete(self, f"conversion to {library}")
        if is_differentiated(self):
            raise TypeError(
                f"converting this tensor to {library} would lose its gradient; use probkit's "
                "functions on it, or call .numpy() to detach it on purpose"
            )
        return array


def _is_for_sparse_product(frame: Any) -> bool:
    """Whether a conversion comes from SciPy's `sparse @ x`, which has no other way to ask."""
    if frame.f_code.co_name == "__array__":  # A variable's.
        frame = frame.f_back
    while frame and frame.f_globals.get("__name__", "").startswith("scipy.sparse._"):
        if frame.f_code.co_name == "__matmul__":
            return True
        frame = frame.f_back
    return False


def _export_from_gpu(array: Array, copy: bool | None = None, **options: Any) -> Any:
    """CuPy cannot mark memory read-only, and a GPU has little to spare, so it is shared anyway."""
    staying = options.get("dl_device") in (None, array.__dlpack_device__())
    if staying and (copy or (copy is None and min(array.strides, default=1) <= 0)):
        array, copy = copy_of(array), None
    with selected(device_of(array)):
        return array.__dlpack__(copy=copy, **options)


_new = object.__new__


def wrap(array: Array) -> Tensor:
    """A tensor that shares `array`, which nothing may change afterwards."""
    tensor = _new(Tensor)
    if type(array) is np.ndarray:
        tensor.device = CPU
    elif not isinstance(array, np.generic) and is_device_array(array):
        tensor.device = device_of(array)
    else:
        array = np.asarray(array)
        tensor.device = CPU
    tensor._data = array
    tensor.shape = array.shape
    tensor.dtype = array.dtype
    tensor._trace = None
    tensor._weak = False
    return tensor


def operand(number: Any, dtype: DType) -> Tensor:
    """A Python number in the dtype of the arithmetic that it meets."""
    tensor = wrap(np.array(number, dtype))
    tensor._literal = True
    return tensor


def placeholder(shape: Shape, dtype: DType, device: str, trace: Any) -> Tensor:
    """A tensor with no value, which stands for one in `trace`."""
    tensor = _new(Tensor)
    tensor._data = None
    tensor.shape = shape
    tensor.dtype = dtype
    tensor.device = device
    tensor._trace = trace
    tensor._weak = False
    return tensor


def as_tensor(value: TensorLike) -> Tensor:
    """`value` as a tensor. Arrays are copied, a variable is read, a Python scalar stays weak."""
    kind = type(value)
    if kind is Tensor:
        return value
    if kind is np.ndarray and value.dtype in SUPPORTED:
        if (trace := current().trace) is not None and hasattr(trace.follower, "adopt"):
            adopted = trace.follower.adopt(value)  # jit reads a large captured array where it lies.
            if adopted is not None:
                return adopted
        return wrap(value.copy("K"))
    if kind in PYTHON_SCALARS:
        tensor = wrap(to_array(value))
        tensor._weak = True
        return tensor
    if isinstance(value, Operand):
        return value._read()
    if kind in (list, tuple) and holds_tensors(value):
        return Tensor._stack(value)
    return wrap(to_array(value))


def holds_tensors(items: list[Any] | tuple[Any, ...]) -> bool:
    """Whether a nested list has a tensor or a variable in it."""
    return any(
        isinstance(item, Operand) or (type(item) in (list, tuple) and holds_tensors(item))
        for item in items
    )


def to_array(value: Any) -> Array:
    """A private copy of `value` as an array of a supported dtype."""
    if is_device_array(value):
        with selected(device_of(value)):
            return value.astype(as_dtype(value.dtype), copy=True)
    if hasattr(value, "_mask"):  # Asked first, since importing numpy.ma is slow.
        _refuse_masked(value)
    array = np.array(value)
    if array.dtype in SUPPORTED:
        return array
    if array.dtype == object and array.size:
        # Nullable table columns and very large Python ints arrive as objects.
        if all(isinstance(item, int | float | np.number | np.bool) for item in array.flat):
            array = np.array(array.tolist())
            return array.astype(float) if array.dtype == object else array
        odd = next(x for x in array.flat if not isinstance(x, int | float | np.number | np.bool))
        raise TypeError(f"cannot make a tensor of {odd!r:.60}, which is not a number")
    return array.astype(as_dtype(array.dtype))


def _refuse_masked(value: Any) -> None:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError("a tensor has no mask; call .filled(value) or .compressed() on the array")


def is_concrete(x: Tensor) -> bool:
    """Whether `x` has a value now, as opposed to being traced."""
    return x._data is not None


def _unpickled(array: np.ndarray, device: str) -> Tensor:
    """CuPy's own pickles open on whichever GPU is selected."""
    return wrap(move(array, device))


def peek(x: Tensor) -> np.ndarray:
    """A concrete tensor's value, for a check or a shortcut: no trace takes it for released."""
    return move(x._data, CPU)


def is_differentiated(x: Tensor) -> bool:
    """Whether an open tape follows `x`."""
    trace, tapes, _ = current()
    return any(x in tape.tracked for tape in (tapes + trace.outer_tapes if trace else tapes))


def concrete(x: Tensor, purpose: str) -> Array:
    """The array inside `x`; for a traced tensor, an error that says `purpose` needs one."""
    if x._data is not None:
        if (trace := current().trace) is not None and trace.follower is not None:
            trace.follower.release(x)
        return x._data
    if x._trace is None or x._trace.closed:
        raise escaped(x)
    place = user_frame()[0]
    file, _, line = place.rpartition(":")
    raise TypeError(
        f"{purpose} needs a value, but this {describe(x)} is traced by {x._trace.name} and has "
        f"none yet, at {place}\n    {linecache.getline(file, int(line)).strip()}\n"
        "Choose with pk.where or pk.cond, loop with pk.while_loop or pk.scan, reach NumPy through "
        "pk.callback, index a NumPy array as pk.asarray(array)[i], or pass the value as a Python "
        "int, bool or string, which is not traced. Join a list of tensors with pk.stack, and find "
        "SciPy's functions in pk.special and pk.distributions."
    )


def escaped(x: Tensor) -> TypeError:
    """The error for a traced tensor used outside the function that made it."""
    owner = x._trace.name if x._trace else "a finished trace"
    return TypeError(
        f"a traced {describe(x)} escaped from {owner} and was used at {user_frame()[0]}; "
        "return it from that function, or assign it to a Variable, instead of storing it"
    )


def describe(x: Any) -> str:
    """A dtype and shape in short, such as `float64[3, 2]`."""
    return f"{x.dtype}[{', '.join(map(str, x.shape))}]"

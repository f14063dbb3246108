"""Variables: the only mutable thing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.context import current, user_frame, using
from probkit.core.devices import Array, as_device, move
from probkit.core.operand import Operand
from probkit.core.ops.arithmetic import identity, overwrite
from probkit.core.tensor import Tensor, TensorLike, as_tensor, concrete, describe, wrap


class Variable(Operand):
    """A cell that holds a tensor of fixed shape and dtype, and works wherever a tensor does.

    A tape watches a trainable variable as soon as it is read. Compiled functions and loops read
    and write variables in program order. No gradient flows through an assignment. A variable
    made inside a traced function lasts for one call.

    >>> count = pk.Variable(0, trainable=False)
    >>> bump = pk.jit(lambda: count.assign_add(1))
    >>> bump(), bump()
    (Tensor(1), Tensor(2))
    """

    # `_tidy` says that compiled code has found the present array in C order, and no view.
    __slots__ = ("__weakref__", "_array", "_owner", "_tidy", "name", "trainable")

    def __init__(
        self,
        value: TensorLike,
        *,
        name: str | None = None,
        trainable: bool = True,
        dtype: Any = None,
        device: str | None = None,
    ) -> None:
        tensor = ops.asarray(value, dtype, device)
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.name = name
        self.trainable = trainable
        self._owner = current().trace
        self._hold(concrete(tensor, "a Variable") if self._owner is None else None)
        if self._owner is not None:
            self._owner.writes[self] = ops.stop_gradient(tensor)

    def _hold(self, array: Array) -> None:
        self._tidy, self._array = False, array

    def __repr__(self) -> str:
        shown = describe(self) if self._array is None else repr(wrap(self._array))[7:-1]
        name = "" if self.name is None else f", name={self.name!r}"
        return f"Variable({shown.replace(chr(10), chr(10) + '  ')}{name})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.value.__array__(dtype, copy)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("a Variable changes as a whole: use v.assign(v.at[index].set(value))")

    def __setstate__(self, state: tuple[Any, dict[str, Any]]) -> None:
        for name, value in ((state[0] or {}) | state[1]).items():
            setattr(self, name, value)
        if self._array is not None:  # CuPy unpickles an array on whichever GPU is current.
            self._hold(move(self._array, self.device))

    def _peek(self) -> Tensor:
        """The value, without counting as a use that a tape would watch."""
        trace = current().trace
        if self._owner is not None and self._owner.closed:
            raise TypeError(
                f"{self!r} was made inside {self._owner.name} and is used after it, at "
                f"{user_frame()[0]}; make the variable before calling that function"
            )
        return wrap(self._array) if trace is None else trace.read(self)

    def _read(self) -> Tensor:
        trace, tapes, _ = current()
        value = self._peek()
        if trace is not None:
            trace.used.add(self)
            # Each read is a tensor of its own, so that a tape can tell it from other uses.
            value = identity(value) if tapes else value
        if self.dtype.kind in "fc":
            for tape in tapes:
                tape.note_read(self, value)
        return value

    @property
    def value(self) -> Tensor:
        """The tensor that it holds now. Later assignments do not change that tensor."""
        return self._read()

    def assign(self, value: TensorLike) -> Variable:
        """Hold `value`, which has this variable's shape or is a scalar. Returns the variable."""
        new = self._conform(as_tensor(value))
        trace = current().trace
        if trace is None:
            self._hold(concrete(new, "assignment"))
        else:
            with using(tapes=()):
                trace.writes[self] = overwrite(self._peek(), new)
        return self

    def assign_add(self, value: TensorLike) -> Variable:
        """Add `value`, which broadcasts to this variable's shape. Returns the variable."""
        with using(tapes=()):
            return self.assign(self._peek() + value)

    def assign_sub(self, value: TensorLike) -> Variable:
        """Subtract `value`, which broadcasts to this variable's shape. Returns the variable."""
        with using(tapes=()):
            return self.assign(self._peek() - value)

    def to(self, device: str) -> Variable:
        """Move the variable itself to `device`, and return it."""
        if current().trace is not None:
            raise TypeError("a Variable cannot change device inside a traced function")
        device = as_device(device)
        self._hold(wrap(self._array).to(device)._data)
        self.device = device
        return self

    def _conform(self, value: Tensor) -> Tensor:
        label = f"the {describe(self)} variable" + (f" {self.name!r}" if self.name else "")
        if value.shape and value.shape != self.shape:
            raise ValueError(f"cannot assign shape {value.shape} to {label} of shape {self.shape}")
        integers = value.dtype.kind in "iu" and self.dtype.kind in "iu"
        if not (integers or np.can_cast(value.dtype, self.dtype, "same_kind")):
            raise TypeError(f"assigning {value.dtype} to {label} would lose digits; use astype")
        if value.shape and value.device != self.device:
            raise ValueError(
                f"cannot assign a tensor on {value.device} to {label} on {self.device}; "
                "move it with .to(device)"
            )
        return ops.broadcast_to(ops.asarray(value, self.dtype, self.device), self.shape)

    def _per_example(self, size: int) -> Tensor | None:
        """Under `vmap`, a separate value for each of `size` examples; None to share one."""
        return None


Variables = Iterable[Variable] | Mapping[str, Variable]

"""Copying a model's sites, and whatever objects they hold, with other tensors inside."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, TypeVar

import numpy as np

from probkit.compiler import Jit
from probkit.core.tensor import Tensor
from probkit.distributions.parametrised import Parametrised
from probkit.infer.graph.recorder import Recorder

T = TypeVar("T")
Change = Callable[[Tensor], Tensor]
_ATOMS: set[type] = {str, bool, int, float, NoneType, np.ndarray}  # Most attributes are these.
_OPAQUE = (*_ATOMS, np.dtype, type, ModuleType, Recorder, Jit)


class Substitution:
    """Replaces the tensors in containers, attributes and closures. The rest is shared.

    A distribution may be any object with a `log_prob`, so none is asked to register as a tree.
    """

    def __init__(self) -> None:
        self._plain: dict[int, Any] = {}  # Objects that were found to hold no tensor.

    def __call__(self, value: T, change: Change) -> T:
        return _Walk(change, self._plain).copy(value)

    def tensors(self, value: Any) -> list[Tensor]:
        """The tensors in `value`."""
        found: list[Tensor] = []
        self(value, lambda x: found.append(x) or x)  # type: ignore[func-returns-value]
        return found


class _Walk:
    def __init__(self, change: Change, plain: dict[int, Any]) -> None:
        self._change, self._plain = change, plain
        self._open: set[int] = set()
        self._met = 0  # How many tensors so far.

    def copy(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self._met += 1
            return self._change(value)
        if isinstance(value, _OPAQUE) or id(value) in self._plain:
            return value
        if type(value) in (tuple, dict) and not value:
            return value
        if getattr(type(value), "holds_no_tensor", False):  # It is large, and vouches for that.
            return value
        if id(value) in self._open:  # It refers to itself.
            return value
        self._open.add(id(value))
        before, new = self._met, self._rebuilt(value)
        self._open.remove(id(value))
        if self._met > before:
            return new
        if hasattr(value, "__dict__"):
            self._plain[id(value)] = value
        return value

    def _rebuilt(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, tuple) or kind is list:
            return getattr(kind, "_make", list if kind is list else tuple)(map(self.copy, value))
        if kind is dict:
            return {k: x if type(x) in _ATOMS else self.copy(x) for k, x in value.items()}
        if kind is MethodType:
            return MethodType(value.__func__, self.copy(value.__self__))
        if kind is functools.partial:
            return kind(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        if kind is FunctionType:
            cells = tuple(map(self._cell, value.__closure__ or ()))
            new = kind(
                value.__code__, value.__globals__, None, self.copy(value.__defaults__), cells
            )
            new.__kwdefaults__ = self.copy(value.__kwdefaults__)
            return new
        before = self._met
        attributes = self._rebuilt(dict(getattr(value, "__dict__", {})))
        if self._met == before:
            return value
        new = object.__new__(kind)
        vars(new).update(attributes)
        if isinstance(new, Parametrised):
            vars(new)["_checked"] = False  # Other values need a check of their own.
        return new

    def _cell(self, cell: CellType) -> CellType:
        try:
            return CellType(self.copy(cell.cell_contents))
        except ValueError:  # It is empty.
            return cell

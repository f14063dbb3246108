"""Codes that leave for NumPy or Python, where comparing them with a label is silently false.

An array of numbers cannot object to that. So the function is run once more, with codes that can.
"""

from __future__ import annotations

import contextlib
import sys
import warnings
from dataclasses import replace
from functools import cache, partial, partialmethod
from typing import Any

import numpy as np

from probkit.core.tensor import Tensor
from probkit.infer.data.levels import as_numbers
from probkit.infer.graph.trace import ModelGraph, trace_model
from probkit.infer.messages import listed, warn

_TENSOR_MAKERS = ("probkit.core.tensor", "probkit.core.ops.conversion")
# The methods whose results no longer know that they come from a code.
_TO_TEXT = {"str", "format"}
_LOSING = "str format int float lt le gt ge add radd sub rsub mul rmul truediv floordiv mod pow"


class _Code(int):
    """A code that notes the labels that it is compared with or looked up among, and its uses."""

    levels: tuple[Any, ...]
    met: list[Any]
    uses: set[str]

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, _Code) and other in self.levels:
            self.met += [] if other in range(len(self.levels)) else [other]
            self.uses.add("eq")
        return self.real == other

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.levels[self])

    def _noted(self, method: str, *others: Any) -> Any:
        # A tensor that is made of codes holds codes still, and two codes compare as their labels.
        back = sys._getframe(1).f_globals.get("__name__") in _TENSOR_MAKERS
        self.uses.update(() if back or any(isinstance(x, _Code) for x in others) else [method])
        return getattr(self.real, f"__{method}__")(*others)


for _method in _LOSING.split():
    setattr(_Code, f"__{_method}__", partialmethod(_Code._noted, _method))


def _watch(x: Tensor, code: type[_Code]) -> None:
    """Make a column, and the parts that are taken of it, give `_Code`s in place of numbers."""
    codes = cache(lambda: np.fromiter(map(code, range(len(code.levels))), object))

    class Watched(Tensor):
        __slots__ = ()

        def _host(self, purpose: str) -> np.ndarray:
            return codes()[super()._host(purpose), ...]

        def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
            return self._host("NumPy")  # NumPy converts it, for whoever asked.

        def __index__(self) -> int:
            return self.item().real

        def __str__(self) -> str:
            return str(self.item() if self.ndim == 0 else self._host("str()"))

        def __getitem__(self, key: Any) -> Tensor:
            (part := super().__getitem__(key)).__class__ = Watched
            return part

        def __iter__(self) -> Any:
            return iter(self._host("iteration")) if self.ndim == 1 else super().__iter__()

    x.__class__ = Watched


def _watching(model: ModelGraph, codes: dict[str, Any], m: Any, /, **columns: Any) -> None:
    for name, code in codes.items():
        _watch(columns[name], code)
    model.definition.function(m, **columns)


def check_comparisons(model: ModelGraph) -> None:
    """Object if the function takes codes for their labels where no tensor can see it."""
    read = model.slicer.upstream(model.graph.outputs)
    coded = [name for name in model.definition.arguments if name in model.data.levels]
    kept = [name for name in coded if name not in model.released]
    alike = [[x for x in kept if (model.columns[x] in read) == flag] for flag in (False, True)]
    for names in filter(None, [*alike, *[[name] for name in coded if name in model.released]]):
        fields = {x: {"levels": model.data.levels[x], "met": [], "uses": set()} for x in names}
        codes: dict[str, Any] = {x: type("Code", (_Code,), own) for x, own in fields.items()}
        # Much that takes numbers refuses such codes, which only ends the search early.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            function = partial(_watching, model, codes)
            trace_model(replace(model.definition, function=function), model.data, model.layout)
        for name, code in codes.items():
            if code.met:
                raise ValueError(
                    f"the model looks for {code.met[0]!r} in column {name!r} through NumPy or "
                    "Python, which see only its codes 0, 1, ..., so it would never be found. For "
                    f"text, write {name} == label or np.isin({name}, labels) on the column as it "
                    "arrives; or else make what is needed a column of the table"
                )
            numbers = as_numbers(code.levels)
            uses = code.uses & _TO_TEXT if numbers is None or name in kept else code.uses
            if uses and (numbers is None or (numbers != range(len(numbers))).any()):
                warn(
                    f"the model makes numbers or text of column {name!r} in NumPy or Python, which "
                    f"see its codes 0, 1, ... and not its labels {listed(code.levels, 4)}. Index "
                    "with it as it is, and make what is needed of its labels a column of the table"
                )

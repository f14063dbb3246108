"""Codes that leave for NumPy or Python, where comparing them with a label is silently false.

An array of numbers cannot object to that. So the function is run once more, with codes that can.
"""

from __future__ import annotations

import contextlib
import warnings
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from probkit.core.tensor import Tensor
from probkit.infer.graph.trace import ModelGraph, trace_model


class _Code(int):
    """A code that notes the labels that it is compared with, or looked up among."""

    levels: tuple[Any, ...]
    met: list[Any]

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, _Code) and other in self.levels:
            self.met += [] if other in range(len(self.levels)) else [other]
        return int(self) == other

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.levels[self])


def _watch(x: Tensor, levels: tuple[Any, ...], met: list[Any]) -> None:
    """Make a column, and the parts that are taken of it, give `_Code`s in place of numbers."""
    code = type("Code", (_Code,), {"levels": levels, "met": met})

    codes = cache(lambda: np.fromiter(map(code, range(len(levels))), object))

    class Watched(Tensor):
        __slots__ = ()

        def _host(self, purpose: str) -> np.ndarray:
            return codes()[super()._host(purpose), ...]

        def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
            return np.asarray(self._host("NumPy"), dtype)

        def __index__(self) -> int:
            return int(self.item())

        def __getitem__(self, key: Any) -> Tensor:
            (part := super().__getitem__(key)).__class__ = Watched
            return part

        def __iter__(self) -> Any:
            return iter(self._host("iteration")) if self.ndim == 1 else super().__iter__()

    x.__class__ = Watched


def _watching(model: ModelGraph, met: dict[str, list[Any]], m: Any, /, **columns: Any) -> None:
    for name, labels in met.items():
        _watch(columns[name], model.data.levels[name], labels)
    model.definition.function(m, **columns)


def check_comparisons(model: ModelGraph) -> None:
    """Raise if the function compares codes with their labels where no tensor can see it."""
    read = model.slicer.upstream(model.graph.outputs)
    coded = [name for name in model.definition.arguments if name in model.data.levels]
    unread = [x for x in coded if x not in model.released and model.columns[x] not in read]
    for names in filter(None, [unread, *[[name] for name in coded if name in model.released]]):
        met: dict[str, list[Any]] = {name: [] for name in names}
        # Much that takes numbers refuses such codes, which only ends the search early.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            function = partial(_watching, model, met)
            trace_model(replace(model.definition, function=function), model.data)
        for name in filter(met.get, names):
            raise ValueError(
                f"the model looks for {met[name][0]!r} in column {name!r} through NumPy or Python, "
                "which see only its codes 0, 1, ..., so it would never be found. For text, write "
                f"{name} == label or np.isin({name}, labels) on the column as it arrives; or else "
                "make what is needed a column of the table"
            )

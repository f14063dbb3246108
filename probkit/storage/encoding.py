"""An object as a JSON document and a set of named arrays."""

from __future__ import annotations

import datetime
import decimal
import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from probkit.core.devices import CPU, is_device_array, move
from probkit.core.dtypes import SUPPORTED
from probkit.core.sparse import IndexedSlices
from probkit.core.tensor import Tensor, concrete
from probkit.core.variable import Variable
from probkit.storage.kinds import kind_of

DEEPEST = 128  # A level takes up to three of the document's, which may have 400.
Path = tuple[Any, ...]


class Encoder:
    """Gives documents, and collects in `arrays` what they refer to by name."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._variables: dict[Variable, Any] = {}

    def encode(self, value: Any, path: Path = ()) -> Any:
        """The JSON data for `value`, which the keys in `path` lead to."""
        cls = type(value)
        if value is None or cls in (bool, str):
            return value
        if cls is int:
            return value if abs(value) < 2**64 else {"type": "int", "hex": hex(value)}
        if cls is float:
            return value if math.isfinite(value) else {"type": "float", "text": repr(value)}
        if len(path) > DEEPEST:
            raise ValueError(
                f"cannot save an object that contains itself, or is nested more than {DEEPEST} "
                f"deep, at {describe_path(path[:4])}..."
            )
        if cls is list:
            return self._items(value, path)
        if kind := kind_of(value):
            fields = kind.fields(value).items()
            return {"type": kind.tag, "fields": {k: self.encode(x, (*path, k)) for k, x in fields}}
        node = self._numeric(value, path) or self._container(value, path) or _scalar(value)
        if node is None:
            hint = "its .numpy() or " * hasattr(value, "numpy")
            raise TypeError(
                f"cannot save the {cls.__name__} at {describe_path(path)}: a file holds data and "
                f"no code, so save {hint}the arrays, numbers and strings that it is made from"
            )
        return node

    def _items(self, items: Any, path: Path) -> list[Any]:
        return [self.encode(item, (*path, i)) for i, item in enumerate(items)]

    def _container(self, value: Any, path: Path) -> dict[str, Any] | None:
        cls = type(value)
        if isinstance(value, Mapping):
            items = [[self.encode(k, path), self.encode(x, (*path, k))] for k, x in value.items()]
            return {"type": "ordered_dict" if cls is OrderedDict else "dict", "items": items}
        if isinstance(value, tuple) and hasattr(cls, "_fields"):
            names = {"module": cls.__module__, "name": cls.__qualname__, "names": cls._fields}
            items = [self.encode(x, (*path, k)) for k, x in zip(cls._fields, value)]
            return {"type": "named_tuple", **names, "items": items}
        if cls in (tuple, set, frozenset):
            return {"type": cls.__name__, "items": self._items(value, path)}
        return None

    def _numeric(self, value: Any, path: Path) -> dict[str, Any] | None:
        if isinstance(value, Variable):
            if value not in self._variables:
                stored = self._array(move(concrete(value._peek(), "saving"), CPU), path)
                about = {"name": self.encode(value.name, path), "trainable": bool(value.trainable)}
                self._variables[value] = {"type": "variable", **stored, **about}
            return dict(self._variables[value])
        if isinstance(value, Tensor):
            return {"type": "tensor", **self._array(move(concrete(value, "saving"), CPU), path)}
        if isinstance(value, IndexedSlices):
            items = self._items([value.values, value.indices, list(value.dense_shape)], path)
            return {"type": "indexed_slices", "items": items}
        if is_device_array(value):
            value = move(value, CPU)
        elif type(value).__name__ == "Series":  # A table's column.
            value = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic) or hasattr(value, "_mask"):
            return None
        array = np.asarray(value)
        if array.dtype.kind in "OT":
            items = self._items(array.ravel().tolist(), path)
            return {"type": "object_array", "shape": array.shape, "items": items}
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {"type": tag, **self._array(array, path)}

    def _array(self, array: np.ndarray, path: Path) -> dict[str, Any]:
        """Keep an array under a name like its path, in a dtype that safetensors has."""
        dtype, node = array.dtype.newbyteorder("="), {}
        if dtype not in SUPPORTED and dtype.kind not in "MmSU":
            raise TypeError(
                f"cannot save the array of {dtype} at {describe_path(path)}; convert it to "
                "numbers of at most double precision, text or times"
            )
        if dtype.kind in "cMmSU":
            node["dtype"] = dtype.str[1:]
            part = {"c": f"f{dtype.itemsize // 2}", "S": "u1", "U": "u4"}.get(dtype.kind, "i8")
            array = array.astype(dtype, copy=False)[..., None].view(part)
        stem = ".".join(map(str, path))[-200:].encode(errors="replace").decode() or "value"
        taken = stem in self.arrays or stem == "__metadata__" or "#" in stem
        name = f"{stem}#{len(self.arrays)}" if taken else stem
        self.arrays[name] = array
        return {"data": name, **node}


def _scalar(value: Any) -> dict[str, Any] | None:
    """The values that label things, beyond those of JSON."""
    if type(value) is complex:
        return {"type": "complex", "real": repr(value.real), "imag": repr(value.imag)}
    if type(value) is bytes:
        return {"type": "bytes", "hex": value.hex()}
    if type(value) is decimal.Decimal:
        return {"type": "decimal", "text": str(value)}
    for cls in (datetime.datetime, datetime.date, datetime.time):
        if isinstance(value, cls) and not getattr(value, "nanosecond", 0):
            return {"type": cls.__name__, "text": value.isoformat()}
    if isinstance(value, datetime.timedelta) and not getattr(value, "nanoseconds", 0):
        return {"type": "timedelta", "items": [value.days, value.seconds, value.microseconds]}
    return None


def describe_path(path: Path) -> str:
    """A place in a tree, such as `['net'][0]`."""
    return "".join(f"[{key!r}]" for key in path) or "the top level"

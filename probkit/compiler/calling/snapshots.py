"""Copies of what a traced function read, and exact comparisons with them."""

from __future__ import annotations

import array
import copy
import functools
import operator
import zlib
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, ItemsView, Iterable, MappingView, Set
from types import MappingProxyType
from typing import Any

import numpy as np

from probkit.core.devices import copy_of, device_of, is_device_array, selected
from probkit.core.operand import Operand

Guard = tuple[Callable[..., Any], Any, Any, Any, str]  # read(holder, key), its value, a label
UNREADABLE = (AttributeError, LookupError, ValueError)  # What a place that has gone raises.
PLAIN = (bool, int, float, complex, str, bytes, np.number, np.bool, np.datetime64)
_ARRAYS = (np.ndarray, np.void)  # A row of a structured array is a view of it.
MAPPINGS = (dict, MappingProxyType, UserDict, ChainMap)
COLLECTIONS = (list, set, deque, UserList, MappingView)
LARGE_ARRAY = 1 << 15  # Bytes. Comparing this many takes as long as a short call.
MISSING = object()


def changed(guards: Iterable[Guard]) -> Guard | None:
    """The first guard whose place no longer holds its value."""
    for guard in guards:
        try:
            now = guard[0](guard[1], guard[2])
        except UNREADABLE:
            return guard
        if now is not guard[3] and not _equal(now, guard[3]):
            return guard
    return None


def _equal(now: Any, then: Any) -> bool:
    if type(now) is not type(then) or not isinstance(now, PLAIN):
        return False
    inexact = isinstance(now, float | complex | np.inexact)  # NaN equals NaN, and -0 is not 0.
    return np.array(now).tobytes() == np.array(then).tobytes() if inexact else bool(now == then)


def alike(first: Any, second: Any) -> bool:
    """Whether two values are made of the same parts. `==` takes 2 for 2.0, and may skip fields."""
    pairs, seen = [(first, second)], set()
    for a, b in pairs:  # It grows.
        if a is b or (both := (id(a), id(b))) in seen:
            continue
        if type(a) is not type(b):
            return False
        seen.add(both)
        if type(a) not in (tuple, list):
            if not isinstance(a, PLAIN):
                a, b = _parts(a), _parts(b)
            elif _equal(a, b):
                continue
            else:
                return False
        if len(a) != len(b):
            return False
        pairs += zip(a, b)
    return True


def _parts(value: Any) -> list[Any]:
    """What a copy of it would be made from, or its identity if no copy could stand for it."""
    kind = type(value)
    if kind.__eq__ is object.__eq__ or isinstance(value, Operand):
        return [id(value)]
    try:
        recipe: list[Any] = [*value.__reduce_ex__(2), None, None, None]
        make, arguments, state, entries, pairs = recipe[:5]
        parts = [make, *arguments, *(entries or ()), *(pairs or ())]
    except Exception:  # A class refuses to be copied by any error that it likes.
        return [id(value)]
    for name, part in state.items() if type(state) is dict else [("", state)]:
        if type(getattr(kind, name, None)) is not functools.cached_property:  # Tracing fills those.
            parts += name, part
    return parts


def is_data(value: Any) -> bool:
    """Whether it is an array or a table, which can be edited in place."""
    if isinstance(value, (*_ARRAYS, bytearray, memoryview, array.array)):
        return True
    library = type(value).__module__.partition(".")[0]
    if library in ("pandas", "polars"):
        return hasattr(value, "equals")
    return is_device_array(value) and hasattr(value, "strides")


def found_by(read: Callable[..., Any], holder: Any, key: Any) -> Any:
    """What a place holds, or MISSING."""
    try:
        return read(holder, key)
    except UNREADABLE:
        return MISSING


def on_place(read: Callable[..., Any], holder: Any, key: Any, label: str) -> Guard:
    """A guard on what `read(holder, key)` gives. A place that is empty may be filled later."""
    value = found_by(read, holder, key)
    return (
        functools.partial(found_by, read) if value is MISSING else read,
        holder,
        key,
        value,
        label,
    )


def on_keys(value: Any, label: str) -> Guard:
    """A guard on which entries a dict or a list has, whatever they hold."""
    if isinstance(value, list):
        return _has_length, value, len(value), True, f"the length of {label}"
    return _has_keys, value, [*value], True, f"the keys of {label}"


def _has_length(holder: Any, length: int) -> bool:
    return len(holder) == length


def _has_keys(holder: Any, keys: list[Any]) -> bool:
    return [*holder] == keys


def on_attributes(own: Any, names: Set[str] | None, label: str) -> Guard:
    """A guard that an object's `__dict__` gains none of these names; None stands for any."""
    about, keys = f"the attributes of {label}", own.keys()
    if names is None:
        return _has_length, own, len(own), True, about
    return type(keys).isdisjoint, keys, frozenset(names - keys), True, about


def on_contents(value: Any, label: str) -> Guard:
    """A guard on every entry of an array, a table or a container."""
    same: Callable[[Any, Any], bool]
    then: Any
    if isinstance(value, np.ndarray) and _is_frozen(value):
        same, then = lambda x, before: _is_frozen(x) and _layout(x) == before, _layout(value)
    elif isinstance(value, _ARRAYS):  # An array of objects is their addresses, so keep them.
        kept = value.copy() if value.dtype.hasobject else None
        same, then = _same_array, (_layout(value), bytes(_memory(value)), kept)
    elif isinstance(value, MAPPINGS + COLLECTIONS):
        same, then = _same_items, items(value)
    elif is_device_array(value):
        same, then = _same_on_device, copy_of(value)
    elif hasattr(value, "equals"):
        same, then = type(value).equals, copy.deepcopy(value)
    else:
        same, then = lambda x, before: bytes(x) == before, bytes(value)
    return same, value, then, True, f"the contents of {label}"


def on_checksum(value: Any, label: str) -> Guard:
    """As `on_contents`, for an array that may be too large to copy."""
    if not isinstance(value, np.ndarray) or _is_frozen(value):
        return on_contents(value, label)
    same = lambda x, then: zlib.crc32(_memory(x)) == then
    return same, value, zlib.crc32(_memory(value)), True, f"the contents of {label}"


def on_layout(value: Any, label: str) -> Guard:
    """A guard on the shape and dtype of an array or a table, whatever it holds."""
    return lambda x, then: _layout(x) == then, value, _layout(value), True, f"the shape of {label}"


def _layout(value: Any) -> tuple[Any, ...]:
    return value.shape, getattr(value, "dtype", None)


def _is_frozen(value: Any) -> bool:
    """Whether it is read-only, and so is whatever it is a view of."""
    while isinstance(value, np.ndarray):
        if value.flags.writeable:
            return False
        value = value.base
    try:
        return value is None or memoryview(value).readonly
    except TypeError:
        return False


def _memory(value: np.ndarray | np.void) -> Any:
    """Its bytes: where they lie, if there are many."""
    if value.nbytes > LARGE_ARRAY and value.dtype.kind in "biufc" and not hasattr(value, "mask"):
        value = np.asarray(value)[tuple(slice(None if step else 1) for step in value.strides)]
        if value.flags.forc:
            return value.ravel("K").data
    return value.tobytes()


def _same_array(value: np.ndarray, then: tuple[Any, bytes, Any]) -> bool:
    # `startswith` is a memcmp of any buffer, where `==` would go an element at a time.
    return (value.shape, value.dtype) == then[0] and then[1].startswith(_memory(value))


def _same_on_device(value: Any, then: Any) -> bool:
    with selected(device_of(value)):
        return value.shape == then.shape and bool(
            ((value == then) | ((value != value) & (then != then))).all()
        )


def items(container: Any) -> list[Any]:
    """What a collection holds, or a mapping's keys and then its values."""
    if isinstance(container, MAPPINGS):
        return [*container.keys(), *container.values()]
    if isinstance(container, ItemsView):
        return [part for pair in container for part in pair]
    return [*container]


def _same_items(container: Any, then: list[Any]) -> bool:
    now = items(container)
    return len(now) == len(then) and (
        all(map(operator.is_, now, then)) or all(a is b or _equal(a, b) for a, b in zip(now, then))
    )

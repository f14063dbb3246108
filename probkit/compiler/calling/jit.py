"""jit: trace a function once for each signature, and run it as native code."""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np

from probkit.compiler.calling.shortcuts import MISS, Shortcut, make_shortcut
from probkit.compiler.calling.snapshots import Guard, alike, changed
from probkit.compiler.calling.traced import Traced, without_collecting
from probkit.core import tree
from probkit.core.context import current, eagerly, user_frame
from probkit.core.devices import CPU, is_device_array
from probkit.core.dtypes import SUPPORTED
from probkit.core.tensor import Tensor, as_tensor, is_differentiated, placeholder
from probkit.core.tracing import Staged, describe_function, stage
from probkit.core.variable import Variable

if TYPE_CHECKING:
    from probkit.compiler.calling.guards import Captures
    from probkit.compiler.llvm.runtime import LinkedCode

_TRACES_BEFORE_WARNING = 10
_MOST_SIGNATURES = 128
_RECENT_SHORTCUTS = 6
_STATIC = object()
Entry = tuple[Traced, list[Guard]]


class _Exactly:
    """The part of a signature that tells apart equal values which may trace differently."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values

    def __hash__(self) -> int:
        return 0  # The rest of the signature has hashed them.

    def __eq__(self, other: Any) -> bool:
        return alike(self.values, other.values)


class Jit:
    """A compiled function. See `jit`.

    The options are for probkit's own functions. Unless `guarded`, what one reads from outside is
    taken never to change. A `key` is plain data that vouches for all that the function computes
    from its arrays, so that code found on disk spares even tracing it; such a function can use no
    variable. A `patient` one starts on the interpreter, and compiles once that will pay.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        guarded: bool = True,
        key: Hashable | None = None,
        patient: bool = False,
    ) -> None:
        if not callable(function):
            raise TypeError(f"jit needs a function, not a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._guarded, self._key, self._patient = guarded and key is None, key, patient
        self._cache: dict[Any, Entry] = {}
        self._overwritten: dict[Any, tuple[set[str], list[Guard]]] = {}  # See `_settled`.
        self._shortcuts: dict[Any, tuple[Callable[..., Any], Shortcut | None]] = {}
        self._recent: list[tuple[Shortcut, ...]] = [(), ()]  # By whether failures are tolerated.
        self._lock = threading.RLock()
        self._traces = 0

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._guarded, self._key, self._patient
        if self._named_as(self) is self:
            return _from_stand_in, (self._stand_in, *options)
        return Jit, (self._function, *options)

    @staticmethod
    def _named_as(function: Any) -> Any:
        """What a function's module holds under its name."""
        found = sys.modules.get(getattr(function, "__module__", ""))
        for name in getattr(function, "__qualname__", "").removesuffix("._stand_in").split("."):
            found = getattr(found, name, None)
        return found

    @functools.cached_property
    def _stand_in(self) -> Callable[..., Any]:
        """A function that pickle can find by name, as it cannot the one whose name this has taken.

        It holds that one, so cloudpickle can still send it to a process that lacks the module.
        """
        function = self._function
        stand_in = functools.wraps(function, updated=())(lambda: function)
        stand_in.__qualname__ += "._stand_in"
        return stand_in

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        trace, tapes, tolerant = current()
        plain = trace is None and not tapes
        if plain:
            for recent in self._recent[tolerant]:
                if (result := recent(args, kwargs)) is not MISS:
                    return result
        (traced, guards), arrays, values, leaves = self._find(args, kwargs)
        if not plain or arrays is None:
            return traced.bind([as_tensor(x) for x in values])
        key = (traced, *map(type, leaves), *[array.strides for array in arrays])
        run, shortcut = self._shortcuts.get(key, (None, None))
        if run is None:
            run, lasting = traced.runner(arrays)
            if lasting and len(self._shortcuts) < 4 * _MOST_SIGNATURES:
                shortcut = make_shortcut(args, kwargs, guards, run)
                self._shortcuts[key] = run, shortcut
        if shortcut and shortcut not in self._recent[tolerant]:
            self._recent[tolerant] = (shortcut, *self._recent[tolerant][: _RECENT_SHORTCUTS - 1])
        return run(*arrays)

    def trace(self, /, *args: Any, **kwargs: Any) -> Traced:
        """The graph for these arguments, without running it. Print it, or ask for its source."""
        return self._find(args, kwargs)[0][0]

    def _linked(self, kinds: Any, *args: Any) -> LinkedCode | None:
        """See `Traced.linked`."""
        (traced, _), arrays, *_ = self._find(args, {})
        return None if arrays is None else traced.linked(arrays, kinds)

    def _find(self, args: Any, kwargs: Any) -> tuple[Entry, list[Any] | None, list[Any], list[Any]]:
        """The trace for these arguments, their arrays if concrete, the traced leaves, and all."""
        given = (args, kwargs) if kwargs else args
        leaves, structure, orders = tree.flatten_with_orders(given)
        context = current()
        kinds: list[Any] = []
        arrays, values, static, concrete = [], [], [], True
        for x in leaves:
            kind = type(x)
            if kind is np.ndarray and x.dtype in SUPPORTED:
                kinds.append((x.shape, x.dtype, CPU, False))
                arrays.append(x)
            elif kind is Tensor or _is_traced(x):
                x = as_tensor(x)
                kinds.append((x.shape, x.dtype, x.device, x._weak))
                arrays.append(x._data)
                concrete = concrete and x._data is not None
            else:
                kinds.append((_STATIC, kind, x))
                static.append(x)
                continue
            values.append(x)
        exact = _Exactly((*static, *tree.statics(structure)))
        signature = structure, bool(kwargs), (context.tolerant, orders), tuple(kinds), exact
        try:
            entry = self._cache.get(signature)
        except TypeError:
            odd = next((x for x in static if type(x).__hash__ is None), [*static, structure][0])
            raise TypeError(
                f"{self._name} got a {type(odd).__name__}, which is neither a tensor nor hashable; "
                "pass its arrays in a dict, tuple or list"
            ) from None
        watching = context.trace is not None or context.tapes
        if entry is None or changed(entry[1]) or (watching and _watched(entry[0])):
            with self._lock:
                entry = without_collecting(self._trace, signature, values, entry)
        return entry, arrays if concrete else None, values, leaves

    @property
    def _name(self) -> str:
        return describe_function("jit", self._function)

    def _trace(self, signature: tuple[Any, ...], values: list[Any], stale: Any) -> Entry:
        if self._cache.get(signature, stale) is not stale:  # Another thread got here first.
            return self._cache[signature]
        structure, keywords, _, kinds, exact = signature
        function, specs = self._function, [*map(_spec, values)]

        def flat(*tensors: Tensor) -> Any:
            remaining = iter(tensors)
            given = structure.unflatten(x[2] if x[0] is _STATIC else next(remaining) for x in kinds)
            return function(*given[0], **given[1]) if keywords else function(*given)

        if self._key is not None:
            key = _spelt(self._key, signature)
            trace = functools.partial(_stage_closed, flat, specs, self._name)
            return self._keep(signature, (Traced(trace, key, self._patient), []), stale)
        # Imported on first use, as most of the compiler is.
        from probkit.compiler.calling.guards import Captures
        from probkit.compiler.calling.references import stage_with_references

        captures = Captures([function, *exact.values] if self._guarded else [])
        trace = functools.partial(stage, flat, specs, self._name)
        states, checksums = [(get, get()) for get in captures.generators()], captures.checksums()
        moved, left = self._overwritten.pop(signature, (set(), []))
        moved = set() if changed(left) else moved  # Only if nothing else has touched them since.
        staged, on_bulk, lasting = stage_with_references(trace, captures)
        if any(get() != state for get, state in states):
            _warn(
                f"{self._name} draws from NumPy's or Python's random numbers, but runs only to be "
                "traced, so every call will use the same draw; use pk.random, or pass the draw as "
                "an argument"
            )
        if captures.advanced:
            _warn(
                f"{self._name} runs only to be traced, so every call will use the same item of "
                f"the iterator {captures.advanced}; pass the item as an argument"
            )
        edited = [guard for guard in checksums if changed([guard])]
        guards = captures.guards + on_bulk
        if lasting and changed(captures.guards + edited):
            guards = self._settled(signature, *captures.after_writing(on_bulk + edited), moved)
        self._traces -= bool(moved)
        for variable in staged.variables:
            guards.append((getattr, variable, "device", variable.device, "a variable's device"))
            if staged.written and self._guarded:  # An optimiser's step skips what is frozen.
                guards.append((getattr, variable, "trainable", variable.trainable, ".trainable"))
        entry = (Traced(lambda: staged, None, self._patient, refers=lasting), guards)
        return self._keep(signature, entry, stale) if lasting else entry

    def _settled(
        self, signature: Any, guards: list[Guard], now: Captures, before: set[str]
    ) -> list[Guard]:
        """The guards of a trace that has changed what it reads, as the last did those `before`.

        Its graph may hold a value that is gone, so the next call must trace again. That soon ends
        for a cache or a flag, and never would for a state that each call advances.
        """
        moved = {guard[4] for guard in guards if changed([guard])}
        if not (endless := moved & before):
            if moved:
                self._overwritten[signature] = moved, now.guards + now.checksums()
            return guards
        _warn(
            f"{self._name} reads {min(endless)} and changes it each time, but runs only to be "
            "traced, so later calls will use what it read just now; pass that as an argument and "
            "return the new value, or hold it in a Variable"
        )
        return [guard for guard in guards if not changed([guard])]

    def _keep(self, signature: tuple[Any, ...], entry: Entry, stale: Any) -> Entry:
        self._warn_if_retracing(signature, stale)
        if stale or len(self._cache) >= _MOST_SIGNATURES:
            self._shortcuts, self._recent = {}, [(), ()]
        if len(self._cache) >= _MOST_SIGNATURES:
            del self._cache[next(iter(self._cache))]
        self._cache.pop(signature, None)  # The key must hold the objects that the guards watch.
        self._cache[signature] = entry
        return entry

    def _warn_if_retracing(self, signature: tuple[Any, ...], stale: Any) -> None:
        self._traces += 1
        if self._traces != _TRACES_BEFORE_WARNING or not self._guarded:
            return
        guard = stale and changed(stale[1])
        if guard:
            reason = f"{guard[4]}, which it reads from outside, keeps changing; pass it as an "
            reason += "argument, or hold it in a Variable"
        else:
            reason = _difference(next(reversed(self._cache)), signature)
        _warn(f"{self._name} has been traced and compiled {self._traces} times, because {reason}")


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=user_frame()[1])


def _from_stand_in(stand_in: Callable[[], Any], *options: Any) -> Jit:
    named = Jit._named_as(stand_in)
    return named if getattr(named, "_stand_in", None) is stand_in else Jit(stand_in(), *options)


def _is_traced(x: Any) -> bool:
    if isinstance(x, (Variable, type)):
        return False
    return isinstance(x, (float, complex)) or hasattr(x, "__array__") or is_device_array(x)


def _spec(x: Any) -> Tensor:
    """What tracing needs of an argument, without its contents."""
    spec = placeholder(x.shape, x.dtype, getattr(x, "device", CPU), None)
    spec._weak = getattr(x, "_weak", False)
    return spec


def _spelt(key: Hashable, signature: tuple[Any, ...]) -> Hashable | None:
    """A function's key and a signature as text, unless a static value has no full spelling."""
    structure, *rest, kinds, _ = signature
    plain = all(type(kind[2]) in (bool, int, str) for kind in kinds if kind[0] is _STATIC)
    kinds = [kind[2] if kind[0] is _STATIC else kind for kind in kinds]
    return repr((key, structure, rest, kinds)) if plain and tree.is_plain(structure) else None


def _stage_closed(function: Callable[..., Any], specs: list[Tensor], name: str) -> Staged:
    with eagerly():
        staged = stage(function, specs, name)
    if staged.variables:
        raise TypeError(f"{name} has a key, so it can use no Variable; pass its value instead")
    return staged


def _watched(traced: Traced) -> bool:
    """Whether a tape now follows a tensor that the trace took for a constant."""
    return any(map(is_differentiated, traced.staged.live_constants()))


def _difference(old: Sequence[Any], new: Sequence[Any]) -> str:
    if old[:2] == new[:2]:
        for path, a, b in zip(tree.paths(new[0]), old[3], new[3]):
            name = f"argument {path[3:] if new[1] else path}"
            if _STATIC in (a[0], b[0]):
                if a[1] is not b[1] or not alike(a[2], b[2]):
                    return (
                        f"the static value of {name} keeps changing, last to {b[2]!r:.60}; "
                        "pass numbers that vary as floats or arrays"
                    )
            elif a != b:
                return (
                    f"the shape or dtype of {name} keeps changing, last from {a[1]} {a[0]} to "
                    f"{b[1]} {b[0]}; pad it to a few fixed lengths"
                )
    return "the structure of its arguments keeps changing"


def jit(f: Callable[..., Any]) -> Jit:
    """`f`, traced once for each signature and run as native code.

    Arrays and Python floats are traced, alone or in trees. Python ints, bools, strings, None and
    other objects are static: a new value traces again, as a new shape or dtype does. Variables,
    passed or captured, are read and written at each call, and a call that raises changes none.
    A change to a number, array, container or attribute that `f` reads from outside is noticed too.

    >>> loss = pk.jit(pk.value_and_grad(lambda w, x: pk.sum((x @ w) ** 2)))
    >>> loss(pk.ones(2), pk.eye(2))
    (Tensor(2.), Tensor([2., 2.]))
    """
    return Jit(f)

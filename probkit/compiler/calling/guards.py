"""Finding what a traced function may read from outside its arguments.

Its globals and closure are followed through the user's own functions, objects and containers, by
the names that their code mentions. Each place found is checked at each call.
"""

from __future__ import annotations

import functools
import inspect
import operator
import os
import pickle
import random
import sys
import sysconfig
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Set
from contextvars import ContextVar
from pathlib import Path
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from probkit.compiler.calling import bytecode, snapshots
from probkit.compiler.calling.snapshots import COLLECTIONS, MAPPINGS, PLAIN, Guard, found_by
from probkit.compiler.calling.snapshots import changed as changed
from probkit.core import tree
from probkit.core.context import user_frame
from probkit.core.tensor import Tensor
from probkit.core.variable import Variable

_MOST_FUNCTIONS = 1000  # Following more would take seconds, and checking them slow each call.
_LARGEST_BY_ENTRY = 64  # A larger dict or list has one guard, on all its entries.
_LIBRARIES = tuple({sysconfig.get_path(key) for key in ("stdlib", "purelib", "platlib")})
_NEVER_THE_USERS = {"probkit", "numpy", "scipy", *sys.stdlib_module_names}
# fmt: off
# These name every field and seldom run in a traced function, or are Python's own records.
_NOT_FOLLOWED = {
    "__del__", "__setattr__", "__delattr__", "__repr__", "__hash__", "__getstate__", "__setstate__",
    "__reduce__", "__replace__", "__init_subclass__", "__dict__", "__class__", "__weakref__",
    "__builtins__", "__loader__", "__spec__", "__module__", "__doc__", "__annotations__",
    "__annotate_func__", "__dataclass_fields__", "__dataclass_params__",
}
# fmt: on
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
_REBUILDING = {"type", "__class__", "replace"}  # With these, code can make an object like another.
_COMPARISONS = {"__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"}
_PROBING = {"getattr", "hasattr", "AttributeError"}  # With these, code can do without an attribute.
# With these, code can tell which variables are frozen.
_FREEZING = {"trainable", "variables", "GradientTape", "implicit_grad", "implicit_value_and_grad"}


def _is_spent(value: Any) -> bool:
    """Whether it is what an earlier trace left, which this one could not have used."""
    leaves = tree.leaves(value)
    return bool(leaves) and all(type(x) is Tensor and x._data is None for x in leaves)


def _own(holder: Any) -> Any:
    """An object's own attributes. Its `__getattr__` may answer to any name."""
    own = found_by(getattr, holder, "__dict__")
    return own if isinstance(own, Mapping) else {}


def _defined(home: type, name: str) -> Any:
    return home.__dict__.get(name)


def _in_library(module: str | None) -> bool:
    if module is None or module == "__main__" or module not in sys.modules:
        return False
    file = getattr(sys.modules[module], "__file__", None)
    return file is None or _is_ours(module) or _is_installed(file, module.count("."))


@functools.cache
def _is_installed(file: str, depth: int) -> bool:
    """Whether a module is Python's own, or lies where an installer has left its records."""
    path = Path(file)
    root = path.parents[min(depth + (path.stem == "__init__"), len(path.parents) - 1)]
    by_name = root.name in ("site-packages", "dist-packages")
    return by_name or file.startswith(_LIBRARIES) or _has_records(root)


@functools.cache
def _has_records(folder: Path) -> bool:
    return any(folder.glob("*.dist-info"))


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _is_ours(module: str | None) -> bool:
    return _package(module) == "probkit"


class Captures:
    """All that calling the first of `roots` may read.

    `guards` cover it, but for the large arrays and the tables in `bulky`. Those are by id, with a
    label and with the names that they go by; None is among these if code can reach one unnamed.
    The variables and attributes that are `unread` have no guards, nor have their data.
    """

    def __init__(self, roots: Iterable[Any], unread: Set[str] = frozenset()) -> None:
        self._unread = unread
        self._skipped: set[tuple[Any, int, Any]] = set()
        self.bulky: dict[int, tuple[Any, str, set[str | None]]] = {}
        self.code: set[CodeType] = set()
        self.reflects = False
        self._iterator: str | None = None
        self._guards: dict[tuple[Any, int, Any], Guard] = {}
        self._names: set[str] = set()
        self._compared: set[str] = set()
        self._package: str | None = None  # That of the function itself, even if it is installed.
        self._seen: dict[int, Any] = {}
        self._objects: list[tuple[Any, str]] = []
        self._pending: list[tuple[Any, str, str | None]] = []
        self._roots = [*roots]
        for root in reversed(self._roots):
            self._follow(root, getattr(root, "__name__", "an argument"))
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            # Code found since may name more attributes of the objects found before.
            for holder, label in self._objects:
                self._attributes(holder, label)
        if len(self.code) > _MOST_FUNCTIONS:
            warnings.warn(
                f"a compiled function reaches over {_MOST_FUNCTIONS} functions of yours, and a "
                "change to what the others read will not be seen; pass what changes as arguments",
                RuntimeWarning,
                stacklevel=user_frame()[1],
            )

    @property
    def guards(self) -> list[Guard]:
        """On each place, as it was when it was found."""
        return [*self._guards.values()]

    def after_writing(self, more: Iterable[Guard]) -> tuple[list[Guard], Captures]:
        """The `guards` and some `more`, but for those on what the code only writes to.

        The second result is what the code reads, as it is now.
        """
        unread = bytecode.only_written(self.code)
        if self.reflects:  # Only a closure's variables are then out of its reach.
            unread &= {name for code in self.code for name in code.co_freevars}
        now = Captures(self._roots, unread)
        gone = self._seen.keys() - now._seen.keys()
        # An object may have an `update` of its own that reads it, so it must not be replaced.
        is_steady = lambda guard: id(guard[3]) in now._seen and not changed([guard])
        own = [g for place, g in self._guards.items() if place not in now._skipped or is_steady(g)]
        return [g for g in (*own, *more) if id(g[1]) not in gone and not _is_spent(g[3])], now

    def checksums(self) -> list[Guard]:
        """Guards that tell whether a call edits what is `bulky`, and copy no array."""
        return [snapshots.on_checksum(*x[:2]) for x in self.bulky.values()]

    @property
    def advanced(self) -> str | None:
        """An iterator whose place no guard can see, if tracing may take its next item."""
        return self._iterator if self._names & {"next", "callback"} == {"next"} else None

    def generators(self) -> list[Any]:
        """Functions that give the states of the random generators within reach."""
        found, named = [*self._seen.values()], "random" in self._names
        own: list[Any] = [x.getstate for x in found if type(x) is random.Random]
        own += [random.getstate] * named
        if module := sys.modules.get("numpy.random"):
            kinds = module.Generator, module.RandomState
            used = [x for x in found if isinstance(x, kinds)]
            own.append(lambda: pickle.dumps([used, named and module.get_bit_generator()]))
        return own

    def _is_foreign(self, module: str | None) -> bool:
        return _in_library(module) and _package(module) != self._package

    def _follow(self, value: Any, label: str, name: str | None = None) -> None:
        if value is not None and not isinstance(value, (*PLAIN, Tensor)):
            known = id(value) in self._seen and id(value) not in self.bulky
            self._pending += [(value, label, name)] * (not known)

    def _watch(
        self, read: Callable[..., Any], holder: Any, key: Any, label: str, name: str | None = None
    ) -> None:
        place = (read, id(holder), key)
        if place in self._guards:
            return
        guard = snapshots.on_place(read, holder, key, label)
        value = guard[3]
        if (key if read is getattr and not name else name) not in self._unread:
            self._guards[place] = guard
        else:
            self._skipped.add(place)
            if isinstance(value, MAPPINGS + COLLECTIONS) or snapshots.is_data(value):
                return
        self._follow(value, label, name)

    def _require(self, guard: Guard, holder: Any = None) -> None:
        self._guards[guard[0], id(guard[1] if holder is None else holder), None] = guard

    def _visit(self, value: Any, label: str, name: str | None) -> None:
        if id(value) in self.bulky:
            self.bulky[id(value)][2].add(name)
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType) or inspect.isbuiltin(value):  # Perhaps under an alias.
            self.reflects |= value.__name__ in bytecode.REFLECTION or value in (getattr, vars)
            self._follow(os.environ if value is os.getenv else None, "environ")
        self.reflects |= isinstance(value, operator.attrgetter | operator.methodcaller)
        if hasattr(type(value), "__next__") and self._is_foreign(type(value).__module__):
            self._iterator = label

        if snapshots.is_data(value):
            is_array = isinstance(value, np.ndarray)
            if hasattr(value, "equals") or (is_array and value.nbytes > snapshots.LARGE_ARRAY):
                self.bulky[id(value)] = (value, label, {name})
            else:
                self._require(snapshots.on_contents(value, label))
            for item in value.flat if is_array and value.dtype == object else ():
                self._follow(item, label)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, MethodType) or inspect.isbuiltin(value):
            self._follow(getattr(value, "__func__", None), label)
            self._follow(value.__self__, "self" if isinstance(value, MethodType) else label)
        elif isinstance(value, functools.partial | functools.partialmethod):
            for part in (value.func, value.args, value.keywords):
                self._follow(part, label)
            self._objects.append((value, label))
        elif isinstance(value, property | functools.cached_property):
            self._follow(value.fget if isinstance(value, property) else value.func, label)
        elif isinstance(value, staticmethod | classmethod):
            self._follow(value.__wrapped__, label)
        elif isinstance(value, ContextVar):
            self._watch(ContextVar.get, value, None, label)
        elif isinstance(value, weakref.ref):
            self._follow(value(), label)
        elif not (isinstance(value, ModuleType) and self._is_foreign(value.__name__)):
            if isinstance(value, (tuple, frozenset, *MAPPINGS, *COLLECTIONS)):
                self._container(value, label)
            if type(value).__module__ != "builtins" or isinstance(value, type | ModuleType):
                self._objects.append((value, label))

    def _function(self, function: FunctionType) -> None:
        scope, code = function.__globals__, function.__code__
        module, cells = scope.get("__name__"), zip(code.co_freevars, function.__closure__ or ())
        if self._package is None and _package(module) not in _NEVER_THE_USERS:
            self._package = _package(module)
        if self._is_foreign(module):  # Its own globals are steady, but it may wrap the user's code.
            for name, cell in cells:
                self._follow(found_by(getattr, cell, "cell_contents"), name)
            self._names |= _FREEZING.intersection(code.co_names)
            return
        self.code.add(code)
        if len(self.code) > _MOST_FUNCTIONS:
            return
        names, undefined = bytecode.reads(code, scope)
        self._names |= names | bytecode.texts(code)
        self._compared |= bytecode.compared(code)
        self.reflects |= bytecode.reflects(code, scope)
        for name in sorted(undefined):
            self._guards[dict.get, id(scope), name] = (dict.__contains__, scope, name, False, name)
        for name in sorted(names):
            if name in scope:
                self._watch(dict.get, scope, name, name, name)
            elif name in sys.modules:  # It may be imported inside the function.
                self._follow(sys.modules[name], name)
        for home in bytecode.relative_imports(code, scope.get("__package__") or ""):
            self._follow(sys.modules.get(home), home)
        self._follow(os.environ if names & {"environ", "getenv"} else None, "environ")
        for name, cell in cells:
            if name != "__class__":  # That is for `super()`, and reached through `self`.
                self._watch(getattr, cell, "cell_contents", name, name)
        for part in ("__code__", "__defaults__", "__kwdefaults__"):  # Reloading replaces them.
            if getattr(function, part):
                self._watch(getattr, function, part, f"{function.__name__}.{part}")
        self._objects.append((function, function.__name__))

    def _container(self, value: Any, label: str) -> None:
        kind: Any = dict if isinstance(value, dict) else list
        # A subclass of dict may keep its entries elsewhere, as SciPy's DOK matrices do.
        if isinstance(value, kind) and len(value) == kind.__len__(value) <= _LARGEST_BY_ENTRY:
            self._require(snapshots.on_keys(value, label))
            read: Any = dict.get if kind is dict else list.__getitem__
            for key in value if kind is dict else range(len(value)):
                self._watch(read, value, key, f"{label}[{key!r}]")
                self._follow(key, label)
        else:
            if not isinstance(value, tuple | frozenset):
                self._require(snapshots.on_contents(value, label))
            for item in snapshots.items(value):
                self._follow(item, label)

    def _attributes(self, holder: Any, label: str) -> None:
        kind = holder if isinstance(holder, type) else type(holder)
        is_namespace = kind.__module__ in ("types", "argparse") or isinstance(holder, ModuleType)
        is_namespace |= kind is FunctionType and self.reflects
        if isinstance(holder, Variable):  # Its value is an input, which needs no guard.
            if self._names & _FREEZING:
                self._watch(getattr, holder, "trainable", f"{label}.trainable")
        elif is_namespace or not self._is_foreign(kind.__module__):
            self._of_the_users(holder, kind, label)
        elif holder is not kind:  # A library's class is as steady as its globals.
            self._of_a_library(holder, label)

    def _of_a_library(self, holder: Any, label: str) -> None:
        own = _own(holder)
        is_ours = _is_ours(type(holder).__module__)
        # Its methods may use any of its arrays and functions, and a mapping's its entries.
        is_opaque = isinstance(holder, Mapping) and not isinstance(holder, MAPPINGS)
        usable = (np.ndarray, FunctionType, *[Mapping] * is_opaque)
        for name, value in [*own.items()]:
            if is_ours:  # A layer, a distribution or a compiled function: all that it shows counts.
                is_read = not name.startswith("_")
            else:
                parts = value if type(value) is tuple else [value]
                is_read = name in self._names or any(isinstance(part, usable) for part in parts)
            if is_read or name == "__wrapped__":
                self._watch(getattr, holder, name, f"{label}.{name}")
        if self._names & _PROBING:
            self._require(snapshots.on_attributes(own, self._names, label), holder)

    def _of_the_users(self, holder: Any, kind: type, label: str) -> None:
        own = _own(holder)
        metaclasses = [c for c in type(kind).__mro__ if not self._is_foreign(c.__module__)]
        users = [c for c in kind.__mro__ if not self._is_foreign(c.__module__)] + metaclasses
        homes = {name: c for c in users[::-1] for name in vars(c)}
        wanted = self._wanted(own, kind, homes, label.rpartition(".")[2] in self._compared)
        if wanted is None:
            wanted = {name for name in (*own, *homes) if name not in _NOT_FOLLOWED}
            if not isinstance(holder, ModuleType | type):
                self._require(snapshots.on_attributes(own, None, label))
        else:  # One that is set later may hide a method, or be what `hasattr` was looking for.
            for home in (holder, *users):
                self._require(snapshots.on_attributes(_own(home), wanted, label), home)
        # What a constructor reads matters only if the code can make a new object.
        constructs = isinstance(holder, type) or self._names & _REBUILDING
        wanted = wanted | _CONSTRUCTORS if constructs else wanted - _CONSTRUCTORS
        for name in sorted(wanted & {*own, *homes}):
            member = vars(homes[name])[name] if name in homes else None
            # Reading a method or a property would run code, so its definition is watched instead.
            runs_code = hasattr(member, "__get__") and type(member) is not MemberDescriptorType
            for home in users if name in homes else ():  # `super()` reaches the hidden ones.
                self._watch(_defined, home, name, f"{home.__name__}.{name}", name)
            if not runs_code or (name in own and not isinstance(holder, type)):
                self._watch(getattr, holder, name, f"{label}.{name}", name)

    def _wanted(
        self, own: Iterable[str], kind: type, homes: dict[str, type], compared: bool
    ) -> set[str] | None:
        """The attributes that code may read of an object; None for any."""
        foreign = [c for c in kind.__mro__ if self._is_foreign(c.__module__)]
        others = [c for c in foreign if _package(c.__module__) not in ("probkit", "builtins")]
        inherited = {name for c in others for name in vars(c) if not name.startswith("_")}
        if self.reflects or inherited & self._names:
            return None
        methods = {name for name, c in homes.items() if isinstance(vars(c)[name], FunctionType)}
        wanted = self._names | {name for name in methods if name.startswith("__")}
        if any(_is_ours(c.__module__) for c in foreign):
            # Our code calls a subclass's methods and reads its settings, by names not seen here.
            wanted |= methods | {name for name in own if not name.startswith("_")}
        return wanted - _NOT_FOLLOWED - (set() if compared else _COMPARISONS)


def find_guards(roots: Iterable[Any]) -> list[Guard]:
    """Guards on all that calling the first of `roots` may read."""
    captures = Captures(roots)
    return captures.guards + [snapshots.on_contents(*x[:2]) for x in captures.bulky.values()]

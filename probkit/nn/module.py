"""Modules: callables that hold variables, and know how they were made."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import probkit.nn as nn
from probkit.core import random
from probkit.core.variable import Variable


class Module:
    """The base of every layer. A subclass sets attributes in `__init__` and defines `__call__`.

    Its variables are found among its attributes, through other modules, lists, tuples and dicts.
    Containers pass `training=` on to a `__call__` that takes it.

    >>> class Gain(pk.nn.Module):
    ...     def __init__(self, size):
    ...         self.gain = pk.Variable(pk.ones(size))
    ...
    ...     def __call__(self, x):
    ...         return x * self.gain
    >>> list(pk.nn.Sequential(pk.nn.Dense(3, 2), Gain(2)).named_variables)
    ['layers.0.weight', 'layers.0.bias', 'layers.1.gain']
    """

    _arguments: dict[str, Any] | None = None  # Those of the constructor, by name.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = _remembering_arguments(cls.__init__)  # type: ignore[method-assign]
        if "__call__" in vars(cls):
            cls.__call__ = _accepting_symbols(cls.__call__)  # type: ignore[method-assign]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, x)")

    def __repr__(self) -> str:
        shown: list[str] = []
        for name, value in self._config_arguments().items():
            if name.startswith("*"):
                shown += map(_brief, value)
            else:
                shown.append(f"{name}={_brief(value)}")
        return f"{type(self).__name__}({', '.join(shown)})"

    @property
    def named_variables(self) -> dict[str, Variable]:
        """Every variable by its path of attributes, trainable or not. A shared one comes once."""
        paths: dict[Variable, str] = {}
        for place in places(self):
            paths.setdefault(place.variable, place.path)
        return {path: variable for variable, path in paths.items()}

    @property
    def variables(self) -> list[Variable]:
        """The trainable variables, each once, in the order in which they were set."""
        return [variable for variable in self.named_variables.values() if variable.trainable]

    def to(self, device: str) -> Self:
        """Move every variable to `device`, and return the module."""
        for variable in self.named_variables.values():
            variable.to(device)
        return self

    def get_config(self) -> dict[str, Any]:
        """The module's structure, without its variables' values, as data that JSON can hold."""
        return nn.config.get_config(self)

    @classmethod
    def from_config(cls, config: Mapping[str, Any] | str) -> Self:
        """A new module of this class from `get_config`'s result. See `nn.from_config`."""
        module = nn.from_config(config)
        if not isinstance(module, cls):
            raise ValueError(
                f"the config describes a {type(module).__name__}, not a {cls.__name__}"
            )
        return module

    def _config_arguments(self) -> dict[str, Any]:
        """The constructor's arguments that make a module like this one."""
        return self._arguments or {}


def _brief(value: Any) -> str:
    return getattr(value, "__name__", None) or repr(value)


class Place(NamedTuple):
    """Where a module holds a variable: `holder`'s attribute or item `key`, reached by `path`."""

    path: str
    variable: Variable
    holder: Any
    key: Any


def places(holder: Any, prefix: str = "", seen: set[int] | None = None) -> Iterator[Place]:
    """Every place that holds a variable. A shared module is entered once."""
    children: Any
    if isinstance(holder, Module | random.Generator):
        children = [item for item in vars(holder).items() if item[0] != "_arguments"]
    elif isinstance(holder, Mapping):
        children = holder.items()
    elif isinstance(holder, list | tuple):
        children = enumerate(holder)
    else:
        return
    seen = set() if seen is None else seen
    seen.add(id(holder))
    for key, child in children:
        if isinstance(child, Variable):
            yield Place(f"{prefix}{key}", child, holder, key)
        elif id(child) not in seen:
            yield from places(child, f"{prefix}{key}.", seen)


def _remembering_arguments(init: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(init)

    @functools.wraps(init)
    def remember(self: Module, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        # Of a chain of constructors the outermost finishes last, and so has the last word.
        self._arguments = _by_name(signature.bind(self, *args, **kwargs))
        for path, variable in self.named_variables.items():
            if variable.name is None or path.endswith(f".{variable.name}"):
                variable.name = path

    return remember


def _by_name(bound: inspect.BoundArguments) -> dict[str, Any]:
    """The arguments after `self`, with any that must go by position in a list under `*`."""
    kinds = {name: bound.signature.parameters[name].kind for name in bound.arguments}
    Parameter = inspect.Parameter
    if {Parameter.VAR_POSITIONAL, Parameter.POSITIONAL_ONLY} & set(kinds.values()):
        named = {"*": list(bound.args[1:]), **bound.kwargs}
    else:
        named = dict(zip(list(kinds)[1:], bound.args[1:])) | bound.kwargs
    # These two only decide starting values, which are no part of the structure.
    if not isinstance(named.get("seed", 0), int):
        named["seed"] = None
    required = "init" in kinds and bound.signature.parameters["init"].default is Parameter.empty
    if not (required or isinstance(named.get("init", 0), str | int | float)):
        del named["init"]
    return named


def _accepting_symbols(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def dispatch(self: Module, *args: Any, **kwargs: Any) -> Any:
        if nn.symbols.holds_symbols((args, kwargs)):
            return nn.symbols.wire(self, *args, **kwargs)
        return call(self, *args, **kwargs)

    return dispatch


def call_layer(layer: Callable[..., Any], training: bool, /, *args: Any, **kwargs: Any) -> Any:
    """`layer(*args)`, with `training=` too if it takes that and it is not already given."""
    if "training" not in kwargs and _takes_training(layer):
        kwargs["training"] = training
    return layer(*args, **kwargs)


_TAKES_TRAINING: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def _takes_training(layer: Callable[..., Any]) -> bool:
    """Whether a layer names `training`, or is a module that takes any keyword."""
    is_module = isinstance(layer, Module)
    function = inspect.unwrap(type(layer).__call__) if is_module else layer
    with suppress(KeyError, TypeError):  # Reading a signature costs more than most layers do.
        return _TAKES_TRAINING[function]
    answer = takes(function, "training") or (is_module and inspect.getfullargspec(function).varkw)
    with suppress(TypeError):  # It cannot be hashed, or cannot be referred to weakly.
        _TAKES_TRAINING[function] = bool(answer)
    return bool(answer)


def takes(function: Callable[..., Any], keyword: str) -> bool:
    """Whether `function` names this keyword among its parameters."""
    try:
        return keyword in inspect.signature(function).parameters
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return False

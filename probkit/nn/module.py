"""Modules: callables that hold variables, and know how they were made."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self
from weakref import WeakKeyDictionary

from probkit.nn.config import from_config, get_config
from probkit.nn.holders import Holder
from probkit.nn.symbols import holds_symbols, wire


class Module(Holder):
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

    def get_config(self) -> dict[str, Any]:
        """The module's structure, without its variables' values, as data that JSON can hold."""
        return get_config(self)

    @classmethod
    def from_config(cls, config: Mapping[str, Any] | str) -> Self:
        """A new module of this class from `get_config`'s result. See `nn.from_config`."""
        module = from_config(config)
        if not isinstance(module, cls):
            raise ValueError(
                f"the config describes a {type(module).__name__}, not a {cls.__name__}"
            )
        return module


def _brief(value: Any) -> str:
    return getattr(value, "__name__", None) or repr(value)


def _remembering_arguments(init: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(init)

    @functools.wraps(init)
    def remember(self: Module, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        # Of a chain of constructors the outermost finishes last, and so has the last word.
        self._arguments = _by_name(signature.bind(self, *args, **kwargs))
        self._changed = frozenset()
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
        if holds_symbols((args, kwargs)):
            return wire(self, *args, **kwargs)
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

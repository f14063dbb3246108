"""Objects that hold variables, and the paths that lead to those."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

from probkit.core import random
from probkit.core.context import user_frame
from probkit.core.variable import Variable


class Holder:
    """What symbols and configs need of a `Module`: its variables, and how it was made."""

    _arguments: dict[str, Any] | None = None  # Those of the constructor, by name.
    _changed: frozenset[str] = frozenset()  # The attributes that were assigned again after it.

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and not name.startswith("_"):
            self._changed |= {name}
        super().__setattr__(name, value)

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
        warn_of_hidden_layers(self)
        return [variable for variable in self.named_variables.values() if variable.trainable]

    def to(self, device: str) -> Self:
        """Move every variable to `device`, and return the module."""
        for variable in self.named_variables.values():
            variable.to(device)
        return self

    def _config_arguments(self) -> dict[str, Any]:
        """The constructor's arguments that make a module like this one."""
        return self._arguments or {}


class Place(NamedTuple):
    """Where a module holds a variable: `holder`'s attribute or item `key`, reached by `path`."""

    path: str
    variable: Any
    holder: Any
    key: Any


def places(holder: Any) -> Iterator[Place]:
    """Every place that holds a variable."""
    return (place for place in _leaves(holder, "", set()) if isinstance(place.variable, Variable))


def warn_of_hidden_layers(module: Holder) -> None:
    """Warn if a wrapper, as `checkpoint` makes, holds variables that the module does not list."""
    leaves = [*_leaves(module, "", set())]
    listed = {id(place.variable) for place in leaves}
    for path, inner, _, _ in (leaf for leaf in leaves if not isinstance(leaf.variable, Holder)):
        while isinstance(inner, partial) or "__wrapped__" in getattr(inner, "__dict__", ()):
            inner = inner.func if isinstance(inner, partial) else inner.__wrapped__
        if any(id(place.variable) not in listed for place in places(inner)):
            warnings.warn(
                f"the layer inside {path!r} is not among the module's attributes, so its variables "
                "are neither trained nor saved with the others; assign it to an attribute too",
                RuntimeWarning,
                stacklevel=user_frame()[1],
            )


def _leaves(holder: Any, prefix: str, seen: set[int]) -> Iterator[Place]:
    """The places of variables and of functions. A shared module is entered once.

    A shared generator is entered each time, since a config ties it again only through its state.
    """
    children: Any
    if isinstance(holder, Holder | random.Generator):
        children = [item for item in vars(holder).items() if item[0] != "_arguments"]
    elif isinstance(holder, Mapping):
        children = holder.items()
    elif isinstance(holder, list | tuple):
        children = enumerate(holder)
    else:
        return
    seen.add(id(holder))
    for key, child in children:
        if isinstance(child, Variable) or callable(child):
            yield Place(f"{prefix}{key}", child, holder, key)
        if id(child) not in seen or isinstance(child, random.Generator):
            yield from _leaves(child, f"{prefix}{key}.", seen)

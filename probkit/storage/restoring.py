"""Turning decoded values into results: new objects, or a checked plan of changes to live ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from probkit.core import ops, tree
from probkit.core.tensor import Tensor, describe
from probkit.core.variable import Variable
from probkit.storage.encoding import Path, describe_path
from probkit.storage.kinds import Record, kind_of

_ARRAYS = (Variable, Tensor, np.ndarray)


class Mismatch(Exception):
    """The file is sound, but does not suit what it is loaded into or given."""


class Plan:
    """The changes that a load will make. Nothing is changed before `commit`."""

    def __init__(self, model: Any = None) -> None:
        self.attached = False
        self._model = model
        self._path: Path = ()
        self._values: dict[Variable, Tensor] = {}
        self._actions: list[Callable[[], Any]] = []

    def assign(self, live: Variable, saved: Any, name: str | None = None) -> None:
        """Plan to give `live` the saved array, which must have its shape and dtype."""
        what = "the variable" if name is None else repr(name)
        self._check_array(saved, live, what)
        value = ops.asarray(saved, device=live.device)
        earlier = self._values.setdefault(live, value)
        if (
            earlier._data is not value._data
            and earlier.numpy().tobytes() != value.numpy().tobytes()
        ):
            raise self.refusal(f"{what} is listed twice here, and has two values in the file")

    def then(self, action: Callable[[], Any]) -> None:
        """Plan a change other than an assignment. It must not be able to fail."""
        self._actions.append(action)

    def refusal(self, reason: str) -> Mismatch:
        """The error to raise when what is being restored does not suit the file."""
        return Mismatch(f"at {describe_path(self._path)}, {reason}" if self._path else reason)

    def check_names(self, saved: Any, live: Any, what: str) -> None:
        """Refuse unless the two collections hold the same names."""
        only_saved = [k for k in saved if k not in live]
        only_live = [k for k in live if k not in saved]
        sides = [(only_saved, "only the file has"), (only_live, "the file lacks")]
        if only_saved or only_live:
            found = [f"{how} {', '.join(map(repr, names[:8]))}" for names, how in sides if names]
            raise self.refusal(f"the {what} differ: {'; '.join(found)}")

    def match(self, saved: Sequence[str | None], live: Sequence[str | None]) -> list[int]:
        """For each live variable, the position of its saved one.

        Names decide. Variables whose names are missing or repeated are taken in order.
        """
        saved, live = _unique(saved), _unique(live)
        if None not in saved + live:
            self.check_names(dict.fromkeys(saved), dict.fromkeys(live), "variables")
        if len(saved) != len(live):
            raise self.refusal(f"the file has {len(saved)} variables, not {len(live)}")
        shared = (set(saved) & set(live)) - {None}
        named = {name: i for i, name in enumerate(saved) if name in shared}
        rest = (i for i, name in enumerate(saved) if name not in shared)
        order = [named[name] if name in shared else next(rest) for name in live]
        for name, i in zip(live, order):
            if name is not None and saved[i] not in (None, name):
                raise self.refusal(f"the file has the variable {saved[i]!r} in place of {name!r}")
        return order

    def commit(self) -> None:
        """Make the changes."""
        for variable, value in self._values.items():
            variable.assign(value)
        for action in self._actions:
            action()

    def build(self, saved: Any) -> Any:
        """`saved`, with each record in it made into a new object."""
        if isinstance(saved, Record):
            built = saved.kind.build(self.build(saved.fields))
            if self._model is not None and saved.kind.attach:
                saved.kind.attach(built, self._model)
                self.attached = True
            return built
        if isinstance(saved, dict):
            return type(saved)(zip(saved, map(self.build, saved.values())))
        if isinstance(saved, tuple):
            return tuple.__new__(type(saved), map(self.build, saved))
        return list(map(self.build, saved)) if isinstance(saved, list) else saved

    def restore(self, saved: Any, live: Any, path: Path = ()) -> Any:
        """Plan to make `live` hold `saved`. Gives `live`, or a replacement if it is immutable."""
        self._path = path
        kind = kind_of(live)
        if kind is not None and not (isinstance(saved, Record) and saved.kind.tag == kind.tag):
            raise self._other_type(saved, live)
        if kind is not None and kind.restore:
            kind.restore(self.build(saved.fields), live, self)
            return live
        if kind is not None or live is None:
            return self.build(saved)
        if isinstance(live, Variable):
            self.assign(live, saved, live.name)
            return live
        if isinstance(live, Mapping):
            return self._restore_mapping(saved, live, path)
        if isinstance(live, list | tuple):
            return self._restore_sequence(saved, live, path)
        if isinstance(live, _ARRAYS):
            self._check_array(saved, live, "the array")
            is_tensor = isinstance(live, Tensor)
            return ops.asarray(saved, device=live.device) if is_tensor else np.array(saved)
        if not _is_plain(live) and type(live) is not type(saved):
            raise self._other_type(saved, live)
        if _holds_state(saved):
            raise self._other_type(saved, live)
        return self.build(saved)

    def _restore_mapping(self, saved: Any, live: Mapping[Any, Any], path: Path) -> Any:
        if not isinstance(saved, dict):
            raise self._other_type(saved, live)
        # A note such as an epoch's number needs no place made for it.
        needed = {key: None for key in saved if key in live or not _is_plain(saved[key])}
        self.check_names(needed, live, "keys")
        new = {key: self.restore(x, live.get(key), (*path, key)) for key, x in saved.items()}
        if not isinstance(live, MutableMapping):
            return new
        self.then(lambda: live.update(new))
        return live

    def _restore_sequence(self, saved: Any, live: Any, path: Path) -> Any:
        if isinstance(saved, Record) or not isinstance(saved, list | tuple):
            raise self._other_type(saved, live)
        # A history of losses may have any length, and its first may be yet to come.
        if _is_plain(live) and (_is_plain(saved) or not (live or _holds_state(saved))):
            new = list(saved)
        else:
            new = [
                self.restore(x, live[i], (*path, i)) for i, x in enumerate(self._align(saved, live))
            ]
        if isinstance(live, list):
            self.then(lambda: live.__setitem__(slice(None), new))
            return live
        if hasattr(live, "_fields") and len(live) != len(new):
            raise self.refusal(f"the file has {len(new)} items, not {len(live)}")
        return tuple.__new__(type(live), new)

    def _align(self, saved: Any, live: Any) -> list[Any]:
        """The saved items in the order of the live ones."""
        if hasattr(saved, "_fields") and hasattr(live, "_fields"):
            self.check_names(saved._fields, live._fields, "fields")
            return [saved[saved._fields.index(name)] for name in live._fields]
        if all(isinstance(item, Variable) for item in (*saved, *live)):
            return [saved[i] for i in self.match([v.name for v in saved], [v.name for v in live])]
        if len(saved) != len(live):
            raise self.refusal(f"the file has {len(saved)} items, not {len(live)}")
        return list(saved)

    def _check_array(self, saved: Any, live: Any, what: str) -> None:
        if not isinstance(saved, (*_ARRAYS, np.generic)):
            raise self._other_type(saved, live)
        if saved.shape != live.shape:
            raise self.refusal(f"{what} has shape {saved.shape} in the file, not {live.shape}")
        if saved.dtype != live.dtype and not saved.dtype.kind == live.dtype.kind == "U":
            raise self.refusal(f"{what} has dtype {saved.dtype} in the file, not {live.dtype}")

    def _other_type(self, saved: Any, live: Any) -> Mismatch:
        return self.refusal(f"the file holds {_describe(saved)}, not {_describe(live)}")


def _describe(value: Any) -> str:
    name = (value.kind.type if isinstance(value, Record) else type(value)).__name__
    name += f" of {describe(value)}" if isinstance(value, _ARRAYS) else ""
    return f"{'an' if name[0] in 'AEIOaeio' else 'a'} {name}"


def _unique(names: Sequence[str | None]) -> list[str | None]:
    uses = Counter(names)
    return [name if name and uses[name] == 1 else None for name in names]


def _leaves(value: Any) -> list[Any]:
    return tree.flatten(value, is_leaf=lambda x: isinstance(x, Record))[0]


def _is_plain(value: Any) -> bool:
    """Whether it is made of numbers and text alone."""
    return all(isinstance(x, int | float | complex | str | np.generic) for x in _leaves(value))


def _holds_state(saved: Any) -> bool:
    return any(isinstance(x, Record | Variable) for x in _leaves(saved))

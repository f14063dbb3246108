"""A module's structure as JSON data, and back. Reading a config imports and evaluates nothing."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from probkit.core import linalg, ops, random, special, tree
from probkit.core.dtypes import as_dtype
from probkit.core.tensor import Tensor
from probkit.core.variable import Variable
from probkit.nn.holders import Holder, places
from probkit.nn.symbols import Call, Input, Symbol, getitem, wire

Function = Callable[..., Any]
_WIRED = "Network"  # The one class that is written as its calls, and not as its arguments.
_FUNCTIONS: dict[str, Function] = {"getitem": getitem}  # The only ones that a config may name.


def allow(prefix: str, members: Mapping[str, Any]) -> None:
    """Let configs name the functions among `members`."""
    for name, member in members.items():
        if callable(member) and not isinstance(member, type) and member not in (from_config, wire):
            _FUNCTIONS[prefix + name] = member


def _class_name(kind: type) -> str:
    ours = kind.__module__.startswith("probkit.nn.")
    return kind.__name__ if ours else f"{kind.__module__}.{kind.__qualname__}"


def _classes(root: type[Holder] = Holder) -> dict[str, type[Holder]]:
    """The module classes that are already defined. Of two with one name, the later counts."""
    found: dict[str, type[Holder]] = {}
    for kind in root.__subclasses__():
        found |= {_class_name(kind): kind} | _classes(kind)
    return found


class _ConfigWriter:
    def __init__(self) -> None:
        self.modules: dict[int, int] = {}
        self.symbols: dict[Symbol, int] = {}  # Those of the network being written.
        self.functions = {id(f): name for name, f in _FUNCTIONS.items()}

    def write(self, value: Any) -> Any:
        if isinstance(value, np.dtype) or (isinstance(value, type) and np.dtype(value) != object):
            return {"dtype": np.dtype(value).name}
        if isinstance(value, np.ndarray | np.generic | Tensor):
            array = np.asarray(value.numpy() if isinstance(value, Tensor) else value)
            return {"array": self.write(array.tolist()), "of": array.dtype.name}
        if isinstance(value, float) and not np.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Holder):
            return self.module(value)
        if isinstance(value, Symbol):
            return {"symbol": self.symbols[value]}
        if isinstance(value, list):
            return [self.write(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self.write(list(value))}
        if isinstance(value, dict):
            return {"dict": [self.write(list(item)) for item in value.items()]}
        if isinstance(value, slice):
            return {"slice": self.write([value.start, value.stop, value.step])}
        if value is Ellipsis:
            return {"ellipsis": None}
        if isinstance(value, partial):
            return {"partial": self.write([value.func, list(value.args), value.keywords])}
        if id(value) in self.functions:
            return {"function": self.functions[id(value)]}
        what = "a Variable" if isinstance(value, Variable) else f"{value!r:.80}"
        raise TypeError(
            f"a config cannot hold {what}; it holds plain data, modules and probkit's own "
            "functions, so put anything else inside a subclass of nn.Module"
        )

    def module(self, module: Holder) -> dict[str, Any]:
        if id(module) in self.modules:
            return {"shared": self.modules[id(module)]}
        number = self.modules[id(module)] = len(self.modules)
        config = {"class": _class_name(type(module)), "id": number}
        if config["class"] == _WIRED:
            return config | self.network(module)
        if module._arguments is None and type(module).__init__ is not object.__init__:
            raise TypeError(f"{config['class']} needs an __init__ of its own to have a config")
        arguments = module._config_arguments()
        config["arguments"] = {name: self.write(x) for name, x in arguments.items()}
        changes = dict(self.changes(module))
        return config | {"changes": changes} if changes else config

    def changes(self, module: Holder, prefix: str = "") -> Iterator[tuple[str, Any]]:
        """What was assigned, since it was made, to one of our layers or to those that it made."""
        if "." in _class_name(type(module)):  # Another's attributes may be any state at all.
            return
        for name, value in vars(module).items():
            if name in module._changed and not isinstance(value, Variable | random.Generator):
                yield prefix + name, self.write(value)
            elif isinstance(value, Holder) and id(value) not in self.modules:
                yield from self.changes(value, f"{prefix}{name}.")

    def network(self, network: Any) -> dict[str, Any]:
        """Symbols are numbered: first the inputs, then each call's results."""
        outer = self.symbols
        made = [symbol for call in network._calls for symbol in call.results]
        self.symbols = {x: i for i, x in reversed(list(enumerate(network._inputs + made)))}
        config = {
            "symbols": [{"shape": list(x.shape), "dtype": x.dtype.name} for x in network._inputs],
            "inputs": self.write(network._input_structure.unflatten(network._inputs)),
            "calls": [self.call(call) for call in network._calls],
            "outputs": self.write(network._output_structure.unflatten(network._outputs)),
        }
        self.symbols = outer
        return config

    def call(self, call: Call) -> dict[str, Any]:
        args, kwargs = call.arguments
        keywords = {name: self.write(value) for name, value in kwargs.items()}
        return {"layer": self.write(call.layer), "args": self.write(list(args)), "kwargs": keywords}


class _ConfigReader:
    def __init__(self, config: Any) -> None:
        self.definitions = {data["id"]: data for data in _definitions(config)}
        self.modules: dict[int, Holder] = {}
        self.symbols: list[Symbol] = []
        self.classes = _classes()

    def read(self, data: Any) -> Any:
        match data:
            case None | bool() | int() | float() | str():
                return data
            case list():
                return [self.read(item) for item in data]
            case {"class": _, "id": number} | {"shared": number}:
                if number not in self.modules:
                    self.modules[number] = self.module(self.definitions.pop(number))
                return self.modules[number]
            case {"symbol": number}:
                return self.symbols[number]
            case {"function": name}:
                return _known(_FUNCTIONS, name, "probkit function")
            case {"partial": [function, args, keywords]}:
                return partial(self.read(function), *self.read(args), **self.read(keywords))
            case {"tuple": items}:
                return tuple(self.read(items))
            case {"dict": items}:
                return dict(self.read(items))
            case {"slice": parts}:
                return slice(*self.read(parts))
            case {"ellipsis": None}:
                return ...
            case {"dtype": str(name)}:
                return as_dtype(name)
            case {"array": values, "of": str(name)}:
                return np.array(self.read(values), as_dtype(name))[()]
            case {"float": str(text)}:
                return float(text)
        raise ValueError(f"this is not part of a module's config: {data!r:.80}")

    def keywords(self, data: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.read(value) for name, value in data.items()}

    def module(self, data: Mapping[str, Any]) -> Holder:
        kind = _known(self.classes, data["class"], "module class")
        if data["class"] != _WIRED:
            keywords = self.keywords(data["arguments"])
            module = kind(*keywords.pop("*", ()), **keywords)
            for path, value in self.keywords(data.get("changes", {})).items():
                _assign(module, path, value)
            return module
        outer = self.symbols
        self.symbols = [Input(x["shape"], dtype=x["dtype"]) for x in data["symbols"]]
        for call in data["calls"]:
            layer, args = self.read(call["layer"]), self.read(call["args"])
            self.symbols += tree.leaves(wire(layer, *args, **self.keywords(call["kwargs"])))
        network = kind(self.read(data["inputs"]), self.read(data["outputs"]))
        self.symbols = outer
        return network


def _assign(module: Any, path: str, value: Any) -> None:
    name, _, rest = path.partition(".")
    if not isinstance(module, Holder) or name.startswith("_") or name not in vars(module):
        raise ValueError(f"the config assigns {path!r}, which is no attribute of a layer")
    if rest:
        _assign(vars(module)[name], rest, value)
    else:
        setattr(module, name, value)


def _known(table: Mapping[str, Any], name: Any, what: str) -> Any:
    if name not in table:
        raise ValueError(
            f"the config names {name!r}, which is not a {what} that is already defined; "
            "a config imports nothing, so import a class of your own first"
        )
    return table[name]


def _definitions(data: Any) -> Iterator[Mapping[str, Any]]:
    """The modules written out anywhere in a config. JSON need not keep them ahead of their uses."""
    if isinstance(data, Mapping):
        if "class" in data and "id" in data:
            yield data
        data = list(data.values())
    for item in data if isinstance(data, list) else ():
        yield from _definitions(item)


def get_config(module: Holder) -> dict[str, Any]:
    """See `Module.get_config`."""
    first = {variable: path for path, variable in module.named_variables.items()}
    variables = {
        path: {"shape": list(v.shape), "trainable": v.trainable, "same_as": first[v]}
        for path, v, _, _ in places(module)
    }
    return _ConfigWriter().module(module) | {"variables": variables}


def from_config(config: Mapping[str, Any] | str) -> Any:
    """A new module from `get_config`'s result, or from its JSON text.

    Its variables start afresh. The config can name only module classes that are already defined
    and probkit's own tensor functions, so it cannot bring code with it.

    >>> pk.nn.from_config(pk.nn.Sequential(pk.nn.Dense(3, 2), pk.tanh).get_config())
    Sequential(Dense(inputs=3, outputs=2), tanh)
    """
    data = json.loads(config) if isinstance(config, str) else config
    try:
        module = _ConfigReader(data).read(data)
        if "variables" in data:
            _restore_variables(module, data["variables"])
    except (KeyError, IndexError, AttributeError) as error:
        raise ValueError(f"the config is damaged: {error!r}") from error
    if not isinstance(module, Holder):
        raise ValueError(f"the config describes a {type(module).__name__}, not a module")
    return module


def _restore_variables(module: Holder, saved: Mapping[str, Any]) -> None:
    """Tie and freeze what was so, and notice a module that was altered after it was made."""
    # An older config lists a shared generator once.
    listed = saved.keys() | module.named_variables.keys()
    built = {place.path: place for place in places(module) if place.path in listed}
    shapes = {(path, place.variable.shape) for path, place in built.items()}
    if odd := shapes ^ {(path, tuple(entry["shape"])) for path, entry in saved.items()}:
        raise ValueError(
            f"the config's constructors do not give the variable {min(odd)[0]!r} as it is listed; "
            "if a layer was replaced after the module was made, do that in a subclass's __init__"
        )
    for path, (_, variable, holder, key) in built.items():
        variable.trainable = bool(saved[path]["trainable"])
        if (original := built[saved[path]["same_as"]].variable) is not variable:
            (vars(holder) if isinstance(holder, Holder | random.Generator) else holder)[key] = (
                original
            )


for _prefix, _space in {"": ops, "linalg.": linalg, "special.": special}.items():
    allow(_prefix, {name: getattr(_space, name) for name in _space.__all__})

"""What is public: the names in each module's `__all__`, and the members of those that are classes.

A member is internal if its name starts with an underscore, or its docstring with "Internal:". So
is a field that is named in a paragraph of its class's docstring which starts that way.
"""

import dataclasses
import functools
import importlib
import inspect
import pkgutil

# Methods of Python's own protocols that are worth a line in the reference.
_SPECIAL = ("__call__", "__matmul__")

# Users never import these classes, but are handed their instances. A list names the public members.
_HANDED = {
    "m": ("infer.graph.recorder.Recorder", ["param", "latent", "observe", "factor", "derived"]),
    "LogDensity": ("infer.density.LogDensity", ["__call__", "constrain"]),
    "Summary": ("infer.results.summary.Summary", ["to_frame"]),
    "Interval": ("infer.results.base.Interval", None),
    "Prediction": ("infer.results.predictions.Prediction", None),
    "LikelihoodRatio": ("infer.results.comparison.LikelihoodRatio", None),
    "LeaveOneOut": ("infer.sampling.importance.LeaveOneOut", None),
    "Bootstrap": ("infer.results.bootstrap.Bootstrap", None),
    "CrossValidation": ("infer.results.validation.CrossValidation", None),
    "GroupFits": ("infer.results.groups.GroupFits", ["to_frame"]),
    "Moments": ("distributions.state_space.Moments", None),
    "Predictive": ("curvature.laplace.Predictive", None),
    "Density": ("curvature.estimation.Density", None),
    "Race": ("optim.second_order.standings.Race", None),
    "Curve": ("optim.second_order.standings.Curve", None),
    "Jit": ("compiler.calling.jit.Jit", ["trace"]),
    "Traced": (
        "compiler.calling.traced.Traced",
        ["output_shapes", "output_dtypes", "variables", "loops", "source"],
    ),
    "Profile": ("compiler.profiling.Profile", None),
}
HANDED = {name: pkgutil.resolve_name(f"probkit.{path}") for name, (path, _) in _HANDED.items()}
_ONLY = {HANDED[name]: only for name, (_, only) in _HANDED.items() if only}


def sections():
    """Each part of the interface, as (title, docstring, objects by name)."""
    for module in modules():
        yield module.__name__, inspect.getdoc(module), names(module)
    yield "objects", "What calls give back, and the `m` that a model's function is given.", HANDED


def modules(name="probkit"):
    """The package, and each module that it offers at any depth."""
    module = importlib.import_module(name)
    yield module
    for offered in module.__all__:
        if inspect.ismodule(value := getattr(module, offered)):
            yield from modules(value.__name__)


def names(module):
    """A module's public objects by name, other than modules."""
    found = {name: getattr(module, name) for name in module.__all__}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def members(cls):
    """A class's public methods and properties, as `name: (the class that defines it, itself)`."""
    found = {}
    for owner in reversed(cls.__mro__):
        if owner.__module__.partition(".")[0] != "probkit":
            continue
        for name, value in vars(owner).items():
            wanted = not name.startswith("_") or name in _SPECIAL
            wanted = name in _ONLY[cls] if cls in _ONLY else wanted
            if wanted and (is_property(value) or inspect.isroutine(value)):
                found[name] = owner, value
    return {
        name: pair
        for name, pair in found.items()
        if not any(member_doc(base, name).startswith("Internal:") for base in cls.__mro__)
    }


def fields(cls):
    """The public fields of a dataclass or a named tuple."""
    declared = [*getattr(cls, "__dataclass_fields__", ()), *getattr(cls, "_fields", ())]
    internal = cls.__doc__.partition("Internal:")[2]
    return [n for n in declared if not (n[0] == "_" or f"`{n}`" in internal or cls in _ONLY)]


def is_property(value):
    return isinstance(value, property | functools.cached_property)


def member_doc(cls, name):
    """A member's docstring, or else that of the member which it overrides."""
    for owner in cls.__mro__:
        value = vars(owner).get(name)
        if (is_property(value) or inspect.isroutine(value)) and value.__doc__:
            return inspect.cleandoc(value.__doc__)
    return ""


def signature(value, method=False):
    """How to call `value`, without annotations or `self`. None if users do not call it."""
    if not callable(value) or value in HANDED.values() or dataclasses.is_dataclass(value):
        return None
    if inspect.isclass(value) and issubclass(value, BaseException):
        return None
    parameters = [*inspect.signature(value).parameters.values()]
    if method and parameters and parameters[0].name == "self":
        del parameters[0]
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])

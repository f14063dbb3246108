"""How a distribution, bijector or support is saved: by its class and constructor's arguments."""

from __future__ import annotations

from typing import Any

import numpy as np

from probkit import distributions
from probkit.core import tree
from probkit.core.variable import Variable
from probkit.distributions import bijectors, kernels, supports
from probkit.distributions.bijectors.composed import Jointly
from probkit.distributions.bijectors.elementwise import Between
from probkit.distributions.cox import RelativeHazard
from probkit.distributions.parametrised import Parametrised
from probkit.storage.kinds import Fields, StoredType, register
from probkit.storage.restoring import Plan

_CLASSES = {
    name: cls
    for module in (distributions, bijectors, kernels)
    for name in module.__all__
    if isinstance(cls := getattr(module, name), type) and issubclass(cls, Parametrised)
} | {cls.__name__: cls for cls in (RelativeHazard, Between, Jointly)}


def _fields(law: Parametrised) -> Fields:
    name = type(law).__name__
    if _CLASSES.get(name) is not type(law):
        raise TypeError(f"cannot save a {name}, which is not probkit's own; save its .parameters")
    # A Python number adapts to the dtype beside it, as a tensor would not.
    given = {k: x.item() if getattr(x, "_weak", False) else x for k, x in law.parameters.items()}
    if isinstance(law, distributions.Distribution):
        given |= {"validate_args": law.validate_args, "allow_nan_stats": law.allow_nan_stats}
    return {"class": name, "arguments": given}


def _build(fields: Fields) -> Any:
    return _CLASSES[fields["class"]](**fields["arguments"])


def _restore(fields: Fields, live: Parametrised, plan: Plan) -> None:
    (saved, then), (leaves, now) = tree.flatten(_build(fields)), tree.flatten(live)
    if then != now:
        raise plan.refusal(f"the file's {fields['class']} is not made as {live!r:.80} is")
    for old, leaf in zip(saved, leaves):
        if isinstance(leaf, Variable):
            plan.assign(leaf, old, leaf.name)
        elif not np.array_equal(old.numpy(), leaf.numpy(), equal_nan=True):
            raise plan.refusal(f"a parameter of {live!r:.80} differs, and is not a Variable")


register(StoredType("distributions.family", Parametrised, _fields, _build, _restore))

_NAMED_SUPPORTS = {name: x for name, x in vars(supports).items() if isinstance(x, supports.Support)}
# By the name in files: each class, and the attributes that are its constructor's arguments.
_SUPPORTS: dict[str, tuple[type, tuple[str, ...]]] = {
    "interval": (supports.RealInterval, ("low", "high", "closed")),
    "integers": (supports.Integers, ("low", "high", "closed")),
    "log_probability": (supports.LogProbability, ("odds",)),
    "product": (supports.ProductSupport, ("base", "ndims")),
    "cholesky_factor": (supports.CholeskyFactor, ()),
    "positive_definite": (supports.PositiveDefiniteSupport, ("singular",)),
}


def _support_fields(support: supports.Support) -> Fields:
    for name, named in _NAMED_SUPPORTS.items():
        if support == named:
            return {"name": name}
    for name, (cls, keys) in _SUPPORTS.items():
        if type(support) is cls:
            return {"class": name, "arguments": {key: getattr(support, key) for key in keys}}
    raise TypeError(
        f"cannot save {support!r}, which is particular to one distribution; save that instead"
    )


def _build_support(fields: Fields) -> supports.Support:
    if "name" in fields:
        return _NAMED_SUPPORTS[fields["name"]]
    return _SUPPORTS[fields["class"]][0](**fields["arguments"])


register(StoredType("distributions.support", supports.Support, _support_fields, _build_support))

"""Fitting one distribution to a sample."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.infer.graph.recorder import Recorder
from probkit.infer.messages import listed, suggestion
from probkit.infer.model import Model
from probkit.infer.results.fit import Fit

# Arguments that state one parameter in two ways. The first is fitted, unless either is fixed.
_ALTERNATIVES = (
    ("probs", "logits"),
    ("rate", "log_rate"),
    ("covariance", "scale_tril"),
    ("scale_matrix", "scale_tril"),
)


def fit_distribution(family: type, sample: Any, **fixed: Any) -> Fit:
    """The maximum-likelihood Fit of a distribution class to a sample, with a row for each draw.

    Every argument of the class is estimated, except those given in `fixed`.

    >>> from probkit import distributions as dist
    >>> pk.fit_distribution(dist.Exponential, [0.5, 1.5, 4.0]).params["rate"].round(6)
    np.float64(0.5)
    """
    if not isinstance(family, type) or not hasattr(family, "constraints"):
        raise TypeError(f"family must be a class such as dist.Gamma, not {family!r:.60}")
    arguments = {
        name: p
        for name, p in inspect.signature(family).parameters.items()
        if p.kind is not p.VAR_KEYWORD
    }
    for name in fixed.keys() - arguments.keys():
        raise TypeError(
            f"{family.__name__} has no argument {name!r}; {suggestion(name, arguments)}"
        )
    free = {name: support for name, support in family.constraints.items() if name not in fixed}
    for first, second in _ALTERNATIVES:
        if first in arguments and second in arguments:
            free.pop(second, None)
            if second in fixed:
                free.pop(first, None)
    needed = [
        name
        for name, argument in arguments.items()
        if name not in fixed
        and (free[name].is_discrete if name in free else argument.default is argument.empty)
    ]
    if needed:
        raise ValueError(f"{listed(needed)} cannot be estimated; give it to fit_distribution")

    def model(m: Recorder, sample: Any) -> None:
        width = sample.shape[-1] if sample.ndim > 1 else 0
        if issubclass(family, dist.Categorical):  # Cut points are one fewer than the categories.
            width = int(np.max(sample.numpy())) + (family is not dist.OrderedLogistic)
        if not width and (arrays := [name for name, x in free.items() if x.event_ndims]):
            raise ValueError(
                f"a sample of numbers does not show the length of {listed(arrays)}. Give a row for "
                "each draw if those are vectors; otherwise declare the parameters in a pk.Model"
            )
        unknowns = {
            name: m.param(name, support=support, shape=(width,) * support.event_ndims)
            for name, support in free.items()
        }
        m.observe("sample", family(**unknowns, **fixed), sample)

    model.__name__ = family.__name__
    return Model(model, {"sample": sample}).fit()

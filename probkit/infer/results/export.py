"""A posterior in ArviZ's containers."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from probkit.core import random
from probkit.core.extras import optional
from probkit.core.random import Seed
from probkit.infer.graph.evaluation import evaluate
from probkit.infer.graph.simulation import left_out, simulate
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.results.draws import Draws

# From a flat prior, or from a distribution that has a density and no way to draw.
_CANNOT_DRAW = (ValueError, NotImplementedError, AttributeError)


def observed(posterior: Draws) -> dict[str, np.ndarray]:
    """The data at each observed site."""
    model, vectors = posterior.written(posterior.fitted("the observed data"))
    values = lambda vector: {k: o.value for k, o in model.run(vector).observations.items()}
    return evaluate(lambda vector: model.decoded(values(vector)), vectors[0, 0])


def _predictive(posterior: Draws, model: ModelGraph, seed: Seed) -> dict[str, Any]:
    """Those of the predictive groups that the model can draw."""
    run, stream, groups = model.sites, random.as_generator(seed), {}
    with suppress(*_CANNOT_DRAW):
        groups["posterior_predictive"] = posterior.predict(seed=stream) if run.observations else {}
    if not run.prior_factors and not any(left_out(model, set())):
        with suppress(*_CANNOT_DRAW):
            drawn = simulate(model, None, posterior.vectors.shape[1], stream, quiet=True)
            groups["prior_predictive"] = {name: drawn.pop(name)[None] for name in run.observations}
            groups["prior"] = {name: x[None] for name, x in drawn.items()}
    return groups


def to_arviz(posterior: Draws, log_likelihood: bool, predictive: bool, seed: Seed) -> Any:
    """See `Posterior.to_arviz`."""
    arviz = optional("arviz", "to_arviz()")
    model = posterior.fitted("to_arviz()", rows=False) if posterior.model else None
    model = None if model and model.definition.absent_rows else model
    stats = {name: x for name, x in posterior.stats.items() if np.ndim(x) == 2}
    groups = {"posterior": posterior.draws, "sample_stats": stats}
    if model is not None:
        groups["observed_data"] = observed(posterior)
        groups["log_likelihood"] = posterior.log_likelihood() if log_likelihood else {}
        groups |= _predictive(posterior, model.written, seed) if predictive else {}
    groups = {group: values for group, values in groups.items() if values}

    columns = {name: u.by for name, u in model.layout.unknowns.items()} if model else {}
    coords, dims = {}, {}
    for quantity in posterior.quantities:
        if quantity.levels is not None:
            axes = [f"{quantity.name}_dim_{i}" for i in range(len(quantity.shape))]
            column = columns.get(quantity.name)
            if column and column not in ("chain", "draw", *posterior.draws):
                axes[0] = column
            coords[axes[0]], dims[quantity.name] = list(quantity.levels), axes
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, coords=coords, dims=dims)

    # A DataTree reads a slash as a path, and a formula's terms may hold one.
    safe = lambda named: {name.replace("/", "÷"): x for name, x in named.items()}
    dims = {name: [axis.replace("/", "÷") for axis in axes] for name, axes in dims.items()}
    groups = {group: safe(values) for group, values in groups.items()}
    return arviz.from_dict(groups, coords=safe(coords), dims=safe(dims))

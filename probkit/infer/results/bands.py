"""What a predictor gives at one vector of unknowns, and its bands over many draws of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.core import ops, random
from probkit.core.options import interval_tails
from probkit.core.tensor import Tensor
from probkit.infer.graph.evaluation import CELLS, over_draws
from probkit.infer.graph.predictor import Predictor, unobserved
from probkit.infer.graph.sites import Observation, draw
from probkit.infer.messages import listed, warn

Outputs = Callable[..., dict[str, Tensor]]  # Of a predictor, a vector and perhaps a key.


def entry_law(site: Observation) -> Any:
    """The law of each of a site's outcomes, if those are independent, and else of them together."""
    law = site.distribution
    while isinstance(law, dist.Independent):
        law = law.base
    return unobserved(replace(site, distribution=law)).distribution


def centre(site: Observation) -> Tensor:
    """A site's mean; its median if that has no formula; for a category, the probabilities."""
    law = entry_law(site)
    if isinstance(law, dist.Categorical):
        count = law.support.high + 1
        logs = law.log_prob(np.arange(count).reshape(-1, *[1] * len(site.shape)))
        return ops.moveaxis(ops.broadcast_to(ops.exp(logs), (count, *site.shape)), 0, -1)
    try:
        mean = (law._balanced() if isinstance(law, dist.Distribution) else law).mean()
    except NotImplementedError:
        mean = law.quantile(0.5)
    return ops.broadcast_to(ops.asarray(mean, float), site.shape)


def centres(predictor: Predictor, vector: Tensor, key: Any = None) -> dict[str, Tensor]:
    """Each site's `centre` at `vector`. With a key, new random effects are drawn."""
    return {name: centre(o) for name, o in predictor.run(vector, key).observations.items()}


def outcomes(
    predictor: Predictor, vector: Tensor, key: Tensor, repeats: Any = ()
) -> dict[str, Tensor]:
    """Draws of each observed site, shaped (*repeats, ...)."""
    generator, sites = random.as_generator(key), predictor.run(vector, key).observations.items()
    drawn = {name: draw(o.uncensored, (*repeats, *o.shape), generator) for name, o in sites}
    return predictor.model.decoded(drawn)


def deriveds(predictor: Predictor, vector: Tensor, key: Any = None) -> dict[str, Tensor]:
    """The derived values at `vector`."""
    return predictor.run(vector, key).deriveds


def bands(
    predictor: Predictor,
    function: Outputs,
    vectors: np.ndarray,
    keys: np.ndarray,
    level: float | None,
    repeats: int = 1,
) -> dict[str, np.ndarray]:
    """The central quantiles of `function` over draws, or with no level its means, as a first axis.

    Rows go in blocks, which bound the memory. Quantiles are not interpolated, so counts stay whole.
    """
    found: dict[str, list[np.ndarray]] = {}
    spoilt: dict[str, None] = {}
    # Each block reads the whole vector, so a shorter one would spend its time on that.
    for part in predictor.blocks(max(max(2 * CELLS, vectors.size) // (len(vectors) * repeats), 1)):
        for name, values in over_draws(partial(function, part), vectors, keys).items():
            values = values.reshape(len(vectors) * repeats, *values.shape[1 + (repeats > 1) :])
            if level is None:
                ends = values.mean(axis=0, keepdims=True)
            else:
                tails = interval_tails(level)
                ends = np.quantile(values, tails, 0, overwrite_input=True, method="inverted_cdf")
            if (lost := np.isnan(ends[0])).any() and not np.isnan(values[:, lost]).all():
                spoilt[name] = None
            found.setdefault(name, []).append(ends)
    if spoilt:
        warn(
            f"some predictions of {listed(spoilt)} are NaN, since the model has no value at some "
            "draws of its unknowns. Keep those to where it has one, as a log scale does"
        )

    def joined(name: str, ends: list[np.ndarray]) -> np.ndarray:
        axis = part.row_axis(name) if ends[1:] else None
        return ends[0] if axis is None else np.concatenate(ends, axis=1 + axis)

    return {name: joined(name, ends) for name, ends in found.items()}

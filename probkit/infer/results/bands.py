"""What a predictor gives at one vector of unknowns, and its bands over many draws of them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.core import ops, random
from probkit.core.options import interval_tails
from probkit.core.tensor import Tensor
from probkit.infer.graph.by_row import narrowed
from probkit.infer.graph.evaluation import CELLS, over_draws
from probkit.infer.graph.predictor import Predictor, entry_law
from probkit.infer.graph.sites import Observation, draw
from probkit.infer.messages import listed, warn
from probkit.infer.results.tails import ends_from_tails

Outputs = Callable[..., dict[str, Tensor]]  # Of a predictor, a vector and perhaps a key.
Job = Callable[[Predictor], dict[str, np.ndarray]]  # Its results have one more axis in front.
_TAILS_HELD = 4  # A cdf and a density, at each end.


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
    predictor: Predictor, vector: Tensor, key: Tensor, repeats: Any = (), names: Any = None
) -> dict[str, Tensor]:
    """Draws of each observed site, or of those that it `names`, shaped (*repeats, ...)."""
    generator, sites = random.as_generator(key), predictor.run(vector, key).observations.items()
    drawn = {name: draw(o.uncensored, (*repeats, *o.shape), generator) for name, o in sites}
    return predictor.model.decoded(
        {name: x for name, x in drawn.items() if name in (names or drawn)}
    )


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

    `outcomes` are drawn `repeats` times at each, unless their tails give the quantiles sooner.
    """
    if function is not outcomes or level is None:
        return _simulated(function, vectors, keys, level, 1, predictor)

    def drawn(names: Collection[str], part: Predictor) -> dict[str, np.ndarray]:
        some = partial(outcomes, repeats=(repeats,) * (repeats > 1), names=names)
        return _simulated(some, vectors, keys, level, repeats, part)

    def solved(part: Predictor) -> dict[str, np.ndarray]:
        ends, lost = ends_from_tails(part, vectors, keys, level)
        return mend(part, ends, lost, partial(drawn, lost)) if lost else ends

    ends = _by_blocks(predictor, vectors, _TAILS_HELD, solved)
    rest = predictor.model.sites.observations.keys() - ends.keys()
    return ends | drawn(rest, predictor) if rest else ends


def mend(
    predictor: Predictor, ends: dict[str, np.ndarray], masks: dict[str, np.ndarray], better: Job
) -> dict[str, np.ndarray]:
    """`ends`, with `better` ones where `masks` are set. Those have their rows first."""
    part, rows = narrowed(predictor, masks)
    wide = better(part)
    for name, mask in masks.items():
        if mask.ndim:
            axes = (1 + (part.row_axis(name) or 0), 0), (0, -1)
            np.moveaxis(ends[name], *axes)[mask] = np.moveaxis(wide[name], *axes)[mask[rows]]
        else:
            ends[name] = wide[name]
    return ends


def _simulated(
    function: Outputs,
    vectors: np.ndarray,
    keys: np.ndarray,
    level: float | None,
    repeats: int,
    predictor: Predictor,
) -> dict[str, np.ndarray]:
    """Quantiles are not interpolated, so counts stay whole."""
    spoilt: dict[str, None] = {}

    def of_block(part: Predictor) -> dict[str, np.ndarray]:
        found = {}
        for name, values in over_draws(partial(function, part), vectors, keys).items():
            values = values.reshape(len(vectors) * repeats, *values.shape[1 + (repeats > 1) :])
            if level is None:
                ends = values.mean(axis=0, keepdims=True)
            else:
                tails = interval_tails(level)
                ends = np.quantile(values, tails, 0, overwrite_input=True, method="inverted_cdf")
            if (lost := np.isnan(ends[0])).any() and not np.isnan(values[:, lost]).all():
                spoilt[name] = None
            found[name] = ends
        return found

    found = _by_blocks(predictor, vectors, repeats, of_block)
    if spoilt:
        warn(
            f"some predictions of {listed(spoilt)} are NaN, since the model has no value at some "
            "draws of its unknowns. Keep those to where it has one, as a log scale does"
        )
    return found


def _by_blocks(
    predictor: Predictor, vectors: np.ndarray, held: int, job: Job
) -> dict[str, np.ndarray]:
    """A job that holds so many numbers for each draw and row, in blocks that bound the memory."""
    # Each block reads the whole vector, so a shorter one would spend its time on that.
    parts = predictor.blocks(max(max(2 * CELLS, vectors.size) // (len(vectors) * held), 1))
    first, *rest = map(job, parts)
    for name, x in first.items() if rest else ():
        if (axis := parts[0].row_axis(name)) is not None:
            first[name] = np.concatenate([x, *[other[name] for other in rest]], axis=1 + axis)
    return first

"""The log density of rows that a result has not seen."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from probkit.core import random, special
from probkit.core.random import Seed
from probkit.core.tensor import Tensor
from probkit.infer.graph.by_row import narrowed
from probkit.infer.graph.evaluation import evaluate, over_draws
from probkit.infer.graph.prediction import predictor_for
from probkit.infer.graph.predictor import Predictor
from probkit.infer.graph.sites import by_row
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.results.approximation import Approximation, read_by_rows

_EFFECT_DRAWS = 4000  # For a row's new effects: its log density is then good to about 0.02.
_CELLS = 2**22  # Of the draws of the vector, or of the rows' densities, that are held at once.


def log_likelihood_of(
    model: ModelGraph,
    vectors: np.ndarray,
    data: Any,
    seed: Seed,
    normal: Approximation | None = None,
) -> np.ndarray:
    """Each row's log predictive density, averaged over `vectors` and over any new effects.

    For a fit, those that its `normal` approximation has as unseen are as good as new.
    """
    if data is None:
        raise TypeError("log_likelihood_of needs rows, with their responses")
    predictor = predictor_for(model, data, vectors[0], "densities")
    unseen = normal.unseen if normal else ()
    if not (len(unseen) and read_by_rows(predictor.run, vectors[0])[unseen].any()):
        normal = None
    if len(vectors) > 1 or normal:
        return _averaged(predictor, vectors, seed, normal)
    found = np.array(evaluate(lambda at: _rows(predictor, at, None), vectors[0]))
    if predictor.fresh:
        part, rows = narrowed(predictor, predictor.fresh)
        found[rows] = _averaged(part, vectors, seed, None)
    return found


def _averaged(
    predictor: Predictor, vectors: np.ndarray, seed: Seed, normal: Approximation | None
) -> np.ndarray:
    repeats = math.ceil(_EFFECT_DRAWS / len(vectors)) if predictor.fresh or normal else 1
    keys = random.split(random.next_key(seed), repeats * len(vectors)).numpy()
    # Each block of rows would draw all the new effects again, so with those there is one block.
    width = max(vectors.shape[1], predictor.length if predictor.fresh else 1)
    step, sums = max(_CELLS // width, 1), np.array(-np.inf)
    for start in range(0, len(keys), step):
        own, found = keys[start : start + step], []
        picks = (start + np.arange(len(own))) % len(vectors)
        some = normal.unseen_draws(len(own), int(own[0])) if normal else vectors[picks]
        for part in predictor.blocks(max(_CELLS // len(own), 1)):
            values = over_draws(partial(_rows, part), some, own)
            found.append(evaluate(partial(special.logsumexp, axis=0), values))
        sums = np.logaddexp(sums, np.concatenate(found))
    return sums - math.log(len(keys))


def _rows(predictor: Predictor, vector: Tensor, key: Any) -> Tensor:
    terms = predictor.run(vector, key).terms()
    shapes = {name: x.shape[:1] for name, x in terms.items()}
    if len(set(shapes.values())) != 1 or () in shapes.values():
        raise ValueError(
            f"a log density by row needs sites that run over the same rows, but they have {shapes}"
        )
    first, *others = map(by_row, terms.values())
    return sum(others, first)

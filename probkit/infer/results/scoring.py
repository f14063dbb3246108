"""The log density of rows that a result has not seen."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from probkit.core import random
from probkit.core.random import Seed
from probkit.core.tensor import Tensor
from probkit.infer.graph.by_row import narrowed
from probkit.infer.graph.evaluation import evaluate, over_draws
from probkit.infer.graph.prediction import predictor_for
from probkit.infer.graph.predictor import Predictor
from probkit.infer.graph.sites import by_row
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.messages import counted, listed, warn
from probkit.infer.results.approximation import Approximation, read_by_rows

_EFFECT_DRAWS = 4000  # For a row's new effects: its log density is then often good to 0.02.
_FEWEST_EFFECTIVE = 25  # Draws, with which its error is 0.2 and its bias 0.02.
_MOST_WORK, _FEWEST_ROWS = 2**26, 64  # Draws times rows, and what a draw costs anyway: a second.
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
    found, rough = scored(model, vectors, data, seed, normal)
    warn_if_rough(rough)
    return found


def warn_if_rough(count: int) -> None:
    """Warn of so many rows whose densities rest on too few draws."""
    if count:
        warn(
            f"the log density is rough, and probably too low, for {counted(count, 'row')}: it "
            "averages over draws of new random effects, and very few of those come near such a "
            "row. If each row has an effect of its own, use the family that integrates it out, "
            "such as a negative binomial, or a normal with both variances"
        )


def scored(
    model: ModelGraph, vectors: np.ndarray, data: Any, seed: Seed, normal: Approximation | None
) -> tuple[np.ndarray, int]:
    """As `log_likelihood_of`, with the number of rows that rest on too few draws."""
    predictor = predictor_for(model, data, vectors[0], "densities")
    unseen = normal.unseen if normal else ()
    if not (len(unseen) and read_by_rows(predictor.run, vectors[0])[unseen].any()):
        normal = None
    if len(vectors) > 1 or normal:
        return _averaged(predictor, vectors, seed, normal)
    found, rough = np.array(evaluate(lambda at: _rows(predictor, at, None), vectors[0])), 0
    if predictor.fresh:
        part, rows = narrowed(predictor, predictor.fresh)
        found[rows], rough = _averaged(part, vectors, seed, None)
    return found, rough


def _averaged(
    predictor: Predictor, vectors: np.ndarray, seed: Seed, normal: Approximation | None
) -> tuple[np.ndarray, int]:
    """A row whose likelihood is narrow beside its effects' prior gets more draws, if it can."""
    generator, draws = random.as_generator(seed), bool(predictor.fresh or normal)
    count = math.ceil(_EFFECT_DRAWS / len(vectors)) * len(vectors) if draws else len(vectors)
    found, effective = _mean_over(predictor, vectors, count, generator, normal)
    while draws and (rough := effective < _FEWEST_EFFECTIVE).any():
        if (count := 4 * count) * max(predictor.length, _FEWEST_ROWS) > _MOST_WORK:
            return found, int(rough.sum())
        part, rows = narrowed(predictor, {"rows": rough})
        found[rows], effective[rows] = _mean_over(part, vectors, count, generator, normal)
    return found, 0


def _mean_over(
    predictor: Predictor, vectors: np.ndarray, count: int, seed: Seed, normal: Approximation | None
) -> tuple[np.ndarray, np.ndarray]:
    """The log of each row's mean density over so many draws, and how many of them are effective."""
    keys = random.split(random.next_key(seed), count).numpy()
    # Each block of rows would draw all the new effects again, so with those there is one block.
    width = max(vectors.shape[1], predictor.length if predictor.fresh else 1)
    step, sums = max(_CELLS // width, 1), np.array(-np.inf)
    for start in range(0, count, step):
        own, found = keys[start : start + step], []
        picks = (start + np.arange(len(own))) % len(vectors)
        some = normal.unseen_draws(len(own), int(own[0])) if normal else vectors[picks]
        for part in predictor.blocks(max(_CELLS // len(own), 1)):
            found.append(_log_sums(over_draws(partial(_rows, part), some, own)))
        sums = np.logaddexp(sums, np.concatenate(found, axis=1))
    with np.errstate(invalid="ignore"):  # A row that every draw rules out is not rough.
        return sums[0] - math.log(count), np.exp(2 * sums[0] - sums[1])


@np.errstate(all="ignore")
def _log_sums(values: np.ndarray) -> np.ndarray:
    """The logs of the sums of each column's densities, and of their squares."""
    top = np.nan_to_num(values.max(axis=0), nan=0, posinf=0, neginf=0)
    scaled = np.exp(values - top)
    return np.log([scaled.sum(axis=0), np.einsum("ij,ij->j", scaled, scaled)]) + [top, 2 * top]


def _rows(predictor: Predictor, vector: Tensor, key: Any) -> Tensor:
    terms = predictor.run(vector, key).terms()
    shapes = {name: x.shape[:1] for name, x in terms.items()}
    if joint := [name for name, shape in shapes.items() if not shape]:
        raise ValueError(
            f"{listed(joint)} has one joint density, and none for each row; to score whole "
            "series or vectors, give the site a first axis with one of them in each row"
        )
    if len(set(shapes.values())) != 1:
        raise ValueError(
            f"a log density by row needs sites that run over the same rows, but they have {shapes}"
        )
    first, *others = map(by_row, terms.values())
    return sum(others, first)

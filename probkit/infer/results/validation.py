"""Cross-validation: each row's log density under a fit to the other folds."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from probkit.core import random
from probkit.core.options import as_count
from probkit.core.progress import progress_bar
from probkit.core.random import Seed
from probkit.infer.fitting.sources import RowSource
from probkit.infer.fitting.subsets import FEWEST_TOGETHER, fitted_together, of_rows
from probkit.infer.graph import pairing, variants
from probkit.infer.graph.observed import Digest, is_cox, require_same
from probkit.infer.graph.structure import structure_of
from probkit.infer.messages import counted, listed, warn
from probkit.infer.results.approximation import Approximation
from probkit.infer.results.estimates import estimate
from probkit.infer.results.jobs import each
from probkit.infer.results.scoring import scored, warn_if_rough

_ROWS_A_ROUND = 2**25  # Of the folds that are fitted between moves of the progress bar: a second.


@dataclass(frozen=True, repr=False)
class CrossValidation:
    """The result of `Model.cross_validate`.

    `pointwise` is each row's log density when it was held out, and `folds` the number of its fold.
    """

    pointwise: np.ndarray
    folds: np.ndarray
    _observed: Digest | None = None

    @property
    def total(self) -> float:
        """The sum of the held-out log densities. Higher is better."""
        return float(self.pointwise.sum())

    @property
    def elpd(self) -> float:
        """The `total`, under the name that `Posterior.loo` gives it."""
        return self.total

    @property
    def stderr(self) -> float:
        """The standard error of the `total`."""
        with np.errstate(invalid="ignore"):
            return math.sqrt(len(self.pointwise) * self.pointwise.var())

    def difference(self, other: CrossValidation) -> tuple[float, float]:
        """This `total` less another model's on the same rows, and the standard error of that."""
        require_same([self._observed, other._observed], "models", in_order=True)
        gap = CrossValidation(self.pointwise - other.pointwise, self.folds)
        return gap.total, gap.stderr

    def __repr__(self) -> str:
        return (
            f"Cross-validation of {len(self.folds):,} rows in {self.folds.max() + 1:,} folds\n"
            f"total  {self.total:.2f} (standard error {self.stderr:.2f})"
        )


def cross_validate(
    source: RowSource, folds: int, groups: Any, seed: Seed, executor: Any, progress: bool
) -> CrossValidation:
    """See `Model.cross_validate`."""
    model, generator = source.graph, random.as_generator(seed)
    if is_cox(model):
        raise ValueError(
            "a Cox regression gives no row a density of its own, since risk sets couple the rows; "
            "cross-validate a family such as 'weibull', or sum fit.log_likelihood_of(held_out)"
        )
    if imputed := variants.imputed_columns(model):
        raise ValueError(
            f"cross_validate cannot score a row with a gap in {listed(imputed)}, which the model "
            "computes with; use missing='drop'"
        )
    structure = structure_of(model.written)
    length = variants.require_one_table(model, "cross_validate", structure.entries_a_row)
    units = np.arange(length) if groups is None else structure.groups(groups, length).values
    count = int(units.max()) + 1
    if (folds := as_count("folds", folds, 2)) > count:
        what = counted(count, "row" if groups is None else "group")
        raise ValueError(f"{what} cannot fill {folds:,} folds; give fewer, with folds=")
    numbers = (random.permutation(count, seed=generator).numpy() % folds)[units]
    in_table = np.repeat(numbers, structure.entries_a_row)
    kept = (np.flatnonzero(in_table != fold) for fold in range(folds))
    pairing.warn_of_cutting(model, "cross_validate", kept)
    one = partial(_fold, source, in_table, int(random.next_key(generator)))
    pointwise, is_left = np.empty(length), np.ones(folds, bool)
    rounds = max(folds // max(_ROWS_A_ROUND // length, FEWEST_TOGETHER), 1)
    with progress_bar(folds, "cross-validation", progress) as bar:
        for some in np.array_split(np.arange(folds), rounds) if executor is None else ():
            is_left[solved := _together(source, in_table, some, pointwise)] = False
            bar.update(len(solved))
        found = each(one, rest := np.flatnonzero(is_left).tolist(), executor, bar)
    for fold, (values, _, _) in zip(rest, found):
        pointwise[numbers == fold] = values
    if doubts := [doubt for _, _, doubt in found if doubt]:
        warn(f"for {counted(len(doubts), 'fold')} of {folds:,}, the fit is in doubt. {doubts[0]}")
    warn_if_rough(sum(rough for _, rough, _ in found))
    if len(lost := np.flatnonzero(~np.isfinite(pointwise))):
        warn(
            "the total is not finite, since the fits to the other folds rule out "
            f"{counted(len(lost), 'held-out row')}, the first being "
            f"{model.data.rows.name(lost[0] * structure.entries_a_row)}. A bound of the support "
            "that is estimated, or taken from the data, can do that"
        )
    return CrossValidation(pointwise, numbers, source.digest)


def _together(
    source: RowSource, numbers: np.ndarray, folds: np.ndarray, pointwise: np.ndarray
) -> np.ndarray:
    """Those of some folds that can be fitted together. Their rows of `pointwise` are filled in."""
    model, held = source.graph, np.bincount(numbers)[folds]
    others = lambda i: np.flatnonzero(numbers != folds[i])
    # A level that only a fold has would be new to its fit, and its unknowns drawn.
    by_level = any(unknown.by for unknown in model.layout.unknowns.values())
    fits = None if by_level else fitted_together(source, len(numbers), len(numbers) - held, others)
    if not (fits and fits.found.solved.any()):
        return np.zeros(0, int)
    folds = folds[fits.subsets.numbers[solved := np.flatnonzero(fits.found.solved)]]
    rows = [np.flatnonzero(numbers == fold) for fold in folds]
    pointwise[np.concatenate(rows)] = fits.log_densities(solved, rows)
    return folds


def _fold(
    source: RowSource, numbers: np.ndarray, key: int, fold: int
) -> tuple[np.ndarray, int, str]:
    """One fold's `scored` rows, and what is amiss with the fit to the others."""
    model, out = source.graph, numbers == fold
    training = (own := of_rows(source, np.flatnonzero(~out))).graph
    fit, doubts = estimate(own, None)
    normal = Approximation.of(own, fit.vector, fit.basis) if training.layout.latent.any() else None
    held_out = variants.rows_of(model, np.flatnonzero(out), training.data.levels)
    return *scored(training, fit.vector[None], held_out, key, normal), " ".join(doubts)

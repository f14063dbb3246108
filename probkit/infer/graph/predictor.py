"""What every way of predicting offers, and the refusals that they share."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.core import ops
from probkit.core.random.keys import fold_in
from probkit.core.tensor import Tensor, TensorLike
from probkit.infer.graph.layout import Layout
from probkit.infer.graph.priors import central_value, draw_unknown
from probkit.infer.graph.sites import Observation, Run, Site
from probkit.infer.graph.trace import ModelGraph

_FIRST_SITE = 2**32  # Among the numbers folded into a key. The graph's own streams come before.


class Predictor:
    """A fitted model on some rows, as a function of its flat vector.

    `fresh` marks, by result, the rows that need an unknown which the fit did not have. `linked`
    names those of such unknowns that a factor reads, and `unplaced` those that are drawn though
    the new data name some of their fitted levels.
    """

    def __init__(self, model: ModelGraph, length: int) -> None:
        self.model, self.length = model, length
        self.fresh: dict[str, np.ndarray] = {}
        self.linked: list[str] = []
        self.unplaced: list[str] = []

    def run(self, vector: TensorLike, key: Tensor | None = None) -> Run:
        """The sites at `vector`. New unknowns are drawn by `key`, or with none are central."""
        raise NotImplementedError

    def blocks(self, size: int) -> list[Predictor]:
        """Predictors for at most `size` rows each, in order, if the rows can be taken apart."""
        return [self]

    def row_axis(self, name: str) -> int | None:
        """The axis of a block's result that runs over rows. With none, each block has it all."""
        return 0

    def reading(self, layout: Layout) -> Predictor | None:
        """The same for vectors with only these unknowns, if it is known to need no others."""
        return None

    def new_value(self, site: Site, key: Tensor | None) -> Tensor:
        """A value from a site's prior, which `key` and the site alone decide."""
        value = central_value(site) if key is None else draw_unknown(site, self._key_of(site, key))
        return ops.asarray(value, int if site.support.is_discrete else None, self.model.device)

    def extended(self, fitted: Site, prior: Any, key: Tensor | None) -> Tensor:
        """A process's values at the points of a new `prior`, given the `fitted` ones."""
        if not fitted.own_support:
            raise OwnUnknowns(fitted.name, "point", "a support other than its process's")
        own = None if key is None else self._key_of(fitted, key)
        return fitted.prior.extended(fitted.free, prior, own)

    def _key_of(self, site: Site | Observation, key: Tensor) -> Tensor:
        run = self.model.sites
        return fold_in(key, _FIRST_SITE + [*run.sites, *run.observations].index(site.name))


def entry_law(site: Observation) -> Any:
    """The law of each of a site's outcomes, if those are independent, and else of them together."""
    law = site.distribution
    while isinstance(law, dist.Independent):
        law = law.base
    return replace(site, distribution=law).uncensored


def is_process(site: Site) -> bool:
    """Whether a site is a function's values, which say something of those at other points."""
    return isinstance(site.prior, dist.GaussianProcess)


def is_uncertain(process: Any) -> bool:
    """Whether a process's fitted values leave those at other points in doubt."""
    return not process.basis or "noise" in process.parameters


class OwnUnknowns(ValueError):
    """Each fitted row or level has an unknown, from which nothing follows about a new one's."""

    def __init__(self, name: str, what: str, why: str) -> None:
        super().__init__(
            f"{name!r} has an entry for each fitted {what}, and {why}, so a new {what} cannot be "
            "given one. Give each entry a prior of its own, or fit the model to the new rows as "
            "well, with a weight of 0, and predict with no data"
        )

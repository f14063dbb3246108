"""A model's graph together with its rows, wherever those are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from probkit.core.options import as_count
from probkit.infer.data.columns import Data
from probkit.infer.fitting.roles import coefficients
from probkit.infer.graph.building import build
from probkit.infer.graph.observed import Digest, Tally, digest, flag_counts, flag_notes, tally
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.graph.variants import started_at

if TYPE_CHECKING:
    from probkit.infer.fitting.integrated import Integrated
    from probkit.infer.fitting.objective import Objective
    from probkit.infer.fitting.search import Optimum

_MOST_POINTS = 100  # NumPy's Gauss-Hermite rule is tested up to this degree.


class RowSource:
    """Rows in memory, which are the graph's own. A subclass's graph holds a sample of its rows."""

    # For rows that are elsewhere, their log likelihood at some vectors, and perhaps its gradients.
    log_likelihoods: Any = None

    def __init__(
        self, graph: ModelGraph, reml: bool = False, quadrature: int | None = None
    ) -> None:
        self.graph, self.reml, self.quadrature = graph, reml, quadrature
        self.rows = graph.data.length

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "objective"}

    def on(self, graph: ModelGraph) -> RowSource:
        """A source that fits another graph as this one does its own."""
        return RowSource(graph, self.reml, self.quadrature)

    def retraced(self) -> RowSource:
        """The source of the model's function as it is now."""
        return RowSource(build(self.graph.definition, self.graph.data))

    def in_memory(self) -> RowSource:
        """A source whose graph has all the rows, or else an error."""
        return self

    def batches(self) -> Iterator[tuple[str, Data]] | None:
        """Each batch of the fitted rows after its part's name, unless the graph has them all."""
        return None

    def using(self, reml: bool, quadrature: int | None) -> RowSource:
        """The source with these options of `fit`."""
        points = 1 if quadrature is None else as_count("quadrature", quadrature, 1, _MOST_POINTS)
        if points > 1 and not self.graph.layout.latent.any():
            raise ValueError("quadrature= integrates over random effects, and this model has none")
        if points > 1 and reml:
            raise ValueError("reml=True couples all the groups, so it cannot go with quadrature=")
        if reml:
            self.graph.require_rows()
        options = bool(reml), points if points > 1 else None
        return self if options == (self.reml, self.quadrature) else RowSource(self.graph, *options)

    @property
    def notes(self) -> list[str]:
        """What a summary should say about the data."""
        return [*self.graph.notes, *flag_notes(flag_counts(self.graph))]

    @cached_property
    def tally(self) -> Tally:
        """How much the model observes."""
        return tally(self.graph)

    @cached_property
    def digest(self) -> Digest:
        """What it observes."""
        return digest(self.graph)

    @cached_property
    def objective(self) -> Objective:
        """What `fit` minimises, over all the parameters. REML searches another."""
        if self.quadrature:
            from probkit.infer.fitting.quadrature import Quadrature

            return Quadrature(self.graph, self.quadrature)
        if self.graph.layout.latent.any():
            return _integrating(self.graph)
        from probkit.infer.fitting.objective import Likelihood

        return Likelihood(self.graph)

    def find_optimum(self, init: Mapping[str, Any] | None) -> Optimum:
        """The search behind `fit`."""
        from probkit.infer.fitting.starts import best_optimum

        found = self._search(
            lambda objective, descend: best_optimum(self.graph, objective, init, descend)
        )
        if self.graph.definition.recipe:
            return found
        from probkit.infer.fitting.steps import checked_for_steps

        return checked_for_steps(self.graph, self.objective, found)

    def optimum_from(self, x: np.ndarray) -> Optimum:
        """The optimum downhill from a point that is near one."""
        vector = np.zeros(self.graph.layout.size)
        vector[~self.graph.layout.latent] = x
        return self._search(
            lambda objective, descend: descend(
                objective, vector[objective.outer] if objective.size < len(x) else x
            )
        )

    def _search(self, search: Callable[..., Optimum]) -> Optimum:
        from probkit.infer.fitting.search import descend

        integrated = (
            coefficients(self.graph) if self.reml and not self.graph.definition.no_maximum else []
        )
        if not integrated and not self.graph.layout.latent.any():
            if not self.objective.is_sparse:
                return search(self.objective, descend)
            from probkit.infer.fitting.wide import descend_sparse

            return search(self.objective, descend_sparse)
        from probkit.infer.fitting.boundary import descend_to_boundary
        from probkit.infer.fitting.restricted import restricted_optimum

        if not integrated:
            return search(self.objective, descend_to_boundary)
        marginal = _integrating(self.graph, integrated)
        if not marginal.quadratic and self.graph.definition.recipe is None:
            # The coefficients' mode is only sought downhill, so it needs a start as good as a
            # formula's.
            vector = np.zeros(self.graph.layout.size)
            vector[~self.graph.layout.latent] = RowSource(self.graph)._search(search).x
            marginal = _integrating(started_at(self.graph, vector, integrated), integrated)
        return restricted_optimum(marginal, search(marginal, descend_to_boundary))


def _integrating(model: ModelGraph, parameters: Collection[str] = ()) -> Integrated:
    """The objective without the random effects or some `parameters`, if possible in closed form."""
    from probkit.infer.fitting.linear_mixed import LinearMixed, NotLinear

    try:
        return LinearMixed(model, parameters)
    except NotLinear:
        from probkit.infer.fitting.laplace import Marginal

    return Marginal(model, parameters)

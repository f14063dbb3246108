"""What a file keeps of a result's model, so that the result can predict and be compared."""

from __future__ import annotations

import datetime
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from probkit.core.graph import Graph
from probkit.infer.fitting.effects import Effects
from probkit.infer.graph.observed import Digest
from probkit.infer.graph.portable import build_graph, graph_fields
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.results.approximation import Approximation
from probkit.infer.results.fit import Fit
from probkit.infer.results.posterior import Posterior
from probkit.storage.graphs import NeedsPython
from probkit.storage.kinds import Fields, kind_tagged


def plain_levels(levels: Iterable[Any] | None) -> tuple[Any, ...] | None:
    """Levels as a file can hold them. Columns are matched to levels by their text too."""

    def plain(level: Any) -> Any:
        if isinstance(level, np.number | np.bool | np.str_):
            return level.item()
        kinds = (bool, int, float, str, bytes, datetime.date)
        return level if type(level) in kinds else str(level)

    return None if levels is None else tuple(map(plain, levels))


def model_fields(result: Fit | Posterior) -> Fields:
    """The fields that `Saved` reads, for a result that has its model."""
    graph = result.fitted("saving", rows=False)
    fields: Fields = {"observed": result.source("saving").digest._asdict()}
    try:
        recipe = graph.definition.recipe
        if recipe is not None:
            from probkit.infer.formulas.stored import recipe_fields

            recipe = recipe_fields(recipe)
        levels = {name: plain_levels(x) for name, x in graph.data.levels.items()}
        fields |= {"recipe": recipe, "levels": levels, "model": graph_fields(graph)}
    except NeedsPython as error:
        return fields | {"needs": str(error)}
    if isinstance(result, Fit):
        normal = result.approximation
        effects = normal.effects and [normal.effects.keys, normal.effects.entries]
        fields["normal"] = [normal.moves, effects, normal.weight, normal.scores]
        fields |= {"unseen": normal.unseen} if normal.unseen.size else {}
    return fields


class Saved:
    """A loaded result's `fields` from `model_fields`, and the `origin` that tells its model apart.

    A file of the first format has only the origin.
    """

    def __init__(self, fields: Fields, origin: Fields | None, vector: np.ndarray) -> None:
        self.fields, self.origin, self._vector = fields, origin, vector

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (_with_graph(self.fields, "fields"), self.origin, self._vector)

    @property
    def observed(self) -> Digest | None:
        """What the model observed."""
        return Digest(**self.fields["observed"]) if "observed" in self.fields else None

    def graph(self, purpose: str, *, derived: bool = False) -> ModelGraph:
        """The model without its rows, which `purpose` needs."""
        reason = self.fields.get("needs", None if "model" in self.fields else "the file has none")
        if not reason and derived and isinstance(self.fields["model"]["deriveds"], str):
            reason = self.fields["model"]["deriveds"]
        if reason:
            raise NeedsPython(
                f"{purpose} needs the model's Python: {reason}. Give it when loading, with model="
            )
        return self._graph

    @cached_property
    def _graph(self) -> ModelGraph:
        try:
            recipe, levels = self.fields["recipe"], self.fields["levels"]
            if recipe is not None:
                from probkit.infer.formulas.stored import build_recipe

                recipe = build_recipe(recipe)
            graph = build_graph(self.fields["model"], levels, recipe)
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise ValueError(f"the file's model is damaged: {error!r}") from error
        if graph.layout.size != len(self._vector):
            raise ValueError("the file's model is damaged: it has other unknowns than its result")
        return graph

    @property
    def approximation(self) -> Approximation:
        """That of a fit."""
        latent = self.graph("an interval").layout.latent
        moves, effects, weight, scores = self.fields["normal"]
        effects = effects and Effects(int(latent.sum()), *effects)
        unseen = self.fields.get("unseen", np.zeros(0, int))
        return Approximation(self._vector, moves, latent, effects, weight, lambda: scores, unseen)


def _with_graph(fields: Fields, convert: str) -> Fields:
    """The fields, with their graph turned to plain data or back."""
    if "model" not in fields:
        return fields
    graph: Graph | Fields = getattr(kind_tagged("graph"), convert)(fields["model"]["graph"])
    return fields | {"model": fields["model"] | {"graph": graph}}


def _unpickled(fields: Fields, *rest: Any) -> Saved:
    return Saved(_with_graph(fields, "build"), *rest)

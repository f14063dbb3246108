"""One part's terms of a likelihood: the program that runs where its rows are."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from probkit.core.derivatives import value_and_grad
from probkit.core.tensor import Tensor, peek
from probkit.infer.data.columns import NoRows
from probkit.infer.data.partitions import Part
from probkit.infer.fitting.objective import Likelihood, Objective
from probkit.infer.fitting.sources import RowSource
from probkit.infer.graph.layout import Layout
from probkit.infer.graph.observed import Digest, Tally, digest, flag_counts, tally
from probkit.infer.graph.programs import Function, ModelProgram
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.graph.variants import forms, on_rows, without_priors
from probkit.infer.parts.runners import each_batch


@dataclass(frozen=True)
class PartPlan:
    """`make` gives a table's graph, in the coding of all the rows, from its `columns`.

    Part `first` counts the priors. Parts are read `whole` if they have random effects, and their
    models may be `kept` from pass to pass. Unless `patient`, code is compiled before its first use,
    so that no result depends on what a worker has done before.
    """

    make: Callable[[Any], ModelGraph]
    columns: tuple[str, ...]
    first: int
    whole: bool
    kept: bool
    patient: bool
    quadrature: int | None = None


class Outline(NamedTuple):
    """What a batch's model declares, how it computes, what it observes, and its groups' codes."""

    layout: Layout
    forms: dict[str, str | None]
    digest: Digest
    groups: dict[str, np.ndarray]


class Counts(NamedTuple):
    """A `Tally`, and a formula's counts of events and the like."""

    tally: Tally
    flags: dict[str, float]

    def __add__(self, other: Any) -> Counts:
        flags = {key: x + other.flags[key] for key, x in self.flags.items()}
        return Counts(Tally._make(map(sum, zip(self.tally, other.tally))), flags)


def _with_gradient(function: Function, vector: Tensor) -> Any:
    return value_and_grad(lambda at: function(at)[0])(vector)


def _alone(function: Function, vector: Tensor) -> Any:
    return function(vector)[:1]


class _Batch:
    """A table's model. Its `own` graph has just its own groups, at `places` in the whole vector."""

    def __init__(self, plan: PartPlan, graph: ModelGraph, priors: bool) -> None:
        self.plan, self.graph, self._priors = plan, graph, priors
        latents = [u for u in graph.layout.unknowns.values() if u.latent]
        self.groups = {u.by: np.unique(peek(graph.data.columns[u.by])) for u in latents if u.by}

    @cached_property
    def places(self) -> np.ndarray:
        layout = self.graph.layout
        spans = [(np.arange(layout.size)[u.span], u) for u in layout.unknowns.values()]
        own = lambda span, u: span.reshape(u.free_shape)[self.groups[u.by]].ravel()
        return np.concatenate([own(span, u) if u.latent else span for span, u in spans])

    @cached_property
    def own(self) -> ModelGraph:
        graph = self.graph
        return on_rows(graph, np.arange(graph.data.length)) if self.groups else graph

    @cached_property
    def objective(self) -> Objective:
        if not self.groups:
            return Likelihood(self.graph, priors=self._priors, patient=self.plan.patient)
        graph = self.own if self._priors else without_priors(self.own)
        return RowSource(graph, quadrature=self.plan.quadrature).objective

    @cached_property
    def counts(self) -> Counts:
        return Counts(tally(self.graph), flag_counts(self.graph))

    @cached_property
    def likelihood(self) -> ModelProgram:
        own = self.own
        return ModelProgram(lambda vector: [own.run(vector).log_likelihood()], own.vector)

    def first_order(self, x: np.ndarray) -> np.ndarray:
        value, gradient = self.objective.value_and_grad(x)
        return np.r_[value, self.objective.log_likelihood(x), gradient]


def added(answers: Iterable[Any]) -> Any:
    """The sum of some answers, in their order. That of lists is item by item."""
    total = None
    for answer in (answer for answer in answers if answer is not None):
        with np.errstate(all="ignore"):
            if total is None or not isinstance(total, list):
                total = answer if total is None else total + answer
            else:
                total = [a + b for a, b in zip(total, answer)]
    return total


class Terms:
    """Each method is one pass over a part's batches."""

    def __init__(self, plan: PartPlan, data: Any, index: int, *_: Any) -> None:
        self._plan, self._data, self._is_first = plan, data, index == plan.first
        self._kept: list[_Batch] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": None}

    def _each(self, function: Callable[[_Batch], Any], *columns: str) -> Iterator[Any]:
        plan, streamed = self._plan, isinstance(self._data, Part)
        keep = not streamed or (plan.kept and not columns)
        made: list[_Batch] = []
        priors = self._is_first

        def run(batch: _Batch) -> Any:
            if "objective" in vars(batch):
                batch.objective.restart()
            with np.errstate(all="ignore"):
                return function(batch)

        def build_and_run(table: Any) -> Any:
            nonlocal priors
            with contextlib.suppress(NoRows):
                batch, priors = _Batch(plan, plan.make(table), priors), False
                made.extend([batch] * keep)
                return run(batch)

        if keep and self._kept is not None:
            yield from map(run, self._kept)
            return
        answers = each_batch(self._data, plan.columns + columns, plan.whole, build_and_run)
        yield from (answer for answer in answers if answer is not None)
        self._kept = made if keep else self._kept

    def outlines(self) -> list[Outline]:
        """One for each batch."""

        def outline(batch: _Batch) -> Outline:
            graph = batch.graph
            found = {} if graph.definition.fixed else forms(graph)
            return Outline(graph.layout, found, digest(graph), batch.groups)

        return list(self._each(outline))

    def counts(self) -> Counts:
        """Those of all its rows."""
        return added(self._each(lambda batch: batch.counts))

    def expansion(
        self, points: list[np.ndarray], x: Any = None, basis: Any = None, rough: bool = False
    ) -> list[Any]:
        """Its `Counts`, first-order terms at each of `points`, and the Hessian at any `x`."""

        def expand(batch: _Batch) -> list[Any]:
            found = [batch.counts, *map(batch.first_order, points)]
            return found if x is None else [*found, batch.objective.hessian(x, basis, rough=rough)]

        return added(self._each(expand))

    def summed(self, method: str, *args: Any) -> Any:
        """The total of a method of the batches' objectives."""
        return added(self._each(lambda batch: getattr(batch.objective, method)(*args)))

    def score_products(self, x: np.ndarray, basis: np.ndarray) -> list[Any]:
        """The fields of `ScoreProducts`, by row."""
        return added(self._each(lambda batch: [*batch.objective.score_products(x, basis, None)]))

    def scores(self, x: np.ndarray, basis: np.ndarray, groups: str) -> list[Any]:
        """Each batch's `Likelihood.scores`."""
        return list(self._each(lambda batch: batch.objective.scores(x, basis, groups), groups))  # type: ignore[attr-defined]

    def modes(self, x: np.ndarray, basis: np.ndarray) -> list[Any]:
        """Each batch's places in the whole vector, what `complete` gives, and its effects."""

        def mode(batch: _Batch) -> Any:
            effects: Any = batch.objective.effects(x)
            return batch.places, *batch.objective.complete(x, basis), effects.keys, effects.entries

        return list(self._each(mode))

    def optimum(self) -> Any:
        """For the first part, the optimum of its first batch alone."""
        search = lambda batch: RowSource(batch.own).find_optimum(None)
        return next(self._each(search)) if self._is_first else None

    def log_likelihoods(self, vectors: np.ndarray, gradients: bool) -> list[np.ndarray]:
        """That of the rows, given each whole vector; and perhaps its gradients."""

        def at_each(batch: _Batch) -> list[np.ndarray]:
            at = batch.likelihood.compiled(_with_gradient if gradients else _alone, patient=False)
            values, *slopes = map(np.array, zip(*map(at, vectors[:, batch.places])))
            whole = np.zeros(vectors.shape if gradients else 0)
            for slope in slopes:
                whole[:, batch.places] = slope
            return [values, whole]

        return added(self._each(at_each))

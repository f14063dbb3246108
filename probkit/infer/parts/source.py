"""A model's graph on a sample of its rows, together with the parts that hold them all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from probkit.core.fingerprint import fingerprint
from probkit.infer.data.columns import Data, NoRows
from probkit.infer.data.partitions import NotInParts, naming
from probkit.infer.fitting.objective import Likelihood
from probkit.infer.fitting.search import NoStart, Optimum
from probkit.infer.fitting.sources import RowSource
from probkit.infer.graph.building import build
from probkit.infer.graph.observed import Digest, Tally, flag_notes
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.graph.values import starting_point
from probkit.infer.graph.variants import forms, is_exchangeable
from probkit.infer.messages import listed
from probkit.infer.parts.runners import Runner
from probkit.infer.parts.summed import Summed, descend_in_passes
from probkit.infer.parts.surveys import Survey, dropped_note
from probkit.infer.parts.terms import Outline, PartPlan, Terms

_MOST_KEPT = 2**21  # Cells of a table whose models stay in memory: 16 MB, and some copies.
_SAMPLE_CELLS = 2**20  # A fit to so many takes 50 ms, and saves a pass over the whole.
_FEWEST_SAMPLED = 5000  # Rows, which start a search within a few errors of the sample's own.
_EXACT_LOSS = 1e5  # For each row, where the scale is rounding and the residuals are no more.
_ABSENT = NotImplementedError(
    "this needs all the rows in one place, and those of a sharded or streamed model never are; "
    "give the model a DataFrame. To run chains on a cluster, use sample(executor=client)"
)


def quota_for(runner: Runner, columns: int) -> Callable[[int], int]:
    """How many rows to sample from a batch of some length."""
    wanted = max(_SAMPLE_CELLS // max(columns, 16), _FEWEST_SAMPLED)
    rows, parts = runner.data.rows, len(runner)
    return lambda length: max(wanted * length // rows if rows else wanted // parts, 2)


class PartsSource(RowSource):
    """`make` gives the graph of a table of `columns`. `surveys` are those of the parts' batches."""

    objective: Summed

    def __init__(
        self,
        graph: ModelGraph,
        runner: Runner,
        make: Callable[[Any], ModelGraph],
        columns: Sequence[str],
        surveys: Sequence[tuple[int, Survey]],
    ) -> None:
        super().__init__(graph)
        exact = graph.definition.no_maximum  # So far, that is known only of the sample.
        graph.definition = replace(graph.definition, absent_rows=_ABSENT, no_maximum="")
        self.runner, self.rows = runner, sum(survey.rows for _, survey in surveys)
        self._dropped = dropped_note(survey for _, survey in surveys)
        used = list(dict.fromkeys(index for index, survey in surveys if survey.rows))
        runner.keep(used)
        whole, here = bool(graph.layout.latent.any()), runner.shards is None
        kept = self.rows * len(columns) <= _MOST_KEPT or (whole and not here)
        self._plan = PartPlan(make, tuple(columns), used[0], whole, kept, here)
        self._start()
        if exact and not whole:
            loss = self.objective.value(starting_point(graph)[0])
            if loss < _EXACT_LOSS * self.tally.weight:
                graph.definition = replace(graph.definition, no_maximum=exact)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def _start(self) -> None:
        """Make sure that the parts are those of one model, and start their programs."""
        graph = self.graph
        _require_sum(graph)
        self._call = self.runner.start(partial(Terms, self._plan))
        is_sparse = not self._plan.whole and Likelihood(graph).is_sparse
        self.objective = Summed(self._call, graph, self.rows, is_sparse)
        for name in ("digest", "_rough"):
            vars(self).pop(name, None)
        if not graph.definition.fixed or self._plan.whole or self.runner.shards is not None:
            self.digest = self._compared()

    def _compared(self) -> Digest:
        graph, digests = self.graph, []
        own = {} if graph.definition.fixed else forms(graph)
        owners = {name: np.full(len(x), -1) for name, x in graph.data.levels.items()}
        for index, outlines in self._call("outlines"):
            for outline in outlines:
                _require_alike(graph, own, outline, self.runner.name(index))
                for name, codes in outline.groups.items():
                    if (shared := codes[owners[name][codes] >= 0]).size:
                        parts = map(self.runner.name, [owners[name][shared[0]], index])
                        raise _spanning(graph, name, shared[0], *parts)
                    owners[name][codes] = index
                digests.append(outline.digest)
        return reduce(Digest.then, digests)._replace(dropped="")

    @cached_property
    def digest(self) -> Digest:
        return self._compared()

    @property
    def tally(self) -> Tally:  # type: ignore[override]
        return self.objective.counts.tally

    @property
    def notes(self) -> list[str]:
        counts = flag_notes(self.objective.counts.flags)
        return [*filter(None, [self._dropped]), *self.graph.definition.notes, *counts]

    def _like(self, graph: ModelGraph, quadrature: int | None) -> PartsSource:
        other = object.__new__(PartsSource)
        vars(other).update(vars(self), graph=graph, quadrature=quadrature)
        other._plan = replace(self._plan, quadrature=quadrature)
        other._start()
        return other

    def retraced(self) -> RowSource:
        now = build(self.graph.definition, self.graph.data)
        forms = [fingerprint(model.graph, strict=False) for model in (now, self.graph)]
        return self if forms[0] == forms[1] else self._like(now, None)

    def using(self, reml: bool, quadrature: int | None) -> RowSource:
        points = super().using(reml, quadrature).quadrature
        return self if points == self.quadrature else self._like(self.graph, points)

    def in_memory(self) -> RowSource:
        if self.runner.data.collect is None:
            self.graph.require_rows()
        return RowSource(self._plan.make(self.runner.data.collect()))  # type: ignore[misc]

    def batches(self) -> Iterator[tuple[str, Data]]:
        if not self.runner.data.parts:
            self.graph.require_rows()
        for name, table in self.runner.data.tables(self._plan.columns):
            with naming(name), suppress(NoRows):
                yield name, self._plan.make(table).data

    def log_likelihoods(self, vectors: np.ndarray, gradients: bool) -> list[np.ndarray]:
        """That of all the rows, given each whole vector; and perhaps its gradients."""
        return self.objective.total("log_likelihoods", vectors, gradients)

    @cached_property
    def _rough(self) -> Optimum | None:
        """The optimum of the sample; or of one part, since a sample breaks groups up."""
        with suppress(ValueError):
            if self._plan.whole:
                return next(answer for _, answer in self._call("optimum"))
            return RowSource(self.graph).find_optimum(None)
        return None

    def find_optimum(self, init: Mapping[str, Any] | None) -> Optimum:
        """Many starts are tried on a few rows, where they are cheap, and the best on them all."""
        # A formula knows where to start, and one part alone may lack some of its levels.
        needless = (
            init or not self.objective.size or (self._plan.whole and self.graph.definition.fixed)
        )
        if (rough := None if needless else self._rough) and rough.settled:
            start = starting_point(self.graph)[0][~self.graph.layout.latent]
            x = np.where(
                abs(rough.doubtful * rough.scale[:, None]).sum(axis=1) > 1e-3, start, rough.x
            )
            basis = None if rough.doubtful.size else rough.basis
            with suppress(NoStart):
                found = self._descend(self.objective, x, basis)
                if found.proper or (found.settled and not rough.proper):
                    return found
        return super().find_optimum(init)

    def _descend(
        self, objective: Summed, x: np.ndarray, basis: Any = None, **options: Any
    ) -> Optimum:
        if not objective.is_sparse:
            held = not (self.runner.data.parts or self._plan.whole)
            return descend_in_passes(objective, x, basis, held=held, **options)
        from probkit.infer.fitting.wide import descend_sparse

        return descend_sparse(objective, x, **options)

    def _search(self, search: Callable[..., Optimum]) -> Optimum:
        return search(self.objective, self._descend)


def _require_sum(graph: ModelGraph) -> None:
    """Raise unless the likelihood is a sum over parts that keep each group whole."""
    for name, unknown in graph.layout.unknowns.items():
        if unknown.latent and not (unknown.by and is_exchangeable(graph, unknown.by)):
            raise NotInParts(
                f"the random effect {name!r} couples rows that are in different parts. Only those "
                "of independent groups (by=, or (1 | group)) can be integrated out a part at a time"
            )
    structure = structure_of(graph)
    summarised = structure.statistic_sources
    reason = summarised and f"it uses a statistic of {listed(summarised)}, over all the rows"
    try:
        structure.require_independent("reading in parts", reason or structure.order_dependence)
    except ValueError as error:
        raise NotInParts(str(error)) from None


def _require_alike(graph: ModelGraph, own: Mapping[str, Any], other: Outline, part: str) -> None:
    if other.layout != graph.layout:
        odd = set(other.layout.quantities) ^ set(graph.layout.quantities)
        raise NotInParts(
            f"the shape of {listed(sorted({q.name for q in odd}))} depends on the rows, and "
            f"differs in {part}; give it a fixed shape, or use by="
        )
    for name in (name for name, x in other.forms.items() if own.get(name, x) != x):
        raise NotInParts(
            f"{name} depends on the rows, and differs in {part}; work out such numbers "
            "beforehand, from all the data"
        )


def _spanning(graph: ModelGraph, column: str, code: int, first: str, second: str) -> NotInParts:
    effects: Iterable[Any] = graph.layout.unknowns.values()
    name = next(x for u in effects if u.latent and u.by == column for x in u.reported)
    return NotInParts(
        f"the group {graph.data.levels[column][code]!r} of the random effect {name!r} has rows in "
        f"both {first} and {second}, so it cannot be integrated out a part at a time; write the "
        "parts so that each group lies within one"
    )

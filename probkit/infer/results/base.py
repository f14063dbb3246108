"""What a fit and a posterior share: quantities by name, a summary, and perhaps a model."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from probkit.core import tree
from probkit.core.options import interval_tails
from probkit.infer.data.partitions import NotInParts, as_partitioned, naming
from probkit.infer.fitting.sources import RowSource
from probkit.infer.graph.layout import Quantity
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.messages import suggestion
from probkit.infer.results.summary import Summary

T = TypeVar("T")
Names = str | Collection[str] | None  # Of quantities, such as "beta", or of entries: "beta[0]".


class Modelled(Protocol):
    """What a result needs of its `Model`."""

    def source(self) -> RowSource:
        """Its graph and rows, as they are now."""


class Interval(NamedTuple):
    """The two ends of an interval, each shaped like its quantity."""

    low: np.ndarray
    high: np.ndarray


def check_level(level: Any) -> None:
    """Refuse a bad first argument of `interval`, where `summary` would take names."""
    if isinstance(level, str | list | tuple | set):
        raise TypeError(
            f"interval's first argument is a level, such as 0.95, not {level!r:.60}; pick "
            "quantities with names="
        )
    interval_tails(level)


def tight(label: str) -> str:
    """The other spelling of an entry such as `b[0, 1]`: `b[0,1]`."""
    return label.replace(", ", ",")


class Result:
    """What was learnt of a model's quantities. It prints as its summary."""

    quantities: tuple[Quantity, ...]
    model: Modelled | None
    _source: RowSource | None = None  # As fitted: the model may have been traced again since.
    _saved: Any = None  # What a file said of the model.

    def summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @cached_property
    def labels(self) -> list[str]:
        """A name, such as `beta[0]`, for each entry of every unknown and derived value."""
        return [label for q in self.quantities for label in q.labels]

    @property
    def levels(self) -> dict[str, tuple[Any, ...]]:
        """The labels of the first axis of each quantity that was declared with `by=`."""
        return {q.name: q.levels for q in self.quantities if q.levels is not None}

    def by_name(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        """Internal: an array over all entries, split into its quantities."""
        parts = np.split(flat, np.cumsum([q.size for q in self.quantities])[:-1])
        return {q.name: part.reshape(q.shape).copy() for q, part in zip(self.quantities, parts)}

    def entries(self, names: Names, *kinds: str) -> np.ndarray:
        """Internal: the positions in `labels` of `names`; for None, of some `kinds`, or of all."""
        if names is None:
            wanted = [not kinds or q.kind in kinds for q in self.quantities]
            return np.flatnonzero(np.repeat(wanted, [q.size for q in self.quantities]))
        return np.array([i for _, at in self._positions(names) for i in np.ravel(at)], int)

    def _positions(self, names: str | Collection[str]) -> list[tuple[str, Any]]:
        """Each name with its positions in `labels`, in the shape of what it names."""
        known: dict[str, Any] = {label: i for i, label in enumerate(self.labels)}
        known = {tight(label): i for label, i in known.items()} | known
        known |= self.by_name(np.arange(len(self.labels)))
        names = [names] if isinstance(names, str) else names
        for name in names:
            if name not in known:
                raise ValueError(f"the model has nothing named {name!r}; {suggestion(name, known)}")
        return [(name, known[name]) for name in names]

    def _intervals(self, ends: np.ndarray, names: Names, *kinds: str) -> dict[str, Interval]:
        """`ends`, shaped (2, labels), under each of `names`; for None, as `entries` chooses."""
        if names is None:
            names = [q.name for q in self.quantities if not kinds or q.kind in kinds]
        return {
            name: Interval(*[np.array(end[at]) for end in ends])
            for name, at in self._positions(names)
        }

    def source(self, purpose: str) -> RowSource:
        """Internal: the fitted graph and rows, which `purpose` needs."""
        if self.model is None:
            raise ValueError(f"{purpose} needs the model; give it when loading, with model=")
        self._source = self._source or self.model.source()
        return self._source

    def fitted(self, purpose: str, *, rows: bool = True) -> ModelGraph:
        """Internal: the graph of that `source`. It holds all the `rows`, if they are needed."""
        graph = self.source(purpose).graph
        if rows:
            graph.require_rows()
        return graph

    def by_parts(self, data: Any, function: Callable[[Any], T], derived: bool, axis: int = 0) -> T:
        """Internal: the predictions `function(data)`. Those of rows in parts join along `axis`."""
        parts = as_partitioned(data)
        own = self.source("predict").batches() if data is None and self.model else None
        if parts is None and own is None:
            return function(data)
        structure = structure_of(self.predicting("predict", derived))
        if (
            derived
            or len(structure.row_sets) != 1
            or structure.coupling
            or structure.order_dependence
        ):
            if parts and parts.collect:
                return function(parts.collect())
            raise NotInParts(
                "predictions for rows in parts need one table of independent rows, and no derived "
                "values; give predict a DataFrame"
            )
        found = []
        for name, rows in parts.tables() if parts else own or ():
            with naming(name):
                found.append(function(rows))
        return tree.map(lambda *arrays: np.concatenate(arrays, axis), *found)

    def predicting(self, purpose: str, derived: bool) -> ModelGraph:
        """Internal: the fitted graph, or else the one from a file, which has no rows."""
        if self.model is None and self._saved is not None:
            return self._saved.graph(purpose, derived=derived)
        return self.fitted(purpose, rows=False)

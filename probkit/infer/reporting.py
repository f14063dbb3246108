"""What a fit and a posterior share: quantities by name, a summary, and perhaps a model."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from probkit.infer.layout import Quantity
from probkit.infer.messages import suggestion
from probkit.infer.summary import Summary

if TYPE_CHECKING:
    from probkit.infer.model import Model

Names = str | Collection[str] | None  # Of quantities, such as "beta", or of entries: "beta[0]".


class Result:
    """What was learnt of a model's quantities. It prints as its summary."""

    quantities: tuple[Quantity, ...]
    model: Model | None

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

    def entries(self, names: Names, *kinds: str) -> np.ndarray:
        """Internal: the positions in `labels` of `names`; for None, of some `kinds`, or of all."""
        sizes = [q.size for q in self.quantities]
        if names is None:
            wanted = [not kinds or q.kind in kinds for q in self.quantities]
            return np.flatnonzero(np.repeat(wanted, sizes))
        spans = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        known = {label: [i] for i, label in enumerate(self.labels)}
        known |= {q.name: span.tolist() for q, span in zip(self.quantities, spans)}
        names = [names] if isinstance(names, str) else names
        for name in names:
            if name not in known:
                raise ValueError(f"the model has nothing named {name!r}; {suggestion(name, known)}")
        return np.array([i for name in names for i in known[name]], int)

    def require_model(self, purpose: str) -> Model:
        """Internal: the model, which `purpose` needs."""
        if self.model is None:
            raise ValueError(f"{purpose} needs the model; give it when loading, with model=")
        return self.model

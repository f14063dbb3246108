"""A fitted model on new rows: by its graph where that shows how, and else by tracing it on them."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.core import ops
from probkit.core.context import searching
from probkit.core.fingerprint import fingerprint
from probkit.core.graph import Graph
from probkit.core.structure.replay import Replay
from probkit.core.tensor import Tensor, TensorLike
from probkit.infer.data.columns import Data, hold, lacking, same_values
from probkit.infer.graph.building import continuous
from probkit.infer.graph.by_row import ByRow, NotByRow
from probkit.infer.graph.evaluation import evaluate
from probkit.infer.graph.new_rows import open_ended, read_new
from probkit.infer.graph.observed import is_cox
from probkit.infer.graph.predictor import OwnUnknowns, Predictor, is_process, is_uncertain
from probkit.infer.graph.sites import Run, Site
from probkit.infer.graph.structure import agree, is_foreign, structure_of
from probkit.infer.graph.trace import ModelGraph, trace_model
from probkit.infer.graph.values import assign
from probkit.infer.messages import listed, warn

_SHARED_DISCRETE = (
    "other rows have no density of their own, since they share discrete unknowns with fitted ones"
)


def predictor_for(
    model: ModelGraph, data: Any, vector: np.ndarray, what: str = "laws"
) -> Predictor:
    """The model on `data`, or on its own rows. `what` is as for `ByRow`; `vector` is plausible."""
    warn_if_changed(model.written)
    if model.enumeration and not model.enumeration.by_row:
        raise ValueError(_SHARED_DISCRETE)
    if data is None:
        return Fitted(model, what)
    new = read_new(model, data, responses=what == "densities")
    same = lambda: (
        new.columns
        and all(same_values(x, model.data.columns[name]) for name, x in new.columns.items())
    )
    if model.enumeration and any(site.by for site in model.enumeration.sites.values()):
        if not same():  # Each fitted level may have had one row, but other rows would share it.
            raise ValueError(_SHARED_DISCRETE)
        return Fitted(model, what)
    try:
        try:
            found: Predictor = ByRow(model, new, what)
        except NotByRow as reason:
            found = Retraced(
                model, new, what, vector, reason.across and model.definition.missing != "impute"
            )
    except OwnUnknowns:
        if same():
            return Fitted(model, what)
        raise
    if found.linked:
        warn(
            f"new entries of {listed(found.linked)} are drawn from their prior alone, without the "
            "factor that the model puts on the fitted ones"
        )
    if found.unplaced:
        warn(
            f"the rows that meet {listed(found.unplaced)} entry by entry are taken for new levels, "
            "since no column names each of them once; to use the fitted effects, look them up, as "
            "in u[group]"
        )
    return found


def _part(run: Run, what: str) -> Run:
    """As much of a run as a prediction needs."""
    if what == "derived":
        return Run(deriveds=run.deriveds, derived_supports=run.derived_supports)
    if what == "densities":
        return Run(observations=run.observations, factors=run.factors)
    return Run(observations={name: o.unobserved() for name, o in run.observations.items()})


def _outputs(model: ModelGraph, what: str) -> list[Tensor]:
    return model.substitute.tensors(_part(model.sites, what))


def has_changed(model: ModelGraph) -> bool:
    """Whether tracing the function again would give another model."""

    def form(graph: ModelGraph) -> str | None:
        laws = _outputs(graph, "laws")
        inputs = [x for x in graph.graph.inputs if x not in graph.random]
        nodes = graph.graph.pruned(laws, effects=False).nodes
        return fingerprint(Graph(inputs, nodes, laws), strict=False)

    if model.definition.fixed:
        return False
    with contextlib.suppress(ValueError, TypeError, IndexError):
        return form(trace_model(model.definition, model.data, model.layout)) != form(model)
    return True


def warn_if_changed(model: ModelGraph) -> None:
    """Warn if the function is no longer the one that was traced."""
    if has_changed(model):
        warn(
            "the model's function no longer computes what was fitted (a global that it reads has "
            "changed, say). Fit it again; to predict under other values, make them columns"
        )


class Fitted(Predictor):
    """The model on the rows that it was fitted to. Its blocks give `what`, as for `ByRow`."""

    def __init__(self, model: ModelGraph, what: str = "laws") -> None:
        model.require_rows()
        super().__init__(model, model.data.length)
        self._what = what

    def run(self, vector: TensorLike, key: Tensor | None = None) -> Run:
        return self.model.run(vector, key)

    def blocks(self, size: int) -> list[Predictor]:
        with contextlib.suppress(NotByRow):
            if self.length > size:
                return ByRow(self.model, None, self._what).blocks(size)
        return [self]


class Retraced(Predictor):
    """The model's function, traced on the new rows alone."""

    def __init__(
        self, fitted: ModelGraph, new: Data, what: str, vector: np.ndarray, across: bool
    ) -> None:
        structure = structure_of(fitted)
        self._fitted, self._new, self._what, self._axes = fitted, new, what, structure.row_columns
        used = structure.slicer.upstream(_outputs(structure.model, what))
        for x, name in structure.unknowns.items():
            by_row = x in used and structure.row_axis(x) is not None
            if by_row and not is_process(fitted.sites.sites[name]):
                raise OwnUnknowns(name, "row", "the model does not treat its rows one by one")
        absent = [name for name in structure.row_columns if name not in new.columns]
        for name in absent:
            if structure.model.columns[name] in used:
                raise lacking(name, new.rows, grouping=name in open_ended(fitted))
        columns = {**new.columns, **{name: self._stand_in(name, 0) for name in absent}}
        super().__init__(self._traced(columns), new.length)
        run, now = fitted.sites, self.model.sites.sites
        moved = [site for site in run.sites.values() if self._moves(site)]
        grown = [s for s in run.sites.values() if s.shape != now.get(s.name, s).shape]
        if grown := [s for s in grown if not is_process(s)] + [
            s for s in moved if is_uncertain(s.prior)
        ]:
            results = run.deriveds if what == "derived" else run.observations
            self.fresh = dict.fromkeys(results, np.array(True))
            linked = fitted.slicer.upstream([*run.factors.values(), *run.prior_factors.values()])
            self.linked = [site.name for site in grown if site.value in linked]
        own = structure.model.sites.observations
        for name, site in run.observations.items() if what == "laws" else ():
            if isinstance(site.distribution, dist.GaussianProcess):
                self.fresh[name] = np.array(True)
            elif not site.batch_shape and self._axes.keys() & structure.sources([own[name].value]):
                warn(
                    f"{name!r} has one joint distribution, so the new rows are predicted as "
                    "another whole draw of it, which does not follow on from the fitted values"
                )

        for name in fitted.released.intersection(absent):
            other = self._traced(columns | {name: self._stand_in(name, 1)})
            if not all(map(agree, self._arrays(self.model, vector), self._arrays(other, vector))):
                raise lacking(name, new.rows, grouping=name in open_ended(fitted))
        nodes = [structure.slicer.nodes.get(x) for x in used & structure.from_rows]
        hidden = (
            fitted.released
            or fitted.definition.missing == "impute"
            or any(node and is_foreign(node) for node in nodes)
        )
        across = across or any(map(structure.is_statistic, used))
        if across and is_cox(fitted):
            warn(
                "a Cox regression gives no row a density: these are the terms of the partial "
                "likelihood of the given rows alone, so only their sum means anything"
            )
        elif across or (hidden and not self._same_beside_fitted(columns, vector)):
            warn(
                "the model computes across its rows (a lag, say, or a mean beside it or in NumPy), "
                "and does so afresh for the new ones, or else it reads an array by row that is no "
                "column, which stays as it was; compute such values in the table beforehand"
            )

    def _moves(self, site: Site) -> bool:
        """Whether a site is a process whose points may come from the data."""
        fitted = self._fitted
        if not is_process(site):
            return False
        made_from = fitted.slicer.upstream([site.prior.x])
        return bool(fitted.released) or not made_from.isdisjoint(fitted.columns.values())

    def _traced(self, columns: dict[str, Any]) -> ModelGraph:
        own = self._fitted
        data = replace(self._new, columns={**own.data.columns, **columns})
        model = trace_model(own.definition, data, own.written.layout)
        with searching():
            return continuous(model) if own.enumeration else model

    def _stand_in(self, name: str, shift: int) -> Any:
        """Values for a column that the new rows lack: the fitted ones at its extremes, by turns."""
        column, axis = self._fitted.data.columns[name], self._axes[name]
        length = column.shape[axis] + self._new.length - self._fitted.data.length
        if not isinstance(column, Tensor):  # A file holds only its shape.
            return column._replace(shape=(*column.shape[:axis], length, *column.shape[axis + 1 :]))
        values = column.numpy()
        first = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)[:, 0]
        rows = np.resize(np.roll([np.nanargmax(first), np.nanargmin(first)], shift), length)
        return hold(values.take(rows, axis), self._fitted.definition.device)

    def _arrays(self, model: ModelGraph, vector: np.ndarray) -> list[np.ndarray]:
        return evaluate(lambda at: model.substitute.tensors(self._run(model, at, None)), vector)

    def _same_beside_fitted(self, columns: dict[str, Any], vector: np.ndarray) -> bool:
        """Whether the new rows and the fitted ones are each as they would be without the others.

        Then it does not matter what NumPy or a callback has computed across them.
        """
        own = self._fitted.data.columns
        with contextlib.suppress(ValueError, TypeError, IndexError):
            joined = {n: ops.concat([own[n], columns[n]], axis=a) for n, a in self._axes.items()}
            # Traced alike, since only the fitted graph gives missing responses no weight.
            models = self._traced(columns | joined), self._traced({}), self.model
            for both, old, new in zip(*[self._arrays(x, vector) for x in models], strict=True):
                grown = np.flatnonzero(np.not_equal(both.shape, old.shape))
                parts = [np.concatenate([old, new], grown[0])] if grown.size else [old, new]
                if not all(agree(both, part) for part in parts):
                    return False
            return True
        return False

    def run(self, vector: TensorLike, key: Tensor | None = None) -> Run:
        return self._run(self.model, vector, key)

    def _run(self, model: ModelGraph, vector: TensorLike, key: Tensor | None) -> Run:
        vector = ops.asarray(vector, device=model.definition.device)
        replay, fitted = Replay(model.slicer, model.inputs(key=key)), self._fitted.layout.unknowns

        def as_fitted(part: Any) -> Any:
            own = self._fitted
            own.require_rows()
            return own.substitute(part, Replay(own.slicer, own.inputs(vector, key)))

        for name, site in model.sites.sites.items():
            free = fitted[name].part_of(vector)
            if self._moves(own := self._fitted.sites.sites[name]):

                def condition(site: Site, own: Site = own) -> None:
                    site.value = self.extended(as_fitted(replace(own, value=None)), site.prior, key)

                assign(model, replay, name, condition)
                continue
            if free.shape == site.free.shape:
                replay.known[site.free, None] = free
                continue

            def extend(site: Site, free: Tensor = free) -> None:
                new = site.support.bijector.inverse(self.new_value(site, key))
                site.set_free(ops.concat([free, new[len(free) :]]))

            assign(model, replay, name, extend)
        run = model.substitute(_part(model.sites, self._what), replay)
        for name, law in run.observations.items():
            if isinstance(new := law.distribution, dist.GaussianProcess):
                seen = as_fitted(self._fitted.sites.observations[name])
                process = seen.distribution
                if key is None or self._what != "laws":
                    law.distribution = process.conditional(seen.value, new.x, loc=new.loc)
                else:  # A band for the mean must include the doubt about the function.
                    law.distribution = process.around_draw(seen.value, new, self._key_of(law, key))
        return run

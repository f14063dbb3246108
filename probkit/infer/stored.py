"""How fits and posteriors are saved, and how a loaded one is given its model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from probkit.infer.fitting.sources import RowSource
from probkit.infer.formulas.model import Regression
from probkit.infer.graph.evaluation import evaluate
from probkit.infer.graph.layout import Quantity
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.messages import listed, warn
from probkit.infer.model import Model
from probkit.infer.results.fit import Fit
from probkit.infer.results.posterior import Posterior
from probkit.infer.saved import Saved, model_fields, plain_levels
from probkit.storage.kinds import Fields, StoredType, register
from probkit.storage.restoring import Mismatch

# fmt: off
_FIT = (
    "name", "estimates", "errors", "bounds", "root", "vector", "basis", "doubtful",
    "log_likelihood", "log_prior", "parameters", "observations", "observed_total", "converged",
    "notes",
)
# fmt: on
# Version 1 has none of these.
_LATER = ("singular", "quadrature", "integrated", "df", "slopes", "probabilities")
_POSTERIOR = ("name", "method", "draws", "stats", "vectors", "warnings", "notes")
_ATTRIBUTES = {"parameters": "parameter_count"}  # Where a file's field has another name.


def _quantities(quantities: Sequence[Quantity]) -> list[Fields]:
    """What a result and its model must agree on."""
    return [
        {"name": q.name, "kind": q.kind, "shape": q.shape, "levels": plain_levels(q.levels)}
        for q in quantities
    ]


def _codings(model: ModelGraph) -> dict[str, Any]:
    """The levels of every coded column, a formula's too."""
    terms = getattr(model.definition.recipe, "levels", {})
    return {name: plain_levels(levels) for name, levels in {**terms, **model.data.levels}.items()}


def _point(result: Fit | Posterior) -> tuple[np.ndarray, np.ndarray]:
    """One flat vector of a result, and the entries that its model reported there."""
    if isinstance(result, Fit):
        return result.vector, result.estimates
    entries = [np.ravel(result.draws[q.name][0, 0]) for q in result.quantities]
    return result.vectors[0, 0], np.concatenate(entries)


def _log_likelihood(source: RowSource, vector: np.ndarray) -> float:
    graph = source.graph
    if source.log_likelihoods:
        return float(source.log_likelihoods(vector[None], False)[0][0])
    return float(evaluate(lambda at: graph.run(at).log_likelihood(), vector))


def _saved(result: Fit | Posterior) -> Fields:
    """What a file says of the result's model."""
    if result._saved is not None:
        return {"origin": result._saved.origin, "saved": result._saved.fields}
    if result.model is None:
        return {"origin": None}
    graph = result.fitted("saving", rows=False)
    # A fit knows its own, so that it can be saved after its cluster has gone.
    if isinstance(result, Fit) and not graph.layout.latent.any() and not result.reml:
        own = result.log_likelihood
    else:
        own = _log_likelihood(result.source("saving"), _point(result)[0])
    origin = {"levels": _codings(graph), "data": graph.data.fingerprint(), "log_likelihood": own}
    if getattr(graph.definition.function, "version1", False):
        origin["version1"] = True
    return {"origin": origin, "saved": model_fields(result)}


def _attach(result: Fit | Posterior, model: Any) -> None:
    if not isinstance(model, Model):
        raise Mismatch(f"model= takes a pk.Model or a regression, not a {type(model).__name__}")
    origin, source = result._saved.origin, _as_saved(model, result._saved).source()
    if isinstance(result, Fit):
        source = source.using(result.reml, result.quadrature)
    graph = source.graph
    own = _codings(graph)
    for column, levels in origin["levels"].items() if origin else ():
        if own.get(column) != levels:
            raise Mismatch(
                f"column {column!r} was coded by the levels {listed(levels)}, but this model has "
                f"{listed(own.get(column, ())) or 'none'}; make the model from the data that were "
                "fitted, or give it those levels with levels="
            )
    shown = graph if isinstance(result, Fit) else graph.written
    then, now = _quantities(result.quantities), _quantities(shown.layout.quantities)
    if then != now or len(_point(result)[0]) != graph.layout.size:
        names = dict.fromkeys(q["name"] for q in then + now if q not in then or q not in now)
        raise Mismatch(
            f"it is from another model, which differs in {listed(names) or 'its unknowns'}"
        )
    if not _means_the_same(result, graph):
        raise Mismatch(
            "it is from another model, or from a regression on other data: this one gives its "
            "coordinates other meanings; make the model as it was made then"
        )
    vector = _point(result)[0]
    if origin and not _close(_log_likelihood(source, vector), origin["log_likelihood"]):
        if origin["data"] == graph.data.fingerprint():
            raise Mismatch("it is from another model: on the same data, the likelihoods differ")
        warn(
            "this model has other data than those that were fitted. Predictions for new rows hold "
            "if its function is the same, but residuals, robust errors, profiles and LOO do not"
        )
    result.model, result._source = model, source


def _as_saved(model: Model, saved: Saved) -> Model:
    """The model as the version that made a result stated it."""
    is_later = saved.fields and not (saved.origin or {}).get("version1")
    if is_later or not isinstance(model, Regression):
        return model
    try:
        return model.as_version1()
    except ValueError as error:
        raise Mismatch(f"it is from version 1, which had no such model: {error}") from None


def _means_the_same(result: Fit | Posterior, graph: ModelGraph) -> bool:
    """Whether a model reports, at a result's coordinates, what the result does."""
    vector, reported = _point(result)
    unknown = np.repeat([q.kind != "derived" for q in result.quantities], _sizes(result))
    if not isinstance(result, Fit):
        graph, vector = graph.written, result.written(graph)[1][0, 0]
    elif result.singular:  # Those on a bound are rounded to it.
        unknown &= ~np.isnan(result.errors)
    found, expected = evaluate(graph.report, vector)[unknown], reported[unknown]
    slack = 1e-12 * np.max(abs(expected), initial=0, where=np.isfinite(expected))
    return np.allclose(found, expected, rtol=1e-6, atol=slack, equal_nan=True)


def _sizes(result: Fit | Posterior) -> list[int]:
    return [quantity.size for quantity in result.quantities]


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-9, abs_tol=1e-7) or (a != a and b != b)


def _register(tag: str, cls: type, names: Sequence[str]) -> None:
    def fields(result: Any) -> Fields:
        own = {name: getattr(result, _ATTRIBUTES.get(name, name)) for name in names}
        quantities = [
            entry | {"support_given": True} if q.support_given else entry
            for q, entry in zip(result.quantities, _quantities(result.quantities))
        ]
        return own | {"quantities": quantities} | _saved(result)

    def build(saved: Fields) -> Any:
        quantities = tuple(Quantity(**entry) for entry in saved["quantities"])
        own = {
            _ATTRIBUTES.get(name, name): saved[name]
            for name in names
            if name in saved or name not in _LATER
        }
        result = cls(quantities=quantities, **own)
        if sum(_sizes(result)) != _point(result)[1].size:
            raise ValueError("its labels and its values differ in number")
        result._saved = Saved(saved.get("saved", {}), saved["origin"], _point(result)[0])
        return result

    register(StoredType(tag, cls, fields, build, attach=_attach))


_register("infer.fit", Fit, _FIT + _LATER)
_register("infer.posterior", Posterior, _POSTERIOR)

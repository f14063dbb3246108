"""A model's graph as plain data, from which another process can predict without the function.

It holds the sites' distributions by class name, and the graph that computes their arguments. Of
the fitted rows it holds the shapes and statistics, and no column that predictions do not need.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.core import ops, random
from probkit.core.context import searching
from probkit.core.dtypes import as_dtype, uint64
from probkit.core.structure.replay import Replay
from probkit.core.tensor import Tensor, wrap
from probkit.core.tracing import Spec, stage
from probkit.core.variable import Variable
from probkit.distributions.parametrised import Parametrised
from probkit.distributions.supports import Support
from probkit.infer.data.columns import Data, hold, same_values
from probkit.infer.graph.by_row import ByRow, NotByRow
from probkit.infer.graph.predictor import OwnUnknowns
from probkit.infer.graph.recorder import Recorder
from probkit.infer.graph.sites import Observation, Run, Site
from probkit.infer.graph.structure import Structure, structure_of
from probkit.infer.graph.trace import Definition, ModelGraph, trace_model
from probkit.storage.graphs import NeedsPython, require_storable
from probkit.storage.kinds import Fields, kind_of, kind_tagged

_LAW = "distributions.family"


def graph_fields(model: ModelGraph) -> Fields:
    """What a file holds of a model. Raises NeedsPython if predictions need the user's code."""
    if model.enumeration or model.definition.missing == "impute":
        raise NeedsPython("its discrete or missing values are inferred from the fitted rows")
    structure = structure_of(model)
    try:
        whole, by_row = ByRow(model, model.data, "laws").whole, True
    except OwnUnknowns as error:
        raise NeedsPython(str(error)) from None
    except NotByRow:
        whole, by_row = [], False
    if model.released and not by_row:
        raise NeedsPython(f"it reads {min(model.released)!r} through NumPy or Python")
    # Statistics are frozen for predictions, and a factor that couples rows would need them afresh.
    unscored = by_row and bool(model.sites.factors) and structure.coupling is not None
    kept = {*structure.sources(whole), *model.columns.keys() - structure.row_columns.keys()}
    columns = {
        name: x.numpy() if name in kept else {"shape": x.shape, "dtype": x.dtype.name}
        for name, x in model.data.columns.items()
        if name in model.columns
    }
    plain = int | float | str | None
    fields = {
        "name": model.definition.name,
        "missing": model.definition.missing,
        "columns": columns,
        "numbers": {name: x for name, x in model.data.columns.items() if isinstance(x, plain)},
        "length": model.data.length,
        "aligned": model.data.aligned,
        "sparse": dict(model.data.sparse),
        "headers": dict(model.data.headers),
        "hidden": bool(model.released) or unscored,
    }
    try:
        return fields | _staged(structure, by_row, derived=True)
    except NeedsPython as error:
        return fields | _staged(structure, by_row, derived=False) | {"deriveds": str(error)}


def _staged(structure: Structure, freeze: bool, *, derived: bool) -> Fields:
    """The graph, and the sites with its outputs' numbers in place of their tensors."""
    model = structure.model
    fields: Fields = {}
    traced = replace(
        model.sites, sites={n: _bare(s, structure) for n, s in model.sites.sites.items()}
    )
    if not derived:
        traced = replace(traced, deriveds={}, derived_supports={})
    inputs = [*model.columns.values(), *[site.free for site in traced.sites.values()]]
    outputs: list[Tensor] = []

    def written(x: Any) -> Any:
        if isinstance(x, Parametrised):
            try:
                own = kind_of(x).fields(x)  # type: ignore[union-attr]
            except TypeError:
                raise NeedsPython(f"its {type(x).__name__} is a class of your own") from None
            return own | {"arguments": {k: written(v) for k, v in own["arguments"].items()}}
        if isinstance(x, Tensor | Variable):
            outputs.append(wrap(x._array) if isinstance(x, Variable) else x)
            return {"output": len(outputs) - 1}
        if isinstance(x, tuple):
            return tuple(map(written, x))
        if not (isinstance(x, int | float | str | None) or (isinstance(x, Support) and x.is_fixed)):
            raise NeedsPython(f"its {type(x).__name__} is nothing that a file can hold")
        return x

    def body(key: Tensor, *args: Tensor) -> list[Tensor]:
        known = model.inputs(key=key) | {(x, None): arg for x, arg in zip(inputs, args)} | frozen
        run = model.substitute(traced, Replay(model.slicer, known))
        fields["sites"] = {
            name: [s.shape, s.free.shape, s.by, s.latent, *written((s.value, s.prior, s.support))]
            for name, s in run.sites.items()
        }
        fields["observations"] = {
            name: [o.shape, *written((o.distribution, o.value, o.weights))]
            for name, o in run.observations.items()
        }
        run.derived_supports = {n: s for n, s in run.derived_supports.items() if s.is_fixed}
        for part in ("factors", "prior_factors", "deriveds", "derived_supports"):
            fields[part] = {name: written(x) for name, x in getattr(run, part).items()}
        return outputs

    stop = structure.is_statistic if freeze else lambda x: False
    by_row = replace(traced, factors={}) if structure.coupling else traced
    fixed = [*filter(stop, model.slicer.upstream(model.substitute.tensors(by_row), stop))]
    fixed += [x for x in model.outside if x not in model.random]
    with searching():
        frozen = {
            (x, None): ops.asarray(v, device=x.device) for x, v in zip(fixed, model.settled(fixed))
        }
        staged = stage(body, [Spec((), uint64), *inputs], "the model")
    graph = staged.graph.pruned(effects=False)
    graph = type(graph)(graph.inputs[: 1 + len(inputs)], graph.nodes, graph.outputs)
    require_storable(graph)
    return fields | {"graph": graph}


def _bare(site: Site, structure: Structure) -> Site:
    """A site with no more than predictions need: its prior only if new entries may be drawn."""
    drawn = (site.latent and site.by) or structure.row_axis(site.value) is not None
    prior, support = site.prior if drawn else None, site.support
    support = None if prior is None or site.own_support else support
    return replace(site, prior=prior, support=support, init=None, view=None, sampling_prior=None)


def build_graph(fields: Fields, levels: Mapping[str, Any], recipe: Any) -> ModelGraph:
    """The inverse of `graph_fields`, with the codings of the model's columns."""
    columns = {
        name: hold(x, None)
        if isinstance(x, np.ndarray)
        else Spec(tuple(x["shape"]), as_dtype(x["dtype"]))
        for name, x in fields["columns"].items()
    }
    absent = ValueError(
        "a file holds none of the fitted rows; give predict some, or give the model when loading, "
        "with model="
    )
    columns |= fields["numbers"]
    definition = Definition(
        fields["name"], _Stored(fields), tuple(columns), None, fields["missing"], True, recipe
    )
    data = Data(columns, levels, length=fields["length"], aligned=fields["aligned"])
    data = replace(data, sparse=fields.get("sparse", {}), headers=fields.get("headers", {}))
    return trace_model(replace(definition, absent_rows=absent), data)


class _Stored:
    """A model's function that binds a stored graph."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields

    def __call__(self, m: Recorder, /, **columns: Any) -> None:
        fields, graph = self._fields, self._fields["graph"]
        columns |= {name: columns[name].packed for name in fields.get("sparse", ())}
        frees = {name: m.unknown(tuple(site[1])) for name, site in fields["sites"].items()}
        args = [random.next_key(None), *[columns[n] for n in fields["columns"]], *frees.values()]
        same = [(x.shape, x.dtype) for x in args] == [(x.shape, x.dtype) for x in graph.inputs]
        same &= all(same_values(x, columns[name]) for name, x in fields["numbers"].items())
        if not same or (m.fitted and fields["hidden"]):
            raise NeedsPython(
                "this model does not treat its rows one by one, or is given other constants, so "
                "these rows need its Python function; give it when loading, with model="
            )
        read: Callable[[Any], Any] = _Reader(graph(*args)).read
        run: Run = m.run
        for name, (shape, _, by, latent, *parts) in fields["sites"].items():
            value, prior, support = map(read, parts)
            site = Site(
                name,
                prior,
                support or getattr(prior, "support", dist.real),
                tuple(shape),
                by,
                latent,
            )
            run.sites[name] = replace(site, own_support=not support, free=frees[name], value=value)
        for name, (shape, *parts) in fields["observations"].items():
            run.observations[name] = Observation(name, *map(read, parts), shape=tuple(shape))  # type: ignore[misc]
        for part in ("factors", "prior_factors", "deriveds", "derived_supports"):
            if isinstance(fields[part], dict):
                setattr(run, part, {name: read(x) for name, x in fields[part].items()})


class _Reader:
    def __init__(self, outputs: list[Tensor]) -> None:
        self._outputs = outputs

    def read(self, x: Any) -> Any:
        """A tensor, a distribution or a setting. Constructors check what they are given."""
        if isinstance(x, tuple):
            return tuple(map(self.read, x))
        if not isinstance(x, dict):
            return x
        if "output" in x:
            return self._outputs[x["output"]]
        arguments = {name: self.read(value) for name, value in x["arguments"].items()}
        return kind_tagged(_LAW).build(x | {"arguments": arguments})  # type: ignore[union-attr]

"""Finding the terms of a density that make some unknowns a normal series, however it is written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from probkit.core import ops
from probkit.core.context import searching
from probkit.core.derivatives import grad, jvp
from probkit.core.structure.makers import Makers
from probkit.core.structure.replay import Replay
from probkit.core.tensor import Tensor
from probkit.core.tracing import stage
from probkit.infer.graph.programs import Function, ModelProgram
from probkit.infer.graph.sites import Observation, Site, total
from probkit.infer.graph.trace import ModelGraph

Term = Site | Observation | Tensor  # An unknown under its prior, an observed site, or a factor.


class NormalSeries(NamedTuple):
    """A `program` of the flat vector and of the series, which couples entries `stride` apart."""

    program: Function
    stride: int
    terms: list[Term]


def find_series(
    model: ModelGraph, sites: Sequence[Site], candidates: Sequence[Sequence[Term]]
) -> NormalSeries | None:
    """The series that `sites` make under those groups of terms that are quadratic in them.

    None unless their Hessian has one band at most, and depends on other unknowns.
    """
    like = model.vector, model.vector._replace(shape=(sum(site.free.size for site in sites),))
    reads = [_curvature_reads(_density(model, sites, group), like) for group in candidates]
    kept = [i for i, (_, itself) in enumerate(reads) if not itself]
    if not any(reads[i][0] for i in kept):
        return None
    terms = [term for i in kept for term in candidates[i]]
    program = ModelProgram(_density(model, sites, terms), *like)
    stride = _stride(program, like)
    return NormalSeries(program, stride, terms) if stride else None


def _density(model: ModelGraph, sites: Sequence[Site], terms: Sequence[Term]) -> Function:
    def density(vector: Tensor, x: Tensor) -> list[Tensor]:
        known, start = model.inputs(vector), 0
        for site in sites:
            known[site.free, None] = ops.reshape(x[start : start + site.free.size], site.free.shape)
            start += site.free.size
        found = model.substitute(list(terms), Replay(model.slicer, known))
        return [total(map(_log_density, found))]

    return density


def _log_density(term: Term) -> Tensor:
    if isinstance(term, Site):
        return term.log_prior()
    return term.log_prob() if isinstance(term, Observation) else term


def _slope(program: Function) -> Callable[[Tensor, Tensor], Tensor]:
    return grad(lambda vector, x: program(vector, x)[0], 1)


def _curvature_reads(program: Function, like: Any) -> tuple[bool, bool]:
    """Whether the Hessian in the series depends on the other unknowns, and on the series itself."""

    def product(vector: Tensor, x: Tensor, direction: Tensor) -> Tensor:
        return jvp(lambda at: _slope(program)(vector, at), (x,), (direction,))[1]

    try:
        with searching():
            staged = stage(product, [*like, like[1]], "the model")
    except (TypeError, NotImplementedError):  # NUTS needs no second derivative: it may have none.
        return True, True
    read = Makers(staged.graph).upstream(staged.results)
    return staged.graph.inputs[0] in read, staged.graph.inputs[1] in read


def _stride(program: Function, like: Any) -> int | None:
    """How far apart the entries are that the Hessian couples. With none, the series is one step."""
    from probkit.core.structure.dependence import dependence  # It imports SciPy.
    from probkit.core.structure.patterns import Pattern

    size = like[1].shape[0]
    with searching():
        graph = stage(_slope(program), like, "the model").graph
        found = dependence(graph, [None, Pattern.seed(np.arange(size), size)])[0]
    if found is None or found.counts.max() > 3:
        return None
    rows, columns = found.matrix().nonzero()
    stride, *others = set(np.abs(rows - columns).tolist()) - {0} or [size]
    return None if others or size % stride else stride

"""From a model to its Fit: search, and carry the errors to what is reported."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.core import ops
from probkit.core.bridge import on_arrays
from probkit.core.dtypes import Shape
from probkit.core.operand import Operand
from probkit.core.structure.replay import Replay
from probkit.core.tensor import Tensor
from probkit.infer.fitting.search import Optimum
from probkit.infer.fitting.sources import RowSource
from probkit.infer.graph.bases import poor_bases
from probkit.infer.graph.evaluation import along, evaluate
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.messages import listed, warn
from probkit.infer.results.base import Modelled
from probkit.infer.results.doubts import (
    ROUNDING,
    SMALL_SAMPLE,
    absent_outcomes,
    enough_without_reml,
    has_priors,
    perfect_correlations,
    perfect_doubt,
    saturated,
    scarce_by_group,
    separating_directions,
    shortfalls,
)
from probkit.infer.results.fit import Fit
from probkit.infer.results.wald import satterthwaite

_KINDS = ("param", "latent", "derived")
MOST_PARAMETERS = 10_000  # A search holds about eight matrices, which are then 800 MB each.


def fit(owner: Modelled, source: RowSource, init: Mapping[str, Any] | None) -> Fit:
    """See `Model.fit`."""
    result, doubts = estimate(source, init)
    for doubt in doubts:
        warn(doubt)
    result.model, result._source = owner, source
    return result


@np.errstate(all="ignore")  # An estimate that ran away overflows, and gets a warning of its own.
def estimate(source: RowSource, init: Mapping[str, Any] | None) -> tuple[Fit, list[str]]:
    """The fit, without its model, and the reasons to doubt it."""
    model = source.graph
    _require_size(model)
    objective = source.objective
    objective.restart()
    optimum = source.find_optimum(init)
    restriction = optimum.restriction
    log_likelihood = (
        restriction.log_likelihood if restriction else objective.log_likelihood(optimum.x)
    )
    kept = optimum.basis.shape[1]
    vector, directions = objective.complete(
        optimum.x,
        np.hstack([optimum.basis, optimum.doubtful]) if optimum.doubtful.size else optimum.basis,
    )
    quantities = model.layout.quantities
    kinds = np.repeat(np.array([q.kind for q in quantities], str), [q.size for q in quantities])
    estimates, low, high = on_arrays(described, tolerant=True)(model, vector)
    moves = along(model.report, vector, directions).T
    variance = np.einsum("ij,ij->i", moves[:, :kept], moves[:, :kept])
    if effects := objective.effects(optimum.x):
        variance += effects.variances(model.report, vector, model.layout.latent)
    labels = np.array([label for q in quantities for label in q.labels], object)
    doubts, notes, unrounded = [], source.notes, estimates
    if optimum.inside is not None:
        estimates, pinned = _on_boundary(model, optimum, vector, estimates, low, high)
        pinned &= kinds != "latent"
        variance[pinned | ((variance == 0) & (kinds == "param"))] = np.nan
        names = listed(labels[pinned & (kinds == "param")])
        where = f"boundary of the support of {names}" if names else "boundary"
        of_smooths = getattr(model.definition.function, "smooth_scales", set[str]())
        if names and of_smooths >= {*labels[pinned & (kinds == "param")]}:
            notes.append(f"With {names} at zero, the data ask for no curvature there.")
        else:
            doubts.append(
                f"The fit is singular: the likelihood is highest at the {where}, where the random "
                "effects' covariance has a lower rank. The other estimates and errors hold; "
                "simpler random effects would fit as well."
            )
    ended = perfect_correlations(model, labels, estimates)
    variance[ended], converged = np.nan, optimum.proper and not ended.any()
    doubts += map(perfect_doubt, labels[ended], estimates[ended])
    if not optimum.proper:
        first = kept + optimum.inward
        rest = replace(optimum, doubtful=optimum.doubtful[:, optimum.inward :], inward=0)
        steps = objective.complete(optimum.x, np.diag(1 / optimum.scale))[1]
        reach = np.linalg.norm(along(model.report, vector, steps), axis=0)
        # Which entries each doubtful direction moves, beyond rounding.
        moved = ~(abs(moves[:, first:]) <= ROUNDING * reach[:, None])
        moved |= saturated(model, rest, vector, unrounded, low, high)
        variance[moved.any(axis=1) & (kinds != "latent")] = np.nan
        shown = (kinds == "param") & ~ended
        bounded = (np.isfinite(low) | np.isfinite(high))[shown]
        separating = separating_directions(model, vector, directions[:, first:], steps)
        absent = absent_outcomes(model)
        if not (ended.any() or absent) or moved[shown].any():
            doubts += shortfalls(objective, rest, labels[shown], moved[shown], bounded, separating)
        doubts += absent
    if (outside := (kinds == "derived") & ((estimates < low) | (estimates > high))).any():
        variance[outside] = np.nan
        doubts.append(
            f"The estimate of {listed(labels[outside])} lies outside the support that m.derived "
            "was given, so it has no interval. That support does not constrain the fit; correct it."
        )
    doubts += poor_bases(model, vector)
    # A formula's likelihood seldom has several modes, and its effects can be very many.
    if optimum.proper and not model.definition.recipe and objective.has_other_modes(optimum.x):
        doubts.append(
            "The random effects have several modes, as they can under a mixture or beside a "
            "discrete unknown. Laplace's approximation sees only one, so the estimates and the "
            "likelihood may be far off; use sample()."
        )
    if drawn := [name for name, x in model.sites.deriveds.items() if x in model.random]:
        at = np.repeat([q.name in drawn for q in quantities], [q.size for q in quantities])
        estimates, variance = np.where(at, np.nan, estimates), np.where(at, np.nan, variance)
        notes.append(f"{listed(drawn)} is random, so it has no estimate; sample() draws it.")
    if model.enumeration:
        notes.append(f"Summed out, and in .probabilities: {listed(model.enumeration.sites)}.")
    counts, slopes = source.tally, restriction and restriction.slopes
    if converged and not restriction and counts.observations < enough_without_reml(model):
        notes.append(SMALL_SAMPLE)
    if not source.quadrature and (scarce := scarce_by_group(model, counts)):
        notes.append(
            f"With so few {scarce} a group, Laplace's approximation biases the variances; "
            "check them with fit(quadrature=15) or sample()."
        )
    result = Fit(
        name=model.definition.name,
        quantities=quantities,
        estimates=estimates,
        errors=np.sqrt(variance),
        bounds=np.stack([low, high]),
        root=moves[:, :kept] if (kinds == "param").all() else moves[kinds == "param", :kept],
        vector=vector,
        basis=optimum.basis,
        doubtful=optimum.doubtful,
        observed_total=counts.total,
        log_likelihood=log_likelihood,
        log_prior=-optimum.value - log_likelihood if has_priors(model) else 0.0,
        parameter_count=objective.size,
        observations=counts.observations,
        converged=converged,
        notes=(*notes, *doubts),
        singular=optimum.inside is not None,
        quadrature=source.quadrature,
        integrated=restriction.names if restriction else (),
        df=None
        if slopes is None
        else np.where(kinds == "latent", np.inf, satterthwaite(slopes, moves[:, :kept])),
        slopes=slopes,
        probabilities=model.enumeration.probabilities(vector) if model.enumeration else {},
    )
    return result, doubts


def failure(model: ModelGraph, observations: int, reason: str) -> Fit:
    """A Fit with no estimates."""
    quantities, size = model.layout.quantities, int((~model.layout.latent).sum())
    nothing = lambda *shape: np.full(shape, np.nan)
    entries, shown = (
        sum(q.size for q in quantities if q.kind in kinds) for kinds in (_KINDS, ["param"])
    )
    return Fit(
        name=model.definition.name,
        quantities=quantities,
        estimates=nothing(entries),
        errors=nothing(entries),
        bounds=nothing(2, entries),
        root=nothing(shown, 0),
        vector=nothing(model.layout.size),
        basis=nothing(size, 0),
        doubtful=np.eye(size),
        observed_total=math.nan,
        log_likelihood=math.nan,
        log_prior=0.0,
        parameter_count=size,
        observations=observations,
        converged=False,
        notes=(reason,),
    )


def _require_size(model: ModelGraph) -> None:
    if not model.written.layout.size and model.definition.recipe is None:
        raise ValueError("the model has no unknowns to fit; declare one with m.param")
    layout = model.layout
    sizes = {n: u.span.stop - u.start for n, u in layout.unknowns.items() if not u.latent}
    if (count := sum(sizes.values())) > MOST_PARAMETERS:
        largest = max(sizes, key=sizes.__getitem__)
        raise ValueError(
            f"the model has {count:,} parameters, {sizes[largest]:,} of them in {largest!r}, and "
            f"their dense Hessian would take {8e-9 * count**2:,.1f} GB; fit takes at most "
            f"{MOST_PARAMETERS:,}. Make it a random effect, with m.latent or (1 | group), or use "
            "sample()"
        )


def described(model: ModelGraph, vector: Tensor) -> list[Tensor]:
    """Every reported entry, and the least and the most that it could be."""
    run, replay = model.sites, Replay(model.slicer, model.inputs(vector))
    limits = lambda support, shape: _limits(model.substitute(support, replay), shape)
    ends = [s.view.bounds if s.view else limits(s.support, s.shape) for s in run.sites.values()]
    ends += [
        limits(run.derived_supports.get(n, dist.real), x.shape) for n, x in run.deriveds.items()
    ]
    values = model.reported(replay)

    def joined(parts: Any) -> Tensor:
        full = [
            ops.broadcast_to(ops.asarray(part, float, x.device), x.shape).ravel()
            if isinstance(part, Operand)
            else ops.asarray(np.full(x.shape, part, float).ravel(), device=x.device)
            for part, x in zip(parts, values)
        ]
        return ops.concat(full or [vector[:0]])

    return [joined(values), *[joined(pair[side] for pair in ends) for side in (0, 1)]]


def _limits(support: Any, shape: Shape) -> tuple[Any, Any]:
    if not support.event_ndims:
        return support.ends
    if support is dist.positive_definite:
        return np.where(np.eye(shape[-1]), 0, -np.inf), np.inf
    if support is dist.simplex:
        return 0.0, 1.0
    return (-1.0, 1.0) if support is dist.cholesky_correlation else (-np.inf, np.inf)


def _on_boundary(
    model: ModelGraph, optimum: Optimum, vector: np.ndarray, *described: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The estimates, with those that a singular optimum leaves beside a bound on it; and which."""
    inside, (estimates, *bounds) = vector.copy(), described
    inside[~model.layout.latent] = optimum.inside
    away, pinned = evaluate(model.report, inside), np.zeros(len(estimates), bool)
    for bound in bounds:
        near = np.isfinite(bound) & (abs(estimates - bound) < 1e-5 * abs(away - bound))
        estimates, pinned = np.where(near, bound, estimates), pinned | near
    return estimates, pinned

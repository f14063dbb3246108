"""From a model to its Fit: search, carry the errors to what is reported, and say what is amiss."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.core import ops
from probkit.core.bridge import on_arrays
from probkit.core.context import searching
from probkit.core.dtypes import Shape
from probkit.core.operand import Operand
from probkit.core.structure.replay import Replay
from probkit.core.tensor import Tensor
from probkit.core.tracing import stage
from probkit.infer.fitting.objective import Objective
from probkit.infer.fitting.roles import coefficients, is_normal
from probkit.infer.fitting.search import Optimum
from probkit.infer.fitting.sources import RowSource
from probkit.infer.graph.bases import poor_bases
from probkit.infer.graph.evaluation import CELLS, along, evaluate
from probkit.infer.graph.observed import Tally
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.messages import listed, warn
from probkit.infer.results.base import Modelled
from probkit.infer.results.fit import Fit
from probkit.infer.results.wald import satterthwaite

_KINDS = ("param", "latent", "derived")
_FEW_BINARY_ROWS = 10  # A group. With two, a standard deviation of 3 comes out a fifth too low.
_FEW_COUNTS = 2  # In all, a group. With one, a deviation comes out up to a sixth too high.
_ROUNDING = 1e-5  # A direction's effect, as a share of the coordinates', that is only its error.
_PERFECT = 1e-7  # From 1 or -1. A search that runs a correlation there stops nearer than this.
_CERTAIN = 1e-6  # A log probability this near zero is below what a settled search leaves to gain.
SMALL_SAMPLE = "In a sample this small, variances and errors are too low; see fit(reml=True)."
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
    ended = _perfect_correlations(model, labels, estimates)
    variance[ended], converged = np.nan, optimum.proper and not ended.any()
    doubts += map(_perfect_doubt, labels[ended], estimates[ended])
    if not optimum.proper:
        first = kept + optimum.inward
        rest = replace(optimum, doubtful=optimum.doubtful[:, optimum.inward :], inward=0)
        steps = objective.complete(optimum.x, np.diag(1 / optimum.scale))[1]
        reach = np.linalg.norm(along(model.report, vector, steps), axis=0)
        # Which entries each doubtful direction moves, beyond rounding.
        moved = ~(abs(moves[:, first:]) <= _ROUNDING * reach[:, None])
        moved |= _saturated(model, rest, vector, unrounded, low, high)
        variance[moved.any(axis=1) & (kinds != "latent")] = np.nan
        shown = (kinds == "param") & ~ended
        bounded = (np.isfinite(low) | np.isfinite(high))[shown]
        separating = _separating(model, vector, directions[:, first:], steps)
        absent = _absent_outcomes(model)
        if not (ended.any() or absent) or moved[shown].any():
            doubts += _doubts(objective, rest, labels[shown], moved[shown], bounded, separating)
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
    if not source.quadrature and (scarce := _scarce_by_group(model, counts)):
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
        log_prior=-optimum.value - log_likelihood if _has_priors(model) else 0.0,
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


def _has_priors(model: ModelGraph) -> bool:
    own = [site.prior for site in model.sites.sites.values() if not site.latent]
    return any(prior is not None for prior in own) or bool(model.sites.prior_factors)


def enough_without_reml(model: ModelGraph) -> float:
    """The observations with fewer of which REML would widen a normal model's intervals by 2%."""
    if not is_normal(model) or _has_priors(model):
        return 0
    unknowns = model.layout.unknowns
    count = sum(math.prod(unknowns[name].free_shape) for name in coefficients(model))
    if not 0 < count < int((~model.layout.latent).sum()):
        return 0
    few_levels = any(u.shape[0] < 50 for u in unknowns.values() if u.latent and u.by)
    return math.inf if few_levels else 50 * (count / 2 + 1.2)


def _outcome_supports(model: ModelGraph) -> dict[str, tuple[bool, bool]]:
    """Whether each observed site's is discrete, and whether it has no upper bound.

    A support may compute its bounds, which the placeholders in `model.sites` do not allow.
    """
    found = {}

    def look(vector: Tensor) -> None:
        for name, site in model.run(vector).observations.items():
            support = site.uncensored.support
            found[name] = support.is_discrete, support.is_discrete and support.high is None

    with searching():
        stage(look, [model.vector], "the model")
    return found


def _scarce_by_group(model: ModelGraph, counts: Tally) -> str:
    """What each level of a random effect has too few of for Laplace's approximation, if any."""
    laws = [site.uncensored for site in model.sites.observations.values()]
    effects = {name: u for name, u in model.layout.unknowns.items() if u.latent}
    supports = _outcome_supports(model).values() if effects else ()
    if not (discrete := all(is_discrete for is_discrete, _ in supports)):
        # Only a bounded effect is then far from normal, given one row.
        effects = {n: u for n, u in effects.items() if model.sites.sites[n].support != dist.real}
    if not (effects and laws) or (model.definition.recipe and not discrete):
        return ""
    levels = [u.shape[0] for u in effects.values() if u.by]
    if not model.definition.recipe:  # Each row may have an effect of its own.
        structure = structure_of(model)
        levels += [
            a.count for x, a in structure.reach.leaves if structure.unknowns.get(x) in effects
        ]
    most = max(levels, default=0)
    if not discrete:
        return "rows" * (counts.observations <= most)
    if all(isinstance(law, dist.Bernoulli) for law in laws):
        return "binary rows" * (counts.observations < _FEW_BINARY_ROWS * most)
    unbounded = all(is_open for _, is_open in supports)
    return "counts" * (unbounded and counts.total < _FEW_COUNTS * most)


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


def _absent_outcomes(model: ModelGraph) -> list[str]:
    """The doubt about levels of a formula's response that none of these rows has, if any."""
    recipe, columns = model.definition.recipe, model.data.columns
    if not (recipe and recipe.outcomes) or model.definition.absent_rows:
        return []
    weights = columns["weights"].numpy() if "weights" in columns else None
    counts = np.bincount(columns["y"].numpy().astype(int), weights, len(recipe.outcomes))
    if not (absent := [level for level, count in zip(recipe.outcomes, counts) if not count]):
        return []
    return [
        f"No row has the response {listed(absent)}, so the likelihood is highest where that has no "
        "chance at all. Merge it with another level, or make a new regression from these rows."
    ]


def _perfect_correlations(
    model: ModelGraph, labels: np.ndarray, estimates: np.ndarray
) -> np.ndarray:
    """Which entries are correlations of `ar1` effects that have run to 1 or -1.

    Rounding swamps the likelihood's shape there, so probes of it cannot tell what happened.
    """
    names = [site.name for site in model.sites.sites.values() if site.is_autocorrelation]
    ended = abs(abs(estimates) - 1) < _PERFECT
    ended[ended] = [label in names for label in labels[ended]]
    return ended


def _perfect_doubt(label: str, rho: float) -> str:
    cure = (
        "each group's effect never changes. A random intercept, (1 | group), fits as well"
        if rho > 0
        else "each group's effect only changes its sign at each step. A random slope on that sign, "
        "(0 + I((-1) ** time) | group), fits as well"
    )
    return (
        f"The correlation {label!r} has run to {rho:+.0f}, the boundary of its support, where no "
        f"standard error applies: {cure}; or give the correlation a prior."
    )


def _saturated(
    model: ModelGraph,
    optimum: Optimum,
    vector: np.ndarray,
    estimates: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
) -> np.ndarray:
    """Entries that sit on a bound so exactly that only a long step back would move them."""
    fixed, found = ~model.layout.latent, []
    on_bound = np.isclose(estimates, low, 1e-12, 0) | np.isclose(estimates, high, 1e-12, 0)
    for direction in optimum.doubtful.T:
        back = vector.copy()
        back[fixed] = np.where(direction, 0.0, optimum.x)
        found.append(
            on_bound & (evaluate(model.report, back) != estimates) if on_bound.any() else on_bound
        )
    return np.array(found, bool).reshape(-1, len(estimates)).T


def _separating(
    model: ModelGraph, vector: np.ndarray, doubtful: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Which `doubtful` directions change the chance of an outcome that is fitted as certain.

    Along a redundant one no chance changes, however small. `steps` are the coordinates' own.
    """
    names = [name for name, (discrete, _) in _outcome_supports(model).items() if discrete]
    found = np.zeros(doubtful.shape[1], bool)
    if not names or not found.size:
        return found

    def log_chances(at: Tensor) -> Tensor:
        run = model.run(at)
        return ops.concat([run.observations[name].log_prob().ravel() for name in names])

    terms = evaluate(log_chances, vector)
    if not (certain := np.flatnonzero(terms > -_CERTAIN)).size:
        return found
    # Very many are thinned, evenly from the least certain on, to bound the memory.
    certain = certain[np.argsort(terms[certain])][:: 1 + certain.size * steps.shape[1] // CELLS]
    slopes = lambda basis: abs(along(lambda at: log_chances(at)[certain], vector, basis))
    return (slopes(doubtful) > _ROUNDING * slopes(steps).max(axis=0)).any(axis=1)


def _doubts(
    objective: Objective,
    optimum: Optimum,
    labels: np.ndarray,
    moved: np.ndarray,
    bounded: np.ndarray,
    separating: np.ndarray,
) -> list[str]:
    """A sentence for each way in which the optimum falls short of a strict maximum."""
    if optimum.reason:
        return [optimum.reason]
    if not optimum.settled:
        where = f" in {listed(labels[moved.any(axis=1)])}" if moved.any() else ""
        return [
            f"The fit did not converge{where}: the derivatives where the search ended show no "
            "maximum. The likelihood may rise without limit (an exact fit, with a scale heading "
            "for zero), or peak at a kink or an edge. Add priors, or try other values of init=."
        ]

    def change(step: np.ndarray) -> float:
        """A whole step may round a parameter to a bound that is invalid, where half does not."""
        value = objective.value(optimum.x + step)
        return (
            value if np.isfinite(value) else objective.value(optimum.x + step / 2)
        ) - optimum.value

    def rises(step: np.ndarray) -> list[bool]:
        return [not change(s * step) < 1e-4 for s in (1, -1)]

    # Under complete separation no one direction leads onwards, but all of them together do.
    onwards = (
        optimum.doubtful
        @ np.linalg.lstsq(optimum.scale[:, None] * optimum.doubtful, optimum.scale * optimum.x)[0]
    )
    escaping = rises(onwards) == [False, True]
    flat, endless = np.zeros((2, len(labels)), bool)
    endless[:] = moved[:, separating].any(axis=1)
    for direction, entries in zip(optimum.doubtful.T[~separating], moved.T[~separating]):
        sides = sum(rises(direction / np.max(abs(direction) / np.maximum(abs(optimum.x), 1e-3))))
        (endless if sides == 1 or (sides and escaping) else flat)[entries] = True
    if escaping and (endless & ~bounded).any():  # Once outcomes are settled, nothing else shows.
        endless |= flat
    doubts = []
    if (edge := endless & bounded).any():
        doubts.append(
            f"The likelihood is highest at the boundary of the support of {listed(labels[edge])}, "
            "where no standard error applies. A simpler model may do, or use a prior or "
            "interval(method='profile')."
        )
    if (loose := endless & ~bounded).any():
        doubts.append(
            f"There is no finite estimate of {listed(labels[loose])}: the likelihood keeps rising "
            "towards infinity, as it does under separation, when a predictor settles some outcomes "
            "exactly. Add a prior, or merge or remove that predictor."
        )
    if (ridge := flat & ~endless).any() or not doubts:
        doubts.append(
            f"The model is not identified in {listed(labels[ridge]) or 'some direction'}: other "
            "values fit the data as well, so the estimates are arbitrary. Remove a redundant "
            "parameter, or add a prior."
        )
    return doubts

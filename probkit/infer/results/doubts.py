"""What may be amiss with a fit: no strict maximum, or too few data for its approximations."""

from __future__ import annotations

import math

import numpy as np

from probkit import distributions as dist
from probkit.core import ops
from probkit.core.context import searching
from probkit.core.tensor import Tensor
from probkit.core.tracing import stage
from probkit.infer.fitting.objective import Objective
from probkit.infer.fitting.roles import coefficients, is_normal
from probkit.infer.fitting.search import Optimum
from probkit.infer.graph.evaluation import CELLS, along, evaluate
from probkit.infer.graph.observed import Tally
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.messages import listed

_FEW_BINARY_ROWS = 10  # A group. With two, a standard deviation of 3 comes out a fifth too low.
_FEW_COUNTS = 2  # In all, a group. With one, a deviation comes out up to a sixth too high.
ROUNDING = 1e-5  # A direction's effect, as a share of the coordinates', that is only its error.
_PERFECT = 1e-7  # From 1 or -1. A search that runs a correlation there stops nearer than this.
_CERTAIN = 1e-6  # A log probability this near zero is below what a settled search leaves to gain.
_RISE = 1e-4  # In the objective: far above an inner search's noise, and below any test's notice.
_HALVINGS = 60  # Of a step. They exhaust its digits.
_TANGENTS = 4  # Of a rise's own length. That far back, a power up to the fourth has ended,
_LEFT = 1e-3  # while a tail has well over this share left: an exponential has 2%.
SMALL_SAMPLE = "In a sample this small, variances and errors are too low; see fit(reml=True)."


def has_priors(model: ModelGraph) -> bool:
    """Whether anything but the random effects has one."""
    own = [site.prior for site in model.sites.sites.values() if not site.latent]
    return any(prior is not None for prior in own) or bool(model.sites.prior_factors)


def enough_without_reml(model: ModelGraph) -> float:
    """The observations with fewer of which REML would widen a normal model's intervals by 2%."""
    if not is_normal(model) or has_priors(model):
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


def scarce_by_group(model: ModelGraph, counts: Tally) -> str:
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


def absent_outcomes(model: ModelGraph) -> list[str]:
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


def perfect_correlations(
    model: ModelGraph, labels: np.ndarray, estimates: np.ndarray
) -> np.ndarray:
    """Which entries are correlations of `ar1` effects that have run to 1 or -1.

    Rounding swamps the likelihood's shape there, so probes of it cannot tell what happened.
    """
    names = [site.name for site in model.sites.sites.values() if site.is_autocorrelation]
    ended = abs(abs(estimates) - 1) < _PERFECT
    ended[ended] = [label in names for label in labels[ended]]
    return ended


def perfect_doubt(label: str, rho: float) -> str:
    """What to say of one of the `perfect_correlations`."""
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


def saturated(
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


def separating_directions(
    model: ModelGraph, vector: np.ndarray, doubtful: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Which `doubtful` directions change the chance of an outcome that is fitted as certain.

    Along a redundant one no chance changes, however small. `steps` are the coordinates' own.
    """
    found = np.zeros(doubtful.shape[1], bool)
    supports = _outcome_supports(model) if found.size else {}
    if not (names := [name for name, (discrete, _) in supports.items() if discrete]):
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
    return (slopes(doubtful) > ROUNDING * slopes(steps).max(axis=0)).any(axis=1)


def _is_level_up_to_an_edge(objective: Objective, optimum: Optimum, step: np.ndarray) -> bool:
    """Whether the rise along a step starts at a point, as where a knot meets the first row.

    From a limit at infinity it has no start, but fades away.
    """
    low, high = 0.0, 1.0
    for _ in range(_HALVINGS):
        share = (low + high) / 2
        value, gradient = objective.value_and_grad(optimum.x + share * step)
        if _RISE / 2 < (rise := value - optimum.value) < 2 * _RISE and gradient @ step > 0:
            back = optimum.x + (share - _TANGENTS * rise / (gradient @ step)) * step
            return objective.value(back) - optimum.value < _LEFT * rise
        low, high = (share, high) if rise < _RISE else (low, share)
    return False


def shortfalls(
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
        ahead, behind = (not change(s * step) < _RISE for s in (1, -1))
        if ahead != behind and _is_level_up_to_an_edge(objective, optimum, step * (ahead - behind)):
            return [False, False]  # A ridge with an end is still a ridge.
        return [ahead, behind]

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

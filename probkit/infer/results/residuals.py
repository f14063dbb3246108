"""A fit's residuals."""

from __future__ import annotations

import math

import numpy as np

from probkit import distributions as dist
from probkit.core import ops, random
from probkit.core.random import Seed
from probkit.core.tensor import Tensor
from probkit.distributions.quantiles import Level
from probkit.infer.graph.evaluation import evaluate
from probkit.infer.graph.prediction import Fitted
from probkit.infer.graph.predictor import entry_law
from probkit.infer.graph.sites import Observation
from probkit.infer.results.bands import centre
from probkit.infer.results.point import PointEstimate

# Any number that no sampler folds in. Data may have been drawn from the same seed, and a value's
# place within its range must not come from the numbers that chose the value.
_STREAM = 2**48


def residuals(fit: PointEstimate, kind: str, seed: Seed) -> dict[str, np.ndarray]:
    """See `Fit.residuals`."""
    if kind not in ("quantile", "response"):
        raise ValueError(f"kind must be 'quantile' or 'response', not {kind!r}")
    if fit.fitted("residuals").enumeration:
        raise NotImplementedError(
            "a model with discrete unknowns has no residuals; use dist.Mixture"
        )
    own = Fitted(fit.fitted("residuals"))
    generator = random.Generator(random.fold_in(random.next_key(seed), _STREAM))

    def of(site: Observation) -> Tensor:
        if kind == "quantile":
            return _quantile_residual(site, generator)
        value, expected = _in_turn(site), centre(site)
        if isinstance(entry_law(site), dist.Categorical):
            value = value[..., None] == ops.arange(expected.shape[-1], device=value.device)
        return value - expected

    every = lambda vector: {name: of(o) for name, o in own.run(vector).observations.items()}
    return {name: np.array(values) for name, values in evaluate(every, fit.vector).items()}


def _in_turn(site: Observation) -> Tensor:
    """A site's data. Angles move into the one turn that their tails and mean refer to."""
    law, value = entry_law(site), ops.asarray(site.value)
    if isinstance(law, dist.VonMises):
        return law.loc + (value - law.loc + math.pi) % math.tau - math.pi
    parts = law._components() if isinstance(law, dist.Distribution) else ()
    if any(isinstance(part, dist.VonMises) for _, part in parts):
        raise NotImplementedError(
            f"site {site.name!r} mixes angles that have no turn in common, so it has no residuals"
        )
    return value


def _quantile_residual(site: Observation, seed: Seed) -> Tensor:
    """The normal score of a value's place in its distribution (Dunn and Smyth, 1996)."""
    law, value = entry_law(site), ops.astype(_in_turn(site), float)
    if law.event_shape:
        raise NotImplementedError(f"site {site.name!r} is multivariate; use kind='response'")
    # Just below a continuous value, so that a mass there, as at a Tweedie's zero, is spread out.
    previous = value - 1 if law.support.is_discrete else ops.nextafter(value, -math.inf)
    # In logarithms, so that a far outlier's score is finite.
    below, above = ([tail(previous), tail(value)] for tail in (law.log_cdf, law.log_sf))
    # A censored range runs from the top of the value's own to one end of the distribution.
    for mask, logs in zip(site.distribution._censoring(), [(-math.inf, 0), (0, -math.inf)]):
        below[0], above[0] = ops.where(mask, logs[0], below[0]), ops.where(mask, logs[1], above[0])
    chance = random.uniform(value.shape, seed=seed, device=value.device)
    mixed = lambda a, b: ops.logaddexp(ops.log1p(-chance) + a, ops.log(chance) + b)
    return Level.of_logs(mixed(*below), mixed(*above)).normal()

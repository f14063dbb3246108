"""Sandwich covariances that allow for each row's leverage (MacKinnon and White, 1985)."""

from __future__ import annotations

import numpy as np

from probkit import distributions as dist
from probkit.core.tensor import Tensor
from probkit.infer.graph.evaluation import along, evaluate
from probkit.infer.graph.sites import Observation
from probkit.infer.graph.structure import structure_of
from probkit.infer.results.point import PointEstimate
from probkit.infer.results.predictions import centre

_NEGLIGIBLE = 1e-8  # Of a direction that does not move the means, and of 1 less a whole leverage.


def corrected_products(fit: PointEstimate, kind: str) -> np.ndarray:
    """The middle of the sandwich "HC2" or "HC3", in the fit's basis.

    Leverages are those of the weighted least squares that the means and variances imply.
    """
    source = fit.source(f"cov({kind!r})")
    model, (objective, x) = source.graph, fit.attached(f"cov({kind!r})")
    sites = list(model.sites.observations.values())
    simple = len(sites) == 1 and len(sites[0].shape) == 1 and not model.sites.factors
    if (
        not simple
        or model.layout.latent.any()
        or objective.remote
        or isinstance(sites[0].uncensored, dist.Categorical)
    ):
        raise ValueError(
            f"{kind} needs rows in memory, each with one observed number, and no random effects; "
            "use 'HC1' or 'cluster'"
        )
    scores, used = objective.scores(x, fit.basis, None)[0], structure_of(model).weighted_rows()  # type: ignore[attr-defined]

    def site(at: Tensor) -> Observation:
        return model.run(at).observations[sites[0].name]

    def variance(at: Tensor) -> Tensor:
        own = site(at)
        return own.uncensored.variance() / (1 if own.weights is None else own.weights)

    with np.errstate(divide="ignore"):
        spreads = np.broadcast_to(np.sqrt(evaluate(variance, x)), used.shape)[used]
    if not np.isfinite(spreads).all():
        raise ValueError(f"{kind} needs a finite variance in every row; use 'HC1'")
    # A row that cannot vary, as with no trials, has no leverage.
    slopes = along(lambda at: centre(site(at)), x, fit.basis)[:, used]
    slopes = slopes / np.where(spreads > 0, spreads, np.inf)
    _, values, directions = np.linalg.svd(slopes, full_matrices=False)
    rest = 1 - np.sum(directions[values > _NEGLIGIBLE * values[0]] ** 2, axis=0)
    if rest.min() < _NEGLIGIBLE:
        row = model.data.rows.name(int(np.flatnonzero(used)[rest.argmin()]))
        raise ValueError(f"{row} alone settles a coefficient, so {kind} is undefined; use 'HC1'")
    scores = scores / rest ** (0.5 if kind == "HC2" else 1)
    return np.asarray(scores @ scores.T)

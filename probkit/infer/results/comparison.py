"""Comparing fits of the same observations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from probkit.core import special
from probkit.infer.graph.observed import Digest, require_same
from probkit.infer.messages import warn
from probkit.infer.results.base import Result
from probkit.infer.results.fit import Fit
from probkit.infer.results.summary import Summary
from probkit.infer.results.survival import null_partial_likelihood


class LikelihoodRatio(NamedTuple):
    """Twice the gain in log likelihood, the number of extra parameters, and the p-value."""

    statistic: float
    df: int
    pvalue: float


def likelihood_ratio_test(first: Fit, second: Fit) -> LikelihoodRatio:
    """The chi-squared test of a model against a larger one that contains it, in either order.

    Where the smaller model lies on the larger one's boundary, as it does when a variance is zero,
    the p-value is too large: about double, for one variance.

    >>> sample = [1.2, 0.4, 2.2, 1.9, 0.8, 1.4]
    >>> free = pk.fit_distribution(pk.distributions.Normal, sample)
    >>> centred = pk.fit_distribution(pk.distributions.Normal, sample, loc=0)
    >>> pk.likelihood_ratio_test(centred, free)
    LikelihoodRatio(statistic=10.36..., df=1, pvalue=0.00128...)
    """
    _require_comparable([first, second])
    small, large = sorted([first, second], key=lambda fit: fit.parameter_count)
    df = large.parameter_count - small.parameter_count
    statistic = 2 * (large.log_likelihood - small.log_likelihood)
    if not df:
        raise ValueError(
            "both fits have as many parameters, so neither contains the other; use AIC"
        )
    if small.log_prior or large.log_prior:
        warn("a likelihood-ratio test assumes maximum likelihood, but these fits used priors")
    elif statistic < -1e-4:
        raise ValueError("the larger model fits worse, so it does not contain the smaller; use AIC")
    statistic = max(statistic, 0.0)
    return LikelihoodRatio(statistic, df, float(special.gammaincc(df / 2, statistic / 2)))


def compare(*fits: Result | Mapping[str, Result] | Sequence[Result]) -> Summary:
    """A table of fits, best AIC first. Give them one by one, or as a mapping from names.

    `weight` is the Akaike weight: each model's share of the evidence among these.

    Posteriors are compared by leave-one-out cross-validation, highest `elpd` first. `delta_elpd` is
    the shortfall from the best, with the standard error `delta_stderr`, and `weight` is the share
    in the mixture that predicts best (stacking).
    """
    given: Any = fits[0] if len(fits) == 1 and not isinstance(fits[0], Result) else fits
    found = list(given.values() if isinstance(given, Mapping) else given)
    posteriors = bool(found) and all(
        isinstance(x, Result) and not isinstance(x, Fit) for x in found
    )
    if not posteriors:
        _require_comparable(found)
    names = [str(name) for name in given] if isinstance(given, Mapping) else [f.name for f in found]
    names = [f"{name} ({i + 1})" if names.count(name) > 1 else name for i, name in enumerate(names)]
    if posteriors:
        from probkit.infer.results.loo_table import loo_table

        return loo_table(names, found)
    names, found = map(list, zip(*sorted(zip(names, found), key=lambda pair: pair[1].aic)))
    excess = np.array([fit.aic - found[0].aic for fit in found])
    columns = {
        "parameters": [fit.parameter_count for fit in found],
        "log_likelihood": [fit.log_likelihood for fit in found],
        "aic": [fit.aic for fit in found],
        "bic": [fit.bic for fit in found],
        "delta_aic": excess,
        "weight": np.exp(-excess / 2) / np.exp(-excess / 2).sum(),
    }
    formats = dict.fromkeys(list(columns)[1:], ".2f") | {"weight": ".3f"}
    notes = [f"{name} found no strict maximum." for name, f in zip(names, found) if not f.converged]
    facts = {"Observations": f"{found[0].observations:,}"}
    return Summary("Fits compared", names, columns, formats=formats, facts=facts, notes=notes)


def _require_comparable(fits: Sequence[Fit]) -> None:
    if any(isinstance(fit, Result) and not isinstance(fit, Fit) for fit in fits):
        raise TypeError(
            "only results of fit() can be compared by their likelihoods; compare posteriors "
            "with each other, by pk.compare or first.loo().difference(second.loo())"
        )
    if not fits or not all(isinstance(fit, Fit) for fit in fits):
        raise TypeError("only results of fit() can be compared, and at least one is needed")
    counts = sorted({fit.observations for fit in fits})
    if len(counts) > 1:
        raise ValueError(
            f"these fits used different numbers of observations, {counts}, so their likelihoods "
            "cannot be compared; drop the same rows for all of them"
        )
    if len({frozenset(fit.integrated) for fit in fits}) > 1:
        raise ValueError(
            "restricted likelihoods can be compared only with each other, and for the same "
            "coefficients; fit each model with reml=False to compare those"
        )
    totals = [fit.observed_total for fit in fits]
    if not np.allclose(totals, totals[0], rtol=1e-9, atol=0):
        raise ValueError(
            "these fits observed different values (y and log(y), say), so their likelihoods "
            "cannot be compared; fit each model to the same response"
        )
    require_same([_observed(fit) for fit in fits], "fits")
    nulls = [null_partial_likelihood(f.fitted("compare", rows=False)) for f in fits if f.model]
    if not np.allclose(nulls, nulls[:1], rtol=1e-9, atol=0, equal_nan=True):
        raise ValueError(
            "a Cox model's partial likelihood can be compared only with that of another Cox model "
            "with the same strata and entry times"
        )


def _observed(fit: Fit) -> Digest | None:
    """What a fit observed. A file of the first format does not say."""
    if fit._saved is not None:
        return fit._saved.observed
    return None if fit.model is None else fit.source("a comparison").digest

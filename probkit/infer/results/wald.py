"""Wald intervals and tests, on a scale that stretches a quantity's bounds to infinity."""

from __future__ import annotations

from statistics import NormalDist
from typing import Any

import numpy as np

from probkit.core.options import interval_tails


def critical_value(level: float, df: Any = None) -> Any:
    """How many standard errors an interval reaches each way; under Student's t, given `df`."""
    if df is None:
        return NormalDist().inv_cdf(interval_tails(level)[1])
    return critical_t(interval_tails(level)[0], df)


def critical_t(tail: Any, df: Any) -> np.ndarray:
    """The value of t that is exceeded with the chance `tail`."""
    from scipy.special import stdtrit

    return -stdtrit(df, tail)


def satterthwaite(slopes: np.ndarray | None, moves: np.ndarray, variance: Any = None) -> Any:
    """The degrees of freedom of estimates, from their gradients in a fit's basis on a last axis.

    `slopes` are as in `Restriction`. What does not move with the coefficients has infinitely many.
    """
    if slopes is None:
        return np.full(moves.shape[:-1], np.inf)
    own = moves[..., : slopes.shape[1]]
    squares = sum(np.vecdot(own @ slope, own) ** 2 for slope in slopes)
    variance = np.sum(moves**2, axis=-1) if variance is None else variance
    with np.errstate(all="ignore"):
        return np.nan_to_num(2 * variance**2 / squares, nan=np.inf, posinf=np.inf)


def wald(
    estimate: np.ndarray, error: np.ndarray, bounds: Any, level: float, df: Any = None
) -> np.ndarray:
    """The ends of intervals that are symmetric on the plain, log or logit scale."""
    low, high = bounds
    step = np.multiply.outer([-1.0, 1.0], critical_value(level, df) * error)
    with np.errstate(all="ignore"):
        above, below = estimate - low, high - estimate
        odds = above / below * np.exp(step / above + step / below)
        # The scale stretches without limit around an estimate that has rounded to its bound.
        rounded = ((above == 0) | (below == 0)) & np.isfinite(step)
        floor, ceiling = np.isfinite(low), np.isfinite(high)
        return np.select(
            [step == 0, rounded, floor & ceiling, floor, ceiling],
            [
                estimate,
                np.where(step < 0, low, high),
                low + (high - low) / (1 + 1 / odds),
                low + above * np.exp(step / above),
                high - below * np.exp(-step / below),
            ],
            estimate + step,
        )


def z_scores(estimate: np.ndarray, error: np.ndarray, bounds: Any) -> np.ndarray:
    """Distances from zero in standard errors, on the same scale, so tests and intervals agree."""
    low, high = bounds
    with np.errstate(all="ignore"):
        distance = np.log1p(-estimate / low) - np.log1p(-estimate / high)
        slope = 1 / (estimate - low) + 1 / (high - estimate)
        scaled = np.where(np.isinf(low) & np.isinf(high), estimate, distance / slope)
        return np.where(error > 0, scaled / error, np.nan)


def two_sided(t: np.ndarray, df: np.ndarray) -> np.ndarray:
    """The p-values of Student's t."""
    from scipy.special import stdtr

    return 2 * stdtr(df, -abs(t))

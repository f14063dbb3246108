"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, 2024), and LOO."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from probkit.infer.graph.observed import Digest, require_same

_SHORTEST_TAIL = 5
_SMALLEST_LOG = math.log(np.finfo(float).tiny)


def log_sum_exp(x: np.ndarray) -> float:
    """The log of the sum of the exponentials of a vector."""
    top = x.max()
    return float(top + np.log(np.exp(x - top).sum())) if np.isfinite(top) else float(top)


def reliable_k(draws: int) -> float:
    """The largest Pareto k at which this many draws give a usable estimate."""
    return min(1 - 1 / math.log10(max(draws, 10)), 0.7)


def smooth(log_ratios: np.ndarray, efficiency: float = 1.0) -> tuple[np.ndarray, float]:
    """Normalised log weights whose tail follows a fitted Pareto law, and that law's shape k.

    `efficiency` is the effective sample size for each draw. k is infinite where there is no
    telling, and minus infinity where the ratios are all equal, so that there is no tail.
    """
    count, top = len(log_ratios), log_ratios.max()
    if not np.isfinite(top):
        return np.full(count, np.nan), math.inf
    x = log_ratios - top
    length = min(math.ceil(min(count / 5, 3 * math.sqrt(count / efficiency))), count - 1)
    cutoff = max(np.partition(x, -length - 1)[-length - 1], _SMALLEST_LOG)
    tail = np.flatnonzero(x > cutoff)
    if length >= _SHORTEST_TAIL and cutoff > -1e-9:
        k = -math.inf
    elif len(tail) < _SHORTEST_TAIL:
        k = math.inf
    else:
        tail = tail[np.argsort(x[tail])]
        k, scale = _fit_pareto(np.exp(x[tail]) - math.exp(cutoff))
        if math.isfinite(k):
            hazard = -np.log1p(-(np.arange(len(tail)) + 0.5) / len(tail))
            with np.errstate(over="ignore"):
                excess = scale * (np.expm1(k * hazard) / k if k else hazard)
            x[tail] = np.minimum(np.log(excess + math.exp(cutoff)), 0)
    return x - log_sum_exp(x), k


def _fit_pareto(excess: np.ndarray) -> tuple[float, float]:
    """Shape and scale from ascending excesses, by Zhang and Stephens's (2009) posterior mean."""
    count = len(excess)
    points = 30 + math.isqrt(count)
    with np.errstate(all="ignore"):
        quartile = excess[int(count / 4 + 0.5) - 1]
        grid = 1 / excess[-1] + (1 - np.sqrt(points / (np.arange(points) + 0.5))) / (3 * quartile)
        shapes = np.log1p(-grid[:, None] * excess).mean(axis=1)
        profile = count * (np.log(-grid / shapes) - shapes - 1)
        theta = np.exp(profile - log_sum_exp(profile)) @ grid
        k = float(np.log1p(-theta * excess).mean())
    if math.isnan(k):
        return math.inf, math.nan
    return (count * k + 5) / (count + 10), -k / theta  # Ten imagined values pull k towards 0.5.


@dataclass(frozen=True, repr=False)
class LeaveOneOut:
    """How well a model predicts each row from the others.

    `pointwise`, `pointwise_p_loo` and `pareto_k` have one value for each row. A row's estimate is
    reliable where its k is at most `good_k`.
    """

    pointwise: np.ndarray
    pointwise_p_loo: np.ndarray
    pareto_k: np.ndarray
    good_k: float
    _observed: Digest | None = None

    @property
    def elpd(self) -> float:
        """The expected log predictive density of as many new rows. Higher is better."""
        return float(self.pointwise.sum())

    @property
    def stderr(self) -> float:
        """The standard error of `elpd`."""
        return _error_of_sum(self.pointwise)

    @property
    def p_loo(self) -> float:
        """The effective number of parameters."""
        return float(self.pointwise_p_loo.sum())

    def difference(self, other: LeaveOneOut) -> tuple[float, float]:
        """This `elpd` less another model's on the same rows, and the standard error of that."""
        if len(other.pointwise) != len(self.pointwise):
            raise ValueError(
                f"models are compared on the same rows, but these have {len(self.pointwise)} "
                f"and {len(other.pointwise)}"
            )
        require_same([self._observed, other._observed], "posteriors", in_order=True)
        return self.elpd - other.elpd, _error_of_sum(self.pointwise - other.pointwise)

    def __repr__(self) -> str:
        doubtful = int(np.sum(self.pareto_k > self.good_k))
        return (
            f"Leave-one-out over {len(self.pointwise)} rows\n"
            f"elpd   {self.elpd:.2f} (standard error {self.stderr:.2f})\n"
            f"p_loo  {self.p_loo:.2f}\n"
            f"Pareto k is above {self.good_k:.2f} for {doubtful} of them"
        )


def _error_of_sum(values: np.ndarray) -> float:
    return math.sqrt(len(values) * values.var())


def leave_one_out(blocks: Iterable[np.ndarray], efficiency: float = 1.0) -> LeaveOneOut:
    """PSIS-LOO from the log likelihoods of successive blocks of rows, each shaped (draws, rows)."""
    found = []
    for block in blocks:
        draws = len(block)
        for column in block.T:
            weights, k = smooth(-(values := np.array(column, float)), efficiency)
            found.append((log_sum_exp(weights + values), log_sum_exp(values) - math.log(draws), k))
    held_out, fitted, ks = np.reshape(found, (-1, 3)).T.copy()
    return LeaveOneOut(held_out, fitted - held_out, ks, reliable_k(draws))

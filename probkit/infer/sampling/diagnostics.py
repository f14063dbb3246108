"""Convergence diagnostics, after Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021).

Everything here takes series shaped (quantities, chains, draws) and treats all quantities at once.
"""

from __future__ import annotations

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from probkit.compiler.llvm.threads import thread_count

FEWEST_DRAWS = 4
_BLOCK = 2**16  # Values treated together: enough to hide NumPy's overhead, and still in cache.
_DIRECT_LAGS = 24  # Past this, a Fourier transform is cheaper than a product for each lag.


class Diagnostics(NamedTuple):
    """One value for each quantity. NaN where draws are too few, or hold a NaN."""

    r_hat: np.ndarray
    ess_bulk: np.ndarray
    ess_tail: np.ndarray


def diagnose(series: np.ndarray) -> Diagnostics:
    """Rank-normalised split R-hat, and the effective sample sizes of the bulk and the tails."""
    count, chains, draws = series.shape
    found = np.full((3, count), np.nan)
    if draws >= FEWEST_DRAWS:
        usable = np.flatnonzero(~np.isnan(series).any(axis=(1, 2)))
        step = max(1, _BLOCK // (chains * draws))
        blocks = [usable[start : start + step] for start in range(0, len(usable), step)]
        with ThreadPoolExecutor(thread_count()) as pool:
            each = pool.map if len(blocks) > 1 else map
            for block, result in zip(blocks, each(lambda b: _diagnose_block(series[b]), blocks)):
                found[:, block] = result
    return Diagnostics(*found)


@np.errstate(all="ignore")
def _diagnose_block(series: np.ndarray) -> Diagnostics:
    halves = _split(series)
    flat = halves.reshape(len(halves), -1)
    order = np.argsort(flat, axis=1)
    order += np.arange(0, flat.size, flat.shape[1])[:, None]
    ascending = flat.take(order)
    bulk = _normal_scores(ascending, order).reshape(halves.shape)

    # Distances from the median fall and then rise, so a stable sort has only to merge two runs.
    distance = np.abs(ascending - _quantile(ascending, 0.5))
    merge = np.argsort(distance, axis=1, kind="stable")
    merge += np.arange(0, flat.size, flat.shape[1])[:, None]
    folded = _normal_scores(distance.take(merge), order.take(merge)).reshape(halves.shape)

    if halves.size != series.size:  # Splitting dropped a middle draw, which the quantiles count.
        ascending = np.sort(series.reshape(len(series), -1), axis=1)
    tails = [halves <= _quantile(ascending, p)[:, None] for p in (0.05, 0.95)]
    sizes = _ess(np.concatenate([bulk, *tails])).reshape(3, -1)
    return Diagnostics(np.fmax(_r_hat(bulk), _r_hat(folded)), sizes[0], sizes[1:].min(axis=0))


def monte_carlo_errors(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Monte Carlo standard errors of each quantity's mean and of its standard deviation."""
    if series.shape[2] < FEWEST_DRAWS:
        return np.full(len(series), np.nan), np.full(len(series), np.nan)
    return tuple(np.hstack([*map(_errors_block, _blocks(series))]))


@np.errstate(all="ignore")
def _errors_block(series: np.ndarray) -> np.ndarray:
    squares = (series - series.mean(axis=(1, 2), keepdims=True)) ** 2
    of_mean = series.var(axis=(1, 2), ddof=1) / _ess(_split(series))
    of_variance = squares.var(axis=(1, 2)) / _ess(_split(squares))
    return np.sqrt([of_mean, of_variance / squares.mean(axis=(1, 2)) / 4])


def _blocks(series: np.ndarray) -> list[np.ndarray]:
    return np.array_split(series, max(min(series.size // _BLOCK, len(series)), 1))


def effective_size(series: np.ndarray) -> np.ndarray:
    """How many independent draws would give each mean as precisely."""
    if series.shape[2] < FEWEST_DRAWS:
        return np.full(len(series), np.nan)
    with np.errstate(all="ignore"):
        return np.concatenate([_ess(_split(block)) for block in _blocks(series)])


def energy_fraction(energy: np.ndarray) -> np.ndarray:
    """E-BFMI of each chain: how much of the energy's spread one fresh momentum can cross."""
    with np.errstate(all="ignore"):
        return np.mean(np.diff(energy, axis=1) ** 2, axis=1) / np.var(energy, axis=1, ddof=1)


def _split(series: np.ndarray) -> np.ndarray:
    """Each chain's halves as chains of their own, so that a drift shows as disagreement."""
    half = series.shape[2] // 2
    return np.concatenate([series[:, :, :half], series[:, :, -half:]], axis=1)


def _quantile(ascending: np.ndarray, probability: float) -> np.ndarray:
    below, fraction = divmod(probability * (ascending.shape[1] - 1), 1)
    low, high = ascending[:, int(below), None], ascending[:, int(below) + 1, None]
    return (low + high) / 2 if fraction == 0.5 else low + fraction * (high - low)


@functools.lru_cache(maxsize=4)
def _scores_by_rank(count: int) -> np.ndarray:
    """Blom's normal scores for the ranks 1, 1.5, 2, ..., `count`. Ties give the half ranks."""
    probabilities = (np.arange(2, count + 1) / 2 - 3 / 8) / (count + 1 / 4)
    lower = np.array(list(map(NormalDist().inv_cdf, probabilities.tolist())))
    return np.concatenate([lower, [0.0], -lower[::-1]])


def _normal_scores(ascending: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The scores of sorted rows, put back at the flat positions `order`."""
    count = ascending.shape[1]
    table = _scores_by_rank(count)
    scores = np.empty(ascending.size)
    scores[order] = table[::2]
    tied = np.zeros(ascending.shape, bool)
    tied[:, :-1] = ascending[:, :-1] == ascending[:, 1:]
    if len(links := np.flatnonzero(tied)):  # Each link joins a value to the next one.
        starts = np.flatnonzero(np.diff(links, prepend=-2) > 1)
        lengths = np.diff(starts, append=len(links))
        shared = np.repeat(table[2 * (links[starts] % count) + lengths], lengths)
        scores[order.take(links)] = scores[order.take(links + 1)] = shared
    return scores


def _r_hat(series: np.ndarray) -> np.ndarray:
    draws = series.shape[2]
    means = series.mean(axis=2)
    squares = np.maximum(np.vecdot(series, series) - draws * means**2, 0)
    within = squares.mean(axis=1) / (draws - 1)
    return np.sqrt(means.var(axis=1, ddof=1) / within + (draws - 1) / draws)


def _ess(series: np.ndarray) -> np.ndarray:
    """Geyer's initial monotone sequence estimator, with the chains' disagreement counted in."""
    count, chains, draws = series.shape
    total = chains * draws
    means = series.mean(axis=2)
    centred = series - means[:, :, None]
    variance = np.vecdot(centred, centred).sum(axis=1) / total
    within, pooled = variance * draws / (draws - 1), variance + means.var(axis=1, ddof=1)
    last_pair = max(0, (draws - 3) // 2)
    sizes = np.where(pooled == 0, total, np.nan)
    pending = np.flatnonzero(pooled > 0)
    covariance = variance[pending, None]

    while len(pending):
        part, known = centred[pending] if len(pending) < count else centred, covariance.shape[1]
        if known < _DIRECT_LAGS:
            lags = range(known, min(known // 2 * 4 + 8, 2 * last_pair + 2))
            more = np.sum([np.vecdot(part[:, :, :-t], part[:, :, t:]) for t in lags], axis=2)
            covariance = np.concatenate([covariance, more.T / total], axis=1)
        else:
            length = 1 << (2 * draws - 1).bit_length()
            power = (np.abs(np.fft.rfft(part, length)) ** 2).sum(axis=1)
            covariance = np.fft.irfft(power, length)[:, : 2 * last_pair + 2] / total
        correlation = 1 - (within[pending, None] - covariance) / pooled[pending, None]
        correlation[:, 0] = 1
        time = _integrated_time(correlation, last_pair)
        sizes[pending] = total / np.maximum(time, 1 / math.log10(total))
        if covariance.shape[1] == 2 * last_pair + 2:
            break
        pending, covariance = pending[np.isnan(time)], covariance[np.isnan(time)]
    return sizes


def _integrated_time(correlation: np.ndarray, last_pair: int) -> np.ndarray:
    """The sum of autocorrelations until a pair of lags is not positive; NaN if none is yet."""
    pairs = correlation[:, ::2] + correlation[:, 1::2]
    ends = pairs <= 0
    ends[:, last_pair:] = True
    rows, end = np.arange(len(pairs)), ends.argmax(axis=1)
    counted = np.arange(pairs.shape[1]) < end[:, None]
    time = 2 * np.sum(np.minimum.accumulate(pairs, axis=1), axis=1, where=counted) - 1
    even = correlation[rows, 2 * end]
    time += np.where((even > 0) | (pairs[rows, end] >= 0), even, 0)
    return np.where(ends.any(axis=1), time, np.nan)

"""The studentised range, for Tukey's adjustment.

SciPy's takes a tenth of a second for each quantile, and its far tail is noise. Here both integrals
are by the trapezoid rule, which converges geometrically for such smooth, vanishing integrands.
"""

from __future__ import annotations

import numpy as np
from scipy import special

_MAXIMA = np.linspace(-7.5, 7.5, 101)  # Where the largest of the means lies, about its likeliest.
_SCALES = np.linspace(0, 1, 121)  # Along the range of the log of the estimated deviation.
_NEGLIGIBLE = 1e-15  # The chance of that lying beyond either end.
_CLOSE = 1e-7  # A secant step after which the next would be lost in the rule's own error.
_KNOWN = 1e8  # Degrees of freedom that stand for infinitely many.


def _plain_sf(width: np.ndarray, count: int) -> np.ndarray:
    """The chance that the range of `count` standard normals exceeds `width`."""
    top = _MAXIMA + np.maximum(width[:, None] / 2, np.log(count) ** 0.5)
    below = special.ndtr(top)
    inside = (count - 1) * np.log1p(-special.ndtr(top - width[:, None]) / below)
    density = count * np.exp(-(top**2) / 2) / np.sqrt(2 * np.pi) * below ** (count - 1)
    return np.sum(density * -np.expm1(inside), axis=1) * (_MAXIMA[1] - _MAXIMA[0])


@np.errstate(all="ignore")
def _sf(q: float, count: int, df: float) -> float:
    if df > _KNOWN:
        return float(_plain_sf(np.array([q]), count)[0])
    half = df / 2
    ends = special.gammaincinv(half, _NEGLIGIBLE), special.gammainccinv(half, _NEGLIGIBLE)
    # A wide range is likeliest under a small estimate, so the rule reaches lower for it.
    low, high = np.log(np.divide(ends, half)) / 2 - [np.log1p(q * q / (4 * half)) / 2, 0]
    logs, step = low + (high - low) * _SCALES, (high - low) * _SCALES[1]
    weights = np.exp(half * (2 * logs - np.expm1(2 * logs))) * step
    norm = half * (np.log(half) - 1) - special.gammaln(half) if half < 1e4 else None
    norm = np.log(half / (2 * np.pi)) / 2 - 1 / (12 * half) if norm is None else norm  # Stirling.
    return float(2 * np.exp(norm) * weights @ _plain_sf(q * np.exp(logs), count))


def range_sf(q: np.ndarray, count: np.ndarray, df: np.ndarray) -> np.ndarray:
    """The chance that the studentised range of `count` means exceeds `q`."""
    return np.vectorize(_sf, [float])(q, count, df)


def range_quantile(
    chance: float, count: np.ndarray, df: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """The `q` that is exceeded with this `chance`, which lies between `low` and `high`."""

    def solve(count: int, df: float, a: float, b: float) -> float:
        """By secants, since the log of the tail is nearly straight between such close bounds."""
        excess = lambda q: np.log(_sf(q, count, df) / chance)
        at_a = excess(a)
        while abs(b - a) > _CLOSE * b and (at_b := excess(b)) != at_a:
            a, at_a, b = b, at_b, b - at_b * (b - a) / (at_b - at_a)
        return b

    return np.vectorize(solve, [float])(count, df, low, high)

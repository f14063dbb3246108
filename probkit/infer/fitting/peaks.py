"""Starts for a curve with peaks. One that begins beside a narrow peak feels no pull towards it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from probkit.core import ops
from probkit.infer.graph.trace import ModelGraph

_MOST_COORDINATES = 12  # Their roles are found by trial, in up to the fourth power of this.
_MOST_TRIALS = 2000  # For one peak.
_FEWEST_ROWS = 8  # Twice the numbers that describe a peak.
_MOST_SCANNED = 100_000  # Rows, whose sorting takes 10 ms.
_TOP = 1.3  # A bell's height over its mean, in the window that shows it best.


class Peak(NamedTuple):
    """A rise or dip of the response along a predictor, and the level around it."""

    centre: float
    width: float
    height: float
    baseline: float


def find_peaks(t: np.ndarray, y: np.ndarray) -> Iterator[Peak]:
    """The clearest first: windows of rows whose sum is furthest from a line, for their size."""
    t, y = (x[:: len(t) // _MOST_SCANNED + 1].astype(float) for x in (t, y))
    order = np.argsort(t)
    order = order[np.isfinite(t + y)[order]]
    t, y = t[order], y[order]
    if len(t) < _FEWEST_ROWS or not t.std():
        return
    rest = y - (t - t.mean()) * np.mean((t - t.mean()) * y) / t.var()
    around = np.ones(len(t), bool)  # The rows that no peak has taken.
    while around.any():
        totals = np.append(0, np.cumsum(around * (rest - rest[around].mean())))
        sizes = 2 ** np.arange(1, int(np.log2(len(t))))
        scores = [abs(totals[n:] - totals[:-n]) / n**0.5 for n in sizes]
        best = int(np.argmax([*map(np.max, scores)]))
        first, size = int(scores[best].argmax()), sizes[best]
        window = slice(first, first + size)
        width = np.ptp(t[window]) / 2 or t.std() / len(t)
        around[max(first - size // 2, 0) : first + size + size // 2] = False
        outside = around if around.any() else ~around
        height = _TOP * (rest[window].mean() - rest[outside].mean())
        yield Peak(t[window].mean(), width, height, y[outside].mean())


def _shifts(model: ModelGraph) -> Iterator[tuple[np.ndarray, np.ndarray, list[str]]]:
    """Each `t - centre` that a response depends on: t, the response, and the centre's sites."""
    shifts = {}
    for primitive, inputs, outputs, _ in model.graph.nodes:
        if primitive is ops.subtract:
            t, centre = sorted(inputs, key=model.moving.__contains__)
            few = centre.size <= _MOST_COORDINATES and t.size >= _FEWEST_ROWS
            if few and t not in model.moving and centre in model.moving:
                shifts[outputs[0]] = t, centre
    for site in model.sites.observations.values() if shifts else ():
        used = model.slicer.upstream(model.substitute.tensors(site.distribution))
        for t, centre in (pair for shifted, pair in shifts.items() if shifted in used):
            values, y = model.settled([t, site.value])
            if y is not None and values is not None and y.shape == (t.size,) == t.shape[:1]:
                behind = model.slicer.upstream([centre])
                names = [name for name, x in model.sites.sites.items() if x.free in behind]
                yield from [(values.ravel(), y, names)] * centre.size


def has_centres(model: ModelGraph) -> bool:
    """Whether a response depends on a predictor's distance from an unknown."""
    return next(_shifts(model), None) is not None


def at_peaks(
    model: ModelGraph,
    x: np.ndarray,
    spans: Mapping[str, np.ndarray],
    kinds: Mapping[str, str],
    score: Callable[[np.ndarray], float],
) -> np.ndarray | None:
    """`x` with each centre on a peak of the data, if the model has any. Only `spans` change.

    Which coordinates are a peak's width, height and baseline is not known, so each is tried.
    """
    spans = {name: span for name, span in spans.items() if kinds[name] in ("real", "positive")}
    is_log = {int(i): kinds[name] == "positive" for name, span in spans.items() for i in span}
    if not 1 < len(is_log) <= _MOST_COORDINATES:
        return None

    def placed(x: np.ndarray, places: tuple[int, ...], peak: Peak) -> np.ndarray:
        x = x.copy()
        for i, value in zip(places, peak):
            x[i] = np.log(abs(value)) if is_log[i] else value
        return x

    found, free, peaks = None, [*is_log], dict[bytes, Iterator[Peak]]()
    for t, y, names in _shifts(model):
        peak = next(peaks.setdefault(t.tobytes() + y.tobytes(), find_peaks(t, y)), None)
        centres = [int(i) for name in names for i in spans.get(name, ()) if i in free]
        roles = [
            (centre, *others)
            for count in range(len(Peak._fields))  # Peaks may share a width, say.
            for centre in centres
            for others in itertools.permutations([i for i in free if i != centre], count)
        ]
        if peak is not None and roles:
            best = min(roles[:_MOST_TRIALS], key=lambda places: score(placed(x, places, peak)))
            found = x = placed(x, best, peak)
            free.remove(best[0])
    return found

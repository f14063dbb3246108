"""Plots of a fit."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np

from probkit.infer.graph.observed import is_cox
from probkit.infer.messages import listed
from probkit.infer.results import predictions, residuals
from probkit.infer.results.base import Names
from probkit.infer.results.figures import literal, panels
from probkit.infer.results.point import PointEstimate
from probkit.infer.results.smooths import plot_smooths
from probkit.infer.results.survival import cox_residuals
from probkit.infer.results.wald import critical_value, wald

_KINDS = ("estimates", "residuals", "qq", "profile", "smooths")
_MOST_ENTRIES = {"estimates": 40, "profile": 12}
_MOST_POINTS = 5000


def plot(fit: PointEstimate, kind: str | None, names: Names) -> Any:
    """See `Fit.plot`."""
    if kind is not None and kind not in _KINDS:
        raise ValueError(f"kind must be one of {listed(_KINDS)}, not {kind!r}")
    if kind == "smooths":
        return plot_smooths(fit, names)
    entries = fit.entries(names, "param", "derived")
    if names is None:
        entries = entries[: _MOST_ENTRIES.get(kind or "estimates")]
    painters: list[Callable[[Any], None]] = []
    if not len(entries) and kind in ("estimates", "profile"):
        raise ValueError("this fit has no parameters or derived values to plot")
    if kind in (None, "estimates") and len(entries):
        painters.append(partial(_estimates, fit, entries))
    if kind == "profile":
        painters += [partial(_profile, fit, i) for i in entries]
    if kind in ("residuals", "qq") or (kind is None and fit.model is not None):
        with contextlib.suppress(*[NotImplementedError] * (kind is None)):
            find = cox_residuals if is_cox(fit.fitted("residuals")) else residuals.residuals
            found, means = (
                find(fit, "quantile", 0),
                predictions.predict(fit, None, None, 0.95, 0, False),
            )
            for name, values in found.items():
                if kind != "qq" and means[name].shape == values.shape:
                    painters.append(partial(_residuals, name, means[name].ravel(), values.ravel()))
                if kind != "residuals":
                    painters.append(partial(_quantiles, name, values.ravel()))
    tall = 0.2 * len(entries) if kind in (None, "estimates") else 0
    figure, axes = panels(len(painters), size=(4.0, max(3.0, tall)))
    for paint, panel in zip(painters, axes):
        paint(panel)
    return figure


def _estimates(fit: PointEstimate, entries: np.ndarray, panel: Any) -> None:
    ends = wald(fit.estimates, fit.errors, fit.bounds, 0.95, fit.df)[:, entries]
    places = np.arange(len(entries))
    panel.axvline(0, color="0.8", linewidth=1)
    panel.hlines(places, *np.where(np.isfinite(ends), ends, np.nan))
    panel.plot(fit.estimates[entries], places, "o", markersize=4)
    panel.set_yticks(places, [literal(fit.labels[i]) for i in entries])
    panel.set(xlabel="estimate, with 95% interval", ylim=(len(entries) - 0.5, -0.5))


def _residuals(name: str, means: np.ndarray, values: np.ndarray, panel: Any) -> None:
    order = np.argsort(means, kind="stable")
    shown = slice(None, None, len(values) // _MOST_POINTS + 1)
    panel.axhline(0, color="0.8", linewidth=1)
    panel.plot(means[shown], values[shown], ".", alpha=0.7 if len(values) < 500 else 0.25)
    bins = np.array_split(order, min(np.clip(len(values) // 10, 3, 20), len(values)))
    panel.plot([means[b].mean() for b in bins], [np.median(values[b]) for b in bins], color="C1")
    panel.set(xlabel=literal(f"fitted {name}"), ylabel="quantile residual")


def _quantiles(name: str, values: np.ndarray, panel: Any) -> None:
    count, tail = len(values), np.arange(min(len(values), 200))
    # Thinning keeps both tails whole, since they are what the plot is for.
    even = np.linspace(0, count - 1, min(count, _MOST_POINTS)).astype(int)
    ranks = np.unique(np.concatenate([tail, even, count - 1 - tail]))
    expected = [NormalDist().inv_cdf((rank + 0.5) / count) for rank in ranks]
    panel.axline((0, 0), slope=1, color="0.8", linewidth=1)
    panel.plot(expected, np.sort(values)[ranks], ".")
    panel.set(xlabel="normal quantile", ylabel=literal(f"quantile residual of {name}"))


def _profile(fit: PointEstimate, entry: int, panel: Any) -> None:
    from probkit.infer.results.profiles import Profiler

    with np.errstate(all="ignore"):
        points = np.reshape([*Profiler(fit).curve(entry, critical_value(0.99))], (-1, 2))
    panel.axhline(critical_value(0.95) ** 2, color="0.6", linestyle="--", linewidth=1)
    panel.plot(*points.T)
    panel.set(xlabel=literal(fit.labels[entry]), ylabel="deviance (95% below the dashes)")

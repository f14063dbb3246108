"""What was learnt of a regression's smooths: their effective degrees of freedom, and plots."""

from __future__ import annotations

from typing import Any

import numpy as np

from probkit.infer.graph.evaluation import along
from probkit.infer.messages import suggestion
from probkit.infer.results.base import Names
from probkit.infer.results.figures import literal, panels
from probkit.infer.results.point import PointEstimate
from probkit.infer.results.wald import critical_value

_POINTS = (200, 40)  # Along a curve, and along each side of a surface.


def _smooths(fit: PointEstimate, purpose: str) -> dict[str, tuple[Any, str]]:
    """By name, each smooth and the prefix of its linear predictor."""
    recipe = fit.predicting(purpose, False).definition.recipe
    smooths = recipe.smooths.values() if recipe else ()
    return {prefix + x.name: (x, prefix) for x in smooths for prefix in recipe.prefixes}


def effective_df(fit: PointEstimate) -> dict[str, float]:
    """See `Fit.edf`.

    A unit normal effect uses the share of its variance that the data remove, given the variances.
    """
    smooths, found = _smooths(fit, "edf"), {}
    if not smooths:
        return {}
    normal, unknowns = fit.approximation, fit.predicting("edf", False).layout.unknowns
    spreads = [
        x for n, x in unknowns.items() if not (x.latent or n.endswith(("(coefficients)", "(cuts)")))
    ]
    held = np.vstack([normal.moves[x.span] for x in spreads])
    moves = normal.moves - normal.moves @ np.linalg.pinv(held, 1e-10) @ held
    rest = normal.root()[:, moves.shape[1] :]
    variances = np.sum(moves**2, axis=1) + np.sum(rest**2, axis=1)
    for name, (smooth, prefix) in smooths.items():
        free = sum(prefix + column in fit.params for column in smooth.free.names)
        found[name] = free + float(np.sum(1 - variances[unknowns[f"({name})"].span]))
    return found


def curve(fit: PointEstimate, name: str, *places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A smooth's values and standard errors, at the places given for each of its margins."""
    smooth, prefix = _smooths(fit, "a smooth")[name]
    free, penalised = smooth.columns_at(*places)
    names = [prefix + column for column in smooth.free.names]
    kept = [column in fit.params for column in names]
    entries = fit.entries([*np.compress(kept, names), f"({name})"])
    columns, report = np.c_[free[:, kept], penalised], fit.fitted("a smooth's error").report
    moves = along(lambda x: report(x)[entries], fit.vector, fit.approximation.root())
    return columns @ fit.estimates[entries], np.linalg.norm(moves @ columns.T, axis=0)


def plot_smooths(fit: PointEstimate, names: Names) -> Any:
    """A panel for each: a curve with its 95% band, or the contours of a surface."""
    smooths = _smooths(fit, "a plot of smooths")
    if not smooths:
        raise ValueError("the model has no smooth; add one to its formula, as in y ~ s(x)")
    chosen = list(smooths) if names is None else [names] if isinstance(names, str) else list(names)
    for name in chosen:
        if name not in smooths:
            raise ValueError(f"the model has no smooth {name!r}; {suggestion(name, smooths)}")
    (figure, axes), edf = panels(len(chosen), size=(4.0, 3.0)), effective_df(fit)
    for name, panel in zip(chosen, axes):
        smooth, title = smooths[name][0], literal(f"{name}, edf {edf[name]:.1f}")
        labels = [literal(margin.name) for margin in smooth.margins]
        sides = [np.linspace(a, b, _POINTS[len(labels) > 1]) for a, b in smooth.ranges[:2]]
        grid = np.meshgrid(*sides, *smooth.ranges[2:].mean(axis=1))
        values, errors = curve(fit, name, *[x.ravel() for x in grid])
        if len(sides) == 1:
            reach = critical_value(0.95) * errors
            panel.fill_between(sides[0], values - reach, values + reach, alpha=0.25, linewidth=0)
            panel.plot(sides[0], values)
            panel.set(xlabel=labels[0], ylabel=title)
        else:
            figure.colorbar(panel.contourf(*sides, values.reshape(len(sides[1]), -1), 12))
            panel.set(xlabel=labels[0], ylabel=labels[1], title=title)
    return figure

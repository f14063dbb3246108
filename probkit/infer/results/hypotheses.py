"""Wald tests of linear hypotheses about a fit's parameters, and tables of them by term."""

from __future__ import annotations

import ast
import contextlib
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from probkit.core import special
from probkit.core.extras import optional
from probkit.infer.messages import counted, listed, suggestion, warn
from probkit.infer.results import covariance
from probkit.infer.results.base import tight
from probkit.infer.results.point import PointEstimate
from probkit.infer.results.wald import satterthwaite

_FIELDS = ["statistic", "df", "denominator_df", "p"]
_DEPENDENT = 1e-9  # A singular value below this, among rows of length 1, marks a repeated one.
_ROUNDING = 1e-14  # The same, among rows that are known to differ.
_WELL_CONDITIONED = 1e5  # With an inverse factor smaller than this, cross products keep six digits.


def degrees_of_freedom(fit: PointEstimate, moves: np.ndarray) -> np.ndarray:
    """Those of the variance of each estimate whose row of `moves` is its gradient in `fit.basis`.

    They are Satterthwaite's for a normal model's REML fit. Other tests are asymptotic.
    """
    return satterthwaite(fit.slopes, moves)


def recipe_of(fit: PointEstimate, purpose: str) -> Any:
    """The recipe of the fit's formula, which `purpose` needs."""
    recipe = fit.predicting(purpose, False).definition.recipe
    if recipe is None:
        raise ValueError(
            f"{purpose} needs the terms of a formula. For a model that is a function, report "
            "quantities with m.derived, and test parameters with fit.test"
        )
    return recipe


def test(fit: PointEstimate, hypotheses: Sequence[str], cov: str, groups: Any) -> Any:
    """See `Fit.test`."""
    if not hypotheses or not all(isinstance(text, str) for text in hypotheses):
        raise TypeError("test takes one or more hypotheses as text, such as 'a = b'")
    rows = np.vstack([_equations(fit, text) for text in hypotheses])
    found = _joint(fit, rows[:, :-1], -rows[:, -1], covariance.in_basis(fit, cov, groups))
    return optional("pandas", "a test").Series(found, _FIELDS, name="; ".join(hypotheses))


def anova(fit: PointEstimate, kind: int, cov: str, groups: Any) -> Any:
    """See `Fit.anova`."""
    if kind not in (2, 3):
        raise ValueError(f"type must be 2 or 3, not {kind!r}; sequential tests need compare()")
    recipe, middle = recipe_of(fit, "anova"), covariance.in_basis(fit, cov, groups)
    design, labels = recipe.designs["x"], fit.parameter_labels
    places = {label: j for j, label in enumerate(labels)}

    def on_parameters(rows: np.ndarray) -> np.ndarray:
        """Rows on the design's columns, for each linear predictor. Cuts stand for an intercept."""
        whole = np.zeros((len(recipe.prefixes), len(rows), len(labels)))
        for part, prefix in zip(whole, recipe.prefixes):
            for name, column in zip(design.names, rows.T):
                if prefix + name in places:
                    part[:, places[prefix + name]] = column
        return whole.reshape(-1, len(labels))

    smooths, found = {smooth.name for smooth in recipe.smooths.values()}, {}
    for term in [term for term in design.terms if term not in smooths]:
        if kind == 3:
            rows = on_parameters(design.type_three(term))
        else:  # What is left of its coefficients, given those of the terms that contain it.
            rows, above = map(on_parameters, design.type_two(term))
            above = _uncorrelated(above @ fit.root, _ROUNDING)[0] @ above
            own, other = rows @ fit.root, above @ fit.root
            shared = np.linalg.lstsq(other @ middle @ other.T, other @ middle @ own.T)[0]
            rows = rows - shared.T @ above
        found[term] = _joint(fit, rows, np.zeros(len(rows)), middle)
    table = optional("pandas", "anova").DataFrame([*found.values()], [*found], _FIELDS)
    return table.astype({"df": int})


def _joint(
    fit: PointEstimate, rows: np.ndarray, targets: np.ndarray, middle: np.ndarray
) -> list[float]:
    """The F test that `rows` times the parameters is `targets`. `middle` is their covariance."""
    entries = fit.entries(None, "param")
    used = rows.any(axis=0)
    if not used.any() or np.isnan(fit.errors[entries][used]).any():
        return [math.nan, np.linalg.matrix_rank(rows) if used.any() else 0, math.nan, math.nan]
    gaps, moves = rows[:, used] @ fit.estimates[entries][used] - targets, rows @ fit.root
    mixes, repeats = _uncorrelated(moves, _DEPENDENT)
    unit, axes, count = mixes @ gaps, mixes @ moves, len(mixes)
    if np.linalg.norm(repeats @ gaps) > 1e-6 * (1 + np.linalg.norm(unit)):
        raise ValueError("these hypotheses contradict each other")
    sizes = np.linalg.eigvalsh(spread := axes @ middle @ axes.T)
    if sizes.min() < covariance.VANISHED * max(sizes.max(), 1):
        warn(f"there are too few clusters to test {counted(count, 'contrast')}, so that is NaN")
        return [math.nan, count, math.nan, math.nan]
    statistic = unit @ np.linalg.solve(spread, unit) / count
    df = math.inf
    if fit.slopes is not None:
        principal = np.linalg.eigh(moves @ middle @ moves.T)[1][:, -count:]
        df = _pooled(degrees_of_freedom(fit, principal.T @ moves))
    if math.isinf(df):
        return [statistic, count, df, special.gammaincc(count / 2, count * statistic / 2).item()]
    p = special.betainc(df / 2, count / 2, df / (df + count * statistic)).item()
    return [statistic, count, df, p]


def _uncorrelated(moves: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray]:
    """Combinations of the rows that are orthonormal, and those that are shorter than `least`.

    The rows' own cross products can lose every digit for a predictor such as the year.
    """
    sizes = np.linalg.norm(moves, axis=1)
    sizes[sizes == 0] = 1
    units = moves / sizes[:, None]
    with contextlib.suppress(np.linalg.LinAlgError):  # Far quicker for a factor of many levels.
        mixes = np.linalg.inv(np.linalg.cholesky(units @ units.T))
        if np.linalg.norm(mixes) < _WELL_CONDITIONED:
            return mixes / sizes, mixes[:0]
    left, values, _ = np.linalg.svd(units, len(moves) > moves.shape[1])
    mixes, count = left.T / sizes, np.sum(values > least)
    return mixes[:count] / values[:count, None], mixes[count:]


def _pooled(dfs: np.ndarray) -> float:
    """Those that give F the mean of independent squared t's (Fai and Cornelius, 1996)."""
    if np.isinf(dfs).all() or np.ptp(dfs) < 1e-8:
        return float(dfs[0])
    return 2.0 if dfs.min() <= 2 else float(2 + 1 / np.mean(1 / (dfs - 2)))


def _equations(fit: PointEstimate, text: str) -> np.ndarray:
    """Rows of weights on the parameters and on 1, whose products are zero if `text` holds."""
    entries = fit.entries(None, "param")
    names = {*fit.parameter_labels, *[q.name for q in fit.quantities if q.kind == "param"]}
    spelt = "|".join(map(re.escape, sorted({*names, *map(tight, names)}, key=len, reverse=True)))
    forms: list[np.ndarray] = []

    def alias(found: re.Match[str]) -> str:
        chosen = fit.entries(found[1])[:, None] == entries
        forms.append(np.c_[chosen, np.zeros(len(chosen))])
        return f"_[{len(forms) - 1}]"

    def read(x: ast.expr) -> np.ndarray:
        match x:
            case ast.Subscript(ast.Name("_"), ast.Constant(int(i))) if i < len(forms):
                return forms[i]
            case ast.Constant(int(number) | float(number)):
                return np.eye(1, len(entries) + 1, len(entries)) * number
            case ast.UnaryOp(ast.USub() | ast.UAdd() as op, a):
                return -read(a) if isinstance(op, ast.USub) else read(a)
            case ast.BinOp(a, ast.Add() | ast.Sub() as op, b):
                return read(a) + read(b) if isinstance(op, ast.Add) else read(a) - read(b)
            case ast.BinOp(a, ast.Mult(), b) if not read(a)[:, :-1].any():
                return read(a)[0, -1] * read(b)
            case ast.BinOp(a, ast.Mult() | ast.Div() as op, b) if not read(b)[:, :-1].any():
                return read(a) * float(read(b)[0, -1]) ** (1 if isinstance(op, ast.Mult) else -1)
            case ast.Subscript(ast.Name(name)) if name in names:
                own = listed(fit.labels[i] for i in fit.entries(name))
                raise ValueError(f"{text!r} names no entry of {name!r}; there are only {own}")
            case ast.Name(name) | ast.Subscript(ast.Name(name)):
                raise ValueError(f"{name!r} is no parameter; {suggestion(name, sorted(names))}")
        raise ValueError(
            f"cannot read {text!r} as a linear equation in the parameters, such as 'a = 2 * b'; "
            f"there are {', '.join(fit.parameter_labels[:20])}"
        )

    sides = re.split("=+", re.sub(rf"(?<![\w.])`?({spelt})`?(?![\w.\[])", alias, text))
    values = [read(_expression(side)) for side in (sides if sides[1:] else [*sides, "0"])]
    rows = np.vstack([a - b for a, b in itertools.pairwise(values)])
    for row in rows:
        (at,) = np.nonzero(row[:-1])
        low, high = fit.bounds[:, entries[at[0]]] if len(at) == 1 else (-math.inf, math.inf)
        if len(at) == 1 and not low < -row[-1] / row[at[0]] < high:
            raise ValueError(
                f"{text!r} lies at or beyond the edge of that parameter's range, where Wald's test "
                "does not hold; use likelihood_ratio_test"
            )
    return rows


def _expression(text: str) -> ast.expr:
    """The syntax of `text`, which is never run; or a constant that no equation takes."""
    try:
        return ast.parse(text.strip(), mode="eval").body
    except SyntaxError:
        return ast.Constant(None)

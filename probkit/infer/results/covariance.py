"""The kinds of covariance that a fit offers, and the standard errors that follow from each."""

from __future__ import annotations

from typing import Any

import numpy as np

from probkit.infer.graph.evaluation import along
from probkit.infer.graph.observed import is_cox
from probkit.infer.messages import listed, warn
from probkit.infer.results.point import PointEstimate

_KINDS = ("observed", "expected", "robust", "cluster", "HC0", "HC1", "HC2", "HC3")
VANISHED = 1e-12  # A sandwich's variance is only rounding below this share of the observed one.


def in_basis(fit: PointEstimate, kind: str, groups: Any) -> np.ndarray:
    """The covariance in the fit's basis, where the observed one is the identity."""
    if kind not in _KINDS:
        raise ValueError(f"the kind of covariance must be one of {listed(_KINDS)}, not {kind!r}")
    if (kind == "cluster") != (groups is not None):
        raise ValueError("the 'cluster' covariance and groups= go together; give both or neither")
    if kind == "observed" or not fit.basis.size or (kind == "expected" and fit.slopes is not None):
        return np.eye(fit.basis.shape[1])
    objective, x = fit.attached(f"cov({kind!r})")
    if kind == "expected":
        return np.linalg.inv(objective.expected_information(x, fit.basis))
    if kind in ("HC2", "HC3"):
        from probkit.infer.results.leverage import corrected_products

        return corrected_products(fit, kind)
    from probkit.infer.results.survival import cox_score_products

    if is_cox(fit.fitted(f"cov({kind!r})", rows=False)):
        products, rows, count = cox_score_products(fit, groups)
    else:
        products, rows, count = objective.score_products(x, fit.basis, groups)
    if kind in ("robust", "HC0"):
        return products
    if count < 2:
        raise ValueError("a clustered covariance needs at least two groups")
    # As in Stata and statsmodels, the factor counts coefficients, and not a scale beside them.
    coefficients = np.isinf(fit.bounds[:, fit.entries(None, "param")]).all(axis=0).sum()
    if kind == "HC1":
        return products * rows / max(rows - coefficients, 1)
    return products * count / (count - 1) * (rows - 1) / max(rows - coefficients, 1)


def standard_errors(fit: PointEstimate, kind: str, groups: Any) -> np.ndarray:
    """The error of every reported entry, by the delta method on one kind of covariance."""
    if kind == "observed" and groups is None:
        return fit.errors
    matrix = in_basis(fit, kind, groups)
    report = fit.fitted(f"cov({kind!r})", rows=False).report
    moves = along(report, fit.vector, fit.approximation.moves).T
    # What random effects add, given the parameters, is the same for every kind. So is a NaN.
    rest = np.maximum(fit.errors**2 - np.sum(moves**2, axis=1), 0)
    return np.sqrt(variances(moves @ matrix, moves) + rest)


def variances(mixed: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Those of estimates with these `moves` in the basis. `mixed` is those times a covariance."""
    found = np.vecdot(mixed, moves)
    if (lost := found < VANISHED * np.vecdot(moves, moves)).any():
        warn(
            "some standard errors are NaN: the model fits each of their clusters or rows exactly, "
            "which leaves a sandwich no spread to measure"
        )
    return np.where(lost, np.nan, found)

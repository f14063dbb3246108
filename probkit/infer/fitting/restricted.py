"""REML: the variances maximise a likelihood with the coefficients integrated out as well."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from probkit.infer.fitting.integrated import Integrated
from probkit.infer.fitting.roles import is_normal, locations
from probkit.infer.fitting.search import Optimum, Restriction
from probkit.infer.graph.evaluation import along

_STEP = 1e-3  # In standard errors, for the central differences of the coefficients' covariance.


def restricted_optimum(marginal: Integrated, found: Optimum) -> Optimum:
    """The optimum of all the parameters, from that `found` for those that `marginal` leaves.

    The coefficients are at their mode, and have their covariance given the spreads, as in lme4.
    """
    model = marginal.model
    parameters, integrated = ~model.layout.latent, ~model.layout.latent & ~marginal.outer
    vector = marginal.complete(found.x, found.basis[:, :0])[0]
    own, count = integrated[parameters], int(integrated.sum())
    unit = _columns(integrated[~marginal.outer])
    covariance = lambda x: unit.T @ marginal.effects(x).factor.solve(unit)
    root = np.linalg.cholesky(covariance(found.x))

    def widened(x: np.ndarray, coefficients: np.ndarray | float) -> np.ndarray:
        whole = np.empty((len(own), *x.shape[1:]))
        whole[own], whole[~own] = coefficients, x
        return whole

    # A bounded parameter of the mean, such as a rate, is searched with the spreads, but unlike
    # them it takes the coefficients along. A formula's mean has none.
    in_mean = np.zeros(len(vector), bool)
    for name in () if model.definition.recipe else locations(model):
        in_mean[model.layout.unknowns[name].span] = True
    dragged = in_mean[marginal.outer, None] * found.basis
    moves = marginal.complete(found.x, dragged)[1][integrated] if dragged.any() else 0
    basis = np.hstack(
        [widened(np.zeros((marginal.size, count)), root), widened(found.basis, moves)]
    )
    slopes, whiten = None, np.linalg.inv(root)
    if found.proper and marginal.quadratic and is_normal(model):
        steps = _STEP * found.basis.T
        changes = [covariance(found.x + step) - covariance(found.x - step) for step in steps]
        slopes = whiten @ np.reshape(changes, (-1, count, count)) @ whiten.T / (2 * _STEP)
    # The integral is over the coefficients as they are reported.
    names = [
        n for u in model.layout.unknowns.values() if integrated[u.span].any() for n in u.reported
    ]
    shown = np.repeat(
        [q.name in names for q in model.layout.quantities],
        [q.size for q in model.layout.quantities],
    )
    jacobian = along(model.report, vector, _columns(integrated))[:, shown]
    volume = np.linalg.slogdet(jacobian)[1]
    log_likelihood = marginal.log_likelihood(found.x) + volume
    doubtful = widened(found.doubtful, 0)
    if found.reason and not found.basis.size:  # With no spread known, neither is their covariance.
        basis, doubtful = basis[:, :0], np.hstack([doubtful, basis])
    return replace(
        found,
        x=vector[parameters],
        value=found.value - volume,
        basis=basis,
        doubtful=doubtful,
        scale=widened(found.scale, 1 / np.linalg.norm(root, axis=1)),  # type: ignore[arg-type]
        inside=None if found.inside is None else widened(found.inside, vector[integrated]),  # type: ignore[arg-type]
        restriction=Restriction(tuple(names), log_likelihood, slopes),
    )


def _columns(mask: np.ndarray) -> np.ndarray:
    """The columns of the identity that `mask` picks."""
    columns = np.zeros((len(mask), int(mask.sum())))
    columns[mask] = np.eye(columns.shape[1])
    return columns

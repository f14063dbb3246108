"""Adaptive Gauss-Hermite quadrature, for random effects that separate into small groups.

Each group's nodes are centred on its mode and scaled by its curvature there (Liu and Pierce, 1994).
One Newton step from the mode, inside the graph, gives the nodes their exact derivatives.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import coo_array, csgraph

from probkit.core import linalg, ops, special
from probkit.core.context import searching
from probkit.core.control import scan
from probkit.core.derivatives import grad, hvp, value_and_grad
from probkit.core.flat import Packing
from probkit.core.ops.reduction import sum_p
from probkit.core.structure.dependence import dependence
from probkit.core.structure.patterns import Pattern
from probkit.core.tensor import Tensor
from probkit.core.tracing import stage
from probkit.infer.fitting.laplace import Marginal
from probkit.infer.graph.programs import Function, ModelProgram
from probkit.infer.graph.trace import ModelGraph

_MOST_NODES = 10_000  # For each group: 100 points in two dimensions, 21 in three, 10 in four.


def _with_gradient(loss: Function, x: Tensor, u: Tensor) -> Any:
    return value_and_grad(lambda at: tuple(loss(at, u)), has_aux=True)(x)


def _unsummed(model: ModelGraph) -> ModelGraph:
    """The model with the terms of each factor that is a sum, in its place."""
    factors = dict(model.sites.factors)
    for name, x in factors.items():
        if (node := model.slicer.nodes.get(x)) and node.primitive is sum_p:
            factors[name] = node.inputs[0]
    return replace(model, sites=replace(model.sites, factors=factors), _memo={})


class Quadrature(Marginal):
    """The marginal likelihood, by so many `points` for each effect of a group."""

    def __init__(self, model: ModelGraph, points: int) -> None:
        super().__init__(model)
        self.linear = np.zeros(self.size, bool)
        count, unknowns = self.joint.count, model.layout.unknowns.values()
        links = coo_array((np.ones(len(self._keys)), np.divmod(self._keys, count)))
        groups, self._group = csgraph.connected_components(links, directed=False)
        sizes = np.bincount(self._group)
        if points ** int(min(sizes.max(), 64)) > _MOST_NODES:
            raise ValueError(
                f"quadrature needs effects that fall into small groups, but {sizes.max():,} are "
                f"coupled here, which would take over {_MOST_NODES:,} nodes. Use fewer points, or "
                "leave out quadrature= for crossed, nested or smooth effects"
            )
        self._rank = np.empty(count, int)  # Each effect's place in its group.
        self._rank[np.argsort(self._group, kind="stable")] = np.arange(count) - np.repeat(
            np.cumsum(sizes) - sizes, sizes
        )
        self._shape = int(groups), int(sizes.max())
        packings = {
            kind: Packing([u.free_shape for u in unknowns if u.latent == kind])
            for kind in (False, True)
        }

        unsummed = _unsummed(model)

        def terms(x: Tensor, u: Tensor) -> list[Tensor]:
            parts = {False: iter(packings[False].split(x)), True: iter(packings[True].split(u))}
            run = unsummed.run(ops.concat([next(parts[own.latent]).ravel() for own in unknowns]))
            return [
                *[ops.astype(term, float).ravel() for term in run.joint_terms()],
                run.fitting_prior(),
            ]

        like = [model.vector._replace(shape=(size,)) for size in (self.size, count)]
        with searching():
            self._staged = stage(terms, like, "the model")
            seeds = [None, Pattern.seed(self._group, groups)] + [None] * len(self._staged.variables)
            patterns = dependence(self._staged.graph, seeds)[:-1]
        self._owners = [self._owner(pattern) for pattern in patterns]
        nodes, weights = np.polynomial.hermite_e.hermegauss(points)
        grid = np.array([*itertools.product(range(points), repeat=self._shape[1])])
        self._nodes = nodes[grid]
        self._logs = np.sum(np.log(weights[grid]) + self._nodes**2 / 2, axis=1)
        self._code = ModelProgram(self._loss, *like).compiled(_with_gradient)
        del self._staged

    def _owner(self, pattern: Pattern | None) -> np.ndarray | None:
        """The group that each entry of a term belongs to, or after them all if it has none."""
        if pattern is None:
            return None
        if pattern.counts.max(initial=0) > 1:
            raise ValueError(
                "quadrature needs a density with a term for each row or group, but one here is a "
                "total over several groups; give m.factor its terms without summing them"
            )
        matrix, owners = pattern.matrix(), np.full(pattern.which.size, self._shape[0])
        owners[matrix.nonzero()[0]] = matrix.nonzero()[1]
        return owners

    def _loss(self, x: Tensor, mode: Tensor) -> list[Tensor]:
        """Minus the log of the integral times the priors, and the log of those priors."""
        (groups, width), device = self._shape, x.device
        constant = lambda array: ops.asarray(array, device=device)
        at, used = (constant(self._group), constant(self._rank)), np.zeros(self._shape)
        used[self._group, self._rank] = 1
        terms = lambda u: self._staged.graph(x, u, *self._staged.surroundings())
        loss = lambda u: -sum(ops.sum(term) for term in terms(u)[:-1])
        grouped = lambda v: ops.zeros(self._shape, device=device).at[at].add(v)

        def factor(u: Tensor) -> Tensor:
            """Of each group's Hessian. A smaller group is filled up with unit normals."""
            columns = [
                grouped(hvp(loss, u, constant(1.0 * (self._rank == j)))) for j in range(width)
            ]
            return linalg.cholesky(
                ops.stack(columns, axis=2) + constant((1 - used)[:, None] * np.eye(width))
            )

        def solve(lower: Tensor, right: Tensor, *, transposed: bool) -> Tensor:
            matrix = lower.mT if transposed else lower
            return linalg.solve_triangular(matrix, right[..., None], lower=not transposed)[..., 0]

        lower = ops.stop_gradient(factor(mode))
        step = solve(
            lower, solve(lower, grouped(grad(loss)(mode)), transposed=False), transposed=True
        )
        mode = mode - step[at]
        lower = factor(mode)

        def at_node(_: None, node: Tensor) -> tuple[None, Tensor]:
            shift = solve(lower, ops.broadcast_to(node, self._shape), transposed=True)
            totals = ops.zeros(groups + 1, device=device)
            for term, owners in zip(terms(mode + shift[at]), self._owners):
                totals = totals if owners is None else totals.at[constant(owners)].add(term)
            return None, totals - ops.concat(
                [constant(1 - used) @ node**2 / 2, ops.zeros(1, device=device)]
            )

        values = scan(at_node, None, constant(self._nodes))[1]
        *own, prior = terms(mode)
        total = ops.sum(
            special.logsumexp(values[:, :groups] + constant(self._logs)[:, None], axis=0)
        )
        total += values[0, groups] + sum(
            ops.sum(t) for t, owners in zip(own, self._owners) if owners is None
        )
        total -= ops.sum(ops.log(ops.diagonal(lower, axis1=1, axis2=2)))
        total -= (used.size - used.sum()) * math.log(2 * math.pi) / 2
        return [-(total + prior), prior]

    def _integral(self, x: np.ndarray) -> tuple[float, float, np.ndarray]:
        if (mode := self._mode(x)) is None:
            return math.inf, 0.0, np.full(self.size, np.nan)
        (value, prior), gradient = self._code(x, mode.u)
        return float(value), float(prior), np.array(gradient)

    def value(self, x: np.ndarray) -> float:
        return self._integral(x)[0]

    def value_and_grad(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        return self._integral(x)[::2]

    def log_likelihood(self, x: np.ndarray) -> float:
        value, prior, _ = self._integral(x)
        return -value - prior

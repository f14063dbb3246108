"""Adaptive Gauss-Hermite quadrature, for random effects that separate into small groups.

Each group's nodes are centred on its mode and scaled by its curvature there (Liu and Pierce, 1994).
One Newton step from the mode, inside the graph, gives the nodes their exact derivatives.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import partial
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
from probkit.core.structure.padding import padded
from probkit.core.structure.patterns import Pattern
from probkit.core.tensor import Tensor
from probkit.core.tracing import Spec, stage, trace_graph
from probkit.infer.fitting.laplace import Marginal
from probkit.infer.graph.programs import Function, ModelProgram
from probkit.infer.graph.sites import total
from probkit.infer.graph.trace import ModelGraph

_MOST_NODES = 10_000  # For each group: 100 points in two dimensions, 21 in three, 10 in four.


def _with_gradient(loss: Function, x: Tensor, *tables: Tensor) -> Any:
    return value_and_grad(lambda at: tuple(loss(at, *tables)), has_aux=True)(x)


def _unsummed(model: ModelGraph) -> ModelGraph:
    """The model with the terms of each factor that is a sum, in its place."""
    factors = dict(model.sites.factors)
    for name, x in factors.items():
        if (node := model.slicer.nodes.get(x)) and node.primitive is sum_p:
            factors[name] = node.inputs[0]
    return replace(model, sites=replace(model.sites, factors=factors), _memo={})


def _by_group(
    model: ModelGraph, group: np.ndarray, rank: np.ndarray, nodes: int
) -> tuple[Function, Spec]:
    """The sum of the groups' log densities times weights, and the log prior; and a table's spec.

    It takes the parameters, and tables of effects and of weights, which are in the first column. A
    group with no effects, after the others, holds the terms that belong to none.
    """
    unknowns, unsummed = model.layout.unknowns.values(), _unsummed(model)
    in_x, in_u = (Packing(u.free_shape for u in unknowns if u.latent == k) for k in (False, True))
    groups, width = int(group.max()) + 1, int(rank.max()) + 1
    like = [model.vector._replace(shape=shape) for shape in [(in_x.size,), (groups + 1, width)]]

    def terms(x: Tensor, table: Tensor) -> list[Tensor]:
        effects = (table[at] for at in zip(in_u.split(group), in_u.split(rank)))
        parts = {False: iter(in_x.split(x)), True: effects}
        run = unsummed.run_on([next(parts[u.latent]) for u in unknowns])
        return [*[ops.astype(term, float) for term in run.joint_terms()], run.fitting_prior()]

    def weighted(x: Tensor, table: Tensor, weights: Tensor, *others: Tensor) -> list[Tensor]:
        *own, prior = staged.graph(x, table, *others)
        owners = [_owners(pattern, groups) for pattern in patterns[:-1]]
        return [total(term * weights[at, 0 * at] for term, at in zip(own, owners)), prior]

    with searching():
        staged = stage(terms, like, "the model")
        others = staged.graph.inputs[2:]
        seed = Pattern.seed(np.indices(like[1].shape)[0], groups + 1)
        patterns = dependence(staged.graph, [None, seed] + [None] * len(others))
        exact = trace_graph(weighted, [*like, like[1], *others])
        graph = padded(exact, {*exact.inputs[1:3]}, passes=nodes)
    density = lambda *args: graph(*args, *staged.surroundings())
    return density, like[1]._replace(shape=graph.inputs[1].shape)


def _owners(pattern: Pattern | None, none: int) -> np.ndarray:
    """The group that each entry of a term belongs to."""
    if pattern is None:
        return np.array(none)
    if pattern.counts.max(initial=0) > 1:
        raise ValueError(
            "quadrature needs a density with a term for each row or group, but one here is a "
            "total over several groups; give m.factor its terms without summing them"
        )
    (entries, groups), owners = pattern.matrix().nonzero(), np.full(pattern.which.shape, none)
    owners.flat[entries] = groups
    return owners


def _loss(density: Function, points: int, x: Tensor, mode: Tensor, used: Tensor) -> list[Tensor]:
    """Minus the log of the integral times the priors, and the log of those priors."""
    width, constant = mode.shape[1], partial(ops.asarray, device=x.device)
    nodes, weights = np.polynomial.hermite_e.hermegauss(points)
    grid = np.array([*itertools.product(range(points), repeat=width)])
    logs = np.sum(np.log(weights[grid] / weights.sum()) + nodes[grid] ** 2 / 2, axis=1)
    ones, filling = ops.ones_like(used), lambda u: (1 - used) * u**2 / 2
    loss = lambda u: ops.sum(filling(u)) - density(x, u, ones)[0]

    def factor(u: Tensor) -> Tensor:
        """Of each group's Hessian."""
        columns = [hvp(loss, u, ops.broadcast_to(constant(e), u.shape)) for e in np.eye(width)]
        return linalg.cholesky(ops.stack(columns, axis=2))

    def solve(matrix: Tensor, right: Tensor, *, lower: bool) -> Tensor:
        return linalg.solve_triangular(matrix, right[..., None], lower=lower)[..., 0]

    root = ops.stop_gradient(factor(mode))
    mode = mode - solve(root.mT, solve(root, grad(loss)(mode), lower=True), lower=False)
    root = factor(mode)

    def at_node(_: None, node: Tensor) -> tuple[None, Tensor]:
        u = mode + solve(root.mT, ops.broadcast_to(node, mode.shape), lower=False)
        return None, ops.sum(grad(lambda each: density(x, u, each)[0])(ones) - filling(u), axis=1)

    values = scan(at_node, None, constant(nodes[grid]))[1] + constant(logs)[:, None]
    integral = ops.sum(special.logsumexp(values, axis=0)) + ops.sum(used) * math.log(math.tau) / 2
    integral -= ops.sum(ops.log(ops.diagonal(root, axis1=1, axis2=2)))
    prior = density(x, mode, ones)[1]
    return [-(integral + prior), prior]


class Quadrature(Marginal):
    """The marginal likelihood, by so many `points` for each effect of a group.

    The effects lie in a table with a row for each group. Unit normals fill its empty places, and
    the rows that pad it, so that tables of near sizes share code.
    """

    def __init__(self, model: ModelGraph, points: int) -> None:
        super().__init__(model)
        self.linear = np.zeros(self.size, bool)
        links = coo_array((np.ones(len(self._keys)), np.divmod(self._keys, self.count)))
        group = csgraph.connected_components(links, directed=False)[1].astype(int)
        sizes = np.bincount(group)
        if points ** min(width := int(sizes.max()), 64) > _MOST_NODES:
            raise ValueError(
                f"quadrature needs effects that fall into small groups, but {width:,} are "
                f"coupled here, which would take over {_MOST_NODES:,} nodes. Use fewer points, or "
                "leave out quadrature= for crossed, nested or smooth effects"
            )
        rank = np.empty(self.count, int)
        rank[np.argsort(group, kind="stable")] = np.nonzero(np.arange(width) < sizes[:, None])[1]
        self._places = group, rank
        density, table = _by_group(model, group, rank, points**width)
        self._used = np.zeros(table.shape)
        self._used[self._places] = 1
        loss, x = partial(_loss, density, points), table._replace(shape=(self.size,))
        self._code = ModelProgram(loss, x, table, table).compiled(_with_gradient)

    def _integral(self, x: np.ndarray) -> tuple[float, float, np.ndarray]:
        if (mode := self._mode(x)) is None:
            return math.inf, 0.0, np.full(self.size, np.nan)
        table = np.zeros(self._used.shape)
        table[self._places] = mode.u
        (value, prior), gradient = self._code(x, table, self._used)
        return float(value), float(prior), np.array(gradient)

    def value(self, x: np.ndarray) -> float:
        return self._integral(x)[0]

    def value_and_grad(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        return self._integral(x)[::2]

    def log_likelihood(self, x: np.ndarray) -> float:
        value, prior, _ = self._integral(x)
        return -value - prior

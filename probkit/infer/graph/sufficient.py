"""Sufficient statistics for normal data whose mean is linear in a few features of the unknowns.

With the mean `X @ f + c`, the residuals' sum of squares is that of `R @ [f, -1]`, for the triangle
R of the QR decomposition of `[X, y - c]`. A density then costs the same for any number of rows.
Features that share no rows, such as the levels of a factor, go first, and need only R's diagonal.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from probkit import distributions as dist
from probkit.core import ops
from probkit.core.devices import CPU
from probkit.core.dtypes import float64
from probkit.core.flat import Packing
from probkit.core.linalg.tall import combine_p
from probkit.core.ops.arithmetic import identity
from probkit.core.ops.products import matmul_p, matvec_p
from probkit.core.primitive import LinearPrimitive, Node
from probkit.core.structure.replay import Replay
from probkit.core.tensor import Tensor, as_tensor
from probkit.infer.graph.evaluation import along, evaluate
from probkit.infer.graph.sites import Observation
from probkit.infer.graph.trace import ModelGraph

_SAVING = 4  # Times fewer entries in the triangle, for it to be worth making.
_MOST_FEATURES = 1024  # Finding X costs a gradient for each.
_MOST_SPREAD = 2**24  # Entries of X, which take 128 MB, unless the model holds as many already.


class _Squares(NamedTuple):
    """The triangle for some `features`, which stands for observations of total `weight`.

    Its rows are in the features' order, and then one more. It is `diagonal` but for the `columns`
    of the `sharing` features, and that of the `response`.
    """

    features: list[Tensor]
    diagonal: np.ndarray
    sharing: np.ndarray
    columns: np.ndarray
    response: np.ndarray
    weight: float

    def residuals(self, flat: Tensor) -> Tensor:
        if len(self.sharing) == len(flat):
            return flat @ self.columns - self.response
        own = ops.concat([self.diagonal * flat, ops.zeros(1)]) - self.response
        return own + flat[self.sharing] @ self.columns if len(self.sharing) else own


def log_posterior(model: ModelGraph, vector: Tensor) -> Tensor:
    """`model.run(vector).log_density()`, for a caller that will evaluate it many times."""
    run, replay = model.run(vector), Replay(model.slicer, model.inputs(vector))
    run = replace(run, observations=dict(run.observations), factors=dict(run.factors))
    for name, squares in model.remember(_reduced).items():
        residuals = squares.residuals(ops.concat([replay(x).ravel() for x in squares.features]))
        scale = run.observations.pop(name).distribution.parameters["scale"]
        law = dist.Normal(0.0, ops.reshape(scale, ()))
        rest = ops.asarray(squares.weight - len(residuals))  # These count as having no residual.
        run.factors[name] = ops.sum(law.log_prob(residuals)) + rest * law.log_prob(0.0)
    return run.log_density()


def _reduced(model: ModelGraph) -> dict[str, _Squares]:
    sites = model.sites.observations if model.device == CPU else {}
    found = {name: _squares(model, site) for name, site in sites.items()}
    return {name: squares for name, squares in found.items() if squares}


def _squares(model: ModelGraph, site: Observation) -> _Squares | None:
    if type(site.distribution) is not dist.Normal or site.value is None:
        return None
    loc, scale = (as_tensor(site.distribution.parameters[key]) for key in ("loc", "scale"))
    data = [site.value, 1.0 if site.weights is None else site.weights]
    if scale.size > 1 or loc not in model.moving or loc.dtype != float64:
        return None
    rows, (features, work) = math.prod(site.shape), linear_features(model, loc)
    packing, work = Packing(x.shape for x in features), work + rows
    size = packing.size
    if work < _SAVING * size or not 0 < size <= _MOST_FEATURES:
        return None
    if rows * size > max(_MOST_SPREAD, 2 * work):
        return None
    y, weights = model.settled(data)
    if y is None or weights is None:
        return None

    def mean(flat: Tensor) -> Tensor:
        known = {(x, None): part for x, part in zip(features, packing.split(flat))}
        return ops.broadcast_to(Replay(model.slicer, model.inputs() | known)(loc), site.shape)

    # The last direction is zero, and leaves room for the response.
    columns = along(mean, np.zeros(size), np.eye(size, size + 1))
    with np.errstate(all="ignore"):
        columns[-1] = y - evaluate(mean, np.zeros(size))
        columns *= np.sqrt(weights)
        columns = columns.reshape(size + 1, rows)
        alone, owners = _apart(columns[:-1])
        sharing = np.flatnonzero(~alone)
        if work < _SAVING * size * len(sharing):
            return None
        diagonal, triangle = _triangle(columns, owners, np.append(sharing, size))
    weight = float(np.broadcast_to(weights, site.shape).sum())
    if not np.isfinite(diagonal.sum() + triangle.sum()):
        return None
    return _Squares(features, diagonal[:-1], sharing, triangle[:-1], triangle[-1], weight)


def linear_features(model: ModelGraph, value: Tensor) -> tuple[list[Tensor], int]:
    """The values in which `value` is linear, and how many entries are read on the way from them."""

    def is_feature(x: Tensor) -> bool:
        node = model.slicer.nodes.get(x)
        return x not in model.moving or node is None or not _is_linear(node, model.moving)

    used = model.slicer.upstream([value], is_feature) & model.moving
    made = [x for node in model.graph.nodes for x in node.outputs]
    ordered = [x for x in [*model.graph.inputs, *made] if x in used]  # So that programs repeat.
    steps = [model.slicer.nodes[x] for x in ordered if not is_feature(x)]
    return [*filter(is_feature, ordered)], sum(map(_entries_read, steps))


def _entries_read(node: Node) -> int:
    sizes = [x.size for x in node.inputs + node.outputs]
    return sum(sizes) if node.primitive is combine_p else max(sizes)


def _is_linear(node: Node, moving: set[Tensor]) -> bool:
    """Whether a node is linear in its moving inputs, but for a constant, with no rounding."""
    primitive, varies = node.primitive, [x in moving for x in node.inputs]
    if any(x.dtype != float64 for x in node.inputs + node.outputs if x in moving):
        return False
    if primitive in (ops.multiply, matvec_p, matmul_p, combine_p):
        return sum(varies) == 1
    if primitive is ops.divide:
        return not varies[1]
    sums = ops.add, ops.subtract, ops.negative, identity
    return primitive in sums or isinstance(primitive, LinearPrimitive)


def _apart(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which columns are taken, sparsest first, so that none shares a row; and each row's, or -1.

    Unless that is most of them, none is: the whole triangle is then as quick to use.
    """
    used, owners = columns != 0, np.full(columns.shape[1], -1)
    alone = np.zeros(len(columns), bool)
    for i in np.argsort(np.count_nonzero(used, axis=1), kind="stable"):
        if owners[used[i]].max(initial=-1) < 0:
            alone[i], owners[used[i]] = True, i
    return (alone, owners) if alone.mean() > 0.5 else (alone & False, np.full_like(owners, -1))


def _triangle(
    columns: np.ndarray, owners: np.ndarray, others: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """R's diagonal for the `owners` of rows, and its columns for the `others`, as rows.

    This is modified Gram-Schmidt, in place. LAPACK's last digits would depend on its threads.
    """
    (rows,), count = np.nonzero(owners >= 0), len(columns)
    owners, triangle = owners[rows], np.zeros((len(others), count))
    units = columns[owners, rows]
    diagonal = np.sqrt(np.bincount(owners, units * units, count))
    units /= diagonal[owners]
    for j, i in enumerate(others):
        column, found = columns[i], triangle[j]
        found += np.bincount(owners, units * column[rows], count)
        column[rows] -= found[owners] * units
        for k in others[:j]:
            found[k] = np.einsum("n,n", column, columns[k])
            column -= found[k] * columns[k]
        found[i] = np.sqrt(np.einsum("n,n", column, column))
        column /= found[i] or 1.0
    return diagonal, triangle

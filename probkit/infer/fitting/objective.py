"""What `fit` minimises: minus the log of likelihood times priors, and its derivatives."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from probkit.core import ops, tree
from probkit.core.batching import vmap
from probkit.core.context import eagerly
from probkit.core.derivatives import hvp, value_and_grad
from probkit.core.devices import CPU
from probkit.core.ops.arithmetic import magnitude
from probkit.core.ops.logic import select
from probkit.core.ops.reduction import max_p, min_p
from probkit.core.tensor import Tensor
from probkit.infer.data.tall import cross_products
from probkit.infer.fitting.blocks import (
    SMALL_BLOCK,
    Blocks,
    Copied,
    Cover,
    covering,
    likelihood_program,
)
from probkit.infer.fitting.effects import Effects
from probkit.infer.fitting.gram import Gram
from probkit.infer.graph.cuts import RowCut
from probkit.infer.graph.evaluation import CELLS, along, evaluate
from probkit.infer.graph.programs import Function
from probkit.infer.graph.sites import total
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph

_BLOCK_CELLS = 2**18  # Rows times directions in one block of a Hessian.
_FEWEST_BLOCK_ROWS = 2048  # In a smaller block, the call costs more than the arithmetic.
_FEWEST_SAMPLED = 4 * SMALL_BLOCK  # Rows. With fewer, a sample of one block saves little.
_ROUGH_BLOCKS = 3  # Enough for a Hessian that only scales a search.
_ROUGH_ROWS = 4000  # For each parameter, which gives such a Hessian to 3%.
_MOST_CANCELLED = 1e6  # In turning X'WX to a basis, which leaves ten digits.
_FEWEST_SPARSE = 150  # Parameters. With fewer, a dense Hessian's eigenvalues take under 5 ms.
_MANY_PARAMETERS = 300  # Beyond this, factorising a Hessian costs more than several gradients.
_MOST_TANGENTS = 2 * CELLS  # Entries held at once. Each block of rows has to be traced.
_SPIKE = 1e-14  # A density's width, beside its value, at which it fits only rounding errors.
_KINKED = (magnitude, ops.maximum, ops.minimum, select, max_p, min_p)


class ScoreProducts(NamedTuple):
    """The middle of a sandwich covariance, and how many rows and groups went into it."""

    matrix: np.ndarray
    rows: int
    groups: int


class Objective:
    """A function to minimise over `x`, the unconstrained coordinates of a model's parameters.

    Matrices are given in a `basis`, whose columns are directions in `x`. Derivatives taken along
    well-chosen directions keep digits that a change of basis afterwards would lose. Every result
    is a sum over rows, so the objectives of several shards add up if only one counts the priors.
    """

    size: int
    costly = False  # Whether a Hessian takes as long as many gradients.
    resolution = 1e-15  # The least gain that is worth a step of a quasi-Newton search.
    is_sparse = False  # Whether a search should use its `sparse_hessian`.
    remote = False  # Whether its rows are on a cluster.

    def value_and_grad(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and its gradient. Either is non-finite at a point that is ruled out."""
        raise NotImplementedError

    def value(self, x: np.ndarray) -> float:
        """The value alone."""
        return self.value_and_grad(x)[0]

    def rough(self) -> Callable[[np.ndarray], float] | None:
        """If the rows are many: the value as a sample of them estimates it."""
        return None

    def log_likelihood(self, x: np.ndarray) -> float:
        """The likelihood's part, with its own sign."""
        raise NotImplementedError

    def hessian(self, x: np.ndarray, basis: np.ndarray, *, rough: bool = False) -> np.ndarray:
        """`basis.T @ H @ basis`. A `rough` one need only be good enough to scale a search."""
        raise NotImplementedError

    def sparse_hessian(self, x: np.ndarray) -> Any:
        """The Hessian, in SciPy's compressed rows."""
        raise NotImplementedError

    def expected_information(self, x: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The Hessian's mean over data drawn from the model."""
        raise NotImplementedError

    def score_products(self, x: np.ndarray, basis: np.ndarray, groups: Any) -> ScoreProducts:
        """The outer products of the likelihood's gradients by row, or by group, summed."""
        raise NotImplementedError

    def kinked(self) -> Objective | None:
        """If it is `costly` and may peak at a kink: itself, to be searched as a cheap one is."""
        return None

    def is_exact(self, x: np.ndarray) -> bool:
        """Whether the density is narrower at `x` than the data's rounding."""
        return False

    def cancellation(self, x: np.ndarray) -> float:
        """By what factor the rounding of its effects' Hessian grows as that is factorised."""
        return 1.0

    def has_other_modes(self, x: np.ndarray) -> bool:
        """Whether its random effects are found to have a second mode that matters."""
        return False

    def restart(self) -> None:
        """Forget whatever earlier searches have left behind."""

    def complete(self, x: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The model's whole vector, random effects included, and how it moves along `basis`."""
        return x, basis

    def effects(self, x: np.ndarray) -> Effects | None:
        """The curvature of the random effects at their mode, if there are any."""
        return None


class OnePass(Objective):
    """An objective whose value, likelihood and gradient come from one pass over the rows."""

    _recent: tuple[tuple[bytes, np.ndarray], ...]

    def __init__(self, size: int, rows: int) -> None:
        self.size, self.rows = size, rows
        self.costly = rows * size > CELLS or size > _MANY_PARAMETERS
        self.restart()

    def first_order(self, x: np.ndarray) -> np.ndarray:
        """The value, the log likelihood and the gradient, end to end."""
        raise NotImplementedError

    def _recall(self, x: np.ndarray) -> np.ndarray:
        """A search comes back to a point after probing either side of it."""
        key = x.tobytes()
        found = next((result for known, result in self._recent if known == key), None)
        if found is None:
            found = self.first_order(x)
            self._recent = ((key, found), *self._recent[:2])
        return found

    def restart(self) -> None:
        self._recent = ()

    def value_and_grad(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        found = self._recall(x)
        return float(found[0]), found[2:]

    def log_likelihood(self, x: np.ndarray) -> float:
        return float(self._recall(x)[1])


def _first_order(terms: Function, x: Tensor, *block: Tensor) -> Tensor:
    def loss(at: Tensor) -> tuple[Tensor, Tensor]:
        rows, rest, prior = terms(at, *block)
        likelihood = ops.sum(rows) + rest
        return -(likelihood + prior), likelihood

    (value, likelihood), gradient = value_and_grad(loss, has_aux=True)(x)
    return ops.concat([value.to(x.device)[None], likelihood.to(x.device)[None], gradient])


def _hessian_times(terms: Function, x: Tensor, directions: Tensor, *block: Tensor) -> Tensor:
    return vmap(lambda v: hvp(lambda at: -total(terms(at, *block)), x, v))(directions)


class Likelihood(OnePass):
    """The objective of a model without random effects. `priors=False` leaves those out.

    Independent rows go in blocks of one size, so that one program serves any number. A series is
    padded.
    """

    def __init__(self, model: ModelGraph, *, priors: bool = True, patient: bool = True) -> None:
        super().__init__(model.layout.size, max(model.data.length, 1))
        self.model, self.priors, self._patient = model, priors, patient
        program = likelihood_program(model, priors=priors)
        self._program = program
        self._cut = RowCut(program) if len(program.graph.outputs[0]) > 1 else None
        self._copied: Copied | None = {} if self.size <= _MANY_PARAMETERS else None
        self._cover: Cover | None = None
        if series := program.as_series():
            program = series
        elif cover := self._chosen_cover():
            self._cover, program = cover, cover.blocks.program
        self._blocks = self._cover.args if self._cover else [[]]
        self._length = self._cover.blocks.length if self._cover else self.rows  # Of each block.
        self._first, self._second = (
            program.summed(f, patient) for f in (_first_order, _hessian_times)
        )

    def _chosen_cover(self) -> Cover | None:
        """Most users have one tall table, so the first length gets its own code, which is quicker.

        That can move the last digits, and so is only for a `patient` objective.
        """
        cover = covering(self._cut, self.model.vector, self._copied) if self._cut else None
        if not (cover and self._patient and cover.blocks.length != SMALL_BLOCK):
            return cover
        rows = cover.blocks.rows
        return None if cover.blocks.program.first_met(rows) == rows else cover

    @cached_property
    def _large(self) -> Blocks | None:
        """Blocks for a Hessian of many rows, whose temporaries then fit in the cache."""
        cut, length = self._cut, max(_BLOCK_CELLS // self.size, _FEWEST_BLOCK_ROWS)
        if self.costly and cut and cut.local and length < min(cut.rows, self._length):
            return Blocks(cut, length, self.model.vector) if cut.suits(cut.rows / length) else None
        return None

    def first_order(self, x: np.ndarray) -> np.ndarray:
        return self._first([x], self._blocks)

    def is_exact(self, x: np.ndarray) -> bool:
        value, likelihood = self._recall(x)[:2].tolist()
        return 0 < (height := min(-value, likelihood)) < math.inf and height > self._ceiling

    @cached_property
    def _ceiling(self) -> float:
        """The most that the log likelihood can be, unless a density has narrowed to a spike.

        A search would follow that for thousands of steps, until its scale underflowed.
        """
        run, most = self.model.sites, 0.0
        for site in run.observations.values():
            values, weights = self.model.settled([site.value, site.weights])
            if values is None or not values.any() or (weights is None) != (site.weights is None):
                return np.inf
            sizes = abs(1.0 * values)  # A zero is rounded no more finely than the least other.
            least = np.min(sizes, where=sizes > 0, initial=np.inf)
            logs = np.maximum(-np.log(_SPIKE * np.maximum(sizes, least)), 0)
            logs = logs.sum(axis=tuple(range(len(site.batch_shape), logs.ndim)))
            most += np.sum(logs * (1 if weights is None else weights))
        return np.inf if run.factors else most

    def rough(self) -> Callable[[np.ndarray], float] | None:
        large = self.rows * self.size > _BLOCK_CELLS  # Else all rows are quick, and judge better.
        cut = self._cut if large and self.model.device == CPU else None
        if not (cut and cut.local and cut.rows >= _FEWEST_SAMPLED):
            return None
        if self._cover and self._length == SMALL_BLOCK:
            small = self._cover.blocks
        else:
            small = Blocks(cut, SMALL_BLOCK, self.model.vector)
        first, blocks = small.program.summed(_first_order, self._patient), [small.sample()]
        return lambda x: float(first([x], blocks)[0])

    def kinked(self) -> Objective | None:
        nodes = self._program.graph.walk()
        if not (self.costly and any(node.primitive in _KINKED for node in nodes)):
            return None
        other = copy.copy(self)
        other._large, other.costly = self._large, False
        return other

    @cached_property
    def _gram(self) -> Gram | None:
        large = self.rows * self.size > _BLOCK_CELLS or self.size > _MANY_PARAMETERS
        if not large or self.model.device != CPU:
            return None
        gram = Gram(self._program, self._patient, (self._copied or {}) if self._cover else None)
        return gram if gram.pays else None

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        return self.size > _FEWEST_SPARSE and self._gram is not None and self._gram.is_sparse

    def sparse_hessian(self, x: np.ndarray) -> Any:
        from scipy import sparse

        if not self._gram:
            return sparse.csr_array(self._products(x, False, np.eye(self.size)))
        rows, columns, values = self._gram.entries(x, partial(self._products, x, False))
        return sparse.csr_array((values, (rows, columns)), (self.size, self.size))

    def hessian(self, x: np.ndarray, basis: np.ndarray, *, rough: bool = False) -> np.ndarray:
        if self._gram:
            stride = max(self.rows // (_ROUGH_ROWS * self.size), 1) if rough else 1
            rows, columns, values = self._gram.entries(x, partial(self._products, x, rough), stride)
            whole = np.bincount(rows * self.size + columns, values, self.size**2)
            whole = whole.reshape(self.size, self.size)
            matrix = basis.T @ whole @ basis
            cancelled = np.einsum("ij,ij->j", abs(basis), abs(whole) @ abs(basis))
            if (cancelled <= _MOST_CANCELLED * abs(matrix.diagonal())).all():
                return (matrix + matrix.T) / 2
        matrix = self._products(x, rough, basis) @ basis
        return (matrix + matrix.T) / 2

    def _products(self, x: np.ndarray, rough: bool, basis: np.ndarray) -> np.ndarray:
        """`basis.T @ H`, by differentiating the gradient."""
        times, blocks, length, count = self._second, self._blocks, self._length, basis.shape[1]
        if large := self._large:
            stride = max(self.rows // large.length // _ROUGH_BLOCKS, 1) if rough else 1
            times, blocks = (
                large.program.summed(_hessian_times, self._patient),
                list(large.views(stride)),
            )
            length = large.length
        width = math.ceil(self.size / math.ceil(length * self.size / CELLS))
        if self._gram and 2 * count < width:  # Else one width serves any basis, and compiles once.
            width = max(count, 1)
        directions = np.zeros((math.ceil(count / width) * width, self.size))
        directions[:count] = basis.T
        products = [times([x, directions[i : i + width]], blocks) for i in range(0, count, width)]
        return np.concatenate([directions[:0], *products])[:count]

    def scores(self, x: np.ndarray, basis: np.ndarray, groups: Any) -> tuple[np.ndarray, Any, int]:
        """The likelihood's gradients by row or by group, the groups' labels, and the rows' number.

        Rows without weight do not count, nor do groups that have no others.
        """
        model, structure = self.model, structure_of(self.model)
        structure.require_independent("a robust or clustered covariance")
        sets = [rows.sites for rows in structure.row_sets]
        scores = along(lambda at: model.run(at).pointwise(sets), x, basis)
        used = structure.weighted_rows()
        if groups is None:
            return scores[:, used], None, int(used.sum())
        length = max(rows.length for rows in structure.row_sets)
        if any(rows.length != length for rows in structure.row_sets):
            length = len(used)
        column = structure.groups(groups, length)
        codes = np.tile(column.values, len(used) // length)
        present = np.flatnonzero(np.bincount(codes, used))
        totals = np.array([np.bincount(codes, score)[present] for score in scores])
        return totals, [column.levels[i] for i in present], int(used.sum())  # type: ignore[index]

    def score_products(self, x: np.ndarray, basis: np.ndarray, groups: Any) -> ScoreProducts:
        scores, _, rows = self.scores(x, basis, groups)
        return ScoreProducts(cross_products(scores), rows, scores.shape[1])

    def expected_information(self, x: np.ndarray, basis: np.ndarray) -> np.ndarray:
        from probkit.infer.graph.prediction import Fitted

        run = self.model.sites
        if run.factors:
            raise ValueError(
                f"the factor {next(iter(run.factors))!r} has no distribution to take an "
                "expectation over; use the observed or the robust covariance"
            )

        def curvature_of_prior(at: Tensor, directions: Tensor) -> Tensor:
            loss = lambda point: -self.model.run(point).fitting_prior() * self.priors
            return vmap(lambda v: hvp(loss, at, v))(directions)

        matrix = evaluate(curvature_of_prior, x, basis.T) @ basis
        laws = {name: site.distribution for name, site in run.observations.items()}
        cells = basis.shape[1] * sum(map(np.size, self.model.substitute.tensors(laws)))
        length = max(self.rows * _MOST_TANGENTS // max(cells, 1), 1)
        for seed, part in enumerate(Fitted(self.model, "densities").blocks(length)):

            def leaves(at: Tensor, part: Any = part) -> dict[str, list[Tensor]]:
                sites = part.run(at).observations.items()
                return {
                    n: [ops.asarray(x, float) for x in tree.leaves(o.distribution)]
                    for n, o in sites
                }

            with eagerly():
                sites = part.run(x).observations
            for name, tangents in along(leaves, x, basis).items():
                law = laws[name]
                entries = math.prod(law.batch_shape) * max(math.prod(law.event_shape), 8)
                draws = int(np.clip(2 * CELLS // entries, 32, 100_000))
                matrix = matrix + _site_information(sites[name], tangents, seed, draws)
        return matrix


def _site_information(site: Any, tangents: list[np.ndarray], seed: int, draws: int) -> np.ndarray:
    """A site's Fisher information, given how its distribution's leaves move along a basis."""
    law = site.distribution
    own = tuple(law.batch_shape)
    cells, count = math.prod(own), len(tangents[0])
    batch = site.batch_shape
    # A distribution that broadcasts counts once for each observation that it meets.
    weights = np.broadcast_to(1.0 if site.weights is None else site.weights.numpy(), batch)
    padded = (1,) * (len(batch) - len(own)) + own
    weights = weights.sum(axis=tuple(i for i, n in enumerate(padded) if n == 1)).reshape(cells, 1)
    roots, moves = [], []
    for root, tangent in zip(law.fisher_leaves(seed=seed, draws=draws), tangents):
        if root is None and tangent.any():
            raise ValueError(
                f"the support of site {site.name!r} moves with the unknowns, so it has no "
                "expected information; use the observed or the robust covariance"
            )
        if root is not None:
            shape = root.shape[1:]
            tangent = tangent.reshape(
                count, *(1,) * (len(shape) + 1 - tangent.ndim), *tangent.shape[1:]
            )
            moves.append(np.broadcast_to(tangent, (count, *shape)).reshape(count, cells, -1))
            roots.append(root.numpy().reshape(len(root), cells, -1))
    root = np.concatenate(roots, axis=2).transpose(1, 0, 2)
    if root.shape[1] > root.shape[2]:  # Many sampled rows reduce to a few with the same products.
        root = np.linalg.qr(root, mode="r")
    scores = root @ np.concatenate(moves, axis=2).transpose(1, 2, 0) * np.sqrt(weights)[..., None]
    scores = scores.reshape(-1, count)
    return scores.T @ scores

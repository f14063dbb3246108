"""K-FAC and EKFAC: block-diagonal approximations to the Fisher information, as operators."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from probkit.compiler import Jit
from probkit.core import ops, random, tree
from probkit.core.dtypes import float64
from probkit.core.linalg.spectral import EigResult
from probkit.core.options import as_count
from probkit.core.tensor import Tensor
from probkit.core.variable import Variables
from probkit.curvature import estimation, rescaling
from probkit.curvature.blocks import Block
from probkit.curvature.estimation import Estimate, EstimatedVector
from probkit.curvature.exact import Batch, OnData
from probkit.curvature.factors import Factor
from probkit.curvature.kronecker import CorrectedBlock, KroneckerBlock
from probkit.curvature.layers import LayerCollection, choose_blocks, explain
from probkit.curvature.operator import EXACT_LIMIT, Operator, Spectrum, both_ends, checked_damping
from probkit.curvature.prediction import (
    Predict,
    TracedPredict,
    count_rows,
    rows_are_independent,
    within_rows,
)
from probkit.curvature.statistics import Collector, check_estimator
from probkit.curvature.uses import UseSurvey
from probkit.curvature.vectors import constant

_ROW_GRADIENTS = 2**24  # The most entries of per-row gradients to hold at once.
# The exact estimator is cheap with up to this many passes, or this many multiplications in all,
# which take about a second.
_FEW_PASSES, _CHEAP = 16, 2**31


class _Default(str):
    """A default that can be told from the same word given by a caller."""


_IF_CHEAP = _Default("exact")


class KFAC(OnData):
    """The Kronecker-factored approximation to the Fisher information of the mean loss.

    Each layer that `predict` applies gets one block for its weight and bias; any other variable
    gets a full or diagonal block. The factors are measured now, in float64, and every method of
    `Operator` is exact for the approximation, at any size.

    Args:
        predict, variables, x, y, batch_size, weights: As for `Hessian`. Only "empirical" needs `y`.
        estimator: "exact" takes a backward pass for each output of a row, "sampled" takes
            `probes` random ones, and "empirical" approximates the empirical Fisher. If it is not
            given, "exact" gives way to 16 probes where it would be slow; `.estimator` says which.
        layers: A `LayerCollection` that overrides the choice of blocks.
        largest_factor: A factor of greater order keeps only its diagonal.

    Attributes:
        blocks: The blocks, which may be read or replaced.

    >>> net = pk.nn.Dense(3, 2, seed=0)
    >>> predict = lambda x: pk.distributions.Categorical(logits=net(x))
    >>> pk.curvature.KFAC(predict, net.variables, np.ones((5, 3))).explain()
    variable  shape   block  form         why
    weight    (3, 2)  0      kron, 4 x 2  dense layer
    bias      (2,)    0      kron, 4 x 2  bias of weight
    """

    _matrix_free = False

    def __init__(
        self,
        predict: Predict,
        variables: Variables,
        x: Any,
        y: Any = None,
        *,
        estimator: str = _IF_CHEAP,
        layers: LayerCollection | None = None,
        probes: int = 1,
        batch_size: int | None = None,
        largest_factor: int = 4096,
        seed: random.Seed = None,
        weights: Any = None,
    ) -> None:
        self.estimator = check_estimator(estimator)
        self._probes, self._generator = as_count("probes", probes), random.as_generator(seed)
        super().__init__(predict, variables, x, y, batch_size, weights)
        prediction = TracedPredict(predict, self._batches[0][0], self.variables)
        survey = UseSurvey(prediction)
        if estimator is _IF_CHEAP:
            self._choose_estimator(prediction, survey, seed)
        self.blocks = choose_blocks(survey, self.space, layers, largest_factor)
        self._compiled: dict[Any, Jit] = {}
        self._measure(x, y, weights)

    def _choose_estimator(self, prediction: TracedPredict, survey: UseSurvey, seed: Any) -> None:
        passes = max(y.size for y in prediction.staged.results) // prediction.rows
        work = passes * survey.products * self.rows / prediction.rows
        self.estimator = "exact" if passes <= _FEW_PASSES or work <= _CHEAP else "sampled"
        if self.estimator == "sampled":
            self._probes = max(self._probes, _FEW_PASSES)
            self._generator = random.as_generator(0 if seed is None else seed)

    def _measure(self, x: Any, y: Any, weights: Any) -> None:
        self._feed(self.blocks, x, y, weights, 0.0)

    def with_data(self, x: Any, y: Any = None, *, weights: Any = None) -> Self:
        other = super().with_data(x, y, weights=weights)
        other.blocks = self._copied_blocks()
        if measure := self._compiled.get(tuple(self.blocks)):
            other._compiled = {tuple(other.blocks): measure}
        other._measure(x, y, weights)
        return other

    def _copied_blocks(self) -> list[Block]:
        return copy.deepcopy(self.blocks, {id(v): v for v in self.variables})

    @property
    def factors(self) -> list[Factor]:
        """The factors of all the blocks."""
        return [factor for block in self.blocks for factor in block.factors.values()]

    def update(self, x: Any, y: Any = None, *, decay: float = 1.0, weights: Any = None) -> None:
        """Take in more rows, after scaling the weight of the earlier ones by `decay`.

        With `decay=1` the result is as if all the rows had been given at once.
        """
        if not 0 <= decay <= 1:
            raise ValueError(f"decay must be from 0 to 1, but is {decay}")
        batches = self._feed(self.blocks, x, y, weights, float(decay))
        self._weighs_within_rows = within_rows(weights)
        if decay == 1:  # A running average stands for the data that it began with.
            self._batches = self._batches + batches
            self.rows += sum(count_rows(x) for x, _, _ in batches)

    def explain(self) -> str:
        """A table of each variable's block, and why it has that one."""
        return explain(self.blocks, self.space)

    def error_against(
        self, other: Operator, *, probes: int | None = None, seed: random.Seed = None
    ) -> Estimate:
        """The Frobenius norm of the difference from `other`, as a fraction of `other`'s."""
        if not isinstance(other, Operator):
            raise TypeError(f"other must be a curvature operator, not a {type(other).__name__}")
        if [v.shape for v in other.variables] != [v.shape for v in self.variables]:
            raise ValueError(f"{other!r} is not over the same variables, in the same order")
        if probes is None and self.shape[0] <= EXACT_LIMIT:
            exact = other._dense()
            return Estimate(np.linalg.norm(self._dense() - exact) / np.linalg.norm(exact))
        squares = []
        for z in estimation.sign_vectors(self.shape[0], probes or 32, seed):
            image = other._times(z)
            squares.append([np.sum((self._times(z) - image) ** 2), image @ image])
        above, below = np.transpose(squares)
        ratio = above.sum() / below.sum()
        error = np.std(above - ratio * below, ddof=1) / below.mean() / math.sqrt(len(above))
        return Estimate(ratio**0.5, error / (2 * ratio**0.5) if ratio else 0.0)

    def product(self, flat: Tensor) -> Tensor:
        return ops.astype(self._by_block(flat, lambda b, v: b.multiply(v)), self.dtype)

    def solve(
        self, v: Any, damping: float = 0.0, *, factored: bool = False, tol: float | None = None
    ) -> Any:
        """The `x` with `(matrix + damping * I) @ x = v`, in the form of `v`.

        With `factored`, each Kronecker factor takes a share of the damping instead.
        """
        damping = checked_damping(damping)
        invert = lambda block, v: block.multiply_inverse(v, damping, factored=factored)
        return self._map(lambda flat: ops.astype(self._by_block(flat, invert), self.dtype), v)

    def eigh(
        self,
        top: int | None = None,
        *,
        seed: random.Seed = 0,
        bottom: int | None = None,
        tol: float | None = None,
        start: Any = None,
    ) -> EigResult:
        size, values = self.shape[0], self.spectrum().values
        order = both_ends(values, *self._checked_ends(top, bottom))
        self._check_room(size * len(order))
        ends = np.cumsum([block.size for block in self.blocks])
        vectors = np.zeros((size, len(order)))
        for column, index in enumerate(order):
            which = np.searchsorted(ends, index, side="right")
            block = self.blocks[which]
            unit = np.eye(1, block.size, index - ends[which] + block.size)
            packed = ops.asarray(unit.reshape(block.packed_shape), device=self.space.device)
            for variable, part in zip(block.variables, block.unpack(block.unrotate(packed))):
                vectors[self.space.spans[variable], column] = part.numpy().ravel()
        return EigResult(self._tensor(values[order]), self._tensor(vectors))

    def diagonal(self, *, probes: int | None = None, seed: random.Seed = None) -> EstimatedVector:
        parts = {v: x for block in self.blocks for v, x in zip(block.variables, block.diagonal())}
        flat = self.space.join([parts[v] for v in self.variables])
        return EstimatedVector(ops.astype(flat, self.dtype))

    def spectrum(self, rank: int | None = None) -> Spectrum:
        for block in self.blocks:
            block.eigenvalues()  # Before copying, so that later calls find the decompositions kept.
        blocks = self._copied_blocks()  # A posterior holds the result, and `update` may follow.

        def whole(parts: dict[Block, rescaling.Diagonalised]) -> Spectrum:
            def apply(function: Callable[[Any], Any], v: np.ndarray) -> np.ndarray:
                def one(block: Block, packed: Tensor) -> Tensor:
                    values, rotate, unrotate = parts[block]
                    weights = ops.asarray(function(values.numpy()), device=values.device)
                    return unrotate(weights * rotate(packed))

                return self._by_block(ops.asarray(v, device=self.space.device), one, blocks).numpy()

            values = [ops.reshape(part.values, (-1,)) for part in parts.values()]
            return Spectrum(ops.concat(values).to("cpu"), apply)

        def rescaled(scales: rescaling.Scales) -> Spectrum:
            return whole({block: rescaling.of_block(block, scales) for block in blocks})

        values, apply, _ = rescaled(dict.fromkeys(self.variables, ops.ones(())))
        return Spectrum(values.numpy(), apply, rescaled)

    def _is_exact(self, probes: int | None) -> bool:
        return True

    def _matrix(self) -> np.ndarray:
        matrix, places = np.zeros(self.shape), np.arange(self.shape[0])
        for block in self.blocks:
            own = np.concatenate([places[self.space.spans[v]] for v in block.variables])
            matrix[np.ix_(own, own)] = block.to_dense().numpy()
        return matrix

    def _by_block(
        self, flat: Tensor, function: Callable[[Block, Any], Any], blocks: Sequence[Block] = ()
    ) -> Tensor:
        parts = dict(zip(self.variables, self.space.split(ops.astype(flat, float64))))
        for block in blocks or self.blocks:
            found = function(block, block.pack([parts[v] for v in block.variables]))
            parts.update(zip(block.variables, block.unpack(found)))
        return self.space.join(list(parts.values()))

    def _feed(
        self, blocks: Sequence[Block], x: Any, y: Any, weights: Any, decay: float
    ) -> list[Batch]:
        """Measure all the rows, and only then change the factors. Gives the rows in batches."""
        if y is None and self.estimator == "empirical":
            raise ValueError("estimator='empirical' needs the observations y")
        by_row = sum(block.size for block in blocks if block.needs_rows)
        batches = self._split(x, y, weights, max(2, min(256, _ROW_GRADIENTS // max(by_row, 1))))
        if tuple(blocks) not in self._compiled:
            first = batches[0][0]
            independent = bool(by_row) and rows_are_independent(self.predict, first, self.variables)
            collector = Collector(
                self.predict, self.variables, list(blocks), self.estimator, independent, float64,
                self._probes, draws=8 if self.estimator == "sampled" else 64,
            )  # fmt: skip
            self._compiled = {tuple(blocks): Jit(collector.__call__)}
        measure, key = self._compiled[tuple(blocks)], random.next_key(self._generator)
        shares = (measure(x, y, key, first_row) for x, y, first_row in batches)
        totals = next(shares)
        for share in shares:
            totals = tree.map(ops.add, totals, share)
        for block, sums in zip(blocks, totals):
            tree.map(lambda total: constant(total, type(self).__name__), sums)
            if not all(ops.all(ops.isfinite(total)) for total in sums.values()):
                raise ValueError(
                    f"the curvature of {self.space.names[block.variables[0]]} is not finite; look "
                    "for overflow, or for an invalid argument of the distribution"
                )
        rows = sum(count_rows(x) for x, _, _ in batches)
        # An input factor has seen only relative weights, so their size is its share of the average.
        size = 1.0 if weights is None else float(ops.mean(ops.asarray(weights, float64)))
        for block, sums in zip(blocks, totals):
            for name, total in sums.items():
                share = size if name in block.of_inputs else 1.0
                block.factors[name].update(share * total, share * rows, decay=decay)
        return batches


class EKFAC(KFAC):
    """`KFAC` with each layer's eigenvalues replaced by the best for its eigenvectors.

    So it is at least as near each diagonal block of the Fisher. It takes a second pass over the
    data, and `update` then refreshes the eigenvalues alone. Arguments are as for `KFAC`.
    """

    def __init__(
        self, predict: Predict, variables: Variables, x: Any, y: Any = None, **options: Any
    ) -> None:
        super().__init__(predict, variables, x, y, **options)

    def _measure(self, x: Any, y: Any, weights: Any) -> None:
        self.blocks = [getattr(block, "uncorrected", block) for block in self.blocks]
        super()._measure(x, y, weights)
        self.blocks = [CorrectedBlock(b) if type(b) is KroneckerBlock else b for b in self.blocks]
        if corrected := [block for block in self.blocks if isinstance(block, CorrectedBlock)]:
            self._feed(corrected, x, y, weights, 1.0)

"""The Hessian, Gauss-Newton and Fisher matrices of a mean loss, by compiled products."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from probkit.compiler import Jit
from probkit.core import ops, random, tree
from probkit.core.autodiff import Maybe, or_zeros
from probkit.core.options import as_count
from probkit.core.tensor import Tensor, as_tensor, describe
from probkit.core.tracing import describe_function
from probkit.core.variable import Variables
from probkit.curvature.operator import Operator
from probkit.curvature.prediction import (
    Linearisation,
    Predict,
    TracedFunction,
    TracedPredict,
    as_rows,
    check_pairing,
    check_predict,
    count_rows,
    observed,
    rows_are_independent,
    take_rows,
    with_weights,
    within_rows,
)
from probkit.curvature.roots import Root, Scores, fisher_root
from probkit.curvature.vectors import constant

_BATCH = 4096
Batch = tuple[Any, Any, np.ndarray]  # x, y, and the number of its first row.


class OnData(Operator):
    """An operator for the mean, over rows, of `-predict(x).log_prob(y)` summed within each row."""

    def __init__(
        self,
        predict: Predict,
        variables: Variables,
        x: Any,
        y: Any,
        batch_size: int | None,
        weights: Any = None,
    ) -> None:
        super().__init__(variables)
        self.predict = check_predict(predict)
        self.batch_size = None if batch_size is None else as_count("batch_size", batch_size)
        self._hold(x, y, weights)

    def with_data(self, x: Any, y: Any = None, *, weights: Any = None) -> Self:
        """The same operator on other rows. With batches of the same shapes, nothing is compiled."""
        other = copy.copy(self)
        other._hold(x, y, weights)
        return other

    def _hold(self, x: Any, y: Any, weights: Any) -> None:
        self._batches = self._split(x, y, weights, _BATCH)
        self.rows = sum(count_rows(x) for x, _, _ in self._batches)
        self._weighs_within_rows = within_rows(weights)

    def _split(self, x: Any, y: Any, weights: Any, usual: int) -> list[Batch]:
        x, y = as_rows(x, "x"), None if y is None else as_rows(as_tensor(y), "y")
        check_pairing(x, y)
        for name, data in (("x", x), ("y", y if weights is None else None)):
            for leaf in tree.leaves(data):
                missing = ops.any(ops.reshape(leaf != leaf, (len(leaf), -1)), axis=1)
                ops.check(~missing, ValueError, name + " has a NaN in row {}", ops.argmax(missing))
        y = with_weights(y, weights, count_rows(x))
        rows = size = count_rows(x)
        if self.batch_size or (
            rows > usual and rows_are_independent(self.predict, x, self.variables)
        ):
            size = self.batch_size or usual
        if size < rows and observed(y) is None:  # It may hold all the rows itself.
            first = TracedPredict(self.predict, take_rows(x, slice(size)), self.variables)
            size = rows if first.ignores_x else size
        spans = [slice(i, i + size) for i in range(0, rows, size)]
        return [(take_rows(x, s), take_rows(y, s), np.array(s.start)) for s in spans]

    def log_likelihood(self) -> float:
        """The log likelihood of all the rows, at the variables' present values."""
        total = 0.0
        for x, y, _ in self._batches:
            if observed(y) is None:
                raise ValueError(f"{self!r} was given no y, so it has no likelihood; pass y")
            prediction = TracedPredict(self.predict, x, self.variables)
            losses = prediction.row_losses(prediction(self.space.values()), y)
            total -= float(constant(ops.sum(losses, dtype="float64"), "log_likelihood"))
        return total


class _MatrixFree(OnData):
    """Sums compiled products over the batches, at the variables' values when it is called."""

    def __init__(
        self,
        predict: Predict,
        variables: Variables,
        x: Any,
        y: Any,
        *,
        batch_size: int | None = None,
        weights: Any = None,
    ) -> None:
        super().__init__(predict, variables, x, y, batch_size, weights)
        self._compiled = Jit(self._share)
        self._compiled.trace(self._tensor(np.zeros(self.shape[0])), *self._batches[0])

    def _hold(self, x: Any, y: Any, weights: Any) -> None:
        if y is None and not isinstance(self, Fisher):
            raise ValueError(f"{type(self).__name__} needs the observations y")
        super()._hold(x, y, weights)

    def product(self, flat: Tensor) -> Tensor:
        flat = ops.astype(flat, self.dtype)
        shares = (self._compiled(flat, *batch) for batch in self._batches)
        return sum(shares, next(shares)) / self.rows

    def _share(self, flat: Tensor, x: Any, y: Any, first_row: Tensor) -> Tensor:
        prediction = TracedPredict(self.predict, x, self.variables)
        parts = self._summed(prediction, y, self.space.split(flat), first_row)
        return self.space.join([ops.astype(part, self.dtype) for part in parts])

    def _summed(self, prediction: TracedPredict, y: Any, v: list[Tensor], first_row: Tensor) -> Any:
        """The product for the loss summed over one batch, by variable."""
        raise NotImplementedError


def _hessian_times(
    loss: Callable[[Sequence[Tensor]], Tensor], at: Sequence[Tensor], v: Sequence[Maybe]
) -> list[Maybe]:
    wanted = [t is not None for t in v]

    def gradient(values: Sequence[Tensor]) -> list[Tensor]:
        linear = Linearisation(lambda values: [loss(values)], values)
        return linear.pull([ops.ones_like(linear.outputs[0])], wanted)

    return Linearisation(gradient, at).push(v)


class Hessian(_MatrixFree):
    """The Hessian of the mean loss: `-predict(x).log_prob(y)`, summed within a row and averaged.

    `x` is a tensor or a tree of them, with a first axis of rows, which are taken `batch_size` at a
    time. `weights`, or a mask, multiply the log densities, and line up with their first axes; the
    mean is still over the rows. The methods are those of `Operator`.

    >>> w = pk.Variable([0.0, 0.0])
    >>> x, y = np.array([[1.0, 0.0], [1.0, 2.0]]), np.zeros(2)
    >>> pk.curvature.Hessian(lambda x: pk.distributions.Normal(x @ w), [w], x, y).to_dense()
    Tensor([[1., 1.],
            [1., 2.]])
    """

    @staticmethod
    def of(loss_fn: Callable[..., Any], variables: Variables, *args: Any) -> Operator:
        """The Hessian of any scalar `loss_fn(*args)` that reads `variables`."""
        return _HessianOf(loss_fn, variables, args)

    def _summed(self, prediction: TracedPredict, y: Any, v: list[Tensor], first_row: Tensor) -> Any:
        loss = lambda values: ops.sum(prediction.row_losses(prediction(values), y))
        return map(or_zeros, _hessian_times(loss, self.space.values(), v), self.variables)


class _HessianOf(Operator):
    def __init__(self, loss_fn: Callable[..., Any], variables: Variables, args: Any) -> None:
        super().__init__(variables)
        self.loss_fn, self._args, self._compiled = loss_fn, args, Jit(self._product)
        self._compiled.trace(self._tensor(np.zeros(self.shape[0])), args)

    def __repr__(self) -> str:
        return f"<Hessian of order {self.shape[0]}, {self.dtype}>"

    def product(self, flat: Tensor) -> Tensor:
        return self._compiled(ops.astype(flat, self.dtype), self._args)

    def with_data(self, *args: Any) -> Self:
        """The same operator for other arguments of the loss."""
        other = copy.copy(self)
        other._args = args
        return other

    def log_likelihood(self) -> float:
        """The loss, taken as a negative log likelihood."""
        return -float(constant(self.loss_fn(*self._args), "log_likelihood"))

    def _product(self, flat: Tensor, args: Any) -> Tensor:
        name = describe_function("loss_fn", self.loss_fn)
        program = TracedFunction(lambda: self.loss_fn(*args), (), self.variables, name)
        loss = program.result(program.staged.results)
        if not isinstance(loss, Tensor) or loss.shape or loss.dtype.kind != "f":
            found = describe(loss) if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"{name} must return a real scalar, not {found}")
        if not any(program.moving):
            raise ValueError(f"{name} depends on none of the variables")
        found_parts = _hessian_times(program, self.space.values(), self.space.split(flat))
        return ops.astype(
            self.space.join([*map(or_zeros, found_parts, self.variables)]), self.dtype
        )


class GGN(_MatrixFree):
    """The generalised Gauss-Newton matrix: the Hessian, with the model linearised.

    The model ends at the distribution's constructor arguments. The loss need not be convex in
    those, so the matrix may be indefinite. Arguments are as for `Hessian`.
    """

    def _summed(self, prediction: TracedPredict, y: Any, v: list[Tensor], first_row: Tensor) -> Any:
        model, count = Linearisation(prediction.outputs, self.space.values()), prediction.count
        loss = lambda leaves: ops.sum(prediction.row_losses(prediction.result(leaves), y))
        return model.pull(_hessian_times(loss, model.outputs[:count], model.push(v)[:count]))


def root_product(model: Linearisation, root: Root, v: Sequence[Tensor]) -> list[Tensor]:
    """JᵀRᵀRJ times `v`, for the model's Jacobian J and a root R."""
    return model.pull(root.spread(root.project(model.push(v))))


class Fisher(_MatrixFree):
    """The Fisher information of the mean loss: its expected Hessian, for y drawn from the model.

    Arguments are as for `Hessian`, but `y` is needed only for `log_likelihood`. For a family with
    no closed form, the expectation is over `draws` draws a row, which `seed` fixes.
    """

    semidefinite = True

    def __init__(
        self,
        predict: Predict,
        variables: Variables,
        x: Any,
        y: Any = None,
        *,
        batch_size: int | None = None,
        draws: int = 64,
        seed: random.Seed = None,
        weights: Any = None,
    ) -> None:
        self._key, self._draws = random.next_key(seed), draws
        super().__init__(predict, variables, x, y, batch_size=batch_size, weights=weights)

    def _summed(self, prediction: TracedPredict, y: Any, v: list[Tensor], first_row: Tensor) -> Any:
        model = Linearisation(prediction.outputs, self.space.values())
        key = random.fold_in(self._key, first_row)
        return root_product(model, fisher_root(prediction, model.outputs, y, key, self._draws), v)


class EmpiricalFisher(_MatrixFree):
    """The mean outer product of each row's gradient. Arguments are as for `Hessian`."""

    semidefinite = True

    def _summed(self, prediction: TracedPredict, y: Any, v: list[Tensor], first_row: Tensor) -> Any:
        model = Linearisation(prediction.outputs, self.space.values())
        return root_product(model, Scores(prediction, model.outputs, y), v)

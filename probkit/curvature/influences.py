"""Influence functions: how a fit's predictions would move with each row that it was fitted to."""

from __future__ import annotations

from typing import Any

from probkit.compiler import Jit
from probkit.core import ops
from probkit.core.autodiff import or_zeros
from probkit.core.tensor import Tensor, as_tensor
from probkit.curvature.exact import OnData
from probkit.curvature.prediction import (
    Linearisation,
    TracedPredict,
    Weighted,
    as_rows,
    count_rows,
)

_BATCH = 4096  # Training rows at a time.


def influence(operator: OnData, train: Any, test: Any, *, damping: float = 0.0) -> Tensor:
    """Each training row's influence on each test row's loss, shaped (training rows, test rows).

    `train` and `test` are `(x, y)` or `(x, y, weights)`, as for the operator. Entry (i, j) is
    `-g_j @ inverse(operator) @ g_i`, for the rows' gradients g (Koh and Liang, 2017). At a minimum,
    that is how fast row j's loss rises as row i's is added to the mean loss. So leaving out one of
    n rows changes it by about `-influence / n`. `damping` is added to the operator: give the weight
    decay, if there is one.

    >>> w = pk.Variable([2.0])
    >>> x, y = np.ones((2, 1)), np.array([1.0, 3.0])
    >>> hessian = pk.curvature.Hessian(lambda x: pk.distributions.Normal(x @ w), [w], x, y)
    >>> pk.curvature.influence(hessian, (x, y), (x[:1], [5.0]))
    Tensor([[ 3.],
            [-3.]])
    """
    if not isinstance(operator, OnData):
        raise TypeError("influence needs an operator made from a model, such as curvature.Fisher")
    # Rows that affect each other stay in one batch.
    train, test = _batches(operator, train, "train", _BATCH), _batches(operator, test, "test", 1)
    space = operator.space
    if operator._weighs_within_rows and not isinstance(train[0][1], Weighted):
        raise ValueError("the operator has weights within its rows; give train as (x, y, weights)")

    def losses(x: Any, y: Tensor) -> Linearisation:
        prediction = TracedPredict(operator.predict, x, space.variables)
        return Linearisation(lambda v: [prediction.row_losses(prediction(v), y)], space.values())

    @Jit
    def gradient(x: Any, y: Tensor, row: Tensor) -> Tensor:
        linear = losses(x, y)
        return space.join(linear.pull([ops.zeros_like(linear.outputs[0]).at[row].set(1)]))

    @Jit
    def slopes(x: Any, y: Tensor, direction: Tensor) -> Tensor:
        linear = losses(x, y)
        return or_zeros(linear.push(space.split(direction))[0], linear.outputs[0])

    gradients = [gradient(x, y, as_tensor(j)) for x, y in test for j in range(count_rows(x))]
    directions = operator.solve(ops.stack(gradients, axis=1), damping)
    columns = [ops.concat([slopes(*batch, -d) for batch in train]) for d in directions.T]
    return ops.stack(columns, axis=1)


def _batches(operator: OnData, rows: Any, name: str, size: int) -> list[tuple[Any, Any]]:
    if not isinstance(rows, tuple | list) or len(rows) not in (2, 3):
        raise TypeError(f"{name} must be a pair (x, y), or (x, y, weights)")
    x, y = as_rows(rows[0], f"{name}'s x"), as_rows(as_tensor(rows[1]), f"{name}'s y")
    return [batch[:2] for batch in operator._split(x, y, rows[2] if rows[2:] else None, size)]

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
    check_pairing,
    count_rows,
    take_rows,
    with_weights,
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
    (x, y), (test_x, test_y), space = _rows(train, "train"), _rows(test, "test"), operator.space
    if operator._weighs_within_rows and not isinstance(y, Weighted):
        raise ValueError("the operator has weights within its rows; give train as (x, y, weights)")

    def losses(x: Any, y: Tensor) -> Linearisation:
        prediction = TracedPredict(operator.predict, x, space.variables)
        return Linearisation(lambda v: [prediction.row_losses(prediction(v), y)], space.values())

    @Jit
    def gradient(x: Any, y: Tensor) -> Tensor:
        linear = losses(x, y)
        return space.join(linear.pull([ops.ones_like(linear.outputs[0])]))

    @Jit
    def slopes(x: Any, y: Tensor, direction: Tensor) -> Tensor:
        linear = losses(x, y)
        return or_zeros(linear.push(space.split(direction))[0], linear.outputs[0])

    gradients = [
        gradient(*take_rows((test_x, test_y), slice(j, j + 1))) for j in range(count_rows(test_x))
    ]
    directions = operator.solve(ops.stack(gradients, axis=1), damping)
    size = operator.batch_size or _BATCH
    batches = [take_rows((x, y), slice(i, i + size)) for i in range(0, count_rows(x), size)]
    columns = [ops.concat([slopes(*batch, -d) for batch in batches]) for d in directions.T]
    return ops.stack(columns, axis=1)


def _rows(rows: Any, name: str) -> tuple[Any, Any]:
    if not isinstance(rows, tuple | list) or len(rows) not in (2, 3):
        raise TypeError(f"{name} must be a pair (x, y), or (x, y, weights)")
    x, y = as_rows(rows[0], f"{name}'s x"), as_rows(as_tensor(rows[1]), f"{name}'s y")
    check_pairing(x, y)
    return x, with_weights(y, rows[2] if len(rows) == 3 else None, len(y))

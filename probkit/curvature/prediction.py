"""`predict`, traced into a pure function of the variables, and the loss that it defines."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from probkit.compiler import Jit
from probkit.core import ops, tree
from probkit.core.autodiff import Maybe, backward, forward, record
from probkit.core.context import eagerly, user_frame
from probkit.core.dtypes import Shape, accumulator_dtype
from probkit.core.fingerprint import fingerprint
from probkit.core.graph import Graph
from probkit.core.sparse import total
from probkit.core.structure.makers import inlined
from probkit.core.structure.replay import Uniformly
from probkit.core.structure.slicing import Along, Slicer, is_uniform
from probkit.core.tensor import Tensor, as_tensor, is_concrete
from probkit.core.tracing import Spec, Staged, describe_function, stage, trace_graph
from probkit.core.variable import Variable
from probkit.distributions import Distribution, Independent

Predict = Callable[[Any], Distribution]

_NO_LOSS = (
    "It is not a loss: the loss is made from it, as -predict(x).log_prob(y). For a loss of your "
    "own, use curvature.Hessian.of(loss_fn, variables), or an optimiser's step(loss_fn)"
)


def check_predict(predict: Any) -> Predict:
    """`predict`, if it can be called with `x` alone, as a loss of `(x, y)` cannot."""
    wanted = (
        "predict must be a function of x alone that returns a distribution, such as "
        "lambda x: dist.Categorical(logits=net(x))"
    )
    if not callable(predict):
        raise TypeError(f"{wanted}, not a {type(predict).__name__}; it comes before the variables")
    # Any other wrapper may take other arguments than what it wraps.
    function = vars(predict)["__wrapped__"] if isinstance(predict, Jit) else predict
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # Some built-in functions have none.
        return predict
    try:
        signature.bind(None)
    except TypeError:
        given = ", ".join(signature.parameters)
        raise TypeError(f"{wanted}, but this one takes ({given}). {_NO_LOSS}") from None
    return predict


def as_rows(x: Any, name: str, *, copy: bool = True) -> Any:
    """Data as a tensor, or a tree of tensors with the same number of rows."""
    if type(x) is np.ndarray and not copy and x.ndim and len(x):
        return x
    if isinstance(x, list) and not any(getattr(item, "shape", ()) for item in x):
        x = as_tensor(x)
    x = tree.map(as_tensor, x)
    shapes = [leaf.shape for leaf in tree.leaves(x)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(f"{name} needs a first axis of one or more rows, but has shapes {shapes}")
    return x


def count_rows(x: Any) -> int:
    """The length of the first axis of a tree of data."""
    return len(tree.leaves(x)[0])


def take_rows(x: Any, rows: Any) -> Any:
    """Some rows of a tree of data."""
    return tree.map(lambda leaf: leaf[rows], x)


class Weighted(NamedTuple):
    """Observations, or None, with weights on their log densities. It stands wherever they do.

    The weights line up with the log densities' first axes. `relative` is them over their mean.
    """

    y: Any
    weights: Any
    relative: Any


def with_weights(y: Any, weights: Any, rows: int) -> Any:
    """`y`, with `weights` if there are any."""
    if weights is None:
        return y
    weights = as_tensor(weights)
    if weights.shape[:1] != (rows,) or weights.dtype.kind == "c":
        raise ValueError(f"weights need a first axis of {rows} rows, not shape {weights.shape}")
    weights = ops.astype(weights, accumulator_dtype(ops.result_type(weights, "float32")))
    ops.check((weights >= 0) & (weights < np.inf), ValueError, "weights must be finite and >= 0")
    mean = ops.mean(weights)
    return Weighted(y, weights, weights / ops.where(mean > 0, mean, 1))


def within_rows(weights: Any) -> bool:
    """Whether there are weights that may differ within a row."""
    return weights is not None and as_tensor(weights).ndim > 1


def observed(y: Any) -> Any:
    """The observations, without their weights."""
    return y.y if isinstance(y, Weighted) else y


def lined_up(weights: Tensor, shape: Shape, like: Tensor, skipped: int = 0) -> Tensor:
    """Weights on log densities of `shape`, to broadcast with `like` after its `skipped` axes."""
    if weights.ndim > len(shape) or any(a not in (1, b) for a, b in zip(weights.shape, shape)):
        raise ValueError(
            f"weights of shape {weights.shape} do not match the first axes of the log densities, "
            f"of shape {shape}"
        )
    padding = (1,) * (like.ndim - skipped - weights.ndim)
    return ops.astype(ops.reshape(weights, weights.shape + padding), like.dtype)


def check_pairing(x: Any, y: Any) -> None:
    """Raise unless `y` has a row for each row of `x`."""
    if y is not None and len(y) != count_rows(x):
        raise ValueError(f"x has {count_rows(x)} rows but y has {len(y)}; give a y for each row")


class TracedFunction:
    """A function of data, traced once so that it can run on any values of `variables`."""

    def __init__(
        self, function: Callable[..., Any], args: Any, variables: Sequence[Variable], name: str
    ) -> None:
        leaves, structure = tree.flatten(args)
        self.variables = variables
        self.data = [as_tensor(leaf) for leaf in leaves]
        self.staged = stage(lambda *xs: function(*structure.unflatten(xs)), self.data, name)
        self.count = len(self.staged.results)
        self._inputs = self.data + self.staged.surroundings()
        start = len(self._inputs) - len(self.staged.variables)
        self.positions = {v: start + i for i, v in enumerate(self.staged.variables)}

    def arguments(self, values: Sequence[Tensor]) -> list[Tensor]:
        """The graph's inputs, with `values` in place of the variables'."""
        inputs = list(self._inputs)
        for variable, value in zip(self.variables, values):
            if variable in self.positions:
                inputs[self.positions[variable]] = value
        return inputs

    def outputs(self, values: Sequence[Tensor]) -> list[Tensor]:
        """The leaves of the result, and then whatever the function assigns to variables."""
        return self.staged.graph(*self.arguments(values))

    def result(self, outputs: Sequence[Tensor]) -> Any:
        """What the function returned, from `outputs`."""
        return self.staged.structure.unflatten(outputs[: self.count])

    def __call__(self, values: Sequence[Tensor]) -> Any:
        """The result for these values. Nothing is assigned."""
        return self.result(self.outputs(values))

    @property
    def moving(self) -> list[bool]:
        """For each leaf of the result, whether it has a derivative in the variables."""
        ours = sum(1 << self.positions[v] for v in self.variables if v in self.positions)
        return [bool(mask & ours) for mask in self.staged.graph.flow(True)[: self.count]]


class TracedPredict(TracedFunction):
    """`predict` on one batch of rows."""

    def __init__(self, predict: Predict, x: Any, variables: Sequence[Variable]) -> None:
        name = describe_function("predict", predict)

        def checked(x: Any) -> Distribution:
            found = predict(x)
            if not isinstance(found, Distribution):
                raise TypeError(
                    f"predict must return a distribution, but {name} gave a "
                    f"{type(found).__name__}; wrap it, as in dist.Normal(outputs) or "
                    f"dist.Categorical(logits=outputs). {_NO_LOSS}"
                )
            return found

        super().__init__(checked, (x,), variables, name)
        self.rows = count_rows(x)
        if not any(self.moving):
            raise ValueError(
                f"the distribution from {name} depends on none of the variables; compute it from "
                "them with probkit's operations, inside the function"
            )

    @property
    def ignores_x(self) -> bool:
        """Whether the prediction reads none of the values in `x`."""
        data = (1 << len(self.data)) - 1
        return not any(mask & data for mask in self.staged.graph.flow(False))

    def _holds_rows(self, d: Distribution) -> bool:
        """Whether the first axis is as long as the rows. It warns if that may be chance."""
        if d.batch_shape[:1] != (self.rows,):
            return False
        graph, rows = inlined(self.staged.graph), Along("rows", self.rows)
        places = [self.positions[v] for v in self.variables if v in self.positions]
        ends = [(y, rows) for y in graph.outputs[: self.count] if y.shape[:1] == (self.rows,)]
        reach, variables = Slicer(graph).reach(ends), {graph.inputs[i] for i in places}
        if self.rows > 1 and (reach.blocked or any(y in variables for y, _ in reach.leaves)):
            warnings.warn(
                f"predict ignores x and gave a {type(d).__name__} of batch shape {d.batch_shape}, "
                f"whose first axis is taken for the {self.rows} rows but may lie within each; "
                "pass y, whose shape tells",
                stacklevel=user_frame()[1],
            )
        return True

    def loss_shape(self, d: Distribution, y: Any) -> Shape:
        """The shape of the log densities that make up the loss, whose first axis is the rows."""
        batch, event, y = d.batch_shape, d.event_shape, observed(y)
        if y is None:
            shape = (self.rows, *batch) if self.ignores_x and not self._holds_rows(d) else batch
        else:
            shape = y.shape[: y.ndim - len(event)]
        fits = len(batch) <= len(shape) and all(
            a in (1, b) for a, b in zip(batch[::-1], shape[::-1])
        )
        if not fits or shape[:1] != (self.rows,) or (y is not None and shape + event != y.shape):
            given = "" if y is None else f" of y, shaped {y.shape}"
            raise ValueError(
                f"predict gave a {type(d).__name__} of batch shape {batch} and event shape "
                f"{event}, which does not match the {self.rows} rows{given}; reshape one to fit"
            )
        return shape

    def row_losses(self, d: Distribution, y: Any) -> Tensor:
        """Each row's negative log likelihood, shaped (rows,)."""
        shape = self.loss_shape(d, y)
        log_prob = elementwise(d).log_prob(observed(y))
        log_prob = ops.astype(log_prob, accumulator_dtype(log_prob.dtype))
        assert log_prob.shape[: len(shape)] == shape
        if isinstance(y, Weighted):  # What is masked may be padding, with no density at all.
            weights = lined_up(y.weights, shape, log_prob)
            log_prob = weights * ops.where(weights > 0, log_prob, 0)
        return -ops.sum(log_prob, axis=tuple(range(1, log_prob.ndim)))


def elementwise(d: Distribution) -> Distribution:
    """`d` without `Independent`, which changes neither its leaves nor any row's loss."""
    return elementwise(d.base) if isinstance(d, Independent) else d


class Linearisation:
    """A function of a list of tensors, run once and ready for products with its Jacobian."""

    def __init__(self, function: Callable[[Any], Sequence[Tensor]], at: Sequence[Tensor]) -> None:
        floats = [x.dtype.kind == "f" for x in at]
        self.outputs, self.inputs, recording = record(lambda *xs: function(xs), at, floats)
        self._nodes = recording.nodes

    def push(self, tangents: Sequence[Maybe]) -> list[Maybe]:
        """The outputs' tangents, with None for zero."""
        return forward(self._nodes, _paired(self.inputs, tangents), self.outputs)

    def pull(self, cotangents: Sequence[Maybe], wanted: Sequence[bool] = ()) -> list[Tensor]:
        """The cotangents of the inputs, or of those that are `wanted`; the rest are zero."""
        sources = [x for i, x in enumerate(self.inputs) if not wanted or wanted[i]]
        parts = backward(self._nodes, _paired(self.outputs, cotangents), sources)
        return [total(parts.get(x, ()), x) for x in self.inputs]


def _paired(tensors: Sequence[Tensor], seeds: Sequence[Maybe]) -> list[tuple[Tensor, Tensor]]:
    return [(x, ops.astype(s, x.dtype)) for x, s in zip(tensors, seeds) if s is not None]


def rows_are_independent(predict: Predict, x: Any, variables: Sequence[Variable]) -> bool:
    """Whether the graph shows that a row gets the same prediction in a batch of any size."""
    if not all(is_concrete(as_tensor(leaf)) for leaf in tree.leaves(x)):
        return False

    def traced(rows: int) -> Staged:
        like = lambda leaf: ops.broadcast_to(as_tensor(leaf[:1]), (rows, *leaf.shape[1:]))
        return TracedPredict(predict, tree.map(like, x), variables).staged

    with eagerly():
        try:
            one, few, many = map(traced, (1, 2, max(count_rows(x), 3)))
        except (ValueError, TypeError, IndexError):
            return False  # It may hold to one batch size. Any other fault shows again later.
        shapes = lambda staged: [y.shape for y in staged.results]
        by_row = [a != b for a, b in zip(shapes(few), shapes(many))]
        alone = [(1, *s[1:]) if flag else s for s, flag in zip(shapes(few), by_row)]
        if many.written or shapes(one) != alone or not any(by_row):  # It may hold rows itself.
            return False
        forms = {_row_form(s.graph, len(tree.leaves(x)), by_row) for s in (few, many)}
    return len(forms) == 1 and None not in forms


def _row_form(graph: Graph, count: int, by_row: Sequence[bool]) -> str | None:
    """The graph's fingerprint at two rows, unless it mixes the rows of its first `count` inputs."""
    graph = inlined(graph)
    slicer, data, rows = Slicer(graph), graph.inputs[:count], Along("rows", len(graph.inputs[0]))
    ways = [rows if flag else None for flag in by_row]
    if any(way and y.shape[:1] != (rows.count,) for y, way in zip(graph.outputs, ways)):
        return None
    reach = slicer.reach([(y, way) for y, way in zip(graph.outputs, ways) if way])
    whole = slicer.upstream([*reach.whole, *[y for y, way in zip(graph.outputs, ways) if not way]])
    own = all(way == rows if y in set(data) else is_uniform(y, way) for y, way in reach.leaves)
    if reach.blocked or not own or not whole.isdisjoint(data):
        return None

    def two_rows(*args: Tensor) -> list[Tensor]:
        known = {
            (y, rows if i < count else None): a for i, (y, a) in enumerate(zip(graph.inputs, args))
        }
        return list(map(Uniformly(slicer, known, {"rows": 2}), graph.outputs, ways))

    like = [Spec(rows.resized(y.shape, 2), y.dtype, y.device) for y in data]
    return fingerprint(trace_graph(two_rows, [*like, *graph.inputs[count:]]).pruned(), strict=False)

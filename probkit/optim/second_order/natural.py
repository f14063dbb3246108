"""What the optimisers that work on a likelihood share."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from probkit.compiler import Jit
from probkit.core import ops, random, tree
from probkit.core.context import current, eagerly, user_frame, using
from probkit.core.control import callback, cond, while_loop
from probkit.core.dtypes import accumulator_dtype, float64
from probkit.core.tensor import Tensor, as_tensor, is_concrete
from probkit.core.variable import Variable, Variables
from probkit.curvature.prediction import (
    Linearisation,
    Predict,
    TracedPredict,
    as_rows,
    check_pairing,
    check_predict,
    count_rows,
    with_weights,
)
from probkit.curvature.roots import Root, Scores, fisher_root
from probkit.curvature.vectors import Space, dot
from probkit.optim.first_order.barrier import undifferentiated
from probkit.optim.first_order.optimizer import Optimizer
from probkit.optim.first_order.schedules import Schedule
from probkit.optim.first_order.settings import positive

Vector = list[Tensor]
DRAWS = 4  # For each row, where a Fisher information has to be sampled.
# A setback is a step that raises its own batch's loss, or that starts this many times the first
# loss above it. Sound training has them singly, so a long run of them is reported.
_FAR = 10
_MOST_SETBACKS = 20


class StepRows:
    """The rows of one step. Whatever a step learns of them comes through `total`, as a sum.

    So a subclass may keep the rows in parts on other machines, and the step stays the same.
    """

    def __init__(self, x: Any, y: Any, compiled: Callable[..., Any] | None = None) -> None:
        self.x, self.y, self.rows, self._compiled = x, y, count_rows(x), compiled

    def total(self, function: Callable[..., Any], *args: Any) -> Any:
        """The sum over the parts of `function(x, y, first_row, *args)`, a method of the optimiser.

        `first_row` is the number, within the batch, of the part's first row.
        """
        return function(self.x, self.y, 0, *args)

    def run(self, phase: Callable[..., Any], *args: Any) -> Any:
        """`phase(self, *args)`, a method of the optimiser; compiled, if the rows are at hand."""
        if self._compiled is None:
            return phase(self, *args)
        return self._compiled(phase.__name__, self.x, self.y, *args)


class LikelihoodOptimizer(Optimizer):
    """Lowers the mean over rows of `-predict(x).log_prob(y)`. A subclass gives `_advance`."""

    _checks: ClassVar = {"predict": lambda _, predict: check_predict(predict)}
    _added_since_version_1: ClassVar[tuple[str, ...]] = ("first_loss", "setbacks")

    def __init__(
        self,
        predict: Predict,
        variables: Variables,
        learning_rate: float | Schedule,
        *,
        damping: float,
        seed: random.Seed,
        **decays: Any,
    ) -> None:
        self.predict = predict
        super().__init__(variables, learning_rate, **decays)
        self._space = Space(self.named_variables)
        self._damping = self.add_state("damping", positive("damping", damping))
        self._rejected = self.add_state("rejected_steps", 0)
        self._seed = self.add_state("random_key", random.fold_in(random.next_key(seed), 0))
        self._first_loss = self.add_state("first_loss", math.inf)
        self._setbacks = self.add_state("setbacks", 0)

    def init(self, value: Tensor) -> dict[str, Tensor]:
        return {"last_step": ops.zeros_like(value)}

    @property
    def damping(self) -> float:
        """The multiple of the identity that is now added to the curvature. It may be assigned."""
        return float(self._damping)

    @damping.setter
    def damping(self, value: float) -> None:
        self._damping.assign(positive("damping", value))

    def _reseed(self, seed: random.Seed) -> None:
        self._seed.assign(random.fold_in(random.next_key(seed), 0))

    seed = property(fset=_reseed, doc="Internal: it can be assigned, as the other settings can.")

    @property
    def rejected_steps(self) -> int:
        """How many steps were undone, since they made the loss much worse or not finite."""
        return int(self._rejected)

    def step(self, x: Any, y: Any = None, weights: Any = None, *extra: Any) -> Tensor:  # type: ignore[override]
        """Take one compiled step on the rows `x` and `y`, and give their mean loss before it.

        `weights`, or a mask, multiply the log densities, and line up with their first axes. If the
        loss or its gradient is not finite, this raises and changes nothing.
        """
        if callable(x) or y is None or extra:
            raise TypeError(
                f"{type(self).__name__}.step takes a batch, as step(x, y), and no loss function"
            )
        x, y = as_rows(x, "x", copy=False), as_rows(y, "y", copy=False)
        if len(tree.leaves(y)) != 1:
            raise TypeError("y must be one array, with a row for each row of x")
        check_pairing(x, y)
        self.prepare(x)
        batch = StepRows(x, with_weights(y, weights, len(y)), self._compiled_phase)
        trace, tapes, _ = current()
        if trace is None and not tapes:
            return self.advance(batch)

        def untaped() -> Tensor:
            with using(tapes=()):
                return self.advance(batch)

        return undifferentiated(self._names, untaped)

    def prepare(self, x: Any) -> None:
        """Make whatever state depends on the model's structure. The first step calls this."""

    def advance(self, batch: StepRows, *pure: Any) -> Tensor:  # type: ignore[override]
        """Internal: take one step on `batch`, and give its mean loss before it."""
        if pure:
            raise TypeError(f"{type(self).__name__} has no pure form; call step(x, y)")
        self._notice_freezing()
        loss = self._advance(batch)
        when(self._setbacks == _MOST_SETBACKS, lambda: callback(self._warn, loss, like=None))
        return loss

    def _advance(self, batch: StepRows) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define _advance()")

    def _warn(self, loss: Any) -> None:
        warnings.warn(
            f"{type(self).__name__} is diverging or stuck: for {_MOST_SETBACKS} steps in a row the "
            f"loss, now {loss:.4g}, has risen or stayed far above its start; lower learning_rate "
            "(1 is the step that it would choose), or raise damping",
            RuntimeWarning,
            stacklevel=user_frame()[1],
        )

    def apply_gradients(self, pairs: Any) -> None:
        """Not available: the step needs the model, and not only its gradient."""
        raise TypeError(f"{type(self).__name__} needs the batch for its curvature; call step(x, y)")

    def _upgraded(self, saved: dict[str, Any]) -> dict[str, Any]:
        return {name: self._state[name].value for name in self._added_since_version_1} | saved

    def _varies_by_group(self, name: str) -> bool:
        return name == "decoupled_weight_decay"

    def _setting_changed(self, name: str) -> None:
        if name in ("clip_norm", "lazy") and getattr(self, name):
            vars(self)[name] = None
            raise AttributeError(f"{type(self).__name__} takes no {name}")

    def _forget_compiled(self) -> None:
        super()._forget_compiled()
        self._phases: dict[str, Jit] = {}

    def _compiled_phase(self, name: str, *args: Any) -> Any:
        if name not in self._phases:
            self._phases[name] = Jit(self._phase)
        return self._phases[name](name, *args)

    def _phase(self, name: str, x: Any, y: Any, *args: Any) -> Any:
        return getattr(self, name)(StepRows(x, y), *args)

    def _adopt(self, name: str, variable: Variable) -> Variable:
        """Add state after construction. An entry already loaded under `name` gives its value."""
        with eagerly():
            if name in self._state:
                if self._state[name].shape != variable.shape:
                    raise ValueError(
                        f"the loaded {name!r} has shape {self._state[name].shape}, not "
                        f"{variable.shape}; give this {type(self).__name__} the model, layers and "
                        "largest_factor of the one that was saved"
                    )
                variable.assign(self._state[name].value)
        variable.name, self._state[name] = name, variable
        return variable

    # Functions of one part of a batch, whose results are sums over its rows.

    def _loss_and_gradient(
        self, x: Any, y: Any, first_row: int, rows: int
    ) -> tuple[Tensor, Vector]:
        prediction = TracedPredict(self.predict, x, self.variables)
        losses = Linearisation(
            lambda v: [prediction.row_losses(prediction(v), y)], self._space.values()
        )
        (each,) = losses.outputs
        return ops.sum(each, dtype=float64) / rows, widened(
            losses.pull([ops.full_like(each, 1 / rows)])
        )

    def _loss_at(self, x: Any, y: Any, first_row: int, values: Vector, last: bool) -> Tensor:
        """The `last` evaluation of a step also keeps what `predict` assigns, if it is finite."""
        prediction = TracedPredict(self.predict, x, self.variables)
        outputs = prediction.outputs(values)
        loss = ops.sum(prediction.row_losses(prediction.result(outputs), y), dtype=float64)
        for variable, new in zip(prediction.staged.written * last, outputs[prediction.count :]):
            keep = ops.isfinite(loss) | (variable.dtype.kind != "f")
            variable.assign(ops.where(keep, new, variable))
        return loss

    def _fisher(
        self, x: Any, y: Any, first_row: int, or_empirical: bool = False
    ) -> tuple[Linearisation, Root]:
        prediction = TracedPredict(self.predict, x, self.variables)
        model = Linearisation(prediction.outputs, self._space.values())
        key = random.fold_in(self._key(), first_row)
        try:
            return model, fisher_root(prediction, model.outputs, y, key, DRAWS)
        except ValueError:
            if not or_empirical:
                raise
        return model, Scores(prediction, model.outputs, y)  # The family has no Fisher information.

    # The parts of `advance`.

    def _key(self) -> Tensor:
        return random.fold_in(self._seed, self._count)

    def _begin(self, batch: StepRows) -> tuple[Tensor, Vector]:
        """The mean loss, and the gradient of that plus the weight penalty."""
        loss, gradient = batch.total(self._loss_and_gradient, batch.rows)
        ops.check(
            ops.isfinite(loss),
            ValueError,
            "the loss is not finite, so no step was taken; look for NaN in x and y, and for a y "
            "outside the distribution's support",
        )
        for variable, g, last in zip(self.variables, gradient, self._last_step()):
            ops.check(
                ops.isfinite(ops.sum(g * last)),  # A sum that the step needs in any case.
                ValueError,
                f"the gradient of {self._label(variable)} is not finite (NaN or infinite), so no "
                "step was taken; check the data and the model",
            )
        if self.weight_decay:
            gradient = combine((1, gradient), (self.weight_decay, self._values()))
        return loss, gradient

    def _values(self) -> Vector:
        return widened(self._space.values())

    def _last_step(self) -> Vector:
        return [self._slots[v]["last_step"].value for v in self.variables]

    def _moved(self, step: Vector) -> Vector:
        return [ops.astype(x + s, v.dtype) for x, s, v in zip(self._values(), step, self.variables)]

    def _objective_change(self, batch: StepRows, loss: Tensor, step: Vector, last: bool) -> Tensor:
        """How `step` changes the loss plus the weight penalty; infinity if that is not finite."""
        change = batch.total(self._loss_at, self._moved(step), last) / batch.rows - loss
        if self.weight_decay:
            change = change + self.weight_decay * (dot(self._values(), step) + dot(step, step) / 2)
        return ops.where(ops.isfinite(change), change, float("inf"))

    def _rates(self) -> dict[Variable, Tensor]:
        return {v: rate if v.trainable else 0 * rate for v, rate in super()._rates().items()}

    def _paces(self) -> tuple[Tensor, Tensor]:
        """The largest of the variables' rates, and each one's share of it."""
        rates = ops.stack(list(self._rates().values()))
        top = ops.max(rates)
        return top, ops.where(top > 0, rates / top, 0.0)

    def _finish(self, step: Vector, accept: Tensor, loss: Tensor, change: Tensor | None) -> Tensor:
        """Take `step`, or count it as rejected. Gives the loss as the user sees it.

        `change` is what the step does to its own batch's loss, if that was measured.
        """
        first = ops.where(ops.isfinite(self._first_loss), self._first_loss, loss)
        worse = loss > first + _FAR * (ops.abs(first) + 1)
        if change is not None:
            worse |= change > self._resolution(loss)
        unknown = (self._setbacks < _MOST_SETBACKS) & (change is None)
        self._first_loss.assign(first)
        self._setbacks.assign(ops.where(worse, self._setbacks + 1, self._setbacks * unknown))
        decays = {v: self._rule(v).decoupled_weight_decay for v in self.variables}
        rates = self._rates() if any(decays.values()) else {}
        for variable, new, part in zip(self.variables, self._moved(step), step):
            if decays[variable]:
                new = new - rates[variable] * decays[variable] * variable
            variable.assign(ops.where(accept, new, variable))
            self._slots[variable]["last_step"].assign(ops.where(accept, part, 0))
        self._rejected.assign_add(ops.where(accept, 0, 1))
        self._count.assign_add(1)
        return ops.astype(loss, self._space.dtype)

    def _resolution(self, loss: Tensor) -> Tensor:
        """The least change of the loss that is not rounding."""
        return (ops.abs(loss) + 1) * (10 * float(ops.finfo(self._space.dtype).eps))


def widened(parts: Sequence[Tensor]) -> Vector:
    """Each part in at least float32."""
    return [ops.astype(x, accumulator_dtype(x.dtype)) for x in parts]


def combine(*terms: tuple[Any, Sequence[Tensor]]) -> Vector:
    """The sum of scalars times vectors, in the vectors' dtypes."""
    scaled = [[ops.astype(as_tensor(c), x.dtype) * x for x in vector] for c, vector in terms]
    return [sum(parts[1:], parts[0]) for parts in zip(*scaled)]


def paced(shares: Tensor, vector: Vector) -> Vector:
    """Each part times its variable's share."""
    return [ops.astype(share, x.dtype) * x for share, x in zip(shares, vector)]


def when(due: Tensor, action: Callable[[], None]) -> None:
    """Run `action` if `due`: at once where that is known, and otherwise as part of the graph."""
    if not is_concrete(due):
        cond(due, action, lambda: None)
    elif due:
        action()


def repeat(keep_going: Callable[[Any], Tensor], body: Callable[[Any], Any], state: Any) -> Any:
    """`while_loop`, which stays a Python loop while all is concrete, so `body` is never traced."""
    if not all(map(is_concrete, tree.leaves(state))):
        return while_loop(keep_going, body, state)
    while keep_going(state):
        state = body(state)
    return state

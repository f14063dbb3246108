"""K-FAC: natural gradient steps, with the Fisher approximated by Kronecker factors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

from probkit.core import ops, random
from probkit.core.context import current, eagerly, tolerating_failures
from probkit.core.options import as_count
from probkit.core.tensor import Tensor
from probkit.core.variable import Variable, Variables
from probkit.curvature.blocks import Block
from probkit.curvature.layers import LayerCollection, choose_blocks, explain
from probkit.curvature.prediction import (
    Predict,
    TracedPredict,
    as_rows,
    count_rows,
    rows_are_independent,
    take_rows,
)
from probkit.curvature.statistics import Collector, Statistics, check_estimator
from probkit.curvature.uses import UseSurvey
from probkit.curvature.vectors import dot
from probkit.optim.first_order.schedules import Schedule
from probkit.optim.first_order.settings import flag, fraction, or_none, positive
from probkit.optim.second_order.control import Plane, StepControl
from probkit.optim.second_order.natural import (
    DRAWS,
    LikelihoodOptimizer,
    StepRows,
    Vector,
    combine,
    paced,
    when,
)

_WARM_UP = 8  # Steps at the start that all feed the factors.
_CURVATURE_ROWS = 64  # The quadratic model takes every fourth row, but at least this many.
# Where the factors are inexact, the damping tends to a multiple of their typical eigenvalue. Their
# noise falls as the root of a batch's observations, and so does the multiple, down to the least.
# With 100 labels a batch, 0.3 or less cost accuracy; on autoencoders, 0.03 to 0.3 did best.
_LEAST_RELATIVE_DAMPING, _MOST_RELATIVE_DAMPING, _FEW_OBSERVATIONS = 0.2, 1.0, 100
# A large model's first trust radius, as a share of its loss. Longer first steps saturate units,
# which set an autoencoder back by hundreds of steps.
_FIRST_RADIUS = 0.003
_GOOD, _POOR = 0.25, 0.75  # Errors of the quadratic model, as in any trust region.
_ASTRAY = 0.1  # A rise by this share of the first loss is more than a batch's noise.
_CHECK_INTERVAL = 12  # While it coasts, one step in this many is measured.
_ROW_GRADIENTS = 2**17  # The most entries of a row's gradient that are formed row by row.
_LARGE = 2**22  # Multiplications in a batch's layers, up to which no pass is worth sparing.


class KFAC(LikelihoodOptimizer):
    """K-FAC (Martens and Grosse, 2015), for the mean over rows of `-predict(x).log_prob(y)`.

    Layers are found from what `predict` computes; `explain()` shows them. Each step's length comes
    from a quadratic model with the exact Fisher, so the defaults need no tuning. A step that makes
    the loss non-finite, or far worse than that model expects, is undone. Unlike `Optimizer`, it
    takes no `clip_norm` or `lazy`; `max_kl` is what limits a step.

    Args:
        predict: A function of a batch `x` that returns a distribution.
        variables: A list, a mapping from names, or a module.
        learning_rate: A number or a schedule that multiplies the step that the model chooses.
        momentum: The share of each step that the next one keeps, while gradients are noisy.
        damping: The multiple of the identity that is added to the Fisher at first.
        adapt_damping: Whether that then follows how well the steps go.
        max_kl: The most that a step may change a row's distribution, in mean KL divergence.
        weight_decay: The loss gains this times half the squared norm of the variables.
        decoupled_weight_decay: Each step shrinks the variables by this times `learning_rate`.
        estimator, layers, largest_factor: As for `curvature.KFAC`.
        decay: How much of the factors each update keeps.
        factor_interval, inverse_interval: The steps between updates of the factors, and between
            their inversions.
        seed: For the sampled estimator.

    >>> w = pk.Variable([0.0, 0.0])
    >>> optimizer = pk.optim.KFAC(lambda x: pk.distributions.Normal(x @ w), [w])
    >>> losses = [optimizer.step(np.array([[1.0, 0], [1, 10]]), [1.0, 21.0]) for _ in range(10)]
    >>> w.numpy().round(6)
    array([1., 2.])
    """

    _checks: ClassVar = {
        "momentum": fraction,
        "decay": fraction,
        "max_kl": or_none(positive),
        "adapt_damping": flag,
        "factor_interval": as_count,
        "inverse_interval": as_count,
        "estimator": lambda _, estimator: check_estimator(estimator),
        "layers": lambda _, layers: layers,
        "largest_factor": lambda _, order: order,
    }
    _added_since_version_1: ClassVar = (
        *LikelihoodOptimizer._added_since_version_1,
        *("typical_eigenvalue", "coasting", "coasted", "usual_multiple", "usual_slope"),
    )

    def __init__(
        self,
        predict: Predict,
        variables: Variables,
        learning_rate: float | Schedule = 1.0,
        *,
        momentum: float = 0.9,
        damping: float = 0.1,
        adapt_damping: bool = True,
        max_kl: float | None = None,
        weight_decay: float = 0.0,
        decoupled_weight_decay: float = 0.0,
        estimator: str = "sampled",
        decay: float = 0.85,
        factor_interval: int = 10,
        inverse_interval: int = 30,
        layers: LayerCollection | None = None,
        largest_factor: int = 2048,
        seed: random.Seed = 0,
    ) -> None:
        self.momentum, self.decay, self.max_kl = momentum, decay, max_kl
        self.adapt_damping, self.estimator = adapt_damping, estimator
        self.factor_interval, self.inverse_interval = factor_interval, inverse_interval
        self.layers, self.largest_factor = layers, largest_factor
        self._collector: Any = None
        self._solvers: list[Block] = []  # What stands for each block in preconditioning.
        self._inverses: list[list[Variable]] = []
        self._kept: list[str] = []  # The names of the state that depends on the layers.
        super().__init__(
            predict,
            variables,
            learning_rate,
            damping=damping,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            seed=seed,
        )
        self._inverted_at = self.add_state("inverted_damping", 0.0)
        self._radius = self.add_state("trust_radius", 0.0)
        self._typical = self.add_state("typical_eigenvalue", 0.0)
        # Whether the next step is to coast, and whether the last one did.
        self._coasting, self._unchecked = (
            self.add_state(k, False) for k in ("coasting", "coasted")
        )
        self._control = StepControl(self.add_state)

    @property
    def blocks(self) -> list[Block]:
        """The blocks of the approximation, which exist from the first step or `prepare(x)`."""
        if self._collector is None:
            raise ValueError(
                "layers are found from the model at work; call step or prepare(x) first"
            )
        return self._collector.blocks

    def explain(self) -> str:
        """A table of each variable's block, and why it has that one."""
        return explain(self.blocks and self._solvers, self._space)

    def prepare(self, x: Any) -> None:
        """Find the layers from a batch `x`, and add their factors and inverses to `state`."""
        if self._collector is not None:
            return
        x, estimator = as_rows(x, "x"), self.estimator
        prediction = TracedPredict(self.predict, x, self.variables)
        survey = UseSurvey(prediction)
        blocks = choose_blocks(survey, self._space, self.layers, self.largest_factor, spectra=False)
        self._independent = rows_are_independent(self.predict, x, self.variables)
        self._assigns = bool(prediction.staged.written)  # Only a measured step keeps those.
        self._row_work = max(survey.products / prediction.rows, self._space.size)
        law = prediction.result(prediction.staged.graph.outputs)
        self._row_observations = math.prod(law.batch_shape + law.event_shape) / prediction.rows
        by_row = self._independent and (
            estimator != "sampled"
            or any(getattr(block, "sharing", None) == "reduce" for block in blocks)
            or sum(block.size for block in blocks if block.needs_rows) <= _ROW_GRADIENTS
        )
        dtype, self._solvers, self._inverses = self._space.dtype, [], []
        with eagerly():
            for block in blocks:
                prefix = self._names[block.variables[0]]
                self._solvers.append(self._solver(block, prefix))
                stored = [
                    Variable(m, trainable=False) for m in self._solvers[-1].inverses(1.0, dtype)
                ]
                self._inverses.append(
                    [self._keep(f"{prefix}/inverse_{i}", v) for i, v in enumerate(stored)]
                )
                self._keep_factors(block, prefix)
        self._collector = Collector(
            self.predict, self.variables, blocks, estimator, by_row, dtype, draws=DRAWS
        )

    def _solver(self, block: Block, prefix: str) -> Block:
        return block

    def _keep(self, name: str, variable: Variable) -> Variable:
        self._kept.append(name)
        return self._adopt(name, variable)

    def _keep_factors(self, block: Block, prefix: str) -> None:
        for name, factor in block.factors.items():
            self._keep(f"{prefix}/{name}_total", factor.total)
            self._keep(f"{prefix}/{name}_weight", factor.weight)

    def _setting_changed(self, name: str) -> None:
        super()._setting_changed(name)
        if name in ("predict", "estimator", "layers", "largest_factor") and self._collector:
            self._state = {key: v for key, v in self._state.items() if key not in self._kept}
            self._collector, self._kept = None, []
            self._inverted_at.assign(0.0)
        if "_coasting" in vars(self):
            self._coasting.assign(False)

    def _advance(self, batch: StepRows) -> Tensor:
        """The step, and the refreshes that are due."""

        def start() -> None:
            self._begin(batch)  # Raises, on a bad batch, before anything has changed.
            batch.run(self._absorb)
            batch.run(self._invert)

        # A step's rows feed the factors after it, so that a step that raises changes nothing.
        when(self._inverted_at == 0, start)
        found = (
            self._after_coasting(batch) if _known(self._unchecked) else batch.run(self._direction)
        )
        phase = self._coast if _known(self._coasting) else self._descend
        loss, factors_due, inverses_due = batch.run(phase, *found)
        when(factors_due, lambda: batch.run(self._absorb))
        when(inverses_due, lambda: batch.run(self._invert))
        return loss

    def _direction(self, batch: StepRows) -> tuple[Tensor, Tensor, Tensor, Vector, Any]:
        """The loss, the rate, which variables move, the natural gradient, and `Plane.slopes`."""
        (loss, gradient), (rate, shares) = self._begin(batch), self._paces()
        gradient = paced(moving := shares > 0, gradient)
        fresh = paced(shares, self._natural_gradient(gradient, self._damping + self.weight_decay))
        return loss, rate, moving, fresh, (dot(gradient, fresh), dot(gradient, self._last_step()))

    def _after_coasting(self, batch: StepRows) -> Any:
        """`_direction`, after undoing the last step, which was not checked, if it went astray."""
        with suppress(ValueError):
            found = batch.run(self._direction)
            if not self._astray(found[0]):
                return found
        ahead = self._space.values()
        for variable, value in zip(self.variables, self._moved([-x for x in self._last_step()])):
            variable.assign(value)
        try:
            batch.run(self._direction)
        except ValueError:  # The batch is at fault.
            for variable, value in zip(self.variables, ahead):
                variable.assign(value)
            raise
        for slots in self._slots.values():
            slots["last_step"].assign(0)
        self._rejected.assign_add(1)
        self._coasting.assign(False)
        return batch.run(self._direction)

    def _astray(self, loss: Tensor) -> Tensor:
        """Whether the loss is clearly worse than at the start: steps are fitting single batches."""
        return loss > self._first_loss + _ASTRAY * ops.maximum(ops.abs(self._first_loss), 1.0)

    def _descend(self, batch: StepRows, *direction: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Take a step that the exact Fisher chooses, and that the loss at its end must bear out."""
        loss, rate, moving, fresh, slopes = direction
        rows, damping = batch.rows, self._damping + self.weight_decay
        last = paced(moving, self._last_step())
        large = rows * self._row_work > _LARGE
        stride = min(max(rows // _CURVATURE_ROWS, 1), 4) if large and self._independent else 1
        fisher = batch.total(self._curvatures, fresh, last, stride) / len(range(0, rows, stride))
        lengths = ops.stack([dot(fresh, fresh), dot(fresh, last), dot(last, last)])
        damped, plane = (Plane(slopes, fisher + x * lengths) for x in (damping, self.weight_decay))
        a, b, noisy = self._control.choose(damped, self.momentum, rate, self._count.value)

        first = ops.maximum(ops.abs(loss), 1.0) * (_FIRST_RADIUS if large else 1.0)
        radius = ops.where(self._radius > 0, self._radius, first)
        bound = radius if self.max_kl is None else ops.minimum(radius, self.max_kl)
        kl = Plane(slopes, fisher).rise(a * rate, b)
        self._control.remember(a, slopes[0])
        a, b = (x * ops.where(kl > bound, ops.sqrt(bound / kl), 1.0) for x in (a * rate, b))
        step = combine((a, fresh), (b, last))

        # How far the loss ends above the model, as a fraction of what the model expected to change.
        change, rounding = self._objective_change(batch, loss, step, True), self._resolution(loss)
        slope, rise = plane.slope(a, b), plane.rise(a, b)
        size = ops.maximum(ops.abs(slope + rise), rise)
        error = (change - slope - rise) / (size + rounding)
        accept = (change <= rounding) | (error < 4)
        self._adapt(accept, error, -damped.best_a(0.0), radius, ops.minimum(kl, bound), rows)
        if self.adapt_damping:  # Against the pull of `_adapt`, and up to a bound.
            raised = ops.minimum(3 * self._damping, ops.maximum(self._damping, 10 * self._typical))
            self._damping.assign(ops.where(self._astray(loss), raised, self._damping))
        known = accept & (size > 10 * rounding)
        ends = [ops.where(known, x, 0.0) for x in (2 * change - slope, a * slopes[0])]
        self._control.record(loss, ends[0], ends[1], self._count.value)
        steady = (
            noisy
            & accept
            & ~self._astray(loss)
            & (error < _POOR)
            & (kl <= bound)
            & (self._count >= _WARM_UP)
        )
        self._unchecked.assign(False)
        return self._schedule(
            self._finish(step, accept, loss, change), steady & (large and not self._assigns)
        )

    def _coast(self, batch: StepRows, *direction: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Take a step like the last measured one, which costs no further pass over the rows."""
        loss, rate, moving, fresh, slopes = direction
        a = self._control.repeat(slopes, self._count.value)
        step = combine((a * rate, fresh), (self.momentum, paced(moving, self._last_step())))
        self._control.record(loss, ops.zeros(()), ops.zeros(()), self._count.value)
        self._unchecked.assign(True)
        loss = self._finish(step, ops.asarray(True), loss, None)
        return self._schedule(loss, self._count % _CHECK_INTERVAL != 0)

    def _schedule(self, loss: Tensor, steady: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`loss`, and whether the factors and the inverses are due a refresh."""
        count, early = self._count.value, self._count <= _WARM_UP
        stale = ops.abs(ops.log((self._damping + self.weight_decay) / self._inverted_at)) > 2
        doubled = early & (count & (count - 1) == 0)
        inverses_due = doubled | stale | (count % self.inverse_interval == 0)
        self._coasting.assign(steady & ~inverses_due & (self.max_kl is None))
        return loss, early | (count % self.factor_interval == 0), inverses_due

    def _adapt(
        self, accept: Tensor, error: Tensor, fit: Tensor, radius: Tensor, kl: Tensor, rows: int
    ) -> None:
        """Move the trust radius and the damping, by how well the step went.

        `fit` is the best multiple of the natural gradient. It is near 1 if the factors are exact,
        and they then need no damping. A small one is no reason for more: the step's length already
        allows for it, and a damping that chased it would turn the method into gradient descent.
        """
        poor, good = ~accept | (error > _POOR), error < _GOOD
        smaller = ops.where(kl > 0, kl, radius) * ops.where(accept, 0.7, 0.1)
        radius = ops.where(poor, smaller, ops.where(good, ops.maximum(radius, 2 * kl), radius))
        self._radius.assign(ops.maximum(radius, 1e-8))
        if self.adapt_damping:
            noise = math.sqrt(_FEW_OBSERVATIONS / (rows * max(self._row_observations, 1)))
            relative = min(max(noise, _LEAST_RELATIVE_DAMPING), _MOST_RELATIVE_DAMPING)
            towards = ops.clip((relative * self._typical / self._damping) ** 0.2, 0.5, 1.05)
            lower = ops.where(
                fit > 0.7, 0.7, ops.where(fit > 0.3, ops.minimum(towards, 0.95), towards)
            )
            factor = ops.where(accept, ops.where(poor, 1.05, ops.where(good, lower, 1.0)), 2.0)
            self._damping.assign(ops.clip(self._damping * factor, 1e-10, 1e10))

    def _statistics(self, x: Any, y: Any, first_row: int) -> Statistics:
        return self._collector(x, y, self._key(), first_row)

    def _curvatures(
        self, x: Any, y: Any, first_row: int, u: Vector, v: Vector, stride: int
    ) -> Tensor:
        """uᵀFu, uᵀFv and vᵀFv for the Fisher F, summed over every `stride`th row of the batch."""
        x, y = take_rows((x, y), slice(-first_row % stride, None, stride))
        if not count_rows(x):
            return ops.zeros(3, device=self._space.device)
        model, root = self._fisher(x, y, first_row, self._collector.estimator == "empirical")
        p, q = ([root.project(model.push(vector))] for vector in (u, v))
        return ops.stack([dot(p, p), dot(p, q), dot(q, q)])

    def _absorb(self, batch: StepRows) -> None:
        self._feed(self.blocks, batch.total(self._statistics), batch.rows, self._decay_now())

    def _decay_now(self) -> Tensor:
        """The factors change fastest at the start, so their average begins with a short memory."""
        return ops.minimum(self.decay, self._count / (self._count + 20.0))

    def _feed(self, blocks: Sequence[Block], statistics: Statistics, rows: int, decay: Any) -> None:
        for block, sums in zip(blocks, statistics):
            for name, found in sums.items():
                # No entry of a second moment is larger than its diagonal's largest.
                diagonal = found if block.factors[name].is_diagonal else ops.diagonal(found)
                finite = ops.isfinite(ops.sum(diagonal))
                block.factors[name].update(ops.where(finite, found, 0), rows * finite, decay=decay)

    def _invert(self, batch: StepRows) -> None:
        damping = self._damping + self.weight_decay
        with tolerating_failures():
            for block, stored in zip(self._solvers, self._inverses):
                for variable, new in zip(stored, block.inverses(damping, self._space.dtype)):
                    variable.assign(ops.where(ops.isfinite(ops.sum(new)), new, variable))
        self._inverted_at.assign(damping)
        # The geometric mean over the unknowns, of their blocks' mean eigenvalues.
        means = ops.stack([block.mean_eigenvalue().to("cpu") for block in self.blocks])
        weights = ops.where(means > 0, [float(block.size) for block in self.blocks], 0.0)
        logs = ops.sum(weights * ops.log(ops.where(means > 0, means, 1.0)))
        self._typical.assign(ops.exp(logs / ops.maximum(ops.sum(weights), 1.0)))

    def _natural_gradient(self, gradient: Vector, damping: Tensor) -> Vector:
        """The approximate inverse Fisher times the gradient."""
        parts = dict(zip(self.variables, gradient))
        for block, stored in zip(self._solvers, self._inverses):
            packed = block.pack([parts[v] for v in block.variables])
            solved = block.precondition([m.value for m in stored], packed, damping)
            for variable, part in zip(block.variables, block.unpack(solved)):
                parts[variable] = ops.astype(part, parts[variable].dtype)
        return list(parts.values())


def _known(flag: Variable) -> bool:
    """Whether a flag is set. A step inside a graph cannot tell, and so never coasts."""
    return current().trace is None and bool(flag)

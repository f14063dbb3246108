"""What every optimiser shares: its variables, its state, and the step around its update rule."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

from probkit.compiler import Jit
from probkit.core import ops, tree
from probkit.core.context import current, user_frame, using
from probkit.core.dtypes import accumulator_dtype, float16, int32
from probkit.core.ops.lookup import gather_p, scatter
from probkit.core.sparse import IndexedSlices
from probkit.core.tape import GradientTape
from probkit.core.tensor import Tensor, TensorLike, as_tensor, describe
from probkit.core.variable import Variable, Variables
from probkit.optim.first_order.barrier import off_tapes, undifferentiated
from probkit.optim.first_order.clipping import norm_of, scaled, shrinkage
from probkit.optim.first_order.groups import Group, Paced, name_variables, split_groups
from probkit.optim.first_order.pure import advanced, over_trees, restored, weak, working
from probkit.optim.first_order.rows import sum_repeats
from probkit.optim.first_order.schedules import Schedule
from probkit.optim.first_order.settings import flag, is_on, non_negative, or_none, positive
from probkit.optim.first_order.steps import CompiledSteps

Slots = dict[str, Tensor]
Gradient = Tensor | IndexedSlices | None
_UNROUNDED = "unrounded"  # The slot that holds a float16 variable's value in float32.


class Optimizer(Paced):
    """The base of the optimisers. A subclass gives a pure rule: `init` and `update`.

    `variables` is a list, a mapping from names, or a module; those that are not trainable are left
    out. It may also be a list of groups, each a dict of "variables" and any settings of their own,
    or None if only `init` and `advance` will be used. `learning_rate` is a number, or a function of
    the number of steps already taken. Every setting may be assigned between steps.

    Before the rule sees them, gradients are scaled to a global norm of at most `clip_norm`, and
    then gain `weight_decay` times the variable. Apart from the rule, each step shrinks a variable
    by the rate times `decoupled_weight_decay`. A sparse gradient acts as its dense form does,
    unless `lazy`: then only the rows that were looked up, and their state, change.

    Attributes:
        groups: The groups given, whose settings are items: `groups[0]["learning_rate"] = 0.1`.
    """

    _checks: ClassVar = {
        "weight_decay": non_negative,
        "decoupled_weight_decay": non_negative,
        "clip_norm": or_none(positive),
        "lazy": flag,
    }

    def __init__(
        self,
        variables: Variables,
        learning_rate: float | Schedule,
        *,
        weight_decay: float = 0.0,
        decoupled_weight_decay: float = 0.0,
        clip_norm: float | None = None,
        lazy: bool = False,
    ) -> None:
        self.weight_decay, self.decoupled_weight_decay = weight_decay, decoupled_weight_decay
        self.clip_norm, self.lazy = clip_norm, lazy
        variables, groups = split_groups(variables)
        self._names = {} if variables is None else name_variables(variables)
        self._state: dict[str, Variable] = {}
        self._count = self.add_state("step_count", 0)
        self._rate = self.add_state("learning_rate", 0.0)
        self._group_of: dict[Variable, Group] = {}
        self.learning_rate = learning_rate
        self.groups = tuple(self._make_group(i, *group) for i, group in enumerate(groups))
        self._slots: dict[Variable, dict[str, Variable]] = {v: {} for v in self._names}
        self._ledgers: dict[Variable, Variable] = {}
        self._make_state()
        self._forget_compiled()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "init" in vars(cls):
            cls.init = over_trees(cls.init)  # type: ignore[method-assign]

    @over_trees
    def init(self, value: Any) -> Slots:
        """The state that `advance` starts from, for a tree of parameters.

        A subclass gives the slots of one float32 or float64 tensor, by name.
        """
        return {}

    def update(
        self, value: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, count: Tensor
    ) -> tuple[Tensor, Slots]:
        """One variable's next value and state. Slots left out of the result stay as they are.

        `gradient` is dense and shaped like `value`. `rate` and `count`, which is 1 at the first
        step, are scalars that adapt to other dtypes as Python floats do.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update()")

    def advance(self, params: Any, gradients: Any, state: Any) -> tuple[Any, Any]:
        """The pure form of a step: the next `(params, state)`, from a tree and its gradients.

        It changes no variable, so it differentiates: in the parameters, in the gradients, and in
        any setting that was given as a tensor. With groups, `params` is like `variables`, or like
        `named_variables`.

        >>> def loss_after(rate):
        ...     sgd, w = pk.optim.SGD(None, rate), pk.asarray(0.0)
        ...     w, _ = sgd.advance(w, 2 * (w - 1), sgd.init(w))
        ...     return (w - 1) ** 2
        >>> pk.grad(loss_after)(0.25)
        Tensor(-2.)
        """
        return advanced(self, params, gradients, state)

    def add_state(self, name: str, value: TensorLike) -> Variable:
        """A new variable that belongs to `state`. Call it while the optimiser is being made."""
        if name in self._state:
            raise ValueError(f"the optimiser's state already has an entry {name!r}")
        self._state[name] = Variable(value, name=name, trainable=False)
        return self._state[name]

    @property
    def variables(self) -> list[Variable]:
        """The variables that it trains, in the order given."""
        return list(self._names)

    @property
    def named_variables(self) -> dict[str, Variable]:
        """`variables` by name; by position, as text, where a name is missing or repeated."""
        return {name: variable for variable, name in self._names.items()}

    @property
    def state(self) -> dict[str, Variable]:
        """All that it remembers: `step_count`, `learning_rate`, and each `<variable>/<slot>`."""
        return dict(self._state)

    @property
    def step_count(self) -> int:
        """How many steps it has taken."""
        return int(self._count)

    def step(
        self, loss_fn: Callable[..., Any], /, *args: Any, has_aux: bool = False, **kwargs: Any
    ) -> Any:
        """Take one step down the scalar `loss_fn(*args)`, and give the loss before it.

        With `has_aux`, `loss_fn` gives `(loss, aux)`, and so does this. The whole step is compiled,
        as by `jit`, so pass each batch as arguments. A step that raises, as a non-finite loss or
        gradient does, changes no variable and no state.
        """
        self._notice_freezing()
        kwargs = kwargs | {"has_aux": True} if has_aux else kwargs
        return undifferentiated(self._names, self._steps.run, loss_fn, args, kwargs)

    def apply_gradients(self, pairs: Iterable[tuple[Any, Variable]]) -> None:
        """Take one step with these (gradient, variable) pairs. A gradient of None is skipped."""
        given: dict[Variable, Gradient] = {}
        for pair in pairs:
            is_pair = isinstance(pair, tuple | list) and len(pair) == 2
            if not is_pair or not isinstance(pair[1], Variable):
                raise TypeError("apply_gradients takes (gradient, variable) pairs, in that order")
            gradient, variable = pair
            if variable in given:
                raise ValueError(f"{self._label(variable)} is listed twice; sum its gradients")
            given[variable] = None if gradient is None else self._conform(gradient, variable)
        gradients = off_tapes([given.get(variable) for variable in self._names])
        apply = lambda: (self._apply if current().trace else self._compiled_apply)(gradients)
        undifferentiated(self._names, apply)

    def to(self, device: str) -> Self:
        """Move the variables and their state to `device`, and return the optimiser."""
        slots = [slot for named in self._slots.values() for slot in named.values()]
        arrays = [variable for variable in self._state.values() if variable.shape]
        for variable in (*self._names, *slots, *arrays, *self._ledgers.values()):
            variable.to(device)
        self._forget_compiled()
        return self

    def _upgraded(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The state from a file, which an earlier release may have written, in today's form."""
        return saved

    def _notice_freezing(self) -> None:
        if self._trainable != [variable.trainable for variable in self._names]:
            self._forget_compiled()

    def _forget_compiled(self) -> None:
        self._trainable = [variable.trainable for variable in self._names]
        self._steps = CompiledSteps(self._step)
        self._compiled_apply = Jit(self._apply)

    def _set_rate(self, rate: Any) -> None:
        super()._set_rate(rate)
        if self._group_of and all(group.has_own_rate for group in self.groups):
            message = "every group has a rate of its own; assign groups[i]['learning_rate']"
            warnings.warn(message, UserWarning, stacklevel=user_frame()[1])

    def _make_group(self, index: int, variables: list[Variable], settings: Any) -> Group:
        group = Group(self, variables, self.add_state(f"group {index}/learning_rate", 0.0))
        for name, value in settings.items():
            group[name] = value
        self._group_of.update(dict.fromkeys(variables, group))
        return group

    def _varies_by_group(self, name: str) -> bool:
        return name not in ("clip_norm", "schedule", "groups")

    def _rule(self, variable: Variable) -> Self:
        """This optimiser as one variable sees it: with the settings of its group."""
        if (group := self._group_of.get(variable)) is None:
            return self
        rule = copy.copy(self)
        vars(rule).update(group.settings, _group_of={})
        if group.has_own_rate:
            vars(rule).update((k, getattr(group, k)) for k in ("schedule", "_rate", "_given_rate"))
        return rule

    def _rules_of(self, structure: tree.Structure) -> list[Self]:
        """The rule for each leaf of a tree of parameters."""
        if not self._group_of:
            return [self] * structure.num_leaves
        for like in (self.variables, tuple(self.variables), self.named_variables):
            variables, expected = tree.flatten(like)
            if structure == expected:
                return [self._rule(variable) for variable in variables]
        raise ValueError("with groups, params must be like .variables or .named_variables")

    def _setting_changed(self, name: str) -> None:
        if "_slots" in vars(self):
            self._make_state()

    def _make_state(self) -> None:
        """Add whatever slots and ledgers the present settings call for."""
        with using(tapes=(), trace=self._count._owner):
            for variable, stored in self._slots.items():
                rule, value = self._rule(variable), working(variable.value)
                slots = rule.init(value) | (
                    {_UNROUNDED: value} if variable.dtype == float16 else {}
                )
                for name in [name for name in slots if name not in stored]:
                    stored[name] = self.add_state(f"{self._names[variable]}/{name}", slots[name])
                self._ledgers.pop(variable, None)
                if rule.lazy and variable.shape:
                    self._ledgers[variable] = self._make_ledger(variable)

    def _make_ledger(self, variable: Variable) -> Variable:
        if any(slot.shape[:1] != variable.shape[:1] for slot in self._slots[variable].values()):
            raise ValueError(f"{type(self).__name__} cannot be lazy: its state is not row by row")
        return Variable(ops.zeros(len(variable), dtype=int32, device=variable.device))

    def _label(self, variable: Variable) -> str:
        name = self._names.get(variable, variable.name)
        if name is not None and variable.name not in (None, name) and name.isdigit():
            return f"variable {name} ({variable.name!r}, {describe(variable)})"
        shown = "without a name" if name is None else name if name.isdigit() else repr(name)
        return f"variable {shown} ({describe(variable)})"

    def _conform(self, gradient: Any, variable: Variable) -> Gradient:
        if variable not in self._names:
            raise ValueError(
                f"{self._label(variable)} is not among the trainable variables that this "
                "optimiser was made with"
            )
        if not isinstance(gradient, IndexedSlices):
            gradient = as_tensor(gradient)
        if gradient.shape != variable.shape:
            raise ValueError(
                f"the gradient of {self._label(variable)} has shape {gradient.shape}, "
                f"not {variable.shape}"
            )
        if gradient.dtype.kind == "c" and variable.dtype.kind != "c":
            raise TypeError(f"the gradient of the real {self._label(variable)} is complex")
        return gradient

    def _loss_and_gradients(
        self, loss_fn: Callable[..., Any], /, *args: Any, has_aux: bool = False, **kwargs: Any
    ) -> tuple[Any, list[Gradient]]:
        """What `loss_fn` gives, and the gradients of its loss."""
        with GradientTape() as tape:
            result = loss_fn(*args, **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("with has_aux=True, loss_fn must return (loss, aux)")
            loss = result[0] if has_aux else result
            if loss is None or isinstance(loss, tuple | list | dict):
                raise TypeError(
                    f"loss_fn must return the loss alone, not {type(loss).__name__}; for "
                    "(loss, aux), pass has_aux=True"
                )
            loss = as_tensor(loss)
        if loss.size != 1 or loss.dtype.kind == "c":
            raise ValueError(
                f"loss_fn must return a real scalar, not {describe(loss)}; take its mean or sum"
            )
        return (loss, result[1]) if has_aux else loss, tape.gradient(loss, self.variables)

    def _step(self, loss_fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result, gradients = self._loss_and_gradients(loss_fn, *args, **kwargs)
        self._apply(gradients)
        # Second, since a gradient's error names its variable.
        check_loss(result[0] if isinstance(result, tuple) else result)
        return result

    def _apply(self, gradients: Sequence[Gradient]) -> None:
        """Update from a gradient, or None, for each of `variables`."""
        with using(tapes=()):
            ready, holders = self._prepare(gradients)
            rates, count = self._rates(), weak(self._count.assign_add(1).value)
            for variable, gradient in ready.items():
                self._rule(variable)._update_variable(
                    variable, gradient, holders.get(variable), rates[variable], count
                )

    def _rates(self) -> dict[Variable, Tensor]:
        """Each variable's rate for the next step. A schedule is asked once."""
        paces = {
            v: g if (g := self._group_of.get(v)) and g.has_own_rate else self for v in self._names
        }
        rates = {p: weak(p._rate_at(self._count.value)) for p in dict.fromkeys(paces.values())}
        return {variable: rates[pace] for variable, pace in paces.items()}

    def _prepare(self, gradients: Sequence[Gradient]) -> tuple[dict[Variable, Any], dict[Any, Any]]:
        """The gradients checked, widened and clipped, with `sum_repeats`' holders for lazy ones."""
        ready: dict[Variable, Any] = {v: g for v, g in zip(self._names, gradients) if g is not None}
        if not ready:
            raise ValueError(
                "every gradient is None: the loss does not depend on any of the optimiser's "
                "variables; compute it from them with probkit's operations, inside the function"
            )
        holders = {}
        for variable, gradient in ready.items():
            sparse = isinstance(gradient, IndexedSlices)
            values = gradient.values if sparse else gradient
            values = ops.astype(values, accumulator_dtype(variable.dtype))
            ops.check(
                ops.isfinite(ops.sum(ops.abs(values)) if sparse else values),  # Repeats add up.
                ValueError,
                f"the gradient of {self._label(variable)} is not finite (NaN or infinite), so no "
                "step was taken; check the data and the loss, or lower the learning rate",
            )
            if not sparse:
                ready[variable] = values
                continue
            gradient = IndexedSlices(values, gradient.indices, gradient.shape)
            if variable in self._ledgers:
                ready[variable], holders[variable] = sum_repeats(gradient, self._ledgers[variable])
            else:
                ready[variable] = gradient.to_dense()
        if self.clip_norm is not None:
            norm = norm_of([g.values if v in holders else g for v, g in ready.items()])
            factor = shrinkage(norm, self.clip_norm)
            ready = {variable: scaled(gradient, factor) for variable, gradient in ready.items()}
        return ready, holders

    def _decay(self, value: Tensor, gradient: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        """The value and gradient after weight decay, by default as a penalty on the loss."""
        return value, gradient + self.weight_decay * value

    def _decay_and_update(
        self, value: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, count: Tensor
    ) -> tuple[Tensor, Slots]:
        gradient = working(ops.conj(gradient))
        if is_on(self.decoupled_weight_decay):
            value = value * (1 - rate * self.decoupled_weight_decay)
        if is_on(self.weight_decay):
            value, gradient = self._decay(value, gradient, rate)
        result = self.update(value, gradient, slots, rate, count)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise TypeError("update() must return (value, slots); with no state, (value, {})")
        for name in result[1].keys() - slots.keys():
            raise ValueError(f"update() gave the slot {name!r}, which init() did not make")
        return result

    def _update_variable(
        self, variable: Variable, gradient: Any, holders: Tensor | None, rate: Tensor, count: Tensor
    ) -> None:
        rows: Any = None
        if holders is not None:
            rows, gradient = gradient.indices, gradient.values

        def read(source: Variable) -> Tensor:
            return source.value if rows is None else gather_p(source.value, rows)

        def write(target: Variable, new: Tensor) -> None:
            if holders is not None:  # Every repeat of a row writes what its holder computed.
                new = gather_p(ops.astype(new, target.dtype), holders)
                new = scatter(target.value, new, [rows], "set")
            target.assign(new)

        stored = self._slots[variable]
        if any(slot.shape and slot.device != variable.device for slot in stored.values()):
            raise ValueError(
                f"{self._label(variable)} has moved to {variable.device} without its state; "
                f"call optimizer.to({variable.device!r})"
            )
        slots = {name: read(slot) for name, slot in stored.items()}
        value = working(read(variable))
        if (unrounded := slots.pop(_UNROUNDED, None)) is not None:
            # It counts only while it rounds to the variable, which the user may have assigned.
            value = ops.where(ops.astype(unrounded, float16) == value, unrounded, value)
        value, slots = self._decay_and_update(value, gradient, slots, rate, count)
        for name, new in (slots | ({} if unrounded is None else {_UNROUNDED: value})).items():
            write(stored[name], _flushed(new))
        write(variable, restored(value, variable))


def check_loss(loss: Tensor) -> None:
    """Refuse a step whose loss is not finite. Its gradient may be, and then ignores those rows."""
    if loss.dtype != float16:  # There a sound sum can overflow.
        ops.check(
            ops.isfinite(loss),
            ValueError,
            "the loss is not finite, so no step was taken; look for a label or an observation "
            "outside its distribution's support, or lower the learning rate",
        )


def _flushed(x: TensorLike) -> Tensor:
    """`x` without subnormals: a decaying average sticks on one, and processors are slow on them."""
    x = as_tensor(x)
    if x.dtype.kind != "f":
        return x
    return ops.where(ops.abs(x) < ops.finfo(x.dtype).smallest_normal, 0, x)

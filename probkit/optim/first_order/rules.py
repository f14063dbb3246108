"""The classic update rules, each in the form and with the defaults that PyTorch gives it."""

from __future__ import annotations

from typing import Any, ClassVar

from probkit.core import ops
from probkit.core.tensor import Tensor
from probkit.core.variable import Variables
from probkit.optim.first_order.optimizer import Optimizer, Slots
from probkit.optim.first_order.schedules import Schedule
from probkit.optim.first_order.settings import flag, fraction, is_on, non_negative, two_decays


def normalised(direction: Tensor, scale: Tensor, eps: float) -> Tensor:
    """`direction / (scale + eps)`. With no `eps`, an entry that never had a gradient stays put."""
    return direction / (scale + eps) if is_on(eps) else ops.where(scale > 0, direction / scale, 0)


class SGD(Optimizer):
    """Gradient descent, with `velocity = momentum * velocity + gradient` if there is momentum.

    `nesterov` steps along `gradient + momentum * velocity`. Other options are `Optimizer`'s.

    >>> w = pk.Variable([1.0, 2.0])
    >>> pk.optim.SGD([w], 0.25).step(lambda: pk.sum(w * w)), w
    (Tensor(5.), Variable([0.5, 1. ]))
    """

    _checks: ClassVar = {"momentum": fraction, "nesterov": flag}

    def __init__(
        self,
        variables: Variables,
        learning_rate: float | Schedule,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        self.momentum, self.nesterov = momentum, nesterov
        if nesterov and not is_on(momentum):
            raise ValueError("nesterov=True needs a momentum above zero, such as 0.9")
        super().__init__(variables, learning_rate, **options)

    def init(self, value: Tensor) -> Slots:
        return {"velocity": ops.zeros_like(value)} if is_on(self.momentum) else {}

    def update(
        self, value: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, count: Tensor
    ) -> tuple[Tensor, Slots]:
        if not slots:
            return value - rate * gradient, slots
        velocity = self.momentum * slots["velocity"] + gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return value - rate * direction, {"velocity": velocity}


class Adam(Optimizer):
    """Kingma and Ba's Adam: the gradient's running mean over its running root mean square.

    `betas` are the decays of the two averages, and `eps` is added to the root after both are
    corrected for starting at zero. Other options are `Optimizer`'s.

    >>> table = pk.Variable(pk.ones((3, 1)))
    >>> pk.optim.Adam([table], 0.1, lazy=True).step(lambda rows: table[rows].sum(), np.array([1]))
    Tensor(1.)
    >>> table.numpy().ravel()
    array([1. , 0.9, 1. ])
    """

    _checks: ClassVar = {"betas": two_decays, "eps": non_negative}

    def __init__(
        self,
        variables: Variables,
        learning_rate: float | Schedule = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        lazy: bool = False,
        **options: Any,
    ) -> None:
        self.betas, self.eps = betas, eps
        super().__init__(variables, learning_rate, lazy=lazy, **options)

    def init(self, value: Tensor) -> Slots:
        return {"first_moment": ops.zeros_like(value), "second_moment": ops.zeros_like(value)}

    def update(
        self, value: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, count: Tensor
    ) -> tuple[Tensor, Slots]:
        a, b = self.betas
        first = a * slots["first_moment"] + (1 - a) * gradient
        second = b * slots["second_moment"] + (1 - b) * gradient * gradient
        direction = normalised(first, ops.sqrt(second) * (1 - b**count) ** -0.5, self.eps)
        value = value - rate / (1 - a**count) * direction
        return value, {"first_moment": first, "second_moment": second}


class AdamW(Adam):
    """Adam that shrinks each variable by `learning_rate * weight_decay`, apart from its gradient.

    Other options are `Adam`'s.
    """

    def __init__(
        self,
        variables: Variables,
        learning_rate: float | Schedule = 1e-3,
        *,
        weight_decay: float = 1e-2,
        **options: Any,
    ) -> None:
        super().__init__(variables, learning_rate, weight_decay=weight_decay, **options)

    def _decay(self, value: Tensor, gradient: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        return value * (1 - rate * self.weight_decay), gradient


class RMSProp(Optimizer):
    """The gradient over its running root mean square, whose average forgets at the rate `decay`.

    `centered` divides by the running standard deviation instead, and `momentum` accumulates the
    quotient. Other options are `Optimizer`'s.
    """

    _checks: ClassVar = {
        "decay": fraction,
        "eps": non_negative,
        "momentum": fraction,
        "centered": flag,
    }

    def __init__(
        self,
        variables: Variables,
        learning_rate: float | Schedule = 1e-2,
        *,
        decay: float = 0.99,
        eps: float = 1e-8,
        momentum: float = 0.0,
        centered: bool = False,
        **options: Any,
    ) -> None:
        self.decay, self.eps, self.momentum, self.centered = decay, eps, momentum, centered
        super().__init__(variables, learning_rate, **options)

    def init(self, value: Tensor) -> Slots:
        used = {
            "second_moment": True,
            "first_moment": self.centered,
            "velocity": is_on(self.momentum),
        }
        return {name: ops.zeros_like(value) for name, wanted in used.items() if wanted}

    def update(
        self, value: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, count: Tensor
    ) -> tuple[Tensor, Slots]:
        decay, new = self.decay, {}
        spread = decay * slots["second_moment"] + (1 - decay) * gradient * gradient
        new["second_moment"] = spread
        if self.centered:
            new["first_moment"] = mean = decay * slots["first_moment"] + (1 - decay) * gradient
            spread = ops.maximum(spread - mean * mean, 0)  # Rounding can take it below zero.
        direction = normalised(gradient, ops.sqrt(spread), self.eps)
        if "velocity" in slots:
            new["velocity"] = direction = self.momentum * slots["velocity"] + direction
        return value - rate * direction, new


class Adagrad(Optimizer):
    """The gradient over the root of the sum of its squares so far, which starts at `initial_sum`.

    Other options are `Optimizer`'s.
    """

    _checks: ClassVar = {"eps": non_negative, "initial_sum": non_negative}

    def __init__(
        self,
        variables: Variables,
        learning_rate: float | Schedule = 1e-2,
        *,
        eps: float = 1e-10,
        initial_sum: float = 0.0,
        **options: Any,
    ) -> None:
        self.eps, self.initial_sum = eps, initial_sum
        super().__init__(variables, learning_rate, **options)

    def _setting_changed(self, name: str) -> None:
        if name == "initial_sum" and "_slots" in vars(self):
            raise AttributeError("initial_sum only starts the sums; make a new Adagrad with it")
        super()._setting_changed(name)

    def init(self, value: Tensor) -> Slots:
        return {"sum_of_squares": ops.zeros_like(value) + self.initial_sum}

    def update(
        self, value: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, count: Tensor
    ) -> tuple[Tensor, Slots]:
        total = slots["sum_of_squares"] + gradient * gradient
        direction = normalised(gradient, ops.sqrt(total), self.eps)
        return value - rate * direction, {"sum_of_squares": total}

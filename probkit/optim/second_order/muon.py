"""Muon: each matrix steps along its momentum, with every singular value brought near 1."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from probkit.core import ops
from probkit.core.options import as_count
from probkit.core.tensor import Tensor
from probkit.core.variable import Variables
from probkit.optim.first_order.optimizer import Slots
from probkit.optim.first_order.rules import Adam, normalised
from probkit.optim.first_order.schedules import Schedule
from probkit.optim.first_order.settings import flag, fraction

# The odd polynomial of Jordan et al. (2024). It is steep at 0, and four turns of it take singular
# values from 0.005 to 1 into about 0.7 to 1.2.
_QUINTIC = 3.4445, -4.7750, 2.0315
_ADAM_STEP = 0.2  # The root mean square of Adam's steps, over its rate (Liu et al., 2025).
# These two, and the default rate and momentum, were chosen on transformers of 32 to 128 features,
# a residual network and an autoencoder, in runs of 200 to 2,000 steps.
_TOWARDS_AVERAGE = 0.75  # How far the variables lie from the iterate towards its running average.
_FULL_STEPS = 100  # After about so many, the rate falls as 1 / sqrt(steps).
_SPIKE = 10  # A gradient is clipped at so many usual ones, or one spike would stall later steps.


class Muon(Adam):
    """Muon (Jordan et al., 2024) for matrices, and Adam for the other variables. Used as `Adam` is.

    A variable's last axis is its matrix's columns, and all the others are its rows. Its Nesterov
    `momentum` is made nearly orthogonal by `iterations` Newton-Schulz steps, and is then scaled to
    the size of Adam's step, so one rate serves both. A group with `orthogonal=False` is left to
    Adam, as is usual for embeddings. Other options are `Adam`'s.

    With `anneal` it needs no schedule: a matrix's step shrinks with its gradient, the rate falls
    slowly, and the variables stay near a running average (Defazio et al., 2024). Without, each
    matrix's step has a root mean square of a fifth of the rate, which suits a schedule of your own.

    >>> w = pk.Variable([[1.0, 0.0], [0.0, 100.0]])
    >>> loss = pk.optim.Muon([w], 1.0, anneal=False).step(lambda: pk.sum(w * w))
    >>> w.numpy().diagonal().round(1)
    array([ 0.7, 99.7])
    """

    _checks: ClassVar = {
        "momentum": fraction,
        "iterations": as_count,
        "orthogonal": flag,
        "anneal": flag,
    }

    def __init__(
        self,
        variables: Variables,
        learning_rate: float | Schedule = 3e-2,
        *,
        momentum: float = 0.7,
        iterations: int = 4,
        orthogonal: bool = True,
        anneal: bool = True,
        **options: Any,
    ) -> None:
        self.momentum, self.iterations = momentum, iterations
        self.orthogonal, self.anneal = orthogonal, anneal
        super().__init__(variables, learning_rate, **options)

    def init(self, value: Tensor) -> Slots:
        lead = {"lead": ops.zeros_like(value)} if self.anneal else {}
        if not self._is_matrix(value):
            return super().init(value) | lead
        if self.lazy:
            raise ValueError("Muon mixes a matrix's rows; a lazy group needs orthogonal=False")
        zero = ops.zeros((), dtype=value.dtype, device=value.device)
        return {"velocity": ops.zeros_like(value)} | (lead | {"usual_norm": zero} if lead else {})

    def update(
        self, value: Tensor, gradient: Tensor, slots: Slots, rate: Tensor, count: Tensor
    ) -> tuple[Tensor, Slots]:
        if self.anneal:
            rate = rate * (1 + count / _FULL_STEPS) ** -0.5
        if self._is_matrix(value):
            direction, new = self._direction(gradient, slots, count)
            step = -rate * direction
        else:
            step, new = super().update(ops.zeros_like(value), gradient, slots, rate, count)
        if not self.anneal:
            return value + step, new
        # The iterate is `value + lead`, so assigning to a variable moves it and its average too.
        # That average weighs each iterate by its number, and rests while the rate is zero.
        kept = ops.where(rate > 0, (count - 1) / (count + 1), 1)
        lead = kept * (slots["lead"] + _TOWARDS_AVERAGE * step)
        return value + (step + slots["lead"] - lead), new | {"lead": lead}

    def _direction(self, gradient: Tensor, slots: Slots, count: Tensor) -> tuple[Tensor, Slots]:
        new: Slots = {}
        if self.anneal:  # Norms are kept, since their squares could overflow.
            usual, (unit, norm) = slots["usual_norm"], _scaled_to_unit(gradient)
            norm = ops.where(usual > 0, ops.minimum(norm, _SPIKE * usual), norm)
            gradient, share = norm * unit, (1 - self.betas[1]) / (1 - self.betas[1] ** count)
            new["usual_norm"] = ops.hypot(ops.sqrt(1 - share) * usual, ops.sqrt(share) * norm)
        new["velocity"] = self.momentum * slots["velocity"] + gradient
        matrix = ops.reshape(gradient + self.momentum * new["velocity"], (-1, gradient.shape[-1]))
        matrix, length = _scaled_to_unit(matrix)
        size: Any = _ADAM_STEP
        if self.anneal:  # Adam's quotient, of whole matrices.
            mean, eps = (1 - self.momentum) * length, self.eps * math.sqrt(matrix.size)
            size = ops.minimum(normalised(mean, new["usual_norm"], eps), 1)
        polar = _orthogonalised(matrix, self.iterations).reshape(gradient.shape)
        return size * math.sqrt(max(matrix.shape)) * polar, new

    def _is_matrix(self, value: Tensor) -> bool:
        return self.orthogonal and value.ndim > 1 and 1 < value.shape[-1] < value.size


def _scaled_to_unit(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` over its Frobenius norm, and that norm."""
    peak = ops.max(ops.abs(x))
    x = x / ops.where(peak > 0, peak, 1)  # First, so that no square underflows or overflows.
    rest = ops.sqrt(ops.maximum(ops.sum(x * x), 1))
    return x / rest, peak * rest


def _orthogonalised(x: Tensor, iterations: int) -> Tensor:
    """`x` has a norm of 1, or is zero."""
    (a, b, c), wide = _QUINTIC, x.shape[0] <= x.shape[1]
    for turn in range(iterations):
        gram = x @ x.mT if wide else x.mT @ x
        square = gram @ gram
        scale: Any = 1.0
        if not turn:  # The Schatten 8-norm is at hand, and starts nearer to 1 than Frobenius's.
            power = ops.sum(square * square)
            scale = ops.where(power > 0, power, 1) ** -0.125
        factor = b * scale**3 * gram + c * scale**5 * square
        x = a * scale * x + (factor @ x if wide else x @ factor)
    return x

"""Update rules that use gradients alone."""

from probkit.optim.first_order.clipping import clip_by_global_norm, global_norm
from probkit.optim.first_order.optimizer import Optimizer
from probkit.optim.first_order.rules import SGD, Adagrad, Adam, AdamW, RMSProp
from probkit.optim.first_order.schedules import (
    cosine_decay,
    exponential_decay,
    linear_decay,
    piecewise_constant,
    warmup,
)

# fmt: off
__all__ = [
    "Optimizer", "SGD", "Adam", "AdamW", "RMSProp", "Adagrad",
    "cosine_decay", "exponential_decay", "linear_decay", "piecewise_constant", "warmup",
    "global_norm", "clip_by_global_norm",
]
# fmt: on

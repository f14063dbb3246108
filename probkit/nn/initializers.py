"""Starting values for variables."""

from __future__ import annotations

import math
from typing import Any

from probkit.core import linalg, ops, random
from probkit.core.dtypes import Shape, as_dtype
from probkit.core.tensor import Tensor, as_tensor
from probkit.core.variable import Variable
from probkit.nn.module import takes

Init = Any  # A scheme's name, a number, an array, or a function of the shape.

# Each scheme's variance, from how many inputs feed an output and how many outputs an input feeds.
_VARIANCES = {
    "glorot": lambda fan_in, fan_out: 2 / (fan_in + fan_out),
    "he": lambda fan_in, fan_out: 2 / fan_in,
    "lecun": lambda fan_in, fan_out: 1 / fan_in,
}
_SCHEMES = [f"{rule}_{law}" for rule in _VARIANCES for law in ("uniform", "normal")]
_SCHEMES += ["normal", "orthogonal", "zeros", "ones"]


def new_variable(
    init: Init,
    shape: Shape,
    dtype: Any,
    seed: random.Seed = None,
    fans: tuple[int, int] | None = None,
) -> Variable:
    """A variable that starts as `init` says. `fans` default to those of (..., inputs, outputs)."""
    if as_dtype(dtype).kind not in "fc":
        raise TypeError(f"a layer's dtype must be floating-point, not {as_dtype(dtype)}")
    if isinstance(init, str):
        fans = fans or (math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1])
        init = _draw(init, shape, fans, seed)
    elif callable(init):
        init = init(shape, seed=seed) if takes(init, "seed") else init(shape)
    value = as_tensor(init)
    if value.shape and value.shape != shape:
        raise ValueError(f"init gave shape {value.shape} for a variable of shape {shape}")
    return Variable(ops.broadcast_to(value, shape), dtype=dtype)


def _draw(scheme: str, shape: Shape, fans: tuple[int, int], seed: random.Seed) -> Tensor | float:
    if scheme not in _SCHEMES:
        raise ValueError(f"init={scheme!r} is not one of {', '.join(_SCHEMES)}")
    if scheme in ("zeros", "ones"):
        return float(scheme == "ones")
    if scheme == "orthogonal":
        return _orthogonal(shape, seed)
    rule, _, law = scheme.rpartition("_")
    scale = math.sqrt(_VARIANCES[rule](*fans)) if rule else 1.0
    if law == "normal":
        return scale * random.normal(shape, seed=seed)
    return scale * math.sqrt(3) * random.uniform(shape, -1, 1, seed=seed)


def _orthogonal(shape: Shape, seed: random.Seed) -> Tensor:
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = linalg.qr(random.normal((max(rows, columns), min(rows, columns)), seed=seed))
    q = q * ops.sign(ops.diagonal(r))  # Without this the law is not uniform over such matrices.
    return ops.reshape(q if rows >= columns else q.T, shape)

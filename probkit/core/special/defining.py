"""How a special function becomes a primitive."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from probkit.core import ops
from probkit.core.approximations.evaluation import from_operations
from probkit.core.control.pointwise import pointwise
from probkit.core.ops.elementwise import FLOAT, Elementwise
from probkit.core.primitive import Rule
from probkit.core.tensor import Tensor, TensorLike


def special(
    name: str,
    doc: str,
    function: Callable[..., Tensor],
    *partials: Rule | None,
    evaluate: Rule | None = None,
    **options: Any,
) -> Elementwise:
    """A primitive that is `function` in native code, and eagerly too unless `evaluate` is given."""
    evaluate = evaluate or from_operations(function)
    return pointwise(name, doc, function, *partials, evaluate=evaluate, **options)


def floats(name: str, *args: TensorLike) -> list[Tensor]:
    """The arguments of the function `name`, as real tensors of one dtype."""
    return ops.promote(*args, kinds=FLOAT, name=name)


def in_float64(name: str, function: Callable[..., Tensor], *args: TensorLike) -> Tensor:
    """`function` worked in float64, and rounded to the dtype of its arguments."""
    tensors = floats(name, *args)
    return ops.astype(function(*[ops.astype(x, "float64") for x in tensors]), tensors[0].dtype)

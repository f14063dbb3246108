"""probkit's own primitives that stay out of the registry, by the names that files know them by."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from probkit.core.ops.arithmetic import muladd
from probkit.core.ops.elementwise import Elementwise

# The registry's checks would give these arguments that they do not take, such as any float dtype.
INTERNAL: dict[str, Elementwise] = {}
# For a primitive with automatic partials: their positions, and what makes the derivative in some.
DERIVATIVES: dict[Elementwise, tuple[set[int], Callable[..., Elementwise]]] = {}


def internal(primitive: Elementwise) -> Elementwise:
    """Let files hold `primitive`, whose name is then kept for good."""
    if INTERNAL.setdefault(primitive.name, primitive) is not primitive:
        raise ValueError(f"there is already a primitive named {primitive.name!r}")
    return primitive


internal(muladd)


def first_argument(value: Any, *args: Any) -> Any:
    """The evaluation of a primitive that only attaches derivatives to a value."""
    return value

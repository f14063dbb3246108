"""Checks on the numbers that configure an optimiser."""

import math
from typing import Any


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, not {value!r:.60}") from None


def non_negative(name: str, value: Any) -> float:
    """`value` as a finite float that is zero or more."""
    number = _number(name, value)
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but is {number}")
    return number


def positive(name: str, value: Any) -> float:
    """`value` as a float above zero."""
    number = _number(name, value)
    if not number > 0:
        raise ValueError(f"{name} must be positive, but is {number}")
    return number


def fraction(name: str, value: Any) -> float:
    """`value` as a float in [0, 1), as the decay of a running average must be."""
    number = _number(name, value)
    if not 0 <= number < 1:
        raise ValueError(f"{name} must be at least 0 and less than 1, but is {number}")
    return number

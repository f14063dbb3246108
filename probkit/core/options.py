"""Reading the options that mean the same in every layer: counts, levels and seeds."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from probkit.core import random


def as_count(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """`value` as an int from `least` to `most`, or an error that names the option."""
    try:
        count = operator.index(value)
    except TypeError:
        count = None
    if count is None or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r:.60}")
    if not least <= count <= most:
        bound = f"at least {least}" if count < least else f"at most {most}"
        raise ValueError(f"{name} must be {bound}, but is {count}")
    return count


def interval_tails(level: float) -> tuple[float, float]:
    """The probabilities below each end of a central interval that holds `level`."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level}")
    return 0.5 - level / 2, 0.5 + level / 2


def host_generator(seed: random.Seed) -> np.random.Generator:
    """A NumPy generator for work done on the host, which one draw from `seed` decides."""
    return np.random.default_rng(random.next_key(seed).item())

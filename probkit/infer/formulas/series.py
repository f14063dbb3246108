"""The cells of an autoregressive effect, `ar1(time | group)`, and each row's place among them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from probkit.infer.data.columns import Rows
from probkit.infer.data.reading import Column
from probkit.infer.formulas.factors import FormulaFactor

_LATEST = 2**31  # Bounds a time's size, so that it and its group fit in one integer.
# The steps to a neighbour that is not there. Even the float next to 1 vanishes at this power.
NEVER = 2.0**62
SPARE = 2  # The levels of "unseen" in the fit, which add nothing. An axis of one would broadcast.


@dataclass
class TimeIndex:
    """The combinations of a group and a `time` that were fitted, as sorted `keys`."""

    time: FormulaFactor
    groups: tuple[str, ...]
    levels: tuple[Any, ...]
    keys: np.ndarray

    @property
    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """The code of each one's group, and its time."""
        codes, times = np.divmod(self.keys, 2 * _LATEST)
        return codes, times - _LATEST

    @property
    def gaps(self) -> np.ndarray:
        """The steps from each cell to the one before it."""
        codes, times = self.cells
        return np.r_[NEVER, np.where(np.diff(codes), NEVER, np.diff(times))]

    def arrays(self, keys: np.ndarray) -> dict[str, np.ndarray]:
        """Each row's neighbouring "cells", before and after, and the "steps" to them.

        A row in a fitted cell has only that. Other cells are numbered from `SPARE` in "unseen".
        """
        after = np.searchsorted(self.keys, keys, "right")
        places = np.c_[after - 1, after]
        cells = places.clip(0, len(self.keys) - 1)
        real = (cells == places) & (self.cells[0][cells] == keys[:, None] // (2 * _LATEST))
        fitted = self.keys[cells[:, 0]] == keys
        real[fitted, 1], cells[fitted, 1] = False, cells[fitted, 0]
        unseen = np.zeros(len(keys), np.int64)
        unseen[~fitted] = np.unique(keys[~fitted], return_inverse=True)[1] + SPARE
        steps = np.where(real, abs(self.keys[cells] - keys[:, None]), NEVER)
        return {"cells": cells, "steps": steps, "unseen": unseen}


def cell_keys(time: Column, codes: np.ndarray, rows: Rows) -> np.ndarray:
    """One integer for each row's group and time, which sorts by group and then by time."""
    name, times = time.name, time.values
    if time.levels is not None or times.ndim > 1:
        raise ValueError(f"ar1 takes a whole number for each row's time, unlike {name!r}")
    odd = (times != np.round(times * 1.0)) | ~(abs(times * 1.0) < _LATEST)
    if odd.any():
        raise ValueError(
            f"ar1 counts time in whole steps, below {_LATEST:,}, but {name!r} is "
            f"{times[odd][0]:g} in {rows.name(int(odd.argmax()))}; give it in a unit that makes it "
            "so, as days(...) can for dates"
        )
    return codes * (2 * _LATEST) + (times.astype(np.int64) + _LATEST)

"""One program's call of another, through a pointer, so that each is compiled without the other.

A program's `bare` function takes a table of words: the `Word`s, and then where its input and output
arrays are. A caller sets the first input and the outputs, and the other inputs stay as they are.
"""

from __future__ import annotations

import ctypes
import enum
from typing import Any

import numpy as np

from probkit.core.primitive import Primitive


class Word(enum.IntEnum):
    """The head of the table. `BUDGET` is the work that is left before a look for Ctrl-C."""

    FUNCTION, FIRST_OUTPUT, BUDGET, ARENA, CONSTANTS, HOST, ARRAYS = range(7)


def _evaluate(table: np.ndarray, x: np.ndarray, kinds: Any) -> list[np.ndarray]:
    words = ctypes.cast(int(table), ctypes.POINTER(ctypes.c_int64))
    x, outputs = np.array(x, order="C"), [np.empty(*kind) for kind in kinds]
    words[Word.ARRAYS] = x.ctypes.data
    for i, out in enumerate(outputs, words[Word.FIRST_OUTPUT]):
        words[i] = out.ctypes.data
    ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(words[Word.FUNCTION])(int(table))
    return outputs


# From the address of a table from `LinkedCode.lend`, and a first input, to the outputs,
# whose shapes and dtypes are the `kinds` that it was made for. That input must be like the table's.
linked_p = Primitive(
    "linked_call",
    infer=lambda table, x, kinds: [*kinds],
    evaluate=_evaluate,
    multiple=True,
    register=False,
)

"""What is watching the operations that run now: at most one trace, and the tapes inside it."""

from __future__ import annotations

import os
import sys
import time
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple


class Context(NamedTuple):
    """The top of the stack. A trace remembers the context that it suspended."""

    trace: Any = None  # A `tracing.Trace`.
    tapes: tuple[Any, ...] = ()  # Each a `recording.Recording`.
    tolerant: bool = False


IMPORTED_AT = time.time()
PLAIN = Context()
_context: ContextVar[Context] = ContextVar("probkit", default=PLAIN)
current = _context.get
# For a `finally` around `using`, whose own code Ctrl-C may strike. No Python runs in this.
restore = _context.set


def change(**fields: Any) -> None:
    """Replace fields of the current context until they are changed again."""
    context = current()._replace(**fields)
    _context.set(PLAIN if context == PLAIN else context)


class using:
    """Replace fields of the current context for the length of a block.

    It is no generator, since one that Ctrl-C left suspended would restore its context much later.
    """

    def __init__(self, **fields: Any) -> None:
        self._fields = fields

    def __enter__(self) -> None:
        self._before = current()
        change(**self._fields)

    def __exit__(self, *_: object) -> None:
        _context.set(self._before)


def eagerly() -> AbstractContextManager[None]:
    """Step outside every trace and tape, say to create state that outlives a compiled call."""
    return using(trace=None, tapes=())


def tolerating_failures() -> AbstractContextManager[None]:
    """For a model or an objective. A failed factorisation gives NaN instead of raising, so that a
    search can reject the point; and an array on the CPU is copied to a GPU where it meets one."""
    return using(tolerant=True)


class searching:
    """Both `eagerly` and `tolerating_failures`, at little cost: a fit enters it at every step."""

    def __enter__(self) -> None:
        self._before = _context.set(_SEARCHING)

    def __exit__(self, *_: object) -> None:
        _context.reset(self._before)


_SEARCHING = Context(tolerant=True)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_in_probkit(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def user_frame() -> tuple[str, int]:
    """The innermost caller outside probkit: its `file:line`, and its stacklevel for a warning."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and is_in_probkit(frame):
        frame, level = frame.f_back, level + 1
    return f"{frame.f_code.co_filename}:{frame.f_lineno}", level

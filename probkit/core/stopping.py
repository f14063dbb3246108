"""Ending the loops of other threads, which Ctrl-C does not reach."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from concurrent.futures import Executor


class _Own(threading.local):
    abandoned: threading.Event | None = None


_own = _Own()


@contextmanager
def stoppable_threads(count: int, name: str) -> Iterator[Executor]:
    """A pool whose work is dropped, even in an endless loop, if Ctrl-C or an error leaves it."""
    from concurrent.futures import ThreadPoolExecutor  # It is slow to import.

    abandoned = threading.Event()
    pool = ThreadPoolExecutor(count, name, setattr, (_own, "abandoned", abandoned))
    try:
        yield pool
    except BaseException:
        abandoned.set()
        raise
    finally:
        pool.shutdown(wait=not abandoned.is_set(), cancel_futures=True)


def stop_if_abandoned() -> None:
    """Raise if nothing waits for this thread's work any more."""
    if _own.abandoned and _own.abandoned.is_set():
        raise KeyboardInterrupt

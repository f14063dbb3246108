"""Running chains in slices on any executor: threads, processes or a Dask cluster.

Workers keep nothing but compiled code. Each slice takes a chain's state and gives it back, so the
caller can show progress, save a checkpoint or stop between any two.
"""

from __future__ import annotations

import os
import pickle
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from probkit.compiler.llvm.threads import thread_count
from probkit.core.stopping import stoppable_threads
from probkit.infer.sampling.chain import ChainState, Sampler, Settings, advance, reviews
from probkit.infer.sampling.review import review

_LOCAL_SLICE = 0.1  # Seconds.
_REMOTE_SLICE = 0.5

_kernels: weakref.WeakValueDictionary[str, Sampler] = weakref.WeakValueDictionary()
_received: deque[Sampler] = deque(maxlen=4)  # Keeps a worker's latest kernels alive.


@dataclass
class ChainRun:
    """A chain, and its draws so far as pieces of (positions, reports)."""

    chain: ChainState
    pieces: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)

    @property
    def length(self) -> int:
        """The number of draws."""
        return sum(len(positions) for positions, _ in self.pieces)

    def joined(self) -> tuple[np.ndarray, np.ndarray]:
        """All the positions and all the reports."""
        nothing = (self.chain.seen.positions[:0], self.chain.seen.reports[:0])
        self.pieces = [tuple(map(np.concatenate, zip(nothing, *self.pieces)))]  # type: ignore[list-item]
        return self.pieces[0]


class _OneBlasThread:
    """Holds BLAS to one thread while any chain runs. Otherwise its sums, and so the draws, would
    depend on the machine's thread count, and its threads would compete with the chains'."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._limited: set[str] = set()
        self._limits = ExitStack()

    @contextmanager
    def running(self, kernel: Sampler) -> Iterator[None]:
        with self._lock:
            if kernel.name not in self._limited:
                self._limits.enter_context(kernel.libraries().limit(limits=1, user_api="blas"))
                self._limited.add(kernel.name)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._limits.close()
                    self._limited.clear()


blas = _OneBlasThread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=blas.__init__)  # type: ignore[misc]


def _slice(
    name: str, recipe: bytes | None, chain: ChainState, settings: Settings, seconds: float
) -> Any:
    """What a worker does. Gives None if it has not got the kernel, and needs the recipe."""
    kernel = _kernels.get(name)
    if kernel is None:
        if recipe is None:
            return None
        kernel = _kernels.setdefault(name, pickle.loads(recipe)())
        _received.append(kernel)
    with blas.running(kernel):
        return advance(kernel, chain, settings, seconds)


def _pickled(make_kernel: Callable[[], Sampler]) -> bytes:
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(make_kernel))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"the model cannot be sent to the executor's workers ({error}); let its function use "
            "only values that can be pickled, or leave out executor= to run on threads"
        ) from error


def as_executor(executor: Any) -> Executor | None:
    """`executor` itself, or the Executor of a Dask client."""
    if hasattr(executor, "get_executor"):
        return executor.get_executor(pure=False)
    if executor is None or hasattr(executor, "submit"):
        return executor
    raise TypeError(
        "executor must be a concurrent.futures.Executor or a Dask client, "
        f"not a {type(executor).__name__}"
    )


def run_chains(
    kernel: Sampler,
    make_kernel: Callable[[], Sampler],
    runs: list[ChainRun],
    settings: Settings,
    executor: Executor | None,
    on_progress: Callable[[], None],
) -> None:
    """Take every run to its end. If this raises, each is left whole, as its last slice left it.

    A worker in another process gets `make_kernel`, and compiles for itself.
    """
    if executor is None:
        with stoppable_threads(min(len(runs), thread_count()), "probkit-chain") as pool:
            return run_chains(kernel, make_kernel, runs, settings, pool, on_progress)
    _kernels[kernel.name] = kernel
    seconds = _LOCAL_SLICE if isinstance(executor, ThreadPoolExecutor) else _REMOTE_SLICE
    pending: dict[Future[Any], int] = {}
    recipe = None

    def submit(index: int, recipe: bytes | None = None) -> None:
        chain = runs[index].chain
        if chain.iteration < settings.warmup + settings.draws:
            pending[executor.submit(_slice, kernel.name, recipe, chain, settings, seconds)] = index

    def release() -> None:
        """Send on each idle chain, unless it is due for a review that others have yet to reach."""
        reached = [int(run.chain.iteration) for run in runs]
        marks = reviews(settings.warmup)
        if not pending and len(set(reached)) == 1 and reached[0] in marks:
            runs[:] = map(ChainRun, review([run.chain for run in runs]))
        for index, iteration in enumerate(reached):
            if index not in pending.values() and (
                iteration not in marks or iteration == min(reached)
            ):
                submit(index)

    try:
        release()
        while pending:
            # The timeout lets Ctrl-C through on Windows, and from `interrupt_main`.
            for future in wait(pending, _LOCAL_SLICE, FIRST_COMPLETED).done:
                index, result = pending.pop(future), future.result()
                if result is None:
                    recipe = recipe or _pickled(make_kernel)
                    submit(index, recipe)
                else:
                    runs[index] = ChainRun(result[0], runs[index].pieces + result[1])
                    release()
                    on_progress()
    finally:
        for future in pending:
            future.cancel()

"""Running all chains in step on a GPU, where each has a block of threads in one kernel.

Each chain's own code runs on a thread, as it does for the CPU. Where it would call the compiled
sampler it waits instead, and the calls of all chains are made as one.
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import numpy as np

from probkit.compiler import Jit
from probkit.core import ops, tree
from probkit.core.control import scan
from probkit.core.tensor import Tensor, peek, wrap
from probkit.infer.sampling import nuts
from probkit.infer.sampling.chain import (
    ChainState,
    Sampler,
    Settings,
    Transitions,
    advance,
    reviews,
)
from probkit.infer.sampling.review import review
from probkit.infer.sampling.workers import ChainRun, blas

_SECONDS = 0.5  # For one launch. Ctrl-C cannot stop a kernel, and a display's driver allows two.
_FEWEST_STEPS = 64  # Of a chain in one launch, lest the time of its copies starve the leapfrogs.
_MOST_KEPT = 4  # Samplers whose code for all chains is kept.


class _Member(Sampler):
    """One chain's view of a sampler, whose compiled calls go by way of `calls`."""

    def __init__(self, kernel: Sampler, calls: SimpleQueue[Any], steps_a_second: float) -> None:
        vars(self).update(vars(kernel), transitions=self._ask, steps_a_second=steps_a_second)
        self.steps, self.calls, self.replies = 0, calls, SimpleQueue[Any]()

    def _ask(self, *args: Any) -> Any:
        self.calls.put((self, args))
        if (reply := self.replies.get()) is None:
            raise CancelledError
        return reply

    def run(
        self,
        chain: ChainState,
        gains: np.ndarray,
        max_depth: int,
        seconds: float,
        halvings: int = 0,
    ) -> tuple[ChainState, Transitions]:
        """All have the same budget of leapfrog steps, so their blocks end at about one time."""
        chain, rows = super().run(chain, gains, max_depth, _SECONDS, halvings)
        self.steps = int(rows.report.n_steps.sum())
        return chain, rows

    def stretch(self, chain: ChainState, settings: Settings) -> Any:
        """One `run`, and the adaptation that follows it."""
        try:
            return advance(self, chain, settings, sys.float_info.min)
        finally:
            del self.transitions  # It refers back to this object.
            self.calls.put(None)


class _Batch:
    """A sampler's compiled function, for up to `width` chains at a time."""

    def __init__(self, run: Callable[..., Any], width: int) -> None:
        self._run, self._width = run, width
        self._code = Jit(self._scanned, guarded=False)

    def _scanned(self, structure: Any, shared: list[Any], stacked: list[Any]) -> Tensor:
        def one(_: None, own: list[Any]) -> tuple[None, Tensor]:
            leaves = [mine if x is None else x for x, mine in zip(shared, own)]
            made, step_size, record = self._run(*structure.unflatten(leaves))
            # One table comes back in one copy. Its first row has the two numbers.
            rows = ops.concat(record, axis=1)
            first = ops.where(ops.arange(rows.shape[1], device=made.device), step_size, made)
            return None, ops.concat([first[None], rows])

        return scan(one, None, stacked)[1]

    def __call__(self, calls: Sequence[Any]) -> list[Any]:
        """The results of the calls. Tensors in them are the model's data, which all share."""
        flat = [tree.flatten(args) for args in calls]
        first, structure = flat[0]
        shared = [x if isinstance(x, Tensor) else None for x in first]
        stacked = [
            self._padded(column) if x is None else None
            for x, *column in zip(shared, *[leaves for leaves, _ in flat])
        ]
        most = max(int(nuts.Stretch(*orders).count) for *_, orders in calls)
        tables = peek(self._code(structure, shared, stacked)[: len(calls), : 1 + most])
        size = (tables.shape[2] - len(nuts.Report._fields)) // 2
        records = zip(*np.split(tables[:, 1:], [size, 2 * size], axis=2))
        return [
            (np.int64(made), step_size, [*map(wrap, record)])
            for (made, step_size), record in zip(tables[:, 0, :2], records)
        ]

    def _padded(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """The places of absent chains hold zeros, which are orders for no transitions."""
        out = np.zeros((self._width, *arrays[0].shape), arrays[0].dtype)
        out[: len(arrays)] = arrays
        return out


_batch_for = functools.lru_cache(_MOST_KEPT)(_Batch)


def run_together(
    kernel: Sampler, runs: list[ChainRun], settings: Settings, on_progress: Callable[[], None]
) -> None:
    """Take every run to its end. If this raises, each is left as its last stretch left it."""
    batch, marks = _batch_for(kernel.transitions, len(runs)), reviews(settings.warmup)
    total, steps_a_second = settings.warmup + settings.draws, 0.0
    with blas.running(kernel), ThreadPoolExecutor(len(runs), "probkit-chain") as pool:
        while (least := min(reached := [int(run.chain.iteration) for run in runs])) < total:
            if least == max(reached) and least in marks:
                runs[:] = map(ChainRun, review([run.chain for run in runs]))
            due = [i for i, n in enumerate(reached) if n < total and (n == least or n not in marks)]
            calls: SimpleQueue[Any] = SimpleQueue()
            pace = max(steps_a_second, _FEWEST_STEPS / _SECONDS)
            members = [_Member(kernel, calls, pace) for _ in due]
            chains = [runs[i].chain for i in due]
            results, seconds = _stretches(pool, batch, members, chains, settings)
            steps_a_second = max(member.steps for member in members) / seconds
            for i, (chain, pieces) in zip(due, results):
                runs[i] = ChainRun(chain, runs[i].pieces + pieces)
            on_progress()


def _stretches(
    pool: Executor,
    batch: _Batch,
    members: list[_Member],
    chains: list[ChainState],
    settings: Settings,
) -> tuple[list[Any], float]:
    """What each member's stretch gives, and the seconds that their compiled calls took."""
    calls, waiting, seconds = members[0].calls, len(members), 1e-6
    try:
        futures = [pool.submit(m.stretch, chain, settings) for m, chain in zip(members, chains)]
        # In each turn, every member that is still at work either calls or ends.
        while asked := [call for call in [calls.get() for _ in range(waiting)] if call]:
            began = time.perf_counter()
            replies = batch([args for _, args in asked])
            seconds, waiting = seconds + time.perf_counter() - began, len(asked)
            for (member, _), reply in zip(asked, replies):
                member.replies.put(reply)
    finally:
        for member in members:  # After an error, none is left waiting.
            member.replies.put(None)
    return [future.result() for future in futures], seconds

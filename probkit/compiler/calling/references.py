"""Reading a large captured array where it lies, so that an edit in place costs no check or trace.

That is right only if nothing else was made of its contents. So every load of the array in the
user's code must hand it straight to probkit, in every call that tracing makes of that code, and
probkit must take no more than views of it. Any other array is compared whole at each call.
"""

from __future__ import annotations

import dataclasses
import itertools
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import numpy as np

from probkit.compiler.calling import bytecode, snapshots
from probkit.compiler.calling.guards import Captures
from probkit.compiler.calling.snapshots import Guard
from probkit.core import tree
from probkit.core.context import current, is_in_probkit, restore, using
from probkit.core.tensor import Tensor, wrap
from probkit.core.tracing import Follower, Staged


def stage_with_references(
    stage: Callable[[], Staged], captures: Captures
) -> tuple[Staged, list[Guard], bool]:
    """What `stage` gives, guards on the bulky captures, and whether the trace can be used again.

    If it can, the tensors that it has captured are views of the user's arrays.
    """
    named = {i: x for i, (x, _, names) in captures.bulky.items() if None not in names}
    # A debugger has the hook that is needed, and an outer trace sees to these arrays itself.
    if not named or captures.reflects or sys.gettrace() or current().trace is not None:
        staged, unread = stage(), set()
        lasting = not staged.captured
    else:
        follower = _References(named)
        staged, lasting = follower.run(stage)
        unread = {i for i in named if follower.only_refers_to(i, captures)}
    guards = [
        (snapshots.on_layout if i in unread else snapshots.on_contents)(value, label)
        for i, (value, label, _) in captures.bulky.items()
        if lasting
    ]
    return staged, guards, lasting


class _References(Follower):
    """The trace around a function's own, which follows the arrays and sees what becomes of them."""

    def __init__(self, arrays: dict[int, Any]) -> None:
        super().__init__("jit")
        self._arrays = arrays
        self._handed_out: list[weakref.ref[Tensor]] = []
        self._read: list[np.ndarray] = []  # Views whose contents have had a say in the graph.
        self._calls: Counter[CodeType] = Counter()
        self._locals: dict[tuple[int, CodeType], set[str]] = defaultdict(set)
        self._frames: set[tuple[int, Any, FrameType]] = set()
        self._received: Counter[tuple[int, CodeType, Any]] = Counter()

    def run(self, stage: Callable[[], Staged]) -> tuple[Staged, bool]:
        before = current()
        try:
            with using(trace=self, tapes=()):
                sys.settrace(self._note_call)
                staged = stage()
        finally:
            sys.settrace(None)
            restore(before)
            self._received.update((i, frame.f_code, place) for i, place, frame in self._frames)
            self._frames.clear()
            self.close()
        lasting = all(map(self.follows, staged.captured))
        own = lambda x: wrap(x._data if lasting else x._data.copy("K"))
        captured = [own(x) if self.follows(x) else x for x in staged.captured]
        staged = dataclasses.replace(staged, captured=captured)
        for kept in [x for ref in self._handed_out if (x := ref()) is not None]:
            self._read.append(kept._data)  # The user's code holds a tensor, which must not change.
            kept._data = kept._data.copy("K")
            del kept._symbol
        return staged, lasting

    def _note_call(self, frame: FrameType, *_: Any) -> None:
        if not _is_engine(frame):
            self._calls[frame.f_code] += 1
            for name, value in frame.f_locals.items():
                if id(value) in self._arrays:
                    self._locals[id(value), frame.f_code].add(name)
                    if name not in frame.f_code.co_freevars:
                        self._note_receipt(id(value), frame.f_back)

    def _note_receipt(self, i: int, frame: Any) -> None:
        """The operation now running in the user's code has passed an array on."""
        while frame is not None and _is_engine(frame):
            frame = frame.f_back
        if frame is not None:
            place = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
            self._frames.add((i, place, frame))

    def adopt(self, array: np.ndarray) -> Tensor | None:
        for i, known in self._arrays.items():
            if known is array or (type(known) is np.ndarray and _is_transpose(array, known)):
                self._note_receipt(i, sys._getframe())
                return self.follow(wrap(array.view()))
        return None

    def follow(self, value: Tensor, symbol: Tensor | None = None) -> Tensor:
        followed = super().follow(value, symbol)
        self._handed_out.append(weakref.ref(followed))
        return followed

    def release(self, x: Tensor) -> None:
        self._read += [x._data] * self.follows(x)

    def fold(self, primitive: Any, args: Any, params: Any) -> list[Any]:
        """A view is followed too. Any other result is a constant, as it would have been."""
        folded = super().fold(primitive, args, params)
        sources = [x._data for x in args if self.follows(x)] if folded else []
        is_view = lambda y: len(sources) == 1 and _overlap(y._data, sources[0])
        if not folded or (not primitive.multiple and is_view(folded[0])):
            return folded
        self._read += sources
        return tree.map(lambda y: wrap(y._data), folded)

    def only_refers_to(self, i: int, captures: Captures) -> bool:
        """Whether the graph would be the same, whatever this array held."""
        if any(_overlap(view, self._arrays[i]) for view in self._read):
            return False
        outer: Any = captures.bulky[i][2]
        for outermost in captures.code | self._calls.keys():
            local = self._locals.get((i, outermost), set())
            if not outer.isdisjoint(bytecode.texts(outermost)):  # It may be given to getattr.
                return False
            if not local and outer.isdisjoint({*bytecode.names(outermost), *outermost.co_freevars}):
                continue
            for code in bytecode.nested(outermost):
                own = local if code is outermost else local.intersection(code.co_freevars)
                for place in bytecode.consumers(code, outer, own):
                    if not 0 < self._received[i, code, place] == self._calls[code]:
                        return False
        return True


def _is_engine(frame: FrameType) -> bool:
    """Trees of arguments pass through optree, which reads no array."""
    return is_in_probkit(frame) or frame.f_globals.get("__name__") == "optree.ops"


def _is_transpose(a: np.ndarray, b: np.ndarray) -> bool:
    return a.base is not None and a.__array_interface__ == b.T.__array_interface__


def _overlap(a: Any, b: Any) -> bool:
    return type(a) is type(b) is np.ndarray and np.may_share_memory(a, b)

"""Native code for a density: NUTS, Pathfinder's climbs, and its value at given points.

The three are loops of one program, each with a count that is zero unless it is wanted. It calls the
gradient through a pointer, and its vectors end in padding that never moves. So it serves every
density of up to its width.
"""

from __future__ import annotations

import copy
import functools
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from probkit.compiler import Jit
from probkit.compiler.llvm.linking import linked_p
from probkit.compiler.llvm.runtime import LinkedCode
from probkit.compiler.llvm.threads import thread_count
from probkit.core import ops
from probkit.core.context import searching, tolerating_failures
from probkit.core.control import scan, while_loop
from probkit.core.devices import CPU
from probkit.core.dtypes import float64
from probkit.core.stopping import stoppable_threads
from probkit.core.tensor import Tensor, peek
from probkit.infer.sampling import nuts, paths
from probkit.infer.sampling.coordinates import Coordinates
from probkit.infer.sampling.leapfrog import Point
from probkit.infer.sampling.metric import diagonal, widened, with_fixed_shapes
from probkit.infer.sampling.paths import Paths

NO_CENTRING = np.zeros((3, 0))
_RECORDED = 2**13  # Numbers in one call's table. Larger ones come from the system, page by page.
_MOST_VISITS, _MOST_CLIMBS = 32, 4  # In one call. Pathfinder's least jobs then make two calls.
# Seconds. Shorter calls measured slower on new threads, and a longer one has threads of its own.
_WORTH_A_THREAD = (5e-3, 0.5)
_MOST_CENTRINGS = 16  # Kept ready. Each chain has its own, and changes it in warm-up.
_LANES = 8  # In the widest register. Padding up to a multiple of it takes no more instructions.
_WIDTHS_AN_OCTAVE = 8  # Padding then adds at most an eighth to the sampler's share of a step.
_NONE = np.array(0)


class _Given(NamedTuple):
    """What a density takes after a position, and its code for those, if that can be linked."""

    arrays: list[Any]
    linked: LinkedCode | None


class CompiledDensity:
    """A density's code, for every chain and every stage.

    `evaluate` gives its log and the gradient. It takes a position, a centring if it has
    `coordinates`, and then the `arrays` that `on` has given it. A `key` for it is as for `Jit`.
    """

    def __init__(
        self,
        evaluate: Callable[..., Any],
        size: int,
        max_depth: int,
        key: Any = None,
        device: str = CPU,
    ) -> None:
        self.name = os.urandom(16).hex()  # What workers know it by.
        self.size, self.arrays = size, list[Any]()
        self.coordinates: Coordinates | None = None
        self._given: dict[bytes, _Given] = {}
        self.width = width = _width(size)
        self.rows = min(max(_RECORDED // width, 4), 1024)
        self.steps_a_second = 1e3
        # Kept, and shared with its copies, because finding the loaded libraries takes a while.
        self.libraries = functools.cache(_thread_pools)

        zero, unit = np.array(0.0), with_fixed_shapes(diagonal(np.ones(size)), width)
        visits = np.zeros((min(self.rows, _MOST_VISITS), width))
        rows = visits[: min(max(self.rows // (2 * paths.MEMORY), 1), _MOST_CLIMBS)]
        orders = np.array(0, np.uint64), *[_NONE] * 3, (_NONE,) * 4, zero, np.zeros(self.rows)
        # A compiled call has the least overhead for plain tuples.
        self._no_draws = tuple(unit), (rows[0], zero, rows[0]), zero, orders
        self._no_climbs = tuple(Paths.at(Point(rows, np.zeros(len(rows)), rows))), _NONE, zero
        self._no_visits = visits, _NONE
        self._code = code = _Code(evaluate, size, (type(unit), max_depth), key, device)
        rest = self._no_climbs, self._no_visits
        self.transitions = lambda given, *draws: code(given, draws, *rest)[0]

    def on(self, arrays: list[Any], coordinates: Coordinates | None = None) -> Self:
        """The same code, for these data."""
        kernel = copy.copy(self)
        kernel.name, kernel.arrays, kernel.coordinates = os.urandom(16).hex(), arrays, coordinates
        kernel._given = {}
        return kernel

    def given(self, centring: np.ndarray) -> _Given:
        """What the density takes after a position, as its code wants it."""
        if (found := self._given.get(key := centring.tobytes())) is None:
            if len(self._given) >= _MOST_CENTRINGS:
                self._given.clear()
            arrays = [centring, *self.arrays] if self.coordinates else self.arrays
            found = self._given[key] = self._code.prepared(arrays)
        return found

    def surface(self, centring: np.ndarray = NO_CENTRING) -> paths.Surface:
        """The density in the coordinates that a centring sets."""
        return _CompiledSurface(self, self.given(centring))

    def evaluate(self, position: np.ndarray, centring: np.ndarray = NO_CENTRING) -> Point | None:
        """The point at `position`, or None if its density or gradient is not finite."""
        point = Point(*[np.array(x[0]) for x in self.surface(centring)(position[None])])
        return point if point.log_density > -np.inf else None


def _width(size: int) -> int:
    """The length of the program's vectors, for a density of so many numbers."""
    step = max(2 ** math.floor(math.log2(size)) // _WIDTHS_AN_OCTAVE, _LANES)
    return size + -size % step


class _Code:
    """`_program` for one density, as a function of its arrays and of the three jobs."""

    def __init__(
        self, evaluate: Callable[..., Any], size: int, form: Any, key: Any, device: str
    ) -> None:
        self._gradient = Jit(evaluate, False, key) if device == CPU else None
        self._shared, self._size = _shared_program(*form), np.array(size)
        # Only the CPU's native code has a pointer. A GPU's kernel cannot call a subroutine either.
        inlined = functools.partial(_on_a_prefix, self._gradient or evaluate, size)
        self._own = Jit(functools.partial(_program, inlined, *form, size), False)

    def prepared(self, arrays: list[Any]) -> _Given:
        """The first argument of a call."""
        if self._gradient is None:
            return _Given(arrays, None)
        position = np.zeros(self._size)
        with searching():
            return _Given(arrays, self._gradient._linked(_results(position), position, *arrays))

    def __call__(self, given: _Given, *jobs: Any) -> Any:
        if given.linked is None:
            return self._own(given.arrays, *jobs)
        return given.linked.lend(lambda table: self._shared(self._size, [table], *jobs))


def _on_a_prefix(evaluate: Callable[..., Any], size: int, position: Tensor, *arrays: Any) -> Any:
    value, gradient = evaluate(position[:size], *arrays)
    return value, ops.concat([gradient, ops.zeros_like(position[size:])])


def _results(position: Any) -> tuple[Any, ...]:
    return ((), float64), (position.shape, float64)


@functools.cache
def _shared_program(metric_kind: Any, max_depth: int) -> Jit:
    def evaluate(position: Tensor, table: Tensor) -> Any:
        return linked_p(table, position, kinds=_results(position))

    program = functools.partial(_program, evaluate, metric_kind, max_depth)
    return Jit(program, key=("nuts", metric_kind.__name__, max_depth))


def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _program(
    evaluate: Callable[..., Any],
    metric_kind: Any,
    max_depth: int,
    size: Any,
    arrays: list[Any],
    *jobs: Any,
) -> tuple[Any, ...]:
    (metric, point, step_size, orders), (starts, turns, tol), (positions, count) = jobs
    moving = ops.arange(positions.shape[1]) < size

    def beside_chain(position: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = evaluate(position, *arrays)
        return value.to(position.device), ops.where(moving, gradient, 0)  # The rest is not written.

    def visit(position: Tensor) -> Point:
        value, gradient = beside_chain(position)
        finite = ops.isfinite(value + ops.sum(gradient))
        return Point(position, ops.where(finite, value, -np.inf), gradient)

    def visit_next(carry: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        i, heights, gradients = carry
        _, height, gradient = visit(nuts.row(positions, i))
        return i + 1, nuts.with_row(heights, i, height), nuts.with_row(gradients, i, gradient)

    def climb(_: None, path: Any) -> tuple[None, Any]:
        return None, tuple(paths.ascend(visit, Paths(*path), turns, tol))

    with tolerating_failures():
        chain = metric_kind(*metric), Point(*point), step_size, nuts.Stretch(*orders)
        unvisited = _NONE, ops.zeros(len(positions)), ops.zeros(positions.shape)
        count = ops.minimum(count, len(positions))
        return (
            nuts.run(beside_chain, max_depth + 1, moving, *chain),
            scan(climb, None, starts)[1],
            while_loop(lambda carry: carry[0] < count, visit_next, unvisited)[1:],
        )


class _CompiledSurface:
    """See `paths.Surface`."""

    def __init__(self, kernel: CompiledDensity, given: _Given) -> None:
        self._kernel, self._call = kernel, functools.partial(kernel._code, given, kernel._no_draws)

    def __call__(self, positions: np.ndarray) -> Point:
        kernel, began = self._kernel, time.perf_counter()
        visit = lambda count, rows: self._call(kernel._no_climbs, (*rows, np.array(count)))[2]
        wide = [widened(positions, kernel.width)]
        heights, gradients = self._in_blocks(visit, wide, kernel._no_visits[:1], 1)
        kernel.steps_a_second = len(positions) / (time.perf_counter() - began + 1e-6)
        return Point(positions, heights, gradients[:, : kernel.size])

    def ascend(self, paths: Paths, turns: int, tol: float) -> Paths:
        kernel, limits = self._kernel, (np.array(turns), np.array(float(tol)))
        climb = lambda _, rows: self._call((rows, *limits), kernel._no_visits)[1]
        # The rows that fill up a block have no gradient, so they end at once.
        wide = paths.resized(functools.partial(widened, width=kernel.width))
        wide.diagonal[:, kernel.size :] = 1  # It is divided by.
        ends = Paths(*self._in_blocks(climb, wide, kernel._no_climbs[0], turns))
        return ends.resized(lambda x: x[..., : kernel.size])

    def _in_blocks(
        self, job: Callable[..., Any], arrays: Sequence[Any], blanks: Sequence[Any], steps: int
    ) -> list[np.ndarray]:
        """`job(count, block)` for blocks like `blanks`, each of whose rows takes up to `steps`."""
        total, width = len(arrays[0]), len(blanks[0])

        def one(start: int) -> list[np.ndarray]:
            block, count = [x[start : start + width] for x in arrays], min(width, total - start)
            if count < width:
                block = [np.concatenate([x, blank[count:]]) for x, blank in zip(block, blanks)]
            return [peek(x)[:count] for x in job(count, tuple(map(np.ascontiguousarray, block)))]

        starts, seconds = range(0, total, width), width * steps / self._kernel.steps_a_second
        if len(starts) > 1 and _WORTH_A_THREAD[0] < seconds < _WORTH_A_THREAD[1]:
            with stoppable_threads(thread_count(), "probkit-chain") as pool:
                parts = [*pool.map(one, starts)]
        else:
            parts = [*map(one, starts)]
        return [*map(np.concatenate, zip(*parts))]

"""One density's native code: NUTS, Pathfinder's climbs, and its value at given points.

The three are loops of one program, each with a count that is zero unless it is wanted. They then
share one copy of the gradient's code, which is most of what there is to compile.
"""

from __future__ import annotations

import copy
import functools
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from probkit.compiler import Jit
from probkit.compiler.llvm.threads import thread_count
from probkit.core import ops
from probkit.core.context import tolerating_failures
from probkit.core.control import scan, while_loop
from probkit.core.control.call import call_staged
from probkit.core.devices import CPU
from probkit.core.tensor import Tensor, peek
from probkit.core.tracing import stage
from probkit.infer.sampling import nuts, paths
from probkit.infer.sampling.coordinates import Coordinates
from probkit.infer.sampling.metric import diagonal, with_fixed_shapes
from probkit.infer.sampling.nuts import Point
from probkit.infer.sampling.paths import Paths

NO_CENTRING = np.zeros((3, 0))
_RECORDED = 2**13  # Numbers in one call's table. Larger ones come from the system, page by page.
_MOST_VISITS, _MOST_CLIMBS = 32, 4  # In one call. Pathfinder's least jobs then make two calls.
# Seconds. A shorter call is over before a thread starts, and a longer one has threads of its own.
_WORTH_A_THREAD = (3e-4, 0.5)
_NONE = np.array(0)


class CompiledDensity:
    """Compiled once for a density, for every chain and every stage.

    `evaluate` gives its log and the gradient. It takes a position, a centring if it has
    `coordinates`, and then the `arrays` that `on` has given it. A `key` is as for `Jit`.
    """

    def __init__(
        self, evaluate: Callable[..., Any], size: int, max_depth: int, key: Any = None
    ) -> None:
        self.name = os.urandom(16).hex()  # What workers know it by.
        self.size, self.arrays = size, list[Any]()
        self.coordinates: Coordinates | None = None
        self.rows = min(max(_RECORDED // size, 4), 1024)
        self.steps_a_second = 1e3
        # Kept, and shared with its copies, because finding the loaded libraries takes a while.
        self.libraries = functools.cache(_thread_pools)

        zero, unit = np.array(0.0), with_fixed_shapes(diagonal(np.ones(size)))
        visits = np.zeros((min(self.rows, _MOST_VISITS), size))
        rows = visits[: min(max(self.rows // (2 * paths.MEMORY), 1), _MOST_CLIMBS)]
        orders = np.array(0, np.uint64), *[_NONE] * 3, (_NONE,) * 3, zero, np.zeros(self.rows)
        # A compiled call has the least overhead for plain tuples.
        self._no_draws = tuple(unit), (rows[0], zero, rows[0]), zero, orders
        self._no_climbs = tuple(Paths.at(Point(rows, np.zeros(len(rows)), rows))), _NONE, zero
        self._no_visits = visits, _NONE
        program = functools.partial(_program, evaluate, type(unit), max_depth)
        self._code = code = Jit(program, guarded=False, key=key)
        rest = self._no_climbs, self._no_visits
        self.transitions = lambda arrays, *draws: code(arrays, draws, *rest)[0]

    def on(self, arrays: list[Any], coordinates: Coordinates | None = None) -> Self:
        """The same code, for these data."""
        kernel = copy.copy(self)
        kernel.name, kernel.arrays, kernel.coordinates = os.urandom(16).hex(), arrays, coordinates
        return kernel

    def given(self, centring: np.ndarray) -> list[Any]:
        """What the density takes after a position."""
        return [centring, *self.arrays] if self.coordinates else self.arrays

    def surface(self, centring: np.ndarray = NO_CENTRING) -> paths.Surface:
        """The density in the coordinates that a centring sets."""
        return _CompiledSurface(self, self.given(centring))

    def evaluate(self, position: np.ndarray, centring: np.ndarray = NO_CENTRING) -> Point | None:
        """The point at `position`, or None if its density or gradient is not finite."""
        point = Point(*[np.array(x[0]) for x in self.surface(centring)(position[None])])
        return point if point.log_density > -np.inf else None


def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _program(
    evaluate: Callable[..., Any], metric_kind: Any, max_depth: int, arrays: list[Any], *jobs: Any
) -> tuple[Any, ...]:
    (metric, point, step_size, orders), (starts, turns, tol), (positions, count) = jobs

    def beside_chain(position: Tensor) -> tuple[Tensor, Tensor]:
        if shared.results[0].device == CPU:
            return call_staged(shared, [position, *arrays])
        # A GPU's kernel cannot call a subroutine, so there each loop has a copy.
        value, gradient = evaluate(position, *arrays)
        return value.to(position.device), gradient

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
        shared = stage(evaluate, [point[0], *arrays], "the density")
        chain = metric_kind(*metric), Point(*point), step_size, nuts.Stretch(*orders)
        unvisited = _NONE, ops.zeros(len(positions)), ops.zeros(positions.shape)
        count = ops.minimum(count, len(positions))
        return (
            nuts.run(beside_chain, max_depth + 1, *chain),
            scan(climb, None, starts)[1],
            while_loop(lambda carry: carry[0] < count, visit_next, unvisited)[1:],
        )


class _CompiledSurface:
    """See `paths.Surface`."""

    def __init__(self, kernel: CompiledDensity, arrays: list[Any]) -> None:
        self._kernel, self._call = kernel, functools.partial(kernel._code, arrays, kernel._no_draws)

    def __call__(self, positions: np.ndarray) -> Point:
        kernel, began = self._kernel, time.perf_counter()
        visit = lambda count, rows: self._call(kernel._no_climbs, (*rows, np.array(count)))[2]
        point = Point(positions, *self._in_blocks(visit, [positions], kernel._no_visits[:1], 1))
        kernel.steps_a_second = len(positions) / (time.perf_counter() - began + 1e-6)
        return point

    def ascend(self, paths: Paths, turns: int, tol: float) -> Paths:
        kernel, limits = self._kernel, (np.array(turns), np.array(float(tol)))
        climb = lambda _, rows: self._call((rows, *limits), kernel._no_visits)[1]
        # The rows that fill up a block have no gradient, so they end at once.
        return Paths(*self._in_blocks(climb, paths, kernel._no_climbs[0], turns))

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
            with ThreadPoolExecutor(thread_count(), "probkit-chain") as pool:
                parts = [*pool.map(one, starts)]
        else:
            parts = [*map(one, starts)]
        return [*map(np.concatenate, zip(*parts))]

"""Many small fits of one likelihood at once, by Newton's method on all of them together.

It serves only where it converges as Newton's method does at a strict maximum. The other fits are
left to the ordinary search, which can say what is amiss.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from probkit.compiler.llvm.threads import thread_count
from probkit.core import ops
from probkit.core.batching import vmap
from probkit.core.context import eagerly
from probkit.core.control import cond, scan
from probkit.core.derivatives import Linearization, value_and_grad
from probkit.core.devices import CPU
from probkit.core.stopping import stoppable_threads
from probkit.core.tensor import Tensor, wrap
from probkit.core.variable import Variable
from probkit.infer.fitting.blocks import GOLDEN, Blocks, Packed, fitting_length, likelihood_program
from probkit.infer.fitting.steps import Evaluate
from probkit.infer.graph.cuts import RowCut
from probkit.infer.graph.programs import Function
from probkit.infer.graph.trace import ModelGraph

T = TypeVar("T")
_MOST_PARAMETERS = 64  # Beyond this, one fit's arithmetic outweighs its overheads anyway.
_LONGEST = 512  # Rows in a block, whose products with a few directions then stay in the cache.
_BLOCKS_ALONE = 8  # A fit by itself has the overhead of so many, if each solves a small ODE.
_TOGETHER = 128  # Blocks in one compiled call.
_GPU_CELLS = 2**25  # Blocks times rows times parameters in one call on a GPU: 256 MB an array.
_BATCH_CELLS = 2**18  # Fits times rows whose weights are held at once: 2 MB, within the cache.
_GPU_BATCH_CELLS = 2**22  # Enough to fill a GPU, in 32 MB.
_STEPS = 40  # A sound fit takes under ten, and some more if steps have to be halved.
_REACH = 2  # Of a step, beside 1, the coordinate and its error. A log rate then stays in range.
_QUADRATIC = 1e-2  # The last step cuts the gain by this. Towards infinity each cuts it by 1 / e.
_CONDITION = 1e-7  # The least eigenvalue of a Hessian with unit diagonal that counts as regular.
_FEWEST_STARTS, _MOST_STARTS = 3, 30  # Further ones, as in a single fit.
DISTINCT = 1e-2  # Optima this far apart in log likelihood are not the same one.
_COMMON = 0.02  # If a larger share of fits show several optima, any may have one that was missed.
_SCOUTED = DISTINCT / 10  # A gain that is small enough for such a comparison.


class Solutions(NamedTuple):
    """For each fit: its optimum, and the objective, log likelihood and Hessian at the last step."""

    x: np.ndarray
    value: np.ndarray
    log_likelihood: np.ndarray
    hessian: np.ndarray
    solved: np.ndarray


Solver = Callable[[np.ndarray, float], Solutions]  # From one start or each fit's, to a tolerance.


def _second_order(terms: Function, x: Tensor, *block: Tensor) -> Tensor:
    """A job's objective, log likelihood, gradient and Hessian, end to end."""

    def loss(at: Tensor) -> tuple[Tensor, Tensor]:
        rows, rest, prior = terms(at, *block)
        likelihood = ops.sum(rows) + rest
        return -(likelihood + prior), likelihood

    slope = lambda at: value_and_grad(loss, has_aux=True)(at)[::-1]
    linear = Linearization(slope, x, has_aux=True)
    hessian = vmap(lambda direction: linear.push([direction])[0])(ops.eye(len(x), device=x.device))
    return ops.concat([ops.stack(linear.aux or ()), linear.value, hessian.ravel()])


def _second_orders(terms: Function, wanted: Tensor, *jobs: Tensor) -> Tensor:
    """One `wanted` job after another, so that each works within the CPU's cache."""
    size = jobs[0].shape[1]
    skipped = lambda: ops.zeros(2 + size + size * size)
    one = lambda _, job: (None, cond(job[0], lambda: _second_order(terms, *job[1:]), skipped))
    return scan(one, None, (wanted, *jobs))[1]


def _second_orders_at_once(
    terms: Function, arrays: list[Tensor], numbers: Tensor, *jobs: Tensor
) -> Tensor:
    """All jobs in each operation, so that a GPU's launches do not grow with their number."""
    return vmap(partial(_second_order, terms))(*jobs, *[x[numbers % len(x)] for x in arrays])


def is_small(model: ModelGraph) -> bool:
    """Whether a model has few enough parameters for this, and no random effects."""
    return model.layout.size <= _MOST_PARAMETERS and not model.layout.latent.any()


def blocks_for(
    model: ModelGraph, rows: float | None = None, own: Sequence[Variable] = (), whole: bool = False
) -> Blocks | None:
    """Blocks that suit fits of all the rows, or of about so many, if the model can go in them."""
    if not is_small(model):
        return None
    cut = RowCut(likelihood_program(model, whole=whole))
    length = fitting_length(rows := rows or cut.rows, _LONGEST)
    pays = cut.is_separable and cut.suits(rows / length / _BLOCKS_ALONE)
    return Blocks(cut, length, model.vector, own) if pays else None


def in_batches(work: Callable[[slice], T], count: int, rows: int, device: str) -> Iterator[T]:
    """`work` on each batch of `count` fits, of about so many `rows` each, on all cores."""
    cells, threads = (_BATCH_CELLS, thread_count()) if device == CPU else (_GPU_BATCH_CELLS, 1)
    size = max(cells // rows, 1)
    with stoppable_threads(threads, "probkit-refit") as pool:
        yield from pool.map(work, [slice(first, first + size) for first in range(0, count, size)])


def _evaluator(blocks: Blocks, problems: Packed, size: int) -> tuple[int, Callable[..., Any]]:
    """How many jobs go in a call, and what evaluates them.

    That takes their numbers, how many of those are wanted, their points and their two weights.
    """
    if blocks.device == CPU:
        in_turn = blocks.program.compiled(_second_orders, patient=False)

        def on_cpu(numbers: np.ndarray, wanted: int, *args: np.ndarray) -> Any:
            parts = [_of_jobs(x, numbers) for x in problems.arrays]
            return in_turn(*map(wrap, [np.arange(_TOGETHER) < wanted, *args, *parts]))

        return _TOGETHER, on_cpu
    with eagerly():
        arrays = [ops.asarray(x, device=blocks.device) for x in problems.arrays]
    # A power of two, so that few sizes are compiled.
    jobs = 1 << (len(problems.owners) - 1).bit_length()
    at_once = blocks.program.compiled(_second_orders_at_once, patient=False)
    on_gpu = lambda numbers, _, *args: at_once(arrays, numbers, *args)
    return min(jobs, _GPU_CELLS // (blocks.length * size)), on_gpu


def _second_order_of(blocks: Blocks, problems: Packed, size: int) -> Callable[..., np.ndarray]:
    """A function of a point for each fit, which gives `_second_order` for those that are active."""
    once = np.diff(problems.owners, prepend=-1).astype(float)
    together, code = _evaluator(blocks, problems, size)

    def evaluate(points: np.ndarray, active: np.ndarray) -> np.ndarray:
        jobs = np.flatnonzero(active[problems.owners])
        parts = np.empty((len(jobs), 2 + size + size * size))
        for first in range(0, len(jobs), together):
            own = jobs[first : first + together]
            some = np.resize(own, together)
            args = [points[problems.owners[some]], problems.weights[some], once[some]]
            parts[first : first + together] = code(some, len(own), *args)[: len(own)]
        return np.add.reduceat(parts, np.flatnonzero(once[jobs]))

    return evaluate


def first_order_of(blocks: Blocks, problems: Packed, size: int) -> Evaluate:
    """Their values and gradients, from the code that has solved them."""
    second_order = _second_order_of(blocks, problems, size)

    def evaluate(points: np.ndarray, active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parts = second_order(points, active)
        return parts[:, 0], parts[:, 2 : 2 + size]

    return evaluate


def solve(
    blocks: Blocks, problems: Packed, start: np.ndarray, basis: np.ndarray, tol: float
) -> Solutions:
    """Minimise each from one `start`, or from its own, until a step gains under `tol`.

    `basis` roughly whitens them.
    """
    count, size = int(problems.owners.max()) + 1, len(basis)
    x, step = start + np.zeros((count, size)), np.zeros((count, size))
    evaluate, errors = _second_order_of(blocks, problems, size), np.linalg.norm(basis, axis=1)
    found = np.full((count, 2 + size + size * size), np.inf)
    gain, active, solved = np.full(count, np.inf), np.ones(count, bool), np.zeros(count, bool)
    with np.errstate(all="ignore"):
        for _ in range(_STEPS):
            trial, tried = evaluate(x + step, active), np.flatnonzero(active)
            rounding = 1e-12 * abs(trial[:, 0])
            better = np.isfinite(trial).all(axis=1) & (trial[:, 0] <= found[tried, 0] + rounding)
            step[tried[~better]] /= 4
            active[tried[~better]] = np.isfinite(found[tried[~better], 0])
            moved, before = tried[better], gain[tried[better]]
            x[moved], found[moved] = x[moved] + step[moved], trial[better]
            hessian = basis.T @ found[moved, 2 + size :].reshape(-1, size, size) @ basis
            gradient = found[moved, 2 : 2 + size] @ basis
            direction, regular = _newton(hessian, gradient)
            step[moved], gain[moved] = direction @ basis.T, -np.sum(direction * gradient, axis=1)
            reach = _REACH * (1 + abs(x[moved]) + errors)
            step[moved] /= np.max(abs(step[moved]) / reach, axis=1, keepdims=True, initial=1)
            ended = gain[moved] < tol
            active[moved] = ~ended
            solved[moved] = ended & regular & (gain[moved] <= _QUADRATIC * before)
            if not active.any():
                break
    return Solutions(
        x + step, found[:, 0], found[:, 1], found[:, 2 + size :].reshape(-1, size, size), solved
    )


@np.errstate(invalid="ignore")  # A fit that cannot start has an infinite value.
def _disagree(found: Solutions, other: Solutions) -> np.ndarray:
    """Which of the solved fits an `other` search has led lower, or to another optimum."""
    gain = found.value - other.value
    return found.solved & ((gain > DISTINCT) | (other.solved & (gain < -DISTINCT)))


def from_further_starts(found: Solutions, solve_from: Solver, tol: float) -> np.ndarray:
    """Move each fit to the best optimum that the others' lead to, and mask those with several.

    As for a single fit, few starts are tried if they agree, and many if they do not.
    """
    several = np.zeros_like(found.solved)

    def from_donors(turn: int, tol: float) -> Solutions:
        donors = found.x[found.solved]
        shift = int((1 + turn) * GOLDEN % 1 * len(donors))
        return solve_from(donors[(np.arange(len(found.x)) + shift) % len(donors)], tol)

    scouts = (from_donors(turn, _SCOUTED) for turn in range(_FEWEST_STARTS))
    is_mixed = found.solved.any() and any(_disagree(found, other).any() for other in scouts)
    for turn in range(_MOST_STARTS * is_mixed):
        several |= _disagree(found, other := from_donors(turn, tol))
        better = other.value < found.value - DISTINCT
        for best, new in zip(found, other):
            best[better] = new[better]
        if not found.solved.any():
            break
    return several | (several.mean() > _COMMON)


@np.errstate(all="ignore")
def reached_from(found: Solutions, solve_from: Solver, starts: Iterator[np.ndarray]) -> bool:
    """Whether the first few of some `starts` all lead each fit to the optimum that was found."""
    ends = (solve_from(x, _SCOUTED) for x in islice(starts, 1 + _FEWEST_STARTS))
    return all((abs(end.value - found.value)[found.solved] < DISTINCT).all() for end in ends)


def _of_jobs(array: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Their blocks, with the array's order in memory, and no copy if they are all one, or a run."""
    if len(array) == 1:
        return np.broadcast_to(array, (len(numbers), *array.shape[1:]))
    if (np.diff(blocks := numbers % len(array)) == 1).all():
        return array[blocks[0] : blocks[-1] + 1]
    order = np.argsort(array.strides[1:], kind="stable")[::-1] + 1
    return array.transpose(0, *order)[blocks].transpose(0, *np.argsort(order) + 1)


def _newton(hessian: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Steps, which go downhill where curvature is negative too; and which Hessians are regular."""
    scale = np.sqrt(abs(np.diagonal(hessian, 0, 1, 2))) + np.finfo(float).tiny ** 0.25
    hessian, gradient = hessian / scale[:, None] / scale[..., None], (gradient / scale)[..., None]
    try:
        np.linalg.cholesky(hessian - _CONDITION * np.eye(scale.shape[1]))
        return -np.linalg.solve(hessian, gradient)[..., 0] / scale, np.ones(len(scale), bool)
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(hessian)
        along = vectors.mT @ gradient / np.maximum(abs(values), _CONDITION)[..., None]
        return -(vectors @ along)[..., 0] / scale, values[:, 0] > _CONDITION

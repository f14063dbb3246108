"""The multinomial no-U-turn sampler (Hoffman and Gelman, 2014; Betancourt, 2017), in operations.

Momenta live in the metric's standard normal coordinates, so kinetic energy and U-turns need plain
dot products only. The tree is built without recursion: its points are numbered in the order that
they are reached, and the binary digits of a point's number say which subtrees it completes.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from probkit.core import ops, random, tree
from probkit.core.control import while_loop
from probkit.core.ops.lookup import gather_p, scatter_p
from probkit.core.random.keys import unit
from probkit.core.tensor import Tensor
from probkit.infer.sampling.leapfrog import End, Point, ValueAndGradient, advance, leapfrogs
from probkit.infer.sampling.metric import DenseMetric, Metric

DIVERGENCE = 1000.0  # The rise in energy that ends a trajectory as divergent.
_LARGEST_FALL = 600.0  # Keeps weights finite while a chain drops from a poor start.
# Carries start with their own dtypes, since Python's numbers would have each loop traced twice.
_NONE, _ZERO = np.int64(0), np.float64(0)


class Report(NamedTuple):
    """What happened in one transition."""

    lp: Any
    energy: Any
    acceptance_rate: Any
    max_energy_error: Any
    step_size: Any
    tree_depth: Any
    n_steps: Any


class _Span(NamedTuple):
    """The momenta of a subtree: their sum, the first and the last. A stack has a row per level."""

    total: Tensor
    first: Tensor
    last: Tensor


class _Choice(NamedTuple):
    """The point drawn from a subtree, its energy, and the whole subtree's weight."""

    point: Point
    energy: Tensor
    weight: Any


class _Path(NamedTuple):
    """What each leapfrog step changes. `level` is that of the subtree completed last."""

    end: End
    stack: _Span
    steps: Any = _NONE
    level: Any = _NONE
    turned: Any = np.False_
    stopped: Any = np.False_
    barred: Any = np.False_
    gradients: Any = _NONE
    acceptance: Any = _ZERO
    worst_error: Any = _ZERO


def _choose(condition: Tensor, yes: Any, no: Any) -> Any:
    return tree.map(lambda a, b: ops.where(condition, a, b), yes, no)


def row(table: Tensor, i: Tensor) -> Tensor:
    """`table[i]`, for an `i` that the caller keeps in range. A check would cost more to compile."""
    return gather_p(table, i)


def with_row(table: Tensor, i: Tensor, values: Tensor) -> Tensor:
    """`table.at[i].set(values)`, on the same terms."""
    return scatter_p(table, values, i, combine="set")


def _turned(left: _Span, right: _Span) -> Tensor:
    """Whether two adjacent subtrees make a U-turn: together, or either with one step more."""
    both = left.total + right.total
    left_on, right_back = left.total + right.first, right.total + left.last
    pairs = [
        (both, left.first), (both, right.last),
        (left_on, left.first), (left_on, right.first),
        (right_back, left.last), (right_back, right.last),
    ]  # fmt: skip
    least, *others = [ops.sum(total * end) for total, end in pairs]
    turned = least <= 0
    for progress in others:
        turned |= progress <= 0
    return turned


def _add_leaf(
    path: _Path, momentum: Tensor, min_depth: Tensor
) -> tuple[_Span, Tensor, Tensor, Tensor]:
    """Merge the next point with each waiting subtree of its own size, like a carry in addition.

    Gives the stack, the level reached, whether any subtree has made a U-turn, and whether to stop.
    An early U-turn counts once `min_depth` is reached: by then the path may have come full circle,
    and would show none however often it doubled.
    """
    number, stack = path.steps + 1, path.stack

    def merge(carry: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        level, total, first, turned, _ = carry
        left = _Span(*[row(rows, level) for rows in stack])
        turned |= _turned(left, _Span(total, first, momentum))
        return level + 1, left.total + total, left.first, turned, turned & (level + 1 >= min_depth)

    level, total, first, turned, stop = while_loop(
        lambda carry: ((number >> carry[0]) & 1 == 1) & ~carry[4],
        merge,
        (_NONE, momentum, momentum, path.turned, np.False_),
    )
    span = _Span(total, first, momentum)
    return _Span(*[with_row(rows, level, x) for rows, x in zip(stack, span)]), level, turned, stop


def transition(
    evaluate: ValueAndGradient,
    moving: Tensor,
    metric: Metric | DenseMetric,
    start: Point,
    step_size: Tensor,
    form: tuple[Tensor, ...],
    stack: _Span,
    key: Tensor,
) -> tuple[Point, Report, _Span]:
    """One draw. `form` is the tree's least and greatest depth, the steps between its points, and
    how often those may be halved.

    `stack` is scratch space, with more rows than the greater depth, and is handed back. Coordinates
    that are not `moving` get no momentum, and must have no gradient.
    """
    min_depth, max_depth, stride, halvings = form
    # Each further step of a stride counts as a doubling.
    max_depth = ops.minimum(max_depth - (stride - 1), len(stack.total) - 1)
    momentum = ops.where(moving, random.normal(start.position.shape, seed=key), 0)
    initial_energy = ops.sum(momentum * momentum) / 2 - start.log_density

    def leap(path: _Path, choice: _Choice, step: Tensor) -> tuple[_Path, _Choice]:
        end, point, gradients, barred = advance(
            partial(leapfrogs, evaluate, metric, start, stride), path.end, step, halvings
        )
        momentum, energy = end.momentum, end.energy
        error = ops.where(ops.isfinite(energy), energy - initial_energy, float("inf"))

        number = path.steps + 1
        weight = ops.exp(ops.minimum(-error, _LARGEST_FALL))
        total = choice.weight + weight
        taken = unit(random.fold_in(key, number)) * total < weight
        choice = _Choice(*_choose(taken, (point, energy), choice[:2]), total)  # type: ignore[call-arg]

        stack, level, turned, stop = _add_leaf(path, momentum, min_depth)
        path = _Path(
            end=end,
            stack=stack,
            steps=number,
            level=level,
            turned=turned,
            stopped=stop | barred | (error > DIVERGENCE),
            barred=barred,
            gradients=path.gradients + gradients * stride,
            acceptance=path.acceptance + ops.minimum(weight, 1.0),
            worst_error=ops.maximum(path.worst_error, error),
        )
        return path, choice

    def double(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        depth, path, choice, far, step = carry
        bits = random.fold_in(key, ~depth)  # Leaves take the positive numbers.
        near, far, step = _choose(bits & 1 == 1, (far, path.end, -step), (path.end, far, step))
        total, first, last = path.stack
        stack = _Span(
            total, with_row(first, depth, far.momentum), with_row(last, depth, near.momentum)
        )
        path, new = while_loop(
            lambda carry: (carry[0].level <= depth) & ~carry[0].stopped,
            lambda carry: leap(carry[0], carry[1], step),
            (path._replace(end=near, stack=stack), choice._replace(weight=_ZERO)),
        )
        # The new half is favoured, unless a U-turn, divergence or barred step rules it out.
        whole = (path.level > depth) & (path.worst_error <= DIVERGENCE) & ~path.barred
        taken = whole & (unit(bits) * choice.weight < new.weight)
        choice = _choose(taken, new, choice)._replace(weight=choice.weight + new.weight)
        return depth + whole, path, choice, far, step

    origin = End(start.position, momentum, metric.whiten(start.gradient), initial_energy)
    path = _Path(origin, stack._replace(total=stack.total.at[0].set(momentum)))
    depth, path, choice, _, _ = while_loop(
        lambda carry: (carry[0] < max_depth) & ~carry[1].stopped,
        double,
        (_NONE, path, _Choice(start, initial_energy, _ZERO + 1), origin, step_size),
    )
    report = Report(
        lp=choice.point.log_density,
        energy=choice.energy,
        acceptance_rate=path.acceptance / path.steps,
        max_energy_error=path.worst_error,
        step_size=step_size,
        tree_depth=depth + (stride - 1),
        n_steps=path.gradients,
    )
    return choice.point, report, path.stack


class Stretch(NamedTuple):
    """The orders for a run of transitions, numbered from `first`.

    It ends after `count` of them, or with the one that uses up `budget` leapfrog steps. After the
    i-th, the step size's log moves by `gains[i]` times the acceptance rate's excess over `target`.
    """

    key: Any
    first: Any
    count: Any
    budget: Any
    form: Any
    target: Any
    gains: Any


def run(
    evaluate: ValueAndGradient,
    levels: int,
    moving: Tensor,
    metric: Metric | DenseMetric,
    point: Point,
    step_size: Tensor,
    orders: Stretch,
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor, Tensor]]:
    """Many transitions: their number, the new step size, and their positions, gradients, reports.

    Those three have as many rows as there are gains. `levels` must exceed the maximum depth.
    """
    size, rows = point.position.shape[0], orders.gains.shape[0]

    def draw(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        i, steps, point, step_size, stack, record = carry
        key = random.fold_in(orders.key, orders.first + i)
        point, report, stack = transition(
            evaluate, moving, metric, point, step_size, orders.form, stack, key
        )
        step_size *= ops.exp(row(orders.gains, i) * (report.acceptance_rate - orders.target))
        made = (point.position, point.gradient, ops.stack([1.0 * x for x in report]))
        record = tuple(with_row(table, i, x) for table, x in zip(record, made))
        return i + 1, steps + report.n_steps, point, step_size, stack, record

    stack = _Span(*[ops.zeros((levels, size)) for _ in _Span._fields])
    record = tuple(ops.zeros((rows, width)) for width in (size, size, len(Report._fields)))
    count, _, _, step_size, _, record = while_loop(
        lambda carry: (carry[0] < ops.minimum(orders.count, rows)) & (carry[1] < orders.budget),
        draw,
        (_NONE, _NONE, point, step_size, stack, record),
    )
    return count, step_size, record

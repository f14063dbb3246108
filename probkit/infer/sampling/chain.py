"""One chain: its start, its warm-up and its draws, as pure functions of a tree of arrays.

Random numbers depend on the chain's key and the iteration alone, and adaptation happens at fixed
iterations. So the draws do not depend on where, or in what pieces, the chain is run.
"""

from __future__ import annotations

import enum
import functools
import math
import time
from typing import NamedTuple

import numpy as np

from probkit.core import random
from probkit.core.tensor import peek
from probkit.infer.sampling import nuts
from probkit.infer.sampling.compiled import NO_CENTRING, CompiledDensity
from probkit.infer.sampling.leapfrog import Point
from probkit.infer.sampling.metric import Metric, diagonal, learn, widened, with_fixed_shapes

_MOST_SEEN = 4096
_FIRST_UPDATE = 8
_LATE_UPDATES = (0.55, 0.85)  # Shares of warm-up. What is left then tunes the step size alone.
_EARLIEST_REVIEW = 40  # Fewer iterations tell too little of a chain's region.
SMOOTH_ERROR = 10.0  # An energy error that a well-behaved posterior seldom exceeds,
_NEAR_DIVERGENCE = 20.0  # and one that it never does.
_EASY_STEPS = 10  # Twice what a standard normal takes in ten dimensions.
_FEWEST_FOR_MIXING = 90  # Draws, which give an autocorrelation to about 0.1.
_DRIFTING = 0.85  # An autocorrelation that a random walk shows after some twenty draws.
_TARGETS = (0.8, 0.9, 0.95, 0.98)  # Acceptance rates: each near-divergent window moves on one.
_TURN = (3.2, 4.0)  # Times. Trajectories of these lengths gave the most ESS for each gradient.
_SHORT_STEP = 0.96  # Three longer steps nearly always make a U-turn.
_OTHER_UNITS = 3.0  # A change in the metric's size that late tuning would be slow to follow.
_MOST_HALVINGS = 2  # Enough for what guides leave of a funnel. One that they missed still diverges.
_LONGEST_STRIDE = 3  # Steps. Shorter ones come with curvature, where strides gain nothing.
_USUAL_STEPS = 7  # Those of a trajectory in a standard normal, where strides are known to gain.
_TRIED = 24  # Transitions. Strides that fail take over three times their share of steps.


class Settings(NamedTuple):
    """What the user chose. With no `target_accept`, warm-up chooses."""

    warmup: int
    draws: int
    max_depth: int
    target_accept: float | None


class Restart(enum.IntEnum):
    """Why a chain was last given the state of another."""

    NEVER = 0
    NEGLIGIBLE = 1  # Its region had next to no mass.
    FAILED = 2  # Its steps were far shorter than they needed to be.


class ChainState(NamedTuple):
    """A chain's whole state. `seen` holds the latest warm-up positions, gradients and reports.

    Positions are in the coordinates that `centring` sets. A chain is `coasting` while warm-up has
    nothing to teach it. Its trees have a point every `stride` steps. New fields go last, so that
    older checkpoints can do without them.
    """

    key: np.ndarray
    iteration: np.ndarray
    point: Point
    step_size: np.ndarray
    target: np.ndarray
    min_depth: np.ndarray
    metric: Metric
    seen: Transitions
    restart: np.ndarray
    centring: np.ndarray
    coasting: np.ndarray
    stride: np.ndarray


class Transitions(NamedTuple):
    """Consecutive transitions, a row for each."""

    positions: np.ndarray
    gradients: np.ndarray
    reports: np.ndarray

    @property
    def report(self) -> nuts.Report:
        """The reports' columns, by name."""
        return nuts.Report(*self.reports.T)


def _no_rows(size: int) -> Transitions:
    return Transitions(
        np.zeros((0, size)), np.zeros((0, size)), np.zeros((0, len(nuts.Report._fields)))
    )


class Sampler(CompiledDensity):
    """NUTS for one density."""

    def run(
        self,
        chain: ChainState,
        gains: np.ndarray,
        max_depth: int,
        seconds: float,
        halvings: int = 0,
    ) -> tuple[ChainState, Transitions]:
        """A transition for each gain, or as many as take about `seconds`; at least one."""
        began, budget = time.perf_counter(), 1 + int(seconds * self.steps_a_second)
        fixed = self.given(chain.centring), tuple(with_fixed_shapes(chain.metric, self.width))
        form = chain.min_depth, np.array(max_depth), chain.stride, np.array(halvings)
        point, step_size, parts, done, steps = chain.point, chain.step_size, [], 0, 0
        while done < len(gains) and steps < budget:
            count, padded = min(len(gains) - done, self.rows), np.zeros(self.rows)
            padded[:count] = gains[done : done + count]
            limits = np.array(chain.iteration + done), np.array(count), np.array(budget - steps)
            orders = nuts.Stretch(chain.key, *limits, form, chain.target, padded)
            position, gradient = (widened(x, self.width) for x in point[::2])
            start = position, point.log_density, gradient
            made, tuned, record = self.transitions(*fixed, start, step_size, tuple(orders))
            *vectors, reports = (peek(table)[: made.item()] for table in record)
            positions, gradients = (table[:, : self.size].copy() for table in vectors)
            parts.append([positions, gradients, reports.copy()])
            report = nuts.Report(*reports.T)
            point = Point(positions[-1], np.array(report.lp[-1]), gradients[-1])
            step_size = np.array(min(max(tuned.item(), 1e-100), 1e100))
            done, steps = done + len(positions), steps + int(report.n_steps.sum())
        self.steps_a_second = steps / (time.perf_counter() - began + 1e-6)
        iteration = np.array(chain.iteration + done)
        rows = Transitions(*map(np.concatenate, zip(*parts)) if parts[1:] else parts[0])
        return chain._replace(iteration=iteration, point=point, step_size=step_size), rows


def begin(
    point: Point,
    key: np.ndarray,
    settings: Settings,
    metric: Metric | None = None,
    centring: np.ndarray = NO_CENTRING,
) -> ChainState:
    """A new chain at `point`."""
    size, zero = len(point.position), np.array(0)
    # A mere guess at the metric calls for caution.
    step, metric = _usual_step(size) / (1 if metric else 3), metric or _first_guess(point)
    step_size, target = map(np.array, (step, settings.target_accept or _TARGETS[0]))
    seen, rest = _no_rows(size), (np.array(False), np.array(1))
    return ChainState(
        key, zero, point, step_size, target, zero, metric, seen, zero, centring, *rest
    )


def _first_guess(point: Point) -> Metric:
    """A unit away from the mode of a normal, the gradient is its precision."""
    return diagonal(np.maximum(np.abs(point.gradient), 0.01) ** -0.5)


def _usual_step(size: int) -> float:
    """Half of what suits a standard normal."""
    return 0.75 / size**0.25


@functools.cache
def updates(warmup: int) -> list[int]:
    """The iterations at which the metric is learned: often at first, while a poor one is costly."""
    late = [mark for share in _LATE_UPDATES if (mark := int(share * warmup)) >= _FIRST_UPDATE]
    early = [_FIRST_UPDATE << i for i in range(warmup.bit_length())]
    return [mark for mark in early if 1.5 * mark <= min(late, default=0)] + late


@functools.cache
def reviews(warmup: int) -> list[int]:
    """The iterations at which the chains wait for each other, to be compared."""
    marks = [mark for mark in updates(warmup)[:-1] if mark >= max(_EARLIEST_REVIEW, warmup / 10)]
    return sorted({*marks[:1], *marks[-1:]})


def advance(
    kernel: Sampler, chain: ChainState, settings: Settings, seconds: float
) -> tuple[ChainState, list[tuple[np.ndarray, np.ndarray]]]:
    """Run for about `seconds`, or to a review or the end. Gives pieces of draws and reports."""
    deadline, total = time.perf_counter() + seconds, settings.warmup + settings.draws
    pieces = []
    left = seconds
    while chain.iteration < total and left > 0:
        if chain.iteration < settings.warmup:
            chain = _warm_up(kernel, chain, settings, left)
            if chain.iteration in reviews(settings.warmup):
                break
        else:
            gains = np.zeros(total - chain.iteration)
            # A model as written gets plain NUTS, whose divergences say that it needs rewriting.
            halvings = _MOST_HALVINGS if kernel.coordinates else 0
            chain, rows = kernel.run(chain, gains, settings.max_depth, left, halvings)
            pieces.append((rows.positions, rows.reports))
        left = deadline - time.perf_counter()
    return chain, pieces


def _warm_up(kernel: Sampler, chain: ChainState, settings: Settings, seconds: float) -> ChainState:
    """Run towards the next update of the metric, and make it on arrival."""
    now, marks = int(chain.iteration), updates(settings.warmup)
    if chain.coasting:
        chain = kernel.run(chain, np.zeros(marks[-2] - now), 1, seconds)[0]
        return chain._replace(coasting=np.array(chain.iteration < marks[-2]))
    since = max([0, *[mark for mark in marks if mark <= now]])
    until = min([settings.warmup, *[mark for mark in marks if mark > now]])

    # Robbins and Monro's rule: the step size starts afresh with each metric, but less so each time.
    gains = 4 / (np.arange(now, until) - since + 2 + since / 25)
    gains *= math.sqrt(0.2 / max(1 - chain.target, 0.01))
    # Long trajectories are wasted on a metric that the next few draws will improve.
    depth = 5 + since // 60 if until < settings.warmup / 2 else settings.max_depth
    chain, rows = kernel.run(chain, gains, min(depth, settings.max_depth), seconds)

    seen = Transitions(*[np.concatenate(pair)[-_MOST_SEEN:] for pair in zip(chain.seen, rows)])
    chain = chain._replace(seen=seen)
    if chain.iteration < until:
        return chain
    if until < settings.warmup:
        return _adapt(kernel, chain, since, settings)
    chain = _with_stride(kernel, chain, seen.report.n_steps[since - until :], settings)
    return chain._replace(seen=_no_rows(kernel.size))


def _with_stride(
    kernel: Sampler, chain: ChainState, steps: np.ndarray, settings: Settings
) -> ChainState:
    """The chain with the step size and stride at which three strides just pass the U-turn.

    In a standard normal that comes after a time of π. Where three steps fall short of it, NUTS
    takes seven, and goes so far round that the last four are often of no use.
    """
    step_size = float(chain.step_size)
    stride = math.ceil(_TURN[0] / (3 * step_size))
    free = settings.target_accept is None and not chain.min_depth and settings.max_depth > 5
    if not (free and stride <= _LONGEST_STRIDE and len(steps) >= _FEWEST_FOR_MIXING):
        return chain
    # The trajectories so far must bear that time out. Long ones are needed, and are not cut.
    if step_size > _SHORT_STEP or not 3 * _SHORT_STEP / step_size < steps.mean() < 3 * stride + 1.5:
        return chain
    step_size = min(step_size, _TURN[1] / (3 * stride))
    striding = chain._replace(stride=np.array(stride), step_size=np.array(step_size))
    if steps.max() <= _USUAL_STEPS:
        return striding
    # With a slower direction, points so far apart can miss the U-turn again and again. So they are
    # tried, and dropped if they take twice the steps that they should.
    trial, left = striding._replace(key=np.array(~chain.key)), 2 * 3 * stride * _TRIED
    while left > 0 and (count := chain.iteration + _TRIED - trial.iteration):
        trial, rows = kernel.run(trial, np.zeros(count), settings.max_depth, 1.0)
        left -= int(rows.report.n_steps.sum())
    return striding if left > 0 else chain


def _adapt(kernel: Sampler, chain: ChainState, since: int, settings: Settings) -> ChainState:
    """Learn from the latest draws, of which those from iteration `since` had the present metric."""
    now, step_size, target = int(chain.iteration), float(chain.step_size), float(chain.target)
    settled = now > settings.warmup / 4
    *_, before, final = 0, *updates(settings.warmup)
    last, kept = now == final, max(now - since, now * 3 // (5 if settled else 4))
    seen = Transitions(*[table[-kept:] for table in chain.seen])
    easy, smooth = _is_easy(seen), seen.report.max_energy_error.max() < SMOOTH_ERROR
    if easy and not last and (smooth or not settled):
        # Near-divergences are rare, so their absence has to be seen for long enough.
        proven = smooth and kept >= max(_FEWEST_FOR_MIXING, settings.warmup / 12)
        return chain._replace(seen=seen, coasting=np.array(proven and now < before))
    used, plain = chain.metric, easy and not chain.metric.rank
    chain = _recentred(kernel, chain._replace(seen=seen))
    seen = chain.seen
    metric = learn(seen.positions, seen.gradients, chain.metric, 0.25 if now > 300 else 0.5, plain)
    if metric is not chain.metric and not settled:
        step_size = min(max(step_size, _usual_step(len(metric.scale))), 2.0)
    else:
        shrunk = np.sort(used.scale / metric.scale)[kernel.size // 2]  # `median` imports numpy.ma.
        if not 1 / _OTHER_UNITS < shrunk < _OTHER_UNITS:
            step_size *= float(shrunk)  # It had made up for a metric of the wrong size.

    errors = seen.report.max_energy_error[since - now :][10:]  # The step size needs those ten.
    if settled and settings.target_accept is None and np.any(errors > _NEAR_DIVERGENCE):
        cautious = min([_TARGETS[-1], *[rate for rate in _TARGETS if rate > target]])
        # The rate of rejection goes as the square of the step size.
        step_size, target = step_size * math.sqrt((1 - cautious) / (1 - target)), cautious

    # Where the posterior curves, its quick directions turn trajectories back before its slow ones
    # have got far. Trajectories of twice the usual length then cost less for each effective draw.
    min_depth = 0
    if last and seen.report.n_steps[-100:].mean() > _EASY_STEPS and _wanders(seen.positions):
        length = np.mean(seen.report.n_steps[-100:] * seen.report.step_size[-100:])
        min_depth = min(round(math.log2(2 * length / step_size + 1)), settings.max_depth - 2)
    return chain._replace(
        metric=metric,
        step_size=np.array(step_size),
        target=np.array(target),
        min_depth=np.array(min_depth),
        seen=seen,
    )


@np.errstate(all="ignore")
def _recentred(kernel: Sampler, chain: ChainState) -> ChainState:
    """The chain and what it has seen, in the coordinates that suit those draws."""
    if not (coordinates := kernel.coordinates):
        return chain
    old, (positions, gradients, reports) = chain.centring, chain.seen
    key = random.fold_in(chain.key, ~chain.iteration)  # Transitions take the positive numbers.
    new = coordinates.learn(kernel.surface(old), positions, gradients, old, key)
    vectors = coordinates.written(positions, old)[0]
    points = kernel.surface(new)(coordinates.standard(vectors, new))
    if not np.isfinite(points.log_density).all():
        return chain
    seen = Transitions(points.position, points.gradient, np.c_[points.log_density, reports[:, 1:]])
    point = Point(*[np.array(x[-1]) for x in points])
    return chain._replace(point=point, seen=seen, centring=new, metric=_first_guess(point))


def _is_easy(seen: Transitions) -> bool:
    """Whether the chain has arrived, and moves so well that a new metric is not worth learning."""
    report, (count, size) = seen.report, seen.positions.shape
    arrived, steps = np.ptp(report.lp) < 8 + 6 * math.sqrt(size), report.n_steps.mean()
    # Many dimensions take more steps, but so do a few slow directions, which only mixing shows.
    mixes = count >= _FEWEST_FOR_MIXING and not _wanders(seen.positions)
    # The steps that a normal takes grow as the fourth root of its dimension.
    quick = steps < _EASY_STEPS or (mixes and steps < _EASY_STEPS * (size / 10) ** 0.25)
    # Many quick directions turn a trajectory back early, however far a slow one has yet to go.
    return bool(arrived and quick and not _correlated(seen.positions, _DRIFTING))


def _wanders(positions: np.ndarray) -> bool:
    """Whether some coordinate's draws are correlated by over a half with the ones before."""
    return len(positions) >= _FEWEST_FOR_MIXING and _correlated(positions, 0.5)


@np.errstate(all="ignore")
def _correlated(positions: np.ndarray, least: float) -> bool:
    """Whether some coordinate's autocorrelation at a lag of one exceeds `least`."""
    jumps = np.mean(np.diff(positions, axis=0) ** 2, axis=0)
    return bool(np.any(jumps < 2 * (1 - least) * positions.var(axis=0)))

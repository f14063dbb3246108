"""A race between optimisers: from one start, on the same batches, with equal time and tuning."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from probkit.compiler import Jit
from probkit.core import ops, random, tree
from probkit.core.options import as_count
from probkit.core.progress import progress_bar
from probkit.core.tensor import Tensor, as_tensor, concrete
from probkit.core.variable import Variable
from probkit.curvature.prediction import (
    Predict,
    TracedPredict,
    as_rows,
    check_pairing,
    check_predict,
)
from probkit.nn import batches as minibatches
from probkit.optim.first_order.optimizer import Optimizer
from probkit.optim.first_order.settings import positive
from probkit.optim.second_order.natural import LikelihoodOptimizer
from probkit.optim.second_order.standings import Curve, Race

_RATE_FACTOR = 2.5  # Between the rates tried. The best is then within 1.6 times of one of them.
# The share of the time over which a cosine schedule first climbs. With 0.05, Adam saturated a deep
# autoencoder's units, and ended with a loss a third higher.
_WARM_UP = 0.2
# Each schedule's multiple of the rate, by the share of the time that has been spent.
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: min(
        0.005 + done / _WARM_UP, _cosine((done - _WARM_UP) / (1 - _WARM_UP))
    ),
}


def _cosine(done: float) -> float:
    return math.cos(math.pi / 2 * max(done, 0)) ** 2


def race(
    optimizers: Mapping[str, Optimizer] | Sequence[Optimizer],
    predict: Predict,
    x: Any,
    y: Any,
    *,
    seconds: float = 5.0,
    batch_size: int = 256,
    points: int = 20,
    seed: random.Seed = None,
    progress: bool = True,
    seeds: int = 1,
    trials: int | Mapping[str, int] = 0,
    held_out: tuple[Any, Any] | None = None,
    restart: Callable[[int], Any] | None = None,
    measured_rows: int = 8192,
) -> Race:
    """Run each optimiser for `seconds` on the mean of `-predict(x).log_prob(y)`, on equal batches.

    Each starts from the variables' present values, and everything is put back afterwards. The
    loss is measured at `points` moments, on a fixed sample of up to `measured_rows` rows. Neither
    that nor compiling counts against the budget. One whose step raises ValueError stops there.

    Args:
        seeds: How many runs each gets, on different orders of the batches.
        trials: How many runs each first gets for tuning, or a number for some of the names. The
            first keeps its own rate. The others walk from there to the least last loss, under a
            cosine schedule that follows the clock, or at last a constant rate if that leads.
        held_out: Rows `(x, y)` on which the loss is measured too. Tuning does not see them.
        restart: Called with each run's number, to give the variables other starting values.

    >>> w = pk.Variable([0.0])
    >>> predict = lambda x: pk.distributions.Normal(x @ w)
    >>> rivals = {"sgd": pk.optim.SGD([w], 0.1), "kfac": pk.optim.KFAC(predict, [w])}
    >>> result = pk.optim.race(rivals, predict, np.ones((8, 1)), np.ones(8), seconds=0.05)
    >>> bool(result["kfac"].losses[-1] < result["kfac"].losses[0])
    True
    """
    named, seeds = _named(optimizers), as_count("seeds", seeds)
    trials = trials if isinstance(trials, Mapping) else dict.fromkeys(named, trials)
    if unknown := [name for name in trials if name not in named]:
        raise ValueError(f"trials names {unknown}, but the optimisers are {list(named)}")
    runs = seeds * len(named) + sum(as_count("trials", count, 0) for count in trials.values())
    variables = list(dict.fromkeys(v for o in named.values() for v in o.variables))
    result, points = Race({}), as_count("points", points)
    sizes = as_count("batch_size", batch_size), as_count("measured_rows", measured_rows)
    with progress_bar(points * runs, "racing", progress) as bar:
        course = _Course(predict, variables, (x, y), held_out, sizes, random.next_key(seed))
        course.seconds, course.points, course.restart = (
            positive("seconds", seconds),
            points,
            restart,
        )
        entrants = {name: _Entrant(course, optimizer, bar) for name, optimizer in named.items()}
        for name, entrant in entrants.items():
            result.compiling[name] = entrant.compile()
            if trials.get(name):
                result.trials[name] = entrant.tune(trials[name], seeds)
        paces = {name: next(iter(tried)) for name, tried in result.trials.items()}
        # They take turns, so that a machine whose speed drifts favours none.
        for number, (name, entrant) in itertools.product(range(seeds), entrants.items()):
            for table, curve in zip(
                (result.runs, result.held_out), entrant.run(number, paces.get(name))
            ):
                table.setdefault(name, []).append(curve)
    result.curves = {name: curves[0] for name, curves in result.runs.items()}
    return result


class _Course:
    """What all the optimisers share: the rows, the loss and the budget."""

    seconds: float
    points: int
    restart: Callable[[int], Any] | None

    def __init__(
        self,
        predict: Predict,
        variables: list[Variable],
        train: Any,
        held_out: Any,
        sizes: tuple[int, int],
        key: Tensor,
    ) -> None:
        self.predict, self.variables, self._key = check_predict(predict), variables, key
        parts = [_checked(*pair) for pair in (train, held_out) if pair is not None]
        self._rows, self._size = parts[0], min(sizes[0], len(parts[0][1]))
        self.measured = [next(_batches(x, y, min(len(y), sizes[1]), key)) for x, y in parts]
        self.written = TracedPredict(predict, self.measured[0][0], variables).staged.written
        self._compiled = Jit(self.loss)

    def loss(self, x: Any, y: Tensor, assign: bool = True) -> Tensor:
        prediction = TracedPredict(self.predict, x, self.variables)
        outputs = prediction.outputs([v.value for v in self.variables])
        d = prediction.staged.finish(outputs) if assign else prediction.result(outputs)
        return ops.mean(prediction.row_losses(d, y))

    def measure(self) -> list[float]:
        return [float(self._compiled(x, y, False)) for x, y in self.measured]

    def batches(self, number: int) -> Iterator[tuple[Any, Any]]:
        return _batches(*self._rows, self._size, random.fold_in(self._key, number))


class _Entrant:
    """One optimiser on a course. Each of its methods leaves every variable as it found it."""

    def __init__(self, course: _Course, optimizer: Optimizer, bar: Any) -> None:
        self.course, self.optimizer, self.bar = course, optimizer, bar
        self._loss = () if isinstance(optimizer, LikelihoodOptimizer) else (course.loss,)

    def compile(self) -> float:
        """The seconds that a first step takes. A fault here is in the set-up, and is raised."""
        batch, start = next(self.course.batches(0)), time.perf_counter()
        if isinstance(self.optimizer, LikelihoodOptimizer):
            self.optimizer.prepare(batch[0])
        variables = *self.course.variables, *self.course.written, *self.optimizer.state.values()
        self._saved = [(v, v.value) for v in variables]
        try:
            self.optimizer.step(*self._loss, *batch)
            return time.perf_counter() - start
        finally:
            self._restore()

    def tune(self, trials: int, number: int) -> dict[tuple[float, str], float]:
        """The last loss of each pace tried, best first. Run `number` is none of the race's own."""
        own = self.optimizer.learning_rate
        losses: dict[tuple[int, str], float] = {}
        if any(group.has_own_rate for group in self.optimizer.groups):
            raise ValueError("to be tuned, an optimiser can have no group with a rate of its own")
        if self.optimizer.schedule or not own:
            raise ValueError("to be tuned, an optimiser needs one number above zero as its rate")
        for trial in range(trials):
            ranked = sorted(losses, key=losses.__getitem__)
            best = next((power for power, shape in ranked if shape == "cosine"), 0)
            untried = [(k, "cosine") for k in range(-trials, trials) if (k, "cosine") not in losses]
            # The nearest to the best so far, upwards first.
            power, shape = min(untried, key=lambda pace: abs(pace[0] - best - 0.1))
            if not trial:
                power, shape = 0, "constant"  # As it was given, so that tuning cannot harm it.
            elif trial == trials - 1 > 1 and ranked[0][1] == "constant":
                power, shape = 1 if best > 0 else -1, "constant"
            last = self.run(number, (own * _RATE_FACTOR**power, shape), True)[0].losses[-1]
            losses[power, shape] = last if math.isfinite(last) else math.inf
        items = sorted(losses.items(), key=lambda item: item[1])
        return {(own * _RATE_FACTOR**power, shape): float(loss) for (power, shape), loss in items}

    def run(self, number: int, pace: tuple[float, str] | None, trial: bool = False) -> list[Curve]:
        """A curve on the training rows, and one on any held out. A `trial`'s has only its ends."""
        course, steps, spent, error = self.course, 0, 0.0, None
        try:
            if course.restart is not None:
                course.restart(number)
            records, batches = [(0, 0.0, *course.measure())], course.batches(number)
            try:
                for point in range(1, course.points + 1):
                    while spent < course.seconds * point / course.points:
                        if pace is not None:
                            share = _SCHEDULES[pace[1]](spent / course.seconds)
                            self.optimizer.learning_rate = pace[0] * share
                        batch, start = next(batches), time.perf_counter()
                        float(self.optimizer.step(*self._loss, *batch))
                        steps, spent = steps + 1, spent + time.perf_counter() - start
                    if steps > records[-1][0] and (point == course.points or not trial):
                        records.append((steps, spent, *course.measure()))
                    self.bar.update(1)
            except ValueError as failure:
                records.append((steps, spent, *[math.nan] * len(course.measured)))
                error = str(failure)
        finally:
            self._restore()
        counts, times, *losses = map(np.array, zip(*records))
        return [Curve(counts, times, found, error) for found in losses]

    def _restore(self) -> None:
        for variable, value in self._saved:
            variable.assign(value)


def _checked(x: Any, y: Any) -> tuple[Any, Tensor]:
    x, y = as_rows(x, "x"), as_rows(as_tensor(y), "y")
    check_pairing(x, y)
    return x, y


def _named(optimizers: Any) -> dict[str, Optimizer]:
    if not isinstance(optimizers, Mapping):
        kinds = [type(o).__name__ for o in optimizers]
        names = [k if kinds.count(k) == 1 else f"{k} {i}" for i, k in enumerate(kinds)]
        optimizers = dict(zip(names, optimizers))
    if not optimizers or not all(isinstance(o, Optimizer) for o in optimizers.values()):
        raise TypeError("optimizers must be one or more optimisers, in a list or by name")
    return {str(name): optimizer for name, optimizer in optimizers.items()}


def _batches(x: Any, y: Tensor, size: int, key: Tensor) -> Iterator[tuple[Any, Any]]:
    """Full batches without end, shuffled at each pass."""
    if size == len(y):
        return itertools.repeat((x, y))
    # Bare arrays, since indexing a tensor can take several times as long as a step.
    arrays = tree.map(lambda leaf: concrete(leaf, "a race"), (x, y))
    return minibatches(*arrays, size=size, epochs=None, drop_last=True, seed=key)

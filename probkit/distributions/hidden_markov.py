"""Series that are emitted by a hidden chain of states."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Unpack

import numpy as np

from probkit.core import ops, random, special, tree
from probkit.core.control import cond, scan
from probkit.core.dtypes import Shape, int64
from probkit.core.tensor import Tensor, TensorLike, as_tensor
from probkit.distributions.bijectors import Bijector
from probkit.distributions.categorical import Categorical, pick
from probkit.distributions.distribution import Distribution, Options, checked_distribution
from probkit.distributions.mixture import Mixture
from probkit.distributions.numerics import all_last, append_axes, patch, spread
from probkit.distributions.process import Series
from probkit.distributions.quantiles import no_derivative
from probkit.distributions.supports import ProductSupport, Support, simplex


class _Emitted(Support):
    """What some state can emit, or NaN. `base` has a last batch axis over the states."""

    allows_missing, is_fixed = True, False

    def __init__(self, base: Support) -> None:
        self.base, self.event_ndims, self.is_discrete = base, base.event_ndims, base.is_discrete

    def __str__(self) -> str:
        return f"{self.base}, or NaN if missing,"

    def contains(self, x: TensorLike) -> Tensor:
        x = as_tensor(x)
        inside = self.base.contains(ops.expand_dims(x, axis=-1 - self.event_ndims))
        return ops.any(inside, axis=-1) | all_last(x != x, self.event_ndims)

    @property
    def bijector(self) -> Bijector:
        if not self.base.is_fixed:
            raise TypeError("a HiddenMarkov prior needs one support for all states; give support=")
        return self.base.bijector


class HiddenMarkov(Series):
    """A series of draws from `emission`, each for the state that a hidden Markov chain is in.

    With k states, `initial` is the first one's probabilities (*batch, k), and row i of `transition`
    (*batch, k, k) those of the state after i. Either may be a `Categorical`. The last batch axis of
    `emission` runs over the states. Those of "transition" and "emission" that are named in
    `time_varying` have an axis of time before these; `transition[t]` then leads into time t.

    A value is shaped (*batch, time, *emission.event_shape), and NaN marks a missing time. Without
    `num_timesteps`, the value or a model's site gives the length.

    >>> dist = pk.distributions
    >>> chain = dist.HiddenMarkov([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], dist.Normal([0, 5], 1))
    >>> chain.most_likely([0.3, np.nan, -0.2, 4.0, 5.1])
    Tensor([0, 0, 0, 1, 1])
    """

    constraints: ClassVar = {"initial": simplex, "transition": simplex}
    initial: Any
    transition: Any
    emission: Distribution

    _settings = ("num_timesteps", "time_varying")

    def __init__(
        self,
        initial: TensorLike | Categorical,
        transition: TensorLike | Categorical,
        emission: Distribution,
        num_timesteps: int | None = None,
        *,
        time_varying: Sequence[str] = (),
        **options: Unpack[Options],
    ) -> None:
        self._set_length(num_timesteps)
        self.time_varying = (time_varying,) if isinstance(time_varying, str) else (*time_varying,)
        if not {"transition", "emission"}.issuperset(self.time_varying):
            raise ValueError('HiddenMarkov: time_varying may name "transition" and "emission"')
        emission = checked_distribution(self, emission, "emission")
        given = {"initial": initial, "transition": transition, "emission": emission}
        super().__init__(given, **options)

    def _accept(self, name: str, value: Any) -> Any:
        return value if isinstance(value, Categorical) else super()._accept(name, value)

    def _event_ndims(self, name: str) -> int:
        chances = not isinstance(self._given[name], Distribution)
        return (name != "initial") + (name in self.time_varying) + chances

    def _check_shapes(self) -> None:
        found = {}
        for name, part in self._given.items():
            chances = name != "emission" and isinstance(part, Categorical)
            found[name] = self._split_shape(name, part)[1] + ((part._size,) if chances else ())
        (count,) = found["initial"]
        for name, states in ("transition", (count, count)), ("emission", (count,)):
            times = (self.num_timesteps or found[name][0],) * (name in self.time_varying)
            if found[name] != times + states:
                raise ValueError(
                    f"HiddenMarkov: initial has {count} states, so the shape of {name} must end "
                    f"in {times + states}, but it ends in {found[name]}"
                )
        super()._check_shapes()

    def _validity(self, *, only_concrete: bool = False) -> Tensor | None:
        """An invalid row of `transition` spoils its member of the batch."""
        first = self._replace(transition=None)
        rows = self._replace(initial=None)
        valid, moves = (
            super(HiddenMarkov, d)._validity(only_concrete=only_concrete) for d in (first, rows)
        )
        if moves is None:
            return valid
        moves = all_last(moves, self._event_ndims("transition") - 1)
        return moves if valid is None else valid & moves

    @property
    def _step_shape(self) -> Shape:
        return self.emission.event_shape

    @property
    def support(self) -> Support:
        return ProductSupport(_Emitted(self.emission.support), 1)

    def filter(self, value: TensorLike) -> Tensor:
        """Each state's probability, given the series up to its time, shaped (*batch, time, k)."""
        d, x, dtype = self._with_value("filter", value)
        return d._finish(_shares(d._forward(d._evidence(x), special.logsumexp)), dtype, 2)

    def smooth(self, value: TensorLike) -> Tensor:
        """Each state's probability, given the whole series, shaped (*batch, time, k)."""
        d, x, dtype = self._with_value("smooth", value)
        evidence = d._evidence(x)

        def step(after: Tensor, moves: Tensor, seen: Tensor) -> Tensor:
            return special.logsumexp(moves + (after + seen)[..., None, :], axis=-1)

        later = d._walk(step, ops.zeros_like(evidence[0]), evidence[1:], reverse=True)
        return d._finish(_shares(d._forward(evidence, special.logsumexp) + later), dtype, 2)

    def most_likely(self, value: TensorLike) -> Tensor:
        """The most probable sequence of states, by Viterbi's algorithm, shaped (*batch, time)."""
        d, x, _ = self._with_value("most_likely", value)
        best = d._forward(d._evidence(x), ops.max)
        possible = ops.isfinite(d._finish(ops.max(best[-1], axis=-1), best.dtype))
        ops.check(possible, ValueError, "no sequence of states can emit this series")

        def step(after: Tensor, moves: Tensor, before: Tensor) -> Tensor:
            return ops.argmax(before + pick(moves, after[..., None]), axis=-1)

        path = d._walk(step, ops.argmax(best[-1], axis=-1), best[:-1], reverse=True)
        return ops.moveaxis(path, 0, -1)

    # Below, time is the first axis and the states are the last.

    def _logs(self, name: str) -> Tensor:
        given = self._given[name]
        if not isinstance(given, Categorical):
            return ops.log(given / ops.sum(given, axis=-1, keepdims=True))
        choice = given._read("log_prob", self.dtype)
        return choice._finish(choice._chances()[1], self.dtype, 1)

    def _walk(
        self, step: Callable[..., Tensor], start: Tensor, rows: Any, *, reverse: bool = False
    ) -> Tensor:
        """`start`, and `step(last, log transitions, row)` across each gap between two times."""
        moves = self._logs("transition")
        varying = ops.moveaxis(moves, -3, 0)[1:] if "transition" in self.time_varying else None

        def body(last: Tensor, now: Any) -> tuple[Tensor, Tensor]:
            new = step(last, moves if varying is None else now[0], now[1])
            return new, new

        rest = scan(body, start, (varying, rows), self._length - 1, reverse=reverse)[1]
        return ops.concat([rest, start[None]] if reverse else [start[None], rest])

    def _in_time(self) -> Distribution:
        """`emission`, with the batch (*batch, time or 1, k)."""
        law = self.emission
        return law if "emission" in self.time_varying else _with_axis(law, len(law.batch_shape) - 1)

    def _any_state(self) -> Mixture:
        """A law for each time, with the masses and bounds of all the states."""
        count = self.emission.batch_shape[-1]
        return Mixture(ops.full(count, 1 / count, device=self._device), self._in_time())

    def _masses(self) -> list[Tensor]:
        return self._any_state()._masses() if self.emission._masses() else []

    def _censoring(self) -> tuple[Tensor, ...]:
        return self._any_state()._censoring() if self.emission._censoring() else ()

    def _evidence(self, x: Tensor) -> Tensor:
        """Each state's log density of each value."""
        ndims = len(self._step_shape)
        x = ops.expand_dims(x, axis=-1 - ndims)
        logs = self._in_time().log_prob(x)
        if self.emission._masses():
            (logs,) = self._any_state()._beside_masses(ops.squeeze(x, axis=-1 - ndims), [logs])
        logs = patch(all_last(x != x, ndims), 0.0, logs)
        return ops.moveaxis(spread(logs, (*self.batch_shape, 1, 1)), -2, 0)

    def _forward(self, evidence: Tensor, total: Callable[..., Tensor]) -> Tensor:
        """The log density of the series so far and of each state, with the past `total`led out."""
        step = lambda last, moves, seen: total(last[..., None] + moves, axis=-2) + seen
        return self._walk(step, self._logs("initial") + evidence[0], evidence[1:])

    def _excludes(self, x: Tensor) -> None:
        return None

    def _log_prob(self, x: Tensor) -> Tensor:
        evidence = self._evidence(x)
        if evidence.ndim > 2:  # Many series run side by side, so none waits for a logarithm.
            return self._in_logs(evidence)
        # What underflows in the scaled form is negligible, if every state can follow every other.
        least = math.log(np.finfo(evidence.dtype).tiny) / 4
        first = self._logs("initial") + evidence[0]
        rows = ops.concat([first[None], evidence[1:]])
        tops = ops.stop_gradient(ops.max(rows, axis=-1, keepdims=True))
        safe = ops.all(self._logs("transition") > least) & ops.all(ops.isfinite(tops))
        # The usual form stays out of the branch, whose gradient would run it a second time.
        quick = self._scaled(ops.exp(rows - tops)) + ops.sum(tops)
        slow = cond(safe, lambda: ops.zeros_like(quick), lambda: self._in_logs(evidence))
        return ops.where(safe, quick, slow)

    def _in_logs(self, evidence: Tensor) -> Tensor:
        return special.logsumexp(self._forward(evidence, special.logsumexp)[-1], axis=-1)

    def _scaled(self, likelihoods: Tensor) -> Tensor:
        """The log density of one series, by Rabiner's (1989) scaling: its loop has no logarithm."""

        def step(last: Tensor, moves: Tensor, seen: Tensor) -> Tensor:
            return ops.sum(last[:, None] * ops.exp(moves), axis=0) * (seen / ops.sum(last))

        joint = self._walk(step, likelihoods[0], likelihoods[1:])
        return ops.sum(ops.log(ops.sum(joint, axis=-1)))

    def _sample(self, shape: Shape, seed: random.Generator) -> Tensor:
        count, batch = self.emission.batch_shape[-1], self.batch_shape
        gumbels = -ops.log(self._noise(random.exponential, (self._length, *shape), seed, (count,)))

        def step(last: Tensor, moves: Tensor, noise: Tensor) -> Tensor:
            return ops.argmax(pick(moves.mT, last[..., None]) + noise, axis=-1)

        first = ops.argmax(self._logs("initial") + gumbels[0], axis=-1)
        states = ops.moveaxis(self._walk(step, first, gumbels[1:]), 0, -1)
        every = self._in_time()._expand((*batch, self._length, count)).sample(shape, seed=seed)
        chosen = states[..., None] == ops.arange(count, dtype=int64, device=states.device)
        ndims = len(self._step_shape)
        x = ops.sum(ops.where(append_axes(chosen, ndims), every, 0), axis=-1 - ndims)
        if self.emission.support.is_discrete:
            return x
        chances = [ops.exp(self._logs(name)).ravel() for name in ("initial", "transition")]
        return x + no_derivative(ops.concat(chances), as_tensor(True))

    def _average(self, by_state: Tensor) -> Tensor:
        """The mean at each time of something shaped (*batch, time or 1, k, *step shape)."""
        shape, ndims = (
            (self._length, *self.batch_shape, self.emission.batch_shape[-1]),
            len(self._step_shape),
        )
        chances = _shares(self._forward(ops.zeros(shape, device=self._device), special.logsumexp))
        return ops.sum(
            ops.chain(*ops.promote(append_axes(chances, ndims), by_state)), axis=-1 - ndims
        )

    def _mean(self) -> Tensor:
        return self._average(self._part(self._in_time()).mean())

    def _variance(self) -> Tensor:
        law = self._part(self._in_time())
        gap = law.mean() - ops.expand_dims(self._mean(), axis=-1 - len(self._step_shape))
        return self._average(law.variance() + gap * gap)


def _shares(logs: Tensor) -> Tensor:
    """Probabilities (..., time, k), from their logarithms up to constants, with time first."""
    return ops.moveaxis(special.softmax(logs, axis=-1), 0, -2)


def _with_axis(law: Any, axis: int) -> Any:
    """A distribution with one more batch axis, of length 1."""
    if not axis:  # Broadcasting supplies it.
        return law
    return tree.map(lambda x: ops.expand_dims(x, axis=axis), law._expand(law.batch_shape))

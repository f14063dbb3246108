"""Where searches start, and which of their results to keep."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import numpy as np

from probkit.infer.fitting.guesses import Guesses
from probkit.infer.fitting.objective import Objective
from probkit.infer.fitting.peaks import at_peaks
from probkit.infer.fitting.search import Optimum, descend, polish, scout
from probkit.infer.graph.sites import per_entry
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.graph.values import no_finite_start, starting_point

Descent = Callable[..., Optimum]
Score = Callable[[np.ndarray], float]
_WORK = 4e6  # Rows times unknowns times starts, beyond which extra starts need a reason.
_MOST_TURNS = 32  # Sites. More come from a loop, which makes them alike.
_ATTEMPTS = 200  # At random, over six orders of magnitude, where no guess has a finite density.
_KINKED_ATTEMPTS = 10  # Each is a whole search for a mode, and most meet a kink again.
_NO_MODE = "Their density is finite, but may rise without limit or peak at an edge; use sample()."


def _remembered(function: Score) -> Score:
    """It is infinite wherever the function is not finite."""
    values: dict[bytes, float] = {}

    def score(x: np.ndarray) -> float:
        if (key := x.tobytes()) not in values:
            value = function(x)
            values[key] = value if np.isfinite(value) else np.inf
        return values[key]

    return score


class Starts:
    """Starting points, which differ in the sites that were given no value: those in `spans`."""

    def __init__(
        self, model: ModelGraph, objective: Objective, init: Mapping[str, Any] | None
    ) -> None:
        self.model, self.objective = model, objective
        self.vector, unset = starting_point(model, init)
        fixed = getattr(objective, "outer", ~model.layout.latent)
        self.given, position = self.vector[fixed], np.cumsum(fixed) - 1
        unknowns = [model.layout.unknowns[name] for name in unset]
        self.spans = {u.name: position[u.span] for u in unknowns if fixed[u.span].all()}
        self.spans = {name: span for name, span in self.spans.items() if span.size}
        sites = model.sites.sites.values()
        chosen = per_entry(sites, lambda site: site.latent and site.name not in unset)
        if chosen.any() and hasattr(objective, "init"):
            objective.init = np.where(chosen, self.vector, np.nan)[~fixed]
        # A formula's start comes from its first table, which `with_data` may have left far behind.
        self._inherited = model.definition.recipe is not None and not init
        self.random = np.random.default_rng(0)
        self._value = self._rough = _remembered(objective.value)
        if self.spans:
            self.guesses = Guesses(model, self.vector)
            self._rough = _remembered(rough) if (rough := objective.rough()) else self._value

    def usable(self, x: np.ndarray) -> bool:
        """Whether a search can start at `x`."""
        value, gradient = self.objective.value_and_grad(x)
        return bool(np.isfinite(value) and np.isfinite(gradient).all())

    def _with(self, x: np.ndarray, values: Mapping[str, Any]) -> np.ndarray:
        x = x.copy()
        for name, value in values.items():
            if value is not None:
                x[self.spans[name]] = value
        return x

    def _improve(self, x: np.ndarray, choices: Mapping[str, list[Any]], score: Score) -> np.ndarray:
        """Let each site in turn take its best choice, twice over. Many sites go by kind."""
        teams: dict[Any, list[str]] = {}
        for name, found in choices.items():
            alike = self.guesses.kinds[name], len(found)
            teams.setdefault(name if len(choices) <= _MOST_TURNS else alike, []).append(name)
        for names in [*teams.values()] * 2:
            together = zip(*[choices[name] for name in names])
            x = min([x, *[self._with(x, dict(zip(names, c))) for c in together]], key=score)
        return x

    def _wide(self) -> np.ndarray:
        """Scales as wide as the data: under a narrow one, every location looks hopeless."""
        return self._with(self.given, {name: self.guesses.spread(name) for name in self.spans})

    def first(self) -> np.ndarray:
        """The best of the usual guesses. Raises if no point with a finite density turns up."""
        choices = {name: self.guesses.usual(name) for name in self.spans}
        for score in (self._rough, self._value):  # A row outside the sample may rule a guess out.
            options = [self._improve(x, choices, score) for x in (self._wide(), self.given)]
            for option in sorted(options, key=self._value):
                if self.usable(option):
                    return option
        attempts, modeless, kinks = _ATTEMPTS, False, ""
        if hasattr(marginal := cast(Any, self.objective), "insist"):
            from probkit.infer.fitting.kinked import blame_for_kinks

            modeless = marginal.insist(self.given)
            if self.usable(self.given):
                return self.given
            if modeless and (kinks := blame_for_kinks(marginal)):
                attempts = _KINKED_ATTEMPTS
        if self._inherited and self.usable(zeros := np.zeros_like(self.given)):
            return zeros
        for attempt in range(attempts if self.spans else 0):
            reach, values = 1 + attempt / 30, {}
            for name, span in self.spans.items():
                values[name] = self.random.normal(0, reach, len(span))
                if self.guesses.kinds[name] == "real":
                    signs = self.random.choice([1, 1, -1], len(span))
                    values[name] = signs * 10.0 ** self.random.uniform(-1, reach, len(span))
            trial = self._with(self.given, values)
            if self.usable(trial):
                better = self._improve(trial, choices, self._value)
                return better if self.usable(better) else trial
        if modeless:
            raise ValueError(f"the random effects have no mode at any start. {kinks or _NO_MODE}")
        raise no_finite_start(self.model, self.vector)

    def others(self, first: np.ndarray) -> Iterator[np.ndarray]:
        """Further starts: one for a curve, and then random ones."""
        attempts = (
            self._scattered(first, i) if self.guesses.mixture and i % 4 < 3 else self._near(first)
            for i in range(100)
        )
        return filter(self.usable, itertools.chain([self._curved()], attempts))

    def peaked(self, first: np.ndarray) -> np.ndarray | None:
        """For a curve with centres, a start that puts them on the data's peaks."""
        x = at_peaks(self.model, first, self.spans, self.guesses.kinds, self._rough)
        return x if x is not None and self.usable(x) else None

    def _curved(self) -> np.ndarray:
        """While a curve's height is zero nothing else shows, so no site starts at zero."""
        guesses = self.guesses
        real = [name for name in self.spans if guesses.kinds[name] == "real"]
        level = guesses.sample[np.argmax(abs(guesses.sample))] / 2
        choices = {name: guesses.usual(name)[1:] + guesses.unusual(name) for name in self.spans}
        nonzero = {name: [c for c in found if np.any(c)] for name, found in choices.items()}
        start = self._with(self._wide(), dict.fromkeys(real, level))
        orders = nonzero, dict(reversed(nonzero.items()))
        return min([self._improve(start, order, self._rough) for order in orders], key=self._value)

    def _near(self, first: np.ndarray) -> np.ndarray:
        x = first.copy()
        for name, span in self.spans.items():
            sized = (self.guesses.kinds[name] == "real") & (first[span] != 0)
            x[span] += self.random.normal(size=len(span)) * np.where(sized, first[span] / 2, 1)
        # A random step can be huge in a coordinate's own units, so it is cut down to size.
        for _ in range(12):
            if self._value(x) < self._value(first) + 3 * max(self.model.data.length, 10):
                break
            x = first + (x - first) / 4
        return x

    def _scattered(self, first: np.ndarray, attempt: int) -> np.ndarray:
        """Components at random observations, or anywhere in their range, where few may lie."""
        sample, values = self.guesses.sample, {}

        def quantiles(count: int) -> np.ndarray:
            chances = self.random.uniform(size=count)
            spots = np.interp(chances, [0, 1], sample[[0, -1]])
            return np.searchsorted(sample, spots) / len(sample) if attempt % 2 else chances

        for name, span in self.spans.items():
            values[name] = first[span] + self.random.normal(0, 0.3, len(span))
            # A site is scattered as the kind of location that the first start took it for.
            for i, usual in enumerate(self.guesses.usual(name)[1:4]):
                options = self.guesses.locations(name, quantiles)
                if i < len(options) and np.array_equal(usual, first[span]):
                    values[name] = options[i]
        return self._with(first, values)


def best_optimum(
    model: ModelGraph,
    objective: Objective,
    init: Mapping[str, Any] | None,
    descend: Descent = descend,
) -> Optimum:
    """The lowest minimum found. Given starting values, it is the one downhill from them."""
    starts = Starts(model, objective, init)
    if reason := model.definition.no_maximum:
        return Optimum.given_up(starts.given, objective.value(starts.given), reason)
    if not objective.size:
        x, nothing = starts.given, np.zeros((0, 0))
        return Optimum(x, objective.value(x), nothing, nothing, x, True)
    with np.errstate(all="ignore"):
        first = starts.first()
        best = descend(objective, first)
        # A coordinate may have strayed onto a plateau while the others were far from home.
        strayed = best.doubtful[:, np.count_nonzero(best.doubtful, axis=0) == 1].any(axis=1)
        again = np.where(strayed, first, best.x)
        if best.settled and not best.proper and strayed.any() and starts.usable(again):
            best = _better(best, descend(objective, again))
        if starts.spans and not init and not best.reason:
            best = _look_further(starts, first, best, descend)
        return best if best.settled else polish(objective, best)


def _look_further(starts: Starts, first: np.ndarray, best: Optimum, descend: Descent) -> Optimum:
    """Try more starts: few if they agree, and as many as are affordable if they do not."""
    objective, mixture = starts.objective, starts.guesses.mixture

    def tried(best: Optimum, start: np.ndarray) -> tuple[Optimum, bool]:
        """The best so far, after a scout from `start`; and whether that shows other optima."""
        end, minimum = scout(objective, start)
        if not minimum and hasattr(objective, "is_at_spike") and objective.is_at_spike(end):
            return best, False  # It is lower than any minimum, and leads to none.
        gain = best.value - objective.value(end)
        several = (minimum and mixture and gain < -1e-4) or (best.settled and gain > 1e-4)
        # A scout seldom confirms a minimum at a kink, but it may still have gone lower.
        if gain > 1e-6 or (minimum and not best.settled):
            best = _better(best, descend(objective, end, smooth=mixture))
        return best, several

    if (peaked := starts.peaked(first)) is not None:
        best, _ = tried(best, peaked)
    work = max(starts.model.data.length, 100) * max(objective.size, 1)
    work *= 200 if objective.costly else 1
    allowed = int(np.clip(_WORK // work, 4 if mixture or not best.settled else 0, 30))
    patience = 8 if mixture or not best.proper else 3
    if objective.costly and not mixture:
        allowed = patience = 0 if best.proper else min(allowed, 2)
    for count, start in zip(range(allowed), starts.others(first) if allowed else ()):
        best, several = tried(best, start)
        if several:
            patience = allowed
        if count + 1 >= patience:
            break
    return best


def _better(old: Optimum, new: Optimum) -> Optimum:
    """A point where the gradient vanishes beats one where it does not, as at a spike."""
    if old.settled != new.settled:
        return old if old.settled else new
    if abs(old.value - new.value) <= 1e-6:
        return new if new.proper and not old.proper else old
    return new if new.value < old.value else old

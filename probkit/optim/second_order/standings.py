"""What a race between optimisers found."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from probkit.core.extras import optional


class Curve(NamedTuple):
    """One optimiser's mean loss after some numbers of steps and seconds, and any error it met."""

    steps: np.ndarray
    seconds: np.ndarray
    losses: np.ndarray
    error: str | None = None

    def time_to(self, loss: float) -> float:
        """The seconds until it first reached `loss`, between measurements; infinity if never."""
        for i in np.flatnonzero(self.losses <= loss).tolist():
            ends = [i, max(i - 1, 0)]
            return float(np.interp(loss, self.losses[ends], self.seconds[ends]))
        return math.inf


@dataclasses.dataclass(repr=False)
class Race:
    """The result of `race`. It prints as a table of medians over the seeds.

    Attributes:
        curves: Each optimiser's curve for the first seed, by name. `race[name]` gives it too.
        runs: Its curves for all the seeds.
        held_out: The same runs measured on the held-out rows, if there were any.
        compiling: The seconds that it took to compile, which the curves leave out.
        trials: If it was tuned, the last loss for each `(rate, schedule)` tried, best first.
    """

    curves: dict[str, Curve]
    runs: dict[str, list[Curve]] = dataclasses.field(default_factory=dict)
    held_out: dict[str, list[Curve]] = dataclasses.field(default_factory=dict)
    compiling: dict[str, float] = dataclasses.field(default_factory=dict)
    trials: dict[str, dict[tuple[float, str], float]] = dataclasses.field(default_factory=dict)

    def __getitem__(self, name: str) -> Curve:
        return self.curves[name]

    def time_to(
        self, loss: float, *, held_out: bool = False, compiling: bool = True
    ) -> dict[str, np.ndarray]:
        """By name, each seed's seconds until it first reached `loss`; infinity if it never did."""
        return {
            name: np.array([curve.time_to(loss) for curve in runs])
            + compiling * self.compiling[name]
            for name, runs in self._chosen(held_out).items()
        }

    def __repr__(self) -> str:
        rows = [["optimiser", "steps", "seconds", "compiling", "loss", "held out", ""]]
        for name, runs in self.runs.items():
            last = lambda runs, field: np.median([getattr(curve, field)[-1] for curve in runs])
            notes = [_tuned(list(self.trials[name]))] if name in self.trials else []
            notes += [f"stopped: {curve.error}" for curve in runs if curve.error][:1]
            held_out = f"{last(self.held_out[name], 'losses'):.5g}" if self.held_out else "-"
            times = [f"{x:.2f}" for x in (last(runs, "seconds"), self.compiling[name])]
            loss = f"{last(runs, 'losses'):.5g}"
            rows.append(
                [name, f"{last(runs, 'steps'):.0f}", *times, loss, held_out, "; ".join(notes)]
            )
        widths = [max(map(len, column)) for column in zip(*rows)]
        cells = lambda r: [r[0].ljust(widths[0]), *map(str.rjust, r[1:-1], widths[1:]), r[-1]]
        return "\n".join("  ".join(cells(row)).rstrip() for row in rows)

    def plot(self, *, held_out: bool = False) -> Any:
        """A matplotlib figure of the loss by step and by second: the seeds' median and range."""
        pyplot, ticker = (optional(f"matplotlib.{m}", "plotting") for m in ("pyplot", "ticker"))
        figure, axes = pyplot.subplots(1, 2, sharey=True, figsize=(9, 3.5), layout="constrained")
        chosen = self._chosen(held_out)
        for axis, field in zip(axes, ("steps", "seconds")):
            for name, runs in chosen.items():
                grid = np.unique(np.concatenate([getattr(curve, field) for curve in runs]))
                losses = [np.interp(grid, getattr(curve, field), curve.losses) for curve in runs]
                (line,) = axis.plot(grid, np.median(losses, axis=0), label=name)
                low, high = np.min(losses, axis=0), np.max(losses, axis=0)
                axis.fill_between(grid, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
            axis.set_xlabel(field)
        if not any((curve.losses <= 0).any() for runs in chosen.values() for curve in runs):
            axes[0].set_yscale("log")
            axes[0].yaxis.set_major_formatter("{x:g}")
            axes[0].yaxis.set_minor_formatter(ticker.LogFormatter(minor_thresholds=(1.5, 0.5)))
        axes[0].set_ylabel("mean held-out loss" if held_out else "mean loss")
        axes[1].legend()
        return figure

    def _chosen(self, held_out: bool) -> dict[str, list[Curve]]:
        if held_out and not self.held_out:
            raise ValueError("this race had no held-out rows; run it with held_out=(x, y)")
        return self.held_out if held_out else self.runs


def _tuned(paces: list[tuple[float, str]]) -> str:
    """The best of the paces, and whether a better rate may lie beyond those tried."""
    (rate, shape), rates = paces[0], {rate for rate, _ in paces}
    ends = {min(rates): " (the least tried)", max(rates): " (the most tried)"}
    return f"rate {rate:.3g}{ends.get(rate, '') if len(rates) > 1 else ''}, {shape}"

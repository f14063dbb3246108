"""Average marginal effects: how a regression's mean moves with each predictor."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.options import interval_tails
from probkit.infer.data.reading import Column
from probkit.infer.data.tables import Table
from probkit.infer.messages import warn
from probkit.infer.results.marginal import Averages, Estimates, frame
from probkit.infer.results.wald import critical_t, two_sided

# Of a central difference, in deviations. The formula's terms are NumPy's, and have no derivatives.
_STEP = 1e-5
_FINEST = 1e-4  # Of that step. One that is finer would be lost in the rounding of the mean.
_Arrays = dict[str, np.ndarray]
_Change = tuple[Estimates, np.ndarray]  # And how far it is from being estimable.


class _Rows:
    """The fitted rows, with one predictor changed. Each stays in its own groups."""

    def __init__(self, job: Averages) -> None:
        self.job, self.recipe = job, replace(job.recipe, groups={}, series=[])
        self.fitted = {key: x.numpy() for key, x in job.model.data.columns.items()}
        self.weights = self.fitted.get("weights", np.ones(len(self.fitted["y"])))
        self.columns = {name: job.column(name) for name in self.recipe.variables}
        design = {key: x for key, x in self.arrays().items() if key.startswith("x")}
        if not all(np.allclose(x, self.fitted[key], 1e-6, 1e-6) for key, x in design.items()):
            raise ValueError("the table has changed since it was fitted; make the model again")

    def arrays(self, **changed: Column) -> _Arrays:
        return self.recipe.arrays(Table(self.columns | changed), self.job.computed_offsets)[0]

    def changes(self, low: _Arrays, highs: Iterable[_Arrays], run: Any = 1.0) -> list[_Change]:
        """The average rise in the mean from `low` to each of the others, over the run."""
        shares = self.weights / self.weights.sum() / run
        average = lambda mean: ops.asarray(shares, device=mean.device) @ mean
        mean_at = lambda x: self.job.means(
            self.fitted | {k: x[k] for k in x if k != "aliased"}, average
        )
        slack = lambda high: abs((high["aliased"] - low["aliased"]).T / run).max(axis=1)
        before = mean_at(low)
        return [(mean_at(high) - before, slack(high)) for high in highs]

    def of_levels(self, name: str) -> dict[str, _Change]:
        variable, length = self.recipe.variables[name], len(self.fitted["y"])
        every = lambda j: Column(name, np.full(length, j), levels=variable.levels, declared=True)
        each = (self.arrays(**{name: every(j)}) for j in [variable.baseline, *variable.changes])
        return dict(zip(variable.changes.values(), self.changes(next(each), each)))

    def of_numbers(self, name: str) -> dict[str, _Change]:
        x, gaps = self.columns[name].values.astype(float), self.columns[name].missing
        stretch: Any = 1.0
        if gaps is not None:  # Rows that a term has filled in have no slope, and do not count.
            x[gaps] = x[~gaps].mean()
            stretch = np.where(gaps, np.inf, np.average(~gaps, weights=self.weights))
        spread = x.std() or 1.0
        # A positive column's log or root bends on the scale of each value, however far others lie.
        step = _STEP * (np.clip(x, _FINEST * spread, spread) if x.min() > 0 else spread)
        # Inside the fitted range, beyond which a spline or a root may have no value.
        ends = x.min(), x.max() if x.std() else np.inf

        def across(by: Any) -> _Change | None:
            """None if no term moves in any row, as with a rank or a floor, which only jump."""
            below, above = np.clip(x - by, *ends), np.clip(x + by, *ends)
            low, high = (self.arrays(**{name: Column(name, at, gaps)}) for at in (below, above))
            if all(np.array_equal(values, high[key]) for key, values in low.items()):
                return None
            return self.changes(low, [high], (above - below) * stretch)[0]

        near = None if self.recipe.variables[name].stepped else across(step)
        if not (near and (far := across(3 * step))):
            (slope, slack), jumps = self.changes(same := self.arrays(), [same])[0], True
        else:
            (slope, slack), (wider, _) = near, far
            noise = 0.01 * self.job.errors(slope)[0].reshape(slope.values.shape)
            jumps = (abs(slope.values - wider.values) > 0.01 * abs(slope.values) + noise).any()
        if jumps:
            warn(f"the mean jumps as {name!r} changes, so it has no slope; use means(at=...)")
            slope.values = slope.values * np.nan
        return {name: (slope, slack * x.std())}


def marginal_effects(job: Averages, level: float) -> Any:
    """See `Fit.marginal_effects`."""
    if not job.recipe.predictors:
        raise ValueError("the formula has no predictors")
    rows, found = _Rows(job), dict[str, _Change]()
    for name in job.recipe.predictors:
        if job.recipe.variables[name].levels is not None:
            found |= rows.of_levels(name)
        elif rows.columns[name].levels is None:  # A date has no unit to take a slope in.
            found |= rows.of_numbers(name)
    if not found:
        raise ValueError("the formula has no predictors that are numbers or levels")
    parts, slacks = zip(*found.values())
    whole = Estimates(np.stack([x.values for x in parts]), np.stack([x.slopes for x in parts]))
    whole.values = job.estimable(whole.values, np.stack(slacks))
    (error, df), estimate = job.errors(whole), whole.values.ravel()
    reach = critical_t(interval_tails(level)[0], df) * error
    table = {"estimate": estimate, "stderr": error, "df": df}
    table |= {"low": estimate - reach, "high": estimate + reach}
    with np.errstate(invalid="ignore"):  # A predictor of the dispersion alone gives 0 / 0.
        table |= {"p": two_sided(estimate / error, df)}
    if whole.values.ndim > 1:
        return frame(table, [list(found), job.recipe.values["y"].levels], ["term", "outcome"])
    return frame(table, [list(found)], ["term"])

"""What a regression says on average: marginal means, and their contrasts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.derivatives import vjp
from probkit.core.extras import optional
from probkit.core.options import interval_tails
from probkit.core.tensor import Tensor
from probkit.distributions.numerics import slope
from probkit.infer.data.columns import Data, hold
from probkit.infer.data.reading import Column, read_column
from probkit.infer.data.tables import Table
from probkit.infer.graph.evaluation import CELLS, along, evaluate, over_draws
from probkit.infer.graph.prediction import Retraced, predictor_for
from probkit.infer.graph.predictor import Predictor
from probkit.infer.messages import listed, suggestion, warn
from probkit.infer.results import covariance
from probkit.infer.results.hypotheses import degrees_of_freedom, recipe_of
from probkit.infer.results.point import PointEstimate
from probkit.infer.results.predictions import centres
from probkit.infer.results.wald import critical_t, two_sided

_ADJUSTMENTS = ("tukey", "holm", "bonferroni", "sidak", "none")
_MOST_CELLS = 1_000_000  # Of a grid of levels, and of pairs of means.


@dataclass
class Estimates:
    """Estimates, and their gradients in the fit's whole vector as a last axis."""

    values: np.ndarray
    slopes: np.ndarray

    @classmethod
    def of(cls, function: Callable[[Tensor], Tensor], vector: np.ndarray) -> Estimates:
        """A function's values at `vector`. Directions go a few at a time, to bound the memory."""
        values = evaluate(function, vector)
        if values.size < vector.size:
            pull = lambda unit: vjp(function, vector)[1](unit.reshape(values.shape))[0]
            slopes = over_draws(pull, np.eye(values.size))
        else:
            slopes = np.moveaxis(along(function, vector, np.eye(vector.size)), 0, -1)
        return cls(values, slopes.reshape(*values.shape, vector.size))

    def __getitem__(self, index: Any) -> Estimates:
        return Estimates(self.values[index], self.slopes[index])

    def __sub__(self, other: Estimates) -> Estimates:
        return Estimates(self.values - other.values, self.slopes - other.slopes)

    def through(
        self, forward: Callable[..., Any], inverse: Callable[[Tensor], Tensor]
    ) -> Estimates:
        """On the scale of a link."""
        with np.errstate(all="ignore"):
            values = forward(self.values)
            rise = slope(inverse, ops.asarray(values)).numpy()
            return Estimates(values, self.slopes / rise[..., None])


class Averages:
    """A regression's means on rows made for a purpose, with errors by one kind of covariance."""

    def __init__(self, fit: PointEstimate, purpose: str, cov: str, groups: Any) -> None:
        self.fit, self.purpose, self.recipe = fit, purpose, recipe_of(fit, purpose)
        self.model = fit.fitted(purpose, rows=False)
        self.middle = covariance.in_basis(fit, cov, groups)
        self.offsets = [key for key in self.recipe.values if key.startswith("offset")]
        self.computed_offsets = [k for k in self.offsets if self.recipe.values[k].digest is None]

    def column(self, name: str) -> Column:
        """One of the table's columns, at the fitted rows."""
        self.model.require_rows()
        rows = self.model.data.rows
        if rows.table is None:
            raise ValueError(
                f"{self.purpose} needs the model's table, which a pickle leaves behind"
            )
        return rows.select(rows.table.read_later(name))

    def means(self, arrays: Mapping[str, np.ndarray], reduce: Any = None) -> Estimates:
        """The mean of the response, per trial, on rows with these arrays."""
        device, length = self.model.definition.device, len(arrays["y"])
        own = {"precision": np.ones(length)} if "precision" in self.recipe.values else {}
        if "trials" in self.recipe.values:  # Under a hurdle, the share depends on their number.
            usual = self.model.data.columns["trials"].numpy().mean().round()
            own["trials"] = np.maximum(arrays.get("trials", usual), np.ones(length))
        columns = {key: hold(x, device, copy=False) for key, x in {**arrays, **own}.items()}
        data = Data(columns, self.model.data.levels, length=length)
        if arrays.get("indicators", np.zeros(0)).ndim == 2:  # The graph looks up one level a row.
            predictor: Predictor = Retraced(self.model, data, "laws", self.fit.vector, False)
        else:
            predictor = predictor_for(self.model, data, self.fit.vector)

        def mean_at(vector: Tensor) -> Tensor:
            (mean,) = centres(predictor, vector).values()
            mean = mean / columns["trials"] if "trials" in own else mean
            return reduce(mean) if reduce else mean

        return Estimates.of(mean_at, self.fit.vector)

    def errors(self, estimates: Estimates, pairs: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """The standard error and degrees of freedom of each, as flat arrays.

        With `pairs` of flat positions, shaped (2, pairs), they are those of the differences.
        """
        fit, normal = self.fit, self.fit.approximation
        slopes = estimates.slopes.reshape(-1, fit.vector.size)
        moves, own = slopes @ normal.moves, slopes[:, ~normal.latent]
        root = normal.root() if slopes[:, normal.latent].any() else normal.moves
        rest, sizes = slopes @ root[:, moves.shape[1] :], np.linalg.norm(fit.doubtful, axis=0)
        linear = estimates.values.ravel(), moves, moves @ self.middle, rest, own, own @ fit.doubtful

        def of(*parts: np.ndarray) -> np.ndarray:
            values, moves, mixed, rest, own, doubts = parts
            reach = np.outer(np.sqrt(np.vecdot(own, own)), sizes)
            unknown = (abs(doubts) > 1e-5 * reach).any(axis=1) | np.isnan(values)
            # Equal gradients can round differently in a product, and their gap has no error.
            variance = covariance.variances(mixed, moves * own.any(axis=1, keepdims=True))
            error = np.sqrt(variance + np.vecdot(rest, rest))
            return np.stack([np.where(unknown, np.nan, error), degrees_of_freedom(fit, moves)])

        if pairs is None:
            return tuple(of(*linear))
        # All the pairs' gradients at once would take the cube of the number of levels.
        blocks = np.array_split(pairs, math.ceil(pairs.size * root.shape[1] / CELLS) or 1, axis=1)
        return tuple(np.hstack([of(*[x[a] - x[b] for x in linear]) for a, b in blocks]))

    def named(self, names: Any) -> list[str]:
        """The columns that one or more names mean."""
        known = self.recipe.variables
        spellings = {x.factor: name for name, x in known.items()} | {name: name for name in known}
        for name in (names := [names] if isinstance(names, str) else list(names or ())):
            if name not in spellings:
                raise ValueError(f"{name!r} is no predictor; {suggestion(name, known)}")
        return list(dict.fromkeys(spellings[name] for name in names))

    def cells(self, shown: list[str], at: Any) -> tuple[Estimates, np.ndarray, list[list[Any]]]:
        """The means at each combination of `shown`, their slack, and the labels of each name."""
        if not shown:
            raise ValueError(f"{self.purpose} needs the name of a predictor, or of several")
        given = {self.named(name)[0]: x for name, x in ({} if at is None else at).items()}
        axes = {
            name: self._axis(name, given.get(name), name in shown) for name in self.recipe.variables
        }
        sizes = {name: len(column.values) for name, column in axes.items()}
        others = [name for name in axes if name not in shown and sizes[name] > 1]
        pattern, weights = _averaging(self.recipe.crossed(others), sizes)
        count = math.prod(sizes[name] for name in shown)
        _require_few(count * len(weights))
        places = {name: np.tile(at, count) for name, at in pattern.items()}
        for name, at in zip(shown, np.indices([sizes[name] for name in shown])):
            places[name] = np.repeat(at.ravel(), len(weights))
        first = np.zeros(count * len(weights), int)
        table = Table({name: x.take(places.get(name, first)) for name, x in axes.items()})
        arrays = self.recipe.arrays(table, self.computed_offsets, effects=False)[0]
        for key, x in arrays.items():
            x = x.reshape(count, len(weights), *x.shape[1:])
            if key == "indicators" and (x != x[:, :1]).any():
                arrays[key] = np.zeros((count, len(self.recipe.designs["x"].shares) + 1))
                np.add.at(arrays[key], (np.arange(count)[:, None], x), weights)
                continue
            varies = x.dtype.kind == "f" and not key.startswith("steps")
            arrays[key] = np.tensordot(weights, x, (0, 1)) if varies else x[:, 0]
        for key in set(self.offsets) - set(self.computed_offsets):
            arrays[key] = np.full(count, self.model.data.columns[key].numpy().mean())
        slack = arrays.pop("aliased")
        labels = [
            np.array(x.levels, object)[x.values] if x.levels else x.values
            for x in [axes[name] for name in shown]
        ]
        return self.means(arrays), slack, [x.tolist() for x in labels]

    def _axis(self, name: str, given: Any, shown: bool) -> Column:
        """The values that a predictor takes in the grid."""
        levels = self.recipe.variables[name].levels
        if given is not None:
            if not np.size(given):
                raise ValueError(f"at= gives no value for {name!r}")
            return read_column(name, given if np.ndim(given) else [given])
        if levels is not None:
            return Column(name, np.arange(len(levels)), levels=levels, declared=True)
        if shown:
            raise ValueError(f"{name!r} is a number; say where, with at={{{name!r}: [...]}}")
        column = self.column(name)
        if column.missing is not None:  # A term fills these in.
            column = column.take(np.flatnonzero(~column.missing))
        if (times := column.as_times() if column.levels else None) is None:
            return Column(name, column.values.mean(keepdims=True))
        first = times.times[:1].astype(f"{times.times.dtype.kind}8[us]")  # type: ignore[index, union-attr]
        return replace(read_column(name, first + np.mean(times.times - first)), zone=times.zone)

    def estimable(self, values: np.ndarray, slack: np.ndarray) -> np.ndarray:
        """The estimates, with NaN where their `slack` shows that the data do not settle them."""
        if (lost := self.recipe.off_design(slack)).any():
            warn(f"{lost.sum()} of these rest on combinations that the data lack, and so are NaN")
        return np.where(lost, np.nan, values.T).T

    def link(self, means: Estimates) -> Estimates:
        """Means on the scale of the linear predictor; or of each, if there are several."""
        forward, inverse, *_ = self.recipe.link_functions
        if means.values.ndim == 1:
            return means.through(forward, inverse)
        if self.recipe.prefixes == [""]:
            first = means[:, 0].through(forward, inverse)
            return Estimates(-first.values, -first.slopes)
        logs = means.through(np.log, ops.exp)
        return logs[:, 1:] - logs[:, :1]


def _averaging(
    sets: list[list[str]], sizes: Mapping[str, int]
) -> tuple[dict[str, Any], np.ndarray]:
    """Rows of level numbers, and weights on them that give the mean over all combinations.

    No term crosses two of the `sets`, so each can vary while the others stay at their first levels.
    """
    counts = [math.prod(sizes[name] for name in names) for names in sets]
    _require_few(sum(counts))
    weights = np.concatenate([[1.0 - len(sets)], *[np.full(n, 1 / n) for n in counts]])
    pattern = {}
    for names, start, count in zip(sets, np.cumsum([1, *counts]), counts):
        for name, at in zip(names, np.indices([sizes[name] for name in names])):
            pattern[name] = np.zeros(len(weights), int)
            pattern[name][start : start + count] = at.ravel()
    return pattern, weights


def _require_few(count: int) -> None:
    if count > _MOST_CELLS:
        raise ValueError(
            f"this needs {count:,} combinations of levels, and the limit is {_MOST_CELLS:,}; pick "
            "some of them with at="
        )


def frame(columns: Mapping[str, Any], labels: Sequence[Sequence[Any]], names: list[str]) -> Any:
    """A DataFrame with a row for each combination of `labels`."""
    pandas = optional("pandas", "this table")
    index = pandas.MultiIndex.from_product(labels, names=names)
    return pandas.DataFrame(columns, index if names[1:] else index.get_level_values(0))


def means(job: Averages, factor: Any, by: Any, at: Any, level: float) -> Any:
    """See `Fit.means`."""
    names = list(dict.fromkeys(job.named(by) + job.named(factor)))
    found, slack, labels = job.cells(names, at)
    found.values = job.estimable(found.values, slack)
    forward, inverse, _, one_sided = job.recipe.link_functions
    if found.values.ndim > 1:
        forward, inverse = lambda p: np.log(p / (1 - p)), lambda x: 1 / (1 + ops.exp(-x))
        labels, names = [*labels, job.recipe.values["y"].levels], [*names, "outcome"]
    linked = found.through(forward, inverse)
    (stderr, _), (error, df) = job.errors(found), job.errors(linked)
    reach = np.multiply.outer([-1, 1], critical_t(interval_tails(level)[0], df) * error)
    ends, side = linked.values.ravel() + reach, np.sign(linked.values.ravel())
    ends = side * np.maximum(side * ends, 0) if one_sided else ends
    low, high = np.sort(inverse(ops.asarray(ends)).numpy(), axis=0)
    columns = {"estimate": found.values.ravel(), "stderr": stderr, "df": df}
    return frame(columns | {"low": low, "high": high}, labels, names)


def contrasts(job: Averages, factor: Any, by: Any, at: Any, level: float, adjust: Any) -> Any:
    """See `Fit.contrasts`."""
    if (adjust := adjust or "none") not in _ADJUSTMENTS:
        raise ValueError(f"adjust must be one of {listed(_ADJUSTMENTS)}, not {adjust!r}")
    inner = job.named(factor)
    outer = [name for name in job.named(by) if name not in inner]
    found, slack, labels = job.cells(outer + inner, at)
    levels = [" ".join(map(str, x)) for x in itertools.product(*labels[len(outer) :])]
    if len(levels) < 2:
        raise ValueError(f"contrasts need two levels or more, but there is only {levels[0]!r}")
    _require_few(len(slack) * len(levels) // 2)
    a, b = np.triu_indices(len(levels), 1)
    starts = np.arange(0, len(slack), len(levels))[:, None]
    first, second, linked = (starts + a).ravel(), (starts + b).ravel(), job.link(found)
    gaps = job.estimable(linked.values[first] - linked.values[second], slack[first] - slack[second])
    places = np.arange(linked.values.size).reshape(len(slack), -1)
    error, df = job.errors(linked, places[np.stack([first, second])].reshape(2, -1))
    gap, error = gaps.ravel(), np.where(np.isnan(gaps.ravel()), np.nan, error)
    shape = len(starts), len(a), -1  # A family is the pairs of one group and one outcome.
    # A predictor of the dispersion alone has no error, and a gap of only rounding.
    t = (gap / np.where(error > 0, error, np.nan)).reshape(shape)
    tested = np.sum(~np.isnan(gap).reshape(shape), axis=1, keepdims=True).clip(1)
    p, critical = _adjusted(adjust, t, df.reshape(shape), tested, level)
    low, high = gap - critical.ravel() * error, gap + critical.ravel() * error
    if ratio := job.recipe.link in ("log", "logit"):
        gap, error, low, high = np.exp(gap), np.exp(gap) * error, np.exp(low), np.exp(high)
    pairs = [f"{levels[i]} {'/' if ratio else '-'} {levels[j]}" for i, j in zip(a, b)]
    labels, names = [*labels[: len(outer)], pairs], [*outer, "contrast"]
    if gaps.ndim > 1:
        labels, names = [*labels, job.recipe.values["y"].levels[1:]], [*names, "outcome"]
    columns = {"estimate": gap, "stderr": error, "df": df, "low": low, "high": high, "p": p.ravel()}
    return frame(columns, labels, names)


def _adjusted(
    adjust: str, t: np.ndarray, df: np.ndarray, pairs: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """The p-values and critical values of families along axis 1, of which `pairs` are estimable."""
    p, tail = two_sided(t, df), interval_tails(level)[0]
    if adjust == "none" or (pairs == 1).all():
        return p, critical_t(tail, df)
    if adjust == "tukey":
        from probkit.infer.results.ranges import range_quantile, range_sf

        count = np.ceil(0.5 + np.sqrt(0.25 + 2 * pairs))  # The fewest means with so many pairs.
        cases = np.reshape(np.broadcast_arrays(count, pairs, df), (3, -1))
        (counts, sizes, dfs), which = np.unique(cases, axis=1, return_inverse=True)
        ends = [2**0.5 * critical_t(chance, dfs) for chance in (tail, tail / sizes)]
        critical = range_quantile(2 * tail, counts, dfs, *ends)[which].reshape(df.shape)
        return np.clip(range_sf(abs(t) * 2**0.5, count, df), p, pairs * p), critical / 2**0.5
    if adjust == "sidak":
        return 1 - (1 - p) ** pairs, critical_t((1 - level ** (1 / pairs)) / 2, df)
    if adjust == "holm":
        order = np.argsort(p, axis=1)
        steps = np.take_along_axis(p, order, 1) * (pairs - np.arange(t.shape[1])[:, None])
        np.put_along_axis(p, order, np.maximum.accumulate(steps, axis=1), 1)
    return np.minimum(p if adjust == "holm" else p * pairs, 1), critical_t(tail / pairs, df)

"""A fit for each level of a column."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from probkit.core.derivatives import jacobian
from probkit.core.extras import optional
from probkit.core.progress import progress_bar
from probkit.core.tensor import Tensor
from probkit.infer.data.columns import read_groups
from probkit.infer.data.levels import as_time, find_levels
from probkit.infer.data.reading import Column
from probkit.infer.fitting.many import DISTINCT
from probkit.infer.fitting.sources import RowSource
from probkit.infer.fitting.subsets import SubsetFits, fitted_together, of_rows
from probkit.infer.graph import pairing
from probkit.infer.graph.evaluation import over_draws
from probkit.infer.graph.observed import flag_notes, flags
from probkit.infer.graph.prediction import warn_if_changed
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.messages import counted, listed, warn
from probkit.infer.results.base import Modelled
from probkit.infer.results.doubts import SMALL_SAMPLE, enough_without_reml
from probkit.infer.results.estimates import described, estimate, failure
from probkit.infer.results.fit import Fit
from probkit.infer.results.jobs import each
from probkit.infer.results.summary import Summary

Owner = Callable[[Callable[[], RowSource]], Modelled]
_MOST_SHOWN = 5  # Quantities in a printed table, which with their errors fill a wide terminal.
_FACTS = {"observations": int, "log_likelihood": float, "converged": bool}  # A frame ends in them.


class _Stack(NamedTuple):
    """Some `groups`' fits, in their order: the fields that they share, and arrays of the others."""

    groups: np.ndarray
    shared: dict[str, Any]
    own: dict[str, Any]
    doubted: np.ndarray

    def beats(self, group: int, fit: Fit) -> bool:
        """Whether it has a higher maximum for a group than that group's `fit` by itself."""
        height = lambda fit: fit.log_likelihood + fit.log_prior
        return group in self.groups and height(self.fit(group)) > height(fit) + DISTINCT

    def fit(self, group: int) -> Fit:
        """One of them. Making thousands beforehand would take a tenth as long as fitting them."""
        k = np.searchsorted(self.groups, group)
        own = {name: x[k] if x.ndim > 1 else x.item(k) for name, x in self.own.items()}
        return Fit(**self.shared, **own)


class GroupFits(Mapping[Any, Fit]):
    """The result of `Model.fit_by`: a mapping from each level to its `Fit`.

    It prints as a table, in a notebook too. A date may be looked up in any of its types.
    """

    def __init__(
        self,
        column: Column,
        alone: dict[int, Fit],
        stack: _Stack | None,
        model_of: Callable[[int], Modelled],
    ) -> None:
        self._column, self._codes = column.name, {x: i for i, x in enumerate(column.levels or ())}
        self._has_times = column.times is not None and column.zone is None
        self._alone, self._stack, self._model_of = alone, stack, model_of
        self._given: dict[int, Fit] = {}

    def __getitem__(self, level: Any) -> Fit:
        if (i := self._codes.get(level)) is None and as_time(level) is not None:
            (i,) = find_levels([level], [*self])
        if i is None:
            raise KeyError(level)
        if i not in self._given:
            fit = self._alone[i] if i in self._alone or not self._stack else self._stack.fit(i)
            fit.model = self._model_of(i)
            self._given[i] = fit
        return self._given[i]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._codes)

    def __len__(self) -> int:
        return len(self._codes)

    def __repr__(self) -> str:
        return repr(self._summary())

    def _repr_html_(self) -> str:
        return self._summary()._repr_html_()

    def _summary(self) -> Summary:
        estimates, errors, facts = self._columns()
        shown, hidden = [*estimates][:_MOST_SHOWN], [*estimates][_MOST_SHOWN:]
        columns: dict[str, np.ndarray] = {}
        for label in shown:
            columns |= {label: estimates[label], f"stderr {label}": errors[label]}
        failed = [level for level, sound in zip(self, facts["converged"]) if not sound]
        notes = [f"Also in .to_frame(): {listed(hidden)}."] * bool(hidden)
        if failed:
            notes.append(f"No strict maximum for {listed(failed)}; each fit's summary says why.")
        return Summary(
            f"Fits for {counted(len(self), 'level')} of {self._column!r}",
            [*map(str, self)],
            {"observations": facts["observations"]} | columns,
            notes=notes,
        )

    def _columns(self) -> tuple[dict[str, np.ndarray], ...]:
        """Over the levels: the estimates and the errors by label, and the `_FACTS`."""
        parts: list[Any] = [(i, fit, vars(fit)) for i, fit in self._alone.items()]
        if stack := self._stack:
            parts.insert(0, (stack.groups, stack.fit(stack.groups[0]), stack.shared | stack.own))
        missing = partial(np.full, len(self), np.nan)
        estimates: dict[str, np.ndarray] = defaultdict(missing)
        errors: dict[str, np.ndarray] = defaultdict(missing)
        facts: dict[str, Any] = {name: np.empty(len(self), kind) for name, kind in _FACTS.items()}
        for rows, fit, fields in parts:
            for i in fit.entries(None, "param", "derived"):
                estimates[fit.labels[i]][rows] = fields["estimates"][..., i]
                errors[fit.labels[i]][rows] = fields["errors"][..., i]
            for name, values in facts.items():
                values[rows] = fields[name]
        return estimates, errors, facts

    def to_frame(self) -> Any:
        """A DataFrame with a row for each level.

        It has each parameter's and derived value's estimate under its label, and its standard error
        under "stderr " and the label; then "observations", "log_likelihood" and "converged".
        """
        pandas = optional("pandas", "to_frame")
        estimates, errors, facts = self._columns()
        columns = estimates | {f"stderr {label}": x for label, x in errors.items()}
        others = {name: x for name, x in facts.items() if name not in columns}
        levels = [*map(as_time, self)] if self._has_times else [*self]
        return pandas.DataFrame({**columns, **others}, pandas.Index(levels, name=self._column))


def fit_by(
    source: RowSource,
    column: Any,
    owner: Owner,
    executor: Any,
    progress: bool,
) -> GroupFits:
    """See `Model.fit_by`. `owner` makes a model that builds its source when it needs it."""
    model = source.graph
    model.require_rows()
    structure = structure_of(model)
    lengths = {model.columns[name].shape[axis] for name, axis in structure.row_columns.items()}
    if len(lengths) != 1 or not structure_of(model.written).is_one_table():
        raise ValueError(
            "fit_by needs columns that all run over the rows of one table: those of a DataFrame, "
            "or a mapping's if the sites share one of them. Otherwise use with_data for each group"
        )
    structure_of(model.written).warn_of_uncut("fit_by")
    found = read_groups(column, model.data.rows, lengths.pop())
    joined = structure_of(model.written).entries_a_row
    if joined > 1 and (found.values != found.values[::joined].repeat(joined)).any():
        warn(
            f"the model joins every {joined} rows into one, but {found.name!r} changes within "
            "them, so each group joins other rows than the whole table does"
        )
    ends = np.cumsum(sizes := np.bincount(found.values))
    order = np.argsort(found.values.astype(np.min_scalar_type(len(ends))), kind="stable")  # Radix.
    groups = [order[a:b] for a, b in itertools.pairwise([0, *ends.tolist()])]
    pairing.warn_of_cutting(model, "fit_by", groups)
    if len(groups) > 1:
        pairing.warn_of_slicing(model, "fit_by")
    with progress_bar(len(groups), "fitting groups", progress) as bar:
        together = (
            None if executor else fitted_together(source, len(order), sizes, groups.__getitem__)
        )
        stack = together and _stacked(model, together, found.values)
        sure = stack.groups[~stack.doubted] if stack else []
        rest = np.delete(np.arange(len(groups)), sure).tolist()
        bar.update(len(groups) - len(rest))
        fits = each(partial(_alone, source), [groups[i] for i in rest], executor, bar)
    alone = {i: fit for i, fit in zip(rest, fits) if not (stack and stack.beats(i, fit))}
    result = GroupFits(found, alone, stack, partial(_model_of, owner, source, groups))
    if failed := [(found.levels or ())[i] for i, fit in alone.items() if not fit.converged]:
        warn(
            f"the fits for {listed(failed)} found no strict maximum, and the others are not "
            f"affected. For {failed[0]!r}: {result[failed[0]].notes[-1]}"
        )
    return result


def _model_of(owner: Owner, source: RowSource, groups: list[np.ndarray], i: int) -> Modelled:
    return owner(partial(_later, source, groups[i]))


def _later(source: RowSource, rows: np.ndarray) -> RowSource:
    """A group's source, when its fit first needs it. What the function reads may have changed."""
    warn_if_changed(source.graph.written)
    return of_rows(source, rows)


def _alone(source: RowSource, rows: np.ndarray) -> Fit:
    try:
        own, whole = of_rows(source, rows), source.graph.written
        is_part = len(rows) < structure_of(whole).table_length
        if is_part and pairing.stays_whole(whole, own.graph.written):
            raise ValueError("the model reads an array by row that is not one of its columns")
        return estimate(own, None)[0]
    except (ValueError, IndexError, np.linalg.LinAlgError) as error:
        return failure(source.graph, len(rows), f"It could not be fitted: {error}.")


def _stacked(model: ModelGraph, fits: SubsetFits, codes: np.ndarray) -> _Stack | None:
    """The fits that were solved, unless a derived value has left its support."""
    subsets, found, pooled, *_ = fits
    if not len(solved := np.flatnonzero(found.solved)):
        return None
    x, bases = found.x[solved], fits.bases(solved)

    def reported(at: Tensor, *statistics: Tensor) -> Any:
        own = subsets.given(statistics)
        return described(own, at), jacobian(own.report)(at)

    (values, low, high), slopes = over_draws(reported, x, *subsets.statistics_of(solved))
    if not (inside := ((values >= low) & (values <= high)).all(axis=1)).any():
        return None
    moves, quantities = slopes @ bases, model.layout.quantities
    shown = np.repeat([q.kind == "param" for q in quantities], [q.size for q in quantities])
    groups = subsets.numbers[solved]
    counts, totals = subsets.tallies(solved, np.bincount(codes)[groups])
    shared = {
        "name": model.definition.name,
        "quantities": quantities,
        "doubtful": pooled.doubtful,
        "parameter_count": x.shape[1],
        "converged": True,
    }
    own = {
        "estimates": values,
        "errors": np.sqrt(np.sum(moves**2, axis=2)),
        "bounds": np.stack([low, high], axis=1),
        "root": moves[:, shown],
        "vector": x,
        "basis": bases,
        "log_likelihood": found.log_likelihood[solved],
        "log_prior": (-found.value - found.log_likelihood)[solved],
        "observations": counts,
        "observed_total": totals,
        "notes": _notes(model, codes, groups, counts),
    }
    own = {name: x[inside] for name, x in own.items()}
    return _Stack(groups[inside], shared, own, fits.doubted[solved][inside])


def _notes(model: ModelGraph, codes: np.ndarray, groups: Any, counts: np.ndarray) -> np.ndarray:
    """What some groups' summaries say, as an array of tuples."""
    marks = {key: np.bincount(codes, x)[groups].tolist() for key, x in flags(model).items()}
    notes = [flag_notes(dict(zip(marks, own))) for own in zip(*marks.values())]
    notes = notes or [[]] * len(groups)
    small = (counts < enough_without_reml(model)).tolist()
    return np.fromiter(((*own, *[SMALL_SAMPLE] * few) for own, few in zip(notes, small)), object)

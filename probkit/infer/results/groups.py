"""A fit for each level of a column."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from probkit.compiler.calling.traced import without_collecting
from probkit.core.derivatives import jacobian
from probkit.core.extras import optional
from probkit.core.progress import progress_bar
from probkit.infer.data.columns import read_groups
from probkit.infer.fitting import many
from probkit.infer.fitting.guesses import has_components
from probkit.infer.fitting.search import Optimum
from probkit.infer.fitting.sources import RowSource
from probkit.infer.graph import variants
from probkit.infer.graph.evaluation import over_draws
from probkit.infer.graph.observed import flag_notes, flags, tallies
from probkit.infer.graph.prediction import warn_if_changed
from probkit.infer.graph.structure import structure_of
from probkit.infer.messages import counted, listed, warn
from probkit.infer.results.base import Modelled
from probkit.infer.results.estimates import (
    SMALL_SAMPLE,
    described,
    enough_without_reml,
    estimate,
    failure,
)
from probkit.infer.results.fit import Fit
from probkit.infer.results.jobs import each

_FEWEST_TOGETHER = 16  # Fewer groups are fitted sooner one by one than their kernel compiles.
_POOLED_ROWS = 512  # For each parameter. More would hardly shorten the way to a group's optimum.
_TOLERANCE = 1e-15  # As for a single fit.


class GroupFits(Mapping[Any, Fit]):
    """The result of `Model.fit_by`: a mapping from each level to its `Fit`."""

    def __init__(self, column: str, fits: dict[Any, Fit]) -> None:
        self._column, self._fits = column, fits

    def __getitem__(self, level: Any) -> Fit:
        return self._fits[level]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._fits)

    def __len__(self) -> int:
        return len(self._fits)

    def __repr__(self) -> str:
        failed = sum(not fit.converged for fit in self._fits.values())
        return f"<Fits for {counted(len(self), 'level')} of {self._column!r}; {failed:,} in doubt>"

    def to_frame(self) -> Any:
        """A DataFrame with a row for each level.

        It has each parameter's and derived value's estimate under its label, and its standard error
        under "stderr " and the label; then "observations", "log_likelihood" and "converged".
        """
        pandas, fits = optional("pandas", "to_frame"), list(self._fits.values())
        alike: dict[int, list[int]] = {}
        for row, fit in enumerate(fits):
            alike.setdefault(id(fit.quantities), []).append(row)
        columns: dict[str, np.ndarray] = defaultdict(lambda: np.full(len(fits), np.nan))
        for rows in alike.values():
            at, labels = fits[rows[0]].entries(None, "param", "derived"), fits[rows[0]].labels
            for prefix, field in ("", "estimates"), ("stderr ", "errors"):
                values = np.array([getattr(fits[row], field) for row in rows])
                for i in at:
                    columns[prefix + labels[i]][rows] = values[:, i]
        for name in "observations", "log_likelihood", "converged":
            columns.setdefault(name, np.array([getattr(fit, name) for fit in fits]))
        return pandas.DataFrame(dict(columns), pandas.Index(list(self), name=self._column))


def fit_by(
    source: RowSource,
    column: Any,
    owner: Callable[[Callable[[], RowSource]], Modelled],
    executor: Any,
    progress: bool,
) -> GroupFits:
    """See `Model.fit_by`. `owner` makes a model that builds its source when it needs it."""
    model = source.graph
    model.require_rows()
    structure = structure_of(model)
    lengths = {model.columns[name].shape[axis] for name, axis in structure.row_columns.items()}
    if len(lengths) != 1:
        raise ValueError("fit_by needs columns that all run over the rows of one table")
    found = read_groups(column, model.data.rows, lengths.pop())
    ends = np.cumsum(np.bincount(found.values))
    order = np.argsort(found.values.astype(np.min_scalar_type(len(ends))), kind="stable")  # Radix.
    groups = [order[a:b] for a, b in itertools.pairwise([0, *ends.tolist()])]
    with progress_bar(len(groups), "fitting groups", progress) as bar:
        fits = {} if executor else without_collecting(_together, source, groups)
        bar.update(len(fits))
        rest = [i for i in range(len(groups)) if i not in fits]
        fits.update(
            zip(rest, each(partial(_alone, source), [groups[i] for i in rest], executor, bar))
        )
    owners = without_collecting(list, (owner(partial(_later, source, rows)) for rows in groups))
    for i, fit in fits.items():
        fit.model = owners[i]
    result = GroupFits(found.name, {level: fits[i] for i, level in enumerate(found.levels or ())})
    if failed := [level for level, fit in result.items() if not fit.converged]:
        warn(
            f"the fits for {listed(failed)} found no strict maximum, and the others are not "
            f"affected. For {failed[0]!r}: {result[failed[0]].notes[-1]}"
        )
    return result


def _of_rows(source: RowSource, rows: np.ndarray) -> RowSource:
    return source.on(variants.on_data(source.graph, variants.rows_of(source.graph, rows)))


def _later(source: RowSource, rows: np.ndarray) -> RowSource:
    """A group's source, when its fit first needs it. What the function reads may have changed."""
    warn_if_changed(source.graph.written)
    return _of_rows(source, rows)


def _alone(source: RowSource, rows: np.ndarray) -> Fit:
    try:
        return estimate(_of_rows(source, rows), None)[0]
    except (ValueError, IndexError, np.linalg.LinAlgError) as error:
        return failure(source.graph, len(rows), f"It could not be fitted: {error}.")


def _pooled(source: RowSource, rows: int) -> Optimum:
    """A start for every group, for which evenly spaced rows will do if they determine it."""
    if (stride := rows // (_POOLED_ROWS * max(source.graph.layout.size, 1))) > 1:
        some = _of_rows(source, np.arange(0, rows, stride))
        if some.graph.layout == source.graph.layout and (found := some.find_optimum(None)).proper:
            return found
    return source.find_optimum(None)


def _together(source: RowSource, groups: list[np.ndarray]) -> dict[int, Fit]:
    """Those fits that converge from the pooled one, if a group's model is part of the whole."""
    model, sizes = source.graph, np.array([len(rows) for rows in groups])
    structure = structure_of(model)
    apart = not (structure.coupling or structure.order_dependence or structure.statistic_sources)
    apart = apart and structure.cut_columns == structure.row_columns
    if len(groups) < _FEWEST_TOGETHER or not apart or model.released or has_components(model):
        return {}
    if len({rows.length for rows in structure.row_sets}) > 1 or model.random:
        return {}
    if (blocks := many.blocks_for(model, float(np.median(sizes)))) is None:
        return {}
    try:  # A prior or a constant might depend on the rows, or on their number.
        largest = _of_rows(source, groups[sizes.argmax()]).graph
        if not model.definition.fixed:
            least = np.where(sizes > 1, sizes, sizes.max()).argmin()  # One row would broadcast.
            ends = largest, _of_rows(source, groups[least]).graph
            if any(variants.forms(graph) != variants.forms(model) for graph in ends):
                return {}
        pooled = _pooled(source, sizes.sum())
    except (ValueError, IndexError):
        return {}
    if not pooled.proper or largest.layout != model.layout:
        return {}

    def solve_from(starts: np.ndarray, tol: float) -> many.Solutions:
        def batch(some: slice) -> many.Solutions:
            arrays, weights, owners = blocks.packed(groups[some])
            problems = many.Problems(arrays, np.arange(len(owners)), weights, owners)
            return many.solve(blocks, problems, starts[some], pooled.basis, tol)

        batches = many.in_batches(batch, len(groups), math.ceil(sizes.mean()), model.device)
        return many.Solutions(*map(np.concatenate, zip(*batches)))

    found = solve_from(np.tile(pooled.x, (len(groups), 1)), _TOLERANCE)
    if model.definition.recipe is None:  # A formula's single fit has one start too.
        found = many.from_further_starts(found, solve_from, _TOLERANCE)
    if not len(solved := np.flatnonzero(found.solved)):
        return {}
    x, whitened = found.x[solved], pooled.basis.T @ found.hessian[solved] @ pooled.basis
    bases = pooled.basis @ np.linalg.inv(np.linalg.cholesky(whitened)).mT
    (values, low, high), slopes = over_draws(
        lambda at: (described(model, at), jacobian(model.report)(at)), x
    )
    moves, quantities = slopes @ bases, model.layout.quantities
    shown = np.repeat([q.kind == "param" for q in quantities], [q.size for q in quantities])
    errors, bounds = np.sqrt(np.sum(moves**2, axis=2)), np.stack([low, high], axis=1)
    (counts, totals), roots = tallies(model, groups), moves[:, shown]
    inside = ((values >= low) & (values <= high)).all(axis=1)
    enough, marks = enough_without_reml(model), flags(model)

    def notes(i: int) -> tuple[str, ...]:
        own = flag_notes({key: float(x[groups[i]].sum()) for key, x in marks.items()})
        return (*own, SMALL_SAMPLE) if counts[i] < enough else tuple(own)

    return {
        i: Fit(
            name=model.definition.name,
            quantities=quantities,
            estimates=values[k],
            errors=errors[k],
            bounds=bounds[k],
            root=roots[k],
            vector=x[k],
            basis=bases[k],
            doubtful=pooled.doubtful,
            log_likelihood=float(found.log_likelihood[i]),
            log_prior=float(-found.value[i] - found.log_likelihood[i]),
            parameter_count=x.shape[1],
            observations=int(counts[i]),
            observed_total=float(totals[i]),
            converged=True,
            notes=notes(i),
        )
        for k, i in enumerate(solved.tolist())
        if inside[k]
    }

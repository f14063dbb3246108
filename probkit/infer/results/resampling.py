"""The bootstrap: refits to resampled rows or clusters, or to data drawn from the fit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.compiler import Jit
from probkit.core import ops, random
from probkit.core.context import eagerly
from probkit.core.ops.lookup import gather_p
from probkit.core.options import as_count, interval_tails
from probkit.core.progress import progress_bar
from probkit.core.random import Seed
from probkit.core.tensor import Tensor
from probkit.infer.data.columns import hold, read_groups
from probkit.infer.fitting import many
from probkit.infer.fitting.sources import RowSource
from probkit.infer.graph import variants
from probkit.infer.graph.evaluation import over_draws
from probkit.infer.graph.layout import Quantity
from probkit.infer.graph.new_rows import open_ended
from probkit.infer.graph.observed import is_cox
from probkit.infer.graph.prediction import warn_if_changed
from probkit.infer.graph.simulation import simulate
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.graph.values import starting_point
from probkit.infer.messages import counted, listed, warn
from probkit.infer.results.base import Interval, Names, Result, check_level
from probkit.infer.results.jobs import each
from probkit.infer.results.point import PointEstimate
from probkit.infer.results.summary import Summary

_KINDS = ("rows", "cluster", "parametric")
_TOLERANCE = 1e-4  # A step that gains this little leaves an error of about as many standard errors.
_TOLERATED = 0.025  # The share of failed refits beyond which they could fill a 95% interval's tail.


@dataclass(eq=False, repr=False)
class Bootstrap(Result):
    """The result of `Fit.bootstrap`.

    `draws` has each parameter and derived value by name, with a first axis over the refits that
    converged. `failed` counts the others.

    Internal: `quantities`, `estimates`, `title` and `model`.
    """

    draws: dict[str, np.ndarray]
    failed: int
    quantities: tuple[Quantity, ...]
    estimates: np.ndarray
    title: str
    model: None = None

    @property
    def _flat(self) -> np.ndarray:
        return np.hstack([self.draws[q.name].reshape(-1, q.size) for q in self.quantities])

    def interval(self, level: float = 0.95, *, names: Names = None) -> dict[str, Interval]:
        """Percentile intervals, as `(low, high)` by name, for all quantities or `names`."""
        check_level(level)
        return self._intervals(np.quantile(self._flat, interval_tails(level), axis=0), names)

    def summary(self, names: Names = None, *, level: float = 0.95) -> Summary:
        """The estimates, with their bootstrap bias, standard errors and percentile intervals."""
        rows, tails = self.entries(names), interval_tails(level)
        flat, estimates = self._flat[:, rows], self.estimates[rows]
        columns = {"estimate": estimates, "bias": flat.mean(axis=0) - estimates}
        columns["stderr"] = flat.std(axis=0, ddof=1) if len(flat) > 1 else estimates * np.nan
        columns |= {f"{100 * p:.4g}%": np.quantile(flat, p, axis=0) for p in tails}
        facts = {"Refits": f"{len(flat):,}", "Failed": f"{self.failed:,}"}
        return Summary(self.title, [self.labels[i] for i in rows], columns, facts=facts)


def bootstrap(
    fit: PointEstimate,
    draws: int,
    kind: str,
    groups: Any,
    seed: Seed,
    executor: Any,
    progress: bool,
) -> Bootstrap:
    """See `Fit.bootstrap`."""
    if kind not in _KINDS:
        raise ValueError(f"kind must be one of {listed(_KINDS)}, not {kind!r}")
    if (kind == "cluster") != (groups is not None):
        raise ValueError("the 'cluster' bootstrap and groups= go together; give both or neither")
    draws, source = as_count("draws", draws), fit.source("bootstrap")
    model, latent = source.graph, source.graph.layout.latent
    model.require_rows()
    if latent.all():
        raise ValueError("this fit has no parameters, so there is nothing to bootstrap")
    if not fit.converged:
        raise ValueError("this fit found no strict maximum, so there is none to bootstrap")
    keys, start = random.split(random.next_key(seed), draws).numpy(), fit.vector[~latent]
    if fit.singular:  # A search cannot leave a variance of zero, where its slope vanishes.
        start = np.where(fit.doubtful.any(axis=1), starting_point(model)[0][~latent], start)
    found, pending = np.full((draws, len(start)), np.nan), np.arange(draws)
    with progress_bar(draws, "bootstrap", progress) as bar:
        if kind == "parametric":
            make = _drawing(fit, model)
        elif latent.any() or variants.imputed_columns(model):
            make = _regrouping(model, groups)
        elif is_cox(model):  # Risk sets couple its rows' terms, but the rows can be drawn.
            make = partial(_repeated, model, _weighting(model, groups))
        else:
            structure_of(model).require_independent("bootstrap")
            weights = _weighting(model, groups)
            make = partial(_reweighted, model, weights)
            if executor is None and not fit.reml and fit.basis.shape[1] == len(start):
                _together(model, weights, keys, start, fit.basis, found, bar)
                pending = np.flatnonzero(np.isnan(found[:, 0]))
        refit = partial(_refit, source, make, start)
        found[pending] = np.reshape(each(refit, [*keys[pending]], executor, bar), (-1, len(start)))
    found = found[np.isfinite(found).all(axis=1)]
    if not len(found):
        raise ValueError(
            "no refit converged: the data are too few, or any random effects need quadrature="
            if kind == "parametric"
            else "no refit converged: the data are too few, or each resample lacks a level that "
            "has a parameter of its own. Try kind='parametric', or random effects for those levels"
        )
    if (failed := draws - len(found)) > _TOLERATED * draws:
        warn(
            f"{counted(failed, 'refit')} of {draws:,} found no strict maximum (under separation, "
            "say) and are left out, so the intervals may be too narrow"
        )
    vectors = np.tile(fit.vector, (len(found), 1))
    vectors[:, ~latent] = found
    effects = model.slicer.downstream(s.free for s in model.sites.sites.values() if s.latent)
    varying = {n for n, x in model.sites.deriveds.items() if x in effects or x in model.random}
    kept = tuple(q for q in fit.quantities if q.kind != "latent" and q.name not in varying)
    values = over_draws(partial(_values, model, [q.name for q in kept]), vectors)
    values = {q.name: values[q.name] for q in kept}
    estimates = fit.estimates[fit.entries([q.name for q in kept])]
    return Bootstrap(values, failed, kept, estimates, f"Bootstrap ({kind}): {fit.name}")


def _values(model: ModelGraph, names: list[str], vector: Tensor) -> dict[str, Tensor]:
    found = model.run(vector).values()
    return {name: found[name] for name in names}


def _refit(
    source: RowSource, make: Callable[[Any], ModelGraph], start: np.ndarray, key: Any
) -> Any:
    try:
        found = source.on(make(key)).optimum_from(start)
    except (ValueError, np.linalg.LinAlgError):
        return np.full(len(start), np.nan)
    return found.x if found.proper else np.full(len(start), np.nan)


def _counts(keys: np.ndarray, size: int, skipped: int = 0) -> np.ndarray:
    """For each key, how often each of `size` things is drawn in as many draws with replacement."""
    with eagerly():
        return _tally(keys, size, skipped).numpy()


@partial(Jit, guarded=False, patient=True)
def _tally(keys: Tensor, size: int, skipped: int) -> Tensor:
    bits = random.fold_in(keys[:, None], skipped + ops.arange(size))
    picks = ops.astype((bits >> 32) * size >> 32, int)  # Lemire's (2019) map onto a range.
    return ops.zeros((len(keys), size)).at[ops.arange(len(keys))[:, None], picks].add(1.0)


def _weighting(model: ModelGraph, groups: Any) -> Callable[[np.ndarray], np.ndarray]:
    """A function from keys to the rows' weights. Each set of rows is resampled by itself."""
    sets = structure_of(model).row_sets
    lengths = [model.data.length] if is_cox(model) else [rows.length for rows in sets]
    if groups is None:
        return partial(_by_rows, lengths)
    length = lengths[0] if len(set(lengths)) == 1 else sum(lengths)
    codes = structure_of(model).groups(groups, length).values
    if not codes.any():
        raise ValueError("a cluster bootstrap needs at least two groups")
    return partial(_by_clusters, np.tile(codes, sum(lengths) // length))


def _by_rows(lengths: list[int], keys: np.ndarray) -> np.ndarray:
    return np.hstack([_counts(keys, n, sum(lengths[:i])) for i, n in enumerate(lengths)])


def _by_clusters(codes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return _counts(keys, int(codes.max()) + 1)[:, codes]


def _reweighted(model: ModelGraph, weights: Callable[..., np.ndarray], key: Any) -> ModelGraph:
    return variants.reweighted(model, weights(np.array([key]))[0])


def _repeated(model: ModelGraph, counts: Callable[..., np.ndarray], key: Any) -> ModelGraph:
    rows = np.repeat(np.arange(model.data.length), counts(np.array([key]))[0].astype(int))
    return variants.on_data(model, variants.rows_of(model, rows))


def _together(
    model: ModelGraph,
    weights: Callable[[np.ndarray], np.ndarray],
    keys: np.ndarray,
    start: np.ndarray,
    basis: np.ndarray,
    found: np.ndarray,
    bar: Any,
) -> None:
    """Fill `found` with the refits that can be made many at a time, on all cores or a GPU."""
    sets = structure_of(model).row_sets
    if len(sets) > 1 or (blocks := many.blocks_for(model, sets[0].length)) is None:
        return
    arrays, rows, _ = blocks.packed([np.arange(blocks.rows)])

    def batch(some: slice) -> int:
        own = keys[some]
        by_block = np.zeros((len(own), rows.size))
        by_block[:, : blocks.rows] = weights(own)
        owners, numbers = np.divmod(np.arange(len(own) * len(rows)), len(rows))
        problems = many.Problems(arrays, numbers, by_block.reshape(-1, blocks.length), owners)
        solutions = many.solve(blocks, problems, start, basis, _TOLERANCE)
        found[some][solutions.solved] = solutions.x[solutions.solved]
        return int(solutions.solved.sum())

    for solved in many.in_batches(batch, len(keys), rows.size, model.device):
        bar.update(solved)


def _drawing(fit: PointEstimate, model: ModelGraph) -> Callable[[Any], ModelGraph]:
    """A function from a key to the model on data drawn at the estimates, with new effects."""
    written = model.written  # Summing discrete unknowns out turns their sites into a factor.
    if not written.sites.observations:
        raise ValueError("the model has factors alone, so no data can be drawn; use kind='rows'")
    for name, site in written.sites.observations.items():
        if isinstance(site.distribution, dist.Censored) or site.weights is not None:
            raise ValueError(
                f"site {name!r} has censoring or weights, and the model does not say how those "
                "come about, so new data cannot be drawn; use kind='rows'"
            )
        if site.value in written.moving:
            raise ValueError(
                f"site {name!r} observes a value made from unknowns, as a residual or an imputed "
                "column is, so its draws are not new data; use kind='rows'"
            )
    params = {q.name: fit.params[q.name] for q in fit.quantities if q.kind == "param"}
    simulate(model, params, None, 0)  # It warns, once, of what draws cannot allow for.
    return partial(_drawn, model, params)


def _drawn(model: ModelGraph, params: dict[str, Any], key: Any) -> ModelGraph:
    drawn = simulate(model, params, None, key, quiet=True, coded=True)
    return variants.with_responses(model, drawn)


def _regrouping(fitted: ModelGraph, groups: Any) -> Callable[[Any], ModelGraph]:
    """A function from a key to the model on resampled clusters, each copy with its own effects.

    Without `groups`, each row is a cluster.
    """
    model, by_row = variants.without_gaps(fitted), groups is None
    if by_row and _has_shared_effects(model):
        raise ValueError(
            "rows share the random effects of a group, a smooth or a process, so they cannot be "
            "resampled one by one; use kind='parametric', or kind='cluster' with groups="
        )
    length = variants.require_one_table(model, "bootstrap" if by_row else "a cluster bootstrap")
    warn_if_changed(fitted.written)  # Each refit traces it again.
    codes = np.arange(length) if by_row else read_groups(groups, model.data.rows, length).values
    members = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])

    def is_nested(own: np.ndarray | None) -> bool:
        if own is None or own.shape[:1] != codes.shape:
            return False
        return len(np.unique(own.T * len(members) + codes)) == len(np.unique(own))

    grouping = {u.by for u in model.layout.unknowns.values() if u.latent and u.by}
    nested = [name for name in grouping if is_nested(model.data.columns[name].numpy())]
    free = [x for x in nested if x in open_ended(model) and variants.is_exchangeable(model, x)]
    linked = not all(_effects_by_row(model).values())
    if linked or free != nested or any(map(is_nested, _other_lookups(model, nested))):
        raise ValueError(
            "each copy of a cluster needs random effects of its own, so they must be independent, "
            "and declared with by= a column that does nothing but look them up (unlike ar1, or a "
            "table with an entry for each group); use kind='parametric'"
        )
    return partial(_regrouped, fitted, members, nested)


def _effects_by_row(model: ModelGraph) -> dict[str, bool]:
    """The random effects that have an entry for each row, and whether those are independent."""
    structure, unknowns = structure_of(model), model.layout.unknowns
    return {
        name: structure.arrays_by_position(name, along) is not None
        for x, along in structure.reach.leaves
        if (name := structure.unknowns.get(x)) and unknowns[name].latent
    }


def _has_shared_effects(model: ModelGraph) -> bool:
    """Whether any random effect is neither a row's own, nor that of a level with one row."""
    own = _effects_by_row(model)
    repeats = lambda by: np.bincount(model.data.columns[by].numpy().ravel()).max() > 1
    return any(
        repeats(u.by) if u.by in model.data.columns else not own.get(name)
        for name, u in model.layout.unknowns.items()
        if u.latent
    )


def _other_lookups(model: ModelGraph, columns: list[str]) -> list[np.ndarray | None]:
    """The indices by which rows pick random effects, but for those made from `columns`."""
    structure = structure_of(model)
    model, downstream = structure.model, structure.slicer.downstream
    tables = (
        downstream(s.free for s in model.sites.sites.values() if s.latent) - structure.from_rows
    )
    others = structure.from_rows - downstream(model.columns[name] for name in columns)
    lookups = [n for n in model.graph.nodes if n.primitive is gather_p and n.inputs[0] in tables]
    return model.settled(x for node in lookups for x in node.inputs[1:] if x in others)


def _regrouped(model: ModelGraph, members: list[np.ndarray], nested: list[str], key: Any) -> Any:
    counts = _counts(np.array([key]), len(members))[0].astype(int)
    picked = [members[i] for i in np.repeat(np.arange(len(members)), counts)]
    copies = np.repeat(np.arange(len(picked)), [len(rows) for rows in picked])
    data = variants.rows_of(model, np.concatenate(picked))
    columns, levels = dict(data.columns), dict(data.levels)
    for name in nested:
        pairs, codes = np.unique(columns[name].numpy() * len(picked) + copies, return_inverse=True)
        columns[name], levels[name] = hold(codes, model.definition.device), tuple(range(len(pairs)))
    return variants.on_data(model, replace(data, columns=columns, levels=levels))

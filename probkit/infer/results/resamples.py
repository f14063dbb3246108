"""The data of a bootstrap's refits, each from its own key: resampled, or drawn from the model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from probkit.compiler import Jit
from probkit.core import ops, random
from probkit.core.batching import vmap
from probkit.core.context import eagerly
from probkit.core.dtypes import uint64
from probkit.core.ops.lookup import gather_p
from probkit.core.tensor import Tensor
from probkit.core.tracing import Spec
from probkit.core.variable import Variable
from probkit.infer.data.columns import hold, read_groups
from probkit.infer.fitting import many
from probkit.infer.fitting.blocks import Blocks, Packed
from probkit.infer.graph import variants
from probkit.infer.graph.new_rows import open_ended
from probkit.infer.graph.observed import is_cox
from probkit.infer.graph.prediction import warn_if_changed
from probkit.infer.graph.programs import Function, ModelProgram
from probkit.infer.graph.simulation import drawing, simulate
from probkit.infer.graph.structure import structure_of
from probkit.infer.graph.subsets import is_short
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.sampling.blocks import in_blocks

Weighting = Callable[[np.ndarray], np.ndarray]
_DRAWN_A_CALL = 2**15  # Responses, which take some twenty times as long as the call itself.


class Batches(NamedTuple):
    """Refits of so many `rows` on one program of `blocks`. `jobs` gives those of many keys."""

    blocks: Blocks
    rows: int
    jobs: Callable[[np.ndarray], Packed]


class Resamples(NamedTuple):
    """`model` gives a key's model, and can be pickled. `batches` makes those, if it can."""

    model: Callable[[Any], ModelGraph]
    batches: Callable[[], Batches | None] = lambda: None


def resampled(model: ModelGraph, groups: Any) -> Resamples:
    """Rows, or whole `groups` of them, drawn with replacement."""
    if model.layout.latent.any() or variants.imputed_columns(model):
        return Resamples(_regrouping(model, groups))
    if is_cox(model):  # Risk sets couple its rows' terms, but the rows can be drawn.
        return Resamples(partial(_repeated, model, _weighting(model, groups)))
    structure_of(model).require_independent("bootstrap")
    weights = _weighting(model, groups)
    return Resamples(
        partial(_reweighted, model, weights), partial(_weighted_batches, model, weights)
    )


def _counts(keys: np.ndarray, size: int, skipped: int = 0) -> np.ndarray:
    """For each key, how often each of `size` things is drawn in as many draws with replacement."""
    with eagerly():
        return _tally(keys, size, skipped).numpy()


@partial(Jit, guarded=False, patient=True)
def _tally(keys: Tensor, size: int, skipped: int) -> Tensor:
    bits = random.fold_in(keys[:, None], skipped + ops.arange(size))
    picks = ops.astype((bits >> 32) * size >> 32, int)  # Lemire's (2019) map onto a range.
    return ops.zeros((len(keys), size)).at[ops.arange(len(keys))[:, None], picks].add(1.0)


def _weighting(model: ModelGraph, groups: Any) -> Weighting:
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


def _reweighted(model: ModelGraph, weights: Weighting, key: Any) -> ModelGraph:
    return variants.reweighted(model, weights(np.array([key]))[0])


def _repeated(model: ModelGraph, counts: Weighting, key: Any) -> ModelGraph:
    rows = np.repeat(np.arange(model.data.length), counts(np.array([key]))[0].astype(int))
    return variants.on_rows(model, rows)


def _weighted_batches(model: ModelGraph, weights: Weighting) -> Batches | None:
    if len(structure_of(model).row_sets) > 1 or (blocks := many.blocks_for(model)) is None:
        return None
    return Batches(blocks, blocks.rows, lambda keys: blocks.repeated(weights(keys), {}))


def simulated(model: ModelGraph, params: dict[str, Any]) -> Resamples:
    """Data drawn at `params`, with new random effects."""
    written = model.written  # Summing discrete unknowns out turns their sites into a factor.
    if not written.sites.observations:
        raise ValueError("the model has factors alone, so no data can be drawn; use kind='rows'")
    for name, site in written.sites.observations.items():
        if site.censoring or site.weights is not None:
            raise ValueError(
                f"site {name!r} has censoring or weights, and the model does not say how those "
                "come about, so new data cannot be drawn; use kind='rows'"
            )
        if site.value in written.moving:
            raise ValueError(
                f"site {name!r} observes a value made from unknowns, as a residual or an imputed "
                "column is, so its draws are not new data; use kind='rows'"
            )
    simulate(model, params, None, 0)  # It warns, once, of what draws cannot allow for.
    return Resamples(partial(_drawn, model, params), partial(_drawn_batches, model, params))


def _drawn(model: ModelGraph, params: dict[str, Any], key: Any) -> ModelGraph:
    return variants.with_responses(model, drawing(model.written, params, coded=True)(key))


def _drawn_batches(model: ModelGraph, params: dict[str, Any]) -> Batches | None:
    """The responses are traced as Variables, so that no work on them is folded into constants."""
    if model.layout.latent.any():
        return None
    one, sites = drawing(model.written, params, coded=True), model.written.sites.observations
    held = {name: Variable(x, dtype=float) for name, x in one(0).items() if name in sites}
    blocks = many.blocks_for(redrawn := variants.with_responses(model, held))
    if blocks is None or not {*held.values()} <= {*blocks.variables}:
        own = [*held.values()]  # A series is one job.
        blocks = many.blocks_for(redrawn, own=own, whole=True) if is_short(model) else None
    if blocks is None:
        return None
    rows = max(blocks.rows, *[x.size for x in held.values()])
    responses = lambda key: [*map(one(key).__getitem__, held)]
    program = ModelProgram(responses, Spec((), uint64, model.device))
    # Never interpreted, so that a seed gives the same digits whatever has been compiled before.
    code = program.compiled(_for_each_key, patient=False)
    drawn = in_blocks(code, max(_DRAWN_A_CALL // rows, 1))

    def jobs(keys: np.ndarray) -> Packed:
        return blocks.repeated(np.ones((len(keys), 1)), dict(zip(held.values(), drawn(keys))))

    return Batches(blocks, rows, jobs)


def _for_each_key(program: Function, keys: Tensor) -> list[Tensor]:
    return vmap(program)(keys)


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

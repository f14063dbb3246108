"""The fitted graph, run again by row.

Whatever a row needs whole, such as a statistic of the data, keeps its fitted value. The unknowns
of a new row or level come from their prior. A row that a `by=` column names has that level's.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from probkit.core import ops
from probkit.core.ops.lookup import gather_p
from probkit.core.ops.shaping import slice_axis
from probkit.core.structure.replay import Replay, take
from probkit.core.structure.slicing import Along, Reach, Slicer, Wanted
from probkit.core.tensor import Tensor, TensorLike
from probkit.infer.data.columns import Data, lacking, same_values
from probkit.infer.graph.layout import Layout
from probkit.infer.graph.links import carriers, sharing
from probkit.infer.graph.new_rows import open_ended
from probkit.infer.graph.predictor import OwnUnknowns, Predictor, is_process, is_uncertain
from probkit.infer.graph.sites import Run, Site
from probkit.infer.graph.structure import RowSet, is_foreign, structure_of
from probkit.infer.graph.trace import ModelGraph

Needed = tuple[Tensor, Along | None]


class NotByRow(Exception):
    """The graph cannot be run on other rows. `across` says that it computes across its own."""

    def __init__(self, across: bool = False) -> None:
        self.across = across


class ByRow(Predictor):
    """The graph at the rows of `new`, or else at the fitted ones.

    `what` is "laws" for the observed sites' distributions, "densities" for those with their data
    and the factors, or "derived".
    """

    def __init__(self, model: ModelGraph, new: Data | None, what: str) -> None:
        self.structure = structure_of(model)
        self.model, self.new, self.what = self.structure.model, new, what
        self.counts: dict[Hashable, int] = {}  # Of rows by row set, and of levels by column.
        self.slicer = Slicer(self.model.graph, self._new_levels())
        super().__init__(self.model, self._count_rows())
        self.window: np.ndarray | None = None
        self.layout = self.model.layout  # Of the vectors that it is run at.
        self.drawn: dict[Wanted, Site] = {}
        self.named: dict[Wanted, Tensor] = {}  # The level of each row that meets a `by=` unknown.
        self.ways = dict(self._wanted())
        self.reach = self._follow()
        if new is not None:
            self._require_rows_alone(new)
            self.columns = self._checked_columns(new)
            self.fresh = self._fresh_rows()
            self._check_unknowns()

    def _new_levels(self) -> dict[Tensor, Along]:
        """The indices that are codes of a column with new levels."""
        model, ways = self.model, {}
        for name, levels in self.new.levels.items() if self.new else ():
            if len(levels) > (count := len(model.data.levels[name])) and name in model.columns:
                self.counts[name], ways[name] = len(levels), Along(sharing(model, name)[0], count)
        found = carriers(model, [*ways]) if ways else {}
        return {x: ways[min(names)] for x, names in found.items()}

    def _count_rows(self) -> int:
        """A set of rows about which the new data say nothing stays, unless all would."""
        sets, new, counts = self.structure.row_sets, self.new, {}
        for rows in sets if new else ():
            lengths = {
                name: (*np.shape(new.columns[name]), -1)[axis]  # type: ignore[union-attr]
                for name, axis in self.structure.columns_of(rows).items()
                if name in new.columns  # type: ignore[union-attr]
            }
            if len(set(lengths.values())) > 1:
                cure = "; a lookup table that passes through NumPy must be read from outside"
                cure *= not lengths.keys().isdisjoint(self.structure.cut_by_length)
                raise ValueError(f"the new columns differ in length: {lengths}{cure}")
            if lengths:
                name = max(lengths, key=self._entries_a_row)  # One that is not read shows none.
                length, each = lengths[name], self._entries_a_row(name)
                if length % each:
                    raise ValueError(
                        f"the model reshapes every {each} entries of {name!r} into one row, so "
                        f"the new columns' length must be a multiple of {each}, not {length}"
                    )
                counts[rows] = length // each
        self.counts |= counts or {rows: new.length if new else rows.length for rows in sets}
        return max([self.counts.get(rows, rows.length) for rows in sets], default=0)

    def _entries_a_row(self, name: str) -> int:
        """More than one in a long table, as for each chooser's options in `x.reshape(-1, 4)`."""
        column = self.model.columns[name]
        leaves = self.structure.reach.leaves
        return next((x.shape[a.axis] // a.count for x, a in leaves if x is column), 1)

    def _wanted(self) -> Iterator[Needed]:
        run, structure = self.model.sites, self.structure
        if self.what == "derived":
            for x in run.deriveds.values():
                along = structure.rows_along(x)
                if along is None and not structure.row_columns.keys().isdisjoint(
                    structure.sources([x])
                ):
                    raise NotByRow  # A total over rows is one over the new rows.
                yield x, along if along and along.label in self.counts else None
            return
        for name, site in (run.observations | (run.factors if self.what != "laws" else {})).items():
            if (rows := structure.rows.get(name)) is None:
                raise NotByRow
            if name in run.factors:
                ways = {run.factors[name]: rows.along}
            elif (ways := structure.arrays_by_position(name, rows.along)) is None:  # type: ignore[assignment]
                raise NotByRow
            for x in self.model.substitute.tensors(self._part(site)):
                yield x, ways.get(x) if rows in self.counts else None

    def _part(self, site: Any) -> Any:
        return site.unobserved() if self.what == "laws" else site

    def _follow(self) -> Reach:
        """Walk back from what is wanted, and on through the priors of unknowns that are drawn."""
        unknowns = self.structure.unknowns
        while True:
            reach = self.slicer.reach([(x, a) for x, a in self.ways.items() if a], unknowns)
            seen = self.drawn.keys() | self.named.keys()
            own = [key for key in reach.leaves if key[0] in unknowns and key not in seen]
            if self.new is None or not own:
                break
            for x, along in own:
                site = self.model.sites.sites[unknowns[x]]
                if (codes := self._levels_of_rows(site, along, self.new)) is not None:
                    self.named[x, along] = codes
                    if site.by not in self.counts:
                        continue
                self.drawn[x, along] = site
                if _extends(site, along):
                    self.ways |= _ways_of_process(site, along, self.model.substitute.tensors)
                    continue
                what = "row" if isinstance(along.label, RowSet) else "level"
                if site.prior is None:
                    raise OwnUnknowns(site.name, what, "no prior")
                if (ways := self.structure.arrays_by_position(site.name, along)) is None:
                    raise OwnUnknowns(site.name, what, "one joint prior for them all")
                arrays = self.model.substitute.tensors((site.prior, site.support))
                self.ways |= {y: ways.get(y) for y in arrays}
        if reach.rigid and self.new is None:
            raise NotByRow
        return reach

    def _levels_of_rows(self, site: Site, along: Along, new: Data) -> Tensor | None:
        """The new rows' codes, if they meet the unknown's levels and its column names them."""
        rows, structure = along.label, self.structure
        if not isinstance(rows, RowSet) or along.axis or _extends(site, along):
            return None
        if site.by is None or (codes := new.columns.get(site.by)) is None:
            return None
        labels = site.by in structure.columns_of(rows) and structure.lists_levels(site.by)
        if labels and along.count == site.shape[0]:
            return codes
        if (codes.numpy() < site.shape[0]).any():
            self.unplaced.append(site.name)
        return None

    @property
    def whole(self) -> list[Tensor]:
        """The values that are needed whole."""
        extended = [site.prior for (_, along), site in self.drawn.items() if _extends(site, along)]
        wanted = [x for x, along in self.ways.items() if along is None]
        return [*self.reach.whole, *wanted, *self.model.substitute.tensors(extended)]

    def _lacks_group_statistic(self, new: Data) -> bool:
        """Whether new rows look up what was worked out by level, at one that no fitted row had."""
        model, names = self.model, set()
        codes = carriers(model, [name for name in model.data.levels if name in new.columns])
        for node in map(self.slicer.nodes.get, self.slicer.upstream(self.ways) if codes else ()):
            if node and node.primitive is gather_p:
                table, *indices = node.inputs
                read = self.slicer.upstream([table])
                hidden = () if table in model.moving else model.released
                own = {name for x in indices for name in codes.get(x, ())}
                names |= {name for name in own if model.columns[name] in read or name in hidden}
        pairs = [(new.columns[name], model.data.columns[name]) for name in names]
        return any(
            isinstance(b, Tensor) and not np.isin(a.numpy(), b.numpy()).all() for a, b in pairs
        )

    def _require_rows_alone(self, new: Data) -> None:
        structure, reach, released = self.structure, self.reach, bool(self.model.released)
        mixed = any(
            isinstance(along.label, RowSet) and along.count > 1 and not is_foreign(node)
            for (_, along), node in reach.blocked.items()
        )
        # Whether these are the fitted rows' values or the new ones', only the user knows.
        mixed |= any(
            structure.row_axis(x) is not None for x in structure.from_rows & {*reach.whole}
        )
        mixed |= self._lacks_group_statistic(new)
        renewed = {
            x
            for rows in structure.row_sets
            if rows in self.counts
            for x in structure.columns_of(rows)
        }
        sites = self.model.sites.observations | self.model.sites.factors
        staying = [sites[name] for name, rows in structure.rows.items() if rows not in self.counts]
        kept = self.ways.keys() & self.model.substitute.tensors(staying)
        if not renewed.isdisjoint(structure.sources(kept)):
            raise NotByRow(mixed)  # A site's rows are picked from the others, as by `y[seen]`.
        constants = structure.constants(reach, by_value=not released)
        if mixed or constants or reach.blocked or reach.rigid:
            raise NotByRow(mixed or bool(constants and not released))

    def _checked_columns(self, new: Data) -> dict[Tensor, Tensor]:
        """The new values of the columns that are needed by position."""
        model, found = self.model, {}
        names = {x: name for name, x in model.columns.items()}
        for x, along in self.reach.leaves:
            if (name := names.get(x)) is None:
                continue
            if name not in new.columns:
                raise lacking(name, new.rows, grouping=name in open_ended(model))
            value, shape = new.columns[name], along.resized(x.shape, self.counts[along.label])
            if np.shape(value) != shape and name in new.sparse:
                raise NotByRow  # Some row has more entries than any fitted one.
            if np.shape(value) != shape:
                raise ValueError(f"column {name!r} must have shape {shape}, not {np.shape(value)}")
            exact = x.dtype.kind == "f" or same_values(ops.astype(value, x.dtype), value)
            found[x] = ops.astype(value, x.dtype if exact else float)
        summary = lambda x: self.slicer.reduces(x) and x not in model.moving
        used = self.slicer.upstream(self.whole, summary)
        for name, value in new.columns.items():
            column = model.columns.get(name)
            whole = column is None or (column in used and column not in found)
            if (
                whole
                and name not in self.structure.row_columns
                and not same_values(value, model.data.columns.get(name))
            ):
                raise NotByRow  # A number or a table that the function is given has changed.
        return found

    def _check_unknowns(self) -> None:
        run, used = self.model.sites, self.slicer.upstream(self.ways)
        drawn = {x for x, _ in self.drawn}
        if any(s.by in self.counts and s.value in used - drawn for s in run.sites.values()):
            raise NotByRow  # Its levels are read in some other way than by looking them up.
        both = any(isinstance(a, RowSet) != isinstance(b, RowSet) for a, b in self.reach.links)
        if both and self.fresh:
            raise NotByRow  # A new level's entry is both looked up and met by position.
        factors = [*run.prior_factors.values(), *run.factors.values()]
        linked = self.slicer.upstream(factors) & drawn
        self.linked = [name for name, site in run.sites.items() if site.value in linked]

    def _fresh_rows(self) -> dict[str, np.ndarray]:
        found, structure = {}, self.structure
        names = {x: name for name, x in self.model.columns.items()}
        results: dict[str, Any] = {n: (r, structure.terms[n]) for n, r in structure.rows.items()}
        if self.what == "derived":
            deriveds = self.model.sites.deriveds.items()
            results = {name: (way.label, x) for name, x in deriveds if (way := self.ways[x])}
        for name, (rows, result) in results.items():
            mask = np.zeros(self.counts.get(rows, rows.length), bool)
            read = self.slicer.upstream([result])
            for (x, along), site in self.drawn.items():
                if x not in read or (_extends(site, along) and not is_uncertain(site.prior)):
                    continue
                for column, way in self.reach.leaves:
                    shares = column in names and along.label in sharing(self.model, names[column])
                    if shares and way.label == rows:
                        places = np.nonzero(self.columns[column].numpy() >= along.count)[way.axis]
                        mask[places // way.inner % len(mask)] = True
                if along.label == rows:
                    named = self.named.get((x, along))
                    mask |= named is None or named.numpy() >= along.count
            if mask.any():
                found[name] = mask
        return found

    def blocks(self, size: int) -> list[Predictor]:
        if self.length <= size or len(self.structure.row_sets) > 1:
            return [self]
        return [*map(self.at, np.split(np.arange(self.length), range(size, self.length, size)))]

    def at(self, rows: np.ndarray) -> Predictor:
        """The same at some of its rows, which must be one set."""
        part = copy.copy(self)
        part.window, part.length = rows if self.window is None else self.window[rows], len(rows)
        part.counts = self.counts | {self.structure.row_sets[0]: part.length}
        return part

    def row_axis(self, name: str) -> int | None:
        if self.what != "derived":
            return 0
        along = self.ways[self.model.sites.deriveds[name]]
        return along.axis if along else None

    def reading(self, layout: Layout) -> Predictor | None:
        read = self.slicer.upstream([*self.whole, *[x for x, _ in self.named]])
        read |= {
            site.free for (_, a), site in self.drawn.items() if not isinstance(a.label, RowSet)
        }
        others = {
            s.free for name, s in self.model.sites.sites.items() if name not in layout.unknowns
        }
        if self.new is None or read & others:
            return None
        shorter = copy.copy(self)
        shorter.layout = layout
        return shorter

    def run(self, vector: TensorLike, key: Tensor | None = None) -> Run:
        sites, replay = self.model.sites, _AtRows(self, vector, key)
        fill = lambda part: self.model.substitute(part, replay.wanted)
        if self.what == "derived":
            return Run(deriveds=fill(sites.deriveds), derived_supports=fill(sites.derived_supports))
        run = Run(factors={} if self.what == "laws" else fill(sites.factors))
        for name, site in sites.observations.items():
            shape = (self.counts.get(self.structure.rows[name], site.shape[0]), *site.shape[1:])
            run.observations[name] = fill(replace(self._part(site), shape=shape))
        return run


def narrowed(predictor: Predictor, masks: Mapping[str, np.ndarray]) -> tuple[Predictor, Any]:
    """A predictor for at least the rows that some results' `masks` mark, and an index of those."""
    by_row = all(x.ndim and predictor.row_axis(name) is not None for name, x in masks.items())
    if not (by_row and isinstance(predictor, ByRow) and len(predictor.structure.row_sets) == 1):
        return predictor, slice(None)
    rows = np.unique(np.concatenate([x.nonzero()[0] for x in masks.values()]))
    return predictor.at(rows), rows


def _extends(site: Site, along: Along) -> bool:
    """Whether the new rows are new points of a process."""
    points = Along(along.label, site.shape[-1], len(site.shape) - 1)
    return is_process(site) and isinstance(along.label, RowSet) and along == points


def _ways_of_process(site: Site, along: Along, tensors: Any) -> dict[Tensor, Along | None]:
    x, loc = site.prior.x, site.prior.loc
    ways = dict.fromkeys(tensors((site.prior, site.support))) | {x: along.on(0)}
    return ways | ({loc: along.on(loc.ndim - 1)} if loc.shape[-1:] == x.shape[:1] else {})


class _AtRows(Replay):
    """The graph's values at a predictor's rows."""

    def __init__(self, predictor: ByRow, vector: TensorLike, key: Tensor | None) -> None:
        known = predictor.model.inputs(vector, key, layout=predictor.layout)
        super().__init__(predictor.slicer, known, predictor.counts)
        self._predictor, self._key = predictor, key
        self._ends = {*predictor.reach.leaves, *predictor.reach.blocked}

    def wanted(self, x: Tensor) -> Tensor:
        return self(x, self._predictor.ways.get(x))

    def given(self, x: Tensor, along: Along | None) -> Tensor | None:
        predictor = self._predictor
        if along is None or (x, along) not in self._ends:
            return None
        if (codes := predictor.named.get((x, along))) is not None:
            return self._named(x, along, codes)
        if site := predictor.drawn.get((x, along)):
            return self._drawn(site, along)
        value = self(x) if predictor.new is None else predictor.columns.get(x)
        if value is None or predictor.window is None or not isinstance(along.label, RowSet):
            return value
        return take(
            value, along._replace(count=along.count * value.size // x.size), predictor.window
        )

    def _named(self, x: Tensor, along: Along, codes: Tensor) -> Tensor:
        """Each row's fitted entry, or a draw of its own if its level is new."""
        if (window := self._predictor.window) is not None:
            codes = take(codes, along._replace(count=len(codes)), window)
        table = self(x)
        if site := self._predictor.drawn.get((x, along)):
            table = ops.concat([table, self._drawn(site, along)])
            own = along.count + ops.arange(len(codes), device=codes.device)
            codes = ops.where(codes < along.count, codes, own)
        return table[codes]

    def _drawn(self, site: Site, along: Along) -> Tensor:
        prior, support = self._predictor.model.substitute((site.prior, site.support), self.wanted)
        if _extends(site, along):
            fitted = self._predictor.model.substitute(replace(site, value=None), self)
            return self._predictor.extended(fitted, prior, self._key)
        shape = along.resized(site.shape, self.counts[along.label])
        value = self._predictor.new_value(
            replace(site, prior=prior, support=support, shape=shape), self._key
        )
        if isinstance(along.label, RowSet):
            return value
        new = slice_axis(value, along.axis, along.count, None)
        return ops.concat([self(site.value), new], axis=along.axis)

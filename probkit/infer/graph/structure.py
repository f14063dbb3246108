"""What a model's graph shows: which axes run over rows, and whether rows are independent.

Axes are followed back from each site's first batch axis. A value is then by row, global, a
statistic (the data reduced over rows) or coupled (a scan, a shift or a lookup along rows).
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from probkit.core.context import searching
from probkit.core.graph import Graph
from probkit.core.ops.lookup import gather_p
from probkit.core.primitive import Node
from probkit.core.structure.axes import Unification, read_by_step
from probkit.core.structure.makers import inlined
from probkit.core.structure.replay import Replay
from probkit.core.structure.slicing import Along, Reach, Slicer, Wanted, is_uniform
from probkit.core.tensor import Tensor
from probkit.core.tracing import Follower
from probkit.infer.data.columns import read_groups
from probkit.infer.data.reading import Column
from probkit.infer.graph.trace import ModelGraph, record
from probkit.infer.messages import listed, warn


class RowSet(NamedTuple):
    """Sites whose densities have an entry for each of the same rows."""

    sites: tuple[str, ...]
    length: int

    @property
    def along(self) -> Along:
        """Those rows, along a first axis."""
        return Along(self, self.length)


def with_densities(model: ModelGraph) -> ModelGraph:
    """The graph extended by each site's log density, which is among its `extras`.

    Each array of a distribution passes through an alias, so that the way in which the density
    uses it shows which of its axes, if any, runs over rows.
    """

    def body(trace: Follower, columns: Any, unknown: Any) -> Any:
        known = model.inputs(columns=columns)
        for x, source in model.outside.items():
            known[x, None] = trace.first_read(source)
        known |= {(s.free, None): unknown(s.free.shape) for s in model.sites.sites.values()}
        run = model.substitute(model.sites, Replay(model.slicer, known))
        aliased = lambda part: model.substitute(part, lambda x: trace.alias(x) if x.ndim else x)
        run.observations, densities = aliased(run.observations), dict(run.factors)
        for name, site in run.sites.items():
            if site.prior is not None and site.shape:
                site.prior, site.support = aliased((site.prior, site.support))
                densities[name] = site.prior.log_prob(site.value)
        densities |= {n: o.log_prob() for n, o in run.observations.items() if o.value is not None}
        return run, densities

    with searching():
        found = record(model.definition, model.data, body)
    found = replace(found, graph=inlined(found.graph), released=found.released | model.released)
    found.layout = model.layout
    return found


class Structure:
    """The analysis of one model. `model` is its graph `with_densities`."""

    def __init__(self, model: ModelGraph) -> None:
        self._shares_discrete = model.enumeration and not model.enumeration.by_row
        self.model = model = with_densities(model)
        self.slicer, run = model.slicer, model.sites
        names = [name for name in (*run.observations, *run.factors) if name in model.extras]
        self.terms = {name: model.extras[name] for name in names}
        self.row_sets = self._find_row_sets()
        self.rows = {name: rows for rows in self.row_sets for name in rows.sites}
        self.reach = self.follow((self.terms[name], r.along) for name, r in self.rows.items())

    def follow(self, wanted: Iterable[Wanted], slicer: Slicer | None = None) -> Reach:
        """What values are made from, position by position, as far back as the unknowns."""
        return (slicer or self.slicer).reach(wanted, self.unknowns)

    @cached_property
    def unknowns(self) -> dict[Tensor, str]:
        """The name of each unknown's value."""
        return {site.value: name for name, site in self.model.sites.sites.items()}

    def _find_row_sets(self) -> list[RowSet]:
        """Sites share rows if they share a value by row, or read columns of one table."""
        wanted = [(x, Along(name, len(x))) for name, x in self.terms.items() if x.ndim]
        reach, columns = self.follow(wanted), set(self.model.columns.values())
        links = list(reach.links)
        if self.model.data.aligned:
            plain = [a.label for x, a in reach.leaves if x in columns and a[1:] == (len(x), 0, 1)]
            links += pairwise(plain)
        sets: dict[Hashable, list[Any]] = {along.label: [along.label] for _, along in wanted}
        for a, b in links:
            if sets[a] is not sets[b]:
                sets[a] += sets[b]
                sets.update(dict.fromkeys(sets[b], sets[a]))
        distinct = {id(names): tuple(names) for names in sets.values()}.values()
        return [RowSet(names, len(self.terms[names[0]])) for names in distinct]

    def arrays_by_position(self, name: str, along: Along) -> dict[Tensor, Along] | None:
        """Which arrays of a site run along an axis of its density. None if that is not known."""
        run, term = self.model.sites, self.model.extras.get(name)
        if term is None or along.axis >= term.ndim or along.inner > 1:
            return None
        site = run.sites.get(name)
        part = (site.prior, site.support, site.value) if site else run.observations[name]
        arrays = set(self.model.substitute.tensors(part))
        reach = self.slicer.reach([(term, along)], arrays)
        found = {x: way for x, way in reach.leaves if x in arrays}
        twice = len(found) < sum(x in arrays for x, _ in reach.leaves)
        hidden = any(x not in arrays and not is_uniform(x, way) for x, way in reach.leaves)
        mixed = not self.slicer.upstream(reach.whole, arrays.__contains__).isdisjoint(found)
        return None if reach.blocked or twice or hidden or mixed else found

    @cached_property
    def axes(self) -> Unification:
        """The classes of axes that the graph ties together.

        A mapping's `by=` column that is never read, and lists its levels, runs along its unknowns.
        """
        model, found = self.model, Unification(self.model.graph)
        read = self.slicer.upstream(model.graph.outputs)
        for site in () if model.data.aligned else model.sites.sites.values():
            if site.by and self.lists_levels(site.by) and model.columns[site.by] not in read:
                found.tie((model.columns[site.by], 0), (site.value, 0))
        for steps, table, axis in read_by_step(self.slicer):
            found.tie((steps, 0), (table, axis))
        return found

    def lists_levels(self, name: str) -> bool:
        """Whether a column has each of its levels once, in order. A file holds only its shape."""
        data = self.model.data
        x, every = data.columns[name], np.arange(len(data.levels[name]))
        return np.array_equal(x.numpy(), every) if isinstance(x, Tensor) else x.shape == every.shape

    @cached_property
    def _row_classes(self) -> set[Any]:
        model = self.model
        observed = [o.value for o in model.sites.observations.values() if o.value is not None]
        # Where there are only totals, their columns are all the data.
        sources = self.slicer.upstream(observed if observed or self.rows else self.terms.values())
        columns = [x for x in model.columns.values() if model.data.aligned or x in sources]
        by_position = {x: along.axis for x, along in self.reach.leaves}
        firsts = [x for x in (*self.terms.values(), *observed, *columns) if x.ndim]
        found = {self.axes.find(x, by_position.get(x, 0)) for x in firsts}
        found.update(self.axes.find(x, 0) for rows in self.row_sets for x in self._hidden(rows))
        for x, along in self.reach.reached:
            node = self.slicer.nodes.get(x)
            fixed = (
                node and node.primitive is gather_p and node.inputs[1] not in self.slicer.varying
            )
            if node and fixed and len(node.inputs[0]) == along.count:  # It may reorder the rows.
                found.add(self.axes.find(node.inputs[0], 0))
        return found

    def _hidden(self, rows: RowSet) -> list[Tensor]:
        """Columns that may run over these rows, since they pass through the user's own code."""
        return [x for x in self._unseen if len(x) == rows.length]

    @cached_property
    def _unseen(self) -> set[Tensor]:
        model, nodes = self.model, self.slicer.nodes
        foreign = self.slicer.upstream(x for x, node in nodes.items() if is_foreign(node))
        # What has left for NumPy or Python can only come back by row as an array, or be joined.
        arrays = (x for x in constants_of(model.graph) if any(x._data.strides))
        released = model.released if self.reach.blocked or any(x.size > 1 for x in arrays) else ()
        return {x for name, x in model.columns.items() if name in released or x in foreign}

    def row_axis(self, x: Tensor) -> int | None:
        """The first axis of `x` that is tied to rows, or to a part of them."""
        tied = [self.axes.find(x, axis) in self._row_classes for axis in range(x.ndim)]
        return tied.index(True) if any(tied) else None

    @cached_property
    def row_columns(self) -> dict[str, int]:
        """The columns that run over rows, and along which axis. The others are global."""
        found = {name: self.row_axis(x) for name, x in self.model.columns.items()}
        return {name: axis for name, axis in found.items() if axis is not None}

    def tables(self, names: Iterable[str]) -> list[str]:
        """Those columns whose first axis does not run over rows, and that are more than summed."""
        model = self.model
        summary = lambda x: self.slicer.reduces(x) and x not in model.moving
        used = self.slicer.upstream(model.graph.outputs, summary)
        return [n for n in names if model.columns.get(n) in used and self.row_columns.get(n) != 0]

    @cached_property
    def cut_columns(self) -> dict[str, int]:
        """The `row_columns`, and any as long whose use by row the graph could not show."""
        model, read = self.model, self.slicer.upstream(self.model.graph.outputs)
        summed = {name for name in model.released if model.columns[name] not in self._unseen}
        unseen = [n for n in self._alike if model.columns[n] not in read and n not in summed]
        return dict.fromkeys(unseen, 0) | self.row_columns

    @cached_property
    def table_length(self) -> int:
        """How many rows all the `cut_columns` have. Lookup tables may outnumber them."""
        return min((self.model.columns[n].shape[a] for n, a in self.cut_columns.items()), default=0)

    @cached_property
    def _alike(self) -> list[str]:
        columns = self.model.columns
        lengths = {columns[name].shape[axis] for name, axis in self.row_columns.items()}
        return [name for name, x in columns.items() if {len(x)} == lengths]

    @cached_property
    def cut_by_length(self) -> list[str]:
        """A mapping's `cut_columns` that the user's own code reads, and only that ties to rows."""
        model, cut, tied = self.model, self.cut_columns, self._site_classes()
        hidden = model.released | {n for n, x in model.columns.items() if x in self._unseen}
        unseen = [] if model.data.aligned or len(cut) < 2 else cut.keys() & hidden
        return sorted(n for n in unseen if self.axes.find(model.columns[n], cut[n]) not in tied)

    @cached_property
    def entries_a_row(self) -> int:
        """How many of a long table's rows in turn make one, as in `x.reshape(-1, 4)`; else 1."""
        columns = set(self.model.columns.values())
        ways = [(x.shape[a.axis] // a.count, a.inner) for x, a in self.reach.leaves if x in columns]
        return ways[0][0] if len({n for way in ways for n in way}) == 1 else 1

    def groups(self, groups: Any, length: int) -> Column:
        """A code for each of `length` rows, from a column's name or from labels."""
        return read_groups(groups, self.model.data.rows, length, self.entries_a_row)

    def warn_of_uncut(self, purpose: str) -> None:
        """Warn of a column, or a number such as N, that only the user can tell from the rows'."""
        data = self.model.data
        numbers = [
            n for n, x in data.columns.items() if isinstance(x, Integral) and x == data.length
        ]
        if uncut := [name for name in self._alike + numbers if name not in self.cut_columns]:
            warn(
                f"{purpose} leaves {listed(uncut)} whole, since only a length ties that to the "
                "rows. If it belongs to them, use a DataFrame, and len(y) for their number; if "
                "not, let the function read it from outside"
            )

    def rows_along(self, x: Tensor) -> Along | None:
        """The set of rows that an axis of `x` runs over, if one does."""
        for axis, length in enumerate(x.shape):
            for rows in self.row_sets:
                if length == rows.length and self.axes.find(x, axis) in self._classes(rows):
                    return rows.along.on(axis)
        return None

    def _classes(self, rows: RowSet) -> set[Any]:
        firsts = [*[self.terms[name] for name in rows.sites], *self._hidden(rows)]
        found = {self.axes.find(x, 0) for x in firsts}
        columns = {self.axes.find(x, 0) for x in self.model.columns.values()}
        return found | columns if self.model.data.aligned and found & columns else found

    def _site_classes(self) -> set[Any]:
        sites = [*self.terms.values(), *[o.value for o in self.model.sites.observations.values()]]
        return {self.axes.find(x, 0) for x in sites if x is not None and x.ndim}

    def is_one_table(self) -> bool:
        """Whether more than their lengths may join the columns of the sites' rows."""
        model, find, own = self.model, self.axes.find, self._site_classes()
        own &= {find(model.columns[name], axis) for name, axis in self.row_columns.items()}
        return len(own) < 2 or model.data.aligned or bool(self._unseen)

    def columns_of(self, rows: RowSet) -> dict[str, int]:
        """Those of the `row_columns` that run over one set of rows."""
        own, columns = self._classes(rows), self.model.columns
        return {n: a for n, a in self.row_columns.items() if self.axes.find(columns[n], a) in own}

    @cached_property
    def from_rows(self) -> set[Tensor]:
        """All that is made from a column that runs over rows."""
        return self.slicer.downstream(self.model.columns[name] for name in self.row_columns)

    def is_statistic(self, x: Tensor) -> bool:
        """Whether `x` is the data alone, reduced over their rows."""
        return x in self.from_rows and x not in self.model.moving and self.row_axis(x) is None

    def sources(self, values: Iterable[Tensor]) -> list[str]:
        """The columns that values are made from, other than through statistics."""
        found = self.slicer.upstream(values, self.is_statistic)
        return [name for name, x in self.model.columns.items() if x in found]

    def constants(self, reach: Reach, *, by_value: bool = True) -> list[Tensor]:
        """The arrays from outside the graph that differ from row to row."""
        own = {*self.model.columns.values(), *self.unknowns}
        return [
            x
            for x, way in reach.leaves
            if x not in own and not is_uniform(x, way, by_value=by_value)
        ]

    @cached_property
    def coupling(self) -> str | None:
        """Why a row's density depends on the data of others; None if the graph shows no way."""
        if self._shares_discrete:
            return "its discrete unknowns are not one group a row, so their sum is one density"
        for name, term in self.terms.items():
            if not term.ndim:
                cure = "; if it is a sum over them, give m.factor the terms instead"
                cure *= name in self.model.sites.factors
                return f"site {name!r} has one joint density, and none for each row{cure}"
        for (x, along), node in self.reach.blocked.items():
            if along.count > 1 and x in self.from_rows and not is_foreign(node):
                return f"a row's density depends on other rows, through {node.primitive.name}"
        if shared := [n for n in self.sources(self.reach.whole) if n in self.row_columns]:
            cure = "; if a mask picks a site's rows, as in y[seen], give it as weights= instead"
            cure *= bool(self.model.released)
            return f"a row's density depends on {listed(shared)} in other rows{cure}"
        ways: dict[Tensor, Along] = {}
        if any(ways.setdefault(x, a) != a for x, a in self.reach.leaves if x in self.from_rows):
            return "a column is read along two of its axes"
        return None

    @cached_property
    def doubt(self) -> str | None:
        """What hides a part of the computation by rows from the graph, if anything does."""
        for (x, _), node in self.reach.blocked.items():
            if x in self.from_rows and is_foreign(node):
                return f"its rows pass through {node.params.get('name', node.primitive.name)}"
        # Values that have left come back as an array, or are joined one by one, or enter a scan.
        if self.model.released and (self.constants(self.reach) or self.order_dependence):
            return f"{listed(sorted(self.model.released))} passes through NumPy or Python"
        return None

    def require_independent(self, purpose: str, reason: str | None = None) -> None:
        """Raise if rows are coupled, or for a further `reason`. Warn if there is no telling."""
        if reason := self.coupling or reason:
            raise ValueError(
                f"{purpose} needs rows that are independent given the unknowns, but this model's "
                f"are coupled: {reason}"
            )
        if self.doubt:
            warn(
                f"{purpose} needs rows that are independent given the unknowns, and probkit cannot "
                f"tell whether this model's are: {self.doubt}. Use probkit's functions there, or "
                "compute that column in the table"
            )

    def weighted_rows(self) -> np.ndarray:
        """Which of all the sets' rows, end to end, have any weight."""
        observed, found = self.model.sites.observations, []
        for rows in self.row_sets:
            used = np.zeros(rows.length, bool)
            weights = [observed[name].weights if name in observed else None for name in rows.sites]
            for name, x in zip(rows.sites, self.model.settled(weights)):
                shape = self.terms[name].shape
                used |= x is None or np.broadcast_to(x, shape).reshape(rows.length, -1).any(axis=1)
            found.append(used)
        return np.concatenate(found)

    @cached_property
    def order_dependence(self) -> str | None:
        """Why the model would change if some rows were left out, its statistics apart."""
        for (_, along), node in self.reach.blocked.items():
            if along.count > 1 and not is_foreign(node):
                return f"a row's density depends on its position, through {node.primitive.name}"
        if self.constants(self.reach) and not self.model.released:
            return "it reads an array by row that is not one of its columns"
        return None

    @cached_property
    def statistic_sources(self) -> list[str]:
        """The columns whose statistics the likelihood uses."""
        found = self.slicer.upstream(self.reach.whole)
        return [name for name in self.row_columns if self.model.columns[name] in found]


def is_foreign(node: Node) -> bool:
    """Whether a node is the user's own code, of which the graph knows nothing."""
    return node.primitive.effect == "calls" or not node.primitive.is_own


def structure_of(model: ModelGraph) -> Structure:
    """The model's analysis, made when it is first needed."""
    return model.remember(Structure)


def constants_of(graph: Graph) -> list[Tensor]:
    """The values that a graph holds, in the order of their use."""
    used = [*graph.outputs, *[x for node in graph.walk() for x in node.inputs]]
    return [x for x in used if x._data is not None]


def agree(a: Any, b: Any) -> bool:
    """Whether two arrays are equal, but for the order of sums."""
    return a.shape == b.shape and np.allclose(a, b, 1e-9, 1e-12, equal_nan=True)


def row_constants(model: ModelGraph) -> list[Tensor]:
    """The arrays from outside the graph that differ by row, even in a scan or a joint density."""
    structure = structure_of(model)
    axes = {x: a for x in constants_of(model.graph) if (a := structure.row_axis(x)) is not None}
    tied = [x for x, a in axes.items() if not is_uniform(x, Along(None, x.shape[a], a))]
    return [*dict.fromkeys(structure.constants(structure.reach) + tied)]

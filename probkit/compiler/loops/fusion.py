"""Fusion: which tensors of a graph are stored, and which loops compute them.

A tensor that is not stored is an expression, evaluated inside each loop that needs it. Each stored
tensor is made by jobs, and jobs that loop over the same lengths share one kernel. Short axes are
unrolled where that lets a job join the loop over rows: this is how `x @ beta`, a log density and
its whole gradient come to read the data once.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from probkit.compiler.loops.ir import contiguous_strides, is_dense
from probkit.compiler.loops.nests import TINY, operation_cost
from probkit.compiler.loops.striding import Striding, merges_axes, view_place
from probkit.compiler.passes.rewrites import is_elementwise
from probkit.core.control.loops import rewind_p, while_p
from probkit.core.dtypes import Shape
from probkit.core.graph import Graph, has_effects
from probkit.core.ops.creation import iota_p
from probkit.core.ops.lookup import gather_p, scatter_p
from probkit.core.ops.shaping import broadcast_p, concat_p, slice_update_p
from probkit.core.primitive import Kind, Node, Primitive
from probkit.core.tensor import Tensor

UPDATES = (scatter_p, slice_update_p)
_SHORT, _THIN = 4, 32  # Any axis this short unrolls; one this thin, under a cheap expression.
_CHEAP = 4
_MOST_JOBS = 256  # That start one kernel. More would save little, and are slow to give registers.
# Nodes of scalar work. LLVM's time grows as the square of a fused run, so a long one is cut up.
_LONGEST_UNCUT, _STRETCH = 2000, 150
_WORTH_STORING = 6  # The cost above which a value is stored, not computed again in a later loop.


@dataclass(eq=False)
class LoopJob:
    """Part of the work of storing `target`: a loop over the elements of `value`.

    `node` says how they land: it is a reduction, an update, a reshape, or a concat in which they
    begin at `start`. With no node, `value` is the target. With no value, the node is not a loop.
    """

    target: Tensor | None
    value: Tensor | None
    node: Node | None = None
    start: int = 0
    axes: Shape = ()  # The axes of `value` that are loops; the others are unrolled.
    late: bool = False
    stretch: int = 0  # Of the graph's nodes, if it has no loop.
    after: frozenset[LoopJob] = frozenset()
    across: frozenset[LoopJob] = frozenset()  # Those needed other than element by matching element.

    @property
    def lengths(self) -> Shape:
        return () if self.value is None else tuple(self.value.shape[axis] for axis in self.axes)

    def can_join(self, group: set[LoopJob]) -> bool:
        """Whether it can take what it needs of `group` as each trip computes it."""
        return self.value is not None and all(
            job not in self.across
            and job.node is None
            and (job.axes, job.late, job.stretch) == (self.axes, self.late, self.stretch)
            for job in self.after & group
        )

    def evaluates(self) -> list[Tensor]:
        """The tensors that it computes in its loop."""
        indices = self.node.inputs[2:] if self.node and self.node.primitive is scatter_p else ()
        return [] if self.value is None else [self.value, *indices]


class Traits(NamedTuple):
    """Of the expression for a tensor: what it costs, and whether its rows share work."""

    cost: int = 1
    wide_cost: int = 0  # The cost of what is not broadcast, which unrolling would multiply.
    shares: bool = False


class Fusion:
    """The plan for one graph: `groups` of jobs, in order. Each group is one step."""

    def __init__(
        self,
        graph: Graph,
        strides: dict[Tensor, Shape],
        in_loops: Callable[[Node], bool],
        overwritten: Collection[Tensor],
        held_back: Collection[Tensor],
    ) -> None:
        """`strides` covers the inputs and constants. Outputs that are views of `overwritten`
        inputs are copied first, and those `held_back` are computed after all that can fail."""
        self.graph = graph
        self.producers = {x: node for node in graph.nodes for x in node.outputs}
        self.opaque = {id(node) for node in graph.nodes if not in_loops(node)}
        self.places = {x: Striding(x, 0, known) for x, known in strides.items()}
        self.stored: set[Tensor] = set(strides)
        self._repacked: set[Tensor] = set()  # Reshapes that strides cannot express.
        self.traits: dict[Tensor, Traits] = defaultdict(Traits)
        for node in graph.nodes:
            self._describe(node)
        self._stretches = self._cut_scalar_work()
        self._read_before_updates()
        self._store_repeated_work()
        self.copied = [
            x
            for x in dict.fromkeys(graph.outputs)
            if self.places[x].base not in self.stored or self.places[x].base in overwritten
        ]
        self.groups = _schedule(self._jobs(set(held_back)))
        self._store_shared_work()

    def _store(self, x: Tensor) -> None:
        """Make sure that `x` can be read from memory."""
        self.stored.add(self.places[x].base)

    def _is_computed(self, x: Tensor) -> bool:
        base = self.places[x].base
        return base not in self.stored and self.producers[base].primitive is not iota_p

    def _describe(self, node: Node) -> None:
        primitive, inputs = node.primitive, node.inputs
        self.places.update((x, Striding(x, 0, contiguous_strides(x.shape))) for x in node.outputs)
        if id(node) in self.opaque:
            self.stored.update(node.outputs)
            for x in inputs:
                self._store(x)
            return
        (out,) = node.outputs
        if primitive.kind is Kind.VIEW and inputs:
            place = view_place(node, self.places[inputs[0]])
            if place is None:
                self._repacked.add(out)
            else:
                self.places[out] = place
                if merges_axes(node):
                    self._store(out)
        elif primitive is gather_p or primitive in UPDATES:
            self._store(inputs[0])
        if primitive in UPDATES and self._is_small_update(node):
            # `x.at[:, i]` updates a transpose, and can only do so in place if it keeps that layout.
            strides = self.places[inputs[0]].strides
            if is_dense(out.shape, strides):
                self.places[out] = Striding(out, 0, strides)
            for x in inputs[1:]:  # They may read the base, which is about to change in place.
                if self._is_computed(x):
                    self._store(x)
        if primitive in UPDATES or not self._inlines(node):
            self.stored.add(out)
        elif self.places[out].base not in self.stored:
            self.traits[out] = self._traits(node)

    def _cut_scalar_work(self) -> dict[Tensor, int]:
        """Number the stretches of scalars that a Python loop makes, and store what leaves one."""
        nodes = [n for n in self.graph.nodes if n.outputs and n.outputs[0].size <= TINY]
        if len(nodes) <= _LONGEST_UNCUT:
            return {}
        stretches = {y: i // _STRETCH for i, node in enumerate(nodes) for y in node.outputs}
        for node in nodes:
            for x in node.inputs:
                earlier = stretches.get(x, math.inf) < stretches[node.outputs[0]]
                if earlier and self._is_computed(x):
                    self._store(x)
        return stretches

    def _is_small_update(self, node: Node) -> bool:
        """Whether an update would spend most of its time copying, were it not in place."""
        base, values = self.places[node.inputs[0]].base, node.inputs[1]
        return base._data is None and base.size > 2 * max(values.size, TINY)

    def _read_before_updates(self) -> None:
        """Store lookups in a table that will change: later on they would need a copy of it."""
        table = lambda node: self.places[node.inputs[0]].base
        nodes = [node for node in self.graph.nodes if id(node) not in self.opaque]
        updated = {table(n) for n in nodes if n.primitive in UPDATES and self._is_small_update(n)}
        for node in nodes:
            if node.primitive is gather_p and table(node) in updated:
                self.stored.update(x for x in node.outputs if 2 * x.size < table(node).size)

    def _inlines(self, node: Node) -> bool:
        primitive, (out,) = node.primitive, node.outputs
        if primitive is concat_p:
            axis = node.params["axis"]
            single = all(x.shape[axis] == 1 for x in node.inputs)
            return (
                single and len(node.inputs) <= _SHORT and (out.size <= TINY or _rest(out) <= _SHORT)
            )
        if not _reduces(primitive):
            return out not in self._repacked
        (x,) = node.inputs
        count = math.prod(x.shape[axis] for axis in node.params["axes"])
        cheap = self.traits[x].wide_cost <= _CHEAP and _rest(out) <= _SHORT
        return count <= _SHORT or (count <= _THIN and cheap and out.size >= 4 * count)

    def _traits(self, node: Node) -> Traits:
        primitive, (out,) = node.primitive, node.outputs
        inputs = node.inputs[primitive is gather_p :]
        known = [self.traits[x] for x in inputs]
        own = 0 if primitive.kind is Kind.VIEW else operation_cost(node)
        repeats = inputs[0].size // max(out.size, 1) if _reduces(primitive) else 1
        wide = [t for x, t in zip(inputs, known) if x.size >= out.size or primitive is concat_p]
        shares = _reduces(primitive) or primitive is concat_p or any(t.shares for t in wide)
        shares = shares or any(_SHORT < x.size < out.size and self._is_computed(x) for x in inputs)
        return Traits(
            min(100, repeats * (own + sum(t.cost for t in known))),
            min(100, repeats * (own + sum(t.wide_cost for t in wide))),
            shares,
        )

    def _looped_axes(self, value: Tensor, node: Node | None) -> Shape:
        """Which axes of a job are loops."""
        if value.size <= TINY:
            return ()
        axes = tuple(i for i, length in enumerate(value.shape) if length > 1)
        primitive, traits = node.primitive if node else None, self.traits[value]
        if node and primitive is scatter_p and node.params["combine"] == "set":
            return axes
        rows = _row_axis(value)
        over_rows = node is not None and _reduces(node.primitive) and rows in node.params["axes"]
        if _rest(value) <= _SHORT and (traits.shares or over_rows or primitive is scatter_p):
            return (rows,)
        thin = _rest(value) <= _THIN and traits.wide_cost <= _CHEAP
        by_column = node is not None and over_rows and node.outputs[0].size == _rest(value)
        return (rows,) if thin and by_column and traits.shares else axes

    def _store_repeated_work(self) -> None:
        """A computed value is stored if a loop would compute it again for each broadcast copy."""
        unrolled: set[Tensor] = set()
        for node in reversed(self.graph.nodes):
            if id(node) in self.opaque:
                continue
            primitive, (out,) = node.primitive, node.outputs
            if _reduces(primitive) and self._inlines(node) and 1 < _rest(out) <= _SHORT:
                unrolled.add(node.inputs[0])  # As in a product of rows with a small matrix.
            elif _reduces(primitive) and out in self.stored:
                if len(self._looped_axes(node.inputs[0], node)) == 1:
                    unrolled.add(node.inputs[0])
            elif primitive is broadcast_p or is_elementwise(node.primitive):
                for x in node.inputs:
                    if x.size == out.size and out in unrolled:
                        unrolled.add(x)
                    elif x.size < out.size > TINY and self._is_computed(x):
                        axis = _row_axis(out) - out.ndim
                        by_row = -axis <= x.ndim and x.shape[axis] > 1
                        if not (by_row and (out in unrolled or _rest(out) <= _SHORT)):
                            self._store(x)

    def _jobs(self, held_back: set[Tensor]) -> list[LoopJob]:
        needs: dict[Tensor, frozenset[LoopJob]] = defaultdict(frozenset)
        across: dict[Tensor, frozenset[LoopJob]] = defaultdict(frozenset)
        jobs: list[LoopJob] = []
        last_effect: list[LoopJob] = []
        for node, dead in zip(self.graph.nodes, self.graph.deaths):
            primitive = node.primitive
            before = _union(needs[x] for x in node.inputs)
            out = node.outputs[0] if node.outputs else None
            crossing = before
            if is_elementwise(node.primitive) or _reduces(primitive):
                shape = node.inputs[0].shape if _reduces(primitive) else node.outputs[0].shape
                crossing = _union(across[x] if x.shape == shape else needs[x] for x in node.inputs)
            for x in dead:  # Along a sum of many terms, these sets grow with each.
                needs.pop(x, None)
                across.pop(x, None)
            if id(node) in self.opaque:
                new = [LoopJob(None, None, node)]
                if has_effects(node) or primitive in (while_p, rewind_p):
                    before = before.union(last_effect)
                    last_effect = new
            elif out not in self.stored:
                needs[node.outputs[0]] = before
                across[node.outputs[0]] = before if _reduces(primitive) else crossing
                continue
            elif primitive in UPDATES:
                # Waiting lets the last other reader go first, so that the update is in place.
                new = [LoopJob(out, node.inputs[1], node, late=self._is_small_update(node))]
            elif self._inlines(node):
                new = [LoopJob(out, out)]
            else:
                lengths = [x.shape[node.params["axis"]] for x in node.inputs[:-1]]
                starts = itertools.accumulate(lengths, initial=0)
                new = [LoopJob(out, x, node, start) for x, start in zip(node.inputs, starts)]
            for job in new:
                job.after = before
                job.across = before if _reduces(primitive) and not job.node else crossing
                job.late = job.late or out in held_back
            needs.update(dict.fromkeys(node.outputs, frozenset(new)))
            jobs += new
        for x in self.copied:
            jobs.append(LoopJob(x, x, late=x in held_back, after=needs[x], across=needs[x]))
        for job in jobs:
            if job.value is not None:
                job.axes = self._looped_axes(job.value, job.node)
                job.stretch = 0 if job.axes else self._stretches.get(job.value, 0)
        return jobs

    def _store_shared_work(self) -> None:
        """A costly value that several kernels need is stored by the first, for the others."""
        order = {id(group): (i, 0) for i, group in enumerate(self.groups)}
        users: dict[Tensor, dict[int, list[LoopJob]]] = defaultdict(dict)
        copies = {}
        for group in self.groups:
            for job in group:
                if job.node is None and job.target not in self.stored:
                    copies[job.target] = (job, group)
                for x in job.evaluates():
                    users[x][id(group)] = group
        homes = {job.target: g for g in reversed(self.groups) for job in g if job.node is None}
        for node in reversed(self.graph.nodes):
            if id(node) in self.opaque or not self._inlines(node) or node.primitive in UPDATES:
                continue
            (out,) = node.outputs
            groups = users[out]
            costly = self.traits[out].cost > (_WORTH_STORING if out.size > TINY else 1)
            if out in self.stored:
                groups = {id(homes[out]): homes[out]}
            elif len(groups) > 1 and costly and node.primitive.kind is not Kind.VIEW:
                first = groups[min(groups, key=order.__getitem__)]
                job = LoopJob(out, out, axes=self._looped_axes(out, None))
                joins = job.lengths == first[0].lengths
                if out in copies:
                    copies[out][1].remove(copies[out][0])
                if joins:
                    first.append(job)
                else:
                    major, minor = order[id(first)]
                    first = [job]
                    order[id(first)] = (major, minor - len(order))
                    self.groups.append(first)
                groups = {id(first): first}
            for x in node.inputs:
                users[x].update(groups)
        self.groups = sorted(filter(None, self.groups), key=lambda group: order[id(group)])


def _union(sets: Iterable[frozenset[LoopJob]]) -> frozenset[LoopJob]:
    """Where there is nothing to add it is the same set, which may be large, and not a copy."""
    largest, *others = sorted({frozenset(), *sets}, key=len, reverse=True)
    return largest if all(other <= largest for other in others) else largest.union(*others)


def _reduces(primitive: Primitive) -> bool:
    return primitive.kind is Kind.REDUCTION


def _row_axis(x: Tensor) -> int:
    return max(range(x.ndim), key=x.shape.__getitem__)


def _rest(x: Tensor) -> float:
    """How many elements each row of `x` has, if its longest axis is long enough to be rows."""
    if x.size <= 1:
        return 1
    rows = x.shape[_row_axis(x)]
    rest = x.size // rows
    return rest if rest == 1 or rows >= max(8, 4 * rest) else math.inf


def _schedule(jobs: Sequence[LoopJob]) -> list[list[LoopJob]]:
    """Put off the longest loops for as long as possible, so that the most jobs join them."""
    position = {job: i for i, job in enumerate(jobs)}
    # Jobs that need the same others wait together, as all the parts of a concat do.
    queues = defaultdict(list)
    for job in jobs:
        queues[job.after].append(job)
    waiting = {after: len(after) for after in queues}
    followers = defaultdict(list)
    for after in queues:
        for earlier in after:
            followers[earlier].append(after)
    ready: dict[Hashable, list[LoopJob]] = defaultdict(list)  # By the loop that they could share.
    urgent: list[tuple[bool, float, int, Hashable]] = []

    def release(job: LoopJob) -> None:
        loop = job if job.value is None else (job.late, job.lengths, job.stretch)
        size = 1.5 if job.value is None else math.prod(job.lengths)
        ready[loop].append(job)
        heapq.heappush(urgent, (job.late, size, position[job], loop))

    for job in queues[frozenset()]:
        release(job)
    groups: list[list[LoopJob]] = []
    scheduled: set[LoopJob] = set()
    while urgent:
        *_, first, loop = heapq.heappop(urgent)
        if jobs[first] in scheduled:
            continue
        alike = sorted(ready[loop], key=position.__getitem__)
        group, ready[loop] = alike[:_MOST_JOBS], alike[_MOST_JOBS:]
        groups.append(group)
        done = set(group)
        for job in group:  # It grows, as followers join.
            for after in followers[job]:
                waiting[after] -= 1
                for follower in () if waiting[after] else queues[after]:
                    if follower.can_join(done):
                        group.append(follower)
                        done.add(follower)
                    else:
                        release(follower)
        scheduled |= done
    return groups

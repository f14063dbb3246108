"""ModelGraph: one trace of a model's function, from which everything else is derived."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from probkit.core import ops, random
from probkit.core.context import current, restore, searching, using
from probkit.core.devices import CPU
from probkit.core.dtypes import Shape, float64, uint64
from probkit.core.graph import Graph
from probkit.core.random import Seed
from probkit.core.random.generator import Stream
from probkit.core.random.keys import fold_in
from probkit.core.structure.replay import Key, Replay
from probkit.core.structure.slicing import Slicer
from probkit.core.tensor import Tensor, TensorLike, as_tensor, peek
from probkit.core.tracing import Follower, Spec
from probkit.infer.data.columns import Data
from probkit.infer.data.levels import as_numbers
from probkit.infer.graph.layout import Layout, Quantity, Unknown
from probkit.infer.graph.recorder import Recorder
from probkit.infer.graph.sites import Run
from probkit.infer.graph.substitution import Substitution
from probkit.infer.graph.validation import check_observation

T = TypeVar("T")
# Among the numbers folded into a key. Outcomes that are drawn by the same key take the small ones.
_FIRST_STREAM = 2**31
# Declares sites in a trace, given the columns and a maker of unknowns. It may give more outputs.
Body = Callable[
    [Follower, dict[str, Any], Callable[[Shape], Tensor]], tuple[Run, dict[str, Tensor]]
]


@dataclass(frozen=True)
class Definition:
    """A model apart from its data.

    A `fixed` function reads nothing that can change. A formula has a `recipe`, which makes its
    columns from a table, and may have `notes` for the summary or know why it has `no_maximum`.
    """

    name: str
    function: Callable[..., Any]
    arguments: tuple[str, ...]
    device: str | None = None
    missing: str = "raise"
    fixed: bool = False
    recipe: Any = None
    notes: tuple[str, ...] = ()
    no_maximum: str = ""
    absent_rows: Exception | None = (
        None  # Why `data` does not hold the fitted rows, if it does not.
    )


@dataclass(eq=False, repr=False)
class ModelGraph:
    """A model as a graph, whose inputs are its columns and unknowns, and its outputs its sites.

    `sites` holds the distributions and other objects that the function made, with the graph's
    placeholders for tensors. `outside` maps the other inputs to the Variables, random streams and
    outer traced values that they stand for. `released` names the columns whose values Python or
    NumPy has read, so that constants may hide a dependence on them.
    """

    definition: Definition
    data: Data
    graph: Graph
    sites: Run
    columns: dict[str, Tensor]
    outside: dict[Tensor, Any]
    released: frozenset[str]
    substitute: Substitution
    extras: dict[str, Tensor]
    allowed_gaps: int = 0  # Missing values that their distributions allow for.
    enumeration: Any = None  # What has summed its discrete unknowns out.
    rebuild: Callable[[Definition, Data], ModelGraph] | None = None
    _memo: dict[Any, Any] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.rebuild or trace_model, (self.definition, self.data)

    def remember(self, make: Callable[[ModelGraph], T], key: Any = None) -> T:
        """`make(self)`, computed once. It must not refer to this graph, so that both are freed."""
        if (key := key or make) not in self._memo:
            self._memo[key] = make(self)
        return self._memo[key]

    @property
    def written(self) -> ModelGraph:
        """The model with its discrete unknowns, which have places in its vector like the others."""
        return self.enumeration.written if self.enumeration else self

    @property
    def device(self) -> str:
        """Where the data and the unknowns are."""
        return self.definition.device or CPU

    @property
    def vector(self) -> Spec:
        """What the flat vector of unknowns is like."""
        return Spec((self.layout.size,), float64, self.device)

    @property
    def notes(self) -> list[str]:
        """What a summary should say about the data."""
        return [*filter(None, [self.data.rows.note()]), *self.definition.notes]

    def require_rows(self) -> None:
        """Raise unless the fitted rows are at hand."""
        if self.definition.absent_rows:
            raise copy.copy(self.definition.absent_rows)

    @cached_property
    def slicer(self) -> Slicer:
        """What finds the way round the graph."""
        return Slicer(self.graph)

    @cached_property
    def layout(self) -> Layout:
        """Where each unknown lies in the flat vector, and what is reported."""
        unknowns, quantities, start = {}, [], 0
        for name, site in self.sites.sites.items():
            free = site.free.shape
            unknowns[name] = Unknown(
                name, site.shape, free, start, site.latent, site.by, site.names
            )
            start += math.prod(free)
            kind, levels = "latent" if site.latent else "param", self.data.levels.get(site.by or "")
            quantities += [
                Quantity(x, kind, self.extras[name].shape[1:], levels) for x in site.names
            ]
        for name, x in self.sites.deriveds.items():
            given = name in self.sites.derived_supports
            quantities.append(Quantity(name, "derived", x.shape, support_given=given))
        return Layout(unknowns, tuple(quantities))

    @cached_property
    def random(self) -> set[Tensor]:
        """The values that depend on a random draw."""
        return self.slicer.downstream(x for x, v in self.outside.items() if isinstance(v, Stream))

    @cached_property
    def moving(self) -> set[Tensor]:
        """The values that the data alone do not settle."""
        return self.slicer.downstream(site.free for site in self.sites.sites.values()) | self.random

    def inputs(
        self,
        vector: TensorLike = None,
        key: Tensor | None = None,
        columns: Any = None,
        layout: Layout | None = None,
    ) -> dict[Key, Tensor]:
        """The values of the graph's inputs, for a `Replay`. `key` decides its random draws.

        A vector with only some of the unknowns comes with its own `layout`.
        """
        layout = self.layout if layout is None else layout
        columns = self.data.columns if columns is None else columns
        known = {x: columns[name] for name, x in self.columns.items()}
        key = ops.asarray(0, uint64) if key is None else key
        for i, (x, source) in enumerate(self.outside.items(), _FIRST_STREAM):
            known[x] = fold_in(key, i) if isinstance(source, Stream) else as_tensor(source)
        if vector is not None:
            vector = ops.asarray(vector, float64, self.definition.device)
            if vector.shape != (layout.size,):
                raise ValueError(
                    f"the model takes a vector of shape ({layout.size},), not {vector.shape}"
                )
            for name, unknown in layout.unknowns.items():
                known[self.sites.sites[name].free] = unknown.part_of(vector)
        return {(x, None): value for x, value in known.items()}

    def run(self, vector: TensorLike, key: Tensor | None = None) -> Run:
        """The sites at a flat vector, which may be traced."""
        return self._replayed(self.inputs(vector, key))

    def run_on(self, frees: Sequence[Tensor]) -> Run:
        """As `run`, for each site's part of the vector, so that a graph shows which it uses."""
        known = {(site.free, None): x for site, x in zip(self.sites.sites.values(), frees)}
        return self._replayed(self.inputs() | known)

    def _replayed(self, inputs: Any) -> Run:
        replay = Replay(self.slicer, inputs)
        replay.run_effects()
        return self.substitute(self.sites, replay)

    def report(self, vector: TensorLike) -> Tensor:
        """Every entry of every reported quantity, as one vector."""
        parts = self.reported(Replay(self.slicer, self.inputs(vector)))
        return ops.concat([x.ravel() for x in parts] or [ops.zeros(0)])

    def reported(self, replay: Replay) -> list[Tensor]:
        """Each site's quantities, stacked, and then the derived values."""
        stacks = [
            replay(self.extras[name])  # It spares rebuilding the site.
            if name in self.extras
            else self.substitute(site, replay).stacked()
            for name, site in self.sites.sites.items()
        ]
        return [*stacks, *map(replay, self.sites.deriveds.values())]

    def decoded(self, outcomes: dict[str, Tensor]) -> dict[str, Tensor]:
        """Values of observed sites as users see them: a response's own numbers for its codes."""
        levels = self.definition.recipe and self.definition.recipe.outcomes
        if not levels or (numbers := as_numbers(levels)) is None:
            return outcomes
        table = ops.asarray(numbers, device=self.device)
        return {name: table[ops.astype(codes, int)] for name, codes in outcomes.items()}

    def settled(self, values: Iterable[Any]) -> list[np.ndarray | None]:
        """Read-only arrays of those values that the data alone settle, and None for the others."""

        def array(x: Tensor) -> np.ndarray:
            return np.broadcast_to(peek(as_tensor(replay(x))), x.shape)

        with searching():
            replay = Replay(self.slicer, self.inputs())
            return [None if x is None or x in self.moving else array(as_tensor(x)) for x in values]

    def parameters_of(self, x: Any) -> int:
        """How many entries the parameters have that `x` is made from."""
        used, sites = self.slicer.upstream(self.substitute.tensors(x)), self.sites.sites.values()
        return sum(s.free.size for s in sites if s.free in used and not s.latent)

    def keys(self, seed: Seed, count: int) -> np.ndarray:
        """A key for each of `count` runs. A model with no random draws leaves `seed` alone."""
        if not self.random:
            return np.zeros(count, uint64)
        return random.split(random.next_key(seed), count).numpy()


def record(definition: Definition, data: Data, body: Body) -> ModelGraph:
    """The graph of `body`. Columns keep their values while it runs, unless they are `Spec`s."""
    trace = Follower(f"the model {definition.name}")
    unknowns: list[Tensor] = []
    outputs: list[Tensor] = []

    def unknown(shape: Shape) -> Tensor:
        unknowns.append(trace.new(Spec(shape, float64, definition.device or CPU)))
        return unknowns[-1]

    def output(x: Tensor) -> Tensor:
        outputs.append(trace.local(x))
        return outputs[-1]

    before = current()
    try:
        with using(trace=trace, tapes=()):
            columns, symbols = dict(data.columns), {}
            for name, x in data.columns.items():
                if isinstance(x, Tensor | Spec):
                    columns[name] = trace.new(x) if isinstance(x, Spec) else trace.follow(x)
                    symbols[name] = trace.local(columns[name])
                    if name in data.levels:
                        columns[name]._levels = data.levels[name]
            run, extras = body(trace, columns, unknown)
            substitute = Substitution()
            sites, extras = substitute((run, extras), output)
        outside = {x: source for source, x in (trace.captured | trace.first_reads).items()}
        graph = Graph([*symbols.values(), *unknowns, *outside], trace.nodes, outputs)
        read = Slicer(graph).upstream(trace.released) if trace.released else set()
        released = frozenset(name for name, x in symbols.items() if x in read)
        if trace.parent is not None:
            trace.parent.constants.update(trace.constants)
    finally:
        restore(before)
        trace.close()
    return ModelGraph(
        definition, data, graph.pruned(), sites, symbols, outside, released, substitute, extras
    )


def trace_here(definition: Definition, data: Data, fitted: Layout | None = None) -> ModelGraph:
    """Trace a model's function inside whatever traces and tapes are open.

    The data are checked against their sites, unless these are new rows for a `fitted` layout.
    """
    gaps = []

    def body(trace: Follower, columns: Mapping[str, Any], unknown: Any) -> Any:
        m = Recorder(data.levels, unknown, fitted, definition.device)
        definition.function(m, **{n: data.argument(n, columns[n]) for n in definition.arguments})
        released = set(trace.released)
        for site in m.run.observations.values() if fitted is None else ():
            unweighted = definition.missing == "impute" and not site.distribution.event_shape
            gaps.append(check_observation(site, data, unweighted or definition.missing == "keep"))
        trace.released = released  # The checks read the data too.
        return m.run, {name: site.stacked() for name, site in m.run.sites.items()}

    model = record(definition, data, body)
    model.allowed_gaps = sum(gaps)
    _refuse_random_densities(model)
    return model


def trace_model(definition: Definition, data: Data, fitted: Layout | None = None) -> ModelGraph:
    """`trace_here`, outside any trace or tape."""
    try:
        with searching():
            return trace_here(definition, data, fitted)
    except ValueError as error:
        if data.rows.kept is not None and "broadcast" in str(error):
            error.add_note(
                f"The function was given {len(data.rows.kept):,} of {data.rows.total:,} rows. An "
                "array from outside it, or a number such as N, stays as it was: make the array a "
                "column, and write len(y) for N."
            )
        raise


def _refuse_random_densities(model: ModelGraph) -> None:
    run = model.sites
    parts = {name: (site.prior, site.value) for name, site in run.sites.items()}
    for name, part in (parts | run.observations | run.factors | run.prior_factors).items():
        if model.random and not model.random.isdisjoint(model.substitute.tensors(part)):
            raise ValueError(
                f"the density of site {name!r} depends on a random draw, so it would change from "
                "one evaluation to the next. Declare that value with m.latent, or draw it once "
                "outside the model; only m.derived takes random values"
            )

"""Summing a model's discrete unknowns out exactly, and recovering them afterwards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from probkit.core import ops, random
from probkit.core.batching import vmap
from probkit.core.derivatives import grad
from probkit.core.flat import Packing
from probkit.core.random import Seed
from probkit.core.structure.dependence import dependence
from probkit.core.structure.patterns import Pattern
from probkit.core.structure.replay import Replay
from probkit.core.tensor import Tensor, wrap
from probkit.core.tracing import Follower, stage
from probkit.infer.graph.evaluation import CELLS, evaluate
from probkit.infer.graph.programs import Function, ModelProgram
from probkit.infer.graph.sites import Run, by_row, per_entry
from probkit.infer.graph.sums import MOST_WORK, SumPlan, TooLarge
from probkit.infer.graph.trace import ModelGraph, record
from probkit.infer.messages import listed

# Stands for a term that is NaN, as Binomial(n - taken) is for too small an n. Another term's -inf
# then rules those values out. If none does, it swamps the sum, which is made NaN again.
_INVALID = 1e100


class Enumeration:
    """The sum over the discrete unknowns of a model as it is `written`.

    It is `by_row` if each row has unknowns of its own, and no others.
    """

    def __init__(self, written: ModelGraph) -> None:
        self.written, sites = written, written.sites.sites
        self.sites = {name: site for name, site in sites.items() if site.support.is_discrete}
        self._packing = Packing(site.shape for site in self.sites.values())
        moved = written.slicer.downstream(site.free for site in self.sites.values())
        for name in (n for n, site in sites.items() if site.value in moved and n not in self.sites):
            raise ValueError(f"the support of {name!r} may not depend on a discrete unknown")
        self.deriveds = [name for name, x in written.sites.deriveds.items() if x in moved]
        self.lows, counts = (self._packing.join(x) for x in zip(*map(self._range, self.sites)))
        self._discrete = per_entry(sites.values(), lambda site: site.name in self.sites)
        staged = stage(
            lambda *frees: _terms(written.run_on(frees)),
            [s.free for s in sites.values()],
            "the model",
        )
        places = dict(zip(self.sites, self._packing.split(np.arange(len(counts)))))
        seeds = [Pattern.seed(places[n], len(counts)) if n in places else None for n in sites]
        found = dependence(staged.graph, seeds + [None] * len(staged.surroundings()), values=True)
        patterns: Any = staged.structure.unflatten(range(len(found)))
        touched = {name: found[i] for name, i in patterns.items() if found[i] is not None}
        self.names = list(touched)
        try:
            if sum(int(p.counts.sum()) for p in touched.values() if p) > MOST_WORK:
                raise TooLarge
            self.plan = SumPlan(
                counts.astype(int),
                sparse.vstack([p.matrix() for p in touched.values() if p], "csr"),
            )
        except TooLarge:
            raise ValueError(
                f"summing out {listed(self.sites)} would take over {MOST_WORK:,} terms for each "
                "evaluation, since too many of their entries act together. They must be few, or "
                "one for each row or group, or a chain; otherwise use a continuous prior"
            ) from None
        owners = Packing(p.which.shape for p in touched.values() if p).split(self.plan.owners)
        self._owners = dict(zip(touched, owners))
        rows = np.arange(self.plan.groups)
        # A term with no weight touches nothing, and so is in the last slot.
        own = lambda x: ((x == rows) | (x == len(rows))).all()
        in_order = lambda x: x.shape[:1] == rows.shape and own(x.reshape(len(x), -1).T)
        self.by_row = self.plan.shape[0] == 1 and not self.plan.links and all(map(in_order, owners))

    def _range(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Each entry's least value, and its number of values."""
        site = self.sites[name]
        ends = self.written.settled([site.support.low, site.support.high])
        if any(end is None or not np.isfinite(end).all() for end in ends):
            raise ValueError(
                f"the unknown {name!r} is discrete, and can be summed out only between bounds that "
                "are finite and depend on no other unknown. Give it a uniform dist.Categorical "
                "prior over all that it may be, and add its own log_prob with m.factor"
            )
        low, high = (np.broadcast_to(end, site.shape).astype(float) for end in ends)  # type: ignore[arg-type]
        return low, high - low + 1

    def table(self, frees: Sequence[Tensor], columns: Any = None, apart: bool = False) -> Tensor:
        """The plan's table, at the other unknowns' parts of the vector.

        The terms of its last slot may be kept `apart`, each in one more.
        """
        written, plan, device = self.written, self.plan, self.written.device
        last = plan.groups + plan.links
        extra = apart & (plan.owners == last)
        owners = plan.owners + extra * np.cumsum(extra)
        sites = written.sites.sites.values()
        known = written.inputs(columns=columns)
        known |= {
            (s.free, None): x for s, x in zip((s for s in sites if s.name not in self.sites), frees)
        }

        def terms(*values: Tensor) -> list[Tensor]:
            given = known | {(site.free, None): x for site, x in zip(self.sites.values(), values)}
            found = _terms(
                written.substitute(written.sites, Replay(written.slicer, given)), self.names
            )
            found = {n: ops.where(x != x, _INVALID, ops.astype(x, float)) for n, x in found.items()}
            if self.by_row:
                return [sum(map(by_row, found.values()))]  # type: ignore[list-item]
            flat = ops.concat([found[name].ravel() for name in self.names])
            slots = ops.zeros(last + 1 + int(extra.sum()), device=device)
            return [slots.at[ops.asarray(owners, device=device)].add(flat)]

        states = []
        for site, span in zip(self.sites.values(), self._packing.spans):
            own, lows = plan.states(np.arange(span.start, span.stop)), self.lows[span]
            same = not own.strides[1] and (lows == lows[0]).all()
            own = np.broadcast_to(own[:, :1] + lows[0], own.shape) if same else own + lows
            states.append(wrap(own).to(device).reshape(-1, *site.shape))
        (table,) = vmap(terms)(*states)
        return table.reshape(*plan.shape, -1)

    def _chances(self, vector: Tensor) -> Tensor:
        """Each slot's posterior probabilities, which are the gradient of the log sum."""
        others = [s.free.shape for n, s in self.written.sites.sites.items() if n not in self.sites]
        table = self.table(Packing(others).split(vector.to(self.written.device)))
        if self.by_row:
            table = ops.concat([table, ops.zeros_like(table[..., :1])], axis=2)
        return grad(self.plan.total)(table)

    def probabilities(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        """By site, with a last axis over the values from the least that any entry can take."""
        found, result = self.plan.marginals(evaluate(self._chances, vector)), {}
        for (name, site), span in zip(self.sites.items(), self._packing.spans):
            shift, counts = (
                (self.lows[span] - self.lows[span].min()).astype(int),
                self.plan.counts[span],
            )
            rows, states = np.nonzero(np.arange(found.shape[1]) < counts[:, None])
            own = np.zeros((len(counts), (shift + counts).max()))
            own[rows, states + shift[rows]] = found[span][rows, states]
            result[name] = own.reshape(*site.shape, -1)
        return result

    def drawn(self, vectors: np.ndarray, seed: Seed) -> np.ndarray:
        """The vectors of the model as written, with discrete values drawn given each of these."""
        plan, generator = self.plan, random.as_generator(seed)
        like = self.written.vector._replace(shape=vectors.shape[1:])
        at = ModelProgram(lambda vector: [self._chances(vector)], like).compiled(_only, False)
        slots = plan.groups + plan.links + 1
        step, values = max(8 * CELLS // (slots * plan.shape[0] * plan.shape[1]), 1), []
        for first in range(0, len(vectors), step):
            distinct, which = np.unique(vectors[first : first + step], axis=0, return_inverse=True)
            chances = np.array([*map(at, distinct)])[which]
            values.append(
                plan.draw(chances, random.uniform((len(which), slots), seed=generator).numpy())
            )
        return self.joined(vectors, np.concatenate(values) + self.lows)

    def joined(self, vectors: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The vectors of the model as written, from their continuous and discrete parts."""
        whole = np.empty((*vectors.shape[:-1], len(self._discrete)))
        whole[..., ~self._discrete], whole[..., self._discrete] = vectors, values
        return whole


def _only(function: Function, vector: Tensor) -> Tensor:
    return function(vector)[0]


def _terms(run: Run, names: Any = None) -> dict[str, Tensor]:
    """The terms of the log density by site: all of them, or those `names`."""
    wanted = lambda parts: {n: x for n, x in parts.items() if names is None or n in names}
    some = Run(*map(wanted, (run.sites, run.observations, run.factors, run.prior_factors)))
    return some.terms() | some.prior_terms(fitting=True)


def summed_out(written: ModelGraph) -> ModelGraph:
    """The model of the continuous unknowns alone. One factor replaces all that the others touch."""
    total = Enumeration(written)
    gone = {*total.names, *total.deriveds}
    kept = lambda parts: {name: x for name, x in parts.items() if name not in gone}
    run = written.sites
    sites = {
        n: replace(s, prior=None) if n in gone else s
        for n, s in run.sites.items()
        if n not in total.sites
    }
    rest = Run(
        sites,
        *map(
            kept,
            (run.observations, run.factors, run.prior_factors, run.deriveds, run.derived_supports),
        ),
    )
    name = next(
        (name for name in (*run.observations, *run.factors) if name in gone), total.names[0]
    )

    # Quadrature needs each random effect's terms, even in rows that have no discrete unknown.
    apart = total.plan.shape[0] == 1 and any(site.latent for site in sites.values())

    def body(trace: Follower, columns: Any, unknown: Any) -> tuple[Run, dict[str, Tensor]]:
        frees = [unknown(site.free.shape) for site in sites.values()]
        known = written.inputs(columns=columns) | {
            (s.free, None): x for s, x in zip(sites.values(), frees)
        }
        found, table = (
            written.substitute(rest, Replay(written.slicer, known)),
            total.table(frees, columns, apart),
        )
        logs = total.plan.by_group(table)[0] if total.by_row else total.plan.terms(table)
        logs = ops.where(logs > _INVALID / 2, np.nan, logs)
        found.factors = found.factors | {name: logs if total.by_row else ops.sum(logs)}
        return found, {name: site.stacked() for name, site in found.sites.items()}

    model = record(written.definition, written.data, body)
    model.enumeration, model.released = total, model.released | written.released
    return model

"""The joint density of data and random effects, and which entries its Hessian has."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from probkit.core import ops
from probkit.core.context import searching
from probkit.core.derivatives import grad, hvp
from probkit.core.flat import Packing
from probkit.core.graph import Graph
from probkit.core.ops.arithmetic import identity
from probkit.core.ops.lookup import gather_p
from probkit.core.primitive import Kind
from probkit.core.structure.dependence import dependence
from probkit.core.structure.padding import padded
from probkit.core.structure.patterns import Pattern
from probkit.core.structure.stretching import pad
from probkit.core.tensor import Tensor, is_concrete
from probkit.core.tracing import stage
from probkit.infer.graph.programs import ModelProgram
from probkit.infer.graph.sites import total
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.messages import listed

_MOST_ENTRIES = 10**8  # Of the effects' Hessian. Their keys, values and inverse take 4 GB.
_WIDEST_GROUP = 12  # A longer last axis is a series or a grid, not a list of one group's effects.


class Joint:
    """Minus the joint log density and the priors' part of it, as a `program` of `x` and `w`.

    `x` is the parameters, and `w = u[index]` the effects, followed by a private copy for each row
    of any that rows look up, if several sites are looked up. Crossed groups couple almost every
    pair of effects, but couple copies only within a row, so a few products give the whole Hessian.
    Each part of `w` ends in padding that nothing depends on, so tables of near sizes share code.
    """

    def __init__(self, model: ModelGraph, integrated: Collection[str] = ()) -> None:
        """The parameters that are `integrated` count among the effects."""
        unknowns = [
            replace(u, latent=u.latent or n in integrated) for n, u in model.layout.unknowns.items()
        ]
        latent = np.repeat(
            [u.latent for u in unknowns], [math.prod(u.free_shape) for u in unknowns]
        )
        self.outer, self._names = ~latent, [u.name for u in unknowns if u.latent]
        self.count = int(latent.sum())

        def terms(*frees: Tensor) -> list[Tensor]:
            run = model.run_on(frees)
            return [total(run.joint_terms()), run.fitting_prior()]

        with searching():
            staged = stage(terms, [site.free for site in model.sites.sites.values()], "the model")
            graph = staged.graph
            places = Packing(u.free_shape for u in unknowns).split(np.cumsum(latent) - 1)
            own = zip(graph.inputs, places, model.layout.unknowns.values())
            random = {x: ops.asarray(at, device=x.device) for x, at, u in own if u.latent}
            lookups = _lookups(graph, {**random})
        shapes = [u.free_shape for u in unknowns if u.latent]
        sites = np.repeat(np.arange(len(shapes)), [math.prod(shape) for shape in shapes])
        if len({sites[index.flat[0]] for index in lookups.values()}) < 2:
            lookups = {}
        nodes = [node for node in graph.nodes if lookups.keys().isdisjoint(node.outputs)]
        picks = {x: at for x, at, u in zip(graph.inputs, places, unknowns) if u.latent} | lookups
        exact = Graph([*lookups, *graph.inputs], nodes, graph.outputs)
        with searching():
            graph = padded(exact, {*random, *lookups})
        longer = {x: y.shape for x, y in zip(exact.inputs, graph.inputs)}
        in_w = Packing(longer[x] for x in picks)
        self.index = in_w.join([pad(at, longer[x]) for x, at in picks.items()])
        self._real = in_w.join([pad(np.ones(x.shape, bool), longer[x], "constant") for x in picks])
        self._in_x = in_x = Packing([u.free_shape for u in unknowns if not u.latent])
        apart = [u.name in integrated for u in unknowns if u.latent] + [False] * len(lookups)
        strata = strata_of(Packing(x.shape for x in picks), apart)
        self.effect_strata = strata[: self.count]
        self.strata = np.full(in_w.size, strata.max(initial=0) + 1)
        self.strata[self._real] = strata

        def joint(x: Sequence[Tensor], w: Tensor) -> list[Tensor]:
            parts = {False: iter(x), True: iter(in_w.split(w))}
            frees = [next(parts[u.latent]) for u in unknowns]
            likelihood, prior = graph(*parts[True], *frees, *staged.surroundings())
            return [-(likelihood + prior), -prior]

        self._joint = joint
        self._like = [model.vector._replace(shape=(part.size,)) for part in (in_x, in_w)]
        self.program = ModelProgram(lambda x, w: joint(in_x.split(x), w), *self._like)

    def collect(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient in `w` as one in the effects."""
        return np.bincount(self.index, gradient, self.count)

    def curvature_inputs(self) -> tuple[np.ndarray, bool]:
        """Which of `x` the Hessian in `w` depends on, and whether it depends on `w` itself."""
        shapes = tuple(self._in_x.shapes)
        return self.program.shared(("curvature", shapes), lambda _: self._curvature_inputs())

    def _curvature_inputs(self) -> tuple[np.ndarray, bool]:
        like, packing = self._like[1], self._in_x

        def product(w: Tensor, v: Tensor, *parts: Tensor) -> Tensor:
            return hvp(lambda at: self._joint(parts, at)[0], w, v)

        with searching():
            specs = [like, like, *[like._replace(shape=shape) for shape in packing.shapes]]
            (inputs,) = stage(product, specs, "the model").graph.flow(False)
        sites = [bool(inputs >> 2 + i & 1) for i in range(len(packing.shapes))]
        return np.repeat(sites, [*map(math.prod, packing.shapes)]).astype(bool), bool(inputs & 1)

    def pattern(self) -> np.ndarray:
        """Sorted keys, row * size + column, of the diagonal and the Hessian's other entries."""
        from scipy import sparse

        size, slope = len(self.index), grad(lambda x, w: self._joint(self._in_x.split(x), w)[0], 1)
        with searching():
            graph = stage(slope, self._like, "the model").graph
            seed = Pattern.seed(np.where(self._real, np.arange(size), -1), size)
            found = dependence(graph, [None, seed])[0]
        matrix = sparse.eye_array(size, dtype=bool, format="csr")
        if found is not None:
            if (entries := int(found.counts.sum())) > _MOST_ENTRIES:
                raise ValueError(
                    f"the random effects {listed(self._names)} are coupled in {entries:,} pairs, "
                    f"and fit holds at most {_MOST_ENTRIES:,}. Let each depend on a few others (a "
                    "mean over them all couples every pair), or use sample()"
                )
            rows = found.matrix()
            matrix = matrix + rows.multiply(rows.T)  # Each side bounds the same symmetric pattern.
        rows, columns = matrix.nonzero()
        return np.sort(rows.astype(np.int64) * size + columns)


def strata_of(packing: Packing, apart: Sequence[bool]) -> np.ndarray:
    """A number for each entry, which those that play one part share: all the slopes, say."""
    strata, offset = [], 0
    for shape, own in zip(packing.shapes, apart):
        width = math.prod(shape[1:]) if math.prod(shape[1:]) <= _WIDEST_GROUP else 1
        width = math.prod(shape) if own else width  # Each coefficient meets all the rest.
        strata.append(offset + np.arange(math.prod(shape)) % max(width, 1))
        offset += width if math.prod(shape) else 0
    return np.concatenate(strata)


def _lookups(graph: Graph, known: dict[Tensor, Tensor]) -> dict[Tensor, np.ndarray]:
    """The results of gathers that only pick effects, and which ones, from the `known` places."""
    found = {}
    for primitive, inputs, outputs, params in graph.nodes:
        moves = primitive.kind is Kind.VIEW or primitive in (identity, gather_p)
        if moves and inputs and inputs[0] in known and all(map(is_concrete, inputs[1:])):
            picked = primitive(known[inputs[0]], *inputs[1:], **params)
            if primitive is not gather_p:
                known[outputs[0]] = picked
            elif picked.size:
                found[outputs[0]] = picked.numpy()
    return found

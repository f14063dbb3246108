"""Recognising a prior that was non-centred by hand: `tau * z` or `L @ z`, for unit normals `z`.

That form has a funnel of its own once the data are strong. What is found here only chooses a
guide, so it never changes a posterior.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from probkit import distributions as dist
from probkit.core import ops
from probkit.core.linalg.triangular import cholesky_p
from probkit.core.ops.arithmetic import multiply
from probkit.core.ops.lookup import gather_p
from probkit.core.ops.products import matmul_p, matvec_p
from probkit.core.ops.reduction import cumsum_p
from probkit.core.ops.shaping import permute_p
from probkit.core.primitive import Kind
from probkit.core.tensor import Tensor
from probkit.infer.graph.sites import Site
from probkit.infer.graph.trace import ModelGraph

_MOST_SITES = 16  # More come from a Python loop, and each guide takes 0.15 s to compile.
_SMALL_MATRIX = 8  # Rows. Factorising it then costs about what a group's rows of data do.


class _Operand(NamedTuple):
    """A value of the graph, and whether it is to be transposed."""

    value: Tensor
    turned: bool


class Stretch(NamedTuple):
    """A site's effects are its entries times a `matrix`, if there is one, and then the `scales`.

    The matrix mixes the site's last axis, or its first if the site is `turned`.
    """

    shape: tuple[int, ...]
    scales: list[_Operand]
    matrix: _Operand | None = None
    turned: bool = False

    @property
    def reads(self) -> list[Tensor]:
        return [x.value for x in [*self.scales, self.matrix] if x]

    def __call__(self, value_of: Callable[[Tensor], Tensor]) -> Tensor:
        """The scale of each entry, or with a matrix, that of each vector."""
        shape = self.shape[::-1] if self.turned else self.shape
        total = ops.ones(shape, device=self.reads[0].device)
        for x, turned in self.scales:
            own = ops.broadcast_to(value_of(x), self.shape[::-1] if turned else self.shape)
            total = total * (own.T if turned != self.turned else own)
        total = ops.where(ops.isfinite(total), total, 0)  # The model may mask gaps in its data.
        if self.matrix is None:
            return total
        matrix = value_of(self.matrix.value)
        return total[..., None] * (matrix.T if self.matrix.turned else matrix)


def stretches(model: ModelGraph) -> dict[str, Stretch]:
    """How other unknowns stretch each site of unit normals with which nothing else is done."""
    sites = [s for s in model.sites.sites.values() if s.free.size > 1 and s.value is s.free]
    units = [site for site in sites if _is_unit_normal(model, site)]
    units = units if len(units) <= _MOST_SITES else []
    stated = {s.name: _stated(s) for s in model.sites.sites.values() if s.stretch is not None}
    unstated = [site for site in units if site.name not in stated]
    return stated | {site.name: found for site in unstated if (found := _stretch_of(model, site))}


def _stated(site: Site) -> Stretch:
    """A formula says what stretches its effects: a matrix, or their scales."""
    own = _Operand(site.stretch, False)
    return Stretch(site.shape, [], own) if site.stretch.ndim == 2 else Stretch(site.shape, [own])


def _stretch_of(model: ModelGraph, site: Site) -> Stretch | None:
    x, found, turned, picked = site.value, Stretch(site.shape, []), False, False
    ends, needed = model.remember(_in_density)
    own = model.slicer.downstream([x]) & needed
    nodes = [model.slicer.nodes[y] for y in own - {x}]
    while x not in ends and len(users := [n for n in nodes if any(y is x for y in n.inputs)]) == 1:
        primitive, inputs, outputs, _ = users[0]
        others = [y for y in inputs if y not in own]
        if primitive is permute_p and x.ndim == 2 and not picked:
            turned = not turned
        elif primitive is gather_p and len(others) == len(inputs) - 1 and inputs[0] is x:
            picked = True
        elif len(others) != 1 or len(outputs) != 1 or outputs[0].shape != x.shape:
            break
        elif primitive is multiply and not (picked and others[0].ndim):
            found.scales.append(_Operand(others[0], turned))
        elif primitive in (matvec_p, matmul_p) and not (picked or found.reads):
            if not _is_affordable(model, x, others[0]):
                break
            on_left = inputs[1] is x
            first = x.ndim == 2 and on_left != turned
            found = found._replace(matrix=_Operand(others[0], not on_left), turned=first)
        else:
            break
        x = outputs[0]
    # Data that bear on a running sum do not hold its terms one by one, as a guide supposes.
    summed = any(p is cumsum_p or p.kind is Kind.CONTROL for p, *_ in nodes)
    return None if summed or model.moving.isdisjoint(found.reads) else found


def _in_density(model: ModelGraph) -> tuple[set[Tensor], set[Tensor]]:
    """The values that the sites' densities read, and all that is needed to make those."""
    run = model.sites
    parts = run.observations, run.factors, run.prior_factors, [s.prior for s in run.sites.values()]
    ends = set(model.substitute.tensors(parts))
    return ends, model.slicer.upstream(ends)


def _is_affordable(model: ModelGraph, x: Tensor, matrix: Tensor) -> bool:
    """A guide factorises a matrix for each vector. That must be small, or no more than is done."""
    if matrix.ndim != 2 or x.ndim > 2:
        return False
    makers = map(model.slicer.nodes.get, model.slicer.upstream([matrix]) & model.moving)
    factorised = any(node and node.primitive is cholesky_p for node in makers)
    return len(matrix) <= _SMALL_MATRIX or (x.ndim == 1 and factorised)


def _is_unit_normal(model: ModelGraph, site: Site) -> bool:
    law = site.sampling_prior or site.prior
    if type(law) is not dist.Normal:
        return False
    loc, scale = map(model.slicer.constant, (law.loc, law.scale))
    return loc is not None and scale is not None and not loc.any() and bool((scale == 1).all())

"""A marginal likelihood that peaks at a kink, as a broken stick's often does at an observed time.

Its search ends on the kink, but cannot judge it: differences of the gradient straddle it there.
"""

from __future__ import annotations

from functools import reduce
from itertools import filterfalse
from operator import or_
from typing import Any

import numpy as np

from probkit import distributions as dist
from probkit.core import ops
from probkit.core.graph import Graph, Node
from probkit.core.ops.arithmetic import magnitude
from probkit.core.ops.reduction import max_p, min_p
from probkit.infer.fitting.integrated import Integrated
from probkit.infer.fitting.objective import Objective
from probkit.infer.fitting.search import PROBE, Optimum
from probkit.infer.fitting.secants import across_kinks
from probkit.infer.fitting.steps import densities, is_step, unknowns_behind
from probkit.infer.messages import listed

_ASIDE = 1e-5  # In standard errors: clear of an inner search's noise, and short of the next kink.
_SHARP = (
    30.0  # Over that way, a kink seems 300 times as curved as over a `PROBE`, and a curve once.
)
_BALANCED = 1e-4  # What may be left to gain: the estimates are then within 0.014 standard errors.
_KINKED = (
    "Laplace's approximation needs a density that is smooth in what it integrates out, and {} can "
    "meet a kink, as abs, maximum or dist.Laplace makes. Smooth it, as pk.special.softplus does a "
    "hinge and dist.Logistic does dist.Laplace, or use sample()."
)
_AT_KINK = (
    "The fit did not converge: the search ended at a kink of the likelihood, as abs, maximum or "
    "where makes, and found no standard errors there. Smooth the kink, as pk.special.softplus "
    "does a hinge, or use sample()."
)


def _is_corner(node: Node) -> bool:
    return node.primitive in (magnitude, ops.maximum, ops.minimum)


def _may_kink(node: Node) -> bool:
    """Smooth functions such as `softmax` and `odeint` pass too, since they branch inside."""
    inner = Graph((), [node], ()).walk()
    return is_step(node) or any(_is_corner(x) or x.primitive in (max_p, min_p) for x in inner)


def _integrated(marginal: Integrated, names: list[str]) -> list[str]:
    return [x for x in names if not marginal.outer[marginal.model.layout.unknowns[x].span].all()]


def may_peak_at_kink(marginal: Integrated) -> bool:
    """Whether parameters may meet a kink, and nothing that is integrated out does."""
    names = [] if marginal.model.definition.recipe else unknowns_behind(marginal.model, _may_kink)
    return bool(names) and not _integrated(marginal, names) and not kinked_effects(marginal)


def _pointed(law: Any, value: Any) -> list[Any]:
    """What moves the point of a Laplace density, in a distribution or in any that is inside it."""
    if isinstance(law, dist.Laplace):
        return [law.loc, value]
    return [_pointed(x, value) for x in law._nested()] if isinstance(law, dist.Distribution) else []


def kinked_effects(marginal: Integrated) -> list[str]:
    """The unknowns that are integrated out, although the density surely has a corner in them."""
    if (model := marginal.model).definition.recipe:
        return []
    run = model.sites
    terms = [(site.prior, site.value) for site in run.sites.values()]
    terms += [(site.distribution, site.value) for site in run.observations.values()]
    pointed = [_pointed(*term) for term in terms]
    used = model.slicer.upstream(model.substitute.tensors(pointed))
    names = [name for name, site in run.sites.items() if site.free in used]
    # A corner that only chooses between formulas, as in `abs(x) < 1`, passes on no slope.
    graph = model.remember(densities)
    corners = [node.outputs[0] for node in filter(_is_corner, graph.nodes)]
    flow = Graph(corners, [*filterfalse(_is_corner, graph.nodes)], graph.outputs).flow(True)
    mask = reduce(or_, flow, 0)
    felt = {x for i, x in enumerate(corners) if mask >> i & 1}
    names += unknowns_behind(model, lambda node: not felt.isdisjoint(node.outputs))
    return _integrated(marginal, [*dict.fromkeys(names)])


def blame_for_kinks(marginal: Integrated) -> str:
    """What to say of the `kinked_effects`, if there are any."""
    names = kinked_effects(marginal)
    return _KINKED.format(listed(names)) if names else ""


class _Along(Objective):
    """An objective at `x + directions @ z`. Its Hessian is taken just beside a point."""

    def __init__(self, inner: Objective, x: np.ndarray, directions: np.ndarray) -> None:
        self.inner, self.x, self.directions = inner, x, directions
        self.size = directions.shape[1]

    def value_and_grad(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.inner.value_and_grad(self.x + self.directions @ x)
        return value, gradient @ self.directions

    def hessian(self, x: np.ndarray, basis: np.ndarray, *, rough: bool = False) -> np.ndarray:
        near, far = (_slopes(self, x, k * _ASIDE * basis) for k in (1, 2))
        return (far - near) @ basis / _ASIDE


def _slopes(objective: Objective, x: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The gradient after each column of `steps`, as rows."""
    return np.array([objective.value_and_grad(x + step)[1] for step in steps.T])


@np.errstate(all="ignore")
def judged_at_kink(objective: Objective, found: Optimum) -> Optimum:
    """If a search is in doubt because it has ended at a kink: what the slopes around it show."""
    x, smooth, doubtful = found.x, found.basis, found.doubtful

    def bends(width: float) -> np.ndarray:
        ahead, behind = (_slopes(objective, x, step * doubtful) for step in (width, -width))
        return (ahead - behind) / (2 * width)

    if not doubtful.size:
        return found
    narrow, wide = bends(_ASIDE), bends(PROBE)
    sharp = (np.diag(narrow @ doubtful) > _SHARP * np.diag(wide @ doubtful).clip(1)).any()
    if not (sharp or found.settled):  # Just beside a kink, the gradient vanishes.
        return found
    # The other parameters follow, or their errors would be those for a known kink.
    profile = _Along(objective, x, doubtful - smooth @ (wide @ smooth).T)
    if np.isfinite(profile.directions).all():
        axes, flat, _ = across_kinks(profile, np.zeros(profile.size), np.ones(profile.size))
        basis = np.hstack([smooth, profile.directions @ axes])
        if not flat.size and _is_balanced(objective, x, basis):
            return Optimum(x, found.value, basis, doubtful[:, :0], found.scale, True)
    return Optimum.given_up(x, found.value, _AT_KINK) if sharp else found


def _is_balanced(objective: Objective, x: np.ndarray, basis: np.ndarray) -> bool:
    """Whether some average of the slopes on all sides is zero, as it is at a minimum."""
    from scipy.optimize import nnls

    around = _slopes(objective, x, _ASIDE * np.hstack([basis, -basis])) @ basis
    matrix = np.vstack([around.T, np.ones(len(around))])
    if not np.isfinite(matrix).all():
        return False
    return nnls(matrix, np.eye(len(matrix))[-1])[1] ** 2 / 2 < _BALANCED

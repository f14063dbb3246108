"""Steps in a likelihood, as at a change point, which no derivative shows."""

from __future__ import annotations

from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from probkit.core.graph import Graph, Node, node_flow, subgraphs
from probkit.core.ops.arithmetic import detach, fmod, remainder
from probkit.infer.fitting.objective import Objective
from probkit.infer.fitting.search import Optimum
from probkit.infer.graph.trace import ModelGraph
from probkit.infer.messages import listed

_REACH = 3.0  # In standard errors: as far as any usual interval goes.
_JUMP = 0.01  # In log likelihood. Less would not move a p-value in its second digit.
_NARROW = 1e-12  # In standard errors. No slope or cusp climbs a `_JUMP` in so short a way.
_EDGE = 0.1  # In standard errors: how near to the edge of a support a jump is still looked for.
_MOST_HALVINGS = 200  # One jump takes about 40 to corner, and a smooth stretch under 20 to clear.
_STEPS = (
    "The fit did not converge: the likelihood {}, as through a comparison or rounding, and "
    "derivatives cannot see that. Give a change point a dist.Categorical prior over its places, "
    "which is summed out, or smooth the step, as with pk.special.expit."
)


class _Point(NamedTuple):
    """A place on a line, and the objective's value and slope there."""

    at: float
    value: float
    slope: float


def checked_for_steps(model: ModelGraph, objective: Objective, found: Optimum) -> Optimum:
    """`found`, unless steps make its place or its errors meaningless."""
    run, whole = model.written.sites, model.written.graph
    parts = run.observations, run.factors, [site.prior for site in run.sites.values()]
    graph = Graph(whole.inputs, whole.nodes, model.written.substitute.tensors(parts))
    graph = graph.pruned(effects=False)

    def behind(mask: int) -> list[str]:
        inputs = {x for i, x in enumerate(graph.inputs) if mask >> i & 1}
        return [n for n, s in run.sites.items() if s.free in inputs and not s.support.is_discrete]

    values, slopes = (reduce(or_, graph.flow(smooth), 0) for smooth in (False, True))
    if names := behind(values & ~slopes):
        reason = f"depends on {listed(names)} only by steps"
        return Optimum.given_up(found.x, found.value, _STEPS.format(reason))
    # The graph cannot tell a jump from a kink, since `where(t > c, t - c, 0)` is continuous.
    stepped = [x for node in graph.nodes if _is_step(node) for x in node.inputs]
    suspects = behind(reduce(or_, Graph(graph.inputs, graph.nodes, stepped).flow(True), 0))
    for name in suspects:
        own = np.zeros(model.layout.size, bool)
        own[model.layout.unknowns[name].span] = True
        if _jumps_near(objective, found, own[~model.layout.latent]):
            reason = f"jumps as {name!r} moves within its margin of error"
            return Optimum.given_up(found.x, found.value, _STEPS.format(reason))
    return found


def _is_step(node: Node) -> bool:
    """Whether it, or a node inside it, can jump as a real number moves."""
    if graphs := subgraphs(node):
        return any(_is_step(inner) for graph in graphs for inner in graph.nodes)
    if node.primitive in (fmod, remainder):
        return True
    real = any(x.dtype.kind == "f" for x in node.inputs)
    return real and node.primitive is not detach and not any(node_flow(node, True))


@np.errstate(all="ignore")
def _jumps_near(objective: Objective, found: Optimum, own: np.ndarray) -> bool:
    """Whether the objective jumps as its `own` coordinates move, and the others follow.

    A stretch is halved while the trapezoid rule on its slopes does not give its rise.
    """
    basis = found.basis if found.proper else np.diag(1 / found.scale)
    rows = basis[own]
    along = (rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-300)).sum(axis=0)
    if not along.any() or objective.is_exact(found.x):
        return False
    direction = basis @ along / np.linalg.norm(along)

    def point(at: float) -> _Point:
        value, gradient = objective.value_and_grad(found.x + at * direction)
        return _Point(at, value, gradient @ direction)

    def unexplained(ends: tuple[_Point, _Point]) -> float:
        a, b = ends
        if not (finite := np.isfinite(ends).all(axis=1)).all():
            return np.inf if finite.any() and b.at - a.at > _EDGE else 0.0
        return abs(b.value - a.value - (a.slope + b.slope) / 2 * (b.at - a.at))

    centre = point(0.0)
    stretches = [(point(-_REACH), centre), (centre, point(_REACH))]
    for _ in range(_MOST_HALVINGS):
        if not (stretches := [ends for ends in stretches if unexplained(ends) > _JUMP]):
            break
        a, b = stretches.pop()
        if b.at - a.at > _NARROW:
            middle = point((a.at + b.at) / 2)
            stretches += sorted([(a, middle), (middle, b)], key=unexplained)
        elif abs(b.value - a.value) > _JUMP + _NARROW * (abs(a.slope) + abs(b.slope)):
            return True
    return False

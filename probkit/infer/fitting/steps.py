"""Steps in a likelihood, as at a change point, which no derivative shows."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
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

# Takes a point for each fit, and gives the values and gradients of those that are active.
Evaluate = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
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
    graph = model.remember(densities)
    values, slopes = (reduce(or_, graph.flow(smooth), 0) for smooth in (False, True))
    if names := _named(model, values & ~slopes):
        reason = f"depends on {listed(names)} only by steps"
        return Optimum.given_up(found.x, found.value, _STEPS.format(reason))

    def evaluate(points: np.ndarray, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, gradient = objective.value_and_grad(points[0])
        return np.array([value]), gradient[None]

    for name in unknowns_behind(model, is_step):
        basis = found.basis if found.proper else np.diag(1 / found.scale)
        exact = objective.is_exact(found.x)
        if not exact and jumps(model, name, evaluate, found.x[None], basis[None]).item():
            reason = f"jumps as {name!r} moves within its margin of error"
            return Optimum.given_up(found.x, found.value, _STEPS.format(reason))
    return found


def densities(model: ModelGraph) -> Graph:
    """The part of the written graph that the sites' densities are made from."""
    run, whole = model.written.sites, model.written.graph
    parts = run.observations, run.factors, [site.prior for site in run.sites.values()]
    graph = Graph(whole.inputs, whole.nodes, model.written.substitute.tensors(parts))
    return graph.pruned(effects=False)


def _named(model: ModelGraph, mask: int) -> list[str]:
    """The continuous unknowns among the inputs in a bit mask."""
    inputs = {x for i, x in enumerate(model.written.graph.inputs) if mask >> i & 1}
    sites = model.written.sites.sites
    return [n for n, s in sites.items() if s.free in inputs and not s.support.is_discrete]


def unknowns_behind(model: ModelGraph, test: Callable[[Node], bool]) -> list[str]:
    """The unknowns that move the inputs of a node that passes `test`."""
    graph, written = model.remember(densities), model.written
    if not (inputs := [x for node in filter(test, graph.nodes) for x in node.inputs]):
        return []
    # The map onto a support may have branches too, but they join smoothly.
    used = written.slicer.downstream(site.value for site in written.sites.sites.values())
    flow = Graph(graph.inputs, graph.nodes, [x for x in inputs if x in used]).flow(True)
    return _named(model, reduce(or_, flow, 0))


def is_step(node: Node) -> bool:
    """Whether it, or a node inside it, can jump as a real number moves.

    The graph cannot tell whether the likelihood then does: `where(t > c, t - c, 0)` is continuous.
    """
    if graphs := subgraphs(node):
        return any(is_step(inner) for graph in graphs for inner in graph.nodes)
    if node.primitive in (fmod, remainder):
        return True
    real = any(x.dtype.kind == "f" for x in node.inputs)
    return real and node.primitive is not detach and not any(node_flow(node, True))


@np.errstate(all="ignore")
def jumps(
    model: ModelGraph, name: str, evaluate: Evaluate, x: np.ndarray, bases: np.ndarray
) -> np.ndarray:
    """Which of some fits' objectives jump near `x`, as one unknown moves and the others follow."""
    own = np.zeros(model.layout.size, bool)
    own[model.layout.unknowns[name].span] = True
    rows = bases[:, own[~model.layout.latent]]
    along = (rows / np.linalg.norm(rows, axis=2, keepdims=True).clip(1e-300)).sum(axis=1)
    directions = (bases @ along[..., None])[..., 0] / np.linalg.norm(along, axis=1, keepdims=True)
    active, found = along.any(axis=1), np.zeros(len(x), bool)
    searches = [_search_line() for _ in x]
    at = np.array([*map(next, searches)])
    while active.any():
        values, gradients = evaluate(x + at[:, None] * directions, active)
        slopes = np.sum(gradients * directions[active], axis=1)
        for i, value, slope in zip(np.flatnonzero(active), values.tolist(), slopes.tolist()):
            try:
                at[i] = searches[i].send(_Point(at.item(i), value, slope))
            except StopIteration as end:
                active[i], found[i] = False, end.value
    return found


def _search_line() -> Generator[float, _Point, bool]:
    """Whether there is a jump. It yields places, so that many fits' can be evaluated together.

    A stretch is halved while the trapezoid rule on its slopes does not give its rise.
    """
    centre = yield 0.0
    stretches = [((yield -_REACH), centre), (centre, (yield _REACH))]
    for _ in range(_MOST_HALVINGS):
        if not (stretches := [ends for ends in stretches if _unexplained(ends) > _JUMP]):
            break
        a, b = stretches.pop()
        if b.at - a.at > _NARROW:
            middle = yield (a.at + b.at) / 2
            stretches += sorted([(a, middle), (middle, b)], key=_unexplained)
        elif abs(b.value - a.value) > _JUMP + _NARROW * (abs(a.slope) + abs(b.slope)):
            return True
    return False


def _unexplained(ends: tuple[_Point, _Point]) -> float:
    a, b = ends
    if not all(finite := [math.isfinite(end.value + end.slope) for end in ends]):
        return math.inf if any(finite) and b.at - a.at > _EDGE else 0.0
    return abs(b.value - a.value - (a.slope + b.slope) / 2 * (b.at - a.at))

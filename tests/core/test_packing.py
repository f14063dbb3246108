"""Loops over groups of unequal size become a few vectors, with the same values and gradients."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import probkit as pk
from probkit.core import ops
from probkit.core.primitive import Kind
from probkit.core.structure.packing import packed
from probkit.core.tracing import trace_graph

POINT = np.random.default_rng(0).normal(size=40).round(1)  # It has ties.
CUT = 0.1234  # No value is within rounding of it, where the order of a sum would matter.


def square(x, v):
    return v[:, None] * v + x[0] * np.tri(len(v))


def smoothed(x, v, reverse=False):
    weight = np.float64(len(v) / 7 + 0.05)  # A number of the group's own, inside the loop.
    step = lambda level, e: (pk.tanh(x[0] * level + weight * e), pk.stack([level, e * x[1]]))
    last, rows = pk.scan(step, v[0], v, reverse=reverse)
    return rows[:, 0] * rows[:, 1] + last


def halved(x, v):
    return v * pk.while_loop(lambda z: z > CUT, lambda z: z / 2, pk.sum(v * v))


def learnt(x, v):
    """A recurrence in Python, whose updates land where the data say."""
    values, chances = pk.zeros(2), []
    for t, reward in enumerate(v):
        chances.append(pk.special.log_softmax(x[0] * values)[choice := (t * t + len(v)) // 3 % 2])
        values = values.at[choice].add(x[1] * (reward - values[choice]))
    return pk.stack(chances)


# Each takes all the unknowns and one group's vector, and gives another vector.
STEPS = {
    "data": lambda x, v: pk.sin(v * np.arange(len(v)) + x[1]),
    "centred": lambda x, v: v - pk.mean(v),
    "softmax": lambda x, v: v - pk.special.logsumexp(v),
    "extremes": lambda x, v: v * pk.max(v) - pk.min(v),
    "reversed": lambda x, v: v[::-1] * v[0],
    "joined": lambda x, v: pk.concat([v, x[2:4]]),
    "repeated": lambda x, v: v[np.arange(len(v) + 1) // 2],
    "columns": lambda x, v: pk.sum(pk.cos(square(x, v)), axis=0) + pk.max(square(x, v).T, axis=1),
    "masked": lambda x, v: pk.where(v > CUT, pk.log(v), pk.any(v > 9 * CUT) * v) + pk.sum(v < CUT),
    "emptied": lambda x, v: v + pk.sum(v[2:]),
    "narrow": lambda x, v: v + pk.astype(pk.astype(v, np.float32) > CUT, float),
    "moving index": lambda x, v: v - v[pk.argmax(v)],
    "running": lambda x, v: pk.cumulative_sum(v),
    "scan": smoothed,
    "reversed scan": lambda x, v: smoothed(x, v, reverse=True),
    "while": halved,
    "branch": lambda x, v: v * pk.cond(v[0] > CUT, pk.log, lambda e: e * x[3], v[0]),
    "solved": lambda x, v: pk.linalg.solve(np.eye(len(v)) + v[:, None] * v, v),
    "products": lambda x, v: pk.tanh(square(x, v) @ square(x, v)[::-1] @ v + v @ square(x, v)),
    "batched": lambda x, v: pk.sum(pk.stack([square(x, v)] * 2) @ v[:, None], axis=(0, 2)) / 9,
    "updated": lambda x, v: v.at[::-2].set(x[2] * v[::2]).at[1:].add(v[:-1]),
    "two results": lambda x, v: v * pk.linalg.qr(square(x, v[np.array([0, -1])]) + 9)[1][0, 0],
    "checked": lambda x, v: ops.check(pk.sum(v) < 1e300, ValueError, "too large") or 2 * v,
    "recurrence": learnt,
}


def graphs(names, sizes):
    def function(x):
        rng, results = np.random.default_rng(0), []
        for size in sizes:
            v = x[rng.permutation(40)[:size]]
            for name in names:
                v = STEPS[name](x, v)
            results.append(v)
        return [sum(pk.sum(pk.tanh(v)) for v in results), results[1], pk.concat(results)]

    graph = trace_graph(function, [pk.asarray(POINT)]).pruned()
    return graph, packed(graph)


def check(names, sizes):
    found = []
    for graph in (both := graphs(names, sizes)):
        value, *rest = graph(pk.asarray(POINT))
        found.append([value, *rest, pk.grad(lambda x, graph=graph: graph(x)[0])(POINT)])
    for a, b in zip(*found, strict=True):
        assert_allclose(a, b, 1e-9, 1e-9)
    return both


@pytest.mark.parametrize("name", STEPS)
def test_groups_of_unequal_size_go_together(name):
    graph, shorter = check([name], [2, 3, 4, 5] * 12)
    assert len(shorter.nodes) < 0.6 * len(graph.nodes)


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.lists(st.sampled_from([*STEPS]), min_size=1, max_size=4),
    st.lists(st.integers(1, 9), min_size=8, max_size=30),
    st.sampled_from([0, 25]),
)
def test_operations_compose(names, sizes, alike):
    check(names, sizes + [3] * alike)


@pytest.mark.parametrize("name", ["scan", "reversed scan", "while", "branch"])
@pytest.mark.parametrize("sizes", [[3] * 12, [5, 1, 2, 9, 2] * 3])
def test_like_loops_become_the_trips_of_one(name, sizes):
    controls = [n for n in check([name], sizes)[1].nodes if n.primitive.kind is Kind.CONTROL]
    assert [node.params["length"] for node in controls] == [len(sizes)]


def test_what_a_recurrence_gives_at_each_step_is_used_all_at_once():
    names = [node.primitive.name for node in check(["recurrence"], range(24, 30))[1].nodes]
    assert names.count("exp") <= 6  # For each group, and not for each step.


def test_one_failing_check_among_many_raises():
    function = lambda x: [ops.check(e < 9, ValueError, "{} is large", e) or e for e in x]
    graph = packed(trace_graph(function, [pk.asarray(POINT)]))
    assert sum(node.primitive.name == "check" for node in graph.nodes) == 1
    with pytest.raises(ValueError, match=r"11\.0 is large"):
        graph(pk.asarray(POINT).at[7].set(11))


def test_a_value_with_no_derivative_gains_none_from_its_pack():
    def function(x):
        fixed = pk.stack([pk.exp(pk.stop_gradient(e)) for e in x])
        return [pk.callback(np.sort, fixed, like=fixed) @ pk.stack([pk.exp(2 * e) for e in x])]

    graph = packed(trace_graph(function, [pk.asarray(POINT)]))
    expected = 2 * np.exp(np.sort(POINT) + 2 * POINT)
    assert_allclose(pk.grad(lambda x: graph(x)[0])(POINT), expected)


def test_callbacks_keep_their_order():
    seen = []

    def function(x):
        record = lambda k: pk.callback(lambda v: seen.append(k) or v, x[k], like=x[k])
        return [pk.cond(x[0] > -9, lambda k=k: record(k), lambda: x[0]) for k in range(30)]

    assert_allclose(
        packed(trace_graph(function, [pk.asarray(POINT)]))(pk.asarray(POINT)), POINT[:30]
    )
    assert seen == [*range(30)]


def test_a_few_long_columns_and_numbers_stay_apart():
    columns = np.random.default_rng(0).normal(size=(30, 100))
    function = lambda x: [sum(pk.exp(c * x[0]) for c in columns), pk.exp(x[1] * 2)]
    shapes = {
        node.outputs[0].shape for node in packed(trace_graph(function, [pk.asarray(POINT)])).nodes
    }
    assert (30, 100) in shapes and all(shape[-1] == 100 for shape in shapes if np.prod(shape) > 31)

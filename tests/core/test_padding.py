"""A padded graph gives the results and derivatives of the graph that it was made from."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import probkit as pk
from probkit.core.ops.checks import check
from probkit.core.structure.padding import padded
from probkit.core.structure.stretching import pad
from probkit.core.tracing import trace_graph

ROWS, LEVELS = 37, 6
rng = np.random.default_rng(0)
CODES, X = rng.integers(LEVELS, size=ROWS), rng.normal(size=(ROWS, 2))
SQUARE = rng.normal(size=(LEVELS, LEVELS))


doubled = pk.custom_vjp(lambda x: 2 * x)
doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))


def by_row(u):
    return pk.exp(pk.sum(u[CODES] * X, 1))


def checked(u):
    check(by_row(u) > 0, ValueError, "not positive")
    return by_row(u)


# What is totalled, and whether the levels can then be padded.
CASES = {
    "lookup": (by_row, True),
    "prior": (lambda u: pk.log1p(u**2) + 1, True),
    "centred": (lambda u: by_row(u - u.mean(0)), True),
    "transposed": (lambda u: pk.sin(u.T) * X[:2, :1], True),
    "last level": (lambda u: by_row(u) * u[np.array([-1]), 0], True),
    "column": (lambda u: pk.cos(u[:, 1]) * np.arange(LEVELS), True),
    "joined columns": (lambda u: pk.concat([u, pk.ones((LEVELS, 1))], axis=1) ** 3, True),
    "every pair": (lambda u: pk.cos(u[:, :1] - u[:, 1]), True),
    "infinite slope": (lambda u: pk.sqrt(pk.abs(by_row(u) * (np.arange(ROWS) < 30))), True),
    "compiled": (lambda u: pk.jit(pk.cos)(u), True),
    "checked": (checked, True),
    "rows shifted": (lambda u: by_row(u)[1:] * by_row(u)[:-1], True),
    "rows scattered": (lambda u: pk.zeros(LEVELS).at[CODES].add(by_row(u)) ** 2, True),
    "rows contracted": (lambda u: (X.T @ by_row(u)) ** 2, True),
    "differences": (lambda u: (u[1:] - u[:-1]) ** 2, False),
    "reversed": (lambda u: u[::-1] * u**2, False),
    "running sum": (lambda u: pk.cumulative_sum(u, axis=0) ** 2, False),
    "largest": (lambda u: u * u.max(0), False),
    "product": (lambda u: (SQUARE @ u) ** 2, False),
    "flat": (lambda u: u.ravel() ** 2 * np.arange(2 * LEVELS), False),
    "sorted": (lambda u: pk.sort(u[:, 0]) * np.arange(LEVELS), False),
    "scanned": (lambda u: pk.scan(lambda c, x: (c * x[0], c), 1.0, u)[1], False),
    "own rule": (lambda u: doubled(u) ** 2, False),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_derivatives_are_unchanged(name):
    check_padded(*CASES[name], LEVELS)


@pytest.mark.parametrize("length", [20, 64, 65])
@pytest.mark.parametrize(
    "terms",
    [
        *[CASES[name][0] for name in ("differences", "reversed", "running sum")],
        lambda u: (u - pk.concat([u[-2:], u[:-2]]) * u[0]) ** 2,
        lambda u: pk.concat([u[::2], u[1:1], pk.sum(u[:3], 0)[None]]) ** 3,
    ],
)
def test_a_series_of_effects_is_padded_through_its_lags(terms, length):
    check_padded(terms, length != 64, length)


def test_a_few_entries_of_a_long_axis_stay_few():
    x = np.random.default_rng(0).normal(size=(5000, 3))
    terms = lambda u: pk.cos(x * u[:3, 0]).sum() + pk.sum(pk.diff(u[:, 1]) ** 2)
    check_padded(terms, True, 300)
    exact = trace_graph(lambda u: [terms(u)], [pk.zeros((300, 2))])
    nodes = padded(exact, {*exact.inputs}).nodes
    assert max(y.size for node in nodes for y in node.outputs) < 2 * x.size


def check_padded(terms, stretches, length):
    u = np.random.default_rng(1).normal(size=(length, 2))
    exact = trace_graph(lambda u: [pk.sum(terms(u))], [pk.asarray(u)])
    graph = padded(exact, {*exact.inputs})
    shape = graph.inputs[0].shape
    assert (shape != u.shape) == stretches

    value, gradient = pk.value_and_grad(lambda u: pk.sum(terms(u)))(u)
    found, slope = pk.value_and_grad(lambda u: graph(u)[0])(pad(u, shape))
    assert_allclose(found, value, 1e-13)
    assert_allclose(slope, pad(gradient.numpy(), shape, "constant"), 1e-12, 1e-14)


def test_an_input_that_may_not_stretch_holds_its_axis():
    exact = trace_graph(lambda a, b: [pk.sum(a * b)], [pk.ones(5), pk.ones(5)])
    assert padded(exact, {exact.inputs[0]}) is exact


@pytest.mark.parametrize("shape", [(2, 50_000), (9, 5000), (5000, 1), (100_000, 3), (140_000, 1)])
def test_a_large_value_grows_by_at_most_a_quarter(shape):
    exact = trace_graph(lambda u: [pk.sum(pk.cos(u))], [pk.zeros(shape)])
    assert padded(exact, {*exact.inputs}).inputs[0].size <= 1.25 * np.prod(shape)

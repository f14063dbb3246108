"""Every primitive's value, derivatives, batching and compiled form."""

import itertools

import numpy as np
import pytest

import probkit as pk
from probkit.core import tree
from probkit.core.primitive import PRIMITIVES
from probkit.core.tracing import stage
from tests.core import conformance
from tests.core.conformance import assert_close

CASES = conformance.all_cases()
each_case = pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])


def tensors(case):
    return [pk.asarray(x) for x in case.args]


def with_gradient(case):
    return lambda *args: (case.function(*args), conformance.gradient(case)(*args))


def test_every_primitive_is_enrolled():
    missing = {n for n, p in PRIMITIVES.items() if n not in {case.primitive for case in CASES}}
    assert not missing, f"add a Case for {sorted(missing)} to a tests/core/cases_*.py"


@each_case
def test_value(case):
    assert_close(case.function(*tensors(case)), case.reference(*case.args), case.rtol)
    graph = stage(with_gradient(case), tensors(case), "the test").graph
    assert case.primitive in {node.primitive.name for node in graph.walk()}


@each_case
def test_inferred_shapes_and_dtypes(case):
    staged = stage(with_gradient(case), tensors(case), "the test")
    results = staged.graph(*tensors(case), *staged.surroundings())
    assert [(y.shape, y.dtype) for y in results] == [
        (y.shape, y.dtype) for y in staged.graph.outputs
    ]


SMOOTH = [case for case in CASES if case.smooth and any(x.dtype.kind in "fc" for x in case.args)]


@pytest.mark.parametrize("case", SMOOTH, ids=[case.name for case in SMOOTH])
def test_first_and_second_derivatives(case):
    pk.testing.check_grads(case.function, tensors(case), order=2)


def _variant(x):
    """Another valid example: flipped flags, reordered indices, slightly different numbers."""
    if x.dtype.kind == "b":
        return ~x
    return x * x.dtype.type(0.99) if x.dtype.kind in "fc" else np.roll(x, 1)


@each_case
def test_batching(case):
    f, count = with_gradient(case), len(case.args)
    patterns = [p for p in itertools.product([0, None], repeat=count) if p.count(0) in (1, count)]
    for axes in patterns:
        first = case.args
        second = [x if axis is None else _variant(x) for x, axis in zip(first, axes)]
        batch = [a if axis is None else np.stack([a, b]) for a, b, axis in zip(first, second, axes)]
        one_by_one = [f(*map(pk.asarray, args)) for args in (first, second)]
        expected = tree.map(lambda *ys: pk.stack(ys), *one_by_one)
        assert_close(pk.vmap(f, axes)(*map(pk.asarray, batch)), expected, case.rtol)


@each_case
def test_compiled_equals_interpreted(case):
    f = with_gradient(case)
    assert_close(pk.jit(f)(*tensors(case)), f(*tensors(case)), case.rtol)


@pytest.mark.slow
@pytest.mark.parametrize("primitive", conformance.self_enrolled(), ids=str)
def test_every_dtype_with_extreme_values(primitive):
    groups = []
    for dtype in conformance.dtypes_of(primitive):
        args = conformance.draw(primitive, dtype, [(37,)])
        if dtype.kind == "f":
            extremes = [0.0, -0.0, np.inf, -np.inf, np.nan]
        elif dtype.kind in "iu" and primitive.name != "pow":
            extremes = [0, 1, np.iinfo(dtype).max, np.iinfo(dtype).min, ~dtype.type(0)]
        else:
            extremes = []
        if extremes:
            args[0][:25] = np.repeat(np.array(extremes, dtype), 5)
            args[-1][:25] = np.tile(np.array(extremes, dtype), 5)
        groups.append([pk.asarray(x) for x in args])

    def f(groups):
        return [primitive(*args) for args in groups]

    assert_close(pk.jit(f)(groups), f(groups), 1e-9)

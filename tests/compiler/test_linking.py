"""One compiled program calling another through a pointer."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import probkit as pk
from probkit import distributions as dist
from probkit.compiler.llvm import backend
from probkit.compiler.llvm.linking import linked_p

KINDS = (((), np.dtype(float)), ((3,), np.dtype(float)))
ROWS = np.arange(12.0).reshape(3, 4)


def over_columns(table, rows):
    return pk.scan(lambda _, x: (None, linked_p(table, x, kinds=KINDS)), None, rows.T)[1]


def through(callee, caller, *fixed):
    code = pk.jit(callee)._linked(KINDS, np.zeros(3), *fixed)
    return code.lend(lambda table: caller(pk.asarray(table), pk.asarray(ROWS)))


def test_one_caller_serves_any_program(maybe_jit):
    caller, w = maybe_jit(over_columns), np.array([1.0, -2.0, 0.5])
    totals, doubles = through(lambda x: (pk.sum(x), 2 * x), caller)
    assert_allclose(totals, ROWS.sum(axis=0))
    assert_allclose(doubles, 2 * ROWS.T)
    slope = pk.value_and_grad(lambda x, w: pk.sum(pk.sin(x * w)))
    assert_allclose(through(slope, caller, w)[1], w * np.cos(ROWS.T * w))


def test_the_callees_error_is_raised(maybe_jit):
    lookup = lambda x: (x[pk.astype(x[0], int)], x)
    with pytest.raises(IndexError, match="index 3 is out of range"):
        through(lookup, maybe_jit(over_columns))


def test_other_results_are_refused():
    with pytest.raises(TypeError, match="linked program gives"):
        through(lambda x: (x, x), over_columns)


def test_nuts_is_not_compiled_again_for_another_model(monkeypatch):
    def sample(law, rows):
        fn = lambda m, y: m.observe("y", law(m.param("a"), 1.0), y)
        model = pk.Model(fn, {"y": np.linspace(-1, 1, rows)})
        return model.sample(chains=2, seed=0, progress=False).draws["a"]

    sample(dist.Laplace, 7)
    built, build = [], backend.build
    monkeypatch.setattr(backend, "build", lambda program: built.append(program) or build(program))
    assert sample(dist.Normal, 53).std() == pytest.approx(53**-0.5, rel=0.1)
    assert [len(program.outputs) for program in built] == [2]  # The density and its gradient.

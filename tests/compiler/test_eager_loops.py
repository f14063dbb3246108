"""A long loop outside `jit` compiles once, for any numbers in it and for near lengths."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

import probkit as pk
from probkit.compiler.llvm import backend


@pytest.fixture
def builds(monkeypatch, tmp_path):
    made, build = [], backend.build
    monkeypatch.setenv("PROBKIT_CACHE_DIR", str(tmp_path))
    pk.jit(pk.negative)(1.0)  # The check of native code compiles too.
    monkeypatch.setattr(backend, "build", lambda program: made.append(0) or build(program))
    return made


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan(builds, reverse):
    order = slice(None, None, -1 if reverse else 1)
    for length, rate in (3000, 0.3), (3000, 0.6), (3072, -0.7), (2500, 0.9):
        x = np.random.default_rng(length).normal(size=length)
        last, path = pk.scan(lambda c, e, a=rate: (a * c + e,) * 2, 0.0, x, reverse=reverse)
        expected = signal.lfilter([1], [1, -rate], x[order])
        assert_allclose(path, expected[order], atol=1e-12)
        assert_allclose(last, expected[-1])
    assert len(builds) == 1


def test_a_while_loop(builds):
    for end in (5000, 7000):
        assert pk.while_loop(lambda n, end=end: n < end, lambda n: n + 0.25, 0.0) == end
    assert len(builds) == 1


def test_a_callback_is_not_made_for_the_padding():
    seen = []
    pk.scan(lambda c, x: (c, pk.callback(seen.append, x, like=None)), None, pk.arange(5000))
    assert seen == [*range(5000)]

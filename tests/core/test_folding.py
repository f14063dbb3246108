"""Work on constants that tracing leaves is done once, unless its values would be large."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import probkit as pk
from probkit.core.structure.folding import folded
from probkit.core.tracing import trace_graph

DATA = np.random.default_rng(0).normal(size=1000)
POINT = pk.asarray(0.5)


def graph_of(function):
    return folded(trace_graph(lambda x: [function(x)], [POINT]))


def test_a_search_of_the_data_is_done_once():
    graph = graph_of(lambda x: x * pk.sort(pk.searchsorted(np.sort(DATA), DATA) + pk.zeros(1000)))
    assert [node.primitive.name for node in graph.nodes] == ["multiply"]
    assert_allclose(graph(POINT)[0], np.arange(1000) / 2)


def test_nothing_much_larger_than_the_data_is_held():
    data = pk.asarray(DATA)
    graph = graph_of(lambda x: pk.sum(x * (pk.ones(1000) * data[:, None] - data)))
    held = [x.size for node in graph.nodes for x in node.inputs if x._data is not None]
    assert max(held) == 1000
    assert_allclose(graph(POINT)[0], 0, atol=1e-8)


def test_an_index_out_of_range_still_raises():
    with pytest.raises(IndexError, match="1000 is out of range"):
        graph_of(lambda x: x * pk.asarray(DATA)[pk.ones(1000, dtype=int) + np.arange(1000)])(POINT)

"""The tiled matrix product against NumPy, on small whole numbers, for which both are exact."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import probkit as pk
from probkit.compiler.llvm import machine, products

# Ragged edges, several blocks of terms, and chunks by rows, by columns and by terms.
SHAPES = [(37, 41, 29), (13, 600, 131), (1201, 33, 35), (20, 9001, 11), (3000, 9, 8), (64, 7, 900)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("vector_bytes", [32, 64])
def test_every_tile_shape_and_layout(dtype, vector_bytes, monkeypatch):
    host = machine.host()._replace(vector_bytes=vector_bytes)
    monkeypatch.setattr(machine, "host", lambda: host)
    monkeypatch.setenv("PROBKIT_CACHE_DIR", "")  # One graph is compiled in several ways.
    rng = np.random.default_rng(0)
    draw = lambda shape, order: rng.integers(-4, 5, shape).astype(dtype, order=order)
    pairs = [
        (draw((m, k), left), draw((k, n + 3), right)[:, 1:-2])
        for m, k, n in SHAPES
        for left, right in ("CC", "FC", "CF")
    ]
    pairs.append((draw((3, 2, 40, 50), "C"), draw((2, 50, 30), "C")))
    for tile in products._tiles(np.dtype(dtype)):
        monkeypatch.setattr(products, "_tiles", lambda dtype, tile=tile: [tile])
        multiply = pk.jit(lambda pairs: [a @ b for a, b in pairs])
        assert products._routine(tile, False).symbol in multiply.trace(pairs).source("llvm")
        for found, (a, b) in zip(multiply(pairs), pairs):
            assert_array_equal(found, a @ b)


def test_non_finite_values_stay_in_their_rows_and_columns():
    a, b = np.ones((37, 41)), np.ones((41, 29))
    a[36, 3], b[5, 28] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert_array_equal(pk.jit(pk.matmul)(a, b), a @ b)

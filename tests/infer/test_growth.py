"""What follows a fit takes no more memory or work than its answer needs."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import probkit as pk


def with_peak(function):
    """Its result, and the most floats that it held at once."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1] / 8
    finally:
        tracemalloc.stop()


def grouped(groups, each):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(groups), each)
    x = rng.normal(size=len(g))
    return pd.DataFrame(
        {"g": g, "x": x, "y": x + rng.normal(size=groups)[g] + rng.normal(size=len(g))}
    )


@pytest.mark.parametrize("reml", [False, True])
def test_contrasts_hold_no_gradient_for_each_pair(monkeypatch, reml):
    monkeypatch.setattr("probkit.infer.results.marginal.CELLS", 2**14)
    fit = pk.regression("y ~ C(g)", table := grouped(200, 3)).fit(reml=reml)
    fit.means("g")
    found, peak = with_peak(lambda: fit.contrasts("g", adjust="none"))
    assert peak < len(found) * 200 / 2
    means, (a, b) = table.groupby("g").y.mean().to_numpy(), np.triu_indices(200, 1)
    variance = np.sum((table.y - means[table.g]) ** 2) / (400 if reml else 600)
    assert_allclose(found.estimate, means[a] - means[b], atol=1e-7)
    assert_allclose(found.stderr, np.sqrt(2 * variance / 3), 1e-6)
    assert_allclose(found.df, 400 if reml else np.inf, 1e-4)

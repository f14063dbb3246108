"""Normal data enter a sampler's density through their sufficient statistics, where those exist."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import probkit as pk
from probkit import distributions as dist
from probkit.infer.sampling.targets import density_program

ROWS = 3000
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 3))
DATA = {"x": X, "g": RNG.integers(4, size=ROWS), "w": RNG.integers(3, size=ROWS) * 1.0}
DATA["y"] = 1e6 + X @ [1, 2, 3] + RNG.normal(size=ROWS)

# Each takes a namespace, four unknowns, a matrix and a group.
LINEAR = {
    "a product": lambda xp, b, x, g: 1e6 + x @ b[:3] - b[3],
    "one mean": lambda xp, b, x, g: 1e6 + b[0] + 0 * x[:, 0],
    "a lookup": lambda xp, b, x, g: 1e6 + (b[0] * b)[g] + x[:, 0] * b[1] / 3,
    "positive coefficients": lambda xp, b, x, g: 1e6 + x @ xp.exp(b[:3]),
    "repeated columns": lambda xp, b, x, g: 1e6 + b[0] * x[:, 0] + b[1] * x[:, 0] + 0 * x @ b[:3],
    "a rounded unknown": lambda xp, b, x, g: 1e6 + x @ b[:3] + xp.floor(5 * b[3]),
}
CURVED = {
    "a step": lambda xp, b, x, g: 1e6 + x @ b[:3] + (x[:, 0] > b[3]),
    "a link": lambda xp, b, x, g: 1e6 + xp.exp(x @ b[:3]),
    "a ratio": lambda xp, b, x, g: 1e6 + x[:, 0] / (9 + b[g]),
    "a product by row": lambda xp, b, x, g: 1e6 + (x @ b[:3]) * b[g],
}


@pytest.mark.parametrize("name", LINEAR | CURVED)
def test_the_density_is_scipys(name):
    mean = (LINEAR | CURVED)[name]

    def model(m, x, g, w, y):
        b, scale = m.param("b", shape=4), pk.exp(m.param("log_scale"))
        m.observe("y", dist.Normal(mean(pk, b, x, g), scale), y, weights=w)

    program = density_program(pk.Model(model, DATA).source().graph)
    assert any(x.size >= ROWS for x in program.arrays) == (name in CURVED)
    for at in np.random.default_rng(1).normal(size=(3, 5)):
        law = stats.norm(mean(np, at[:4], X, DATA["g"]), np.exp(at[4]))
        assert_allclose(program(pk.asarray(at))[0], DATA["w"] @ law.logpdf(DATA["y"]), 1e-9)


def test_a_scale_for_each_row_keeps_the_rows():
    def model(m, x, y):
        b = m.param("b", shape=3)
        m.observe("y", dist.Normal(1e6 + x @ b, pk.exp(b[0] * x[:, 0])), y)

    program, at = density_program(pk.Model(model, DATA).source().graph), np.array([0.1, 2, 3])
    expected = stats.norm(1e6 + X @ at, np.exp(0.1 * X[:, 0])).logpdf(DATA["y"]).sum()
    assert_allclose(program(pk.asarray(at))[0], expected, 1e-10)


def test_draws_match_least_squares():
    def model(m, x, y):
        m.observe("y", dist.Normal(1e6 + x @ m.param("b", shape=3), 1.0), y)

    draws = pk.Model(model, DATA).sample(chains=2, warmup=200, seed=0).draws["b"].reshape(-1, 3)
    errors = np.sqrt(np.linalg.inv(X.T @ X).diagonal())
    assert np.all(abs(draws.mean(axis=0) - np.linalg.lstsq(X, DATA["y"] - 1e6)[0]) < 0.15 * errors)
    assert_allclose(draws.std(axis=0), errors, 0.1)


@pytest.mark.parametrize("slopes", [0, 3])
def test_levels_need_only_a_diagonal(slopes):
    level = np.random.default_rng(2).integers(200, size=ROWS)
    mean = lambda a, b, x, level: a[level] + x[:, :slopes] @ b[:slopes] if slopes else a[level]

    def model(m, x, level, w, y):
        a, b = m.param("a", shape=201), m.param("b", shape=3)  # No row has the last level.
        m.observe("y", dist.Normal(mean(a, b, x, level), 2.0), y, weights=w)

    program = density_program(pk.Model(model, DATA | {"level": level}).source().graph)
    assert sum(x.size for x in program.arrays) < 202 * (slopes + 3)
    at = np.random.default_rng(1).normal(size=204)
    law = stats.norm(mean(at[:201], at[201:], X, level), 2)
    assert_allclose(program(pk.asarray(at))[0], DATA["w"] @ law.logpdf(DATA["y"]), 1e-9)


def test_small_tables_of_any_length_share_a_program():
    def model(m, x, y):
        b, scale = m.param("b", shape=3), m.param("scale", support=dist.positive)
        m.observe("y", dist.Normal(1e6 + x @ b, scale), y)

    tables = [{"x": X[:rows], "y": DATA["y"][:rows]} for rows in (20, 47, 400, ROWS)]
    (key,) = {density_program(pk.Model(model, table).source().graph).key() for table in tables}
    assert key

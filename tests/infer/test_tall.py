"""Products and fits on matrices of very many rows, with the threshold for those lowered."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import probkit as pk
from probkit.infer.data import tall


@pytest.fixture
def any_is_tall(monkeypatch):
    monkeypatch.setattr(tall, "_FEWEST_CELLS", 1)


def by_columns(rng, rows, columns):
    return np.asfortranarray(rng.normal(size=(rows + 3, columns)))[3:]


@pytest.mark.parametrize(("rows", "p", "q"), [(5, 2, 1), (9003, 21, 5), (4096, 4, 3), (777, 1, 7)])
def test_cross_products(rows, p, q, any_is_tall):
    rng = np.random.default_rng(0)
    a, b, w = by_columns(rng, rows, p), by_columns(rng, rows, q), rng.normal(size=rows)
    assert_allclose(tall.cross_products([*a.T]), a.T @ a, atol=1e-9)
    assert_allclose(tall.cross_products(a.T, weights=w), a.T * w @ a, atol=1e-9)
    for right in (a, b, np.ascontiguousarray(b)):
        assert_allclose(tall.cross_products(a.T, right.T), a.T @ right, atol=1e-9)
        assert_allclose(tall.cross_products(a.T, right.T, w), a.T * w @ right, atol=1e-9)


@pytest.mark.parametrize(("rows", "p", "k"), [(5, 1, 1), (9003, 21, 21), (4224, 9, 6), (777, 5, 4)])
def test_columns_are_combined_in_place(rows, p, k, any_is_tall):
    rng = np.random.default_rng(0)
    x, mixes = rng.normal(size=(p, rows)), np.tril(rng.normal(size=(k, p)), p - k)
    own = x.copy()
    own[1::2] = np.nan
    tall.combine(mixes, [(x if j % 2 else own)[j] for j in range(p)], own[:k])
    assert_allclose(own[:k], mixes @ x, atol=1e-12)


@pytest.mark.parametrize("fewest", [1, 10**9])
def test_a_share_of_the_rows_stands_for_all(fewest, monkeypatch):
    monkeypatch.setattr(tall, "_FEWEST_CELLS", fewest)
    a, w = by_columns(np.random.default_rng(0), 200_000, 20), np.linspace(0, 2, 200_000)
    assert_allclose(tall.cross_products(a.T, None, w, stride=4) / len(a), np.eye(20), atol=0.06)


def test_a_tall_design_gives_the_same_fit(monkeypatch):
    rng, rows = np.random.default_rng(0), 70_001
    table = {f"x{i}": rng.normal(i, 1, rows) for i in range(4)} | {"g": rng.integers(3, size=rows)}
    table["y"] = rng.poisson(np.exp(0.1 * table["x1"]))
    table["twice"] = 2 * table["x0"]

    def fit():
        with pytest.warns(UserWarning, match="twice"):
            formula = "y ~ x0 + twice + x1 * C(g) + x2 + x3"
            return pk.regression(formula, table, family="poisson").fit()

    expected = fit()
    monkeypatch.setattr(tall, "_FEWEST_CELLS", 1)
    found = fit()
    assert_allclose(found.estimates, expected.estimates, atol=1e-8)
    assert_allclose(found.errors, expected.errors, rtol=1e-8)
    table["x3"][-1] = np.inf
    with pytest.raises(ValueError, match="'x3' is inf in row 70000"):
        pk.regression("y ~ x0 + x3", table)

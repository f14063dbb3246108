"""Many folds are fitted at once, and give what a fit to each fold's other rows does."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import probkit as pk
from probkit import distributions as dist
from probkit.infer.results import validation

ROWS = 60
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.normal(size=ROWS), "t": RNG.uniform(0, 10, ROWS)})
TABLE["y"], TABLE["site"] = TABLE.x + RNG.normal(size=ROWS), RNG.integers(12, size=ROWS)
TABLE["kind"] = ["lone", *RNG.choice(["a", "b"], ROWS - 1)]


@pytest.fixture
def alone(monkeypatch):
    """The folds that have been fitted one by one."""
    folds, fold = [], validation._fold
    monkeypatch.setattr(validation, "_fold", lambda *args: folds.append(args[-1]) or fold(*args))
    return folds


def line(m, x, y):
    scale = m.param("scale", support=dist.positive)
    m.observe("y", dist.Normal(m.param("a") + m.param("b") * x, scale), y)


@pytest.mark.parametrize(("folds", "groups"), [(ROWS, None), (12, "site")])
@pytest.mark.parametrize(
    "make", [lambda: pk.regression("y ~ x", TABLE), lambda: pk.Model(line, TABLE)]
)
def test_they_are_least_squares_on_the_other_rows(make, folds, groups, alone, monkeypatch):
    monkeypatch.setattr(validation, "_ROWS_A_ROUND", 25 * ROWS)
    found = make().cross_validate(folds, groups=groups, seed=0)
    assert not alone
    for fold in range(folds):
        held, rest = TABLE[found.folds == fold], TABLE[found.folds != fold]
        fitted = np.poly1d(np.polyfit(rest.x, rest.y, 1))
        law = stats.norm(fitted(held.x), np.std(rest.y - fitted(rest.x)))
        assert_allclose(found.pointwise[held.index], law.logpdf(held.y), 1e-7)


def test_a_fold_that_holds_a_whole_level_is_fitted_alone_and_doubted(alone):
    with pytest.warns(pk.FitWarning, match="for 1 fold of 10, .* not identified"):
        found = pk.regression("y ~ x + kind", TABLE).cross_validate(seed=0)
    assert alone == [found.folds[0]]


def wave(m, t, y):
    m.observe("y", dist.Normal(m.param("height") * pk.sin(m.param("pace") * t), 1.0), y)


def by_level(m, kind, y):
    m.observe("y", dist.Normal(m.param("a", dist.Normal(0, 1), by="kind")[kind], 1.0), y)


@pytest.mark.slow
@pytest.mark.parametrize("model", [wave, by_level])
def test_held_out_rows_choose_neither_an_optimum_nor_the_levels(model, alone):
    found = pk.Model(model, TABLE).cross_validate(seed=0)
    assert len(alone) == 10
    with ThreadPoolExecutor(1) as pool:
        expected = pk.Model(model, TABLE).cross_validate(seed=0, executor=pool)
    assert_allclose(found.pointwise, expected.pointwise, 1e-6)

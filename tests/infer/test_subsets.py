"""Groups and folds that are fitted together, though each has statistics or lags of its own."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import probkit as pk
from probkit import distributions as dist
from probkit.infer.results import groups, validation

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
G = RNG.permutation(np.repeat(np.arange(9), [20, 21, 30] * 3))
TABLE = pd.DataFrame({"g": G, "x": G + RNG.normal(size=len(G))})
TABLE["y"] = TABLE.x + RNG.normal(size=len(G))


def line(m, x, y):
    a, b = m.param("a"), m.param("b")
    m.observe("y", dist.Normal(a + b * x, m.param("s", support=dist.positive)), y)
    return a, b


# From a group's columns, as tensors or as arrays: its predictor and its response.
DESIGNS = {
    "standardised": lambda x, y: ((x - x.mean()) / x.std(), y - y.mean()),
    "lag": lambda x, y: (y[:-2] - x[1:-1], y[2:]),
    "trend": lambda x, y: (np.arange(len(y)) / len(y), y),
    "NumPy's median": lambda x, y: (x - np.median(x), y),
    "mask": lambda x, y: (x[y > y.min()], y[y > y.min()]),
}


@pytest.fixture
def none_alone(monkeypatch):
    for module, name in (groups, "_alone"), (validation, "_fold"):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("one was fitted by itself"))


@pytest.mark.parametrize("design", DESIGNS.values(), ids=DESIGNS)
def test_each_group_has_its_own_design(design, none_alone):
    fits = pk.Model(lambda m, x, y: line(m, *design(x, y)), TABLE).fit_by("g")
    for level, rows in TABLE.groupby("g"):
        x, y = design(rows.x.to_numpy(), rows.y.to_numpy())
        found, expected = fits[level], sm.OLS(y, sm.add_constant(x)).fit()
        assert_allclose(found.estimates[:2], expected.params, atol=1e-8)
        assert_allclose(found.errors[:2], expected.bse * np.sqrt(1 - 2 / len(y)), 1e-6)
        assert_allclose([found.log_likelihood, found.observed_total], [expected.llf, abs(y).sum()])
        assert found.observations == len(y)


def test_priors_and_derived_values_have_their_groups_statistics(none_alone):
    def shrunk(m, x, y):
        mean = m.param("mean", dist.Normal(x.mean(), 1 / len(y) ** 0.5))
        m.observe("y", dist.Normal(mean, 1.0), y)
        m.derived("total", mean * x.sum())

    frame, by = pk.Model(shrunk, TABLE).fit_by("g").to_frame(), TABLE.groupby("g")
    assert_allclose(frame["mean"], (by.x.mean() + by.y.mean()) / 2)
    assert_allclose(frame["total"], frame["mean"] * by.x.sum())
    assert_allclose(frame["stderr total"], abs(by.x.sum()) / np.sqrt(2 * by.size()))


def test_groups_for_which_the_function_does_something_else():
    def either(m, x, y):
        law = dist.Normal if len(y) != 21 else dist.Logistic
        m.observe("y", law(m.param("a") + x - x.mean(), 1.0), y)

    fits = pk.Model(either, TABLE).fit_by("g")
    for level, rows in TABLE.groupby("g"):
        law = stats.norm if len(rows) != 21 else stats.logistic
        expected = law.fit(rows.y - rows.x + rows.x.mean(), fscale=1)[0]
        assert fits[level].params["a"] == pytest.approx(expected, abs=1e-6)


def test_held_out_rows_meet_the_statistics_of_the_others(none_alone):
    def about_the_mean(m, x, y):
        m.observe("y", dist.Normal(y.mean() + m.param("b") * (x - x.min()), y.std()), y)

    found = pk.Model(about_the_mean, TABLE).cross_validate(8, seed=0)
    for fold in range(8):
        kept, held = TABLE[found.folds != fold], TABLE[found.folds == fold]
        slope = sm.OLS(kept.y - kept.y.mean(), kept.x - kept.x.min()).fit().params.iloc[0]
        law = stats.norm(kept.y.mean() + slope * (held.x - kept.x.min()), kept.y.std(ddof=0))
        assert_allclose(found.pointwise[found.folds == fold], law.logpdf(held.y))


def test_series_of_one_length_each_have_their_own_gaps(monkeypatch):
    def smoothed(m, y):
        def step(level, value):
            return pk.where(pk.isnan(value), level, (level + value) / 2), level

        mean = m.param("b") * pk.scan(step, m.param("start"), y)[1]
        m.observe("y", dist.Normal(mean, 1.0), pk.where(y == y, y, 0.0), weights=y == y)

    series = 3 + np.random.default_rng(1).normal(size=(33, 12))
    series[1::2, 5] = np.nan
    table = {"y": series.ravel()[:-1], "g": np.arange(series.size - 1) // 12}
    alone, fitted = [], groups._alone
    monkeypatch.setattr(groups, "_alone", lambda *args: alone.append(args) or fitted(*args))
    fits = pk.Model(smoothed, table, missing="keep").fit_by("g")
    assert len(alone) == 1  # The last is shorter.
    for level in (0, 1, 32):
        y, rows = table["y"][table["g"] == level], [np.array([0.0, 1.0])]
        for value in y[:-1]:  # The level is linear in the data and in its start.
            rows.append(rows[-1] if np.isnan(value) else (rows[-1] + [value, 0]) / 2)
        expected = sm.OLS(y, np.array(rows), missing="drop").fit()
        b, start = fits[level].estimates
        assert_allclose([b, b * start], expected.params)
        assert_allclose(fits[level].observed_total, np.nansum(abs(y)))
        assert fits[level].observations == expected.nobs


def test_a_likelihood_that_is_written_as_a_factor(none_alone):
    def waits(m, x):
        rate = m.param("rate", support=dist.positive)
        m.factor("gaps", pk.log(rate) - rate * abs(pk.diff(x)))

    frame, by = pk.Model(waits, TABLE).fit_by("g").to_frame(), TABLE.groupby("g")
    assert_allclose(frame["rate"], 1 / by.x.agg(lambda x: x.diff().abs().mean()))
    assert_allclose(frame["observations"], by.size())


@pytest.mark.slow
def test_a_factor_with_several_maxima_is_searched_from_each_groups_own_data():
    narrow = lambda y, centre: -pk.log1p(((y - centre) / 0.05) ** 2)
    table = TABLE[G < 8]
    fits = pk.Model(lambda m, y: m.factor("y", narrow(y, m.param("a"))), table).fit_by("g")
    for level in (0, 4, 7):
        alone = fits[level].model.fit()
        assert fits[level].log_likelihood == pytest.approx(alone.log_likelihood)


@pytest.mark.slow
def test_each_group_finds_its_own_narrow_peak():
    def peak(m, x, y):
        width, s = (m.param(name, support=dist.positive) for name in ("width", "s"))
        mean = m.param("height") * pk.exp(-((x - m.param("centre")) ** 2) / 2 / width**2)
        m.observe("y", dist.Normal(mean, s), y - y.min())

    rng, g = np.random.default_rng(1), np.repeat(np.arange(10), 100)
    x, centres = np.tile(np.linspace(0, 100, 100), 10), rng.uniform(10, 90, 10)
    y = 5 * np.exp(-((x - centres[g]) ** 2) / 8) + rng.normal(0, 0.2, len(g))
    frame = pk.Model(peak, {"g": g, "x": x, "y": y}).fit_by("g").to_frame()
    assert_allclose(frame["centre"], centres, atol=0.3)


def test_a_bound_that_is_a_number_from_a_groups_rows():
    def bounded(m, y):
        m.observe("y", dist.Normal(m.param("a", support=dist.interval(-9, len(y))), 1.0), y)

    fit = pk.Model(bounded, TABLE).fit_by("g")[0]
    assert_allclose(fit.interval()["a"], fit.model.fit().interval()["a"], 1e-6)


def test_a_model_that_differs_for_odd_sizes():
    def by_parity(m, y):
        m.observe("y", dist.Normal(m.param("a") + len(y) % 2, 1.0), y)

    table = TABLE.drop(TABLE.index[G == 1][0])  # The ends and the whole are then even.
    frame, by = pk.Model(by_parity, table).fit_by("g").to_frame(), table.groupby("g")
    assert_allclose(frame["a"], by.y.mean() - by.size() % 2, atol=1e-7)


def test_a_group_whose_weights_come_out_negative_fails():
    def weighted(m, w, y):
        m.observe("y", dist.Normal(m.param("a"), 1.0), y, weights=w - w[0] + 1)

    w = np.ones(len(G))
    w[np.flatnonzero(G == 6)[0]] = 2.5
    w[np.flatnonzero(G == 6)[1:-1]] = 3
    with pytest.warns(pk.FitWarning, match="fits for 6 found no.*weight -0.5"):
        fits = pk.Model(weighted, TABLE.assign(w=w)).fit_by("g")
    assert sum(fit.converged for fit in fits.values()) == 8

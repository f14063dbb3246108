"""Refits to data drawn from a fit are made many at a time, and are the fits to those data."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import probkit as pk
from probkit import distributions as dist
from probkit.core.random import next_key, split
from probkit.infer.results import bootstrap

ROWS = 700  # Two blocks, of which the second is padded.
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, ROWS))
DATA = {"x": X, "y": Y, "count": RNG.poisson(np.exp(0.5 + Y / 2))}


@pytest.fixture
def alone(monkeypatch):
    """The keys whose refits have been made one by one."""
    keys, refit = [], bootstrap._refit
    monkeypatch.setattr(bootstrap, "_refit", lambda *args: keys.append(args[-1]) or refit(*args))
    return keys


def chained(m, x, y, count):
    m.observe("y", dist.Normal(m.param("a") * x, 1.0), y)
    m.observe("count", dist.Poisson(pk.exp(m.param("b") + m.param("c") * y)), count)


def test_each_refit_is_statsmodels_fit_to_its_draw(alone):
    model = pk.Model(chained, DATA)
    fit = model.fit()
    found = fit.bootstrap(3, kind="parametric", seed=4).draws
    assert not alone
    for i, key in enumerate(split(next_key(4), 3).numpy()):
        drawn = model.simulate(fit.params, seed=key)
        expected = sm.Poisson(drawn["count"], sm.add_constant(drawn["y"])).fit(disp=0).params
        assert_allclose([found["b"][i], found["c"][i]], expected, atol=1e-6)
        assert_allclose(found["a"][i], X @ drawn["y"] / (X @ X), atol=1e-9)


def of_two_lengths(m, y):
    a = m.param("a")
    m.observe("first", dist.Normal(a, 1.0), y[:400])
    m.observe("second", dist.Normal(a + m.param("b"), 1.0), y[400:])


def with_a_statistic(m, y, count):
    m.observe("y", dist.Normal(m.param("a"), 1.0), y)
    m.observe("count", dist.Poisson(pk.exp(m.param("b") + y - y.mean())), count)


@pytest.mark.parametrize("model", [of_two_lengths, with_a_statistic])
def test_a_response_that_blocks_cannot_cut_is_drawn_afresh_all_the_same(model, alone):
    fit = pk.Model(model, DATA).fit()
    found = fit.bootstrap(3, kind="parametric", seed=0).draws
    assert not alone
    with ThreadPoolExecutor(1) as pool:
        expected = fit.bootstrap(3, kind="parametric", seed=0, executor=pool).draws
    assert_allclose([found["a"], found["b"]], [expected["a"], expected["b"]], atol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_each_drawn_series_of_counts_is_fitted_whole(alone):
    def chain(m, count):
        rates = dist.Poisson(m.param("rate", support=dist.positive) * np.array([1.0, 3.0]))
        moves = [[0.9, 0.1], [0.2, 0.8]]
        m.observe("count", dist.HiddenMarkov([0.5, 0.5], moves, rates, len(count)), count)

    fit = pk.Model(chain, {"count": DATA["count"][:30]}).fit()
    found = fit.bootstrap(2, kind="parametric", seed=1).draws["rate"]
    assert not alone
    drawn = fit.model.simulate(fit.params, seed=split(next_key(1), 2).numpy()[1])
    assert_allclose(found[1], fit.model.with_data(drawn).fit().params["rate"], 1e-6)


@pytest.mark.slow
def test_data_that_cannot_be_drawn_fail_their_own_refit_alone():
    def wild(m, y, count):
        m.observe("y", dist.StudentT(2.2, m.param("a"), 1.0), y)
        m.observe("count", dist.Poisson(pk.exp(m.param("b") + y / 2)), count)

    fit = pk.Model(wild, DATA).fit()
    with pytest.warns(pk.FitWarning, match="left out"):
        found = fit.bootstrap(12, kind="parametric", seed=0)
    assert 0 < found.failed < 6 and len(found.draws["a"]) == 12 - found.failed


@pytest.mark.slow
def test_a_seed_gives_the_same_digits_again():
    fit = pk.regression("y ~ x", DATA).fit()
    first, again = (fit.bootstrap(5000, kind="parametric", seed=0).draws["x"] for _ in range(2))
    assert np.array_equal(first, again)


def late(m, time, lost):
    law = dist.Censored(dist.Exponential(m.param("rate", support=dist.positive)), right=lost)
    m.observe("time", dist.Truncated(law, 1.0), time)


def mixed(m, time, lost):
    rates = m.param("rate", support=dist.positive) * np.array([1, 3])
    laws = dist.Censored(dist.Exponential(rates), right=lost[:, None])
    m.observe("time", dist.Mixture(dist.Categorical(probs=[0.5, 0.5]), laws), time)


@pytest.mark.parametrize("model", [late, mixed])
def test_censoring_is_seen_inside_another_law(model):
    fits = [pk.Model(model, {"time": 1 + abs(Y), "lost": x > 0}).fit() for x in (X, -X)]
    with pytest.raises(ValueError, match="'time' has censoring"):
        fits[0].bootstrap(kind="parametric")
    with pytest.raises(ValueError, match="differ in their censoring"):
        pk.compare(dict(zip("ab", fits)))

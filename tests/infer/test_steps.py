"""Likelihoods that jump as a continuous unknown moves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import probkit as pk
from probkit import distributions as dist
from probkit.infer.fitting import kinked, steps

TIMES = np.arange(20.0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["param", "latent"])
@pytest.mark.parametrize(
    "after", [lambda t, c: t > c, lambda t, c: pk.clip(pk.ceil(t - c), 0, 1)], ids=["<", "ceil"]
)
def test_a_continuous_change_point_is_not_left_at_its_prior_in_silence(kind, after):
    def model(m, t, y):
        change = getattr(m, kind)("change", dist.Normal(5.5, 5))
        m.observe("y", dist.Normal(m.param("rise") * after(t, change), 1), y)

    t = np.arange(20.0)
    with pytest.warns(pk.FitWarning, match="depends on 'change' only by steps"):
        assert not pk.Model(model, {"t": t, "y": 3.0 * (t > 14)}).fit().converged


def test_a_change_of_slope_is_no_step():
    def model(m, t, y):
        change = m.param("change", init=12.5)
        m.observe("y", dist.Normal(pk.where(t > change, t - change, 0), 1), y)

    t = np.arange(20.0)
    fit = pk.Model(model, {"t": t, "y": np.maximum(t - 14.3, 0)}).fit()
    assert_allclose([fit.params["change"], fit.stderr["change"]], [14.3, 5**-0.5])


def jump_and_slope(t, change):
    return pk.where(t > change, 1 + t - change, 0)


@pytest.mark.parametrize(
    "mean",
    [
        jump_and_slope,
        lambda t, change: pk.scan(lambda _, x: (None, jump_and_slope(x, change)), None, t)[1],
        lambda t, change: (t - change) % 4,
    ],
    ids=["where", "scan", "remainder"],
)
def test_a_slope_does_not_vouch_for_a_change_point_that_also_jumps(mean):
    def model(m, t, y):
        m.observe("y", dist.Normal(mean(t, m.param("change", init=14.4)), 1), y)

    data = {"t": TIMES, "y": mean(pk.asarray(TIMES), 14.5).numpy()}
    with pytest.warns(pk.FitWarning, match="jumps as 'change' moves"):
        fit = pk.Model(model, data).fit(init={"change": 14.4})
    assert not fit.converged and np.isnan(fit.stderr["change"])


def test_a_jump_far_beyond_the_errors_leaves_them_sound():
    def model(m, t, y):
        m.observe("y", dist.Normal(jump_and_slope(t, m.param("change", init=14.4)), 0.1), y)

    fit = pk.Model(model, {"t": TIMES, "y": jump_and_slope(TIMES, 14.5).numpy()}).fit()
    assert_allclose([fit.params["change"], fit.stderr["change"]], [14.5, 0.1 * 5**-0.5])


@pytest.mark.slow
@pytest.mark.parametrize("reml", [False, True])
def test_a_jump_is_found_beside_random_effects(reml):
    def model(m, t, g, y):
        own = m.latent("own", dist.Normal(0, m.param("spread", support=dist.positive)), by="g")
        mean = m.param("base") + own[g] + jump_and_slope(t, m.param("change", init=14.4))
        m.observe("y", dist.Normal(mean, 2), y)

    t, g = np.tile(TIMES, 3), np.repeat([0, 1, 2], 20)
    data = {"t": t, "g": g, "y": 3.0 * g + jump_and_slope(t, 14.5).numpy()}
    with pytest.warns(pk.FitWarning, match="jumps as 'change' moves"):
        assert not pk.Model(model, data).fit(reml=reml).converged


@pytest.mark.filterwarnings("error")
def test_groups_that_are_fitted_together_are_each_checked_for_jumps():
    def model(m, t, noise, y):
        m.observe("y", dist.Normal(jump_and_slope(t, m.param("change", init=14.4)), noise), y)

    t, g = np.tile(TIMES, 20), np.repeat(np.arange(20), 20)
    data = {"t": t, "noise": np.where(g == 3, 1.0, 0.1), "y": jump_and_slope(t, 14.5).numpy()}
    with pytest.warns(pk.FitWarning, match="fits for 3 found no.*jumps as 'change' moves"):
        fits = pk.Model(model, data).fit_by(g)
    assert [*fits._alone] == [3] and np.isnan(fits[3].stderr["change"])
    assert_allclose([fits[4].params["change"], fits[4].stderr["change"]], [14.5, 0.1 * 5**-0.5])


@pytest.mark.parametrize(
    ("mean", "named"),
    [
        (lambda u: pk.maximum(u, 0.5), ["u"]),
        (pk.special.softplus, []),
        (lambda u: dist.Poisson(u).log_prob(1), []),
    ],
)
def test_the_branches_of_smooth_functions_and_supports_are_not_blamed(mean, named):
    def model(m, y):
        shift = m.param("shift", support=dist.interval(-1, 1))
        m.observe("y", dist.Normal(shift + mean(m.latent("u", dist.Uniform(0, 2)))), y)

    source = pk.Model(model, {"y": [1.0, 2.0]}).source()
    assert "shift" not in steps.unknowns_behind(source.graph, steps.is_step)
    assert kinked.kinked_effects(source.objective) == named

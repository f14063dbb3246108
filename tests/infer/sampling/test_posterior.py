"""What a Posterior works out from its draws, on a model whose answers are known."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import probkit as pk
from probkit import distributions as dist

REGION = np.repeat(["east", "north", "west"], 10)
Y = np.repeat([-1.0, 0.5, 2.0], 10) + np.random.default_rng(0).normal(size=30)
MEANS = Y.reshape(3, 10).sum(axis=1) / 10.25  # The effects' variance is 1 / 10.25.


def regions(m, region, y):
    effect = m.latent("effect", dist.Normal(0, 2), by="region")
    m.derived("gap", effect[2] - effect[0])
    m.observe("y", dist.Normal(effect[region], 1), y)


@pytest.fixture(scope="module")
def posterior():
    return pk.Model(regions, {"region": REGION, "y": Y}).sample(seed=0)


def test_draws_and_statistics(posterior):
    effect = posterior.draws["effect"]
    assert effect.shape == (4, 1000, 3)
    np.testing.assert_allclose(posterior.draws["gap"], effect[..., 2] - effect[..., 0])
    assert {x.shape for x in posterior.stats.values()} == {(4, 1000)}
    assert posterior.stats["diverging"].dtype == bool and not posterior.warnings
    assert posterior.stats["lp"][1, 5] == pytest.approx(
        float(posterior.model.log_density(effect[1, 5]))
    )
    kinetic = posterior.stats["energy"] + posterior.stats["lp"]
    assert kinetic.mean() == pytest.approx(1.5, rel=0.1)


def test_summary(posterior):
    summary = posterior.summary()
    assert summary.labels == ["effect[east]", "effect[north]", "effect[west]", "gap"]
    assert np.all(np.abs(summary["mean"][:3] - MEANS) < 4 * summary["mcse_mean"][:3])
    np.testing.assert_allclose(summary["97.5%"][:3], MEANS + 1.96 / 10.25**0.5, atol=0.06)
    assert "Divergences: 0" in str(summary)
    assert posterior.summary(["gap", "effect[west]"], level=0.5)["gap", "75%"] > 0
    with pytest.raises(ValueError, match="did you mean 'effect'"):
        posterior.summary("effects")


def test_it_prints_and_labels_as_a_fit_does(posterior):
    assert repr(posterior) == repr(posterior.summary())
    assert posterior._repr_html_() == posterior.summary()._repr_html_()
    fit = pk.Model(
        lambda m, region, y: regions(m, region, y - m.param("shift")), {"region": REGION, "y": Y}
    ).fit()
    assert fit.labels == ["shift", *posterior.labels] and len(fit.labels) == len(fit.estimates)
    assert fit.parameter_labels == ["shift"]
    assert fit.levels == posterior.levels == {"effect": ("east", "north", "west")}


def test_predictions_keep_the_coding_and_draw_new_levels(posterior):
    new = {"region": ["west", "south", "south"]}
    y = posterior.predict(new, seed=0)["y"]
    assert y.shape == (4, 1000, 3)
    np.testing.assert_allclose(y.mean(axis=(0, 1)), [MEANS[2], 0, 0], atol=0.12)
    covariance = [[1 + 1 / 10.25, 0, 0], [0, 5, 4], [0, 4, 5]]
    np.testing.assert_allclose(np.cov(y.reshape(-1, 3).T), covariance, atol=0.35)
    np.testing.assert_equal(posterior.predict(new, seed=0)["y"], y)
    assert posterior.predict()["y"].shape == (4, 1000, 30)


def test_intervals_and_bands_match_the_exact_posterior(posterior):
    found, spread = posterior.interval(0.8), 10.25**-0.5
    assert list(found) == ["effect", "gap"] and found["gap"].low.shape == ()
    np.testing.assert_allclose(found["effect"], stats.norm.interval(0.8, MEANS, spread), atol=0.04)
    assert (
        posterior.interval(0.8, names="effect[west]")["effect[west]"].low == found["effect"].low[2]
    )
    assert posterior.interval(names=[]) == {}
    with pytest.raises(TypeError, match="names="):
        posterior.interval(["gap"])

    new, centre = {"region": ["west", "south"]}, [MEANS[2], 0]  # The second has only the prior.
    for interval, noise in [("confidence", 0), ("prediction", 1)]:
        mean, *ends = posterior.predict(new, interval=interval, level=0.8, seed=0)["y"]
        scale = np.hypot([spread, 2], noise)
        assert np.all(abs(mean - centre) < 0.06 * scale)
        assert np.all(
            abs(np.subtract(ends, stats.norm.interval(0.8, centre, scale))) < 0.12 * scale
        )
    with pytest.raises(ValueError, match="'confidence' or 'prediction'"):
        posterior.predict(new, interval="mean")


def test_loo_matches_exact_refits(posterior):
    others = np.repeat(Y.reshape(3, 10).sum(axis=1), 10) - Y
    exact = stats.norm(others / 9.25, np.sqrt(1 + 1 / 9.25)).logpdf(Y)
    loo = posterior.loo()
    np.testing.assert_allclose(loo.pointwise, exact, atol=0.05)
    assert loo.difference(loo) == (0, 0) and f"{loo.elpd:.2f}" in str(loo)


def test_posteriors_are_compared_by_loo(posterior):
    def pooled(m, y):
        m.observe("y", dist.Normal(m.param("level", dist.Normal(0, 2)), 1), y)

    draws = np.random.default_rng(0).normal(Y.sum() / 30.25, 30.25**-0.5, size=(4, 1000, 1))
    other = pk.Posterior.from_vectors(pk.Model(pooled, {"y": Y}), draws, method="hand")
    table, best, worst = pk.compare(other, posterior), posterior.loo(), other.loo()
    assert table.labels == ["regions", "pooled"] and table["regions", "elpd"] == best.elpd
    gap = table["pooled", "delta_elpd"], table["pooled", "delta_stderr"]
    assert gap == pytest.approx(best.difference(worst))
    shares = np.linspace(0, 1, 1001)[:, None]
    scores = np.log(shares * np.exp(best.pointwise) + (1 - shares) * np.exp(worst.pointwise))
    assert table["regions", "weight"] == pytest.approx(shares[scores.sum(1).argmax(), 0], abs=0.01)

    shifted = pk.Posterior.from_vectors(pk.Model(pooled, {"y": Y + 0.1}), draws, method="hand")
    with pytest.raises(ValueError, match="their responses"):
        pk.compare({"a": other, "b": shifted})
    with pytest.raises(TypeError, match="with each other"):
        pk.compare(other, other.model.fit())


def test_sensitivity_tells_a_conflict_from_a_weak_likelihood():
    def three(m, y):
        m.observe("y", dist.Normal(m.param("tight", dist.Normal(5, 0.2)), 1), y)
        m.observe("again", dist.Normal(m.param("vague", dist.Normal(0, 100)), 1), y)
        m.param("unseen", dist.Normal())

    centres = [(5 * 25 + Y.sum()) / 55, Y.mean(), 0]
    draws = np.random.default_rng(0).normal(centres, [55**-0.5, 30**-0.5, 1], size=(4, 5000, 3))
    posterior = pk.Posterior.from_vectors(pk.Model(three, {"y": Y}), draws, method="hand")
    assert posterior.sensitivity("tight")["diagnosis"].item() == "prior-data conflict"
    table = posterior.sensitivity(priors=["vague", "unseen"])
    assert list(table["diagnosis"][:2]) == ["", ""] and table.loc["unseen", "prior"] > 0.05
    with pytest.raises(ValueError, match="did you mean 'tight'"):
        posterior.sensitivity(priors="tigth")

    with warnings.catch_warnings(action="ignore"):
        az = pytest.importorskip("arviz")
        if az.__version__.startswith("0."):
            theirs = az.psens(posterior.to_arviz(predictive=False), component="likelihood")
            assert table.loc["tight", "likelihood"] == pytest.approx(float(theirs["tight"]), 0.02)


def test_the_export_has_the_predictive_groups_that_can_be_drawn(posterior):
    def flat(m, y):
        m.observe("y", dist.Normal(m.param("level"), 1), y)

    with warnings.catch_warnings(action="ignore"):
        az = pytest.importorskip("arviz")
        data = posterior.to_arviz()
        if az.__version__.startswith("0."):
            pytest.importorskip("matplotlib").use("agg")
            for group in ("posterior", "prior"):
                panel = az.plot_ppc(data, group=group, num_pp_samples=3)
                assert len(panel.lines) > 3
                pytest.importorskip("matplotlib.pyplot").close(panel.figure)
    replicates = data.posterior_predictive["y"].values
    np.testing.assert_allclose(replicates.mean(axis=(0, 1)), np.repeat(MEANS, 10), atol=0.08)
    assert data.prior["effect"].values.std() == pytest.approx(2, rel=0.05)
    assert data.prior_predictive["y"].values.std() == pytest.approx(5**0.5, rel=0.05)
    other = pk.Posterior.from_vectors(pk.Model(flat, {"y": Y}), np.zeros((1, 9, 1)), method="hand")
    assert "posterior_predictive" in other.to_arviz() and "prior" not in other.to_arviz()


def test_arviz_agrees_on_the_export(posterior):
    with warnings.catch_warnings(action="ignore"):
        az = pytest.importorskip("arviz")
    data = posterior.to_arviz()
    assert list(data.posterior["effect"].coords["region"].values) == ["east", "north", "west"]
    np.testing.assert_equal(data.observed_data["y"].values, Y)
    np.testing.assert_allclose(az.ess(data)["effect"], posterior.diagnostics.ess_bulk[:3])
    ours, theirs = posterior.loo(), az.loo(data, pointwise=True)
    if az.__version__.startswith("0."):
        expected = [theirs.elpd_loo, theirs.se, theirs.p_loo, *theirs.pareto_k.values]
        np.testing.assert_allclose([ours.elpd, ours.stderr, ours.p_loo, *ours.pareto_k], expected)
    else:  # It chooses the tail's length in another way.
        assert ours.elpd == pytest.approx(theirs.elpd, abs=0.02)


def test_loo_warns_of_an_influential_row_and_refuses_coupled_ones():
    def level(m, y):
        m.observe("y", dist.Normal(m.param("level"), m.param("scale", dist.HalfCauchy(1))), y)

    def walk(m, y):
        m.observe("y", dist.Normal(m.param("pull") * y[:-1], 1), y[1:])

    draws = np.random.default_rng(0).normal([0, 1.5], [1, 0.2], size=(2, 500, 2))
    outlier = pk.Model(level, {"y": [0.0, 0.1, 40.0]})
    with pytest.warns(pk.SamplingWarning, match="Pareto k.*row 2"):
        pk.Posterior.from_vectors(outlier, draws, method="hand").loo()
    with pytest.raises(ValueError, match="coupled"):
        pk.Posterior.from_vectors(pk.Model(walk, {"y": Y}), draws[..., :1], method="hand").loo()


def carried_over(m, x, y):
    stock = pk.scan(lambda last, new: (last / 2 + new,) * 2, 0.0, x)[1]
    m.observe("y", dist.Normal(m.param("a") * stock), y)


def one_by_one(m, stock, y):
    a = m.param("a")
    for i in range(len(y)):
        m.observe(f"y{i}", dist.Normal(a * stock[i]), y[i])


def ragged(m, stock, late, y):
    a = m.param("a")
    for part in (False, True):
        m.observe(f"y{part}", dist.Normal(a * stock[late == part]), y[late == part])


def with_an_observed_prior(m, stock, y):
    a = m.param("a", shape=1)
    m.observe("prior", dist.Normal(0, 1e3), a)
    m.observe("y", dist.Normal(a * stock), y)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fn", [carried_over, one_by_one, ragged, with_an_observed_prior])
def test_loo_scores_the_data_however_they_are_written(fn):
    stock, y = 2 - 0.5 ** np.arange(8), Y[10:18]
    model = pk.Model(fn, {"x": np.ones(8), "stock": stock, "late": np.arange(8) > 2, "y": y})
    xx, xy = stock @ stock, stock @ y
    draws = stats.norm(xy / xx, xx**-0.5).ppf((np.arange(2000) + 0.5) / 2000)
    found = pk.Posterior.from_vectors(model, draws[None, :, None], method="exact").loo()
    xx, xy = xx - stock**2, xy - stock * y
    expected = stats.norm.logpdf(y, stock * xy / xx, np.sqrt(1 + stock**2 / xx))
    np.testing.assert_allclose(found.pointwise, expected, atol=0.01)


def test_loo_refuses_lags_in_a_residual_and_doubts_a_factor_without_data():
    def residual(m, y):
        m.observe("y", dist.Normal(), y[1:] - m.param("a") * y[:-1])

    def penalised(m, y):
        m.observe("y", dist.Normal(a := m.param("a", shape=1)), y)
        m.factor("pull", -(a**2))

    draws = np.random.default_rng(0).normal(0.5, 0.1, size=(1, 500, 1))
    loo = lambda fn: pk.Posterior.from_vectors(pk.Model(fn, {"y": Y}), draws, method="hand").loo()
    with pytest.raises(ValueError, match="coupled"):
        loo(residual)
    with pytest.warns(pk.SamplingWarning, match="factor 'pull' for data"):
        loo(penalised)


def test_plots(posterior):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    trace, pairs, predictive = map(posterior.plot, ["trace", "pairs", "predictive"])
    np.testing.assert_equal(trace.axes[7].lines[2].get_ydata(), posterior.draws["gap"][2])
    assert len(pairs.axes) == 10 and pairs.axes[-1].get_xlabel() == "gap"
    assert predictive.axes[0].patches[-1].get_data().values.sum() == 30
    assert len(posterior.plot(names="gap").axes) == 2
    with pytest.raises(ValueError, match="kind"):
        posterior.plot("violin")
    pyplot.close("all")


def test_a_predictive_plot_of_counts_has_whole_ticks():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    model = pk.Model(
        lambda m, y: m.observe("y", dist.Poisson(log_rate=m.param("a")), y), {"y": np.arange(18)}
    )
    posterior = pk.Posterior.from_vectors(model, np.full((1, 20, 1), 2.0), method="a point")
    figure = posterior.plot("predictive")
    (panel,) = figure.axes
    assert not np.any(np.append(panel.get_xticks(), panel.get_yticks()) % 1)
    pyplot.close(figure)


def test_without_its_model_it_summarises_but_does_not_predict(posterior):
    detached = replace(posterior, model=None)
    assert str(detached.summary()) == str(posterior.summary())
    with pytest.raises(ValueError, match="model="):
        detached.predict()


def test_the_summary_keeps_what_a_regression_says_of_its_data():
    model = pk.regression("answer ~ 1", {"answer": ["no", "yes", "yes"]}, family="bernoulli")
    posterior = pk.Posterior.from_vectors(model, np.zeros((1, 1, 1)), method="hand")
    assert "The modelled outcome is 'yes'." in posterior.summary()

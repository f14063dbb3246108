"""What follows a fit takes no more memory or work than its answer needs."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special, stats

import probkit as pk
from probkit import distributions as dist
from probkit.infer.graph.sites import Observation
from probkit.infer.results import bands, predictions, slopes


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
    fit = pk.regression("y ~ C(g)", table := grouped(100, 3)).fit(reml=reml)
    fit.means("g")
    found, peak = with_peak(lambda: fit.contrasts("g", adjust="none"))
    assert peak < len(found) * 100
    means, (a, b) = table.groupby("g").y.mean().to_numpy(), np.triu_indices(100, 1)
    variance = np.sum((table.y - means[table.g]) ** 2) / (200 if reml else 300)
    assert_allclose(found.estimate, means[a] - means[b], atol=1e-7)
    assert_allclose(found.stderr, np.sqrt(2 * variance / 3), 1e-6)
    assert_allclose(found.df, 200 if reml else np.inf, 1e-4)


def test_a_few_rows_intervals_are_exact_and_need_no_root_of_all_the_effects():
    table = grouped(6000, 2).assign(h=lambda t: t.g % 7 + 7 * (t.index % 2))
    table["y"] += np.sin(table.h)
    fit = pk.regression("y ~ 0 + (1 | g) + (1 | h)", table).fit()
    fit.predict(table[:1], "confidence")
    found, peak = with_peak(lambda: fit.predict(table[:4], "confidence")["y"])
    assert peak < 6000 * 256 / 2
    z = sparse.hstack([sparse.eye_array(n).tocsr()[x] for n, x in [(6000, table.g), (14, table.h)]])
    spreads = [fit.params[f"(sd Intercept | {name})"] for name in "gh"]
    precision = z.T @ z / fit.params["(scale)"] ** 2
    precision += sparse.diags_array(np.repeat(spreads, [6000, 14]) ** -2.0)
    rows = z.tocsr()[:4].toarray()
    solved = sparse.linalg.splu(precision.tocsc(), "MMD_AT_PLUS_A").solve(rows.T)
    # The variances' own uncertainty adds a little.
    assert_allclose((found.high - found.mean) / 1.959964, np.diag(rows @ solved) ** 0.5, 3e-3)


def test_survival_bands_take_a_few_directions_at_a_time(monkeypatch):
    table = grouped(100, 10).assign(y=lambda t: np.exp(t.y))
    fit, times = pk.regression("y ~ C(g)", table, family="lognormal").fit(), np.arange(1.0, 21)
    whole = fit.survival(table[:5], times, "confidence")
    monkeypatch.setattr("probkit.infer.results.approximation.CELLS", 2**14)
    found, peak = with_peak(lambda: fit.survival(table, times, "confidence"))
    assert peak < found.mean.size * 100
    assert_allclose(np.array(found)[:, :5], whole)


def with_a_statistic(m, x, g, y):
    own = m.latent("own", dist.Normal(0, 1), by="g")
    m.observe("y", dist.Normal(m.param("b") * (x - x.mean()) + own[g], 2.0), y)
    m.factor("more", -0.1 * (own[g] - x) ** 2)


def drawn(model, draws):
    vectors = np.random.default_rng(0).normal(0, 0.01, (2, draws // 2, model.log_density.size))
    return pk.Posterior.from_vectors(model, vectors, method="noise")


@pytest.mark.slow
def test_loo_goes_in_blocks_of_rows(monkeypatch):
    monkeypatch.setattr("probkit.infer.results.posterior._LOO_CELLS", 2**17)
    posterior = drawn(pk.Model(with_a_statistic, grouped(3, 200)), 4000)
    found, peak = with_peak(posterior.loo)
    assert peak < 4000 * 600 / 2
    terms = sum(posterior.log_likelihood().values())
    assert_allclose(found.pointwise, -np.log(np.exp(-terms).mean(axis=(0, 1))), atol=1e-4)


def test_a_posteriors_summary_makes_few_copies_of_its_draws():
    posterior = drawn(pk.Model(with_a_statistic, grouped(1000, 1)), 1000)
    assert posterior.diagnostics
    found, peak = with_peak(posterior.summary)
    assert peak < 2.5 * posterior.vectors.size
    assert_allclose(np.mean(found["mcse_mean"]), 0.01 / np.sqrt(1000), 0.05)


def test_many_effects_are_drawn_in_blocks(monkeypatch):
    monkeypatch.setattr("probkit.infer.results.approximation.CELLS", 2**14)
    fit = pk.regression("y ~ x + (1 | g)", grouped(1000, 2)).fit()
    normal = fit.approximation
    found, peak = with_peak(lambda: normal.draws(1000, 0))
    assert peak < 1.5 * found.size
    assert len(np.unique(found[:, -1])) == 1000
    assert_allclose(found.std(axis=0), np.linalg.norm(normal.root(), axis=1), 0.1)


def test_a_block_of_rows_is_no_shorter_than_the_vector_that_it_reads(monkeypatch):
    monkeypatch.setattr(bands, "CELLS", 2**8)
    calls, over_draws = [], bands.over_draws
    monkeypatch.setattr(bands, "over_draws", lambda *x: calls.append(1) or over_draws(*x))
    posterior = drawn(pk.Model(with_a_statistic, table := grouped(200, 2)), 100)
    found = posterior.predict(table, interval="confidence")["y"]
    assert len(calls) == 2 * 2  # Two blocks, for the means and for the ends.
    b, own = (posterior.draws[name].mean(axis=(0, 1)) for name in ("b", "own"))
    assert_allclose(found.mean, b * (table.x - table.x.mean()) + own[table.g], atol=1e-12)


@pytest.mark.parametrize("kind", ["logits", "ordered"])
def test_the_chances_of_all_categories_are_found_together(kind):
    def chances(x):
        law = (
            dist.Categorical(logits=x)
            if kind == "logits"
            else dist.OrderedLogistic(x[:, 0], np.arange(x.shape[1] - 1.0))
        )
        return bands.centre(Observation("y", law, None, None, x.shape[:1]))

    few, many = np.random.default_rng(0).normal(size=(2, 5, 40))
    sizes = [len(str(pk.jit(chances).trace(x)).splitlines()) for x in (few[:, :4], many)]
    assert sizes[0] == sizes[1]
    below = special.expit(np.r_[-np.inf, :39, np.inf] - many[:, :1])
    expected = special.softmax(many, 1) if kind == "logits" else np.diff(below)
    assert_allclose(chances(pk.asarray(many)), expected, atol=1e-14)


def test_a_minibatch_has_as_many_rows_as_there_are_unknowns(monkeypatch):
    def stop(model, size):
        raise LookupError(size)

    monkeypatch.setattr("probkit.infer.sampling.variational._minibatches", stop)
    model = pk.Model(with_a_statistic, grouped(50, 10))
    for asked, used in (4, 51), (64, 64):
        with pytest.raises(LookupError, match=f"^{used}$"):
            model.variational(family="mean_field", batch_size=asked)


def test_a_cox_fit_is_saved_without_resampling_its_estimates(tmp_path):
    table = grouped(5, 20).assign(y=lambda t: np.exp(t.y))
    fit = pk.regression("y ~ x", table, family="cox").fit()
    pk.save(tmp_path / "fit.pk", fit)
    assert fit.approximation.scores is None
    found = pk.load(tmp_path / "fit.pk").predict({"x": [table.x.mean() + 1]}, "confidence")["y"]
    assert_allclose(np.log(found[1:])[:, 0], fit.interval()["x"], 1e-6)


def test_marginal_effects_build_each_design_once(monkeypatch):
    calls, arrays = [], slopes._Rows.arrays
    monkeypatch.setattr(slopes._Rows, "arrays", lambda *a, **k: calls.append(1) or arrays(*a, **k))
    fit = pk.regression("y ~ x + C(g)", grouped(10, 5)).fit()
    found = fit.marginal_effects()
    assert len(calls) == 1 + 4 + 10  # As fitted, at two steps each way, and at each level.
    assert_allclose(found.estimate, fit.estimates[1:11], 1e-6)
    assert_allclose(found.stderr, fit.errors[1:11], 1e-6)


def test_a_wide_factor_is_tested_without_decompositions_that_it_does_not_need(monkeypatch):
    fit = pk.regression("y ~ C(g)", table := grouped(100, 3)).fit()
    expected = stats.f_oneway(*table.y.to_numpy().reshape(100, 3)).statistic * 300 / 200
    monkeypatch.setattr(np.linalg, "svd", None)
    monkeypatch.setattr(np.linalg, "eigh", None)
    assert_allclose([fit.anova(kind).statistic.iloc[0] for kind in (2, 3)], expected, 1e-7)


def test_a_mixtures_means_take_its_draws_a_few_at_a_time(monkeypatch):
    def mixture(m, y):
        second = m.latent("second", dist.Bernoulli(probs=0.5), shape=len(y))
        m.observe("y", dist.Normal(m.param("gap", init=2.0) * second, 1.0), y)

    y = np.linspace(-1, 3, 200)
    fit = pk.Model(mixture, {"y": y}).fit()
    for module in bands, predictions:
        monkeypatch.setattr(module, "CELLS", 2**13)
    found, peak = with_peak(fit.predict)
    assert peak < 4000 * 200 * 1.5
    gap = fit.params["gap"]
    assert_allclose(found["y"], gap * special.expit(gap * (y - gap / 2)), atol=0.06)


def test_means_that_cannot_differ_have_a_contrast_with_no_error():
    table = grouped(7, 40).assign(a=lambda t: t.index % 7)
    fit = pk.regression("y ~ x + C(g)", table, dispersion="~ C(a)").fit()
    found = fit.contrasts("a", by="g", adjust="none")
    assert not found.stderr.any() and found.p.isna().all()

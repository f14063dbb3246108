"""Results are compared only on the same observations, and a summary agrees with itself."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import probkit as pk
from probkit import distributions as dist

pytestmark = pytest.mark.filterwarnings("error", "ignore::probkit.SamplingWarning")
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.normal(size=40), "t": RNG.weibull(2, 40), "k": np.arange(40) % 3})
TABLE = TABLE.assign(hit=np.arange(40) % 2, lost=np.arange(40) % 5 == 0, g=np.arange(40) // 5)


def fit(formula, table=TABLE, **options):
    return pk.regression(formula, table, **options).fit()


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({}, {"weights": "1 + k"}, "weights"),
        ({"weights": "1 + k"}, {"weights": 1 + np.roll(TABLE.k, 1)}, "weights"),
        ({}, {"censored": "lost"}, "censoring"),
        ({"censored": "lost"}, {"censored": {"left": "lost"}}, "censoring"),
    ],
)
@pytest.mark.parametrize("compare", [pk.compare, pk.likelihood_ratio_test])
def test_other_weights_or_censoring_are_refused(first, second, words, compare):
    with pytest.raises(ValueError, match=f"differ in their {words}"):
        compare(fit("t ~ 1", **first), fit("t ~ x", **second))


def test_other_responses_or_trials_are_refused_though_their_totals_agree():
    with pytest.raises(ValueError, match="differ in their responses"):
        pk.compare(fit("t ~ 1"), fit("I(-t) ~ x"))
    with pytest.raises(ValueError, match="differ in their trials"):
        pk.compare(*[fit("k ~ x", family="binomial", trials=n) for n in (3, 4)])


def test_other_dropped_rows_are_refused_though_the_outcomes_left_are_alike():
    table = TABLE.assign(hit=np.arange(40) // 2 % 2, z=TABLE.t)
    table.loc[0, "x"] = table.loc[1, "z"] = np.nan
    fits = [fit(f"hit ~ {x}", table, family="bernoulli", missing="drop") for x in "xz"]
    with pytest.raises(ValueError, match="dropped different rows"):
        pk.compare(*fits)
    assert pk.compare(fits[0], fit("hit ~ 1", table[1:], family="bernoulli"))


def test_the_same_observations_compare_however_they_are_written(tmp_path):
    def by_hand(m, t):
        m.observe("other name", dist.Normal(m.param("a"), 1.0), pk.log(t), weights=pk.ones(40))

    pk.save(tmp_path / "fit.pk", fit("log(t) ~ x"))
    loaded = pk.load(tmp_path / "fit.pk")
    assert pk.compare(loaded, fit("log(t) ~ 1", TABLE[::-1]), pk.Model(by_hand, TABLE).fit())
    assert pk.compare(
        fit("hit ~ x", family="bernoulli"), fit("hit ~ 1", family="binomial", trials=1)
    )
    with pytest.raises(ValueError, match="weights"):
        pk.compare(loaded, fit("log(t) ~ 1", weights="1 + k"))
    with pytest.warns(pk.FitWarning, match="another order"):
        pk.compare(
            fit("k ~ x", family="poisson"), fit("k ~ 1", TABLE.sort_values("k"), family="poisson")
        )


def test_loo_pairs_only_the_same_rows():
    loo = lambda *args, **options: fit(*args, **options).sample(200, seed=0).loo()
    first = loo("t ~ x")
    assert np.isfinite(first.difference(loo("t ~ 1", family="gamma"))).all()
    for other, words in [(loo("log(t) ~ x"), "responses"), (loo("t ~ x", TABLE[::-1]), "order")]:
        with pytest.raises(ValueError, match=words):
            first.difference(other)


def test_a_correlations_test_and_interval_share_fishers_scale():
    def fn(m, pairs):
        rho = m.param("rho", support=dist.interval(-1, 1))
        law = dist.MultivariateNormal(0.0, covariance=rho + (1 - rho) * np.eye(2))
        m.observe("pairs", law, pairs)

    found = pk.Model(fn, {"pairs": RNG.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 6)}).fit()
    row, rho = found.summary().to_frame().loc["rho"], found.params["rho"]
    assert_allclose(row["z"], np.arctanh(rho) * (1 - rho**2) / found.stderr["rho"])
    assert_allclose(np.min(np.abs(found.interval(1 - row["p"])["rho"])), 0, atol=1e-6)


def test_rows_and_clusters_without_weight_do_not_count():
    weighted, cut = fit("t ~ x", weights="g < 5"), fit("t ~ x", TABLE[TABLE.g < 5])
    assert_allclose(*[f.cov("cluster", groups="g") for f in (weighted, cut)], 1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_a_likelihood_with_no_maximum_warns(seed):
    rng = np.random.default_rng(seed)
    life = rng.weibull(1.5, 80)
    table = {"t": np.minimum(life, 1.2), "x": rng.normal(size=80), "seen": life < 1.2}
    with pytest.warns(pk.FitWarning):
        assert not fit("t ~ x", table, family="weibull", censored="seen").converged


def test_trials_are_seen_inside_another_law():
    def mixed(m, k, g):
        laws = dist.Binomial((2 + g)[:, None], logits=m.param("a") + np.array([0, 1]))
        m.observe("k", dist.Mixture([0.5, 0.5], laws), k)

    plain = fit("k ~ 1", family="binomial", trials="2 + g")
    hurdles = [fit("k ~ 1", family="binomial", trials=n, hurdle="~ 1") for n in ("2 + g", 9)]
    assert pk.compare(plain, hurdles[0], pk.Model(mixed, TABLE).fit())
    with pytest.raises(ValueError, match="differ in their trials"):
        pk.compare(*hurdles)

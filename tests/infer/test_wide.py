"""Hessians through linear predictors, and factors with many levels."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import probkit as pk
from probkit import distributions as dist
from probkit.infer.fitting.blocks import likelihood_program
from probkit.infer.fitting.gram import Gram
from probkit.infer.formulas import indicators
from probkit.infer.graph.linear import LinearPredictors

pytestmark = pytest.mark.filterwarnings("error")
LEVELS, ROWS = 160, 1600
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"g": np.arange(ROWS) % LEVELS, "x": RNG.normal(size=ROWS)})
TABLE["kind"], TABLE["region"] = RNG.choice(list("abc"), ROWS), TABLE.g // 40
TABLE["size"] = RNG.normal(size=LEVELS)[TABLE.g]
TABLE["y"] = TABLE.x + TABLE["size"] + RNG.normal(size=ROWS)
TABLE["n"] = 1 + RNG.poisson(np.exp(0.3 * TABLE.y))
DATA = {"X": RNG.normal(size=(ROWS, 30)), "g": TABLE.g.to_numpy(), "y": TABLE.y.to_numpy()}
DATA |= {"h": RNG.integers(7, size=ROWS), "k": RNG.integers(3, size=ROWS)}


@pytest.fixture(autouse=True)
def codes_for_a_small_table(monkeypatch):
    monkeypatch.setattr(indicators, "_FEWEST_CELLS", 0)


def robust(m, X, y):
    beta = m.param("beta", dist.Normal(0, m.param("tau", support=dist.positive)), shape=30)
    m.observe("y", dist.StudentT(4, X @ beta, m.param("s", support=dist.positive)), y)


def two_way(m, X, g, h, y):
    own = pk.concat([pk.zeros(1), m.param("b", shape=6)])
    mean = m.param("a", by="g")[g] + own[h] + X @ m.param("beta", shape=30)
    m.observe("y", dist.Normal(mean, pk.exp(X[:, :10] @ m.param("gamma", shape=10))), y)


def choices(m, X, k):
    m.observe("k", dist.Categorical(logits=X @ m.param("beta", shape=(30, 3))), k)


def reused(m, X, y):
    beta = m.param("beta", shape=30)
    m.observe("y", dist.Normal(X @ beta + beta[3] ** 2, 1.0), y)


def spelt_out(m, X, g, k, y):
    b = [m.param(f"b{j}") for j in range(12)]
    early = m.param("a") + b[0] * X[:, 0] + X[:, 1] * b[1] + 2 * X[:, 2] + b[0] * k
    mean = sum([b[j] * X[:, j] for j in range(2, 12)], early + m.param("own", by="g")[g])
    m.observe("y", dist.Normal(mean - b[4] * X[:, 25], pk.exp(early)), y)


def test_a_sum_of_terms_is_one_predictor():
    found = LinearPredictors(likelihood_program(pk.Model(spelt_out, DATA).graph))
    assert sorted(map(len, found.sums)) == [1, 2] and found.direct.sum() == 1


def with_odd_terms(m, X, k, y):
    a, b, s = m.param("a"), m.param("b", shape=20), m.param("s", support=dist.positive)
    mean = a + b[0] * X[:, 0] * X[:, 1] - s * pk.sin(a * k)
    mean = sum([b[j] * X[:, j] for j in range(1, 20)], mean) - X[:, 25]
    m.observe("y", dist.Normal(mean, s), y)


def test_an_odd_term_leaves_the_rest_of_its_sum_linear():
    graph = pk.Model(with_odd_terms, DATA).graph
    assert LinearPredictors(likelihood_program(graph)).direct.sum() == 3


@pytest.mark.parametrize("function", [robust, two_way, choices, reused, spelt_out, with_odd_terms])
def test_the_hessian_through_linear_predictors_is_the_dense_one(function):
    graph = pk.Model(function, DATA).graph
    x = np.random.default_rng(1).normal(0, 0.1, graph.layout.size)
    loss = lambda at: -(run := graph.run(at)).log_likelihood() - run.fitting_prior()
    expected, gram = pk.hessian(loss)(x).numpy(), Gram(likelihood_program(graph))
    assert gram.pays
    rows, columns, values = gram.entries(x, lambda basis: basis.T @ expected)
    found = np.zeros_like(expected)
    np.add.at(found, (rows, columns), values)
    assert_allclose(found, expected, 1e-9, 1e-9)


def test_a_predictor_that_rows_share_is_not_taken_for_a_linear_one():
    def centred(m, X, y):
        mean = X @ m.param("beta", shape=30)
        m.observe("y", dist.Normal(mean - mean.mean(), 1.0), y)

    assert not Gram(likelihood_program(pk.Model(centred, DATA).graph)).pays


@pytest.mark.parametrize("terms", ["x + C(g) + kind", "0 + C(g) + x", "C(g)"])
def test_many_levels_give_statsmodels_estimates(terms):
    model = pk.regression(f"n ~ {terms}", TABLE, family="poisson")
    fit, expected = model.fit(), smf.poisson(f"n ~ {terms}", TABLE).fit(disp=0, tol=1e-12)
    assert model.data.columns["x"].shape[1] < 5 and fit.converged
    assert_allclose(fit.estimates, expected.params[fit.labels], 1e-7, 1e-9)
    assert_allclose(fit.errors, expected.bse[fit.labels], 1e-6)
    assert_allclose(fit.predict(TABLE[:9])["n"], expected.predict(TABLE[:9]), 1e-7)


@pytest.fixture
def dense(monkeypatch):
    def make(*args, **options):
        with monkeypatch.context() as patch:
            patch.setattr(indicators, "_FEWEST_CODED", np.inf)
            return pk.regression(*args, **options)

    return make


@pytest.mark.parametrize("terms", ["size + C(region) + C(g) + x", "C(g) + size", "0 + C(g):kind"])
def test_aliases_are_dropped_as_in_a_dense_design(terms, dense):
    with pytest.warns(pk.FitWarning, match="aliased"):
        coded, plain = (make(f"y ~ {terms}", TABLE).fit() for make in (pk.regression, dense))
    assert coded.labels == plain.labels
    assert_allclose(coded.estimates, plain.estimates, 1e-7, 1e-8)
    assert_allclose(coded.errors, plain.errors, 1e-6)
    assert_allclose(coded.predict(TABLE[:50])["y"], plain.predict(TABLE[:50])["y"], 1e-8, 1e-9)
    odd = TABLE[:LEVELS].assign(size=9.0, kind="a")
    with pytest.warns(pk.FitWarning, match="arbitrary"):
        coded.predict(odd)


def test_reports_priors_and_files_are_those_of_a_dense_design(dense, tmp_path):
    models = [make("y ~ kind + C(g) + x", TABLE) for make in (pk.regression, dense)]
    coded, plain = fits = [model.fit() for model in models]
    assert_allclose(coded.means("kind"), plain.means("kind"), 1e-6)
    assert_allclose(coded.anova(), plain.anova(), 1e-5, 1e-12)
    assert_allclose(*[m.run(fit.vector).log_prior() for m, fit in zip(models, fits)])
    assert_allclose(*[model.simulate(seed=1)["y"] for model in models], 1e-7, 1e-7)
    expected = plain.predict(TABLE[:5], "confidence")["y"]
    pk.save(tmp_path / "coded.pk", coded)
    assert_allclose(pk.load(tmp_path / "coded.pk").predict(TABLE[:5], "confidence")["y"], expected)


@pytest.mark.parametrize("level", [0, 7])
def test_a_level_without_events_is_named_and_the_slope_holds(level):
    table = TABLE.assign(n=TABLE.n * (TABLE.g != level))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = pk.regression("n ~ x + C(g)", table, family="poisson").fit()
    (message,) = [str(warning.message) for warning in caught]
    name = "C(g)[T.7]" if level else "Intercept"
    assert "no finite estimate" in message and name in message and np.isnan(fit.stderr[name])
    expected = smf.poisson("n ~ x + C(g)", table[table.g != level]).fit(disp=0)
    assert_allclose([fit.params["x"], fit.stderr["x"]], [expected.params.x, expected.bse.x], 1e-5)

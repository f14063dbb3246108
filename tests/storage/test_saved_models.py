"""A saved result predicts from its graph, without its function or its rows."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import probkit as pk
from probkit import distributions as dist
from probkit.infer.graph.portable import graph_fields
from probkit.infer.graph.structure import constants_of

pytestmark = pytest.mark.filterwarnings("error::probkit.FitWarning")
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.uniform(1, 5, 60), "g": list("abcdef") * 10, "k": np.arange(60) % 3})
TABLE["y"] = RNG.poisson(TABLE.x * np.tile([1, 2, 3, 5, 8, 1], 10)) + 1
NEW = {"x": [0.5, 7.0], "g": ["b", "unseen"], "k": [2, 0]}
GAIN = pk.Variable(2.0)


def hierarchical(m, x, g, y):
    spread = m.param("spread", support=dist.positive)
    level = m.latent("level", dist.Normal(m.param("mean"), spread), by="g")
    rate = pk.exp(level[g] + GAIN * m.param("b") * (x - x.mean()) + (g == "b"))
    m.observe("y", dist.Poisson(m.derived("rate", rate, support=dist.positive)), y)


def mixture(m, x, y):
    noise = m.latent("noise", dist.Normal(0, 0.1), shape=len(x))
    parts = [
        dist.Poisson(2.0),
        dist.NegativeBinomial(m.param("b", support=dist.positive) * x * pk.exp(noise), 3.0),
    ]
    m.observe("y", dist.Mixture([0.2, 0.8], parts), y)


MODELS = {
    "hierarchical": lambda: pk.Model(hierarchical, TABLE),
    "mixture": lambda: pk.Model(mixture, TABLE),
    "formula": lambda: pk.regression("log(y) ~ scale(x) * C(k)", TABLE),
    "mixed": lambda: pk.regression("y ~ log(x) + (1 | g)", TABLE, family="poisson"),
    "censored": lambda: pk.regression(
        "y ~ x", TABLE, family="weibull", censored="y > 20", weights="1 + k"
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_loaded_fit_predicts_as_the_fit_does(path, name):
    fit = MODELS[name]().fit()
    pk.save(path, fit)
    pk.save(path, pk.load(path))
    loaded = pickle.loads(pickle.dumps(pk.load(path)))
    for interval in (None, "confidence", "prediction"):
        found, expected = (x.predict(NEW, interval, derived=True) for x in (loaded, fit))
        assert found.keys() == expected.keys()
        for key in found:
            assert_allclose(found[key], expected[key], 1e-9)
    with pytest.raises(ValueError, match="none of the fitted rows"):
        loaded.predict()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::probkit.SamplingWarning")
def test_a_loaded_posterior_predicts_in_another_process(path):
    posterior = pk.Model(hierarchical, TABLE).sample(chains=1, warmup=50, draws=20, seed=0)
    pk.save(path, posterior)
    code = (
        f"import probkit as pk; print(pk.load({str(path)!r}).predict({NEW}, seed=1)['y'].tolist())"
    )
    found = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert found.stdout.strip() == str(posterior.predict(NEW, seed=1)["y"].tolist())


def test_a_file_does_not_grow_with_the_rows(path):
    fn = lambda m, x, y: m.observe("y", dist.Normal(m.param("b") * (x - x.mean())), y)
    pk.save(
        path, pk.Model(fn, {"x": RNG.normal(size=100_000), "y": RNG.normal(size=100_000)}).fit()
    )
    assert path.stat().st_size < 20_000


def twice(x):
    return 2 * x


class Own(dist.Normal):
    pass


@pytest.mark.parametrize(
    ("law", "words"),
    [
        (lambda b, x: dist.Normal(b * pk.callback(twice, x, like=x)), "callback twice"),
        (lambda b, x: dist.Normal(b * np.sqrt(np.asarray(x))), "'x' through NumPy"),
        (lambda b, x: Own(b * x), "Own"),
        (lambda b, x: dist.Normal(b * pk.cumulative_sum(x)), "one by one"),
        (None, "'twice'"),
    ],
)
def test_a_model_that_needs_python_says_so(path, law, words):
    fn = lambda m, x, y: m.observe("y", law(m.param("b"), x), y)
    fit = (pk.Model(fn, TABLE) if law else pk.regression("y ~ twice(x)", TABLE)).fit()
    pk.save(path, fit)
    assert_allclose(pk.load(path).estimates, fit.estimates)
    with pytest.raises(ValueError, match=f"{words}.*model="):
        pk.load(path).predict(NEW)


def test_a_coupled_model_predicts_as_many_rows_as_it_fitted(path):
    fn = lambda m, x, y: m.observe("y", dist.Normal(m.param("b") * pk.cumulative_sum(x)), y)
    pk.save(path, fit := pk.Model(fn, TABLE).fit())
    with pytest.warns(pk.FitWarning, match="across its rows"):
        found = pk.load(path).predict({"x": np.ones(60)})["y"]
    assert_allclose(found, fit.params["b"] * np.arange(1, 61))


def test_a_saved_cox_fit_holds_nothing_of_its_risk_sets(tmp_path):
    table = TABLE.assign(e=1 * (TABLE.k > 0))
    fit = pk.regression("y ~ x", table, family="cox", event="e").fit()
    held = [x.numpy() for x in constants_of(graph_fields(fit.model.graph)["graph"])]
    assert all(len(np.unique(x)) == 1 for x in held if x.size >= len(table))
    pk.save(path := tmp_path / "fit.pk", fit)
    assert_allclose(pk.load(path).predict(NEW)["y"], fit.predict(NEW)["y"])
    with pytest.raises(ValueError, match="model="):
        pk.load(path).log_likelihood_of(table.assign(e=1 - table.e))


@pytest.mark.parametrize("terms", ["band + C(month)", "x + (1 | band) + (1 | month)"])
def test_intervals_and_periods_are_saved_as_text(path, terms):
    months = pd.period_range("2020-01", periods=6, freq="M").tolist() * 10
    table = TABLE.assign(band=pd.cut(TABLE.x, [0, 2, 3, 4, 9]), month=months)
    table["y"] += 9 * (table.band.cat.codes % 2)
    model = pk.regression(f"y ~ {terms}", table)
    pk.save(path, fit := model.fit())
    for loaded in pk.load(path), pk.load(path, model=model):
        assert_allclose(loaded.predict(table[5:9])["y"], fit.predict()["y"][5:9])


def test_a_term_that_computes_with_periods_needs_its_model(path):
    table = TABLE.assign(month=pd.period_range("2020-01", periods=6, freq="M").tolist() * 10)
    pk.save(path, pk.regression("y ~ I(month == '2020-03')", table).fit())
    with pytest.raises(ValueError, match="model="):
        pk.load(path).predict(table)

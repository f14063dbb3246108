"""Products and fits on matrices of very many rows, with the threshold for those lowered."""

from collections import OrderedDict

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import probkit as pk
from probkit import distributions as dist
from probkit.core.tensor import peek
from probkit.infer.data import reading, tall
from probkit.infer.fitting.blocks import likelihood_program
from probkit.infer.fitting.gram import Gram
from probkit.infer.fitting.objective import Likelihood
from probkit.infer.fitting.starts import Starts
from probkit.infer.formulas.loose import LooseDesign
from probkit.infer.graph import programs


@pytest.fixture
def any_is_tall(monkeypatch):
    monkeypatch.setattr(tall, "_FEWEST_CELLS", 1)
    for module in ("data.tall", "fitting.blocks"):
        monkeypatch.setattr(f"probkit.infer.{module}.TALL_BLOCK", 2048)


def by_columns(rng, rows, columns):
    return np.asfortranarray(rng.normal(size=(rows + 3, columns)))[3:]


@pytest.mark.parametrize(("rows", "p", "q"), [(5, 2, 1), (9003, 21, 5), (4096, 4, 3), (777, 1, 7)])
def test_cross_products(rows, p, q, any_is_tall):
    rng = np.random.default_rng(0)
    a, b, w = by_columns(rng, rows, p), by_columns(rng, rows, q), rng.normal(size=rows)
    assert_allclose(tall.cross_products([*a.T]), a.T @ a, atol=1e-9)
    assert_allclose(tall.cross_products(a.T, weights=w), a.T * w @ a, atol=1e-9)
    beside = [*a.T, np.broadcast_to(2.0, rows)]
    assert_allclose(tall.cross_products(beside, None, w), beside * w @ np.transpose(beside))
    for right in (a, b, np.ascontiguousarray(b)):
        assert_allclose(tall.cross_products(a.T, right.T), a.T @ right, atol=1e-9)
        assert_allclose(tall.cross_products(a.T, right.T, w), a.T * w @ right, atol=1e-9)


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
    monkeypatch.setattr(tall, "_FEWEST_THREADED", 1)
    found = fit()
    assert_allclose(found.estimates, expected.estimates, atol=1e-8)
    assert_allclose(found.errors, expected.errors, rtol=1e-8)
    table["x3"][-1] = np.inf
    with pytest.raises(ValueError, match="'x3' is inf in row 70000"):
        pk.regression("y ~ x0 + x3", table)


@pytest.mark.parametrize(("family", "in_place"), [("poisson", True), ("normal", False)])
def test_one_program_serves_hessians_of_any_length(family, in_place, request, monkeypatch):
    if in_place:
        request.getfixturevalue("any_is_tall")
    monkeypatch.setattr("probkit.infer.fitting.objective._BLOCK_CELLS", 1)  # So X'WX serves.
    monkeypatch.setattr(programs, "_forms", OrderedDict())
    formula, forms = "grade ~ x0 + x1 + x2 + x3 + x4 + x5 + x6", []
    for table in map(frame, [3000, 2049, 3072, 7777]):
        fit = pk.regression(formula, table, family=family).fit()
        rival = smf.ols(formula, table) if family == "normal" else smf.poisson(formula, table)
        expected = rival.fit() if family == "normal" else rival.fit(disp=0)
        unbiased = (1 - 8 / len(table)) ** 0.5 if family == "normal" else 1
        assert_allclose(fit.log_likelihood, expected.llf)
        assert_allclose(fit.errors[:8], expected.bse * unbiased, 1e-6)
        forms.append(len(programs._forms))
    assert forms[1:] == forms[1:2] * 3


def test_only_the_first_tall_length_gets_its_own_code(any_is_tall, monkeypatch, tmp_path):
    def blocks(rows):
        monkeypatch.setattr(programs, "_forms", OrderedDict())  # As in a new process.
        objective = pk.Model(plane, frame(rows)).source().objective
        assert_allclose(objective.value(np.zeros(3)), -stats.norm.logpdf(frame(rows).y).sum())
        return len(objective._blocks)

    monkeypatch.setenv("PROBKIT_CACHE_DIR", str(tmp_path))
    assert [*map(blocks, [3000, 4000, 3000, 5000])] == [1, 8, 1, 10]


def test_a_matrix_that_lies_by_columns_is_read_whole(any_is_tall):
    x, fn = np.ones((5000, 3)), lambda m, x: m.factor("x", -((x @ m.param("b", shape=3)) ** 2))
    objective = pk.Model(fn, {"x": x}).source().objective
    assert len(objective._blocks) == 1 and objective.value(np.ones(3)) == 45_000


def frame(rows=3000):
    rng = np.random.default_rng(1)
    table = pd.DataFrame({f"x{i}": rng.normal(20 * i, 1 + i, rows) for i in range(7)})
    table["g"] = rng.choice(list("abc"), rows)
    eta = table.x0 - 0.3 * (table.x1 - 20) + (table.g == "b")
    table["y"] = eta + rng.logistic(size=rows)
    return table.assign(hit=table.y > 0, grade=np.digitize(table.y, [-1, 1]), time=np.exp(-table.y))


TERMS = "x0 * g + x1 + np.log(x2) + x3 + x4 + x5 + x6"


@pytest.mark.parametrize(
    ("response", "family", "options"),
    [
        ("y", "normal", {"reml": True}),
        ("y", "student_t", {}),
        ("hit", "bernoulli", {}),
        ("grade", "ordinal", {}),
        ("grade", "categorical", {}),
        ("time", "cox", {}),
    ],
)
def test_loose_columns_give_what_the_matrix_does(response, family, options, monkeypatch):
    table = frame()
    monkeypatch.setattr("probkit.infer.fitting.objective._BLOCK_CELLS", 1)  # So X'WX serves.
    fit = lambda: pk.regression(f"{response} ~ {TERMS}", table, family=family).fit(**options)
    expected = fit()
    monkeypatch.setattr(tall, "_FEWEST_CELLS", 1)
    found = fit()
    assert type(found.model.recipe.designs["x"]) is LooseDesign
    assert_allclose((found.estimates - expected.estimates) / expected.errors, 0, atol=1e-6)
    assert_allclose(found.errors, expected.errors, rtol=1e-7)
    for name, mean in expected.predict(table[:5]).items():
        assert_allclose(found.predict(table[:5])[name], mean, rtol=1e-6)


def test_loose_columns_serve_what_follows_a_fit(monkeypatch, tmp_path):
    table = frame(600)

    def results():
        fit = pk.regression(f"hit ~ {TERMS}", table, family="bernoulli").fit()
        pk.save(tmp_path / "fit", fit)
        return [
            pk.load(tmp_path / "fit").predict(table[:5])["hit"],
            fit.cov("robust"),
            fit.marginal_effects().to_numpy(),
            fit.means("g").to_numpy(),
            fit.model.with_data(table[:400]).fit().estimates,
        ]

    expected = results()
    monkeypatch.setattr(tall, "_FEWEST_CELLS", 1)
    for found, wanted in zip(results(), expected):
        assert_allclose(found, wanted, rtol=1e-5, atol=1e-9)


def plane(m, x0, x1, y):
    mean = m.param("a") + m.param("b") * x0 + m.param("c") * x1
    m.observe("y", dist.Normal(mean, 1.0), y)


@pytest.mark.parametrize("form", ["frame", "series", "arrays"])
def test_later_edits_of_the_table_do_not_reach_the_model(form, any_is_tall, monkeypatch):
    monkeypatch.setattr(reading, "_FEWEST_LENT", 1)
    table = frame()[["x0", "x1", "y"]].copy()
    design = np.column_stack([np.ones(len(table)), table.x0, table.x1])
    expected = np.linalg.lstsq(design, table.y)[0]
    if form != "frame":
        take = pd.Series.copy if form == "series" else np.array
        table = {name: take(table[name]) for name in table}
    models = {"x[1]": pk.regression("y ~ x0 + x1", table), "x0": pk.Model(plane, table)}
    for name, model in models.items() if int(pd.__version__[0]) >= 3 else ():
        shared = np.shares_memory(peek(model.data.columns[name]), np.asarray(table["x0"]))
        assert shared == (form != "arrays")
    if form == "frame":
        table.iloc[:100, 0] = 9.0
    else:
        table["x0"][:100] = 9.0
    for model in models.values():
        assert_allclose(model.fit().estimates[:3], expected)


def test_ill_conditioned_columns_are_made_orthogonal(any_is_tall):
    year = np.random.default_rng(0).uniform(1990, 2020, 500)
    table = pd.DataFrame({"year": year, "y": np.sin(year)})
    model = pk.regression("y ~ year + I(year**2)", table)
    assert type(model.recipe.designs["x"]) is not LooseDesign
    expected = np.polynomial.Polynomial.fit(year, table.y, 2).convert().coef
    assert_allclose(model.fit().estimates[:3], expected, rtol=1e-7)


def test_starts_are_chosen_on_a_sample_but_must_suit_every_row(monkeypatch):
    monkeypatch.setattr("probkit.infer.fitting.objective._BLOCK_CELLS", 1)
    monkeypatch.setattr("probkit.infer.fitting.objective.CELLS", 1000)
    monkeypatch.setattr("probkit.infer.fitting.blocks.TALL_BLOCK", 1000)
    y = np.tile([1.0, 3.0], 15_000)

    def model(m, y):
        top = m.param("top", support=dist.positive)
        m.observe("y", dist.Uniform(0.0, top), y)

    objective = Likelihood(pk.Model(lambda m, y: plane(m, y, y * y, 3 * y), {"y": y}).graph)
    assert_allclose(objective.rough()(np.ones(3)), objective.value(np.ones(3)), rtol=0.01)
    y[7] = 50
    graph = pk.Model(model, {"y": y}).graph
    assert np.isfinite(Likelihood(graph).rough()(np.array([2.0])))
    assert_allclose(Starts(graph, Likelihood(graph), None).first(), np.log(50), atol=0.5)


def spelt_out(terms, rows):
    """A logistic regression with a site for each coefficient, and statsmodels' fit of it."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, terms))
    y = x[:, 0] + rng.logistic(size=rows) > 0

    def function(m, y, **columns):
        logits = sum(m.param(name) * column for name, column in columns.items())
        m.observe("y", dist.Bernoulli(logits=logits), y)

    model = pk.Model(function, {f"x{j}": x[:, j] for j in range(terms)} | {"y": y})
    return model, sm.Logit(y, x).fit(disp=0)


def test_a_long_sum_of_long_columns_is_one_predictor():
    model, expected = spelt_out(40, 8000)
    program = likelihood_program(model.graph)
    assert Gram(program).pays and max(x.size for x in program.arrays) == 8000
    fit = model.fit()
    assert_allclose(fit.estimates, expected.params, atol=1e-7)
    assert_allclose(fit.errors, expected.bse, rtol=1e-6)


def test_guesses_take_no_pass_over_a_table_of_middling_size(monkeypatch):
    passes, first_order = [], Likelihood.first_order
    monkeypatch.setattr(Likelihood, "first_order", lambda *a: passes.append(1) or first_order(*a))
    model, expected = spelt_out(8, 40_000)
    assert_allclose(model.fit().estimates, expected.params, atol=1e-7)
    assert len(passes) < 100


def test_a_default_prior_does_not_depend_on_the_order_of_the_rows():
    rng = np.random.default_rng(0)
    y = rng.gamma(2.0 * rng.poisson(0.5, 3 * tall.BLOCK_ROWS))
    models = [pk.regression("y ~ 1", {"y": x}, family="tweedie") for x in (y, np.sort(y))]
    assert_allclose(*[model.log_density([9.0, 0.0, 0.0]) for model in models], rtol=1e-12)


@pytest.mark.parametrize("last", [3.0, 1e9, 2.5, -1.0])
def test_many_counts_have_their_densities(last):
    k = np.append(np.random.default_rng(0).poisson(8, 5000), last)
    found = dist.Poisson(7.0).log_prob(k).numpy()
    assert_allclose(found, stats.poisson.logpmf(k, 7.0), rtol=1e-12)

"""Comparing a column of codes with a label, on every path that calls a model's function."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import probkit as pk
from probkit import distributions as dist
from probkit.core.structure.replay import take
from probkit.infer.graph.cuts import RowCut
from probkit.infer.graph.programs import ModelProgram

DOSE = np.array(["none", "low", "high"] * 10)  # "low" has neither the first code nor the last.
Y = 2.0 * (DOSE == "low") + np.random.default_rng(0).normal(size=30)
TABLE = {"dose": DOSE, "y": Y}
LOW, OTHER = Y[DOSE == "low"].mean(), Y[DOSE != "low"].mean()


def contrast(m, dose, y):
    mean = m.param("low") * (dose == "low") + pk.where(dose != "low", m.param("other"), 0)
    m.observe("y", dist.Normal(mean), y)


@pytest.fixture(scope="module")
def fit():
    return pk.Model(contrast, TABLE).fit()


def test_a_fit_finds_the_groups_means(fit):
    assert_allclose(fit.estimates, [LOW, OTHER])
    assert_allclose(fit.errors, [10**-0.5, 20**-0.5])


def test_new_rows_are_compared_in_the_fitted_coding(fit):
    assert_allclose(fit.predict({"dose": ["none", "low"]})["y"], [OTHER, LOW])
    assert_allclose(fit.predict({"dose": ["none"]})["y"], [OTHER])  # "low" need not occur.
    for rows in (1, 4):
        with pytest.raises(ValueError, match="need the column 'dose'"):
            fit.predict({"y": np.zeros(rows)})


def test_minibatches_blocks_and_copies_keep_the_labels(fit):
    model, point = pickle.loads(pickle.dumps(fit.model)), np.array([2.0, 0.5])
    expected = stats.norm.logpdf(Y, np.where(DOSE == "low", *point))
    assert_allclose(model.log_density(point), expected.sum())
    cut = RowCut(ModelProgram(lambda at: [*model.run(at).terms().values()], model.graph.vector))
    pick = lambda key, replay: take(replay(key[0]), key[1], [4, 0, 1])
    assert_allclose(cut(pk.asarray(point), 3, pick)[0], expected[[4, 0, 1]])


def test_a_label_must_be_a_level_of_a_coded_column():
    def model(compare):
        return pk.Model(lambda m, dose, y: m.factor("f", compare(dose, y)), TABLE)

    with pytest.raises(ValueError, match="'Low' is not among .* 'high', 'low', 'none'"):
        model(lambda dose, y: dose == "Low")
    for plain in (lambda dose, y: y == "low", lambda dose, y: dose[:, None] != "low"):
        with pytest.raises(TypeError, match="cannot be compared with 'low'"):
            model(plain)


def test_a_model_gives_its_columns_levels(fit):
    assert fit.model.levels == {"dose": ("high", "low", "none")}
    mixed = pk.regression("y ~ dose + (1 | ward)", TABLE | {"ward": [7, 3] * 15})
    assert mixed.levels == fit.model.levels | {"ward": (3, 7)}


def test_predictions_ask_for_the_grouping_column_and_say_how_to_do_without():
    def grouped(m, dose, y):
        effect = m.latent("effect", dist.Normal(), by="dose")
        m.observe("y", dist.Normal(m.param("mean") + effect[dose]), y)

    for model in (pk.Model(grouped, TABLE), pk.regression("y ~ 1 + (1 | dose)", TABLE)):
        fit = model.fit()
        with pytest.raises(ValueError, match="need the column 'dose'.*new, typical group"):
            fit.predict({"y": [0.0]})
        assert_allclose(fit.predict({"dose": ["new"]})["y"], [Y.mean()], 1e-6)  # It is balanced.


def test_a_numeric_label_is_not_taken_for_a_code():
    table = pd.DataFrame({"cylinders": pd.Categorical([4, 6, 8])})
    with pytest.raises(ValueError, match="that of 6 is 1"):
        pk.Model(lambda m, cylinders: m.factor("f", m.param("b") * (cylinders == 6)), table)


def test_a_respelt_group_keeps_its_effect_or_warns():
    groups = np.repeat(["Zo\u00eb", "Ann", "7"], 3)
    table = {"g": groups, "y": [1.0, 2, 3, 11, 12, 13, 21, 22, 23]}
    fit = pk.regression("y ~ (1 | g)", table).fit()
    assert_allclose(fit.predict({"g": ["Zoe\u0308", "Bob"]})["y"], [2, 12], atol=0.1)
    for slip, meant in (" ann", "Ann"), ("007", "7"), ("7.0", "7"):
        with pytest.warns(pk.FitWarning, match=f"holds {slip!r}, .* fitted data have {meant!r}"):
            assert_allclose(fit.predict({"g": [slip]})["y"], 12)
    with pytest.warns(pk.FitWarning, match="'A' and 'a', which differ only in case"):
        assert len(pk.regression("y ~ 1", table).fit_by(list("aaaAAAbbb"))) == 3

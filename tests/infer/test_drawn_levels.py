"""Drawn outcomes of ordinal and categorical regressions come in the response's own levels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.miscmodels.ordinal_model import OrderedModel

import probkit as pk

rng = np.random.default_rng(0)
X = rng.normal(size=300)
CODES = np.digitize(X + rng.logistic(size=300), [-1, 1])


def table(levels):
    return pd.DataFrame({"x": X, "y": pd.Categorical.from_codes(CODES, levels, ordered=True)})


@pytest.mark.parametrize("family", ["ordinal", "categorical"])
@pytest.mark.parametrize("levels", [[1, 2, 3], [-0.5, 0, 7], [30, 10, 20], ["1", "2", "10"]])
def test_simulated_outcomes_have_the_predicted_chances_and_refit(family, levels):
    model = pk.regression("y ~ x", table(levels), family=family)
    fit, numbers = model.fit(), np.array(levels, float)
    drawn = model.simulate(fit.params, draws=100, seed=0)["y"]
    shares = np.mean(drawn[..., None] == numbers, axis=(0, 1))
    assert_allclose(shares, np.bincount(CODES) / 300, atol=0.012)
    assert model.levels["y"] == tuple(levels)
    again = model.with_data({"x": np.tile(X, 100), "y": drawn.ravel()}).fit()
    assert_allclose(again.estimates, fit.estimates, atol=0.06)


def test_prediction_intervals_hold_the_levels(tmp_path):
    fit = pk.regression("y ~ x", {"x": X, "y": 10 * CODES + 10}, family="ordinal").fit()
    pk.save(tmp_path / "fit", fit)
    for each in fit, pk.load(tmp_path / "fit"):
        _, low, high = each.predict({"x": [-9, 0, 9]}, "prediction", seed=0)["y"]
        assert (low.tolist(), high.tolist()) == ([10, 10, 30], [10, 30, 30])


def test_a_posterior_and_its_exports_have_the_levels():
    posterior = pk.regression("y ~ x", {"x": X, "y": CODES + 1}, family="ordinal").sample(
        chains=2, warmup=300, draws=500, seed=0
    )
    assert posterior.predict(seed=0)["y"].mean() == pytest.approx(CODES.mean() + 1, abs=0.02)
    assert posterior.predict({"x": [9]}, interval="prediction", seed=0)["y"].low == 3
    exported = posterior.to_arviz()
    assert_array_equal(exported.observed_data["y"], CODES + 1)
    for group in exported.posterior_predictive, exported.prior_predictive:
        assert np.unique(group["y"]).tolist() == [1, 2, 3]
    seen = posterior.plot("predictive").axes[0].patches[-1].get_data()
    assert_array_equal(seen.values, np.bincount(CODES))
    assert_array_equal(seen.edges, [0.5, 1.5, 2.5, 3.5])


def test_refits_and_residuals_do_not_depend_on_the_labels():
    a, b = (
        pk.regression("y ~ x", {"x": X, "y": CODES + k}, family="ordinal").fit() for k in (0, 1)
    )
    assert_allclose(a.residuals(seed=0)["y"], b.residuals(seed=0)["y"])
    drawn = b.bootstrap(40, kind="parametric", seed=0)
    rival = OrderedModel(CODES, X[:, None], distr="logit").fit(method="newton", disp=0)
    assert not drawn.failed and drawn.draws["x"].std() == pytest.approx(rival.bse[0], rel=0.3)


def test_text_is_drawn_as_positions_in_the_models_levels():
    words = np.array(["low", "fair", "good"])
    formula = "C(y, levels=['low', 'fair', 'good']) ~ x"
    model = pk.regression(formula, {"x": X, "y": words[CODES]}, family="ordinal")
    ((site, drawn),) = model.simulate(model.fit().params, draws=100, seed=0).items()
    shares = np.mean(np.take(model.levels[site], drawn)[..., None] == words, axis=(0, 1))
    assert_allclose(shares, np.bincount(CODES) / 300, atol=0.012)


@pytest.mark.parametrize(("family", "drawn"), [("ordinal", [1, 2]), ("bernoulli", [0, 1])])
def test_two_levels(family, drawn):
    model = pk.regression("y ~ x", {"x": X, "y": pd.Categorical(1 + (CODES > 0))}, family=family)
    assert np.unique(model.simulate(model.fit().params, seed=0)["y"]).tolist() == drawn

"""A small fit does not wait for the compiler."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import probkit as pk
from probkit.compiler.calling import stages

FAMILIES = {
    "poisson": (lambda rng, mean: rng.poisson(mean), sm.families.Poisson()),
    "gamma": (lambda rng, mean: rng.gamma(3, mean / 3), sm.families.Gamma(sm.families.links.Log())),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_first_fits_of_a_form_are_interpreted(family, monkeypatch):
    monkeypatch.setattr(stages, "lower", lambda *args: pytest.fail("it compiled"))
    (draw, rival), rng = FAMILIES[family], np.random.default_rng(0)
    for rows in (500, 430):
        x = pd.DataFrame(rng.normal(size=(rows, 13))).add_prefix("x")  # No other test has 13.
        y = draw(rng, np.exp(1 + x.x0 / 2))
        fit = pk.regression("y ~ .", x.assign(y=y), family=family).fit()
        expected = sm.GLM(y, sm.add_constant(x), rival).fit(tol=1e-12).params
        assert_allclose(fit.estimates[:14], expected, atol=1e-6)

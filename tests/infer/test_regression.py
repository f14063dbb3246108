"""regression, against statsmodels and SciPy."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import probkit as pk
from probkit import distributions as dist
from probkit.infer.formulas.syntax import RandomTerm, parse

pytestmark = pytest.mark.filterwarnings("error::probkit.FitWarning")
rng = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": rng.uniform(1, 2, 90), "g": rng.choice(list("abc"), 90)})
TABLE["n"] = rng.integers(1, 9, 90)
TABLE["count"] = rng.poisson(TABLE.n * np.exp(TABLE.x - 1))
TABLE["wins"] = rng.binomial(TABLE.n, TABLE.x / 3)
TABLE["won"] = (TABLE.wins > 1).astype(int)
TABLE["cost"] = rng.gamma(4, TABLE.x * 100)
GLM, LINK = sm.families, sm.families.links


@pytest.mark.parametrize(
    ("response", "options", "rival", "extras"),
    [
        ("won", {"family": "bernoulli", "link": "probit"}, GLM.Binomial(LINK.Probit()), {}),
        ("won", {"family": "bernoulli", "link": "cloglog"}, GLM.Binomial(LINK.CLogLog()), {}),
        ("wins", {"family": "binomial", "trials": "n"}, GLM.Binomial(), {}),
        ("count", {"family": "poisson", "offset": "log(n)"}, GLM.Poisson(), {"exposure": TABLE.n}),
        ("count", {"family": "poisson", "weights": "n"}, GLM.Poisson(), {"freq_weights": TABLE.n}),
        ("count", {"family": "poisson", "link": "identity"}, GLM.Poisson(LINK.Identity()), {}),
        ("cost", {"family": "gamma"}, GLM.Gamma(LINK.Log()), {}),
        ("cost", {"family": "gamma", "link": "inverse"}, GLM.Gamma(), {}),
        ("cost", {"link": "log"}, GLM.Gaussian(LINK.Log()), {}),
    ],
)
@pytest.mark.filterwarnings("ignore:The .* link function does not respect")
def test_generalised_linear_models(response, options, rival, extras):
    fit = pk.regression(f"{response} ~ x * g", TABLE, **options).fit()
    left = "wins + I(n - wins)" if "trials" in options else response
    expected = smf.glm(f"{left} ~ x * g", TABLE, family=rival, **extras).fit(tol=1e-13)
    names = fit.parameter_labels[:6]
    assert_allclose(fit.estimates[:6], expected.params[names], 1e-5)
    ratio = np.sqrt(fit.cov("expected").diagonal()[:6]) / expected.bse[names]
    assert_allclose(ratio, ratio.iloc[0] if response == "cost" else 1, 1e-5)


def test_both_sides_may_be_censored():
    y, ends = TABLE.cost.clip(300, 900), {"left": "cost <= 300", "right": TABLE.cost >= 900}
    fit = pk.regression("y ~ x", TABLE.assign(y=y), censored=ends).fit()
    law = stats.norm(fit.predict()["y"], fit.params["(scale)"])
    terms = np.select([y == 300, y == 900], [law.logcdf(y), law.logsf(y)], law.logpdf(y))
    assert fit.converged
    assert_allclose(fit.log_likelihood, terms.sum())


def test_transforms_remember_the_fitted_rows_and_see_local_names():
    def halve(x):
        return x / 2

    fit = pk.regression(
        "log(cost) ~ center(n) + bs(x, df=4) + halve(wins) + offset(x)", TABLE
    ).fit()
    assert_allclose(fit.predict(TABLE[3:5])["log(cost)"], fit.predict()["log(cost)"][3:5])


def test_a_text_response():
    table = {"vote": ["no", "yes", "yes", "yes"]}
    fit = pk.regression("vote ~ 1", table, family="bernoulli").fit()
    assert_allclose(fit.params["Intercept"], np.log(3))
    assert "outcome is 'yes'" in fit.summary()


def test_priors_apply_to_the_coefficients_as_named():
    options = {"priors": {"x": dist.Normal(0, 20)}, "fixed": {"(scale)": 300}}
    fit, x = pk.regression("cost ~ x", TABLE, **options).fit(), sm.add_constant(TABLE.x.to_numpy())
    precision = x.T @ x / 300**2 + np.diag([0, 1 / 400])
    assert_allclose(fit.estimates, np.linalg.solve(precision, x.T @ TABLE.cost / 300**2))
    assert_allclose([fit.cov(), fit.cov("expected")], [np.linalg.inv(precision)] * 2)


def test_default_priors_are_as_documented():
    model, y = pk.regression("cost ~ x", TABLE), TABLE.cost.to_numpy()

    def expected(a, b, scale):
        return (
            stats.norm.logpdf(a + b * TABLE.x.mean(), y.mean(), 2.5 * y.std())
            + stats.norm.logpdf(b, 0, 2.5 * y.std() / TABLE.x.std(ddof=0))
            + stats.expon.logpdf(scale, 0, y.std())
        )

    vector = model.initial_vector({"Intercept": 3, "x": 40, "(scale)": 500})
    assert_allclose(model.run(vector).log_prior(), expected(3, 40, 500))


def test_simulation_with_random_slopes():
    table = {
        "g": np.repeat(np.arange(3000), 2),
        "x": np.tile([0.0, 1.0], 3000),
        "y": np.zeros(6000),
    }
    params = {"Intercept": 1, "x": 2, "(scale)": 1e-9, "(cor Intercept, x | g)": -0.5}
    params |= {"(sd Intercept | g)": 1, "(sd x | g)": 2}
    model = pk.regression("y ~ x + (x | g)", table)
    y = model.simulate(params, seed=0)["y"].reshape(-1, 2)
    assert_allclose(np.cov(y[:, 0], y[:, 1] - y[:, 0]), [[1, -1], [-1, 4]], 0.1)
    assert np.isfinite(model.simulate(seed=0)["y"]).all()


def test_aliased_columns_are_dropped_by_name():
    table = TABLE.assign(far=TABLE.x + 1e6, none=0.0, sum=TABLE.x + TABLE.n)
    with pytest.warns(pk.FitWarning, match="aliased columns 'none', 'x' and 'sum'"):
        assert len(pk.regression("cost ~ far + none + n + x + sum", table).layout.quantities) == 4


def test_syntax():
    parts = parse("`a|b` ~ x + (0 + z || s/`c d`) + I(u | v) + offset(log(t)) - 1")
    assert (parts.response, parts.fixed.split(), parts.offsets) == (
        "`a|b`",
        ["x", "+", "I(u", "|", "v)", "-", "1"],
        ["log(t)"],
    )
    assert parts.random == [RandomTerm("0 + z", names, False) for names in [("s",), ("s", "c d")]]


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("cost ~ xx", {}, "no column 'xx'; did you mean 'x'"),
        ("cost ~ log(cuont)", {}, "did you mean 'count'"),
        ("costs ~ x", {}, "did you mean 'cost'"),
        ("cost ~ lg(x)", {}, "calls 'lg'"),
        ("cost", {}, "write it like"),
        ("cost ~ (x", {}, "do not match"),
        ("cost ~ x + * g", {}, "cannot read"),
        ("cost ~ x + 1 | g", {}, "in parentheses"),
        ("cost ~ log(wins)", {}, r"'log\(wins\)' is -inf in row \d"),
        ("g ~ x", {}, "'g' holds text"),
        ("x ~ g", {"family": "poisson"}, "'x' observes 1.6.* in row 0.*whole number"),
        ("won ~ x", {"family": "beta"}, "'won' observes [01].0 in row 0"),
        ("count ~ x", {"family": "binomial", "trials": "n"}, "'count' observes"),
        ("wins ~ x", {"family": "binomial"}, "trials="),
        ("wins ~ x", {"family": "binomial", "trials": "x"}, "trials 'x' is 1.6.* in row 0"),
        ("cost ~ x", {"family": "gama"}, "did you mean 'gamma'"),
        ("cost ~ x", {"link": "logit"}, "has the links"),
        ("cost ~ x", {"censored": "n"}, "write a condition"),
        ("cost ~ x", {"weights": [1, 2]}, "differ in length"),
        ("cost ~ x", {"priors": {"scale": dist.Exponential(1)}}, r"did you mean '\(scale\)'"),
        ("cost ~ x", {"priors": {"x": dist.Exponential(1)}}, "every real number"),
        ("count ~ x", {"family": "poisson", "dispersion": "~ x"}, "dispersion="),
    ],
)
def test_mistakes_are_named(formula, options, message):
    with pytest.raises(ValueError, match=message):
        pk.regression(formula, TABLE, **options)


@pytest.mark.parametrize("levels", [2, 80])
def test_default_priors_leave_an_uncentred_interaction_to_the_data(levels):
    rng, year = np.random.default_rng(0), np.tile(np.arange(1950, 2000, 2), levels)
    g = np.repeat(np.arange(levels), 25)
    y = (year - 1975) * (0.2 + 0.3 * (g == 1)) + rng.normal(size=len(g))
    model, name = pk.regression("y ~ year * C(g)", {"y": y, "year": year, "g": g}), "year:C(g)[T.1]"
    fit, draws = model.fit(), model.sample(seed=0, chains=2).draws
    assert abs(draws[name].mean() - fit.params[name]) < 0.5 * fit.stderr[name]


@pytest.mark.parametrize("scale", [1e-160, 1e160])
def test_a_scale_whose_square_cannot_be_held_is_refused(scale):
    x = np.linspace(1, 2, 2**14)
    table = pd.DataFrame({"x": x, "far": x**2 * scale, "g": np.arange(len(x)) % 40})
    for formula in "x ~ far", "far ~ x", "x ~ far + C(g)":
        with pytest.raises(ValueError, match=r"'far' is on a scale of 4e.160"):
            pk.regression(formula, table)


def test_a_scale_short_of_that_changes_only_the_units():
    fit = pk.regression("cost ~ x", TABLE.assign(x=TABLE.x * 1e-130)).fit(reml=True)
    assert_allclose(fit.stderr["x"] * 1e-130, smf.ols("cost ~ x", TABLE).fit().bse["x"], rtol=1e-6)


@pytest.mark.parametrize("term", ["log(x, 2)", "log(x, cost)", "np.maximum(x, n, cost)"])
def test_a_further_argument_is_not_taken_for_numpys_output(term):
    with pytest.raises(ValueError, match=r"takes \d argument"):
        pk.regression(f"cost ~ {term}", TABLE)


def test_a_grouping_column_may_be_wrapped_as_a_factor():
    assert parse("y ~ (x | factor(g)/C(`a b`))").random == parse("y ~ (x | g/`a b`)").random


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_predictor_of_the_dispersion_alone_has_no_marginal_effect():
    effects = pk.regression("cost ~ x", TABLE, dispersion="~ n").fit().marginal_effects()
    assert effects.estimate["n"] == 0


def test_what_r_spells_otherwise_is_named():
    table = {"a": list("ababab"), "x": [1.0, 2, 4, 3, 7, 1], "y": [1.0, 2, 3, 4, 2, 7]}
    with pytest.warns(pk.FitWarning, match="%in% also brings in a, which R's does not"):
        nested = pk.regression("y ~ x %in% a", table).fit()
    for formula in "y ~ a + x %in% a", "y ~ a / x":
        assert_allclose(pk.regression(formula, table).fit().log_likelihood, nested.log_likelihood)
    for term, cure in ("sin(pi * x)", "np.pi"), ("poly(x, 2, raw=TRUE)", "True"):
        with pytest.raises(ValueError, match=f"for the constant, write {cure}"):
            pk.regression(f"y ~ {term}", table)
    with pytest.raises(AttributeError, match=r"use pk\.concat"):
        _ = pk.concatenate

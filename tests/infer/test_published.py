"""Problems with published answers, from default starts."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import probkit as pk
from probkit import distributions as dist

pytestmark = pytest.mark.filterwarnings("error::probkit.FitWarning")


@pytest.fixture
def problem(reference):
    def load(name):
        found = json.loads((reference / "classic/expected.json").read_text())["problems"][name]
        return (
            pd.read_csv(reference / "classic" / found["data"]),
            found["published"],
            found["computed"],
        )

    return load


def r_names(fit, values):
    """Values by R's names for design columns: EthN for Eth[T.N]."""
    plain = lambda label: (
        re.sub(r"C\((\w+).*?\)\[|\[", r"\1", label).replace("T.", "").replace("]", "")
    )
    renamed = [
        plain(label).replace("(log precision: ", "logphi_").strip("()")
        for label in fit.parameter_labels
    ]
    return dict(zip([{"precision": "phi"}.get(name, name) for name in renamed], values))


def matches(found, expected, rtol, atol=0.0):
    assert_allclose([found[name] for name in expected], list(expected.values()), rtol, atol)


def errors(fit, kind):
    return r_names(fit, np.sqrt(fit.cov(kind).diagonal()))


@pytest.mark.parametrize("dispersion", [None, "~ temp"])
def test_gasoline(problem, dispersion):
    table, published, computed = problem("gasoline_beta" + "_variable_precision" * bool(dispersion))
    formula = "yield ~ C(batch, contr.treatment(10)) + temp"
    fit = pk.regression(formula, table, family="beta", dispersion=dispersion).fit()
    matches(r_names(fit, fit.estimates), published["estimate"], 1e-4)
    matches(errors(fit, "expected"), published["se_expected"], 3e-4)
    matches(errors(fit, "observed"), computed["se_observed"], 1e-3)
    assert_allclose([fit.log_likelihood, fit.aic], [computed["loglik"], computed["aic"]], 1e-7)


@pytest.mark.parametrize("varying", [False, True])
def test_gasoline_written_by_hand(problem, varying):
    table, published, computed = problem("gasoline_beta" + "_variable_precision" * varying)

    def model(m, x, y):
        mean = pk.special.expit(x @ m.param("beta", shape=11))
        if varying:
            phi = pk.exp(m.param("a") + m.param("b") * x[:, -1])
        else:
            phi = m.param("phi", support=dist.positive)
        m.observe("y", dist.Beta(mean * phi, (1 - mean) * phi), y)

    x = np.column_stack([np.ones(32), *[table.batch == k for k in range(1, 10)], table.temp])
    fit = pk.Model(model, {"x": x, "y": table["yield"]}).fit()
    assert_allclose(fit.estimates, list(published["estimate"].values()), 1e-4)
    assert_allclose(fit.errors, list(computed["se_observed"].values()), 1e-3)


def test_marietta(problem):
    table, published, computed = problem("marietta_student_t")

    def model(m, CRSP, m_marietta):
        location = m.param("Intercept") + m.param("CRSP") * CRSP
        scale, df = (m.param(name, support=dist.positive) for name in ("scale", "df"))
        m.derived("log_scale_squared", 2 * pk.log(scale))
        m.observe("y", dist.StudentT(df, location, scale), m_marietta)

    fit = pk.Model(model, table).fit()
    matches(fit.params, published["estimate"], 1e-4)
    matches(fit.stderr, computed["se_observed"], 1e-3)
    stated = pk.regression("m.marietta ~ CRSP", table, family="student_t").fit()
    assert_allclose(stated.estimates, fit.estimates[:4], 1e-7)
    assert_allclose(stated.log_likelihood, published["loglik"], 1e-6)


def test_capacitor(problem):
    table, published, computed = problem("capacitor_censored_student_t")
    options = {"family": "student_t", "censored": "status == 0", "fixed": {"(df)": 5}}
    fit = pk.regression("time ~ voltage", table, **options).fit()
    matches(r_names(fit, fit.estimates), published["estimate"], 1e-6)
    assert_allclose(fit.log_likelihood, computed["loglik"], 1e-7)


def test_lung(problem):
    table, published, computed = problem("lung_weibull")
    options = {"family": "weibull", "censored": table.status == 1, "missing": "drop"}
    fit = pk.regression("time ~ sex + age + ph.ecog", table, **options).fit()
    shape = fit.params["(concentration)"]
    matches(fit.params | {"scale": 1 / shape}, published["estimate"], 1e-6)
    relative = fit.stderr["(concentration)"] / shape
    matches(fit.stderr | {"log_scale": relative}, computed["se_observed"], 1e-4)
    assert fit.observations == 227
    assert "Dropped 1 row" in str(fit.summary())


def test_sleepstudy(problem):
    table, published, computed = problem("sleepstudy_lmm_ml")
    fit = pk.regression("Reaction ~ Days + (1 + Days | Subject)", table).fit()
    matches(fit.params, published["estimate"], 1e-8)
    matches(fit.stderr, published["se"], 1e-5)
    matches(errors(fit, "expected"), published["se"], 1e-5)
    matches(fit.params, {f"(sd {k} | Subject)": v for k, v in published["sd_random"].items()}, 1e-5)
    assert_allclose(fit.params["(cor Intercept, Days | Subject)"], computed["correlation"], 1e-4)
    assert_allclose(fit.log_likelihood, published["loglik"], 1e-10)


def test_cbpp(problem):
    table, published, computed = problem("cbpp_glmm_laplace")
    formula = "incidence ~ C(period) + (1 | herd)"
    fit = pk.regression(formula, table, family="binomial", trials="size").fit()
    matches(r_names(fit, fit.estimates), published["estimate"], 1e-4)
    matches(errors(fit, "observed"), computed["se_observed"], 1e-4)
    assert_allclose(fit.params["(sd Intercept | herd)"], published["sd_herd"], 1e-4)
    assert_allclose(fit.log_likelihood, published["loglik"], 1e-6)


def test_quine(problem):
    table, published, _ = problem("quine_negbin_full")
    with pytest.warns(pk.FitWarning, match=r"aliased.*'Age\[T.F3\]:Lrn\[T.SL\]'"):
        fit = pk.regression("Days ~ Eth*Age*Lrn*Sex", table, family="negative_binomial").fit()
    assert len(fit.parameter_labels) == 29
    matches(r_names(fit, fit.estimates), published["estimate"], 0, 6e-5)
    matches(errors(fit, "expected"), published["se_expected"], 0, 6e-5)
    assert_allclose(fit.params["(dispersion)"], published["theta"], 1e-7)


def test_faithful(problem):
    table, published, _ = problem("faithful_mixture_common_sd")

    def model(m, waiting):
        weight = m.param("weight1", support=dist.unit_interval)
        components = dist.Normal(
            [m.param("mu1"), m.param("mu2")], m.param("sigma", support=dist.positive)
        )
        m.observe("waiting", dist.Mixture([weight, 1 - weight], components), waiting)

    fit = pk.Model(model, table).fit()
    assert_allclose(fit.log_likelihood, published["loglik"], 1e-6)
    matches(fit.params, published["estimate"], 1e-5)


def test_nile(problem):
    table, published, computed = problem("nile_local_level")

    def model(m, flow):
        noise, drift = (m.param(name, support=dist.positive) for name in published["estimate"])

        def step(state, y):
            level, variance = state
            total = variance + drift + noise
            gain = (variance + drift) / total
            return (level + gain * (y - level), gain * noise), (level, total)

        _, (levels, totals) = pk.scan(step, (pk.astype(flow[0], float), noise), flow[1:])
        m.observe("flow", dist.Normal(levels, pk.sqrt(totals)), flow[1:])

    fit = pk.Model(model, table).fit()
    matches(fit.params, published["estimate"], 1e-4)
    assert_allclose(fit.log_likelihood, computed["loglik"], 1e-7)


def powers(degree):
    return "y ~ x1 + " + " + ".join(f"I(x1**{k})" for k in range(2, degree + 1))


NIST = {
    "Norris": ("y ~ x1", 8),
    "Pontius": (powers(2), 8),
    "NoInt1": ("y ~ 0 + x1", 8),
    "NoInt2": ("y ~ x1 - 1", 8),
    "Filip": (powers(10), 5),
    "Longley": ("y ~ .", 8),
    **{f"Wampler{k}": (powers(5), 8 if k < 4 else 5) for k in range(1, 6)},
}


@pytest.mark.parametrize("name", NIST)
def test_nist_linear(reference, name):
    lines = (reference / f"nist/linear/{name}.dat").read_text().splitlines()
    certified = np.array(
        [line.split()[1:] for line in lines if re.match(r"\s+B\d+\s", line)], float
    )
    rows = np.array([line.split() for line in lines[60:] if line.strip()], float)
    table = {"y": rows[:, 0]} | {f"x{j}": rows[:, j] for j in range(1, rows.shape[1])}
    formula, digits = NIST[name]
    model = pk.regression(formula, table)
    if name in ("Wampler1", "Wampler2"):
        with pytest.warns(pk.FitWarning, match="exact fit"):
            fit = model.fit()
    else:
        fit = model.fit()
        unbiased = np.sqrt(len(rows) / (len(rows) - len(certified)))
        assert_allclose(fit.errors[:-1] * unbiased, certified[:, 1], 1e-5)
    assert_allclose(fit.estimates[:-1], certified[:, 0], 10.0**-digits)

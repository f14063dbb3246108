"""Model: its sites, its data, and what it refuses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import probkit as pk
from probkit import distributions as dist

Y = np.array([1.0, 2.0, 4.0])


def observing(law, value, **options):
    return pk.Model(lambda m: m.observe("site", law(m), value, **options), {})


def autoregression(m, y):
    rho = m.param("rho")
    _, means = pk.scan(lambda last, now: (now, rho * last), pk.zeros(()), y)
    m.observe("y", dist.Normal(means, 1.0), y)


def joint(m, y):
    m.observe("y", dist.MultivariateNormal(m.param("mu") + 0 * y, covariance=np.eye(len(y)) + 1), y)


@pytest.mark.parametrize(
    ("means", "values"), [((3,), (3, 1)), ((3, 1), (3,)), ((2,), (3,)), ((3,), ())]
)
def test_silent_broadcasting_is_refused(means, values):
    with pytest.raises(ValueError) as error:
        observing(lambda m: dist.Normal(m.param("mu", shape=means), 1), np.ones(values))
    assert all(str(part) in str(error.value) for part in ("'site'", means, values))


@pytest.mark.parametrize(
    ("law", "value", "message"),
    [
        (dist.Normal, [1.0, np.nan], "NaN in row 1"),
        (dist.Normal, [1.0, 2.0, np.inf], "inf in row 2"),
        (dist.Normal, [], "no observations"),
        (lambda p: dist.Beta(p, p), [0.5, 1.0], "1.0 in row 1.*strictly between"),
        (dist.Poisson, [2.5, 1], "2.5 in row 0.*whole number"),
        (dist.Gamma, [[1, 1], [1, -1]], r"-1 in row 1, entry \[1\]"),
    ],
)
def test_impossible_observations_name_site_and_row(law, value, message):
    with pytest.raises(ValueError, match=f"site 'site'.*{message}"):
        observing(lambda m: law(m.param("p", support=dist.positive)), value)


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda m: [m.param("a"), m.derived("a", 1)], ValueError, "'a' is used twice"),
        (lambda m: m.param("k", dist.Poisson(2.0)), ValueError, "'k' is discrete"),
        (lambda m: m.param("a", 3), TypeError, "'a' needs a distribution"),
        (lambda m: m.param("a", support="positive"), TypeError, "dist.positive"),
        (lambda m: m.param("a", dist.Normal(Y, 1), shape=2), ValueError, "does not broadcast"),
        (lambda m: m.param("a", support=dist.simplex), ValueError, "give shape="),
        (lambda m: m.param("a", by="z"), ValueError, "no column 'z'"),
        (lambda m, yy: None, ValueError, "did you mean 'y'"),
        (lambda m: m.param("a") > 0 and 1, TypeError, "pk.where"),
        (lambda m: m.param("a", shape=2)[[0, 2]], IndexError, "out of range"),
        (lambda m, y: m.observe("y", dist.Normal(), y, weights=-y), ValueError, "weight -1.0"),
        (lambda m: m.param("s", support=dist.positive, init=-1), ValueError, "'s' must lie inside"),
        (lambda m: m.param("a", init=[1, 2]), ValueError, r"'a' has shape \(\), but was given"),
        (
            lambda m: m.observe(
                "y", dist.Multinomial(4, probs=m.param("p", dist.Uniform(), shape=3)), [1, 1, 2]
            ),
            ValueError,
            "no finite starting point: .*Multinomial: probs must .* sum to 1",
        ),
        (lambda m, y: m.observe("y", dist.Normal(), y), ValueError, "no unknowns"),
        (
            lambda m, y: m.observe("y", dist.Normal(m.param("a") + pk.log(3 - y), 1), y),
            ValueError,
            "no finite starting point: site 'y' has log density nan in row 2",
        ),
    ],
)
def test_mistakes_are_named(fn, error, message):
    with pytest.raises(error, match=message):
        pk.Model(fn, {"y": Y}).fit()


def test_log_density_has_priors_and_jacobians():
    def model(m, y):
        top = m.param("top", dist.Gamma(2.0, 1.0))
        mean = m.param("mean", support=dist.interval(0, top))
        m.derived("room", top - mean)
        m.observe("y", dist.Normal(mean, 1.0), y)

    density, vector = pk.Model(model, {"y": Y}).log_density, np.array([np.log(4), 0.0])
    expected = stats.norm.logpdf(Y, 2).sum() + stats.gamma.logpdf(4, 2) + np.log(4) + np.log(4 / 4)
    assert density.size == 2
    assert_allclose(density(vector), expected)
    assert_allclose([density.constrain(vector)[name] for name in ("mean", "room")], 2)
    pk.testing.check_grads(density, (vector,), order=1)


def test_the_model_keeps_its_own_copy_of_the_data():
    y = Y.copy()
    model = pk.Model(lambda m, y: m.observe("y", dist.Normal(m.param("a"), 1), y), {"y": y})
    before, y[0] = model.data.fingerprint(), 100
    assert_allclose(model.fit().params["a"], Y.mean())
    assert model.data.fingerprint() == before != pk.Model(model.fn, {"y": y}).data.fingerprint()


def test_simulate():
    def model(m, x, y=None):
        slope = m.param("slope", dist.Normal(5.0, 0.001))
        m.observe("y", dist.Normal(slope * x, m.param("scale", support=dist.positive)), y)

    model = pk.Model(model, {"x": np.ones(4000)})
    drawn = model.simulate({"scale": 2.0}, seed=0)
    assert stats.kstest(drawn["y"], stats.norm(drawn["slope"], 2).cdf).pvalue > 0.01
    assert_allclose(model.simulate({"scale": 2.0}, seed=0)["y"], drawn["y"])
    with pytest.raises(ValueError, match="'scale' has a flat prior"):
        model.simulate()
    with pytest.raises(ValueError, match="'scale' lies outside"):
        model.simulate({"scale": -1})


def test_simulated_rows_are_independent_where_the_distribution_broadcasts():
    model = observing(lambda m: dist.Normal([[0.0], [100.0]], 1.0), np.zeros((2, 500)))
    drawn = model.simulate(seed=0)["site"]
    assert_allclose([drawn.mean(axis=1), drawn.std(axis=1)], [[0, 100], [1, 1]], atol=0.15)


@pytest.mark.parametrize("fn", [autoregression, joint])
def test_coupled_rows_are_refused(fn):
    y = np.random.default_rng(0).normal(size=12)
    with pytest.raises(ValueError, match="coupled"):
        pk.Model(fn, {"y": y}).fit().cov("robust")
    with pytest.raises(ValueError, match="missing='drop'.*coupled"):
        pk.Model(fn, {"y": np.append(y, np.nan)}, missing="drop")


def test_centring_does_not_couple_rows_and_predictions_keep_the_centre():
    def model(m, x, y):
        m.observe("y", dist.Normal(m.param("b") * (x - x.mean()), 1.0), y)

    model = pk.Model(model, {"x": [1.0, 2, 3, 9, np.nan], "y": [0.0, 1, 2, 4, 5]}, missing="drop")
    fit = model.fit()
    assert fit.cov("robust").shape == (1, 1)
    assert_allclose(fit.predict({"x": [1.0, 2.0]})["y"], fit.params["b"] * np.array([-2.75, -1.75]))


def test_a_state_space_series_may_have_gaps():
    def model(m, y):
        noise = m.param("noise", support=dist.positive) * np.eye(1)
        m.observe("y", dist.LinearGaussianStateSpace(len(y), [[1.0]], [[1.0]], [[1.0]], noise), y)

    model = pk.Model(model, {"y": [[1.0], [np.nan], [3.0], [2.0]]})
    assert np.isfinite(model.run(np.zeros(1)).log_likelihood().item())


@pytest.mark.parametrize(
    ("slip", "meant", "message"),
    [
        (lambda x: ~(x % 2), lambda x: ~(x % 2 == 1), "gives -1 and -2"),
        (lambda x: x**6, lambda x: x**5, "too large for int64"),
        (lambda x: x**3 * x**3, lambda x: 1.0 * x**3 * x**3, "too large for int64"),
    ],
)
def test_slips_with_whole_numbers_warn(slip, meant, message):
    def line(m, year, term):
        m.observe("y", dist.Normal(m.param("b") * term(year)), [1.0, 2.0])

    with pytest.warns(pk.FitWarning, match=message):
        pk.Model(line, {"year": [2000, 2001], "term": slip})
    pk.Model(line, {"year": [2000, 2001], "term": meant})

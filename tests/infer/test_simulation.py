"""Model.simulate: truncated priors, sites in order, and what it cannot draw."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import probkit as pk
from probkit import distributions as dist

pytestmark = pytest.mark.filterwarnings("error")
Y = 100 + np.random.default_rng(0).normal(size=30)


def drawn(prior, **options):
    return pk.Model(lambda m: m.param("a", prior, **options), {}).simulate(draws=3000, seed=0)["a"]


@pytest.mark.parametrize(
    ("prior", "support", "expected"),
    [
        (dist.Normal(0, 2), dist.positive, stats.halfnorm(0, 2)),
        (dist.Cauchy(0, 5), dist.positive, stats.halfcauchy(0, 5)),
        (dist.Normal(0, 1), dist.interval(8, 9), stats.truncnorm(8, 9)),
        (dist.Exponential(1), dist.real, stats.expon()),
    ],
)
def test_a_prior_is_truncated_to_its_support(prior, support, expected):
    assert stats.kstest(drawn(prior, support=support), expected.cdf).pvalue > 0.01


def test_vectors_are_drawn_inside_their_support():
    alike = drawn(dist.Normal(), shape=3, support=dist.ordered)
    assert_allclose(alike.mean(axis=0), [-0.846, 0, 0.846], atol=0.05)  # Normal order statistics.
    unlike = np.diff(drawn(dist.Normal([1.0, 0.0]), support=dist.ordered))[:, 0]
    assert stats.kstest(unlike, stats.truncnorm(2**-0.5, np.inf, -1, 2**0.5).cdf).pvalue > 0.01
    with pytest.raises(ValueError, match="'a' hardly ever"):
        pk.Model(
            lambda m: m.param("a", dist.Normal(), shape=3, support=dist.simplex), {}
        ).simulate()


def test_a_support_may_depend_on_an_earlier_unknown():
    def fn(m):
        m.param("b", dist.Normal(), support=dist.interval(m.param("a", dist.Normal()), None))

    found = pk.Model(fn, {}).simulate(draws=500, seed=0)
    assert (found["b"] > found["a"]).all()


def test_draws_have_a_leading_axis_and_unknowns_of_their_own():
    fn = lambda m, y: m.observe("y", dist.Normal(m.param("a", dist.Normal(y.mean(), 3)), 0.01), y)
    model = pk.Model(fn, {"y": Y})
    found = model.simulate(draws=1000, seed=0)
    assert found["y"].shape == (1000, 30) and found["a"].shape == (1000,)
    assert_allclose(found["y"].mean(axis=1), found["a"], atol=0.02)
    assert_allclose([found["a"].mean(), found["a"].std()], [Y.mean(), 3], atol=0.3)
    assert model.simulate({"a": 1.0}, draws=2).keys() == {"y"}


def test_a_drawn_outcome_feeds_the_sites_that_read_it():
    def fn(m, x, y):
        m.observe("y", dist.Normal(2 * x, 1e-6), y)
        m.observe("x", dist.Normal(m.param("a", dist.Normal())), x)

    found = pk.Model(fn, {"x": Y, "y": Y}).simulate(seed=0)
    assert abs(found["x"]).max() < 10
    assert_allclose(found["y"], 2 * found["x"], atol=1e-4)


def stepwise(m, y):
    phi = m.param("phi")
    for t in range(1, 4):
        m.observe(f"y{t}", dist.Normal(phi * y[t - 1]), y[t])


def in_numpy(m, y):
    y = np.asarray(y)
    m.observe("y", dist.Normal(m.param("phi") * y[:-1]), y[1:])


@pytest.mark.parametrize(
    "fn",
    [
        lambda m, y: m.observe("y", dist.Normal(m.param("phi") * y[:-1]), y[1:]),
        lambda m, y: m.observe("y", dist.Normal(m.param("phi") * pk.roll(y, 1)), y),
        stepwise,
        in_numpy,
    ],
)
def test_an_observed_lag_warns(fn):
    with pytest.warns(pk.FitWarning, match="observed values of 'y"):
        pk.Model(fn, {"y": Y}).simulate({"phi": 0.5})


def test_a_factor_warns_unless_all_that_it_reads_is_given():
    fn = lambda m: m.factor("pull", -(m.param("a", dist.Normal()) ** 2), prior=True)
    with pytest.warns(pk.FitWarning, match="factor 'pull'"):
        pk.Model(fn, {}).simulate()
    assert pk.Model(fn, {}).simulate({"a": 1.0}) == {}


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
@pytest.mark.parametrize("draws", [None, 5])
def test_priors_that_overflow_a_count_are_named(family, draws):
    table, priors = {"x": [0.0, 1, 2], "y": [1, 4, 2]}, {"Intercept": dist.Normal(80, 1)}
    model = pk.regression("y ~ x", table, family=family, priors=priors)
    with pytest.raises(ValueError, match=r"priors give to 'Intercept'.*narrower priors.*params="):
        model.simulate(draws=draws, seed=0)
    given = {"Intercept": 10.0, "x": 0.0} | ({} if family == "poisson" else {"(dispersion)": 1e9})
    assert_allclose(model.simulate(given, draws=draws, seed=0)["y"], np.exp(10), 0.05)
    with pytest.raises(ValueError, match=r"^rate must lie"):
        model.simulate(given | {"Intercept": 80.0}, draws=draws, seed=0)

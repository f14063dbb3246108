"""Model.simulate: truncated priors, sites in order, and what it cannot draw."""

import contextlib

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

    with pytest.warns(pk.FitWarning, match="prior of 'b' lies in its support"):
        found = pk.Model(fn, {}).simulate(draws=500, seed=0)
    assert (found["b"] > found["a"]).all()


@pytest.mark.parametrize(
    ("prior", "support", "even"),
    [
        (lambda a: dist.Normal(a, 1), dist.positive, False),
        (lambda a: dist.Normal(0, a), dist.interval(0, 2), False),
        (lambda a: dist.Normal(0, a), dist.sum_to_zero, False),
        (lambda a: dist.Normal(a * np.arange(2), 1), dist.ordered, False),
        (lambda a: dist.Normal(a, 1), dist.ordered, True),
        (lambda a: dist.StudentT(a, 0, a), dist.positive_ordered, True),
        (lambda a: dist.ICAR(1 - np.eye(2), scale=a), dist.sum_to_zero, True),
        (lambda a: dist.Uniform(0, a), dist.positive, True),
        (lambda a: dist.Truncated(dist.Normal(a, 1), low=0), dist.positive, True),
    ],
)
def test_a_support_that_reweights_other_unknowns_warns(prior, support, even):
    fn = lambda m: m.param("b", prior(m.param("a", dist.LogNormal())), support=support, shape=2)
    model = pk.Model(fn, {})
    with contextlib.nullcontext() if even else pytest.warns(pk.FitWarning, match="dist.Truncated"):
        model.simulate(seed=0)
    model.simulate({"a": 1.0}, seed=0)


def test_normals_that_differ_are_drawn_given_their_sum():
    found = drawn(dist.Normal([1.0, 0.0], [1.0, 2.0]), support=dist.sum_to_zero)
    assert_allclose(found.sum(axis=1), 0, atol=1e-12)
    assert stats.kstest(found[:, 0], stats.norm(0.8, 0.8**0.5).cdf).pvalue > 0.01


def test_a_site_that_observes_an_unknown_does_not_replace_it():
    def fn(m, y):
        m.observe("expert", dist.Normal(3, 0.1), u := m.param("u", dist.Normal(0, 10)))
        m.observe("y", dist.Normal(u, 1e-6), y)

    model = pk.Model(fn, {"y": Y})
    assert_allclose(model.simulate({"u": -5.0}, seed=0)["y"], -5, atol=1e-4)
    with pytest.warns(pk.FitWarning, match="site 'expert' observes unknowns"):
        found = model.simulate(seed=0)
    assert_allclose(found["y"], found["u"], atol=1e-4)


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


def through_a_prior(m, y):
    state = m.latent("state", dist.Normal(m.param("phi") * np.roll(np.asarray(y), 1)))
    m.observe("y", dist.Normal(state), y)


@pytest.mark.parametrize(
    "fn",
    [
        lambda m, y: m.observe("y", dist.Normal(m.param("phi") * y[:-1]), y[1:]),
        lambda m, y: m.observe("y", dist.Normal(m.param("phi") * pk.roll(y, 1)), y),
        stepwise,
        in_numpy,
        through_a_prior,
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


def test_a_multinomial_may_take_its_totals_from_its_counts():
    def fn(m, y):
        m.observe("y", dist.Multinomial(y.sum(axis=1), logits=m.param("a", shape=2)), y)

    found = pk.Model(fn, {"y": np.array([[1, 2], [7, 3]])}).simulate({"a": [0, -50.0]}, seed=0)
    assert_allclose(found["y"], [[3, 0], [10, 0]])

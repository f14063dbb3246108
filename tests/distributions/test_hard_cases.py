"""Kinds of input on which other libraries are wrong, each for every family that it touches."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import probkit as pk
from probkit import distributions as dist
from probkit.core import tree
from tests.distributions.families import CASES, COVARIANCE, SCALAR

INF, NAN = np.inf, np.nan


def test_edge_of_the_support(maybe_jit):
    f = maybe_jit(pk.value_and_grad(lambda x, a, b: dist.Beta(a, b).log_prob(x), (0, 1, 2)))
    value, (dx, _, db) = f(0.0, 1.0, 4.0)
    assert_allclose([value, dx, db], [np.log(4), -3, 0.25], rtol=1e-13)
    value, (dx, da, _) = f(1.0, 4.0, 1.0)
    assert_allclose([value, dx, da], [np.log(4), 3, 0.25], rtol=1e-13)
    assert f(0.0, 2.0, 4.0)[0] == -INF and f(0.0, 0.5, 4.0)[0] == INF


@pytest.mark.parametrize(
    ("make", "x", "expected"),
    [  # The value, and the derivatives in x and in the parameter, which is 2.
        (lambda r: dist.Gamma(1, r), 0.0, [np.log(2), -2, 0.5]),
        (dist.Exponential, 0.0, [np.log(2), -2, 0.5]),
        (lambda s: dist.Weibull(1, s), 0.0, [-np.log(2), -0.5, -0.5]),
        (dist.HalfCauchy, 0.0, [-np.log(np.pi), 0, -0.5]),
        (lambda b: dist.Uniform(0, b), 2.0, [-np.log(2), 0, -0.5]),
    ],
)
def test_other_edges(make, x, expected, maybe_jit):
    value, slopes = maybe_jit(pk.value_and_grad(lambda x, p: make(p).log_prob(x), (0, 1)))(x, 2.0)
    assert_allclose([value, *slopes], expected, rtol=1e-13)


def test_certain_outcomes(maybe_jit):
    for make, k, p, slope in [
        (lambda p: dist.Bernoulli(probs=p), 0, 0.0, -1),
        (lambda p: dist.Binomial(3, probs=p), 3, 1.0, 3),
        (lambda p: dist.Binomial(0, probs=p), 0, 0.5, 0),
        (dist.Poisson, 0, 0.0, -1),
        (lambda m: dist.NegativeBinomial(m, 2), 0, 0.0, -1),
        (lambda z: dist.Bernoulli(logits=z), 1, INF, 0),
        (lambda z: dist.Poisson(log_rate=z), 0, -INF, 0),
    ]:
        found = maybe_jit(pk.value_and_grad(lambda p, make=make, k=k: make(p).log_prob(k)))(p)
        assert_allclose(found, [0, slope], atol=1e-15)
        assert make(p).sample(seed=0) == k and make(p).entropy() == 0 and make(p).quantile(0.5) == k
    assert_allclose(dist.Dirichlet([1, 2, 3]).log_prob([0, 0.5, 0.5]), np.log(7.5))
    assert dist.Multinomial(2, probs=[0, 1]).log_prob([0, 2]) == 0
    assert_array_equal(dist.Categorical(logits=[-INF, 0]).log_prob([0, 1]), [-INF, 0])


@pytest.mark.parametrize("validate", [True, False])
def test_outside_the_support(validate, maybe_jit):
    options = {"validate_args": validate}
    for d, x in [
        (dist.Exponential(3, **options), -2.0),
        (dist.Bernoulli(probs=0, **options), 1),
        (dist.Dirichlet([2, 3], **options), np.array([[0.5, 0.6], [-0.1, 1.1]])),
        (dist.Multinomial(3, probs=[0.5, 0.5], **options), np.array([[1, 1], [1.5, 1.5], [4, -1]])),
        (dist.LKJCholesky(2, **options), np.array([[[1, 0], [0.5, 0.5]], [[0.6, 0.8], [0, 1]]])),
        (dist.VectorExponential([0, 0], [[1, 0], [1, 1]], **options), np.array([1, 0.5])),
        (dist.VectorExponentialDiag([0, 0], [1, -1], **options), np.ones(2)),
        (dist.MultivariateNormal(0, covariance=COVARIANCE, **options), np.array([INF, 0, -INF])),
        (dist.Transformed(dist.Independent(dist.Normal([0, 0])), dist.simplex), np.ones(3)),
    ]:
        assert (maybe_jit(lambda d, x: d.log_prob(x))(d, x) == -INF).all(), d


@pytest.mark.parametrize(
    "case", [c for c in SCALAR if c.name != "VonMises"], ids=lambda case: case.name
)  # Every angle is inside.
def test_outside_every_scalar_support(case):
    d = case.build()
    low, high = d.quantile([0, 1]).numpy()
    x = np.array([low - 1, high + 1, *([low + 0.5] if d.support.is_discrete else [])])
    assert (d.log_prob(x) == -INF).all() and not d.support.contains(x).any()
    assert_array_equal(d.cdf(x[:2]), [0, 1])
    slopes = pk.grad(lambda args: pk.sum(case.make(*args).cdf(x[:2])))(case.args)
    assert all((slope == 0).all() for slope in slopes)


def test_cancellation_at_extreme_parameters(maybe_jit):
    f = maybe_jit(pk.value_and_grad(lambda df: dist.StudentT(df).log_prob(1.5)))
    assert_allclose([f(1e16)[0], f(INF)[0]], -2.04393853320467, rtol=1e-14)
    assert_allclose(f(1e8)[1], 1.09375e-17, rtol=1e-6)
    assert f(INF)[1] == 0
    t, normal, x = dist.StudentT(INF), dist.Normal(), [-30.0, 0.0, 0.4]
    assert_allclose(t.log_cdf(x), normal.log_cdf(x), rtol=1e-12)
    assert_allclose(t.quantile([1e-9, 0.5]), normal.quantile([1e-9, 0.5]), rtol=1e-12)
    assert_allclose([t.variance(), t.entropy()], [1, normal.entropy()], rtol=1e-14)
    assert_allclose(dist.NegativeBinomial(3, INF).log_prob(5), dist.Poisson(3).log_prob(5))


def test_cancellation_in_float32(maybe_jit):
    count = np.float32(2e7)
    found = maybe_jit(lambda k: dist.Poisson(k).log_prob(k))(count)
    assert found.dtype == np.float32 and found == pytest.approx(-9.32456, rel=1e-6)
    found = maybe_jit(lambda df: dist.StudentT(df).log_prob(1.5))(np.float32([1e16, INF]))
    assert_allclose(found, -2.0439385, rtol=1e-6)


def test_tail_underflow(maybe_jit):
    def tails(x):
        return (
            dist.Normal().log_cdf(x[0]),
            dist.StudentT(3).log_cdf(x[1]),
            dist.Gamma(2).log_sf(x[2]),
        )

    expected = [-63.824934094423716, -64.15151561347447, -893.1964947423917]
    assert_allclose(maybe_jit(tails)(np.array([-11, -2e9, 900])), expected, rtol=1e-13)


def test_quantiles_beyond_the_range_of_floats():
    assert dist.StudentT(0.1).quantile(1e-100) == -INF and dist.Gamma(1e-3).quantile(1e-5) == 0


def test_far_truncation(maybe_jit):
    def results(low):
        d = dist.Truncated(dist.Normal(), low, 46)
        return d.mean(), d.log_prob(45.01), d.sample(1000, seed=0)

    *found, x = maybe_jit(results)(45.0)
    assert_allclose(found, [45.022200328343595, 3.357105708747698], rtol=1e-12)
    assert ((x > 45) & (x < 46)).all() and abs(x.mean() - 45.0222) < 0.003


@pytest.mark.parametrize(
    "d",
    [
        dist.Truncated(dist.Normal(), high=-1e3),
        dist.Truncated(dist.Gamma(2), 2000, 2001),
        dist.Truncated(dist.StudentT(3), 1e12),
        dist.Truncated(dist.Weibull(4), high=1e-100),
        dist.Truncated(dist.Poisson(2), 400),
        dist.Truncated(dist.Normal(np.float32(0)), 45.1, 45.1001),
    ],
    ids=repr,
)
def test_other_far_truncations(d):
    x = d.sample(400, seed=0)
    assert d.support.contains(x).all() and pk.isfinite(d.log_prob(x)).all()
    assert abs((x - d.mean()).mean()) <= 0.3 * d.stddev() + 1e-6 * abs(d.mean())


def test_shape_derivatives_of_a_cdf(maybe_jit):
    def slopes(a):
        gamma = pk.grad(lambda a: dist.Gamma(a).cdf(2.0))
        beta = pk.grad(lambda a: dist.Beta(a, 1.5).cdf(0.3))(a)
        return (
            beta,
            pk.grad(lambda df: dist.StudentT(df).cdf(1.0))(a + 1.5),
            gamma(a),
            pk.grad(gamma)(a),
        )

    expected = [-0.0948427191535116, 0.00657757590603987, -0.27455132194588155, 0.06707717180911078]
    assert_allclose(maybe_jit(slopes)(2.5), expected, rtol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda s: dist.StudentT(s + 2, 0, s), dist.Cauchy, dist.Logistic])
def test_derivatives_at_the_centre(make):
    """There the incomplete beta function, or an absolute value, is not smooth."""
    centre = float(make(2.0).quantile(0.5))
    for method in "cdf", "log_prob":
        pk.testing.check_grads(lambda x, s, m=method: getattr(make(s), m)(x), (centre, 2.0))
    pk.testing.check_grads(lambda p, s: make(s).quantile(p), (0.5, 2.0))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_draws_at_the_edge(dtype, maybe_jit):
    tiny = dtype(5e-4)
    x = maybe_jit(lambda a: dist.Beta(a, a).sample(200_000, seed=0))(tiny).numpy()
    assert 20 < ((x > 0.4) & (x < 0.6)).sum() < 65 and abs(x.mean() - 0.5) < 0.005
    for d in [
        dist.Beta(tiny, tiny),
        dist.Gamma(2 * tiny, 1),
        dist.Gamma(tiny, 1e-20),
        dist.InverseGamma(tiny),
        dist.StudentT(tiny),
        dist.StudentT(tiny, 0, 1e-3),
        dist.HalfStudentT(tiny),
        dist.Weibull(tiny),
        dist.LogNormal(0, 1 / tiny),
        dist.Dirichlet(np.full(4, tiny)),
        dist.LKJCholesky(3, tiny),
        dist.VectorExponential(1e4, COVARIANCE.astype(dtype)),
        dist.Transformed(dist.Normal(0, 1 / tiny), dist.unit_interval),
        dist.Mixture(np.array([0.5, 0.5], dtype), [dist.Beta(tiny, tiny), dist.Uniform(0.2, 0.4)]),
    ]:
        assert pk.isfinite(d.log_prob(d.sample(2000, seed=1))).all(), d


def test_stale_parameters(maybe_jit):
    logits = pk.Variable([0.0, 0.0])
    d = dist.Categorical(logits=logits)
    f = maybe_jit(lambda: d.log_prob(1))
    assert_allclose(f(), np.log(0.5))
    logits.assign([0, np.log(3)])
    assert_allclose([f(), d.probs[1]], [np.log(0.75), 0.75])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_family_reads_its_variables(case):
    d = case.build()
    other = case.make(*[np.asarray(x) * 0.97 for x in case.args])
    live = tree.map(pk.Variable, d)
    live = type(live)(**live.parameters)
    x = other.sample(3, seed=0)
    live.log_prob(x)
    for variable, value in zip(tree.leaves(live), tree.leaves(other)):
        variable.assign(value)
    assert_allclose(live.log_prob(x), other.log_prob(x), rtol=1e-14)
    assert_allclose(live.sample(3, seed=0), x, rtol=1e-14)


@pytest.mark.parametrize("matrix", [[[4, 100], [2, 5]], [[4, 1], [2, 5]], [[1, 3], [3, 1]]])
def test_bad_covariance(matrix):
    for name, make in [
        ("covariance", lambda x: dist.MultivariateNormal([0, 0], covariance=x)),
        ("scale_tril", lambda x: dist.MultivariateNormal([0, 0], scale_tril=x)),
        ("scale_matrix", lambda x: dist.MultivariateStudentT(3, scale_matrix=x)),
        ("transition_covariance", lambda x: dist.LinearGaussianStateSpace(2, 1, x, [1, 0], 1)),
    ]:
        with pytest.raises(ValueError, match=f"{name} must be"):
            make(matrix)
        assert pk.isnan(
            pk.jit(lambda x, make=make: make(x).log_prob([0, 1]))(np.array(matrix, float))
        )


def test_draws_from_one_generator_are_independent_whatever_each_family_needs():
    generator = pk.random.Generator(0)
    laws = [
        dist.Beta(2.0, 2.0),
        dist.Gamma(2.0),
        dist.StudentT(9.0),
        dist.Normal(),
        dist.Gamma(2.0),
    ]
    draws = [law.sample(4000, seed=generator).numpy() for law in laws]
    assert abs(np.corrcoef(draws) - np.eye(5)).max() < 0.06


def test_a_quantile_is_not_caught_where_the_density_is_infinite():
    p = np.array([1e-9, 1e-4, 0.05, 0.3])
    for a in (300, 1e6):
        assert_allclose(1 - dist.Beta(a, 0.4).quantile(p), stats.beta.isf(p, 0.4, a), 1e-7)
    x = dist.Mixture([0.5, 0.5], [dist.Normal(), dist.Gamma(0.5)]).quantile(p).numpy()
    assert_allclose((stats.norm.cdf(x) + stats.gamma.cdf(x, 0.5)) / 2, p, 1e-9)


@pytest.mark.parametrize(
    ("base", "wrap", "oracle"),
    [
        (dist.Normal(), lambda d: dist.Transformed(d, dist.bijectors.Exp()), stats.lognorm(1)),
        (dist.Normal(), lambda d: dist.Truncated(d, 0, 3), stats.truncnorm(0, 3)),
        (
            dist.Uniform(),
            lambda d: dist.Truncated(dist.Transformed(d, dist.bijectors.Affine(0, 9)), 1, 4),
            stats.uniform(1, 3),
        ),
    ],
)
def test_censoring_inside_another_law(base, wrap, oracle):
    law = wrap(dist.Censored(base, left=[1, 0, 0], right=[0, 1, 0]))
    assert_allclose(law.prob(2.0), [oracle.cdf(2), oracle.sf(2), oracle.pdf(2)])


def test_censored_counts_behind_a_hurdle():
    law = dist.Hurdle(dist.Censored(dist.Poisson(2), left=[1, 0, 0], right=[0, 1, 0]), probs=0.3)
    counts, share = stats.poisson(2), 0.7 / stats.poisson.sf(0, 2)
    above = share * counts.sf(3)
    assert_allclose(law.prob(3), [1 - above, above, share * counts.pmf(3)])


def test_a_quantile_where_the_cdf_is_all_but_flat():
    apart = dist.Mixture([0.5, 0.5], dist.Normal([0, 20], 1))
    assert_allclose(apart.quantile(0.5 + 1e-10), stats.norm.ppf(2e-10, 20), 1e-7)

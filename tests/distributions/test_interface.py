"""Bad input, dtypes, undefined statistics, and families of one's own."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import probkit as pk
from probkit import distributions as dist
from probkit.core import tree
from tests.distributions.families import CASES, Rayleigh

INF, NAN = np.inf, np.nan
NORMAL = dist.Normal()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dist.StudentT([1, -2, -3]), r"df must be positive, but df\[1\] is -2"),
        (lambda: dist.Normal(0, [[1, 2], [0, 3]]), r"scale\[1, 0\] is 0"),
        (lambda: dist.Normal(NAN), "loc must be finite"),
        (lambda: dist.Normal([0, 0], [1, 1, 1]), r"loc \(2,\) and scale \(3,\)"),
        (lambda: dist.Uniform([0, 2], 1), "high must be above low"),
        (lambda: dist.Bernoulli(probs=1.5), "probs must be between 0 and 1"),
        (lambda: dist.Bernoulli(), "exactly one of probs and logits"),
        (lambda: dist.Poisson(1, log_rate=0), "exactly one of rate and log_rate"),
        (lambda: dist.Binomial(2.5, probs=0.5), "total_count must be a whole number"),
        (lambda: dist.Categorical(probs=[[0.5, 0.5], [0.5, 0.6]]), r"sum to 1, but probs\[1\]"),
        (lambda: dist.Categorical(logits=[-INF, -INF]), "above -inf for some category"),
        (lambda: dist.Categorical(logits=1.0), "at least 1 axes"),
        (lambda: dist.Dirichlet([1, 0]), r"concentration\[1\] is 0"),
        (lambda: dist.VectorExponential([0, 0], [[1, 2], [2, 4]]), "scale must be invertible"),
        (lambda: dist.VectorExponential([0, 0], np.eye(3)), "loc has length 2"),
        (lambda: dist.VectorExponentialDiag(), "needs a vector"),
        (lambda: dist.VectorExponentialDiag(None, [1, -1], 1), "not zero"),
        (lambda: dist.MultivariateNormal(0, covariance=[1, 2]), "square matrix"),
        (lambda: dist.Independent(NORMAL, 1), "ndims is 1"),
        (lambda: dist.Mixture([0.5, 0.5], [NORMAL] * 3), "2 weights, but 3 components"),
        (lambda: dist.Mixture([np.full(3, 0.5)] * 2, [NORMAL] * 2), r"pk.stack\(.*axis=-1\)"),
        (lambda: dist.Mixture([np.full(3, 0.5)] * 2, [dist.Normal([0, 1, 2])] * 2), "pk.stack"),
        (lambda: dist.Mixture([0.5, 0.5], [NORMAL, dist.Poisson(1)]), "all discrete"),
        (lambda: dist.Truncated(NORMAL, 2, 1), "low must be below high"),
        (lambda: dist.Truncated(dist.Gamma(1), high=-1), "leave some of the base's support"),
        (lambda: dist.Censored(NORMAL, right=[1, 2]), r"right\[1\] is 2"),
        (lambda: dist.Censored(NORMAL, left=True, right=[False, True]), "false where right"),
        (lambda: dist.Transformed(NORMAL, dist.simplex), "wrap the base in Independent"),
        (lambda: dist.Normal([0, 0]).log_prob([1, 2, 3]), r"shape \(3,\) does not fit"),
        (lambda: dist.Dirichlet([1, 1, 1]).log_prob([1.0]), r"event shape \(3,\)"),
        (lambda: dist.interval(2, 1), "low < high"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("value", ["a", 1j, None, NORMAL])
def test_parameters_must_be_real_numbers(value):
    with pytest.raises(TypeError, match="scale"):
        dist.Normal(0, value)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_no_parameter_may_be_nan(case):
    x = case.build().sample(seed=0)
    for i in range(len(case.args)):
        args = [np.asarray(a) * (NAN if i == j else 1) for j, a in enumerate(case.args)]
        with pytest.raises(ValueError, match="must be"):
            case.make(*args)
    assert pk.isnan(pk.vmap(lambda a: case.make(*args[:-1], a).log_prob(x))(args[-1][None]))


def test_an_invalid_parameter_that_is_not_checked_gives_nan():
    def results(scale, **options):
        d = dist.Normal(0, scale, **options)
        return pk.stack([d.log_prob(1.0), d.cdf(1.0), d.mean(), d.quantile(0.3), d.sample(seed=0)])

    scale = np.array([1.0, -1.0])
    for found in pk.jit(results)(scale), results(scale, validate_args=False):
        assert_array_equal(pk.isnan(found), [[False, True]] * 5)
    with pytest.raises(ValueError):  # An integer cannot be NaN.
        pk.jit(lambda p: dist.Bernoulli(probs=p).sample(seed=0))(2.0)


def test_a_variable_is_checked_at_each_call():
    scale = pk.Variable(1.0)
    d = dist.Independent(dist.Normal([0, 0], scale))
    scale.assign(-1.0)
    with pytest.raises(ValueError, match="scale must be positive"):
        d.log_prob([0, 0])
    assert pk.isnan(pk.jit(lambda: d.log_prob([0, 0]))())
    with pytest.raises(AttributeError, match="Variable"):
        d.base.scale = 2.0


def test_python_numbers_and_whole_values_do_not_widen(maybe_jit):
    single = np.ones(2, np.float32)
    d = pickle.loads(pickle.dumps(dist.StudentT(3, 0, 1)))
    assert maybe_jit(lambda d, x: d.log_prob(x))(d, single).dtype == np.float32
    assert d.log_prob(1).dtype == d.sample(seed=0).dtype == np.float64
    assert d.log_prob(single.astype(np.float16)).dtype == np.float16
    assert dist.Categorical(logits=single).log_prob(np.arange(2)).dtype == np.float32
    assert dist.Binomial(np.arange(2), logits=single).mean().dtype == np.float32
    assert dist.Uniform(0.1, 0.7).log_prob(np.float32([0.1, 0.7])).min() > 0


def test_undefined_statistics(maybe_jit):
    df = np.array([0.5, 1.0, 1.5, 2.0, 4.0])
    assert_array_equal(dist.StudentT(df, 3).mean(), [NAN, NAN, 3, 3, 3])
    assert_array_equal(dist.StudentT(df, 0, 3).variance(), [NAN, NAN, INF, INF, 18])
    assert_array_equal(dist.Beta([1, 2, 2], [2, 0.5, 4]).mode(), [NAN, NAN, 0.25])
    assert dist.StudentT(1.5, allow_nan_stats=False).variance() == INF
    strict = {"allow_nan_stats": False}
    for statistic in [
        maybe_jit(lambda: dist.StudentT(df, **strict).mean()),
        dist.StudentT(1, **strict).stddev,
        dist.Beta(1, 2, **strict).mode,
        dist.Cauchy(**strict).mean,
        dist.Mixture([0.5, 0.5], [NORMAL, dist.Cauchy()], **strict).mean,
    ]:
        with pytest.raises(ValueError, match="undefined"):
            statistic()
    heavy = dist.Truncated(dist.Cauchy(), [0, 0, -INF], [1, INF, INF])
    assert_allclose(heavy.mean(), [2 * np.log(2) / np.pi, INF, NAN])


def test_undefined_statistics_leave_their_neighbours_gradients_alone(maybe_jit):
    def last(df, scale):
        d = dist.StudentT(df, scale, scale)
        return (d.mean() + d.variance() + d.stddev() + dist.Beta(df, 2 - df / 4).mode())[-1]

    slopes = maybe_jit(pk.grad(last, (0, 1)))
    whole, alone = slopes(np.array([0.5, 1.0, 2.0, 3.0]), 2.0), slopes(np.array([3.0]), 2.0)
    assert_allclose([*whole[0], whole[1]], [0, 0, 0, *alone[0], alone[1]])


def test_vector_exponential_diag():
    d = dist.VectorExponentialDiag(np.ones(3), scale_identity_multiplier=[3, 2])
    assert (d.batch_shape, d.event_shape) == ((2,), (3,))
    assert_array_equal(d.covariance(), [9 * np.eye(3), 4 * np.eye(3)])
    diagonals = np.array([[3, 2, 1], [4, 5, 6]])
    d = dist.VectorExponentialDiag(np.ones(3), diagonals)
    assert_array_equal(d.covariance(), [np.diag(x**2) for x in diagonals])
    assert_array_equal(dist.VectorExponentialDiag([1, 2]).mean(), [2, 3])
    assert_array_equal(dist.VectorExponentialDiag(scale_diag=[1, -2]).stddev(), [1, 2])


def test_what_a_family_lacks():
    for method in dist.Dirichlet([1, 1]).cdf, dist.Mixture([1], [dist.Dirichlet([1, 1])]).quantile:
        with pytest.raises(NotImplementedError, match="has no"):
            method(0.5)
    with pytest.raises(ValueError, match="support moves with low"):
        dist.Truncated(NORMAL, pk.Variable(0.0)).fisher_sqrt()
    assert dist.Truncated(NORMAL, 0).fisher_sqrt(seed=0).keys() == {"base"}
    components = dist.MultivariateNormal(np.eye(2), covariance=np.eye(2))
    with pytest.raises(TypeError, match="no derivative in its weights"):
        pk.grad(lambda w: dist.Mixture(w, components).sample(seed=0).sum())(np.full(2, 0.5))


def test_censored():
    base, x = dist.Weibull(2, 3), np.array([1.0, 2.0, 3.0])
    d = dist.Censored(base, left=[True, False, False], right=[0, 0, 1])
    assert_array_equal(d.log_prob(x), [base.log_cdf(1), base.log_prob(2), base.log_sf(3)])
    assert_array_equal(d.support.contains(np.zeros(3)), [False, False, True])


def test_mixtures_of_other_kinds():
    inflated = dist.Mixture([0.25, 0.75], [dist.Poisson(0), dist.Poisson(2)])
    assert_allclose([inflated.prob(0), inflated.mean()], [0.25 + 0.75 * np.exp(-2), 1.5])
    apart = dist.Mixture([0.5, 0.5], dist.Uniform([0, 2], [1, 3]))
    assert_array_equal(apart.support.contains([0.5, 1.5, 2.5]), [True, False, True])
    assert_allclose(apart.quantile([0, 0.25, 0.75, 1]), [0, 0.5, 2.5, 3])
    clouds = dist.Mixture([0.5, 0.5], dist.MultivariateNormal(2 * np.eye(2), covariance=np.eye(2)))
    assert_allclose(clouds.covariance(), [[2, -1], [-1, 2]])
    assert_allclose(np.cov(clouds.sample(9000, seed=0).numpy().T), [[2, -1], [-1, 2]], atol=0.1)
    slope = pk.grad(lambda w: dist.Mixture(pk.stack([w, 1 - w]), dist.Normal([0, 1])).prob(0.0))(
        0.0
    )
    assert_allclose(slope, NORMAL.prob(0) - NORMAL.prob(1))


def test_a_family_of_ones_own():
    assert len(tree.leaves(Rayleigh(2))) == 1
    median = np.sqrt(2 * np.log(2))
    assert_allclose(
        pk.value_and_grad(lambda s: Rayleigh(s).quantile(0.5))(2.0), [2 * median, median]
    )
    assert_allclose(Rayleigh(2).fisher_information(seed=0), [[1]], rtol=0.2)
    third = pk.grad(pk.grad(pk.grad(lambda s: Rayleigh(s**3).quantile(0.5))))(2.0)
    assert_allclose(third, 6 * median)

"""What every family must do."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import probkit as pk
from probkit import distributions as dist
from probkit.core import tree
from probkit.testing import check_grads
from tests.distributions.families import CASES, SCALAR

STATISTICS = ("mean", "variance", "stddev", "mode", "entropy", "covariance")


def on(cases, slow=()):
    marked = [pytest.param(case, marks=[pytest.mark.slow] * (case.name in slow)) for case in cases]
    return pytest.mark.parametrize("case", marked, ids=lambda case: case.name)


def continuous(cases):
    return [case for case in cases if not case.build().support.is_discrete]


def statistics(d):
    """Those that the family has. It must say that it lacks the others."""
    found = {}
    for name in STATISTICS:
        try:
            found[name] = getattr(d, name)()
        except NotImplementedError as error:
            assert "has no" in str(error)
    return found


def oracle_log_prob(case, x):
    if case.name == "Dirichlet":
        return case.oracle.logpdf(x.T)
    return case.oracle.logpmf(x) if x.dtype.kind == "i" else case.oracle.logpdf(x)


def test_every_family_is_enrolled():
    public = [getattr(dist, name) for name in dist.__all__]
    families = {x for x in public if isinstance(x, type) and issubclass(x, dist.Distribution)}
    assert families - {dist.Distribution, dist.Univariate} == {type(c.build()) for c in CASES}


@on(CASES)
def test_log_prob(case):
    d = case.build()
    x = d.sample(20, seed=0).numpy()
    assert d.support.contains(x).numpy().all()
    assert_allclose(d.log_prob(x), oracle_log_prob(case, x), rtol=1e-11, atol=1e-13)
    assert_allclose(d.prob(x), np.exp(oracle_log_prob(case, x)), rtol=1e-11)


@on(SCALAR)
def test_cdf_and_quantile(case):
    d = case.build()
    x = d.sample(6, seed=1).numpy()
    cdf, sf = case.oracle.cdf(x), case.oracle.sf(x)
    for found, expected in [(d.cdf(x), cdf), (d.sf(x), sf)]:
        assert_allclose(found, expected, rtol=1e-10, atol=1e-15)
    for found, expected in [(d.log_cdf(x), cdf), (d.log_sf(x), sf)]:
        assert_allclose(np.exp(found.numpy()), expected, rtol=1e-10, atol=1e-15)
    assert_allclose(d.quantile(d.cdf(x)), x, rtol=1e-10)
    edges = [-np.inf, np.inf, np.nan]
    assert_array_equal(d.cdf(edges), [0, 1, np.nan])
    assert_array_equal(d.log_sf(edges), [0, -np.inf, np.nan])
    assert_array_equal(d.log_prob(edges), [-np.inf, -np.inf, np.nan])
    low, high, *invalid = d.quantile([0, 1, -0.1, 1.1, np.nan]).numpy()
    assert low <= x.min() and high >= x.max() and np.isnan(invalid).all()
    assert d.cdf(high) == 1 and d.cdf(low - 1e-9) == 0


@on(CASES)
def test_statistics_match_the_oracle(case):
    found = statistics(case.build())
    for name, theirs in [
        ("mean",) * 2,
        ("variance", "var"),
        ("entropy",) * 2,
        ("covariance", "cov"),
    ]:
        if name in found and hasattr(case.oracle, theirs):
            expected = getattr(case.oracle, theirs)
            expected = expected() if callable(expected) else expected
            if np.isfinite(expected).all():
                assert_allclose(found[name], expected, rtol=1e-9, atol=1e-12, err_msg=name)
            else:
                assert not np.isfinite(found[name].numpy()).any()
    if "variance" in found:
        assert_allclose(found["stddev"] ** 2, found["variance"], rtol=1e-12)


@on(CASES)
def test_draws_fit(case):
    d, count = case.build(), 20_000
    x = d.sample(count, seed=2).numpy()
    assert_array_equal(d.sample(5, seed=3), d.sample(5, seed=3))
    if case.scalar:  # A randomised transform is uniform for counts too.
        jitter = np.random.default_rng(0).random(count) * d.support.is_discrete
        assert stats.kstest((d.cdf(x) - jitter * d.prob(x)).numpy(), "uniform").pvalue > 1e-3
    found, log_prob = statistics(d), d.log_prob(x).numpy()
    samples = {"entropy": -log_prob}
    if "mean" in found and np.isfinite(found["mean"].numpy()).all():
        gap = x - found["mean"].numpy()
        samples |= {"mean": x, "variance": gap**2}
        samples |= {"covariance": gap[:, :, None] * gap[:, None]} if x.ndim == 2 else {}
    for name in samples.keys() & found.keys():
        error = abs(samples[name].mean(0) - found[name].numpy())
        assert (error <= 4.5 * samples[name].std(0) / count**0.5 + 1e-10).all(), name
    if "mode" in found and not np.isnan(found["mode"].numpy()).any():
        assert d.log_prob(found["mode"]) >= log_prob.max() - 1e-12


@on(CASES, slow=["LinearGaussianStateSpace"])
def test_batches_act_as_their_members(case):
    rng = np.random.default_rng(4)
    batch = (2, 1)
    for i, arg in enumerate(case.args):
        args = [np.asarray(x) for x in case.args]
        varied = arg * rng.uniform(0.95, 1.05, batch + (1,) * np.ndim(arg))
        d, member = (case.make(*args[:i], x, *args[i + 1 :]) for x in (varied, varied[1, 0]))
        event = member.event_shape
        assert (d.batch_shape, d.event_shape, member.batch_shape) == (batch, event, ())
        x = d.sample((3,), seed=0)
        assert x.shape == (3, *batch, *event)
        assert d.sample((0,), seed=0).shape == (0, *batch, *event)
        assert_allclose(d.log_prob(x)[:, 1, 0], member.log_prob(x[:, 1, 0]), rtol=1e-12)
        assert d.log_prob(x[:, 1, 0]).shape == (2, 3)
    if case.scalar:
        assert_allclose(d.log_sf(x)[:, 1, 0], member.log_sf(x[:, 1, 0]), rtol=1e-12)
        assert_allclose(d.quantile([0.2, 0.7])[1], member.quantile([0.2, 0.7]), rtol=1e-12)
    for (name, whole), one in zip(statistics(d).items(), statistics(member).values()):
        assert whole.shape == batch + one.shape
        assert_allclose(whole[1, 0], one, rtol=1e-12, atol=1e-14, err_msg=name)
    if case.has_fisher:
        pairs = zip(d.fisher_leaves(seed=0), member.fisher_leaves(seed=0))
        assert all(a is b is None or a.shape == (len(b), *batch, *b.shape[1:]) for a, b in pairs)


@on(CASES)
def test_float32(case):
    d = case.build(np.float32)
    x = d.sample(10, seed=5)
    assert x.dtype == (np.int64 if d.support.is_discrete else np.float32)
    assert d.log_prob(x).dtype == np.float32
    assert_allclose(d.log_prob(x), case.build().log_prob(x), rtol=1e-4, atol=1e-5)
    if case.scalar:
        assert d.log_cdf(x).dtype == np.float32
    if case.has_fisher:
        assert d.fisher_information(seed=0, draws=2).dtype == np.float32


@on(CASES)
def test_is_a_tree_and_pickles(case):
    d = case.build()
    x = d.sample(3, seed=6)
    leaves, structure = tree.flatten(d)
    for copy in structure.unflatten(leaves), pickle.loads(pickle.dumps(d)), type(d)(**d.parameters):
        assert_array_equal(copy.log_prob(x), d.log_prob(x))
    assert type(structure.unflatten([object()] * len(leaves))) is type(d)  # Nothing is computed.
    assert repr(d).startswith(f"{type(d).__name__}(")
    both = tree.map(lambda leaf: pk.stack([leaf, leaf]), d)
    assert_allclose(pk.vmap(lambda d: d.log_prob(x))(both)[1], d.log_prob(x), rtol=1e-13)


def arguments(case):
    return tuple(pk.asarray(x) for x in case.args)


@on(CASES, slow=["LinearGaussianStateSpace"])
def test_derivatives_of_log_prob(case):
    d = case.build()
    x = d.sample(3, seed=7)
    if d.support.is_discrete or d.event_shape:
        check_grads(lambda *args: case.make(*args).log_prob(x), arguments(case))
    else:
        check_grads(lambda x, *args: case.make(*args).log_prob(x), (x, *arguments(case)))


@pytest.mark.slow
@on(SCALAR)
def test_derivatives_of_tails(case):
    d = case.build()
    x = d.quantile([0.01, 0.4, 0.9])

    def tails(*args):
        d = case.make(*args)
        values = pk.stack([d.log_cdf(x), d.sf(x)])
        return pk.where(pk.isfinite(values), values, 0)

    check_grads(tails, arguments(case), modes=["reverse"])


@pytest.mark.slow
@on(continuous(SCALAR))
def test_derivatives_of_quantiles(case):
    p = pk.asarray([0.05, 0.45, 0.8])
    check_grads(lambda p, *args: case.make(*args).quantile(p), (p, *arguments(case)))


@on([case for case in continuous(CASES) if case.name != "HiddenMarkov"])  # It refuses.
def test_pathwise_gradients_are_unbiased(case):
    """The mean of a function of draws has the derivative that their scores give."""
    args, count = arguments(case), 4000
    rng = np.random.default_rng(8)
    direction = tuple(pk.asarray(rng.normal(size=x.shape)) for x in args)

    def feature(x):
        return pk.sum(pk.reshape(pk.sin(x + 0.3), (count, -1)), axis=1)

    def draws(*args):
        return case.make(*args).sample(count, seed=9)

    x = draws(*args)
    pathwise = pk.jvp(lambda *args: feature(draws(*args)), args, direction)[1].numpy()
    if case.has_fisher:
        score = pk.jvp(lambda *args: case.make(*args).log_prob(x), args, direction)[1]
        other = (score * (feature(x) - pk.mean(feature(x)))).numpy()
    else:  # A moving support biases the score, but these draws are smooth in their parameters.
        moved = [a + 1e-6 * v for a, v in zip(args, direction)]
        other = ((feature(draws(*moved)) - feature(x)) / 1e-6).numpy()
    difference = pathwise - other
    assert abs(difference.mean()) <= 4.5 * difference.std() / count**0.5 + 1e-5


@on(CASES, slow=["LinearGaussianStateSpace"])
def test_fisher_information_is_the_covariance_of_the_score(case):
    d, args, count = case.build(), arguments(case), 20_000
    if not case.has_fisher:
        with pytest.raises(ValueError, match="empirical Fisher"):
            d.fisher_sqrt()
        return
    x, rng = d.sample(count, seed=10), np.random.default_rng(11)
    roots = d.fisher_leaves(seed=12, draws=count)
    for i in [*range(len(args)), None]:  # Along each argument, and along all at once.
        direction = [rng.normal(size=a.shape) * (i in (j, None)) for j, a in enumerate(args)]
        direction = tuple(map(pk.asarray, direction))
        squares = pk.jvp(lambda *a: case.make(*a).log_prob(x), args, direction)[1].numpy() ** 2

        def along_roots(*args):
            pairs = zip(roots, tree.leaves(case.make(*args)))
            return sum(pk.reshape(r * x, (len(r), -1)).sum(1) for r, x in pairs if r is not None)

        information = pk.sum(pk.jvp(along_roots, args, direction)[1] ** 2)
        assert abs(information - squares.mean()) <= 6 * squares.std() / count**0.5 + 1e-12


@on(CASES)
def test_compiled_log_prob_equals_eager(case):
    x = case.build().sample(9, seed=13)
    f = pk.value_and_grad(lambda args, x: pk.sum(case.make(*args).log_prob(x)))
    args = arguments(case)
    for a, b in zip(tree.leaves(pk.jit(f)(args, x)), tree.leaves(f(args, x))):
        assert_allclose(a, b, rtol=1e-11, atol=1e-12)


@pytest.mark.slow
@on(CASES)
def test_compiled_methods_equal_eager(case):
    def results(d):
        x = d.sample(5, seed=14)
        found = [x, statistics(d)]
        return found + ([d.log_cdf(x), d.sf(x), d.quantile(0.3)] if case.scalar else [])

    d = case.build()
    for a, b in zip(tree.leaves(pk.jit(results)(d)), tree.leaves(results(d))):
        assert_allclose(a, b, rtol=1e-10, atol=1e-13)

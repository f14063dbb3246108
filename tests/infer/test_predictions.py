"""Predictions and residuals see through laws that are built from others."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import probkit as pk
from probkit import distributions as dist
from probkit.infer.results import tails
from tests.distributions.families import Rayleigh

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
X, NEW = np.linspace(-1, 1, 40), np.array([-0.5, 0.0, 2.0])
TIMES = RNG.exponential(np.exp(X)[:, None], (40, 2))
LOST = RNG.random((40, 2)) < 0.3


def fitted(law, y, **columns):
    """A fit of `law(b * x, **columns)`, and its linear predictor at the new rows."""

    def model(m, x, y, lost=None):
        eta = m.param("b", init=1.0) * x
        m.observe("y", law(eta) if lost is None else law(eta, lost), y)

    fit = pk.Model(model, {"x": X, "y": y, **columns}).fit()
    return fit, fit.params["b"] * NEW


def life(eta, lost):
    return dist.Censored(dist.Exponential(pk.exp(-eta)), right=lost)


def two_lives(eta, lost):
    return life(eta[:, None] + np.log([1, 3]), lost[:, None])


def pairs(eta, lost):  # Only the mask says that a row has two values.
    return dist.Independent(life(eta[:, None], lost))


NESTED = {  # Each law, which of the times it observes, and its mean as a multiple of exp(eta).
    "inflated": (lambda *x: dist.ZeroInflated(life(*x), probs=0.25), 0, 0.75),
    "mixed": (lambda *x: dist.Mixture([0.5, 0.5], two_lives(*x)), 0, 2.0),
    "pairs": (pairs, slice(2), np.ones(2)),
    "mixed pairs": (
        lambda eta, lost: dist.Mixture([0.5, 0.5], [pairs(eta, lost), pairs(eta + 1, lost)]),
        slice(2),
        np.full(2, (1 + np.e) / 2),
    ),
}


def mostly_slow(cases, quick):
    return [k if k in quick else pytest.param(k, marks=pytest.mark.slow) for k in cases]


@pytest.mark.parametrize("kind", mostly_slow(NESTED, ["pairs"]))
def test_new_rows_need_no_flags_for_censoring_inside_another_law(kind, tmp_path):
    law, which, share = NESTED[kind]
    fit, eta = fitted(law, TIMES[:, which], lost=LOST[:, which])
    pk.save(tmp_path / "fit.pk", fit)
    for result in fit, pk.load(tmp_path / "fit.pk"):
        assert_allclose(result.predict({"x": NEW})["y"], np.multiply.outer(np.exp(eta), share))


def test_masks_are_compared_as_the_whole_law_reads_them():
    def twice(eta, lost):
        return dist.Censored(life(eta, np.zeros(40, bool)), right=lost)

    def listed(eta, lost):
        return dist.Mixture([0.5, 0.5], [life(eta, lost), life(eta + 1, np.zeros(40, bool))])

    def shared(eta, lost):
        both = life(eta[:, None, None] + np.log([[1], [3]]), lost[:, None])
        return dist.Mixture([0.5, 0.5], dist.Independent(both))

    for law, plain, which in [(x, life, 0) for x in (twice, listed)] + [(shared, pairs, slice(2))]:
        y, lost = TIMES[:, which], LOST[:, which]
        one, same = (fitted(f, y, lost=lost)[0] for f in (law, plain))
        assert pk.compare(one, same)
        with pytest.raises(ValueError, match="differ in their censoring"):
            pk.compare(one, fitted(law, y, lost=np.roll(lost, 1, 0))[0])


@pytest.mark.parametrize(
    ("law", "which", "shift"),
    [
        (lambda eta: dist.Independent(dist.Cauchy(eta[:, None], np.ones(2))), slice(2), [0, 0]),
        (
            lambda eta: dist.MultivariateStudentT(1, eta[:, None] + [0, 1], np.eye(2)),
            slice(2),
            [0, 1],
        ),
        (lambda eta: dist.Mixture([0.75, 0.25], [dist.Normal(eta), dist.Cauchy(eta + 2)]), 0, 0.5),
        (lambda eta: dist.Mixture([0.5, 0.5], dist.StudentT([0.5, 4], eta[:, None])), 0, 0),
        (lambda eta: dist.Transformed(dist.Cauchy(eta), dist.bijectors.Affine(3, 1)), 0, 3),
    ],
)
def test_a_symmetric_law_with_no_mean_gives_its_centre_at_any_depth(law, which, shift):
    fit, eta = fitted(law, np.log(TIMES[:, which]))
    found = fit.predict({"x": NEW}, "confidence")["y"]
    assert_allclose(found.mean, np.add.outer(eta, shift), atol=1e-12)
    assert_allclose((found.high - found.mean)[-1], 2 * 1.959964 * fit.stderr["b"], 1e-6)


@pytest.mark.slow
def test_a_truncated_cauchy_keeps_its_own_mean():
    fit, eta = fitted(lambda eta: dist.Truncated(dist.Cauchy(eta), 0, 30), TIMES[:, 0])
    expected = [stats.cauchy(x).expect(lb=0, ub=30, conditional=True) for x in eta]
    assert_allclose(fit.predict({"x": NEW})["y"], expected)


def test_independent_values_have_residuals_of_their_own():
    fit, _ = fitted(pairs, TIMES, lost=LOST)
    exact = stats.norm.ppf(stats.expon.cdf(TIMES, scale=np.exp(fit.params["b"] * X)[:, None]))
    found = fit.residuals()["y"]
    assert_allclose(found[~LOST], exact[~LOST])
    assert (found[LOST] > exact[LOST]).all()


def hurdle_cdf(k, eta):
    base = stats.poisson(np.exp(eta + 2))
    return np.where(k < 0, 0, 1 - special.expit(3 - eta) * base.sf(k) / base.sf(0))


def wet_cdf(x, eta):
    amounts = stats.truncnorm(-eta - 2, np.inf, eta + 2)
    return np.where(x < 0, 0, 1 - special.expit(3 - eta) * amounts.sf(x))


SEARCHED = {  # Each law, and its cdf by SciPy.
    "own": (lambda u: Rayleigh(pk.exp(u)), lambda x, u: stats.rayleigh.cdf(x, 0, np.exp(u))),
    "hurdle": (lambda u: dist.Hurdle(dist.Poisson(log_rate=u + 2), logits=u - 3), hurdle_cdf),
    "wet": (lambda u: dist.Hurdle(dist.Truncated(dist.Normal(u + 2), 0), logits=u - 3), wet_cdf),
    "angle": (lambda u: dist.VonMises(u, 3), lambda x, u: stats.vonmises.cdf(x - u, 3).clip(0, 1)),
}


def posterior_of(law, y):
    """One with known draws of `b`, and the linear predictor at each of those and each new row."""
    model = pk.Model(lambda m, x, y: m.observe("y", law(m.param("b") * x), y), {"x": X, "y": y})
    b = 1 + 0.3 * stats.norm.ppf((np.arange(100) + 0.5) / 100)
    return pk.Posterior.from_vectors(model, b[None, :, None], method="a grid"), np.outer(b, NEW)


@pytest.mark.parametrize("kind", mostly_slow(SEARCHED, ["own", "hurdle"]))
def test_an_interval_from_the_tails_has_the_chances_that_it_claims(kind, monkeypatch):
    law, cdf = SEARCHED[kind]
    posterior, eta = posterior_of(law, np.ceil(TIMES[:, 0]))
    monkeypatch.setattr(dist.Distribution, "sample", None)  # Nothing is drawn.
    found = posterior.predict({"x": NEW}, interval="prediction", level=0.9, seed=0)["y"]
    assert found.low.dtype == (np.int64 if kind == "hurdle" else float)
    for end, chance in (found.low, 0.05), (found.high, 0.95):
        assert (cdf(end - 1e-9, eta).mean(axis=0) < chance + 1e-4).all()
        assert (cdf(end, eta).mean(axis=0) > chance - 1e-4).all()


@pytest.mark.slow
def test_rows_whose_ends_the_tails_do_not_give_are_simulated(monkeypatch):
    def model(m, x, y):
        eta = m.param("b", init=1.0) * x
        m.observe("y", Rayleigh(pk.exp(eta)), y)
        m.observe("z", dist.Laplace(eta, 1.0), x)

    fit, rows = pk.Model(model, {"x": X, "y": TIMES[:, 0]}).fit(), {"x": [0.0, 8.0, 0.1, -9.0]}
    solved = fit.predict(rows, "prediction")
    monkeypatch.setattr(tails, "_MOST_STEPS", 1)  # Enough only where `b` hardly matters.
    found = fit.predict(rows, "prediction")
    eta = fit.approximation.plausible(0) * rows["x"]
    chances = stats.rayleigh.cdf(np.array(found["y"])[1:, None], 0, np.exp(eta)).mean(axis=1)
    assert_allclose(chances, np.repeat([[0.025], [0.975]], 4, axis=1), atol=1e-3)
    assert (found["y"].high != solved["y"].high).tolist() == [False, True, False, True]
    assert_allclose(np.array(found["z"])[1:, 0], stats.laplace.interval(0.95), 0.02)


def least_squares(x, y, at):
    """The ends of the textbook's 95% prediction interval."""
    line, df = stats.linregress(x, y), len(x) - 2
    variance = np.sum((y - line.intercept - line.slope * x) ** 2) / df
    spread = np.sqrt(variance * (1 + (1 + (at - x.mean()) ** 2 / x.var()) / len(x)))
    return stats.t(df, line.intercept + line.slope * at, spread).interval(0.95)


def test_a_normal_site_has_its_own_degrees_of_freedom(tmp_path):
    def line(m, name, x, shape=()):
        a, b = (m.param(name + k, shape=shape) for k in "ab")
        return dist.Normal(a + b * x, m.param(name + "s", shape=shape, support=dist.positive))

    def model(m, x, y, pair, seen):
        m.observe("few", line(m, "few", x), y, weights=seen)
        m.observe("many", dist.Independent(line(m, "many", x[:, None], 2)), pair)

    seen = np.arange(40) % 7 == 0
    fit = pk.Model(model, {"x": X, "y": TIMES[:, 0], "pair": TIMES, "seen": seen * 1.0}).fit()
    pk.save(tmp_path / "fit.pk", fit)
    found = pk.load(tmp_path / "fit.pk").predict({"x": NEW}, "prediction")
    assert_allclose(found["few"][1:], least_squares(X[seen], TIMES[seen, 0], NEW), 1e-5)
    assert_allclose(np.array(found["many"])[1:, :, 1], least_squares(X, TIMES[:, 1], NEW), 1e-5)


@pytest.mark.slow
def test_a_support_that_is_estimated_does_not_bound_a_confidence_interval():
    fit, _ = fitted(lambda eta: dist.VonMises(eta, 2), X + np.log(TIMES[:, 0]) / 2)
    found = fit.predict({"x": [30.0]}, "confidence")["y"]
    assert_allclose(np.ravel(found[1:]), 30 * np.array(fit.interval()["b"]))
    # This support is worked out from the parameter, but stays as it is.
    maps = lambda eta: [dist.bijectors.Exp(), dist.bijectors.Affine(eta, 1)]
    fit, _ = fitted(lambda eta: dist.Transformed(dist.Normal(), maps(eta)), TIMES[:, 0])
    found = fit.predict({"x": [30.0]}, "confidence")["y"]
    assert_allclose(np.log(np.ravel(found[1:])), 30 * np.array(fit.interval()["b"]))


def test_a_far_outlier_has_a_finite_residual():
    y = np.r_[X[:-2], -45, 300]
    fit, _ = fitted(dist.Normal, y)
    assert_allclose(fit.residuals()["y"], y - fit.params["b"] * X, atol=1e-12)


def test_residuals_are_normal_though_the_data_came_from_their_seed():
    model = lambda m, y: m.observe("y", dist.Bernoulli(logits=m.param("a")), y)
    y = pk.Model(model, {"y": np.arange(2000) % 2}).simulate({"a": 0.0}, seed=0)["y"]
    for data in y, dist.Bernoulli(probs=0.5).sample(2000, seed=0):
        found = pk.Model(model, {"y": data}).fit().residuals(seed=0)["y"]
        assert stats.kstest(found, "norm").pvalue > 0.01

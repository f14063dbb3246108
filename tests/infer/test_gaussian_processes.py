"""Kernels against scikit-learn's, and processes in models against dense closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as theirs

import probkit as pk
from probkit import distributions as dist
from probkit.distributions import kernels

RNG = np.random.default_rng(0)
X = np.sort(RNG.uniform(0, 10, 30))
Y = np.sin(X) + RNG.normal(0, 0.3, 30)
NEW = np.array([-1.0, 2.5, 2.6, 7.0, 11.0])
POINTS = RNG.uniform(0, 3, (6, 2))


@pytest.mark.parametrize(
    ("ours", "expected", "x", "waves"),
    [
        (kernels.RBF(2, [1, 0.7]), 4 * theirs.RBF([1, 0.7]), POINTS, (30, 40)),
        (kernels.Matern12(2, 1.5), 4 * theirs.Matern(1.5, nu=0.5), X[:, None], 20_000),
        (2 * kernels.Matern32(1, 1.5), 2 * theirs.Matern(1.5, nu=1.5), X[:, None], 300),
        (
            kernels.Matern52(2, 0.8) + kernels.RBF(),
            4 * theirs.Matern(0.8, nu=2.5) + theirs.RBF(),
            POINTS,
            60,
        ),
        (kernels.Periodic(2, 0.5, 3) + 1, 4 * theirs.ExpSineSquared(0.5, 3) + 1, X[:, None], 24),
        (
            kernels.Periodic(1, 1, 3) * kernels.RBF(1, 4),
            theirs.ExpSineSquared(1, 3) * theirs.RBF(4),
            X[:, None],
            0,
        ),
    ],
)
def test_kernels_and_their_hilbert_space_forms(ours, expected, x, waves, tmp_path):
    pk.save(tmp_path / "kernel.pk", ours)
    assert_allclose(pk.load(tmp_path / "kernel.pk")(x, x[:4]), expected(x, x[:4]), rtol=1e-12)
    if waves:
        law = dist.GaussianProcess(ours, x, basis=waves, boundary=4)
        assert_allclose(law.covariance(), expected(x), atol=2e-3)
    else:
        with pytest.raises(ValueError, match="leave out basis="):
            dist.GaussianProcess(ours, x, basis=9).sample()


@pytest.mark.parametrize("basis", [None, 40])
def test_densities_and_conditionals(basis):
    law = dist.GaussianProcess(kernels.RBF(2, 1.5), X, noise=0.3, basis=basis, boundary=3)
    other = GaussianProcessRegressor(4 * theirs.RBF(1.5) + theirs.WhiteKernel(0.09), optimizer=None)
    mean, covariance = other.fit(X[:, None], Y).predict(NEW[:, None], return_cov=True)
    assert_allclose(law.log_prob(Y), other.log_marginal_likelihood_value_, rtol=1e-6)
    assert_allclose(law.conditional(Y, NEW).mean(), mean, atol=1e-5)
    assert_allclose(law.conditional(Y, NEW).covariance(), covariance, atol=1e-5)
    assert_allclose(np.cov(law.sample(20_000, seed=0).numpy().T), law.covariance(), atol=0.2)


def hyperparameters(m):
    scale, length = (m.param(name, support=dist.positive) for name in ("scale", "length"))
    return kernels.Matern52(scale, length), m.param("noise", support=dist.positive)


def curve(basis=None):
    def model(m, x, y):
        kernel, noise = hyperparameters(m)
        standard = (x - x.mean()) / 2
        f = m.latent("f", dist.GaussianProcess(kernel, standard, basis=basis, boundary=3))
        m.observe("y", dist.Normal(f, noise), y)

    return model


def marginal(m, x, y):
    kernel, noise = hyperparameters(m)
    m.observe("y", dist.GaussianProcess(kernel, x / 2, noise=noise), y)


def by_distinct_values(m, x, y):
    kernel, noise = hyperparameters(m)
    distinct, places = np.unique(np.asarray(x), return_inverse=True)
    m.observe(
        "y",
        dist.Normal(m.latent("f", dist.GaussianProcess(kernel, distinct / 2))[places], noise),
        y,
    )


@pytest.fixture(scope="module")
def regressor():
    kernel = theirs.ConstantKernel() * theirs.Matern(nu=2.5) + theirs.WhiteKernel()
    return GaussianProcessRegressor(kernel).fit(X[:, None] / 2, Y)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the model computes across its rows")
@pytest.mark.parametrize("model", [curve(), curve(200), marginal, by_distinct_values])
def test_a_fit_is_scikit_learns(model, regressor):
    fit = pk.Model(model, {"x": X, "y": Y}).fit()
    found = [fit.params[name] for name in ("scale", "length", "noise")]
    assert fit.converged
    assert_allclose(found, np.exp(regressor.kernel_.theta * [0.5, 1, 0.5]), rtol=2e-3)
    assert_allclose(fit.log_likelihood, regressor.log_marginal_likelihood_value_, rtol=1e-4)
    mean, spread = regressor.predict(NEW[:, None] / 2, return_std=True)
    predicted = fit.predict({"x": NEW}, interval="prediction", seed=0)["y"]
    assert_allclose(predicted.mean, mean, atol=2e-3)
    assert_allclose((predicted.high - predicted.low) / 3.92, spread * 1.1, rtol=0.2)


def test_a_band_for_an_observed_process_includes_the_doubt_about_its_function():
    def observed(m, x, y):
        level = m.param("level", dist.Normal(0, 1e-3))
        m.observe("y", dist.GaussianProcess(kernels.RBF(), x, loc=level, noise=0.3), y)

    exact = GaussianProcessRegressor(theirs.RBF(), alpha=0.09, optimizer=None).fit(X[:, None], Y)
    mean, spread = exact.predict(NEW[:, None], return_std=True)
    model = pk.Model(observed, {"x": X, "y": Y})
    for result in model.fit(), pk.Posterior.from_vectors(model, np.zeros((1, 2000, 1)), method=""):
        for interval, own in ("confidence", spread), ("prediction", np.hypot(spread, 0.3)):
            _, *ends = result.predict({"x": NEW}, interval=interval, seed=0)["y"]
            assert_allclose((ends - mean) / own, [[-1.96] * 5, [1.96] * 5], atol=0.3)


@pytest.mark.slow
def test_intervals_stay_narrow_where_data_are_precise():
    x = np.linspace(0, 10, 40)
    fit = pk.Model(curve(), {"x": x, "y": np.sin(x) + np.resize(Y - np.sin(X), 40) / 30}).fit()
    own, drawn = (fit.predict(new, interval="confidence", seed=0)["y"] for new in (None, {"x": x}))
    assert_allclose(drawn.high - drawn.low, own.high - own.low, rtol=0.25)


@pytest.mark.parametrize("basis", [None, 20])
def test_a_saved_fit_predicts_at_new_points(basis, tmp_path):
    fit = pk.Model(curve(basis), {"x": X, "y": Y}).fit()
    pk.save(tmp_path / "fit.pk", fit)
    assert_allclose(
        pk.load(tmp_path / "fit.pk").predict({"x": NEW})["y"], fit.predict({"x": NEW})["y"]
    )
    assert_allclose(fit.predict({"x": X[::-1]})["y"][::-1], fit.predict()["y"], atol=1e-6)
    if basis:
        with pytest.raises(ValueError, match="larger boundary="):
            fit.predict({"x": [40.0]})


@pytest.mark.slow
@pytest.mark.parametrize("basis", [None, 40])
def test_posterior_predictions_are_conditional_draws(basis):
    def model(m, x, y):
        kernel = kernels.RBF(m.param("scale", dist.HalfNormal(1)), 1.5)
        f = m.param("f", dist.GaussianProcess(kernel, x, loc=0.1 * x, basis=basis, boundary=2.5))
        m.observe("y", dist.Normal(f, 0.3), y)

    posterior = pk.Model(model, {"x": X, "y": Y}).sample(chains=2, draws=2000, seed=0)
    grid, logs, moments = np.linspace(0.05, 4, 80), [], []
    for s in grid:
        other = GaussianProcessRegressor(
            s * s * theirs.RBF(1.5) + theirs.WhiteKernel(0.09), optimizer=None
        )
        mean, covariance = other.fit(X[:, None], Y - 0.1 * X).predict(NEW[:, None], return_cov=True)
        logs.append(other.log_marginal_likelihood_value_ - s * s / 2)
        moments.append(np.c_[mean, covariance + np.outer(mean, mean)])
    weights = special.softmax(logs)
    mean, *squares = np.average(moments, 0, weights).T
    assert_allclose(posterior.draws["scale"].mean(), weights @ grid, rtol=0.04)
    draws = posterior.predict({"x": NEW}, seed=0)["y"].reshape(-1, 5)
    assert_allclose(draws.mean(0), mean + 0.1 * NEW, atol=0.06)
    assert_allclose(np.cov(draws.T), squares - np.outer(mean, mean), atol=0.03, rtol=0.1)


def test_what_processes_refuse():
    with pytest.raises(ValueError, match="length must be positive"):
        kernels.RBF(1, -1)
    with pytest.raises(ValueError, match="each of 3 dimensions"):
        kernels.RBF(1, [1, 2, 3])(POINTS)
    with pytest.raises(ValueError, match="give basis="):
        dist.GaussianProcess(kernels.RBF(), np.arange(20_000))
    with pytest.raises(ValueError, match="x must be finite"):
        dist.GaussianProcess(kernels.RBF(), [0, np.nan])
    density = lambda length: dist.GaussianProcess(kernels.RBF(1, length) + 1, NEW).log_prob(NEW)
    assert np.isnan(pk.jit(density)(-1.0))


@pytest.mark.parametrize("observed", [False, True])
@pytest.mark.parametrize(("length", "basis", "boundary"), [(0.4, 9, 1.5), (6.0, 30, 1.2)])
def test_a_basis_that_cannot_stand_in_for_its_kernel_warns(length, basis, boundary, observed):
    def model(**options):
        def function(m, x, y):
            kernel = kernels.RBF(m.param("scale", dist.LogNormal(0, 0.3)), length)
            if observed:
                m.observe("f", dist.GaussianProcess(kernel, x, noise=0.3, **options), y)
            else:
                f = m.latent("f", dist.GaussianProcess(kernel, x, **options))
                m.observe("y", dist.Normal(f, 0.3), y)

        return pk.Model(function, {"x": x, "y": np.sin(x / 2)})

    x, poor = np.linspace(0, 10, 30), {"basis": basis, "boundary": boundary}
    lost = 1 - dist.GaussianProcess(kernels.RBF(1, length), x, **poor).variance().numpy().mean()
    with pytest.warns(pk.FitWarning, match=f"basis of 'f' lacks {lost:.0%}"):
        model(**poor).fit()
    assert not any("basis" in note for note in model(basis=120, boundary=4).fit().notes)
    if observed and basis == 9:
        with pytest.warns(pk.SamplingWarning, match="basis of 'f' lacks"):
            model(**poor).sample(chains=1, warmup=50, draws=50, seed=0)

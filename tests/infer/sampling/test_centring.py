"""Reparameterised and marginalised models, against dense algebra and exact posteriors."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import probkit as pk
from probkit import distributions as dist
from probkit.infer.graph.centring import Reparameterised

Y, S = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def schools(m, y, s):
    mu, tau = m.param("mu", dist.Normal(0, 5)), m.param("tau", dist.HalfCauchy(5))
    m.observe("y", dist.Normal(m.latent("theta", dist.Normal(mu, tau), shape=8), s), y)


def exact_schools():
    """The means of log(tau) and theta[0], by quadrature."""
    mu, log_tau = np.meshgrid(np.linspace(-20, 30, 300), np.linspace(-12, 6, 600))
    tau = np.exp(log_tau)
    weight = stats.norm.pdf(mu, 0, 5) * stats.halfcauchy.pdf(tau, 0, 5) * tau
    weight *= stats.norm.pdf(Y, mu[..., None], np.hypot(S, tau[..., None])).prod(axis=2)
    first = mu + (Y[0] - mu) * tau**2 / (tau**2 + S[0] ** 2)
    return [np.average(x, weights=weight) for x in (log_tau, first)]


def assert_is_schools(posterior):
    found = [np.log(posterior.draws["tau"]).mean(), posterior.draws["theta"][..., 0].mean()]
    errors = np.array([1.2, 5.6]) / np.sqrt(posterior.diagnostics.ess_bulk.min())
    assert np.all(np.abs(np.subtract(found, exact_schools())) < 4 * errors)
    np.testing.assert_equal(posterior.vectors[..., 2:], posterior.draws["theta"])


def entrywise(m, loc, scale):
    m.param("x", dist.Normal(loc, scale), shape=6)


def correlated(m, loc, scale):
    covariance = scale * np.eye(3) + loc**2
    m.param("x", dist.MultivariateNormal(loc, covariance=covariance), shape=(2, 3))


def factor_walk(m, loc, scale):
    x = m.param("x", shape=6)
    m.factor("steps", dist.Normal(loc * x[:-1] + 1, scale).log_prob(x[1:]), prior=True)


def parallel_walks(m, loc, scale):
    x = m.param("x", dist.Normal(0, 3), shape=(3, 2))
    m.observe("steps", dist.Normal(loc + x[:-1], scale), x[1:])


def looped_walk(m, loc, scale):
    x = loc
    for t in range(6):
        x = m.param(f"x{t}", dist.Normal(loc * x, scale))


def with_parents(body):
    return pk.Model(lambda m: body(m, m.param("loc"), m.param("scale", dist.HalfNormal(1))), {})


@pytest.mark.parametrize("body", [entrywise, correlated, factor_walk, parallel_walks, looped_walk])
def test_a_guide_whitens_a_normal_conditional_exactly(body):
    model, rng = with_parents(body), np.random.default_rng(0)
    maps, z = Reparameterised(model.graph), pk.asarray(rng.normal(size=8))
    centring = pk.asarray([np.ones(6), rng.uniform(size=6), rng.normal(size=6)])
    vector, log_jacobian = maps.written(z, centring)
    np.testing.assert_allclose(maps.standard(vector, centring)[0], z)
    jacobian = pk.jacobian(lambda z: maps.written(z, centring)[0])(z)
    assert float(log_jacobian) == pytest.approx(np.linalg.slogdet(jacobian)[1])

    def with_stand_in(z):
        x = maps.written(z, centring)[0][2:]
        return maps.log_density(z, centring)[0] + pk.sum(centring[2] * x - centring[1] * x * x / 2)

    slope = pk.grad(with_stand_in)(z)
    np.testing.assert_allclose(slope[2:], -z[2:], atol=1e-9)
    rest = maps.evidence(vector, slope, centring)[1]
    np.testing.assert_allclose(rest, centring[2] - centring[1] * vector[2:], atol=1e-9)
    np.testing.assert_allclose(maps.written(z, pk.asarray(maps.first_centring([])))[0], z)


def test_what_has_no_guide_stays_as_written():
    def others(m, loc, scale):
        m.param("fixed", dist.Normal(0, 1), shape=6)
        m.param("cut", dist.Normal(loc, scale), support=dist.positive)
        heavy, smooth = m.param("heavy", shape=6), m.param("smooth", shape=6)
        m.factor("jumps", dist.Cauchy(heavy[:-1], scale).log_prob(heavy[1:]))
        m.factor("bends", dist.Normal(2 * smooth[1:-1] - smooth[:-2], scale).log_prob(smooth[2:]))
        m.param("size", dist.LogNormal(loc, scale))

    assert "with 'size' reparameterised" in with_parents(others).explain()


@pytest.mark.slow
def test_centred_eight_schools_has_no_divergence():
    model = pk.Model(schools, {"y": Y, "s": S})
    for seed in range(3):
        assert_is_schools(posterior := model.sample(seed=seed))
        assert not posterior.stats["diverging"].any() and not posterior.warnings
    density = float(model.log_density(posterior.vectors[2, 7]))
    assert posterior.stats["lp"][2, 7] == pytest.approx(density)
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_equal(model.sample(seed=2, executor=pool).vectors, posterior.vectors)


def test_neal_s_funnel_is_explored_to_its_neck():
    def funnel(m):
        m.param("x", dist.Normal(0, pk.exp(m.param("v", dist.Normal(0, 3)) / 2)), shape=9)

    draws = pk.Model(funnel, {}).sample(seed=0, draws=5000).draws
    assert np.mean(draws["v"] < -5) == pytest.approx(stats.norm.cdf(-5 / 3), abs=0.006)
    assert np.std(draws["x"] / np.exp(draws["v"] / 2)[..., None]) == pytest.approx(1, rel=0.01)


def test_each_entry_gets_its_own_centring():
    """Neither fixed form suits both the groups with no data and those with plenty."""
    noise = np.repeat([1e-3, 1e3], 4)
    posterior = pk.Model(schools, {"y": Y, "s": noise}).sample(seed=0)
    assert posterior.stats["n_steps"].mean() < 10 and not posterior.warnings
    np.testing.assert_allclose(posterior.draws["theta"][..., :4].std((0, 1)), 1e-3, rtol=0.1)


@pytest.mark.slow
def test_marginalising_latents_with_two_modes_warns():
    def roots(m, y):
        spread = m.param("spread", dist.LogNormal(0, 0.3))
        root = m.latent("root", dist.Normal(0.3, spread), shape=3)
        m.observe("y", dist.Normal(root**2, 0.3), y)

    with pytest.warns(pk.SamplingWarning, match="latents have several modes"):
        pk.Model(roots, {"y": [2.0, 1.5, 3.0]}).sample(
            marginalize=True, seed=0, chains=2, warmup=100, draws=300
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::probkit.SamplingWarning")
@pytest.mark.parametrize("marginalize", [False, True])
def test_processes_agree_and_marginalising_normals_is_exact(marginalize):
    model = pk.Model(schools, {"y": Y, "s": S})
    options = {"seed": 0, "chains": 2, "warmup": 100, "draws": 200, "marginalize": marginalize}
    assert_is_schools(posterior := model.sample(**options))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        np.testing.assert_equal(model.sample(executor=pool, **options).vectors, posterior.vectors)


def test_marginalising_needs_latents():
    with pytest.raises(ValueError, match=r"marginalize.*m\.latent"):
        with_parents(entrywise).sample(marginalize=True)
    with pytest.raises(TypeError, match="reparameterize"):
        with_parents(entrywise).sample(reparameterize="no")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::probkit.SamplingWarning")
def test_centred_stochastic_volatility_mixes():
    def volatility(m, y):
        mu, phi = m.param("mu", dist.Cauchy(0, 10)), m.param("phi", dist.Uniform(-1, 1))
        sigma, h = m.param("sigma", dist.HalfCauchy(5)), m.param("h", shape=len(y))
        m.factor("first", dist.Normal(mu, sigma / pk.sqrt(1 - phi**2)).log_prob(h[0]), prior=True)
        m.factor("rest", dist.Normal(mu + phi * (h[:-1] - mu), sigma).log_prob(h[1:]), prior=True)
        m.observe("y", dist.Normal(0, pk.exp(h / 2)), y)

    rng, h = np.random.default_rng(0), np.zeros(1500)
    for t in range(1, 1500):
        h[t] = 0.95 * h[t - 1] + 0.25 * rng.normal()
    model = pk.Model(volatility, {"y": np.exp((h - 1) / 2) * rng.normal(size=1500)})
    summary = model.sample(seed=0, chains=2, warmup=300, draws=500).summary(["mu", "phi", "sigma"])
    assert summary["ess_bulk"].min() > 200 and summary["r_hat"].max() < 1.02
    assert np.all(np.abs(summary["mean"] - [-1, 0.95, 0.25]) < 3.5 * summary["sd"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::probkit.SamplingWarning")
def test_a_reparameterised_model_is_calibrated():
    """Where the truth is drawn from the prior, its rank among the posterior's draws is uniform."""
    response = pk.Variable(np.zeros(10), trainable=False)

    def groups(m, group):
        mu, tau = m.param("mu", dist.Normal(0, 1)), m.param("tau", dist.HalfNormal(1))
        effects = m.latent("effects", dist.Normal(mu, tau), by="group")
        m.observe("y", dist.Poisson(log_rate=effects[group]), response)

    model, ranks = pk.Model(groups, {"group": [0, 1, 1, 2, 2, 2, 3, 3, 3, 3]}), []
    for seed in range(120):
        truth = model.simulate(seed=seed)
        response.assign(truth["y"])
        draws = model.sample(chains=1, warmup=100, draws=245, seed=10_000 + seed).draws
        ranks.append(np.hstack([np.sum(x[0, ::5] < truth[k], axis=0) for k, x in draws.items()]))
    for column in np.transpose(ranks):
        assert stats.chisquare(np.bincount(column // 5, minlength=10)).pvalue > 0.001


def test_a_formulas_well_measured_groups_are_centred():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(30), 10)
    y = rng.poisson(1e4 * np.exp(rng.normal(size=30)[g]))
    model = pk.regression("y ~ 1 + (1 | g)", {"y": y, "g": g}, family="poisson")
    posterior, logs = model.sample(seed=0, chains=2), np.log(y.reshape(30, 10).mean(axis=1))
    assert posterior.stats["n_steps"].mean() < 15 and not posterior.warnings
    found = posterior.draws["Intercept"][..., None] + posterior.draws["(Intercept | g)"]
    np.testing.assert_allclose(found.mean(axis=(0, 1)), logs, atol=1e-3)
    spread = posterior.draws["(sd Intercept | g)"].mean()
    np.testing.assert_allclose(spread, logs.std(ddof=1), rtol=0.06)


def chained(s):
    return pk.linalg.cholesky(pk.exp(-abs(np.arange(6)[:, None] - np.arange(6)) / s))


# From unit normals, a scale, a vector of scales and a factor, to effects shaped (3, 2).
BY_HAND = {
    "scaled": ((3, 2), lambda z, s, v, L: s * z),
    "scaled twice": ((3, 2), lambda z, s, v, L: z * v * s),
    "looked up": ((3, 2), lambda z, s, v, L: s * z[np.array([2, 0, 1])]),
    "on the right": ((3, 2), lambda z, s, v, L: z @ L.T),
    "on the left": ((2, 3), lambda z, s, v, L: (L @ z).T),
    "on the left, scaled": ((2, 3), lambda z, s, v, L: (v[:, None] * (L @ z)).T),
    "transposed, scaled": ((3, 2), lambda z, s, v, L: (L @ z.T).T * v),
    "upper factor": ((3, 2), lambda z, s, v, L: z @ L),
    "one vector": ((6,), lambda z, s, v, L: (chained(s) @ z).reshape(3, 2)),
}


def by_hand(shape, effects, noise=0.1):
    def model(m, y):
        s, v = m.param("s", dist.HalfNormal(1)), m.param("v", dist.HalfNormal(1), shape=2)
        factor = m.param("L", dist.LKJCholesky(2, 2.0))
        own = effects(m.param("z", dist.Normal(), shape=shape), s, v, factor)
        m.observe("y", dist.Normal(own, noise), y)

    return pk.Model(model, {"y": np.arange(6.0).reshape(3, 2)})


@pytest.mark.parametrize("form", BY_HAND)
def test_a_prior_that_was_non_centred_by_hand_is_whitened_too(form):
    maps, rng = Reparameterised(by_hand(*BY_HAND[form]).graph), np.random.default_rng(0)
    z, first = pk.asarray(rng.normal(size=10)), pk.asarray(maps.first_centring(["z"]))
    slope = lambda centring: pk.grad(lambda z: maps.log_density(z, centring)[0])(z)
    x, pulls, _ = maps.evidence(maps.written(z, first)[0], slope(first), first)
    # The data's own precision and pull leave standard normals, whatever the scales are.
    exact = pk.stack([pk.ones(6), pk.full(6, 100.0), pulls + 100 * x])
    np.testing.assert_allclose(np.sort(exact[2]), 100 * np.arange(6), atol=1e-8)
    np.testing.assert_allclose(slope(exact)[4:], -z[4:], atol=1e-8)


@pytest.mark.parametrize(
    "effects",
    [
        lambda z, s, v, L: pk.cumulative_sum(s * z, axis=0),
        lambda z, s, v, L: s * z + z**2,
        lambda z, s, v, L: 2 * z + s,
    ],
)
def test_other_uses_of_unit_normals_stay_as_written(effects):
    assert not Reparameterised(by_hand((3, 2), effects).graph).names


def test_a_predictor_measured_with_error_is_no_scaled_effect():
    def model(m, x, y):
        true = m.latent("true", dist.Normal(), shape=len(x))
        m.observe("x", dist.Normal(true, 0.2), x)
        m.observe("y", dist.Normal(m.param("slope") * true, 1), y)

    x, y = np.random.default_rng(0).normal(size=(2, 30))
    posterior = pk.Model(model, {"x": x, "y": y}).sample(seed=0)
    assert posterior.stats["n_steps"].mean() < 15
    grid = np.linspace(-2, 2, 401)[:, None]
    logs = stats.norm.logpdf(y, grid * x / 1.04, np.sqrt(1 + grid**2 / 26)).sum(axis=1)
    expected = np.average(grid[:, 0], weights=np.exp(logs))
    assert posterior.draws["slope"].mean() == pytest.approx(expected, abs=0.02)


def test_the_weights_of_collinear_columns_take_few_steps():
    def spline(m, y):
        weights = m.latent("w", dist.Normal(0, m.param("s", dist.LogNormal(-1, 0.3))), shape=19)
        m.observe("y", dist.Normal(m.derived("curve", basis @ weights), 0.2), y)

    x = np.linspace(0, 1, 100)
    basis = 10 * np.maximum(x[:, None] - np.arange(19) / 19, 0)
    y = np.random.default_rng(1).normal(np.sin(6 * x), 0.2)
    posterior = pk.Model(spline, {"y": y}).sample(seed=0)
    assert posterior.stats["n_steps"].mean() < 10
    ridge = (0.2 / posterior.draws["s"].mean()) ** 2 * np.eye(19)
    expected = basis @ np.linalg.solve(basis.T @ basis + ridge, basis.T @ y)
    np.testing.assert_allclose(posterior.draws["curve"].mean(axis=(0, 1)), expected, atol=0.01)


@pytest.mark.slow
def test_well_measured_correlated_slopes_take_few_steps():
    rng, g, x = np.random.default_rng(0), np.repeat(np.arange(20), 10), np.tile(np.arange(10.0), 20)
    y = 250 + 25 * rng.normal(size=20)[g] + (10 + 6 * rng.normal(size=20)[g]) * x
    model = pk.regression("y ~ x + (x | g)", {"y": rng.normal(y, 10), "x": x, "g": g})
    posterior = model.sample(seed=0)
    assert posterior.stats["n_steps"].mean() < 15
    np.testing.assert_allclose(posterior.draws["x"].mean(), model.fit().params["x"], atol=0.2)


def test_a_scale_with_gaps_that_the_model_masks_can_be_sampled():
    sizes = np.array([[1, np.nan], [1, 2], [np.nan, 1]])
    effects = lambda z, s, v, L: pk.where(sizes == sizes, z * (s * sizes), 0)
    posterior = by_hand((3, 2), effects).sample(seed=0)
    found = posterior.draws["z"][..., 1, 1] * posterior.draws["s"] * 2
    assert found.mean() == pytest.approx(3, abs=0.02)

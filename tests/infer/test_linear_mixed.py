"""The closed form of linear mixed models, beside dense normals and the general Laplace method."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import probkit as pk
from probkit import distributions as dist
from probkit.infer.fitting.laplace import Marginal
from probkit.infer.fitting.linear_mixed import LinearMixed, NotLinear
from probkit.infer.fitting.sources import RowSource

ROWS = 60
RNG = np.random.default_rng(0)
G, H = RNG.permutation(np.arange(ROWS) % 7), RNG.permutation(np.arange(ROWS) % 4)
X, W = RNG.normal(size=(ROWS, 2)), RNG.uniform(0.5, 2, ROWS)
Y = 1 + X @ [1, -1] + RNG.normal(size=7)[G] + RNG.normal(size=4)[H] + RNG.normal(size=ROWS)
DATA = {"g": G, "h": H, "x": X, "w": W, "y": Y}


def positive(m, name, **options):
    return m.param(name, support=dist.positive, **options)


def unit(m, name="u", by="g", **options):
    return m.latent(name, dist.Normal(), by=by, **options)


def scaled_after(m, g, x, y):
    mean = x @ m.param("b", shape=2) + positive(m, "sd") * unit(m)[g]
    m.observe("y", dist.Normal(mean, positive(m, "s")), y)


def centred_and_crossed(m, g, h, x, y):
    a = m.latent("a", dist.Normal(m.param("mu"), positive(m, "sd")), by="g")
    b = m.latent("b", dist.Normal(0, positive(m, "sds", shape=4)), by="h")
    m.observe("y", dist.Normal(a[g] - b[h] * x[:, 0] / 2, positive(m, "s")), y)


def slopes(m, g, x, y):
    effects = unit(m, shape=2) @ m.param("root", shape=(2, 2)).T
    m.observe("y", dist.Normal(pk.sum(x * effects[g], axis=1), positive(m, "s")), y)


def slopes_by_row(m, g, x, y):
    mean = pk.sum((x @ m.param("root", shape=(2, 2))) * unit(m, shape=2)[g], axis=1)
    m.observe("y", dist.Normal(-mean + m.param("a"), positive(m, "s")), y)


def weighted(m, g, x, w, y):
    mean = m.param("a") + (positive(m, "sd") * unit(m))[g]
    m.observe("y", dist.Normal(mean, positive(m, "s") * w**-0.5), y, weights=w * (x[:, 0] > -1))


def known_scales(m, g, w, y):
    m.observe("y", dist.Normal(m.param("a") + positive(m, "sd") * unit(m)[g], w), y)


def curved_with_priors(m, g, x, y):
    rate, gain = m.param("rate", dist.Normal(0, 1)), m.param("gain", dist.LogNormal(0, 1))
    mean = gain * (pk.exp(rate * x[:, 0]) + positive(m, "sd") * unit(m)[g])
    m.observe("y", dist.Normal(mean, gain), y)
    m.observe("other", dist.Poisson(gain), np.array([1, 3]))


def padded_ridge(m, x, y):
    b = m.latent("b", dist.Normal(0, positive(m, "sd")), shape=1)
    mean = x @ pk.concat([b, pk.ones(1)])
    m.observe("y", dist.Normal(mean.reshape(30, 2), 1.5), y.reshape(30, 2))


LINEAR = [scaled_after, centred_and_crossed, slopes, slopes_by_row, weighted, known_scales]
LINEAR += [curved_with_priors, padded_ridge]
CASES = [(f, ()) for f in LINEAR] + [(scaled_after, ["b"]), (weighted, ["a"])]


@pytest.mark.parametrize(("function", "integrated"), CASES)
def test_it_agrees_with_the_general_method(function, integrated):
    graph = pk.Model(function, DATA).graph
    ours, general = LinearMixed(graph, integrated), Marginal(graph, integrated)
    x = np.random.default_rng(1).normal(0, 0.5, ours.size)
    every = np.eye(ours.size)
    assert_allclose(ours.value(x), general.value(x), 1e-11)
    assert_allclose(ours.log_likelihood(x), general.log_likelihood(x), 1e-11)
    assert_allclose(ours.value_and_grad(x)[1], general.value_and_grad(x)[1], 1e-8, 1e-9)
    assert_allclose(ours.hessian(x, every), general.hessian(x, every), 1e-3, 1e-3)
    for a, b in zip(ours.complete(x, every), general.complete(x, every)):
        assert_allclose(a, b, 1e-8, 1e-9)
    inverses = [o.effects(x).factor.solve(np.eye(ours.count)) for o in (ours, general)]
    assert_allclose(*inverses, 1e-8, 1e-10)


def test_its_value_and_information_are_those_of_a_dense_normal():
    objective = LinearMixed(pk.Model(scaled_after, DATA).graph)
    b, sd, s = np.array([0.5, -1.5]), 0.8, 1.3
    x, shared = np.r_[b, np.log([sd, s])], 1.0 * (G[:, None] == G)
    slopes = [2 * sd**2 * shared, 2 * s**2 * np.eye(ROWS)]
    inverse = np.linalg.inv(covariance := sum(slopes) / 2)
    assert_allclose(objective.value(x), -stats.multivariate_normal(X @ b, covariance).logpdf(Y))
    moves = np.transpose(slopes @ inverse @ (Y - X @ b))
    expected = np.zeros((4, 4))
    expected[:2, :2], expected[2:, 2:] = X.T @ inverse @ X, moves.T @ inverse @ moves / 2
    assert_allclose(objective.information(x), expected, atol=1e-9)
    assert objective.linear.tolist() == [True, True, False, False]


def counts(m, g):
    m.observe("k", dist.Poisson(log_rate=positive(m, "sd") * unit(m)[g]), g)


def bent(m, g, y):
    m.observe("y", dist.Normal(pk.exp(unit(m))[g], positive(m, "s")), y)


def product_of_effects(m, g, h, y):
    m.observe("y", dist.Normal(unit(m)[g] * unit(m, "v", "h")[h], positive(m, "s")), y)


def random_scale(m, g, y):
    m.observe("y", dist.Normal(m.param("a"), 5 + unit(m)[g]), y)


def scale_for_each_level(m, g, h, y):
    m.observe("y", dist.Normal(unit(m)[g], positive(m, "s", shape=4)[h]), y)


def heavy_effects(m, g, y):
    m.observe("y", dist.Normal(m.latent("u", dist.StudentT(4), by="g")[g], positive(m, "s")), y)


def penalised(m, g, y):
    u = unit(m)
    m.factor("ridge", -(u**2))
    m.observe("y", dist.Normal(u[g], positive(m, "s")), y)


@pytest.mark.parametrize(
    "function",
    [
        counts,
        bent,
        product_of_effects,
        random_scale,
        scale_for_each_level,
        heavy_effects,
        penalised,
    ],
)
def test_other_models_take_the_general_route(function):
    graph = pk.Model(function, DATA).graph
    with pytest.raises(NotLinear):
        LinearMixed(graph)
    assert type(RowSource(graph).objective) is Marginal


def test_a_scale_that_is_not_positive_is_ruled_out():
    def model(m, g, y):
        a = m.latent("a", dist.Normal(0, m.param("sd", init=1.0)), by="g")
        m.observe("y", dist.Normal(a[g], m.param("s", init=1.0)), y)

    objective = LinearMixed(pk.Model(model, DATA).graph)
    values = [objective.value(np.array(x, float)) for x in ([1, 1], [-1, 1], [1, -1])]
    assert np.isfinite(values).tolist() == [True, False, False]


def test_a_huge_mean_costs_no_digits():
    table = {"g": G.astype(str), "x": X[:, 0]}
    near, far = (pk.regression("y ~ x + (1 | g)", table | {"y": Y + c}).fit() for c in (0, 1e8))
    assert_allclose(far.log_likelihood, near.log_likelihood, atol=1e-5)
    assert_allclose(far.params["(sd Intercept | g)"], near.params["(sd Intercept | g)"], 1e-5)


def test_reported_effects_have_exact_errors_however_many_are_coupled():
    levels, rng = 150, np.random.default_rng(2)
    g, h, x = np.arange(900) % levels, rng.integers(3, size=900), rng.normal(size=900)
    root, z = np.array([[1.0, 0.0], [0.6, 0.5]]), np.c_[np.ones(900), x]

    def model(m, g, h, z, y):
        effects = m.derived("effects", unit(m, shape=2) @ root.T)
        mean = pk.sum(z * effects[g], axis=1) + unit(m, "v", "h")[h]
        m.observe("y", dist.Normal(mean, 1.0), y)
        m.observe("apart", dist.Normal(m.param("a"), 1.0), np.zeros(1))

    fit = pk.Model(model, {"g": g, "h": h, "z": z, "y": rng.normal(size=900)}).fit()
    design = (np.eye(levels)[g][:, :, None] * (z @ root)[:, None]).reshape(900, -1)
    design = np.c_[design, np.eye(3)[h]]
    covariance = np.linalg.inv(design.T @ design + np.eye(2 * levels + 3))[:-3, :-3]
    mix = np.kron(np.eye(levels), root)
    assert_allclose(fit.stderr["effects"].ravel(), np.sqrt(np.diag(mix @ covariance @ mix.T)))


@pytest.mark.parametrize(("cells", "rtol"), [(2**24, 0.005), (0, 0.2)])
def test_errors_of_predictions_that_cross_many_effects(cells, rtol, monkeypatch):
    monkeypatch.setattr("probkit.infer.fitting.effects._EXACT_CELLS", cells)
    rng, u = np.random.default_rng(0), np.arange(4400) % 220
    v = rng.integers(50, size=4400)
    y = rng.normal(size=220)[u] + rng.normal(size=50)[v] + 0.5 * rng.normal(size=4400)
    fit = pk.regression("y ~ 1 + (1 | u) + (1 | v)", {"u": u, "v": v, "y": y}).fit()
    design = lambda u, v: np.c_[np.ones(len(u)), np.eye(220)[u], np.eye(50)[v]]
    prior = np.repeat([0, *[fit.params[f"(sd Intercept | {g})"] ** -2 for g in "uv"]], [1, 220, 50])
    precision = design(u, v).T @ design(u, v) / fit.params["(scale)"] ** 2 + np.diag(prior)
    u, v = np.divmod(np.arange(220 * 50), 50)
    exact = np.sqrt(np.sum(design(u, v) @ np.linalg.inv(precision) * design(u, v), axis=1))
    _, low, high = fit.predict({"u": u, "v": v}, "confidence")["y"]
    np.testing.assert_allclose((high - low) / 2 / 1.96, exact, rtol)

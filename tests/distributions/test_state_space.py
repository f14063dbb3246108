"""The Kalman filter, against one dense joint normal and against statsmodels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats

import probkit as pk
from probkit.distributions import LinearGaussianStateSpace as StateSpace

T, N, P = 6, 3, 2
TREND = np.array([[1.0, 1.0], [0.0, 1.0]])


def general(seed=0):
    """Every input at once, with correlated noise and a matrix that varies."""
    rng = np.random.default_rng(seed)

    def covariance(*shape):
        x = rng.normal(size=(*shape, shape[-1]))
        return x @ x.swapaxes(-1, -2) + 0.1 * np.eye(shape[-1])

    given = {
        "transition_matrix": 0.5 * rng.normal(size=(N, N)),
        "transition_covariance": covariance(N),
        "observation_matrix": rng.normal(size=(T, P, N)),
        "observation_covariance": covariance(P),
        "initial_mean": rng.normal(size=N),
        "initial_covariance": covariance(N),
        "state_shift": rng.normal(size=(T, N)),
        "state_noise": covariance(T, N),
        "observation_shift": rng.normal(size=(T, P)),
        "measurements": rng.normal(size=(T, 1)),
        "measurement_matrix": rng.normal(size=(1, N)),
        "measurement_covariance": covariance(1),
    }
    y = rng.normal(size=(T, P))
    y[1, 0] = y[3] = y[4, 1] = given["measurements"][[0, 2]] = np.nan
    return given, y


def build(given, **options):
    return StateSpace(T, **given, time_varying=["observation_matrix"], **options)


def joint(g):
    """The mean and covariance of all states, then all observations, then all measurements."""
    powers = [np.linalg.matrix_power(g["transition_matrix"], k) for k in range(T)]
    carry = np.block([[powers[abs(t - s)] * (t >= s) for s in range(T)] for t in range(T)])
    shocks = np.array([g["initial_covariance"]] + [g["transition_covariance"]] * (T - 1))
    shifts = g["state_shift"] + np.outer(np.arange(T) == 0, g["initial_mean"])
    views = [np.eye(T * N), linalg.block_diag(*g["observation_matrix"])]
    view = np.vstack([*views, np.kron(np.eye(T), g["measurement_matrix"])]) @ carry
    noise = [g["observation_covariance"]] * T + [g["measurement_covariance"]] * T
    covariance = view @ linalg.block_diag(*shocks + g["state_noise"]) @ view.T
    offsets = np.r_[np.zeros(T * N), g["observation_shift"].ravel(), np.zeros(T)]
    return view @ shifts.ravel() + offsets, covariance + linalg.block_diag(0 * views[0], *noise)


def given_values(g, y, measurements):
    mean, covariance = joint(g)
    values = np.r_[np.full(T * N, np.nan), y.ravel(), measurements.ravel()]
    seen = ~np.isnan(values)
    gain = np.linalg.solve(covariance[seen][:, seen], covariance[seen]).T
    return mean + gain @ (values - mean)[seen], covariance - gain @ covariance[seen]


def block(moments, start, size):
    return moments[0][start : start + size], moments[1][start : start + size, start : start + size]


def test_against_a_dense_normal(maybe_jit):
    g, y = general()
    d, m = build(g), g["measurements"]
    log_prob, filtered, smoothed = maybe_jit(lambda d: (d.log_prob(y), d.filter(y), d.smooth(y)))(d)
    mean, covariance = block(given_values(g, y * np.nan, m), T * N, T * P)
    seen = ~np.isnan(y.ravel())
    expected = stats.multivariate_normal(mean[seen], covariance[seen][:, seen])
    assert_allclose(log_prob, expected.logpdf(y.ravel()[seen]), rtol=1e-11)
    for t in range(T):
        past = np.where(np.arange(T)[:, None] <= t, 1, np.nan)
        for found, data in [(filtered, (y * past, m * past)), (smoothed, (y, m))]:
            for ours, theirs in zip(found, block(given_values(g, *data), t * N, N)):
                assert_allclose(ours[t], theirs, rtol=1e-9, atol=1e-11)


def test_draws_moments_and_forecasts():
    g, y = general(1)
    d = build(g)
    mean, covariance = block(given_values(g, y * np.nan, g["measurements"]), T * N, T * P)
    assert_allclose(d.mean().ravel(), mean)
    assert_allclose(d.variance().ravel(), np.diag(covariance))
    x = d.sample(4000, seed=0).numpy().reshape(4000, -1)
    white = np.linalg.solve(np.linalg.cholesky(covariance), (x - mean).T)
    assert abs(white.mean(1)).max() < 0.07 and abs(np.cov(white) - np.eye(T * P)).max() < 0.09
    forecast, y[4:] = d.forecast(y[:4], 2), np.nan
    for step in range(2):
        expected = block(given_values(g, y, g["measurements"]), T * N + (4 + step) * P, P)
        for ours, theirs in zip(forecast, expected):
            assert_allclose(ours[step], theirs)
    with pytest.raises(ValueError, match="future inputs"):
        d.forecast(y, 1)


def test_a_diffuse_start_is_the_limit_of_a_vague_one():
    g, y = general(2)
    g = {name: x for name, x in g.items() if not name.startswith("measurement")}
    exact, size = build(g, diffuse=[True, False, True]), 1e9
    vague = build(g | {"initial_covariance": g["initial_covariance"] + np.diag([size, 0, size])})
    assert_allclose(exact.log_prob(y), vague.log_prob(y) + np.log(2 * np.pi * size), rtol=1e-6)
    for ours, theirs in zip(exact.smooth(y), vague.smooth(y)):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


def test_a_trend_against_statsmodels():
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    y = np.random.default_rng(3).normal(size=30).cumsum()
    y[[1, 7, 8]] = np.nan
    theirs = UnobservedComponents(y, "lltrend", use_exact_diffuse=True).smooth([0.5, 0.3, 0.1])
    d = StateSpace(30, TREND, [0.3, 0.1], [1, 0], 0.5)
    assert_allclose(d.log_prob(y), theirs.llf + np.log(2 * np.pi))
    assert_allclose(d.log_prob(y + 1e9), d.log_prob(y), rtol=1e-7)
    assert_allclose(d.smooth(y).mean, theirs.smoothed_state.T)
    assert_allclose(d.smooth(y).covariance, theirs.smoothed_state_cov.T)
    forecast = theirs.get_forecast(4)
    assert_allclose(d.forecast(y, 4).mean, forecast.predicted_mean)
    assert_allclose(d.forecast(y, 4).stddev, forecast.se_mean)
    assert_array_equal(np.isinf(d.filter(y).stddev[:3]), [[0, 1], [1, 1], [0, 0]])
    with pytest.raises(ValueError, match="diffuse start"):
        d.sample()


def test_singular_noise_against_an_arma_model():
    from statsmodels.tsa.statespace.sarimax import SARIMAX

    y = np.random.default_rng(4).normal(size=25)
    y[5] = np.nan
    theirs = SARIMAX(y, order=(2, 0, 1), tolerance=0).smooth([0.5, -0.3, 0.4, 1.5])
    shock = 1.5 * np.outer([1, 0.4], [1, 0.4])
    d = StateSpace(25, [[0.5, 1], [-0.3, 0]], shock, [1, 0], 0, initial_covariance="stationary")
    assert_allclose(d.log_prob(y), theirs.llf)
    assert_allclose(d.smooth(y).mean, theirs.smoothed_state.T, atol=1e-7)


def test_derivatives():
    y = np.array([1.0, np.nan, 2.5, 2.0, 4.0])

    def f(a, q, h):
        return StateSpace(5, a * TREND, q, [1, 0], h).log_prob(y)

    pk.testing.check_grads(f, (0.9, np.array([0.3, 0.1]), 0.5))


def test_covariances_stay_positive_in_float32():
    single = np.float32
    d = StateSpace(
        500, single(TREND), single([1e-12, 1e-14]), single([1, 1]), single(1e-8),
        initial_covariance=single(1e8),
    )  # fmt: skip
    y = single(np.arange(500) * 1e-3)
    for covariance in d.filter(y).covariance.numpy(), d.smooth(y).covariance.numpy():
        assert covariance.dtype == single
        assert_array_equal(covariance, covariance.swapaxes(1, 2))
        assert (np.linalg.eigvalsh(covariance.astype(float)) > 0).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation_matrix": [1, 0, 0]}, "observation_matrix of shape .* does not fit"),
        ({"state_shift": np.zeros((4, 2))}, "an axis of 5 steps"),
        ({"observation_covariance": -1}, "observation_covariance must be non-negative"),
        ({"initial_covariance": "stationary"}, "must be stable"),
        ({"diffuse": [True, False]}, "initial_covariance is needed"),
        ({"measurements": np.zeros((5, 2))}, "given together"),
        ({"time_varying": ["transition"]}, "not a matrix given here"),
    ],
)
def test_bad_input(change, message):
    given = {"transition_matrix": TREND, "transition_covariance": 1, "observation_matrix": [1, 0]}
    with pytest.raises(ValueError, match=message):
        StateSpace(5, **given | {"observation_covariance": 1} | change)


def local_level(m, flow):
    observation = m.param("var_observation", support=pk.distributions.positive)
    level = m.param("var_level", support=pk.distributions.positive)
    m.observe("flow", StateSpace(len(flow), 1, level, 1, observation), flow)


def test_the_nile(reference):
    flow = np.loadtxt(reference / "classic" / "Nile.csv", delimiter=",", skiprows=1)[:, 1]
    fit = pk.Model(local_level, {"flow": flow}).fit()
    assert fit.converged
    assert_allclose(
        [fit.params["var_observation"], fit.params["var_level"]], [15099, 1469.1], rtol=1e-4
    )
    assert_allclose(fit.log_likelihood, -632.54563, rtol=1e-7)


def test_a_fit_with_missing_observations():
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    rng = np.random.default_rng(5)
    flow = rng.normal(size=80).cumsum() + rng.normal(size=80)
    flow[20:30] = np.nan
    fit = pk.Model(local_level, {"flow": flow}).fit()
    theirs = UnobservedComponents(flow, "llevel", use_exact_diffuse=True).fit(disp=False)
    assert_allclose(
        [fit.params["var_observation"], fit.params["var_level"]], theirs.params, rtol=1e-3
    )


def harmonics(period, count):
    turn = lambda w: [[np.cos(w), np.sin(w)], [-np.sin(w), np.cos(w)]]
    blocks = [turn(2 * np.pi * j / period) for j in range(1, count + 1)]
    noise = np.r_[0.1, 0.01, np.full(2 * count, 0.001)]
    return linalg.block_diag(TREND, *blocks), noise, np.tile([1.0, 0], count + 1)


def seasons(period):
    seasonal = np.vstack([-np.ones(period - 1), np.eye(period - 2, period - 1)])
    noise, seen = np.zeros((2, period + 1))
    noise[:3], seen[[0, 2]] = [0.1, 0.01, 0.05], 1
    return linalg.block_diag(TREND, seasonal), noise, seen


@pytest.mark.parametrize("seed", [2, 4])
@pytest.mark.parametrize("make", [lambda: seasons(12), lambda: harmonics(12, 5)])
def test_seasonal_models_with_gaps_against_least_squares(make, seed):
    (transition, noise, seen), rng = make(), np.random.default_rng(seed)
    y, n = rng.normal(size=60), len(noise)
    y[rng.random(60) < 0.2] = np.nan
    states = [np.eye(n, 60 * n)]  # In terms of the first state, and of unit shocks.
    for t in range(1, 60):
        states.append(transition @ states[-1] + np.sqrt(noise)[:, None] * np.eye(n, 60 * n, t * n))
    design, known = (seen @ states)[y == y], y[y == y]
    precision = design.T @ design + np.diag(np.arange(60 * n) >= n)
    best = np.linalg.solve(precision, design.T @ known)
    fit = np.linalg.slogdet(precision)[1] + known @ (known - design @ best)
    d = StateSpace(60, transition, noise, seen, 1.0)
    assert_allclose(d.log_prob(y), -(fit + (len(known) - n) * np.log(2 * np.pi)) / 2)
    assert_allclose(d.smooth(y).mean, states @ best, atol=1e-8)


def test_a_diffuse_start_that_has_no_digits_left_is_refused():
    with pytest.raises(ValueError, match="wide initial_covariance"):
        StateSpace(104, *harmonics(52, 5), 1.0).log_prob(np.zeros(104))


@pytest.mark.parametrize("units", [1e5, 1e9])
def test_a_large_regressor_that_repeats_at_the_start(units):
    rng = np.random.default_rng(0)
    design, y = np.c_[np.ones(30), np.r_[[1.37] * 3, 1 + rng.random(27)]], rng.normal(size=30)
    seen = design * [1, units]
    d = StateSpace(30, np.eye(2), 0.0, seen, 1.0, time_varying=["observation_matrix"])
    fit = np.linalg.slogdet(design.T @ design)[1] + np.linalg.lstsq(design, y)[1][0]
    assert_allclose(d.log_prob(y), -(fit + 28 * np.log(2 * np.pi)) / 2 - np.log(units))

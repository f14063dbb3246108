"""The Kalman filter, against one dense joint normal and against statsmodels."""

import mpmath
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_derivatives():
    y = np.array([1.0, np.nan, 2.5, 2.0, 4.0])

    def f(a, q, h):
        return StateSpace(5, a * TREND, q, [1, 0], h).log_prob(y)

    pk.testing.check_grads(f, (0.9, np.array([0.3, 0.1]), 0.5))


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_nile(reference):
    flow = np.loadtxt(reference / "classic" / "Nile.csv", delimiter=",", skiprows=1)[:, 1]
    fit = pk.Model(local_level, {"flow": flow}).fit()
    assert fit.converged
    assert_allclose(
        [fit.params["var_observation"], fit.params["var_level"]], [15099, 1469.1], rtol=1e-4
    )
    assert_allclose(fit.log_likelihood, -632.54563, rtol=1e-7)


@pytest.mark.slow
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


def least_squares(transition, noise, seen, scatter, y):
    """The log density, and the states' means and variances, by dense generalised least squares."""
    n, size, known = len(noise), len(y), y == y
    states = [np.eye(n, size * n)]  # In terms of the first state, and of unit shocks.
    for t in range(1, size):
        shocks = np.sqrt(noise)[:, None] * np.eye(n, size * n, t * n)
        states.append(transition @ states[-1] + shocks)
    first, shocks = np.split(np.array(states), [n], axis=2)
    moved = (seen @ shocks)[known]
    root = np.linalg.cholesky(moved @ moved.T + scatter * np.eye(len(moved)))
    design, moved, y = (np.linalg.solve(root, x) for x in ((seen @ first)[known], moved, y[known]))
    left, values, right = np.linalg.svd(design, full_matrices=False)
    rank = np.sum(values > 1e-12)
    left, inverse = left[:, :rank], right[:rank].T / values[:rank]
    residual, gain = y - left @ (left.T @ y), shocks @ moved.T
    volume = np.log(np.diag(root)).sum() + np.log(values[:rank]).sum()
    log_prob = -volume - (residual @ residual + (len(y) - rank) * np.log(2 * np.pi)) / 2
    spread = (first - gain @ design) @ inverse
    variance = np.sum(shocks**2, 2) - np.sum(gain**2, 2) + np.sum(spread**2, 2)
    return log_prob, gain @ y + spread @ (left.T @ y), variance


def with_gaps(size, seed=2):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(size) < 0.2, np.nan, rng.normal(size=size))


@pytest.mark.parametrize(
    ("model", "scatter", "size"),
    [
        (seasons(12), 1.0, 60),
        (harmonics(12, 5), 1.0, 60),
        (harmonics(52, 3), 1.0, 104),
        (harmonics(52, 10), 1.0, 104),
        (harmonics(52, 4), 0.0, 104),
        (harmonics(365, 2), 1.0, 200),
    ],
)
@pytest.mark.slow
def test_seasonal_models_with_gaps_against_least_squares(model, scatter, size):
    y, d = np.r_[np.nan, with_gaps(size - 1)], StateSpace(size, *model, scatter)
    log_prob, mean, variance = least_squares(*model, scatter, y)
    assert_allclose(d.log_prob(y), log_prob, rtol=1e-9)
    assert_allclose(d.smooth(y).mean, mean, rtol=1e-7, atol=1e-7)
    assert_allclose(d.smooth(y).stddev ** 2, variance, rtol=1e-6)
    _, mean, variance = least_squares(*model, scatter, np.r_[y[:-20], np.full(20, np.nan)])
    assert_allclose(d.filter(y).mean[-21], mean[-21], rtol=1e-6, atol=1e-7)
    assert_allclose(d.filter(y).stddev[-21] ** 2, variance[-21], rtol=1e-6)
    assert_allclose(d.forecast(y[:-20], 20).mean, mean[-20:] @ model[2], rtol=1e-6, atol=1e-7)


@pytest.mark.slow
def test_derivatives_and_batches_of_a_weekly_model(maybe_jit):
    (transition, noise, seen), y = harmonics(52, 3), with_gaps(70)

    def f(scales):
        noises = scales[..., :1, None] * np.diag(noise), scales[..., 1:, None]
        return StateSpace(70, transition, noises[0], seen, noises[1]).log_prob(y)

    scales = np.array([[1.0, 0.5], [3.0, 2.0]])
    expected = [least_squares(transition, q * noise, seen, h, y)[0] for q, h in scales]
    assert_allclose(maybe_jit(f)(scales), expected)
    change = lambda step: (f(scales + step) - f(scales - step)) / 2e-6
    gradient = maybe_jit(pk.grad(lambda scales: f(scales).sum()))(scales)
    assert_allclose(gradient.T, [change(step) for step in 1e-6 * np.eye(2)], rtol=1e-5)


def test_the_gradient_where_the_first_errors_have_no_variance_of_their_own():
    y, variances = with_gaps(20), np.array([0.0, 0.0, 1.0])
    f = lambda v: StateSpace(20, TREND, v[1:], [1, 0], v[0]).log_prob(y)
    differences = [(f(variances + step) - f(variances)) / 1e-8 for step in 1e-8 * np.eye(3)]
    assert_allclose(pk.grad(f)(variances), differences, rtol=1e-5)


@pytest.mark.slow
def test_states_that_the_series_cannot_tell_apart():
    y = with_gaps(30)
    model = np.diag([1, 1, 0.5]), np.array([0.1, 0.2, 1]), np.array([1, 3.0, 1])
    d, (log_prob, mean, _) = StateSpace(30, *model, 1.0), least_squares(*model, 1.0, y)
    assert_allclose(d.log_prob(y), log_prob)
    assert_allclose(d.smooth(y).mean, mean * [np.nan, np.nan, 1])
    assert np.isfinite(d.forecast(y, 2).stddev).all()

    def f(seen):
        d = StateSpace(30, *model[:2], seen, 1.0)
        return d.log_prob(y) + d.filter(y).mean[10:, 2].sum()

    steps = 1e-6 * np.eye(3)
    change = [(f(model[2] + step) - f(model[2] - step)) / 2e-6 for step in steps]
    assert_allclose(pk.grad(f)(model[2]), change, rtol=1e-5)


def test_two_trends_that_a_long_series_cannot_tell_apart():
    y, noise = with_gaps(3000), np.array([0.1, 1.0])
    one = StateSpace(3000, TREND, noise * (1 + 1.7**2), [1, 0], 1.0)
    two = StateSpace(3000, np.kron(np.eye(2), TREND), np.tile(noise, 2), [1, 0, 1.7, 0], 1.0)
    assert_allclose(two.log_prob(y), one.log_prob(y) - np.log(1 + 1.7**2), rtol=1e-6)


@pytest.mark.parametrize("gap", [33, 60])
def test_a_diffuse_state_that_decays_before_it_is_seen(gap):
    y, model = with_gaps(30), (np.diag([1, 0.5]), [0.3, 1], [1, 1], 1.0)
    late = np.r_[np.full(gap, np.nan), y]
    short, long = StateSpace(30, *model), StateSpace(30 + gap, *model)
    assert_allclose(long.log_prob(late), short.log_prob(y) + gap * np.log(2))
    assert_allclose(long.smooth(late).mean[gap:], short.smooth(y).mean)
    assert_allclose(long.forecast(late, 2).stddev, short.forecast(y, 2).stddev)


@pytest.mark.parametrize(("period", "count"), [(365, 5), (8766, 3)])
def test_a_diffuse_start_that_has_no_digits_left_is_refused(period, count):
    d, y = StateSpace(40, *harmonics(period, count), 1.0), np.zeros(40)
    for method in d.log_prob, d.smooth, lambda y: d.forecast(y, 1):
        with pytest.raises(ValueError, match="give an initial_covariance"):
            method(y)
    assert np.isinf(d.filter(y).stddev).all()


@pytest.mark.slow
def test_a_model_with_no_noise_at_all():
    (transition, _, seen), first = seasons(12), np.random.default_rng(0).normal(size=13)
    states = np.array([np.linalg.matrix_power(transition, t) @ first for t in range(60)])
    d, y = StateSpace(60, transition, 0.0, seen, 0.0), states @ seen
    assert_allclose(d.smooth(y).mean, states, atol=1e-10)
    assert_allclose(d.log_prob(y), -2 * np.log(12))
    assert d.log_prob(y + (np.arange(60) == 40)) == -np.inf


def test_smoothing_through_a_singular_transition():
    y, transition = with_gaps(8), np.array([[0, 0, 0.3], [0, 0, -0.7], [0.2, 0.9, 0.4]])
    model = transition, np.array([0, 0, 1.0]), np.array([1, 0.5, 0])
    smoothed = StateSpace(8, *model, 1.0).smooth(y)
    _, mean, variance = least_squares(*model, 1.0, y)
    assert_allclose(smoothed.mean, mean)
    assert_allclose(smoothed.stddev**2, variance)


@pytest.mark.parametrize("units", [1e5, 1e9])
def test_a_large_regressor_that_repeats_at_the_start(units):
    rng = np.random.default_rng(0)
    design, y = np.c_[np.ones(30), np.r_[[1.37] * 3, 1 + rng.random(27)]], rng.normal(size=30)
    seen = design * [1, units]
    d = StateSpace(30, np.eye(2), 0.0, seen, 1.0, time_varying=["observation_matrix"])
    fit = np.linalg.slogdet(design.T @ design)[1] + np.linalg.lstsq(design, y)[1][0]
    assert_allclose(d.log_prob(y), -(fit + 28 * np.log(2 * np.pi)) / 2 - np.log(units))


def precisely(transition, noise, seen, scatter, y, prior=None, jumps=None):
    """The log density, and the filtered and smoothed means and variances (time, 2, n), by the
    textbook's recursions in 700 digits, by default from a variance of 1e200 that `y` reveals.
    `jumps` are the variances of a `state_noise`, which must be zero at first."""
    exact = np.vectorize(mpmath.mpf, otypes=[object])
    with mpmath.workdps(700):
        a, noise, seen = exact(transition), np.diag(exact(noise)), exact(np.atleast_2d(seen))
        diffuse, prior, n = prior is None, mpmath.mpf(prior or 1e200), len(a)
        mean, covariance = exact(np.zeros(n)), exact(np.eye(n)) * prior
        log_prob, filtered, predicted = diffuse * n * mpmath.log(2 * mpmath.pi * prior) / 2, [], []
        jumps = exact(np.zeros((len(y), n)) if jumps is None else jumps)
        for values, jump in zip(y.reshape(len(y), -1), np.roll(jumps, -1, axis=0)):
            for z, value in zip(seen[values == values], values[values == values]):
                error, cross = value - z @ mean, covariance @ z
                variance = z @ cross + scatter
                log_prob -= (mpmath.log(2 * mpmath.pi * variance) + error**2 / variance) / 2
                mean = mean + cross * (error / variance)
                covariance = covariance - np.outer(cross, cross / variance)
            filtered.append((mean, covariance))
            mean, covariance = a @ mean, a @ covariance @ a.T + noise + np.diag(jump)
            predicted.append((mean, covariance))
        smoothed = [filtered[-1]]
        for (mean, covariance), ahead in zip(filtered[-2::-1], predicted[-2::-1]):
            regular = mpmath.matrix(ahead[1].tolist()) + mpmath.eye(n) * 1e-200
            gain = covariance @ a.T @ np.array((regular**-1).tolist())
            moves = [x - y for x, y in zip(smoothed[0], ahead)]
            smoothed.insert(0, (mean + gain @ moves[0], covariance + gain @ moves[1] @ gain.T))
    rounded = lambda moments: np.array([(m, np.diag(c)) for m, c in moments], float)
    return float(log_prob), rounded(filtered), rounded(smoothed)


def damped(rate):
    return np.array([[1, 1], [0, rate]])


def after_a_gap(gap):
    return np.r_[np.full(gap, np.nan), np.sin(np.arange(15.0))]


LATE_SERIES = np.c_[np.cos(np.arange(55.0)), after_a_gap(40)]


@pytest.mark.parametrize(
    ("transition", "noise", "seen", "scatter", "y"),
    [
        (damped(0.5), [1, 1], [1, 0], 1.0, after_a_gap(33)),
        (damped(1e-10), [1, 1], [1, 0], 1.0, after_a_gap(3)),
        (damped(0.1), [1, 1], [1, 0], 0.0, after_a_gap(33)),
        ([[1.5, -0.5], [1, 0]], [1, 0], [1, 0], 0.0, after_a_gap(60)),
        (linalg.block_diag(damped(0.5), -1), [1, 1, 1], [1, 0, 1], 1.0, after_a_gap(60)),
        (linalg.block_diag(1, damped(0.5)), [1, 1, 1], [[1, 0, 0], [0, 1, 0]], 1.0, LATE_SERIES),
    ],
)
@pytest.mark.slow
def test_states_that_decay_over_a_long_gap(transition, noise, seen, scatter, y):
    log_prob, filtered, smoothed = precisely(transition, noise, seen, scatter, y)
    d = StateSpace(len(y), transition, noise, seen, scatter)
    assert_allclose(d.log_prob(y), log_prob, rtol=1e-11)
    for ours, theirs in (d.filter(y), filtered), (d.smooth(y), smoothed):
        unknown = (theirs is filtered) & (theirs[:, 1] > 1e30)
        assert_allclose(ours.mean, np.where(unknown, np.nan, theirs[:, 0]), atol=1e-9)
        assert_allclose(ours.stddev**2, np.where(unknown, np.inf, theirs[:, 1]), atol=1e-9)


@pytest.mark.parametrize("gap", [12, 60, 200, 2000])
@pytest.mark.slow
def test_a_gap_before_a_damped_trend_adds_only_the_volume_that_it_loses(gap, maybe_jit):
    def log_prob(rate, y):
        transition = np.array([[1, 1], [0, 0]]) + rate * np.diag([0, 1])
        return StateSpace(len(y), transition, 1, [1, 0], 1).log_prob(y)

    f = pk.value_and_grad(log_prob)
    value, slope = f(0.5, after_a_gap(0))
    expected = value + gap * np.log(2), slope - gap / 0.5
    assert_allclose(maybe_jit(f)(0.5, after_a_gap(gap)), expected, rtol=1e-10)


@pytest.mark.slow
def test_smoothed_states_that_overflow_in_a_gap_are_nan():
    smoothed = lambda y: StateSpace(len(y), damped(0.5), 1, [1, 0], 1).smooth(y).mean.numpy()
    late = smoothed(after_a_gap(2000))
    assert_allclose(late[2000:], smoothed(after_a_gap(0)))
    assert np.isnan(late[:1400]).all()


@pytest.mark.slow
def test_a_batch_in_which_only_some_states_decay():
    y, transitions = after_a_gap(40), np.array([damped(0.5), damped(1)])
    d = StateSpace(len(y), transitions, 1, [1, 0], 1)
    found = d.log_prob(y), d.filter(y).mean, d.smooth(y).mean
    for transition, log_prob, filtered, smoothed in zip(transitions, *found):
        expected = precisely(transition, [1, 1], [1, 0], 1, y)
        assert_allclose(log_prob, expected[0])
        assert_allclose(filtered[41:], expected[1][41:, 0])
        assert_allclose(smoothed, expected[2][:, 0])


@pytest.mark.slow
def test_states_that_decay_over_a_gap_and_are_never_told_apart():
    y, share = after_a_gap(40), 1 + 3**2
    d = StateSpace(len(y), np.diag([1, 0.5, 0.5]), 1, [1, 1, 3], 1)
    log_prob, _, smoothed = precisely(np.diag([1, 0.5]), [1, share], [1, 1], 1, y)
    assert_allclose(d.log_prob(y), log_prob - np.log(share) / 2)
    assert_allclose(d.smooth(y).mean, smoothed[:, 0, :1] * [1, np.nan, np.nan])


@pytest.mark.parametrize("gap", [0, 20])
def test_rounding_does_not_reveal_a_hidden_direction_that_decays(gap):
    y, seen = np.r_[np.cos(np.arange(20.0)), after_a_gap(gap)], np.array([0.7, 1])
    # What is seen of these two states is a random walk.
    d, walk = StateSpace(len(y), damped(0.3), 1, seen, 1), StateSpace(len(y), 1, seen @ seen, 1, 1)
    assert_allclose(d.log_prob(y), walk.log_prob(y) - np.log(seen @ seen) / 2)


def test_a_quarter_turn_between_states_in_unlike_units():
    turn = harmonics(4, 1)[0][2:, 2:] * [[1, 1e4], [1e-4, 1]]
    d = StateSpace(3, turn, 0, [1, 0], 1, initial_covariance=[0, 1], diffuse=[True, False])
    assert_allclose(d.filter(np.full(3, np.nan)).stddev, [[np.inf, 1], [1e4, np.inf], [np.inf, 1]])


@pytest.mark.slow
def test_second_derivatives_behind_a_long_gap():
    def curvature(y):
        transition = lambda rate: np.array([[1, 1], [0, 0]]) + rate * np.diag([0, 1])
        f = lambda rate: StateSpace(len(y), transition(rate), 1, [1, 0], 1).log_prob(y)
        return pk.grad(pk.grad(f))(0.5)

    assert_allclose(curvature(after_a_gap(60)), curvature(after_a_gap(0)) + 60 / 0.5**2)


@pytest.mark.parametrize("gap", [50, 100])
def test_states_before_a_gap_in_the_middle_of_a_series(gap):
    y = np.r_[1.0, after_a_gap(gap)]
    model = linalg.block_diag(1, [[0.7, -0.1], [1, 0]]), [1, 1, 0], [1, 1, 0], 1.0
    d = StateSpace(len(y), *model)
    log_prob, _, smoothed = precisely(*model, y)
    assert_allclose(d.log_prob(y), log_prob)
    assert_allclose(d.smooth(y).mean, smoothed[:, 0], rtol=1e-6)
    assert_allclose(d.smooth(y).stddev ** 2, smoothed[:, 1], rtol=1e-6)


def test_a_smoothed_state_that_cancels_over_a_gap_is_unknown():
    # With no noise, the first value of the second series is all in the last digits of later ones.
    transition, seen = linalg.block_diag(1, damped(0.5)), np.array([[1, 0, 0], [0, 1, 0]])
    states = np.array([np.linalg.matrix_power(transition, t) @ [0.3, 0.7, 1.1] for t in range(70)])
    y = states @ seen.T
    y[:60, 1] = np.nan
    mean = StateSpace(70, transition, 0, seen, 0).smooth(y).mean.numpy()
    known = ~np.isnan(mean)
    assert known[35:].all() and known[:, 0].all() and not known[0, 1:].any()
    assert_allclose(mean[known], states[known], atol=1e-6)


def test_exact_values_behind_a_gap_leave_no_variance_beside_a_noisy_series():
    transition, seen = linalg.block_diag(1, damped(0.5)), np.array([[1, 0, 0], [0, 1, 0]])
    states = np.array([np.linalg.matrix_power(transition, t) @ [0.3, 0.7, 1.1] for t in range(30)])
    y = np.c_[with_gaps(30), np.where(np.arange(30) < 22, np.nan, states[:, 1])]
    smoothed = StateSpace(30, transition, [1, 0, 0], seen, [1, 0]).smooth(y)
    assert_allclose(smoothed.mean[:, 1:], states[:, 1:], atol=1e-7)
    assert_allclose(smoothed.stddev[:, 1:], 0, atol=1e-7)


ARIMA = np.array([[1.5, -0.5], [1, 0]])
DENSE = np.array([[0.6, -0.3, 0.2], [0.4, 0.5, -0.1], [0.3, 0.2, 0.1]])


@pytest.mark.parametrize("prior", [None, 1.0, 1e6])
@pytest.mark.parametrize("transition", [ARIMA, DENSE])
@pytest.mark.slow
def test_smoothing_states_that_decay_with_no_noise(transition, prior, maybe_jit):
    y, n = with_gaps(60), len(transition)
    model = transition, np.zeros(n), np.eye(n)[0], 0.7
    smoothed = maybe_jit(StateSpace(60, *model, initial_covariance=prior).smooth)(y)
    expected = precisely(*model, y, prior)[2]
    assert_allclose(smoothed.mean, expected[:, 0], rtol=1e-7, atol=1e-8)
    assert_allclose(smoothed.stddev**2, expected[:, 1], rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize(("prior", "gap", "error"), [(1e10, 0, 1e-12), (1.0, 500, 1e-9)])
def test_smoothing_where_the_filter_is_far_less_certain(prior, gap, error):
    y, model = np.r_[with_gaps(5), after_a_gap(gap)], (TREND, [0.3, 0.1], [1, 0], 0.7)
    smoothed = StateSpace(len(y), *model, initial_covariance=prior).smooth(y)
    expected = precisely(*model, y, prior)[2]
    assert_allclose(smoothed.mean, expected[:, 0], rtol=error, atol=error)
    assert_allclose(smoothed.stddev**2, expected[:, 1], rtol=error)


@pytest.mark.slow
def test_a_known_state_that_would_explode_leaves_the_others_smoothed():
    y, level = with_gaps(1200), StateSpace(1200, 1, 0.3, 1, 0.7, initial_covariance=1)
    both = StateSpace(1200, [1, 2], [0.3, 0], [1, 1], 0.7, initial_covariance=[1, 0])
    for ours, theirs in zip(pk.jit(both.smooth)(y)[::2], pk.jit(level.smooth)(y)[::2]):
        assert_allclose(ours, theirs * np.array([1, 0]))


@pytest.mark.slow
def test_a_long_straight_line_is_smoothed_as_a_regression():
    y, design = np.sin(np.arange(10_000.0)), np.c_[np.ones(10_000), np.arange(10_000)]
    smoothed = pk.jit(StateSpace(len(y), TREND, 0, [1, 0], 1).smooth)(y)
    assert_allclose(smoothed.mean[0], np.linalg.lstsq(design, y)[0], rtol=1e-7)
    assert_allclose(smoothed.covariance[0], np.linalg.inv(design.T @ design), rtol=1e-9)


@pytest.mark.parametrize(("prior", "gap"), [(None, 0), (None, 15), (1e6, 0)])
@pytest.mark.slow
def test_derivatives_of_smoothed_states(prior, gap):
    y, at = after_a_gap(gap), np.array([0.5, 0.0, 0.7])
    model = lambda v: (
        np.array([[1, 1], [0, 0]]) + v[0] * np.diag([0, 1]),
        v[1] * np.ones(2),
        [1, 0],
        v[2],
    )

    def first(v):
        smoothed = StateSpace(len(y), *model(v), initial_covariance=prior).smooth(y)
        return smoothed.mean[0].sum() + smoothed.covariance[0, 0, 0] + smoothed.covariance[0, 1, 1]

    exactly = lambda v: precisely(*model(v), y, prior)[2][0].sum()
    expected = [(exactly(at + step) - exactly(at - step)) / 2e-7 for step in 1e-7 * np.eye(3)]
    assert_allclose(pk.jit(pk.grad(first))(at), expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("period", "count"), [(52, 3), (365, 1), (365, 2)])
def test_harmonics_with_no_noise_at_all(period, count):
    transition, _, seen = harmonics(period, count)
    n, powers = len(seen), np.array([np.linalg.matrix_power(transition, t) for t in range(60)])
    states = powers @ np.random.default_rng(0).normal(size=n)
    d, y = StateSpace(60, transition, 0.0, seen, 0.0), states @ seen
    log_prob = precisely(transition, np.zeros(n), seen, 0.0, y[:n])[0]
    assert_allclose(d.log_prob(y), log_prob)
    assert_allclose(d.smooth(y).mean, states, atol=1e-5)
    assert_allclose(d.forecast(y[:50], 10).mean, y[50:], atol=1e-6)
    assert d.log_prob(y + (np.arange(60) == 40)) == -np.inf


def test_exact_values_whose_own_rounding_could_make_them_impossible_are_refused():
    transition, _, seen = harmonics(365, 2)
    y = np.array([seen @ np.linalg.matrix_power(transition, t) @ seen for t in range(60)])
    y[40] *= 1 + 1e-6
    with pytest.raises(ValueError, match="give an initial_covariance"):
        StateSpace(60, transition, 0.0, seen, 0.0).log_prob(y)


WIDE_MODELS = {
    "trend": (TREND, [0.3, 0.1], [1, 0], 0.7),
    "seasons": (*seasons(4), 0.7),
    "nearly collinear": (*harmonics(52, 1), 0.7),
    "exact": (ARIMA, [1, 0], [1, 0.4], 0.0),
    "never told apart": (np.diag([1, 1, 0.5]), [0.1, 0.2, 1], [1, 3, 1], 0.7),
    "vector": (DENSE, [1, 0.5, 0], [[1, 0.3, 0], [1, 0.3, 0], [0.2, 1, -1]], 0.7),
}


@pk.jit
def everything(d, y):
    return d.log_prob(y), d.filter(y), d.smooth(y)


def assert_precise(found, expected):
    """Means are compared on the scale of their deviations."""
    assert_allclose(found[0], expected[0], rtol=1e-11)
    for ours, theirs in zip(found[1:], expected[1:]):
        deviation = np.sqrt(theirs[:, 1])
        assert_allclose(ours.mean / deviation, theirs[:, 0] / deviation, rtol=1e-8, atol=1e-7)
        assert_allclose(ours.stddev, deviation, rtol=1e-9)


@pytest.mark.parametrize("name", WIDE_MODELS)
@pytest.mark.slow
def test_wide_starts_and_breaks_keep_their_digits(name):
    transition, noise, seen, scatter = WIDE_MODELS[name]
    y, n = with_gaps((14, *np.shape(seen)[:-1])), len(noise)
    y[0] = np.nan
    breaks = np.outer(np.isin(np.arange(14), [1, 8, 9]), np.arange(1.0, n + 1))
    breaks[8, 1:] = 0
    for prior, jump, unit in (1e12, 0, 1), (1, 0, 1e-8), (1, 1e12, 1), (1e16, 1e10, 1):
        model = transition, np.multiply(noise, unit**2), seen, scatter * unit**2
        d = StateSpace(14, *model, initial_covariance=float(prior), state_noise=jump * breaks)
        assert_precise(everything(d, y * unit), precisely(*model, y * unit, prior, jump * breaks))


@pytest.mark.slow
@pytest.mark.parametrize("prior", [None, 1.0])
def test_huge_noise_at_every_step_beside_tiny_observation_noise(prior):
    model = TREND, [1e9, 2e9], [[1, 0.3], [1, 0.3], [0.2, 1]], 1e-6
    y = np.random.default_rng(0).normal(size=(8, 2)) * 3e4 @ np.transpose(model[2])
    y += 1e-3 * np.cos(np.arange(24)).reshape(8, 3)
    y[3, 2] = y[5, 0] = np.nan
    d = StateSpace(8, *model, initial_covariance=prior)
    (log_prob, *found), (expected, *states) = everything(d, y), precisely(*model, y, prior)
    assert_allclose(log_prob, expected, rtol=1e-9)  # The values' last digit is 1e-8 deviations.
    for ours, theirs in zip(found, states):
        assert_allclose(ours.mean, theirs[:, 0], rtol=1e-10)
        assert_allclose(ours.stddev**2, theirs[:, 1], rtol=1e-9)


@pytest.mark.slow
def test_a_wide_break_before_a_diffuse_start_is_revealed():
    model, y = (TREND, [0, 0], [1, 0], 0.7), with_gaps(12)
    jumps = np.outer(np.arange(12) == 1, [1e14, 1e14])
    found = everything(StateSpace(12, *model, state_noise=jumps), y)
    log_prob, _, smoothed = precisely(*model, y, jumps=jumps)
    assert_allclose(found[0], log_prob, rtol=1e-10)
    assert_allclose(found[2].stddev ** 2, smoothed[:, 1], rtol=1e-9)


def test_a_wide_start_of_rank_one_is_a_regression_on_one_number():
    y, direction = with_gaps(20), np.array([3.0, 1])
    d = StateSpace(
        20, TREND, 0, [1, 0], 1, initial_covariance=1e13 * np.outer(direction, direction)
    )
    x, seen = (3 + np.arange(20))[y == y], y[y == y]
    precision = x @ x + 1e-13
    squares = seen @ seen - (x @ seen) ** 2 / precision
    expected = -(squares + np.log(1e13 * precision) + len(x) * np.log(2 * np.pi)) / 2
    assert_allclose(d.log_prob(y), expected, rtol=1e-12)
    assert_allclose(d.smooth(y).covariance[0], np.outer(direction, direction) / precision)


def test_forecasts_of_wide_states_that_are_never_told_apart():
    y = with_gaps(20)
    two = StateSpace(20, np.eye(2), [0.1, 0.2], [1, 3], 0.7, initial_covariance=1e14).forecast(y, 1)
    mean, variance = precisely([[1]], [1.9], [1], 0.7, np.r_[y, np.nan], 1e15)[1][-1, :, 0]
    assert_allclose([two.mean[0], two.covariance[0]], [mean, variance + 0.7], rtol=1e-8)


@pytest.mark.slow
def test_every_input_with_a_wide_start_in_a_batch(maybe_jit):
    g, y = general(3)
    first = g["initial_covariance"]
    batch = build(g | {"initial_covariance": np.array([first, 1e5 * first, 1e16 * first])})
    log_prob, smoothed = maybe_jit(lambda d: (d.log_prob(y), d.smooth(y)))(batch)
    seen = ~np.isnan(y.ravel())
    for i, scale in enumerate([1, 1e5]):
        h = g | {"initial_covariance": scale * first}
        mean, covariance = block(given_values(h, y * np.nan, g["measurements"]), T * N, T * P)
        law = stats.multivariate_normal(mean[seen], covariance[seen][:, seen])
        assert_allclose(log_prob[i], law.logpdf(y.ravel()[seen]), rtol=1e-8)
        assert_allclose(smoothed.mean[i].ravel(), given_values(h, y, g["measurements"])[0][: T * N])
    limit = build(g, diffuse=True)
    assert_allclose(log_prob[2], limit.log_prob(y), rtol=1e-9)
    assert_allclose(smoothed.covariance[2], limit.smooth(y).covariance, rtol=1e-9)


@pytest.mark.parametrize("scatter", [0.0, 0.7])
@pytest.mark.slow
def test_derivatives_with_wide_variances(scatter):
    y, at = np.r_[np.nan, with_gaps(11)], np.array([0.8, 0.0, scatter, 1.0, 1.0])
    breaks = np.outer(np.isin(np.arange(12), [1, 7]), [1e12, 3e12])

    def given(v):
        transition = damped(0) + v[0] * np.diag([0, 1])
        return (transition, v[1] + np.array([0, 0.5]), [1, 0], v[2]), 1e12 * v[3], v[4] * breaks

    def ours(v):
        model, prior, jumps = given(v)
        d = StateSpace(12, *model, initial_covariance=prior, state_noise=jumps)
        filtered, smoothed = d.filter(y), d.smooth(y)
        states = [x.mean[t, 1] + x.covariance[t, 1, 1] for x, t in ((filtered, 5), (smoothed, 1))]
        return pk.stack([d.log_prob(y), sum(states)])

    def exactly(v):
        model, prior, jumps = given(v)
        log_prob, filtered, smoothed = precisely(*model, y, prior, jumps)
        return np.array([log_prob, filtered[5, :, 1].sum() + smoothed[1, :, 1].sum()])

    expected = [(exactly(at + step) - exactly(at - step)) / 2e-6 for step in 1e-6 * np.eye(5)]
    gradient = pk.jit(pk.grad(lambda v, weights: ours(v) @ weights))
    for weights in np.eye(2):
        assert_allclose(gradient(at, weights), expected @ weights, rtol=1e-6, atol=1e-8)


@pytest.mark.slow
def test_derivatives_of_states_in_an_observation_noise_that_has_all_but_vanished():
    y, model = with_gaps(12), lambda scatter: (TREND, [0.3, 0.1], [1, 0], scatter)
    slope = lambda h: StateSpace(12, *model(h), initial_covariance=1).filter(y).mean[-1, 1]
    above, below = (precisely(*model(h), y, 1)[1][-1, 0, 1] for h in (1e-6, -1e-6))
    assert_allclose(pk.grad(slope)(1e-30), (above - below) / 2e-6, rtol=1e-5)


def test_a_diffuse_start_is_revealed_through_huge_noise_at_every_step():
    y, seen = with_gaps((8, 2)), [[1, 0.3, 0], [0.2, 1, -1]]
    d = StateSpace(8, DENSE, 0, seen, 0.7, state_noise=np.full((8, 3), 1e26))
    assert_allclose(d.log_prob(y), precisely(DENSE, [1e26] * 3, seen, 0.7, y)[0], rtol=1e-11)


@pytest.mark.slow
def test_the_curvature_after_a_wide_start_is_that_after_a_diffuse_one():
    def curvature(prior):
        transition = lambda rate: damped(0) + rate * np.diag([0, 1])
        model = lambda v: (transition(v[0]), v[1:3], [1, 0], v[3])
        f = lambda v: StateSpace(20, *model(v), initial_covariance=prior).log_prob(with_gaps(20))
        return pk.jit(pk.hessian(f))(np.array([0.8, 0.0, 0.1, 0.7]))

    assert_allclose(curvature(1e14), curvature(None), rtol=1e-8)


def test_a_start_so_wide_that_rounding_would_reveal_it_is_refused():
    d = StateSpace(9, np.eye(2), [0.1, 0.2], [1, 3], 0.7, initial_covariance=1e30)
    for method in d.log_prob, d.filter, d.smooth:
        with pytest.raises(ValueError, match="too far above the variances"):
            method(with_gaps(9))


def test_series_that_repeat_each_other_under_wide_noise():
    model, y = (np.eye(2), [1e23] * 2, [[1, 0.3], [1, 0.3], [0.2, 1]], 0.7), with_gaps((9, 3))
    assert_allclose(StateSpace(9, *model).log_prob(y), precisely(*model, y)[0], rtol=1e-9)
    with pytest.raises(ValueError, match="too far above the variances"):
        StateSpace(9, TREND, [1e30, 0], [[1, 0], [1.3, 0]], 0.7).smooth(y[:, :2])


def test_wide_noise_at_every_step_leaves_a_diffuse_start_its_small_variances():
    model, y = (TREND, [0.8, 1e20], [[1, 0], [0.7, -0.9]], 1.2), np.ones((6, 2))
    y[0, 1] = np.nan
    expected = precisely(*model, y)[2][:, 1]
    assert_allclose(StateSpace(6, *model).smooth(y).stddev ** 2, expected, rtol=1e-4)


def test_a_diffuse_start_that_a_wide_break_would_hide_is_refused():
    jumps = np.outer(np.arange(6) == 1, [1e30, 1e30])
    d = StateSpace(6, TREND, 0, [1, -0.8], 1.0, state_noise=jumps)
    with pytest.raises(ValueError, match="too far above the variances"):
        d.log_prob(np.cos(np.arange(6.0)))


@pytest.mark.slow
def test_a_start_of_any_width_is_kept_where_the_series_reveals_it():
    model, y = WIDE_MODELS["trend"], with_gaps(9)
    d = StateSpace(9, *model, initial_covariance=1e150)
    assert_precise(everything(d, y), precisely(*model, y, 1e150))


def test_an_exact_value_beside_wide_noise_does_not_pass_for_a_fixed_one():
    model, y = (np.eye(2), [1e20, 0.3], [[1, 3.1], [1, 0]], 0.0), np.cos([[0, 1], [2, 3], [4, 5]])
    assert_allclose(StateSpace(3, *model).log_prob(y), precisely(*model, y)[0], rtol=1e-9)


@pytest.mark.parametrize("scatter", [0.0, 0.7])
def test_a_quiet_state_keeps_its_digits_beside_wide_noise_at_every_step(scatter):
    model = np.eye(2), [1e30, 0.3], [[1, 3.1], [0.7, 0.2]], scatter
    y = np.cos([[0, 1], [2, 3], [4, 5]])
    found, expected = StateSpace(3, *model, initial_covariance=1).filter(y), precisely(*model, y, 1)
    assert_allclose(found.mean[:, 1], expected[1][:, 0, 1], rtol=1e-8)
    assert_allclose(found.stddev[:, 1] ** 2, expected[1][:, 1, 1], rtol=1e-8, atol=1e-12)


def test_a_diffuse_start_that_only_rounding_reveals_after_a_wide_break_is_refused():
    jumps = np.outer(np.arange(4) == 1, [1e40, 0])
    d = StateSpace(4, [[-0.05, 1], [-0.15, 0]], [0.119, 1.53], [1.4, 0], 0.0, state_noise=jumps)
    with pytest.raises(ValueError, match="too far above the variances"):
        d.log_prob(np.cos(np.arange(4.0)))

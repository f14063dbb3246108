"""odeint, against closed forms, SciPy's solvers and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, linalg, optimize

import probkit as pk
from probkit import distributions as dist
from probkit.core.ode.steppers import STEPPERS

both = pytest.mark.parametrize("method", ["explicit", "stiff"])
RATES = np.array([0.55, 0.028, 0.8, 0.024])


def predation(t, y, p):
    return [(p[0] - p[1] * y[1]) * y[0], (p[3] * y[0] - p[2]) * y[1]]


def robertson(t, y, k):
    made, lost = k[0] * y[0] - k[1] * y[1] * y[2], k[2] * y[1] ** 2
    return [-made, made - lost, lost]


def van_der_pol(t, y, mu):
    return [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]]


def by_scipy(f, y0, times, *args, method="LSODA"):
    options = {"method": method, "args": args, "rtol": 1e-12, "atol": 1e-16}
    return integrate.solve_ivp(f, (times[0], times[-1]), y0, t_eval=times, **options).y.T


@pytest.mark.parametrize(("method", "order"), [("explicit", 5), ("stiff", 4)])
def test_a_step_has_its_order(method, order):
    field = lambda t, y: pk.stack([y[0] * y[1] * pk.cos(t), pk.exp(t) - y[0] ** 2])

    def errors(h):
        t, y = pk.asarray(0.3), pk.asarray([1.5, -0.7])
        new, estimate = STEPPERS[method].prepare(field, t, y, pk.asarray(h))(field, y)
        exact = by_scipy(field, y, [0.3, 0.3 + h], method="DOP853")[1]
        return np.linalg.norm([new - exact, estimate], axis=1)

    assert_allclose(np.log2(errors(0.04) / errors(0.02)), [order + 1, order], atol=0.3)


@both
def test_lotka_volterra(method):
    times = np.linspace(0, 20, 9)
    found = pk.odeint(predation, [33, 6], times, RATES, method=method)
    assert_allclose(found, by_scipy(predation, [33, 6], times, RATES), rtol=5e-7)


@pytest.mark.slow
def test_robertson_and_its_sensitivities():
    times, k = np.r_[0, np.logspace(-3, 9, 7)], np.array([0.04, 1e4, 3e7])
    solve = lambda s: pk.odeint(robertson, [1, 0, 0], times, k * s, method="stiff", atol=1e-16)
    found, moved = pk.jit(lambda s: pk.jvp(solve, (s,), (pk.asarray([1.0, -1, 2]),)))(np.ones(3))
    assert_allclose(found, by_scipy(robertson, [1, 0, 0], times, k), rtol=1e-5, atol=1e-15)
    up, down = (
        by_scipy(robertson, [1, 0, 0], times, k * (1 + h * np.array([1, -1, 2])))
        for h in (1e-4, -1e-4)
    )
    assert_allclose(moved, (up - down) / 2e-4, rtol=1e-3, atol=1e-9)


def test_van_der_pol_needs_the_stiff_solver():
    times = np.array([0, 500, 1000, 2000.0])
    found = pk.odeint(van_der_pol, [2, 0], times, 1000.0, method="stiff")
    assert_allclose(found, by_scipy(van_der_pol, [2, 0], times, 1000.0), rtol=1e-5)
    with pytest.raises(RuntimeError, match=r"100,000 steps and got only to t = \d.*method='stiff'"):
        pk.odeint(van_der_pol, [2, 0], times, 1000.0)


def dosed(theta, method):
    """Absorption and elimination, with every kind of input taken from `theta`."""
    absorption, elimination, first, dose, when, end = pk.unstack(theta)
    f = lambda t, y, k: [-absorption * y[0], absorption * y[0] - k * y[1]]
    jumps = [0.0, when, 9.0], [[1.0, 0.0], [dose, 0.0], [5.0, 0.0]]
    return pk.odeint(f, [0.0, first], [0, 2.5, 1, end], elimination, method=method, jumps=jumps)[
        1:, 1
    ]


def dosed_exactly(theta):
    a, k, first, dose, when, end = pk.unstack(theta)
    t = pk.stack([2.5, 1.0, end])
    curve = lambda t: pk.where(t > 0, a / (a - k) * (pk.exp(-k * t) - pk.exp(-a * t)), 0)
    return first * pk.exp(-k * t) + curve(t) + dose * curve(t - when)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "count"),
    [
        ("explicit", 2),
        pytest.param("stiff", 2, marks=pytest.mark.slow),
        pytest.param("explicit", 3, marks=pytest.mark.slow),
    ],
)
def test_derivatives_in_everything(method, count):
    theta = np.array([1.3, 0.4, 0.2, 2.0, 1.7, 5.0])

    def orders(solve):
        loss = lambda theta: pk.sum(pk.sin(solve(theta)))
        second = lambda theta: pk.hvp(loss, theta, np.cos(np.arange(6.0)))
        return lambda theta: [f(theta) for f in (solve, pk.grad(loss), second)[:count]]

    found = pk.jit(orders(lambda theta: dosed(theta, method)))(theta)
    for ours, exact in zip(found, orders(dosed_exactly)(pk.asarray(theta))):
        assert_allclose(ours, exact, rtol=1e-5, atol=1e-7)


@both
def test_a_state_at_rest_has_the_right_derivatives(method):
    matrix = np.array([[-3.0, 8.0], [-8.0, -0.5]])
    end = lambda y0: pk.odeint(lambda t, y: matrix @ y, y0, [0, 2], method=method)[1]
    assert_allclose(pk.jit(pk.jacobian(end))(np.zeros(2)), linalg.expm(2 * matrix), atol=1e-5)


def forced(w, method="explicit", y0=0.0):
    return pk.odeint(lambda t, y: w * pk.cos(t), y0, [0, 20.0], method=method)[-1]


@pytest.mark.parametrize(
    "slope",
    [
        lambda: pk.grad(forced)(0.0),
        lambda: pk.grad(forced)(1e-9, "stiff"),
        lambda: pk.grad(forced)(0.0, y0=1e6),
        lambda: pk.jvp(forced, (0.0,), (1.0,))[1],
        lambda: pk.grad(pk.jit(forced))(0.0),
        lambda: pk.vmap(pk.grad(forced))(np.array([0, 1e-7, 1])),
        lambda: pk.implicit_grad(forced)(pk.Variable(0.0))[0][0],
    ],
)
def test_a_forcing_of_no_amplitude_has_the_right_derivative(slope):
    assert_allclose(slope(), np.sin(20), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "y0", "exact"),
    [
        (lambda t, y, p: p[0] * pk.cos(t) * p[1], lambda p: 0.0, np.sin(20)),
        (lambda t, y, p: p[0] * pk.cos(t) * y, lambda p: p[1], np.sin(20)),
    ],
)
def test_a_second_derivative_behind_two_zeros(f, y0, exact):
    end = lambda p: pk.odeint(f, y0(p), [0, 20.0], p)[-1]
    assert_allclose(pk.jit(pk.hessian(end))(np.zeros(2)), [[0, exact], [exact, 0]], atol=1e-5)


def clocked(p):
    """Its `f` ignores the time, which an entry of the state keeps."""
    f = lambda t, y: [1.0, pk.prod(p) * pk.cos(y[0])]
    return pk.odeint(f, [0, 0], [0, 20.0])[-1, 1]


@pytest.mark.slow
def test_a_second_derivative_of_a_solve_that_was_compiled_first():
    found = pk.hessian(pk.jit(clocked))(np.zeros(2))
    assert_allclose(found, np.sin(20) * (1 - np.eye(2)), atol=1e-5)


@pytest.mark.slow
def test_a_third_derivative_behind_three_zeros():
    along = lambda f: lambda x: pk.jvp(f, (x,), (1.0,))[1]
    third = along(along(along(lambda x: clocked(x * np.ones(3)))))
    assert_allclose(pk.jit(third)(0.0), 6 * np.sin(20), rtol=1e-5)


def test_oscillators_that_are_not_yet_coupled():
    f = lambda t, y, k: [1 + k * pk.sin(y[1] - y[0]), 3.0]
    slope = pk.jit(pk.grad(lambda k: pk.odeint(f, [0, 0], [0, 20], k)[-1, 0]))(0.0)
    assert_allclose(slope, (1 - np.cos(40)) / 2, rtol=1e-5)


def test_a_rate_in_small_units_does_not_hide_an_amplitude():
    f = lambda t, y, p: p[0] * 1e7 * (1 + p[1] * pk.cos(t))
    slopes = pk.jit(pk.grad(lambda p: pk.odeint(f, 0.0, [0, 20], p)[-1]))(np.array([1e-7, 1e-12]))
    assert_allclose(slopes, [2e8, np.sin(20)], rtol=1e-5)


def test_a_late_dose_of_nothing_has_the_right_derivative():
    end = lambda dose: pk.odeint(lambda t, y: -y, 0.0, [0, 100], jumps=(97.0, dose))[-1]
    assert_allclose(pk.grad(end)(0.0), np.exp(-3), rtol=1e-5)


def test_a_callback_on_one_parameter_leaves_the_others_controlled():
    f = lambda t, y, w, k: w * pk.callback(lambda t, k: np.cos(k * t), t, k, like=t)
    end = lambda w, k: pk.odeint(f, 0.0, [0, 20.0], w, k)[-1]
    assert_allclose(pk.jit(pk.grad(end))(0.0, 1.0), np.sin(20), rtol=1e-5)


def test_a_derivative_that_is_infinite_on_the_way_does_not_stop_the_value():
    f = lambda t, y, k: 0.1 * pk.sin(t) ** 2 - k * pk.sqrt(pk.maximum(y, 0))
    end = pk.jit(lambda k: pk.odeint(f, 0.0, [0, 50], k)[-1])(1.0)
    plain = lambda t, y: 0.1 * np.sin(t) ** 2 - np.sqrt(np.maximum(y, 0))
    exact = integrate.solve_ivp(plain, (48, 50), [0.0], rtol=1e-8, atol=1e-12).y[0, -1]
    assert_allclose(end, exact, rtol=1e-4)


@both
def test_a_rejected_step_leaves_no_nan(method):
    """A tank is all but drained, and a long step would take the root of a negative level."""
    level = lambda k: pk.odeint(
        lambda t, y: -k * pk.sqrt(y), 1.0, [0, 1.99], method=method, rtol=1e-4
    )[1]
    assert_allclose(pk.jit(pk.value_and_grad(level))(1.0), [0.005**2, -1.99 * 0.005], rtol=0.05)


def test_batches_trees_and_times_in_any_order():
    def solve(k, times):
        f = lambda t, y: {"x": -k * y["x"], "clock": pk.ones(2)}
        return pk.odeint(f, {"x": 1.0, "clock": np.zeros(2, np.float32)}, times)

    k, times = np.array([0.5, 3.0]), np.array([[0, 2, 1, 1], [0, -1, 0, -0.5]])
    found = pk.jit(pk.vmap(solve))(k, times)
    assert_allclose(found["x"], np.exp(-k[:, None] * times), rtol=1e-7)
    assert_allclose(found["clock"], times[..., None] * np.ones(2, np.float32), atol=1e-6)
    assert found["clock"].dtype == np.float32


def test_a_result_includes_a_jump_at_its_time():
    found = pk.odeint(lambda t, y: 0 * y, 0.0, [0, 1, 2], jumps=([1, 0, 1, 3], [1, 10, 100, 1000]))
    assert_allclose(found, [10, 111, 111])


def test_max_step_finds_a_narrow_pulse():
    pulse = lambda t, y: pk.where(abs(t - 60) < 0.05, 10.0, 0.0)
    assert_allclose(pk.odeint(pulse, 0.0, [0, 100], max_step=0.05)[1], 1, rtol=1e-5)


def test_what_is_refused():
    decay = lambda t, y: -y
    with pytest.raises(RuntimeError, match=r"no step short enough at t = 1"):
        pk.jit(lambda y0: pk.odeint(lambda t, y: y * y, y0, [0, 2]))(1.0)
    with pytest.raises(ValueError, match="all after the first"):
        pk.odeint(decay, 1.0, [1, 0, 2])
    with pytest.raises(ValueError, match="before the start"):
        pk.odeint(decay, 1.0, [1, 2], jumps=(0, 1.0))
    with pytest.raises(ValueError, match=r"amounts of the jumps must have shape \(2, 2\)"):
        pk.odeint(decay, [1, 2], [0, 2], jumps=([0, 1], [1, 1]))
    with pytest.raises(ValueError, match=r"result of f must have shape \(2,\)"):
        pk.odeint(lambda t, y: y[0], [1, 2], [0, 2])
    with pytest.raises(ValueError, match="'explicit' or 'stiff'"):
        pk.odeint(decay, 1.0, [0, 1], method="RK45")


@pytest.mark.slow
def test_a_model_rejects_the_points_where_a_solve_fails():
    t = np.linspace(0, 1, 12)
    y = 1 / (1 - 0.9 * t) + np.random.default_rng(0).normal(0, 0.1, 12)

    def blowing_up(m, t, y):  # From a rate of 1, the solution is infinite before the last time.
        rate = m.param("rate", dist.Normal(0, 10))
        m.observe("y", dist.Normal(pk.odeint(lambda t, y: rate * y * y, 1.0, t), 0.1), y)

    model = pk.Model(blowing_up, {"t": t, "y": y})
    best, variance = optimize.curve_fit(lambda t, r: 1 / (1 - r * t), t, y, 0.8, 0.1 + 0 * t, True)
    fit = model.fit()
    assert fit.converged and abs(fit.params["rate"] - best[0]) < 1e-6
    draws = model.sample(chains=2, warmup=200, draws=300, seed=0).draws["rate"]
    assert_allclose(
        [draws.mean() - best[0] + 1e-3, draws.std()], [1e-3, variance[0, 0] ** 0.5], rtol=0.25
    )


def test_a_field_that_is_nan_at_the_start_fails_at_once():
    with pytest.raises(RuntimeError, match="at t = 0.*f is not finite"):
        pk.odeint(lambda t, y: pk.log(y - 2), 1.0, [0, 1])


def test_the_stiff_method_leaves_a_point_of_infinite_slope():
    end = pk.odeint(lambda t, y: [3.0, pk.sqrt(y[0])], [0.0, 0.0], [0, 3], method="stiff")[-1]
    assert_allclose(end, [9, 6], 1e-7)

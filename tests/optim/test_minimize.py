import numpy as np
import pytest
import scipy.optimize

import probkit as pk
from probkit.optim import minimize


@pytest.fixture(params=["lbfgs", "newton"])
def method(request):
    return request.param


def rosenbrock(x):
    return pk.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize("units", [(1, 1), (1e-9, 1e7), (1e12, 1e12)])
@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (1e-20, 0), (1e15, 0), (1, 1e9)])
def test_full_precision_in_any_units(method, units, gain, offset):
    units = np.array(units, float)
    start = np.array([-1.2, 1.0]) * units
    result = minimize(lambda x: gain * rosenbrock(x / units) + offset, start, method=method)
    assert result.success, result.message
    np.testing.assert_allclose(result.x / units, 1, rtol=1e-10)


@pytest.mark.parametrize("start", [3.0, 1e-12, 1e9])
@pytest.mark.parametrize("outside", [np.nan, np.inf, -np.inf])
def test_points_outside_the_domain_are_rejected(method, start, outside):
    result = minimize(lambda x: pk.where(x > 0, 10 * x - pk.log(x), outside), start, method=method)
    assert result.success
    assert result.x == pytest.approx(0.1, rel=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize(
    "f",
    [
        lambda x: -x,
        lambda x: -(x**2),
        lambda x: pk.exp(-x),
        lambda x: 1 + pk.exp(-x),
        lambda x: pk.log1p(pk.exp(-x)),
        lambda x: 1 / x,
        lambda x: -pk.log(x),
        lambda x: pk.log(x),
        lambda x: x**3,
        lambda x: (x - 1) ** 3,
        lambda x: pk.where(x > 0, x, np.nan),
        lambda x: -pk.exp(-((x - 50) ** 2)),
    ],
)
def test_no_success_without_a_minimum(method, f):
    result = minimize(f, 1.0, method=method)
    assert not result.success, result
    assert result.status != "converged"


def test_a_runaway_unknown_is_named(method):
    def f(p):
        return (p["a"] - 2) ** 2 + pk.log1p(pk.exp(-p["b"] - p["a"])) + 3

    result = minimize(f, {"a": 0.0, "b": 0.0}, method=method)
    assert result.status == "unbounded"
    assert "x['b']" in result.message
    assert "x['a']" not in result.message


@pytest.mark.parametrize("size", [2, 300])
def test_leaves_a_saddle(method, size):
    def f(x):
        return pk.sum(x[1:] ** 2) + (x[0] ** 2 - 1) ** 2

    result = minimize(f, np.zeros(size), method=method)
    assert result.success
    assert abs(result.x[0]) == pytest.approx(1, rel=1e-10)


@pytest.mark.parametrize(
    ("steep", "origin", "start", "offset"),
    [(1e3, 0, 0, 0), (1e3, 0, 1, 1), (1e12, 0, 1, 0), (1, 0, 1e-3, 1), (1, 1e9, 0, 0)],
)
def test_leaves_an_inflection_of_any_width(method, steep, origin, start, offset):
    f = lambda x: offset + (x - origin) ** 3 + steep * (x - origin) ** 4
    result = minimize(f, float(origin + start), method=method)
    assert result.success
    assert (result.x - origin) * steep == pytest.approx(-0.75, rel=1e-5)


def test_a_lower_power_under_a_parabola_is_seen(method):
    result = minimize(lambda x: 1e3 * x * x - abs(x) ** 1.5, 0.0, method=method)
    assert abs(result.x) == pytest.approx(7.5e-4**2)


@pytest.mark.parametrize(("power", "start"), [(2, [0, 1e9]), (4, [1, 1])])
def test_another_unknown_hides_no_inflection(method, power, start):
    result = minimize(lambda x: x[0] ** 3 + x[0] ** 4 + (x[1] - 3) ** power, start, method=method)
    np.testing.assert_allclose(result.x, [-0.75, 3])


@pytest.mark.parametrize(
    ("f", "bounds", "answer"),
    [
        (lambda x: x * x - abs(x), (0, None), 0.5),
        (lambda x: x * x - abs(x), (-0.1, 0), -0.1),
        (lambda x: x * x + x / 2 - abs(x), (0, None), 0.25),
        (lambda x: x * x + abs(x), (0, None), 0),
    ],
)
def test_a_kink_on_a_bound_is_seen_from_inside(method, f, bounds, answer):
    result = minimize(f, 0.0, method=method, bounds=bounds)
    assert result.message == "converged to a local minimum"
    assert result.x == pytest.approx(answer)


TURN = np.linalg.qr(np.random.default_rng(0).normal(size=(210, 210)))[0]


def hidden(f, x, centre=0.0):
    """`f` of two directions, among many others with a wide range of curvatures."""
    z = TURN @ x
    return f(z[0], z[1]) + pk.sum(np.logspace(0, -3, 208) * (z[2:] - centre) ** 2)


@pytest.mark.parametrize(
    ("f", "least", "unique"),
    [
        (lambda a, b: 1e-5 * (a**2 - 1) ** 2 + b**2, 0, True),
        (lambda a, b: 1e-5 * (a**2 - 1) ** 2, 0, False),
        (lambda a, b: a**3 + a**4 + b**2, -27 / 256, True),
        (lambda a, b: b**2, 0, False),
    ],
)
def test_many_unknowns_hide_no_saddle_or_flat_direction(f, least, unique):
    result = minimize(lambda x: hidden(f, x), np.zeros(210))
    assert result.success
    assert result.fun == pytest.approx(least, abs=1e-15)
    assert ("not be unique" not in result.message) == unique


@pytest.mark.parametrize("offset", [1, 100, 1e4])
def test_many_unknowns_hide_no_curved_valley(offset):
    valley = lambda x: hidden(lambda a, b: offset + (a * b - 1) ** 2, x, 1.0)
    assert "not be unique" in minimize(valley, np.ones(210)).message


def test_many_unknowns_hide_no_inflection_that_the_search_comes_to():
    result = minimize(lambda x: hidden(lambda a, b: 1 + a**3 + a**4 + b**2, x), 1.3 * TURN[0])
    assert TURN[0] @ result.x == pytest.approx(-0.75)


def test_many_unknowns_leave_a_saddle_on_their_bounds():
    table = np.outer(np.linspace(1, 2, 200), [1, 2, 3])
    misfit = lambda p: pk.sum((p[0][:, None] * p[1] - table) ** 2)
    result = minimize(misfit, (np.zeros(200), np.zeros(3)), bounds=(0, None))
    np.testing.assert_allclose(np.outer(*result.x), table)


def test_a_minimum_that_products_cannot_confirm_says_so():
    bowl = lambda x: pk.sum(np.logspace(0, -12, 210) * (TURN @ x) ** 2)
    result = minimize(bowl, np.zeros(210))
    assert result.success and "too ill-conditioned" in result.message
    assert minimize(bowl, np.zeros(210), method="newton").success


@pytest.mark.slow
def test_a_batch_of_large_searches_has_a_verdict_each():
    solve = lambda k: minimize(lambda x: hidden(lambda a, b: k * (a**2 - 1) ** 2 + b**2, x), start)
    start = np.zeros(210)
    result = pk.jit(pk.vmap(solve))(np.array([1e-5, 0.0]))
    np.testing.assert_allclose(result.fun, 0, atol=1e-15)
    assert ["not be unique" in message for message in result.message] == [False, True]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: pk.sum(x**2),
        lambda x: pk.sum(x**4),
        lambda x: pk.sum((x - 3) ** 4),
        lambda x: (x[0] + x[1] - 1) ** 2,
        lambda x: (x[0] * x[1] - 1) ** 2,
        lambda x: (x[0] - 5) ** 2,
        lambda x: pk.sum(pk.cosh(x)) - 2,
        lambda x: pk.sum(pk.maximum(x, 0) ** 2),
        lambda x: pk.sum(pk.exp(x - 0.3) - x) - 1.4,
    ],
)
@pytest.mark.parametrize("offset", [0, 1])
def test_degenerate_minima(method, f, offset):
    result = minimize(lambda x: f(x) + offset, [1.0, 2.0], method=method)
    assert result.success, result
    assert result.fun == pytest.approx(offset, abs=1e-14)


@pytest.mark.parametrize("seed", [2, 3, 6])
def test_a_curved_valley_of_minima_is_not_unique(method, seed):
    random, t = np.random.default_rng(seed), np.linspace(0, 3, 20)
    y = 4 * np.exp(-0.8 * t) + random.normal(0, 0.05, 20)
    misfit = lambda b: pk.sum((b[0] * b[1] * pk.exp(-b[2] * t) - y) ** 2)
    assert "not be unique" in minimize(misfit, random.uniform(0.3, 3, 3), method=method).message


def test_a_predictor_shifted_by_a_million(method):
    random = np.random.default_rng(0)
    t = random.normal(size=50)
    y = 1 + 2 * t + random.normal(size=50)

    def f(p):
        return pk.sum((y - p[0] - p[1] * (t + 1e6)) ** 2) / (2 * pk.exp(2 * p[2])) + 50 * p[2]

    result = minimize(f, np.zeros(3), method=method)
    assert result.success, result
    assert result.x[1] == pytest.approx(np.polyfit(t, y, 1)[0], rel=1e-6)


@pytest.mark.parametrize("size", [8, 250])
def test_bounds_match_nonnegative_least_squares(method, size):
    random = np.random.default_rng(1)
    a, b = random.normal(size=(2 * size, size)), random.normal(size=2 * size)
    result = minimize(
        lambda x: pk.sum((a @ x - b) ** 2), np.ones(size), method=method, bounds=(0, None)
    )
    assert result.success, result.message
    np.testing.assert_allclose(result.x, scipy.optimize.nnls(a, b)[0], atol=1e-9)


@pytest.mark.parametrize(
    "bounds",
    [
        [(None, 0.5), (-1, 2)],
        ((None, 0.5), (-1, 2)),
        ([-np.inf, -1], [0.5, 2]),
        (None, np.array([0.5, 2])),
        np.array([[-3, 0.5], [-1, 2]]),
        scipy.optimize.Bounds([-3, -1], [0.5, 2]),
    ],
)
def test_forms_of_bounds(method, bounds):
    result = minimize(rosenbrock, [-1.2, 5.0], method=method, bounds=bounds)
    assert result.success
    np.testing.assert_allclose(result.x, [0.5, 0.25], rtol=1e-10)


@pytest.mark.parametrize(
    "bounds", [{"w": (None, 1)}, (None, {"w": 1, "b": None}), {"w": (-5, np.ones((2, 2)))}]
)
def test_trees(method, bounds):
    def f(p):
        return pk.sum((p["w"] - 2) ** 2) + (p["b"][0] - 3) ** 2

    start = {"w": np.zeros((2, 2), np.float32), "b": (0, None)}
    result = minimize(f, start, method=method, bounds=bounds)
    assert result.success
    assert result.x["w"].dtype == np.float32
    np.testing.assert_array_equal(result.x["w"], np.ones((2, 2)))
    assert result.x["b"] == (pytest.approx(3, rel=1e-6), None)


def test_steep_slopes_near_zero(method):
    entropy = minimize(lambda x: pk.sum(x * pk.log(x)), [3.0, 1e-30], method=method)
    np.testing.assert_allclose(entropy.x, np.exp(-1))
    root = minimize(lambda x: pk.sum(pk.sqrt(x) + x), [1.0, 2.0], method=method, bounds=(0, None))
    assert root.success
    assert not root.x.any()


def test_a_short_step_under_soaring_curvature_is_no_convergence():
    costs = (2 * np.random.default_rng(3).normal(size=100)).astype("float32")
    entropy = lambda x: pk.sum(x * pk.log(x) + x * costs)
    result = minimize(entropy, np.ones_like(costs), bounds=(0, None))
    assert not result.success or np.allclose(result.x, np.exp(-1 - costs), atol=1e-3)


def test_many_unknowns_in_wild_units():
    units = 10.0 ** np.random.default_rng(0).uniform(-6, 6, 400)

    def f(x):
        z = x / units - 1
        return pk.sum(z**2 + 0.1 * z**4) + pk.sum((z[1:] - z[:-1]) ** 2) + 7

    result = minimize(f, np.zeros(400))
    assert result.success, result.message
    np.testing.assert_allclose(result.x / units, 1, rtol=1e-8)


def test_many_unknowns_without_a_minimum():
    for f in (lambda x: pk.sum(x), lambda x: pk.sum(x[1:] ** 2) + pk.exp(-x[0]) + 1):
        assert not minimize(f, np.ones(300)).success


def test_says_why_it_stopped(method):
    result = minimize(rosenbrock, [-1.2, 1.0], method=method, maxiter=3)
    assert (result.success, result.nit) == (False, 3)
    assert "maxiter" in result.message

    def stop(x):
        raise StopIteration

    assert minimize(rosenbrock, [-1.2, 1.0], method=method, callback=stop).status == "stopped"


def test_python_branches_without_jit(method):
    result = minimize(
        lambda x: (x - 2) ** 2 if x > 0 else 4 - 4 * x, -3.0, method=method, jit=False
    )
    assert result.x == pytest.approx(2)


@pytest.mark.parametrize(
    ("f", "start", "options", "message"),
    [
        (pk.log, -1.0, {}, "nan at the start"),
        (pk.sqrt, 0.0, {}, "derivative"),
        (pk.sum, [1.0, np.nan], {}, r"x\[1\]"),
        (pk.sum, {}, {}, "nothing"),
        (pk.exp, [1.0, 2.0], {}, "scalar"),
        (pk.sum, [1.0], {"method": "simplex"}, "method"),
        (pk.sum, [1.0], {"bounds": (2, 1)}, "hold no point"),
        (pk.sum, [1.0, 2.0], {"bounds": [(0, 1)] * 3}, "bounds"),
        (lambda p: p["a"], {"a": 1.0}, {"bounds": {"b": (0, 1)}}, "'b'"),
    ],
)
def test_bad_input(f, start, options, message):
    with pytest.raises(ValueError, match=message):
        minimize(f, start, **options)

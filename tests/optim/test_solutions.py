"""Kinks, roots, searches inside graphs, and the derivatives of their solutions."""

import numpy as np
import pytest
import scipy.optimize

import probkit as pk
from probkit.core.fingerprint import fingerprint
from probkit.core.tracing import trace_graph
from probkit.optim import least_squares, minimize, root
from probkit.optim.solvers import implicit

RANDOM = np.random.default_rng(0)
T = np.linspace(0, 3, 12)
DECAY = 4 * np.exp(-0.8 * T) + 0.05 * RANDOM.normal(size=12)


def regression(rows, columns, seed=0):
    random = np.random.default_rng(seed)
    x = np.column_stack([np.ones(rows), random.normal(size=(rows, columns - 1))])
    return x, x @ random.normal(size=columns) + random.laplace(size=rows)


def check_loss(r, level):
    return pk.sum(pk.maximum(level * r, (level - 1) * r))


@pytest.mark.parametrize("method", ["lbfgs", "newton"])
@pytest.mark.parametrize(("columns", "level", "units"), [(1, 0.5, 1), (3, 0.9, 1e6), (6, 0.5, 1)])
def test_regression_quantiles_match_the_linear_programme(method, columns, level, units):
    x, y = regression(101, columns)
    x[:, -1] *= units
    result = minimize(lambda b: check_loss(y - x @ b, level), np.zeros(columns), method=method)
    dual = scipy.optimize.linprog(-y, A_eq=x.T, b_eq=np.zeros(columns), bounds=(level - 1, level))
    assert result.success, result.message
    np.testing.assert_allclose(result.x, -dual.eqlin.marginals, rtol=1e-7)


@pytest.mark.parametrize("bounds", [None, (-1, 1)])
def test_the_lasso_is_soft_thresholding(bounds):
    y = np.array([3.0, -0.5, 0.2, -1.5])
    result = minimize(lambda b: pk.sum((b - y) ** 2 / 2 + abs(b)), np.zeros(4), bounds=bounds)
    assert result.success, result.message
    np.testing.assert_allclose(result.x, [1 if bounds else 2, 0, 0, -0.5], atol=1e-7)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: pk.log(abs(x - 0.3)),
        lambda x: pk.where(x > 0.3, x, 5 + x * x - x),
        lambda x: pk.where(x > 0.3, x, np.nan),
    ],
)
def test_a_pole_a_jump_or_a_wall_is_no_kink(f):
    assert not minimize(f, 1.0).success


@pytest.mark.parametrize(("first", "degree"), [(1950, 2), (1e6, 1)])
def test_a_long_valley_of_kinks_is_followed_to_its_end(first, degree):
    t = np.arange(70.0)
    y = np.random.default_rng(1).standard_cauchy(70) + t / 10
    design, signs = np.vander(first + t, degree + 1), np.eye(70)
    exact = scipy.optimize.linprog(
        np.repeat([0, 1], [degree + 1, 140]),
        A_eq=np.hstack([np.vander(t, degree + 1), signs, -signs]),
        b_eq=y,
        bounds=[(None, None)] * (degree + 1) + [(0, None)] * 140,
    )
    result = minimize(lambda b: pk.sum(abs(y - design @ b)), np.zeros(degree + 1))
    assert result.success and result.fun == pytest.approx(exact.fun, rel=1e-9)


@pytest.mark.parametrize("seed", [1, 4])
def test_kinks_among_bounds_match_the_linear_programme(seed):
    rng = np.random.default_rng(seed)
    x, signs = rng.normal(size=(50, 6)), np.eye(50)
    y = x @ rng.normal(0, 0.5, 6) + rng.standard_t(2, 50)
    exact = scipy.optimize.linprog(
        np.repeat([0, 1], [6, 100]),
        A_eq=np.hstack([x, signs, -signs]),
        b_eq=y,
        bounds=[(-0.3, 0.3)] * 6 + [(0, None)] * 100,
    )
    result = minimize(lambda b: pk.sum(abs(y - x @ b)), np.zeros(6), bounds=(-0.3, 0.3))
    assert result.success and result.fun == pytest.approx(exact.fun, rel=1e-9)


def test_a_root_in_trees():
    def f(p):
        return {"circle": p["x"] ** 2 + p["y"] ** 2 - 25, "line": p["x"] - p["y"] - 1}

    result = root(f, {"x": 1.0, "y": 2.0})
    assert result.success
    assert result.x == {"x": pytest.approx(4), "y": pytest.approx(3)}
    assert result.fun == pytest.approx({"circle": 0, "line": 0}, abs=1e-12)


@pytest.mark.parametrize(
    ("f", "found"),
    [(lambda x: x * x + 1e-6, False), (pk.exp, False), (pk.square, True), (pk.atan, True)],
)
def test_a_root_succeeds_only_at_a_zero(f, found):
    assert root(f, 3.0).success == found


@pytest.mark.parametrize(
    ("solve", "answer"),
    [
        (lambda: root(lambda x: x**0.1 - 0.01, 1.0), 1e-20),
        (lambda: least_squares(lambda x: pk.log(x) + np.array([99, 101]), 1.0), np.exp(-100)),
        (lambda: minimize(lambda x: x * pk.log(x) + 30 * x, 1.0), np.exp(-31)),
    ],
)
def test_a_tiny_answer_is_not_taken_for_zero(solve, answer):
    result = solve()
    assert result.success
    np.testing.assert_allclose(result.x, answer, rtol=1e-9)


def test_a_far_start_makes_no_root_and_rounding_hides_none():
    assert not root(lambda x: x * x + 1, 1e12).success
    assert root(lambda x: (x + 1e3) - 1e3 + 1e-14, 1.0).success


@pytest.mark.parametrize(
    ("f", "start"),
    [
        (lambda x: (x - 1e9) ** 2 + 1, 0.0),
        (lambda x: (x - 1e4) ** 2 + 1, np.float32(0)),
        (lambda x: x - 1e9 + pk.where(x > 1e9, 1, -1), 0.0),
        (lambda x: pk.sqrt(x - 1e4) + 1, 2e4),
        (lambda x: pk.tan(x) ** 2 + 1, np.pi / 2),
        (lambda x: 1e-170 * (x * x + 1), 1.0),
        (lambda x: [x[0] - x[1], x[0] - x[1] - 1], [1e9, 3.0]),
        (lambda x: [1e19 * (x[0] ** 2 - 3), (x[1] - 1e9) ** 2 + 1], [1.0, 3.0]),
    ],
)
def test_a_remainder_is_not_taken_for_rounding(f, start):
    assert root(f, start).status == "stalled"


def test_roots_are_found_among_rounding():
    assert root(lambda x: x * x - 0.2 * x + 0.01, 7.0).success
    assert root(lambda x: (x + 1e3) - 1e3 - 0.1, 1.0, bounds=(0.1, None)).success
    uneven = root(lambda x: [1e20 * (x[0] - x[1]), x[1] ** 2 - 2], [1.0, 3.0])
    assert uneven.message == "converged to a local minimum"
    np.testing.assert_allclose(uneven.x, 2**0.5, rtol=1e-13)


@pytest.mark.slow
def test_a_batch_tells_solutions_from_what_looks_like_them():
    def solved(k):
        return (
            root(lambda x: (x - 1e9) ** 2 + k, 0.0).success,
            minimize(lambda x: x * x - k * abs(x), 0.0, bounds=(0, None), method="newton").x,
            minimize(lambda x: k * x**3 + 1e3 * x**4, 0.0, method="newton").x,
        )

    found = pk.jit(pk.vmap(solved))(np.array([1.0, -1.0]))
    np.testing.assert_allclose(found, [[0, 1], [0.5, 0], [-7.5e-4, 7.5e-4]])


def test_a_root_needs_a_square_system():
    with pytest.raises(ValueError, match="least_squares"):
        root(pk.sum, np.ones(2))


SOLVERS = {  # Each gives log(a).
    "lbfgs": lambda a: minimize(lambda x: pk.exp(x) - a * x, 0.0).x,
    "newton": lambda a: minimize(lambda x: pk.exp(x) - a * x, a, method="newton").x,
    "least_squares": lambda a: least_squares(lambda x: pk.exp(x) - a * np.array([0.5, 1.5]), 0.0).x,
    "root": lambda a: root(lambda x: pk.exp(x) - a, 0.0).x,
}


@pytest.mark.parametrize("name", SOLVERS)
def test_solutions_differentiate_to_any_order(name):
    solve = SOLVERS[name]
    assert pk.grad(solve)(2.0) == pytest.approx(1 / 2)
    assert pk.grad(pk.grad(solve))(2.0) == pytest.approx(-1 / 4)
    assert pk.jvp(solve, (2.0,), (3.0,))[1] == pytest.approx(3 / 2)


@pytest.mark.parametrize(
    "name", [n if n == "root" else pytest.param(n, marks=pytest.mark.slow) for n in SOLVERS]
)
def test_solutions_compile_and_batch(name):
    a = np.array([0.5, 2.0, 30.0])
    values, slopes = pk.jit(pk.vmap(pk.value_and_grad(SOLVERS[name])))(a)
    np.testing.assert_allclose([values, slopes], [np.log(a), 1 / a], rtol=1e-10)


@pytest.mark.slow
def test_a_batch_of_results_says_how_each_ended():
    f = lambda a: minimize(lambda x: pk.exp(x) - a * x + 0.25 * abs(x), 1.0, bounds=(None, 9))
    result = pk.vmap(f)(np.array([3.25, 1.1, -1.0, np.nan]))
    assert result.status.tolist() == ["converged", "converged", "unbounded", "stalled"]
    assert "kink" in result.message[1]
    np.testing.assert_allclose(result.x[:2], [np.log(3), 0], atol=1e-9)


@pytest.mark.slow
def test_many_unknowns_in_a_graph():
    def best(y):
        rough = lambda x: pk.sum((x - y) ** 2) + pk.sum((x[1:] - x[:-1]) ** 2)
        return minimize(rough, pk.zeros(len(y))).x[3]

    y, steps = RANDOM.normal(size=1100), np.diff(np.eye(1100), axis=0)
    row = np.linalg.inv(np.eye(1100) + steps.T @ steps)[3]
    value, gradient = pk.jit(pk.value_and_grad(best))(y)
    assert value == pytest.approx(row @ y)
    np.testing.assert_allclose(gradient, row, atol=1e-10)


def test_many_unknowns_in_wild_units_have_derivatives():
    size, random = 1001, np.random.default_rng(1)
    units, y = 10 ** random.uniform(-6, 6, size), random.normal(size=size)

    def best(y):
        rough = lambda z: pk.sum((z - y) ** 2) + 9 * pk.sum((z[1:] - z[:-1]) ** 2)
        return minimize(lambda x: rough(x / units), np.zeros(size)).x[3] / units[3]

    steps = np.diff(np.eye(size), axis=0)
    row = np.linalg.inv(np.eye(size) + 9 * steps.T @ steps)[3]
    np.testing.assert_allclose(pk.grad(best)(y), row, atol=1e-10)
    curve = pk.hvp(lambda y: best(y) ** 2, y, y)
    np.testing.assert_allclose(curve, 2 * row * (row @ y), atol=1e-10)


def test_a_curve_fit_differentiates_in_its_data():
    def fitted(y):
        result = least_squares(lambda b: b[0] * pk.exp(-b[1] * T) - y, [1.0, 1.0])
        return result.x[1] + result.cost + result.stderr[0] + result.fun[0]

    v = RANDOM.normal(size=12)
    slope = (fitted(DECAY + 1e-5 * v) - fitted(DECAY - 1e-5 * v)) / 2e-5
    assert pk.grad(fitted)(DECAY) @ v == pytest.approx(slope, rel=1e-6)


def test_bounds_and_variables_have_derivatives():
    centre = pk.Variable([5.0, 0.0])

    def solved(top):
        f = lambda x: pk.sum((x - centre) ** 2) + x[0] * x[1]
        return minimize(f, np.zeros(2), bounds=[(None, top), (None, None)])

    np.testing.assert_allclose(pk.jacobian(lambda top: solved(top).x)(2.0), [1, -0.5])
    assert pk.grad(lambda top: solved(top).fun)(2.0) == pytest.approx(2 * (2 - 5) - 1)
    with pk.GradientTape() as tape:
        second = solved(2.0).x[1]
    np.testing.assert_allclose(tape.gradient(second, centre), [0, 1])


def test_the_value_differentiates_where_the_minimum_is_not_unique():
    solved = lambda a: minimize(lambda x: (x[0] + x[1] - a) ** 2 + a * a, np.zeros(2))
    assert pk.grad(lambda a: solved(a).fun)(3.0) == pytest.approx(6)
    with pytest.raises(ValueError, match="not unique"):
        pk.grad(lambda a: solved(a).x[0])(3.0)


@pytest.mark.parametrize("penalty", [abs, lambda x: pk.maximum(x, 0), lambda x: abs(x) ** 1.5])
def test_a_start_exactly_on_a_kink_is_seen_to_be_one(penalty):
    solve = lambda a: minimize(lambda x: (x - a) ** 2 + penalty(x), 0.0)
    assert "at a kink" in solve(0.0).message and solve(0.0).x == pytest.approx(0, abs=1e-15)
    with pytest.raises(ValueError, match="kink"):
        pk.grad(lambda a: solve(a).x)(0.0)


@pytest.mark.slow
def test_a_start_exactly_on_a_kink_is_seen_in_a_graph():
    lasso = lambda y: minimize(lambda b: pk.sum((b - y) ** 2 + abs(b)), np.zeros(2)).x[1]
    slopes = pk.jit(pk.vmap(pk.grad(lasso)))
    np.testing.assert_allclose(slopes(np.array([[3.0, 2.0], [1.0, -4.0]])), [[0, 1], [0, 1]])
    with pytest.raises(ValueError, match="kink"):
        slopes(np.array([[3.0, 2.0], [3.0, 0.0]]))


def test_a_start_on_a_ridge_between_two_minima_leaves_it():
    assert abs(minimize(lambda x: x**2 - abs(x), 0.0).x) == pytest.approx(0.5)


@pytest.mark.parametrize(
    "solve",
    [
        lambda a: minimize(lambda x: (x - a) ** 2 + abs(x) ** 2, 0.0),
        lambda a: minimize(lambda x: (x - a) ** 2 + pk.where(x > 0, x**2, 0), 0.0),
        lambda a: least_squares(lambda x: [x - a, abs(x) + 1], 0.0),
        lambda a: root(lambda x: x + abs(x) / 2 - a, 0.0),
    ],
)
def test_no_derivative_is_made_from_a_convention(solve):
    with pytest.raises(ValueError, match="kink"):
        pk.grad(lambda a: solve(a).x)(0.0)


@pytest.mark.parametrize("method", ["lbfgs", "newton"])
@pytest.mark.slow
@pytest.mark.parametrize("start", [[1e9, 1e9], [1e7, 1e14], [1e12] * 4])
def test_a_valley_too_narrow_for_its_hessian_is_no_minimum(start, method):
    rosenbrock = lambda x: pk.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
    assert minimize(rosenbrock, start, method=method, maxiter=120).status == "maxiter"


def test_what_has_no_derivative_raises():
    with pytest.raises(ValueError, match="kink"):
        pk.grad(lambda a: minimize(lambda x: (x - a) ** 2 + 9 * abs(x - 0.1), 1.0).x)(2.0)
    with pytest.raises(ValueError, match="not converge"):
        pk.grad(lambda a: minimize(lambda x: pk.cosh(x - a), 9.0, maxiter=1).x)(2.0)
    with pytest.raises(TypeError, match="jit=False"):
        pk.grad(lambda a: minimize(lambda x: (x - a) ** 2, 1.0, jit=False).x)(2.0)


@pytest.mark.slow
def test_failures_in_a_batch_can_be_masked_out():
    def total(a, mask):
        found = pk.vmap(lambda a: root(lambda x: pk.exp(x) - a, 0.0))(a)
        return pk.sum(pk.where(found.success | (not mask), found.x, 0.0))

    a = np.array([2.0, -1.0, np.nan, 5.0])
    np.testing.assert_allclose(pk.grad(total)(a, True), [1 / 2, 0, 0, 1 / 5])
    with pytest.raises(ValueError, match="no derivative"):
        pk.grad(total)(a, False)
    with pytest.raises(ValueError, match="no derivative"):
        pk.jvp(lambda a: total(a, False), (a,), (np.ones(4),))


@pytest.mark.slow
def test_a_search_steps_back_from_where_an_inner_one_fails():
    result = root(lambda a: SOLVERS["root"](a) + 3, 1.0)  # The first step is to a negative a.
    assert result.success
    assert result.x == pytest.approx(np.exp(-3))


def test_a_flat_direction_among_many_unknowns_leaves_no_derivative():
    x, y = RANDOM.normal(size=(600, 201)), RANDOM.normal(size=600)
    x[:, 1] = x[:, 0] + 0.3 * x[:, 2]
    first = lambda y: minimize(lambda b: pk.sum((x @ b - y) ** 2), np.zeros(201)).x[0]
    with pytest.raises(ValueError, match="no derivative"):
        pk.grad(first)(y)


def test_a_large_search_that_runs_out_of_steps_says_so():
    turn, weights = np.linalg.qr(RANDOM.normal(size=(201, 201)))[0], np.logspace(0, -12, 201)
    loss = lambda x: 1e6 + pk.sum(weights * (turn @ (x - 1)) ** 2)
    assert minimize(loss, np.zeros(201), maxiter=150).status == "maxiter"


def test_a_solutions_rule_is_known_by_its_condition_unless_a_user_wrote_part_of_that():
    clipped = pk.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (pk.clip(g, -1, 1),))

    def digest(condition):
        solved = lambda a: implicit.solution(condition, pk.ones(1), pk.asarray(True), [a], False)
        return fingerprint(trace_graph(lambda a: [pk.vmap(solved)(a)], [pk.ones(3)]))

    assert digest(lambda x, a: x**3 - a) == digest(lambda y, b: y**3 - b) is not None
    assert digest(lambda x, a: x**3 - a) != digest(lambda x, a: x**5 - a)
    assert digest(lambda x, a: clipped(x) - a) is None


@pytest.mark.parametrize(("constant", "origin"), [(1e12, 0.0), (1e20, 0.0), (0.0, 1e9)])
def test_a_valley_that_rounding_might_hide_is_followed(constant, origin):
    def rosenbrock(x):
        a, b = x - origin
        return constant + 100 * (b - a**2) ** 2 + (1 - a) ** 2

    result = minimize(rosenbrock, origin + np.array([-1.2, 1]), method="newton")
    assert result.success
    np.testing.assert_allclose(result.x - origin, 1, atol=1e-5)


def test_a_saddle_with_no_curvature_is_left():
    product = minimize(lambda x: (x[0] * x[1] * x[2] - 1) ** 2 + x[3] ** 2, [0, 0, 0, 1])
    assert product.success and product.fun < 1e-20
    peano = lambda x: (x[1] - x[0] ** 2) * (x[1] - 2 * x[0] ** 2)  # It rises along every line.
    assert minimize(peano, [0, 0]).status == "unbounded"


def test_a_step_that_stays_on_a_plateau_finds_no_minimum():
    assert minimize(lambda x: 1 - pk.exp(-x @ x), [6, 6]).status == "plateau"


def test_least_squares_sees_the_curvature_of_its_residuals():
    saddle = least_squares(lambda b: [b[0] * b[1] - 1, b / 10], [0, 0])
    np.testing.assert_allclose(abs(saddle.x), 0.99**0.5)
    t = np.arange(5.0)
    growth = least_squares(lambda b: b[0] * (1 - pk.exp(-b[1] * t)) - 3 + 3 * np.exp(-t), [0, 0])
    np.testing.assert_allclose(growth.x, [3, 1])
    trough = least_squares(lambda b: pk.cos(b) + 2, 0.5)  # Its Jacobian vanishes there.
    assert trough.success and np.cos(trough.x) == pytest.approx(-1)


def test_least_squares_checks_an_answer_that_it_has_moved_to():
    ridge = lambda b: [2 - (b[0] - b[1]) ** 2, b[0] - b[1], b[0] + b[1] - 2]
    assert least_squares(ridge, [3, 3]).cost == pytest.approx(7 / 8)
    bounded = least_squares(lambda b: [b * b - 1, b / 10], 0.0, bounds=(0, None))
    assert bounded.x == pytest.approx(0.995**0.5)
    assert least_squares(lambda b: (b - 1e9) ** 2 + 1, 0.0).cost == pytest.approx(0.5)


def test_a_root_just_beyond_a_bound_is_not_found():
    assert not root(lambda x: x - 1e9 - 1, 0.0, bounds=(0, 1e9)).success
    assert root(lambda x: x**2 - 2, 1.0, bounds=(0, 2**0.5)).success


@pytest.mark.parametrize("columns", [4, 7, 9])
def test_an_exact_solution_with_zeros_is_reached_from_zeros(columns):
    design, first = np.vander(np.linspace(1, 2, 30), columns), np.eye(columns)[0]
    result = least_squares(residuals := lambda b: design @ b - design[:, 0], np.zeros(columns))
    assert result.success and least_squares(residuals, result.x).success
    np.testing.assert_allclose(result.x, first, atol=1e-7)

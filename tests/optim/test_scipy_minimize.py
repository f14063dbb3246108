import numpy as np
import pytest

import probkit as pk
from probkit.optim import scipy_minimize

TARGET = np.arange(4.0).reshape(2, 2)


@pytest.fixture
def problem():
    w, b = pk.Variable(np.zeros((2, 2)), name="w"), pk.Variable(np.float32(0), name="b")
    return lambda: pk.sum((w - TARGET) ** 2) + (b - 5) ** 2, w, b


@pytest.mark.parametrize(
    "method", [None, "Powell", "BFGS", "TNC", "Newton-CG", "trust-exact", "trust-constr", "SLSQP"]
)
def test_variables_end_at_the_minimum(problem, method):
    loss, w, b = problem
    result = scipy_minimize(loss, [w, b], method=method)
    np.testing.assert_allclose(result.x, [0, 1, 2, 3, 5], atol=1e-3)
    np.testing.assert_array_equal(w.numpy().ravel(), result.x[:4])
    assert b.numpy() == np.float32(result.x[4])


def test_bounds_and_constraints(problem):
    loss, w, b = problem
    constraint = {"type": "eq", "fun": lambda: pk.sum(w) - 2}
    scipy_minimize(loss, [w, b], bounds={b: (None, 4)}, constraints=constraint, maxiter=50)
    np.testing.assert_allclose(w.numpy(), TARGET - 1, atol=1e-5)
    assert b.numpy() == pytest.approx(4)


def test_failure_leaves_the_variables(problem):
    loss, w, b = problem

    def interrupt(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        scipy_minimize(loss, {"w": w, "b": b}, callback=interrupt)
    assert not scipy_minimize(lambda: pk.log(b - 1), [b]).success
    assert not w.numpy().any()
    assert b.numpy() == 0


def test_bad_variables(problem):
    loss, w, _ = problem
    with pytest.raises(ValueError, match="twice"):
        scipy_minimize(loss, [w, w])
    with pytest.raises(ValueError, match="none of the variables"):
        scipy_minimize(loss, [pk.Variable(1.0)])
    with pytest.raises(TypeError, match="Variable"):
        scipy_minimize(loss, [np.ones(2)])


def test_a_repeated_name_cannot_take_a_bound():
    a, b = pk.Variable(0.0, name="weight"), pk.Variable(0.0, name="weight")
    with pytest.raises(ValueError, match="bounds names 'weight'"):
        scipy_minimize(lambda: (a - 3) ** 2 + (b - 3) ** 2, [a, b], bounds={"weight": (None, 1)})


def test_a_module_stands_for_its_variables():
    layer = pk.nn.Dense(2, 2, dtype=float, seed=0)
    scipy_minimize(lambda: pk.sum((layer(np.eye(2)) - TARGET) ** 2), layer, bounds={"bias": (0, 0)})
    np.testing.assert_allclose(layer.weight.numpy(), TARGET, atol=1e-5)

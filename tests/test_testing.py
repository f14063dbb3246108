import numpy as np
import pytest

import probkit as pk
from probkit.testing import check_grads

X = np.array([0.3, -1.2, 2.0])


def sine_with(slope):
    f = pk.custom_vjp(pk.sin)
    f.defvjp(lambda x: (f(x), x), lambda x, g: (g * slope(x),))
    return f


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
def test_accepts_a_right_rule(dtype):
    check_grads(sine_with(pk.cos), (X.astype(dtype),), order=3)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize(("dtype", "factor"), [(np.float64, 1.0001), (np.float32, 1.05)])
def test_rejects_a_slightly_wrong_rule(mode, dtype, factor):
    with pytest.raises(AssertionError, match=rf"order 1 \({mode} mode\)"):
        check_grads(sine_with(lambda x: factor * pk.cos(x)), (X.astype(dtype),), modes=[mode])


def test_rejects_a_wrong_second_derivative_and_nan():
    f = sine_with(lambda x: pk.cos(pk.stop_gradient(x)))
    check_grads(f, (X,), order=1)
    with pytest.raises(AssertionError, match="order 2"):
        check_grads(f, (X,))
    with pytest.raises(AssertionError, match="nan"):
        check_grads(sine_with(lambda x: x * np.nan), (X,))


def test_trees_static_arguments_and_the_edge_of_a_domain():
    check_grads(lambda p, n: {"y": p["a"] ** n * p["b"], "n": n}, ({"a": X, "b": 2.0}, 3))
    check_grads(pk.log, (1e-4,))
    with pytest.raises(TypeError, match="as a tuple"):
        check_grads(pk.sin, X)

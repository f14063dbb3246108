"""NumPy's protocols and DLPack."""

import numpy as np
import pytest
import scipy.special

import probkit as pk
from probkit.core import dispatch

M = np.random.default_rng(0).uniform(0.5, 2, size=(3, 3))

CALLS = {
    "exp": np.exp,
    "power": lambda x: np.power(2, np.arctan(x)),
    "ndarray operators": lambda x: M @ x + M * x - np.float64(2) / x,
    "sum": lambda x: np.sum(x, 0, keepdims=True, dtype=None),
    "std": lambda x: np.std(x, axis=1, ddof=1),
    "reduce": lambda x: np.add.reduce(x) * np.maximum.reduce(x, axis=None),
    "accumulate": lambda x: np.multiply.accumulate(x, axis=1),
    "ufunc outer": lambda x: np.subtract.outer(x, x[0]),
    "joins": lambda x: np.hstack([np.vstack([x, x[0]]), np.column_stack([np.append(x[0], 1)])]),
    "concatenate": lambda x: np.concatenate([M, np.flip(x, 0), np.transpose(x)], 1),
    "cumsum": lambda x: np.cumsum(np.sort(x, axis=None)),
    "where": lambda x: np.where(M > 1, np.clip(x, 0.8, None), 0),
    "einsum": lambda x: np.einsum("ij,kj", x, x, optimize=True) + np.inner(x, x),
    "trace": lambda x: np.trace(np.stack([x, x * x])) + np.vdot(x, x),
    "special": lambda x: scipy.special.gammaln(x) + scipy.special.digamma(x),
    "linalg": lambda x: np.linalg.solve(x, M) * np.linalg.norm(x) + np.linalg.slogdet(x)[1],
    "kron": lambda x: np.kron(x[:2], np.eye(2)) @ np.kron(x[0, :2], x).T @ np.kron(x, x[0, 0]),
    "block": lambda x: np.block([[x, M[:, :1]], [x[0], 1.0]]) @ np.block([x[1], x[0, 0]]),
    "multi_dot": lambda x: np.linalg.multi_dot([x[0], M, x]),
    "polyval": lambda x: np.polyval(x[0], M) + np.polyval([1, x[0, 0], 3], x),
    "interp": lambda x: np.interp(3 * x - 2, np.cumsum(x[0]) / 2, x[1]) + np.interp(x, [1], [2]),
    "average": lambda x: np.average(x[:2], 0, x[0, :2]) + np.average(M, weights=x) * np.average(x),
    "quantile": lambda x: np.quantile(x, [0, 0.3, 1], 1) + np.median(x[:2]) * np.percentile(x, 90),
    "convolve": lambda x: np.hstack(
        [
            np.convolve(x[0, :k], x.ravel(), mode)
            for k in (2, 3)
            for mode in ("full", "same", "valid")
        ]
    ),
    "trapezoid": lambda x: np.trapezoid(x, x[0], axis=0) + np.trapezoid(M, x) * np.trapezoid(x[0]),
    "split": lambda x: np.split(x, [1], axis=1)[1] + np.array_split(x.ravel(), 4)[1],
    "insert": lambda x: np.insert(np.delete(x, 1, 1), [0, 3], 0.5) + np.insert(x[0], 1, np.ones(5)),
    "select": lambda x: np.select([x > 1.5, M > 1], [x, -x], 3),
    "bincount": lambda x: np.bincount([2, 0, 2], x[0], minlength=4),
    "gamma": lambda x: scipy.special.gamma(x) + scipy.special.gamma(-x - 0.123),
    "boxcox": lambda x: scipy.special.boxcox(x + 1, x - M) + scipy.special.boxcox(x, x - 1),
    "fmax": lambda x: np.fmax(x, [1.23, np.nan, 0]) + np.fmin([np.nan, 1.23, 9], x),
    "angles": lambda x: np.exp2(x) + np.deg2rad(x) + np.degrees(x),
}


@pytest.mark.parametrize("name", CALLS)
def test_numpy_calls_keep_the_gradient(name, maybe_jit):
    call = CALLS[name]
    value, tangent = maybe_jit(lambda x: pk.jvp(call, (x,), (M.T,)))(M)
    np.testing.assert_allclose(value.numpy(), call(M), rtol=1e-12, strict=True)
    expected = (call(M + 1e-6 * M.T) - call(M - 1e-6 * M.T)) / 2e-6
    np.testing.assert_allclose(tangent, expected, rtol=1e-5, atol=1e-7)


SMALL = np.array([200, 3, 255, 0, 100], np.uint8)
AWKWARD = {
    "an infinite height": (lambda x: np.interp(x, [0, 1, 2], [-np.inf, 1, 5]), [0.5, 1, 1.5, 3]),
    "an infinite neighbour": (lambda x: np.interp(x, [0, 1], [3, np.inf]), [-1, 0.0, 0.5]),
    "a missing point": (lambda x: np.interp(x, [0, 1], [0, 0]), [np.nan]),
    "complex heights": (lambda x: np.interp(x, [0, 1], [0, 1j]), [0.5]),
    "average": (lambda x: np.average(x, weights=x), SMALL),
    "bincount": (lambda x: np.bincount([0, 2, 2, 1, 0], x), SMALL),
    "polyval": (lambda x: 1.0 * np.polyval([1, 0, 0, 0, 0], x), np.array([2000], np.int32)),
    "poles": (scipy.special.gamma, [-2.0, 0.0, -1.5, -0.5, 200.0]),
    "a zero": (lambda x: scipy.special.boxcox(0.0, x), [-1.0, 0.0, 2.0]),
    "a median of booleans": (np.median, [True, False]),
    "two axes": (lambda x: np.quantile(x, [0.2, 0.5], (2, 0)), np.arange(24.0).reshape(2, 3, 4)),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_composed_functions_on_awkward_values(name):
    call, x = AWKWARD[name]
    np.testing.assert_allclose(pk.jit(call)(np.array(x)).numpy(), call(np.array(x)), strict=True)


def test_rounding_keeps_digits_and_the_sign_of_zero(maybe_jit):
    large, x = np.array([2**62 + 1]), np.array([-0.0, 0.0, -0.5, 0.5, -7.0])
    assert maybe_jit(lambda x: np.round(x, 2))(pk.asarray(large)).tolist() == large.tolist()
    for y in (-2.0, 2.0):
        found = maybe_jit(pk.floor_divide)(x, y)
        assert found.numpy().tobytes() == (x // y).tobytes()


def test_composed_functions_leave_plain_values_to_numpy():
    assert type(np.kron(pk.asarray(M), M)) is np.ndarray


def test_a_model_interpolates_unknowns_at_a_column():
    def curve(m, x, y):
        heights = np.kron(m.param("h", shape=2), np.ones(2))
        m.observe("y", pk.distributions.Normal(np.interp(x, [0, 1, 2, 3], heights), 1), y)

    fit = pk.Model(curve, {"x": [-1, 0.5, 2.5, 3], "y": [1, 3, 5, 7]}).fit()
    np.testing.assert_allclose(fit.predict({"x": [1.25, 9]})["y"], [3, 6], atol=1e-6)


def test_every_listed_function_exists_in_both_libraries():
    for name in dispatch._SAME | set(dispatch._ADAPTED):
        assert dispatch._for_function(getattr(np, name)) is not None


def _add_in_place(x):
    total = np.zeros((3, 3))
    total += x
    return total


@pytest.mark.parametrize(
    "call",
    [
        np.nanmedian,
        np.cbrt,
        np.asarray,
        lambda x: np.array([x[0, 0], x[1, 1]]),
        np.from_dlpack,
        lambda x: np.sum(x, where=M > 1),
        lambda x: np.dstack([x, x]),
        _add_in_place,
        scipy.special.j0,
    ],
)
def test_other_calls_work_unless_they_would_lose_a_gradient(call):
    np.testing.assert_array_equal(call(pk.asarray(M)), call(M))
    with pytest.raises(TypeError, match="lose its gradient"):
        pk.grad(lambda x: pk.sum(call(x)))(M)
    with pytest.raises(TypeError, match="lose its gradient"), pk.GradientTape():
        call(pk.Variable(M))
    with pytest.raises(TypeError, match="traced"):
        pk.jit(call)(M)


def test_storing_an_element_in_an_array_cannot_lose_a_gradient():
    def f(x, convert):
        out = np.zeros(2)
        out[0] = convert(x)
        return pk.sum(out)

    assert f(pk.asarray(2.0), pk.square) == 4
    with pytest.warns(UserWarning, match="gradient"):
        assert pk.grad(f)(2.0, float) == 0
    with pytest.raises((TypeError, ValueError)) as caught:
        pk.grad(f)(2.0, pk.square)
    assert "lose its gradient" in str(caught.value.__cause__ or caught.value)


def test_questions_need_no_gradient():
    def f(x):
        assert np.allclose(x, M) and np.shape(x) == (3, 3) and not np.iscomplexobj(x)
        return x[0, 0]

    assert pk.grad(f)(M)[0, 0] == 1


def test_numpy_cannot_change_a_tensor():
    x = pk.asarray(M)
    for write in (lambda: np.exp(M, out=x), lambda: np.add.at(x, 0, 1), lambda: np.copyto(x, 0)):
        with pytest.raises((TypeError, ValueError), match="immutable|read-only"):
            write()
    np.testing.assert_array_equal(x, M)


def test_dlpack_both_ways():
    x = pk.asarray(M)
    shared = np.from_dlpack(x)
    assert np.shares_memory(shared, np.asarray(x)) and not shared.flags.writeable
    for view in (x[::-1], x.T, pk.zeros((2, 3)), x[0, 0], pk.Variable(M)):
        np.testing.assert_array_equal(np.from_dlpack(view), view.numpy(), strict=True)
    source = M.copy()
    copied = pk.from_dlpack(source)
    source[:] = 0
    np.testing.assert_array_equal(copied, M)
    assert np.shares_memory(np.asarray(pk.from_dlpack(source, copy=False)), source)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_a_long_convolution_holds_no_matrix_of_windows(mode):
    a, v = np.split(np.random.default_rng(0).normal(size=4000), [3000])
    both = pk.jit(lambda a, v: pk.jvp(lambda a: np.convolve(v, a, mode), (a,), (a * a,)))
    np.testing.assert_allclose(both(a, v), [np.convolve(v, x, mode) for x in (a, a * a)], atol=1e-9)
    nodes = both.trace(a, v).staged.graph.walk()
    assert max(x.size for node in nodes for x in node.inputs) < 10_000

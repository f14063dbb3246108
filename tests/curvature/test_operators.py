import warnings

import numpy as np
import pytest
import scipy.sparse.linalg

import probkit as pk
from probkit import curvature
from probkit import distributions as dist
from tests.curvature.models import LIKELIHOODS, Network, jacobian, normal, variables

X, Y = normal(7, 2), normal(7, 2, seed=2)


def close(actual, desired, atol=1e-8):
    np.testing.assert_allclose(np.asarray(actual), desired, atol=atol, rtol=0)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_fisher(likelihood):
    net = Network(likelihood)
    close(curvature.Fisher(net, net.variables, X).to_dense(), net.fisher(X))


@pytest.mark.parametrize("batch_size", [None, 3])
def test_hessian_ggn_and_empirical_fisher(batch_size):
    net = Network()

    def leaves():
        z = net.outputs(X).numpy()
        return np.column_stack([z[:, :2], np.exp(z[:, 2])])

    def scores():
        """Each row's gradient, by hand."""
        w, b, u, c = (v.numpy() for v in net.variables)
        h = np.tanh(X @ w + b)
        z = h @ u + c
        r = (z[:, :2] - Y) * np.exp(-z[:, 2:])
        g = np.column_stack([r * np.exp(-z[:, 2:]), 2 - (r**2).sum(1)])
        e = g @ u.T * (1 - h**2)
        outer = lambda a, b: (a[:, :, None] * b[:, None]).reshape(7, -1)
        return np.hstack([outer(X, e), e, outer(h, g), g])

    inner = []
    for (*loc, s), y in zip(leaves(), Y):
        r = loc - y
        mixed = -2 * r / s**3
        corner = 3 * r @ r / s**4 - 2 / s**2
        inner.append(np.block([[np.eye(2) / s**2, mixed[:, None]], [mixed, corner]]))
    j = jacobian(leaves, net.variables)
    expected = {
        curvature.Hessian: jacobian(lambda: scores().mean(0), net.variables),
        curvature.GGN: np.einsum("nia,nij,njb->ab", j, inner, j) / 7,
        curvature.EmpiricalFisher: scores().T @ scores() / 7,
    }
    for kind, matrix in expected.items():
        close(kind(net, net.variables, X, Y, batch_size=batch_size).to_dense(), matrix)


def test_shared_parameters_count_for_every_observation():
    loc, scale = pk.Variable(1.0), pk.Variable(2.0)
    predict = lambda x: dist.Normal(loc, scale)
    close(curvature.Fisher(predict, [loc, scale], X).to_dense(), np.diag([0.25, 0.5]))
    close(curvature.Fisher(predict, [loc, scale], X, Y).to_dense(), np.diag([0.5, 1.0]))


def test_a_sampled_fisher_is_one_fixed_matrix():
    w = pk.Variable(0.3)
    predict = lambda x: dist.NegativeBinomial(4.0, pk.exp(w + 0 * x))
    op = curvature.Fisher(predict, [w], np.zeros(300), seed=0)
    counts = np.arange(400.0)
    log_prob = lambda: predict(0.0).log_prob(counts)
    exact = np.exp(log_prob().numpy()) @ jacobian(log_prob, [w])[:, 0] ** 2
    assert float(op.trace()) == float(op.trace()) == pytest.approx(exact, rel=0.1)


def quadratic(matrix):
    w = pk.Variable(np.zeros(len(matrix)))
    return curvature.Hessian.of(lambda: w @ (matrix @ w) / 2, [w])


def with_spectrum(values):
    basis = np.linalg.qr(normal(len(values), len(values)))[0]
    return basis * values @ basis.T


@pytest.mark.parametrize("size", [12, pytest.param(300, marks=pytest.mark.slow)])
def test_exact_methods(size):
    values = np.linspace(-9, 4, size)
    matrix = with_spectrum(values)
    op, v = quadratic(matrix), normal(size, seed=3)
    for damping in (0.01, 10):
        close(op.solve(v, damping), np.linalg.solve(matrix + damping * np.eye(size), v))
    top, vectors = map(np.asarray, op.eigh(top=3))
    close(top, values[:-4:-1])
    close(matrix @ vectors, vectors * top)
    assert (op.trace(), op.trace().stderr) == (pytest.approx(values.sum()), 0)
    close(op.diagonal(), np.diag(matrix))
    assert op.logdet(10) == pytest.approx(np.log(values + 10).sum())
    grid, density = op.density()
    assert np.trapezoid(density, grid) == pytest.approx(1)
    assert np.trapezoid(density * grid, grid) == pytest.approx(values.mean())
    close(scipy.sparse.linalg.eigsh(op.to_scipy(), 1, which="SA")[0], [-9])
    with pytest.raises(np.linalg.LinAlgError, match="damping"):
        op.logdet()


def test_estimates_state_their_error():
    size = 3000
    d, u = np.linspace(1, 5, size), normal(size) / 10
    w = pk.Variable(np.zeros(size))
    op = curvature.Hessian.of(lambda: (pk.sum(d * w * w) + (u @ w) ** 2) / 2, [w])
    exact = [d.sum() + u @ u, np.log(d).sum() + np.log1p(u @ (u / d))]
    for estimate, value in zip([op.trace(seed=0), op.logdet(seed=0, steps=30)], exact):
        assert 0 < estimate.stderr < 0.01 * value
        assert abs(estimate - value) < 4 * estimate.stderr
    diagonal = op.diagonal(seed=0)
    assert np.std((diagonal.numpy() - d - u * u) / diagonal.stderr) == pytest.approx(1, abs=0.3)
    grid, density = op.density(seed=0, steps=30, width=0.1)
    assert np.interp(3, grid, density) == pytest.approx(0.25, abs=0.04)
    close(op @ op.solve(u, 0.5) + 0.5 * op.solve(u, 0.5), u)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_an_estimated_logdet_overlooks_no_eigenvalue(dtype):
    def logdet(lowest, decades, damping=0.0):
        d = np.r_[lowest, np.logspace(0, -decades, 2999)].astype(dtype)
        w = pk.Variable(np.zeros(3000, dtype))
        op = curvature.Hessian.of(lambda: pk.sum(d * w * w) / 2, [w])
        return op.logdet(damping, probes=4, steps=30, seed=0)

    for lowest, damping in [(-1e-4, 0), (0, 0), (-2e-4, 1e-4)]:
        with pytest.raises(np.linalg.LinAlgError, match="no log determinant"):
            logdet(lowest, 3, damping)
    with pytest.warns(UserWarning, match="could not show"):
        logdet(-1e-9, 5.5)
    with warnings.catch_warnings(action="error"):
        assert logdet(1, 3) == pytest.approx(-1.5 * 2999 * np.log(10), rel=0.01)


def test_vectors_in_any_form():
    net = Network()
    named = dict(zip("wbuc", net.variables))
    op, matrix = curvature.Fisher(net, named, X), net.fisher(X)
    parts = {k: normal(*v.shape) for k, v in reversed(named.items())}
    flat = np.concatenate([parts[k].ravel() for k in named])
    close(np.concatenate([(op @ parts)[k].numpy().ravel() for k in named]), matrix @ flat)
    close((op @ [parts[k] for k in named])[3], (matrix @ flat)[-3:])
    close(op @ list(flat), matrix @ flat)
    close(flat @ op, matrix @ flat)
    close(op @ np.eye(21, 2), matrix[:, :2])
    with pytest.raises(ValueError, match="length 21"):
        op @ flat[1:]
    with pytest.raises(ValueError, match="entry for u"):
        op @ (parts | {"u": np.ones(2)})


def test_to_dense_refuses_at_once():
    w = pk.Variable(np.zeros(10**6))
    with pytest.raises(MemoryError, match=r"7.45e\+03 GiB"):
        curvature.Hessian.of(lambda: pk.sum(w**2), [w]).to_dense()


def test_singular_solve():
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        quadratic(np.ones((3, 3))).solve(np.arange(3.0))


def test_bad_input():
    net, (w,) = Network(), variables((2, 1))
    with pytest.raises(TypeError, match="predict must return a distribution"):
        curvature.Fisher(net.outputs, net.variables, X)
    with pytest.raises(ValueError, match=r"\(7, 1\).*\(7,\)"):
        curvature.Hessian(lambda x: dist.Normal(x @ w), [w], X, Y[:, 0])
    with pytest.raises(ValueError, match="7 rows but y has 3"):
        curvature.GGN(net, net.variables, X, Y[:3])
    with pytest.raises(ValueError, match="NaN in row 2"):
        curvature.Fisher(net, net.variables, np.where(np.arange(7)[:, None] == 2, np.nan, X))
    with pytest.raises(ValueError, match="twice"):
        curvature.Fisher(net, net.variables * 2, X)
    with pytest.raises(ValueError, match="none of the variables"):
        curvature.Fisher(net, [w], X)
    with pytest.raises(ValueError, match="empirical"):
        curvature.Fisher(lambda x: dist.Uniform(x @ w, 100.0), [w], X)


def test_a_large_solve_in_small_units():
    values = (1e-6 * np.logspace(-2, 0, 2049)).astype("float32")

    class Diagonal(curvature.Operator):
        def product(self, flat):
            return values * flat

    found = Diagonal([pk.Variable(values)]).solve(np.ones_like(values))
    np.testing.assert_allclose(found, 1 / values, rtol=1e-2)


@pytest.mark.parametrize("batch_size", [None, 2, 3])
def test_a_fisher_without_y_whose_prediction_ignores_x(batch_size):
    w, own = pk.Variable(np.zeros(3)), np.random.default_rng(0).normal(size=(6, 3))

    def fisher(mean, rows, y=None):
        predict = lambda x: dist.Normal(mean(x))
        return pk.curvature.Fisher(
            predict, [w], np.zeros(rows), y, batch_size=batch_size
        ).to_dense()

    close = np.testing.assert_allclose
    close(fisher(lambda x: w, 7), np.eye(3))
    close(fisher(lambda x: own @ w, 6), own.T @ own / 6)
    close(fisher(lambda x: pk.broadcast_to(w, (len(x), 3)), 3), np.eye(3))
    close(fisher(lambda x: w, 3, np.zeros((3, 3))), np.eye(3))
    for mean in (lambda x: w, lambda x: pk.stack([w[0], w[1], w[1] + w[2]])):
        with pytest.warns(UserWarning, match="ignores x.*pass y"):
            fisher(mean, 3)

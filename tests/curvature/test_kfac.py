import re

import numpy as np
import pytest

import probkit as pk
from probkit import curvature, nn
from probkit import distributions as dist
from probkit.curvature import EKFAC, KFAC, LayerCollection
from tests.curvature.models import (
    LIKELIHOODS,
    Network,
    block_diagonal,
    normal,
    normal_fisher,
    variables,
)

X, Y = normal(6, 2), normal(6, 2, seed=2)


def close(actual, desired, atol=1e-8):
    np.testing.assert_allclose(np.asarray(actual), desired, atol=atol, rtol=0)


def unit_normal(model):
    return lambda x: dist.Normal(model(x))


def assert_exact_blocks(model, weights, x, **options):
    op = KFAC(unit_normal(model), weights, x, **options)
    close(op.to_dense(), block_diagonal(normal_fisher(model, weights, x), op))
    return op


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_exact_on_one_row(likelihood):
    net = Network(likelihood)
    op = KFAC(net, net.variables, X[:1])
    assert [block.kind for block in op.blocks] == ["kron", "kron"]
    close(op.to_dense(), block_diagonal(net.fisher(X[:1]), op))


def test_empirical_on_one_row():
    net = Network()
    op = KFAC(net, net.variables, X[:1], Y[:1], estimator="empirical")
    exact = curvature.EmpiricalFisher(net, net.variables, X[:1], Y[:1]).to_dense().numpy()
    close(op.to_dense(), block_diagonal(exact, op))


def test_exact_for_a_deep_linear_network_in_any_batches():
    w, b, u, v, c = weights = variables((2, 3), (3,), (3, 4), (4, 2), (2,))
    model = lambda x: (x @ w + b) @ u @ v + c
    whole = assert_exact_blocks(model, weights[::-1], X, batch_size=4)
    fed = KFAC(unit_normal(model), weights[::-1], X[:2])
    fed.update(X[2:])
    close(fed.to_dense(), whole.to_dense())
    fed.update(X[:2], decay=0)
    close(fed.to_dense(), block_diagonal(normal_fisher(model, weights[::-1], X[:2]), fed))


@pytest.mark.parametrize(
    "likelihood", ["categorical", pytest.param("student_t", marks=pytest.mark.slow)]
)
def test_sampled_converges_to_exact(likelihood):
    net = Network(likelihood)
    exact = KFAC(net, net.variables, X)
    sampled = lambda n: KFAC(net, net.variables, np.tile(X, (n, 1)), estimator="sampled", seed=0)
    few, many = (sampled(n).error_against(exact) for n in (2, 2000))
    assert many < min(0.02, few / 5)


FORMS = {
    "transposed": ([(3, 2), (3,)], lambda x, w, b: b + x @ w.T),
    "on the left": ([(3, 2), (3, 1)], lambda x, w, b: (w @ x.T + b).T),
    "on the left, bias after": ([(3, 2), (3,)], lambda x, w, b: (w @ x.T).T + b),
    "columns": ([(3, 2), (3,)], lambda x, w, b: (w @ x[..., None])[..., 0] + b),
    "vector": ([(2,), ()], lambda x, w, b: x @ w + b),
    "einsum": ([(3, 2), (1, 3)], lambda x, w, b: pk.einsum("oi,ni->no", w, x) + b),
    "flat": ([(6,), (3,)], lambda x, w, b: x @ w.reshape(2, 3) + b),
    "compiled": ([(2, 3), (3,)], pk.jit(lambda x, w, b: pk.jit(pk.matmul)(x, w) + b)),
    "mapped": ([(3, 2), (3,)], lambda x, w, b: pk.vmap(lambda row: w @ row + b)(x)),
    "residual": ([(2, 2), (2,)], lambda x, w, b: x + x @ w + b),
}


@pytest.mark.parametrize("form", FORMS)
def test_layers_are_found_however_written(form):
    shapes, layer = FORMS[form]
    weights = variables(*shapes)
    op = assert_exact_blocks(lambda x: pk.tanh(layer(x, *weights)), weights, X[:1])
    assert [block.kind for block in op.blocks] == ["kron"]
    assert_exact_blocks(lambda x: layer(x, *weights), weights, X[:3])


def test_a_weight_used_twice():
    layer, tied = (nn.Dense(2, 2, dtype="float64", seed=i) for i in range(2))
    tied.weight, tied.bias = w, b = layer.weight, layer.bias
    models = [layer, tied, lambda h: h @ w + b]
    dense = [
        KFAC(unit_normal(lambda x, f=f: f(pk.tanh(layer(x)))), [w, b], X).to_dense() for f in models
    ]
    h = np.tanh(layer(X).numpy())
    a = np.hstack([np.vstack([X, h]), np.ones((12, 1))])
    early = (1 - h**2)[:, :, None] * w.numpy()
    for matrix in dense:
        close(matrix, np.kron(a.T @ a / 12, np.eye(2) + np.mean(early @ early.mT, axis=0)))


def test_a_scan_is_the_same_as_its_unrolled_loop():
    w, u, b = weights = variables((2, 3), (3, 3), (3,))
    step = lambda h, x: (pk.tanh(x @ w + h @ u + b), None)

    def unrolled(x):
        h = 0 * x[:, 0, :1] + pk.ones(3)
        for t in range(4):
            h = step(h, x[:, t])[0]
        return h

    looped = lambda x: pk.scan(step, pk.ones((len(x), 3)), pk.moveaxis(x, 1, 0))[0]
    for sharing in ("expand", "reduce"):
        layers = LayerCollection()
        layers.register_fully_connected(u, sharing=sharing)
        ops = [
            KFAC(unit_normal(f), weights, normal(4, 4, 2), layers=layers)
            for f in (looped, unrolled)
        ]
        close(ops[0].to_dense(), ops[1].to_dense())
    assert "in a loop" in ops[0].explain()
    assert "used 4 times" in ops[1].explain()


def test_what_a_loop_applies_to_its_counter_is_no_layer():
    """All rows share it, so its gradient is summed over them before it could be squared."""
    table, w = weights = variables((3, 2), (2, 2))

    def model(x):
        step = lambda c, t: ((pk.tanh(c[0] + table[t] + c[1] @ w), c[1] / 2), None)
        return pk.scan(step, (x, pk.ones((1, 2))), pk.arange(3))[0][0]

    assert_exact_blocks(model, weights, X)


def test_a_layer_before_batch_norm_has_curvature_of_the_right_size():
    """The same cotangent in every row would come back through the centring as zero."""
    (w,), x = variables((2, 2)), normal(200, 2)
    model = lambda x: x @ w - (x @ w).mean(axis=0)
    blocks = KFAC(unit_normal(model), [w], x, estimator="exact").to_dense()
    close(blocks, normal_fisher(model, [w], x), 0.05)


def test_a_recurrent_layer_gets_kronecker_blocks():
    layer = nn.LSTM(2, 3, seed=0)
    op = KFAC(
        unit_normal(lambda x: layer(x)[0]), layer.variables, normal(2, 4, 2), estimator="sampled"
    )
    assert [block.describe() for block in op.blocks] == ["kron, 3 ⊗ 12", "kron, 3 ⊗ 12"]


def test_expand_and_reduce_are_each_exact_in_their_setting():
    w, b = weights = variables((2, 3), (3,))
    assert_exact_blocks(lambda x: x @ w + b, weights, normal(4, 5, 2))
    layers = LayerCollection()
    layers.register_fully_connected((w, b), sharing="reduce")
    pooled = lambda x: pk.mean(pk.moveaxis(x, 0, 1) @ w + b, axis=0)
    assert_exact_blocks(pooled, weights, normal(4, 4, 2), layers=layers)
    assert len(layers.factors) == 2


def patches(x, stride):
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 2), (1, 2))[:, ::stride, ::stride]
    return np.moveaxis(windows, 3, -1).reshape(-1, 4, x.shape[-1])


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
@pytest.mark.parametrize("kind", ["convolution", "depthwise"])
def test_convolution_factors_match_explicit_patches(kind, data_format):
    options = {"strides": 2, "padding": "VALID", "data_format": data_format, "dtype": "float64"}
    if kind == "convolution":
        layer = nn.Conv2D(3, 2, 2, seed=0, **options)
    else:
        layer = nn.DepthwiseConv2D(3, 2, multiplier=2, seed=0, **options)
    images = normal(2, 5, 4, 3)
    x = images if data_format == "NHWC" else np.moveaxis(images, 3, 1)
    op = assert_exact_blocks(layer, layer.variables, x)
    (block,) = op.blocks
    seen = patches(images, 2)
    seen = seen.reshape(1, -1, 12) if kind == "convolution" else np.moveaxis(seen, 2, 0)
    seen = np.pad(seen, [(0, 0), (0, 0), (0, 1)], constant_values=1)
    close(block.input_factor.value, np.squeeze(seen.mT @ seen) / 8)
    assert kind in op.explain()
    close(op.diagonal(), np.diag(op.to_dense().numpy()))


def test_embedding():
    table, w = weights = variables((5, 3), (3, 2))
    model = lambda ids: table[ids] @ w
    op = assert_exact_blocks(model, weights, np.array([[0, 4], [4, 4], [2, 1]]))
    close(op.blocks[0].input_factor.value, np.array([1, 1, 1, 0, 3]) / 6)
    ids = np.array([0, 4, 4])
    close(
        EKFAC(unit_normal(model), weights, ids).to_dense(),
        KFAC(unit_normal(model), weights, ids).to_dense(),
    )


@pytest.mark.parametrize("coupled", [False, True])
def test_variables_that_are_no_layer(coupled):
    w, gain, _, tied = weights = variables((2, 2), (), (3,), (2, 2))
    centre = (lambda h: h - pk.mean(h, axis=0)) if coupled else (lambda h: h)
    model = lambda x: pk.tanh(gain * centre(x @ w) @ tied) @ tied.T
    op = KFAC(unit_normal(model), dict(zip(["w", "gain", "unused", "tied"], weights)), X)
    exact = block_diagonal(normal_fisher(model, weights, X), op)
    close(op.to_dense()[4:, 4:], exact[4:, 4:])
    lines = op.explain().splitlines()[2:]
    for line, words in zip(lines, ["gain.*fallback.*multiply", "unused.*not used", "tied.*transp"]):
        assert re.search(words, line)


def test_a_bias_with_another_use_is_kept_apart():
    w, b = weights = variables((2, 3), (3,))
    op = assert_exact_blocks(lambda x: (x @ w + b) * b, weights, X)
    assert len(op.blocks) == 2
    op = assert_exact_blocks(lambda x: (h := x @ w) + pk.tanh(h + b), weights, X[:1])
    assert len(op.blocks) == 2


def test_a_model_that_holds_its_own_rows():
    (w,) = variables((2,))
    op = KFAC(lambda _: dist.Normal(X @ w), [w], np.arange(6))
    close(op.to_dense(), X.T @ X / 6)


def test_registered_full_and_diagonal_blocks():
    net, layers = Network(), LayerCollection()
    layers.register_fully_connected(*net.variables[:2], approx="full")
    layers.register_generic(net.variables[2:], approx="diagonal")
    expected = net.fisher(X)
    expected[9:] = np.diag(np.diag(expected))[9:]
    expected[:9, 9:] = 0
    close(KFAC(net, net.variables, X, layers=layers).to_dense(), expected)


def test_a_block_of_ones_own():
    class Isotropic(curvature.Block):
        def statistics(self, observation):
            return {"mean": pk.sum(observation.gradients[0] ** 2)[None] / self.size}

        def eigenvalues(self):
            return self.factors["mean"].value * pk.ones(self.size)

    net, layers = Network(), LayerCollection()
    layers.register_block(
        Isotropic(net.variables[:1], {"mean": curvature.Factor(1, diagonal=True)})
    )
    op = KFAC(net, net.variables, X, layers=layers)
    close(op.to_dense()[:6, :6], np.eye(6) * np.trace(net.fisher(X)[:6, :6]) / 6)


def test_registrations_are_checked():
    net = Network()
    w, b, u, c = net.variables
    w.name, b.name, c.name = "first", "offset", "last"
    mistakes = {
        "first.*embedding.*dense": lambda layers: layers.register_embedding(w),
        "bias last": lambda layers: layers.register_fully_connected(w, c),
        "offset.*as a bias": lambda layers: layers.register_fully_connected(b),
        "first.*four axes": lambda layers: layers.register_conv2d(w),
        "not among": lambda layers: layers.register_generic(pk.Variable(0.0)),
        "twice": lambda layers: [layers.register_generic(u) for _ in range(2)],
        "approx": lambda layers: layers.register_generic(u, approx="kron"),
    }
    for message, register in mistakes.items():
        layers = LayerCollection()
        with pytest.raises(ValueError, match=message):
            register(layers), KFAC(net, net.variables, X, layers=layers)


def test_each_damping_matches_its_own_dense_inverse():
    net = Network()
    block = KFAC(net, net.variables, X).blocks[0]
    a, g = block.input_factor.value.numpy(), block.output_factor.value.numpy()
    balance = np.sqrt(np.trace(a) / np.trace(g))
    factored = np.kron(a + 0.1 * balance * np.eye(3), g + 0.1 / balance * np.eye(3))
    v = normal(3, 3)
    for flag, matrix in [(False, np.kron(a, g) + 0.01 * np.eye(9)), (True, factored)]:
        solved = np.linalg.solve(matrix, v.ravel()).reshape(3, 3)
        close(block.multiply_inverse(v, 0.01, factored=flag), solved)
        weight, bias = block.multiply_inverse((v[:2], v[2]), 0.01, factored=flag)
        close(np.vstack([weight, bias]), solved)
        close(block.multiply(solved, 0.01, factored=flag), v)


@pytest.mark.parametrize("kind", [KFAC, EKFAC])
def test_operator_methods(kind):
    net = Network()
    op = kind(net, net.variables[::-1], X)
    matrix, v = op.to_dense().numpy(), normal(21)
    close(op @ v, matrix @ v)
    close(op.solve(v, 0.1), np.linalg.solve(matrix + 0.1 * np.eye(21), v))
    close(op.diagonal(), np.diag(matrix))
    close(
        [op.trace(), op.logdet(0.1)],
        [np.trace(matrix), np.linalg.slogdet(matrix + 0.1 * np.eye(21))[1]],
    )
    values, vectors = map(np.asarray, op.eigh(top=4))
    close(values, np.linalg.eigvalsh(matrix)[:-5:-1])
    close(matrix @ vectors, vectors * values)
    fisher = curvature.Fisher(net, net.variables[::-1], X)
    exact = fisher.to_dense().numpy()
    error = np.linalg.norm(matrix - exact) / np.linalg.norm(exact)
    assert op.error_against(fisher) == pytest.approx(error)
    estimate = op.error_against(fisher, probes=64, seed=0)
    assert abs(estimate - error) < 4 * estimate.stderr < error


@pytest.mark.parametrize("shape", [(6, 2), (4, 3, 2)])
def test_ekfac_is_the_fishers_diagonal_in_the_kronecker_basis(shape):
    weights, x = variables((2, 3), (3,)), normal(*shape)
    model = lambda x: pk.sum(pk.tanh(x @ weights[0] + weights[1]), axis=1) ** 2
    op = EKFAC(unit_normal(model), weights, x)
    basis = np.kron(*op.blocks[0].bases())
    scales = np.diag(basis.T @ normal_fisher(model, weights, x) @ basis)
    close(op.to_dense(), basis * scales @ basis.T, 1e-7)


def test_near_singular_float32_factors():
    x = np.column_stack([np.full((50, 2), 1000), normal(50)]).astype("float32")
    layer = nn.Dense(3, 1, seed=0)
    a, v = np.column_stack([x, np.ones(50)]), normal(4)
    solved = KFAC(unit_normal(layer), layer.variables, x).solve(v.astype("float32"), 1e-3)
    assert solved.dtype == "float32"
    np.testing.assert_allclose(
        solved, np.linalg.solve(a.T @ a / 50 + 1e-3 * np.eye(4), v), rtol=1e-4
    )


def test_a_bias_on_the_sum_of_two_uses_counts_once():
    w, b = pk.Variable(normal(2, 3)), pk.Variable(np.zeros(3))
    model = lambda x: x @ w + pk.sin(x) @ w + b
    op = EKFAC(unit_normal(model), [w, b], X)
    assert len(op.blocks) == 1
    close(op.trace(), np.trace(normal_fisher(model, [w, b], X)))


def test_weighted_rows_may_come_in_parts():
    w, weights = pk.Variable(normal(2, 1)), np.array([9.0, 7, 8, 1, 2, 0])
    op = KFAC(unit_normal(lambda x: x @ w), [w], X[:3], weights=weights[:3])
    op.update(X[3:], weights=weights[3:])
    close(op.to_dense(), X.T * weights @ X / 6)

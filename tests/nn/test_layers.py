"""Modules, the plain layers, normalisation and the functions."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import probkit as pk
from probkit import nn, optim

REFERENCE = np.random.default_rng(1).normal(size=(5, 4, 2))
SMOOTH = {
    "Dense": (lambda: nn.Dense(2, 3), (3, 2)),
    "Conv2D": (lambda: nn.Conv2D(2, 3, 2, strides=2), (2, 3, 4, 2)),
    "DepthwiseConv2D": (lambda: nn.DepthwiseConv2D(2, 2, multiplier=2), (2, 3, 4, 2)),
    "pools": (lambda: nn.Sequential(nn.max_pool, nn.gelu, nn.avg_pool), (1, 4, 4, 2)),
    "LayerNorm": (lambda: nn.LayerNorm(3), (2, 3)),
    "BatchNorm": (lambda: nn.BatchNorm(2), (4, 2)),
    "VirtualBatchNorm": (lambda: nn.VirtualBatchNorm(REFERENCE), (3, 4, 2)),
    "RNN": (lambda: nn.RNN(2, 2), (2, 3, 2)),
    "LSTM": (lambda: nn.LSTM(2, 2), (2, 3, 2)),
    "GRU": (lambda: nn.GRU(2, 2), (2, 3, 2)),
    "Embedding": (lambda: nn.Embedding(3, 2), None),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_every_layer_differentiates_twice(name, rng):
    make, shape = SMOOTH[name]
    layer = make()
    holder = getattr(layer, "cells", [layer])[0]
    names = [name for name, v in holder.named_variables.items() if v.trainable]
    values = [rng.normal(size=getattr(holder, name).shape) for name in names]

    def apply(x, values):
        vars(holder).update(zip(names, values))
        out = layer(x, training=True)
        return pk.sin(out[0] if isinstance(out, tuple) else out)

    x = np.array([2, 0, 2]) if shape is None else rng.normal(size=shape)
    pk.testing.check_grads(apply, (x, values), order=2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", [name for name in SMOOTH if name != "pools"])
def test_a_compiled_step_on_a_device_equals_an_eager_one_on_the_cpu(name, device, rng):
    if device != "cpu" and len(pk.devices()) == 1:
        pytest.skip("there is no GPU")
    make, shape = SMOOTH[name]
    layer, x = make(), np.array([2, 0, 2]) if shape is None else rng.normal(size=shape)
    moved = copy.deepcopy(layer).to(device)

    def loss(layer, x):
        out = layer(x, training=True)
        return pk.sin(out[0] if isinstance(out, tuple) else out).sum()

    optim.SGD(moved, 1.0).step(loss, moved, pk.asarray(x, device=device))
    for gradient, variable in pk.implicit_grad(loss)(layer, x):
        stepped = moved.named_variables[variable.name]
        assert stepped.device.startswith(device)
        assert_allclose(stepped.numpy(), variable.numpy() - gradient.numpy(), atol=1e-4)


def test_published_values(maybe_jit):
    assert maybe_jit(nn.l2_loss)(np.array([[1, 0], [3, 2]])).item() == 7
    slope = maybe_jit(pk.grad(nn.softmax_cross_entropy))
    assert_array_equal(slope(np.zeros(2), np.array([1, 0])), [-0.5, 0.5])
    slope, x = maybe_jit(pk.grad(lambda x: nn.l2_loss(nn.relu(x)))), np.linspace(-1, 1, 201)
    half = slope(x.astype(np.float16))
    assert half.dtype == pk.float16
    assert_allclose(half, slope(x.astype(np.float32)), rtol=0, atol=3e-4)


def test_cross_entropy(rng, maybe_jit):
    logits, labels = 300 * rng.normal(size=(2, 4, 4)), rng.integers(4, size=(2, 4))
    expected = -np.take_along_axis(special.log_softmax(logits, -1), labels[..., None], -1)[..., 0]
    loss = maybe_jit(nn.softmax_cross_entropy)
    for given in (labels, labels.astype(float), np.eye(4)[labels]):
        assert_allclose(loss(logits, given), expected, atol=1e-12)
    masked = np.array([0, -np.inf, 0])
    for given in (np.array(0), np.array([1.0, 0, 0])):
        value, gradient = maybe_jit(pk.value_and_grad(nn.softmax_cross_entropy))(masked, given)
        assert_allclose([value, *gradient], [np.log(2), -0.5, 0, 0.5])
    for bad in (3, -1, 0.5, np.nan):
        with pytest.raises(ValueError, match=f"label {bad} is out of range"):
            loss(np.zeros((2, 3)), np.array([0, bad]))
    with pytest.raises(ValueError, match="labels are probabilities"):
        loss(np.zeros(3), np.array([0, 2, 1]))
    with pytest.raises(ValueError, match=r"not \(2, 1\)"):
        loss(np.zeros((2, 3)), np.zeros((2, 1), int))


def test_small_functions(rng):
    x = rng.normal(size=(2, 3, 4, 3))
    assert_array_equal(nn.relu([-1, np.nan, 2]), [0, np.nan, 2])
    assert pk.grad(nn.relu)(0.0).item() == 0
    assert_allclose(nn.sigmoid(x), special.expit(x))
    assert_allclose(nn.silu(x), x * special.expit(x))
    assert_allclose(nn.gelu(x), x * (1 + special.erf(x / 2**0.5)) / 2)
    assert_allclose(nn.leaky_relu(x, 0.1), np.maximum(x, x / 10))
    assert_allclose(nn.softmax(x), special.softmax(x, -1))
    assert_allclose(nn.bias_add(x, [1, 2, 3]), x + [1, 2, 3])
    assert_allclose(nn.bias_add(x, [1, 2, 3], "NCHW"), x + np.reshape([1, 2, 3], (3, 1, 1)))
    assert_allclose(nn.moments(x, [0, 2]), [x.mean((0, 2)), x.var((0, 2))])
    assert_allclose(nn.moments(np.float32([1e6, 1e6 + 2]))[1], 1)
    with pytest.raises(ValueError, match="one bias for each channel"):
        nn.bias_add(x, [1.0])


def test_embedding_is_sparse_and_checks_its_ids(maybe_jit):
    layer = nn.Embedding(5, 2, seed=0)
    assert_array_equal(layer([[4, 0]]), layer.weight.numpy()[[[4, 0]]])
    [(gradient, _)] = pk.implicit_grad(lambda: layer([1, 1]).sum())()
    assert gradient.indices.tolist() == [1, 1]
    for bad in (-1, 5):
        with pytest.raises(IndexError, match=str(bad)):
            maybe_jit(layer)(np.array([0, bad]))


def test_initialisers():
    weight = lambda init, seed=0: nn.Dense(200, 100, init=init, seed=seed).weight.numpy()
    for init, variance in [("glorot_uniform", 2 / 300), ("he_normal", 0.01), ("normal", 1)]:
        assert_allclose(weight(init).var(), variance, rtol=0.05)
    assert_allclose(weight("orthogonal").T @ weight("orthogonal"), np.eye(100), atol=1e-6)
    assert_array_equal(weight(pk.random.normal), weight(pk.random.normal))
    assert (weight("normal", None) != weight("normal", None)).any()
    assert (weight(np.ones) == weight(1)).all() and weight(1).dtype == np.float32
    for init in ("xavier", np.ones((100, 200))):
        with pytest.raises(ValueError, match="init"):
            weight(init)


def test_variables_have_paths_and_shared_ones_count_once():
    class Tower(nn.Module):
        def __init__(self):
            self.body = nn.Dense(2, 2)
            self.heads = {"again": self.body, "tied": nn.Dense(2, 2, bias=False)}
            self.heads["tied"].weight = self.body.weight
            self.extra = [pk.Variable(0, trainable=False), self]

    tower = Tower()
    assert list(tower.named_variables) == ["body.weight", "body.bias", "extra.0"]
    assert [v.name for v in tower.variables] == ["body.weight", "body.bias"]
    nn.Sequential(tower.body)
    assert tower.body.weight.name == "body.weight"
    assert tower.to("cpu") is tower


def test_training_reaches_what_takes_it(maybe_jit):
    class Plain(nn.Module):
        def __call__(self, x):
            return x

    inner = nn.Sequential(Plain(), nn.Dropout(0.25, seed=0))
    net, x = maybe_jit(nn.Sequential(inner, lambda x, training: x + training)), np.ones(4000)
    assert_array_equal(net(x), x)
    first, second = net(x, training=True).numpy(), net(x, training=True).numpy()
    assert_allclose(np.unique(first), [1, 1 + 4 / 3])
    assert abs(np.mean(first == 1) - 0.25) < 0.03 and (first != second).any()


def test_layer_norm(rng):
    layer, x = nn.LayerNorm(3, axis=1, init=[1, 2, 3]), rng.normal(size=(2, 3, 4))
    standard = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    assert_allclose(layer(x), standard * [[1], [2], [3]])
    assert_allclose(nn.LayerNorm(2, dtype=pk.float16)(np.float16([-900, 900])), [-1, 1])


def test_batch_norm(rng, maybe_jit):
    layer, x = nn.BatchNorm(3, dtype=pk.float64), 2 + 3 * rng.normal(size=(4, 5, 3))
    call, rows = maybe_jit(layer), x.reshape(-1, 3)
    assert_allclose(call(x, training=True), (x - rows.mean(0)) / np.sqrt(rows.var(0) + 1e-5))
    mean, variance = 0.1 * rows.mean(0), 0.9 + 0.1 * rows.var(0, ddof=1)
    assert_allclose(call(x), (x - mean) / np.sqrt(variance + 1e-5))
    assert_allclose(layer.running_mean.numpy(), mean)
    with pytest.raises(ValueError, match="at least two"):
        call(rows[:1], training=True)


@pytest.mark.parametrize("axis", [1, -1])
def test_virtual_batch_norm_adds_each_example_to_the_reference(axis, rng, maybe_jit):
    x, axes = 1e6 + 3 * rng.normal(size=(3, 4, 2)), (0, 2 if axis == 1 else 1)
    outputs = maybe_jit(nn.VirtualBatchNorm(1e6 + REFERENCE, axis=axis))(x)
    for example, output in zip(x, outputs):
        batch = np.concatenate([1e6 + REFERENCE, example[None]])
        spread = np.sqrt(batch.var(axes, keepdims=True) + 1e-5)
        assert_allclose(output, ((batch - batch.mean(axes, keepdims=True)) / spread)[-1], atol=1e-8)
    with pytest.raises(ValueError, match="examples of shape"):
        nn.VirtualBatchNorm(REFERENCE)(x[:, :3])
    with pytest.raises(ValueError, match="no reference"):
        nn.VirtualBatchNorm(REFERENCE.shape)(x)


def test_bad_layers():
    with pytest.raises(ValueError, match=r"length 3, not one of shape \(2, 4\)"):
        nn.Dense(3, 2)(np.ones((2, 4)))
    with pytest.raises(ValueError, match="outputs"):
        nn.Dense(3, 0)
    with pytest.raises(TypeError, match="layer 0 is a list"):
        nn.Sequential([nn.relu])
    with pytest.raises(ValueError, match="rate"):
        nn.Dropout(1)

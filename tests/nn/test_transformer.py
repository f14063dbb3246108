import tracemalloc

import numpy as np
import pytest
import scipy.special

import probkit as pk
from probkit import nn

RANDOM = np.random.default_rng(0)
Q, K, V = RANDOM.normal(size=(3, 2, 3, 4, 5))
X = RANDOM.normal(size=(2, 4, 6))


def attended(q, k, v, seen):
    out = np.zeros((*q.shape[:-1], v.shape[-1]))
    for at in np.ndindex(q.shape[:-1]):
        keys = np.broadcast_to(seen, (*q.shape[:-1], k.shape[-2]))[at]
        if keys.any():
            scores = k[at[:-1]][keys] @ q[at] / np.sqrt(q.shape[-1])
            out[at] = scipy.special.softmax(scores) @ v[at[:-1]][keys]
    return out


@pytest.mark.parametrize("causal", [False, True])
def test_attention_is_a_weighted_mean_of_what_may_be_seen(causal):
    mask = np.array([[0, 1, 1, 0], [1, 1, 0, 1]], bool)[:, None, None, :]
    past = np.tri(4, dtype=bool) | (not causal)
    np.testing.assert_allclose(nn.attention(Q, K, V, causal=causal), attended(Q, K, V, past))
    for form in (mask, np.where(mask, 0.0, -np.inf)):
        f = lambda q, k, v, form=form: nn.attention(q, k, v, mask=form, causal=causal)
        np.testing.assert_allclose(f(Q, K, V), attended(Q, K, V, mask & past))
        pk.testing.check_grads(f, (Q, K, V), order=1)


def test_masks_that_could_mislead_are_refused():
    with pytest.raises(TypeError, match="two ways"):
        nn.attention(Q, K, V, mask=np.ones(4, int))
    with pytest.raises(ValueError, match="None, None"):
        nn.attention(Q, K, V, mask=np.ones((2, 4), bool))


def test_each_head_attends_with_its_own_columns():
    layer, context = nn.MultiHeadAttention(6, 2, dtype="float64", seed=0), X[:, :3] + 1
    q, k, v = layer.query(X).numpy(), layer.key(context).numpy(), layer.value(context).numpy()
    heads = [attended(q[..., s], k[..., s], v[..., s], True) for s in (slice(3), slice(3, 6))]
    np.testing.assert_allclose(layer(X, context), layer.output(np.concatenate(heads, axis=-1)))


def test_a_causal_block_does_not_see_the_future_and_can_be_saved(tmp_path):
    net = nn.Residual(nn.TransformerBlock(6, 3, causal=True, dropout=0.1, seed=0), nn.RMSNorm(6))
    reach = abs(pk.jacobian(net)(X[0]).numpy()).sum(axis=(1, 3))
    np.testing.assert_array_equal(reach > 0, np.tri(4))
    pk.save(tmp_path / "net.pk", net)
    np.testing.assert_array_equal(pk.load(tmp_path / "net.pk")(X), net(X))


def test_norms_follow_their_definitions():
    rms = X / np.sqrt(np.mean(X**2, axis=-1, keepdims=True))
    np.testing.assert_allclose(nn.RMSNorm(6, eps=0)(X), rms)
    apart = X.reshape(2, 4, 3, 2)
    mean, spread = (f(apart, axis=(1, 3), keepdims=True) for f in (np.mean, np.std))
    grouped = ((apart - mean) / spread).reshape(X.shape)
    np.testing.assert_allclose(nn.GroupNorm(3, 6, eps=0)(X), grouped)
    np.testing.assert_allclose(nn.GroupNorm(3, 6, eps=0, axis=1)(X.mT), grouped.mT)


def test_a_residual_never_broadcasts():
    with pytest.raises(ValueError, match="shortcut"):
        nn.Residual(nn.Dense(6, 1))(X)
    np.testing.assert_allclose(nn.Residual(pk.sum, shortcut=pk.mean)(X), X.sum() + X.mean())


def test_a_call_replaces_a_tied_variable_everywhere_and_changes_nothing():
    layer, norm = nn.Dense(6, 6, dtype="float64", seed=0), nn.BatchNorm(6)
    net, before = nn.Sequential(layer, layer, norm), layer.weight.numpy()
    weights = RANDOM.normal(size=(3, 6, 6))
    found = pk.vmap(lambda w: nn.call(net[:2], {"layers.0.weight": w}, X))(weights)
    np.testing.assert_allclose(found, [X @ w @ w for w in weights])
    nn.call(net, {"layers.2.running_mean": np.ones(6)}, X, training=True)
    assert not norm.running_mean.numpy().any() and (norm.running_variance.numpy() != 1).all()
    np.testing.assert_array_equal(layer.weight, before)
    with pytest.raises(ValueError, match="layers.0.weight"):
        nn.call(net, {"weight": before}, X)


@pytest.mark.parametrize("wrap", [lambda f: f, pk.jit])
def test_a_checkpoint_changes_no_gradient_and_draws_once(wrap):
    def gradients(around):
        net = nn.Sequential(
            nn.Dense(6, 3, seed=0), nn.Dropout(0.5, seed=1), nn.BatchNorm(3), pk.sin
        )
        loss = lambda x: pk.sum(around(net)(x, training=True))
        found = wrap(lambda x: [g for g, _ in pk.implicit_grad(loss)(x)])(X)
        return [*found, net[2].running_mean.value]

    for ours, plain in zip(gradients(pk.checkpoint), gradients(lambda f: f), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-5, atol=1e-6)


def test_a_checkpoint_differentiates_to_any_order():
    f = lambda x, c: pk.checkpoint(lambda x, n: (pk.sin(c * x) ** n, pk.argmax(x)))(x, 2)[0]
    pk.testing.check_grads(f, (X[0, 0], 0.7), order=2)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, pk.jit])
def test_checkpoints_save_memory(wrap):
    def peak(around):
        def loss(x):
            for _ in range(8):
                x = around(lambda x: pk.tanh(x @ np.ones((2, 64))) @ np.full((64, 2), 0.01))(x)
            return pk.sum(x)

        x = np.ones((20_000, 2))
        tracemalloc.start()
        wrap(pk.grad(loss))(x)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(pk.checkpoint) < 0.6 * peak(lambda f: f)

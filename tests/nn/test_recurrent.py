"""Recurrent layers against loops over time in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import probkit as pk
from probkit import nn, optim


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def rnn_step(x, h, c, w, u, b):
    return np.tanh(x @ w + h @ u + b), c


def lstm_step(x, h, c, w, u, b):
    i, f, g, o = np.split(x @ w + h @ u + b, 4, axis=1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(c), c


def gru_step(x, h, c, w, u, b, inner_bias):
    (xr, xz, xn), (hr, hz, hn) = np.split(x @ w + b, 3, axis=1), np.split(h @ u, 3, axis=1)
    z = sigmoid(xz + hz)
    return (1 - z) * np.tanh(xn + sigmoid(xr + hr) * (hn + inner_bias)) + z * h, c


STEPS = {nn.RNN: rnn_step, nn.LSTM: lstm_step, nn.GRU: gru_step}


@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.parametrize(("layers", "directions"), [(1, 1), (2, 2)])
def test_value_and_gradients(kind, layers, directions, agrees, rng, maybe_jit):
    layer = kind(3, 4, layers=layers, bidirectional=directions == 2, dtype=pk.float64)
    places = [(cell, name) for cell in layer.cells for name in cell.named_variables]
    cells, each = len(layer.cells), len(layer.cells[0].variables)

    def ours(x, start, *values):
        for (cell, name), value in zip(places, values):
            setattr(cell, name, value)
        y, state = layer(x, (start[0], start[1]) if kind is nn.LSTM else start[0])
        return pk.concat([y, *(state if kind is nn.LSTM else [state])], axis=None)

    def oracle(x, start, *values):
        ends = []
        for first in range(0, cells, directions):
            outputs = []
            for i in range(first, first + directions):
                (h, c), ys, order = start[:, i], [], 1 if i == first else -1
                for t in range(x.shape[1])[::order]:
                    h, c = STEPS[kind](x[:, t], h, c, *values[i * each : (i + 1) * each])
                    ys.append(h)
                outputs.append(np.stack(ys[::order], axis=1))
                ends.append((h, c))
            x = np.concatenate(outputs, axis=2)
        return np.concatenate([x, *list(zip(*ends))[: 1 + (kind is nn.LSTM)]], axis=None)

    values = [rng.normal(size=v.shape) / 2 for v in layer.variables]
    x, start = rng.normal(size=(2, 5, 3)), rng.normal(size=(2, cells, 2, 4))
    agrees(ours, oracle, x, start, *values, wrap=maybe_jit)


@pytest.mark.parametrize("kind", STEPS)
def test_the_state_carries_on_where_it_stopped(kind, rng):
    layer, x = kind(3, 4, seed=0), rng.normal(size=(2, 6, 3)).astype("f")
    head, state = layer(x[:, :2])
    assert head.dtype == pk.float32
    assert_allclose(pk.concat([head, layer(x[:, 2:], state)[0]], axis=1), layer(x)[0], atol=1e-6)


def test_padding_is_ignored_in_both_directions(rng):
    layer, x = nn.GRU(3, 4, layers=2, bidirectional=True, seed=0), rng.normal(size=(2, 5, 3))
    x[0, 3:] = np.nan
    y, state = layer(x, lengths=[3, 5])
    short, short_state = layer(x[:1, :3])
    assert_allclose(y[:1, :3], short)
    assert_allclose(state[:, :1], short_state)
    assert_array_equal(y[0, 3:], 0)


def test_bad_input():
    layer, x = nn.LSTM(3, 4), np.ones((2, 5, 3))
    for call, error, message in [
        (lambda: layer(x[0]), ValueError, "batch, time, 3"),
        (lambda: layer(x, np.ones((2, 4))), TypeError, "pair"),
        (lambda: layer(x, (np.ones((1, 4)),) * 2), ValueError, r"shape \(2, 4\)"),
        (lambda: layer(x, lengths=[1, 6]), ValueError, "from 0 to 5"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_convolution_recurrence_and_sgd_train_together(rng):
    """Whether a bright column comes before a dark one needs both layers."""
    x, labels = rng.normal(size=(96, 4, 8, 1)).astype("f") / 4, rng.integers(2, size=96)
    for image, label in zip(x, labels):
        early, late = np.sort(rng.choice(8, 2, replace=False))
        image[:, early] += 2 * label - 1
        image[:, late] -= 2 * label - 1
    net = nn.Sequential(
        nn.Conv2D(1, 6, (4, 1), padding="VALID", seed=0),
        nn.relu,
        lambda x: x[:, 0],
        nn.LSTM(6, 12, seed=1),
        lambda result: result[1][0],
        nn.Dense(12, 2, seed=2),
    )
    optimizer = optim.SGD(net.variables, 0.2, momentum=0.9, clip_norm=1)
    for batch in nn.batches(x[:64], labels[:64], size=32, epochs=40, seed=0):
        optimizer.step(lambda x, y: nn.softmax_cross_entropy(net(x), y).mean(), *batch)
    assert np.mean(net(x[64:]).numpy().argmax(1) == labels[64:]) > 0.9

"""Networks, and configs."""

import json
import pickle
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import probkit as pk
from probkit import nn


class Residual(nn.Module):
    def __init__(self, second, first, gain=1.0):
        self.first, self.second, self.gain = first, second, gain

    def __call__(self, x, *, training=False):
        return x + self.gain * self.second(self.first(x, training=training))


def round_trip(module):
    """A copy through JSON, given the same values."""
    text = json.dumps(module.get_config(), sort_keys=True, allow_nan=False)
    copy = type(module).from_config(json.loads(text))
    assert list(copy.named_variables) == list(module.named_variables)
    assert copy.get_config() == module.get_config()
    for path, variable in module.named_variables.items():
        copy.named_variables[path].assign(variable)
    return copy


def test_nested_network_survives_its_config(maybe_jit):
    a, b, x1, x2 = (nn.Input((None, 1)) for _ in range(4))
    inner = nn.Network([a, b], [a + b, a * b])
    total, product = inner([x1, x2])
    net = round_trip(nn.Network([x1, x2], total + product))
    ones = np.ones((4, 1))
    assert_array_equal(maybe_jit(net)([ones, ones]), 3 * ones)
    assert_array_equal(net(2 * ones, 3 * ones), 11 * ones)


def test_dicts_shared_layers_and_functions(rng):
    shared, inputs = nn.Dense(3, 2, seed=0), {"u": nn.Input((None, 3)), "v": nn.Input((None, 3))}
    both = nn.wire(pk.concat, [shared(inputs["u"]), shared(inputs["v"])], axis=1)
    net = nn.Network(inputs, {"both": 2 - both * np.arange(4.0), "last": both[..., -1:]})
    assert list(net.named_variables) == ["layers.0.weight", "layers.0.bias"]
    u, v = rng.normal(size=(2, 5, 3))
    expected = np.hstack([u @ shared.weight.numpy(), v @ shared.weight.numpy()])
    for copy in (net, round_trip(net), pickle.loads(pickle.dumps(net))):
        assert_allclose(copy({"v": v, "u": u})["both"], 2 - expected * np.arange(4))
        assert_allclose(copy(u=u, v=v)["last"], expected[:, 3:])


def test_output_shapes():
    image, ids = nn.Input((None, None, 9, 3)), nn.Input((None, None), dtype=pk.int64)
    features = nn.Sequential(nn.Conv2D(3, 4, 3, strides=2), nn.BatchNorm(4), nn.max_pool)(image)
    outputs, (hidden, _) = nn.LSTM(2, 5, layers=2)(nn.Embedding(7, 2)(ids))
    net = nn.Network([image, ids], [features, outputs, hidden])
    assert net.output_shapes() == [(None, None, 2, 4), (None, None, 5), (2, None, 5)]
    shapes = net.output_shapes([(None, 12, 9, 3), (6, 10)])
    assert shapes == [(None, 3, 2, 4), (6, 10, 5), (2, 6, 5)]


def test_training_passes_through_networks_and_wiring_changes_no_state():
    x, norm = nn.Input((None, 1)), nn.BatchNorm(1, momentum=1)
    net = nn.Sequential(nn.Network(x, norm(x)))
    nn.Network(x, norm(x, training=True))
    net([[1.0], [3.0]])
    assert norm.running_mean.item() == 0
    net([[1.0], [3.0]], training=True)
    assert norm.running_mean.item() == 2


def test_a_deep_network_pickles():
    x = y = nn.Input((2,))
    for _ in range(400):
        y = y + 1
    assert_array_equal(pickle.loads(pickle.dumps(nn.Network(x, y)))(np.zeros(2)), [400, 400])


def test_every_layer_round_trips(rng):
    shared, tied = nn.Dense(4, 4, init=np.eye(4), dtype=np.float64), nn.Dense(4, 4, dtype="float64")
    net = nn.Sequential(
        nn.Conv2D(2, 2, (2, 3), strides=(1, 2), padding=1, seed=pk.random.Generator(0)),
        nn.DepthwiseConv2D(2, 3, bias=False, dtype=pk.float16),
        partial(nn.avg_pool, window=(1, 2)),
        nn.flatten,
        nn.VirtualBatchNorm(rng.normal(size=(7, 4))),
        Residual(shared, shared, gain=0.5),
        tied,
        pk.special.softplus,
        nn.Dropout(0.3),
        nn.LayerNorm(4),
        nn.BatchNorm(4),
    )
    tied.weight, tied.bias.trainable = shared.weight, False
    copy, x = round_trip(net), rng.normal(size=(3, 1, 4, 2))
    assert copy[5].first is copy[5].second and copy[6].weight is copy[5].first.weight
    assert len(copy.variables) == len(net.variables)
    assert_array_equal(copy(x, training=True), net(x, training=True))
    rnn = nn.RNN(2, 3, activation=nn.relu, bidirectional=True)
    assert_array_equal(round_trip(rnn)(x[:, 0])[0], rnn(x[:, 0])[0])


def test_a_config_names_only_what_is_known():
    with pytest.raises(TypeError, match="cannot hold"):
        nn.Sequential(lambda x: x).get_config()
    text = json.dumps(nn.Sequential(nn.Dense(1, 1), pk.tanh).get_config())
    for old, new in [("tanh", "builtins.print"), ("Dense", "fractions.Fraction")]:
        with pytest.raises(ValueError, match=f"names '{new}'"):
            nn.from_config(text.replace(old, new))
    for damaged in ({}, {"class": "Dense", "id": 0}, "[1]"):
        with pytest.raises(ValueError, match="config"):
            nn.from_config(damaged)
    with pytest.raises(ValueError, match="not a Dense"):
        nn.Dense.from_config(text)


def test_bad_wiring():
    a, b = nn.Input((None, 2)), nn.Input((None, 3))
    net = nn.Network({"a": a}, -a)
    for call, error, message in [
        (lambda: nn.Network(a, nn.Dense(3, 2)(b) + a), ValueError, "not among the inputs"),
        (lambda: nn.Network([a, a], a), ValueError, "twice"),
        (lambda: nn.Network(np.ones(2), a), TypeError, "nn.Input"),
        (lambda: a + b, ValueError, "broadcast"),
        (lambda: pk.tanh(a), TypeError, "nn.wire"),
        (lambda: net({"b": np.ones((1, 2))}), ValueError, "must be like"),
        (lambda: net(a=np.ones((1, 3))), ValueError, r"\['a'\] must have shape \(None, 2\)"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("path", ["_arguments", "other", "weight.trainable"])
def test_a_config_assigns_only_a_layers_own_attributes(path):
    with pytest.raises(ValueError, match="no attribute of a layer"):
        nn.from_config(nn.Dense(1, 1).get_config() | {"changes": {path: None}})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wrap", [pk.checkpoint, pk.jit, lambda layer: partial(pk.jit(layer))])
def test_a_layer_that_only_a_wrapper_holds_is_named(wrap, tmp_path):
    net = nn.Sequential(nn.Dense(2, 2), wrap(layer := nn.Dense(2, 2)))
    for call in lambda: net.variables, lambda: pk.save(tmp_path / "net.pk", net):
        with pytest.warns(RuntimeWarning, match="inside 'layers.1'.*neither trained nor saved"):
            call()
    net.wrapped = layer
    assert len(net.variables) == 4

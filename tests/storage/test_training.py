"""Modules and optimisers: restoring them, and going on as if nothing had happened."""

import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import probkit as pk
from probkit import distributions as dist
from probkit import nn, optim

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 3)).astype("f4"), RNG.integers(2, size=40)


def job(name, seed):
    """A network and its optimiser, and a function that takes some steps."""
    noisy = [nn.BatchNorm(4), nn.Dropout(0.3, seed=seed)] if name == "Adam" else []
    net = nn.Sequential(nn.Dense(3, 4, seed=seed), pk.tanh, *noisy, nn.Dense(4, 2, seed=seed + 1))
    predict = lambda x: dist.Categorical(logits=net(x, training=True))
    loss = lambda x, y: -predict(x).log_prob(y).mean()
    likelihood = name in ("KFAC", "HessianFree")
    options = {"seed": seed} if likelihood else {}
    optimizer = getattr(optim, name)(*[predict] * likelihood, net.variables, **options)
    state = {"net": net, "optimizer": optimizer, "rng": pk.random.Generator(seed)}

    def train(steps):
        for _ in range(steps):
            rows = pk.random.permutation(40, seed=state["rng"]).numpy()[:20]
            optimizer.step(*[loss] * (not likelihood), X[rows], Y[rows])

    return state, train


def resume(folder, names):
    for name in names:
        state, train = job(name, seed=7)
        pk.load(f"{folder}/{name}", into=state)
        train(13)
        pk.save(f"{folder}/{name}", state)


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [["Adam", "KFAC"], pytest.param(["Shampoo", "SOAP", "HessianFree"], marks=pytest.mark.slow)],
)
def test_training_resumed_in_a_new_process_is_the_same_bit_for_bit(tmp_path, names):
    for name in names:
        state, train = job(name, seed=0)
        train(11)
        pk.save(tmp_path / name, state)
        train(13)
        pk.save(tmp_path / f"{name} whole", state)
    code = f"from {__name__} import resume; resume({str(tmp_path)!r}, {names})"
    subprocess.run([sys.executable, "-c", code], check=True)
    for name in names:
        resumed, whole = (load_file(tmp_path / file) for file in (name, f"{name} whole"))
        assert {k: x.tobytes() for k, x in resumed.items()} == {
            k: x.tobytes() for k, x in whole.items()
        }


@pytest.mark.slow
def test_kfac_rolls_back_even_to_before_its_first_step(path):
    state, train = job("KFAC", seed=0)
    pk.save(path, state)
    train(3)
    expected = [v.numpy().copy() for v in state["net"].variables]
    pk.load(path, into=state)
    train(3)
    np.testing.assert_equal([v.numpy() for v in state["net"].variables], expected)


def stepped(names, order=slice(None), rate=0.1, kind=optim.Adam):
    variables = [pk.Variable(np.full(2, i + 1.0), name=name) for i, name in enumerate(names)]
    optimizer = kind(variables[order], rate)
    return optimizer, lambda: optimizer.apply_gradients((v**2, v) for v in variables), variables


@pytest.mark.parametrize(
    ("then", "now", "order"),
    [
        ("ab", "ab", slice(None, None, -1)),
        ("ab", [None] * 2, slice(None)),
        ("aa", "ab", slice(None)),
    ],
)
def test_optimiser_state_is_matched_by_name_and_then_position(path, then, now, order):
    (first, step, ours), (second, other_step, theirs) = stepped(then), stepped(now, order, 5.0)
    step()
    pk.save(path, first)
    assert pk.load(path, into=second) is second and second.step_count == 1
    step(), other_step()
    np.testing.assert_equal([v.numpy() for v in ours], [v.numpy() for v in theirs])


def test_another_optimiser_is_refused(path):
    pk.save(path, stepped("ab")[0])
    for other, words in [
        (stepped("ac"), "only the file has 'b'; the file lacks 'c'"),
        (stepped([None] * 3), "2 variables, not 3"),
        (stepped("ab", kind=optim.RMSProp), "Adam, not RMSProp"),
    ]:
        with pytest.raises(ValueError, match=words):
            pk.load(path, into=other[0])
    assert int(pk.load(path)["state"]["step_count"]) == 0


def test_a_schedule_is_not_stored_and_leaves_the_live_rate(path):
    pk.save(path, stepped("a", rate=lambda step: 0.5)[0])
    with pytest.warns(RuntimeWarning, match="followed a schedule.*fixed 0.1"):
        assert pk.load(path, into=stepped("a")[0]).learning_rate == 0.1


def test_modules_of_our_own_layers_are_rebuilt(path):
    x = nn.Input((None, 3))
    shared = nn.Dense(3, 3)
    for net in (
        nn.Sequential(shared, pk.tanh, nn.BatchNorm(3)),
        nn.Network(x, shared(shared(x)) + x),
    ):
        net(X, training=True)
        pk.save(path, net)
        np.testing.assert_array_equal(pk.load(path)(X), net(X))


def test_the_constructor_of_a_users_module_is_never_run(path):
    made = []

    class Gain(nn.Module):
        def __init__(self, value):
            made.append(value)
            self.gain = pk.Variable(value)

    pk.save(path, Gain(2.0))
    assert float(pk.load(path)["gain"]) == 2 and made == [2.0]
    assert float(pk.load(path, into=Gain(0.0)).gain) == 2
    with pytest.raises(ValueError, match="only the file has 'gain'"):
        pk.load(path, into=nn.Dense(1, 1))


def test_a_groups_rate_is_restored_only_if_it_had_one(path):
    def loaded(then, now):
        w = pk.Variable(0.0)
        ours, theirs = (optim.SGD([{"variables": w, **own}], 1.0) for own in (then, now))
        pk.save(path, ours)
        pk.load(path, into=theirs).step(lambda: -w)
        return w.item()

    assert loaded({"learning_rate": 0.25}, {}) == 0.25
    assert loaded({}, {"learning_rate": 0.5}) == 0.5
    with pytest.warns(RuntimeWarning, match="group 0 followed a schedule"):
        assert loaded({"learning_rate": lambda step: 0.1}, {"learning_rate": 0.5}) == 0.5


def test_layers_are_rebuilt_with_what_was_later_assigned_to_them(path):
    block = nn.TransformerBlock(3, 1, dropout=0.5, seed=0)
    net = nn.Sequential(block, nn.relu)
    block.attention.causal, block.network_norm = True, nn.RMSNorm(3)
    block.dropout.rate, block.dropout.generator = 0.1, pk.random.Generator(1)
    net.layers = block, pk.tanh
    pk.save(path, net)
    pk.save(path, pk.load(path))
    np.testing.assert_array_equal(pk.load(path)(X, training=True), net(X, training=True))


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_recurrent_layer_with_no_seed_is_rebuilt(path, kind):
    pk.save(path, layer := kind(3, 2))
    np.testing.assert_array_equal(pk.load(path)(X[None])[0], layer(X[None])[0])


def test_layers_that_share_a_generator_are_rebuilt(path):
    generator = pk.random.Generator(0)
    net = nn.Sequential(nn.Dropout(seed=generator), nn.Dropout(seed=generator))
    pk.save(path, net)
    np.testing.assert_array_equal(pk.load(path)(X, training=True), net(X, training=True))


def test_modules_in_one_file_go_on_sharing_their_variables(path):
    trunk = nn.Dense(3, 3)
    pk.save(path, [nn.Sequential(trunk, nn.relu), nn.Sequential(trunk, pk.tanh)])
    first, second = pk.load(path)
    first[0].weight.assign(0.0)
    assert not second(X).numpy().any()


def test_an_empty_history_takes_the_losses_that_steps_gave(path):
    w = pk.Variable(3.0)
    pk.save(path, [optim.SGD([w], 0.25).step(lambda: w * w) for _ in range(2)])
    assert list(map(float, pk.load(path, into=[]))) == [9, 2.25]
    pk.save(path, [w])
    with pytest.raises(ValueError, match="1 variables, not 0"):
        pk.load(path, into=[])


def test_factors_of_another_form_are_named(path):
    w = pk.Variable(np.zeros(3))
    saved, live = (optim.KFAC(lambda x: dist.Normal(x @ w), [w], largest_factor=n) for n in (3, 2))
    saved.step(X, Y)
    pk.save(path, saved)
    with pytest.raises(ValueError, match="the loaded '0/.*largest_factor"):
        pk.load(path, into=live).step(X, Y)

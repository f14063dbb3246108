"""Refits, minimisers and newer layers give on a GPU what they give on the CPU."""

import pickle
from functools import partial

import numpy as np
import pytest

import probkit as pk
from probkit import distributions as dist
from probkit import nn, optim
from probkit.core.devices import array_module, selected

RNG = np.random.default_rng(0)
DATA = {"x": RNG.normal(size=60), "g": RNG.integers(4, size=60)}
DATA["y"] = DATA["x"] + DATA["g"] + RNG.normal(size=60)


def line(m, x, y):
    m.observe("y", dist.Normal(m.param("b") * x, m.param("s", support=dist.positive)), y)


def model(device):
    return pk.Model(line, DATA, device=device)


def muon(device):
    layer, x = nn.Dense(3, 2, seed=0).to(device), pk.ones((4, 3), dtype="float32", device=device)
    optim.Muon(layer.variables, 0.01).step(lambda x: pk.sum(layer(x) ** 2), x)
    return layer.weight.numpy()


def per_example(device):
    table, rows = pk.Variable(np.ones((3, 2)), device=device), pk.asarray([[0], [2]], device=device)
    return pk.vmap(pk.implicit_grad(lambda i: pk.sum(table[i] ** 2)))(rows)[0][0]


def on_paper(m, x, y, g):
    """Its lists and NumPy arrays are on the CPU."""
    b = m.param("b", dist.Normal([0, 1], [1, 2]))
    m.observe("y", dist.Normal(b[0] * x + b[1] * np.linspace(0, 1, 60), 2.0), y)
    moves = m.param("moves", dist.Dirichlet(2 * np.ones((2, 2))))
    m.observe("g", dist.HiddenMarkov([0.5, 0.5], moves, dist.Poisson([1, 3])), g)


def predicted(family, on):
    fit = pk.regression("g ~ x", DATA, family=family, device=on).fit()
    drawn = fit.model.simulate(fit.params, seed=0)["g"]
    return np.append(fit.predict({"x": [0.0, 1.0]})["g"], drawn)


def by_own_means(on):
    centred = lambda m, x, y: m.observe("y", dist.Normal(m.param("b") * x + y.mean(), x.std()), y)
    return pk.Model(centred, DATA, device=on).fit_by(np.arange(len(DATA["y"])) % 8).to_frame()["b"]


FEATURES = {
    "captured arrays": lambda on: pk.Model(on_paper, DATA, device=on).fit().estimates,
    "pickle": lambda on: pickle.loads(pickle.dumps(model(on))).fit().estimates,
    "ordinal": partial(predicted, "ordinal"),
    "categorical": partial(predicted, "categorical"),
    "bootstrap": lambda on: model(on).fit().bootstrap(3, seed=0).draws["b"],
    "fit_by": lambda on: model(on).fit_by("g").to_frame().select_dtypes("number"),
    "groups' statistics": by_own_means,
    "log_likelihood_of": lambda on: model(on).fit().log_likelihood_of(DATA),
    "reml": lambda on: pk.regression("y ~ x + (1 | g)", DATA, device=on).fit(reml=True).params["x"],
    "minimize": lambda on: optim.minimize(lambda x: pk.sum((x - 1) ** 2), pk.zeros(2, device=on)).x,
    "root": lambda on: optim.root(lambda x: x**3 - 8, pk.ones(2, device=on)).x,
    "attention": lambda on: nn.attention(*[pk.eye(3, device=on)[None]] * 3, causal=True),
    "checkpoint": lambda on: pk.grad(pk.checkpoint(lambda x: x @ pk.sin(x)))(pk.ones(2, device=on)),
    "Muon": muon,
    "sparse gradients": per_example,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_equals_the_cpus(name, device):
    found, wanted = (np.asarray(FEATURES[name](on)) for on in (device, "cpu"))
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)


def test_a_captured_array_that_is_edited_on_the_gpu(device):
    with selected(device):
        array = array_module(device).asarray(np.ones(3))
        f = pk.jit(lambda x: pk.sum(x * pk.asarray(array)))
        assert f(1.0).item() == 3
        array[1] = 5.0
    assert f(1.0).item() == 7

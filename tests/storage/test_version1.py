"""Files in format version 1, which every release must open. Never write them again.

`python -m tests.storage.test_version1` writes only those that are missing, for a new kind.
"""

import datetime
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import probkit as pk
from probkit import distributions as dist
from probkit import nn, optim

FOLDER = Path(__file__).with_name("version1")
X = np.array([[0.0, 1.0], [1.0, 0.5], [2.0, -1.0], [-1.0, 0.25]], "f4")
TABLE = {"x": [1.0, 2, 3, 4, 5, 6], "g": list("abcabc"), "y": [1.2, 3.9, 2.8, 4.1, 7.2, 6.1]}


class Pair(NamedTuple):
    first: int
    second: str


def tree():
    arrays = [np.arange(3).astype(t) for t in ("f2", "i1", "u8", "c16", "M8[D]")]
    return {
        "plain": [None, True, 2**70, 0.5, float("inf"), 1j, "é", b"\1", datetime.date(2020, 1, 2)],
        (1, 2): (Pair(1, "a"), {3}, np.float32(2), np.array(["ab"]), *arrays),
        "tensor": pk.asarray([[True]]),
        "variable": pk.Variable([1.0, 2.0], name="w"),
        "slices": pk.IndexedSlices([1.0], [2], (3,)),
    }


def network():
    net = nn.Sequential(nn.Dense(2, 1, seed=0), pk.tanh)
    net.variables[0].assign([[0.5], [-0.25]])
    return net


def trainer(kind):
    net = network()
    predict = lambda x: dist.Normal(net(x)[:, 0])
    if kind is optim.KFAC:
        optimizer = kind(predict, net.variables)
        return optimizer, lambda: optimizer.step(X, X[:, 0] / 3)
    optimizer = kind(net.variables, 0.01)
    return optimizer, lambda: optimizer.step(lambda x: -predict(x).log_prob(x[:, 0] / 3).mean(), X)


def trained(kind):
    optimizer, step = trainer(kind)
    return {"optimizer": optimizer, "losses": [float(step()) for _ in range(2)]}


def grouped(m, x, g, y):
    m.observe("y", dist.Normal(m.param("level", by="g")[g] + m.param("b") * x), y)


OPTIMIZERS = {"adam": optim.Adam, "kfac": optim.KFAC, "shampoo": optim.Shampoo, "soap": optim.SOAP}
MODELS = {
    "fit": lambda: pk.Model(grouped, TABLE),
    "regression": lambda: pk.regression("y ~ x + g", TABLE),
}
MAKERS = {
    "tree": tree,
    "generator": lambda: pk.random.Generator(7),
    "distribution": lambda: dist.Truncated(dist.Normal(1, 2), low=0),
    "module": network,
    "posterior": lambda: MODELS["fit"]().sample(chains=2, warmup=200, draws=20, seed=0),
    **{name: lambda make=make: make().fit() for name, make in MODELS.items()},
    **{name: lambda kind=kind: trained(kind) for name, kind in OPTIMIZERS.items()},
}


def load(name, **options):
    return pk.load(FOLDER / f"{name}.pk", **options)


@pytest.mark.parametrize("name", ["tree", "generator", "distribution", "module"])
def test_objects(name):
    assert repr(load(name)) == repr(MAKERS[name]())


def test_a_modules_values():
    np.testing.assert_allclose(load("module")(X)[:, 0], np.tanh(X @ [0.5, -0.25]), rtol=1e-6)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimisers(name):
    optimizer, step = trainer(OPTIMIZERS[name])
    losses = load(name, into={"optimizer": optimizer})["losses"]
    assert optimizer.step_count == 2 and float(step()) < losses[0]


@pytest.mark.parametrize("name", MODELS)
def test_fits(name):
    design = np.column_stack([np.tile(np.eye(3), (2, 1)), TABLE["x"]])
    fitted = design @ np.linalg.lstsq(design, TABLE["y"])[0]
    assert "Observations: 6" in str(load(name).summary())
    np.testing.assert_allclose(load(name, model=MODELS[name]()).predict(TABLE)["y"], fitted)


def test_a_posterior():
    posterior = load("posterior", model=MODELS["fit"]())
    assert "level[c]" in posterior.summary()
    assert posterior.predict({"x": [0.0], "g": ["c"]}, seed=0)["y"].shape == (2, 20, 1)


if __name__ == "__main__":
    from tests.storage.test_version1 import MAKERS  # Named tuples then carry this module's name.

    for name, make in MAKERS.items():
        if not (FOLDER / f"{name}.pk").exists():
            pk.save(FOLDER / f"{name}.pk", make())


def test_a_regression_resumes_from_a_released_checkpoint(tmp_path):
    path = shutil.copy(Path(__file__).parent / "checkpoints" / "version1.pk", tmp_path)
    x = np.arange(30.0)
    table = {"x": np.sin(x), "z": x / 7, "y": np.cos(3 * x) + x / 9}
    options = {"draws": 12, "warmup": 60, "chains": 1, "seed": 0, "checkpoint": path}
    for formula, rows in [("y ~ x", table), ("y ~ x + z", table | {"z": x * x / 200})]:
        with pytest.raises(ValueError, match="another model or other data"):
            pk.regression(formula, rows).sample(**options)
    saved = pk.load(path)["runs"][0]["positions"]
    with pytest.warns(pk.SamplingWarning):
        posterior = pk.regression("y ~ x + z", table).sample(**options)
    np.testing.assert_allclose(posterior.vectors[0, :10], saved[-10:])

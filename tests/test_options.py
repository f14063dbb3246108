"""Options that several layers share are refused in the same words."""

import numpy as np
import pytest

import probkit as pk
from probkit import curvature, nn, optim
from probkit import distributions as dist

W, X = pk.Variable([0.5]), np.ones((4, 1))


def predict(x):
    return dist.Normal(x @ W)


def level(m):
    m.param("level", dist.Normal())


COUNTS = {
    "inputs": lambda n: nn.Dense(n, 2),
    "factor_interval": lambda n: optim.KFAC(predict, [W], factor_interval=n),
    "maxiter": lambda n: optim.HessianFree(predict, [W], maxiter=n),
    "probes": lambda n: curvature.KFAC(predict, [W], X, probes=n),
    "batch_size": lambda n: curvature.Fisher(predict, [W], X, batch_size=n),
    "draws": lambda n: dist.Normal().fisher_sqrt(draws=n),
    "chains": lambda n: pk.Model(level, {}).sample(chains=n),
}


@pytest.mark.parametrize("name", COUNTS)
def test_a_bad_count_is_named(name):
    with pytest.raises(ValueError, match=f"{name} must be at least 1, but is 0"):
        COUNTS[name](0)
    for value in (2.5, True):
        with pytest.raises(TypeError, match=f"{name} must be a whole number, not {value}"):
            COUNTS[name](value)


TAKES_PREDICT = {
    "Hessian": lambda f: curvature.Hessian(f, [W], X, X[:, 0]),
    "KFAC": lambda f: optim.KFAC(f, [W]).step(X, X[:, 0]),
    "race": lambda f: optim.race([optim.SGD([W], 0.1)], f, X, X[:, 0]),
}


@pytest.mark.parametrize("name", TAKES_PREDICT)
def test_a_loss_in_place_of_predict_is_explained(name):
    def loss(x, y):
        return -predict(x).log_prob(y).mean()

    for given in (loss, pk.jit(loss), lambda: loss(X, 1.0), lambda x: loss(x, 1.0)):
        with pytest.raises(TypeError, match=r"predict must .* a distribution.*Hessian\.of"):
            TAKES_PREDICT[name](given)
    with pytest.raises(TypeError, match="predict must be a function of x .* not a list"):
        TAKES_PREDICT[name]([W])

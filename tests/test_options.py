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

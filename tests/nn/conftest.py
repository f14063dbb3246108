import numpy as np
import pytest

import probkit as pk


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def agrees(rng):
    """Checks `ours(*args)` against a NumPy function, in value and in each argument's gradient.

    The oracle's derivatives come from a complex step, which is exact to rounding.
    """

    def check(ours, oracle, *args, wrap=lambda f: f):
        expected = oracle(*args)
        weights = rng.normal(size=expected.shape)

        def both(*args):
            value, pull = pk.vjp(ours, *args)
            return value, pull(weights)

        value, gradients = wrap(both)(*args)
        assert value.shape == expected.shape
        np.testing.assert_allclose(value, expected, atol=1e-12)
        for i, gradient in enumerate(gradients):
            direction = rng.normal(size=args[i].shape)
            moved = oracle(*args[:i], args[i] + 1e-30j * direction, *args[i + 1 :])
            slope = np.sum(weights * moved.imag) * 1e30
            np.testing.assert_allclose(np.sum(gradient.numpy() * direction), slope, rtol=1e-10)

    return check

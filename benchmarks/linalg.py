"""Gaussian processes, and random numbers.

The gradient of a Gaussian process's log likelihood in its three hyperparameters, from one function
that both libraries run: a squared-exponential kernel, `cholesky` and `solve_triangular`. Both are
compiled, in float64, with the data as arguments, and JAX dispatches synchronously.

Random draws are of a million float64 values, called eagerly, beside NumPy's default Generator.
"""

import numpy as np

import probkit as pk
from benchmarks.harness import Comparison, race


def gaussian_process(xp, solve_triangular):
    def log_likelihood(log_parameters, x, y):
        amplitude, length, noise = xp.exp(log_parameters)
        distance = (x[:, None] - x) / length
        covariance = amplitude**2 * xp.exp(-0.5 * distance**2) + noise**2 * xp.eye(len(x))
        factor = xp.linalg.cholesky(covariance)
        white = solve_triangular(factor, y, lower=True)
        return -0.5 * white @ white - xp.sum(xp.log(xp.linalg.diagonal(factor)))

    return log_likelihood


def gradients():
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    ours = pk.jit(pk.grad(gaussian_process(pk, pk.linalg.solve_triangular)))
    theirs = jax.jit(jax.grad(gaussian_process(jax.numpy, jax.scipy.linalg.solve_triangular)))
    for n, target in ((11, 2), (60, None), (500, 1)):
        x = np.linspace(-10, 10, n)
        y = np.sin(x) + np.random.default_rng(0).normal(0, 0.3, n)
        args = np.log([1.5, 2.0, 0.3]), x, y
        a, b = [pk.asarray(v) for v in args], [jax.numpy.asarray(v) for v in args]
        np.testing.assert_allclose(ours(*a), theirs(*b), rtol=1e-8)
        times = race(lambda a=a: ours(*a), lambda b=b: theirs(*b).block_until_ready())
        yield Comparison(f"Gaussian process gradient, {n} points", "jax.jit", *times, target)


def draws(n=1_000_000):
    ours, theirs = pk.random.Generator(0), np.random.default_rng(0)
    pairs = {
        "uniform": (lambda: pk.random.uniform(n, seed=ours), lambda: theirs.random(n)),
        "normal": (lambda: pk.random.normal(n, seed=ours), lambda: theirs.normal(size=n)),
        "exponential": (
            lambda: pk.random.exponential(n, seed=ours),
            lambda: theirs.exponential(size=n),
        ),
        "gamma": (lambda: pk.random.gamma(n, 2.5, seed=ours), lambda: theirs.gamma(2.5, size=n)),
    }
    for name, pair in pairs.items():
        yield Comparison(f"A million {name} draws", "NumPy", *race(*pair, seconds=0.3))


def run():
    yield from gradients()
    yield from draws()

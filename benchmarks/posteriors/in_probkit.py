"""The models in probkit."""

import numpy as np

import probkit as pk
from probkit import distributions as dist


def eight_schools(m, y, s):
    mu, tau = m.param("mu", dist.Normal(0, 5)), m.param("tau", dist.HalfCauchy(5))
    theta = m.derived("theta", mu + tau * m.param("z", dist.Normal(), shape=len(y)))
    m.observe("y", dist.Normal(theta, s), y)


def kidiq(m, x, y):
    beta = m.param("beta", shape=x.shape[1])
    m.observe("y", dist.Normal(x @ beta, m.param("sigma", dist.HalfCauchy(2.5))), y)


kidiq_interaction = kidiq


def blr(m, x, y):
    beta = m.param("beta", dist.Normal(0, 10), shape=x.shape[1])
    m.observe("y", dist.Normal(x @ beta, m.param("sigma", dist.HalfNormal(10))), y)


def ark(m, x, y):
    alpha = m.param("alpha", dist.Normal(0, 10))
    beta = m.param("beta", dist.Normal(0, 10), shape=x.shape[1])
    m.observe("y", dist.Normal(alpha + x @ beta, m.param("sigma", dist.HalfCauchy(2.5))), y)


def garch(m, y, first_scale):
    mu, alpha0 = m.param("mu"), m.param("alpha0", support=dist.positive)
    shares = m.param("shares", support=dist.simplex, shape=3)
    alpha1, beta1 = m.derived("alpha1", shares[0]), m.derived("beta1", shares[1])
    step = lambda variance, shock: (shock + beta1 * variance, variance)
    _, variances = pk.scan(step, first_scale**2, alpha0 + alpha1 * (y - mu) ** 2)
    m.observe("y", dist.Normal(mu, pk.sqrt(variances)), y)


def mixture(m, y):
    mu = m.param("mu", dist.Normal(0, 2), shape=2, support=dist.ordered)
    sigma = m.param("sigma", dist.HalfNormal(2), shape=2)
    theta = m.param("theta", dist.Beta(5, 5))
    m.observe("y", dist.Mixture(pk.stack([theta, 1 - theta]), dist.Normal(mu, sigma)), y)


def gp_poisson(m, squares, k):
    rho, alpha = m.param("rho", dist.Gamma(25, 4)), m.param("alpha", dist.HalfNormal(2))
    covariance = alpha**2 * pk.exp(-squares / (2 * rho**2)) + 1e-10 * np.eye(len(k))
    f = m.derived("f", pk.linalg.cholesky(covariance) @ m.param("z", dist.Normal(), shape=len(k)))
    m.observe("k", dist.Poisson(log_rate=f), k)


def diamonds(m, x, y):
    b = m.param("b", dist.Normal(), shape=x.shape[1])
    a = m.param("Intercept", dist.StudentT(3, 8, 10))
    m.observe("y", dist.Normal(a + x @ b, m.param("sigma", dist.HalfStudentT(3, 10))), y)


def nes(m, x, y):
    beta = m.param("beta", shape=x.shape[1])
    m.observe("y", dist.Normal(x @ beta, m.param("sigma", support=dist.positive)), y)


def radon(m, county, floor, y):
    mu, tau = m.param("mu", dist.Normal(0, 10)), m.param("tau", dist.HalfNormal(1))
    z = m.param("z", dist.Normal(), by="county")
    mean = (mu + tau * z)[county] + m.param("beta", dist.Normal(0, 10)) * floor
    m.observe("y", dist.Normal(mean, m.param("sigma", dist.HalfNormal(1))), y)


def samplers(name, data, patience):
    """By label, functions from a seed and sizes to draws, each shaped (chains, draws, ...)."""
    model = pk.Model(globals()[name], data)
    return {"probkit": lambda seed, **sizes: model.sample(seed=seed, **sizes).draws}

"""The models in PyMC, compiled by Numba and sampled by nutpie."""

from functools import partial

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt


def eight_schools(y, s):
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", shape=len(y)))
    pm.Normal("y", theta, s, observed=y)


def kidiq(x, y):
    beta = pm.Flat("beta", shape=x.shape[1])
    pm.Normal("y", pt.dot(x, beta), pm.HalfCauchy("sigma", 2.5), observed=y)


kidiq_interaction = kidiq


def blr(x, y):
    beta = pm.Normal("beta", 0, 10, shape=x.shape[1])
    pm.Normal("y", pt.dot(x, beta), pm.HalfNormal("sigma", 10), observed=y)


def ark(x, y):
    alpha, beta = pm.Normal("alpha", 0, 10), pm.Normal("beta", 0, 10, shape=x.shape[1])
    pm.Normal("y", alpha + pt.dot(x, beta), pm.HalfCauchy("sigma", 2.5), observed=y)


def garch(y, first_scale):
    mu, alpha0 = pm.Flat("mu"), pm.HalfFlat("alpha0")
    shares = pm.Dirichlet("shares", np.ones(3))
    first = pt.constant(first_scale**2, dtype="float64")
    later, _ = pytensor.scan(
        lambda shock, variance, beta1: shock + beta1 * variance,
        sequences=[alpha0 + shares[0] * (y[:-1] - mu) ** 2],
        outputs_info=[first],
        non_sequences=[shares[1]],
    )
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([first[None], later])), observed=y)


def mixture(y):
    ordered = pm.distributions.transforms.ordered
    mu = pm.Normal("mu", 0, 2, shape=2, transform=ordered, initval=[-1.0, 1.0])
    sigma, theta = pm.HalfNormal("sigma", 2, shape=2), pm.Beta("theta", 5, 5)
    first, second = (pm.logp(pm.Normal.dist(mu[i], sigma[i]), y) for i in range(2))
    pm.Potential("y", pt.logaddexp(pt.log(theta) + first, pt.log1p(-theta) + second).sum())


def gp_poisson(squares, k):
    rho, alpha = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2)
    covariance = alpha**2 * pt.exp(-squares / (2 * rho**2)) + 1e-10 * np.eye(len(k))
    factor = pt.linalg.cholesky(covariance)
    f = pm.Deterministic("f", factor @ pm.Normal("z", shape=len(k)))
    pm.Poisson("k", pt.exp(f), observed=k)


def diamonds(x, y):
    b, a = pm.Normal("b", shape=x.shape[1]), pm.StudentT("Intercept", nu=3, mu=8, sigma=10)
    pm.Normal("y", a + pt.dot(x, b), pm.HalfStudentT("sigma", nu=3, sigma=10), observed=y)


def nes(x, y):
    pm.Normal("y", pt.dot(x, pm.Flat("beta", shape=x.shape[1])), pm.HalfFlat("sigma"), observed=y)


def radon(county, floor, y):
    mu, tau = pm.Normal("mu", 0, 10), pm.HalfNormal("tau", 1)
    z = pm.Normal("z", shape=int(county.max()) + 1)
    mean = (mu + tau * z)[county] + pm.Normal("beta", 0, 10) * floor
    pm.Normal("y", mean, pm.HalfNormal("sigma", 1), observed=y)


def samplers(name, data, patience):
    """See `in_probkit.samplers`. A run that outlasts `patience` seconds gives None."""
    with pm.Model() as model:
        globals()[name](**data)
    compiled = nutpie.compile_pymc_model(model, backend="numba")

    def run(low_rank, seed, *, chains, warmup, draws):
        options = {"chains": chains, "cores": chains, "tune": warmup, "draws": draws, "seed": seed}
        options |= {"save_warmup": False, "progress_bar": False, "blocking": False}
        running = nutpie.sample(compiled, low_rank_modified_mass_matrix=low_rank, **options)
        try:
            trace = running.wait(timeout=patience)
        except TimeoutError:
            return running.cancel()
        return {key: x.values for key, x in trace.posterior.data_vars.items()}

    return {"nutpie, diagonal": partial(run, False), "nutpie, low rank": partial(run, True)}

"""The models in NumPyro, in float64, with a CPU device for each of two chains."""

import functools

import jax
import jax.numpy as jnp
import numpyro
from numpyro import deterministic, sample
from numpyro import distributions as dist
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS

numpyro.set_host_device_count(2)
numpyro.enable_x64()


def _flat(name, support=constraints.real, shape=()):
    return sample(name, dist.ImproperUniform(support, (), shape))


def eight_schools(y, s):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    theta = deterministic("theta", mu + tau * sample("z", dist.Normal().expand(y.shape)))
    sample("y", dist.Normal(theta, s), obs=y)


def kidiq(x, y):
    beta = _flat("beta", shape=x.shape[1:])
    sample("y", dist.Normal(x @ beta, sample("sigma", dist.HalfCauchy(2.5))), obs=y)


kidiq_interaction = kidiq


def blr(x, y):
    beta = sample("beta", dist.Normal(0, 10).expand(x.shape[1:]))
    sample("y", dist.Normal(x @ beta, sample("sigma", dist.HalfNormal(10))), obs=y)


def ark(x, y):
    alpha = sample("alpha", dist.Normal(0, 10))
    beta = sample("beta", dist.Normal(0, 10).expand(x.shape[1:]))
    sample("y", dist.Normal(alpha + x @ beta, sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def garch(y, first_scale):
    mu, alpha0 = _flat("mu"), _flat("alpha0", constraints.positive)
    shares = _flat("shares", constraints.simplex, (3,))
    step = lambda variance, shock: (shock + shares[1] * variance, variance)
    _, variances = jax.lax.scan(step, first_scale**2, alpha0 + shares[0] * (y - mu) ** 2)
    sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=y)


def mixture(y):
    mu = _flat("mu", constraints.ordered_vector, (2,))
    numpyro.factor("prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma, theta = sample("sigma", dist.HalfNormal(2).expand([2])), sample("theta", dist.Beta(5, 5))
    first, second = (dist.Normal(mu[i], sigma[i]).log_prob(y) for i in range(2))
    numpyro.factor("y", jnp.logaddexp(jnp.log(theta) + first, jnp.log1p(-theta) + second).sum())


def gp_poisson(squares, k):
    rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
    covariance = alpha**2 * jnp.exp(-squares / (2 * rho**2)) + 1e-10 * jnp.eye(len(k))
    z = sample("z", dist.Normal().expand(k.shape))
    f = deterministic("f", jnp.linalg.cholesky(covariance) @ z)
    sample("k", dist.Poisson(jnp.exp(f)), obs=k)


def diamonds(x, y):
    b = sample("b", dist.Normal().expand(x.shape[1:]))
    a = sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    sample("y", dist.Normal(a + x @ b, sigma), obs=y)


def nes(x, y):
    beta = _flat("beta", shape=x.shape[1:])
    sample("y", dist.Normal(x @ beta, _flat("sigma", constraints.positive)), obs=y)


def radon(county, floor, y):
    mu, tau = sample("mu", dist.Normal(0, 10)), sample("tau", dist.HalfNormal(1))
    z = sample("z", dist.Normal().expand([county.max() + 1]))
    mean = (mu + tau * z)[county] + sample("beta", dist.Normal(0, 10)) * floor
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfNormal(1))), obs=y)


def samplers(name, data, patience):
    """See `in_probkit.samplers`. `MCMC.run` compiles at each call; under one `pmap`, only once."""
    model = functools.partial(globals()[name], **data)

    @functools.cache
    def compiled(warmup, draws):
        def chain(key):
            mcmc = MCMC(NUTS(model), num_warmup=warmup, num_samples=draws, progress_bar=False)
            mcmc.run(key)
            return mcmc.get_samples()

        return jax.pmap(chain)

    def run(seed, *, chains, warmup, draws):
        keys = jax.random.split(jax.random.PRNGKey(seed), chains)
        return jax.device_get(compiled(warmup, draws)(keys))

    return {"NumPyro": run}

"""The table that the suite runs on: at least one case for each family, with an oracle."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, product
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
from scipy import integrate, linalg, special, stats

import probkit as pk
from probkit import distributions as dist
from probkit.distributions import bijectors

COVARIANCE = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 1.5]])
FACTOR = np.linalg.cholesky(COVARIANCE)
LOC = np.array([0.5, -1.0, 2.0])
LOGITS = np.array([0.2, -0.7, 1.1])
PROBS = special.softmax(LOGITS)


@dataclass
class Case:
    """`make(*args)` is ours. Each argument may be changed a little in any direction."""

    name: str
    make: Callable
    args: tuple
    oracle: object
    has_fisher: bool = True

    def build(self, dtype=np.float64):
        return self.make(*[np.asarray(x, dtype) for x in self.args])

    @property
    def scalar(self):
        return not self.build().event_shape


def from_density(pdf, low, high, kinks=()):
    """An oracle for a scalar density, by SciPy's adaptive quadrature."""

    def integral(f, a=low, b=high):
        edges = [a, *[x for x in kinks if a < x < b], b]
        parts = [integrate.quad(f, *ends, epsabs=0, epsrel=1e-12) for ends in pairwise(edges)]
        return sum(part[0] for part in parts)

    @cache
    def mean():
        return integral(lambda x: x * pdf(x))

    return SimpleNamespace(
        logpdf=lambda x: np.log(pdf(x)),
        cdf=np.vectorize(lambda x: integral(pdf, low, x)),
        sf=np.vectorize(lambda x: integral(pdf, x, high)),
        mean=mean,
        var=lambda: integral(lambda x: (x - mean()) ** 2 * pdf(x)),
        entropy=lambda: integral(lambda x: special.entr(pdf(x))),
    )


def from_masses(masses):
    return stats.rv_discrete(values=(np.arange(len(masses)), masses / masses.sum()))


def vector_exponential(loc, scale):
    return SimpleNamespace(
        logpdf=lambda x: (
            stats.expon.logpdf(np.linalg.solve(scale, (x - loc).T)).sum(0)
            - np.log(abs(np.linalg.det(scale)))
        ),
        mean=loc + scale.sum(1),
        cov=scale @ scale.T,
        entropy=3 + np.log(abs(np.linalg.det(scale))),
    )


def lkj(eta):
    """In three dimensions: three partial correlations that are independent stretched betas."""

    def logpdf(x):
        first, second = (stats.beta(a, a, -1, 2) for a in (eta + 0.5, eta))
        room = np.sqrt(1 - x[:, 2, 0] ** 2)
        last = second.logpdf(x[:, 2, 1] / room) - np.log(room)
        return first.logpdf(x[:, 1, 0]) + first.logpdf(x[:, 2, 0]) + last

    return SimpleNamespace(logpdf=logpdf)


def autoregression(phi, q, h):
    lags = abs(np.subtract.outer(np.arange(3), np.arange(3)))
    return stats.multivariate_normal(np.zeros(3), q / (1 - phi**2) * phi**lags + h * np.eye(3))


def tweedie(mean, dispersion, power):
    """By its definition, as a Poisson mixture of gammas. The density leaves out the zeros."""
    j = np.arange(1, 400)
    weights = stats.poisson.pmf(j, mean ** (2 - power) / dispersion / (2 - power))
    shapes, scale = j * (2 - power) / (power - 1), dispersion * (power - 1) * mean ** (power - 1)

    def mixed(function):
        return lambda x: function(np.asarray(x)[..., None], shapes, scale=scale) @ weights

    none = stats.poisson.pmf(0, mean ** (2 - power) / dispersion / (2 - power))
    return SimpleNamespace(
        logpdf=lambda x: np.log(mixed(stats.gamma.pdf)(x)),
        cdf=lambda x: none + mixed(stats.gamma.cdf)(x),
        sf=mixed(stats.gamma.sf),
        mean=weights @ shapes * scale,
        var=weights @ (shapes * (shapes + 1)) * scale**2 - mean**2,
    )


def with_zeros(chance, masses):
    return from_masses(
        (1 - chance) * masses / masses.sum() + chance * (np.arange(len(masses)) == 0)
    )


def softmax(x):
    return pk.special.softmax(x, axis=-1)


def two_normals(x):
    return 0.3 * stats.norm.pdf(x, -1, 0.8) + 0.7 * stats.norm.pdf(x, 2, 1.3)


def symmetric(x):
    return (x + x.mT) / 2


def normal_series(weights, scale, first_mean, first_covariance, shift, length=5):
    """By the recursion for a linear series' mean and covariance, one step at a time."""
    mean, covariance = np.array(first_mean, float), np.array(first_covariance, float)
    while len(mean) < length:
        row = np.r_[np.zeros(len(mean) - len(weights)), weights[::-1]]
        mean, column = np.r_[mean, row @ mean + shift], covariance @ row
        covariance = np.block([[covariance, column[:, None]], [column, row @ column + scale**2]])
    return stats.multivariate_normal(mean, covariance)


def stationary(weights, scale, loc):
    companion = np.vstack([weights, np.eye(len(weights))[:-1]])
    noise = np.diag(np.eye(len(weights))[0] * scale**2)
    first = linalg.solve_discrete_lyapunov(companion, noise)
    return normal_series(weights, scale, [loc] * len(weights), first, loc * (1 - sum(weights)))


def hidden_markov(initial, transition, emission, length=3):
    """By a sum over every path of states."""
    paths = np.array(list(product(range(len(initial)), repeat=length)))
    chances = initial[paths[:, 0]] * transition[paths[:, :-1], paths[:, 1:]].prod(1)
    mean = chances @ emission.mean()[paths]

    def logpdf(x):
        return np.log(emission.pdf(x[..., None])[:, range(length), paths].prod(-1) @ chances)

    squares = chances @ (emission.var() + emission.mean() ** 2)[paths]
    return SimpleNamespace(logpdf=logpdf, mean=mean, var=squares - mean**2)


def wishart(df, scale):
    law = stats.wishart(df, scale)
    logpdf = lambda x: law.logpdf(x.T)
    return SimpleNamespace(logpdf=logpdf, mean=law.mean, var=law.var, entropy=law.entropy)


EDGES = [(0, 1), (1, 2), (2, 0), (2, 5), (3, 6)]  # Two groups, and the island 4.


def icar(scale):
    differences = np.array([np.eye(7)[i] - np.eye(7)[j] for i, j in EDGES] + [np.eye(7)[4]])
    covariance = scale**2 * np.linalg.pinv(differences.T @ differences)
    return stats.multivariate_normal(np.zeros(7), covariance, allow_singular=True)


MOVES = np.array([[0.8, 0.1, 0.1], [0.3, 0.5, 0.2], [0.05, 0.25, 0.7]])
INF = np.inf
# fmt: off
CASES = [
    Case("StudentT", dist.StudentT, (9.5, 0.3, 1.2), stats.t(9.5, 0.3, 1.2)),
    Case("Beta", dist.Beta, (2.5, 1.5), stats.beta(2.5, 1.5)),
    Case("Normal", dist.Normal, (0.3, 1.2), stats.norm(0.3, 1.2)),
    Case("Gamma", dist.Gamma, (2.5, 1.5), stats.gamma(2.5, scale=1 / 1.5)),
    Case("Exponential", dist.Exponential, (1.5,), stats.expon(scale=1 / 1.5)),
    Case("Uniform", dist.Uniform, (-1.0, 2.5), stats.uniform(-1, 3.5), has_fisher=False),
    Case("Cauchy", dist.Cauchy, (0.3, 1.2), stats.cauchy(0.3, 1.2)),
    Case("Laplace", dist.Laplace, (0.3, 1.2), stats.laplace(0.3, 1.2)),
    Case("Logistic", dist.Logistic, (0.3, 1.2), stats.logistic(0.3, 1.2)),
    Case("Gumbel", dist.Gumbel, (0.3, 1.2), stats.gumbel_r(0.3, 1.2)),
    Case("LogNormal", dist.LogNormal, (0.3, 0.4), stats.lognorm(0.4, scale=np.exp(0.3))),
    Case("HalfNormal", dist.HalfNormal, (1.2,), stats.halfnorm(scale=1.2)),
    Case("HalfCauchy", dist.HalfCauchy, (1.2,), stats.halfcauchy(scale=1.2)),
    Case("HalfStudentT", dist.HalfStudentT, (9.5, 1.2),
         from_density(lambda x: 2 * stats.t.pdf(x, 9.5, 0, 1.2), 0, INF)),
    Case("InverseGamma", dist.InverseGamma, (9.5, 1.5), stats.invgamma(9.5, scale=1.5)),
    Case("Weibull", dist.Weibull, (1.7, 2.0), stats.weibull_min(1.7, scale=2)),
    Case("SkewNormal", dist.SkewNormal, (-2.5, 0.3, 1.2), stats.skewnorm(-2.5, 0.3, 1.2)),
    Case("VonMises", dist.VonMises, (0.3, 4.5),
         from_density(stats.vonmises(4.5, 0.3).pdf, 0.3 - np.pi, 0.3 + np.pi)),
    Case("Bernoulli probs", lambda p: dist.Bernoulli(probs=p), (0.3,), stats.bernoulli(0.3)),
    Case("Bernoulli logits", lambda x: dist.Bernoulli(logits=x), (0.4,),
         stats.bernoulli(special.expit(0.4))),
    Case("Binomial probs", lambda p: dist.Binomial(12, probs=p), (0.3,), stats.binom(12, 0.3)),
    Case("Binomial logits", lambda x: dist.Binomial(12, logits=x), (0.4,),
         stats.binom(12, special.expit(0.4))),
    Case("Categorical probs", lambda x: dist.Categorical(probs=softmax(x)), (LOGITS,),
         from_masses(PROBS)),
    Case("Categorical logits", lambda x: dist.Categorical(logits=x), (LOGITS,), from_masses(PROBS)),
    Case("Multinomial", lambda x: dist.Multinomial(9, logits=x), (LOGITS,),
         stats.multinomial(9, PROBS)),
    Case("Poisson rate", dist.Poisson, (3.5,), stats.poisson(3.5)),
    Case("Poisson log_rate", lambda x: dist.Poisson(log_rate=x), (1.2,),
         stats.poisson(np.exp(1.2))),
    Case("NegativeBinomial", dist.NegativeBinomial, (3.5, 2.5), stats.nbinom(2.5, 2.5 / 6)),
    Case("OrderedLogistic", dist.OrderedLogistic, (0.4, np.array([-1.0, 0.5, 2.0])),
         from_masses(np.diff(special.expit(np.array([-INF, -1.0, 0.5, 2.0, INF]) - 0.4)))),
    Case("BetaBinomial", lambda a, b: dist.BetaBinomial(12, a, b), (0.7, 2.5),
         stats.betabinom(12, 0.7, 2.5)),
    Case("Tweedie", dist.Tweedie, (3.0, 0.2, 1.4), tweedie(3.0, 0.2, 1.4)),
    Case("ZeroInflated", lambda x, p: dist.ZeroInflated(dist.Poisson(x), probs=p), (2.5, 0.3),
         with_zeros(0.3, stats.poisson.pmf(np.arange(40), 2.5))),
    Case("Hurdle", lambda x, z: dist.Hurdle(dist.Poisson(x), logits=z), (2.5, -0.4),
         with_zeros(special.expit(-0.4), np.r_[0, stats.poisson.pmf(np.arange(1, 40), 2.5)])),
    Case("VectorExponential", dist.VectorExponential, (LOC, COVARIANCE - 0.5),
         vector_exponential(LOC, COVARIANCE - 0.5), has_fisher=False),
    Case("VectorExponentialDiag", dist.VectorExponentialDiag, (LOC, LOGITS, 0.3),
         vector_exponential(LOC, np.diag(LOGITS + 0.3)), has_fisher=False),
    Case("MultivariateNormal covariance",
         lambda loc, x: dist.MultivariateNormal(loc, covariance=symmetric(x)), (LOC, COVARIANCE),
         stats.multivariate_normal(LOC, COVARIANCE)),
    Case("MultivariateNormal scale_tril",
         lambda loc, x: dist.MultivariateNormal(loc, scale_tril=pk.tril(x)), (LOC, FACTOR),
         stats.multivariate_normal(LOC, COVARIANCE)),
    Case("MultivariateStudentT",
         lambda df, loc, x: dist.MultivariateStudentT(df, loc, scale_matrix=symmetric(x)),
         (9.5, LOC, COVARIANCE), stats.multivariate_t(LOC, COVARIANCE, 9.5)),
    Case("Dirichlet", dist.Dirichlet, (np.array([1.5, 4.0, 2.5]),), stats.dirichlet([1.5, 4, 2.5])),
    Case("LKJCholesky", lambda eta: dist.LKJCholesky(3, eta), (2.5,), lkj(2.5)),
    Case("LinearGaussianStateSpace",
         lambda a, q, h: dist.LinearGaussianStateSpace(
             3, a[..., None, None], q[..., None, None], 1.0, h[..., None, None],
             initial_covariance="stationary"),
         (0.6, 0.8, 0.5), autoregression(0.6, 0.8, 0.5)),
    Case("Wishart", lambda df, x: dist.Wishart(df, symmetric(x)), (6.5, COVARIANCE),
         wishart(6.5, COVARIANCE)),
    Case("RandomWalk",
         lambda s, drift, m: dist.RandomWalk(s, 5, drift=drift, initial=dist.Normal(m, 2)),
         (0.7, 0.2, 1.5), normal_series([1], 0.7, [1.5], [[4]], 0.2)),
    Case("Autoregressive", lambda w, s, loc: dist.Autoregressive(w, s, 5, loc=loc),
         (np.array([0.5, -0.4, 0.3]), 0.7, 1.5), stationary([0.5, -0.4, 0.3], 0.7, 1.5)),
    Case("HiddenMarkov",
         lambda a, b, loc: dist.HiddenMarkov(softmax(a), softmax(b), dist.Normal(loc, 0.8), 3),
         (LOGITS, np.log(MOVES), LOC), hidden_markov(PROBS, MOVES, stats.norm(LOC, 0.8))),
    Case("GaussianProcess",
         lambda s, a, m: dist.GaussianProcess(
             dist.kernels.Matern12(s, a[..., None]), pk.asarray(LOC, device=m.device), loc=m),
         (1.2, 2.0, LOGITS), stats.multivariate_normal(
             LOGITS, 1.44 * (np.exp(-abs(LOC[:, None] - LOC) / 2) + 1e-8 * np.eye(3)))),
    Case("ICAR", lambda s: dist.ICAR(edges=EDGES, scale=s), (1.2,), icar(1.2)),
    Case("Independent", lambda loc, s: dist.Independent(dist.Normal(loc, s[..., None]), 1),
         (LOC, 1.2), stats.multivariate_normal(LOC, 1.44)),
    Case("Mixture batched", lambda w, loc, s: dist.Mixture(softmax(w), dist.Normal(loc, s)),
         (np.log([0.3, 0.7]), np.array([-1.0, 2.0]), np.array([0.8, 1.3])),
         from_density(two_normals, -15, 20)),
    Case("Mixture listed",
         lambda w, a, b: dist.Mixture(
             dist.Categorical(logits=w), [dist.Normal(a, 0.8), dist.Normal(b, 1.3)]),
         (np.log([0.3, 0.7]), -1.0, 2.0), from_density(two_normals, -15, 20)),
    Case("Transformed affine",
         lambda s, a, b: dist.Transformed(dist.Gumbel(0, s), bijectors.Affine(a, b)),
         (1.2, 0.3, -2.0), stats.gumbel_l(0.3, 2.4)),
    Case("Transformed exp", lambda m, s: dist.Transformed(dist.Normal(m, s), bijectors.Exp()),
         (0.3, 0.4), stats.lognorm(0.4, scale=np.exp(0.3))),
    Case("Truncated", lambda m, s: dist.Truncated(dist.Normal(m, s), -1, 2.5), (0.3, 1.2),
         from_density(stats.truncnorm(-1.3 / 1.2, 2.2 / 1.2, 0.3, 1.2).pdf, -1, 2.5)),
    Case("Truncated counts", lambda rate: dist.Truncated(dist.Poisson(rate), 1), (2.5,),
         from_masses(stats.poisson.pmf(np.arange(40), 2.5) * (np.arange(40) > 0))),
    Case("Censored", lambda m, s: dist.Censored(dist.Logistic(m, s), right=False), (0.3, 1.2),
         stats.logistic(0.3, 1.2), has_fisher=False),
]
# fmt: on
SCALAR = [case for case in CASES if case.scalar]


class Rayleigh(dist.Univariate):
    """A family of a user's own, with neither a quantile nor a way to draw."""

    constraints: ClassVar = {"scale": dist.positive}
    support = dist.positive

    def __init__(self, scale, **options):
        super().__init__({"scale": scale}, **options)

    def _log_prob(self, x):
        return pk.log(x / self.scale**2) + self._log_sf(x)

    def _log_sf(self, x):
        return -0.5 * (x / self.scale) ** 2

    def _log_cdf(self, x):
        return pk.special.log1mexp(self._log_sf(x))

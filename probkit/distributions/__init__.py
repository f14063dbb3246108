"""Probability distributions that stay exact in the tails, with their supports and bijectors."""

from typing import TYPE_CHECKING

from probkit.core.lazy import on_first_use
from probkit.distributions import bijectors
from probkit.distributions.distribution import Distribution
from probkit.distributions.location_scale import Gumbel, Laplace, Logistic, Normal
from probkit.distributions.student_t import Cauchy, StudentT
from probkit.distributions.supports import (
    Support,
    cholesky_correlation,
    interval,
    nonnegative,
    ordered,
    positive,
    positive_definite,
    positive_ordered,
    real,
    simplex,
    sum_to_zero,
    unit_interval,
)
from probkit.distributions.univariate import Univariate

# fmt: off
__all__ = [
    "Distribution", "Univariate", "bijectors", "kernels", "kl_divergence", "register_kl",
    "StudentT", "Beta", "Normal", "Gamma", "Exponential", "Uniform", "Cauchy", "Laplace",
    "Logistic", "Gumbel", "LogNormal", "HalfNormal", "HalfCauchy", "HalfStudentT", "InverseGamma",
    "Weibull", "SkewNormal", "VonMises",
    "Bernoulli", "Binomial", "Categorical", "Multinomial", "Poisson", "NegativeBinomial",
    "OrderedLogistic", "BetaBinomial", "Tweedie", "ZeroInflated", "Hurdle", "RiskSets",
    "VectorExponential", "VectorExponentialDiag", "MultivariateNormal", "MultivariateStudentT",
    "Dirichlet", "LKJCholesky", "Wishart",
    "LinearGaussianStateSpace", "RandomWalk", "Autoregressive", "HiddenMarkov", "ICAR",
    "GaussianProcess",
    "Independent", "Mixture", "Transformed", "Truncated", "Censored",
    "Support", "real", "positive", "nonnegative", "unit_interval", "interval", "simplex", "ordered",
    "positive_ordered", "sum_to_zero", "cholesky_correlation", "positive_definite",
]
# fmt: on

# A model uses a few families, so the rarer ones are imported on first use.
if TYPE_CHECKING:
    from probkit.distributions import kernels
    from probkit.distributions.autoregressive import Autoregressive, RandomWalk
    from probkit.distributions.beta import Beta, Dirichlet
    from probkit.distributions.beta_binomial import BetaBinomial
    from probkit.distributions.binomial import Bernoulli, Binomial
    from probkit.distributions.categorical import Categorical, Multinomial
    from probkit.distributions.censored import Censored
    from probkit.distributions.cox import RiskSets
    from probkit.distributions.elliptical import MultivariateNormal, MultivariateStudentT
    from probkit.distributions.gamma import Exponential, Gamma, InverseGamma
    from probkit.distributions.gaussian_process import GaussianProcess
    from probkit.distributions.half import HalfCauchy, HalfNormal, HalfStudentT
    from probkit.distributions.hidden_markov import HiddenMarkov
    from probkit.distributions.icar import ICAR
    from probkit.distributions.independent import Independent
    from probkit.distributions.kl import kl_divergence, register_kl
    from probkit.distributions.lifetimes import LogNormal, Weibull
    from probkit.distributions.lkj import LKJCholesky
    from probkit.distributions.mixture import Mixture
    from probkit.distributions.ordered_logistic import OrderedLogistic
    from probkit.distributions.poisson import NegativeBinomial, Poisson
    from probkit.distributions.skew_normal import SkewNormal
    from probkit.distributions.state_space import LinearGaussianStateSpace
    from probkit.distributions.transformed import Transformed
    from probkit.distributions.truncated import Truncated
    from probkit.distributions.tweedie import Tweedie
    from probkit.distributions.uniform import Uniform
    from probkit.distributions.vector_exponential import VectorExponential, VectorExponentialDiag
    from probkit.distributions.von_mises import VonMises
    from probkit.distributions.wishart import Wishart
    from probkit.distributions.zeros import Hurdle, ZeroInflated
else:
    _HOMES = {
        "autoregressive": ["Autoregressive", "RandomWalk"],
        "beta": ["Beta", "Dirichlet"],
        "beta_binomial": ["BetaBinomial"],
        "binomial": ["Bernoulli", "Binomial"],
        "categorical": ["Categorical", "Multinomial"],
        "censored": ["Censored"],
        "cox": ["RiskSets"],
        "elliptical": ["MultivariateNormal", "MultivariateStudentT"],
        "gamma": ["Exponential", "Gamma", "InverseGamma"],
        "gaussian_process": ["GaussianProcess"],
        "half": ["HalfCauchy", "HalfNormal", "HalfStudentT"],
        "hidden_markov": ["HiddenMarkov"],
        "icar": ["ICAR"],
        "independent": ["Independent"],
        "kernels": ["kernels"],
        "kl": ["kl_divergence", "register_kl"],
        "lifetimes": ["LogNormal", "Weibull"],
        "lkj": ["LKJCholesky"],
        "mixture": ["Mixture"],
        "ordered_logistic": ["OrderedLogistic"],
        "poisson": ["NegativeBinomial", "Poisson"],
        "skew_normal": ["SkewNormal"],
        "state_space": ["LinearGaussianStateSpace"],
        "transformed": ["Transformed"],
        "truncated": ["Truncated"],
        "tweedie": ["Tweedie"],
        "uniform": ["Uniform"],
        "vector_exponential": ["VectorExponential", "VectorExponentialDiag"],
        "von_mises": ["VonMises"],
        "wishart": ["Wishart"],
        "zeros": ["Hurdle", "ZeroInflated"],
    }
    __getattr__, __dir__ = on_first_use(__name__, _HOMES)

"""Probability distributions that stay exact in the tails, with their supports and bijectors."""

from probkit.distributions import bijectors
from probkit.distributions.beta import Beta, Dirichlet
from probkit.distributions.binomial import Bernoulli, Binomial
from probkit.distributions.categorical import Categorical, Multinomial
from probkit.distributions.distribution import Distribution
from probkit.distributions.gamma import Exponential, Gamma, InverseGamma
from probkit.distributions.location_scale import Gumbel, Laplace, Logistic, Normal
from probkit.distributions.poisson import NegativeBinomial, Poisson
from probkit.distributions.student_t import Cauchy, StudentT
from probkit.distributions.supports import (
    Support,
    cholesky_correlation,
    interval,
    nonnegative,
    ordered,
    positive,
    positive_definite,
    real,
    simplex,
    unit_interval,
)
from probkit.distributions.univariate import Univariate

# fmt: off
__all__ = [
    "Distribution", "Univariate", "bijectors",
    "StudentT", "Beta", "Normal", "Gamma", "Exponential", "Cauchy", "Laplace",
    "Logistic", "Gumbel", "InverseGamma",
    "Bernoulli", "Binomial", "Categorical", "Multinomial", "Poisson", "NegativeBinomial",
    "Dirichlet",
    "Support", "real", "positive", "nonnegative", "unit_interval", "interval", "simplex", "ordered",
    "cholesky_correlation", "positive_definite",
]
# fmt: on

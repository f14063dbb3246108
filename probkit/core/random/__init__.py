"""Random numbers that are the same eagerly, compiled, batched and on any device.

A draw is a pure function of a 64-bit key and of each element's position. Any integer scalar, traced
or not, serves as `seed=`. So a pure algorithm carries a key (`next_key(seed)`), derives others with
`split` and `fold_in`, and passes each to one draw.
"""

from probkit.core.random.continuous import exponential, gamma, log_gamma, normal, uniform
from probkit.core.random.discrete import bernoulli, binomial, integers, poisson
from probkit.core.random.generator import Generator, Seed, as_generator, next_key
from probkit.core.random.keys import fold_in, split
from probkit.core.random.samplers import in_one_pass
from probkit.core.random.selection import categorical, choice, permutation

__all__ = [
    "Generator",
    "Seed",
    "as_generator",
    "bernoulli",
    "binomial",
    "categorical",
    "choice",
    "exponential",
    "fold_in",
    "gamma",
    "in_one_pass",
    "integers",
    "log_gamma",
    "next_key",
    "normal",
    "permutation",
    "poisson",
    "split",
    "uniform",
]

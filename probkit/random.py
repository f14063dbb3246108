"""Random numbers. `seed=` is an int (always the same draw), a `Generator`, or None (fresh)."""

from probkit.core.random import (
    Generator,
    bernoulli,
    binomial,
    categorical,
    choice,
    exponential,
    gamma,
    integers,
    log_gamma,
    normal,
    permutation,
    poisson,
    uniform,
)

__all__ = [
    "Generator",
    "bernoulli",
    "binomial",
    "categorical",
    "choice",
    "exponential",
    "gamma",
    "integers",
    "log_gamma",
    "normal",
    "permutation",
    "poisson",
    "uniform",
]

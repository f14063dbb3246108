"""Conformance cases for the special functions that have no ufunc of the same name in SciPy."""

import numpy as np
import scipy.special as sp

from probkit.core import special
from tests.core.conformance import Case

A, B, X = np.array([0.7, 2.0, 45.0]), np.array([[1.5], [12.0]]), np.array([0.2, 0.6, 0.85])


def _stirling(x):
    return sp.gammaln(x) - (x - 0.5) * np.log(x) + x - 0.5 * np.log(2 * np.pi)


def _density(x):
    return np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


def _rising(a, d):
    return sp.gammaln(a + d) - sp.gammaln(a)


# fmt: off
CASES = [
    Case("polygamma", lambda x: special.polygamma(2, x), (A,), lambda x: sp.polygamma(2, x)),
    Case("stirling_remainder", special.stirling_remainder, (A,), _stirling),
    Case("log_rising", special.log_rising, (A, B), _rising),
    Case("log_rising_excess", special.log_rising_excess, (A, B),
         lambda a, d: _rising(a, d) - d * np.log(a)),
    Case("digamma_step", special.digamma_step, (A, B), lambda a, d: sp.psi(a + d) - sp.psi(a)),
    Case("log_gamma_kernel", special.log_gamma_kernel, (A, B),
         lambda a, x: a * np.log(x) - x - sp.gammaln(a)),
    Case("log1mexp", special.log1mexp, (-B,), lambda x: np.log(1 - np.exp(x))),
    Case("normal_hazard", special.hazard, (X,), lambda x: _density(x) / sp.ndtr(-x)),
]
# fmt: on

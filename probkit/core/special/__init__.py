"""Special functions, under SciPy's names. Those outside `__all__` serve the distributions."""

# ruff: noqa: F401

from probkit.core.special.gamma import (
    betaln,
    digamma,
    digamma_step,
    gammaln,
    log_rising,
    log_rising_excess,
    polygamma,
    stirling_remainder,
)
from probkit.core.special.incomplete import (
    betainc,
    betaincc,
    gammainc,
    gammaincc,
    log_betainc,
    log_gammainc,
    log_gammaincc,
)
from probkit.core.special.kernels import log_beta_kernel, log_gamma_kernel
from probkit.core.special.logarithms import (
    expit,
    log1mexp,
    log1pmx,
    log_expit,
    logit,
    softplus,
    xlog1py,
    xlogy,
)
from probkit.core.special.normal import (
    erf,
    erfc,
    erfcx,
    erfinv,
    hazard,
    log_ndtr,
    ndtr,
    ndtri,
    ndtri_exp,
)
from probkit.core.special.normalising import log_softmax, logsumexp, softmax

# fmt: off
__all__ = [
    "gammaln", "digamma", "polygamma", "betaln",
    "betainc", "betaincc", "gammainc", "gammaincc", "log_betainc", "log_gammainc", "log_gammaincc",
    "erf", "erfc", "erfcx", "erfinv", "ndtr", "log_ndtr", "ndtri", "ndtri_exp",
    "expit", "log_expit", "logit", "softplus", "log1mexp", "log1pmx", "xlogy", "xlog1py",
    "logsumexp", "softmax", "log_softmax",
]
# fmt: on

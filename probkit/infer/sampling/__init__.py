"""Posterior draws, by NUTS or from a fitted normal, and what can be learned from them."""

from probkit.infer.sampling.findings import SamplingWarning
from probkit.infer.sampling.mcmc import sample
from probkit.infer.sampling.normal import normal_posterior, variational
from probkit.infer.sampling.posterior import Posterior

__all__ = ["Posterior", "SamplingWarning", "normal_posterior", "sample", "variational"]

"""Kalman filtering, smoothing and simulation of one series, in float64."""

from probkit.distributions.kalman.conditioning import System
from probkit.distributions.kalman.filtering import (
    filtered,
    observed,
    without_residues,
)
from probkit.distributions.kalman.likelihood import log_likelihood
from probkit.distributions.kalman.scales import stationary_covariance
from probkit.distributions.kalman.simulation import simulate
from probkit.distributions.kalman.smoothing import smoothed

__all__ = [
    "System",
    "filtered",
    "log_likelihood",
    "observed",
    "simulate",
    "smoothed",
    "stationary_covariance",
    "without_residues",
]

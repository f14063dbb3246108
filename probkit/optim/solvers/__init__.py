"""Minimisers that run to convergence."""

from probkit.optim.solvers.general import minimize
from probkit.optim.solvers.problem import MinimizeResult

__all__ = ["MinimizeResult", "minimize"]

"""Minimisers that run to convergence."""

from probkit.optim.solvers.gauss_newton import LeastSquaresResult, least_squares
from probkit.optim.solvers.general import minimize
from probkit.optim.solvers.problem import MinimizeResult
from probkit.optim.solvers.scipy_bridge import scipy_minimize

__all__ = ["LeastSquaresResult", "MinimizeResult", "least_squares", "minimize", "scipy_minimize"]

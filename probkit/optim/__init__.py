"""Optimisers that take steps, and minimisers that run to convergence."""

from probkit.optim import first_order, second_order, solvers
from probkit.optim.first_order import *  # noqa: F403
from probkit.optim.second_order import *  # noqa: F403
from probkit.optim.solvers import *  # noqa: F403

__all__: list[str] = []
__all__ += first_order.__all__
__all__ += second_order.__all__
__all__ += solvers.__all__

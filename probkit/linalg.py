"""Linear algebra: batched over leading axes, differentiable to any order, and compiled."""

from numpy.linalg import LinAlgError

from probkit.core import linalg as _linalg
from probkit.core.linalg import *  # noqa: F403

__all__ = ["LinAlgError"]
__all__ += _linalg.__all__

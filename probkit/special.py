"""Special functions, under SciPy's names. All differentiate to any order, and compile."""

from probkit.core.special import *  # noqa: F403
from probkit.core.special import __all__ as __all__

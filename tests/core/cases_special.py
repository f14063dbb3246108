"""Conformance cases for the special functions that cannot enrol themselves."""

import numpy as np
import scipy.special

from probkit.core import special
from tests.core.conformance import Case

X = np.array([0.3, 1.7, 4.0])

CASES = [
    Case(
        "polygamma",
        lambda x: special.polygamma(2, x),
        (X,),
        lambda x: scipy.special.polygamma(2, x),
    ),
]

"""REML where the mean is a curve in its parameters."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import probkit as pk
from probkit import distributions as dist

# Treloar's (1974) enzyme velocities, whose fit is in Bates and Watts (1988).
TABLE = {
    "conc": np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2),
    "rate": [76, 47, 97, 107, 123, 139, 159, 152, 191, 201, 207, 200],
}


@pytest.mark.parametrize("support", [dist.real, dist.positive])
def test_a_curve_is_that_of_least_squares_with_all_its_uncertainty(support):
    def enzyme(m, conc, rate):
        mean = m.param("top") * conc / (m.param("half", support=support) + conc)
        m.observe("rate", dist.Normal(mean, m.param("scale", support=dist.positive)), rate)

    fit = pk.Model(enzyme, TABLE).fit(reml=True)
    # A bounded parameter is not integrated out, so the determinant moves it a little.
    assert_allclose(
        fit.estimates[:2], [212.68, 0.06412], rtol=1e-4 if support is dist.real else 0.01
    )
    assert_allclose(fit.errors[:2], [6.947, 0.00828], rtol=0.06)  # Theirs are Gauss-Newton's.

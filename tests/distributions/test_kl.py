"""KL divergences, against the mean log ratio of densities."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import probkit as pk
from probkit import distributions as dist
from probkit.core import tree
from probkit.distributions import kl
from tests.distributions.families import CASES


def formula(d):
    return next((f for (a, b), f in kl._FORMULAS.items() if a is b and isinstance(d, a)), None)


def other(case):
    """A distribution of the same family, whose support includes the case's."""
    if case.name.startswith("VectorExponential"):
        p = case.build()
        return dist.VectorExponential(p.loc - 0.1 * p.scale.sum(-1), 1.5 * p.scale)
    return case.make(*[np.asarray(x) * (1.3 + 0.2 * i) for i, x in enumerate(case.args)])


PAIRS = [(case.build(), other(case)) for case in CASES if formula(case.build())]
PAIRS += [(dist.Gamma(2, 3), dist.Exponential(2)), (dist.Exponential(2), dist.Gamma(2, 3))]


@pytest.mark.parametrize(("p", "q"), PAIRS, ids=lambda d: type(d).__name__)
def test_against_draws(p, q):
    x = p.sample(50_000, seed=0)
    ratios = (p.log_prob(x) - q.log_prob(x)).numpy()
    assert (
        abs(dist.kl_divergence(p, q) - ratios.mean()) <= 4.5 * ratios.std() / len(x) ** 0.5 + 1e-12
    )
    assert abs(dist.kl_divergence(p, p)) < 1e-14


@pytest.mark.parametrize(
    "case", [c for c in CASES if c.has_fisher and formula(c.build())], ids=lambda case: case.name
)
def test_curvature_is_the_fisher_information(case):
    p, rng = case.build(), np.random.default_rng(0)
    direction = [rng.normal(size=np.shape(x)) for x in case.args]

    def moved(t):
        return case.make(*[x + t * pk.asarray(v) for x, v in zip(case.args, direction)])

    def along_roots(t):
        pairs = zip(p.fisher_leaves(), tree.leaves(moved(t)))
        return sum(pk.reshape(r * x, (len(r), -1)).sum(1) for r, x in pairs if r is not None)

    curvature = pk.grad(pk.grad(lambda t: dist.kl_divergence(p, moved(t))))(0.0)
    assert_allclose(curvature, pk.sum(pk.jacobian(along_roots)(0.0) ** 2), rtol=1e-10)


def test_near_and_far(maybe_jit):
    near = maybe_jit(lambda s: dist.kl_divergence(dist.Normal(0, s), dist.Normal()))(1 + 2.0**-30)
    assert_allclose(near, 2.0**-60, rtol=1e-8)
    assert dist.kl_divergence(dist.Bernoulli(probs=0.5), dist.Bernoulli(probs=0)) == np.inf
    assert dist.kl_divergence(dist.Uniform(0, 2), dist.Uniform(0, 1)) == np.inf
    certain, even = (dist.Categorical(probs=[p, 1 - p]) for p in (0, 0.5))
    assert_allclose(dist.kl_divergence(certain, even), np.log(2))
    assert_allclose(dist.kl_divergence(even, dist.Categorical(logits=[0, -2000])), 1000 - np.log(2))
    assert dist.kl_divergence(dist.Normal(np.zeros((2, 1))), dist.Normal([1, 2, 3])).shape == (2, 3)


def test_unknown_pairs_say_so():
    with pytest.raises(NotImplementedError, match="StudentT from Beta"):
        dist.kl_divergence(dist.StudentT(3), dist.Beta(1, 1))
    with pytest.raises(NotImplementedError, match="total_count"):
        dist.kl_divergence(dist.Binomial(2, probs=0.5), dist.Binomial(3, probs=0.5))
    with pytest.raises(ValueError, match="event shapes"):
        dist.kl_divergence(dist.Dirichlet([1, 1]), dist.Dirichlet([1, 1, 1]))

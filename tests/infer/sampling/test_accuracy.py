"""Posteriors at default settings, against published draws and by simulation-based calibration."""

import re
import warnings

import numpy as np
import pytest
from scipy import stats

import probkit as pk
from benchmarks.posteriors import REFERENCES, TREACHEROUS, columns, in_probkit, published
from benchmarks.robustness import misses
from probkit import distributions as dist

COSTLY = ("diamonds", "gp_poisson")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in COSTLY)) for n in REFERENCES]
)
def test_posteriordb(name, reference):
    with warnings.catch_warnings(action="ignore", category=pk.SamplingWarning):
        summary = pk.Model(getattr(in_probkit, name), columns(name)).sample(seed=0).summary()
    assert summary["r_hat"].max() < 1.01
    for label, expected in published(name).items():
        label = re.sub(r"\[(\d+)\]", lambda index: f"[{int(index[1]) - 1}]", label)
        assert abs(summary[label, "mean"] - expected["mean"]) < 0.1 * expected["sd"], label
        assert summary[label, "sd"] == pytest.approx(expected["sd"], rel=0.1), label


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "arma")) for n in TREACHEROUS]
)
def test_posteriors_that_strand_random_starts(name, reference):
    model = pk.Model(getattr(in_probkit, name), columns(name))
    for seed in range(5 if name == "arma" else 1):
        assert not misses(name, model.sample(seed=seed).summary())


def test_centred_eight_schools_warns_if_left_as_written(reference):
    def centred(m, y, s):
        mu, tau = m.param("mu", dist.Normal(0, 5)), m.param("tau", dist.HalfCauchy(5))
        m.observe("y", dist.Normal(m.param("theta", dist.Normal(mu, tau), shape=8), s), y)

    with pytest.warns(
        pk.SamplingWarning, match="divergent, mostly where 'tau' is low.*non-centred"
    ):
        # Left to choose, warm-up shortens its steps until some runs have no divergence.
        model = pk.Model(centred, columns("eight_schools"))
        model.sample(seed=0, reparameterize=False, target_accept=0.8)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::probkit.SamplingWarning")
def test_simulation_based_calibration():
    """Where the truth is drawn from the prior, its rank among the posterior's draws is uniform."""
    response = pk.Variable(np.zeros(20), trainable=False)  # So that the sampler compiles once.

    def groups(m, group):
        mu, tau = m.param("mu", dist.Normal(0, 2)), m.param("tau", dist.HalfNormal(1))
        effects = mu + tau * m.param("z", dist.Normal(), by="group")
        law = dist.Normal(effects[group], m.param("sigma", dist.LogNormal(0, 0.5)))
        m.observe("y", law, response)

    model, ranks = pk.Model(groups, {"group": np.arange(20) % 5}), []
    for seed in range(300):
        truth = model.simulate(seed=seed)
        response.assign(truth["y"])
        draws = model.sample(chains=1, warmup=300, draws=490, seed=10_000 + seed).draws
        ranks.append(np.hstack([np.sum(x[0, ::10] < truth[k], axis=0) for k, x in draws.items()]))
    for column in np.transpose(ranks):
        assert stats.chisquare(np.bincount(column // 5, minlength=10)).pvalue > 0.001

"""Pathfinder's starts, the comparison of chains, and modes that must not be hidden."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import probkit as pk
from probkit import distributions as dist
from probkit.infer.sampling import compiled, nuts
from probkit.infer.sampling.chain import Restart, Sampler, Settings, Transitions, _is_easy, begin
from probkit.infer.sampling.leapfrog import Point
from probkit.infer.sampling.pathfinder import rows_of
from probkit.infer.sampling.paths import Paths, climb, uphill
from probkit.infer.sampling.review import review

pytestmark = pytest.mark.filterwarnings("error::probkit.SamplingWarning")


def two_modes(share, widths=(0.05, 0.05)):
    """`share` of the mass at -1.5, and the rest at 1.5. One program serves them all."""
    law = dist.Mixture([share, 1 - share], dist.Normal([-1.5, 1.5], list(widths)))
    return pk.Model(lambda m: m.param("x", law, support=dist.real), {})


def test_a_path_s_normal_has_the_covariance_of_bfgs():
    rng = np.random.default_rng(0)
    root = rng.normal(size=(20, 20)) + 4 * np.eye(20)
    surface = Sampler(pk.value_and_grad(lambda x: -pk.sum((x @ root) ** 2) / 2), 20, 1).surface()
    paths = climb(surface, surface(rng.normal(size=(2, 20))), 15, 0)[0][-1]
    first = rows_of(paths, 0)
    np.testing.assert_allclose(first.changes, first.steps @ root @ root.T, atol=1e-10)
    np.testing.assert_allclose(np.vecdot(first.steps, first.changes), 1)
    covariance = np.diag(first.diagonal)
    for s, y in zip(first.steps, first.changes):
        keep = np.eye(20) - np.outer(s, y)
        covariance = keep @ covariance @ keep.T + np.outer(s, s)
    found = uphill(Paths(*map(pk.asarray, first)))
    np.testing.assert_allclose(found, covariance @ first.gradient, atol=1e-10)
    normals = paths.normals()
    draws = normals.draws(np.stack([np.eye(20)] * 2))
    offsets = draws[0] - normals.mean[0]
    np.testing.assert_allclose(offsets.T @ offsets, covariance, atol=1e-10)
    expected = stats.multivariate_normal(normals.mean[0], covariance).logpdf(draws[0])
    np.testing.assert_allclose(normals.log_density(draws)[0], expected)


def test_climbs_do_not_depend_on_blocks_or_threads(monkeypatch):
    rosenbrock = lambda x: -pk.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
    surface = Sampler(pk.value_and_grad(rosenbrock), 3, 1).surface()
    starts = np.random.default_rng(0).uniform(0, 2, (9, 3))
    alone = [climb(surface, surface(x[None]), 300, 1e-14)[0][-1].position[0] for x in starts]
    monkeypatch.setattr(compiled, "_WORTH_A_THREAD", (0, np.inf))
    stops, at_mode = climb(surface, surface(starts), 300, 1e-14)
    np.testing.assert_array_equal(stops[-1].position, alone)
    np.testing.assert_allclose(alone, 1, atol=1e-5)
    assert at_mode.all()


@pytest.mark.parametrize("seed", range(4))
def test_a_negligible_mode_gets_no_chain(seed):
    assert two_modes(1e-8).sample(seed=seed).draws["x"].min() > 0


@pytest.mark.parametrize(("seed", "chains"), [(0, 4), (1, 4), (2, 2), (3, 1)])
def test_equal_modes_are_reported_by_any_number_of_chains(seed, chains):
    with pytest.warns(pk.SamplingWarning, match="several modes: 2 were found.*50%, 50%.*'x'"):
        draws = two_modes(0.5).sample(seed=seed, chains=chains).draws["x"]
    assert chains == 1 or np.mean(draws > 0) == 0.5


@pytest.mark.slow
def test_a_mirrored_factor_is_reported_and_a_curved_ridge_is_not():
    def factor(m, y):
        scores = m.param("scores", dist.Normal(), shape=(30, 1))
        m.observe("y", dist.Normal(scores * m.param("loadings", dist.Normal(0, 3), shape=4), 1), y)

    def ridge(m, y):
        effect = m.latent("effect", dist.Normal(0, m.param("tau", dist.HalfNormal(100))), shape=30)
        m.observe("y", dist.Normal(m.param("base") + effect, 0.07), y)

    rng = np.random.default_rng(0)
    y = np.outer(rng.normal(size=30), [3, -2, 2, 1]) + rng.normal(size=(30, 4))
    with pytest.warns(pk.SamplingWarning, match="2 were found, with roughly [56].%.*miss 1"):
        pk.Model(factor, {"y": y}).sample(seed=0, chains=1, warmup=200, draws=200)
    model = pk.Model(ridge, {"y": rng.normal(1000, 50, size=30)})
    for seed in range(3):
        assert not model.sample(seed=seed, chains=2).warnings


def test_a_chain_with_short_trajectories_goes_on_learning_while_one_coordinate_drifts():
    def is_easy(positions):
        report = nuts.Report(*np.zeros((7, len(positions))))._replace(n_steps=np.full(100, 7))
        return _is_easy(Transitions(positions, -positions, np.transpose(report)))

    positions = np.random.default_rng(0).normal(size=(100, 30))
    assert is_easy(positions)
    positions[:, 4] = np.cumsum(positions[:, 4])
    assert not is_easy(positions)


def test_a_low_wide_mode_is_weighed_by_its_mass():
    with pytest.warns(pk.SamplingWarning, match="several modes"):
        posterior = two_modes(0.5, (1e-8, 0.05)).sample(
            seed=0, chains=2, init=[{"x": -1.5}, {"x": 1.5}]
        )
    assert np.mean(posterior.draws["x"] > 0) == 0.5 and not posterior.notes


def test_a_stranded_chain_is_restarted_alike_on_any_threads(tmp_path):
    model, options = two_modes(1e-8), {"seed": 0, "init": [{"x": x} for x in (1, -1, 2, -2)]}
    posterior = model.sample(**options)
    assert posterior.draws["x"].min() > 0 and len({*posterior.draws["x"][:, 0]}) == 4
    assert "restarted 2 chains" in str(posterior.summary())
    with ThreadPoolExecutor(3) as pool:
        model.sample(executor=pool, draws=900, checkpoint=tmp_path / "run.pk", **options)
    again = model.sample(checkpoint=tmp_path / "run.pk", **options)
    np.testing.assert_equal((again.vectors, again.notes), (posterior.vectors, posterior.notes))
    with pytest.raises(ValueError, match=r"init.*4 and chains=3"):
        model.sample(chains=3, **options)


def test_short_steps_restart_a_chain_only_within_its_own_region():
    def chain(key, centre, step):
        z = np.random.default_rng(key).normal(size=(200, 2))
        reports = np.zeros((200, 7))
        reports[:, 0], reports[:, 4] = -np.sum(z * z, axis=1) / 2, step
        point = Point(centre + z[-1], reports[-1, 0], np.ones(2))
        new = begin(point, np.array(key), Settings(1000, 10, 10, None))
        return new._replace(seen=Transitions(centre + z, -z, reports))

    chains = review([chain(0, 0, 0.8), chain(1, 0, 0.01), chain(2, 50, 0.01)])
    assert [c.restart for c in chains] == [Restart.NEVER, Restart.FAILED, Restart.NEVER]
    assert chains[1].point is chains[0].point and chains[1].key == 1
    assert all(a is b for a, b in zip(review(chains), chains))


def test_a_checkpoint_of_the_first_version_goes_on(tmp_path):
    def groups(m, y):
        effect = m.param("effect", dist.Normal(0, m.param("tau", dist.LogNormal())), shape=3)
        m.observe("y", dist.Normal(effect, 0.1), y)

    path = shutil.copy(Path(__file__).with_name("checkpoint_version1.pk"), tmp_path)
    before = [run["positions"] for run in pk.load(path)["runs"]]
    model = pk.Model(groups, {"y": [-1.0, 0.5, 2.0]})
    posterior = model.sample(seed=0, chains=2, warmup=200, draws=2000, checkpoint=path)
    np.testing.assert_allclose(posterior.vectors[:, :20], before, rtol=1e-14)
    np.testing.assert_allclose(posterior.draws["effect"].mean((0, 1)), [-1, 0.5, 2], atol=0.03)


def test_pathfinder_weighs_modes_by_their_mass():
    posterior = two_modes(0.2, (0.02, 0.1)).variational(family="pathfinder", seed=0)
    x = posterior.draws["x"]
    assert x.shape == (1, 4000) and np.mean(x < 0) == pytest.approx(0.2, abs=0.01)
    assert x[x > 0].std() == pytest.approx(0.1, rel=0.06) and "2 separate modes" in str(posterior)


def test_pathfinder_corrects_a_skew_and_warns_of_a_funnel():
    def funnel(m):
        m.param("x", dist.Normal(0, pk.exp(m.param("v", dist.Normal(0, 3)) / 2)), shape=9)

    skewed = pk.Model(lambda m: m.param("x", dist.Gamma(20, 2)), {})
    x = skewed.variational(family="pathfinder", seed=0).draws["x"][0]
    assert stats.kstest(x, stats.gamma(20, scale=0.5).cdf).statistic < 0.025
    with pytest.warns(pk.SamplingWarning, match="Pareto k"):
        pk.Model(funnel, {}).variational(family="pathfinder", seed=0)
    with pytest.raises(ValueError, match="batch_size"):
        skewed.variational(family="pathfinder", batch_size=5)


def test_a_round_posterior_entered_at_its_mode_takes_short_trajectories():
    x, noise = np.random.default_rng(0).normal(size=(2, 5000))
    posterior = pk.regression("y ~ x", {"x": x, "y": 0.3 * x + noise}).sample(seed=0, chains=2)
    assert posterior.stats["n_steps"].mean() < 8

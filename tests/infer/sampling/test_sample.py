"""sample(): seeds, executors, interruption, warnings and bad input."""

import contextlib
import gc
import multiprocessing
import subprocess
import sys
import time
import warnings
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import probkit as pk
from probkit import distributions as dist
from probkit.infer.sampling import workers

pytestmark = pytest.mark.filterwarnings("error::probkit.SamplingWarning")
RNG = np.random.default_rng(0)
X = RNG.normal(size=60)
Y = 1 + 2 * X + RNG.normal(size=60)


def line_model(x=X, y=Y):
    def line(m, x, y):
        mean = m.param("a") + m.param("b") * x
        m.observe("y", dist.Normal(mean, m.param("scale", support=dist.positive)), y)

    return pk.Model(line, {"x": x, "y": y})


@pytest.fixture(scope="module")
def model():
    return line_model()


@pytest.fixture(scope="module")
def posterior(model):
    return model.sample(seed=1)


def assert_same(a, b):
    np.testing.assert_equal((a.draws, a.stats), (b.draws, b.stats))


def test_seeds(model, posterior):
    assert_same(model.sample(seed=1), posterior)
    assert len({x.tobytes() for x in posterior.draws["a"]}) == 4
    generator = pk.random.Generator(0)
    firsts = [model.sample(seed=s).draws["a"][0, 0] for s in (2, None, None, generator, generator)]
    assert len(set(firsts)) == 5


@pytest.mark.parametrize("threads", [1, 3])
def test_the_thread_count_changes_nothing(model, posterior, threads):
    with ThreadPoolExecutor(threads) as pool:
        assert_same(model.sample(seed=1, executor=pool), posterior)


@pytest.mark.slow
def test_processes_give_the_same_draws(model, posterior):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert_same(model.sample(seed=1, executor=pool), posterior)


@pytest.mark.slow
def test_dask_gives_the_same_draws(model, posterior):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        cluster.get_client() as client,
    ):
        assert_same(model.sample(seed=1, executor=client), posterior)


def interrupt_after(monkeypatch, slices):
    """Press Ctrl-C once `slices` slices of 400 iterations or so have come back."""
    advance, wait, seen = workers.advance, workers.wait, []

    def briefly(kernel, chain, settings, _):
        goal, pieces = min(chain.iteration + 400, settings.warmup + settings.draws), []
        capped = settings._replace(draws=max(0, goal - settings.warmup))  # However fast it runs.
        while chain.iteration < goal:
            chain, more = advance(kernel, chain, capped, 1e-3)
            pieces += more
        return chain, pieces

    def impatiently(*args):
        if len(seen) >= slices:
            raise KeyboardInterrupt
        result = wait(*args)
        seen.extend(result.done)
        return result

    monkeypatch.setattr(workers, "advance", briefly)
    monkeypatch.setattr(workers, "wait", impatiently)


def test_ctrl_c_gives_the_draws_so_far(model, posterior, monkeypatch):
    interrupt_after(monkeypatch, 3)
    with pytest.warns(pk.SamplingWarning, match="interrupted"):
        partial = model.sample(seed=1, chains=1)
    length = partial.draws["a"].shape[1]
    assert 0 < length < 1000
    np.testing.assert_equal(partial.draws["a"], posterior.draws["a"][:1, :length])


def test_ctrl_c_in_warm_up_has_nothing_to_give(model, monkeypatch):
    interrupt_after(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        model.sample(seed=1)


ENDLESS = """
import signal
import numpy as np
import probkit as pk
from probkit.infer.sampling import mcmc

def endless_far_out(m, y):
    a = m.param("a")
    i = pk.while_loop(lambda i: i > 0, lambda i: i % 7 + 1, pk.astype(a > 1e6, int))
    m.observe("y", pk.distributions.Normal(a + i, 1.0), y)

def from_far_out(kernel, make_kernel, runs, *rest):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    if {in_blocks}:
        kernel.steps_a_second = 1e3  # At which it takes threads.
        kernel.surface(runs[0].chain.centring)(np.full((100, 1), 1e9))
    for run in runs:
        run.chain.point.position[:] = 1e9
    run_chains(kernel, make_kernel, runs, *rest)

run_chains, mcmc.run_chains = mcmc.run_chains, from_far_out
try:
    pk.Model(endless_far_out, dict(y=[0.0])).sample(seed=0)
except KeyboardInterrupt:
    print("stopped")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a timer's signal")
@pytest.mark.parametrize("in_blocks", [True, False])
def test_ctrl_c_stops_threads_in_an_endless_gradient(in_blocks):
    """Python waits for them as it exits, so this needs a process of its own."""
    command = [sys.executable, "-c", ENDLESS.format(in_blocks=in_blocks)]
    assert subprocess.check_output(command, text=True, timeout=60) == "stopped\n"


@pytest.mark.parametrize("slices", [1, 3])
def test_a_stopped_run_resumes_to_the_same_draws(model, posterior, monkeypatch, tmp_path, slices):
    path = tmp_path / "run.pk"
    with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
        interrupt_after(patch, 4 * slices)
        with contextlib.suppress(KeyboardInterrupt):
            model.sample(seed=1, checkpoint=path)
    assert_same(model.sample(checkpoint=path), posterior)  # The seed comes from the file.


def test_a_finished_run_can_be_made_longer_or_shorter(model, posterior, tmp_path):
    for draws in (600, 1000, 700):
        found = model.sample(seed=1, draws=draws, checkpoint=tmp_path / "run.pk")
        np.testing.assert_equal(found.vectors, posterior.vectors[:, :draws])


def test_a_foreign_checkpoint_is_refused_and_kept(model, tmp_path):
    def line(m, x, y):
        mean = m.param("a") + m.param("b", dist.Normal()) * x
        m.observe("y", dist.Normal(mean, m.param("scale", support=dist.positive)), y)

    path = tmp_path / "run.pk"
    model.sample(seed=1, checkpoint=path)
    before = path.read_bytes()
    for other, options, reason in [
        (line_model(y=Y + 1), {}, "other data"),
        (pk.Model(line, {"x": X, "y": Y}), {}, "another model"),
        (model, {"seed": 2}, "another seed"),
        (model, {"warmup": 500}, "warmup=1000, not 500"),
        (model, {"chains": 2}, "chains=4, not 2"),
    ]:
        with pytest.raises(ValueError, match=reason):
            other.sample(checkpoint=path, **options)
    assert path.read_bytes() == before
    pk.save(path, {"weights": X})
    with pytest.raises(ValueError, match="something other"):
        model.sample(checkpoint=path)


@pytest.mark.slow
def test_a_killed_process_is_resumed_by_another(tmp_path):
    script = """
import sys, probkit as pk
from probkit import distributions as dist
model = pk.Model(lambda m: m.param("x", dist.StudentT(5), shape=2), {})
options = dict(seed=0, chains=2, warmup=300_000, draws=500, checkpoint=sys.argv[1])
print(model.sample(**options).vectors.tobytes().hex())
"""
    command = lambda name: [sys.executable, "-c", script, str(tmp_path / name)]
    progress = lambda: int(pk.load(tmp_path / "killed")["runs"][0]["state"][1])
    with subprocess.Popen(command("killed"), stdout=subprocess.DEVNULL) as victim:
        while victim.poll() is None and not ((tmp_path / "killed").exists() and progress()):
            time.sleep(0.02)
        victim.kill()
    assert progress() > 0
    assert subprocess.check_output(command("killed")) == subprocess.check_output(command("whole"))


@pytest.mark.parametrize(("shift", "unit"), [(1e6, 1), (0, 1e-6), (1e4, 1e8)])
def test_units_do_not_matter(posterior, shift, unit):
    other = line_model((X + shift) * unit).sample(seed=0)
    slope, expected = other.draws["b"] * unit, posterior.draws["b"]
    assert slope.mean() == pytest.approx(expected.mean(), abs=0.1 * expected.std())
    assert slope.std() == pytest.approx(expected.std(), rel=0.1)
    assert other.stats["n_steps"].mean() < 10


@pytest.mark.slow
def test_an_improper_posterior_warns():
    def improper(m):
        m.factor("edge", pk.special.log_expit(2 * m.param("x")))

    with pytest.warns(pk.SamplingWarning, match="improper.*'x'"):
        pk.Model(improper, {}).sample(seed=0)


def test_unidentified_parameters_are_named():
    def sum_only(m, y):
        m.param("fine", dist.Normal())
        m.observe("y", dist.Normal(m.param("a") + m.param("b"), 1), y)

    with pytest.warns(pk.SamplingWarning, match="'[ab]' and '[ab]'"):
        pk.Model(sum_only, {"y": [1.0, 2, 3, 6]}).sample(seed=0)


def test_separate_modes_warn():
    def signs(m, y):
        m.observe("y", dist.Normal(m.param("root") ** 2, 0.05), y)

    with pytest.warns(pk.SamplingWarning, match="R-hat.*'root'.*several modes"):
        pk.Model(signs, {"y": [4.0, 4.1]}).sample(seed=0, chains=8)


def test_a_failed_factorisation_is_a_divergence():
    def unbounded_correlation(m):
        rho = m.param("rho", dist.Normal(0, 1))
        factor = pk.linalg.cholesky(pk.eye(2) + rho * (1 - pk.eye(2)))
        m.factor("volume", 1e-3 * factor[1, 1])

    with pytest.warns(pk.SamplingWarning, match="divergent"):
        posterior = pk.Model(unbounded_correlation, {}).sample(seed=0)
    assert np.abs(posterior.draws["rho"]).max() < 1
    assert posterior.draws["rho"].std() == pytest.approx(0.5396, rel=0.1)


def test_no_finite_start_names_the_site_and_init_cures_it():
    def far(m, y):
        m.observe("lengths", dist.Uniform(0, m.param("top", dist.LogNormal(7, 0.1))), y)

    model = pk.Model(far, {"y": [500.0]})
    with pytest.raises(ValueError, match="finite.*'lengths'"):
        model.sample(seed=0)
    top = model.sample(seed=0, init={"top": 1000}).draws["top"]
    assert np.log(top).mean() == pytest.approx(6.99, abs=0.01)


def test_a_rebound_value_is_noticed():
    centre = 0.0
    model = pk.Model(lambda m: m.param("x", dist.Normal(centre, 1)), {})
    assert model.sample(seed=0).draws["x"].mean() == pytest.approx(0, abs=0.1)
    centre = 5.0
    assert model.sample(seed=0).draws["x"].mean() == pytest.approx(5, abs=0.1)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"chains": 0}, ValueError),
        ({"draws": 0}, ValueError),
        ({"warmup": -1}, ValueError),
        ({"draws": 10.5}, TypeError),
        ({"target_accept": 1.0}, ValueError),
        ({"max_depth": 0}, ValueError),
        ({"executor": 4}, TypeError),
        ({"checkpoint": True}, TypeError),
        ({"seed": "a"}, TypeError),
        ({"init": {"c": 1}}, ValueError),
    ],
)
def test_bad_options_are_named(model, options, error):
    with pytest.raises(error, match=next(iter(options))):
        model.sample(**options)


@pytest.mark.parametrize(("warmup", "draws"), [(0, 1), (5, 3), (10, 20)])
def test_very_short_runs_work_and_warn(model, warmup, draws):
    with pytest.warns(pk.SamplingWarning):
        posterior = model.sample(warmup=warmup, draws=draws, chains=1, seed=0)
    assert posterior.draws["a"].shape == (1, draws)
    assert "scale" in posterior.summary()


def test_a_script_is_silent_in_a_pipe_and_imports_nothing_heavy():
    script = """
import sys, probkit as pk
from probkit import distributions as dist
normal = lambda m, y: m.observe("y", dist.Normal(m.param("mean"), 1), y)
str(pk.Model(normal, {"y": [1.0, 2.0]}).sample(seed=0).summary())
print(*{"scipy", "pandas", "tqdm", "matplotlib"} & set(sys.modules), end="")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert done.stdout == done.stderr == b""
